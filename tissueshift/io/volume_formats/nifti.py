"""Single-file NIfTI-1 and NIfTI-2.

ITK refuses or discards a sheared sform, fills truncated files with zeros and cannot write an intent code, and Slicer
does not bundle nibabel. The header is therefore mapped with numpy.
"""

import gzip
import io
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tissueshift.core.affine import LPS_TO_RAS, apply_affine, make_affine
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.io.paths import has_suffix
from tissueshift.io.volume_formats.header import (
    MM_PER_UNIT,
    VolumeHeader,
    create_grid,
    is_valid_affine,
    remove_shear,
    require_supported_size,
)

XFORM_TOLERANCE_MM = 0.5  # a float32 quaternion near 180 degrees is this inexact at the far corner
_SCANNER_XFORM, _DISPLACEMENT_INTENT = 1, 1006
_CHUNK_BYTES = 1 << 22
_UNITS = {1: "m", 3: "um"}
_DATA_TYPES = {2: "u1", 4: "i2", 8: "i4", 16: "f4", 64: "f8", 256: "i1", 512: "u2", 768: "u4", 1024: "i8", 1280: "u8"}
_DATA_TYPE_CODES = {name: code for code, name in _DATA_TYPES.items()}
# Each field's format and byte offset in NIfTI-1 and in NIfTI-2.
_FIELDS = {
    "sizeof_hdr": (("i4", 0), ("i4", 0)),
    "magic": (("S4", 344), ("S4", 4)),
    "dim": (("8i2", 40), ("8i8", 16)),
    "intent_code": (("i2", 68), ("i4", 504)),
    "intent_name": (("S16", 328), ("S16", 508)),
    "datatype": (("i2", 70), ("i2", 12)),
    "bitpix": (("i2", 72), ("i2", 14)),
    "pixdim": (("8f4", 76), ("8f8", 104)),
    "vox_offset": (("f4", 108), ("i8", 168)),
    "scl": (("2f4", 112), ("2f8", 176)),
    "xyzt_units": (("u1", 123), ("i4", 500)),
    "qform_code": (("i2", 252), ("i4", 344)),
    "sform_code": (("i2", 254), ("i4", 348)),
    "quatern": (("3f4", 256), ("3f8", 352)),
    "qoffset": (("3f4", 268), ("3f8", 376)),
    "srow": (("(3,4)f4", 280), ("(3,4)f8", 400)),
}
_NIFTI1, _NIFTI2 = (
    np.dtype({name: layouts[index] for name, layouts in _FIELDS.items()})  # type: ignore[call-overload]
    for index in (0, 1)
)


def read_header(path: Path) -> VolumeHeader:
    """Read and validate the header of the NIfTI file at `path`."""
    fields, byte_order = _read_fields(path)
    return _create_header(
        path, fields, lambda shape, code: _read_voxels(path, fields, shape, np.dtype(byte_order + code))
    )


def convert_nibabel_header(image: Any, name: str) -> VolumeHeader:
    """Return the header that nibabel's NIfTI `image` would have as a file. `name` identifies it in errors."""
    header, data = image.header.copy(), image.dataobj
    if image.affine is not None and not np.allclose(image.affine, header.get_best_affine()):
        header.set_sform(image.affine, "aligned")  # as nibabel does when it saves an image whose affine was edited
        header.set_qform(None, "unknown")
    if data.dtype.kind not in "biuf":
        raise InputError(f"{name} has the voxel type {data.dtype}; give an image of real numbers.")
    code = data.dtype.str[1:] if data.dtype.str[1:] in _DATA_TYPES.values() else "u1" if data.dtype == bool else "f4"
    layout = (_NIFTI1 if header["sizeof_hdr"] == 348 else _NIFTI2).newbyteorder(header.endianness)
    fields = np.frombuffer(bytearray(header.binaryblock.ljust(540, b"\0")), layout, 1)[0]
    is_proxy = hasattr(data, "get_unscaled")  # the voxels are still in a file
    fields["datatype"], fields["scl"] = _DATA_TYPE_CODES[code], (data.slope, data.inter) if is_proxy else (1, 0)

    def copy_voxels(shape: tuple[int, ...], code: str) -> np.ndarray:
        stored = np.asarray(data.get_unscaled() if is_proxy else data)
        return _scale_voxels(np.array(stored.T, code, order="C").reshape(shape), fields)

    return _create_header(name, fields, copy_voxels)


