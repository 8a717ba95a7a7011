"""The checks of `apply` and `tre`. Another program's field may fold, lack an inverse, or cover only part of a file."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tissueshift.contour.structure_types import is_treated
from tissueshift.core import CT_BELOW_HU
from tissueshift.core.arrays import to_numpy, to_tensor
from tissueshift.core.doses import select_dose_grid
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.metrics import compute_point_distances
from tissueshift.core.provenance import is_dose_source
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Segmentation
from tissueshift.core.stored_transform import Displacements, StoredTransform
from tissueshift.core.transform import Transform
from tissueshift.io.carry import CarriedFile
from tissueshift.io.dicom.carried_export import FixedSpace

MAX_RESIDUAL_MM = 0.1
MAX_DISPLACEMENT_IN_FRAME_MM = 50.0  # more than tissue moves within one examination
MAX_MISSING_FRACTION = 0.01  # of a structure or a dose, outside the field or the reference
LOW_DOSE_FRACTION, HIGH_DOSE_FRACTION = 0.01, 0.2  # of the maximum dose
SAMPLE_COUNT = 50_000
FOLD_MARGIN_MM = 5.0


class Part(NamedTuple):
    """A file, or one of its structures."""

    name: str
    points: np.ndarray  # (n, 3): samples in the moving space, in LPS mm
    is_critical: bool  # whether a part of it that is missing puts the result in doubt


def describe_file(file: CarriedFile) -> str:
    """Return how the report refers to `file`. The name of a DICOM file or directory may identify the patient."""
    return f"{file.dicom.entry.series.modality} {file.dicom.entry.series.number}".strip() if file.dicom else file.name


def check_file(file: CarriedFile, stored: StoredTransform, transform: Transform, space: FixedSpace) -> dict[str, float]:
    """Add the checks of moving `file` into `space` to its record, and return the measurements.

    `transform` is `stored.to_transform()`.
    """
    name, parts = describe_file(file), [part for part in _sample_parts(file) if len(part.points)]
    record, content = space.record, file.content
    if isinstance(content, Segmentation):
        record.findings += content.findings
        record.notes += content.notes
    if space.grid and parts and isinstance(content, Image | Segmentation):
        grid = (
            select_dose_grid(content.grid, transform, space.grid, space.is_dose)
            if is_dose_source(file.source)
            else space.grid
        )
        parts = _crop_to_grid(name, parts, transform, space.grid, grid, record)
    if not parts:
        return {}
    measurements = check_parts(name, parts, stored, transform, record)
    frame_uids = [source.frame_of_reference_uid for source in (file.source, space.source) if source]
    if len(frame_uids) == 2 and frame_uids[0] == frame_uids[1] and not stored.source:
        distance_mm = measurements["mean_displacement_mm"]
        record.add_check(
            f"displacement of {name} within its frame of reference, mm",
            distance_mm,
            f"{name} already has the frame of reference of the reference, but moves by {distance_mm:.0f} mm; check "
            "--inverse and --reference.",
            maximum=MAX_DISPLACEMENT_IN_FRAME_MM,
        )
    return measurements


def check_parts(
    name: str, parts: list[Part], stored: StoredTransform, transform: Transform, record: Record
) -> dict[str, float]:
    """Check the inversion, the folds and the coverage of `stored` at the `parts` of the file `name`."""
    moving_points = np.vstack([part.points for part in parts])
    fixed_points = transform.to_fixed(moving_points)
    residual_mm = float(compute_point_distances(transform.to_moving(fixed_points), moving_points).max())
    record.add_check(
        f"inversion residual in {name}, mm",
        residual_mm,
        f"The transform cannot be inverted in {name}: a point moved there and back misses its start by up to "
        f"{residual_mm:.2f} mm (limit {MAX_RESIDUAL_MM} mm); compute the registration with more regularization, or in "
        "the other direction.",
        maximum=MAX_RESIDUAL_MM,
    )
    folded_fraction, is_undefined = 0.0, np.zeros(len(moving_points), bool)
    for step, points in _trace_fields(stored, fixed_points, transform):
        folded_fraction = max(folded_fraction, _measure_folds(step, points, transform))
        is_undefined |= step.find_undefined(points)
    record.add_check(
        f"folded fraction around {name}",
        folded_fraction,
        f"The transform folds in {100 * folded_fraction:.2g}% of the region around {name}, where it duplicates or "
        "removes tissue; compute the registration with more regularization.",
        maximum=0,
    )
    for part, flags in zip(parts, _split_by_part(is_undefined, parts), strict=True):
        if not stored.is_linear:
            _report_missing(part, float(flags.mean()), "the transform's field", "it is extrapolated", record)
    displacements_mm = compute_point_distances(fixed_points, moving_points)
    return {
        "mean_displacement_mm": float(displacements_mm.mean()),
        "max_displacement_mm": float(displacements_mm.max()),
        "inversion_residual_mm": residual_mm,
        "folded_percent": 100 * folded_fraction,
        "extrapolated_percent": 100 * float(is_undefined.mean()),
    }


def _sample_parts(file: CarriedFile) -> list[Part]:
    name, content = describe_file(file), file.content
    if isinstance(content, Segmentation):
        return [Part(f"'{item.name}' of {name}", item.interior_points, is_treated(item)) for item in content.segments]
    if isinstance(content, Image) and is_dose_source(file.source):
        levels = abs(content.array) / (float(abs(content.array).max()) or 1)
        is_high = levels > HIGH_DOSE_FRACTION
        low_dose = _sample_mask((levels > LOW_DOSE_FRACTION) & ~is_high, content.grid)
        return [Part(name, _sample_mask(is_high, content.grid), True), Part(f"the low dose of {name}", low_dose, False)]
    if isinstance(content, Image):
        return [
            Part(name, _sample_mask(content.array, content.grid) if content.is_label else _sample_body(content), False)
        ]
    positions = np.asarray(file.positions)
    return [Part(name, positions[:: 1 + len(positions) // SAMPLE_COUNT], True)]


def _sample_mask(mask: np.ndarray, grid: Grid) -> np.ndarray:
    """Return up to `SAMPLE_COUNT` centres (n, 3), in LPS mm, of the non-zero voxels of `mask` (k, j, i)."""
    indices = np.flatnonzero(mask)
    return _locate_voxels(np.random.default_rng(0).choice(indices, min(len(indices), SAMPLE_COUNT), False), grid)


def _sample_body(scan: Image) -> np.ndarray:
    """Like `_sample_mask`, for the voxels of `scan` that are neither zero nor air."""
    indices = np.random.default_rng(0).integers(scan.array.size, size=SAMPLE_COUNT)
    values = scan.array.flat[indices]
    return _locate_voxels(indices[(values > CT_BELOW_HU) & (values != 0)], scan.grid)


def _locate_voxels(flat_indices: np.ndarray, grid: Grid) -> np.ndarray:
    return grid.to_world(np.column_stack(np.unravel_index(flat_indices, grid.shape)[::-1]))


def _crop_to_grid(
    name: str, parts: list[Part], transform: Transform, reference: Grid, grid: Grid, record: Record
) -> list[Part]:
    """Report what lands outside `grid`, on which the file is written, and return the remaining samples."""
    fixed_points = to_tensor(transform.to_fixed(np.vstack([part.points for part in parts])))
    if not reference.contains(fixed_points).any():
        finding = f"{name} lands entirely outside the reference; check the transform, --inverse and --reference."
        record.add_check(f"fraction of {name} outside the reference", 1.0, finding, maximum=MAX_MISSING_FRACTION)
        return []
    is_inside = to_numpy(grid.contains(fixed_points))
    cropped_parts = []
    for part, flags in zip(parts, _split_by_part(is_inside, parts), strict=True):
        _report_missing(part, 1 - float(flags.mean()), "the reference", "it is cut off", record)
        cropped_parts += [part._replace(points=part.points[flags])] if flags.any() else []
    return cropped_parts


def _report_missing(part: Part, fraction: float, region: str, consequence: str, record: Record) -> None:
    sentence = f"{fraction:.0%} of {part.name} lies outside {region}, where {consequence}."
    if part.is_critical:
        record.add_check(f"fraction of {part.name} outside {region}", fraction, sentence, maximum=MAX_MISSING_FRACTION)
    elif fraction > MAX_MISSING_FRACTION:
        record.notes.append(sentence)


def _split_by_part(values: np.ndarray, parts: list[Part]) -> list[np.ndarray]:
    return np.split(values, np.cumsum([len(part.points) for part in parts[:-1]], dtype=int))


def _trace_fields(
    stored: StoredTransform, fixed_points: np.ndarray, transform: Transform
) -> Iterator[tuple[Displacements, np.ndarray]]:
    """Yield each field of `stored`, with the positions (n, 3) at which `fixed_points` sample its vectors."""
    for index, step in enumerate(stored.steps):
        if isinstance(step, Displacements):
            earlier_steps = StoredTransform(stored.steps[: index + step.is_inverted])
            yield step, earlier_steps.to_transform(transform.device).to_moving(fixed_points)


def _measure_folds(step: Displacements, points: np.ndarray, transform: Transform) -> float:
    """Return the fraction of the surroundings of `points` (n, 3) in which the field has no positive Jacobian.

    An inversion avoids the folded layer itself, so the Jacobian at `points` alone would not show it.
    """
    rng = np.random.default_rng(0)
    radius_mm = max(FOLD_MARGIN_MM, float(step.grid.spacing.max()))
    samples = points[rng.integers(len(points), size=SAMPLE_COUNT)] + rng.uniform(
        -radius_mm, radius_mm, (SAMPLE_COUNT, 3)
    )
    samples = samples[~step.find_undefined(samples)]
    field = Field(to_tensor(np.moveaxis(step.vectors, -1, 0), transform.device), step.grid)
    return float((field.sample_jacobian(to_tensor(samples, transform.device)) <= 0).sum()) / max(len(samples), 1)
