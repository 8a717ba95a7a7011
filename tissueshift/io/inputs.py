"""Reading a job's parameters from paths and in-memory objects, for every interface."""

from __future__ import annotations

import dataclasses
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tissueshift.core.errors import InputError
from tissueshift.core.image import Image
from tissueshift.core.mesh import Mesh
from tissueshift.core.parameters import Kind, Parameter, Parameters, list_texts
from tissueshift.core.points import Points, list_unmatched_landmarks, match_landmarks, require_unflipped
from tissueshift.core.provenance import Provenance, Source, prefix_errors
from tissueshift.core.segmentation import Segmentation
from tissueshift.core.spool import LazyMapping, Spool
from tissueshift.core.stored_transform import StoredTransform
from tissueshift.io import conversion
from tissueshift.io.carry import CarriedFile, read_carried_files
from tissueshift.io.datasets import MESH_SUFFIXES, require_mesh_within_limits
from tissueshift.io.dicom.contents import Sourced
from tissueshift.io.dicom.headers import read_patient_identity
from tissueshift.io.dicom.source import require_one_patient
from tissueshift.io.images import IMAGE_SUFFIXES, require_volumes_within_limits
from tissueshift.io.initial_transforms import is_identity_keyword, read_initial_transform, read_offered_transforms
from tissueshift.io.lookup_tables import read_lookup_table
from tissueshift.io.meshes import read_mesh
from tissueshift.io.paths import get_file_stem, has_suffix, require_paths, split_selector
from tissueshift.io.plus_headers import PLUS_SUFFIXES
from tissueshift.io.points import POINT_SUFFIXES, is_point_file, read_points, require_points_within_limits
from tissueshift.io.scans import is_contour_path, name_sequence_phases, open_phases, read_contours, read_scan
from tissueshift.runtime.cards import read_card

type Scan = Sourced[Image]


class NamedInput(NamedTuple):
    """An in-memory input with the name by which results and messages refer to it, such as a node's."""

    name: str
    value: object


def read_parameters[P: Parameters](parameter_class: type[P], values: Mapping[str, object]) -> P:
    """Validate `values`, read the inputs among them, and return them as a `parameter_class`.

    `values` are keyed by parameter name; None selects the default. `Kind` says what each parameter takes.
    """
    return InputReader(parameter_class, values).read_parameters()


def update_parameters[P: Parameters](parameters: P, values: Mapping[str, object]) -> P:
    """Return a copy of `parameters` in which `values` are read as by `read_parameters`, and the rest is kept."""
    return InputReader(type(parameters), values, parameters).read_parameters()


def list_unpaired_remarks(first: Points, second: Points) -> list[str]:
    """Return a remark that names the landmarks which only one of the lists holds, if there are any."""
    names = list_unmatched_landmarks(first, second)
    return [f"Landmarks without a partner were ignored: {', '.join(names)}."] if names else []


