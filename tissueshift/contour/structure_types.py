"""Classifying structures as targets or organs, from their interpreted type, terminology, name and volume."""

import re

from tissueshift.core.names import is_target_name, normalize_structure_name
from tissueshift.core.segmentation import Segment

MAX_UNNAMED_TARGET_ML = 100

# Values of RTROIInterpretedType. Any other value, such as NONE or UNDEFINED, is ignored.
_TARGET_TYPES = {"GTV", "CTV", "ITV", "PTV"}
_NON_TARGET_TYPES = {
    "ORGAN", "OAR", "AVOIDANCE", "EXTERNAL", "CAVITY", "BOLUS", "SUPPORT", "FIXATION", "MARKER", "REGISTRATION",
    "ISOCENTER", "CONTRAST_AGENT", "CONTROL", "DOSE_REGION", "DOSE_MEASUREMENT", "TREATED_VOLUME", "IRRAD_VOLUME",
    "BRACHY_CHANNEL", "BRACHY_ACCESSORY", "BRACHY_SRC_APP", "BRACHY_CHNL_SHLD", "DEVICE",
}  # fmt: skip

_HOLLOW_ORGAN = re.compile(r"lung|stomach|bowel|colon|duoden|intestin|rectum|bladder|sophag|heart", re.IGNORECASE)
_TRAINED_ORGAN = re.compile(r"(l|r|lt|rt|left|right)?(liver|spleen|kidneys?)(l|r|lt|rt|left|right)?")
_OTHER_ORGAN = re.compile(
    r"(spinal)?(cord|canal)|myelon|aorta|ivc|(portal|hepatic)?(veins?|vessels?)|ribs?|chestwall|skin|body|external"
)


def is_trained_organ(name: str) -> bool:
    """Return whether `name` is the liver, the spleen or a kidney, the organs in the networks' Dice loss."""
    return bool(_TRAINED_ORGAN.fullmatch(normalize_structure_name(name)))


def is_hollow_organ(name: str) -> bool:
    """Return whether `name` is an organ that fills and empties, so that its volume is not constant."""
    return bool(_HOLLOW_ORGAN.search(name))


def is_known_organ(name: str) -> bool:
    """Return whether `name` is a trained or a hollow organ."""
    return is_hollow_organ(name) or is_trained_organ(name)


def is_target(segment: Segment) -> bool:
    """Return whether `segment` is a treatment target.

    The interpreted type decides or, without one, the terminology's type and the name. A label map has no names, so
    any small structure that is not named as an organ also counts as a target.
    """
    if segment.points is not None or segment.interpreted_type in _NON_TARGET_TYPES:
        return False
    if is_named_target(segment):
        return True
    names = segment.name, _get_coded_type(segment)
    return segment.volume_ml <= MAX_UNNAMED_TARGET_ML and not any(map(is_known_organ, names))


def is_treated(segment: Segment) -> bool:
    """Return whether `segment` may be a target. Some planning systems type every ROI as ORGAN, so names count too."""
    return is_target(segment) or is_target_name(segment.name)


def is_named_target(segment: Segment) -> bool:
    """Return whether the interpreted type, the terminology or the name of `segment` is that of a target."""
    names = segment.name, _get_coded_type(segment)
    return segment.interpreted_type in _TARGET_TYPES or any(map(is_target_name, names))


def is_organ(segment: Segment) -> bool:
    """Return whether the interpreted type, the terminology or the name of `segment` rules out a target."""
    names = segment.name, _get_coded_type(segment)
    is_named_organ = any(
        is_known_organ(name) or _OTHER_ORGAN.fullmatch(normalize_structure_name(name)) for name in names
    )
    return (is_named_organ or segment.interpreted_type in _NON_TARGET_TYPES) and not is_named_target(segment)


def _get_coded_type(segment: Segment) -> str:
    return "".join(segment.terminology.split("~")[2:3]).rpartition("^")[2]
