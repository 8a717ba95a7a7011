"""The files and scene nodes of a BrainShift result."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tissueshift.brain.display import BRAIN_COLOUR, CAVITY_COLOUR, Display
from tissueshift.brain.job import BrainResult
from tissueshift.brain.live import BrainUpdate
from tissueshift.core.names import make_unique_name
from tissueshift.core.outputs import FileOutput, NodeOutput, SceneUpdate
from tissueshift.core.points import Points
from tissueshift.io.dicom.export import DICOM_DIRECTORY, export_brain_result
from tissueshift.io.outputs import list_transform_files

# By the role of a label map: the name and the colour of its label.
_LABELS = {"mask": ("Brain in surgery", (0.2, 0.5, 0.8)), "resection": ("Resection cavity", CAVITY_COLOUR)}


def list_files(result: BrainResult) -> Iterator[FileOutput]:
    """Yield the files of `result`, except its report."""
    parameters, sources = result.parameters, result.parameters.provenance.sources
    fixed = sources.get("intraop" if parameters.intraop else "t1")

    def export_dicom(directory: Path) -> None:
        export_brain_result(directory, result.shifted, result.transform, sources["t1"], fixed, result.record)

    if "t1" in sources:
        yield FileOutput(DICOM_DIRECTORY, export_dicom)
    yield from list_transform_files(
        result.transform, parameters.fixed_image.grid, parameters.field, parameters.carry, fixed, result.record
    )
    for name, image in result.images.items():
        yield FileOutput(f"{name}.nrrd", image)
    yield FileOutput("landmarks.csv", result.landmarks)


def list_nodes(result: BrainResult | BrainUpdate, input_name: str) -> SceneUpdate:
    """Return the scene nodes of `result`, named after `input_name`, which is the name of the T1's node."""
    metrics, side = result.record.metrics, result.parameters.side
    name = f"{input_name} {side}"
    nodes = {"transform": NodeOutput(f"{name} shift", result.transform, visible=False)}
    if isinstance(result, BrainUpdate):
        return SceneUpdate(name, result.record, nodes, is_complete=False)
    for role, image in result.images.items():
        label_name, colour = _LABELS.get(role, ("", None))
        node_name = f"{name} {role}" + " (95% radius)" * (role == "uncertainty")
        nodes[role] = NodeOutput(node_name, image, colour=colour, label_name=label_name)
    nodes["landmarks"] = NodeOutput(f"{name} landmarks", result.landmarks, visible=False)
    if metrics.get("targets"):
        nodes["targets"] = NodeOutput(f"{name} targets", list(map(_flatten_row, metrics["targets"])))
    summary = (
        f"The {side} hemisphere shifts by {metrics[f'mean_shift_{side}_mm']:.1f} mm on average, with a 95% radius "
        f"of {metrics['mean_uncertainty_operated_side_mm']:.1f} mm. {metrics['range_note']}"
    )
    return SceneUpdate(name, result.record, nodes | _list_display_nodes(result.display, name), summary)


def _list_display_nodes(display: Display, name: str) -> dict[str, NodeOutput]:
    """Return the models and point lists by role. A role starts with "before" or "after", which selects its views."""
    nodes = {}
    for part, meshes, colour, opacity in (
        ("brain", display.brain, BRAIN_COLOUR, 0.15),
        ("cavity", display.cavity, CAVITY_COLOUR, 0.45),
    ):
        if meshes:
            nodes[f"before {part}"] = NodeOutput(f"{name} {part} before surgery", meshes.before, False, colour, opacity)
            nodes[f"after {part}"] = NodeOutput(f"{name} {part} in surgery", meshes.after, True, colour, opacity)
    for target in display.targets:
        (before, after), target_colour = target.meshes, target.colour
        opacity, key = 0.7 if after.cells.shape[1] == 3 else 1.0, make_unique_name(f"after target {target.name}", nodes)
        content = Points(after.vertices, target.labels) if target.labels else after
        nodes[key] = NodeOutput(f"{target.name} shifted", content, True, target_colour, opacity)
        if target.is_segment:  # any other input is displayed by its own node
            before_key = key.replace("after", "before", 1)
            nodes[before_key] = NodeOutput(f"{target.name} before surgery", before, False, target_colour, opacity)
    if lines := display.build_approach_lines():
        nodes["after approaches"] = NodeOutput(f"{name} closest approaches", lines, colour=(1.0, 1.0, 1.0))
    return nodes


def _flatten_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row of `metrics.targets` with each position in three columns, such as "closest_position_l_mm"."""
    columns: dict[str, Any] = {}
    for key, value in row.items():
        if key.endswith("position_mm"):
            names = (f"{key.removesuffix('_mm')}_{axis}_mm" for axis in "lps")
            columns |= dict(zip(names, value or [None] * 3, strict=True))
        else:
            columns[key] = value
    return columns
