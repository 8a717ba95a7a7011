"""The registration of all phases of a 4D-CT, which are then checked against each other."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from tissueshift.contour.artefacts import SliceProfile, SortingArtefact, find_sorting_artefacts, widen_at_artefacts
from tissueshift.contour.cycle import compute_cycle_deviations, interpolate_neighbours, list_neighbours
from tissueshift.contour.registrar import PhaseRegistrar, preprocess_ct
from tissueshift.core.arrays import to_tensor
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.metrics import compute_point_distances
from tissueshift.core.record import Record
from tissueshift.core.sampling import resample_volume, sample_volume
from tissueshift.core.transform import Transform
from tissueshift.registration import ERROR_NETWORK
from tissueshift.registration.checks import check_blank_slices
from tissueshift.registration.consistency import InverseConsistency
from tissueshift.registration.control import estimate_aligned_uncertainty
from tissueshift.registration.uncertainty import RADIUS_FLOOR_MM, RadiusMap, estimate_uncertainty
from tissueshift.runtime.run import run_concurrently

CYCLE_SPACING_MM = 8.0
# A phase is registered again if this fraction of the body is further than this from the path of its neighbours.
RESTART_FRACTION, RESTART_DEVIATION_MM = 0.01, 3.0


@dataclass(frozen=True, eq=False)
class PhaseMotion:
    """The registration of one phase to the MR or to the reference phase."""

    grid: Grid  # of the phase
    field: Field  # it may still contain folds
    radii: RadiusMap
    artefacts: tuple[SortingArtefact, ...] = ()
    landmarks: np.ndarray | None = None  # (2, n, 3), if they guide this phase and it is not the reference

    def compose_with(self, reference: "PhaseMotion") -> "PhaseMotion":
        """Return this motion to the reference phase, followed by that phase's motion `reference` to the MR."""
        # The composition is sampled at the finer spacing, to retain the detail of both fields.
        field_grid = self.field.grid.with_spacing(np.minimum(self.field.grid.spacing, reference.field.grid.spacing))
        reference_radii = reference.radii.sample_radii(self.field.resample(self.radii.grid).transform_grid_points())
        field = self.field.resample(field_grid).then(reference.field)
        return replace(self, field=field, radii=self.radii.add_independent(reference_radii))


class _PhaseOutput(NamedTuple):
    motion: PhaseMotion
    profile: SliceProfile
    record: Record
    consistency: InverseConsistency | None  # only of the reported phase, because it holds the images


def estimate_phase_motions(
    registrar: PhaseRegistrar, phases: Mapping[str, Image], reported_name: str
) -> tuple[dict[str, PhaseMotion], InverseConsistency]:
    """Return the motion of each of `phases`, and the inverse consistency of the phase `reported_name`."""
    run, reference = registrar.run, registrar.reference_name
    if registrar.alignment:
        check_blank_slices(registrar.mr, f"The {registrar.contoured_name}", run.record)
    names = [reference, *(name for name in phases if name != reference)]
    if len(names) > 1 and not registrar.method.is_direct:
        _ = registrar.reference.lungs  # cached before the threads start
    tasks = [partial(_register_phase, registrar.fork_for_thread(), phases, name, reported_name) for name in names]
    outputs = {}
    for step, (name, output) in enumerate(zip(names, run_concurrently(tasks), strict=True), 1):
        outputs[name] = output
        run.progress(0.05 + 0.7 * step / len(names), f"Registered {name}")
    deviations = (
        {} if registrar.method.is_direct else _reconcile_with_neighbours(registrar, phases, outputs, reported_name)
    )

    profiles, motions = {name: output.profile for name, output in outputs.items()}, {}
    for name in phases:
        motion, artefacts = outputs[name].motion, tuple(find_sorting_artefacts(profiles, name))
        radii = motion.radii.add_independent(deviations[name]) if name in deviations else motion.radii
        if registrar.alignment or name != reference:  # the drawn phase has no registration error
            radii = widen_at_artefacts(radii, artefacts)
        motions[name] = replace(motion, radii=radii, artefacts=artefacts)
    for output in outputs.values():
        run.record.include(output.record)
    consistency = outputs[reported_name].consistency
    assert consistency
    return motions, consistency


