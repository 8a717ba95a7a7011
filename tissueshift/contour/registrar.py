"""The pairwise registrations of a ContourMap method, with their checks."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tissueshift.contour import DIRECT_NETWORK, MULTIMODAL_NETWORK, TEMPORAL_NETWORK
from tissueshift.contour.checks import check_phase_offset
from tissueshift.contour.constraints import UserConstraints
from tissueshift.contour.methods import ContourMethod, ImagePair
from tissueshift.core.arrays import Device
from tissueshift.core.errors import InputError
from tissueshift.core.field import Field
from tissueshift.core.image import Image
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Segmentation
from tissueshift.core.stored_transform import StoredTransform
from tissueshift.core.transform import Transform
from tissueshift.registration.alignment import Alignment, AlignmentOptions, align_images
from tissueshift.registration.checks import check_match
from tissueshift.registration.consistency import InverseConsistency
from tissueshift.registration.constraints import ConstraintTerms
from tissueshift.registration.deformable import make_zero_field
from tissueshift.registration.initial_transform import InitialPose
from tissueshift.registration.preprocessing import PreprocessedImage
from tissueshift.registration.roi import RegionOfInterest
from tissueshift.runtime.run import RunContext


def preprocess_ct(ct: Image, name: str, device: Device) -> PreprocessedImage:
    """Preprocess the phase `name`. Raises `InputError` if its values are not Hounsfield units."""
    image = PreprocessedImage.from_image(ct, f"The CT {name}", device)
    if not image.is_ct:
        raise InputError(
            f"The CT {name} holds no air in Hounsfield units; check that phases (--ct) is the CT and not the MR."
        )
    return image


@dataclass(frozen=True, eq=False)
class PhaseRegistrar:
    """Registers phases to the MR, and adds the checks of each pairwise registration to the run's record.

    A field to the MR is applied before `matrix`, and may still contain folds. The MR may be a CT. If the contours were
    drawn on a phase, that phase is both `mr` and `reference`, and there is no `alignment`.
    """

    method: ContourMethod
    mr: PreprocessedImage
    reference: PreprocessedImage
    reference_name: str
    alignment: Alignment | None  # from the reference phase to the MR
    constraint_terms: ConstraintTerms | None  # between the reference phase and the MR
    run: RunContext
    contoured_name: str = "MR"  # how a sentence refers to `mr`
    has_moved_landmarks: bool = False  # whether those of `constraint_terms` were placed on another phase

    @classmethod
    def from_images(
        cls,
        method: ContourMethod,
        mr: Image,
        contours: Segmentation,
        reference: Image,
        reference_name: str,
        constraints: UserConstraints,
        run: RunContext,
        *,
        contoured_name: str = "MR",
        initial_transform: StoredTransform | None = None,
        roi: Segmentation | None = None,
        contoured_roi: Segmentation | None = None,
    ) -> "PhaseRegistrar":
        """Preprocess `mr` and the `reference` phase, and align them rigidly. `contours` are those on the MR.

        The keyword arguments are those of `ContourParameters`.
        """
        moving = PreprocessedImage.from_image(mr, f"The {contoured_name}", run.device)
        fixed = preprocess_ct(reference, reference_name, run.device)
        matrix = constraints.estimate_rigid_matrix(fixed, moving, contours)
        structures = roi or contoured_roi
        options = AlignmentOptions(
            InitialPose.from_transform(initial_transform, fixed, moving) if initial_transform else None,
            RegionOfInterest.from_segmentation(structures, run.device) if structures else None,
            is_roi_on_moving=not roi,
            is_rigid=method.is_rigid,
        )
        alignment = align_images(
            fixed, moving, matrix, options, f"the {contoured_name} and {reference_name}", run.record
        )
        terms = constraints.build_terms(contours, run.device)
        return cls(method, moving, fixed, reference_name, alignment, terms, run, contoured_name)

    @classmethod
    def from_drawn_phase(cls, method: ContourMethod, phase: Image, name: str, run: RunContext) -> "PhaseRegistrar":
        """Return a registrar of the other phases to the `phase` `name`, on which the contours were drawn."""
        image = preprocess_ct(phase, name, run.device)
        return cls(replace(method, is_direct=False), image, image, name, None, None, run, f"CT {name}")

    @property
    def matrix(self) -> np.ndarray:
        """The rigid 4x4 matrix from the CTs to the MR, in LPS mm."""
        return self.alignment.matrix if self.alignment else np.eye(4)

    @cached_property
    def reference_field(self) -> Field:
        """The field from the reference phase to the MR, computed on first access."""
        return self._register_to_mr(self.reference, self.reference_name)

    def fork_for_thread(self) -> "PhaseRegistrar":
        """Return a copy with an empty record, so that concurrent phases can be reported in a deterministic order."""
        return replace(self, run=replace(self.run, record=Record(self.run.record.job, self.run.record.device)))

    def is_registered_to_mr(self, name: str) -> bool:
        """Return whether the method registers the phase `name` to the MR, and not to the reference phase."""
        return self.method.is_direct or name == self.reference_name

    def register_phase(
        self, phase: PreprocessedImage, name: str, candidates: tuple[Field, ...] = ()
    ) -> InverseConsistency:
        """Register `phase` in both directions with the MR or with the reference phase, as the method requires."""
        if not self.is_registered_to_mr(name):
            forward = Transform(self.register_phase_to_reference(phase, name, candidates))
            return InverseConsistency.from_transform(phase, self.reference, forward)
        if not self.alignment:
            identity = Transform(make_zero_field(phase))
            return InverseConsistency(phase, phase, identity, identity)
        if roi := self.alignment.roi:
            phase = self.alignment.fixed if phase is self.reference else roi.restrict_image(phase)
        forward = Transform(self._register_to_mr(phase, name), self.matrix)
        return InverseConsistency.from_transform(phase, self.mr, forward, self.constraint_terms)

    def register_phase_to_reference(
        self, phase: PreprocessedImage, name: str, candidates: tuple[Field, ...] = ()
    ) -> Field:
        """Return the breathing motion, from `phase` to the reference phase. `candidates` are estimates of it."""
        pair = ImagePair(phase, self.reference, np.eye(4), TEMPORAL_NETWORK, None, candidates)
        field = self._register_pair(pair, f"{name} and {self.reference_name}")
        check_phase_offset(phase, field, name, self.reference_name, self.run.record)
        return field

    def _register_to_mr(self, phase: PreprocessedImage, name: str) -> Field:
        indirect_name = TEMPORAL_NETWORK if self.mr.is_ct else MULTIMODAL_NETWORK  # a CT may stand in for the MR
        network_name = DIRECT_NETWORK if self.method.is_direct else indirect_name
        initial_field = self.alignment.field if self.alignment else None
        pair = ImagePair(phase, self.mr, self.matrix, network_name, self.constraint_terms, (), initial_field)
        return self._register_pair(pair, f"the {self.contoured_name} and {name}")

    def _register_pair(self, pair: ImagePair, pair_name: str) -> Field:
        field = self.method.function(pair, self.run)
        check_match(pair.fixed, pair.moving, Transform(field, pair.matrix), pair_name, self.run.record)
        return field
