"""The entry point. Heavy libraries load only once the arguments are valid."""

import gc
import io
import os
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from tissueshift.core.errors import InputError
from tissueshift.core.parameters import IDENTITY
from tissueshift.io import configure_file_libraries
from tissueshift.runtime.signals import exit_on_signals

GC_THRESHOLD = 50_000
INTERRUPTED_STATUS = 128 + signal.SIGINT


def main(argv: Sequence[str] | None = None) -> int:
    """Return exit status 0 when a result was written, 2 for refused input, 130 after Ctrl+C, and otherwise 1."""
    try:
        with exit_on_signals():
            from tissueshift.cli.arguments import build_parser

            args = build_parser().parse_args(argv)
            args.start_time = time.perf_counter()
            args.argv = sys.argv[1:] if argv is None else list(argv)  # `train --processes` restarts itself with them
            _require_input_paths(args)
            configure_file_libraries()
            args.handler(args)
    except (InputError, OSError) as error:
        print(f"tissueshift: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except (KeyboardInterrupt, SystemExit) as error:
        if isinstance(error, SystemExit) and error.code != INTERRUPTED_STATUS:
            raise
        return INTERRUPTED_STATUS
    return 0


def run_command_line() -> None:
    """Run `main` as the whole process. Nearly all objects live until it ends, so garbage collection is deferred."""
    gc.set_threshold(GC_THRESHOLD)
    # On Windows, a redirected stream has a code page that lacks most letters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    status = main()
    signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED_STATUS))  # during the interpreter's shutdown
    gc.freeze()
    sys.exit(status)


def _require_input_paths(args: Namespace) -> None:
    """Refuse a mistyped path before the file libraries are loaded."""
    from tissueshift.io.paths import require_paths, split_selector

    for name, value in vars(args).items():
        if name in ("out", "cache") or (name == "initial_transform" and str(value).lower() == IDENTITY):
            continue
        if name == "roi" and value and not (value.suffix or value.parent.name or split_selector(value)[0].exists()):
            raise InputError(f"--roi takes a file, but '{value}' is none; pass a structure's name to --roi-structures.")
        require_paths(item for item in (value if isinstance(value, list) else [value]) if isinstance(item, Path))
