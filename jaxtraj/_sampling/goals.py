"""Goals: a leaf at a random later step of the episode.

First which steps there are to draw from, and then how far ahead each goal lies.
"""

import dataclasses
import functools
import hashlib
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxtraj._arrays.array import IndexedArray
from jaxtraj._arrays.views import JoinedArray
from jaxtraj._base.arguments import whole_number
from jaxtraj._base.errors import SelectionError
from jaxtraj._base.paths import as_patterns, find_clash, no_match, reroot, root, under
from jaxtraj._base.segments import starts_of
from jaxtraj._episodes.leaf import Leaf

MAX_OFFSET = 2**30  # Keeps t + offset within int32.
_QUANTILE_BITS = 16
_FIRST, _SECOND, _WORD = 0x21F0AAAD, 0x735A2D97, 0xFFFFFFFF


@dataclasses.dataclass(frozen=True)
class Future:
    """A goal for `goals=` of a source: a leaf or subtree at a random later step of the episode.

    The step is uniform from t + 1 to the episode's last observation, which is the terminal one if
    there is one. Where there is no later step, it is t. `record["steps_to"]` has the distance.

    Args:
        path: The leaf or subtree.
        max_steps: The goal is at most this many steps ahead.
        discount: Between 0 and 1. The distance k then has the chance
            `(1 - discount) * discount ** (k - 1)`, and one that is too far becomes the farthest.

    Examples:
        >>> goals = {"goal": jaxtraj.Future("obs", max_steps=20)}
        >>> record = jaxtraj.StepSource(episodes, goals=goals)[0]
        >>> record["goal"].shape, 1 <= int(record["steps_to"]["goal"]) <= 20
        ((42,), True)
    """

    __module__ = "jaxtraj"

    path: str
    _: dataclasses.KW_ONLY
    max_steps: int | None = None
    discount: float | None = None

    def __post_init__(self) -> None:
        plain: dict[str, Any] = {"path": as_patterns("path", [self.path])[0]}
        if self.max_steps is not None:
            plain["max_steps"] = whole_number("max_steps", self.max_steps, least=1)
        if self.discount is not None:
            if not (isinstance(self.discount, numbers.Real) and 0 < float(self.discount) < 1):
                raise ValueError(
                    f"`discount` must be above 0 and below 1, not {self.discount!r}. Leave it out "
                    "for a uniform draw."
                )
            plain["discount"] = float(self.discount)
        vars(self).update(plain)


@dataclasses.dataclass(frozen=True, eq=False)
class Goal:
    """A `Future` in one set of episodes. All its leaves come from one step.

    Attributes:
        leaves: By their path in a record.
        last_steps: The last step of each episode that all of them have.
    """

    future: Future
    leaves: Mapping[str, Leaf]
    last_steps: np.ndarray


def checked_goals(goals: Any, paths: list[str]) -> dict[str, Future]:
    """The `goals` argument, for episodes with these paths."""
    if goals is None:
        return {}
    if not (isinstance(goals, Mapping) and all(isinstance(g, Future) for g in goals.values())):
        raise TypeError(
            f"`goals` maps new keys to goals, as in {{'goal': jaxtraj.Future('obs')}}, not "
            f"{goals!r}."
        )
    for name, future in goals.items():
        if not (isinstance(name, str) and all(name.split("/"))):
            raise ValueError(f"`goals` has the key {name!r}. Use a name such as 'goal'.")
        if not any(under(path, future.path) for path in paths):
            raise no_match(f"goals[{name!r}]", future.path, paths)
    if goals and any(root(path) == "steps_to" for path in paths):
        raise SelectionError(
            "The data has a key named 'steps_to', where the distances to the goals would go. "
            "Rename or drop it with `select`."
        )
    taken = paths + [key for key in ("mask", "steps_to") if key not in map(root, paths)]
    clash = find_clash([*taken, *goals])
    if clash:
        name, other = clash if clash[0] in goals else clash[::-1]
        raise ValueError(
            f"The goal {name!r} has no place in a record, which has {other!r} already. Give it "
            "another name."
        )
    return dict(goals)


def goal_paths(goals: Mapping[str, Future], paths: list[str]) -> dict[str, str]:
    """For each leaf of these goals, by its path in a record, the leaf that it comes from."""
    return {
        name + path[len(future.path) :]: path
        for name, future in goals.items()
        for path in paths
        if under(path, future.path)
    }


