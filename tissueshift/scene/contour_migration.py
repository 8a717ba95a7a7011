"""Makes a ContourMap result that an earlier version saved follow edits, as a new one does."""

import re

import numpy as np
from scipy import spatial

from tissueshift.scene.contour_corrections import track_corrections
from tissueshift.scene.contour_phases import link_inputs, list_phases, track_phases
from tissueshift.scene.contour_structures import list_structures, track_structures
from tissueshift.scene.itv import read_itv_state, track_itv, write_itv_state
from tissueshift.scene.reading import read_reference_grid, read_segment
from tissueshift.scene.results import PublishedResult, is_edited

_REPORTED_MARGIN = re.compile(r"<th>margin \(mm\)</th><td>([\d.]+)</td>")


def migrate_contour_result(result: PublishedResult) -> None:
    """Record the state of `result`, unless it has one or is another job's.

    Its ITV may predate edits, or hold a margin that was rounded down, so it is marked as outdated. That version added
    the margin to every structure.
    """
    if read_itv_state(result):
        return
    track_phases(result)
    if not (phases := list_phases(result)):
        return
    nodes = result.nodes
    are_contours_edited = any(is_edited(nodes.get("sequence") or phase.contours) for phase in phases)
    track_structures(result, nodes.get("itv") or phases[0].contours)
    track_corrections(result, may_be_edited=are_contours_edited)
    _link_panel_inputs(result)
    match = _REPORTED_MARGIN.search(nodes["report"].GetText()) if "report" in nodes else None
    margin_mm = float(match[1]) if match else _measure_margin(result)
    margins = [f"{structure.name}={margin_mm}" for structure in list_structures(result) if margin_mm]
    track_itv(result, {"margin_mm": margin_mm, "margins": margins})
    if not (state := read_itv_state(result)) or "itv" not in nodes:
        return
    if is_edited(nodes["itv"]):
        if not are_contours_edited:
            return
        for row in (row for rows in state.rows.values() for row in rows.get("itv", ())):
            row["digest"] = ""  # `update_itv` then backs it up
    state.inputs = {}
    write_itv_state(result, state)


def _link_panel_inputs(result: PublishedResult) -> None:
    """Only the panel's parameter node knows the inputs, and only while they are unchanged."""
    node = result.scene.GetSingletonNode("ContourMap", "vtkMRMLScriptedModuleNode")
    if node and node.GetParameter("result") == result.key and not node.GetParameter("changed"):
        indices = range(node.GetNumberOfNodeReferences("ctSelector"))
        cts = list(filter(None, (node.GetNthNodeReference("ctSelector", index) for index in indices)))
        link_inputs(result, node.GetNodeReference("mrSelector"), cts)


def _measure_margin(result: PublishedResult) -> float:
    """Return the distance in mm by which the ITV exceeds the contours: the minimum over the structures."""
    if not (itv := result.nodes.get("itv")):
        return 0.0
    grid, margins = read_reference_grid(itv), []
    for structure in list_structures(result):
        if itv.GetSegmentation().GetSegment(structure.key):
            segments = [structure.read_phase_segment(name, grid) for name in structure.segments]
            masks = (item.mask for item in (read_segment(itv.GetSegmentation(), structure.key, grid), *segments))
            grown, *contours = (mask.grid.get_voxel_positions(mask.array) for mask in masks)
            if len(grown) and sum(map(len, contours)):
                margins.append(spatial.KDTree(np.vstack(contours)).query(grown)[0].max())
    return round(float(min(margins, default=0.0)), 3)
