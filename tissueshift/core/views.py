"""Axial, coronal and sagittal sections side by side, in radiological orientation."""

import numpy as np
from scipy import ndimage

from tissueshift.core import CT_BELOW_HU, CT_DISPLAY_HU
from tissueshift.core.affine import make_affine
from tissueshift.core.arrays import to_numpy, to_tensor
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.mesh import Mesh
from tissueshift.core.ragged import enumerate_repeats
from tissueshift.core.sampling import resample_volume
from tissueshift.core.segmentation import Colour
from tissueshift.core.transform import Transform

VIEW_PIXELS = 320
SLAB_HALF_WIDTH_MM = 2.0  # lines and points this near to a plane are drawn in it
OMITTED_COLOUR = (0.16, 0.17, 0.2)
# For each view, the LPS directions of rightwards and downwards, and the letters at its left and top.
VIEW_AXES = (((1, 0, 0), (0, 1, 0), "R", "A"), ((1, 0, 0), (0, 0, -1), "R", "S"), ((0, 1, 0), (0, 0, -1), "A", "S"))


class OrthogonalViews:
    """Three planes through `focus` (3,) that frame the points `region` (n, 3), both in LPS mm.

    Arrays are (rows, columns) or, for colours from 0 to 1, (rows, columns, 3).
    """

    def __init__(self, region: np.ndarray, focus: np.ndarray) -> None:
        centre, spacing = (region.min(0) + region.max(0)) / 2, 1.04 * np.ptp(region, axis=0).max() / VIEW_PIXELS
        self.planes = []
        for right, down, *_ in VIEW_AXES:
            normal = np.cross(right, down)
            pose = make_affine(np.column_stack([right, down, normal]), centre + normal * ((focus - centre) @ normal))
            self.planes.append(Grid.from_centre(0, (VIEW_PIXELS, VIEW_PIXELS, 1), spacing).apply_affine(pose))

    def sample_image(self, image: Image, transform: Transform | None = None) -> np.ndarray:
        """Return the values of `image`, warped by `transform` if there is one."""
        if transform:
            float_image = Image(np.nan_to_num(image.array.astype(np.float32), copy=False), image.grid)
            return np.hstack([transform.warp(float_image, plane).array[0] for plane in self.planes])
        sections = []
        for plane in self.planes:
            part = crop_image(image, plane.corners)
            values = np.nan_to_num(part.array.astype(np.float32), copy=False)
            section = resample_volume(to_tensor(values)[None], part.grid, plane, antialias=False)[0]
            is_inside = image.grid.contains(plane.points())
            sections.append(to_numpy(section.masked_fill_(~is_inside, min(float(values.min()), 0)))[0])
        return np.hstack(sections)

    def render_greyscale(self, image: Image, transform: Transform | None = None) -> np.ndarray:
        """Return the colours of a scan, in a soft-tissue window for a CT and otherwise in a percentile window."""
        low, high, _ = compute_display_window(image)
        return ((self.sample_image(image, transform) - low) / (high - low)).clip(0, 1)[..., None].repeat(3, -1)

    def find_omitted_pixels(self, region: Image | None) -> np.ndarray:
        """Return the pixels at which `region`, from `compute_omitted_region`, exceeds 0.5; none if it is None."""
        if region and region.array.max() > 0.5:
            return self.sample_image(region) > 0.5
        return np.zeros((VIEW_PIXELS, 3 * VIEW_PIXELS), bool)

    def draw_shape(self, colours: np.ndarray, shape: Image | Mesh, colour: Colour) -> None:
        """Draw the mask or the mesh `shape` into `colours`, in place."""
        if isinstance(shape, Mesh):
            self.draw_mesh(colours, shape, colour)
        else:
            self.draw_outline(colours, shape, colour)

    def draw_outline(self, colours: np.ndarray, mask: Image, colour: Colour) -> None:
        """Draw the boundary of `mask` into `colours`, in place, with one pixel on each side of it."""
        padded_corners = mask.grid.window((-1,) * 3, mask.grid.size + 1).corners
        for index, plane in enumerate(self.planes):
            corners = plane.to_index(padded_corners)
            start = np.floor(corners.min(0)).clip(0).astype(int)
            stop = np.minimum(np.ceil(corners.max(0)) + 1, plane.size).astype(int)
            if (start < stop).all():
                window = plane.window(start, stop)
                part = crop_image(mask, window.corners).pad()
                values = resample_volume(part.to_tensor(), part.grid, window, antialias=False)
                padded = np.pad(to_numpy(values[0, 0] > 0.5), 1, "edge")
                neighbours = np.stack([padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]])
                view = colours[start[1] : stop[1], index * VIEW_PIXELS + start[0] : index * VIEW_PIXELS + stop[0]]
                view[np.nonzero((neighbours != padded[1:-1, 1:-1]).any(0))] = colour

    def draw_mesh(self, colours: np.ndarray, mesh: Mesh, colour: Colour) -> None:
        """Draw into `colours`, in place, each plane's section of the surface `mesh`, or its nearby lines or points."""
        cell_size = mesh.cells.shape[1]
        for index, plane in enumerate(self.planes):
            vertices, half_width = (
                plane.to_index(mesh.vertices),
                (cell_size < 3) * SLAB_HALF_WIDTH_MM / plane.spacing[2],
            )
            depths = vertices[mesh.cells, 2]
            corners = vertices[mesh.cells[(depths.min(1) <= half_width) & (depths.max(1) > -half_width)]]
            points = corners[:, 0] if cell_size == 1 else sample_pixels(_intersect_plane(corners), VIEW_PIXELS)[0]
            columns, rows = points[abs(points[:, 2]) <= half_width + 1e-3, :2].round().astype(int).T
            is_inside = (np.minimum(rows, columns) >= 0) & (np.maximum(rows, columns) < VIEW_PIXELS)
            is_drawn = np.zeros((VIEW_PIXELS, VIEW_PIXELS), bool)
            is_drawn[rows[is_inside], columns[is_inside]] = True
            if cell_size == 1:
                is_drawn = ndimage.binary_dilation(is_drawn, iterations=3)
            colours[:, index * VIEW_PIXELS : (index + 1) * VIEW_PIXELS][is_drawn] = colour

    def project_points(self, points: np.ndarray) -> list[np.ndarray]:
        """Return, for each view, the LPS `points` (n, 3) as column, row and depth away from the viewer."""
        return [plane.to_index(points) + np.array([n * VIEW_PIXELS, 0, 0]) for n, plane in enumerate(self.planes)]


