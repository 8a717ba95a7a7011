"""The phases of a ContourMap result in a scene, and the input nodes that it was computed from.

A panel stores the phases' contours as the items of one sequence node. The logic class stores one node for each phase.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tissueshift.scene.results import PublishedResult
from tissueshift.scene.runtime import ATTRIBUTE_PREFIX, Node, get_attribute, set_attribute
from tissueshift.scene.sequences import find_browser, find_proxy, find_sequence, list_named_frames

_PHASES_ATTRIBUTE = "Phases"
_SCAN_REFERENCE, _CT_REFERENCE = f"{ATTRIBUTE_PREFIX}Scan", f"{ATTRIBUTE_PREFIX}CT"
_STATE_ROLES = ("transform", "volumes", "itv")  # each holds a copy of the state, so that any one can be deleted
_STATE_NODE_IDS: dict[str, str] = {}  # by result key; it saves a search of the scene at each of many reads


@dataclass(frozen=True)
class Phase:
    """The nodes of one phase. `transform` and `uncertainty` are None if the user has deleted them."""

    name: str
    index: int  # in the breathing cycle, and in the result's sequences
    contours: Node  # the segmentation; an item of a sequence lies outside the scene
    displayed: Node  # the node in the scene that shows `contours`: the sequence's proxy node, or `contours` itself
    transform: Node
    uncertainty: Node
    is_reference: bool


def read_state(result: PublishedResult, attribute: str) -> Any:
    """Return the JSON value that `write_state` stored under `attribute`, or None."""
    node = result.scene.GetNodeByID(_STATE_NODE_IDS.get(result.key, ""))
    if not (node and get_attribute(node, "Result") == result.key and (text := get_attribute(node, attribute))):
        node = next((node for node in _list_state_nodes(result) if get_attribute(node, attribute)), None)
        _STATE_NODE_IDS[result.key], text = (node.GetID(), get_attribute(node, attribute)) if node else ("", "")
    return json.loads(text) if text else None


def write_state(result: PublishedResult, attribute: str, value: object) -> None:
    """Store `value` as JSON on the nodes of `result`, so that it is saved with the scene."""
    for node in _list_state_nodes(result):
        set_attribute(node, attribute, json.dumps(value))


def track_phases(result: PublishedResult) -> None:
    """Record the phase names of `result`. The index values of a user's sequence differ from them."""
    nodes = result.nodes
    if sequence := nodes.get("sequence"):
        values = [sequence.GetNthIndexValue(index) for index in range(sequence.GetNumberOfDataNodes())]
        column = "motion" in nodes and nodes["motion"].GetTable().GetColumnByName("phase")
        names = dict.fromkeys(map(column.GetValue, range(column.GetNumberOfValues()))) if column else {}
        phases = dict(zip(names if len(names) == len(values) else values, values, strict=True))
    else:
        phases = {role.removeprefix("contours "): "" for role in nodes if role.startswith("contours ")}
    if phases:
        reference = next((name for name in phases if f"transform {name}" not in nodes), next(iter(phases)))
        write_state(result, _PHASES_ATTRIBUTE, {"index_values": phases, "reference": reference})


def list_phases(result: PublishedResult) -> list[Phase]:
    """Return the phases whose contours exist, in breathing order. A result of another job has none."""
    if not (state := read_state(result, _PHASES_ATTRIBUTE)):
        return []
    nodes, phases = result.nodes, []
    sequence, radii = nodes.get("sequence"), nodes.get("uncertainty sequence")
    proxy = sequence and find_proxy(sequence)
    for index, (name, value) in enumerate(state["index_values"].items()):
        if contours := sequence.GetDataNodeAtValue(value) if sequence else nodes.get(f"contours {name}"):
            is_reference = name == state["reference"]
            transform = nodes.get("transform" if is_reference else f"transform {name}")
            uncertainty = radii.GetDataNodeAtValue(value) if radii else nodes.get(f"uncertainty {name}")
            phases.append(Phase(name, index, contours, proxy or contours, transform, uncertainty, is_reference))
    return phases


