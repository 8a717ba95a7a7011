"""Volume preservation, structure types, the ITV, the average CT and scores, under known transforms."""

import numpy as np
import pytest
from scipy import ndimage

from geometry import make_ball_mask
from tissueshift.contour.constraints import enforce_volume_preservation, map_interior_points
from tissueshift.contour.itv import compute_itv, compute_projections
from tissueshift.contour.scores import score_contours
from tissueshift.contour.structure_types import is_target, is_trained_organ
from tissueshift.core.affine import make_affine
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.masks import crop_mask
from tissueshift.core.metrics import compute_dice
from tissueshift.core.segmentation import Segment, Segmentation
from tissueshift.core.transform import Transform

FINE_GRID = Grid.from_centre(0, (120, 120, 60), (1, 1, 2))


def make_spheres(grid, **shapes):
    masks = {name: crop_mask(make_ball_mask(grid, *shape), grid) for name, shape in shapes.items()}
    return Segmentation(tuple(Segment(name, 1, (1, 0, 0), mask) for name, mask in masks.items()), grid)


@pytest.mark.parametrize("strain", [-0.15, 0.2])
@pytest.mark.parametrize("radius", [6.2, 25])
def test_a_tumour_keeps_its_volume_where_the_tissue_does_not(strain, radius):
    nodes = Grid.from_centre(0, 31, 8)
    points = nodes.points().movedim(-1, 0)
    unconstrained = Transform.from_field(Field(strain * points * (-(points / 70).square().sum(0)).exp(), nodes))
    contours = make_spheres(FINE_GRID, GTV=(3, radius), Stomach=((-38, -38, 0), 12))
    preserved, _ = enforce_volume_preservation(
        unconstrained, contours.segments, map_interior_points(unconstrained, contours.segments), ()
    )
    before, after = (contours.warp(transform, FINE_GRID).segments[0] for transform in (unconstrained, preserved))
    assert abs(before.volume_ml / contours.segments[0].volume_ml - 1) > 0.25
    assert after.volume_ml == pytest.approx(contours.segments[0].volume_ml, rel=0.06)
    assert np.linalg.norm(after.centroid - before.centroid) < 1
    assert preserved.field.folded_share() == 0


@pytest.mark.parametrize(
    ("name", "radius", "expected_target", "expected_trained"),
    [
        ("GTVp", 40, True, False),
        ("liver met 2", 40, True, False),
        ("Label 3", 10, True, False),
        ("Label 3", 40, False, False),
        ("Kidney_L", 10, False, True),
        ("Liver-GTV", 40, False, False),
        ("Duodenum", 10, False, False),
    ],
)
def test_the_structure_type_follows_from_its_name_and_size(name, radius, expected_target, expected_trained):
    (segment,) = make_spheres(FINE_GRID, **{name: (0, radius)}).segments
    assert (is_target(segment), is_trained_organ(name)) == (expected_target, expected_trained)


def test_the_margin_is_the_same_in_millimetres_along_every_axis():
    phases = [make_spheres(FINE_GRID, GTV=((0, 0, height), 10)) for height in (-6, 6)]
    union = np.any([phase.segments[0].to_array(FINE_GRID) for phase in phases], 0)
    touching = ndimage.binary_dilation(union, np.ones((3, 3, 3)))
    expected = ndimage.distance_transform_edt(~touching, FINE_GRID.spacing[::-1]) < 7
    assert np.array_equal(compute_itv(phases, FINE_GRID, 7).segments[0].to_array(FINE_GRID), expected)


def test_the_average_ct_is_the_mean_for_any_voxel_order():
    grid = Grid.from_centre(0, 8, 3)
    values = np.random.default_rng(0).integers(-1000, 32000, (2, *grid.shape), np.int16)
    flipped = Image(values[1, ::-1], grid.apply_affine(make_affine(np.diag([1, 1, -1]))))
    assert abs(compute_projections([Image(values[0], grid), flipped], grid)[0].array - values.mean(0)).max() <= 1


def test_scores_are_separate_for_trained_organs_and_for_the_overlap():
    truth = make_spheres(FINE_GRID, Liver=(0, 30), Stomach=((40, 0, -20), 10))
    mr_grid = FINE_GRID.window((0, 0, 0), (120, 120, 30))
    propagated = make_spheres(mr_grid, Liver=(0, 30), Stomach=((44, 0, -20), 10)).resample(FINE_GRID)
    rows = score_contours(propagated, dict(enumerate(truth.segments)), mr_grid, Transform.identity())
    means = {(row["group"], row["region"]): row["dice"] for row in rows if row["structure"] == "mean"}
    stomach = compute_dice(*(contours.segments[1].to_array(FINE_GRID) for contours in (propagated, truth)))
    assert means["trained", "whole"] == pytest.approx(2 / 3, abs=0.02)
    assert means["trained", "overlap"] > 0.99
    assert means["other", "whole"] == means["other", "overlap"] == pytest.approx(stomach)
    assert means["all", "whole"] == pytest.approx((means["trained", "whole"] + stomach) / 2)
