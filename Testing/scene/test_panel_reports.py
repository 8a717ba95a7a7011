"""A panel's report names the DICOM series of its input nodes, and survives in a saved scene."""

import numpy as np
import pytest

pytest.importorskip("slicer")

from dicom_files import write_volume
from tissueshift.contour.parameters import ContourParameters
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Segmentation
from tissueshift.io.scans import read_scan
from tissueshift.report.page import render_page
from tissueshift.report.provenance import describe_parameters
from tissueshift.report.results import build_summary
from tissueshift.scene.jobs import read_node_parameters
from tissueshift.scene.runtime import save_scene
from tissueshift.scene.sources import store_source
from tissueshift.scene.writing import add_node

pytestmark = pytest.mark.mrml

GRID = Grid.from_centre(0, (6, 6, 4), 2)


def test_the_inputs_of_a_panel_have_their_series_numbers(scene, tmp_path):
    nodes = []
    for number, modality in enumerate(("MR", "CT", "CT"), 3):
        write_volume(tmp_path / str(number), Image(np.full(GRID.shape, number), GRID), modality, SeriesNumber=number)
        scan = read_scan(tmp_path / str(number))
        nodes.append(add_node(scene, scan.content, f"scan {number}"))
        store_source(nodes[-1], scan.source)
    contours = add_node(scene, Segmentation.from_labels(Image(np.ones(GRID.shape, np.uint8), GRID)), "Müller")
    parameters = read_node_parameters(ContourParameters, {"mr": nodes[0], "phases": nodes[1:], "contours": contours})
    inputs = describe_parameters(parameters)["inputs"]
    actual = [(entry["modality"], entry["series_number"]) for entry in inputs]
    assert actual == [("MR", "3"), ("CT", "4"), ("CT", "5"), (None, None)] and "Müller" not in str(inputs)
    assert not parameters.provenance.phase_sources  # which would make `save` write DICOM


def test_a_large_report_keeps_its_script_in_a_saved_scene(scene, tmp_path):
    text = render_page(build_summary(Record("contour", "cpu", notes=["Müller " * 2_000_000]), 0), {})
    add_node(scene, text, "Report")
    save_scene(scene, tmp_path / "scene.mrb")
    scene.Clear()
    assert scene.ReadFromMRB(str(tmp_path / "scene.mrb"))
    is_unchanged = scene.GetFirstNodeByName("Report").GetText() == text
    assert is_unchanged
