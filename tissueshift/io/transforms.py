"""Reading a transform in any format, and writing one as an ITK composite of a displacement field and a matrix.

Only the functions that return a `Transform` import torch.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import SimpleITK as sitk

from tissueshift.core.arrays import to_numpy
from tissueshift.core.errors import InputError
from tissueshift.core.provenance import Source
from tissueshift.core.stored_transform import StoredTransform
from tissueshift.io.dicom.datasets import is_dicom
from tissueshift.io.dicom.registrations import read_registration
from tissueshift.io.images import IMAGE_SUFFIXES, create_itk_image, translate_write_errors
from tissueshift.io.itk_transforms import create_itk_composite, read_field_image, read_itk_transform
from tissueshift.io.paths import has_suffix, require_paths, split_selector
from tissueshift.io.staging import create_temporary_directory

if TYPE_CHECKING:
    from tissueshift.core.field import Field
    from tissueshift.core.transform import Transform

_HDF5_OVERHEAD_BYTES = 1 << 16
_TEMPORARY_NAME = "transform.h5"


def read_transform(path: Path | str) -> Transform:
    """Read an ITK transform, such as the transform.h5 of a result, a displacement field or a DICOM REG onto the CPU.

    The registered frame of reference of a REG is the fixed space.
    """
    return read_stored_transform(path).to_transform()


def read_stored_transform(
    path: Path | str, fixed: Source | None = None, moving: Source | None = None
) -> StoredTransform:
    """Like `read_transform`, but without torch.

    Args:
        path: the file. For a REG, it may be a directory that holds it, and `FILE#N` selects its item N.
        fixed: the DICOM object in the fixed space, if there is one. A REG is inverted if its frames require that.
        moving: the DICOM object in the moving space, if there is one.
    """
    location, number = split_selector(Path(path))
    require_paths([location])
    if location.is_dir() or is_dicom(location):
        return read_registration(location, number, fixed, moving)
    if number is not None:
        raise InputError(f"{location} is not a DICOM REG and has no item to select; pass it without #{number}.")
    is_image = has_suffix(location, *IMAGE_SUFFIXES, ".nhdr", ".mhd")
    return read_field_image(location) if is_image else read_itk_transform(location)


def write_transform(transform: Transform, path: Path | str) -> None:
    """Write `transform` to the .h5 file at `path`. It maps the fixed space to the moving space, in LPS mm."""
    composite = create_itk_transform(transform)
    # HDF5 crashes the process if the disk is full, so a plain write checks the free space first.
    Path(path).write_bytes(bytes(8 * transform.field.vectors.numel() + _HDF5_OVERHEAD_BYTES))
    with translate_write_errors(Path(path)):
        sitk.WriteTransform(composite, str(path))


def encode_transform(transform: Transform) -> bytes:
    """Return the content of the transform.h5 of `transform`. ITK can serialize a transform only to a file."""
    with create_temporary_directory() as directory:
        write_transform(transform, directory / _TEMPORARY_NAME)
        return (directory / _TEMPORARY_NAME).read_bytes()


def decode_transform(content: bytes) -> Transform:
    """Return the transform that `content`, the bytes of a transform.h5, stores."""
    with create_temporary_directory() as directory:
        (directory / _TEMPORARY_NAME).write_bytes(content)
        return read_transform(directory / _TEMPORARY_NAME)


def create_itk_transform(transform: Transform) -> sitk.CompositeTransform:
    """Return a copy of `transform` as an ITK transform from the fixed space to the moving space."""
    return create_itk_composite(StoredTransform.from_transform(transform))


def create_itk_field(field: Field) -> sitk.Image:
    """Return a copy of `field` as an image of float64 vectors in LPS mm."""
    return create_itk_image(to_numpy(field.vectors.movedim(0, -1)).astype(float), field.grid)
