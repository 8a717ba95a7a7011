"""The worker's DICOM exports. A scan that has no DICOM series is written as a new one, which the results refer to."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tissueshift.core import CT_BELOW_HU
from tissueshift.core.image import Image
from tissueshift.core.provenance import Source
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Segmentation
from tissueshift.io.dicom.export import (
    PhaseExport,
    export_brain_result,
    export_contour_result,
    export_series,
    export_structure_set,
    get_structure_set_path,
)
from tissueshift.io.dicom.instances import MANUFACTURER, SERIES_NUMBER, create_uid, format_text
from tissueshift.io.dicom.stacks import find_stack
from tissueshift.io.folders import result_folder
from tissueshift.io.paths import sanitize_file_name
from tissueshift.io.scans import read_scan
from tissueshift.io.transforms import decode_transform
from tissueshift.worker.messages import DicomExport, ExportBrainDicom, ExportContourDicom, Scan

SCANS_DIRECTORY = "scans"
FIRST_SERIES_NUMBER = SERIES_NUMBER + 100  # of the new series, which come after those of the results


class _SeriesWriter:
    """Writes scans to `scans/NAME`, in the study of the first of `scans` that has a series, or else in a new one."""

    def __init__(self, output_directory: Path, scans: Iterable[Scan], record: Record) -> None:
        self._directory, self._record = output_directory / SCANS_DIRECTORY, record
        self._study = next((scan for scan in scans if isinstance(scan, Source)), None)
        self._patient_id = "" if self._study else f"TS-{secrets.token_hex(4).upper()}"
        self._names: list[str] = []

    def ensure_series(self, scan: Scan, name: str, modality: str, frame: Source | None = None) -> Source:
        """Return the series of `scan`. A new one joins the frame of reference of `frame`, or else gets its own."""
        if isinstance(scan, Source):
            return scan
        number = FIRST_SERIES_NUMBER + len(self._names)
        attributes = {"SeriesDescription": format_text(name, 64), "SeriesNumber": number}
        if not frame:
            attributes["FrameOfReferenceUID"] = create_uid()
        if not self._study:
            attributes |= {"PatientName": f"{MANUFACTURER}^Unidentified", "PatientID": self._patient_id}
        directory = self._directory / f"{number}_{sanitize_file_name(name)}"
        source = export_series(
            directory, scan, modality, name, self._record, fixed=frame or self._study, attributes=attributes
        )
        self._study = self._study or source
        self._names.append(name)
        return source

    def build_response(self) -> DicomExport:
        return DicomExport(self._names, self._patient_id)


def export_brain_dicom(request: ExportBrainDicom) -> DicomExport:
    transform, record = decode_transform(request.transform), request.record
    with result_folder(request.output_directory) as directory:
        writer = _SeriesWriter(directory, filter(None, [request.t1, request.intraop]), record)
        t1 = writer.ensure_series(request.t1, "T1", "MR")
        fixed = writer.ensure_series(request.intraop, "Intraoperative MRI", "MR") if request.intraop else t1
        export_brain_result(directory, request.shifted, transform, t1, fixed, record)
        if request.structures:
            structures = _merge_structures(request.structures, t1)
            if isinstance(request.t1, Image):
                export_structure_set(get_structure_set_path(directory, "T1"), structures, t1, "T1", record)
            shifted, series = structures.warp(transform, request.shifted.grid), read_scan(directory / "shifted").source
            assert series
            export_structure_set(get_structure_set_path(directory, "shifted"), shifted, series, "shifted", record)
    return writer.build_response()


def export_contour_dicom(request: ExportContourDicom) -> DicomExport:
    cts, record = [phase.ct for phase in request.phases.values()], request.record
    with result_folder(request.output_directory) as directory:
        writer = _SeriesWriter(directory, [*cts, request.mr], record)
        frame, phases, mr = next((ct for ct in cts if isinstance(ct, Source)), None), {}, None
        for name, phase in request.phases.items():
            series, transform = writer.ensure_series(phase.ct, name, "CT", frame), decode_transform(phase.transform)
            phases[name] = PhaseExport(series, phase.contours, transform, phase.approval, phase.is_edited)
            frame, mr = frame or series, series if _is_same_image(request.mr, phase.ct) else mr
        if not mr:
            is_ct = isinstance(request.mr, Image) and request.mr.array.min() < CT_BELOW_HU
            label = "Contoured CT" if is_ct else "MR"
            mr = writer.ensure_series(request.mr, label, "CT" if is_ct else "MR")
            if isinstance(request.mr, Image) and request.mr_contours:
                path = get_structure_set_path(directory / SCANS_DIRECTORY, label)
                export_structure_set(path, request.mr_contours, mr, label, record)
        export_contour_result(
            directory, phases, request.reference, request.volumes, mr, record,
            average=request.average, mip=request.mip, mid_position=request.mid_position,
        )  # fmt: skip
    return writer.build_response()


def _is_same_image(first: Scan, second: Scan) -> bool:
    if not (isinstance(first, Image) and isinstance(second, Image)):
        return False
    return first.grid.matches(second.grid) and np.array_equal(first.array, second.array)


def _merge_structures(segmentations: Sequence[Segmentation], scan: Source) -> Segmentation:
    grid = find_stack(scan).layout.grid
    segments = (segment for segmentation in segmentations for segment in segmentation.resample(grid).segments)
    return Segmentation(tuple(replace(segment, segment_id="") for segment in segments), grid)
