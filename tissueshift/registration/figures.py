"""The figures of `register`'s report, and of any other pair of images."""

from collections.abc import Sequence

import numpy as np

from tissueshift.core.defacing import DEFACING_NOTE, compute_omitted_region
from tissueshift.core.figures import Figure, Legend, SliceFigure, map_diverging_colours, map_heat_colours
from tissueshift.core.image import Image
from tissueshift.core.segmentation import make_label_colour
from tissueshift.core.transform import Transform
from tissueshift.core.viewer import Outline, ScalarMap, Viewer, build_pair_viewer, list_point_outlines
from tissueshift.core.views import (
    VIEW_PIXELS,
    OrthogonalViews,
    build_checkerboard,
    compute_display_window,
    fuse_colours,
    omit_pixels,
)
from tissueshift.registration.job import RegistrationResult
from tissueshift.registration.maps import compute_jacobian_map

RADIUS_SCALE_FACTOR, INCONSISTENCY_SCALE_MM, JACOBIAN_SCALE = 1.5, 10.0, 2.0  # the first multiplies the tolerance
MIN_FACE_EXTENTS_MM = 50, 120, 120  # of the box of a head, or of a slab of one
MAX_DRAWN_OUTLINES = 40  # in a static picture
RADIUS_MAP, JACOBIAN_MAP, INCONSISTENCY_MAP = "95% radius", "Jacobian", "Inverse consistency error"
CHECKERBOARD_CAPTION = "The same images as a checkerboard. Edges should continue across the squares."
MAP_CAPTIONS = {
    RADIUS_MAP: "The 95% radius, which holds the true position 95 times in 100.",
    JACOBIAN_MAP: "The Jacobian determinant: tissue volume in the moving image, divided by that in the fixed one.",
    INCONSISTENCY_MAP: "Inverse consistency: the round-trip error with a coarser reverse registration.",
}


def list_figures(result: RegistrationResult) -> dict[str, Figure]:
    """Return the figures by caption."""
    parameters, transform = result.parameters, result.transform
    outlines = []
    for number, file in enumerate(parameters.carry, 1):
        if points := file.points:
            positions = transform.to_fixed(points.positions)
            outlines += list_point_outlines(file.name, make_label_colour(number), positions, points.labels)
    maps = list_maps(transform, result.uncertainty, parameters.tolerance_mm, result.inconsistency)
    return list_pair_figures(parameters.fixed, parameters.moving, transform, outlines=outlines, maps=maps)


def list_maps(
    transform: Transform, uncertainty: Image, tolerance_mm: float, inconsistency: Image | None = None
) -> list[ScalarMap]:
    """Return the map of the `uncertainty` and, if there is an `inconsistency`, its map and that of the Jacobian."""
    maps = [ScalarMap(RADIUS_MAP, uncertainty, RADIUS_SCALE_FACTOR * tolerance_mm)]
    if inconsistency:
        jacobian = compute_jacobian_map(transform, inconsistency.grid)
        errors = Image(np.where(inconsistency.array > 0, inconsistency.array, np.nan), inconsistency.grid)
        maps.append(ScalarMap(JACOBIAN_MAP, jacobian, JACOBIAN_SCALE, is_ratio=True))
        maps.append(ScalarMap(INCONSISTENCY_MAP, errors, INCONSISTENCY_SCALE_MM))
    return maps


def colour_map(views: OrthogonalViews, scalar_map: ScalarMap) -> tuple[np.ndarray, Legend]:
    """Return the colours (rows, columns, 3) of `scalar_map` in `views`, and their legend."""
    values, max_value = views.sample_image(scalar_map.image), scalar_map.max_value
    if scalar_map.is_ratio:
        colours = map_diverging_colours(np.log(np.where(values == 0, 1, values).clip(0.01)) / np.log(max_value))
        return colours, Legend.for_diverging_map(f"{1 / max_value:g}", f"{max_value:g}")
    return map_heat_colours(values / max_value), Legend.for_heat_map(max_value)


