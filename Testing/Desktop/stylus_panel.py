"""LiverResidual with a tracked stylus: from the replayed sample to a reopened result."""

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
    load_sample,
    process_events,
    read_cells,
    reopen_scene,
    run_job,
    run_steps,
    save_screenshot,
    scene,
    wait_until,
    wait_until_idle,
)

from tissueshift.core.points import Points
from tissueshift.scene.writing import add_node
from tissueshift.simulation.liver.stylus import OCCLUSION_FRAME_COUNT

VALID_FRAME = 40
DEFAULT_UPDATE_RATE = 60  # of a view
NO_DISTANCE = "\N{EM DASH}"


def get_panel():
    return slicer.util.getModuleWidget("LiverResidual")


def get_browser():
    return scene.GetFirstNodeByClass("vtkMRMLSequenceBrowserNode")


def count_points(name):
    node = scene.GetFirstNodeByName(name)
    return node.GetNumberOfControlPoints() if node else 0


def replay_frames(indices):
    """Poll after each frame, so that the outcome does not depend on the speed of the machine."""
    get_panel().stylus.pollStylus()
    with slicer.util.RenderBlocker():
        for index in indices:
            get_browser().SetSelectedItemNumber(index)
            get_panel().stylus.pollStylus()


def show_tracked_pose():
    replay_frames([VALID_FRAME - 1, VALID_FRAME])


def save_tracking_screenshot(name):
    """A paused replay would be stale by the time of the screenshot."""
    process_events()
    show_tracked_pose()
    slicer.util.forceRenderAllViews()
    slicer.util.mainWindow().grab().save(str(OUTPUT_DIRECTORY / f"{name}.png"))


def load_recording():
    panel = load_sample("LiverResidual", "stylus")
    ui = panel.ui
    wait_until(lambda: "No new pose" in ui.trackingLabel.text)
    selected = [selector.currentNode().GetName() for selector in (ui.stylusSelector, ui.referenceSelector)]
    assert selected == ["StylusTipToTracker", "ReferenceToTracker"] and not ui.stylusButton.collapsed
    assert not ui.runButton.enabled and "stylus" in ui.statusLabel.text and not ui.undoSweepButton.enabled
    click(ui.prepareButton)
    wait_until(lambda: "is prepared" in ui.statusLabel.text)
    save_screenshot("stylus-start")


