"""Keeps the planning volumes of a ContourMap result consistent with its contours, its margins and its gating windows.

Two nodes may hold them. The role "volumes" has the named volumes, such as GTV_ITV and GTV_PTV. The role "itv" has each
structure's union over the phases with its margin, under the structure's own name.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import slicer

from tissueshift.contour.itv import compute_itv
from tissueshift.contour.planning_volumes import WIDENED_KIND, compute_planning_volumes
from tissueshift.contour.volume_plan import StructurePlan, VolumePlan, parse_margin, plan_volumes
from tissueshift.core.grid import Grid
from tissueshift.core.names import make_unique_name, normalize_structure_name
from tissueshift.core.segmentation import Colour, Segment, Segmentation
from tissueshift.scene.contour_phases import Phase, list_phases, read_state, write_state
from tissueshift.scene.contour_structures import Structure, list_structures
from tissueshift.scene.fingerprints import compute_fingerprint, compute_segment_digest
from tissueshift.scene.reading import read_image_node, read_reference_grid, read_segment
from tissueshift.scene.results import PublishedResult, is_edited
from tissueshift.scene.runtime import Node, set_attribute
from tissueshift.scene.writing import add_node, make_node_name, write_segment

VOLUME_ROLES = ("volumes", "itv")
BACKUP_ROLE = "edited itv"
OUTLINE_THICKNESS = 3  # in pixels; a contour has 1

_STATE_ATTRIBUTE = "PlanningVolumes"
# The views colour a volume by its kind, and by whether it is that of a gating window.
_COLOURS = {("ITV", False): (1.0, 0.95, 0.1), ("ITV", True): (0.3, 1.0, 0.3), (WIDENED_KIND, False): (1.0, 0.3, 1.0)}
_MARGIN_COLOURS = {False: (0.1, 0.9, 1.0), True: (0.35, 0.5, 1.0)}

# A row of `PlanningVolumes.rows`, with the "id" of its segment and the "digest" of the voxels that were computed.
type VolumeRow = dict[str, Any]


@dataclass
class ItvState:
    """What the planning volumes were last computed from. It is stored as JSON on the result's nodes."""

    settings: dict[str, Any]  # margin_mm, margins and gates, as `plan_volumes` takes them
    run_settings: dict[str, Any]  # those that the report describes
    grid_shape: list[int]  # (k, j, i) of the reference phase
    index_to_world: list[list[float]]  # 4x4, to LPS mm
    target_keys: list[str]  # of the structures that the job took for targets
    findings: list[str] = field(default_factory=list)  # about the gating windows
    # The following are by structure key.
    inputs: dict[str, str] = field(default_factory=dict)  # its name, and the digests of its contours and ITV edits
    plans: dict[str, str] = field(default_factory=dict)
    rows: dict[str, dict[str, list[VolumeRow]]] = field(default_factory=dict)  # then by role

    @property
    def grid(self) -> Grid:
        return Grid(tuple(self.grid_shape), np.array(self.index_to_world))


def track_itv(result: PublishedResult, metrics: Mapping[str, Any]) -> None:
    """Record that the planning volumes of `result` are those of its present contours, as the job's `metrics` say."""
    nodes, structures, phases = result.nodes, list_structures(result), list_phases(result)
    grid = read_reference_grid(max(phases, key=lambda phase: phase.is_reference).contours)
    gates = [gate["window"] for gate in metrics.get("gates", ())]
    settings = {"margin_mm": metrics["margin_mm"], "margins": list(metrics.get("margins", ())), "gates": gates}
    targets = {entry["name"] for entry in metrics.get("structures", ()) if entry["is_target"]}
    target_keys = [structure.key for structure in structures if structure.original_name in targets]
    state = ItvState(settings, settings, list(grid.shape), grid.index_to_world.tolist(), target_keys)
    plan = _plan_volumes(state, structures, phases)
    for index, structure in enumerate(structures):
        rows = state.rows[structure.key] = dict[str, list[VolumeRow]]()
        if (node := nodes.get("itv")) and node.GetSegmentation().GetSegment(structure.key):
            rows["itv"] = [_add_segment_keys(_make_itv_row(structure.name), node, structure.key)]
        if node := nodes.get("volumes"):
            rows["volumes"] = [
                _add_segment_keys(row, node, node.GetSegmentation().GetSegmentIdBySegmentName(row["name"]))
                for row in metrics["planning_volumes"]
                if row["structure"] == plan.structures[index].name
            ]
            for row in rows["volumes"]:
                _set_display(node, row, _is_shown_initially(row, plan.structures[index]))
        state.inputs[structure.key] = _describe_inputs(structure, state, nodes)
        state.plans[structure.key] = _describe_plan(plan, index)
    for node in filter(None, map(nodes.get, VOLUME_ROLES)):
        _display_as_outlines(node)
    state.findings = plan.findings
    write_itv_state(result, state)


