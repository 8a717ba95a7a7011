"""The files, scene nodes and tables of a LiverResidual result."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tissueshift.core.mesh import Mesh, merge_meshes
from tissueshift.core.outputs import FileOutput, NodeOutput, Rows, SceneUpdate
from tissueshift.core.points import Points
from tissueshift.io.outputs import list_transform_files
from tissueshift.liver.checks import OUTLIER_DISTANCE_MM
from tissueshift.liver.job import LiverResult
from tissueshift.liver.live import LiverUpdate
from tissueshift.liver.prepared import PreparedLiver
from tissueshift.liver.resection import describe_resection
from tissueshift.mechanics.embedding import Embedding, embed_points

PART_COLOURS = {"tumours": (1.0, 0.85, 0.2), "vessels": (0.35, 0.55, 1.0), "resection": (0.3, 0.85, 0.4)}
STRAY_COLOUR, CROSS_RADIUS_MM, MAX_CROSS_COUNT = (1.0, 0.1, 0.1), 4.0, 2000

# Of each part's vertices in the prepared shape, by kind and name. Every live update needs them.
_PART_EMBEDDINGS = WeakKeyDictionary[PreparedLiver, dict[tuple[str, str], Embedding]]()


def list_files(result: LiverResult) -> Iterator[FileOutput]:
    """Yield the files of `result`, except its report."""
    parameters = result.parameters
    yield from list_transform_files(result.transform, None, parameters.field, parameters.carry, None, result.record)
    yield FileOutput("liver.vtu", result.liver)
    for kind, parts in result.parts.items():
        yield FileOutput(f"{kind}.vtp", merge_meshes(list(parts.values())))
    yield FileOutput("points.vtp", result.points)


def list_nodes(result: LiverResult | LiverUpdate, input_name: str) -> SceneUpdate:
    """Return the scene nodes of `result`, named after `input_name`, which is the name of the liver's node."""
    data = result.liver.point_data
    vectors = {"displacement_mm": data["deformation"], "residual_mm": data["residual"]}  # without the rigid pose
    lengths = {name: np.linalg.norm(values, axis=1) for name, values in vectors.items()}
    nodes = {}
    if isinstance(result, LiverResult):
        nodes["transform"] = NodeOutput(f"{input_name} deformation", result.transform, visible=False)
    nodes["liver"] = NodeOutput(
        f"{input_name} deformed",
        replace(result.liver, point_data=data | lengths),
        opacity=0.45 if result.parts else 1.0,
        scalars=("displacement_mm", "vtkMRMLColorTableNodeFileViridis.txt", None),
    )
    scalars = "residual_mm", "vtkMRMLColorTableNodeRainbow", (-OUTLIER_DISTANCE_MM, OUTLIER_DISTANCE_MM)
    nodes["points"] = NodeOutput(f"{input_name} residuals", result.points, scalars=scalars)
    residuals_mm = abs(result.points.point_data["residual_mm"])
    is_stray = residuals_mm > OUTLIER_DISTANCE_MM
    crosses = _build_crosses(result.points.vertices[is_stray])
    nodes["stray"] = NodeOutput(f"{input_name} stray points", crosses, colour=STRAY_COLOUR)
    for kind, meshes in result.parts.items():
        for name, mesh in meshes.items():
            radii_mm = result.estimate.interpolate_uncertainty(_embed_part(result.prepared, kind, name))
            surface = Mesh(mesh.vertices, mesh.cells, {"uncertainty": radii_mm})
            opacity = 0.5 if kind == "resection" else 1.0
            nodes[f"{kind} {name}"] = NodeOutput(f"{name} now", surface, colour=PART_COLOURS[kind], opacity=opacity)
    metrics = result.record.metrics
    if rows := list_clearance_rows(metrics):
        nodes["distances"] = NodeOutput(f"{input_name} distances", rows)
    if rows := list_landmark_rows(metrics):
        nodes["landmarks"] = NodeOutput(f"{input_name} landmark residuals", rows)
    if rows := list_volume_rows(metrics):
        nodes["volumes"] = NodeOutput(f"{input_name} resection volumes", rows)
    nodes["coverage"] = NodeOutput(f"{input_name} coverage", [{"coverage_percent": metrics["coverage_percent"]}])
    next_point = Points(np.array([metrics["best_next_point_mm"]]), ("Sweep next",))
    nodes["next"] = NodeOutput(f"{input_name} next sweep", next_point)
    summary = _summarize_result(metrics, residuals_mm, is_stray)
    return SceneUpdate(input_name, result.record, nodes, summary, is_complete=isinstance(result, LiverResult))


def list_clearance_rows(metrics: Mapping[str, Any]) -> Rows:
    """Return a row for each tumour and each structure that its distance is measured to."""

    def index_by_name(distances: Mapping[str, Any]) -> dict[str, float]:
        named = {"the surface": distances["surface_mm"], **distances["vessels_mm"]}
        return named | ({"the resection": distances["resection_mm"]} if "resection_mm" in distances else {})

    return [
        {
            "tumour": tumour["name"],
            "to": name,
            "now_mm": distance_mm,
            "planned_mm": index_by_name(tumour["planned"])[name],
            "uncertainty_mm": tumour["uncertainty_mm"],
        }
        for tumour in metrics["tumours"]
        for name, distance_mm in index_by_name(tumour["now"]).items()
    ]


def list_volume_rows(metrics: Mapping[str, Any]) -> Rows:
    """Return one row with the resected and the remnant volume, or none without a cut that divides the liver."""
    return [dict(metrics["resection"])] if "resection" in metrics else []


def list_landmark_rows(metrics: Mapping[str, Any]) -> Rows:
    """Return a row for each landmark pair that was given for the fit."""
    return [
        {"landmark": pair["name"], "residual_mm": pair["residual_mm"], "used": "yes" if pair["is_used"] else "no"}
        for pair in metrics.get("landmarks", ())
    ]


def _summarize_result(metrics: Mapping[str, Any], residuals_mm: np.ndarray, is_stray: np.ndarray) -> str:
    """`residuals_mm` (n,) are the points' absolute distances from the fit."""
    sentences = [f"The measurements cover {metrics['coverage_percent']:.0f}% of the liver's surface."]
    if not is_stray.all():
        sentences.append(
            f"{(~is_stray).sum()} points lie {residuals_mm[~is_stray].mean():.1f} mm from the fit on average."
        )
    if is_stray.any():
        sentences.append(f"Red crosses mark {is_stray.sum()} stray ones, over {OUTLIER_DISTANCE_MM:g} mm away.")
    if "resection" in metrics:
        sentences.append(describe_resection(metrics["resection"]))
    return " ".join(sentences)


def _build_crosses(positions: np.ndarray) -> Mesh:
    """Return three line segments through each of `positions` (n, 3), or through a sample of them."""
    centres = positions[:: 1 + len(positions) // MAX_CROSS_COUNT, None, None]
    ends = (centres + CROSS_RADIUS_MM * np.stack([-np.eye(3), np.eye(3)], 1)).reshape(-1, 3)
    return Mesh(ends, np.arange(len(ends)).reshape(-1, 2))


def _embed_part(prepared: PreparedLiver, kind: str, name: str) -> Embedding:
    embeddings = _PART_EMBEDDINGS.setdefault(prepared, {})
    if (kind, name) not in embeddings:
        embeddings[kind, name] = embed_points(prepared.anatomy.parts[kind][name].vertices, prepared.shape.mesh)
    return embeddings[kind, name]