def get_length_unit(xyzt_units: int) -> str:
    """Return the length unit, a key of MM_PER_UNIT, that the header field `xyzt_units` encodes."""
    return _UNITS.get(xyzt_units & 7, "mm")


def _create_header(
    path: Path | str, fields: np.void, read_voxels: Callable[[tuple[int, ...], str], np.ndarray]
) -> VolumeHeader:
    """`read_voxels` takes the shape (component, volume, k, j, i) and the numpy code of the stored type."""
    dimension_count, *sizes = fields["dim"].tolist()
    size = tuple(sizes[:dimension_count])
    if not 1 <= dimension_count <= 7 or min(size) < 1:
        raise ValueError(f"dim is {size}.")
    volume_count, component_count = math.prod(size[3:4]), math.prod(size[4:])
    require_supported_size(path, size[:4], component_count)
    if (datatype := int(fields["datatype"])) not in _DATA_TYPES:
        raise InputError(f"{path} has the NIfTI datatype {datatype}, which is not a real scalar; save a scalar volume.")
    unit = get_length_unit(int(fields["xyzt_units"]))
    grid = create_grid(path, size, LPS_TO_RAS @ _select_affine(path, fields, size, MM_PER_UNIT[unit]), [unit])
    shape = (component_count, volume_count, *grid.shape)
    return VolumeHeader(
        grid,
        size[3:4] if volume_count > 1 else (),
        component_count,
        lambda: np.moveaxis(read_voxels(shape, _DATA_TYPES[datatype]), 0, -1),
        {"intent_code": str(fields["intent_code"]), "intent_name": fields["intent_name"].decode(errors="replace")},
        # Only this intent fixes the frame. Tools disagree on the frame of other vectors and of tensors.
        quantity="vector" if fields["intent_code"] == _DISPLACEMENT_INTENT and component_count == 3 else None,
        components_to_lps=LPS_TO_RAS[:3, :3],
    )


def write_volume(array: np.ndarray, grid: Grid, path: Path) -> None:
    """Write scalars (k, j, i) or LPS vectors (k, j, i, 3) on `grid` as NIfTI-1, which stores the vectors in RAS."""
    from scipy.spatial.transform import Rotation  # slow to import

    content = bytearray(352)
    fields = np.frombuffer(content, _NIFTI1, 1)[0]
    fields["dim"] = (3, *grid.size, 1, 1, 1, 1)
    if array.ndim == 4:
        array = np.moveaxis(array * np.diag(LPS_TO_RAS)[:3].astype(array.dtype), -1, 0)
        fields["dim"], fields["intent_code"] = (5, *grid.size, 1, 3, 1, 1), _DISPLACEMENT_INTENT
    sform = LPS_TO_RAS @ grid.index_to_world
    direction = remove_shear(sform)[:3, :3] / grid.spacing
    handedness = np.sign(np.linalg.det(direction))
    fields["sizeof_hdr"], fields["magic"], fields["vox_offset"] = 348, b"n+1", len(content)
    fields["datatype"] = _DATA_TYPE_CODES[array.dtype.str[1:]]
    fields["bitpix"], fields["scl"], fields["xyzt_units"] = 8 * array.itemsize, (1, 0), 2
    fields["pixdim"] = (handedness, *grid.spacing, 1, 1, 1, 1)
    fields["qform_code"] = fields["sform_code"] = _SCANNER_XFORM
    fields["quatern"] = Rotation.from_matrix(direction * (1, 1, handedness)).as_quat(canonical=True)[:3]
    fields["qoffset"], fields["srow"] = sform[:3, 3], sform[:3]
    with path.open("wb") as file:
        stream = gzip.GzipFile("", "wb", 1, file, mtime=0) if has_suffix(path, ".gz") else file
        with stream:
            stream.write(content)
            stream.write(np.ascontiguousarray(array).data)


def _open_stream(path: Path) -> io.BufferedIOBase:
    with path.open("rb") as stream:
        is_compressed = stream.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_compressed else path.open("rb")