def find_goal(name: str, future: Future, leaves: Mapping[str, Leaf], lengths: np.ndarray) -> Goal:
    paths = goal_paths({name: future}, list(leaves))
    own = {new: _with_last_observation(old, leaves, lengths) for new, old in paths.items()}
    # Absent and constant leaves have any step, so only the others say how far a goal can be.
    stepping = np.array([(leaf.real_widths() > 0) & bool(leaf.stride) for leaf in own.values()])
    terminals = np.array([leaf.terminals() for leaf in own.values()])
    has_terminal = stepping.any(axis=0) & (terminals | ~stepping).all(axis=0)
    for new, old in paths.items():
        present = leaves.get(f"present/{old}")
        if present and present.role == "present":
            own[f"present/{new}"] = present
    return Goal(future, own, lengths - 1 + has_terminal)


def _with_last_observation(path: str, leaves: Mapping[str, Leaf], lengths: np.ndarray) -> Leaf:
    """The leaf. As for `goal_obs`, a stored `next_obs` supplies a terminal observation it lacks."""
    leaf = leaves[path]
    following = leaves.get(reroot(path, "next_obs")) if root(path) == "obs" else None
    if following is None or not leaf.stride:
        return leaf
    if (following.column.row_shape, following.column.dtype) != (
        leaf.column.row_shape,
        leaf.column.dtype,
    ):
        return leaf
    supplied = ~leaf.terminals() & (following.real_widths() == leaf.real_widths())
    if not supplied.any():
        return leaf
    terminals = leaf.terminals() | supplied
    rows, starts = leaf.rows(lengths + terminals), starts_of(lengths + terminals)
    last_rows = leaf.column.rows + following.starts + (lengths - 1) * following.stride
    rows[(starts + lengths)[supplied]] = last_rows[supplied]
    column = IndexedArray(JoinedArray([leaf.column, following.column]), rows)
    return Leaf(column, starts, widths=leaf.widths, some_terminals=terminals)


# A seed keeps its draws, so nothing below may change. It is all 32-bit integer arithmetic, which
# NumPy and `jit` do alike on every machine. `xp` is `numpy` or `jax.numpy`.


def goal_key(name: str, seed: Any) -> Any:
    """Of shape `(1,)`, from the two uint32 of a seed. A goal's draws depend on no other goal."""
    named = np.frombuffer(hashlib.sha256(name.encode()).digest()[:4], "<u4")
    return _scramble(_scramble(named ^ seed[0]) ^ seed[1])


@functools.lru_cache(maxsize=256)
def host_key(name: str, seed: int) -> np.ndarray:
    return goal_key(name, seed_words(seed))


def seed_words(seed: int) -> np.ndarray:
    return np.array([seed % 2**32, seed >> 32], np.uint32)


def random_bits(key: Any, numbers: Any) -> Any:
    """A uint32 for each number, which is a record's or a position in the stream."""
    bits = _scramble(numbers.astype(np.uint32) ^ key)
    bits += key
    if numbers.dtype.itemsize > 4:
        bits += (numbers >> 32).astype(np.uint32)
    return _scramble(bits)


def quantiles_of(discount: float | None) -> np.ndarray | None:
    """Equally likely distances. A logarithm for each draw would round differently on a device."""
    if discount is None:
        return None
    chances = (np.arange(2**_QUANTILE_BITS) + 0.5) / 2**_QUANTILE_BITS
    return np.minimum(1 + np.log(chances) // np.log(discount), MAX_OFFSET).astype(np.int32)


def distances(xp: Any, bits: Any, room: Any, max_steps: int | None, quantiles: Any) -> Any:
    """Steps ahead as int32, where `room` steps follow t. Uniform without `quantiles`."""
    room = xp.minimum(room, min(max_steps or MAX_OFFSET, MAX_OFFSET)).astype(np.int32)
    if quantiles is not None:
        return xp.minimum(quantiles[bits >> 32 - _QUANTILE_BITS], room)
    return xp.minimum((bits % xp.maximum(room, 1).view(np.uint32)).view(np.int32) + 1, room)


def one_distance(key: int, number: int, room: int, max_steps: int | None, quantiles: Any) -> int:
    """`distances` of `random_bits` for one number, in Python's integers."""
    bits = _scramble_one((number & _WORD) ^ key)
    bits = _scramble_one((bits + key + (number >> 32)) & _WORD)
    room = min(room, max_steps or MAX_OFFSET, MAX_OFFSET)
    if quantiles is not None:
        return min(quantiles.item(bits >> 32 - _QUANTILE_BITS), room)
    return bits % room + 1 if room else 0


def _scramble(bits: Any) -> Any:
    bits = bits ^ bits >> 16
    bits *= _FIRST
    bits ^= bits >> 15
    bits *= _SECOND
    bits ^= bits >> 15
    return bits


def _scramble_one(bits: int) -> int:
    bits = (bits ^ bits >> 16) * _FIRST & _WORD
    bits = (bits ^ bits >> 15) * _SECOND & _WORD
    return bits ^ bits >> 15
