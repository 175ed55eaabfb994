"""What the commands share: `load`'s arguments as options, exit codes and printing.

Text from a dataset is always shown as text.
"""

import argparse
import contextlib
import datetime
import enum
import json
import math
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, get_args

import numpy as np

from jaxtraj._base.arguments import Align, OnLoadError
from jaxtraj._base.errors import printable
from jaxtraj._episodes.episodes import Episodes
from jaxtraj._episodes.meta import comparable, plain
from jaxtraj._load.load import open_dataset


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(
            formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **options
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)}\nSee `{self.prog} --help`.\n")


def add_command(commands: Any, name: str, summary: str, *examples: str) -> argparse.ArgumentParser:
    epilog = "examples:\n" + "".join(f"  jaxtraj {example}\n" for example in examples)
    description = summary[0].upper() + summary[1:] + "."
    return commands.add_parser(name, help=summary, description=description, epilog=epilog)


def add_dataset(parser: argparse.ArgumentParser, on_error: str = "raise") -> None:
    parser.usage = "%(prog)s PATH [PATH ...] [options]"
    parser.add_argument(
        "path", nargs="+", metavar="PATH", help="a file, a folder, a glob, a zip or a URL"
    )
    add = parser.add_argument_group("what to load, as for jaxtraj.load").add_argument

    def add_list(name: str, metavar: str, help: str, parse: Any = str) -> None:
        add(name, nargs="+", action="extend", default=[], metavar=metavar, help=help, type=parse)

    add_list(
        "--rename", "NEW=OLD", "such as action=cmd; the other options see the new paths", _pair
    )
    add_list("--keys", "KEY", "slash paths to load; '*' is the default selection")
    add_list("--exclude", "KEY", "slash paths to leave out")
    add("--edits", metavar="FILE", help="a JSON Lines file of what to drop, keep and relabel")
    add("--split", metavar="NAME", help="a subset that the dataset names")
    add("--success-only", action="store_true", help="only the successful episodes")
    add_list("--where", "KEY=VALUE", "only episodes with these meta values", _setting)
    add("--limit", type=int, metavar="N", help="at most this many episodes")
    add(
        "--align",
        choices=get_args(Align),
        help="how to pair observations with actions, where there are as many of each",
    )
    add_list("--dtypes", "KEY=DTYPE", "such as obs/state=float32", _dtype)
    add_list("--resize", "KEY=HxW", "such as obs/image=96x128; add ,pad to keep the aspect", _size)
    add(
        "--on-error",
        choices=get_args(OnLoadError),
        default=on_error,
        help="for unreadable files and episodes (default: %(default)s)",
    )
    add("--format", metavar="NAME", help="where a folder holds several")
    add_list("--options", "NAME=VALUE", "for the format, such as bgr=true", _setting)
    add("--stream", action="store_true", help="download, scan and open nothing large beforehand")
    add_list("--storage-options", "NAME=VALUE", "for a URL, such as anon=true", _secret_setting)


def load_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    def where(meta: Mapping[str, Any]) -> bool:
        return all(_has(meta, key, value) for key, value in arguments.where)

    plain: tuple[str, ...] = (
        "path",
        "exclude",
        "edits",
        "split",
        "success_only",
        "limit",
        "align",
        "on_error",
        "format",
        "stream",
    )
    return {name: getattr(arguments, name) for name in plain} | {
        "keys": arguments.keys or None,
        "where": where if arguments.where else None,
        "rename": dict(arguments.rename),
        "dtypes": dict(arguments.dtypes),
        "resize": dict(arguments.resize),
        "options": dict(arguments.options),
        "storage_options": dict(arguments.storage_options),
    }


def open_episodes(arguments: argparse.Namespace) -> Episodes:
    """The episodes with nothing read yet, after a warning if some were skipped."""
    return open_dataset(**load_arguments(arguments), cache="none").finish()


def _has(meta: Mapping[str, Any], key: str, wanted: Any) -> bool:
    value = meta.get(key)
    if key == "splits":
        return str(wanted) in meta["splits"]
    if isinstance(value, datetime.date | np.datetime64):
        with contextlib.suppress(ValueError):
            wanted = np.datetime64(str(wanted))
        return comparable(value) == comparable(wanted)
    # The command line cannot tell the number 7 from the text "7".
    return comparable(value) in (comparable(wanted), json.dumps(wanted))


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}. PATH comes first")
    return key, value


def _secret_setting(text: str) -> tuple[str, Any]:
    if "=" not in text[1:]:
        raise argparse.ArgumentTypeError("expected NAME=VALUE. PATH comes first")
    return _setting(text)


def _setting(text: str) -> tuple[str, Any]:
    key, value = _pair(text)
    try:
        return key, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return key, value


def _dtype(text: str) -> tuple[str, np.dtype]:
    key, name = _pair(text)
    try:
        return key, np.dtype(name)
    except (TypeError, ValueError, SyntaxError):
        raise argparse.ArgumentTypeError(f"{name!r} is not a dtype such as float32") from None


def _size(text: str) -> tuple[str, tuple[Any, ...]]:
    key, size = _pair(text)
    match = re.fullmatch(r"([0-9]+)x([0-9]+)((?:,pad)?(?:,nearest|,bilinear)?)", size)
    if not match:
        raise argparse.ArgumentTypeError(f"{size!r} is not a size such as 96x128 or 96x128,pad")
    return key, (int(match[1]), int(match[2]), *match[3].split(",")[1:])


class ExitCode(enum.IntEnum):
    DONE = 0
    FOUND_ERRORS = 1
    MISTAKE = 2
    FAILED = 3
    INTERRUPTED = 130
    PIPE_CLOSED = 141


def complain(level: str, message: str) -> None:
    lines = map(printable, message.split("\n"))
    print(f"jaxtraj: {level}: " + "\n".join(lines), file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(_strict(value), indent=2, allow_nan=False))


def _strict(value: Any) -> Any:
    """With only what JSON has: NaN and infinities become null, and other objects text."""
    if isinstance(value, np.ndarray) and value.ndim:
        value = list(value)  # `tolist` would make integers of nanoseconds.
    elif isinstance(value, np.ndarray | np.generic):
        value = plain(np.asarray(value)[()])
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)


def print_table(rows: Sequence[Sequence[object]], align: str) -> None:
    """`align` has `<` or `>` for each column."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        padded = [f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths)]
        print("  ".join(padded).rstrip())
