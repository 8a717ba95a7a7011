"""The types in which a job describes its report's interactive viewer. All positions are in the fixed space."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from tissueshift.core.defacing import compute_omitted_region, compute_warped_omitted_region
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.mesh import Mesh
from tissueshift.core.segmentation import Colour, Segment
from tissueshift.core.transform import Transform

MAX_SEPARATE_POINTS = 12
SHAPE_MARGIN_MM = 10.0  # around the outlines of a viewer without images


class Outline(NamedTuple):
    """A structure that is drawn where it crosses a slice."""

    name: str
    colour: Colour
    shape: Image | Mesh  # a boolean mask; or triangles, line segments or points
    is_target: bool = False  # if so, it comes first, and the images around it are stored in more detail
    is_visible: bool = True  # at first

    @classmethod
    def from_segment(cls, segment: Segment, is_target: bool = False) -> Outline:
        if segment.points is not None:
            return cls.from_points(segment.name, segment.colour, segment.points, is_target)
        return cls(segment.name, segment.colour, segment.mask, is_target)

    @classmethod
    def from_points(cls, name: str, colour: Colour, positions: np.ndarray, is_target: bool = False) -> Outline:
        """`positions` are (n, 3), in LPS mm."""
        return cls(name, colour, Mesh(positions, np.arange(len(positions))[:, None]), is_target)

    @property
    def extent_points(self) -> np.ndarray:
        """Points (n, 3) in LPS mm whose bounding box is that of the shape; none if the shape is empty."""
        if isinstance(self.shape, Mesh):
            return self.shape.vertices
        return self.shape.grid.corners if self.shape.array.any() else np.zeros((0, 3))


class ScalarMap(NamedTuple):
    """A quantity that is shown in colour over the images."""

    name: str
    image: Image  # NaN where it is undefined
    max_value: float  # of the colour scale, which starts at 0 or, for a ratio, at the reciprocal
    is_ratio: bool = False  # otherwise it is a length in mm


@dataclass(frozen=True)
class ViewerFrame:
    """What the viewer shows on one phase."""

    fixed: Image | None = None
    transform: Transform | None = None  # from the fixed space to that of `Viewer.moving`; None is the identity
    outlines: Sequence[Outline] = ()  # the same structures, in the same order, in every frame
    maps: Sequence[ScalarMap] = ()
    is_phase: bool = True  # other frames come last, and are skipped when the cycle plays


@dataclass(frozen=True, kw_only=True)
class Viewer:
    """A fixed image on each phase, a moving image that is warped onto it, and outlines and maps on top.

    The omitted regions exceed 0.5 where the page may hold no voxel of that image. Outlines are cut by both.
    """

    grid: Grid  # its extent is shown, and its spacing is the step from slice to slice
    frames: Mapping[str, ViewerFrame]  # by phase; they may be loaded on access
    initial_frame: str = ""
    moving: Image | None = None
    names: tuple[str, str] = ("Fixed image", "Moving image")
    static_outlines: Sequence[Outline] = ()  # the same on all phases, such as an ITV
    fixed_omitted: Image | None = None
    moving_omitted: Image | None = None
    uncut_index: int | None = None  # of a frame's one outline that is shown in the omitted regions too


def list_point_outlines(name: str, colour: Colour, positions: np.ndarray, labels: Sequence[str]) -> list[Outline]:
    """Return a target for each of a few `positions` (n, 3) with `labels`, or one target `name` for a long list."""
    if not 0 < len(labels) <= MAX_SEPARATE_POINTS:
        return [Outline.from_points(name, colour, positions, True)]
    pairs = zip(labels, positions, strict=True)
    return [Outline.from_points(f"{name}: {label}", colour, position[None], True) for label, position in pairs]


def build_pair_viewer(
    fixed: Image | None,
    moving: Image | None,
    transform: Transform | None = None,
    *,
    names: tuple[str, str] = ("Fixed image", "Moving image"),
    outlines: Sequence[Outline] = (),
    maps: Sequence[ScalarMap] = (),
    is_dose: bool = False,
) -> Viewer:
    """Return the defaced viewer of one pair of images. There must be an image or an outline that is not empty.

    Args:
        fixed: the fixed image, if there is one.
        moving: the moving image, if there is one.
        transform: from the fixed space to the moving space; None is the identity.
        names: of the two images.
        outlines: structures in the fixed space.
        maps: quantities in the fixed space.
        is_dose: whether `moving` is a dose. It has no body surface, so the region of `fixed` is omitted from it.
    """
    warp = transform or Transform.identity()
    if fixed or moving:
        grid = fixed.grid if fixed else warp.compute_warped_grid(cast(Image, moving).grid)
    else:
        grid = Grid.around(np.vstack([outline.extent_points for outline in outlines]), 1, SHAPE_MARGIN_MM)
    fixed_omitted = moving_omitted = fixed and compute_omitted_region(fixed)
    if not (is_dose and fixed):
        moving_omitted = moving and compute_warped_omitted_region(moving, warp, grid)
    return Viewer(
        grid=grid,
        frames={"": ViewerFrame(fixed, transform, outlines, maps)},
        moving=moving,
        names=names,
        fixed_omitted=fixed_omitted,
        moving_omitted=moving_omitted,
    )
