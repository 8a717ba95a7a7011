"""The requests that a panel sends to the worker, and their responses.

Slicer's process imports this module and unpickles the responses, so neither may need torch. Transforms therefore
travel as the bytes of a transform.h5.
"""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.parameters import JobParameters
from tissueshift.core.provenance import Source
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Segmentation
from tissueshift.io.dicom.encoding import Approval
from tissueshift.liver.parameters import AnatomyParameters

REQUEST_FILE, RESPONSE_FILE = "request", "response"


@dataclass(frozen=True)
class RunJob:
    """Start a session of the job that `parameters` belong to, and run it. The response is a `SceneUpdate`."""

    parameters: JobParameters
    input_name: str  # of the node that the result's nodes are named after
    allow_partial: bool = False  # whether the response may hold only the nodes that are quick to compute


@dataclass(frozen=True)
class UpdateJob:
    """Run the session of the last `RunJob` with new values of its live parameters. The response is a `SceneUpdate`."""

    live_values: Mapping[str, object]  # by parameter name, as `update_parameters` takes them
    allow_partial: bool = False


@dataclass(frozen=True)
class PrepareLiver:
    """Prepare a liver, and keep it for each later `RunJob` with the same anatomy.

    The response is a sentence on the volumes of the planned cut, or an empty string.
    """

    parameters: AnatomyParameters
    output_path: Path | None = None  # of an .npz file to save it to
    is_loaded: bool = False  # whether `parameters` hold the response of the last `LoadPreparedLiver`


@dataclass(frozen=True)
class LoadPreparedLiver:
    """Read a prepared liver. The response is its anatomy: by parameter name, the contents of nodes by their names."""

    path: Path


@dataclass(frozen=True)
class ReadDicom:
    """Read a DICOM directory, to any depth. The response is a `DicomImport`."""

    directory: Path


type Scan = Source | Image  # an input's DICOM series or, if it has none, the image to write as a new series


@dataclass(frozen=True)
class ExportBrainDicom:
    """Write a BrainShift result as DICOM. The response is a `DicomExport`."""

    output_directory: Path
    shifted: Image
    transform: bytes
    t1: Scan
    intraop: Scan | None
    record: Record
    structures: Sequence[Segmentation] = ()  # on the T1


@dataclass(frozen=True)
class EncodedPhase:
    ct: Scan
    contours: Segmentation
    transform: bytes
    approval: Approval | None = None
    is_edited: bool = False


@dataclass(frozen=True)
class ExportContourDicom:
    """Write a ContourMap result as DICOM; see `export_contour_result`. The response is a `DicomExport`."""

    output_directory: Path
    phases: Mapping[str, EncodedPhase]
    reference: str
    volumes: Segmentation
    mr: Scan
    record: Record
    mr_contours: Segmentation | None = None  # written only if `mr` becomes a new series
    average: Image | None = None
    mip: Image | None = None
    mid_position: tuple[Image, Segmentation] | None = None


@dataclass(frozen=True)
class TransferTarget:
    transform: bytes  # from this phase to the contoured image
    grid: Grid
    segment_ids: list[str]  # of the segments that this phase receives


@dataclass(frozen=True)
class TransferContours:
    """Move the contours of one phase to others. The response maps each name in `targets` to a `Segmentation`."""

    contours: Segmentation
    transform: bytes  # from the phase of `contours` to the contoured image
    targets: Mapping[str, TransferTarget]


@dataclass(frozen=True)
class BuildSample:
    """Generate the simulated sample of a job. The response maps node names to their content."""

    job: str  # `JobSpec.name`
    is_tracked: bool = False  # of the liver: whether a `PoseSequence` of a stylus replaces the measured points


type Request = (
    RunJob
    | UpdateJob
    | PrepareLiver
    | LoadPreparedLiver
    | ReadDicom
    | ExportBrainDicom
    | ExportContourDicom
    | TransferContours
    | BuildSample
)


@dataclass(frozen=True)
class ImportedItem:
    name: str
    content: Image | Segmentation | bytes
    source: Source | None
    # Of contours whose series holds several volumes, such as Dixon contrasts: the volumes that they refer to.
    referenced_volumes: tuple[Source, ...] = ()
    frame_uids: tuple[str, str] | None = None  # of a REG: its registered frame of reference and its source frame


@dataclass(frozen=True)
class DicomImport:
    items: list[ImportedItem]
    warnings: list[str]  # what was skipped, and gaps in a breathing cycle


@dataclass(frozen=True)
class DicomExport:
    new_series: list[str]  # the names of the scans that were written as new series
    patient_id: str  # that was generated for them; empty if they joined an existing patient


def write_message(message: object, path: Path) -> None:
    with path.open("wb") as stream:
        pickle.dump(message, stream, pickle.HIGHEST_PROTOCOL)


def read_message(path: Path) -> Any:
    """Read the message at `path` and delete the file, because it holds patient images."""
    with path.open("rb") as stream:
        message = pickle.load(stream)
    path.unlink()
    return message
