"""The parameters of ContourMap."""

from __future__ import annotations

from collections.abc import Collection, Mapping, MutableMapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from tissueshift.contour.methods import METHODS
from tissueshift.contour.motion_parameters import MotionParameters
from tissueshift.core.errors import InputError
from tissueshift.core.parameters import (
    Kind,
    ModelJobParameters,
    Named,
    Parameters,
    declare,
    declare_carry,
    declare_initial_transform,
    declare_method,
    declare_names,
    declare_roi,
    declare_tolerance,
)

if TYPE_CHECKING:
    from tissueshift.core.image import Image
    from tissueshift.core.points import Points
    from tissueshift.core.segmentation import Segmentation
    from tissueshift.core.stored_transform import StoredTransform
    from tissueshift.io.carry import CarriedFile
    from tissueshift.io.inputs import InputReader


def _select_reference_phase(phases: Mapping[str, Image], settings: Mapping[str, Any]) -> str:
    from tissueshift.contour.phases import select_reference_phase

    return select_reference_phase(phases, settings.get("reference"))


def _locate_contoured_scan(reader: InputReader[Any]) -> object:
    from tissueshift.contour.contoured_scan import locate_contoured_scan

    return locate_contoured_scan(reader)


@dataclass(frozen=True, kw_only=True, eq=False)
class ContouredMrParameters(Parameters):
    """The inputs that `contour map` and `contour score` have in common."""

    job = "contour"

    mr: Image = declare(
        Kind.SCAN, "the MR or CT that the contours were drawn on", modality="MR", fallback_modality="CT"
    )
    contours: Segmentation = declare(
        Kind.CONTOURS, "an RTSTRUCT, a SEG, a .seg.nrrd, a label map or a directory of masks", scans=("mr",)
    )
    structures: tuple[str, ...] = declare_names("the names or label values of the contours to use (default: all)")
    pair: tuple[str, ...] = declare_names("a structure of --contours and its name on the CT", "NAME=CT_NAME")

    @property
    def contoured_name(self) -> str:
        """How a sentence refers to `mr`, after "the"."""
        from tissueshift.contour.contoured_scan import is_ct

        return "contoured CT" if is_ct(self.mr) else "MR"

    def resolve_inputs(self) -> Self:
        from tissueshift.core.structure_selection import select_structures

        return replace(self, contours=select_structures(self.contours, self.structures, "structures (--structures)"))


