"""The approval of a phase's contours. It holds only while they are as the reviewer saw them."""

import zlib
from datetime import datetime

from tissueshift.core.errors import InputError
from tissueshift.io.dicom.export import Approval
from tissueshift.scene.contour_phases import Phase, list_phases, read_state, write_state
from tissueshift.scene.fingerprints import compute_segment_digest
from tissueshift.scene.reading import harden_copy
from tissueshift.scene.results import PublishedResult

MAX_REVIEWER_LENGTH = 64  # of a DICOM person name

_ATTRIBUTE = "Approvals"  # by phase name: the reviewer, the time and the digest of the contours


def approve_phase(result: PublishedResult, phase: Phase, reviewer: str) -> None:
    """Record that `reviewer`, a person's name, approves the present contours of `phase`."""
    require_reviewer(reviewer)
    time = datetime.now().astimezone().isoformat(timespec="seconds")
    entry = [reviewer.strip(), time, _compute_digest(phase)]
    write_state(result, _ATTRIBUTE, _read_valid_entries(result) | {phase.name: entry})


def require_reviewer(reviewer: str) -> None:
    """Raise `InputError` unless DICOM can store `reviewer` as a person's name."""
    if not reviewer.strip():
        raise InputError("Enter the reviewer's name, which the export records with the approval.")
    if len(reviewer.encode()) > MAX_REVIEWER_LENGTH or not reviewer.isprintable() or set(reviewer) & set("\\="):
        raise InputError(f"The reviewer's name must have at most {MAX_REVIEWER_LENGTH} characters, and no \\ or =.")


def withdraw_approval(result: PublishedResult, phase: Phase) -> None:
    """Remove the approval of `phase`, if it has one."""
    entries = _read_valid_entries(result)
    entries.pop(phase.name, None)
    write_state(result, _ATTRIBUTE, entries)


def clear_approvals(result: PublishedResult) -> None:
    """Remove all approvals of `result`."""
    write_state(result, _ATTRIBUTE, {})


def withdraw_outdated_approvals(result: PublishedResult) -> bool:
    """Remove the approvals of edited phases, so that undoing an edit restores none. Return whether there were any."""
    entries = _read_valid_entries(result)
    if is_outdated := entries != (read_state(result, _ATTRIBUTE) or {}):
        write_state(result, _ATTRIBUTE, entries)
    return is_outdated


def read_approvals(result: PublishedResult) -> dict[str, Approval]:
    """Return the approvals that hold, by phase name."""
    return {name: Approval(reviewer, time) for name, (reviewer, time, _digest) in _read_valid_entries(result).items()}


def _read_valid_entries(result: PublishedResult) -> dict[str, list[str]]:
    entries = read_state(result, _ATTRIBUTE) or {}
    return {
        phase.name: entry
        for phase in (list_phases(result) if entries else ())
        if (entry := entries.get(phase.name)) and entry[2] == _compute_digest(phase)
    }


def _compute_digest(phase: Phase) -> str:
    """Return a digest of the names and the voxels of the segments, at their positions in the world."""
    segmentation = harden_copy(phase.contours, phase.displayed).GetSegmentation()
    segments = map(segmentation.GetSegment, segmentation.GetSegmentIDs())
    values = sorted((segment.GetName(), compute_segment_digest(segment)) for segment in segments)
    return f"{zlib.crc32(repr(values).encode()):08x}"
