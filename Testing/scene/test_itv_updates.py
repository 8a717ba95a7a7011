"""The planning volumes follow edits of the phases' contours and of the margins, without a panel."""

import numpy as np
import pytest

pytest.importorskip("slicer")

import slicer

from contour_scenes import PAINTED, make_mask, paint, publish_result, read_masks, reopen_scene, show_phase
from tissueshift.core.errors import InputError
from tissueshift.scene.contour_corrections import has_edits_since_run, list_corrections
from tissueshift.scene.contour_structures import list_missing_phases
from tissueshift.scene.itv import BACKUP_ROLE, set_volume_settings, update_itv
from tissueshift.scene.reading import read_segmentation_node
from tissueshift.scene.sequences import find_browser
from tissueshift.scene.writing import add_node

pytestmark = pytest.mark.mrml

both_layouts = pytest.mark.parametrize("as_sequence", [False, True])


@both_layouts
@pytest.mark.parametrize("reopen", [False, True])
def test_painting_and_erasing_on_one_phase_update_the_itv(scene, tmp_path, as_sequence, reopen):
    result = publish_result(scene, as_sequence)
    if reopen:
        reopen_scene(scene, tmp_path / "scene.mrb")
    before = read_masks(result.nodes["itv"])
    show_phase(result, 1)
    assert not has_edits_since_run(result) and not result.is_edited()
    paint(show_phase(result, 1), "gtv", PAINTED)
    after = read_masks(result.nodes["itv"])
    assert list(after) == ["GTV", "Liver"] and has_edits_since_run(result)
    assert np.array_equal(after["GTV"], make_mask(np.s_[4:9, 4:7, 4:7], PAINTED))
    assert np.array_equal(after["Liver"], before["Liver"])
    paint(show_phase(result, 0), "gtv", np.s_[6:7, 4:7, 4:7], "MODE_REPLACE")
    reopen_scene(scene, tmp_path / "edited.mrb")
    assert np.array_equal(read_masks(result.nodes["itv"])["GTV"], make_mask(np.s_[6:9, 4:7, 4:7], PAINTED))
    assert read_segmentation_node(result.nodes["itv"]).segments[0].interpreted_type == "GTV"
    assert BACKUP_ROLE not in result.nodes


def test_the_margin_is_added_to_an_edit_and_to_the_closed_surface(scene):
    result = publish_result(scene, False, margin_mm=2.0)
    itv = result.nodes["itv"]
    itv.CreateClosedSurfaceRepresentation()
    top_mm = itv.GetClosedSurfaceInternalRepresentation("gtv").GetBounds()[5]
    paint(show_phase(result, 0), "gtv", PAINTED)
    assert np.array_equal(read_masks(itv)["GTV"], make_mask(np.s_[3:10, 3:8, 3:8], np.s_[14:18, 15:19, 17:21]))
    assert itv.GetClosedSurfaceInternalRepresentation("gtv").GetBounds()[5] == pytest.approx(top_mm + 16, abs=2)


@both_layouts
def test_added_renamed_and_removed_segments_update_the_itv(scene, as_sequence):
    result = publish_result(scene, as_sequence)
    itv, regions = result.nodes["itv"], (PAINTED, np.s_[1:2, 1:2, 20:22])
    for index, region in enumerate(regions):
        node = show_phase(result, index)
        paint(node, node.GetSegmentation().AddEmptySegment(f"arbitrary {index}", "Node"), region)
        assert list_missing_phases(result) == ({} if index else {"Node": ["50%"]})
    assert np.array_equal(read_masks(itv)["Node"], make_mask(*regions))

    show_phase(result, 1).GetSegmentation().GetSegment("gtv").SetName("GTV_1")
    assert list(read_masks(itv)) == ["GTV_1", "Liver", "Node"]
    assert np.array_equal(read_masks(itv)["GTV_1"], make_mask(np.s_[4:9, 4:7, 4:7]))

    show_phase(result, 0).GetSegmentation().RemoveSegment("liver")
    assert np.array_equal(read_masks(itv)["Liver"], make_mask(np.s_[5:11, 10:14, 3:9]))
    assert list_missing_phases(result) == {"Liver": ["0%"]}
    show_phase(result, 1).GetSegmentation().RemoveSegment("liver")
    assert list(read_masks(itv)) == ["GTV_1", "Node"]


def test_a_transform_on_one_phase_updates_the_itv(scene):
    result, parent = publish_result(scene, False), scene.AddNewNodeByClass("vtkMRMLTransformNode")
    parent.SetMatrixTransformToParent(slicer.util.vtkMatrixFromArray(np.eye(4) + np.diag([0, 0, 4.0], 1)))
    show_phase(result, 1).SetAndObserveTransformNodeID(parent.GetID())
    expected = make_mask(np.s_[4:7, 4:7, 4:7], np.s_[8:11, 4:7, 4:7])
    assert np.array_equal(read_masks(result.nodes["itv"])["GTV"], expected)


