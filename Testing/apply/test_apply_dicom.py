"""Moving DICOM series, structure sets, segmentations and doses, checked with pydicom, dciodvfy and plastimatch."""

import subprocess
import tarfile

import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import dcmread, uid
from scipy import ndimage, special

import dicom_files as files
from dicom_files import require_program
from geometry import make_random_pose, make_random_transform
from registration_files import FIXED_FRAME, MOVING_FRAME, read_dose_voxels, write_dose, write_rigid_registration
from tissueshift.apply.job import apply_transform
from tissueshift.core.affine import apply_affine, make_affine
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.record import Record
from tissueshift.io.dicom.contents import read_dicom
from tissueshift.io.dicom.doses import read_dose
from tissueshift.io.dicom.export import export_registration
from tissueshift.io.scans import read_contours, read_scan
from tissueshift.io.transforms import read_stored_transform

TO_FIXED = make_random_pose(5, 10, 4)
DOSE_AXES, DOSE_ORIGIN, DOSE_HEIGHTS = 2.0 * np.eye(3, 2), np.array([-24.0, -25, -23]), np.arange(0, 48, 2.0)


def compute_sbrt_dose(points):
    """Return a dose around the origin that falls from 80% to 20% within 4 mm, at 8 mm."""
    distances = np.linalg.norm(points, axis=-1)
    return 50 * special.ndtr((8 - distances) / 2.4) + 10 / (1 + (distances / 12) ** 2)


def write_sbrt_dose(path, heights=DOSE_HEIGHTS, origin=DOSE_ORIGIN, axes=DOSE_AXES, **attributes):
    write_dose(path, compute_sbrt_dose, origin, axes, (25, 26), heights, **attributes)


@pytest.fixture(autouse=True)
def export(tmp_path, monkeypatch):
    """An MR with a ball of 8 mm radius and a dose, and a CT in another frame of reference and study."""
    monkeypatch.chdir(tmp_path)
    heights = range(-14, 15, 2)
    attributes = {"FrameOfReferenceUID": MOVING_FRAME, "StudyInstanceUID": "2.25.7"}
    series = files.write_series(tmp_path / "MR", heights, modality="MR", **attributes)
    ball = [files.make_circle(height, (64 - height**2) ** 0.5) for height in range(-6, 7, 2)]
    files.write_structures(
        tmp_path / "RS.dcm", {"GTV": ball}, MOVING_FRAME, series, ApprovalStatus="APPROVED", **attributes
    )
    write_sbrt_dose(tmp_path / "RD.dcm")
    files.write_series(tmp_path / "CT", range(-21, 22, 3))
    write_rigid_registration(tmp_path / "REG.dcm", {FIXED_FRAME: [np.eye(4)], MOVING_FRAME: [TO_FIXED]})


def read_files(*paths):
    return [
        dcmread(file)
        for path in paths
        for file in ([path] if path.is_file() else sorted(path.rglob("*")))
        if file.is_file()
    ]


def list_referenced_images(structures):
    contours = structures.ROIContourSequence[0].ContourSequence
    return {image.ReferencedSOPInstanceUID for item in contours for image in item.get("ContourImageSequence", ())}


