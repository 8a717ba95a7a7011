"""Motion management from a DICOM export, and `contour itv` on the result that it saves."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from pydicom import dcmread

from dicom_files import list_validator_errors, require_program, write_series
from geometry import make_ball_mask
from tissueshift.cli.main import main
from tissueshift.contour.itv import add_margin
from tissueshift.contour.job import map_contours
from tissueshift.contour.motion_parameters import ItvParameters
from tissueshift.contour.saved_result import read_saved_result
from tissueshift.contour.saved_volumes import recompute_volumes
from tissueshift.core.errors import InputError
from tissueshift.core.image import Image
from tissueshift.core.masks import crop_mask
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Segment, Segmentation
from tissueshift.io.dicom.export import export_structure_set
from tissueshift.io.dicom.referenced_scan import find_referenced_ct
from tissueshift.io.images import read_image, write_image
from tissueshift.io.scans import read_contours, read_phases, read_scan
from tissueshift.io.segmentations import read_segmentation, write_segmentation
from tissueshift.report.itvs import recompute_itvs
from tissueshift.simulation.contour.dicom_export import write_sample_export

DERIVED_SERIES = {"average": "average_ct.nrrd", "mip": "mip_ct.nrrd", "mid_position": "mid_position_ct.nrrd"}


@pytest.fixture(scope="module")
def directory(abdomen, tmp_path_factory):
    """A directory with the DICOM `export` and its `result`."""
    directory = tmp_path_factory.mktemp("motion")
    write_sample_export(abdomen, export := directory / "export")
    inputs = ["--mr", export, "--contours", export, "--ct", export, "--out", directory / "result"]
    options = "--method pipeline --structures Spleen Tumour --margins 5,5,8 --gate 25-50% --mid-position"
    assert main(["contour", "map", *map(str, inputs), *options.split()]) == 0
    return directory


@pytest.fixture
def saved(directory, tmp_path):
    """A copy of the result that a test may edit."""
    return shutil.copytree(directory / "result", tmp_path / "saved", ignore=shutil.ignore_patterns("dicom", "*.h5"))


def get_masks(contours):
    return {segment.name: segment.to_array(contours.grid) for segment in contours.segments}


def assert_equal_masks(actual, expected):
    assert list(actual) == list(expected) and all(np.array_equal(actual[name], expected[name]) for name in expected)


def recompute(result_directory, **settings):
    volumes, record = recompute_volumes(read_saved_result(result_directory), ItvParameters(**settings))
    return get_masks(volumes.named), record


def edit_tumour(path, edit):
    """Replace the tumour with the segments that `edit` returns, and save as Slicer does: cropped to the segments."""
    contours = read_segmentation(path)
    spleen, tumour = contours.segments
    segments = (*edit(tumour, contours.grid), spleen)
    indices = contours.grid.to_index(np.vstack([segment.mask.grid.corners for segment in segments])).round()
    write_segmentation(Segmentation(segments, contours.grid.window(indices.min(0), indices.max(0) + 1)), path)


def test_the_structure_set_and_the_files_hold_the_same_volumes(directory):
    result, ct = directory / "result", read_scan(directory / "export/CT/50")
    exported = read_contours(result / "dicom/RS_ITV.dcm", ct).content
    named = get_masks(read_segmentation(result / "planning_volumes.seg.nrrd"))
    assert list(named) == ["Spleen_ITV", *(f"Tumour_{k}" for k in ("ITV", "PTV", "ITV_25-50", "PTV_25-50", "ITV_U95"))]
    assert_equal_masks(get_masks(exported), named)
    assert exported.segments[2].interpreted_type == "PTV"
    expected = {"Spleen": named["Spleen_ITV"], "Tumour": named["Tumour_PTV"]}
    assert_equal_masks(get_masks(read_segmentation(result / "itv.seg.nrrd")), expected)


def test_the_excursions_are_those_of_the_true_motion(directory, abdomen):
    metrics = json.loads((directory / "result/report.json").read_text())["metrics"]
    true_centroids = [contours.segments[4].centroid for contours in abdomen.true_contours.values()]
    gated = next(row for row in metrics["planning_volumes"] if row["gate"])
    for entry, centroids in ((metrics["structures"][1], true_centroids), (gated, true_centroids[1:])):
        actual = [entry[f"excursion_{axis}_mm"] for axis in ("lr", "ap", "si")]
        assert actual == pytest.approx(np.ptp(centroids, axis=0), abs=3)
    expected = np.average(true_centroids, 0, (1, 2, 1))
    assert np.linalg.norm(metrics["mid_position"]["structures"][1]["centroid_mm"] - expected) < 3.5
    assert gated["excursion_si_mm"] < 0.7 * metrics["structures"][1]["excursion_si_mm"]


def test_the_derived_series_hold_their_images_and_are_never_phases(directory):
    result = directory / "result"
    for name, file_name in DERIVED_SERIES.items():
        series, image = read_scan(result / "dicom" / name).content, read_image(result / file_name)
        assert series.grid.matches(image.grid) and np.array_equal(series.array, image.array)
    mid_position = read_scan(result / "dicom/mid_position")
    contours = read_contours(result / "dicom/RS_MidP.dcm", mid_position)
    assert contours.source.drawn_on == mid_position.source.series_uid
    assert_equal_masks(get_masks(contours.content), get_masks(read_segmentation(result / "mid_position.seg.nrrd")))
    phases, excluded = read_phases(directory)
    assert (list(phases), len(excluded)) == (["0%", "25%", "50%"], 3)
    paths = [directory / "export/CT/00", directory / "export/CT/50", *map(result.joinpath, DERIVED_SERIES.values())]
    assert list(read_phases(paths)[0]) == ["0%", "50%"]


@require_program("dciodvfy")
def test_the_validator_accepts_the_series_and_structure_sets(directory):
    for name in (*(f"{series}/CT_0002.dcm" for series in DERIVED_SERIES), "RS_ITV.dcm", "RS_MidP.dcm"):
        assert (name, list_validator_errors(directory / "result/dicom" / name)) == (name, [])


def test_the_command_applies_new_settings_and_leaves_the_result_unchanged(directory, tmp_path, capsys):
    result, ct = directory / "result", read_scan(directory / "export/CT/50")
    contents = {path: path.read_bytes() for path in result.rglob("*") if path.is_file()}
    assert main(["contour", "itv", str(result), "--margin", "3", "--gate", "50-0%", "--out", str(tmp_path)]) == 0
    assert main(["contour", "itv", str(result), "--margin", "3", "--out", str(result), "--replace"]) == 2
    assert "belongs to the result" in capsys.readouterr().err
    assert contents == {path: path.read_bytes() for path in result.rglob("*") if path.is_file()}
    named = read_segmentation(tmp_path / "planning_volumes.seg.nrrd")
    masks, exported = get_masks(named), read_contours(tmp_path / "dicom/RS_ITV.dcm", ct)
    phases = [get_masks(read_segmentation(result / f"phases/{name}/contours.seg.nrrd")) for name in ("0%", "50%")]
    assert np.array_equal(masks["Tumour_ITV_50-0"], phases[0]["Tumour"] | phases[1]["Tumour"])
    assert np.array_equal(masks["Tumour_PTV"], add_margin(named.segments[1], named.grid, 3).to_array(named.grid))
    assert exported.source.drawn_on == ct.source.series_uid and exported.source.patient == ct.source.patient
    assert_equal_masks(get_masks(exported.content), masks)
    heights = {item.SOPInstanceUID: item.ImagePositionPatient[2] for item in map(dcmread, directory.glob("*/CT/50/*"))}
    for contour in dcmread(tmp_path / "dicom/RS_ITV.dcm").ROIContourSequence[2].ContourSequence:
        assert contour.ContourData[2] == pytest.approx(
            heights[contour.ContourImageSequence[0].ReferencedSOPInstanceUID]
        )
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["metrics"]["edited_phases"] == [] and "may be too small" in report["findings"][-1]
    assert "Tumour_PTV_50-0" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_without_settings_those_of_the_result_apply(saved):
    masks, record = recompute(saved)
    assert_equal_masks(masks, get_masks(read_segmentation(saved / "planning_volumes.seg.nrrd")))
    assert sorted(record.notes) == sorted(json.loads((saved / "report.json").read_text())["notes"])
    assert "Tumour_PTV" not in recompute(saved, margin_mm=0)[0]


def test_an_edited_and_renamed_contour_enters_the_volumes(saved):
    def enlarge(tumour, grid):
        return [replace(add_margin(tumour, grid, 9), name="GTV, corrected")]

    before, _ = recompute(saved)
    edit_tumour(saved / "phases/0%/contours.seg.nrrd", enlarge)
    after, record = recompute(saved)
    assert after["Tumour_ITV"].sum() > 2 * before["Tumour_ITV"].sum() and record.metrics["edited_phases"] == ["0%"]
    assert np.array_equal(after["Tumour_ITV_25-50"], before["Tumour_ITV_25-50"])
    assert not any("missing" in finding for finding in record.findings)


def test_a_phase_that_was_saved_as_a_label_map_keeps_its_structures(saved):
    before, path = recompute(saved)[0], saved / "phases/50%/contours.seg.nrrd"
    contours = read_segmentation(path)
    write_image(Image(contours.to_layers()[0].max(-1), contours.grid, is_label=True), path)
    assert_equal_masks(recompute(saved)[0], before)


def test_a_target_that_was_deleted_on_a_phase_is_a_finding(saved):
    edit_tumour(saved / "phases/0%/contours.seg.nrrd", lambda tumour, grid: [])
    assert "'Tumour' is missing on 0%" in recompute(saved)[1].findings[-1]


def test_a_result_of_format_version_1_keeps_its_margin_and_its_findings(saved):
    report = json.loads((saved / "report.json").read_text())
    keys = "name", "mr_volume_ml", "itv_volume_ml", "volume_ml", "centroid_mm", "excursion_mm"
    structures = [{key: entry[key] for key in keys} for entry in report["metrics"]["structures"]]
    metrics = {"method": "pipeline", "reference_phase": "50%", "margin_mm": 4.0, "structures": structures}
    report = {key: report[key] for key in ("job", "device", "models")} | {"metrics": metrics}
    (saved / "report.json").write_text(json.dumps(report | {"format_version": 1, "findings": ["A finding."]}))
    for path in saved.glob("phases/*/uncertainty.nrrd"):
        path.unlink()
    masks, record = recompute(saved)
    assert list(masks) == ["Spleen_ITV", "Tumour_ITV", "Tumour_PTV"] and record.findings == ["A finding."]
    assert "no uncertainty maps" in record.notes[-1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("report.json", None, "has no report.json"),
        ("report.json", "{", "is damaged"),
        ("report.json", '{"job": "liver"}', "a result of 'liver'"),
        ("report.json", '{"job": "contour", "format_version": 99}', "update TissueShift"),
        ("phases/25%/contours.seg.nrrd", None, "cannot be opened"),
    ],
)
def test_an_incomplete_result_is_refused(saved, tmp_path, name, content, message):
    if content:
        (saved / name).write_text(content)
    else:
        (saved / name).unlink()
    with pytest.raises(InputError, match=message):
        recompute_itvs(saved, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("heights", [[-18, -12, -6, -3, 0, 3, 9], [-9, -6, -3, 0.6, 3.6, 6.6, 9.6]])
def test_an_unevenly_spaced_ct_must_be_at_hand(tmp_path, heights):
    write_series(tmp_path / "ct", heights=heights)
    write_series(tmp_path / "other")
    ct = read_scan(tmp_path / "ct")
    ball = Segment("GTV", 1, (1, 0, 0), crop_mask(make_ball_mask(grid := ct.content.grid, 0, 9), grid))
    export_structure_set(tmp_path / "RS", Segmentation((ball,), grid), ct.source, "ITV", Record("contour", "cpu"))
    assert find_referenced_ct(tmp_path / "RS", grid, tmp_path).source == ct.source
    for ct_directory, message in ((None, "not evenly spaced"), (tmp_path / "other", "does not contain")):
        with pytest.raises(InputError, match=message):
            find_referenced_ct(tmp_path / "RS", grid, ct_directory)


def test_unusable_settings_are_refused_before_the_registration(abdomen):
    def fail(*_):
        raise AssertionError("The job has started.")

    single = {"ct": abdomen.phases["ct_50"]}
    for phases, options, message in (
        (abdomen.phases, {"margins": {"GTV": (5, 5, 8)}}, "names 'GTV'"),
        (abdomen.phases, {"gates": "60-70%"}, "contains no phase"),
        (abdomen.phases, {"mid_position": True, "method": "rigid"}, "does not estimate"),
        (single, {"mid_position": True}, "needs a 4D-CT"),
    ):
        with pytest.raises(InputError, match=message):
            map_contours(abdomen.mr, abdomen.contours, phases, progress=fail, **options)
