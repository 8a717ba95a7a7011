"""Reading a Spatial Registration (PS3.3 C.20.2) or a Deformable Spatial Registration (C.20.3), without torch.

Each item of a REG relates a source frame of reference to the file's own, the registered one. A rigid item maps the
source frame to the registered frame, and a deformable item maps the other way.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from pydicom import Dataset

from tissueshift.core.affine import apply_affine, make_affine
from tissueshift.core.errors import InputError
from tissueshift.core.grid import Grid
from tissueshift.core.provenance import Source
from tissueshift.core.stored_transform import StoredTransform
from tissueshift.io.dicom.contents import get_contour_source, make_ambiguous_path_error
from tissueshift.io.dicom.datasets import get_first_item, open_dataset
from tissueshift.io.dicom.headers import CONTOUR_MODALITIES, Header, read_headers
from tissueshift.io.dicom.layout import compute_normal
from tissueshift.io.itk_transforms import convert_displacements, require_invertible


@dataclass(frozen=True, eq=False)
class _Item:
    number: int  # 1-based; 0 for the registered frame if the file has no item for it
    frame_uid: str  # empty if the item names only images
    referenced_uids: frozenset[str]  # of its images and of their series
    dataset: Dataset
    is_registered: bool = False


def read_registration(
    path: Path, number: int | None = None, fixed: Source | None = None, moving: Source | None = None
) -> StoredTransform:
    """Read the REG at `path`. Unless `fixed` or `moving` says otherwise, its registered frame is the fixed space.

    Args:
        path: a REG, or a directory that holds one.
        number: the 1-based item to use, if the file registers several frames of reference.
        fixed: the DICOM object in the fixed space, if there is one.
        moving: the DICOM object in the moving space, if there is one.
    """
    header = _select_file(path, fixed, moving)
    with open_dataset(header.path) as dataset:
        pairs = _list_pairs(_list_items(dataset), fixed, moving)
        pairs = [pair for pair in pairs if number is None or number in (pair[0].number, pair[1].number)]
        if len(pairs) != 1:
            raise _make_selection_error(header.path, number, pairs, fixed, moving)
        is_little_endian = dataset.original_encoding[1] is not False
        to_fixed, to_moving = (_read_item(item.dataset, header.path, is_little_endian) for item in pairs[0])
    fixed_item, moving_item = pairs[0]
    return StoredTransform(
        (*to_fixed.invert().steps, *to_moving.steps),
        get_contour_source(header),
        fixed_item.frame_uid,
        moving_item.frame_uid,
        moving_item.is_registered,
        () if to_fixed.is_linear and to_moving.is_linear else _check_series(pairs[0], (fixed, moving)),
    )


def read_all_registrations(path: Path) -> list[StoredTransform]:
    """Return the map from the registered frame to each source frame of the REG file at `path`."""
    with open_dataset(path) as dataset:
        numbers = [item.number for item in _list_items(dataset) if not item.is_registered]
    return [read_registration(path, number) for number in numbers]


def find_registrations(path: Path, fixed: Source | None, moving: Source | None) -> list[Path]:
    """Return the REG files at `path`, a file or a directory, that join the objects `fixed` and `moving`."""
    paths = []
    for header in read_headers(path):
        if header.series.modality == "REG":
            with open_dataset(header.path) as dataset:
                paths += [header.path] if _list_pairs(_list_items(dataset), fixed, moving) else []
    return paths


def _select_file(path: Path, fixed: Source | None, moving: Source | None) -> Header:
    headers = [header for header in read_headers(path) if header.series.modality == "REG"]
    if not headers:
        raise InputError(f"{path} contains no DICOM REG; pass a Spatial or Deformable Spatial Registration.")
    if len(headers) > 1:
        paths = find_registrations(path, fixed, moving)
        headers = [header for header in headers if header.path in paths] or headers
    if len(headers) > 1:
        raise make_ambiguous_path_error(path, "more than one REG", [str(header.path) for header in headers])
    return headers[0]


def _list_items(dataset: Dataset) -> list[_Item]:
    """Return the items of the REG `dataset`, of which exactly one is the registered frame."""
    studies = [dataset, *(dataset.get("StudiesContainingOtherReferencedInstancesSequence") or ())]
    series_by_instance = {
        instance.get("ReferencedSOPInstanceUID"): series.get("SeriesInstanceUID")
        for study in studies
        for series in study.get("ReferencedSeriesSequence") or ()
        for instance in series.get("ReferencedInstanceSequence") or ()
    }
    items = []
    sequence = dataset.get("DeformableRegistrationSequence") or dataset.get("RegistrationSequence") or ()
    for number, item in enumerate(sequence, 1):
        instance_uids = [image.get("ReferencedSOPInstanceUID") for image in item.get("ReferencedImageSequence") or ()]
        uids = frozenset(filter(None, [*instance_uids, *map(series_by_instance.get, instance_uids)]))
        frame_uid = item.get("SourceFrameOfReferenceUID") or item.get("FrameOfReferenceUID") or ""
        items.append(_Item(number, str(frame_uid), uids, item))
    frame_uid = str(dataset.get("FrameOfReferenceUID") or "")
    identities = [item for item in items if _is_identity(item.dataset)]
    registered = next((item for item in identities if item.frame_uid == frame_uid), None)
    if len(items) > 1 and frame_uid not in (item.frame_uid for item in items):
        registered = next(iter(identities), None)  # the file has a frame of its own, or its items name only images
    registered = registered or _Item(0, frame_uid, frozenset(), Dataset())
    sources = [item for item in items if item is not registered]
    return [replace(registered, frame_uid=registered.frame_uid or frame_uid, is_registered=True), *sources]


def _list_pairs(items: list[_Item], fixed: Source | None, moving: Source | None) -> list[tuple[_Item, _Item]]:
    """Return the possible fixed and moving items. Those that keep the direction of the file take precedence."""
    pairs = [(a, b) for a in _match_items(items, fixed) for b in _match_items(items, moving) if a is not b]
    forward, backward = ([pair for pair in pairs if pair[index].is_registered] for index in (0, 1))
    return forward or backward or pairs


def _match_items(items: list[_Item], source: Source | None) -> list[_Item]:
    """Return the items that `source` may lie in. Within one frame of reference, the referenced images decide."""
    if source is None or not source.frame_of_reference_uid:
        return items
    uids = source.instance_uid, source.series_uid, source.drawn_on
    matches = [item for item in items if item.frame_uid == source.frame_of_reference_uid]
    unnamed = [item for item in items if not item.frame_uid]
    for uid in uids:
        if referencing := [item for item in matches + unnamed if uid in item.referenced_uids]:
            return referencing
    return matches or unnamed


def _check_series(items: tuple[_Item, _Item], sources: tuple[Source | None, Source | None]) -> tuple[str, ...]:
    """Return a finding for each source that is, or was drawn on, another series than its item was computed for.

    The phases of a 4D-CT share one frame of reference, but not one deformation. The other series of an MR examination
    are exempt, because they are commonly moved together.
    """
    findings = []
    for item, source in zip(items, sources, strict=True):
        if not source or not item.referenced_uids or not (item.is_registered or source.modality == "CT"):
            continue
        is_image = source.modality not in (*CONTOUR_MODALITIES, "RTDOSE")
        uids = {source.instance_uid, source.series_uid} if is_image else {source.drawn_on} - {""}
        if uids and not uids & item.referenced_uids:
            findings.append(
                f"The deformable REG was computed for another series than that of the {source.modality}, perhaps "
                "another breathing phase; pass the REG of that series."
            )
    return tuple(findings)


def _make_selection_error(
    path: Path, number: int | None, pairs: list[tuple[_Item, _Item]], fixed: Source | None, moving: Source | None
) -> InputError:
    if pairs:
        items = {item.number: item for pair in pairs for item in pair if not item.is_registered}
        choices = [f"{path}#{index}  frame of reference {item.frame_uid or 'unnamed'}" for index, item in items.items()]
        return make_ambiguous_path_error(path, "more than one registration", choices)
    objects = " and ".join(f"the {source.modality} in {source.path}" for source in (moving, fixed) if source)
    subject = path if number is None else f"Item {number} of {path}"
    if not objects:
        return InputError(f"{subject} holds no registration between two frames of reference; pass another one.")
    return InputError(f"{subject} does not register the frame of reference of {objects}; pass the REG that does.")


def _parse_matrix(item: Dataset) -> np.ndarray:
    return np.array(item.FrameOfReferenceTransformationMatrix, float).reshape(4, 4) if item else np.eye(4)


def _list_matrices(item: Dataset) -> list[np.ndarray]:
    """Return a rigid item's matrices in the order in which they apply, or a deformable item's pre and post matrix."""
    if "MatrixRegistrationSequence" in item:
        return list(map(_parse_matrix, item.MatrixRegistrationSequence[0].MatrixSequence))
    keywords = "PreDeformationMatrixRegistrationSequence", "PostDeformationMatrixRegistrationSequence"
    return [_parse_matrix(get_first_item(item, keyword)) for keyword in keywords]


def _is_identity(item: Dataset) -> bool:
    has_grid = bool(get_first_item(item, "DeformableRegistrationGridSequence"))
    return not has_grid and all(np.allclose(matrix, np.eye(4), atol=1e-6) for matrix in _list_matrices(item))


def _read_item(item: Dataset, path: Path, is_little_endian: bool) -> StoredTransform:
    """Return the map from the registered frame to the source frame of `item`."""
    matrices = _list_matrices(item)
    for matrix in matrices:
        require_invertible(matrix, path)
    linear = StoredTransform(tuple(make_affine(matrix[:3, :3], matrix[:3, 3]) for matrix in matrices))
    if "MatrixRegistrationSequence" in item:
        return linear.invert()
    if not (grid_item := get_first_item(item, "DeformableRegistrationGridSequence")):
        return linear
    axes = np.array(grid_item.ImageOrientationPatient, float).reshape(2, 3).T
    columns = np.column_stack([axes, compute_normal(axes)]) * np.array(grid_item.GridResolution, float)
    origin = np.array(grid_item.ImagePositionPatient, float)
    grid = Grid(tuple(grid_item.GridDimensions)[::-1], make_affine(columns, origin))
    vectors = np.frombuffer(grid_item.VectorGridData, "<f4" if is_little_endian else ">f4").reshape(*grid.shape, 3)
    # source = post @ (pre @ x + vector(x)): a vector belongs to its node's position x before the pre matrix.
    pre, post = linear.steps
    unaligned = apply_affine(make_affine(np.linalg.inv(matrices[0][:3, :3])), vectors).astype(np.float32)
    return StoredTransform((*convert_displacements(unaligned, grid, path).steps, pre, post))
