"""The parameters of `register`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from tissueshift.core.errors import InputError
from tissueshift.core.parameters import (
    JobParameters,
    Kind,
    declare,
    declare_carry,
    declare_initial_transform,
    declare_method,
    declare_names,
    declare_roi,
    declare_tolerance,
)
from tissueshift.registration.methods import METHODS

if TYPE_CHECKING:
    from tissueshift.core.image import Image
    from tissueshift.core.segmentation import Segmentation
    from tissueshift.core.stored_transform import StoredTransform
    from tissueshift.io.carry import CarriedFile


@dataclass(frozen=True, kw_only=True, eq=False)
class RegistrationParameters(JobParameters):
    """The inputs and settings of `register`."""

    job = "register"

    fixed: Image = declare(Kind.SCAN, "the reference image, whose grid the result uses", flag="fixed")
    moving: Image = declare(Kind.SCAN, "the image that is warped onto the fixed image", flag="moving")
    modality: str | None = declare(
        Kind.TEXT,
        "ultrasound: the fixed image is a tracked ultrasound volume of the brain, and the moving image is a T1; "
        "the result is rigid",
        None,
        choices=("ultrasound",),
    )
    method: str = declare_method(METHODS)
    initial_transform: StoredTransform | None = declare_initial_transform(
        "fixed", "moving", "from the fixed image to the moving image"
    )
    roi: Segmentation | None = declare_roi("fixed", "the fixed image")
    roi_structures: tuple[str, ...] = declare_names("the structures of --roi that form the region (default: all)")
    tolerance_mm: float = declare_tolerance(12.0, "a carried point")
    carry: tuple[CarriedFile, ...] = declare_carry("moving")
    offered_transforms: tuple[StoredTransform, ...] = ()  # the REGs beside the images, without `initial_transform`

    def resolve_inputs(self) -> Self:
        from tissueshift.core.structure_selection import select_roi

        return replace(self, roi=select_roi(self.roi, self.roi_structures)) if self.roi else self

    def check_inputs(self) -> None:
        if self.roi_structures and not self.roi:
            raise InputError("roi_structures (--roi-structures) selects among the structures of roi; add --roi.")
        if self.modality == "ultrasound" and (self.roi or (self.initial_transform and self.initial_transform.steps)):
            raise InputError(
                "--modality ultrasound starts from the headers and compares the whole fan; omit --initial-transform "
                "and --roi."
            )
