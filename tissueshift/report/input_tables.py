"""The report's tables of what was registered, and of the rigid part of the registration."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

from tissueshift.report.elements import Markup, render_paragraph, render_table

HASH_DIGITS = 16  # shown of each SHA-256
MAX_INPUT_ROWS = 200
MIN_OBLIQUE_DEGREES = 0.5

_ROLES = {
    "mr": "Contoured scan (moving)",
    "phases": "CT (fixed)",
    "fixed": "Fixed image",
    "moving": "Moving image",
    "t1": "Preoperative T1",
    "intraop": "Intraoperative MRI",
    "ct_contours": "Guiding contours",
    "files": "Moved file",
    "carry": "Carried file",
    "roi": "Region of interest",
    "acpc": "AC, PC and IH",
    "intraop_acpc": "Intraoperative AC, PC and IH",
    "initial_transform": "Initial transform",
    "lookup_table": "Lookup table",
    "surface": "Surface points",
    "observed": "Observed landmarks",
}


def render_input_table(inputs: Sequence[Mapping[str, Any]], metrics: Mapping[str, Any]) -> str:
    """Return the table of report.json's `inputs`, below the patient's identity if `metrics` holds it."""
    if not inputs:
        return ""
    rows = [
        {
            "Role": _describe_role(entry, metrics.get("reference_phase") if len(list_phases(inputs)) > 1 else None),
            "Modality": entry["modality"] and entry["modality"] + " (assumed)" * (not entry["is_dicom"]),
            "Series": entry["series_number"],
            "Content and geometry": _describe_content(entry),
            "SHA-256": Markup(f'<code title="{entry["sha256"]}">{entry["sha256"][:HASH_DIGITS]}</code>'),
        }
        for entry in inputs[:MAX_INPUT_ROWS]
    ]
    sentences = ["Positions are in LPS. Each hash is the start of the SHA-256 of the content as it was read."]
    if len(inputs) > len(rows):
        sentences.append(f"{len(inputs) - len(rows)} more inputs are in report.json.")
    if metrics.get("different_patient_ids"):
        sentences.append("The DICOM inputs have different patient IDs, which was accepted on request.")
    patients = [
        {"Patient": study["name"], "ID": study["id"], "Study date": study["study_date"]}
        for study in metrics.get("patients", [])
    ]
    if not patients and any(entry["is_dicom"] for entry in inputs):
        sentences.append("The patient is named only with --identify.")
    return render_table(patients) + render_table(rows) + render_paragraph(" ".join(sentences))


def list_phases(inputs: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the names of the phases among report.json's `inputs`."""
    return [entry["phase"] for entry in inputs if "phase" in entry]


def render_rigid_table(metrics: Mapping[str, Any]) -> str:
    """Return the table of `metrics.rigid`, or nothing if there is none."""
    if not (rigid := metrics.get("rigid")):
        return ""
    from scipy.spatial.transform import Rotation  # deferred, because it loads slowly and an overview needs none

    axes = "Left", "Posterior", "Superior"
    total_degrees = np.degrees(Rotation.from_euler("xyz", rigid["rotation_degrees"], degrees=True).magnitude())
    rows = [
        {"": label, **dict(zip(axes, map(float, values), strict=True)), "In total": float(total)}
        for label, values, total in (
            ("Shift (mm)", rigid["translation_mm"], np.linalg.norm(rigid["translation_mm"])),
            ("Rotation about the axis (degrees)", rigid["rotation_degrees"], total_degrees),
        )
    ]
    centre = ", ".join(f"{value:.1f}" for value in rigid["centre_mm"])
    return render_table(rows) + render_paragraph(
        f"The rigid part maps the fixed image's coordinates to the moving image's. It rotates about LPS ({centre}) mm, "
        "right-handed about the left, the posterior and then the superior axis, and shifts that point. "
        "Negative shifts are to the right, anterior and inferior."
    )


def _describe_role(entry: Mapping[str, Any], reference_phase: str | None) -> str:
    role = _ROLES.get(entry["role"], entry["role"][0].upper() + entry["role"][1:])
    if "phase" in entry:
        return f"{role}: {entry['phase']}" + ", the reference" * (entry["phase"] == reference_phase)
    return f"{role} {entry['number']}" if "number" in entry else role


def _describe_content(entry: Mapping[str, Any]) -> Markup:
    summary, detail = entry["kind"] if "transform" in entry["kind"] else "", ""
    if "count" in entry:
        summary = f"{entry['count']} {entry['kind'].removesuffix('s' * (entry['count'] == 1))}"
    if geometry := entry.get("geometry"):
        size, spacing = " \N{MULTIPLICATION SIGN} ".join(map(str, geometry["size"])), geometry["spacing_mm"]
        lengths = " \N{MULTIPLICATION SIGN} ".join(f"{value:.3g}" for value in spacing)
        summary = f"{summary and summary + ' on '}{size} voxels of {lengths} mm"
        origin = ", ".join(f"{round(value, 1) + 0:g}" for value in geometry["origin_mm"])
        detail = f"{_describe_orientation(np.array(geometry['direction']))}, origin ({origin}) mm"
    return Markup(f"{escape(summary)}<small>{escape(detail)}</small>")


def _describe_orientation(axes: np.ndarray) -> str:
    """Return the slices' plane and the axis code, such as "axial LPS", for the unit vectors (3, 3) of i, j and k."""
    nearest = abs(axes).argmax(1)
    code = "".join(("RAI", "LPS")[int(axes[row, column] > 0)][column] for row, column in enumerate(nearest))
    degrees = np.degrees(np.arccos(min(abs(axes).max(1).min(), 1)))
    tilt = f", {degrees:.1f}° oblique" * bool(degrees > MIN_OBLIQUE_DEGREES)
    return f"{('sagittal', 'coronal', 'axial')[nearest[2]]} {code}{tilt}"
