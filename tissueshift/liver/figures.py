"""The figures of LiverResidual's report."""

import numpy as np
from scipy import spatial

from tissueshift.core.affine import apply_affine
from tissueshift.core.arrays import to_numpy
from tissueshift.core.defacing import compute_warped_omitted_region
from tissueshift.core.figures import (
    Figure,
    Legend,
    SurfaceFigure,
    map_diverging_colours,
    map_heat_colours,
)
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.mesh import Mesh, merge_meshes
from tissueshift.core.transform import Transform
from tissueshift.core.viewer import Outline, ScalarMap, Viewer, ViewerFrame
from tissueshift.core.views import OrthogonalViews
from tissueshift.liver.checks import OUTLIER_DISTANCE_MM
from tissueshift.liver.job import LiverResult
from tissueshift.liver.outputs import PART_COLOURS, list_clearance_rows, list_landmark_rows, list_volume_rows
from tissueshift.mechanics.embedding import embed_points

MAX_DRAWN_POINTS, MAX_VIEWER_POINTS = 2000, 20_000
MAP_SPACING_MM, VIEWER_MARGIN_MM = 6.0, 20.0
MAX_NODE_DISTANCE_MM = 20.0  # no point inside the liver is further from a node
MIN_MAP_WEIGHT = -0.1  # a point with a lower barycentric weight lies outside the liver
LIVER_COLOUR, UNDEFORMED_COLOUR = (0.95, 0.45, 0.4), (0.5, 0.5, 0.5)


def list_figures(result: LiverResult) -> dict[str, Figure]:
    """Return the figures by caption, in the preoperative axes, because a tracker's axes are not anatomical."""
    estimate, metrics = result.estimate, result.record.metrics
    to_preoperative = np.linalg.inv(estimate.alignment)

    def remove_pose(mesh: Mesh) -> Mesh:
        return Mesh(apply_affine(to_preoperative, mesh.vertices), mesh.cells)

    liver = remove_pose(Mesh(estimate.vertices, result.prepared.graph_builder.faces))
    views = OrthogonalViews(1.1 * liver.vertices - 0.1 * liver.vertices.mean(0), liver.vertices.mean(0))

    def build_heat_map(vertex_values: np.ndarray, unit: str = "mm") -> SurfaceFigure:
        max_value = max(float(vertex_values.max()), 0.1)
        colours = map_heat_colours(vertex_values[liver.cells].mean(1) / max_value)
        return SurfaceFigure(views, [(liver, colours)], Legend.for_heat_map(max_value, unit))

    subset = slice(None, None, 1 + len(result.points.vertices) // MAX_DRAWN_POINTS)
    positions = apply_affine(to_preoperative, result.points.vertices[subset])
    points = positions, map_diverging_colours(result.points.point_data["residual_mm"][subset] / OUTLIER_DISTANCE_MM)
    legend = Legend.for_diverging_map(f"-{OUTLIER_DISTANCE_MM:g}", f"+{OUTLIER_DISTANCE_MM:g} mm")
    background = liver, np.array([0.25, 0.2, 0.2])
    deformation_mm = np.linalg.norm(liver.vertices - result.prepared.shape.mesh.vertices, axis=1)
    figures: dict[str, Figure] = {
        "Cross-sections of the registered liver, in the axes of the preoperative scan.": _build_viewer(result, liver),
        "Each point's distance from the fitted surface: blue inside, red outside.": SurfaceFigure(
            views, [background], legend, points
        ),
        "Deformation: the displacement without its rigid part.": build_heat_map(deformation_mm),
        "Uncertainty: the radius that should contain the true position with 95% probability.": build_heat_map(
            estimate.uncertainty_mm
        ),
        "Where more points would help most: the percentage of the variance that they would remove, measured at the "
        "tumours if there are any.": build_heat_map(estimate.benefit_percent, "%"),
    }
    if estimate.residual.any():
        figures["The learned residual."] = build_heat_map(np.linalg.norm(estimate.residual, axis=1))
    parts = [
        (remove_pose(merge_meshes(list(result.parts[kind].values()))), np.array(PART_COLOURS[kind]))
        for kind in ("vessels", "tumours")
        if kind in result.parts
    ]
    if parts:
        figures["The vessels (blue) and tumours (yellow) after registration."] = SurfaceFigure(
            views, [background, *parts]
        )
    if metrics["tumours"]:
        figures["Each tumour's minimum distances, and the uncertainty of its position."] = list_clearance_rows(metrics)
    if rows := list_volume_rows(metrics):
        figures["The volumes into which the planned cut divides the preoperative liver."] = rows
    if rows := list_landmark_rows(metrics):
        figures["Each landmark pair's distance after registration, and whether it was used for the pose."] = rows
    for name, targets in metrics.get("targets", {}).items():
        figures[f"The uncertainty of each point of {name}."] = targets
    return figures


def _build_viewer(result: LiverResult, liver: Mesh) -> Viewer:
    """`liver` is the deformed surface without the pose. The first carried scan, if any, is shown deformed."""
    alignment, shape = result.estimate.alignment, result.prepared.shape
    to_preoperative = np.linalg.inv(alignment)
    outlines = [
        Outline(
            name, PART_COLOURS[kind], Mesh(apply_affine(to_preoperative, mesh.vertices), mesh.cells), kind == "tumours"
        )
        for kind, meshes in result.parts.items()
        for name, mesh in meshes.items()
    ]
    outlines.append(Outline("Liver", LIVER_COLOUR, liver))
    outlines.append(Outline("Liver before deformation", UNDEFORMED_COLOUR, Mesh(shape.mesh.vertices, liver.cells)))
    positions = apply_affine(to_preoperative, result.points.vertices)
    for name, colour, is_ultrasound in (("Surface points", (1, 1, 1), False), ("Ultrasound points", (0, 1, 1), True)):
        if len(points := positions[result.points.point_data["is_ultrasound"] == is_ultrasound]):
            outlines.append(Outline.from_points(name, colour, points[:: 1 + len(points) // MAX_VIEWER_POINTS]))

    grid = Grid.around(liver.vertices, MAP_SPACING_MM, MAP_SPACING_MM)
    radii_mm, grid_points = np.full(grid.shape, np.nan), to_numpy(grid.points()).astype(float)
    is_near = np.isfinite(
        spatial.KDTree(liver.vertices).query(grid_points, distance_upper_bound=MAX_NODE_DISTANCE_MM)[0]
    )
    embedding = embed_points(grid_points[is_near], Mesh(liver.vertices, shape.mesh.cells))
    is_inside = embedding.weights.min(1) > MIN_MAP_WEIGHT
    radii_mm[is_near] = np.where(is_inside, result.estimate.interpolate_uncertainty(embedding), np.nan)
    maps = [ScalarMap("95% radius", Image(radii_mm, grid), max(float(result.estimate.uncertainty_mm.max()), 0.1))]

    contents = (file.content for file in result.parameters.carry)
    scan = next((content for content in contents if isinstance(content, Image) and not content.is_label), None)
    transform = Transform(result.transform.field.apply_affine(to_preoperative), result.transform.matrix @ alignment)
    view_grid = Grid.around(liver.vertices, 1, VIEWER_MARGIN_MM)
    return Viewer(
        grid=view_grid,
        frames={"": ViewerFrame(None, transform, outlines, maps)},
        moving=scan,
        names=("", "Deformed scan"),
        moving_omitted=scan and compute_warped_omitted_region(scan, transform, view_grid),
    )
