"""The volumes into which a planned cut divides the preoperative liver."""

from collections.abc import Iterable
from typing import Literal, TypedDict

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse import csgraph
from scipy.spatial.transform import Rotation

from tissueshift.core.affine import make_affine
from tissueshift.core.grid import Grid
from tissueshift.core.mesh import Mesh
from tissueshift.mechanics.voxelise import find_crossed_edges, voxelise

SPACING_MM = 2.5
MAX_GAP_VOXELS = 2  # between the rim of a cut and the liver's surface
MIN_DIVIDING_FRACTION = 0.9  # of the cut's area within the liver
# On a grid that is parallel to a cut, the volumes would be wrong by up to half a layer of voxels.
_GRID_ROTATION = Rotation.from_rotvec((0.19, 0.27, 0.33)).as_matrix()


class ResectionVolumes(TypedDict):
    """`metrics.resection` in report.json."""

    resected_ml: float
    remnant_ml: float
    remnant_percent: float
    resected_side: Literal["with the tumours", "smaller"]


def compute_resection_volumes(liver: Mesh, cut: Mesh, tumours: Iterable[Mesh]) -> ResectionVolumes | None:
    """Return the volumes on the two sides of `cut`, or None if it does not divide `liver`.

    All meshes are triangle surfaces in LPS mm. `cut` may be open or closed, and need not be oriented. The resected side
    is that which holds the centres of all `tumours` or, if there is no such side, the smaller one.
    """
    aligned = Grid.around(liver.vertices @ _GRID_ROTATION, SPACING_MM, SPACING_MM)
    grid = Grid(aligned.shape, make_affine(_GRID_ROTATION) @ aligned.index_to_world)
    mask, crossed_edges = voxelise(liver, grid).array > 0, find_crossed_edges(cut, grid)
    sides = _label_sides(mask, crossed_edges)
    if sides is None:  # the cut may have been drawn up to the surface, and not beyond it
        core = ndimage.binary_erosion(mask, np.ones((3, 3, 3)), MAX_GAP_VOXELS)
        if (sides := _label_sides(core, crossed_edges)) is None:
            return None
        sides = _fill_nearest(sides) * mask
    volumes_ml = np.bincount(sides[mask], minlength=3)[1:] * grid.voxel_volume / 1000
    positions, labels = grid.get_voxel_positions(mask), sides[mask]
    # A tumour may be a hole in the liver's surface.
    tumour_sides = {labels[((positions - tumour.vertices.mean(0)) ** 2).sum(1).argmin()] for tumour in tumours}
    has_tumour_side = len(tumour_sides) == 1
    index = tumour_sides.pop() - 1 if has_tumour_side else volumes_ml.argmin()
    resected_ml, remnant_ml = float(volumes_ml[index]), float(volumes_ml[1 - index])
    return ResectionVolumes(
        resected_ml=resected_ml,
        remnant_ml=remnant_ml,
        remnant_percent=100 * remnant_ml / (resected_ml + remnant_ml),
        resected_side="with the tumours" if has_tumour_side else "smaller",
    )


def describe_resection(volumes: ResectionVolumes | None) -> str:
    """Return a sentence on the result of `compute_resection_volumes`."""
    if not volumes:
        return "The planned cut does not divide the liver, so it has no volumes; extend it beyond the liver's surface."
    side = "the smaller side" if volumes["resected_side"] == "smaller" else "the side with the tumours"
    return (
        f"The planned cut removes {volumes['resected_ml']:.0f} ml ({side}), and leaves {volumes['remnant_ml']:.0f} ml "
        f"({volumes['remnant_percent']:.0f}% of the liver)."
    )


def _label_sides(mask: np.ndarray, crossed_edges: list[np.ndarray]) -> np.ndarray | None:
    """Return the side (k, j, i), 1 or 2, of each voxel of `mask` and 0 elsewhere, or None if it is not divided.

    The cut splits the voxels into connected components, and two components that it separates are on opposite sides.
    """
    voxel_count = int(mask.sum())
    indices = np.cumsum(mask, dtype=np.int32).reshape(mask.shape) - 1
    edge_lists, crossing_lists = [], []
    for axis, is_crossed in enumerate(crossed_edges):
        lower, upper = ((slice(None),) * axis + (part,) for part in (slice(-1), slice(1, None)))
        is_inside = mask[lower] & mask[upper]
        edge_lists.append(np.stack([indices[lower][is_inside], indices[upper][is_inside]]))
        crossing_lists.append(is_crossed[is_inside])
    edges, is_cut = np.hstack(edge_lists), np.concatenate(crossing_lists)
    if not is_cut.any():
        return None
    count, components = csgraph.connected_components(_build_graph(edges[:, ~is_cut], voxel_count), directed=False)
    contacts = components[edges[:, is_cut]]
    is_dividing = contacts[0] != contacts[1]
    if is_dividing.mean() < MIN_DIVIDING_FRACTION:
        return None
    largest = np.bincount(components).argmax()
    cut_counts = csgraph.shortest_path(
        _build_graph(contacts[:, is_dividing], count), directed=False, unweighted=True, indices=largest
    )
    sides = np.zeros(mask.shape, np.uint8)
    sides[mask] = (np.nan_to_num(cut_counts, posinf=0) % 2 + 1)[components]
    return sides


def _build_graph(edges: np.ndarray, node_count: int) -> sparse.csr_matrix:
    return sparse.csr_matrix((np.ones(edges.shape[1]), tuple(edges)), (node_count, node_count))


def _fill_nearest(labels: np.ndarray) -> np.ndarray:
    """Return `labels` with each zero replaced by the nearest other value."""
    return labels[tuple(ndimage.distance_transform_edt(labels == 0, return_distances=False, return_indices=True))]
