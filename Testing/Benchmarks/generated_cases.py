"""One generated case of clinical size for each job. They need no data, and no library but torch, numpy and scipy."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from tissueshift.brain.job import run_brain_job
from tissueshift.brain.parameters import BrainParameters
from tissueshift.brain.template import load_template
from tissueshift.contour.job import run_contour_job
from tissueshift.contour.parameters import ContourParameters
from tissueshift.core.arrays import to_numpy
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.record import Record
from tissueshift.core.transform import Transform
from tissueshift.liver.job import run_liver_job
from tissueshift.liver.parameters import LiverParameters
from tissueshift.registration.job import run_registration_job
from tissueshift.registration.parameters import RegistrationParameters
from tissueshift.simulation.augmentation import generate_smooth_noise
from tissueshift.simulation.contour.sample import ContourSample, generate_contour_sample
from tissueshift.simulation.liver.sample import generate_liver_sample

PHASE_SIZE = (512, 512, 100)
NOISE_HU, BREATH_DEPTH_MM = 15, 15.0


class Case(NamedTuple):
    """A job on fixed inputs."""

    run: Callable[[str], tuple[Record, Transform]]  # takes the `device` option
    points: np.ndarray  # (n, 3) in the fixed space, in LPS mm, at which two results are compared


def generate_abdomen(seed: int, phase_size: tuple[int, int, int] = PHASE_SIZE) -> ContourSample:
    """Return an MR, its contours and ten phases of `phase_size` voxels (i, j, k)."""
    depths_mm = {
        f"ct_{percent:02}": BREATH_DEPTH_MM * np.cos(np.pi * percent / 100) ** 2 for percent in range(0, 100, 10)
    }
    sample, rng = generate_contour_sample(seed, depths_mm=depths_mm), np.random.default_rng(seed)
    source = sample.phases["ct_50"].grid
    extent_mm = source.spacing * source.size
    grid = Grid.from_centre(source.centre, phase_size, extent_mm[[0, 0, 2]] / phase_size)
    noise = NOISE_HU * rng.standard_normal(grid.shape, np.float32)
    phases = {
        name: Image((Transform.identity().warp(ct, grid).array + np.roll(noise, index, 0)).astype(np.int16), grid)
        for index, (name, ct) in enumerate(sample.phases.items())
    }
    return replace(sample, phases=phases)


def build_contour_case(abdomen: ContourSample) -> Case:
    parameters = ContourParameters(mr=abdomen.mr, contours=abdomen.contours, phases=abdomen.phases)

    def run(device: str) -> tuple[Record, Transform]:
        result = run_contour_job(replace(parameters, device=device))
        return result.record, result.phases["ct_00"].transform

    return Case(run, abdomen.true_contours["ct_00"].segments[0].interior_points)


def build_registration_case(abdomen: ContourSample) -> Case:
    parameters = RegistrationParameters(fixed=abdomen.phases["ct_00"], moving=abdomen.phases["ct_50"])

    def run(device: str) -> tuple[Record, Transform]:
        result = run_registration_job(replace(parameters, device=device))
        return result.record, result.transform

    return Case(run, abdomen.true_contours["ct_00"].segments[0].interior_points)


def build_brain_case(seed: int) -> Case:
    """The T1 is the skull-stripped template under a random warp, in 176 x 256 x 256 voxels of 1 mm."""
    template = load_template()
    coarse_grid, grid = template.grid.with_spacing(8), Grid.from_centre(template.grid.centre, (176, 256, 256), 1)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        warp = Transform(Field(1.5 * generate_smooth_noise(coarse_grid, 40, "cpu", 3), coarse_grid))
    parameters = BrainParameters(t1=warp.warp(template.brain, grid), side="left")

    def run(device: str) -> tuple[Record, Transform]:
        result = run_brain_job(replace(parameters, device=device))
        return result.record, result.transform

    return Case(run, to_numpy(template.grid.points())[template.mask.array > 0.5][::50])


def build_liver_case(seed: int) -> Case:
    sample = generate_liver_sample(seed)
    parameters = LiverParameters(liver=sample.liver, surface=sample.surface)

    def run(device: str) -> tuple[Record, Transform]:
        result = run_liver_job(replace(parameters, device=device))
        return result.record, result.transform

    return Case(run, sample.true_targets.positions)
