"""The DICOM series of a job's input nodes, for its report."""

from collections.abc import Mapping

import slicer

from tissueshift.core.parameters import Kind, Parameters
from tissueshift.scene.sequences import list_phase_frames
from tissueshift.scene.sources import get_source


def record_node_sources(parameters: Parameters, values: Mapping[str, object]) -> None:
    """Add the series of each node among `values`, from which `parameters` were read, to their provenance."""
    for name, parameter in parameters.get_declarations().items():
        value = values.get(name)
        items = value if isinstance(value, list | tuple) and parameter.kind is Kind.PHASES else [value]
        for node in (item for item in items if isinstance(item, slicer.vtkMRMLNode)):
            for phase, frame in list_phase_frames(node) if parameter.kind is Kind.PHASES else [("", node)]:
                if source := get_source(frame):
                    parameters.provenance.node_sources[name, phase] = source
