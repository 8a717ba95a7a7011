"""The modules in desktop Slicer. The tests are skipped if it is not installed."""

import csv
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from pydicom import dcmread

from dicom_files import write_series, write_volume
from dixon_files import write_dixon_study
from tissueshift.cli.main import main
from tissueshift.core.metrics import compute_dice
from tissueshift.core.record import Record
from tissueshift.io.dicom.export import export_contours
from tissueshift.io.images import read_image, write_image
from tissueshift.io.scans import read_contours, read_phases, read_scan
from tissueshift.simulation.contour.dicom_export import write_sample_export

ROOT = Path(__file__).resolve().parents[1]
SLICER = os.environ.get("SLICER_EXECUTABLE") or shutil.which("Slicer")
MODULES = [ROOT / name for name in ("BrainShift", "LiverResidual", "ContourMap")]
HEADLESS = "Resources/Scripts/headless.py"
SKIPPED_STATUS = 77  # of a script whose requirement is missing

pytestmark = pytest.mark.skipif(not SLICER, reason="Desktop Slicer is absent; put it on PATH or set SLICER_EXECUTABLE.")


def run_slicer(script, *arguments, has_window=False, modules=MODULES, working_directory=None):
    display = ["xvfb-run", "-a", "-s", "-screen 0 1400x900x24"] if shutil.which("xvfb-run") else []
    options = ["--no-splash", "--disable-settings", *["--no-main-window"] * (not has_window)]
    paths = ["--additional-module-paths", *modules] if modules else []
    command = [*display, SLICER, *options, *paths, "--python-script", ROOT / script, "--", *arguments]
    # On Linux, Slicer otherwise lowers its own priority, and the tests that run beside it take nearly all the CPU.
    environment = os.environ | {"SLICER_BACKGROUND_THREAD_PRIORITY": "0"}
    return subprocess.run(command, timeout=900, cwd=working_directory, env=environment).returncode


@pytest.mark.parametrize("job", ["brain", "liver", "stylus", "contour"])
def test_a_panel_from_an_empty_scene_to_a_reopened_result(job, tmp_path):
    assert run_slicer(f"Testing/Desktop/{job}_panel.py", tmp_path, has_window=True) == 0


def test_widgets_follow_the_declarations_and_earlier_scenes(tmp_path):
    assert run_slicer("Testing/Desktop/bindings.py", tmp_path, has_window=True) == 0


def test_the_panels_import_and_export_dicom(abdomen, head, tmp_path):
    directory = tmp_path / "contour"
    write_volume(directory, abdomen.mr, "MR", FrameOfReferenceUID="2.25.3")
    export_contours(directory, {"MR": (abdomen.contours, read_scan(directory).source)}, None, Record("contour", "cpu"))
    for name, description in (("ct_50", "Gated, 50.0%"), ("ct_00", "Gated, 0.0%"), ("ct_25", "Average")):
        write_volume(directory, abdomen.phases[name], "CT", SeriesDescription=description)
    write_volume(tmp_path / "other", abdomen.phases["ct_25"], "CT", PatientID="another")
    write_volume(tmp_path / "brain", head, "MR")
    write_dixon_study(tmp_path / "dixon")
    assert run_slicer("Testing/Desktop/dicom_panels.py", tmp_path, has_window=True) == 0

    assert (
        main(["contour", "map", *(f"--{key}={directory}" for key in ("mr", "contours", "ct")), f"--out={tmp_path}/cli"])
        == 0
    )
    ct = read_phases([directory])[0]["0%"]

    def read_tumour(path):
        return read_contours(next(tmp_path.glob(path)), ct).content.segments[4].to_array(ct.content.grid)

    for panel_name, command_name in (("RS_* 0%.dcm", "RS_0%.dcm"), ("RS_ITV.dcm", "RS_ITV.dcm")):
        unedited, corrected = (read_tumour(f"TissueShift-{number}/{panel_name}") for number in (1, 2))
        assert compute_dice(unedited, read_tumour(f"cli/dicom/{command_name}")) > 0.97
        assert np.count_nonzero(corrected & ~unedited) == 64 and not (unedited & ~corrected).any()
    assert len(list(tmp_path.glob("TissueShift-1/REG_*.dcm"))) == 2
    assert read_scan(tmp_path / "TissueShift-3/shifted").content.grid.shape == head.grid.shape


