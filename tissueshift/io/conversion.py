"""Conversion between the core types and SimpleITK, nibabel, MONAI and VTK objects.

SimpleITK objects, VTK objects and plain arrays are in LPS millimetres. nibabel images and MONAI tensors state their own
frame. Each `convert_*` function returns a core type unchanged, copies the data of a foreign type, and returns None for
any other type; its `name` identifies the value in errors.
"""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import SimpleITK as sitk
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkPoints, vtkStringArray
from vtkmodules.vtkCommonDataModel import vtkImageData, vtkPointSet

from tissueshift.core.affine import LPS_TO_RAS, make_affine
from tissueshift.core.arrays import to_numpy
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.mesh import Mesh
from tissueshift.core.points import Points
from tissueshift.core.segmentation import Segmentation
from tissueshift.core.stored_transform import StoredTransform
from tissueshift.io.datasets import convert_dataset_to_lps, get_dataset_positions, require_valid_positions
from tissueshift.io.images import create_itk_image, load_image, load_volume_sequence
from tissueshift.io.mesh_cells import extract_cells
from tissueshift.io.meshes import convert_dataset_to_mesh, convert_mesh_to_dataset
from tissueshift.io.segmentations import create_itk_segmentation, list_segment_indices, load_segmentation
from tissueshift.io.transforms import create_itk_field, create_itk_transform
from tissueshift.io.volume_formats import nifti, nrrd
from tissueshift.io.volume_formats.header import VolumeHeader, create_grid, get_itk_affine, require_supported_size

if TYPE_CHECKING:
    from tissueshift.core.field import Field
    from tissueshift.core.transform import Transform

_LABEL_ARRAY_NAME = "label"  # the VTK point data that holds the names of points


def to_sitk(value: Image | Segmentation | Transform | Field) -> Any:
    """Return a copy of `value` as a SimpleITK object, in LPS mm.

    - An `Image` becomes a `SimpleITK.Image` of the same voxel type.
    - A `Segmentation` becomes a label image with the metadata of a .seg.nrrd file. If segments overlap, it has one
      component for each layer.
    - A `Transform` becomes a `CompositeTransform` from the fixed space to the moving space, as `Resample` takes it.
    - A `Field` becomes an image of float64 displacement vectors.
    """
    if isinstance(value, Image):
        return create_itk_image(value.array, value.grid)
    if isinstance(value, Segmentation):
        return create_itk_segmentation(value)
    untyped: Any = value
    if _is_instance(value, "tissueshift.core.transform", "Transform"):
        return create_itk_transform(untyped)
    if _is_instance(value, "tissueshift.core.field", "Field"):
        return create_itk_field(untyped)
    raise TypeError(f"to_sitk takes an Image, a Segmentation, a Transform or a Field; got {type(value).__name__}.")


def to_vtk(value: Mesh | Points | Image | Segmentation | Transform) -> Any:
    """Return a copy of `value` as a VTK object, in LPS mm.

    - A `Mesh` becomes `vtkPolyData`, or a `vtkUnstructuredGrid` for tetrahedra, with its point data, in float32.
    - `Points` become `vtkPolyData` of vertices, with their names in the point data "label".
    - An `Image` becomes `vtkImageData` with a direction matrix.
    - A `Segmentation` becomes `vtkImageData` with one component for each layer, and with the metadata of a .seg.nrrd
      file as field data.
    - A `Transform` becomes a `vtkGeneralTransform` from the fixed space to the moving space, as `vtkImageReslice` takes
      it. Its `GetInverse()` moves meshes into the fixed space.
    """
    if isinstance(value, Mesh):
        return _create_vtk_mesh(value)
    if isinstance(value, Points):
        return _create_vtk_vertices(value)
    if isinstance(value, Image):
        return _create_vtk_image(value.array, value.grid)
    if isinstance(value, Segmentation):
        layers = create_itk_segmentation(value)
        volume = _create_vtk_image(sitk.GetArrayViewFromImage(layers), value.grid)
        for key in layers.GetMetaDataKeys():
            volume.GetFieldData().AddArray(_create_string_array(key, [layers.GetMetaData(key)]))
        return volume
    if _is_instance(value, "tissueshift.core.transform", "Transform"):
        return _create_vtk_transform(value)
    raise TypeError(
        f"to_vtk takes a Mesh, Points, an Image, a Segmentation or a Transform; got {type(value).__name__}."
    )


def convert_image(value: object, name: str) -> Image | None:
    """Convert a scalar 3D image."""
    if isinstance(value, Image):
        return value
    return load_image(header, name) if (header := _create_header(value, name)) else None


