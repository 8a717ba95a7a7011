"""The metrics of a liver registration, and the quality checks on them."""

from typing import Any, NamedTuple

import numpy as np
from scipy import spatial
from scipy.spatial.transform import Rotation

from tissueshift.core.affine import apply_affine
from tissueshift.core.arrays import to_numpy, to_tensor
from tissueshift.core.mesh import Mesh
from tissueshift.core.record import Record
from tissueshift.liver.anatomy import merge_ultrasound_points
from tissueshift.liver.estimate import LiverEstimate
from tissueshift.liver.intraoperative import match_vessel_groups
from tissueshift.liver.landmarks import MAX_RIGID_RESIDUAL_MM, LandmarkPairs
from tissueshift.liver.libr import MAX_PLAUSIBLE_COST
from tissueshift.liver.matching import SAMPLE_RADIUS_MM
from tissueshift.liver.parameters import LiverParameters
from tissueshift.liver.pose import MIN_RIVAL_COST_RATIO, PoseHypothesis
from tissueshift.liver.prepared import PreparedLiver
from tissueshift.liver.resection import describe_resection
from tissueshift.liver.shape import LiverShape
from tissueshift.liver.targets import check_targets
from tissueshift.mechanics.embedding import embed_points
from tissueshift.mechanics.geometry import signed_volumes
from tissueshift.runtime.run import RunContext

OUTLIER_DISTANCE_MM = 5.0
LANDMARK_PLACEMENT_MM = 10.0  # the 95% radius of placing a landmark in the scan and again in surgery
MAX_NAMED_LANDMARK_COUNT = 5


class Check(NamedTuple):
    """The inclusive range in which a metric passes."""

    metric: str
    lower: float
    upper: float
    finding: str  # a format string with the fields `value`, `lower` and `upper`


CHECKS = (
    Check("rival_cost_ratio", MIN_RIVAL_COST_RATIO, np.inf,
          "Another pose of the liver fits almost as well (cost ratio {value:.2f}, minimum {lower}); "
          "give three landmark pairs."),
    Check("fit_cost", -np.inf, MAX_PLAUSIBLE_COST,
          "No plausible deformation fits the points (cost {value:.2f}, limit {upper}); "
          "check for outliers and for a calibration error."),
    Check("surface_distance_mm", -np.inf, 1.5,
          "The surface points lie {value:.1f} mm from the fit on average (limit {upper} mm); "
          "check the initial alignment."),
    Check("stray_points_percent", -np.inf, 15,
          "{value:.0f}% of the points lie off the fitted liver (limit {upper}%); remove any not measured on it."),
    Check("vein_distance_mm", -np.inf, 2,
          "The ultrasound points lie {value:.1f} mm from the veins on average (limit {upper} mm); "
          "check the probe's calibration."),
    Check("landmark_distance_mm", -np.inf, 20,
          "The registered landmarks lie {value:.0f} mm from their intraoperative positions on average "
          "(limit {upper} mm); check that they are paired correctly."),
    Check("coverage_percent", 10, np.inf,
          "The points cover only {value:.0f}% of the liver's surface (minimum {lower}%); sweep more of it."),
    Check("rotation_degrees", -np.inf, 40,
          "The fit rotated the liver by {value:.0f} degrees (limit {upper}); check the initial alignment."),
    Check("volume_change_percent", -12, 12,
          "The liver's volume changed by {value:+.0f}%, which is implausible for soft tissue (limit {upper}%)."),
    Check("inverted_elements", -np.inf, 0, "The deformation inverts {value} of the mesh's elements."),
    Check("unmeshed_surface_percent", -np.inf, 5,
          "{value:.0f}% of the liver model's surface is too thin or too loosely attached to be meshed "
          "(limit {upper}%)."),
)  # fmt: skip


