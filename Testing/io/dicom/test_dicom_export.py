"""Exported DICOM files, read back by independent programs; and the commands with DICOM input and output."""

import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from pydicom import dcmread, uid
from scipy import ndimage

import dicom_files as files
from dicom_files import OBLIQUE, list_validator_errors, require_program, write_series, write_volume
from geometry import make_ball_mask, make_random_image, make_random_transform, sample_points_in
from tissueshift.cli.main import main
from tissueshift.core.errors import InputError
from tissueshift.core.masks import crop_mask
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Segment, Segmentation
from tissueshift.io.dicom.contents import read_dicom
from tissueshift.io.dicom.export import export_contours, export_prediction, export_registration
from tissueshift.io.images import read_image
from tissueshift.io.scans import read_contours, read_phases, read_scan
from tissueshift.io.segmentations import read_segmentation

RECORD = Record("contour", "cpu", None, ["A finding."], {}, {"net": {"sha256": "ab" * 32, "trained_on": "simulation"}})


def make_shapes(grid, names=("shell", "islands", "empty")):
    shell = make_ball_mask(grid, 0, 25) & ~make_ball_mask(grid, (9, 0, 0), 8) & ~make_ball_mask(
        grid, (-10, 0, 0), 8
    ) | make_ball_mask(grid, (9, 0, 0), 3)
    masks = (
        shell,
        make_ball_mask(grid, (20, 9, 0), 7) | make_ball_mask(grid, (-20, -9, 3), 7),
        np.zeros(grid.shape, bool),
    )
    segments = (Segment(name, 1, (1, 0, 0), crop_mask(mask, grid)) for name, mask in zip(names, masks, strict=True))
    return Segmentation(tuple(segments), grid)


def export_shapes(directory, names=("shell", "islands", "empty"), **geometry):
    write_series(directory / "ct", **geometry)
    ct = read_scan(directory / "ct")
    contours = make_shapes(ct.content.grid, names)
    export_contours(directory, {"50%": (contours, ct.source)}, (contours, ct.source), RECORD)
    return ct, contours


def rasterize_with_plastimatch(structures, ct, directory):
    arguments = ["--input", structures, "--referenced-ct", ct, "--output-prefix", directory, "--prefix-format", "nrrd"]
    subprocess.run(["plastimatch", "convert", *arguments], check=True, capture_output=True)
    return {path.stem: read_image(path) for path in directory.glob("*.nrrd")}


@pytest.mark.parametrize("geometry", [{}, {"axes": OBLIQUE, "tilt": 0.3}, {"heights": [-18, -12, -6, -3, 0, 3, 9]}])
def test_a_structure_set_lies_on_the_slices_that_it_references(tmp_path, geometry):
    ct, contours = export_shapes(tmp_path, **geometry)
    written, slices = dcmread(tmp_path / "RS_50%.dcm"), [dcmread(path) for path in (tmp_path / "ct").iterdir()]
    assert (written.ApprovalStatus, written.FrameOfReferenceUID) == ("UNAPPROVED", slices[0].FrameOfReferenceUID)
    assert (written.PatientName, written.PatientID, written.StudyInstanceUID) == ("Müller^Test", "ID-4711", "2.25.1")
    assert all(text in written.StructureSetDescription for text in ("review", "ab" * 32, "simulation", "A finding."))
    positions = {dataset.SOPInstanceUID: np.array(dataset.ImagePositionPatient) for dataset in slices}
    for contour in written.ROIContourSequence[0].ContourSequence:
        origin = positions[contour.ContourImageSequence[0].ReferencedSOPInstanceUID]
        assert abs((np.reshape(contour.ContourData, (-1, 3)) - origin) @ ct.content.grid.direction[:, 2]).max() < 1e-3
    reread = read_contours(tmp_path / "RS_50%.dcm", ct).content
    slice_indices = [round(ct.content.grid.to_index(position)[2]) for position in positions.values()]
    for actual, segment in zip(reread.segments, contours.segments[:2], strict=True):
        assert np.array_equal(
            actual.to_array(reread.grid)[slice_indices], segment.to_array(contours.grid)[slice_indices]
        )
    assert dcmread(tmp_path / "RS_ITV.dcm").StructureSetROISequence[0].ROIName == "shell_ITV"


@require_program("plastimatch")
@pytest.mark.parametrize("geometry", [{}, {"axes": files.AXIAL * [-1, 1]}, {"axes": OBLIQUE}])
def test_plastimatch_reads_the_same_holes_and_islands(tmp_path, geometry):
    _, contours = export_shapes(tmp_path, **geometry)
    masks = rasterize_with_plastimatch(tmp_path / "RS_50%.dcm", tmp_path / "ct", tmp_path / "masks")
    for segment in contours.segments[:2]:
        assert masks[segment.name].grid.matches(contours.grid)
        assert np.array_equal(masks[segment.name].array > 0, segment.to_array(contours.grid))


