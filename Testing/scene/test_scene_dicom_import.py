"""REGs and RTSTRUCTs as nodes, and the series that an export refers to."""

import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("slicer")

import slicer
from scipy.spatial.transform import Rotation

from tissueshift.core.affine import LPS_TO_RAS, apply_affine, make_affine
from tissueshift.core.arrays import to_numpy
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.scene.dicom_import import add_imported_item
from tissueshift.scene.export_scans import check_export_scans, read_export_scans
from tissueshift.scene.registrations import find_registrations, is_reversed
from tissueshift.scene.runtime import set_attribute
from tissueshift.scene.sources import get_source
from tissueshift.scene.writing import add_node
from tissueshift.simulation.dicom_study import SimulatedStudy, Structure
from tissueshift.worker.dicom import import_dicom, read_contour_item

pytestmark = pytest.mark.mrml

GRID = Grid.from_centre(0, (12, 11, 10), 4)
IMAGE = Image(np.ones(GRID.shape, np.int16), GRID)
TO_MR = make_affine(Rotation.from_euler("xyz", (5, -8, 12), degrees=True).as_matrix(), (7, -3, 11))
POINTS = np.random.default_rng(0).uniform(-10, 10, (5, 3))


def write_study(directory, registration):
    study = SimulatedStudy("ID")
    ct, mr = (study.write_series(directory / name, IMAGE, name, name) for name in ("CT", "MR"))
    path = directory / "REG" / "REG.dcm"
    if registration == "rigid":
        study.write_rigid_registration(path, ct, mr, TO_MR, registration)
    elif registration == "reversed":
        study.write_rigid_registration(path, mr, ct, np.linalg.inv(TO_MR), registration)
    else:
        positions = to_numpy(GRID.points())
        vectors = apply_affine(TO_MR, positions) - positions + compute_bend(positions)
        study.write_deformable_registration(path, ct, mr, vectors, GRID, registration)
    return study, mr


def compute_bend(points):
    return 2 * np.sin(points[..., ::-1] / 20)


def import_nodes(scene, directory):
    imported = import_dicom(directory)
    assert not imported.warnings
    return [add_imported_item(scene, item) for item in imported.items]


@pytest.mark.parametrize("registration", ["rigid", "reversed", "deformable"])
def test_a_reg_becomes_a_transform_between_its_scans(scene, tmp_path, registration):
    write_study(tmp_path, registration)
    ct, mr = (import_nodes(scene, tmp_path / name)[0] for name in ("CT", "MR"))
    (transform,) = import_nodes(scene, tmp_path / "REG")
    assert find_registrations(ct, mr) == find_registrations(mr, ct) == [transform]
    assert not find_registrations(ct, ct) and not find_registrations(add_node(scene, IMAGE, "other"), mr)
    assert bool(transform.IsLinear()) == (registration != "deformable")
    assert is_reversed(transform, ct, mr) == (registration == "reversed") != is_reversed(transform, mr, ct)
    if registration == "reversed":
        transform.Inverse()
        assert not is_reversed(transform, ct, mr)
    actual = [transform.GetTransformFromParent().TransformPoint(point) for point in apply_affine(LPS_TO_RAS, POINTS)]
    expected = apply_affine(TO_MR, POINTS) + (registration == "deformable") * compute_bend(POINTS)
    assert np.allclose(actual, apply_affine(LPS_TO_RAS, expected), atol=0.1)


def test_an_rtstruct_is_read_onto_the_files_of_its_series(tmp_path):
    study, mr = write_study(tmp_path, "rigid")
    squares = [GRID.to_world(np.array([[1.5, 1.5, k], [5.5, 1.5, k], [5.5, 4.5, k], [1.5, 4.5, k]])) for k in (2, 3)]
    study.write_structure_set(path := tmp_path / "RS.dcm", mr, {"Tumour": Structure("GTV", (1, 0, 0), squares)}, "RS")
    item = read_contour_item(path, list((tmp_path / "MR").iterdir()))
    (segment,) = item.content.segments
    assert item.content.grid.matches(GRID) and item.source.drawn_on == mr.uid
    assert segment.interpreted_type == "GTV" and np.count_nonzero(segment.mask.array) == 24
    assert read_contour_item(path, []).content.segments[0].volume_ml == pytest.approx(segment.volume_ml, rel=0.05)


def test_an_export_refers_to_a_series_only_while_the_volume_lies_on_it(scene, tmp_path):
    write_study(tmp_path, "rigid")
    ct, mr, transform = import_nodes(scene, tmp_path)
    assert read_export_scans(ct, "contour") == [get_source(ct)]
    assert read_export_scans(add_node(scene, IMAGE, "other"), "contour")[0].grid.matches(GRID)
    mr.SetAndObserveTransformNodeID(transform.GetID())
    with pytest.raises(InputError, match="was moved"):
        check_export_scans([ct, mr], "contour")
    (image,) = read_export_scans(mr, "contour", may_be_moved=True)
    assert np.allclose(TO_MR @ image.grid.index_to_world, GRID.index_to_world, atol=1e-4)
    set_attribute(transform, "Record", '["contour"]')  # a job ignores the transform of its own result
    assert read_export_scans(mr, "contour") == [get_source(mr)]


def test_a_volume_from_the_dicom_module_needs_its_database(scene):
    volume = add_node(scene, IMAGE, "CT")
    volume.SetAttribute("DICOM.instanceUIDs", "2.25.1 2.25.2")
    assert not hasattr(slicer, "dicomDatabase")
    with pytest.raises(InputError, match="missing from the DICOM database"):
        check_export_scans([volume], "contour")


def test_the_plugins_readers_do_not_load_torch(tmp_path):
    write_study(tmp_path, "deformable")
    code = """
import pathlib, sys, tissueshift.scene.dicom_import, tissueshift.scene.export_scans, tissueshift.worker.dicom as dicom
sys.exit(len(dicom.import_dicom(pathlib.Path(sys.argv[1])).items) != 3 or "torch" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
