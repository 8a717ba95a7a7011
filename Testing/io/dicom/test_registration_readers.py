"""The exported REG, as readers from other projects see it."""

import base64
import importlib.util
import json
import subprocess

import numpy as np
import pytest
import SimpleITK as sitk

from dicom_files import require_program, write_series
from geometry import make_random_pose, make_waves, sample_points_in
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.record import Record
from tissueshift.core.transform import Transform
from tissueshift.io.dicom.export import export_registration
from tissueshift.io.scans import read_scan

GRID = Grid.from_centre((5, -8, 3), (12, 14, 10), (8, 7, 6))
TRANSFORM = Transform.from_field(Field((4 * make_waves(GRID, 1, 3)).contiguous(), GRID), make_random_pose(1, 20, 200))


@pytest.fixture
def registration_path(tmp_path):
    write_series(tmp_path / "ct")
    write_series(tmp_path / "mr", modality="MR", FrameOfReferenceUID="2.25.3")
    sources = (read_scan(tmp_path / name).source for name in ("ct", "mr"))
    export_registration(tmp_path / "REG.dcm", TRANSFORM, *sources, Record("register", "cpu"))
    return tmp_path / "REG.dcm"


def assert_field_is_the_transform(vectors, origin, spacing):
    """`vectors` (k, j, i, 3) lie on LPS axes, and ITK interpolates them."""
    image = sitk.GetImageFromArray(vectors.astype(float), isVector=True)
    image.SetOrigin(list(origin))
    image.SetSpacing(list(spacing))
    field, points = sitk.DisplacementFieldTransform(image), sample_points_in(GRID, 0)
    assert np.allclose(
        [field.TransformPoint(point) for point in points.tolist()], TRANSFORM.to_moving(points), atol=0.01
    )


@require_program("dcm2json")
def test_dcmtk_decodes_the_frames_and_the_field(registration_path):
    dataset = json.loads(subprocess.run(["dcm2json", registration_path], check=True, capture_output=True).stdout)
    (item,) = (item for item in dataset["00640002"]["Value"] if "00640005" in item)
    assert (dataset["00200052"]["Value"], item["00640003"]["Value"]) == (["2.25.2"], ["2.25.3"])
    (grid,) = item["00640005"]["Value"]
    assert grid["00200037"]["Value"] == [1, 0, 0, 0, 1, 0]
    vectors = np.frombuffer(base64.b64decode(grid["00640009"]["InlineBinary"]), "<f4")
    shape = (*grid["00640007"]["Value"][::-1], 3)
    assert_field_is_the_transform(vectors.reshape(shape), grid["00200032"]["Value"], grid["00640008"]["Value"])


@pytest.mark.skipif(not importlib.util.find_spec("cerr"), reason="pycerr is not installed.")
def test_cerr_imports_the_frames_and_the_field(registration_path):
    from cerr.plan_container import PlanC, loadDcmReg

    (deformation,) = loadDcmReg(str(registration_path), PlanC()).deform
    parameters, positions = deformation.deformParams, deformation.imagePositionPatientV[::-1]
    assert (parameters["baseFrameOfReferenceUID"], parameters["movFrameOfReferenceUID"]) == ("2.25.2", "2.25.3")
    vectors = np.moveaxis(deformation.dvfMatrix, 2, 0)[::-1]  # it orders the slices from the head, in centimetres
    spacing = 10 * deformation.dx, 10 * deformation.dy, positions[1, 2] - positions[0, 2]
    assert_field_is_the_transform(vectors, positions[0], spacing)
