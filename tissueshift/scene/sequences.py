"""Sequence nodes and their browsers. A proxy node is the node in the scene that shows a sequence's current item."""

from tissueshift.io.phase_names import breathing_order
from tissueshift.scene.database import read_outer_slices
from tissueshift.scene.runtime import Node, list_nodes_by_class


def list_data_nodes(node: Node) -> list[Node]:
    """Return the items of a sequence node, which lie outside the scene. Any other node has none."""
    count = node.GetNumberOfDataNodes() if node.IsA("vtkMRMLSequenceNode") else 0
    return [node.GetNthDataNode(index) for index in range(count)]


def list_named_frames(node: Node) -> list[tuple[str, Node]]:
    """Return the name and the node of each item of a sequence or of its proxy. Any other node is its only item."""
    if not (sequence := find_sequence(node)):
        return [(node.GetName(), node)]
    name = node.GetName().removesuffix("]").rsplit(" [", 1)[0]  # a browser may append the index value to it
    frames = list_data_nodes(sequence)
    names = _list_dicom_names(frames) or [f"{name} {sequence.GetNthIndexValue(index)}" for index in range(len(frames))]
    return list(zip(names, frames, strict=True))


def list_phase_frames(node: Node) -> list[tuple[str, Node]]:
    """Return `list_named_frames`, but for a 4D-CT from the DICOM module in breathing order and without projections."""
    frames = list_named_frames(node)
    if not find_sequence(node) or not _list_dicom_names([frame for _name, frame in frames]):
        return frames
    phases, projections = breathing_order(by_name := dict(frames))
    return [(name, by_name[name]) for name in phases or projections]


def find_sequence(node: Node) -> Node:
    """Return `node` if it is a sequence, the sequence whose proxy it is, or None."""
    if node.IsA("vtkMRMLSequenceNode"):
        return node
    return next(filter(None, (browser.GetSequenceNode(node) for browser in _list_browsers(node))), None)


def find_browser(sequence: Node) -> Node:
    """Return the first browser that plays `sequence`, or None."""
    browsers = _list_browsers(sequence)
    return next((browser for browser in browsers if browser.IsSynchronizedSequenceNode(sequence, True)), None)


def find_proxy(sequence: Node) -> Node:
    """Return the proxy node of `sequence`, or None."""
    browser = find_browser(sequence)
    return browser and browser.GetProxyNode(sequence)


def remove_sequence(sequence: Node) -> None:
    """Remove `sequence` and its proxy node from their scene."""
    scene = sequence.GetScene()
    if browser := find_browser(sequence):
        proxy = browser.GetProxyNode(sequence)
        browser.RemoveSynchronizedSequenceNode(sequence.GetID())
        if proxy and proxy.GetScene():
            scene.RemoveNode(proxy)
    scene.RemoveNode(sequence)


def _list_dicom_names(frames: list[Node]) -> list[str]:
    """Return the distinct phases that the headers of `frames` give, or none. The DICOM module only numbers them."""
    names = [
        f"Average or MIP {index}" if stack.slices[0].is_projection else stack.phase_label
        for index, stack in enumerate(map(read_outer_slices, frames))
        if stack
    ]
    return names if len(set(names) - {""}) == len(frames) else []


def _list_browsers(node: Node) -> list[Node]:
    return list_nodes_by_class(node.GetScene(), "vtkMRMLSequenceBrowserNode") if node.GetScene() else []
