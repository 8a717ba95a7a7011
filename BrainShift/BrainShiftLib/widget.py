"""The BrainShift panel."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import qt
from slicer.i18n import tr as _

from BrainShiftLib import views
from BrainShiftLib.segments import SegmentSelector
from BrainShiftLib.targets import TargetTable
from tissueshift.brain.plan import ANGLE_LIMITS_DEGREES
from tissueshift.core.errors import InputError
from tissueshift.core.outputs import SceneUpdate
from tissueshift.gui.inputs import is_mr, list_candidates
from tissueshift.gui.landmarks import FIT_SELECTORS, FIXED, MOVING, SCORE_SELECTORS
from tissueshift.gui.panel import JobPanel
from tissueshift.gui.widgets import set_disabled_reason
from tissueshift.jobs import BRAIN
from tissueshift.scene.export_scans import check_export_scans, read_export_scans
from tissueshift.scene.migration import holds_rms_error
from tissueshift.scene.preoperative import list_preoperative_displays
from tissueshift.scene.reading import encode_transform_node, read_image_node, read_segmentation_node, read_table_rows
from tissueshift.scene.result_transforms import remove_result_transform
from tissueshift.scene.results import PublishedResult
from tissueshift.scene.runtime import Node, get_attribute
from tissueshift.worker.messages import ExportBrainDicom


class BrainShiftWidget(JobPanel):
    spec = BRAIN
    patientSelector = "t1Selector"
    landmarkParameter = "observed"

    def createWidgets(self) -> None:
        super().createWidgets()
        self.ui.offerButton.connect("clicked()", lambda: self.landmarks.addMovingPoints(self.nodes["landmarks"]))
        for box in (self.ui.outlineBox, self.ui.arrowsBox, self.ui.uncertaintyBox):
            box.connect("clicked()", self.showLayers)
        ui = self.ui
        self.targetTable = TargetTable(ui.resultTable, ui.detailsLabel)
        self.segmentSelectors = {
            "resection": SegmentSelector(ui.resectionSelector, ui.resectionSegmentBox, "resect|cavity"),
            "lesion": SegmentSelector(ui.lesionSelector, ui.lesionSegmentBox, "lesion|tumou?r|glioma"),
        }
        self._standardAngleLimits = [(box.minimum + 1, box.maximum) for box in (ui.headTurnBox, ui.headTiltBox)]
        ui.resectionSelector.connect("currentNodeChanged(bool)", self._onResectionChanged)
        ui.drawButton.connect("clicked()", self.onDraw)
        self.landmarks.listeners.append(self._assignStages)

    def enter(self) -> None:
        super().enter()
        # The Segment Editor shows its source volume in all slice views.
        if self.nodes and views.is_shown_as_intraoperative(self.ui.t1Selector.currentNode()):
            self.showLayers()

    def onDraw(self) -> None:
        selector = self.segmentSelectors["resection"]
        node = selector.openEditor(self.ui.t1Selector.currentNode(), _("Planned resection"), _("Resection"))
        if self.nodes:
            views.assign_stage([node.GetDisplayNode()], "before")
            self.showLayers()

    def updateWidgets(self) -> None:
        if not self.settings.is_blocked:
            for selector in self.segmentSelectors.values():
                selector.updateItems()
            set_disabled_reason(
                self.ui.drawButton, "" if self.ui.t1Selector.currentNode() else _("Select the T1 first.")
            )
        super().updateWidgets()

    def getParameterValues(self) -> dict[str, Any]:
        values = super().getParameterValues()
        values |= {name: selector.readInput() for name, selector in self.segmentSelectors.items()}
        if values["resection"]:
            values["resection_length_mm"] = None
        values["lookup_table"] = _find_colour_table(values["targets"])
        return values

    def getSpaceNames(self) -> tuple[str, str]:
        return _("before surgery"), _("in surgery")

    def suggestNodes(self) -> Mapping[str, list[Node]]:
        scans = list_candidates(self.ui.t1Selector, r"^(?!.*(intra|imri|ultras|(?<![a-z])i?us(?![a-z])))", is_mr)
        return {"t1Selector": [*list_candidates(self.ui.t1Selector, "t1|mprage", scans.__contains__), *scans][:1]}

    def listPatientWidgets(self, hadResult: bool) -> list[str]:
        return [*super().listPatientWidgets(hadResult), *self.bindings.list_widget_names("side")]

    def checkSelection(self) -> str:
        ui = self.ui
        if not (t1 := ui.t1Selector.currentNode()):
            return _("Load a preoperative T1.")
        if not self.bindings.read_values()["side"]:
            return _("Choose the operated side.")
        if (intraop := ui.intraopSelector.currentNode()) is t1:
            raise InputError(_("The intraoperative MRI is the T1 itself; choose another, or none."))
        if self.landmarks.getFitLists() and intraop:
            raise InputError(_("Choose the intraoperative MRI or landmarks to improve the result, not both."))
        if ui.ultrasoundSelector.currentNode() is t1:
            raise InputError(_("The ultrasound volume is the T1 itself; choose another, or none."))
        if ui.intraopAcpcSelector.currentNode() and not intraop:
            return _("Choose the intraoperative MRI on which AC, PC and IH were placed, or deselect them.")
        for selector in self.segmentSelectors.values():
            selector.readInput()  # which raises `InputError` for an empty segment
        return ""

    def checkExport(self, result: PublishedResult) -> str:
        check_export_scans(self.settings.list_nodes("t1Selector", "intraopSelector"), BRAIN.name)
        for role in ("shifted", "transform"):
            result.require_node(role)
        return ""

    def createExportRequest(self, result: PublishedResult, outputDirectory: Path) -> ExportBrainDicom:
        intraop = self.ui.intraopSelector.currentNode()
        structures = [
            read_segmentation_node(remove_result_transform(node, BRAIN.name))
            for node in dict.fromkeys(self.settings.list_nodes("targetsSelector", "lesionSelector"))
            if node.IsA("vtkMRMLSegmentationNode")
        ]
        return ExportBrainDicom(
            outputDirectory,
            shifted=read_image_node(result.require_node("shifted")),
            transform=encode_transform_node(result.require_node("transform")),
            t1=read_export_scans(self.ui.t1Selector.currentNode(), BRAIN.name)[0],
            intraop=intraop and read_export_scans(intraop, BRAIN.name)[0],
            record=result.record,
            structures=structures,
        )

    def extendUpdate(self, update: SceneUpdate) -> None:
        """Give each shifted model and point list the colour of its original."""
        for node in self.ui.targetsSelector.checkedNodes():
            role, display = f"after target {node.GetName()}", node.GetDisplayNode()
            if display and role in update.nodes:
                colour = display.GetSelectedColor() if node.IsA("vtkMRMLMarkupsNode") else display.GetColor()
                update.nodes[role] = replace(update.nodes[role], colour=colour)

    def showResult(self, result: PublishedResult) -> None:
        views.arrange_views(result.nodes, self.ui.t1Selector.currentNode())
        landmarks = self.settings.list_nodes(*FIT_SELECTORS, *SCORE_SELECTORS, "intraopAcpcSelector")
        displays = list_preoperative_displays(result.nodes["transform"], landmarks)
        if self.ui.intraopSelector.currentNode():  # other nodes may have been drawn on that MRI
            displays = [display for display in displays if display.GetDisplayableNode() in self.inputs.list_nodes()]
        views.assign_stage(displays, "before")
        for node in self.ui.targetsSelector.checkedNodes():
            if node.IsA("vtkMRMLModelNode") and node.GetDisplayNode():
                node.GetDisplayNode().Visibility2DOn()  # as its shifted copy is, in the lower views
        views.assign_views(result.nodes)
        self.showLayers()
        qt.QTimer.singleShot(0, self.centreViews)  # once new views have their size

    def centreViews(self) -> None:
        if nodes := self.nodes:
            hasIntraop = self.ui.intraopSelector.currentNode() is not None
            views.centre_views(nodes, hasIntraop)
            views.aim_cameras(nodes, self.bindings.read_values()["side"], hasIntraop)

    def showLayers(self) -> None:
        ui = self.ui
        overlays = views.Overlays(ui.outlineBox.checked, ui.arrowsBox.checked, ui.uncertaintyBox.checked)
        t1, intraop, ultrasound = (
            item.currentNode() for item in (ui.t1Selector, ui.intraopSelector, ui.ultrasoundSelector)
        )
        views.show_result_layers(self.nodes, t1, intraop, ultrasound, overlays)

    def updateResultWidgets(self, nodes: Mapping[str, Node]) -> None:
        missingReason = _("The result's standard landmarks were deleted; predict again.")
        set_disabled_reason(self.ui.offerButton, "" if "landmarks" in nodes else missingReason)
        frameReason = _("The intraoperative MRI has other coordinates than the T1, so arrows would not show the shift.")
        set_disabled_reason(self.ui.arrowsBox, frameReason if self.ui.intraopSelector.currentNode() else "")
        self.targetTable.updateRows(nodes.get("targets"))
        views.assign_views(nodes)  # a live update may add nodes, or replace an RMS error by the radius
        views.label_uncertainty(nodes.get("uncertainty"))
        views.reset_clipping_ranges()

    def showSpace(self, space: int) -> None:
        if self.nodes:
            views.select_layout()
            self._assignStages()

    def describeViews(self, space: int) -> str:
        if not self.nodes:
            return ""
        return _("Use an upper slice view.") if space == MOVING else _("Use a lower slice view.")

    def listWatchedNodes(self, nodes: Mapping[str, Node]) -> list[Node]:
        return views.list_staged_nodes("before", "moved")

    def listWarnings(self, nodes: Mapping[str, Node]) -> list[str]:
        """A result from an earlier version has no finding for a target that is cut."""
        table = nodes.get("targets")
        if read_table_rows(table, "resected_percent"):
            return []
        names = [
            row["name"] for row in read_table_rows(table, "name", "to_resection_mm") if row["to_resection_mm"] == 0
        ]
        return [_("'{name}' is cut by the resection; run again for the depth.").format(name=name) for name in names]

    def listNotes(self, nodes: Mapping[str, Node]) -> list[str]:
        if "uncertainty" in nodes and holds_rms_error(nodes["uncertainty"]):
            return [_("This result's uncertainty image is the RMS error; predict again for the 95% radius.")]
        return []

    def _assignStages(self) -> None:
        """Show each target and each landmark only in the row of views in whose space it lies."""
        if not self.nodes:
            return
        fixed = self.settings.list_nodes(FIT_SELECTORS[FIXED], SCORE_SELECTORS[FIXED], "intraopAcpcSelector")
        fixed += filter(None, [self.landmarks.errorLines.node])
        views.assign_stage([node.GetDisplayNode() for node in fixed], "after")
        moving = self.settings.list_nodes(FIT_SELECTORS[MOVING], SCORE_SELECTORS[MOVING], "targetsSelector")
        moving = [node for node in moving if not (node.IsA("vtkMRMLVolumeNode") or get_attribute(node, "Result"))]
        views.assign_preoperative_nodes([*moving, *views.list_staged_nodes("before", "moved")])

    def _onResectionChanged(self) -> None:
        """A planned resection replaces the length, and allows any position of the head."""
        ui, isPlanned = self.ui, self.ui.resectionSelector.currentNode() is not None
        set_disabled_reason(ui.resectionLengthBox, _("The planned resection has its own length.") if isPlanned else "")
        limits = ANGLE_LIMITS_DEGREES if isPlanned else self._standardAngleLimits
        for box, (lower, upper) in zip((ui.headTurnBox, ui.headTiltBox), limits, strict=True):
            value, isKnown = box.value, box.value != box.minimum
            box.setRange(lower - 1, upper)  # the minimum stands for "Not known"
            box.value = value if isKnown and lower <= value <= upper else box.minimum


def _find_colour_table(targets: list[Node]) -> Node | None:
    """Return the colour table of a label map among `targets`, unless it is one of Slicer's, whose names are generic."""
    displays = (node.GetDisplayNode() for node in targets if node.IsA("vtkMRMLLabelMapVolumeNode"))
    tables = filter(None, (display and display.GetColorNode() for display in displays))
    return next((table for table in tables if not table.GetSingletonTag() or "FreeSurfer" in table.GetName()), None)