def convert_volume_sequence(value: object, name: str) -> list[tuple[str, Image]] | None:
    """Convert a foreign 3D or 4D image, as `load_volume_sequence` does. The channels of a tensor are its volumes."""
    return load_volume_sequence(header, name) if (header := _create_header(value, name)) else None


def convert_segmentation(value: object, name: str) -> Segmentation | None:
    """Convert a label map, or an image with the metadata of a .seg.nrrd file."""
    if isinstance(value, Segmentation):
        return value
    if isinstance(value, Image):
        if value.is_label:
            return Segmentation.from_labels(value)
        array = value.array
        return load_segmentation(VolumeHeader(value.grid, (), 1, lambda: array[None, ..., None]), name)
    return load_segmentation(header, name) if (header := _create_header(value, name)) else None


def convert_mesh(value: object, name: str) -> Mesh | None:
    """Convert VTK data with faces or 3D cells."""
    if isinstance(value, vtkPointSet):
        return convert_dataset_to_mesh(convert_dataset_to_lps(value, name), name)
    return value if isinstance(value, Mesh) else None


def convert_points(value: object, name: str) -> Points | None:
    """Convert the points of a VTK object, or an (n, 3) array, nested list or tensor. There may be no points."""
    if isinstance(value, Points):
        return value
    if isinstance(value, vtkPointSet):
        if not value.GetNumberOfPoints():
            return Points(np.zeros((0, 3)))
        positions = get_dataset_positions(convert_dataset_to_lps(value, name))
        labels = value.GetPointData().GetAbstractArray(_LABEL_ARRAY_NAME)
        has_names = isinstance(labels, vtkStringArray)
        return Points(positions, tuple(map(labels.GetValue, range(len(positions)))) if has_names else ())
    if isinstance(value, vtkPoints):
        value = vtk_to_numpy(value.GetData())
    if not is_array(value):
        return None
    expected = "give an (n, 3) array of x, y and z in LPS mm"
    try:
        array = _convert_array(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not a rectangular array of numbers; {expected}.") from error
    if array.dtype.kind not in "iuf":
        raise InputError(f"{name} has the data type {array.dtype}; {expected}.")
    if array.shape[1:] != (3,) and array.shape != (0,):
        raise InputError(f"{name} has the shape {array.shape}; {expected}.")
    positions = np.array(array, float, order="C").reshape(-1, 3)
    if len(positions):
        require_valid_positions(positions, name)
    return Points(positions)


def convert_target(value: object, name: str) -> Points | Mesh | Segmentation | Image | None:
    """Convert a target. Unnamed positions are one target, like the vertices of a mesh; each of `Points` is a target."""
    if isinstance(value, Points | Mesh | Segmentation | Image):
        return value
    if header := _create_header(value, name):
        return load_segmentation(header, name) if list_segment_indices(header.metadata) else load_image(header, name)
    if (points := convert_points(value, name)) is None:
        return None
    if not points:
        raise InputError(f"{name} has no points; give at least one.")
    cells = extract_cells(value) if isinstance(value, vtkPointSet) else np.zeros((0, 1), int)
    return points if points.names else Mesh(points.positions, cells)


def convert_transform(value: object, name: str) -> StoredTransform | None:
    """Convert a `Transform` or a 4x4 matrix."""
    if isinstance(value, StoredTransform):
        return value
    untyped: Any = value
    if _is_instance(value, "tissueshift.core.transform", "Transform"):
        return StoredTransform.from_transform(untyped)
    if not is_array(value):
        return None
    try:
        matrix = _convert_array(value).astype(float)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} is not a rectangular array of numbers; give a 4x4 matrix in LPS mm.") from error
    if matrix.shape != (4, 4) or not np.isfinite(matrix).all() or not np.allclose(matrix[3], (0, 0, 0, 1)):
        raise InputError(f"{name} must be a finite 4x4 matrix in LPS mm whose last row is 0, 0, 0, 1.")
    return StoredTransform((matrix,))


def is_array(value: object) -> bool:
    """Return whether `value` is a numpy array, a tensor, or a list or tuple that starts with a row of numbers."""
    if type(value) in (list, tuple):
        rows: Any = value
        return not rows or _is_row(rows[0]) or isinstance(rows[0], numbers.Number)
    return isinstance(value, np.ndarray) or _is_instance(value, "torch", "Tensor")


