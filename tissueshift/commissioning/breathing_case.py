"""The case that runs `contour map` from an MR to a 4D-CT, and measures the files that it wrote."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from tissueshift.commissioning.cases import CaseRun, measure_export
from tissueshift.commissioning.deformations import create_breathing_pose
from tissueshift.commissioning.measurements import (
    AFTER_TG132,
    AXIS_NAMES,
    ERROR_LIMIT_MM,
    MAX_ERROR_LIMIT_MM,
    Masks,
    Measurement,
    ScanPair,
    add_detail,
    convert_to_masks,
)
from tissueshift.commissioning.phantoms import FIDUCIAL, TARGET_NAME
from tissueshift.contour.job import map_contours
from tissueshift.core.grid import Grid
from tissueshift.core.metrics import compute_point_distances
from tissueshift.core.transform import Transform
from tissueshift.io.images import read_image
from tissueshift.io.scans import read_scan
from tissueshift.io.transforms import read_transform

PHASE_PERCENTS, EXHALE_PHASE = (0, 17, 33, 50, 67, 83), "50%"
GATE, GATED_PHASES = "30-70", ("33%", "50%", "67%")
MARGINS_MM = (4.0, 6.0, 10.0)  # LR, AP and SI; whole voxels, so that rounding does not matter
MARKER_THRESHOLD_HU, MARKER_SEARCH_RADIUS_MM = 600, 20


def measure_breathing_case(run: CaseRun) -> Iterator[Measurement]:
    """Propagate the MR's contours to each phase, with a gating window, a margin and the mid-position."""
    mr_path = run.files.get_scan_path(run.case.moving_scan)
    pairs = {
        f"{percent}%": ScanPair(scan, run.case.moving_scan)
        for percent, scan in zip(PHASE_PERCENTS, run.case.fixed_scans, strict=True)
    }
    exhale = pairs[EXHALE_PHASE]
    result = map_contours(
        mr_path,
        mr_path,
        run.files.get_scan_path(exhale.fixed).parent,
        margins=[",".join(map(str, MARGINS_MM))],
        gates=[f"{GATE}%"],
        mid_position=True,
        device=run.device,
    )
    directory, grid = run.save_result(result, run.case.name), exhale.fixed.grid
    provenance = result.parameters.provenance
    run.sources |= {pair.fixed: provenance.phase_sources[phase] for phase, pair in pairs.items()}
    run.sources[exhale.moving] = provenance.sources["mr"]
    transforms = {phase: read_transform(directory / "dicom" / f"REG_{phase}.dcm") for phase in pairs}
    expected = {phase: pair.fixed.compute_masks(grid) for phase, pair in pairs.items()}

    def read_masks(label: str, pair: ScanPair = exhale) -> Masks:
        return convert_to_masks(run.read_structure_set(directory / "dicom" / f"RS_{label}.dcm", pair.fixed))

    target_masks = []
    for phase, pair in pairs.items():
        masks = read_masks(phase, pair)
        target_masks.append(masks[TARGET_NAME])
        measurements = [
            pair.measure_landmark_error(transforms[phase]),
            *pair.measure_contours(masks, expected[phase], grid, "Contours"),
            pair.measure_folding(transforms[phase]),
            pair.measure_coverage(transforms[phase], read_image(directory / "phases" / phase / "uncertainty.nrrd")),
            *_measure_phase_landmarks(pair, exhale, transforms[phase], transforms[EXHALE_PHASE]),
        ]
        yield from add_detail(measurements, f"phase {phase}")
    centroids = np.array([_compute_centroid(mask, grid) for mask in target_masks])
    true_centroids = np.array([_compute_centroid(masks[TARGET_NAME], grid) for masks in expected.values()])
    errors_mm = np.hstack([pair.compute_errors(transforms[phase]) for phase, pair in pairs.items()])
    run.notes += _describe_errors(errors_mm, compute_point_distances(centroids, true_centroids))
    yield from _measure_target_volumes(exhale, read_masks("ITV"), expected)
    yield from _measure_excursions(exhale, directory / "report.json", true_centroids)
    yield from _measure_mid_position(exhale, directory / "dicom" / "mid_position", read_masks("MidP"), centroids)
    for phase, pair in pairs.items():
        yield from run.measure_import(pair, result.parameters.phases[phase], result.parameters.mr)
        yield measure_export(pair, transforms[phase], directory / "phases" / phase / "transform.h5")
    yield from run.measure_contour_import()


