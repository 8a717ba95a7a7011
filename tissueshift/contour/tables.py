"""The tables of ContourMap's report, from a result's metrics."""

from collections.abc import Mapping
from typing import Any

from tissueshift.contour.motion import AXIS_NAMES, build_motion_rows
from tissueshift.core.outputs import Rows


def list_structure_tables(metrics: Mapping[str, Any], contoured_name: str) -> dict[str, Rows]:
    """Return the summary of each structure and, for several phases, its excursion. Targets come first."""
    entries = sorted(metrics["structures"], key=lambda entry: not entry["is_target"])
    caption = f"Each structure, over all phases. Volume changes are relative to the {contoured_name}."
    tables = {
        caption: [
            {
                "structure": entry["name"],
                "role": "target" if entry["is_target"] else "other",
                "volume as drawn_ml": entry["mr_volume_ml"],
                "largest volume change_percent": _compute_max_volume_change(entry),
                "largest 95% radius_mm": max(filter(None, entry["uncertainty_mm"].values()), default=None),
                "inverse consistency error_mm": entry["inverse_consistency_mm"],
            }
            for entry in entries
        ]
    }
    if entries and len(entries[0]["volume_ml"]) > 1:
        caption = "The excursion of each centroid over all phases: its range along each axis, and in three dimensions."
        tables[caption] = [{"structure": entry["name"], **_get_excursions(entry)} for entry in entries]
    return tables


def list_motion_tables(metrics: Mapping[str, Any]) -> dict[str, Rows]:
    """Return the tables of `metrics.planning_volumes` and `metrics.gates`."""
    volumes, gates = metrics["planning_volumes"], {gate["window"]: gate for gate in metrics["gates"]}
    caption = (
        "The planning volumes. An ITV is the union over the phases, a PTV or PRV adds the margin, and ITV_U95 is "
        "widened by the 95% radius."
    )
    volume_rows = [
        {"volume": row["name"], "phases": row["gate"] or "all", "size_ml": row["volume_ml"]}
        | {f"margin {axis.upper()}_mm": float(row[f"margin_{axis}_mm"]) or None for axis in AXIS_NAMES}
        for row in volumes
    ]
    gate_rows = [
        {
            "window": row["gate"],
            "phases": ", ".join(gates[row["gate"]]["phases"]),
            "duty cycle_percent": float(gates[row["gate"]]["duty_cycle_percent"]),
            "structure": row["structure"],
            "ITV_ml": row["volume_ml"],
            **_get_excursions(row),
        }
        for row in volumes
        if row["gate"] and row["kind"] == "ITV"
    ]
    return {caption: volume_rows, "Gating: the excursion that remains in each window.": gate_rows}


def list_phase_tables(metrics: Mapping[str, Any]) -> dict[str, Rows]:
    """Return the table of each target on each phase, or of each structure if there is no target."""
    targets = [entry for entry in metrics["structures"] if entry["is_target"]]
    caption = (
        f"Each {'target' if targets else 'structure'} on each phase, with the shift of its centroid from "
        f"{metrics['reference_phase']} to the left, posterior and superior. motion.csv has all structures."
    )
    columns = {
        "structure": "structure", "phase": "phase", "volume_ml": "volume_ml", "change_percent": "volume_change_percent",
        "left_mm": "shift_l_mm", "posterior_mm": "shift_p_mm", "superior_mm": "shift_s_mm", "3D_mm": "shift_mm",
        "95% radius_mm": "uncertainty_mm",
    }  # fmt: skip
    rows = build_motion_rows({**metrics, "structures": targets or metrics["structures"]})
    return {caption: [{label: row[key] for label, key in columns.items()} for row in rows]}


def _get_excursions(row: Mapping[str, Any]) -> dict[str, float]:
    return {f"{axis.upper()}_mm": row[f"excursion_{axis}_mm"] for axis in AXIS_NAMES} | {"3D_mm": row["excursion_mm"]}


def _compute_max_volume_change(entry: Mapping[str, Any]) -> float | None:
    if not (drawn_volume_ml := entry["mr_volume_ml"]):
        return None
    return max((100 * (volume_ml / drawn_volume_ml - 1) for volume_ml in entry["volume_ml"].values()), key=abs)
