"""Upgrades the nodes of scenes that earlier versions saved. Every step is idempotent."""

import json
import re

from tissueshift.scene.contour_migration import migrate_contour_result
from tissueshift.scene.fingerprints import compute_fingerprint
from tissueshift.scene.results import is_edited, list_results
from tissueshift.scene.runtime import Node, Scene, get_attribute, list_nodes_by_class, set_attribute
from tissueshift.scene.sequences import list_data_nodes
from tissueshift.scene.sources import migrate_source

# By module: the items of its method box in the versions that stored only the index of the selected one.
_INDEXED_METHODS = {
    "BrainShift": (),
    "LiverResidual": ("meibrd", "libr", "bcf-fem", "v2s", "wicp"),
    "ContourMap": ("refined", "pipeline", "direct", "rigid"),
}


def migrate_scene(scene: Scene) -> None:
    """Remove stored paths and patient digests from `scene`, label RMS errors as such, and track each untracked ITV."""
    for node in list_nodes_by_class(scene, "vtkMRMLNode"):
        if holds_rms_error(node) and not get_attribute(node, "FormatVersion"):
            _label_rms_error(node)
        for item in (node, *list_data_nodes(node)):
            migrate_source(item, scene)
    for module_name, methods in _INDEXED_METHODS.items():
        if parameter_node := scene.GetSingletonNode(module_name, "vtkMRMLScriptedModuleNode"):
            _migrate_parameter_node(parameter_node, methods)
    for result in list_results(scene):
        migrate_contour_result(result)


def holds_rms_error(node: Node) -> bool:
    """Return whether `node` is a BrainShift uncertainty of format version 1, which is not the 95% radius."""
    if get_attribute(node, "Role") != "uncertainty" or get_attribute(node, "FormatVersion") not in ("", "1"):
        return False
    return bool(json.loads(get_attribute(node, "Record") or "[]")[:1] == ["brain"])


def _label_rms_error(node: Node) -> None:
    """Put the quantity in the name and the legend of `node`. Its voxels stay, and an unedited result stays unedited."""
    was_edited = is_edited(node)
    node.SetName(re.sub(r"(?<= uncertainty)(?=(_\d+)?$)", " (RMS error)", node.GetName()))
    if not was_edited:
        set_attribute(node, "Fingerprint", compute_fingerprint(node))
    for display in map(node.GetNthDisplayNode, range(node.GetNumberOfDisplayNodes())):
        if display and display.IsA("vtkMRMLColorLegendDisplayNode") and display.GetTitleText() == "Error, mm":
            display.SetTitleText("RMS error, mm")
    set_attribute(node, "FormatVersion", "1")


def _migrate_parameter_node(node: Node, methods: tuple[str, ...]) -> None:
    if node.GetParameter("modelPath"):
        node.UnsetParameter("modelPath")
        node.SetParameter("changed", "yes")
    method = {str(index): name for index, name in enumerate(methods)}.get(node.GetParameter("methodBox"))
    if method and not node.GetParameter("methodBoxText"):
        node.SetParameter("methodBoxText", method)
