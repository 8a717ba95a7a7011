"""The status of a panel is one state, which never holds two contradictory statements."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tissueshift.scene.status import InputProblem, ResultState, Status, StatusKind, StatusTracker

MISSING, INVALID = InputProblem("missing"), InputProblem("invalid", is_invalid=True)
PASSED, DOUBTFUL = ResultState(False, [""], ["summary", ""]), ResultState(False, ["finding"], ["summary"])
OUTDATED = ResultState(True, ["finding"], ["summary"])


def test_the_states_from_an_empty_scene_to_a_refused_export():
    tracker = StatusTracker()
    assert tracker.compute_status(False, MISSING, None) == Status(StatusKind.INCOMPLETE, ("missing",))
    assert tracker.compute_status(False, None, None) == Status(StatusKind.READY)
    tracker.set_progress("step")
    assert tracker.compute_status(True, None, None) == Status(StatusKind.BUSY, ("step",))
    assert tracker.compute_status(False, None, PASSED) == Status(StatusKind.OK, ("summary",))
    assert tracker.compute_status(False, None, DOUBTFUL) == Status(StatusKind.REVIEW, ("finding", "summary"))
    assert tracker.compute_status(False, None, OUTDATED) == Status(StatusKind.OUTDATED)
    assert tracker.compute_status(False, INVALID, PASSED) == Status(StatusKind.REFUSED, ("invalid",))
    tracker.set_confirmation("saved")
    assert tracker.compute_status(False, None, PASSED) == Status(StatusKind.OK, ("summary",), "saved")
    tracker.set_refusal("refusal")
    assert tracker.compute_status(False, None, PASSED) == Status(StatusKind.REFUSED, ("refusal",), is_dismissible=True)
    tracker.clear_outcome()
    assert tracker.compute_status(False, None, PASSED) == Status(StatusKind.OK, ("summary",))


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(["progress", "refusal", "confirmation", ""]), min_size=1, max_size=5),
    st.booleans(),
    st.sampled_from([None, MISSING, INVALID]),
    st.sampled_from([None, PASSED, DOUBTFUL, OUTDATED]),
)
def test_only_the_last_outcome_shows_and_a_verdict_needs_a_current_result(outcomes, is_busy, problem, result):
    tracker = StatusTracker()
    for outcome in outcomes:
        getattr(tracker, f"set_{outcome}")(outcome) if outcome else tracker.clear_outcome()
    status, is_refused = tracker.compute_status(is_busy, problem, result), outcomes[-1] == "refusal"
    assert {*status.lines, status.confirmation}.isdisjoint(set(outcomes) - {outcomes[-1], ""})
    assert (status.kind is StatusKind.REFUSED) == (not is_busy and (is_refused or problem is INVALID))
    assert status.kind is not StatusKind.REFUSED or (len(status.lines) == 1 and not status.confirmation)
    has_verdict = result in (PASSED, DOUBTFUL) and not (is_busy or is_refused or problem)
    assert (status.kind in (StatusKind.OK, StatusKind.REVIEW)) == has_verdict == ("summary" in status.lines)
