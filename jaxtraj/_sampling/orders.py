"""The record at each position of the stream. A seed keeps its order, so none of this changes.

No order is stored. Each computes the records of any run of positions from the seed alone, so a
resumed job, or another host, begins anywhere at no cost.
"""

import abc
import copy
import dataclasses
import math
import numbers
import sys
from collections.abc import Hashable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._base.arguments import seed_number, whole_number
from jaxtraj._base.digest import digest
from jaxtraj._base.errors import listing
from jaxtraj._base.permutation import MAX_SIZE, Grid, halves, mix, permute, shuffled, stream_key
from jaxtraj._base.segments import Segments, expand, starts_of
from jaxtraj._episodes.episodes import Episodes
from jaxtraj._episodes.meta import column_of, comparable, group
from jaxtraj._sampling.plan import SourcePlan
from jaxtraj._sampling.stretches import stretches_of

MAX_POOL = 1 << 20
# Positions are computed this many at a time, so that NumPy's cost per call does not count.
_SPAN = 1 << 15
# Divisible by 1 to 12, so that simple ratios are met exactly.
_CYCLE_UNIT = 55_440
_MAX_CYCLE_UNITS = 19
_SLOTS_OF_RAREST = 256


@dataclasses.dataclass(frozen=True)
class OrderOptions:
    """The arguments that `Sampler`, `batches` and `source.batched` share; see `Sampler`."""

    seed: int = 0
    shuffle: bool = True
    num_epochs: int | None = None
    balance: str | None = None
    weights: Mapping[Any, float] | None = None
    pool: int | None = None
    run: int | None = None

    @classmethod
    def checked(
        cls,
        seed: Any,
        shuffle: Any,
        num_epochs: Any,
        balance: Any,
        weights: Any,
        pool: Any,
        run: Any,
    ) -> "OrderOptions":
        """From the user's arguments."""
        seed = seed_number(seed)
        if num_epochs is not None:
            num_epochs = whole_number("num_epochs", num_epochs, least=1)
        if pool is not None:
            pool = whole_number("pool", pool, least=1)
            if pool > MAX_POOL:
                raise ValueError(
                    f"`pool` counts open episodes, and may be {MAX_POOL:,}, not {pool:,}."
                )
        if run is not None:
            run = min(whole_number("run", run, least=1), MAX_SIZE)
            if pool is None:
                raise ValueError(
                    "`run` needs `pool`, the number of stretches that are open at a time, as in "
                    f"pool=1024, run={run}."
                )
        if weights is not None and balance is None:
            raise ValueError("`weights` needs `balance`, the meta key whose values it weighs.")
        if isinstance(weights, Mapping):
            weights = dict(weights)  # Not every mapping pickles.
        return cls(seed, bool(shuffle), num_epochs, balance, weights, pool, run)


