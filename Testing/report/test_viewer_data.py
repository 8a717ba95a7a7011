"""The data that a report's viewer embeds: its size is bounded, and it holds nothing of a face."""

import base64
import io
import json
import re
import zlib
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tissueshift.contour.figures import list_figures as list_contour_figures
from tissueshift.core.arrays import to_numpy
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.masks import crop_mask
from tissueshift.core.mesh import Mesh
from tissueshift.core.segmentation import Segmentation
from tissueshift.core.viewer import Outline, ScalarMap, Viewer, ViewerFrame, build_pair_viewer
from tissueshift.registration.figures import list_pair_figures
from tissueshift.report import viewer as viewer_module
from tissueshift.report.viewer import render_viewer
from tissueshift.report.viewer_encoding import IntensityScale, encode_shape

HEAD_GRID = Grid.from_centre((0, -10, -20), (60, 76, 70), 4)
HEAD_POINTS = to_numpy(HEAD_GRID.points())
NOSE_TIPS = (0, -125, -20), (0, -120, -42)


def extract_data(viewer):
    return json.loads(re.search('type="application/json">(.*)</script>', render_viewer(viewer).html)[1])


def find_viewer(figures):
    (viewer,) = (figure for figure in figures.values() if isinstance(figure, Viewer))
    return viewer


def decode_mask(shape):
    bits = np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(shape["data"])), np.uint8), bitorder="little")
    size, to_index = shape["size"], np.vstack([np.reshape(shape["toIndex"], (3, 4)), (0, 0, 0, 1)])
    return Image(bits[: np.prod(size)].reshape(size[::-1]) > 0, Grid(tuple(size[::-1]), np.linalg.inv(to_index)))


def create_head(nose_tip):
    """Return a CT of a head, and the mask of its skin's outline."""
    parts = [((0, 0, 0), (78, 98, 110)), ((0, -108, -25), 16), (nose_tip, 14)]
    body = np.any([np.linalg.norm((HEAD_POINTS - centre) / radii, axis=-1) < 1 for centre, radii in parts], 0)
    return Image(np.where(body, 40 + 20 * np.sin(HEAD_POINTS[..., 0]), -1000), HEAD_GRID), crop_mask(body, HEAD_GRID)


def test_no_image_outline_or_map_depends_on_the_nose():
    contents = []
    for tip in NOSE_TIPS:
        scan, body = create_head(tip)
        skin_points = body.grid.get_voxel_positions(body.array)
        outlines = [Outline("Body", (0, 1, 0), body), Outline.from_points("Skin", (0, 1, 0), skin_points, True)]
        contents.append(extract_data(build_pair_viewer(scan, scan, outlines=outlines, maps=[ScalarMap("a", scan, 9)])))
    assert contents[0] == contents[1]
    (frame,) = contents[0]["frames"]
    assert all(shape["bounds"][0][1] > -80 for shape in frame["shapes"])
    mosaic = np.asarray(PIL.Image.open(io.BytesIO(base64.b64decode(frame["images"][0][0]["data"]))))
    assert (mosaic > 100).sum() * HEAD_GRID.voxel_volume > 1e6  # a litre of the interior remains


def test_without_a_ct_the_outline_of_a_head_is_left_out():
    scan, body = create_head(NOSE_TIPS[0])
    dose = Image(1.0 * (np.linalg.norm(HEAD_POINTS, axis=-1) < 30), HEAD_GRID)
    outlines = [Outline("Body", (0, 1, 0), body, True), Outline("GTV", (1, 0, 0), crop_mask(dose.array > 0, HEAD_GRID))]
    for fixed, expected in ((None, ["GTV"]), (dose, ["GTV"]), (scan, ["Body", "GTV"])):
        (frame,) = find_viewer(list_pair_figures(fixed, None, outlines=outlines)).frames.values()
        assert [outline.name for outline in frame.outlines] == expected


def test_contour_map_defaces_every_phase_and_a_doubtful_mr(mapped_abdomen):
    result, contents = mapped_abdomen, []
    for tip in NOSE_TIPS:
        scan, body = create_head(tip)
        segments = result.phases[result.reference].contours.segments
        contours = Segmentation((replace(segments[0], mask=body), *segments[1:]), HEAD_GRID)
        phase = replace(result.phases[result.reference], contours=contours)
        head_result = replace(
            result,
            phases=dict.fromkeys(result.phases, phase),
            record=replace(result.record, findings=["The registration failed."]),
            parameters=replace(result.parameters, mr=scan, phases=dict.fromkeys(result.phases, scan)),
        )
        contents.append(extract_data(find_viewer(list_contour_figures(head_result))))
    assert contents[0] == contents[1]


