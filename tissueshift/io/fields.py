"""Export of a transform as a single displacement field, for programs that cannot read a composite transform."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tissueshift.core.affine import apply_affine, make_affine
from tissueshift.core.arrays import to_numpy
from tissueshift.core.grid import Grid
from tissueshift.io.images import write_array
from tissueshift.io.volume_formats.header import remove_shear

if TYPE_CHECKING:
    from tissueshift.core.transform import Transform

MAX_AXIS_COSINE = 1e-5  # ITK and DICOM require perpendicular axes


def make_dicom_grid(grid: Grid) -> Grid:
    """Return a right-handed grid with perpendicular axes that covers `grid`, with its voxels unless it is sheared."""
    if abs(grid.direction.T @ grid.direction - np.eye(3)).max() > MAX_AXIS_COSINE:
        perpendicular = Grid(grid.shape, remove_shear(grid.index_to_world))
        corner_indices = perpendicular.to_index(grid.corners)
        grid = perpendicular.window(np.floor(corner_indices.min(0)), np.ceil(corner_indices.max(0)) + 1)
    if np.linalg.det(grid.direction) < 0:
        grid = Grid(grid.shape, grid.index_to_world @ make_affine(np.diag([1, 1, -1]), (0, 0, grid.shape[0] - 1)))
    return grid


def compute_displacement_field(transform: Transform, fixed: Grid | None) -> tuple[np.ndarray, Grid]:
    """Return vectors (k, j, i, 3) in LPS mm from the fixed space to the moving space, and their right-handed grid.

    The grid contains the nodes of the transform's own field, so no detail is lost, and is extended to cover the grid
    `fixed`, if one is given. A sheared field is resampled on perpendicular axes.
    """
    grid = make_dicom_grid(transform.field.grid)
    if fixed:
        corner_indices = grid.to_index(fixed.corners)
        grid = grid.window(
            np.minimum(np.floor(corner_indices.min(0)) - 1, 0),
            np.maximum(np.ceil(corner_indices.max(0)) + 2, grid.size),
        )
    moving_points = apply_affine(transform.matrix, transform.field.resample(grid).transform_grid_points())
    return to_numpy(moving_points - grid.points(transform.device)), grid


def write_field(transform: Transform, path: Path | str, fixed: Grid | None = None) -> None:
    """Write `compute_displacement_field(transform, fixed)` as NRRD or NIfTI, according to the suffix of `path`."""
    write_array(*compute_displacement_field(transform, fixed), Path(path))
