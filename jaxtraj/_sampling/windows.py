"""The arithmetic from an episode and a step to rows and masks, on NumPy or under `jit`."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._arrays.array import Array
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._sampling.goals import Goal, distances, quantiles_of
from jaxtraj._sampling.validity import Gaps

_MAX_KNOWN_MOVES = 1 << 17


@dataclasses.dataclass(frozen=True)
class Window:
    """Steps relative to t. A tuple gives a time axis; a single int gives none."""

    offsets: tuple[int, ...] | int
    pad: str = "edge"

    @property
    def steps(self) -> tuple[int, ...]:
        return self.offsets if isinstance(self.offsets, tuple) else (self.offsets,)


AT_T = Window(0)


class LeafRead(NamedTuple):
    """How one leaf is gathered. The numbers are places in `Addressing` and `Tables`."""

    path: str
    column: int
    address: int
    zero_outside: int | None  # The offsets whose padding becomes zero.


@dataclasses.dataclass(frozen=True)
class Addressing:
    """Which rows a record needs, apart from any array, so that `jit` can take it as a constant.

    Leaves that lie alike in their columns share one address, which is computed once.

    Attributes:
        offsets: The distinct offsets. A goal's name stands for the offset that it draws.
        addresses: Distinct `(starts, stride, offsets)`.
        reads: One for each leaf.
        masks: Each mask's key and offsets.
        goals: Each goal's name and `max_steps`.
    """

    offsets: tuple[tuple[int, ...] | int | str, ...]
    addresses: tuple[tuple[int, int, int], ...]
    reads: tuple[LeafRead, ...]
    masks: tuple[tuple[str, int], ...]
    goals: tuple[tuple[str, int | None], ...]


class Tables(NamedTuple):
    """The arrays that the arithmetic looks things up in.

    Attributes:
        last_steps: One entry for each episode, like each of `starts`.
        goals: For each goal, its own last steps, and its quantiles unless it is uniform.
        gaps: Set if some steps are not valid.
    """

    last_steps: Any
    starts: Sequence[Any]
    goals: Sequence[tuple[Any, Any]]
    gaps: Gaps | None


def make_addressing(
    leaves: Mapping[str, Leaf],
    lengths: np.ndarray,
    windows: Mapping[str, Window],
    masks: Mapping[str, Window],
    goals: Mapping[str, Goal],
    gaps: Gaps | None,
) -> tuple[Addressing, Tables, list[Array]]:
    """`leaves` has the goals' too. `windows` is by leaf path, and `masks` by the user's key."""
    drawn = {path: name for name, goal in goals.items() for path in goal.leaves}
    offsets: dict[Any, int] = {}
    starts: dict[bytes, int] = {}
    addresses: dict[tuple[int, int, int], int] = {}
    columns: dict[Array, int] = {}
    reads = []
    for path, leaf in leaves.items():
        window = windows.get(path, AT_T)
        steps = _number(offsets, drawn.get(path, window.offsets))
        table = _number(starts, leaf.starts.astype(np.int64).tobytes())
        address = _number(addresses, (table, leaf.stride, steps))
        zero_outside = steps if window.pad == "zero" else None
        reads.append(LeafRead(path, _number(columns, leaf.column), address, zero_outside))
    masked = tuple((key, _number(offsets, window.offsets)) for key, window in masks.items())
    limits = tuple((name, goal.future.max_steps) for name, goal in goals.items())
    addressing = Addressing(tuple(offsets), tuple(addresses), tuple(reads), masked, limits)
    tables = Tables(
        lengths - 1,
        [np.frombuffer(table, np.int64) for table in starts],
        [(goal.last_steps, quantiles_of(goal.future.discount)) for goal in goals.values()],
        gaps,
    )
    return addressing, tables, list(columns)


def _number(numbers: dict[Any, int], value: Any) -> int:
    """The value's place among the distinct ones, to which it is added if it is new."""
    return numbers.setdefault(value, len(numbers))


def locate(
    xp: Any, addressing: Addressing, tables: Tables, episode: Any, t: Any, bits: Sequence[Any]
) -> tuple[list, list, dict[str, Any]]:
    """Where the steps of these records lie. `xp` is `numpy` or `jax.numpy`.

    A step outside the episode is moved to its nearest end, so a window never leaves it. One that
    is not valid is moved towards t, to the nearest that is.

    Returns:
        The rows for each of `addressing.addresses`; which steps are real, for each of
        `addressing.offsets`; and the steps to each goal, drawn with its `bits`.
    """
    room = tables.last_steps[episode] - t
    steps_to = {
        name: distances(xp, own, last_steps[episode] - t, max_steps, quantiles)
        for (name, max_steps), (last_steps, quantiles), own in zip(
            addressing.goals, tables.goals, bits
        )
    }
    gaps = tables.gaps
    if gaps is not None:
        steps_to = {name: k + gaps.shift(episode, t, k) for name, k in steps_to.items()}
    moves: list[Any] = []
    real: list[Any] = []
    found: tuple[Any, Any]
    for offsets in addressing.offsets:
        if isinstance(offsets, str):
            found = steps_to[offsets], None
        else:
            known = _known_moves(offsets) if xp is np else None
            found = known.look_up(t, room) if known else _moves(xp, offsets, t, room)
            if gaps is not None:
                shift = gaps.shift(episode, t, found[0])
                found = found[0] + shift, found[1] & (shift == 0)
        moves.append(found[0])
        real.append(found[1])
    firsts = [starts[episode] for starts in tables.starts]
    rows = []
    for starts, stride, number in addressing.addresses:
        here = firsts[starts] + t if stride else firsts[starts]
        move = moves[number] if stride else xp.zeros_like(moves[number])
        rows.append(move + (here if move.ndim == 1 else here[:, None]))
    return rows, real, steps_to


def _moves(xp: Any, offsets: tuple[int, ...] | int, t: Any, room: Any) -> tuple[Any, Any]:
    """The offsets cut off at the episode's ends, and which were not. `room` steps follow t."""
    wanted = xp.asarray(offsets, t.dtype)
    if wanted.ndim:
        t, room = t[:, None], room[:, None]
    moves = xp.minimum(xp.maximum(wanted, -t), room)
    return moves, moves == wanted


class _KnownMoves:
    """`_moves` for every distance from the ends that matters.

    NumPy copies a short row several times quicker than it computes one.
    """

    def __init__(self, offsets: tuple[int, ...] | int, back: int, ahead: int) -> None:
        self._back, self._ahead = back, ahead
        t, room = np.divmod(np.arange((back + 1) * (ahead + 1)), ahead + 1)
        self._moves, self._real = _moves(np, offsets, t, room)

    def look_up(self, t: np.ndarray, room: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cases = t if self._back else room
        if self._back and self._ahead:
            cases = np.minimum(t, self._back) * (self._ahead + 1) + np.minimum(room, self._ahead)
        return self._moves.take(cases, 0, mode="clip"), self._real.take(cases, 0, mode="clip")


@functools.lru_cache(maxsize=64)
def _known_moves(offsets: tuple[int, ...] | int) -> _KnownMoves | None:
    steps = Window(offsets).steps
    back, ahead = max(0, -min(steps)), max(0, *steps)
    fits = (back + 1) * (ahead + 1) * len(steps) <= _MAX_KNOWN_MOVES
    return _KnownMoves(offsets, back, ahead) if fits else None
