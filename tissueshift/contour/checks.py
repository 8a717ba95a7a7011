"""ContourMap's input validation and quality checks. A `check_*` function without a record returns a finding or None."""

from collections.abc import Iterable, Mapping

import numpy as np

from tissueshift.contour.motion import PropagatedStructureStats
from tissueshift.contour.structure_types import is_target, is_treated
from tissueshift.core.affine import apply_affine, make_affine
from tissueshift.core.arrays import to_tensor
from tissueshift.core.errors import InputError
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Segment, Segmentation
from tissueshift.registration.preprocessing import PreprocessedImage

MAX_VOLUME_CHANGE, MAX_TARGET_VOLUME_CHANGE = 0.2, 0.1
MAX_UNCONSTRAINED_VOLUME_CHANGE = 0.5
MAX_PHASE_OFFSET_MM = 20.0
MAX_FRACTION_OUTSIDE = 0.05
MAX_BORDER_AREA_RATIO = 0.3  # a structure's area in a grid's outermost layer, over its mean cross-section

MIN_CONTRAST = 0.25  # across a mask's boundary, for it to count as aligned with the MR's edges
MIN_CONTRAST_RATIO = 1.5  # by which one placement of a mask must exceed the other
MAX_ORIENTATION_SEGMENT_COUNT = 20  # the largest segments, which suffice to check the orientation


def get_propagated_segments(contours: Segmentation) -> list[Segment]:
    """Return the volumes and the point structures of `contours`, without its empty segments."""
    return [segment for segment in contours.segments if segment.volume_ml or segment.points is not None]


def compute_fraction_outside(grid: Grid, points: np.ndarray) -> float:
    """Return the fraction of `points` (n, 3), in LPS mm, that lie outside `grid`."""
    return float((~grid.contains(to_tensor(points))).float().mean())


def is_truncated_by_grid(segment: Segment, grid: Grid) -> bool:
    """Return whether `segment` has a large cross-section in one of the outermost voxel layers of `grid`."""
    indices = grid.to_index(segment.interior_points)
    layer_counts = np.ptp(indices, axis=0) + 1
    border_fractions = np.maximum((indices < 0.5).mean(0), (indices > grid.size - 1.5).mean(0))
    return bool((border_fractions * layer_counts > MAX_BORDER_AREA_RATIO).any())


def require_contours_on_mr(mr_grid: Grid, contours: Segmentation, contoured_name: str = "MR") -> None:
    """Raise `InputError` if `contours` are empty, or if every structure lies mostly outside `mr_grid`.

    Here and below, `contoured_name` is how a sentence refers to the image on which the contours were drawn.
    """
    segments = contours.volumetric_segments or get_propagated_segments(contours)
    if not segments:
        raise InputError(f"The contours (--contours) are empty; draw at least one structure on the {contoured_name}.")
    if all(compute_fraction_outside(mr_grid, segment.interior_points) > 0.5 for segment in segments):
        raise InputError(
            f"The contours (--contours) lie outside the {contoured_name}; pass the contours that were drawn on it."
        )


def require_overlapping_phases(phase_grids: Mapping[str, Grid], reference: str) -> None:
    """Raise `InputError` if the centre of a phase lies outside the phase named `reference`."""
    for name, grid in phase_grids.items():
        if compute_fraction_outside(phase_grids[reference], grid.centre[None]):
            raise InputError(
                f"The centre of the CT {name} lies outside the reference phase {reference}; "
                "phases (--ct) must be those of one 4D-CT."
            )


def check_contour_grid(
    contour_grid: Grid, mr_grid: Grid, phase_grids: Iterable[Grid], contoured_name: str
) -> str | None:
    """Check that the contours do not have a CT's grid instead of the MR's."""
    if any(map(contour_grid.matches, phase_grids)) and not contour_grid.matches(mr_grid):
        return (
            f"The contours have the voxel grid of the CT, not of the {contoured_name}; check that they were drawn on "
            f"the {contoured_name}, or name their phase with --drawn-on."
        )
    return None


def check_phase_offset(phase: PreprocessedImage, field: Field, name: str, reference: str, record: Record) -> None:
    """Check that most of the body stays in place under `field`, which maps the `phase` `name` to `reference`."""
    points = to_tensor(phase.body_points, field.vectors.device)
    offset_mm = float((field.transform_points(points) - points).median(0).values.norm())
    record.add_check(
        f"offset of {name}, mm",
        offset_mm,
        f"The whole body is {offset_mm:.0f} mm further along in the CT {name} than in {reference} (limit: "
        f"{MAX_PHASE_OFFSET_MM:g} mm), which the ITV includes; check that both belong to one 4D-CT.",
        maximum=MAX_PHASE_OFFSET_MM,
    )


