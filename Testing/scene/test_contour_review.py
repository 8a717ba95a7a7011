"""Correcting, spreading, approving and exporting the contours of a phase, without a panel."""

import numpy as np
import pytest

pytest.importorskip("slicer")

from contour_scenes import GRID, PAINTED, make_mask, paint, publish_result, read_masks, reopen_scene, show_phase
from tissueshift.core.errors import InputError
from tissueshift.io.segmentations import read_segmentation
from tissueshift.scene.contour_approval import approve_phase, read_approvals, withdraw_approval
from tissueshift.scene.contour_corrections import (
    copy_corrections,
    create_transfer_request,
    has_edits_since_run,
    list_corrections,
    read_guiding_options,
    write_transferred_contours,
)
from tissueshift.scene.contour_editing import (
    find_phase_to_edit,
    get_editor_node,
    select_for_editing,
    select_projection_for_editing,
)
from tissueshift.scene.contour_export import check_contour_export, create_export_request
from tissueshift.scene.contour_measures import locate_largest_uncertainty, measure_structure
from tissueshift.scene.contour_phases import list_input_cts, list_phases
from tissueshift.scene.contour_structures import list_structures
from tissueshift.scene.saving import save_result_nodes
from tissueshift.worker.contour import transfer_to_phases

pytestmark = pytest.mark.mrml

BULGE = np.s_[4:7, 4:7, 7:10]  # beside the tumour of the first phase
both_layouts = pytest.mark.parametrize("as_sequence", [False, True])


def list_corrected_names(result, include_spread=False):
    return {phase: [item.name for item in items] for phase, items in list_corrections(result, include_spread).items()}


def spread_phase(result, index):
    request = create_transfer_request(result, list_phases(result)[index])
    write_transferred_contours(result, transfer_to_phases(request))


@both_layouts
def test_a_correction_is_spread_with_the_motion_and_never_replaces_another(scene, tmp_path, as_sequence):
    result = publish_result(scene, as_sequence)
    with pytest.raises(InputError, match="No contour has been corrected on 0%"):
        spread_phase(result, 0)
    node = show_phase(result, 0)
    paint(node, "gtv", BULGE)
    paint(node, "liver", PAINTED)
    paint(node, node.GetSegmentation().AddEmptySegment("", "Node"), np.s_[10:13, 17:20, 10:13])
    paint(show_phase(result, 1), "liver", np.s_[1:2, 1:2, 1:2])
    own_liver = read_masks(show_phase(result, 1))["Liver"]
    spread_phase(result, 0)
    reopen_scene(scene, tmp_path / "scene.mrb")
    masks = read_masks(show_phase(result, 1))
    assert np.array_equal(masks["GTV"], make_mask(np.s_[6:9, 4:7, 4:10])) and np.array_equal(masks["Liver"], own_liver)
    assert np.array_equal(masks["Node"], make_mask(np.s_[12:15, 17:20, 10:13]))
    assert np.array_equal(read_masks(result.nodes["volumes"])["GTV_ITV"], make_mask(np.s_[4:9, 4:7, 4:10]))
    assert list_corrected_names(result) == {"0%": ["GTV", "Liver", "Node"], "50%": ["Liver"]}


@both_layouts
def test_corrections_guide_a_rerun_and_outlast_it(scene, as_sequence):
    first = publish_result(scene, as_sequence)
    node = show_phase(first, 0)
    paint(node, "gtv", BULGE)
    paint(node, node.GetSegmentation().AddEmptySegment("", "Node"), PAINTED)
    node.GetSegmentation().GetSegment("gtv").SetName("Renamed")
    spread_phase(first, 0)
    options = read_guiding_options(first, ["GTV", "Liver"], cts := list_input_cts(first))
    assert [[segment.name for segment in item.segments] for item in options["corrections"].values()] == [["GTV"]] * 2
    assert options["spread_names"] == {"0%": [], "50%": ["GTV"]}
    assert list(read_guiding_options(first, ["GTV"], cts[1:])["corrections"]) == ["50%"]
    second = publish_result(scene, as_sequence, cts=cts)
    copy_corrections(first, second, were_guiding=True)
    for index in (0, 1):
        np.testing.assert_equal(read_masks(show_phase(second, index)), read_masks(show_phase(first, index)))
    assert list_corrected_names(second) == {"0%": ["Renamed", "Node"]}
    assert second.is_edited() and not has_edits_since_run(second)
    other_patient = publish_result(scene, as_sequence)
    copy_corrections(second, other_patient, were_guiding=True)
    assert not list_corrections(other_patient, include_spread=True)


