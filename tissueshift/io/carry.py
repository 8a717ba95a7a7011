"""Carried files: points, meshes, tracts, volumes and DICOM objects that are moved through a job's transform.

Each keeps its name and its format.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tissueshift.core.affine import reorient_tensors, reorient_vectors
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.image import Image
from tissueshift.core.mesh import Mesh
from tissueshift.core.points import Points, fits_when_flipped, require_unflipped
from tissueshift.core.provenance import Source
from tissueshift.core.segmentation import Segmentation
from tissueshift.io.datasets import (
    MESH_SUFFIXES,
    get_dataset_positions,
    read_mesh_file,
    transform_dataset,
    write_dataset,
)
from tissueshift.io.dicom.carried import DicomObject, read_dicom_objects
from tissueshift.io.dicom.datasets import is_dicom
from tissueshift.io.frames import make_frame_error
from tissueshift.io.images import (
    IMAGE_SUFFIXES,
    load_image,
    load_single_volume,
    read_header,
    stage_file,
    write_array,
    write_image,
)
from tissueshift.io.mesh_cells import connect_lines, extract_cells
from tissueshift.io.paths import has_suffix, split_selector
from tissueshift.io.points import POINT_SUFFIXES, is_point_file, read_point_file
from tissueshift.io.segmentations import read_segmentation, write_segmentation
from tissueshift.io.tracts import TRACT_SUFFIXES, read_tract_file
from tissueshift.io.volume_formats import nrrd
from tissueshift.io.volume_formats.header import VolumeHeader

if TYPE_CHECKING:
    from tissueshift.core.transform import Transform

VOXELS_PER_BATCH = 1 << 17
_SUFFIXES = (*POINT_SUFFIXES, *MESH_SUFFIXES, *TRACT_SUFFIXES, *IMAGE_SUFFIXES)
# The index of each matrix element among the stored components of a tensor, by their count. Of 7, the first is a mask.
_UPPER_TRIANGLE = np.array([[0, 1, 2], [1, 3, 4], [2, 4, 5]])
_TENSOR_INDICES = {6: _UPPER_TRIANGLE, 7: 1 + _UPPER_TRIANGLE, 9: np.arange(9).reshape(3, 3)}


@dataclass(frozen=True)
class CarriedFile:
    """A file in the moving space that has been read and validated, and can be written in the fixed space."""

    name: str
    # Writes the transformed file to a path. A volume is resampled on the given grid or, without one, on its own.
    # A DICOM object has no such function, because it also needs a frame of reference.
    write: Callable[[Transform, Grid | None, Path], None] | None
    content: Points | Mesh | Segmentation | Image  # in the moving space
    is_frame_assumed: bool = False  # whether LPS was assumed because neither the file nor the caller gave a frame
    is_tract: bool = False  # whether it consists of lines
    dicom: DicomObject | None = None

    @property
    def source(self) -> Source | None:
        """The origin of a DICOM object, or None for any other file."""
        return self.dicom.source if self.dicom else None

    @property
    def points(self) -> Points | None:
        """The content of a point file, or None for any other file."""
        return self.content if isinstance(self.content, Points) else None

    @property
    def positions(self) -> np.ndarray | None:
        """The points or vertices (n, 3) in LPS mm, or None for a volume."""
        if isinstance(self.content, Mesh):
            return self.content.vertices
        return self.content.positions if isinstance(self.content, Points) else None

    def has_ambiguous_frame(self, grid: Grid) -> bool:
        """Return whether no frame was given, and the content would also lie in `grid` if it were in RAS."""
        return self.is_frame_assumed and self.positions is not None and fits_when_flipped(self.positions, grid)

    def require_unflipped(self, grid: Grid, region_name: str) -> None:
        """Raise `InputError` if the frame is wrong or, for a tract, ambiguous.

        `grid` covers the region of the moving space that the content belongs in, which messages call `region_name`.
        """
        if self.positions is not None:
            require_unflipped(self.positions, grid, self.name, region_name)
        # Tractography programs write RAS and Slicer assumes LPS, so neither is a safe default.
        if self.is_tract and self.has_ambiguous_frame(grid):
            raise make_frame_error(self.name, f"its lines lie inside {region_name} both as RAS and as LPS")


def read_carried_files(
    paths: Sequence[Path | str], frame: str | None = None, scan: Source | None = None
) -> list[CarriedFile]:
    """Read the files at `paths`, whose names must differ. A DICOM directory may give several.

    `frame`, "lps" or "ras", applies to points and meshes that declare none. Meshes are also written in it. `scan` is
    the moving image, if it is DICOM; a DICOM object in another frame of reference is refused.
    """
    file_paths = [Path(path) for path in paths]
    dicom_paths = [path for path in file_paths if _is_dicom_input(path)]
    _require_unique_names([split_selector(path)[0].name for path in file_paths if path not in dicom_paths])
    dicom_objects = dict(zip(dicom_paths, read_dicom_objects(dicom_paths, scan), strict=True))
    files = list[CarriedFile]()
    for path in file_paths:
        if path in dicom_objects:
            files += (CarriedFile(item.name, None, item.content, dicom=item) for item in dicom_objects[path])
        else:
            files.append(_read_file(path, frame))
    _require_unique_names([file.name for file in files])
    return files


def _is_dicom_input(path: Path) -> bool:
    location = split_selector(path)[0]
    return location.is_dir() or (not has_suffix(location, *_SUFFIXES) and location.is_file() and is_dicom(location))


def _require_unique_names(names: Sequence[str]) -> None:
    counts = Counter(name.lower() for name in names)
    if name := next((name for name in names if counts[name.lower()] > 1), None):
        raise InputError(f"Two files in carry (--carry) are both named {name}; rename one.")


def _read_file(path: Path, frame: str | None) -> CarriedFile:
    if is_point_file(path):
        return _read_points(path, frame)
    if has_suffix(path, *MESH_SUFFIXES):
        return _read_mesh(path, frame)
    if has_suffix(path, *TRACT_SUFFIXES):
        return _read_tracts(path)
    if has_suffix(path, ".seg.nrrd"):
        return _read_segmentation(path)
    if has_suffix(path, *IMAGE_SUFFIXES):
        header = read_header(path)
        return (_read_scalar_volume if header.component_count == 1 else _read_component_volume)(path, header)
    raise InputError(
        f"{path} cannot be carried; give DICOM, or a file with one of the suffixes {', '.join(_SUFFIXES)}."
    )


def _read_points(path: Path, frame: str | None) -> CarriedFile:
    file = read_point_file(path, frame)

    def write_transformed(transform: Transform, _: Grid | None, output_path: Path) -> None:
        file.write(transform.to_fixed(file.points.positions), output_path, transform.compute_forward_jacobians)

    return CarriedFile(split_selector(path)[0].name, write_transformed, file.points, file.points.is_frame_assumed)


def _read_mesh(path: Path, frame: str | None) -> CarriedFile:
    dataset, is_frame_assumed = read_mesh_file(path, frame)

    def write_transformed(transform: Transform, _: Grid | None, output_path: Path) -> None:
        transformed = transform_dataset(dataset, transform.to_fixed, transform.compute_forward_jacobians)
        write_dataset(transformed, output_path, frame or "lps")

    mesh = Mesh(get_dataset_positions(dataset), extract_cells(dataset))
    return CarriedFile(path.name, write_transformed, mesh, is_frame_assumed, dataset.GetMaxSpatialDimension() == 1)


def _read_tracts(path: Path) -> CarriedFile:
    file = read_tract_file(path)

    def write_transformed(transform: Transform, _: Grid | None, output_path: Path) -> None:
        file.write(transform.to_fixed(file.positions), output_path)

    segments = connect_lines(np.fromiter(map(len, file.parsed.streamlines), int))
    return CarriedFile(path.name, write_transformed, Mesh(file.positions, segments), is_tract=True)


def _read_segmentation(path: Path) -> CarriedFile:
    segmentation = read_segmentation(path)

    def write_transformed(transform: Transform, grid: Grid | None, output_path: Path) -> None:
        grid = grid or transform.compute_warped_grid(segmentation.grid)
        write_segmentation(segmentation.warp(transform, grid), output_path)

    return CarriedFile(path.name, write_transformed, segmentation)


def _read_scalar_volume(path: Path, header: VolumeHeader) -> CarriedFile:
    image = load_image(header, path)

    def write_transformed(transform: Transform, grid: Grid | None, output_path: Path) -> None:
        write_image(transform.warp(image, grid or transform.compute_warped_grid(image.grid)), output_path)

    return CarriedFile(path.name, write_transformed, image)


def _read_component_volume(path: Path, header: VolumeHeader) -> CarriedFile:
    """Read a volume of vectors or tensors. The `content` is their magnitude."""
    voxels = load_single_volume(header, path) if header.quantity else None
    # ITK also stores colours and stacked label maps as "vector", with integer components.
    if voxels is None or voxels.dtype.kind != "f":
        raise InputError(
            f"{path} holds {header.component_count} values in each voxel without declaring them as vectors or tensors "
            "in a known frame, so they cannot be reoriented; save it as floating-point NRRD of kind vector, "
            "3D-symmetric-matrix or 3D-matrix, or save one scalar volume in each file."
        )

    def write_transformed(transform: Transform, grid: Grid | None, output_path: Path) -> None:
        grid = grid or transform.compute_warped_grid(header.grid)
        warped = _warp_components(voxels, header, transform, grid)
        if has_suffix(output_path, ".nrrd"):
            with stage_file(output_path) as staged_path:
                nrrd.write_components(warped, grid, staged_path)
        else:
            write_array(warped, grid, output_path)

    return CarriedFile(path.name, write_transformed, Image(np.linalg.norm(voxels, axis=-1), header.grid))


def _warp_components(voxels: np.ndarray, header: VolumeHeader, transform: Transform, grid: Grid) -> np.ndarray:
    """Return the vectors or tensors `voxels` (k, j, i, component) on the fixed `grid`, reoriented and in LPS.

    Each voxel takes its nearest neighbour's value: interpolation would cancel eigenvectors, whose signs are arbitrary.
    """
    rows = voxels.reshape(-1, header.component_count)
    row_numbers = np.arange(1, len(rows) + 1, dtype=np.int32) * rows.any(1)  # 0 where there is nothing to reorient
    number_image = Image(row_numbers.reshape(header.grid.shape), header.grid, is_label=True)
    source_numbers = transform.warp(number_image, grid).array
    warped = np.zeros((*grid.shape, header.component_count), voxels.dtype)
    flat_indices, to_lps = np.flatnonzero(source_numbers), header.components_to_lps
    for start in range(0, len(flat_indices), VOXELS_PER_BATCH):
        indices = np.unravel_index(flat_indices[start : start + VOXELS_PER_BATCH], grid.shape)
        jacobians = np.linalg.inv(transform.compute_backward_jacobians(grid.to_world(np.column_stack(indices[::-1]))))
        values = rows[source_numbers[indices] - 1]
        if header.quantity == "vector":
            values = reorient_vectors(values @ to_lps.T, jacobians)
        else:
            layout = _TENSOR_INDICES[header.component_count]
            values[:, layout] = reorient_tensors(to_lps @ values[:, layout] @ to_lps.T, jacobians)
        warped[indices] = values
    return warped
