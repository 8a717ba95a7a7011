"""Rigid and affine registration: an exhaustive search over translations and rotations, then Gauss-Newton refinement."""

from collections.abc import Iterable

import numpy as np
import torch
from scipy.fft import next_fast_len
from scipy.spatial.transform import Rotation
from torch.nn import functional

from tissueshift.core.affine import apply_affine, make_affine, recentre_affine
from tissueshift.core.arrays import Device, to_numpy, to_tensor
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.sampling import resample_volume
from tissueshift.registration.preprocessing import PreprocessedImage
from tissueshift.registration.similarity import (
    OVER_RELAXATION,
    SYMMETRIC_INDICES,
    SimilarityMetric,
    compute_unsigned_features,
    remove_trace,
)

COARSE_VOXELS, FINE_VOXELS = 8_000, 60_000
TRANSLATION_CANDIDATE_COUNT = 2
SUFFICIENT_AGREEMENT = 0.3  # below this edge agreement, other rotations and more translations are searched
WIDE_TRANSLATION_COUNT, ROTATION_CANDIDATE_COUNT = 6, 6
MIN_ROTATION_GAIN = 1.25  # the factor by which a rotated pose must score higher, since headers are rarely wrong
MIRROR_VOXELS = 30_000
UNAMBIGUOUS_AGREEMENT = 0.7
MAX_DISTINCT_MIRROR_GAIN = -0.03  # correctly aligned scans of one person agree less than this when one is mirrored
CONVERGENCE_VOXELS = 0.02  # refinement stops at a step that moves no corner of the grid by this much

# Bases (n, 3, 4) of the Lie algebras of the affine and the rigid transforms.
_AFFINE_GENERATORS = np.eye(12).reshape(12, 3, 4)
_RIGID_GENERATORS = np.stack(
    [_AFFINE_GENERATORS[4 * a + 3] for a in range(3)]
    + [_AFFINE_GENERATORS[4 * a + b] - _AFFINE_GENERATORS[4 * b + a] for a, b in ((0, 1), (0, 2), (1, 2))]
)
# Every orientation is within about 60 degrees of one of these, which the refinement can bridge.
_SEARCH_ROTATIONS = [
    *(matrix for matrix in Rotation.create_group("O").as_matrix() if matrix.trace() < 2.9),
    *Rotation.from_rotvec(np.pi / 4 * np.vstack([np.eye(3), -np.eye(3)])).as_matrix(),
]


def register_linear(
    fixed: Image, moving: Image, device: Device, *, is_affine: bool = False, initial_matrix: np.ndarray | None = None
) -> np.ndarray:
    """Preprocess both images on `device`, and return the result of `estimate_linear_transform`."""
    return estimate_linear_transform(
        PreprocessedImage.from_image(fixed, "The fixed image", device),
        PreprocessedImage.from_image(moving, "The moving image", device),
        is_affine,
        initial_matrix,
    )


def estimate_linear_transform(
    fixed: PreprocessedImage,
    moving: PreprocessedImage,
    is_affine: bool = False,
    initial_matrix: np.ndarray | None = None,
    sufficient_agreement: float = SUFFICIENT_AGREEMENT,
) -> np.ndarray:
    """Return the 4x4 matrix from the fixed space to the moving space, in LPS mm.

    Args:
        fixed, moving: images of any two contrasts.
        is_affine: whether to fit 12 degrees of freedom instead of a rigid transform.
        initial_matrix: one initial estimate (4, 4) or several (n, 4, 4). By default, all translations are searched.
        sufficient_agreement: without an initial estimate, rotations are also searched if the edges agree less.
    """
    spacings = fixed.find_spacing(COARSE_VOXELS), fixed.find_spacing(FINE_VOXELS)
    coarse, fine = (SimilarityMetric(fixed, moving, fixed.make_working_grid(spacing), spacing) for spacing in spacings)
    search_spacing = max(spacings[0] / 1.3, moving.find_spacing(FINE_VOXELS))

    def select_best(candidates: Iterable[np.ndarray]) -> tuple[float, float, np.ndarray]:
        """Return the score, the edge agreement and the matrix of the best candidate, after its refinement."""
        results = []
        for candidate in candidates:
            matrix = _refine_matrix(coarse, candidate, _RIGID_GENERATORS, 20)
            (agreement,), overlap = fine.compute_agreement(matrix)
            results.append((agreement * overlap**0.5, agreement, matrix))
        return max(results, key=lambda result: result[0])

    if initial_matrix is not None:
        *_, best = select_best(initial_matrix.reshape(-1, 4, 4))
    else:
        translations = [
            matrix for _, matrix in search_translations(fixed, moving, search_spacing, WIDE_TRANSLATION_COUNT)
        ]
        candidates = translations[:TRANSLATION_CANDIDATE_COUNT]
        has_identity = any(np.linalg.norm(matrix[:3, 3]) < spacings[0] for matrix in candidates)
        score, agreement, best = select_best(candidates if has_identity else [*candidates, np.eye(4)])
        # An upside-down body can agree fairly well, but then it agrees as well with its mirror image.
        if agreement < sufficient_agreement or (
            agreement < UNAMBIGUOUS_AGREEMENT and compute_mirror_gain(fixed, moving, best) > MAX_DISTINCT_MIRROR_GAIN
        ):
            score, _, best = select_best([best, *translations[TRANSLATION_CANDIDATE_COUNT:]])
            rotated_score, _, rotated = select_best(_search_rotations(fixed, moving, 1.3 * search_spacing))
            best = rotated if rotated_score > MIN_ROTATION_GAIN * score else best
    if is_affine:
        best = _refine_matrix(coarse, best, _AFFINE_GENERATORS, 20)
    return _refine_matrix(fine, best, _AFFINE_GENERATORS if is_affine else _RIGID_GENERATORS, 12)


