"""Reading the DICOM objects that can be carried: series, RT Structure Sets, Segmentations and RT Doses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tissueshift.core.errors import InputError
from tissueshift.core.image import Image
from tissueshift.core.names import make_unique_name
from tissueshift.core.segmentation import Segmentation
from tissueshift.io.dicom.contents import (
    Catalogue,
    find_referenced_stacks,
    format_entry_name,
    get_contour_source,
    make_ambiguous_path_error,
)
from tissueshift.io.dicom.doses import read_dose
from tissueshift.io.dicom.headers import Header, read_headers
from tissueshift.io.dicom.pixels import read_stack_image
from tissueshift.io.dicom.source import Source
from tissueshift.io.dicom.stacks import Stack, find_stack
from tissueshift.io.limits import MAX_TOTAL_VOXEL_COUNT, require_within_limit
from tissueshift.io.paths import sanitize_file_name, split_selector


@dataclass(frozen=True, eq=False)
class DicomObject:
    """A DICOM object in the moving space."""

    name: str  # its path below `carried`; that of a series is a directory
    entry: Stack | Header  # a series, or else the file of an RTSTRUCT, a SEG or an RTDOSE
    content: Image | Segmentation
    scan: Stack | None = None  # the series that contours were drawn on, if it is among the inputs

    @property
    def source(self) -> Source:
        return _get_source(self.entry)


def read_dicom_objects(paths: Sequence[Path], scan: Source | None = None) -> list[list[DicomObject]]:
    """Return the objects at each of `paths`: a file, `DIRECTORY#N`, or all that a directory holds.

    All must lie in one frame of reference, which is that of the moving `scan` if it is DICOM.
    """
    selections = [_select_entries(path) for path in paths]
    entries = [entry for _, named_entries in selections for entry in named_entries.values()]
    _require_one_frame([*filter(None, [scan]), *map(_get_source, entries)])
    stacks = [entry for entry in entries if isinstance(entry, Stack)]
    voxel_count = sum(math.prod(stack.layout.grid.shape) for stack in stacks)
    require_within_limit(voxel_count, MAX_TOTAL_VOXEL_COUNT, "voxels in all", "carry", "pass fewer series")

    def read_object(catalogue: Catalogue, name: str, entry: Stack | Header) -> DicomObject:
        if isinstance(entry, Stack):
            return DicomObject(name, entry, read_stack_image(entry))
        if entry.series.modality == "RTDOSE":
            return DicomObject(name, entry, read_dose(entry.path))
        drawn_on = next(iter(find_referenced_stacks(entry, stacks)), None)
        if not drawn_on and scan and scan.series_uid == entry.referenced_series_uid:
            drawn_on = find_stack(scan)
        contours = catalogue.read_contours(entry, drawn_on.layout if drawn_on else None)
        return DicomObject(name, entry, contours.content, drawn_on)

    return [[read_object(catalogue, *item) for item in named.items()] for catalogue, named in selections]


def _get_source(entry: Stack | Header) -> Source:
    return entry.source if isinstance(entry, Stack) else get_contour_source(entry)


def _select_entries(path: Path) -> tuple[Catalogue, dict[str, Stack | Header]]:
    """Return the catalogue at `path`, and the entries to carry by their names below `carried`."""
    location, number = split_selector(path)
    catalogue, name = Catalogue.from_path(location), location.resolve().name if location.is_dir() else location.name
    doses = [header for header in read_headers(location) if header.series.modality == "RTDOSE"]
    volumes = catalogue.list_volumes(None)
    if len(volumes) == 1 and len(volumes[0].slices) == 1 and (catalogue.contours or doses):
        volumes = []  # a scout view, or one slice that accompanies the contours
    entries: list[Stack | Header] = [*volumes, *catalogue.contours, *doses]
    if not entries:
        found = f", only {', '.join(catalogue.other_modalities)}" if catalogue.other_modalities else ""
        raise InputError(
            f"{location} contains no DICOM series, RTSTRUCT, SEG or RTDOSE{found}; pass one of these, or pass each "
            "file of another format by its own path."
        )
    if number is not None:
        entry = catalogue.select_entry("series or contour file", catalogue.entries, [], number)
        entries = list(entry.values()) if isinstance(entry, dict) else [entry]
        name = entry.path.name if isinstance(entry, Header) else f"{name}-{number}"
    if len({entry.series.frame_of_reference_uid for entry in entries}) > 1:
        choices = [
            f"{entry.path if isinstance(entry, Header) else f'{location}#{catalogue.entries.index(entry) + 1}'}  "
            f"{format_entry_name(entry)}"
            for entry in entries
        ]
        raise make_ambiguous_path_error(location, "objects in more than one frame of reference", choices)
    if len(entries) == 1 and (isinstance(entries[0], Stack) or number is not None or location.is_file()):
        return catalogue, {name: entries[0]}
    named_entries = dict[str, Stack | Header]()
    for entry in entries:
        own_name = entry.path.name if isinstance(entry, Header) else sanitize_file_name(format_entry_name(entry))
        named_entries[make_unique_name(f"{name}/{own_name}", named_entries)] = entry
    return catalogue, named_entries


def _require_one_frame(sources: Sequence[Source]) -> None:
    known = [source for source in sources if source.frame_of_reference_uid]
    for source in known[1:]:
        if source.frame_of_reference_uid != known[0].frame_of_reference_uid:
            raise InputError(
                f"The {source.modality} in {source.path} has another frame of reference than the {known[0].modality} "
                f"in {known[0].path}, so one transform cannot move both; move it separately with tissueshift apply, "
                "and add --inverse if it lies in the fixed space."
            )
