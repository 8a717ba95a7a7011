"""Reading scans, 4D-CTs and contours in any format, from a file, a directory, or `DIRECTORY#N` for one DICOM entry."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tissueshift.core.errors import InputError
from tissueshift.core.image import Image
from tissueshift.core.provenance import Source
from tissueshift.core.segmentation import Segmentation
from tissueshift.core.spool import LazyMapping
from tissueshift.io.dicom.contents import (
    Catalogue,
    Sourced,
    find_referenced_stacks,
    format_entry_name,
    make_ambiguous_path_error,
    open_cycle,
    read_stack,
)
from tissueshift.io.dicom.cycles import Cycle, find_unmatched_phases, get_kind_prefix, label_phases
from tissueshift.io.dicom.datasets import is_dicom
from tissueshift.io.dicom.headers import Header, read_headers
from tissueshift.io.dicom.layout import SliceLayout
from tissueshift.io.dicom.stacks import Stack, find_stack
from tissueshift.io.images import IMAGE_SUFFIXES, read_image, read_volume_sequence, require_volumes_within_limits
from tissueshift.io.limits import require_phase_count
from tissueshift.io.paths import get_file_stem, has_suffix, list_visible_files, sanitize_file_name, split_selector
from tissueshift.io.phase_names import breathing_order, is_projection, parse_direction, parse_numbering
from tissueshift.io.segmentations import read_masks, read_segmentation

type Phases = Mapping[str, Sourced[Image]]

_CONTOUR_KIND = "RTSTRUCT or SEG"


class _CtSelection(NamedTuple):
    path: Path
    entry: Cycle | Stack | None  # None if `path` is a volume file in another format than DICOM


def read_scan(
    path: Path | str,
    modality: str | None = None,
    contours: Path | str | None = None,
    fallback_modality: str | None = None,
) -> Sourced[Image]:
    """Read one volume.

    Args:
        path: a volume file, a directory, or `DIRECTORY#N`.
        modality: restricts the DICOM series, such as "MR" or "CT".
        contours: the path of an RTSTRUCT or SEG. Among several DICOM volumes, the one that it references is read.
            By default, contours at `path` select among the volumes of a single series.
        fallback_modality: qualifies if there is no volume of `modality`, or if N selects one.
    """
    location, number = split_selector(Path(path))
    catalogue = _read_catalogue(location)
    if not catalogue:
        return Sourced(read_image(_find_single_volume_file(location, number)), None)
    volumes = catalogue.list_volumes(modality)
    fallbacks = catalogue.list_volumes(fallback_modality) if fallback_modality else []
    selected = catalogue.entries[number - 1 : number] if number else []
    if not volumes or any(stack is entry for stack in fallbacks for entry in selected):
        volumes = fallbacks
    preferred = volumes
    if number is None and len(volumes) > 1 and (contours or len({stack.series.uid for stack in volumes}) == 1):
        preferred = _find_contoured_volumes(Path(contours or location), volumes) or volumes
    return read_stack(catalogue.select_entry(f"{modality or 'CT or MR'} volume", volumes, preferred, number))


def read_phases(paths: Path | str | Iterable[Path | str]) -> tuple[Phases, list[str]]:
    """Read a 4D-CT or a single CT.

    Args:
        paths: a DICOM directory, a 4D file or a directory of phase files; or a file or directory for each phase.

    Returns:
        The phases in breathing order, under names that are valid file names; and the names of the excluded CTs.
    """
    phases, excluded_names = open_phases(paths)
    return dict(phases), excluded_names


def open_phases(paths: Path | str | Iterable[Path | str]) -> tuple[Phases, list[str]]:
    """Like `read_phases`, but a phase that has its own files is read on access."""
    selections, unselected_names = list[_CtSelection](), list[str]()
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path_selections, names = _select_cts(Path(path))
        selections += path_selections
        unselected_names += names
    if not selections:
        raise InputError("paths is empty; pass at least one CT.")
    phases, excluded_names = _open_selections(selections)
    return phases, list(dict.fromkeys([*excluded_names, *unselected_names]))


def name_sequence_phases(volumes: Sequence[tuple[str, Image]], name: Path | str) -> tuple[Phases, list[str]]:
    """Return the volumes of a 4D image as `read_phases` does, each named `phase_` and its index value.

    Args:
        volumes: each volume with its index value.
        name: the 4D image's file or name, for error messages.
    """
    cts = {sanitize_file_name(f"phase_{index_value}"): image for index_value, image in volumes}
    if len({phase_name.lower() for phase_name in cts}) < len(volumes):
        raise InputError(f"Two volumes of {name} have the same index value; each needs a unique one.")
    order, excluded_names = breathing_order(cts)
    return {phase_name: Sourced(cts[phase_name], None) for phase_name in order}, excluded_names


def read_contours(path: Path | str, scan: Sourced[Image] | None = None) -> Sourced[Segmentation]:
    """Read contours.

    Args:
        path: a label map, a .seg.nrrd, a directory of masks, an RTSTRUCT, a SEG, a DICOM directory or `DIRECTORY#N`.
        scan: the scan that they were drawn on, from `read_scan`. It selects among several DICOM contour files, and
            supplies the grid on which they are rasterized.
    """
    location, number = split_selector(Path(path))
    catalogue = _read_catalogue(location, for_contours=True)
    if not catalogue:
        if location.is_dir() and number is None:
            return Sourced(read_masks(_list_image_files(location), location), None)
        return Sourced(read_segmentation(_find_single_volume_file(location, number)), None)
    headers, source = catalogue.contours, scan.source if scan else None
    if not source:
        header = catalogue.select_entry(_CONTOUR_KIND, headers, headers, number)
        return catalogue.read_contours(header, SliceLayout.from_grid(scan.content.grid) if scan else None)
    on_series = [header for header in headers if header.referenced_series_uid == source.series_uid]
    in_frame = [header for header in headers if header.series.frame_of_reference_uid == source.frame_of_reference_uid]
    header = catalogue.select_entry(_CONTOUR_KIND, headers, on_series or in_frame or headers, number)
    if header not in on_series + in_frame:
        raise InputError(
            f"{header.path} was drawn in another frame of reference than the {source.modality} in {source.path}; "
            "pass the contours that were drawn on that scan."
        )
    return catalogue.read_contours(header, find_stack(source).layout)


def find_contoured_stack(
    contour_path: Path, scan_paths: Sequence[Path], other_paths: Sequence[Path], is_ct: bool
) -> Stack | None:
    """Return the DICOM volume that the RTSTRUCT or SEG at `contour_path` references, or None if there is none.

    Args:
        contour_path: a file, a directory or `DIRECTORY#N`. Several candidates raise an `InputError` that lists them.
        scan_paths: where the volume is expected. Contours that reference a volume there take precedence.
        other_paths: where else it may be.
        is_ct: whether only a CT is returned, and only if all of the contours at `contour_path` reference CTs.
    """
    if not (contours := _list_contour_headers(contour_path)):
        return None
    catalogue, headers = contours
    expected = [stack for path in scan_paths for stack in _list_volumes(path)]
    stacks = [
        *expected,
        *(stack for path in dict.fromkeys(other_paths) if path not in scan_paths for stack in _list_volumes(path)),
    ]
    stacks = [stack for stack in stacks if stack.series.modality == "CT" or not is_ct]
    referenced = {header: found[0] for header in headers if (found := find_referenced_stacks(header, stacks))}
    if not referenced or (is_ct and len(referenced) < len(headers)):
        return None
    preferred = [header for header, stack in referenced.items() if stack in expected] or headers
    if len({referenced.get(header) for header in preferred}) > 1:
        catalogue.select_entry(_CONTOUR_KIND, catalogue.contours, preferred, None)
    return referenced[preferred[0]]


def find_referenced_phase(contours: Source | None, phase_sources: Mapping[str, Source]) -> str | None:
    """Return the name of the one phase that the RTSTRUCT or SEG with the source `contours` references, or None."""
    names = [name for name, source in phase_sources.items() if contours and source.series_uid == contours.drawn_on]
    if contours and len(names) > 1:  # one series holds several phases
        stacks = {find_stack(phase_sources[name]): name for name in names}
        names = [stacks[stack] for stack in find_referenced_stacks(read_headers(Path(contours.path))[0], list(stacks))]
    return names[0] if len(names) == 1 else None


def holds_stack(path: Path, stack: Stack) -> bool:
    """Return whether the series of `stack` is among the DICOM volumes that `path` selects."""
    return any(other.series.uid == stack.series.uid for other in _list_volumes(path))


def is_contour_path(path: Path) -> bool:
    """Return whether `path` is for `read_contours`, as opposed to a mesh file."""
    location = split_selector(path)[0]
    return location.is_dir() or has_suffix(location, *IMAGE_SUFFIXES) or is_dicom(location)


def _read_catalogue(location: Path, for_contours: bool = False) -> Catalogue | None:
    """Return None if `location` has no DICOM files, or if they lack the required kind and it has other image files."""
    if not location.is_dir() and has_suffix(location, *IMAGE_SUFFIXES):
        return None
    catalogue = Catalogue.from_path(location)
    if catalogue.contours if for_contours else catalogue.stacks:
        return catalogue
    has_dicom = catalogue.entries or catalogue.other_modalities
    return catalogue if has_dicom and not _list_image_files(location) else None


def _find_contoured_volumes(contour_path: Path, volumes: Sequence[Stack]) -> list[Stack]:
    """Return those of `volumes` that an RTSTRUCT or SEG at `contour_path` references."""
    _, headers = _list_contour_headers(contour_path) or (None, [])
    return list(dict.fromkeys(stack for header in headers for stack in find_referenced_stacks(header, volumes)))


def _list_contour_headers(path: Path) -> tuple[Catalogue, list[Header]] | None:
    """Return the catalogue at `path` and the RTSTRUCT and SEG files that `path` selects, or None without DICOM."""
    location, number = split_selector(path)
    if not (catalogue := _read_catalogue(location, for_contours=True)):
        return None
    headers = catalogue.contours
    return catalogue, headers if number is None else [catalogue.select_entry(_CONTOUR_KIND, headers, headers, number)]


def _list_volumes(path: Path) -> list[Stack]:
    """Return the DICOM volumes at `path`; only the selected one if it is `DIRECTORY#N` of a volume."""
    location, number = split_selector(path)
    if not (catalogue := _read_catalogue(location)):
        return []
    selected = catalogue.entries[number - 1 : number] if number else []
    return [entry for entry in selected if isinstance(entry, Stack)] or catalogue.list_volumes(None)


def _list_image_files(location: Path) -> list[Path]:
    paths = list_visible_files(location) if location.is_dir() else []
    return [path for path in paths if has_suffix(path, *IMAGE_SUFFIXES)]


def _exclude_segmentations(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if not has_suffix(path, ".seg.nrrd")]


def _find_volume_files(location: Path, number: int | None) -> list[Path]:
    """Return the volume files at a `location` that is not DICOM: the file itself, or those in the directory."""
    if number is not None:
        raise InputError(f"{location} contains no DICOM series to select; pass the file itself, without #{number}.")
    paths = _list_image_files(location)
    if location.is_dir() and not paths:
        raise InputError(f"{location} contains no DICOM, NRRD, NIfTI or MHA files; pass a directory that does.")
    return paths or [location]


def _find_single_volume_file(location: Path, number: int | None) -> Path:
    paths = _find_volume_files(location, number)
    if len(paths) > 1:
        raise make_ambiguous_path_error(location, "more than one volume", list(map(str, paths)))
    return paths[0]


def _select_cts(path: Path) -> tuple[list[_CtSelection], list[str]]:
    """Return the CTs that `path` selects, and the names of the other DICOM CTs there."""
    location, number = split_selector(path)
    catalogue = _read_catalogue(location)
    if not catalogue:
        paths = _find_volume_files(location, number)
        return [_CtSelection(file_path, None) for file_path in _exclude_segmentations(paths) or paths], []
    volumes = catalogue.list_volumes("CT")
    allowed: list[Cycle | Stack] = [*catalogue.cycles, *volumes]
    non_projections = [stack for stack in volumes if not stack.is_projection]
    preferred: Sequence[Cycle | Stack] = catalogue.cycles or non_projections or volumes
    cause = ""
    if len(catalogue.cycles) == 1 and (unmatched := find_unmatched_phases(catalogue.cycles[0], catalogue.stacks)):
        preferred = [*preferred, *unmatched]
        cause = (
            f"a 4D-CT and {', '.join(map(format_entry_name, unmatched))}, labelled as a phase that the 4D-CT lacks but "
            "with another geometry or frame of reference"
        )
    entry = catalogue.select_entry("CT", allowed, preferred, number, cause)
    if number is not None:
        return [_CtSelection(location, entry)], []
    file_stems = map(get_file_stem, _exclude_segmentations(_list_image_files(location)))
    numbering = parse_numbering(breathing_order(file_stems)[0])
    if isinstance(entry, Stack) and numbering and numbering.kind != "index" and len(numbering.phases) > 1:
        raise InputError(
            f"{location} contains a single DICOM CT and the phase files {', '.join(numbering.phases)}; "
            f"pass the phase files, or {location}#{catalogue.entries.index(entry) + 1} for the DICOM CT."
        )
    selected_stacks = list(entry.values()) if isinstance(entry, dict) else [entry]
    unselected_names = [format_entry_name(stack) for stack in volumes if stack not in selected_stacks]
    return [_CtSelection(location, entry)], unselected_names


def _open_selections(selections: Sequence[_CtSelection]) -> tuple[Phases, list[str]]:
    """Return the phases in breathing order, and the names of the averages and projections among `selections`."""
    first_path, first_entry = selections[0]
    if len(selections) == 1 and isinstance(first_entry, dict):
        return open_cycle(first_entry, first_path), []
    if len(selections) == 1 and first_entry is None:
        return _read_phases_from_file(first_path)
    volumes = list[tuple[Path, Stack | None]]()
    for path, entry in selections:
        if isinstance(entry, dict):
            raise InputError(f"{path} contains a whole 4D-CT, which cannot be combined with other CTs; pass it alone.")
        volumes.append((path, entry))
    cts = dict(zip(_name_phases(volumes), volumes, strict=True))
    excluded = [name for name, (_, stack) in cts.items() if is_projection(name) or (stack and stack.is_projection)]
    if len(cts) == 1:  # an average that is passed alone is the CT to map onto
        order, excluded = list(cts), []
    elif not (order := breathing_order(name for name in cts if name not in excluded)[0]):
        raise InputError(
            f"{', '.join(excluded)} are averages or projections, not phases; pass the phases, or only one of these."
        )
    require_phase_count(f"The CT at {first_path}", len(order))
    require_volumes_within_limits([path for path, stack in map(cts.__getitem__, order) if not stack])
    stacks = {name: stack for name in order if (stack := cts[name][1])}
    dicom_phases = open_cycle(stacks, first_path) if stacks else {}
    return LazyMapping(order, lambda name: dicom_phases.get(name) or Sourced(read_image(cts[name][0]), None)), excluded


def _read_phases_from_file(path: Path) -> tuple[Phases, list[str]]:
    """Read a 3D or 4D file."""
    volumes = read_volume_sequence(path)
    if len(volumes) == 1:
        return {sanitize_file_name(get_file_stem(path)): Sourced(volumes[0][1], None)}, []
    return name_sequence_phases(volumes, path)


def _name_phases(volumes: Sequence[tuple[Path, Stack | None]]) -> list[str]:
    """Return unique names: phase labels and file names or, if those repeat, series numbers and directory names."""
    # A DICOM directory is often named after the patient, so a series is named by its number instead.
    fallback_names = [
        f"series_{stack.series.number}" if stack else path.resolve().parent.name for path, stack in volumes
    ]
    stacks = [stack for _, stack in volumes if stack and not stack.is_projection]
    labels, prefix = label_phases(stacks), get_kind_prefix(stacks)
    if labels:  # beside numbered phases, a series such as "Max Inhale" is named by its direction
        extremes = {"In": "inhale", "Ex": "exhale", "": ""}
        labels = {stack: labels.get(stack) or extremes[parse_direction(stack.series.description)] for stack in stacks}
    preferred_names = [
        (labels.get(stack, stack.phase_label) or fallback_name) if stack else get_file_stem(path)
        for (path, stack), fallback_name in zip(volumes, fallback_names, strict=True)
    ]
    for names in (preferred_names, fallback_names):
        if len({sanitize_file_name(name).lower() for name in names}) == len(names):
            return [sanitize_file_name(prefix + name) for name in names]
    raise InputError(
        f"Two CTs have the same name among {', '.join(preferred_names)}; pass each phase once, under a unique name."
    )