@pytest.mark.parametrize("reference", ["CT", None])
def test_objects_become_new_instances_in_the_fixed_frame(tmp_path, reference):
    record = apply_transform("REG.dcm", ["RS.dcm", "RD.dcm", "MR"], "out", reference=reference)
    carried = tmp_path / "out/carried"
    moved, originals = read_files(carried), read_files(*(tmp_path / name for name in ("MR", "CT", "RS.dcm", "RD.dcm")))
    assert record.status == "ok" and {item.FrameOfReferenceUID for item in moved} == {FIXED_FRAME}
    for keyword in ("SOPInstanceUID", "SeriesInstanceUID"):
        assert not {item.get(keyword) for item in moved} & {item.get(keyword) for item in originals}
    assert all("moved" in item.SeriesDescription and item.PatientName == "Müller^Test" for item in moved)

    image = read_scan(carried / "MR").content
    points = image.grid.get_voxel_positions(
        is_inner := ndimage.binary_erosion(image.array > image.array.min(), iterations=2)
    )
    expected = files.evaluate_ramp(apply_affine(np.linalg.inv(TO_FIXED), points))
    assert len(points) > 1000 and np.quantile(abs(image.array[is_inner] - expected), 0.5) < 1
    assert (
        np.allclose(image.grid.direction, np.eye(3)) and dcmread(carried / "MR/MR_0001.dcm").ImageType[0] == "DERIVED"
    )

    structures, scan = dcmread(carried / "RS.dcm"), tmp_path / "CT" if reference else carried / "MR"
    assert structures.ApprovalStatus == "UNAPPROVED"
    assert set() < list_referenced_images(structures) <= {item.SOPInstanceUID for item in read_files(scan)}
    (segment,) = read_contours(carried / "RS.dcm", read_scan(scan)).content.segments
    assert np.allclose(segment.centroid, TO_FIXED[:3, 3], atol=0.5) and segment.volume_ml == pytest.approx(
        2.1, rel=0.06
    )

    dose, (values, points) = dcmread(carried / "RD.dcm"), read_dose_voxels(carried / "RD.dcm")
    is_near = np.linalg.norm(points := apply_affine(np.linalg.inv(TO_FIXED), points), axis=-1) < 18
    assert abs(values - compute_sbrt_dose(points))[is_near].max() < 0.15
    assert (dose.SpatialTransformOfDose, dose.DoseUnits) == ("RIGID", "GY")
    assert dose.ReferencedSpatialRegistrationSequence[0].ReferencedSOPInstanceUID == dcmread("REG.dcm").SOPInstanceUID
    assert dose.ReferencedRTPlanSequence[0].ReferencedSOPInstanceUID == "2.25.9"


def test_directory_moves_as_a_whole_into_one_new_frame(tmp_path):
    (tmp_path / "RS.dcm").rename(tmp_path / "MR/RS.dcm")
    record = apply_transform(make_affine(offset=(400, 0, 1)), "MR", "out")
    frames = {item.FrameOfReferenceUID for item in read_files(tmp_path / "out/carried")}
    assert len(frames) == 1 and not frames & {FIXED_FRAME, MOVING_FRAME} and "new frame" in record.notes[0]
    (contours,) = read_dicom("out/carried/MR").segmentations.values()
    assert np.allclose(contours.content.segments[0].centroid, (-400, 0, -1), atol=0.2)


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        (["CT"], {}, "registered frame .* add --inverse"),
        (["RD.dcm"], {"inverse": True}, "source frame .* omit --inverse"),
        (["RS.dcm"], {"reference": "MR"}, "does not register"),
        (["RS.dcm", "CT"], {}, "another frame of reference"),
        (["."], {}, "more than one frame of reference"),
        (["REG.dcm"], {}, "only REG"),
    ],
)
def test_object_in_the_wrong_frame_is_refused(tmp_path, paths, options, message):
    with pytest.raises(InputError, match=message):
        apply_transform("REG.dcm", paths, "out", **options)
    assert not (tmp_path / "out").exists()


def test_object_of_another_patient_is_refused(tmp_path):
    files.rewrite_attributes([tmp_path / "RD.dcm"], PatientID="another")
    with pytest.raises(InputError, match="different patient IDs"):
        apply_transform("REG.dcm", "RD.dcm", "out")


UNEVEN_HEIGHTS = np.r_[0:12:3, 12:36:1.5, 36:49:3]
FEET_FIRST = {"axes": DOSE_AXES * (-1, 1), "origin": DOSE_ORIGIN * (-1, 1, -1)}


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 32},
        {"GridFrameOffsetVector": list(DOSE_ORIGIN[2] + DOSE_HEIGHTS)},
        {"GridFrameOffsetVector": list(-DOSE_ORIGIN[2] - DOSE_HEIGHTS), **FEET_FIRST},
        FEET_FIRST,
        {"heights": -DOSE_HEIGHTS, "origin": DOSE_ORIGIN * (1, 1, -1)},
        {"heights": UNEVEN_HEIGHTS},
    ],
)
def test_each_form_of_a_dose_grid_is_read(tmp_path, options):
    write_sbrt_dose(tmp_path / "RD.dcm", **options)
    dose = read_dose(tmp_path / "RD.dcm")
    expected = compute_sbrt_dose(dose.grid.get_voxel_positions(np.ones(dose.grid.shape, bool)))
    assert expected.max() > 55 and abs(dose.array.ravel() - expected).max() < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"GridFrameOffsetVector": list(5 + DOSE_HEIGHTS)}, "starts at 5"),
        ({"GridFrameOffsetVector": [0, 2]}, "has 2 values"),
        ({"DoseGridScaling": None}, "Dose Grid Scaling"),
        ({"heights": [0.0]}, "single dose plane"),
    ],
)
def test_ambiguous_dose_is_refused(tmp_path, options, message):
    write_sbrt_dose(tmp_path / "RD.dcm", **options)
    with pytest.raises(InputError, match=message):
        apply_transform("REG.dcm", "RD.dcm", "out")


