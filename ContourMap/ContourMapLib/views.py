"""What the slice views show: the CT, the contours that belong to it, and the fusion or the uncertainty over it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import slicer
from slicer.i18n import tr as _
from vtkmodules.vtkCommonCore import vtkCommand
from vtkmodules.vtkFiltersSources import vtkSphereSource

from ContourMapLib import playback
from tissueshift.core import CT_DISPLAY_HU
from tissueshift.core.affine import LPS_TO_RAS, apply_affine
from tissueshift.gui.inputs import list_candidates
from tissueshift.gui.widgets import apply_uncertainty_colours, set_disabled_reason, show_layers, show_legend
from tissueshift.jobs import CONTOUR
from tissueshift.scene.contour_editing import select_for_editing, select_projection_for_editing
from tissueshift.scene.contour_phases import (
    Phase,
    find_displayed_ct,
    find_phase_browser,
    find_shown_phase,
    get_contoured_scan,
    list_phases,
    select_phase,
)
from tissueshift.scene.overlays import add_overlay_model
from tissueshift.scene.reading import harden_copy
from tissueshift.scene.result_transforms import remove_result_transform
from tissueshift.scene.results import PublishedResult, list_results, remove_node
from tissueshift.scene.runtime import Node
from tissueshift.scene.sequences import find_proxy, list_phase_frames
from tissueshift.scene.sources import is_drawn_on

if TYPE_CHECKING:
    from ContourMapLib.widget import ContourMapWidget

VIEWS = ("Red", "Yellow", "Green")
BACKGROUND_ROLES = ("", "average", "mip", "mid-position ct")  # of the items of `backgroundBox`; first, the phases
MARKER_COLOUR = (1.0, 1.0, 1.0)
FUSION_COLOURS_ID = "vtkMRMLColorTableNodeFileMagma.txt"


class ResultViews:
    """The fused volume and the marker only annotate the views. They are hidden from selectors, and not saved."""

    def __init__(self, panel: ContourMapWidget) -> None:
        self._panel, self._ui = panel, panel.ui
        self._fused: Node = None
        self._marker: Node = None
        self._observation: tuple[Node, int] | None = None
        self._itemNumber, self._isEditing = -1, False
        ui = self._ui
        ui.backgroundBox.connect("activated(int)", lambda _index: self._onViewChanged())
        ui.itvBox.connect("clicked(bool)", lambda _isChecked: self._showPlanningVolumes(ui.itvBox.checked))
        ui.fusionBox.connect("clicked(bool)", lambda _isChecked: self._onOverlayClicked(ui.uncertaintyBox))
        ui.uncertaintyBox.connect("clicked(bool)", lambda _isChecked: self._onOverlayClicked(ui.fusionBox))
        ui.blendSlider.connect("valueChanged(int)", lambda _value: self._applyBlend())

    def showNewResult(self, result: PublishedResult) -> None:
        nodes, layouts = result.nodes, slicer.vtkMRMLLayoutNode
        layout = layouts.SlicerLayoutFourUpPlotView if "chart" in nodes else layouts.SlicerLayoutFourUpView
        slicer.app.layoutManager().setLayout(layout)
        playback.show_chart(nodes.get("chart"))
        phases, proxy = list_phases(result), find_proxy(nodes["ct"]) if "ct" in nodes else None
        for node in filter(None, [*(phase.displayed for phase in phases), nodes.get("mid-position contours")]):
            node.GetDisplayNode().SetOpacity2DFill(0.15)
        for volume in filter(None, [proxy, *map(nodes.get, BACKGROUND_ROLES[1:])]):
            volume.GetDisplayNode().AutoWindowLevelOff()
            volume.GetDisplayNode().SetWindowLevelMinMax(*CT_DISPLAY_HU)
        apply_uncertainty_colours(playback.find_displayed_uncertainty(nodes), 1.5 * self._ui.toleranceBox.value)
        self.releaseNodes()
        for other in list_results(result.scene):
            if other != result and list_phases(other):
                other.hide_nodes()
        for node in (self._ui.ctContoursSelector.currentNode(), self._ui.roiSelector.currentNode()):
            if node and not node.IsA("vtkMRMLVolumeNode"):  # it fits only one phase, and would cover the result
                node.SetDisplayVisibility(False)
        self.showPhase(next(phase for phase in phases if phase.is_reference))
        for widget in filter(None, map(slicer.app.layoutManager().sliceWidget, VIEWS)):
            # Loading an oblique MR has turned the views to its planes, in which a brush would cut across CT slices.
            widget.mrmlSliceNode().SetOrientationToDefault()
            widget.sliceLogic().RotateSliceToLowestVolumeAxes(False)
        slicer.util.resetSliceViews()

    def showPhase(self, phase: Phase) -> None:
        """Show `phase` of the panel's result with its contours."""
        if result := self._panel.result:
            self._ui.backgroundBox.currentIndex = 0
            select_phase(result, phase)
            self._applyLayers(result)

    def prepareForEditing(self, phase: Phase) -> None:
        """Show `phase` without the planning volumes, whose outlines would cover the edges of its contours."""
        self.showPhase(phase)
        self._showPlanningVolumes(False)
        self._isEditing = True

    def restorePlanningVolumes(self) -> None:
        if self._isEditing:
            self._isEditing = False
            self._showPlanningVolumes(self._ui.itvBox.checked)

    def showContouredScan(self) -> None:
        """Show the input contours on their scan. The result's nodes do not fit it."""
        ui, result = self._ui, self._panel.result
        show_layers(VIEWS, ui.mrSelector.currentNode())
        self._showLegend(False)
        self._showPlanningVolumes(False)
        for node in self._listPhaseNodes(result) if result else ():
            node.SetDisplayVisibility(False)
        if contours := ui.contoursSelector.currentNode():
            contours.SetDisplayVisibility(True)

    def hideInputs(self) -> None:
        """Hide the nodes that lie on the contoured scan, which is not aligned with the CT."""
        ui, scan = self._ui, self._ui.mrSelector.currentNode()
        others = list_candidates(ui.contoursSelector, accept=lambda node: is_drawn_on(node, scan)) if scan else []
        for node in filter(None, [ui.contoursSelector.currentNode(), *others, *ui.carrySelector.checkedNodes()]):
            if not node.IsA("vtkMRMLVolumeNode"):
                node.SetDisplayVisibility(False)

    def showPosition(self, position: np.ndarray, radius_mm: float | None = None) -> None:
        """Move the slices to `position` (3,), in LPS mm, and draw a sphere of `radius_mm` around it."""
        ras = apply_affine(LPS_TO_RAS, position)
        slicer.modules.markups.logic().JumpSlicesToLocation(*ras, False)
        self.hideMarker()
        if radius_mm:
            if not (self._marker and self._marker.GetScene()):
                self._marker = add_overlay_model(slicer.mrmlScene, "Largest uncertainty", MARKER_COLOUR)
                self._marker.GetDisplayNode().SetSliceDisplayModeToIntersection()
                self._marker.GetDisplayNode().SetSliceIntersectionThickness(2)
            sphere = vtkSphereSource()
            sphere.SetCenter(ras)
            sphere.SetRadius(radius_mm)
            sphere.SetThetaResolution(33)
            sphere.SetPhiResolution(32)
            self._marker.SetPolyDataConnection(sphere.GetOutputPort())
            self._marker.SetDisplayVisibility(True)

    def hideMarker(self) -> None:
        if self.isMarkerShown():
            self._marker.SetDisplayVisibility(False)

    def isMarkerShown(self) -> bool:
        return bool(self._marker and self._marker.GetScene() and self._marker.GetDisplayVisibility())

    def updateWidgets(self, result: PublishedResult) -> None:
        ui, nodes, browser = self._ui, result.nodes, find_phase_browser(result)
        for widget in (ui.player, ui.seeker):
            widget.visible = bool(browser) and not ui.backgroundBox.currentIndex
            widget.setMRMLSequenceBrowserNode(browser)
        self._observeBrowser(browser)
        ui.backgroundBox.visible = "average" in nodes
        for index, role in enumerate(BACKGROUND_ROLES[1:], 1):
            ui.backgroundBox.model().item(index).setEnabled(role in nodes)
        reason = _("It is shown on the phases only.") if ui.backgroundBox.currentIndex else ""
        missing = _("This result does not have the nodes for it; run again.")
        set_disabled_reason(ui.fusionBox, reason or missing * (not self._findContouredScan(result)))
        set_disabled_reason(ui.uncertaintyBox, reason or missing * (not playback.find_displayed_uncertainty(nodes)))
        ui.blendSlider.visible = not reason and (ui.fusionBox.checked or ui.uncertaintyBox.checked)
        if ui.fusionBox.checked and ui.fusionBox.enabled and not self._fused:  # the scene has been reopened
            self._applyOverlay(result)

    def releaseNodes(self) -> None:
        self._observeBrowser(None)
        for node in filter(None, (self._fused, self._marker)):
            remove_node(node)
        self._fused = self._marker = None

    def _onViewChanged(self) -> None:
        if result := self._panel.result:
            if browser := find_phase_browser(result):
                browser.SetPlaybackActive(False)
            self._applyLayers(result)
            self._panel.updateWidgets()

    def _onOverlayClicked(self, otherBox: Node) -> None:
        """The views have one layer for both overlays."""
        otherBox.checked = False
        if result := self._panel.result:
            self._applyLayers(result)

    def _applyLayers(self, result: PublishedResult) -> None:
        nodes, phase, role = (
            result.nodes,
            find_shown_phase(result),
            BACKGROUND_ROLES[self._ui.backgroundBox.currentIndex],
        )
        show_layers(VIEWS, nodes.get(role) or (phase and find_displayed_ct(result, phase)))
        for node in self._listPhaseNodes(result):
            node.SetDisplayVisibility(not role)
        if contours := nodes.get("mid-position contours"):
            contours.SetDisplayVisibility(role == "mid-position ct")
        self.hideMarker()
        self.hideInputs()
        self._showPlanningVolumes(self._ui.itvBox.checked)
        if role:
            select_projection_for_editing(result, role)
        elif phase:
            select_for_editing(result, phase)
        self._applyOverlay(result)

    def _listPhaseNodes(self, result: PublishedResult) -> list[Node]:
        """Return the displayed contours and carried nodes, which belong to one phase."""
        carried = [node for role, node in result.nodes.items() if role.startswith("carried ")]
        displayed = [find_proxy(node) if node.IsA("vtkMRMLSequenceNode") else node for node in carried]
        displayed += [phase.displayed for phase in list_phases(result)[:1]]
        return [node for node in displayed if node and node.GetDisplayNode() and not node.IsA("vtkMRMLVolumeNode")]

    def _showPlanningVolumes(self, isVisible: bool) -> None:
        nodes = self._panel.nodes
        if itv := nodes.get("itv"):  # only a result of an earlier version has it
            itv.SetDisplayVisibility(isVisible and "volumes" not in nodes)
        if volumes := nodes.get("volumes"):
            volumes.SetDisplayVisibility(isVisible)

    def _applyOverlay(self, result: PublishedResult) -> None:
        ui, overlay = self._ui, None
        if not ui.backgroundBox.currentIndex:
            if ui.uncertaintyBox.checked:
                overlay = playback.find_displayed_uncertainty(result.nodes)
            elif ui.fusionBox.checked:
                overlay = self._getFusedVolume(result)
        for composite in _list_composite_nodes():
            composite.SetForegroundVolumeID(overlay and overlay.GetID())
        self._applyBlend()
        self._showLegend(bool(overlay) and overlay is not self._fused)

    def _applyBlend(self) -> None:
        for composite in _list_composite_nodes():
            composite.SetForegroundOpacity(self._ui.blendSlider.value / self._ui.blendSlider.maximum)

    def _showLegend(self, isVisible: bool) -> None:
        if volume := playback.find_displayed_uncertainty(self._panel.nodes):
            legend = show_legend(volume, _("95% radius"))
            legend.SetVisibility(isVisible)
            if widget := slicer.app.layoutManager().sliceWidget(VIEWS[0]):
                legend.AddViewNodeID(widget.mrmlSliceNode().GetID())

    def _findContouredScan(self, result: PublishedResult) -> Node:
        if self._panel.choices.isDrawnOnSequence() and not self._panel.inputs.is_result_outdated():
            return dict(list_phase_frames(self._ui.mrSelector.currentNode())).get(self._ui.drawnOnBox.currentText)
        return get_contoured_scan(result)

    def _getFusedVolume(self, result: PublishedResult) -> Node:
        """Return a volume that shares the voxels of the contoured scan, under the transform of the displayed phase."""
        if not (self._fused and self._fused.GetScene()) and (scan := self._findContouredScan(result)):
            source = remove_result_transform(scan, CONTOUR.name)
            source, volume = harden_copy(source, source), slicer.vtkMRMLScalarVolumeNode()
            volume.SetName(_("{name}, fused").format(name=scan.GetName()))
            volume.CopyOrientation(source)
            volume.SetAndObserveImageData(source.GetImageData())
            display = slicer.vtkMRMLScalarVolumeDisplayNode()
            if scan.GetDisplayNode():
                display.CopyContent(scan.GetDisplayNode())
            for node in (display, volume):
                node.HideFromEditorsOn()
                node.SaveWithSceneOff()
                result.scene.AddNode(node)
            display.SetAndObserveColorNodeID(FUSION_COLOURS_ID)
            volume.SetAndObserveDisplayNodeID(display.GetID())
            self._fused = volume
        self._followPhase(result)
        return self._fused

    def _followPhase(self, result: PublishedResult) -> None:
        if self._fused and (phase := find_shown_phase(result)):
            self._fused.SetAndObserveTransformNodeID(phase.transform and phase.transform.GetID())

    def _observeBrowser(self, browser: Node) -> None:
        if self._observation and self._observation[0] is not browser:
            self._observation[0].RemoveObserver(self._observation[1])
            self._observation = None
        if browser and not self._observation:
            self._itemNumber = browser.GetSelectedItemNumber()
            self._observation = browser, browser.AddObserver(vtkCommand.ModifiedEvent, self._onBrowserModified, -1.0)

    def _onBrowserModified(self, browser: Node, _event: object) -> None:
        if browser.GetSelectedItemNumber() != self._itemNumber and (result := self._panel.result):
            self._itemNumber = browser.GetSelectedItemNumber()
            self.hideMarker()
            self._followPhase(result)
            self._panel.review.updatePhaseWidgets(result)


def _list_composite_nodes() -> list[Node]:
    widgets = map(slicer.app.layoutManager().sliceWidget, VIEWS)
    return [widget.mrmlSliceCompositeNode() for widget in widgets if widget]
