"""Correcting ContourMap with landmarks and with structures drawn on the CT."""

from dataclasses import replace

import numpy as np
import pytest

from geometry import make_ball_mask
from tissueshift.contour.job import map_contours
from tissueshift.contour.matching import match_structures
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.masks import crop_mask
from tissueshift.core.metrics import compute_dice, compute_point_distances
from tissueshift.core.points import Points
from tissueshift.core.segmentation import Segment, Segmentation


@pytest.fixture(scope="module")
def exhale_inputs(abdomen):
    return abdomen.mr, abdomen.contours, {"ct_50": abdomen.phases["ct_50"]}


def test_a_landmark_pair_moves_its_region_and_no_other(abdomen, mapped_abdomen, exhale_inputs):
    """The CT has little contrast within the liver, so the landmark must determine the result there."""
    unconstrained = mapped_abdomen.phases["ct_50"].transform
    tumour, spleen = (abdomen.contours.segments[index].centroid[None] for index in (4, 1))
    expected = unconstrained.to_fixed(tumour) + np.array([0, 6, -5])
    result = map_contours(*exhale_inputs, landmarks=(Points(expected), Points(tumour)))
    constrained = result.phases["ct_50"]
    assert compute_point_distances(constrained.transform.to_fixed(tumour), expected) < 1.5
    assert compute_point_distances(constrained.contours.segments[4].centroid, expected) < 3
    assert compute_point_distances(constrained.transform.to_fixed(spleen), unconstrained.to_fixed(spleen)) < 0.5
    assert constrained.transform.field.folded_share() == 0
    assert result.record.metrics["guide_landmarks_mm"]["1"] < 1.5


def test_a_structure_drawn_on_the_ct_attracts_the_mr_structure(abdomen, exhale_inputs):
    truth = abdomen.true_contours["ct_50"]
    tumour = truth.segments[4]
    displaced_mask = make_ball_mask(
        truth.grid, tumour.centroid + np.array([5, 0, -6]), (tumour.volume_ml * 239) ** (1 / 3)
    )
    ct_contours = Segmentation(
        (replace(tumour, name=" TUMOUR", mask=crop_mask(displaced_mask, truth.grid)),), truth.grid
    )
    assert compute_dice(tumour.to_array(truth.grid), displaced_mask) < 0.7
    result = map_contours(*exhale_inputs, ct_contours=ct_contours)
    assert compute_dice(result.phases["ct_50"].contours.segments[4].to_array(truth.grid), displaced_mask) > 0.88
    assert [entry["name"] for entry in result.record.metrics["guide_structures"]] == ["Tumour"]


def test_landmarks_that_contradict_each_other_set_the_status_to_review(abdomen, exhale_inputs):
    mr_input = np.array([segment.centroid for segment in abdomen.contours.segments])
    ct_input = np.array([segment.centroid for segment in abdomen.true_contours["ct_50"].segments])
    result = map_contours(*exhale_inputs, landmarks=(Points(ct_input[[0, 1, 3, 2, 4]]), Points(mr_input)))
    assert result.record.status == "review"
    assert any("has a residual of" in finding for finding in result.record.findings)
    assert result.phases["ct_50"].transform.field.folded_share() == 0


def test_invalid_constraints_are_refused(abdomen, exhale_inputs):
    truth = abdomen.true_contours["ct_50"]
    ct_input, mr_input = (Points(contours.segments[4].centroid[None]) for contours in (truth, abdomen.contours))
    for options, message in [
        ({"landmarks": (mr_input, ct_input)}, "outside the CT"),
        ({"landmarks": (ct_input, mr_input), "method": "pipeline"}, "use 'refined'"),
        ({"ct_contours": Segmentation((replace(truth.segments[0], name="Heart"),), truth.grid)}, "No structure"),
        ({"ct_contours": Segmentation(truth.segments[:1] * 2, truth.grid)}, "unique name"),
    ]:
        with pytest.raises(InputError, match=message):
            map_contours(*exhale_inputs, **options)


def test_structures_match_by_name_unless_one_side_is_a_label_map():
    grid = Grid.from_centre(0, 10, 2)

    def make_contours(**values):
        mask = crop_mask(make_ball_mask(grid, 0, 5), grid)
        return Segmentation(tuple(Segment(name, value, (1, 1, 1), mask) for name, value in values.items()), grid)

    def get_matched_names(ct_input):
        return {
            index: segment.name
            for index, segment in match_structures(make_contours(Liver=1, Kidney_L=2), ct_input, grid).items()
        }

    assert get_matched_names(make_contours(**{"kidney (l)": 1, "Body": 2})) == {1: "kidney (l)"}
    assert get_matched_names(make_contours(**{"Label 1": 1})) == {0: "Label 1"}
