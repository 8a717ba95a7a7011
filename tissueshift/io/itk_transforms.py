"""ITK's transform files and objects, and displacement fields that are stored as images. Nothing here loads torch."""

import math
import mmap
import re
import shutil
from codecs import BOM_UTF8
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from tissueshift.core.affine import make_affine
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.stored_transform import MIN_DETERMINANT, Displacements, Step, StoredTransform, split_displacements
from tissueshift.io.images import NIFTI_SUFFIXES, create_itk_image, get_itk_grid, load_single_volume, read_header
from tissueshift.io.paths import has_suffix
from tissueshift.io.staging import create_temporary_directory
from tissueshift.io.volume_formats.header import is_valid_affine

SPLINE_TOLERANCE_MM, MAX_SPLINE_NODE_COUNT = 0.01, 8_000_000  # of the field that replaces a B-spline

_HEAD_BYTES = 4096
_TYPE_SUFFIX = re.compile(rb"_(?:double|float)_\d_\d")
_TYPE_STEM = re.compile(rb"[A-Z]\w*$")
_INVERSE_PREFIX = b"Inverse"  # Slicer's name for the inverse of a non-linear transform, which ITK does not know
_NIFTI_VECTOR_INTENT = "1007"
_FIELD_REMEDY = "export it as a displacement field in NRRD"


def read_itk_transform(path: Path) -> StoredTransform:
    """Read the text, MATLAB or HDF5 transform at `path`. The content selects the format."""
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        head, type_names = content[:_HEAD_BYTES], _find_type_names(content)
        binary_suffix = ".h5" if head.startswith(b"\x89HDF") else ".mat"
        suffix = ".tfm" if re.search(rb"^\s*Transform *:", head, re.MULTILINE) else binary_suffix
        text_block_count = len(re.findall(rb"FixedParameters *:", content)) if suffix == ".tfm" else math.inf
    if re.search(rb'^\s*\(\s*(Transform|TransformParameters|NumberOfParameters)\s|^Transform = "', head, re.MULTILINE):
        raise InputError(
            f"{path} is an elastix parameter file, not an ITK transform; run transformix -def all -tp {path.name} "
            "-out DIR, and pass the deformationField file that it writes."
        )
    components = [name for name in type_names.values() if not name.startswith(b"Composite")]
    if not components:
        raise InputError(
            f"{path} is not a transform that can be read; pass an ITK transform (.h5, .tfm, .txt or .mat), a "
            "displacement field (NRRD, NIfTI or MHA) or a DICOM REG."
        )
    if 1 < len(components) == len(type_names):  # SimpleITK would read only the first
        raise InputError(f"{path} lists {len(components)} transforms without a CompositeTransform; {_FIELD_REMEDY}.")
    if text_block_count < len(components):  # ITK would leave the last transform at the identity
        raise InputError(f"{path} is damaged: a transform lacks its FixedParameters line; copy or export it again.")
    are_inverted = [name.startswith(_INVERSE_PREFIX) for name in components]
    try:
        if path.suffix.replace(".txt", ".tfm") == suffix and not any(are_inverted) and not head.startswith(BOM_UTF8):
            transform = sitk.ReadTransform(str(path))
        else:
            transform = _read_renamed_copy(path, suffix, type_names)
    except RuntimeError as error:
        raise InputError(
            f"{path} is damaged, or its {b', '.join(dict.fromkeys(components)).decode()} is not a 3D transform that "
            f"SimpleITK reads; copy it again, or {_FIELD_REMEDY}."
        ) from error
    return convert_itk_transform(transform, path, are_inverted)


def convert_itk_transform(
    transform: sitk.Transform, name: Path | str, are_inverted: Sequence[bool] = ()
) -> StoredTransform:
    """Return a copy of `transform`, which errors call `name`. `are_inverted` flags its components, in ITK's order."""
    if transform.GetDimension() != 3:
        raise InputError(f"{name} is a {transform.GetDimension()}D transform; pass a 3D one.")
    composite = sitk.CompositeTransform(transform)
    composite.FlattenTransform()
    components = [composite.GetNthTransform(index) for index in range(composite.GetNumberOfTransforms())]
    if any(are_inverted) and len(are_inverted) != len(components):
        raise InputError(f"{name} has inverted components that cannot be identified; {_FIELD_REMEDY}.")
    steps = list[Step]()
    for index, component in enumerate(components):
        if component.IsLinear():
            part = StoredTransform((_convert_linear(component, name),))
        else:
            part = convert_displacements(*_sample_nonlinear(component, name), name, is_whole=len(components) == 1)
        steps[:0] = (part.invert() if any(are_inverted) and are_inverted[index] else part).steps
    return StoredTransform(tuple(steps))


