"""The internal target volume (ITV), its margins, and the projections of a 4D-CT. All process one phase at a time.

Only `compute_projections` needs torch, because Slicer's own process updates the volumes.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from tissueshift.core.arrays import Device, to_numpy, to_tensor
from tissueshift.core.distance import dilate_mask, propagate_squared_distances
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.masks import crop_mask, rasterize_points, resample_mask, unite_masks
from tissueshift.core.segmentation import Segment, Segmentation

if TYPE_CHECKING:
    import torch

MAX_ORTHOGONAL_SHEAR = 1e-3  # the cosine between two axes, up to which a grid is treated as orthogonal
_MARGIN_TOLERANCE = 5e-5  # relative, so that a margin of exactly two slices adds two slices and not three
# A margin of zero along an axis is a very thin ellipsoid, around voxels that are shrunk so that they do not touch.
_ZERO_MARGIN_MM, _SHRUNK_VOXEL_SIZE = 1e-4, 0.99


def compute_itv(phases: Iterable[Segmentation], grid: Grid, margin_mm: ArrayLike) -> Segmentation:
    """Return each structure's union over `phases`, dilated by `margin_mm`.

    A point structure gets its positions on all phases, and no margin.

    Args:
        phases: the contours on each phase, all with the same structures in the same order.
        grid: the grid of the result. It may be oblique, anisotropic or sheared.
        margin_mm: as for `add_margin`.
    """
    unions: tuple[Segment, ...] = ()
    for phase in phases:
        segments = [_resample_conservatively(segment, grid) for segment in phase.segments]
        unions = tuple(_unite_segments(pair, grid) for pair in zip(unions or segments, segments, strict=True))
    return Segmentation(tuple(add_margin(union, grid, margin_mm) for union in unions), grid)


def add_margin(segment: Segment, grid: Grid, margin_mm: ArrayLike) -> Segment:
    """Return `segment`, whose mask lies on a window of `grid`, dilated by an ellipsoid and cropped.

    Voxels count as solid cells: the result has each voxel of which any part is within the margin of the mask.

    Args:
        segment: a volume. An empty segment and a point structure are only cropped.
        grid: it may be oblique, anisotropic, flipped or sheared.
        margin_mm: zero or positive; a scalar, or the semi-axes along the patient's LR, AP and SI axes.
    """
    semi_axes_mm = np.broadcast_to(np.asarray(margin_mm, float), 3)
    if not (semi_axes_mm.any() and segment.volume_ml):
        return replace(segment, mask=crop_mask(segment.mask.array, segment.mask.grid))
    ellipsoid = grid.world_to_index[:3, :3] * semi_axes_mm  # maps the unit ball to index offsets (i, j, k)
    extents = np.linalg.norm(ellipsoid, axis=1)
    is_dilated = extents > 1e-4
    unit_rows = ellipsoid[is_dilated] / extents[is_dilated, None]
    if not is_dilated.any():
        return add_margin(segment, grid, 0)
    # Scaled by the largest singular value, the extents make up for the shear that the separable dilation ignores.
    extents = extents * is_dilated * np.linalg.norm(unit_rows, 2)
    window = _pad_window(segment.mask.grid, np.ceil(extents), grid)
    mask = segment.to_array(window)
    if abs(unit_rows @ unit_rows.T - np.eye(len(unit_rows))).max() <= MAX_ORTHOGONAL_SHEAR:
        dilated = dilate_mask(mask, np.divide(1, extents, out=np.full(3, np.inf), where=is_dilated), 1.0)
    else:
        axes = grid.index_to_world[:3, :3] / semi_axes_mm.clip(_ZERO_MARGIN_MM)[:, None]
        radius = np.minimum(np.ceil(np.linalg.norm(ellipsoid, axis=1)), window.size - 1).astype(int)
        dilated = _dilate_sheared_mask(mask, axes, radius, 1.0 if semi_axes_mm.all() else _SHRUNK_VOXEL_SIZE)
    return replace(segment, mask=crop_mask(dilated, window))


def widen_itv(itv: Segment, phases: Iterable[tuple[Segment, Image]], grid: Grid) -> Segment:
    """Return the voxels whose centre is within the local radius of any voxel of the structure, on any phase.

    Args:
        itv: the structure's union over `phases`, without a margin, on a window of `grid`. It must not be empty.
        phases: the structure on each phase, with that phase's 95% radius in mm on any grid.
        grid: the grid of the result.
    """
    from scipy import ndimage

    radii_mm = np.zeros(itv.mask.grid.shape, np.float32)
    for segment, uncertainty in phases:
        if (segment := _resample_conservatively(segment, grid)).volume_ml:
            mask = crop_mask(segment.mask.array, segment.mask.grid)
            matrix = uncertainty.grid.world_to_index @ mask.grid.index_to_world
            local_radii_mm = ndimage.affine_transform(
                uncertainty.array, matrix[2::-1, 2::-1], matrix[2::-1, 3], mask.grid.shape, order=1, mode="nearest"
            )
            region = radii_mm[replace(segment, mask=mask).get_slices(itv.mask.grid)]
            np.maximum(region, local_radii_mm, out=region, where=mask.array)
    # With the spacing scaled by the smallest singular value, shear cannot make a distance an overestimate.
    spacing = grid.spacing * np.linalg.norm(grid.direction, -2)
    shift_counts = (radii_mm.max() / spacing).astype(int)
    window = _pad_window(itv.mask.grid, shift_counts, grid)
    # A voxel x is in the union of the balls if the minimum over y of |x - y|^2 - radius(y)^2 is not positive.
    powers = np.ones(window.shape, np.float32)
    np.copyto(powers[itv.get_slices(window)], -np.square(radii_mm), where=itv.mask.array)
    costs = [
        np.square(step * np.arange(1, count + 1)).tolist() for step, count in zip(spacing, shift_counts, strict=True)
    ]
    propagate_squared_distances(powers, costs[::-1], np)
    return replace(itv, mask=crop_mask(powers <= 0, window))


def compute_projections(phases: Iterable[Image], grid: Grid, device: Device = "cpu") -> tuple[Image, Image]:
    """Return the mean and the maximum of `phases` on `grid`, in int16 Hounsfield units."""
    from tissueshift.core.sampling import split_into_slabs
    from tissueshift.core.transform import Transform

    limits = np.iinfo(np.int16)
    total = to_tensor(np.zeros(grid.shape, np.float32), device)  # numpy allocates huge pages, which fill faster
    mean, maximum = np.empty(grid.shape, np.int16), np.full(grid.shape, limits.min, np.int16)
    slabs, phase_count = split_into_slabs(len(total), total[0].numel(), device), 0

    def convert_to_int16(values: torch.Tensor) -> np.ndarray:
        return to_numpy(values.nan_to_num(limits.min).clamp_(limits.min, limits.max).round_().short())

    for ct in phases:
        voxels = (ct if ct.grid.matches(grid) else Transform.identity(device).warp(ct, grid)).array
        for slab in slabs:
            total[slab] += (values := to_tensor(voxels[slab], device))
            stored = voxels[slab] if voxels.dtype == np.int16 else convert_to_int16(values)
            np.maximum(maximum[slab], stored, out=maximum[slab])
        phase_count += 1
    for slab in slabs:
        mean[slab] = convert_to_int16(total[slab] / phase_count)
    return Image(mean, grid), Image(maximum, grid)


def _pad_window(window: Grid, voxel_counts: np.ndarray, grid: Grid) -> Grid:
    """Return `window` with `voxel_counts` (i, j, k) more voxels on each side, as far as `grid` extends."""
    start = grid.to_index(window.origin).round()
    return grid.window((start - voxel_counts).clip(0), np.minimum(start + window.size + voxel_counts, grid.size))


def _resample_conservatively(segment: Segment, grid: Grid) -> Segment:
    """Return `segment` on a window of `grid`, without losing parts that are thinner than its voxels."""
    mask = segment.mask
    start = grid.to_index(mask.grid.origin).round()
    stop = start + mask.grid.size
    if grid.window(start, stop).matches(mask.grid) and (start >= 0).all() and (stop <= grid.size).all():
        return segment
    masks = resample_mask(mask, grid), rasterize_points(mask.grid.get_voxel_positions(mask.array), grid)
    return replace(segment, mask=unite_masks(masks, grid))


def _unite_segments(segments: Sequence[Segment], grid: Grid) -> Segment:
    non_empty = [segment for segment in segments if segment.mask.array.any()] or list(segments)
    positions = [segment.points for segment in non_empty if segment.points is not None]
    points = np.unique(np.vstack(positions), axis=0) if len(positions) == len(non_empty) else None
    return replace(non_empty[0], mask=unite_masks([segment.mask for segment in non_empty], grid), points=points)


def _dilate_sheared_mask(mask: np.ndarray, axes: np.ndarray, radius: np.ndarray, voxel_size: float) -> np.ndarray:
    """Dilate `mask` (k, j, i) by convolution with an exact kernel, since distances on a sheared grid are not separable.

    Args:
        mask: boolean, with room for the margin.
        axes: (3, 3), whose columns are the voxel's edges along i, j and k, in units that make the margin a unit ball.
        radius: the half-size of the kernel along (i, j, k), in voxels.
        voxel_size: the fraction of its edges that a solid voxel fills.
    """
    from scipy.signal import fftconvolve

    kernel_shape = (2 * radius[::-1] + 1).tolist()
    offsets = np.indices(kernel_shape).reshape(3, -1).T[:, ::-1] - radius
    kernel = _compute_voxel_distances(offsets / voxel_size, axes * voxel_size) < 1 - _MARGIN_TOLERANCE
    # In float32, the rounding error of a large kernel approaches the threshold.
    return fftconvolve(mask.astype(float), kernel.reshape(kernel_shape).astype(float), "same") > 0.5


def _compute_voxel_distances(offsets: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Return the distance between two solid voxels with edges `axes`, for each of `offsets` (n, 3) in (i, j, k).

    It is the minimum of |axes @ (offset + t)| over t in [-1, 1]^3. Each component of the optimal t is at a bound or
    free, so all 27 combinations are solved by least squares.
    """
    min_distances = np.full(len(offsets), np.inf)
    for bounds in itertools.product((-1.0, 0.0, 1.0), repeat=3):
        is_free = np.equal(bounds, 0)
        vectors = (offsets + bounds) @ axes.T
        if is_free.any():
            free_axes = axes[:, is_free]
            vectors += (-vectors @ np.linalg.pinv(free_axes).T).clip(-1, 1) @ free_axes.T
        np.minimum(min_distances, np.linalg.norm(vectors, axis=1), out=min_distances)
    return min_distances
