"""What each leaf is taken to be: a camera, state, an action."""

import math
import re
from collections.abc import Mapping

import numpy as np

from jaxtraj._base.paths import root
from jaxtraj._columns.column import Column
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.selection import OBS_VIEWS

_SMALLEST_FRAME = 8
# Rates and forces jump at every contact, and are noisy at rest.
_RATES = re.compile(
    r"vel(ocit(y|ies))?(?![a-z])|speed|twist|accel|qacc|force|torque|effort|wrench|tactile", re.I
)


def is_camera(column: Column) -> bool:
    """Whether a step is a frame: `(H, W, channels)`, or a large `(H, W)`."""
    if column.dtype.kind not in "uif":
        return False
    if len(column.shape) == 2:
        return column.is_large and min(column.shape) >= 4 * _SMALLEST_FRAME
    shape = column.shape
    return len(shape) == 3 and shape[2] in (1, 3, 4) and min(shape[:2]) >= _SMALLEST_FRAME


def is_vector(column: Column) -> bool:
    """Whether a step is a few numbers."""
    is_numeric = column.dtype.kind in "buif" and column.row_bytes > 0
    return is_numeric and not column.is_large and not is_camera(column)


def as_matrix(values: np.ndarray) -> np.ndarray:
    """As float64 of shape `(steps, dimensions)`."""
    return values.reshape(len(values), math.prod(values.shape[1:])).astype(np.float64)


class Roles:
    """The paths of the leaves that each check looks at.

    Attributes:
        leaves: All that hold data of their own, so neither counters nor views of `obs`.
        content: What makes two episodes the same; indices and timestamps do not.
        state: The observations that change smoothly.
    """

    def __init__(self, leaves: Mapping[str, Leaf]) -> None:
        observed = {leaf.column for path, leaf in leaves.items() if root(path) == "obs"}
        self.leaves = {
            path: leaf
            for path, leaf in leaves.items()
            if not (leaf.role or (root(path) in OBS_VIEWS and leaf.column in observed))
        }
        columns = {p: leaf.column for p, leaf in self.leaves.items() if root(p) not in OBS_VIEWS}
        self.content = [p for p in columns if root(p) in ("obs", "action")] or list(columns)
        self.cameras = [path for path, column in columns.items() if is_camera(column)]
        vectors = [path for path, column in columns.items() if is_vector(column)]
        self.actions = [path for path in vectors if root(path) == "action"]
        self.observations = [path for path in vectors if root(path) == "obs"]
        self.state = [
            path
            for path in self.observations
            if columns[path].dtype.kind == "f" and not _RATES.search(path)
        ]


def rows_held(leaf: Leaf, number: int, length: int) -> int:
    """The episode's steps, and its terminal observation unless `trim` has cut the end off."""
    if leaf.has_terminal and leaf.final is not None:
        return length + int(leaf.final[number] == leaf.starts[number] + length)
    return length
