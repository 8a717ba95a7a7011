"""Dice, HD95 and time of ContourMap and its peers, from an MR to CTs with known contours, on the CPU.

Usage: contours.py [real] [chaos] [ten-phases] [tune]. The default is the first three; `tune` prints the search that
selected the peers' settings.
"""

import json
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import peers
from measurement import measure_python_process, print_row, record_plot_point
from patients import DATA_DIRECTORY
from simulated_4dct import simulate_chaos_case, write_clinical_case

from tissueshift.contour.job import map_contours
from tissueshift.contour.matching import match_structures
from tissueshift.contour.methods import METHODS
from tissueshift.contour.scores import score_structure
from tissueshift.core.arrays import to_numpy
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.sampling import resample_volume
from tissueshift.core.transform import Transform
from tissueshift.io.images import read_image
from tissueshift.io.segmentations import read_segmentation
from tissueshift.io.transforms import read_transform
from tissueshift.registration.linear import register_linear
from tissueshift.simulation.contour.sample import ContourSample

type MappingResult = tuple[dict[str, Transform], float]  # the transform from each phase to the MR, and the seconds
type MappingMethod = Callable[[ContourSample], MappingResult]

PEER_SPACING_MM = 3.0
LIGHT_REGULARIZATION, STRONG_REGULARIZATION = "-be 0.0001 -le 0.001", "-be 0.01"  # options of NiftyReg
PEER_CANDIDATES = {
    "NiftyReg": [
        partial(peers.run_niftyreg, options=options)
        for options in (
            "",
            LIGHT_REGULARIZATION,
            STRONG_REGULARIZATION,
            "-be 0.03",
            "-be 0.001 -le 0.1 -sx -8",
            "--lncc -3 -be 0.005",
        )
    ],
    "ConvexAdam": [partial(peers.run_convexadam, spacing_mm=3.0, lambda_weight=weight) for weight in (1.25, 3.0, 6.0)],
    "Greedy": [
        partial(peers.run_greedy, options=f"-m {metric} -s {smoothing}")
        for metric in ("NMI", "WNCC 2x2x2")
        for smoothing in ("1.7vox 0.7vox", "4vox 1vox")
    ],
    "elastix": [
        partial(peers.run_elastix, grid_mm=grid_mm, bending=bending)
        for grid_mm, bending in ((16, 1), (32, 1), (32, 50), (16, 1000), (16, 20_000))
    ],
    "ANTs": [partial(peers.run_ants_syn, flow_sigma=flow, total_sigma=total) for flow, total in ((3, 0), (9, 0.5))],
}


def read_real_pair() -> ContourSample:
    directory = DATA_DIRECTORY / "contour/mr_ct_pair"
    ct, mr = (read_image(directory / name) for name in ("CT_fixed.nrrd", "MR_moving.nrrd"))
    true_contours, contours = (read_segmentation(directory / name) for name in ("CT_organs.nrrd", "MR_organs.nrrd"))
    return ContourSample(mr, contours, {"ct_50": ct}, {"ct_50": true_contours})


def score_transforms(case: ContourSample, transforms: Mapping[str, Transform]) -> tuple[np.ndarray, float]:
    """Return the Dice and the HD95 in mm (phase, structure, 2), and the maximum folded fraction of the fields."""
    rows = []
    for name, transform in transforms.items():
        grid = case.phases[name].grid
        mapped_segments = case.contours.warp(transform, grid).segments
        scores = [
            score_structure(mapped_segments[index], true_segment, grid, case.mr.grid, transform)["whole"]
            for index, true_segment in match_structures(case.contours, case.true_contours[name], grid).items()
        ]
        rows.append([(score["dice"], score["hd95_mm"]) for score in scores])
    return np.array(rows, float), max(transform.field.folded_share() for transform in transforms.values())


def run_contour_map(case: ContourSample, method: str) -> MappingResult:
    result = map_contours(case.mr, case.contours, case.phases, method=method, device="cpu")
    return {name: phase.transform for name, phase in result.phases.items()}, result.record.compute_seconds


def run_peer(case: ContourSample, peer: peers.RegistrationFunction, via_reference: bool = False) -> MappingResult:
    """Run `peer` after ContourMap's rigid alignment, which is not timed.

    With `via_reference`, the other phases are registered to the reference phase and not to the MR.
    """
    matrix = register_linear(case.phases["ct_50"], case.mr, "cpu")
    mr = Image(case.mr.array, case.mr.grid.apply_affine(np.linalg.inv(matrix)))
    phases = {name: downsample_for_peers(ct) for name, ct in case.phases.items()}
    reference_to_mr, seconds = peer(phases["ct_50"], mr)
    fields = {"ct_50": reference_to_mr.field}
    for name in phases.keys() - fields.keys():
        transform, phase_seconds = peer(phases[name], phases["ct_50"] if via_reference else mr)
        fields[name] = transform.field.then(reference_to_mr.field) if via_reference else transform.field
        seconds += phase_seconds
    return {name: Transform(fields[name], matrix) for name in phases}, seconds


def resample_image(image: Image, grid: Grid) -> Image:
    return Image(to_numpy(resample_volume(image.to_tensor(), image.grid, grid)[0]), grid)


def downsample_for_peers(ct: Image) -> Image:
    """Downsample a CT that is finer than the real pair's to `PEER_SPACING_MM`, because the peers take minutes on it."""
    if ct.grid.voxel_volume > PEER_SPACING_MM**3 / 2:
        return ct
    return resample_image(ct, ct.grid.with_min_spacing(PEER_SPACING_MM))


def run_niftyreg_with_rigid_step(case: ContourSample, options: str) -> MappingResult:
    transform, seconds = peers.run_niftyreg(case.phases["ct_50"], case.mr, options, include_rigid=True)
    return {"ct_50": transform}, seconds


