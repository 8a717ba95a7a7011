"""The user's corrections of mapped contours: finding them, spreading them to other phases, and keeping them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.masks import resample_mask
from tissueshift.core.segmentation import Segment, Segmentation
from tissueshift.scene.contour_phases import Phase, list_input_cts, list_phases, match_phases, read_state, write_state
from tissueshift.scene.contour_structures import Structure, list_structures, read_phase_grid
from tissueshift.scene.reading import encode_transform_node, read_table_rows
from tissueshift.scene.results import PublishedResult
from tissueshift.scene.runtime import Node, set_attribute
from tissueshift.scene.writing import write_segment
from tissueshift.worker.messages import TransferContours, TransferTarget

# Each holds digests by phase name and structure key: of what the job computed, and of what was spread to a phase.
_MAPPED_ATTRIBUTE, _SPREAD_ATTRIBUTE = "MappedContours", "SpreadContours"
_RUN_ATTRIBUTE = "RunContours"  # by structure key: the digest of all phases when the run was complete
_CENTROID_COLUMNS = ("centroid_l_mm", "centroid_p_mm", "centroid_s_mm")


def track_corrections(result: PublishedResult, may_be_edited: bool = False) -> None:
    """Record the present contours of `result` as those that the job computed.

    If `may_be_edited` is set, a contour is left out unless its volume and centroid are those of the motion table.
    """
    rows = read_table_rows(result.nodes.get("motion"), "structure", "phase", "volume_ml", *_CENTROID_COLUMNS)
    measures = {(row.pop("structure"), row.pop("phase")): list(row.values()) for row in rows}
    structures, mapped = list_structures(result), dict[str, dict[str, str]]()
    for phase in list_phases(result):
        for structure in structures:
            expected = measures.get((structure.original_name, phase.name))
            if not may_be_edited or (expected and _has_measures(_read_segment(structure, phase), expected)):
                mapped.setdefault(phase.name, {})[structure.key] = structure.compute_phase_digest(phase.name)
    write_state(result, _MAPPED_ATTRIBUTE, mapped)
    write_state(result, _SPREAD_ATTRIBUTE, {})
    write_state(result, _RUN_ATTRIBUTE, {} if may_be_edited else _compute_digests(result))


def has_edits_since_run(result: PublishedResult) -> bool:
    """Return whether the voxels of any contour have changed since `result` was computed."""
    return bool(read_state(result, _RUN_ATTRIBUTE) != _compute_digests(result))


def list_corrections(result: PublishedResult, include_spread: bool = False) -> dict[str, list[Structure]]:
    """Return, by phase name, the structures that the user has drawn or corrected on that phase.

    With `include_spread`, those that were spread to it from another phase are included.
    """
    attributes = [_MAPPED_ATTRIBUTE] if include_spread else [_MAPPED_ATTRIBUTE, _SPREAD_ATTRIBUTE]
    baselines = [read_state(result, attribute) or {} for attribute in attributes]
    structures, corrections = list_structures(result), dict[str, list[Structure]]()
    for name in (phase.name for phase in list_phases(result)):
        for structure in structures:
            known_digests = ["", *(baseline.get(name, {}).get(structure.key) for baseline in baselines)]
            if structure.compute_phase_digest(name) not in known_digests:
                corrections.setdefault(name, []).append(structure)
    return corrections


def read_guiding_options(result: PublishedResult, names: Collection[str], cts: Sequence[Node]) -> dict[str, Any]:
    """Return the options with which the corrections of `result` guide a run that maps the structures `names` to `cts`.

    They are `corrections`, which include the contours that were spread, and `spread_names`.
    """
    manual, edited = list_corrections(result), list_corrections(result, include_spread=True)
    corrections, spread_names = {}, {}
    for phase_name, phase in match_phases(result, cts).items():
        segments = [
            replace(_read_segment(structure, phase), name=structure.original_name)
            for structure in edited.get(phase.name, ())
            if structure.original_name is not None and structure.original_name in names
        ]
        if volumetric := tuple(segment for segment in segments if segment.volume_ml):
            manual_names = [structure.original_name for structure in manual.get(phase.name, ())]
            corrections[phase_name] = Segmentation(volumetric, read_phase_grid(phase))
            spread_names[phase_name] = [segment.name for segment in volumetric if segment.name not in manual_names]
    return {"corrections": corrections, "spread_names": spread_names} if corrections else {}


def copy_corrections(previous: PublishedResult, result: PublishedResult, were_guiding: bool) -> None:
    """Write the corrections of `previous` to those phases of the new `result` that have the same CT.

    If they `were_guiding` the new run, they do not count as edits since that run.
    """
    manual, edited = list_corrections(previous), list_corrections(previous, include_spread=True)
    keys = {structure.original_name: structure.key for structure in list_structures(result)}
    previous_phases = match_phases(previous, list_input_cts(result))
    mapped = read_state(result, _MAPPED_ATTRIBUTE)
    for phase in list_phases(result):
        if not (source := previous_phases.get(phase.name)):
            continue
        manual_keys = [structure.key for structure in manual.get(source.name, ())]
        for structure in edited.get(source.name, ()):
            if structure.original_name is None or structure.original_name in keys:
                key = keys.get(structure.original_name, structure.key)
                segment = replace(_read_segment(structure, source), segment_id=key)
                _write_segments(result, phase, [segment], is_spread=structure.key not in manual_keys)
                # A guided run reproduces the correction exactly. It stays one, so the next run keeps this result too.
                mapped[phase.name].pop(key, None)
                set_attribute(result.nodes.get("sequence") or phase.contours, "Fingerprint", "edited")
    write_state(result, _MAPPED_ATTRIBUTE, mapped)
    if were_guiding:
        write_state(result, _RUN_ATTRIBUTE, _compute_digests(result))


def plan_spreading(result: PublishedResult, phase: Phase) -> dict[str, list[Structure]]:
    """Return, by the name of each other phase, the corrected structures of `phase` that replace its own.

    A phase keeps a structure that was corrected on it too. Raises `InputError` if there is nothing to replace.
    """
    corrections, phases = list_corrections(result), list_phases(result)
    if len(phases) < 2:
        raise InputError("The result has only one phase.")
    if phase.name not in corrections:
        raise InputError(f"No contour has been corrected on {phase.name}.")
    if not all(other.transform for other in phases):
        raise InputError("A transform of the result has been deleted; run again.")
    plan = {}
    for other in phases:
        kept_keys = [structure.key for structure in corrections.get(other.name, ())]
        if structures := [structure for structure in corrections[phase.name] if structure.key not in kept_keys]:
            plan[other.name] = structures
    if not plan:
        raise InputError(f"Every other phase has its own correction of the structures corrected on {phase.name}.")
    return plan


def create_transfer_request(result: PublishedResult, phase: Phase) -> TransferContours:
    """Return the request that moves the corrections of `phase` to the other phases, as `plan_spreading` lists them."""
    plan = plan_spreading(result, phase)
    segments = tuple(_read_segment(structure, phase) for structure in list_corrections(result)[phase.name])
    targets = {
        other.name: TransferTarget(
            encode_transform_node(other.transform), read_phase_grid(other), [item.key for item in plan[other.name]]
        )
        for other in list_phases(result)
        if other.name in plan
    }
    contours = Segmentation(segments, read_phase_grid(phase))
    return TransferContours(contours, encode_transform_node(phase.transform), targets)


def write_transferred_contours(result: PublishedResult, transferred: Mapping[str, Segmentation]) -> None:
    """Write the response to `create_transfer_request`. Contours that the user has corrected meanwhile are kept."""
    corrections = list_corrections(result)
    for phase in list_phases(result):
        if contours := transferred.get(phase.name):
            kept_keys = [structure.key for structure in corrections.get(phase.name, ())]
            segments = [segment for segment in contours.segments if segment.segment_id not in kept_keys]
            _write_segments(result, phase, segments, is_spread=True)


def _write_segments(result: PublishedResult, phase: Phase, segments: list[Segment], is_spread: bool) -> None:
    """Replace the structures of `phase` whose keys are the IDs of `segments`."""
    existing = {
        item.key: item.segments[phase.name][1] for item in list_structures(result) if phase.name in item.segments
    }
    segmentation = phase.contours.GetSegmentation()
    for segment in segments:
        segment_id, *duplicate_ids = existing.get(segment.segment_id, [segment.segment_id])
        write_segment(segmentation, segment_id, segment, read_phase_grid(phase))
        for duplicate_id in duplicate_ids:
            segmentation.RemoveSegment(duplicate_id)
    (result.nodes.get("sequence") or phase.contours).StorableModified()
    if is_spread:
        spread, keys = read_state(result, _SPREAD_ATTRIBUTE), [segment.segment_id for segment in segments]
        digests = {
            item.key: item.compute_phase_digest(phase.name) for item in list_structures(result) if item.key in keys
        }
        write_state(result, _SPREAD_ATTRIBUTE, spread | {phase.name: spread.get(phase.name, {}) | digests})


def _compute_digests(result: PublishedResult) -> dict[str, str]:
    return {structure.key: structure.compute_digest() for structure in list_structures(result)}


def _read_segment(structure: Structure, phase: Phase) -> Segment:
    """Return `structure` on a window of the grid of `phase`."""
    grid = read_phase_grid(phase)
    segment = structure.read_phase_segment(phase.name, grid)
    return segment if _is_window(segment.mask.grid, grid) else replace(segment, mask=resample_mask(segment.mask, grid))


def _is_window(window: Grid, grid: Grid) -> bool:
    start = grid.to_index(window.origin).round()
    stop = start + window.size
    return bool(grid.window(start, stop).matches(window) and (start >= 0).all() and (stop <= grid.size).all())


def _has_measures(segment: Segment, expected: list[float]) -> bool:
    """`expected` is the volume in ml and the centroid in LPS mm, with the six digits that a saved table keeps."""
    if not segment.volume_ml:
        return not expected[0]
    return bool(np.allclose([segment.volume_ml, *segment.centroid], expected, rtol=2e-5, atol=2e-4))
