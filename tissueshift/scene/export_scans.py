"""What a DICOM export refers to for each input volume: its own series or, if it has none, a new one."""

import itertools
from collections.abc import Iterable

import numpy as np
import slicer
from vtkmodules.vtkCommonMath import vtkMatrix4x4

from tissueshift.core.affine import LPS_TO_RAS, apply_affine
from tissueshift.core.errors import InputError
from tissueshift.io.dicom.stacks import Stack
from tissueshift.scene.database import find_instance_file, find_series_path, list_instance_uids, read_outer_slices
from tissueshift.scene.reading import harden_copy, list_parent_transforms, read_image_node
from tissueshift.scene.result_transforms import get_result_job, remove_result_transform
from tissueshift.scene.runtime import Node
from tissueshift.scene.sequences import list_named_frames
from tissueshift.scene.sources import get_imported_bounds, get_source
from tissueshift.worker.messages import Scan

BOUNDS_TOLERANCE_MM = 0.01
CORNER_TOLERANCE_MM = 0.1  # ITK derives one slice spacing from positions that the headers have rounded


def check_export_scans(volumes: Iterable[Node], job: str) -> None:
    """Raise `InputError` if one of `volumes`, the inputs of the job named `job`, cannot refer to its DICOM series."""
    for volume in volumes:
        for name, frame in list_named_frames(volume):
            if list_instance_uids(frame) and not get_source(frame):
                raise _make_missing_series_error(name)
            if _is_moved(frame, volume, job):
                raise InputError(
                    f"'{name}' was moved or cropped after it was loaded from DICOM; load it again, and run again."
                )


def read_export_scans(volume: Node, job: str, may_be_moved: bool = False) -> list[Scan]:
    """Return the series of each item of `volume` or, for an item that has none, its image.

    Args:
        volume: a volume or the proxy node of a sequence. See `list_named_frames`.
        job: the name of the job whose input it is.
        may_be_moved: whether to return the image of an item that cannot refer to its series, instead of raising
            the `InputError` of `check_export_scans`.
    """
    if not may_be_moved:
        check_export_scans([volume], job)
    scans = list[Scan]()
    for name, frame in list_named_frames(volume):
        if not (source := get_source(frame)) or _is_moved(frame, volume, job):
            node = remove_result_transform(volume, job) if frame is volume else harden_copy(frame, volume)
            scans.append(read_image_node(node))
        elif get_imported_bounds(frame):
            scans.append(source)
        elif all(map(find_instance_file, list_instance_uids(frame))) and (path := find_series_path(source.series_uid)):
            scans.append(source._replace(path=str(path)))
        else:
            raise _make_missing_series_error(name)
    return scans


def _make_missing_series_error(name: str) -> InputError:
    return InputError(f"The files of '{name}' are missing from the DICOM database; import them in the DICOM module.")


def _is_moved(frame: Node, volume: Node, job: str) -> bool:
    """Return whether `frame`, under the parent transforms of `volume`, no longer lies where its series does."""
    if not frame.GetImageData():
        return False
    size = np.array(frame.GetImageData().GetDimensions())
    if bounds := get_imported_bounds(frame):
        edges = _transform_corners(frame, volume, job, np.full(3, -0.5), size - 0.5).reshape(-1, 3)
        actual = np.column_stack([edges.min(0), edges.max(0)]).ravel()
        return not np.allclose(actual, bounds, rtol=0, atol=BOUNDS_TOLERANCE_MM)
    if not (stack := read_outer_slices(frame)):
        return False
    corners = apply_affine(LPS_TO_RAS, _transform_corners(frame, volume, job, np.zeros(3), size - 1).reshape(-1, 3))
    slice_count = max(len(stack.slices), len(list_instance_uids(frame)))
    if size.tolist() == [*stack.slices[0].size, slice_count]:
        differences = abs(corners.reshape(2, 1, 4, 3) - _compute_slice_corners(stack)).max((2, 3))
        return bool(differences.min(1).max() > CORNER_TOLERANCE_MM)
    # The DICOM module resamples a tilted or unevenly spaced series onto a grid around it.
    points = _compute_slice_corners(stack).reshape(-1, 3)
    offset = corners.mean(0) - (points.min(0) + points.max(0)) / 2
    return bool(np.linalg.norm(offset) > np.linalg.norm(frame.GetSpacing()))


def _compute_slice_corners(stack: Stack) -> np.ndarray:
    """Return the centres (slice, 4, 3) of the corner pixels in LPS mm, ordered like `_transform_corners`."""
    indices = np.array([(0, 0), (1, 0), (0, 1), (1, 1)]) * np.subtract(stack.slices[0].size, 1)
    return np.array([slice_.position + indices @ slice_.axes.T for slice_ in stack.slices])


def _transform_corners(frame: Node, volume: Node, job: str, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return the corners (k, 4, 3) of the box between two (i, j, k) indices in RAS mm, as `job` reads `frame`."""
    matrix = vtkMatrix4x4()
    frame.GetIJKToRASMatrix(matrix)
    indices = np.array(list(itertools.product(*zip(lower[::-1], upper[::-1], strict=True))))[:, ::-1]
    points = apply_affine(slicer.util.arrayFromVTKMatrix(matrix), indices)
    for parent in list_parent_transforms(volume) if volume.IsA("vtkMRMLTransformableNode") else ():
        if get_result_job(parent) == job:
            break
        points = np.array([parent.GetTransformToParent().TransformPoint(point) for point in points.tolist()])
    return points.reshape(2, 4, 3)
