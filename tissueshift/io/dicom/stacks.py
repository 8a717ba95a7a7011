"""Grouping slices into stacks, one for each volume. A series may have several phases, contrasts or acquisitions."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from tissueshift.core.errors import InputError
from tissueshift.io.dicom.headers import Header, Series, Slice, read_headers
from tissueshift.io.dicom.layout import (
    HEADER_PRECISION_MM,
    SliceLayout,
    build_enclosing_grid,
    cluster_heights,
    compute_normal,
    compute_uniform_spacing,
    snap_to_indices,
)
from tissueshift.io.dicom.source import Source
from tissueshift.io.limits import require_voxel_count
from tissueshift.io.phase_names import breathing_order, parse_numbers

POSITION_TOLERANCE_MM = 0.02
MAX_SLICE_GAP_MM = 20.0
MIN_PHASE_COVERAGE = 0.8  # the fraction of a series' slice positions that a volume needs to be numbered as a phase
MAX_JUNCTION_SLICES = 2  # that two consecutive blocks of one volume may have in common

# Keys of `Slice.tags`, in order of precedence. The values format the name of a volume.
_CONTRAST_TAGS = {
    "image_type": "{}",
    "component": "{}",
    "echo_time": "TE {} ms",
    "echo_number": "echo {}",
    "inversion_time": "TI {} ms",
    "b_value": "b={}",
    "tube_voltage": "{} kV",
    "kernel": "{}",
}
_PHASE_TAGS = ("respiratory_phase", "described_phase", "commented_phase")
_TEMPORAL_TAGS = ("cardiac_phase", "temporal_position", "trigger_time")
_ORDER_TAGS = ("stack", "acquisition", "acquisition_time", "instance")
_NAMING_TAGS = _CONTRAST_TAGS | {"stack": "stack {}", "acquisition": "acquisition {}"}
_IMAGE_TYPE_NAMES = {
    "W": "water", "WATER": "water", "F": "fat", "FAT": "fat", "IP": "in-phase", "IN_PHASE": "in-phase",
    "OP": "opposed-phase", "OPP_PHASE": "opposed-phase", "OUT_PHASE": "opposed-phase", "OUT_OF_PHASE": "opposed-phase",
    "M": "magnitude", "P": "phase",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Stack:
    """The slices of one volume."""

    series: Series
    slices: tuple[Slice, ...]  # ascending along their normal
    phase_label: str  # as `parse_phase_label` returns it
    is_subseries: bool = False  # whether its series has several volumes
    variant: str = ""  # what distinguishes it within that series, such as "water" or "b=800"

    @property
    def is_projection(self) -> bool:
        return self.slices[0].is_projection

    @cached_property
    def source(self) -> Source:
        first, series = self.slices[0], self.series
        path = str(Path(os.path.commonpath([slice_.path for slice_ in self.slices])).absolute())
        return Source(
            path, series.uid, first.instance_uid, first.frame_number, series.modality, series.frame_of_reference_uid,
            series.patient_digest, series_number=series.number,
        )  # fmt: skip

    @cached_property
    def layout(self) -> SliceLayout:
        """The grid of the volume. Raises `InputError` if the slices do not form one."""
        first, name = self.slices[0], f"The {self.series.modality} in {self.source.path}"
        if len(self.slices) < 2:
            raise InputError(f"{name} is a single slice; pass the directory that contains the whole series.")
        positions = np.array([slice_.position for slice_ in self.slices])
        heights = positions @ compute_normal(first.axes)
        gaps = np.diff(heights)
        if gaps.min() <= POSITION_TOLERANCE_MM:
            raise InputError(
                f"{name} has several slices at one position, and no attribute assigns them to phases or echoes; "
                "export one series for each."
            )
        if gaps.max() > (max_gap_mm := max(MAX_SLICE_GAP_MM, 1.5 * gaps.min())):
            raise InputError(
                f"{name} has a gap of {gaps.max():.0f} mm between slices (limit: {max_gap_mm:.0f} mm); "
                "add the missing files."
            )
        corners = np.vstack([positions, positions + first.axes @ np.subtract(first.size, 1)])
        grid = build_enclosing_grid(corners, first.axes, compute_uniform_spacing(heights), positions[0])
        require_voxel_count(name, math.prod(grid.shape))
        return SliceLayout(grid, snap_to_indices(grid, positions)[:, 2])


def group_into_stacks(headers: Iterable[Header]) -> list[Stack]:
    """Return the stacks of `headers`, by series number.

    Slices that no attribute distinguishes stay in one stack, whose `layout` then raises `InputError`.
    """
    stacks = []
    for series_headers in group_by(headers, lambda header: (header.series.uid, header.series.patient_digest)).values():
        series_by_path = {header.path: header.series for header in series_headers}
        for slices in _group_parallel_slices(slice_ for header in series_headers for slice_ in header.slices):
            volumes = _VolumeSplitter(slices).split_all()
            variants = _name_variants([volume for volume, _ in volumes])
            for (volume, phase_label), variant in zip(volumes, variants, strict=True):
                series = series_by_path[volume[0].path]
                stacks.append(Stack(series, tuple(volume), phase_label, len(volumes) > 1, variant))
    return sorted(stacks, key=lambda stack: (parse_numbers(stack.series.number), stack.series.uid))


def find_stack(source: Source) -> Stack:
    """Return the stack that `source` identifies. Raises `InputError` if its files are no longer at `source.path`."""
    headers = read_headers(Path(source.path)) if Path(source.path).exists() else []
    for stack in group_into_stacks(header for header in headers if header.series.uid == source.series_uid):
        # Slicer's DICOM module may load a part of a stack, so the source need not name its first slice.
        if (source.instance_uid, source.frame_number) in (
            (item.instance_uid, item.frame_number) for item in stack.slices
        ):
            return stack
    raise InputError(f"The {source.modality} series is no longer in {source.path}; restore it, or import it again.")


def group_by[Item, Key: Hashable](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Return `items` grouped by `key`, in their order. An absent key has an empty list."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _group_parallel_slices(slices: Iterable[Slice]) -> Iterator[list[Slice]]:
    """Yield groups of one size and orientation, since a series may also contain a scout view."""
    for remaining in group_by(slices, lambda slice_: (slice_.size, slice_.is_projection)).values():
        while remaining:
            is_parallel = abs(np.array([slice_.axes for slice_ in remaining]) - remaining[0].axes).max((1, 2)) < 1e-3
            yield list(itertools.compress(remaining, is_parallel))
            remaining = list(itertools.compress(remaining, ~is_parallel))


class _VolumeSplitter:
    """Splits parallel slices into volumes. Every list of slices in its methods ascends along the normal."""

    def __init__(self, slices: Sequence[Slice]) -> None:
        heights = np.array([slice_.position for slice_ in slices]) @ compute_normal(slices[0].axes)
        self.heights = dict(zip(slices, heights.tolist(), strict=True))
        self.plane_indices = dict(zip(slices, cluster_heights(heights, POSITION_TOLERANCE_MM).tolist(), strict=True))

    def split_all(self) -> list[tuple[list[Slice], str]]:
        """Return the slices and the phase label of each volume."""
        planes = self.plane_indices
        return self._split(sorted(planes, key=lambda slice_: (planes[slice_], _get_sort_key(slice_, "instance"))))

    def _split(self, slices: list[Slice], phase_label: str | None = None) -> list[tuple[list[Slice], str]]:
        """Split by the first tag that separates volumes, recursively. `phase_label` is from an earlier split."""
        for tag in (*_CONTRAST_TAGS, *_PHASE_TAGS, *_TEMPORAL_TAGS, *_ORDER_TAGS):
            groups = group_by(slices, lambda slice_, tag=tag: _get_tag_value(slice_, tag))  # type: ignore[misc]
            if len(groups) == 1 or (tag == "instance" and len(groups) < len(slices)):
                continue
            if tag in _PHASE_TAGS:
                parts = [groups[label] for label in breathing_order(groups)[0]]
            else:
                parts = sorted(groups.values(), key=lambda part: _get_sort_key(part[0], tag))
            if tag in _ORDER_TAGS:
                # The second pass joins blocks that were not acquired in one direction.
                parts = self._join_blocks(self._join_blocks(parts, keep_direction=True), keep_direction=False)
                slices = parts[0] if len(parts) == 1 else slices
            if len(parts) > 1 and self._are_separate_volumes(parts, slices, tag):
                labels = [phase_label] * len(parts) if phase_label else self._label_phases(parts, slices, tag)
                labelled_parts = zip(parts, labels, strict=True)
                return [volume for part, label in labelled_parts for volume in self._split(part, label)]
        return [(slices, slices[0].phase_label if phase_label is None else phase_label)]

    def _label_phases(self, parts: list[list[Slice]], slices: list[Slice], tag: str) -> Sequence[str | None]:
        """Return a phase label for each of the `parts` into which `tag` splits `slices`; None defers to its slices."""
        values = [_get_tag_value(part[0], tag) for part in parts]
        if tag in _CONTRAST_TAGS:
            return [None] * len(parts)
        if tag in _PHASE_TAGS:
            slice_labels = [part[0].phase_label for part in parts]
            return slice_labels if len(set(slice_labels)) == len(parts) else values
        if tag == "cardiac_phase" and all(values):
            return [f"{value}%" for value in values]
        if tag == "temporal_position" and all(values):  # a missing position remains visible as a gap
            return [f"T{int(value) - int(values[0])}" for value in values]
        min_count = MIN_PHASE_COVERAGE * self._count_planes(slices)
        are_complete = all(self._count_planes(part) >= min_count for part in parts)
        return [f"T{index}" if are_complete else "" for index in range(len(parts))]

    def _join_blocks(self, blocks: list[list[Slice]], keep_direction: bool) -> list[list[Slice]]:
        """Append each block to the previous one if it continues that volume, dropping the overlapping slices."""
        runs, direction = [blocks[0]], 0
        for block in blocks[1:]:
            run = runs[-1]
            min_index, max_index = self.plane_indices[run[0]], self.plane_indices[run[-1]]
            above = [slice_ for slice_ in block if self.plane_indices[slice_] > max_index]
            below = [slice_ for slice_ in block if self.plane_indices[slice_] < min_index]
            overlap_count, shorter_count = len(block) - len(above) - len(below), min(len(run), len(block))
            # Axial scans with a wide detector overlap more, at each of their couch positions.
            max_overlap_count = max(MAX_JUNCTION_SLICES, shorter_count // 4 if len(blocks) > 2 else 0)
            step = bool(above) - bool(below)
            is_reversal = keep_direction and step * direction < 0
            if step and not is_reversal and overlap_count <= max_overlap_count and 2 * overlap_count < shorter_count:
                runs[-1], direction = [*below, *run, *above], step
            else:
                runs.append(block)
                direction = 0
        return runs

    def _are_separate_volumes(self, parts: list[list[Slice]], slices: list[Slice], tag: str) -> bool:
        """Return false if `parts` are blocks or interleaved packages of one volume, or `tag` merely varies by slice."""
        extents = sorted((self.plane_indices[part[0]], self.plane_indices[part[-1]]) for part in parts)
        if sum(map(self._count_planes, parts)) > self._count_planes(slices):
            return extents[-1][0] <= min(max_index for _, max_index in extents)
        if all(lower[1] < upper[0] for lower, upper in itertools.pairwise(extents)):
            return False
        if min(map(self._count_planes, parts)) < 2:
            return False
        if nominal_spacing_mm := max(slice_.nominal_spacing_mm for slice_ in slices):
            # A single package has gaps between its slices.
            return all(np.median(self._compute_spacings(part)) < 1.5 * nominal_spacing_mm for part in parts)
        order = [_get_sort_key(slice_, "instance") for slice_ in slices]
        is_monotonic = order in (sorted(order), sorted(order, reverse=True))
        is_uniform = np.ptp(self._compute_spacings(slices)) <= HEADER_PRECISION_MM
        return tag not in ("trigger_time", "acquisition_time", "instance") and not (is_monotonic and is_uniform)

    def _count_planes(self, slices: list[Slice]) -> int:
        return len({self.plane_indices[slice_] for slice_ in slices})

    def _compute_spacings(self, slices: list[Slice]) -> np.ndarray:
        return np.diff(list({self.plane_indices[slice_]: self.heights[slice_] for slice_ in slices}.values()))


def _get_tag_value(slice_: Slice, tag: str) -> str:
    return f"{slice_.instance_number} {slice_.frame_number}" if tag == "instance" else slice_.tags[tag]


def _get_sort_key(slice_: Slice, tag: str) -> tuple[list[float], str]:
    if tag == "instance":
        return [slice_.instance_number, slice_.frame_number], ""
    return parse_numbers(slice_.tags[tag]), slice_.tags[tag]


def _name_variants(volumes: list[list[Slice]]) -> list[str]:
    """Name each of `volumes` by the tag values that are constant within it and not common to all."""
    if len(volumes) == 1:
        return [""]
    names: list[list[str]] = [[] for _ in volumes]
    for tag, template in _NAMING_TAGS.items():
        all_values = [
            volume[0].tags[tag].split("\\") if len({slice_.tags[tag] for slice_ in volume}) == 1 else []
            for volume in volumes
        ]
        for name, values in zip(names, all_values, strict=True):
            distinct_values = [value for value in values if value and not all(value in other for other in all_values)]
            name += (template.format(_IMAGE_TYPE_NAMES.get(value, value)) for value in distinct_values)
    return [" ".join(dict.fromkeys(name)) for name in names]
