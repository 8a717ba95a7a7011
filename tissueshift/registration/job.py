"""The `register` job: one image registered to another."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tissueshift.core.arrays import to_numpy
from tissueshift.core.field import Field
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.outputs import JobResult
from tissueshift.core.parameters import document_parameters
from tissueshift.core.record import ProgressCallback, Record
from tissueshift.core.transform import Transform
from tissueshift.registration import ERROR_NETWORK
from tissueshift.registration.alignment import (
    Alignment,
    AlignmentOptions,
    align_images,
    measure_rigid_part,
    record_alignment,
)
from tissueshift.registration.checks import (
    MIN_SYMMETRIC_DETAIL_AGREEMENT,
    check_blank_slices,
    check_carried_points,
    check_common_anatomy,
    check_match,
    check_pose,
)
from tissueshift.registration.consistency import InverseConsistency
from tissueshift.registration.control import estimate_aligned_uncertainty
from tissueshift.registration.initial_transform import InitialPose
from tissueshift.registration.linear import estimate_linear_transform
from tissueshift.registration.methods import METHODS
from tissueshift.registration.parameters import RegistrationParameters
from tissueshift.registration.preprocessing import PreprocessedImage
from tissueshift.registration.roi import RegionOfInterest
from tissueshift.registration.stripping import strip_alike
from tissueshift.registration.ultrasound import register_ultrasound
from tissueshift.registration.ultrasound_features import MaskedVolume
from tissueshift.registration.uncertainty import RadiusMap
from tissueshift.runtime.run import RunContext, run_concurrently, run_with_parameters

PAIR_NAME = "the two images"


@dataclass(frozen=True)
class RegistrationResult(JobResult):
    """The result of `register_images`."""

    transform: Transform  # from the fixed space to the moving space
    warped: Image  # the moving image on the fixed grid
    record: Record
    parameters: RegistrationParameters
    uncertainty: Image  # the 95% radius in mm, on a coarse grid that covers the fixed image
    inconsistency: Image | None = None  # the inverse consistency error in mm, on a coarse grid; None for ultrasound


@document_parameters(RegistrationParameters)
def register_images(
    fixed: object, moving: object, *, progress: ProgressCallback | None = None, **options: Any
) -> RegistrationResult:
    """Register two images, which may differ in contrast, position, resolution and extent."""
    from tissueshift.io.inputs import read_parameters  # the job itself needs no file library

    parameters = read_parameters(RegistrationParameters, {"fixed": fixed, "moving": moving, **options})
    return run_registration_job(parameters, progress)


def run_registration_job(
    parameters: RegistrationParameters, progress: ProgressCallback | None = None
) -> RegistrationResult:
    """Run the job on inputs that are already read. `progress` is called with the fraction done and a message."""
    compute = _compute_ultrasound_result if parameters.modality == "ultrasound" else _compute_result
    return run_with_parameters(parameters, partial(compute, parameters), progress)


def _compute_result(parameters: RegistrationParameters, run: RunContext) -> RegistrationResult:
    record = run.record
    run.progress(0.0, "Aligning the images")
    alignment = _align_images(parameters, run)
    fixed, moving = alignment.fixed, alignment.moving
    run.progress(0.2, "Deforming the moving image")
    transform = Transform.from_field(*METHODS[parameters.method].function(alignment))

    run.progress(0.7, "Checking the result")
    network = run.load_network(ERROR_NETWORK)

    def estimate_radii() -> tuple[InverseConsistency, RadiusMap]:
        consistency = InverseConsistency.from_transform(fixed, moving, transform)
        return consistency, estimate_aligned_uncertainty(
            network, alignment, consistency, parameters.method != "deformable"
        )

    def check_and_warp() -> Image:
        is_asymmetric = check_pose(alignment.whole_fixed, moving, alignment.body_matrix, PAIR_NAME, record)
        check_match(fixed, moving, transform, PAIR_NAME, record, 0 if is_asymmetric else MIN_SYMMETRIC_DETAIL_AGREEMENT)
        record.metrics.update(method=parameters.method, folded_share=transform.field.folded_share())
        record_alignment(alignment, transform.matrix, parameters.offered_transforms, record)
        return transform.warp(parameters.moving, parameters.fixed.grid)

    tasks: list[Callable[[], Any]] = [estimate_radii, check_and_warp]
    (consistency, radii), warped = run_concurrently(tasks)
    check_common_anatomy(consistency, radii, parameters.tolerance_mm, record)
    return replace(_build_result(parameters, transform, warped, radii, record), inconsistency=consistency.build_image())


def _compute_ultrasound_result(parameters: RegistrationParameters, run: RunContext) -> RegistrationResult:
    run.progress(0.0, "Aligning the ultrasound")
    fixed, record = parameters.fixed, run.record
    pose = register_ultrasound(
        MaskedVolume.from_ultrasound(fixed, "The fixed image", run.device), parameters.moving, record
    )
    transform = Transform.from_field(Field.make_zero(Grid.around(fixed.grid.corners, 50), run.device), pose.matrix)
    record.metrics.update(method="rigid", folded_share=0.0)
    record.metrics["rigid"] = measure_rigid_part(pose.matrix, to_numpy(pose.fan.points.mean(0)).astype(float))
    warped = transform.warp(parameters.moving, fixed.grid)
    return _build_result(parameters, transform, warped, pose.build_radius_map(fixed.grid), record)


def _build_result(
    parameters: RegistrationParameters, transform: Transform, warped: Image, radii: RadiusMap, record: Record
) -> RegistrationResult:
    """Check the radii of the carried points, and return the result."""
    for file in parameters.carry:
        if file.points:
            check_carried_points(file.name, file.points, transform, radii, parameters.tolerance_mm, record)
    return RegistrationResult(transform, warped, record, parameters, radii.to_image())


def _align_images(parameters: RegistrationParameters, run: RunContext) -> Alignment:
    """Preprocess and align the images. If only one is skull-stripped, the other is stripped alike."""
    labelled = {"The fixed image": parameters.fixed, "The moving image": parameters.moving}
    fixed, moving = run_concurrently(
        [partial(PreprocessedImage.from_image, image, label, run.device) for label, image in labelled.items()]
    )
    for label, image in zip(labelled, (fixed, moving), strict=True):
        check_blank_slices(image, label, run.record)
    searched_matrix = estimate_linear_transform(fixed, moving)
    stored = parameters.initial_transform
    initial = InitialPose.from_transform(stored, fixed, moving) if stored else None
    if images := _strip_either(fixed, moving, initial.matrix if initial else searched_matrix, run.record):
        fixed, moving = images
        searched_matrix = estimate_linear_transform(fixed, moving, initial_matrix=searched_matrix)
    run.record.findings += stored.findings if stored else ()
    roi = RegionOfInterest.from_segmentation(parameters.roi, run.device) if parameters.roi else None
    options = AlignmentOptions(initial, roi, is_rigid=parameters.method == "rigid")
    return align_images(fixed, moving, searched_matrix, options, PAIR_NAME, run.record)


def _strip_either(
    fixed: PreprocessedImage, moving: PreprocessedImage, matrix: np.ndarray, record: Record
) -> tuple[PreprocessedImage, PreprocessedImage] | None:
    """Return both images stripped alike under the rigid `matrix` (4x4), or None unless exactly one is stripped."""
    if images := strip_alike(fixed, moving, matrix):
        (fixed, moving), role = images, "fixed"
    elif images := strip_alike(moving, fixed, np.linalg.inv(matrix)):
        (moving, fixed), role = images, "moving"
    else:
        return None
    record.notes.append(f"Only the {role} image is skull-stripped or masked, so only its interior was compared.")
    return fixed, moving
