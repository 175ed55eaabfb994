"""The record at each position of the stream. A seed keeps its order, so none of this changes.

No order is stored. Each computes the records of any run of positions from the seed alone, so a
resumed job, or another host, begins anywhere at no cost.
"""

import abc
import copy
import dataclasses
import sys
from typing import Any, Self

import numpy as np

from jaxtraj._base.arguments import seed_number, whole_number
from jaxtraj._base.digest import digest
from jaxtraj._base.permutation import MAX_SIZE, Grid, halves, mix, permute, shuffled, stream_key
from jaxtraj._base.segments import expand, starts_of
from jaxtraj._sampling.grouping import Grouping
from jaxtraj._sampling.plan import SourcePlan
from jaxtraj._sampling.shares import Shares, ShareSchedule, checked_weights

MAX_POOL = 1 << 20
# Positions are computed this many at a time, so that NumPy's cost per call does not count.
_SPAN = 1 << 15


@dataclasses.dataclass(frozen=True)
class OrderOptions:
    """The arguments that `Sampler`, `batches` and `source.batched` share; see `Sampler`."""

    seed: int = 0
    shuffle: bool = True
    num_epochs: int | None = None
    balance: str | None = None
    weights: list[tuple[int, Shares]] | None = None
    pool: int | None = None
    run: int | None = None
    step_weights: str | None = None

    @classmethod
    def checked(
        cls,
        seed: Any = 0,
        shuffle: Any = True,
        num_epochs: Any = None,
        balance: Any = None,
        weights: Any = None,
        pool: Any = None,
        run: Any = None,
        step_weights: Any = None,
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
        if weights is not None:
            if balance is None:
                raise ValueError(
                    "`weights` needs `balance`, the meta key or leaf whose values it weighs. For "
                    "a weight for each step, use `step_weights`."
                )
            weights = checked_weights(weights)
        if not isinstance(step_weights, str | None):
            raise TypeError(
                "`step_weights` is the path of a leaf of numbers. Make one with `episodes.derive`."
            )
        return cls(seed, bool(shuffle), num_epochs, balance, weights, pool, run, step_weights)

    @property
    def is_grouped(self) -> bool:
        return (self.balance, self.step_weights, self.pool) != (None, None, None)

    def grouping(self, plan: SourcePlan, schedule: ShareSchedule | None = None) -> Grouping:
        """A `schedule` takes the place of `weights`."""
        return Grouping.of(
            plan, self.balance, schedule or self.weights, self.run, self.step_weights
        )


class Order(abc.ABC):
    """What all orders share. A subclass gives `compute`; others ask `between` or `at`.

    Attributes:
        records: How many make an epoch.
        length: The number of positions; `sys.maxsize` if it is endless.
        mixture: A digest of the groups, shares, step weights and pool, if there are any.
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
            text += f", balance={options.balance!r}"
        if options.step_weights is not None:
            text += f", step_weights={options.step_weights!r}"
        if options.balance is not None or options.step_weights is not None:
            text += f", mixture={self.mixture!r}"
        if options.pool is not None:
            text += f", pool={options.pool}"
        if options.run is not None:
            text += f", run={options.run}"
        return f"Sampler({text})"

    def fingerprint(self, position: int = sys.maxsize) -> str:
        """Of the order up to there, which `num_epochs` only cuts short. Stored states carry it."""
        mixture = self._mixture_before(position)
        return digest(self.records, self.options.seed, self.options.shuffle, mixture)

    def _mixture_before(self, position: int) -> str | None:
        return self.mixture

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


class Stage(abc.ABC):
    """A grouped order while one set of shares holds. Its positions count from its beginning.

    Args:
        turns: Each group's share.
        past: From `past_after` of the stage before, or `None` for the first.
    """

    def __init__(
        self, grouping: Grouping, options: OrderOptions, turns: np.ndarray, past: Any
    ) -> None:
        self._grouping, self._shuffle = grouping, options.shuffle
        self._points_key = stream_key(options.seed, "points")

    @abc.abstractmethod
    def compute(self, start: int, stop: int) -> np.ndarray:
        """The record at each of these positions, as int64."""

    @abc.abstractmethod
    def past_after(self, length: int) -> Any:
        """How far each group is through its permutations, after so many positions."""


class GroupedOrder(Order):
    """Groups take turns, stage after stage, and each goes on through its own permutations.

    A stage depends on those before it alone, so a run may be resumed with other later ones.
    """

    _stage_type: type[Stage]

    def __init__(self, grouping: Grouping, options: OrderOptions) -> None:
        self.grouping = grouping
        self._mixtures: dict[int, str] = {}
        self._stages: tuple[tuple[int, Stage], ...] = ()  # The last two, as for the spans.
        super().__init__(grouping.total, options)
        self.mixture = self._mixture_before(sys.maxsize)
        self._pasts: list[Any] = [None]
        for number, length in enumerate(np.diff(grouping.schedule.firsts).tolist()):
            self._pasts.append(self._stage(number).past_after(length))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stages": ()}

    def compute(self, start: int, stop: int) -> np.ndarray:
        schedule, parts = self.grouping.schedule, []
        ends = [*schedule.firsts[1:], stop]
        for number in range(schedule.stage_at(start), schedule.stage_at(stop - 1) + 1):
            first = schedule.firsts[number]
            begin, end = max(start, first), min(stop, ends[number])
            parts.append(self._stage(number).compute(begin - first, end - first))
        return np.concatenate(parts)

    def of_first(self, plan: SourcePlan, position: int) -> Self | None:
        """The order of a plan of only the first episodes, if it is the same up to `position`."""
        schedule = self.grouping.schedule.before(position)
        try:
            grouping = self.options.grouping(plan, schedule)
        except ValueError:  # Such as step weights that are all zero there.
            return None
        groups = max(schedule.groups, len(grouping.sizes))
        is_same = np.array_equal(grouping.sizes, self.grouping.sizes[:groups])
        return type(self)(grouping, self.options) if is_same else None

    def _mixture_before(self, position: int) -> str:
        schedule, options = self.grouping.schedule.before(position), self.options
        count = len(schedule.firsts)
        if count not in self._mixtures:
            mixture = self.grouping.fingerprint(schedule)
            if options.pool:
                mixture = digest(mixture, options.pool, *([options.run] if options.run else []))
            self._mixtures[count] = mixture
        return self._mixtures[count]

    def _stage(self, number: int) -> Any:
        for own, stage in self._stages:
            if own == number:
                return stage
        turns = self.grouping.schedule.turns[number]
        stage = self._stage_type(self.grouping, self.options, turns, self._pasts[number])
        self._stages = ((number, stage), *self._stages[:1])
        return stage


class _MixedStage(Stage):
    """Groups take turns by a fixed cycle of slots. The past is the turns that each has had.

    The cycle says, for any position, whose turn it is and how many turns that group has had.
    A group's slots are spread evenly but jittered: a regular pattern would give a host that
    takes every k-th position one group only.
    """

    def __init__(
        self, grouping: Grouping, options: OrderOptions, turns: np.ndarray, past: Any
    ) -> None:
        super().__init__(grouping, options, turns, past)
        sizes, seed = grouping.sizes, options.seed
        # A span is computed a cycle at a time, so even a lone group needs a long one.
        self._slots = slots = np.maximum(turns, _SPAN) if len(turns) == 1 else turns
        self._had = np.zeros_like(sizes) if past is None else past
        self._keys = mix(stream_key(seed, "groups"), np.arange(len(sizes)))

        # Each slot's group, and which of that group's turns in the cycle it is.
        owner = np.repeat(np.arange(len(sizes)), slots)
        turn = expand(np.zeros_like(slots), slots)
        jitter = mix(stream_key(seed, "slots"), np.arange(len(owner))) >> np.uint64(40)
        times = (turn + (jitter / 2**24 if options.shuffle else 0.5)) / slots[owner]
        in_time = np.argsort(times, kind="stable")
        # Narrow numbers keep the arrays of one span of positions in the processor's cache.
        self._dtype: Any = np.uint32 if sizes.sum() < 2**31 else np.int64
        self._owner, self._turn = owner[in_time], turn[in_time].astype(self._dtype)
        # By slot rather than by group, so that a span of positions needs only slices.
        self._size = sizes.astype(self._dtype)[self._owner]
        self._first = starts_of(sizes).astype(self._dtype)[self._owner]
        self._grid = Grid.of(self._size)

    def past_after(self, length: int) -> np.ndarray:
        return self._had + turns_in(self._owner, length, len(self._slots))

    def compute(self, start: int, stop: int) -> np.ndarray:
        cycle, first = divmod(start, len(self._owner))
        last = first + stop - start
        if last > len(self._owner):
            boundary = (cycle + 1) * len(self._owner)
            return np.concatenate([self.compute(start, boundary), self.compute(boundary, stop)])

        here, grouping = slice(first, last), self._grouping
        owner, size = self._owner[here], self._size[here]
        # Turns before this cycle are divided once per group, which keeps the rest small.
        past_epochs, past_turns = np.divmod(self._had + cycle * self._slots, grouping.sizes)
        within = past_turns.astype(self._dtype).take(owner)
        within += self._turn[here]
        epoch = within // size
        within -= epoch * size
        if self._shuffle:
            grid = Grid(*(field[here] for field in self._grid))
            within = permute(within, grid, self._epoch_keys(owner, past_epochs, epoch))
        within += self._first[here]
        items = within.astype(np.int64)
        if grouping.weighting:
            epochs = past_epochs.take(owner) + epoch
            items = grouping.weighting.items(items, self._points_key, epochs)
        return grouping.records_of(items)

    def _epoch_keys(self, owner: np.ndarray, past: np.ndarray, epoch: np.ndarray) -> Any:
        """Most groups see one or two epochs in a span, so keys are computed by group."""
        epochs = np.arange(int(epoch.max()) + 1)
        if len(epochs) * len(self._keys) >= len(owner):
            return halves(mix(self._keys.take(owner), past.take(owner) + epoch))
        places = owner + epoch * len(self._keys)
        return [table.take(places) for table in halves(mix(self._keys, past + epochs[:, None]))]


class MixedOrder(GroupedOrder):
    """Each group's epochs are permutations of all its records."""

    _stage_type = _MixedStage


def turns_in(owners: np.ndarray, length: int, groups: int) -> np.ndarray:
    """How many of the first `length` positions each group has, as `owners` repeats."""
    cycles, rest = divmod(length, len(owners))
    whole, part = (np.bincount(own, minlength=groups) for own in (owners, owners[:rest]))
    return cycles * whole + part
