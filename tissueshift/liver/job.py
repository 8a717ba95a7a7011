"""The liver job: from a preoperative model and intraoperative points to the deformed liver."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tissueshift.core.mesh import Mesh
from tissueshift.core.outputs import JobResult
from tissueshift.core.parameters import document_parameters
from tissueshift.core.record import ProgressCallback, Record
from tissueshift.core.transform import Transform
from tissueshift.liver.anatomy import merge_ultrasound_points
from tissueshift.liver.checks import check_registration
from tissueshift.liver.estimate import LiverEstimate, build_transform, compute_estimate
from tissueshift.liver.inputs import check_point_extent, check_points
from tissueshift.liver.intraoperative import build_intraoperative_data
from tissueshift.liver.landmarks import LandmarkPairs
from tissueshift.liver.parameters import LiverParameters
from tissueshift.liver.pose import estimate_pose
from tissueshift.liver.prepared import PreparedLiver, build_prepared_liver
from tissueshift.mechanics.embedding import embed_points
from tissueshift.runtime.run import RunContext, run_with_parameters


@dataclass(frozen=True, eq=False)
class LiverResult(JobResult):
    """A registered liver, in the space of the intraoperative points. Lengths are in mm.

    Attributes:
        transform: from the intraoperative (fixed) space to the preoperative (moving) one.
        liver: the deformed tetrahedra, which are the input's or were generated from its surface. Its point data are:
            "displacement" (n, 3), from the preoperative position;
            "deformation" (n, 3), the displacement without the rigid pose;
            "residual" (n, 3), the network's part of the deformation;
            "uncertainty" (n,), the radius that holds the true position 95 times in 100;
            "benefit" (n,), the percentage of the variance that more points at the vertex would remove.
        points: the surface points and then the ultrasound points, as vertex cells. Its point data are "residual_mm",
            the distance from the result, negative for a surface point inside the liver, and "is_ultrasound".
    """

    transform: Transform
    liver: Mesh
    record: Record
    points: Mesh
    prepared: PreparedLiver
    estimate: LiverEstimate
    parameters: LiverParameters

    @cached_property
    def parts(self) -> dict[str, dict[str, Mesh]]:
        """The deformed meshes by name, under those of the keys "tumours", "vessels" and "resection" that have any."""
        return self.prepared.anatomy.transform_parts(self.transform.to_fixed)

    def uncertainty_at(self, points: np.ndarray) -> np.ndarray:
        """Return the uncertainty (n,) in mm of the preoperative `points` (n, 3), in LPS mm."""
        return self.estimate.interpolate_uncertainty(embed_points(points, self.prepared.shape.mesh))


@document_parameters(LiverParameters)
def register_liver(
    liver: object, surface: object, *, progress: ProgressCallback | None = None, **options: Any
) -> LiverResult:
    """Deform `liver` onto the `surface` and `ultrasound` points, which share one frame, such as a tracker's."""
    from tissueshift.io.inputs import read_parameters  # the job itself needs no file library

    return run_liver_job(read_parameters(LiverParameters, {"liver": liver, "surface": surface, **options}), progress)


def run_liver_job(parameters: LiverParameters, progress: ProgressCallback | None = None) -> LiverResult:
    """Compute the complete result for `parameters`."""
    surface, ultrasound = parameters.surface, merge_ultrasound_points(parameters.ultrasound)

    def compute_result(run: RunContext) -> LiverResult:
        check_points(surface, ultrasound)
        landmarks = LandmarkPairs.from_points(parameters.landmarks)
        run.progress(0.0, "Preparing the liver")
        prepared = build_prepared_liver(parameters)
        parameters.check_carried_frames(prepared.anatomy.liver)  # a segmentation has no surface before this
        check_point_extent(surface.positions, prepared.shape)
        run.progress(0.5, "Fitting the points")
        data = build_intraoperative_data(surface, ultrasound, prepared.shape, prepared.structures)
        hypothesis = estimate_pose(prepared, data, landmarks, run.device)
        estimate = compute_estimate(parameters.method, prepared, hypothesis, run)
        run.progress(0.8, "Building the transform")
        transform = build_transform(prepared.shape, estimate.pose, estimate.vertices, run.device)
        liver = estimate.build_deformed_mesh(prepared, transform.to_fixed(prepared.volume_mesh.vertices))
        points = check_registration(prepared, hypothesis, estimate, liver, parameters, landmarks, run)
        for kind, meshes in prepared.anatomy.parts.items():  # in the order of their numbers in the files
            run.record.metrics.setdefault("parts", {})[kind] = list(meshes)
        return LiverResult(transform, liver, run.record, points, prepared, estimate, parameters)

    return run_with_parameters(parameters, compute_result, progress)
