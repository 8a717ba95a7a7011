"""The accuracy and the cost of motion management: widened ITVs, the mid-position CT, and the derived files."""

import argparse
import resource
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from dicom_times import print_cpu_time
from scipy import ndimage
from simulated_4dct import CHAOS_ORGAN_HU, simulate_phases

from tissueshift.contour.gating import compute_time_weights
from tissueshift.contour.itv import compute_itv, compute_projections
from tissueshift.contour.job import ContourResult, map_contours
from tissueshift.contour.mid_position import compute_mid_position_ct, compute_mid_position_fields
from tissueshift.contour.outputs import list_volume_files
from tissueshift.contour.planning_volumes import compute_planning_volumes
from tissueshift.contour.volume_plan import plan_volumes
from tissueshift.core.arrays import to_numpy
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.masks import crop_mask, rasterize_points
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Segment, Segmentation
from tissueshift.core.spool import Spool
from tissueshift.io.dicom.export import export_series, export_structure_set
from tissueshift.io.images import read_image, write_image
from tissueshift.io.outputs import write_output
from tissueshift.io.points import read_points
from tissueshift.simulation import get_data_directory
from tissueshift.simulation.contour.sample import ContourSample, generate_contour_sample

CHAOS_NUMBERS, LESION_RADII_MM = (1, 2, 5, 21), (8, 12, 16)
PHASE_PERCENTS = (0, 25, 50, 75)


