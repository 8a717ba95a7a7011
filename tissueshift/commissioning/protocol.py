"""The commissioning cases. The first two have the shifts and rotations of TG-132's basic phantom."""

from functools import partial

from tissueshift.commissioning.breathing_case import GATE, MARGINS_MM, PHASE_PERCENTS, measure_breathing_case
from tissueshift.commissioning.cases import Case
from tissueshift.commissioning.deformations import PhantomPose, create_breathing_pose, undo_organ_changes
from tissueshift.commissioning.pair_cases import measure_deformable_case, measure_rigid_case
from tissueshift.commissioning.phantoms import build_geometric_phantom, build_torso_phantom
from tissueshift.commissioning.scans import PhantomScan


def list_cases() -> list[Case]:
    """Return the cases in the order in which they run."""
    return [*_list_geometric_cases(), *_list_torso_cases()]


def _list_geometric_cases() -> list[Case]:
    create_scan = partial(PhantomScan, phantom=build_geometric_phantom(), extent_mm=(210, 180, 180))
    reference = create_scan("CT", modality="CT", spacing_mm=(1, 1, 2))
    shifted = create_scan("CT_shifted", modality="CT", spacing_mm=(1, 1, 2), pose=PhantomPose((10, -5, -15)))
    rotated = create_scan(
        "MR_rotated", modality="MR", spacing_mm=(1.5, 1.5, 3), pose=PhantomPose((5, -15, -20), (-5, 8, 10))
    )
    feet_first = create_scan(
        "CT_FFS",
        modality="CT",
        spacing_mm=(0.8, 0.8, 3),
        pose=PhantomPose((-7.3, -142.6, 411.2), (2, -3, 4)),
        patient_position="FFS",
        centre_mm=(0, -150, 400),
    )
    prone_ct = create_scan(
        "CT_HFP",
        modality="CT",
        spacing_mm=(1.4, 1.4, 1.25),
        pose=PhantomPose((4.4, 8.7, -6.1), (3, 0, -4)),
        patient_position="HFP",
    )
    prone_mr = create_scan(
        "MR_FFP",
        modality="MR",
        spacing_mm=(1.2, 1.2, 4),
        pose=PhantomPose((52.5, -31.8, -95.4), (0, 5, 3)),
        patient_position="FFP",
        centre_mm=(60, -40, -100),
    )
    description = "The geometric phantom is {}."
    return [
        Case(name, title, description.format(change), [fixed], moving, measure_rigid_case)
        for name, title, change, fixed, moving in (
            ("translation", "Translation, CT to CT", "shifted", reference, shifted),
            ("rotation", "Translation and rotation, MR to CT", "shifted and rotated", reference, rotated),
            ("feet-first", "Feet first, CT to CT", "scanned head first and feet first", feet_first, reference),
            ("prone", "Prone, MR to CT", "scanned prone, feet first and head first", prone_ct, prone_mr),
        )
    ]


def _list_torso_cases() -> list[Case]:
    torso = build_torso_phantom()
    create_ct = partial(PhantomScan, phantom=torso, modality="CT", spacing_mm=(2, 2, 2.5), extent_mm=(344, 240, 250))
    reference = create_ct("CT")
    mr = PhantomScan("MR", torso, "MR", (1.75, 1.75, 3), (350, 252, 240), PhantomPose((3, -5, -12), (2, -1, 3)))
    deformed = create_ct("CT_deformed", pose=PhantomPose((-3, 4, 6), (0, 2, 0), [undo_organ_changes]))
    phases = [create_ct(f"4DCT/{percent:02}%", pose=create_breathing_pose(percent)) for percent in PHASE_PERCENTS]
    return [
        Case(
            "anatomy",
            "Rigid anatomy, MR to CT",
            "The torso is shifted and rotated.",
            [reference],
            mr,
            measure_rigid_case,
        ),
        Case(
            "deformation",
            "Deformation and dose, CT to CT",
            "The torso's stomach has filled, and its liver, left kidney and abdominal wall have moved by 7 to 9 mm.",
            [deformed],
            reference,
            measure_deformable_case,
        ),
        Case(
            "breathing",
            "Breathing, MR to 4D-CT",
            f"The torso has the same deformation, and breathes. The gating window is {GATE}%, and the target's margins "
            f"are {', '.join(f'{margin:g}' for margin in MARGINS_MM)} mm (LR, AP, SI). "
            "The stomach does grow by over 20%, so the job should ask for a review of it.",
            phases,
            mr,
            measure_breathing_case,
        ),
    ]