def read_itv_state(result: PublishedResult) -> ItvState | None:
    """Return None if `result` is not ContourMap's."""
    return ItvState(**values) if (values := read_state(result, _STATE_ATTRIBUTE)) else None


def write_itv_state(result: PublishedResult, state: ItvState) -> None:
    write_state(result, _STATE_ATTRIBUTE, asdict(state))


def set_volume_settings(
    result: PublishedResult, margin_mm: float, margins: Sequence[str] = (), gates: Sequence[str] = ()
) -> None:
    """Recompute the planning volumes of `result` from its contours, with other margins and gating windows.

    The arguments are those of `plan_volumes`. If they are invalid, `InputError` is raised and nothing is changed.
    """
    if not (state := read_itv_state(result)):
        return
    state.settings = {"margin_mm": float(margin_mm), "margins": list(margins), "gates": list(gates)}
    _plan_volumes(state, list_structures(result), list_phases(result), is_strict=True)
    if "volumes" not in result.nodes:
        _add_volume_node(result, state)
    _update_volumes(result, state)


def update_itv(result: PublishedResult, *, recreate: bool = False) -> bool:
    """Recompute the volumes of each structure that has changed, and return whether there was any.

    If both nodes have been deleted and `recreate` is set, one is added again. Before a segment that the user has
    edited is replaced, its node is copied to a hidden one.
    """
    if not (state := read_itv_state(result)) or not list_phases(result):
        return False
    nodes = result.nodes
    if any(role in nodes for role in VOLUME_ROLES):
        if state.inputs == {item.key: _describe_inputs(item, state, nodes) for item in list_structures(result)}:
            return False
    elif recreate:
        _add_volume_node(result, state)
    else:
        return False
    _update_volumes(result, state)
    return True


def get_volume_colour(row: VolumeRow) -> Colour:
    """Return the colour in which the views draw the volume of `row`."""
    return _COLOURS.get((row["kind"], bool(row["gate"]))) or _MARGIN_COLOURS[bool(row["gate"])]


def _update_volumes(result: PublishedResult, state: ItvState) -> None:
    nodes, structures, phases = result.nodes, list_structures(result), list_phases(result)
    inputs = {structure.key: _describe_inputs(structure, state, nodes) for structure in structures}
    plan, writer = _plan_volumes(state, structures, phases), _VolumeWriter(result, state)
    for key in state.rows.keys() - inputs.keys():
        writer.remove_structure(key)
    for index, structure in enumerate(structures):
        previous = state.inputs.get(structure.key), state.plans.get(structure.key)
        if previous != (inputs[structure.key], _describe_plan(plan, index)):
            writer.write_structure(structure, plan, index, phases)
    writer.finish([structure.key for structure in structures])
    state.inputs = {structure.key: _describe_inputs(structure, state, nodes) for structure in structures}
    state.plans = {structure.key: _describe_plan(plan, index) for index, structure in enumerate(structures)}
    state.findings = plan.findings
    write_itv_state(result, state)


