"""BrainShift's views: the preoperative slices, the intraoperative ones, and both in 3D. `nodes` are keyed by role."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import slicer
from slicer.i18n import tr as _

from tissueshift.core.affine import LPS_TO_RAS, apply_affine
from tissueshift.core.masks import crop_mask
from tissueshift.core.segmentation import Segment
from tissueshift.gui.widgets import apply_uncertainty_colours, show_layers, show_legend
from tissueshift.jobs import BRAIN
from tissueshift.scene.migration import holds_rms_error
from tissueshift.scene.reading import read_image_node
from tissueshift.scene.result_transforms import find_result_transform
from tissueshift.scene.runtime import Node, get_attribute, set_attribute

PREOPERATIVE_VIEWS, INTRAOPERATIVE_VIEWS = ("Red", "Yellow", "Green"), ("Red+", "Yellow+", "Green+")
SCENE_VIEWS = {"before": "BrainShiftBefore", "after": "BrainShiftAfter"}  # the 3D views, by the first word of a role
LAYOUT_ID = 7419  # saved scenes store it
FIELD_OF_VIEW_MM, CAMERA_DISTANCE_MM = 215, 330
MAX_RADIUS_MM = 10  # the upper end of the colour scale

_SLICE_STYLES = {  # by view: the orientation, the label and the colour, as in Slicer's own layouts
    "Red": ("Axial", "R", "#F34A33"),
    "Green": ("Coronal", "G", "#6EB04B"),
    "Yellow": ("Sagittal", "Y", "#EDD54C"),
    "Red+": ("Axial", "R+", "#f9a99f"),
    "Green+": ("Coronal", "G+", "#c6e0b8"),
    "Yellow+": ("Sagittal", "Y+", "#f6e9a2"),
}


@dataclass(frozen=True)
class Overlays:
    outline: bool
    arrows: bool
    uncertainty: bool


def register_layout() -> None:
    """Add the layout with two rows of slice views above two 3D views, unless Slicer has it or has no main window."""
    if not (manager := slicer.app.layoutManager()):
        return
    layout_node = manager.layoutLogic().GetLayoutNode()
    if layout_node.IsLayoutDescription(LAYOUT_ID):
        return

    def describe_view(class_name: str, tag: str, **properties: str) -> str:
        items = (f'<property name="{key}" action="default">{value}</property>' for key, value in properties.items())
        return f'<item><view class="{class_name}" singletontag="{tag}">{"".join(items)}</view></item>'

    views = [
        describe_view("vtkMRMLSliceNode", tag, orientation=orientation, viewlabel=label, viewcolor=colour)
        for tag, (orientation, label, colour) in _SLICE_STYLES.items()
    ]
    labels = zip(SCENE_VIEWS.values(), (_("Before surgery"), _("In surgery")), strict=True)
    views += [describe_view("vtkMRMLViewNode", tag, viewlabel=label) for tag, label in labels]
    rows = (
        f'<item splitSize="{size}"><layout type="horizontal">{"".join(row)}</layout></item>'
        for row, size in ((views[:3], 310), (views[3:6], 310), (views[6:], 380))
    )
    layout_node.AddLayoutDescription(LAYOUT_ID, f'<layout type="vertical" split="true">{"".join(rows)}</layout>')


def select_layout() -> None:
    register_layout()
    slicer.app.layoutManager().setLayout(LAYOUT_ID)


def arrange_views(nodes: Mapping[str, Node], t1: Node) -> None:
    select_layout()
    shifted, arrows = (nodes[role].GetDisplayNode() for role in ("shifted", "transform"))
    if original := t1.GetDisplayNode():
        shifted.AutoWindowLevelOff()
        shifted.SetWindowLevel(original.GetWindow(), original.GetLevel())
    apply_uncertainty_colours(nodes["uncertainty"], MAX_RADIUS_MM)
    nodes["mask"].GetDisplayNode().SetSliceIntersectionThickness(1)
    arrows.SetGlyphSpacingMm(12)
    arrows.SetGlyphDisplayRangeMinMm(0.7)
    arrows.Visibility2DOn()
    arrows.Visibility3DOff()
    for role, node in nodes.items():
        if role.split()[0] in SCENE_VIEWS:
            node.SetDisplayVisibility(True)


def assign_views(nodes: Mapping[str, Node]) -> None:
    """Restrict each new model or point list of a result to the views before surgery, or to those in surgery."""
    for role, node in nodes.items():
        stage, _separator, part = role.partition(" ")
        if stage not in SCENE_VIEWS or not (view := _get_scene_view_node(stage)):
            continue
        if not (display := node.GetDisplayNode()) or display.GetNumberOfViewNodeIDs():
            continue
        slice_views = PREOPERATIVE_VIEWS if stage == "before" else INTRAOPERATIVE_VIEWS
        view_nodes = [view, *map(_get_slice_node, () if part == "brain" else slice_views)]
        display.SetViewNodeIDs([view_node.GetID() for view_node in view_nodes if view_node])
        display.SetVisibility(True)
        display.SetSliceIntersectionThickness(2)
        if part.startswith("target"):
            display.BackfaceCullingOff()  # it may be an open surface


def show_result_layers(
    nodes: Mapping[str, Node], t1: Node, intraop: Node | None, ultrasound: Node | None, overlays: Overlays
) -> None:
    """An intraoperative MRI has its own coordinate system, so the T1 then gets no outline and no arrows."""
    outline, uncertainty = nodes.get("mask") if overlays.outline else None, nodes.get("uncertainty")
    show_layers(PREOPERATIVE_VIEWS, t1, None if intraop else outline)
    foreground = uncertainty if overlays.uncertainty else intraop or ultrasound
    show_layers(INTRAOPERATIVE_VIEWS, nodes.get("shifted"), outline, foreground)
    if uncertainty:
        legend = show_legend(uncertainty, _get_quantity(uncertainty))
        legend.SetVisibility(overlays.uncertainty)
        legend.AddViewNodeID(_get_slice_node(INTRAOPERATIVE_VIEWS[0]).GetID())
    if transform := nodes.get("transform"):
        _restrict_arrows(transform)
        transform.SetDisplayVisibility(overlays.arrows and not intraop)


def label_uncertainty(volume: Node | None) -> None:
    """Name the quantity that the uncertainty `volume` now holds in its legend, if it has one."""
    if volume and (legend := slicer.modules.colors.logic().GetColorLegendDisplayNode(volume)):
        legend.SetTitleText(_("{quantity}, mm").format(quantity=_get_quantity(volume)))
        legend.Modified()  # the legend of a scene that has just been opened is otherwise not drawn


def reset_clipping_ranges() -> None:
    """Fit the 3D views' clipping planes to the models. In a reopened scene they would cut the brain."""
    for view in filter(None, map(_get_scene_view_node, SCENE_VIEWS)):
        if camera := slicer.modules.cameras.logic().GetViewActiveCameraNode(view):
            camera.ResetClippingRange()


