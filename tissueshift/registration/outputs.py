"""The files and scene nodes of a `register` result."""

from collections.abc import Iterator
from pathlib import Path

from tissueshift.core.outputs import FileOutput, NodeOutput, SceneUpdate
from tissueshift.io.dicom.export import DICOM_DIRECTORY, export_registration
from tissueshift.io.outputs import list_transform_files
from tissueshift.registration.job import RegistrationResult
from tissueshift.registration.maps import compute_jacobian_map


def list_files(result: RegistrationResult) -> Iterator[FileOutput]:
    """Yield the files of `result`. A DICOM REG is included if both images were read from DICOM."""
    parameters, sources = result.parameters, result.parameters.provenance.sources

    def export_dicom(path: Path) -> None:
        export_registration(path, result.transform, sources["fixed"], sources["moving"], result.record)

    if sources.keys() >= {"fixed", "moving"}:
        yield FileOutput(f"{DICOM_DIRECTORY}/REG.dcm", export_dicom)
    yield from list_transform_files(
        result.transform, parameters.fixed.grid, parameters.field, parameters.carry, sources.get("fixed"), result.record
    )
    yield FileOutput("warped.nrrd", result.warped)
    yield FileOutput("uncertainty.nrrd", result.uncertainty)
    if result.inconsistency:
        yield FileOutput("jacobian.nrrd", compute_jacobian_map(result.transform, result.inconsistency.grid))
        yield FileOutput("inconsistency.nrrd", result.inconsistency)


def list_nodes(result: RegistrationResult, input_name: str) -> SceneUpdate:
    """Return the scene nodes of `result`, named after `input_name`, the moving image's node."""
    nodes = {
        "transform": NodeOutput(f"{input_name} transform", result.transform, visible=False),
        "warped": NodeOutput(f"{input_name} warped", result.warped),
        "uncertainty": NodeOutput(f"{input_name} uncertainty", result.uncertainty),
    }
    return SceneUpdate(input_name, result.record, nodes)
