"""The tasks of a cross-validation, which run on workers. Each caches its result, so that a killed run can resume."""

import contextlib
import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tissueshift.cohort.manifest import ManifestCase
from tissueshift.cohort.progress import print_training_log
from tissueshift.cohort.samples import SamplesByNetwork, load_sample_builder
from tissueshift.cohort.statistics import BY_PATIENT
from tissueshift.core.errors import InputError
from tissueshift.core.evaluation import CaseEvaluator, Measurement
from tissueshift.io import configure_file_libraries
from tissueshift.io.cache import load_or_compute, read_cache, write_cache
from tissueshift.io.inputs import InputReader
from tissueshift.jobs import EVALUATIONS
from tissueshift.runtime.cards import ModelCard, read_card
from tissueshift.training.config import TrainingConfig
from tissueshift.training.fine_tuning import train_model

type RunOutcome = list[Measurement] | str  # of one variant on one case; a string is the cause of its failure

# A mid-position CT is not measured, and the baseline could not compute one.
_IGNORED_PARAMETERS = {"method", "mid_position"}


class Variant(NamedTuple):
    """A method with a model, under which a case is measured."""

    label: str
    method: str
    model: Path | None = None  # None for the bundled model
    split: str = ""
    fold: int = 0  # 0 for the fold of the case's patient


class PreparedCase(NamedTuple):
    """A case whose training samples are in the cache."""

    samples_path: Path
    fingerprint: str
    remarks: list[str]  # on the inputs and labels that were left out


class TrainingRun(NamedTuple):
    """The training of one model, for a fold or on all cases."""

    title: str
    training_cases: list[PreparedCase]
    held_out_cases: list[PreparedCase]
    config: TrainingConfig
    from_scratch: bool
    card: ModelCard

    @property
    def model_path(self) -> Path:
        return self.config.output_directory / f"{self.config.model_name}.pt"


def prepare_case(case: ManifestCase, networks: Sequence[str], cache_path: Path) -> PreparedCase:
    """Store the training samples of `case` for `networks` at `cache_path`, unless they are there already."""
    builder = load_sample_builder(case.job)

    def compute_entry() -> tuple[SamplesByNetwork, str, list[str]]:
        evaluator = create_evaluator(case)
        samples = builder.build_samples(evaluator, networks)
        remarks = [case.remove_absolute_paths(remark) for remark in evaluator.parameters.provenance.remarks]
        return samples, _compute_fingerprint(evaluator), remarks

    _, fingerprint, remarks = load_or_compute(cache_path, compute_entry, builder.record_types)
    return PreparedCase(cache_path, fingerprint, remarks)


def run_training(run: TrainingRun, is_verbose: bool) -> None:
    """Write `run.model_path` and its card. With `is_verbose`, print the training log."""
    record_types = load_sample_builder(run.config.model_name).record_types

    def load_samples(cases: Sequence[PreparedCase]) -> SamplesByNetwork:
        samples: SamplesByNetwork = {}
        for case in cases:
            if not (entry := read_cache(case.samples_path, record_types)):
                raise OSError(f"The cache file {case.samples_path} was deleted or damaged; run the same command again.")
            for network, case_samples in entry[0].items():
                samples.setdefault(network, []).extend(case_samples)
        return samples

    with print_training_log(f"{run.title}, ") if is_verbose else contextlib.nullcontext():
        training_samples, held_out_samples = load_samples(run.training_cases), load_samples(run.held_out_cases)
        train_model(training_samples, held_out_samples, run.config, run.from_scratch, run.card)


def measure_case(case: ManifestCase, variants: Sequence[Variant], cache_path: Path) -> list[RunOutcome]:
    """Return an outcome for each of `variants`. A failure may be transient, so a list with one is not cached."""
    if cached_outcomes := read_cache(cache_path, [Measurement]):
        return cached_outcomes
    spec, evaluator = EVALUATIONS[case.job], create_evaluator(case)
    fingerprint = _compute_fingerprint(evaluator)
    for variant in variants:
        if variant.split in ("", BY_PATIENT) and fingerprint in read_training_fingerprints(variant.model):
            raise InputError(f"'{variant.label}' was trained on this patient's scan, so it cannot be measured on it.")
    outcomes: list[RunOutcome] = []
    for variant in variants:
        try:
            measurements = list(evaluator.measure_method(variant.method, variant.model))
            if any(item.measure == spec.main_measure and math.isnan(item.value) for item in measurements):
                raise InputError(f"Its {spec.main_measure} is NaN.")
            outcomes.append(measurements)
        except Exception as error:
            if variant.method == spec.baseline:
                raise
            outcomes.append(case.describe_error(error))
    if not any(isinstance(outcome, str) for outcome in outcomes):
        write_cache(cache_path, outcomes, [Measurement])
    return outcomes


def create_evaluator(case: ManifestCase) -> CaseEvaluator:
    """Read the inputs of `case`. The evaluation selects the methods, so the row's own is ignored."""
    configure_file_libraries()
    values = {name: value for name, value in case.values.items() if name not in _IGNORED_PARAMETERS}
    reader = InputReader(case.spec.parameters, values)
    return EVALUATIONS[case.job].create_evaluator(reader, case.truth)


def read_training_fingerprints(model: Path | None) -> Sequence[str]:
    """Return the fingerprints of the patients that `model` was trained on; none for the bundled model."""
    return read_card(model)[0].get("seen", ()) if model else ()


def _compute_fingerprint(evaluator: CaseEvaluator) -> str:
    """Return the digest by which a model card identifies a patient under any case name."""
    return hashlib.sha256(np.ascontiguousarray(evaluator.anatomy, np.float32).data).hexdigest()[:12]
