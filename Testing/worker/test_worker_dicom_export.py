"""The panels' DICOM exports, for scans with and without a DICOM series."""

import numpy as np
import pytest
from pydicom import dcmread

from dicom_files import PATIENT, write_volume
from tissueshift.core.affine import make_affine
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Segmentation
from tissueshift.core.stored_transform import StoredTransform
from tissueshift.io.dicom.contents import read_dicom
from tissueshift.io.dicom.export import Approval
from tissueshift.io.dicom.registrations import read_registration
from tissueshift.io.scans import read_contours, read_scan
from tissueshift.io.transforms import encode_transform
from tissueshift.worker.dicom_export import export_brain_dicom, export_contour_dicom
from tissueshift.worker.messages import EncodedPhase, ExportBrainDicom, ExportContourDicom

GRID, OFFSET_MM = Grid.from_centre(0, (20, 18, 16), 2), np.array([4.0, -2, 6])
VALUES = np.random.default_rng(0).integers(0, 500, GRID.shape).astype(np.int16)
MR, CTS = Image(VALUES, GRID), {"0%": Image(VALUES - 1000, GRID), "50%": Image(VALUES - 999, GRID)}
CONTOURS = Segmentation.from_labels(Image(np.pad(np.ones((4, 6, 8), np.uint8), 6), GRID))


@pytest.fixture(scope="module")
def transform():
    return encode_transform(StoredTransform((make_affine(offset=OFFSET_MM),)).to_transform())


def export_phases(directory, transform, cts, mr):
    approvals = {"0%": Approval("Physicist", "2026-03-04T10:20:30")}
    phases = {name: EncodedPhase(ct, CONTOURS, transform, approvals.get(name)) for name, ct in cts.items()}
    return export_contour_dicom(
        ExportContourDicom(directory, phases, "50%", CONTOURS, mr, Record("contour", "cpu"), CONTOURS, CTS["0%"])
    )


def read_values(directory, keyword):
    return {str(dcmread(path)[keyword].value) for path in directory.rglob("*.dcm")}


def test_scans_without_a_series_read_back_as_one_study_with_a_4d_ct(transform, tmp_path):
    export = export_phases(directory := tmp_path / "out", transform, CTS, MR)
    assert export.new_series == ["0%", "50%", "MR"] and read_values(directory, "PatientID") == {export.patient_id}
    assert len(read_values(directory, "StudyInstanceUID")) == 1
    contents = read_dicom(directory)
    (cycle,) = contents.four_d_cts.values()
    assert list(cycle) == list(CTS)
    for name, ct in cycle.items():
        assert np.array_equal(ct.content.array, CTS[name].array) and ct.content.grid.matches(GRID)
        contours = read_contours(directory / f"RS_{name}.dcm", ct)
        assert contours.source.drawn_on == ct.source.series_uid
        assert np.array_equal(contours.content.segments[0].to_array(GRID), CONTOURS.segments[0].to_array(GRID))
    statuses = [dcmread(directory / f"RS_{name}.dcm").ApprovalStatus for name in CTS]
    assert statuses == ["APPROVED", "UNAPPROVED"]
    mr = read_scan(next(directory.glob("scans/*_MR")))
    assert read_contours(directory / "scans/RS_MR.dcm", mr).source.drawn_on == mr.source.series_uid
    registration = read_registration(directory / "REG_0%.dcm")
    assert registration.fixed_frame_uid == ct.source.frame_of_reference_uid != registration.moving_frame_uid
    assert registration.moving_frame_uid == mr.source.frame_of_reference_uid


def test_a_new_series_joins_the_patient_of_a_dicom_input(transform, tmp_path):
    write_volume(tmp_path / "mr", MR, "MR")
    mr = read_scan(tmp_path / "mr").source
    export = export_phases(directory := tmp_path / "out", transform, CTS, mr)
    assert export.new_series == list(CTS) and not export.patient_id
    assert read_values(directory, "PatientID") == {PATIENT["PatientID"]}
    assert mr.frame_of_reference_uid not in read_values(directory, "FrameOfReferenceUID")


def test_a_contoured_phase_is_written_once(transform, tmp_path):
    export = export_phases(tmp_path / "out", transform, CTS, Image(CTS["0%"].array.copy(), GRID))
    assert export.new_series == list(CTS)


def test_a_t1_without_a_series_is_written_with_its_structures(transform, tmp_path):
    directory = tmp_path / "out"
    export = export_brain_dicom(
        ExportBrainDicom(directory, MR, transform, MR, None, Record("brain", "cpu"), [CONTOURS])
    )
    assert export.new_series == ["T1"] and read_values(directory, "PatientID") == {export.patient_id}
    for label, pattern, offset_mm in (("T1", "scans/*_T1", 0), ("shifted", "shifted", OFFSET_MM)):
        scan = read_scan(next(directory.glob(pattern)))
        contours = read_contours(directory / f"RS_{label}.dcm", scan)
        assert contours.source.drawn_on == scan.source.series_uid
        assert np.allclose(contours.content.segments[0].centroid, CONTOURS.segments[0].centroid - offset_mm, atol=0.5)
