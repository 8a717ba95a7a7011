"""The section of the LiverResidual panel that records sweeps and shows the distances from the stylus tip."""

import time
from collections.abc import Mapping

import qt
import slicer
from slicer.i18n import tr as _

from LiverResidualLib.navigation import NavigationState, StylusNavigator
from tissueshift.core.errors import InputError
from tissueshift.gui.inputs import list_candidates
from tissueshift.gui.panel import JobPanel
from tissueshift.gui.rendering import RenderRateLimiter
from tissueshift.gui.widgets import create_timer, fill_table, select_nodes, set_disabled_reason
from tissueshift.liver.anatomy import normalize_label
from tissueshift.liver.tip_distances import TipDistance
from tissueshift.scene.overlays import TipMarker
from tissueshift.scene.reading import list_parent_transforms, read_points_node, read_table_rows
from tissueshift.scene.runtime import Node, get_attribute
from tissueshift.scene.sweeps import add_sweep_list, get_last_sweep_number, require_same_reference, undo_last_sweep
from tissueshift.scene.tracking import POSE_TIMEOUT_SECONDS, PoseState

POLL_INTERVAL_MS = 10
# The first fit is tried after this many points, and again after each further batch until it succeeds.
FIRST_FIT_POINT_COUNT = 60
# Each batch of points costs a fit and a rendering, so the batches are larger if the view is slow.
MIN_FLUSH_INTERVAL_SECONDS, RENDERINGS_PER_FLUSH = 0.25, 3

_WARNING_STYLE = "color: #d9480f; font-weight: bold"


