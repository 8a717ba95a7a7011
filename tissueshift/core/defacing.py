"""The region of a scan that report pictures omit, so that they never show a face.

No face is detected. The body's surface is omitted everywhere except at the axial levels that are recognisably a trunk
and in images of one extracted organ. A scan that is not recognised loses some anatomy, but leaks nothing.
"""

import numpy as np
from scipy import ndimage

from tissueshift.core import AIR_HU, CT_BELOW_HU
from tissueshift.core.arrays import to_numpy, to_tensor
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.sampling import resample_volume
from tissueshift.core.transform import Transform
from tissueshift.core.views import subsample_image

SPACING_MM, MAX_GRID_SIZE = 6.0, 128
OPENING_RADIUS_MM = 36.0  # a ball that fits into no nose, lip, ear or chin
SURFACE_DEPTH_MM = 12.0
ANTERIOR_DEPTH_MM = 24.0  # omitted in addition, for the eyes and the teeth
# A trunk's section has a core at this depth that is this wide. A head's is at most 110 mm wide, however it is turned.
TRUNK_DEPTH_MM, MIN_TRUNK_CORE_WIDTH_MM = 54.0, 144.0
SHOULDER_MARGIN_MM = 60.0  # a lowered chin reaches below the top of the shoulders
MAX_BRAIN_ML, MAX_ULTRASOUND_ML = 2000, 300
DEFACING_NOTE = "Above the trunk, the face and the body's surface are omitted (grey)."


def compute_omitted_region(scan: Image) -> Image:
    """Return a coarse image, in the space of `scan`, that exceeds 0.5 wherever a picture could show a face."""
    grid = _make_coarse_grid(scan.grid)
    spacing = float(grid.spacing[0])
    omitted, subsampled = np.zeros(grid.shape, np.float32), _subsample(scan, spacing / 2)
    if _is_extracted_organ(subsampled):
        return Image(omitted, grid)
    body = _segment_body(subsampled, grid)
    is_trunk = _find_trunk_levels(body & to_numpy(scan.grid.contains(grid.points())), spacing)
    if not is_trunk.all() and not body.all():
        core = ndimage.distance_transform_edt(body, spacing) >= OPENING_RADIUS_MM
        core_distance = ndimage.distance_transform_edt(~core, spacing) if core.any() else np.full(grid.shape, np.inf)
        # The grid's j axis points posteriorly, so each voxel also takes the value in front of it.
        anterior_rows = (np.arange(grid.shape[1]) - round(ANTERIOR_DEPTH_MM / spacing)).clip(0)
        core_distance = np.maximum(core_distance, core_distance[:, anterior_rows])
        excess_mm = core_distance - (OPENING_RADIUS_MM - SURFACE_DEPTH_MM)
        omitted[~is_trunk] = (0.5 + excess_mm[~is_trunk] / (4 * spacing)).clip(0, 1)
        # An ear or a nose that the field of view cuts off seems to continue beyond it, and so to belong to the core.
        points = grid.points()
        for offset in to_tensor(SURFACE_DEPTH_MM * np.eye(3)[:2]):
            is_at_edge = to_numpy(scan.grid.contains(points + offset) != scan.grid.contains(points - offset))
            omitted[is_at_edge & ~is_trunk[:, None, None]] = 1
    return Image(omitted, grid)


def compute_warped_omitted_region(scan: Image, transform: Transform, fixed: Grid) -> Image:
    """Return `compute_omitted_region` of the moving `scan` in the fixed space, on a coarse grid that covers `fixed`."""
    region, grid = compute_omitted_region(scan), _make_coarse_grid(fixed)
    return transform.warp(region, grid) if region.array.any() else Image(np.zeros(grid.shape, np.float32), grid)


def _make_coarse_grid(grid: Grid) -> Grid:
    spacing = max(SPACING_MM, float(np.ptp(grid.corners, axis=0).max()) / MAX_GRID_SIZE)
    return Grid.around(grid.corners, spacing, margin=spacing)


def _subsample(scan: Image, spacing: float) -> Image:
    subsampled = subsample_image(scan, spacing)
    return Image(np.nan_to_num(subsampled.array.astype(np.float32)), subsampled.grid)


def _is_extracted_organ(scan: Image) -> bool:
    """Return whether `scan` is 0 around a region smaller than a head, as after skull stripping or in 3D ultrasound."""
    support = scan.array != 0
    border_fraction = max(support.take(end, axis).mean() for axis in range(3) for end in (0, -1))
    # A slab of a head with a masked background is small too, but the field of view cuts through it.
    max_volume_ml = MAX_BRAIN_ML if border_fraction < 0.02 else MAX_ULTRASOUND_ML if border_fraction < 0.3 else 0
    return bool(support.sum() * scan.grid.voxel_volume < 1000 * max_volume_ml)


def _segment_body(scan: Image, grid: Grid) -> np.ndarray:
    """Return the body's mask on the LPS-aligned `grid`, with lungs filled. The scan's edge values extend beyond it."""
    values = to_numpy(resample_volume(scan.to_tensor(), scan.grid, grid)[0])
    low, high = np.percentile(values, (1, 99))
    if low < CT_BELOW_HU:
        return ndimage.binary_fill_holes(values > AIR_HU / 2, ndimage.generate_binary_structure(2, 1)[None])
    tissue = values > low + 0.12 * (high - low)
    if tissue.mean() > 0.9:
        # The background is as bright as tissue, as in MP2RAGE, so the surface is unknown. Keep the centre only.
        offsets = to_numpy(scan.grid.to_index(grid.points())) / scan.grid.size - 0.5
        return np.linalg.norm(offsets, axis=-1) < 0.36
    # In MR, dark bone and fat connect the lungs to the outside, so fill what has tissue on all four sides.
    counts = [(tissue.cumsum(axis), tissue.sum(axis, keepdims=True)) for axis in (1, 2)]
    return np.logical_and(*((before > 0) & (before - tissue < total) for before, total in counts))


def _find_trunk_levels(body: np.ndarray, spacing: float) -> np.ndarray:
    """Return which axial slices of `body` (k, j, i), with voxels of `spacing` mm, lie well within a trunk."""
    cores = (ndimage.distance_transform_edt(section, spacing) >= TRUNK_DEPTH_MM for section in body)
    levels = np.flatnonzero([core.any(0).sum() * spacing >= MIN_TRUNK_CORE_WIDTH_MM for core in cores])
    is_trunk = np.zeros(len(body), bool)
    if len(levels):
        # The margin is needed only where the scan continues upwards, far enough to include a face.
        margin = round(SHOULDER_MARGIN_MM / spacing)
        ends_in_trunk = not body[levels[-1] + margin // 2 :].any()
        is_trunk[: len(body) if ends_in_trunk else max(levels[-1] - margin, 0)] = True
    return is_trunk
