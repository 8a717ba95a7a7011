"""The structures of a ContourMap result: the segments that denote the same anatomy on its phases."""

import zlib
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from tissueshift.core.grid import Grid
from tissueshift.core.masks import crop_mask, resample_mask, unite_masks
from tissueshift.core.segmentation import Segment
from tissueshift.scene.contour_phases import Phase, list_phases, read_state, write_state
from tissueshift.scene.fingerprints import compute_segment_digest
from tissueshift.scene.reading import harden_copy, read_reference_grid, read_segment
from tissueshift.scene.results import PublishedResult
from tissueshift.scene.runtime import Node

_NAMES_ATTRIBUTE = "StructureNames"


@dataclass
class Structure:
    """One structure, as it now is in the scene."""

    key: str  # the segment ID of a mapped structure; derived from the name of one that the user added
    original_name: str | None  # as the job named it; None if the user added it
    # By phase name: the segmentation node, with its transform applied, and the segment IDs, of which there is
    # more than one only if the user has given two segments the same name.
    segments: dict[str, tuple[Node, list[str]]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """A new name on any phase takes precedence over `original_name`."""
        names = Counter(segment.GetName() for phase in self.segments for segment in self._list_vtk_segments(phase))
        return str(max(names, key=lambda name: (name != self.original_name, names[name])))

    def compute_phase_digest(self, phase_name: str) -> str:
        """Return a digest of the voxels on one phase, or an empty string if the structure has no segment there."""
        return " ".join(map(compute_segment_digest, self._list_vtk_segments(phase_name)))

    def compute_digest(self) -> str:
        """Return a digest of the voxels on all phases."""
        return f"{zlib.crc32(repr([(name, self.compute_phase_digest(name)) for name in self.segments]).encode()):08x}"

    def read_phase_segment(self, phase_name: str, grid: Grid) -> Segment:
        """Return the structure on one phase, with its `name` and with its `key` as the ID.

        It lies on the grid of its own label map or, if it is empty or missing there, on `grid`.
        """
        node, segment_ids = self.segments.get(phase_name) or next(iter(self.segments.values()))
        first, *others = (read_segment(node.GetSegmentation(), segment_id, grid) for segment_id in segment_ids)
        if phase_name not in self.segments:
            first = replace(first, mask=crop_mask(np.zeros((1, 1, 1), bool), grid), points=None)
        elif others:
            first = replace(
                first, mask=unite_masks([resample_mask(item.mask, grid) for item in (first, *others)], grid)
            )
        return replace(first, name=self.name, segment_id=self.key)

    def _list_vtk_segments(self, phase_name: str) -> list[Node]:
        node, segment_ids = self.segments.get(phase_name, (None, []))
        return [node.GetSegmentation().GetSegment(segment_id) for segment_id in segment_ids]


def track_structures(result: PublishedResult, template: Node) -> None:
    """Record the segments of the segmentation node `template` as the structures that the job mapped."""
    segmentation = template.GetSegmentation()
    names = {key: segmentation.GetSegment(key).GetName() for key in segmentation.GetSegmentIDs()}
    write_state(result, _NAMES_ATTRIBUTE, names)


def list_structures(result: PublishedResult) -> list[Structure]:
    """Group the phases' segments, in the coordinates of the result's ITV node.

    A mapped segment is matched by its ID, so a rename on one phase does not split it. The ID of a segment that the
    user added is arbitrary, so it is matched by name.
    """
    nodes, originals = result.nodes, read_state(result, _NAMES_ATTRIBUTE) or {}
    itv = nodes.get("itv") or nodes.get("volumes")
    segments = [
        (phase.name, node, segment_id, node.GetSegmentation().GetSegment(segment_id).GetName())
        for phase in list_phases(result)
        for node in [harden_copy(phase.contours, phase.displayed, itv)]
        for segment_id in node.GetSegmentation().GetSegmentIDs()
    ]
    keys = {name.casefold(): key for _, _, key, name in segments if key in originals}
    keys |= {name.casefold(): key for key, name in originals.items()}
    structures = {key: Structure(key, name) for key, name in originals.items()}
    for phase_name, node, segment_id, name in segments:
        default_key = "Added_" + name.casefold().encode().hex()
        key = segment_id if originals.get(segment_id) == name else keys.get(name.casefold(), default_key)
        structure = structures.setdefault(key, Structure(key, None))
        structure.segments.setdefault(phase_name, (node, []))[1].append(segment_id)
    return [structure for structure in structures.values() if structure.segments]


def list_missing_phases(result: PublishedResult) -> dict[str, list[str]]:
    """Return, by structure name, the phases on which a structure has no segment, and which its ITV thus omits."""
    names = [phase.name for phase in list_phases(result)]
    return {
        structure.name: [name for name in names if name not in structure.segments]
        for structure in list_structures(result)
        if len(structure.segments) < len(names)
    }


def read_phase_grid(phase: Phase) -> Grid:
    """Return the grid of the CT of `phase`."""
    return read_reference_grid(phase.contours)
