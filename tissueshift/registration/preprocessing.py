"""Preparation of an image for registration: validation, removal of NaNs and padding, downsampling and body extent."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from tissueshift.core import AIR_HU, CT_BELOW_HU
from tissueshift.core.affine import apply_affine, make_affine
from tissueshift.core.arrays import Device, to_numpy, to_tensor
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.sampling import resample_volume, split_into_slabs
from tissueshift.registration.lungs import MASK_SPACING_MM, WINDOW_HU, isolate_lungs, segment_lungs
from tissueshift.registration.padding import Padding, remove_padding

SOFT_TISSUE_HU = (-160.0, 200.0)
NOISE_FLOOR = 0.06  # as a fraction of the tissue intensity of an MR
MIN_AXIS_VOXELS = 4
MAX_IMAGE_VOXELS = 4_000_000  # a larger image is binned to this size once, and all levels start from the result
MIN_EXTENT_MM, MAX_EXTENT_MM = 10, 2500
OVERLAP_MARGIN_MM = 15.0
LUNG_MARGIN_MM = 20.0
MAX_ROI_REFINEMENT = 2  # a region of interest is sampled at most this many times as finely as the whole image
MAX_LUNG_SPACING_MM = 4.5  # coarser voxels do not resolve the pleura from the ribs


@dataclass(eq=False)
class PreprocessedImage:
    """An image on a torch device, with cached downsampled versions."""

    volume: torch.Tensor  # (1, k, j, i), finite, in the image's intensity units
    grid: Grid
    _pyramid: dict[float, tuple[torch.Tensor, Grid]] = field(default_factory=dict)  # by spacing in mm
    # Maps points (..., 3) in LPS mm to whether the similarity metric uses them.
    is_valid: Callable[[torch.Tensor], torch.Tensor] | None = None
    padding: Padding | None = None
    source: Image | None = None  # the original, if `volume` has a lower resolution
    support: tuple[torch.Tensor, Grid] | None = None  # the mask (1, k, j, i) of an isolated organ, and its grid
    whole: PreprocessedImage | None = None  # the original, if `body_points` are restricted to a region of interest

    @classmethod
    def from_image(cls, image: Image, label: str, device: Device) -> PreprocessedImage:
        """Validate `image` and move it to `device`. `label`, such as "The fixed image", names it in an `InputError`."""
        if min(image.grid.shape) < MIN_AXIS_VOXELS:
            size = " x ".join(map(str, image.grid.size))
            raise InputError(f"{label} has {size} voxels; give a 3D volume with at least {MIN_AXIS_VOXELS} per axis.")
        extent = image.grid.size * image.grid.spacing
        if extent.min() < MIN_EXTENT_MM or extent.max() > MAX_EXTENT_MM:
            size = " x ".join(f"{side:.3g}" for side in extent)
            raise InputError(
                f"{label} measures {size} mm, but each side must be from {MIN_EXTENT_MM} to {MAX_EXTENT_MM} mm; "
                "check its voxel size."
            )
        filter_background = make_background_filter(image, label)
        spacing = _find_min_spacing(lambda size: _make_binned_grid(image.grid, size), image.grid, MAX_IMAGE_VOXELS)
        volume, grid = _bin_image(image, spacing, device, filter_background)
        filled, padding = remove_padding(volume, grid)
        source = None if grid.shape == image.grid.shape else image
        preprocessed = cls(filled, grid, padding=padding, source=source)
        if padding:
            preprocessed.is_valid = padding.has_data
            preprocessed.body_points = cls(volume, grid).body_points
        return preprocessed

    def contains(self, points: torch.Tensor) -> torch.Tensor:
        """Return whether each of `points` (..., 3), in LPS mm, is inside the image and valid."""
        return self.grid.contains(points) & self.is_valid(points) if self.is_valid else self.grid.contains(points)

    @cached_property
    def is_ct(self) -> bool:
        """Whether the background is far below zero, which is the case only in Hounsfield units."""
        return bool(self.volume.min() < CT_BELOW_HU)

    @cached_property
    def soft_tissue(self) -> PreprocessedImage:
        """The image scaled from 0 to about 1, and windowed so that organ boundaries are its strongest edges."""
        if self.is_ct:
            low, high = SOFT_TISSUE_HU
            return PreprocessedImage(self.volume.clamp(low, high).sub_(low).div_(high - low), self.grid)
        volume = self.volume - self.volume.min()
        tissue_intensity = volume.square().mean() / volume.mean()  # weighted by intensity, to exclude the background
        # Scanners zero the noise far from the body. Without the floor, the edge of that region would resemble skin.
        return PreprocessedImage(volume.div_(2 * tissue_intensity).clamp_(min=NOISE_FLOOR / 2).sqrt_(), self.grid)

    @cached_property
    def tissue_and_lung(self) -> PreprocessedImage:
        """A CT scaled from 0 to 1.6, with the contrast of `soft_tissue` and that of the vessels in the lungs."""
        aeration = self.volume.clamp(WINDOW_HU[0], SOFT_TISSUE_HU[0]).sub_(WINDOW_HU[0])
        aeration.div_(SOFT_TISSUE_HU[0] - WINDOW_HU[0]).sqrt_()
        return PreprocessedImage(aeration.add_(self.soft_tissue.volume, alpha=0.6), self.grid)

    @cached_property
    def body_points(self) -> np.ndarray:
        """The points (n, 3), in LPS mm, of a coarse lattice at which the image is brighter than its background."""
        volume, grid = self.downsample(self._body_spacing_mm)
        return to_numpy(grid.points(volume.device)[volume[0] > self.body_threshold])

    @cached_property
    def body_threshold(self) -> float:
        """The intensity above which a voxel counts as body: halfway from the background to the mean."""
        volume, _ = self.downsample(self._body_spacing_mm)
        return float(volume.min() + volume.mean()) / 2

    @cached_property
    def lungs(self) -> PreprocessedImage | None:
        """The lungs alone, at the resolution of the original image. None unless this is a CT that resolves them."""
        if not self.is_ct or np.median((self.source or self).grid.spacing) > MAX_LUNG_SPACING_MM:
            return None
        mask_grid, device = self.make_working_grid(MASK_SPACING_MM), self.volume.device
        mask = segment_lungs(
            resample_volume(self.volume, self.grid, mask_grid), mask_grid, self.contains(mask_grid.points(device))
        )
        if mask is None:
            return None
        points = 2 * np.argwhere(to_numpy(mask[0, ::2, ::2, ::2]))[:, ::-1]
        body_points, image = mask_grid.to_world(points), self
        if self.source:
            box = Grid.around(body_points, 1.0, LUNG_MARGIN_MM)
            indices, size = self.source.grid.to_index(box.corners), self.source.grid.size
            start, stop = indices.min(0).clip(0).astype(int), np.minimum(indices.max(0) + 2, size).astype(int)
            array = self.source.array[start[2] : stop[2], start[1] : stop[1], start[0] : stop[0]]
            image = self.from_image(Image(array, self.source.grid.window(start, stop)), "The CT", device)
        volume = isolate_lungs(image.volume, image.grid, mask, mask_grid)
        lungs = PreprocessedImage(volume, image.grid, is_valid=self.is_valid, support=(mask, mask_grid))
        lungs.body_points = body_points
        return lungs

    def downsample(self, spacing: float) -> tuple[torch.Tensor, Grid]:
        """Return the volume (1, k, j, i) averaged to voxels of at least `spacing` mm on the same axes, and its grid."""
        if spacing not in self._pyramid:
            grid = self.grid.with_min_spacing(spacing)
            self._pyramid[spacing] = resample_volume(self.volume, self.grid, grid), grid
        return self._pyramid[spacing]

    def restrict_to(self, other: PreprocessedImage, matrix: np.ndarray) -> PreprocessedImage:
        """Return this image with only those `body_points` that `matrix` (4x4) maps into `other` or near it."""
        if other.whole:
            restricted = self._with_body_points(apply_affine(np.linalg.inv(matrix), other.body_points))
            restricted.whole = self
            return restricted
        field_of_view = other.grid.apply_affine(np.linalg.inv(matrix))
        margin = np.ceil(OVERLAP_MARGIN_MM / field_of_view.spacing)
        is_inside = field_of_view.window(-margin, field_of_view.size + margin).contains(to_tensor(self.body_points))
        if is_inside.all() or not is_inside.any():
            return self
        return self._with_body_points(self.body_points[to_numpy(is_inside)])

    def rotate_coarsely(self, rotation: np.ndarray, spacing: float) -> PreprocessedImage:
        """Return `soft_tissue` at `spacing` mm, moved by `rotation` (4x4), for a search over translations."""
        volume, grid = self.soft_tissue.downsample(spacing)
        grid = grid.apply_affine(rotation)
        rotated = PreprocessedImage(volume, grid, {spacing: (volume, grid)})
        rotated.soft_tissue, rotated.body_points = rotated, apply_affine(rotation, self.body_points)
        return rotated

    def make_working_grid(self, spacing: float) -> Grid:
        """Return a grid along the LPS axes around the body, no finer than `spacing` mm or than the image itself."""
        native_spacing = np.linalg.norm(self.grid.index_to_world[:3, :3], axis=1)
        grid = Grid.around(self.grid.corners, np.maximum(native_spacing, spacing))
        lower, upper = grid.to_index(self._body_bounds)
        start = np.floor(lower - 1).clip(0, np.maximum(grid.size - MIN_AXIS_VOXELS, 0))
        return grid.window(start, np.maximum(np.minimum(np.ceil(upper + 2), grid.size), start + MIN_AXIS_VOXELS))

    def find_spacing(self, max_voxel_count: float) -> float:
        """Return the smallest spacing in mm at which the working grid has at most `max_voxel_count` voxels."""
        spacing = _find_min_spacing(self.make_working_grid, self.grid, max_voxel_count)
        return max(spacing, self.whole.find_spacing(max_voxel_count) / MAX_ROI_REFINEMENT) if self.whole else spacing

    def _with_body_points(self, points: np.ndarray) -> PreprocessedImage:
        restricted = replace(self)
        restricted.body_points, restricted.is_ct, restricted.soft_tissue = points, self.is_ct, self.soft_tissue
        return restricted

    @cached_property
    def _body_bounds(self) -> np.ndarray:
        margin = self._body_spacing_mm
        return np.array([self.body_points.min(0) - margin, self.body_points.max(0) + margin])

    @property
    def _body_spacing_mm(self) -> float:
        return float((self.grid.size * self.grid.spacing).max()) / 48


def make_background_filter(image: Image, label: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a function that replaces non-finite values and padding by the background, in any part of `image`.

    Raises an `InputError` that starts with `label` if the image is constant.
    """
    minimum, maximum = image.array.min(), image.array.max()
    if not (is_finite := np.isfinite([minimum, maximum]).all()):
        finite_values = image.array[np.isfinite(image.array)]
        minimum, maximum = finite_values.min(initial=np.inf), finite_values.max(initial=-np.inf)
    if not minimum < maximum:
        raise InputError(f"{label} is blank: every voxel has the same value or is not finite; give a scan.")
    # Scanners pad a CT with values far below air. The boundary of the padding would be the image's strongest edge.
    background = AIR_HU if float(minimum) < AIR_HU < float(maximum) else float(minimum)
    if minimum < AIR_HU and not any(((section > minimum) & (section < 0)).any() for section in image.array):
        background = 0.0  # only the padding is negative, so the image is a padded MR

    def filter_background(voxels: torch.Tensor) -> torch.Tensor:
        voxels = voxels if is_finite else voxels.nan_to_num(background, background, background)
        return voxels.clamp(min=background) if background > minimum else voxels

    return filter_background