def compose_motion(registrar: PhaseRegistrar, motions: Mapping[str, PhaseMotion], name: str) -> PhaseMotion:
    """Return the motion from the phase `name` to the contoured image, which `registrar.matrix` follows."""
    if not registrar.alignment or registrar.is_registered_to_mr(name):
        return motions[name]
    return motions[name].compose_with(motions[registrar.reference_name])


def limit_at_landmarks(
    radii: RadiusMap, registrar: PhaseRegistrar, to_mr: Transform, landmarks: np.ndarray
) -> RadiusMap:
    """Return a phase's `radii` narrowed around `landmarks` (2, n, 3): in LPS mm on that phase, then on the MR."""
    # A landmark cannot be placed more precisely than the thickest slices.
    placement_mm = max((image.source or image).grid.spacing.max() for image in (registrar.reference, registrar.mr))
    residuals_mm = compute_point_distances(to_mr.to_moving(landmarks[0]), landmarks[1])
    return radii.limit_near(landmarks[0], np.hypot(placement_mm, RADIUS_FLOOR_MM) + residuals_mm)


def _register_phase(
    registrar: PhaseRegistrar,
    phases: Mapping[str, Image],
    name: str,
    reported_name: str,
    candidates: tuple[Field, ...] = (),
) -> _PhaseOutput:
    run, is_reference = registrar.run, name == registrar.reference_name
    phase = registrar.reference if is_reference else preprocess_ct(phases[name], name, run.device)
    check_blank_slices(phase, f"The CT {name}", run.record)
    consistency = registrar.register_phase(phase, name, candidates)
    if not registrar.is_registered_to_mr(name):
        radii = estimate_uncertainty(run.load_network(ERROR_NETWORK), consistency)
    elif registrar.alignment:
        network = run.load_network(ERROR_NETWORK)
        radii = estimate_aligned_uncertainty(network, registrar.alignment, consistency, registrar.method.is_rigid)
    else:
        radii = RadiusMap(consistency.forward.field.vectors[:1], consistency.forward.field.grid)  # zero
    if is_reference and registrar.constraint_terms and not registrar.has_moved_landmarks:
        radii = limit_at_landmarks(radii, registrar, consistency.forward, registrar.constraint_terms.landmarks)
    motion = PhaseMotion((phase.source or phase).grid, consistency.forward.field, radii)
    return _PhaseOutput(
        motion, SliceProfile.from_image(phase), run.record, consistency if name == reported_name else None
    )


def _reconcile_with_neighbours(
    registrar: PhaseRegistrar, phases: Mapping[str, Image], outputs: dict[str, _PhaseOutput], reported_name: str
) -> dict[str, torch.Tensor]:
    """Register each phase that contradicts its neighbours again, starting from them, and replace it in `outputs`.

    Returns the remaining deviation (k, j, i) of each phase in mm, on the grid of its radii.
    """
    reference, device = registrar.reference_name, registrar.run.device
    neighbours = {name: pair for name, pair in list_neighbours(list(phases)).items() if name != reference}
    if not neighbours:
        return {}
    grid = registrar.reference.make_working_grid(CYCLE_SPACING_MM)

    def list_fields() -> dict[str, Field]:
        return {name: output.motion.field for name, output in outputs.items()} | {
            reference: Field.make_zero(grid, device)
        }

    fields, body_points = list_fields(), to_tensor(registrar.reference.body_points, device)
    deviations = compute_cycle_deviations(fields, neighbours, grid)
    restarted = [
        name
        for name, deviation in deviations.items()
        if registrar.method.is_constrained
        and (sample_volume(deviation[None], grid, body_points) > RESTART_DEVIATION_MM).float().mean() > RESTART_FRACTION
    ]
    if restarted:
        tasks = [
            partial(
                _register_phase,
                registrar.fork_for_thread(),
                phases,
                name,
                reported_name,
                (interpolate_neighbours(fields, neighbours[name]),),
            )
            for name in restarted
        ]
        outputs.update(zip(restarted, run_concurrently(tasks), strict=True))
        deviations = compute_cycle_deviations(list_fields(), neighbours, grid)
    return {
        name: resample_volume(deviation[None], grid, outputs[name].motion.radii.grid)[0]
        for name, deviation in deviations.items()
    }
