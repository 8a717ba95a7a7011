"""Drives desktop Slicer with mouse events. A script that uses it takes its output directory as the first argument."""

import contextlib
import importlib
import os
import re
import sys
import time
import traceback
import zipfile
from pathlib import Path

import ctk
import numpy as np
import qt
import SampleData
import slicer

OUTPUT_DIRECTORY = Path(sys.argv[1])
PANEL_WIDTH = 470
LOG_LEVEL_COLUMN, INFORMATIVE_LEVELS = 2, ("Trace", "Debug", "Status", "Info")
# Qt 5 logs these on a display without a window manager and a desktop session.
DISPLAY_ERROR = re.compile(
    r"QXcbConnection: XCB error: .*\(SetInputFocus\).*|QStandardPaths: XDG_RUNTIME_DIR not set.*"
)
scene = slicer.mrmlScene


def run_steps(*steps):
    """Run `steps`, or those that the further arguments name, and exit Slicer."""
    try:
        if window := slicer.util.mainWindow():
            window.resize(1400, 900)
            slicer.util.setDataProbeVisible(False)
            slicer.util.setApplicationLogoVisible(False)
            slicer.util.setModuleHelpSectionVisible(False)
            resize_panel(PANEL_WIDTH)
        if hasattr(slicer.modules, "dicom"):  # an export would otherwise be indexed in the developer's own database
            importlib.import_module("DICOMLib").DICOMUtils.openTemporaryDatabase()
        take_log_entries()  # those of Slicer's own start-up
        for step in steps:
            if step.__name__ in sys.argv[2:] or not sys.argv[2:]:
                print("Step:", step.__name__, flush=True)
                step()
                assert_empty_log()
    except BaseException:
        traceback.print_exc()
        if slicer.util.mainWindow():
            save_screenshot("failure")
        slicer.util.exit(1)
    else:
        slicer.util.exit(0)


def take_log_entries():
    """Clear Slicer's error log, and return the texts of its warnings and errors."""
    slicer.app.processEvents()  # the log is written asynchronously
    log = slicer.app.errorLogModel()
    levels = (log.data(log.index(row, LOG_LEVEL_COLUMN)) for row in range(log.logEntryCount()))
    texts = [log.logEntryDescription(row) for row, level in enumerate(levels) if level not in INFORMATIVE_LEVELS]
    log.clear()
    return [text for text in texts if DISPLAY_ERROR.sub("", text).strip()]


def assert_empty_log(expected_pattern="$^"):
    """Assert that the error log has no new warning or error, other than those that match `expected_pattern`."""
    texts = [text for text in dict.fromkeys(take_log_entries()) if not re.search(expected_pattern, text)]
    if texts and os.environ.get("TISSUESHIFT_IGNORE_LOG"):
        print("Error log:", *texts, sep="\n")
    else:
        assert not texts, texts


def wait_until(condition=lambda: True, timeout_seconds=180):
    """Process events until `condition` holds. Return the longest time in seconds for which the window was blocked."""
    deadline, longest_seconds, success_count = time.monotonic() + timeout_seconds, 0, 0
    while success_count < 3:
        assert time.monotonic() < deadline, f"The condition did not hold within {timeout_seconds} s."
        started = time.monotonic()
        slicer.app.processEvents()
        longest_seconds = max(longest_seconds, time.monotonic() - started)
        success_count = success_count + 1 if condition() else 0
        time.sleep(0.01)
    return longest_seconds


def process_events(seconds=0.25):
    end = time.monotonic() + seconds
    wait_until(lambda: time.monotonic() > end)


def open_panel(name):
    slicer.util.selectModule(name)
    process_events()
    return slicer.util.getModuleWidget(name)


def load_sample(name, variant=""):
    """Load the module's first bundled sample whose name contains `variant`, from the Sample Data module."""
    sources = SampleData.SampleDataLogic.sampleDataSourcesByCategory("TissueShift")
    bundled = (source for source in sources if source.sampleName.startswith(name) and source.customDownloader)
    source = next(source for source in bundled if variant in source.sampleName)
    source.customDownloader(source)
    process_events()
    assert slicer.util.selectedModule() == name
    return slicer.util.getModuleWidget(name)


def send_mouse_event(widget, event_type, x, y, is_pressed=False):
    button = qt.Qt.NoButton if event_type == qt.QEvent.MouseMove else qt.Qt.LeftButton
    buttons = qt.Qt.LeftButton if is_pressed else qt.Qt.NoButton
    qt.QApplication.sendEvent(widget, qt.QMouseEvent(event_type, qt.QPointF(x, y), button, buttons, qt.Qt.NoModifier))


def click_at(widget, x, y):
    send_mouse_event(widget, qt.QEvent.MouseButtonPress, x, y, is_pressed=True)
    send_mouse_event(widget, qt.QEvent.MouseButtonRelease, x, y)


def click(button):
    assert button.visible and button.enabled, button.objectName
    click_at(button, 8, button.height / 2)


