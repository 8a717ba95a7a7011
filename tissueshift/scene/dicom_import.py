"""Adds what was read from DICOM files to a scene."""

from tissueshift.scene.registrations import store_frames
from tissueshift.scene.runtime import Node, Scene
from tissueshift.scene.sources import store_source
from tissueshift.scene.writing import add_node
from tissueshift.worker.messages import ImportedItem


def add_imported_item(scene: Scene, item: ImportedItem) -> Node:
    """Add a node that holds `item` and records its series, and return it."""
    node = add_node(scene, item.content, item.name)
    if item.source:
        store_source(node, item.source, item.referenced_volumes)
    if item.frame_uids:
        store_frames(node, item.frame_uids)
    return node
