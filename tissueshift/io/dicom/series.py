"""Writing an image as a DICOM CT or MR series, with one file for each slice."""

from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, dcmread, uid

from tissueshift.core import AIR_HU
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.record import Record
from tissueshift.io.dicom.instances import (
    build_dataset,
    copy_attributes,
    create_instance,
    create_uid,
    describe_pixels,
    format_decimals,
    format_provenance,
    write_dataset,
)
from tissueshift.io.dicom.stacks import Stack

MAX_STORED_VALUE = 32767
MAX_AXIS_COSINE = 1e-3  # between the rows and the columns of a slice
_SOP_CLASS_UIDS = {"CT": uid.CTImageStorage, "MR": uid.MRImageStorage}
# Required attributes that may be empty. They are copied from the series that an image was derived from.
_ACQUISITION_KEYWORDS = {
    "CT": ("PatientPosition", "KVP"),
    "MR": ("PatientPosition", "ScanOptions", "MRAcquisitionType", "RepetitionTime", "EchoTime", "EchoTrainLength"),
}
_MODALITY_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "CT": {
        "AcquisitionNumber": "",
        "RescaleSlope": 1,
        "RescaleIntercept": 0,
        "RescaleType": "HU",
        "WindowCenter": 40,
        "WindowWidth": 400,
    },
    "MR": {"ScanningSequence": "RM", "SequenceVariant": "NONE"},  # research mode
}


def build_series_attributes(
    modality: str,
    description: str,
    record: Record,
    fixed: Stack | None,
    derived_from: Stack | None,
    derivation: str,
    attributes: Mapping[str, Any],
) -> Dataset:
    """Return the attributes of a new series that do not depend on its image. See `export.export_series`."""
    if modality not in _SOP_CLASS_UIDS:
        raise InputError(f"A DICOM series can be written only for the modality CT or MR; got '{modality}'.")
    dataset = create_instance(fixed or derived_from, _SOP_CLASS_UIDS[modality], modality, description, record)
    if not fixed:
        dataset.FrameOfReferenceUID, dataset.PositionReferenceIndicator = create_uid(), ""
    dataset.update(
        build_dataset(
            ImageType=["DERIVED", "SECONDARY", "AXIAL" if modality == "CT" else "OTHER", *filter(None, [derivation])],
            DerivationDescription=format_provenance(record),
            ContentDate=dataset.InstanceCreationDate,
            ContentTime=dataset.InstanceCreationTime,
            **dict.fromkeys(_ACQUISITION_KEYWORDS[modality], ""),
            **_MODALITY_ATTRIBUTES[modality],
        )
    )
    if derived_from:
        keywords = *_ACQUISITION_KEYWORDS[modality], "BodyPartExamined", "Laterality"
        dataset.update(copy_attributes(derived_from, *keywords))
    if fixed:
        dataset.update(copy_attributes(fixed, "PatientPosition"))
    dataset.update(build_dataset(**attributes))
    if not dataset.get("BodyPartExamined"):  # the laterality is required unless the body part is known to be unpaired
        dataset.setdefault("Laterality", "")
    for keyword in [keyword for keyword, value in attributes.items() if value is None]:
        del dataset[keyword]
    return dataset


def write_slices(dataset: Dataset, image: Image, output_directory: Path) -> list[Path]:
    """Write each slice of `image` with the attributes of `dataset`, and return the paths. No file is overwritten.

    A CT is rounded to whole Hounsfield units. An MR gets a rescale slope unless int16 represents all its values.
    """
    grid = image.grid
    dataset.update(_describe_geometry(grid))
    if dataset.Modality == "CT":
        values = _convert_to_hounsfield_units(image.array)
    else:
        values, display_attributes = _quantize_intensities(image.array)
        dataset.update(display_attributes)
    paths = [output_directory / f"{dataset.Modality}_{k + 1:04}.dcm" for k in range(len(values))]
    if existing_path := next(filter(Path.exists, paths), None):
        raise InputError(f"{existing_path} already exists; choose another output directory.")
    for k, (path, plane) in enumerate(zip(paths, values, strict=True)):
        dataset.SOPInstanceUID, dataset.InstanceNumber = create_uid(), k + 1
        if "ImageIndex" in dataset:  # of a PET series
            dataset.ImageIndex = k + 1
        dataset.ImagePositionPatient = format_decimals(grid.to_world(np.array([0.0, 0, k])))
        dataset.add_new("PixelData", "OW", plane.astype("<i2", copy=False).tobytes())
        if k == 0:
            write_dataset(dataset, path)
            dataset = dcmread(path)  # its elements stay encoded, so the other slices are written three times faster
        else:
            dataset.save_as(buffer := BytesIO(), enforce_file_format=True)
            path.write_bytes(buffer.getbuffer())
    return paths


def _describe_geometry(grid: Grid) -> Dataset:
    row_direction, column_direction = grid.direction.T[:2]
    if abs(row_direction @ column_direction) > MAX_AXIS_COSINE:
        raise InputError("The rows and columns of the image are not perpendicular, as DICOM requires; resample it.")
    return build_dataset(
        ImageOrientationPatient=format_decimals([*row_direction, *column_direction]),
        PixelSpacing=format_decimals(grid.spacing[1::-1]),
        SliceThickness=format_decimals([grid.voxel_volume / grid.spacing[:2].prod()])[0],
        **describe_pixels(grid, 16, is_signed=True),
    )


def _convert_to_hounsfield_units(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.int16:
        return array
    values = np.nan_to_num(array.astype(np.float32), copy=False, nan=AIR_HU)
    return values.clip(-MAX_STORED_VALUE, MAX_STORED_VALUE, out=values).round(out=values).astype(np.int16)


def _quantize_intensities(array: np.ndarray) -> tuple[np.ndarray, Dataset]:
    """Return the stored values (k, j, i) of `array`, and the attributes of their rescale and display window."""
    values = np.nan_to_num(array, posinf=0, neginf=0)
    window_min, window_max = np.quantile(values[:, ::4, ::4], (0.005, 0.999)).tolist()
    centre, width = format_decimals([(window_min + window_max) / 2, max(window_max - window_min, 1)])
    attributes = build_dataset(WindowCenter=centre, WindowWidth=width)
    max_magnitude = max(float(values.max()), -float(values.min()))
    if max_magnitude > MAX_STORED_VALUE or (values != values.round()).any():
        slope = max_magnitude / MAX_STORED_VALUE
        attributes.RescaleSlope, attributes.RescaleIntercept = format_decimals([slope, 0])
        values = (values / slope).round()
    return values.astype(np.int16, copy=False), attributes