def assign_stage(displays: Iterable[Node], stage: str) -> None:
    """Show the display nodes `displays` only in the views of `stage`: "before", or else those in surgery.

    Each is changed only when its stage changes, so the user can still choose other views.
    """
    if not (scene_view := _get_scene_view_node("after")):
        return
    intraoperative_ids = [view.GetID() for view in (*map(_get_slice_node, INTRAOPERATIVE_VIEWS), scene_view) if view]
    all_ids = [view.GetID() for view in slicer.util.getNodesByClass("vtkMRMLAbstractViewNode")]
    preoperative_ids = [view_id for view_id in all_ids if view_id not in intraoperative_ids]
    for display in displays:
        if display and get_attribute(display, "Stage") != stage:
            set_attribute(display, "Stage", stage)
            view_ids = preoperative_ids if stage == "before" else intraoperative_ids
            display.SetViewNodeIDs(list(filter(display.IsDisplayableInView, view_ids)) or view_ids)


def assign_preoperative_nodes(nodes: Iterable[Node]) -> None:
    """Show each of `nodes` in the views before surgery or, while it is under a result's transform, in the others."""
    for node in nodes:
        assign_stage([node.GetDisplayNode()], "moved" if find_result_transform(node, BRAIN.name) else "before")


def list_staged_nodes(*stages: str) -> list[Node]:
    """Return the nodes, other than volumes, whose display `assign_stage` has assigned to one of `stages`."""
    displays = slicer.util.getNodesByClass("vtkMRMLDisplayNode")
    nodes = (display.GetDisplayableNode() for display in displays if get_attribute(display, "Stage") in stages)
    return [node for node in nodes if node and not node.IsA("vtkMRMLVolumeNode")]