class _VolumeWriter:
    """Writes recomputed volumes to the nodes and to `state.rows`. A segment whose computation is unchanged stays."""

    def __init__(self, result: PublishedResult, state: ItvState) -> None:
        self._result, self._state = result, state
        self._nodes = {role: node for role, node in result.nodes.items() if role in VOLUME_ROLES}
        self._unedited_nodes = [node for node in self._nodes.values() if not is_edited(node)]
        self._backed_up_roles: set[str] = set()

    def write_structure(self, structure: Structure, plan: VolumePlan, index: int, phases: list[Phase]) -> None:
        """Recompute the volumes of `structure`, which is entry `index` of `plan`."""
        grid, entry = self._state.grid, plan.structures[index]
        segments = {phase.name: structure.read_phase_segment(phase.name, grid) for phase in phases}
        contours = {name: Segmentation((segment,), segment.mask.grid) for name, segment in segments.items()}
        has_radii = entry.is_target and "volumes" in self._nodes and all(phase.uncertainty for phase in phases)
        radii = {phase.name: read_image_node(phase.uncertainty) for phase in phases} if has_radii else None
        volumes = compute_planning_volumes(contours, grid, replace(plan, structures=(entry,)), radii)
        outputs = {
            "itv": [(_make_itv_row(structure.name), volumes.itv.segments[0])],
            "volumes": list(zip(volumes.rows, volumes.named.segments, strict=True)),
        }
        stored = self._state.rows.setdefault(structure.key, {})
        for role, node in self._nodes.items():
            previous = {(row["kind"], row["gate"]): row for row in stored.get(role, ())}
            rows = stored[role] = list[VolumeRow]()
            for row, segment in outputs[role]:
                if row["kind"] == entry.margin_kind and _is_segment_edited(node, rows[-1]):
                    # The margin goes around the ITV as the user has edited it.
                    edited = read_segment(node.GetSegmentation(), rows[-1]["id"], grid)
                    (dilated,) = compute_itv(
                        [Segmentation((edited,), edited.mask.grid)], grid, entry.margin_mm
                    ).segments
                    segment = replace(segment, mask=dilated.mask)
                old_row = previous.pop((row["kind"], row["gate"]), None)
                # Replacing a segment resets its display properties.
                is_shown = old_row and old_row["id"] in node.GetDisplayNode().GetVisibleSegmentIDs()
                rows.append(self._write_volume(role, row, segment, old_row))
                if role == "volumes":
                    _set_display(node, rows[-1], bool(is_shown) if old_row else _is_shown_initially(row, entry))
            for row in previous.values():
                self._remove_volume(role, row)

    def remove_structure(self, key: str) -> None:
        for role, rows in self._state.rows.pop(key).items():
            for row in rows if role in self._nodes else ():
                self._remove_volume(role, row)

    def finish(self, keys: list[str]) -> None:
        """Sort the segments like the structures `keys`. A node that the user has not edited stays marked as such."""
        for role, node in self._nodes.items():
            segmentation = node.GetSegmentation()
            rows = (row for key in keys for row in self._state.rows[key].get(role, ()))
            for index, segment_id in enumerate(row["id"] for row in rows if segmentation.GetSegment(row["id"])):
                segmentation.SetSegmentIndex(segment_id, index)
        for node in self._unedited_nodes:
            set_attribute(node, "Fingerprint", compute_fingerprint(node))

    def _write_volume(self, role: str, row: VolumeRow, segment: Segment, old_row: VolumeRow | None) -> VolumeRow:
        segmentation, grid = self._nodes[role].GetSegmentation(), self._state.grid
        segment_id = old_row["id"] if old_row else make_unique_name(segment.segment_id, segmentation.GetSegmentIDs())
        write_segment(scratch := slicer.vtkSegmentation(), segment_id, segment, grid)
        row = row | {"id": segment_id, "digest": compute_segment_digest(scratch.GetSegment(segment_id))}
        existing = segmentation.GetSegment(segment_id)
        if not old_row or old_row["digest"] != row["digest"]:
            if old_row and existing:
                self._back_up(role, old_row)
                segment = replace(segment, name=existing.GetName(), colour=existing.GetColor())
            write_segment(segmentation, segment_id, segment, grid)
        if existing and old_row and old_row["name"] != row["name"]:
            segmentation.GetSegment(segment_id).SetName(row["name"])
        return row

    def _remove_volume(self, role: str, row: VolumeRow) -> None:
        if (segmentation := self._nodes[role].GetSegmentation()).GetSegment(row["id"]):
            self._back_up(role, row)
            segmentation.RemoveSegment(row["id"])

    def _back_up(self, role: str, row: VolumeRow) -> None:
        node, scene = self._nodes[role], self._result.scene
        if role in self._backed_up_roles or not _is_segment_edited(node, row):
            return
        self._backed_up_roles.add(role)
        backup = scene.AddNewNodeByClass(node.GetClassName(), make_node_name(scene, f"{node.GetName()} as edited"))
        backup.GetSegmentation().DeepCopy(node.GetSegmentation())
        backup.CreateDefaultDisplayNodes()
        backup.SetDisplayVisibility(False)
        set_attribute(backup, "Fingerprint", "edited")  # a rerun then keeps the result
        self._result.register_node(backup, BACKUP_ROLE)


