"""New planning volumes from a saved ContourMap result, without a registration."""

import re
from dataclasses import replace

from tissueshift.contour.checks import check_itv_extent
from tissueshift.contour.motion_parameters import ItvParameters
from tissueshift.contour.planning_volumes import PlanningVolumes, compute_planning_volumes
from tissueshift.contour.saved_result import SavedResult
from tissueshift.contour.volume_plan import VolumePlan, plan_volumes
from tissueshift.core.record import Record, format_current_time

JOB_NAME = "contour itv"
# The findings and notes of the saved result that depend on its margins and windows, which are being replaced.
_OUTDATED_SENTENCE = re.compile(
    r"The ITV of '.*' reaches the edge|The gating window |The margin is for targets|No structure has the name or type"
)


def recompute_volumes(saved: SavedResult, parameters: ItvParameters) -> tuple[PlanningVolumes, Record]:
    """Return the volumes of `saved` for the settings in `parameters`, and a record that keeps its doubts."""
    metrics = saved.record.metrics
    has_margin = parameters.margin_mm is not None or parameters.margins
    plan = plan_volumes(
        saved.structures,
        saved.contours,
        (parameters.margin_mm or 0.0) if has_margin else metrics["margin_mm"],
        parameters.margins if has_margin else metrics.get("margins", ()),
        parameters.gates or [gate["window"] for gate in metrics.get("gates", ())],
        {entry["name"] for entry in metrics["structures"] if entry.get("is_target")},
    )
    volumes = compute_planning_volumes(saved.contours, saved.grid, plan, saved.uncertainties)
    findings, notes = (
        [sentence for sentence in sentences if not _OUTDATED_SENTENCE.match(sentence)]
        for sentences in (saved.record.findings, saved.record.notes)
    )
    record = replace(saved.record, job=JOB_NAME, device="cpu", created=format_current_time())
    record.findings, record.notes = [*findings, *plan.findings], [*notes, *plan.notes]
    record.metrics = {
        "reference_phase": metrics["reference_phase"],
        "edited_phases": list(saved.edited_phases),
        **plan.metrics,
        "planning_volumes": volumes.rows,
    }
    for segment, itv in zip(saved.structures, volumes.itv.segments, strict=True):
        record.findings += filter(None, [check_itv_extent(segment, itv, saved.grid)])
    _record_limitations(saved, plan, record)
    return volumes, record


def _record_limitations(saved: SavedResult, plan: VolumePlan, record: Record) -> None:
    """Add what was edited in `saved`, and what it lacks, to `record`."""
    if saved.edited_phases:
        record.notes.append(
            f"The contours on {', '.join(saved.edited_phases)} were edited. The checks and the 95% radii describe the "
            "registration, and not the edits."
        )
    if not saved.uncertainties:
        record.notes.append(
            "The result has no uncertainty maps, so no ITV was widened; run contour map again for that."
        )
    is_drawn = {name: [item.mask.array.any() for item in phase.segments] for name, phase in saved.contours.items()}
    for index, structure in enumerate(plan.structures):
        missing_phases = [name for name, flags in is_drawn.items() if not flags[index]]
        if 0 < len(missing_phases) < len(is_drawn):
            (record.findings if structure.is_target or structure.is_gated else record.notes).append(
                f"'{structure.name}' is missing on {', '.join(missing_phases)}, so its ITV may be too small; "
                "draw it there under the same name."
            )