def read_field_image(path: Path) -> StoredTransform:
    """Read the displacement field that the NRRD, NIfTI or MetaImage file at `path` stores."""
    header = read_header(path)
    to_lps, is_nifti = header.components_to_lps, has_suffix(path, *NIFTI_SUFFIXES)
    if header.volume_count * header.component_count != 3:
        raise InputError(f"{path} is an image, not a displacement field with 3 values in each voxel; pass a transform.")
    if is_nifti and header.metadata["intent_code"] == _NIFTI_VECTOR_INTENT:
        to_lps = np.eye(3)  # ITK writes its LPS vectors unconverted with this intent
        is_known = not header.metadata["intent_name"].startswith("NREG")  # NiftyReg's may be positions, in RAS
    else:
        is_known = not is_nifti or header.quantity == "vector"
    if header.volume_count > 1 or not is_known:
        raise InputError(
            f"{path} does not declare the frame and unit of its vectors as ITK and Slicer do (FSL, SPM, NiftyReg and "
            "VoxelMorph each use their own); convert it to an ITK displacement field."
        )
    vectors = load_single_volume(header, path)
    if vectors.dtype.kind != "f":
        raise InputError(f"{path} has {vectors.dtype} voxels; pass a displacement field of floating-point vectors.")
    if not np.array_equal(to_lps, np.eye(3)):
        vectors = vectors @ to_lps.T.astype(vectors.dtype)
    return convert_displacements(vectors, header.grid, path)


def convert_displacements(vectors: np.ndarray, grid: Grid, name: Path | str, is_whole: bool = True) -> StoredTransform:
    """Validate and convert a field that errors call `name`.

    Args:
        vectors: (k, j, i, 3) in LPS mm; NaN where the field is undefined.
        grid: the grid of `vectors`.
        name: the file or object.
        is_whole: whether the field may include the linear part of the transform.
    """
    if min(grid.shape) < 2 or not is_valid_affine(grid.index_to_world):
        raise InputError(f"{name} has a field with a single plane of vectors or an invalid grid; export a 3D field.")
    is_defined = np.isfinite(vectors).all(-1)
    if not is_defined.any():
        raise InputError(f"{name} has no finite displacement vector; export it again.")
    if is_whole or not is_defined.all():
        return StoredTransform(split_displacements(vectors, grid))
    return StoredTransform((Displacements(vectors.astype(np.float32), grid),))


def require_invertible(matrix: np.ndarray, name: Path | str) -> None:
    """Raise `InputError` unless the 4x4 `matrix` of the file `name` is an invertible affine map."""
    is_affine = np.isfinite(matrix).all() and np.allclose(matrix[3], (0, 0, 0, 1), atol=1e-5)
    if not is_affine or abs(np.linalg.det(matrix[:3, :3])) < MIN_DETERMINANT:
        raise InputError(f"{name} has a matrix that is singular, not finite or not affine; export it again.")


def create_itk_composite(transform: StoredTransform) -> sitk.CompositeTransform:
    """Return a copy of `transform` for ITK, which cannot represent an inverted field."""
    composite = sitk.CompositeTransform(3)
    for step in transform.steps[::-1]:  # ITK applies the last one first
        if isinstance(step, np.ndarray):
            composite.AddTransform(sitk.AffineTransform(step[:3, :3].ravel().tolist(), step[:3, 3].tolist()))
        elif step.is_inverted:
            raise ValueError("transform has an inverted field; call to_transform() and convert its result.")
        else:
            field = create_itk_image(step.vectors.astype(float), step.grid)
            composite.AddTransform(sitk.DisplacementFieldTransform(field))
    return composite


def _find_type_names(content: mmap.mmap) -> dict[int, bytes]:
    """Return the transform types that a file names, by byte offset. All three formats store them as plain text."""
    names = {}
    for suffix in _TYPE_SUFFIX.finditer(content):
        if stem := _TYPE_STEM.search(content[max(suffix.start() - 64, 0) : suffix.start()]):
            names[suffix.start() - len(stem[0])] = stem[0] + suffix[0]
    return names


