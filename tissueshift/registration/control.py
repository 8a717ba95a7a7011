"""The radii of a transform that the images did not determine everywhere: a kept one, or one for a region of interest.

The error network knows only the solver's results. Such a transform is therefore compared with a control registration,
which is the default deformable one, and its radius is the control's, widened by the distance between the two.
"""

import numpy as np
import torch

from tissueshift.core.affine import apply_affine
from tissueshift.core.sampling import resample_volume
from tissueshift.core.transform import Transform
from tissueshift.registration.alignment import Alignment
from tissueshift.registration.consistency import InverseConsistency
from tissueshift.registration.deformable import estimate_displacement_field
from tissueshift.registration.preprocessing import PreprocessedImage
from tissueshift.registration.uncertainty import RadiusMap, estimate_uncertainty


def estimate_aligned_uncertainty(
    network: torch.nn.Module, alignment: Alignment, consistency: InverseConsistency, is_linear: bool
) -> RadiusMap:
    """Return the radii of `consistency.forward`, on a grid that covers the fixed image.

    Args:
        network: the error network.
        alignment: the pose from which the registration started.
        consistency: the registration in both directions. Its fixed image is restricted to `alignment.roi`.
        is_linear: whether the method estimates no deformation.
    """
    fixed, moving, forward, roi = consistency.fixed, consistency.moving, consistency.forward, alignment.roi
    if alignment.is_kept or (roi and is_linear):
        radii = _compare_with_control(network, fixed, moving, alignment.fitted_matrix, forward)
    else:
        radii = estimate_uncertainty(network, consistency)
    if not (roi and fixed.whole):
        return radii
    outside = _compare_with_control(network, fixed.whole, moving, alignment.body_matrix, forward)
    outside_values = resample_volume(outside.values, outside.grid, radii.grid, antialias=False)
    is_inside = roi.contains(radii.grid.points(forward.device))
    return RadiusMap(torch.where(is_inside, radii.values, outside_values), radii.grid)


def _compare_with_control(
    network: torch.nn.Module,
    fixed: PreprocessedImage,
    moving: PreprocessedImage,
    matrix: np.ndarray,
    forward: Transform,
) -> RadiusMap:
    """Return the radii of `forward`, from a deformable registration of the images that starts at `matrix` (4x4)."""
    control = Transform(estimate_displacement_field(fixed, moving, matrix), matrix)
    radii = estimate_uncertainty(network, InverseConsistency.from_transform(fixed, moving, control))
    first, second = (
        apply_affine(transform.matrix, transform.field.resample(radii.grid).transform_grid_points())
        for transform in (forward, control)
    )
    return radii.add_offset((first - second).norm(dim=-1))
