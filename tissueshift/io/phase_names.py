"""Parsing the names and descriptions of CTs for their positions in the breathing cycle."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_INHALE, _EXHALE = r"in(?:h|hal\w*?|sp|spir\w*?)?|eoi", r"ex(?:h|hal\w*?|p|pir\w*?)?|eoe"
_DIRECTION = re.compile(
    rf"(?<![a-z])(?P<extreme>(?:max(?:imum|imal)?|peak|end|full)[\W_]*)?(?:(?P<inhale>{_INHALE})|{_EXHALE})(?![a-z])",
    re.IGNORECASE,
)
_PROJECTION = re.compile(
    r"(?<![a-z])(4?d?ct|t)?(mip|(min|max)[ -]?ip|aip|av[eg](ip)?|averaged?|mean|maximum|minimum|untag(ged)?|projection"
    r"|mid[\W_]?position[\W_]?ct)(ct)?(?![a-z])|(?<![a-z])(min|max)[\W_]*(intensity|$)",
    re.IGNORECASE,
)
# Percentages that are not phases: the whole cycle, as in "0-90%", and an iterative reconstruction's strength.
_NON_PHASE_PERCENTAGE = re.compile(
    r"(?<![\d.])0+(\.0)?\s*%?\s*(-|to)\s*([3-9]\d|100)[\d.]*\s*%|asir\D{0,4}\d+\s*%", re.IGNORECASE
)
_PERCENT = re.compile(r"(?<![\d.])(\d{1,3}(?:\.\d+|,\d(?!\d))?)[\s_]*(?:%|pct|percent)", re.IGNORECASE)
_NUMBERED = re.compile(r"(?<![a-z])(?:t|ph|phase|bin)[\s_=-]?(\d{1,3})(?![\da-z])", re.IGNORECASE)
_CARDIAC = re.compile(r"cardi(ac|o)|coronar|corcta|ccta|diast|syst(?!em)|(?<![a-z])(ecg|ekg|r-r)(?![a-z])", re.I)
_CONTRAST_PHASE = re.compile(
    r"arteri|venous|portal|delay|nativ|unenhanced|equilibrium|nephrogra|perfusion|(?:pre|non|post)[\W_]?contrast",
    re.IGNORECASE,
)
CARDIAC_PREFIX, CONTRAST_PREFIX = "cardiac ", "contrast phase "  # of the names of phases that are not respiratory


class PhaseNumber(NamedTuple):
    value: float  # the percentage or index in the name
    direction: str  # "In", "Ex" or empty
    position: float  # increases in breathing order; a percentage of the cycle unless the phases are indexed


class Numbering(NamedTuple):
    kind: str  # "percentage" of the cycle, "amplitude" in percent, or "index"
    phases: dict[str, PhaseNumber]  # by name, in breathing order


def breathing_order(names: Iterable[str]) -> tuple[list[str], list[str]]:
    """Return the phases among `names` in breathing order, and separately the averages and intensity projections.

    Names without a number keep their order.
    """
    names = list(names)
    phases = [name for name in names if not is_projection(name)]
    if numbering := parse_numbering(phases):
        phases = list(numbering.phases)
    elif all(map(parse_numbers, phases)):
        phases.sort(key=parse_numbers)
    return phases, [name for name in names if is_projection(name)]


def parse_numbering(names: Sequence[str]) -> Numbering | None:
    """Interpret the `names` of one cycle together, or return None if a name has no position in it.

    "25% Ex" is an amplitude beside "25% In", but a percentage of the cycle beside "0% In" and "50% Ex".
    """
    directions = {name: parse_direction(name) for name in names}
    values = _parse_values([name for name in names if parse_numbers(name) or not directions[name]])
    if not values:
        return None
    has_percent_sign = any(map(_PERCENT.search, values))
    if not (has_percent_sign or are_percentages(values.values())):
        kind = "index"
    elif _are_amplitudes([(value, directions[name]) for name, value in values.items()]):
        kind = "amplitude"
    else:
        kind = "percentage"
    if kind == "index" and len(values) < len(names):
        return None
    extremes = {"In": 100.0, "Ex": 0.0} if kind == "amplitude" else {"In": 0.0, "Ex": 50.0}
    phases = {}
    for name, direction in directions.items():
        position = value = values[name] if name in values else extremes[direction]
        if kind == "amplitude":
            position = 100 - value / 2 if direction == "Ex" else value / 2
        phases[name] = PhaseNumber(value, direction, position)
    return Numbering(kind, dict(sorted(phases.items(), key=lambda item: item[1].position)))


def are_percentages(values: Iterable[float]) -> bool:
    """Return whether numbers without a percent sign, such as 0, 10, 20, are percentages and not indices."""
    return all(value % 5 == 0 and value <= 100 for value in values)


def parse_varying_numbers(names: Sequence[str]) -> list[float]:
    """Return the number that varies most among `names`, as in "CT_0" and "CT_10"; empty if they are not comparable."""
    rows = [parse_numbers(name) for name in names]
    if len(set(map(len, rows))) != 1:
        return []
    columns = map(list, zip(*rows, strict=True))
    return max(columns, key=lambda column: (len(set(column)), are_percentages(column)), default=[])


def parse_direction(text: str) -> str:
    """Return "In" if `text` denotes inhalation, "Ex" for exhalation, and otherwise an empty string."""
    matches = list(_DIRECTION.finditer(text))
    # A bare "in" may be the preposition, so a full word takes precedence.
    match = max(matches, key=lambda match: len(match[0]), default=None)
    return "" if not match else "In" if match["inhale"] else "Ex"


def remove_direction(text: str) -> str:
    """Return `text` without the words that `parse_direction` recognizes."""
    return _DIRECTION.sub("", text)


@functools.lru_cache(256)
def is_projection(name: str) -> bool:
    """Return whether `name` is that of an average, a projection or a mid-position CT; "Maximum Inhale" is not."""
    return bool(_PROJECTION.search(_DIRECTION.sub(" phase ", name)))


def is_cardiac(text: str) -> bool:
    """Return whether `text` names a cardiac or ECG-gated scan."""
    return bool(_CARDIAC.search(text))


def are_contrast_phases(texts: Iterable[str]) -> bool:
    """Return whether `texts` name different stages of contrast enhancement, or a perfusion scan."""
    stages = {tuple(_CONTRAST_PHASE.findall(text.lower())) for text in texts}
    return len(stages) > 1 or any("perfusion" in stage for stage in stages)


@functools.lru_cache(256)
def parse_phase_label(text: str) -> str:
    """Return the phase in `text` in the form "40%", "25% Ex" or "T5", or an empty string if it has none."""
    text = _NON_PHASE_PERCENTAGE.sub("", text)
    if match := _PERCENT.search(text):
        value, direction = float(match[1].replace(",", ".")), parse_direction(text)
        is_extreme = any(word["extreme"] for word in _DIRECTION.finditer(text))
        is_redundant = is_extreme and (value, direction) in ((0, "In"), (50, "Ex"))
        return f"{value:g}%" if is_redundant else f"{value:g}% {direction}".strip()
    return f"T{int(match[1])}" if (match := _NUMBERED.search(text)) else ""


def parse_numbers(text: str) -> list[float]:
    """Return the unsigned decimal numbers in `text`."""
    return [float(number) for number in re.findall(r"\d+(?:\.\d+)?", text)]


def match_phase_name(phases: Sequence[str], *names: str) -> str | None:
    """Return the one of `phases` that a file belongs to, or None if that is ambiguous.

    It is the only phase; or the phase whose name occurs in `names`; or else the phase whose number is the only number
    in a name, as a separate word. In "P010" or "v2" the number is a patient's or a version's.

    Args:
        phases: the phase names.
        names: the names of the file and its directories, in order of precedence.
    """
    matches_by_name = [
        phase
        for phase in phases
        if any(re.search(rf"(?<![a-z\d.]){re.escape(phase)}(?!\d)", name, re.IGNORECASE) for name in names)
    ]
    numbers = next(
        (parse_numbers(name) if re.search(r"(^|[\s_-])\d", name) else [] for name in names if parse_numbers(name)), []
    )
    matches_by_number = [phase for phase in phases if numbers and parse_numbers(phase)[-1:] == numbers]
    matches = phases if len(phases) == 1 else matches_by_name or matches_by_number
    return matches[0] if len(matches) == 1 else None


def _parse_values(names: Sequence[str]) -> dict[str, float]:
    """Return the percentage or index of each of `names`; empty unless each has one."""
    labels = [parse_phase_label(name) for name in names]
    if all(labels) and (len(set(labels)) > 1 or len(names) == 1):
        return {name: parse_numbers(label)[0] for name, label in zip(names, labels, strict=True)}
    values = parse_varying_numbers(names)
    return dict(zip(names, values, strict=True)) if len(set(values)) > 1 else {}


def _are_amplitudes(phases: Sequence[tuple[float, str]]) -> bool:
    """Return whether (value, direction) pairs are amplitudes. Cycle percentages form one arc in each direction."""
    inhale, exhale = ({value for value, direction in phases if direction == expected} for expected in ("In", "Ex"))
    directions = [direction for _, direction in sorted(phases) if direction]
    reversal_count = sum(direction != directions[index - 1] for index, direction in enumerate(directions))
    has_full_amplitude = len(directions) == len(phases) and 100 in inhale | exhale
    return bool(inhale & exhale) or reversal_count > 2 or has_full_amplitude
