"""Writing any job's result: its files, report.json and report.html."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tissueshift.core.figures import Figure
from tissueshift.core.image import Image
from tissueshift.core.outputs import JobResult
from tissueshift.core.parameters import Parameters
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Segmentation
from tissueshift.io.folders import result_folder
from tissueshift.io.outputs import write_output
from tissueshift.jobs import JOBS
from tissueshift.report.page import PageFigure, render_page
from tissueshift.report.provenance import describe_parameters, get_versions
from tissueshift.report.rendering import render_figure
from tissueshift.runtime.run import run_concurrently

FORMAT_VERSION = 2  # in version 1, BrainShift's uncertainty is the root-mean-square error


def save_result(result: JobResult, output_directory: Path | str, replace: bool = False) -> None:
    """Write the files that the job's command writes to `output_directory`, completely or not at all.

    An earlier result there raises `InputError` unless `replace` is true.
    """
    with result_folder(Path(output_directory), result.parameters.provenance.list_paths(), replace) as directory:
        write_result(result, directory)


def write_result(result: JobResult, directory: Path) -> None:
    """Write the files and the report of `result` into `directory`, which is a staging directory."""
    start_time, functions = time.perf_counter(), JOBS[result.record.job].load()

    def generate_tasks() -> Iterator[Callable[[], Any]]:
        yield partial(functions.list_figures, result)
        yield partial(describe_parameters, result.parameters)
        for output in functions.list_files(result):
            if isinstance(output.content, Image | Segmentation):
                yield partial(write_output, output, directory)
            else:  # HDF5 and VTK's writers are not thread-safe
                write_output(output, directory)

    figures, provenance, *_ = run_concurrently(generate_tasks())
    rendered = _render_figures(figures)
    _save_report(directory, build_summary(result.record, time.perf_counter() - start_time, provenance), rendered)


def write_report(
    directory: Path,
    record: Record,
    parameters: Parameters,
    figures: Mapping[str, Figure],
    title: str | None = None,
    extra_inputs: Mapping[str, object] | None = None,
) -> None:
    """Write report.json and report.html for a command that is not one of `JOBS`.

    Args:
        directory: a staging directory.
        record: the status, checks and metrics.
        parameters: the inputs and settings.
        figures: by caption.
        title: of the page.
        extra_inputs: by role, the inputs that `parameters` does not declare.
    """
    start_time = time.perf_counter()
    rendered, provenance = _render_figures(figures), describe_parameters(parameters, extra_inputs)
    _save_report(directory, build_summary(record, time.perf_counter() - start_time, provenance), rendered, title)


def render_report(result: JobResult) -> str:
    """Return the text of report.html."""
    start_time = time.perf_counter()
    rendered = _render_figures(JOBS[result.record.job].load().list_figures(result))
    provenance = describe_parameters(result.parameters)
    return render_page(build_summary(result.record, time.perf_counter() - start_time, provenance), rendered)


def build_summary(record: Record, write_seconds: float, provenance: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the content of report.json.

    Args:
        record: the result's record.
        write_seconds: the time spent on the outputs since the job ended.
        provenance: the result of `describe_parameters`.
    """
    total_seconds, check_findings = record.elapsed_seconds + write_seconds, set(record.check_findings)
    return {
        "format_version": FORMAT_VERSION,
        "job": record.job,
        "created": record.created,
        "status": record.status,
        "findings": record.findings,
        "notes": record.notes,
        "checks": record.checks,
        "other_findings": [finding for finding in record.findings if finding not in check_findings],
        "notice": record.notice,
        "seconds": {"compute": round(record.compute_seconds, 3), "total": round(total_seconds, 3)},
        "device": record.device,
        "fallback": record.fallback,
        "metrics": record.metrics,
        "models": record.models,
        **(provenance or {"inputs": [], "options": {}}),
        "versions": get_versions(),
    }


def _render_figures(figures: Mapping[str, Figure]) -> dict[str, PageFigure]:
    return {caption: render_figure(figure) for caption, figure in figures.items()}


def _save_report(
    directory: Path, summary: Mapping[str, Any], figures: Mapping[str, PageFigure], title: str | None = None
) -> None:
    (directory / "report.html").write_text(render_page(summary, figures, title), encoding="utf-8")
    (directory / "report.json").write_text(json.dumps(summary, indent=2, allow_nan=False) + "\n", encoding="utf-8")
