"""Reading the value of an initial transform, and finding the DICOM registrations that could serve as one."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import SimpleITK as sitk

from tissueshift.core.errors import InputError
from tissueshift.core.parameters import IDENTITY
from tissueshift.core.provenance import Source
from tissueshift.core.stored_transform import StoredTransform
from tissueshift.io import conversion
from tissueshift.io.dicom.registrations import find_registrations
from tissueshift.io.itk_transforms import convert_itk_transform
from tissueshift.io.paths import split_selector
from tissueshift.io.transforms import read_stored_transform

MAX_OFFERED_COUNT = 3


def is_identity_keyword(value: object) -> bool:
    """Return whether `value` is the word "identity", which the command line passes as a path."""
    return isinstance(value, str | Path) and str(value).lower() == IDENTITY


def read_initial_transform(
    value: object, name: str, fixed: Source | None, moving: Source | None
) -> StoredTransform | None:
    """Return the transform from the fixed image to the moving image, or None if `value` has the wrong type.

    Args:
        value: anything that `Kind.TRANSFORM` takes. A directory must hold one REG that joins the two images.
        name: identifies an in-memory `value` in errors.
        fixed, moving: the DICOM sources of the two images, which select and orient a REG.
    """
    if is_identity_keyword(value):
        return StoredTransform(())
    if isinstance(value, Path):
        return read_stored_transform(value, fixed, moving)
    if isinstance(value, sitk.Transform):
        return convert_itk_transform(value, name)
    return conversion.convert_transform(value, name)


def read_offered_transforms(paths: Iterable[Path], fixed: Source, moving: Source) -> tuple[StoredTransform, ...]:
    """Return the first registrations in the directories among `paths` that join two different frames of reference."""
    if fixed.frame_of_reference_uid == moving.frame_of_reference_uid:
        return ()
    directories = dict.fromkeys(filter(Path.is_dir, (split_selector(path)[0] for path in paths)))
    files = dict.fromkeys(file.resolve() for path in directories for file in find_registrations(path, fixed, moving))
    transforms = []
    for file in list(files)[:MAX_OFFERED_COUNT]:
        with suppress(InputError):  # the job does not depend on a file that was not asked for
            transforms.append(read_stored_transform(file, fixed, moving))
    return tuple(transforms)
