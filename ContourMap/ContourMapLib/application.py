"""Adapts parts of Slicer to ContourMap's results, whether or not its panel has been opened."""

import functools

import qt
import slicer
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.vtkChartsCore import vtkAxis
from vtkmodules.vtkCommonCore import vtkCommand, vtkStringArray

from ContourMapLib.playback import shorten_phase_names
from tissueshift.gui.widgets import create_timer
from tissueshift.scene.contour_editing import find_phase_to_edit, select_for_editing
from tissueshift.scene.contour_phases import find_displayed_ct, find_phase_browser, list_phases, select_phase
from tissueshift.scene.results import PublishedResult
from tissueshift.scene.runtime import Node, get_attribute

UPDATE_DELAY_MS = 20


@functools.cache
def install_application_observers() -> None:
    """Point the Segment Editor at the displayed phase when it opens, and name the phases on the plot's axis."""
    if not slicer.util.mainWindow():
        return
    axes, scene = PhaseAxes(), slicer.mrmlScene
    slicer.util.moduleSelector().connect("moduleSelected(QString)", lambda name: _on_module_selected(name))
    slicer.app.layoutManager().connect("layoutChanged(int)", lambda _layout: axes.schedule_update())
    scene.AddObserver(scene.EndImportEvent, axes.schedule_update)
    scene.AddObserver(scene.StartCloseEvent, lambda *_event: _block_segment_selectors(True))
    scene.AddObserver(scene.EndCloseEvent, lambda *_event: _block_segment_selectors(False))


class PhaseAxes:
    """A chart node cannot store tick labels, so they are set on each view that shows the motion plot."""

    def __init__(self) -> None:
        self._observed_nodes: set[Node] = set()
        self._labelled_nodes: set[Node] = set()
        self._timer = create_timer(UPDATE_DELAY_MS, self._update_views)

    def schedule_update(self, *_event: object) -> None:
        self._timer.start()

    def _update_views(self) -> None:
        if slicer.mrmlScene.IsBatchProcessing():
            self._timer.start()
            return
        manager = slicer.app.layoutManager()
        for widget in map(manager.plotWidget, range(manager.plotViewCount if manager else 0)):
            if (view_node := widget.mrmlPlotViewNode()) not in self._observed_nodes:
                self._observed_nodes.add(view_node)
                view_node.AddObserver(vtkCommand.ModifiedEvent, self.schedule_update)
            chart, axis = view_node.GetPlotChartNode(), widget.plotView().chart().GetAxis(vtkAxis.BOTTOM)
            key = get_attribute(chart, "Result") if chart else ""
            if phases := list_phases(PublishedResult(slicer.mrmlScene, key)) if key else []:
                labels = vtkStringArray()
                for label in shorten_phase_names([phase.name for phase in phases]):
                    labels.InsertNextValue(label)
                axis.SetCustomTickPositions(numpy_to_vtk([phase.index + 1.0 for phase in phases], deep=True), labels)
                self._labelled_nodes.add(view_node)
            elif view_node in self._labelled_nodes:
                axis.SetCustomTickPositions(None)
                self._labelled_nodes.remove(view_node)
            widget.plotView().scene().SetDirty(True)


def _block_segment_selectors(is_blocked: bool) -> None:
    """While a scene closes, each slice controller selects the remaining segmentations in turn.

    It applies the segment visibilities of the planning volumes to the next one, for which Slicer logs an error.
    """
    manager = slicer.app.layoutManager()
    for name in manager.sliceViewNames() if manager else ():
        if selector := manager.sliceWidget(name).findChild(qt.QWidget, "SegmentSelectorWidget"):
            selector.blockSignals(is_blocked)


def _on_module_selected(name: str) -> None:
    widget = slicer.app.layoutManager().sliceWidget("Red")
    if name != "SegmentEditor" or not widget:
        return
    background = widget.sliceLogic().GetBackgroundLayer().GetVolumeNode()
    if found := find_phase_to_edit(slicer.mrmlScene, background):
        select_phase(*found)
        select_for_editing(*found)
        if browser := find_phase_browser(found[0]):
            slicer.modules.sequences.showSequenceBrowser(browser)  # its tool bar steps through the phases
        if (ct := find_displayed_ct(*found)) and ct is not background:
            slicer.util.setSliceViewerLayers(background=ct)
