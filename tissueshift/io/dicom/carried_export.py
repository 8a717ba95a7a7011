"""Writing carried DICOM objects in the fixed space, as new instances that cannot pass for their originals."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydicom import Dataset, uid

from tissueshift.core.doses import select_dose_grid, warp_dose
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Segmentation
from tissueshift.io.dicom.carried import DicomObject
from tissueshift.io.dicom.datasets import open_dataset
from tissueshift.io.dicom.doses import COPIED_DOSE_KEYWORDS, encode_dose_grid
from tissueshift.io.dicom.encoding import encode_structure_set
from tissueshift.io.dicom.headers import Header, Slice, read_headers
from tissueshift.io.dicom.instances import (
    MANUFACTURER,
    build_dataset,
    copy_attributes,
    create_instance,
    create_uid,
    format_text,
    write_dataset,
)
from tissueshift.io.dicom.segmentation_encoding import encode_segmentation_image
from tissueshift.io.dicom.series import build_series_attributes, write_slices
from tissueshift.io.dicom.source import Source
from tissueshift.io.dicom.stacks import Stack, find_stack, group_into_stacks
from tissueshift.io.fields import make_dicom_grid

if TYPE_CHECKING:
    from tissueshift.core.transform import Transform

MIN_CONTOUR_SLICE_COUNT = 2
# What a PET viewer needs to compute standardized uptake values. The required ones are written empty if absent.
_PET_KEYWORDS = (
    "SeriesDate", "SeriesTime", "Units", "SUVType", "CountsSource", "SeriesType", "DecayCorrection", "DecayFactor",
    "FrameReferenceTime", "PatientWeight", "PatientSize",
)  # fmt: skip
_REQUIRED_PET_KEYWORDS = (
    "AcquisitionDate", "AcquisitionTime", "ActualFrameDuration", "CorrectedImage", "CollimatorType",
    "RadiopharmaceuticalInformationSequence", "PatientOrientationCodeSequence", "PatientGantryRelationshipCodeSequence",
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class FixedSpace:
    """Where carried files go. The DICOM objects that are written for one instance refer to each other."""

    grid: Grid | None  # None gives each volume a grid that holds all of it
    record: Record  # the status and provenance to store
    source: Source | None = None  # the series or RTDOSE whose patient, study and frame of reference the objects join
    frame_uid: str = field(default_factory=create_uid)  # the frame of reference, if there is no `source`
    registration: Source | None = None  # the REG that moves the objects
    label: str = ""  # the breathing phase, which the descriptions name
    written_series: dict[Stack, Stack] = field(default_factory=dict)  # by their originals

    @property
    def is_dose(self) -> bool:
        """Whether `grid` and `source` are those of an RTDOSE."""
        return bool(self.source and self.source.modality == "RTDOSE")


def write_dicom_object(item: DicomObject, transform: Transform, space: FixedSpace, path: Path) -> None:
    """Write `item`, moved through `transform`, to the file or, for a series, the directory `path`.

    Write a series before its contours, which reference it unless `space` has a series of its own.
    """
    if isinstance(item.content, Segmentation):
        write_dataset(_encode_contours(item, item.content, transform, space), path)
    elif isinstance(item.entry, Stack):
        grid = make_dicom_grid(
            space.grid or transform.compute_warped_grid(item.content.grid, item.content.grid.direction)
        )
        space.written_series[item.entry] = write_moved_series(
            transform.warp(item.content, grid), item.entry, space, path
        )
    else:
        write_dataset(_encode_dose(item, item.content, transform, space), path)


def write_moved_series(image: Image, original: Stack, space: FixedSpace, output_directory: Path) -> Stack:
    """Write `image`, which is the series `original` moved into `space`, and return the new series."""
    modality, record = original.series.modality, space.record
    description, template = _describe_object(original, space), _find_template(original, image.grid, space)
    if modality == "PT":
        dataset = create_instance(template, uid.PositronEmissionTomographyImageStorage, modality, description, record)
        dataset.update(build_dataset(**dict.fromkeys(_REQUIRED_PET_KEYWORDS)))
        dataset.update(copy_attributes(original, *_PET_KEYWORDS, *_REQUIRED_PET_KEYWORDS))
        dataset.update(build_dataset(ImageType=["DERIVED", "PRIMARY"], NumberOfSlices=len(image.array), ImageIndex=1))
        dataset.update(build_dataset(RescaleSlope=1, RescaleIntercept=0, Laterality=""))
    else:
        dataset = build_series_attributes(modality, description, record, template, original, "RESAMPLED", {})
    dataset.ImageComments = f"Resampled by {MANUFACTURER}, not a scan. Status: {record.status}. {record.notice}"
    _set_frame(dataset, space)
    write_slices(dataset, image, output_directory)
    (stack,) = group_into_stacks(read_headers(output_directory))
    return stack


def _encode_contours(item: DicomObject, contours: Segmentation, transform: Transform, space: FixedSpace) -> Dataset:
    scan = space.written_series.get(item.scan) if item.scan else None
    if space.source and not space.is_dose:
        scan = find_stack(space.source)
    if scan:
        planes = scan
    else:
        grid = make_dicom_grid(space.grid or transform.compute_warped_grid(contours.grid, contours.grid.direction))
        planes = _find_template(item.entry, grid, space)
    moved = contours.warp(transform, planes.layout.grid)
    if item.source.modality == "SEG":
        description = _describe_object(item.entry, space)
        dataset = encode_segmentation_image(
            moved, planes, bool(scan), Path(item.source.path), description, space.record
        )
    else:
        dataset = encode_structure_set(moved, planes, f"moved {space.label}".strip(), space.record)
        if not scan:
            del dataset.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence
            for roi in dataset.ROIContourSequence:
                for contour in roi.get("ContourSequence", ()):
                    contour.pop("ContourImageSequence", None)
        dataset.PredecessorStructureSetSequence = [_build_reference(item.source)]
    _set_frame(dataset, space)
    return dataset


def _encode_dose(item: DicomObject, dose: Image, transform: Transform, space: FixedSpace) -> Dataset:
    grid = make_dicom_grid(select_dose_grid(dose.grid, transform, space.grid, space.is_dose))
    template, description = _find_template(item.entry, grid, space), _describe_object(item.entry, space)
    dataset = create_instance(template, uid.RTDoseStorage, "RTDOSE", description, space.record)
    dataset.update(copy_attributes(_make_planes(Path(item.source.path), grid), *COPIED_DOSE_KEYWORDS))
    dataset.update(encode_dose_grid(warp_dose(dose, transform, grid), 16 if dataset.BitsAllocated <= 16 else 32))
    is_rigid = transform.is_rigid and dataset.get("SpatialTransformOfDose") != "NON_RIGID"
    dataset.update(
        build_dataset(
            OperatorsName="",
            DoseComment=format_text(f"Moved by {MANUFACTURER}, not recalculated. Status: {space.record.status}", 64),
            SpatialTransformOfDose="RIGID" if is_rigid else "NON_RIGID",
            ReferencedSpatialRegistrationSequence=list(map(_build_reference, filter(None, [space.registration]))),
        )
    )
    _set_frame(dataset, space)
    return dataset


def _describe_object(entry: Stack | Header, space: FixedSpace) -> str:
    """The original description is left out, because it may name a breathing phase that no longer applies."""
    words = MANUFACTURER, "moved", entry.series.modality, entry.series.number, space.label and f"to {space.label}"
    return " ".join(filter(None, words)) + ", unapproved"


def _find_template(entry: Stack | Header, grid: Grid, space: FixedSpace) -> Stack:
    """Return the series of `space`. Without one, return the planes of `grid` in the study of its dose or of `entry`."""
    if space.source:
        return _make_planes(Path(space.source.path), grid) if space.is_dose else find_stack(space.source)
    return _make_planes(entry.slices[0].path if isinstance(entry, Stack) else entry.path, grid)


def _make_planes(path: Path, grid: Grid) -> Stack:
    """Return a stack on the planes of `grid` that has no images, and takes its attributes from the file at `path`."""
    (header,) = read_headers(path)
    axes, size = grid.index_to_world[:3, :2], (grid.shape[2], grid.shape[1])
    first = Slice(header.path, "", "", 0, 0, grid.origin, axes, size, (1, 0), "", False, grid.spacing[2], {})
    positions = grid.to_world(np.outer(range(max(grid.shape[0], MIN_CONTOUR_SLICE_COUNT)), (0, 0, 1)))
    return Stack(header.series, tuple(replace(first, position=position) for position in positions), "")


def _set_frame(dataset: Dataset, space: FixedSpace) -> None:
    """Put `dataset` in the frame of reference of `space`, wherever it names one."""
    if not space.source:
        dataset.PositionReferenceIndicator = ""
    frame_uid = space.source.frame_of_reference_uid if space.source else space.frame_uid
    for item in (dataset, *dataset.get("ReferencedFrameOfReferenceSequence", ())):
        item.FrameOfReferenceUID = frame_uid
    for roi in dataset.get("StructureSetROISequence", ()):
        roi.ReferencedFrameOfReferenceUID = frame_uid


def _build_reference(source: Source) -> Dataset:
    with open_dataset(Path(source.path)) as dataset:
        return build_dataset(ReferencedSOPClassUID=dataset.SOPClassUID, ReferencedSOPInstanceUID=source.instance_uid)