@both_layouts
def test_an_approval_is_saved_and_exported_until_its_phase_is_edited(scene, tmp_path, as_sequence):
    result = publish_result(scene, as_sequence)
    for phase in list_phases(result):
        approve_phase(result, phase, " Reviewer ")
    reopen_scene(scene, tmp_path / "scene.mrb")
    assert [approval.reviewer for approval in read_approvals(result).values()] == ["Reviewer"] * 2
    paint(show_phase(result, 0), "gtv", BULGE)
    request = create_export_request(result, tmp_path / "export", None)
    assert [(bool(item.approval), item.is_edited) for item in request.phases.values()] == [(False, True), (True, False)]
    assert request.mr is request.phases["0%"].ct and request.volumes.segments[0].name == "GTV_ITV"
    paint(show_phase(result, 0), "gtv", np.s_[4:7, 4:7, 4:7], "MODE_REPLACE")
    assert list(read_approvals(result)) == ["50%"] and not list_corrections(result)
    withdraw_approval(result, list_phases(result)[1])
    assert not read_approvals(result)
    scene.RemoveNode(result.nodes["transform 0%"])
    with pytest.raises(InputError, match="have been deleted"):
        check_contour_export(result)


def test_a_saved_result_has_a_file_for_each_phase_with_its_correction(scene, tmp_path):
    result = publish_result(scene, True)
    paint(show_phase(result, 0), "gtv", BULGE)
    save_result_nodes(result, tmp_path / "saved")
    for path, expected in (("sequence/0%", np.s_[4:7, 4:7, 4:10]), ("sequence/50%", np.s_[6:9, 4:7, 4:7])):
        saved = read_segmentation(tmp_path / f"saved/{path}.seg.nrrd").resample(GRID)
        assert np.array_equal(saved.segments[0].to_array(GRID), make_mask(expected))
    assert read_segmentation(tmp_path / "saved/volumes.seg.nrrd").segments[0].name == "GTV_ITV"


@pytest.mark.parametrize("reviewer", ["", " ", "A\\B", "A" * 65])
def test_an_approval_needs_a_name_that_dicom_can_store(scene, reviewer):
    result = publish_result(scene, False)
    with pytest.raises(InputError, match="reviewer's name"):
        approve_phase(result, list_phases(result)[0], reviewer)


def test_the_table_follows_an_edit_and_locates_the_largest_radius(scene):
    result = publish_result(scene, True)
    before = measure_structure(result, list_structures(result)[0])["0%"]
    assert (before.volume_ml, before.shift_mm, before.uncertainty_mm) == pytest.approx((0.216, 4, 3))
    paint(show_phase(result, 0), "gtv", BULGE)
    after = measure_structure(result, tumour := list_structures(result)[0])["0%"]
    assert (after.volume_ml, after.shift_mm) == pytest.approx((0.432, 5))
    position, radius_mm = locate_largest_uncertainty(tumour, list_phases(result)[0])
    assert (GRID.to_index(position)[0], radius_mm) == pytest.approx((9, 2 + 4 * 9 / 23), abs=1e-3)


def test_the_segment_editor_gets_the_shown_phase_unless_it_holds_a_visible_node(scene):
    result = publish_result(scene, False)
    original, cts = scene.AddNewNodeByClass("vtkMRMLSegmentationNode"), list_input_cts(result)
    original.CreateDefaultDisplayNodes()
    (editor := get_editor_node(scene)).SetAndObserveSegmentationNode(original)
    show_phase(result, 1)
    assert find_phase_to_edit(scene, cts[0]) is None
    original.SetDisplayVisibility(False)
    select_for_editing(*find_phase_to_edit(scene, cts[0]))
    assert editor.GetSegmentationNode() is result.nodes["contours 0%"] and editor.GetSourceVolumeNode() is cts[0]
    assert editor.GetOverwriteMode() == editor.OverwriteNone
    mip = result.register_node(scene.AddNewNodeByClass(cts[0].GetClassName()), "mip")
    select_projection_for_editing(result, "mip")
    assert editor.GetSegmentationNode() is result.nodes["volumes"] and editor.GetSourceVolumeNode() is mip
