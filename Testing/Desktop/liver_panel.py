"""LiverResidual from an empty scene to a reopened result."""

import json
import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

import numpy as np
import slicer
from gui_driver import (
    OUTPUT_DIRECTORY,
    answer_file_dialog,
    assert_fits_panel,
    click,
    click_row,
    drag_in_slice,
    get_scroll_area,
    list_node_names,
    load_sample,
    open_panel,
    process_events,
    read_cells,
    read_saved_text,
    reopen_scene,
    run_job,
    run_steps,
    save_screenshot,
    scene,
    wait_until,
    wait_until_idle,
)
from scipy.spatial.transform import Rotation

from tissueshift.scene.status import StatusKind


def get_panel():
    return slicer.util.getModuleWidget("LiverResidual")


def read_mean_errors():
    return [float(cell) for cell in read_cells(get_panel().landmarks.ui.errorTable)[-1][1:]]


def get_slice_widget(name="Red"):
    return slicer.app.layoutManager().sliceWidget(name)


def read_red_slice(ras):
    """Return the value that the red view's background shows at the position `ras`, which must lie in its plane."""
    widget = get_slice_widget()
    x, y, _z = widget.sliceView().convertRASToXYZ(list(ras))
    image = widget.sliceLogic().GetBackgroundLayer().GetReslice().GetOutput()
    return image.GetScalarComponentAsDouble(round(x), round(y), 0, 0)


def compute_first_result():
    panel = open_panel("LiverResidual")
    assert not panel.ui.runButton.enabled and "Load" in panel.ui.statusLabel.text
    load_sample("LiverResidual")
    run_job(panel)
    assert "torch" not in sys.modules and len(read_cells(panel.ui.resultTable)) == 3
    assert get_slice_widget().mrmlSliceCompositeNode().GetBackgroundVolumeID() == panel.nodes["moved scan"].GetID()
    ui = panel.landmarks.ui
    ui.landmarksButton.collapsed = False
    ui.scoreMovingSelector.setCurrentNode(slicer.util.getNode("Targets before"))
    ui.scoreFixedSelector.setCurrentNode(slicer.util.getNode("Targets in surgery"))
    before, after = read_mean_errors()
    assert after < before / 2
    panel.ui.colourBox.currentIndex = 2
    assert panel.nodes["liver"].GetDisplayNode().GetActiveScalarName() == "uncertainty"
    assert_fits_panel(panel)
    save_screenshot("LiverResidual-landmarks")


def plan_resection():
    panel = get_panel()
    ui, panel.landmarks.ui.landmarksButton.collapsed = panel.ui, True
    click(ui.planButton)
    process_events()
    assert panel.status.kind is StatusKind.OUTDATED and "every check passed" not in ui.statusLabel.text
    assert not ui.saveButton.enabled and "run again" in ui.saveButton.toolTip
    assert slicer.util.getNode("Liver").GetDisplayVisibility() and not panel.nodes["liver"].GetDisplayVisibility()
    plane = ui.resectionSelector.currentNode()
    get_slice_widget().mrmlSliceNode().JumpSliceByOffsetting(*(centre := np.array(plane.GetCenterWorld())))
    process_events()
    drag_in_slice("Red", centre, np.array([22, *centre[1:]]), lambda: None)
    assert abs(plane.GetCenterWorld()[0] - 22) < 3
    save_screenshot("LiverResidual-plan")
    ui.colourBox.currentIndex = 0
    run_job(panel, "ml (the side with the tumours)")
    assert read_cells(ui.resultTable)[-1][1] == "the resection" and not plane.GetDisplayVisibility()
    save_screenshot("LiverResidual")
    with answer_file_dialog(OUTPUT_DIRECTORY):
        click(ui.saveButton)
    saved_names = {path.name for path in (OUTPUT_DIRECTORY / "TissueShift-1").iterdir()}
    assert "Saved to" in ui.statusLabel.text and panel.status.kind is StatusKind.OK
    assert saved_names > {"report.html", "transform.h5", "CT moved.nrrd", "Liver resection volumes.csv"}, saved_names
    assert "emnant" in (OUTPUT_DIRECTORY / "TissueShift-1/report.html").read_text()
    ui.resectionSelector.setCurrentNode(None)
    scene.RemoveNode(plane)