def test_contour_map_embeds_the_exact_contours_of_each_phase(mapped_abdomen):
    data = extract_data(find_viewer(list_contour_figures(mapped_abdomen)))
    assert data["outlines"][0]["isTarget"] and data["omitted"] == [None, None]
    assert [frame["name"] for frame in data["frames"]] == list(mapped_abdomen.phases)
    for frame in data["frames"]:
        segments = {segment.name: segment for segment in mapped_abdomen.phases[frame["name"]].contours.segments}
        for outline, shape in zip(data["outlines"], frame["shapes"], strict=False):
            actual, expected = decode_mask(shape), segments[outline["name"]].mask.pad()
            assert np.array_equal(actual.array, expected.array) and actual.grid.matches(expected.grid)


def test_noise_and_many_phases_and_structures_stay_within_the_budgets(monkeypatch):
    budgets = {"OVERVIEW_BYTES": 100_000, "DETAIL_BYTES": 60_000, "OUTLINE_BYTES": 60_000}
    for name, value in (budgets | {"MAX_SHAPE_COUNT": 60, "MAX_DETAIL_COUNT": 2}).items():
        monkeypatch.setattr(viewer_module, name, value)
    grid, generator = Grid.from_centre(0, 48, 2), np.random.default_rng(0)
    noise = Image(generator.integers(-1000, 1000, grid.shape), grid)
    outlines = [Outline(str(index), (1, 0, 0), Image(noise.array > 0, grid), index > 40) for index in range(50)]
    frames = {str(index): ViewerFrame(noise, None, outlines) for index in range(6)}
    data = extract_data(Viewer(grid=grid, frames=frames, initial_frame="0", moving=noise))
    assert len(json.dumps(data)) < 4 / 3 * sum(budgets.values()) + 30_000
    assert data["excludedCount"] == 40 and [outline["name"] for outline in data["outlines"]][:2] == ["41", "42"]
    assert all(shape for frame in data["frames"] for shape in frame["shapes"])


def test_the_budgets_leave_room_for_the_rest_of_the_page():
    byte_count = viewer_module.OVERVIEW_BYTES + viewer_module.DETAIL_BYTES + viewer_module.OUTLINE_BYTES
    assert 4 / 3 * (byte_count + viewer_module.MAP_VOXELS[1]) <= 10e6


def test_a_mesh_is_coarsened_to_its_budget_and_keeps_its_extent():
    generator = np.random.default_rng(0)
    mesh = Mesh(generator.uniform(-50, 50, (3000, 3)), generator.integers(0, 3000, (6000, 2)))
    shape = encode_shape(mesh, None, 8000)
    assert len(base64.b64decode(shape["data"])) <= 8000 and shape["cellCount"] > 100
    assert np.array(shape["bounds"]) == pytest.approx(np.array([[-50] * 3, [50] * 3]), abs=1)


@given(st.tuples(*[st.integers(1, 14)] * 3), st.integers(1, 3000))
def test_a_reduced_image_keeps_its_values_at_their_positions(size, max_voxel_count):
    grid = Grid.from_centre((5, -3, 2), size, (1, 1.5, 4))

    def evaluate_ramp(grid):
        return 110 + to_numpy(grid.points()) @ [2, -3, 2]

    scale = IntensityScale((0, 255), (0, 255), (0, 255), False)
    codes = scale.quantize_image(Image(evaluate_ramp(grid), grid), max_voxel_count)
    assert codes.array.size <= max_voxel_count and abs(codes.array - evaluate_ramp(codes.grid)).max() < 0.6


@pytest.mark.parametrize("value", [0, 7, np.nan])
def test_a_constant_image_and_an_empty_structure_can_be_shown(value):
    grid = Grid.from_centre(0, (9, 8, 1), 2)
    array = np.full(grid.shape, value, np.float32)
    array[0, 0, :2] = np.nan_to_num(value), np.inf
    empty = Outline("Empty", (1, 0, 0), Image(np.zeros(grid.shape, bool), grid), True)
    (frame,) = extract_data(build_pair_viewer(Image(array, grid), None, outlines=[empty]))["frames"]
    assert frame["shapes"] == [None] and len(frame["images"][0]) == 1
