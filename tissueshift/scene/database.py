"""Looks up the files of nodes in Slicer's DICOM database. Without an open database, nothing is found."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import slicer

from tissueshift.core.errors import InputError
from tissueshift.core.provenance import Source
from tissueshift.io.dicom.contents import get_contour_source
from tissueshift.io.dicom.headers import CONTOUR_MODALITIES, Header, read_headers
from tissueshift.io.dicom.stacks import Stack
from tissueshift.scene.runtime import Node


def get_database() -> Any:
    """Return the application's ctkDICOMDatabase, or None if Slicer has no DICOM module or no database is open."""
    database = getattr(slicer, "dicomDatabase", None)
    return database if database and database.isOpen else None


def list_instance_uids(volume: Node) -> list[str]:
    """Return the SOP Instance UIDs of a volume or a sequence item that the DICOM module loaded, in slice order."""
    return (volume.GetAttribute("DICOM.instanceUIDs") or "").split() if volume.IsA("vtkMRMLVolumeNode") else []


def list_series_files(series_uid: str) -> list[Path]:
    """Return the files of a series that the database lists and that exist."""
    database = get_database()
    paths = map(Path, database.filesForSeries(series_uid)) if database and series_uid else ()
    return [path for path in paths if path.is_file()]


def find_series_path(series_uid: str) -> Path | None:
    """Return the file or the lowest directory that holds all files of a series, or None if it has none."""
    paths = list_series_files(series_uid)
    with suppress(ValueError):  # no paths, or paths on several drives
        return Path(os.path.commonpath(paths))
    return None


def find_instance_file(instance_uid: str) -> Path | None:
    database = get_database()
    name = database.fileForInstance(instance_uid) if database else ""
    return Path(name) if name and Path(name).is_file() else None


def read_outer_slices(volume: Node) -> Stack | None:
    """Return the slices of the first and the last file of `volume`, or None if the database lacks either.

    Two headers give the identity and the extent of a volume, and are read quickly enough for every update of a panel.
    """
    uids = list_instance_uids(volume)
    headers = [_read_header(find_instance_file(uid)) for uid in dict.fromkeys([*uids[:1], *uids[-1:]])]
    found = [header for header in headers if header and header.slices]
    if not found or len(found) < len(headers):
        return None
    slices = tuple(slice_ for header in found for slice_ in header.slices)
    return Stack(found[0].series, slices, slices[0].phase_label)


def find_loaded_source(node: Node) -> Source | None:
    """Return the series of a volume or a segmentation that any plugin of the DICOM module loaded, or None."""
    if stack := read_outer_slices(node):
        return stack.source
    if node.IsA("vtkMRMLSegmentationNode") and node.GetScene():
        hierarchy = node.GetScene().GetSubjectHierarchyNode()
        item = hierarchy.GetItemByDataNode(node)
        paths = list_series_files(hierarchy.GetItemUID(item, "DICOM")) if item else []
        # The structure sets of one series may refer to different scans.
        if len(paths) == 1 and (header := _read_header(paths[0])) and header.series.modality in CONTOUR_MODALITIES:
            return get_contour_source(header)
    return None


def _read_header(path: Path | None) -> Header | None:
    with suppress(InputError):
        return next(iter(read_headers(path)), None) if path else None
    return None
