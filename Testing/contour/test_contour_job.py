"""ContourMap on a generated abdomen whose true contours are known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

from geometry import compute_mask_centroid
from tissueshift.contour import DIRECT_NETWORK, MULTIMODAL_NETWORK, TEMPORAL_NETWORK
from tissueshift.contour.job import map_contours
from tissueshift.contour.motion import build_motion_rows
from tissueshift.contour.nodes import list_nodes
from tissueshift.core.affine import make_affine
from tissueshift.core.errors import InputError
from tissueshift.core.image import Image
from tissueshift.core.metrics import compute_dice, compute_point_distances
from tissueshift.core.segmentation import Segmentation
from tissueshift.registration import ERROR_NETWORK
from tissueshift.runtime.models import load_bundled_model


@pytest.fixture
def result(mapped_abdomen):
    return mapped_abdomen


def compute_liver_dice(abdomen, result, phase):
    truth = abdomen.true_contours[phase]
    return compute_dice(
        *(contours.segments[0].to_array(truth.grid) for contours in (result.phases[phase].contours, truth))
    )


def test_contours_are_propagated_accurately_to_every_phase(abdomen, result):
    assert (result.reference, result.record.findings) == ("ct_50", [])
    assert set(result.record.models) == {MULTIMODAL_NETWORK, TEMPORAL_NETWORK, ERROR_NETWORK}
    for phase, truth in abdomen.true_contours.items():
        assert compute_liver_dice(abdomen, result, phase) > 0.95
        actual, expected = result.phases[phase].contours.segments[4], truth.segments[4]
        assert (actual.name, actual.value, actual.colour) == (expected.name, expected.value, expected.colour)
        assert (
            np.linalg.norm(
                np.subtract(
                    *(compute_mask_centroid(segment.mask.array, segment.mask.grid) for segment in (actual, expected))
                )
            )
            < 3
        )


@pytest.mark.parametrize(
    ("method", "models"), [("pipeline", {MULTIMODAL_NETWORK, TEMPORAL_NETWORK}), ("direct", {DIRECT_NETWORK})]
)
def test_the_networks_alone_improve_on_the_rigid_alignment(abdomen, method, models):
    rigid, learned = (
        map_contours(abdomen.mr, abdomen.contours, abdomen.phases, method=name) for name in ("rigid", method)
    )
    assert compute_liver_dice(abdomen, learned, "ct_00") > compute_liver_dice(abdomen, rigid, "ct_00") + 0.03
    assert set(learned.record.models) == {*models, ERROR_NETWORK}


def test_the_tumour_keeps_its_volume_and_its_trajectory_is_reported(abdomen, result):
    rows = [row for row in build_motion_rows(result.record.metrics) if row["structure"] == "Tumour"]
    reference_centroid = abdomen.true_contours["ct_50"].segments[4].centroid
    for row, (phase, truth) in zip(rows, abdomen.true_contours.items(), strict=True):
        assert row["phase"] == phase
        assert abs(row["volume_change_percent"]) < 10
        assert [row[f"shift_{axis}_mm"] for axis in "lps"] == pytest.approx(
            truth.segments[4].centroid - reference_centroid, abs=1.5
        )
        assert result.phases[phase].transform.field.folded_share() == 0


def test_an_mr_taken_at_inhale_can_be_registered_to_that_phase(abdomen):
    result = map_contours(abdomen.mr, abdomen.contours, abdomen.phases, reference="ct_00")
    assert list(result.record.metrics["matches"]) == ["the MR and ct_00", "ct_25 and ct_00", "ct_50 and ct_00"]
    assert compute_liver_dice(abdomen, result, "ct_50") > 0.94


def test_the_border_of_a_masked_mr_background_is_not_matched_to_the_skin(abdomen, result):
    body = ndimage.binary_fill_holes(abdomen.mr.array > 0.25 * abdomen.mr.array.mean(), axes=(1, 2))
    halo = ndimage.distance_transform_edt(~body, abdomen.mr.grid.spacing[::-1]) < 12
    mr = Image(np.where(body, abdomen.mr.array, halo * 0.04 * abdomen.mr.array[body].mean()), abdomen.mr.grid)
    transform = map_contours(mr, abdomen.contours, {"ct_50": abdomen.phases["ct_50"]}).phases["ct_50"].transform
    skin = mr.grid.to_world(np.argwhere(body & ~ndimage.binary_erosion(body, border_value=1))[::50, ::-1])
    assert (
        np.median(compute_point_distances(transform.to_fixed(skin), result.phases["ct_50"].transform.to_fixed(skin)))
        < 1.5
    )


def test_truncation_by_the_mr_is_a_finding_for_a_target_and_a_note_for_an_organ(abdomen):
    lower_grid = abdomen.mr.grid.window((0, 0, 0), abdomen.mr.grid.size - (0, 0, 32))
    record = map_contours(
        Image(abdomen.mr.array[:-32], lower_grid), abdomen.contours.resample(lower_grid), abdomen.phases
    ).record
    assert any("'Liver' reaches the edge of the MR" in note for note in record.notes)
    assert not any("Liver" in finding for finding in record.findings)
    liver = abdomen.contours.resample(lower_grid).segments[0]
    target = Segmentation((replace(liver, name="GTV"),), lower_grid)
    record = map_contours(Image(abdomen.mr.array[:-32], lower_grid), target, {"ct": abdomen.phases["ct_50"]}).record
    assert any("'GTV' reaches the edge of the MR" in finding for finding in record.findings)


def test_the_itv_is_the_union_of_the_phases(result):
    grid = result.itv.grid
    tumours = [phase.contours.segments[4].to_array(grid) for phase in result.phases.values()]
    assert np.array_equal(result.itv.segments[4].to_array(grid), np.any(tumours, 0))
    assert result.itv.segments[4].volume_ml > 1.2 * result.phases["ct_50"].contours.segments[4].volume_ml


def test_an_organ_truncated_by_the_ct_is_a_note(abdomen):
    ct = abdomen.phases["ct_50"]
    upper = Image(ct.array[24:], ct.grid.window((0, 0, 24), ct.grid.size))
    record = map_contours(abdomen.mr, abdomen.contours, {"upper": upper}).record
    assert any("'Right kidney' lies outside the CT upper" in note for note in record.notes)
    assert not any("kidney" in finding for finding in record.findings)


def test_contours_drawn_on_the_ct_are_a_finding(abdomen):
    mr_at_origin = Image(abdomen.mr.array, abdomen.mr.grid.apply_affine(make_affine(offset=-abdomen.mr.grid.centre)))
    record = map_contours(mr_at_origin, abdomen.true_contours["ct_50"], abdomen.phases, method="rigid").record
    assert any("drawn on the MR" in finding for finding in record.findings)


def test_inconsistent_inputs_are_refused(abdomen):
    mr, contours, phases = abdomen.mr, abdomen.contours, abdomen.phases
    translation = make_affine(offset=(0, 0, 900))
    for inputs, message in [
        ((Image(mr.array, mr.grid.apply_affine(translation)), contours, phases), "outside the MR"),
        ((mr, Segmentation((), contours.grid), phases), "empty"),
        ((mr, contours, {"swapped": mr}), "Hounsfield"),
        (
            (
                mr,
                contours,
                {**phases, "other": Image(phases["ct_00"].array, phases["ct_00"].grid.apply_affine(translation))},
            ),
            "one 4D-CT",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            map_contours(*inputs)
    for margin in (-1, 51, np.nan):
        with pytest.raises(InputError, match="margin"):
            map_contours(mr, contours, phases, margin_mm=margin)


@pytest.mark.parametrize("name", [DIRECT_NETWORK, MULTIMODAL_NETWORK, TEMPORAL_NETWORK])
def test_the_networks_accept_any_size(name):
    assert load_bundled_model(name, torch.device("cpu")).network(torch.rand(2, 3, 16, 48, 32)).shape == (
        2,
        3,
        8,
        24,
        16,
    )


def test_phase_names_that_are_not_valid_file_names_get_distinct_directories(abdomen, tmp_path):
    phases = {"a/b": abdomen.phases["ct_50"], "a\\b": abdomen.phases["ct_00"]}
    result = map_contours(abdomen.mr, abdomen.contours, phases, method="rigid", reference="a/b")
    result.save(tmp_path / "out")
    assert len(list(tmp_path.glob("out/phases/*/contours.seg.nrrd"))) == 2
    assert len(list(tmp_path.glob("out/phases/*/uncertainty.nrrd"))) == 2
    assert all((tmp_path / "out" / name).is_file() for name in ("itv.seg.nrrd", "average_ct.nrrd", "motion.csv"))


@pytest.mark.parametrize("use_sequences", [False, True])
def test_the_contours_are_one_node_for_each_phase_or_one_sequence(result, use_sequences):
    nodes = list_nodes(result, "Organs", use_sequences).nodes
    contour_roles = {f"{role} {name}" for role in ("contours", "uncertainty") for name in result.phases}
    if use_sequences:
        contour_roles = {"sequence", "uncertainty sequence"}
    else:
        contour_roles.add("itv")
    transform_roles = {"transform", "transform ct_00", "transform ct_25"}
    assert set(nodes) == {"volumes", "average", "mip", "motion", *transform_roles, *contour_roles}
    assert nodes["transform"].content is result.phases["ct_50"].transform
