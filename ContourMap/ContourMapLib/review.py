"""The panel's table by phase, and its buttons that correct and approve a phase."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import qt
import slicer
from slicer.i18n import tr as _

from ContourMapLib import playback
from ContourMapLib.choices import set_items
from tissueshift.contour.motion import compute_excursions
from tissueshift.core.errors import InputError
from tissueshift.gui.widgets import fill_table, set_disabled_reason
from tissueshift.scene.contour_approval import approve_phase, read_approvals, require_reviewer, withdraw_approval
from tissueshift.scene.contour_corrections import (
    create_transfer_request,
    list_corrections,
    plan_spreading,
    write_transferred_contours,
)
from tissueshift.scene.contour_editing import select_for_editing
from tissueshift.scene.contour_measures import PhaseMeasures, locate_largest_uncertainty, measure_structure
from tissueshift.scene.contour_phases import Phase, find_shown_phase, list_phases
from tissueshift.scene.contour_structures import Structure, list_structures
from tissueshift.scene.results import PublishedResult

if TYPE_CHECKING:
    from ContourMapLib.widget import ContourMapWidget

RADIUS_COLUMN, STATE_COLUMN = 3, 4
_STRUCTURE_PARAMETER = "structureKey"


class ReviewSection:
    def __init__(self, panel: ContourMapWidget) -> None:
        self._panel, self._ui = panel, panel.ui
        self._structures: list[Structure] = []
        self._measuresKey: object = None
        self._measures: dict[str, PhaseMeasures] = {}
        self._shownCells: object = None
        self._isFilling = False
        ui = self._ui
        ui.structureBox.connect("currentIndexChanged(int)", self._onStructureChanged)
        ui.phaseTable.connect("cellClicked(int,int)", lambda row, _column: self.showLargestUncertainty(row))
        ui.editButton.connect("clicked()", lambda: panel.runAction(self._editPhase))
        ui.spreadButton.connect("clicked()", self._onSpread)
        ui.approveButton.connect("clicked()", lambda: panel.runAction(self._toggleApproval))

    @property
    def structureKey(self) -> str:
        """The key of the selected structure."""
        return str(self._panel.settings.node.GetParameter(_STRUCTURE_PARAMETER))

    def selectStructure(self, key: str) -> None:
        self._panel.settings.node.SetParameter(_STRUCTURE_PARAMETER, key)

    def releaseNodes(self) -> None:
        self._structures, self._measuresKey = [], None

    def updateWidgets(self, result: PublishedResult) -> None:
        ui, self._structures, self._isFilling = self._ui, list_structures(result), True
        keys = [structure.key for structure in self._structures]
        if keys and self.structureKey not in keys:
            self.selectStructure(keys[-1])
        set_items(ui.structureBox, [structure.name for structure in self._structures], kept_count=0)
        ui.structureBox.currentIndex = keys.index(self.structureKey) if keys else -1
        self._isFilling = False
        ui.guideBox.visible = bool(list_corrections(result, include_spread=True))
        self._updateTable(result)
        self.updatePhaseWidgets(result)

    def updatePhaseWidgets(self, result: PublishedResult) -> None:
        """Update what depends on the displayed phase."""
        ui, phase = self._ui, find_shown_phase(result)
        ui.doubtLabel.visible = self._panel.views.isMarkerShown()
        reason = "" if phase else _("The contours of the result have been deleted; run again.")
        if self._panel.runner.is_busy:
            reason = _("A computation is running.")
        set_disabled_reason(ui.editButton, reason)
        if phase and not reason and not phase.displayed.GetDisplayVisibility():
            reason = _("The views do not show the contours of a phase; click a row of the table.")
        isApproved = bool(phase and phase.name in read_approvals(result))
        ui.approveButton.text = _("Withdraw the approval") if isApproved else _("Approve this phase")
        set_disabled_reason(ui.spreadButton, reason or _find_refusal(plan_spreading, result, phase))
        if not (reason or isApproved):
            isOutdated = self._panel.inputs.is_result_outdated()
            reason = _("The inputs have changed; run again before you approve a phase.") if isOutdated else ""
            reason = reason or _find_refusal(require_reviewer, ui.reviewerEdit.text)
        set_disabled_reason(ui.approveButton, reason)
        if phase:
            ui.phaseTable.selectRow([other.name for other in list_phases(result)].index(phase.name))

    def showLargestUncertainty(self, row: int) -> None:
        """Show the phase in `row`, centred on the point where the selected structure is least certain."""
        result, structure = self._panel.result, self._getStructure()
        if not (result and structure):
            return
        self._panel.views.showPhase(phase := list_phases(result)[row])
        if location := locate_largest_uncertainty(structure, phase):
            self._panel.views.showPosition(*location)
            message = _("The circle marks the largest 95% radius on this surface, {radius:.1f} mm.")
            self._ui.doubtLabel.text = message.format(radius=location[1] or 0)
        self.updatePhaseWidgets(result)

    def _getStructure(self) -> Structure | None:
        return next((structure for structure in self._structures if structure.key == self.structureKey), None)

    def _onStructureChanged(self, index: int) -> None:
        if not self._isFilling and not self._panel.settings.is_blocked and 0 <= index < len(self._structures):
            self.selectStructure(self._structures[index].key)
            self._panel.views.hideMarker()

    def _updateTable(self, result: PublishedResult) -> None:
        ui, structure, motion = self._ui, self._getStructure(), result.nodes.get("motion")
        key = structure and (result.key, structure.key, structure.compute_digest(), motion and motion.GetMTime())
        if key != self._measuresKey:
            self._measuresKey, self._measures = key, measure_structure(result, structure) if structure else {}
        approvals, corrections = read_approvals(result), list_corrections(result)
        states = dict.fromkeys(list_corrections(result, include_spread=True), _("spread"))
        states |= dict.fromkeys(corrections, _("corrected")) | dict.fromkeys(approvals, _("approved"))
        labels = playback.shorten_phase_names(list(self._measures))
        cells = [
            [label, item.volume_ml, item.shift_mm, item.uncertainty_mm, states.get(name, "")]
            for label, (name, item) in zip(labels, self._measures.items(), strict=True)
        ]
        excursions = compute_excursions(item.centroid for item in self._measures.values())
        message = _("LR {excursion_lr_mm:.1f}, AP {excursion_ap_mm:.1f}, SI {excursion_si_mm:.1f} mm")
        ui.excursionLabel.text = _("moves {axes}").format(axes=message.format(**excursions)) * (len(cells) > 1)
        if (state := repr((cells, approvals, ui.toleranceBox.value))) == self._shownCells:
            return
        self._shownCells = state
        headers = [_("Phase"), _("Volume,\nml"), _("Motion,\nmm"), _("95% radius,\nmm"), _("Review")]
        fill_table(ui.phaseTable, headers, cells)
        for row, (name, item) in enumerate(self._measures.items()):
            if (item.uncertainty_mm or 0) > ui.toleranceBox.value:
                _set_colours(ui.phaseTable.item(row, RADIUS_COLUMN), "#d9480f")
            if name in approvals:
                _set_colours(ui.phaseTable.item(row, STATE_COLUMN), "#2b8a3e")

    def _requirePhase(self) -> tuple[PublishedResult, Phase]:
        if not (result := self._panel.result) or not (phase := find_shown_phase(result)):
            raise InputError(_("The contours of the result have been deleted; run again."))
        return result, phase

    def _editPhase(self) -> None:
        (result, phase), structure = self._requirePhase(), self._getStructure()
        self._panel.views.prepareForEditing(phase)
        slicer.util.selectModule("SegmentEditor")
        segment_ids = structure.segments[phase.name][1] if structure and phase.name in structure.segments else [""]
        select_for_editing(result, phase, segment_ids[0])

    def _onSpread(self) -> None:
        def onDone(transferred: Any) -> None:
            with self._panel.sceneObserver.defer_updates():
                write_transferred_contours(result, transferred)
            self._panel.showMessage(_("The correction was spread to {phases}.").format(phases=", ".join(transferred)))

        result, phase = self._requirePhase()
        self._panel.views.showPhase(phase)
        self._panel.runRequest(_("Spreading"), lambda: create_transfer_request(result, phase), onDone)

    def _toggleApproval(self) -> None:
        result, phase = self._requirePhase()
        self._panel.views.showPhase(phase)
        if phase.name in read_approvals(result):
            withdraw_approval(result, phase)
        else:
            approve_phase(result, phase, self._ui.reviewerEdit.text)


def _find_refusal(function: Any, *arguments: object) -> str:
    """Return the message of the `InputError` that the call raises, or an empty string."""
    try:
        function(*arguments)
    except InputError as error:
        return str(error)
    return ""


def _set_colours(cell: Any, background: str) -> None:
    cell.setBackground(qt.QBrush(qt.QColor(background)))
    cell.setForeground(qt.QBrush(qt.QColor("white")))
