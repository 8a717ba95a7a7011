"""Parameter declarations, from which every interface derives its flags, columns, arguments and widget bindings.

This module imports neither numpy nor torch, so that `--help` and Slicer's start-up stay fast.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import numbers
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import MISSING, dataclass
from enum import Enum, unique
from pathlib import Path
from typing import Any, ClassVar, Self

from tissueshift.core.errors import InputError
from tissueshift.core.provenance import Provenance

DEVICES = ("auto", "cpu")
FRAMES = ("lps", "ras")
IDENTITY = "identity"  # in place of the path of a transform
FIELD_FILES = {"nrrd": "field.nrrd", "nifti": "field.nii.gz"}

type Named[Content] = tuple[tuple[str, Content], ...]  # each input with its file's, node's or key's name, or ""


@unique
class Kind(Enum):
    """The type of a parameter, which selects how each interface reads it. The value says what Python callers pass."""

    NUMBER = "a number"
    TEXT = "a string"
    FLAG = "True or False"
    MODEL_FILE = "the path of a model"
    SCAN = "a path, an Image, a SimpleITK or nibabel image, a MONAI MetaTensor or vtkImageData"
    PHASES = "a scan, a list of scans, or a mapping from phase names to scans"
    CONTOURS = "a path, a Segmentation, or a label map in any image type"
    POINTS = "a path, Points, an (n, 3) array in LPS mm, or a VTK point set"
    POINT_PAIR = "a pair of point lists"
    SHAPE = "a path, a Mesh, a VTK surface or tetrahedral grid, a Segmentation, or a label map"
    CUT = "a path, a Mesh, a VTK surface, or three or more points of a plane"
    TARGET = "a path, points, a Mesh, VTK data, a Segmentation, or a label map"
    LOOKUP_TABLE = "the path of a lookup table, or a mapping from label values to names"
    TRANSFORM = "a path, 'identity', a Transform, a SimpleITK transform, or a 4x4 matrix in LPS mm"
    CARRIED = "a path"

    @property
    def is_input(self) -> bool:
        """Whether the value is data that is read from a file or a node, as opposed to a setting."""
        return self not in (Kind.NUMBER, Kind.TEXT, Kind.FLAG, Kind.MODEL_FILE)


_SETTING_TYPES: dict[Kind, Any] = {Kind.NUMBER: numbers.Real, Kind.TEXT: str, Kind.MODEL_FILE: os.PathLike | str}


@dataclass(frozen=True)
class Parameter:
    """One parameter of a job. `declare` creates it."""

    kind: Kind
    help: str
    default: Any  # MISSING if the parameter is required
    name: str = ""  # the dataclass field and the Python keyword
    flag: str | None = ""  # "--margin", or a bare word for a positional argument, or None for Python and Slicer only
    metavar: str | tuple[str, str] | None = None
    hint: str = ""  # a sentence that is appended when the value cannot be read
    unit: str = ""
    limits: tuple[float, float] | None = None  # inclusive
    choices: Collection[str] = ()
    is_list: bool = False  # whether it takes any number of values
    is_live: bool = False  # whether a session can follow its changes without starting again
    modality: str | None = None  # of a scan: the DICOM series that qualify
    fallback_modality: str | None = None  # those that qualify if there is none of `modality`, or by their number
    scans: tuple[str, ...] = ()  # the scan parameter that it lies on; for a pair or a transform, two
    phase_setting: str = ""  # the setting that names the phase that it lies on, if not the selected one
    # Of PHASES: picks the phase that other inputs lie on, given the phases and the settings by name.
    select_phase: Callable[[Mapping[str, Any], Mapping[str, Any]], str] | None = None
    # Reads a value that only this job knows, and returns None for any other value.
    read_custom: Callable[[object], object] | None = None
    # Of a SCAN: finds it from the other inputs, given the `InputReader`, or returns None to read the value itself.
    locate: Callable[[Any], object] | None = None

    @property
    def is_required(self) -> bool:
        return self.default is MISSING

    @property
    def is_positional(self) -> bool:
        return bool(self.flag) and not str(self.flag).startswith("--")

    @property
    def column(self) -> str | None:
        """The manifest column, which is the flag without its dashes."""
        return self.flag and self.flag.removeprefix("--").replace("-", "_")

    @property
    def label(self) -> str:
        """How messages refer to it, so that it is recognized in Python and on the command line."""
        return f"{self.name} ({self.flag})" if self.flag and not self.is_positional else self.name

    def validate(self, value: Any) -> None:
        """Raise `TypeError` or `InputError` if `value` is not allowed for this setting."""
        if self.kind.is_input or (value is None and self.default is None):
            return
        expected_type = _SETTING_TYPES.get(self.kind, object)
        if not all(isinstance(item, expected_type) for item in (value if self.is_list else [value])):
            raise self.make_type_error(value)
        if self.choices and value not in self.choices:
            raise InputError(f"{self.label} must be one of {', '.join(self.choices)}; got '{value}'.")
        if self.limits and not self.limits[0] <= value <= self.limits[1]:
            raise InputError(f"{self.label} must be {self.describe_values()}; got {value:g}.")

    def describe_values(self) -> str:
        """Return what Python callers may pass."""
        if self.choices:
            return "one of " + ", ".join(map(repr, self.choices))
        if self.kind is Kind.NUMBER:
            limits = f" from {self.limits[0]:g} to {self.limits[1]:g}" if self.limits else ""
            return f"a number{limits}" + f", in {self.unit}" * bool(self.unit)
        return self.kind.value + ", or a list or mapping of them" * (self.is_list and self.kind is not Kind.PHASES)

    def make_type_error(self, value: object) -> TypeError:
        return TypeError(f"{self.name} takes {self.describe_values()}; got {type(value).__name__}.")


def list_texts(value: str | Iterable[str] | Mapping[str, Any]) -> tuple[str, ...]:
    """Return one string, several, or a mapping as the items that the command line takes, such as "GTV=5,5,8"."""
    if isinstance(value, Mapping):
        return tuple(
            f"{name}={item if isinstance(item, str) or not isinstance(item, Iterable) else ','.join(map(str, item))}"
            for name, item in value.items()
        )
    return (value,) if isinstance(value, str) else tuple(value)


def declare(kind: Kind, help: str, default: Any = MISSING, **attributes: Any) -> Any:
    """Declare a field of a `Parameters` dataclass. `attributes` are those of `Parameter`.

    Without a `default` the parameter is required. Without a `flag`, the flag is the field's name without its unit.
    """
    return dataclasses.field(default=default, metadata={"parameter": Parameter(kind, help, default, **attributes)})


@dataclass(frozen=True, kw_only=True, eq=False)
class Parameters:
    """The inputs and settings of a command. Inputs are core types; `io.inputs` reads them from what users have."""

    job: ClassVar[str]

    frame: str | None = declare(
        Kind.TEXT,
        "the frame of point and model files that declare none (default: lps, but ras for .fcsv and PLUS sequences)",
        None,
        choices=FRAMES,
    )
    different_patients: bool = declare(Kind.FLAG, "accept DICOM inputs with different patient IDs", False)
    provenance: Provenance = dataclasses.field(default_factory=Provenance, repr=False)

    def __post_init__(self) -> None:
        for name, parameter in self.get_declarations().items():
            parameter.validate(getattr(self, name))

    def resolve_inputs(self) -> Self:
        """Return the parameters with the inputs that settings select or imply. Called once, after reading."""
        return self

    def check_inputs(self) -> None:
        """Raise `InputError` if the inputs contradict each other. Called after reading, before torch is imported."""

    @classmethod
    @functools.cache
    def get_declarations(cls) -> dict[str, Parameter]:
        """Return the parameters by name: the required ones, then the class's own, then the inherited ones."""
        declarations = {}
        for field in dataclasses.fields(cls):
            if parameter := field.metadata.get("parameter"):
                stem = field.name.removesuffix(f"_{parameter.unit}") if parameter.unit else field.name
                flag = "--" + stem.replace("_", "-") if parameter.flag == "" else parameter.flag
                declarations[field.name] = dataclasses.replace(parameter, name=field.name, flag=flag)
        common = {field.name for field in dataclasses.fields(ModelJobParameters)}
        return dict(sorted(declarations.items(), key=lambda item: (not item[1].is_required, item[0] in common)))


