"""A region of interest, to which the similarity of two images is restricted."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch

from tissueshift.core.arrays import Device, to_numpy, to_tensor
from tissueshift.core.distance import compute_capped_signed_distance
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.masks import unite_masks
from tissueshift.core.sampling import resample_volume, sample_volume
from tissueshift.core.segmentation import Segmentation
from tissueshift.core.slice_interpolation import fill_sparse_segments
from tissueshift.registration.preprocessing import PreprocessedImage

ROI_MARGIN_MM = 5.0  # an organ's boundary is its strongest feature, and an edge has two sides
MIN_ROI_ML = 10.0
MIN_SPACING_MM, MAX_AXIS_VOXELS = 2.0, 100  # of the distance map
MAX_POINT_COUNT, MIN_LUNG_POINT_COUNT = 20_000, 100


@dataclass(frozen=True, eq=False)
class RegionOfInterest:
    """The union of some structures, as a distance map."""

    distances: torch.Tensor  # (1, k, j, i): to its surface in mm, positive inside, and capped
    grid: Grid
    names: tuple[str, ...]
    volume_ml: float

    @classmethod
    def from_segmentation(cls, structures: Segmentation, device: Device) -> RegionOfInterest:
        """Return the union of the volumes among `structures`, on `device`."""
        segments = fill_sparse_segments(structures).volumetric_segments
        mask = unite_masks([segment.mask for segment in segments], structures.grid).pad()
        spacing = np.maximum(np.ptp(mask.grid.corners, axis=0) / MAX_AXIS_VOXELS, MIN_SPACING_MM)
        max_distance_mm = ROI_MARGIN_MM + 2 * float(spacing.max())
        grid = Grid.around(mask.grid.corners, spacing, max_distance_mm)
        is_inside = resample_volume(mask.to_tensor(device), mask.grid, grid, antialias=False)[0] > 0.5
        return cls(
            compute_capped_signed_distance(is_inside, grid.spacing, max_distance_mm)[None],
            grid,
            tuple(segment.name for segment in segments),
            float(np.count_nonzero(mask.array) * mask.grid.voxel_volume / 1000),
        )

    def contains(self, points: torch.Tensor, margin_mm: float = 0.0) -> torch.Tensor:
        """Return whether each of `points` (..., 3), in LPS mm, is in the region or within `margin_mm` of it."""
        return sample_volume(self.distances, self.grid, points)[0] > -margin_mm

    def apply_affine(self, matrix: np.ndarray) -> RegionOfInterest:
        """Return this region moved by the rigid `matrix` (4x4, LPS mm)."""
        return replace(self, grid=self.grid.apply_affine(matrix))

    def restrict_image(self, image: PreprocessedImage) -> PreprocessedImage:
        """Return `image` valid only in this region and its margin. Raises `InputError` if too little of it is left."""
        points = self.grid.points(self.distances.device)
        points = points[(self.distances[0] > 0) & image.contains(points)]
        if (volume_ml := len(points) * self.grid.voxel_volume / 1000) < MIN_ROI_ML:
            raise InputError(
                f"The region of interest (--roi) has {volume_ml:.1f} mL inside the fixed image, and the minimum is "
                f"{MIN_ROI_ML:g} mL; pass a mask that was drawn on that image, and includes the surrounding organ."
            )
        sample = np.random.default_rng(0).permutation(len(points))[:MAX_POINT_COUNT]
        restricted = self._restrict_validity(image, to_numpy(points)[sample])
        restricted.whole, restricted.is_ct, restricted.soft_tissue = image, image.is_ct, image.soft_tissue
        restricted.lungs = None
        if lungs := image.lungs:
            lung_points = lungs.body_points[to_numpy(self.contains(to_tensor(lungs.body_points, points.device)))]
            if len(lung_points) >= MIN_LUNG_POINT_COUNT:
                restricted.lungs = self._restrict_validity(lungs, lung_points)
        return restricted

    def _restrict_validity(self, image: PreprocessedImage, body_points: np.ndarray) -> PreprocessedImage:
        restricted = replace(image, is_valid=lambda at: self.contains(at, ROI_MARGIN_MM) & image.contains(at))
        restricted.body_points = body_points
        return restricted
