"""Encoding results as DICOM datasets: RT Structure Sets and Deformable Spatial Registrations."""

from __future__ import annotations

import re
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from pydicom import Dataset, uid

from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.names import make_unique_name
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Segment, Segmentation
from tissueshift.io.dicom.instances import (
    MANUFACTURER,
    build_code,
    build_dataset,
    build_slice_reference,
    build_stack_references,
    copy_attributes,
    create_instance,
    format_decimals,
    format_provenance,
    format_text,
)
from tissueshift.io.dicom.polygons import trace_polygons
from tissueshift.io.dicom.stacks import Stack
from tissueshift.io.dicom.structure_sets import CONTOUR_DATA_TAG, SEGMENT_ID_PREFIX
from tissueshift.io.dicom.terminology import encode_terminology
from tissueshift.io.fields import compute_displacement_field

if TYPE_CHECKING:
    from tissueshift.core.transform import Transform

_STUDY_CLASS_UID = "1.2.840.10008.3.1.2.3.1"  # retired, but planning systems expect it in an RTSTRUCT
MAX_NAME_BYTES = 56  # of the 64 that an ROI Name may have, which leaves room to number a duplicate
NAME_TAIL_BYTES = 28  # the end of a longer name that is kept, since it has the suffix that tells ITV from PTV


class Approval(NamedTuple):
    """A person's statement that they have reviewed one set of contours, exactly as it is exported, and accept it."""

    reviewer: str
    time: str  # ISO 8601


