"""MNI space: the ICBM 2009a template, the NeuralShift landmarks in it, and the AC-PC coordinate system.

Coordinates are LPS millimetres, so +x is left and +y is posterior. This module does not load torch.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tissueshift.core import RESOURCES_DIRECTORY
from tissueshift.core.affine import make_affine
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.points import Points

if TYPE_CHECKING:
    import torch

X_SIGN_BY_SIDE = {"left": 1.0, "right": -1.0}
MIDLINE_TOLERANCE_MM = 3.0  # tissue this near to the midline belongs to both sides

# The landmarks of the NeuralShift paper, on the left side. The paper gives names only, so the positions are estimates.
LANDMARKS = {
    "P1 frontal operculum": (50, -18, 4),
    "P2 posterior insula": (40, 22, 8),
    "P3 aqueduct": (0, 30, -10),
    "P4 superior frontal": (18, -30, 54),
    "P5 corpus callosum": (0, 15, 27),
    "P6 optic tract": (19, 11, -11),
}
IS_ON_MIDLINE = np.array([position[0] == 0 for position in LANDMARKS.values()])

# The anterior commissure, the posterior commissure, and an interhemispheric point above them.
COMMISSURE_NAMES = ("AC", "PC", "IH")
TEMPLATE_COMMISSURES = np.array([[0.0, -2, -4], [0, 25, -2], [0, 8, 50]])
AC_PC_DISTANCE_RANGE_MM = (15, 40)
MIN_IH_DISTANCE_MM = 10  # from the AC-PC line


@dataclass(frozen=True)
class Template:
    grid: Grid  # symmetric about the midline
    brain: Image  # the skull-stripped T1
    mask: Image  # the fraction of each voxel that is brain


@functools.cache
def load_template() -> Template:
    with np.load(RESOURCES_DIRECTORY / "Templates" / "icbm2009a.npz") as arrays:
        grid = Grid(arrays["brain"].shape, arrays["index_to_world"])
        return Template(grid, *(Image(arrays[name] / np.float32(255), grid) for name in ("brain", "mask")))


@functools.cache
def get_field_grid() -> Grid:
    """Return the grid on which the shift is predicted: the template's, at twice its spacing."""
    grid = load_template().grid
    return grid.with_spacing(2 * grid.spacing)


def get_volume_grid(volume: torch.Tensor) -> Grid:
    """Return the grid on which `volume` (..., k, j, i) covers the template's extent."""
    grid = load_template().grid
    return grid.with_spacing(grid.spacing * grid.size / volume.shape[:-4:-1])


def mirror_for_side(volume: torch.Tensor, side: str) -> torch.Tensor:
    """Convert `volume` (..., channels, k, j, i) from a left resection to one on `side`, or back.

    A volume with three channels is a vector field, whose x component is negated too.
    """
    if side == "left":
        return volume
    mirrored = volume.flip(-1)
    if volume.shape[-4] == 3:
        mirrored[..., 0, :, :, :] *= -1
    return mirrored


def get_landmark_positions(side: str) -> np.ndarray:
    """Return the MNI positions (6, 3) of the `LANDMARKS` on `side` and on the midline."""
    return np.array(list(LANDMARKS.values())) * (X_SIGN_BY_SIDE[side], 1, 1)


def get_template_landmarks() -> Points:
    """Return the ten landmarks of both sides in MNI space, named like "P1L frontal operculum" and "P3 aqueduct"."""
    positions = {
        name if is_on_midline else name.replace(" ", f"{side[0].upper()} ", 1): get_landmark_positions(side)[index]
        for index, (name, is_on_midline) in enumerate(zip(LANDMARKS, IS_ON_MIDLINE, strict=True))
        for side in X_SIGN_BY_SIDE
    }
    return Points(np.array(list(positions.values())), tuple(positions))


def extract_commissures(points: Points, label: str) -> np.ndarray:
    """Return the positions (3, 3) of AC, PC and IH, which `points` gives by name or else in that order.

    `label` names the parameter in the `InputError` that implausible points raise.
    """
    names = [name.strip().upper() for name in points.names]
    if all(names.count(name) == 1 for name in COMMISSURE_NAMES):
        positions = points.positions[[names.index(name) for name in COMMISSURE_NAMES]]
    elif len(points) == 3 and not points.unplaced and not set(names) & set(COMMISSURE_NAMES):
        positions = points.positions
    else:
        raise InputError(
            f"{label} must have three points, named AC, PC and IH or unnamed in that order; "
            f"got {len(points)}" + f" named {', '.join(points.names[:5])}" * any(names) + "."
        )
    to_pc, to_ih = positions[1:] - positions[0]
    distance_mm, (lower, upper) = np.linalg.norm(to_pc), AC_PC_DISTANCE_RANGE_MM
    if not lower <= distance_mm <= upper:
        raise InputError(
            f"AC and PC in {label} must be {lower} to {upper} mm apart; got {distance_mm:.0f} mm. "
            "Check the points and their order."
        )
    if (ih_distance_mm := np.linalg.norm(np.cross(to_pc, to_ih)) / distance_mm) < MIN_IH_DISTANCE_MM:
        raise InputError(
            f"IH in {label} must be at least {MIN_IH_DISTANCE_MM} mm from the AC-PC line; got {ih_distance_mm:.1f} mm. "
            "Place it on the midline, well above that line."
        )
    return positions


def compute_commissure_transform(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the rigid 4x4 matrix that aligns the AC-PC axes of `source` with those of `target`.

    Both hold the positions (3, 3) of AC, PC and IH.
    """
    return _compute_acpc_matrix(target) @ np.linalg.inv(_compute_acpc_matrix(source))


def _compute_acpc_matrix(commissures: np.ndarray) -> np.ndarray:
    """Return the 4x4 matrix from AC-PC coordinates, with their origin at the mid-commissural point, to the world."""
    to_pc, to_ih = commissures[1:] - commissures[0]
    left = np.cross(to_pc, to_ih)
    axes = np.column_stack([left, to_pc, np.cross(left, to_pc)])
    return make_affine(axes / np.linalg.norm(axes, axis=0), commissures[:2].mean(0))
