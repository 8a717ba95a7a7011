"""Matching the structures that were drawn on a CT with the contours that are propagated."""

from collections.abc import Sequence

from tissueshift.contour.checks import compute_fraction_outside
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.names import normalize_structure_name
from tissueshift.core.segmentation import Segment, Segmentation, make_label_name
from tissueshift.core.slice_interpolation import fill_sparse_segments
from tissueshift.core.structure_selection import find_structure_indices, format_structure_names


def match_structures(
    contours: Segmentation,
    ct_contours: Segmentation,
    ct_grid: Grid,
    pairs: Sequence[str] = (),
    contoured_name: str = "MR",
) -> dict[int, Segment]:
    """Return the structures of `ct_contours` on `ct_grid`, by the index of the same structure in `contours`.

    Raises `InputError` if none matches, or if a match is ambiguous or outside the CT.

    Args:
        contours: the structures that are propagated.
        ct_contours: the structures that were drawn on the CT.
        ct_grid: the grid of that CT.
        pairs: "NAME=CT_NAME" items. The other structures match by name or, if either side is a plain label map, by
            label value.
        contoured_name: how a message refers to the image of `contours`.
    """
    ct_contours = fill_sparse_segments(ct_contours)
    listing = (
        f"The {contoured_name} has {format_structure_names(contours)}; "
        f"the CT has {format_structure_names(ct_contours)}."
    )
    paired = dict[int, int]()
    for pair in dict.fromkeys(pairs):
        index, ct_index = _parse_pair(pair, contours, ct_contours, listing)
        if paired.setdefault(index, ct_index) != ct_index:
            raise InputError(f"pair (--pair) gives '{contours.segments[index].name}' two partners; give it one.")
    indices = _match_remaining(contours, ct_contours, paired) | paired
    if not indices:
        raise InputError(
            f"No structure is drawn on both the {contoured_name} and the CT. {listing} Give corresponding structures "
            "the same name or label value, or pair them with --pair NAME=CT_NAME."
        )
    resampled, matches = ct_contours.resample(ct_grid).segments, {}
    for index, ct_index in sorted(indices.items()):
        segment, matches[index] = ct_contours.segments[ct_index], resampled[ct_index]
        if not matches[index].volume_ml or compute_fraction_outside(ct_grid, segment.interior_points) > 0.5:
            raise InputError(f"'{segment.name}' lies outside the CT; pass the contours that were drawn on the CT.")
    return matches


def _parse_pair(pair: str, contours: Segmentation, ct_contours: Segmentation, listing: str) -> tuple[int, int]:
    """Return the indices of the two structures that `pair` names. A name may itself contain an equals sign."""
    for position in (position for position, character in enumerate(pair) if character == "="):
        sides = (contours, pair[:position]), (ct_contours, pair[position + 1 :])
        indices, ct_indices = (
            [index for index in find_structure_indices(side, name) if side.segments[index].volume_ml]
            for side, name in sides
        )
        if len(indices) == len(ct_indices) == 1:
            return indices[0], ct_indices[0]
    raise InputError(
        f"pair (--pair) takes NAME=CT_NAME, each the name of one structure with a volume; got '{pair}'. {listing}"
    )


def _match_remaining(contours: Segmentation, ct_contours: Segmentation, paired: dict[int, int]) -> dict[int, int]:
    """Return the index in `ct_contours` by the index in `contours`, for the structures that are not `paired`."""
    match_by_value = _is_label_map(contours) or _is_label_map(ct_contours)
    if match_by_value and paired:  # pairs show that the two sides do not share their label values
        return {}
    keys, ct_keys = (
        [segment.value if match_by_value else normalize_structure_name(segment.name) for segment in segments]
        for segments in (contours.segments, ct_contours.segments)
    )
    matches = {}
    for ct_index, (key, segment) in enumerate(zip(ct_keys, ct_contours.segments, strict=True)):
        if not segment.volume_ml or key not in keys or not contours.segments[keys.index(key)].volume_ml:
            continue
        if keys.index(key) in paired or ct_index in paired.values():
            continue
        if keys.count(key) > 1 or ct_keys.count(key) > 1:
            raise InputError(f"More than one structure matches '{segment.name}'; give each a unique name.")
        matches[keys.index(key)] = ct_index
    return matches


def _is_label_map(contours: Segmentation) -> bool:
    return all(segment.name == make_label_name(segment.value) for segment in contours.segments)
