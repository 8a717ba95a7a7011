"""`apply` and `tre` with transforms from other programs, on files that are not DICOM."""

import json
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import tissueshift
from geometry import make_ball_mask, make_random_image, make_random_pose, make_random_transform, sample_points_in
from tissueshift.cli.main import main
from tissueshift.core.affine import apply_affine, make_affine
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.points import Points
from tissueshift.io.images import read_image, write_array, write_image
from tissueshift.io.points import read_points, write_points
from tissueshift.io.transforms import write_transform

GRID = Grid.from_centre(0, 30, 2)
POINTS = sample_points_in(Grid.from_centre(0, 2, 24), 0, 12)


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_transform(make_random_transform(2), "transform.h5")
    write_points(Points(POINTS), "points.csv")
    write_image(Image(7 * make_ball_mask(GRID, (4, 0, -2), 12).astype(np.uint8), GRID, True), "labels.nii.gz")


def run_apply(*arguments, output_directory="out"):
    assert main(["apply", *arguments, "--out", output_directory]) == 0
    return json.loads(Path(output_directory, "report.json").read_bytes())


def test_image_on_a_reference_equals_simpleitk():
    write_image(make_random_image(2), "image.nrrd")
    report = run_apply("transform.h5", "image.nrrd", "--reference", "labels.nii.gz")
    images = map(sitk.ReadImage, ("image.nrrd", "labels.nii.gz"))
    expected = sitk.GetArrayFromImage(sitk.Resample(*images, sitk.ReadTransform("transform.h5")))
    actual = read_image("out/carried/image.nrrd")
    assert actual.grid.matches(GRID) and np.mean(abs(actual.array - expected) < 0.1) > 0.995
    assert (report["job"], report["status"]) == ("apply", "ok")


def test_points_and_labels_return_with_inverse():
    run_apply("transform.h5", "points.csv", "labels.nii.gz")
    moved = read_points("out/carried/points.csv").positions
    assert abs(make_random_transform(2).to_moving(moved) - POINTS).max() < 0.005 < 2 < abs(moved - POINTS).max()
    files = "out/carried/points.csv", "out/carried/labels.nii.gz"
    report = run_apply("transform.h5", *files, "--inverse", "--reference", "labels.nii.gz", output_directory="back")
    assert abs(read_points("back/carried/points.csv").positions - POINTS).max() < 0.005
    original, returned = read_image("labels.nii.gz").array, read_image("back/carried/labels.nii.gz").array
    assert set(np.unique(returned)) == {0, 7} and (original != returned).sum() < 0.15 * np.count_nonzero(original)
    assert report["status"] == "ok"


def test_grid_without_reference_holds_an_object_that_moves_far():
    matrix = make_random_pose(1, 60, 500) @ make_affine([[1.13, 0.2, 0], [0, 1, 0], [0, 0, 1]])
    tissueshift.apply_transform(matrix, "labels.nii.gz", "out")
    sitk.ReadImage("out/carried/labels.nii.gz")  # ITK refuses a sheared NIfTI
    moved = read_image("out/carried/labels.nii.gz")
    corner_indices = moved.grid.to_index(apply_affine(np.linalg.inv(matrix), GRID.corners))
    assert (corner_indices >= 0).all() and (corner_indices <= moved.grid.size - 1).all()
    assert np.allclose(apply_affine(matrix, moved.grid.get_voxel_positions(moved.array).mean(0)), (4, 0, -2), atol=0.3)


def test_file_that_misses_the_reference_needs_review():
    record = tissueshift.apply_transform(make_affine(offset=300), "labels.nii.gz", "out", reference="labels.nii.gz")
    assert record.status == "review" and "--inverse" in record.findings[0]


@pytest.mark.parametrize("options", [(), ("--inverse",)])
def test_folded_field_needs_review(tmp_path, options):
    nodes = GRID.get_voxel_positions(np.ones(GRID.shape, bool)).reshape(*GRID.shape, 3)
    write_array(nodes * (-2.5, 0, 0) * np.exp(-(nodes**2).sum(-1, keepdims=True) / 150), GRID, tmp_path / "field.mha")
    report = run_apply("field.mha", "labels.nii.gz", *options)
    verdicts = {check["name"]: check["verdict"] for check in report["checks"]}
    assert report["status"] == verdicts["folded fraction around labels.nii.gz"] == "review"
    assert not options or verdicts["inversion residual in labels.nii.gz, mm"] == "review"


def test_points_outside_a_field_need_review_and_tre_says_so(tmp_path, capsys):
    grid = Grid.from_centre(0, 5, 3)
    write_array(np.ones((*grid.shape, 3)) + 0.1 * np.indices((*grid.shape, 3))[0] ** 2, grid, tmp_path / "field.nrrd")
    assert "outside the transform's field" in run_apply("field.nrrd", "points.csv")["findings"][0]
    capsys.readouterr()
    assert main(["tre", "out/carried/points.csv", "points.csv", "--transform", "field.nrrd"]) == 0
    output = capsys.readouterr()
    assert float(output.out.split(",")[-1]) == 0 and "outside the transform's field" in output.err


def test_tre_takes_a_transform_in_the_other_direction(capsys):
    sitk.WriteTransform(sitk.TranslationTransform(3, (3, 0, 4)), "shift.tfm")
    write_points(Points(POINTS + np.array([3, 0, 4])), "fixed.csv")
    for options, expected_mm in (([], 10), (["--inverse"], 0)):
        assert main(["tre", "fixed.csv", "points.csv", "--transform", "shift.tfm", *options]) == 0
        assert float(capsys.readouterr().out.split(",")[-1]) == expected_mm


def test_tract_without_a_frame_is_refused(tmp_path):
    header = "# vtk DataFile Version 3.0\ntract\nASCII\nDATASET POLYDATA\n"
    (tmp_path / "tract.vtk").write_text(f"{header}POINTS 3 float\n0 0 0 9 1 0 20 5 3\nLINES 1 4\n3 0 1 2\n")
    with pytest.raises(InputError, match="--frame ras"):
        tissueshift.apply_transform(np.eye(4), "tract.vtk", "out")
    assert not (tmp_path / "out").exists()
    assert tissueshift.apply_transform(np.eye(4), "tract.vtk", "out", frame="ras").status == "ok"


def test_earlier_result_and_its_files_are_protected(capsys):
    run_apply("transform.h5", "points.csv")
    assert main(["apply", "transform.h5", "points.csv", "--out", "out"]) == 2
    assert main(["apply", "transform.h5", "out/carried/points.csv", "--out", "out", "--replace"]) == 2
    assert "belongs to the result" in capsys.readouterr().err
    run_apply("transform.h5", "labels.nii.gz", "--replace")
