"""The panels with Slicer's DICOM module. The inputs are in export, sequence, brain, irregular and ct_50.nrrd."""

import logging
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

import ctk
import numpy as np
import qt
import slicer
from gui_driver import (
    OUTPUT_DIRECTORY,
    answer_file_dialog,
    assert_empty_log,
    click,
    open_panel,
    process_events,
    reopen_scene,
    run_job,
    run_steps,
    save_screenshot,
    scene,
    wait_until,
    wait_until_idle,
)

from tissueshift.scene.export_scans import read_export_scans
from tissueshift.scene.reading import read_segmentation_node
from tissueshift.scene.registrations import find_registrations, is_reversed
from tissueshift.scene.sources import get_source, is_drawn_on

SKIPPED_STATUS = 77


def reject_message_box():
    """Close a message box, which no step expects and which would block the script. The logged error fails the step."""
    if (dialog := qt.QApplication.activeModalWidget()) and dialog.inherits("QMessageBox"):
        logging.error("Unexpected message box: %s %s %s", dialog.windowTitle, dialog.text, dialog.detailedText)
        dialog.reject()


def list_series(directory):
    """Return the UIDs of the series in the database whose files are in `directory`."""
    database = slicer.dicomDatabase
    files = (file for file in database.allFiles() if Path(file).is_relative_to(directory))
    return sorted(set(map(database.seriesForFile, files)))


def import_directory(name):
    """Click Import in the DICOM module. Its dialog does not accept a directory on Enter, as the panels' dialogs do."""

    def answer_dialog():
        dialog = qt.QApplication.activeModalWidget()
        dialog.findChild(qt.QLineEdit, "fileNameEdit").text = str(OUTPUT_DIRECTORY / name)
        click(dialog.findChild(qt.QDialogButtonBox).button(qt.QDialogButtonBox.Open))

    qt.QCoreApplication.setAttribute(qt.Qt.AA_DontUseNativeDialogs)
    module = open_panel("DICOM")
    qt.QTimer.singleShot(300, answer_dialog)
    click(module.ui.importButton)
    module.browserWidget.dicomBrowser.waitForImportFinished()
    process_events()
    return list_series(OUTPUT_DIRECTORY / name)


def load_series(series_uids, modalities=("CT", "MR", "RTSTRUCT", "REG")):
    """Select the series that have one of `modalities` in the DICOM module's browser, and click Load."""
    module, database = open_panel("DICOM"), slicer.dicomDatabase
    if not (browser := module.browserWidget).visible:
        click(module.ui.showBrowserButton)
    selected = [uid for uid in series_uids if database.fieldForSeries("Modality", uid) in modalities]
    browser.dicomBrowser.setSelectedItems(ctk.ctkDICOMModel.SeriesType, selected)
    process_events()
    click(browser.loadButton)
    process_events()


def load_mr():
    load_series(import_directory("export"), ("MR", "RTSTRUCT"))


def export_result(panel, name):
    """Click Export DICOM, which may ask only for the output directory, and return the indexed series."""
    (parent := OUTPUT_DIRECTORY / f"{name} result").mkdir()
    with answer_file_dialog(parent):
        click(panel.ui.exportDicomButton)
    wait_until_idle(panel)
    wait_until(lambda: panel.status.kind.name != "BUSY")
    directory = parent / "TissueShift-1"
    assert str(directory) in panel.ui.statusLabel.text and "DICOM module" in panel.ui.statusLabel.text, panel.status
    assert all(slicer.dicomDatabase.seriesForFile(str(path)) for path in directory.rglob("*.dcm"))
    return list_series(directory)


