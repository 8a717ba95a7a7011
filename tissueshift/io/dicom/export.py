"""Exporting results as DICOM files that reference the series they were computed from.

The source series must still be at the path where it was read. No file is ever overwritten. Write into a
`result_folder` to make an export atomic.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tissueshift.core.errors import InputError
from tissueshift.core.image import Image
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Segmentation
from tissueshift.io.dicom.encoding import Approval, encode_registration, encode_structure_set
from tissueshift.io.dicom.headers import read_headers
from tissueshift.io.dicom.instances import MANUFACTURER, SERIES_NUMBER, write_dataset
from tissueshift.io.dicom.series import build_series_attributes, write_slices
from tissueshift.io.dicom.source import Source
from tissueshift.io.dicom.stacks import Stack, find_stack, group_into_stacks
from tissueshift.io.paths import sanitize_file_name

if TYPE_CHECKING:
    from tissueshift.core.transform import Transform

DICOM_DIRECTORY = "dicom"  # within a job's output directory
ITV_LABEL, MID_POSITION_LABEL = "ITV", "MidP"
_PREDICTION_WARNING = "PREDICTION, not a scan"
# By directory name: the description and the image type of each CT that is derived from all phases. The readers
# recognize both, and never take such a series for a phase.
_DERIVED_CTS = {
    "average": ("average CT", "MEAN"),
    "mip": ("MIP", "MIP"),
    "mid_position": ("mid-position CT", "MID_POSITION_CT"),
}


class PhaseExport(NamedTuple):
    """The result of ContourMap on one DICOM phase."""

    ct: Source
    contours: Segmentation
    transform: Transform  # from this phase to the MR
    approval: Approval | None = None  # of `contours`
    is_edited: bool = False  # whether a person has changed `contours`


def export_series(
    output_directory: Path | str,
    image: Image,
    modality: str,
    description: str,
    record: Record,
    *,
    fixed: Source | None = None,
    derived_from: Source | None = None,
    derivation: str = "",
    attributes: Mapping[str, Any] | None = None,
) -> Source:
    """Write `image` as a new series, one file for each slice, and return the source of that series.

    With neither `fixed` nor `derived_from`, the series starts a new study, and `attributes` should name the patient.

    Args:
        output_directory: a directory for this series alone, which is created if necessary.
        image: the volume; for a CT, in Hounsfield units.
        modality: "CT" or "MR".
        description: the series description, to which the status is appended.
        record: the status and provenance to store.
        fixed: the scan whose patient, study and frame of reference the series joins. Without it, the series gets a
            new frame of reference.
        derived_from: the scan that supplies the acquisition attributes and, without `fixed`, the patient and study.
        derivation: the fourth value of Image Type, such as "RESAMPLED".
        attributes: values by DICOM keyword, which replace those described above. None omits an attribute.
    """
    stacks = fixed and find_stack(fixed), derived_from and find_stack(derived_from)
    dataset = build_series_attributes(modality, description, record, *stacks, derivation, attributes or {})
    return _read_written_stack(write_slices(dataset, image, Path(output_directory))).source


def export_structure_set(
    path: Path | str,
    contours: Segmentation,
    scan: Source | Stack,
    label: str,
    record: Record,
    approval: Approval | None = None,
    is_edited: bool = False,
) -> None:
    """Write `contours` to `path` as an RT Structure Set that references `scan`. See `encode_structure_set`."""
    if not contours.segments:
        raise InputError(f"The contours of {label} are empty; export a result with at least one structure.")
    stack = scan if isinstance(scan, Stack) else find_stack(scan)
    write_dataset(encode_structure_set(contours, stack, label, record, approval, is_edited), Path(path))


def export_contours(
    output_directory: Path | str,
    phases: Mapping[str, tuple[Segmentation, Source]],
    itv: tuple[Segmentation, Source] | None,
    record: Record,
) -> None:
    """Write the RT Structure Sets `RS_PHASE.dcm`, one for each phase, and `RS_ITV.dcm`.

    Args:
        output_directory: created if necessary.
        phases: by phase name, the contours and the source of the CT that they lie on.
        itv: the ITVs and the source of the reference phase, or None. Their names get the suffix `_ITV`.
        record: the status and provenance to store.
    """
    for name, phase in phases.items():
        export_structure_set(get_structure_set_path(output_directory, name), *phase, name, record)
    if itv:
        contours, source = itv
        renamed = replace(contours, segments=tuple(replace(one, name=f"{one.name}_ITV") for one in contours.segments))
        export_structure_set(get_structure_set_path(output_directory, ITV_LABEL), renamed, source, ITV_LABEL, record)


def get_structure_set_path(directory: Path | str, label: str) -> Path:
    """Return the path in `directory` of the structure set that `label`, such as a phase's name, denotes."""
    return Path(directory, f"RS_{sanitize_file_name(label)}.dcm")


