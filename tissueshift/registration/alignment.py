"""The alignment from which a deformation starts: searched or given, for the whole image or a region of interest."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial.transform import Rotation

from tissueshift.core.affine import apply_affine, extract_rotations, fit_rigid_transform, make_affine
from tissueshift.core.field import Field
from tissueshift.core.record import Record
from tissueshift.core.stored_transform import StoredTransform
from tissueshift.registration.initial_transform import InitialPose, PoseComparison, check_initial_pose
from tissueshift.registration.linear import (
    FINE_VOXELS,
    TRANSLATION_CANDIDATE_COUNT,
    estimate_linear_transform,
    search_translations,
)
from tissueshift.registration.preprocessing import PreprocessedImage
from tissueshift.registration.roi import RegionOfInterest

ROI_SEARCH_VOXELS = 16_000


@dataclass(frozen=True)
class AlignmentOptions:
    """What the user specified about an alignment."""

    initial_pose: InitialPose | None = None
    roi: RegionOfInterest | None = None
    is_roi_on_moving: bool = False
    is_rigid: bool = False  # whether no deformation follows, so that `initial_pose` is the result


@dataclass(frozen=True, eq=False)
class Alignment:
    """The pose of two images. Each matrix is 4x4 and rigid, from the fixed space to the moving space, in LPS mm."""

    fixed: PreprocessedImage  # restricted to `roi`
    moving: PreprocessedImage
    matrix: np.ndarray
    fitted_matrix: np.ndarray  # the best fit of the images in `roi`; an initial transform may differ from it
    body_matrix: np.ndarray  # the same for the whole images
    field: Field | None = None  # the part of an initial transform that is not rigid, applied before `matrix`
    roi: RegionOfInterest | None = None  # in the fixed space
    is_kept: bool = False  # whether `matrix` and `field` are the user's, and are not refined

    @property
    def whole_fixed(self) -> PreprocessedImage:
        return self.fixed.whole or self.fixed

    @cached_property
    def overlap_points(self) -> np.ndarray:
        """The points (n, 3) of the fixed body or of `roi` that the moving image covers, in LPS mm."""
        return self.fixed.restrict_to(self.moving, self.matrix).body_points


def align_images(
    fixed: PreprocessedImage,
    moving: PreprocessedImage,
    searched_matrix: np.ndarray,
    options: AlignmentOptions,
    pair_name: str,
    record: Record,
) -> Alignment:
    """Return the alignment of two images. Raises `InputError` if the region of interest is unusable.

    Args:
        fixed, moving: the whole images.
        searched_matrix: the rigid 4x4 matrix that the search found for them. It only checks an initial transform.
        options: the user's initial transform and region of interest.
        pair_name: the subject of findings, such as "the two images".
        record: receives the checks of the initial transform, and the metrics of both options.
    """
    initial, roi = options.initial_pose, options.roi
    if not (initial or roi):
        return Alignment(fixed, moving, searched_matrix, searched_matrix, searched_matrix)
    if roi and options.is_roi_on_moving:
        # The organ has moved against the body, so the body's pose places the region only roughly.
        matrix = initial.matrix if initial else searched_matrix
        if not (initial and options.is_rigid):
            restricted = roi.apply_affine(np.linalg.inv(matrix)).restrict_image(fixed)
            matrix = estimate_linear_transform(restricted, moving, initial_matrix=matrix)
        roi = roi.apply_affine(np.linalg.inv(matrix))
    restricted = roi.restrict_image(fixed) if roi else fixed
    comparison = PoseComparison.from_images(restricted, moving, initial.matrix if initial else searched_matrix)
    best_matrix = _search_in_roi(comparison, searched_matrix) if roi else searched_matrix
    if not initial:
        alignment = Alignment(restricted, moving, best_matrix, best_matrix, searched_matrix, None, roi)
    else:
        refined = estimate_linear_transform(comparison.fixed, moving, initial_matrix=initial.matrix)
        is_unchanged = options.is_rigid or comparison.score_pose(*initial) >= comparison.score_pose(refined)
        pose = initial if is_unchanged else InitialPose(refined, None)
        fitted_matrix = best_matrix if comparison.is_clearly_better(best_matrix, refined) else refined
        check_initial_pose(comparison, initial, pose, fitted_matrix, options.is_rigid, pair_name, record)
        body_matrix = fitted_matrix
        if roi:
            body_matrix = estimate_linear_transform(fixed, moving, initial_matrix=np.stack([refined, searched_matrix]))
        alignment = Alignment(
            restricted, moving, pose.matrix, fitted_matrix, body_matrix, pose.field, roi, options.is_rigid
        )
    if roi:
        distance_mm = comparison.measure_distance(alignment.matrix, alignment.body_matrix)
        record.metrics["roi"] = {"structures": list(roi.names), "volume_ml": roi.volume_ml, "offset_mm": distance_mm}
        record.notes.append(
            f"Only the region of interest was matched ({', '.join(roi.names)}; {roi.volume_ml:.0f} mL). It lies "
            f"{distance_mm:.1f} mm from where a match of the whole images puts it; the radii are wider outside it."
        )
    return alignment


def measure_rigid_part(matrix: np.ndarray, centre: np.ndarray) -> dict[str, list[float]]:
    """Return `metrics["rigid"]`: how `matrix` (4x4) displaces `centre` (3,), and its rotations about L, P and S."""
    rotation = Rotation.from_matrix(extract_rotations(matrix[:3, :3]))
    return {
        "translation_mm": (apply_affine(matrix, centre) - centre).tolist(),
        "rotation_degrees": rotation.as_euler("xyz", degrees=True).tolist(),
        "centre_mm": centre.tolist(),
    }


def record_alignment(
    alignment: Alignment, matrix: np.ndarray, offered_transforms: Sequence[StoredTransform], record: Record
) -> None:
    """Add the rigid part of a result with `matrix` (4x4) to `record`, and its distance from `offered_transforms`."""
    points = alignment.overlap_points.astype(float)
    record.metrics["rigid"] = measure_rigid_part(matrix, points.mean(0))
    for offered in offered_transforms:
        other = fit_rigid_transform(np.stack([points, offered.to_transform().to_moving(points)]))
        distance_mm = float(np.linalg.norm(apply_affine(other - matrix, points), axis=1).mean())
        degrees = float(
            np.degrees(Rotation.from_matrix(extract_rotations(other[:3, :3].T @ matrix[:3, :3])).magnitude())
        )
        record.metrics.setdefault("offered_registrations", []).append(
            {"distance_mm": distance_mm, "rotation_degrees": degrees}
        )
        series = f" (series {offered.source.series_number})" if offered.source and offered.source.series_number else ""
        record.notes.append(
            f"The export holds a DICOM REG{series} that joins the two frames of reference, and was not used. The "
            f"rigid part of this result is {distance_mm:.1f} mm and {degrees:.1f} degrees from it. To start from it, "
            "pass the export or that file as --initial-transform."
        )


def _search_in_roi(comparison: PoseComparison, body_matrix: np.ndarray) -> np.ndarray:
    """Return the pose of the region: near `body_matrix`, the pose of the whole images, unless another is far better."""
    fixed, moving = comparison.fixed, comparison.moving
    nearby = estimate_linear_transform(fixed, moving, initial_matrix=body_matrix)
    spacing = max(fixed.find_spacing(ROI_SEARCH_VOXELS), moving.find_spacing(2 * FINE_VOXELS))
    rotation = make_affine(body_matrix[:3, :3])
    rotated = moving.rotate_coarsely(rotation.T, spacing)
    peaks = search_translations(fixed, rotated, spacing, TRANSLATION_CANDIDATE_COUNT)
    searched = estimate_linear_transform(fixed, moving, initial_matrix=rotation @ [shift for _, shift in peaks])
    return searched if comparison.is_clearly_better(searched, nearby) else nearby
