"""`contour itv`: writing new planning volumes, with their report, from a saved ContourMap result."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tissueshift.contour.motion_parameters import ItvParameters
from tissueshift.contour.outputs import list_volume_files
from tissueshift.contour.planning_volumes import WIDENED_KIND, PlanningVolumes
from tissueshift.contour.saved_result import REPORT_FILE, SavedResult, read_saved_result
from tissueshift.contour.saved_volumes import recompute_volumes
from tissueshift.contour.tables import list_motion_tables
from tissueshift.core.figures import Figure
from tissueshift.core.parameters import list_texts
from tissueshift.core.record import Record
from tissueshift.core.viewer import Outline
from tissueshift.io.dicom.export import DICOM_DIRECTORY, ITV_LABEL, export_structure_set, get_structure_set_path
from tissueshift.io.dicom.referenced_scan import find_referenced_ct
from tissueshift.io.folders import result_folder
from tissueshift.io.outputs import write_output
from tissueshift.io.paths import require_paths
from tissueshift.registration.figures import list_pair_figures
from tissueshift.report.results import write_report


def recompute_itvs(
    result_directory: Path | str,
    output_directory: Path | str,
    *,
    margin_mm: float | None = None,
    margins: str | Iterable[str] | Mapping[str, Any] = (),
    gates: str | Iterable[str] = (),
    ct: Path | str | None = None,
    replace: bool = False,
) -> tuple[PlanningVolumes, Record]:
    """Write the volumes of a saved result for new margins or gating windows, and return them with their record.

    The contours of each phase are read as they are now, with any edits. The saved result is not changed.

    Args:
        result_directory: the output directory of `contour map`.
        output_directory: receives the volumes, their table, the report and, for a DICOM CT, the structure set.
        margin_mm: the margin of the targets. Without this and `margins`, those of the saved result apply.
        margins: by structure and axis, such as `["GTV=5,5,8"]` or `{"GTV": (5, 5, 8)}`.
        gates: the gating windows, such as `["30-70%"]`. Without any, those of the saved result apply.
        ct: the DICOM directory of the CT, which is needed only if its slices are unevenly spaced.
        replace: whether to replace an earlier result in `output_directory`.
    """
    start_time, source = time.perf_counter(), Path(result_directory)
    parameters = ItvParameters(margin_mm=margin_mm, margins=list_texts(margins), gates=list_texts(gates))
    require_paths([source, Path(ct)] if ct else [source])
    with result_folder(output_directory, [source / REPORT_FILE], replace) as directory:
        saved, earlier_path = read_saved_result(source), get_structure_set_path(source / DICOM_DIRECTORY, ITV_LABEL)
        stack = (
            find_referenced_ct(earlier_path, saved.grid, Path(ct) if ct else None) if earlier_path.is_file() else None
        )
        compute_start_time = time.perf_counter()
        volumes, record = recompute_volumes(saved, parameters)
        record.compute_seconds = time.perf_counter() - compute_start_time
        for output in list_volume_files(volumes):
            write_output(output, directory)
        if stack:
            path = get_structure_set_path(directory / DICOM_DIRECTORY, ITV_LABEL)
            export_structure_set(path, volumes.named, stack, ITV_LABEL, record, is_edited=bool(saved.edited_phases))
        figures = _list_figures(saved, volumes, record)
        record.elapsed_seconds = time.perf_counter() - start_time
        inputs = {f"contours on {name}": contours for name, contours in saved.contours.items()}
        metrics = record.metrics  # they have the settings that applied, which may be the saved ones
        windows = tuple(gate["window"] for gate in metrics["gates"])
        parameters = ItvParameters(margin_mm=metrics["margin_mm"], margins=tuple(metrics["margins"]), gates=windows)
        write_report(directory, record, parameters, figures, "Planning volumes", inputs)
    return volumes, record


def _list_figures(saved: SavedResult, volumes: PlanningVolumes, record: Record) -> dict[str, Figure]:
    targets = {row["structure"] for row in volumes.rows if row["kind"] in ("PTV", WIDENED_KIND) or row["gate"]}
    outlines = [
        Outline.from_segment(segment, is_target=row["structure"] in targets)
        for segment, row in zip(volumes.named.segments, volumes.rows, strict=True)
    ]
    outlines.sort(key=lambda outline: not outline.is_target)
    views = list_pair_figures(saved.average, None, names=("The average CT", ""), outlines=outlines)
    return {**list_motion_tables(record.metrics), **views}