def make_ball(name: str, grid: Grid, centre: np.ndarray, radius_mm: float) -> Segment:
    start = (grid.to_index(centre) - radius_mm / grid.spacing - 1).round().clip(0)
    window = grid.window(start, np.minimum(start + 2 * radius_mm // grid.spacing + 4, grid.size))
    return Segment(
        name, 9, (1, 0, 0), crop_mask(np.linalg.norm(to_numpy(window.points()) - centre, axis=-1) < radius_mm, window)
    )


def simulate_lesions(chaos_number: int) -> ContourSample:
    """Return a 4D-CT from a real MR, with three lesions in the liver that neither image shows."""
    directory, rng = get_data_directory() / "contour/chaos", np.random.default_rng(chaos_number)
    mr, labels = (read_image(directory / f"{kind}_{chaos_number}.nii.gz") for kind in ("image", "label"))
    organs = Segmentation.from_labels(labels)
    segments = [replace(segment, name=name) for segment, name in zip(organs.segments, CHAOS_ORGAN_HU, strict=True)]
    liver = segments[0].mask.pad()
    depths_mm = ndimage.distance_transform_edt(liver.array, liver.grid.spacing[::-1])
    for radius_mm in LESION_RADII_MM:
        centre = rng.choice(liver.grid.get_voxel_positions(depths_mm > radius_mm + 4))
        segments.append(make_ball(f"GTV {radius_mm}", organs.grid, centre, radius_mm))
    organ_hu = [*CHAOS_ORGAN_HU.values(), *[CHAOS_ORGAN_HU["Liver"]] * len(LESION_RADII_MM)]
    return simulate_phases(mr, Segmentation(tuple(segments), organs.grid), organ_hu, chaos_number, PHASE_PERCENTS)


def measure_coverage(case: ContourSample, result: ContourResult) -> list[list[float]]:
    """Return, for each target, the covered fraction of its true ITV and the volume ratio: plain, then widened."""
    grid, rows = result.itv.grid, []
    named = {segment.name: segment for segment in result.motion.volumes.named.segments}
    for truth in compute_itv(case.true_contours.values(), grid, 0).segments:
        if f"{truth.name}_ITV_U95" in named:
            volumes, true_mask = (named[truth.name + suffix] for suffix in ("_ITV", "_ITV_U95")), truth.to_array(grid)
            pairs = [
                (volume.to_array(grid)[true_mask].mean(), volume.volume_ml / truth.volume_ml) for volume in volumes
            ]
            rows.append([*pairs[0], *pairs[1]])
    return rows


def print_coverage(label: str, rows: list[list[float]]) -> None:
    for name, (coverage, ratio) in zip(("plain", "widened"), np.transpose(rows).reshape(2, 2, -1), strict=True):
        print(
            f"{label}, {len(rows)} targets, {name} ITV: covers {coverage.mean():.1%} of the true ITV (worst "
            f"{coverage.min():.1%}; {(coverage >= 0.99).sum()} at 99% or more), with {np.median(ratio):.2f} times its "
            f"volume ({ratio.min():.2f} to {ratio.max():.2f})"
        )


def measure_sharpness(ct: Image, region: np.ndarray) -> float:
    """Return the mean of the largest 1% of the differences between adjacent slices in `region`, in HU/mm."""
    gradients = np.sort(abs(np.diff(ct.array.astype(float), axis=0))[region[1:]]) / ct.grid.spacing[2]
    return float(gradients[-len(gradients) // 100 :].mean())


def print_sharpness(result: ContourResult) -> None:
    """The region is where the phases differ by over 300 HU, which is mostly the diaphragm."""
    phases, mid_position = result.parameters.phases.values(), result.motion.mid_position
    assert mid_position
    region = result.motion.mip.array - np.min([ct.array for ct in phases], 0).astype(int) > 300
    phase_sharpness = np.mean([measure_sharpness(ct, region) for ct in phases])
    ratios = [measure_sharpness(ct, region) / phase_sharpness for ct in (mid_position.ct, result.average)]
    print(f"  edge gradient over that of the phases: mid-position {ratios[0]:.0%}, average {ratios[1]:.0%}")


def benchmark_invisible_lesions() -> None:
    rows = []
    for number in CHAOS_NUMBERS:
        case = simulate_lesions(number)
        rows += measure_coverage(case, map_contours(case.mr, case.contours, case.phases))
    print_coverage("Real MRs with simulated CTs", rows)


def benchmark_generated_abdomens() -> None:
    depths_mm = {f"ct_{percent:02}": 18 * np.cos(np.pi * percent / 100) ** 4 for percent in (0, 20, 40, 60, 80)}
    mean_depth_mm, rows = (
        sum(depths_mm[name] * weight for name, weight in compute_time_weights([*depths_mm]).items()),
        [],
    )
    for seed in (11, 12, 13):
        case = generate_contour_sample(seed, depths_mm=depths_mm | {"mean": mean_depth_mm})
        true_ct, true_contours = case.phases.pop("mean"), case.true_contours.pop("mean")
        result = map_contours(case.mr, case.contours, case.phases, reference="ct_40", mid_position=True)
        mid_position = result.motion.mid_position
        assert mid_position
        rows += measure_coverage(case, result)
        errors_mm, reference_errors_mm = (
            [np.linalg.norm(a.centroid - b.centroid) for a, b in zip(actual.segments, truth.segments, strict=True)]
            for actual, truth in (
                (mid_position.contours, true_contours),
                (result.phases["ct_40"].contours, case.true_contours["ct_40"]),
            )
        )
        is_body = true_ct.array > -950
        mid_hu, average_hu = (np.std((ct.array - true_ct.array)[is_body]) for ct in (mid_position.ct, result.average))
        print(
            f"Generated abdomen {seed}: centroids {np.mean(errors_mm):.1f} mm from the true mid-position (on the "
            f"reference phase: {np.mean(reference_errors_mm):.1f} mm); RMS error {mid_hu:.0f} HU, average CT "
            f"{average_hu:.0f} HU"
        )
        print_sharpness(result)
    print_coverage("Generated abdomens", rows)


def benchmark_real_cycle() -> None:
    """Propagate the landmarks of the exhale phase to the mid-position, and compare them with the experts' mean."""
    directory, percents = get_data_directory() / "contour/4dct", [f"{value:02}" for value in range(0, 100, 10)]
    phases = {f"phase_{percent}": read_image(directory / f"phase_{percent}.nii.gz") for percent in percents}
    landmarks = {percent: read_points(directory / f"landmarks_{percent}_LPS.csv").positions for percent in percents}
    grid, expected = phases["phase_60"].grid, np.mean(list(landmarks.values()), 0)
    points = Segment("Landmarks", 1, (1, 0, 0), rasterize_points(landmarks["60"], grid), points=landmarks["60"])
    options = {"drawn_on": "phase_60", "reference": "phase_60", "mid_position": True}
    result = map_contours(None, Segmentation((points,), grid), phases, **options)
    mid_position = result.motion.mid_position
    assert mid_position
    for label, actual in (
        ("exhale phase", landmarks["60"]),
        ("mid-position", mid_position.contours.segments[0].points),
    ):
        errors_mm = np.linalg.norm(actual - expected, axis=1)
        print(f"Real 4D-CT, {label}: {errors_mm.mean():.1f} mm from the mean position (worst {errors_mm.max():.1f} mm)")
    print_sharpness(result)


def benchmark_times(directory: Path, phase_count: int) -> None:
    """Time each step on phases of 512 x 512 x 100 voxels with a known motion, so that no registration is needed."""
    grid, field_grid = Grid.from_centre(0, (512, 512, 100), (0.98, 0.98, 3)), Grid.from_centre(0, (54, 40, 42), 7.5)
    x, y = np.meshgrid(*[np.linspace(-250, 250, 512)] * 2)
    section = np.where(np.hypot(x / 180, y / 130) < 1, 40, -1000).astype(np.int16)
    ct = Image(section + np.random.default_rng(0).integers(-20, 20, grid.shape, np.int16), grid)
    motion = (-(field_grid.points().norm(dim=-1) / 100).square()).exp() * torch.tensor([0, 0.3, 1]).view(3, 1, 1, 1)
    phases, fields, contours = Spool[Image](), {}, {}
    for percent in range(0, 100, 100 // phase_count):
        name, depth_mm = f"{percent}%", 15 * float(np.cos(np.pi * percent / 100)) ** 2
        phases[name], fields[name] = ct, Field(depth_mm * motion, field_grid)
        shapes = ("Liver", 0, 70), ("Kidney", 100, 35), ("GTV 1", 20, 15), ("GTV 2", -30, 10)
        balls = (make_ball(label, grid, np.array([x_mm, 0, -depth_mm]), radius) for label, x_mm, radius in shapes)
        contours[name] = Segmentation(tuple(balls), grid)
    del fields["50%"]
    radii = dict.fromkeys(phases, Image(np.full(field_grid.shape, 10, np.float32), field_grid))
    plan, record = plan_volumes(contours["50%"].segments, phases, 0, "5,5,8", "30-70%"), Record("contour", "cpu")
    average, mip = print_cpu_time("Average and MIP", compute_projections, phases.values(), grid)
    volumes = print_cpu_time("Planning volumes", compute_planning_volumes, contours, grid, plan, radii)
    print_cpu_time("Writing the MIP", write_image, mip, directory / "mip.nrrd")
    for output in list_volume_files(volumes):
        print_cpu_time(f"Writing {output.path}", write_output, output, directory)
    source = print_cpu_time("Writing a DICOM series", export_series, directory / "ct", mip, "CT", "MIP", record)
    print_cpu_time("Writing RS_ITV.dcm", export_structure_set, directory / "RS", volumes.named, source, "ITV", record)
    weights = compute_time_weights(list(phases))
    to_phases = print_cpu_time("Mid-position fields", compute_mid_position_fields, fields, weights, "50%")
    print_cpu_time("Mid-position CT", compute_mid_position_ct, phases, to_phases, average, mip)
    print(f"Peak memory with {len(phases)} phases: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("lesions", "generated", "real", "times"))
    parser.add_argument("--phases", type=int, choices=(4, 10, 20), default=10, help="for times")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        {
            "lesions": benchmark_invisible_lesions,
            "generated": benchmark_generated_abdomens,
            "real": benchmark_real_cycle,
            "times": lambda: benchmark_times(Path(temporary_directory), args.phases),
        }[args.part]()
