"""Measure the figures in the docs again, and plot accuracy against time for each job."""

import json
import os
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import tissueshift  # noqa: F401  The parts inherit its thread settings, as if they had imported it first.

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
COMMAND_BY_PART = {
    "4dmri": "registration.py 4dmri",
    "4dct": "registration.py 4dct",
    "lung-ct": "registration.py lung-ct",
    "calibration": "calibration.py",
    **{f"reliability-{part}": f"reliability.py {part}" for part in ("development", "test")},
    "mr-ct": "contours.py real",
    "chaos": "contours.py chaos",
    "ten-phases": "contours.py ten-phases",
    **{f"start-{part}": f"starting_point.py {part}" for part in ("roi", "initial", "real")},
    **{f"motion-{part}": f"motion_management.py {part}" for part in ("lesions", "generated", "real", "times")},
    "network-start": "network_start.py",
    **{f"liver-{part}": f"liver.py {part}" for part in ("phantom", "simulation", "poses", "speed")},
    "liver-ranges": "liver_ranges.py",
    "liver-paper": "liver_paper.py",
    "liver-splits": "liver_splits.py",
    **{f"brain-{part}": f"brain.py {part}" for part in ("heads", "speed", "updates", "lesions")},
    **{f"resection-{part}": f"brain_resection.py {part}" for part in ("speed", "calculix", "sampling")},
    **{f"ultrasound-{part}": f"ultrasound.py {part}" for part in ("real", "development", "test")},
    "brain-landmarks": "brain_landmarks.py",
    "brain-temporal-pole": "brain_temporal_pole.py",
    "brain-landmark-faults": "brain_landmarks.py faults",
    "brain-simulated": "brain_simulated.py",
    "brain-intraop": "brain_intraop.py peers",
    "brain-folds": "brain_folds.py folds",
    "brain-floor": "brain_folds.py floor",
    "brain-ablation": "brain_folds.py ablation 1.5",
    "interfaces": "interfaces.py",
    "panels": "panels.py",
    "navigation": "panels.py navigation",
    "points": "panels.py points",
    "dicom": "dicom_times.py",
    "report": "report_times.py",
    "batch": "batch.py",
    "sites": "sites.py",
    "gpu": "gpu.py",
}


def run_part(part: str, output_directory: Path) -> int:
    """Run `part` in a new process, so that no part warms a cache for another, and return its exit status.

    Its output is printed and saved as PART.txt, and its plot points as PART.jsonl.
    """
    print(f"== {part}", flush=True)
    points_path, (script, *argv) = output_directory / f"{part}.jsonl", COMMAND_BY_PART[part].split()
    points_path.unlink(missing_ok=True)
    environment = os.environ | {"BENCHMARK_POINTS": str(points_path), "PYTHONUNBUFFERED": "1"}
    command, lines = [sys.executable, SCRIPT_DIRECTORY / script, *argv], []
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    (output_directory / f"{part}.txt").write_text("".join(lines), encoding="utf-8")
    return process.returncode


def plot_accuracy_and_time(output_directory: Path) -> None:
    """Write accuracy-and-time.png, with a subplot for each comparison whose points `output_directory` holds."""
    points_by_subplot: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for path in filter(Path.exists, (output_directory / f"{part}.jsonl" for part in COMMAND_BY_PART)):
        for point in map(json.loads, path.read_text().splitlines()):
            points_by_subplot.setdefault((point["title"], point["measure"]), []).append(point)
    if not points_by_subplot:
        return
    row_count = -(-len(points_by_subplot) // 3)
    figure = Figure((14, 4 * row_count), layout="constrained")
    for number, ((title, measure), points) in enumerate(points_by_subplot.items(), 1):
        axes = figure.add_subplot(row_count, 3, number, title=title, xlabel="Seconds", ylabel=measure, xscale="log")
        for point, marker in zip(points, "osD^vP<>Xph*" * 2, strict=False):
            colour = "tab:red" if point["is_ours"] else "tab:blue"
            axes.plot(point["seconds"], point["value"], marker, color=colour, label=point["method"])
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "25" else "")
        axes.legend(fontsize="x-small", framealpha=0.5)
        axes.grid(alpha=0.3)
    figure.savefig(output_directory / "accuracy-and-time.png", dpi=80)


def main() -> None:
    parser, part_names = ArgumentParser(description=__doc__), ", ".join(COMMAND_BY_PART)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all: {part_names}")
    parser.add_argument("--out", type=Path, default="benchmark-output", help="the output directory")
    args = parser.parse_args()
    if unknown_parts := set(args.parts) - set(COMMAND_BY_PART):
        parser.error(f"PART takes {part_names}; got {', '.join(sorted(unknown_parts))}")
    args.out.mkdir(parents=True, exist_ok=True)
    failed_parts = [part for part in args.parts or COMMAND_BY_PART if run_part(part, args.out.resolve())]
    plot_accuracy_and_time(args.out)
    sys.exit(f"These parts failed: {', '.join(failed_parts)}" if failed_parts else 0)


if __name__ == "__main__":
    main()
