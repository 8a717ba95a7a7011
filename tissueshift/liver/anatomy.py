"""The liver's anatomy: surfaces from meshes and segmentations, vessel names, and samples of vessels and curves."""

import functools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import spatial

from tissueshift.core.errors import InputError
from tissueshift.core.masks import crop_mask
from tissueshift.core.mesh import Mesh
from tissueshift.core.names import is_tumour_name, make_unique_name
from tissueshift.core.points import Points, concatenate_points
from tissueshift.core.segmentation import Segment, Segmentation
from tissueshift.mechanics.embedding import embed_points
from tissueshift.mechanics.geometry import extract_boundary, sample_surface_points

# The fraction of a segment inside the liver's convex hull from which it counts as enclosed, and as adjacent.
MIN_ENCLOSED_FRACTION, MIN_ADJACENT_FRACTION = 0.7, 0.3
VESSEL_SAMPLE_COUNT = 4000  # of all vessels together
CURVE_NEIGHBOUR_COUNT = 4

_VESSEL_PATTERN = re.compile(r"vein|vessel|vena|\bivc\b")
_PATTERN_BY_VESSEL_KIND = {  # the first match wins
    "artery": "arter",
    "portal": r"portal|\b[lrm]?pv\b",
    "hepatic": r"hepatic\b(?! vess)|hepaticv(?!ess)|\b[lrm]?hv\b",
}


@functools.lru_cache(4096)
def normalize_label(name: str) -> str:
    """Return the words of `name` in lower case, without the numbers that Slicer appends to the names of points."""
    return " ".join(re.findall(r"[^\W\d_]+", unicodedata.normalize("NFKC", name).casefold()))


@functools.lru_cache(4096)
def classify_vessel(name: str) -> str:
    """Return "artery", "portal" or "hepatic" according to `name`, or "" if it indicates none of them."""
    label = normalize_label(name)
    return next((kind for kind, pattern in _PATTERN_BY_VESSEL_KIND.items() if re.search(pattern, label)), "")


def merge_ultrasound_points(sources: Sequence[tuple[str, Points]]) -> Points | None:
    """Concatenate named point lists, or return None if they are empty.

    A point whose own name indicates no kind of vessel gets the name of its list, if that has one.
    """
    point_lists = []
    for list_name, points in sources:
        names = points.names or ("",) * len(points)
        if list_name:
            names = tuple(name if classify_vessel(name) else list_name for name in names)
        point_lists.append(Points(points.positions, names))
    return concatenate_points(point_lists) or None


def extract_surface(mesh: Mesh) -> Mesh:
    """Return the boundary of a tetrahedral `mesh`, or a triangle mesh unchanged."""
    return extract_boundary(mesh) if mesh.is_volume else mesh


def extract_named_surfaces(sources: Sequence[tuple[str, Mesh | Segmentation]]) -> dict[str, Mesh]:
    """Return a triangle surface for each mesh and each segment in `sources`, keyed by a unique name.

    The name is the segment's, or the source's for a mesh and for a segment with a default name.
    """
    named_surfaces = []
    for name, source in sources:
        if isinstance(source, Mesh):
            named_surfaces.append((name, extract_surface(source)))
            continue
        segments = source.volumetric_segments
        if not segments:
            raise InputError(f"The segmentation '{name}' is empty; draw it, or omit it.")
        for segment in segments:
            fallback_name = name if len(segments) == 1 else f"{name} {segment.value}"
            has_default_name = normalize_label(segment.name) in ("label", "segment")
            named_surfaces.append((fallback_name if has_default_name else segment.name, _extract_surface(segment)))
    surfaces: dict[str, Mesh] = {}
    for name, mesh in named_surfaces:
        surfaces[make_unique_name(f"{name} ({len(surfaces) + 1})" if name in surfaces else name, surfaces)] = mesh
    return surfaces


