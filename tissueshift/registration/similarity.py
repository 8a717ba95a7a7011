"""The similarity metric: a robust distance between feature images, which are built from normalized gradient fields.

Features are tensors (channels, k, j, i) on a grid along the LPS axes.
"""

import numpy as np
import torch
from torch.nn import functional

from tissueshift.core.affine import apply_affine
from tissueshift.core.arrays import to_tensor
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.metrics import compute_correlation
from tissueshift.core.sampling import resample_volume, sample_normalized, smooth_volume
from tissueshift.core.transform import Transform
from tissueshift.registration.preprocessing import PreprocessedImage

# The six distinct entries of a symmetric 3x3 matrix, and the index among them of each of the nine, in row order.
SYMMETRIC_PAIRS = ((0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2))
SYMMETRIC_INDICES = [0, 3, 4, 3, 1, 5, 4, 5, 2]

NOISE_FRACTION = 0.1  # of the squared mean gradient magnitude; weaker edges are down-weighted
CONTRAST_SIGMA_VOXELS, CONTRAST_WEIGHT = 2.0, 0.5  # of the local-contrast feature
SOURCE_SPACING_RATIO = 0.7  # images are interpolated from voxels of this fraction of the level's spacing
ROBUST_SCALE = 0.15  # the cost of a feature residual is quadratic below this and linear above it
WINDOW_SIGMA_VOXELS = 0.7  # of the soft edge of a region of interest
OVER_RELAXATION = 1.5  # iteratively reweighted steps are too short without it