@dataclass(frozen=True, kw_only=True, eq=False)
class JobParameters(Parameters):
    """The settings that every job has."""

    device: str = declare(Kind.TEXT, "auto uses CUDA where it works", "auto", choices=DEVICES)
    field: str | None = declare(
        Kind.TEXT, "also write each transform as a displacement field", None, choices=FIELD_FILES
    )
    identify: bool = declare(Kind.FLAG, "put the DICOM patient name, ID and study date in the report", False)


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelJobParameters(JobParameters):
    """The settings of a job that runs trained networks."""

    model: Path | str | None = declare(Kind.MODEL_FILE, "a model from train, in place of the bundled one", None)


@dataclass(frozen=True)
class Method[Function]:
    """An entry of a job's `METHODS` registry, whose first entry is the default."""

    function: Function
    summary: str
    networks: tuple[str, ...] = ()  # the trainable networks that it runs


def declare_method(methods: Mapping[str, Method[Any]]) -> Any:
    """Declare the `method` field of a job with the registry `methods`."""
    summaries = "; ".join(f"{name}: {method.summary}" for name, method in methods.items())
    return declare(Kind.TEXT, summaries, next(iter(methods)), choices=methods)


def declare_tolerance(default_mm: float, subject: str) -> Any:
    """Declare the `tolerance_mm` field. `subject` says which radii it limits."""
    summary = f"the largest 95% radius of {subject} for which the status is ok"
    return declare(Kind.NUMBER, summary, default_mm, unit="mm", limits=(0.1, 100))


