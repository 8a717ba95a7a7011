"""The plugin with which Slicer's DICOM module loads RTSTRUCT and REG files. Import it only if that module exists."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import slicer
from DICOMLib import DICOMLoadable, DICOMPlugin
from slicer.i18n import tr as _

from tissueshift.core.errors import InputError
from tissueshift.io.dicom.headers import read_headers
from tissueshift.scene.database import list_series_files
from tissueshift.scene.dicom_import import add_imported_item
from tissueshift.scene.runtime import Node
from tissueshift.worker.dicom import read_contour_item, read_registration_items

PLUGIN_NAME = "TissueShiftPlugin"
# The DICOM module selects the most confident loadable of a series. Its scalar volume plugin offers a REG with 0.2.
CONFIDENCE, CONFIDENCE_WITH_SLICER_RT = 0.9, 0.1

_SLICER_RT_PLUGINS = {"RTSTRUCT": "DicomRtImportExportPlugin", "REG": "DicomSroImportExportPlugin"}  # by modality
_SLICER_RT_ADVICE = "Please install SlicerRT extension to enable loading of DICOM RT Structure Set objects"


class TissueShiftPlugin(DICOMPlugin):
    def __init__(self) -> None:
        super().__init__()
        self.loadType = "TissueShift"

    def examineForImport(self, fileLists: list[list[str]]) -> list[Any]:
        """Return a loadable for each RTSTRUCT and REG among `fileLists`, which hold the files of one series each."""
        loadables = []
        for files in filter(None, fileLists):
            if (modality := slicer.dicomDatabase.fileValue(files[0], self.tags["modality"])) in _SLICER_RT_PLUGINS:
                loadables += [self._createLoadable(file, modality) for file in files]
        return loadables

    def load(self, loadable: Any) -> Node:
        """Add the nodes of `loadable` to the scene. Return the first, or None if the file is refused."""
        path = Path(loadable.files[0])
        try:
            if loadable.modality == "REG":
                items = read_registration_items(path)
            else:
                items = [read_contour_item(path, list_series_files(loadable.referencedSeriesUID))]
        except InputError as error:
            slicer.util.errorDisplay(str(error), windowTitle=self.loadType)
            return None
        nodes = [add_imported_item(slicer.mrmlScene, replace(item, name=loadable.name)) for item in items]
        self.addSeriesInSubjectHierarchy(loadable, nodes[0])  # a series UID may occur only once in the hierarchy
        return nodes[0]

    def _createLoadable(self, file: str, modality: str) -> Any:
        loadable, database = DICOMLoadable(), slicer.dicomDatabase
        loadable.files, loadable.modality, loadable.referencedSeriesUID = [file], modality, ""
        loadable.name = self.defaultSeriesNodeName(database.seriesForFile(file))
        loadable.tooltip = _("A transform") if modality == "REG" else _("A segmentation")
        loadable.selected = _SLICER_RT_PLUGINS[modality] not in slicer.modules.dicomPlugins
        loadable.confidence = CONFIDENCE if loadable.selected else CONFIDENCE_WITH_SLICER_RT
        try:
            for header in read_headers(Path(file)):
                if series_uid := header.referenced_series_uid:
                    loadable.referencedSeriesUID = series_uid
                    if loadable.selected:  # the DICOM module then offers to load that series too
                        loadable.referencedInstanceUIDs = list(database.instancesForSeries(series_uid))
        except InputError as error:
            loadable.warning = str(error)
        return loadable


def register_plugin() -> None:
    """Add the plugin to the DICOM module, which may be instantiated before or after this call."""
    plugins = slicer.modules.dicomPlugins = getattr(slicer.modules, "dicomPlugins", {})
    if PLUGIN_NAME not in plugins:
        plugins[PLUGIN_NAME] = TissueShiftPlugin
        # The scalar volume plugin logs this for every RTSTRUCT, although this plugin loads it.
        logging.getLogger().addFilter(lambda record: record.msg != _SLICER_RT_ADVICE)
