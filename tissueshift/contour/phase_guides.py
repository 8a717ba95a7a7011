"""Contours and landmarks on any phase, and how they reach the other phases.

All phases are registered to one central phase. A guide is first moved to that phase, where it constrains the
registration of the MR and so affects every phase alike. What then still separates the result from the guide is
corrected on the guide's own phase, and on the others according to their position in the breathing motion.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from tissueshift.contour.constraints import UserConstraints
from tissueshift.contour.matching import match_structures
from tissueshift.contour.parameters import ContourParameters
from tissueshift.contour.phase_motion import PhaseMotion, compose_motion
from tissueshift.contour.registrar import PhaseRegistrar
from tissueshift.contour.transfer import transfer_contours
from tissueshift.core.arrays import to_tensor
from tissueshift.core.errors import InputError
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.masks import resample_mask
from tissueshift.core.sampling import resample_volume
from tissueshift.core.segmentation import Segment, Segmentation
from tissueshift.core.transform import Transform
from tissueshift.registration.regularizer import Regularizer, solve_gauss_newton_step

type StructuresByPhase = Mapping[str, Mapping[int, Segment]]  # then by the index among the propagated contours

CORRECTION_SPACING_MM, CORRECTION_MARGIN_MM, CORRECTION_STEP_COUNT = 5.0, 40.0, 10
CORRECTION_REGULARIZER = Regularizer(0.2, divergence_weight=0.1, iteration_count=15)
CORRECTION_DECAY_MM = 20.0  # the length over which a correction fades in the surrounding tissue


class Correction(NamedTuple):
    """A structure as the user corrected it on one phase."""

    phase: str
    contours: Segmentation  # of that structure alone, on the phase's grid
    transform: Transform  # from the phase to the contoured image or, with `breathing`, to the central phase
    breathing: Transform | None = None  # from the receiving phase to the central phase

    def move_to(self, phase: str, transform: Transform, grid: Grid) -> Segment:
        """Return the structure on `phase`, which has `grid`, and which `transform` maps to the contoured image."""
        if phase == self.phase:
            return self.contours.segments[0]
        return transfer_contours(self.contours, self.transform, self.breathing or transform, grid).segments[0]


def match_corrections(
    parameters: ContourParameters, contours: Segmentation, phase_grids: Mapping[str, Grid]
) -> StructuresByPhase:
    """Return the structures of `parameters.corrections`, each on the grid of its phase."""
    return {
        name: match_structures(
            contours, place_exactly(drawn, phase_grids[name]), phase_grids[name], (), parameters.contoured_name
        )
        for name, drawn in parameters.corrections
    }


def collect_guides(
    parameters: ContourParameters,
    contours: Segmentation,
    corrections: StructuresByPhase,
    phase_grids: Mapping[str, Grid],
    reference: str,
) -> dict[str, UserConstraints]:
    """Return the constraints of each phase that has CT contours, landmarks or `corrections`, by its name."""
    guides, mr_grid = {}, parameters.mr.grid
    if parameters.ct_contours or parameters.landmarks:
        if (name := parameters.guide_phase or reference) == parameters.drawn_on:
            raise InputError(
                f"The contours were drawn on {name}, so --ct-contours and --landmarks cannot guide that phase; name "
                "the phase that they lie on with guide_phase (--guide-phase)."
            )
        guides[name] = UserConstraints.from_inputs(
            phase_grids[name], mr_grid, contours, parameters.ct_contours, parameters.landmarks,
            parameters.pair, parameters.contoured_name,
        )  # fmt: skip
    for name, structures in corrections.items():
        if name != parameters.drawn_on:
            guide = guides.get(name) or UserConstraints.from_inputs(phase_grids[name], mr_grid, contours, None, None)
            guides[name] = replace(guide, structures=guide.structures | dict(structures))
    return guides


def place_exactly(contours: Segmentation, grid: Grid) -> Segmentation:
    """Return `contours` on `grid`, voxel for voxel if they lie on its lattice, in any axis order or direction."""
    matrix = (grid.world_to_index @ contours.grid.index_to_world)[:3]
    if abs(matrix - matrix.round()).max() > 1e-3 or not np.allclose(abs(matrix[:, :3].round()).sum(0), 1):
        return contours.resample(grid)
    segments = tuple(replace(segment, mask=resample_mask(segment.mask, grid)) for segment in contours.segments)
    return replace(contours, segments=segments, grid=grid)


def substitute_structures(contours: Segmentation, structures: Mapping[int, Segment]) -> Segmentation:
    """Return `contours` with the masks of `structures`, which lie on the same grid and are keyed by index."""
    segments = [
        replace(segment, mask=structures[index].mask) if index in structures else segment
        for index, segment in enumerate(contours.segments)
    ]
    return replace(contours, segments=tuple(segments))


def merge_guides(guides: Mapping[str, UserConstraints], empty: UserConstraints) -> UserConstraints:
    """Return all `guides` as one, with the grids of `empty`. Of one structure, the last guide's version counts."""
    values = list(guides.values())
    return replace(
        empty,
        structures={index: segment for guide in values for index, segment in guide.structures.items()},
        landmarks=np.hstack([empty.landmarks, *(guide.landmarks for guide in values)]),
        landmark_names=tuple(name for guide in values for name in guide.landmark_names),
    )