@dataclass(frozen=True, kw_only=True, eq=False)
class ContourParameters(MotionParameters, ContouredMrParameters, ModelJobParameters):
    """The parameters of `contour map` and `map_contours`."""

    # After reading, it is always the image that the contours lie on, which may be one of the phases.
    mr: Image = declare(
        Kind.SCAN,
        "the MR or CT that the contours were drawn on (default: the DICOM scan that they reference)",
        None,
        modality="MR",
        fallback_modality="CT",
        locate=_locate_contoured_scan,
    )
    phases: Mapping[str, Image] = declare(
        Kind.PHASES,
        "the CT or the 4D-CT: a DICOM directory, a 4D file, or a file or directory for each phase",
        flag="--ct",
        metavar="CT",
        is_list=True,
        modality="CT",
        select_phase=_select_reference_phase,
    )
    reference: str | None = declare(
        Kind.TEXT, "the phase that the MR resembles (default: exhale)", None, metavar="PHASE"
    )
    drawn_on: str | None = declare(
        Kind.TEXT, "the phase that the contours were drawn on, in place of --mr", None, metavar="PHASE"
    )
    method: str = declare_method(METHODS)
    initial_transform: StoredTransform | None = declare_initial_transform("phases", "mr", "from the CT to the MR")
    roi: Segmentation | None = declare_roi(
        "phases",
        "the reference phase",
        "To use a structure of --contours as the region, pass --roi-structures without --roi.",
    )
    roi_structures: tuple[str, ...] = declare_names(
        "the structures that form the region of interest: of --roi (default: all) or, without it, of --contours"
    )
    tolerance_mm: float = declare_tolerance(12.0, "a target")
    ct_contours: Segmentation | None = declare(
        Kind.CONTOURS,
        "structures drawn on a phase, which guide the registration",
        None,
        scans=("phases",),
        phase_setting="guide_phase",
    )
    landmarks: tuple[Points, Points] | None = declare(
        Kind.POINT_PAIR,
        "landmark pairs on a phase and on the MR, which guide the registration",
        None,
        metavar=("CT_POINTS", "MR_POINTS"),
        scans=("phases", "mr"),
    )
    guide_phase: str | None = declare(
        Kind.TEXT,
        "the phase of --ct-contours and --landmarks (default: the one that the RTSTRUCT references, or the reference)",
        None,
        metavar="PHASE",
    )
    corrections: Named[Segmentation] = declare(
        Kind.CONTOURS,
        "corrected structures by phase name; each phase keeps its own, and they guide the other phases",
        (),
        flag=None,
        is_list=True,
        scans=("phases",),
    )
    carry: tuple[CarriedFile, ...] = declare_carry("mr")
    warped_mr: bool = declare(Kind.FLAG, "also write the MR on each phase", False)
    # By phase: the names of those `corrections` that were moved there from another phase, and so keep their radius.
    spread_names: Mapping[str, Collection[str]] | None = None
    offered_transforms: tuple[StoredTransform, ...] = ()  # the REGs beside the images, without `initial_transform`
    contoured_roi: Segmentation | None = None  # the region of interest on `mr`, from `roi_structures` without `roi`
    store: MutableMapping[str, Any] | None = None  # receives each phase's result

    @property
    def contoured_name(self) -> str:
        return f"CT {self.drawn_on}" if self.drawn_on else super().contoured_name

    def resolve_inputs(self) -> Self:
        from tissueshift.contour.contoured_scan import find_drawn_phase
        from tissueshift.core.structure_selection import select_roi
        from tissueshift.io.scans import find_referenced_phase

        provenance, has_contoured_roi = self.provenance, self.roi_structures and not self.roi
        guide_source = provenance.sources.get("ct_contours")
        return replace(
            super().resolve_inputs(),
            drawn_on=self.drawn_on or find_drawn_phase(self.mr, self.phases, provenance),
            guide_phase=self.guide_phase or find_referenced_phase(guide_source, provenance.phase_sources),
            roi=self.roi and select_roi(self.roi, self.roi_structures),
            contoured_roi=select_roi(self.contours, self.roi_structures) if has_contoured_roi else None,
        )

    def check_inputs(self) -> None:
        from tissueshift.contour.contoured_scan import require_phase

        if not self.phases:
            raise InputError("phases (--ct) is empty; pass at least one CT.")
        self.check_motion_inputs(self.contours.segments, list(self.phases), self.method)
        for name, _ in self.corrections:
            require_phase(self.phases, name, "Each key of corrections")
        if self.reference is not None:
            _select_reference_phase(self.phases, {"reference": self.reference})
        if (self.ct_contours or self.landmarks or self.corrections) and not METHODS[self.method].is_constrained:
            allowed = " or ".join(repr(name) for name, method in METHODS.items() if method.is_constrained)
            raise InputError(
                f"method (--method) '{self.method}' does not support CT contours or landmarks; use {allowed}."
            )


@dataclass(frozen=True, kw_only=True, eq=False)
class ScoreParameters(ContouredMrParameters):
    """The parameters of `contour score`, apart from the transform."""

    ct: Image = declare(Kind.SCAN, "one phase", modality="CT")
    truth: Segmentation = declare(Kind.CONTOURS, "the contours drawn on that phase", scans=("ct",))
    trained: tuple[str, ...] = declare_names(
        "structures that are the liver, the spleen or a kidney, if their names do not say so"
    )
