"""Fetching whole episodes ahead of the batches that need them, within a number of bytes."""

import contextlib
import threading
from collections.abc import Iterator

import numpy as np

from jaxtraj._arrays.fetched import Fetched
from jaxtraj._base.errors import warn
from jaxtraj._base.memory import format_bytes
from jaxtraj._base.threads import MAX_THREADS, WAIT_SECONDS, ThreadPool
from jaxtraj._batches.pool_plan import PoolPlan
from jaxtraj._batches.stream import Stream
from jaxtraj._io.remote.store import MAX_IN_FLIGHT
from jaxtraj._sampling.footprint import Footprint

# The order is worked out this far ahead: in rounds of the slots, within these many positions.
_ROUNDS_AHEAD = 128
_POSITIONS_AHEAD = 1 << 17, 1 << 22


class Pool:
    """Holds the episodes that this process's next batches draw from.

    The order is known, so there is one rule. Take the episodes by when they are next needed: those
    that are held or open, and as many again to follow them. Hold as many of these as fit, and drop
    all others. An episode is thus fetched once, in good time, and dropped after its last step.

    Nothing here decides a value. A batch whose episode is missing, because it did not fit or its
    fetch failed, reads it for itself, and raises whatever there is to raise.

    Args:
        numbers: The batches, each of which must go through `holding`, about in this order.
        readers: Stopping them stops the fetching too.
    """

    def __init__(self, stream: Stream, plan: PoolPlan, numbers: range, readers: ThreadPool) -> None:
        self._plan, self._numbers, self._readers = plan, numbers, readers
        self._footprint = Footprint(stream.plan)
        self._schedule = _Schedule(stream, numbers)
        self._fetchers = ThreadPool(MAX_IN_FLIGHT, "jaxtraj-reader")
        self._changed = threading.Condition()
        self._sizes = np.full(len(stream.plan.episodes), plan.episode_bytes, np.int64)
        self._is_taken = np.zeros(len(self._sizes), bool)  # Held, or being fetched.
        self._taken_bytes = 0
        self._held: dict[int, list[Fetched]] = {}
        self._fetching: set[int] = set()
        # By their place in `numbers`: the first batch that is not done, and later ones that are.
        self._oldest = 0
        self._done: set[int] = set()
        self._overflows = self._has_warned = False

    @contextlib.contextmanager
    def holding(self, number: int) -> Iterator[None]:
        """Waits for the episodes of a batch, which is then gathered inside the block."""
        batch = self._numbers.index(number)
        try:
            held = self._wait_for(batch)
            yield
            del held
        finally:
            with self._changed:
                self._done.add(batch)
                while self._oldest in self._done:
                    self._done.remove(self._oldest)
                    self._oldest += 1
                self._update()

    def _wait_for(self, batch: int) -> list[list[Fetched] | None]:
        with self._changed:
            needed = self._schedule.episodes_of(batch, self._oldest)
            if not batch:
                self._update()
            while missing := needed.difference(self._held):
                if self._readers.stopped:
                    raise RuntimeError("The reading threads were stopped.")
                if batch == self._oldest and not self._fetching & missing and self._overflows:
                    break
                self._changed.wait(WAIT_SECONDS)
            self._warn_of_overflow()
            return [self._held.get(episode) for episode in needed]

    def _update(self) -> None:
        """Applies the rule. It runs under the lock, whenever a batch or a fetch has ended."""
        self._changed.notify_all()
        plan = self._plan
        episodes, is_open = self._schedule.by_next_need(self._oldest)
        # The first batch shares the network with nothing but its own round.
        ahead = max(plan.open_episodes, MAX_IN_FLIGHT) if self._oldest else 0
        is_due = is_open | self._is_taken[episodes]
        is_due[: np.count_nonzero(is_open) + ahead] = True
        sizes = self._sizes[episodes]
        is_due &= sizes <= plan.budget
        fits = is_due & (np.cumsum(sizes * is_due) <= plan.budget)
        self._overflows = not fits[is_open].all()
        wanted = episodes[fits]

        for episode in self._held.keys() - set(wanted.tolist()):
            del self._held[episode]
            self._give_back(episode)
        for episode in wanted[~self._is_taken[wanted]].tolist():
            is_full = self._taken_bytes + self._sizes[episode] > plan.budget
            if is_full or len(self._fetching) >= MAX_IN_FLIGHT or self._readers.stopped:
                break
            self._is_taken[episode] = True
            self._taken_bytes += int(self._sizes[episode])
            self._fetching.add(episode)
            self._fetchers.submit(self._fetch, episode)

    def _fetch(self, episode: int) -> None:
        """Runs in a fetching thread. An episode that fails counts as held, with no bytes."""
        fetched: list[Fetched] | None = []
        try:
            if self._has_room_for(episode, self._footprint.size(episode)):
                fetched = [column.fetch(own) for column, own in self._footprint.parts(episode)]
            else:
                fetched = None
        except Exception:
            pass
        with self._changed:
            self._fetching.remove(episode)
            if fetched is None:
                self._give_back(episode)
            else:
                self._held[episode] = fetched
            del fetched
            self._update()

    def _has_room_for(self, episode: int, nbytes: int) -> bool:
        """Puts the episode's true size in the place of the expected one."""
        with self._changed:
            more = nbytes - int(self._sizes[episode])
            self._taken_bytes += more
            self._sizes[episode] = nbytes
            return more <= 0 or self._taken_bytes <= self._plan.budget

    def _give_back(self, episode: int) -> None:
        self._is_taken[episode] = False
        self._taken_bytes -= int(self._sizes[episode])

    def _warn_of_overflow(self) -> None:
        if self._overflows and not self._has_warned:
            self._has_warned = True
            warn(
                "The episodes that are open now are larger than usual, and exceed the "
                f"{format_bytes(self._plan.budget)} of `max_memory`. Some are fetched several "
                "times, which is slow; the batches are the same. Raise `max_memory`."
            )


