"""Reads DICOM files as items for a scene. The DICOM plugin calls this in Slicer's process, so it needs no torch."""

from collections.abc import Sequence
from pathlib import Path

import SimpleITK as sitk

from tissueshift.contour.phases import check_cycle
from tissueshift.core.errors import InputError
from tissueshift.core.provenance import Source
from tissueshift.core.stored_transform import StoredTransform
from tissueshift.io.dicom.contents import (
    Catalogue,
    Contents,
    find_referenced_stacks,
    format_entry_name,
    get_contour_source,
    read_dicom,
)
from tissueshift.io.dicom.headers import Header, read_headers
from tissueshift.io.dicom.registrations import read_all_registrations
from tissueshift.io.dicom.stacks import group_into_stacks
from tissueshift.io.itk_transforms import create_itk_composite
from tissueshift.io.staging import create_temporary_directory
from tissueshift.worker.messages import DicomImport, ImportedItem


def import_dicom(directory: Path) -> DicomImport:
    """Read all the volumes, contours and REGs in `directory`. Patient IDs are compared later, when a job is run."""
    headers = read_headers(directory)
    registration_paths = [header.path for header in headers if header.series.modality == "REG"]
    contents = Contents()
    if not registration_paths or len(registration_paths) < len(headers):
        contents = read_dicom(directory, different_patients=True, handled_modalities=["REG"])
    phases = {f"{scan} {name}": ct for scan, cycle in contents.four_d_cts.items() for name, ct in cycle.items()}
    items = [ImportedItem(name, scan.content, scan.source) for name, scan in (phases | contents.volumes).items()]
    referenced_volumes = _find_referenced_volumes(directory, contents)
    items += [
        ImportedItem(name, contours.content, contours.source, referenced_volumes.get(contours.source, ()))
        for name, contours in contents.segmentations.items()
    ]
    for path in registration_paths:
        try:
            items += read_registration_items(path)
        except InputError as error:
            contents.skipped.append(str(error))
    if not items:
        raise InputError(" ".join(contents.skipped))
    findings = [finding for cycle in contents.four_d_cts.values() for finding in check_cycle(list(cycle))]
    return DicomImport(items, contents.skipped + findings)


def read_contour_item(path: Path, scan_paths: Sequence[Path]) -> ImportedItem:
    """Read the RTSTRUCT at `path` onto the series whose files are `scan_paths` or, without any, onto its own grid."""
    header = _read_header(path)
    stacks = group_into_stacks(item for scan_path in scan_paths for item in read_headers(scan_path))
    referenced = [stack for stack in find_referenced_stacks(header, stacks) if len(stack.slices) > 1]
    contours = Catalogue(path, [], referenced, [header], []).read_contours(header)
    volumes = tuple(stack.source for stack in referenced)
    return ImportedItem(format_entry_name(header), contours.content, contours.source, volumes)


def read_registration_items(path: Path) -> list[ImportedItem]:
    """Read the REG at `path` as one transform for each source frame of reference."""
    name, transforms = format_entry_name(_read_header(path)), read_all_registrations(path)
    if not transforms:
        raise InputError(f"{path} registers no other frame of reference; export the registration again.")
    return [
        ImportedItem(name, _encode_transform(item), item.source, (), (item.fixed_frame_uid, item.moving_frame_uid))
        for item in transforms
    ]


def _read_header(path: Path) -> Header:
    if not (headers := read_headers(path)):
        raise InputError(f"{path} is not a DICOM file; import it again.")
    return headers[0]


def _encode_transform(transform: StoredTransform) -> bytes:
    """Return a transform.h5. A rigid REG is a single matrix, which Slicer's Transforms module can edit."""
    composite = create_itk_composite(StoredTransform((transform.matrix,)) if transform.is_linear else transform)
    with create_temporary_directory() as directory:
        sitk.WriteTransform(composite.GetNthTransform(0) if transform.is_linear else composite, directory / "REG.h5")
        return (directory / "REG.h5").read_bytes()


def _find_referenced_volumes(directory: Path, contents: Contents) -> dict[Source | None, tuple[Source, ...]]:
    """Return, by the source of each file of contours, the volumes that it refers to.

    The headers are read again only if a referenced series holds several volumes.
    """
    series_uids = [volume.source.series_uid for volume in contents.volumes.values() if volume.source]
    referenced_uids = {contours.source.drawn_on for contours in contents.segmentations.values() if contours.source}
    if all(series_uids.count(uid) < 2 for uid in referenced_uids):
        return {}
    catalogue = Catalogue.from_path(directory)
    return {
        get_contour_source(header): tuple(stack.source for stack in find_referenced_stacks(header, catalogue.stacks))
        for header in catalogue.contours
    }
