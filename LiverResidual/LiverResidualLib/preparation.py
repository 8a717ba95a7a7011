"""The buttons of the LiverResidual panel that prepare, save and load a liver."""

from collections.abc import Mapping
from pathlib import Path

import qt
import slicer
from slicer.i18n import tr as _

from tissueshift.core.outputs import NodeContent
from tissueshift.gui.panel import JobPanel
from tissueshift.gui.widgets import select_nodes, set_disabled_reason
from tissueshift.liver import PREPARED_SUFFIX
from tissueshift.liver.parameters import AnatomyParameters
from tissueshift.scene.jobs import read_node_parameters
from tissueshift.scene.writing import add_node
from tissueshift.worker.messages import LoadPreparedLiver, PrepareLiver

ANATOMY_PARAMETERS = ("liver", "tumours", "vessels", "features", "resection")  # each has the widget NAMESelector


class PreparationButtons:
    """The panel's worker holds the prepared liver. If the worker is restarted, it prepares the same nodes again."""

    def __init__(self, panel: JobPanel) -> None:
        self._panel = panel
        panel.ui.prepareButton.connect("clicked()", lambda: self.prepareLiver())
        panel.ui.savePreparedButton.connect("clicked()", self.onSave)
        panel.ui.loadPreparedButton.connect("clicked()", self.onLoad)

    def updateWidgets(self, isRecording: bool) -> None:
        ui, isBusy = self._panel.ui, isRecording or self._panel.runner.is_busy
        reason = _("Wait until the sweep or the computation has ended.") if isBusy else ""
        set_disabled_reason(ui.loadPreparedButton, reason)
        if not ui.liverSelector.currentNode():
            reason = _("Select the preoperative liver first.")
        for button in (ui.prepareButton, ui.savePreparedButton, ui.planButton):
            set_disabled_reason(button, reason)

    def onSave(self) -> None:
        dialog = qt.QFileDialog(slicer.util.mainWindow(), _("Save the prepared liver"), "", f"*{PREPARED_SUFFIX}")
        # The command recognizes the file by its suffix, which `getSaveFileName` does not append on every platform.
        dialog.acceptMode, dialog.defaultSuffix = qt.QFileDialog.AcceptSave, PREPARED_SUFFIX
        dialog.selectFile(f"liver{PREPARED_SUFFIX}")
        if dialog.exec_():
            self.prepareLiver(Path(dialog.selectedFiles()[0]))
        dialog.deleteLater()

    def onLoad(self) -> None:
        title = _("Load a prepared liver")
        if path := qt.QFileDialog.getOpenFileName(slicer.util.mainWindow(), title, "", f"*{PREPARED_SUFFIX}"):
            self.loadLiver(Path(path))

    def prepareLiver(self, outputPath: Path | None = None, isLoaded: bool = False) -> None:
        """Prepare the selected anatomy and, with `outputPath`, save it. `isLoaded` is as in `PrepareLiver`."""

        def createRequest() -> PrepareLiver:
            values, declarations = self._panel.bindings.read_values(), AnatomyParameters.get_declarations()
            anatomy = {name: value for name, value in values.items() if name in declarations}
            return PrepareLiver(read_node_parameters(AnatomyParameters, anatomy), outputPath, isLoaded)

        message = _("Saved to {path}.").format(path=outputPath) if outputPath else _("The liver is prepared.")
        self._panel.runRequest(
            _("Preparing the liver"),
            createRequest,
            lambda volumes: self._panel.showMessage(f"{message} {volumes}".strip()),
        )

    def loadLiver(self, path: Path) -> None:
        """Add the anatomy of the prepared liver at `path` to the scene, and select it."""
        self._panel.runRequest(_("Reading"), lambda: LoadPreparedLiver(path), self._selectAnatomy)

    def _selectAnatomy(self, anatomy: Mapping[str, Mapping[str, NodeContent]]) -> None:
        ui = self._panel.ui
        for parameter in ANATOMY_PARAMETERS:  # the liver is first, because selecting it resets the others
            nodes = [add_node(slicer.mrmlScene, content, name) for name, content in anatomy.get(parameter, {}).items()]
            select_nodes(getattr(ui, f"{parameter}Selector"), nodes)
        ui.segmentEdit.text = ""
        self._panel.inputs.keep_selections(f"{parameter}Selector" for parameter in ANATOMY_PARAMETERS)
        self.prepareLiver(isLoaded=True)