def sweep_surface():
    """The first fit needs no click. Slicer's own playback drives the first frames."""
    panel, browser = get_panel(), get_browser()
    ui, frame_count = panel.ui, browser.GetNumberOfItems()
    click(ui.sweepButton)
    browser.SetPlaybackItemSkippingEnabled(False)
    browser.SetPlaybackActive(True)
    wait_until(lambda: count_points("Swept surface points") > 10)
    browser.SetPlaybackActive(False)
    replay_frames(range(browser.GetSelectedItemNumber() + 1, frame_count * 3 // 4, 2))
    wait_until(lambda: bool(panel.nodes))
    early_coverage = ui.coverageBar.value
    replay_frames(range(frame_count * 3 // 4, frame_count, 2))
    assert "Recording" in ui.trackingLabel.text and not ui.undoSweepButton.enabled and not ui.prepareButton.enabled
    click(ui.sweepButton)
    wait_until_idle(panel)
    point_count = count_points("Swept surface points")
    assert 0.4 * frame_count < point_count <= frame_count - 2 * OCCLUSION_FRAME_COUNT
    assert panel.nodes["points"].GetMesh().GetNumberOfPoints() == point_count
    assert ui.coverageBar.value > early_coverage > 5 and "torch" not in sys.modules


def show_distances():
    panel = get_panel()
    ui = panel.ui
    view = slicer.app.layoutManager().threeDWidget(0).threeDView()
    show_tracked_pose()
    rows = {name: cells for name, *cells in read_cells(ui.tipTable)}
    assert sorted(rows) == ["Hepatic veins", "Portal veins", "Tumour"], rows
    tip = panel.stylus.state.pose.position * (-1, -1, 1)
    expected_mm = np.linalg.norm(slicer.util.arrayFromModelPoints(panel.nodes["tumours Tumour"]) - tip, axis=1).min()
    lower_mm, upper_mm = map(float, rows["Tumour"][1].split(" to "))
    assert abs(float(rows["Tumour"][0]) - expected_mm) < 0.3 and lower_mm < expected_mm < upper_mm
    assert "mm from the tip" in ui.nextSweepLabel.text and panel.stylus.marker.node.GetDisplayVisibility()
    save_tracking_screenshot("LiverResidual-stylus")
    wait_until(lambda: "No new pose" in ui.trackingLabel.text)
    assert {row[1] for row in read_cells(ui.tipTable)} == {NO_DISTANCE}
    assert not panel.stylus.marker.node.GetDisplayVisibility()
    wait_until(lambda: view.maximumUpdateRate == DEFAULT_UPDATE_RATE)
    ui.colourBox.currentIndex = 3
    save_screenshot("stylus-lost")
    reference = ui.referenceSelector.currentNode()
    ui.referenceSelector.setCurrentNode(None)
    show_tracked_pose()
    assert "was swept with the reference" in ui.trackingLabel.text and not read_cells(ui.tipTable)
    ui.referenceSelector.setCurrentNode(reference)


def sweep_and_undo_other_structures():
    panel = get_panel()
    ui, surface_count = panel.ui, count_points("Swept surface points")
    ui.sweepKindBox.currentIndex = ui.sweepKindBox.findText("Portal vein")
    click(ui.sweepButton)
    replay_frames(range(10))
    click(ui.sweepButton)
    (veins,) = ui.ultrasoundSelector.checkedNodes()
    assert veins.GetNthControlPointLabel(0) == "portal"
    wait_until(lambda: panel.nodes["points"].GetMesh().GetNumberOfPoints() > surface_count)
    click(ui.undoSweepButton)
    wait_until_idle(panel)
    assert panel.nodes["points"].GetMesh().GetNumberOfPoints() == count_points("Swept surface points") == surface_count

    curve = scene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode", "Curves")
    curve.AddControlPoint([0, 0, 0], "Falciform 1")
    ui.featuresSelector.setCurrentNode(curve)
    ui.sweepKindBox.currentIndex = ui.sweepKindBox.findText("Curve: falciform")
    click(ui.sweepButton)
    replay_frames(range(5))
    click(ui.sweepButton)
    assert ui.surfaceSelector.currentNode().GetNthControlPointLabel(surface_count) == "falciform"
    show_tracked_pose()
    assert "Register the liver again" in ui.trackingLabel.text and not read_cells(ui.tipTable)
    click(ui.undoSweepButton)
    ui.featuresSelector.setCurrentNode(None)
    scene.RemoveNode(curve)
    wait_until_idle(panel)


def record_landmarks():
    """Each preoperative landmark is the tip's position under the inverse of the result."""
    panel, frame_count, tips = get_panel(), get_browser().GetNumberOfItems(), {}
    for frame in [VALID_FRAME, *range(frame_count - 100, frame_count, 10)]:
        replay_frames([frame - 1, frame])
        tips[frame] = panel.stylus.state.pose.position * (-1, -1, 1)
    frames = [VALID_FRAME, *(select(list(tips)[1:], key=lambda frame: tips[frame][0]) for select in (min, max))]
    positions = [panel.nodes["transform"].GetTransformFromParent().TransformPoint(tips[frame]) for frame in frames]
    ui = panel.landmarks.ui
    ui.fitButton.click()
    ui.fitMovingSelector.setCurrentNode(
        add_node(scene, Points(np.multiply(positions, (-1, -1, 1)), tuple("ABC")), "Plan")
    )
    for frame, name in zip(frames, "ABC", strict=True):
        wait_until(lambda name=name: f"landmark {name}" in panel.ui.landmarkButton.text)
        replay_frames([frame - 1, frame])
        click(panel.ui.landmarkButton)
    assert not panel.ui.landmarkButton.visible and all(pair.after_mm < 0.5 for pair in panel.landmarks.pairs)
    run_job(panel, expected="cover")
    assert_fits_panel(panel)
    save_screenshot("stylus-landmarks")
    assert [row[::2] for row in read_cells(panel.ui.landmarkResidualTable)] == [[name, "yes"] for name in "ABC"]


def reopen_result():
    """Slicer saves the recorded matrices with six digits, so the distances may differ slightly."""
    panel = get_panel()
    show_tracked_pose()
    before = dict(panel.stylus.state.distances)
    reopen_scene(panel)
    show_tracked_pose()
    after = dict(panel.stylus.state.distances)
    assert len(before) == 3 and all(np.allclose(after[name], before[name], atol=0.05) for name in before), (
        before,
        after,
    )
    assert panel.ui.undoSweepButton.enabled and panel.ui.sweepKindBox.currentText == "Surface"


def save_and_load_prepared_liver():
    panel, path = get_panel(), OUTPUT_DIRECTORY / "liver.npz"
    ui = panel.ui
    surface = slicer.util.arrayFromMarkupsControlPoints(ui.surfaceSelector.currentNode())
    with answer_file_dialog(path.with_suffix("")):
        click(ui.savePreparedButton)
    wait_until(lambda: "Saved to" in ui.statusLabel.text)
    scene.Clear()
    process_events()
    assert not ui.savePreparedButton.enabled and "Select the preoperative liver" in ui.savePreparedButton.toolTip
    with answer_file_dialog(OUTPUT_DIRECTORY / "LiverResidual.mrb"):
        click(ui.loadPreparedButton)
    wait_until(lambda: "not a prepared liver" in ui.statusLabel.text)
    with answer_file_dialog(path):
        click(ui.loadPreparedButton)
    wait_until(lambda: "is prepared" in ui.statusLabel.text)
    names = [
        node.GetName() for node in panel.settings.list_nodes("liverSelector", "tumoursSelector", "vesselsSelector")
    ]
    assert sorted(names) == ["Hepatic veins", "Liver", "Portal veins", "Tumour"], names
    points = scene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode", "Surface points")
    slicer.util.updateMarkupsControlPointsFromArray(points, surface)
    wait_until(lambda: ui.runButton.enabled)
    run_job(panel, expected="cover")
    assert len(read_cells(ui.resultTable)) == 3


run_steps(
    load_recording,
    sweep_surface,
    show_distances,
    sweep_and_undo_other_structures,
    record_landmarks,
    reopen_result,
    save_and_load_prepared_liver,
)
