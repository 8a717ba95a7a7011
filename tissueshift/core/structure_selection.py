"""Selecting the structures of a segmentation by name or by label value."""

from collections.abc import Sequence
from dataclasses import replace

from tissueshift.core.errors import InputError
from tissueshift.core.names import normalize_structure_name
from tissueshift.core.segmentation import Segmentation


def find_structure_indices(contours: Segmentation, name: str) -> list[int]:
    """Return the indices of the segments that `name` denotes.

    An exact name takes precedence over one that differs in case and separators, and that over a label value.
    """
    segments = list(enumerate(contours.segments))
    normalized = normalize_structure_name(name)
    return (
        [index for index, segment in segments if segment.name == name]
        or [index for index, segment in segments if normalize_structure_name(segment.name) == normalized]
        or [index for index, segment in segments if str(segment.value) == name.strip()]
    )


def format_structure_names(contours: Segmentation) -> str:
    """Return the quoted names of the segments of `contours`, for a message."""
    return ", ".join(f"'{segment.name}'" for segment in contours.segments) or "no structures"


def select_structures(contours: Segmentation, names: Sequence[str], label: str) -> Segmentation:
    """Return the segments of `contours` that `names` denote, in their original order; all of them without `names`.

    Findings and notes that concern only other segments are dropped. `label` names the parameter in an `InputError`.
    """
    if not names:
        return contours
    indices = {name: find_structure_indices(contours, name) for name in names}
    if unknown := [f"'{name}'" for name, found in indices.items() if not found]:
        raise InputError(
            f"{label} names {', '.join(unknown)}, but the structures are {format_structure_names(contours)}."
        )
    selected = tuple(contours.segments[index] for index in sorted(set().union(*indices.values())))

    def is_relevant(sentence: str) -> bool:
        named = [segment for segment in contours.segments if f"'{segment.name}'" in sentence]
        return not named or any(segment in selected for segment in named)

    findings, notes = (tuple(filter(is_relevant, sentences)) for sentences in (contours.findings, contours.notes))
    return replace(contours, segments=selected, findings=findings, notes=notes)


def select_roi(roi: Segmentation, names: Sequence[str]) -> Segmentation:
    """Return the structures of `roi` that `names` denote. Raises `InputError` if they enclose no volume."""
    selected = select_structures(roi, names, "roi_structures (--roi-structures)")
    if not selected.volumetric_segments:
        raise InputError("The region of interest (--roi) is empty; pass a mask with at least one structure.")
    return selected
