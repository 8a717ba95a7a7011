"""Change detection for nodes.

A fingerprint survives saving and reopening the scene, and shows whether the user has edited a result. A modification
stamp is faster but valid only in this process, and shows whether an input has changed since it was read.
"""

import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import slicer
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkCommonMath import vtkMatrix4x4

from tissueshift.core.affine import make_affine
from tissueshift.scene.reading import LABELMAP, list_parent_transforms, read_plane_node, read_points_node
from tissueshift.scene.result_transforms import find_result_transform, remove_result_transform
from tissueshift.scene.runtime import Node
from tissueshift.scene.sequences import list_data_nodes, list_named_frames

PROBE_POINTS_MM = np.random.default_rng(0).normal(0, 100, (20, 3))

_SEGMENT_DIGESTS: dict[tuple[int, int], str] = {}


def compute_fingerprint(node: Node) -> str:
    """Return a digest of the name and the data of `node`. Scenes store it, so its computation must not change."""
    digest = zlib.crc32(node.GetName().encode())
    for value in _iterate_node_values(node):
        digest = zlib.crc32(
            np.ascontiguousarray(value).data if isinstance(value, np.ndarray) else repr(value).encode(), digest
        )
    return f"{digest:08x}"


def get_modification_stamp(node: Node, job: str = "") -> object:
    """Return a value that changes with the data and the position of `node`, but not with its display.

    As when the job named `job` reads the node, the transforms of that job's results are ignored.
    """
    if node.IsA("vtkMRMLMarkupsROINode"):
        return node.GetSize(), slicer.util.arrayFromVTKMatrix(node.GetObjectToWorldMatrix()).tobytes()
    if node.IsA("vtkMRMLMarkupsNode"):
        node = remove_result_transform(node, job)
        is_plane = node.IsA("vtkMRMLMarkupsPlaneNode") and node.GetIsPlaneValid()  # it turns about its control point
        points = read_plane_node(node) if is_plane else read_points_node(node)
        return points.positions.tobytes(), points.names
    if node.IsA("vtkMRMLSegmentationNode"):
        # Saving regroups its layers, which changes their modification times.
        segments = map(node.GetSegmentation().GetSegment, node.GetSegmentation().GetSegmentIDs())
        data: object = repr([list(_iterate_segment_values(segment)) for segment in segments])
    elif node.IsA("vtkMRMLTransformNode"):
        data = compute_fingerprint(node)
    elif node.IsA("vtkMRMLModelNode"):
        data = node.GetMesh() and node.GetMesh().GetPoints() and node.GetMesh().GetPoints().GetMTime()
    else:
        data = [
            (frame.GetImageData() and frame.GetImageData().GetMTime(), frame.GetOrigin(), frame.GetSpacing())
            for _, frame in list_named_frames(node)
        ]
    result_transform = find_result_transform(node, job)
    parents = itertools.takewhile(lambda parent: parent is not result_transform, list_parent_transforms(node))
    return node.GetID(), data, [(parent.GetID(), parent.GetTransformToParent().GetMTime()) for parent in parents]


def compute_segment_digest(segment: Node) -> str:
    """Return a digest of the voxels of a vtkSegment, without its name. It is cached until the label map is modified."""
    labelmap = segment.GetRepresentation(LABELMAP)
    key = labelmap.GetMTime() if labelmap else 0, segment.GetLabelValue()  # VTK's modification times are unique
    if key not in _SEGMENT_DIGESTS:
        values: list[Any] = [0, *list(_iterate_segment_values(segment))[1:]]
        _SEGMENT_DIGESTS[key] = f"{zlib.crc32(np.hstack(values).astype('<i8').data):08x}"
    return _SEGMENT_DIGESTS[key]


def _iterate_node_values(node: Node) -> Iterator[object]:
    if node.IsA("vtkMRMLTransformableNode"):
        yield bool(node.GetParentTransformNode())
    if node.IsA("vtkMRMLVolumeNode") and node.GetImageData():
        matrix = vtkMatrix4x4()
        node.GetIJKToRASMatrix(matrix)
        voxels, to_ras = slicer.util.arrayFromVolume(node), slicer.util.arrayFromVTKMatrix(matrix)
        if np.linalg.det(to_ras) < 0:  # Slicer reverses the slices of such a volume as it loads it
            voxels, to_ras = voxels[::-1], to_ras @ make_affine(np.diag([1, 1, -1]), (0, 0, len(voxels) - 1))
        yield from (_quantize(to_ras), voxels)
    elif node.IsA("vtkMRMLModelNode") and node.GetMesh() and node.GetMesh().GetPoints():
        yield from (
            node.GetMesh().GetNumberOfCells(),
            _quantize(abs(slicer.util.arrayFromModelPoints(node)).mean(0, float)),
        )
    elif node.IsA("vtkMRMLMarkupsNode"):
        yield _quantize(slicer.util.arrayFromMarkupsControlPoints(node))
        yield [node.GetNthControlPointLabel(index) for index in range(node.GetNumberOfControlPoints())]
    elif node.IsA("vtkMRMLSegmentationNode"):
        for segment_id in node.GetSegmentation().GetSegmentIDs():
            yield from _iterate_segment_values(node.GetSegmentation().GetSegment(segment_id))
    elif node.IsA("vtkMRMLTransformNode"):
        yield node.GetTransformFromParentInfo().count("inverse")  # the probes may all miss a small field
        yield _quantize([node.GetTransformFromParent().TransformPoint(probe) for probe in PROBE_POINTS_MM])
    elif node.IsA("vtkMRMLTableNode"):
        yield [
            [_format_cell(node, row, column) for column in range(node.GetNumberOfColumns())]
            for row in range(node.GetNumberOfRows())
        ]
    elif node.IsA("vtkMRMLTextNode"):
        yield node.GetText().split()
    elif node.IsA("vtkMRMLSequenceNode"):
        for frame in list_data_nodes(node):
            yield from _iterate_node_values(frame)


def _iterate_segment_values(segment: Node) -> Iterator[object]:
    """Yield the name, the voxel count and the centroid. Saving keeps these, unlike the layers and their extents."""
    yield segment.GetName()
    labelmap = segment.GetRepresentation(LABELMAP)
    if labelmap and not labelmap.IsEmpty():
        values = vtk_to_numpy(labelmap.GetPointData().GetScalars()).reshape(labelmap.GetDimensions()[::-1])
        mask = values == segment.GetLabelValue()
        columns = mask.sum(0, dtype=np.int32)
        if count := int(columns.sum()):
            profiles = columns.sum(0), columns.sum(1), np.array([np.count_nonzero(plane) for plane in mask])
            centre = [
                first + profile @ np.arange(len(profile)) / count
                for first, profile in zip(labelmap.GetExtent()[::2], profiles, strict=True)
            ]
            matrix = vtkMatrix4x4()
            labelmap.GetImageToWorldMatrix(matrix)
            yield from (count, _quantize(matrix.MultiplyDoublePoint([*centre, 1])))


def _format_cell(table: Node, row: int, column: int) -> str:
    text = table.GetCellText(row, column)
    return text if table.GetTable().GetColumn(column).IsA("vtkStringArray") else f"{float(text):.4g}"


def _quantize(values_mm: object) -> np.ndarray:
    """Quantize to 0.01 mm. The offset keeps round values away from the bin edges, where a file's rounding matters."""
    return np.floor(np.asarray(values_mm, float) * 100 + 0.318).astype(np.int64)
