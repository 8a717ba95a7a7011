"""A transform of several fields, or of an inverted one, as other programs store it and as `--inverse` needs it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from tissueshift.core.affine import apply_affine
from tissueshift.core.arrays import to_numpy, to_tensor
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.transform import Transform

MAX_NODE_COUNT = 1_000_000  # of the single field that replaces a chain on a grid
POINTS_PER_BATCH = 1 << 17
DIFFERENCE_STEP_MM = 0.5  # well above the tolerance of an inversion


class ChainedField(NamedTuple):
    field: Field
    is_inverted: bool


class TransformChain(Transform):
    """The map x -> matrix @ fn(... f1(x)), for the fields or inverted fields f1 to fn.

    Points pass through each field in turn. A volume is warped through one field that is sampled for its grid.
    """

    _fields: Sequence[ChainedField]

    def __init__(self, fields: Sequence[ChainedField], matrix: np.ndarray) -> None:
        vars(self).update(_fields=fields, matrix=matrix)  # the base class is frozen

    @cached_property
    def field(self) -> Field:  # type: ignore[override]
        """All fields as one, on a grid that covers theirs."""
        grids = [field.grid for field, _ in self._fields]
        margin_mm = self._get_max_deformation()
        spacing_mm = min(float(grid.spacing.min()) for grid in grids) / 2
        return self.restrict_to(Grid.around(np.vstack([grid.corners for grid in grids]), spacing_mm, margin_mm)).field

    @property
    def device(self) -> torch.device:
        return self._fields[0].field.vectors.device

    def _get_max_deformation(self) -> float:
        return sum(float(field.vectors.abs().max()) for field, _ in self._fields)

    def restrict_to(self, grid: Grid) -> Transform:
        nodes, spacing_mm = grid, float(grid.spacing.min())
        while np.prod(nodes.shape, dtype=float) > MAX_NODE_COUNT:
            spacing_mm *= 1.05
            nodes = grid.with_min_spacing(spacing_mm).window(np.full(3, -1), grid.with_min_spacing(spacing_mm).size + 1)
        points = nodes.points(self.device)
        return Transform(Field((self._deform(points) - points).movedim(-1, 0).contiguous(), nodes), self.matrix)

    def to_moving(self, points: np.ndarray) -> np.ndarray:
        return apply_affine(self.matrix, to_numpy(self._deform(to_tensor(points, self.device))))

    def to_fixed(self, points: np.ndarray) -> np.ndarray:
        aligned = to_tensor(apply_affine(np.linalg.inv(self.matrix), points), self.device)
        return to_numpy(self._deform(aligned, backwards=True)).astype(float)

    def compute_backward_jacobians(self, points: np.ndarray) -> np.ndarray:
        perturbed = points[:, None] + DIFFERENCE_STEP_MM * np.vstack([np.eye(3), -np.eye(3)])
        forward, backward = np.split(self.to_moving(perturbed), 2, axis=1)
        return (forward - backward).swapaxes(1, 2) / (2 * DIFFERENCE_STEP_MM)

    def sample_jacobian(self, points: torch.Tensor) -> torch.Tensor:
        determinants = np.linalg.det(self.compute_backward_jacobians(to_numpy(points)))
        return to_tensor(determinants * np.sign(np.linalg.det(self.matrix)), self.device)

    def compute_normalized_positions(self, source: Grid, grid: Grid) -> torch.Tensor:
        return self.restrict_to(grid).compute_normalized_positions(source, grid)

    def warp(self, image: Image, grid: Grid) -> Image:
        return self.restrict_to(grid).warp(image, grid)

    def _deform(self, points: torch.Tensor, backwards: bool = False) -> torch.Tensor:
        """Return `points` (..., 3) mapped through the fields or, if `backwards`, through their inverses in reverse."""
        batches = list(points.reshape(-1, 3).split(POINTS_PER_BATCH))
        for field, is_inverted in self._fields[:: -1 if backwards else 1]:
            transform_points = field.transform_points if is_inverted == backwards else field.inverse_transform_points
            batches = list(map(transform_points, batches))
        return torch.cat(batches).reshape(points.shape)
