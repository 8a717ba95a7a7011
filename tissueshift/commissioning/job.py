"""Running the commissioning cases, and writing their report."""

import json
import math
import os
import platform
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from tissueshift.commissioning.cases import Case, CaseRun
from tissueshift.commissioning.files import PhantomFiles
from tissueshift.commissioning.measurements import Measurement, select_worst
from tissueshift.commissioning.page import format_failure, render_commissioning_page
from tissueshift.commissioning.protocol import list_cases
from tissueshift.commissioning.scans import PhantomScan
from tissueshift.core import RESEARCH_NOTICE
from tissueshift.core.parameters import JobParameters
from tissueshift.core.record import ProgressCallback, Record, format_current_time
from tissueshift.io.folders import result_folder
from tissueshift.report.provenance import get_versions

FORMAT_VERSION = 1


def commission_installation(
    output_directory: Path | str,
    *,
    device: str = "auto",
    replace: bool = False,
    progress: ProgressCallback | None = None,
) -> dict[str, Any]:
    """Generate digital phantoms as DICOM, run them on this installation, and compare the results with the truth.

    Args:
        output_directory: receives `report.html`, `report.json`, the phantoms, their truth and the jobs' results.
        device: the device of the jobs: "auto" or "cpu".
        replace: whether an earlier result in `output_directory` is replaced. Otherwise it raises `InputError`.
        progress: called with the fraction done and a message.

    Returns:
        The content of `report.json`. Its `status` is "pass" or "fail", and its `findings` describe each failure.
    """
    JobParameters.get_declarations()["device"].validate(device)
    start_time, cases = time.perf_counter(), list_cases()
    with result_folder(output_directory, replace=replace) as directory:
        files, entries, records = PhantomFiles(directory), [], list[Record]()
        scan_counts = np.cumsum([0, *(len(case.fixed_scans) for case in cases)])
        for case, scan_count in zip(cases, scan_counts, strict=False):
            if progress:
                progress(float(scan_count / scan_counts[-1]), case.title)
            entries.append(_run_case(run := CaseRun(case, files, device)))
            records += run.records.values()
        summary = _build_summary(entries, records, time.perf_counter() - start_time)
        (directory / "report.html").write_text(render_commissioning_page(summary), encoding="utf-8")
        (directory / "report.json").write_text(json.dumps(summary, indent=2, allow_nan=False) + "\n", encoding="utf-8")
    return summary


def _run_case(run: CaseRun) -> dict[str, Any]:
    """Return the entry of `cases` in report.json, with its `checks`."""
    case, files, measurements, error_text = run.case, run.files, list[Measurement](), None
    files.write_scans(case.fixed_scans)
    files.write_scans([case.moving_scan])
    for scan in case.fixed_scans:
        files.write_registration(scan, case.moving_scan)
    try:
        measurements.extend(case.measure(run))  # keeps the measurements that precede an error
    except Exception as error:  # a broken installation is a finding of the report, whatever it raises
        error_text = f"{type(error).__name__}: {error}".replace(f"{files.directory}{os.sep}", "")
    checks = [_build_check(case, measurement) for measurement in select_worst(measurements)]
    return {
        "name": case.name,
        "title": case.title,
        "description": case.description,
        "status": _format_verdict(not error_text and all(item.is_passed for item in measurements)),
        "error": error_text,
        "notes": run.notes,
        "scans": [_describe_scan(scan, "fixed", files) for scan in case.fixed_scans]
        + [_describe_scan(case.moving_scan, "moving", files)],
        "results": [
            {"directory": directory, "status": record.status, "findings": record.findings}
            for directory, record in run.records.items()
        ],
        "checks": checks,
    }


def _build_check(case: Case, measurement: Measurement) -> dict[str, Any]:
    value = float(measurement.value) if math.isfinite(measurement.value) else None
    numbers = {"value": value, "limit": float(measurement.limit)}
    return {"case": case.name, **asdict(measurement), **numbers, "verdict": _format_verdict(measurement.is_passed)}


def _describe_scan(scan: PhantomScan, role: str, files: PhantomFiles) -> dict[str, Any]:
    return {
        "role": role,
        "directory": files.get_scan_path(scan).relative_to(files.directory).as_posix(),
        "patient_position": scan.patient_position,
        "voxel_size_mm": list(scan.spacing_mm),
        "translation_mm": list(scan.pose.translation_mm),
        "rotation_degrees": list(scan.pose.rotation_degrees),
    }


def _build_summary(entries: list[dict[str, Any]], records: Sequence[Record], seconds: float) -> dict[str, Any]:
    """Return the content of report.json. The `checks` of `entries` move into one list, as in the jobs' reports."""
    checks, findings = [], []
    for entry in entries:
        checks += (case_checks := entry.pop("checks"))
        findings += [
            f"{entry['title']}: {format_failure(check)}" for check in case_checks if check["verdict"] == "fail"
        ]
        findings += [f"{entry['title']}: the case stopped with {entry['error']}"] if entry["error"] else []
    return {
        "format_version": FORMAT_VERSION,
        "job": "commission",
        "status": _format_verdict(not findings),
        "findings": findings,
        "checks": checks,
        "cases": entries,
        "notice": RESEARCH_NOTICE,
        "created": format_current_time(),
        "seconds": {"total": round(seconds, 3)},
        "device": ", ".join(sorted({record.device for record in records})),
        "fallback": next(filter(None, (record.fallback for record in records)), None),
        "platform": platform.platform(),
        "models": {name: card["sha256"] for record in records for name, card in record.models.items()},
        "versions": get_versions(),
    }


def _format_verdict(is_passed: bool) -> str:
    return "pass" if is_passed else "fail"