def list_pair_figures(
    fixed: Image | None,
    moving: Image | None,
    transform: Transform | None = None,
    *,
    names: tuple[str, str] = ("Fixed image", "Moving image"),
    outlines: Sequence[Outline] = (),
    maps: Sequence[ScalarMap] = (),
    is_dose: bool = False,
) -> dict[str, Figure]:
    """Return, by caption, the viewer that `build_pair_viewer` makes of the arguments, and static pictures of the same.

    Without an image or an outline, there are no figures. A mask of a head's size is shown only on a fixed CT, because
    another image, such as a dose, need not tell where the face lies.
    """
    is_on_ct = bool(fixed and compute_display_window(fixed)[2])
    outlines = [item for item in outlines if len(item.extent_points) and (is_on_ct or not _may_show_face(item))]
    if not (fixed or moving or outlines):
        return {}
    viewer = build_pair_viewer(fixed, moving, transform, names=names, outlines=outlines, maps=maps, is_dose=is_dose)
    targets = [outline.extent_points for outline in outlines if outline.is_target and isinstance(outline.shape, Image)]
    views = OrthogonalViews(viewer.grid.corners, targets[0].mean(0) if targets else viewer.grid.centre)
    is_fixed_omitted = views.find_omitted_pixels(viewer.fixed_omitted)
    is_omitted = is_fixed_omitted | views.find_omitted_pixels(viewer.moving_omitted)
    note = f" {DEFACING_NOTE}" * bool(is_omitted.any())
    figures: dict[str, Figure] = {describe_viewer(viewer): viewer}

    def build_figure(colours: np.ndarray, is_hidden: np.ndarray, legend: Legend | None = None) -> SliceFigure:
        outlined = colours.copy()
        for outline in outlines[:MAX_DRAWN_OUTLINES]:
            views.draw_shape(outlined, outline.shape, outline.colour)
        colours = np.where(is_omitted[..., None], colours, outlined)
        return SliceFigure.from_colours(omit_pixels(colours, is_hidden), legend)

    fixed_grey = views.render_greyscale(fixed) if fixed else np.zeros((VIEW_PIXELS, 3 * VIEW_PIXELS, 3))
    if fixed and moving and is_dose:
        colours = fuse_colours(fixed_grey, views.render_greyscale(moving, transform))
        figures[f"{names[0]}: green. {names[1]}: magenta.{note}"] = build_figure(colours, is_omitted)
    elif fixed and moving:
        is_hidden = is_fixed_omitted | views.find_omitted_pixels(compute_omitted_region(moving))
        before = omit_pixels(fuse_colours(fixed_grey, views.render_greyscale(moving)), is_hidden)
        figures[f"Before. {names[0]}: green. {names[1]}: magenta.{note}"] = SliceFigure.from_colours(before)
        warped = views.render_greyscale(moving, transform)
        figures["After the transform."] = build_figure(fuse_colours(fixed_grey, warped), is_omitted)
        figures[CHECKERBOARD_CAPTION] = build_figure(build_checkerboard(fixed_grey, warped), is_omitted)
    else:
        grey = views.render_greyscale(moving, transform) if moving else fixed_grey
        figures[f"{names[bool(moving)] if fixed or moving else 'The outlines'}.{note}"] = build_figure(grey, is_omitted)
    for scalar_map in maps:
        colours, legend = colour_map(views, scalar_map)
        caption = MAP_CAPTIONS.get(scalar_map.name, scalar_map.name)
        figures[caption] = build_figure(0.55 * fixed_grey + 0.45 * colours, is_fixed_omitted, legend)
    return figures


def _may_show_face(outline: Outline) -> bool:
    extents_mm = np.sort(np.ptp(outline.extent_points, axis=0))
    return isinstance(outline.shape, Image) and bool((extents_mm >= MIN_FACE_EXTENTS_MM).all())


def describe_viewer(viewer: Viewer) -> str:
    """Return the caption of a `viewer` that is defaced by `compute_omitted_region`."""
    is_defaced = any(region and region.array.max() > 0.5 for region in (viewer.fixed_omitted, viewer.moving_omitted))
    return "The slices are in radiological orientation." + f" {DEFACING_NOTE}" * is_defaced