def _read_renamed_copy(path: Path, suffix: str, type_names: dict[int, bytes]) -> sitk.Transform:
    """Read a copy of `path` that has the `suffix` of its format, and ITK's names for Slicer's inverted types."""
    with create_temporary_directory() as directory:
        shutil.copyfile(path, copy_path := directory / f"transform{suffix}")
        with copy_path.open("r+b") as stream:
            if stream.read(len(BOM_UTF8)) == BOM_UTF8:
                stream.seek(0)
                stream.write(b"#" * len(BOM_UTF8))  # the first line is a comment
            for offset, name in type_names.items():
                stream.seek(offset)
                stream.write(name.removeprefix(_INVERSE_PREFIX).ljust(len(name), b" " if suffix == ".tfm" else b"\0"))
        return sitk.ReadTransform(str(copy_path))


def _convert_linear(transform: sitk.Transform, name: Path | str) -> np.ndarray:
    """Return the 4x4 matrix of any linear `transform`, whatever its parameters and centre."""
    if transform.GetName() == "AffineTransform" and not any((affine := sitk.AffineTransform(transform)).GetCenter()):
        matrix = make_affine(np.reshape(affine.GetMatrix(), (3, 3)), affine.GetTranslation())  # without rounding
    else:
        origin, *axes = np.array([transform.TransformPoint(point) for point in np.eye(4, 3, -1).tolist()])
        matrix = make_affine(np.transpose(axes) - origin[:, None], origin)
    require_invertible(matrix, name)
    return matrix


def _sample_nonlinear(transform: sitk.Transform, name: Path | str) -> tuple[np.ndarray, Grid]:
    """Return the displacements (k, j, i, 3) of a field or a B-spline, in LPS mm, and their grid."""
    if transform.GetName() == "DisplacementFieldTransform":
        field = sitk.DisplacementFieldTransform(transform).GetDisplacementField()
        return sitk.GetArrayViewFromImage(field).astype(np.float32), get_itk_grid(field)
    order = sitk.BSplineTransform(transform).GetOrder() if transform.GetName() == "BSplineTransform" else 3
    size, origin, spacing, direction = np.split(np.array(transform.GetFixedParameters()), (3, 6, 9))
    coefficients = np.array(transform.GetParameters())
    is_spline = direction.size == 9 and coefficients.size == 3 * size.prod() and size.min() > order > 0
    if not is_spline or not np.isfinite(coefficients).all():
        raise InputError(f"{name} has a non-linear transform that is no valid B-spline or field; {_FIELD_REMEDY}.")
    grid = Grid(tuple(size.astype(int).tolist()[::-1]), make_affine(direction.reshape(3, 3) * spacing, origin))
    return _sample_spline(coefficients.reshape(3, *grid.shape), grid, order)


def _sample_spline(coefficients: np.ndarray, grid: Grid, order: int) -> tuple[np.ndarray, Grid]:
    """Evaluate the B-spline with `coefficients` (3, k, j, i) on `grid` over its domain, one axis at a time."""
    from scipy.interpolate import BSpline

    # Linear interpolation errs by at most an eighth of the second difference between its nodes.
    curvature_mm = sum(abs(np.diff(coefficients, 2, axis)).max(initial=0) for axis in (1, 2, 3))
    cell_counts, first_index = grid.size - order, (order - 1) / 2
    max_factor = (MAX_SPLINE_NODE_COUNT / cell_counts.prod()) ** (1 / 3)
    factor = max(min(math.ceil(math.sqrt(curvature_mm / (8 * SPLINE_TOLERANCE_MM))), int(max_factor)), 1)
    basis = BSpline.basis_element(np.arange(order + 2) - (order + 1) / 2, extrapolate=False)
    values = coefficients.astype(np.float32)
    for cell_count in cell_counts[::-1]:
        offsets = first_index + np.arange(cell_count * factor + 1)[:, None] / factor - np.arange(cell_count + order)
        values = np.tensordot(values, np.nan_to_num(basis(offsets)).astype(np.float32), (1, 1))
    nodes = Grid(values.shape[1:], grid.index_to_world @ make_affine(np.eye(3) / factor, first_index))
    return np.moveaxis(values, 0, -1), nodes
