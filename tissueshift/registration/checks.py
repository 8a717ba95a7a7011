"""The quality checks of a registration: its pose, the agreement of the images, and its uncertainty."""

import numpy as np
from scipy.spatial.transform import Rotation

from tissueshift.core.affine import apply_affine
from tissueshift.core.arrays import to_numpy, to_tensor
from tissueshift.core.masks import keep_largest_component
from tissueshift.core.metrics import compute_log_jacobian_deviation
from tissueshift.core.points import Points, describe_region
from tissueshift.core.record import Record
from tissueshift.core.sampling import resample_volume, sample_volume
from tissueshift.core.transform import Transform
from tissueshift.registration.consistency import InverseConsistency
from tissueshift.registration.deformable import have_same_contrast
from tissueshift.registration.linear import MAX_DISTINCT_MIRROR_GAIN, compute_mirror_gain
from tissueshift.registration.preprocessing import PreprocessedImage
from tissueshift.registration.similarity import SimilarityMetric
from tissueshift.registration.uncertainty import RadiusMap

MAX_AGREEMENT_VOXELS = 100_000
MIN_EDGE_AGREEMENT = 0.35
DETAIL_MM = 8.0
MIN_DETAIL_AGREEMENTS = {"multimodal": 0.18, "CT": 0.3, "MR": 0.42}
# Two people fit about as well mirrored as not. Such a pair of one contrast must agree much more in its details.
MIN_SYMMETRIC_DETAIL_AGREEMENT = 0.72
MIN_OVERLAP, REFERENCE_OVERLAP = 0.3, 0.6  # below the reference, the limit on the detail agreement rises
MAX_LOG_JACOBIAN_DEVIATION = 0.4
MAX_MIRROR_GAIN = 0.02
MEDIAN_TOLERANCE_FACTOR = 1.1  # the anatomy as a whole includes regions without contrast, which nobody targets
NOTABLE_ROTATION_DEGREES, NOTABLE_VOLUME_ML = 40.0, 20.0


def check_blank_slices(image: PreprocessedImage, label: str, record: Record) -> None:
    """Check that no slices inside the anatomy are blank. `label`, such as "The fixed image", names `image`."""
    if not image.padding or not len(positions := image.padding.blank_positions):
        return
    grid = (image.source or image).grid
    indices = grid.to_index(positions)
    axis = int(abs(image.padding.slabs[0, :3] @ grid.direction).argmax())
    first, last = (round(float(index)) + 1 for index in (indices[:, axis].min(), indices[:, axis].max()))
    record.add_check(
        f"blank slices in {label[0].lower()}{label[1:]}",
        len(positions),
        f"{label} is blank in slices {first} to {last}, so nothing is measured there; export the scan again.",
        maximum=0,
    )


def check_pose(
    fixed: PreprocessedImage, moving: PreprocessedImage, matrix: np.ndarray, pair_name: str, record: Record
) -> bool:
    """Check that the images do not fit better mirrored than under `matrix` (4x4), and note a large rotation.

    Returns whether they fit clearly worse when mirrored, as two scans of one person do.
    """
    gain = compute_mirror_gain(fixed, moving, matrix)
    record.add_check(
        f"gain by mirroring {pair_name}",
        gain,
        f"The edges of {pair_name} agree better, by {gain:.2f}, when one image is mirrored; check the orientation in "
        "both headers, and that both show one patient.",
        maximum=MAX_MIRROR_GAIN,
    )
    if (degrees := np.degrees(Rotation.from_matrix(matrix[:3, :3]).magnitude())) > NOTABLE_ROTATION_DEGREES:
        record.notes.append(f"The headers of {pair_name} differ by a rotation of {degrees:.0f} degrees.")
    return gain < MAX_DISTINCT_MIRROR_GAIN


