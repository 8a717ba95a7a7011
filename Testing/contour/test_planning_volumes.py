"""Margins by structure and axis, gated ITVs, excursions and widened ITVs, on shapes whose answers are known."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from geometry import make_ball_mask
from tissueshift.contour.itv import add_margin, compute_projections, widen_itv
from tissueshift.contour.planning_volumes import compute_planning_volumes
from tissueshift.contour.volume_plan import plan_volumes
from tissueshift.core.affine import make_affine
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.masks import crop_mask
from tissueshift.core.segmentation import Segment, Segmentation

GRID = Grid.from_centre(0, (61, 61, 41), (1, 1, 2))
SHIFTS_MM = {"0%": (2, -6, -12), "25%": (1, -3, -4), "50%": (0, 0, 0), "75%": (0, -1, -6)}


def make_segment(name, mask, grid=GRID, **attributes):
    return Segment(name, 1, (1, 0, 0), crop_mask(mask, grid), **attributes)


def make_block(name, volume_ml, **attributes):
    return make_segment(
        name, np.ones((1, 1, volume_ml), bool), Grid.from_centre(0, (volume_ml, 1, 1), 10), **attributes
    )


def make_phases():
    return {
        phase: Segmentation(
            (
                make_segment("Liver", make_ball_mask(GRID, shift, 15)),
                make_segment("GTV", make_ball_mask(GRID, shift, 6), segment_id="g", interpreted_type="GTV"),
            ),
            GRID,
        )
        for phase, shift in SHIFTS_MM.items()
    }


def measure_extent_mm(segment):
    return np.ptp(segment.mask.grid.get_voxel_positions(segment.mask.array), axis=0)


def list_margins(segments, *settings):
    return [structure.margin_mm[2] for structure in plan_volumes(segments, ["ct"], *settings).structures]


@pytest.mark.parametrize(
    "axes",
    [np.diag([1, 1, 2]), np.diag([-1, 1, -2]), [[0, 0, 2], [1, 0, 0], [0, -1, 0]]],
    ids=["head", "feet", "sagittal"],
)
@pytest.mark.parametrize("margin_mm", [(2, 4, 8), (0, 0, 6), (4, 2, 0)])
def test_a_margin_follows_the_patients_axes(axes, margin_mm):
    grid = Grid.from_centre(0, 25, 1).apply_affine(make_affine(np.array(axes, float)))
    segment = make_segment("GTV", np.pad([[[True]]], 12), grid)
    assert measure_extent_mm(add_margin(segment, grid, margin_mm)) == pytest.approx(2 * np.array(margin_mm))


@given(st.integers(0, 1000), st.tuples(*[st.sampled_from([0.0, 1.5, 4.0, 7.0])] * 3))
def test_an_oblique_margin_holds_its_ellipsoid_and_little_more(seed, margin_mm):
    rng = np.random.default_rng(seed)
    rotation = Rotation.from_rotvec(rng.normal(size=3) * rng.choice([0.001, 0.1, 1])).as_matrix()
    grid = Grid.from_centre(0, 19, rng.uniform(1.2, 2.5, 3)).apply_affine(make_affine(rotation))
    mask = add_margin(make_segment("GTV", np.pad([[[True]]], 9), grid), grid, margin_mm).to_array(grid)
    directions = rng.normal(size=(3000, 3))
    offsets = directions / np.linalg.norm(directions, axis=1)[:, None] * margin_mm * rng.uniform(0.5, 0.99, (3000, 1))
    indices = (grid.to_index(offsets) + rng.uniform(-0.45, 0.45, (3000, 3))).round().astype(int)
    assert mask[tuple(indices.T[::-1])].all()
    voxel_extent_mm = abs(grid.index_to_world[:3, :3]).sum(1)
    assert (abs(grid.get_voxel_positions(mask)) <= margin_mm + voxel_extent_mm).all()


def test_a_plain_margin_goes_to_the_targets_and_the_note_names_the_others():
    segments = [
        make_block("Liver", 1500),
        make_block("GTV", 200),
        make_block("SpinalCord", 30),
        make_block("Boost", 150),
    ]
    assert list_margins(segments, 5) == [0, 5, 0, 0]
    assert "'Liver', 'SpinalCord', 'Boost'" in plan_volumes(segments, ["ct"], 5).notes[0]
    assert list_margins(segments, 5, {"spinal cord": 3, "Boost": (1, 2, 4), "gtv": 0}) == [0, 0, 3, 4]
    assert list_margins(segments, 0, "5,5,8") == [0, 8, 0, 0]
    assert plan_volumes(segments, ["ct"]).notes == ()


def test_without_a_recognized_target_no_possible_one_loses_the_margin():
    labels = [make_block("Label 1", 1500), make_block("Label 2", 300), make_block("Label 3", 20)]
    assert list_margins(labels, 5) == [0, 5, 5]
    organs = [make_block("Liver", 1500), make_block("Spleen", 200)]
    assert list_margins(organs, 5) == [5, 5]
    assert "added to 'Liver', 'Spleen'" in plan_volumes(organs, ["ct"], 5).notes[0]
    assert list_margins([organs[0], make_block("GTV", 20, interpreted_type="ORGAN")], 5) == [0, 5]


@pytest.mark.parametrize(
    ("margin_mm", "margins", "message"),
    [
        (0, ["2,5"], "LR,AP,SI"),
        (0, ["GTV=51"], "from 0 to 50"),
        (0, ["GTV=nan"], "from 0 to 50"),
        (0, ["GTV=-1"], "from 0 to 50"),
        (0, ["CTV=5"], "names 'CTV', but the structures with a volume are 'Liver', 'GTV'"),
        (5, ["5,5,8"], "the targets two margins"),
        (0, ["GTV=5", "gtv=6"], "two margins"),
    ],
)
def test_an_unusable_margin_is_refused(margin_mm, margins, message):
    with pytest.raises(InputError, match=message):
        plan_volumes([make_block("Liver", 1500), make_block("GTV", 20)], ["ct"], margin_mm, margins)


def test_each_volume_is_named_typed_and_measured():
    phases, radii = make_phases(), Image(np.full((2, 2, 2), 3.1, np.float32), Grid.from_centre(0, 2, 100))
    plan = plan_volumes(phases["50%"].segments, phases, 0, ["2,3,4", "Liver=1"], ["25-50%"])
    volumes = compute_planning_volumes(phases, GRID, plan, dict.fromkeys(phases, radii))
    named, rows = {segment.name: segment for segment in volumes.named.segments}, {r["name"]: r for r in volumes.rows}
    assert list(named) == list(rows)
    assert list(named) == [
        *("Liver_ITV", "Liver_PRV", "Liver_ITV_25-50", "Liver_PRV_25-50"),
        *("GTV_ITV", "GTV_PTV", "GTV_ITV_25-50", "GTV_PTV_25-50", "GTV_ITV_U95"),
    ]
    assert [named[name].interpreted_type for name in ("GTV_ITV", "GTV_PTV", "GTV_PTV_25-50")] == ["GTV", "PTV", "PTV"]
    assert len({(segment.segment_id, segment.colour) for segment in volumes.named.segments[4:]}) == 5
    masks = {phase: contours.segments[1].to_array(GRID) for phase, contours in phases.items()}
    assert np.array_equal(named["GTV_ITV"].to_array(GRID), np.any(list(masks.values()), 0))
    assert np.array_equal(named["GTV_ITV_25-50"].to_array(GRID), masks["25%"] | masks["50%"])
    assert measure_extent_mm(named["GTV_PTV"]) - measure_extent_mm(named["GTV_ITV"]) == pytest.approx([4, 6, 8])
    assert measure_extent_mm(named["GTV_ITV_U95"]) - measure_extent_mm(named["GTV_ITV"]) == pytest.approx([6, 6, 4])
    assert [segment.name for segment in volumes.itv.segments] == ["Liver", "GTV"]
    assert np.array_equal(volumes.itv.segments[1].to_array(GRID), named["GTV_PTV"].to_array(GRID))
    keys = "excursion_lr_mm", "excursion_ap_mm", "excursion_si_mm"
    assert [rows["GTV_ITV"][key] for key in keys] == pytest.approx([2, 6, 12])
    assert [rows["GTV_PTV_25-50"][key] for key in keys] == pytest.approx([1, 3, 4])
    assert (rows["GTV_PTV"]["margin_si_mm"], rows["GTV_ITV"]["margin_si_mm"]) == (4, 0)


@given(st.integers(0, 1000))
def test_the_widened_itv_is_the_union_of_each_phases_local_balls(seed):
    rng, grid = np.random.default_rng(seed), Grid.from_centre(0, (16, 15, 12), (1.5, 2, 2.5))
    masks = [make_ball_mask(grid, rng.uniform(-8, 8, 3), 3.5) for _ in range(2)]
    radii = [rng.uniform(0, 7, grid.shape).astype(np.float32) for _ in masks]
    phases = [(make_segment("GTV", mask, grid), Image(values, grid)) for mask, values in zip(masks, radii, strict=True)]
    actual = widen_itv(make_segment("GTV", masks[0] | masks[1], grid), phases, grid).to_array(grid)
    centres = np.vstack([grid.get_voxel_positions(mask) for mask in masks])
    distances = np.linalg.norm(grid.get_voxel_positions(np.ones(grid.shape, bool))[:, None] - centres, axis=-1)
    excess = (distances - np.concatenate([values[mask] for mask, values in zip(masks, radii, strict=True)])).min(1)
    assert actual.ravel()[excess < -1e-3].all() and not actual.ravel()[excess > 1e-3].any()


def test_a_structure_that_is_missing_on_a_phase_keeps_the_others():
    phases = make_phases()
    empty = make_segment("GTV", np.zeros(GRID.shape, bool))
    phases["0%"] = replace(phases["0%"], segments=(phases["0%"].segments[0], empty))
    plan = plan_volumes(phases["50%"].segments, phases, 3, gates="0%")
    rows = {row["name"]: row for row in compute_planning_volumes(phases, GRID, plan).rows}
    assert rows["GTV_ITV"]["excursion_si_mm"] == pytest.approx(6) and rows["GTV_ITV_0"]["volume_ml"] == 0


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_the_mip_is_the_maximum_of_the_phases(dtype):
    values = np.random.default_rng(0).integers(-1024, 3000, (3, *GRID.shape)).astype(dtype)
    _, mip = compute_projections([Image(array, GRID) for array in values], GRID)
    assert mip.array.dtype == np.int16 and np.array_equal(mip.array, values.max(0))


def test_the_volumes_need_no_torch():
    code = "import sys, tissueshift.contour.planning_volumes; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
