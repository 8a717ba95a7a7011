"""The uncertainty of a registration: at each point, the radius that holds the true position 95 times in 100."""

from dataclasses import dataclass

import numpy as np
import torch

from tissueshift.core.affine import apply_affine
from tissueshift.core.arrays import to_numpy, to_tensor
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.sampling import resample_volume, sample_volume
from tissueshift.registration.consistency import InverseConsistency
from tissueshift.registration.evidence import SAME_CONTRAST_INDEX, compute_evidence

# Fitted by Testing/Benchmarks/calibration.py. Its real landmarks all lie in pairs of one contrast.
SAME_CONTRAST_SCALE, RADIUS_FLOOR_MM = 1.35, 1.5
EXTRAPOLATION_RATE = 0.3  # mm of radius for each mm from the region that was registered, or from a landmark
RADIUS_PER_DEVIATION = 2.795  # the 95% radius of an isotropic Gaussian
ONE_SIDED_FRACTION = 1.645 / RADIUS_PER_DEVIATION  # its 95% bound along one direction, over that radius
MAX_RADIUS_MM, MAX_MAP_VOXELS = 100.0, 150_000


@dataclass(frozen=True, eq=False)
class RadiusMap:
    """Radii over a fixed image."""

    values: torch.Tensor  # (1, k, j, i), in mm
    grid: Grid  # along the LPS axes

    def sample_radii(self, points: torch.Tensor) -> torch.Tensor:
        """Return the radii (...) in mm at `points` (..., 3), in LPS mm."""
        return sample_volume(self.values, self.grid, points)[0]

    def add_independent(self, radii: torch.Tensor) -> "RadiusMap":
        """Return this map widened by an independent error, whose `radii` (k, j, i) in mm lie on `grid`."""
        return RadiusMap(self.values.hypot(radii).clamp_(max=MAX_RADIUS_MM), self.grid)

    def add_offset(self, distances: torch.Tensor) -> "RadiusMap":
        """Return the radii around positions that are `distances` (k, j, i) mm from those that this map is for.

        The formula approximates the 95% quantile of the noncentral chi distribution.
        """
        values = ONE_SIDED_FRACTION * self.values + distances.hypot((1 - ONE_SIDED_FRACTION) * self.values)
        return RadiusMap(values.clamp_(max=MAX_RADIUS_MM), self.grid)

    def limit_near(self, points: np.ndarray, radii_mm: np.ndarray) -> "RadiusMap":
        """Return this map narrowed around `points` (n, 3), in LPS mm, at which the radii are known to be `radii_mm`."""
        nodes, values = self.grid.points(self.values.device), self.values
        for point, radius_mm in zip(to_tensor(points, values.device), radii_mm.tolist(), strict=True):
            values = torch.minimum(values, (nodes - point).norm(dim=-1).mul_(EXTRAPOLATION_RATE).add_(radius_mm))
        return RadiusMap(values, self.grid)

    def to_image(self) -> Image:
        return Image(to_numpy(self.values[0]), self.grid)


def estimate_uncertainty(
    network: torch.nn.Module,
    consistency: InverseConsistency,
    same_contrast_scale: float = SAME_CONTRAST_SCALE,
    floor_mm: float = RADIUS_FLOOR_MM,
) -> RadiusMap:
    """Return the radii of `consistency.forward`, on a grid that covers the fixed image.

    Args:
        network: maps the features (n, channels) of `compute_evidence` to the logarithms (n, 1) of radii in mm.
        consistency: the registration in both directions.
        same_contrast_scale: the factor on the network's radii if the images have the same contrast.
        floor_mm: added in quadrature, for what the images cannot resolve.
    """
    features, evidence_grid = compute_evidence(consistency)
    radii = network(features.flatten(1).T).exp().view(1, *evidence_grid.shape)
    radii *= 1 + (same_contrast_scale - 1) * features[SAME_CONTRAST_INDEX]
    image_grid = consistency.fixed.grid
    min_spacing = (image_grid.voxel_volume * image_grid.size.prod() / MAX_MAP_VOXELS) ** (1 / 3)
    spacing = np.maximum(evidence_grid.spacing, min_spacing)
    grid = Grid.around(image_grid.corners, spacing, margin=float(image_grid.spacing.max()))
    half_extent = to_tensor(evidence_grid.size * evidence_grid.spacing / 2, radii.device)
    excess = apply_affine(evidence_grid.world_to_normalized, grid.points(radii.device)).abs_().sub_(1).clamp_(min=0)
    distances = (excess * half_extent).norm(dim=-1)
    values = resample_volume(radii, evidence_grid, grid, antialias=False) + EXTRAPOLATION_RATE * distances
    return RadiusMap(values, grid).add_independent(values.new_tensor(floor_mm))
