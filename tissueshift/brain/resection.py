"""The planned cavity in the patient's brain, and the checks on its location."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from tissueshift.brain.cavity import MIN_CAVITY_VOLUME_ML, RESECTION_LABEL, extract_cavity_mask
from tissueshift.brain.prepared import PreparedBrain
from tissueshift.brain.template import MIDLINE_TOLERANCE_MM, X_SIGN_BY_SIDE, load_template
from tissueshift.brain.tissues import load_tissue_atlas
from tissueshift.core.affine import LPS_TO_RAS, apply_affine
from tissueshift.core.arrays import to_numpy
from tissueshift.core.distance import compute_level_set_distance
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.mesh import Mesh
from tissueshift.core.record import Record
from tissueshift.core.sampling import resample_volume, sample_volume
from tissueshift.core.segmentation import Segmentation
from tissueshift.io.frames import make_frame_error

if TYPE_CHECKING:
    from tissueshift.brain.parameters import BrainParameters

MIN_DEPTH_SPACING_MM, MAX_DEPTH_VOXEL_COUNT, DEPTH_MARGIN_MM = 1.0, 600_000, 12.0

# The input is refused beyond the first limit of each pair, and gets a finding beyond the second.
MIN_ACCEPTED_INSIDE_FRACTION, MIN_INSIDE_FRACTION = 0.1, 0.5
MAX_ACCEPTED_CONTRALATERAL_FRACTION, MAX_CONTRALATERAL_FRACTION = 0.5, 0.1
MAX_ACCEPTED_VOLUME_ML, MAX_VOLUME_ML = 350, 150
MAX_INFRATENTORIAL_FRACTION = 0.3


@dataclass(frozen=True, eq=False)
class PlannedCavity:
    """The drawn cavity. Its tensors are on the brain's device."""

    depth: torch.Tensor  # (1, k, j, i) on `grid`: mm to the drawing's surface, positive inside
    grid: Grid  # in the T1's space; it extends `DEPTH_MARGIN_MM` beyond the drawing
    mni_points: torch.Tensor  # (n, 3), the centres of the voxels of `grid` that lie in both the drawing and the brain

    @property
    def volume_ml(self) -> float:
        """The volume of brain that is removed."""
        return len(self.mni_points) * self.grid.voxel_volume / 1000

    @property
    def mni_centroid(self) -> np.ndarray:
        """The centroid (3,) of the removed brain in MNI space, mirrored to the left side."""
        x, y, z = to_numpy(self.mni_points.mean(0)).tolist()
        return np.array([abs(x), y, z])


