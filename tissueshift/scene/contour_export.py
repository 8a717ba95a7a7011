"""The DICOM export of a ContourMap result, as it now is in the scene."""

from dataclasses import replace
from pathlib import Path

from tissueshift.core.errors import InputError
from tissueshift.core.segmentation import Segmentation
from tissueshift.jobs import CONTOUR
from tissueshift.scene.contour_approval import read_approvals
from tissueshift.scene.contour_corrections import has_edits_since_run, list_corrections
from tissueshift.scene.contour_phases import find_displayed_ct, get_contoured_scan, list_input_cts, list_phases
from tissueshift.scene.export_scans import check_export_scans, read_export_scans
from tissueshift.scene.itv import update_itv
from tissueshift.scene.reading import encode_transform_node, harden_copy, read_image_node, read_segmentation_node
from tissueshift.scene.result_transforms import remove_result_transform
from tissueshift.scene.results import PublishedResult
from tissueshift.scene.runtime import Node
from tissueshift.scene.sequences import list_named_frames
from tissueshift.worker.messages import EncodedPhase, ExportContourDicom, Scan


def check_contour_export(result: PublishedResult) -> None:
    """Raise `InputError` if `result` cannot be exported. It reads no voxels."""
    phases, cts = list_phases(result), list_input_cts(result)
    if not any(phase.is_reference for phase in phases) or not all(phase.transform for phase in phases):
        raise InputError("The contours or a transform of the result have been deleted; run again.")
    if not cts or not find_displayed_ct(result, phases[0]):
        raise InputError("The CT of the result is no longer in the scene; load it, and run again.")
    if empty_names := [phase.name for phase in phases if not phase.contours.GetSegmentation().GetNumberOfSegments()]:
        raise InputError(f"All contours on {', '.join(empty_names)} have been deleted; run again.")
    check_export_scans(cts, CONTOUR.name)


def create_export_request(
    result: PublishedResult, output_directory: Path, contours: Node, drawn_on: str | None = None
) -> ExportContourDicom:
    """Return the request that writes `result` with its corrections and approvals.

    Args:
        result: a result that `check_contour_export` accepts.
        output_directory: a directory that does not exist yet.
        contours: the input contours, which accompany their scan if that is written as a new series.
        drawn_on: the phase that `contours` were drawn on, if the 4D-CT is a sequence.
    """
    check_contour_export(result)
    update_itv(result, recreate=True)
    nodes, phases, scans = result.nodes, list_phases(result), _read_phase_scans(result)
    approvals, corrections = read_approvals(result), list_corrections(result, include_spread=True)
    encoded = {
        phase.name: EncodedPhase(
            scans[phase.name],
            read_segmentation_node(harden_copy(phase.contours, phase.displayed)),
            encode_transform_node(phase.transform),
            approvals.get(phase.name),
            phase.name in corrections,
        )
        for phase in phases
    }
    scan, cts = get_contoured_scan(result), list_input_cts(result)
    if not drawn_on and scan in cts:
        drawn_on = next(phase.name for phase in phases if phase.index == cts.index(scan))
    average, mip, mid_position_ct = (
        read_image_node(nodes[role]) if role in nodes else None for role in ("average", "mip", "mid-position ct")
    )
    has_mid_position = "mid-position contours" in nodes and not has_edits_since_run(result)
    return ExportContourDicom(
        output_directory,
        encoded,
        reference=next(phase.name for phase in phases if phase.is_reference),
        volumes=_read_planning_volumes(result),
        mr=scans[drawn_on] if drawn_on else read_export_scans(scan, CONTOUR.name, may_be_moved=True)[0],
        record=result.record,
        mr_contours=None if drawn_on else read_segmentation_node(remove_result_transform(contours, CONTOUR.name)),
        average=average,
        mip=mip,
        mid_position=(
            (mid_position_ct, read_segmentation_node(nodes["mid-position contours"]))
            if mid_position_ct and has_mid_position
            else None
        ),
    )


def _read_phase_scans(result: PublishedResult) -> dict[str, Scan]:
    """The items of a sequence are matched by name if possible, because they may be in another order."""
    cts, phases = list_input_cts(result), list_phases(result)
    scans = [scan for ct in cts for scan in read_export_scans(ct, CONTOUR.name)]
    by_name = dict(zip((name for ct in cts for name, _frame in list_named_frames(ct)), scans, strict=True))
    if len(cts) == 1 and all(phase.name in by_name for phase in phases):
        return by_name
    return {phase.name: scans[phase.index] for phase in phases}


def _read_planning_volumes(result: PublishedResult) -> Segmentation:
    """A result of an earlier version has only the node "itv", whose segments have the structures' own names."""
    if node := result.nodes.get("volumes"):
        return read_segmentation_node(node)
    itv = read_segmentation_node(result.require_node("itv"))
    return replace(itv, segments=tuple(replace(segment, name=f"{segment.name}_ITV") for segment in itv.segments))