def register_in_tracker_frame():
    """The measured points are turned by 65 degrees and moved by 420 mm, and eight more lie off the liver."""
    panel, tracker, matrix = get_panel(), scene.AddNewNodeByClass("vtkMRMLTransformNode"), np.eye(4)
    matrix[:3] = np.column_stack([Rotation.from_rotvec([0.5, 1, 0.2]).as_matrix(), (300, -250, 150)])
    slicer.util.updateTransformMatrixFromArray(tracker, matrix)
    surface = panel.ui.surfaceSelector.currentNode()
    for position in slicer.util.arrayFromMarkupsControlPoints(surface)[:8]:
        surface.AddControlPoint(position + np.array([0, 20, 0]))
    for name in ("Surface points", "Ultrasound points", "Targets in surgery"):
        slicer.util.getNode(name).SetAndObserveTransformNodeID(tracker.GetID())
    run_job(panel)
    assert 8 < panel.nodes["liver"].GetDisplayNode().GetScalarRange()[1] < 20
    assert panel.nodes["stray"].GetPolyData().GetNumberOfLines() >= 3 * 8 and "stray" in panel.ui.statusLabel.text
    get_slice_widget().sliceLogic().SetSliceOffset(0)
    click_row(panel.ui.resultTable, 0)
    assert abs(read_red_slice(slicer.util.arrayFromModelPoints(panel.nodes["tumours Tumour"]).mean(0)) - 50) < 25
    normal = slicer.util.arrayFromVTKMatrix(get_slice_widget().mrmlSliceNode().GetSliceToRAS())[:3, 2]
    assert abs(normal @ matrix[:3, 2]) > 0.97
    save_screenshot("LiverResidual-tracker")


def refuse_other_scan():
    """The refusal is scrolled into view, and the later steps have the 3D view alone."""
    panel = get_panel()
    ui, panel.ui.advancedButton.collapsed, panel.landmarks.ui.landmarksButton.collapsed = panel.ui, False, False
    process_events()
    scroll_bar = get_scroll_area().verticalScrollBar()
    scroll_bar.value = scroll_bar.maximum
    ui.ctSelector.setCurrentNode(head := slicer.util.addVolumeFromArray(np.zeros((9, 9, 9), np.int16), name="<b>Head"))
    save_screenshot("LiverResidual-refusal")
    assert ui.statusLabel.text.startswith("'<b>Head' does not contain") and "passed" not in ui.statusLabel.text
    assert ui.statusLabel.visibleRegion().boundingRect().height() == ui.statusLabel.height
    click(ui.dismissButton)
    assert panel.status.kind is StatusKind.OK and "moved scan" not in panel.nodes and not ui.ctSelector.currentNode()
    scene.RemoveNode(head)
    ui.ctSelector.setCurrentNode(ct := slicer.util.getNode("CT"))
    wait_until(lambda: "moved scan" in panel.nodes)
    scene.RemoveNode(ct)
    wait_until(lambda: "moved scan" not in panel.nodes)
    assert panel.status.kind is StatusKind.OK, panel.status
    ui.advancedButton.collapsed, ui.colourBox.currentIndex = True, 2


def hide_preoperative_anatomy():
    panel, tumour = get_panel(), slicer.util.getNode("Tumour")
    assert not slicer.util.getNode("Targets before").GetDisplayVisibility()
    assert slicer.util.getNode("Targets in surgery").GetDisplayVisibility()
    cyst = slicer.modules.models.logic().AddModel(tumour.GetPolyData())
    cyst.SetName("Cyst")
    wait_until(lambda: "preoperative position, not where the tissue is now: Cyst" in panel.ui.statusLabel.text)
    run_job(panel)
    assert not cyst.GetDisplayVisibility() and "not moved: Cyst" in panel.ui.statusLabel.text
    assert slicer.util.exportNode(cyst, str(OUTPUT_DIRECTORY / "ducts.vtk"))
    ducts = slicer.util.loadModel(str(OUTPUT_DIRECTORY / "ducts.vtk"))
    wait_until(lambda: not ducts.GetDisplayVisibility() and "every check passed" in panel.ui.statusLabel.text)
    ducts.SetDisplayVisibility(True)
    wait_until(lambda: ducts.GetDisplayVisibility() and "every check passed" not in panel.ui.statusLabel.text)
    for node in (cyst, ducts):
        slicer.mrmlScene.RemoveNode(node)
    process_events()


