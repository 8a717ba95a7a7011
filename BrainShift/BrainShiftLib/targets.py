"""The panel's table of targets, and the details of its selected row."""

import math
from collections.abc import Mapping
from typing import Any

from slicer.i18n import tr as _

from BrainShiftLib import views
from tissueshift.brain import format_percent
from tissueshift.gui.widgets import MAX_VISIBLE_ROW_COUNT, fill_table, highlight_row
from tissueshift.scene.reading import read_table_rows
from tissueshift.scene.runtime import Node

type Row = Mapping[str, Any]  # without the cells that are empty, or that a scene of an earlier version lacks

_REQUIRED_KEYS = {"name", "shift_mm", "least_shift_mm", "most_shift_mm"}


class TargetTable:
    """Shows a result's table node in the QTableWidget `table`, with the details of one row in the QLabel `label`."""

    def __init__(self, table: Any, label: Any) -> None:
        self._table, self._label = table, label
        self._rows: list[Row] = []
        table.connect("itemSelectionChanged()", self._showDetails)
        table.connect("cellClicked(int, int)", self._showClosestPoint)

    def updateRows(self, node: Node | None) -> None:
        rows = (
            {key: value for key, value in row.items() if isinstance(value, str) or not math.isnan(value)}
            for row in read_table_rows(node)
        )
        previousNames = [row["name"] for row in self._rows]
        self._rows = [row for row in rows if row.keys() >= _REQUIRED_KEYS]
        if len(self._rows) > MAX_VISIBLE_ROW_COUNT:  # a row that is cut must not be scrolled out of sight
            self._rows.sort(key=_get_distance)
        if [row["name"] for row in self._rows] != previousNames:
            self._table.clearSelection()
        headers = _("Target"), _("Mean\nshift, mm"), _("95%\nrange"), _("Distance to\ncavity, mm"), _("95%\nrange")
        fill_table(self._table, headers, list(map(_list_cells, self._rows)))
        for index, row in enumerate(self._rows):
            if _get_distance(row) == 0:
                highlight_row(self._table, index)
        self._showDetails()

    def _showDetails(self) -> None:
        """Describe the selected row or, without a selection, the target that is nearest to the cavity."""
        indices = [item.row() for item in self._table.selectedItems() if item.row() < len(self._rows)]
        row = self._rows[indices[0]] if indices else min(self._rows, key=_get_distance, default=None)
        self._label.text, self._label.visible = _describe_row(row) if row else "", row is not None

    def _showClosestPoint(self, rowIndex: int, _columnIndex: int) -> None:
        row, prefixes = self._rows[rowIndex], ("closest_preoperative_position", "closest_position")
        if "closest_position_l_mm" in row:
            views.jump_to_positions(*([row[f"{prefix}_{axis}_mm"] for axis in "lps"] for prefix in prefixes))


def _get_distance(row: Row) -> float:
    return float(row.get("to_resection_mm", math.inf))


def _list_cells(row: Row) -> list[object]:
    distance: object = row.get("to_resection_mm")
    if distance == 0:
        percent = format_percent(row["resected_percent"]) if "resected_percent" in row else ""
        distance = _("CUT {percent}").format(percent=percent).strip()
    return [
        row["name"],
        row["shift_mm"],
        _format_range(row, "shift_mm"),
        distance,
        _format_range(row, "to_resection_mm"),
    ]


def _format_range(row: Row, key: str) -> str:
    return f"{row[f'least_{key}']:.1f}\N{EN DASH}{row[f'most_{key}']:.1f}" if f"least_{key}" in row else ""


def _describe_row(row: Row) -> str:
    templates = {
        "largest_shift_mm": _("largest shift {value:.1f} mm"),
        "uncertainty_mm": _("95% radius {value:.1f} mm"),
        "behind_temporal_pole_mm": _("{value:.1f} mm behind the temporal pole before surgery"),
    }
    if row.get("behind_temporal_pole_mm", 0) < 0:
        templates["behind_temporal_pole_mm"] = _("{value:.1f} mm in front of the temporal pole before surgery")
    if row.get("to_largest_resection_mm") != row.get("to_resection_mm"):
        is_cut = row.get("to_largest_resection_mm") == 0
        templates["to_largest_resection_mm"] = (
            _("cut by the longest resection") if is_cut else _("{value:.1f} mm from the longest resection")
        )
    if row.get("resected_percent"):
        templates["resection_depth_mm"] = _("up to {value:.1f} mm deep in the cavity")
    parts = [template.format(value=abs(row[key])) for key, template in templates.items() if key in row]
    if percent := row.get("cut_streamlines_percent"):
        parts.append(_("{percent} of its streamlines cut").format(percent=format_percent(percent)))
    return f"{row['name']}: {'; '.join(parts)}."
