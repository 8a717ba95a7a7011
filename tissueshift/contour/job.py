"""The ContourMap job: propagating the contours of an MR or a CT to every phase of a 4D-CT."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tissueshift.contour.artefacts import check_sorting_artefacts
from tissueshift.contour.checks import (
    check_contour_grid,
    check_itv_extent,
    check_mask_orientation,
    check_radius,
    check_volume,
    compute_fraction_outside,
    describe_truncation,
    get_propagated_segments,
    require_contours_on_mr,
    require_overlapping_phases,
)
from tissueshift.contour.constraints import (
    UserConstraints,
    compute_volume_ratios,
    enforce_volume_preservation,
    map_interior_points,
)
from tissueshift.contour.methods import METHODS
from tissueshift.contour.motion import PropagatedStructureStats, summarize_structure_motion
from tissueshift.contour.motion_management import MotionResult, manage_motion
from tissueshift.contour.parameters import ContourParameters
from tissueshift.contour.phase_guides import (
    Correction,
    StructuresByPhase,
    assign_corrections,
    collect_guides,
    match_corrections,
    merge_guides,
    move_guide,
    place_exactly,
    spread_corrections,
    substitute_structures,
)
from tissueshift.contour.phase_motion import PhaseMotion, compose_motion, estimate_phase_motions, limit_at_landmarks
from tissueshift.contour.phases import check_cycle, select_reference_phase
from tissueshift.contour.registrar import PhaseRegistrar, preprocess_ct
from tissueshift.contour.scores import score_images
from tissueshift.contour.structure_types import is_treated
from tissueshift.core.arrays import to_numpy, to_tensor
from tissueshift.core.image import Image
from tissueshift.core.outputs import JobResult
from tissueshift.core.parameters import document_parameters
from tissueshift.core.record import ProgressCallback, Record
from tissueshift.core.segmentation import Segment, Segmentation
from tissueshift.core.slice_interpolation import fill_sparse_segments
from tissueshift.core.spool import Spool
from tissueshift.core.transform import Transform
from tissueshift.registration.alignment import record_alignment
from tissueshift.registration.checks import check_pose
from tissueshift.registration.consistency import InverseConsistency
from tissueshift.runtime.run import RunContext, run_concurrently, run_with_parameters

type _StatsBySegment = dict[Segment, dict[str, PropagatedStructureStats]]  # by the MR's segment, then by phase


@dataclass(frozen=True)
class PhaseResult:
    """The result on one phase."""

    transform: Transform  # from this phase (fixed) to the MR (moving)
    contours: Segmentation  # on this phase's grid
    uncertainty: Image  # the 95% radius in mm, on a coarse grid that covers this phase


@dataclass(frozen=True)
class ContourResult(JobResult):
    """The result of `map_contours`."""

    phases: Mapping[str, PhaseResult]
    reference: str  # the name of the phase that the MR was registered to, and on which the ITVs lie
    itv: Segmentation  # each structure's union over the phases, with the margin, on the reference phase's grid
    average: Image  # the mean of the phases, on the same grid
    inconsistency: Image  # the inverse consistency error in mm, on a coarse grid over the reference; 0 where unknown
    record: Record
    parameters: ContourParameters
    motion: MotionResult  # the planning volumes, the MIP and the mid-position


@document_parameters(ContourParameters)
def map_contours(
    mr: object, contours: object, phases: object, *, progress: ProgressCallback | None = None, **options: Any
) -> ContourResult:
    """Propagate `contours` from `mr` to each of `phases`: one CT, or several in one frame of reference.

    `mr` may be a CT, or None if the contours lie on the phase `drawn_on` or reference a DICOM scan among the inputs.
    The option `store`, an empty mapping such as a `Spool`, receives the phases' results. By default they are kept on
    disk if the phases are.
    """
    from tissueshift.io.inputs import read_parameters  # the job itself needs no file library

    parameters = read_parameters(ContourParameters, {"mr": mr, "contours": contours, "phases": phases, **options})
    return run_contour_job(parameters, progress)


def run_contour_job(parameters: ContourParameters, progress: ProgressCallback | None = None) -> ContourResult:
    """Run the job on inputs that have been read. `progress` takes the fraction done and a message."""
    return run_with_parameters(parameters, partial(_compute_result, parameters), progress)


def _compute_result(parameters: ContourParameters, run: RunContext) -> ContourResult:
    mr, phases, record, drawn_on = parameters.mr, parameters.phases, run.record, parameters.drawn_on
    contoured_name = parameters.contoured_name
    require_contours_on_mr(mr.grid, parameters.contours, contoured_name)
    contours = fill_sparse_segments(parameters.contours)
    reference = select_reference_phase(phases, parameters.reference)
    phase_grids = {name: ct.grid for name, ct in phases.items()}  # each access to a spooled phase reads it from disk
    require_overlapping_phases(phase_grids, reference)
    record.metrics.update(
        method=parameters.method, reference_phase=reference, contoured_image=contoured_name, drawn_on=drawn_on
    )
    _record_input_checks(parameters, contours, record)
    corrections = match_corrections(parameters, contours, phase_grids)
    if drawn_on and drawn_on in corrections:
        contours = substitute_structures(place_exactly(contours, mr.grid), corrections[drawn_on])
    guides = collect_guides(parameters, contours, corrections, phase_grids, reference)
    exempt = [contours.segments[index] for guide in guides.values() for index in guide.structures]

    registrar = _create_registrar(parameters, contours, guides, reference, run)
    unguided_motions, consistency = estimate_phase_motions(registrar, phases, reference)
    motions = spread_corrections(registrar, unguided_motions, guides, contours)
    assigned = assign_corrections(registrar, motions, unguided_motions, corrections)
    results, stats = _propagate_to_phases(registrar, motions, contours, exempt, assigned, parameters)

    fields = {name: motion.field for name, motion in motions.items() if not registrar.is_registered_to_mr(name)}
    motion = manage_motion(parameters, contours, reference, results, fields, exempt, run)
    itv = motion.volumes.itv
    run.progress(0.95, "Checking the result")
    consistency = replace(consistency, forward=results[reference].transform)
    _check_registration(registrar, consistency, parameters)
    record.findings += filter(None, [check_contour_grid(contours.grid, mr.grid, phase_grids.values(), contoured_name)])
    _check_structures(parameters, contours, itv, stats, corrections, record)
    for name, guide in guides.items():
        result = results[name]
        propagated = contours.warp(result.transform, guide.ct_grid) if name in corrections else result.contours
        guide.check_residuals(result.transform, propagated, name, contoured_name, record)
    _record_structure_metrics(contours, itv, stats, consistency, record)
    inconsistency = consistency.build_image()
    return ContourResult(results, reference, itv, motion.average, inconsistency, record, parameters, motion)


def _record_input_checks(parameters: ContourParameters, contours: Segmentation, record: Record) -> None:
    """Add the findings about the phase names and the contours, including those of their readers, to `record`."""
    record.findings += check_cycle(list(parameters.phases))
    for segmentation in filter(None, (contours, parameters.ct_contours)):
        record.findings += segmentation.findings
    record.findings += filter(None, [check_mask_orientation(parameters.mr, contours, parameters.contoured_name)])
    record.notes += contours.notes
    if parameters.initial_transform and not parameters.drawn_on:
        record.findings += parameters.initial_transform.findings
    if parameters.pair and not parameters.ct_contours:
        record.notes.append("--pair has no effect without --ct-contours.")
    if parameters.drawn_on:
        record.notes.append(f"The contours were drawn on the CT {parameters.drawn_on}, which keeps them unchanged.")
        if parameters.initial_transform or parameters.roi or parameters.contoured_roi:
            record.notes.append("Only phases are registered, so --initial-transform and --roi have no effect.")


def _create_registrar(
    parameters: ContourParameters,
    contours: Segmentation,
    guides: Mapping[str, UserConstraints],
    reference: str,
    run: RunContext,
) -> PhaseRegistrar:
    """Align the contoured image, and move the `guides` of all phases to the `reference` phase as its constraints."""
    method, phases, contoured_name = METHODS[parameters.method], parameters.phases, parameters.contoured_name
    if parameters.drawn_on:
        run.progress(0.0, f"Preparing {parameters.drawn_on}")
        return PhaseRegistrar.from_drawn_phase(method, parameters.mr, parameters.drawn_on, run)
    run.progress(0.0, f"Aligning the {contoured_name} to {reference}")
    mr, ct = parameters.mr, phases[reference]
    empty = UserConstraints.from_inputs(ct.grid, mr.grid, contours, None, None)
    guides = dict(sorted(guides.items(), key=lambda item: item[0] == reference))  # the reference takes precedence
    registrar = PhaseRegistrar.from_images(
        method, mr, contours, ct, reference, merge_guides(guides, empty), run,
        contoured_name=contoured_name, initial_transform=parameters.initial_transform,
        roi=parameters.roi, contoured_roi=parameters.contoured_roi,
    )  # fmt: skip
    if not (other_names := [name for name in guides if name != reference]):
        return registrar
    for name in other_names:
        phase = preprocess_ct(phases[name], name, run.device)
        field = registrar.fork_for_thread().register_phase_to_reference(phase, name)
        guides[name] = move_guide(guides[name], field, ct.grid)
    terms = merge_guides(guides, empty).build_terms(contours, run.device)
    has_moved_landmarks = any(guides[name].landmark_names for name in other_names)
    return replace(registrar, constraint_terms=terms, has_moved_landmarks=has_moved_landmarks)


def _check_registration(
    registrar: PhaseRegistrar, consistency: InverseConsistency, parameters: ContourParameters
) -> None:
    """Score the reference phase's transform in `consistency` and, unless the contours lie on a phase, the pose."""
    alignment, record = registrar.alignment, registrar.run.record
    ct = consistency.fixed.whole or consistency.fixed
    pair_name = f"the {registrar.contoured_name} and {registrar.reference_name}"
    tasks: list[Callable[[], Any]] = [
        lambda: score_images(ct, registrar.mr, consistency.forward),
        lambda: alignment and check_pose(ct, registrar.mr, alignment.body_matrix, pair_name, record),
    ]
    record.metrics["reference_scores"], _ = run_concurrently(tasks)
    if alignment:
        record_alignment(alignment, alignment.matrix, parameters.offered_transforms, record)