def test_dose_difference_keeps_its_sign(tmp_path):
    write_dose(tmp_path / "RD.dcm", files.evaluate_ramp, DOSE_ORIGIN, DOSE_AXES, (9, 9), DOSE_HEIGHTS, DoseType="ERROR")
    apply_transform(np.eye(4), "RD.dcm", "out", reference="RD.dcm")
    assert np.allclose(read_dose_voxels("out/carried/RD.dcm")[0], read_dose_voxels("RD.dcm")[0], atol=0.05)


def compute_mean_doses(path):
    """Return the means in a target of 10 mm, in an organ of 6 mm in the penumbra, and in the whole original grid."""
    dose, offsets = read_dose(path), Grid.from_centre(0, 21, 0.1).get_voxel_positions(np.ones((21,) * 3, bool))
    ball = offsets[np.linalg.norm(offsets, axis=1) <= 1]
    structures = 5 * ball, 3 * ball + np.array([0, 0, 11]), read_dose_voxels("RD.dcm")[1].reshape(-1, 3)
    indices = (dose.grid.to_index(points).T[::-1] for points in structures)
    return [ndimage.map_coordinates(dose.array, index, order=1, mode="nearest").mean() for index in indices]


@pytest.mark.parametrize(("there", "back"), [(None, None), ("CT", "MR"), ("CT", "RD.dcm")])
def test_dose_moved_there_and_back_keeps_its_means(tmp_path, there, back):
    transform = make_random_transform(2)
    apply_transform(transform, "RD.dcm", "there", reference=there)
    apply_transform(transform, "there/carried/RD.dcm", "back", reference=back, inverse=True)
    original, moved, returned = (
        compute_mean_doses(tmp_path / name / "RD.dcm") for name in ("", "there/carried", "back/carried")
    )
    assert returned == pytest.approx(original, rel=0.01) and moved != pytest.approx(original, rel=0.1)
    assert dcmread("back/carried/RD.dcm").SpatialTransformOfDose == "NON_RIGID"


def write_pet(directory):
    drug = files.make_item(RadionuclideTotalDose=3e8, RadionuclideCodeSequence=[])
    files.write_series(
        directory, modality="PT", FrameOfReferenceUID=MOVING_FRAME, values=lambda points: 900 + points[..., 0]
    )
    attributes = {
        "Units": "BQML",
        "CountsSource": "EMISSION",
        "SeriesType": ["STATIC", "IMAGE"],
        "DecayCorrection": "NONE",
    }
    attributes |= {"SeriesDate": "20190304", "SeriesTime": "1200", "FrameReferenceTime": 0, "PatientWeight": 70}
    attributes |= {
        "SOPClassUID": uid.PositronEmissionTomographyImageStorage,
        "RescaleSlope": 100,
        "RescaleIntercept": 0,
    }
    files.rewrite_attributes(list(directory.iterdir()), RadiopharmaceuticalInformationSequence=[drug], **attributes)


def test_pet_keeps_its_activity_and_what_uptake_values_need(tmp_path):
    write_pet(tmp_path / "PET")
    apply_transform("REG.dcm", "PET", "out", reference="CT")
    assert np.median(read_scan("out/carried/PET").content.array[7]) == pytest.approx(90_000, rel=0.02)
    last = read_files(tmp_path / "out/carried/PET")[-1]
    assert (last.Units, last.PatientWeight, last.ImageIndex) == ("BQML", 70, last.NumberOfSlices)
    assert last.RadiopharmaceuticalInformationSequence[0].RadionuclideTotalDose == 3e8


@require_program("dciodvfy")
@pytest.mark.parametrize("reference", ["CT", None])
def test_validator_finds_no_errors(tmp_path, reference):
    write_pet(tmp_path / "PET")
    apply_transform("REG.dcm", ["RS.dcm", "RD.dcm", "PET", *["MR"] * bool(reference)], "out", reference=reference)
    for path in (tmp_path / "out/carried").rglob("*[SD1].dcm"):
        assert files.list_validator_errors(path) == [], path


