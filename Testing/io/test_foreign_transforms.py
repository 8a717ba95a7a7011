"""Transforms that other programs wrote, compared with SimpleITK and with Slicer."""

import subprocess
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given

from geometry import make_random_field, make_random_grid, make_random_transform, sample_points_in, seeds
from tissueshift.core.affine import make_affine
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.points import Points
from tissueshift.core.stored_transform import StoredTransform
from tissueshift.core.transform import Transform
from tissueshift.io.fields import write_field
from tissueshift.io.images import create_itk_image
from tissueshift.io.itk_transforms import convert_itk_transform
from tissueshift.io.transforms import create_itk_field, read_transform, write_transform

CENTRE, OFFSET = (12.0, -30.0, 7.0), (4.0, -2.0, 3.0)
DOMAIN = Grid.from_centre(0, 24, 6).apply_affine(make_random_transform(1).matrix)
AFFINE_HEADER = "#Insight Transform File V1.0\nTransform: AffineTransform_double_3_3\n"
POINTS = sample_points_in(Grid.from_centre(0, 2, 30), 0)


def make_euler():
    return sitk.Euler3DTransform(CENTRE, 0.1, -0.05, 0.2, OFFSET)


def make_spline(order=3):
    spline = sitk.BSplineTransformInitializer(create_itk_image(np.zeros(DOMAIN.shape), DOMAIN), (4, 5, 6), order)
    spline.SetParameters(np.random.default_rng(0).normal(0, 2, spline.GetNumberOfParameters()).tolist())
    return spline


def make_field_image(seed=2):
    return create_itk_field(make_random_field(seed, 3.0).resample(DOMAIN))


def make_field(seed=2):
    return sitk.DisplacementFieldTransform(make_field_image(seed))


def map_with_itk(transform, points=POINTS):
    return np.array([transform.TransformPoint(point) for point in points.tolist()])


def assert_maps_like(actual, expected, tolerance_mm=0.02):
    moving_points = map_with_itk(expected)
    assert abs(moving_points - POINTS).max() > 1
    assert abs(actual.to_moving(POINTS) - moving_points).max() < tolerance_mm
    assert abs(actual.to_fixed(moving_points) - POINTS).max() < 2 * tolerance_mm


TRANSFORMS = {
    "translation": lambda: sitk.TranslationTransform(3, OFFSET),
    "euler": make_euler,
    "versor": lambda: sitk.VersorRigid3DTransform((0, 0.6, 0.8), 0.3, OFFSET, CENTRE),
    "similarity": lambda: sitk.Similarity3DTransform(1.1, (0, 0.6, 0.8), 0.3, OFFSET, CENTRE),
    "affine": lambda: sitk.AffineTransform((1.1, 0.1, 0, 0, 0.9, 0.2, -0.1, 0, 1), OFFSET, CENTRE),
    "spline": make_spline,
    "field": make_field,
    "matrix_then_field": lambda: sitk.CompositeTransform([make_field(), make_euler()]),
    "chain": lambda: sitk.CompositeTransform([make_field(4), make_euler(), make_spline(), make_euler()]),
}


