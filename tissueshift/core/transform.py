"""The transform that every job returns."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import torch

from tissueshift.core.affine import apply_affine, extract_rotations, make_affine
from tissueshift.core.arrays import Device, to_numpy, to_tensor
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.sampling import resample_volume, sample_normalized, sample_volume, split_into_slabs

RIGID_TOLERANCE_MM = 0.01  # the rounding of a stored matrix stays below this
MAX_COARSE_NODE_COUNT = 500_000  # other programs store a vector for each voxel of a scan


@dataclasses.dataclass(frozen=True, eq=False)
class Transform:
    """The map from the fixed space to the moving space, in ITK's convention: x -> matrix @ (x + field(x))."""

    field: Field
    matrix: np.ndarray = dataclasses.field(default_factory=lambda: np.eye(4))  # 4x4, LPS mm

    @classmethod
    def identity(cls, device: Device = "cpu") -> Transform:
        """Return the identity transform, with its field on `device`."""
        return cls(Field.make_zero(Grid.from_centre(0, 2, 1), device))

    @classmethod
    def from_field(cls, field: Field, matrix: np.ndarray | None = None) -> Transform:
        """Return a transform that can be stored: `field` is tapered to zero at its edge, and its folds are removed."""
        return cls(field.taper_to_zero().remove_folds(), np.eye(4) if matrix is None else matrix)

    @property
    def device(self) -> torch.device:
        return self.field.vectors.device

    @property
    def is_rigid(self) -> bool:
        """Whether it only rotates and translates."""
        linear = self.matrix[:3, :3]
        is_rotation = np.allclose(linear.T @ linear, np.eye(3), atol=1e-4) and np.linalg.det(linear) > 0
        return bool(is_rotation and self._get_max_deformation() <= RIGID_TOLERANCE_MM)

    def _get_max_deformation(self) -> float:
        return float(self.field.vectors.abs().max())

    def restrict_to(self, grid: Grid) -> Transform:
        """Return a transform of one field and one matrix that equals this one on the fixed `grid`."""
        return self

    def to_moving(self, points: np.ndarray) -> np.ndarray:
        """Map `points` (n, 3) from the fixed space to the moving space, in LPS mm."""
        return apply_affine(self.matrix, to_numpy(self.field.transform_points(to_tensor(points, self.device))))

    def to_fixed(self, points: np.ndarray) -> np.ndarray:
        """Map `points` (n, 3) from the moving space to the fixed space, in LPS mm, by Newton's method."""
        aligned = to_tensor(apply_affine(np.linalg.inv(self.matrix), points), self.device)
        return to_numpy(self.field.inverse_transform_points(aligned)).astype(float)

    def compute_forward_jacobians(self, points: np.ndarray) -> np.ndarray:
        """Return the derivatives (n, 3, 3) of `to_fixed` at `points` (n, 3) of the moving space, in LPS."""
        return np.linalg.inv(self.compute_backward_jacobians(self.to_fixed(points)))

    def compute_backward_jacobians(self, points: np.ndarray) -> np.ndarray:
        """Return the derivatives (n, 3, 3) of `to_moving` at `points` (n, 3) of the fixed space, in LPS."""
        step_mm = 0.1 * float(self.field.grid.spacing.min())
        perturbed = to_tensor(points[:, None] + step_mm * np.vstack([np.eye(3), -np.eye(3)]), self.device)
        forward, backward = sample_volume(self.field.vectors, self.field.grid, perturbed).split(3, -1)
        return self.matrix[:3, :3] @ (np.eye(3) + to_numpy((forward - backward).movedim(1, 0)) / (2 * step_mm))

    def sample_jacobian(self, points: torch.Tensor) -> torch.Tensor:
        """Return the ratio (n,) of moving volume to fixed volume at `points` (n, 3) of the fixed space, in LPS mm."""
        return self.field.sample_jacobian(points) * abs(np.linalg.det(self.matrix))

    def compute_warped_grid(self, moving: Grid, direction: np.ndarray | None = None) -> Grid:
        """Return a grid in the fixed space that covers all of `moving` after warping, with the same voxel size.

        Its axes rotate with the tissue unless `direction` gives them, as `Grid.direction` does.
        """
        return self.compute_warped_grids([moving], direction=direction)[0]

    def compute_warped_grids(
        self, grids: Sequence[Grid], fixed: Grid | None = None, direction: np.ndarray | None = None
    ) -> list[Grid]:
        """Return `compute_warped_grid` for each of the moving `grids`, or windows of the grid `fixed` if it is given.

        One call for many grids takes little longer than a call for one.
        """
        fractions = np.indices((9, 9, 9)).reshape(3, -1).T / 8
        samples = np.reshape([moving.to_world(fractions * moving.size - 0.5) for moving in grids], (-1, 3))
        windows = []
        for moving, fixed_points in zip(grids, self.to_fixed(samples).reshape(-1, *fractions.shape), strict=True):
            lattice = fixed or self._move_lattice(moving, direction)
            indices = lattice.to_index(fixed_points)
            margin = 1 + np.ptp(indices, axis=0) / 20  # the extremes may lie between the samples
            start, stop = np.floor(indices.min(0) - margin), np.ceil(indices.max(0) + margin + 1)
            if fixed:
                start = start.clip(0, fixed.size - 1)
                stop = stop.clip(start + 1, fixed.size)
            windows.append(lattice.window(start, stop))
        return windows

    def _move_lattice(self, moving: Grid, direction: np.ndarray | None) -> Grid:
        """Return `moving` at its position in the fixed space, without the scale and shear that many formats lack."""
        to_fixed = np.linalg.inv(self.matrix)
        axes = extract_rotations(to_fixed[None, :3, :3])[0] @ moving.index_to_world[:3, :3]
        if direction is not None:  # each axis takes the spacing of the rotated axis that is nearest to it
            axes = direction * moving.spacing[abs(direction.T @ axes / moving.spacing).argmax(1)]
        return Grid(moving.shape, make_affine(axes, apply_affine(to_fixed, moving.origin)))

    def compute_normalized_positions(self, source: Grid, grid: Grid) -> torch.Tensor:
        """Return the moving positions (3, k, j, i) of the fixed `grid`'s voxels, in `source.world_to_normalized`."""
        to_normalized = source.world_to_normalized @ self.matrix
        # The matrix is applied before resampling, because a field usually has far fewer nodes than `grid` has voxels.
        is_dense = math.prod(self.field.grid.shape) > max(math.prod(grid.shape), MAX_COARSE_NODE_COUNT)
        field = self.field.resample(grid) if is_dense else self.field
        positions = (to_tensor(to_normalized[:3, :3], self.device) @ field.vectors.flatten(1)).view_as(field.vectors)
        if not is_dense:
            positions = resample_volume(positions, field.grid, grid, antialias=False)
        row_starts, offsets = grid.apply_affine(to_normalized).compute_row_positions(self.device)
        return positions.add_(row_starts.movedim(-1, 0)[..., None]).add_(offsets.T.contiguous()[:, None, None])

    def warp_tensor(self, volume: torch.Tensor, source: Grid, grid: Grid) -> torch.Tensor:
        """Return `volume` (channels, k, j, i) warped from the moving grid `source` onto the fixed `grid`.

        The interpolation is linear. Outside `source`, the edge values are replicated.
        """
        return sample_normalized(volume, self.compute_normalized_positions(source, grid))

    def warp(self, image: Image, grid: Grid) -> Image:
        """Return the moving `image` on the fixed `grid`, with the same dtype.

        A label map is sampled at the nearest voxel, and any other image linearly. Voxels outside `image` get zero or,
        if an intensity image has negative values (air in a CT), its minimum.
        """
        fill_value = 0 if image.is_label else min(np.nanmin(image.array), 0)
        source = image.grid.apply_affine(np.linalg.inv(self.matrix))
        warped = np.empty(grid.shape, image.array.dtype)
        volume = None if image.is_label else image.to_tensor(self.device)
        for k_range in split_into_slabs(len(warped), warped[0].size, self.device):
            slab, slab_grid = warped[k_range], grid.window((0, 0, k_range.start), (*grid.size[:2], k_range.stop))
            points = self.field.resample(slab_grid).transform_grid_points()
            if volume is None:
                i, j, k = to_numpy((source.to_index(points) + 0.5).long().movedim(-1, 0))
                slab[:] = image.array.take(np.ravel_multi_index((k, j, i), source.shape, mode="clip"))
            else:
                values = sample_volume(volume, source, points)[0]
                slab[:] = to_numpy(values if warped.dtype.kind == "f" else values.round_())
            slab[to_numpy(~source.contains(points))] = fill_value
        return Image(warped, grid, image.is_label)
