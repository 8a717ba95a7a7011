"""Registers BrainShift with Slicer."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import slicer
from slicer.i18n import tr as _
from slicer.ScriptedLoadableModule import ScriptedLoadableModule, ScriptedLoadableModuleTest

# From a checkout, Slicer puts only this module's own directory on sys.path.
_CHECKOUT = Path(__file__).resolve().parents[1]
if (_CHECKOUT / "tissueshift").is_dir():
    sys.path.insert(0, str(_CHECKOUT))

from BrainShiftLib.logic import BrainShiftLogic
from BrainShiftLib.views import register_layout
from BrainShiftLib.widget import BrainShiftWidget
from tissueshift.core.points import Points
from tissueshift.gui.module import register_module
from tissueshift.gui.tract_reader import TractFileReader as BrainShiftFileReader
from tissueshift.jobs import BRAIN
from tissueshift.scene.landmarks import list_landmark_pairs
from tissueshift.scene.reading import read_image_node
from tissueshift.scene.writing import add_node

__all__ = ["BrainShift", "BrainShiftFileReader", "BrainShiftLogic", "BrainShiftTest", "BrainShiftWidget"]


class BrainShift(ScriptedLoadableModule):
    def __init__(self, parent: Any) -> None:
        super().__init__(parent)
        register_module(
            parent,
            BRAIN,
            _("Predicts brain shift in a temporal lobe resection, or one that you draw, from the preoperative MRI."),
            _("BrainShift: Colin27 head (real)"),
            ("colin27.nii.gz", "T1"),
        )
        slicer.app.connect("startupCompleted()", register_layout)  # a scene may be opened before the panel


class BrainShiftTest(ScriptedLoadableModuleTest):
    def setUp(self) -> None:
        slicer.mrmlScene.Clear()

    def test_an_observed_shift_is_followed(self) -> None:
        from tissueshift.simulation.brain.sample import load_brain_sample

        scene, shift = slicer.mrmlScene, np.array([-3, 4, 0])
        before = np.array([[50.0, -15, 10], [40, 25, 10], [25, -25, 45]])
        observed = add_node(scene, Points(before), "Before"), add_node(scene, Points(before + shift), "In surgery")
        t1 = add_node(scene, load_brain_sample(), "T1")
        nodes = BrainShiftLogic().predict(t1, "left", observed=observed, observed_error_mm=0.1)
        self.assertEqual(nodes.record.status, "ok")
        self.assertLess(np.max([pair.after_mm for pair in list_landmark_pairs(*observed, nodes.transform)]), 0.5)
        cavity = read_image_node(nodes.resection)
        self.assertGreater(cavity.grid.get_voxel_positions(cavity.array)[:, 0].min(), 0)  # on the left