def _find_min_spacing(make_grid: Callable[[float], Grid], native_grid: Grid, max_voxel_count: float) -> float:
    """Return the first spacing, in 5% steps from the native one, whose grid has at most `max_voxel_count` voxels."""
    spacings = (float(native_grid.spacing.min()) * 1.05 ** np.arange(256)).tolist()
    index = bisect.bisect_left(spacings, True, key=lambda size: math.prod(make_grid(size).shape) <= max_voxel_count)
    return spacings[index]


def _bin_image(
    image: Image, spacing: float, device: Device, filter_voxels: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[torch.Tensor, Grid]:
    """Return the block means (1, k, j, i) of the filtered voxels, and their grid.

    For a large image, binning is several times faster than `resample_volume`.
    """
    grid, block = _make_binned_grid(image.grid, spacing), _get_block_size(image.grid, spacing)
    means = torch.empty(1, *grid.shape, device=device)
    for k_range in split_into_slabs(grid.shape[0], image.array[0].size * int(block[2]), device):
        slab = means[0, k_range]
        sums = filter_voxels(to_tensor(image.array[k_range.start * block[2] : k_range.stop * block[2]], device))
        for dim, count in enumerate(block[::-1].tolist()):
            parts = sums.narrow(dim, 0, count * slab.shape[dim]).unflatten(dim, (-1, count)).unbind(dim + 1)
            sums = sum(parts[1:], parts[0])
        torch.div(sums, block.prod().item(), out=slab)
    return means, grid


def _make_binned_grid(grid: Grid, spacing: float) -> Grid:
    """Return the grid of blocks of up to `spacing` mm. An incomplete block at the end of an axis is dropped."""
    block = _get_block_size(grid, spacing)
    shape = tuple((grid.size // block)[::-1].tolist())
    return Grid(shape, grid.index_to_world @ make_affine(np.diag(block), (block - 1) / 2))


def _get_block_size(grid: Grid, spacing: float) -> np.ndarray:
    return (spacing / grid.spacing).astype(int).clip(1, np.maximum(grid.size // MIN_AXIS_VOXELS, 1))
