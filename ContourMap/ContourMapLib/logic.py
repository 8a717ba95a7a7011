"""ContourMap on MRML nodes, without Qt."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import slicer

from tissueshift.core.errors import InputError
from tissueshift.core.parameters import list_texts
from tissueshift.jobs import CONTOUR
from tissueshift.scene.contour_approval import approve_phase, read_approvals
from tissueshift.scene.contour_carry import add_carried_nodes
from tissueshift.scene.contour_corrections import (
    create_transfer_request,
    read_guiding_options,
    write_transferred_contours,
)
from tissueshift.scene.contour_inputs import convert_contour_nodes
from tissueshift.scene.contour_phases import Phase, link_inputs, list_input_cts, list_phases
from tissueshift.scene.itv import set_volume_settings
from tissueshift.scene.jobs import run_job
from tissueshift.scene.observer import observe_scene
from tissueshift.scene.results import PublishedResult
from tissueshift.scene.runtime import get_attribute

if TYPE_CHECKING:
    from tissueshift.core.record import ProgressCallback, Record
    from tissueshift.io.dicom.export import Approval
    from tissueshift.scene.runtime import Node


@dataclass(frozen=True)
class ContourNodes:
    transforms: dict[str, Node]  # by phase name
    contours: dict[str, Node]  # by phase name
    itv: Node  # each structure's union over the phases, with its margin
    average: Node | None  # the average CT, if there are several phases
    motion: Node  # a table of each structure's volume and centroid on each phase
    reference: str
    record: Record
    uncertainty: dict[str, Node]  # the volumes of the 95% radius, by phase name
    volumes: Node  # the planning volumes: NAME_ITV, NAME_PTV, those of each gating window, and NAME_ITV_U95
    mip: Node | None  # the maximum intensity projection, if there are several phases
    mid_position_ct: Node | None  # with the option `mid_position`
    mid_position_contours: Node | None
    carried: dict[str, list[Node]]  # by phase name, a copy of each node of the option `carry`
    result: PublishedResult


class ContourMapLogic:
    def mapContours(
        self,
        mr: Node | None,
        contours: Node,
        ct: Node | Sequence[Node],
        *,
        carry: Sequence[Node] = (),
        progress: ProgressCallback | None = None,
        **options: Any,
    ) -> ContourNodes:
        """Propagate `contours`, a segmentation or a label map, from `mr` to each phase, and add them to their scene.

        Args:
            mr: the MR, CT or phase that the contours were drawn on; None with the option `drawn_on`.
            contours: the structures.
            ct: a volume, a list of volumes, a sequence, or a sequence's proxy node.
            carry: volumes, segmentations, models and markups on `mr`, which are copied to each phase.
            progress: called with the fraction done and a message.
            options: those of `map_contours`, with nodes as the inputs. `landmarks` is a pair of point lists, on the CT
                and then on the MR. `initial_transform` is "identity", or the transform node under which `mr` would be
                aligned with the CT. `roi` may also be a markups ROI.
        """
        values = convert_contour_nodes({"mr": mr, "phases": ct, "carry": carry, **options})
        outcome, nodes = run_job(CONTOUR, contours, values, progress)
        result = PublishedResult(nodes["itv"].GetScene(), get_attribute(nodes["itv"], "Result"))
        link_inputs(result, next(iter(_list_scene_nodes(mr)), None), _list_scene_nodes(ct))
        add_carried_nodes(result, carry)
        nodes, phases = result.nodes, list_phases(result)
        return ContourNodes(
            transforms={phase.name: phase.transform for phase in phases},
            contours={phase.name: phase.contours for phase in phases},
            itv=nodes["itv"],
            average=nodes.get("average"),
            motion=nodes["motion"],
            reference=outcome.reference,
            record=outcome.record,
            uncertainty={phase.name: phase.uncertainty for phase in phases},
            volumes=nodes["volumes"],
            mip=nodes.get("mip"),
            mid_position_ct=nodes.get("mid-position ct"),
            mid_position_contours=nodes.get("mid-position contours"),
            carried={
                phase.name: [nodes[f"carried {number} {phase.name}"] for number in range(1, len(carry) + 1)]
                for phase in phases
            },
            result=result,
        )

    def updateVolumes(
        self,
        nodes: ContourNodes,
        margin_mm: float = 0.0,
        margins: str | Iterable[str] | Mapping[str, Any] = (),
        gates: str | Iterable[str] = (),
    ) -> None:
        """Recompute `nodes.itv` and `nodes.volumes` with these options of `map_contours`, without a registration."""
        CONTOUR.parameters.get_declarations()["margin_mm"].validate(margin_mm)
        with observe_scene(nodes.result.scene).defer_updates():
            set_volume_settings(nodes.result, margin_mm, list_texts(margins), list_texts(gates))

    def spreadCorrections(self, nodes: ContourNodes, phase: str) -> None:
        """Move the structures that were corrected on `phase` to each phase that has no correction of its own."""
        from tissueshift.worker.contour import transfer_to_phases  # deferred, because it loads torch

        transferred = transfer_to_phases(create_transfer_request(nodes.result, _find_phase(nodes, phase)))
        with observe_scene(nodes.result.scene).defer_updates():
            write_transferred_contours(nodes.result, transferred)

    def readGuidingOptions(self, nodes: ContourNodes) -> dict[str, Any]:
        """Return the options of `mapContours` with which the corrections of `nodes` guide a new run."""
        names = [entry["name"] for entry in nodes.record.metrics["structures"]]
        return read_guiding_options(nodes.result, names, list_input_cts(nodes.result))

    def approvePhase(self, nodes: ContourNodes, phase: str, reviewer: str) -> None:
        """Record that `reviewer` approves the contours of `phase`. An edit of them withdraws the approval."""
        approve_phase(nodes.result, _find_phase(nodes, phase), reviewer)

    def readApprovals(self, nodes: ContourNodes) -> dict[str, Approval]:
        """Return the reviewer and the time of each approved phase, by phase name."""
        return read_approvals(nodes.result)


def _find_phase(nodes: ContourNodes, name: str) -> Phase:
    phases = {phase.name: phase for phase in list_phases(nodes.result)}
    if name not in phases:
        raise InputError(f"phase must be one of {', '.join(phases)}; got '{name}'.")
    return phases[name]


def _list_scene_nodes(value: object) -> list[Node]:
    items = value if isinstance(value, Sequence) else [value]
    return [item for item in items if isinstance(item, slicer.vtkMRMLNode) and item.GetScene()]
