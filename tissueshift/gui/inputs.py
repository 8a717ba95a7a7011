"""A panel's inputs: which nodes to preselect, and whether the inputs have changed since the result was computed."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from tissueshift.core import CT_BELOW_HU
from tissueshift.gui.settings import PanelSettings
from tissueshift.gui.widgets import select_nodes
from tissueshift.scene.fingerprints import get_modification_stamp
from tissueshift.scene.runtime import Node, get_attribute


class InputTracker:
    """Tracks the widgets `names` of `job`. Those in `live_names` may change while the result follows them.

    Modification stamps do not survive saving, so two entries of the parameter node hold the state: "changed" for the
    static inputs, and "outdated" for the live ones.
    """

    def __init__(self, settings: PanelSettings, names: Sequence[str], live_names: Collection[str], job: str) -> None:
        self._settings, self.names, self._job = settings, list(names), job
        self._static_names = [name for name in names if name not in live_names]
        self._preselected: dict[str, list[Node]] = {}
        self._kept_names: set[str] = set()
        self._result_stamp: object = None

    def list_nodes(self) -> list[Node]:
        return self._settings.list_nodes(*self.names)

    def get_stamp(self) -> object:
        """Return a value that changes with any static input."""
        values = map(self._settings.get_value, self._static_names)
        return [
            [get_modification_stamp(node, self._job) for node in value] if isinstance(value, list) else value
            for value in values
        ]

    def restore_state(self) -> None:
        """Take the state from the parameter node of a scene that has just been loaded."""
        self._preselected.clear()
        self._kept_names.clear()
        self._result_stamp = None if self._settings.node.GetParameter("changed") else self.get_stamp()

    def mark_up_to_date(self) -> None:
        self._result_stamp = self.get_stamp()
        self._settings.node.SetParameter("outdated", "")

    def mark_outdated(self) -> None:
        """Record that the result does not reflect the live inputs."""
        self._settings.node.SetParameter("outdated", "yes")

    def are_static_inputs_unchanged(self) -> bool:
        return self.get_stamp() == self._result_stamp

    def is_result_outdated(self) -> bool:
        """Return whether any input differs from those of the result, and store that for a saved scene."""
        node = self._settings.node
        node.SetParameter("changed", "" if self.are_static_inputs_unchanged() else "yes")
        return bool(node.GetParameter("changed") or node.GetParameter("outdated"))

    def keep_selections(self, names: Iterable[str]) -> None:
        """Exclude the selectors `names` from preselection, even while they are empty, until the scene is replaced."""
        self._kept_names.update(names)

    def preselect_nodes(self, suggestions: Mapping[str, list[Node]]) -> None:
        """Select the `suggestions`, keyed by selector name, in each selector that the user has not changed."""
        for name, nodes in suggestions.items():
            preselected = [node for node in self._preselected.get(name, []) if node.GetScene()]
            if name not in self._kept_names and self._settings.get_value(name) == preselected:
                select_nodes(self._settings.selectors[name], nodes)
                self._preselected[name] = self._settings.get_value(name)


def list_candidates(selector: Any, pattern: str = "", accept: Callable[[Node], bool] = bool) -> list[Node]:
    """Return the nodes of `selector`, newest first, whose names match `pattern` and that are not part of a result."""
    nodes = (selector.nodeFromIndex(index) for index in range(selector.nodeCount()))
    inputs = (node for node in nodes if not get_attribute(node, "Status") and not get_attribute(node, "Result"))
    return [node for node in inputs if re.search(pattern, node.GetName(), re.IGNORECASE) and accept(node)][::-1]


def is_ct(volume: Node) -> bool:
    return bool(volume.GetImageData()) and volume.GetImageData().GetScalarRange()[0] < CT_BELOW_HU


def is_mr(volume: Node) -> bool:
    return bool(volume.GetImageData()) and not is_ct(volume)
