"""The LiverResidual panel."""

import re
from collections.abc import Iterable, Mapping

import qt
import slicer
from slicer.i18n import tr as _

from LiverResidualLib import views
from LiverResidualLib.preparation import PreparationButtons
from LiverResidualLib.stylus_panel import StylusPanel
from tissueshift.core.errors import InputError
from tissueshift.core.names import is_tumour_name
from tissueshift.gui.inputs import is_ct, list_candidates
from tissueshift.gui.landmarks import FIT_SELECTORS, FIXED, MOVING, SCORE_SELECTORS
from tissueshift.gui.panel import JobPanel
from tissueshift.gui.widgets import fill_table, show_layers, show_legend
from tissueshift.jobs import LIVER
from tissueshift.scene.moved_scan import MOVED_SCAN_ROLE, find_original_scan, update_moved_scan
from tissueshift.scene.preoperative import hide_displays, list_hidden_displays, list_preoperative_displays
from tissueshift.scene.reading import list_parent_transforms, read_table_rows
from tissueshift.scene.result_transforms import remove_result_transform
from tissueshift.scene.results import PublishedResult
from tissueshift.scene.runtime import Node
from tissueshift.scene.sources import have_different_patients

VESSEL_PATTERN = "vein|vessel|portal|hepatic|arter"
SURFACE_PATTERN = "surface|intra|stylus|cloud"
TOOL_MODEL_PATTERN = "(stylus|pointer|needle|probe).*model|locator"
FIXED_LANDMARK_SELECTORS = (FIT_SELECTORS[FIXED], SCORE_SELECTORS[FIXED])
# The point data and its unit, in the order of the colour box.
SCALARS = (("displacement_mm", "mm"), ("residual_mm", "mm"), ("uncertainty", "mm"), ("benefit", "%"))
NEXT_SWEEP_COLOUR = (1.0, 1.0, 1.0)


