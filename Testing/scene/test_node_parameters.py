"""Reading a job's parameters from nodes."""

import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("slicer")

from tissueshift.brain.parameters import BrainParameters
from tissueshift.contour.parameters import ContourParameters
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.parameters import Kind
from tissueshift.core.points import Points
from tissueshift.scene import jobs
from tissueshift.scene.writing import add_node

pytestmark = pytest.mark.mrml

IMAGE = Image(np.ones((20, 20, 20), np.uint8), Grid.from_centre((100, -50, 0), 20, 2))


def test_every_kind_of_input_has_a_node_reader():
    converted_elsewhere = {Kind.PHASES, Kind.CARRIED, Kind.TRANSFORM}  # see also test_contour_node_inputs.py
    assert {kind for kind in Kind if kind.is_input} - jobs._NODE_READERS.keys() == converted_elsewhere


def test_nodes_are_read_with_their_names_and_settings_are_forwarded(scene):
    t1, points = add_node(scene, IMAGE, "T1"), add_node(scene, Points(np.eye(3) + IMAGE.grid.centre), "Plan")
    values = {"t1": t1, "side": "left", "targets": [points], "observed": (points, points), "head_tilt_degrees": 5}
    parameters = jobs.read_node_parameters(BrainParameters, values | {"intraop": None})
    assert parameters.t1.grid.matches(IMAGE.grid) and parameters.intraop is None and parameters.head_tilt_degrees == 5
    ((name, target),) = parameters.targets
    assert name == "Plan" and np.allclose(target.positions, parameters.observed[1].positions)


def test_flipped_landmarks_are_refused_by_node_name(scene):
    points = add_node(scene, Points(np.eye(3) + np.array([-100, 50, 0])), "Landmarks")
    values = {"t1": add_node(scene, IMAGE, "T1"), "side": "left", "observed": (points, points)}
    with pytest.raises(InputError, match=r"'Landmarks'.*flipped"):
        jobs.read_node_parameters(BrainParameters, values)


@pytest.mark.parametrize("missing", ["mr", "contours", "phases"])
def test_a_missing_node_is_refused(scene, missing):
    volume, labels = add_node(scene, IMAGE, "MR"), add_node(scene, Image(IMAGE.array, IMAGE.grid, is_label=True), "C")
    with pytest.raises(
        InputError, match="pass the scan that they were drawn on" if missing == "mr" else "missing; choose"
    ):
        jobs.read_node_parameters(
            ContourParameters, {"mr": volume, "contours": labels, "phases": volume, missing: None}
        )


def test_an_unknown_option_is_refused(scene):
    with pytest.raises(TypeError, match="sides"):
        jobs.read_node_parameters(BrainParameters, {"t1": add_node(scene, IMAGE, "T1"), "sides": "left"})


def test_the_modules_that_slicer_imports_do_not_load_torch():
    names = "scene.jobs", "scene.landmarks", "scene.preoperative", "scene.sources", "worker.messages"
    code = f"import sys, {', '.join(f'tissueshift.{name}' for name in names)}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
