"""Plays the contours with the 4D-CT, and plots their motion. `cts` are the checked volumes, in breathing order."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import slicer
from slicer.i18n import tr as _

from tissueshift.contour.phases import select_reference_phase
from tissueshift.core.outputs import Frames, NodeOutput, SceneUpdate
from tissueshift.io.phase_names import breathing_order, parse_phase_label
from tissueshift.scene.reading import read_phase_nodes
from tissueshift.scene.results import PublishedResult
from tissueshift.scene.runtime import Node
from tissueshift.scene.sequences import (
    find_browser,
    find_proxy,
    find_sequence,
    list_data_nodes,
    list_named_frames,
    list_phase_frames,
)

MAX_LABEL_LENGTH = 8  # of a phase, so that ten fit on the plot's axis


def sort_phases(cts: list[Node]) -> list[Node]:
    """Return `cts` in breathing order, without averages and projections unless there is no other CT."""
    phases, projections = breathing_order(ct.GetName() for ct in cts)
    order = phases or projections
    return sorted((ct for ct in cts if ct.GetName() in order), key=lambda ct: order.index(ct.GetName()))


def select_cycle(cts: list[Node]) -> list[Node]:
    """Return the largest set of phases on one grid, or none if a phase occurs twice in it, as with two 4D-CTs."""
    grids = {
        ct: (ct.GetImageData().GetDimensions(), np.round([*ct.GetOrigin(), *ct.GetSpacing()], 2).tolist())
        for ct in sort_phases(cts)
    }
    same_grid = max(([ct for ct in grids if grids[ct] == grid] for grid in grids.values()), key=len, default=[])
    labels = [label for ct in same_grid if (label := parse_phase_label(ct.GetName()))]
    if len(set(labels)) < len(labels):
        return []
    return [ct for ct in same_grid if parse_phase_label(ct.GetName()) or not labels]


def list_phase_names(cts: list[Node]) -> list[str]:
    return [name for ct in cts for name, _frame in list_phase_frames(ct)]


def shorten_phase_names(names: list[str]) -> list[str]:
    """Return distinct labels for the phases `names`: those names if they are short, or else what distinguishes them."""
    if max(map(len, names), default=0) <= MAX_LABEL_LENGTH:
        return names
    labels = list(map(parse_phase_label, names))
    if all(labels) and len(set(labels)) == len(names):
        return labels
    words = [name.replace("_", " ").split() for name in names]
    common_count = next((index for index, column in enumerate(zip(*words, strict=False)) if len(set(column)) > 1), 0)
    return [" ".join(parts[common_count:]) for parts in words]


def select_reference_ct(cts: list[Node], reference: str | None) -> Node:
    """Return the volume node that shows the phase `reference` or, if that is None, the exhale phase."""
    name = select_reference_phase(read_phase_nodes(cts), reference)
    ct, names = next((ct, names) for ct in cts if name in (names := [key for key, _frame in list_named_frames(ct)]))
    if browser := (sequence := find_sequence(ct)) and find_browser(sequence):
        browser.SetPlaybackActive(False)
        browser.SetSelectedItemNumber(names.index(name))
    return ct


def add_playback_nodes(update: SceneUpdate, cts: list[Node]) -> None:
    """Add the table to plot, and index the results like the input sequence. Other CTs are copied into one."""
    contours: Any = update.nodes["sequence"].content
    if sequence := _get_input_sequence(cts):
        values = [sequence.GetNthIndexValue(index) for index in range(sequence.GetNumberOfDataNodes())]
        index_format = sequence.GetIndexName(), sequence.GetIndexUnit(), sequence.GetIndexTypeAsString()
        for role in ("sequence", "uncertainty sequence"):
            content: Any = update.nodes[role].content
            frames = Frames(dict(zip(values, content.frames.values(), strict=True)), index_format)
            update.nodes[role] = replace(update.nodes[role], content=frames)
    else:
        update.nodes["ct"] = NodeOutput(_("4D-CT"), Frames(read_phase_nodes(cts)))
    motion: Any = update.nodes["motion"].content
    phase_count = len(contours.frames)
    rows = [
        {
            "phase": index + 1,
            **{
                f"{number} {row['structure']}": row["shift_mm"]
                for number, row in enumerate(motion[index::phase_count], 1)
            },
        }
        for index in range(phase_count)
    ]
    update.nodes["plotted"] = NodeOutput(_("{name} by phase").format(name=update.nodes["motion"].name), rows)


def set_up_playback(result: PublishedResult, cts: list[Node]) -> None:
    nodes, scene = result.nodes, result.scene
    master, contours = nodes.get("ct") or _get_input_sequence(cts), nodes["sequence"]
    if not (browser := find_browser(master)):
        browser = result.register_node(scene.AddNewNodeByClass("vtkMRMLSequenceBrowserNode", _("Breathing")), "browser")
        browser.SetAndObserveMasterSequenceNodeID(master.GetID())
        browser.SetPlaybackRateFps(master.GetNumberOfDataNodes() / 4)
    for sequence in (contours, nodes["uncertainty sequence"]):
        slicer.modules.sequences.logic().AddSynchronizedNode(sequence, None, browser)
    for sequence in filter(None, (nodes.get("ct"), contours)):
        browser.SetOverwriteProxyName(sequence, True)  # the views and the Segment Editor then name the phase
    slicer.modules.sequences.logic().UpdateProxyNodesFromSequences(browser)
    browser.SetSaveChanges(contours, True)  # so that a contour can be corrected on its phase
    for sequence in filter(None, (nodes.get("ct"), contours, nodes["uncertainty sequence"])):
        result.move_to_folder(browser.GetProxyNode(sequence))
    slicer.modules.sequences.setToolBarActiveBrowserNode(browser)
    _plot_motion(result, nodes["plotted"], contours.GetNthDataNode(0).GetSegmentation())


def show_chart(chart: Node) -> None:
    """Show the motion plot `chart`, if there is one, in the first plot view."""
    if chart and (widget := slicer.app.layoutManager().plotWidget(0)):
        widget.mrmlPlotViewNode().SetPlotChartNodeID(chart.GetID())


def find_displayed_uncertainty(nodes: Mapping[str, Node]) -> Node:
    """Return the volume node with the radii of the displayed phase, or None if the result has none."""
    if sequence := nodes.get("uncertainty sequence"):
        return find_proxy(sequence)
    return next((node for role, node in nodes.items() if role.startswith("uncertainty ")), None)


def _get_input_sequence(cts: list[Node]) -> Node:
    """Return the user's sequence if its items are exactly the phases, in breathing order."""
    sequence = find_sequence(cts[0]) if len(cts) == 1 else None
    is_cycle = sequence and [frame for _name, frame in list_phase_frames(sequence)] == list_data_nodes(sequence)
    return sequence if is_cycle else None


