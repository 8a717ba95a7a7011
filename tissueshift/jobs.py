"""The registry of the jobs. The command line, cohorts, the worker and the Slicer modules all adapt a `JobSpec`.

Importing this module loads neither numpy nor torch; `JobSpec.load` does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from tissueshift.brain import evaluation as brain_evaluation
from tissueshift.brain import methods as brain_methods
from tissueshift.brain.parameters import BrainParameters
from tissueshift.contour import evaluation as contour_evaluation
from tissueshift.contour import methods as contour_methods
from tissueshift.contour.parameters import ContourParameters
from tissueshift.core.evaluation import EvaluationSpec
from tissueshift.core.parameters import JobParameters, Method
from tissueshift.liver import evaluation as liver_evaluation
from tissueshift.liver import methods as liver_methods
from tissueshift.liver.parameters import LiverParameters
from tissueshift.registration import methods as registration_methods
from tissueshift.registration.parameters import RegistrationParameters

if TYPE_CHECKING:
    from tissueshift.brain.job import BrainResult
    from tissueshift.contour.job import ContourResult
    from tissueshift.core.figures import Figure
    from tissueshift.core.outputs import FileOutput, JobResult, SceneUpdate
    from tissueshift.core.record import ProgressCallback
    from tissueshift.liver.job import LiverResult
    from tissueshift.registration.job import RegistrationResult


class Session[P, R](Protocol):
    """Runs a job repeatedly while only its live parameters change, and reuses what does not depend on them."""

    def run(self, parameters: P, progress: ProgressCallback | None) -> R:
        """Return the complete result."""

    def update(self, parameters: P, progress: ProgressCallback | None) -> Any:
        """Return the result, or a part of it that is quicker to compute. `list_nodes` accepts either."""


@dataclass(frozen=True)
class JobFunctions[P: JobParameters, R: JobResult]:
    """The parts of a job that need torch."""

    run: Callable[[P, ProgressCallback | None], R]
    list_files: Callable[[R], Iterable[FileOutput]]
    list_figures: Callable[[R], Mapping[str, Figure]]  # by caption
    list_nodes: Callable[[R, str], SceneUpdate]  # given the name of the primary input
    list_panel_nodes: Callable[[R, str], SceneUpdate] | None = None  # if a panel shows other nodes
    create_session: Callable[[], Session[P, R]] | None = None  # if the job has live parameters


@dataclass(frozen=True)
class JobSpec[P: JobParameters, R: JobResult]:
    """All that an interface needs to know about a job."""

    title: str
    command: tuple[str, ...]  # the subcommands that run it
    summary: str
    parameters: type[P]
    methods: Mapping[str, Method[Any]]
    primary_input: str  # the parameter whose node the result's nodes are named after
    load: Callable[[], JobFunctions[P, R]]
    evaluation: EvaluationSpec | None = None  # if its results can be measured against ground truth

    @property
    def name(self) -> str:
        """The job's name in reports, manifests and model cards."""
        return self.parameters.job

    @property
    def networks(self) -> list[str]:
        """The trainable networks that its methods run."""
        return list(dict.fromkeys(network for method in self.methods.values() for network in method.networks))


def _load_brain() -> JobFunctions[BrainParameters, BrainResult]:
    from tissueshift.brain import figures, job, live, outputs

    return JobFunctions(
        job.run_brain_job,
        outputs.list_files,
        figures.list_figures,
        outputs.list_nodes,
        create_session=live.BrainSession,
    )


def _load_liver() -> JobFunctions[LiverParameters, LiverResult]:
    from tissueshift.liver import figures, job, live, outputs

    return JobFunctions(
        job.run_liver_job,
        outputs.list_files,
        figures.list_figures,
        outputs.list_nodes,
        create_session=live.LiverSession,
    )


def _load_contour() -> JobFunctions[ContourParameters, ContourResult]:
    from tissueshift.contour import figures, job, nodes, outputs

    return JobFunctions(
        job.run_contour_job,
        outputs.list_files,
        figures.list_figures,
        nodes.list_nodes,
        list_panel_nodes=lambda result, name: nodes.list_nodes(result, name, for_panel=True),
    )


def _load_registration() -> JobFunctions[RegistrationParameters, RegistrationResult]:
    from tissueshift.registration import figures, job, outputs

    return JobFunctions(job.run_registration_job, outputs.list_files, figures.list_figures, outputs.list_nodes)


BRAIN = JobSpec(
    title="BrainShift",
    command=("brain", "predict"),
    summary="predict brain shift in a temporal lobe resection",
    parameters=BrainParameters,
    methods=brain_methods.METHODS,
    primary_input="t1",
    load=_load_brain,
    evaluation=brain_evaluation.EVALUATION,
)
LIVER = JobSpec(
    title="LiverResidual",
    command=("liver", "register"),
    summary="fit a liver to intraoperative points",
    parameters=LiverParameters,
    methods=liver_methods.METHODS,
    primary_input="liver",
    load=_load_liver,
    evaluation=liver_evaluation.EVALUATION,
)
CONTOUR = JobSpec(
    title="ContourMap",
    command=("contour", "map"),
    summary="propagate MR contours to every phase of a 4D-CT",
    parameters=ContourParameters,
    methods=contour_methods.METHODS,
    primary_input="contours",
    load=_load_contour,
    evaluation=contour_evaluation.EVALUATION,
)
REGISTER = JobSpec(
    title="Registration",
    command=("register",),
    summary="register two images of any contrasts",
    parameters=RegistrationParameters,
    methods=registration_methods.METHODS,
    primary_input="moving",
    load=_load_registration,
)
_SPECS: tuple[JobSpec[Any, Any], ...] = (BRAIN, LIVER, CONTOUR, REGISTER)
JOBS: dict[str, JobSpec[Any, Any]] = {spec.name: spec for spec in _SPECS}
EVALUATIONS = {spec.name: spec.evaluation for spec in _SPECS if spec.evaluation}
