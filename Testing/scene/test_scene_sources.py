"""What a saved scene holds about the DICOM series of its nodes."""

import json
import shutil
import zipfile

import numpy as np
import pytest

pytest.importorskip("slicer")

import slicer

from dicom_files import PATIENT, write_volume
from dixon_files import CONTOURED_CONTRASTS, write_dixon_study
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.io.dicom.stacks import find_stack
from tissueshift.io.scans import read_scan
from tissueshift.scene import sources
from tissueshift.scene.export_scans import check_export_scans
from tissueshift.scene.runtime import save_scene
from tissueshift.scene.writing import add_node
from tissueshift.worker.dicom import import_dicom

pytestmark = pytest.mark.mrml


@pytest.fixture(autouse=True)
def fixed_salts(monkeypatch):
    """With random salts, the checksums of two patients would collide once in 65,536 runs."""
    generator = np.random.default_rng(0)
    monkeypatch.setattr(sources.secrets, "token_hex", lambda count: generator.bytes(count).hex())


def import_series(scene, directory, **attributes):
    write_volume(directory, Image(np.ones((4, 6, 6), np.int16), Grid.from_centre(0, (6, 6, 4), 2)), "MR", **attributes)
    scan = read_scan(directory)
    node = add_node(scene, scan.content, "MR")
    sources.store_source(node, scan.source)
    return node, scan.source


def read_saved_text(scene, path):
    save_scene(scene, path)
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist())).decode("latin-1")


def reopen_in_new_session(scene, path, *nodes):
    names = [node.GetName() for node in nodes]
    save_scene(scene, path)
    scene.Clear()
    sources._SESSION_SOURCES.clear()
    assert scene.ReadFromMRB(str(path), True)
    return [scene.GetFirstNodeByName(name) for name in names]


def test_a_saved_scene_holds_no_path_and_no_patient_digest(scene, tmp_path):
    node, source = import_series(scene, tmp_path / "Surname")
    text = read_saved_text(scene, tmp_path / "scene.mrb")
    assert source.series_uid in text and sources.get_source(node) == source
    assert not any(secret in text for secret in ("Surname", source.patient, PATIENT["PatientID"]))
    first_entry = json.loads(node.GetAttribute("TissueShift.Source"))
    scene.Clear()
    second_entry = json.loads(import_series(scene, tmp_path / "again")[0].GetAttribute("TissueShift.Source"))
    assert first_entry["checksum"] != second_entry["checksum"]


def test_patients_are_compared_before_and_after_reopening(scene, tmp_path):
    first, second = (import_series(scene, tmp_path / name)[0] for name in "ab")
    other = import_series(scene, tmp_path / "c", PatientID="other")[0]
    assert not sources.have_different_patients([first, second]) and sources.have_different_patients([first, other])
    first, second, other = reopen_in_new_session(scene, tmp_path / "scene.mrb", first, second, other)
    assert not sources.have_different_patients([first, second]) and sources.have_different_patients([first, other])
    later = import_series(scene, tmp_path / "d")[0]
    assert not sources.have_different_patients([first, later]) and sources.have_different_patients([other, later])


def test_the_series_is_located_after_reopening(scene, tmp_path):
    node, source = import_series(scene, tmp_path / "original")
    assert sources.locate_series([node]) == []
    import_series(scene, tmp_path / "unrelated")
    (node,) = reopen_in_new_session(scene, tmp_path / "scene.mrb", node)
    assert sources.locate_series([node]) == sources.locate_series([node], tmp_path / "unrelated") == [node]
    moved = shutil.move(tmp_path / "original", tmp_path / "unrelated")
    assert sources.locate_series([node], tmp_path / "unrelated") == []
    assert find_stack(sources.get_source(node)).source == source._replace(path=str(moved))
    check_export_scans([node], "brain")
    node.SetOrigin(50, 0, 0)
    with pytest.raises(InputError, match="was moved"):
        check_export_scans([node], "brain")


def test_each_rtstruct_finds_its_own_dixon_contrast(scene, tmp_path):
    write_dixon_study(tmp_path / "dixon")
    nodes = []
    for item in import_dicom(tmp_path / "dixon").items:
        nodes.append(add_node(scene, item.content, item.name))
        sources.store_source(nodes[-1], item.source, item.referenced_volumes)
    nodes = reopen_in_new_session(scene, tmp_path / "scene.mrb", *nodes)
    volumes, contours = nodes[:3], sorted(nodes[3:], key=lambda node: node.GetName().split()[-1])
    for ordered_volumes in (volumes, volumes[::-1]):
        actual = [sources.find_referenced_volume(node, ordered_volumes).GetName() for node in contours]
        assert actual == [f"MR {name}" for name in CONTOURED_CONTRASTS]


def test_a_scene_of_an_earlier_version_is_migrated_on_load(scene, tmp_path):
    node, source = import_series(scene, tmp_path / "Surname")
    bounds = json.loads(node.GetAttribute("TissueShift.Source"))["bounds"]
    node.SetAttribute("TissueShift.Source", json.dumps([source[:8], bounds]))
    parameters = slicer.vtkMRMLScriptedModuleNode()
    parameters.SetSingletonTag("BrainShift")
    scene.AddNode(parameters).SetParameter("modelPath", "/home/Surname/own.pt")
    (node,) = reopen_in_new_session(scene, tmp_path / "old.mrb", node)
    text = read_saved_text(scene, tmp_path / "new.mrb")
    assert "Surname" not in text and source.patient not in text
    assert sources.locate_series([node]) == [] and sources.get_source(node)[:8] == source[:8]
    assert scene.GetSingletonNode("BrainShift", "vtkMRMLScriptedModuleNode").GetParameter("changed")
