"""Names of structures, models and files: recognizing tumours, and resolving duplicates."""

import re
from collections.abc import Iterable
from itertools import chain, count

_TUMOUR = re.compile(
    r"tumou?r|lesion|metast|nodule|neoplas|carcinoma|(?<![a-z])(i?gtv|hcc|(mets?|mass)(?![a-z]))", re.IGNORECASE
)
_EXPANDED_TARGET = re.compile(r"(?<![a-z])i?[cpi]tv", re.IGNORECASE)
_SUBTRACTED_TARGET = re.compile(r"(?<=\w)\s*(-|minus)[\s_]*i?[gcpi]tv.*", re.IGNORECASE)  # TG-263's "Liver-GTV"


def normalize_structure_name(name: str) -> str:
    """Return `name` in lower case and without separators, so that "Kidney_L" equals "kidney (l)"."""
    return re.sub(r"[\s_.()]+|-(?=[^\W\d])", "", name.casefold())


def is_tumour_name(name: str) -> bool:
    """Return whether `name` denotes a tumour itself, such as "GTVp" or "liver_met_2", but not "PTV" or "Liver-GTV"."""
    return bool(_TUMOUR.search(_SUBTRACTED_TARGET.sub("", name)))


def is_target_name(name: str) -> bool:
    """Return whether `name` denotes a tumour or a radiotherapy target volume around one (CTV, ITV or PTV)."""
    return is_tumour_name(name) or bool(_EXPANDED_TARGET.search(_SUBTRACTED_TARGET.sub("", name)))


def make_unique_name(name: str, existing_names: Iterable[str]) -> str:
    """Return the first of `name`, "name (2)", "name (3)" and so on that is not in `existing_names`, ignoring case."""
    existing = set(map(str.casefold, existing_names))
    candidates = chain([name], (f"{name} ({number})" for number in count(2)))
    return next(candidate for candidate in candidates if candidate.casefold() not in existing)
