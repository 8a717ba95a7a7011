"""A transform as a file stores it: a sequence of matrices and displacement fields. Only evaluating it loads torch."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from tissueshift.core.affine import apply_affine, fit_rigid_transform, make_affine
from tissueshift.core.arrays import Device, to_numpy, to_tensor
from tissueshift.core.grid import Grid
from tissueshift.core.provenance import Source

if TYPE_CHECKING:
    from tissueshift.core.transform import Transform

FIT_NODE_COUNT = 17  # along each axis, from which a field's linear part is estimated
AFFINE_TOLERANCE_MM = 0.005
MIN_DETERMINANT = 1e-6


@dataclass(frozen=True, eq=False)
class Displacements:
    """The map x -> x + u(x), or its inverse. u is trilinear, and its edge values are replicated outside the grid."""

    vectors: np.ndarray  # (k, j, i, 3), float32, LPS mm, finite
    grid: Grid
    is_inverted: bool = False
    is_defined: np.ndarray | None = None  # (k, j, i): false where the file has NaN; None if it has none

    def find_undefined(self, points: np.ndarray) -> np.ndarray:
        """Return whether u is extrapolated at each of `points` (n, 3), in LPS mm.

        A field that is zero on all its faces is defined outside its grid too.
        """
        indices = self.grid.to_index(points).round()
        nearest = indices.clip(0, self.grid.size - 1)
        faces = (self.vectors[(slice(None),) * axis + (end,)] for axis in range(3) for end in (0, -1))
        is_undefined = (indices != nearest).any(1) & any(abs(face).max() > AFFINE_TOLERANCE_MM for face in faces)
        if self.is_defined is not None:
            is_undefined |= ~self.is_defined[tuple(nearest.astype(int).T[::-1])]
        return np.asarray(is_undefined)


type Step = np.ndarray | Displacements  # an array is a 4x4 matrix in LPS mm


@dataclass(frozen=True, eq=False)
class StoredTransform:
    """The map from the fixed space to the moving space that applies `steps` in order."""

    steps: tuple[Step, ...]
    # The remaining attributes are known only for a DICOM REG.
    source: Source | None = None
    fixed_frame_uid: str = ""
    moving_frame_uid: str = ""
    is_reversed: bool = False  # whether its registered frame of reference is the moving one
    findings: tuple[str, ...] = ()  # why it may not belong to the images that it was read for

    @classmethod
    def from_transform(cls, transform: Transform) -> StoredTransform:
        """Return a copy of `transform`."""
        field = transform.field
        return cls((Displacements(to_numpy(field.vectors.movedim(0, -1)), field.grid), transform.matrix))

    @property
    def matrix(self) -> np.ndarray:
        """The product (4x4) of the linear steps."""
        matrices = [step for step in self.steps if isinstance(step, np.ndarray)]
        return functools.reduce(np.matmul, matrices[::-1], np.eye(4))

    @property
    def is_linear(self) -> bool:
        return not any(isinstance(step, Displacements) and step.vectors.any() for step in self.steps)

    def invert(self) -> StoredTransform:
        """Return the map from the moving space to the fixed space."""
        steps = tuple(
            np.linalg.inv(step) if isinstance(step, np.ndarray) else replace(step, is_inverted=not step.is_inverted)
            for step in self.steps[::-1]
        )
        return StoredTransform(
            steps, self.source, self.moving_frame_uid, self.fixed_frame_uid, not self.is_reversed, self.findings
        )

    def to_transform(self, device: Device = "cpu") -> Transform:
        """Return the same map as a `Transform` on `device`. Its field may fold."""
        from tissueshift.core.field import Field
        from tissueshift.core.transform import Transform
        from tissueshift.core.transform_chain import ChainedField, TransformChain

        # Each field is expressed in the fixed space, so that all matrices can follow the last field.
        fields, matrix = list[ChainedField](), np.eye(4)
        for step in self.steps:
            if isinstance(step, np.ndarray):
                matrix = step @ matrix
                continue
            field = Field(to_tensor(np.moveaxis(step.vectors, -1, 0), device), step.grid)
            if not np.array_equal(matrix, np.eye(4)):
                field = field.apply_affine(np.linalg.inv(matrix))
            fields.append(ChainedField(field, step.is_inverted))
        if len(fields) > 1 or any(is_inverted for _, is_inverted in fields):
            return TransformChain(fields, matrix)
        return Transform(fields[0].field if fields else Transform.identity(device).field, matrix)


def split_displacements(vectors: np.ndarray, grid: Grid) -> tuple[Displacements, np.ndarray]:
    """Return a field and a 4x4 matrix that, applied in this order, equal the field `vectors` on its `grid`.

    A field that includes the alignment of two scanners can be neither inverted nor extrapolated reliably in one piece.

    Args:
        vectors: (k, j, i, 3) in LPS mm. A vector that is not finite takes its nearest finite neighbour's deformation;
            at least one must be finite.
        grid: the grid of `vectors`.
    """
    is_defined = np.isfinite(vectors).all(-1)
    matrix = _fit_linear_part(vectors, is_defined, grid)
    inverse, deformation = np.linalg.inv(matrix), np.empty(vectors.shape, np.float32)
    plane_points = grid.to_world(np.moveaxis(np.indices((1, *grid.shape[1:]))[::-1, 0], 0, -1))
    for k, plane in enumerate(vectors):
        points = plane_points + k * grid.index_to_world[:3, 2]
        deformation[k] = apply_affine(inverse, points + np.where(is_defined[k, ..., None], plane, 0)) - points
    if is_defined.all():
        return Displacements(deformation, grid), matrix
    from scipy import ndimage

    nearest = ndimage.distance_transform_edt(~is_defined, grid.spacing[::-1], False, True)
    return Displacements(deformation[tuple(nearest)], grid, is_defined=is_defined), matrix


def _fit_linear_part(vectors: np.ndarray, is_defined: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the affine map on the faces of the grid if there is one, and otherwise the best rigid map."""
    axes = [np.unique(np.linspace(0, count - 1, FIT_NODE_COUNT).round().astype(int)) for count in grid.size]
    indices = np.stack(np.meshgrid(*axes), -1).reshape(-1, 3)
    if not is_defined.all():
        indices = np.argwhere(is_defined)[:: 1 + int(is_defined.sum()) // len(indices), ::-1]
    points = grid.to_world(indices)
    targets = points + vectors[tuple(indices.T[::-1])]
    if is_defined.all():
        is_on_face = ((indices == 0) | (indices == grid.size - 1)).any(1)
        if (targets == points)[is_on_face].all():
            return np.eye(4)
        rows = np.column_stack([points, np.ones(len(points))])[is_on_face]
        solution = np.linalg.lstsq(rows, targets[is_on_face], rcond=None)[0]
        is_affine = abs(rows @ solution - targets[is_on_face]).max() <= AFFINE_TOLERANCE_MM
        if is_affine and abs(np.linalg.det(solution[:3])) > MIN_DETERMINANT:
            return make_affine(solution[:3].T, solution[3])
    return fit_rigid_transform(np.stack([points, targets]))
