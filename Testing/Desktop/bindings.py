"""The widgets follow the parameter declarations, and the parameter nodes of earlier versions still restore them."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

import slicer
from gui_driver import OUTPUT_DIRECTORY, open_panel, process_events, run_steps, scene

from tissueshift.jobs import BRAIN, CONTOUR, LIVER

UNBOUND_PARAMETERS = {"carry", "corrections", "device", "field", "frame", "identify", "warped_mr"}


def list_items(box):
    return [box.itemText(index) for index in range(box.count)]


def register_new_method():
    """It precedes the others, so the indices that earlier scenes store no longer match the items."""
    methods = dict(LIVER.methods)
    LIVER.methods.clear()
    LIVER.methods.update({"added": methods["wicp"]} | methods)
    assert list_items(open_panel("LiverResidual").ui.methodBox) == ["added", *methods]


def check_defaults():
    for spec in (BRAIN, LIVER, CONTOUR):
        panel, declarations = open_panel(spec.title), spec.parameters.get_declarations()
        values = panel.getParameterValues()
        assert declarations.keys() - values.keys() <= UNBOUND_PARAMETERS, declarations.keys() - values.keys()
        for name, value in values.items():
            parameter = declarations[name]
            assert not value if parameter.is_required or parameter.is_list else value == parameter.default, name
            assert all(getattr(panel.ui, widget).toolTip for widget in panel.bindings.list_widget_names(name))
        assert list_items(panel.ui.methodBox) == list(spec.methods)
        panel.ui.advancedButton.collapsed = False
        process_events()
        assert panel.ui.methodBox.visible == (len(spec.methods) > 1)
    box = open_panel("ContourMap").ui.marginBox
    assert (box.minimum, box.maximum) == CONTOUR.parameters.get_declarations()["margin_mm"].limits
    assert box.suffix == " mm"


def open_earlier_scene():
    """These are the entries that the first release stored."""
    entries = {
        "BrainShift": {"rightButton": "True", "headTurnBox": "45.0", "headTiltBox": "-1.0", "observedErrorBox": "2.5"},
        "LiverResidual": {"methodBox": "1", "segmentEdit": "Hepar", "patientsBox": "True"},
        "ContourMap": {"methodBox": "3", "marginBox": "4.0", "referenceBox": "0"},
    }
    expected = {
        "BrainShift": {"side": "right", "head_turn_degrees": 45, "head_tilt_degrees": None, "observed_error_mm": 2.5},
        "LiverResidual": {"method": "libr", "segment": "Hepar", "different_patients": True},
        "ContourMap": {"method": "rigid", "margin_mm": 4, "reference": None},
    }
    for module_name, module_entries in entries.items():
        for key, text in module_entries.items():
            open_panel(module_name).settings.node.SetParameter(key, text)
    path = str(OUTPUT_DIRECTORY / "earlier.mrb")
    assert slicer.util.saveScene(path)
    scene.Clear()
    process_events()
    slicer.util.loadScene(path)
    process_events()
    for module_name, expected_values in expected.items():
        values = open_panel(module_name).getParameterValues()
        assert {name: values[name] for name in expected_values} == expected_values, values


run_steps(register_new_method, check_defaults, open_earlier_scene)
