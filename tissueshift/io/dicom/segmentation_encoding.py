"""Encoding moved structures as a binary DICOM Segmentation. Unlike highdicom's writer, it needs no source images."""

from pathlib import Path

import numpy as np
from pydicom import Dataset, uid
from pydicom.tag import Tag

from tissueshift.core.errors import InputError
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Segmentation
from tissueshift.io.dicom.datasets import open_dataset
from tissueshift.io.dicom.headers import Slice
from tissueshift.io.dicom.instances import (
    MANUFACTURER,
    build_code,
    build_dataset,
    build_slice_reference,
    build_stack_references,
    create_instance,
    create_uid,
    describe_pixels,
    format_decimals,
)
from tissueshift.io.dicom.stacks import Stack

_DIMENSIONS = {
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
    "ImagePositionPatient": "PlanePositionSequence",
}


def encode_segmentation_image(
    contours: Segmentation, stack: Stack, has_images: bool, original_path: Path, description: str, record: Record
) -> Dataset:
    """Return a SEG with a frame for each plane of each structure.

    Args:
        contours: the structures, on the grid of `stack`. Their label values are their segment numbers in the original.
        stack: supplies the patient, the study and the frame of reference.
        has_images: whether the SEG references the slices of `stack`.
        original_path: the SEG that `contours` were read from, which supplies their names, codes and colours.
        description: the series description.
        record: the status and provenance to store.
    """
    dataset, grid = create_instance(stack, uid.SegmentationStorage, "SEG", description, record), contours.grid
    with open_dataset(original_path) as original:
        original.decode()
        descriptions = {int(item.SegmentNumber): item for item in original.SegmentSequence}
    dataset.SegmentSequence, dataset.PerFrameFunctionalGroupsSequence = [], []
    frames = list[np.ndarray]()
    for number, segment in enumerate(contours.segments, 1):
        item = descriptions[segment.value]
        item.SegmentNumber, item.SegmentAlgorithmType, item.SegmentAlgorithmName = number, "AUTOMATIC", MANUFACTURER
        item.pop("SegmentationAlgorithmIdentificationSequence", None)
        dataset.SegmentSequence.append(item)
        mask = segment.to_array(grid)
        for k in np.flatnonzero(mask.any((1, 2))).tolist():
            frames.append(mask[k].copy())
            position = format_decimals(grid.to_world(np.array([0.0, 0, k])))
            frame_item = build_dataset(
                FrameContentSequence=[build_dataset(DimensionIndexValues=[number, k + 1])],
                PlanePositionSequence=[build_dataset(ImagePositionPatient=position)],
                SegmentIdentificationSequence=[build_dataset(ReferencedSegmentNumber=number)],
            )
            if has_images:
                nearest_slice = stack.slices[abs(stack.layout.slice_positions - k).argmin()]
                frame_item.DerivationImageSequence = [_build_derivation(nearest_slice)]
            dataset.PerFrameFunctionalGroupsSequence.append(frame_item)
    if not frames:
        raise InputError(f"No structure of {original_path} lands in the fixed image; check the transform's direction.")
    organization_uid, (thickness,) = create_uid(), format_decimals(grid.spacing[2:])
    measures = build_dataset(
        PixelSpacing=format_decimals(grid.spacing[1::-1]), SliceThickness=thickness, SpacingBetweenSlices=thickness
    )
    orientation = build_dataset(ImageOrientationPatient=format_decimals(grid.direction.T[:2].flat))
    dataset.update(
        build_dataset(
            ImageType=["DERIVED", "PRIMARY"],
            DeviceSerialNumber="0",
            ContentDate=dataset.InstanceCreationDate,
            ContentTime=dataset.InstanceCreationTime,
            ContentLabel="TISSUESHIFT",
            ContentDescription=dataset.SeriesDescription,
            ContentCreatorName="",
            SegmentationType="BINARY",
            LossyImageCompression="00",
            DimensionOrganizationSequence=[build_dataset(DimensionOrganizationUID=organization_uid)],
            DimensionIndexSequence=[
                build_dataset(
                    DimensionOrganizationUID=organization_uid,
                    DimensionIndexPointer=Tag(keyword),
                    FunctionalGroupPointer=Tag(group),
                )
                for keyword, group in _DIMENSIONS.items()
            ],
            SharedFunctionalGroupsSequence=[
                build_dataset(PixelMeasuresSequence=[measures], PlaneOrientationSequence=[orientation])
            ],
            NumberOfFrames=len(frames),
            **describe_pixels(grid, 1, is_signed=False),
        )
    )
    if has_images:
        series = build_dataset(
            SeriesInstanceUID=stack.series.uid, ReferencedInstanceSequence=build_stack_references(stack)
        )
        dataset.ReferencedSeriesSequence = [series]
    content = np.packbits(frames, bitorder="little").tobytes()
    dataset.add_new("PixelData", "OW", content + bytes(len(content) % 2))
    return dataset


def _build_derivation(slice_: Slice) -> Dataset:
    image = build_slice_reference(slice_, include_frame_number=True)
    image.PurposeOfReferenceCodeSequence = [build_code("121322", "Source image for image processing operation")]
    return build_dataset(SourceImageSequence=[image], DerivationCodeSequence=[build_code("113076", "Segmentation")])
