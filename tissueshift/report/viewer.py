"""Rendering a `Viewer` as the controls and the data that Resources/Report/viewer.js displays.

The budgets below are divided among the phases and structures, so the page does not grow with their number.
"""

import json
from functools import partial
from typing import Any

import numpy as np

from tissueshift.core import AIR_HU
from tissueshift.core.arrays import to_numpy
from tissueshift.core.figures import DIVERGING_COLOURS, HEAT_COLOURS
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.masks import crop_mask
from tissueshift.core.mesh import Mesh
from tissueshift.core.sampling import resample_volume
from tissueshift.core.transform import Transform
from tissueshift.core.viewer import Outline, Viewer, ViewerFrame
from tissueshift.core.views import OMITTED_COLOUR, crop_image, find_window, subsample_image
from tissueshift.report.assets import ASSET_DIRECTORY
from tissueshift.report.elements import ViewerMarkup
from tissueshift.report.viewer_encoding import (
    Encoded,
    IntensityScale,
    encode_map,
    encode_picture,
    encode_shape,
    find_spacing,
    sample_omitted,
)
from tissueshift.runtime.run import run_concurrently

# Each is the limit for one volume, and that for all volumes of its kind together.
FIXED_VOXELS, MOVING_VOXELS, DETAIL_VOXELS = (9e6, 33e6), (2.5e6, 5e6), (1e6, 8e6)
MAP_VOXELS = 1.5e5, 7e5
OVERVIEW_BYTES, DETAIL_BYTES, OUTLINE_BYTES = 3.8e6, 1.7e6, 1.3e6  # before base64, which adds a third
MAX_SOURCE_VOXELS = 12e6  # of the moving image, before it is warped
MAX_OUTLINE_COUNT, MAX_SHAPE_COUNT, MAX_DETAIL_COUNT = 120, 2500, 8  # the shapes are those of all phases
DETAIL_MARGINS_MM = 30, 20, 10, 5
BODY_MARGIN_MM, BODY_SPACING_MM = 20.0, 8.0
TARGET_BYTE_FACTOR, MOVING_BYTE_FRACTION = 4, 0.27
MAX_UPSAMPLING = 1.5  # of the moving image