def find_window(grid: Grid, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and stop (i, j, k) of the non-empty box of `grid` around `points` (n, 3), in LPS mm."""
    indices = grid.to_index(points)
    start = np.floor(indices.min(0)).clip(0, grid.size - 1).astype(int)
    return start, np.ceil(indices.max(0) + 1).clip(start + 1, grid.size).astype(int)


def crop_image(image: Image, points: np.ndarray) -> Image:
    """Return a view of the box of `image` around `points` (n, 3), in LPS mm."""
    start, stop = find_window(image.grid, points)
    return Image(image.array[tuple(map(slice, start[::-1], stop[::-1]))], image.grid.window(start, stop))


def subsample_image(image: Image, spacing: float) -> Image:
    """Return a view of every n-th voxel along each axis of `image`, with voxels of at most `spacing` mm if possible."""
    steps = (spacing / image.grid.spacing).astype(int).clip(1)
    array = image.array[:: steps[2], :: steps[1], :: steps[0]]
    return Image(array, Grid(array.shape, image.grid.index_to_world @ make_affine(np.diag(steps))))


def compute_display_window(image: Image) -> tuple[float, float, bool]:
    """Return the values shown as black and white, and whether `image` is a CT, which gets a soft-tissue window."""
    stride = 1 + 2 * (image.array.size // 200_000)
    sample = image.array.flat[::stride].astype(float)
    sample = sample[np.isfinite(sample)]
    low, high, maximum = np.percentile(sample if len(sample) else [0], (0.5, 99.5, 100)).tolist()
    if low < CT_BELOW_HU:
        return *CT_DISPLAY_HU, True
    return low, next(value for value in (high, maximum, low + abs(low) + 1) if value > low), False


def sample_pixels(segments: np.ndarray, view_pixels: int) -> tuple[np.ndarray, np.ndarray]:
    """Return points (n, 3) at most a pixel apart along `segments` (m, 2, 3), and the segment index (n,) of each.

    Coordinates are column, row and depth in pixels. A segment far longer than `view_pixels` is sampled more coarsely.
    """
    vectors = segments[:, 1] - segments[:, 0]
    counts = np.ceil(abs(vectors).max(1)).clip(1, 4 * view_pixels).astype(int) + 1
    indices, ranks = enumerate_repeats(counts)
    return segments[indices, 0] + (ranks / (counts - 1)[indices])[:, None] * vectors[indices], indices


def omit_pixels(colours: np.ndarray, is_omitted: np.ndarray) -> np.ndarray:
    """Return `colours` (rows, columns, 3) with a uniform grey wherever `is_omitted` (rows, columns) is true."""
    return np.where(is_omitted[..., None], OMITTED_COLOUR, colours)


def fuse_colours(fixed: np.ndarray, moving: np.ndarray) -> np.ndarray:
    """Return the greyscale colours `fixed` in green and `moving` in magenta."""
    return np.where([False, True, False], fixed, moving)


def build_checkerboard(fixed: np.ndarray, moving: np.ndarray) -> np.ndarray:
    """Return the colours `fixed` and `moving` in alternating squares."""
    rows, columns = np.indices((*fixed.shape[:2], 1))[:2] // (VIEW_PIXELS // 8)
    return np.where((rows + columns) % 2, fixed, moving)


def _intersect_plane(corners: np.ndarray) -> np.ndarray:
    """Return the segments (m, 2, 3) in which triangles (m, 3, 3) cross depth 0. Line segments are returned as given."""
    if corners.shape[1] == 2:
        return corners
    following = np.roll(corners, 1, axis=1)
    is_crossing = (corners[..., 2] > 0) != (following[..., 2] > 0)
    starts, ends = corners[is_crossing], following[is_crossing]
    return (starts + starts[:, 2:] / (starts[:, 2:] - ends[:, 2:]) * (ends - starts)).reshape(-1, 2, 3)
