"""Training samples of the contour networks, and their construction from a patient's MR, 4D-CT and labels."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tissueshift.contour import DIRECT_NETWORK, MULTIMODAL_NETWORK, TEMPORAL_NETWORK
from tissueshift.contour.checks import compute_fraction_outside, is_truncated_by_grid
from tissueshift.contour.constraints import UserConstraints
from tissueshift.contour.matching import match_structures
from tissueshift.contour.methods import METHODS
from tissueshift.contour.networks import SPACING_MM, build_network_input
from tissueshift.contour.registrar import PhaseRegistrar, preprocess_ct
from tissueshift.contour.scores import score_structure
from tissueshift.contour.structure_types import is_trained_organ
from tissueshift.core.affine import apply_affine
from tissueshift.core.arrays import to_numpy, to_tensor
from tissueshift.core.errors import InputError
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.sampling import resample_volume
from tissueshift.core.segmentation import Segment, Segmentation
from tissueshift.core.transform import Transform
from tissueshift.registration.deformable import estimate_displacement_field
from tissueshift.registration.linear import estimate_linear_transform
from tissueshift.registration.preprocessing import PreprocessedImage
from tissueshift.runtime.run import RunContext
from tissueshift.simulation.augmentation import draw_bernoulli, draw_uniform
from tissueshift.simulation.contour.anatomy import read_breathing_pairs
from tissueshift.simulation.contour.pairs import MIN_VISIBLE_FRACTION

TRAINING_GRID = Grid.from_centre((0, 0, 0), (64, 48, 48), SPACING_MM)
VELOCITY_GRID = TRAINING_GRID.with_spacing(2 * SPACING_MM)

# If an organ's MR and CT labels disagree more than this after registration, at least one is wrong.
MIN_LABEL_DICE, MAX_LABEL_VOLUME_RATIO = 0.7, 1.4
CROP_MARGIN_VOXELS = 8

SegmentsByIndex = dict[int, Segment]  # keyed by the structure's index in the MR contours


@dataclass
class ContourTrainingSample:
    """An image pair on TRAINING_GRID, or on a larger grid with the same axes that `augment` crops."""

    channels: torch.Tensor  # (3, k, j, i), from `build_network_input`
    organs: torch.Tensor  # uint8 (2, k, j, i): the fixed and moving labels of the fully visible supervised organs
    target: torch.Tensor  # (4, k/2, j/2, i/2): the true velocity in LPS mm, and its loss weight
    first_pass_velocity: torch.Tensor | None = None  # the network's latest prediction for this sample

    def augment(self, device: torch.device) -> ContourTrainingSample:
        """Return a random crop on `device`, with random gamma, and mirrored along i with probability 0.3."""
        sizes = zip(self.target.shape[1:], VELOCITY_GRID.shape, strict=True)
        starts = [int(torch.randint(size - crop_size + 1, ())) for size, crop_size in sizes]
        volumes = []
        for volume, scale in ((self.channels, 2), (self.organs, 2), (self.target, 1)):
            box = (
                slice(scale * start, scale * (start + crop_size))
                for start, crop_size in zip(starts, VELOCITY_GRID.shape, strict=True)
            )
            volumes.append(volume[:, *box].to(device))
        if is_mirrored := draw_bernoulli(0.3):
            volumes = [volume.flip(-1) for volume in volumes]
        channels, organs, target = volumes
        gammas = torch.tensor([draw_uniform(0.8, 1.25), draw_uniform(0.8, 1.25), 1.0], device=device)
        signs = torch.tensor([-1.0 if is_mirrored else 1.0, 1, 1, 1], device=device)
        return ContourTrainingSample(
            channels.float() ** gammas.view(3, 1, 1, 1), organs, target.float() * signs.view(4, 1, 1, 1)
        )


@dataclass(frozen=True, eq=False)
class ContourSampleBuilder:
    """Builds one patient's samples. The target motion is the "refined" registration, constrained by valid labels."""

    registrar: PhaseRegistrar
    contours: Segmentation
    mr_grid: Grid
    extra_structure_names: Collection[str]  # supervised in addition to the liver, the spleen and the kidneys
    remarks: list[str]  # one sentence for each label that is excluded
    pairs: Sequence[str] = ()  # NAME=CT_NAME, for a structure with another name on the CT

    @classmethod
    def from_reference_phase(
        cls,
        mr: Image,
        contours: Segmentation,
        ct: Image,
        phase_name: str,
        extra_structure_names: Collection[str],
        run: RunContext,
        pairs: Sequence[str] = (),
        **alignment: Any,
    ) -> ContourSampleBuilder:
        """Register `mr` to `ct`, the reference phase named `phase_name`. `contours` are drawn on `mr`.

        `alignment` has keyword arguments of `PhaseRegistrar.from_images`.
        """
        constraints = UserConstraints.from_inputs(ct.grid, mr.grid, contours, None, None)
        return cls(
            PhaseRegistrar.from_images(METHODS["refined"], mr, contours, ct, phase_name, constraints, run, **alignment),
            contours,
            mr.grid,
            extra_structure_names,
            [],
            pairs,
        )

    def build_samples(
        self, phases: Mapping[str, Image], phase_labels: Mapping[str, Segmentation], network_names: Collection[str]
    ) -> dict[str, list[ContourTrainingSample]]:
        """Return the samples for each of `network_names`. Raise InputError if a registration has a finding.

        `phases` and `phase_labels` are keyed by phase name, and any phase may lack labels. For an organ that the
        reference phase lacks, the temporal samples use the MR label propagated to that phase.
        """
        registrar, reference = self.registrar, self.registrar.reference_name
        mr_organs, grid = dict(enumerate(self.contours.segments)), phases[reference].grid
        reference_organs = self._select_valid_labels(
            phase_labels.get(reference), reference, grid, registrar.reference_field
        )
        if reference not in phase_labels:
            self.remarks.append(
                f"The reference phase {reference} has no labels, so the MR registration has no label supervision."
            )
        constraints = UserConstraints(grid, self.mr_grid, reference_organs, np.zeros((2, 0, 3)), ())
        if reference_organs:
            terms = constraints.build_terms(self.contours, registrar.run.device)
            registrar = replace(registrar, constraint_terms=terms)
        to_mr = Transform(registrar.reference_field, registrar.matrix)
        samples = {
            MULTIMODAL_NETWORK: [_build_sample(registrar.reference, registrar.mr, to_mr, reference_organs, mr_organs)],
            TEMPORAL_NETWORK: [],
        }
        samples[DIRECT_NETWORK] = list(samples[MULTIMODAL_NETWORK])
        for name in (name for name in phases if name != reference):
            ct = phases[name]
            phase = preprocess_ct(ct, name, registrar.run.device)
            phase_to_reference = registrar.register_phase_to_reference(phase, name)
            field = phase_to_reference.then(registrar.reference_field)
            organs = self._select_valid_labels(phase_labels.get(name), name, ct.grid, field)
            missing_indices = [index for index in organs if index not in reference_organs]
            unlabelled = Segmentation(tuple(mr_organs[index] for index in missing_indices), self.contours.grid)
            warped = unlabelled.warp(to_mr, grid).segments if unlabelled.segments else ()
            propagated = dict(zip(missing_indices, warped, strict=True))
            samples[TEMPORAL_NETWORK].append(
                _build_sample(
                    phase, registrar.reference, Transform(phase_to_reference), organs, propagated | reference_organs
                )
            )
            if DIRECT_NETWORK in network_names:
                samples[DIRECT_NETWORK].append(
                    _build_sample(phase, registrar.mr, Transform(field, registrar.matrix), organs, mr_organs)
                )
        if findings := registrar.run.record.findings:
            raise InputError(f"This case cannot supervise training. {findings[0]}")
        return {network_name: samples[network_name] for network_name in network_names}

    def _select_valid_labels(
        self, labels: Segmentation | None, phase_name: str, ct_grid: Grid, field: Field
    ) -> SegmentsByIndex:
        """Return the supervised `labels` that are fully visible in both scans and agree with their MR labels."""
        transform, organs = Transform(field, self.registrar.matrix), SegmentsByIndex()
        for index, ct_label in match_structures(self.contours, labels, ct_grid, self.pairs).items() if labels else ():
            mr_label = self.contours.segments[index]
            if not (
                is_trained_organ(mr_label.name)
                or is_trained_organ(ct_label.name)
                or mr_label.name in self.extra_structure_names
            ):
                continue
            fraction_outside = max(
                compute_fraction_outside(self.mr_grid, transform.to_moving(ct_label.interior_points)),
                compute_fraction_outside(ct_grid, transform.to_fixed(mr_label.interior_points)),
            )
            if (
                fraction_outside > 1 - MIN_VISIBLE_FRACTION
                or is_truncated_by_grid(mr_label, self.mr_grid)
                or is_truncated_by_grid(ct_label, ct_grid)
            ):
                self.remarks.append(f"'{mr_label.name}' is not wholly inside both {phase_name} and the MR.")
                continue
            (mapped,) = Segmentation((mr_label,), self.contours.grid).warp(transform, ct_grid).segments
            dice = score_structure(mapped, ct_label, ct_grid, self.mr_grid, transform)["whole"]["dice"]
            volume_ratio = max(mr_label.volume_ml, ct_label.volume_ml) / min(mr_label.volume_ml, ct_label.volume_ml)
            if dice < MIN_LABEL_DICE or volume_ratio > MAX_LABEL_VOLUME_RATIO:
                self.remarks.append(
                    f"The labels of '{mr_label.name}' on {phase_name} and the MR failed the consistency check: "
                    f"Dice {dice:.2f} (minimum {MIN_LABEL_DICE}), "
                    f"volume ratio {volume_ratio:.1f} (maximum {MAX_LABEL_VOLUME_RATIO})."
                )
            else:
                organs[index] = ct_label
        if labels and not organs:
            self.remarks.append(f"No label on {phase_name} is used for supervision.")
        return organs