def _check_structures(
    parameters: ContourParameters,
    contours: Segmentation,
    itv: Segmentation,
    stats: _StatsBySegment,
    corrections: StructuresByPhase,
    record: Record,
) -> None:
    """Check the extent, the volume and the radius of each of the propagated `contours`.

    The volume of a structure in `corrections` is the user's choice, so it is checked only if the structure is missing.
    """
    corrected = {contours.segments[index] for structures in corrections.values() for index in structures}
    propagated, contoured_name = set(get_propagated_segments(contours)), parameters.contoured_name
    for segment, itv_segment in zip(contours.segments, itv.segments, strict=True):
        if segment not in propagated:
            continue
        truncation = describe_truncation(segment, parameters.mr.grid, stats[segment], contoured_name)
        if sentence := truncation or check_itv_extent(segment, itv_segment, itv.grid):
            (record.findings if is_treated(segment) else record.notes).append(sentence)
        elif segment.points is None and not (
            segment in corrected and all(item.volume_ml for item in stats[segment].values())
        ):
            check_volume(segment, stats[segment], contoured_name, record)
        check_radius(segment, stats[segment], parameters.tolerance_mm, record)


def _propagate_to_phases(
    registrar: PhaseRegistrar,
    motions: Mapping[str, PhaseMotion],
    contours: Segmentation,
    exempt: list[Segment],
    assigned: Mapping[str, Mapping[int, Correction]],
    parameters: ContourParameters,
) -> tuple[Mapping[str, PhaseResult], _StatsBySegment]:
    """Process the phases concurrently, and collect their results and records in the order of the phases."""
    results, run = parameters.store, registrar.run
    if results is None:
        results = Spool() if isinstance(parameters.phases, Spool) else {}
    # All phases use this cached property, so it is computed before the threads start.
    _ = [segment.part_signed_distances for segment in contours.segments]
    propagate, spread_names = _propagate_to_phase, parameters.spread_names or {}
    tasks = [
        partial(propagate, registrar.fork_for_thread(), contours, motions, name, exempt, assigned[name], spread_names)
        for name in motions
    ]
    stats: _StatsBySegment = {segment: {} for segment in contours.segments}
    for step, (name, outputs) in enumerate(zip(motions, run_concurrently(tasks), strict=True), 1):
        results[name], phase_stats, phase_record = outputs
        run.record.include(phase_record)
        for segment, stats_by_phase in stats.items():
            stats_by_phase[name] = phase_stats.get(segment, PropagatedStructureStats())
        run.progress(0.75 + 0.2 * step / len(motions), f"Mapped the contours onto {name}")
    return results, stats