def render_viewer(viewer: Viewer) -> ViewerMarkup:
    """Return the markup of `viewer`, with its data embedded."""
    # No "<" remains, so users' text can neither end the script element nor start a comment in it.
    data = json.dumps(_ViewerEncoder(viewer).encode(), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    controls = (ASSET_DIRECTORY / "viewer.html").read_text(encoding="utf-8")
    return ViewerMarkup(f'<div class="viewer">{controls}<script type="application/json">{data}</script></div>')


class _ViewerEncoder:
    """Holds what the frames of one viewer share."""

    def __init__(self, viewer: Viewer) -> None:
        self._viewer, self._frame_count = viewer, len(viewer.frames)
        self._initial = initial = viewer.frames[viewer.initial_frame]
        self._fixed_omitted, self._moving_omitted = (
            region if region and region.array.max() > 0.5 else None
            for region in (viewer.fixed_omitted, viewer.moving_omitted)
        )
        self._outline_omitted = _unite_regions(self._fixed_omitted, self._moving_omitted)
        self._fixed_scale, self._moving_scale = (
            image and IntensityScale.from_image(image) for image in (initial.fixed, viewer.moving)
        )
        self._corners = self._find_body_corners()
        if viewer.moving and self._moving_scale:
            codes = self._moving_scale.quantize_image(viewer.moving, MAX_SOURCE_VOXELS).pad()  # 0 outside the image
            self._moving_codes = Image(codes.array.astype(np.float32), codes.grid)

        max_count = min(MAX_OUTLINE_COUNT, MAX_SHAPE_COUNT // self._frame_count)
        ranking = sorted(range(len(initial.outlines)), key=lambda index: not initial.outlines[index].is_target)
        self._indices, self._static = ranking[:max_count], viewer.static_outlines[:max_count]
        self._outlines = [*(initial.outlines[index] for index in self._indices), *self._static]
        self._detail_count = min(sum(outline.is_target for outline in initial.outlines), MAX_DETAIL_COUNT)
        weights = np.array([_estimate_cost(outline) for outline in self._outlines])
        total_weight = weights.sum() + (self._frame_count - 1) * weights[: len(self._indices)].sum()
        self._shape_bytes = (OUTLINE_BYTES * weights / max(total_weight, 1)).tolist()

    def encode(self) -> dict[str, Any]:
        """Return the viewer's data."""
        viewer, grid = self._viewer, self._viewer.grid
        scales = zip(viewer.names, (self._fixed_scale, self._moving_scale), strict=True)
        static_bytes = self._shape_bytes[len(self._indices) :]
        return {
            "bounds": [self._corners.min(0).tolist(), self._corners.max(0).tolist()],
            "origin": grid.origin.tolist(),
            "steps": grid.spacing[abs(grid.direction).argmax(1)].tolist(),
            "images": [scale and {"name": name, **vars(scale)} for name, scale in scales],
            "omitted": [
                region and encode_map(region, None, MAP_VOXELS[0])
                for region in (self._fixed_omitted, self._moving_omitted)
            ],
            "colours": {"heat": HEAT_COLOURS.tolist(), "ratio": DIVERGING_COLOURS.tolist(), "omitted": OMITTED_COLOUR},
            "outlines": [
                {"name": outline.name, "colour": list(map(float, outline.colour[:3]))}
                | {"isTarget": bool(outline.is_target), "isVisible": bool(outline.is_visible)}
                for outline in self._outlines
            ],
            "uncutIndex": self._indices.index(viewer.uncut_index) if viewer.uncut_index in self._indices else None,
            "excludedCount": len(self._initial.outlines) + len(viewer.static_outlines) - len(self._outlines),
            "staticShapes": list(map(self._encode_outline, self._static, static_bytes)),
            "initialFrame": list(viewer.frames).index(viewer.initial_frame),
            "frames": list(run_concurrently([partial(self._encode_frame, name) for name in viewer.frames])),
        }

    def _find_body_corners(self) -> np.ndarray:
        """Return the corners (8, 3) of the part of the viewer's grid that holds the visible body and the targets."""
        grid, fixed = self._viewer.grid, self._initial.fixed
        if not fixed or not self._fixed_scale:
            return grid.corners
        coarse, (low, high) = subsample_image(fixed, BODY_SPACING_MM), self._fixed_scale.window
        is_body = coarse.array > (AIR_HU / 2 if self._fixed_scale.is_ct else low + 0.05 * (high - low))
        if self._fixed_omitted:
            is_body &= ~sample_omitted(self._fixed_omitted, coarse.grid)
        if not is_body.any():
            return grid.corners
        points = [crop_mask(is_body, coarse.grid).grid.corners]
        if not self._fixed_omitted:  # otherwise, an outline's extent could be that of the nose
            points += [outline.extent_points for outline in self._initial.outlines if outline.is_target]
        start, stop = find_window(grid, np.vstack(points))
        margin = np.ceil(BODY_MARGIN_MM / grid.spacing)
        return grid.window((start - margin).clip(0), np.minimum(stop + margin, grid.size)).corners

    def _find_detail_corners(self, bounds: np.ndarray, max_voxel_count: float) -> np.ndarray:
        """Return the corners of `bounds` (2, 3), with the widest margin that fits into `max_voxel_count` voxels."""
        for margin_mm in DETAIL_MARGINS_MM:
            corners = Grid.around(bounds, 1, margin_mm).corners
            start, stop = find_window(self._viewer.grid, corners)
            if np.prod(stop - start + 2) <= max_voxel_count:
                break
        return corners

    def _encode_frame(self, name: str) -> Encoded:
        frame, frame_count = self._viewer.frames[name], self._frame_count
        shapes = [
            self._encode_outline(frame.outlines[index], max_bytes, index != self._viewer.uncut_index)
            for index, max_bytes in zip(self._indices, self._shape_bytes, strict=False)
        ]
        voxel_counts = [min(single, total / frame_count) for single, total in (FIXED_VOXELS, MOVING_VOXELS)]
        blocks = [self._encode_block(frame, self._corners, voxel_counts, OVERVIEW_BYTES / frame_count)]
        for shape in filter(None, shapes[: self._detail_count]):
            share = 1 / (frame_count * self._detail_count)
            voxel_count = min(DETAIL_VOXELS[0], share * DETAIL_VOXELS[1])
            corners = self._find_detail_corners(np.array(shape["bounds"]), voxel_count)
            blocks.append(self._encode_block(frame, corners, [voxel_count, voxel_count / 2], share * DETAIL_BYTES))
        map_count = frame_count - 1 + len(self._initial.maps)
        maps = {
            item.name: encode_map(item.image, self._fixed_omitted, min(MAP_VOXELS[0], MAP_VOXELS[1] / map_count))
            | {"maxValue": float(item.max_value), "isRatio": item.is_ratio}
            for item in frame.maps
        }
        images = [_select_finer_blocks([block[layer] for block in blocks]) for layer in range(2)]
        return {"name": name, "isPhase": frame.is_phase, "images": images, "shapes": shapes, "maps": maps}

    def _encode_block(
        self, frame: ViewerFrame, corners: np.ndarray, voxel_counts: list[float], max_bytes: float
    ) -> list[Encoded | None]:
        """Return the fixed and the moving image in the box around `corners` (8, 3), with at most `voxel_counts`."""
        volumes: list[Encoded | None] = [None, None]
        box = self._viewer.grid.window(*find_window(self._viewer.grid, corners))
        moving_bytes = max_bytes * (MOVING_BYTE_FRACTION if frame.fixed else 1) * bool(self._moving_scale)
        if frame.fixed and self._fixed_scale:
            fixed = self._fixed_scale.quantize_image(crop_image(frame.fixed, box.corners), voxel_counts[0])
            volumes[0] = encode_picture(fixed, self._fixed_omitted, max_bytes - moving_bytes)
        if self._moving_scale:
            transform, source = frame.transform or Transform.identity(), self._moving_codes
            max_shift_mm = float(transform.field.vectors.abs().max())
            aligned = source.grid.apply_affine(np.linalg.inv(transform.matrix))
            box = box.window(*find_window(box, Grid.around(aligned.corners, 1, max_shift_mm).corners))
            spacing = max(find_spacing(box, voxel_counts[1]), source.grid.spacing.min() / MAX_UPSAMPLING)
            grid = box.with_min_spacing(spacing)
            codes = transform.warp_tensor(source.to_tensor(transform.device), source.grid, grid)
            moving = Image(to_numpy(codes[0].add_(0.5).byte()), grid)
            volumes[1] = encode_picture(moving, self._moving_omitted, moving_bytes)
        return volumes

    def _encode_outline(self, outline: Outline, max_bytes: float, is_cut: bool = True) -> Encoded | None:
        shape = outline.shape
        if isinstance(shape, Image):  # beyond the viewer's grid, it is unknown where a face lies
            shape = crop_image(shape, self._viewer.grid.corners)
        return encode_shape(shape, self._outline_omitted if is_cut else None, max_bytes)


def _select_finer_blocks(blocks: list[Encoded | None]) -> list[Encoded]:
    """Return the first of `blocks`, which is the overview, and those of the others that have smaller voxels."""
    volumes = list(filter(None, blocks))
    densities = [abs(np.linalg.det(np.reshape(volume["toIndex"], (3, 4))[:, :3])) for volume in volumes]
    return volumes[:1] + [
        item for item, density in zip(volumes, densities, strict=True) if density > 1.1 * densities[0]
    ]


def _unite_regions(first: Image | None, second: Image | None) -> Image | None:
    if not first or not second:
        return first or second
    resampled = to_numpy(resample_volume(second.to_tensor(), second.grid, first.grid, antialias=False)[0])
    return Image(np.maximum(first.array, resampled), first.grid)


def _estimate_cost(outline: Outline) -> float:
    """Return the weight of `outline` in the division of `OUTLINE_BYTES`, which grows with its encoded size."""
    shape = outline.shape
    byte_count = 6 * len(shape.cells) if isinstance(shape, Mesh) else shape.array.size ** (2 / 3)
    return (byte_count + 500) * (TARGET_BYTE_FACTOR if outline.is_target else 1)
