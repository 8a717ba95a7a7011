"""Every check has an explanation, and the table shows it beside its tolerance."""

import ast
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tissueshift
from tissueshift.core.record import Record
from tissueshift.liver.checks import CHECKS
from tissueshift.report.check_table import MAX_ROWS_PER_KIND, find_check_kind, render_check_table
from tissueshift.report.page import render_page
from tissueshift.report.results import build_summary

# The calls whose name has a variable in place of its distinguishing words, and the names that they can have.
INDIRECT_NAMES = {
    ("apply/checks.py", "f'fraction of {part.name} outside {region}'"): [
        "fraction of x outside the reference",
        "fraction of x outside the transform's field",
    ],
    ("liver/checks.py", "name"): [check.metric for check in CHECKS],
    ("liver/targets.py", "name"): [
        "radius of 'x', mm",
        "largest radius in x, mm",
        "mean radius in x, mm",
        "mean_uncertainty_mm",
    ],
    ("registration/checks.py", "f'{feature} agreement of {pair_name}'"): [
        "edge agreement of x",
        "detail agreement of x",
    ],
}


def list_check_names():
    """Yield an example name for each call of `add_check` in the package."""
    root = Path(tissueshift.__file__).parent
    for path in root.rglob("*.py"):
        if "add_check(" not in (text := path.read_text(encoding="utf-8")):
            continue
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "add_check":
                name = node.args[0]
                parts = name.values if isinstance(name, ast.JoinedStr) else [name]
                example = "".join(part.value if isinstance(part, ast.Constant) else "x" for part in parts)
                yield from INDIRECT_NAMES.get((path.relative_to(root).as_posix(), ast.unparse(name)), [example])


def list_rows(record, phase_names=()):
    """Return the text of the cells in each row of the table, without the headings."""
    table = render_check_table(record.checks, [], phase_names).split("</table>")[0]
    rows = (re.findall("<td>(.*?)</td>", row) for row in table.split("<tr>"))
    return [[" ".join(re.sub("<.*?>", " ", cell).split()) for cell in row] for row in rows if row]


def test_every_check_of_every_job_has_an_explanation():
    names = list(list_check_names())
    assert len(names) > 50
    unexplained = [name for name in names if len(find_check_kind(name)[0].explanation) < 30]
    assert not unexplained, "Add these checks to Resources/Report/checks.toml."


def test_passed_phases_share_a_row_and_a_failed_one_has_its_own():
    record, overlaps = Record("contour", "cpu"), {"0%": 0.9, "10%": 0.8, "20%": 0.2, "30%": 0.95}
    record.add_check("gain by mirroring the MR and 50%", -0.2, "", maximum=0.02)
    record.add_check("overlap of the MR and 50%", 0.99, "", minimum=0.3)
    for phase, overlap in overlaps.items():
        record.add_check(f"overlap of {phase} and 50%", overlap, "Too little.", minimum=0.3)
    assert list_rows(record, [*overlaps, "50%"]) == [
        ["the MR and 50%", "99%", "≥ 30%", "pass"],
        ["10% and 50% the worst of 3", "80%", "≥ 30%", "pass"],
        ["20% and 50%", "20%", "≥ 30%", "review"],
        ["the MR and 50%", "-0.2", "≤ 0.02", "pass"],
    ]


def test_the_worst_of_very_many_structures_are_listed_and_all_are_counted():
    record = Record("contour", "cpu")
    for index in range(500):
        record.add_check(f"radius of '{index}', mm", index / 40, f"{index} is uncertain.", maximum=12)
    rows = list_rows(record)
    assert len(rows) == MAX_ROWS_PER_KIND and rows[0] == ["499", "12.5 mm", "≤ 12 mm", "review"]
    assert rows[-1][0].endswith(f"the worst of {500 - MAX_ROWS_PER_KIND + 1}")


@given(st.floats(0.01, 5000), st.floats(1e-5, 1))
def test_a_failed_value_never_reads_like_its_limit(limit, excess):
    record = Record("contour", "cpu")
    record.add_check("radius of 'GTV', mm", limit * (1 + excess), "Too wide.", maximum=limit)
    ((_, value, tolerance, _),) = list_rows(record)
    assert float(value.split()[0]) > float(tolerance.split()[1])


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_fails_visibly(value):
    record = Record("contour", "cpu")
    record.add_check("radius of 'GTV', mm", value, "Missing.", maximum=12)
    assert list_rows(record) == [["GTV", "no finite value", "≤ 12 mm", "review"]]


def test_findings_without_a_check_are_in_the_table_and_notes_are_apart():
    record = Record("contour", "cpu", findings=["A phase is missing."], notes=["A kidney is 5% outside the scan."])
    record.add_check("radius of 'GTV', mm", 13, "The radius is too wide.", maximum=12)
    summary = build_summary(record, 0)
    assert summary["other_findings"] == ["A phase is missing."]
    page = render_page(summary, {})
    doubts, notes = (re.search(f'<div class="status {kind}">(.*?)</div>', page)[1] for kind in ("review", "notes"))
    table = re.search('<table class="checks">(.*?)</table>', page)[1]
    assert "missing" in doubts and "too wide" in doubts and "kidney" not in doubts + table
    assert "kidney" in notes and "A phase is missing." in table
