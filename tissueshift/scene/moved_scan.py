"""A preoperative scan that is displayed with a LiverResidual result. The scan's own node is not changed."""

import numpy as np
import slicer

from tissueshift.core import CT_BELOW_HU
from tissueshift.core.affine import LPS_TO_RAS, apply_affine, fit_rigid_transform
from tissueshift.core.errors import InputError
from tissueshift.core.image import Image
from tissueshift.scene.reading import read_image_node
from tissueshift.scene.result_transforms import remove_result_transform
from tissueshift.scene.results import PublishedResult, remove_node
from tissueshift.scene.runtime import ATTRIBUTE_PREFIX, Node
from tissueshift.scene.writing import add_node

MOVED_SCAN_ROLE = "moved scan"
MARGIN_MM = 30  # around the liver, beyond which the transform describes no tissue
ABDOMEN_WINDOW_HU = (350, 60)  # the width and the level
MIN_COVERED_FRACTION = 0.5  # of the liver's vertices

_ORIGINAL_REFERENCE_ROLE = ATTRIBUTE_PREFIX + "Original"


def update_moved_scan(result: PublishedResult, scan: Node | None) -> None:
    """Give `result` a copy of the volume `scan` around the liver, under its transform, in place of any earlier one.

    Raises `InputError` if `scan` does not contain the preoperative liver.
    """
    if previous := result.nodes.get(MOVED_SCAN_ROLE):
        remove_node(previous)
    if not scan:
        return
    transform, image = result.require_node("transform"), read_image_node(remove_result_transform(scan, "liver"))
    indices = image.grid.to_index(apply_affine(LPS_TO_RAS, _read_vertex_pairs(result.require_node("liver"))[0]))
    if ((indices > -1) & (indices < image.grid.size)).all(1).mean() < MIN_COVERED_FRACTION:
        raise InputError(
            f"'{scan.GetName()}' does not contain the preoperative liver; select the scan that it was segmented on."
        )
    margins = MARGIN_MM / image.grid.spacing
    start, stop = (
        bound.round().clip(0, image.grid.size).astype(int)
        for bound in (indices.min(0) - margins, indices.max(0) + margins)
    )
    cropped = Image(image.array[tuple(map(slice, start[::-1], stop[::-1]))], image.grid.window(start, stop))
    node = result.register_node(add_node(result.scene, cropped, f"{scan.GetName()} moved"), MOVED_SCAN_ROLE)
    node.SetAndObserveTransformNodeID(transform.GetID())
    node.SetNodeReferenceID(_ORIGINAL_REFERENCE_ROLE, scan.GetID())
    original, display = scan.GetDisplayNode(), node.GetDisplayNode()
    if original and not original.GetAutoWindowLevel():
        display.AutoWindowLevelOff()
        display.SetWindowLevel(original.GetWindow(), original.GetLevel())
    elif scan.GetImageData().GetScalarRange()[0] < CT_BELOW_HU:
        display.AutoWindowLevelOff()
        display.SetWindowLevel(*ABDOMEN_WINDOW_HU)


def find_original_scan(result: PublishedResult) -> Node | None:
    """Return the volume of which `result` has a moved copy, or None."""
    moved = result.nodes.get(MOVED_SCAN_ROLE)
    return moved and moved.GetNodeReference(_ORIGINAL_REFERENCE_ROLE)


def compute_liver_pose(liver: Node) -> np.ndarray:
    """Return the rigid 4x4 matrix, in RAS mm, from the preoperative space to the deformed model `liver`."""
    return fit_rigid_transform(_read_vertex_pairs(liver))


def _read_vertex_pairs(liver: Node) -> np.ndarray:
    """Return the preoperative and the intraoperative vertices (2, n, 3) of the deformed model `liver`, in RAS mm."""
    vertices = slicer.util.arrayFromModelPoints(liver).astype(float)
    return np.stack([vertices - slicer.util.arrayFromModelPointData(liver, "displacement"), vertices])
