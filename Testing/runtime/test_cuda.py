"""The GPU benchmark, which checks that each job gives the same transform on CUDA as on the CPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

BENCHMARK_DIRECTORY = Path(__file__).parents[1] / "Benchmarks"
WITHOUT_FILE_LIBRARIES = """
import sys
sys.modules.update(dict.fromkeys(["SimpleITK", "vtk", "vtkmodules", "pydicom", "highdicom", "nibabel", "PIL"]))
from dataclasses import replace
import gpu
abdomen = gpu.generate_abdomen(0, (48, 48, 32))
abdomen = replace(abdomen, phases={name: abdomen.phases[name] for name in ("ct_00", "ct_50")})
cases = gpu.build_contour_case(abdomen), gpu.build_registration_case(abdomen), gpu.build_brain_case(0)
print(*(case.run("cpu")[0].job for case in cases))
counts = gpu.count_operations(lambda: gpu.build_liver_case(0).run("cpu"))
assert counts.operations.total() > counts.round_trips.total() > 0
"""


@pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")
def test_cuda_matches_the_cpu():
    assert subprocess.run([sys.executable, BENCHMARK_DIRECTORY / "gpu.py", "cuda"], check=False).returncode == 0


def test_the_benchmark_needs_only_torch_numpy_and_scipy():
    command = [sys.executable, "-c", WITHOUT_FILE_LIBRARIES]
    output = subprocess.run(command, cwd=BENCHMARK_DIRECTORY, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert output.split() == ["contour", "register", "brain"]
