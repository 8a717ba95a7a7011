"""The figures of `apply`'s report."""

from tissueshift.apply.parameters import ApplyParameters
from tissueshift.core.figures import Figure
from tissueshift.core.image import Image
from tissueshift.core.provenance import is_dose_source
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Segmentation, make_label_colour
from tissueshift.core.transform import Transform
from tissueshift.core.viewer import Outline, list_point_outlines
from tissueshift.registration.figures import list_pair_figures

MAX_STRUCTURE_COUNT, MAX_POINT_COUNT = 12, 20_000  # that are shown; they are moved again for the report


def list_figures(parameters: ApplyParameters, transform: Transform, record: Record) -> dict[str, Figure]:
    """Return the table of the files, and views of the reference, a moved scan or dose, structures and points."""
    reference, contents = parameters.reference, [file.content for file in parameters.files]
    is_scan = (
        reference and not reference.is_label and not is_dose_source(parameters.provenance.sources.get("reference"))
    )
    fixed = reference if is_scan else None
    images = (
        (file.content, is_dose_source(file.source)) for file in parameters.files if isinstance(file.content, Image)
    )
    candidates = [(image, is_dose) for image, is_dose in images if not image.is_label and (fixed or not is_dose)]
    moving, is_dose = min(candidates, key=lambda candidate: candidate[1], default=(None, False))
    figures: dict[str, Figure] = {"The moved files.": record.metrics["files"]}
    if fixed:
        grid = fixed.grid
    elif moving:
        grid = transform.compute_warped_grid(moving.grid)
    else:
        return figures
    outlines = list[Outline]()
    if contours := next((item for item in contents if isinstance(item, Segmentation)), None):
        moved = Segmentation(contours.segments[:MAX_STRUCTURE_COUNT], contours.grid).warp(transform, grid)
        outlines += map(Outline.from_segment, moved.segments)
    for number, file in enumerate(parameters.files, 1):
        if points := file.points:
            positions = transform.to_fixed(points.positions[:: 1 + len(points) // MAX_POINT_COUNT])
            outlines += list_point_outlines(file.name, make_label_colour(number), positions, points.labels)
    names = "Reference", "Moved dose" if is_dose else "Moved image"
    views = list_pair_figures(
        fixed, moving, transform.restrict_to(grid), names=names, outlines=outlines, is_dose=is_dose
    )
    return figures | views
