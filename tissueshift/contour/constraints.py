"""Constraints beyond image similarity: the user's CT contours and landmarks, and the preservation of tumour volumes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tissueshift.contour.checks import compute_fraction_outside
from tissueshift.contour.matching import match_structures
from tissueshift.contour.scores import score_structure
from tissueshift.contour.structure_types import is_known_organ, is_target
from tissueshift.core.affine import apply_affine, fit_rigid_transform
from tissueshift.core.arrays import Device, to_numpy, to_tensor
from tissueshift.core.errors import InputError
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.metrics import compute_point_distances
from tissueshift.core.points import Points, match_landmarks
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Segment, Segmentation
from tissueshift.core.transform import Transform
from tissueshift.registration.constraints import ConstraintTerms, SurfaceDistance
from tissueshift.registration.linear import estimate_linear_transform
from tissueshift.registration.preprocessing import PreprocessedImage

MAX_LANDMARK_COUNT = 300
MAX_RIGID_RESIDUAL_MM = 40.0  # beyond this, the rigid alignment is repeated from the constraints
MAX_RESIDUAL_MM = 5.0

MAX_SOLID_VOLUME_ML = 1000
TARGET_VOLUME_TOLERANCE, SOLID_VOLUME_TOLERANCE = 0.04, 0.09
CORRECTION_RADIUS_MM = 25.0  # the Gaussian decay length of a volume correction around its structure
_MAX_CORRECTION_ITERATIONS = 8
_MAX_SOURCE_COUNT = 128


@dataclass(frozen=True, eq=False)
class UserConstraints:
    """Structures that are also drawn on a phase, and landmark pairs. Both may be empty."""

    ct_grid: Grid  # of that phase
    mr_grid: Grid
    structures: dict[int, Segment]  # on `ct_grid`, by the index of the same structure among the MR's contours
    landmarks: np.ndarray  # (2, n, 3) in LPS mm: on the CT, then on the MR
    landmark_names: tuple[str, ...]

    @classmethod
    def from_inputs(
        cls,
        ct_grid: Grid,
        mr_grid: Grid,
        contours: Segmentation,
        ct_contours: Segmentation | None,
        landmarks: tuple[Points, Points] | None,
        pairs: Sequence[str] = (),
        contoured_name: str = "MR",
    ) -> "UserConstraints":
        """Match and validate the user's inputs.

        Args:
            ct_grid: the grid of the phase.
            mr_grid: the grid of the MR.
            contours: the structures on the MR.
            ct_contours: some of the same structures on the phase.
            landmarks: corresponding points on the phase and on the MR.
            pairs, contoured_name: as for `match_structures`.
        """
        structures = match_structures(contours, ct_contours, ct_grid, pairs, contoured_name) if ct_contours else {}
        if not landmarks:
            return cls(ct_grid, mr_grid, structures, np.zeros((2, 0, 3)), ())
        ct_points, mr_points = match_landmarks(*landmarks)
        if len(ct_points) > MAX_LANDMARK_COUNT:
            raise InputError(
                f"landmarks (--landmarks) must have at most {MAX_LANDMARK_COUNT} pairs; got {len(ct_points)}."
            )
        for points, grid, modality in ((ct_points, ct_grid, "CT"), (mr_points, mr_grid, contoured_name)):
            for name, position in zip(points.names, points.positions, strict=True):
                if compute_fraction_outside(grid, position[None]):
                    raise InputError(
                        f"The landmark '{name}' lies outside the {modality}. landmarks (--landmarks) takes the CT's "
                        f"points first, then the {contoured_name}'s; also check whether they are in RAS or LPS."
                    )
        return cls(ct_grid, mr_grid, structures, np.array([ct_points.positions, mr_points.positions]), ct_points.names)

    def estimate_rigid_matrix(self, ct: PreprocessedImage, mr: PreprocessedImage, contours: Segmentation) -> np.ndarray:
        """Return the rigid 4x4 matrix from `ct` to `mr`, in LPS mm.

        If the image-based result is far from the landmarks and the centroids of the constrained `contours`, the
        alignment is repeated from their rigid fit, and the result with the smaller residual is used.
        """
        matrix = estimate_linear_transform(ct, mr)
        centroids = [
            [segment.centroid, contours.segments[index].centroid] for index, segment in self.structures.items()
        ]
        pairs = np.hstack([self.landmarks, np.reshape(centroids, (-1, 2, 3)).swapaxes(0, 1)])

        def compute_residual(candidate: np.ndarray) -> float:
            return float(np.median(compute_point_distances(apply_affine(candidate, pairs[0]), pairs[1])))

        if not pairs.size or compute_residual(matrix) < MAX_RIGID_RESIDUAL_MM:
            return matrix
        restarted_matrix = estimate_linear_transform(ct, mr, initial_matrix=fit_rigid_transform(pairs))
        return min(matrix, restarted_matrix, key=compute_residual)

    def build_terms(self, contours: Segmentation, device: Device) -> ConstraintTerms | None:
        """Return the solver's terms for the MR's `contours`, or None if there are no constraints."""
        surfaces = [
            (
                SurfaceDistance.from_mask(segment.mask, self.ct_grid, device),
                SurfaceDistance.from_mask(contours.segments[index].mask, self.mr_grid, device),
            )
            for index, segment in self.structures.items()
        ]
        return ConstraintTerms(surfaces, self.landmarks) if surfaces or self.landmark_names else None

    def check_residuals(
        self, transform: Transform, propagated: Segmentation, phase: str, contoured_name: str, record: Record
    ) -> None:
        """Add the residuals on the guided phase to `record`. They were fitted, so they do not measure accuracy.

        Args:
            transform: from the phase to the MR.
            propagated: the MR's contours on the phase.
            phase: the name of the phase.
            contoured_name: how a sentence refers to the MR.
            record: receives the metrics and the findings.
        """
        max_hd95_mm = max(MAX_RESIDUAL_MM, 1.5 * self.ct_grid.spacing.max())
        for index, ct_segment in self.structures.items():
            segment = propagated.segments[index]
            scores = score_structure(segment, ct_segment, self.ct_grid, self.mr_grid, transform)["overlap"]
            record.metrics.setdefault("guide_structures", []).append({"name": segment.name, "phase": phase, **scores})
            record.add_check(
                f"HD95 of the guiding contour '{segment.name}', mm",
                np.inf if scores["hd95_mm"] is None else scores["hd95_mm"],
                f"The contours of '{segment.name}' on the {contoured_name} and on the CT {phase} could not be aligned "
                f"to an HD95 of {max_hd95_mm:g} mm.",
                maximum=max_hd95_mm,
            )
        if self.landmark_names:
            residuals_mm = compute_point_distances(transform.to_fixed(self.landmarks[1]), self.landmarks[0])
            record.metrics["guide_landmarks_mm"] = dict(zip(self.landmark_names, residuals_mm.tolist(), strict=True))
            record.add_check(
                "largest landmark residual, mm",
                residuals_mm.max(),
                f"The landmark '{self.landmark_names[residuals_mm.argmax()]}' has a residual of "
                f"{residuals_mm.max():.1f} mm (limit: {MAX_RESIDUAL_MM:g} mm); check that both points mark the "
                "same anatomy.",
                maximum=MAX_RESIDUAL_MM,
            )


def get_volume_tolerance(segment: Segment) -> float:
    """Return the fraction by which the volume of `segment` may change; infinite if it is unconstrained."""
    if is_target(segment):
        return TARGET_VOLUME_TOLERANCE
    may_be_tumour = 0 < segment.volume_ml <= MAX_SOLID_VOLUME_ML and not is_known_organ(segment.name)
    return SOLID_VOLUME_TOLERANCE if may_be_tumour else np.inf


def map_interior_points(transform: Transform, segments: Sequence[Segment]) -> list[torch.Tensor]:
    """Return the `interior_points` (n, 3) of each of the moving `segments` in the fixed space, in LPS mm."""
    moving_points = np.vstack([segment.interior_points for segment in segments])
    aligned_points = apply_affine(np.linalg.inv(transform.matrix), moving_points)
    points = transform.field.inverse_transform_points(to_tensor(aligned_points, transform.device))
    return list(points.split([len(segment.interior_points) for segment in segments]))


def compute_volume_ratios(field: Field, interiors: Sequence[torch.Tensor]) -> list[float]:
    """Return each structure's fixed volume over its moving volume. `interiors` are from `map_interior_points`."""
    point_ratios = field.sample_jacobian(torch.cat(list(interiors))).clamp(min=0.05).reciprocal()
    return torch.stack([ratios.mean() for ratios in point_ratios.split([len(points) for points in interiors])]).tolist()