def check_registration(
    prepared: PreparedLiver,
    hypothesis: PoseHypothesis,
    estimate: LiverEstimate,
    liver: Mesh,
    parameters: LiverParameters,
    landmarks: LandmarkPairs | None,
    run: RunContext,
) -> Mesh:
    """Add the metrics and findings of a registration to `run.record`, and return `LiverResult.points`.

    `liver` is the deformed mesh, with the point data of a result.
    """
    shape, surface, ultrasound = prepared.shape, parameters.surface, merge_ultrasound_points(parameters.ultrasound)
    centre, cloud = estimate.vertices.mean(0), apply_affine(hypothesis.start, hypothesis.data.cloud.positions)
    matcher = prepared.get_solver(run.device).matcher
    samples, normals = map(to_numpy, matcher.surface.deform(to_tensor(estimate.vertices - centre, run.device)))

    def compute_signed_distances(points: np.ndarray, sample_indices: np.ndarray) -> np.ndarray:
        distances, nearest = spatial.KDTree(samples[sample_indices], balanced_tree=False).query(points - centre)
        indices = sample_indices[nearest]
        along_normals = ((points - centre - samples[indices]) * normals[indices]).sum(1)
        return np.copysign(np.maximum(abs(along_normals), distances - SAMPLE_RADIUS_MM), along_normals)

    surface_indices = np.arange(matcher.surface_sample_count)
    cloud_distances, surface_distances = np.split(
        compute_signed_distances(np.vstack([cloud, surface.positions]), surface_indices), [len(cloud)]
    )
    vein_distances = np.zeros(len(ultrasound or ()))
    if ultrasound:
        for is_selected, groups in match_vessel_groups(ultrasound, prepared.structures):
            vein_indices = matcher.surface_sample_count + np.flatnonzero(groups[prepared.structures.groups])
            vein_distances[is_selected] = abs(compute_signed_distances(ultrasound.positions[is_selected], vein_indices))
    cloud_tree = spatial.KDTree(cloud - centre)
    is_covered = np.isfinite(cloud_tree.query(samples[surface_indices[::4]], distance_upper_bound=SAMPLE_RADIUS_MM)[0])
    volumes, deformations_mm = signed_volumes(liver), np.linalg.norm(liver.point_data["deformation"], axis=1)
    metrics: dict[str, Any] = {
        "pose_source": hypothesis.source,
        "rival_cost_ratio": hypothesis.rival_cost_ratio,
        "fit_cost": hypothesis.fit.cost,
        "surface_distance_mm": float(abs(cloud_distances).clip(max=OUTLIER_DISTANCE_MM).mean()),
        "stray_points_percent": float(100 * (abs(surface_distances) > OUTLIER_DISTANCE_MM).mean()),
        "vein_distance_mm": float(vein_distances.clip(max=OUTLIER_DISTANCE_MM).mean()) if ultrasound else None,
        "coverage_percent": float(100 * is_covered.mean()),
        "rotation_degrees": _compute_rotation_degrees(hypothesis.fit.pose),
        "pose_translation_mm": float(np.linalg.norm(centre - shape.mesh.vertices.mean(0))),
        "pose_rotation_degrees": _compute_rotation_degrees(estimate.alignment),
        "mean_displacement_mm": float(deformations_mm.mean()),
        "largest_displacement_mm": float(deformations_mm.max()),
        "mean_residual_mm": float(np.linalg.norm(liver.point_data["residual"], axis=1).mean()),
        "mean_uncertainty_mm": float(liver.point_data["uncertainty"].mean()),
        "volume_change_percent": float(100 * (abs(volumes).sum() / abs(prepared.element_volumes).sum() - 1)),
        "inverted_elements": int(np.count_nonzero(volumes * prepared.element_volumes < 0)),
        "unmeshed_surface_percent": 100 * shape.unmeshed_fraction,
        "best_next_point_mm": estimate.vertices[estimate.benefit_percent.argmax()].tolist(),
        "tumours": prepared.clearances.measure(estimate.vertices, estimate.uncertainty_mm),
    }
    if prepared.resection_volumes:
        metrics["resection"] = prepared.resection_volumes
    elif prepared.anatomy.resection:
        run.record.notes.append(describe_resection(None))
    if landmarks:
        metrics |= _check_landmarks(landmarks, shape, estimate, run.record)
    run.record.metrics.update(metrics)
    for name, lower, upper, finding in CHECKS:
        if (value := metrics.get(name)) is not None:
            sentence = finding.format(value=value, lower=lower, upper=upper)
            run.record.add_check(name, value, sentence, minimum=lower, maximum=upper)
    check_targets(prepared, estimate, parameters, run.record)

    points = np.vstack([surface.positions, *([ultrasound.positions] if ultrasound else [])])
    indices = np.arange(len(points))
    residuals_mm = np.concatenate([surface_distances, vein_distances])
    return Mesh(points, indices[:, None], {"residual_mm": residuals_mm, "is_ultrasound": indices >= len(surface)})


def _check_landmarks(
    landmarks: LandmarkPairs, shape: LiverShape, estimate: LiverEstimate, record: Record
) -> dict[str, Any]:
    """Check each pair's residual against the radius at its position, and return the landmarks' metrics."""
    residuals_mm = landmarks.compute_residuals(shape, estimate.vertices)
    radii_mm = estimate.interpolate_uncertainty(embed_points(landmarks.positions[0], shape.mesh))
    limits_mm = np.hypot(radii_mm, LANDMARK_PLACEMENT_MM).clip(max=MAX_RIGID_RESIDUAL_MM)
    ratios = residuals_mm / limits_mm
    for index in np.flatnonzero(ratios >= min(ratios.max(), 1))[:MAX_NAMED_LANDMARK_COUNT]:
        label, residual_mm = landmarks.labels[index], residuals_mm[index]
        finding = (
            f"The landmark pair '{label}' is {residual_mm:.0f} mm apart after the registration (limit "
            f"{limits_mm[index]:.0f} mm); place it again, or sweep the surface around it."
        )
        record.add_check(f"residual of landmark pair '{label}', mm", residual_mm, finding, maximum=limits_mm[index])
    rows = zip(landmarks.labels, residuals_mm.tolist(), landmarks.is_used.tolist(), strict=True)
    return {
        "landmark_distance_mm": float(residuals_mm.mean()),
        "landmarks": [{"name": name, "residual_mm": value, "is_used": is_used} for name, value, is_used in rows],
    }


def _compute_rotation_degrees(pose: np.ndarray) -> float:
    return float(np.degrees(Rotation.from_matrix(pose[:3, :3]).magnitude()))