def move_guide(guide: UserConstraints, field: Field, grid: Grid) -> UserConstraints:
    """Return `guide` on the central phase, whose grid is `grid`. `field` maps the guide's phase to that one."""
    forward = Transform.from_field(field)
    drawn = Segmentation(tuple(guide.structures.values()), guide.ct_grid)
    moved = drawn.warp(Transform(forward.field.inverse()), grid).segments if guide.structures else ()
    structures = {index: segment for index, segment in zip(guide.structures, moved, strict=True) if segment.volume_ml}
    landmarks = guide.landmarks
    if guide.landmark_names:
        landmarks = np.stack([forward.to_moving(landmarks[0]), landmarks[1]])
    return replace(guide, ct_grid=grid, structures=structures, landmarks=landmarks)


def spread_corrections(
    registrar: PhaseRegistrar,
    motions: Mapping[str, PhaseMotion],
    guides: Mapping[str, UserConstraints],
    contours: Segmentation,
) -> dict[str, PhaseMotion]:
    """Return `motions` corrected so that each guided phase fits its guide, with the other phases interpolated.

    A phase without a guide gets a radius that is wider by the size of its correction, which is only an estimate.
    """
    centre, corrected = registrar.reference_name, dict(motions)
    if not (guided_names := [name for name in guides if name != centre]):
        return corrected
    to_mr, grid = Transform.from_field(motions[centre].field, registrar.matrix), motions[centre].grid
    propagated, positions = contours.warp(to_mr, grid), _compute_breathing_positions(registrar, motions)
    knots = sorted([centre, *guided_names], key=positions.__getitem__)
    for guided_name in guided_names:
        guide = move_guide(guides[guided_name], motions[guided_name].field, grid)
        if not (correction := _fit_correction(guide, propagated, to_mr)):
            continue
        knot_weights = [float(knot == guided_name) for knot in knots]
        for name, motion in corrected.items():
            weight = float(np.interp(positions[name], [positions[knot] for knot in knots], knot_weights))
            if name in knots:
                weight = float(name == guided_name)
            if weight:
                field = motion.field.then(Field(weight * correction.vectors, correction.grid))
                change = (field.vectors - motion.field.vectors).norm(dim=0, keepdim=True) * (name not in knots)
                radii = motion.radii.add_independent(resample_volume(change, field.grid, motion.radii.grid)[0])
                corrected[name] = replace(motion, field=field, radii=radii)
        if guide.landmark_names:
            corrected[guided_name] = replace(corrected[guided_name], landmarks=guides[guided_name].landmarks)
    return corrected