def write_dicom_module_inputs(abdomen, head, directory):
    write_sample_export(abdomen, directory / "export")
    patient = dcmread(directory / "export/RS.dcm")
    # Slicer orders these series by their time, which is not the order of the phases.
    for minute, name in enumerate(("ct_25", "ct_50", "ct_00")):
        write_volume(
            directory / "sequence", abdomen.phases[name], "CT", PatientID=patient.PatientID,
            PatientName=patient.PatientName, SeriesDescription=f"Gated, {name[3:]}%", SeriesTime=f"100{minute}00",
        )  # fmt: skip
    write_image(abdomen.phases["ct_50"], directory / "ct_50.nrrd")
    write_volume(directory / "brain", head, "MR", StudyInstanceUID="2.25.4")
    write_series(directory / "irregular", (-15, -12, -9, -3, 3, 6, 9), StudyInstanceUID="2.25.4")
    for name in ("sequence", "brain", "irregular"):  # DCMTK warns of incomplete File Meta Information
        for path in (directory / name).iterdir():
            dcmread(path).save_as(path, enforce_file_format=True)


def test_the_panels_use_slicers_dicom_module(abdomen, head, tmp_path):
    write_dicom_module_inputs(abdomen, head, tmp_path)
    if (status := run_slicer("Testing/Desktop/dicom_module.py", tmp_path, has_window=True)) == SKIPPED_STATUS:
        pytest.skip("This Slicer was built without the DICOM module.")
    assert status == 0 == run_slicer("Testing/Desktop/dicom_module.py", tmp_path)
    for step, inputs in (("export", "export/CT"), ("sequence", "sequence")):
        for name, ct in read_phases([tmp_path / inputs])[0].items():
            (path,) = (tmp_path / f"{step} result/TissueShift-1").glob(f"RS*[!0-9]{name}.dcm")
            contours = read_contours(path, ct)
            assert contours.source.drawn_on == ct.source.series_uid
            livers = contours.content, abdomen.true_contours[f"ct_{int(name[:-1]):02}"]
            grid = ct.content.grid
            assert compute_dice(*(item.resample(grid).segments[0].to_array(grid) for item in livers)) > 0.93
    ct = read_scan(next(tmp_path.glob("added result/*/scans/*_ct_50")))
    assert ct.source.patient == read_scan(tmp_path / "export/MR").source.patient
    assert read_contours(next(tmp_path.glob("added result/*/RS_ct_50.dcm")), ct).source.drawn_on == ct.source.series_uid


def test_the_self_tests_pass():
    assert run_slicer("Testing/Desktop/self_tests.py", ROOT) == 0


def test_a_script_gives_the_brain_result_without_a_window(demo, tmp_path):
    assert run_slicer("docs/examples/predict_shift.py", demo / "samples/t1.nrrd", "left", tmp_path / "out") == 0
    assert (
        compute_dice(
            *(read_image(directory / "mask.nrrd").array > 0 for directory in (tmp_path / "out", demo / "brain"))
        )
        > 0.999
    )


def test_a_batch_of_all_three_jobs_runs_without_a_window(demo, tmp_path):
    samples = demo / "samples"
    (tmp_path / "cases.csv").write_text(
        "case,job,t1,side,liver,surface,mr,contours,ct\n"
        f"a,brain,{samples}/t1.nrrd,left\nb,liver,,,{samples}/liver.vtk,{samples}/surface.csv\n"
        f"c,contour,,,,,{samples}/mr.nrrd,{samples}/contours.seg.nrrd,{samples}/ct_00.nrrd|{samples}/ct_50.nrrd\n"
    )
    assert run_slicer(HEADLESS, "batch", "cases.csv", "--out", "out", modules=(), working_directory=tmp_path) == 0
    assert [row["status"] for row in csv.DictReader((tmp_path / "out/summary.csv").read_text().splitlines())] == [
        "ok"
    ] * 3


@pytest.mark.parametrize("arguments", ["brain predict absent.nrrd --side left --out out", "brain predict"])
def test_refused_input_ends_slicer_with_status_2(arguments, tmp_path):
    assert run_slicer(HEADLESS, *arguments.split(), modules=(), working_directory=tmp_path) == 2


@pytest.mark.skipif("Slicer_DIR" not in os.environ, reason="Set Slicer_DIR to a Slicer build tree.")
def test_the_installed_extension_runs_without_the_checkout(tmp_path):
    source, build, installed = (tmp_path / name for name in ("source", "build", "installed"))
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "training-cache", "demo-output"))
    for arguments in (["-S", source, "-B", build], ["--build", build], ["--install", build, "--prefix", installed]):
        subprocess.run(["cmake", *arguments], check=True)
    for directory in (source, build):
        shutil.rmtree(directory)
    modules = [next(installed.rglob("BrainShift.py")).parent]
    assert (modules[0] / "tissueshift/gui/dicom_plugin.py").is_file()
    assert run_slicer("Testing/Desktop/self_tests.py", installed, modules=modules, working_directory=tmp_path) == 0
    arguments = "Testing/Desktop/liver_panel.py", tmp_path, "compute_first_result"
    assert run_slicer(*arguments, has_window=True, modules=modules, working_directory=tmp_path) == 0
