"""The status, findings and metrics of a job's run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, TypedDict

from tissueshift.core import OWN_MODEL_NOTICE, RESEARCH_NOTICE, SIMULATION_NOTICE

ProgressCallback = Callable[[float, str], None]  # takes the fraction done, from 0 to 1, and the next step


class Check(TypedDict):
    """An entry of `checks` in report.json."""

    name: str
    value: float | None  # None if it is not finite
    limit: float
    bound: Literal["minimum", "maximum"]
    verdict: Literal["ok", "review"]


def format_current_time() -> str:
    """Return the local time and its offset from UTC, in ISO 8601."""
    return datetime.now().astimezone().isoformat(timespec="seconds")


@dataclass
class Record:
    """The content of a result's report."""

    job: str
    device: str
    fallback: str | None = None  # the CUDA failure, if the job fell back to the CPU
    findings: list[str] = field(default_factory=list)  # one sentence for each check that failed
    metrics: dict[str, Any] = field(default_factory=dict)  # plain JSON values; a key ends in its unit
    models: dict[str, dict[str, Any]] = field(default_factory=dict)  # the card of each network that was run
    compute_seconds: float = 0.0
    elapsed_seconds: float = 0.0  # `compute_seconds`, plus reading the inputs and importing torch
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # sentences that inform, and leave the status unchanged
    created: str = field(default_factory=format_current_time, compare=False)  # when the run started
    check_findings: list[str] = field(default_factory=list)  # those of `findings` that belong to one of `checks`

    def add_check(
        self, name: str, value: float, finding: str, *, minimum: float = -math.inf, maximum: float = math.inf
    ) -> bool:
        """Record a check and return whether `value` is within its inclusive limits. If not, add `finding`.

        Of two limits, the one nearer to `value` is recorded.
        """
        is_passed = bool(minimum <= value <= maximum)
        has_minimum = maximum == math.inf or abs(value - minimum) < abs(value - maximum)
        self.checks.append(
            Check(
                name=name,
                value=float(value) if math.isfinite(value) else None,
                limit=float(minimum if has_minimum else maximum),
                bound="minimum" if has_minimum else "maximum",
                verdict="ok" if is_passed else "review",
            )
        )
        if not is_passed:
            self.check_findings.append(finding)
            if finding not in self.findings:
                self.findings.append(finding)
        return is_passed

    def include(self, part: "Record") -> None:
        """Add the checks, sentences, `matches` metrics and model cards of `part`, the record of one step."""
        self.findings += part.findings
        self.checks += part.checks
        self.check_findings += part.check_findings
        self.notes += part.notes
        self.metrics.setdefault("matches", {}).update(part.metrics.get("matches", {}))
        self.models |= part.models

    @property
    def status(self) -> str:
        """ "review" if there is any finding, and otherwise "ok"."""
        return "review" if self.findings else "ok"

    @property
    def notice(self) -> str:
        """The disclaimer that accompanies every result."""
        data_sources = {card["trained_on"] for card in self.models.values()}
        if "own cases" in data_sources:
            suffix = " The others are trained on simulations and public scans." * ("simulation" in data_sources)
            return f"{RESEARCH_NOTICE} {OWN_MODEL_NOTICE}{suffix}"
        return f"{RESEARCH_NOTICE} {SIMULATION_NOTICE}" if data_sources else RESEARCH_NOTICE
