"""Transform nodes that were read from a DICOM REG.

The FromParent direction of such a node maps the REG's registered frame of reference to a source frame. The scan of the
source frame is therefore put under it, as the moving scan is put under a result's transform.
"""

import json
import math

from tissueshift.scene.runtime import Node, get_attribute, list_nodes_by_class, set_attribute
from tissueshift.scene.sources import get_source

_PROBE_POINT = (31.0, 47.0, 59.0)  # in RAS mm, on no likely axis of rotation


def store_frames(transform: Node, frame_uids: tuple[str, str]) -> None:
    """Record the UIDs of the registered frame of reference and of the source frame, which `transform` joins."""
    mapped_point = transform.GetTransformFromParent().TransformPoint(_PROBE_POINT)
    set_attribute(transform, "Registration", json.dumps({"frames": frame_uids, "mapped_point": mapped_point}))


def find_registrations(fixed: Node, moving: Node) -> list[Node]:
    """Return the transform nodes that join the different frames of reference of two volumes, newest first."""
    frame_uids = {_get_frame_uid(fixed), _get_frame_uid(moving)} - {""}
    transforms = list_nodes_by_class(moving.GetScene(), "vtkMRMLTransformNode") if len(frame_uids) == 2 else []
    return [transform for transform in transforms[::-1] if set(_read_frames(transform)) == frame_uids]


def is_reversed(transform: Node, fixed: Node, moving: Node) -> bool:
    """Return whether `transform` is a REG whose FromParent direction maps the frame of `moving` to that of `fixed`."""
    frame_uids = [_get_frame_uid(moving), _get_frame_uid(fixed)]
    return frame_uids[0] != frame_uids[1] and _read_frames(transform) == frame_uids


def _read_frames(transform: Node) -> list[str]:
    """Return the frames that FromParent maps from and to, also after the user has inverted `transform`."""
    if not (entry := json.loads(get_attribute(transform, "Registration") or "{}")):
        return []
    forward_mm, backward_mm = (
        math.dist(direction.TransformPoint(_PROBE_POINT), entry["mapped_point"])
        for direction in (transform.GetTransformFromParent(), transform.GetTransformToParent())
    )
    return entry["frames"][:: 1 if forward_mm <= backward_mm else -1]


def _get_frame_uid(volume: Node) -> str:
    source = get_source(volume)
    return source.frame_of_reference_uid if source else ""
