"""The numbers that a view draws as lines, and what a padded mixture only fills in."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._base.errors import shortened
from jaxtraj._checks.roles import as_matrix
from jaxtraj._episodes.episodes import Episodes, leaves_of
from jaxtraj._episodes.leaf import Leaf

BLUE, GREEN, RED = "#2f6fba", "#1b9e77", "#d95f02"
LINE_COLOURS = (BLUE, RED, GREEN, "#8458b3", "#d4a017", "#d6549b", "#39a9c9", "#96704f")
OUTCOMES = {True: ("success", GREEN), False: ("failure", RED), None: ("outcome unknown", BLUE)}
MOST_DIMENSIONS = 32
# Matplotlib cannot lay out an axis much longer than this.
_LARGEST_VALUE = 1e30


@dataclasses.dataclass(frozen=True)
class Trace:
    """One dimension of a leaf."""

    path: str
    dimension: int
    label: str


def traces_of(episodes: Episodes, paths: Sequence[str], info: Mapping[str, Any]) -> list[Trace]:
    """Each dimension of these leaves that any episode has real data in. `info` may name them."""
    traces = []
    for path in paths:
        count = _real_counts(leaves_of(episodes)[path]).max()
        stem = path.partition("/")[2] or path
        names = _names(info, path, count) or [
            f"{stem}[{n}]" if count > 1 else stem for n in range(count)
        ]
        traces += [Trace(path, n, ending(name, 22)) for n, name in enumerate(names)]
    return traces


def in_panels(count: int) -> list[np.ndarray]:
    """`range(count)` in even groups, each with no more lines than there are colours."""
    return np.array_split(np.arange(count), math.ceil(count / len(LINE_COLOURS))) if count else []


def read_traces(
    episodes: Episodes, traces: Sequence[Trace], number: int, steps: np.ndarray
) -> np.ndarray:
    """Those steps of one episode, as `(steps, traces)`, with NaN for what it lacks."""
    values = {}
    for path in {trace.path for trace in traces}:
        leaf = leaves_of(episodes)[path]
        values[path] = drawable(as_matrix(read_steps(leaf, number, steps)))
        values[path][:, _real_counts(leaf)[number] :] = np.nan
    return np.stack([values[trace.path][:, trace.dimension] for trace in traces], axis=1)


def read_steps(leaf: Leaf, number: int, steps: np.ndarray) -> np.ndarray:
    return leaf.column.take(leaf.starts[number] + steps * leaf.stride)


def _real_counts(leaf: Leaf) -> np.ndarray:
    """For each episode, how many numbers of a step are real rather than a mixture's padding."""
    shape = leaf.column.row_shape
    return leaf.real_widths() * (1 if len(shape) == 1 else math.prod(shape))


def drawable(values: np.ndarray) -> np.ndarray:
    """As float64, with NaN for what cannot be drawn."""
    values = values.astype(np.float64)
    return np.where(np.abs(values) < _LARGEST_VALUE, values, np.nan)


def spread(count: int, most: int) -> np.ndarray:
    """At most so many of `range(count)`, evenly, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def _names(info: Mapping[str, Any], path: str, count: int) -> list[str] | None:
    """What the dataset calls each dimension."""
    names: Any = info
    for key in ("names", path):
        names = names.get(key) if isinstance(names, dict) else None
    if isinstance(names, dict) and len(names) == 1:
        [names] = names.values()
    return list(map(str, names)) if isinstance(names, list) and len(names) == count else None


def ending(text: str, most: int) -> str:
    """Shortened from the front, since a path's last part says the most."""
    return shortened(text if len(text) <= most else "..." + text[3 - most :], 2 * most)
