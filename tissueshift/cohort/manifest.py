"""Reading a manifest: a CSV table with a row for each case and a column for each parameter of its job."""

import csv
import io
import os
import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tissueshift.core.errors import InputError
from tissueshift.core.evaluation import TARGET_COLUMNS, declare_column, get_target_paths
from tissueshift.core.parameters import IDENTITY, Kind, Parameter
from tissueshift.io.limits import MAX_MANIFEST_BYTES, require_within_limit
from tissueshift.io.paths import require_file, sanitize_file_name
from tissueshift.jobs import JOBS, JobSpec

VALUE_SEPARATOR = "|"
OVERVIEW_FILES = ("summary.csv", "index.html")  # which a batch writes beside the directories of the cases

_REQUIRED_COLUMNS = {"case", "job"}
_IGNORED_COLUMNS = ("note", "notes", "comment", "comments", "remark", "remarks")
_REPLACE_COLUMN = declare_column("replace", Kind.FLAG, "replace this case's earlier result in a batch")
_FLAG_VALUES = {"yes": True, "true": True, "1": True, "x": True, "no": False, "false": False, "0": False}
_ABSOLUTE_DIRECTORY = re.compile(r"""(?<![^\s'"(=])(?:[A-Za-z]:)?(?:[/\\]+[^/\\\s'"]+)+[/\\]+""")


@dataclass(frozen=True)
class ManifestCase:
    """One row of a manifest. Its paths are absolute, and none of its files has been opened."""

    name: str
    job: str
    patient: str
    condition: str  # the kind of deformation, such as a liver's mobilisation
    values: dict[str, Any]  # the filled cells by parameter name, which are keywords of the job's function
    truth: dict[str, Any]  # the filled ground truth cells, by column
    replace: bool  # whether a batch replaces an earlier result
    row_number: int  # as a spreadsheet shows it
    manifest_directory: Path
    output_directory: Path  # in which a batch writes the result

    @property
    def spec(self) -> JobSpec[Any, Any]:
        return JOBS[self.job]

    def remove_absolute_paths(self, message: str) -> str:
        """Return `message` without the names of parent directories, which often identify a patient or a user.

        A path in the manifest's directory becomes relative to it, and one in the cohort's output directory relative to
        that. Any other input keeps its last component.
        """
        inputs = list_paths([*self.values.values(), *self.truth.values()])
        roots = {self.manifest_directory, self.output_directory.parent}
        roots |= {path.parent for path in inputs if not path.is_relative_to(self.manifest_directory)}
        roots |= {root.resolve() for root in roots}
        # OSError prints a path with repr, which doubles backslashes.
        spellings = {text for root in roots if root.name for text in (str(root), repr(str(root))[1:-1])}
        texts = sorted(spellings, key=len, reverse=True)
        for ending, replacement in ((rf"{re.escape(os.sep)}+", ""), (r"(?![\w-]|\.\w)", ".")):
            for text in texts:
                message = re.sub(rf"(?<![\w./\\]){re.escape(text)}{ending}", replacement, message)
        return _ABSOLUTE_DIRECTORY.sub("", message)

    def describe_error(self, error: Exception) -> str:
        """Return `error` as one line without absolute paths. An unexpected error also prints its traceback."""
        if not isinstance(error, InputError | OSError):
            traceback.print_exception(error)
        return " ".join(self.remove_absolute_paths(str(error)).split()) or type(error).__name__


def read_manifest(
    path: Path | str, output_directory: Path | str = ".", check: Callable[[ManifestCase], None] | None = None
) -> list[ManifestCase]:
    """Return the cases of a manifest, or raise one `InputError` that lists every invalid row.

    Args:
        path: a CSV or TSV file in UTF-8. The paths in it are relative to its directory.
        output_directory: the parent of each case's own output directory. Nothing is written.
        check: called with each case; it raises `InputError` to mark the row as invalid.
    """
    path = Path(path)
    columns, rows = _read_table(path)
    cases, first_case_by_anatomy, errors = dict[str, ManifestCase](), dict[Path, ManifestCase](), []
    for row_number, cells in rows:
        try:
            if any(cells[len(columns) :]):
                raise InputError(f"It has more cells than the {len(columns)} columns.")
            filled_cells = {column: cell for column, cell in zip(columns, cells, strict=False) if cell}
            case = _parse_row(row_number, filled_cells, path.parent.absolute(), Path(output_directory).absolute())
            if (earlier := cases.setdefault(case.name.lower(), case)) is not case:
                raise InputError(f"The case '{case.name}' occurs twice; it is also in row {earlier.row_number}.")
            case = cases[case.name.lower()] = _assign_patient(case, first_case_by_anatomy)
            if check:
                check(case)
        except InputError as error:
            errors.append(f"Row {row_number}: {error}")
    if errors:
        heading = f"{path} has {len(errors)} invalid row{'s' * (len(errors) > 1)}; no case was run."
        raise InputError("\n  ".join([heading, *errors]))
    return list(cases.values())


def list_paths(values: Iterable[object]) -> list[Path]:
    """Return the paths among the parsed cells `values`, including those in lists."""
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if isinstance(item, Path)]