def _propagate_to_phase(
    registrar: PhaseRegistrar,
    contours: Segmentation,
    motions: Mapping[str, PhaseMotion],
    name: str,
    exempt: list[Segment],
    corrections: Mapping[int, Correction],
    spread_names: Mapping[str, Collection[str]],
) -> tuple[PhaseResult, dict[Segment, PropagatedStructureStats], Record]:
    """Process the phase `name`. The volumes of the `exempt` segments are not preserved.

    The `corrections`, by index in `contours`, replace the propagated structures. This phase's own have no radius,
    unless `spread_names` lists them.
    """
    segments, motion = get_propagated_segments(contours), compose_motion(registrar, motions, name)
    is_drawn = not registrar.alignment and name == registrar.reference_name
    transform = unconstrained = Transform.from_field(motion.field, registrar.matrix)
    interiors = map_interior_points(unconstrained, segments)
    ratios = unconstrained_ratios = compute_volume_ratios(unconstrained.field, interiors)
    if registrar.method.is_constrained:
        transform, interiors = enforce_volume_preservation(unconstrained, segments, interiors, exempt)
    if transform is not unconstrained:
        ratios = compute_volume_ratios(transform.field, interiors)
    if motion.landmarks is not None:
        motion = replace(motion, radii=limit_at_landmarks(motion.radii, registrar, transform, motion.landmarks))
    mapped = (
        Segmentation(place_exactly(contours, motion.grid).segments, motion.grid)
        if is_drawn
        else contours.warp(transform, motion.grid)
    )
    corrected = {index: item.move_to(name, transform, motion.grid) for index, item in corrections.items()}
    result, stats = PhaseResult(transform, substitute_structures(mapped, corrected), motion.radii.to_image()), {}
    propagated_segments = dict(zip(contours.segments, result.contours.segments, strict=True))
    corrected_segments = [contours.segments[index] for index, item in corrections.items() if item.phase == name]
    for index, segment in enumerate(segments):
        propagated, radius_mm = propagated_segments[segment], float(motion.radii.sample_radii(interiors[index]).mean())
        is_exact = segment in corrected_segments and segment.name not in spread_names.get(name, ())
        stats[segment] = PropagatedStructureStats(
            volume_ml=propagated.volume_ml,
            centroid=propagated.centroid.tolist() if propagated.volume_ml or segment.points is not None else None,
            fraction_outside=compute_fraction_outside(motion.grid, to_numpy(interiors[index])),
            volume_ratio=ratios[index],
            unconstrained_volume_ratio=unconstrained_ratios[index],
            radius_mm=0.0 if is_exact else radius_mm,
        )
    heights = {
        segment.name: to_numpy(points[:, 2])
        for segment, points in zip(segments, interiors, strict=True)
        if is_treated(segment)
    }
    check_sorting_artefacts(motion.artefacts, name, motion.grid, heights, registrar.run.record)
    return result, stats, registrar.run.record


def _record_structure_metrics(
    contours: Segmentation, itv: Segmentation, stats: _StatsBySegment, consistency: InverseConsistency, record: Record
) -> None:
    """Add the motion and the inverse consistency of each of the MR's `contours` to `record`."""
    entries = record.metrics["structures"] = list[dict[str, Any]]()
    record.metrics["inverse_consistency"] = consistency.summarize_errors()
    for segment, itv_segment in zip(contours.segments, itv.segments, strict=True):
        points = segment.interior_points
        if consistency.fixed.whole and len(points):  # outside a region of interest, both directions extrapolate
            fixed_points = to_tensor(consistency.forward.to_fixed(points), consistency.forward.device)
            points = points[to_numpy(consistency.fixed.contains(fixed_points))]
        error_mm = float(consistency.compute_moving_errors(points).mean()) if len(points) else None
        motion = summarize_structure_motion(segment, stats[segment], itv_segment)
        entries.append(motion | {"inverse_consistency_mm": error_mm})
