"""Building and writing new DICOM instances, with the patient and study of their source and the result's provenance."""

from collections.abc import Iterable
from datetime import datetime
from io import BytesIO
from pathlib import Path
from typing import Any

from pydicom import Dataset, dcmwrite, uid

from tissueshift import __version__
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.record import Record
from tissueshift.io.dicom.datasets import open_dataset
from tissueshift.io.dicom.headers import Slice
from tissueshift.io.dicom.stacks import Stack

MANUFACTURER = "TissueShift"
SERIES_NUMBER = 9001
# Copied from the source. The required ones are written empty if it lacks them.
_REQUIRED_KEYWORDS = (
    "PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyInstanceUID", "StudyDate", "StudyTime",
    "StudyID", "AccessionNumber", "ReferringPhysicianName", "FrameOfReferenceUID", "PositionReferenceIndicator",
)  # fmt: skip
_OPTIONAL_KEYWORDS = ("IssuerOfPatientID", "StudyDescription", "PatientIdentityRemoved", "DeidentificationMethod")
_TEXT_VRS = ("PN", "LO", "SH", "ST", "LT")


def build_dataset(**attributes: Any) -> Dataset:
    """Return a dataset with `attributes`, given by their DICOM keywords."""
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def describe_pixels(grid: Grid, bit_count: int, is_signed: bool) -> dict[str, Any]:
    """Return the Image Pixel attributes, by keyword, of a greyscale slice of `grid`."""
    return {
        "Rows": grid.shape[1],
        "Columns": grid.shape[2],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": bit_count,
        "BitsStored": bit_count,
        "HighBit": bit_count - 1,
        "PixelRepresentation": int(is_signed),
    }


def create_uid() -> str:
    """Return a new UID derived from a UUID, which needs no registered root."""
    return uid.generate_uid(prefix=None)


def create_instance(
    stack: Stack | None, sop_class_uid: str, modality: str, description: str, record: Record
) -> Dataset:
    """Return the first instance of a new series, in the study and the frame of reference of `stack`, or in new ones.

    The status in `record` is appended to `description`, and its provenance is stored as contributing equipment.
    """
    now = datetime.now()
    dataset = build_dataset(**dict.fromkeys(_REQUIRED_KEYWORDS, ""))
    if stack:
        dataset.update(copy_attributes(stack, *_REQUIRED_KEYWORDS, *_OPTIONAL_KEYWORDS))
        dataset.FrameOfReferenceUID = stack.series.frame_of_reference_uid  # an RTSTRUCT names it only in its ROIs
    else:
        dataset.StudyInstanceUID, dataset.FrameOfReferenceUID = create_uid(), create_uid()
        dataset.StudyDate, dataset.StudyTime, dataset.StudyID = f"{now:%Y%m%d}", f"{now:%H%M%S}", "1"
    if stack and not (dataset.StudyInstanceUID and dataset.FrameOfReferenceUID):
        raise InputError(
            f"{stack.source.path} has no Study Instance UID or no Frame of Reference UID; export it again with both."
        )
    equipment = build_dataset(
        PurposeOfReferenceCodeSequence=[build_code("109102", "Processing Equipment")],
        Manufacturer=MANUFACTURER,
        ContributionDescription=format_provenance(record),
    )
    dataset.update(
        build_dataset(
            SOPClassUID=sop_class_uid,
            SOPInstanceUID=create_uid(),
            InstanceCreationDate=f"{now:%Y%m%d}",
            InstanceCreationTime=f"{now:%H%M%S}",
            InstanceNumber=1,
            Modality=modality,
            SeriesInstanceUID=create_uid(),
            SeriesNumber=SERIES_NUMBER,
            SeriesDescription=f"{format_text(description, 54)} ({record.status})",
            Manufacturer=MANUFACTURER,
            ManufacturerModelName=MANUFACTURER,
            SoftwareVersions=__version__,
            ContributingEquipmentSequence=[equipment],
        )
    )
    return dataset


def copy_attributes(stack: Stack, *keywords: str) -> Dataset:
    """Return the attributes among `keywords` that the first slice of `stack` has."""
    with open_dataset(stack.slices[0].path) as source:
        dataset = build_dataset(**{keyword: source.get(keyword) for keyword in keywords if keyword in source})
        for element in dataset:
            if element.VR == "PN":  # a PersonName retains the bytes of the source's character set
                element.value = str(element.value or "")
        return dataset


def format_provenance(record: Record) -> str:
    """Return the status, version, notice, model checksums and findings of `record`, within 1,024 bytes."""
    checksums = (f"Model {name}, SHA-256 {card['sha256']}." for name, card in record.models.items())
    summary = f"Status: {record.status}. {MANUFACTURER} {__version__}. {record.notice}"
    return format_text(" ".join([summary, *checksums, *record.findings]), 1024)


def format_text(text: str, max_byte_count: int) -> str:
    """Return `text` as one DICOM value: without backslashes or control characters, and truncated.

    The limit is in UTF-8 bytes, because some systems count bytes where the standard counts characters.
    """
    printable = "".join(character if character.isprintable() else " " for character in text.replace("\\", "/"))
    return printable.encode()[:max_byte_count].decode(errors="ignore").strip()


def format_decimals(values: Iterable[float]) -> list[str]:
    """Return `values` as decimal strings (DS), which are limited to 16 characters."""
    return [f"{value:.9g}" for value in values]


def build_code(value: str, meaning: str) -> Dataset:
    """Return a code sequence item of the DCM coding scheme."""
    return build_dataset(CodeValue=value, CodingSchemeDesignator="DCM", CodeMeaning=meaning)


def build_slice_reference(slice_: Slice, include_frame_number: bool = False) -> Dataset:
    """Return a reference to the file of `slice_` or, with `include_frame_number`, to its frame in that file."""
    reference = build_dataset(ReferencedSOPClassUID=slice_.sop_class_uid, ReferencedSOPInstanceUID=slice_.instance_uid)
    if include_frame_number and slice_.frame_number:
        reference.ReferencedFrameNumber = slice_.frame_number
    return reference


def build_stack_references(stack: Stack) -> list[Dataset]:
    """Return a reference to each file of `stack`."""
    slices_by_uid = {slice_.instance_uid: slice_ for slice_ in stack.slices}
    return [build_slice_reference(slice_) for slice_ in slices_by_uid.values()]


def write_dataset(dataset: Dataset, path: Path) -> None:
    """Write `dataset` to `path`, which must not exist.

    The transfer syntax is Implicit VR Little Endian: every system must support it, and it does not limit the length
    of Contour Data.
    """
    text = "".join(str(element.value) for element in dataset.iterall() if element.VR in _TEXT_VRS)
    # Latin-1 is preferred, because older planning systems reject UTF-8.
    dataset.SpecificCharacterSet = "ISO_IR 100" if max(text) <= "\xff" else "ISO_IR 192"
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        raise InputError(f"{path} already exists; choose another output directory.")
    # Encoded in memory, because pydicom adds a traceback to the message of a write error such as a full disk.
    dcmwrite(buffer := BytesIO(), dataset, implicit_vr=True, little_endian=True, enforce_file_format=True)
    path.write_bytes(buffer.getbuffer())
