"""Registers ContourMap with Slicer."""

import sys
from pathlib import Path
from typing import Any

import slicer
from slicer.i18n import tr as _
from slicer.ScriptedLoadableModule import ScriptedLoadableModule, ScriptedLoadableModuleTest

# From a checkout, Slicer puts only this module's own directory on sys.path.
_CHECKOUT = Path(__file__).resolve().parents[1]
if (_CHECKOUT / "tissueshift").is_dir():
    sys.path.insert(0, str(_CHECKOUT))

from ContourMapLib.application import install_application_observers
from ContourMapLib.logic import ContourMapLogic
from ContourMapLib.widget import ContourMapWidget
from tissueshift.gui.module import register_module
from tissueshift.jobs import CONTOUR
from tissueshift.scene.reading import read_segmentation_node
from tissueshift.scene.writing import add_node

__all__ = ["ContourMap", "ContourMapLogic", "ContourMapTest", "ContourMapWidget"]


class ContourMap(ScriptedLoadableModule):
    def __init__(self, parent: Any) -> None:
        super().__init__(parent)
        register_module(
            parent,
            CONTOUR,
            _("Propagates MR or CT contours to every phase of a 4D-CT."),
            _("ContourMap: MR and 4D-CT (simulated)"),
        )
        slicer.app.connect("startupCompleted()", lambda: install_application_observers())


class ContourMapTest(ScriptedLoadableModuleTest):
    def setUp(self) -> None:
        slicer.mrmlScene.Clear()

    def test_a_known_liver_is_found_on_each_phase(self) -> None:
        from tissueshift.core.metrics import compute_dice
        from tissueshift.simulation.contour.sample import generate_contour_sample

        scene, sample = slicer.mrmlScene, generate_contour_sample()
        mr, contours = add_node(scene, sample.mr, "MR"), add_node(scene, sample.contours, "Contours")
        phases = [add_node(scene, ct, name) for name, ct in sample.phases.items()]
        nodes = ContourMapLogic().mapContours(mr, contours, phases)
        self.assertEqual(nodes.record.status, "ok")
        for node, truth in zip(nodes.contours.values(), sample.true_contours.values(), strict=True):
            mapped = read_segmentation_node(node).resample(truth.grid)
            self.assertGreater(compute_dice(*(item.segments[0].to_array(truth.grid) for item in (mapped, truth))), 0.9)
