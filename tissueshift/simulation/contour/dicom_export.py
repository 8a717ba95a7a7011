"""The contour sample case as a clinic would export it."""

from pathlib import Path

import numpy as np

from tissueshift.core.arrays import to_numpy
from tissueshift.core.image import Image
from tissueshift.core.segmentation import Segment
from tissueshift.io.dicom.instances import create_uid
from tissueshift.io.dicom.polygons import trace_polygons
from tissueshift.simulation.contour.sample import TO_MR, ContourSample
from tissueshift.simulation.dicom_study import SimulatedStudy, Structure

TARGET_NAME, PLANNING_PHASE = "Tumour", "ct_50"
PRESCRIPTION_GY, FALLOFF_MM = 50.0, 30.0


def write_sample_export(sample: ContourSample, directory: Path) -> None:
    """Write `sample` as DICOM: `MR/`, its `RS.dcm`, `CT/PHASE/`, a rigid `REG.dcm`, and `RD.dcm`, a dose on the CT."""
    study, ct_frame_uid = SimulatedStudy("Sample-abdomen"), create_uid()
    mr = study.write_series(directory / "MR", sample.mr, "MR", "Simulated MR")
    structures = {segment.name: _trace_structure(segment) for segment in sample.contours.segments}
    study.write_structure_set(directory / "RS.dcm", mr, structures, "MR contours")
    cts = {}
    for name, ct in sample.phases.items():
        percent = name.removeprefix("ct_")
        cts[name] = study.write_series(directory / "CT" / percent, ct, "CT", f"4D-CT {int(percent)}%", ct_frame_uid)
    study.write_rigid_registration(directory / "REG.dcm", cts[PLANNING_PHASE], mr, TO_MR, "MR to 4D-CT, rigid")
    target = next(segment for segment in sample.true_contours[PLANNING_PHASE].segments if segment.name == TARGET_NAME)
    grid = sample.phases[PLANNING_PHASE].grid.with_spacing(4)
    dose = Image(compute_dose(to_numpy(grid.points()), target.centroid), grid)
    study.write_dose(directory / "RD.dcm", cts[PLANNING_PHASE], dose)


def compute_dose(points: np.ndarray, isocentre: np.ndarray) -> np.ndarray:
    """Return the dose in Gy at `points` (..., 3), in LPS mm. It is flat around `isocentre`, and falls at FALLOFF_MM."""
    distances = np.linalg.norm(points - isocentre, axis=-1)
    return PRESCRIPTION_GY * (0.9 / (1 + (distances / FALLOFF_MM) ** 8) + 0.1 * np.exp(-distances / 80))


def _trace_structure(segment: Segment) -> Structure:
    polygons = [
        segment.mask.grid.to_world(np.column_stack([polygon, np.full(len(polygon), k)]))
        for k, plane in enumerate(segment.mask.array)
        for polygon in trace_polygons(plane)
    ]
    return Structure("GTV" if segment.name == TARGET_NAME else "ORGAN", segment.colour, polygons)