class InputReader[P: Parameters]:
    """Reads the inputs of one run and checks them against each other.

    The constructor checks all that needs no voxels: the settings, the model card, and each file's existence and size.
    The `read_*` methods take a `Path` or an object, and return None for an object of the wrong type. Their `name`
    identifies an unnamed object in errors.
    """

    def __init__(self, parameter_class: type[P], values: Mapping[str, object], base: P | None = None) -> None:
        """`base` supplies the parameters that `values` does not name."""
        self._class, self._declarations = parameter_class, parameter_class.get_declarations()
        field_names = {field.name for field in dataclasses.fields(parameter_class)} - {"provenance"}
        if unknown := values.keys() - field_names:
            raise TypeError(f"Unknown parameter '{min(unknown)}'; the parameters are {', '.join(self._declarations)}.")
        self._values: dict[str, Any] = {name: value for name, value in values.items() if value is not None}
        self._resolved: dict[str, Any] = {name: getattr(base, name) for name in field_names - values.keys() if base}
        self._sources: list[Source] = []
        self.provenance = base.provenance.copy_without(values) if base else Provenance()
        new_paths, sized_paths = list[Path](), list[Path]()
        for name, parameter in self._declarations.items():
            if name in self._values:
                if parameter.kind is Kind.TEXT and parameter.is_list and isinstance(self._values[name], Iterable):
                    self._values[name] = list_texts(self._values[name])
                parameter.validate(self._values[name])
                if parameter.kind is Kind.TRANSFORM and is_identity_keyword(self._values[name]):
                    continue
                if parameter.kind is Kind.LOOKUP_TABLE and isinstance(self._values[name], Mapping):
                    continue  # its strings are names, not paths
                if parameter.kind.is_input:
                    self._values[name] = _normalize_paths(self._values[name], paths := list[Path]())
                    self.provenance.paths |= {name: paths} if paths else {}
                    new_paths += paths
                    sized_paths += paths if parameter.kind is not Kind.TRANSFORM else []  # its reader has own limits
                else:
                    self._resolved[name] = self._values[name]
            elif parameter.is_required and name not in self._resolved:
                raise InputError(f"{parameter.label} is required; it takes {parameter.describe_values()}.")
        require_paths(new_paths)
        if model := self._values.get("model"):
            read_card(Path(model), parameter_class.job)
        for path in filter(Path.is_file, sized_paths):
            _require_within_limits(path)

    def read_parameters(self) -> P:
        """Read every input. Scans come first, because the other inputs are checked against them."""
        inputs = [item for item in self._declarations.values() if item.kind.is_input]
        for parameter in sorted(
            inputs, key=lambda item: (item.kind not in (Kind.SCAN, Kind.PHASES), bool(item.locate))
        ):
            name = parameter.name
            if parameter.locate and name not in self._resolved and (scan := parameter.locate(self)):
                self._resolved[name] = self._read_item(parameter, scan, ())
            elif name in self._values:
                self._resolved[name] = self._read_parameter(parameter, self._values[name])
            elif parameter.kind is Kind.TRANSFORM and name not in self._resolved:
                self._resolved["offered_transforms"] = self._read_offered_transforms(parameter)
        if len({source.patient for source in self._sources} - {""}) > 1:
            self.provenance.metrics["different_patient_ids"] = True
        if self._resolved.get("identify") and self._sources:
            studies = {tuple(read_patient_identity(source).items()) for source in self._sources}
            self.provenance.metrics["patients"] = [dict(study) for study in sorted(studies)]
        result = self._class(**self._values | self._resolved, provenance=self.provenance).resolve_inputs()
        result.check_inputs()
        return result

    def get_value(self, name: str) -> Any:
        """Return the parameter `name` as it was read or, if it has not been read yet, as it was given; or None."""
        return self._resolved.get(name, self._values.get(name))

    def get_scan(self, name: str, phase: str | None = None) -> Scan | None:
        """Return the scan that was read for the parameter `name`. Of phases: `phase`, or else the selected one."""
        content, select_phase = self._resolved.get(name), self._declarations[name].select_phase
        if not content or not select_phase:
            return Sourced(content, self.provenance.sources.get(name)) if content else None
        phase = phase or select_phase(content, self._resolved)
        return Sourced(content[phase], self.provenance.phase_sources.get(phase))

    def read_contours(
        self, value: object, scan: Scan | None = None, *, name: str = "contours"
    ) -> Sourced[Segmentation] | None:
        """`scan` is the image that the contours were drawn on."""
        if isinstance(value, Path):
            return self._track_source(read_contours(value, scan))
        return self._convert_sourced(conversion.convert_segmentation, value, name)

    def read_mesh(self, value: object, *, name: str = "mesh") -> Mesh | None:
        if isinstance(value, Path):
            return read_mesh(value, self._resolved.get("frame"))
        return conversion.convert_mesh(*_split_name(value, name))

    def read_points(self, value: object, scan: Scan | None = None, *, name: str = "points") -> Points | None:
        """`scan` is the image that the points were placed on."""
        content, name = _split_name(value, name)
        points: Points | None
        if isinstance(value, Path):
            points = read_points(value, self._resolved.get("frame"))
        else:
            points = conversion.convert_points(content, name)
        if points and scan:
            require_unflipped(points.positions, scan.content.grid, name, "its image")
        return points

    def read_pair(self, value: Any, *scans: Scan | None, name: str = "landmarks") -> tuple[Points, Points] | None:
        """Read two lists of corresponding landmarks. `scans` are the images that they were placed on, if known."""
        is_sequence = type(value) in (list, tuple) or (conversion.is_array(value) and value.ndim == 3)
        if not is_sequence or len(value) != 2:
            return None
        first, second = (
            self.read_points(value[index], (*scans, None, None)[index], name=f"{name}[{index}]") for index in (0, 1)
        )
        if first is None or second is None:
            return None
        with prefix_errors(*(item for item in value if isinstance(item, Path))):
            match_landmarks(first, second)
        self.provenance.remarks += list_unpaired_remarks(first, second)
        return first, second

    def _read_parameter(self, parameter: Parameter, value: Any) -> object:
        scans = [self.get_scan(name, self._resolved.get(parameter.phase_setting)) for name in parameter.scans]
        if parameter.kind is Kind.PHASES:
            return self._read_phases(parameter, value)
        if parameter.kind is Kind.CARRIED:
            return self._read_carried(parameter, [item for _, item in _list_named_items(value)], *scans)
        if parameter.is_list:
            return tuple((name, self._read_item(parameter, item, scans)) for name, item in _list_named_items(value))
        return self._read_item(parameter, value, scans)

    def _read_item(self, parameter: Parameter, value: object, scans: Sequence[Scan | None]) -> object:
        if parameter.read_custom and (custom := parameter.read_custom(value)):
            return custom
        name = parameter.name
        readers: dict[Kind, Callable[[], object]] = {
            Kind.SCAN: lambda: self._read_scan(parameter, value),
            Kind.CONTOURS: lambda: self.read_contours(value, *scans, name=name),
            Kind.POINTS: lambda: self.read_points(value, *scans, name=name),
            Kind.POINT_PAIR: lambda: self.read_pair(value, *scans, name=name),
            Kind.SHAPE: lambda: self._read_shape(value, name, *scans),
            Kind.CUT: lambda: self._read_cut(value, name),
            Kind.TARGET: lambda: self._read_target(parameter, value, *scans),
            Kind.LOOKUP_TABLE: lambda: _read_lookup_table(value),
            Kind.TRANSFORM: lambda: self._read_transform(value, name, scans),
        }
        try:
            content = readers[parameter.kind]()
        except InputError as error:
            if not parameter.hint:
                raise
            raise InputError(f"{error}\n{parameter.hint}") from error
        if content is None:
            raise _make_type_error(parameter, value)
        if not isinstance(content, Sourced):
            return content
        if content.source:
            self.provenance.sources[name] = content.source
        return content.content

    def _read_scan(self, parameter: Parameter, value: object) -> Scan | None:
        if not isinstance(value, Path):
            return self._convert_sourced(conversion.convert_image, value, parameter.name)
        # Among several series, the contours select the one that they refer to.
        contour_paths = (
            self.provenance.paths[other.name][0]
            for other in self._declarations.values()
            if other.kind is Kind.CONTOURS and other.scans == (parameter.name,) and other.name in self.provenance.paths
        )
        # A path that also supplies the phases may simply lack the scan, so its CT is no fallback.
        fallback = None if value in self.provenance.paths.get("phases", ()) else parameter.fallback_modality
        return self._track_source(read_scan(value, parameter.modality, next(contour_paths, None), fallback))

    def _read_transform(
        self, value: object, name: str, scans: Sequence[Scan | None]
    ) -> Sourced[StoredTransform] | None:
        fixed, moving = (scan.source if scan else None for scan in scans)
        transform = read_initial_transform(*_split_name(value, name), fixed, moving)
        return self._track_source(Sourced(transform, transform.source)) if transform else None

    def _read_offered_transforms(self, parameter: Parameter) -> tuple[StoredTransform, ...]:
        """Return the REGs among the inputs' directories that join the two scans of the transform `parameter`."""
        phase_source = next(iter(self.provenance.phase_sources.values()), None)  # all phases share one frame
        fixed, moving = (
            phase_source if self._declarations[name].kind is Kind.PHASES else self.provenance.sources.get(name)
            for name in parameter.scans
        )
        return read_offered_transforms(self.provenance.list_main_paths(), fixed, moving) if fixed and moving else ()

    def _read_phases(self, parameter: Parameter, value: Any) -> Mapping[str, Image]:
        """Phases from files are spooled to disk, so that memory does not grow with their number."""
        if isinstance(value, Spool | LazyMapping):
            return value  # which loads each phase on demand
        items = _list_named_items(value)
        is_spooled = bool(items) and all(isinstance(item, Path) for _, item in items)
        scans: Iterable[tuple[str, Scan]]
        if is_spooled and not isinstance(value, Mapping):
            scans = self._track_phases(*open_phases([item for _, item in items]))
        elif volumes := conversion.convert_volume_sequence(value, parameter.name):
            scans = self._track_phases(*name_sequence_phases(volumes, parameter.name))
        else:
            scans = self._generate_phases(parameter, items)
        phases, sources = Spool[Image]() if is_spooled else dict[str, Image](), self.provenance.phase_sources
        for name, scan in scans:
            if name in phases:
                raise InputError(f"{parameter.label} has two phases named '{name}'; give each phase its own name.")
            phases[name], first = scan.content, next(iter(phases), name)
            sources |= {name: scan.source} if scan.source else {}
            frame_uids = {sources[key].frame_of_reference_uid for key in (first, name) if key in sources}
            if len(frame_uids) > 1 and not scan.content.grid.matches(phases[first].grid):
                raise InputError(
                    f"The CT {name} has another frame of reference than the CT {first}; give the phases of one 4D-CT."
                )
        return phases

    def _track_phases(self, scans: Mapping[str, Scan], excluded: list[str]) -> Iterator[tuple[str, Scan]]:
        if excluded:
            self.provenance.metrics["not_phases"] = excluded
            self.provenance.remarks.append(f"Ignored as averages, projections or other scans: {', '.join(excluded)}.")
        return ((name, self._track_source(scan)) for name, scan in scans.items())

    def _generate_phases(self, parameter: Parameter, items: Iterable[tuple[str, object]]) -> Iterator[tuple[str, Scan]]:
        for index, (name, item) in enumerate(items):
            if (scan := self._read_scan(parameter, item)) is None:
                raise _make_type_error(parameter, item)
            yield name or f"phase_{index}", scan

    def _read_shape(self, value: object, name: str, scan: Scan | None = None) -> Mesh | Segmentation | None:
        is_volume = isinstance(value, Path) and is_contour_path(value)
        if not is_volume and (mesh := self.read_mesh(value, name=name)):
            if scan:
                require_unflipped(mesh.vertices, scan.content.grid, _split_name(value, name)[1], "its image")
            return mesh
        return contours.content if (contours := self.read_contours(value, scan, name=name)) else None

    def _read_cut(self, value: object, name: str) -> Mesh | Points | None:
        content, _ = _split_name(value, name)
        is_mesh = not is_point_file(value) if isinstance(value, Path) else conversion.has_faces(content)
        return self.read_mesh(value, name=name) if is_mesh else self.read_points(value, name=name)

    def _read_target(self, parameter: Parameter, value: object, scan: Scan | None = None) -> object:
        if isinstance(value, Path):
            return self._read_carried(parameter, [value], scan)[0].content
        content, name = _split_name(value, parameter.name)
        target = conversion.convert_target(content, name)
        if scan and target is not content and isinstance(target, Mesh | Points):
            positions = target.vertices if isinstance(target, Mesh) else target.positions
            require_unflipped(positions, scan.content.grid, name, "its image")
        return target

    def _read_carried(
        self, parameter: Parameter, paths: list[Any], scan: Scan | None = None
    ) -> tuple[CarriedFile, ...]:
        for path in paths:
            if not isinstance(path, Path):
                raise _make_type_error(parameter, path)
        files = tuple(read_carried_files(paths, self._resolved.get("frame"), scan.source if scan else None))
        for file in files:
            self._track_source(Sourced(file, file.source))
            if file.dicom and isinstance(file.content, Segmentation):
                self.provenance.remarks += file.content.findings
        if scan:
            for file in files:
                file.require_unflipped(scan.content.grid, "its image")
                if file.has_ambiguous_frame(scan.content.grid):
                    self.provenance.remarks.append(
                        f"{file.name} declares no frame and is read as LPS; pass --frame ras if it is RAS."
                    )
        return files

    def _convert_sourced[Content](
        self, convert: Callable[[object, str], Content | None], value: object, name: str
    ) -> Sourced[Content] | None:
        """A value from `read_scan`, `read_phases` or `read_contours` keeps its DICOM source."""
        value, name = _split_name(value, name)
        sourced = value if isinstance(value, Sourced) else Sourced(value, None)
        content = convert(sourced.content, name)
        return None if content is None else self._track_source(Sourced(content, sourced.source))

    def _track_source[Content](self, sourced: Sourced[Content]) -> Sourced[Content]:
        if sourced.source:
            self._sources.append(sourced.source)
        if not self._resolved.get("different_patients"):
            require_one_patient(self._sources, "add --different-patients")
        return sourced


