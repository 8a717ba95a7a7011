"""The files of a ContourMap result."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from tissueshift.contour.carried import list_carried_outputs
from tissueshift.contour.job import ContourResult
from tissueshift.contour.motion import build_motion_rows
from tissueshift.contour.planning_volumes import PlanningVolumes
from tissueshift.contour.saved_result import (
    AVERAGE_FILE,
    CONTOURS_FILE,
    ITV_FILE,
    UNCERTAINTY_FILE,
    name_phase_directories,
)
from tissueshift.core.outputs import FileOutput
from tissueshift.core.spool import LazyMapping
from tissueshift.io.dicom.export import DICOM_DIRECTORY, PhaseExport, export_contour_result
from tissueshift.io.outputs import list_transform_files
from tissueshift.registration.maps import compute_jacobian_map


def list_files(result: ContourResult) -> Iterator[FileOutput]:
    """Yield the files of `result`. Phases are loaded one at a time, so a spooled result is never fully in memory."""
    motion, transform = result.motion, result.phases[result.reference].transform
    yield from list_volume_files(motion.volumes)
    if len(result.phases) > 1:
        yield FileOutput(AVERAGE_FILE, result.average)
        yield FileOutput("mip_ct.nrrd", motion.mip)
    if motion.mid_position:
        yield FileOutput("mid_position_ct.nrrd", motion.mid_position.ct)
        yield FileOutput("mid_position.seg.nrrd", motion.mid_position.contours)
    if result.parameters.provenance.phase_sources:
        yield FileOutput(DICOM_DIRECTORY, partial(_export_dicom, result))
    yield FileOutput("transform.h5", transform)
    yield FileOutput("motion.csv", build_motion_rows(result.record.metrics))
    yield FileOutput("jacobian.nrrd", compute_jacobian_map(transform, result.inconsistency.grid))
    yield FileOutput("inconsistency.nrrd", result.inconsistency)
    directory_names = name_phase_directories(result.phases)
    for name, directory_name in directory_names.items():
        phase = result.phases[name]
        outputs = list_transform_files(phase.transform, phase.contours.grid, result.parameters.field)
        images = FileOutput(CONTOURS_FILE, phase.contours), FileOutput(UNCERTAINTY_FILE, phase.uncertainty)
        for output in (*outputs, *images):
            yield replace(output, path=f"phases/{directory_name}/{output.path}")
    yield from list_carried_outputs(result, directory_names)


def list_volume_files(volumes: PlanningVolumes) -> list[FileOutput]:
    """Return the files that `contour map` and `contour itv` have in common."""
    return [
        FileOutput(ITV_FILE, volumes.itv),
        FileOutput("planning_volumes.seg.nrrd", volumes.named),
        FileOutput("planning_volumes.csv", volumes.rows),
    ]


def _export_dicom(result: ContourResult, directory: Path) -> None:
    provenance, motion, is_4d = result.parameters.provenance, result.motion, len(result.phases) > 1

    def load_phase(name: str) -> PhaseExport:
        phase = result.phases[name]
        return PhaseExport(provenance.phase_sources[name], phase.contours, phase.transform)

    export_contour_result(
        directory,
        LazyMapping(provenance.phase_sources, load_phase),
        result.reference,
        motion.volumes.named,
        provenance.sources.get("mr"),
        result.record,
        average=motion.average if is_4d else None,
        mip=motion.mip if is_4d else None,
        mid_position=(motion.mid_position.ct, motion.mid_position.contours) if motion.mid_position else None,
    )
