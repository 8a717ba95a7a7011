"""Registers a module with Slicer: its description, its Sample Data entries and the scene observer."""

import contextlib
import functools
import importlib
import json
from pathlib import Path
from typing import Any

import qt
import slicer
from slicer.i18n import tr as _
from slicer.i18n import translate

from tissueshift.core import RESEARCH_NOTICE, RESOURCES_DIRECTORY, SIMULATION_NOTICE
from tissueshift.core.errors import InputError
from tissueshift.core.poses import PoseSequence
from tissueshift.gui.requirements import require_torch
from tissueshift.gui.widgets import create_timer
from tissueshift.gui.worker import Callbacks, WorkerProcess
from tissueshift.jobs import LIVER, JobSpec
from tissueshift.scene.observer import SceneObserver, observe_scene
from tissueshift.scene.tracking import add_pose_sequence
from tissueshift.scene.writing import add_node
from tissueshift.worker.messages import BuildSample

SAMPLE_CATEGORY = "TissueShift"
UPDATE_DELAY_MS = 150


def register_module(
    module: Any,
    spec: JobSpec[Any, Any],
    description: str,
    sample_name: str,
    sample_volume: tuple[str, str] | None = None,
) -> None:
    """Describe the scripted `module` of the job `spec`, and register its samples once Slicer has started.

    `sample_volume` is the file name and the node name of a bundled sample. Without it, the worker generates the sample.
    """
    slicer.app.connect("startupCompleted()", lambda: install_scene_observer())
    slicer.app.connect("startupCompleted()", lambda: _register_samples(spec, sample_name, sample_volume))
    with contextlib.suppress(ImportError):  # the DICOM module is absent, or reports its own failure
        from tissueshift.gui.dicom_plugin import register_plugin

        register_plugin()
    module.title = spec.title
    module.categories = [translate("qSlicerAbstractCoreModule", "TissueShift")]
    module.contributors = ["The TissueShift developers"]
    module.helpText = f"{description} {RESEARCH_NOTICE} {SIMULATION_NOTICE}"


@functools.cache
def install_scene_observer() -> SceneObserver:
    """Return the observer of Slicer's scene, with its updates deferred to the event loop."""
    observer = observe_scene(slicer.mrmlScene)
    update_timer = create_timer(UPDATE_DELAY_MS, observer.update_results)
    observer.schedule_update = lambda: None if update_timer.isActive() else update_timer.start()
    return observer


def _register_samples(spec: JobSpec[Any, Any], sample_name: str, sample_volume: tuple[str, str] | None) -> None:
    """Register the local samples, and the public one that Slicer downloads."""

    def load_sample(_source: Any, is_tracked: bool = False) -> None:
        with slicer.util.tryWithErrorDisplay(_("The sample could not be loaded."), waitCursor=True):
            if sample_volume:
                file_name, node_name = sample_volume
                slicer.util.loadVolume(str(RESOURCES_DIRECTORY / "Samples" / file_name), {"name": node_name})
            else:
                _add_generated_sample(BuildSample(spec.name, is_tracked))
            if slicer.util.mainWindow():
                slicer.util.selectModule(spec.title)

    if not hasattr(slicer.modules, "sampledata"):
        return
    register_source = importlib.import_module("SampleData").SampleDataLogic.registerCustomSampleDataSource
    thumbnail = str(Path(slicer.util.modulePath(spec.title)).parent / "Resources" / "Icons" / f"{spec.title}.png")
    register_source(SAMPLE_CATEGORY, sample_name, uris="", customDownloader=load_sample, thumbnailFileName=thumbnail)
    if spec is LIVER:
        register_source(
            SAMPLE_CATEGORY,
            _("LiverResidual: tracked stylus (simulated)"),
            uris="",
            customDownloader=functools.partial(load_sample, is_tracked=True),
            thumbnailFileName=thumbnail,
        )
    public_sample = json.loads((RESOURCES_DIRECTORY / "Samples" / "public.json").read_bytes())[spec.title]
    files = public_sample["files"]
    register_source(
        SAMPLE_CATEGORY,
        public_sample["name"],
        uris=[public_sample["folder"] + file["file"] for file in files],
        fileNames=[f"TissueShift-{file['file']}" for file in files],
        nodeNames=[file["node"] for file in files],
        checksums=[f"SHA256:{file['sha256']}" for file in files],
        loadFileTypes=[public_sample["type"]] * len(files),
        thumbnailFileName=thumbnail,
    )


def _add_generated_sample(request: BuildSample) -> None:
    require_torch()
    worker, event_loop, responses = WorkerProcess(), qt.QEventLoop(), list[Any]()

    def on_finished(response_or_error: Any) -> None:
        responses.append(response_or_error)
        event_loop.quit()

    worker.submit_request(request, Callbacks(lambda _fraction, _message: None, on_finished, on_finished))
    event_loop.exec_()
    worker.terminate()
    if isinstance(responses[0], str):
        raise InputError(responses[0])
    nodes = [
        add_pose_sequence(slicer.mrmlScene, content, name)
        if isinstance(content, PoseSequence)
        else add_node(slicer.mrmlScene, content, name)
        for name, content in responses[0].items()
    ]
    for node in nodes:
        if node.GetName().startswith("Targets"):
            node.GetDisplayNode().SetPointLabelsVisibility(False)
        elif node.GetName().startswith("Liver"):  # so that the tumour and the vessels show
            node.GetDisplayNode().SetOpacity(0.35)
        elif node.GetName() == "CT":
            slicer.modules.volumes.logic().ApplyVolumeDisplayPreset(node.GetDisplayNode(), "CT_ABDOMEN")
        elif node.IsA("vtkMRMLSequenceBrowserNode") and slicer.util.mainWindow():
            slicer.modules.sequences.showSequenceBrowser(node)
    if volumes := [node for node in nodes if node.IsA("vtkMRMLScalarVolumeNode")]:
        slicer.util.setSliceViewerLayers(background=volumes[-1], fit=True)
    if slicer.util.mainWindow() and any(node.IsA("vtkMRMLModelNode") for node in nodes):
        slicer.util.resetThreeDViews()
