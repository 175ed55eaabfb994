"""Parsing the command line, and turning errors into messages and exit codes."""

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import jaxtraj
from jaxtraj._base.errors import JaxtrajError, SelectionError
from jaxtraj._cli.common import ExitCode, Parser, complain

# The module of each command.
_MODULES = {
    "info": "info",
    "check": "check",
    "plot": "plot",
    "cache": "prepare",
    "index": "prepare",
    "convert": "prepare",
}
_EPILOG = """\
examples:
  jaxtraj info demo.h5
  jaxtraj info hf://datasets/lerobot/pusht
  jaxtraj check demo.h5
  jaxtraj plot demo.h5 --episode 3 -o episode.png
  jaxtraj cache build demo.h5
  jaxtraj convert demo.h5 curated --success-only

exit codes:
  0  done
  1  `check` found errors
  2  a wrong argument, a missing path or a missing extra
  3  the dataset cannot be read, or the cache or output cannot be written
"""


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Its encoding may lack a dataset's letters.
            stream.reconfigure(errors="backslashreplace")
    try:
        arguments = _parser(sys.argv[1:] if argv is None else argv).parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = _show_warning
            code = arguments.run(arguments)
        sys.stdout.flush()
        return int(code)
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would try to flush again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ExitCode.PIPE_CLOSED
    except (JaxtrajError, OSError, ValueError, ImportError) as error:
        complain("error", str(error))
        is_mistake = isinstance(error, SelectionError | FileNotFoundError | FileExistsError)
        is_failure = isinstance(error, JaxtrajError | OSError) and not is_mistake
        return ExitCode.FAILED if is_failure else ExitCode.MISTAKE


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = Parser(
        prog="jaxtraj", description="Look at robot demonstration datasets.", epilog=_EPILOG
    )
    parser.add_argument("--version", action="version", version=f"jaxtraj {jaxtraj.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    # Only the command that is named, since some import JAX or Matplotlib.
    is_named = bool(argv) and argv[0] in _MODULES
    for name in [_MODULES[argv[0]]] if is_named else dict.fromkeys(_MODULES.values()):
        importlib.import_module(f"jaxtraj._cli.{name}").register(commands)
    return parser


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    complain("warning", str(message))
