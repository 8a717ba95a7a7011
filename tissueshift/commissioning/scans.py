"""Scans of a phantom: their voxels, their true masks and their true contours."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonDataModel import vtkImageData
from vtkmodules.vtkFiltersCore import vtkFlyingEdges2D, vtkStripper

from tissueshift.commissioning.deformations import PhantomPose
from tissueshift.commissioning.phantoms import AIR, Phantom
from tissueshift.commissioning.shapes import Shape, Vector
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image

CT_NOISE_HU, MR_NOISE = 12.0, 14.0
SAMPLE_SPACING_MM = 4.0
# The signs of the row, column and slice directions in LPS, by Patient Position.
AXIS_SIGNS = {"HFS": (1, 1, 1), "FFS": (-1, 1, -1), "HFP": (-1, -1, 1), "FFP": (1, -1, -1)}
_TEXTURE_WAVE_COUNT, _TEXTURE_WAVE_NUMBER = 6, 0.2  # radians per mm along each axis

type _Depths = tuple[str, tuple[slice, ...], np.ndarray]


@dataclass(frozen=True, eq=False)
class PhantomScan:
    """One CT or MR of a phantom."""

    name: str  # its directory, within that of the phantom
    phantom: Phantom
    modality: str  # "CT" or "MR"
    spacing_mm: Vector
    extent_mm: Vector
    pose: PhantomPose = field(default_factory=PhantomPose)
    patient_position: str = "HFS"
    centre_mm: Vector = (0, 0, 0)  # of the field of view

    @cached_property
    def grid(self) -> Grid:
        steps = np.multiply(self.spacing_mm, AXIS_SIGNS[self.patient_position])
        return Grid.from_centre(self.centre_mm, np.round(np.divide(self.extent_mm, self.spacing_mm)), steps)

    @cached_property
    def sample_grid(self) -> Grid:
        """The points at which the true displacement is stored and a result is compared with it."""
        return Grid.around(self.grid.corners, SAMPLE_SPACING_MM)

    @property
    def label(self) -> str:
        """The series description."""
        return self.name.replace("/", "_")

    @cached_property
    def landmarks(self) -> np.ndarray:
        """The phantom's landmarks (n, 3) in this scan, in LPS mm."""
        return self.pose.to_scan(self.phantom.landmarks.T).T

    def map_points(self, points: np.ndarray, other: "PhantomScan") -> np.ndarray:
        """Return the true positions (n, 3) in `other` of `points` (n, 3) of this scan, in LPS mm."""
        return other.pose.to_scan(self.pose.to_phantom(points.T)).T

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Return whether each of `points` (n, 3), in LPS mm, is in the field of view."""
        return (abs(self.grid.to_index(points) - (self.grid.size - 1) / 2) <= self.grid.size / 2).all(1)

    def render_image(self) -> Image:
        """Return the int16 voxels, with partial volume and noise; an MR also has a bias field."""
        positions = compute_voxel_centres(self.grid)
        points, is_ct = self.pose.to_phantom(positions), self.modality == "CT"
        edge_width_mm, find_window = max(self.spacing_mm), _create_window_finder(points)
        values = np.zeros(self.grid.shape, np.float32)  # the MR signal, or the HU above air
        for shape, material in self.phantom.parts:
            window = find_window(shape, edge_width_mm)
            fractions = (0.5 + shape.compute_depth(points[:, *window]) / edge_width_mm).clip(0, 1)
            value = material.hounsfield - AIR.hounsfield if is_ct else material.mr_signal
            values[window] += fractions * (value - values[window])
        if self.phantom.texture_fraction:
            values *= 1 + self.phantom.texture_fraction * _compute_texture(points)
        random = np.random.default_rng(zlib.crc32(self.name.encode()))
        noise = random.standard_normal(values.shape, np.float32)
        if is_ct:
            values += AIR.hounsfield + CT_NOISE_HU * noise
        else:
            values *= 1 + 0.15 * np.sin((positions[0] - positions[1]) / 120)
            values = np.hypot(values + MR_NOISE * noise, MR_NOISE * random.standard_normal(values.shape, np.float32))
        return Image(values.round().clip(min=-1024).astype(np.int16), self.grid)

    def compute_masks(self, grid: Grid) -> dict[str, np.ndarray]:
        """Return the voxels (k, j, i) of `grid`, in this scan's frame, whose centres are in each structure."""
        masks = {name: np.zeros(grid.shape, bool) for name in self.phantom.structures}
        for name, window, depths in self._depths if grid.matches(self.grid) else self._compute_depths(grid):
            masks[name][window] = depths > 0
        return masks

    def trace_contours(self) -> dict[str, list[np.ndarray]]:
        """Return each structure's polygons (n, 3) in LPS mm, on the slices of this scan."""
        contours = {}
        for name, window, depths in self._depths:
            start = np.array([part.start for part in window[::-1]])
            loops = (np.add(loop, (0, 0, k)) for k, plane in enumerate(depths) for loop in _trace_zero_level(plane))
            contours[name] = [self.grid.to_world(start + loop) for loop in loops]
        return contours

    @cached_property
    def _depths(self) -> list[_Depths]:
        return list(self._compute_depths(self.grid))

    def _compute_depths(self, grid: Grid) -> Iterator[_Depths]:
        """Yield each structure's name, the array slices of `grid` around it, and its depth there."""
        points = self.pose.to_phantom(compute_voxel_centres(grid))
        find_window = _create_window_finder(points)
        for name, shape in self.phantom.structures.items():
            window = find_window(shape, 3 * grid.spacing.max())
            yield name, window, shape.compute_depth(points[:, *window])


