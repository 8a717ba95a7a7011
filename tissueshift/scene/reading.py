"""Reads nodes as core types, in LPS mm and with their parent transforms applied. No node is modified.

Each `read_*_node` function raises `InputError` for None, for a node of another class, and for an empty node.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import slicer
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkCommonCore import reference, vtkPoints
from vtkmodules.vtkCommonDataModel import vtkImageData
from vtkmodules.vtkCommonMath import vtkMatrix4x4
from vtkmodules.vtkCommonTransforms import vtkGeneralTransform, vtkTransform

from tissueshift.core.affine import LPS_TO_RAS, apply_affine, make_affine
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.masks import crop_mask, resample_mask
from tissueshift.core.mesh import Mesh
from tissueshift.core.points import Points, require_millimetres
from tissueshift.core.segmentation import (
    GEOMETRIC_TYPE_TAG,
    INTERPRETED_TYPE_TAG,
    TERMINOLOGY_TAG,
    Segment,
    Segmentation,
)
from tissueshift.io.datasets import get_dataset_positions
from tissueshift.io.mesh_cells import extract_cells
from tissueshift.io.meshes import convert_dataset_to_mesh
from tissueshift.scene.runtime import Node, get_attribute, open_transform_storage
from tissueshift.scene.sequences import list_phase_frames

LABELMAP = "Binary labelmap"
READER_ATTRIBUTES = "ReaderFindings", "ReaderNotes"  # of a `Segmentation`, as JSON


def read_image_node(node: Node) -> Image:
    """Read a scalar volume or a label map. The image may share its memory with the node."""
    node = _require_world_node(node, "vtkMRMLScalarVolumeNode", "a scalar volume")
    voxels = node.GetImageData()
    if not voxels or not voxels.GetNumberOfPoints() or voxels.GetNumberOfScalarComponents() != 1:
        raise InputError(f"'{node.GetName()}' holds no scalar image; choose another volume.")
    matrix = vtkMatrix4x4()
    node.GetIJKToRASMatrix(matrix)
    return Image(*_read_array_and_grid(voxels, matrix), is_label=bool(node.IsA("vtkMRMLLabelMapVolumeNode")))


def read_phase_nodes(nodes: Node | Sequence[Node]) -> dict[str, Image]:
    """Return the CTs by name, from volumes, from a sequence, or from a sequence's proxy node."""
    phases = {}
    for node in nodes if isinstance(nodes, Sequence) else [nodes]:
        _require_class(node, "vtkMRMLNode", "a CT or a 4D-CT")
        for name, frame in list_phase_frames(node):
            if name in phases:
                raise InputError(f"Two phases are both named '{name}'; rename one.")
            phases[name] = read_image_node(frame if frame is node else harden_copy(frame, node))
    return phases


def read_mesh_node(node: Node) -> Mesh:
    """Read a model of triangles or tetrahedra."""
    node = _require_world_node(node, "vtkMRMLModelNode", "a model")
    mesh = convert_dataset_to_mesh(_require_dataset(node), f"'{node.GetName()}'")
    require_millimetres(mesh.vertices, f"'{node.GetName()}'")
    return Mesh(apply_affine(LPS_TO_RAS, mesh.vertices), mesh.cells)


def read_shape_node(node: Node) -> Mesh | Segmentation:
    """Read a model, a segmentation or a label map."""
    is_segmentation = node and (node.IsA("vtkMRMLSegmentationNode") or node.IsA("vtkMRMLLabelMapVolumeNode"))
    return read_segmentation_node(node) if is_segmentation else read_mesh_node(node)


def read_target_node(node: Node) -> Points | Mesh | Segmentation:
    """Read a point list, a segmentation, a label map, or any model, such as a tract's lines."""
    if node and node.IsA("vtkMRMLModelNode"):
        dataset = _require_dataset(harden_copy(node, node))
        return Mesh(apply_affine(LPS_TO_RAS, get_dataset_positions(dataset)), extract_cells(dataset))
    return read_points_node(node) if node and node.IsA("vtkMRMLMarkupsNode") else read_segmentation_node(node)


def read_lookup_table_node(node: Node) -> dict[int, str]:
    """Read the names of a colour table's defined entries, by label value."""
    _require_class(node, "vtkMRMLColorNode", "a colour table")
    values = filter(node.GetColorDefined, range(node.GetNumberOfColors()))
    return {value: name for value in values if (name := node.GetColorName(value))}