@contextlib.contextmanager
def answer_file_dialog(path):
    """Type `path` into the file dialog that the block opens, and press Enter."""
    titles, timer = [], qt.QTimer()

    def answer_dialog():
        if (dialog := qt.QApplication.activeModalWidget()) and dialog.inherits("QFileDialog"):
            timer.stop()
            titles.append(dialog.windowTitle)
            edit = dialog.findChild(qt.QLineEdit, "fileNameEdit")
            edit.text = str(path)
            qt.QApplication.sendEvent(edit, qt.QKeyEvent(qt.QEvent.KeyPress, qt.Qt.Key_Return, qt.Qt.NoModifier))

    qt.QCoreApplication.setAttribute(qt.Qt.AA_DontUseNativeDialogs)
    timer.connect("timeout()", answer_dialog)
    timer.start(50)
    try:
        yield
    finally:
        timer.stop()
    assert titles, "No file dialog was opened."


def get_scroll_area():
    return slicer.util.findChild(slicer.util.mainWindow(), "ModulePanel").findChild(qt.QScrollArea)


def resize_panel(width):
    """Resize the module panel, but not below the width that it needs, and return its new width."""
    window = slicer.util.mainWindow()
    window.resizeDocks([dock := slicer.util.findChild(window, "PanelDockWidget")], [width], qt.Qt.Horizontal)
    process_events(0.1)
    return dock.width


def assert_fits_panel(panel):
    """Assert that neither the panel nor a table scrolls horizontally at its default, minimum width."""
    assert (width := resize_panel(1)) <= PANEL_WIDTH, width
    for area in (get_scroll_area(), *slicer.util.findChildren(panel.parent, className="QTableWidget")):
        assert not (area.visible and area.horizontalScrollBar().maximum), area.objectName
    resize_panel(PANEL_WIDTH)


def click_row(table, row):
    click_at(table.viewport(), 20, table.rowViewportPosition(row) + 5)
    process_events()


def wait_until_idle(panel):
    process_events(0.1)
    return wait_until(lambda: not panel.runner.is_busy)


def run_job(panel, expected="every check passed"):
    assert panel.ui.runButton.enabled, panel.ui.statusLabel.text
    click(panel.ui.runButton)
    wait_until_idle(panel)
    assert expected in panel.ui.statusLabel.text and panel.status.kind.name in ("OK", "REVIEW"), panel.status


def _locate_in_view(view_name, ras):
    view = slicer.app.layoutManager().sliceWidget(view_name).sliceView()
    x, y, _ = view.convertRASToXYZ(list(ras))
    return view.findChild(ctk.ctkVTKOpenGLNativeWidget) or view.children()[-1], x, view.height - 1 - y


def click_in_slice(view_name, ras):
    slicer.app.layoutManager().sliceWidget(view_name).mrmlSliceNode().JumpSliceByCentering(*ras)
    process_events(0.5)  # also keeps two clicks from counting as a double one
    widget, x, y = _locate_in_view(view_name, ras)
    send_mouse_event(widget, qt.QEvent.MouseMove, x, y)
    click_at(widget, x, y)
    process_events()


def drag_in_slice(view_name, start, end, while_pressed):
    widget, x, y = _locate_in_view(view_name, start)
    send_mouse_event(widget, qt.QEvent.MouseMove, x, y)
    send_mouse_event(widget, qt.QEvent.MouseButtonPress, x, y, is_pressed=True)
    for ras in np.linspace(start, end, 4):
        _, x, y = _locate_in_view(view_name, ras)
        send_mouse_event(widget, qt.QEvent.MouseMove, x, y, is_pressed=True)
    process_events()
    while_pressed()
    send_mouse_event(widget, qt.QEvent.MouseButtonRelease, x, y)
    process_events()


def read_cells(table):
    return [[table.item(row, column).text() for column in range(table.columnCount)] for row in range(table.rowCount)]


def save_screenshot(name):
    process_events()
    slicer.util.forceRenderAllViews()
    slicer.util.mainWindow().grab().save(str(OUTPUT_DIRECTORY / f"{name}.png"))


def list_node_ids():
    return {node.GetID() for node in slicer.util.getNodesByClass("vtkMRMLNode")}


def list_node_names():
    """Return the sorted names of the nodes that hold data."""
    nodes = slicer.util.getNodesByClass("vtkMRMLStorableNode") + slicer.util.getNodesByClass("vtkMRMLPlotSeriesNode")
    return sorted(node.GetName() for node in nodes if node.GetSaveWithScene() and not node.GetHideFromEditors())


def read_saved_text(path):
    """Return the content of all files in the .mrb at `path`."""
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist())).decode("latin-1")


def reopen_scene(panel, is_edited=False):
    """Save the scene, close it and open it again; nothing that the panel shows may differ."""

    def read_state():
        selections = {
            name: sorted(node.GetName() for node in panel.settings.get_value(name)) for name in panel.settings.selectors
        }
        return selections, sorted(panel.nodes), panel.status[:2], read_cells(panel.landmarks.ui.errorTable)

    before, path = read_state(), str(OUTPUT_DIRECTORY / f"{panel.moduleName}.mrb")
    assert slicer.util.saveScene(path)
    scene.Clear()
    process_events()
    assert not panel.nodes and not panel.ui.runButton.enabled and not panel.ui.resultsBox.visible
    slicer.util.loadScene(path)
    process_events(0.5)
    assert read_state() == before, (read_state(), before)
    assert panel.result.is_edited() == is_edited and not panel.runner.is_busy
