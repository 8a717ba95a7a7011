"""The two phantoms: a water cylinder with geometric inserts, and a torso. Positions are in LPS mm."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from tissueshift.commissioning.shapes import Box, Ellipsoid, Rod, Shape, Vector, make_sphere

TARGET_NAME, STOMACH_NAME = "GTV", "Stomach"
TARGET_CENTRE, STOMACH_CENTRE, SPINE_CENTRE = (-78.0, -5.0, 22.0), (52.0, -30.0, 12.0), (0.0, 56.0, 0.0)
FIDUCIAL = make_sphere((-48, -32, 8), 4)  # a dense marker in the liver, which shows the liver's position in a CT
RIB_RADII_MM = (139.0, 90.0)  # of the ellipse on which the ribs lie
_MAX_LANDMARK_HEIGHT_MM = 100  # so that every scan contains every landmark
_BODY_LENGTH_MM = 700  # the third radius of the torso's layers, which therefore taper slightly


class Material(NamedTuple):
    hounsfield: float
    mr_signal: float


# The signals are those of a contrast-enhanced, fat-suppressed T1. As in patients, the CT barely shows the tumour.
AIR, LUNG, FAT, WATER = Material(-1000, 0), Material(-800, 30), Material(-100, 130), Material(0, 400)
MUSCLE, BOWEL, BLOOD, BONE = Material(50, 330), Material(25, 450), Material(150, 800), Material(500, 160)
LIVER, TUMOUR, SPLEEN, KIDNEY = Material(70, 540), Material(55, 320), Material(60, 620), Material(130, 720)
METAL = Material(2000, 0)


@dataclass(frozen=True, eq=False)
class Phantom:
    """An object that can be scanned."""

    name: str
    parts: list[tuple[Shape, Material]]  # each covers the earlier ones; the first is the whole body
    structures: Mapping[str, Shape]  # the parts that are contoured, by name
    landmarks: np.ndarray  # (n, 3)
    texture_fraction: float  # the variation within a material, as a fraction of its density or signal

    @property
    def body(self) -> Shape:
        return self.parts[0][0]


@cache
def build_geometric_phantom() -> Phantom:
    """Return a water cylinder with a cone, a hemisphere, a cube and three markers, like TG-132's basic phantom."""
    structures = {
        "Cone": Rod((-38, -12, -25), (-38, -12, 35), 22, 2) & Box((-38, -12, 10), (25, 25, 35)),
        "Hemisphere": make_sphere((35, -20, 15), 26) & Box((35, -7, 15), (30, 13, 30)),
        "Cube": Box((12, 26, -18), (16, 16, 16)),
    }
    landmarks = [(-20.0, 35.0, 30.0), (55.0, 15.0, -30.0), (0.0, -42.0, -25.0)]
    parts = [
        (Ellipsoid((0, 0, 0), (85, 62, 1e4)) & Box((0, 0, 0), (90, 90, 55)), WATER),
        *zip(structures.values(), (BONE, FAT, BLOOD), strict=True),
        *((make_sphere(centre, 4), METAL) for centre in landmarks),
    ]
    return Phantom("geometric", parts, structures, np.array(landmarks), 0)


