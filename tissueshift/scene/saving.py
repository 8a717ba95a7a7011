"""Saves the nodes of a result as files, as they are in the scene. It needs neither the inputs nor torch."""

import itertools
import math
from pathlib import Path

import slicer

from tissueshift.core.errors import InputError
from tissueshift.core.names import make_unique_name
from tissueshift.io.folders import result_folder
from tissueshift.io.paths import sanitize_file_name
from tissueshift.io.segmentations import write_segmentation
from tissueshift.io.tables import save_table
from tissueshift.scene.reading import harden_copy, read_segmentation_node, read_table_rows
from tissueshift.scene.results import PublishedResult
from tissueshift.scene.runtime import Node
from tissueshift.scene.sequences import find_proxy, list_data_nodes


def choose_output_directory(parent: Path) -> Path:
    """Return the first path TissueShift-N in `parent` that does not exist."""
    return next(path for number in itertools.count(1) if not (path := parent / f"TissueShift-{number}").exists())


def save_result_nodes(result: PublishedResult, output_directory: Path) -> None:
    """Write report.html, transform.h5, and a file named after each other node of `result`, completely or not at all.

    Geometry is in LPS mm, with parent transforms applied. The nodes and their storage nodes are not changed.
    """
    stems = ["report", "transform"]
    with result_folder(output_directory) as directory:
        for role, node in result.nodes.items():
            stem = role if role in stems[:2] else make_unique_name(sanitize_file_name(node.GetName()), stems)
            stems.append(stem)
            if role == "report":
                (directory / f"{stem}.html").write_text(node.GetText(), encoding="utf-8")
            elif node.IsA("vtkMRMLTableNode"):
                rows = [{key: _replace_nan(value) for key, value in row.items()} for row in read_table_rows(node)]
                save_table(rows, directory / f"{stem}.csv", decimals=2)
            elif node.IsA("vtkMRMLSequenceNode"):
                if role != "ct":  # a copy of the input
                    _write_sequence(node, directory / stem)
            elif node.IsA("vtkMRMLStorableNode"):
                _write_node(node, directory / stem, node)


def _replace_nan(value: object) -> object:
    return None if isinstance(value, float) and math.isnan(value) else value


def _write_sequence(sequence: Node, directory: Path) -> None:
    """Write each item to a file that is named after its index value, because few programs read Slicer's sequences."""
    directory.mkdir()
    stems = list[str]()
    for index, item in enumerate(list_data_nodes(sequence)):
        stems.append(make_unique_name(sanitize_file_name(sequence.GetNthIndexValue(index)), stems))
        proxy = find_proxy(sequence) or item
        _write_node(harden_copy(item, proxy), directory / stems[-1], proxy)


def _write_node(node: Node, stem_path: Path, scene_node: Node) -> None:
    """`scene_node` is `node` or, if that is an item of a sequence, its proxy node."""
    if node.IsA("vtkMRMLSegmentationNode"):  # its storage node crashes unless it has been added to the scene
        write_segmentation(read_segmentation_node(node), Path(f"{stem_path}.seg.nrrd"))
        return
    storage = getattr(slicer, scene_node.GetDefaultStorageNodeClassName(None) or "vtkMRMLTextStorageNode")()
    storage.SetScene(scene_node.GetScene())
    if not node.IsA("vtkMRMLTransformNode"):
        node = harden_copy(node, node)
    suffix = storage.GetDefaultWriteFileExtension()
    storage.SetFileName(f"{stem_path}.{suffix}")
    if not storage.WriteData(node):
        raise InputError(f"'{node.GetName()}' could not be saved; check the free space, or choose another directory.")