def link_inputs(result: PublishedResult, scan: Node, cts: Sequence[Node]) -> None:
    """Record the input nodes of `result`. They are not modified.

    Args:
        result: a ContourMap result.
        scan: the volume that the contours were drawn on, or None if it is a phase of a sequence.
        cts: a volume for each phase, or one sequence or its proxy node.
    """
    for node in _list_state_nodes(result):
        node.SetNodeReferenceID(_SCAN_REFERENCE, scan and scan.GetID())
        node.RemoveNodeReferenceIDs(_CT_REFERENCE)
        by_name = {ct.GetName(): ct for ct in cts}
        for ct in [by_name[phase.name] for phase in list_phases(result) if phase.name in by_name] or cts:
            node.AddNodeReferenceID(_CT_REFERENCE, ct.GetID())
    for phase in list_phases(result):
        if ct := find_displayed_ct(result, phase):  # the Segment Editor selects it together with the contours
            phase.displayed.SetNodeReferenceID(phase.displayed.GetReferenceImageGeometryReferenceRole(), ct.GetID())


def get_contoured_scan(result: PublishedResult) -> Node:
    """Return the `scan` of `link_inputs`, or None."""
    return next(filter(None, (node.GetNodeReference(_SCAN_REFERENCE) for node in _list_state_nodes(result))), None)


def list_input_cts(result: PublishedResult) -> list[Node]:
    """Return those `cts` of `link_inputs` that are still in the scene, in breathing order."""
    for node in _list_state_nodes(result):
        indices = range(node.GetNumberOfNodeReferences(_CT_REFERENCE))
        if cts := list(filter(None, (node.GetNthNodeReference(_CT_REFERENCE, index) for index in indices))):
            return cts
    return []


def match_phases(result: PublishedResult, cts: Sequence[Node]) -> dict[str, Phase]:
    """Return those phases of `result` whose CT is among `cts`, by the name that they have in a run on `cts`."""
    own_cts, phases = list_input_cts(result), list_phases(result)
    if len(own_cts) == 1 and find_sequence(own_cts[0]):
        names = [name for ct in cts if ct is own_cts[0] for name, _frame in list_named_frames(ct)]
        return {phase.name: phase for phase in phases if phase.name in names}
    return {
        ct.GetName(): phase
        for ct, phase in zip(own_cts, phases, strict=False)
        if ct in cts and len(own_cts) == len(phases)
    }


def find_phase_browser(result: PublishedResult) -> Node:
    """Return the sequence browser that selects the phase, or None if the CTs are separate volumes without one."""
    sequences = [result.nodes.get("sequence"), *map(find_sequence, list_input_cts(result))]
    return next(filter(None, map(find_browser, filter(None, sequences))), None)


def find_displayed_ct(result: PublishedResult, phase: Phase) -> Node:
    """Return the volume node that shows the CT of `phase` while that phase is selected, or None."""
    cts = list_input_cts(result)
    if sequence := result.nodes.get("ct") or next(filter(None, map(find_sequence, cts)), None):
        return find_proxy(sequence)
    return cts[phase.index] if len(cts) == len(read_state(result, _PHASES_ATTRIBUTE)["index_values"]) else None


def find_shown_phase(result: PublishedResult, background: Node = None) -> Phase | None:
    """Return the phase that the views show. `background` is their volume, which may be one of the input CTs."""
    phases, cts = list_phases(result), list_input_cts(result)
    if len(cts) == len(phases) > 1 and background in cts:
        return phases[cts.index(background)]
    if browser := find_phase_browser(result):
        numbers = _map_item_numbers(result, phases)
        return next((phase for phase in phases if numbers[phase.name] == browser.GetSelectedItemNumber()), None)
    return max(phases, key=lambda phase: (phase.displayed.GetDisplayVisibility(), phase.is_reference), default=None)


def select_phase(result: PublishedResult, phase: Phase) -> None:
    """Stop the playback at `phase`, and make its contours the only visible ones of the phases."""
    if browser := find_phase_browser(result):
        browser.SetPlaybackActive(False)
        browser.SetSelectedItemNumber(_map_item_numbers(result, [phase])[phase.name])
    for other in list_phases(result):
        if other.displayed.GetDisplayNode():
            other.displayed.SetDisplayVisibility(other.displayed is phase.displayed)


def _map_item_numbers(result: PublishedResult, phases: list[Phase]) -> dict[str, int]:
    """The user's own sequence, which selects the phase for a result of the logic class, may be in another order."""
    cts = [] if "sequence" in result.nodes else list_input_cts(result)
    names = [name for ct in cts for name, _frame in list_named_frames(ct)]
    return {phase.name: names.index(phase.name) if phase.name in names else phase.index for phase in phases}


def _list_state_nodes(result: PublishedResult) -> list[Node]:
    return list(filter(None, map(result.nodes.get, _STATE_ROLES)))
