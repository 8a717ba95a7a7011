"""The contents of a DICOM directory: a catalogue from which one entry is selected, and a reader for all entries."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tissueshift.core.errors import InputError
from tissueshift.core.image import Image
from tissueshift.core.names import make_unique_name
from tissueshift.core.segmentation import Segmentation
from tissueshift.core.spool import LazyMapping
from tissueshift.io.dicom.cycles import Cycle, find_cycles, find_unmatched_phases
from tissueshift.io.dicom.headers import CONTOUR_MODALITIES, Header, read_headers, read_referenced_images
from tissueshift.io.dicom.layout import SliceLayout
from tissueshift.io.dicom.pixels import read_stack_image
from tissueshift.io.dicom.segmentation_images import read_segmentation_image
from tissueshift.io.dicom.source import Source, require_one_patient
from tissueshift.io.dicom.stacks import Stack, group_into_stacks
from tissueshift.io.dicom.structure_sets import read_structure_set
from tissueshift.io.limits import MAX_TOTAL_VOXEL_COUNT, require_phase_count, require_voxel_count, require_within_limit
from tissueshift.io.phase_names import is_projection, parse_phase_label

type Entry = Cycle | Stack | Header  # a 4D-CT, a volume, or an RTSTRUCT or SEG


@dataclass(frozen=True)
class Sourced[Content]:
    """An input and its DICOM origin."""

    content: Content
    source: Source | None  # None if it was not read from DICOM


@dataclass(frozen=True)
class Contents:
    """The result of `read_dicom`. A key is the modality, the series number and the masked series description."""

    volumes: dict[str, Sourced[Image]] = field(default_factory=dict)  # excluding the phases of 4D-CTs
    four_d_cts: dict[str, dict[str, Sourced[Image]]] = field(default_factory=dict)  # phases in breathing order
    segmentations: dict[str, Sourced[Segmentation]] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)  # a message for each item that was not read


@dataclass(frozen=True, eq=False)
class Catalogue:
    """The entries at a path, from their headers alone. A user selects one by its number, as `PATH#N`."""

    path: Path
    cycles: list[Cycle]
    stacks: list[Stack]  # including the phases of `cycles`
    contours: list[Header]  # of the RTSTRUCT and SEG files
    other_modalities: list[str]  # of the files that are neither slices nor contours

    @classmethod
    def from_path(cls, path: Path) -> "Catalogue":
        """Read the headers of the file or directory tree at `path`."""
        headers = read_headers(path)
        stacks = group_into_stacks(headers)
        contour_headers = [header for header in headers if header.series.modality in CONTOUR_MODALITIES]
        modalities = {header.series.modality or "unknown" for header in headers if not header.slices}
        return cls(path, find_cycles(stacks), stacks, contour_headers, sorted(modalities - set(CONTOUR_MODALITIES)))

    @property
    def entries(self) -> list[Entry]:
        """All entries, in the order of their numbers, which start at 1."""
        return [*self.cycles, *self.stacks, *self.contours]

    def list_volumes(self, modality: str | None) -> list[Stack]:
        """Return the stacks of `modality`, or of all modalities for None.

        A single slice is included only if there is nothing else, so that its refusal states the cause.
        """
        stacks = [stack for stack in self.stacks if modality in (None, stack.series.modality)]
        return [stack for stack in stacks if len(stack.slices) > 1] or stacks[:1]

    def select_entry[Selected: Entry](
        self, kind: str, allowed: Sequence[Selected], preferred: Sequence[Selected], number: int | None, cause: str = ""
    ) -> Selected:
        """Return the selected entry, or raise an `InputError` that lists the choices.

        Args:
            kind: names what is required in messages, such as "MR volume".
            allowed: the entries that `number` may select.
            preferred: the candidates if `number` is None; there must be exactly one.
            number: the N of `PATH#N`, if the user gave one.
            cause: why there are several candidates, in place of "more than one `kind`".
        """
        if not allowed:
            kinds = {"4D-CT" if isinstance(entry, dict) else entry.series.modality for entry in self.entries}
            found = ", ".join(sorted({*kinds, *self.other_modalities}))
            raise InputError(f"{self.path} contains no {kind}{found and f', only {found}'}; pass a path that has one.")
        choices = {
            index: choice for index, entry in enumerate(self.entries, 1) for choice in allowed if choice is entry
        }
        if number in choices:
            return choices[number]
        if number is None and len(preferred) == 1:
            return preferred[0]
        cause = (cause or f"more than one {kind}") if number is None else f"no {kind} with the number {number}"
        raise make_ambiguous_path_error(
            self.path, cause, [f"{self.path}#{index}  {_describe_entry(entry)}" for index, entry in choices.items()]
        )

    def read_contours(self, header: Header, scan_layout: SliceLayout | None = None) -> Sourced[Segmentation]:
        """Read an RTSTRUCT or SEG onto `scan_layout` or, by default, onto the scan here that it references."""
        if scan_layout is None and (stack := self._find_referenced_scan(header)):
            scan_layout = stack.layout
        read = read_structure_set if header.series.modality == "RTSTRUCT" else read_segmentation_image
        return Sourced(read(header.path, scan_layout), get_contour_source(header))

    def _find_referenced_scan(self, header: Header) -> Stack | None:
        """Return the volume that `header` references, or else the only one in its frame of reference."""
        stacks = [stack for stack in self.stacks if len(stack.slices) > 1]
        if referenced := find_referenced_stacks(header, stacks):
            return referenced[0]
        frame_uid = header.series.frame_of_reference_uid
        in_frame = [stack for stack in stacks if stack.series.frame_of_reference_uid == frame_uid]
        return in_frame[0] if len(in_frame) == 1 else None


def read_dicom(
    path: Path | str, *, different_patients: bool = False, handled_modalities: Sequence[str] = ()
) -> Contents:
    """Read all volumes, 4D-CTs and contours at `path`. Raises `InputError` if none is usable.

    Args:
        path: a directory, which is searched recursively, or one file.
        different_patients: whether to accept files with different patient IDs.
        handled_modalities: modalities that the caller reads itself, such as "REG". They are not reported as skipped.
    """
    catalogue, contents = Catalogue.from_path(Path(path)), Contents()
    if not different_patients:
        sources = [stack.source for stack in catalogue.stacks]
        require_one_patient([*sources, *map(get_contour_source, catalogue.contours)])
    voxel_count = sum(math.prod(stack.slices[0].size) * len(stack.slices) for stack in catalogue.stacks)
    require_within_limit(voxel_count, MAX_TOTAL_VOXEL_COUNT, "voxels in all", path, "pass fewer series")

    @contextmanager
    def skip_on_error() -> Iterator[None]:
        try:
            yield
        except InputError as error:
            contents.skipped.append(str(error))

    for cycle in catalogue.cycles:
        with skip_on_error():
            name = make_unique_name("4D-CT", contents.four_d_cts)
            contents.four_d_cts[name] = dict(open_cycle(cycle, catalogue.path))
    phases = {stack for cycle in catalogue.cycles for stack in cycle.values()}
    volumes = [stack for stack in catalogue.stacks if stack not in phases]
    for stack in dict.fromkeys(stack for cycle in catalogue.cycles for stack in find_unmatched_phases(cycle, volumes)):
        contents.skipped.append(
            f"{format_entry_name(stack)} is labelled as a phase that the 4D-CT lacks, but does not match it and is not "
            "included."
        )
    # Referenced volumes come last, because a panel selects the last volume of the series that contours reference.
    subseries = [stack for stack in volumes if stack.is_subseries]
    referenced = {stack for header in catalogue.contours for stack in find_referenced_stacks(header, subseries)}
    for stack in sorted(volumes, key=referenced.__contains__):
        with skip_on_error():
            contents.volumes[make_unique_name(format_entry_name(stack), contents.volumes)] = read_stack(stack)
    for header in catalogue.contours:
        with skip_on_error():
            contours = catalogue.read_contours(header)
            contents.segmentations[make_unique_name(format_entry_name(header), contents.segmentations)] = contours
            contents.skipped.extend(contours.content.findings)
    if skipped_modalities := [name for name in catalogue.other_modalities if name not in handled_modalities]:
        contents.skipped.append(
            f"The {', '.join(skipped_modalities)} files in {path} were skipped, because they are neither "
            "slices of a volume nor contours."
        )
    if not (contents.volumes or contents.four_d_cts or contents.segmentations):
        raise InputError(next(iter(contents.skipped), f"{path} contains no DICOM files; choose another directory."))
    return contents


def read_stack(stack: Stack) -> Sourced[Image]:
    return Sourced(read_stack_image(stack), stack.source)


def open_cycle(cycle: Cycle, path: Path) -> Mapping[str, Sourced[Image]]:
    """Return a mapping that reads each phase of `cycle` on access. `path` is for error messages."""
    require_phase_count(path, len(cycle))
    require_voxel_count(path, max(math.prod(stack.layout.grid.shape) for stack in cycle.values()), len(cycle))
    return LazyMapping(cycle, lambda name: read_stack(cycle[name]))


def find_referenced_stacks(contour_header: Header, stacks: Sequence[Stack]) -> list[Stack]:
    """Return those of `stacks` that an RTSTRUCT or SEG references: by series and, among its volumes, by image."""
    candidates = [stack for stack in stacks if stack.series.uid == contour_header.referenced_series_uid]
    if len(candidates) < 2:
        return candidates

    def is_referenced(stack: Stack, images: set[tuple[str, int]]) -> bool:
        return any(
            (slice_.instance_uid, number) in images for slice_ in stack.slices for number in (slice_.frame_number, 0)
        )

    for images in read_referenced_images(contour_header.path):
        candidates = [stack for stack in candidates if is_referenced(stack, images)] or candidates
    return candidates


def make_ambiguous_path_error(path: Path, cause: str, choices: Sequence[str]) -> InputError:
    """Return the error for a `path` that contains `cause`, with one of `choices` on each further line."""
    return InputError("\n  ".join([f"{path} holds {cause}; choose by giving one of these paths:", *choices]))


def format_entry_name(entry: Stack | Header) -> str:
    """Return a name such as "MR 4 T1 vibe water", which does not identify the patient."""
    series = entry.series
    words = [series.modality, series.number, series.description]
    if isinstance(entry, Stack):
        is_phase_named = entry.phase_label == parse_phase_label(series.description) or "acquisition" in entry.variant
        words += [entry.variant, "" if is_phase_named or not entry.is_subseries else entry.phase_label]
        if entry.is_projection and not is_projection(series.description):
            words.append("projection")
    return " ".join(filter(None, words))


def _describe_entry(entry: Entry) -> str:
    if isinstance(entry, dict):
        first_phase = _describe_entry(next(iter(entry.values())))
        return f"4D-CT with the phases {', '.join(entry)}, the first being {first_phase}"
    if isinstance(entry, Header):
        return format_entry_name(entry)
    column_count, row_count = entry.slices[0].size
    return f"{format_entry_name(entry)} ({column_count} x {row_count} x {len(entry.slices)})"


def get_contour_source(header: Header) -> Source:
    """Return the source of the RTSTRUCT or SEG with that `header`."""
    series = header.series
    return Source(
        str(header.path.absolute()), series.uid, header.instance_uid, 0, series.modality, series.frame_of_reference_uid,
        series.patient_digest, header.referenced_series_uid, series.number,
    )  # fmt: skip
