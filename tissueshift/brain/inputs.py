"""Validation of BrainShift's inputs. This module does not load torch, so that invalid input is refused quickly."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tissueshift.brain.cavity import check_plan_inputs
from tissueshift.brain.template import X_SIGN_BY_SIDE, extract_commissures
from tissueshift.core.affine import LPS_TO_RAS, apply_affine
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.mesh import Mesh
from tissueshift.core.points import fits_when_flipped
from tissueshift.core.provenance import prefix_errors
from tissueshift.io.frames import make_frame_error

if TYPE_CHECKING:
    from tissueshift.brain.parameters import BrainParameters

MIN_SIDE_OFFSET_MM = 10.0  # a centroid this near to the centre of the T1 belongs to neither hemisphere


def check_brain_inputs(parameters: BrainParameters) -> None:
    """Raise `InputError` for an implausible plan, or for inputs that contradict each other or the anatomy."""
    check_plan_inputs(parameters)
    if parameters.intraop_acpc is not None and parameters.intraop is None:
        raise InputError("intraop_acpc (--intraop-acpc) was given without intraop (--intraop); give the MRI too.")
    _check_assumed_frames(parameters)
    _check_commissures(parameters)


def _check_assumed_frames(parameters: BrainParameters) -> None:
    """Refuse files without a declared coordinate frame where the anatomy does not support the default of LPS.

    If the head is near the origin, a file lies inside it both as LPS and as RAS, but in opposite hemispheres.
    """
    grid, paths = parameters.t1.grid, parameters.provenance.paths
    inputs = [(item.name, item.content, item.positions) for item in parameters.carry if item.is_frame_assumed]
    for path, points in zip(paths.get("observed", ()), parameters.observed or (), strict=False):
        if points.is_frame_assumed:
            inputs.append((str(path), points, points.positions))
    for name, content, positions in inputs:
        if positions is None or not fits_when_flipped(positions, grid):
            continue
        lps_offset_mm, ras_offset_mm = _compute_lateral_offsets(positions, grid, parameters.side)
        if lps_offset_mm < -MIN_SIDE_OFFSET_MM and ras_offset_mm > 0:
            raise make_frame_error(name, f"it lies on the operated side ({parameters.side}) only as RAS")
        if isinstance(content, Mesh) and not lps_offset_mm > max(ras_offset_mm, 0) + MIN_SIDE_OFFSET_MM:
            raise make_frame_error(name, "it lies inside the T1 both as RAS and as LPS")


def _compute_lateral_offsets(positions: np.ndarray, grid: Grid, side: str) -> tuple[float, float]:
    """Return the offset in mm of the centroid of `positions` from the centre of `grid` towards `side`: LPS, RAS."""
    centroid, sign = positions.mean(0), X_SIGN_BY_SIDE[side]
    return sign * (centroid[0] - grid.centre[0]), sign * (apply_affine(LPS_TO_RAS, centroid)[0] - grid.centre[0])


def _check_commissures(parameters: BrainParameters) -> None:
    """Refuse implausible commissures, and a file without a declared frame in which AC is posterior to PC as LPS."""
    for name, points, scan in (
        ("acpc", parameters.acpc, parameters.t1),
        ("intraop_acpc", parameters.intraop_acpc, parameters.intraop),
    ):
        if scan is None or points is None:
            continue
        paths = parameters.provenance.paths.get(name, [])
        with prefix_errors(*paths):
            anterior, posterior, _ = extract_commissures(points, parameters.get_declarations()[name].label)
        if points.is_frame_assumed and anterior[1] > posterior[1] and fits_when_flipped(points.positions, scan.grid):
            raise make_frame_error(paths[0] if paths else name, "AC is anterior to PC only as RAS")
