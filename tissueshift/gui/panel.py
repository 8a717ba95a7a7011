"""The base class of the three panels: the inputs, the run button, the status, the results and the landmarks."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import qt
import slicer
from slicer.i18n import tr as _
from slicer.ScriptedLoadableModule import ScriptedLoadableModuleWidget

from tissueshift.core import OWN_MODEL_NOTICE, RESEARCH_NOTICE, SIMULATION_NOTICE
from tissueshift.core.errors import InputError
from tissueshift.core.outputs import SceneUpdate
from tissueshift.gui import dicom
from tissueshift.gui.bindings import ParameterBindings
from tissueshift.gui.inputs import InputTracker
from tissueshift.gui.landmarks import FIT_SELECTORS, FIXED, MOVING, SCORE_SELECTORS, LandmarkHost, LandmarkPanel
from tissueshift.gui.module import install_scene_observer
from tissueshift.gui.requirements import has_torch, require_torch
from tissueshift.gui.runner import JobInputs, JobRunner
from tissueshift.gui.settings import PanelSettings
from tissueshift.gui.status import StatusView
from tissueshift.gui.widgets import NodeWatcher, create_timer, load_shared_form, open_report, set_disabled_reason
from tissueshift.gui.worker import Callbacks
from tissueshift.jobs import JobSpec
from tissueshift.runtime.cards import read_card
from tissueshift.scene.jobs import convert_nodes, read_node_parameters
from tissueshift.scene.observer import track_result
from tissueshift.scene.results import PublishedResult, publish_update
from tissueshift.scene.runtime import Node, get_attribute
from tissueshift.scene.saving import choose_output_directory, save_result_nodes
from tissueshift.scene.sources import have_different_patients
from tissueshift.scene.status import InputProblem, ResultState, Status, StatusKind, StatusTracker
from tissueshift.worker.messages import ReadDicom, Request, RunJob

REFRESH_DELAY_MS, PRESELECT_DELAY_MS = 40, 100


class JobPanel(ScriptedLoadableModuleWidget):
    """A module's .ui file holds an `inputsBox` with bound widgets, a `runButton` and a `resultsBox`.

    A subclass sets the attributes below and overrides the methods that precede `setup`. `nodes` are keyed by role.
    """

    spec: JobSpec[Any, Any]
    patientSelector: str  # the selector whose node identifies the patient
    landmarkParameter: str  # the parameter that takes the landmarks to fit
    untrackedWidgets: tuple[str, ...] = ()  # those of the `inputsBox` whose changes do not outdate the result
    landmarkOrder = (MOVING, FIXED)  # of the two lists in that parameter
    keptRoles: tuple[str, ...] = ()  # of the nodes that the panel adds to a result, and that a new run must not remove

    def getSpaceNames(self) -> tuple[str, str]:
        """Return phrases for the moving space and the fixed space, such as "on the MR"."""
        raise NotImplementedError

    def suggestNodes(self) -> Mapping[str, list[Node]]:
        """Return the nodes to preselect, by selector name."""
        raise NotImplementedError

    def checkSelection(self) -> str:
        """Return the prompt for an input that is missing, or an empty string. An invalid one raises `InputError`."""
        raise NotImplementedError

    def getParameterValues(self) -> dict[str, Any]:
        """Return the values of the widgets by parameter name. Raises `InputError` if the landmarks cannot be paired."""
        fitLists = self.landmarks.getFitLists()
        landmarks = fitLists and tuple(fitLists[space] for space in self.landmarkOrder)
        return self.bindings.read_values() | {self.landmarkParameter: landmarks}

    def listPatientWidgets(self, hadResult: bool) -> list[str]:
        """Return the names of the widgets to reset when another patient is selected."""
        return [*self.inputs.names, *SCORE_SELECTORS] if hadResult else ["patientsBox"]

    def createExportRequest(self, result: PublishedResult, outputDirectory: Path) -> Request:
        """Return the request that writes `result` as DICOM. It is needed if there is an `exportDicomButton`."""
        raise NotImplementedError

    def checkExport(self, result: PublishedResult) -> str:
        """Return why the up-to-date `result` cannot be exported as DICOM, or an empty string, or raise `InputError`."""
        return ""

    def extendUpdate(self, update: SceneUpdate) -> None:
        """Add to `update`, before it is published, the nodes that the worker does not compute."""

    def completeResult(self, result: PublishedResult, previous: PublishedResult | None, update: SceneUpdate) -> None:
        """Add to `result`, to which `update` has just been published, what depends on other nodes of the scene."""

    def listWarnings(self, nodes: Mapping[str, Node]) -> list[str]:
        """Return what is wrong with `nodes` as they now are in the scene. Any warning turns the status orange."""
        return []

    def listWatchedNodes(self, nodes: Mapping[str, Node]) -> list[Node]:
        """Return the nodes, other than the inputs, on whose modification the panel is refreshed."""
        return []

    def listNotes(self, nodes: Mapping[str, Node]) -> list[str]:
        """Return further lines for the status, which leave its colour unchanged."""
        return []

    def showResult(self, result: PublishedResult) -> None:
        """Arrange the views for a new result."""
        raise NotImplementedError

    def updateResultWidgets(self, nodes: Mapping[str, Node]) -> None:
        """Update the widgets of the `resultsBox` from `nodes`."""
        raise NotImplementedError

    def showSpace(self, space: int) -> None:
        """Show the data on which a landmark of the `MOVING` or the `FIXED` space is placed."""

    def describeViews(self, space: int) -> str:
        """Return a sentence that says in which views a landmark of `space` is placed, if not in all."""
        return ""

    def isFirstRunDue(self) -> bool:
        """Return whether to run the job in the background, although there is no result that follows the inputs yet."""
        return False

    def isCollecting(self) -> bool:
        """Return whether points are being recorded. Meanwhile the result follows them with partial updates only."""
        return False

    def releaseNodes(self) -> None:
        """Drop all references to the present case, because the patient or the scene is being replaced."""

    def createWidgets(self) -> None:
        """Load the .ui files. An override connects its signals here, before the widgets are set from the scene."""
        form, status = slicer.util.loadUI(self.resourcePath(f"UI/{self.moduleName}.ui")), load_shared_form("Status")
        form.layout().insertWidget(form.layout().indexOf(form.findChild(qt.QPushButton, "runButton")) + 1, status)
        form.findChild(qt.QWidget, "advancedButton").layout().addRow(load_shared_form("Model"))
        self.ui: Any = slicer.util.childWidgetVariables(form)
        self.bindings = ParameterBindings(self.spec.parameters, vars(self.ui))
        self.landmarks = LandmarkPanel(
            LandmarkHost(
                self.moduleName,
                self.getSpaceNames(),
                lambda: self.nodes.get("transform"),
                self.showSpace,
                self.describeViews,
            )
        )
        self._statusTracker, self._statusView = StatusTracker(), StatusView(self.ui)
        self.exportHintLabel, self._noticeLabel = qt.QLabel(), qt.QLabel()
        for label in (self.exportHintLabel, self._noticeLabel):
            label.wordWrap, label.styleSheet, label.textFormat = True, "font-style: italic", qt.Qt.PlainText
        for widget in (form, self.exportHintLabel, self.landmarks.form, self._noticeLabel):
            self.layout.addWidget(widget)
        self.layout.addStretch()
        self.layout.setContentsMargins(6, 6, 6, 6)
        # Wrapped labels hide the true minimum height from the scroll area, which would then squeeze the inputs.
        self.ui.inputsBox.setSizePolicy(qt.QSizePolicy.Preferred, qt.QSizePolicy.Fixed)
        style = slicer.app.style()
        self.ui.runButton.icon = qt.QIcon(self.resourcePath(f"Icons/{self.moduleName}.png"))
        self.ui.runButton.minimumHeight = 36
        self.ui.cancelButton.icon = style.standardIcon(qt.QStyle.SP_BrowserStop)
        self.ui.reportButton.icon = style.standardIcon(qt.QStyle.SP_FileIcon)
        self.ui.saveButton.icon = style.standardIcon(qt.QStyle.SP_DialogSaveButton)
        self.ui.dismissButton.connect("clicked()", lambda: self.runAction(lambda: None))
        self.ui.saveButton.connect("clicked()", lambda: self.runAction(self._saveResult))
        self.ui.runButton.connect("clicked()", self.onRun)
        self.ui.cancelButton.connect("clicked()", self.onCancel)
        self.ui.reportButton.connect("clicked()", lambda: open_report(self.nodes["report"]))
        self.ui.importButton.connect("clicked()", self.onImport)
        if hasattr(self.ui, "exportDicomButton"):
            self.ui.exportDicomButton.connect("clicked()", self.onExport)

    def setup(self) -> None:
        super().setup()
        self.createWidgets()
        self._liveParameters = [name for name, item in self.spec.parameters.get_declarations().items() if item.is_live]
        self.liveWidgets = [name for live in self._liveParameters for name in self.bindings.list_widget_names(live)]
        if self.landmarkParameter in self._liveParameters:
            self.liveWidgets += FIT_SELECTORS
        self.ui.liveBox.visible = bool(self.liveWidgets)

        self.isEntered, self._patientNode = False, None
        self.settings = PanelSettings(self.moduleName, vars(self.ui) | vars(self.landmarks.ui), self.onWidgetChanged)
        inputNames = [*self.settings.list_names_within(self.ui.inputsBox), *FIT_SELECTORS]
        inputNames = [name for name in inputNames if name not in self.untrackedWidgets]
        self.inputs = InputTracker(self.settings, inputNames, self.liveWidgets, self.spec.name)
        self.runner = JobRunner(
            JobInputs(self._createRunRequest, self._readLiveValues, self.inputs.get_stamp, self.isCollecting),
            Callbacks(self._onProgress, self._onDone, self._onFailed),
        )
        self._reloadTimer = create_timer(0, self._loadFromScene)
        self._refreshTimer = create_timer(REFRESH_DELAY_MS, self.refreshResult)
        self._preselectTimer = create_timer(PRESELECT_DELAY_MS, self._preselectNodes)
        self._watcher = NodeWatcher(self._refreshTimer)
        scene = slicer.mrmlScene
        self.sceneObserver = install_scene_observer()
        self._observerTags = [
            scene.AddObserver(event, lambda *_event, slot=slot: slot())
            for event, slot in (
                *((event, self._onSceneReplacing) for event in (scene.StartCloseEvent, scene.StartImportEvent)),
                *((event, self._reloadTimer.start) for event in (scene.EndCloseEvent, scene.EndImportEvent)),
                (scene.NodeAddedEvent, self._preselectTimer.start),
                *((event, self._refreshTimer.start) for event in (scene.NodeAddedEvent, scene.NodeRemovedEvent)),
            )
        ]
        self._loadFromScene()

    def enter(self) -> None:
        self.isEntered = True
        self.landmarks.setActive(True)
        self._preselectNodes()
        self._refreshTimer.start()
        self._startWorker()
        if self.status.kind is StatusKind.REFUSED:
            self._statusView.scroll_into_view()

    def exit(self) -> None:
        self.isEntered = False
        self.landmarks.setActive(False)

    def cleanup(self) -> None:
        self.settings.is_blocked = True
        for tag in self._observerTags:
            slicer.mrmlScene.RemoveObserver(tag)
        for timer in (self._reloadTimer, self._refreshTimer, self._preselectTimer):
            timer.stop()
        self._watcher.watch_nodes([])
        self.releaseNodes()
        self.landmarks.cleanup()
        self.runner.cancel_request()
        self.runner.worker.terminate()

    @property
    def result(self) -> PublishedResult | None:
        key = not self.settings.is_blocked and self.settings.node.GetParameter("result")
        return PublishedResult(slicer.mrmlScene, key) if key else None

    @property
    def nodes(self) -> dict[str, Node]:
        return result.nodes if (result := self.result) else {}

    @property
    def status(self) -> Status:
        return self._statusView.status

    def onWidgetChanged(self, name: str) -> None:
        if self.settings.is_blocked:
            return
        if name == self.patientSelector:
            self._onPatientChanged()
        if name in self.inputs.names:
            self._statusTracker.clear_outcome()
        self.refreshResult()

    def onRun(self) -> None:
        self._startTask(_("Starting"), self.runner.run_job)

    def onImport(self) -> None:
        def onDone(imported: Any) -> None:
            self.showMessage(dicom.add_imported_nodes(imported))

        if directory := dicom.ask_for_directory(_("Import a DICOM folder")):
            self.runRequest(_("Reading"), lambda: ReadDicom(directory), onDone)

    def onExport(self) -> None:
        if reason := self.checkResult():
            self.showRefusal(reason)
        elif result := self.result:
            self._startTask("", lambda: self._exportResult(result))

    def onCancel(self) -> None:
        self.runner.cancel_request()
        self.showMessage(_("Cancelled; nothing was changed."))
        self._startWorker()

    def runRequest(self, message: str, createRequest: Callable[[], Request], onDone: Callable[[Any], None]) -> None:
        """Run a request other than the job while the status shows `message`. `createRequest` may raise `InputError`."""
        self._startTask(message, lambda: self.runner.run_request(createRequest(), onDone))

    def runAction(self, action: Callable[[], object]) -> None:
        """Clear the outcome of the last action and call `action`. An `InputError` becomes the status."""
        self._statusTracker.clear_outcome()
        try:
            action()
        except InputError as error:
            self._statusTracker.set_refusal(str(error))
        self.updateWidgets()

    def showMessage(self, message: str) -> None:
        """Confirm an action in the first line of the status, until the next action or change of an input."""
        self._preselectNodes()
        self._statusTracker.set_confirmation(message)
        self.updateWidgets()

    def showRefusal(self, message: str) -> None:
        """Replace the status by `message`, until the next action or change of an input."""
        self._statusTracker.set_refusal(message)
        self.updateWidgets()

    def checkResult(self) -> str:
        """Return why the result cannot be saved or exported now, or an empty string."""
        if self.runner.is_busy:
            return _("The result cannot be saved or exported while a computation is running.")
        if self.inputs.is_result_outdated():
            return _("The result does not match the current inputs; run again before you save or export it.")
        return ""

    def refreshResult(self) -> None:
        """Make the result follow the live inputs, or mark it as outdated, and update the widgets."""
        nodes = self.nodes
        if self.liveWidgets and not self.settings.is_blocked and not self._findInputProblem(nodes):
            if not nodes:
                if not self.runner.is_busy and has_torch() and self.isFirstRunDue():
                    self.runner.update_job()
            elif self.ui.liveBox.checked and self.inputs.are_static_inputs_unchanged() and has_torch():
                self.runner.update_job()
            elif self.runner.have_live_values_changed():
                self.inputs.mark_outdated()
        self.updateWidgets()

    def updateWidgets(self) -> None:
        if self.settings.is_blocked:
            return
        ui, nodes, isWaiting = self.ui, self.nodes, self.runner.is_foreground
        problem, ui.inputsBox.enabled = self._findInputProblem(nodes), not isWaiting
        runReason = problem.message if problem else ""
        set_disabled_reason(ui.runButton, _("A computation is running.") if isWaiting else runReason)
        ui.reportBox.visible = ui.resultsBox.visible = bool(nodes)
        set_disabled_reason(ui.reportButton, "" if "report" in nodes else _("This result has no report; run again."))
        self._updateExportButtons(nodes)
        notice = get_attribute(next(iter(nodes.values())), "Notice") if nodes else ""
        self._noticeLabel.text = notice if OWN_MODEL_NOTICE in notice else f"{RESEARCH_NOTICE} {SIMULATION_NOTICE}"
        if nodes:
            self.updateResultWidgets(nodes)
        resultState = self._readResultState(nodes) if nodes else None
        self._statusView.show_status(self._statusTracker.compute_status(isWaiting, problem, resultState))
        self._watcher.watch_nodes([*self.inputs.list_nodes(), *self.listWatchedNodes(nodes)])
        self.landmarks.updateWidgets()

    def _createRunRequest(self) -> RunJob:
        values = self.getParameterValues()
        return RunJob(read_node_parameters(self.spec.parameters, values), values[self.spec.primary_input].GetName())

    def _readLiveValues(self) -> dict[str, object]:
        values = self.getParameterValues() if self._liveParameters else {}
        return convert_nodes(self.spec.parameters, {name: values.get(name) for name in self._liveParameters})

    def _startTask(self, message: str, start: Callable[[], None]) -> None:
        def startTask() -> None:
            require_torch()
            self.ui.progressBar.value = 0
            self._statusTracker.set_progress(message)
            start()

        self.runAction(startTask)

    def _saveResult(self) -> None:
        parent = dicom.ask_for_directory(_("Save the result in a new directory inside"))
        if parent and (result := self.result):
            if reason := self.checkResult():  # points may have arrived while the dialog was open
                raise InputError(reason)
            with slicer.util.WaitCursor():
                save_result_nodes(result, directory := choose_output_directory(parent))
            self.showMessage(_("Saved to {directory}.").format(directory=directory))

    def _updateExportButtons(self, nodes: Mapping[str, Node]) -> None:
        reason = self.checkResult() if nodes else ""
        set_disabled_reason(self.ui.saveButton, reason)
        if button := getattr(self.ui, "exportDicomButton", None):
            try:
                if nodes and not reason and (result := self.result):
                    reason = self.checkExport(result)
            except InputError as error:
                reason = str(error)
            set_disabled_reason(button, reason)
        self.exportHintLabel.text, self.exportHintLabel.visible = reason, bool(button and reason)

    def _exportResult(self, result: PublishedResult) -> None:
        volumes = [node for node in self.inputs.list_nodes() if node.IsA("vtkMRMLScalarVolumeNode")]
        if dicom.ask_for_series(volumes) and (directory := dicom.ask_for_export_directory()):
            self._statusTracker.set_progress(_("Writing"))
            request = self.createExportRequest(result, directory)
            self.runner.run_request(request, lambda export: self.showMessage(dicom.index_export(directory, export)))

    def _findInputProblem(self, nodes: Mapping[str, Node]) -> InputProblem | None:
        """Return why the job cannot run, or None."""
        try:
            prompt = self._checkInputs(nodes)
        except InputError as error:
            return InputProblem(str(error), is_invalid=True)
        return InputProblem(prompt) if prompt else None

    def _checkInputs(self, nodes: Mapping[str, Node]) -> str:
        """Return or raise what `checkSelection` does, with the checks that all panels share."""
        inputNodes = self.inputs.list_nodes()
        areDifferent = self.ui.patientsBox.visible = have_different_patients(inputNodes)
        if node := next((node for node in inputNodes if node in nodes.values()), None):
            raise InputError(_("'{name}' is part of this result; select the original.").format(name=node.GetName()))
        if areDifferent and not self.ui.patientsBox.checked:
            raise InputError(_("The inputs have different patient IDs; choose those of one patient."))
        if model := self.bindings.read_values().get("model"):
            read_card(Path(model), self.spec.name)
        if not (prompt := self.checkSelection()):
            self.landmarks.getFitLists()
        return prompt

    def _readResultState(self, nodes: Mapping[str, Node]) -> ResultState:
        node = next(iter(nodes.values()))
        return ResultState(
            self.inputs.is_result_outdated(),
            doubts=[get_attribute(node, "Findings"), *self.listWarnings(nodes)],
            details=[get_attribute(node, "Summary"), get_attribute(node, "Notes"), *self.listNotes(nodes)],
        )

    def _onProgress(self, fraction: float, message: str) -> None:
        if self.runner.is_foreground:
            self.ui.progressBar.value = round(100 * fraction)
            self._statusTracker.set_progress(message)
            self._statusView.show_status(self._statusTracker.compute_status(True, None, None))

    def _onDone(self, update: SceneUpdate) -> None:
        wasForeground, self.runner.is_foreground = self.runner.is_foreground, False
        self._statusTracker.clear_outcome()
        with slicer.util.RenderBlocker():
            if self.ui.patientsBox.checked and update.summary:
                update.summary += " " + _("Inputs with different patient IDs were allowed.")
            self.extendUpdate(update)
            previous = self.result
            result = publish_update(slicer.mrmlScene, update, previous, self.keptRoles)
            self.settings.node.SetParameter("result", result.key)
            self.inputs.mark_up_to_date()
            track_result(result, update)
            self.completeResult(result, previous, update)
            if previous and previous != result:
                previous.hide_nodes()
                if previous.nodes:
                    self._statusTracker.set_confirmation(_("The earlier result was edited, so it is kept."))
            if update.is_complete and (wasForeground or previous != result):
                self.showResult(result)
            self.refreshResult()

    def _onFailed(self, reason: str) -> None:
        if not self.runner.is_foreground and self.nodes:
            self.inputs.mark_outdated()
        self.runner.is_foreground = False
        self._statusTracker.set_refusal(reason)
        self.refreshResult()

    def _onPatientChanged(self) -> None:
        """Reset the other inputs, so that none that was selected for one patient is used for the next."""
        previous, self._patientNode = self._patientNode, self.settings.selectors[self.patientSelector].currentNode()
        if previous is not None and previous is not self._patientNode:
            self.runner.cancel_request()
            self.releaseNodes()
            names = self.listPatientWidgets(hadResult=bool(self.nodes))
            self.settings.node.SetParameter("result", "")
            self.settings.reset_widgets(
                [name for name in names if name not in (self.patientSelector, "modelPath", "deviceBox")]
            )

    def _onSceneReplacing(self) -> None:
        self.settings.is_blocked = True
        self.runner.cancel_request()
        self.releaseNodes()
        self._watcher.watch_nodes([])

    def _loadFromScene(self) -> None:
        if slicer.mrmlScene.IsBatchProcessing():
            self._reloadTimer.start()
            return
        self.settings.load_widgets()
        self.settings.is_blocked = False
        self._statusTracker.clear_outcome()
        self._patientNode = self.settings.selectors[self.patientSelector].currentNode()
        self.inputs.restore_state()
        self.runner.accept_live_values()
        self._preselectNodes()
        self.updateWidgets()

    def _preselectNodes(self) -> None:
        if self.isEntered and not (self.settings.is_blocked or self.runner.is_busy or self.nodes):
            self.inputs.preselect_nodes(self.suggestNodes())

    def _startWorker(self) -> None:
        """Start the worker ahead of the first request, which then does not wait for torch to load."""
        if has_torch():
            self.runner.worker.start()
