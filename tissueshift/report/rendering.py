"""Rendering figures: sections, surfaces and 3D scenes as JPEG, line plots as SVG."""

import io
from collections.abc import Iterable
from html import escape

import numpy as np
import PIL.Image
from PIL import ImageDraw, ImageFont

from tissueshift.core.figures import (
    LEGEND_PIXELS,
    Figure,
    LinePlot,
    SceneFigure,
    SliceFigure,
    SurfaceFigure,
    quantize_colours,
)
from tissueshift.core.mesh import Mesh
from tissueshift.core.segmentation import Colour
from tissueshift.core.viewer import Viewer
from tissueshift.core.views import VIEW_AXES, VIEW_PIXELS
from tissueshift.mechanics.geometry import compute_area_vectors, normalize_vectors
from tissueshift.report.elements import EncodedImage, Markup, PageFigure
from tissueshift.report.scenes import render_scene
from tissueshift.report.viewer import render_viewer

MAX_DRAWN_FACES, MAX_PICTURE_BYTES = 30_000, 80_000
_PLOT_WIDTH, _PLOT_HEIGHT, _LEFT_MARGIN, _TOP_MARGIN, _BOTTOM_MARGIN = 480, 250, 44, 24, 70


def render_figure(figure: Figure) -> PageFigure:
    """Return `figure` in a form that a page can embed. Tables stay as they are."""
    if isinstance(figure, Viewer):
        return render_viewer(figure)
    if isinstance(figure, SliceFigure) and figure.outline_legend:
        return Markup(_encode_jpeg(_draw_views(figure)).to_html() + _render_legend(figure.outline_legend))
    if isinstance(figure, SliceFigure | SurfaceFigure):
        return _encode_jpeg(_draw_views(figure))
    if isinstance(figure, SceneFigure):
        return Markup(_encode_jpeg(render_scene(figure)).to_html() + _render_legend(figure.legend))
    return Markup(_render_line_plot(figure)) if isinstance(figure, LinePlot) else figure


