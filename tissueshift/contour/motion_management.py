"""What a treatment plan needs from the phases together: planning volumes, projections and the mid-position."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tissueshift.contour.checks import get_propagated_segments
from tissueshift.contour.constraints import enforce_volume_preservation, map_interior_points
from tissueshift.contour.gating import compute_time_weights
from tissueshift.contour.itv import compute_projections
from tissueshift.contour.methods import METHODS
from tissueshift.contour.mid_position import compute_mid_position_ct, compute_mid_position_fields
from tissueshift.contour.planning_volumes import PlanningVolumes, compute_planning_volumes
from tissueshift.core.field import Field
from tissueshift.core.image import Image
from tissueshift.core.segmentation import Segment, Segmentation
from tissueshift.core.spool import LazyMapping
from tissueshift.core.transform import Transform
from tissueshift.runtime.run import RunContext, run_concurrently

if TYPE_CHECKING:
    from tissueshift.contour.job import PhaseResult
    from tissueshift.contour.parameters import ContourParameters


@dataclass(frozen=True)
class MidPosition:
    """The anatomy at its time-weighted mean position, on the reference phase's grid."""

    ct: Image  # in int16 Hounsfield units
    contours: Segmentation
    transform: Transform  # from the mid-position (fixed) to the MR (moving)


@dataclass(frozen=True)
class MotionResult:
    """The result of `manage_motion`. All of it lies on the reference phase's grid."""

    volumes: PlanningVolumes
    average: Image  # the mean of the phases, in int16 Hounsfield units
    mip: Image  # their maximum
    mid_position: MidPosition | None  # if the option `mid_position` is set


def manage_motion(
    parameters: ContourParameters,
    contours: Segmentation,
    reference: str,
    results: Mapping[str, PhaseResult],
    fields: Mapping[str, Field],
    exempt: Collection[Segment],
    run: RunContext,
) -> MotionResult:
    """Combine the phases' `results`, and add the metrics, notes and findings of that step to the run's record.

    Args:
        parameters: the job's parameters.
        contours: the structures on the MR.
        reference: the name of the reference phase.
        results: the result on each phase.
        fields: from all phases but one to that one, to which they were registered. Only the mid-position needs them.
        exempt: the segments of `contours` whose volume is not preserved.
        run: the job's run.
    """
    phases, record = parameters.phases, run.record
    grid, plan = phases[reference].grid, parameters.plan_volumes(contours.segments, phases)
    phase_contours = LazyMapping(results, lambda name: results[name].contours)
    uncertainties = {name: result.uncertainty for name, result in results.items()}
    tasks: list[Callable[[], Any]] = [
        lambda: compute_projections(phases.values(), grid, run.device),
        lambda: compute_planning_volumes(phase_contours, grid, plan, uncertainties),
    ]
    (average, mip), volumes = run_concurrently(tasks)
    record.metrics |= plan.metrics | {"planning_volumes": volumes.rows}
    record.notes += plan.notes
    record.findings += plan.findings
    if not parameters.mid_position:
        return MotionResult(volumes, average, mip, None)

    run.progress(0.95, "Computing the mid-position CT")
    weights = compute_time_weights(list(phases))
    (common_phase,) = weights.keys() - fields.keys()
    to_phases = compute_mid_position_fields(fields, weights, common_phase)
    transform = _compose_transform(to_phases[common_phase], results[common_phase].transform)
    if METHODS[parameters.method].is_constrained:
        segments = get_propagated_segments(contours)
        transform, _ = enforce_volume_preservation(
            transform, segments, map_interior_points(transform, segments), exempt
        )
    ct = compute_mid_position_ct(phases, to_phases, average, mip)
    mid_position = MidPosition(ct, contours.warp(transform, grid), transform)
    structures = [
        {"name": segment.name, "volume_ml": segment.volume_ml, "centroid_mm": segment.centroid.tolist()}
        for segment in get_propagated_segments(mid_position.contours)
    ]
    record.metrics["mid_position"] = {"phase_weights": weights, "structures": structures}
    return MotionResult(volumes, average, mip, mid_position)


def _compose_transform(to_phase: Field, to_mr: Transform) -> Transform:
    """Return `to_phase` followed by `to_mr`, sampled at the finer spacing to retain the detail of both."""
    grid = to_phase.grid.with_spacing(np.minimum(to_phase.grid.spacing, to_mr.field.grid.spacing))
    return Transform.from_field(to_phase.resample(grid).then(to_mr.field), to_mr.matrix)
