"""Inputs that the user has put under a result's transform, to see them move.

A job reads such an input without the transforms of its own results. It would otherwise move the input twice.
"""

import json

from tissueshift.scene.reading import copy_node, harden_copy, list_parent_transforms
from tissueshift.scene.runtime import Node, get_attribute


def get_result_job(node: Node) -> str | None:
    """Return the name of the job whose result `node` belongs to, or None."""
    return next(iter(json.loads(get_attribute(node, "Record") or "[]")), None)


def find_result_transform(node: Node, job: str) -> Node | None:
    """Return the nearest transform above `node` that is a result of the job named `job`, or None."""
    parents = list_parent_transforms(node) if node.IsA("vtkMRMLTransformableNode") else []
    return next((parent for parent in parents if get_result_job(parent) == job), None)


def remove_result_transform(node: Node, job: str) -> Node:
    """Return `node` or, if it is under a result of `job`, a copy with only the transforms below that applied."""
    if not (transform := find_result_transform(node, job)):
        return node
    child = next(item for item in (node, *list_parent_transforms(node)) if item.GetParentTransformNode() is transform)
    return copy_node(node) if child is node else harden_copy(node, node, child)