def has_faces(value: object) -> bool:
    """Return whether `value` is a `Mesh`, or VTK data with faces or 3D cells."""
    return isinstance(value, Mesh) or (isinstance(value, vtkPointSet) and value.GetMaxSpatialDimension() >= 2)


def _is_row(value: Any) -> bool:
    if type(value) in (list, tuple):
        return bool(value) and isinstance(value[0], numbers.Number)
    return is_array(value) and value.ndim == 1


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    """Check a type without importing its module. If the module is not loaded, no instance can exist."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _convert_array(value: Any) -> np.ndarray:
    """Return an array that may share memory with `value`. A tensor may be on any device, and may require gradients."""
    if not _is_instance(value, "torch", "Tensor"):
        return np.asarray(value)
    tensor = value.as_tensor() if hasattr(value, "as_tensor") else value
    return to_numpy(tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor)


def _create_header(value: Any, name: str) -> VolumeHeader | None:
    """Return the validated header of a foreign image. Its `read_voxels` returns a copy."""
    if isinstance(value, sitk.Image):
        return _create_sitk_header(value, name)
    # Slicer's vtkOrientedImageData is in RAS, and keeps its directions where vtkImageData's methods do not see them.
    if isinstance(value, vtkImageData) and not value.IsA("vtkOrientedImageData"):
        return _create_vtk_header(value, name)
    if _is_instance(value, "nibabel.spatialimages", "SpatialImage"):
        return _create_nibabel_header(value, name)
    if _is_instance(value, "monai.data.meta_tensor", "MetaTensor") and value.ndim != 2:  # which holds points
        return _create_monai_header(value, name)
    return None


def _build_header(
    name: str,
    size: tuple[int, ...],
    component_count: int,
    index_to_lps: np.ndarray,
    get_voxels: Callable[[], np.ndarray],
    unit: str = "mm",
    metadata: Mapping[str, str] | None = None,
) -> VolumeHeader:
    """`size` is (i, j, k, volumes...). `get_voxels` returns them with the axes reversed and the components last."""
    require_supported_size(name, size, component_count)
    grid = create_grid(name, size, index_to_lps, [unit])

    def copy_voxels() -> np.ndarray:
        voxels = get_voxels()
        if voxels.dtype.kind not in "biuf":
            raise InputError(f"{name} has the voxel type {voxels.dtype}; give an image of real numbers.")
        dtype = {"b1": "u1", "f2": "f4"}.get(voxels.dtype.str[1:], voxels.dtype.str[1:])  # ITK has neither type
        return np.array(voxels, dtype, order="C").reshape(-1, *grid.shape, component_count)

    return VolumeHeader(grid, size[3:], component_count, copy_voxels, metadata or {})


def _create_sitk_header(image: sitk.Image, name: str) -> VolumeHeader:
    require_supported_size(name, image.GetSize())
    return _build_header(
        name,
        image.GetSize(),
        image.GetNumberOfComponentsPerPixel(),
        get_itk_affine(image),
        lambda: sitk.GetArrayViewFromImage(image),
        metadata={key: image.GetMetaData(key) for key in image.GetMetaDataKeys() if key.isprintable()},
    )


def _create_vtk_header(image: vtkImageData, name: str) -> VolumeHeader:
    scalars, field_data = image.GetPointData().GetScalars(), image.GetFieldData()
    if scalars is None or not 0 < scalars.GetNumberOfTuples() == image.GetNumberOfPoints():
        raise InputError(f"{name} has no point scalars for its extent; set them with GetPointData().SetScalars().")
    matrix = np.reshape(image.GetIndexToPhysicalMatrix().GetData(), (4, 4))
    arrays = map(field_data.GetAbstractArray, range(field_data.GetNumberOfArrays()))
    strings = [array for array in arrays if isinstance(array, vtkStringArray) and array.GetNumberOfValues() == 1]
    return _build_header(
        name,
        image.GetDimensions(),
        scalars.GetNumberOfComponents(),
        matrix @ make_affine(offset=image.GetExtent()[::2]),
        lambda: vtk_to_numpy(scalars),
        metadata={str(array.GetName()): array.GetValue(0) for array in strings},
    )


def _create_nibabel_header(image: Any, name: str) -> VolumeHeader:
    if _is_instance(image, "nibabel.nifti1", "Nifti1Pair"):
        return nifti.convert_nibabel_header(image, name)
    if image.affine is None or _is_instance(image, "nibabel.analyze", "AnalyzeImage"):
        raise InputError(
            f"{name} is a nibabel {type(image).__name__} without a reliable orientation, so the patient's left and "
            "right are unknown; give a Nifti1Image with an affine."
        )
    size = tuple(map(int, image.shape))
    return _build_header(name, size, 1, LPS_TO_RAS @ image.affine, lambda: np.asarray(image.dataobj).T)


def _create_monai_header(tensor: Any, name: str) -> VolumeHeader:
    shape, matrix = tuple(tensor.shape), _convert_array(tensor.affine)
    stored_shape = tuple(_convert_array(tensor.meta.get("spatial_shape", ())).ravel().tolist())
    is_channel_last = len(shape) == 4 and shape[:3] == stored_shape != shape[1:]
    if len(shape) not in (3, 4) or matrix.shape != (4, 4) or is_channel_last:
        raise InputError(
            f"{name} is a MetaTensor of shape {shape} with an affine of shape {matrix.shape}; give (i, j, k) or "
            "(channel, i, j, k) with a 4x4 affine, as LoadImage(ensure_channel_first=True) returns it."
        )
    space = tensor.meta.get("space", "RAS")
    if not (signs := nrrd.get_space_signs(str(getattr(space, "value", space)))):
        raise InputError(f"{name} has meta['space'] = '{space}'; give a MetaTensor in RAS or LPS.")
    # MONAI's nibabel reader keeps the file's length unit. Its ITK reader converts it, and stores the code as a string.
    unit_code = tensor.meta.get("xyzt_units", "")
    unit = "mm" if isinstance(unit_code, str) else nifti.get_length_unit(int(unit_code))
    size = shape[-3:] + tuple(count for count in shape[:-3] if count > 1)
    index_to_lps = np.diag([*signs, 1]) @ matrix
    return _build_header(name, size, 1, index_to_lps, lambda: _convert_array(tensor).swapaxes(-1, -3), unit)


def _create_string_array(name: str, values: Iterable[str]) -> vtkStringArray:
    array = vtkStringArray()
    array.SetName(name)
    for value in values:
        array.InsertNextValue(value)
    return array


def _create_vtk_mesh(mesh: Mesh) -> vtkPointSet:
    """The cell offsets are made explicit, because VTK 9.6's ASCII XML writer crashes on implicit ones."""
    dataset: Any = convert_mesh_to_dataset(mesh)
    for cells in [dataset.GetCells()] if mesh.is_volume else [dataset.GetVerts(), dataset.GetPolys()]:
        if cells.GetNumberOfCells():
            cells.ConvertTo64BitStorage()
    return dataset