def encode_structure_set(
    contours: Segmentation,
    stack: Stack,
    label: str,
    record: Record,
    approval: Approval | None = None,
    is_edited: bool = False,
) -> Dataset:
    """Return an RT Structure Set.

    Args:
        contours: the structures. They are resampled if their voxels are not those of `stack`.
        stack: the scan that the contours lie on and reference.
        label: names the set, in its series description and its Structure Set Label.
        record: the status and provenance to store.
        approval: without it, the set is unapproved, whatever the status in `record`.
        is_edited: whether a person has changed the contours.
    """
    description = f"{MANUFACTURER} {label}, {'approved' if approval else 'unapproved'}"
    dataset = create_instance(stack, uid.RTStructureSetStorage, "RTSTRUCT", description, record)
    grid = stack.layout.grid
    segments = (contours if _has_same_voxels(contours.grid, grid) else contours.resample(grid)).segments
    series = build_dataset(
        SeriesInstanceUID=stack.series.uid,
        ContourImageSequence=[build_slice_reference(slice_, include_frame_number=True) for slice_ in stack.slices],
    )
    study = build_dataset(
        ReferencedSOPClassUID=_STUDY_CLASS_UID,
        ReferencedSOPInstanceUID=dataset.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    frame_of_reference = build_dataset(
        FrameOfReferenceUID=dataset.FrameOfReferenceUID, RTReferencedStudySequence=[study]
    )
    dataset.update(
        build_dataset(
            OperatorsName="",
            StructureSetLabel=format_text(f"TS {label}", 16),
            StructureSetName=dataset.SeriesDescription,
            StructureSetDescription=format_provenance(record),
            StructureSetDate=dataset.InstanceCreationDate,
            StructureSetTime=dataset.InstanceCreationTime,
            ReferencedFrameOfReferenceSequence=[frame_of_reference],
            StructureSetROISequence=[],
            ROIContourSequence=[],
            RTROIObservationsSequence=[],
        )
    )
    dataset.update(_encode_approval(approval))
    names = list[str]()
    for number, segment in enumerate(segments, 1):
        # Planning systems reject duplicate structure names.
        names.append(make_unique_name(_format_roi_name(segment.name), names))
        definition = build_dataset(
            ROINumber=number,
            ReferencedFrameOfReferenceUID=dataset.FrameOfReferenceUID,
            ROIName=names[-1],
            ROIGenerationAlgorithm="SEMIAUTOMATIC" if is_edited else "AUTOMATIC",
            ROIGenerationDescription=f"{MANUFACTURER}, status {record.status}",
        )
        if segment.segment_id:
            definition.ROIDescription = format_text(SEGMENT_ID_PREFIX + segment.segment_id, 1024)
        dataset.StructureSetROISequence.append(definition)
        dataset.ROIContourSequence.append(_encode_roi_contours(segment, number, stack))
        dataset.RTROIObservationsSequence.append(_encode_observation(segment, number))
    return dataset


def _has_same_voxels(first: Grid, second: Grid) -> bool:
    """Return whether the grids are equal apart from the order of their slices, which a DICOM series does not store."""
    return first.matches(second) or (
        first.shape == second.shape
        and np.allclose(first.corners.reshape(4, 2, 3)[:, ::-1], second.corners.reshape(4, 2, 3), rtol=0, atol=1e-3)
    )


def _format_roi_name(name: str) -> str:
    """Return `name` as a DICOM value. If it exceeds `MAX_NAME_BYTES`, a tilde replaces its middle."""
    if len(name.encode()) <= MAX_NAME_BYTES:
        return format_text(name, MAX_NAME_BYTES)
    tail = format_text(name[::-1], NAME_TAIL_BYTES)[::-1]
    return f"{format_text(name, MAX_NAME_BYTES - NAME_TAIL_BYTES - 1)}~{tail}"


def _encode_approval(approval: Approval | None) -> Dataset:
    if not approval:
        return build_dataset(ApprovalStatus="UNAPPROVED")
    if not (reviewer := format_text(approval.reviewer.replace("=", " "), 64)):  # "=" separates a name's scripts
        raise InputError("An approval has no reviewer; give the name of the person who approved the contours.")
    time = datetime.fromisoformat(approval.time)
    return build_dataset(
        ApprovalStatus="APPROVED", ReviewerName=reviewer, ReviewDate=f"{time:%Y%m%d}", ReviewTime=f"{time:%H%M%S}"
    )


def _encode_observation(segment: Segment, roi_number: int) -> Dataset:
    observation = build_dataset(
        ObservationNumber=roi_number,
        ReferencedROINumber=roi_number,
        RTROIInterpretedType=re.sub(r"[^A-Z0-9_ ]", "_", segment.interpreted_type.upper())[:16],  # a code string
        ROIInterpreter="",
    )
    observation.update(encode_terminology(segment.terminology))
    return observation


def _encode_roi_contours(segment: Segment, roi_number: int, stack: Stack) -> Dataset:
    colour = [round(255 * channel) for channel in segment.colour]
    roi = build_dataset(ReferencedROINumber=roi_number, ROIDisplayColor=colour)
    if segment.points is not None:
        contours = [_encode_contour("POINT", point[None]) for point in segment.points]
    else:
        contours = _trace_contours(segment.mask, stack)
    if contours:
        roi.ContourSequence = contours
    return roi


def _trace_contours(mask: Image, stack: Stack) -> list[Dataset]:
    """Trace `mask` on the acquired slices only; with uneven spacing, its grid has additional planes."""
    contours = []
    for slice_ in stack.slices:
        k = mask.grid.to_index(slice_.position)[2]
        if 0 <= round(k) < mask.grid.shape[0]:
            references = [build_slice_reference(slice_, include_frame_number=True)]
            for polygon in trace_polygons(mask.array[round(k)]):
                points = mask.grid.to_world(np.column_stack([polygon, np.full(len(polygon), k)]))
                contours.append(_encode_contour("CLOSED_PLANAR", points, ContourImageSequence=references))
    return contours


def _encode_contour(geometric_type: str, points: np.ndarray, **attributes: list[Dataset]) -> Dataset:
    contour = build_dataset(ContourGeometricType=geometric_type, NumberOfContourPoints=len(points), **attributes)
    # Stored as bytes, since pydicom is slow with many decimal strings. Implicit VR does not write the VR.
    text = "\\".join(map(str, (points.round(4) + 0).ravel().tolist()))
    contour.add_new(CONTOUR_DATA_TAG, "OB", (text + " " * (len(text) % 2)).encode())
    return contour


def encode_registration(transform: Transform, fixed: Stack, moving: Stack, record: Record, label: str = "") -> Dataset:
    """Return `transform`, from `fixed` to `moving`, as a Deformable Spatial Registration.

    DICOM's registered frame of reference is the fixed one, and its source frame of reference the moving one. The
    vectors include the rigid part, because systems differ in how they combine vectors with a matrix. `label`, such
    as a phase's name, becomes part of the series description.
    """
    sop_class_uid = uid.DeformableSpatialRegistrationStorage
    description = f"{MANUFACTURER} registration {label}".rstrip() + ", unapproved"
    dataset = create_instance(fixed, sop_class_uid, "REG", description, record)
    moving_instance = create_instance(moving, sop_class_uid, "REG", "", record)  # supplies its validated UIDs
    vectors, grid = compute_displacement_field(transform, fixed.layout.grid)
    vector_grid = build_dataset(
        ImagePositionPatient=format_decimals(grid.origin),
        ImageOrientationPatient=format_decimals(grid.direction.T[:2].flat),
        GridDimensions=grid.size.tolist(),
        GridResolution=grid.spacing.tolist(),
        VectorGridData=vectors.astype("<f4").tobytes(),
    )
    identity = build_dataset(
        FrameOfReferenceTransformationMatrixType="RIGID",
        FrameOfReferenceTransformationMatrix=format_decimals(np.eye(4).flat),
    )
    fixed_registration = build_dataset(
        SourceFrameOfReferenceUID=dataset.FrameOfReferenceUID,
        ReferencedImageSequence=build_stack_references(fixed),
        RegistrationTypeCodeSequence=[build_code("125021", "Frame of Reference Identity")],
    )
    moving_registration = build_dataset(
        SourceFrameOfReferenceUID=moving_instance.FrameOfReferenceUID,
        ReferencedImageSequence=build_stack_references(moving),
        RegistrationTypeCodeSequence=[build_code("125024", "Image Content-based Alignment")],
        PreDeformationMatrixRegistrationSequence=[identity],
        PostDeformationMatrixRegistrationSequence=[identity],
        DeformableRegistrationGridSequence=[vector_grid],
    )
    fixed_series, moving_series = (
        build_dataset(SeriesInstanceUID=stack.series.uid, ReferencedInstanceSequence=build_stack_references(stack))
        for stack in (fixed, moving)
    )
    dataset.update(
        build_dataset(
            Laterality=copy_attributes(fixed, "Laterality").get("Laterality", ""),
            DeviceSerialNumber="0",
            ContentDate=dataset.InstanceCreationDate,
            ContentTime=dataset.InstanceCreationTime,
            ContentLabel="TISSUESHIFT",
            ContentDescription=dataset.SeriesDescription,
            ContentCreatorName="",
            DeformableRegistrationSequence=[fixed_registration, moving_registration],
            ReferencedSeriesSequence=[fixed_series],
        )
    )
    if moving_instance.StudyInstanceUID == dataset.StudyInstanceUID:
        dataset.ReferencedSeriesSequence.append(moving_series)
    else:
        dataset.StudiesContainingOtherReferencedInstancesSequence = [
            build_dataset(StudyInstanceUID=moving_instance.StudyInstanceUID, ReferencedSeriesSequence=[moving_series])
        ]
    return dataset
