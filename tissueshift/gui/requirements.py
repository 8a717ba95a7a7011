"""Installs, with the user's consent, the packages that Slicer does not bundle."""

import importlib
import importlib.util
import subprocess

from slicer.i18n import tr as _

from tissueshift.core.errors import InputError


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def require_torch() -> None:
    """Install torch if it is missing and the user agrees, or else raise `InputError`."""
    if has_torch():
        return
    if not importlib.util.find_spec("PyTorchUtils"):
        raise InputError(_("PyTorch is missing; install the PyTorch extension in the Extensions Manager."))
    installer = importlib.import_module("PyTorchUtils").PyTorchUtilsLogic()
    if installer.installTorch(askConfirmation=True, torchVersionRequirement=">=2.2,<2.17") is None:
        raise InputError(_("PyTorch is needed; click again and agree to install it."))
    importlib.invalidate_caches()


def require_package(name: str, version_specifier: str) -> None:
    """Install the package `name` with pip if it is missing and the user agrees, or else raise `InputError`."""
    if importlib.util.find_spec(name):
        return
    try:
        importlib.import_module("slicer.packaging").pip_ensure(name + version_specifier, requester="TissueShift")
    except (RuntimeError, subprocess.CalledProcessError) as error:
        message = _("The Python package {name} is needed, and was not installed ({reason}).")
        raise InputError(message.format(name=name, reason=error)) from error
    importlib.invalidate_caches()
