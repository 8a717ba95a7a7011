"""ContourMap's inputs that the general node readers do not convert: the initial transform, and an ROI box."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import slicer
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkCommonMath import vtkMatrix4x4
from vtkmodules.vtkCommonTransforms import vtkGeneralTransform
from vtkmodules.vtkFiltersHybrid import vtkTransformToGrid

from tissueshift.core.affine import LPS_TO_RAS, apply_affine
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.segmentation import Segmentation
from tissueshift.core.stored_transform import StoredTransform, split_displacements
from tissueshift.io.inputs import NamedInput
from tissueshift.jobs import CONTOUR
from tissueshift.scene.contour_carry import check_carried_nodes
from tissueshift.scene.reading import list_parent_transforms, read_phase_nodes
from tissueshift.scene.registrations import is_reversed
from tissueshift.scene.result_transforms import remove_result_transform
from tissueshift.scene.runtime import Node

FIELD_SPACING_MM = 4.0  # at which a deformable initial transform is sampled


def convert_contour_nodes(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameter `values` with a transform node and an ROI box converted, and without the carried nodes."""
    converted = dict(values)
    check_carried_nodes(converted.pop("carry", None) or ())
    if isinstance(transform := values.get("initial_transform"), slicer.vtkMRMLNode):
        ct = values["phases"][0] if isinstance(values["phases"], Sequence) else values["phases"]
        stored = read_initial_transform_node(transform, ct, values.get("mr"))
        converted["initial_transform"] = NamedInput(transform.GetName(), stored)
    if isinstance(roi := values.get("roi"), slicer.vtkMRMLMarkupsROINode):
        converted["roi"] = NamedInput(roi.GetName(), read_roi_box(roi))
    return converted


def read_initial_transform_node(transform: Node, ct: Node, scan: Node) -> StoredTransform:
    """Return the map from `ct` to the contoured `scan`, both as the job reads them, that the node `transform` gives.

    It is the transform under which `scan` would be aligned with `ct`, or a REG of either direction.
    """
    if not transform.IsA("vtkMRMLTransformNode"):
        raise InputError(f"'{transform.GetName()}' is not a transform; choose a transform as initial_transform.")
    volumes = [node for node in (ct, scan) if isinstance(node, slicer.vtkMRMLVolumeNode)]
    # The job reads each volume with its parent transforms, so one that is already under `transform` is aligned.
    parents = (list_parent_transforms(remove_result_transform(node, CONTOUR.name)) for node in volumes)
    if any(transform in transforms for transforms in parents):
        return StoredTransform(())
    is_inverted = len(volumes) == 2 and is_reversed(transform, ct, scan)
    source, target = (transform, None) if is_inverted else (None, transform)
    if transform.IsTransformToWorldLinear():
        slicer.vtkMRMLTransformNode.GetMatrixTransformBetweenNodes(source, target, matrix := vtkMatrix4x4())
        return StoredTransform((LPS_TO_RAS @ slicer.util.arrayFromVTKMatrix(matrix) @ LPS_TO_RAS,))
    slicer.vtkMRMLTransformNode.GetTransformBetweenNodes(source, target, warp := vtkGeneralTransform())
    return _sample_transform(warp, next(iter(read_phase_nodes(ct).values())).grid)


def read_roi_box(roi: Node) -> Segmentation:
    """Return the box of a markups ROI node as one structure with the node's name."""
    roi.GetSizeWorld(size_mm := np.zeros(3))
    if not size_mm.all():
        raise InputError(f"The region '{roi.GetName()}' is empty; finish placing it.")
    counts = np.ceil(size_mm / FIELD_SPACING_MM)
    box_to_lps = LPS_TO_RAS @ slicer.util.arrayFromVTKMatrix(roi.GetObjectToWorldMatrix())
    grid = Grid.from_centre(0, counts, size_mm / counts).apply_affine(box_to_lps)
    box = Segmentation.from_labels(Image(np.ones(grid.shape, np.uint8), grid, is_label=True).pad())
    return replace(box, segments=(replace(box.segments[0], name=roi.GetName()),))


def _sample_transform(warp: vtkGeneralTransform, ct_grid: Grid) -> StoredTransform:
    """Return `warp`, which maps RAS to RAS, as a displacement field that covers `ct_grid`."""
    ras_grid = Grid.around(apply_affine(LPS_TO_RAS, ct_grid.corners), FIELD_SPACING_MM, FIELD_SPACING_MM)
    sampler = vtkTransformToGrid()
    sampler.SetInput(warp)
    sampler.SetGridScalarTypeToFloat()
    sampler.SetGridOrigin(ras_grid.origin)
    sampler.SetGridSpacing(ras_grid.spacing)
    sampler.SetGridExtent([bound for count in ras_grid.size.tolist() for bound in (0, count - 1)])
    sampler.Update()
    vectors = vtk_to_numpy(sampler.GetOutput().GetPointData().GetScalars()).reshape(*ras_grid.shape, 3)
    return StoredTransform(split_displacements(vectors @ LPS_TO_RAS[:3, :3], ras_grid.apply_affine(LPS_TO_RAS)))
