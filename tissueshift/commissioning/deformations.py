"""The known motion of a phantom. Points are arrays (3, ...) in LPS mm, with the coordinate first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from tissueshift.commissioning.phantoms import RIB_RADII_MM, SPINE_CENTRE, STOMACH_CENTRE
from tissueshift.commissioning.shapes import Vector, subtract_point

type Deformation = Callable[[np.ndarray], np.ndarray]  # from points of the deformed phantom to the same tissue at rest

BREATH_INFERIOR_MM, BREATH_ANTERIOR_MM = 14.0, 4.0  # the diaphragm's motion from exhale to inhale
HYSTERESIS_PERCENT = 6  # of the cycle, by which the anterior motion lags
# Each has a centre, a width in mm and a peak displacement: the liver, the left kidney and the abdominal wall.
_GAUSSIAN_DISPLACEMENTS = (
    ((-70, -10, 20), 55, (-4, 3, 7)),
    ((56, 40, -62), 40, (3, -2, -6)),
    ((0, -105, -40), 60, (0, -7, 0)),
)
_STOMACH_WIDTH_MM, _STOMACH_STRAIN = 35, 0.18
_INVERSION_STEP_COUNT = 40  # each step at least halves the error


@dataclass(frozen=True)
class PhantomPose:
    """How a phantom lies in one scan: deformed, then rotated about its centre, then translated."""

    translation_mm: Vector = (0, 0, 0)
    rotation_degrees: Vector = (0, 0, 0)  # about the fixed L, P and S axes, in that order
    deformations: Sequence[Deformation] = ()  # in the order in which `to_phantom` applies them

    @property
    def matrix(self) -> np.ndarray:
        """The rigid part: the 4x4 matrix from the deformed phantom to the scan."""
        matrix = np.eye(4)
        matrix[:3, :3] = Rotation.from_euler("xyz", self.rotation_degrees, degrees=True).as_matrix()
        matrix[:3, 3] = self.translation_mm
        return matrix

    def to_phantom(self, points: np.ndarray) -> np.ndarray:
        """Map `points` of the scan to the phantom at rest."""
        inverse_rotation = self.matrix[:3, :3].T.astype(points.dtype)
        return self._undo_deformations(np.tensordot(inverse_rotation, subtract_point(points, self.translation_mm), 1))

    def to_scan(self, points: np.ndarray) -> np.ndarray:
        """Map `points` (3, n) of the phantom at rest to the scan. Deformations are inverted by iteration."""
        deformed = points
        for _ in range(_INVERSION_STEP_COUNT if self.deformations else 0):
            deformed = deformed + points - self._undo_deformations(deformed)
        return self.matrix[:3, :3] @ deformed + self.matrix[:3, 3:]

    def _undo_deformations(self, points: np.ndarray) -> np.ndarray:
        for deformation in self.deformations:
            points = deformation(points)
        return points


def undo_organ_changes(points: np.ndarray) -> np.ndarray:
    """The `Deformation` between two days: the stomach has filled, and three regions have moved by 7 to 9 mm."""
    offsets = subtract_point(points, STOMACH_CENTRE)
    result = points - _STOMACH_STRAIN * _compute_gaussian(offsets, _STOMACH_WIDTH_MM) * offsets
    for centre, width_mm, peak in _GAUSSIAN_DISPLACEMENTS:
        weights = _compute_gaussian(subtract_point(points, centre), width_mm)
        result += np.multiply.outer(np.array(peak, points.dtype), weights)
    return result


@dataclass(frozen=True)
class Breath:
    """The `Deformation` at one phase. The organs move, and shear against the ribs and the spine, which do not."""

    inferior_mm: float
    anterior_mm: float

    @classmethod
    def from_phases(cls, *percents: float) -> "Breath":
        """Return the breath at a phase, or the mean of several. 0% is the end of inhalation."""
        depths = np.cos(np.pi * np.subtract.outer(percents, (0, HYSTERESIS_PERCENT)) / 100) ** 2
        return cls(*(depths.mean(0) * (BREATH_INFERIOR_MM, BREATH_ANTERIOR_MM)))

    def __call__(self, points: np.ndarray) -> np.ndarray:
        x, y, z = points
        rib_level = np.hypot(x / RIB_RADII_MM[0], y / RIB_RADII_MM[1])
        spine_distance = np.hypot(x - SPINE_CENTRE[0], np.minimum(y - SPINE_CENTRE[1], 0))
        weights = _compute_step(rib_level, 0.97, 0.77) * _compute_step(spine_distance, 20, 45)
        weights *= np.exp(-np.square((z - 50) / 160))
        return points + np.multiply.outer(np.array([0, self.anterior_mm, self.inferior_mm], points.dtype), weights)


def create_breathing_pose(*percents: float) -> PhantomPose:
    """Return the pose of the 4D-CT at a phase or, for several `percents`, at their mean position."""
    return PhantomPose(deformations=[Breath.from_phases(*percents), undo_organ_changes])


def _compute_gaussian(offsets: np.ndarray, width_mm: float) -> np.ndarray:
    return np.exp(np.square(offsets).sum(0) / (-2 * width_mm**2))


def _compute_step(values: np.ndarray, start: float, stop: float) -> np.ndarray:
    """Return a smooth step from 0, where `values` are `start`, to 1, where they are `stop`."""
    fraction = ((values - start) / (stop - start)).clip(0, 1)
    return fraction * fraction * (3 - 2 * fraction)