class StylusPanel:
    """Its widgets are in the .ui file of `panel`, whose settings store the selected transforms."""

    def __init__(self, panel: JobPanel) -> None:
        self._panel, self._ui = panel, panel.ui
        self.navigator: StylusNavigator | None = None
        self.state: NavigationState | None = None  # as it is displayed
        self.marker = TipMarker(slicer.mrmlScene)
        self.limiter = RenderRateLimiter()
        self._timer = create_timer(POLL_INTERVAL_MS, self._onTimer)
        self._timer.setSingleShot(False)
        self._tickSeconds, self._wasTickSkipped = 0.0, False
        self._sweepKinds: list[tuple[str, str, bool]] = []  # the text, the points' label, and whether it is a vein
        self._resultWarning = ""
        self._triedPointCount: int | None = None  # of the last first fit; None until a sweep is started
        label = self._ui.nextSweepLabel  # with a fixed size, a new text does not lay out the whole panel again
        label.setFixedSize(
            label.fontMetrics().horizontalAdvance(_describeNextSweep(8888)), label.fontMetrics().height()
        )
        self._ui.sweepButton.connect("clicked(bool)", self.onSweep)
        self._ui.undoSweepButton.connect("clicked()", self.onUndo)
        self._ui.landmarkButton.connect("clicked()", self.onRecordLandmark)

    @property
    def isRecording(self) -> bool:
        return bool(self.navigator and self.navigator.sweep)

    def suggestNodes(self) -> Mapping[str, list[Node]]:
        """Prefer a calibrated tip, and add the reference only to a stylus that is given in the tracker's frame."""
        tools = list_candidates(self._ui.stylusSelector, r"(stylus|pointer)(tip)?To")
        tools.sort(key=lambda node: ("Tip" not in node.GetName(), "ToReference" not in node.GetName()))
        isRaw = bool(tools) and "ToTracker" in [tools[0], *list_parent_transforms(tools[0])][-1].GetName()
        references = list_candidates(self._ui.referenceSelector, "ReferenceToTracker") * isRaw
        return {"stylusSelector": tools[:1], "referenceSelector": references[:1]}

    def reset(self) -> None:
        """Stop the sweep, and release the nodes."""
        self._timer.stop()
        if self.navigator:
            self.navigator.stop_sweep()
        self.navigator, self.state, self._triedPointCount = None, None, None
        self._sweepKinds = []
        self.marker.set_position(None)
        self.limiter.restore_rate()

    def isFirstFitDue(self) -> bool:
        """Return whether to fit the swept points now. While a sweep runs, this is true once for each batch."""
        surface = self._ui.surfaceSelector.currentNode()
        if self._triedPointCount is None or not get_last_sweep_number([surface]):
            return False
        pointCount = surface.GetNumberOfControlPoints()
        if pointCount < FIRST_FIT_POINT_COUNT + min(self._triedPointCount, pointCount) * self.isRecording:
            return False
        self._triedPointCount = pointCount if self.isRecording else None
        return True

    def onSweep(self, isStarting: bool) -> None:
        if self.navigator and isStarting:
            _text, label, isVein = self._sweepKinds[self._ui.sweepKindBox.currentIndex]
            try:
                points = self._ensurePointList(isVein)
                self.navigator.start_sweep(points, label, self._listPointLists())
                self._panel.inputs.keep_selections(["stylusSelector", "referenceSelector"])
                self._triedPointCount = 0
                self._panel.showMessage("")  # which clears an earlier refusal
            except InputError as error:
                self._panel.showRefusal(str(error))
        elif self.navigator:
            self.navigator.stop_sweep()
        self._panel.refreshResult()

    def onUndo(self) -> None:
        undo_last_sweep(self._listPointLists())
        self._panel.refreshResult()

    def onRecordLandmark(self) -> None:
        if self.state and self.state.pose.position is not None:
            self._panel.landmarks.placeNextFixedPoint(self.state.pose.position)
            self._panel.refreshResult()

    def updateWidgets(self) -> None:
        """Update all that does not change with the pose."""
        ui, pointLists = self._ui, self._listPointLists()
        stylus, reference = ui.stylusSelector.currentNode(), ui.referenceSelector.currentNode()
        tracker = self.navigator and self.navigator.tracker
        if (stylus, reference) != ((tracker.stylus, tracker.reference) if tracker else (None, reference)):
            self.reset()
            if stylus:
                self.navigator, ui.stylusButton.collapsed = StylusNavigator(stylus, reference), False
        if self.navigator and self.navigator.sweep and self.navigator.sweep.points not in pointLists:
            self.navigator.stop_sweep()
        isRecording = self.isRecording
        ui.sweepButton.checked, ui.sweepButton.text = isRecording, _("Stop sweep") if isRecording else _("Start sweep")
        set_disabled_reason(ui.sweepButton, "" if stylus else _("Select the transform of the stylus tip."))
        recordingReason = _("Stop the sweep first.") if isRecording else ""
        set_disabled_reason(ui.sweepKindBox, recordingReason)
        undoReason = "" if get_last_sweep_number(pointLists) else _("The selected point lists hold no sweep.")
        set_disabled_reason(ui.undoSweepButton, recordingReason or undoReason)
        self._updateSweepKinds()
        self._updateResultWidgets(pointLists, reference)
        if self.navigator and (self._panel.isEntered or isRecording):
            if not self._timer.isActive():
                self._timer.start()
            self.pollStylus()
        else:
            self._timer.stop()
            self._showState(None)
        self.updateLandmarkButton()

    def updateLandmarkButton(self) -> None:
        pair, button = self._panel.landmarks.findUnmeasuredPair(), self._ui.landmarkButton
        button.visible = bool(pair and self.navigator)
        if pair:
            button.text = _("Record landmark {name} at the tip").format(name=pair.name.replace("&", "&&"))

    def pollStylus(self) -> None:
        """Read the stylus and, if its pose or its state has changed, redraw the distances."""
        if not self.navigator:
            return
        flushInterval = RENDERINGS_PER_FLUSH * self.limiter.pause_seconds
        self.navigator.flush_interval_seconds = max(flushInterval, MIN_FLUSH_INTERVAL_SECONDS)
        if (state := self.navigator.poll_stylus()) is not self.state:
            self._showState(state)

    def _onTimer(self) -> None:
        """After the event loop was blocked, skip one poll, so that the connector first delivers its waiting poses."""
        wasBlocked = time.monotonic() - self._tickSeconds > POSE_TIMEOUT_SECONDS / 2
        self._tickSeconds, self._wasTickSkipped = time.monotonic(), wasBlocked and not self._wasTickSkipped
        if not self._wasTickSkipped:
            self.pollStylus()

    def _showState(self, state: NavigationState | None) -> None:
        ui, self.state = self._ui, state
        isTracked = bool(state and state.pose.state is PoseState.TRACKED)
        warning = self._resultWarning if isTracked else ""
        ui.trackingLabel.text = warning or self._describeState(state)
        style = _WARNING_STYLE if warning or (state and not isTracked) else ""
        if ui.trackingLabel.styleSheet != style:
            ui.trackingLabel.styleSheet = style
        set_disabled_reason(ui.landmarkButton, "" if isTracked else _("The stylus is not tracked."))
        if state and state.pose.state is not PoseState.STALE:
            self.limiter.limit_rate()
        self.marker.set_position(state.pose.position if state else None)
        rows = [[name, *_formatDistance(distance)] for name, distance in state.distances] if state else []
        if len(rows) != ui.tipTable.rowCount or not rows:
            fill_table(ui.tipTable, (_("From the tip to"), _("Distance, mm"), _("95% range, mm")), rows)
            ui.tipTable.horizontalHeader().setSectionResizeMode(qt.QHeaderView.Stretch)  # not by the changing texts
        for rowIndex, row in enumerate(rows):
            for column, text in enumerate(row):
                ui.tipTable.item(rowIndex, column).setText(text)
        ui.nextSweepLabel.text = _describeNextSweep(state.next_sweep_distance_mm if state else None)

    def _describeState(self, state: NavigationState | None) -> str:
        if not state:
            return _("Select the transform of the stylus tip.")
        if state.pose.state is PoseState.TRACKED:
            sweep = self.navigator and self.navigator.sweep
            return _("Recording: {count} points.").format(count=sweep.point_count) if sweep else _("Tracking.")
        messages = {
            PoseState.STALE: _("No new pose from {name}."),
            PoseState.INVALID: _("{name} is not tracked."),
            PoseState.MISMATCHED: _("{name} already includes this reference; select no reference."),
        }
        return messages[state.pose.state].format(name=state.pose.node_name)

    def _updateResultWidgets(self, pointLists: list[Node], reference: Node) -> None:
        """Distances are not shown for a result that no longer matches its inputs, or that is in another frame."""
        ui, nodes, self._resultWarning = self._ui, self._panel.nodes, ""
        try:
            require_same_reference(pointLists, reference)
        except InputError as error:
            nodes, self._resultWarning = {}, str(error)
        if nodes and (self._panel.inputs.is_result_outdated() or "coverage" not in nodes):
            nodes, self._resultWarning = {}, _("Register the liver again to see the distances.")
        if self.navigator:
            self.navigator.set_result(nodes)
        rows = read_table_rows(nodes.get("coverage"), "coverage_percent")
        ui.guidanceBox.visible = bool(rows)
        ui.coverageBar.value = round(rows[0]["coverage_percent"]) if rows else 0
        ui.reviewLabel.visible = bool(self.navigator and nodes and get_attribute(nodes["coverage"], "Status") != "ok")

    def _updateSweepKinds(self) -> None:
        features, box = self._ui.featuresSelector.currentNode(), self._ui.sweepKindBox
        curves = dict.fromkeys(map(normalize_label, read_points_node(features).names)) if features else {}
        kinds = [
            (_("Surface"), "surface", False),
            *((_("Curve: {name}").format(name=curve), curve, False) for curve in curves if curve),
            (_("Portal vein"), "portal", True),
            (_("Hepatic vein"), "hepatic", True),
            (_("Any vein"), "vein", True),
        ]
        if kinds != self._sweepKinds:
            text = box.currentText if self._sweepKinds else ""  # each case starts with the surface
            self._sweepKinds, wasBlocked = kinds, box.blockSignals(True)
            box.clear()
            box.addItems([kind[0] for kind in kinds])
            box.currentIndex = max(box.findText(text), 0)
            box.blockSignals(wasBlocked)

    def _listPointLists(self) -> list[Node]:
        return self._panel.settings.list_nodes("surfaceSelector", "ultrasoundSelector")

    def _ensurePointList(self, isVein: bool) -> Node:
        """Return the selected point list for the surface or, for a vein, one that holds only sweeps."""
        selector = self._ui.ultrasoundSelector if isVein else self._ui.surfaceSelector
        selected = self._panel.settings.get_value(selector.objectName)
        for node in selected:
            # A point without a vein's kind in its label takes the kind from the name of its list.
            if node.IsA("vtkMRMLMarkupsNode") and (not isVein or get_attribute(node, "Sweeps")):
                return node
        node = add_sweep_list(slicer.mrmlScene, _("Swept vein points") if isVein else _("Swept surface points"))
        select_nodes(selector, [node, *selected])
        return node


def _describeNextSweep(distance_mm: float | None) -> str:
    if distance_mm is None:
        return _("At the marker")
    return _("At the marker, {distance:.0f} mm from the tip").format(distance=distance_mm)


def _formatDistance(distance: TipDistance | None) -> tuple[str, str]:
    if not distance:
        return "\N{EM DASH}", "\N{EM DASH}"
    bounds = _("{lower:.1f} to {upper:.1f}").format(lower=distance.lower_mm, upper=distance.upper_mm)
    return f"{distance.distance_mm:.1f}", bounds