def centre_views(nodes: Mapping[str, Node], has_intraop: bool) -> None:
    """Centre the views on the brain, with the slices through the top of the cavity, where the shift is largest."""
    brain, cavity = (read_image_node(nodes[role]) for role in ("mask", "resection"))
    segments = [
        Segment("", 1, (), crop_mask(mask.array > 0, mask.grid)) for mask in (brain, cavity) if mask.array.any()
    ]
    centres = [apply_affine(LPS_TO_RAS, segment.centroid) for segment in segments]
    height_mm = np.ptp(segments[-1].mask.grid.corners[:, 2])
    intraoperative = centres[0], centres[-1] + np.array([0, 0, min(height_mm / 4, 12)])
    preoperative = (
        [nodes["transform"].GetTransformFromParent().TransformPoint(point) for point in intraoperative]
        if has_intraop
        else intraoperative
    )
    for views, (centre, focus) in ((PREOPERATIVE_VIEWS, preoperative), (INTRAOPERATIVE_VIEWS, intraoperative)):
        for view in views:
            node = _get_slice_node(view)
            node.SetViewGroup(int(has_intraop and views is INTRAOPERATIVE_VIEWS))
            width, height, depth = node.GetFieldOfView()
            node.SetFieldOfView(*(np.array([width, height]) * FIELD_OF_VIEW_MM / min(width, height)), depth)
            node.JumpSliceByCentering(*centre)
            node.JumpSliceByOffsetting(*focus)
            composite = slicer.app.layoutManager().sliceWidget(view).mrmlSliceCompositeNode()
            composite.SetLinkedControl(not has_intraop)  # both rows scroll together
            composite.SetHotLinkedControl(not has_intraop)


def aim_cameras(nodes: Mapping[str, Node], side: str, has_intraop: bool) -> None:
    """Look at the brain from the operated `side` in both 3D views, which turn together if they share a frame."""
    centre = slicer.util.arrayFromModelPoints(nodes["before brain"]).mean(0, float)
    offset = np.array([-1.0 if side == "left" else 1.0, 0, 0])
    before = np.array([centre, centre + offset, centre + np.array([0, 0, 1])])
    after = before
    if has_intraop:  # far from the head, the transform is rigid
        to_fixed, outside = nodes["transform"].GetTransformToParent(), centre + np.array([0, 0, 1000])
        axes = np.array([to_fixed.TransformPoint(point) for point in before - centre + outside])
        after = axes - axes[0] + to_fixed.TransformPoint(centre)
    for stage, (focus, towards, above) in (("before", before), ("after", after)):
        view = _get_scene_view_node(stage)
        view.SetLinkedControl(False)
        view.SetViewGroup(int(has_intraop and stage == "after"))
        view.SetBoxVisible(False)
        view.SetAxisLabelsVisible(False)
        view.SetBackgroundColor(0.06, 0.07, 0.09)
        view.SetBackgroundColor2(0.16, 0.17, 0.2)
        view.SetOrientationMarkerType(view.OrientationMarkerTypeHuman)
        camera = slicer.modules.cameras.logic().GetViewActiveCameraNode(view)
        camera.SetFocalPoint(focus)
        camera.SetPosition(focus + CAMERA_DISTANCE_MM * (towards - focus))
        camera.SetViewUp(above - focus)
        camera.ResetClippingRange()
    for stage in SCENE_VIEWS:
        _get_scene_view_node(stage).SetLinkedControl(not has_intraop)


def jump_to_positions(preoperative: Sequence[float], intraoperative: Sequence[float]) -> None:
    """Move each row of slice views to its position, in LPS mm."""
    for views, position in ((PREOPERATIVE_VIEWS, preoperative), (INTRAOPERATIVE_VIEWS, intraoperative)):
        for node in filter(None, map(_get_slice_node, views)):
            node.JumpSliceByOffsetting(*apply_affine(LPS_TO_RAS, np.array(position)))


def is_shown_as_intraoperative(volume: Node) -> bool:
    """Return whether `volume` is the background of the lower slice views."""
    composite = slicer.mrmlScene.GetSingletonNode(INTRAOPERATIVE_VIEWS[0], "vtkMRMLSliceCompositeNode")
    return bool(composite and volume and composite.GetBackgroundVolumeID() == volume.GetID())


def _restrict_arrows(transform: Node) -> None:
    """Show the arrows only in the upper views. Slicer reads a transform's views only when its display node is added."""
    previous, display = transform.GetDisplayNode(), slicer.vtkMRMLTransformDisplayNode()
    if not previous or previous.GetNumberOfViewNodeIDs():
        return
    display.Copy(previous)
    display.SetViewNodeIDs([node.GetID() for node in map(_get_slice_node, PREOPERATIVE_VIEWS) if node])
    slicer.mrmlScene.RemoveNode(previous)
    transform.SetAndObserveDisplayNodeID(slicer.mrmlScene.AddNode(display).GetID())


def _get_quantity(uncertainty: Node) -> str:
    return str(_("RMS error") if holds_rms_error(uncertainty) else _("95% radius"))


def _get_slice_node(view: str) -> Node:
    return slicer.mrmlScene.GetSingletonNode(view, "vtkMRMLSliceNode")


def _get_scene_view_node(stage: str) -> Node:
    return slicer.mrmlScene.GetSingletonNode(SCENE_VIEWS[stage], "vtkMRMLViewNode")
