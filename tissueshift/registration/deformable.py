"""Deformable registration: Gauss-Newton steps from coarse to fine, with discrete searches between the levels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from tissueshift.core.affine import apply_affine
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.sampling import resample_volume, smooth_volume, smooth_weighted
from tissueshift.registration.constraints import ConstraintTerms
from tissueshift.registration.preprocessing import PreprocessedImage
from tissueshift.registration.regularizer import Regularizer, solve_gauss_newton_step
from tissueshift.registration.search import fuse_fields, list_neighbour_fields, match_blocks
from tissueshift.registration.similarity import (
    OVER_RELAXATION,
    SimilarityMetric,
    compute_normalized_gradient,
    sum_products,
)

MAX_LEVEL_VOXELS = 400_000
COARSEST_SPACING_MM = 12.0
VOXELS_PER_NODE = 2
MIN_POLARITY_AGREEMENT = 0.6  # of two MRs that have the same contrast
# The regularizer penalizes deviation from this multiple of the initial field. Multimodal pairs constrain the field
# less, so their multiple is larger.
SAME_CONTRAST_PRIOR_WEIGHT, MULTIMODAL_PRIOR_WEIGHT = 0.5, 0.85
MIN_FINEST_GAIN = 0.3  # at the finest level, a candidate's smaller gain in cost may be noise
MAX_HEADER_OFFSET_MM = 50.0  # from the rigid fit, for the alignment in the headers to be a candidate

LUNG_VOXEL_FACTOR = 3  # the lungs' finest level has up to this many times the voxels of the body's
BLOCK_MATCHING_SPACING_MM = 6.0
OUTSIDE_LUNG_WEIGHT = 0.03  # of the regularizer, so that the featureless surroundings do not restrain the lungs
LUNG_ANCHOR_WEIGHT = 1.0  # per mm², which holds the body's field to the lungs' field inside them


class LevelSettings(NamedTuple):
    step_count: int
    regularizer_weight: float
    over_relaxation: float = OVER_RELAXATION


# From the finest level up; the last entry serves all coarser levels. Their lower weights permit large displacements.
SAME_CONTRAST_LEVELS = (LevelSettings(4, 0.35, over_relaxation=1.0), LevelSettings(6, 0.2), LevelSettings(6, 0.15))
MULTIMODAL_LEVELS = (LevelSettings(4, 0.35), LevelSettings(4, 0.25), LevelSettings(8, 0.25))
LUNG_LEVELS = (LevelSettings(3, 0.3, over_relaxation=1.0), LevelSettings(6, 0.2), LevelSettings(8, 0.15))
# Each level sets the weight.
SAME_CONTRAST_REGULARIZER = Regularizer(0.0, divergence_weight=0.25, iteration_count=14)
MULTIMODAL_REGULARIZER = Regularizer(0.0, divergence_weight=0.1, iteration_count=10)
LUNG_REGULARIZER = Regularizer(0.0, divergence_weight=0.02, iteration_count=16, trend_fraction=0.9)


class LungField(NamedTuple):
    """The registration of the lungs alone."""

    field: Field
    mask: torch.Tensor  # (1, k, j, i) on the field's grid, from 0 to 1


def make_zero_field(fixed: PreprocessedImage) -> Field:
    """Return a zero field on a coarse grid that covers `fixed`, on its device."""
    return Field.make_zero(Grid.around(fixed.grid.corners, 50), fixed.volume.device)


def estimate_displacement_field(
    fixed: PreprocessedImage,
    moving: PreprocessedImage,
    matrix: np.ndarray,
    initial_field: Field | None = None,
    constraints: ConstraintTerms | None = None,
    max_voxel_count: float = MAX_LEVEL_VOXELS,
    candidates: Sequence[Field] = (),
) -> Field:
    """Return the field u for which x -> matrix @ (x + u(x)) registers the images. It may contain folds.

    Args:
        fixed, moving: images of any two contrasts.
        matrix: 4x4, from the fixed space to the moving space, in LPS mm.
        initial_field: the initial estimate, which is also the regularizer's prior.
        constraints: known correspondences of surfaces and landmarks.
        max_voxel_count: the size limit of the finest level.
        candidates: further estimates for a same-contrast pair, which are adopted wherever they match better.
    """
    lungs = _register_lungs(fixed, moving, matrix, candidates, LUNG_VOXEL_FACTOR * max_voxel_count)
    fixed = fixed.restrict_to(moving, matrix)
    is_same_contrast = have_same_contrast(fixed, moving, matrix)
    levels = SAME_CONTRAST_LEVELS if is_same_contrast else MULTIMODAL_LEVELS
    regularizer = SAME_CONTRAST_REGULARIZER if is_same_contrast else MULTIMODAL_REGULARIZER
    prior_weight = SAME_CONTRAST_PRIOR_WEIGHT if is_same_contrast else MULTIMODAL_PRIOR_WEIGHT
    # For a same-contrast pair, an initial field replaces the coarsest level and the search.
    needs_search = not (is_same_contrast and initial_field)
    spacings = _list_spacings(fixed.find_spacing(max_voxel_count), COARSEST_SPACING_MM / (1 if needs_search else 2))
    field = initial_field or make_zero_field(fixed)
    candidates = [*candidates, *_list_static_fields(fixed, matrix)]
    for index, spacing in reversed(list(enumerate(spacings))):
        metric, field = _prepare_level(fixed, moving, field, spacing, is_same_contrast)
        prior = prior_weight * initial_field.resample(field.grid).vectors if initial_field else 0.0
        level = levels[min(index, len(levels) - 1)]
        if is_same_contrast and needs_search and index < len(spacings) - 1:
            if index:
                field = fuse_fields(metric, matrix, field, [*candidates, *list_neighbour_fields(field)])
            else:
                field = fuse_fields(metric, matrix, field, candidates, MIN_FINEST_GAIN)
        field = _optimize_level(metric, matrix, field, level, regularizer._replace(prior=prior), constraints, lungs)
    if fixed.whole:  # otherwise the field would be tapered to zero inside the body
        indices = field.grid.to_index(np.vstack([fixed.whole.body_points, field.grid.corners]))
        field = field.resample(field.grid.window(indices.min(0).round(), indices.max(0).round() + 1))
    return _insert_lungs(field, lungs) if lungs else field


def have_same_contrast(
    fixed: PreprocessedImage, moving: PreprocessedImage, matrix: np.ndarray, field: Field | None = None
) -> bool:
    """Return whether both images are CTs, or are MRs whose edges mostly have the same sign where they are aligned."""
    if fixed.is_ct or moving.is_ct:
        return fixed.is_ct and moving.is_ct
    spacing = fixed.find_spacing(MAX_LEVEL_VOXELS / 8)
    metric = SimilarityMetric(fixed, moving, fixed.make_working_grid(spacing), spacing)
    warped, overlap = metric.warp(matrix, field)
    gradients = [compute_normalized_gradient(volume, metric.grid) for volume in (metric.fixed, warped)]
    polarity = sum_products(gradients[0], gradients[1])[overlap] ** 3
    return bool(polarity.sum() > MIN_POLARITY_AGREEMENT * polarity.abs().sum())


def _list_spacings(finest_mm: float, coarsest_mm: float) -> list[float]:
    spacings = [finest_mm]
    while spacings[-1] < coarsest_mm:
        spacings.append(2 * spacings[-1])
    return spacings


def _list_static_fields(fixed: PreprocessedImage, matrix: np.ndarray) -> list[Field]:
    """Return the fields of tissue that follows `matrix`, and of tissue that is still in the frame of the headers.

    The rigid fit of two scans of one session follows the largest organs, while the body wall does not move.
    """
    zero = make_zero_field(fixed)
    points = zero.grid.points(fixed.volume.device)
    vectors = (apply_affine(np.linalg.inv(matrix), points) - points).movedim(-1, 0).contiguous()
    is_distinct = 1 < float(vectors.norm(dim=0).mean()) < MAX_HEADER_OFFSET_MM
    return [zero, Field(vectors, zero.grid)] if is_distinct else [zero]


def _prepare_level(
    fixed: PreprocessedImage, moving: PreprocessedImage, field: Field, spacing: float, is_same_contrast: bool
) -> tuple[SimilarityMetric, Field]:
    """Return the metric at `spacing` mm, and `field` on that level's nodes."""
    metric = SimilarityMetric(fixed, moving, fixed.make_working_grid(spacing), spacing, is_same_contrast)
    node_grid = Grid.around(metric.grid.corners, np.maximum(metric.grid.spacing, VOXELS_PER_NODE * spacing))
    return metric, field.resample(node_grid)


