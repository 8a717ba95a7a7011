"""Identifying the scan that the contours were drawn on: an MR, another CT, or a phase. It needs no torch."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tissueshift.core import AIR_HU, CT_BELOW_HU
from tissueshift.core.errors import InputError
from tissueshift.core.image import Image
from tissueshift.core.provenance import Provenance

if TYPE_CHECKING:
    from tissueshift.io.inputs import InputReader, Scan

_MR_OPTIONS = {"carry": "--carry", "warped_mr": "--warped-mr", "landmarks": "--landmarks"}


def require_phase(phases: Mapping[str, Image], name: str | None, label: str) -> None:
    """Raise `InputError` unless `name`, the value of the parameter `label`, is None or one of `phases`."""
    if name is not None and name not in phases:
        raise InputError(f"{label} must be one of {', '.join(phases)}; got '{name}'.")


def locate_contoured_scan(reader: InputReader[Any]) -> Scan | None:
    """Return the scan that `drawn_on` or the DICOM references of the contours identify, or None to read `mr` itself."""
    from tissueshift.io.dicom.contents import Sourced, format_entry_name, read_stack
    from tissueshift.io.scans import find_contoured_stack, find_referenced_phase, holds_stack

    phases, drawn_on, mr, contours = map(reader.get_value, ("phases", "drawn_on", "mr", "contours"))
    provenance = reader.provenance
    require_phase(phases, reader.get_value("guide_phase"), "guide_phase (--guide-phase)")
    if drawn_on is not None:
        if mr is not None:
            raise InputError("drawn_on (--drawn-on) says that the contours lie on a phase; omit mr (--mr).")
        require_phase(phases, drawn_on, "drawn_on (--drawn-on)")
        return reader.get_scan("phases", drawn_on)
    if isinstance(contours, Sourced) and (name := find_referenced_phase(contours.source, provenance.phase_sources)):
        return reader.get_scan("phases", name)
    stack = None
    if isinstance(contours, Path):
        other_paths = [*provenance.paths.get("phases", ()), contours]
        stack = find_contoured_stack(contours, provenance.paths.get("mr", []), other_paths, is_ct=mr is not None)
    if not stack:
        if mr is None:
            raise InputError(
                "The contours reference no DICOM scan among the inputs; pass the scan that they were drawn on as mr "
                f"(--mr). Only if that scan is a phase, use drawn_on (--drawn-on): one of {', '.join(phases)}."
            )
        return None
    if mr is not None and not (isinstance(mr, Path) and holds_stack(mr, stack)):
        cause = f"{contours} was drawn on {format_entry_name(stack)}, and not on mr (--mr)"
        if flags := [flag for option, flag in _MR_OPTIONS.items() if reader.get_value(option)]:
            raise InputError(f"{cause}, to which {flags[0]} refers; omit --mr, or pass the contours drawn on it.")
        provenance.remarks.append(f"{cause}, which is ignored.")
    return read_stack(stack)


def find_drawn_phase(image: Image, phases: Mapping[str, Image], provenance: Provenance) -> str | None:
    """Return the name of the phase that is the same DICOM volume as the contoured `image`, or has the same voxels."""
    if source := provenance.sources.get("mr"):
        for name, other in provenance.phase_sources.items():
            if other._replace(path=source.path) == source:
                return name
    if not np.nanmin(image.array) < CT_BELOW_HU:
        return None
    for name, phase in phases.items():
        if phase.grid.matches(image.grid) and np.array_equal(phase.array, image.array):
            return name
    return None


def is_ct(image: Image) -> bool:
    """Return whether `image` holds air in Hounsfield units. The only negative value of a padded MR is below air."""
    sample = image.array[::2, ::4, ::4]
    negative = sample[sample < 0]
    return bool(negative.size and negative.min() < CT_BELOW_HU and negative.max() >= AIR_HU)
