"""Voxelization of a triangle surface."""

import numpy as np
from scipy import ndimage

from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.mesh import Mesh

# This offset prevents rays from passing exactly through the vertices or edges of a surface extracted from a grid.
_RAY_OFFSET_VOXELS = np.array([1.37e-4, 2.71e-4, 3.97e-4])


def voxelise(surface: Mesh, grid: Grid) -> Image:
    """Return the uint8 mask on `grid` of the inside of `surface`, which may have holes and inconsistent orientation.

    Each voxel takes the majority vote of the rays through it along the three axes. A ray that crosses the surface an
    odd number of times has passed through a hole, and is ignored.
    """
    corners = _get_corner_indices(surface, grid)
    votes = np.zeros(grid.shape, np.int8)
    for axis in range(3):
        order = [*np.delete(range(3), axis), axis]
        votes_view = votes.transpose(order)
        is_odd = np.bitwise_xor.accumulate(_compute_crossing_parity(corners[..., order], votes_view.shape), axis=2)
        votes_view += (2 * is_odd[..., :-1] - 1) * (1 - is_odd[..., -1:])
    if not votes.all():
        votes = np.where(votes, votes, np.sign(ndimage.gaussian_filter(votes.astype(np.float32), 2)))
    return Image((votes > 0).astype(np.uint8), grid, is_label=True)


def find_crossed_edges(surface: Mesh, grid: Grid) -> list[np.ndarray]:
    """Return, for each array axis of `grid`, whether the triangles `surface` separate each voxel from the next one.

    Each array (k, j, i) is one shorter than the grid along its own axis.
    """
    corners, crossed_edges = _get_corner_indices(surface, grid), []
    for axis in range(3):
        order = [*np.delete(range(3), axis), axis]
        parity = _compute_crossing_parity(corners[..., order], tuple(grid.shape[index] for index in order))
        crossed_edges.append(np.moveaxis(parity[..., 1:-1] > 0, -1, axis))
    return crossed_edges


def _get_corner_indices(surface: Mesh, grid: Grid) -> np.ndarray:
    """Return the continuous indices (m, 3, 3) of the corners of the triangles `surface`, ordered (k, j, i)."""
    return (grid.to_index(surface.vertices) + _RAY_OFFSET_VOXELS)[surface.cells][..., ::-1]


def _compute_crossing_parity(corners: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the parity of the crossings just before each voxel along the last axis, plus a layer for those beyond.

    `corners` (m, 3, 3) are the triangles' continuous indices, in the axis order of `shape`.
    """
    lower = np.ceil(corners[..., :2].min(1)).clip(0, shape[:2]).astype(int)
    extent = np.ceil(corners[..., :2].max(1)).clip(0, shape[:2]).astype(int) - lower
    counts = extent.prod(1)
    triangles = np.repeat(np.arange(len(corners)), counts)
    ranks = np.arange(len(triangles)) - (counts.cumsum() - counts)[triangles]
    rays = lower[triangles] + np.stack(np.divmod(ranks, extent[triangles, 1]), 1)

    u, v = (corners[triangles, :, :2] - rays[:, None]).transpose(2, 0, 1)
    weights = np.roll(u, -1, 1) * np.roll(v, 1, 1) - np.roll(v, -1, 1) * np.roll(u, 1, 1)
    is_hit = (weights > 0).all(1) | (weights < 0).all(1)
    depths = (
        np.ceil(np.average(corners[triangles[is_hit], :, 2], axis=1, weights=weights[is_hit]))
        if is_hit.any()
        else u[is_hit, 0]
    )
    parity = np.zeros((*shape[:2], shape[2] + 1), np.int8)
    np.bitwise_xor.at(parity, (*rays[is_hit].T, depths.clip(0, shape[2]).astype(int)), 1)
    return parity