def enforce_volume_preservation(
    transform: Transform, segments: Sequence[Segment], interiors: list[torch.Tensor], exempt: Collection[Segment]
) -> tuple[Transform, list[torch.Tensor]]:
    """Correct `transform` around each structure just enough for its volume change to be within its tolerance.

    The images alone do not constrain the volume of a tumour that is invisible on the CT.

    Args:
        transform: from a phase to the MR.
        segments: the structures on the MR.
        interiors: their points on the phase, from `map_interior_points`.
        exempt: the segments whose volume is not constrained.

    Returns:
        The transform, which is the same object if no correction was needed, and the updated `interiors`.
    """
    for _ in range(_MAX_CORRECTION_ITERATIONS):
        field = transform.field
        for segment, points, ratio in zip(segments, interiors, compute_volume_ratios(field, interiors), strict=True):
            tolerance = get_volume_tolerance(segment)
            if abs(ratio - 1) > tolerance and segment not in exempt:
                target_ratio = 1 + np.sign(ratio - 1) * (tolerance - 0.01)
                field = _scale_local_volume(field, points, float(np.clip(ratio / target_ratio, 0.7, 1.4)))
        if field is transform.field:
            break
        transform = Transform(field.remove_folds(), transform.matrix)
        interiors = map_interior_points(transform, segments)
    return transform, interiors


