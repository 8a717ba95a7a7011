"""Measurement of the shift by registering a tracked ultrasound volume to the preoperative T1."""

import numpy as np

from tissueshift.brain.observations import Observations
from tissueshift.brain.prepared import PreparedBrain
from tissueshift.core.affine import apply_affine
from tissueshift.core.arrays import to_numpy, to_tensor
from tissueshift.core.errors import InputError
from tissueshift.core.image import Image
from tissueshift.registration.ultrasound import MIN_FAN_OVERLAP, register_ultrasound
from tissueshift.registration.ultrasound_features import MaskedVolume
from tissueshift.registration.uncertainty import RADIUS_PER_DEVIATION
from tissueshift.runtime.run import RunContext

# All observations come from one rigid pose, so more of them would only shrink the radii.
OBSERVATION_COUNT = 8
OVERLAP_MARGIN_MM = 10.0


def measure_ultrasound_shift(brain: PreparedBrain, ultrasound: Image, run: RunContext) -> Observations:
    """Return the shift at points across the fan of `ultrasound`, or at none if it does not match the T1 clearly.

    The metrics and checks are added to `run.record`. Raises `InputError` if the fan does not lie in the brain.
    """
    from scipy.cluster.vq import kmeans  # slow to import

    fan = MaskedVolume.from_ultrasound(ultrasound, "ultrasound (--ultrasound)", run.device)
    overlap = float((brain.sample_distance(fan.points) < OVERLAP_MARGIN_MM).float().mean())
    if overlap < MIN_FAN_OVERLAP:
        raise InputError(
            f"Only {overlap:.0%} of ultrasound (--ultrasound) lies in the brain, and the minimum is "
            f"{MIN_FAN_OVERLAP:.0%}; export it in the T1's frame, with the navigation system's registration applied."
        )
    pose = register_ultrasound(fan, brain.t1, run.record)
    points = to_numpy(fan.points[brain.sample_distance(apply_affine(pose.matrix, fan.points)) < 0]).astype(float)
    after = points[:0]
    if pose.covariance is not None and len(points) > OBSERVATION_COUNT:
        after = kmeans(points, points[np.linspace(0, len(points) - 1, OBSERVATION_COUNT, dtype=int)], thresh=0.01)[0]
    deviations_mm = to_numpy(pose.compute_radii(to_tensor(after, run.device))) / RADIUS_PER_DEVIATION
    return Observations(apply_affine(pose.matrix, after), after, deviations_mm[:, None, None] ** 2 * np.eye(3))