def compute_voxel_centres(grid: Grid) -> np.ndarray:
    """Return the centres (3, k, j, i) of the voxels of `grid` in LPS mm, as float32."""
    k, j, i = np.indices(grid.shape, np.float32, sparse=True)
    return np.stack([row[0] * i + row[1] * j + row[3] + row[2] * k for row in grid.index_to_world[:3].tolist()])


def _create_window_finder(points: np.ndarray) -> Callable[[Shape, float], tuple[slice, ...]]:
    """Return a function from a shape and a margin in mm to the array slices of the `points` (3, k, j, i) near it."""
    ranges = [(points.min(axes).T, points.max(axes).T) for axes in ((2, 3), (1, 3), (1, 2))]

    def find_window(shape: Shape, margin_mm: float) -> tuple[slice, ...]:
        bounds = shape.compute_bounds() + margin_mm * np.array([[-1], [1]])
        overlaps = (np.flatnonzero(((upper >= bounds[0]) & (lower <= bounds[1])).all(1)) for lower, upper in ranges)
        return tuple(slice(indices[0], indices[-1] + 1) if len(indices) else slice(0, 0) for indices in overlaps)

    return find_window


def _trace_zero_level(plane: np.ndarray) -> list[np.ndarray]:
    """Return the loops (n, 3), as indices (i, j, 0), on which `plane` (j, i) is zero. Its border must be negative."""
    if plane.max() <= 0:
        return []
    image, contour_filter, stripper = vtkImageData(), vtkFlyingEdges2D(), vtkStripper()
    image.SetDimensions(*plane.shape[::-1], 1)
    image.GetPointData().SetScalars(numpy_to_vtk(plane.ravel(), deep=True))
    contour_filter.SetInputData(image)
    contour_filter.SetValue(0, 0)
    stripper.SetInputConnection(contour_filter.GetOutputPort())
    stripper.Update()
    vertices, lines = vtk_to_numpy(stripper.GetOutput().GetPoints().GetData()), stripper.GetOutput().GetLines()
    loops = np.split(vtk_to_numpy(lines.GetConnectivityArray()), vtk_to_numpy(lines.GetOffsetsArray())[1:-1])
    return [vertices[loop[:-1]] for loop in loops]


def _compute_texture(points: np.ndarray) -> np.ndarray:
    """Return a sum of plane waves with unit variance at `points` (3, ...) of the phantom at rest."""
    waves = np.random.default_rng(0).normal(0, _TEXTURE_WAVE_NUMBER, (_TEXTURE_WAVE_COUNT, 3)).astype(points.dtype)
    return np.sin(np.tensordot(waves, points, 1)).sum(0) * (2 / _TEXTURE_WAVE_COUNT) ** 0.5