def _read_table(path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return the normalized column names, and the number and cells of each non-empty row below them."""
    require_file(path)
    require_within_limit(path.stat().st_size, MAX_MANIFEST_BYTES, "bytes", path, "split it")
    try:
        rows = _split_rows(path.read_text(encoding="utf-8-sig"))
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not UTF-8 text; save it again with that encoding.") from error
    if len(rows) < 2:
        raise InputError(f"{path} is not a manifest; it needs a header with 'case' and 'job', and at least one row.")
    columns = [re.sub(r"[-\s]+", "_", name.lower()) for name in rows[0][1]]
    if duplicates := [name for name, count in Counter(columns).items() if name and count > 1]:
        raise InputError(f"{path} has more than one column '{duplicates[0]}'; each column may occur only once.")
    return columns, rows[1:]


def _split_rows(text: str) -> list[tuple[int, list[str]]]:
    """Return the non-empty rows from the header on, with their numbers. Title rows may precede the header."""
    for delimiter in ",;\t":
        table = ([cell.strip() for cell in row] for row in csv.reader(io.StringIO(text), delimiter=delimiter))
        rows = [(row_number, cells) for row_number, cells in enumerate(table, 1) if any(cells)]
        for index, (_, cells) in enumerate(rows):
            if _REQUIRED_COLUMNS.issubset(cell.lower() for cell in cells):
                return rows[index:]
    return []


def _parse_row(row_number: int, cells: dict[str, str], directory: Path, output_directory: Path) -> ManifestCase:
    name, job = cells.pop("case", ""), cells.pop("job", "").lower()
    patient, condition = (" ".join(cells.pop(column, "").casefold().split()) for column in ("patient", "condition"))
    _require_directory_name(name)
    if job not in JOBS:
        raise InputError(f"The job '{job}' is unknown; 'job' must be one of {', '.join(JOBS)}.")
    columns = _get_columns(job)
    cells = {column: cell for column, cell in cells.items() if column not in _IGNORED_COLUMNS}
    if unknown := sorted(cells.keys() - columns.keys()):
        raise InputError(f"The job {job} takes no '{unknown[0]}'; leave that cell empty.")
    if missing := [column for column, parameter in columns.items() if parameter.is_required and column not in cells]:
        raise InputError(f"The job {job} needs '{missing[0]}'.")
    parsed = {
        column: _parse_cell(parameter, cells[column], directory)
        for column, parameter in columns.items()
        if column in cells
    }
    truth = {item.name: parsed.pop(item.name) for item in _get_truth_columns(job) if item.name in parsed}
    if 0 < len(get_target_paths(truth)) < len(TARGET_COLUMNS):
        raise InputError("It has only one of 'targets' and 'true_targets'; give both.")
    should_replace = parsed.pop(_REPLACE_COLUMN.name, False)
    values = {columns[column].name: value for column, value in parsed.items()}
    return ManifestCase(
        name, job, patient, condition, values, truth, should_replace, row_number, directory, output_directory / name
    )


def _require_directory_name(name: str) -> None:
    is_valid = re.fullmatch(r"\w([\w .-]*\w)?", name) and sanitize_file_name(name) == name[:60].strip(". ")
    if not is_valid or name.lower() in OVERVIEW_FILES:
        raise InputError(f"The case '{name}' cannot name a directory; use letters, digits, dots, dashes and spaces.")


def _get_columns(job: str) -> Mapping[str, Parameter]:
    """Return the declarations by column. A model is code, so only the caller may name one, and never a manifest."""
    parameters = (*JOBS[job].parameters.get_declarations().values(), *_get_truth_columns(job), _REPLACE_COLUMN)
    return {item.column: item for item in parameters if item.column and item.kind is not Kind.MODEL_FILE}


def _get_truth_columns(job: str) -> tuple[Parameter, ...]:
    return evaluation.truth_columns if (evaluation := JOBS[job].evaluation) else ()


def _parse_cell(parameter: Parameter, cell: str, directory: Path) -> Any:
    """Return the value of `cell`, or a list of values if `parameter` takes several."""
    is_pair = parameter.kind is Kind.POINT_PAIR
    if not (is_pair or parameter.is_list):
        return _parse_value(parameter, cell, directory)
    items = list(filter(None, map(str.strip, cell.split(VALUE_SEPARATOR))))
    if not items or (is_pair and len(items) != 2):
        expected = "2 files" if is_pair else "one or more values"
        raise InputError(f"'{parameter.column}' takes {expected}, separated by {VALUE_SEPARATOR}; got {len(items)}.")
    return [_parse_value(parameter, item, directory) for item in items]


def _parse_value(parameter: Parameter, text: str, directory: Path) -> object:
    """A number outside its limits is not refused here, so that it costs only its own case."""
    if parameter.kind is Kind.TRANSFORM and text.lower() == IDENTITY:
        return IDENTITY
    if parameter.kind.is_input:
        return directory / text
    if parameter.kind is Kind.FLAG:
        if text.lower() not in _FLAG_VALUES:
            raise InputError(f"'{parameter.column}' must be yes or no; got '{text}'.")
        return _FLAG_VALUES[text.lower()]
    if parameter.kind is Kind.NUMBER:
        try:
            return float(text.replace(",", "."))
        except ValueError as error:
            raise InputError(f"'{parameter.column}' must be a number; got '{text}'.") from error
    if parameter.choices and text.lower() not in parameter.choices:
        raise InputError(f"'{parameter.column}' must be one of {', '.join(parameter.choices)}; got '{text}'.")
    return text.lower() if parameter.choices else text


def _assign_patient(case: ManifestCase, first_case_by_anatomy: dict[Path, ManifestCase]) -> ManifestCase:
    """Return `case` with a patient. Rows with one scan must have one patient, or a split by patient would leak."""
    named_case = replace(case, patient=case.patient or case.name.casefold())
    if not case.spec.evaluation:
        return named_case
    # Only ContourMap's scan is optional, and its CT then identifies the patient.
    path = case.values.get(case.spec.evaluation.anatomy_input) or case.values["phases"][0]
    first = first_case_by_anatomy.setdefault(path.resolve(), named_case)
    if case.patient and case.patient != first.patient:
        raise InputError(
            f"It has the {path.name} of row {first.row_number} but another patient; give both the same 'patient'."
        )
    return replace(case, patient=first.patient)