def _plan_volumes(
    state: ItvState, structures: list[Structure], phases: list[Phase], is_strict: bool = False
) -> VolumePlan:
    """A margin follows its structure through a rename. Unless `is_strict`, that of a deleted structure is ignored."""
    segments = []
    for structure in structures:
        candidates = [phase for phase in phases if phase.name in structure.segments]
        phase = max(candidates, key=lambda candidate: candidate.is_reference)
        segments.append(structure.read_phase_segment(phase.name, state.grid))
    names = {
        normalize_structure_name(name): structure.name
        for structure in structures
        for name in filter(None, (structure.name, structure.original_name))
    }
    margins = []
    for text in state.settings["margins"]:
        name, margin = parse_margin(text)
        if current_name := names.get(normalize_structure_name(name)):
            margins.append(f"{current_name}={','.join(map(str, margin))}")
        elif is_strict or not name:
            margins.append(text)
    targets = [structure.name for structure in structures if structure.key in state.target_keys]
    margin_mm, gates = state.settings["margin_mm"], state.settings["gates"]
    return plan_volumes(segments, [phase.name for phase in phases], margin_mm, margins, gates, targets)


def _describe_inputs(structure: Structure, state: ItvState, nodes: Mapping[str, Node]) -> str:
    node, rows = nodes.get("volumes"), state.rows.get(structure.key, {}).get("volumes", ())
    edited_itvs = [row for row in rows if node and row["kind"] == "ITV" and _is_segment_edited(node, row)]
    edits = [compute_segment_digest(nodes["volumes"].GetSegmentation().GetSegment(row["id"])) for row in edited_itvs]
    return repr([structure.name, structure.compute_digest(), *edits])


def _describe_plan(plan: VolumePlan, index: int) -> str:
    entry = plan.structures[index]
    return repr([entry, plan.gates if entry.is_gated else ()])


def _make_itv_row(name: str) -> VolumeRow:
    return {"name": name, "kind": "ITV", "gate": ""}


def _add_segment_keys(row: VolumeRow, node: Node, segment_id: str) -> VolumeRow:
    return row | {"id": segment_id, "digest": compute_segment_digest(node.GetSegmentation().GetSegment(segment_id))}


def _is_segment_edited(node: Node, row: VolumeRow) -> bool:
    segment = node.GetSegmentation().GetSegment(row["id"])
    return bool(segment) and compute_segment_digest(segment) != row["digest"]


def _add_volume_node(result: PublishedResult, state: ItvState) -> None:
    """Add an empty node for the named volumes, and mark all structures in `state` as outdated."""
    node = result.register_node(add_node(result.scene, Segmentation((), state.grid), "Planning volumes"), "volumes")
    set_attribute(node, "Fingerprint", compute_fingerprint(node))
    _display_as_outlines(node)
    state.inputs = {}
    for rows in state.rows.values():
        rows.pop("volumes", None)


def _display_as_outlines(node: Node) -> None:
    node.GetDisplayNode().SetVisibility2DFill(False)
    node.GetDisplayNode().SetSliceIntersectionThickness(OUTLINE_THICKNESS)


def _is_shown_initially(row: VolumeRow, entry: StructurePlan) -> bool:
    """The volumes of the targets and of the structures with a margin are shown, apart from the widened ITV."""
    return (entry.is_target or entry.is_gated) and row["kind"] != WIDENED_KIND


def _set_display(node: Node, row: VolumeRow, is_shown: bool) -> None:
    node.GetDisplayNode().SetSegmentOverrideColor(row["id"], *get_volume_colour(row))
    node.GetDisplayNode().SetSegmentVisibility(row["id"], is_shown)
