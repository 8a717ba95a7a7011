"""The argument parser. The options of the jobs are generated from their parameter declarations."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from tissueshift import __version__
from tissueshift.apply.parameters import ApplyParameters
from tissueshift.cli import commands
from tissueshift.cli.cohort_commands import add_cohort_commands
from tissueshift.cli.options import add_command, add_output_directory, add_replace
from tissueshift.contour.motion_parameters import ItvParameters
from tissueshift.contour.parameters import ScoreParameters
from tissueshift.core import RESEARCH_NOTICE
from tissueshift.core.parameters import JobParameters, Kind, Parameter, Parameters
from tissueshift.jobs import JOBS
from tissueshift.liver.parameters import AnatomyParameters

_PATHS_NOTE = "A scan or contours may be a file or a directory, also of DICOM. PATH#N selects one of several in it."
_TRANSFORM_HELP = "a result's transform.h5, or any ITK transform, displacement field or DICOM REG"


def build_parser() -> ArgumentParser:
    """Return the parser. The parsed arguments have a `handler`, which takes them and runs the command."""
    parser = ArgumentParser(
        prog="tissueshift", description="Show where soft tissue has moved since it was scanned.", epilog=RESEARCH_NOTICE
    )
    parser.add_argument("--version", action="version", version=__version__)
    groups: dict[tuple[str, ...], Any] = {(): parser.add_subparsers(required=True, metavar="COMMAND")}

    def add_subcommand(words: tuple[str, ...], handler: Callable[[Namespace], None], summary: str) -> ArgumentParser:
        if words[:-1] not in groups:
            groups[words[:-1]] = groups[()].add_parser(words[0], help=summary).add_subparsers(required=True)
        return add_command(groups[words[:-1]], words[-1], handler, summary)

    for spec in JOBS.values():
        command = add_subcommand(spec.command, partial(commands.run_job, spec), spec.summary)
        add_output_directory(command, "receives the result")
        _add_parameters(command, spec.parameters.get_declarations().values())
        add_replace(command)

    command = add_subcommand(("liver", "prepare"), commands.prepare_liver, "precompute all that needs no points")
    command.add_argument("--out", required=True, type=Path, metavar="FILE.npz", help="receives the prepared liver")
    _add_parameters(command, AnatomyParameters.get_declarations().values())
    add_replace(command)

    command = add_subcommand(("contour", "score"), commands.score_mapping, "compare a mapping with contours on the CT")
    _add_parameters(command, (item for item in ScoreParameters.get_declarations().values() if item.name != "frame"))
    command.add_argument("--transform", required=True, type=Path, metavar="FILE", help=_TRANSFORM_HELP)
    command.add_argument("--inverse", action="store_true", help="the transform maps the MR to the CT; a REG needs none")

    command = add_subcommand(("contour", "itv"), commands.recompute_volumes, "apply new margins or gating windows")
    command.add_argument("result", type=Path, metavar="RESULT", help="a result of contour map, which may be edited")
    add_output_directory(command, "receives the volumes and their report")
    _add_parameters(command, (ItvParameters.get_declarations()[name] for name in ("margin_mm", "margins", "gates")))
    command.add_argument("--ct", type=Path, metavar="DIR", help="the DICOM CT, if its slices are unevenly spaced")
    add_replace(command)

    command = add_subcommand(("apply",), commands.apply_transform, "move files through a transform, either way")
    command.add_argument("transform", type=Path, metavar="TRANSFORM", help=_TRANSFORM_HELP)
    add_output_directory(command, "receives carried/ and the report")
    _add_parameters(command, ApplyParameters.get_declarations().values())
    add_replace(command)

    command = add_subcommand(("tre",), commands.measure_tre, "measure the target registration error at landmark pairs")
    command.add_argument("fixed", type=Path, metavar="FIXED_POINTS", help="intraoperative, or on the CT")
    command.add_argument("moving", type=Path, metavar="MOVING_POINTS", help="preoperative, or on the MR")
    command.add_argument("--transform", type=Path, metavar="FILE", help=_TRANSFORM_HELP)
    command.add_argument("--inverse", action="store_true", help="the transform maps the moving to the fixed space")
    _add_parameters(command, [Parameters.get_declarations()["frame"]])

    add_cohort_commands(groups[()])

    command = add_subcommand(("commission",), commands.run_commissioning, "test this installation on digital phantoms")
    add_output_directory(command, "receives the report, the phantoms and their results", "commissioning")
    _add_parameters(command, [JobParameters.get_declarations()["device"]])
    add_replace(command)

    command = add_subcommand(("demo",), commands.run_demo, "run the three jobs on samples and save a Slicer scene")
    add_output_directory(command, "receives the samples, the results and the scene", "demo-output")
    return parser


def _add_parameters(command: ArgumentParser, parameters: Iterable[Parameter]) -> None:
    """An option that is not given parses as None, which selects the declared default."""
    for parameter in parameters:
        if parameter.flag is None:
            continue
        if parameter.kind in (Kind.SCAN, Kind.SHAPE):
            command.epilog = _PATHS_NOTE
        options: dict[str, Any] = {"help": parameter.help.replace("%", "%%")}
        if not parameter.is_required and parameter.default not in (None, ()) and parameter.kind is not Kind.FLAG:
            options["help"] += f" (default: {parameter.default})"
        options |= (
            {"action": "store_true", "default": None} if parameter.kind is Kind.FLAG else _get_value_options(parameter)
        )
        if parameter.is_positional:
            command.add_argument(parameter.name, **options)
        else:
            command.add_argument(parameter.flag, dest=parameter.name, required=parameter.is_required, **options)


def _get_value_options(parameter: Parameter) -> dict[str, Any]:
    """Return the arguments of `add_argument` that describe the parameter's values."""
    if parameter.choices:
        return {"type": str.lower, "choices": list(parameter.choices)}
    is_path = parameter.kind.is_input or parameter.kind is Kind.MODEL_FILE
    if parameter.is_positional or parameter.kind is Kind.SCAN:
        metavar = parameter.name.upper()
    else:
        metavar = (
            "POINTS" if parameter.kind is Kind.POINTS else "FILE" if is_path else parameter.unit.upper() or "VALUE"
        )
    options: dict[str, Any] = {
        "type": Path if is_path else float if parameter.kind is Kind.NUMBER else str,
        "metavar": parameter.metavar or metavar,
    }
    if parameter.name == "margin_mm":
        options["type"] = _parse_margin
    if parameter.kind is Kind.POINT_PAIR:
        return options | {"nargs": 2}
    return options | {"nargs": "+", "action": "extend"} if parameter.is_list else options


def _parse_margin(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ArgumentTypeError(
            f"'{text}' is not one number; pass margins by axis or structure to --margins."
        ) from None