def compare_methods(
    cases: Sequence[ContourSample],
    methods: Mapping[str, MappingMethod],
    plot_title: str | None = None,
    per_structure: bool = False,
) -> None:
    """Print a row for each method: the mean Dice and HD95, both by case or by structure, the folded % and seconds."""
    for name, method in methods.items():
        transforms, durations = zip(*map(method, cases), strict=True)
        scores, folded_fractions = zip(*map(score_transforms, cases, transforms), strict=True)
        means = np.array([case_scores.mean(0 if per_structure else (0, 1)) for case_scores in scores]).reshape(-1, 2)
        seconds = np.mean(durations)
        print_row(name, [*means.mean(0), *means.T.ravel(), 100 * max(folded_fractions), seconds])
        if plot_title:
            record_plot_point(plot_title, "Dice", name, means[:, 0].mean(), seconds, name.startswith("ContourMap"))


def list_contour_map_methods() -> dict[str, MappingMethod]:
    return {f"ContourMap {method}": partial(run_contour_map, method=method) for method in METHODS}


def select_peers(**indices: int) -> dict[str, MappingMethod]:
    """Return the peers that `indices` names, each with the settings at that index of `PEER_CANDIDATES`."""
    return {name: partial(run_peer, peer=PEER_CANDIDATES[name][index]) for name, index in indices.items()}


def benchmark_real_pair() -> None:
    print("Real MR to CT: Dice and HD95 (mm); Dice of liver and spleen; their HD95; folded %; seconds")
    case = read_real_pair()
    for method in ("direct", "refined"):
        run_contour_map(case, method)  # loads the networks
    methods = list_contour_map_methods()
    for name, options in (("light", LIGHT_REGULARIZATION), ("defaults", ""), ("strong", STRONG_REGULARIZATION)):
        methods[f"NiftyReg {name}, own rigid"] = partial(run_niftyreg_with_rigid_step, options=options)
    methods |= select_peers(NiftyReg=1, ConvexAdam=0, Greedy=3, elastix=3, ANTs=0)
    compare_methods([case], methods, "ContourMap: real MR to CT", per_structure=True)


def benchmark_chaos() -> None:
    print("CHAOS MRs to simulated inhale and exhale: Dice and HD95 (mm); both for each case; folded %; seconds")
    methods = list_contour_map_methods()
    for name, peer in (("light", PEER_CANDIDATES["NiftyReg"][1]), ("strong", PEER_CANDIDATES["NiftyReg"][2])):
        for route in ("direct", "piped"):
            methods[f"NiftyReg {name}, {route}"] = partial(run_peer, peer=peer, via_reference=route == "piped")
    methods |= select_peers(ConvexAdam=1, Greedy=3, elastix=3, ANTs=0)
    cases = [simulate_chaos_case(number, seed=100 + number) for number in (1, 2, 5, 21)]
    compare_methods(cases, methods, "ContourMap: real MRs to two simulated phases")


def benchmark_ten_phases() -> None:
    """Time ContourMap on a clinical-size 4D-CT, and NiftyReg from the MR to each downsampled phase.

    NiftyReg's time excludes the rigid step, the resampling and the propagation of the contours.
    """
    with tempfile.TemporaryDirectory() as directory:
        mr_path, contours_path, *phase_paths = write_clinical_case(Path(directory))
        output_directory = Path(directory, "out")
        argv = ["contour", "map", "--mr", mr_path, "--contours", contours_path, "--ct", *phase_paths]
        _, _, peak_gb = measure_python_process("-m", "tissueshift", *argv, "--out", output_directory, "--device", "cpu")
        report = json.loads((output_directory / "report.json").read_bytes())
        folded = max(read_transform(path).field.folded_share() for path in output_directory.glob("phases/*/*.h5"))
        print(f"Ten phases: {report['status']}, {report['seconds']}, {peak_gb:.2f} GB, folded share {folded}")
        mr, contours = read_image(mr_path), read_segmentation(contours_path)
        phases = {path.stem: read_image(path) for path in phase_paths}
    case = ContourSample(mr, contours, phases, {})
    run_contour_map(case, "refined")  # loads the networks
    warm_seconds = run_contour_map(case, "refined")[1]
    matrix = register_linear(phases["ct_50"], mr, "cpu")
    aligned_mr = Image(mr.array, mr.grid.apply_affine(np.linalg.inv(matrix)))
    grid = phases["ct_50"].grid.with_spacing(phases["ct_50"].grid.spacing * (4, 4, 100 / 64))
    coarse_phases = [resample_image(ct, grid) for ct in phases.values()]
    print(f"  ContourMap, models loaded: {warm_seconds:.1f} s")
    for name, options in (("strong", STRONG_REGULARIZATION), ("light", LIGHT_REGULARIZATION)):
        seconds = sum(peers.run_niftyreg(ct, aligned_mr, options)[1] for ct in coarse_phases)
        ratio = seconds / warm_seconds
        print(f"  NiftyReg {name} at {grid.size}: {seconds:.1f} s, {ratio:.1f} times as long", flush=True)


def tune_peers() -> None:
    for case in (read_real_pair(), simulate_chaos_case(1, seed=0, phase_percents=(50,))):
        for name, candidates in PEER_CANDIDATES.items():
            compare_methods([case], {f"{name} {peer.keywords}": partial(run_peer, peer=peer) for peer in candidates})


if __name__ == "__main__":
    parts = {
        "real": benchmark_real_pair,
        "chaos": benchmark_chaos,
        "ten-phases": benchmark_ten_phases,
        "tune": tune_peers,
    }
    for part in sys.argv[1:] or list(parts)[:3]:
        parts[part]()
