"""Resolving margins and gating windows against a result's structures and phases. This needs no torch."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tissueshift.contour.gating import Gate, parse_gate
from tissueshift.contour.motion_parameters import MAX_MARGIN_MM
from tissueshift.contour.structure_types import is_named_target, is_organ, is_treated
from tissueshift.core.errors import InputError
from tissueshift.core.names import make_unique_name, normalize_structure_name
from tissueshift.core.parameters import list_texts
from tissueshift.core.segmentation import Segment

MAX_GATE_COUNT = 10
MAX_POSSIBLE_TARGET_ML = 1000
MAX_LISTED_NAME_COUNT = 20  # in a note

type Margin = tuple[float, ...]  # in mm, along the patient's LR, AP and SI axes
NO_MARGIN: Margin = (0.0, 0.0, 0.0)


@dataclass(frozen=True)
class StructurePlan:
    """The volumes that one structure gets, apart from its ITV."""

    name: str  # unique among the structures
    is_target: bool  # if so, it gets a widened ITV
    margin_mm: Margin
    margin_kind: str  # what its ITV with the margin is called: "PTV", or "PRV" for an organ at risk
    is_gated: bool  # whether it gets an ITV for each gating window


@dataclass(frozen=True)
class VolumePlan:
    """The result of `plan_volumes`."""

    structures: tuple[StructurePlan, ...]  # one for each segment
    gates: tuple[Gate, ...]
    margin_mm: float  # the settings that it was made from
    margins: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def findings(self) -> list[str]:
        return [gate.finding for gate in self.gates if gate.finding]

    @property
    def metrics(self) -> dict[str, Any]:
        """The settings, as `metrics` in report.json has them."""
        gates = [
            {
                "label": gate.label,
                "window": gate.window,
                "phases": list(gate.phases),
                "duty_cycle_percent": 100 * gate.duty_cycle,
            }
            for gate in self.gates
        ]
        return {"margin_mm": self.margin_mm, "margins": list(self.margins), "gates": gates}


def plan_volumes(
    segments: Sequence[Segment],
    phase_names: Iterable[str],
    margin_mm: float = 0.0,
    margins: str | Iterable[str] | Mapping[str, Any] = (),
    gates: str | Iterable[str] = (),
    known_targets: Collection[str] = (),
) -> VolumePlan:
    """Return which volumes each of `segments` gets. Raises `InputError` for a setting that does not apply.

    Args:
        segments: the structures, on the MR or on one phase.
        phase_names: the names of all phases.
        margin_mm: the margin of the targets, along every axis.
        margins: texts as `parse_margin` takes them. One without a name is the margin of the targets.
        gates: texts as `parse_gate` takes them.
        known_targets: the names of structures that count as targets even if their volume here is too large.
    """
    margins, phase_names = list_texts(margins), list(phase_names)
    target_margin, own_margins = _assign_margins(segments, margin_mm, margins)
    targets = {segment for segment in segments if segment.name in known_targets or is_treated(segment)}
    volumes = [segment for segment in segments if segment.volume_ml]
    is_recognized = any(map(is_named_target, volumes))
    # Without a recognized target, a margin on an organ does less harm than a target without one.
    selected = {
        segment
        for segment in segments
        if (segment in targets or not (is_recognized or segment.volume_ml > MAX_POSSIBLE_TARGET_ML))
        and not is_organ(segment)
        and segment.points is None
    }
    selected = selected if selected & set(volumes) else set(volumes)
    structures = list[StructurePlan]()
    for segment in segments:
        margin = own_margins.get(segment, target_margin if segment in selected else NO_MARGIN)
        name = make_unique_name(segment.name, (structure.name for structure in structures))
        is_target, kind = segment in targets and not is_organ(segment), "PRV" if is_organ(segment) else "PTV"
        structures.append(StructurePlan(name, is_target, margin, kind, segment in selected or segment in own_margins))
    notes = []
    if any(target_margin):
        remaining = [segment for segment in volumes if segment not in own_margins]
        if not is_recognized and (names := _join_names(segment for segment in remaining if segment in selected)):
            notes.append(f"No structure has the name or type of a target, so the margin was added to {names}.")
        if names := _join_names(segment for segment in remaining if segment not in selected):
            notes.append(f"The margin is for targets, and was not added to {names}; --margins NAME=MM adds one.")
    return VolumePlan(tuple(structures), _parse_gates(gates, phase_names), float(margin_mm), margins, tuple(notes))


def parse_margin(text: str) -> tuple[str, Margin]:
    """Return the name, which may be empty, and the margin in `text`, which is `[NAME=]MM` or `[NAME=]LR,AP,SI`."""
    name, _, numbers = text.rpartition("=")
    try:
        values = tuple(float(number.strip().removesuffix("mm")) for number in numbers.split(","))
    except ValueError:
        values = ()
    if len(values) not in (1, 3) or not all(0 <= value <= MAX_MARGIN_MM for value in values):
        raise InputError(
            f"margins (--margins) takes [NAME=]MM or [NAME=]LR,AP,SI, from 0 to {MAX_MARGIN_MM:g} mm; got '{text}'."
        )
    return name.strip(), values * (3 // len(values))


def _assign_margins(
    segments: Sequence[Segment], margin_mm: float, texts: Sequence[str]
) -> tuple[Margin, dict[Segment, Margin]]:
    """Return the margin of the targets, and that of each segment which one of `texts` names."""
    margins: dict[Segment | None, Margin] = {None: (float(margin_mm),) * 3} if margin_mm else {}
    for text in texts:
        name, margin = parse_margin(text)
        keys: Sequence[Segment | None] = _find_segments(name, segments) if name else [None]
        for key in keys:
            if margins.setdefault(key, margin) != margin:
                subject = f"'{name}'" if name else "the targets"
                raise InputError(
                    f"margins (--margins) '{text}' gives {subject} two margins; give one, with commas between its "
                    "axes as in 5,5,8."
                )
    return margins.get(None, NO_MARGIN), {segment: margin for segment, margin in margins.items() if segment}


def _find_segments(name: str, segments: Sequence[Segment]) -> list[Segment]:
    candidates = [segment for segment in segments if segment.points is None]
    matches = [segment for segment in candidates if segment.name == name] or [
        segment for segment in candidates if normalize_structure_name(segment.name) == normalize_structure_name(name)
    ]
    if not matches:
        names = ", ".join(f"'{segment.name}'" for segment in candidates)
        raise InputError(f"margins (--margins) names '{name}', but the structures with a volume are {names}.")
    return matches


def _parse_gates(windows: str | Iterable[str], phase_names: Sequence[str]) -> tuple[Gate, ...]:
    if len(windows := list(dict.fromkeys(list_texts(windows)))) > MAX_GATE_COUNT:
        raise InputError(f"gates (--gate) takes up to {MAX_GATE_COUNT} windows; got {len(windows)}.")
    gates = list[Gate]()
    for number, window in enumerate(windows, 1):
        gate = parse_gate(window, phase_names, number)
        gates.append(replace(gate, label=make_unique_name(gate.label, (other.label for other in gates))))
    return tuple(gates)


def _join_names(segments: Iterable[Segment]) -> str:
    names = [f"'{segment.name}'" for segment in segments]
    excess_count = len(names) - MAX_LISTED_NAME_COUNT
    return ", ".join(names[:MAX_LISTED_NAME_COUNT]) + f" and {excess_count} more" * (excess_count > 0)