def test_an_edit_of_the_itv_itself_is_not_lost(scene):
    result, own_region = publish_result(scene, False), np.s_[0:1, 0:2, 0:2]
    itv = result.nodes["itv"]
    paint(itv, "gtv", own_region)
    paint(show_phase(result, 0), "liver", PAINTED)
    assert read_masks(itv)["GTV"][own_region].all() and BACKUP_ROLE not in result.nodes
    paint(show_phase(result, 0), "gtv", PAINTED)
    assert read_masks(itv)["GTV"][PAINTED].all() and read_masks(result.nodes[BACKUP_ROLE])["GTV"][own_region].all()


def test_deleted_volumes_are_recreated_for_an_export(scene):
    result = publish_result(scene, True, margin_mm=2.0)
    expected = read_masks(result.nodes["volumes"])
    for role in ("itv", "volumes"):
        scene.RemoveNode(result.nodes[role])
    update_itv(result, recreate=True)
    np.testing.assert_equal(read_masks(result.nodes["volumes"]), expected)


@both_layouts
def test_margins_and_gating_windows_change_without_a_rerun(scene, tmp_path, as_sequence):
    result = publish_result(scene, as_sequence)
    set_volume_settings(result, 0, ["GTV=2,0,4"], ["50%"])
    reopen_scene(scene, tmp_path / "scene.mrb")
    masks = read_masks(volumes := result.nodes["volumes"])
    assert list(masks) == ["GTV_ITV", "GTV_PTV", "GTV_ITV_50", "GTV_PTV_50", "GTV_ITV_U95", "Liver_ITV"]
    assert np.array_equal(masks["GTV_PTV"], make_mask(np.s_[2:11, 4:7, 3:8])) and not result.is_edited()
    assert np.array_equal(masks["GTV_ITV_50"], make_mask(np.s_[6:9, 4:7, 4:7]))
    with pytest.raises(InputError, match="contains no phase"):
        set_volume_settings(result, 0, [], ["10-20%"])
    show_phase(result, 0).GetSegmentation().GetSegment("gtv").SetName("GTVp")
    paint(show_phase(result, 0), "gtv", PAINTED)
    masks = read_masks(volumes)
    assert masks["GTVp_PTV"][13:19, 16:18, 18:20].all() and not masks["GTVp_PTV_50"][PAINTED].any()
    set_volume_settings(result, 0)
    assert list(read_masks(volumes)) == ["GTVp_ITV", "GTVp_ITV_U95", "Liver_ITV"]


def test_the_margin_goes_around_an_itv_that_was_edited(scene):
    result = publish_result(scene, False, margin_mm=2.0)
    paint(volumes := result.nodes["volumes"], "gtv", PAINTED)
    assert read_masks(volumes)["GTV_PTV"][14:18, 15:19, 17:21].all()
    set_volume_settings(result, 0, ["4,0,0"])
    masks = read_masks(volumes)
    assert np.array_equal(masks["GTV_PTV"], make_mask(np.s_[4:9, 4:7, 2:9], np.s_[15:17, 16:18, 16:22]))
    assert masks["GTV_ITV"][PAINTED].all() and BACKUP_ROLE not in result.nodes


@pytest.mark.parametrize(("as_sequence", "has_report"), [(True, True), (False, False)])
def test_an_outdated_itv_in_a_scene_of_an_earlier_version_is_updated(scene, tmp_path, as_sequence, has_report):
    result = publish_result(scene, as_sequence, margin_mm=2.0, is_released_format=True)
    if has_report:
        result.register_node(add_node(scene, "<tr><th>margin (mm)</th><td>2.0</td></tr>", "report"), "report")
        (browser := find_browser(result.nodes["sequence"])).SetSelectedItemNumber(1)
        paint(browser.GetProxyNode(result.nodes["sequence"]), "gtv", PAINTED)
    else:  # that version's margin held the voxels whose centres were within it
        paint(itv := result.nodes["itv"], "liver", np.s_[2:11, 10:14, 3:9], "MODE_REPLACE")
        itv.RemoveAttribute("TissueShift.Fingerprint")
        paint(result.nodes["contours 50%"], "gtv", PAINTED)
    assert not read_masks(result.nodes["itv"])["GTV"][PAINTED].any()
    reopen_scene(scene, tmp_path / "scene.mrb")
    masks, expected = read_masks(result.nodes["itv"]), make_mask(np.s_[3:10, 3:8, 3:8], np.s_[14:18, 15:19, 17:21])
    assert np.array_equal(masks["GTV"], expected) and np.array_equal(masks["Liver"], make_mask(np.s_[2:12, 9:15, 2:10]))
    assert {phase: [item.name for item in items] for phase, items in list_corrections(result).items()} == {
        "50%": ["GTV"]
    }
    set_volume_settings(result, 2.0)
    assert np.array_equal(read_masks(result.nodes["volumes"])["GTV_PTV"], expected)
