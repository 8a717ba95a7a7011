"""The time and the size of ContourMap's report: for ten clinical phases, and for very many phases and structures.

The simulated sample is mapped once. Its result is then repeated, on noisy CTs of the required size.
"""

import time
from dataclasses import replace

import numpy as np

from tissueshift.contour.job import ContourResult, map_contours
from tissueshift.core.arrays import to_numpy
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.masks import crop_mask
from tissueshift.core.sampling import resample_volume
from tissueshift.core.segmentation import Segment, Segmentation
from tissueshift.core.spool import Spool
from tissueshift.report.results import render_report
from tissueshift.simulation.contour.sample import generate_contour_sample

CLINICAL_SIZE, CLINICAL_SPACING_MM = (512, 512, 100), (0.98, 0.98, 2.5)


def enlarge_result(
    result: ContourResult, grid: Grid, phase_count: int, copy_count: int, noise_hu: float
) -> ContourResult:
    """Return `result` with `phase_count` phases on `grid`, a body, and `copy_count` copies of each structure."""
    reference, parameters = result.phases[result.reference], result.parameters
    scan = parameters.phases[result.reference]
    values = to_numpy(resample_volume(scan.to_tensor(), scan.grid, grid)[0])
    body = Segment("Body", 99, (0, 1, 0), crop_mask(values > -500, grid))
    values += noise_hu * np.random.default_rng(0).standard_normal(grid.shape, np.float32)
    ct, names = Image(values.astype(np.int16), grid), [f"{100 * index // phase_count}%" for index in range(phase_count)]

    def repeat_segments(contours: Segmentation) -> Segmentation:
        return Segmentation((*contours.resample(grid).segments * copy_count, body), grid)

    def repeat_phases(entry: dict) -> dict:
        by_phase = {key: value for key, value in entry.items() if isinstance(value, dict)}
        return entry | {key: dict.fromkeys(names, value[result.reference]) for key, value in by_phase.items()}

    phases, results, phase_result = Spool(), Spool(), replace(reference, contours=repeat_segments(reference.contours))
    for name in names:
        phases[name], results[name] = ct, phase_result
    entries = list(map(repeat_phases, result.record.metrics["structures"]))
    entries = [*entries * copy_count, entries[0] | {"name": body.name}]
    metrics = result.record.metrics | {"structures": entries, "reference_phase": names[0]}
    volumes = replace(result.motion.volumes, named=result.motion.volumes.named.resample(grid))
    return replace(
        result,
        phases=results,
        reference=names[0],
        itv=repeat_segments(result.itv),
        average=ct,
        motion=replace(result.motion, volumes=volumes),
        record=replace(result.record, metrics=metrics, checks=result.record.checks * copy_count),
        parameters=replace(parameters, phases=phases),
    )


def measure_report(label: str, result: ContourResult) -> None:
    """Print the size of the report of `result`, and the time for all of it, hashes included."""
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    size_mb = len(render_report(result).encode()) / 1e6
    seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    print(f"{label}: {size_mb:.1f} MB, {seconds:.2f} s ({cpu_seconds:.2f} s of CPU)")


def run_benchmark(result: ContourResult) -> None:
    """Print the figures for `result`, which is that of the sample, and for its enlargements."""
    render_report(result)  # imports the modules
    measure_report("The sample", result)
    grid = result.average.grid
    clinical_grid = Grid.from_centre(grid.centre, CLINICAL_SIZE, CLINICAL_SPACING_MM)
    measure_report("10 phases of 512 x 512 x 100, 11 structures", enlarge_result(result, clinical_grid, 10, 2, 20))
    measure_report("50 phases with heavy noise, 201 structures", enlarge_result(result, grid, 50, 40, 150))


if __name__ == "__main__":
    sample = generate_contour_sample(seed=1)
    run_benchmark(map_contours(sample.mr, sample.contours, sample.phases, margin_mm=5))
