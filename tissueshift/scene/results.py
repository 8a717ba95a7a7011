"""A result's nodes in a scene: they share a subject hierarchy folder, and carry their role, status and provenance."""

from __future__ import annotations

import json
import uuid
from collections.abc import Collection
from dataclasses import dataclass

import slicer

from tissueshift.core.errors import InputError
from tissueshift.core.mesh import Mesh
from tissueshift.core.outputs import Frames, NodeOutput, SceneUpdate
from tissueshift.core.points import Points
from tissueshift.core.record import Record
from tissueshift.jobs import JOBS
from tissueshift.scene.fingerprints import compute_fingerprint
from tissueshift.scene.runtime import ATTRIBUTE_PREFIX, Node, Scene, get_attribute, list_nodes_by_class, set_attribute
from tissueshift.scene.sequences import find_proxy, list_data_nodes, remove_sequence
from tissueshift.scene.writing import add_node, get_node_class, make_node_name, set_node_content

NODE_FORMAT_VERSION = "2"  # the attribute "FormatVersion"; in version 1, BrainShift's uncertainty is the RMS error
MAX_THICK_LINE_SEGMENTS = 200  # the streamlines of a larger mesh would merge into one patch
DEFAULT_LABEL_COLOURS_ID = "vtkMRMLColorTableNodeLabels"

_FOLDER_UID_NAME = ATTRIBUTE_PREFIX + "Result"


@dataclass(frozen=True)
class PublishedResult:
    """A handle on the nodes of one result. It holds no node, so it stays valid when the scene is saved and reopened."""

    scene: Scene
    key: str  # the attribute "Result" of its nodes, and the UID of its folder

    @property
    def nodes(self) -> dict[str, Node]:
        """The nodes by role. Of two with one role, the later is the user's copy and is omitted."""
        nodes: dict[str, Node] = {}
        for node in list_nodes_by_class(self.scene, "vtkMRMLNode"):
            if get_attribute(node, "Result") == self.key:
                nodes.setdefault(get_attribute(node, "Role"), node)
        return nodes

    @property
    def record(self) -> Record:
        """The job's record, without its metrics."""
        return Record(*json.loads(get_attribute(next(iter(self.nodes.values())), "Record")))

    def require_node(self, role: str) -> Node:
        """Return the node with `role`, or raise `InputError` if the user has deleted it."""
        if not (node := self.nodes.get(role)):
            raise InputError(f"The result's '{role}' node has been deleted; run again.")
        return node

    def is_edited(self) -> bool:
        return any(map(is_edited, self.nodes.values()))

    def hide_nodes(self) -> None:
        for node in self.nodes.values():
            displayed = find_proxy(node) if node.IsA("vtkMRMLSequenceNode") else node
            if displayed and displayed.IsA("vtkMRMLDisplayableNode") and not displayed.IsA("vtkMRMLVolumeNode"):
                displayed.SetDisplayVisibility(False)

    def register_node(self, node: Node, role: str) -> Node:
        """Make `node` part of this result, and return it. Its edits count only once it has a fingerprint."""
        set_attribute(node, "Result", self.key)
        set_attribute(node, "Role", role)
        self.move_to_folder(node)
        return node

    def move_to_folder(self, node: Node) -> None:
        """Put `node` in this result's subject hierarchy folder, which is created if necessary."""
        hierarchy = self.scene.GetSubjectHierarchyNode()
        if not (folder_item := hierarchy.GetItemByUID(_FOLDER_UID_NAME, self.key)):
            folder_item = hierarchy.CreateFolderItem(hierarchy.GetSceneItemID(), "TissueShift")
            hierarchy.SetItemUID(folder_item, _FOLDER_UID_NAME, self.key)
        if not node.IsA("vtkMRMLSequenceNode") and node.IsA("vtkMRMLStorableNode"):
            hierarchy.CreateItem(folder_item, node)


def list_results(scene: Scene) -> list[PublishedResult]:
    keys = dict.fromkeys(get_attribute(node, "Result") for node in list_nodes_by_class(scene, "vtkMRMLNode"))
    return [PublishedResult(scene, key) for key in keys if key]


def is_edited(node: Node) -> bool:
    """Return whether the name or the data of a result's `node` have changed since it was published."""
    fingerprint = get_attribute(node, "Fingerprint")
    return bool(fingerprint) and fingerprint != compute_fingerprint(node)


