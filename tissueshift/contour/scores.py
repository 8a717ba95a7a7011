"""Accuracy and regularity scores of propagated contours.

Each score is computed in two regions: the whole CT ("whole"), and its overlap with the MR's field of view ("overlap").
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from tissueshift.contour.checks import require_contours_on_mr
from tissueshift.contour.matching import match_structures
from tissueshift.contour.parameters import ScoreParameters
from tissueshift.contour.structure_types import is_trained_organ
from tissueshift.core.arrays import to_numpy, to_tensor
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.metrics import (
    compute_dice,
    compute_hausdorff_95,
    compute_log_jacobian_deviation,
    compute_mutual_information,
)
from tissueshift.core.sampling import sample_volume
from tissueshift.core.segmentation import Segment, Segmentation
from tissueshift.core.slice_interpolation import fill_sparse_segments
from tissueshift.core.transform import Transform
from tissueshift.registration.preprocessing import PreprocessedImage
from tissueshift.registration.similarity import SimilarityMetric

type Scores = dict[str, dict[str, Any]]  # by region, then by score

IMAGE_SAMPLE_COUNT = 400_000


def score_structure(propagated: Segment, truth: Segment, ct_grid: Grid, mr_grid: Grid, transform: Transform) -> Scores:
    """Return Dice, HD95 in mm and the regularity of the field within one structure.

    Args:
        propagated: the structure as propagated from the MR, on `ct_grid`. HD95 is None where it is empty.
        truth: the structure as drawn on the CT, on `ct_grid`.
        ct_grid: the grid of the phase.
        mr_grid: the grid of the MR.
        transform: from the phase to the MR.
    """
    segments = propagated, truth
    corners = np.vstack([segment.mask.grid.corners for segment in segments if segment.volume_ml])
    corner_indices = ct_grid.to_index(corners).round()
    start = (corner_indices.min(0) - 1).clip(0).astype(int)
    stop = np.minimum(corner_indices.max(0) + 2, ct_grid.size).astype(int)
    window, slices = ct_grid.window(start, stop), tuple(map(slice, start[::-1], stop[::-1]))
    propagated_mask, true_mask = (segment.to_array(ct_grid)[slices] for segment in segments)
    overlap = to_numpy(transform.compute_normalized_positions(mr_grid, window).abs_().amax(0) <= 1)
    points = to_tensor(truth.interior_points, transform.device)
    jacobians = transform.field.sample_jacobian(points)
    aligned_mr_grid = mr_grid.apply_affine(np.linalg.inv(transform.matrix))
    is_in_mr = aligned_mr_grid.contains(transform.field.transform_points(points))
    regions = {"whole": (np.ones_like(overlap), jacobians), "overlap": (overlap, jacobians[is_in_mr])}
    return {
        region: {
            "dice": compute_dice(propagated_mask & region_mask, true_mask & region_mask),
            "hd95_mm": compute_hausdorff_95(propagated_mask, true_mask, window, region_mask),
            **_score_regularity(region_jacobians, region_jacobians),
        }
        for region, (region_mask, region_jacobians) in regions.items()
    }


def score_images(ct: PreprocessedImage, mr: PreprocessedImage, transform: Transform) -> Scores:
    """Return the mutual information and the regularity of `transform`, from `ct` to `mr`, sampled over the CT."""
    spacing = (np.prod(ct.grid.shape) * ct.grid.voxel_volume / IMAGE_SAMPLE_COUNT) ** (1 / 3)
    metric = SimilarityMetric(ct, mr, Grid.around(ct.grid.corners, spacing), spacing)
    warped, overlap = metric.warp(transform.matrix, transform.field)
    field = transform.field
    cell_grid = field.grid.window((0.5,) * 3, field.grid.size - 0.5)  # folds are detected per cell of the field
    min_jacobians = sample_volume(field.compute_min_jacobian()[None], cell_grid, metric.points, "nearest")[0]
    jacobians = sample_volume(field.jacobian()[None], field.grid, metric.points)[0]
    return {
        region: {
            **_score_regularity(min_jacobians[mask], jacobians[mask]),
            "mutual_information": compute_mutual_information(metric.fixed[0][mask], (warped[0] * overlap)[mask]),
        }
        for region, mask in (("whole", torch.ones_like(overlap)), ("overlap", overlap))
    }


def score_contours(
    propagated: Segmentation,
    truths: dict[int, Segment],
    mr_grid: Grid,
    transform: Transform,
    trained_names: Collection[str] = (),
) -> list[dict[str, Any]]:
    """Return a row for each structure and region, then the means of the trained organs, of the others and of all.

    Args:
        propagated: the MR's contours on one phase.
        truths: the structures drawn on that phase, from `match_structures`.
        mr_grid: the grid of the MR.
        transform: from the phase to the MR.
        trained_names: structures that count as trained organs, besides those that `is_trained_organ` recognizes.
    """
    rows: list[dict[str, Any]] = []
    for index, truth in truths.items():
        segment = propagated.segments[index]
        is_trained = is_trained_organ(segment.name) or is_trained_organ(truth.name) or segment.name in trained_names
        group = "trained" if is_trained else "other"
        for region, scores in score_structure(segment, truth, propagated.grid, mr_grid, transform).items():
            rows.append({"structure": segment.name, "group": group, "region": region, **scores})
    mean_rows = []
    for group in ("trained", "other", "all"):
        for region in ("whole", "overlap"):
            if group_rows := [row for row in rows if row["region"] == region and group in (row["group"], "all")]:
                means = {key: _compute_mean([row[key] for row in group_rows]) for key in scores}
                mean_rows.append({"structure": "mean", "group": group, "region": region, **means})
    return rows + mean_rows


@torch.no_grad()
def score_transform(parameters: ScoreParameters, transform: Transform) -> list[dict[str, Any]]:
    """Return the rows of `contour score` for `transform`, from the CT to the MR: structures, means and the image."""
    mr, ct = parameters.mr, parameters.ct
    transform = transform.restrict_to(ct.grid)
    require_contours_on_mr(mr.grid, parameters.contours, parameters.contoured_name)
    contours = fill_sparse_segments(parameters.contours)
    names = [segment.name for segment in contours.segments]
    for name in parameters.trained:
        if name not in names:
            raise InputError(f"The contours have no structure named '{name}'; --trained takes {', '.join(names)}.")
    truths = match_structures(contours, parameters.truth, ct.grid, parameters.pair, parameters.contoured_name)
    rows = score_contours(contours.warp(transform, ct.grid), truths, mr.grid, transform, parameters.trained)
    fixed, moving = (
        PreprocessedImage.from_image(ct, "The CT", "cpu"),
        PreprocessedImage.from_image(mr, f"The {parameters.contoured_name}", "cpu"),
    )
    image_scores = score_images(fixed, moving, transform)
    return rows + [{"structure": "image", "region": region, **scores} for region, scores in image_scores.items()]


def _score_regularity(min_jacobians: torch.Tensor, jacobians: torch.Tensor) -> dict[str, float]:
    folded_fraction = float((min_jacobians <= 0).sum()) / max(min_jacobians.numel(), 1)
    return {"folded_share": folded_fraction, "log_jacobian_deviation": compute_log_jacobian_deviation(jacobians)}


def _compute_mean(values: Sequence[float | None]) -> float | None:
    """Return None if any value is None, so that a lost structure cannot improve a mean."""
    return None if None in values else float(np.array(values).mean())
