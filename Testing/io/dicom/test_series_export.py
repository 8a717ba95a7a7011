"""Image series that TissueShift writes, the structure sets that reference them, and the approval of those."""

import subprocess

import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import dcmread

import dicom_files as files
from dicom_files import list_validator_errors, require_program, write_series
from geometry import make_ball_mask, make_random_image
from tissueshift.core.affine import make_affine
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.masks import crop_mask
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Segment, Segmentation
from tissueshift.io.dicom.encoding import Approval
from tissueshift.io.dicom.export import export_series, export_structure_set
from tissueshift.io.dicom.instances import create_uid
from tissueshift.io.images import read_image
from tissueshift.io.scans import read_contours, read_phases, read_scan

RECORD = Record("contour", "cpu")
GRID = Grid.from_centre((5, -7, 11), (24, 20, 10), (2, 2.5, 3))
DESCENDING_GRID = Grid(GRID.shape, GRID.index_to_world @ make_affine(np.diag([1, 1, -1]), (0, 0, 9)))
PATIENT = {"PatientName": "Müller^Test", "PatientID": "ID-1"}


def make_ramp(grid, dtype=np.int16):
    return Image(files.evaluate_ramp(grid.points().numpy()).astype(dtype), grid)


def make_contours(grid, names=("ball",)):
    mask = crop_mask(make_ball_mask(grid, (9, -7, 14), 9), grid)
    return Segmentation(tuple(Segment(name, 1, (1, 0, 0), mask) for name in names), grid)


@pytest.mark.parametrize(("seed", "modality", "dtype"), [(0, "CT", np.int16), (1, "CT", float), (2, "MR", np.float32)])
def test_a_new_series_keeps_its_values_and_position(tmp_path, seed, modality, dtype):
    image = make_ramp(make_random_image(seed).grid, dtype)
    source = export_series(tmp_path, image, modality, "new", RECORD, attributes=PATIENT)
    scan = read_scan(tmp_path, modality)
    assert scan.source == source and files.measure_ramp_error_mm(scan.content) < 0.07
    datasets = [dcmread(path) for path in sorted(tmp_path.iterdir())]
    assert {str(dataset.PatientName) for dataset in datasets} == {"Müller^Test"}
    assert len({dataset.file_meta.MediaStorageSOPInstanceUID for dataset in datasets}) == len(image.array)


def test_itk_reads_the_hounsfield_units(tmp_path):
    array = np.random.default_rng(0).integers(-1024, 3000, GRID.shape).astype(np.float32)
    array[0, 0, 0] = np.nan
    export_series(tmp_path, Image(array, GRID), "CT", "new", RECORD)
    volume = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path)))
    assert np.array_equal(sitk.GetArrayFromImage(volume), np.nan_to_num(array, nan=-1024))
    assert np.allclose([volume.GetOrigin(), volume.GetSpacing()], [GRID.origin, GRID.spacing])


def test_new_series_can_form_one_study_with_a_4d_ct_and_an_mr(tmp_path):
    first = export_series(tmp_path / "0", make_ramp(GRID), "CT", "0%", RECORD, attributes=PATIENT)
    second = export_series(tmp_path / "50", make_ramp(GRID), "CT", "50%", RECORD, fixed=first)
    frame = {"FrameOfReferenceUID": create_uid()}
    mr = export_series(tmp_path / "mr", make_ramp(GRID), "MR", "T1", RECORD, fixed=first, attributes=frame)
    assert list(read_phases(tmp_path)[0]) == ["0%", "50%"]
    assert first.frame_of_reference_uid == second.frame_of_reference_uid != mr.frame_of_reference_uid
    assert first.patient == second.patient == mr.patient != ""
    with pytest.raises(InputError, match="already exists"):
        export_series(tmp_path / "0", make_ramp(GRID), "CT", "0%", RECORD)
    with pytest.raises(InputError, match="CT or MR"):
        export_series(tmp_path / "pet", make_ramp(GRID), "PT", "PET", RECORD)


