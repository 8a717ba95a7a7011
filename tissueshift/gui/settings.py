"""Stores the state of a panel's widgets in a parameter node, so that a saved scene restores it.

Slicer's `parameterNodeWrapper` cannot do this: it has no connector for checkable node selectors or radio buttons, and
it would store file paths. Its node layout also differs from that of the scenes that users have saved.
"""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import slicer

from tissueshift.gui.widgets import list_selected_nodes, select_nodes
from tissueshift.scene.runtime import Node


class _WidgetType(NamedTuple):
    signal: str  # emitted on a change
    property_name: str = ""  # empty for a node selector
    parse: Callable[[str], Any] = str


_WIDGET_TYPES = {  # by class name, subclasses first
    "qMRMLCheckableNodeComboBox": _WidgetType("checkedNodesChanged()"),
    "qMRMLNodeComboBox": _WidgetType("currentNodeChanged(bool)"),
    "QRadioButton": _WidgetType("toggled(bool)", "checked", "True".__eq__),
    "QCheckBox": _WidgetType("toggled(bool)", "checked", "True".__eq__),
    "QDoubleSpinBox": _WidgetType("valueChanged(double)", "value", float),
    "QComboBox": _WidgetType("currentIndexChanged(int)", "currentIndex", int),
    "ctkPathLineEdit": _WidgetType("currentPathChanged(QString)", "currentPath"),
    "QLineEdit": _WidgetType("textChanged(QString)", "text"),
}
# A scene stores a random token in place of a path, to tell whether the path has changed within this session.
_PATH_TOKENS = defaultdict(secrets.token_hex, {"": ""})


class PanelSettings:
    """Saves each change of `widgets` under the widget's name, and then calls `on_changed` with that name."""

    def __init__(self, module_name: str, widgets: Mapping[str, Any], on_changed: Callable[[str], None]) -> None:
        self._module_name, self._on_changed = module_name, on_changed
        self.is_blocked = False  # if set, changes of the widgets are neither saved nor reported
        self.selectors: dict[str, Any] = {}
        self._value_widgets: dict[str, tuple[Any, _WidgetType]] = {}
        for name, widget in widgets.items():
            if name.startswith("qt_"):  # a part of another widget, such as the line edit of a spin box
                continue
            if not (widget_type := next((item for key, item in _WIDGET_TYPES.items() if widget.inherits(key)), None)):
                continue
            if widget_type.property_name:
                self._value_widgets[name] = widget, widget_type
            else:
                self.selectors[name] = widget
                widget.setMRMLScene(slicer.mrmlScene)
            widget.connect(widget_type.signal, self._make_slot(name))
        self._defaults = {name: self.get_value(name) for name in self._value_widgets}

    @property
    def node(self) -> Node:
        """The module's parameter node, which is created on first use."""
        scene = slicer.mrmlScene
        if not (node := scene.GetSingletonNode(self._module_name, "vtkMRMLScriptedModuleNode")):
            node = slicer.vtkMRMLScriptedModuleNode()
            node.SetSingletonTag(self._module_name)
            node.SetName(self._module_name)
            node.SetAttribute("ModuleName", self._module_name)
            node = scene.AddNode(node)
        return node

    def load_widgets(self) -> None:
        """Set every widget from the parameter node, or to its default."""
        node = self.node
        with self._block_changes():
            for name, selector in self.selectors.items():
                indices = range(node.GetNumberOfNodeReferences(name))
                select_nodes(selector, list(filter(None, (node.GetNthNodeReference(name, index) for index in indices))))
            for name, (widget, _widget_type) in self._value_widgets.items():
                if not widget.inherits("ctkPathLineEdit"):
                    self._set_value(name, self._read_stored_value(name))
                elif node.GetParameter(f"{name}Token") != _PATH_TOKENS[self.get_value(name)]:
                    # A model file is executable code, so a scene must not select one.
                    node.SetParameter("changed", "yes")
                    self._save_widget(name)

    def reset_widgets(self, names: list[str]) -> None:
        """Set the widgets `names` to their defaults, without calling `on_changed`."""
        with self._block_changes():
            for name in names:
                if name in self.selectors:
                    select_nodes(self.selectors[name], [])
                else:
                    self._set_value(name, self._defaults[name])
        for name in names:
            self._save_widget(name)

    def list_names_within(self, parent: Any) -> list[str]:
        """Return the names of the stored widgets that are descendants of `parent`."""
        widgets = self.selectors | {name: widget for name, (widget, _widget_type) in self._value_widgets.items()}
        return [name for name, widget in widgets.items() if parent.isAncestorOf(widget)]

    def get_value(self, name: str) -> Any:
        """Return the value of a widget; of a node selector, a list of nodes."""
        if name in self.selectors:
            return list_selected_nodes(self.selectors[name])
        widget, widget_type = self._value_widgets[name]
        return getattr(widget, widget_type.property_name)

    def list_nodes(self, *names: str) -> list[Node]:
        """Return the nodes that the selectors among `names` hold."""
        return [node for name in names if name in self.selectors for node in self.get_value(name)]

    def _read_stored_value(self, name: str) -> Any:
        widget, widget_type = self._value_widgets[name]
        # The text still identifies an item after others were inserted before it, and the index after a translation.
        if widget.inherits("QComboBox") and (index := widget.findText(self.node.GetParameter(f"{name}Text"))) >= 0:
            return index
        return widget_type.parse(text) if (text := self.node.GetParameter(name)) else self._defaults[name]

    def _set_value(self, name: str, value: Any) -> None:
        widget, widget_type = self._value_widgets[name]
        if is_radio_button := widget.inherits("QRadioButton"):
            widget.autoExclusive = False  # an exclusive button cannot be unchecked
        setattr(widget, widget_type.property_name, value)
        if is_radio_button:
            widget.autoExclusive = True

    def _make_slot(self, name: str) -> Callable[[], None]:
        def on_widget_changed() -> None:
            if not self.is_blocked and not slicer.mrmlScene.IsClosing():
                self._save_widget(name)
                self._on_changed(name)

        return on_widget_changed

    def _save_widget(self, name: str) -> None:
        node, value = self.node, self.get_value(name)
        if name in self.selectors:
            node.RemoveNodeReferenceIDs(name)
            for selected in value:
                node.AddNodeReferenceID(name, selected.GetID())
        elif (widget := self._value_widgets[name][0]).inherits("ctkPathLineEdit"):
            node.SetParameter(f"{name}Token", _PATH_TOKENS[value])
        else:
            node.SetParameter(name, str(value))
            if widget.inherits("QComboBox"):
                node.SetParameter(f"{name}Text", widget.currentText)

    @contextmanager
    def _block_changes(self) -> Iterator[None]:
        was_blocked, self.is_blocked = self.is_blocked, True
        try:
            yield
        finally:
            self.is_blocked = was_blocked