def read_table_rows(table: Node | None, *keys: str) -> list[dict[str, Any]]:
    """Return the columns `keys` of a table node, or else all of them, by row. If one is missing, there are no rows."""
    if not table or any(table.GetColumnIndex(key) < 0 for key in keys):
        return []
    names = keys or map(table.GetColumnName, range(table.GetNumberOfColumns()))
    columns = {name: table.GetTable().GetColumnByName(name) for name in names}
    return [{key: column.GetValue(row) for key, column in columns.items()} for row in range(table.GetNumberOfRows())]


def encode_transform_node(node: Node) -> bytes:
    """Return the content of the transform.h5 that Slicer writes for `node`."""
    with open_transform_storage() as (storage, path):
        if not storage.WriteData(node):
            raise OSError(f"Slicer could not write the transform '{node.GetName()}'.")
        return path.read_bytes()


def read_cut_node(node: Node) -> Mesh | Points:
    """Read a model, or points of a plane: the corners of a markups plane, or a point list."""
    if node.IsA("vtkMRMLMarkupsPlaneNode"):
        return read_plane_node(node)
    return read_mesh_node(node) if node.IsA("vtkMRMLModelNode") else read_points_node(node)


def read_plane_node(node: Node) -> Points:
    """Read the corners of a markups plane."""
    if not node.GetIsPlaneValid():
        raise InputError(f"The plane '{node.GetName()}' has too few control points; finish placing it.")
    corners = vtkPoints()
    node.GetPlaneCornerPointsWorld(corners)
    return Points(apply_affine(LPS_TO_RAS, vtk_to_numpy(corners.GetData())))


def read_points_node(node: Node) -> Points:
    """Read the placed points of a markups node, or the vertices of a model."""
    if node and node.IsA("vtkMRMLModelNode"):
        return Points(apply_affine(LPS_TO_RAS, get_dataset_positions(_require_dataset(harden_copy(node, node)))))
    _require_class(node, "vtkMRMLMarkupsNode", "a point list or a model")
    indices = range(node.GetNumberOfControlPoints())
    placed = [index for index in indices if node.GetNthControlPointPositionStatus(index) == node.PositionDefined]
    positions = np.reshape([node.GetNthControlPointPositionWorld(index) for index in placed], (-1, 3))
    names = tuple(node.GetNthControlPointLabel(index) for index in placed)
    return Points(apply_affine(LPS_TO_RAS, positions), names, tuple(sorted(set(indices) - set(placed))))


def read_segmentation_node(node: Node) -> Segmentation:
    """Read a segmentation or a label map."""
    if node and node.IsA("vtkMRMLLabelMapVolumeNode"):
        return Segmentation.from_labels(read_image_node(node))
    node = _require_world_node(node, "vtkMRMLSegmentationNode", "a segmentation or a label map")
    source = slicer.vtkSegmentation()
    source.DeepCopy(node.GetSegmentation())
    if not source.GetNumberOfSegments() or not source.CreateRepresentation(LABELMAP):
        raise InputError(f"'{node.GetName()}' holds no segments; draw at least one.")
    common_labelmap = slicer.vtkOrientedImageData()
    geometry = source.DetermineCommonLabelmapGeometry(source.EXTENT_UNION_OF_SEGMENTS, None)
    slicer.vtkSegmentationConverter.DeserializeImageGeometry(geometry, common_labelmap, False)
    if common_labelmap.IsEmpty():
        raise InputError(f"The segments of '{node.GetName()}' are empty; draw at least one.")
    matrix = vtkMatrix4x4()
    common_labelmap.GetImageToWorldMatrix(matrix)
    grid = _read_grid(common_labelmap, matrix)
    segments = []
    for segment_id in source.GetSegmentIDs():
        segment = read_segment(source, segment_id, grid)
        start = grid.to_index(segment.mask.grid.origin).round()
        is_aligned = grid.window(start, start + segment.mask.grid.size).matches(segment.mask.grid)
        segments.append(segment if is_aligned else replace(segment, mask=resample_mask(segment.mask, grid)))
    findings, notes = (tuple(json.loads(get_attribute(node, name) or "[]")) for name in READER_ATTRIBUTES)
    return Segmentation(tuple(segments), grid, findings, notes)


