"""The volume, the motion and the uncertainty of a structure on each phase, as it now is in the scene."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from tissueshift.core.segmentation import Segment
from tissueshift.scene.contour_phases import Phase, list_phases
from tissueshift.scene.contour_structures import Structure, read_phase_grid
from tissueshift.scene.reading import read_image_node, read_table_rows
from tissueshift.scene.results import PublishedResult


@dataclass(frozen=True)
class PhaseMeasures:
    """One structure on one phase. A measure is None where it is undefined."""

    volume_ml: float | None
    centroid: list[float] | None  # in LPS mm
    shift_mm: float | None  # of the centroid, from the reference phase
    uncertainty_mm: float | None  # the mean 95% radius of the mapped structure, as in the report


def measure_structure(result: PublishedResult, structure: Structure) -> dict[str, PhaseMeasures]:
    """Return the measures of `structure` by phase name."""
    rows = read_table_rows(result.nodes.get("motion"), "structure", "phase", "uncertainty_mm")
    radii_mm = {row["phase"]: row["uncertainty_mm"] for row in rows if row["structure"] == structure.original_name}
    phases, volumes_ml, centroids = list_phases(result), dict[str, float](), dict[str, list[float]]()
    for phase in phases:
        if phase.name in structure.segments:
            segment = structure.read_phase_segment(phase.name, read_phase_grid(phase))
            volumes_ml[phase.name] = segment.volume_ml
            centroids |= {phase.name: segment.centroid.tolist()} if segment.mask.array.any() else {}
    origin = next((centroids.get(phase.name) for phase in phases if phase.is_reference), None)
    shifts_mm = {name: math.dist(centroid, origin) for name, centroid in centroids.items() if origin}
    return {
        name: PhaseMeasures(volumes_ml.get(name), centroids.get(name), shifts_mm.get(name), radii_mm.get(name))
        for name in (phase.name for phase in phases)
    }


def locate_largest_uncertainty(structure: Structure, phase: Phase) -> tuple[np.ndarray, float | None] | None:
    """Return the point (3,) on the surface of `structure` that has the largest 95% radius on `phase`, and that radius.

    The point is in LPS mm. Without radii it is the centroid. None is returned if the structure is empty there.
    """
    segment = structure.read_phase_segment(phase.name, read_phase_grid(phase))
    if not segment.mask.array.any():
        return None
    if not phase.uncertainty:
        return segment.centroid, None
    points, radii = _list_surface_points(segment), read_image_node(phase.uncertainty)
    radii_mm = ndimage.map_coordinates(radii.array, radii.grid.to_index(points).T[::-1], order=1, mode="nearest")
    return (points[radii_mm.argmax()], float(radii_mm.max())) if radii_mm.any() else (segment.centroid, None)


def _list_surface_points(segment: Segment) -> np.ndarray:
    mask = segment.mask.array
    return segment.mask.grid.get_voxel_positions(mask & ~ndimage.binary_erosion(mask))
