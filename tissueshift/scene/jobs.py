"""Runs any `JobSpec` on MRML nodes: reads its parameters from nodes, and publishes its result as nodes."""

from collections.abc import Callable, Mapping
from typing import Any

import slicer

from tissueshift.core.errors import InputError
from tissueshift.core.outputs import JobResult
from tissueshift.core.parameters import JobParameters, Kind, Parameter, Parameters
from tissueshift.core.record import ProgressCallback
from tissueshift.io.inputs import NamedInput, read_parameters
from tissueshift.jobs import JOBS, JobSpec
from tissueshift.scene import reading
from tissueshift.scene.input_sources import record_node_sources
from tissueshift.scene.observer import track_result
from tissueshift.scene.result_transforms import find_result_transform, remove_result_transform
from tissueshift.scene.results import publish_update
from tissueshift.scene.runtime import Node, current_scene

_NODE_READERS: dict[Kind, Callable[[Node], object]] = {
    Kind.SCAN: reading.read_image_node,
    Kind.CONTOURS: reading.read_segmentation_node,
    Kind.POINTS: reading.read_points_node,
    Kind.POINT_PAIR: reading.read_points_node,
    Kind.SHAPE: reading.read_shape_node,
    Kind.CUT: reading.read_cut_node,
    Kind.TARGET: reading.read_target_node,
    Kind.LOOKUP_TABLE: reading.read_lookup_table_node,
}


def read_node_parameters[P: Parameters](parameter_class: type[P], values: Mapping[str, object]) -> P:
    """Return `values`, which are keyed by parameter name and may be nodes, as a validated `parameter_class`."""
    parameters = read_parameters(parameter_class, convert_nodes(parameter_class, values))
    record_node_sources(parameters, values)
    return parameters


def convert_nodes(parameter_class: type[Parameters], values: Mapping[str, object]) -> dict[str, object]:
    """Return `values` with each node replaced by its content. Other values are unchanged.

    Parent transforms are applied, except those that are results of the same job.
    """
    declarations = parameter_class.get_declarations()
    return {
        name: _convert_value(declarations[name], value, parameter_class.job) if name in declarations else value
        for name, value in values.items()
    }


def run_job[P: JobParameters, R: JobResult](
    spec: JobSpec[P, R], input_node: Node, values: Mapping[str, object], progress: ProgressCallback | None
) -> tuple[R, dict[str, Node]]:
    """Run a job in this process, and return its result and the result's new nodes by role.

    `input_node` is the node of `spec.primary_input`, unless `values` replaces that parameter.
    """
    parameters = read_node_parameters(spec.parameters, {spec.primary_input: input_node, **values})
    result = spec.load().run(parameters, progress)
    return result, publish_result(result, input_node)


def publish_result(result: JobResult, input_node: Node) -> dict[str, Node]:
    """Add `result` to the scene of `input_node`, as new nodes that are named after it, and return them by role."""
    from tissueshift.worker.session import encode_transforms  # deferred, because it loads torch

    update = encode_transforms(JOBS[result.record.job].load().list_nodes(result, input_node.GetName()))
    published = publish_update(input_node.GetScene() or current_scene(), update)
    track_result(published, update)
    return published.nodes


def _convert_value(parameter: Parameter, value: Any, job: str) -> object:
    is_sequence = type(value) in (list, tuple)
    # A node reader refuses a missing input in terms of nodes, whereas `read_parameters` would suggest a path.
    is_missing = value is None and parameter.is_required
    if parameter.kind is Kind.PHASES and (is_missing or any(map(_is_node, value if is_sequence else [value]))):
        for node in filter(_is_node, value if is_sequence else [value]):
            if find_result_transform(node, job):
                raise InputError(f"The CT '{node.GetName()}' is under a result's transform; remove that parent.")
        return reading.read_phase_nodes(value)
    if not (read_node := _NODE_READERS.get(parameter.kind)):
        return value

    def convert_item(item: Any) -> object:
        if item is not None and not _is_node(item):
            return item
        content = read_node(item and remove_result_transform(item, job))
        return NamedInput(item.GetName(), content)

    if is_sequence:
        return list(map(convert_item, value))
    return convert_item(value) if value is not None or is_missing else None


def _is_node(value: object) -> bool:
    return isinstance(value, slicer.vtkMRMLNode)
