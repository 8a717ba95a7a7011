"""ContourMap from an empty scene to an export and a reopened result, on separate phases, a sequence and one CT."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

import numpy as np
import pydicom
import qt
import slicer
from gui_driver import (
    OUTPUT_DIRECTORY,
    answer_file_dialog,
    assert_empty_log,
    assert_fits_panel,
    click,
    click_at,
    click_in_slice,
    click_row,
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

from tissueshift.core.affine import LPS_TO_RAS, apply_affine, make_affine
from tissueshift.scene.fingerprints import compute_fingerprint
from tissueshift.scene.reading import read_segmentation_node
from tissueshift.scene.sequences import find_browser, find_proxy

PHASES = ("ct_00", "ct_25", "ct_50")


def get_panel():
    return slicer.util.getModuleWidget("ContourMap")


def get_editor():
    return slicer.util.getModuleWidget("SegmentEditor").editor


def get_layer_volume(layer_name):
    logic = slicer.app.layoutManager().sliceWidget("Red").sliceLogic()
    return getattr(logic, f"Get{layer_name}Layer")().GetVolumeNode()


def read_segments(node):
    return {segment.name: segment for segment in read_segmentation_node(node).segments}


def get_tumour_centroid(node):
    return apply_affine(LPS_TO_RAS, read_segments(node)["Tumour"].centroid)


def read_volumes_ml(name):
    sequence = get_panel().nodes["sequence"]
    return [read_segments(sequence.GetNthDataNode(index))[name].volume_ml for index in range(len(PHASES))]


def read_review_states():
    return [row[-1] for row in read_cells(get_panel().ui.phaseTable)]


def get_chart():
    return slicer.app.layoutManager().plotWidget(0).plotView().chart()


def read_axis_labels():
    labels = get_chart().GetAxis(1).GetTickLabels()
    return tuple(map(labels.GetValue, range(labels.GetNumberOfValues())))


def choose_item(box, text):
    """Select an item of a combo box with the keyboard."""
    assert box.visible and box.enabled and box.findText(text) >= 0, (box.objectName, text)
    for key in (qt.Qt.Key_Home, *[qt.Qt.Key_Down] * box.count):
        if box.currentText != text:
            qt.QApplication.sendEvent(box, qt.QKeyEvent(qt.QEvent.KeyPress, key, qt.Qt.NoModifier))
    process_events()
    assert box.currentText == text


def toggle_row(table, name):
    row = [cells[0] for cells in read_cells(table)].index(name)
    click_at(table.viewport(), 10, table.rowViewportPosition(row) + table.rowHeight(row) / 2)
    process_events()
    return row


def toggle_section(button):
    click_at(button, 30, 8)
    process_events()


def select_phase(index):
    """Select the phase at `index` in the sequence browser, and return the contours that the views show."""
    sequence = get_panel().nodes["sequence"]
    find_browser(sequence).SetSelectedItemNumber(index)
    process_events()
    return find_proxy(sequence)


def assert_shows_ct(volume, name):
    assert np.array_equal(*map(slicer.util.arrayFromVolume, (volume, slicer.util.getNode(name))))


def assert_plays():
    heights_mm = []
    for index, name in enumerate(PHASES):
        contours = select_phase(index)
        assert_shows_ct(get_layer_volume("Background"), name)
        assert contours.GetDisplayVisibility() and get_panel().ui.phaseTable.currentRow() == index
        heights_mm.append(get_tumour_centroid(contours)[2])
    assert abs(heights_mm[0] - heights_mm[-1]) > 5


def paint_beside_tumour(offset):
    """Click with the Segment Editor's brush at `offset` in RAS mm from the tumour's centroid."""
    assert_empty_log()
    editor = get_editor()
    editor.setActiveEffectByName("Paint")
    for name, value in (("BrushSphere", 1), ("BrushDiameterIsRelative", 0), ("BrushAbsoluteDiameter", 18)):
        editor.activeEffect().setCommonParameter(name, value)
    click_in_slice("Green", get_tumour_centroid(editor.segmentationNode()) + offset)
    process_events(0.5)
    assert_empty_log("not supported by vtkmSlice")  # from Slicer's own preview of the brush stroke


def compute_first_result():
    panel = open_panel("ContourMap")
    assert not panel.ui.runButton.enabled and "Load" in panel.ui.statusLabel.text
    load_sample("ContourMap")
    run_job(panel)
    assert "torch" not in sys.modules and panel.nodes["volumes"].GetDisplayVisibility()
    assert panel.ui.structureBox.currentText == "Tumour" and "SI 1" in panel.ui.excursionLabel.text
    assert "corrected" in panel.ui.spreadButton.toolTip and "name" in panel.ui.approveButton.toolTip
    assert not panel.ui.spreadButton.enabled and not panel.ui.approveButton.enabled
    save_screenshot("ContourMap")
    assert_plays()
    assert_fits_panel(panel)
    assert read_axis_labels() == PHASES


def show_overlays():
    panel = get_panel()
    assert not get_layer_volume("Foreground")
    click(panel.ui.fusionBox)
    for index, name in enumerate(PHASES):
        select_phase(index)
        assert get_layer_volume("Foreground").GetParentTransformNode().GetName() == f"MR to {name}"
    assert not slicer.util.getNode("MR").GetParentTransformNode()
    save_screenshot("ContourMap-fusion")
    click(panel.ui.uncertaintyBox)
    click_row(panel.ui.phaseTable, 0)
    expected = slicer.util.arrayFromVolume(panel.nodes["uncertainty sequence"].GetNthDataNode(0))
    assert np.array_equal(slicer.util.arrayFromVolume(get_layer_volume("Foreground")), expected)
    assert not panel.ui.fusionBox.checked and "largest 95% radius" in panel.ui.doubtLabel.text
    centre = np.reshape(slicer.util.getNode("Largest uncertainty").GetPolyData().GetBounds(), (3, 2)).mean(1)
    assert 10 < np.linalg.norm(centre - get_tumour_centroid(find_proxy(panel.nodes["sequence"]))) < 20
    assert abs(slicer.app.layoutManager().sliceWidget("Red").mrmlSliceNode().GetSliceOffset() - centre[2]) < 2
    save_screenshot("ContourMap-uncertainty")
    click(panel.ui.uncertaintyBox)
    choose_item(panel.ui.backgroundBox, "MIP")
    assert get_layer_volume("Background") is panel.nodes["mip"] and not get_layer_volume("Foreground")
    assert not find_proxy(panel.nodes["sequence"]).GetDisplayVisibility() and not panel.ui.fusionBox.enabled
    open_panel("SegmentEditor")
    assert get_editor().segmentationNode() is panel.nodes["volumes"]
    assert get_editor().sourceVolumeNode() is get_layer_volume("Background") is panel.nodes["mip"]
    choose_item(open_panel("ContourMap").ui.backgroundBox, "Phases")


def plan_volumes_without_rerun():
    panel = get_panel()
    ui = panel.ui
    toggle_section(ui.motionButton)
    ui.marginBox.value = 3
    ui.marginsTable.cellWidget(toggle_row(ui.marginsTable, "Tumour"), 3).value = 9
    choose_item(ui.gateStartBox, "ct_25")
    choose_item(ui.gateStopBox, "ct_50")
    click(ui.addGateButton)
    wait_until(lambda: ui.exportDicomButton.enabled)
    rows = {name: list(map(float, cells)) for name, *cells in read_cells(ui.volumesTable)}
    assert list(rows) == [f"Tumour_{suffix}" for suffix in ("ITV", "PTV", "ITV_25-50", "PTV_25-50", "ITV_U95")], rows
    assert rows["Tumour_ITV_25-50"][3] < 0.7 * rows["Tumour_ITV"][3] and panel.status.kind.name == "OK"
    segments = read_segments(panel.nodes["volumes"])
    itv_size, ptv_size = (segments[name].mask.grid.size for name in ("Tumour_ITV", "Tumour_PTV"))
    growth_mm = (ptv_size - itv_size) * segments["Tumour_ITV"].mask.grid.spacing / 2
    assert 3 <= growth_mm[0] < 6 and growth_mm[2] >= 9 and "Liver_PRV" not in segments
    toggle_row(ui.volumesTable, "Tumour_ITV_U95")
    assert panel.nodes["volumes"].GetDisplayNode().GetSegmentVisibility(segments["Tumour_ITV_U95"].segment_id)
    toggle_row(ui.volumesTable, "Tumour_ITV_U95")
    assert_fits_panel(panel)
    save_screenshot("ContourMap-margins")
    toggle_section(ui.motionButton)


def approve_and_correct():
    panel, original = get_panel(), compute_fingerprint(slicer.util.getNode("Contours"))
    ui, tumour_ml, liver_ml = panel.ui, read_volumes_ml("Tumour"), read_volumes_ml("Liver")
    itv_ml = read_segments(panel.nodes["volumes"])["Tumour_ITV"].volume_ml
    ui.reviewerEdit.text = "Reviewer"
    for row in range(len(PHASES)):
        click_row(ui.phaseTable, row)
        click(ui.approveButton)
    assert read_review_states() == ["approved"] * 3

    contours = select_phase(0)
    open_panel("SegmentEditor")
    assert get_editor().segmentationNode() is contours and not slicer.util.getNode("Contours").GetDisplayVisibility()
    assert_shows_ct(get_editor().sourceVolumeNode(), "ct_00")
    get_editor().setSegmentationNode(slicer.util.getNode("Contours"))
    open_panel("ContourMap")
    click(ui.editButton)
    process_events()
    assert slicer.util.selectedModule() == "SegmentEditor" and get_editor().segmentationNode() is contours
    paint_beside_tumour((14, 0, 0))
    save_screenshot("ContourMap-editor")
    painted_ml = read_volumes_ml("Tumour")
    assert painted_ml[0] > tumour_ml[0] + 0.5 and painted_ml[1:] == tumour_ml[1:]
    select_phase(1)
    assert not slicer.util.findChild(get_editor(), "UndoButton").enabled  # it would bring the other phase's contours
    assert read_volumes_ml("Tumour") == painted_ml and read_volumes_ml("Liver") == liver_ml
    assert compute_fingerprint(slicer.util.getNode("Contours")) == original
    assert read_segments(panel.nodes["volumes"])["Tumour_ITV"].volume_ml > itv_ml + 0.5

    open_panel("ContourMap")
    assert read_review_states() == ["corrected", "approved", "approved"] and not ui.spreadButton.enabled
    click_row(ui.phaseTable, 0)
    click(ui.spreadButton)
    wait_until_idle(panel)
    assert read_review_states() == ["corrected", "spread", "spread"], panel.status
    assert np.allclose(read_volumes_ml("Tumour"), painted_ml[0], rtol=0.05) and "torch" not in sys.modules
    save_screenshot("ContourMap-corrected")


def rerun_with_correction_and_landmark():
    panel = get_panel()
    ui, landmarks, earlier = panel.ui, panel.landmarks.ui, panel.nodes["sequence"]
    corrected_ml = read_volumes_ml("Tumour")
    click(ui.approveButton)
    spleen = read_segments(slicer.util.getNode("Contours"))["Spleen"].centroid
    expected = apply_affine(LPS_TO_RAS, read_segments(select_phase(2))["Spleen"].centroid) + np.array([0, 0, 4])
    toggle_section(landmarks.landmarksButton)
    click(landmarks.fitButton)
    click(landmarks.placeButton)
    assert slicer.util.getNode("Contours").GetDisplayVisibility() and "on the MR" in landmarks.hintLabel.text
    click_in_slice("Green", apply_affine(LPS_TO_RAS, spleen))
    assert not slicer.util.getNode("Contours").GetDisplayVisibility() and "on the CT" in landmarks.hintLabel.text
    click_in_slice("Green", expected)
    assert "inputs have changed" in ui.statusLabel.text and not ui.exportDicomButton.enabled
    ui.midPositionBox.checked = True
    run_job(panel, "corrections on ct_00 were kept")
    assert panel.landmarks.pairs[0].after_mm < 3 and earlier.GetScene() and panel.nodes["sequence"] is not earlier
    assert read_review_states() == ["corrected", "spread", "spread"] and read_volumes_ml("Tumour") == corrected_ml
    assert [float(row[3]) > 0 for row in read_cells(ui.phaseTable)] == [False, True, True]
    toggle_section(landmarks.landmarksButton)
    choose_item(ui.backgroundBox, "Mid-position CT")
    assert panel.nodes["mid-position contours"].GetDisplayVisibility()
    save_screenshot("ContourMap-mid-position")


def reopen_and_export():
    panel = get_panel()
    click_row(panel.ui.phaseTable, 2)
    click(panel.ui.approveButton)
    click(panel.ui.fusionBox)
    cells = read_cells(panel.ui.phaseTable)
    reopen_scene(panel, is_edited=True)
    assert read_cells(panel.ui.phaseTable) == cells and get_layer_volume("Foreground").GetParentTransformNode()
    assert_plays()
    assert read_axis_labels() == PHASES and get_chart().GetNumberOfPlots() == 5
    click(panel.ui.fusionBox)
    for button in (panel.ui.exportDicomButton, panel.ui.saveButton):
        with answer_file_dialog(OUTPUT_DIRECTORY):
            click(button)
        wait_until_idle(panel)
        assert "TissueShift-" in panel.status.confirmation, panel.status
    files = {path.stem: pydicom.dcmread(path) for path in OUTPUT_DIRECTORY.glob("TissueShift-1/RS_*.dcm")}
    assert [files[f"RS_{name}"].ApprovalStatus for name in PHASES] == ["UNAPPROVED", "UNAPPROVED", "APPROVED"]
    assert files["RS_ct_50"].ReviewerName == "Reviewer" and "RS_MidP" in files
    assert "Tumour_PTV_25-50" in [roi.ROIName for roi in files["RS_ITV"].StructureSetROISequence]
    assert (OUTPUT_DIRECTORY / "TissueShift-2/report.html").is_file()
    select_phase(1).GetSegmentation().RemoveSegment("Segment_2")
    process_events(0.5)
    assert "has no contour on ct_25" in panel.ui.statusLabel.text and "mid-position" in panel.ui.statusLabel.text


def start_from_transform_on_one_ct():
    scene.Clear()
    panel = load_sample("ContourMap")
    ui, matrix = panel.ui, make_affine(offset=(25, -40, -120))  # roughly aligns the sample's MR, in RAS mm
    transform = scene.AddNewNodeByClass("vtkMRMLLinearTransformNode", "Approved alignment")
    slicer.util.updateTransformMatrixFromArray(transform, matrix)
    marker = scene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode", "Marker")
    marker.AddControlPoint(position := get_tumour_centroid(slicer.util.getNode("Contours")))
    for name in PHASES[:2]:
        ui.ctSelector.setCheckState(slicer.util.getNode(name), qt.Qt.Unchecked)
    for button in (ui.structuresButton, ui.alignmentButton):
        toggle_section(button)
    toggle_row(ui.structuresTable, "Spleen")
    ui.carrySelector.setCheckState(marker, qt.Qt.Checked)
    choose_item(ui.startBox, "Use a transform")
    assert not ui.runButton.enabled and "transform" in ui.statusLabel.text
    ui.initialTransformSelector.setCurrentNode(transform)
    choose_item(ui.roiStructureBox, "Liver")
    assert_fits_panel(panel)
    save_screenshot("ContourMap-options")
    ui.methodBox.currentText = "rigid"
    run_job(panel, "")
    contours, expected = panel.nodes["contours ct_50"], apply_affine(matrix, position)
    assert contours.GetDisplayVisibility() and "Spleen" not in read_segments(contours) and not ui.player.visible
    assert np.linalg.norm(get_tumour_centroid(contours) - expected) < 1
    assert np.allclose(panel.nodes["carried 1 ct_50"].GetNthControlPointPosition(0), expected, atol=0.1)
    assert not ui.addGateButton.enabled and "4D-CT" in ui.addGateButton.toolTip
    reopen_scene(panel)
    assert panel.choices.listChosenNames() == ["Liver", "Right kidney", "Left kidney", "Tumour"]
    assert ui.roiStructureBox.currentText == "Liver"
    for button in (ui.structuresButton, ui.alignmentButton):
        toggle_section(button)


def map_from_phase_of_sequence():
    panel = get_panel()
    ui, drawn = panel.ui, panel.nodes["contours ct_50"]
    contours = scene.AddNewNodeByClass("vtkMRMLSegmentationNode", "Drawn on the CT")
    contours.GetSegmentation().DeepCopy(drawn.GetSegmentation())
    contours.CreateDefaultDisplayNodes()
    sequence = scene.AddNewNodeByClass("vtkMRMLSequenceNode", "4D")
    for value, name in zip(("0", "25", "50"), PHASES, strict=True):
        sequence.SetDataNodeAtValue(slicer.util.getNode(name), value)
    browser = scene.AddNewNodeByClass("vtkMRMLSequenceBrowserNode")
    browser.SetAndObserveMasterSequenceNodeID(sequence.GetID())
    before, proxy = compute_fingerprint(sequence), browser.GetProxyNode(sequence)
    ui.mrSelector.setCurrentNode(proxy)
    ui.contoursSelector.setCurrentNode(contours)
    ui.ctSelector.setCheckState(proxy, qt.Qt.Checked)
    assert not ui.runButton.enabled and "Choose the phase" in ui.statusLabel.text
    choose_item(ui.drawnOnBox, "4D 50")
    marker = scene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode", "Clip")
    marker.AddControlPoint(get_tumour_centroid(contours))
    ui.carrySelector.setCheckState(marker, qt.Qt.Checked)
    ui.methodBox.currentText = "rigid"
    run_job(panel, "propagated from 4D 50")
    count, ui.methodBox.currentText = len(list_node_names()), "refined"
    run_job(panel, "propagated from 4D 50")
    assert_plays()
    assert find_browser(panel.nodes["sequence"]) is browser and len(list_node_names()) == count
    assert compute_fingerprint(sequence) == before and not drawn.GetDisplayVisibility()
    centroid = get_tumour_centroid(select_phase(0))
    assert np.linalg.norm(find_proxy(panel.nodes["carried 1"]).GetNthControlPointPosition(0) - centroid) < 2
    reopen_scene(panel)


run_steps(
    compute_first_result,
    show_overlays,
    plan_volumes_without_rerun,
    approve_and_correct,
    rerun_with_correction_and_landmark,
    reopen_and_export,
    start_from_transform_on_one_ct,
    map_from_phase_of_sequence,
)
