"""Helper functions for Qt widgets and Slicer's views."""

import html
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import qt
import slicer
from slicer.i18n import tr as _
from vtkmodules.vtkCommonCore import vtkCommand

from tissueshift.core import RESOURCES_DIRECTORY
from tissueshift.report.assets import render_security_policy
from tissueshift.scene.runtime import Node, get_session_directory

MAX_VISIBLE_ROW_COUNT = 10

_TOOL_TIP_PROPERTY = "TissueShiftToolTip"


def load_shared_form(name: str) -> Any:
    return slicer.util.loadUI(str(RESOURCES_DIRECTORY / "UI" / f"TissueShift{name}.ui"))


def create_timer(interval_ms: int, slot: Callable[[], None]) -> Any:
    """Return a single-shot timer that calls `slot`. It is not started."""
    timer = qt.QTimer()
    timer.setSingleShot(True)
    timer.setInterval(interval_ms)
    timer.connect("timeout()", slot)
    return timer


def set_disabled_reason(widget: Any, reason: str) -> None:
    """Disable `widget` and show `reason` as its tool tip or, if `reason` is empty, enable it with its own tool tip."""
    if widget.property(_TOOL_TIP_PROPERTY) is None:
        widget.setProperty(_TOOL_TIP_PROPERTY, widget.toolTip)
    widget.enabled = not reason
    widget.toolTip = _format_tool_tip(reason) if reason else widget.property(_TOOL_TIP_PROPERTY)


def _format_tool_tip(text: str) -> str:
    """Qt would interpret markup in the name of a node."""
    return f"<p>{html.escape(text, quote=False)}</p>"


def list_selected_nodes(selector: Any) -> list[Node]:
    """Return the current node of a node selector, or the checked nodes of a checkable one."""
    if selector.inherits("qMRMLCheckableNodeComboBox"):  # isinstance does not see every C++ base class
        return list(selector.checkedNodes())
    return list(filter(None, [selector.currentNode()]))


def select_nodes(selector: Any, nodes: list[Node]) -> None:
    """Check exactly `nodes` in a checkable node selector, or make the first one current in any other."""
    if selector.inherits("qMRMLCheckableNodeComboBox"):
        for node in {*selector.checkedNodes(), *nodes}:
            selector.setCheckState(node, qt.Qt.Checked if node in nodes else qt.Qt.Unchecked)
    else:
        selector.setCurrentNode(nodes[0] if nodes else None)


def open_report(text_node: Node) -> None:
    """Open the HTML report that `text_node` holds in the user's web browser."""
    path = get_session_directory() / f"{text_node.GetID()}.html"
    policy = render_security_policy()  # a scene may come from an untrusted source, with other scripts in its report
    path.write_text(f'<!doctype html><meta charset="utf-8">{policy}{text_node.GetText()}', encoding="utf-8")
    qt.QDesktopServices.openUrl(qt.QUrl.fromLocalFile(str(path)))


def fill_table(table: Any, headers: Sequence[str], rows: Sequence[Sequence[object]], name_count: int = 1) -> None:
    """Fill a QTableWidget with texts and lengths in mm, and fit its height to them. Without rows, it is hidden.

    The first `name_count` columns hold names. They share the width that the others leave, and are elided to fit it.
    """
    table.visible, table.columnCount, table.rowCount = bool(rows), len(headers), len(rows)
    table.setHorizontalHeaderLabels(list(headers))
    table.wordWrap = False
    table.verticalHeader().hide()
    table.verticalHeader().defaultSectionSize = table.fontMetrics().height() + 7
    for row_index, row in enumerate(rows):
        for column, value in enumerate(row):
            cell = qt.QTableWidgetItem(text := value if isinstance(value, str) else _format_length(value))
            cell.setTextAlignment(qt.Qt.AlignVCenter | (qt.Qt.AlignLeft if column < name_count else qt.Qt.AlignRight))
            if column < name_count:
                cell.setToolTip(_format_tool_tip(text))
            table.setItem(row_index, column, cell)
    header = table.horizontalHeader()
    header.minimumSectionSize = 30
    for column in range(len(headers)):
        header.setSectionResizeMode(
            column, qt.QHeaderView.Stretch if column < name_count else qt.QHeaderView.ResizeToContents
        )
    rows_height = min(len(rows), MAX_VISIBLE_ROW_COUNT) * table.verticalHeader().defaultSectionSize
    table.setFixedHeight(header.sizeHint.height() + rows_height + 2 * table.frameWidth)


def highlight_row(table: Any, row_index: int) -> None:
    """Show a row of a QTableWidget in white on red."""
    for column in range(table.columnCount):
        cell = table.item(row_index, column)
        cell.setBackground(qt.QBrush(qt.QColor("#c92a2a")))
        cell.setForeground(qt.QBrush(qt.QColor("white")))


def _format_length(value: Any) -> str:
    return "" if value is None or math.isnan(value) else f"{value:.1f}"


def show_layers(views: Iterable[str], background: Node, label: Node = None, foreground: Node = None) -> None:
    for view in views:
        if widget := slicer.app.layoutManager().sliceWidget(view):
            composite = widget.mrmlSliceCompositeNode()
            composite.SetBackgroundVolumeID(background and background.GetID())
            composite.SetLabelVolumeID(label and label.GetID())
            composite.SetForegroundVolumeID(foreground and foreground.GetID())
            composite.SetForegroundOpacity(0.5)
            widget.mrmlSliceNode().SetUseLabelOutline(True)


def apply_uncertainty_colours(volume: Node, max_mm: float) -> None:
    """Display `volume` from purple at 0 to yellow at `max_mm`. It is transparent where it has no value."""
    display = volume.GetDisplayNode()
    display.SetAndObserveColorNodeID("vtkMRMLColorTableNodeFileViridis.txt")
    display.AutoWindowLevelOff()
    display.SetWindowLevelMinMax(0, max_mm)
    display.SetThreshold(0.05, 1000)
    display.ApplyThresholdOn()


def show_legend(node: Node, title: str, unit: str = "mm") -> Node:
    legend = slicer.modules.colors.logic().AddDefaultColorLegendDisplayNode(node)
    legend.SetTitleText(_("{quantity}, {unit}").format(quantity=title, unit=unit))
    legend.SetLabelFormat("%.1f")
    legend.SetSize(0.1, 0.35)
    legend.SetPosition(0.97, 0.78)
    for text in (legend.GetTitleTextProperty(), legend.GetLabelTextProperty()):
        text.SetFontFamilyToArial()
    legend.GetTitleTextProperty().SetFontSize(7)
    return legend


class NodeWatcher:
    """Starts a timer, unless it is running, whenever one of the watched nodes or its parent transform changes."""

    def __init__(self, timer: Any) -> None:
        self._timer = timer
        self._observations: list[tuple[Node, int]] = []

    def watch_nodes(self, nodes: Iterable[Node]) -> None:
        """Watch `nodes` in place of the previous ones."""
        for node, tag in self._observations:
            node.RemoveObserver(tag)
        markups = slicer.vtkMRMLMarkupsNode
        events = (
            *(markups.PointModifiedEvent, markups.PointAddedEvent, markups.PointRemovedEvent),
            slicer.vtkSegmentation.SourceRepresentationModified,
            *(markups.TransformModifiedEvent, slicer.vtkMRMLModelNode.MeshModifiedEvent, vtkCommand.ModifiedEvent),
        )
        self._observations = [(node, node.AddObserver(event, self._on_modified)) for node in nodes for event in events]

    def _on_modified(self, *_event: object) -> None:
        if not self._timer.isActive():
            self._timer.start()
