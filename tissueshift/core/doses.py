"""Moving a dose distribution. Linear interpolation would flatten the peak in a small target, so a spline is used."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tissueshift.core.arrays import to_numpy
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image

if TYPE_CHECKING:
    from tissueshift.core.transform import Transform

SPLINE_ORDER = 5
SPACING_TOLERANCE = 0.05  # the relative difference up to which a scan's voxels count as those of a dose


def select_dose_grid(dose_grid: Grid, transform: Transform, reference: Grid | None, is_reference_dose: bool) -> Grid:
    """Return the fixed grid for a dose on the moving `dose_grid`.

    A dose keeps its voxel size and its extent, on the axes of `reference`, because dose statistics depend on both. It
    takes the grid of `reference` if that is a dose, to which it can then be added, or has the same voxel size.
    """
    grid = transform.compute_warped_grid(dose_grid, (reference or dose_grid).direction)
    if reference and (is_reference_dose or np.allclose(reference.spacing, grid.spacing, SPACING_TOLERANCE)):
        return reference
    return grid


def warp_dose(dose: Image, transform: Transform, grid: Grid) -> Image:
    """Return the moving `dose` on the fixed `grid`, as float32.

    It is zero from one voxel beyond the outer voxel centres of `dose`, so that those keep their dose on the way back.
    Each voxel takes the dose of the tissue that moves there, without scaling by the change of volume.
    """
    from scipy import ndimage

    coefficients = ndimage.spline_filter(dose.array, SPLINE_ORDER, np.float32, "reflect")
    warped, transform = np.zeros(grid.shape, np.float32), transform.restrict_to(grid)
    shape = np.array(dose.grid.shape)
    for k, plane in enumerate(warped):
        plane_grid = grid.window((0, 0, k), (*grid.size[:2], k + 1))
        positions = to_numpy(transform.compute_normalized_positions(dose.grid, plane_grid))[::-1, 0]
        is_inside = (abs(positions) < 1 + 0.99 / shape[:, None, None]).all(0)
        indices = (positions[:, is_inside] + 1) / 2 * shape[:, None] - 0.5
        plane[is_inside] = ndimage.map_coordinates(
            coefficients, indices, order=SPLINE_ORDER, mode="reflect", prefilter=False
        )
    return Image(warped.clip(min=0, out=warped) if dose.array.min() >= 0 else warped, grid)