class SimilarityMetric:
    """Compares two images at one resolution, under transforms of the form x -> matrix @ (x + field(x)).

    In the methods, `matrix` is 4x4 from the fixed space to the moving space, and a `field` of None is zero.

    Args:
        fixed, moving: the images, on the same device.
        grid: where they are compared, in the fixed space and along the LPS axes.
        spacing: the resolution in mm, which sets how much the images are smoothed.
        is_same_contrast: whether to use features that depend on the sign of an edge.
    """

    def __init__(
        self,
        fixed: PreprocessedImage,
        moving: PreprocessedImage,
        grid: Grid,
        spacing: float,
        is_same_contrast: bool = False,
    ) -> None:
        self.grid = grid
        self.points = grid.points(fixed.volume.device)
        self._fixed_mask, self._is_moving_valid = fixed.contains(self.points), moving.is_valid
        self._has_roi = bool(fixed.whole or moving.whole)
        if not is_same_contrast:
            fixed, moving = fixed.soft_tissue, moving.soft_tissue
        self._zero_field = Transform.identity(fixed.volume.device).field
        self.compute_features = compute_signed_features if is_same_contrast else compute_unsigned_features
        self.fixed = resample_volume(*fixed.downsample(SOURCE_SPACING_RATIO * spacing), grid, antialias=False)
        self.fixed_features = self.compute_features(self.fixed, grid)
        self._moving, self._moving_grid = moving.downsample(SOURCE_SPACING_RATIO * spacing)

    def warp(self, matrix: np.ndarray, field: Field | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the moving image (1, k, j, i) on `grid`, and the mask (k, j, i) of where both images have data."""
        transform = Transform(field or self._zero_field, matrix)
        positions = transform.compute_normalized_positions(self._moving_grid, self.grid)
        warped = sample_normalized(self._moving, positions)
        overlap = self._fixed_mask
        if self._is_moving_valid:
            to_world = np.linalg.inv(self._moving_grid.world_to_normalized)
            overlap = overlap & self._is_moving_valid(apply_affine(to_world, positions.movedim(0, -1)))
        return warped, overlap & (positions.abs_().amax(0) <= 1)

    def compute_cost(self, matrix: np.ndarray, field: Field | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the cost (k, j, i), which is 1 for a perfect match, and the overlap mask of `warp`."""
        warped, overlap = self.warp(matrix, field)
        residual = self.compute_features(warped, self.grid).sub_(self.fixed_features)
        return _apply_robust_norm(sum_products(residual, residual)), overlap

    def linearise(self, matrix: np.ndarray, field: Field | None = None) -> torch.Tensor:
        """Return the Gauss-Newton terms (9, k, j, i) for displacing each node of `field` or, without one, each voxel.

        The first six are the Hessian, in the order of `SYMMETRIC_PAIRS`, and the last three are the gradient.
        """
        warped, overlap = self.warp(matrix, field)
        features = self.compute_features(warped, self.grid)
        residual = features - self.fixed_features
        # The mean of both images' gradients has a larger capture range than either one.
        features.lerp_(self.fixed_features, 0.5)
        if self._has_roi:
            # Masking the terms would push an edge that only one image shows across the region's boundary. Windowing the
            # features before they are differentiated cancels that force.
            window = smooth_volume(overlap.float(), WINDOW_SIGMA_VOXELS)
            features, residual, overlap = features.mul_(window), residual.mul_(window), window > 0
        gradient = compute_gradient(features, self.grid)
        terms = warped.new_empty(11, *self.grid.shape)  # with the squared residual and the overlap after the nine
        factors = [(gradient[a], gradient[b]) for a, b in SYMMETRIC_PAIRS]
        factors += [(factor, residual) for factor in (*gradient, residual)]
        for term, (first, second) in zip(terms, factors, strict=False):
            sum_products(first, second, out=term)
        terms[10] = overlap
        terms[:10] *= terms[10]
        if field:
            terms = resample_volume(terms, self.grid, field.grid)
        return terms[:9].div_(_apply_robust_norm(terms[9] / (terms[10] + 1e-3)))

    def compute_agreement(
        self, matrix: np.ndarray, field: Field | None = None, detail_mm: float | None = None
    ) -> tuple[list[float], float]:
        """Return the correlations of the images' edge directions in their overlap, and its fraction of `grid`.

        The list has one correlation. With `detail_mm` it has a second, of the features high-pass filtered at that size.
        """
        warped, overlap = self.warp(matrix, field)
        weights = overlap.float()
        edges = [remove_trace(compute_unsigned_features(volume, self.grid)) for volume in (self.fixed, warped)]
        pairs = [edges]
        if detail_mm:
            sigma = detail_mm / self.grid.spacing
            coverage = smooth_volume(weights, sigma).clamp(min=1e-3)
            pairs.append([features - smooth_volume(features * weights, sigma).div_(coverage) for features in edges])
        correlations = [compute_correlation(first * weights, second * weights) for first, second in pairs]
        return correlations, float(weights.mean())


def compute_gradient(volume: torch.Tensor, grid: Grid) -> torch.Tensor:
    """Return the central differences (3, channels, k, j, i) of `volume` (channels, k, j, i) along x, y, z, per mm."""
    padded = functional.pad(volume[None], (1,) * 6, "replicate")[0]
    gradient = volume.new_empty(3, *volume.shape)
    torch.sub(padded[:, 1:-1, 1:-1, 2:], padded[:, 1:-1, 1:-1, :-2], out=gradient[0])
    torch.sub(padded[:, 1:-1, 2:, 1:-1], padded[:, 1:-1, :-2, 1:-1], out=gradient[1])
    torch.sub(padded[:, 2:, 1:-1, 1:-1], padded[:, :-2, 1:-1, 1:-1], out=gradient[2])
    return gradient.mul_(to_tensor(0.5 / grid.spacing, volume.device).view(3, 1, 1, 1, 1))


def compute_normalized_gradient(volume: torch.Tensor, grid: Grid) -> torch.Tensor:
    """Return the normalized gradient field (3, k, j, i) of `volume` (1, k, j, i): length 1 on edges, 0 where flat."""
    gradient = compute_gradient(volume, grid)[:, 0]
    return gradient.mul_(_compute_inverse_norm(sum_products(gradient, gradient), NOISE_FRACTION))


def compute_signed_features(volume: torch.Tensor, grid: Grid) -> torch.Tensor:
    """Return the same-contrast features (4, k, j, i) of `volume`: its normalized gradient and its local contrast."""
    contrast = volume - smooth_volume(volume, CONTRAST_SIGMA_VOXELS)
    variance = smooth_volume(contrast * contrast, CONTRAST_SIGMA_VOXELS)
    contrast *= _compute_inverse_norm(variance, 1.0).mul_(CONTRAST_WEIGHT)
    return torch.cat([compute_normalized_gradient(volume, grid), contrast]).mul_(0.5**0.5)


def compute_unsigned_features(volume: torch.Tensor, grid: Grid) -> torch.Tensor:
    """Return features (6, k, j, i) that ignore the sign of an edge: the outer product of the normalized gradient."""
    gradient = compute_normalized_gradient(volume, grid)
    products = volume.new_empty(len(SYMMETRIC_PAIRS), *grid.shape)
    for product, (a, b) in zip(products, SYMMETRIC_PAIRS, strict=True):
        torch.mul(gradient[a], gradient[b], out=product)
    products[3:] *= 2**0.5  # each off-diagonal entry occurs twice
    return products


def remove_trace(products: torch.Tensor) -> torch.Tensor:
    """Return the traceless part of unsigned features (6, k, j, i), which is uncorrelated between unrelated edges."""
    return torch.cat([products[:3] - products[:3].mean(0), products[3:]])


def sum_products(first: torch.Tensor, second: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """Return `(first * second).sum(0)`, in `out` if it is given, without allocating the product."""
    total = torch.mul(first[0], second[0], out=out)
    for a, b in zip(first[1:], second[1:], strict=True):
        total.addcmul_(a, b)
    return total


def _compute_inverse_norm(squared_norm: torch.Tensor, floor_fraction: float) -> torch.Tensor:
    """Return 1 / sqrt(squared_norm + floor), in place. The floor is `floor_fraction` of the squared mean norm."""
    squared_mean = squared_norm.flatten()[::7].sqrt().mean().square()
    return squared_norm.add_(floor_fraction * squared_mean + 1e-20).rsqrt_()


def _apply_robust_norm(squared_residual: torch.Tensor) -> torch.Tensor:
    """Return the Charbonnier penalty, in place."""
    return squared_residual.div_(ROBUST_SCALE**2).add_(1).sqrt_()