def describe_truncation(
    segment: Segment, mr_grid: Grid, stats_by_phase: Mapping[str, PropagatedStructureStats], contoured_name: str
) -> str | None:
    """Return a sentence if the MR's `segment` is not wholly inside the MR and every phase."""
    name = segment.name
    if (fraction := compute_fraction_outside(mr_grid, segment.interior_points)) > MAX_FRACTION_OUTSIDE:
        return (
            f"{fraction:.0%} of '{name}' lies outside the {contoured_name}, where no image data constrains the "
            "registration."
        )
    phase, stats = max(stats_by_phase.items(), key=lambda item: item[1].fraction_outside)
    if stats.fraction_outside > (0 if is_target(segment) else MAX_FRACTION_OUTSIDE):
        return f"{max(stats.fraction_outside, 0.01):.0%} of '{name}' lies outside the CT {phase} and is truncated."
    if segment.points is None and is_truncated_by_grid(segment, mr_grid):
        return f"'{name}' reaches the edge of the {contoured_name}, so its contours on the CT may be incomplete."
    return None


def check_volume(
    segment: Segment, stats_by_phase: Mapping[str, PropagatedStructureStats], contoured_name: str, record: Record
) -> None:
    """Check the volume change of the MR's `segment`, up to the first failure."""
    name, phases = segment.name, stats_by_phase.items()
    phase, stats = min(phases, key=lambda item: item[1].volume_ml)
    if not stats.volume_ml:
        record.findings.append(f"'{name}' is too small for the voxels of the CT {phase} and is missing there.")
        return
    phase, stats = max(phases, key=lambda item: abs(item[1].volume_ratio - 1))
    max_change = MAX_TARGET_VOLUME_CHANGE if is_target(segment) else MAX_VOLUME_CHANGE
    if not record.add_check(
        f"volume change of '{name}'",
        abs(stats.volume_ratio - 1),
        f"The volume of '{name}' changes by {stats.volume_ratio - 1:+.0%} from the {contoured_name} to the CT "
        f"{phase} (limit: {max_change:.0%}).",
        maximum=max_change,
    ):
        return
    phase, stats = max(phases, key=lambda item: abs(np.log(item[1].unconstrained_volume_ratio)))
    record.add_check(
        f"unconstrained volume change of '{name}'",
        np.expm1(abs(np.log(stats.unconstrained_volume_ratio))),
        f"The volume of '{name}' was preserved, but the registration to the CT {phase} would change it by "
        f"{stats.unconstrained_volume_ratio - 1:+.0%}: it has grown or shrunk, or the registration is wrong there.",
        maximum=MAX_UNCONSTRAINED_VOLUME_CHANGE,
    )


def check_radius(
    segment: Segment, stats_by_phase: Mapping[str, PropagatedStructureStats], tolerance_mm: float, record: Record
) -> None:
    """Check the largest radius of a target over the phases. For any other `segment`, a large one is a note."""
    phase, stats = max(stats_by_phase.items(), key=lambda item: item[1].radius_mm or 0)
    radius_mm = stats.radius_mm or 0
    sentence = (
        f"'{segment.name}' has a 95% radius of {radius_mm:.1f} mm on the CT {phase} (tolerance: {tolerance_mm:g} mm); "
        "check its contour there, or add a pair of landmarks near it."
    )
    if is_treated(segment):
        record.add_check(f"radius of '{segment.name}', mm", radius_mm, sentence, maximum=tolerance_mm)
    elif radius_mm > tolerance_mm:
        record.notes.append(sentence)


def check_itv_extent(segment: Segment, itv: Segment, grid: Grid) -> str | None:
    """If the MR's `segment` is a target, check that its `itv` does not reach the outermost voxels of `grid`."""
    if not (itv.volume_ml and is_treated(segment)):
        return None
    extents = zip(itv.get_slices(grid), grid.shape, strict=True)
    if any(extent.start == 0 or extent.stop == count for extent, count in extents):
        return f"The ITV of '{segment.name}' reaches the edge of the reference CT, and may be truncated there."
    return None


