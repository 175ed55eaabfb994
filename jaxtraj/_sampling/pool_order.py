"""The order that keeps few episodes open. A seed keeps its order, so none of this changes."""

from typing import Any, NamedTuple

import numpy as np

from jaxtraj._base.arguments import whole_number
from jaxtraj._base.digest import digest
from jaxtraj._base.permutation import Grid, halves, mix, permute, stream_key
from jaxtraj._base.segments import expand, starts_of
from jaxtraj._sampling.orders import Grouping

MAX_POOL = 1 << 20
# An episode's few steps make a small grid, which takes several passes to mix evenly.
_PASSES = 4
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def pool_size(pool: Any) -> int:
    if (size := whole_number("pool", pool, least=1)) > MAX_POOL:
        raise ValueError(f"`pool` counts open episodes, and may be {MAX_POOL:,}, not {size:,}.")
    return size


class _Tapes(NamedTuple):
    """Several epochs, each of one group, end to end.

    Attributes:
        episodes: In the order of the tape.
        starts: Where each of those begins on it.
        keys: Picks the order of each one's records.
        first_lanes: For each epoch, where its group's lanes begin in `shifts`.
        shifts: From the number of turns that a lane has ever had to its place on the tape.
    """

    episodes: np.ndarray
    starts: np.ndarray
    keys: np.ndarray
    first_lanes: np.ndarray
    shifts: np.ndarray


class PoolOrder:
    """Position p belongs to slot `p % pool`, which draws one episode after another.

    For each epoch, the episodes are shuffled and laid end to end as a tape, each with its records
    shuffled. The tape is cut into a piece for each slot, as long as that slot has positions in
    the epoch. So an epoch is a permutation, and only the episodes at a cut are opened twice.

    With several groups, each has its own tapes and epochs, and its share of the slots. Shares are
    not rounded to whole slots: where one ends inside a slot, the neighbouring groups take turns
    in it, by a fixed cycle. A *lane* is one group's part of one slot, and has one episode open.

    Attributes:
        lanes: How many there are.
    """

    def __init__(self, grouping: Grouping, pool: int, seed: int, shuffle: bool) -> None:
        self.fingerprint = digest(grouping.fingerprint, pool)
        self.grouping, self._shuffle = grouping, shuffle
        self._key = stream_key(seed, "pool")
        self._first_records = starts_of(grouping.counts)
        self._owners = owners = _cycle(grouping.turns, pool)
        cycle, groups = len(owners), len(grouping.sizes)
        self._turns_a_cycle = np.bincount(owners, minlength=groups)
        self._turns = _earlier_equals(owners)

        cells, cell_of = np.unique(owners * pool + np.arange(cycle) % pool, return_inverse=True)
        # A lane for each record is enough, however large the pool.
        self._ranks = np.minimum(
            _earlier_equals(cells // pool)[cell_of], grouping.sizes[owners] - 1
        )
        self._lane_counts = np.minimum(np.bincount(cells // pool, minlength=groups), grouping.sizes)
        self._first_lanes = starts_of(self._lane_counts)
        self._lanes = self._first_lanes[owners] + self._ranks
        self._lane_turns_a_cycle = np.bincount(self._lanes)
        self.lanes = len(self._lane_turns_a_cycle)
        self._lane_turns = _earlier_equals(self._lanes)
        self._turns_by_lane = np.sort(self._lanes * cycle + self._turns)
        self._latest: tuple[bytes, _Tapes] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_latest": None}

    def at(self, start: int, stop: int) -> np.ndarray:
        sizes = self.grouping.sizes
        cycles, here = np.divmod(np.arange(start, stop), len(self._owners))
        owners = self._owners[here]
        epochs = (cycles * self._turns_a_cycle[owners] + self._turns[here]) // sizes[owners]
        recent = epochs - (cycles[0] * self._turns_a_cycle // sizes)[owners]
        _, firsts, which = np.unique(
            recent * len(sizes) + owners, return_index=True, return_inverse=True
        )
        tapes = self._tapes(owners[firsts], epochs[firsts])

        places = cycles * self._lane_turns_a_cycle[self._lanes[here]] + self._lane_turns[here]
        places += tapes.shifts[tapes.first_lanes[which] + self._ranks[here]]
        on_tape = tapes.starts.searchsorted(places, side="right") - 1
        episodes, within = tapes.episodes[on_tape], places - tapes.starts[on_tape]
        if self._shuffle:
            grid, keys = Grid.of(self.grouping.counts[episodes]), tapes.keys[on_tape]
            for number in range(_PASSES):
                within = permute(within, grid, halves(mix(keys, number)))
        return self._first_records[episodes] + within

    def _tapes(self, groups: np.ndarray, epochs: np.ndarray) -> _Tapes:
        """Laying out a million episodes takes a while, so the latest are kept."""
        name, latest = groups.tobytes() + epochs.tobytes(), self._latest
        if latest is None or latest[0] != name:
            tapes = _Tapes(*self._lay_out(groups, epochs), *self._cut(groups, epochs))
            self._latest = latest = name, tapes
        return latest[1]

    def _lay_out(self, groups: np.ndarray, epochs: np.ndarray) -> tuple[np.ndarray, ...]:
        counts, by_group, members = self.grouping[:3]
        episodes = by_group[expand(starts_of(members)[groups], members[groups])]
        tape_of = np.repeat(np.arange(len(groups)), members[groups])
        keys = mix(mix(self._key, epochs)[tape_of], episodes)
        if self._shuffle:
            order = np.lexsort((keys, tape_of))
            episodes, keys = episodes[order], keys[order]
        return episodes, starts_of(counts[episodes]), keys

    def _cut(self, groups: np.ndarray, epochs: np.ndarray) -> tuple[np.ndarray, ...]:
        counts = self._lane_counts[groups]
        lanes, owners = expand(self._first_lanes[groups], counts), np.repeat(groups, counts)
        sizes = self.grouping.sizes[owners]
        begins = np.repeat(epochs, counts) * sizes
        before, after = (self._turns_of(lanes, owners, edge) for edge in (begins, begins + sizes))
        return starts_of(counts), starts_of(after - before) - before

    def _turns_of(self, lanes: np.ndarray, owners: np.ndarray, turns: np.ndarray) -> np.ndarray:
        """How many of its group's first `turns` each lane has had."""
        cycles, rest = np.divmod(turns, self._turns_a_cycle[owners])
        below = self._turns_by_lane.searchsorted(lanes * len(self._owners) + rest)
        each = self._lane_turns_a_cycle
        return cycles * each[lanes] + below - starts_of(each)[lanes]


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