def assign_corrections(
    registrar: PhaseRegistrar,
    motions: Mapping[str, PhaseMotion],
    unguided_motions: Mapping[str, PhaseMotion],
    corrections: StructuresByPhase,
) -> dict[str, dict[int, Correction]]:
    """Return, by phase and structure index, the correction whose shape it takes: that of the nearest corrected phase.

    A field cannot represent an edit of a few voxels, so the shape is moved itself. A phase that is nearer to the drawn
    phase than to any correction keeps the drawn shape. A structure's only correction follows `unguided_motions`, the
    input of `spread_corrections`, because `motions` would undo the part of the edit that they have absorbed.
    """
    assigned: dict[str, dict[int, Correction]] = {name: {} for name in motions}
    if not corrections:
        return assigned
    positions = _compute_breathing_positions(registrar, motions)
    transforms = {
        name: Transform.from_field(compose_motion(registrar, motions, name).field, registrar.matrix)
        for name in corrections
    }

    @cache
    def get_breathing(name: str) -> Transform:
        is_central = name == registrar.reference_name
        return (
            Transform.identity(registrar.run.device)
            if is_central
            else Transform.from_field(unguided_motions[name].field)
        )

    drawn_names = [] if registrar.alignment else [registrar.reference_name]
    for index in sorted(set[int]().union(*corrections.values())):
        sources = [name for name, structures in corrections.items() if index in structures]
        for name in motions:
            _, _, source = min(
                (other != name, abs(positions[other] - positions[name]), other) for other in [*sources, *drawn_names]
            )
            if source in sources:
                contours = Segmentation((corrections[source][index],), motions[source].grid)
                if len(sources) == 1 and not drawn_names:
                    assigned[name][index] = Correction(source, contours, get_breathing(source), get_breathing(name))
                else:
                    assigned[name][index] = Correction(source, contours, transforms[source])
    return assigned


def _compute_breathing_positions(registrar: PhaseRegistrar, motions: Mapping[str, PhaseMotion]) -> dict[str, float]:
    """Return each phase's motion projected onto the largest one, in arbitrary units. The central phase is at zero."""
    points = to_tensor(registrar.reference.body_points, registrar.run.device)
    vectors = {
        name: (motion.field.transform_points(points) - points).flatten() * (name != registrar.reference_name)
        for name, motion in motions.items()
    }
    largest = max(vectors.values(), key=lambda vector: float(vector.norm()))
    return {name: float(vector @ largest) for name, vector in vectors.items()}


def _fit_correction(guide: UserConstraints, propagated: Segmentation, to_mr: Transform) -> Field | None:
    """Return the local field in the central phase that maps the `guide` onto the `propagated` contours and landmarks.

    `to_mr` maps that phase to the contoured image. The result is None if there is nothing to fit.
    """
    structures = {index: segment for index, segment in guide.structures.items() if propagated.segments[index].volume_ml}
    landmarks = guide.landmarks
    if guide.landmark_names:
        landmarks = np.stack([landmarks[0], to_mr.to_fixed(landmarks[1])])
    guide = replace(guide, mr_grid=propagated.grid, structures=structures, landmarks=landmarks)
    if not (constraints := guide.build_terms(propagated, to_mr.device)):
        return None
    points = np.vstack([landmarks[0], *(segment.mask.grid.corners for segment in structures.values())])
    field = Field.make_zero(Grid.around(points, CORRECTION_SPACING_MM, CORRECTION_MARGIN_MM), to_mr.device)
    anchor_weight = CORRECTION_REGULARIZER.weight / CORRECTION_DECAY_MM**2
    for _ in range(CORRECTION_STEP_COUNT):
        terms = constraints.linearise(np.eye(4), field)
        terms[:3] += anchor_weight
        terms[6:] += anchor_weight * field.vectors
        field = solve_gauss_newton_step(field, terms, CORRECTION_REGULARIZER)
    return field.taper_to_zero()
