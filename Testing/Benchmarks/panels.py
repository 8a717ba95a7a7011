"""The response times of the panels in desktop Slicer, which SLICER_EXECUTABLE names or PATH contains.

With the argument "navigation", it measures only how often the distances from a stylus tip are redrawn, and with
"points" only how soon the liver shows points that arrive at 10 Hz.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from simulated_4dct import write_clinical_case

ROOT = Path(__file__).resolve().parents[2]
SCRIPT_NAMES = {"navigation": "navigation_rate.py", "points": "point_rate.py"}


def main() -> None:
    if not (executable := os.environ.get("SLICER_EXECUTABLE") or shutil.which("Slicer")):
        sys.exit("Slicer is not on PATH; add it, or set SLICER_EXECUTABLE to its executable.")
    with tempfile.TemporaryDirectory() as directory:
        script_name = SCRIPT_NAMES[sys.argv[1]] if sys.argv[1:] else "timings.py"
        if not sys.argv[1:]:
            write_clinical_case(Path(directory))
        xvfb_argv = [] if os.environ.get("DISPLAY") else ["xvfb-run", "-a", "-s", "-screen 0 1400x900x24"]
        module_paths = [ROOT / name for name in ("BrainShift", "LiverResidual", "ContourMap")]
        slicer_argv = [executable, "--no-splash", "--disable-settings", "--additional-module-paths", *module_paths]
        script_argv = ["--python-script", ROOT / "Testing/Desktop" / script_name, "--", directory]
        subprocess.run([*xvfb_argv, *slicer_argv, *script_argv], check=True)


if __name__ == "__main__":
    main()
