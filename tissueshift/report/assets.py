"""The style sheet and the script that every page embeds, and the policy that lets no other script run."""

import base64
import functools
import hashlib

from tissueshift.core import RESOURCES_DIRECTORY

ASSET_DIRECTORY = RESOURCES_DIRECTORY / "Report"
_SCRIPT_FILES = "sign_off.js", "geometry.js", "decoding.js", "slice_view.js", "viewer.js"  # each may use earlier ones


@functools.cache
def read_style() -> str:
    """Return the CSS of every page."""
    return (ASSET_DIRECTORY / "report.css").read_text(encoding="utf-8")


@functools.cache
def read_script() -> str:
    """Return the JavaScript of every page, as one module. It is the same for all results."""
    return "\n".join((ASSET_DIRECTORY / name).read_text(encoding="utf-8") for name in _SCRIPT_FILES)


def render_security_policy() -> str:
    """Return the `meta` element that forbids all network access, and any script other than that of `read_script`."""
    digest = base64.b64encode(hashlib.sha256(read_script().encode()).digest()).decode()
    policy = (
        f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'; "
        "form-action 'none'; base-uri 'none'"
    )
    return f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
