"""The phantoms' DICOM files, which the jobs read and which a physicist can import into another system."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from tissueshift.commissioning.phantoms import TARGET_NAME
from tissueshift.commissioning.scans import PhantomScan, compute_voxel_centres
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.points import Points
from tissueshift.io.dicom.instances import create_uid
from tissueshift.io.points import write_points
from tissueshift.runtime.run import run_concurrently
from tissueshift.simulation.dicom_study import SimulatedStudy, Structure, WrittenSeries

STRUCTURE_SET_FILE, LANDMARK_FILE, DOSE_FILE = "RS.dcm", "landmarks.csv", "RD.dcm"
_TARGET_COLOUR, _ORGAN_COLOUR = (1.0, 0.2, 0.2), (0.2, 0.7, 1.0)


class PhantomFiles:
    """Writes each scan once, into `phantoms/PHANTOM/SCAN`, and the true registrations into `truth`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.images: dict[PhantomScan, Image] = {}  # as written
        self._series: dict[PhantomScan, WrittenSeries] = {}
        self._studies: dict[str, SimulatedStudy] = {}

    def get_scan_path(self, scan: PhantomScan) -> Path:
        """Return the directory of the slices of `scan`, its true contours and its landmarks."""
        return self.directory / "phantoms" / scan.phantom.name / scan.name

    def get_registration_path(self, fixed: PhantomScan, moving: PhantomScan) -> Path:
        """Return the path of the true REG from `fixed` to `moving`."""
        return self.directory / "truth" / fixed.phantom.name / f"REG_{fixed.label}_{moving.label}.dcm"

    def write_scans(self, scans: Sequence[PhantomScan]) -> None:
        """Write those of `scans` that are not written yet, in one new frame of reference."""
        scans, frame_uid = [scan for scan in scans if scan not in self._series], create_uid()
        rendered = run_concurrently([partial(_render_scan, scan) for scan in scans])
        for scan, (image, structures) in zip(scans, rendered, strict=True):
            directory, name = self.get_scan_path(scan), scan.phantom.name
            study = self._studies.setdefault(name, SimulatedStudy(f"Phantom-{name}"))
            series = study.write_series(directory, image, scan.modality, scan.label, frame_uid, scan.patient_position)
            study.write_structure_set(directory / STRUCTURE_SET_FILE, series, structures, "True contours")
            names = tuple(f"L{number}" for number in range(1, len(scan.landmarks) + 1))
            write_points(Points(scan.landmarks, names), directory / LANDMARK_FILE)
            self.images[scan], self._series[scan] = image, series

    def write_registration(self, fixed: PhantomScan, moving: PhantomScan) -> None:
        """Write the true REG between two written scans: a matrix if the motion is rigid, and otherwise vectors."""
        path, study = self.get_registration_path(fixed, moving), self._studies[fixed.phantom.name]
        series, description = (self._series[fixed], self._series[moving]), f"Truth, {fixed.label} to {moving.label}"
        if not (fixed.pose.deformations or moving.pose.deformations):
            matrix = moving.pose.matrix @ np.linalg.inv(fixed.pose.matrix)
            study.write_rigid_registration(path, *series, matrix, description)
            return
        nodes = list_voxel_centres(fixed.sample_grid)
        vectors = (fixed.map_points(nodes, moving) - nodes).reshape(*fixed.sample_grid.shape, 3)
        study.write_deformable_registration(path, *series, vectors, fixed.sample_grid, description)

    def write_dose(self, scan: PhantomScan, dose: Image) -> Path:
        """Write `dose`, in Gy, in the frame of the written `scan`, and return its path."""
        path = self.get_scan_path(scan) / DOSE_FILE
        self._studies[scan.phantom.name].write_dose(path, self._series[scan], dose)
        return path


def list_voxel_centres(grid: Grid) -> np.ndarray:
    """Return the centres (n, 3) of the voxels of `grid` in LPS mm, in array order."""
    return compute_voxel_centres(grid).reshape(3, -1).T


def _render_scan(scan: PhantomScan) -> tuple[Image, dict[str, Structure]]:
    structures = {
        name: Structure("GTV", _TARGET_COLOUR, polygons)
        if name == TARGET_NAME
        else Structure("ORGAN", _ORGAN_COLOUR, polygons)
        for name, polygons in scan.trace_contours().items()
    }
    return scan.render_image(), structures