def export_registration(path: Path | str, transform: Transform, fixed: Source, moving: Source, record: Record) -> None:
    """Write `transform`, from the scan `fixed` to the scan `moving`, to `path` as a Deformable Spatial Registration."""
    write_dataset(encode_registration(transform, find_stack(fixed), find_stack(moving), record), Path(path))


def export_prediction(
    output_directory: Path | str, shifted: Image, t1: Source, fixed: Source | None, record: Record
) -> Source:
    """Write a predicted MRI as a derived series, one file for each slice, and return the source of that series.

    Args:
        output_directory: a directory for this series alone.
        shifted: the predicted MRI.
        t1: the preoperative scan that it was derived from.
        fixed: the scan in whose space it lies: the intraoperative MRI, or else the T1. With None, it gets a new
            frame of reference.
        record: the status and provenance to store.
    """
    description = f"{_PREDICTION_WARNING}: {MANUFACTURER} brain shift"
    attributes = {
        "ImageComments": f"{_PREDICTION_WARNING}. Status: {record.status}. {record.notice}",
        "BodyPartExamined": "BRAIN",
        "Laterality": None,
    }
    return export_series(
        output_directory, shifted, "MR", description, record,
        fixed=fixed, derived_from=t1, derivation="PREDICTION", attributes=attributes,
    )  # fmt: skip


def export_brain_result(
    output_directory: Path, shifted: Image, transform: Transform, t1: Source, fixed: Source | None, record: Record
) -> None:
    """Write BrainShift's `shifted/` series and `REG.dcm`. `transform` maps to the T1; see `export_prediction`."""
    series = export_prediction(output_directory / "shifted", shifted, t1, fixed, record)
    export_registration(output_directory / "REG.dcm", transform, fixed if fixed and fixed != t1 else series, t1, record)


def export_contour_result(
    output_directory: Path,
    phases: Mapping[str, PhaseExport],
    reference: str,
    volumes: Segmentation,
    mr: Source | None,
    record: Record,
    *,
    average: Image | None = None,
    mip: Image | None = None,
    mid_position: tuple[Image, Segmentation] | None = None,
) -> None:
    """Write ContourMap's structure sets, its derived CT series and, if the MR is DICOM, each `REG_PHASE.dcm`.

    Only the structure set of a phase can be approved: the review of a phase covers neither margins nor gating windows.

    Args:
        output_directory: created if necessary.
        phases: the phases that were read from DICOM, by name. They are accessed one at a time.
        reference: the name of the reference phase. What lies on its grid is written only if it is among `phases`.
        volumes: the content of `RS_ITV.dcm`, under its final names such as `NAME_ITV` and `NAME_PTV`.
        mr: the source of the scan that the contours were drawn on, or None if it is not DICOM.
        record: the status and provenance to store.
        average: the average CT, for the directory `average`.
        mip: the maximum intensity projection, for the directory `mip`.
        mid_position: the mid-position CT and its contours, for the directory `mid_position` and `RS_MidP.dcm`.
    """
    mr_stack, reference_stack, is_any_edited = mr and find_stack(mr), None, False
    for name, phase in phases.items():
        stack, path = find_stack(phase.ct), get_structure_set_path(output_directory, name)
        export_structure_set(path, phase.contours, stack, name, record, phase.approval, phase.is_edited)
        if mr_stack and mr_stack.source != stack.source:
            path = output_directory / f"REG_{sanitize_file_name(name)}.dcm"
            write_dataset(encode_registration(phase.transform, stack, mr_stack, record, name), path)
        reference_stack, is_any_edited = (
            stack if name == reference else reference_stack,
            is_any_edited | phase.is_edited,
        )
    if not reference_stack:
        return
    path = get_structure_set_path(output_directory, ITV_LABEL)
    export_structure_set(path, volumes, reference_stack, ITV_LABEL, record, is_edited=is_any_edited)
    for name, image in (("average", average), ("mip", mip)):
        if image:
            _write_derived_ct(output_directory, name, image, reference_stack, record)
    if mid_position:
        image, contours = mid_position
        stack = _read_written_stack(_write_derived_ct(output_directory, "mid_position", image, reference_stack, record))
        path = get_structure_set_path(output_directory, MID_POSITION_LABEL)
        export_structure_set(path, contours, stack, MID_POSITION_LABEL, record)


def _write_derived_ct(directory: Path, name: str, image: Image, reference: Stack, record: Record) -> list[Path]:
    """Write `image` as the series `name` of `_DERIVED_CTS`, and return the paths of its files."""
    description, derivation = _DERIVED_CTS[name]
    attributes = {"SeriesNumber": SERIES_NUMBER + 1 + list(_DERIVED_CTS).index(name)}
    dataset = build_series_attributes(
        "CT", f"{MANUFACTURER} {description}", record, reference, reference, derivation, attributes
    )
    return write_slices(dataset, image, directory / name)


def _read_written_stack(paths: list[Path]) -> Stack:
    (stack,) = group_into_stacks(header for path in paths for header in read_headers(path))
    return stack
