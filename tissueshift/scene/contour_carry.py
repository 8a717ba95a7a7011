"""Copies of nodes on the contoured scan, moved to each phase of a ContourMap result."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import slicer
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonDataModel import vtkImageData
from vtkmodules.vtkCommonTransforms import vtkGeneralTransform
from vtkmodules.vtkImagingCore import vtkImageReslice

from tissueshift.core.affine import LPS_TO_RAS, apply_affine
from tissueshift.core.errors import InputError
from tissueshift.core.image import Image
from tissueshift.core.masks import crop_mask
from tissueshift.core.segmentation import Segmentation
from tissueshift.jobs import CONTOUR
from tissueshift.scene.contour_phases import find_phase_browser, list_phases
from tissueshift.scene.fingerprints import compute_fingerprint
from tissueshift.scene.reading import copy_node, harden_copy, read_image_node, read_segmentation_node
from tissueshift.scene.result_transforms import remove_result_transform
from tissueshift.scene.results import PublishedResult
from tissueshift.scene.runtime import Node, set_attribute
from tissueshift.scene.sequences import find_proxy
from tissueshift.scene.writing import make_node_name, set_node_content

CARRIED_CLASSES = ("vtkMRMLScalarVolumeNode", "vtkMRMLSegmentationNode", "vtkMRMLModelNode", "vtkMRMLMarkupsNode")
BOUNDS_SAMPLE_COUNT, BOUNDS_MARGIN_VOXELS = 7, 2  # along each axis, for the extent of a moved volume


def check_carried_nodes(nodes: Sequence[object]) -> None:
    """Raise `InputError` if `add_carried_nodes` cannot move one of `nodes`."""
    for node in nodes:
        if not isinstance(node, slicer.vtkMRMLNode) or not any(map(node.IsA, CARRIED_CLASSES)):
            raise InputError(f"carry takes volume, segmentation, model and markups nodes; got {type(node).__name__}.")
        _read_voxels(node)


def add_carried_nodes(result: PublishedResult, nodes: Sequence[Node]) -> None:
    """Add a copy of each of `nodes` on each phase of `result`.

    Node number N gets the role "carried N PHASE" or, as a sequence that plays with the contours, "carried N".
    """
    scene, phases, contours = result.scene, list_phases(result), result.nodes.get("sequence")
    for number, node in enumerate(nodes, 1):
        source = remove_result_transform(node, CONTOUR.name)
        voxels = _read_voxels(source := harden_copy(source, source))
        copies = [_move_node(source, voxels, phase.transform) for phase in phases]
        if not contours:
            for phase, copy in zip(phases, copies, strict=True):
                copy.SetName(make_node_name(scene, f"{node.GetName()} on {phase.name}"))
                _register_copy(result, scene.AddNode(copy), f"carried {number} {phase.name}")
                _copy_display(node, copy, phase.is_reference)
            continue
        name = make_node_name(scene, f"{node.GetName()} on each phase")
        sequence = scene.AddNewNodeByClass("vtkMRMLSequenceNode", name)
        sequence.SetIndexName(contours.GetIndexName())
        sequence.SetIndexUnit(contours.GetIndexUnit())
        sequence.SetIndexType(contours.GetIndexType())
        for phase, copy in zip(phases, copies, strict=True):
            sequence.SetDataNodeAtValue(copy, contours.GetNthIndexValue(phase.index))
        if node.IsA("vtkMRMLMarkupsNode"):  # saving one looks up its units there, and logs a warning without it
            sequence.GetSequenceScene().AddNode(slicer.vtkMRMLSelectionNode())
        find_phase_browser(result).AddSynchronizedSequenceNode(sequence)
        _register_copy(result, sequence, f"carried {number}")
        result.move_to_folder(proxy := find_proxy(sequence))
        _copy_display(node, proxy, is_visible=True)


def _read_voxels(node: Node) -> Image | Segmentation | None:
    if node.IsA("vtkMRMLVolumeNode"):
        return read_image_node(node)
    return read_segmentation_node(node) if node.IsA("vtkMRMLSegmentationNode") else None


def _move_node(source: Node, voxels: Image | Segmentation | None, transform: Node) -> Node:
    """Slicer's hardening crops a volume that is oblique or that the transform moves far, so voxels are resampled."""
    if voxels is None:
        (copy := copy_node(source)).ApplyTransform(transform.GetTransformToParent())
        for name in copy.GetAttributeNames():
            copy.RemoveAttribute(name)
    elif isinstance(voxels, Image):
        set_node_content(copy := source.NewInstance(), _resample_image(voxels, transform))
    else:
        segments = []
        for segment in voxels.segments:
            labels = _resample_image(Image(segment.mask.array.astype(np.uint8), segment.mask.grid, True), transform)
            segments.append(replace(segment, mask=crop_mask(labels.array > 0, labels.grid)))
        set_node_content(copy := source.NewInstance(), replace(voxels, segments=tuple(segments)))
    return copy


def _resample_image(image: Image, transform: Node) -> Image:
    """Return `image` as it appears under the node `transform`, on a window of its own voxel lattice."""
    grid, to_parent = image.grid, transform.GetTransformToParent()
    fractions = np.indices((BOUNDS_SAMPLE_COUNT,) * 3).reshape(3, -1).T / (BOUNDS_SAMPLE_COUNT - 1)
    samples = apply_affine(LPS_TO_RAS, grid.to_world(fractions * grid.size - 0.5))
    indices = grid.to_index(apply_affine(LPS_TO_RAS, np.array(list(map(to_parent.TransformPoint, samples.tolist())))))
    window = grid.window(
        np.floor(indices.min(0)) - BOUNDS_MARGIN_VOXELS, np.ceil(indices.max(0)) + BOUNDS_MARGIN_VOXELS
    )
    to_source = vtkGeneralTransform()
    to_source.PostMultiply()
    to_source.Concatenate(slicer.util.vtkMatrixFromArray(LPS_TO_RAS @ window.index_to_world))
    to_source.Concatenate(transform.GetTransformFromParent())
    to_source.Concatenate(slicer.util.vtkMatrixFromArray(grid.world_to_index @ LPS_TO_RAS))
    source, reslice = vtkImageData(), vtkImageReslice()
    source.SetDimensions(grid.size.tolist())
    source.GetPointData().SetScalars(numpy_to_vtk(image.array.ravel(), deep=True))
    reslice.SetInputData(source)
    reslice.SetResliceTransform(to_source)
    reslice.SetOutputOrigin(0, 0, 0)
    reslice.SetOutputSpacing(1, 1, 1)
    reslice.SetOutputExtent([bound for count in window.size.tolist() for bound in (0, count - 1)])
    if not image.is_label:
        reslice.SetInterpolationModeToLinear()
        reslice.SetBackgroundLevel(min(float(np.nanmin(image.array)), 0))
    reslice.Update()
    voxels = vtk_to_numpy(reslice.GetOutput().GetPointData().GetScalars())
    return Image(voxels.reshape(window.shape).copy(), window, image.is_label)


def _register_copy(result: PublishedResult, node: Node, role: str) -> None:
    set_attribute(result.register_node(node, role), "Fingerprint", compute_fingerprint(node))


def _copy_display(source: Node, copy: Node, is_visible: bool) -> None:
    copy.CreateDefaultDisplayNodes()
    if display := source.GetDisplayNode():
        copy.GetDisplayNode().CopyContent(display)
        if colours_id := display.GetColorNodeID():
            copy.GetDisplayNode().SetAndObserveColorNodeID(colours_id)
    if not copy.IsA("vtkMRMLVolumeNode"):
        copy.SetDisplayVisibility(is_visible)
