"""The inverse consistency of a registration: its disagreement with one in the opposite direction."""

from dataclasses import dataclass

import numpy as np
import torch

from tissueshift.core.affine import apply_affine
from tissueshift.core.arrays import to_numpy, to_tensor
from tissueshift.core.image import Image
from tissueshift.core.metrics import compute_point_distances
from tissueshift.core.transform import Transform
from tissueshift.registration.constraints import ConstraintTerms
from tissueshift.registration.deformable import estimate_displacement_field
from tissueshift.registration.preprocessing import PreprocessedImage

MAX_BACKWARD_VOXELS = 100_000


@dataclass(frozen=True, eq=False)
class InverseConsistency:
    """A registration, and an independent registration in the opposite direction."""

    fixed: PreprocessedImage
    moving: PreprocessedImage
    forward: Transform
    backward: Transform

    @classmethod
    def from_transform(
        cls,
        fixed: PreprocessedImage,
        moving: PreprocessedImage,
        forward: Transform,
        constraints: ConstraintTerms | None = None,
    ) -> "InverseConsistency":
        """Register the images coarsely in the direction opposite to `forward`, under the `constraints` that it had.

        The numerical inverse of `forward` would be no check, because it is consistent however wrong `forward` is.
        """
        inverse, swapped = np.linalg.inv(forward.matrix), constraints and constraints.swap_images()
        field = estimate_displacement_field(moving, fixed, inverse, None, swapped, MAX_BACKWARD_VOXELS)
        return cls(fixed, moving, forward, Transform(field, inverse))

    def compute_moving_errors(self, points: np.ndarray) -> np.ndarray:
        """Return the round-trip errors (n,) in mm at `points` (n, 3) of the moving space, in LPS mm."""
        return compute_point_distances(self.forward.to_moving(self.backward.to_moving(points)), points)

    def compute_fixed_errors(self, points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the round-trip errors (...) in mm at fixed `points` (..., 3), and which of them were registered."""
        moving_points = apply_affine(self.forward.matrix, self.forward.field.transform_points(points))
        returned = apply_affine(self.backward.matrix, self.backward.field.transform_points(moving_points))
        is_registered = self.moving.contains(moving_points)
        if self.fixed.whole:
            is_registered &= self.fixed.contains(points)
        return (returned - points).norm(dim=-1), is_registered

    def build_image(self) -> Image:
        """Return the error in mm, on a coarse grid in the fixed space. It is zero outside the moving image."""
        grid = self.fixed.make_working_grid(self.fixed.find_spacing(MAX_BACKWARD_VOXELS))
        errors, is_in_moving = self.compute_fixed_errors(grid.points(self.forward.device))
        return Image(to_numpy(errors * is_in_moving), grid)

    def summarize_errors(self) -> dict[str, float]:
        """Return "mean_mm" and "p95_mm" over the part of the body in both images, or nothing if there is none."""
        points = to_tensor(self.fixed.body_points, self.forward.device)
        errors, is_in_moving = map(to_numpy, self.compute_fixed_errors(points))
        errors = errors[is_in_moving]
        return {"mean_mm": float(errors.mean()), "p95_mm": float(np.percentile(errors, 95))} if len(errors) else {}
