"""`register` with an initial transform or a region of interest, on known motions."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats
from scipy.spatial.transform import Rotation

from coarse_abdomen import downsample_image
from tissueshift.cli.main import main
from tissueshift.core.affine import apply_affine, make_affine
from tissueshift.core.arrays import to_numpy, to_tensor
from tissueshift.core.errors import InputError
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.sampling import sample_volume
from tissueshift.core.transform import Transform
from tissueshift.io.images import write_image
from tissueshift.io.transforms import read_transform
from tissueshift.registration.job import register_images
from tissueshift.registration.uncertainty import RADIUS_PER_DEVIATION, RadiusMap

DEGREES = (2.0, -3.0, 4.0)
POSE = make_affine(Rotation.from_euler("xyz", DEGREES, degrees=True).as_matrix(), (10, -8, 15))
LIVER_SHIFT_MM = np.array([0.0, 4.0, 14.0])


@pytest.fixture(scope="module")
def fixed(abdomen):
    return downsample_image(abdomen.phases["ct_50"])


@pytest.fixture(scope="module")
def moving(fixed):
    return Image(fixed.array, fixed.grid.apply_affine(POSE))


@pytest.fixture(scope="module")
def points(abdomen):
    return abdomen.true_contours["ct_50"].segments[0].interior_points


def measure_errors(result, points, expected):
    """Return the errors and the radii at `points`."""
    radii = sample_volume(result.uncertainty.to_tensor(), result.uncertainty.grid, to_tensor(points))
    return np.linalg.norm(result.transform.to_moving(points) - expected, axis=1), to_numpy(radii[0])


def test_rigid_keeps_a_transform_that_is_slightly_off_and_its_radii_cover_the_error(fixed, moving, points):
    approved = POSE @ make_affine(offset=(0, 0, 5))
    result = register_images(fixed, moving, method="rigid", initial_transform=approved)
    assert np.allclose(result.transform.to_moving(points), apply_affine(approved, points), atol=1e-3)
    errors, radii = measure_errors(result, points, apply_affine(POSE, points))
    assert (errors < radii).all()
    assert not any("initial transform" in finding for finding in result.record.findings)
    rigid = result.record.metrics["rigid"]
    centre = np.array(rigid["centre_mm"])
    assert rigid["rotation_degrees"] == pytest.approx(DEGREES, abs=1e-3)
    assert rigid["translation_mm"] == pytest.approx(apply_affine(approved, centre) - centre, abs=1e-3)
    assert result.record.metrics["initial_transform"]["distance_mm"] == pytest.approx(5, abs=0.5)


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [(np.linalg.inv(POSE), "probably reversed"), (POSE @ make_affine(offset=(15, 0, 20)), "agree clearly better")],
)
def test_a_wrong_transform_that_is_kept_gives_review_with_its_cause(fixed, moving, matrix, cause):
    assert cause in register_images(fixed, moving, method="rigid", initial_transform=matrix).record.findings[0]


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [
        (make_affine(offset=(0, 0, -600)), "probably reversed"),
        (np.eye(4), "do not overlap"),
        (make_affine(np.diag([-1, 1, 1]), (0, 0, 600)), "mirrors"),
        (make_affine(1000 * np.eye(3)), "scales volumes"),
        (np.eye(3), "4x4"),
    ],
)
def test_an_unusable_transform_is_refused(fixed, matrix, cause):
    distant = Image(fixed.array, fixed.grid.apply_affine(make_affine(offset=(0, 0, 600))))
    with pytest.raises(InputError, match=cause):
        register_images(fixed, distant, initial_transform=matrix)


def test_the_command_refines_a_rough_itk_transform(fixed, moving, points, tmp_path):
    write_image(fixed, tmp_path / "fixed.nrrd")
    write_image(moving, tmp_path / "moving.nrrd")
    sitk.WriteTransform(sitk.TranslationTransform(3, (5, 0, 5)), str(tmp_path / "rough.tfm"))
    paths = [str(tmp_path / name) for name in ("fixed.nrrd", "moving.nrrd", "rough.tfm", "result")]
    assert main(["register", *paths[:2], "--initial-transform", paths[2], "--out", paths[3]]) == 0
    mapped = read_transform(tmp_path / "result/transform.h5").to_moving(points)
    assert np.linalg.norm(mapped - apply_affine(POSE, points), axis=1).mean() < 1


@pytest.mark.parametrize("method", ["rigid", "affine", "deformable"])
def test_a_deformable_transform_is_kept_or_is_the_start(fixed, moving, points, method):
    grid = fixed.grid.with_spacing(20)
    bump = 8 * torch.exp(-(grid.points() / 90).square().sum(-1))
    truth = Transform(Field(torch.stack([0 * bump, 0 * bump, bump]), grid), POSE)
    result = register_images(truth.warp(moving, fixed.grid), moving, method=method, initial_transform=truth)
    errors, _ = measure_errors(result, points, truth.to_moving(points))
    assert errors.mean() < {"rigid": 0.01, "affine": 4, "deformable": 1.5}[method]
    assert not any("initial transform" in finding for finding in result.record.findings)


def test_a_region_of_interest_follows_an_organ_that_moves_against_the_body(abdomen, fixed, moving, points):
    organs = abdomen.true_contours["ct_50"].resample(fixed.grid)
    is_moved = ndimage.binary_dilation(organs.segments[0].to_array(fixed.grid), iterations=2)
    vectors = to_tensor(LIVER_SHIFT_MM[:, None, None, None] * is_moved)
    deformed = Transform(Field(vectors, fixed.grid)).warp(fixed, fixed.grid)
    expected = apply_affine(POSE, points + LIVER_SHIFT_MM)
    assert measure_errors(register_images(deformed, moving, method="rigid"), points, expected)[0].mean() > 8

    result = register_images(deformed, moving, method="rigid", roi=organs, roi_structures="liver")
    errors, radii = measure_errors(result, points, expected)
    assert errors.mean() < 2
    assert np.median(radii) < 10
    assert result.record.status == "ok"
    assert result.record.metrics["roi"]["structures"] == ["Liver"]
    spleen_points = organs.segments[1].interior_points
    errors, radii = measure_errors(result, spleen_points, apply_affine(POSE, spleen_points))
    assert errors.mean() > 10
    assert (errors < radii).mean() > 0.9


def test_an_unusable_region_of_interest_is_refused(abdomen, fixed, moving):
    organs = abdomen.true_contours["ct_50"]
    with pytest.raises(InputError, match=r"names 'Heart', but the structures are 'Liver', 'Spleen'"):
        register_images(fixed, moving, roi=organs, roi_structures="Heart")
    with pytest.raises(InputError, match="add --roi"):
        register_images(fixed, moving, roi_structures="Liver")
    with pytest.raises(InputError, match="is empty"):
        register_images(fixed, moving, roi=replace(organs, segments=()))
    distant = Image(np.ones((9, 9, 9), np.uint8), Grid.from_centre((0, 0, 900), 9, 5), is_label=True)
    with pytest.raises(InputError, match=r"0\.0 mL inside the fixed image"):
        register_images(fixed, moving, roi=distant)


@given(st.floats(1, 20), st.floats(0, 60))
def test_an_offset_radius_holds_95_percent_of_a_gaussian_error(radius_mm, distance_mm):
    radii = RadiusMap(torch.full((1, 1, 1, 1), radius_mm), Grid.from_centre(0, 1, 1))
    widened_mm, deviation_mm = (
        float(radii.add_offset(torch.tensor(distance_mm)).values),
        radius_mm / RADIUS_PER_DEVIATION,
    )
    coverage = stats.ncx2.cdf((widened_mm / deviation_mm) ** 2, 3, (distance_mm / deviation_mm) ** 2)
    assert coverage == pytest.approx(0.95, abs=0.015)


def test_the_command_takes_identity_as_the_pose_of_the_headers(fixed, tmp_path, capsys):
    write_image(fixed, tmp_path / "fixed.nrrd")
    write_image(Image(fixed.array, fixed.grid.apply_affine(make_affine(offset=(0, 0, 600)))), tmp_path / "distant.nrrd")
    paths = [str(tmp_path / name) for name in ("fixed.nrrd", "distant.nrrd", "result")]
    assert main(["register", *paths[:2], "--initial-transform", "identity", "--out", paths[2]]) == 2
    assert "do not overlap" in capsys.readouterr().err
