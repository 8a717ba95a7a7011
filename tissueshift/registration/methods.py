"""The registry of `register`'s methods. Given the rigid alignment, each returns a field and the matrix after it.

The solvers are imported inside the functions, so that listing the methods does not load torch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from tissueshift.core.parameters import Method

if TYPE_CHECKING:
    import numpy as np

    from tissueshift.core.field import Field
    from tissueshift.registration.alignment import Alignment


def _run_deformable(alignment: Alignment) -> tuple[Field, np.ndarray]:
    from tissueshift.registration.deformable import estimate_displacement_field

    fixed, moving, matrix, field = alignment.fixed, alignment.moving, alignment.matrix, alignment.field
    return estimate_displacement_field(fixed, moving, matrix, field, candidates=[field] if field else []), matrix


def _run_affine(alignment: Alignment) -> tuple[Field, np.ndarray]:
    import numpy as np

    from tissueshift.core.affine import make_affine
    from tissueshift.core.transform import Transform
    from tissueshift.registration.deformable import make_zero_field
    from tissueshift.registration.linear import estimate_linear_transform

    matrix = alignment.matrix
    if alignment.field:
        points = alignment.overlap_points.astype(float)
        targets = Transform(alignment.field, matrix).to_moving(points)
        solution = np.linalg.lstsq(np.column_stack([points, np.ones(len(points))]), targets, rcond=None)[0]
        matrix = make_affine(solution[:3].T, solution[3])
    matrix = estimate_linear_transform(alignment.fixed, alignment.moving, is_affine=True, initial_matrix=matrix)
    return make_zero_field(alignment.fixed), matrix


def _run_rigid(alignment: Alignment) -> tuple[Field, np.ndarray]:
    from tissueshift.registration.deformable import make_zero_field

    return alignment.field or make_zero_field(alignment.fixed), alignment.matrix


METHODS: dict[str, Method[Callable[[Alignment], tuple[Field, np.ndarray]]]] = {
    "deformable": Method(_run_deformable, "rigid alignment, then a displacement field"),
    "affine": Method(_run_affine, "12 degrees of freedom"),
    "rigid": Method(_run_rigid, "rotation and translation"),
}
