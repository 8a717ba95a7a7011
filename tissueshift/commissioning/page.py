"""The commissioning report as a page."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from tissueshift.report.page import (
    Link,
    Markup,
    render_banner,
    render_document,
    render_list,
    render_paragraph,
    render_section,
    render_sign_off,
    render_table,
    render_value,
    render_verdict,
)

type _Entry = Mapping[str, Any]  # a part of report.json

_SCOPE = (
    "A pass shows that this installation reads, registers and writes these phantoms correctly. It does not replace "
    "the check of each patient's registration, nor tests with your own scanners, patients and planning system.",
    "The phantoms are analytic shapes with noise, without scanner artefacts or distortion, and so are easier than "
    "patients. The organs shear against the ribs over about 2 cm; TG-132's sliding phantom and its clinical 4D-CT are "
    "not included.",
    "The limits on every voxel's error apply only to the deformation from CT to CT. The breathing case, from MR to "
    "4D-CT, gives those errors without a limit, so read them there.",
    "No network was trained on these phantoms. The torso does resemble a part of the training data, which includes "
    "generated abdomens of ellipsoids, made by other code.",
)
_METHOD = (
    "Each phantom is written as DICOM, and goes through the same readers, jobs and writers as a patient. The exported "
    "files are read back and compared with the formulas that generated the phantom.",
    "Each row shows the worst structure and phase. Errors are sampled every 4 mm, wherever the phantom is in both "
    "scans. A voxel size is the larger one of the two scans.",
    "The limits marked TG-132 are from the report of AAPM Task Group 132 (Brock et al., Med Phys 44, e43, 2017). "
    '"After TG-132" adapts one of them (exact transfer, one voxel or half a voxel) to a quantity that it does not '
    'test, and "TissueShift" marks a claim of this software. The limits have not been compared with the full text '
    "of TG-132, so check them against your copy.",
    "A scan's translation and rotation are those of the phantom in it, along and about the left, posterior and "
    "superior axes, in that order.",
)


def render_commissioning_page(summary: _Entry) -> str:
    """Return report.html. `summary` is the content of report.json."""
    is_passed = summary["status"] == "pass"
    identity = f"Commissioning of TissueShift {summary['versions']['tissueshift']}, {summary['created']}"
    headline = f"Pass: all {len(summary['checks'])} checks are within their limits"
    overview = [{"case": case["title"], "verdict": _render_verdict(case["status"])} for case in summary["cases"]]
    installation = {key: summary[key] for key in ("platform", "device", "fallback", "versions") if summary[key]}
    installation |= {"SHA-256 of the models": summary["models"], "duration": f"{summary['seconds']['total']:.0f} s"}
    parts = [
        render_paragraph(f"{identity}. {summary['notice']}"),
        render_banner(is_passed, headline if is_passed else "Fail: do not use this installation", summary["findings"]),
        render_table(overview),
        render_section("Scope", render_list(_SCOPE)),
        render_section("Method", render_list(_METHOD)),
        *(_render_case(case, summary["checks"]) for case in summary["cases"]),
        render_section("Installation", render_value(installation)),
        render_sign_off(False, f"{identity}, with the status '{summary['status']}'."),
    ]
    return render_document("TissueShift: commissioning", "\n".join(parts), identity)


def format_failure(check: _Entry) -> str:
    """Return a sentence with the value and the limit of the failed `check`."""
    detail = f" ({check['detail']})" if check["detail"] else ""
    return f"'{check['name']}' is {_format_value(check)}{detail}; it must be {_format_limit(check)}."


def _render_case(case: _Entry, checks: Sequence[_Entry]) -> str:
    scan_rows = [
        {
            key: ", ".join(f"{item:g}" for item in value) if isinstance(value, list) else value
            for key, value in scan.items()
        }
        for scan in case["scans"]
    ]
    check_rows = [
        {
            "check": check["name"],
            "value": _prevent_wrapping(_format_value(check)),
            "limit": _prevent_wrapping(_format_limit(check)),
            "source": _prevent_wrapping(check["source"]),
            "detail": check["detail"],
            "verdict": _render_verdict(check["verdict"]),
        }
        for check in checks
        if check["case"] == case["name"]
    ]
    result_rows = [
        {
            "job's report": Link(result["directory"], f"{result['directory']}/report.html"),
            "its status": ": ".join(filter(None, [result["status"], " ".join(result["findings"])])),
        }
        for result in case["results"]
    ]
    error = render_banner(False, "The case stopped", [case["error"]]) if case["error"] else ""
    tables = (render_table(rows) for rows in (scan_rows, check_rows, result_rows) if rows)
    return render_section(
        case["title"], render_paragraph(case["description"]), error, *tables, render_list(case["notes"])
    )


def _prevent_wrapping(text: str) -> Markup:
    return Markup(f'<span style="white-space: nowrap">{escape(text)}</span>')


def _render_verdict(verdict: str) -> Markup:
    return render_verdict(verdict == "pass", verdict)


def _format_value(check: _Entry) -> str:
    if check["value"] is None:
        return "not measurable"
    return _add_unit(f"{check['value']:.{2 if check['unit'] else 3}f}", check["unit"])


def _format_limit(check: _Entry) -> str:
    return _add_unit(f"{'at most' if check['bound'] == 'maximum' else 'at least'} {check['limit']:g}", check["unit"])


def _add_unit(text: str, unit: str) -> str:
    return f"{text} {unit}" if unit == "mm" else text + unit
