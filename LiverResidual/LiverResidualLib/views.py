"""LiverResidual's views. They have the axes of the preoperative scan, because a tracker's axes are not anatomical."""

from collections.abc import Mapping

import numpy as np
import slicer

from tissueshift.core.affine import apply_affine, make_affine
from tissueshift.scene.moved_scan import compute_liver_pose
from tissueshift.scene.runtime import Node
from tissueshift.scene.writing import make_node_name

SLICE_ORIENTATIONS = {"Red": "Axial", "Green": "Coronal", "Yellow": "Sagittal"}
FIELD_OF_VIEW_MM = 260
CAMERA_MARGIN_FACTOR = 1.4  # the size of the 3D view, as a multiple of the liver's
LIVER_SLICE_OPACITY = 0.2


def select_layout(has_scan: bool) -> None:
    layouts = slicer.vtkMRMLLayoutNode
    slicer.app.layoutManager().setLayout(
        layouts.SlicerLayoutConventionalView if has_scan else layouts.SlicerLayoutOneUp3DView
    )


def get_scene_view_node() -> Node:
    """Return the node of the 3D view in both layouts of `select_layout`."""
    return slicer.mrmlScene.GetSingletonNode("1", "vtkMRMLViewNode")


def add_sagittal_plane(liver: Node, name: str) -> Node:
    """Add a markups plane through the centre of the node `liver`, with handles that move and turn it."""
    scene, bounds = slicer.mrmlScene, np.zeros(6)
    liver.GetRASBounds(bounds)
    plane = scene.AddNewNodeByClass("vtkMRMLMarkupsPlaneNode", make_node_name(scene, name))
    plane.SetPlaneType(plane.PlaneTypePointNormal)
    plane.AddControlPoint((bounds[::2] + bounds[1::2]) / 2, "")
    plane.SetAxes([0, 1, 0], [0, 0, 1], [1, 0, 0])
    plane.SetSize(*(bounds[3::2] - bounds[2::2]))
    display = plane.GetDisplayNode()
    display.SetPropertiesLabelVisibility(False)
    display.SetScaleHandleVisibility(False)  # the cut extends across the liver, whatever its size
    display.SetTranslationHandleVisibility(True)
    display.SetRotationHandleVisibility(True)
    display.SetFillOpacity(0.3)
    return plane


def style_models(nodes: Mapping[str, Node]) -> None:
    """Show the models among a result's `nodes`, which are keyed by role, in the slice views too."""
    for role, node in nodes.items():
        if node.IsA("vtkMRMLModelNode") and role != "points":
            node.GetDisplayNode().Visibility2DOn()
            node.GetDisplayNode().SetSliceIntersectionThickness(2)
        if role.startswith("resection "):
            node.GetDisplayNode().BackfaceCullingOff()  # it may be an open surface
            node.GetDisplayNode().SetAmbient(0.6)  # so that it is also visible edge-on
    nodes["points"].GetDisplayNode().SetPointSize(3)
    nodes["liver"].GetDisplayNode().SetSliceIntersectionOpacity(LIVER_SLICE_OPACITY)


def orient_views(liver: Node, focus: Node, is_preoperative: bool) -> None:
    """Centre the views on the deformed model `liver`, with the slices through the model `focus`.

    If `is_preoperative`, they show the same region of the preoperative space.
    """
    pose = compute_liver_pose(liver)
    vertices = apply_affine(np.linalg.inv(pose), slicer.util.arrayFromModelPoints(liver).astype(float))
    to_views = np.eye(4) if is_preoperative else pose
    centre = apply_affine(to_views, (vertices.min(0) + vertices.max(0)) / 2)
    position = apply_affine(to_views @ np.linalg.inv(pose), _compute_centre(focus))
    _aim_camera(to_views[:3, :3], centre, np.ptp(vertices, axis=0))
    for node in _list_slice_nodes():
        _orient_slice(node, to_views[:3, :3], centre)
        node.JumpSliceByOffsetting(*position)


def jump_to_model(model: Node) -> None:
    """Move the slices through the centre of `model`."""
    for node in _list_slice_nodes():
        node.JumpSliceByOffsetting(*_compute_centre(model))


def _aim_camera(rotation: np.ndarray, centre: np.ndarray, size_mm: np.ndarray) -> None:
    """Show a box at `centre` (3,) from the front. It has `size_mm` (3,) along the columns of `rotation` (3, 3)."""
    view = get_scene_view_node()
    view.SetBoxVisible(False)
    view.SetAxisLabelsVisible(False)
    camera = slicer.modules.cameras.logic().GetViewActiveCameraNode(view)
    widget = slicer.app.layoutManager().viewWidget(view)
    height_mm = CAMERA_MARGIN_FACTOR * max(size_mm[2], size_mm[0] * widget.height / widget.width)
    distance_mm = height_mm / 2 / np.tan(np.radians(camera.GetViewAngle() / 2))
    camera.SetFocalPoint(centre)
    camera.SetPosition(centre + distance_mm * rotation[:, 1])
    camera.SetViewUp(rotation[:, 2])
    camera.ResetClippingRange()


def _orient_slice(node: Node, rotation: np.ndarray, centre: np.ndarray) -> None:
    """The orientation is stored as a preset, because Slicer logs an error when it opens a scene with any other."""
    name = SLICE_ORIENTATIONS[node.GetLayoutName()]
    axes = rotation @ slicer.util.arrayFromVTKMatrix(node.GetSliceOrientationPreset(name))
    node.AddSliceOrientationPreset(f"Liver{name}", slicer.util.vtkMatrixFromArray(axes))
    slicer.util.updateVTKMatrixFromArray(node.GetSliceToRAS(), make_affine(axes, centre))
    width, height, depth = node.GetFieldOfView()
    node.SetFieldOfView(*(np.array([width, height]) * FIELD_OF_VIEW_MM / min(width, height)), depth)
    node.SetXYZOrigin(0, 0, 0)
    node.UpdateMatrices()


def _compute_centre(model: Node) -> np.ndarray:
    """Return the mean (3,) of the vertices of `model`, in RAS mm."""
    return slicer.util.arrayFromModelPoints(model).mean(0, float)


def _list_slice_nodes() -> list[Node]:
    return list(
        filter(None, (slicer.mrmlScene.GetSingletonNode(name, "vtkMRMLSliceNode") for name in SLICE_ORIENTATIONS))
    )