def check_mask_orientation(mr: Image, contours: Segmentation, contoured_name: str = "MR") -> str | None:
    """Check for a mask that was drawn on the voxels of `mr`, but whose header places it elsewhere.

    A tool that reorients a mask correctly and one that only overwrites its directions produce the same header. The
    two placements are therefore compared by how well the mask's boundary follows the edges of the MR.
    """
    header_matrix = mr.grid.world_to_index @ contours.grid.index_to_world
    alternative_matrix = _find_alternative_placement(mr.grid, contours.grid, header_matrix)
    segments = sorted(contours.volumetric_segments, key=lambda segment: segment.volume_ml)
    segments = segments[-MAX_ORIENTATION_SEGMENT_COUNT:]
    if alternative_matrix is None or not segments:
        return None
    indices = contours.grid.to_index(np.vstack([segment.interior_points for segment in segments]))
    if abs(apply_affine(header_matrix, indices) - apply_affine(alternative_matrix, indices)).max() < 0.5:
        return None
    boundaries = [_sample_boundary_pairs(segment, contours.grid) for segment in segments]
    header_contrast, alternative_contrast = (
        np.mean([_measure_contrast(mr, apply_affine(matrix, pairs)) for pairs in boundaries])
        for matrix in (header_matrix, alternative_matrix)
    )
    # A pure translation is plausible, as between two series of one protocol, so it needs evidence against it.
    if np.allclose(header_matrix[:3, :3], np.eye(3), atol=0.01):
        if alternative_contrast > max(MIN_CONTRAST_RATIO * header_contrast, MIN_CONTRAST):
            return (
                f"The contours have the {contoured_name}'s size but another origin, and fit it better with its own "
                f"origin; check them on the {contoured_name}, and save them with its geometry."
            )
    elif header_contrast < max(MIN_CONTRAST_RATIO * alternative_contrast, MIN_CONTRAST):
        return (
            f"The contours have the {contoured_name}'s voxels but other axis directions, and may be mirrored or "
            f"rotated; check them on the {contoured_name}, and save them with its geometry."
        )
    return None


def _find_alternative_placement(mr_grid: Grid, mask_grid: Grid, header_matrix: np.ndarray) -> np.ndarray | None:
    """Return the matrix from mask indices to MR indices if the mask's array has the MR's order, or else None."""
    if mask_grid.shape == mr_grid.shape:
        is_plausible = np.allclose(mask_grid.spacing, mr_grid.spacing, rtol=0.01) or np.allclose(mask_grid.spacing, 1)
        return np.eye(4) if is_plausible else None
    # Slicer crops a segmentation, so only its lattice shows that it had the MR's size.
    axes = header_matrix[:3, :3].round()
    is_permutation = abs(header_matrix[:3, :3] - axes).max() < 0.01 and np.array_equal(axes @ axes.T, np.eye(3))
    if not is_permutation or not np.array_equal(abs(axes) @ mr_grid.size, mr_grid.size):
        return None
    centre = (mr_grid.size - 1) / 2
    return make_affine(axes.T, centre - axes.T @ centre) @ header_matrix


def _sample_boundary_pairs(segment: Segment, grid: Grid) -> np.ndarray:
    """Return indices (n, 2, 3) of `grid`: a position inside and one outside each sampled face of the mask's surface."""
    mask = segment.mask.pad()
    pairs = []
    for axis, step in enumerate(np.eye(3)):
        lower_voxels = np.argwhere(np.diff(mask.array, axis=axis))
        lower_voxels = lower_voxels[:: 1 + len(lower_voxels) // 2000]
        normals = np.where(mask.array[tuple(lower_voxels.T)], 1, -1)[:, None] * step
        pairs.append((lower_voxels + step / 2)[:, None] + 1.5 * np.stack([-normals, normals], 1))
    return grid.to_index(mask.grid.to_world(np.vstack(pairs)[..., ::-1]))


def _measure_contrast(mr: Image, pairs: np.ndarray) -> float:
    """Return, from 0 to 1, how consistently `mr` is brighter, or darker, at the inner indices of `pairs` (n, 2, 3)."""
    values = mr.array[tuple(pairs.round().clip(0, mr.grid.size - 1).astype(int).T[::-1])].astype(float)
    differences = np.nan_to_num(values[0] - values[1])
    return float(abs(differences.mean()) / max(np.sqrt(np.square(differences).mean()), 1e-12))
