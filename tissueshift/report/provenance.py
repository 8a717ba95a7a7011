"""The `inputs`, `options` and `versions` of report.json. They hold no path, file name or header text."""

import dataclasses
import hashlib
import importlib
import platform
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, cast

import numpy as np

from tissueshift import __version__
from tissueshift.core import CT_BELOW_HU
from tissueshift.core.arrays import to_numpy
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.mesh import Mesh
from tissueshift.core.parameters import Kind, Parameter, Parameters
from tissueshift.core.points import Points
from tissueshift.core.provenance import Source
from tissueshift.core.segmentation import Segmentation
from tissueshift.core.stored_transform import StoredTransform
from tissueshift.runtime.run import run_concurrently

_LIBRARIES = "torch", "numpy", "scipy", "SimpleITK", "pydicom"
_MAX_MODALITY_SAMPLES = 100_000


def get_versions() -> dict[str, str]:
    """Return the versions of TissueShift, Python and the main libraries."""
    libraries = {name: str(importlib.import_module(name).__version__) for name in _LIBRARIES}
    return {"tissueshift": __version__, "python": platform.python_version(), **libraries}


def describe_parameters(parameters: Parameters, extra_inputs: Mapping[str, object] | None = None) -> dict[str, Any]:
    """Return `inputs` and `options`. `extra_inputs` are those, by role, that `parameters` does not declare."""
    return {"inputs": _describe_inputs(parameters, extra_inputs or {}), "options": _describe_options(parameters)}


def _describe_options(parameters: Parameters) -> dict[str, Any]:
    """Return each setting by its Python name. A model's path is withheld; its card identifies it."""
    options = {}
    for name, parameter in parameters.get_declarations().items():
        if not parameter.kind.is_input:
            value = getattr(parameters, name)
            options[name] = "own model" if value and parameter.kind is Kind.MODEL_FILE else _to_json(value)
    return options


def _describe_inputs(parameters: Parameters, extra_inputs: Mapping[str, object]) -> list[dict[str, Any]]:
    """Return an entry for each input of `parameters`, and for each of `extra_inputs`, which are keyed by role."""
    provenance, ranks = parameters.provenance, {Kind.SCAN: 0, Kind.PHASES: 1}
    shows_uids = getattr(parameters, "identify", False)

    def describe_item(
        label: dict[str, Any], content: object, source: Source | None, modality: str | None
    ) -> dict[str, Any]:
        source = source or provenance.node_sources.get((label["role"], label.get("phase", "")))
        uid = {"series_uid": source.series_uid} if source and shows_uids else {}
        return label | _describe_input(content, source, modality) | uid

    def generate_tasks() -> Iterator[Callable[[], dict[str, Any]]]:
        for parameter in sorted(parameters.get_declarations().values(), key=lambda item: ranks.get(item.kind, 2)):
            for label, content, source in _list_items(parameter, parameters) if parameter.kind.is_input else ():
                yield partial(describe_item, {"role": parameter.name} | label, content, source, parameter.modality)
        for role, content in extra_inputs.items():
            yield partial(describe_item, {"role": role}, content, provenance.sources.get(role), None)

    return list(run_concurrently(generate_tasks()))


def compute_content_hash(content: object) -> str:
    """Return the SHA-256 of what `content` holds, whatever format it was read from.

    That of an `Image` covers only its voxels, in C order and little-endian, so that other programs can reproduce it.
    """
    digest = hashlib.sha256()
    for chunk in [_get_bytes(content.array)] if isinstance(content, Image) else _serialize_value(content):
        digest.update(chunk)
    return digest.hexdigest()


