"""A schematic contrast-enhanced CT of the liver sample, for the panel's slice views."""

import numpy as np
from scipy import ndimage

from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.mechanics.voxelise import voxelise
from tissueshift.simulation.liver.sample import LiverSample

AIR_HU, FAT_HU, MUSCLE_HU, BONE_HU, LIVER_HU, VESSEL_HU, TUMOUR_HU, NOISE_HU = -1000, -90, 50, 400, 110, 200, 50, 8


def render_liver_ct(sample: LiverSample) -> Image:
    """Return an int16 CT in HU of the preoperative anatomy of `sample`, within an elliptic trunk."""
    grid = Grid.from_centre((10, 10, 0), (176, 128, 110), 2.0)
    left, posterior, _superior = grid.get_voxel_positions(np.ones((1, *grid.shape[1:]), bool)).T
    radii = np.hypot((left - 10) / 165, (posterior - 10) / 120)
    is_spine = np.hypot(left - 12, posterior - 76) < 20
    section = np.select([radii > 1, radii > 0.9, is_spine], [AIR_HU, MUSCLE_HU, BONE_HU], FAT_HU)
    values = np.tile(section.reshape(grid.shape[1:]), (grid.shape[0], 1, 1)).astype(np.float32)
    vessels = ((vessel, VESSEL_HU) for vessel in sample.vessels.values())
    for surface, value in ((sample.liver, LIVER_HU), *vessels, (sample.tumour, TUMOUR_HU)):
        values[voxelise(surface, grid).array > 0] = value
    values = ndimage.gaussian_filter(values, 0.6) + np.random.default_rng(0).normal(0, NOISE_HU, grid.shape)
    return Image(values.round().astype(np.int16), grid)
