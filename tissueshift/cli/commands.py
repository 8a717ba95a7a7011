"""The handlers of the commands that process one case.

Each imports what it needs when it is called, and torch only after the inputs are read, so that `--help` and refusals
are fast.
"""

from __future__ import annotations

import sys
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from tissueshift.apply.parameters import ApplyParameters
from tissueshift.contour.parameters import ScoreParameters
from tissueshift.core.parameters import Parameters
from tissueshift.core.provenance import prefix_errors
from tissueshift.core.record import Record
from tissueshift.jobs import JobSpec
from tissueshift.liver.parameters import AnatomyParameters

if TYPE_CHECKING:
    from pathlib import Path

    from tissueshift.io.inputs import InputReader


def run_job(spec: JobSpec[Any, Any], args: Namespace) -> None:
    from tissueshift.io.folders import result_folder

    reader = _open_reader(spec.parameters, args)
    reader.provenance.start_time = args.start_time
    with result_folder(args.out, reader.provenance.list_paths(), args.replace) as directory:
        parameters = reader.read_parameters()
        _print_remarks(parameters.provenance.remarks)
        from tissueshift.report.results import write_result

        result = spec.load().run(parameters, print_progress)
        write_result(result, directory)
    print_status(result.record, args.out)


def prepare_liver(args: Namespace) -> None:
    from tissueshift.io.folders import require_new_file

    require_new_file(args.out, args.replace)
    parameters = _open_reader(AnatomyParameters, args).read_parameters()
    from tissueshift.liver.prepared import build_prepared_liver
    from tissueshift.liver.stored import write_prepared

    with prefix_errors(args.liver):
        prepared = build_prepared_liver(parameters)
    write_prepared(prepared, args.out)
    print(f"Wrote {args.out}.")


def score_mapping(args: Namespace) -> None:
    """Print a CSV table of the structures, their means, and the image as a whole."""
    from tissueshift.io.dicom.source import require_one_patient
    from tissueshift.io.tables import write_table
    from tissueshift.io.transforms import read_stored_transform

    parameters = _open_reader(ScoreParameters, args).read_parameters()
    sources = [parameters.provenance.sources.get(name) for name in (("mr", "ct") if args.inverse else ("ct", "mr"))]
    stored = read_stored_transform(args.transform, *sources)
    if not parameters.different_patients:
        require_one_patient([stored.source, *sources], "add --different-patients")
    _print_remarks(list(stored.findings))
    truth, ct = (parameters.provenance.sources.get(name) for name in ("truth", "ct"))
    if truth and ct and truth.drawn_on not in ("", ct.series_uid):
        _print_remarks(["--truth was drawn on another series than --ct, perhaps another breathing phase."])
    from tissueshift.contour.scores import score_transform

    transform = (stored.invert() if args.inverse else stored).to_transform()
    write_table(score_transform(parameters, transform), sys.stdout, decimals=4)


def recompute_volumes(args: Namespace) -> None:
    from tissueshift.report.itvs import recompute_itvs

    settings = {"margin_mm": args.margin_mm, "margins": args.margins or (), "gates": args.gates or ()}
    _, record = recompute_itvs(args.result, args.out, ct=args.ct, replace=args.replace, **settings)
    print_status(record, args.out)


def apply_transform(args: Namespace) -> None:
    from tissueshift.apply import job

    options = {name: getattr(args, name) for name in ApplyParameters.get_declarations()}
    record = job.apply_transform(
        args.transform, output_directory=args.out, replace=args.replace, progress=print_progress, **options
    )
    print_status(record, args.out)


def measure_tre(args: Namespace) -> None:
    """Print a CSV table of millimetres in the fixed space: a row for each landmark, then their mean."""
    from tissueshift.core.points import match_landmarks
    from tissueshift.io.inputs import list_unpaired_remarks
    from tissueshift.io.points import read_points
    from tissueshift.io.tables import write_table
    from tissueshift.io.transforms import read_stored_transform

    point_lists = read_points(args.fixed, args.frame), read_points(args.moving, args.frame)
    with prefix_errors(args.fixed, args.moving):
        fixed, moving = match_landmarks(*point_lists)
    _print_remarks(list_unpaired_remarks(*point_lists))
    stored = read_stored_transform(args.transform) if args.transform else None
    from tissueshift.core.metrics import compute_point_distances

    errors = {"before_mm": compute_point_distances(fixed.positions, moving.positions)}
    if stored:
        from tissueshift.apply.checks import Part, check_parts

        stored, record = stored.invert() if args.inverse else stored, Record("tre", "cpu")
        transform = stored.to_transform()
        errors["after_mm"] = compute_point_distances(fixed.positions, transform.to_fixed(moving.positions))
        check_parts(args.moving.name, [Part(args.moving.name, moving.positions, True)], stored, transform, record)
        _print_remarks(record.findings)
    rows: list[dict[str, object]] = [
        {"landmark": name, **{key: float(column[index]) for key, column in errors.items()}}
        for index, name in enumerate(fixed.names)
    ]
    rows.append({"landmark": "mean", **{key: float(column.mean()) for key, column in errors.items()}})
    write_table(rows, sys.stdout, decimals=2)


def run_commissioning(args: Namespace) -> None:
    from tissueshift.commissioning.job import commission_installation

    summary = commission_installation(
        args.out, progress=print_progress, device=args.device or "auto", replace=args.replace
    )
    print(f"commission: {summary['status']}, {summary['seconds']['total']:.0f} s; see {args.out / 'report.html'}")
    _print_remarks([f"  {finding}" for finding in summary["findings"]])


def run_demo(args: Namespace) -> None:
    from tissueshift.cli.demo import write_demo

    write_demo(args.out)


def print_progress(fraction: float, message: str) -> None:
    print(f"[{fraction:4.0%}] {message}", flush=True)


def print_status(record: Record, output_directory: Path) -> None:
    report_path = output_directory / "report.html"
    print(f"{record.job}: {record.status}, {record.compute_seconds:.1f} s on {record.device}; see {report_path}")
    for sentence in filter(None, [record.fallback, *record.findings]):
        print(f"  {sentence}", file=sys.stderr)
    for note in record.notes:
        print(f"  Note: {note}")


def _print_remarks(remarks: list[str]) -> None:
    for remark in remarks:
        print(remark, file=sys.stderr)


def _open_reader[P: Parameters](parameter_class: type[P], args: Namespace) -> InputReader[P]:
    from tissueshift.io.inputs import InputReader

    return InputReader(parameter_class, {name: vars(args).get(name) for name in parameter_class.get_declarations()})
