"""Reading the transform of `apply` in the requested direction, and checking the files against it, without torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tissueshift.apply.parameters import ApplyParameters
from tissueshift.core.affine import apply_affine
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.provenance import Source
from tissueshift.core.stored_transform import Displacements, StoredTransform
from tissueshift.io.dicom.source import require_one_patient
from tissueshift.io.frames import make_frame_error
from tissueshift.io.initial_transforms import read_initial_transform
from tissueshift.io.inputs import InputReader


@dataclass(frozen=True)
class ApplyInputs:
    """All that `apply` has read."""

    parameters: ApplyParameters
    transform: StoredTransform  # from the destination space to the space of the files, also with `inverse`
    notes: list[str]


def read_inputs(transform: object, reader: InputReader[ApplyParameters]) -> ApplyInputs:
    """Read `transform`, which is a `Path` or an object, and the parameters of `reader`."""
    parameters = reader.read_parameters()
    if not parameters.files:
        raise InputError("files is empty; pass at least one file to move.")
    sources = _collect_sources(parameters)
    stored = _read_oriented_transform(transform, sources, parameters.inverse)
    if not parameters.different_patients:
        require_one_patient([stored.source, *sources.values()], "add --different-patients")
    return ApplyInputs(parameters, stored, _check_point_frames(parameters, stored))


def _collect_sources(parameters: ApplyParameters) -> Mapping[str, Source | None]:
    """Return the source of the reference, and that of a file. Series and contours tell a REG's images apart."""
    sources = sorted(filter(None, (file.source for file in parameters.files)), key=lambda s: s.modality == "RTDOSE")
    return {"reference": parameters.provenance.sources.get("reference"), "file": next(iter(sources), None)}


def _read_oriented_transform(value: object, sources: Mapping[str, Source | None], inverse: bool) -> StoredTransform:
    name = str(value) if isinstance(value, Path) else "transform"
    fixed, moving = (sources[key] for key in (("file", "reference") if inverse else ("reference", "file")))
    stored = read_initial_transform(value, name, fixed, moving)
    if stored is None:
        raise TypeError(
            f"transform takes a path, a Transform, a SimpleITK transform or a 4x4 matrix; got {type(value).__name__}."
        )
    if stored.source and stored.is_reversed and (source := sources["file"] or sources["reference"]):
        is_registered = (source is sources["file"]) != inverse
        raise InputError(
            f"The {source.modality} in {source.path} lies in the {'registered' if is_registered else 'source'} frame "
            f"of reference of {name}, which is the wrong side for this direction; "
            f"{'omit' if inverse else 'add'} --inverse."
        )
    return stored.invert() if inverse else stored


def _check_point_frames(parameters: ApplyParameters, transform: StoredTransform) -> list[str]:
    """Refuse points and meshes whose frame is wrong or ambiguous, as `--carry` does, and return notes on the rest."""
    region, notes = _estimate_source_region(parameters, transform), []
    for file in parameters.files:
        if region:
            file.require_unflipped(region, "the region of the transform")
        elif file.is_tract and file.is_frame_assumed:
            raise make_frame_error(file.name, "tractography programs write RAS while Slicer assumes LPS")
        if file.has_ambiguous_frame(region) if region else file.is_frame_assumed:
            notes.append(f"{file.name} declares no frame and is read as LPS; pass --frame ras if it is RAS.")
    return notes


def _estimate_source_region(parameters: ApplyParameters, transform: StoredTransform) -> Grid | None:
    """Return a box around the reference or else the last field, in the space of the files; None if there is neither."""
    corners = parameters.reference.grid.corners if parameters.reference else None
    for step in transform.steps:
        if not isinstance(step, Displacements):
            corners = None if corners is None else apply_affine(step, corners)
        elif not parameters.reference:
            corners = step.grid.corners
    return None if corners is None else Grid.around(np.asarray(corners), 1.0)
