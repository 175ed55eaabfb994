"""What each leaf is taken to be (a camera, state, an action), and which episodes are alike."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxtraj._arrays.array import Array
from jaxtraj._arrays.frames import MIN_SIDE, frames_in
from jaxtraj._arrays.views import fitted
from jaxtraj._base.paths import root
from jaxtraj._episodes.episodes import Episodes, leaves_of
from jaxtraj._episodes.kinds import ACTION_ALIASES, OBSERVATION_ALIASES, names_a_rate
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.meta import comparable
from jaxtraj._episodes.selection import OBS_VIEWS

# Half-open.
Stretch = tuple[int, int]
_PIECE_STEPS = 4096


def is_camera(path: str, column: Array) -> bool:
    """Whether a step is one frame that can be shown: grey, depth, labels, RGB or RGBA."""
    shape, frames = column.row_shape, frames_in(path, column.row_shape, column.dtype)
    if frames is None or column.dtype.kind not in "uif" or len(shape) > 3:
        return False
    # A small grid without channels, such as a tactile pad's, is better checked as a vector.
    is_shown = frames.channels in (1, 3, 4) if frames.channels else column.is_large
    return is_shown and min(shape[:2]) >= MIN_SIDE


def is_vector(path: str, column: Array) -> bool:
    """Whether a step is a few numbers."""
    is_numeric = column.dtype.kind in "buif" and column.row_bytes > 0
    return is_numeric and not column.is_large and not is_camera(path, column)


def as_matrix(values: np.ndarray) -> np.ndarray:
    """As float64 of shape `(steps, dimensions)`."""
    return values.reshape(len(values), math.prod(values.shape[1:])).astype(np.float64)


def stretches_of(flags: np.ndarray, least: int = 1, most: int | None = None) -> list[Stretch]:
    """The runs of True of `least` steps or more. Beyond `most`, the closest ones are joined."""
    if not flags.any():
        return []
    runs = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    starts, stops = runs[runs[:, 1] - runs[:, 0] >= least].T
    if most is not None and len(starts) > most:
        gaps = np.sort(np.argsort(stops[:-1] - starts[1:], kind="stable")[: most - 1])
        starts, stops = starts[[0, *(gaps + 1)]], stops[[*gaps, -1]]
    return list(zip(starts.tolist(), stops.tolist()))


class Roles:
    """The paths of the leaves that each check looks at.

    Attributes:
        leaves: All that hold data of their own, so neither counters nor views of `obs`.
        cameras: Under any name.
        colour: The cameras that are RGB or RGBA.
        actions, observations: The vectors under `action` and `obs`; where there are none, those
            under the other names that datasets give them.
        state: The observations that change smoothly. Rates and forces jump at every contact, and
            are noisy at rest.
        unknown: Float vectors under any other name.
        has_large: Whether any leaf has large rows, such as frames.
        content: What makes two episodes the same; indices and timestamps do not.
    """

    def __init__(self, leaves: Mapping[str, Leaf]) -> None:
        observed = {leaf.column for path, leaf in leaves.items() if root(path) == "obs"}
        self.leaves = {
            path: leaf
            for path, leaf in leaves.items()
            if not (leaf.role or (root(path) in OBS_VIEWS and leaf.column in observed))
        }
        self.has_large = any(leaf.column.is_large for leaf in self.leaves.values())
        columns = {p: leaf.column for p, leaf in self.leaves.items() if root(p) not in OBS_VIEWS}
        self.cameras = [path for path, column in columns.items() if is_camera(path, column)]
        self.colour = [path for path in self.cameras if columns[path].row_shape[2:] >= (3,)]
        vectors = [path for path, column in columns.items() if is_vector(path, column)]
        self.actions = _under(vectors, ["action"]) or _under(vectors, ACTION_ALIASES)
        self.observations = _under(vectors, ["obs"]) or _under(vectors, OBSERVATION_ALIASES)
        self.state = [
            path
            for path in self.observations
            if columns[path].dtype.kind == "f" and not names_a_rate(path)
        ]
        known = {*_under(columns, ["obs", "action"]), *self.actions, *self.observations}
        self.unknown = [
            path
            for path in vectors
            if path not in known
            and columns[path].dtype.kind == "f"
            and math.prod(columns[path].row_shape) > 1
        ]
        if known and not _under(columns, ["obs"]):
            known.update(self.cameras)
        self.content = [path for path in columns if path in known] or list(columns)


def matrix_pieces(
    roles: Roles, paths: Sequence[str], number: int, start: int, stop: int, overlap: int = 0
) -> Iterator[np.ndarray]:
    """These steps of some leaves side by side. Later pieces repeat `overlap` rows."""
    for first in range(start, stop, _PIECE_STEPS):
        steps = max(start, first - overlap), min(stop, first + _PIECE_STEPS)
        yield np.hstack([as_matrix(roles.leaves[path].read(number, *steps)) for path in paths])


def _under(paths: Iterable[str], roots: Sequence[str]) -> list[str]:
    return [path for path in paths if root(path) in roots]


def rows_held(leaf: Leaf, number: int, length: int) -> int:
    """The episode's steps, and its terminal observation unless `trim` has cut the end off."""
    has_terminal = leaf.has_terminal if leaf.some_terminals is None else leaf.some_terminals[number]
    if has_terminal and leaf.final is not None:
        return length + int(leaf.final[number] == leaf.starts[number] + length)
    return length


class RobotGroup(NamedTuple):
    """Episodes whose values can be compared with each other.

    Attributes:
        numbers: Their places in the whole.
        leaves: Those that they have, at their own widths.
        label: What a message about them all begins with.
    """

    numbers: np.ndarray
    leaves: dict[str, Leaf]
    label: str


def robots_of(episodes: Episodes) -> Iterator[RobotGroup]:
    """By dataset and by what is present. Anything but a padded mixture is one robot."""
    leaves = {path: leaf for path, leaf in leaves_of(episodes).items() if not leaf.role}
    if all(leaf.widths is None for leaf in leaves.values()):
        yield RobotGroup(np.arange(len(episodes)), leaves, "")
        return
    widths = np.stack([leaf.real_widths() for leaf in leaves.values()], axis=1)
    groups: dict[object, list[int]] = {}
    for number, entry in enumerate(episodes.meta):
        key = comparable(entry.get("dataset")), widths[number].tobytes()
        groups.setdefault(key, []).append(number)
    cut = functools.cache(fitted)  # `Roles` knows `next_obs` by its sharing a column.
    for numbers in map(np.array, groups.values()):
        own = {}
        for (path, leaf), width in zip(leaves.items(), widths[numbers[0]].tolist()):
            if width:
                column = leaf.column
                if width < leaf.full_width:
                    column = cut(column, (width,), column.dtype)
                own[path] = leaf.subset(numbers).replace(column=column, widths=None)
        first = episodes.meta[numbers[0]]
        name = first.get("dataset")
        part = f"the part with {first['name']!r}" if name is None else repr(name)
        yield RobotGroup(numbers, own, f"In {part}: ")
