"""Checks that each job gives the CPU's result on CUDA, and times it. Usage: gpu.py [cuda|cpu]

It needs only torch, numpy and scipy. With `cpu`, it times the jobs and counts their operations without a GPU.
"""

import sys

import numpy as np
import torch
from generated_cases import (
    Case,
    build_brain_case,
    build_contour_case,
    build_liver_case,
    build_registration_case,
    generate_abdomen,
)
from measurement import time_call
from operation_counts import count_operations

from tissueshift.contour import MULTIMODAL_NETWORK
from tissueshift.contour.networks import SPACING_MM
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.metrics import compute_point_distances
from tissueshift.runtime.models import load_bundled_model
from tissueshift.runtime.run import inference_mode

MAX_MEAN_DIFFERENCE_MM = 0.1
SEED = 11


def time_network_registration(device: str) -> float:
    """Return the median seconds of one network pass and its integration, at 128 x 128 x 64 voxels."""
    grid = Grid.from_centre(0, (128, 128, 64), SPACING_MM)
    network = load_bundled_model(MULTIMODAL_NETWORK, torch.device(device)).network
    network_input = torch.rand(1, 3, *grid.shape, device=device)

    def run_network_registration() -> None:
        with inference_mode():
            field = Field.from_velocity(network(network_input)[0].contiguous(), grid.with_spacing(2 * SPACING_MM))
            float(field.resample(grid).vectors[0, 0, 0, 0])  # synchronizes with the device

    return float(np.median([time_call(run_network_registration)[1] for _ in range(9)]))


def measure_case(name: str, case: Case, device: str) -> bool:
    """Print the table row of `case`, and return whether it ran on `device` and agrees with the CPU."""
    option = "auto" if device == "cuda" else "cpu"
    (cold, _), (warm, transform) = case.run(option), case.run(option)
    reference, expected = case.run("cpu") if device == "cuda" else (warm, transform)
    differences_mm = compute_point_distances(transform.to_moving(case.points), expected.to_moving(case.points))
    counts = count_operations(lambda: case.run(option))
    cells = [f"{record.compute_seconds:.2f}" for record in (cold, warm, reference)]
    cells += [f"{differences_mm.mean():.3f}, {differences_mm.max():.3f}"]
    cells += [f"{counter.total():,}" for counter in (counts.operations, counts.round_trips)]
    print("|", " | ".join([name, *cells]), "|", warm.fallback or "", flush=True)
    return warm.device == device and warm.status == reference.status and differences_mm.mean() < MAX_MEAN_DIFFERENCE_MM


def main(device: str) -> None:
    hardware = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"Torch {torch.__version__} on {hardware}, with {torch.get_num_threads()} CPU threads.")
    print(f"A network registration at 128 x 128 x 64: {time_network_registration(device):.3f} s")
    abdomen = generate_abdomen(SEED)
    cases = {
        "Ten refined phases": build_contour_case(abdomen),
        "A pair of CTs": build_registration_case(abdomen),
        "A brain prediction": build_brain_case(SEED),
        "A liver, with its meshing": build_liver_case(SEED),
    }
    print("| Job | First run, s | Second run, s | CPU, s | Mean, maximum difference, mm | Operations | Round trips |")
    print("|---" * 7 + "|")
    if failed := [name for name, case in cases.items() if not measure_case(name, case, device)]:
        sys.exit(f"These jobs did not run on {device}, or differ from the CPU's result: {', '.join(failed)}.")


if __name__ == "__main__":
    if sys.argv[1:] or torch.cuda.is_available():
        main(sys.argv[1] if sys.argv[1:] else "cuda")
    else:
        print("There is no CUDA device, so nothing was measured.")
