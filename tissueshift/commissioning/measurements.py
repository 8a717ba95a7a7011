"""The tolerances, and the comparison of a result with the truth. Points are arrays (n, 3) in LPS mm."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from tissueshift.commissioning.files import list_voxel_centres
from tissueshift.commissioning.scans import PhantomScan
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.metrics import compute_dice, compute_point_distances
from tissueshift.core.segmentation import Segmentation
from tissueshift.core.transform import Transform

# Brock et al., Med Phys 44(7), e43-e76 (2017). Its other tolerances are the voxel size, or half of it.
TG132 = "TG-132"
ERROR_LIMIT_MM, MAX_ERROR_LIMIT_MM, MIN_PERCENT_WITHIN_LIMIT, MIN_DICE = 2.0, 5.0, 95.0, 0.8
# TG-132 has no test of these quantities, so the limit is TissueShift's own claim, or TG-132's for a similar quantity.
OWN, AFTER_TG132 = "TissueShift", "after TG-132"
ROUNDING_MM, MIN_READ_DICE, MAX_DOSE_ERROR_PERCENT, MIN_COVERAGE_PERCENT = 0.01, 0.99, 1.0, 95.0
AXIS_NAMES = ("LR", "AP", "SI")
_JACOBIAN_STEP_MM, _COMPARED_VOXEL_COUNT = 0.5, 10_000

type Masks = Mapping[str, np.ndarray]  # boolean (k, j, i), by structure name


@dataclass(frozen=True)
class Measurement:
    """One quantity beside its tolerance."""

    name: str
    value: float
    bound: Literal["minimum", "maximum"]
    limit: float  # inclusive
    unit: str = "mm"
    source: str = TG132  # of the limit
    detail: str = ""  # such as the structure that the value belongs to

    @property
    def excess(self) -> float:
        """How far the value is beyond the limit: negative if it is within, and infinite if it is not a number."""
        excess = self.value - self.limit if self.bound == "maximum" else self.limit - self.value
        return math.inf if math.isnan(excess) else excess

    @property
    def is_passed(self) -> bool:
        return self.excess <= 0


def select_worst(measurements: Iterable[Measurement]) -> list[Measurement]:
    """Return, for each name among `measurements`, the one that is nearest to its limit or farthest beyond it."""
    worst: dict[str, Measurement] = {}
    for measurement in measurements:
        if measurement.name not in worst or measurement.excess > worst[measurement.name].excess:
            worst[measurement.name] = measurement
    return list(worst.values())


def add_detail(measurements: Iterable[Measurement], detail: str) -> list[Measurement]:
    """Return `measurements` with `detail` before their own."""
    return [replace(item, detail=", ".join(filter(None, [detail, item.detail]))) for item in measurements]


@dataclass(frozen=True, eq=False)
class ScanPair:
    """Two scans of one phantom. Each method measures a transform or a file that leads from `fixed` to `moving`."""

    fixed: PhantomScan
    moving: PhantomScan

    @property
    def voxel_size_mm(self) -> np.ndarray:
        """The larger voxel size (3,) of the two scans along L, P and S."""
        return np.maximum(self.fixed.spacing_mm, self.moving.spacing_mm)

    @property
    def voxel_limit_mm(self) -> float:
        """TG-132's "maximum voxel dimension"."""
        return float(self.voxel_size_mm.max())

    @cached_property
    def samples(self) -> tuple[np.ndarray, np.ndarray]:
        """The nodes of `fixed.sample_grid` that are in the phantom and in both scans, and their true images."""
        points = list_voxel_centres(self.fixed.sample_grid).astype(float)
        expected = self.fixed.map_points(points, self.moving)
        is_inside = self.fixed.phantom.body.compute_depth(self.fixed.pose.to_phantom(points.T)) > 0
        is_inside &= self.fixed.contains(points) & self.moving.contains(expected)
        return points[is_inside], expected[is_inside]

    def compute_errors(self, transform: Transform) -> np.ndarray:
        """Return the error (n,) of `transform` in mm at each of `samples`."""
        points, expected = self.samples
        return compute_point_distances(transform.to_moving(points), expected)

    def measure_rigid_error(self, transform: Transform) -> Iterator[Measurement]:
        """The error anywhere in the phantom includes that of the rotation, which is largest at the surface."""
        points, expected = self.samples
        errors_mm = abs(transform.to_moving(points) - expected).max(0)
        for axis, error_mm, size_mm in zip(AXIS_NAMES, errors_mm, self.voxel_size_mm, strict=True):
            yield Measurement(f"Largest {axis} error in the phantom", error_mm, "maximum", size_mm / 2)

    def measure_field_error(self, transform: Transform) -> Iterator[Measurement]:
        errors_mm = self.compute_errors(transform)
        percent, name = 100 * (errors_mm <= ERROR_LIMIT_MM).mean(), f"Phantom voxels within {ERROR_LIMIT_MM:g} mm"
        yield Measurement(name, percent, "minimum", MIN_PERCENT_WITHIN_LIMIT, "%")
        yield Measurement("Largest error in the phantom", errors_mm.max(), "maximum", MAX_ERROR_LIMIT_MM)

    def measure_landmark_error(self, transform: Transform) -> Measurement:
        errors_mm = compute_point_distances(transform.to_moving(self.fixed.landmarks), self.moving.landmarks)
        return Measurement("Target registration error, mean", errors_mm.mean(), "maximum", self.voxel_limit_mm)

    def measure_folding(self, transform: Transform) -> Measurement:
        determinants = compute_jacobians(transform, self.samples[0])
        return Measurement("Smallest Jacobian determinant", determinants.min(), "minimum", 0, "")

    def measure_consistency(self, transform: Transform, reverse: Transform) -> Measurement:
        """`reverse` is a separate registration of the same scans, from `moving` to `fixed`."""
        points = self.samples[0]
        errors_mm = compute_point_distances(reverse.to_moving(transform.to_moving(points)), points)
        name = "Consistency of the two directions, 95th percentile"
        return Measurement(name, float(np.percentile(errors_mm, 95)), "maximum", self.voxel_limit_mm)

    def measure_coverage(self, transform: Transform, radii: Image) -> Measurement:
        """`radii` is the result's map of the 95% radius in mm."""
        radii_mm = interpolate_image(radii, self.samples[0])
        percent = 100 * (self.compute_errors(transform) <= radii_mm).mean()
        detail = f"median radius {np.median(radii_mm):.1f} mm"
        return Measurement("Errors within the 95% radius", percent, "minimum", MIN_COVERAGE_PERCENT, "%", OWN, detail)

    def measure_contours(self, masks: Masks, expected: Masks, grid: Grid, kind: str) -> Iterator[Measurement]:
        """Compare `masks` on `grid` with each of `expected`. `kind` starts the names of the measurements."""
        for name, truth in expected.items():
            mask = masks.get(name, np.zeros_like(truth))
            distance_mm = compute_mean_surface_distance(mask, truth, grid)
            yield Measurement(f"{kind}: Dice", compute_dice(mask, truth), "minimum", MIN_DICE, "", detail=name)
            yield Measurement(
                f"{kind}: mean distance to agreement", distance_mm, "maximum", self.voxel_limit_mm, detail=name
            )


