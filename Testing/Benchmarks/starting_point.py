"""What a region of interest and an initial transform do, on known motions and on the real MR/CT pair."""

import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from known_warps import sample_array, segment_body, warp_scan
from scipy import ndimage
from scipy.spatial.transform import Rotation

from tissueshift.contour.job import map_contours
from tissueshift.core.affine import LPS_TO_RAS, apply_affine, make_affine
from tissueshift.core.arrays import to_numpy
from tissueshift.core.errors import InputError
from tissueshift.core.image import Image
from tissueshift.core.metrics import compute_dice
from tissueshift.io.scans import read_contours, read_scan
from tissueshift.registration.job import register_images
from tissueshift.simulation import get_data_directory
from tissueshift.simulation.contour.anatomy import generate_anatomy
from tissueshift.simulation.contour.pairs import add_noise, render_ct, render_mr

SEED = 2
LIVER_SHIFT_MM = np.array([0.0, 4.0, 14.0])
POSE = make_affine(Rotation.from_euler("xyz", (2, -3, 4), degrees=True).as_matrix(), (10, -8, 15))


class KnownPair(NamedTuple):
    fixed: Image
    moving: Image
    liver: Image  # a mask on `fixed`
    to_moving: Callable[[np.ndarray], np.ndarray]  # the true map of points (n, 3), in LPS mm


def build_pair(modality: str, liver_shift_mm: np.ndarray) -> KnownPair:
    """Return a simulated CT, and a scan in `POSE` in which only the liver has moved, by `liver_shift_mm`."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(SEED)
        anatomy = generate_anatomy("cpu")
        ct_volume = render_ct(anatomy)
        volumes = (
            add_noise(ct_volume, True),
            add_noise(render_mr(anatomy) if modality == "MR" else ct_volume, modality == "CT"),
        )
    grid, liver = anatomy.grid, to_numpy(anatomy.organs[0] == 1)
    ct, moving = (Image(to_numpy(volume[0]), grid) for volume in volumes)
    shifted = Image(liver.astype(np.float32), grid)
    fixed_liver = warp_scan(shifted, lambda points: np.tile(liver_shift_mm, (len(points), 1))).array > 0.5
    # The motion falls to zero from 5 to 15 mm outside the liver's two positions.
    distances = ndimage.distance_transform_edt(~(liver | fixed_liver), grid.spacing[::-1])
    weights = Image(((15 - distances) / 10).clip(0, 1), grid)

    def displace(points: np.ndarray) -> np.ndarray:
        return sample_array(weights, points)[:, None] * liver_shift_mm

    return KnownPair(
        warp_scan(ct, displace),
        Image(moving.array, grid.apply_affine(POSE)),
        Image(fixed_liver.astype(np.uint8), grid, is_label=True),
        lambda points: apply_affine(POSE, points + displace(points)),
    )


def print_registration(label: str, pair: KnownPair, **options: object) -> None:
    """Print the status and, in the liver and outside it, the mean error, the median radius and the coverage."""
    try:
        result = register_images(pair.fixed, pair.moving, **options)
    except InputError as error:
        print(f"{label}: refused: {error}")
        return
    is_liver, parts = pair.liver.array > 0, []
    for name, mask in (("liver", is_liver), ("rest", segment_body(pair.fixed) & ~is_liver)):
        points = pair.fixed.grid.get_voxel_positions(mask)[::97]
        errors = np.linalg.norm(result.transform.to_moving(points) - pair.to_moving(points), axis=1)
        radii = sample_array(result.uncertainty, points)
        parts.append(f"{name} {errors.mean():.1f} mm, radius {np.median(radii):.1f} mm, {np.mean(errors <= radii):.0%}")
    print(f"{label}: {result.record.status}; {'; '.join(parts)}", *result.record.findings[:1], flush=True)


def measure_roi() -> None:
    for modality in ("CT", "MR"):
        pair = build_pair(modality, LIVER_SHIFT_MM)
        for method in ("rigid", "deformable"):
            print_registration(f"{modality}, {method}", pair, method=method)
            print_registration(f"{modality}, {method}, liver", pair, method=method, roi=pair.liver)


def measure_initial_transforms() -> None:
    pair = build_pair("MR", np.zeros(3))
    initial_transforms = {
        "true": POSE,
        **{f"{offset} mm off": POSE @ make_affine(offset=(0.6 * offset, 0, 0.8 * offset)) for offset in (5, 15, 80)},
        "reversed": np.linalg.inv(POSE),
        "in RAS": LPS_TO_RAS @ POSE @ LPS_TO_RAS,
    }
    for name, matrix in initial_transforms.items():
        for method in ("rigid", "deformable"):
            print_registration(f"{name}, {method}", pair, method=method, initial_transform=matrix)


def measure_real_pair() -> None:
    directory = get_data_directory() / "contour/mr_ct_pair"
    ct, mr = (read_scan(directory / name).content for name in ("CT_fixed.nrrd", "MR_moving.nrrd"))
    truth, contours = (read_contours(directory / f"{name}_organs.nrrd").content for name in ("CT", "MR"))
    for method in ("rigid", "refined"):
        for names in ((), ("1",)):
            result = map_contours(mr, contours, {"CT": ct}, method=method, roi_structures=names)
            pairs = zip(result.phases["CT"].contours.segments, truth.resample(ct.grid).segments, strict=False)
            dice = [compute_dice(*(segment.to_array(ct.grid) for segment in segments)) for segments in pairs]
            radii = [entry["uncertainty_mm"]["CT"] for entry in result.record.metrics["structures"]]
            print(
                f"{method}{', liver' * len(names)}: {result.record.status}; Dice of the liver {dice[0]:.3f} and the "
                f"spleen {dice[1]:.3f}; radii {radii[0]:.1f} and {radii[1]:.1f} mm",
                *result.record.findings,
            )


if __name__ == "__main__":
    {"roi": measure_roi, "initial": measure_initial_transforms, "real": measure_real_pair}[sys.argv[1]]()
