"""What the commands print and return. Text from a dataset is always shown as text."""

import enum
import json
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._base.errors import counted as counted
from jaxtraj._base.errors import printable
from jaxtraj._base.errors import shortened as shortened
from jaxtraj._episodes.meta import plain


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
        print(
            "  ".join(f"{c:{side}{width}}" for c, side, width in zip(row, align, widths)).rstrip()
        )
