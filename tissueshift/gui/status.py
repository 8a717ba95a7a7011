"""Displays a panel's status."""

from typing import Any

import qt
import slicer
from slicer.i18n import tr as _

from tissueshift.scene.status import Status, StatusKind

_STYLE = "QLabel {{ color: black; background: {}; border-left: 5px solid {} }}"
_BLUE, _ORANGE = _STYLE.format("#e7f1fb", "#1971c2"), _STYLE.format("#fff0e6", "#d9480f")
_STYLES = {
    StatusKind.REFUSED: "QLabel { color: white; background: #c92a2a; font-weight: bold }",
    StatusKind.OUTDATED: _ORANGE,
    StatusKind.REVIEW: _ORANGE,
    StatusKind.OK: _STYLE.format("#ebf7ee", "#2b8a3e"),
}


class StatusView:
    """Shows a `Status` in the widgets of TissueShiftStatus.ui, which are attributes of `ui`."""

    def __init__(self, ui: Any) -> None:
        self._ui, self.status = ui, Status(StatusKind.READY)

    def show_status(self, status: Status) -> None:
        previous, self.status, label = self.status, status, self._ui.statusLabel
        headlines = {
            StatusKind.OUTDATED: _("The inputs have changed since this result was computed; click {button} again."),
            StatusKind.REVIEW: _("Review this result before you use it."),
            StatusKind.OK: _("The result is up to date, and every check passed."),
        }
        headline = headlines.get(status.kind, "").format(button=self._ui.runButton.text)
        label.text = "\n".join(filter(None, [status.confirmation, headline, *status.lines]))
        label.visible = bool(label.text)
        if label.styleSheet != (style := _STYLES.get(status.kind, _BLUE)):
            label.styleSheet = style
        if status != previous:  # after a change of module, Slicer's scroll area allows for only one line of a label
            label.minimumHeight = 0
            label.minimumHeight = max(label.heightForWidth(self._ui.runButton.width), 0) * self._ui.runButton.visible
        self._ui.busyBox.visible = status.kind is StatusKind.BUSY
        self._ui.dismissButton.visible = status.is_dismissible
        is_outcome = status.kind is StatusKind.REFUSED or (status.confirmation not in ("", previous.confirmation))
        if status != previous and is_outcome:
            self.scroll_into_view()

    def scroll_into_view(self) -> None:
        """Scroll the module panel to the status, once the panel has been laid out."""
        qt.QTimer.singleShot(50, self._scroll_now)

    def _scroll_now(self) -> None:
        box, window = self._ui.statusBox, slicer.util.mainWindow()
        if window and box.visible:
            window.findChild(qt.QWidget, "ModulePanel").findChild(qt.QScrollArea).ensureWidgetVisible(box, 0, 20)
