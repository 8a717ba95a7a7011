"""The logic class of ContourMap with a transform node, an ROI box, carried nodes and new margins."""

import numpy as np
import pytest

pytest.importorskip("slicer")

import slicer
from vtkmodules.vtkFiltersSources import vtkSphereSource

from ContourMapLib.logic import ContourMapLogic
from tissueshift.core.affine import LPS_TO_RAS, apply_affine
from tissueshift.core.errors import InputError
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.metrics import compute_dice
from tissueshift.core.points import Points
from tissueshift.core.transform import Transform
from tissueshift.io.transforms import encode_transform
from tissueshift.scene import reading
from tissueshift.scene.contour_inputs import read_initial_transform_node, read_roi_box
from tissueshift.scene.fingerprints import compute_fingerprint, get_modification_stamp
from tissueshift.scene.writing import add_node
from tissueshift.simulation.contour.sample import TO_MR

pytestmark = pytest.mark.mrml


def add_alignment(scene):
    node = scene.AddNewNodeByClass("vtkMRMLLinearTransformNode", "Alignment")
    node.SetMatrixTransformFromParent(slicer.util.vtkMatrixFromArray(LPS_TO_RAS @ TO_MR @ LPS_TO_RAS))
    return node


def test_a_transform_node_is_not_applied_again_to_a_scan_that_is_under_it(scene):
    image = Image(np.zeros((4, 4, 4), np.int16), Grid.from_centre(0, 4, 2))
    ct, mr, alignment = add_node(scene, image, "CT"), add_node(scene, image, "MR"), add_alignment(scene)
    assert np.allclose(read_initial_transform_node(alignment, ct, mr).matrix, TO_MR)
    mr.SetAndObserveTransformNodeID(alignment.GetID())
    assert np.allclose(read_initial_transform_node(alignment, ct, mr).matrix, np.eye(4))
    with pytest.raises(InputError, match="'MR' is not a transform"):
        read_initial_transform_node(mr, ct, mr)


def test_a_deformable_transform_node_is_sampled_over_the_ct(scene):
    grid = Grid.from_centre((30, -10, 5), 12, 8)
    known = Transform.from_field(Field(3 * (grid.points() / 40).sin().movedim(-1, 0).contiguous(), grid), TO_MR)
    ct = add_node(scene, Image(np.zeros((8, 8, 8), np.int16), grid.window((2, 2, 2), (10, 10, 10))), "CT")
    stored = read_initial_transform_node(add_node(scene, encode_transform(known), "Warp"), ct, None)
    points = grid.to_world(np.random.default_rng(0).uniform(2, 9, (50, 3)))
    assert abs(stored.to_transform().to_moving(points) - known.to_moving(points)).max() < 0.2


def test_an_roi_box_becomes_a_mask(scene):
    box = scene.AddNewNodeByClass("vtkMRMLMarkupsROINode", "Box")
    box.SetCenter(10, -20, 30)
    stamp = get_modification_stamp(box)
    box.SetSize(50, 30, 21)
    assert get_modification_stamp(box) != stamp
    (segment,) = read_roi_box(box).segments
    assert segment.volume_ml == pytest.approx(31.5) and np.allclose(segment.centroid, (-10, 20, 30))


def test_carried_nodes_move_with_the_contours_and_margins_need_no_rerun(scene, abdomen):
    tumour, logic = abdomen.contours.segments[4], ContourMapLogic()
    mr, contours = add_node(scene, abdomen.mr, "MR"), add_node(scene, abdomen.contours, "Contours")
    sphere, model = vtkSphereSource(), scene.AddNewNodeByClass("vtkMRMLModelNode", "Sphere")
    sphere.SetCenter(apply_affine(LPS_TO_RAS, tumour.centroid))
    sphere.SetRadius(20)
    sphere.Update()
    model.SetAndObservePolyData(sphere.GetOutput())
    labels = add_node(scene, Image(tumour.mask.array.astype(np.uint8), tumour.mask.grid, is_label=True).pad(3), "Mask")
    carry = [add_node(scene, Points(tumour.centroid[None]), "Point"), model, labels, contours]
    fingerprints = list(map(compute_fingerprint, carry))
    cts = [add_node(scene, abdomen.phases[name], name) for name in ("ct_25", "ct_50")]
    options = {"method": "rigid", "initial_transform": add_alignment(scene), "structures": ["Tumour", "Liver"]}
    nodes = logic.mapContours(mr, contours, cts, carry=carry, **options)

    mapped = reading.read_segmentation_node(nodes.contours["ct_50"]).segments[1]
    expected = apply_affine(np.linalg.inv(TO_MR), tumour.centroid)
    point, moved_model, moved_labels, moved_contours = nodes.carried["ct_50"]
    assert np.allclose(reading.read_points_node(point).positions, expected, atol=0.05)
    for centroid in (
        mapped.centroid,
        reading.read_points_node(moved_model).positions.mean(0),
        reading.read_segmentation_node(moved_labels).segments[0].centroid,
        reading.read_segmentation_node(moved_contours).segments[4].centroid,
    ):
        assert np.linalg.norm(centroid - expected) < 1
    assert list(map(compute_fingerprint, carry)) == fingerprints and not nodes.result.is_edited()

    logic.updateVolumes(nodes, margins={"Tumour": (3, 3, 9)}, gates="50%")
    volumes = reading.read_segmentation_node(nodes.volumes)
    masks = {segment.name: segment.to_array(volumes.grid) for segment in volumes.segments}
    assert [name for name in masks if "PTV" in name] == ["Tumour_PTV", "Tumour_PTV_50"]
    itv = reading.read_segmentation_node(nodes.itv).resample(volumes.grid).segments[1]
    assert compute_dice(itv.to_array(volumes.grid), masks["Tumour_PTV"]) == 1
    with pytest.raises(InputError, match="names 'Cord'"):
        logic.updateVolumes(nodes, margins="Cord=3")
    logic.approvePhase(nodes, "ct_50", "Reviewer")
    assert list(logic.readApprovals(nodes)) == ["ct_50"] and not logic.readGuidingOptions(nodes)
    with pytest.raises(InputError, match="No contour has been corrected on ct_25"):
        logic.spreadCorrections(nodes, "ct_25")
