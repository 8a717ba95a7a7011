"""Points Slicer's Segment Editor at the contours that the views show.

Left to itself, it selects the first segmentation in the scene, which is the hidden input.
"""

import slicer

from tissueshift.scene.contour_phases import Phase, find_displayed_ct, find_shown_phase, list_phases
from tissueshift.scene.results import PublishedResult, list_results
from tissueshift.scene.runtime import Node, Scene

_SINGLETON_TAG = "SegmentEditor"


def get_editor_node(scene: Scene) -> Node:
    """Return the node that holds the Segment Editor's selection. It is added if the scene has none."""
    if not (node := scene.GetSingletonNode(_SINGLETON_TAG, "vtkMRMLSegmentEditorNode")):
        node = slicer.vtkMRMLSegmentEditorNode()
        node.SetSingletonTag(_SINGLETON_TAG)
        node = scene.AddNode(node)
    return node


def select_for_editing(result: PublishedResult, phase: Phase, segment_id: str = "") -> None:
    """Make the Segment Editor edit the contours of `phase` on its CT, starting with `segment_id` if that is given."""
    editor = _select_nodes(phase.displayed, find_displayed_ct(result, phase))
    if segment_id:
        editor.SetSelectedSegmentID(segment_id)


def select_projection_for_editing(result: PublishedResult, role: str) -> None:
    """Make the Segment Editor edit what is drawn on the average, the MIP or the mid-position CT with that `role`."""
    nodes = result.nodes
    if segmentation := nodes.get("mid-position contours" if role == "mid-position ct" else "volumes"):
        _select_nodes(segmentation, nodes.get(role))


def find_phase_to_edit(scene: Scene, background: Node) -> tuple[PublishedResult, Phase] | None:
    """Return the result and the phase that the views show, unless the Segment Editor holds another visible node.

    `background` is the volume of the slice views.
    """
    editor = scene.GetSingletonNode(_SINGLETON_TAG, "vtkMRMLSegmentEditorNode")
    selected = editor and editor.GetSegmentationNode()
    for result in reversed(list_results(scene)):
        displayed = [phase.displayed for phase in list_phases(result)]
        if any(map(_is_visible, displayed)) and (phase := find_shown_phase(result, background)):
            return None if _is_visible(selected) and selected not in displayed else (result, phase)
    return None


def _select_nodes(segmentation: Node, volume: Node) -> Node:
    editor = get_editor_node(segmentation.GetScene())
    if editor.GetSegmentationNode() is not segmentation:
        editor.SetAndObserveSegmentationNode(segmentation)
        # Structures overlap, so painting a tumour must not erase the organ around it.
        editor.SetOverwriteMode(editor.OverwriteNone)
    if volume:
        editor.SetAndObserveSourceVolumeNode(volume)
    return editor


def _is_visible(node: Node) -> bool:
    return bool(node and node.GetDisplayNode() and node.GetDisplayVisibility())
