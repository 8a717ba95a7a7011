"""ContourMap's quality report, with the checks that AAPM TG-132 lists."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import ndimage

from tissueshift.contour.job import ContourResult
from tissueshift.contour.motion import build_motion_rows
from tissueshift.contour.structure_types import is_target
from tissueshift.contour.tables import list_motion_tables, list_phase_tables, list_structure_tables
from tissueshift.core import AIR_HU
from tissueshift.core.defacing import DEFACING_NOTE, compute_omitted_region, compute_warped_omitted_region
from tissueshift.core.figures import Figure, LinePlot, PlotLine, SliceFigure
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.names import make_unique_name
from tissueshift.core.segmentation import Segmentation
from tissueshift.core.spool import LazyMapping
from tissueshift.core.viewer import Outline, Viewer, ViewerFrame
from tissueshift.core.views import OrthogonalViews, build_checkerboard, fuse_colours, omit_pixels
from tissueshift.registration.figures import (
    CHECKERBOARD_CAPTION,
    MAP_CAPTIONS,
    colour_map,
    describe_viewer,
    list_maps,
)
from tissueshift.runtime.run import run_concurrently

MAX_PHASE_PICTURES, MAX_DRAWN_STRUCTURES = 10, 12
MAX_TARGET_PICTURES, TARGET_MARGIN_MM = 3, 25.0
ITV_COLOUR = (1.0, 1.0, 1.0)
_PANELS = {
    "Shift to superior (mm)": "shift_s_mm",
    "Shift to posterior (mm)": "shift_p_mm",
    "Shift to the left (mm)": "shift_l_mm",
    "Volume change (%)": "volume_change_percent",
}


def list_figures(result: ContourResult) -> dict[str, Figure]:
    """Return the figures by caption. The pictures pass through the largest target, or else the largest structure."""
    metrics, segments = result.record.metrics, result.phases[result.reference].contours.segments
    targets = [entry["is_target"] for entry in metrics["structures"]]
    # Targets come first, and larger structures before smaller ones.
    ranking = sorted(
        range(len(segments)),
        key=lambda index: (-targets[index] * segments[index].volume_ml, -segments[index].volume_ml),
    )
    viewer = _build_viewer(result, targets, ranking[0] if is_target(segments[ranking[0]]) else None)
    figures: dict[str, Figure] = {describe_viewer(viewer): viewer}
    figures |= list_structure_tables(metrics, result.parameters.contoured_name)
    figures |= list_motion_tables(metrics) | list_phase_tables(metrics)
    pictures = _Pictures(result, viewer, ranking[:MAX_DRAWN_STRUCTURES])
    phase_step = math.ceil(len(result.phases) / MAX_PHASE_PICTURES)
    target_indices = [index for index in ranking[:MAX_TARGET_PICTURES] if targets[index] and segments[index].volume_ml]
    tasks: list[Callable[[], dict[str, Figure]]] = [
        pictures.draw_registration,
        *(partial(_draw_target, result, viewer, index) for index in target_indices),
        pictures.draw_planning_volumes,
        *(partial(pictures.draw_phase, name) for name in list(result.phases)[::phase_step]),
    ]
    for drawn in run_concurrently(tasks):
        figures |= drawn
    if len(result.phases) > 1:
        caption = f"The path of each centroid from {result.reference}, and each volume."
        if len(ranking) > MAX_DRAWN_STRUCTURES:
            caption += f" Of the {len(ranking)} structures, the largest targets and then the largest others are drawn."
        figures[caption] = _plot_motion(result, sorted(ranking[:MAX_DRAWN_STRUCTURES]))
    return figures


def _build_viewer(result: ContourResult, targets: Sequence[bool], uncut_index: int | None) -> Viewer:
    """`targets` says of each structure whether it is one. That at `uncut_index` is not defaced."""
    parameters, reference = result.parameters, result.phases[result.reference]
    ct, tolerance_mm = parameters.phases[result.reference], parameters.tolerance_mm
    inconsistency = result.inconsistency if parameters.drawn_on != result.reference else None
    reference_maps = list_maps(reference.transform, reference.uncertainty, tolerance_mm, inconsistency)

    mid_position, mid_position_name = result.motion.mid_position, make_unique_name("Mid-position", list(result.phases))

    def load_frame(name: str) -> ViewerFrame:
        if mid_position and name == mid_position_name:
            outlines = list(map(Outline.from_segment, mid_position.contours.segments, targets))
            return ViewerFrame(mid_position.ct, mid_position.transform, outlines, is_phase=False)
        phase = result.phases[name]
        outlines = list(map(Outline.from_segment, phase.contours.segments, targets))
        maps = (
            reference_maps if name == result.reference else list_maps(phase.transform, phase.uncertainty, tolerance_mm)
        )
        return ViewerFrame(parameters.phases[name], phase.transform, outlines, maps)

    is_doubtful = result.record.status != "ok"  # a failed registration may put the MR's face anywhere
    name = parameters.contoured_name
    return Viewer(
        grid=ct.grid,
        frames=LazyMapping([*result.phases, *[mid_position_name] * bool(mid_position)], load_frame),
        initial_frame=result.reference,
        moving=parameters.mr,
        names=("CT", f"Registered {name}"),
        static_outlines=_list_planning_outlines(result),
        fixed_omitted=compute_omitted_region(ct),
        moving_omitted=compute_warped_omitted_region(parameters.mr, reference.transform, ct.grid)
        if is_doubtful
        else None,
        uncut_index=uncut_index,
    )


def _list_planning_outlines(result: ContourResult) -> list[Outline]:
    """Return the volumes of the targets, and any other with a margin. Gated and widened ones are hidden at first."""
    target_names = {entry["name"] for entry in result.record.metrics["structures"] if entry["is_target"]}
    outlines, volumes = [], result.motion.volumes
    for segment, row in zip(volumes.named.segments, volumes.rows, strict=True):
        is_of_target, has_margin = row["structure"] in target_names, row["kind"] in ("PTV", "PRV")
        is_plain = row["kind"] == "ITV" and not row["gate"]
        if segment.volume_ml and (has_margin or (is_of_target and (len(result.phases) > 1 or not is_plain))):
            # A plain ITV has its structure's colour, and the mixed colours of the others are dark.
            colour = ITV_COLOUR if is_plain else tuple(np.divide(segment.colour, max(*segment.colour, 0.01)))
            is_visible = is_plain or (has_margin and not row["gate"])
            outlines.append(Outline(segment.name, colour, segment.mask, is_of_target, is_visible))
    return sorted(outlines, key=lambda outline: not outline.is_target)


class _Pictures:
    """Draws the static pictures of the structures at `indices`, in views that pass through the first of them."""

    def __init__(self, result: ContourResult, viewer: Viewer, indices: Sequence[int]) -> None:
        self._result, self._viewer, self._indices = result, viewer, indices
        focus = result.phases[result.reference].contours.segments[indices[0]]
        boxes = [part.mask.grid.corners for part in (*result.itv.segments, focus) if part.volume_ml or part is focus]
        self._views = OrthogonalViews(Grid.around(np.vstack(boxes), 1, margin=50).corners, focus.mask.grid.centre)
        self._is_omitted = self._views.find_omitted_pixels(viewer.fixed_omitted)

    def draw_registration(self) -> dict[str, Figure]:
        """Return the fused images and the maps, on the reference phase."""
        views, parameters, name = self._views, self._result.parameters, self._result.reference
        scan, mr, reference = parameters.phases[name], parameters.mr, self._result.phases[name]
        ct, warped_mr = views.render_greyscale(scan), views.render_greyscale(mr, reference.transform)
        extent = mr.grid.with_spacing(mr.grid.spacing * mr.grid.size)
        is_in_mr = views.sample_image(Image(np.ones(extent.shape), extent), reference.transform) > 0.5
        is_measured = is_in_mr & ndimage.binary_fill_holes(views.sample_image(scan) > AIR_HU / 2)
        is_omitted = self._is_omitted | views.find_omitted_pixels(self._viewer.moving_omitted) & is_in_mr
        caption = f"The CT (green) and the registered {parameters.contoured_name} (magenta)."
        caption += f" This and the next pictures show {name}." * (len(parameters.phases) > 1)
        caption += f" {DEFACING_NOTE}" * bool(is_omitted.any())
        figures: dict[str, Figure] = {
            caption: SliceFigure.from_colours(omit_pixels(fuse_colours(ct, warped_mr), is_omitted)),
            CHECKERBOARD_CAPTION: SliceFigure.from_colours(omit_pixels(build_checkerboard(ct, warped_mr), is_omitted)),
        }
        overlay = self._draw_contours(np.full_like(ct, np.nan), reference.contours)
        for scalar_map in self._viewer.frames[name].maps:
            colours, legend = colour_map(views, scalar_map)
            blended = np.where(is_measured[..., None], 0.45 * ct + 0.55 * colours, ct)
            outlined = np.where(np.isnan(overlay), blended, overlay)
            figures[MAP_CAPTIONS[scalar_map.name]] = SliceFigure.from_colours(outlined, legend)
        return figures

    def draw_planning_volumes(self) -> dict[str, Figure]:
        """Return the pictures on the average CT and on the mid-position CT, if the result has them."""
        result, views, figures = self._result, self._views, dict[str, Figure]()
        volumes = [outline for outline in self._viewer.static_outlines if outline.is_visible][:MAX_DRAWN_STRUCTURES]
        if volumes and len(result.phases) > 1:
            figures["The ITVs and the volumes with a margin, on the average CT."] = _draw_outlines(
                views, result.average, volumes, self._is_omitted
            )
        if mid_position := result.motion.mid_position:
            colours = self._draw_contours(views.render_greyscale(mid_position.ct), mid_position.contours)
            figures["Contours on the mid-position CT."] = SliceFigure.from_colours(colours)
        return figures

    def draw_phase(self, name: str) -> dict[str, Figure]:
        """Return the picture of the contours on the phase `name`. That of the first phase has the legend."""
        contours, phases = self._result.phases[name].contours, self._result.parameters.phases
        colours = self._draw_contours(self._views.render_greyscale(phases[name]), contours)
        segments = [contours.segments[index] for index in self._indices if name == next(iter(phases))]
        legend = [(segment.name, segment.colour) for segment in segments]
        return {f"Contours on {name}.": replace(SliceFigure.from_colours(colours), outline_legend=legend)}

    def _draw_contours(self, colours: np.ndarray, contours: Segmentation) -> np.ndarray:
        # The outline of a BODY structure is a facial profile too, so the omitted region shows only the target in focus.
        for segment in (contours.segments[index] for index in reversed(self._indices)):
            self._views.draw_outline(colours, segment.mask, segment.colour)
        if self._is_omitted.any():
            colours = omit_pixels(colours, self._is_omitted)
            if self._viewer.uncut_index is not None:
                focus = contours.segments[self._viewer.uncut_index]
                self._views.draw_outline(colours, focus.mask, focus.colour)
        return colours


def _draw_outlines(views: OrthogonalViews, ct: Image, outlines: Sequence[Outline], is_omitted: np.ndarray) -> Figure:
    colours = views.render_greyscale(ct)
    for outline in outlines:
        views.draw_shape(colours, outline.shape, outline.colour)
    legend = [(outline.name, outline.colour) for outline in outlines]
    return replace(SliceFigure.from_colours(omit_pixels(colours, is_omitted)), outline_legend=legend)


def _draw_target(result: ContourResult, viewer: Viewer, index: int) -> dict[str, Figure]:
    """Return an enlarged picture of the structure at `index` and of its planning volumes, on the reference phase."""
    target, volumes = result.phases[result.reference].contours.segments[index], result.motion.volumes
    names = {row["name"] for row in volumes.rows if row["structure"] == target.name}
    outlines = [*(item for item in viewer.static_outlines if item.name in names), Outline.from_segment(target)]
    region = Grid.around(np.vstack([outline.extent_points for outline in outlines]), 1, TARGET_MARGIN_MM)
    views = OrthogonalViews(region.corners, target.mask.grid.centre)
    ct, is_omitted = result.parameters.phases[result.reference], views.find_omitted_pixels(viewer.fixed_omitted)
    caption = f"'{target.name}' and its planning volumes, on {result.reference}."
    return {caption: _draw_outlines(views, ct, outlines, is_omitted)}


def _plot_motion(result: ContourResult, indices: Sequence[int]) -> LinePlot:
    metrics, lines = result.record.metrics, []
    for index in indices:
        rows, segment = (
            build_motion_rows({**metrics, "structures": [metrics["structures"][index]]}),
            result.itv.segments[index],
        )
        values = {title: [row[key] for row in rows] for title, key in _PANELS.items()}
        lines.append(PlotLine(segment.name, segment.colour, values))
    return LinePlot(list(result.phases), lines)