def _describe_errors(errors_mm: np.ndarray, target_errors_mm: np.ndarray) -> list[str]:
    """Return sentences on the errors at all samples of all phases, and on those of the target's centroid."""
    return [
        f"The centroid of the target, which the CT barely shows, is {target_errors_mm.min():.1f} to "
        f"{target_errors_mm.max():.1f} mm from the truth, depending on the phase.",
        f"Over the whole phantom and all phases, {(errors_mm <= ERROR_LIMIT_MM).mean():.0%} of the voxels are within "
        f"{ERROR_LIMIT_MM:g} mm, 95% are within {np.percentile(errors_mm, 95):.1f} mm, and the largest error is "
        f"{errors_mm.max():.1f} mm. These figures have no limit here, because TG-132 tests a 4D-CT by landmarks.",
    ]


def _measure_phase_landmarks(
    pair: ScanPair, exhale: ScanPair, transform: Transform, exhale_transform: Transform
) -> Iterator[Measurement]:
    """TG-132's test of a 4D-CT: the landmarks of one phase, mapped to the exhale phase."""
    mapped = exhale_transform.to_fixed(transform.to_moving(pair.fixed.landmarks))
    errors_mm = compute_point_distances(mapped, exhale.fixed.landmarks)
    yield Measurement("Landmark error between phases, mean", errors_mm.mean(), "maximum", ERROR_LIMIT_MM)
    yield Measurement("Landmark error between phases, largest", errors_mm.max(), "maximum", MAX_ERROR_LIMIT_MM)


def _measure_target_volumes(pair: ScanPair, masks: Masks, expected: Mapping[str, Masks]) -> Iterator[Measurement]:
    """`masks` are those of the exported ITVs, and `expected` has the true masks of each phase."""
    grid = pair.fixed.grid
    for suffix, phases in (("", tuple(expected)), (f"_{GATE}", GATED_PHASES)):
        union = np.any([expected[phase][TARGET_NAME] for phase in phases], 0)
        yield from pair.measure_contours(masks, {f"{TARGET_NAME}_ITV{suffix}": union}, grid, "ITVs")
        for kind, margins_mm in (("ITV", (0, 0, 0)), ("PTV", MARGINS_MM)):
            name = f"{TARGET_NAME}_{kind}{suffix}"
            bounds = _compute_bounds(union, grid) + np.outer((-1, 1), margins_mm)
            error_mm = abs(_compute_bounds(masks[name], grid) - bounds).max()
            title = f"{kind}s: largest error of the extent"
            yield Measurement(title, error_mm, "maximum", pair.voxel_limit_mm, source=AFTER_TG132, detail=name)


def _measure_excursions(pair: ScanPair, report: Path, centroids: np.ndarray) -> Iterator[Measurement]:
    """`centroids` (phases, 3) are the target's true centroids in LPS mm."""
    structures = json.loads(report.read_bytes())["metrics"]["structures"]
    (target,) = (entry for entry in structures if entry["name"] == TARGET_NAME)
    for axis, true_mm, size_mm in zip(AXIS_NAMES, np.ptp(centroids, 0), pair.voxel_size_mm, strict=True):
        error_mm, detail = abs(target[f"excursion_{axis.lower()}_mm"] - true_mm), f"true excursion {true_mm:.1f} mm"
        title = f"Error of the target's {axis} excursion"
        yield Measurement(title, error_mm, "maximum", size_mm, source=AFTER_TG132, detail=detail)


def _measure_mid_position(pair: ScanPair, ct_path: Path, masks: Masks, centroids: np.ndarray) -> Iterator[Measurement]:
    """`masks` are the exported mid-position contours, and `centroids` (phases, 3) those of the exported targets."""
    scan, limit_mm = replace(pair.fixed, pose=create_breathing_pose(*PHASE_PERCENTS)), max(pair.fixed.spacing_mm) / 2
    yield from pair.measure_contours(masks, scan.compute_masks(scan.grid), scan.grid, "Mid-position contours")
    error_mm = float(np.linalg.norm(_compute_centroid(masks[TARGET_NAME], scan.grid) - centroids.mean(0)))
    title = "Mid-position target: distance from the mean of the phases' targets"
    yield Measurement(title, error_mm, "maximum", limit_mm, source=AFTER_TG132)
    ct, expected = read_scan(ct_path).content, scan.pose.to_scan(np.array([FIDUCIAL.centre]).T)[:, 0]
    dense = ct.grid.get_voxel_positions(ct.array > MARKER_THRESHOLD_HU)
    marker = dense[compute_point_distances(dense, expected) < MARKER_SEARCH_RADIUS_MM]
    error_mm = float(np.linalg.norm(marker.mean(0) - expected)) if len(marker) else np.inf
    title = "Mid-position CT: error of the liver's marker"
    yield Measurement(title, error_mm, "maximum", limit_mm, source=AFTER_TG132)


def _compute_centroid(mask: np.ndarray, grid: Grid) -> np.ndarray:
    return grid.get_voxel_positions(mask).mean(0)


def _compute_bounds(mask: np.ndarray, grid: Grid) -> np.ndarray:
    return np.quantile(grid.get_voxel_positions(mask), (0, 1), axis=0)
