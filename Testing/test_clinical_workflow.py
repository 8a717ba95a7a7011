"""One command takes a clinic's DICOM export to files that other programs accept."""

import json
import subprocess

import numpy as np
import pytest
from pydicom import dcmread

from dicom_files import list_validator_errors, require_program
from tissueshift.cli.main import main
from tissueshift.core.metrics import compute_dice
from tissueshift.io.images import read_image
from tissueshift.io.segmentations import read_segmentation
from tissueshift.simulation.contour.dicom_export import write_sample_export

PHASES = {"0%": "ct_00", "25%": "ct_25", "50%": "ct_50"}


@pytest.fixture(scope="module")
def export(abdomen, tmp_path_factory):
    write_sample_export(abdomen, directory := tmp_path_factory.mktemp("export"))
    return directory


@pytest.fixture(scope="module")
def result(export, tmp_path_factory):
    directory = tmp_path_factory.mktemp("result")
    inputs = [word for flag in ("--mr", "--contours", "--ct", "--initial-transform") for word in (flag, str(export))]
    options = ["--margins", "5,5,9", "--gate", "25-50%", "--mid-position", "--out", str(directory)]
    assert main(["contour", "map", *inputs, *options]) == 0
    return directory


def read_masks(path):
    contours = read_segmentation(path)
    return {segment.name: segment.to_array(contours.grid) for segment in contours.segments}


def test_the_result_is_complete_and_in_the_planning_frame(result, export):
    ct = dcmread(export / "CT/50/CT_001.dcm")
    names = [f"{kind}_{phase}" for kind in ("RS", "REG") for phase in PHASES]
    for name in (*names, "RS_ITV", "RS_MidP", "mid_position/CT_0001", "mip/CT_0001"):
        dataset = dcmread(result / f"dicom/{name}.dcm")
        assert (dataset.PatientID, dataset.FrameOfReferenceUID) == (ct.PatientID, ct.FrameOfReferenceUID)
    volumes = {item.ROIName for item in dcmread(result / "dicom/RS_ITV.dcm").StructureSetROISequence}
    assert {"Tumour_ITV", "Tumour_PTV", "Tumour_ITV_25-50", "Tumour_PTV_25-50"} < volumes
    page = (result / "report.html").read_text("utf-8")
    assert "Sign-off" in page and ct.PatientID not in page and len(page) < 15e6
    assert "initial_transform" in json.loads((result / "report.json").read_text())["metrics"]


def test_the_gated_and_the_whole_itv_match_the_truth(result, abdomen):
    masks = read_masks(result / "planning_volumes.seg.nrrd")
    truth = [contours.segments[-1].to_array(contours.grid) for contours in abdomen.true_contours.values()]
    assert compute_dice(masks["Tumour_ITV"], np.any(truth, 0)) > 0.8
    assert compute_dice(masks["Tumour_ITV_25-50"], np.any(truth[1:], 0)) > 0.8
    assert masks["Tumour_ITV_25-50"].sum() < 0.9 * masks["Tumour_ITV"].sum()


@require_program("dciodvfy")
def test_the_validator_accepts_every_series(result):
    paths = [*result.glob("dicom/*.dcm"), *result.glob("dicom/*/*_0001.dcm")]
    assert len(paths) == 11 and [error for path in paths for error in list_validator_errors(path)] == []


@require_program("plastimatch")
@pytest.mark.parametrize(
    ("structure_set", "series", "image", "segmentation"),
    [
        ("RS_ITV", "{export}/CT/50", None, "planning_volumes"),
        ("RS_MidP", "{result}/dicom/mid_position", "mid_position_ct", "mid_position"),
    ],
)
def test_plastimatch_reads_the_same_voxels(result, export, tmp_path, structure_set, series, image, segmentation):
    series = series.format(export=export, result=result)
    command = ["plastimatch", "convert", "--input", result / f"dicom/{structure_set}.dcm", "--referenced-ct", series]
    subprocess.run([*command, "--output-prefix", tmp_path, "--prefix-format", "nrrd"], check=True, capture_output=True)
    for name, mask in read_masks(result / f"{segmentation}.seg.nrrd").items():
        assert compute_dice(read_image(tmp_path / f"{name}.nrrd").array > 0, mask) > 0.99, name
    if image:
        command = ["plastimatch", "convert", "--input", series, "--output-img", tmp_path / "ct.nrrd"]
        subprocess.run(command, check=True, capture_output=True)
        converted, expected = read_image(tmp_path / "ct.nrrd"), read_image(result / f"{image}.nrrd")
        assert converted.grid.matches(expected.grid) and abs(converted.array - expected.array).max() <= 0.5
