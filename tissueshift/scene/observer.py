"""Keeps a scene's results consistent, whether or not a panel exists."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import slicer

from tissueshift.core.outputs import SceneUpdate
from tissueshift.scene.contour_approval import clear_approvals, withdraw_outdated_approvals
from tissueshift.scene.contour_corrections import track_corrections
from tissueshift.scene.contour_phases import list_phases, track_phases
from tissueshift.scene.contour_structures import track_structures
from tissueshift.scene.itv import track_itv, update_itv
from tissueshift.scene.migration import migrate_scene
from tissueshift.scene.results import PublishedResult, list_results
from tissueshift.scene.runtime import Node, Scene


class SceneObserver:
    """Migrates each imported scene. When a phase's contours change, it updates the ITVs and withdraws the approval."""

    def __init__(self, scene: Scene) -> None:
        self._scene, self._is_updating = scene, False
        self._observations: list[tuple[Node, int]] = []
        # The desktop application replaces it with a timer, so that a brush stroke causes one update.
        self.schedule_update: Callable[[], None] = self.update_results
        self.listeners: list[Callable[[], None]] = []  # called when an ITV or an approval has changed
        scene.AddObserver(scene.EndImportEvent, self._on_scene_imported, -1.0)  # after the Sequences logic
        scene.AddObserver(scene.StartSaveEvent, lambda *_event: self.update_results())
        scene.AddObserver(scene.StartCloseEvent, lambda *_event: self._observe_nodes([]))
        self._on_scene_imported()

    def update_results(self) -> None:
        """Update every ITV now, and observe the contours of the results that the scene now holds."""
        if self._is_updating or self._scene.IsImporting() or self._scene.IsClosing():
            return
        self._is_updating, has_changed = True, False
        try:
            contour_nodes: list[Node] = []
            for result in list_results(self._scene):
                has_changed |= withdraw_outdated_approvals(result) | update_itv(result)
                if phases := list_phases(result):
                    contour_nodes += [node for phase in phases for node in (phase.contours, phase.displayed)]
                    contour_nodes += filter(None, [result.nodes.get("volumes")])
            self._observe_nodes(list(dict.fromkeys(contour_nodes)))
        finally:
            self._is_updating = False
        if has_changed:
            for listener in self.listeners:
                listener()

    @contextmanager
    def defer_updates(self) -> Iterator[None]:
        """Replace the updates that changes within the block would cause by one update after it."""
        was_updating, self._is_updating = self._is_updating, True
        try:
            yield
        finally:
            self._is_updating = was_updating
        self.update_results()

    def _on_scene_imported(self, *_event: object) -> None:
        migrate_scene(self._scene)
        self.schedule_update()

    def _observe_nodes(self, nodes: list[Node]) -> None:
        if nodes == list(dict.fromkeys(node for node, _tag in self._observations)):
            return
        for node, tag in self._observations:
            node.RemoveObserver(tag)
        segmentation = slicer.vtkSegmentation
        events = (
            *(segmentation.SourceRepresentationModified, segmentation.SegmentModified),
            *(segmentation.SegmentAdded, segmentation.SegmentRemoved),
            slicer.vtkMRMLTransformableNode.TransformModifiedEvent,
        )
        self._observations = [
            (node, node.AddObserver(event, lambda *_event: self.schedule_update(), -1.0))
            for node in nodes
            for event in events
        ]


@functools.cache
def observe_scene(scene: Scene) -> SceneObserver:
    """Return the one observer of `scene`, which is created on the first call."""
    return SceneObserver(scene)


def track_result(result: PublishedResult, update: SceneUpdate) -> None:
    """Make a ContourMap `result`, to which `update` has just been published, follow edits. Others need nothing."""
    if update.record.job != "contour":
        return
    with observe_scene(result.scene).defer_updates():
        track_phases(result)
        track_structures(result, list_phases(result)[0].contours)
        track_corrections(result)
        clear_approvals(result)
        track_itv(result, update.record.metrics)
