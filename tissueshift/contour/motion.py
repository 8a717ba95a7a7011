"""The volume and the centroid trajectory of each structure over the phases."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tissueshift.contour.structure_types import is_organ, is_treated
from tissueshift.core.segmentation import Segment

AXIS_NAMES = ("lr", "ap", "si")  # the patient's axes, in the order of LPS coordinates
MOTION_COLUMNS = (
    *("structure", "phase", "volume_ml", "volume_change_percent"),
    *("centroid_l_mm", "centroid_p_mm", "centroid_s_mm", "shift_l_mm", "shift_p_mm", "shift_s_mm", "shift_mm"),
    "uncertainty_mm",
)


@dataclass(frozen=True)
class PropagatedStructureStats:
    """The measurements of one structure on one phase. The defaults describe an empty structure."""

    volume_ml: float = 0.0
    centroid: list[float] | None = None  # in LPS mm; None if the structure is missing on this phase
    fraction_outside: float = 0.0  # of its volume, outside the CT
    volume_ratio: float = 1.0  # its volume on this phase divided by its volume on the MR
    unconstrained_volume_ratio: float = 1.0  # the same, before volume preservation
    radius_mm: float | None = None  # the mean of the 95% radius over the structure


def summarize_structure_motion(
    segment: Segment, stats_by_phase: Mapping[str, PropagatedStructureStats], itv: Segment
) -> dict[str, Any]:
    """Return the entry of `metrics.structures` for the MR's `segment` and its `itv`."""
    centroids = {name: stats.centroid for name, stats in stats_by_phase.items()}
    return {
        "name": segment.name,
        "is_target": is_treated(segment) and not is_organ(segment),
        "mr_volume_ml": segment.volume_ml,
        "itv_volume_ml": itv.volume_ml,
        "volume_ml": {name: stats.volume_ml for name, stats in stats_by_phase.items()},
        "centroid_mm": centroids,
        "uncertainty_mm": {name: stats.radius_mm for name, stats in stats_by_phase.items()},
        **compute_excursions(centroids.values()),
    }


def compute_excursions(centroids: Iterable[Sequence[float] | None]) -> dict[str, float]:
    """Return the range of `centroids` along each patient axis, and the largest distance between any two, by key.

    Each centroid is in LPS mm, or None for a phase on which the structure is missing.
    """
    trajectory = np.reshape([centroid for centroid in centroids if centroid], (-1, 3))
    differences = (trajectory[:, None] - trajectory).reshape(-1, 3)
    ranges = zip(AXIS_NAMES, differences.max(0, initial=0).tolist(), strict=True)
    distance_mm = float(np.linalg.norm(differences, axis=1).max(initial=0))
    return {f"excursion_{axis}_mm": range_mm for axis, range_mm in ranges} | {"excursion_mm": distance_mm}


def build_motion_rows(metrics: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return a row of `MOTION_COLUMNS` for each structure and phase in a result's `metrics`.

    Shifts are relative to the reference phase, in LPS mm. An undefined value is None.
    """
    rows = []
    for entry in metrics["structures"]:
        reference_centroid = entry["centroid_mm"][metrics["reference_phase"]]
        for phase, volume_ml in entry["volume_ml"].items():
            change_percent = 100 * (volume_ml / entry["mr_volume_ml"] - 1) if entry["mr_volume_ml"] else None
            centroid = entry["centroid_mm"][phase]
            shift = np.subtract(centroid, reference_centroid).tolist() if centroid and reference_centroid else None
            shift_columns = [*shift, float(np.linalg.norm(shift))] if shift else [None] * 4
            values = entry["name"], phase, volume_ml, change_percent, *(centroid or [None] * 3), *shift_columns
            rows.append(dict(zip(MOTION_COLUMNS, (*values, entry["uncertainty_mm"][phase]), strict=True)))
    return rows