def _normalize_paths(value: Any, paths: list[Path]) -> object:
    """Return `value` with each string or path in it as a `Path`, and append those to `paths`."""
    if isinstance(value, str | os.PathLike):
        paths.append(Path(value))
        return paths[-1]
    if isinstance(value, Mapping) and not isinstance(value, Spool | LazyMapping):
        return {key: _normalize_paths(item, paths) for key, item in value.items()}
    if type(value) in (list, tuple) and any(isinstance(item, str | os.PathLike) for item in value):
        return [_normalize_paths(item, paths) for item in value]
    return value


def _read_lookup_table(value: object) -> dict[int, str] | None:
    if isinstance(value, Path):
        return read_lookup_table(value)
    content, _ = _split_name(value, "")
    if not isinstance(content, Mapping) or not all(isinstance(key, numbers.Integral) for key in content):
        return None
    return {int(key): str(name) for key, name in content.items()}


def _list_named_items(value: Any) -> list[tuple[str, Any]]:
    """Return the items of a mapping, of a list, or `value` alone, each with its key, its name, or "".

    A list of coordinate rows is one item.
    """
    if isinstance(value, Mapping):
        return [(str(key), item) for key, item in value.items()]
    is_item_list = type(value) in (list, tuple) and not (value and conversion.is_array(value))
    return [(_get_item_name(item), item) for item in (value if is_item_list else [value])]


