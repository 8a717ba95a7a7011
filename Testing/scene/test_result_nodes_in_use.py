"""What users do with a result's nodes: put inputs under its transform, probe its labels, show a CT, and save them."""

import csv
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("slicer")

import slicer

from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.mesh import Mesh
from tissueshift.core.outputs import NodeOutput
from tissueshift.core.points import Points
from tissueshift.core.segmentation import Segmentation
from tissueshift.io.images import read_image
from tissueshift.io.meshes import read_mesh
from tissueshift.io.points import read_points
from tissueshift.io.transforms import read_transform
from tissueshift.jobs import BRAIN, LIVER
from tissueshift.liver.job import register_liver
from tissueshift.liver.outputs import list_nodes
from tissueshift.scene.fingerprints import get_modification_stamp
from tissueshift.scene.jobs import convert_nodes, publish_result
from tissueshift.scene.moved_scan import MOVED_SCAN_ROLE, compute_liver_pose, find_original_scan, update_moved_scan
from tissueshift.scene.results import list_results, publish_update
from tissueshift.scene.runtime import save_scene
from tissueshift.scene.saving import save_result_nodes
from tissueshift.scene.writing import add_node
from tissueshift.simulation.liver.ct import LIVER_HU, TUMOUR_HU, render_liver_ct
from tissueshift.simulation.liver.sample import generate_liver_sample
from tissueshift.worker.session import encode_transforms

pytestmark = pytest.mark.mrml

TRACKER_OFFSET_MM, STRAY_COUNT = np.array([300.0, -200, 250]), 5
POSITIONS = np.array([[40.0, 0, 0], [45, 10, 5], [50, -10, 10]])


@pytest.fixture(scope="module")
def sample():
    return generate_liver_sample()


@pytest.fixture(scope="module")
def liver_result(sample):
    """The points are in a tracker's frame, and the first of them are lifted off the surface."""
    positions = sample.surface.positions + TRACKER_OFFSET_MM
    positions[:STRAY_COUNT, 1] -= 30
    cut = Points(np.array([[-20.0, 0, 0], [-20, 30, 0], [-20, 0, 30]]))
    return register_liver(sample.liver, Points(positions), tumours={"Tumour": sample.tumour}, resection=cut)


@pytest.fixture
def liver_update(liver_result):
    return encode_transforms(list_nodes(liver_result, "Liver"))


def reopen_scene(scene, path):
    save_scene(scene, path)
    scene.Clear()
    assert scene.ReadFromMRB(str(path))
    return list_results(scene)[0]


def read_target_positions(node, parameter_class=BRAIN.parameters, name="targets"):
    content = convert_nodes(parameter_class, {name: node})[name].value
    if isinstance(content, Segmentation):
        return content.segments[0].centroid
    return content.positions if isinstance(content, Points) else content.vertices


@pytest.mark.parametrize("has_own_transform", [False, True])
def test_a_target_under_the_result_is_read_and_stamped_as_before(scene, head, left, has_own_transform):
    transform = publish_result(left, add_node(scene, head, "T1"))["transform"]
    cube = Image(np.ones((4, 4, 4), np.uint8), Grid.from_centre(POSITIONS[0], 4, 1), is_label=True)
    for content in (Points(POSITIONS), Mesh(POSITIONS, np.array([[0, 1, 2]])), cube, Segmentation.from_labels(cube)):
        top = node = add_node(scene, content, "Target")
        if has_own_transform:
            top = scene.AddNewNodeByClass("vtkMRMLTransformNode")
            slicer.util.updateTransformMatrixFromArray(top, np.eye(4) + np.eye(4, k=3) * 7)
            node.SetAndObserveTransformNodeID(top.GetID())
        expected, stamp = read_target_positions(node), get_modification_stamp(node, BRAIN.name)
        top.SetAndObserveTransformNodeID(transform.GetID())
        assert np.allclose(read_target_positions(node), expected, atol=1e-4)
        assert get_modification_stamp(node, BRAIN.name) == stamp != get_modification_stamp(node, LIVER.name)
        if isinstance(content, Points):  # another job applies the transform
            moved = read_target_positions(node, LIVER.parameters, "surface")
            assert np.allclose(moved, left.transform.to_fixed(expected), atol=0.1)


