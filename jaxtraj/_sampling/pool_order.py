"""The order that keeps few episodes open. A seed keeps its order, so none of this changes."""

from typing import NamedTuple

import numpy as np

from jaxtraj._base.lazy import cached_property
from jaxtraj._base.permutation import Grid, halves, mix, permute, stream_key
from jaxtraj._base.segments import Ranges, expand, starts_of
from jaxtraj._sampling.grouping import Grouping
from jaxtraj._sampling.orders import GroupedOrder, OrderOptions, Stage, turns_in

# An episode's few steps make a small grid, which takes several passes to mix evenly.
_PASSES = 4
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


class _Sequences(NamedTuple):
    """Several epochs, each of one group, end to end.

    Attributes:
        firsts: For each episode, in the order in which they are drawn, its first record; or its
            first item, or cell, where the grouping lists or weighs them.
        counts: How many it has.
        starts: Where it begins in the sequence.
        keys: Picks the order of its records.
        places: Those of the sequence that no earlier stage has drawn.
        first_substreams: For each epoch, where its group's substreams begin in `shifts`.
        shifts: From the number of turns that a substream has had in the stage to its place,
            counted among `places`.
    """

    firsts: np.ndarray
    counts: np.ndarray
    starts: np.ndarray
    keys: np.ndarray
    places: Ranges
    first_substreams: np.ndarray
    shifts: np.ndarray


class _Past(NamedTuple):
    """What earlier stages have drawn.

    Attributes:
        turns: How many each group has had.
        places: What is left of each group's current epoch, with all groups end to end.
    """

    turns: np.ndarray
    places: Ranges