@pytest.mark.parametrize("suffix", [".tfm", ".txt", ".h5", ".mat"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_itk_transform_maps_points_as_in_simpleitk(tmp_path, name, suffix):
    expected = TRANSFORMS[name]()
    if suffix == ".mat" and isinstance(expected, sitk.CompositeTransform):
        suffix = ".hdf5"  # ITK cannot store a composite for MATLAB
    sitk.WriteTransform(expected, tmp_path / f"t{suffix}")
    assert_maps_like(read_transform(tmp_path / f"t{suffix}"), expected)


@pytest.mark.parametrize("order", [1, 2])
def test_spline_of_another_order(order):
    assert_maps_like(convert_itk_transform(make_spline(order), "spline").to_transform(), make_spline(order), 0.1)


def test_text_transform_as_windows_saves_it(tmp_path):
    sitk.WriteTransform(make_euler(), tmp_path / "t.tfm")
    (tmp_path / "T.TFM").write_bytes(b"\xef\xbb\xbf" + (tmp_path / "t.tfm").read_bytes().replace(b"\n", b"\r\n"))
    assert_maps_like(read_transform(tmp_path / "T.TFM"), make_euler())


@pytest.mark.parametrize("name", ["f.nrrd", "f.nii.gz", "f.mha", "f.mhd"])
def test_field_image_from_itk(tmp_path, name):
    sitk.WriteImage(sitk.Cast(make_field_image(), sitk.sitkVectorFloat32), tmp_path / name)
    assert_maps_like(read_transform(tmp_path / name), make_field())


@pytest.mark.parametrize("name", ["field.nrrd", "field.nii.gz"])
def test_own_field_equals_its_transform_also_outside_its_grid(tmp_path, name):
    expected = Transform(make_random_transform(3).field, make_affine(offset=400) @ make_random_transform(3).matrix)
    write_field(expected, tmp_path / name)
    points = np.vstack([POINTS, 20 * POINTS])
    assert abs(read_transform(tmp_path / name).to_moving(points) - expected.to_moving(points)).max() < 0.01


@given(seeds)
def test_inverse_warps_like_it_maps_points(seed):
    forward = make_random_transform(seed)
    inverse, grid = StoredTransform.from_transform(forward).invert().to_transform(), make_random_grid(seed, (4, 7))
    points = grid.get_voxel_positions(np.ones(grid.shape, bool))
    assert abs(inverse.to_fixed(points) - forward.to_moving(points)).max() < 0.001
    assert abs(forward.to_moving(inverse.restrict_to(grid).to_moving(points)) - points).max() < 0.01


@pytest.mark.parametrize("suffix", [".h5", ".tfm"])
@pytest.mark.parametrize("name", ["spline", "field", "chain"])
def test_transform_that_slicer_inverted(tmp_path, scene, mrml, name, suffix):
    sitk.WriteTransform(TRANSFORMS[name](), tmp_path / "forward.h5")
    node = mrml.load_node(scene, "Transform", tmp_path / "forward.h5")
    node.Inverse()
    for direction in (node.GetTransformFromParent(), node.GetTransformToParent()):
        direction.Update()  # Slicer cannot save an inverted B-spline before its first use
    node.GetStorageNode().SetFileName(str(path := tmp_path / f"inverse{suffix}"))
    assert node.GetStorageNode().WriteData(node) and b"Inverse" in path.read_bytes()
    actual = read_transform(path).to_fixed(POINTS)
    assert abs(actual - map_with_itk(TRANSFORMS[name]())).max() < 0.02
    assert abs(actual - mrml.transform_points(Points(POINTS), node)).max() < 0.5  # Slicer interpolates cubically


def write_nifti_field(path, shape, intent=0, name=""):
    image = nibabel.Nifti1Image(np.ones(shape, np.float32), np.eye(4))
    image.header.set_intent(intent, name=name, allow_unknown=True)
    image.to_filename(path)


def write_truncated(path, transform, byte_count):
    sitk.WriteTransform(transform, path)
    path.write_bytes(path.read_bytes()[:byte_count])


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("p.txt", lambda path: path.write_text('(Transform "BSplineTransform")\n'), "transformix -def all"),
        ("flirt.mat", lambda path: np.savetxt(path, np.eye(4)), "not a transform that can be read"),
        ("fsl.nii", lambda path: write_nifti_field(path, (4, 4, 4, 3), 2006), "convert it to an ITK"),
        ("reg.nii", lambda path: write_nifti_field(path, (4, 4, 4, 1, 3), 1007, "NREG_TRANS"), "NiftyReg"),
        ("scan.nii", lambda path: write_nifti_field(path, (4, 4, 4)), "is an image"),
        ("flat.tfm", lambda path: sitk.WriteTransform(sitk.Euler2DTransform(), path), "2D"),
        ("zero.tfm", lambda path: sitk.WriteTransform(sitk.ScaleTransform(3, (1, 1, 0)), path), "singular"),
        ("cut.tfm", lambda path: write_truncated(path, make_euler(), 105), "damaged"),
        ("cut_centre.tfm", lambda path: write_truncated(path, make_euler(), -12), "damaged"),
        ("cut_spline.tfm", lambda path: write_truncated(path, make_spline(), 5000), "damaged"),
        (
            "few.tfm",
            lambda path: path.write_text(f"{AFFINE_HEADER}Parameters: 1 0 0\nFixedParameters: 0 0 0\n"),
            "damaged",
        ),
        ("cut.h5", lambda path: write_truncated(path, make_field(), 20_000), "damaged"),
    ],
)
def test_unusable_transform_is_refused(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_transform(tmp_path / name)


def test_parsing_imports_no_torch(tmp_path):
    write_transform(make_random_transform(0), tmp_path / "t.h5")
    code = "import sys; from tissueshift.io.transforms import read_stored_transform as read; read(sys.argv[1])"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules", tmp_path / "t.h5"], check=True)