class _Schedule:
    """The episode in each of this process's rows, for a stretch of batches that moves along."""

    def __init__(self, stream: Stream, numbers: range) -> None:
        self._stream, self._numbers = stream, numbers
        pool, size = stream.order.options.pool or 1, stream.batch_size
        self._round = -(-pool // (size * numbers.step))
        positions = int(np.clip(_ROUNDS_AHEAD * pool, *_POSITIONS_AHEAD))
        self._reach = max(positions // size, 2 * self._round, 2 * MAX_THREADS)
        self._first = self._stop = 0
        self._episodes, self._earlier = np.empty((0, 0), np.int64), np.empty(0, np.int64)

    def episodes_of(self, batch: int, oldest: int) -> set[int]:
        self._move_to(oldest, batch)
        return set(self._episodes[batch - self._first].tolist())

    def by_next_need(self, oldest: int) -> tuple[np.ndarray, np.ndarray]:
        """Each episode once, and whether it is open: needed within a round of the slots."""
        self._move_to(oldest, oldest)
        rows = self._episodes.shape[1]
        now = (oldest - self._first) * rows
        firsts = np.flatnonzero(self._earlier[now:] < now)
        return self._episodes.ravel()[now + firsts], firsts < self._round * rows

    def _move_to(self, oldest: int, batch: int) -> None:
        if self._stop >= min(max(oldest + self._reach // 2, batch + 1), len(self._numbers)):
            return
        stream = self._stream
        numbers = self._numbers[oldest : max(oldest + self._reach, batch + 1)]
        whole = numbers[: len(numbers) - (numbers[-1] >= stream.whole_batches)]
        records = np.empty((len(numbers), len(stream.local_rows)), np.int64)
        if whole:
            records[: len(whole)] = stream.choose(whole, stream.local_rows).indices
        if len(whole) < len(numbers):
            last = stream.choose(numbers[-1:], stream.rows_of(numbers[-1]))
            records[-1] = np.resize(last.indices, records.shape[1])
        episodes = stream.plan.records.episodes.find(records.ravel())
        # For each entry, the one before it that has the same episode.
        order, earlier = np.argsort(episodes, kind="stable"), np.full(len(episodes), -1)
        repeats = np.flatnonzero(np.diff(episodes[order]) == 0)
        earlier[order[repeats + 1]] = order[repeats]
        self._episodes, self._earlier = episodes.reshape(records.shape), earlier
        self._first, self._stop = oldest, oldest + len(numbers)
