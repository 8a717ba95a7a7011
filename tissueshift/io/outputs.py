"""Writing a result's files, and the files that all jobs have in common."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.mesh import Mesh
from tissueshift.core.outputs import FileOutput
from tissueshift.core.parameters import FIELD_FILES
from tissueshift.core.points import Points
from tissueshift.core.provenance import Source
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Segmentation
from tissueshift.core.transform import Transform
from tissueshift.io.carry import CarriedFile
from tissueshift.io.dicom.carried_export import FixedSpace, write_dicom_object
from tissueshift.io.fields import write_field
from tissueshift.io.images import write_image
from tissueshift.io.meshes import write_mesh
from tissueshift.io.points import write_points
from tissueshift.io.segmentations import write_segmentation
from tissueshift.io.tables import save_table
from tissueshift.io.transforms import write_transform


def list_transform_files(
    transform: Transform,
    fixed_grid: Grid | None,
    field_format: str | None,
    carried: Iterable[CarriedFile] = (),
    fixed: Source | None = None,
    record: Record | None = None,
) -> Iterator[FileOutput]:
    """Yield transform.h5, the displacement field if there is a `field_format`, and the `carried` files.

    `fixed_grid` is that of the fixed image, or None if the job has none, and `fixed` is its source if it is DICOM.
    Carried files require the job's `record`.
    """
    yield FileOutput("transform.h5", transform)
    if field_format:
        yield FileOutput(FIELD_FILES[field_format], lambda path: write_field(transform, path, fixed_grid))
    if carried:
        if not record:
            raise ValueError("record is required if carried is not empty.")
        yield from list_carried_files(carried, transform, FixedSpace(fixed_grid, record, fixed))


def list_carried_files(carried: Iterable[CarriedFile], transform: Transform, space: FixedSpace) -> Iterator[FileOutput]:
    """Yield `carried/NAME` for each file, moved through `transform` into `space`. They must be written in order."""
    for file in sorted(carried, key=lambda file: isinstance(file.content, Segmentation)):  # contours follow their scan
        if file.dicom:
            yield FileOutput(f"carried/{file.name}", partial(write_dicom_object, file.dicom, transform, space))
        elif file.write:
            yield FileOutput(f"carried/{file.name}", partial(file.write, transform, space.grid))


def write_output(output: FileOutput, output_directory: Path) -> None:
    """Write `output` below `output_directory`, with the writer for the type of its content."""
    path = output_directory / output.path
    path.parent.mkdir(parents=True, exist_ok=True)
    match content := output.content:
        case Image():
            write_image(content, path)
        case Mesh():
            write_mesh(content, path)
        case Points():
            write_points(content, path)
        case Segmentation():
            write_segmentation(content, path)
        case Transform():
            write_transform(content, path)
        case list():
            save_table(content, path, decimals=2)
        case _:
            content(path)