def check_match(
    fixed: PreprocessedImage,
    moving: PreprocessedImage,
    transform: Transform,
    pair_name: str,
    record: Record,
    min_same_contrast_agreement: float = 0.0,
) -> None:
    """Add the metrics of a registration to `record.metrics["matches"]`, and check them up to the first failure.

    Args:
        fixed, moving: the registered images.
        transform: from the fixed space to the moving space.
        pair_name: the key of the metrics and the subject of the finding, such as "the MR and the CT".
        record: the record to add to.
        min_same_contrast_agreement: raises the limit on the detail agreement if the images have the same contrast.
    """
    restricted = fixed.restrict_to(moving, transform.matrix)
    spacing = restricted.find_spacing(MAX_AGREEMENT_VOXELS)
    metric = SimilarityMetric(restricted, moving, restricted.make_working_grid(spacing), spacing)
    # The skin, spine and liver of two different people can be aligned, but their fine details cannot.
    (edge_agreement, detail_agreement), _ = metric.compute_agreement(transform.matrix, transform.field, DETAIL_MM)

    fixed_body, moving_body = (to_tensor(image.body_points, transform.device) for image in (fixed, moving))
    is_in_moving = moving.contains(apply_affine(transform.matrix, fixed_body))
    is_in_fixed = fixed.contains(apply_affine(np.linalg.inv(transform.matrix), moving_body))
    overlap = max(float(is_in_moving.float().mean()), float(is_in_fixed.float().mean()))
    deviation = compute_log_jacobian_deviation(
        sample_volume(transform.field.jacobian()[None], transform.field.grid, fixed_body[is_in_moving])
    )
    record.metrics.setdefault("matches", {})[pair_name] = {
        "edge_agreement": edge_agreement,
        "detail_agreement": detail_agreement,
        "overlap": overlap,
        "log_jacobian_deviation": deviation,
    }

    if have_same_contrast(restricted, moving, transform.matrix, transform.field):
        min_detail_agreement = max(MIN_DETAIL_AGREEMENTS["CT" if fixed.is_ct else "MR"], min_same_contrast_agreement)
    else:  # chance agreement grows as the overlap shrinks
        factor = (REFERENCE_OVERLAP / np.clip(overlap, MIN_OVERLAP, REFERENCE_OVERLAP)) ** 0.5
        min_detail_agreement = factor * MIN_DETAIL_AGREEMENTS["multimodal"]
    if not record.add_check(
        f"overlap of {pair_name}",
        overlap,
        f"Only {overlap:.0%} of the anatomy is common to {pair_name}; at least {MIN_OVERLAP:.0%} is required.",
        minimum=MIN_OVERLAP,
    ):
        return
    for feature, agreement, limit in (
        ("edge", edge_agreement, MIN_EDGE_AGREEMENT),
        ("detail", detail_agreement, min_detail_agreement),
    ):
        finding = (
            f"The {feature}s of {pair_name} agree too little to confirm the registration ({agreement:.2f}, below "
            f"{limit:.2f}); check that both show the same part of one patient, and inspect the fused images."
        )
        if not record.add_check(f"{feature} agreement of {pair_name}", agreement, finding, minimum=limit):
            return
    record.add_check(
        f"log Jacobian deviation of {pair_name}",
        deviation,
        f"Registering {pair_name} changes the tissue volume implausibly: the standard deviation of the "
        f"log Jacobian is {deviation:.2f}, above {MAX_LOG_JACOBIAN_DEVIATION}; inspect the fused images.",
        maximum=MAX_LOG_JACOBIAN_DEVIATION,
    )


def check_common_anatomy(
    consistency: InverseConsistency, radii: RadiusMap, tolerance_mm: float, record: Record
) -> None:
    """Check the median radius in the anatomy that both images show, and name the largest region over `tolerance_mm`."""
    fixed, points = consistency.fixed, radii.grid.points(radii.values.device)
    _, is_in_moving = consistency.compute_fixed_errors(points)
    is_body = resample_volume(fixed.volume, fixed.grid, radii.grid)[0] > fixed.body_threshold
    if fixed.whole:  # a region of interest counts in full, even if it is as dark as a lung
        is_body = fixed.contains(points)
    is_common = to_numpy(is_body & is_in_moving & fixed.contains(points))
    if not is_common.any():
        return
    values = to_numpy(radii.values[0])
    median_mm, p95_mm = np.percentile(values[is_common], (50, 95)).tolist()
    record.metrics["uncertainty"] = {"median_mm": median_mm, "p95_mm": p95_mm}
    is_largest = keep_largest_component(is_common & (values > tolerance_mm))
    volume_ml, region = np.count_nonzero(is_largest) * radii.grid.voxel_volume / 1000, ""
    if volume_ml:
        position = describe_position(
            radii.grid.get_voxel_positions(is_largest).mean(0), (fixed.whole or fixed).body_points
        )
        region = (
            f"The largest region with a radius over {tolerance_mm:g} mm has {volume_ml:.0f} mL, {position}; "
            "inspect the fused images there."
        )
    limit_mm = MEDIAN_TOLERANCE_FACTOR * tolerance_mm
    finding = f"The median radius is {median_mm:.1f} mm (limit: {limit_mm:g} mm). {region}"
    is_passed = record.add_check("median radius, mm", median_mm, finding, maximum=limit_mm)
    if is_passed and volume_ml > NOTABLE_VOLUME_ML:
        record.notes.append(region)


def check_carried_points(
    file_name: str, points: Points, transform: Transform, radii: RadiusMap, tolerance_mm: float, record: Record
) -> None:
    """Check the largest radius at `points`, which lie in the moving space and were read from `file_name`."""
    radii_mm = radii.sample_radii(to_tensor(transform.to_fixed(points.positions), transform.device))
    radius_mm, index = float(radii_mm.max()), int(radii_mm.argmax())
    record.add_check(
        f"largest radius in {file_name}, mm",
        radius_mm,
        f"The point '{points.labels[index]}' of {file_name} has a radius of {radius_mm:.1f} mm "
        f"(tolerance: {tolerance_mm:g} mm); check its position on the fixed image.",
        maximum=tolerance_mm,
    )


def describe_position(point: np.ndarray, body_points: np.ndarray) -> str:
    """Return where `point` (3,) lies among `body_points` (n, 3), both in LPS mm, in words and coordinates."""
    coordinates = ", ".join(f"{x:.0f}" for x in point)
    return f"in the {describe_region(point, body_points)} part of the scan, around LPS ({coordinates})"
