"""The registry of ContourMap's methods. Each defines how one pair of images is registered.

The solvers are imported inside the functions, so that listing the methods does not load torch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from tissueshift.contour import DIRECT_NETWORK, MULTIMODAL_NETWORK, TEMPORAL_NETWORK
from tissueshift.core.parameters import Method

if TYPE_CHECKING:
    import numpy as np

    from tissueshift.core.field import Field
    from tissueshift.registration.constraints import ConstraintTerms
    from tissueshift.registration.preprocessing import PreprocessedImage
    from tissueshift.runtime.run import RunContext


class ImagePair(NamedTuple):
    """The input of a method's function."""

    fixed: PreprocessedImage
    moving: PreprocessedImage
    matrix: np.ndarray  # 4x4, rigid, from the fixed image to the moving image, in LPS mm
    network_name: str  # the name of the network that was trained for this kind of pair
    constraint_terms: ConstraintTerms | None  # the user's contours and landmarks, if they apply to this pair
    candidates: tuple[Field, ...] = ()  # estimates from the neighbouring phases
    initial_field: Field | None = None  # the part of the user's initial transform that is not rigid


@dataclass(frozen=True)
class ContourMethod(Method[Callable[[ImagePair, "RunContext"], "Field"]]):
    """A method whose function returns the displacement field that is applied before the pair's matrix."""

    is_direct: bool = False  # whether the MR is registered to every phase, not only to the reference phase
    is_constrained: bool = False  # whether it uses the user's contours and landmarks, and preserves target volumes
    is_rigid: bool = False  # whether it estimates no deformation


def register_refined(pair: ImagePair, run: RunContext) -> Field:
    """Run the iterative solver, started from the user's initial field or from one pass of the network."""
    from tissueshift.contour.networks import predict_field
    from tissueshift.registration.deformable import estimate_displacement_field

    network = run.load_network(pair.network_name)
    fixed, moving, matrix, _, terms, candidates, initial_field = pair
    initial_field = initial_field or predict_field(network, fixed, moving, matrix, pass_count=1)
    if pair.network_name == TEMPORAL_NETWORK:  # two CTs constrain the field well, so they need no prior
        return estimate_displacement_field(fixed, moving, matrix, None, terms, candidates=(initial_field, *candidates))
    return estimate_displacement_field(fixed, moving, matrix, initial_field, terms)


def register_with_network(pair: ImagePair, run: RunContext) -> Field:
    """Return the network's prediction, without refinement."""
    from tissueshift.contour.networks import PASS_COUNT, TEMPORAL_PASS_COUNT, make_antisymmetric, predict_field

    network = run.load_network(pair.network_name)
    if pair.network_name == TEMPORAL_NETWORK:
        return predict_field(make_antisymmetric(network), pair.fixed, pair.moving, pair.matrix, TEMPORAL_PASS_COUNT)
    return predict_field(network, pair.fixed, pair.moving, pair.matrix, PASS_COUNT)


def register_rigid(pair: ImagePair, run: RunContext) -> Field:
    """Return the user's initial field or else a zero field, which leaves only the pair's rigid matrix."""
    from tissueshift.registration.deformable import make_zero_field

    return pair.initial_field or make_zero_field(pair.fixed)


METHODS = {
    "refined": ContourMethod(
        register_refined,
        "the networks, then iterative refinement",
        (MULTIMODAL_NETWORK, TEMPORAL_NETWORK),
        is_constrained=True,
    ),
    "pipeline": ContourMethod(
        register_with_network, "the networks, via the reference phase", (MULTIMODAL_NETWORK, TEMPORAL_NETWORK)
    ),
    "direct": ContourMethod(
        register_with_network, "one network from the MR to each phase", (DIRECT_NETWORK,), is_direct=True
    ),
    "rigid": ContourMethod(register_rigid, "no deformation", is_rigid=True),
}
