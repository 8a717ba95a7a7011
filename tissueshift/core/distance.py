"""Distance maps. Torch and scipy are imported on first use, so `dilate_mask` works in a process without torch.

There are three algorithms, because none of them can replace another:

- A capped separable transform in 16-bit integers, for short distances, where it is many times faster than a full
  transform. `compute_capped_distance` measures between voxel centres, on any device. `dilate_mask` measures between
  voxel boxes, so that a margin is never too small. `compute_signed_distance` smooths the capped distance for warping.
- Scipy's exact Euclidean transform, for distances without a cap: `compute_exact_signed_distance`.
- A nearest-voxel search refined to a surface between the voxels, for a continuous level set instead of a mask:
  `compute_level_set_distance`.

Signed distances of masks are positive inside. That of a level set is negative inside.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from tissueshift.core.arrays import to_numpy, to_tensor
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image

if TYPE_CHECKING:
    import torch

MAX_VOXEL_PAIRS = 1 << 26  # compared in one batch by `find_nearest_along_lines`

# The fixed-point value of the squared cap. Twice this value must fit int16 and uint16 respectively.
_CAPPED_DISTANCE_SCALE, _DILATION_SCALE = 16_000, 32_000
_DILATION_TOLERANCE = 4  # in fixed point; with it, a margin of exactly two slices adds two slices and not three


def compute_capped_distance(mask: torch.Tensor, spacing: np.ndarray, max_distance_mm: float) -> torch.Tensor:
    """Return the distance in mm (k, j, i) from each voxel centre to the nearest true voxel centre.

    Args:
        mask: boolean (k, j, i), on any device.
        spacing: the voxel size in mm along (i, j, k).
        max_distance_mm: larger distances are replaced by this value. The run time is proportional to it.
    """
    import torch

    costs = [
        [round(_CAPPED_DISTANCE_SCALE * (shift * step) ** 2) for shift in range(1, int(1 / step) + 1)]
        for step in spacing[::-1] / max_distance_mm
    ]
    squared = (~mask).to(torch.int16).mul_(_CAPPED_DISTANCE_SCALE)
    propagate_squared_distances(squared, costs, torch)
    return squared.float().mul_(max_distance_mm**2 / _CAPPED_DISTANCE_SCALE).sqrt_()


def compute_capped_signed_distance(mask: torch.Tensor, spacing: np.ndarray, max_distance_mm: float) -> torch.Tensor:
    """Return the signed distance in mm (k, j, i), positive inside `mask`. See `compute_capped_distance`."""
    inner_distance = compute_capped_distance(~mask, spacing, max_distance_mm)
    return inner_distance.sub_(compute_capped_distance(mask, spacing, max_distance_mm))


def dilate_mask(mask: np.ndarray, spacing: np.ndarray, margin_mm: float) -> np.ndarray:
    """Return the voxels (k, j, i) whose box is nearer than `margin_mm` to the box of a true voxel. Needs no torch.

    Args:
        mask: boolean (k, j, i). The result is not padded, so the array must leave room for the margin.
        spacing: the voxel size in mm along (i, j, k).
        margin_mm: must be positive.
    """
    # The boxes of voxels that are n apart are separated by a gap of n - 1 voxels.
    costs = [
        [round(_DILATION_SCALE * (gap * step) ** 2) for gap in range(math.ceil(1 / step))]
        for step in spacing[::-1] / margin_mm
    ]
    squared = np.where(mask, np.uint16(0), np.uint16(_DILATION_SCALE))
    propagate_squared_distances(squared, costs, np)
    return squared < _DILATION_SCALE - _DILATION_TOLERANCE


def propagate_squared_distances(squared: Any, costs: Sequence[Sequence[int]], library: ModuleType) -> None:
    """Run a separable distance transform on the integer array or tensor `squared` (k, j, i), in place.

    `costs[axis][n - 1]` is the squared distance of a shift by n voxels. `library` is numpy or torch.
    """
    for axis, axis_costs in enumerate(costs):
        result = library.moveaxis(squared, axis, 0)
        source = result + 0  # a copy with the same memory layout, in both libraries
        for shift, cost in enumerate(axis_costs[: len(result) - 1], 1):
            candidates = source + cost
            library.minimum(result[shift:], candidates[:-shift], out=result[shift:])
            library.minimum(result[:-shift], candidates[shift:], out=result[:-shift])


def compute_signed_distance(mask: Image) -> Image:
    """Return a smoothed signed distance in mm, positive inside the boolean `mask`, on its grid padded by 2 voxels.

    The values are capped at about one slice thickness. Interpolating them instead of the mask removes the staircase
    between thick slices.
    """
    from tissueshift.core.sampling import smooth_volume

    padded = mask.pad(2)
    spacing, inside = padded.grid.spacing, to_tensor(padded.array, dtype=bool)
    distance = compute_capped_signed_distance(inside, spacing, max(spacing.max(), 2 * spacing.min()))
    distance = smooth_volume(distance, 0.7 * spacing.min() / spacing)
    min_magnitude = float(spacing.min()) / 4  # every voxel keeps its sign, which preserves thin parts and narrow gaps
    distance = distance.clamp(min=min_magnitude).where(inside, distance.clamp(max=-min_magnitude))
    return Image(to_numpy(distance), padded.grid)


def compute_exact_signed_distance(mask: np.ndarray, spacing: np.ndarray | None = None) -> np.ndarray:
    """Return the distance from each element to the nearest one of the opposite value, positive inside `mask`.

    Args:
        mask: boolean, with any number of axes. It must hold both values, so pad a mask that may fill its array.
        spacing: the element size along each array axis, in the unit of the result; 1 by default.
    """
    from scipy import ndimage

    return ndimage.distance_transform_edt(mask, spacing) - ndimage.distance_transform_edt(~mask, spacing)


def compute_level_set_distance(level: torch.Tensor, grid: Grid) -> torch.Tensor:
    """Return the distance in mm (1, k, j, i) to the zero level of `level`, negative where `level` is positive.

    The surface is located between the voxels, so the result can be interpolated onto a finer grid without a staircase.
    Far from the surface, the distance is overestimated by 0.1 voxel on average.

    Args:
        level: the level set (1, k, j, i), on any device.
        grid: its grid, whose axes must be orthogonal.
    """
    import torch

    spacing = grid.spacing[::-1].tolist()
    is_adjacent, offsets = _find_surface_offsets(level[0], spacing)
    nearest = (find_nearest_along_lines if level.is_cuda else find_nearest_with_scipy)(is_adjacent, spacing).flatten()
    squared = torch.zeros_like(level[0])
    for axis, offset in enumerate(offsets):
        coordinates = spacing[axis] * torch.arange(grid.shape[axis], device=level.device).view(-1, *(1,) * (2 - axis))
        squared += (offset + coordinates).take(nearest).view_as(squared).sub_(coordinates).square_()
    return squared.sqrt_() * torch.where(level > 0, -1.0, 1.0)


def find_nearest_with_scipy(mask: torch.Tensor, spacing: list[float]) -> torch.Tensor:
    """Return the flat index of the true voxel nearest to each voxel. `spacing` is in mm along (k, j, i)."""
    from scipy import ndimage

    k, j, i = ndimage.distance_transform_edt(~to_numpy(mask), spacing, return_distances=False, return_indices=True)
    return to_tensor((k * mask.shape[1] + j) * mask.shape[2] + i, mask.device, np.int64)


def find_nearest_along_lines(mask: torch.Tensor, spacing: list[float]) -> torch.Tensor:
    """The GPU version of `find_nearest_with_scipy`: it compares all voxel pairs of each line, in parallel."""
    import torch

    squared = torch.where(mask, 0.0, torch.inf)
    nearest = torch.arange(mask.numel(), device=mask.device).view_as(mask)
    for step in spacing[::-1]:
        coordinates = step * torch.arange(count := squared.shape[2], device=mask.device)
        costs = (coordinates[:, None] - coordinates).square()
        batches = squared.reshape(-1, 1, count).split(MAX_VOXEL_PAIRS // count**2)
        minima, indices = map(torch.cat, zip(*((batch + costs).min(2) for batch in batches), strict=True))
        nearest = nearest.gather(2, indices.view_as(squared)).movedim(2, 0)
        squared = minima.view_as(squared).movedim(2, 0)
    return nearest


def _find_surface_offsets(level: torch.Tensor, spacing: list[float]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the voxels (k, j, i) adjacent to the zero level, and their offsets to it in mm along (k, j, i)."""
    import torch

    padded = torch.nn.functional.pad(level[None], (1,) * 6, "replicate")[0]  # gives every voxel six neighbours
    offsets, lengths = padded.new_zeros(3, padded.numel()), padded.new_full((padded.numel(),), torch.inf)
    strides, steps = to_tensor(padded.stride(), level.device, np.int64), to_tensor(spacing, level.device)
    for axis in range(3):
        starts = (((level > 0).diff(dim=axis).nonzero() + 1) * strides).sum(1)
        ends = torch.stack([starts, starts + strides[axis]])
        first, second = padded.take(ends)
        fraction = first / (first - second)
        gradient = (padded.take(ends + strides[:, None, None]) - padded.take(ends - strides[:, None, None])).sum(1) / 4
        gradient[axis] = second - first
        normals = gradient / steps[:, None]
        normals /= normals.square().sum(0).sqrt()
        # Where several edges of a voxel cross the surface, the nearest crossing gives the most accurate offset.
        for end, length in zip(ends, (fraction * spacing[axis], (fraction - 1) * spacing[axis]), strict=True):
            is_nearer = length.abs() < lengths[end]
            offsets[:, end] = torch.where(is_nearer, normals * normals[axis] * length, offsets[:, end])
            lengths[end] = lengths[end].minimum(length.abs())
    interior = (..., *(slice(1, -1),) * 3)
    return lengths.view_as(padded)[interior].isfinite(), offsets.view(3, *padded.shape)[interior]
