"""TissueShift shows where soft tissue has moved since it was scanned. Research software, not a medical device.

The public names are imported on first use, so `import tissueshift` loads neither numpy nor torch.
"""

import importlib
import os
from typing import Any

__version__ = "0.1.0"

# By default torch's threads spin while they wait for each other, which makes a job tens of times slower as soon as
# another program takes a core. OpenMP reads this once, when torch is first imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # a short spin keeps the full speed on an idle machine
# After each call, numpy's and scipy's BLAS threads spin on the cores that torch needs, for 2 ** this many cycles.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")

_EXPORTS = (
    # Jobs
    "tissueshift.apply.job.apply_transform",
    "tissueshift.brain.job.predict_shift",
    "tissueshift.brain.live.LiveBrain",
    "tissueshift.brain.plan.Plan",
    "tissueshift.contour.job.map_contours",
    "tissueshift.liver.job.register_liver",
    "tissueshift.liver.live.LiveLiver",
    "tissueshift.liver.prepared.prepare_liver",
    "tissueshift.registration.job.register_images",
    "tissueshift.report.itvs.recompute_itvs",
    "tissueshift.report.results.save_result",
    # Cohorts and commissioning
    "tissueshift.cohort.batch.run_batch",
    "tissueshift.cohort.evaluation.evaluate_cohort",
    "tissueshift.cohort.manifest.read_manifest",
    "tissueshift.cohort.options.TrainingOptions",
    "tissueshift.cohort.simulation.simulate_cohort",
    "tissueshift.cohort.training.train_bundled_model",
    "tissueshift.cohort.training.train_on_cohort",
    "tissueshift.commissioning.job.commission_installation",
    # Types
    "tissueshift.core.errors.InputError",
    "tissueshift.core.field.Field",
    "tissueshift.core.grid.Grid",
    "tissueshift.core.image.Image",
    "tissueshift.core.mesh.Mesh",
    "tissueshift.core.points.Points",
    "tissueshift.core.segmentation.Segment",
    "tissueshift.core.segmentation.Segmentation",
    "tissueshift.core.transform.Transform",
    # Readers, writers and converters
    "tissueshift.io.conversion.to_sitk",
    "tissueshift.io.conversion.to_vtk",
    "tissueshift.io.fields.write_field",
    "tissueshift.io.dicom.contents.read_dicom",
    "tissueshift.io.images.read_image",
    "tissueshift.io.images.write_image",
    "tissueshift.io.meshes.read_mesh",
    "tissueshift.io.meshes.write_mesh",
    "tissueshift.io.points.read_points",
    "tissueshift.io.points.write_points",
    "tissueshift.io.scans.read_contours",
    "tissueshift.io.scans.read_phases",
    "tissueshift.io.scans.read_scan",
    "tissueshift.io.segmentations.read_segmentation",
    "tissueshift.io.segmentations.write_segmentation",
    "tissueshift.io.transforms.read_transform",
    "tissueshift.io.transforms.write_transform",
    "tissueshift.liver.stored.read_prepared",
    "tissueshift.liver.stored.write_prepared",
)
_MODULE_BY_NAME = {name: module for module, _, name in (path.rpartition(".") for path in _EXPORTS)}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'tissueshift' has no attribute '{name}'")
    return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return ["__version__", *__all__]