class LiverResidualWidget(JobPanel):
    spec = LIVER
    patientSelector = "liverSelector"
    landmarkParameter = "landmarks"
    landmarkOrder = (FIXED, MOVING)
    keptRoles = (MOVED_SCAN_ROLE,)

    def createWidgets(self) -> None:
        super().createWidgets()
        self.stylus, self.preparation = StylusPanel(self), PreparationButtons(self)
        self.landmarks.listeners.append(self.stylus.updateLandmarkButton)
        self.ui.planButton.connect("clicked()", self.onPlan)
        self.ui.resultTable.connect("cellClicked(int,int)", self.onRowClicked)

    def setup(self) -> None:
        super().setup()
        self.ui.colourBox.connect("currentIndexChanged(int)", self.showColours)

    def exit(self) -> None:
        super().exit()
        self.updateWidgets()

    def updateWidgets(self) -> None:
        super().updateWidgets()
        if not self.settings.is_blocked:
            self.stylus.updateWidgets()
            self.preparation.updateWidgets(self.stylus.isRecording)
            if self.runner.is_busy and not self.runner.is_foreground:  # Slicer renders the view for each new point
                self.stylus.limiter.limit_rate()

    def isFirstRunDue(self) -> bool:
        return self.stylus.isFirstFitDue()

    def isCollecting(self) -> bool:
        return self.stylus.isRecording

    def releaseNodes(self) -> None:
        self.stylus.reset()

    def onWidgetChanged(self, name: str) -> None:
        if name in FIXED_LANDMARK_SELECTORS:  # the list may have been hidden as preoperative anatomy
            for node in self.settings.get_value(name):
                node.SetDisplayVisibility(True)
        if name == "ctSelector":  # it also signals while a volume is being removed, when no other may be removed
            qt.QTimer.singleShot(0, self._onScanChanged)
        super().onWidgetChanged(name)

    def onPlan(self) -> None:
        """Show the preoperative liver with a new plane, which replaces the planned cut."""
        liver = remove_result_transform(self.ui.liverSelector.currentNode(), LIVER.name)
        if previous := self.ui.resectionSelector.currentNode():
            previous.SetDisplayVisibility(False)
        self.ui.resectionSelector.setCurrentNode(views.add_sagittal_plane(liver, _("Planned cut")))
        self.showSpace(MOVING)
        self.showMessage(_("Drag the plane's centre to move it, and its rings to turn it."))

    def onRowClicked(self, rowIndex: int) -> None:
        if tumour := self.nodes.get(f"tumours {self.ui.resultTable.item(rowIndex, 0).text()}"):
            views.jump_to_model(tumour)

    def listPatientWidgets(self, hadResult: bool) -> list[str]:
        return [*super().listPatientWidgets(hadResult), *["ctSelector"] * hadResult]

    def getSpaceNames(self) -> tuple[str, str]:
        return _("on the model"), _("in surgery")

    def suggestNodes(self) -> Mapping[str, list[Node]]:
        ui = self.ui
        organs = list_candidates(
            ui.liverSelector,
            f"^(?!.*({VESSEL_PATTERN}|intra|points))",
            lambda node: not (_is_tumour(node) or _is_tool(node)),
        )
        namedLivers = list_candidates(ui.liverSelector, "liver", organs.__contains__)
        livers = [*namedLivers, *organs[::-1]][:1]
        # With two livers in the scene, the other anatomy cannot be assigned to one.
        hasOneLiver = len(namedLivers) < 2
        surfaces = list_candidates(
            ui.surfaceSelector, SURFACE_PATTERN, lambda node: not (node in livers or _is_tool(node))
        )
        return {
            **self.stylus.suggestNodes(),
            "liverSelector": livers,
            "surfaceSelector": surfaces[:1],
            "ctSelector": _suggest_scans(livers, list_candidates(ui.ctSelector, accept=is_ct) * hasOneLiver),
            "tumoursSelector": list_candidates(ui.tumoursSelector, accept=_is_tumour) * hasOneLiver,
            "vesselsSelector": (vessels := list_candidates(ui.vesselsSelector, VESSEL_PATTERN) * hasOneLiver),
            "ultrasoundSelector": list_candidates(ui.ultrasoundSelector, "ultrasound") * bool(vessels),
        }

    def checkSelection(self) -> str:
        liver, surface = self.ui.liverSelector.currentNode(), self.ui.surfaceSelector.currentNode()
        if not liver:
            return _("Load the preoperative liver as a model or a segmentation.")
        if (cut := self.ui.resectionSelector.currentNode()) and _is_unfinished_plane(cut):
            return _("Finish placing the plane of the planned cut, or select no cut.")
        if not surface or surface is liver:
            return _("Choose the points measured on the liver's surface, or sweep it with a tracked stylus.")
        return ""

    def showResult(self, result: PublishedResult) -> None:
        nodes = result.nodes
        for node in self.settings.list_nodes(*self.liveWidgets):  # they would cover their residuals
            node.SetDisplayVisibility(False)
        if marker := nodes.get("next"):
            marker.SetLocked(True)
            marker.GetDisplayNode().SetSelectedColor(NEXT_SWEEP_COLOUR)
            marker.GetDisplayNode().SetOccludedVisibility(True)
        views.style_models(nodes)
        try:
            self._showMovedScan(result)
        except InputError as error:  # the result is valid without the CT
            self.showMessage(str(error))
        self.showColours()

    def showSpace(self, space: int) -> None:
        liver = self.nodes.get("liver")
        isSwitched = liver and bool(liver.GetDisplayVisibility()) == (space == MOVING)
        self._showModels(preoperative=space == MOVING)
        if isSwitched:  # in a tracker's frame, the two livers are far apart
            self._orientViews(space)

    def showColours(self) -> None:
        if liver := self.nodes.get("liver"):
            name, unit = SCALARS[self.ui.colourBox.currentIndex]
            liver.GetDisplayNode().SetActiveScalarName(name)
            legend = show_legend(liver, self.ui.colourBox.currentText, unit)
            legend.SetViewNodeIDs([views.get_scene_view_node().GetID()])
            legend.SetSize(0.06, 0.45)
            legend.SetPosition(0.97, 0.15)

    def updateResultWidgets(self, nodes: Mapping[str, Node]) -> None:
        rows = read_table_rows(nodes.get("distances"), "tumour", "to", "now_mm", "planned_mm", "uncertainty_mm")
        headers = _("Tumour"), _("Distance to"), _("Now,\nmm"), _("Planned,\nmm"), _("95% radius,\nmm")
        fill_table(self.ui.resultTable, headers, [list(row.values()) for row in rows], name_count=2)
        rows = read_table_rows(nodes.get("landmarks"), "landmark", "residual_mm", "used")
        titles = _("Fitted landmark"), _("Residual, mm"), _("Used")
        fill_table(self.ui.landmarkResidualTable, titles, [list(row.values()) for row in rows])
        if self.isEntered and (displays := self.listWatchedNodes(nodes)) and nodes["liver"].GetDisplayVisibility():
            # Files that were loaded after the result are hidden once; the user may show them again.
            hidden = list_hidden_displays(nodes["transform"])
            loaded = (display for display in displays if _is_loaded_from_file(display.GetDisplayableNode()))
            hide_displays(nodes["transform"], [display for display in loaded if display not in hidden])

    def listWatchedNodes(self, nodes: Mapping[str, Node]) -> list[Node]:
        """Return the display nodes of the preoperative anatomy."""
        if not {"liver", "transform"} <= nodes.keys():
            return []
        measured = self.settings.list_nodes(*self.liveWidgets, *FIXED_LANDMARK_SELECTORS)
        tools = set(self.settings.list_nodes("stylusSelector"))
        displays = list_preoperative_displays(nodes["transform"], measured)
        return [item for item in displays if tools.isdisjoint(list_parent_transforms(item.GetDisplayableNode()))]

    def listWarnings(self, nodes: Mapping[str, Node]) -> list[str]:
        names = _join_names(display for display in self.listWatchedNodes(nodes) if display.GetVisibility())
        if names and nodes["liver"].GetDisplayVisibility():
            return [_("Shown at the preoperative position, not where the tissue is now: {names}.").format(names=names)]
        return []

    def listNotes(self, nodes: Mapping[str, Node]) -> list[str]:
        displays = self.listWatchedNodes(nodes)
        hidden = list_hidden_displays(nodes["transform"]) if displays else []
        selected = self.settings.list_nodes(*self.settings.selectors)
        names = _join_names(
            display
            for display in displays
            if display in hidden and not display.GetVisibility() and display.GetDisplayableNode() not in selected
        )
        notes = [_("Hidden because they were not moved: {names}.").format(names=names)] if names else []
        if MOVED_SCAN_ROLE in nodes and self.runner.is_partial:
            notes.append(_("The moved CT is updated when the points stop changing."))
        return notes

    def _onScanChanged(self) -> None:
        if not ((result := self.result) and result.nodes):
            return
        scan, original = self.ui.ctSelector.currentNode(), find_original_scan(result)
        if scan and scan is result.nodes.get(MOVED_SCAN_ROLE):  # the selector moves to it if the original is deleted
            self.ui.ctSelector.setCurrentNode(original)
        elif scan is not original or (not scan and MOVED_SCAN_ROLE in result.nodes):
            self.runAction(lambda: self._showMovedScan(result))

    def _showMovedScan(self, result: PublishedResult) -> None:
        """Show the deformed liver and, if a CT is selected, its moved copy. An unsuitable CT raises `InputError`."""
        scan = self.ui.ctSelector.currentNode()
        try:
            if scan and have_different_patients([scan, *self.inputs.list_nodes()]) and not self.ui.patientsBox.checked:
                raise InputError(_("'{name}' has another patient ID than the liver.").format(name=scan.GetName()))
            update_moved_scan(result, scan)
        except InputError:
            self.settings.reset_widgets(["ctSelector"])
            update_moved_scan(result, None)
            raise
        finally:
            views.select_layout(MOVED_SCAN_ROLE in result.nodes)
            self._showModels(preoperative=False)
            qt.QTimer.singleShot(0, lambda: self._orientViews(FIXED))  # once new views have their size

    def _orientViews(self, space: int) -> None:
        """Centre the views on the liver in `space`, with the slices through its first tumour."""
        if not (liver := (nodes := self.nodes).get("liver")):
            return
        tumour = next((node for role, node in nodes.items() if role.startswith("tumours ")), liver)
        views.orient_views(liver, tumour, is_preoperative=space == MOVING)

    def _showModels(self, preoperative: bool) -> None:
        """Show the preoperative models or the deformed ones. Shown together, they could be mistaken for each other."""
        nodes = self.nodes
        if preoperative:
            landmarkSelector = f"{self.landmarks.purpose}MovingSelector"
            for node in self.settings.list_nodes(
                "liverSelector", "tumoursSelector", "vesselsSelector", "resectionSelector", landmarkSelector
            ):
                node.SetDisplayVisibility(True)
        elif displays := self.listWatchedNodes(nodes):
            hide_displays(nodes["transform"], displays)
        if nodes:
            scan = self.ui.ctSelector.currentNode() if preoperative else nodes.get(MOVED_SCAN_ROLE)
            show_layers(views.SLICE_ORIENTATIONS, scan)
        for node in nodes.values():
            if node.IsA("vtkMRMLModelNode") or node.IsA("vtkMRMLMarkupsNode"):
                node.SetDisplayVisibility(not preoperative)


def _suggest_scans(livers: list[Node], cts: list[Node]) -> list[Node]:
    """Return the volume that a liver was segmented on or, if the scene has only one of `cts`, that one."""
    role = slicer.vtkMRMLSegmentationNode.GetReferenceImageGeometryReferenceRole()
    sources = list(filter(None, (liver.GetNodeReference(role) for liver in livers)))
    return sources or (cts if len(cts) == 1 else [])


def _is_unfinished_plane(node: Node) -> bool:
    if not node.IsA("vtkMRMLMarkupsPlaneNode"):
        return False
    return bool(node.GetNumberOfDefinedControlPoints() < (1 if node.GetPlaneType() == node.PlaneTypePointNormal else 3))


def _is_tumour(node: Node) -> bool:
    return is_tumour_name(node.GetName())


def _is_tool(node: Node) -> bool:
    return bool(re.search(TOOL_MODEL_PATTERN, node.GetName(), re.IGNORECASE))


def _is_loaded_from_file(node: Node) -> bool:
    return bool(node.GetStorageNode() and node.GetStorageNode().GetFileName())


def _join_names(displays: Iterable[Node]) -> str:
    return ", ".join(dict.fromkeys(display.GetDisplayableNode().GetName() for display in displays))
