"""Where a job's inputs came from."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tissueshift.core.errors import InputError


class Source(NamedTuple):
    """`json.dumps(source)` stores it, and `Source(*json.loads(text))` brings it back."""

    path: str  # the file, or the directory that holds all its files
    series_uid: str
    instance_uid: str  # of its first slice, since a series may hold several volumes
    frame_number: int  # of that slice in a multi-frame file, from one; otherwise zero
    modality: str
    frame_of_reference_uid: str
    patient: str  # a digest of the patient ID, or empty if there is none
    drawn_on: str = ""  # for contours, the UID of the series that they refer to
    series_number: str = ""


def is_dose_source(source: Source | None) -> bool:
    """Return whether `source` is that of an RTDOSE."""
    return bool(source and source.modality == "RTDOSE")


@dataclass
class Provenance:
    """What was learnt while the inputs were read. Inputs that were passed in memory leave no entry."""

    paths: dict[str, list[Path]] = field(default_factory=dict)  # by parameter name
    sources: dict[str, Source] = field(default_factory=dict)  # of DICOM inputs, by parameter name
    phase_sources: dict[str, Source] = field(default_factory=dict)  # of DICOM phases, by phase name
    remarks: list[str] = field(default_factory=list)  # what was left out or assumed; they do not affect the status
    metrics: dict[str, Any] = field(default_factory=dict)  # added to the result's metrics
    start_time: float = field(default_factory=time.perf_counter)
    # Of scene nodes, by parameter name and phase name or "". The report names them, but no DICOM is written for them.
    node_sources: dict[tuple[str, str], Source] = field(default_factory=dict)

    def copy_without(self, names: Collection[str]) -> "Provenance":
        """Return the provenance of a new run that replaces the parameters `names`."""
        paths = {name: paths for name, paths in self.paths.items() if name not in names}
        sources = {name: source for name, source in self.sources.items() if name not in names}
        node_sources = {key: source for key, source in self.node_sources.items() if key[0] not in names}
        return Provenance(
            paths, sources, dict(self.phase_sources), metrics=dict(self.metrics), node_sources=node_sources
        )

    def list_paths(self) -> list[Path]:
        return [path for paths in self.paths.values() for path in paths]

    def list_main_paths(self) -> list[Path]:
        """Return the files that a job's refusal may concern: not the carried ones, and only the first phase."""
        paths = (paths[:1] if name == "phases" else paths for name, paths in self.paths.items() if name != "carry")
        return list(dict.fromkeys(path for own_paths in paths for path in own_paths))


@contextmanager
def prefix_errors(*names: Path | str) -> Iterator[None]:
    """Prefix an `InputError` with the files `names`, because a job knows its inputs only by their roles."""
    try:
        yield
    except InputError as error:
        if not names:
            raise
        raise InputError(f"{', '.join(map(str, names))}: {error}") from error
