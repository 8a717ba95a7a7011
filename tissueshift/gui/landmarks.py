"""The landmark section of every panel: one set of pairs that the result is fitted to, and one that scores it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import qt
import slicer
from slicer.i18n import tr as _
from vtkmodules.vtkCommonCore import vtkPoints
from vtkmodules.vtkCommonDataModel import vtkCellArray, vtkPolyData

from tissueshift.core.errors import InputError
from tissueshift.gui.widgets import NodeWatcher, create_timer, fill_table, load_shared_form, set_disabled_reason
from tissueshift.io.tables import write_table
from tissueshift.scene.landmarks import LandmarkPair, add_pair, add_unplaced_point, list_landmark_pairs, place_point
from tissueshift.scene.overlays import add_overlay_model
from tissueshift.scene.runtime import Node

MOVING, FIXED = 0, 1  # the indices of the two spaces in every pair below
FIT_SELECTORS = ("fitMovingSelector", "fitFixedSelector")
SCORE_SELECTORS = ("scoreMovingSelector", "scoreFixedSelector")
UPDATE_DELAY_MS = 15

_SELECTORS = {"score": SCORE_SELECTORS, "fit": FIT_SELECTORS}  # by purpose
_COLOURS = {"score": ((1.0, 0.85, 0.2), (0.3, 1.0, 0.4)), "fit": ((1.0, 0.5, 0.1), (0.2, 0.8, 1.0))}


@dataclass(frozen=True)
class LandmarkHost:
    """What the landmark section needs from its panel."""

    moduleName: str
    spaceNames: tuple[str, str]  # phrases such as "on the MR"
    getTransform: Callable[[], Node]  # of the result, or None
    showSpace: Callable[[int], None]
    describeViews: Callable[[int], str]


class _PendingPoint(NamedTuple):
    space: int
    node: Node
    pointIndex: int


class LandmarkPanel:
    def __init__(self, host: LandmarkHost) -> None:
        self.form, self._host = load_shared_form("Landmarks"), host
        self.ui: Any = slicer.util.childWidgetVariables(self.form)
        self.errorLines, self.pairs = ErrorLines(f"{host.moduleName} errors"), list[LandmarkPair]()
        self._rows: list[dict[str, Any]] = []
        self._pendingPoints: list[_PendingPoint] = []  # those that the user has yet to place, in order
        self._updateTimer = create_timer(UPDATE_DELAY_MS, self.updateWidgets)
        self._watcher = NodeWatcher(self._updateTimer)
        self._isActive = False
        self.listeners: list[Callable[[], None]] = []  # called when `pairs` have been read again
        for purpose in _SELECTORS:
            layout = getattr(self.ui, f"{purpose}Box").layout()
            for selector, spaceName in zip(self._getSelectors(purpose), host.spaceNames, strict=True):
                layout.labelForField(selector).text = f"{spaceName[0].upper()}{spaceName[1:]}:"
        self.ui.landmarksButton.connect("contentsCollapsed(bool)", self.updateWidgets)
        self.ui.placeButton.connect("clicked(bool)", self.onPlace)
        self.ui.removeButton.connect("clicked()", self.onRemove)
        self.ui.exportButton.connect("clicked()", self.onExport)
        self.ui.errorTable.connect("cellClicked(int,int)", self.onRowClicked)
        self.ui.errorTable.connect("currentCellChanged(int,int,int,int)", self._updateButtons)
        self._interaction = slicer.app.applicationLogic().GetInteractionNode()
        self._interactionTag = self._interaction.AddObserver(
            self._interaction.InteractionModeChangedEvent, lambda *_event: self._updateTimer.start()
        )

    @property
    def purpose(self) -> str:
        """The set that is shown: "fit" or "score"."""
        return "fit" if self.ui.fitButton.checked else "score"

    def getLists(self, purpose: str) -> tuple[Node, Node]:
        """Return the moving and the fixed point list of a set. Either may be None."""
        moving, fixed = self._getSelectors(purpose)
        return moving.currentNode(), fixed.currentNode()

    def getFitLists(self) -> tuple[Node, Node] | None:
        """Return the lists to fit if they hold a complete pair. Raises `InputError` if they cannot be paired."""
        lists = self.getLists("fit")
        return lists if any(pair.before_mm is not None for pair in list_landmark_pairs(*lists)) else None

    def setActive(self, isActive: bool) -> None:
        self._isActive = isActive
        self._pendingPoints.clear()
        self.updateWidgets()

    def cleanup(self) -> None:
        self._interaction.RemoveObserver(self._interactionTag)
        self._watcher.watch_nodes([])
        self._updateTimer.stop()

    def addMovingPoints(self, source: Node) -> None:
        """Add the points of `source` to the moving list of the shown set, each with an unplaced fixed point."""
        moving, fixed = self._ensureLists()
        for sourceIndex in range(source.GetNumberOfControlPoints()):
            if moving.GetControlPointIndexByLabel(label := source.GetNthControlPointLabel(sourceIndex)) < 0:
                index = add_pair(moving, fixed, "", label)[MOVING]
                moving.SetNthControlPointPositionWorld(index, source.GetNthControlPointPositionWorld(sourceIndex))
        self.ui.landmarksButton.collapsed = False

    def findUnmeasuredPair(self) -> LandmarkPair | None:
        """Return the first pair of the shown set that has a moving point and no fixed one."""
        return next((pair for pair in self.pairs if pair.moving is not None and pair.fixed is None), None)

    def placeNextFixedPoint(self, position: np.ndarray) -> None:
        """Complete the pair that `findUnmeasuredPair` returns with `position` (3,), in LPS mm."""
        if pair := self.findUnmeasuredPair():
            node, index = self._ensureLists()[FIXED], pair.indices[FIXED]
            place_point(node, add_unplaced_point(node, pair.name) if index is None else index, position)

    def updateWidgets(self) -> None:
        ui, lists, transform = self.ui, self.getLists(self.purpose), self._host.getTransform()
        ui.fitBox.visible, ui.scoreBox.visible = self.purpose == "fit", self.purpose == "score"
        self._watcher.watch_nodes(filter(None, [*self.getLists("fit"), *self.getLists("score"), transform]))
        try:
            if transform and lists[MOVING] and lists[MOVING].GetParentTransformNode() is transform:
                raise InputError(_("These landmarks are under the result's transform; remove that parent transform."))
            self.pairs, hint = list_landmark_pairs(*lists, transform), ""
            fitPairs = list_landmark_pairs(*self.getLists("fit")) if self.purpose == "score" else []
        except InputError as error:
            self.pairs, fitPairs, hint = [], [], str(error)
        self._updateTable([pair.shares_point_with(fitPairs) for pair in self.pairs])
        self.errorLines.drawPairs(self.pairs if self._isActive and not ui.landmarksButton.collapsed else [])
        if self.purpose == "fit" and self._rows:
            hint = _("The result is fitted to these pairs, so their errors do not measure its accuracy.")
        ui.hintLabel.text = self._advancePlacement() or hint
        ui.hintLabel.visible, ui.placeButton.checked = bool(ui.hintLabel.text), bool(self._pendingPoints)
        self._updateButtons()
        for listener in self.listeners:
            listener()

    def onPlace(self, isPlacing: bool) -> None:
        self._pendingPoints = self._createPendingPoints() if isPlacing else []
        self._startPlacement()
        self.updateWidgets()

    def onRemove(self) -> None:
        if pair := self._getSelectedPair():
            self.onPlace(False)
            for node, index in zip(self.getLists(self.purpose), pair.indices, strict=True):
                if index is not None:
                    node.RemoveNthControlPoint(index)

    def onExport(self) -> None:
        title = _("Export the errors")
        if path := qt.QFileDialog.getSaveFileName(self.form, title, "landmark-errors.csv", "CSV (*.csv)"):
            with slicer.util.tryWithErrorDisplay(_("The table could not be saved.")):
                self.exportTable(Path(path))

    def exportTable(self, path: Path) -> None:
        with path.open("w", encoding="utf-8", newline="") as stream:
            write_table(self._rows, stream, decimals=2)

    def onRowClicked(self, rowIndex: int) -> None:
        """Centre the slice views and the cameras on the pair in that row."""
        if rowIndex >= len(self.pairs):
            return
        pair = self.pairs[rowIndex]
        for position in (pair.fixed, pair.transformed, pair.moving):
            if position is not None:
                slicer.modules.markups.logic().JumpSlicesToLocation(*position, False)
                for camera in slicer.util.getNodesByClass("vtkMRMLCameraNode"):
                    camera.SetPosition(np.subtract(camera.GetPosition(), camera.GetFocalPoint()) + position)
                    camera.SetFocalPoint(position)
                return

    def _updateButtons(self) -> None:
        set_disabled_reason(self.ui.removeButton, "" if self._getSelectedPair() else _("Select a pair in the table."))
        set_disabled_reason(self.ui.exportButton, "" if self.pairs else _("Place a pair first."))

    def _updateTable(self, areFitted: Sequence[bool]) -> None:
        """`areFitted` says for each pair whether it shares a point with the other set, and is left out of the mean."""
        purpose = self.purpose
        self._rows = [
            {
                "landmark": pair.name,
                "use": "fit" if isFitted else purpose,
                "before_mm": pair.before_mm,
                "after_mm": pair.after_mm,
            }
            for pair, isFitted in zip(self.pairs, areFitted, strict=True)
        ]
        if counted := [row for row in self._rows if row["use"] == purpose and row["before_mm"] is not None]:
            means = {
                key: None if counted[0][key] is None else float(np.mean([row[key] for row in counted]))
                for key in ("before_mm", "after_mm")
            }
            self._rows.append({"landmark": _("Mean of {count}").format(count=len(counted)), "use": purpose, **means})
        excludedLabel = _("{name} (fitted, so not counted)")
        cells = [
            [
                row["landmark"] if row["use"] == purpose else excludedLabel.format(name=row["landmark"]),
                _("unplaced") if row["before_mm"] is None else row["before_mm"],
                row["after_mm"],
            ]
            for row in self._rows
        ]
        fill_table(self.ui.errorTable, (_("Landmark"), _("Before, mm"), _("After, mm")), cells)

    def _createPendingPoints(self) -> list[_PendingPoint]:
        """Return the missing points of the selected pair or, if it has none, those of a new pair."""
        self._pendingPoints = []  # creating the lists updates the widgets
        lists, pair = self._ensureLists(), self._getSelectedPair()
        if not pair or pair.before_mm is not None:
            indices = add_pair(*lists, self.purpose[0].upper())
            return [_PendingPoint(space, lists[space], index) for space, index in enumerate(indices)]
        return [
            _PendingPoint(space, lists[space], add_unplaced_point(lists[space], pair.name) if index is None else index)
            for space, index in enumerate(pair.indices)
            if (pair.moving, pair.fixed)[space] is None
        ]

    def _advancePlacement(self) -> str:
        """Go on to the next pending point once one is placed, and return the prompt for it."""
        if self._pendingPoints:
            _space, node, index = self._pendingPoints[0]
            exists = node.GetScene() and index < node.GetNumberOfControlPoints()
            if exists and node.GetNthControlPointPositionStatus(index) == node.PositionDefined:
                self._pendingPoints.pop(0)
                self._startPlacement()
            elif not exists or self._interaction.GetCurrentInteractionMode() != self._interaction.Place:
                self._pendingPoints.clear()
        if not self._pendingPoints:
            return ""
        space, node, index = self._pendingPoints[0]
        name = node.GetNthControlPointLabel(index)
        prompt = _("Click {name} {space}.").format(name=name, space=self._host.spaceNames[space])
        return f"{prompt} {self._host.describeViews(space)}".strip()

    def _startPlacement(self) -> None:
        """Enter place mode for the first pending point, or leave it if there is none."""
        if not self._pendingPoints:
            self._interaction.SwitchToViewTransformMode()
            return
        space, node, index = self._pendingPoints[0]
        self._host.showSpace(space)
        node.SetDisplayVisibility(True)
        node.SetControlPointPlacementStartIndex(index)
        slicer.modules.markups.logic().SetActiveList(node)
        self._interaction.SwitchToSinglePlaceMode()

    def _ensureLists(self) -> tuple[Node, Node]:
        """Return the lists of the shown set, after creating those that are missing."""
        prefix = _("Landmarks to fit") if self.purpose == "fit" else _("Landmarks to score")
        for space, selector in enumerate(self._getSelectors(self.purpose)):
            if not selector.currentNode():
                name = slicer.mrmlScene.GenerateUniqueName(f"{prefix}, {self._host.spaceNames[space]}")
                node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode", name)
                node.CreateDefaultDisplayNodes()
                node.GetDisplayNode().SetSelectedColor(_COLOURS[self.purpose][space])
                node.GetDisplayNode().SetPropertiesLabelVisibility(False)
                selector.setCurrentNode(node)
        return self.getLists(self.purpose)

    def _getSelectedPair(self) -> LandmarkPair | None:
        rowIndex = self.ui.errorTable.currentRow()
        return self.pairs[rowIndex] if 0 <= rowIndex < len(self.pairs) else None

    def _getSelectors(self, purpose: str) -> list[Any]:
        return [getattr(self.ui, name) for name in _SELECTORS[purpose]]


class ErrorLines:
    """A line from each transformed landmark to its fixed one. The model is hidden from selectors, and not saved."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.node: Node = None

    def drawPairs(self, pairs: list[LandmarkPair]) -> None:
        points, lines = vtkPoints(), vtkCellArray()
        for pair in pairs:
            if pair.before_mm is not None:
                start = pair.moving if pair.transformed is None else pair.transformed
                lines.InsertNextCell(2, [points.InsertNextPoint(start), points.InsertNextPoint(pair.fixed)])
        if not (self.node and self.node.GetScene()):
            if not lines.GetNumberOfCells():
                return
            self.node = add_overlay_model(slicer.mrmlScene, self._name, (1.0, 0.2, 0.2))
        mesh = vtkPolyData()
        mesh.SetPoints(points)
        mesh.SetLines(lines)
        self.node.SetAndObservePolyData(mesh)
