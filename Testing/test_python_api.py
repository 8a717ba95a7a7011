"""`import tissueshift`: each job takes in-memory objects, and its result saves the files that its command writes."""

import json
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

import tissueshift
from geometry import make_random_image, make_random_transform
from tissueshift.cli.main import main
from tissueshift.simulation.liver.sample import generate_liver_sample


def remove_timings(value):
    if isinstance(value, dict):
        return {key: remove_timings(item) for key, item in value.items() if "seconds" not in key and key != "created"}
    return value


def assert_saves_like_command(result, directory, *argv):
    """The two results must be equal byte for byte, apart from the reports and the dates in HDF5 files."""
    assert main([*map(str, argv), "--out", str(directory / "command")]) == 0
    result.save(str(directory / "python"))
    actual, expected = (
        {path.relative_to(root).as_posix(): path for path in root.rglob("*") if path.is_file()}
        for root in (directory / "python", directory / "command")
    )
    assert actual.keys() == expected.keys() >= {"transform.h5", "report.json", "report.html"}
    for name in expected.keys() - {"report.html"}:
        paths = actual[name], expected[name]
        if name == "report.json":
            # SimpleITK splits an affine into a direction and a spacing, which changes its last bits.
            first = json.loads(paths[0].read_bytes(), parse_float=lambda text: pytest.approx(float(text), rel=1e-9))
            assert remove_timings(first) == remove_timings(json.loads(paths[1].read_bytes()))
        elif name.endswith(".h5"):
            first, second = map(tissueshift.read_transform, paths)
            assert first.field.vectors.equal(second.field.vectors) and np.array_equal(first.matrix, second.matrix), name
        else:
            assert paths[0].read_bytes() == paths[1].read_bytes(), name


def write_nifti(image, path):
    tissueshift.write_image(image, str(path))
    return path


def test_import_is_lazy_and_every_public_name_resolves():
    code = "import sys, tissueshift; assert not sys.modules.keys() & {'numpy', 'torch', 'SimpleITK'}"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert all(getattr(tissueshift, name).__name__ == name for name in tissueshift.__all__)
    assert {"predict_shift", "register_liver", "map_contours", "register_images", "to_sitk"} <= set(dir(tissueshift))


def test_readers_and_writers_take_str_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image, mesh = make_random_image(0), tissueshift.Mesh(10 * np.eye(3), np.array([[0, 1, 2]]))
    labels = tissueshift.Image((image.array > 100).astype(np.uint8), image.grid)
    tissueshift.write_image(image, "a.nrrd")
    tissueshift.write_mesh(mesh, "a.vtp")
    tissueshift.write_points(tissueshift.Points(mesh.vertices), "a.csv")
    tissueshift.write_segmentation(tissueshift.Segmentation.from_labels(labels), "a.seg.nrrd")
    tissueshift.write_transform(make_random_transform(0), "a.h5")
    (phase,) = tissueshift.read_phases(["a.nrrd"])[0].values()
    for actual in (tissueshift.read_image("a.nrrd"), tissueshift.read_scan("a.nrrd").content, phase.content):
        assert np.array_equal(actual.array, image.array)
    for actual in (tissueshift.read_segmentation("a.seg.nrrd"), tissueshift.read_contours("a.seg.nrrd").content):
        assert np.array_equal(actual.segments[0].to_array(actual.grid), labels.array)
    assert np.array_equal(tissueshift.read_mesh("a.vtp").vertices, tissueshift.read_points("a.csv").positions)
    assert np.allclose(tissueshift.read_transform("a.h5").matrix, make_random_transform(0).matrix)


def test_register_images_saves_what_the_command_writes(tmp_path):
    path = write_nifti(make_random_image(0), tmp_path / "a.nii")
    (carried := tmp_path / "points.csv").write_text("l,p,s\n1,2,3\n10,5,6\n")
    result = tissueshift.register_images(
        nibabel.load(path), str(path), method="rigid", field="nifti", carry=str(carried)
    )
    argv = "register", path, path, "--method", "rigid", "--field", "nifti", "--carry", carried
    assert_saves_like_command(result, tmp_path, *argv)
    with pytest.raises(tissueshift.InputError, match="holds an earlier result"):
        result.save(tmp_path / "python")
    result.save(tmp_path / "python", replace=True)


def test_predict_shift_and_live_brain_save_what_the_command_writes(tmp_path, head):
    path = write_nifti(head, tmp_path / "t1.nii")
    live = tissueshift.LiveBrain(nibabel.load(path), "left")
    before = live.landmarks.positions[:4]
    observed = before, before + np.array([-1, 0.5, 0])
    for name, positions in zip(("before.csv", "during.csv"), observed, strict=True):
        tissueshift.write_points(tissueshift.Points(positions), tmp_path / name)
    result = tissueshift.predict_shift(nibabel.load(path), "left", observed=observed)
    argv = "brain", "predict", path, "--side", "left", "--observed", tmp_path / "before.csv", tmp_path / "during.csv"
    assert_saves_like_command(result, tmp_path, *argv)
    update = live.update([positions.tolist() for positions in observed])
    assert np.allclose(update.transform.to_fixed(before), result.transform.to_fixed(before), atol=1e-3)


def test_register_liver_and_live_liver_save_what_the_command_writes(tmp_path):
    sample = generate_liver_sample()
    liver, positions = tissueshift.to_vtk(sample.liver), sample.surface.positions
    tissueshift.write_mesh(sample.liver, tmp_path / "liver.vtp")
    tissueshift.write_points(sample.surface, tmp_path / "surface.csv")
    prepared = tissueshift.prepare_liver(liver)
    result = tissueshift.register_liver(prepared, positions)
    argv = "liver", "register", tmp_path / "liver.vtp", "--surface", tmp_path / "surface.csv"
    assert_saves_like_command(result, tmp_path, *argv)
    live, buffer = tissueshift.LiveLiver(prepared), np.empty((len(positions) // 2, 3))
    for batch in np.split(positions, 2):
        buffer[:] = batch  # a tracker's client reuses its buffer
        assert live.add(buffer)
    assert np.allclose(live.result().liver.vertices, result.liver.vertices, atol=1e-3)


def test_map_contours_saves_what_the_command_writes(tmp_path, abdomen):
    mr, ct = write_nifti(abdomen.mr, tmp_path / "mr.nii"), write_nifti(abdomen.phases["ct_50"], tmp_path / "ct_50.nii")
    tissueshift.write_segmentation(abdomen.contours, contours := tmp_path / "mr.seg.nrrd")
    result = tissueshift.map_contours(
        nibabel.load(mr), sitk.ReadImage(contours), {"ct_50": nibabel.load(ct)}, method="rigid"
    )
    argv = "contour", "map", "--mr", mr, "--contours", contours, "--ct", ct, "--method", "rigid"
    assert_saves_like_command(result, tmp_path, *argv)
