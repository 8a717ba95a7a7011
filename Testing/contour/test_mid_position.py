"""The mid-position CT, against breathing that is known."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tissueshift.contour.itv import compute_projections
from tissueshift.contour.mid_position import _compute_median, compute_mid_position_ct, compute_mid_position_fields
from tissueshift.core.affine import make_affine
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image

GRID = Grid.from_centre(0, (40, 36, 70), (2, 2, 1.5))
STRETCHES = {"0%": 0.3, "25%": 0.1, "50%": 0.0, "75%": 0.15, "90%": 0.25}
WEIGHTS = dict(zip(STRETCHES, (0.175, 0.25, 0.25, 0.2, 0.125), strict=True))
APEX_MM = 45.0  # tissue moves away from this height, in proportion to its distance


def render_ct(stretch, grid=GRID):
    """Return a ball of soft tissue in a cylinder of lung."""
    x, y, z = np.moveaxis(grid.points().numpy(), -1, 0)
    distance_mm = np.sqrt(x**2 + y**2 + (APEX_MM + (z - APEX_MM) / (1 + stretch)) ** 2)
    lung = np.where(np.hypot(x, y) < 28, -400, -1000)
    return Image((lung + 500 / (1 + np.exp(distance_mm - 10))).round().astype(np.int16), grid)


def compute_mid_position(phases):
    grid = Grid.from_centre(0, (12, 12, 30), 8)
    heights = grid.points()[..., 2] - APEX_MM
    fields = {
        name: Field(torch.stack([0 * heights, 0 * heights, heights / (1 + stretch) - heights]), grid)
        for name, stretch in STRETCHES.items()
        if name != "50%"
    }
    average, mip = compute_projections(phases.values(), GRID)
    return compute_mid_position_ct(phases, compute_mid_position_fields(fields, WEIGHTS, "50%"), average, mip), average


def measure_error_hu(image):
    expected = render_ct(sum(WEIGHTS[name] * stretch for name, stretch in STRETCHES.items()))
    return abs(image.array - expected.array).max()


def test_the_anatomy_is_sharp_at_its_time_weighted_mean_position():
    mid_position, average = compute_mid_position({name: render_ct(stretch) for name, stretch in STRETCHES.items()})
    assert measure_error_hu(mid_position) < 20 and measure_error_hu(average) > 100  # the steepest edge has 110 HU/mm


def test_an_artefact_in_one_phase_and_another_grid_leave_no_trace():
    phases = {name: render_ct(stretch) for name, stretch in STRETCHES.items()}
    phases["25%"].array[30:40] = np.roll(phases["25%"].array, 8, 0)[30:40]
    flipped = render_ct(STRETCHES["75%"], GRID.apply_affine(make_affine(np.diag([-1.0, 1, -1]))))
    phases["75%"] = Image(flipped.array.astype(np.float32), flipped.grid)
    assert measure_error_hu(compute_mid_position(phases)[0]) < 20


@given(st.integers(2, 13))
def test_the_median_is_numpys(count):
    values = np.random.default_rng(count).integers(-32768, 32768, (count, 500)).astype(np.int16)
    assert _compute_median(list(values.copy())) == pytest.approx(np.floor(np.median(values, 0)))
