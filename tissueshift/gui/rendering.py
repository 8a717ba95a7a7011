"""Limits how often the views are rendered while a tracker streams poses or points.

Slicer renders them after each change of any transform or point list. Without a GPU that takes longer than the interval
between two changes, which would leave no time to redraw the panel.
"""

from typing import Any

import slicer

from tissueshift.gui.widgets import create_timer

IDLE_FACTOR = 4  # the pause after a rendering, as a multiple of its duration
MAX_PAUSE_SECONDS = 1.5
RESTORE_DELAY_MS = 3000


class RenderRateLimiter:
    """Lowers the visible views' maximum update rate if they are slow, until the calls of `limit_rate` stop."""

    def __init__(self) -> None:
        self.pause_seconds = 0.0  # between two renderings
        self._original_rates: dict[str, float] = {}  # per second, by the ID of the view's node
        self._restore_timer = create_timer(RESTORE_DELAY_MS, self.restore_rate)

    def limit_rate(self) -> None:
        """Adapt the rate to the duration of the last renderings. It never exceeds a view's own setting."""
        views = {key: view for key, view in _list_views().items() if view.visible}
        renderers = (view.renderWindow().GetRenderers().GetFirstRenderer() for view in views.values())
        render_seconds = sum(renderer.GetLastRenderTimeInSeconds() for renderer in renderers)
        self.pause_seconds = min(IDLE_FACTOR * render_seconds, MAX_PAUSE_SECONDS)
        for key, view in views.items():
            original_rate = self._original_rates.setdefault(key, float(view.maximumUpdateRate))
            view.maximumUpdateRate = min(original_rate, 1 / max(self.pause_seconds, 0.001))
        self._restore_timer.start()

    def restore_rate(self) -> None:
        self._restore_timer.stop()
        for key, view in _list_views().items() if self._original_rates else ():
            view.maximumUpdateRate = self._original_rates.get(key, view.maximumUpdateRate)
        self._original_rates = {}


def _list_views() -> dict[str, Any]:
    """Return the 3D views and the slice views, by the IDs of their nodes."""
    if not (manager := slicer.app.layoutManager()):
        return {}
    views = {
        widget.mrmlViewNode(): widget.threeDView()
        for widget in map(manager.threeDWidget, range(manager.threeDViewCount))
    }
    views |= {
        widget.mrmlSliceNode(): widget.sliceView() for widget in map(manager.sliceWidget, manager.sliceViewNames())
    }
    return {node.GetID(): view for node, view in views.items() if node}
