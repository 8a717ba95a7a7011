"""The panel's inputs beyond the three scans: the structures and their pairing, the phases, and the alignment."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import qt
import slicer
from slicer.i18n import tr as _

from ContourMapLib import playback
from tissueshift.core.errors import InputError
from tissueshift.core.parameters import IDENTITY
from tissueshift.core.segmentation import make_label_name
from tissueshift.gui.widgets import fill_table
from tissueshift.scene.registrations import find_registrations
from tissueshift.scene.runtime import Node
from tissueshift.scene.sequences import find_sequence, list_phase_frames
from tissueshift.scene.sources import is_drawn_on

if TYPE_CHECKING:
    from ContourMapLib.widget import ContourMapWidget

SEARCH, PRESENT_POSE, TRANSFORM = range(3)  # the items of `startBox`
MAX_LISTED_LABEL_COUNT = 255

_LABEL_NAMES: dict[int, list[str]] = {}  # by the modification time of a label map's voxels, which is unique


def list_structure_names(node: Node) -> list[str]:
    """Return the distinct names of the structures of a segmentation or a label map. Any other node has none."""
    if node and node.IsA("vtkMRMLSegmentationNode"):
        segmentation = node.GetSegmentation()
        return list(dict.fromkeys(segmentation.GetSegment(key).GetName() for key in segmentation.GetSegmentIDs()))
    if not (node and node.IsA("vtkMRMLLabelMapVolumeNode") and node.GetImageData()):
        return []
    if (key := node.GetImageData().GetMTime()) not in _LABEL_NAMES:
        labels = slicer.util.arrayFromVolume(node)
        values = np.unique(labels[labels != 0])[:MAX_LISTED_LABEL_COUNT]
        _LABEL_NAMES[key] = [make_label_name(int(value)) for value in values]
    return _LABEL_NAMES[key]


def set_items(box: Any, texts: Sequence[str], kept_count: int = 1) -> bool:
    """Replace the items of a QComboBox after the first `kept_count`, and return whether they were different.

    The current item stays if it is among `texts`.
    """
    if [box.itemText(index) for index in range(kept_count, box.count)] == list(texts):
        return False
    selected, was_blocked = box.currentText, box.blockSignals(True)
    while box.count > kept_count:
        box.removeItem(kept_count)
    box.addItems(list(texts))
    box.currentIndex = max(box.findText(selected), 0)
    box.blockSignals(was_blocked)
    box.currentIndexChanged(box.currentIndex)  # so that the scene stores it
    return True


def set_checkable(cell: Any, is_checked: bool) -> None:
    """Give a QTableWidgetItem a check box."""
    cell.setCheckState(qt.Qt.Checked if is_checked else qt.Qt.Unchecked)


class InputChoices:
    """The sections Structures and Alignment. The hidden `structureChoices` stores the table's state as JSON."""

    def __init__(self, panel: ContourMapWidget) -> None:
        self._panel, self._ui = panel, panel.ui
        self._shownState: object = None
        ui = self._ui
        ui.ctSelector.connect("checkedNodesChanged()", self.updateItems)
        for selector in (ui.mrSelector, ui.contoursSelector, ui.ctContoursSelector, ui.roiSelector):
            selector.connect("currentNodeChanged(bool)", lambda _isValid: self.updateItems())
        ui.structuresTable.connect("cellChanged(int,int)", lambda _row, _column: self._storeTable())
        ui.registrationBox.connect("toggled(bool)", self._onRegistrationToggled)

    def listChosenNames(self) -> list[str]:
        """Return the names of the structures to map."""
        excluded = self._readChoices()["excluded"]
        return [name for name in list_structure_names(self._ui.contoursSelector.currentNode()) if name not in excluded]

    def isDrawnOnSequence(self) -> bool:
        """Return whether the contoured scan is the 4D-CT's proxy node, which does not identify a phase."""
        scan = self._ui.mrSelector.currentNode()
        return bool(scan and scan in self._panel.listCts() and find_sequence(scan))

    def readValues(self) -> dict[str, Any]:
        """Return the parameters that depend on more than one widget."""
        ui, names, pairs = self._ui, self.listChosenNames(), self._readChoices()["pairs"]
        ctNames = list_structure_names(ui.ctContoursSelector.currentNode())
        starts = {SEARCH: None, PRESENT_POSE: IDENTITY, TRANSFORM: ui.initialTransformSelector.currentNode()}
        values = {
            "structures": names if names != list_structure_names(ui.contoursSelector.currentNode()) else (),
            "pair": [f"{name}={pairs[name]}" for name in names if pairs.get(name) in ctNames],
            "initial_transform": starts[ui.startBox.currentIndex],
            "roi_structures": [ui.roiStructureBox.currentText] if ui.roiStructureBox.currentIndex else (),
        }
        values |= {"mr": None} if self.isDrawnOnSequence() else {"drawn_on": None}
        return values if ui.ctContoursSelector.currentNode() else values | {"guide_phase": None}

    def checkSelection(self) -> str:
        """Return the prompt for a missing choice, or an empty string. A contradictory one raises `InputError`."""
        ui = self._ui
        if self.isDrawnOnSequence() and not ui.drawnOnBox.currentIndex:
            return _("Choose the phase that the contours were drawn on.")
        if list_structure_names(ui.contoursSelector.currentNode()) and not self.listChosenNames():
            return _("Check at least one structure under Structures.")
        if ui.startBox.currentIndex == TRANSFORM and not ui.initialTransformSelector.currentNode():
            return _("Choose the transform to start from under Alignment.")
        isOnOtherPhase = ui.guidePhaseBox.currentIndex not in (0, ui.referenceBox.currentIndex)
        if isOnOtherPhase and ui.ctContoursSelector.currentNode() and self._panel.landmarks.getFitLists():
            message = _("Landmarks and contours on the CT must lie on one phase; make {phase} the reference phase.")
            raise InputError(message.format(phase=ui.guidePhaseBox.currentText))
        return ""

    def updateItems(self) -> None:
        """Fill the combo boxes, which must precede restoring their selections from a scene."""
        ui = self._ui
        phaseNames = playback.list_phase_names(self._panel.listCts())
        for box in (ui.referenceBox, ui.drawnOnBox, ui.guidePhaseBox):
            set_items(box, phaseNames)
        for box, contours in (
            (ui.drawnOnBox, self.isDrawnOnSequence() and ui.contoursSelector.currentNode()),
            (ui.guidePhaseBox, ui.ctContoursSelector.currentNode()),
        ):
            if name := self._findDrawnPhase(contours):
                box.currentIndex = box.findText(name)
        self._updateRoiItems()

    def updateWidgets(self) -> None:
        ui = self._ui
        ui.drawnOnLabel.visible = ui.drawnOnBox.visible = self.isDrawnOnSequence()
        ui.guidePhaseLabel.enabled = ui.guidePhaseBox.enabled = bool(ui.ctContoursSelector.currentNode())
        usesTransform = ui.startBox.currentIndex == TRANSFORM
        ui.initialTransformLabel.enabled = ui.initialTransformSelector.enabled = usesTransform
        registrations = self._listRegistrations()
        ui.registrationBox.visible = bool(registrations)
        ui.registrationBox.blockSignals(True)
        ui.registrationBox.checked = usesTransform and ui.initialTransformSelector.currentNode() in registrations
        ui.registrationBox.blockSignals(False)
        self._updateRoiItems()
        self._updateTable()

    def _updateRoiItems(self) -> None:
        source = self._ui.roiSelector.currentNode() or self._ui.contoursSelector.currentNode()
        set_items(self._ui.roiStructureBox, list_structure_names(source))

    def _findDrawnPhase(self, contours: Node) -> str | None:
        """Return the only phase that `contours` refer to, through DICOM or as the Segment Editor's source volume."""
        if not contours:
            return None
        frames = [item for ct in self._panel.listCts() for item in list_phase_frames(ct)]
        source = contours.GetNodeReference(slicer.vtkMRMLSegmentationNode.GetReferenceImageGeometryReferenceRole())
        names = [name for name, frame in frames if is_drawn_on(contours, frame)]
        names = names or [name for name, frame in frames if frame is source]
        return names[0] if len(names) == 1 else None

    def _listRegistrations(self) -> list[Node]:
        scan, cts = self._ui.mrSelector.currentNode(), self._panel.listCts()
        return find_registrations(cts[0], scan) if scan and cts else []

    def _onRegistrationToggled(self, isChecked: bool) -> None:
        if self._panel.settings.is_blocked:
            return
        self._ui.initialTransformSelector.setCurrentNode(self._listRegistrations()[0] if isChecked else None)
        self._ui.startBox.currentIndex = TRANSFORM if isChecked else SEARCH

    def _readChoices(self) -> dict[str, Any]:
        return {"excluded": [], "pairs": {}} | json.loads(self._ui.structureChoices.text or "{}")

    def _updateTable(self) -> None:
        ui, table = self._ui, self._ui.structuresTable
        names, ctNames = (
            list_structure_names(selector.currentNode()) for selector in (ui.contoursSelector, ui.ctContoursSelector)
        )
        if (state := (names, ctNames, ui.structureChoices.text)) == self._shownState:
            return
        self._shownState, choices = state, self._readChoices()
        table.blockSignals(True)
        table.rowCount = 0
        headers = [_("Structure to map"), _("Name on the CT")][: 1 + bool(ctNames)]
        fill_table(table, headers, [[name, ""][: len(headers)] for name in names], name_count=2)
        for row, name in enumerate(names):
            set_checkable(table.item(row, 0), name not in choices["excluded"])
            if ctNames:
                table.setCellWidget(row, 1, box := qt.QComboBox())
                box.addItems([_("The same name"), *ctNames])
                box.currentIndex = max(box.findText(choices["pairs"].get(name, "")), 0)
                box.connect("currentIndexChanged(int)", lambda _index: self._storeTable())
        table.blockSignals(False)

    def _storeTable(self) -> None:
        table, choices = self._ui.structuresTable, dict[str, Any]()
        for row in range(table.rowCount):
            name, box = table.item(row, 0).text(), table.cellWidget(row, 1)
            if table.item(row, 0).checkState() != qt.Qt.Checked:
                choices.setdefault("excluded", []).append(name)
            if box and box.currentIndex:
                choices.setdefault("pairs", {})[name] = box.currentText
        text = json.dumps(choices) if choices else ""
        # The table already shows it, and must not be rebuilt from within its own signal.
        self._shownState = (*self._shownState[:2], text) if isinstance(self._shownState, tuple) else None
        self._ui.structureChoices.text = text
