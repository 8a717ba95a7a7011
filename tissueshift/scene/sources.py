"""The DICOM series and the patient that a node was imported from.

A scene stores the series' UIDs and a patient checksum. The path and the patient digest stay in this process's memory.
"""

import hmac
import json
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tissueshift.core.errors import InputError
from tissueshift.core.provenance import Source
from tissueshift.io.dicom.source import compute_patient_digest
from tissueshift.io.dicom.stacks import find_stack
from tissueshift.scene.database import find_loaded_source, find_series_path, list_instance_uids
from tissueshift.scene.runtime import Node, Scene, get_attribute, list_nodes_by_class, set_attribute

# 16 bits tell two patients apart 65,535 times in 65,536, and are too few to recover a patient ID by enumeration.
CHECKSUM_HEX_DIGITS = 4

_SESSION_SOURCES: dict[str, Source] = {}  # with `path` and `patient`, by the random key that the node stores


def store_source(node: Node, source: Source, referenced_volumes: Iterable[Source] = ()) -> None:
    """Record that `node` holds `source`. Contours refer to `referenced_volumes` within their series."""
    _write_entry(node, node.GetScene(), source, _get_bounds(node))
    first_images = [(volume.instance_uid, volume.frame_number) for volume in referenced_volumes]
    set_attribute(node, "ReferencedVolumes", json.dumps(first_images) if first_images else None)


def migrate_source(node: Node, scene: Scene) -> None:
    """Rewrite a `Source` attribute that holds the path and the patient digest, as a JSON list."""
    if (text := get_attribute(node, "Source")).startswith("["):
        fields, bounds = json.loads(text)
        _write_entry(node, scene, Source(*fields), bounds)


def get_source(node: Node) -> Source | None:
    """Return the series that TissueShift or Slicer's DICOM module loaded `node` from, or None.

    `node` may be an item of a sequence. Its files need not be at `path`: see `locate_series` and `read_export_scans`.
    """
    if not (entry := _read_entry(node)):
        return find_loaded_source(node)
    return _SESSION_SOURCES.get(entry["key"]) or Source(path="", patient="", **entry["series"])


def get_imported_bounds(node: Node) -> list[float]:
    """Return the RAS bounds that `node` had when `store_source` was called, or an empty list if it was not."""
    return _read_entry(node).get("bounds", [])


def locate_series(volumes: Iterable[Node], directory: Path | None = None) -> list[Node]:
    """Find the DICOM files of imported `volumes`, and return the volumes whose files were not found.

    The search covers `directory`, to any depth, Slicer's DICOM database, and the paths from which this session has
    imported the same series.
    """
    missing = []
    for volume in volumes:
        if not (entry := _read_entry(volume)) or not (source := get_source(volume)):
            continue
        if source.path and Path(source.path).exists() and not directory:
            continue
        known_paths = [known.path for known in _SESSION_SOURCES.values() if known.series_uid == source.series_uid]
        for path in filter(None, [directory, *known_paths, find_series_path(source.series_uid)]):
            with suppress(InputError):
                found = find_stack(source._replace(path=str(path))).source
                if _compute_checksum(found.patient, entry["salt"]) == entry["checksum"]:
                    _SESSION_SOURCES[entry["key"]] = found
                    break
        else:
            missing.append(volume)
    return missing


def is_drawn_on(contours: Node, scan: Node) -> bool:
    """Return whether `contours` refer to the DICOM series of `scan`."""
    contour_source, scan_source = get_source(contours), get_source(scan)
    return bool(contour_source and scan_source and contour_source.drawn_on == scan_source.series_uid)


def find_referenced_volume(contours: Node, volumes: Iterable[Node]) -> Node:
    """Return the one of `volumes` that `contours` refer to, or None.

    A series may hold several volumes, such as Dixon contrasts. If the contours do not tell which, it is the first.
    """
    first_images = json.loads(get_attribute(contours, "ReferencedVolumes") or "[]")

    def is_referenced(volume: Node) -> bool:
        if not (source := get_source(volume)):
            return False
        instance_uids = list_instance_uids(volume) or [source.instance_uid]
        return any(uid in instance_uids and number == source.frame_number for uid, number in first_images)

    return max((volume for volume in volumes if is_drawn_on(contours, volume)), key=is_referenced, default=None)


def may_be_drawn_on(contours: Node, scan: Node) -> bool:
    """Return False if the nodes have different DICOM frames of reference and neither has a parent transform."""
    frames = {source.frame_of_reference_uid for source in map(get_source, (contours, scan)) if source} - {""}
    return len(frames) < 2 or any(node.GetParentTransformNode() for node in (contours, scan))


def have_different_patients(nodes: Iterable[Node]) -> bool:
    """Return whether the patient IDs differ, or come from two saved scenes, whose checksums cannot be compared."""
    digests, checksums = set[str](), dict[str, set[str]]()  # the latter by salt
    for node in nodes:
        if digest := _get_patient_digest(node):
            digests.add(digest)
        elif (entry := _read_entry(node)) and entry["checksum"]:
            checksums.setdefault(entry["salt"], set()).add(entry["checksum"])
    for salt, values in checksums.items():
        if len(values | {_compute_checksum(digest, salt) for digest in digests}) > 1:
            return True
    return len(digests or checksums) > 1


def _write_entry(node: Node, scene: Scene, source: Source, bounds: list[float]) -> None:
    # One salt for the whole scene: checksums under several would together identify the patient.
    texts = (get_attribute(other, "Source") for other in list_nodes_by_class(scene, "vtkMRMLNode"))
    salt = next((json.loads(text)["salt"] for text in texts if text.startswith("{")), secrets.token_hex(16))
    entry = {
        "key": (key := secrets.token_hex(16)),
        "series": {name: value for name, value in source._asdict().items() if name not in ("path", "patient")},
        "bounds": bounds,
        "salt": salt,
        "checksum": _compute_checksum(source.patient, salt),
    }
    _SESSION_SOURCES[key] = source
    set_attribute(node, "Source", json.dumps(entry))


def _read_entry(node: Node) -> dict[str, Any]:
    migrate_source(node, node.GetScene())
    return json.loads(get_attribute(node, "Source") or "{}")


def _compute_checksum(digest: str, salt: str) -> str:
    return digest and hmac.new(salt.encode(), digest.encode(), "sha256").hexdigest()[:CHECKSUM_HEX_DIGITS]


def _get_patient_digest(node: Node) -> str:
    """Return the digest of the patient ID of `node`, which is empty unless it was imported from DICOM."""
    if source := get_source(node):
        return source.patient
    hierarchy = node.GetScene().GetSubjectHierarchyNode()
    item = hierarchy.GetItemByDataNode(node)
    return compute_patient_digest(hierarchy.GetAttributeFromItemAncestor(item, "DICOM.PatientID") if item else "")


def _get_bounds(node: Node) -> list[float]:
    bounds = [0.0] * 6
    node.GetRASBounds(bounds)
    return bounds
