"""The record at each position of the stream. A seed keeps its order, so none of this changes."""

import math
import numbers
from collections.abc import Hashable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._base.digest import digest
from jaxtraj._base.errors import listing
from jaxtraj._base.permutation import Grid, halves, mix, permute, shuffled, stream_key
from jaxtraj._base.segments import Segments, expand, starts_of
from jaxtraj._episodes.meta import column_of, comparable, group
from jaxtraj._sampling.source import Source

# Divisible by 1 to 12, so that simple ratios are met exactly.
_CYCLE_UNIT = 55_440
_MAX_CYCLE_UNITS = 19
_SLOTS_OF_RAREST = 256


class Grouping(NamedTuple):
    """A source's episodes in groups, each with its share of the turns.

    Attributes:
        counts: The records of each episode.
        by_group: The episodes that have any, sorted by group.
        members: How many of those each group has.
        sizes: How many records each group has.
        turns: Whole numbers in the proportions of the groups' shares.
    """

    counts: np.ndarray
    by_group: np.ndarray
    members: np.ndarray
    sizes: np.ndarray
    turns: np.ndarray
    fingerprint: str

    @classmethod
    def of(cls, source: Source, balance: str | None, weights: Mapping | None) -> "Grouping":
        """Without `balance` there is one group."""
        counts = source._records.episodes.counts
        used = np.flatnonzero(counts)
        if balance is None:
            groups, turns = np.zeros_like(used), np.ones(1, np.int64)
        else:
            groups, turns = _balanced(source, used, balance, weights)
        sizes = np.bincount(groups, counts[used]).astype(np.int64)
        by_group = used[np.argsort(groups, kind="stable")]
        return cls(counts, by_group, np.bincount(groups), sizes, turns, digest(groups, turns))


class PlainOrder:
    """Each epoch is a permutation of all records."""

    fingerprint = None

    def __init__(self, size: int, seed: int, shuffle: bool) -> None:
        self._size = size
        self._shuffle = shuffle
        self._key = stream_key(seed, "shuffle")

    def at(self, start: int, stop: int) -> np.ndarray:
        epoch, first = divmod(start, self._size)
        epochs: Any = epoch
        within = np.arange(first, first + stop - start)
        if first + stop - start > self._size:
            later = within // self._size
            epochs, within = later + epoch, within - later * self._size
        return shuffled(within, self._size, mix(self._key, epochs)) if self._shuffle else within


class MixedOrder:
    """Groups take turns by a fixed cycle of slots; each runs through its own permutations.

    The cycle says, for any position, whose turn it is and how many turns that group has had.
    A group's slots are spread evenly but jittered: a regular pattern would give a host that
    takes every k-th position one group only.
    """

    def __init__(self, grouping: Grouping, seed: int, shuffle: bool) -> None:
        counts, by_group, _, sizes, slots, self.fingerprint = grouping
        self._shuffle = shuffle
        self._sizes = sizes
        self._slots = slots
        self._keys = mix(stream_key(seed, "groups"), np.arange(len(sizes)))

        owner, turn = np.repeat(np.arange(len(sizes)), slots), expand(0 * slots, slots)
        jitter = mix(stream_key(seed, "slots"), np.arange(len(owner))) >> np.uint64(40)
        times = (turn + (jitter / 2**24 if shuffle else 0.5)) / slots[owner]
        in_time = np.argsort(times, kind="stable")
        # Narrow numbers keep the arrays of one stretch of positions in the processor's cache.
        self._dtype: Any = np.uint32 if sizes.sum() < 2**31 else np.int64
        self._owner, self._turn = owner[in_time], turn[in_time].astype(self._dtype)
        # By slot rather than by group, so that a stretch of positions needs only slices.
        self._size = sizes.astype(self._dtype)[self._owner]
        self._first = starts_of(sizes).astype(self._dtype)[self._owner]
        self._grid = Grid.of(self._size)

        # With the episodes sorted by group, each group's records are consecutive.
        self._sorted = Segments(counts[by_group])
        self._to_record = starts_of(counts)[by_group] - starts_of(counts[by_group])

    def at(self, start: int, stop: int) -> np.ndarray:
        cycle, first = divmod(start, len(self._owner))
        last = first + stop - start
        if last > len(self._owner):
            boundary = (cycle + 1) * len(self._owner)
            return np.concatenate([self.at(start, boundary), self.at(boundary, stop)])

        here = slice(first, last)
        owner, size = self._owner[here], self._size[here]
        # Turns before this cycle are divided once per group, which keeps the rest small.
        past_epochs, past_turns = np.divmod(cycle * self._slots, self._sizes)
        within = past_turns.astype(self._dtype).take(owner)
        within += self._turn[here]
        epoch = within // size
        within -= epoch * size
        if self._shuffle:
            grid = Grid(*(field[here] for field in self._grid))
            within = permute(within, grid, self._epoch_keys(owner, past_epochs, epoch))
        within += self._first[here]
        records = within.astype(np.int64)
        records += self._to_record.take(self._sorted.find(records))
        return records

    def _epoch_keys(self, owner: np.ndarray, past: np.ndarray, epoch: np.ndarray) -> Any:
        """Most groups see one or two epochs in a stretch, so keys are computed by group."""
        epochs = np.arange(int(epoch.max()) + 1)
        if len(epochs) * len(self._keys) >= len(owner):
            return halves(mix(self._keys.take(owner), past.take(owner) + epoch))
        places = owner + epoch * len(self._keys)
        return [table.take(places) for table in halves(mix(self._keys, past + epochs[:, None]))]


