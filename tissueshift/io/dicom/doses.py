"""Reading and encoding the grid of an RT Dose (PS3.3 C.8.8.3)."""

import math
from pathlib import Path

import numpy as np
from pydicom import Dataset

from tissueshift.core.errors import InputError
from tissueshift.core.image import Image
from tissueshift.io.dicom.contents import Sourced, get_contour_source
from tissueshift.io.dicom.datasets import is_dicom, make_damaged_file_error, open_dataset
from tissueshift.io.dicom.headers import read_headers
from tissueshift.io.dicom.instances import build_dataset, describe_pixels, format_decimals
from tissueshift.io.dicom.layout import (
    HEADER_PRECISION_MM,
    build_enclosing_grid,
    compute_normal,
    compute_uniform_spacing,
)
from tissueshift.io.dicom.pixels import decode_frames
from tissueshift.io.limits import require_voxel_count

# What the values mean, and the plan that they were computed for. Histograms and isodose lines no longer hold.
COPIED_DOSE_KEYWORDS = (
    "DoseUnits", "DoseType", "DoseSummationType", "TissueHeterogeneityCorrection", "ReferencedRTPlanSequence",
    "ReferencedTreatmentRecordSequence", "PlanOverviewSequence", "BitsAllocated", "SpatialTransformOfDose",
)  # fmt: skip


def read_dose(path: Path) -> Image:
    """Return the RTDOSE at `path` as float32 in its Dose Units. Unevenly spaced frames are interpolated cubically."""
    with open_dataset(path) as dataset:
        frame_count = int(dataset.get("NumberOfFrames") or 1)
        if "Rows" not in dataset or frame_count < 2:
            raise InputError(f"{path} holds a single dose plane or only histograms; export the 3D dose grid.")
        require_voxel_count(path, dataset.Rows * dataset.Columns * frame_count)
        origin = np.asarray_chkfinite(dataset.ImagePositionPatient, float).reshape(3)
        directions = np.asarray_chkfinite(dataset.ImageOrientationPatient, float).reshape(2, 3)
        spacing = np.asarray_chkfinite(dataset.PixelSpacing, float).reshape(2)
        if abs(directions @ directions.T - np.eye(2)).max() > 0.02 or spacing.min() <= 0:
            raise make_damaged_file_error(path)
        axes = directions.T * spacing[::-1]
        normal = compute_normal(axes)
        heights = _read_frame_heights(dataset, frame_count, origin, normal, path)
        scaling = float(dataset.get("DoseGridScaling") or 0)
    if not 0 < scaling < math.inf:
        raise InputError(f"{path} has no positive Dose Grid Scaling, so its values are unknown; export it again.")
    order = np.argsort(heights)
    heights, first_position = heights[order], origin + heights.min() * normal
    with open_dataset(path, include_pixels=True) as dataset:
        size = np.array([dataset.Columns, dataset.Rows])
        values = decode_frames(dataset).reshape(frame_count, *size[::-1])[order] * np.float32(scaling)
    corners = np.array([first_position, origin + heights[-1] * normal + axes @ (size - 1)])
    grid = build_enclosing_grid(corners, axes, compute_uniform_spacing(heights), first_position)
    if grid.shape[1:] != values.shape[1:]:
        raise make_damaged_file_error(path)
    require_voxel_count(path, math.prod(grid.shape))
    planes = heights[0] + grid.spacing[2] * np.arange(grid.shape[0])
    if len(planes) != frame_count or abs(planes - heights).max() > HEADER_PRECISION_MM:
        from scipy.interpolate import make_interp_spline

        values = make_interp_spline(heights, values, min(3, frame_count - 1))(planes).clip(min(values.min(), 0))
    return Image(values.astype(np.float32, copy=False), grid)


def read_dose_file(path: Path) -> Sourced[Image] | None:
    """Return the dose and its source if `path` is an RTDOSE file, and otherwise None."""
    headers = read_headers(path) if path.is_file() and is_dicom(path) else []
    doses = (header for header in headers if header.series.modality == "RTDOSE")
    return next((Sourced(read_dose(path), get_contour_source(header)) for header in doses), None)


def encode_dose_grid(dose: Image, bit_count: int) -> Dataset:
    """Return the attributes that store `dose`, on a right-handed orthogonal grid, with 16 or 32 bits for each voxel."""
    grid, is_signed = dose.grid, bool(dose.array.min() < 0)  # only the Dose Type ERROR has negative values
    # A 32-bit value stays below 2^31, because some systems read it as signed.
    max_stored_value = 2 ** (bit_count - (is_signed or bit_count == 32)) - 2 ** (bit_count // 4)
    (scaling,) = format_decimals([(float(abs(dose.array).max()) or 1) / max_stored_value])
    dataset = build_dataset(
        ImagePositionPatient=format_decimals(grid.origin),
        ImageOrientationPatient=format_decimals(grid.direction.T[:2].flat),
        PixelSpacing=format_decimals(grid.spacing[1::-1]),
        SliceThickness=format_decimals(grid.spacing[2:])[0],
        NumberOfFrames=grid.shape[0],
        FrameIncrementPointer="GridFrameOffsetVector",
        GridFrameOffsetVector=format_decimals(grid.spacing[2] * np.arange(grid.shape[0])),
        DoseGridScaling=scaling,
        **describe_pixels(grid, bit_count, is_signed),
    )
    dtype = f"<{'i' if is_signed else 'u'}{bit_count // 8}"
    planes = ((plane.astype(float) / float(scaling)).round().astype(dtype).tobytes() for plane in dose.array)
    dataset.add_new("PixelData", "OW", b"".join(planes))
    return dataset


def _read_frame_heights(
    dataset: Dataset, frame_count: int, origin: np.ndarray, normal: np.ndarray, path: Path
) -> np.ndarray:
    """Return each frame's distance in mm from `origin` along `normal`, from either form of the offset vector."""
    offsets = np.asarray_chkfinite(np.ravel(dataset.get("GridFrameOffsetVector") or ()), float)
    gaps = np.diff(offsets)
    if len(offsets) != frame_count or not ((gaps > 0).all() or (gaps < 0).all()):
        raise InputError(
            f"{path} has {frame_count} frames, but its Grid Frame Offset Vector has {len(offsets)} values or is not "
            "monotonic; export it again."
        )
    if abs(offsets[0]) <= 1e-3:
        return offsets - offsets[0]
    if abs(offsets[0] - origin[2]) > HEADER_PRECISION_MM or abs(normal[2]) < 0.9999:
        raise InputError(
            f"{path} has a Grid Frame Offset Vector that starts at {offsets[0]:g}, which is neither 0 nor the z "
            f"position {origin[2]:g} of an axial first frame; export it again."
        )
    return (offsets - offsets[0]) / normal[2]  # the values are z coordinates
