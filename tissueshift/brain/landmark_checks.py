"""Checks of the observed landmarks, for lists that are copied, mirrored, swapped, misplaced or wrongly paired."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from tissueshift.brain.observations import Observations
from tissueshift.brain.prepared import PreparedBrain
from tissueshift.brain.prior import ShiftPrior
from tissueshift.brain.shift_model import ACCURATE_REGIME, ShiftModel
from tissueshift.brain.template import MIDLINE_TOLERANCE_MM, X_SIGN_BY_SIDE
from tissueshift.core.affine import apply_affine
from tissueshift.core.arrays import to_tensor
from tissueshift.core.errors import InputError
from tissueshift.core.metrics import compute_point_distances
from tissueshift.core.record import Record

MAX_DISTANCE_OUTSIDE_BRAIN_MM = 10.0
MIN_SHIFT_MM, MIN_LARGEST_SHIFT_MM = 0.01, 0.2  # a copied point or list, which may have been rounded
MAX_REFLECTION_GAIN_MM = 3.0
MAX_SWAP_LOG_ODDS = 2.0
MAX_SWAP_LANDMARK_COUNT = 20  # more would add time and no certainty
MAX_MEDIAN_DEVIATION_MM = 15.0
MAX_LEAVE_ONE_OUT_ERROR_MM = 10.0

_AXIS_SIGNS = np.array(list(itertools.product((1, -1), repeat=3)))  # the first is the identity


def require_landmarks_in_brain(names: Sequence[str], landmarks: Observations, brain: PreparedBrain) -> None:
    """Raise `InputError` if a landmark's preoperative position is far outside the brain."""
    distances_mm = brain.sample_distance(to_tensor(landmarks.before, brain.device)).tolist()
    for name, distance_mm in zip(names, distances_mm, strict=True):
        if distance_mm > MAX_DISTANCE_OUTSIDE_BRAIN_MM:
            raise InputError(
                f"The observed landmark '{name}' lies more than {MAX_DISTANCE_OUTSIDE_BRAIN_MM:g} mm outside the "
                "brain. Check that observed (--observed) is in the T1's space, and correctly declares RAS or LPS."
            )


def check_landmark_lists(names: Sequence[str], landmarks: Observations, prior: ShiftPrior, record: Record) -> None:
    """Check for errors that affect a whole list, which a rigid term would otherwise absorb as navigation error."""
    shifts_mm = compute_point_distances(landmarks.before, landmarks.after)
    if record.add_check(
        "largest observed shift, mm",
        shifts_mm.max(),
        "The two lists of observed landmarks are identical; give the intraoperative positions as the second list.",
        minimum=MIN_LARGEST_SHIFT_MM,
    ):
        record.add_check(
            "smallest observed shift, mm",
            shifts_mm.min(),
            f"The observed landmark '{names[int(shifts_mm.argmin())]}' has identical positions in the two lists; "
            "measure its intraoperative position, or remove it.",
            minimum=MIN_SHIFT_MM,
        )
    patient_to_mni = np.linalg.inv(prior.brain.alignment.mni_to_patient)
    pairs = np.stack([landmarks.before, landmarks.after])
    mni_pairs = apply_affine(patient_to_mni, pairs)
    record.add_check(
        "most lateral observed landmark on the operated side, mm",
        (X_SIGN_BY_SIDE[prior.side] * mni_pairs[0, :, 0]).max(),
        f"All observed landmarks lie in the hemisphere opposite to the operated side ({prior.side}); check the side, "
        "and that the lists correctly declare RAS or LPS.",
        minimum=-MIDLINE_TOLERANCE_MM,
    )
    record.add_check(
        "gain from reflecting an observed list, mm",
        max(compute_reflection_gain(pairs), compute_reflection_gain(mni_pairs)),
        "One list of observed landmarks is a mirrored or flipped version of the other; check that each correctly "
        "declares RAS or LPS.",
        maximum=MAX_REFLECTION_GAIN_MM,
    )
    record.add_check(
        "log odds that the observed lists are swapped",
        compute_swap_log_odds(landmarks, prior),
        "The observed landmarks moved opposite to the predicted shift; check the side, and that the preoperative "
        "points come first.",
        maximum=MAX_SWAP_LOG_ODDS,
    )


def compute_reflection_gain(pairs: np.ndarray) -> float:
    """Return by how many mm negating some axes of `pairs[1]` improves its match to `pairs[0]`, both (n, 3).

    The axes are negated about the origin, and about the centroid. The former's gain is divided by four, because a
    genuine shift near a coordinate plane can cross that plane.
    """
    gains = []
    for (before, after), weight in ((pairs, 0.25), (pairs - pairs.mean(1, keepdims=True), 1.0)):
        distances_mm = np.linalg.norm(_AXIS_SIGNS[:, None] * after - before, axis=2).mean(1)
        gains.append(weight * float(distances_mm[0] - distances_mm.min()))
    return max(gains)


def compute_swap_log_odds(landmarks: Observations, prior: ShiftPrior) -> float:
    """Return the log likelihood ratio of swapped lists that follow the prediction, to the lists as they are.

    A navigation error can oppose the predicted shift, so the direction alone is no evidence of a swap.
    """
    stride = math.ceil(len(landmarks) / MAX_SWAP_LANDMARK_COUNT)
    first, second, covariances = (array[::stride] for array in vars(landmarks).values())
    given = ShiftModel(Observations(first, second, covariances), prior=prior)
    regimes = [ACCURATE_REGIME._replace(probability=1)]
    swapped = ShiftModel(Observations(second, first, covariances), prior=prior, regimes=regimes)
    return float(swapped.condition().log_evidence - given.condition().log_evidence)


def check_landmark_fit(names: Sequence[str], distances_mm: Mapping[str, np.ndarray], record: Record) -> None:
    """Record `metrics.observed`, and check that the landmarks agree with each other and roughly with the prediction.

    `distances_mm` holds the columns of that table. Entries beyond `names` belong to the ultrasound's observations.
    """
    rows = [{key: float(values[index]) for key, values in distances_mm.items()} for index in range(len(names))]
    record.metrics["observed"] = [{"name": name, **row} for name, row in zip(names, rows, strict=True)]
    deviation_mm = float(np.median([row["from_prediction_mm"] for row in rows]))
    record.add_check(
        "median distance of the observed landmarks from the prediction, mm",
        deviation_mm,
        f"The observed landmarks are {deviation_mm:.0f} mm from their predicted positions "
        f"(limit {MAX_MEDIAN_DEVIATION_MM:g} mm); check the navigation, and that both lists are in the T1's space.",
        maximum=MAX_MEDIAN_DEVIATION_MM,
    )
    if len(distances_mm["left_out_mm"]) > 1:
        worst = max(record.metrics["observed"], key=lambda row: row["left_out_mm"])
        record.add_check(
            "largest leave-one-out error, mm",
            worst["left_out_mm"],
            f"The observed landmark '{worst['name']}' is {worst['left_out_mm']:.0f} mm from the position predicted "
            f"without it (limit {MAX_LEAVE_ONE_OUT_ERROR_MM:g} mm); check that pair.",
            maximum=MAX_LEAVE_ONE_OUT_ERROR_MM,
        )
