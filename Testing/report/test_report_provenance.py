"""A report says what was registered, and by default does not say whose it is."""

import hashlib
import json
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest
import SimpleITK as sitk

from dicom_files import write_volume
from tissueshift.cli.main import main
from tissueshift.core.affine import make_affine
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.points import Points
from tissueshift.core.segmentation import Segmentation
from tissueshift.core.transform import Transform
from tissueshift.io.images import read_image, write_image
from tissueshift.io.inputs import read_parameters
from tissueshift.registration.maps import compute_jacobian_map
from tissueshift.registration.parameters import RegistrationParameters
from tissueshift.report.input_tables import render_input_table, render_rigid_table
from tissueshift.report.provenance import compute_content_hash, describe_parameters

GRID = Grid((6, 5, 4), make_affine(np.diag([1.5, 2, 3]), (10, -20, 30)))
IMAGE = Image(np.arange(120, dtype=np.int16).reshape(GRID.shape), GRID)


def describe_pair(fixed, moving, **options):
    return describe_parameters(read_parameters(RegistrationParameters, {"fixed": fixed, "moving": moving, **options}))


def test_a_dicom_report_has_its_series_and_maps_and_no_identity(abdomen, tmp_path):
    directory, scan = tmp_path / "Müller", abdomen.phases["ct_00"]
    scan = Image(
        scan.array[::3, ::3, ::3], Grid(scan.array[::3, ::3, ::3].shape, scan.grid.index_to_world * [3, 3, 3, 1])
    )
    uid = write_volume(directory, scan, "CT", SeriesNumber=17, SeriesDescription="Seen by Radiologist 20190304")
    write_image(scan, tmp_path / "Müller_moving.nrrd")
    start_time = datetime.now(UTC).replace(microsecond=0)
    argv = ["register", directory, tmp_path / "Müller_moving.nrrd", "--method", "rigid", "--out", tmp_path / "out"]
    assert main(list(map(str, argv))) == 0
    texts = [(tmp_path / "out" / name).read_text(encoding="utf-8") for name in ("report.json", "report.html")]
    for identifier in ("Müller", "u00fcller", "ID-4711", "20190304", "Radiologist", uid, str(tmp_path)):
        assert not any(identifier in text for text in texts), identifier
    report = json.loads(texts[0])
    fixed, moving = report["inputs"]
    assert (fixed["role"], fixed["modality"], fixed["series_number"], fixed["is_dicom"]) == ("fixed", "CT", "17", True)
    assert (moving["role"], moving["modality"], moving["is_dicom"]) == ("moving", "CT", False)
    assert fixed["geometry"]["size"] == scan.grid.size.tolist() and fixed["sha256"][:16] in texts[1]
    assert report["options"]["method"] == "rigid" and report["options"]["tolerance_mm"] == 12
    assert start_time <= datetime.fromisoformat(report["created"]) <= datetime.now(UTC)
    assert "Rigid alignment" in texts[1] and "Sign-off" in texts[1]
    assert read_image(tmp_path / "out/jacobian.nrrd").array == pytest.approx(1, abs=0.01)
    assert read_image(tmp_path / "out/inconsistency.nrrd").array.mean() < 2


def test_identify_names_the_patient_and_the_series(tmp_path):
    uid = write_volume(tmp_path, IMAGE, "MR")
    parameters = read_parameters(RegistrationParameters, {"fixed": tmp_path, "moving": IMAGE, "identify": True})
    inputs = describe_parameters(parameters)["inputs"]
    table = render_input_table(inputs, parameters.provenance.metrics)
    assert inputs[0]["series_uid"] == uid and "Müller" in table and "ID-4711" in table


def test_a_file_and_the_same_image_in_memory_have_one_reproducible_entry(tmp_path):
    write_image(IMAGE, tmp_path / "scan.nii.gz")
    from_file, from_memory = describe_pair(tmp_path / "scan.nii.gz", IMAGE)["inputs"]
    assert from_file | {"role": "moving"} == from_memory
    voxels = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "scan.nii.gz"))
    assert from_file["sha256"] == hashlib.sha256(voxels.tobytes()).hexdigest()
    assert from_file["geometry"] == {
        "size": [4, 5, 6],
        "spacing_mm": [1.5, 2, 3],
        "origin_mm": [10, -20, 30],
        "direction": np.eye(3).tolist(),
    }


def test_a_hash_changes_with_the_content_and_not_with_its_storage():
    changed = IMAGE.array.copy()
    changed[3, 2, 1] += 1
    contours = Segmentation.from_labels(Image((IMAGE.array > 60).astype(np.uint8), GRID))
    renamed = replace(contours, segments=(replace(contours.segments[0], name="GTV"),))
    moved = Segmentation.from_labels(Image((IMAGE.array > 60).astype(np.uint8), GRID.window((1, 0, 0), (5, 5, 6))))
    contents = [IMAGE, Image(changed, GRID), contours, renamed, moved, Points(np.eye(3)), Points(np.eye(3) + 0.01)]
    assert len(set(map(compute_content_hash, contents))) == len(contents)
    for array in (np.asfortranarray(IMAGE.array), IMAGE.array.astype(">i2")):
        assert compute_content_hash(Image(array, GRID)) == compute_content_hash(IMAGE)


def test_a_carried_file_and_an_initial_transform_are_listed_without_their_names(tmp_path):
    (tmp_path / "Müller.csv").write_text("x,y,z\n11,-18,33\n12,-17,36\n")
    provenance = describe_pair(IMAGE, IMAGE, carry=[tmp_path / "Müller.csv"], initial_transform="identity")
    kinds = {entry["role"]: entry["kind"] for entry in provenance["inputs"]}
    assert (kinds["carry"], kinds["initial_transform"]) == ("points", "linear transform")
    assert "ller" not in json.dumps(provenance)


def test_the_geometry_names_the_plane_and_its_tilt():
    cosine, sine = np.cos(np.radians(10)), np.sin(np.radians(10))
    coronal = np.array([[-1, 0, 0], [0, sine, cosine], [0, -cosine, sine]])
    image = Image(IMAGE.array, Grid(GRID.shape, make_affine(coronal)))
    assert "coronal RIP, 10.0° oblique" in render_input_table(describe_pair(image, IMAGE)["inputs"], {})


def test_the_rigid_table_has_each_axis_and_the_total():
    rigid = {"translation_mm": [3, -4, 12], "rotation_degrees": [0, -2.5, 0], "centre_mm": [1, 2, 3]}
    table = render_rigid_table({"rigid": rigid})
    numbers = [cell.split("<")[0] for cell in table.split('<td class="number">')[1:]]
    assert numbers == ["3.0", "-4.0", "12.0", "13.0", "0.0", "-2.5", "0.0", "2.5"]


def test_the_jacobian_map_is_the_ratio_of_moving_to_fixed_volume():
    field_grid = Grid.from_centre(GRID.centre, 12, 5)
    field = Field(0.1 * field_grid.points().movedim(-1, 0).contiguous(), field_grid)
    jacobian = compute_jacobian_map(Transform(field, np.diag([2.0, 1, 1, 1])), GRID)
    assert jacobian.array == pytest.approx(2 * 1.1**3, rel=1e-3)
