"""Reading a ContourMap result from its directory, with any changes that the user has made to its contours."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.masks import crop_mask
from tissueshift.core.names import make_unique_name
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Segment, Segmentation, make_label_name
from tissueshift.core.spool import LazyMapping, Spool
from tissueshift.io.images import read_image
from tissueshift.io.paths import require_file, sanitize_file_name
from tissueshift.io.segmentations import read_segmentation

REPORT_FILE, ITV_FILE, AVERAGE_FILE = "report.json", "itv.seg.nrrd", "average_ct.nrrd"
CONTOURS_FILE, UNCERTAINTY_FILE = "contours.seg.nrrd", "uncertainty.nrrd"  # in each phase's directory
MAX_FORMAT_VERSION = 2


@dataclass(frozen=True)
class SavedResult:
    """What `contour itv` needs of a result."""

    record: Record  # as report.json has it
    grid: Grid  # of the reference phase
    structures: tuple[Segment, ...]  # each on the reference phase or, if it is missing there, on another one
    contours: Mapping[str, Segmentation]  # by phase name: a segment for each of `structures`, empty if it is missing
    edited_phases: tuple[str, ...]  # whose contours are not those that report.json describes
    uncertainties: dict[str, Image] | None  # by phase name; None if a phase has none, as in format version 1
    average: Image | None  # None for a single CT


def name_phase_directories(phase_names: Iterable[str]) -> dict[str, str]:
    """Return the name of each phase's directory. Phase names from Python need not be valid or distinct as such."""
    directories = dict[str, str]()
    for name in phase_names:
        directories[name] = make_unique_name(sanitize_file_name(name), directories.values())
    return directories


def read_saved_result(directory: Path) -> SavedResult:
    """Read the result that `contour map` wrote to `directory`. Raises `InputError` if a needed file is missing."""
    record, phase_names = _read_record(directory / REPORT_FILE)
    paths = {name: directory / "phases" / stem for name, stem in name_phase_directories(phase_names).items()}
    for path in (directory / ITV_FILE, *(path / CONTOURS_FILE for path in paths.values())):
        require_file(path)
    originals = read_segmentation(directory / ITV_FILE)
    average = read_image(directory / AVERAGE_FILE, False) if (directory / AVERAGE_FILE).is_file() else None
    grid, reference = (average or originals).grid, record.metrics["reference_phase"]
    phases, structures, edited_phases = Spool[dict[str, Segment]](), dict[str, Segment](), []
    for name, path in paths.items():
        segments = read_segmentation(path / CONTOURS_FILE).segments
        phases[name] = segments_by_key = _match_structures(segments, originals.segments)
        structures |= segments_by_key if name == reference else segments_by_key | structures
        if not _matches_report(segments, record.metrics["structures"], name):
            edited_phases.append(name)
    if not any(segment.mask.array.any() for segments in phases.values() for segment in segments.values()):
        raise InputError(f"The contours in {directory / 'phases'} are all empty; restore them.")

    def load_contours(name: str) -> Segmentation:
        present, empty_mask = phases[name], crop_mask(np.zeros((1, 1, 1), bool), grid)
        segments = (
            replace(structure, mask=present[key].mask, points=present[key].points)
            if key in present
            else replace(structure, mask=empty_mask, points=None)
            for key, structure in structures.items()
        )
        return Segmentation(tuple(segments), grid)

    uncertainties = None
    if all((path / UNCERTAINTY_FILE).is_file() for path in paths.values()):
        uncertainties = {name: read_image(path / UNCERTAINTY_FILE, False) for name, path in paths.items()}
    contours = LazyMapping(paths, load_contours)
    return SavedResult(record, grid, tuple(structures.values()), contours, tuple(edited_phases), uncertainties, average)


def _read_record(path: Path) -> tuple[Record, list[str]]:
    """Return the record in the report.json at `path`, and the names of its phases."""
    if not path.is_file():
        raise InputError(f"{path.parent} has no {REPORT_FILE}; pass the --out directory of contour map.")
    try:
        report = json.loads(path.read_bytes())
        if report["job"] != "contour":
            raise InputError(f"{path} is a result of '{report['job']}'; pass the --out directory of contour map.")
        if report["format_version"] > MAX_FORMAT_VERSION:
            raise InputError(f"{path} has the format version {report['format_version']}; update TissueShift.")
        findings, metrics = list(report["findings"]), report["metrics"]
        phase_names = list(metrics["structures"][0]["volume_ml"])
        phase_names.index(metrics["reference_phase"])
        record = Record(report["job"], report["device"], None, findings, metrics, dict(report["models"]))
        record.checks, record.notes = list(report.get("checks", ())), list(report.get("notes", ()))
        record.check_findings = [item for item in findings if item not in report.get("other_findings", findings)]
    except InputError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is damaged; restore it, or run contour map again.") from error
    return record, phase_names


def _key_by_name(segments: Iterable[Segment]) -> dict[str, Segment]:
    segments_by_key = dict[str, Segment]()
    for segment in segments:
        segments_by_key[make_unique_name(segment.name.strip().casefold(), segments_by_key)] = segment
    return segments_by_key


def _match_structures(segments: Sequence[Segment], originals: Sequence[Segment]) -> dict[str, Segment]:
    """Key one phase's `segments` by the name of their structure.

    A segment with a new name is one of the `originals` that this phase lacks if it has its segment ID or, in a file
    that was saved as a plain label map, its label value.
    """
    segments_by_key, matched = _key_by_name(segments), {}
    originals_by_key = _key_by_name(originals)
    unmatched = {key: original for key, original in originals_by_key.items() if key not in segments_by_key}
    for key, segment in segments_by_key.items():
        for original_key, original in unmatched.items() if key not in originals_by_key else ():
            is_label = not segment.segment_id and segment.name == make_label_name(original.value)
            if is_label or (segment.segment_id and segment.segment_id == original.segment_id):
                key, segment = original_key, replace(original, mask=segment.mask, points=None) if is_label else segment
                del unmatched[original_key]
                break
        matched[key] = segment
    return matched


def _matches_report(segments: Sequence[Segment], entries: Sequence[Mapping[str, Any]], phase: str) -> bool:
    """Return whether `segments` have the volumes and centroids that the `entries` of `metrics.structures` state."""
    return len(segments) == len(entries) and all(
        np.isclose(segment.volume_ml, entry["volume_ml"][phase], rtol=1e-6)
        and (not segment.volume_ml or np.allclose(segment.centroid, entry["centroid_mm"][phase], rtol=0, atol=1e-3))
        for segment, entry in zip(segments, entries, strict=True)
    )
