"""A user's initial transform: its split into a rigid part and a field, and its checks against the images."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tissueshift.core.affine import apply_affine, fit_rigid_transform
from tissueshift.core.arrays import to_numpy, to_tensor
from tissueshift.core.errors import InputError
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.metrics import compute_point_distances
from tissueshift.core.record import Record
from tissueshift.core.stored_transform import StoredTransform
from tissueshift.core.transform import RIGID_TOLERANCE_MM, Transform
from tissueshift.registration.deformable import make_zero_field
from tissueshift.registration.linear import FINE_VOXELS, MIN_ROTATION_GAIN
from tissueshift.registration.preprocessing import PreprocessedImage
from tissueshift.registration.similarity import SimilarityMetric

MIN_OVERLAP_FRACTION = 0.02
VOLUME_RATIO_RANGE, MAX_FOLDED_FRACTION = (0.2, 5.0), 0.05
MAX_NODE_COUNT = 1_000_000
MAX_POSE_DISTANCE_MM = 10.0
MIN_SCORE_GAIN = 0.02
# A transform counts as reversed if it is this far from the images' fit, and its inverse is this many times nearer.
MIN_REVERSED_DISTANCE_MM, MAX_REVERSAL_RATIO = 3.0, 3.0

_LABEL = "The initial transform (--initial-transform)"
_CONVENTION = "it must map the fixed image (the CT) to the moving image, in LPS mm"


class InitialPose(NamedTuple):
    """The map x -> matrix @ (x + field(x)), from the fixed space to the moving space."""

    matrix: np.ndarray  # 4x4, rigid, LPS mm
    field: Field | None  # it covers the fixed image; None if the map is rigid

    @classmethod
    def from_transform(
        cls, stored: StoredTransform, fixed: PreprocessedImage, moving: PreprocessedImage
    ) -> InitialPose:
        """Split `stored` by a rigid fit where the images overlap. Raises `InputError` if it cannot align them."""
        determinant = float(np.linalg.det(stored.matrix))
        if not VOLUME_RATIO_RANGE[0] <= determinant <= VOLUME_RATIO_RANGE[1]:
            effect = "mirrors the image" if determinant < 0 else f"scales volumes by {determinant:.3g}"
            raise InputError(f"{_LABEL} {effect}; {_CONVENTION}.")
        transform = stored.to_transform(fixed.volume.device)
        points = _find_overlap(transform, fixed, moving)
        if not len(points):
            is_reversed = len(_find_overlap(stored.invert().to_transform(transform.device), fixed, moving))
            cause = ", but do under its inverse, so it is probably reversed" if is_reversed else ""
            raise InputError(
                f"The images do not overlap under the initial transform (--initial-transform){cause}; {_CONVENTION}."
            )
        targets = transform.to_moving(points)
        matrix = fit_rigid_transform(np.stack([points, targets]))
        if stored.is_linear and abs(apply_affine(matrix, points) - targets).max() < RIGID_TOLERANCE_MM:
            return cls(stored.matrix, None)
        grid = make_zero_field(fixed).grid if stored.is_linear else _cover_image(transform.field.grid, fixed.grid)
        aligned = apply_affine(
            np.linalg.inv(matrix) @ transform.matrix, transform.field.resample(grid).transform_grid_points()
        )
        field = Field((aligned - grid.points(transform.device)).movedim(-1, 0).contiguous(), grid)
        if (folded_fraction := field.folded_share()) > MAX_FOLDED_FRACTION:
            raise InputError(
                f"{_LABEL} folds {folded_fraction:.0%} of the image, and the limit is {MAX_FOLDED_FRACTION:.0%}; "
                "pass its rigid part."
            )
        return cls(matrix, field)


@dataclass(frozen=True, eq=False)
class PoseComparison:
    """Compares poses of two images. Each is a 4x4 matrix from the fixed space to the moving space, in LPS mm."""

    fixed: PreprocessedImage  # its `body_points` are those near the moving image
    moving: PreprocessedImage
    metric: SimilarityMetric

    @classmethod
    def from_images(cls, fixed: PreprocessedImage, moving: PreprocessedImage, matrix: np.ndarray) -> PoseComparison:
        """`matrix` selects the part of `fixed` in which distances are measured. Scores are for all of it."""
        spacing = fixed.find_spacing(FINE_VOXELS)
        metric = SimilarityMetric(fixed, moving, fixed.make_working_grid(spacing), spacing)
        return cls(fixed.restrict_to(moving, matrix), moving, metric)

    def score_pose(self, matrix: np.ndarray, field: Field | None = None) -> float:
        """Return the edge agreement, weighted by the overlap as in the rigid search."""
        return self._measure_pose(matrix, field)[0]

    def is_clearly_better(self, matrix: np.ndarray, other_matrix: np.ndarray, other_field: Field | None = None) -> bool:
        """Return whether `matrix` scores far higher than the other pose, and not only by its larger overlap."""
        score, agreement = self._measure_pose(matrix, None)
        other_score, other_agreement = self._measure_pose(other_matrix, other_field)
        return score > MIN_ROTATION_GAIN * other_score + MIN_SCORE_GAIN and agreement > other_agreement

    def measure_distance(self, first: np.ndarray, second: np.ndarray) -> float:
        """Return the mean distance in mm between the positions to which two matrices map the fixed body."""
        points = self.fixed.body_points
        return float(compute_point_distances(apply_affine(first, points), apply_affine(second, points)).mean())

    def _measure_pose(self, matrix: np.ndarray, field: Field | None) -> tuple[float, float]:
        """Return the score and the edge agreement."""
        (agreement,), overlap = self.metric.compute_agreement(matrix, field)
        return agreement * overlap**0.5, agreement


def check_initial_pose(
    comparison: PoseComparison,
    given: InitialPose,
    used: InitialPose,
    fitted_matrix: np.ndarray,
    is_kept: bool,
    pair_name: str,
    record: Record,
) -> None:
    """Check that an initial transform is not reversed, and that the images do not fit far better elsewhere.

    Args:
        comparison: the two images.
        given: the user's transform.
        used: the same, or its rigid refinement.
        fitted_matrix: the best rigid fit of the images (4x4).
        is_kept: whether `used` is the result.
        pair_name: the subject of the findings.
        record: receives the checks and `metrics["initial_transform"]`.
    """
    inverse = np.linalg.inv(given.matrix)
    distance_mm, inverse_distance_mm = (
        comparison.measure_distance(matrix, fitted_matrix) for matrix in (given.matrix, inverse)
    )
    record.metrics["initial_transform"] = {"is_kept": is_kept, "is_rigid": not given.field, "distance_mm": distance_mm}
    if is_kept:
        kind = ", including its part that is not rigid" if given.field else ""
        record.notes.append(
            f"The initial transform was kept as given{kind}. It is {distance_mm:.1f} mm from the best rigid fit of "
            f"{pair_name}."
        )
    is_inverse_better = comparison.score_pose(inverse) > comparison.score_pose(*given)
    if not record.add_check(
        "reversal of the initial transform",
        is_inverse_better * distance_mm / max(inverse_distance_mm, MIN_REVERSED_DISTANCE_MM / MAX_REVERSAL_RATIO),
        f"The initial transform is probably reversed: it is {distance_mm:.0f} mm from the best fit of {pair_name}, and "
        f"its inverse {inverse_distance_mm:.0f} mm; {_CONVENTION}.",
        maximum=MAX_REVERSAL_RATIO,
    ):
        return
    is_outperformed = comparison.is_clearly_better(fitted_matrix, *used)
    is_passed = record.add_check(
        "distance from the initial transform to a better fit, mm",
        is_outperformed * comparison.measure_distance(used.matrix, fitted_matrix),
        f"The edges of {pair_name} agree clearly better {distance_mm:.0f} mm from the initial transform (limit: "
        f"{MAX_POSE_DISTANCE_MM:g} mm); check that it belongs to these images. If it matches one organ, pass that "
        "organ as --roi.",
        maximum=MAX_POSE_DISTANCE_MM,
    )
    if is_passed and (correction_mm := comparison.measure_distance(given.matrix, used.matrix)) > MAX_POSE_DISTANCE_MM:
        record.notes.append(f"The rigid refinement moved {correction_mm:.0f} mm away from the initial transform.")


def _find_overlap(transform: Transform, fixed: PreprocessedImage, moving: PreprocessedImage) -> np.ndarray:
    """Return the fixed body's points (n, 3) that `transform` maps into `moving`; none if both bodies barely overlap."""
    points = fixed.body_points.astype(float)
    is_inside = to_numpy(moving.contains(to_tensor(transform.to_moving(points), transform.device)))
    is_in_fixed = fixed.contains(to_tensor(transform.to_fixed(moving.body_points), transform.device))
    fraction = max(float(is_inside.mean()), float(is_in_fixed.float().mean()))
    return points[is_inside & (fraction >= MIN_OVERLAP_FRACTION)]


def _cover_image(lattice: Grid, image_grid: Grid) -> Grid:
    """Return the window of `lattice` that covers `image_grid`, coarsened to at most `MAX_NODE_COUNT` nodes."""
    indices = lattice.to_index(image_grid.corners)
    window = grid = lattice.window(np.floor(indices.min(0)) - 1, np.ceil(indices.max(0)) + 2)
    while np.prod(grid.shape, dtype=float) > MAX_NODE_COUNT:
        grid = window.with_min_spacing(1.1 * float(grid.spacing.min()))
    return grid