def _read_fields(path: Path) -> tuple[np.void, str]:
    """Return the header's fields and the file's byte order."""
    with _open_stream(path) as stream:
        content = stream.read(540).ljust(540, b"\0")
    for layout, header_size, magic in ((_NIFTI1, 348, b"n+1"), (_NIFTI2, 540, b"n+2")):
        for byte_order in ("<", ">"):
            fields = np.frombuffer(content, layout.newbyteorder(byte_order), 1)[0]
            if fields["sizeof_hdr"] == header_size and fields["magic"] == magic:
                return fields, byte_order
    raise ValueError("The NIfTI signature is missing.")


def _select_affine(path: Path | str, fields: np.void, size: tuple[int, ...], mm_per_unit: float) -> np.ndarray:
    """Return the 4x4 from voxel indices to RAS: the sform or, without a valid one, the qform."""
    sform, qform = np.vstack([fields["srow"], (0, 0, 0, 1)]), _compute_qform(fields)
    has_sform = fields["sform_code"] > 0 and is_valid_affine(sform)
    has_qform = fields["qform_code"] > 0 and is_valid_affine(qform)
    if not has_sform and not has_qform:
        raise InputError(
            f"{path} has neither a valid sform nor a valid qform, so the patient's left and right are unknown; "
            "convert it again from the original scan."
        )
    # All programs use a scanner sform. With another code, ITK and Slicer use the qform, and nibabel and SPM the sform.
    if has_sform and has_qform and fields["sform_code"] != _SCANNER_XFORM:
        corners = Grid(size[2::-1], np.eye(4)).corners
        distance_mm, shear_mm = (
            np.linalg.norm(apply_affine(sform - other, corners), axis=1).max() for other in (qform, remove_shear(sform))
        )
        if (distance_mm - 2 * shear_mm) * mm_per_unit > XFORM_TOLERANCE_MM:  # a qform cannot express shear
            raise InputError(
                f"{path} has an sform and a qform that are up to {distance_mm * mm_per_unit:.1f} mm apart, and "
                "programs differ in which they use; keep the one that your contours and points refer to, "
                "with fslorient -copysform2qform or -copyqform2sform."
            )
    return sform if has_sform else qform


def _compute_qform(fields: np.void) -> np.ndarray:
    b, c, d = vector = fields["quatern"].astype(float)
    squared_norm = vector @ vector
    a = math.sqrt(1 - squared_norm) if squared_norm < 1 - 1e-7 else 0.0
    cross = np.array([[0, -d, c], [d, 0, -b], [-c, b, 0]])
    rotation = np.eye(3) + 2 * (a * cross + cross @ cross) / (a * a + squared_norm)
    handedness, *spacing = fields["pixdim"][:4]
    return make_affine(rotation * np.abs(spacing) * (1, 1, -1 if handedness < 0 else 1), fields["qoffset"])


def _read_voxels(path: Path, fields: np.void, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    content, byte_count = bytearray(), math.prod(shape) * dtype.itemsize
    with _open_stream(path) as stream:
        stream.seek(max(int(fields["vox_offset"]), int(fields["sizeof_hdr"]) + 4))
        while chunk := stream.read(min(_CHUNK_BYTES, byte_count - len(content))):
            content += chunk
        stream.read(1)  # makes gzip verify its checksum
    voxels = np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
    return _scale_voxels(voxels, fields)


def _scale_voxels(voxels: np.ndarray, fields: np.void) -> np.ndarray:
    """Apply scl_slope and scl_inter to the stored `voxels`, which may be modified in place."""
    dtype, shape = voxels.dtype, voxels.shape
    if dtype.kind == "f":
        voxels[~np.isfinite(voxels)] = 0  # as in the reference library; SPM marks the background with NaN
    slope, intercept = np.nan_to_num(fields["scl"], posinf=0, neginf=0).tolist()
    if slope == 0 or (slope, intercept) == (1, 0):
        return voxels
    voxels = voxels.astype(np.float64 if dtype.itemsize == 8 else np.float32, copy=False)
    voxels *= slope
    voxels += intercept
    # nibabel scales a floating-point label map to the range of the stored type, which turns 3 into 2.99998.
    tolerance = 0.6 * abs(slope) + 1e-4
    is_quantised = dtype.kind != "f" and tolerance < 0.3
    if is_quantised and all((abs(part - part.round()) < tolerance).all() for part in voxels.reshape(-1, *shape[-2:])):
        voxels.round(out=voxels)
    return voxels
