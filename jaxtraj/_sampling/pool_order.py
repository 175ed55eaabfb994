"""The order that keeps few episodes open. A seed keeps its order, so none of this changes."""

from typing import Any, NamedTuple

import numpy as np

from jaxtraj._base.digest import digest
from jaxtraj._base.permutation import Grid, halves, mix, permute, stream_key
from jaxtraj._base.segments import expand, starts_of
from jaxtraj._sampling.orders import Grouping, Order, OrderOptions

# An episode's few steps make a small grid, which takes several passes to mix evenly.
_PASSES = 4
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


class _Sequences(NamedTuple):
    """Several epochs, each of one group, end to end.

    Attributes:
        episodes: In the order in which they are drawn.
        starts: Where each of those begins in the sequence.
        keys: Picks the order of each one's records.
        first_substreams: For each epoch, where its group's substreams begin in `shifts`.
        shifts: From the number of turns that a substream has ever had to its place.
    """

    episodes: np.ndarray
    starts: np.ndarray
    keys: np.ndarray
    first_substreams: np.ndarray
    shifts: np.ndarray


class PoolOrder(Order):
    """Position p belongs to slot `p % pool`, which draws one episode after another.

    For each epoch, the episodes are shuffled and laid end to end, each with its records shuffled.
    That sequence is cut into a run for each slot, as long as that slot has positions in the epoch.
    So an epoch is a permutation, and only the episodes at a cut are opened twice.
    With `run`, all that is said here of an episode holds for a stretch of one.

    With several groups, each has its own epochs, and its share of the slots. Shares are not rounded
    to whole slots: where one ends inside a slot, the neighbouring groups take turns in it, by a
    fixed cycle. A substream is one group's part of one slot, and has one episode open.

    Attributes:
        substreams: How many there are.
    """

    def __init__(self, grouping: Grouping, options: OrderOptions) -> None:
        pool = options.pool
        assert pool is not None
        mixture = digest(grouping.fingerprint, pool, *([options.run] if options.run else []))
        super().__init__(int(grouping.sizes.sum()), options, mixture)
        self.grouping = grouping
        self._key = stream_key(options.seed, "pool")
        self._first_records = starts_of(grouping.counts)
        self._latest: tuple[bytes, _Sequences] | None = None

        # For each position of the cycle: its group, and how many turns that has had in the cycle.
        owners = _cycle(grouping.turns, pool)
        cycle, groups = len(owners), len(grouping.sizes)
        self._owners = owners
        self._turns = _earlier_equals(owners)
        self._turns_a_cycle = np.bincount(owners, minlength=groups)

        # Each pair of a group and a slot that occurs is a substream, and has a rank in its group.
        # One for each record is enough, however large the pool.
        pairs, pair_of = np.unique(owners * pool + np.arange(cycle) % pool, return_inverse=True)
        pair_owners = pairs // pool
        self._ranks = np.minimum(_earlier_equals(pair_owners)[pair_of], grouping.sizes[owners] - 1)
        self._substream_counts = np.minimum(
            np.bincount(pair_owners, minlength=groups), grouping.sizes
        )
        self._first_substreams = starts_of(self._substream_counts)

        # As for the groups: each position's substream, and the turns that this has had.
        self._substreams = self._first_substreams[owners] + self._ranks
        self._substream_turns = _earlier_equals(self._substreams)
        self._substream_turns_a_cycle = np.bincount(self._substreams)
        self._turns_by_substream = np.sort(self._substreams * cycle + self._turns)
        self.substreams = len(self._substream_turns_a_cycle)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_latest": None}

    def compute(self, start: int, stop: int) -> np.ndarray:
        # The epochs that these positions lie in, each of one group.
        sizes = self.grouping.sizes
        cycles, here = np.divmod(np.arange(start, stop), len(self._owners))
        owners = self._owners[here]
        epochs = (cycles * self._turns_a_cycle[owners] + self._turns[here]) // sizes[owners]
        recent = epochs - (cycles[0] * self._turns_a_cycle // sizes)[owners]
        _, firsts, which = np.unique(
            recent * len(sizes) + owners, return_index=True, return_inverse=True
        )
        sequences = self._sequences(owners[firsts], epochs[firsts])

        # Each position's place in its epoch, and so its episode and a record of that.
        places = cycles * self._substream_turns_a_cycle[self._substreams[here]]
        places += self._substream_turns[here]
        places += sequences.shifts[sequences.first_substreams[which] + self._ranks[here]]
        entries = sequences.starts.searchsorted(places, side="right") - 1
        episodes, within = sequences.episodes[entries], places - sequences.starts[entries]
        if self.options.shuffle:
            grid, keys = Grid.of(self.grouping.counts[episodes]), sequences.keys[entries]
            for number in range(_PASSES):
                within = permute(within, grid, halves(mix(keys, number)))
        return self._first_records[episodes] + within

    def _sequences(self, groups: np.ndarray, epochs: np.ndarray) -> _Sequences:
        """Laying out a million episodes takes a while, so the latest are kept."""
        name, latest = groups.tobytes() + epochs.tobytes(), self._latest
        if latest is None or latest[0] != name:
            latest = name, _Sequences(*self._lay_out(groups, epochs), *self._cut(groups, epochs))
            self._latest = latest
        return latest[1]

    def _lay_out(self, groups: np.ndarray, epochs: np.ndarray) -> tuple[np.ndarray, ...]:
        """The `episodes`, `starts` and `keys` of these epochs."""
        counts, by_group, members = self.grouping[:3]
        episodes = by_group[expand(starts_of(members)[groups], members[groups])]
        epoch_of = np.repeat(np.arange(len(groups)), members[groups])
        keys = mix(mix(self._key, epochs)[epoch_of], episodes)
        if self.options.shuffle:
            order = np.lexsort((keys, epoch_of))
            episodes, keys = episodes[order], keys[order]
        return episodes, starts_of(counts[episodes]), keys

    def _cut(self, groups: np.ndarray, epochs: np.ndarray) -> tuple[np.ndarray, ...]:
        """The `first_substreams` and `shifts`. Each gets a run as long as its turns."""
        counts = self._substream_counts[groups]
        substreams, owners = (
            expand(self._first_substreams[groups], counts),
            np.repeat(groups, counts),
        )
        sizes = self.grouping.sizes[owners]
        begins = np.repeat(epochs, counts) * sizes
        before, after = (
            self._turns_of(substreams, owners, edge) for edge in (begins, begins + sizes)
        )
        return starts_of(counts), starts_of(after - before) - before

    def _turns_of(
        self, substreams: np.ndarray, owners: np.ndarray, turns: np.ndarray
    ) -> np.ndarray:
        """How many of its group's first `turns` each substream has had."""
        cycles, rest = np.divmod(turns, self._turns_a_cycle[owners])
        below = self._turns_by_substream.searchsorted(substreams * len(self._owners) + rest)
        each = self._substream_turns_a_cycle
        return cycles * each[substreams] + below - starts_of(each)[substreams]


def _cycle(turns: np.ndarray, pool: int) -> np.ndarray:
    """The group of each position, for as many rounds of the slots as the shares take.

    The cells of all slots, slot after slot, are shared out in one stretch for each group. Slots
    and rounds are then spread, so that every batch, and every host's rows, get their mix.
    """
    total = int(turns.sum())
    rounds = -(-total // pool)
    cells = _spread(pool) * rounds + _spread(rounds)[:, None]
    return (np.cumsum(turns) * cells.size // total).searchsorted(cells.ravel(), side="right")


def _spread(count: int) -> np.ndarray:
    """A permutation in which any few neighbours lie evenly over the whole range."""
    return np.argsort(np.argsort(np.arange(count, dtype=np.uint64) * _GOLDEN_RATIO))


def _earlier_equals(values: np.ndarray) -> np.ndarray:
    """For each of these small numbers, how often it has come before."""
    counts, earlier = np.bincount(values), np.empty_like(values)
    earlier[np.argsort(values, kind="stable")] = expand(0 * counts, counts)
    return earlier
