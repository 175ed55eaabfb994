"""The arithmetic from an episode and a step to rows and masks, on NumPy or under `jit`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._columns.column import Column
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._sampling.draws import MAX_OFFSET, distances, quantiles_of
from jaxtraj._sampling.goals import Goal


@dataclasses.dataclass(frozen=True)
class Window:
    """Steps relative to t. A tuple gives a time axis; a single int gives none."""

    offsets: tuple[int, ...] | int
    pad: str = "edge"

    @property
    def steps(self) -> tuple[int, ...]:
        return self.offsets if isinstance(self.offsets, tuple) else (self.offsets,)


AT_T = Window(0)


class Read(NamedTuple):
    """How one leaf is gathered. The numbers are places in the lists of `Plan` and `Tables`."""

    path: str
    column: int
    address: int
    zero_outside: int | None  # The offsets whose padding becomes zero.


@dataclasses.dataclass(frozen=True)
class Plan:
    """The static side of a source. Leaves that lie alike share one address computation.

    Attributes:
        offsets: The distinct offsets. A goal's name stands for the offset that it draws.
        addresses: Distinct `(starts, stride, offsets)`.
        reads: One for each leaf.
        masks: Each mask's key and offsets.
        goals: Each goal's name and `max_steps`.
    """

    offsets: tuple[tuple[int, ...] | int | str, ...]
    addresses: tuple[tuple[int, int, int], ...]
    reads: tuple[Read, ...]
    masks: tuple[tuple[str, int], ...]
    goals: tuple[tuple[str, int | None], ...]


class Tables(NamedTuple):
    """The arrays that the arithmetic looks things up in.

    Attributes:
        last_steps: One entry for each episode, like each of `starts`.
        goals: For each goal, its own last steps, and its quantiles unless it is uniform.
    """

    last_steps: Any
    starts: Sequence[Any]
    goals: Sequence[tuple[Any, Any]]


def make_plan(
    leaves: Mapping[str, Leaf],
    lengths: np.ndarray,
    windows: Mapping[str, Window],
    masks: Mapping[str, Window],
    goals: Mapping[str, Goal],
) -> tuple[Plan, Tables, list[Column]]:
    """`leaves` has the goals' too. `windows` is by leaf path, and `masks` by the user's key."""
    drawn = {path: name for name, goal in goals.items() for path in goal.leaves}
    offsets: dict[Any, int] = {}
    starts: dict[bytes, int] = {}
    addresses: dict[tuple[int, int, int], int] = {}
    columns: dict[Column, int] = {}
    reads = []
    for path, leaf in leaves.items():
        window = windows.get(path, AT_T)
        steps = _number(offsets, drawn.get(path, window.offsets))
        address = _number(starts, leaf.starts.astype(np.int64).tobytes()), leaf.stride, steps
        zero = steps if window.pad == "zero" else None
        reads.append(Read(path, _number(columns, leaf.column), _number(addresses, address), zero))
    masked = tuple((key, _number(offsets, window.offsets)) for key, window in masks.items())
    limits = tuple((name, goal.future.max_steps) for name, goal in goals.items())
    plan = Plan(tuple(offsets), tuple(addresses), tuple(reads), masked, limits)
    # Narrow steps halve the memory that the arithmetic goes through.
    dtype = np.int32 if lengths.max() < MAX_OFFSET else np.int64
    tables = Tables(
        (lengths - 1).astype(dtype),
        [np.frombuffer(table, np.int64) for table in starts],
        [(g.last_steps.astype(dtype), quantiles_of(g.future.discount)) for g in goals.values()],
    )
    return plan, tables, list(columns)


def _number(numbers: dict[Any, int], value: Any) -> int:
    return numbers.setdefault(value, len(numbers))


def locate(
    xp: Any, plan: Plan, tables: Tables, episode: Any, t: Any, bits: Sequence[Any]
) -> tuple[list, list, dict[str, Any]]:
    """The rows for each of `plan.addresses`, what is real for each of `plan.offsets`, and the
    steps to each goal, drawn with its `bits`.

    A step outside the episode is moved to its nearest end, so a window never leaves it.
    `xp` is `numpy` or `jax.numpy`.
    """
    t, last = t.astype(tables.last_steps.dtype), tables.last_steps[episode]
    steps_to = {
        name: distances(xp, own, last_steps[episode] - t, max_steps, quantiles)
        for (name, max_steps), (last_steps, quantiles), own in zip(plan.goals, tables.goals, bits)
    }
    steps: list[Any] = []
    real: list[Any] = []
    for offsets in plan.offsets:
        if isinstance(offsets, str):
            steps.append(t + steps_to[offsets])
            real.append(None)
            continue
        if offsets == 0:
            steps.append(t)
            real.append(t >= 0)
            continue
        if isinstance(offsets, tuple):
            # Time first: NumPy is several times quicker when the long axis is innermost.
            wanted, reach = t + xp.asarray(offsets, t.dtype)[:, None], offsets
        else:
            wanted, reach = t + offsets, (offsets,)
        inside = xp.maximum(wanted, 0) if min(reach) < 0 else wanted
        steps.append(xp.minimum(inside, last) if max(reach) > 0 else inside)
        real.append((steps[-1] == wanted).T)
    firsts = [starts[episode] for starts in tables.starts]
    rows = [
        (firsts[starts] + (steps[offsets] if stride else 0 * steps[offsets])).T
        for starts, stride, offsets in plan.addresses
    ]
    return rows, real, steps_to