def locate_cavity(
    shape: Mesh | Segmentation, brain: PreparedBrain, parameters: BrainParameters, record: Record
) -> PlannedCavity:
    """Return the cavity that `shape` cuts from `brain`, and add its checks to `record`.

    Raises `InputError` if it is outside the brain, on the other side than `parameters.side`, or too large.
    """
    side = parameters.side
    depth, grid = _compute_depth(extract_cavity_mask(shape, record), brain.device)
    drawn_points = grid.points(brain.device)[depth[0] > 0]
    mni_points, inside_fraction, contralateral_fraction = _measure_location(drawn_points, brain, side)
    cavity = PlannedCavity(depth, grid, mni_points)
    if inside_fraction < MIN_ACCEPTED_INSIDE_FRACTION or cavity.volume_ml < MIN_CAVITY_VOLUME_ML / 2:
        raise InputError(
            f"{RESECTION_LABEL} lies outside the brain: {inside_fraction:.0%} of it ({cavity.volume_ml:.2f} ml) is "
            f"inside, and the minimum is {MIN_ACCEPTED_INSIDE_FRACTION:.0%}. Check that it was drawn on this T1; "
            "pass --frame ras if it is a model in RAS."
        )
    if cavity.volume_ml > MAX_ACCEPTED_VOLUME_ML:
        raise InputError(
            f"{RESECTION_LABEL} removes {cavity.volume_ml:.0f} ml of brain, and the maximum is "
            f"{MAX_ACCEPTED_VOLUME_ML} ml; give only the tissue to be removed."
        )
    if contralateral_fraction > MAX_ACCEPTED_CONTRALATERAL_FRACTION:
        raise InputError(
            f"side (--side) is {side}, but {contralateral_fraction:.0%} of {RESECTION_LABEL} lies in the other "
            "hemisphere. Check the side, and that the file is not mirrored; pass --frame ras if it is a model in RAS."
        )
    if isinstance(shape, Mesh):
        _require_unambiguous_frame(drawn_points, brain, parameters)

    record.add_check(
        "fraction of the cavity inside the brain",
        inside_fraction,
        f"Only {inside_fraction:.0%} of the planned cavity lies inside the brain (minimum {MIN_INSIDE_FRACTION:.0%}); "
        "check that it was drawn on this T1, and check the brain mask.",
        minimum=MIN_INSIDE_FRACTION,
    )
    record.add_check(
        "fraction of the cavity in the other hemisphere",
        contralateral_fraction,
        f"{contralateral_fraction:.0%} of the planned cavity lies in the other hemisphere "
        f"(limit {MAX_CONTRALATERAL_FRACTION:.0%}), but the simulation opens only the {side} side.",
        maximum=MAX_CONTRALATERAL_FRACTION,
    )
    record.add_check(
        "planned cavity, mL",
        cavity.volume_ml,
        f"The planned cavity removes {cavity.volume_ml:.0f} ml of brain (limit {MAX_VOLUME_ML} ml), so the shift may "
        "exceed the small deformations that the simulation assumes.",
        maximum=MAX_VOLUME_ML,
    )
    atlas = load_tissue_atlas()
    fraction = float(sample_volume(atlas.cerebellum + atlas.brainstem, load_template().grid, mni_points.cpu()).mean())
    record.add_check(
        "fraction of the cavity in the cerebellum or brainstem",
        fraction,
        f"About {fraction:.0%} of the planned cavity lies in the cerebellum or the brainstem "
        f"(limit {MAX_INFRATENTORIAL_FRACTION:.0%}). The simulation restrains both, so it underestimates their shift.",
        maximum=MAX_INFRATENTORIAL_FRACTION,
    )
    return cavity


def _compute_depth(mask: Image, device: torch.device) -> tuple[torch.Tensor, Grid]:
    """Return `PlannedCavity.depth` and its grid for the boolean `mask`."""
    padded = mask.pad()
    corners = padded.grid.corners
    box_mm3 = np.prod(np.ptp(corners, axis=0) + 2 * DEPTH_MARGIN_MM)
    grid = Grid.around(corners, max(MIN_DEPTH_SPACING_MM, np.cbrt(box_mm3 / MAX_DEPTH_VOXEL_COUNT)), DEPTH_MARGIN_MM)
    level = resample_volume(padded.to_tensor(device), padded.grid, grid, antialias=False) - 0.5
    if not (level > 0).any():
        raise InputError(f"{RESECTION_LABEL} is thinner than {grid.spacing[0]:.1f} mm everywhere; give a filled mask.")
    return -compute_level_set_distance(level, grid), grid


def _measure_location(points: torch.Tensor, brain: PreparedBrain, side: str) -> tuple[torch.Tensor, float, float]:
    """Return the `points` (n, 3) in the brain as MNI points, their fraction, and the fraction opposite `side`."""
    mni_points = brain.transform_to_mni(points)[brain.sample_distance(points) < 0]
    contralateral_count = int((X_SIGN_BY_SIDE[side] * mni_points[:, 0] < -MIDLINE_TOLERANCE_MM).sum())
    return mni_points, len(mni_points) / len(points), contralateral_count / max(len(mni_points), 1)


def _require_unambiguous_frame(points: torch.Tensor, brain: PreparedBrain, parameters: BrainParameters) -> None:
    """Refuse a model file without a declared frame whose interior `points` (n, 3) would also be accepted as RAS."""
    from tissueshift.io.datasets import read_mesh_file  # deferred, because it loads VTK

    _, inside_fraction, contralateral_fraction = _measure_location(
        apply_affine(LPS_TO_RAS, points), brain, parameters.side
    )
    if inside_fraction < MIN_ACCEPTED_INSIDE_FRACTION or contralateral_fraction > MAX_ACCEPTED_CONTRALATERAL_FRACTION:
        return
    for path in parameters.provenance.paths.get("resection", ()):
        if read_mesh_file(path, parameters.frame)[1]:
            raise make_frame_error(RESECTION_LABEL, "it lies in the operated hemisphere both as RAS and as LPS")
