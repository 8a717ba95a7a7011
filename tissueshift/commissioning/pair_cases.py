"""The cases that run `register` and `apply` on two scans. Each measures the files that were written."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydicom import dcmread
from scipy.spatial.transform import Rotation

from tissueshift.commissioning.cases import CaseRun, measure_export
from tissueshift.commissioning.files import STRUCTURE_SET_FILE, list_voxel_centres
from tissueshift.commissioning.measurements import (
    MAX_DOSE_ERROR_PERCENT,
    OWN,
    ROUNDING_MM,
    Measurement,
    ScanPair,
    compute_jacobians,
    convert_to_masks,
    interpolate_image,
)
from tissueshift.commissioning.phantoms import STOMACH_NAME, TARGET_CENTRE
from tissueshift.core.affine import make_affine
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.io.images import read_image
from tissueshift.io.transforms import read_transform
from tissueshift.registration.job import register_images
from tissueshift.simulation.contour.dicom_export import compute_dose

DOSE_SPACING_MM = 2.5
_REGISTRATION_FILE = "dicom/REG.dcm"


def measure_rigid_case(run: CaseRun) -> Iterator[Measurement]:
    """Register the two scans of the case rigidly."""
    pair = ScanPair(run.case.fixed_scans[0], run.case.moving_scan)
    directory, measurements = _register_pair(run, pair, "rigid")
    transform = read_transform(directory / _REGISTRATION_FILE)
    yield from pair.measure_rigid_error(transform)
    yield from measurements

    reported, points = json.loads((directory / "report.json").read_bytes())["metrics"]["rigid"], pair.samples[0]
    rotation, centre = Rotation.from_euler("xyz", reported["rotation_degrees"], degrees=True), reported["centre_mm"]
    moved = rotation.apply(points - centre) + centre + reported["translation_mm"]
    name = "Report: difference between its shift and rotation and the REG"
    yield Measurement(name, abs(moved - transform.to_moving(points)).max(), "maximum", ROUNDING_MM, source=OWN)
    true_rotation = Rotation.from_matrix(pair.moving.pose.matrix[:3, :3] @ pair.fixed.pose.matrix[:3, :3].T)
    error_degrees = np.degrees((rotation * true_rotation.inv()).magnitude())
    run.notes.append(f"The rotation is {error_degrees:.2f}° from the truth. The errors in the phantom include this.")


def measure_deformable_case(run: CaseRun) -> Iterator[Measurement]:
    """Register the two scans of the case in both directions, and move a dose between them."""
    pair = ScanPair(run.case.fixed_scans[0], run.case.moving_scan)
    directory, measurements = _register_pair(run, pair, "deformable")
    transform = read_transform(directory / _REGISTRATION_FILE)
    yield from pair.measure_field_error(transform)
    yield pair.measure_landmark_error(transform)
    yield pair.measure_folding(transform)
    stomach = pair.fixed.sample_grid.get_voxel_positions(pair.fixed.compute_masks(pair.fixed.sample_grid)[STOMACH_NAME])
    ratio = compute_jacobians(transform, stomach).mean()
    yield Measurement("Jacobian determinant where the volume shrinks", ratio, "maximum", 1, "", detail=STOMACH_NAME)
    reverse = register_images(*map(run.files.get_scan_path, (pair.moving, pair.fixed)), device=run.device)
    reverse_directory = run.save_result(reverse, f"{run.case.name}-reverse")
    yield pair.measure_consistency(transform, read_transform(reverse_directory / _REGISTRATION_FILE))
    yield pair.measure_coverage(transform, read_image(directory / "uncertainty.nrrd"))
    yield from measurements
    yield from _measure_doses(run, pair, directory / _REGISTRATION_FILE)


def _register_pair(run: CaseRun, pair: ScanPair, method: str) -> tuple[Path, list[Measurement]]:
    """Return the result's directory, and the measurements of the carried contours, the import and the export."""
    fixed_path, moving_path = map(run.files.get_scan_path, (pair.fixed, pair.moving))
    result = register_images(
        fixed_path, moving_path, method=method, carry=[moving_path / STRUCTURE_SET_FILE], device=run.device
    )
    directory, sources = run.save_result(result, run.case.name), result.parameters.provenance.sources
    run.sources |= {pair.fixed: sources["fixed"], pair.moving: sources["moving"]}
    contours = run.read_structure_set(directory / "carried" / STRUCTURE_SET_FILE, pair.fixed)
    expected = pair.fixed.compute_masks(contours.grid)
    return directory, [
        *pair.measure_contours(convert_to_masks(contours), expected, contours.grid, "Contours"),
        *run.measure_import(pair, result.parameters.fixed, result.parameters.moving),
        *run.measure_contour_import(),
        measure_export(pair, read_transform(directory / _REGISTRATION_FILE), directory / "transform.h5"),
    ]


def _measure_doses(run: CaseRun, pair: ScanPair, registration_path: Path) -> Iterator[Measurement]:
    """Move a dose through the true REG, and there and back through the computed one.

    A round trip alone would not reveal a wrong direction.
    """
    isocentre = pair.moving.pose.to_scan(np.array([TARGET_CENTRE]).T)[:, 0]
    grid = pair.moving.grid.with_spacing(DOSE_SPACING_MM)
    values = compute_dose(list_voxel_centres(grid), isocentre).reshape(grid.shape)
    dose_path = run.files.write_dose(pair.moving, Image(values, grid))
    true_registration_path = run.files.get_registration_path(pair.fixed, pair.moving)
    true_path = run.apply_transform(true_registration_path, dose_path, pair.fixed, "dose-true")
    moved_path = run.apply_transform(registration_path, dose_path, pair.fixed, "dose-there")
    returned_path = run.apply_transform(registration_path, moved_path, pair.moving, "dose-back", inverse=True)
    for title, path, scan in (
        ("Mean dose after the true REG, error", true_path, pair.fixed),
        ("Mean dose there and back, change", returned_path, pair.moving),
    ):
        dose = _read_dose(path)
        for name, mask in scan.compute_masks(scan.sample_grid).items():
            points = scan.sample_grid.get_voxel_positions(mask)
            expected_gy = compute_dose(scan.map_points(points, pair.moving), isocentre).mean()
            percent = 100 * abs(interpolate_image(dose, points).mean() / expected_gy - 1)
            yield Measurement(title, percent, "maximum", MAX_DOSE_ERROR_PERCENT, "%", OWN, name)


def _read_dose(path: Path) -> Image:
    """Read an RTDOSE with evenly spaced planes in Gy, without the reader that `apply` uses."""
    dataset = dcmread(path)
    row, column = np.reshape(dataset.ImageOrientationPatient, (2, 3)).astype(float)
    plane_step_mm = dataset.GridFrameOffsetVector[1] - dataset.GridFrameOffsetVector[0]
    axes = np.column_stack([row, column, np.cross(row, column)]) * [*dataset.PixelSpacing[::-1], plane_step_mm]
    values = dataset.pixel_array * float(dataset.DoseGridScaling)
    return Image(values, Grid(values.shape, make_affine(axes, np.array(dataset.ImagePositionPatient, float))))