def read_segment(segmentation: Node, segment_id: str, default_grid: Grid) -> Segment:
    """Return a segment of a vtkSegmentation on the grid of its own label map or, if it is empty, on `default_grid`."""
    segment = segmentation.GetSegment(segment_id)
    labelmap, mask = segment.GetRepresentation(LABELMAP), crop_mask(np.zeros((1, 1, 1), bool), default_grid)
    if labelmap and not labelmap.IsEmpty():
        matrix = vtkMatrix4x4()
        labelmap.GetImageToWorldMatrix(matrix)
        values, grid = _read_array_and_grid(labelmap, matrix)
        if (stored := crop_mask(values == segment.GetLabelValue(), grid)).array.any():
            mask = stored
    tags = {tag: _read_tag(segment, tag) for tag in (TERMINOLOGY_TAG, INTERPRETED_TYPE_TAG, GEOMETRIC_TYPE_TAG)}
    properties = segment.GetName(), segment.GetLabelValue(), segment.GetColor()
    return Segment(*properties, mask, segment_id=segment_id).with_tags(tags)


def read_reference_grid(node: Node) -> Grid:
    """Return the reference image geometry of a segmentation node, without its parent transforms."""
    converter, labelmap, matrix = slicer.vtkSegmentationConverter, slicer.vtkOrientedImageData(), vtkMatrix4x4()
    geometry = node.GetSegmentation().GetConversionParameter(converter.GetReferenceImageGeometryParameterName())
    converter.DeserializeImageGeometry(geometry, labelmap, False)
    labelmap.GetImageToWorldMatrix(matrix)
    return _read_grid(labelmap, matrix)


def _read_tag(segment: Node, tag: str) -> str:
    value = reference("")
    return str(value) if segment.GetTag(tag, value) else ""


def _require_class(node: Node, class_name: str, expected: str) -> None:
    if not node:
        raise InputError(f"An input is missing; choose {expected}.")
    if not node.IsA(class_name):
        raise InputError(f"'{node.GetName()}' is the wrong kind of node ({node.GetClassName()}); choose {expected}.")


def _require_world_node(node: Node, class_name: str, expected: str) -> Node:
    _require_class(node, class_name, expected)
    return harden_copy(node, node)


def list_parent_transforms(node: Node) -> list[Node]:
    """Return the transform nodes above `node`, starting with its parent."""
    parent = node.GetParentTransformNode()
    return [parent, *list_parent_transforms(parent)] if parent else []


def copy_node(node: Node) -> Node:
    """Return a copy of `node` outside the scene, with its name and without its parent transform."""
    copy = node.NewInstance()
    copy.CopyContent(node)
    copy.SetName(node.GetName())
    return copy


def harden_copy(node: Node, transformed_node: Node, target: Node = None) -> Node:
    """Return `node` or, if `transformed_node` has a parent transform, a copy outside the scene with that applied.

    The result is in world coordinates or, if `target` is given, in the local coordinates of that node.
    """
    parent = transformed_node.GetParentTransformNode() if transformed_node.IsA("vtkMRMLTransformableNode") else None
    target_parent, transforms = target and target.GetParentTransformNode(), slicer.vtkMRMLTransformNode
    if parent is target_parent:
        return node
    copy, warp, linear = copy_node(node), vtkGeneralTransform(), vtkTransform()
    transforms.GetTransformBetweenNodes(parent, target_parent, warp)
    if transforms.IsGeneralTransformLinear(warp, linear):
        copy.ApplyTransformMatrix(linear.GetMatrix())
    elif node is transformed_node and node.IsA("vtkMRMLVolumeNode") and node.GetImageData() and not target_parent:
        # Slicer takes the output's extent from the parent transform, which the copy lacks, so it would be cropped.
        voxels, matrix = vtkImageData(), vtkMatrix4x4()
        slicer.vtkMRMLVolumeNode.GetTransformedImageData(node, warp, voxels, matrix)
        copy.SetAndObserveImageData(voxels)
        copy.SetIJKToRASMatrix(matrix)
    else:
        copy.ApplyTransform(warp)
    return copy


def _require_dataset(model: Node) -> Node:
    if not model.GetMesh() or not model.GetMesh().GetNumberOfPoints():
        raise InputError(f"'{model.GetName()}' is empty; choose another model.")
    return model.GetMesh()


def _read_grid(voxels: vtkImageData, index_to_ras: vtkMatrix4x4) -> Grid:
    first_index = make_affine(offset=voxels.GetExtent()[::2])
    return Grid(voxels.GetDimensions()[::-1], LPS_TO_RAS @ slicer.util.arrayFromVTKMatrix(index_to_ras) @ first_index)


def _read_array_and_grid(voxels: vtkImageData, index_to_ras: vtkMatrix4x4) -> tuple[np.ndarray, Grid]:
    grid = _read_grid(voxels, index_to_ras)
    return vtk_to_numpy(voxels.GetPointData().GetScalars()).reshape(grid.shape), grid
