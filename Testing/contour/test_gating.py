"""Gating windows, and the time that each phase represents."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tissueshift.contour.gating import compute_time_weights, parse_gate
from tissueshift.core.errors import InputError

PERCENTAGES = [f"{value}%" for value in range(0, 100, 10)]
FILES = [f"ct_{value:02}" for value in range(0, 100, 10)]
INDICES = [f"phase_{index}" for index in range(8)]
AMPLITUDES = ["0% In", "25% In", "50% In", "75% In", "100% In", "75% Ex", "50% Ex", "25% Ex"]


@pytest.mark.parametrize(
    ("window", "names", "expected"),
    [
        ("30-70%", PERCENTAGES, ["30%", "40%", "50%", "60%", "70%"]),
        ("35% \u2013 65%", PERCENTAGES, ["40%", "50%", "60%"]),
        ("80-10%", PERCENTAGES, ["80%", "90%", "0%", "10%"]),
        ("90-100%", PERCENTAGES, ["90%", "0%"]),
        ("0-100%", PERCENTAGES, PERCENTAGES),
        ("40%, 50%,60", PERCENTAGES, ["40%", "50%", "60%"]),
        ("40-60", FILES, ["ct_40", "ct_50", "ct_60"]),
        ("ct_90..CT_10", FILES, ["ct_90", "ct_00", "ct_10"]),
        ("7-1", INDICES, ["phase_7", "phase_0", "phase_1"]),
        ("0-25%", AMPLITUDES, ["0% In", "25% In", "25% Ex"]),
        ("50%Ex..25%In", AMPLITUDES, ["50% Ex", "25% Ex", "0% In", "25% In"]),
        ("a, b", ["a, b", "a", "b"], ["a, b"]),
        ("exhale", ["inhale", "exhale"], ["exhale"]),
    ],
)
def test_a_window_selects_its_phases(window, names, expected):
    gate = parse_gate(window, names)
    assert (list(gate.phases), gate.finding) == (expected, "")


@pytest.mark.parametrize(
    ("window", "names", "cause"),
    [
        ("41-49%", PERCENTAGES, "contains no phase"),
        ("30-170%", PERCENTAGES, "exceeds 100%"),
        ("40%,exhale", PERCENTAGES, "neither a phase"),
        ("", PERCENTAGES, "neither a phase"),
        ("30-70%", ["inhale", "exhale"], "neither a phase"),
        ("3-7%", INDICES, "only indices"),
        ("3-70", INDICES, "index of a phase"),
        ("75-25%", AMPLITUDES, "ambiguous"),
        ("0-25%", [*AMPLITUDES, "100% Ex"], "ambiguous"),
    ],
)
def test_an_unusable_window_is_refused_with_the_names_of_the_phases(window, names, cause):
    with pytest.raises(InputError, match=cause) as error:
        parse_gate(window, names)
    assert all(name in str(error.value) for name in names)


@pytest.mark.parametrize("window", ["30-70%", "50-0%"])
def test_a_window_that_its_phases_do_not_cover_is_a_finding(window):
    assert "may be too small" in parse_gate(window, ["0%", "25%", "50%"]).finding


def test_a_window_needs_more_than_the_phases_that_happen_to_lie_in_it():
    assert "may be too small" in parse_gate("20-80%", ["40%", "50%"]).finding
    with pytest.raises(InputError, match="needs a 4D-CT"):
        parse_gate("30-70%", ["50%"])


def test_labels_are_short_and_the_duty_cycle_counts_time():
    assert parse_gate("30-70%", PERCENTAGES).label == "30-70"
    assert parse_gate("ct_30,ct_40,ct_50,ct_60", FILES, 2).label == "gate2"
    assert parse_gate("30-70%", PERCENTAGES).duty_cycle == pytest.approx(0.5)
    assert parse_gate("0-25%", AMPLITUDES).duty_cycle > 0.5  # exhalation lasts longest


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (PERCENTAGES, [0.1] * 10),
        (["ct_00", "ct_25", "ct_50"], [0.25, 0.5, 0.25]),
        (["0%", "20%", "50%", "90%"], [0.15, 0.25, 0.35, 0.25]),
        (["0%", "25%", "50%", "75%", "100%"], [0.125, 0.25, 0.25, 0.25, 0.125]),
        (["inhale", "exhale"], [0.5, 0.5]),
    ],
)
def test_a_phase_represents_the_time_that_is_nearest_to_it(names, expected):
    assert list(compute_time_weights(names).values()) == pytest.approx(expected)


@given(st.sets(st.integers(0, 100), min_size=1, max_size=12))
def test_the_weights_always_cover_the_whole_cycle(values):
    weights = compute_time_weights([f"{value}%" for value in values])
    assert sum(weights.values()) == pytest.approx(1) and min(weights.values()) >= 0