def test_names_are_sanitized_and_no_file_is_overwritten(tmp_path):
    ct, contours = export_shapes(tmp_path, ["肝\\=1\n" + "ü" * 70, "A", "a"])
    names = [roi.ROIName for roi in dcmread(tmp_path / "RS_50%.dcm").StructureSetROISequence]
    assert names[0].startswith("肝/=1 üü") and len(names[0].encode()) <= 64 and names[1:] == ["A", "a (2)"]
    assert dcmread(tmp_path / "RS_50%.dcm").PatientName == "Müller^Test"
    export_contours(tmp_path / "out", {"../up": (contours, ct.source)}, None, RECORD)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["RS__up.dcm"]
    with pytest.raises(InputError, match="already exists"):
        export_contours(tmp_path, {"50%": (contours, ct.source)}, None, RECORD)
    (tmp_path / "ct").rename(tmp_path / "moved")
    with pytest.raises(InputError, match="no longer in"):
        export_contours(tmp_path, {"0%": (contours, ct.source)}, None, RECORD)


def apply_dicom_registration(path, points):
    """Map `points` (n, 3) from the registered to the source frame of reference, according to PS3.3 C.20.3.1.1."""
    (grid,) = dcmread(path).DeformableRegistrationSequence[1].DeformableRegistrationGridSequence
    rows, columns = np.reshape(grid.ImageOrientationPatient, (2, 3))
    axes = np.column_stack([rows, columns, np.cross(rows, columns)]) * grid.GridResolution
    indices = np.linalg.solve(axes, (points - grid.ImagePositionPatient).T)[::-1]
    vectors = np.frombuffer(grid.VectorGridData, "<f4").reshape(*grid.GridDimensions[::-1], 3)
    return points + np.transpose([ndimage.map_coordinates(vectors[..., axis], indices, order=1) for axis in range(3)])


@pytest.mark.parametrize("seed", range(4))
def test_a_deformable_registration_moves_points_as_the_transform_does(tmp_path, seed):
    write_series(tmp_path / "ct", heights=range(-90, 91, 18))
    write_series(tmp_path / "mr", modality="MR", FrameOfReferenceUID="2.25.3", StudyInstanceUID=f"2.25.{seed}")
    ct, mr, transform = read_scan(tmp_path / "ct"), read_scan(tmp_path / "mr"), make_random_transform(seed)
    export_registration(tmp_path / "reg", transform, ct.source, mr.source, RECORD)
    points, written = sample_points_in(ct.content.grid, seed), dcmread(tmp_path / "reg")
    assert abs(apply_dicom_registration(tmp_path / "reg", points) - transform.to_moving(points)).max() < 1e-3
    frames = written.FrameOfReferenceUID, written.DeformableRegistrationSequence[1].SourceFrameOfReferenceUID
    assert frames == ("2.25.2", "2.25.3")
    assert "ab" * 32 in written.ContributingEquipmentSequence[0].ContributionDescription