def _balanced(
    source: Source, used: np.ndarray, balance: str, weights: Mapping | None
) -> tuple[np.ndarray, np.ndarray]:
    """The group of each of the `used` episodes, and each group's turns."""
    values = column_of(source.episodes.meta, balance)
    names, groups = group(values[number] for number in used.tolist())
    if names == [None]:
        raise ValueError(
            f"Cannot balance by {balance!r}: it is None for every episode. Balance by another "
            f"meta key, such as 'file', or set it with episodes.with_meta({balance}=[...])."
        )
    # A subset may lack some of the dataset's tasks, and still take the weights for all.
    possible = [*values, *source.episodes.tasks] if balance == "task" else values
    return groups, _slot_counts(_shares(names, possible, balance, weights))


def _shares(
    names: Sequence[Hashable], values: Sequence[Any], balance: str, weights: Mapping | None
) -> list[Fraction]:
    if weights is None:
        return [Fraction(1, len(names))] * len(names)
    if not isinstance(weights, Mapping):
        raise TypeError(f"`weights` maps each value of meta[{balance!r}] to a number.")
    given = {comparable(name): weight for name, weight in weights.items()}
    missing = [name for name in names if name not in given]
    present = set(map(comparable, values))
    unknown = [name for name in given if name not in present]
    if missing or unknown:
        raise ValueError(
            f"`weights` must name exactly the values of meta[{balance!r}]: {listing(names, 20)}. "
            f"Missing: {listing(missing)}. Unknown: {listing(unknown)}."
        )
    for name, weight in given.items():
        if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
            raise ValueError(f"The weight of {name!r} must be 0 or more, not {weight!r}.")
    exact = [Fraction(float(given[name])) for name in names]
    if not (total := sum(exact)):
        raise ValueError("`weights` are all zero for the groups that have records.")
    return [weight / total for weight in exact]


def _slot_counts(shares: list[Fraction]) -> np.ndarray:
    """Whole numbers of slots in nearly these proportions."""
    drawn = [share for share in shares if share]
    if len(set(drawn)) == 1:
        return np.array([bool(share) for share in shares]) * -(-_CYCLE_UNIT // len(drawn))
    units = min(math.ceil(_SLOTS_OF_RAREST / min(drawn) / _CYCLE_UNIT), _MAX_CYCLE_UNITS)
    slots = [round(share * units * _CYCLE_UNIT) for share in shares]
    if np.count_nonzero(slots) < len(drawn):
        raise ValueError(
            f"`weights` gives a group a share of {float(min(drawn)):.1e}, under the least that "
            "can be drawn, about one in a million. Raise it, or make it 0."
        )
    return np.array(slots, np.int64)
