"""The simulated abdomen at a resolution that keeps a registration under a second."""

import functools

from tissueshift.core.arrays import to_numpy
from tissueshift.core.image import Image
from tissueshift.core.sampling import resample_volume

SPACING_MM = 6.0


@functools.cache
def downsample_image(image: Image) -> Image:
    grid = image.grid.with_spacing(SPACING_MM)
    return Image(to_numpy(resample_volume(image.to_tensor(), image.grid, grid)[0]).round().astype("int16"), grid)
