"""The dialogs and the scene changes of the DICOM import and export buttons."""

from pathlib import Path

import ctk
import qt
import slicer
from slicer.i18n import tr as _

from tissueshift.core.errors import InputError
from tissueshift.scene.database import get_database
from tissueshift.scene.dicom_import import add_imported_item
from tissueshift.scene.runtime import Node
from tissueshift.scene.saving import choose_output_directory
from tissueshift.scene.sources import locate_series
from tissueshift.worker.messages import DicomExport, DicomImport


def ask_for_directory(title: str) -> Path | None:
    """Return the directory that the user selects, or None if the user cancels."""
    selected = qt.QFileDialog.getExistingDirectory(slicer.util.mainWindow(), title)
    return Path(selected) if selected else None


def add_imported_nodes(imported: DicomImport) -> str:
    """Add the items of `imported` to the scene, and return the status message."""
    for item in imported.items:
        node = add_imported_item(slicer.mrmlScene, item)
        if node.IsA("vtkMRMLScalarVolumeNode"):
            slicer.util.setSliceViewerLayers(background=node, fit=True)
    names = ", ".join(item.name for item in imported.items)
    return " ".join([_("Imported: {names}.").format(names=names), *imported.warnings])


def ask_for_series(volumes: list[Node]) -> bool:
    """Ask for the directory of each of `volumes` whose DICOM files are not found. Return False if the user cancels."""
    missing = locate_series(volumes)
    while missing:
        name = missing[0].GetName()
        if not (directory := ask_for_directory(_("Choose the DICOM folder that holds '{name}'").format(name=name))):
            return False
        with slicer.util.WaitCursor():
            remaining = locate_series(missing, directory)
        if remaining == missing:
            message = _(
                "{directory} does not hold the series of '{name}'; choose the folder that it was imported from."
            )
            raise InputError(message.format(directory=directory, name=name))
        missing = remaining
    return True


def ask_for_export_directory() -> Path | None:
    """Return an unused path TissueShift-N in the directory that the user selects, or None if the user cancels."""
    if not (parent := ask_for_directory(_("Export the result as DICOM"))):
        return None
    return choose_output_directory(parent)


def index_export(directory: Path, export: DicomExport) -> str:
    """Link the files in `directory` into Slicer's DICOM database, if one is open, and return the status message."""
    sentences = [_("Exported to {directory}.").format(directory=directory)]
    if export.new_series:
        sentences.append(_("Written as new series: {names}.").format(names=", ".join(export.new_series)))
    if export.patient_id:
        sentences.append(_("No input names a patient, so the patient ID is {id}.").format(id=export.patient_id))
    if database := get_database():
        with slicer.util.WaitCursor():
            indexer = ctk.ctkDICOMIndexer()
            indexer.addListOfFiles(database, [str(path) for path in directory.rglob("*.dcm")], False)
            indexer.waitForImportFinished()
        sentences.append(_("The files are also listed in the DICOM module."))
    return " ".join(sentences)
