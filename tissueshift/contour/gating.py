"""Gating windows, and the fraction of the breathing cycle's time that each phase represents."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tissueshift.core.errors import InputError
from tissueshift.io.phase_names import Numbering, parse_numbering

MAX_LABEL_LENGTH = 16
MAX_UNCOVERED_PERCENT = 10.0  # of the cycle, between an end of a window and the nearest phase inside it
MAX_PHASE_STEP_PERCENT = 25.0  # between two consecutive phases of a window
BREATHING_EXPONENT = 4  # Lujan et al. 1999: the amplitude is cos(pi * time / period) to this power

_NUMBER = r"(\d{1,3}(?:\.\d+)?)\s*%?"
_RANGE = re.compile(rf"{_NUMBER}(?:\s*(?:[-\u2013]|to)\s*{_NUMBER})?")


@dataclass(frozen=True)
class Gate:
    """A gating window."""

    label: str  # the suffix of its volumes' names, such as "30-70"
    window: str  # as the user wrote it
    phases: tuple[str, ...]
    duty_cycle: float  # the fraction of the time that its phases represent
    finding: str = ""  # if the phases cover only a part of it


def parse_gate(window: str, phase_names: Sequence[str], number: int = 1) -> Gate:
    """Return the gating window that the text `window` describes, or raise `InputError`.

    Args:
        window: items separated by commas. An item is a phase's name; `FIRST..LAST`, two names in breathing order; a
            number that a phase has; or an inclusive range of those, such as "30-70%". Ranges may wrap around the cycle.
        phase_names: all phases.
        number: labels the window if its text is too long for that.
    """
    if len(phase_names) < 2:
        raise InputError("gates (--gate) needs a 4D-CT; phases (--ct) is a single CT.")
    numbering = parse_numbering(phase_names)
    order = list(numbering.phases if numbering else phase_names)
    selected, finding = list[str](), ""
    for item in [window] if _find_phase(window, order) else map(str.strip, window.split(",")):
        first, _, last = (_find_phase(part, order) for part in item.partition(".."))
        if name := _find_phase(item, order):
            selected.append(name)
        elif first and last:
            rotated = order[order.index(first) :] + order[: order.index(first)]
            selected += rotated[: rotated.index(last) + 1]
        elif numbering and (match := _RANGE.fullmatch(item)):
            start, stop = float(match[1]), float(match[2] or match[1])
            names, uncovered_percent = _select_range(numbering, start, stop, item)
            selected += names
            if uncovered_percent > MAX_UNCOVERED_PERCENT:
                finding = (
                    f"The gating window {window} extends {uncovered_percent:g}% of the cycle beyond its phases "
                    f"{', '.join(names)}, so its ITVs may be too small; add the missing phases."
                )
        else:
            raise _make_window_error(item, "is neither a phase nor a range of phases", order)
    label = re.sub(r"[%\s]", "", window).replace(",", "+").replace("..", "-").replace("\u2013", "-")
    phases, weights = tuple(dict.fromkeys(selected)), compute_time_weights(phase_names)
    duty_cycle = sum(weights[name] for name in phases)
    return Gate(label if len(label) <= MAX_LABEL_LENGTH else f"gate{number}", window, phases, duty_cycle, finding)


def compute_time_weights(phase_names: Sequence[str]) -> dict[str, float]:
    """Return, by name, the fraction of the breathing cycle's time that is nearer to that phase than to any other.

    Amplitude bins are converted to times with a typical breathing curve. Phases without percentages count equally.
    """
    numbering = parse_numbering(phase_names)
    if not numbering or numbering.kind == "index" or _has_ambiguous_amplitudes(numbering):
        return dict.fromkeys(phase_names, 1 / len(phase_names))
    times = np.array([phase.value / 100 for phase in numbering.phases.values()])  # from the end of inhalation
    if numbering.kind == "amplitude":
        times = np.arccos(times.clip(0, 1) ** (1 / BREATHING_EXPONENT)) / np.pi
        times = np.where([phase.direction == "In" for phase in numbering.phases.values()], 1 - times, times)
    order = np.argsort(times := times % 1)
    times = times[order]
    # Phases from only one half of the cycle stand for both halves.
    if times[-1] <= 0.5:
        durations = 2 * np.diff([0, *(times[1:] + times[:-1]) / 2, 0.5])
    else:
        durations = (np.r_[times[1:], times[0] + 1] - np.r_[times[-1] - 1, times[:-1]]) / 2
    weights = dict(zip(numbering.phases, durations[np.argsort(order)].tolist(), strict=True))
    return {name: weights[name] for name in phase_names}


def _find_phase(text: str, phase_names: Sequence[str]) -> str | None:
    if text in phase_names:
        return text
    key = text.replace(" ", "").casefold()
    return next((name for name in phase_names if name.replace(" ", "").casefold() == key), None)


def _select_range(numbering: Numbering, start: float, stop: float, text: str) -> tuple[list[str], float]:
    """Return the phases numbered from `start` to `stop`, and how far the range extends beyond them, in percent."""
    values, order = {name: phase.value for name, phase in numbering.phases.items()}, list(numbering.phases)
    uncovered_percent = 0.0
    if numbering.kind == "index":
        if "%" in text:
            raise _make_window_error(text, "is a percentage, but the phases have only indices", order)
        if not {start, stop} <= set(values.values()):
            raise _make_window_error(text, "must start and end at the index of a phase", order)
        names = [name for name in order if start <= values[name] and (values[name] <= stop or start > stop)]
        names += [name for name in order if values[name] <= stop < start]
    elif max(start, stop) > 100:
        raise _make_window_error(text, "exceeds 100%", order)
    elif numbering.kind == "amplitude":
        if start > stop or _has_ambiguous_amplitudes(numbering):
            raise _make_window_error(text, "is ambiguous for these amplitude bins", order)
        names = [name for name in order if start <= values[name] <= stop]
    else:
        length, offsets = stop - start + 100 * (start > stop), {name: (values[name] - start) % 100 for name in order}
        names = sorted((name for name in order if offsets[name] <= length), key=offsets.__getitem__)
        if names and length < 100:
            steps = np.diff([offsets[name] for name in names])
            half_gaps = (steps[steps > MAX_PHASE_STEP_PERCENT] / 2).tolist()
            uncovered_percent = max(offsets[names[0]], length - offsets[names[-1]], *half_gaps)
    if not names:
        raise _make_window_error(text, "contains no phase", order)
    return names, uncovered_percent


def _has_ambiguous_amplitudes(numbering: Numbering) -> bool:
    """Some systems count the exhaled fraction, so "100% Ex" may be either end of the breath."""
    bins = {(phase.value, phase.direction) for phase in numbering.phases.values()}
    return numbering.kind == "amplitude" and (100, "Ex") in bins


def _make_window_error(text: str, cause: str, phase_names: Sequence[str]) -> InputError:
    return InputError(
        f"gates (--gate): '{text}' {cause}; write a range such as 30-70%, or phase names as in A,B,C or A..C. "
        f"The phases are {', '.join(phase_names)}."
    )
