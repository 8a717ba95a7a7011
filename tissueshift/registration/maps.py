"""The Jacobian map of a registration."""

from tissueshift.core.arrays import to_numpy
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.transform import Transform


def compute_jacobian_map(transform: Transform, grid: Grid) -> Image:
    """Return the Jacobian determinant of `transform` on the fixed `grid`: moving volume divided by fixed volume."""
    determinants = transform.sample_jacobian(grid.points(transform.device).reshape(-1, 3))
    return Image(to_numpy(determinants).reshape(grid.shape), grid)