def measure_image_transfer(image: Image, written: Image) -> Measurement:
    """Compare `image`, as a job read it, with a sample of the `written` voxels, by their positions and values."""
    indices = np.random.default_rng(0).integers(written.grid.size, size=(_COMPARED_VOXEL_COUNT, 3))
    positions = written.grid.to_world(indices.astype(float))
    nearest = image.grid.to_index(positions).round().clip(0, image.grid.size - 1)
    is_different = compute_point_distances(image.grid.to_world(nearest), positions) > ROUNDING_MM
    is_different |= image.array[*nearest.astype(int).T[::-1]] != written.array[*indices.T[::-1]]
    return Measurement("Import: voxels with another value or position", 100 * is_different.mean(), "maximum", 0, "%")


def convert_to_masks(contours: Segmentation) -> Masks:
    """Return each of `contours` on the whole of its grid."""
    return {segment.name: segment.to_array(contours.grid) for segment in contours.segments}


def compute_jacobians(transform: Transform, points: np.ndarray) -> np.ndarray:
    """Return the ratio (n,) of moving volume to fixed volume at the fixed `points`, by finite differences."""
    origins = transform.to_moving(points)
    columns = [transform.to_moving(points + step) - origins for step in _JACOBIAN_STEP_MM * np.eye(3)]
    return (np.cross(columns[0], columns[1]) * columns[2]).sum(1) / _JACOBIAN_STEP_MM**3


def compute_mean_surface_distance(first: np.ndarray, second: np.ndarray, grid: Grid) -> float:
    """Return the mean distance in mm from each surface voxel of two masks on `grid` to the other's surface."""
    if not (first.any() and second.any()):
        return math.inf
    (window,) = ndimage.find_objects((first | second).view(np.uint8))
    surfaces = [
        np.argwhere(mask & ~ndimage.binary_erosion(mask)) * grid.spacing[::-1]
        for mask in (first[window], second[window])
    ]
    return float(np.hstack([KDTree(target).query(source)[0] for source, target in (surfaces, surfaces[::-1])]).mean())


def interpolate_image(image: Image, points: np.ndarray) -> np.ndarray:
    """Return the linearly interpolated values (n,) of `image` at `points`, or zero outside it."""
    indices = image.grid.to_index(points).T[::-1]
    return ndimage.map_coordinates(image.array, indices, float, order=1, mode="grid-constant")