def _get_item_name(item: object) -> str:
    if isinstance(item, Path):
        return get_file_stem(split_selector(item)[0])
    return item.name if isinstance(item, NamedInput) else ""


def _split_name(value: object, default_name: str) -> tuple[Any, str]:
    """Return the content of `value`, and how a message refers to it."""
    if isinstance(value, NamedInput):
        return value.value, f"'{value.name}'"
    return value, str(value) if isinstance(value, Path) else default_name


def _make_type_error(parameter: Parameter, value: object) -> TypeError:
    content, _ = _split_name(value, "")
    error = parameter.make_type_error(content)
    if conversion.is_array(content) and getattr(content, "ndim", 0) >= 3 and parameter.kind is not Kind.POINT_PAIR:
        return TypeError(f"{error} A voxel array has no geometry; pass Image(array, Grid(array.shape, index_to_lps)).")
    return error


def _require_within_limits(path: Path) -> None:
    if has_suffix(path, *PLUS_SUFFIXES):
        return  # its reader checks the header, and does not load the images
    if has_suffix(path, *IMAGE_SUFFIXES):
        require_volumes_within_limits([path])
    elif has_suffix(path, *MESH_SUFFIXES):
        require_mesh_within_limits(path)
    elif has_suffix(path, *POINT_SUFFIXES):
        require_points_within_limits(path)
