"""The table of a result's checks, each beside its tolerance and with its explanation from checks.toml."""

import functools
import math
import re
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from html import escape

from tissueshift.core.record import Check
from tissueshift.report.assets import ASSET_DIRECTORY
from tissueshift.report.elements import render_table, render_verdict

MAX_ROWS_PER_KIND, MAX_LISTED_CHECKS = 40, 2000
_PHASE_PLACEHOLDER = "\0"


@dataclass(frozen=True)
class CheckKind:
    """An entry of checks.toml."""

    title: str
    explanation: str
    unit: str = ""  # "fraction" is shown as a percentage


@functools.cache
def _read_kinds() -> dict[re.Pattern[str], CheckKind]:
    """Return the kinds by the pattern of their names, the most specific first."""
    entries = tomllib.loads((ASSET_DIRECTORY / "checks.toml").read_text(encoding="utf-8"))
    return {
        re.compile("(.*)".join(map(re.escape, name.split("*"))), re.DOTALL): CheckKind(**entries[name])
        for name in sorted(entries, key=lambda name: -len(name.replace("*", "")))
    }


def find_check_kind(name: str) -> tuple[CheckKind, str]:
    """Return the kind of the check `name`, and its subject, such as a structure. An unknown kind has no explanation."""
    for pattern, kind in _read_kinds().items():
        if match := pattern.fullmatch(name):
            return kind, ", ".join(match.groups())
    return CheckKind(name, ""), ""


def render_check_table(checks: Sequence[Check], other_findings: Sequence[str], phase_names: Collection[str]) -> str:
    """Return the table of `checks`, with the failed kinds first.

    Passed checks that differ only in `phase_names` share the row of the one that is nearest to its limit.
    `other_findings` are the findings that have no numerical check.
    """
    if not checks:
        return ""
    alternatives = "|".join(map(re.escape, sorted(phase_names, key=len, reverse=True)))
    phase_pattern = re.compile(rf"(?<!\S)(?:{alternatives})(?![^\s,])" if alternatives else "(?!)")
    groups: dict[CheckKind, dict[object, list[tuple[Check, str]]]] = {}
    for index, check in enumerate(checks):
        kind, subject = find_check_kind(check["name"])
        key = phase_pattern.sub(_PHASE_PLACEHOLDER, subject) if check["verdict"] == "ok" else index
        groups.setdefault(kind, {}).setdefault(key, []).append((check, subject))
    bodies = [_render_other_findings(other_findings)] if other_findings else []
    for kind in sorted(groups, key=lambda kind: all(isinstance(key, str) for key in groups[kind])):
        bodies.append(_render_kind(kind, list(groups[kind].values())))
    head = "".join(f"<th>{label}</th>" for label in ("Check", "Of", "Value", "Tolerance", "Result"))
    return f'<table class="checks"><thead><tr>{head}</tr></thead>{"".join(bodies)}</table>{_render_full_list(checks)}'


def _render_kind(kind: CheckKind, groups: list[list[tuple[Check, str]]]) -> str:
    rows = [(*min(group, key=lambda pair: _compute_margin(pair[0])), len(group)) for group in groups]
    if len(rows) > MAX_ROWS_PER_KIND:
        rows.sort(key=lambda row: _compute_margin(row[0]))
        remainder = rows[MAX_ROWS_PER_KIND - 1 :]
        rows[MAX_ROWS_PER_KIND - 1 :] = [(*remainder[0][:2], sum(count for *_, count in remainder))]
    cells = []
    for check, subject, count in rows:
        value, tolerance = _format_numbers(check, kind.unit)
        repeats = f"<small>the worst of {count}</small>" * (count > 1)
        cells.append(
            f"<td>{escape(subject)}{repeats}</td><td>{value}</td><td>{tolerance}</td>"
            f"<td>{_render_result(check['verdict'] == 'ok')}</td>"
        )
    return _render_group(kind, cells)


def _render_other_findings(findings: Sequence[str]) -> str:
    kind = CheckKind("Conditions without a tolerance", "Conditions on the inputs and the result that were not met.")
    sentences = list(findings[:MAX_ROWS_PER_KIND])
    if remaining_count := len(findings) - len(sentences):
        sentences.append(f"{remaining_count} more are in report.json.")
    return _render_group(
        kind, [f'<td colspan="3">{escape(text)}</td><td>{_render_result(False)}</td>' for text in sentences]
    )


def _render_group(kind: CheckKind, rows: Sequence[str]) -> str:
    heading = f'<th rowspan="{len(rows)}">{escape(kind.title)}<small>{escape(kind.explanation)}</small></th>'
    return f"<tbody><tr>{heading}{'</tr><tr>'.join(rows)}</tr></tbody>"


def _render_full_list(checks: Sequence[Check]) -> str:
    rows = []
    for check in checks[:MAX_LISTED_CHECKS]:
        value, tolerance = _format_numbers(check, find_check_kind(check["name"])[0].unit)
        rows.append({"name": check["name"], "value": value, "tolerance": tolerance, "result": check["verdict"]})
    summary = f"All {len(rows)} checks" if len(rows) == len(checks) else f"The first {len(rows)} checks"
    return f"<details><summary>{summary}, as report.json names them</summary>{render_table(rows)}</details>"


def _render_result(is_ok: bool) -> str:
    return render_verdict(is_ok, "pass" if is_ok else "review").html


def _compute_margin(check: Check) -> float:
    """Return how far the value lies within its limit, relative to the limit. It is negative for a failed check."""
    if check["value"] is None:
        return math.inf if check["verdict"] == "ok" else -math.inf
    sign = 1 if check["bound"] == "maximum" else -1
    return sign * (check["limit"] - check["value"]) / (abs(check["limit"]) or 1)


def _format_numbers(check: Check, unit: str) -> tuple[str, str]:
    """Return the value and the tolerance, with enough digits that a failed value differs from its limit."""
    scale, suffix = {"fraction": (100, "%"), "%": (1, "%"), "°": (1, "°"), "": (1, "")}.get(unit, (1, f" {unit}"))

    def format_number(number: float, digit_count: int) -> str:
        return f"{float(f'{round(scale * number, digit_count):.{digit_count}g}') + 0:.12g}{suffix}"

    value, limit, digit_count = check["value"], check["limit"], 3
    while check["verdict"] != "ok" and value is not None and digit_count < 9:
        if format_number(value, digit_count) != format_number(limit, digit_count):
            break
        digit_count += 1
    tolerance = f"{'≤' if check['bound'] == 'maximum' else '≥'} {format_number(limit, digit_count)}"
    return "no finite value" if value is None else format_number(value, digit_count), tolerance
