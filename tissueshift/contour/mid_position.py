"""The mid-position CT of Wolthaus et al. 2008: all phases, deformed to the time-weighted mean position."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch

from tissueshift.core import CT_BELOW_HU
from tissueshift.core.arrays import to_numpy, to_tensor
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.masks import crop_mask
from tissueshift.core.sampling import split_into_slabs
from tissueshift.core.spool import Spool
from tissueshift.core.transform import Transform
from tissueshift.runtime.run import run_concurrently


def compute_mid_position_fields(
    fields: Mapping[str, Field], weights: Mapping[str, float], reference: str
) -> dict[str, Field]:
    """Return, by phase name, the field from the mid-position to that phase.

    Args:
        fields: from each phase other than `reference` to that phase, by name.
        weights: the fraction of the time that each phase represents, with a sum of 1.
        reference: the name of the reference phase.
    """
    grid = next(iter(fields.values())).grid
    tasks = [field.resample(grid).inverse for field in fields.values()]
    to_phases = dict(zip(fields, run_concurrently(tasks), strict=True))
    mean = torch.zeros_like(next(iter(to_phases.values())).vectors)
    for name, field in to_phases.items():
        mean.add_(field.vectors, alpha=weights[name])
    to_reference = Field(mean, grid).inverse()
    return {reference: to_reference} | {name: to_reference.then(field) for name, field in to_phases.items()}


def compute_mid_position_ct(
    phases: Mapping[str, Image], fields: Mapping[str, Field], average: Image, mip: Image
) -> Image:
    """Return the median of `phases` at the mid-position, in int16 Hounsfield units.

    The median ignores a sorting artefact or a registration error in a minority of the phases. The deformed phases are
    spooled to disk, so that memory does not grow with their number.

    Args:
        phases: the CTs by name.
        fields: from `compute_mid_position_fields`.
        average: the mean of the phases, on the grid of the result. It supplies the air around the body.
        mip: their maximum on that grid, which locates the body.
    """
    grid, deformed = average.grid, Spool[np.ndarray]()
    window = crop_mask(mip.array > CT_BELOW_HU, grid).grid

    def deform_phase(name: str) -> None:
        deformed[name] = _deform_ct(phases[name], fields[name], window)

    for _ in run_concurrently([partial(deform_phase, name) for name in fields]):
        pass
    array = average.array.copy()
    i, j, k = grid.to_index(window.origin).round().astype(int)
    region = array[k : k + window.shape[0], j : j + window.shape[1], i : i + window.shape[2]]
    for slab in split_into_slabs(len(region), region[0].size * len(deformed) // 4, "cpu"):
        region[slab] = _compute_median([deformed[name][slab].copy() for name in deformed])
    return Image(array, grid)


def _deform_ct(ct: Image, field: Field, grid: Grid) -> np.ndarray:
    """Return `ct` as int16 (k, j, i) on `grid`, sampled through `field`. Outside `ct`, its edge values continue."""
    device, limits = field.vectors.device, np.iinfo(np.int16)
    volume, result = to_tensor(ct.array, device)[None], np.empty(grid.shape, np.int16)
    slice_axis = to_tensor(ct.grid.world_to_index[2, :3], device)
    slice_margin = float(torch.einsum("a,a...->...", slice_axis, field.vectors).abs().max())
    for slab in split_into_slabs(len(result), result[0].size, device):
        slab_grid = grid.window((0, 0, slab.start), (*grid.size[:2], slab.stop))
        # Only the slices within reach are passed, because the vectorized sampler takes a limited number of them.
        heights = ct.grid.to_index(slab_grid.corners)[:, 2]
        start = int(np.clip(np.floor(heights.min() - slice_margin), 0, len(ct.array) - 1))
        stop = int(np.clip(np.ceil(heights.max() + slice_margin) + 1, start + 1, len(ct.array)))
        source = ct.grid.window((0, 0, start), (*ct.grid.size[:2], stop))
        values = Transform(field).warp_tensor(volume[:, start:stop], source, slab_grid)[0]
        if ct.array.dtype != np.int16:
            values.nan_to_num_(limits.min).clamp_(limits.min, limits.max)
        result[slab] = to_numpy(values.round_().short())
    return result


def _compute_median(arrays: list[np.ndarray]) -> np.ndarray:
    """Return the element-wise median of the int16 `arrays`, which are overwritten.

    An odd-even transposition sort works on whole arrays, and is many times faster than `np.median` along a short axis.
    """
    count, spare = len(arrays), np.empty_like(arrays[0])
    for pass_index in range(count):
        for index in range(pass_index % 2, count - 1, 2):
            np.minimum(arrays[index], arrays[index + 1], out=spare)
            np.maximum(arrays[index], arrays[index + 1], out=arrays[index + 1])
            arrays[index], spare = spare, arrays[index]
    return (arrays[(count - 1) // 2].astype(np.int32) + arrays[count // 2]) // 2
