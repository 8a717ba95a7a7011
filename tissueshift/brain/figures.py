"""The figures of BrainShift's report."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
from scipy import ndimage

from tissueshift.brain.display import CAVITY_COLOUR, DisplayedTarget, MeshPair
from tissueshift.brain.job import BrainResult
from tissueshift.brain.target_figures import VISIBLE_MARGIN_MM, crop_to_brain, list_scene_figures, list_target_tables
from tissueshift.core.affine import apply_affine
from tissueshift.core.arrays import to_numpy
from tissueshift.core.figures import Figure, Legend, SliceFigure, map_heat_colours
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.masks import crop_mask
from tissueshift.core.mesh import Mesh
from tissueshift.core.segmentation import Colour
from tissueshift.core.transform import Transform
from tissueshift.core.viewer import Outline, ScalarMap, Viewer, ViewerFrame, list_point_outlines
from tissueshift.core.views import OrthogonalViews, omit_pixels

MAX_APPROACH_FIGURES = 3
APPROACH_HALF_WIDTH_MM, REGION_SPACING_MM = 45.0, 3.0
_YELLOW, _WHITE = (1.0, 0.9, 0.2), (1.0, 1.0, 1.0)

type _Overlay = tuple[Mesh, Colour]  # in the fixed space


def list_figures(result: BrainResult) -> dict[str, Figure]:
    """Return the figures by caption. They show only the brain, so that they reveal no face."""
    metrics, field = result.record.metrics, result.transform.field
    cropped = {target: crop_to_brain(target, result.estimate.brain) for target in result.display.targets}
    to_fixed = np.linalg.inv(result.estimate.matrix)
    after = [(pair.after, target.colour) for target, pair in cropped.items()]
    before = [
        (Mesh(apply_affine(to_fixed, pair.before.vertices), pair.before.cells), target.colour)
        for target, pair in cropped.items()
    ]
    figures: dict[str, Figure] = {"The viewer omits all but the brain.": _build_viewer(result, cropped)}
    figures |= list_scene_figures(result, cropped)
    if metrics.get("targets"):
        figures |= list_target_tables(result)
    for target, row in result.display.list_approaches()[:MAX_APPROACH_FIGURES]:
        position = np.array(row["closest_position_mm"])
        sections = _Sections(result, position + APPROACH_HALF_WIDTH_MM * np.array([[-1], [1]]), position)
        caption = f"The shifted MRI through the point (white) of '{row['name']}' that is "
        caption += "nearest to the cavity." if row["to_resection_mm"] else "deepest in the cavity."
        overlays = [(cropped[target].after, target.colour), (Mesh(position[None], np.zeros((1, 1), int)), _WHITE)]
        figures[caption] = sections.draw_outlines(sections.shifted, overlays)

    brain, cavity = (crop_mask(mask.array > 0, mask.grid).grid for mask in (result.mask, result.resection))
    focus = cavity.centre if metrics["resection_volume_ml"] else brain.centre
    sections = _Sections(result, brain.centre + 1.2 * (brain.corners - brain.centre), focus)
    caption = "The preoperative MRI, with the brain (yellow) and the cavity (red) as they lie in surgery. "
    caption += "The targets lie as before surgery. " * bool(cropped) + "The rest of the head is omitted."
    figures[caption] = sections.draw_outlines(sections.views.render_greyscale(sections.t1, sections.rigid), before)
    outlines = "with the same outlines" + " and the shifted targets" * bool(cropped)
    figures[f"The shifted MRI, {outlines}."] = sections.draw_outlines(sections.shifted, after)
    if sections.rigid:
        intraop = sections.views.render_greyscale(result.parameters.fixed_image)
        figures[f"The intraoperative MRI, {outlines}."] = sections.draw_outlines(intraop, after)
    figures["The shift."] = sections.overlay_heat_map(Image(to_numpy(field.vectors.norm(dim=0)), field.grid))
    caption = "The uncertainty: the radius that holds the true position 95 times in 100."
    figures[f"{caption} {metrics['range_note']}"] = sections.overlay_heat_map(result.uncertainty)
    if "observed" in metrics:
        caption = "Each observed landmark's shift, and its distance from the prediction, from the leave-one-out "
        figures[caption + "estimate (left out), and from the result."] = metrics["observed"]
    return figures


def _build_viewer(result: BrainResult, cropped: Mapping[DisplayedTarget, MeshPair]) -> Viewer:
    """`cropped` holds the results of `crop_to_brain`."""
    prepared, intraop = result.estimate.brain, result.parameters.intraop
    grid = Grid.around(result.mask.grid.corners, REGION_SPACING_MM)
    to_t1 = Transform(Transform.identity().field, result.transform.matrix)
    preoperative_mask = to_t1.warp(Image(to_numpy(prepared.distance[0] < 0), prepared.grid, is_label=True), grid)
    is_remaining = Transform.identity().warp(replace(result.mask, is_label=True), grid).array > 0
    distances_mm = ndimage.distance_transform_edt(~(is_remaining | preoperative_mask.array), REGION_SPACING_MM)
    omitted = Image((0.5 + (distances_mm - VISIBLE_MARGIN_MM) / (2 * REGION_SPACING_MM)).clip(0, 1), grid)

    def crop_to_mask(image: Image) -> Image:
        return crop_mask(image.array > 0, image.grid)

    outlines = [Outline("Cavity", CAVITY_COLOUR, crop_to_mask(result.resection), is_target=True)]
    for target, (_, mesh) in cropped.items():
        if target.labels:
            outlines += list_point_outlines(target.name, target.colour, mesh.vertices, target.labels)
        else:
            outlines.append(Outline(target.name, target.colour, mesh, is_target=True))
    outlines.append(Outline("Brain", _YELLOW, crop_to_mask(result.mask)))
    shifts_mm = Image(to_numpy(result.transform.field.resample(grid).vectors.norm(dim=0)), grid)
    maps = []
    for name, image in (("95% radius", Transform.identity().warp(result.uncertainty, grid)), ("Shift", shifts_mm)):
        max_value = float(image.array[is_remaining].max(initial=0.1))
        maps.append(ScalarMap(name, Image(np.where(is_remaining, image.array, np.nan), grid), max_value))
    return Viewer(
        grid=result.mask.grid,
        frames={"": ViewerFrame(intraop or result.shifted, None, outlines, maps)},
        moving=result.shifted if intraop else prepared.t1,
        names=("Intraoperative MRI", "Shifted MRI") if intraop else ("Shifted MRI", "Preoperative MRI"),
        fixed_omitted=omitted,
        moving_omitted=omitted,
    )


class _Sections:
    """Sections of `result` through `focus` (3,) that frame `region` (n, 3), both in the fixed space."""

    def __init__(self, result: BrainResult, region: np.ndarray, focus: np.ndarray) -> None:
        prepared, views = result.estimate.brain, OrthogonalViews(region, focus)
        self.views, self.t1, self._result = views, prepared.t1, result
        has_own_frame = result.parameters.fixed_image is not prepared.t1
        self.rigid = Transform(Transform.identity().field, result.transform.matrix) if has_own_frame else None
        self._is_inside = views.sample_image(result.mask) > 0.5
        preoperative_mask = Image(to_numpy(prepared.distance[0] < 0), prepared.grid)
        is_brain = self._is_inside | (views.sample_image(preoperative_mask, self.rigid) > 0.5)
        margin_pixels = VISIBLE_MARGIN_MM / views.planes[0].spacing[0]
        self._is_omitted = np.hstack(
            [(ndimage.distance_transform_edt(~view) > margin_pixels) | ~view.any() for view in np.hsplit(is_brain, 3)]
        )
        self.shifted = omit_pixels(views.render_greyscale(result.shifted), self._is_omitted)

    def draw_outlines(self, colours: np.ndarray, overlays: Iterable[_Overlay]) -> SliceFigure:
        colours = omit_pixels(colours, self._is_omitted)
        self.views.draw_outline(colours, self._result.mask, _YELLOW)
        self.views.draw_outline(colours, self._result.resection, CAVITY_COLOUR)
        for mesh, colour in overlays:
            self.views.draw_mesh(colours, mesh, colour)
        return SliceFigure.from_colours(colours)

    def overlay_heat_map(self, image_mm: Image) -> SliceFigure:
        values = self.views.sample_image(image_mm)
        max_value = float(values[self._is_inside].max(initial=0.1))
        blended = 0.35 * self.shifted + 0.65 * map_heat_colours(values / max_value)
        colours = np.where(self._is_inside[..., None], blended, self.shifted)
        return SliceFigure.from_colours(colours, Legend.for_heat_map(max_value))
