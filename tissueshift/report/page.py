"""Self-contained HTML pages: the report of one result, overviews of many, and the parts for any other page."""

import hashlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from tissueshift.jobs import JOBS
from tissueshift.report.check_table import render_check_table
from tissueshift.report.elements import (
    EncodedImage,
    Link,
    Markup,
    PageFigure,
    ViewerMarkup,
    render_banner,
    render_document,
    render_figures,
    render_list,
    render_paragraph,
    render_section,
    render_table,
    render_value,
    render_verdict,
)
from tissueshift.report.input_tables import HASH_DIGITS, list_phases, render_input_table, render_rigid_table
from tissueshift.report.sign_off import render_sign_off

__all__ = [
    "EncodedImage", "Link", "Markup", "PageFigure", "render_banner", "render_document", "render_figures", "render_list",
    "render_overview", "render_page", "render_paragraph", "render_section", "render_sign_off", "render_table",
    "render_value", "render_verdict",
]  # fmt: skip

# These limits keep a page's size independent of the number of structures and phases.
MAX_TABLE_ROWS, MAX_SENTENCES, MAX_METRIC_ITEMS = 500, 200, 60

_TABULATED_METRICS = {
    "structures", "planning_volumes", "gates", "rigid", "patients",
    "tumours", "resection", "targets", "parts", "observed", "range_note",
}  # fmt: skip
_SURGICAL_JOBS = {"brain", "liver"}  # TG-132's sign-off concerns radiotherapy
_VERDICTS = {"ok": "OK: every check passed", "review": "Review: do not use this result before you have checked it"}


def render_page(summary: Mapping[str, Any], figures: Mapping[str, PageFigure], title: str | None = None) -> str:
    """Return report.html.

    Args:
        summary: the content of report.json.
        figures: by caption.
        title: by default, that of the job.
    """
    metrics, inputs = summary["metrics"], summary["inputs"]
    created = datetime.fromisoformat(summary["created"]).strftime("%Y-%m-%d %H:%M:%S UTC%:z")
    digest = hashlib.sha256(repr([summary[key] for key in ("created", "inputs", "options")]).encode())
    identity = f"Report {digest.hexdigest()[:HASH_DIGITS]}, computed {created}"
    checks = render_check_table(summary["checks"], summary["other_findings"], list_phases(inputs))
    viewers = {caption: figure for caption, figure in figures.items() if isinstance(figure, ViewerMarkup)}
    pictures = {
        caption: figure
        for caption, figure in figures.items()
        if isinstance(figure, EncodedImage | Markup) and caption not in viewers
    }
    measurements = {key: value for key, value in metrics.items() if key not in _TABULATED_METRICS}
    parts = [
        render_paragraph(f"{identity} by TissueShift {summary['versions']['tissueshift']}. {summary['notice']}"),
        _render_status(summary),
        render_section("What was registered", render_input_table(inputs, metrics)),
        render_section("Rigid alignment", render_rigid_table(metrics)),
        f'<div class="screen">{render_section("Viewer", render_figures(viewers))}</div>',
        render_section("Checks", checks),
        render_section("Results", render_figures(_select_tables(figures))),
        render_section("Pictures", render_figures(pictures)),
        render_section("Options and versions", _render_run(summary)),
        _render_details("Further measurements", measurements),
        _render_details("Model cards", summary["models"]),
    ]
    if summary["job"] not in _SURGICAL_JOBS:
        parts.append(render_sign_off(True, f"{identity}, with the status '{summary['status']}'."))
    return render_document(f"TissueShift: {title or JOBS[summary['job']].title}", "\n".join(parts), identity)


def render_overview(title: str, paragraphs: Sequence[str], figures: Mapping[str, PageFigure]) -> str:
    """Return a page about many cases. `figures` are keyed by their captions."""
    return render_document(
        f"TissueShift: {title}", "".join(map(render_paragraph, paragraphs)) + render_figures(figures)
    )


def _render_status(summary: Mapping[str, Any]) -> str:
    def truncate_sentences(sentences: Sequence[str]) -> list[str]:
        remaining_count = len(sentences) - MAX_SENTENCES
        return [*sentences[:MAX_SENTENCES], *[f"{remaining_count} more are in report.json."] * (remaining_count > 0)]

    status, notes = summary["status"], render_list(truncate_sentences(summary["notes"]))
    banner = render_banner(status == "ok", _VERDICTS[status], truncate_sentences(summary["findings"]))
    heading = "<p><b>Notes</b>, which inform and do not put the result in doubt</p>"
    return banner + (notes and f'<div class="status notes">{heading}{notes}</div>')


def _select_tables(figures: Mapping[str, PageFigure]) -> dict[str, PageFigure]:
    tables = {}
    for caption, figure in figures.items():
        if isinstance(figure, Sequence):
            suffix = f" These are the first {MAX_TABLE_ROWS} of {len(figure)} rows." * (len(figure) > MAX_TABLE_ROWS)
            tables[caption + suffix] = figure[:MAX_TABLE_ROWS]
    return dict(tables)


def _render_run(summary: Mapping[str, Any]) -> str:
    def format_option(value: object) -> object:
        if isinstance(value, bool):
            return "yes" if value else "no"
        return "not set" if value is None or value in ([], {}) else value

    options = {name: format_option(value) for name, value in summary["options"].items()}
    run = {key: summary[key] for key in ("device", "fallback") if summary[key]}
    run["computing time"] = f"{summary['seconds']['compute']:.1f} s"
    checksums = {f"model {name}": str(card.get("sha256", ""))[:HASH_DIGITS] for name, card in summary["models"].items()}
    columns = options, summary["versions"] | checksums | run
    return f'<div class="columns">{"".join(render_value(column, MAX_METRIC_ITEMS) for column in columns)}</div>'


def _render_details(heading: str, values: Mapping[str, Any]) -> str:
    return f"<details><summary>{heading}</summary>{render_value(values, MAX_METRIC_ITEMS)}</details>" if values else ""
