"""What ContourMap moves besides its contours: the carried files, and the MR itself."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from tissueshift.contour.job import ContourResult
from tissueshift.core.image import Image
from tissueshift.core.outputs import FileOutput
from tissueshift.core.provenance import Source
from tissueshift.io.dicom.carried_export import FixedSpace, write_moved_series
from tissueshift.io.dicom.export import DICOM_DIRECTORY
from tissueshift.io.dicom.instances import create_uid
from tissueshift.io.dicom.stacks import find_stack
from tissueshift.io.outputs import list_carried_files


def list_carried_outputs(result: ContourResult, directory_names: Mapping[str, str]) -> Iterator[FileOutput]:
    """Yield the carried files on the reference phase and on each phase and, with `warped_mr`, the MR on each phase.

    `directory_names` holds each phase's directory below `phases`, by the name of the phase.
    """
    parameters, frame_uid = result.parameters, create_uid()
    if not (parameters.carry or parameters.warped_mr):
        return
    mr_source, phase_sources = parameters.provenance.sources.get("mr"), parameters.provenance.phase_sources
    for name, phase in result.phases.items():
        prefix, grid, source = f"phases/{directory_names[name]}/", phase.contours.grid, phase_sources.get(name)
        create_space = partial(FixedSpace, grid, result.record, source, frame_uid, label=name)
        for output in list_carried_files(parameters.carry, phase.transform, create_space()):
            yield replace(output, path=prefix + output.path)
        if name == result.reference:
            yield from list_carried_files(parameters.carry, phase.transform, create_space())
        if parameters.warped_mr:
            warped = phase.transform.warp(parameters.mr, grid)
            yield FileOutput(f"{prefix}mr.nrrd", warped)
            if source and mr_source:
                write_series = partial(_write_series, warped, mr_source, create_space())
                yield FileOutput(f"{DICOM_DIRECTORY}/{mr_source.modality}_{directory_names[name]}", write_series)


def _write_series(image: Image, original: Source, space: FixedSpace, output_directory: Path) -> None:
    write_moved_series(image, find_stack(original), space, output_directory)
