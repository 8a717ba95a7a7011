"""The truth that commissioning compares with, checked without the engine."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import dcmread

from dicom_files import list_validator_errors, require_program
from tissueshift.commissioning.deformations import Breath, PhantomPose, create_breathing_pose, undo_organ_changes
from tissueshift.commissioning.files import PhantomFiles
from tissueshift.commissioning.measurements import Measurement, compute_mean_surface_distance, select_worst
from tissueshift.commissioning.phantoms import METAL, TARGET_CENTRE, build_geometric_phantom, build_torso_phantom
from tissueshift.commissioning.scans import AXIS_SIGNS, PhantomScan
from tissueshift.core.grid import Grid


def create_scan(name, pose, modality="CT", patient_position="HFS"):
    return PhantomScan(name, build_geometric_phantom(), modality, (2, 2.5, 3), (200, 160, 150), pose, patient_position)


def make_vectors(limit):
    return st.tuples(*[st.floats(-limit, limit)] * 3)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    files = PhantomFiles(tmp_path_factory.mktemp("phantoms"))
    fixed = create_scan("CT", PhantomPose((1, 2, 3)), patient_position="FFS")
    moving = create_scan("MR", PhantomPose((5, -15, -9), (-5, 8, 10)), "MR")
    deformed = create_scan("CT_deformed", PhantomPose(deformations=[undo_organ_changes]))
    for scan in (fixed, moving, deformed):
        files.write_scans([scan])
    for scan in (fixed, deformed):
        files.write_registration(scan, moving)
    return files, fixed, moving, deformed


@given(make_vectors(400), make_vectors(20), st.floats(0, 100))
def test_a_pose_and_its_inverse_cancel(translation_mm, rotation_degrees, percent):
    pose = PhantomPose(translation_mm, rotation_degrees, [Breath.from_phases(percent), undo_organ_changes])
    points = np.random.default_rng(0).uniform(-130, 130, (3, 200))
    assert abs(pose.to_phantom(pose.to_scan(points)) - points).max() < 1e-4


def test_inhaling_moves_the_target_down_and_leaves_the_spine():
    points = np.array([TARGET_CENTRE, (0, 56, 20)]).T
    inhale, exhale = (PhantomPose(deformations=[Breath.from_phases(percent)]).to_scan(points) for percent in (0, 50))
    assert pytest.approx(np.array([[0, -3.6, -13.1], [0, 0, 0]]), abs=0.3) == (inhale - exhale).T


def test_the_mean_breath_puts_tissue_at_its_mean_position():
    points, percents = build_torso_phantom().landmarks.T, (0, 17, 33, 50, 67, 83)
    expected = np.mean([create_breathing_pose(percent).to_scan(points) for percent in percents], 0)
    assert abs(create_breathing_pose(*percents).to_scan(points) - expected).mean() < 0.1


@pytest.mark.parametrize("patient_position", AXIS_SIGNS)
def test_markers_are_rendered_at_the_landmarks(patient_position):
    scan = create_scan("CT", PhantomPose((3.3, -4.1, 2.2), (-5, 8, 10)), patient_position=patient_position)
    image = scan.render_image()
    is_marker = image.array > METAL.hounsfield / 3
    positions, weights = image.grid.get_voxel_positions(is_marker), image.array[is_marker]
    assert np.linalg.det(image.grid.direction) > 0
    for landmark in scan.landmarks:
        is_near = np.linalg.norm(positions - landmark, axis=1) < 10
        assert np.average(positions[is_near], 0, weights[is_near]) == pytest.approx(landmark, abs=0.4)


def test_contours_lie_on_the_deformed_surfaces():
    pose = PhantomPose((1, 2, 3), (2, -1, 3), [Breath.from_phases(0), undo_organ_changes])
    scan = PhantomScan("CT", build_torso_phantom(), "CT", (3, 3, 5), (340, 240, 250), pose)
    for name, polygons in scan.trace_contours().items():
        depths_mm = abs(scan.phantom.structures[name].compute_depth(pose.to_phantom(np.vstack(polygons).T)))
        assert depths_mm.mean() < 0.05 and depths_mm.max() < 1  # a polygon cuts the liver's sharp edges


def test_the_true_registrations_follow_the_standard(written):
    files, fixed, moving, deformed = written
    dataset = dcmread(files.get_registration_path(fixed, moving))
    (item,) = (item for item in dataset.RegistrationSequence if item.FrameOfReferenceUID != dataset.FrameOfReferenceUID)
    matrix = np.reshape(item.MatrixRegistrationSequence[0].MatrixSequence[0][0x300600C6].value, (4, 4))
    assert moving.landmarks @ matrix[:3, :3].T + matrix[:3, 3] == pytest.approx(fixed.landmarks, abs=1e-4)

    (item,) = dcmread(files.get_registration_path(deformed, moving)).DeformableRegistrationSequence
    (grid,) = item.DeformableRegistrationGridSequence
    vectors = np.frombuffer(grid.VectorGridData, "<f4").reshape(*grid.GridDimensions[::-1], 3)
    node = np.array([grid.ImagePositionPatient], float) + np.multiply(grid.GridResolution, (30, 12, 21))
    assert node + vectors[21, 12, 30] == pytest.approx(deformed.map_points(node, moving), abs=1e-3)


@require_program("dciodvfy")
def test_the_validator_accepts_the_phantoms(written):
    paths = [path for name in ("??_001", "RS", "REG_*") for path in written[0].directory.rglob(f"{name}.dcm")]
    assert len(paths) == 8 and [error for path in paths for error in list_validator_errors(path)] == []


def test_the_mean_surface_distance_of_concentric_spheres():
    grid = Grid.from_centre(0, (70, 60, 50), (0.8, 1, 1.2))
    radii = np.linalg.norm(grid.to_world(np.moveaxis(np.indices(grid.shape)[::-1], 0, -1)), axis=-1)
    assert compute_mean_surface_distance(radii < 25, radii < 19, grid) == pytest.approx(6, abs=0.5)
    assert compute_mean_surface_distance(radii < 25, radii < 0, grid) == math.inf


def test_the_worst_measurement_is_reported_and_nan_fails():
    measurements = [Measurement("Dice", value, "minimum", 0.8) for value in (0.9, 0.85, 0.95)]
    measurements += [Measurement("TRE", value, "maximum", 2) for value in (1, math.nan, 3)]
    dice, error = select_worst(measurements)
    assert dice.value == 0.85 and dice.is_passed and math.isnan(error.value) and not error.is_passed
