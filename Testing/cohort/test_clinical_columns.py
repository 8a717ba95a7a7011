"""The manifest columns for initial transforms, regions of interest, structures and motion management."""

import csv
import json

import pytest

from tissueshift.cli.main import main
from tissueshift.cohort.cache_keys import compute_cache_key
from tissueshift.cohort.manifest import read_manifest
from tissueshift.cohort.tasks import create_evaluator, prepare_case
from tissueshift.core.errors import InputError

CELLS = {
    "initial_transform": ("Identity", "a.dcm"),
    "roi": ("a.dcm", "b.dcm"),
    "roi_structures": ("Liver", "Liver|Tumour"),
    "structures": ("Liver", "Liver|Tumour"),
    "pair": ("Liver=Leber", "Liver=Foie"),
    "drawn_on": ("0%", "50%"),
    "margins": ("5,5,8", "5,5,8|Cord=3"),
    "gate": ("30-70%", "40-60%"),
    "mid_position": ("yes",),
    "warped_mr": ("yes",),
    "carry": ("a.dcm", "a.dcm|b.dcm"),
}


def write_manifest(directory, *rows):
    with (directory / "cases.csv").open("w", newline="") as stream:
        writer = csv.DictWriter(stream, ["case", "job", *{column: None for row in rows for column in row}])
        writer.writeheader()
        writer.writerows({"case": f"case{index}", "job": "contour", **row} for index, row in enumerate(rows))
    return directory / "cases.csv"


def test_each_column_and_each_of_its_files_changes_the_cache_key(tmp_path):
    for name in ("rs.dcm", "ct.nrrd", "a.dcm", "b.dcm"):
        (tmp_path / name).write_text(name)
    rows = [{}, *({column: cell} for column, cells in CELLS.items() for cell in cells)]
    cases = read_manifest(write_manifest(tmp_path, *({"contours": "rs.dcm", "ct": "ct.nrrd"} | row for row in rows)))
    keys = list(map(compute_cache_key, cases))
    assert len(set(keys)) == len(rows) and cases[1].values["initial_transform"] == "identity"
    assert len({case.patient for case in cases}) == 1
    (tmp_path / "a.dcm").write_text("another file")
    is_changed = [compute_cache_key(case) != key for case, key in zip(cases, keys, strict=True)]
    assert is_changed == ["a.dcm" in str(row) for row in rows]


def test_a_batch_passes_the_columns_to_the_job(demo, tmp_path):
    export = demo / "samples/export"
    row = {"contours": export, "ct": export, "initial_transform": export / "REG.dcm", "method": "rigid"}
    row |= {"structures": "Tumour|Liver", "margins": "5,5,9|Liver=3", "gate": "25-50%", "carry": export / "RS.dcm"}
    assert main(["batch", str(write_manifest(tmp_path, row)), "--out", str(tmp_path / "out"), "--workers", "0"]) == 0
    metrics = json.loads((tmp_path / "out/case0/report.json").read_text())["metrics"]
    assert metrics["initial_transform"]["is_kept"] and (tmp_path / "out/case0/carried/RS.dcm").is_file()
    assert {"Tumour_PTV_25-50", "Liver_PRV"} < {volume["name"] for volume in metrics["planning_volumes"]}


def test_evaluation_needs_no_mid_position_and_training_needs_an_mr(demo, tmp_path):
    samples = demo / "samples"
    drawn = samples / "drawn_on_ct.seg.nrrd"
    row = {"contours": drawn, "ct": samples / "ct_50.nrrd", "drawn_on": "ct_50", "mid_position": "yes"}
    (case,) = read_manifest(write_manifest(tmp_path, row | {"true_contours": drawn}))
    assert not create_evaluator(case).parameters.mid_position
    with pytest.raises(InputError, match="training needs contours on an MR"):
        prepare_case(case, [], tmp_path / "samples.cache")
