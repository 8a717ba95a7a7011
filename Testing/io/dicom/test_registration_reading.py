"""Reading DICOM registrations, against the equations of PS3.3 C.20."""

import tarfile

import numpy as np
import pytest

import dicom_files as files
from geometry import make_random_pose, make_random_transform, sample_points_in
from registration_files import FIXED_FRAME, MOVING_FRAME, write_deformable_registration, write_rigid_registration
from tissueshift.core.affine import apply_affine, make_affine
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.provenance import Source
from tissueshift.core.record import Record
from tissueshift.core.transform import Transform
from tissueshift.io.dicom.export import export_registration
from tissueshift.io.dicom.registrations import find_registrations, read_all_registrations
from tissueshift.io.scans import read_scan
from tissueshift.io.transforms import read_stored_transform, read_transform

FIRST, SECOND, THIRD_FRAME = make_random_pose(1, 40, 100), make_random_pose(2), "2.25.4"
GRID = Grid.from_centre(0, (9, 8, 7), (10, 12, 14)).apply_affine(make_random_pose(3))
OFFSET = np.array([200, 0, 0])
NODES = GRID.get_voxel_positions(np.ones(GRID.shape, bool))
VECTORS = 3 * np.sin(NODES[:, ::-1] / 25).reshape(*GRID.shape, 3)


def make_source(frame):
    return Source("scan", "2.25.10", "2.25.11", 0, "MR", frame, "")


def test_matrices_of_an_item_apply_in_order_and_map_to_the_registered_frame(tmp_path):
    write_rigid_registration(tmp_path / "REG", {MOVING_FRAME: [FIRST, SECOND], FIXED_FRAME: [np.eye(4)]})
    expected = apply_affine(SECOND, apply_affine(FIRST, NODES))
    assert np.allclose(read_transform(tmp_path / "REG").to_fixed(NODES), expected, atol=1e-3)


def test_frames_of_reference_select_and_orient_the_items(tmp_path):
    write_rigid_registration(path := tmp_path / "REG", {MOVING_FRAME: [FIRST], THIRD_FRAME: [SECOND]})
    fixed, moving, third = map(make_source, (FIXED_FRAME, MOVING_FRAME, THIRD_FRAME))
    assert np.allclose(read_stored_transform(path, moving=moving).matrix, np.linalg.inv(FIRST), atol=1e-6)
    assert np.allclose(read_stored_transform(path, moving, fixed).matrix, FIRST, atol=1e-6)
    assert np.allclose(read_stored_transform(path, third, moving).matrix, np.linalg.inv(FIRST) @ SECOND, atol=1e-6)
    assert np.allclose(read_stored_transform(f"{path}#2").matrix, np.linalg.inv(SECOND), atol=1e-6)
    assert [item.moving_frame_uid for item in read_all_registrations(path)] == [MOVING_FRAME, THIRD_FRAME]
    assert find_registrations(tmp_path, third, fixed) == [path]
    assert not find_registrations(tmp_path, make_source("2.25.5"), fixed)
    with pytest.raises(InputError, match=r"more than one registration(.|\n)*REG#1(.|\n)*REG#2"):
        read_stored_transform(path)
    with pytest.raises(InputError, match="does not register the frame of reference"):
        read_stored_transform(path, fixed, make_source("2.25.5"))


def test_deformation_is_added_between_the_pre_and_the_post_matrix(tmp_path):
    write_deformable_registration(tmp_path / "REG", VECTORS, GRID, FIRST, SECOND)
    expected = apply_affine(SECOND, apply_affine(FIRST, NODES) + VECTORS.reshape(-1, 3))
    assert abs(read_transform(tmp_path / "REG").to_moving(NODES) - expected).max() < 0.002
    reverse = read_stored_transform(tmp_path / "REG", make_source(MOVING_FRAME)).to_transform()
    assert abs(reverse.to_moving(expected) - NODES).max() < 0.01


def test_nan_vectors_are_filled_and_remain_known_as_undefined(tmp_path):
    vectors = VECTORS + OFFSET
    vectors[:, :, :2] = np.nan
    write_deformable_registration(tmp_path / "REG", vectors, GRID)
    stored, is_nan = read_stored_transform(tmp_path / "REG"), np.isnan(vectors[..., 0]).ravel()
    errors = abs(stored.to_transform().to_moving(NODES) - NODES - (VECTORS + OFFSET).reshape(-1, 3)).max(1)
    assert errors[~is_nan].max() < 0.002 and errors.max() < 5
    (field,) = (step for step in stored.steps if not isinstance(step, np.ndarray))
    assert np.array_equal(field.find_undefined(NODES), is_nan)


def test_vector_data_of_the_wrong_length_is_refused(tmp_path):
    write_deformable_registration(tmp_path / "REG", VECTORS[1:], GRID)
    with pytest.raises(InputError, match="truncated or damaged"):
        read_transform(tmp_path / "REG")


@pytest.mark.parametrize("moving_frame", [MOVING_FRAME, FIXED_FRAME])
@pytest.mark.parametrize("seed", [0, 1])
def test_own_registration_equals_its_transform_in_both_directions(tmp_path, seed, moving_frame):
    files.write_series(tmp_path / "fixed")
    files.write_series(tmp_path / "moving", FrameOfReferenceUID=moving_frame)
    fixed, moving = (read_scan(tmp_path / name).source for name in ("fixed", "moving"))
    expected = Transform(make_random_transform(seed).field, make_affine(offset=300) @ FIRST)
    export_registration(tmp_path / "REG.dcm", expected, fixed, moving, Record("register", "cpu"))
    points = sample_points_in(Grid.from_centre(0, 2, 150), seed, 200)
    assert abs(read_transform(tmp_path / "REG.dcm").to_moving(points) - expected.to_moving(points)).max() < 0.01
    reverse = read_stored_transform(tmp_path / "REG.dcm", moving, fixed).to_transform()
    assert abs(reverse.to_fixed(points) - expected.to_moving(points)).max() < 0.01


def test_registration_from_aria(tmp_path, data):
    with tarfile.open(data / "dicom/aria13_phantom_CT_RS_REG.tar.xz") as archive:
        archive.extractall(tmp_path, [item for item in archive if "/RE." in item.name], filter="data")
    stored = read_stored_transform(tmp_path)
    assert np.array_equal(stored.matrix, np.eye(4)) and stored.fixed_frame_uid == stored.source.frame_of_reference_uid
    assert stored.moving_frame_uid not in ("", stored.fixed_frame_uid)