def follow_tracker():
    """The surface is swept again while the result follows."""
    panel = get_panel()
    surface, nodes, complete_error_mm = panel.ui.surfaceSelector.currentNode(), list_node_names(), read_mean_errors()[1]
    points = slicer.util.arrayFromMarkupsControlPoints(surface)

    def count_fitted_points():
        return panel.nodes["points"].GetMesh().GetNumberOfPoints() - ultrasound

    ultrasound = slicer.util.getNode("Ultrasound points").GetNumberOfControlPoints()
    surface.RemoveAllControlPoints()
    process_events()
    wait_until_idle(panel)
    assert panel.status.kind is StatusKind.REFUSED and "only 0 points" in panel.ui.statusLabel.text
    with slicer.util.NodeModify(surface):
        for point in points[:-60]:
            surface.AddControlPoint(point)
    wait_until(lambda: count_fitted_points() == surface.GetNumberOfControlPoints())
    for batch in np.split(points[-60:], 6):
        for point in batch:
            surface.AddControlPoint(point)
        process_events(0.05)
    shown_counts = {count_fitted_points()}
    wait_until(lambda: shown_counts.add(count_fitted_points()) or len(points) in shown_counts)
    assert len(shown_counts) <= 3, shown_counts  # the displayed fit, the running one, and that of all the points
    wait_until_idle(panel)
    assert (
        list_node_names() == nodes
        and abs(read_mean_errors()[1] - complete_error_mm) < 0.2
        and "changed" not in panel.ui.statusLabel.text
    )


def select_own_model():
    """The model is a copy of the bundled one, with another card."""
    panel, models = get_panel(), Path(__file__).parents[2] / "Resources/Models"
    card = json.loads((models / "liver-residual.json").read_text()) | {"trained_on": "own cases"}
    (OUTPUT_DIRECTORY / "own.json").write_text(json.dumps(card))
    panel.ui.advancedButton.collapsed, panel.ui.modelPath.currentPath = False, str(models / "brain-shift.pt")
    process_events()
    assert not panel.ui.runButton.enabled and "made for the job 'brain'" in panel.ui.statusLabel.text
    panel.ui.modelPath.currentPath = str(shutil.copy(models / "liver-residual.pt", OUTPUT_DIRECTORY / "own.pt"))
    process_events()
    run_job(panel)
    assert "own cases" in panel.nodes["liver"].GetAttribute("TissueShift.Notice")
    save_screenshot("LiverResidual-own-model")
    assert slicer.util.saveScene(str(OUTPUT_DIRECTORY / "own.mrb"))
    assert str(OUTPUT_DIRECTORY / "own.pt") not in read_saved_text(OUTPUT_DIRECTORY / "own.mrb")
    panel.ui.modelPath.currentPath, panel.ui.advancedButton.collapsed = "", True
    slicer.mrmlScene.Clear()
    slicer.util.loadScene(str(OUTPUT_DIRECTORY / "own.mrb"))
    process_events()
    assert not panel.ui.modelPath.currentPath and "inputs have changed" in panel.ui.statusLabel.text
    run_job(panel)
    assert "own cases" not in panel.nodes["liver"].GetAttribute("TissueShift.Notice")


def reopen_and_rerun():
    panel = get_panel()
    reopen_scene(panel)
    before = list_node_names()
    run_job(panel)
    assert list_node_names() == before and panel.ui.colourBox.currentIndex == 2
    panel.ui.tumoursSelector.checkedNodes()[0].SetAndObserveTransformNodeID(panel.nodes["transform"].GetID())
    process_events()
    assert panel.ui.runButton.enabled and panel.status.kind is StatusKind.OK


run_steps(
    compute_first_result,
    plan_resection,
    register_in_tracker_frame,
    refuse_other_scan,
    hide_preoperative_anatomy,
    follow_tracker,
    select_own_model,
    reopen_and_rerun,
)