def _plot_motion(result: PublishedResult, table: Node, segmentation: Node) -> None:
    # The series precede the chart in the scene, because Slicer may otherwise drop the first one as it loads them.
    series_ids = []
    for index in range(segmentation.GetNumberOfSegments()):
        segment = segmentation.GetNthSegment(index)
        series = result.scene.AddNewNodeByClass("vtkMRMLPlotSeriesNode", segment.GetName())
        series.SetPlotType(series.PlotTypeScatter)
        series.SetAndObserveTableNodeID(table.GetID())
        series.SetXColumnName(table.GetColumnName(0))
        series.SetYColumnName(table.GetColumnName(index + 1))
        series.SetColor(segment.GetColor())
        series_ids.append(result.register_node(series, f"series {index}").GetID())
    chart = result.register_node(result.scene.AddNewNodeByClass("vtkMRMLPlotChartNode", _("Motion")), "chart")
    chart.SetXAxisTitle(_("Phase"))
    chart.XAxisRangeAutoOff()
    chart.SetXAxisRange(0.8, table.GetNumberOfRows() + 0.2)
    chart.SetYAxisTitle(_("From the reference phase, mm"))
    chart.SetLegendFontSize(11)
    for series_id in series_ids:
        chart.AddAndObservePlotSeriesNodeID(series_id)
