"""The scene nodes of a ContourMap result."""

from collections.abc import Mapping
from typing import Any

from tissueshift.contour.job import ContourResult
from tissueshift.contour.motion import build_motion_rows
from tissueshift.core.outputs import Frames, NodeOutput, SceneUpdate


def list_nodes(result: ContourResult, input_name: str, for_panel: bool = False) -> SceneUpdate:
    """Return the scene nodes of `result`.

    Args:
        result: the result of the job.
        input_name: the name of the input contours' node, from which the nodes' names are derived.
        for_panel: whether the phases of a 4D-CT form sequence nodes, instead of one node for each phase. The node
            "itv" is then omitted, because "volumes" holds the same masks under the names that are exported.
    """
    nodes, metrics, is_4d = {}, result.record.metrics, len(result.phases) > 1
    scan_name, use_sequences = result.parameters.contoured_name, for_panel and is_4d
    for name, phase in result.phases.items():
        is_reference = name == result.reference
        role = "transform" if is_reference else f"transform {name}"
        nodes[role] = NodeOutput(f"{scan_name[0].upper()}{scan_name[1:]} to {name}", phase.transform, visible=False)
        if not use_sequences:
            nodes[f"contours {name}"] = NodeOutput(f"{input_name} on {name}", phase.contours, visible=is_reference)
            nodes[f"uncertainty {name}"] = NodeOutput(f"Uncertainty on {name}", phase.uncertainty)
    if not for_panel:
        nodes["itv"] = NodeOutput(f"{input_name} ITV", result.itv, visible=False)
    nodes["volumes"] = NodeOutput(f"{input_name} planning volumes", result.motion.volumes.named, visible=False)
    if is_4d:
        nodes["average"] = NodeOutput("Average CT", result.average)
        nodes["mip"] = NodeOutput("MIP", result.motion.mip)
    if mid_position := result.motion.mid_position:
        nodes["mid-position ct"] = NodeOutput("Mid-position CT", mid_position.ct)
        nodes["mid-position contours"] = NodeOutput(f"{input_name} mid-position", mid_position.contours, visible=False)
    nodes["motion"] = NodeOutput(f"{input_name} motion", build_motion_rows(metrics))
    if use_sequences:
        frames = Frames({name: phase.contours for name, phase in result.phases.items()})
        nodes["sequence"] = NodeOutput(f"{input_name} on each phase", frames)
        radii = Frames({name: phase.uncertainty for name, phase in result.phases.items()})
        nodes["uncertainty sequence"] = NodeOutput("Uncertainty on each phase", radii)
    return SceneUpdate(input_name, result.record, nodes, _summarize_result(metrics, is_4d))


def _summarize_result(metrics: Mapping[str, Any], is_4d: bool) -> str:
    summary = (
        f"The contours were propagated from {metrics['drawn_on']}."
        if metrics["drawn_on"]
        else f"The {metrics['contoured_image']} was registered to {metrics['reference_phase']}."
    )
    if is_4d:
        most_mobile = max(metrics["structures"], key=lambda entry: entry["excursion_mm"])
        summary += f" '{most_mobile['name']}' moves furthest, by {most_mobile['excursion_mm']:.1f} mm."
    radii_mm = {
        entry["name"]: max(filter(None, entry["uncertainty_mm"].values()), default=0) for entry in metrics["structures"]
    }
    least_certain = max(radii_mm, key=lambda name: radii_mm[name])
    return f"{summary} '{least_certain}' has the largest 95% radius, {radii_mm[least_certain]:.1f} mm."
