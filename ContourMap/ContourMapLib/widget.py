"""The ContourMap panel. Its sections are in `choices`, `planning`, `review` and `views`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import qt
from slicer.i18n import tr as _

from ContourMapLib import playback
from ContourMapLib.application import install_application_observers
from ContourMapLib.choices import InputChoices
from ContourMapLib.planning import PLANNING_WIDGETS, SETTING_WIDGETS, PlanningSection
from ContourMapLib.review import ReviewSection
from ContourMapLib.views import VIEWS, ResultViews
from tissueshift.contour.methods import METHODS
from tissueshift.core.errors import InputError
from tissueshift.core.outputs import SceneUpdate
from tissueshift.gui.inputs import is_ct, is_mr, list_candidates
from tissueshift.gui.landmarks import FIXED, MOVING
from tissueshift.gui.panel import JobPanel
from tissueshift.gui.widgets import show_layers
from tissueshift.jobs import CONTOUR
from tissueshift.scene.contour_carry import add_carried_nodes
from tissueshift.scene.contour_corrections import (
    copy_corrections,
    has_edits_since_run,
    list_corrections,
    read_guiding_options,
)
from tissueshift.scene.contour_export import check_contour_export, create_export_request
from tissueshift.scene.contour_inputs import convert_contour_nodes
from tissueshift.scene.contour_phases import link_inputs, list_input_cts, list_phases
from tissueshift.scene.contour_structures import list_missing_phases, list_structures
from tissueshift.scene.itv import BACKUP_ROLE, read_itv_state
from tissueshift.scene.results import PublishedResult
from tissueshift.scene.runtime import Node, get_attribute
from tissueshift.scene.sequences import find_sequence, list_phase_frames
from tissueshift.scene.sources import find_referenced_volume, is_drawn_on, may_be_drawn_on
from tissueshift.worker.messages import ExportContourDicom


class ContourMapWidget(JobPanel):
    spec = CONTOUR
    patientSelector = "mrSelector"
    landmarkParameter = "landmarks"
    landmarkOrder = (FIXED, MOVING)
    untrackedWidgets = (*PLANNING_WIDGETS, "registrationBox")

    def setup(self) -> None:
        super().setup()
        install_application_observers()
        self.sceneObserver.listeners.append(self.updateWidgets)

    def cleanup(self) -> None:
        self.sceneObserver.listeners.remove(self.updateWidgets)
        super().cleanup()

    def enter(self) -> None:
        super().enter()
        self.views.restorePlanningVolumes()

    def createWidgets(self) -> None:
        super().createWidgets()
        for box in (self.ui.inputsBox, self.ui.resultsBox):  # the panel then scrolls, instead of squeezing the tables
            box.layout().setSizeConstraint(qt.QLayout.SetMinimumSize)
        self.choices, self.planning = InputChoices(self), PlanningSection(self)
        self.review, self.views = ReviewSection(self), ResultViews(self)
        self._isUpdating = False

    def releaseNodes(self) -> None:
        self.planning.applyTimer.stop()
        self.review.releaseNodes()
        self.views.releaseNodes()

    def listCts(self) -> list[Node]:
        """Return the checked volumes in breathing order. One volume may be the proxy node of a whole 4D-CT."""
        return playback.sort_phases(self.ui.ctSelector.checkedNodes())

    def getParameterValues(self) -> dict[str, Any]:
        cts, names = self.listCts(), self.choices.listChosenNames()
        values = super().getParameterValues() | self.choices.readValues() | {"phases": cts}
        values |= self.planning.readSettings(names, playback.list_phase_names(cts))
        if (result := self.result) and self._isGuided():
            values |= read_guiding_options(result, names, cts)
        return convert_contour_nodes(values)

    def getSpaceNames(self) -> tuple[str, str]:
        return _("on the MR"), _("on the CT")

    def listPatientWidgets(self, hadResult: bool) -> list[str]:
        return [*super().listPatientWidgets(hadResult), *(SETTING_WIDGETS if hadResult else ())]

    def suggestNodes(self) -> Mapping[str, list[Node]]:
        cts, contours = list_candidates(self.ui.ctSelector, accept=is_ct), list_candidates(self.ui.contoursSelector)
        mrs = list_candidates(self.ui.mrSelector, accept=is_mr)
        matched = [(mr, node) for node in contours if (mr := find_referenced_volume(node, mrs))]
        matched += [(ct, node) for node in contours for ct in cts if _is_drawn_on_any_frame(node, ct)]
        return {
            "mrSelector": [*(scan for scan, _node in matched), *mrs][:1],
            "contoursSelector": [*(node for _scan, node in matched), *contours][:1],
            "ctSelector": [ct for ct in cts if find_sequence(ct)][:1] or playback.select_cycle(cts),
        }

    def checkSelection(self) -> str:
        scan, cts = self.ui.mrSelector.currentNode(), self.listCts()
        if not scan:
            return _("Load the MR, or choose the CT that the contours were drawn on.")
        if not (contours := self.ui.contoursSelector.currentNode()):
            return _("Load the contours that were drawn on the MR.")
        for node in self.inputs.list_nodes():
            if (sequence := find_sequence(node)) and sequence in self.nodes.values():
                raise InputError(_("'{name}' is part of this result; select the original.").format(name=node.GetName()))
        drawnOn = [ct for ct in cts if _is_drawn_on_any_frame(contours, ct)]
        if drawnOn and scan not in drawnOn:
            message = _("These contours were drawn on '{name}'; choose it as the MR or CT, or choose other contours.")
            raise InputError(message.format(name=drawnOn[0].GetName()))
        if not may_be_drawn_on(contours, scan):
            raise InputError(_("These contours were drawn on another scan; choose those of the MR."))
        if scan in cts and not is_ct(scan):
            raise InputError(_("The MR is also checked as a CT; uncheck it under CT phases."))
        return self.choices.checkSelection() if cts else _("Check the box of the CT, or of each phase of the 4D-CT.")

    def onWidgetChanged(self, name: str) -> None:
        if name in SETTING_WIDGETS and self.nodes:
            self.planning.applyTimer.start()
        super().onWidgetChanged(name)

    def checkResult(self) -> str:
        isApplying = self.planning.applyTimer.isActive()
        return _("The planning volumes are being updated.") if isApplying else super().checkResult()

    def extendUpdate(self, update: SceneUpdate) -> None:
        # The tables show which structures have a margin, also after it has been changed.
        update.record.notes = [note for note in update.record.notes if "--margins" not in note]
        if "sequence" in update.nodes:
            playback.add_playback_nodes(update, self.listCts())

    def completeResult(self, result: PublishedResult, previous: PublishedResult | None, update: SceneUpdate) -> None:
        cts, scan = self.listCts(), None if self.choices.isDrawnOnSequence() else self.ui.mrSelector.currentNode()
        with self.sceneObserver.defer_updates():
            if "sequence" in result.nodes:
                playback.set_up_playback(result, cts)
            link_inputs(result, scan, cts)
            add_carried_nodes(result, self.ui.carrySelector.checkedNodes())
            if previous and previous != result and self.ui.guideBox.checked:
                copy_corrections(previous, result, self._isGuided())
                self.planning.applySettings()  # a structure that the user added may have a margin
        self._selectFocus(result, update.record.metrics)
        self.ui.guideBox.checked = True

    def showResult(self, result: PublishedResult) -> None:
        self.views.showNewResult(result)
        if self._focusPosition:
            self.views.showPosition(np.array(self._focusPosition))

    def showSpace(self, space: int) -> None:
        """Show the MR with its contours, or the reference phase with the mapped ones. Neither fits the other image."""
        result, cts = self.result, self.listCts()
        references = [phase for phase in list_phases(result) if phase.is_reference] if result else []
        if space == MOVING or not cts:
            self.views.showContouredScan()
        elif result and references and list_input_cts(result) == cts:
            self.views.showPhase(references[0])
        else:
            show_layers(VIEWS, playback.select_reference_ct(cts, self.bindings.read_values()["reference"]))
            self.views.hideInputs()

    def updateWidgets(self) -> None:
        # Filling a combo box reports a change, which would start another update.
        if self.settings.is_blocked or self._isUpdating:
            return
        self._isUpdating = True
        try:
            self.choices.updateWidgets()
            super().updateWidgets()
            self.planning.updateWidgets()
        finally:
            self._isUpdating = False

    def updateResultWidgets(self, nodes: Mapping[str, Node]) -> None:
        if result := self.result:
            self.views.updateWidgets(result)
            self.review.updateWidgets(result)

    def listWarnings(self, nodes: Mapping[str, Node]) -> list[str]:
        if not (result := self.result) or not (state := read_itv_state(result)):
            return []
        message = _("'{name}' has no contour on {phases}, so its ITV does not cover the whole cycle.")
        missing = list_missing_phases(result)
        warnings = [message.format(name=name, phases=", ".join(phases)) for name, phases in missing.items()]
        if backup := nodes.get(BACKUP_ROLE):
            message = _("The ITV was recomputed after you edited it. Your version is kept as '{name}' until deleted.")
            warnings.append(message.format(name=backup.GetName()))
        if "mid-position contours" in nodes and has_edits_since_run(result):
            warnings.append(_("The mid-position contours lack your edits, so they are not exported; run again."))
        runFindings = get_attribute(next(iter(nodes.values())), "Findings")
        return warnings + [finding for finding in state.findings if finding not in runFindings]

    def listNotes(self, nodes: Mapping[str, Node]) -> list[str]:
        if not (result := self.result) or not (state := read_itv_state(result)):
            return []
        notes = []
        if has_edits_since_run(result):
            notes.append(
                _("The ITV includes your edits. The checks, the report and the plot do not, until you run again.")
            )
        elif corrections := list_corrections(result):
            notes.append(_("Your corrections on {phases} were kept.").format(phases=", ".join(corrections)))
        if state.settings != state.run_settings:
            notes.append(_("The report gives the margins and gating windows of the last run."))
        return notes

    def checkExport(self, result: PublishedResult) -> str:
        check_contour_export(result)
        return ""

    def createExportRequest(self, result: PublishedResult, outputDirectory: Path) -> ExportContourDicom:
        drawnOn = self.ui.drawnOnBox.currentText if self.choices.isDrawnOnSequence() else None
        return create_export_request(result, outputDirectory, self.ui.contoursSelector.currentNode(), drawnOn)

    def _isGuided(self) -> bool:
        """Return whether corrections guide a run with the present settings."""
        return bool(self.ui.guideBox.checked and METHODS[self.ui.methodBox.currentText].is_constrained)

    def _selectFocus(self, result: PublishedResult, metrics: Mapping[str, Any]) -> None:
        """Select the least certain target or, if there is none, the smallest structure."""
        entries = [entry for entry in metrics["structures"] if entry["centroid_mm"][metrics["reference_phase"]]]
        targets = [entry for entry in entries if entry["is_target"]]
        focus = max(
            targets,
            key=lambda entry: max(filter(None, entry["uncertainty_mm"].values()), default=0),
            default=min(entries, key=lambda entry: entry["mr_volume_ml"], default=None),
        )
        self._focusPosition = focus and focus["centroid_mm"][metrics["reference_phase"]]
        keys = [item.key for item in list_structures(result) if focus and item.original_name == focus["name"]]
        self.review.selectStructure(next(iter(keys), ""))


def _is_drawn_on_any_frame(contours: Node, ct: Node) -> bool:
    return any(is_drawn_on(contours, frame) for _name, frame in list_phase_frames(ct))