def build_breathing_samples() -> list[ContourTrainingSample]:
    """Return both directions of each real breathing pair. The target motion is the solver's registration."""
    samples = []
    for scans in read_breathing_pairs():
        inhale, exhale = (preprocess_ct(scan, "of a breathing pair", "cpu") for scan in scans)
        for fixed, moving in ((inhale, exhale), (exhale, inhale)):
            matrix = estimate_linear_transform(fixed, moving)
            field = estimate_displacement_field(fixed, moving, matrix).remove_folds()
            samples.append(_build_sample(fixed, moving, Transform(field, matrix), {}, {}))
    return samples


def _build_sample(
    fixed: PreprocessedImage,
    moving: PreprocessedImage,
    transform: Transform,
    fixed_organs: SegmentsByIndex,
    moving_organs: SegmentsByIndex,
) -> ContourTrainingSample:
    """Return the sample in half precision on the CPU, because all samples of a cohort are kept in memory."""
    device, body = fixed.volume.device, fixed.body_points
    is_in_overlap = to_numpy(moving.grid.contains(to_tensor(apply_affine(transform.matrix, body))))
    bounding_grid = Grid.around(body[is_in_overlap] if is_in_overlap.any() else body, 2 * SPACING_MM)
    grid = Grid.from_centre(
        bounding_grid.centre, np.maximum(2 * bounding_grid.size, TRAINING_GRID.size + CROP_MARGIN_VOXELS), SPACING_MM
    )
    velocity_grid = grid.with_spacing(2 * SPACING_MM)
    channels = build_network_input(fixed, moving, transform.matrix, grid)
    displacement = transform.field.resample(velocity_grid).vectors
    velocity = displacement.clone()
    for _ in range(3):  # fixed-point iteration for the velocity whose exponential is `displacement`
        velocity += displacement - Field.from_velocity(velocity, velocity_grid).vectors
    organs = torch.zeros(2, *grid.shape, dtype=torch.uint8, device=device)
    for value, index in enumerate(sorted(fixed_organs.keys() & moving_organs.keys()), 1):
        for labels, segments, label_grid in zip(
            organs, (fixed_organs, moving_organs), (grid, grid.apply_affine(transform.matrix)), strict=True
        ):
            mask = segments[index].mask.pad()
            labels[resample_volume(mask.to_tensor(device), mask.grid, label_grid, antialias=False)[0] > 0.5] = value
    loss_weights = resample_volume((channels[2:] * (channels[:1] > 0.05)), grid, velocity_grid)
    return ContourTrainingSample(channels.half().cpu(), organs.cpu(), torch.cat([velocity, loss_weights]).half().cpu())