@require_program("plastimatch")
@pytest.mark.parametrize("grid", [GRID, DESCENDING_GRID])
def test_plastimatch_reads_a_new_series_with_its_structure_set(tmp_path, grid):
    source = export_series(tmp_path / "ct", make_ramp(grid), "CT", "new", RECORD, attributes=PATIENT)
    export_structure_set(tmp_path / "ct/RS.dcm", make_contours(grid), source, "new", RECORD)
    outputs = ["--output-img", tmp_path / "ct.nrrd", "--output-prefix", tmp_path / "masks", "--prefix-format", "nrrd"]
    subprocess.run(["plastimatch", "convert", "--input", tmp_path / "ct", *outputs], check=True, capture_output=True)
    assert files.measure_ramp_error_mm(read_image(tmp_path / "ct.nrrd")) < 0.07
    mask = read_image(tmp_path / "masks/ball.nrrd")
    assert np.array_equal(mask.array > 0, make_ball_mask(mask.grid, (9, -7, 14), 9))


@require_program("dciodvfy")
@pytest.mark.parametrize("modality", ["CT", "MR"])
def test_the_validator_accepts_new_and_derived_series_and_an_approval(tmp_path, modality):
    write_series(tmp_path / "source", modality=modality, BodyPartExamined="LIVER")
    original = read_scan(tmp_path / "source").source
    export_series(tmp_path / "derived", make_ramp(GRID), modality, "derived", RECORD, derived_from=original)
    source = export_series(tmp_path / "new", make_ramp(GRID), modality, "new", RECORD, attributes=PATIENT)
    approval = Approval("Test Reviewer", "2027-01-02T03:04:05")
    export_structure_set(tmp_path / "RS.dcm", make_contours(GRID), source, "new", RECORD, approval)
    for name in (f"derived/{modality}_0001.dcm", f"new/{modality}_0002.dcm", "RS.dcm"):
        assert (name, list_validator_errors(tmp_path / name)) == (name, [])


def test_only_a_named_reviewer_approves_a_structure_set(tmp_path):
    source, contours = export_series(tmp_path / "ct", make_ramp(GRID), "CT", "new", RECORD), make_contours(GRID)
    approval = Approval("Test Reviewer", "2027-01-02T03:04:05+01:00")
    export_structure_set(tmp_path / "plain", contours, source, "50%", RECORD)
    export_structure_set(tmp_path / "approved", contours, source, "50%", RECORD, approval, is_edited=True)
    plain, approved = dcmread(tmp_path / "plain"), dcmread(tmp_path / "approved")
    assert (plain.ApprovalStatus, approved.ApprovalStatus) == ("UNAPPROVED", "APPROVED")
    assert "ReviewerName" not in plain and "unapproved" not in approved.SeriesDescription
    assert (approved.ReviewerName, approved.ReviewDate, approved.ReviewTime) == ("Test Reviewer", "20270102", "030405")
    algorithms = [dataset.StructureSetROISequence[0].ROIGenerationAlgorithm for dataset in (plain, approved)]
    assert algorithms == ["AUTOMATIC", "SEMIAUTOMATIC"]
    with pytest.raises(InputError, match="no reviewer"):
        export_structure_set(tmp_path / "unnamed", contours, source, "50%", RECORD, approval._replace(reviewer=" "))


def test_long_names_keep_their_suffixes(tmp_path):
    source = export_series(tmp_path / "ct", make_ramp(GRID), "CT", "new", RECORD)
    suffixes = ["1_ITV", "2_ITV", "2_PTV", "2_ITV_30-70", "2_PTV_30-70"]
    contours = make_contours(GRID, ["Läsion " * 12 + suffix for suffix in suffixes])
    export_structure_set(tmp_path / "ct/RS.dcm", contours, source, "ITV", RECORD)
    segments = read_contours(tmp_path / "ct").content.segments
    for segment, suffix in zip(segments, suffixes, strict=True):
        assert segment.name.startswith("Läsion") and segment.name.endswith(suffix) and len(segment.name.encode()) <= 64