def _scale_local_volume(field: Field, points: torch.Tensor, factor: float) -> Field:
    """Return `field` with its Jacobian determinant multiplied by about `factor` at `points` (n, 3).

    It is composed with the flow from point sources there, which is nearly divergence-free elsewhere.
    """
    grid, sources = field.grid, points[:_MAX_SOURCE_COUNT]
    indices = grid.to_index(to_numpy(points))
    margin = 2.5 * CORRECTION_RADIUS_MM / grid.spacing
    # The outermost nodes stay at zero.
    start = np.floor(indices.min(0) - margin).clip(1, grid.size - 3).astype(int)
    stop = np.ceil(indices.max(0) + margin + 1).clip(start + 2, grid.size - 1).astype(int)
    window = grid.window(start, stop)
    nodes = window.points(points.device).view(-1, 3)
    squared_distances = torch.cdist(nodes, sources).square_()
    softening = max(0.5 * grid.spacing.max(), 0.25 * float(points.std(0).mean())) ** 2
    decay = (-squared_distances.amin(1, keepdim=True) / CORRECTION_RADIUS_MM**2).exp()
    weights = (squared_distances + softening).pow_(-1.5).mul_(decay)
    flow = (nodes * weights.sum(1, keepdim=True) - weights @ sources).T.reshape(3, *window.shape)
    flow /= flow.abs().max()
    gain = float(Field(flow, window).sample_jacobian(points).log().mean())
    if gain < 1e-4:  # the structure lies outside the field, where its volume cannot change
        return field
    vectors = field.vectors.clone()
    region = (slice(None), *map(slice, start[::-1], stop[::-1]))
    vectors[region] = Field(flow * float(np.log(factor) / gain), window).then(field).vectors
    return Field(vectors, grid)