def declare_carry(*scans: str) -> Any:
    """Declare the `carry` field. `scans` names the moving image, if the job has one."""
    summary = "points, models, tracts, volumes or segmentations to move into the fixed space"
    return declare(Kind.CARRIED, summary, (), is_list=True, scans=scans)


def declare_initial_transform(fixed: str, moving: str, direction: str) -> Any:
    """Declare the `initial_transform` field between the scans `fixed` and `moving`, which `direction` describes."""
    summary = (
        f"an ITK transform or DICOM REG {direction}, a directory with that REG, or identity; it replaces the search, "
        "and the method rigid keeps it unchanged"
    )
    return declare(Kind.TRANSFORM, summary, None, metavar=f"FILE|{IDENTITY}", scans=(fixed, moving))


def declare_roi(scan: str, subject: str, hint: str = "") -> Any:
    """Declare the `roi` field, which lies on the parameter `scan`. `subject` describes that scan."""
    return declare(
        Kind.CONTOURS, f"a mask on {subject}, to which the similarity is restricted", None, scans=(scan,), hint=hint
    )


def declare_names(summary: str, metavar: str = "NAME") -> Any:
    """Declare a field that takes any number of structure names."""
    return declare(Kind.TEXT, summary, (), metavar=metavar, is_list=True)


def document_parameters[Function: Callable[..., Any]](
    parameter_class: type[Parameters],
) -> Callable[[Function], Function]:
    """Decorate a public function that forwards `**options`, so that `help()` and completion list the parameters."""

    def decorate(function: Function) -> Function:
        signature, declarations = inspect.signature(function), parameter_class.get_declarations()
        arguments = {name: item for name, item in signature.parameters.items() if item.kind is not item.VAR_KEYWORD}
        lines = [inspect.getdoc(function) or "", "", "Args:"]
        for name, parameter in declarations.items():
            keyword = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=parameter.default)
            arguments.setdefault(name, keyword)
            lines.append(f"    {name}: {parameter.help}. Takes {parameter.describe_values()}.")
        if "progress" in arguments:
            lines.append("    progress: called with the fraction done, from 0 to 1, and a message.")
        function.__doc__ = "\n".join(lines)
        function.__signature__ = signature.replace(parameters=list(arguments.values()))  # type: ignore[attr-defined]
        return function

    return decorate