@cache
def build_torso_phantom() -> Phantom:
    """Return a lower chest and upper abdomen with a liver tumour. Its landmarks are the branch points of vessels."""
    random = np.random.default_rng(132)
    cavity = _make_layer(130, 82)
    right_dome, left_dome = Ellipsoid((-55, 0, -20), (105, 105, 90)), Ellipsoid((62, 0, -30), (100, 105, 88))
    lungs = [(cavity & Box((side * 80, 0, 130), (62, 90, 130))) - right_dome - left_dome for side in (-1, 1)]
    liver = Ellipsoid((-55, -5, 25), (78, 72, 70)) & right_dome & cavity
    structures = {
        "Liver": liver,
        TARGET_NAME: Ellipsoid(TARGET_CENTRE, (16, 14, 15)),
        STOMACH_NAME: Ellipsoid(STOMACH_CENTRE, (27, 28, 32)),
        "Spleen": Ellipsoid((84, 28, 8), (26, 24, 36)),
        "Kidney_R": Ellipsoid((-62, 38, -72), (24, 22, 30)),
        "Kidney_L": Ellipsoid((56, 40, -62), (24, 22, 36)),
    }
    parts = [(_make_layer(160, 110), FAT), (_make_layer(149, 99), MUSCLE), (cavity, FAT)]
    parts += [(rod & cavity, BOWEL) for rod in _generate_bowel_loops(random)]
    landmarks = []
    for organ, material, root, direction, length_mm in (
        (cavity, None, (5, 10, -45), (0.3, -1, -0.3), 42),  # the mesentery
        (lungs[0], LUNG, (-35, 15, 100), (-1, 0.2, -0.1), 36),
        (lungs[1], LUNG, (35, 20, 95), (1, 0.2, -0.2), 36),
        (liver, LIVER, (-12, 0, 5), (-1, -0.1, 0.3), 38),
    ):
        vessels = list(_generate_vessels(random, np.array(root), np.array(direction), length_mm, 4.5))
        parts += [(organ, material)] if material else []
        parts += [(vessel & organ, BLOOD) for vessel in vessels]
        branch_points = np.array([vessel.end for vessel in vessels if vessel.end_radius > 1.8])
        landmarks += list(branch_points[organ.compute_depth(branch_points.T) > 4])
    covering_parts = [
        (Ellipsoid((15, -35, 105), (50, 42, 42)), MUSCLE),  # the heart
        (Ellipsoid((22, -35, 105), (28, 24, 28)), BLOOD),
        (structures[TARGET_NAME], TUMOUR),
        (FIDUCIAL, METAL),
        (structures[STOMACH_NAME], BOWEL),
        (Ellipsoid(np.add(STOMACH_CENTRE, (0, -10, 4)).tolist(), (16, 11, 18)), AIR),
        (structures["Spleen"], SPLEEN),
        (structures["Kidney_R"], KIDNEY),
        (structures["Kidney_L"], KIDNEY),
        (Ellipsoid((-54, 36, -72), (11, 8, 13)), FAT),
        (Ellipsoid((48, 38, -62), (11, 8, 15)), FAT),
        (Rod((16, 26, -200), (20, 28, 200), 9, 11), BLOOD),  # the aorta
        (Rod((0, 62, -200), (0, 62, 200), 26, 26), MUSCLE),
        *((bone, BONE) for bone in _generate_skeleton()),
    ]
    points = np.array(landmarks)
    is_hidden = np.any([shape.compute_depth(points.T) > 0 for shape, _ in covering_parts], 0)
    points = points[~is_hidden & (abs(points[:, 2]) < _MAX_LANDMARK_HEIGHT_MM)]
    return Phantom("torso", parts + covering_parts, structures, points, 0.01)


def _make_layer(lateral_radius: float, sagittal_radius: float) -> Shape:
    return Ellipsoid((0, 0, 0), (lateral_radius, sagittal_radius, _BODY_LENGTH_MM))


def _generate_vessels(
    random: np.random.Generator, start: np.ndarray, direction: np.ndarray, length_mm: float, radius_mm: float
) -> Iterator[Rod]:
    """Yield a tree in which each vessel divides into three thinner ones."""
    direction = direction / np.linalg.norm(direction)
    end = start + length_mm * direction
    yield Rod(start.tolist(), end.tolist(), radius_mm, 0.75 * radius_mm)
    if radius_mm > 2:
        for deviation in random.normal(0, 0.7, (3, 3)):
            yield from _generate_vessels(random, end, direction + deviation, 0.8 * length_mm, 0.75 * radius_mm)


def _generate_bowel_loops(random: np.random.Generator) -> Iterator[Rod]:
    for start in random.uniform((-110, -70, -150), (110, 5, -45), (36, 3)):
        yield Rod(start.tolist(), (start + random.normal(0, (20, 12, 12))).tolist(), 9, 8)


def _generate_skeleton() -> Iterator[Shape]:
    """Yield the vertebrae, and the ribs, which descend towards the front."""
    for height in range(-168, 169, 28):
        centre: Vector = (*SPINE_CENTRE[:2], height)
        yield Ellipsoid(centre, (19, 16, 1e3)) & Box(centre, (20, 20, 10.5))
        yield Rod((0, 80, height), (0, 96, height - 10), 5, 3)
        if height > -50:
            angles = np.linspace(0.15, min(2.9, 2.1 + height / 100), 9)
            for side in (-1, 1):
                x, y = side * RIB_RADII_MM[0] * np.sin(angles), RIB_RADII_MM[1] * np.cos(angles)
                for start, end in itertools.pairwise(np.column_stack([x, y, height - 18 * angles]).tolist()):
                    yield Rod(start, end, 5, 5)