def _list_items(parameter: Parameter, parameters: Parameters) -> Iterator[tuple[dict[str, Any], Any, Source | None]]:
    """Yield the label, the content and the DICOM source of each value of `parameter`."""
    value, provenance = getattr(parameters, parameter.name), parameters.provenance
    if anatomy := getattr(getattr(parameters, "liver", None), "anatomy", None):
        # A prepared liver holds these inputs. Its elastic modes are derived from them, and differ between machines.
        value = {field.name: getattr(anatomy, field.name) for field in dataclasses.fields(anatomy)}.get(
            parameter.name, value
        )
        value = tuple(value.items()) if isinstance(value, dict) else value
    if value is None:
        return
    if parameter.kind is Kind.PHASES:
        yield from (({"phase": name}, image, provenance.phase_sources.get(name)) for name, image in value.items())
    elif parameter.is_list or parameter.kind is Kind.POINT_PAIR:
        for number, item in enumerate(value, 1):
            # An item is its content, a pair of a file's name and its content, or a carried file.
            content = item[1] if type(item) is tuple else getattr(item, "content", item)
            yield {"number": number}, content, getattr(item, "source", None)
    else:
        yield {}, value, provenance.sources.get(parameter.name)


def _describe_input(content: object, source: Source | None, expected_modality: str | None) -> dict[str, Any]:
    entry: dict[str, Any] = {"modality": None, "series_number": None, "is_dicom": False}
    match content:
        case Image():
            sample = content.array.flat[:: 1 + 2 * (content.array.size // _MAX_MODALITY_SAMPLES)]
            is_ct = not content.is_label and np.mean(sample < CT_BELOW_HU) > 0.005
            entry |= {"modality": "CT" if is_ct else expected_modality, "kind": "image"}
            entry["geometry"] = _describe_grid(content.grid)
        case Segmentation():
            entry |= {"kind": "structures", "count": len(content.segments), "geometry": _describe_grid(content.grid)}
        case Points():
            entry |= {"kind": "points", "count": len(content)}
        case Mesh():
            entry |= {"kind": "vertices", "count": len(content.vertices)}
        case StoredTransform():
            entry["kind"] = "linear transform" if content.is_linear else "deformable transform"
            source, content = source or content.source, content.steps
        case _:
            entry["kind"] = "other"
    if source:
        entry |= {"modality": source.modality, "series_number": source.series_number or None, "is_dicom": True}
    return entry | {"sha256": compute_content_hash(content)}


def _describe_grid(grid: Grid) -> dict[str, Any]:
    return {
        "size": grid.size.tolist(),
        "spacing_mm": (grid.spacing.round(4) + 0).tolist(),
        "origin_mm": (grid.origin.round(3) + 0).tolist(),
        "direction": (grid.direction.T.round(5) + 0).tolist(),
    }


def _serialize_value(value: object) -> Iterator[bytes | memoryview]:
    """Yield bytes that determine `value`, which consists of dataclasses, containers, arrays, tensors and scalars."""
    if isinstance(value, Grid):  # formats store a geometry with different precision
        yield from _serialize_value((value.shape, value.index_to_world.round(3) + 0))
    elif isinstance(value, Points):  # its other fields describe the file
        yield from _serialize_value((value.positions.astype(float), value.labels))
    elif isinstance(value, Mesh):
        yield from _serialize_value((value.vertices.astype(float), value.cells.astype(np.int64)))
    elif isinstance(value, Segmentation):  # formats differ in their colours and tags
        yield from _serialize_value(
            [(item.name, item.mask.array, item.mask.grid, item.points) for item in value.segments]
        )
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype.name}{value.shape}".encode()
        yield _get_bytes(value)
    elif dataclasses.is_dataclass(value):
        yield from _serialize_value([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, Mapping):
        yield from _serialize_value(list(value.items()))
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}]".encode()
        for item in value:
            yield from _serialize_value(item)
    elif isinstance(value, str | bool | int | float | np.generic | None):
        yield repr(_to_json(value)).encode()
    elif hasattr(value, "__dlpack__"):
        yield from _serialize_value(to_numpy(cast(Any, value)))


def _get_bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data


def _to_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_to_json(item) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)
