"""Moving contours from one phase to another through the transforms of a result, without a new registration."""

from dataclasses import replace

import numpy as np

from tissueshift.core.arrays import to_numpy, to_tensor
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.segmentation import Segment, Segmentation
from tissueshift.core.transform import Transform

FIELD_MARGIN_MM = 15.0  # around the moved structures; the warp samples a band outside their surfaces


def transfer_contours(contours: Segmentation, source: Transform, target: Transform, grid: Grid) -> Segmentation:
    """Return `contours` of one phase on another.

    Args:
        contours: the structures on the source phase.
        source: from the source phase to a common space, such as the contoured image's.
        target: from the target phase to that space.
        grid: the grid of the target phase.
    """
    moved = list[Segment]()
    for segment in contours.segments:
        # The transforms are composed only around the structure, because inverting `source` takes Newton steps.
        positions = np.vstack([segment.mask.grid.corners, segment.interior_points])
        bounds = target.to_fixed(source.to_moving(positions))
        window = Grid.around(bounds, float(target.field.grid.spacing.min()), FIELD_MARGIN_MM)
        points = to_numpy(window.points()).reshape(-1, 3)
        displacements = source.to_fixed(target.to_moving(points)) - points
        field = Field(to_tensor(displacements.T.reshape(3, *window.shape)), window)
        moved += replace(contours, segments=(segment,)).warp(Transform(field), grid).segments
    return Segmentation(tuple(moved), grid)