def _create_vtk_vertices(points: Points) -> vtkPointSet:
    dataset = _create_vtk_mesh(Mesh(points.positions, np.arange(len(points))[:, None]))
    dataset.GetPoints().SetData(numpy_to_vtk(np.asarray(points.positions, float), deep=True))
    if points.names:
        dataset.GetPointData().AddArray(_create_string_array(_LABEL_ARRAY_NAME, points.names))
    return dataset


def _create_vtk_image(array: np.ndarray, grid: Grid) -> vtkImageData:
    """`array` is (k, j, i) or (k, j, i, component)."""
    volume = vtkImageData()
    volume.SetDimensions(grid.size.tolist())
    volume.SetOrigin(grid.origin.tolist())
    volume.SetSpacing(grid.spacing.tolist())
    volume.SetDirectionMatrix(grid.direction.ravel().tolist())
    values = (array.view(np.uint8) if array.dtype == bool else array).reshape(volume.GetNumberOfPoints(), -1)
    volume.GetPointData().SetScalars(numpy_to_vtk(values, deep=True))
    return volume


def _create_vtk_transform(transform: Transform) -> Any:
    """vtkGridTransform ignores a direction matrix, so the field is applied in voxel coordinates."""
    from vtkmodules.vtkCommonTransforms import vtkGeneralTransform
    from vtkmodules.vtkFiltersHybrid import vtkGridTransform  # slow to import

    grid = transform.field.grid
    index_vectors = to_numpy(transform.field.vectors.movedim(0, -1)) @ grid.world_to_index[:3, :3].T
    deformation = vtkGridTransform()
    deformation.SetDisplacementGridData(_create_vtk_image(index_vectors, Grid(grid.shape, np.eye(4))))
    deformation.SetInterpolationModeToLinear()
    deformation.SetInverseTolerance(1e-3 / grid.spacing.max())  # in voxels
    composite = vtkGeneralTransform()
    composite.PostMultiply()
    composite.Concatenate(grid.world_to_index.ravel().tolist())
    composite.Concatenate(deformation)
    composite.Concatenate((transform.matrix @ grid.index_to_world).ravel().tolist())
    return composite
