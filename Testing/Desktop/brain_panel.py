"""BrainShift from an empty scene to a reopened result, and the error handling that all the panels share."""

import csv
import os
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

import nibabel
import numpy as np
import qt
import slicer
import vtk
from gui_driver import (
    OUTPUT_DIRECTORY,
    answer_file_dialog,
    assert_empty_log,
    assert_fits_panel,
    click,
    click_in_slice,
    click_row,
    drag_in_slice,
    list_node_ids,
    list_node_names,
    load_sample,
    open_panel,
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
from scipy import interpolate

from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.io.points import read_points
from tissueshift.scene.fingerprints import compute_fingerprint
from tissueshift.scene.status import StatusKind
from tissueshift.scene.writing import add_node

OPERCULUM, SHIFT = np.array([-48.0, 14, 6]), np.array([5.0, -6, 0])  # RAS
BEFORE_VIEWS, AFTER_VIEWS = ["SliceNodeRed", "ViewNodeBrainShiftBefore"], ["SliceNodeRed+", "ViewNodeBrainShiftAfter"]


def get_panel():
    return slicer.util.getModuleWidget("BrainShift")


def list_views(node):
    view_ids = ("SliceNodeRed", "SliceNodeRed+", "ViewNodeBrainShiftBefore", "ViewNodeBrainShiftAfter")
    return [view_id for view_id in view_ids if node.GetDisplayNode().GetVisibility(f"vtkMRML{view_id}")]


def capture_view(name):
    view = slicer.app.layoutManager().sliceWidget(name).sliceView()
    process_events(0.1)
    view.forceRender()
    return view.grab().toImage()


def probe_label(view_name, ras):
    """Return the Data Probe's text for the label layer of a view at the position `ras`."""
    layer = slicer.app.layoutManager().sliceWidget(view_name).sliceLogic().GetLabelLayer()
    layer.GetVolumeNode().GetRASToIJKMatrix(matrix := vtk.vtkMatrix4x4())
    index = [round(value) for value in matrix.MultiplyPoint([*ras, 1])[:3]]
    return slicer.modules.DataProbeInstance.infoWidget.getPixelString(layer.GetVolumeNode(), index)


def add_line(start, end):
    source = vtk.vtkLineSource()
    source.SetPoint1(*start)
    source.SetPoint2(*end)
    source.Update()
    return slicer.modules.models.logic().AddModel(source.GetOutput())


def generate_optic_radiation():
    """Return streamlines (60, 40, 3) that loop forwards from the thalamus and back to the occipital pole, in RAS."""
    knots = np.array([(22, 26, -4), (31, 16, -8), (39, 22, -8), (38, 45, -1), (30, 72, 3), (14, 92, 1)])
    generator = np.random.default_rng(0)
    offsets = generator.uniform(-1, 1, (60, 1, 3)) * np.array([1, 4, 4, 5, 6, 8])[:, None] * (0.5, 1, 1)
    lines = interpolate.CubicSpline(range(6), knots + offsets, axis=1)(np.linspace(0, 5, 40))
    return lines * (-1, -1, 1)


def load_tract(name, streamlines):
    """Write `streamlines` as an MRtrix file, and read that as Add Data does."""
    path = str(OUTPUT_DIRECTORY / f"{name}.tck")
    nibabel.streamlines.save(nibabel.streamlines.Tractogram(list(streamlines), affine_to_rasmm=np.eye(4)), path)
    tract = slicer.util.loadNodeFromFile(path, slicer.app.coreIOManager().fileType(path))
    assert np.allclose(slicer.util.arrayFromModelPoints(tract), streamlines.reshape(-1, 3), atol=1e-3)
    return tract


def compute_first_result():
    panel = open_panel("BrainShift")
    assert not panel.ui.runButton.enabled and "Load" in panel.ui.statusLabel.text
    load_sample("BrainShift")
    t1 = panel.ui.t1Selector.currentNode()
    assert t1.GetName() == "T1" and not panel.ui.runButton.enabled and "side" in panel.ui.statusLabel.text
    targets = scene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode", "Plan")
    for name, position in (("Wernicke's area", (-56, -44, 22)), ("Broca's area", (-48, 20, 14))):
        targets.AddControlPoint(position, name)
    panel.ui.targetsSelector.setCheckState(targets, qt.Qt.Checked)
    click(panel.ui.leftButton)
    before = compute_fingerprint(t1)
    run_job(panel)
    assert compute_fingerprint(t1) == before and "torch" not in sys.modules
    assert "simulator's" in panel.ui.statusLabel.text and "<h1>" in panel.nodes["report"].GetText()
    assert [2 < float(row[1]) < 8 for row in read_cells(panel.ui.resultTable)] == [True, True]
    assert list_views(panel.nodes["after target Plan"]) == AFTER_VIEWS and list_views(targets) == BEFORE_VIEWS
    assert list_views(panel.nodes["before cavity"]) == BEFORE_VIEWS
    with_arrows = [capture_view(name) for name in ("Red", "Red+")]
    click(panel.ui.arrowsBox)
    assert [capture_view(name) == image for name, image in zip(("Red", "Red+"), with_arrows, strict=True)] == [
        False,
        True,
    ]
    click(panel.ui.arrowsBox)
    assert "Brain in surgery" in probe_label("Red+", OPERCULUM + np.array([15, 0, 0]))


def show_shifted_tract():
    """A generated tract, and a label map with its own colour table."""
    panel, tract = get_panel(), load_tract("Optic radiation", generate_optic_radiation())
    grid = Grid.from_centre((30, 0, 0), 60, 1)
    inside = np.linalg.norm((grid.get_voxel_positions(np.ones(grid.shape)) - (26, -2, 4)) / (6, 14, 9), axis=1) < 1
    labels = add_node(scene, Image(12 * inside.reshape(grid.shape).astype(np.uint8), grid, is_label=True), "aseg")
    (OUTPUT_DIRECTORY / "names.ctbl").write_text("0 Background 0 0 0 0\n12 Left_putamen 236 13 176 255\n")
    colours = slicer.util.loadColorTable(str(OUTPUT_DIRECTORY / "names.ctbl"))
    labels.GetDisplayNode().SetAndObserveColorNodeID(colours.GetID())
    for node in (tract, labels):
        panel.ui.targetsSelector.setCheckState(node, qt.Qt.Checked)
    panel.ui.resectionLengthBox.value = 35
    run_job(panel)
    names = [row[0] for row in read_cells(panel.ui.resultTable)]
    assert "aseg: Left putamen" in names
    shifted = panel.nodes["after target Optic radiation"]
    assert shifted.GetPolyData().GetNumberOfLines() and list_views(shifted) == AFTER_VIEWS
    to_fixed = panel.nodes["transform"].GetTransformToParent()
    expected = to_fixed.TransformPoint(tract.GetPolyData().GetPoint(0))
    assert np.allclose(shifted.GetPolyData().GetPoint(0), expected, atol=0.3)
    click_row(panel.ui.resultTable, row := names.index("Optic radiation"))
    assert panel.ui.detailsLabel.text.startswith("Optic radiation") and "temporal pole" in panel.ui.detailsLabel.text
    table = panel.nodes["targets"].GetTable()
    offset = slicer.app.layoutManager().sliceWidget("Red+").mrmlSliceNode().GetSliceOffset()
    assert abs(offset - table.GetColumnByName("closest_position_s_mm").GetValue(row)) < 0.1
    assert_fits_panel(panel)
    save_screenshot("BrainShift")

    tract.SetAndObserveTransformNodeID(panel.nodes["transform"].GetID())
    process_events()
    assert panel.status.kind is StatusKind.OK and list_views(tract) == AFTER_VIEWS
    run_job(panel)
    assert np.allclose(shifted.GetPolyData().GetPoint(0), expected, atol=0.3)
    tract.SetAndObserveTransformNodeID(None)
    process_events()
    assert panel.status.kind is StatusKind.OK and list_views(tract) == BEFORE_VIEWS
    with answer_file_dialog(OUTPUT_DIRECTORY):
        click(panel.ui.saveButton)
    saved = read_points(OUTPUT_DIRECTORY / "TissueShift-1/Optic radiation shifted.vtk").positions
    assert np.allclose(saved[0] * (-1, -1, 1), expected, atol=0.3) and "Saved to" in panel.ui.statusLabel.text
    panel.ui.resectionLengthBox.value = 0
    for node in (tract, labels):
        scene.RemoveNode(node)
    process_events()


def open_report():
    browser = OUTPUT_DIRECTORY / "xdg-open"
    browser.write_text(f'#!/bin/sh\necho "$1" > "{OUTPUT_DIRECTORY}/opened"\n')
    browser.chmod(0o755)
    if sys.platform == "linux":  # where Qt finds the browser on PATH
        os.environ["PATH"] = f"{OUTPUT_DIRECTORY}:{os.environ['PATH']}"
        click(get_panel().ui.reportButton)
        wait_until(lambda: (OUTPUT_DIRECTORY / "opened").exists() and (OUTPUT_DIRECTORY / "opened").read_text(), 20)
        page = Path((OUTPUT_DIRECTORY / "opened").read_text().strip().removeprefix("file://")).read_text()
        assert "Broca&#x27;s area" in page


def show_resected_tract():
    panel, tract = get_panel(), add_line((-35, -70, -5), (-42, 0, -26))
    tract.SetName("Tract")
    panel.ui.targetsSelector.setCheckState(tract, qt.Qt.Checked)
    run_job(panel, "'Tract' is cut by the resection")
    assert "every check passed" not in panel.ui.statusLabel.text and "is cut by" in panel.nodes["report"].GetText()
    assert [row[3].startswith("CUT") for row in read_cells(panel.ui.resultTable)] == [False, False, True]
    assert list_views(tract) == BEFORE_VIEWS and "after target Optic radiation" not in panel.nodes
    save_screenshot("BrainShift-cut")
    scene.RemoveNode(tract)
    process_events()
    run_job(panel)


def place_landmarks():
    panel = get_panel()
    ui = panel.landmarks.ui
    panel.ui.targetsSelector.checkedNodes()[0].SetDisplayVisibility(False)
    ui.landmarksButton.collapsed = False
    process_events()
    for button, position in ((ui.scoreButton, OPERCULUM + np.array([6, -18, 0])), (ui.fitButton, OPERCULUM)):
        click(button)
        click(ui.placeButton)
        assert "before surgery" in ui.hintLabel.text
        click_in_slice("Red", position)
        assert "in surgery. Use a lower" in ui.hintLabel.text
        click_in_slice("Red+", position + SHIFT)
        assert not ui.placeButton.checked
        assert abs(panel.landmarks.pairs[0].before_mm - np.linalg.norm(SHIFT)) < 1.5
        if button is ui.scoreButton:
            predicted = panel.landmarks.pairs[0].after_mm
            assert not panel.runner.is_busy  # a pair to score never changes the result
    wait_until_idle(panel)
    assert "observed landmarks" in panel.ui.statusLabel.text
    click(ui.scoreButton)
    (pair,) = panel.landmarks.pairs
    assert pair.after_mm < 0.7 * predicted and panel.landmarks.errorLines.node.GetPolyData().GetNumberOfLines() == 1
    moving, fixed = panel.landmarks.getLists("score")
    assert list_views(moving) == BEFORE_VIEWS
    assert list_views(fixed) == list_views(panel.landmarks.errorLines.node) == AFTER_VIEWS
    click(panel.ui.uncertaintyBox)
    legend = slicer.modules.colors.logic().GetColorLegendDisplayNode(panel.nodes["uncertainty"])
    assert legend.GetTitleText() == "95% radius, mm"
    save_screenshot("BrainShift-landmarks")

    slices = slicer.app.layoutManager().sliceWidget("Red+").mrmlSliceNode()
    slices.JumpSliceByOffsetting(0, 0, 50)
    click_row(ui.errorTable, 0)
    assert abs(slices.GetSliceOffset() - pair.fixed[2]) < 0.1
    dragged = []
    drag_in_slice(
        "Red+", pair.fixed, pair.fixed + SHIFT, lambda: dragged.append(float(read_cells(ui.errorTable)[0][1]))
    )
    assert dragged[0] > pair.before_mm + 5

    click(panel.ui.offerButton)
    process_events()
    assert [row[1] for row in read_cells(ui.errorTable)].count("unplaced") == 10
    click_row(ui.errorTable, 3)
    click(ui.placeButton)
    assert "P2L" in ui.hintLabel.text and "in surgery" in ui.hintLabel.text
    click_in_slice("Red+", panel.landmarks.pairs[3].moving + np.array([0, -4, 0]))
    with answer_file_dialog(OUTPUT_DIRECTORY / "errors.csv"):
        click(ui.exportButton)
    rows = list(csv.DictReader((OUTPUT_DIRECTORY / "errors.csv").read_text().splitlines()))
    assert abs(float(rows[3]["before_mm"]) - 4) < 1.5 and rows[-1]["landmark"] == "Mean of 2"
    click_row(ui.errorTable, 1)
    click(ui.removeButton)
    process_events()
    assert len(panel.landmarks.pairs) == 10 and panel.landmarks.pairs[2].before_mm is not None


def reopen_and_rerun():
    panel = get_panel()
    reopen_scene(panel)
    assert panel.ui.leftButton.checked and panel.ui.uncertaintyBox.checked
    before = list_node_names()
    panel.ui.resectionLengthBox.value = 35
    assert "inputs have changed" in panel.ui.statusLabel.text and "passed" not in panel.ui.statusLabel.text
    assert not panel.ui.exportDicomButton.enabled and "run again" in panel.exportHintLabel.text
    run_job(panel)
    assert list_node_names() == before and "inputs have changed" not in panel.ui.statusLabel.text
    edited = panel.nodes["mask"]
    slicer.util.arrayFromVolume(edited)[:5] = 1
    slicer.util.arrayFromVolumeModified(edited)
    run_job(panel)
    assert slicer.util.arrayFromVolume(edited)[:5].all() and panel.nodes["mask"] is not edited


def interrupt_job():
    panel = get_panel()
    before, mask = list_node_ids(), compute_fingerprint(panel.nodes["mask"])
    panel.ui.resectionLengthBox.value = 60
    for message, interrupt in (
        ("Cancelled", lambda: click(panel.ui.cancelButton)),
        ("unexpectedly", lambda: os.kill(panel.runner.worker.pid, signal.SIGTERM)),
    ):
        click(panel.ui.runButton)
        wait_until(lambda: "Stripping" in panel.ui.statusLabel.text)
        interrupt()
        wait_until_idle(panel)
        assert message in panel.ui.statusLabel.text, panel.ui.statusLabel.text
        assert list_node_ids() == before and compute_fingerprint(panel.nodes["mask"]) == mask
    run_job(panel)
    assert compute_fingerprint(panel.nodes["mask"]) != mask
    click(panel.ui.runButton)
    scene.Clear()
    process_events()
    assert not panel.runner.is_busy and not slicer.util.getNodesByClass("vtkMRMLVolumeNode")


def switch_patient():
    panel = load_sample("BrainShift")
    click(panel.ui.rightButton)
    t1, parent = panel.ui.t1Selector.currentNode(), scene.AddNewNodeByClass("vtkMRMLTransformNode")
    parent.SetMatrixTransformToParent(slicer.util.vtkMatrixFromArray(np.eye(4) + np.eye(4, k=3) * 200))
    t1.SetAndObserveTransformNodeID(parent.GetID())
    run_job(panel)
    assert abs(panel.nodes["landmarks"].GetNthControlPointPosition(4)[0] - 200) < 3  # the aqueduct
    blank = slicer.util.addVolumeFromArray(np.zeros((99, 99, 99), np.int16), name="<b>Blank")
    panel.ui.t1Selector.setCurrentNode(blank)
    assert not panel.ui.rightButton.checked and not panel.ui.runButton.enabled and "side" in panel.ui.statusLabel.text
    click(panel.ui.leftButton)
    before = list_node_ids()
    click(panel.ui.runButton)
    wait_until_idle(panel)
    assert "is blank" in panel.ui.statusLabel.text and list_node_ids() == before
    assert panel.status.kind is StatusKind.REFUSED


def paint_resection(panel, position):
    click(panel.ui.drawButton)
    process_events()
    assert slicer.util.selectedModule() == "SegmentEditor"
    editor = slicer.util.getModuleWidget("SegmentEditor").editor
    editor.setActiveEffectByName("Paint")
    for name, value in (("BrushSphere", 1), ("BrushDiameterIsRelative", 0), ("BrushAbsoluteDiameter", 30)):
        editor.activeEffect().setCommonParameter(name, value)
    click_in_slice("Red", position)
    editor.setActiveEffect(None)
    assert_empty_log("not supported by vtkmSlice")  # Slicer's own brush causes it, if VTK is built with Viskores
    open_panel("BrainShift")


def draw_resection():
    scene.Clear()
    panel = load_sample("BrainShift")
    click(panel.ui.leftButton)
    targets = scene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode", "Plan")
    targets.AddControlPoint((-48, 20, 14), "Broca's area")
    panel.ui.targetsSelector.setCheckState(targets, qt.Qt.Checked)
    click(panel.ui.drawButton)
    open_panel("BrainShift")
    assert not panel.ui.runButton.enabled and "empty" in panel.ui.statusLabel.text
    paint_resection(panel, (-32, 28, 40))
    assert not panel.ui.resectionLengthBox.enabled and panel.bindings.read_values()["head_tilt_degrees"] is None
    panel.ui.headTiltBox.value = -20
    run_job(panel, "hemisphere shifts")
    assert np.allclose(slicer.util.arrayFromModelPoints(panel.nodes["before cavity"]).mean(0), (-32, 28, 40), atol=3)
    first_distance = float(read_cells(panel.ui.resultTable)[0][3])

    paint_resection(panel, (-38, 26, 33))
    assert "inputs have changed" in panel.ui.statusLabel.text
    lower_view = slicer.app.layoutManager().sliceWidget("Red+").mrmlSliceCompositeNode()
    assert lower_view.GetBackgroundVolumeID() == panel.nodes["shifted"].GetID()
    drawn = panel.ui.resectionSelector.currentNode().GetSegmentation()
    open_panel("SegmentEditor")
    drawn.SetSegmentIndex(drawn.AddEmptySegment("", "Other"), 0)
    open_panel("BrainShift")
    assert panel.ui.resectionSegmentBox.visible and panel.ui.resectionSegmentBox.currentText == "Resection"
    run_job(panel, "hemisphere shifts")
    assert float(read_cells(panel.ui.resultTable)[0][3]) < first_distance - 4
    save_screenshot("BrainShift-resection")
    reopen_scene(panel)
    assert panel.ui.resectionSegmentBox.currentText == "Resection" and panel.ui.headTiltBox.value == -20
    assert list_views(panel.nodes["after cavity"]) == AFTER_VIEWS


def pass_advanced_inputs():
    panel = get_panel()
    panel.ui.advancedButton.collapsed = False
    grid = Grid.from_centre((35, -25, 30), 50, 1)
    ultrasound = add_node(scene, Image(np.random.default_rng(0).uniform(1, 99, grid.shape), grid), "Ultrasound")
    panel.ui.ultrasoundSelector.setCurrentNode(ultrasound)
    panel.ui.lesionSelector.setCurrentNode(panel.ui.resectionSelector.currentNode())
    panel.ui.lesionSegmentBox.currentIndex = 1
    panel.ui.toleranceBox.value = 0.1
    values = panel.getParameterValues()
    assert values["ultrasound"] is ultrasound and values["lesion"].name == "Resection"
    run_job(panel, "tolerance")
    upper, lower = (slicer.app.layoutManager().sliceWidget(name).mrmlSliceCompositeNode() for name in ("Red", "Red+"))
    assert (upper.GetForegroundVolumeID(), lower.GetForegroundVolumeID()) == (None, ultrasound.GetID())
    save_screenshot("BrainShift-advanced")


def register_intraoperative_mri():
    scene.Clear()
    panel = load_sample("BrainShift")
    t1 = panel.ui.t1Selector.currentNode()
    intraop = slicer.modules.volumes.logic().CloneVolume(scene, t1, "Intraoperative T1")
    intraop.SetOrigin(np.add(t1.GetOrigin(), (30, -20, 100)))
    process_events()
    panel.ui.advancedButton.collapsed = False
    panel.ui.intraopSelector.setCurrentNode(intraop)
    click(panel.ui.leftButton)
    run_job(panel, "No resection cavity was found")
    assert "after cavity" not in panel.nodes
    assert np.allclose(
        panel.nodes["transform"].GetTransformToParent().TransformPoint(0, 0, 0), (30, -20, 100), atol=0.5
    )
    save_screenshot("BrainShift-intraop")


run_steps(
    compute_first_result,
    show_shifted_tract,
    open_report,
    show_resected_tract,
    place_landmarks,
    reopen_and_rerun,
    interrupt_job,
    switch_patient,
    draw_resection,
    pass_advanced_inputs,
    register_intraoperative_mri,
)