def extract_liver_surfaces(
    segmentation: Segmentation, liver_segment: str | None
) -> tuple[Mesh, dict[str, Mesh], dict[str, Mesh]]:
    """Return the surfaces of the liver, and of the adjacent segments that are named as vessels and as tumours.

    `liver_segment` is the liver's name or label value, or None to select it automatically. Segments rarely overlap, so
    enclosed tumours are merged into the liver. If no segment is named as the liver, all enclosed segments are.
    """
    segments, grid = segmentation.volumetric_segments, segmentation.grid
    if not segments:
        raise InputError("The liver's segmentation is empty; it must have a segment of the liver.")
    tumours = [item for item in segments if item.interpreted_type == "GTV" or is_tumour_name(item.name)]
    vessels = [item for item in segments if item not in tumours and _is_vessel_name(item.name)]
    others = [item for item in segments if item not in tumours + vessels]
    if liver_segment is not None:
        matches = [item for item in segments if liver_segment.casefold() in (item.name.casefold(), str(item.value))]
    else:
        matches = [item for item in others if normalize_label(item.name) == "liver"]
    liver = max(matches or others or segments, key=lambda item: item.volume_ml)
    # The offset copies keep the hull from being degenerate.
    hull = spatial.ConvexHull(np.vstack([liver.interior_points + offset for offset in 2 * np.eye(4, 3)])).equations
    fractions = {item: _compute_enclosed_fraction(item, hull) for item in segments if item is not liver}
    enclosed = [item for item in fractions if fractions[item] >= MIN_ENCLOSED_FRACTION]
    adjacent = [item for item in fractions if fractions[item] >= MIN_ADJACENT_FRACTION]
    if not matches and (liver_segment is not None or not others or set(others) - {liver, *enclosed}):
        names = ", ".join(f"'{item.name}'" for item in segments[:20])
        if liver_segment is not None:
            raise InputError(f"segment (--segment) must be one of {names}, or its label value; got '{liver_segment}'.")
        raise InputError(f"It is unclear which segment is the liver; set segment (--segment) to one of {names}.")
    mask = liver.to_array(grid)
    for item in enclosed:
        if item in tumours or not matches:
            mask[item.get_slices(grid)] |= item.mask.array
    vessel_surfaces, tumour_surfaces = (
        extract_named_surfaces([(item.name, _extract_surface(item)) for item in group if item in adjacent])
        for group in (vessels, tumours)
    )
    return _extract_surface(replace(liver, mask=crop_mask(mask, grid))), vessel_surfaces, tumour_surfaces


def _is_vessel_name(name: str) -> bool:
    return bool(classify_vessel(name) or _VESSEL_PATTERN.search(normalize_label(name)))


def _compute_enclosed_fraction(segment: Segment, hull: np.ndarray) -> float:
    """Return the fraction of `segment` inside the convex hull with the plane equations `hull` (f, 4)."""
    return float(((segment.interior_points @ hull[:, :3].T + hull[:, 3]).max(1) < 0).mean())


@dataclass(frozen=True, eq=False)
class StructureSamples:
    """Oriented samples of the vessels, and of surface curves such as the falciform ligament.

    A curve is represented by two surfaces that intersect in it, so that every match is of a point to a plane.
    """

    samples: np.ndarray  # (a, 3), preoperative LPS mm
    normals: np.ndarray  # (a, 3), of either sign
    groups: np.ndarray  # (a,): each sample's group index; one group for each vessel, then two for each curve
    vessels: tuple[str, ...]
    curves: tuple[str, ...]


def sample_structures(volume_mesh: Mesh, vessels: Mapping[str, Mesh], features: Points | None) -> StructureSamples:
    """Sample the triangle surfaces `vessels` within `volume_mesh`, and the curves in `features`.

    The points of `features` whose names have the same `normalize_label` form one curve.
    """
    groups = [(np.zeros((0, 3)),) * 2]  # an empty one, so that stacking works without any structure
    for vessel in vessels.values():
        samples, normals = sample_surface_points(vessel, VESSEL_SAMPLE_COUNT // len(vessels))
        # The elastic model does not determine the displacement of a vessel outside the liver.
        is_inside = embed_points(samples, volume_mesh).weights.min(1) > -0.5
        groups.append((samples[is_inside], normals[is_inside]))
    labels = np.array([normalize_label(name) for name in features.names] if features else [], str)
    curves = tuple(dict.fromkeys(labels.tolist()))
    for curve in curves:
        assert features
        points = features.positions[labels == curve]
        axes = compute_local_axes(points, find_neighbours(points, points, CURVE_NEIGHBOUR_COUNT))[2]
        groups += [(points, axes[..., 0]), (points, axes[..., 1])]
    group_indices = np.repeat(np.arange(-1, len(groups) - 1), [len(samples) for samples, _ in groups])
    samples, normals = map(np.vstack, zip(*groups, strict=True))
    return StructureSamples(samples, normals, group_indices, tuple(vessels), curves)


def find_neighbours(points: np.ndarray, queries: np.ndarray, max_count: int) -> np.ndarray:
    """Return the indices (m, k) of the nearest `points` (n, 3) to `queries` (m, 3), where k = min(max_count, n)."""
    return spatial.KDTree(points).query(queries, range(1, min(max_count, len(points)) + 1))[1]


def compute_local_axes(points: np.ndarray, neighbours: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the principal component analysis of each neighbourhood `points[neighbours]` (m, k, 3).

    Returns:
        The centroids (m, 3); the sums of squares (m, 3) along the axes, ascending; and the axes, as columns (m, 3, 3).
    """
    neighbourhoods = points[neighbours]
    centroids = neighbourhoods.mean(1)
    offsets = neighbourhoods - centroids[:, None]
    sums_of_squares, axes = np.linalg.eigh(offsets.swapaxes(-1, -2) @ offsets)
    return centroids, sums_of_squares, axes


def _extract_surface(segment: Segment) -> Mesh:
    from tissueshift.io.meshes import extract_segment_surface  # a job on meshes needs no VTK

    return extract_segment_surface(segment)
