"""The contour sample case: a generated MR with contours, and a 4D-CT of the same abdomen with its true contours."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from tissueshift.core.affine import make_affine
from tissueshift.core.arrays import to_numpy
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.segmentation import Segmentation
from tissueshift.core.transform import Transform
from tissueshift.simulation.contour.anatomy import ORGANS, generate_anatomy
from tissueshift.simulation.contour.pairs import (
    add_noise,
    draw_breathing_velocity,
    draw_repositioning_velocity,
    render_ct,
    render_mr,
)

BREATH_DEPTHS_MM = {"ct_00": 15.0, "ct_25": 7.0, "ct_50": 0.0}
# The MR is from another scanner, with another origin and orientation.
TO_MR = make_affine(Rotation.from_euler("xyz", (3, -2, 5), degrees=True).as_matrix(), (25, -40, 120))


@dataclass(frozen=True)
class ContourSample:
    mr: Image
    contours: Segmentation
    phases: dict[str, Image]
    true_contours: dict[str, Segmentation]


def generate_contour_sample(
    seed: int = 0,
    breath_hold_mm: float = 0.0,
    belt_mm: float = 0.0,
    body_scale: ArrayLike = 1.0,
    depths_mm: Mapping[str, float] = BREATH_DEPTHS_MM,
) -> ContourSample:
    """Return the sample for `seed`, without changing torch's global generator.

    Args:
        seed: Determines the anatomy, the motion and the contrast.
        breath_hold_mm: The depth of inspiration in the MR.
        belt_mm: How far a compression belt indents the abdomen in the CTs.
        body_scale: The size factor of the patient, one value or one for each axis.
        depths_mm: The depth of inspiration in each phase, by its name.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        anatomy = generate_anatomy("cpu")
        anatomy = replace(anatomy, grid=anatomy.grid.apply_affine(make_affine(np.diag(np.broadcast_to(body_scale, 3)))))
        coarse_grid = anatomy.grid.with_spacing(6)
        breath = draw_breathing_velocity(anatomy.cavity, anatomy.grid, 1.0)
        repositioning = Field(
            draw_repositioning_velocity(coarse_grid, torch.device("cpu")) / 2
            + belt_mm * _compute_belt_displacement(coarse_grid),
            coarse_grid,
        )
        mr_volume, ct_volume = add_noise(render_mr(anatomy), False), add_noise(render_ct(anatomy), True)

    mr, ct, labels = (
        Image(to_numpy(volume[0]).astype(np.int16), anatomy.grid.apply_affine(TO_MR))
        for volume in (mr_volume, ct_volume, anatomy.organs * (anatomy.organs <= len(ORGANS)))
    )
    unnamed = Segmentation.from_labels(labels)
    named = tuple(replace(segment, name=name) for segment, name in zip(unnamed.segments, ORGANS, strict=True))
    contours = Segmentation(named, unnamed.grid)

    ct_grid = Grid.from_centre((0, 0, -10), (150, 116, 88), (2.5, 2.5, 3.0))
    motions = {
        name: Transform(
            Field.from_velocity(
                Field((depth - breath_hold_mm) * breath, anatomy.grid).resample(coarse_grid).vectors, coarse_grid
            ).then(repositioning),
            TO_MR,
        )
        for name, depth in depths_mm.items()
    }
    return ContourSample(
        mr,
        contours,
        {name: motion.warp(ct, ct_grid) for name, motion in motions.items()},
        {name: contours.warp(motion, ct_grid) for name, motion in motions.items()},
    )


def _compute_belt_displacement(grid: Grid) -> torch.Tensor:
    """Return the displacement (3, k, j, i) from the compressed to the free abdomen, per mm of indentation."""
    x, y, z = grid.points().unbind(-1)
    falloff = (-(x / 130).square() - ((y + 100) / 110).square() - ((z + 20) / 90).square()).exp()
    return torch.stack([-x / 200 * falloff, -falloff, -z / 200 * falloff])
