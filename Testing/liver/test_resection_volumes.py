"""The volumes on the two sides of a planned cut, against those of a sphere's cap and of two spheres' lens."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import spatial
from scipy.spatial.transform import Rotation

from tissueshift.core.mesh import Mesh, merge_meshes
from tissueshift.core.points import Points
from tissueshift.liver.inputs import build_resection_surface
from tissueshift.liver.resection import compute_resection_volumes

RADIUS_MM = 60
SPHERE_ML = 4 / 3 * np.pi * RADIUS_MM**3 / 1000


def build_sphere(centre=(0, 0, 0), radius_mm=RADIUS_MM):
    """Its triangles are not consistently oriented."""
    heights, angles = np.linspace(-1, 1, 3000), np.arange(3000) * np.pi * (3 - np.sqrt(5))
    directions = np.column_stack([np.sqrt(1 - heights**2) * [np.cos(angles), np.sin(angles)][axis] for axis in (0, 1)])
    vertices = centre + radius_mm * np.column_stack([directions, heights])
    return Mesh(vertices, spatial.ConvexHull(vertices).simplices)


def build_disc(height_mm, radius_mm):
    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
    rim = radius_mm * np.column_stack([np.cos(angles), np.sin(angles)])
    return Mesh(np.column_stack([rim, np.full(90, height_mm)]), spatial.Delaunay(rim).simplices)


def compute_cap_ml(offset_mm, radius_mm=RADIUS_MM):
    height_mm = radius_mm - offset_mm
    return np.pi * height_mm**2 * (3 * radius_mm - height_mm) / 3000


@settings(max_examples=8)
@given(st.floats(5, 45), st.lists(st.floats(-2, 2), min_size=3, max_size=3))
def test_a_plane_in_any_orientation_removes_the_smaller_cap(offset_mm, rotation_vector):
    liver = build_sphere()
    corners = Rotation.from_rotvec(rotation_vector).apply(np.column_stack([20 * np.eye(3, 2), np.full(3, offset_mm)]))
    volumes = compute_resection_volumes(liver, build_resection_surface(Points(corners), liver), [])
    assert volumes["resected_ml"] == pytest.approx(compute_cap_ml(offset_mm), rel=0.01, abs=1)
    assert volumes["remnant_ml"] == pytest.approx(SPHERE_ML - compute_cap_ml(offset_mm), rel=0.01)
    assert volumes["remnant_percent"] == pytest.approx(100 * volumes["remnant_ml"] / SPHERE_ML, rel=0.01)


@pytest.mark.parametrize(("heights_mm", "is_cap"), [([40], True), ([-20], False), ([-20, 40], True)])
def test_the_side_of_the_tumours_is_resected_even_if_it_is_the_larger(heights_mm, is_cap):
    tumours = [build_sphere((0, 0, height_mm), 5) for height_mm in heights_mm]
    volumes = compute_resection_volumes(build_sphere(), build_disc(20, 70), tumours)
    assert volumes["resected_ml" if is_cap else "remnant_ml"] == pytest.approx(compute_cap_ml(20), rel=0.01)


def test_closed_wedges_are_resected_together():
    wedges = merge_meshes([build_sphere((0, 0, sign * RADIUS_MM), 30) for sign in (-1, 1)])
    lens_ml = compute_cap_ml(52.5) + compute_cap_ml(7.5, 30)
    assert compute_resection_volumes(build_sphere(), wedges, [])["resected_ml"] == pytest.approx(2 * lens_ml, rel=0.02)


def test_a_cut_may_end_just_below_the_surface_but_not_within_the_liver():
    rim_mm = np.sqrt(RADIUS_MM**2 - 20**2)
    volumes = compute_resection_volumes(build_sphere(), build_disc(20, rim_mm - 2), [])
    assert volumes["resected_ml"] == pytest.approx(compute_cap_ml(20), rel=0.03)
    for cut in (build_disc(20, rim_mm - 20), build_disc(90, 70)):
        assert compute_resection_volumes(build_sphere(), cut, []) is None
