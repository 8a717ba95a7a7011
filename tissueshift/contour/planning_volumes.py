"""The named volumes of a treatment plan: ITVs, with margins, for gating windows, and widened by the uncertainty.

This needs no torch, because Slicer's own process updates the volumes when a contour is edited.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tissueshift.contour.gating import Gate
from tissueshift.contour.itv import add_margin, compute_itv, widen_itv
from tissueshift.contour.motion import AXIS_NAMES, compute_excursions
from tissueshift.contour.volume_plan import NO_MARGIN, StructurePlan, VolumePlan
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.segmentation import Segment, Segmentation

WIDENED_KIND = "ITV_U95"
# Each kind of volume is mixed with a colour of its own, so that nested outlines can be told apart.
_MARGIN_TINT, _GATE_TINT, _GATED_MARGIN_TINT, _WIDENED_TINT = (0.7, 0.1, 1), (0.2, 1, 0), (0, 0.9, 1), (1, 1, 1)
_TINT_WEIGHT = 0.75


@dataclass(frozen=True)
class PlanningVolumes:
    """The result of `compute_planning_volumes`."""

    itv: Segmentation  # each structure's union over the phases, with its margin, under the structure's own name
    named: Segmentation  # NAME_ITV, NAME_PTV or NAME_PRV, those of each gating window, and NAME_ITV_U95
    rows: list[dict[str, Any]]  # the volume, the margin and the excursion of each of `named`


def compute_planning_volumes(
    contours: Mapping[str, Segmentation],
    grid: Grid,
    plan: VolumePlan,
    uncertainties: Mapping[str, Image] | None = None,
) -> PlanningVolumes:
    """Return the volumes that `plan` asks for. The phases are accessed one at a time.

    Args:
        contours: by phase name, one segment for each of `plan.structures`; an empty one where it is missing.
        grid: the grid of the result, which is that of the reference phase.
        plan: from `plan_volumes`.
        uncertainties: by phase name, the 95% radius in mm. Without them, no ITV is widened.
    """
    unions = compute_itv(contours.values(), grid, 0).segments
    centroids = {name: list(map(_get_centroid, phase.segments)) for name, phase in contours.items()}
    with_margins, named, rows = [], list[Segment](), list[dict[str, Any]]()

    def append_volume(segment: Segment, index: int, kind: str, gate: Gate | None = None) -> None:
        structure, phases = plan.structures[index], gate.phases if gate else centroids
        named.append(_name_volume(segment, structure, kind, gate))
        margin_mm = structure.margin_mm if kind == structure.margin_kind else NO_MARGIN
        rows.append(
            {"name": named[-1].name, "structure": structure.name, "kind": kind, "gate": gate.window if gate else ""}
            | {"volume_ml": segment.volume_ml}
            | {f"margin_{axis}_mm": value for axis, value in zip(AXIS_NAMES, margin_mm, strict=True)}
            | compute_excursions(centroids[name][index] for name in phases)
        )

    def append_with_margin(union: Segment, index: int, gate: Gate | None = None) -> Segment:
        append_volume(union, index, "ITV", gate)
        if not (any(plan.structures[index].margin_mm) and union.volume_ml):
            return union
        dilated = add_margin(union, grid, plan.structures[index].margin_mm)
        append_volume(dilated, index, plan.structures[index].margin_kind, gate)
        return dilated

    for index, (structure, union) in enumerate(zip(plan.structures, unions, strict=True)):
        with_margins.append(append_with_margin(union, index))
        if not (union.volume_ml and (structure.is_gated or structure.is_target)):
            continue
        segments = {name: phase.segments[index] for name, phase in contours.items()}
        for gate in plan.gates if structure.is_gated else ():
            append_with_margin(_unite_phases((segments[name] for name in gate.phases), grid), index, gate)
        if structure.is_target and uncertainties:
            phases = ((segment, uncertainties[name]) for name, segment in segments.items())
            append_volume(widen_itv(union, phases, grid), index, WIDENED_KIND)
    return PlanningVolumes(Segmentation(tuple(with_margins), grid), Segmentation(tuple(named), grid), rows)


def _get_centroid(segment: Segment) -> Sequence[float] | None:
    return segment.centroid.tolist() if segment.volume_ml or segment.points is not None else None


def _unite_phases(segments: Iterable[Segment], grid: Grid) -> Segment:
    return compute_itv((Segmentation((segment,), segment.mask.grid) for segment in segments), grid, 0).segments[0]


def _name_volume(segment: Segment, structure: StructurePlan, kind: str, gate: Gate | None) -> Segment:
    suffix = f"_{kind}_{gate.label}" if gate else f"_{kind}"
    segment = replace(segment, name=structure.name + suffix)
    if suffix == "_ITV":
        return segment
    tints = {"ITV": _GATE_TINT, WIDENED_KIND: _WIDENED_TINT}
    tint = tints.get(kind, _GATED_MARGIN_TINT if gate else _MARGIN_TINT)
    colour = np.average([tint, segment.colour], 0, (_TINT_WEIGHT, 1 - _TINT_WEIGHT))
    segment = replace(
        segment, colour=tuple(colour.tolist()), segment_id=segment.segment_id and segment.segment_id + suffix
    )
    if kind == structure.margin_kind:  # with a margin, it is no longer the tissue that its terminology names
        segment = replace(segment, interpreted_type="PTV" if kind == "PTV" else "AVOIDANCE", terminology="")
    return segment