def _draw_views(figure: SliceFigure | SurfaceFigure) -> PIL.Image.Image:
    """Return the picture of `figure`, with the orientation letters and its legend."""
    pixels, legend = figure.pixels if isinstance(figure, SliceFigure) else _rasterize_surfaces(figure), figure.legend
    if legend:
        pixels = np.vstack([pixels, np.zeros_like(pixels[:20])])
        pixels[-16:-4, 40 : 40 + LEGEND_PIXELS] = quantize_colours(legend.colours)
    canvas = PIL.Image.fromarray(pixels)
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(15)
    for index, (*_, left_letter, top_letter) in enumerate(VIEW_AXES):
        draw.text((index * VIEW_PIXELS + 4, VIEW_PIXELS // 2), left_letter, "yellow", font)
        draw.text((index * VIEW_PIXELS + VIEW_PIXELS // 2, 2), top_letter, "yellow", font)
    if legend:
        draw.text((34 - draw.textlength(legend.min_label), VIEW_PIXELS + 4), legend.min_label, "white")
        draw.text((46 + LEGEND_PIXELS, VIEW_PIXELS + 4), legend.max_label, "white")
    return canvas


def _encode_jpeg(picture: PIL.Image.Image) -> EncodedImage:
    for quality in range(90, 0, -20):
        stream = io.BytesIO()
        picture.save(stream, "JPEG", quality=quality, subsampling=0)
        if stream.tell() <= MAX_PICTURE_BYTES:
            break
    return EncodedImage(stream.getvalue(), "jpeg")


def _render_legend(entries: Iterable[tuple[str, Colour]]) -> str:
    spans = (
        f'<span><b style="color:{_format_colour(colour)}">&#9632;</b>&nbsp;{escape(name)}</span>'
        for name, colour in entries
    )
    return f"<p>{' '.join(spans)}</p>"


def _render_line_plot(plot: LinePlot) -> str:
    """Return HTML with one SVG panel for each title of the lines' values, and the legend."""
    legend = _render_legend((line.name, line.colour) for line in plot.lines)
    return "".join(_render_panel(plot, title) for title in plot.lines[0].values) + legend


def _rasterize_surfaces(figure: SurfaceFigure) -> np.ndarray:
    """Return the pixels (rows, columns, 3) of `figure` as uint8, by the painter's algorithm."""
    canvas = PIL.Image.new("RGB", (3 * VIEW_PIXELS, VIEW_PIXELS))
    draw = ImageDraw.Draw(canvas)
    for surface, colours in figure.layers:
        for vertices in figure.views.project_points(surface.vertices):
            lighting = 0.45 + 0.55 * abs(normalize_vectors(compute_area_vectors(Mesh(vertices, surface.cells)))[:, 2:])
            shades, corners = (255 * colours * lighting).astype(int), vertices[surface.cells]
            for face in np.argsort(-corners[..., 2].mean(1))[:: 1 + len(corners) // MAX_DRAWN_FACES]:
                draw.polygon(corners[face, :, :2].ravel().tolist(), tuple(shades[face]))
    if figure.points:
        positions, colours = figure.points
        for index, points in enumerate(figure.views.project_points(positions)):
            for (x, y, _), colour in zip(points, (255 * colours).astype(int), strict=True):
                if x // VIEW_PIXELS == index:
                    draw.rectangle((x - 1, y - 1, x + 1, y + 1), tuple(colour))
    return np.asarray(canvas)


def _render_panel(plot: LinePlot, title: str) -> str:
    table = np.array([line.values[title] for line in plot.lines], float)
    low, high = np.nanmin(table, initial=-0.5), np.nanmax(table, initial=0.5)
    tick_step = next(size for size in np.outer(10.0 ** np.arange(9), (0.5, 1, 2)).flat if high - low <= 6 * size)
    ticks = tick_step * np.arange(np.floor(low / tick_step), np.ceil(high / tick_step) + 1)
    xs, axis_y = np.linspace(_LEFT_MARGIN + 20, _PLOT_WIDTH - 20, len(plot.steps)), _PLOT_HEIGHT - _BOTTOM_MARGIN

    def format_y(value: float) -> str:
        return f"{np.interp(value, ticks[[0, -1]], (axis_y, _TOP_MARGIN)):.1f}"

    elements = [f'<text x="{_LEFT_MARGIN}" y="13" font-weight="600">{escape(title)}</text>']
    for value in ticks:
        y = format_y(value)
        elements.append(f'<path d="M{_LEFT_MARGIN} {y}H{_PLOT_WIDTH}" stroke="{"#ddd" if value else "#888"}"/>')
        elements.append(f'<text x="{_LEFT_MARGIN - 5}" y="{y}" dy="4" text-anchor="end">{value + 0:g}</text>')
    for x, step in zip(xs, plot.steps, strict=True):
        placement = f"translate({x:.1f} {axis_y + 14}) rotate(-35)"
        label = step if len(step) <= 14 else "…" + step[-13:]
        elements.append(f'<text transform="{placement}" text-anchor="end">{escape(label)}</text>')
    for line, values in zip(plot.lines, table, strict=True):
        points = [f"{x:.1f} {format_y(value)}" for x, value in zip(xs, values, strict=True) if np.isfinite(value)]
        stroke = f'fill="none" stroke="{_format_colour(line.colour)}" stroke-linecap="round"'
        elements.append(f'<polyline points="{" ".join(points)}" {stroke} stroke-width="2"/>')
        elements.append(f'<path d="{"".join(f"M{point}h0" for point in points)}" {stroke} stroke-width="6"/>')
    size = f'width="{_PLOT_WIDTH}" height="{_PLOT_HEIGHT}" viewBox="0 0 {_PLOT_WIDTH} {_PLOT_HEIGHT}"'
    return f'<svg {size} font-size="12">{"".join(elements)}</svg>'


def _format_colour(colour: Colour) -> str:
    """Return a darkened CSS colour, because one that suits a scan may be invisible on white."""
    return "#" + "".join(f"{round(215 * np.clip(channel, 0, 1)):02x}" for channel in colour[:3])
