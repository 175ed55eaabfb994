"""Fetching whole episodes ahead of the batches that need them, within a number of bytes."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from jaxtraj._arrays.chunk_cache import ByteRange, ChunkCache
from jaxtraj._base.errors import warn
from jaxtraj._base.memory import format_bytes
from jaxtraj._base.threads import WAIT_SECONDS, ThreadPool, default_threads
from jaxtraj._io.remote.store import MAX_IN_FLIGHT
from jaxtraj._sampling.batching import Batching
from jaxtraj._sampling.pool_order import PoolOrder
from jaxtraj._sampling.working_set import WorkingSet, bytes_in

# The order is worked out this far ahead: in rounds of the slots, within these many positions.
_ROUNDS_AHEAD = 128
_POSITIONS_AHEAD = 1 << 17, 1 << 22


@dataclasses.dataclass(frozen=True)
class PoolPlan:
    """It has no column, so that it travels to a worker as three numbers.

    Attributes:
        budget: The most bytes to hold.
        open_episodes: About how many the rows of this process draw from at a time.
        episode_bytes: What to expect of one whose size is not known yet.
    """

    budget: int
    open_episodes: int
    episode_bytes: int


def plan_pool(batching: Batching, rows: np.ndarray) -> PoolPlan | None:
    """For the process that reads these rows of each batch; `None` if nothing is fetched ahead.

    Local files are, only with `pool`: that says that they are costly to reach. Of remote files, a
    full shuffle or short runs fetch no episode, but the chunks that `LookAhead` finds they need.
    """
    order, pool, size = batching.order, batching.order.options.pool, batching.batch_size
    working_set = WorkingSet(
        batching.plan, order.grouping if isinstance(order, PoolOrder) else None
    )
    if (
        not working_set.columns
        or not (pool or (working_set.is_remote and not order.options.shuffle))
        or working_set.prefers_chunks(order.options.run)
        or not working_set.sizes.largest
    ):
        return None
    shared = order.substreams - pool if isinstance(order, PoolOrder) and pool else 0
    is_split = len(rows) < size

    def open_episodes(slots: int) -> int:
        # A slot comes to the rows that are as far into a stretch of this length as it is.
        stretch = math.gcd(slots, size)
        own = math.ceil((slots + shared) * len(np.unique(rows % stretch)) / stretch)
        episodes = len(batching.plan.episodes)
        # Rows beyond one for each slot may run into further episodes.
        further = math.ceil(max(0, len(rows) - own) * episodes / len(batching.plan))
        return min(own + further, episodes)

    most = working_set.sizes.most_within(working_set.budget)
    if pool and pool % size and is_split and working_set.is_remote:
        raise ValueError(
            f"With pool={pool} and batches of {size}, an episode's steps would go to several "
            f"hosts, which would each fetch it. Use a multiple of the batch size, such as "
            f"pool={max(1, pool // size) * size}."
        )
    if (count := open_episodes(pool or 1)) > most:
        multiples = range(size, pool or 0, size)
        smaller = () if is_split else (1 << n for n in range(min(size, pool or 0).bit_length()))
        fitting = [slots for slots in (*smaller, *multiples) if open_episodes(slots) <= most]
        raise working_set.too_large(pool, count, max(fitting, default=0))
    return PoolPlan(working_set.budget, count, math.ceil(working_set.sizes.mean))


class Pool:
    """Pins the episodes that this process's next batches draw from, in the iterator's cache.

    The order is known, so there is one rule. Take the episodes by when they are next needed: those
    that are pinned or open, and as many again to follow them. Pin as many of these as fit, and
    release all others. An episode is thus fetched once, in good time, and freed once it is used.

    Nothing here decides a value. A batch whose episode is missing, because it did not fit or its
    fetch failed, reads it for itself, and raises whatever there is to raise.

    Args:
        rows_of: The rows of a batch that this process reads.
        numbers: The batches, each of which must go through `waiting_for`, about in this order.
        readers: Stopping them stops the fetching too.
    """

    def __init__(
        self,
        batching: Batching,
        rows_of: Callable[[int], np.ndarray],
        plan: PoolPlan,
        numbers: range,
        readers: ThreadPool,
        cache: ChunkCache,
    ) -> None:
        self._plan, self._numbers, self._readers = plan, numbers, readers
        self._cache = cache
        self._working_set = WorkingSet(batching.plan)
        self._schedule = _Schedule(batching, rows_of, numbers)
        self._fetchers = ThreadPool(MAX_IN_FLIGHT, "jaxtraj-reader")
        self._changed = threading.Condition()
        self._sizes = np.full(len(batching.plan.episodes), plan.episode_bytes, np.int64)
        self._is_taken = np.zeros(len(self._sizes), bool)  # Pinned, or being fetched.
        self._pinned: dict[int, list[Hashable]] = {}  # Each episode's keys in the cache.
        self._fetching: set[int] = set()
        # By their place in `numbers`: the first batch that is not done, and later ones that are.
        self._oldest = 0
        self._done: set[int] = set()
        self._overflows = self._has_warned = False

    @property
    def nbytes(self) -> int:
        """What it holds, or will once the open episodes and those to follow are fetched."""
        plan = self._plan
        episodes = plan.open_episodes + max(plan.open_episodes, MAX_IN_FLIGHT)
        usual = min(episodes, len(self._sizes)) * plan.episode_bytes
        return min(plan.budget, max(usual, self._cache.nbytes))

    def has_fetched(self, batch: int) -> bool:
        """Whether a batch's episodes are pinned. It goes by its place in `numbers`."""
        with self._changed:
            if batch < self._oldest:
                return True
            return self._schedule.episodes_of(batch, self._oldest) <= self._pinned.keys()

    @contextlib.contextmanager
    def waiting_for(self, number: int) -> Iterator[None]:
        """Waits for the episodes of a batch, which is then gathered inside the block."""
        batch = self._numbers.index(number)
        try:
            self._wait_for(batch)
            yield
        finally:
            with self._changed:
                self._done.add(batch)
                while self._oldest in self._done:
                    self._done.remove(self._oldest)
                    self._oldest += 1
                self._update()

    def _wait_for(self, batch: int) -> None:
        with self._changed:
            needed = self._schedule.episodes_of(batch, self._oldest)
            if not batch:
                self._update()
            while missing := needed.difference(self._pinned):
                if self._readers.stopped:
                    raise RuntimeError("The reading threads were stopped.")
                if batch == self._oldest and not self._fetching & missing and self._overflows:
                    break
                self._changed.wait(WAIT_SECONDS)
            self._warn_of_overflow()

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

        for episode in self._pinned.keys() - set(wanted.tolist()):
            self._cache.release(self._pinned.pop(episode))
            self._is_taken[episode] = False
        room = self._expected_room()
        for episode in wanted[~self._is_taken[wanted]].tolist():
            room -= int(self._sizes[episode])
            if room < 0 or len(self._fetching) >= MAX_IN_FLIGHT or self._readers.stopped:
                break
            self._is_taken[episode] = True
            self._fetching.add(episode)
            self._fetchers.submit(self._fetch, episode)

    def _fetch(self, episode: int) -> None:
        """Runs in a fetching thread. An episode that fails counts as pinned, with no bytes.

        So does one that the cache has no room for, though the sizes here say that it has. That
        happens where a short episode keeps a longer range alive, which it shared with another.
        To try again would free nothing, and its batch would wait for ever.
        """
        keys: list[Hashable] | None = []
        with contextlib.suppress(Exception):
            ranges = self._working_set.byte_ranges(episode)
            if not self._has_room_for(episode, bytes_in(ranges)):
                keys = None
            else:
                # Segments of one stored episode share its key, so their bytes go by their own.
                own: dict[Hashable, list[ByteRange]] = {key: [] for key in ranges}
                own[episode] = [each for part in ranges.values() for each in part]
                keys = list(own) if self._cache.pin(own) else []
        with self._changed:
            self._fetching.remove(episode)
            if keys is None:
                self._is_taken[episode] = False
            else:
                self._pinned[episode] = keys
            self._update()

    def _has_room_for(self, episode: int, nbytes: int) -> bool:
        """Puts the episode's true size in the place of the expected one."""
        with self._changed:
            is_larger = nbytes > self._sizes[episode]
            self._sizes[episode] = nbytes
            return not is_larger or self._expected_room() >= 0

    def _expected_room(self) -> int:
        """What is left once the fetches under way have ended.

        The cache counts what it holds. That will not do here, since an episode is chosen before
        its byte ranges are known, and to find those may take a request.
        """
        return self._plan.budget - int(self._sizes[self._is_taken].sum())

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

    def __init__(
        self, batching: Batching, rows_of: Callable[[int], np.ndarray], numbers: range
    ) -> None:
        self._batching, self._rows_of, self._numbers = batching, rows_of, numbers
        pool, size = batching.order.options.pool or 1, batching.batch_size
        self._round = -(-pool // (size * numbers.step))
        positions = int(np.clip(_ROUNDS_AHEAD * pool, *_POSITIONS_AHEAD))
        self._reach = max(positions // size, 2 * self._round, 2 * max(16, default_threads()))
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
        batching, rows = self._batching, self._rows_of(0)
        numbers = self._numbers[oldest : max(oldest + self._reach, batch + 1)]
        whole = numbers[: len(numbers) - (numbers[-1] >= batching.whole_batches)]
        records = np.empty((len(numbers), len(rows)), np.int64)
        if whole:
            records[: len(whole)] = batching.choose(whole, rows).indices
        if len(whole) < len(numbers):
            last = batching.choose(numbers[-1:], self._rows_of(numbers[-1]))
            records[-1] = np.resize(last.indices, records.shape[1])
        episodes = batching.plan.records.episodes.find(records.ravel())
        # For each entry, the one before it that has the same episode.
        order, earlier = np.argsort(episodes, kind="stable"), np.full(len(episodes), -1)
        repeats = np.flatnonzero(np.diff(episodes[order]) == 0)
        earlier[order[repeats + 1]] = order[repeats]
        self._episodes, self._earlier = episodes.reshape(records.shape), earlier
        self._first, self._stop = oldest, oldest + len(numbers)