@pytest.mark.parametrize("seed", range(4))
def test_a_predicted_series_keeps_its_values_and_position(tmp_path, seed):
    write_series(tmp_path / "t1", modality="MR")
    t1, image = read_scan(tmp_path / "t1").source, make_random_image(seed)
    image = replace(
        image, array=files.evaluate_ramp(image.grid.points().numpy()).astype([np.int16, np.float32][seed // 2])
    )
    source = export_prediction(tmp_path / "out", image, t1, t1 if seed else None, RECORD)
    assert files.measure_ramp_error_mm(read_scan(tmp_path / "out").content) < 0.07
    assert (source.frame_of_reference_uid == t1.frame_of_reference_uid) == bool(seed)
    first = dcmread(tmp_path / "out" / "MR_0001.dcm")
    assert first.ImageType[0] == "DERIVED" and first.SeriesDescription.startswith("PREDICTION")
    assert "review" in first.SeriesDescription and "ab" * 32 in first.DerivationDescription


@require_program("dciodvfy")
def test_the_validator_finds_no_errors(tmp_path):
    ct, _ = export_shapes(tmp_path)
    write_series(tmp_path / "mr", modality="MR", FrameOfReferenceUID="2.25.3", StudyInstanceUID="2.25.4")
    mr = read_scan(tmp_path / "mr").source
    export_registration(tmp_path / "REG.dcm", make_random_transform(1), ct.source, mr, RECORD)
    export_prediction(tmp_path, make_random_image(1), mr, mr, RECORD)
    for name in ("RS_50%", "RS_ITV", "REG", "MR_0001"):
        assert (name, list_validator_errors(tmp_path / f"{name}.dcm")) == (name, [])


@pytest.fixture(scope="module")
def export_directory(abdomen, tmp_path_factory):
    """The generated abdomen as one flat export: an MR, its RTSTRUCT, a 4D-CT and its average."""
    directory, frame = (
        tmp_path_factory.mktemp("export"),
        {"FrameOfReferenceUID": "2.25.3", "StudyInstanceUID": "2.25.4"},
    )
    write_volume(directory, abdomen.mr, "MR", SeriesDescription="Müller ID-4711", **frame)
    export_contours(directory, {"MR": (abdomen.contours, read_scan(directory).source)}, None, RECORD)
    for name in ("ct_00", "ct_50"):
        write_volume(directory, abdomen.phases[name], "CT", SeriesDescription=f"ID-4711, Gated, {name[-2:]}.0%")
    write_volume(directory, abdomen.phases["ct_00"], "CT", SeriesDescription="Average")
    return directory


def run_contour_map(mr, contours, ct, output_directory, *options):
    return main(
        [
            *map(str, ["contour", "map", "--mr", mr, "--contours", contours, "--ct", ct, "--out", output_directory]),
            *options,
        ]
    )


def test_contour_map_writes_structure_sets_from_a_dicom_export(abdomen, export_directory, tmp_path, capfd):
    assert run_contour_map(export_directory, export_directory, export_directory, tmp_path, "--field", "nifti") == 0
    names = sorted(path.stem for path in (tmp_path / "dicom").iterdir())
    assert names == ["REG_0%", "REG_50%", "RS_0%", "RS_50%", "RS_ITV", "average", "mip"]
    assert (tmp_path / "phases/0%/field.nii.gz").is_file()
    for name, ct in read_phases([export_directory])[0].items():
        actual = read_contours(tmp_path / f"dicom/RS_{name}.dcm", ct)
        assert actual.source.drawn_on == ct.source.series_uid
        written = read_segmentation(tmp_path / "phases" / name / "contours.seg.nrrd")
        liver, truth = actual.content.segments[0], abdomen.true_contours[f"ct_{name[:-1]:0>2}"].segments[0]
        assert np.array_equal(liver.to_array(written.grid), written.segments[0].to_array(written.grid))
        assert liver.volume_ml == pytest.approx(truth.volume_ml, rel=0.05)
        assert np.linalg.norm(liver.centroid - truth.centroid) < 2
    output_text = "".join(
        [*capfd.readouterr(), *((tmp_path / name).read_text() for name in ("report.json", "report.html"))]
    )
    assert not any(identifier in output_text for identifier in ("Müller", "u00fcller", "ID-4711", "20190304"))


def test_two_patients_are_refused_unless_allowed_and_named_only_on_request(abdomen, export_directory, tmp_path, capsys):
    write_volume(tmp_path / "ct", abdomen.phases["ct_00"], "CT", PatientID="another")
    paths = export_directory, export_directory, tmp_path / "ct", tmp_path / "out"
    assert run_contour_map(*paths) == 2
    assert "--different-patients" in capsys.readouterr().err and not (tmp_path / "out").exists()
    assert run_contour_map(*paths, "--different-patients", "--identify", "--method", "rigid") == 0
    patients = json.loads((tmp_path / "out/report.json").read_text())["metrics"]["patients"]
    assert [patient["id"] for patient in patients] == ["ID-4711", "another"]


def test_a_dicom_t1_gives_a_predicted_series_and_its_registration(head, tmp_path):
    write_volume(tmp_path / "t1", head, "MR")
    assert main(["brain", "predict", str(tmp_path / "t1"), "--side", "left", "--out", str(tmp_path / "out")]) == 0
    (series,) = read_dicom(tmp_path / "out/dicom").volumes.values()
    shifted = read_image(tmp_path / "out/shifted.nrrd")
    assert series.content.grid.matches(shifted.grid) and np.array_equal(series.content.array, shifted.array)
    assert (
        dcmread(tmp_path / "out/dicom/REG.dcm").ReferencedSeriesSequence[0].SeriesInstanceUID
        == series.source.series_uid
    )


def test_each_exported_file_has_its_own_complete_file_meta_information(tmp_path):
    write_series(tmp_path / "t1", modality="MR")
    t1 = read_scan(tmp_path / "t1").source
    export_prediction(str(tmp_path / "out"), make_random_image(1), t1, t1, RECORD)
    datasets = [dcmread(path) for path in (tmp_path / "out").iterdir()]
    assert len(datasets) == len(make_random_image(1).array)
    for dataset in datasets:
        assert dataset.file_meta.TransferSyntaxUID == uid.ImplicitVRLittleEndian
        assert dataset.file_meta.MediaStorageSOPInstanceUID == dataset.SOPInstanceUID
        assert dataset.file_meta.MediaStorageSOPClassUID == uid.MRImageStorage
        assert dataset.file_meta.FileMetaInformationGroupLength > 0 and dataset.file_meta.ImplementationClassUID
