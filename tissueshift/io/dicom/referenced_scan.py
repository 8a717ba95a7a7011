"""Finding the scan that an exported structure set references, so that another set can be written for it later."""

from pathlib import Path

import numpy as np
from pydicom import Dataset

from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.io.dicom.datasets import get_first_item, open_dataset
from tissueshift.io.dicom.headers import Series, Slice, read_headers
from tissueshift.io.dicom.layout import HEADER_PRECISION_MM
from tissueshift.io.dicom.stacks import Stack, group_into_stacks

_SERIES_SEQUENCES = ("ReferencedFrameOfReferenceSequence", "RTReferencedStudySequence", "RTReferencedSeriesSequence")


def find_referenced_ct(path: Path, grid: Grid, ct_directory: Path | None) -> Stack:
    """Return the slices of the CT that the structure set at `path`, which TissueShift wrote, references.

    Such a set lists every slice in ascending order and has the CT's patient and study, so an evenly spaced CT need not
    be at hand. That stack has no pixels, and supplies its attributes from `path`.

    Args:
        path: the structure set.
        grid: the grid of the CT.
        ct_directory: a directory that contains the CT, or None.
    """
    with open_dataset(path) as dataset:
        item = get_first_item(dataset, *_SERIES_SEQUENCES)
        series = Series(str(item.SeriesInstanceUID), "", "CT", "", str(dataset.FrameOfReferenceUID), "")
        images = [
            (str(image.ReferencedSOPClassUID), str(image.ReferencedSOPInstanceUID), _get_frame_number(image))
            for image in item.ContourImageSequence
        ]
        plane_indices = {image[1:]: k for k, image in enumerate(images)}
        offsets = [
            grid.to_index(np.array(contour.ContourData[:3], float))[2]
            - plane_indices[str(image.ReferencedSOPInstanceUID), _get_frame_number(image)]
            for roi in dataset.ROIContourSequence
            for contour in roi.get("ContourSequence") or ()
            for image in contour.get("ContourImageSequence") or ()
        ]
    if ct_directory:
        headers = (header for header in read_headers(ct_directory) if header.series.uid == series.uid)
        for stack in group_into_stacks(headers):
            if (stack.slices[0].instance_uid, stack.slices[0].frame_number) == images[0][1:]:
                return stack
        raise InputError(
            f"{ct_directory} does not contain the CT that {path} references; pass the directory that does."
        )
    if len(images) != grid.shape[0] or max(map(abs, offsets), default=0) * grid.spacing[2] > HEADER_PRECISION_MM:
        raise InputError(f"The CT that {path} references is not evenly spaced; pass its DICOM directory as --ct.")
    axes, size = grid.index_to_world[:3, :2], (grid.shape[2], grid.shape[1])
    slices = (
        Slice(path, *image, k + 1, grid.to_world(np.array([0.0, 0, k])), axes, size, (1.0, 0.0), "", False, 0.0, {})
        for k, image in enumerate(images)
    )
    return Stack(series, tuple(slices), "")


def _get_frame_number(reference: Dataset) -> int:
    return int(reference.get("ReferencedFrameNumber") or 0)