def _optimize_level(
    metric: SimilarityMetric,
    matrix: np.ndarray,
    field: Field,
    level: LevelSettings,
    regularizer: Regularizer,
    constraints: ConstraintTerms | None = None,
    lungs: LungField | None = None,
) -> Field:
    if lungs:
        is_lung = resample_volume(lungs.mask, lungs.field.grid, field.grid) > 0.5
        anchors = lungs.field.resample(field.grid).vectors
        field = Field(torch.where(is_lung, anchors, field.vectors), field.grid)
    for _ in range(level.step_count):
        terms = metric.linearise(matrix, field)
        terms[:6] /= level.over_relaxation
        if constraints:
            terms += constraints.linearise(matrix, field)
        if lungs:
            terms[:3] += LUNG_ANCHOR_WEIGHT * is_lung
            terms[6:] += LUNG_ANCHOR_WEIGHT * is_lung * (field.vectors - anchors)
        field = solve_gauss_newton_step(field, terms, regularizer._replace(weight=level.regularizer_weight))
    return field


def _register_lungs(
    fixed: PreprocessedImage,
    moving: PreprocessedImage,
    matrix: np.ndarray,
    candidates: Sequence[Field],
    max_voxel_count: float,
) -> LungField | None:
    """Register the lungs without their surroundings, if both images are CTs that show and resolve them."""
    if not (moving.is_ct and fixed.lungs and fixed.lungs.support and moving.lungs):
        return None
    (mask, mask_grid), lungs = fixed.lungs.support, fixed.lungs.restrict_to(moving, matrix)
    spacings, field = _list_spacings(lungs.find_spacing(max_voxel_count), COARSEST_SPACING_MM), make_zero_field(fixed)
    search_spacing = min(spacings, key=lambda spacing: abs(np.log(spacing / BLOCK_MATCHING_SPACING_MM)))
    for index, spacing in reversed(list(enumerate(spacings))):
        metric, field = _prepare_level(lungs, moving.lungs, field, spacing, True)
        node_mask = resample_volume(mask, mask_grid, field.grid)
        node_weights = (8 * node_mask[0]).clamp(OUTSIDE_LUNG_WEIGHT, 1)
        if spacing == search_spacing:
            field = match_blocks(
                metric, matrix, fuse_fields(metric, matrix, field, candidates) if candidates else field
            )
        level = LUNG_LEVELS[min(index, len(LUNG_LEVELS) - 1)]
        field = _optimize_level(metric, matrix, field, level, LUNG_REGULARIZER._replace(node_weights=node_weights))
        is_inside = node_weights > 0.9
        extrapolated = smooth_weighted(field.vectors, is_inside + 1e-3, 1.5)
        field = Field(torch.where(is_inside, field.vectors, extrapolated), field.grid)
    return LungField(field, node_mask)


def _insert_lungs(field: Field, lungs: LungField) -> Field:
    """Return the body's `field` on the finer of the two grids, with the lungs' displacements inside them."""
    grid = Grid.around(field.grid.corners, np.minimum(field.grid.spacing, lungs.field.grid.spacing))
    weights = resample_volume((3 * smooth_volume(lungs.mask, 0.7)).clamp(max=1), lungs.field.grid, grid)
    weights *= lungs.field.grid.contains(grid.points(weights.device))
    return Field(field.resample(grid).vectors.lerp_(lungs.field.resample(grid).vectors, weights), grid)
