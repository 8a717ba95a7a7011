"""Dispatches the worker's requests. Importing this module loads torch and the jobs."""

from typing import assert_never

from tissueshift.core.outputs import NodeContent
from tissueshift.core.poses import PoseSequence
from tissueshift.core.record import ProgressCallback
from tissueshift.jobs import JOBS, LIVER
from tissueshift.liver.parameters import LiverParameters
from tissueshift.worker import dicom, dicom_export, messages
from tissueshift.worker.contour import transfer_to_phases
from tissueshift.worker.liver import PreparedLiverCache
from tissueshift.worker.session import JobSession


class RequestHandler:
    def __init__(self, progress: ProgressCallback) -> None:
        self._progress = progress
        self._session: JobSession | None = None
        self._livers = PreparedLiverCache(progress)
        for spec in JOBS.values():
            spec.load()  # while the user is still choosing the inputs

    def handle_request(self, request: messages.Request) -> object:
        """Return the response that the class of `request` documents."""
        if not isinstance(request, messages.UpdateJob):
            self._session = None  # releases the previous case's images
        match request:
            case messages.RunJob():
                parameters = request.parameters
                if isinstance(parameters, LiverParameters):
                    parameters = parameters.with_prepared_liver(self._livers.get_prepared(parameters))
                self._session = JobSession(parameters, request.input_name)
                return self._session.compute_update(request.allow_partial, self._progress)
            case messages.UpdateJob():
                if not self._session:
                    raise RuntimeError("UpdateJob must follow a RunJob request.")
                self._session.set_live_values(request.live_values)
                return self._session.compute_update(request.allow_partial, self._progress)
            case messages.PrepareLiver():
                return self._livers.prepare_liver(request)
            case messages.LoadPreparedLiver():
                return self._livers.load_anatomy(request.path)
            case messages.ReadDicom():
                return dicom.import_dicom(request.directory)
            case messages.ExportBrainDicom():
                return dicom_export.export_brain_dicom(request)
            case messages.ExportContourDicom():
                return dicom_export.export_contour_dicom(request)
            case messages.TransferContours():
                return transfer_to_phases(request, self._progress)
            case messages.BuildSample():
                return _build_liver_sample(request.is_tracked) if request.job == LIVER.name else _build_contour_sample()
            case _:
                assert_never(request)
        return None


def _build_liver_sample(is_tracked: bool) -> dict[str, NodeContent | PoseSequence]:
    from tissueshift.simulation.liver.ct import render_liver_ct
    from tissueshift.simulation.liver.sample import generate_liver_sample
    from tissueshift.simulation.liver.stylus import simulate_stylus_recording

    sample = generate_liver_sample()
    measured: dict[str, NodeContent | PoseSequence] = (
        {"Recorded sweep": simulate_stylus_recording(sample.surface)}
        if is_tracked
        else {"CT": render_liver_ct(sample), "Surface points": sample.surface, "Ultrasound points": sample.ultrasound}
    )
    return {
        "Liver": sample.liver,
        "Tumour": sample.tumour,
        **{f"{name.capitalize()} veins": mesh for name, mesh in sample.vessels.items()},
        **measured,
        "Targets before": sample.targets,
        "Targets in surgery": sample.true_targets,
    }


def _build_contour_sample() -> dict[str, NodeContent]:
    from tissueshift.simulation.contour.sample import generate_contour_sample

    sample = generate_contour_sample()
    return {**sample.phases, "MR": sample.mr, "Contours": sample.contours}
