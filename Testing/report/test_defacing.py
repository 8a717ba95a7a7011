"""No report picture depends on the face, and the anatomy that a reader checks stays visible."""

import base64
import io
import json
import re
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
from scipy import ndimage

from tissueshift.brain import figures as brain_figures
from tissueshift.brain.job import predict_shift
from tissueshift.core import RESOURCES_DIRECTORY
from tissueshift.core.arrays import to_numpy
from tissueshift.core.defacing import compute_omitted_region
from tissueshift.core.figures import SliceFigure
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.record import Record
from tissueshift.core.transform import Transform
from tissueshift.core.views import OMITTED_COLOUR, VIEW_PIXELS
from tissueshift.io.images import read_image
from tissueshift.registration import figures as registration_figures
from tissueshift.registration.job import RegistrationResult
from tissueshift.registration.parameters import RegistrationParameters
from tissueshift.report.rendering import render_figure

GRID = Grid.from_centre((0, 0, -90), (110, 80, 120), 4)
POINTS = to_numpy(GRID.points())
# LPS mm, with the head's centre at the origin.
FACE_POINTS = {"nose": (0, -112, -20), "lips": (0, -80, -60), "eye": (30, -78, 5), "ear": (82, 0, -10)}


def create_ellipsoid(centre, radii):
    return np.linalg.norm((POINTS - centre) / radii, axis=-1) < 1


def create_body(has_trunk=False):
    body = create_ellipsoid(0, (78, 98, 110)) | create_ellipsoid((0, 10, -250), (55, 55, 230))
    for centre in FACE_POINTS.values():
        body |= create_ellipsoid(centre, 16)
    return body | (has_trunk & create_ellipsoid((0, 10, -330), (190, 110, 200)))


def is_omitted(region, point):
    return region.array[tuple(region.grid.to_index(np.array(point)).round().astype(int)[::-1])] > 0.5


@pytest.mark.parametrize("has_trunk", [False, True])
@pytest.mark.parametrize(("background", "tissue"), [(-1000, 40), (0, 300), (20, 300)])
def test_face_is_omitted_and_brain_and_chest_wall_are_not(has_trunk, background, tissue):
    region = compute_omitted_region(Image(np.where(create_body(has_trunk), tissue, background), GRID))
    assert all(is_omitted(region, point) for point in FACE_POINTS.values())
    assert not any(is_omitted(region, point) for point in [(0, 0, 0), (50, 0, 20), (0, 60, 20)])
    assert is_omitted(region, (0, -95, -310)) != has_trunk


def test_face_is_omitted_on_a_bright_background():
    voxels = np.where(create_body(), 3000, 2000) * ~create_ellipsoid(0, 45)
    scan = Image(voxels[55:115, 8:72, 25:85], GRID.window((25, 8, 55), (85, 72, 115)))
    region = compute_omitted_region(scan)
    assert all(is_omitted(region, point) for point in FACE_POINTS.values())
    assert not is_omitted(region, (0, 0, 0))


def test_an_ear_at_the_edge_of_the_field_of_view_is_omitted():
    voxels = np.where(create_body() | create_ellipsoid((82, 0, -10), (16, 45, 45)), 300, 0)
    region = compute_omitted_region(Image(voxels[..., :77], GRID.window((0, 0, 0), (77, 80, 120))))
    assert is_omitted(region, FACE_POINTS["ear"]) and not is_omitted(region, (50, 0, 20))


def test_skull_stripped_brain_is_shown_whole():
    assert not compute_omitted_region(Image(100 * create_ellipsoid(0, (70, 85, 65)), GRID)).array.any()


def decode_pictures(figures):
    pictures = [render_figure(figure) for figure in figures.values() if isinstance(figure, SliceFigure)]
    return np.array(
        [np.array(PIL.Image.open(io.BytesIO(picture.content)))[:VIEW_PIXELS] for picture in pictures], float
    )


def test_registration_pictures_do_not_depend_on_the_nose():
    scans = [
        Image(np.where(create_body() | create_ellipsoid(tip, 14), 40, -1000), GRID)
        for tip in ((0, -125, -20), (0, -122, -38))
    ]
    results = (
        RegistrationResult(
            Transform.identity(),
            scan,
            Record("register", "cpu"),
            RegistrationParameters(fixed=scan, moving=scan),
            uncertainty=scan,
        )
        for scan in scans
    )
    first, second = (decode_pictures(registration_figures.list_figures(result)) for result in results)
    assert first.max() > 120
    assert np.array_equal(first, second)


def test_brain_pictures_show_nothing_outside_the_brain():
    t1 = read_image(RESOURCES_DIRECTORY / "Samples" / "colin27.nii.gz")
    result = predict_shift(t1, "left", device="cpu")
    distance_mm = ndimage.distance_transform_edt(
        (result.mask.array | result.resection.array) == 0, t1.grid.spacing[::-1]
    )
    outside = replace(t1, array=200 * (distance_mm > 12).astype(np.uint8))
    estimate = replace(result.estimate, brain=replace(result.estimate.brain, t1=outside))
    figures = brain_figures.list_figures(
        replace(
            result,
            shifted=outside,
            estimate=estimate,
            parameters=replace(result.parameters, intraop=replace(outside)),
        )
    )
    (frame,) = json.loads(re.search('json">(.*)</script>', render_figure(next(iter(figures.values()))).html)[1])[
        "frames"
    ]
    for volume in (volume for layer in frame["images"] for volume in layer):
        assert np.asarray(PIL.Image.open(io.BytesIO(base64.b64decode(volume["data"])))).max() < 100
    pictures = decode_pictures(figures)
    assert len(pictures) == 5
    assert not (pictures.min(-1) > 220).any()
    visible_fractions = (abs(pictures - 255 * np.array(OMITTED_COLOUR)).max(-1) > 12).mean((1, 2))
    assert visible_fractions.min() > 0.15
