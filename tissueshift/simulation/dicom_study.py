"""Writing simulated scans, contours, registrations and doses as a scanner or a planning system exports them.

These files are the inputs that the readers and jobs are tested with, so their geometry is encoded here from the
standard, and not by the encoders that write results.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydicom import Dataset, uid

from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.io.dicom.instances import (
    build_code,
    build_dataset,
    create_uid,
    describe_pixels,
    format_decimals,
    write_dataset,
)

DOSE_SCALING_GY = 1e-5  # of one stored unit
_DATE, _TIME = "20000101", "120000"
_DETACHED_STUDY_CLASS_UID = "1.2.840.10008.3.1.2.3.1"
_MODALITY_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "CT": {"KVP": "", "AcquisitionNumber": "", "RescaleIntercept": 0, "RescaleSlope": 1, "RescaleType": "HU"}
    | {"WindowCenter": 40, "WindowWidth": 400},
    "MR": {"ScanningSequence": "GR", "SequenceVariant": "SP", "MRAcquisitionType": "3D"}
    | dict.fromkeys(("ScanOptions", "RepetitionTime", "EchoTime", "EchoTrainLength"), ""),
}


class Structure(NamedTuple):
    """One ROI of an RT Structure Set."""

    interpreted_type: str  # such as GTV or ORGAN
    colour: Sequence[float]  # red, green and blue, from 0 to 1
    polygons: Sequence[np.ndarray]  # each (n, 3) in LPS mm, on one slice


@dataclass(frozen=True, eq=False)
class WrittenSeries:
    """What other files need in order to reference an image series."""

    uid: str
    frame_uid: str
    sop_class_uid: str
    instance_uids: list[str]  # by slice index
    grid: Grid

    def build_references(self) -> list[Dataset]:
        """Return a reference to each slice."""
        return [_build_reference(self.sop_class_uid, instance_uid) for instance_uid in self.instance_uids]


@dataclass
class SimulatedStudy:
    """One study of a simulated patient. Each method writes a new series, and never overwrites a file."""

    name: str  # the patient's name and ID
    study_uid: str = field(default_factory=create_uid)
    series_count: int = 0

    def write_series(
        self,
        directory: Path,
        image: Image,
        modality: str,
        description: str,
        frame_uid: str | None = None,
        patient_position: str = "HFS",
    ) -> WrittenSeries:
        """Write one file for each slice of `image`.

        Args:
            directory: created if necessary.
            image: its values must fit in int16.
            modality: "CT" or "MR".
            description: the Series Description.
            frame_uid: the Frame of Reference UID; by default a new one.
            patient_position: such as HFS, FFS or HFP. It only labels the orientation that `image.grid` has.
        """
        sop_class_uid = uid.CTImageStorage if modality == "CT" else uid.MRImageStorage
        instance_uids = [create_uid() for _ in image.array]
        dataset = self._create_instance(sop_class_uid, modality, description, frame_uid or create_uid())
        dataset.update(_build_pixel_module(image.grid, 16, is_signed=True))
        dataset.update(build_dataset(**_MODALITY_ATTRIBUTES[modality]))
        dataset.ImageType, dataset.PatientPosition = ["DERIVED", "PRIMARY", "AXIAL"], patient_position
        for k, (plane, instance_uid) in enumerate(zip(image.array, instance_uids, strict=True)):
            dataset.SOPInstanceUID, dataset.InstanceNumber = instance_uid, k + 1
            dataset.ImagePositionPatient = format_decimals(image.grid.to_world(np.array([0.0, 0, k])))
            dataset.add_new("PixelData", "OW", plane.round().astype("<i2").tobytes())
            write_dataset(dataset, directory / f"{modality}_{k + 1:03}.dcm")
        return WrittenSeries(
            dataset.SeriesInstanceUID, dataset.FrameOfReferenceUID, sop_class_uid, instance_uids, image.grid
        )

    def write_structure_set(
        self, path: Path, series: WrittenSeries, structures: Mapping[str, Structure], label: str
    ) -> None:
        """Write `structures`, by name, as an RTSTRUCT on `series`. `label` has at most 16 characters."""
        dataset = self._create_instance(uid.RTStructureSetStorage, "RTSTRUCT", label, series.frame_uid)
        references = series.build_references()
        study = _build_reference(_DETACHED_STUDY_CLASS_UID, self.study_uid)
        study.RTReferencedSeriesSequence = [
            build_dataset(SeriesInstanceUID=series.uid, ContourImageSequence=references)
        ]
        dataset.ReferencedFrameOfReferenceSequence = [
            build_dataset(FrameOfReferenceUID=series.frame_uid, RTReferencedStudySequence=[study])
        ]
        dataset.StructureSetLabel, dataset.StructureSetDate, dataset.StructureSetTime = label, _DATE, _TIME
        dataset.StructureSetROISequence, dataset.ROIContourSequence, dataset.RTROIObservationsSequence = [], [], []
        for number, (name, structure) in enumerate(structures.items(), 1):
            contours = [
                _build_contour(polygon, references[round(series.grid.to_index(polygon[0])[2])])
                for polygon in structure.polygons
            ]
            colour = [round(255 * channel) for channel in structure.colour]
            dataset.StructureSetROISequence.append(
                build_dataset(
                    ROINumber=number,
                    ReferencedFrameOfReferenceUID=series.frame_uid,
                    ROIName=name,
                    ROIGenerationAlgorithm="AUTOMATIC",
                )
            )
            dataset.ROIContourSequence.append(
                build_dataset(ReferencedROINumber=number, ROIDisplayColor=colour, ContourSequence=contours)
            )
            dataset.RTROIObservationsSequence.append(
                build_dataset(
                    ObservationNumber=number,
                    ReferencedROINumber=number,
                    RTROIInterpretedType=structure.interpreted_type,
                    ROIInterpreter="",
                )
            )
        write_dataset(dataset, path)

    def write_rigid_registration(
        self, path: Path, fixed: WrittenSeries, moving: WrittenSeries, to_moving: np.ndarray, description: str
    ) -> None:
        """Write the 4x4 `to_moving`, from `fixed` to `moving` in LPS mm, as a Spatial Registration."""
        dataset = self._create_registration(uid.SpatialRegistrationStorage, fixed, moving, description)
        # Each matrix maps the frame of its own item into the registered frame, which is that of `fixed`.
        dataset.RegistrationSequence = [
            build_dataset(
                FrameOfReferenceUID=series.frame_uid,
                ReferencedImageSequence=series.build_references(),
                MatrixRegistrationSequence=[
                    build_dataset(RegistrationTypeCodeSequence=[code], MatrixSequence=[_build_matrix(matrix)])
                ],
            )
            for series, matrix, code in (
                (fixed, np.eye(4), build_code("125021", "Frame of Reference Identity")),
                (moving, np.linalg.inv(to_moving), build_code("125022", "Fiducial Alignment")),
            )
        ]
        write_dataset(dataset, path)

    def write_deformable_registration(
        self, path: Path, fixed: WrittenSeries, moving: WrittenSeries, vectors: np.ndarray, grid: Grid, description: str
    ) -> None:
        """Write a Deformable Spatial Registration.

        `vectors` (k, j, i, 3) point from the nodes of the right-handed `grid` in `fixed` to `moving`, in LPS mm.
        """
        dataset = self._create_registration(uid.DeformableSpatialRegistrationStorage, fixed, moving, description)
        vector_grid = build_dataset(
            ImagePositionPatient=format_decimals(grid.origin),
            ImageOrientationPatient=_format_orientation(grid),
            GridDimensions=grid.size.tolist(),
            GridResolution=grid.spacing.tolist(),
            VectorGridData=vectors.astype("<f4").tobytes(),
        )
        dataset.DeformableRegistrationSequence = [
            build_dataset(
                SourceFrameOfReferenceUID=moving.frame_uid,
                ReferencedImageSequence=moving.build_references(),
                RegistrationTypeCodeSequence=[build_code("125022", "Fiducial Alignment")],
                DeformableRegistrationGridSequence=[vector_grid],
            )
        ]
        write_dataset(dataset, path)

    def write_dose(self, path: Path, series: WrittenSeries, dose: Image) -> None:
        """Write `dose`, in Gy on a right-handed grid in the frame of reference of `series`, as an RTDOSE."""
        dataset = self._create_instance(uid.RTDoseStorage, "RTDOSE", "Simulated dose", series.frame_uid)
        dataset.update(_build_pixel_module(dose.grid, 32, is_signed=False))
        dataset.update(
            build_dataset(
                ImagePositionPatient=format_decimals(dose.grid.origin),
                NumberOfFrames=len(dose.array),
                FrameIncrementPointer="GridFrameOffsetVector",
                GridFrameOffsetVector=format_decimals(dose.grid.spacing[2] * np.arange(len(dose.array))),
                DoseUnits="GY",
                DoseType="PHYSICAL",
                DoseSummationType="PLAN",
                DoseGridScaling=DOSE_SCALING_GY,
                ReferencedRTPlanSequence=[_build_reference(uid.RTPlanStorage, create_uid())],  # required; not written
            )
        )
        dataset.add_new("PixelData", "OW", (dose.array / DOSE_SCALING_GY).round().astype("<u4").tobytes())
        write_dataset(dataset, path)

    def _create_instance(self, sop_class_uid: str, modality: str, description: str, frame_uid: str) -> Dataset:
        self.series_count += 1
        empty = "PatientBirthDate PatientSex AccessionNumber ReferringPhysicianName PositionReferenceIndicator"
        return build_dataset(
            **dict.fromkeys([*empty.split(), "OperatorsName"], ""),
            SOPClassUID=sop_class_uid,
            SOPInstanceUID=create_uid(),
            InstanceNumber=1,
            PatientName=f"{self.name}^",
            PatientID=self.name,
            StudyInstanceUID=self.study_uid,
            StudyID="1",
            StudyDate=_DATE,
            StudyTime=_TIME,
            StudyDescription="Simulation, not a patient",
            Modality=modality,
            SeriesInstanceUID=create_uid(),
            SeriesNumber=self.series_count,
            SeriesDescription=description,
            FrameOfReferenceUID=frame_uid,
            Manufacturer="TissueShift",
            ManufacturerModelName="Simulator",
            DeviceSerialNumber="0",
            SoftwareVersions="1",
        )

    def _create_registration(
        self, sop_class_uid: str, fixed: WrittenSeries, moving: WrittenSeries, description: str
    ) -> Dataset:
        dataset = self._create_instance(sop_class_uid, "REG", description, fixed.frame_uid)
        dataset.ContentDate, dataset.ContentTime, dataset.BodyPartExamined = _DATE, _TIME, "ABDOMEN"
        dataset.ContentLabel, dataset.ContentDescription, dataset.ContentCreatorName = "SIMULATED", description, ""
        dataset.ReferencedSeriesSequence = [
            build_dataset(SeriesInstanceUID=series.uid, ReferencedInstanceSequence=series.build_references())
            for series in (fixed, moving)
        ]
        return dataset


def _build_reference(sop_class_uid: str, instance_uid: str) -> Dataset:
    return build_dataset(ReferencedSOPClassUID=sop_class_uid, ReferencedSOPInstanceUID=instance_uid)


def _build_matrix(matrix: np.ndarray) -> Dataset:
    return build_dataset(
        FrameOfReferenceTransformationMatrixType="RIGID",
        FrameOfReferenceTransformationMatrix=format_decimals(matrix.round(9).flat),
    )


def _build_contour(polygon: np.ndarray, slice_reference: Dataset) -> Dataset:
    contour = build_dataset(
        ContourImageSequence=[slice_reference], ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=len(polygon)
    )
    text = "\\".join(f"{value:.3f}" for value in polygon.flat)
    contour.add_new("ContourData", "OB", text.encode() + b" " * (len(text) % 2))  # far quicker than decimal strings
    return contour


def _format_orientation(grid: Grid) -> list[str]:
    return format_decimals(grid.direction.T[:2].round(9).flat)


def _build_pixel_module(grid: Grid, bit_count: int, is_signed: bool) -> Dataset:
    """Return the attributes of the Image Plane and Image Pixel modules that all slices of `grid` share."""
    return build_dataset(
        BodyPartExamined="ABDOMEN",
        ImageOrientationPatient=_format_orientation(grid),
        PixelSpacing=format_decimals(grid.spacing[1::-1]),
        SliceThickness=f"{grid.spacing[2]:.6g}",
        **describe_pixels(grid, bit_count, is_signed),
    )
