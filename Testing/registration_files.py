"""DICOM registrations and doses with known content, written without the product's code."""

import numpy as np
from pydicom import dcmread, uid

from dicom_files import format_decimals, make_item, make_pixel_module, make_plane_attributes, save_dataset

FIXED_FRAME, MOVING_FRAME = "2.25.2", "2.25.3"


def make_matrix_item(matrix):
    values = [f"{value:.9f}" for value in np.ravel(matrix)]
    return make_item(FrameOfReferenceTransformationMatrixType="AFFINE", FrameOfReferenceTransformationMatrix=values)


def write_rigid_registration(path, matrices_by_frame, **attributes):
    """`matrices_by_frame` holds the matrices from each frame to `FIXED_FRAME`, in the order in which they apply."""
    items = [
        make_item(
            FrameOfReferenceUID=frame,
            MatrixRegistrationSequence=[make_item(MatrixSequence=list(map(make_matrix_item, matrices)))],
        )
        for frame, matrices in matrices_by_frame.items()
    ]
    save_dataset(path, uid.SpatialRegistrationStorage, Modality="REG", RegistrationSequence=items, **attributes)


def write_deformable_registration(path, vectors, grid, pre=None, post=None):
    """Write one item, from `FIXED_FRAME` to `MOVING_FRAME`, with `vectors` (k, j, i, 3) on the right-handed `grid`."""
    vector_grid = make_item(
        ImagePositionPatient=format_decimals(grid.origin),
        ImageOrientationPatient=format_decimals(grid.direction.T[:2]),
        GridDimensions=grid.size.tolist(),
        GridResolution=grid.spacing.tolist(),
        VectorGridData=vectors.astype("<f4").tobytes(),
    )
    item = make_item(SourceFrameOfReferenceUID=MOVING_FRAME, DeformableRegistrationGridSequence=[vector_grid])
    for prefix, matrix in (("Pre", pre), ("Post", post)):
        if matrix is not None:
            setattr(item, f"{prefix}DeformationMatrixRegistrationSequence", [make_matrix_item(matrix)])
    save_dataset(path, uid.DeformableSpatialRegistrationStorage, Modality="REG", DeformableRegistrationSequence=[item])


def write_dose(path, compute_dose, origin, axes, size, heights, bits=16, **attributes):
    """Write `compute_dose(points)` on frames of `size` (i, j), at `heights` mm from `origin` along their normal."""
    normal = np.cross(*axes.T) / np.linalg.norm(np.cross(*axes.T))
    plane = origin + np.moveaxis(np.indices(size[::-1])[::-1], 0, -1) @ axes.T
    values = np.array([compute_dose(plane + height * normal) for height in heights])
    scaling = f"{abs(values).max() / (2 ** (bits - 1) - 100):.8e}"
    plan = make_item(ReferencedSOPClassUID=uid.RTPlanStorage, ReferencedSOPInstanceUID="2.25.9")
    defaults = {
        "Modality": "RTDOSE",
        "FrameOfReferenceUID": MOVING_FRAME,
        "ImagePositionPatient": format_decimals(origin),
        "NumberOfFrames": len(values),
        "GridFrameOffsetVector": format_decimals(heights),
        "DoseGridScaling": scaling,
        "DoseUnits": "GY",
        "DoseType": "PHYSICAL",
        "DoseSummationType": "PLAN",
        "ReferencedRTPlanSequence": [plan],
        **make_plane_attributes(axes),
        **make_pixel_module(values / float(scaling), bits),
        "PixelRepresentation": int(values.min() < 0),
    }
    save_dataset(path, uid.RTDoseStorage, **defaults | attributes)


def read_dose_voxels(path):
    """Return the values (k, j, i) of an RTDOSE with relative offsets, and their positions (k, j, i, 3) in LPS mm."""
    dataset = dcmread(path)
    directions = np.reshape(dataset.ImageOrientationPatient, (2, 3)).astype(float)
    axes = directions.T * np.array(dataset.PixelSpacing, float)[::-1]
    plane = np.moveaxis(np.indices((dataset.Rows, dataset.Columns))[::-1], 0, -1) @ axes.T
    offsets = np.outer(np.array(dataset.GridFrameOffsetVector, float), np.cross(*directions))
    points = np.array(dataset.ImagePositionPatient, float) + plane + offsets[:, None, None]
    return dataset.pixel_array * float(dataset.DoseGridScaling), points
