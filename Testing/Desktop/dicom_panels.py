"""DICOM import and export in the panels. The inputs are in contour, brain, dixon and other."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

import qt
import slicer
from gui_driver import (
    OUTPUT_DIRECTORY,
    click,
    open_panel,
    process_events,
    read_saved_text,
    reopen_scene,
    run_job,
    run_steps,
    scene,
    wait_until_idle,
)

from tissueshift.scene import sources
from tissueshift.scene.sequences import find_browser


def click_with_directories(panel, button, *directories):
    """Click `button`, and answer its dialogs with `directories`, in order."""
    remaining = list(directories)

    def answer_dialog():
        if not (dialog := slicer.app.activeModalWidget()):
            qt.QTimer.singleShot(200, answer_dialog)
            return
        slicer.util.findChild(dialog, "fileNameEdit").text = str(remaining.pop(0))
        if remaining:
            qt.QTimer.singleShot(1000, answer_dialog)
        dialog.accept()

    qt.QTimer.singleShot(1000, answer_dialog)
    click(button)
    wait_until_idle(panel)
    return panel.ui.statusLabel.text


def export_contour_result():
    qt.QApplication.setAttribute(qt.Qt.AA_DontUseNativeDialogs)
    panel = open_panel("ContourMap")
    assert "Imported" in click_with_directories(panel, panel.ui.importButton, OUTPUT_DIRECTORY / "contour")
    run_job(panel)
    reopen_scene(panel)
    assert "TissueShift-1" in click_with_directories(panel, panel.ui.exportDicomButton, OUTPUT_DIRECTORY), (
        panel.ui.statusLabel.text
    )

    browser = find_browser(panel.nodes["sequence"])
    browser.SetSelectedItemNumber(0)
    contours = browser.GetProxyNode(panel.nodes["sequence"])
    tumour = slicer.util.arrayFromSegmentBinaryLabelmap(contours, "Segment_5", panel.listCts()[0])
    tumour[40:44, 10:14, 10:14] = 1
    slicer.util.updateSegmentBinaryLabelmapFromArray(tumour, contours, "Segment_5", panel.listCts()[0])
    process_events()
    assert str(OUTPUT_DIRECTORY / "contour") not in read_saved_text(OUTPUT_DIRECTORY / "ContourMap.mrb")
    sources._SESSION_SOURCES.clear()  # as after a restart of Slicer
    assert "does not hold the series" in click_with_directories(
        panel, panel.ui.exportDicomButton, OUTPUT_DIRECTORY / "other"
    )
    message = click_with_directories(panel, panel.ui.exportDicomButton, OUTPUT_DIRECTORY / "contour", OUTPUT_DIRECTORY)
    assert "TissueShift-2" in message, message

    click_with_directories(panel, panel.ui.importButton, OUTPUT_DIRECTORY / "other")
    panel.ui.ctSelector.setCheckState(slicer.util.getNodesByClass("vtkMRMLScalarVolumeNode")[-1], qt.Qt.Checked)
    assert not panel.ui.runButton.enabled and "different patient IDs" in panel.ui.statusLabel.text
    process_events()
    click(panel.ui.patientsBox)
    assert panel.ui.runButton.enabled


def export_brain_result():
    scene.Clear()
    panel = open_panel("BrainShift")
    click_with_directories(panel, panel.ui.importButton, OUTPUT_DIRECTORY / "brain")
    click(panel.ui.leftButton)
    run_job(panel)
    assert "TissueShift-3" in click_with_directories(panel, panel.ui.exportDicomButton, OUTPUT_DIRECTORY), (
        panel.ui.statusLabel.text
    )
    panel.ui.t1Selector.currentNode().SetOrigin(0, 0, 0)
    run_job(panel)
    assert not panel.ui.exportDicomButton.enabled and "was moved" in panel.exportHintLabel.text


def preselect_dixon_contrast():
    scene.Clear()
    panel = open_panel("ContourMap")
    click_with_directories(panel, panel.ui.importButton, OUTPUT_DIRECTORY / "dixon")
    for _ in range(2):
        contours = panel.ui.contoursSelector.currentNode()
        assert contours.GetName().split()[-1] in panel.ui.mrSelector.currentNode().GetName().lower()
        scene.RemoveNode(contours)
        open_panel("BrainShift")
        open_panel("ContourMap")


run_steps(export_contour_result, export_brain_result, preselect_dixon_contrast)
