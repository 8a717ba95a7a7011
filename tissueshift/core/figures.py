"""The types in which a job describes the figures of its report, and their colour maps. `report` renders them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tissueshift.core.mesh import Mesh
from tissueshift.core.segmentation import Colour
from tissueshift.core.viewer import Viewer
from tissueshift.core.views import OrthogonalViews

LEGEND_PIXELS = 200
HEAT_COLOURS = np.array([(20, 30, 110), (30, 150, 200), (250, 230, 80), (220, 40, 30)]) / 255
DIVERGING_COLOURS = np.array([(0, 90, 255), (128, 128, 128), (255, 40, 0)]) / 255


class Legend(NamedTuple):
    """A colour bar."""

    colours: np.ndarray  # (LEGEND_PIXELS, 3), from 0 to 1
    min_label: str
    max_label: str

    @classmethod
    def for_heat_map(cls, max_value: float, unit: str = "mm") -> "Legend":
        return cls(map_heat_colours(np.linspace(0, 1, LEGEND_PIXELS)), "0", f"{max_value:.1f} {unit}")

    @classmethod
    def for_diverging_map(cls, min_label: str, max_label: str) -> "Legend":
        return cls(map_diverging_colours(np.linspace(-1, 1, LEGEND_PIXELS)), min_label, max_label)


@dataclass(frozen=True)
class SliceFigure:
    """The three sections of an `OrthogonalViews`."""

    pixels: np.ndarray  # (rows, columns, 3), uint8
    legend: Legend | None = None
    outline_legend: Sequence[tuple[str, Colour]] = ()

    @classmethod
    def from_colours(cls, colours: np.ndarray, legend: Legend | None = None) -> "SliceFigure":
        """`colours` are (rows, columns, 3), from 0 to 1."""
        return cls(quantize_colours(colours), legend)


@dataclass(frozen=True)
class SurfaceFigure:
    """Shaded triangle surfaces, projected into each of the views. Later layers, then the points, are drawn on top."""

    views: OrthogonalViews
    layers: Sequence[tuple[Mesh, np.ndarray]]  # each with one colour (3,), or one for each triangle (m, 3)
    legend: Legend | None = None
    points: tuple[np.ndarray, np.ndarray] | None = None  # positions (n, 3) in LPS mm, and colours (n, 3)


class SceneLayer(NamedTuple):
    """A mesh of triangles, line segments or points in a `SceneFigure`."""

    mesh: Mesh
    colour: Colour
    opacity: float = 1.0  # a translucent layer hides none of the later ones


class Camera(NamedTuple):
    """A parallel projection."""

    title: str
    right: np.ndarray  # (3,): the unit vector in LPS that points rightwards in the picture
    down: np.ndarray  # (3,)
    left_letter: str
    top_letter: str


@dataclass(frozen=True)
class SceneFigure:
    """A 3D scene with hidden surfaces removed, from each of `cameras`."""

    layers: Sequence[SceneLayer]  # in drawing order
    cameras: Sequence[Camera]
    region: np.ndarray  # (n, 3): the points in LPS mm that each view frames
    legend: Sequence[tuple[str, Colour]]


@dataclass(frozen=True)
class PlotLine:
    name: str
    colour: Colour
    values: Mapping[str, Sequence[float | None]]  # for each panel's title, a value or a gap at each step


@dataclass(frozen=True)
class LinePlot:
    steps: Sequence[str]  # the labels of the horizontal axis
    lines: Sequence[PlotLine]


type Table = Sequence[Mapping[str, Any]]
type Figure = SliceFigure | SurfaceFigure | SceneFigure | LinePlot | Table | Viewer


def map_heat_colours(fractions: np.ndarray) -> np.ndarray:
    """Return colours (..., 3) from blue at 0 to red at 1."""
    return _interpolate_colours(fractions, HEAT_COLOURS)


def map_diverging_colours(values: np.ndarray) -> np.ndarray:
    """Return colours (..., 3) from blue at -1 through grey to red at 1."""
    return _interpolate_colours((values + 1) / 2, DIVERGING_COLOURS)


def quantize_colours(colours: np.ndarray) -> np.ndarray:
    """Convert colours from the range 0 to 1 to uint8."""
    return (colours.clip(0, 1) * 255).astype(np.uint8)


def _interpolate_colours(fractions: np.ndarray, stops: np.ndarray) -> np.ndarray:
    return np.stack([np.interp(fractions, np.linspace(0, 1, len(stops)), channel) for channel in stops.T], -1)