def test_turning_a_plane_about_its_point_changes_its_stamp(scene):
    plane = scene.AddNewNodeByClass("vtkMRMLMarkupsPlaneNode")
    plane.SetPlaneType(plane.PlaneTypePointNormal)
    plane.AddControlPoint([0, 0, 0])
    plane.SetNormalWorld([1, 0, 0])
    stamp = get_modification_stamp(plane)
    plane.SetNormalWorld([0, 1, 0])
    assert get_modification_stamp(plane) != stamp


def test_the_brain_labels_have_names_in_a_reopened_scene(scene, head, left, tmp_path):
    publish_result(left, add_node(scene, head, "T1"))
    result = reopen_scene(scene, tmp_path / "scene.mrb")
    names = [result.nodes[role].GetDisplayNode().GetColorNode().GetColorName(1) for role in ("mask", "resection")]
    assert names == ["Brain in surgery", "Resection cavity"] and not result.is_edited()


def test_the_liver_nodes_show_the_deformation_the_stray_points_and_the_volumes(scene, liver_result, liver_update):
    result = publish_update(scene, liver_update)
    assert result.nodes["liver"].GetDisplayNode().GetScalarRange()[1] < 30
    crosses = slicer.util.arrayFromModelPoints(result.nodes["stray"]).reshape(-1, 6, 3)
    assert np.allclose(crosses.mean(1) * (-1, -1, 1), liver_result.points.vertices[:STRAY_COUNT], atol=0.01)
    volumes = liver_result.record.metrics["resection"]
    assert sum(volumes[key] for key in ("resected_ml", "remnant_ml")) == pytest.approx(
        abs(liver_result.prepared.element_volumes).sum() / 1000, rel=0.05
    )
    assert f"mark {STRAY_COUNT} stray" in liver_update.summary
    assert f"removes {volumes['resected_ml']:.0f} ml" in liver_update.summary

    no_crosses = NodeOutput("Liver stray points", Mesh(np.zeros((0, 3)), np.zeros((0, 2), int)))
    publish_update(scene, replace(liver_update, nodes={"stray": no_crosses}, is_complete=False), result)
    assert "stray" not in result.nodes and "liver" in result.nodes


def test_a_moved_ct_is_kept_reopened_and_saved_with_the_result(scene, sample, liver_result, liver_update, tmp_path):
    result, ct = publish_update(scene, liver_update), add_node(scene, render_liver_ct(sample), "CT")
    with pytest.raises(InputError, match="'Far' does not contain the preoperative liver"):
        update_moved_scan(result, add_node(scene, Image(np.zeros((9, 9, 9)), Grid.from_centre(900, 9, 1)), "Far"))
    assert find_original_scan(result) is None
    update_moved_scan(result, ct)
    assert find_original_scan(result) is ct
    assert publish_update(scene, liver_update, result, [MOVED_SCAN_ROLE]) == result and not ct.GetParentTransformNode()
    pose = compute_liver_pose(result.nodes["liver"])
    assert np.allclose(pose[:3, 3] * (-1, -1, 1), TRACKER_OFFSET_MM, atol=20)

    result = reopen_scene(scene, tmp_path / "scene.mrb")
    assert np.allclose(compute_liver_pose(result.nodes["liver"]), pose, atol=0.01)
    save_result_nodes(result, directory := tmp_path / "saved")
    assert not result.is_edited()
    tumour = read_mesh(directory / "Tumour now.vtk").vertices
    transform = read_transform(directory / "transform.h5")
    assert np.allclose(tumour, transform.to_fixed(sample.tumour.vertices), atol=0.1)
    moved = read_image(directory / "CT moved.nrrd")
    for offset_mm, expected_hu in (((0, 0, 0), TUMOUR_HU), ((-17, 0, 0), LIVER_HU)):
        index = moved.grid.to_index(tumour.mean(0) + offset_mm).round().astype(int)
        assert moved.array[tuple(index[::-1])] == pytest.approx(expected_hu, abs=25)
    metrics = liver_result.record.metrics
    assert np.allclose(read_points(directory / "Liver next sweep.mrk.json").positions, metrics["best_next_point_mm"])
    (row,) = csv.DictReader((directory / "Liver resection volumes.csv").read_text().splitlines())
    assert row["resected_side"] == "with the tumours"
    assert float(row["remnant_ml"]) == pytest.approx(metrics["resection"]["remnant_ml"], abs=0.01)
