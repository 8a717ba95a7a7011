"""Analytic solids. Points are arrays (3, ...) in LPS mm, with the coordinate first."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

type Vector = Sequence[float]  # three values along L, P and S


class Shape(ABC):
    """A solid. `a & b` is the intersection of two solids, and `a - b` their difference."""

    @abstractmethod
    def compute_depth(self, points: np.ndarray) -> np.ndarray:
        """Return the depth (...) of `points` in mm: positive inside, and the distance to the surface when near it."""

    @abstractmethod
    def compute_bounds(self) -> np.ndarray:
        """Return the lower and the upper corner (2, 3) of a box that contains the solid."""

    def __and__(self, other: "Shape") -> "Shape":
        return _Combination(self, other, 1)

    def __sub__(self, other: "Shape") -> "Shape":
        return _Combination(self, other, -1)


@dataclass(frozen=True)
class Ellipsoid(Shape):
    """An ellipsoid along the LPS axes."""

    centre: Vector
    radii: Vector

    def compute_depth(self, points: np.ndarray) -> np.ndarray:
        squares = [
            np.square(offset / radius)
            for offset, radius in zip(subtract_point(points, self.centre), self.radii, strict=True)
        ]
        level = np.sqrt(sum(squares)) + 1e-6  # 1 on the surface
        slope = np.sqrt(sum(square / radius**2 for square, radius in zip(squares, self.radii, strict=True))) / level
        return np.asarray((1 - level) / np.maximum(slope, 1 / max(self.radii)))

    def compute_bounds(self) -> np.ndarray:
        return np.add(self.centre, np.outer((-1, 1), self.radii))


@dataclass(frozen=True)
class Box(Shape):
    """A box along the LPS axes."""

    centre: Vector
    half_sizes: Vector

    def compute_depth(self, points: np.ndarray) -> np.ndarray:
        offsets = subtract_point(points, self.centre)
        return np.minimum.reduce([half - abs(offset) for offset, half in zip(offsets, self.half_sizes, strict=True)])

    def compute_bounds(self) -> np.ndarray:
        return np.add(self.centre, np.outer((-1, 1), self.half_sizes))


@dataclass(frozen=True)
class Rod(Shape):
    """A rod with round ends, whose radius changes linearly from `start` to `end`."""

    start: Vector
    end: Vector
    start_radius: float
    end_radius: float

    def compute_depth(self, points: np.ndarray) -> np.ndarray:
        axis, offsets = np.subtract(self.end, self.start).astype(points.dtype), subtract_point(points, self.start)
        fraction = np.tensordot(axis / (axis @ axis), offsets, 1).clip(0, 1)
        distance = np.linalg.norm(offsets - np.multiply.outer(axis, fraction), axis=0)
        return self.start_radius + fraction * (self.end_radius - self.start_radius) - distance

    def compute_bounds(self) -> np.ndarray:
        return np.sort([self.start, self.end], 0) + max(self.start_radius, self.end_radius) * np.array([[-1], [1]])


@dataclass(frozen=True)
class _Combination(Shape):
    first: Shape
    second: Shape
    sign: int  # 1 keeps the inside of `second`, and -1 its outside

    def compute_depth(self, points: np.ndarray) -> np.ndarray:
        return np.minimum(self.first.compute_depth(points), self.sign * self.second.compute_depth(points))

    def compute_bounds(self) -> np.ndarray:
        bounds = self.first.compute_bounds()
        return bounds.clip(*self.second.compute_bounds()) if self.sign > 0 else bounds


def make_sphere(centre: Vector, radius: float) -> Ellipsoid:
    """Return a sphere of `radius` mm."""
    return Ellipsoid(centre, (radius,) * 3)


def subtract_point(points: np.ndarray, origin: Vector) -> np.ndarray:
    """Return `points` (3, ...) relative to `origin`, in their own dtype."""
    return points - np.array(origin, points.dtype).reshape(3, *[1] * (points.ndim - 1))
