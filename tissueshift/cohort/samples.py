"""Making training samples from a case's inputs and ground truth.

This joins the jobs to `training`, which they may not import. Each job's part is imported only when it is needed.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from tissueshift.core.errors import InputError

if TYPE_CHECKING:
    from tissueshift.brain.evaluator import BrainEvaluator
    from tissueshift.contour.evaluator import ContourEvaluator
    from tissueshift.liver.evaluator import LiverEvaluator
    from tissueshift.runtime.run import RunContext

type SamplesByNetwork = dict[str, list[Any]]


class SampleBuilder(NamedTuple):
    """How one job's cases become training samples."""

    build_samples: Callable[[Any, Collection[str]], SamplesByNetwork]  # given the case's evaluator and the networks
    record_types: tuple[type, ...]  # the dataclasses and named tuples in a sample, which the cache must know


def load_sample_builder(job: str) -> SampleBuilder:
    return {"brain": _load_brain_builder, "liver": _load_liver_builder, "contour": _load_contour_builder}[job]()


def _load_brain_builder() -> SampleBuilder:
    from tissueshift.brain.plan import Plan
    from tissueshift.training.brain.dataset import ShiftExample
    from tissueshift.training.brain.supervision import BrainTrainingSample, supervision

    def build_samples(evaluator: BrainEvaluator, networks: Collection[str]) -> SamplesByNetwork:
        assert evaluator.registration
        parameters = evaluator.parameters
        sample = BrainTrainingSample(supervision(evaluator.registration), parameters.side, parameters.plan)
        return {network: [sample] for network in networks}

    return SampleBuilder(build_samples, (BrainTrainingSample, ShiftExample, Plan))


def _load_liver_builder() -> SampleBuilder:
    from tissueshift.liver.inputs import check_point_extent, check_points
    from tissueshift.liver.intraoperative import build_intraoperative_data
    from tissueshift.liver.landmarks import LandmarkPairs
    from tissueshift.liver.pose import estimate_pose
    from tissueshift.training.liver.dataset import SAMPLE_TYPES, create_measured_sample

    @torch.no_grad()
    def build_samples(evaluator: LiverEvaluator, networks: Collection[str]) -> SamplesByNetwork:
        prepared, parameters = evaluator.prepared, evaluator.parameters
        check_points(parameters.surface, evaluator.ultrasound)
        check_point_extent(parameters.surface.positions, prepared.shape)
        data = build_intraoperative_data(parameters.surface, evaluator.ultrasound, prepared.shape, prepared.structures)
        hypothesis = estimate_pose(prepared, data, LandmarkPairs.from_points(parameters.landmarks), torch.device("cpu"))
        sample = create_measured_sample(prepared, hypothesis, evaluator.correspondences)
        return {network: [sample] for network in networks}

    return SampleBuilder(build_samples, SAMPLE_TYPES)


def _load_contour_builder() -> SampleBuilder:
    from tissueshift.contour.checks import require_contours_on_mr
    from tissueshift.runtime.run import run_job
    from tissueshift.training.contour.dataset import ContourSampleBuilder, ContourTrainingSample

    def build_samples(evaluator: ContourEvaluator, networks: Collection[str]) -> SamplesByNetwork:
        parameters, reference = evaluator.parameters, evaluator.reference
        mr, contours, phases = parameters.mr, parameters.contours, parameters.phases
        if parameters.contoured_name != "MR":
            raise InputError(
                f"Its contours are drawn on the {parameters.contoured_name}; training needs contours on an MR."
            )
        require_contours_on_mr(mr.grid, contours)

        def compute_samples(run: RunContext) -> SamplesByNetwork:
            alignment = {name: getattr(parameters, name) for name in ("initial_transform", "roi", "contoured_roi")}
            builder = ContourSampleBuilder.from_reference_phase(
                mr, contours, phases[reference], reference, evaluator.trained_names, run, parameters.pair, **alignment
            )
            samples = builder.build_samples(phases, evaluator.true_contours, networks)
            parameters.provenance.remarks += builder.remarks
            return samples

        return run_job(parameters.job, compute_samples, parameters.device, None)

    return SampleBuilder(build_samples, (ContourTrainingSample,))
