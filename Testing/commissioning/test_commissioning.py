"""`tissueshift commission` passes on this installation, and fails on a broken one."""

import json
import re
from dataclasses import replace

import pytest

import tissueshift
from tissueshift.cli.main import main
from tissueshift.commissioning import job, protocol
from tissueshift.core.affine import make_affine
from tissueshift.io.dicom import encoding
from tissueshift.registration import job as registration_job


@pytest.fixture
def one_case(monkeypatch):
    """Only the first case is run, with larger voxels."""
    case = protocol.list_cases()[0]
    fixed, moving = (replace(scan, spacing_mm=(3, 3, 3)) for scan in (*case.fixed_scans, case.moving_scan))
    monkeypatch.setattr(job, "list_cases", lambda: [replace(case, fixed_scans=[fixed], moving_scan=moving)])


def list_failed_checks(summary):
    return [check["name"] for check in summary["checks"] if check["verdict"] == "fail"]


def test_this_installation_passes(tmp_path, capsys):
    assert main(["commission", "--out", str(tmp_path)]) == 0
    summary, page = json.loads((tmp_path / "report.json").read_text()), (tmp_path / "report.html").read_text("utf-8")
    assert summary["findings"] == [] and summary["status"] == "pass" and "commission: pass" in capsys.readouterr().out
    assert {check["case"] for check in summary["checks"]} == {case.name for case in protocol.list_cases()}
    assert "does not replace" in page and str(tmp_path) not in page
    links = re.findall(r'<a href="(.*?)"', page)
    assert len(links) >= len(summary["cases"]) and all((tmp_path / link).is_file() for link in links)
    for scan in (scan for case in summary["cases"] for scan in case["scans"]):
        assert all((tmp_path / scan["directory"] / name).is_file() for name in ("RS.dcm", "landmarks.csv"))


def test_a_wrong_transform_fails(one_case, tmp_path, monkeypatch, capsys):
    align_images = registration_job.estimate_linear_transform
    offset = make_affine(offset=(0, 2.5, 0))
    monkeypatch.setattr(
        registration_job, "estimate_linear_transform", lambda *args, **kwargs: offset @ align_images(*args, **kwargs)
    )
    assert main(["commission", "--out", str(tmp_path)]) == 0
    summary, output = json.loads((tmp_path / "report.json").read_text()), capsys.readouterr()
    assert summary["status"] == "fail" and "Largest AP error in the phantom" in list_failed_checks(summary)
    assert "commission: fail" in output.out and "it must be at most 1.5 mm" in output.err
    assert "Fail: do not use this installation" in (tmp_path / "report.html").read_text("utf-8")


def test_a_wrong_export_fails(one_case, tmp_path, monkeypatch):
    compute_field = encoding.compute_displacement_field

    def compute_ras_field(*args):
        vectors, grid = compute_field(*args)
        return vectors * (-1, -1, 1), grid

    monkeypatch.setattr(encoding, "compute_displacement_field", compute_ras_field)
    summary = tissueshift.commission_installation(tmp_path)
    assert "Export: difference between the REG and transform.h5" in list_failed_checks(summary)


def test_an_error_fails_its_case_and_is_reported_as_text(one_case, tmp_path, monkeypatch):
    def raise_error(*_):
        raise RuntimeError("<b>missing library</b>")

    monkeypatch.setattr(registration_job, "run_registration_job", raise_error)
    summary = tissueshift.commission_installation(tmp_path)
    assert summary["status"] == summary["cases"][0]["status"] == "fail" and "missing library" in summary["findings"][0]
    assert "&lt;b&gt;missing library" in (tmp_path / "report.html").read_text("utf-8")
    with pytest.raises(tissueshift.InputError, match="--replace"):
        tissueshift.commission_installation(tmp_path)
