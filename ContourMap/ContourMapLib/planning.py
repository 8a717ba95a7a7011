"""The panel's section Margins and gating. Its settings apply to the next run, and at once to an existing result."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import qt
import slicer
from slicer.i18n import tr as _

from ContourMapLib import playback
from ContourMapLib.choices import set_checkable, set_items
from tissueshift.contour.gating import Gate, parse_gate
from tissueshift.contour.motion import AXIS_NAMES
from tissueshift.contour.motion_parameters import MAX_MARGIN_MM
from tissueshift.contour.volume_plan import MAX_GATE_COUNT
from tissueshift.core.errors import InputError
from tissueshift.gui.widgets import create_timer, fill_table, set_disabled_reason
from tissueshift.io.phase_names import parse_numbering
from tissueshift.scene.contour_phases import list_phases
from tissueshift.scene.contour_structures import list_structures
from tissueshift.scene.itv import VolumeRow, get_volume_colour, read_itv_state, set_volume_settings
from tissueshift.scene.reading import read_segment

if TYPE_CHECKING:
    from ContourMapLib.widget import ContourMapWidget

SETTING_WIDGETS = ("marginBox", "marginChoices", "gateChoices")  # the last two are hidden, and hold JSON
PLANNING_WIDGETS = (*SETTING_WIDGETS, "gateStartBox", "gateStopBox")
APPLY_DELAY_MS = 300
SPIN_BOX_WIDTH, SWATCH_SIZE = 66, 12  # in pixels


def describe_window(first: str, last: str, phase_names: Sequence[str]) -> str:
    """Return the text of the gating window from the phase `first` to `last`: "30-70%" if that selects the same."""
    window = first if first == last else f"{first}..{last}"
    if (numbering := parse_numbering(phase_names)) and numbering.kind != "index":
        start, stop = (numbering.phases[name].value for name in (first, last))
        percentages = f"{start:g}%" if first == last else f"{start:g}-{stop:g}%"
        with suppress(InputError):
            if parse_gate(percentages, phase_names).phases == parse_gate(window, phase_names).phases:
                return percentages
    return window


class PlanningSection:
    def __init__(self, panel: ContourMapWidget) -> None:
        self._panel, self._ui = panel, panel.ui
        self._shownMargins: tuple[list[str], str] | None = None
        self._shownVolumes: object = None
        self._rows: list[VolumeRow] = []
        self.applyTimer = create_timer(APPLY_DELAY_MS, lambda: panel.runAction(self.applySettings))
        ui = self._ui
        ui.marginsTable.connect("cellChanged(int,int)", self._onMarginChecked)
        ui.volumesTable.connect("cellChanged(int,int)", self._onVolumeChecked)
        ui.addGateButton.connect("clicked()", self._addGate)
        ui.clearGatesButton.connect("clicked()", ui.gateChoices.clear)

    def readSettings(self, structureNames: Collection[str], phaseNames: Sequence[str]) -> dict[str, Any]:
        """Return `margin_mm`, and the `margins` and `gates` that concern these structures and phases."""
        margins = self._readMargins()
        return {
            "margin_mm": self._ui.marginBox.value,
            "margins": [
                f"{name}={','.join(f'{value:g}' for value in margins[name])}"
                for name in margins
                if name in structureNames
            ],
            "gates": [gate.window for gate in self._listGates(phaseNames)],
        }

    def applySettings(self) -> None:
        """Recompute the planning volumes of the result, if there is one."""
        self.applyTimer.stop()
        if (result := self._panel.result) and (phases := list_phases(result)):
            names = [structure.original_name or structure.name for structure in list_structures(result)]
            with slicer.util.WaitCursor():
                set_volume_settings(result, **self.readSettings(names, [phase.name for phase in phases]))

    def updateWidgets(self) -> None:
        ui, phaseNames = self._ui, playback.list_phase_names(self._panel.listCts())
        set_items(ui.gateStartBox, phaseNames, kept_count=0)
        set_items(ui.gateStopBox, phaseNames, kept_count=0)
        gates, needsPhases = self._listGates(phaseNames), _("It needs the phases of a 4D-CT.") * (len(phaseNames) < 2)
        limit = _("There can be at most {count} windows.").format(count=MAX_GATE_COUNT) * (len(gates) >= MAX_GATE_COUNT)
        set_disabled_reason(ui.addGateButton, needsPhases or limit)
        set_disabled_reason(ui.clearGatesButton, "" if gates else _("There is no gating window."))
        set_disabled_reason(ui.midPositionBox, "" if ui.midPositionBox.checked else needsPhases)
        message = _("{window}: the beam is on for {percent:.0f}% of the time.")
        ui.gatesLabel.text = "\n".join(
            message.format(window=gate.window, percent=100 * gate.duty_cycle) for gate in gates
        )
        ui.gatesLabel.visible = bool(gates)
        self._updateMarginsTable()
        self._updateVolumesTable()

    def _readMargins(self) -> dict[str, list[float]]:
        return dict(json.loads(self._ui.marginChoices.text or "{}"))

    def _listGates(self, phaseNames: Sequence[str]) -> list[Gate]:
        gates = []
        for window in json.loads(self._ui.gateChoices.text or "[]") if len(phaseNames) > 1 else ():
            with suppress(InputError):  # it was added for other phases
                gates.append(parse_gate(window, phaseNames))
        return gates

    def _addGate(self) -> None:
        ui, phaseNames = self._ui, playback.list_phase_names(self._panel.listCts())
        windows = [gate.window for gate in self._listGates(phaseNames)]
        windows.append(describe_window(ui.gateStartBox.currentText, ui.gateStopBox.currentText, phaseNames))
        ui.gateChoices.text = json.dumps(list(dict.fromkeys(windows)))

    def _updateMarginsTable(self) -> None:
        result, table = self._panel.result, self._ui.marginsTable
        added = [item.name for item in list_structures(result) if item.original_name is None] if result else []
        names = [*self._panel.choices.listChosenNames(), *added]
        if (state := (names, self._ui.marginChoices.text)) == self._shownMargins:
            return
        self._shownMargins, margins = state, self._readMargins()
        table.blockSignals(True)
        table.rowCount = 0
        fill_table(table, [_("Own margin, mm"), _("LR"), _("AP"), _("SI")], [[name, "", "", ""] for name in names])
        for row, name in enumerate(names):
            set_checkable(table.item(row, 0), name in margins)
            self._setSpinBoxes(row, margins.get(name))
        for column in range(1, table.columnCount):
            table.horizontalHeader().setSectionResizeMode(column, qt.QHeaderView.Fixed)
            table.setColumnWidth(column, SPIN_BOX_WIDTH)
        table.blockSignals(False)

    def _setSpinBoxes(self, row: int, margin: Sequence[float] | None) -> None:
        for axis in range(len(AXIS_NAMES)):
            if margin is None:
                self._ui.marginsTable.removeCellWidget(row, axis + 1)
                continue
            self._ui.marginsTable.setCellWidget(row, axis + 1, box := qt.QDoubleSpinBox())
            box.decimals, box.maximum, box.keyboardTracking, box.value = 1, MAX_MARGIN_MM, False, margin[axis]
            box.connect("valueChanged(double)", lambda _value: self._storeMargins())

    def _onMarginChecked(self, row: int, _column: int) -> None:
        isChecked = self._ui.marginsTable.item(row, 0).checkState() == qt.Qt.Checked
        self._setSpinBoxes(row, [self._ui.marginBox.value] * len(AXIS_NAMES) if isChecked else None)
        self._storeMargins()

    def _storeMargins(self) -> None:
        table = self._ui.marginsTable
        margins = {
            table.item(row, 0).text(): [table.cellWidget(row, column).value for column in range(1, table.columnCount)]
            for row in range(table.rowCount)
            if table.item(row, 0).checkState() == qt.Qt.Checked
        }
        text = json.dumps(margins) if margins else ""
        # The table already shows it, and must not be rebuilt from within its own signal.
        self._shownMargins = self._shownMargins and (self._shownMargins[0], text)
        self._ui.marginChoices.text = text

    def _updateVolumesTable(self) -> None:
        result, table = self._panel.result, self._ui.volumesTable
        state, node = read_itv_state(result) if result else None, self._panel.nodes.get("volumes")
        if not (state and node):
            self._rows, self._shownVolumes, table.visible = [], None, False
            return
        rows = state.rows.get(self._panel.review.structureKey, {}).get("volumes", [])
        self._rows = [row for row in rows if node.GetSegmentation().GetSegment(row["id"])]
        visibilities = [node.GetDisplayNode().GetSegmentVisibility(row["id"]) for row in self._rows]
        segments = [read_segment(node.GetSegmentation(), row["id"], state.grid) for row in self._rows]
        cells = [
            [segment.name, segment.volume_ml, *(row[f"excursion_{axis}_mm"] for axis in AXIS_NAMES)]
            for row, segment in zip(self._rows, segments, strict=True)
        ]
        if (cells, visibilities) == self._shownVolumes:
            return
        self._shownVolumes = cells, visibilities
        table.blockSignals(True)
        headers = [_("Planning volume"), _("Volume,\nml"), _("Motion\nLR, mm"), _("AP,\nmm"), _("SI,\nmm")]
        fill_table(table, headers, cells)
        for index, row in enumerate(self._rows):
            (swatch := qt.QPixmap(SWATCH_SIZE, SWATCH_SIZE)).fill(qt.QColor.fromRgbF(*get_volume_colour(row)))
            table.item(index, 0).setIcon(qt.QIcon(swatch))
            set_checkable(table.item(index, 0), visibilities[index])
        table.blockSignals(False)

    def _onVolumeChecked(self, row: int, _column: int) -> None:
        isChecked = self._ui.volumesTable.item(row, 0).checkState() == qt.Qt.Checked
        if node := self._panel.nodes.get("volumes"):
            node.GetDisplayNode().SetSegmentVisibility(self._rows[row]["id"], isChecked)