class Order(abc.ABC):
    """What all orders share. A subclass gives `compute`; others ask `between` or `at`.

    Attributes:
        records: How many make an epoch.
        length: The number of positions; `sys.maxsize` if it is endless.
        mixture: A digest of the groups, shares and pool, if there are any.
    """

    def __init__(self, records: int, options: OrderOptions, mixture: str | None = None) -> None:
        self.records = records
        self.options = options
        self.mixture = mixture
        self.length = sys.maxsize
        if options.num_epochs is not None:
            self.length = min(sys.maxsize, records * options.num_epochs)
        # The last two spans: threads that read ahead straddle a boundary now and then.
        self._recent: tuple[tuple[int, np.ndarray], ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_recent": ()}

    def __repr__(self) -> str:
        """Grain's checkpoints carry this, as the sampler's."""
        options = self.options
        text = (
            f"records={self.records}, seed={options.seed}, shuffle={options.shuffle}, "
            f"num_epochs={options.num_epochs}"
        )
        if options.balance is not None:
            text += f", balance={options.balance!r}, mixture={self.mixture!r}"
        if options.pool is not None:
            text += f", pool={options.pool}"
        if options.run is not None:
            text += f", run={options.run}"
        return f"Sampler({text})"

    @property
    def fingerprint(self) -> str:
        """Of the order alone, which `num_epochs` only cuts short. Stored states carry it."""
        return digest(self.records, self.options.seed, self.options.shuffle, self.mixture)

    @abc.abstractmethod
    def compute(self, start: int, stop: int) -> np.ndarray:
        """The record at each of these positions, as int64."""

    def at(self, position: int) -> int:
        return int(self._span(position - position % _SPAN)[position % _SPAN])

    def between(self, start: int, stop: int) -> np.ndarray:
        """The records of at least one position, all below `length`, in a fresh array."""
        first = start - start % _SPAN
        if stop - first <= _SPAN:
            return self._span(first)[start - first : stop - first].copy()
        firsts = range(first, stop, _SPAN)
        return np.concatenate([self._span(at)[max(start - at, 0) : stop - at] for at in firsts])

    def endless(self) -> "Order":
        """The same order, going on past its last epoch."""
        order = copy.copy(self)
        order.length = sys.maxsize
        return order

    def _span(self, first: int) -> np.ndarray:
        for position, indices in self._recent:
            if position == first:
                return indices
        indices = self.compute(first, min(first + _SPAN, self.length))
        self._recent = ((first, indices), *self._recent[:1])
        return indices


class Grouping(NamedTuple):
    """A source's episodes in groups, each with its share of the turns.

    Attributes:
        counts: The records of each episode, or with `run` of each stretch.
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
    def of(
        cls, plan: SourcePlan, balance: str | None, weights: Mapping | None, run: int | None = None
    ) -> "Grouping":
        """Without `balance` there is one group."""
        stretches = stretches_of(plan.records, run)
        counts = stretches.counts
        used = np.flatnonzero(counts)
        if balance is None:
            groups, turns = np.zeros_like(used), np.ones(1, np.int64)
        else:
            episodes = plan.records.episodes.search(stretches.starts[used])
            episodes, which = np.unique(episodes, return_inverse=True)
            groups, turns = _balanced(plan.episodes, episodes, balance, weights)
            groups = groups[which]
        sizes = np.bincount(groups, counts[used]).astype(np.int64)
        by_group = used[np.argsort(groups, kind="stable")]
        return cls(counts, by_group, np.bincount(groups), sizes, turns, digest(groups, turns))


class PlainOrder(Order):
    """Each epoch is a permutation of all records."""

    def __init__(self, records: int, options: OrderOptions) -> None:
        super().__init__(records, options)
        self._key = stream_key(options.seed, "shuffle")

    def compute(self, start: int, stop: int) -> np.ndarray:
        epoch, first = divmod(start, self.records)
        epochs: Any = epoch
        within = np.arange(first, first + stop - start)
        if first + stop - start > self.records:
            later = within // self.records
            epochs = later + epoch
            within = within - later * self.records
        if not self.options.shuffle:
            return within
        return shuffled(within, self.records, mix(self._key, epochs))


class MixedOrder(Order):
    """Groups take turns by a fixed cycle of slots; each runs through its own permutations.

    The cycle says, for any position, whose turn it is and how many turns that group has had.
    A group's slots are spread evenly but jittered: a regular pattern would give a host that
    takes every k-th position one group only.
    """

    def __init__(self, grouping: Grouping, options: OrderOptions) -> None:
        super().__init__(int(grouping.sizes.sum()), options, grouping.fingerprint)
        counts, by_group = grouping.counts, grouping.by_group
        sizes, slots = grouping.sizes, grouping.turns
        seed, shuffle = options.seed, options.shuffle
        self._sizes = sizes
        self._slots = slots
        self._keys = mix(stream_key(seed, "groups"), np.arange(len(sizes)))

        # Each slot's group, and which of that group's turns in the cycle it is.
        owner = np.repeat(np.arange(len(sizes)), slots)
        turn = expand(np.zeros_like(slots), slots)
        jitter = mix(stream_key(seed, "slots"), np.arange(len(owner))) >> np.uint64(40)
        times = (turn + (jitter / 2**24 if shuffle else 0.5)) / slots[owner]
        in_time = np.argsort(times, kind="stable")
        # Narrow numbers keep the arrays of one span of positions in the processor's cache.
        self._dtype: Any = np.uint32 if sizes.sum() < 2**31 else np.int64
        self._owner, self._turn = owner[in_time], turn[in_time].astype(self._dtype)
        # By slot rather than by group, so that a span of positions needs only slices.
        self._size = sizes.astype(self._dtype)[self._owner]
        self._first = starts_of(sizes).astype(self._dtype)[self._owner]
        self._grid = Grid.of(self._size)

        # With the episodes sorted by group, each group's records are consecutive.
        self._sorted = Segments(counts[by_group])
        self._to_record = starts_of(counts)[by_group] - starts_of(counts[by_group])

    def compute(self, start: int, stop: int) -> np.ndarray:
        cycle, first = divmod(start, len(self._owner))
        last = first + stop - start
        if last > len(self._owner):
            boundary = (cycle + 1) * len(self._owner)
            return np.concatenate([self.compute(start, boundary), self.compute(boundary, stop)])

        here = slice(first, last)
        owner, size = self._owner[here], self._size[here]
        # Turns before this cycle are divided once per group, which keeps the rest small.
        past_epochs, past_turns = np.divmod(cycle * self._slots, self._sizes)
        within = past_turns.astype(self._dtype).take(owner)
        within += self._turn[here]
        epoch = within // size
        within -= epoch * size
        if self.options.shuffle:
            grid = Grid(*(field[here] for field in self._grid))
            within = permute(within, grid, self._epoch_keys(owner, past_epochs, epoch))
        within += self._first[here]
        records = within.astype(np.int64)
        records += self._to_record.take(self._sorted.find(records))
        return records

    def _epoch_keys(self, owner: np.ndarray, past: np.ndarray, epoch: np.ndarray) -> Any:
        """Most groups see one or two epochs in a span, so keys are computed by group."""
        epochs = np.arange(int(epoch.max()) + 1)
        if len(epochs) * len(self._keys) >= len(owner):
            return halves(mix(self._keys.take(owner), past.take(owner) + epoch))
        places = owner + epoch * len(self._keys)
        return [table.take(places) for table in halves(mix(self._keys, past + epochs[:, None]))]


def _balanced(
    episodes: Episodes, used: np.ndarray, balance: str, weights: Mapping | None
) -> tuple[np.ndarray, np.ndarray]:
    """The group of each of the `used` episodes, and each group's turns."""
    values = column_of(episodes.meta, balance)
    names, groups = group(values[number] for number in used.tolist())
    if names == [None]:
        raise ValueError(
            f"Cannot balance by {balance!r}: it is None for every episode. Balance by another "
            f"meta key, such as 'file', or set it with episodes.with_meta({balance}=[...])."
        )
    # A subset may lack some of the dataset's tasks, and still take the weights for all.
    possible = [*values, *episodes.tasks] if balance == "task" else values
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
    total = sum(exact)
    if not total:
        raise ValueError("`weights` are all zero for the groups that have records.")
    return [weight / total for weight in exact]


def _slot_counts(shares: list[Fraction]) -> np.ndarray:
    """Whole numbers of slots in nearly these proportions.

    The cycle grows until the rarest group has enough slots for its share to be close, but no
    further than about a million, since it is held in memory.
    """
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
