"""Inference with ContourMap's networks, which predict a stationary velocity field from a pair of images."""

from collections.abc import Callable

import numpy as np
import torch

from tissueshift.core.affine import apply_affine
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.sampling import resample_volume, sample_volume
from tissueshift.registration.preprocessing import PreprocessedImage

type VelocityFunction = Callable[[torch.Tensor], torch.Tensor]

SPACING_MM = 6.0  # of the input; the velocity has twice this spacing
PASS_COUNT, TEMPORAL_PASS_COUNT = 2, 3  # when a network is used without refinement
SIZE_MULTIPLE = 16  # the networks downsample by 2 four times


def build_network_input(
    fixed: PreprocessedImage, moving: PreprocessedImage, matrix: np.ndarray, grid: Grid
) -> torch.Tensor:
    """Return the channels (3, k, j, i) on `grid`: the fixed image, the aligned moving image, and their overlap.

    `matrix` is the rigid 4x4 transform from `fixed` to `moving`, in LPS mm.
    """
    points = grid.points(fixed.volume.device)
    channels, overlap = [], torch.ones_like(points[..., 0])
    for image, to_image in ((fixed, np.eye(4)), (moving, matrix)):
        volume, volume_grid = (image.tissue_and_lung if fixed.is_ct and moving.is_ct else image.soft_tissue).downsample(
            SPACING_MM
        )
        is_inside = image.contains(apply_affine(to_image, points))
        to_fixed = np.linalg.inv(to_image)
        resampled = resample_volume(volume, volume_grid.apply_affine(to_fixed), grid, antialias=False)
        channels.append(resampled[0] * is_inside)
        overlap *= is_inside
    return torch.stack([*channels, overlap])


def warp_moving_channels(channels: torch.Tensor, grid: Grid, field: Field) -> torch.Tensor:
    """Return the input `channels` (3, k, j, i) on `grid`, with the moving image and the overlap warped by `field`."""
    warped = sample_volume(channels[1:], grid, field.resample(grid).transform_grid_points())
    return torch.stack([channels[0], warped[0], warped[1] * channels[2]])


def make_antisymmetric(network: VelocityFunction) -> VelocityFunction:
    """Return `network` averaged with its negated prediction for the swapped images, which is zero for equal ones."""

    def predict_velocity(channels: torch.Tensor) -> torch.Tensor:
        return (network(channels) - network(channels[:, [1, 0, 2]])) / 2

    return predict_velocity


def predict_field(
    network: VelocityFunction, fixed: PreprocessedImage, moving: PreprocessedImage, matrix: np.ndarray, pass_count: int
) -> Field:
    """Return the displacement field that, followed by `matrix`, maps `fixed` to `moving`.

    Args:
        network: maps (batch, 3, k, j, i) channels to a velocity in mm at half that resolution.
        fixed: the image in whose space the field lies.
        moving: the other image.
        matrix: the rigid 4x4 transform from `fixed` to `moving`, in LPS mm.
        pass_count: each pass after the first sees the moving image as warped so far, and adds to the velocity.
    """
    fixed = fixed.whole or fixed  # the networks were trained on whole scans, and fail on a masked one
    body_grid = Grid.around(fixed.body_points, SPACING_MM)
    grid = Grid.from_centre(body_grid.centre, np.ceil(body_grid.size / SIZE_MULTIPLE) * SIZE_MULTIPLE, SPACING_MM)
    channels, velocity_grid = build_network_input(fixed, moving, matrix, grid), grid.with_spacing(2 * SPACING_MM)
    velocity = network(channels[None])[0].contiguous()
    for _ in range(pass_count - 1):
        velocity += network(warp_moving_channels(channels, grid, Field.from_velocity(velocity, velocity_grid))[None])[0]
    return Field.from_velocity(velocity, velocity_grid)
