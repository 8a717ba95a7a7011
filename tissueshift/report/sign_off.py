"""The block that a physicist fills in and signs, on paper or on screen."""

from html import escape

from tissueshift.report.elements import render_paragraph

# The levels of registration accuracy in AAPM TG-132 (Brock et al., 2017), paraphrased.
ACCURACY_LEVELS = (
    ("Aligned throughout", "The anatomy agrees within about 1 mm everywhere. Structures can be defined anywhere."),
    (
        "Aligned locally",
        "The anatomy around the region of interest is undistorted and agrees within about 1 mm. Structures can be "
        "defined in that region.",
    ),
    (
        "Usable, with a risk of deformation",
        "The anatomy differs, so the local alignment is imperfect. Use the registered image as additional "
        "information, and do not define a target from it alone.",
    ),
    ("For diagnosis only", "The alignment shows roughly where a lesion is, but is too poor to define it."),
    ("Not acceptable", "The anatomy could not be aligned. Do not use the registration."),
)


def render_sign_off(has_levels: bool = False, subject: str = "") -> str:
    """Return the sign-off section.

    Args:
        has_levels: whether it asks for TG-132's accuracy level, the intended use and the regions that were reviewed.
        subject: a sentence that says what is signed.
    """
    levels, labels = "", ["Comments"]
    if has_levels:
        labels = ["Intended use", "Regions and landmarks reviewed", *labels]
        options = "".join(
            f'<label><input type="radio" name="accuracy-level" value="{level}">'
            f"<b>{level}: {escape(title)}</b><span>{escape(meaning)}</span></label>"
            for level, (title, meaning) in enumerate(ACCURACY_LEVELS)
        )
        levels = f"<fieldset><legend>Accuracy level, after AAPM TG-132</legend>{options}</fieldset>"
    signers = ("Physicist", "Physician") if has_levels else ("Physicist",)
    signatures = "".join(
        _render_field(label, f"{signer}: {label}") for signer in signers for label in (signer, "Date", "Signature")
    )
    return (
        f'<section class="sign-off"><h2>Sign-off</h2>{subject and render_paragraph(subject)}{levels}'
        f"{''.join(_render_field(label, label) for label in labels)}"
        f'<div class="signatures">{signatures}</div>'
        '<p class="actions" hidden><button type="button" name="save">Save a copy with these entries</button> '
        '<button type="button" name="print">Print</button></p></section>'
    )


def _render_field(label: str, accessible_name: str) -> str:
    # Unlike a text area, an editable element grows with its text in print, and is saved with the page.
    return (
        f'<div class="field"><span>{label}</span>'
        f'<div contenteditable="plaintext-only" role="textbox" aria-label="{accessible_name}" spellcheck="false">'
        "</div></div>"
    )
