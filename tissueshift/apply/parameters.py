"""The parameters of `apply`. Importing this module loads neither numpy nor torch."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tissueshift.core.parameters import DEVICES, Kind, Parameters, declare

if TYPE_CHECKING:
    from tissueshift.core.image import Image
    from tissueshift.io.carry import CarriedFile


def _read_reference_dose(reader: Any) -> object:
    """Return the reference with its source if it is an RTDOSE file, which is no scan; otherwise None."""
    from tissueshift.io.dicom.doses import read_dose_file

    return read_dose_file(path) if isinstance(path := reader.get_value("reference"), Path) else None


@dataclass(frozen=True, kw_only=True, eq=False)
class ApplyParameters(Parameters):
    """The inputs and settings of `apply`, apart from the transform, whose direction depends on them."""

    job = "apply"

    files: tuple[CarriedFile, ...] = declare(
        Kind.CARRIED,
        "images, label maps, segmentations, points, models, tracts, or DICOM series, RTSTRUCTs, SEGs and RTDOSEs",
        flag="files",
        metavar="FILE",
        is_list=True,
    )
    reference: Image | None = declare(
        Kind.SCAN,
        "an image or RTDOSE in the destination space, whose grid and frame of reference the results get",
        None,
        metavar="IMAGE",
        locate=_read_reference_dose,
    )
    inverse: bool = declare(Kind.FLAG, "move the files from the fixed space to the moving space", False)
    device: str = declare(Kind.TEXT, "auto uses CUDA where it works", "auto", choices=DEVICES)
    identify: bool = declare(Kind.FLAG, "put the DICOM patient name, ID and study date in the report", False)