@require_program("plastimatch")
def test_plastimatch_reads_the_moved_dose_and_structures(tmp_path):
    write_sbrt_dose(tmp_path / "RD.dcm", bits=32)
    apply_transform("REG.dcm", ["RS.dcm", "RD.dcm"], "out", reference="CT")
    outputs = ["--output-dose-img", "dose.nrrd", "--output-prefix", "masks", "--prefix-format", "nrrd"]
    for name, arguments in (("RD.dcm", outputs[:2]), ("RS.dcm", [*outputs[2:], "--referenced-ct", "CT"])):
        subprocess.run(
            ["plastimatch", "convert", "--input", f"out/carried/{name}", *arguments], check=True, capture_output=True
        )
    mask = sitk.ReadImage("masks/GTV.nrrd")
    dose = sitk.GetArrayFromImage(sitk.Resample(sitk.ReadImage("dose.nrrd"), mask))
    is_inside = sitk.GetArrayFromImage(mask) > 0
    assert dose[is_inside].min() > 22 and dose[is_inside].max() > 57 and dose[~is_inside].max() < 40


@require_program("plastimatch")
def test_registration_that_plastimatch_wrote_has_the_direction_of_its_transform():
    expected = sitk.AffineTransform(TO_FIXED[:3, :3].ravel().tolist(), TO_FIXED[:3, 3].tolist())
    sitk.WriteTransform(expected, "affine.tfm")
    arguments = ["--input", "affine.tfm", "--fixed-rcs", "CT", "--moving-rcs", "MR", "--output-dicom", "written"]
    subprocess.run(["plastimatch", "xf-convert", *arguments], check=True, capture_output=True)
    stored = read_stored_transform("written", read_scan("CT").source, read_scan("MR").source)
    assert np.allclose(stored.matrix, TO_FIXED, atol=1e-4) and not stored.is_reversed


@require_program("dciodvfy")
@pytest.mark.parametrize("has_reference", [False, True])
def test_real_segmentation_moves_as_a_segmentation(tmp_path, data, has_reference):
    with tarfile.open(data / "dicom/dcmqi_liver_SEG_3_slices.tar.xz") as archive:
        archive.extractall(tmp_path / "liver", filter="data")
    (original,) = read_dicom("liver").segmentations.values()
    path, reference = original.source.path, "liver" if has_reference else None
    apply_transform(make_affine(offset=(7.3, -4, 0)), path, "out", reference=reference)
    (moved_path,) = (tmp_path / "out/carried").iterdir()
    (expected,), (actual,) = original.content.segments, read_contours(moved_path).content.segments
    assert actual.name == expected.name and actual.terminology == expected.terminology
    assert actual.volume_ml == pytest.approx(expected.volume_ml, rel=0.02)
    assert np.allclose(actual.centroid, expected.centroid - (7.3, -4, 0), atol=0.5)
    assert dcmread(moved_path).Modality == "SEG" and files.list_validator_errors(moved_path) == []


def test_structure_set_without_its_scan_or_a_top_level_frame(tmp_path):
    dataset = dcmread("RS.dcm")
    del dataset.FrameOfReferenceUID
    dataset.save_as("RS.dcm")
    assert "reference no images" in apply_transform("REG.dcm", "RS.dcm", "out").notes[0]
    moved = read_contours("out/carried/RS.dcm")
    assert moved.source.frame_of_reference_uid == FIXED_FRAME and not list_referenced_images(dcmread(moved.source.path))
    assert np.allclose(moved.content.segments[0].centroid, TO_FIXED[:3, 3], atol=0.3)


def test_registration_of_another_phase_needs_review(tmp_path):
    files.write_series(tmp_path / "other", range(-21, 22, 3))
    sources = (read_scan(name).source for name in ("CT", "MR"))
    export_registration("deformable.dcm", make_random_transform(2), *sources, Record("register", "cpu"))
    assert apply_transform("deformable.dcm", "RS.dcm", "out", reference="CT").status == "ok"
    (finding,) = apply_transform("deformable.dcm", "RS.dcm", "wrong", reference="other").findings
    assert "another breathing phase" in finding


def test_large_move_within_one_frame_needs_review(tmp_path):
    files.write_series(tmp_path / "long", range(-90, 91, 10), FrameOfReferenceUID=MOVING_FRAME)
    (finding,) = apply_transform(make_affine(offset=(0, 0, 70)), "RS.dcm", "out", reference="long").findings
    assert "moves by 70 mm" in finding