class _PoolStage(Stage):
    """Position p belongs to slot `p % pool`, which draws one episode after another.

    For each epoch, the episodes are shuffled and laid end to end, each with its records shuffled.
    That sequence is cut into a run for each slot, as long as that slot has positions in the epoch.
    So an epoch is a permutation, and only the episodes at a cut are opened twice. All that is said
    here of an episode holds for any piece of the `Grouping`.

    With several groups, each has its own epochs, and its share of the slots. Shares are not rounded
    to whole slots: where one ends inside a slot, the neighbouring groups take turns in it, by a
    fixed cycle. A substream is one group's part of one slot, and has one episode open.

    When the shares change, what is left of each run is joined, and cut anew for the new slots.

    Attributes:
        substreams: How many there are.
    """

    def __init__(
        self, grouping: Grouping, options: OrderOptions, turns: np.ndarray, past: _Past | None
    ) -> None:
        super().__init__(grouping, options, turns, past)
        pool, sizes = options.pool, grouping.sizes
        assert pool is not None
        self._key = stream_key(options.seed, "pool")
        self._past = past or _Past(0 * sizes, Ranges(starts_of(sizes), np.cumsum(sizes)))
        self._first_records = starts_of(grouping.counts)
        self._latest: tuple[bytes, _Sequences] | None = None

        # For each position of the cycle: its group, and how many turns that has had in the cycle.
        owners = _cycle(turns, pool)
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

    def compute(self, start: int, stop: int) -> np.ndarray:
        # The epochs that these positions lie in, each of one group.
        grouping, had = self._grouping, self._past.turns
        sizes = grouping.sizes
        cycles, here = np.divmod(np.arange(start, stop), len(self._owners))
        owners = self._owners[here]
        turns = had[owners] + cycles * self._turns_a_cycle[owners] + self._turns[here]
        epochs = turns // sizes[owners]
        recent = epochs - ((had + cycles[0] * self._turns_a_cycle) // sizes)[owners]
        _, firsts, which = np.unique(
            recent * len(sizes) + owners, return_index=True, return_inverse=True
        )
        sequences = self._sequences(owners[firsts], epochs[firsts])

        # Each position's place in its epoch, and so its episode and a record of that.
        places = cycles * self._substream_turns_a_cycle[self._substreams[here]]
        places += self._substream_turns[here]
        places += sequences.shifts[sequences.first_substreams[which] + self._ranks[here]]
        places = sequences.places.original(places)
        entries = sequences.starts.searchsorted(places, side="right") - 1
        within = places - sequences.starts[entries]
        if self._shuffle:
            grid, keys = Grid.of(sequences.counts[entries]), sequences.keys[entries]
            for number in range(_PASSES):
                within = permute(within, grid, halves(mix(keys, number)))
        found = sequences.firsts[entries] + within
        if grouping.weighting:
            found = grouping.weighting.items(found, self._points_key, epochs)
        return found if grouping.listed is None else grouping.listed[found]

    def past_after(self, length: int) -> _Past:
        sizes = self._grouping.sizes
        groups, turns = np.arange(len(sizes)), turns_in(self._owners, length, len(sizes))
        had = self._past.turns + turns
        places = self._places(groups, had // sizes)
        substreams, owners, before, after = self._runs(groups, had // sizes)
        # Among `places`, the runs lie between those of the groups that have no share now.
        idle = np.where(self._substream_counts, 0, sizes - had % sizes)
        begins = starts_of(after - before) + np.cumsum(idle)[owners]
        drawn = self._turns_of(substreams, owners, turns[owners]) - before
        return _Past(had, _without(places, begins, begins + drawn))

    def _sequences(self, groups: np.ndarray, epochs: np.ndarray) -> _Sequences:
        """Laying out a million episodes takes a while, so the latest are kept."""
        name, latest = groups.tobytes() + epochs.tobytes(), self._latest
        if latest is None or latest[0] != name:
            _, _, before, after = self._runs(groups, epochs)
            sequences = _Sequences(
                *self._lay_out(groups, epochs),
                places=self._places(groups, epochs),
                first_substreams=starts_of(self._substream_counts[groups]),
                shifts=starts_of(after - before) - before,
            )
            latest = self._latest = name, sequences
        return latest[1]

    def _lay_out(
        self, groups: np.ndarray, epochs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The `firsts`, `counts`, `starts` and `keys` of these epochs."""
        grouping, members = self._grouping, self._grouping.members
        episodes = grouping.by_group[expand(starts_of(members)[groups], members[groups])]
        epoch_of = np.repeat(np.arange(len(groups)), members[groups])
        keys = mix(mix(self._key, epochs)[epoch_of], episodes)
        if self._shuffle:
            order = np.lexsort((keys, epoch_of))
            episodes, keys = episodes[order], keys[order]
        firsts, counts = self._first_records[episodes], grouping.counts[episodes]
        if grouping.weighting:
            firsts, ends = (
                grouping.weighting.cells_before(items, self._points_key, epochs[epoch_of])
                for items in (firsts, firsts + counts)
            )
            counts = ends - firsts
        return firsts, counts, starts_of(counts), keys

    def _places(self, groups: np.ndarray, epochs: np.ndarray) -> Ranges:
        """Of these epochs end to end: all of a fresh one, and the rest of one that had begun."""
        sizes, left = self._grouping.sizes, self._past.places
        firsts, ends = starts_of(sizes), np.cumsum(sizes)
        # One table of ranges: the rests, and then each group as a whole.
        starts, stops = np.append(left.starts, firsts), np.append(left.stops, ends)
        low, high = (left.starts.searchsorted(edges[groups]) for edges in (firsts, ends))
        had_begun = epochs == (self._past.turns // sizes)[groups]
        counts = np.where(had_begun, high - low, 1)
        chosen = expand(np.where(had_begun, low, len(left.starts) + groups), counts)
        shifts = np.repeat(starts_of(sizes[groups]) - firsts[groups], counts)
        return Ranges(starts[chosen] + shifts, stops[chosen] + shifts)

    def _runs(self, groups: np.ndarray, epochs: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each substream of these epochs, its group, and its turns before and after its run."""
        counts = self._substream_counts[groups]
        substreams = expand(self._first_substreams[groups], counts)
        owners = np.repeat(groups, counts)
        sizes = self._grouping.sizes[owners]
        begins = np.repeat(epochs, counts) * sizes - self._past.turns[owners]
        before = self._turns_of(substreams, owners, np.maximum(begins, 0))
        return substreams, owners, before, self._turns_of(substreams, owners, begins + sizes)

    def _turns_of(
        self, substreams: np.ndarray, owners: np.ndarray, turns: np.ndarray
    ) -> np.ndarray:
        """How many of its group's first `turns` in the stage each substream has had."""
        cycles, rest = np.divmod(turns, self._turns_a_cycle[owners])
        below = self._turns_by_substream.searchsorted(substreams * len(self._owners) + rest)
        each = self._substream_turns_a_cycle
        return cycles * each[substreams] + below - starts_of(each)[substreams]


class PoolOrder(GroupedOrder):
    """The order with `pool`, which `_PoolStage` explains."""

    _stage_type = _PoolStage

    @cached_property
    def substreams(self) -> int:
        """The most episodes that are open at once, in any stage."""
        return max(self._stage(number).substreams for number in range(len(self._pasts)))


def _without(places: Ranges, begins: np.ndarray, ends: np.ndarray) -> Ranges:
    """Less those from `begins` to `ends`, which rise, and count among `places` alone."""
    cuts = np.unique(np.concatenate([places.packed(places.starts), begins, ends, [places.rows]]))
    starts, counts = cuts[:-1], np.diff(cuts)
    is_left = begins.searchsorted(starts, side="right") == ends.searchsorted(starts, side="right")
    starts = places.original(starts[is_left])
    return Ranges(starts, starts + counts[is_left])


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