def map_loaded_volumes():
    series_uids = import_directory("export")
    load_series(series_uids)
    save_screenshot("loaded")
    panel = open_panel("ContourMap")
    mr, contours, cts = panel.ui.mrSelector.currentNode(), panel.ui.contoursSelector.currentNode(), panel.listCts()
    assert is_drawn_on(contours, mr) and len(cts) == 3
    assert read_segmentation_node(contours).segments[4].interpreted_type == "GTV"
    (registration,) = find_registrations(cts[0], mr)
    assert not is_reversed(registration, cts[0], mr) and "torch" not in sys.modules
    click(panel.ui.registrationBox)
    assert panel.ui.initialTransformSelector.currentNode() is registration
    run_job(panel)
    reopen_scene(panel)
    exported_uids = export_result(panel, "export")
    assert "new series" not in panel.ui.statusLabel.text
    save_screenshot("exported")

    ct = panel.listCts()[0]
    slicer.dicomDatabase.removeSeries(get_source(ct).series_uid)
    open_panel("BrainShift")
    open_panel("ContourMap")
    assert not panel.ui.exportDicomButton.enabled and "missing from the DICOM database" in panel.exportHintLabel.text
    save_screenshot("disabled")
    import_directory("export")

    scene.Clear()
    load_series(series_uids + exported_uids)
    save_screenshot("reloaded")
    volumes = slicer.util.getNodesByClass("vtkMRMLScalarVolumeNode")
    (mr,) = (volume for volume in volumes if get_source(volume).modality == "MR")
    for contours in slicer.util.getNodesByClass("vtkMRMLSegmentationNode"):
        assert sum(is_drawn_on(contours, volume) for volume in volumes) == 1, contours.GetName()
    rigid, *deformable = sorted(
        find_registrations(slicer.util.getNode("5: 4D-CT 50%"), mr), key=lambda n: -n.IsLinear()
    )
    expected = rigid.GetTransformFromParent().TransformPoint(0, 0, 0)
    actual = [transform.GetTransformFromParent().TransformPoint(0, 0, 0) for transform in deformable]
    assert len(actual) == 3 and np.linalg.norm(np.subtract(actual, expected), axis=1).max() < 20, (actual, expected)


def map_loaded_sequence():
    scene.Clear()
    load_series(import_directory("sequence"))
    load_mr()
    panel = open_panel("ContourMap")
    assert len(panel.listCts()) == 1 and slicer.util.getNodesByClass("vtkMRMLSequenceNode")
    run_job(panel)
    reopen_scene(panel)
    export_result(panel, "sequence")
    assert "new series" not in panel.ui.statusLabel.text
    save_screenshot("sequence")


def map_added_volume():
    scene.Clear()
    load_mr()
    slicer.util.loadVolume(OUTPUT_DIRECTORY / "ct_50.nrrd")
    panel = open_panel("ContourMap")
    run_job(panel)
    export_result(panel, "added")
    assert "Written as new series: ct_50." in panel.ui.statusLabel.text


def predict_loaded_t1():
    scene.Clear()
    load_series(import_directory("brain"))
    panel = open_panel("BrainShift")
    click(panel.ui.leftButton)
    run_job(panel)
    t1 = panel.ui.t1Selector.currentNode()
    t1.SetAndObserveTransformNodeID(panel.nodes["transform"].GetID())
    process_events()
    assert len(export_result(panel, "brain")) == 2
    t1.SetOrigin(np.add(t1.GetOrigin(), 0.5))
    run_job(panel)
    assert not panel.ui.exportDicomButton.enabled and "was moved" in panel.exportHintLabel.text


def accept_irregular_series():
    """The DICOM module puts an unevenly spaced series under a transform, and hardens that in a sequence.

    This step runs without a window, because the views evaluate that transform before Slicer has initialized it.
    """
    from DICOMLib import DICOMUtils

    DICOMUtils.importDicom(str(OUTPUT_DIRECTORY / "irregular"))
    DICOMUtils.loadSeriesByUID(list_series(OUTPUT_DIRECTORY / "irregular"))
    assert_empty_log("Geometric issues|Irregular volume geometry|Non uniform sampling")
    (ct,) = slicer.util.getNodesByClass("vtkMRMLScalarVolumeNode")
    assert ct.GetParentTransformNode() and read_export_scans(ct, "contour") == [get_source(ct)]
    ct.HardenTransform()
    assert read_export_scans(ct, "contour") == [get_source(ct)]


if not hasattr(slicer.modules, "dicom"):
    slicer.util.exit(SKIPPED_STATUS)
elif slicer.util.mainWindow():
    timer = qt.QTimer()
    timer.connect("timeout()", reject_message_box)
    timer.start(500)
    run_steps(map_loaded_volumes, map_loaded_sequence, map_added_volume, predict_loaded_t1)
else:
    run_steps(accept_irregular_series)
