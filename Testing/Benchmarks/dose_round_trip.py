"""The change of a simulated SBRT dose's mean in each structure when `apply` moves it there and back.

Usage: dose_round_trip.py TRANSFORM, the transform.h5 of `register CT_fixed.nrrd MR_moving.nrrd` on the real pair in
contour/mr_ct_pair. The dose lies in the moving space, around the lesion of that pair.
"""

import itertools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy import ndimage, special

from tissueshift.apply.job import apply_transform
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.io.dicom.doses import read_dose
from tissueshift.io.segmentations import read_segmentation
from tissueshift.io.transforms import read_transform
from tissueshift.simulation import get_data_directory
from tissueshift.simulation.dicom_study import SimulatedStudy

MARGIN_MM, PENUMBRA_SIGMA_MM, EXTENT_MM = 3.0, 2.4, 70.0  # 4 mm from 80% to 20% of the dose
TARGET_DIAMETERS_MM, DOSE_SPACINGS_MM = (8, 20), (1.5, 2.0, 3.0)


def compute_sbrt_dose(distances: np.ndarray, target_radius_mm: float) -> np.ndarray:
    """Return the dose in Gy at `distances` mm from the centre: a peaked plateau, a penumbra and a low-dose bath."""
    radius_mm = target_radius_mm + MARGIN_MM + 1
    plateau = special.ndtr((radius_mm - distances) / PENUMBRA_SIGMA_MM) * (1 - 0.2 * (distances / radius_mm) ** 2)
    return np.asarray(55 * plateau.clip(0) + 12 / (1 + (distances / (1.5 * radius_mm)) ** 2))


def sample_structures(centre: np.ndarray, target_radius_mm: float) -> dict[str, np.ndarray]:
    """Return points (n, 3) that fill the GTV, the PTV, a shell, and two 6 mm organs at the edge of the PTV."""
    points = np.random.default_rng(0).normal(size=(20_000, 3))
    directions, fractions = points / np.linalg.norm(points, axis=1)[:, None], np.linspace(0, 1, len(points))[:, None]
    ball, ptv_mm = directions * fractions ** (1 / 3), target_radius_mm + MARGIN_MM
    return {
        "GTV": centre + target_radius_mm * ball,
        "PTV": centre + ptv_mm * ball,
        "shell": centre + directions * (ptv_mm + 10 * fractions),
        "lateral organ": centre + 3 * ball + np.array([ptv_mm + 4, 0, 0]),
        "superior organ": centre + 3 * ball + np.array([0, 0, ptv_mm + 4]),
    }


def compute_means(path: Path, structures: dict[str, np.ndarray]) -> np.ndarray:
    """Return the mean dose in each structure, interpolated linearly as a planning system does."""
    dose = read_dose(path)
    indices = (dose.grid.to_index(points).T[::-1] for points in structures.values())
    return np.array([ndimage.map_coordinates(dose.array, index, order=1).mean() for index in indices])


def benchmark_round_trips(transform_path: Path, directory: Path) -> None:
    centre = read_segmentation(get_data_directory() / "contour/mr_ct_pair/MR_lesion.nrrd").segments[0].centroid
    fixed_centre, study = read_transform(transform_path).to_fixed(centre[None])[0], SimulatedStudy("benchmark")
    ct_grid, mr_grid = (
        Grid.from_centre(fixed_centre, (100, 100, 36), (1, 1, 3)),
        Grid.from_centre(centre, (64, 64, 32), (1.5, 1.5, 3)),
    )
    ct, mr = (Image(np.zeros(grid.shape, np.int16), grid) for grid in (ct_grid, mr_grid))
    series = study.write_series(directory / "MR", mr, "MR", "MR")
    for diameter_mm, spacing_mm in itertools.product(TARGET_DIAMETERS_MM, DOSE_SPACINGS_MM):
        grid, path = Grid.from_centre(centre + 0.4, int(EXTENT_MM / spacing_mm), spacing_mm), directory / "RD.dcm"
        distances = np.linalg.norm(grid.get_voxel_positions(np.ones(grid.shape, bool)) - centre, axis=1)
        path.unlink(missing_ok=True)
        study.write_dose(path, series, Image(compute_sbrt_dose(distances, diameter_mm / 2).reshape(grid.shape), grid))
        structures = sample_structures(centre, diameter_mm / 2)
        routes = {"no reference": (None, None), "CT, then MR": (ct, mr), "CT, then the dose": (ct, path)}
        for route, (there, back) in routes.items():
            started = time.process_time()
            apply_transform(transform_path, path, directory / "there", reference=there, replace=True)
            moved_path = directory / "there/carried/RD.dcm"
            apply_transform(transform_path, moved_path, directory / "back", reference=back, inverse=True, replace=True)
            changes = 100 * (
                compute_means(directory / "back/carried/RD.dcm", structures) / compute_means(path, structures) - 1
            )
            columns = ", ".join(f"{name} {change:+.2f}%" for name, change in zip(structures, changes, strict=True))
            case = f"{diameter_mm} mm target, {spacing_mm} mm grid, {route}"
            print(f"{case}: {columns}; {time.process_time() - started:.1f} s of CPU")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark_round_trips(Path(sys.argv[1]), Path(temporary_directory))
