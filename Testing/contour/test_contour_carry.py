"""`contour map --carry` and `--warped-mr`, and `contour score` with a DICOM registration."""

import csv
import io

import numpy as np
import pytest
from pydicom import dcmread

from tissueshift.cli.main import main
from tissueshift.contour.job import map_contours
from tissueshift.core.errors import InputError
from tissueshift.core.points import Points
from tissueshift.io.images import read_image
from tissueshift.io.points import read_points, write_points
from tissueshift.io.scans import read_contours, read_scan
from tissueshift.io.segmentations import write_segmentation
from tissueshift.simulation.contour.dicom_export import write_sample_export


@pytest.fixture(scope="module")
def export(abdomen, tmp_path_factory):
    write_sample_export(abdomen, directory := tmp_path_factory.mktemp("carry") / "export")
    return directory


def test_carried_files_and_the_mr_arrive_on_each_phase(export, abdomen, tmp_path):
    write_points(points := Points(abdomen.contours.segments[0].interior_points[:5]), tmp_path / "points.csv")
    carry = [tmp_path / "points.csv", export / "RS.dcm"]
    phases = [export / "CT/00", export / "CT/50"]
    result = map_contours(export / "MR", export / "RS.dcm", phases, method="rigid", carry=carry, warped_mr=True)
    result.save(output_directory := tmp_path / "out")
    directories = {f"phases/{name}": name for name in result.phases} | {".": result.reference}
    for directory, name in directories.items():
        phase, ct = result.phases[name], read_scan(export / f"CT/{int(name[:-1]):02}")
        moved = read_points(output_directory / directory / "carried/points.csv").positions
        assert np.allclose(phase.transform.to_moving(moved), points.positions, atol=0.01)
        structures = read_contours(output_directory / directory / "carried/RS.dcm", ct)
        assert structures.source.drawn_on == ct.source.series_uid
        assert structures.content.segments[0].volume_ml == pytest.approx(phase.contours.segments[0].volume_ml, rel=0.01)
        series, image = (
            read_scan(output_directory / f"dicom/MR_{name}"),
            read_image(output_directory / f"phases/{name}/mr.nrrd"),
        )
        assert series.source.frame_of_reference_uid == ct.source.frame_of_reference_uid
        assert image.grid.matches(ct.content.grid) and np.array_equal(series.content.array, image.array)
    assert dcmread(output_directory / "carried/RS.dcm").ApprovalStatus == "UNAPPROVED"


def test_carried_dose_of_the_ct_is_refused(export):
    with pytest.raises(InputError, match=r"RD\.dcm has another frame of reference than the MR"):
        map_contours(export / "MR", export / "RS.dcm", export / "CT/50", carry=export / "RD.dcm")


def test_score_reads_a_rigid_registration(export, abdomen, tmp_path, capsys):
    write_segmentation(abdomen.true_contours["ct_50"], tmp_path / "truth.seg.nrrd")
    arguments = ["--mr", export / "MR", "--contours", export / "RS.dcm", "--ct", export / "CT/50"]
    arguments += ["--truth", tmp_path / "truth.seg.nrrd", "--transform", export / "REG.dcm"]
    assert main(["contour", "score", *map(str, arguments)]) == 0
    liver = next(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert float(liver["dice"]) > 0.75 and float(liver["folded_share"]) == 0
