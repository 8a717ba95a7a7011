"""Decoding pixel data, and assembling the slices of a stack into an image."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import generate_frames
from scipy import ndimage

from tissueshift.core import AIR_HU
from tissueshift.core.image import Image
from tissueshift.io.dicom.datasets import make_damaged_file_error, open_dataset
from tissueshift.io.dicom.headers import Slice, parse_slices
from tissueshift.io.dicom.layout import snap_to_indices
from tissueshift.io.dicom.stacks import Stack
from tissueshift.io.staging import create_temporary_directory

_GDCM_SYNTAXES = (uid.JPEGLossless, uid.JPEGLosslessSV1)  # highdicom decodes these only with a GPL plugin
_PIXEL_KEYWORDS = (
    "SamplesPerPixel", "NumberOfFrames", "Rows", "Columns", "BitsAllocated", "BitsStored", "HighBit",
    "PixelRepresentation", "PixelData",
)  # fmt: skip


class _DecodedFile(NamedTuple):
    frames: np.ndarray  # (frame, j, i)
    is_rescaled: bool  # whether the decoder has already applied the slope and the intercept
    padding_bounds: list[int]  # the stored values that bound the pixel padding; empty if there is none


def read_stack_image(stack: Stack) -> Image:
    """Return the image of `stack` on the grid of its layout, interpolated linearly between unevenly spaced slices.

    Values are rescaled. They are int16 if that type represents all of them, and otherwise float32.
    """
    layout, background = stack.layout, int(AIR_HU) if stack.series.modality == "CT" else 0
    offsets = snap_to_indices(layout.grid, np.array([slice_.position for slice_ in stack.slices]))[:, 1::-1]
    decode_file = functools.lru_cache(1)(_decode_file)
    array = np.empty(layout.grid.shape, np.int16)

    @functools.lru_cache(2)
    def read_slice(index: int) -> np.ndarray:
        nonlocal array
        slice_ = stack.slices[index]
        values = _rescale_slice(slice_, decode_file(slice_.path), background)
        if array.dtype == np.int16 and (abs(values).max() > 32767 or (values != values.round()).any()):
            array = array.astype(np.float32)
        if values.shape == array.shape[1:]:
            return values
        # A tilted gantry shifts each slice within its plane.
        return ndimage.affine_transform(
            values, np.eye(2), -offsets[index], array.shape[1:], order=1, mode="grid-constant", cval=background
        )

    for k in range(len(array)):
        below, above, weight = layout.find_neighbours(k)
        values = (1 - weight) * read_slice(below) + weight * read_slice(above) if weight else read_slice(below)
        array[k] = values.round() if array.dtype == np.int16 else values
    return Image(array, layout.grid)


def decode_frames(dataset: Dataset) -> np.ndarray:
    """Return the stored values of all frames of `dataset`."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if not syntax.is_encapsulated:
        return dataset.pixel_array
    if syntax in _GDCM_SYNTAXES:
        return decode_stored_values(dataset)
    from highdicom.frame import decode_frame

    frames = generate_frames(dataset.PixelData, number_of_frames=int(dataset.get("NumberOfFrames") or 1))
    pixel_format = dataset.Rows, dataset.Columns, 1, dataset.BitsAllocated, dataset.BitsStored, "MONOCHROME2"
    return np.array([decode_frame(frame, syntax, *pixel_format) for frame in frames])


def decode_stored_values(dataset: Dataset) -> np.ndarray:
    """Return the stored values (frame, j, i) of the compressed pixel data of `dataset`, decoded by GDCM.

    GDCM reads only files, so it gets a temporary copy without the rescale, the palette and the patient attributes.
    """
    copy = Dataset({dataset[keyword].tag: dataset[keyword] for keyword in _PIXEL_KEYWORDS if keyword in dataset})
    copy.SOPClassUID, copy.SOPInstanceUID = uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage, uid.generate_uid()
    copy.PhotometricInterpretation = "MONOCHROME2"
    if copy.BitsAllocated == 1:  # JPEG stores a binary frame as 8-bit samples, which GDCM would read as packed bits
        for keyword, value in (("BitsAllocated", 8), ("BitsStored", 8), ("HighBit", 7)):
            copy.add_new(keyword, "US", value)
    copy.file_meta = FileMetaDataset()
    copy.file_meta.TransferSyntaxUID = dataset.file_meta.TransferSyntaxUID
    with create_temporary_directory() as directory:
        copy.save_as(path := directory / "pixels.dcm", enforce_file_format=True)
        return _read_with_gdcm(path)


def _decode_file(path: Path) -> _DecodedFile:
    with open_dataset(path, include_pixels=True) as dataset:
        padding = [dataset.get(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
        bounds, shape = [value for value in padding if isinstance(value, int)], (-1, dataset.Rows, dataset.Columns)
        syntax = dataset.file_meta.TransferSyntaxUID
        if not syntax.is_compressed or syntax == uid.RLELossless:
            return _DecodedFile(dataset.pixel_array.reshape(shape), False, bounds)
        if not dataset.PixelData:
            raise make_damaged_file_error(path)
        # GDCM applies one rescale to all frames, and inverts MONOCHROME1, which only specifies the display.
        has_one_rescale = len({slice_.rescale for slice_ in parse_slices(dataset, path)}) == 1
        if has_one_rescale and dataset.PhotometricInterpretation != "MONOCHROME1":
            return _DecodedFile(_read_with_gdcm(path).reshape(shape), True, bounds)
        return _DecodedFile(decode_stored_values(dataset).reshape(shape), False, bounds)


def _read_with_gdcm(path: Path) -> np.ndarray:
    """Pydicom has no built-in decoder for lossless JPEG, the most common compression in archives."""
    return sitk.GetArrayFromImage(sitk.ReadImage(str(path), imageIO="GDCMImageIO"))


def _rescale_slice(slice_: Slice, decoded: _DecodedFile, background: int) -> np.ndarray:
    """Return the rescaled float32 pixels (j, i) of `slice_`, with its padding set to `background`."""
    slope, intercept = slice_.rescale
    values = decoded.frames[max(slice_.frame_number - 1, 0)].astype(np.float32)
    if not decoded.is_rescaled:
        values = values * slope + intercept
    if decoded.padding_bounds:
        bounds = np.multiply(decoded.padding_bounds, slope) + intercept
        values[abs(values - bounds.mean()) < (np.ptp(bounds) + abs(slope)) / 2] = background
    return values