def publish_update(
    scene: Scene, update: SceneUpdate, previous: PublishedResult | None = None, kept_roles: Collection[str] = ()
) -> PublishedResult:
    """Write `update` to the nodes of `previous` or, if there is none or the user has edited it, to new nodes.

    The transforms of `update` must be encoded as bytes. A mesh without vertices gets no node. A complete update removes
    the nodes that it does not hold, except those with `kept_roles`.
    """
    result = PublishedResult(scene, uuid.uuid4().hex)
    if previous and previous.nodes and not previous.is_edited():
        result = previous
    existing_nodes = result.nodes
    outputs = {role: output for role, output in update.nodes.items() if not _is_empty(output)}
    for role, node in list(existing_nodes.items()):
        is_updated = role in update.nodes or (update.is_complete and role not in kept_roles)
        if is_updated and not _is_reusable(node, outputs.get(role)):
            remove_node(existing_nodes.pop(role))
    for role, output in outputs.items():
        if node := existing_nodes.get(role):
            set_node_content(node, output.content)
            if not node.GetName().startswith(output.name):
                node.SetName(make_node_name(scene, output.name))
        else:
            node = result.register_node(add_node(scene, output.content, output.name), role)
            _initialize_display(node, output)
        if output.label_name and node.GetDisplayNode():
            _name_label(node, output)
        set_attribute(node, "Fingerprint", compute_fingerprint(node))
        set_attribute(node, "FormatVersion", NODE_FORMAT_VERSION)
    _write_record_attributes(result, update)
    hierarchy, folder_name = scene.GetSubjectHierarchyNode(), f"{JOBS[update.record.job].title}: {update.name}"
    if update.is_complete or result != previous:
        hierarchy.SetItemName(hierarchy.GetItemByUID(_FOLDER_UID_NAME, result.key), folder_name)
    return result


def _is_empty(output: NodeOutput) -> bool:
    return isinstance(output.content, Mesh) and not len(output.content.vertices)


def _name_label(label_map: Node, output: NodeOutput) -> None:
    """Replace Slicer's default colour table, by which the Data Probe would call the value 1 "jake"."""
    display = label_map.GetDisplayNode()
    if display.GetColorNodeID() != DEFAULT_LABEL_COLOURS_ID:
        return
    table = slicer.vtkMRMLColorTableNode()
    table.SetName(make_node_name(label_map.GetScene(), f"{output.name} labels"))
    table.SetTypeToUser()
    table.SetNumberOfColors(2)
    table.SetColor(0, "Background", 0, 0, 0, 0)
    table.SetColor(1, output.label_name, *(output.colour or ()), 1)
    display.SetAndObserveColorNodeID(label_map.GetScene().AddNode(table).GetID())


def _is_reusable(node: Node, output: NodeOutput | None) -> bool:
    # A browser would write its proxy node back into a sequence that is being refilled.
    if not output or isinstance(output.content, Frames):
        return False
    return bool(node.GetClassName() == get_node_class(output.content))


def _initialize_display(node: Node, output: NodeOutput) -> None:
    if not output.visible:
        node.SetDisplayVisibility(False)
    if isinstance(output.content, Points) and output.colour:
        node.GetDisplayNode().SetSelectedColor(output.colour)
        node.SetLocked(True)
    if not isinstance(output.content, Mesh):
        return
    display = node.GetDisplayNode()
    display.SetOpacity(output.opacity)
    display.SetPointSize(4)
    if output.content.cells.shape[1] == 2:
        display.SetLineWidth(3 if len(output.content.cells) <= MAX_THICK_LINE_SEGMENTS else 1)
        display.LightingOff()  # lines have no normals
    display.SetBackfaceCulling(output.opacity < 1)
    if output.colour:
        display.SetColor(output.colour)
        display.Visibility2DOn()
    if output.scalars:
        array_name, colour_node_id, scalar_range = output.scalars
        display.SetActiveScalarName(array_name)
        display.SetAndObserveColorNodeID(colour_node_id)
        display.ScalarVisibilityOn()
        if scalar_range:
            display.SetScalarRangeFlag(display.UseManualScalarRange)
            display.SetScalarRange(*scalar_range)


def _write_record_attributes(result: PublishedResult, update: SceneUpdate) -> None:
    record = update.record
    cards = {name: {key: card[key] for key in ("sha256", "trained_on")} for name, card in record.models.items()}
    attributes = {
        "Status": record.status,
        "Findings": " ".join(record.findings),
        "Notes": " ".join(record.notes),
        "Notice": record.notice,
        "Record": json.dumps([record.job, record.device, record.fallback, record.findings, {}, cards]),
        "Models": ", ".join(f"{name} {card['sha256']}" for name, card in record.models.items()),
    }
    if update.summary:
        attributes["Summary"] = " ".join(filter(None, [update.summary, record.fallback]))
    for result_node in result.nodes.values():
        for node in (result_node, *list_data_nodes(result_node)):
            with slicer.util.NodeModify(node):
                for key, value in attributes.items():
                    set_attribute(node, key, value)


def remove_node(node: Node) -> None:
    """Remove `node` with its display nodes or its proxy node."""
    if node.IsA("vtkMRMLSequenceNode"):
        remove_sequence(node)
    elif scene := node.GetScene():
        display_count = node.GetNumberOfDisplayNodes() if node.IsA("vtkMRMLDisplayableNode") else 0
        displays = [node.GetNthDisplayNode(index) for index in range(display_count)]
        scene.RemoveNode(node)
        for display in displays:
            if display and display.GetScene():
                scene.RemoveNode(display)