def compute_mirror_gain(fixed: PreprocessedImage, moving: PreprocessedImage, matrix: np.ndarray) -> float:
    """Return by how much the edge agreement under the rigid `matrix` (4x4) rises if left and right are swapped."""
    fixed = fixed.restrict_to(moving, matrix)
    spacing = fixed.find_spacing(MIRROR_VOXELS)
    metric = SimilarityMetric(fixed, moving, fixed.make_working_grid(spacing), spacing)
    mirror = recentre_affine(fixed.body_points.mean(0), make_affine(np.diag([-1.0, 1, 1])))
    mirrored = _refine_matrix(metric, matrix @ mirror, _RIGID_GENERATORS, 12)
    (agreement,), _ = metric.compute_agreement(matrix)
    (mirrored_agreement,), _ = metric.compute_agreement(mirrored)
    return mirrored_agreement - agreement


def search_translations(
    fixed: PreprocessedImage, moving: PreprocessedImage, spacing: float, count: int
) -> list[tuple[float, np.ndarray]]:
    """Return the scores and matrices (4x4, fixed to moving) of up to `count` translations that best align the edges.

    All multiples of `spacing` mm are evaluated, by FFT cross-correlation.
    """
    fixed_edges, fixed_grid = _compute_edge_features(fixed, spacing)
    moving_edges, moving_grid = _compute_edge_features(moving, spacing)
    shape = [next_fast_len(a + b, real=True) for a, b in zip(fixed_grid.shape, moving_grid.shape, strict=True)]

    def correlate(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.fft.irfftn((torch.fft.rfftn(a, shape).conj() * torch.fft.rfftn(b, shape)).sum(0), shape)

    # Dividing by the standard deviation for unrelated images ranks a good partial overlap above a poor full one.
    variance = correlate(fixed_edges.square().sum(0, keepdim=True), moving_edges.square().sum(0, keepdim=True))
    score = correlate(fixed_edges, moving_edges) / (variance.clamp(min=0) + 0.02 * variance.max() + 1e-12).sqrt()
    scores, best = map(to_numpy, score.flatten().topk(min(500 * count, score.numel())))
    indices = np.array(np.unravel_index(best, shape)).T
    shifts = np.where(indices >= moving_grid.shape, indices - shape, indices)[:, ::-1]
    peaks: list[tuple[float, np.ndarray]] = []
    while len(shifts) and len(peaks) < count:  # non-maximum suppression
        peaks.append((float(scores[0]), make_affine(offset=moving_grid.to_world(shifts[0]) - fixed_grid.origin)))
        is_distinct = np.linalg.norm(shifts - shifts[0], axis=1) > 2.5
        scores, shifts = scores[is_distinct], shifts[is_distinct]
    return peaks


def _search_rotations(fixed: PreprocessedImage, moving: PreprocessedImage, spacing: float) -> list[np.ndarray]:
    """Return the poses (4x4) of those `_SEARCH_ROTATIONS` whose best translation at `spacing` mm scores highest."""
    poses = []
    for rotation in map(make_affine, _SEARCH_ROTATIONS):
        rotated = moving.rotate_coarsely(rotation.T, spacing)
        poses += [(score, rotation @ shift) for score, shift in search_translations(fixed, rotated, spacing, 1)]
    return [pose for _, pose in sorted(poses, key=lambda entry: -entry[0])[:ROTATION_CANDIDATE_COUNT]]


def _compute_edge_features(image: PreprocessedImage, spacing: float) -> tuple[torch.Tensor, Grid]:
    grid = Grid.around(image.body_points, spacing, margin=spacing)
    volume = resample_volume(*image.soft_tissue.downsample(spacing), grid, antialias=False)
    edges = remove_trace(compute_unsigned_features(volume, grid))
    return edges * image.contains(grid.points(edges.device)), grid


def _refine_matrix(metric: SimilarityMetric, matrix: np.ndarray, generators: np.ndarray, max_steps: int) -> np.ndarray:
    """Return `matrix` after Gauss-Newton steps within the transforms that `generators` (n, 3, 4) span."""
    basis, grid = generators.reshape(-1, 12), metric.grid
    offsets = metric.points.reshape(-1, 3) - to_tensor(grid.centre, metric.points.device)
    homogeneous = functional.pad(offsets, (0, 1), value=1.0)
    moments = (homogeneous[:, :, None] * homogeneous[:, None]).flatten(1)
    for _ in range(max_steps):
        sums = to_numpy(metric.linearise(matrix).flatten(1) @ moments).astype(float).reshape(9, 4, 4)
        hessian = sums[SYMMETRIC_INDICES].reshape(3, 3, 4, 4).transpose(0, 2, 1, 3).reshape(12, 12)
        coefficients = np.linalg.lstsq(basis @ hessian @ basis.T, -basis @ sums[6:, 3].ravel(), rcond=None)[0]
        log_step = np.vstack([(OVER_RELAXATION * coefficients @ basis).reshape(3, 4), np.zeros(4)])
        # Scipy's expm would start OpenBLAS's threads, which then busy-wait on the cores that torch needs.
        step = recentre_affine(grid.centre, to_numpy(torch.linalg.matrix_exp(to_tensor(log_step, dtype=float))))
        matrix = matrix @ step
        if abs(apply_affine(step, grid.corners) - grid.corners).max() < CONVERGENCE_VOXELS * grid.spacing.min():
            break
    return matrix
