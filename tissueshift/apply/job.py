"""The `apply` command and its public function."""

from __future__ import annotations

import math
import os
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tissueshift.apply.inputs import ApplyInputs, read_inputs
from tissueshift.apply.parameters import ApplyParameters
from tissueshift.core.image import Image
from tissueshift.core.parameters import document_parameters
from tissueshift.core.record import ProgressCallback, Record
from tissueshift.core.segmentation import Segmentation
from tissueshift.io.dicom.carried_export import FixedSpace
from tissueshift.io.dicom.instances import create_uid
from tissueshift.io.folders import result_folder
from tissueshift.io.inputs import InputReader
from tissueshift.io.limits import require_voxel_count

if TYPE_CHECKING:
    from tissueshift.core.transform import Transform
    from tissueshift.runtime.run import RunContext


@document_parameters(ApplyParameters)
def apply_transform(
    transform: object,
    files: object,
    output_directory: Path | str,
    *,
    replace: bool = False,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> Record:
    """Move `files` from the moving space of `transform` to its fixed space, and return the record of the report.

    `transform` is the path of an ITK transform, a displacement field or a DICOM REG; or a `Transform`, a SimpleITK
    transform or a 4x4 matrix in LPS mm. `carried/NAME` and the report are written to `output_directory`, completely or
    not at all. An earlier result there raises `InputError` unless `replace` is true.
    """
    reader = InputReader(ApplyParameters, {"files": files, **options})
    transform = Path(transform) if isinstance(transform, str | os.PathLike) else transform
    input_paths = reader.provenance.list_paths() + ([transform] if isinstance(transform, Path) else [])
    with result_folder(output_directory, input_paths, replace) as directory:
        return _write_result(read_inputs(transform, reader), directory, progress or (lambda fraction, message: None))


def _write_result(inputs: ApplyInputs, directory: Path, progress: ProgressCallback) -> Record:
    """Torch is imported only here, so that a refusal is quick."""
    from tissueshift.apply.figures import list_figures
    from tissueshift.io.outputs import list_carried_files, write_output
    from tissueshift.report.results import write_report
    from tissueshift.runtime.run import inference_mode, run_job

    parameters = inputs.parameters
    progress(0.0, "Checking the transform")
    transform, space = run_job(parameters.job, partial(_check_inputs, inputs), parameters.device, None)
    record = space.record
    start_time = time.perf_counter()
    with inference_mode():
        for index, output in enumerate(list_carried_files(parameters.files, transform, space), 1):
            progress(index / (len(parameters.files) + 1), f"Moving file {index} of {len(parameters.files)}")
            write_output(output, directory)
        record.compute_seconds += time.perf_counter() - start_time
        figures = list_figures(parameters, transform, record)
        record.elapsed_seconds = time.perf_counter() - parameters.provenance.start_time
        write_report(directory, record, parameters, figures, "Applied transform", {"transform": inputs.transform})
    progress(1.0, "Done")
    return record


def _check_inputs(inputs: ApplyInputs, run: RunContext) -> tuple[Transform, FixedSpace]:
    from tissueshift.apply.checks import check_file, describe_file

    parameters, stored, record = inputs.parameters, inputs.transform, run.record
    transform, grid = stored.to_transform(run.device), parameters.reference.grid if parameters.reference else None
    reference = parameters.provenance.sources.get("reference")
    space = FixedSpace(grid, record, reference, stored.fixed_frame_uid or create_uid(), stored.source)
    record.metrics |= parameters.provenance.metrics | {"is_rigid": transform.is_rigid, "files": []}
    record.findings += stored.findings
    record.notes += inputs.notes
    for file in parameters.files:
        if not grid and isinstance(file.content, Image | Segmentation):
            require_voxel_count(
                f"The moved {file.name}", math.prod(transform.compute_warped_grid(file.content.grid).shape)
            )
        measurements = check_file(file, stored, transform, space)
        record.metrics["files"].append({"file": describe_file(file), **measurements})
    record.notes += _list_dicom_notes(inputs)
    return transform, space


def _list_dicom_notes(inputs: ApplyInputs) -> list[str]:
    """Return what a planning system will miss in the DICOM results."""
    objects = [file.dicom for file in inputs.parameters.files if file.dicom]
    reference, notes = inputs.parameters.provenance.sources.get("reference"), []
    if objects and not reference and not inputs.transform.fixed_frame_uid:
        notes.append(
            "The DICOM results have a new frame of reference; pass a DICOM --reference to put them in its frame."
        )
    has_scan = reference and reference.modality != "RTDOSE"
    if not has_scan and any(isinstance(item.content, Segmentation) and not item.scan for item in objects):
        notes.append(
            "The moved contours reference no images; most planning systems need a DICOM series as --reference."
        )
    return notes
