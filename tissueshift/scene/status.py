"""The status of a panel, which is exactly one state at any time. This module needs neither Slicer nor Qt."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple


class StatusKind(Enum):
    """The states, each of which replaces those below it."""

    BUSY = auto()
    REFUSED = auto()  # an action has failed, or an input is invalid
    INCOMPLETE = auto()  # an input is missing
    READY = auto()  # there is no result yet
    OUTDATED = auto()
    REVIEW = auto()
    OK = auto()


class Status(NamedTuple):
    kind: StatusKind
    lines: tuple[str, ...] = ()  # the details, which follow the kind's headline
    confirmation: str = ""  # of the last action, such as an export
    is_dismissible: bool = False


class InputProblem(NamedTuple):
    """Why the job cannot run."""

    message: str
    is_invalid: bool = False  # as opposed to missing


@dataclass(frozen=True)
class ResultState:
    is_outdated: bool
    doubts: Sequence[str] = ()  # the job's findings, and the panel's warnings
    details: Sequence[str] = ()  # the summary and the notes


class StatusTracker:
    """Holds the outcome of the last action, from which, with the inputs and the result, the status follows."""

    def __init__(self) -> None:
        self._outcome = Status(StatusKind.READY)

    def set_progress(self, message: str) -> None:
        self._outcome = Status(StatusKind.BUSY, (message,))

    def set_refusal(self, message: str) -> None:
        self._outcome = Status(StatusKind.REFUSED, (message,), is_dismissible=True)

    def set_confirmation(self, message: str) -> None:
        self._outcome = Status(StatusKind.READY, confirmation=message)

    def clear_outcome(self) -> None:
        self.set_confirmation("")

    def compute_status(self, is_busy: bool, problem: InputProblem | None, result: ResultState | None) -> Status:
        """Return the status. `is_busy` is whether the user is waiting for a request."""
        outcome = self._outcome
        if is_busy:
            return outcome if outcome.kind is StatusKind.BUSY else Status(StatusKind.BUSY)
        if outcome.kind is StatusKind.REFUSED:
            return outcome
        if problem and problem.is_invalid:
            return Status(StatusKind.REFUSED, (problem.message,))
        if problem:
            kind, lines = StatusKind.INCOMPLETE, [problem.message]
        elif not result:
            kind, lines = StatusKind.READY, []
        elif result.is_outdated:  # the verdict and the summary describe other inputs
            kind, lines = StatusKind.OUTDATED, []
        else:
            kind, lines = StatusKind.REVIEW if any(result.doubts) else StatusKind.OK, [*result.doubts, *result.details]
        return Status(kind, tuple(filter(None, lines)), outcome.confirmation)
