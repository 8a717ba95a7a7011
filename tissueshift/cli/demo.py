"""The `demo` command."""

import importlib.util
from dataclasses import replace
from pathlib import Path

from tissueshift.brain.job import BrainResult, predict_shift
from tissueshift.cli.commands import print_progress, print_status
from tissueshift.contour.job import ContourResult, map_contours
from tissueshift.core.errors import InputError
from tissueshift.core.metrics import compute_dice, compute_point_distances
from tissueshift.core.points import Points
from tissueshift.io.folders import contains_only_files, list_result_files, recover_output_directory, result_folder
from tissueshift.io.images import write_image
from tissueshift.io.meshes import write_mesh
from tissueshift.io.plus_headers import write_sequence
from tissueshift.io.points import write_points
from tissueshift.io.segmentations import write_segmentation
from tissueshift.liver.job import LiverResult, register_liver
from tissueshift.report.results import write_result
from tissueshift.simulation.brain.sample import load_brain_sample
from tissueshift.simulation.contour.dicom_export import write_sample_export
from tissueshift.simulation.contour.sample import generate_contour_sample
from tissueshift.simulation.liver.sample import generate_liver_sample
from tissueshift.simulation.liver.stylus import simulate_stylus_recording

NO_SCENE_NOTE = "The results open in 3D Slicer. A scene of all of them needs slicer-core, and so Python 3.12 or 3.13."
OBSERVED_OFFSET_MM = (-1.0, 1.0, 0.5)  # by which the sample's simulated observations differ from the prediction
OBSERVED_INDICES = [0, 2, 5]
# No other command lists all of these among its files.
_DEMO_FILES = {"samples/t1.nrrd", "brain/report.json", "liver/report.json", "contour/report.json"}


def write_demo(output_directory: Path) -> None:
    """Run the three jobs on the samples, and write the samples, the results and a scene to `output_directory`."""
    recover_output_directory(output_directory)
    has_earlier_demo = set(list_result_files(output_directory)) >= _DEMO_FILES
    if not has_earlier_demo and not contains_only_files(output_directory, ()):
        raise InputError(f"{output_directory} holds the result of another command; choose another --out directory.")
    has_slicer = bool(importlib.util.find_spec("slicer"))
    with result_folder(output_directory, replace=has_earlier_demo) as directory:
        (sample_directory := directory / "samples").mkdir()
        results = _run_brain(sample_directory), _run_liver(sample_directory), _run_contour(sample_directory)
        for result in results:
            write_result(result, directory / result.record.job)
        if has_slicer:
            _write_scene(*results, directory / "demo.mrb")
    print()
    for result in results:
        print_status(result.record, output_directory / result.record.job)
    print(f"Open {output_directory / 'demo.mrb'} in 3D Slicer." if has_slicer else NO_SCENE_NOTE)
    print(results[0].record.notice)


def _run_brain(sample_directory: Path) -> BrainResult:
    print("BrainShift: a left temporal resection in the Colin27 head (a real scan)")
    t1 = load_brain_sample()
    write_image(t1, sample_directory / "t1.nrrd")
    result = predict_shift(t1, "left", progress=print_progress)
    names = tuple(result.landmarks.names[index] for index in OBSERVED_INDICES)
    preoperative = Points(result.landmarks.positions[OBSERVED_INDICES], names)
    observed_positions = result.transform.to_fixed(preoperative.positions) + OBSERVED_OFFSET_MM
    write_points(preoperative, sample_directory / "before.csv")
    write_points(replace(preoperative, positions=observed_positions), sample_directory / "during.csv")
    return result


def _run_liver(sample_directory: Path) -> LiverResult:
    print("LiverResidual: a generated liver, with stylus and ultrasound points (simulated)")
    sample = generate_liver_sample()
    for name, mesh in {"liver": sample.liver, "tumour": sample.tumour, **sample.vessels}.items():
        write_mesh(mesh, sample_directory / f"{name}.vtk")
    for name in ("surface", "ultrasound", "targets", "true_targets"):
        write_points(getattr(sample, name), sample_directory / f"{name}.csv")
    write_sequence(simulate_stylus_recording(sample.surface), sample_directory / "sweep.igs.mha")
    result = register_liver(
        sample.liver,
        sample.surface,
        ultrasound=sample.ultrasound,
        vessels=sample.vessels,
        tumours=sample.tumour,
        progress=print_progress,
    )
    before_mm, after_mm = (
        compute_point_distances(positions, sample.true_targets.positions).mean()
        for positions in (sample.targets.positions, result.transform.to_fixed(sample.targets.positions))
    )
    print(f"       Target error: {before_mm:.1f} mm before, {after_mm:.1f} mm after")
    return result


def _run_contour(sample_directory: Path) -> ContourResult:
    print("ContourMap: a generated abdomen, its MR and a 4D-CT (simulated)")
    sample = generate_contour_sample()
    write_image(sample.mr, sample_directory / "mr.nrrd")
    write_segmentation(sample.contours, sample_directory / "contours.seg.nrrd")
    write_segmentation(sample.true_contours["ct_50"], sample_directory / "drawn_on_ct.seg.nrrd")
    for name, ct in sample.phases.items():
        write_image(ct, sample_directory / f"{name}.nrrd")
    write_sample_export(sample, sample_directory / "export")
    result = map_contours(sample.mr, sample.contours, sample.phases, progress=print_progress)
    for name, truth in sample.true_contours.items():
        liver_masks = (contours.segments[0].to_array(truth.grid) for contours in (result.phases[name].contours, truth))
        print(f"       Liver Dice on {name}: {compute_dice(*liver_masks):.3f}")
    return result


def _write_scene(brain: BrainResult, liver: LiverResult, contour: ContourResult, path: Path) -> None:
    from tissueshift.scene.demo import DemoSceneBuilder

    builder = DemoSceneBuilder()
    builder.add_brain(brain)
    builder.add_liver(liver)
    builder.add_contour(contour)
    builder.save(path)
