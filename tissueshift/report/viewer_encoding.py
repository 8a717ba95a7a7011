"""Encoding the viewer's volumes and shapes as JSON values of a bounded size. Resources/Report/decoding.js reads them.

Each function takes the region that must be omitted, and removes it from the data before it is encoded.
"""

import base64
import io
import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image

from tissueshift.core import AIR_HU
from tissueshift.core.affine import make_affine
from tissueshift.core.arrays import to_numpy, to_tensor
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.masks import crop_mask
from tissueshift.core.mesh import Mesh
from tissueshift.core.sampling import resample_volume, sample_volume
from tissueshift.core.views import compute_display_window, subsample_image

# 8 bits resolve soft tissue to 3.4 HU, and lung and bone more coarsely.
CT_SCALE, TABLE_SIZE = ((AIR_HU, -250, 300, 2000), (0, 56, 220, 255)), 4096
JPEG_QUALITIES = 80, 60, 40  # tried in this order, before the resolution is reduced
JPEG_BLOCK_PIXELS = 8
MAX_MASK_VOXELS, MAX_ANCHOR_VOXELS = 3_000_000, 100_000
MESH_PRECISION_MM = 0.05
MIN_SHAPE_BYTES = 200

type Encoded = dict[str, Any]


@dataclass(frozen=True)
class IntensityScale:
    """The piecewise linear map from an image's values to 8-bit codes."""

    values: tuple[float, ...]
    codes: tuple[float, ...]
    window: tuple[float, float]  # the values that are at first black and white
    is_ct: bool

    @classmethod
    def from_image(cls, image: Image) -> "IntensityScale":
        low, high, is_ct = compute_display_window(image)
        values, codes = CT_SCALE if is_ct else ((low, high, 2 * high - low), (0, 220, 255))
        return cls(values, codes, (low, high), is_ct)

    def quantize_image(self, image: Image, max_voxel_count: float) -> Image:
        """Return the uint8 codes of `image`, averaged in boxes of whole voxels down to at most `max_voxel_count`."""
        size, spacing = image.grid.size, float(image.grid.spacing.min())
        factors = np.ones(3, int)
        while np.prod(size // factors) > max(max_voxel_count, 1):
            spacing *= 1.05
            factors = (spacing / image.grid.spacing).astype(int).clip(1, size)
        to_source = make_affine(np.diag(factors), (factors - 1) / 2)
        grid = Grid(tuple((size // factors).tolist()[::-1]), image.grid.index_to_world @ to_source)
        (fi, fj, fk), (ni, nj, _), (low, *_, high) = factors, grid.size, self.values
        table = np.interp(np.linspace(low, high, TABLE_SIZE), self.values, self.codes).round().astype(np.uint8)
        gain, codes = (TABLE_SIZE - 1) / (high - low), np.empty(grid.shape, np.uint8)
        for k, section in enumerate(codes):  # by slices, which stay in the CPU's cache
            rows = (
                image.array[k * fk : (k + 1) * fk, : nj * fj, : ni * fi].reshape(fk, nj, fj, -1).sum((0, 2), np.float32)
            )
            indices = sum(rows[:, offset::fi] for offset in range(fi)) * float(gain / factors.prod()) + (
                0.5 - gain * low
            )
            table.take(np.fmin(np.fmax(indices, 0), TABLE_SIZE - 1).astype(np.int16), out=section)  # NaN becomes 0
        return Image(codes, grid)


def find_spacing(grid: Grid, max_voxel_count: float) -> float:
    """Return about the smallest spacing at which `grid.with_min_spacing` has at most `max_voxel_count` voxels."""
    spacings = grid.spacing.min() * 1.05 ** np.arange(200)[:, None]
    counts = np.ceil(grid.size * np.minimum(grid.spacing / spacings, 1) - 1e-3).clip(1).prod(1)
    return float(spacings[np.argmax(counts <= max(max_voxel_count, 1)), 0])


def sample_omitted(omitted: Image, grid: Grid) -> np.ndarray:
    """Return which voxels (k, j, i) of `grid` lie in the region `omitted`."""
    return to_numpy(resample_volume(omitted.to_tensor(), omitted.grid, grid, antialias=False)[0]) > 0.5


def encode_picture(codes: Image, omitted: Image | None, max_bytes: float) -> Encoded:
    """Return the uint8 volume `codes` as one JPEG mosaic of its slices, of at most `max_bytes`."""
    if omitted:
        codes = Image(np.where(sample_omitted(omitted, codes.grid), 0, codes.array), codes.grid)
    while True:
        mosaic, column_count = _build_mosaic(codes.array)
        for quality in JPEG_QUALITIES:
            stream = io.BytesIO()
            mosaic.save(stream, "JPEG", quality=quality)
            if stream.tell() <= max_bytes or codes.array.size == 1:
                return _describe_volume(codes.grid, "jpeg", stream.getvalue()) | {"columnCount": column_count}
        grid = codes.grid.with_min_spacing(find_spacing(codes.grid, 0.8 * codes.array.size * max_bytes / stream.tell()))
        codes = Image(to_numpy(resample_volume(codes.to_tensor(), codes.grid, grid)[0].round().byte()), grid)


def encode_map(image: Image, omitted: Image | None, max_voxel_count: float) -> Encoded:
    """Return `image` in 255 steps, without loss. Code 0 is NaN, and `range` holds the values of the codes 1 and 255."""
    image = _limit_voxel_count(image, max_voxel_count)
    is_defined = np.isfinite(image.array)
    if omitted:
        is_defined &= ~sample_omitted(omitted, image.grid)
    values = image.array[is_defined].astype(np.float32)
    low, high = float(values.min(initial=0)), float(values.max(initial=1))
    codes = np.zeros(image.grid.shape, np.uint8)
    codes[is_defined] = (1.5 + 254 * (values - low) / (high - low)).astype(np.uint8)
    return _describe_volume(image.grid, "bytes", zlib.compress(codes.tobytes())) | {"range": [low, high]}


def encode_shape(shape: Image | Mesh, omitted: Image | None, max_bytes: float) -> Encoded | None:
    """Return a mask or a mesh, coarsened to at most `max_bytes`, or None if nothing of it remains.

    Its `bounds` are the corners of its box, and its `anchor` is a position near their middle whose slices show it.
    """
    max_bytes = max(max_bytes, MIN_SHAPE_BYTES)
    if isinstance(shape, Mesh):
        return _encode_mesh(shape, omitted, max_bytes)
    mask = _limit_voxel_count(shape, MAX_MASK_VOXELS)
    if omitted:
        mask = crop_mask(mask.array & ~sample_omitted(omitted, mask.grid), mask.grid)
    while mask.array.any():
        padded = mask.pad()
        content = zlib.compress(np.packbits(padded.array, bitorder="little").tobytes(), 4)
        if len(content) <= max_bytes:
            return _describe_volume(padded.grid, "bits", content) | _locate_mask(padded)
        mask = _limit_voxel_count(mask, mask.array.size / 2)
    return None


def _encode_mesh(mesh: Mesh, omitted: Image | None, max_bytes: float) -> Encoded | None:
    """The content is the vertices as uint16 multiples of `step` from the lower bound, and then the cells as int32."""
    cells = mesh.cells
    if omitted and len(cells):
        is_omitted = to_numpy(sample_volume(omitted.to_tensor(), omitted.grid, to_tensor(mesh.vertices))[0]) > 0.5
        cells = cells[~is_omitted[cells].any(1)]
    if not len(cells):
        return None
    corners = mesh.vertices[cells]
    lower, upper = corners.min((0, 1)), corners.max((0, 1))
    step = max(MESH_PRECISION_MM, float((upper - lower).max()) / 65_000)
    while True:
        # Vertices that fall on one lattice point merge, which removes the cells between them.
        lattice = ((corners - lower) / step).round().astype(np.int64)
        keys, indices = np.unique(lattice @ [1, 1 << 16, 1 << 32], return_inverse=True)
        merged = np.sort(indices.reshape(cells.shape), 1)
        merged = np.unique(merged[np.diff(merged).all(1)], axis=0)
        vertices = keys.astype("<u8").view("<u2").reshape(-1, 4)[:, :3]
        deltas = np.diff(merged, axis=0, prepend=0).astype("<i4")
        content = zlib.compress(deltas.tobytes() + vertices.tobytes(), 4)
        if len(content) <= max_bytes:
            sizes = {"cellSize": cells.shape[1], "cellCount": len(merged), "step": step}
            return {"format": "mesh", "data": _to_base64(content), **sizes, **_locate_mesh(corners)}
        step = max(1.5 * step, float((upper - lower).max()) / 300)


def _limit_voxel_count(image: Image, max_voxel_count: float) -> Image:
    subsampled, spacing = image, float(image.grid.spacing.min())
    while subsampled.array.size > max(max_voxel_count, 1):
        spacing *= 1.1
        subsampled = subsample_image(image, spacing)
    return subsampled


def _build_mosaic(codes: np.ndarray) -> tuple[PIL.Image.Image, int]:
    """Return the slices of `codes` (k, j, i) as tiles that share no JPEG block, and the number of tiles in a row."""
    column_count = math.ceil(len(codes) ** 0.5)
    multiples = column_count, JPEG_BLOCK_PIXELS, JPEG_BLOCK_PIXELS
    tiles = np.pad(codes, [(0, -size % step) for size, step in zip(codes.shape, multiples, strict=True)], "edge")
    tiles[len(codes) :] = 0
    rows = tiles.reshape(-1, column_count, *tiles.shape[1:]).swapaxes(1, 2)
    return PIL.Image.fromarray(rows.reshape(-1, column_count * tiles.shape[2])), column_count


def _describe_volume(grid: Grid, data_format: str, content: bytes) -> Encoded:
    to_index = [float(f"{value:.7g}") for value in grid.world_to_index[:3].flat]
    return {"format": data_format, "size": grid.size.tolist(), "toIndex": to_index, "data": _to_base64(content)}


def _locate_mask(mask: Image) -> Encoded:
    anchor = mask.grid.centre
    if not mask.array[tuple(np.array(mask.grid.shape) // 2)]:
        sample = _limit_voxel_count(mask, MAX_ANCHOR_VOXELS)
        sample = sample if sample.array.any() else mask
        anchor = _find_nearest(sample.grid.get_voxel_positions(sample.array), anchor)
    return _describe_location(mask.grid.corners, anchor)


def _locate_mesh(corners: np.ndarray) -> Encoded:
    """`corners` are (cells, vertices of a cell, 3)."""
    points = corners.reshape(-1, 3)
    middle = (points.min(0) + points.max(0)) / 2
    return _describe_location(points, middle if corners.shape[1] == 3 else _find_nearest(points, middle))


def _find_nearest(points: np.ndarray, position: np.ndarray) -> np.ndarray:
    return points[np.linalg.norm(points - position, axis=1).argmin()]


def _describe_location(points: np.ndarray, anchor: np.ndarray) -> Encoded:
    lower, upper, rounded_anchor = np.array([points.min(0), points.max(0), anchor], float).round(2).tolist()
    return {"bounds": [lower, upper], "anchor": rounded_anchor}


def _to_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
