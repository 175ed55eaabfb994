"""Decoding a chunk once for all the coming batches that need it, within a number of bytes.

The batches are gone through in order, some way ahead of their readers. Where one needs a row that
is not kept, its chunk is decoded for a **window** of batches, and each row that these need is kept
until the last of them has it. Decoding begins as soon as there is room, so a pool's next episodes
come in at the rate at which the open ones are used up.

How long a window is follows from the **span**: the number of batches whose rows fit the budget.

- If the chunk is needed for no longer than a span, as in a pool or in stored order, that is its
  window, and it is decoded once.
- Otherwise it must be decoded again and again. The chunks then take turns, spread evenly over a
  period. On average half of a window's rows are used up, so the period is nearly two spans.

In a full shuffle of remote data, every chunk is worth doing ahead, since its batch would otherwise
wait for the server. They are fetched by their byte ranges, many to a thread. One that no other
batch shares is kept as it came, and its batch decodes it as it would a local one.

Nothing here decides a value. A batch reads for itself the rows that are not kept: those that no
other batch shares a chunk with, that found no room, or that failed to decode. So an error is
raised by the batch that it belongs to.
"""

import bisect
import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxtraj._arrays.chunk_cache import ChunkCache
from jaxtraj._arrays.kept_rows import Budget, KeptRows
from jaxtraj._base.lru import KeyedLock
from jaxtraj._base.segments import equal_runs
from jaxtraj._base.threads import WAIT_SECONDS, ThreadPool, thread_budget
from jaxtraj._batches.pool import Pool
from jaxtraj._batches.stream import Stream
from jaxtraj._containers.video.decoder import DECODERS
from jaxtraj._io.remote.store import MAX_IN_FLIGHT
from jaxtraj._sampling.coming import Coming, SharedColumns, large_rows

# In spans. What the period leaves of two is room to work ahead in.
PERIOD = 1.7
_LONGEST_WINDOW, _HORIZON = 3, 5
# Of the period. A shorter window is not worth a decoding, and joins the next.
_SHORTEST_WINDOW = 0.1
# A chunk's use has ended if none comes where so many would be expected.
_USES_MISSED = 8
# The order is worked out for at most so many uses of a row, or epochs, and at least these batches.
_MAX_USES, _MAX_EPOCHS, _MIN_BATCHES = 1 << 21, 8, 64
_BATCHES_AT_ONCE, _BLOCKS_A_SPAN = 16, 16
# Small chunks share a task of this size.
_TASK_BYTES = 2 << 20
# A video is decoded a piece at a time, and goes on. These are before and after resizing.
_PIECE_FRAME_BYTES, _PIECE_ROW_BYTES = 64 << 20, 16 << 20
# Enough that no connection idles between one batch's requests and the next's.
_FETCHES_AHEAD = 4 * MAX_IN_FLIGHT
# The limit wavers with the free memory. Rows are given up only once they are this far over it.
_OVERDRAFT = 1.15
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)

_RESERVING = KeyedLock()


class _Wanted(NamedTuple):
    """Rising rows, each with the start of its chunk, and its first and last batch in the window."""

    rows: np.ndarray
    chunks: np.ndarray
    firsts: np.ndarray
    lasts: np.ndarray

    def only(self, places: np.ndarray | slice) -> "_Wanted":
        return _Wanted(*(field[places] for field in self))


def budget_of(columns: SharedColumns) -> Budget:
    """The least of the datasets' that were given one, or else the default."""
    budgets = [column.budget for column in columns.columns]
    return min(budgets, key=lambda own: math.inf if own.max_bytes is None else own.max_bytes)


class LookAhead:
    """Keeps the rows of an iterator's coming batches in its cache.

    Args:
        numbers: The batches, each of which must go through `waiting_for`, about in this order.
            Here they go by their place among these.
        threads: How many decode. With 0, a batch's reader does, when it has to.
        readers: Stopping them stops the decoding too.
        pool: If there is one, a chunk waits for it to fetch its episode.

    Attributes:
        longest_block: In batches. A block frees its rows only at its end.
    """

    def __init__(
        self,
        stream: Stream,
        numbers: range,
        threads: int,
        readers: ThreadPool,
        pool: Pool | None,
        cache: ChunkCache,
    ) -> None:
        self._stream, self._columns, self._numbers = stream, stream.shared_columns, numbers
        self._threads, self._readers, self._pool, self._cache = threads, readers, pool, cache
        self._kept = cache.kept = KeptRows(self._columns.first_rows)
        self._decoders = ThreadPool(threads, "jaxtraj-reader")
        self._fetchers = ThreadPool(MAX_IN_FLIGHT, "jaxtraj-reader")
        self._is_fetched = self._columns.is_fetched & (threads > 0)
        self._most_tasks = 2 * threads + _FETCHES_AHEAD * self._is_fetched.any()
        self._changed = threading.Condition()
        self._coming: Coming | None = None
        self._longest_span = 0
        self.longest_block = 1
        # The first batch that is not done, and later ones that are.
        self._oldest = 0
        self._done: set[int] = set()
        # The first batch that is not planned for. Batch 0 reads for itself, so that it comes soon,
        # unless it would then ask a server for one camera after another.
        self._planned = 0 if self._is_fetched.any() else 1
        self._postponed: _Wanted | None = None  # What that batch wants, if it had to wait.
        self._period = PERIOD
        self._turn = 0.0  # How far the chunks' turns have come, in periods.
        self._running: list[int] = []  # For each task that has not ended, the batch that it is for.
        self._early: list[int] = []  # The same, sorted, until that batch is the oldest.
        self._budget = budget_of(self._columns)
        self._budget.holders[self] = None

    @property
    def nbytes(self) -> int:
        """What it takes of the budget."""
        return self._kept.nbytes + (self._pool.nbytes if self._pool else 0)

    @property
    def resident_bytes(self) -> int:
        """Without what is only reserved."""
        return self._kept.decoded_bytes + self._cache.nbytes

    @contextlib.contextmanager
    def waiting_for(self, numbers: range) -> Iterator[None]:
        """Waits for the kept rows of these batches, which are then gathered inside the block."""
        first = self._numbers.index(numbers[0])
        batches = range(first, first + len(numbers))
        try:
            self._follow_limit()
            self._wait_for(batches)
            yield
        finally:
            with self._changed:
                self._done.update(batch for batch in batches if batch >= self._oldest)
                while self._oldest in self._done:
                    self._done.remove(self._oldest)
                    self._kept.release(self._oldest)
                    self._oldest += 1
                if self._planned < self._oldest:  # It had to give up rows, and went back.
                    self._planned, self._postponed = self._oldest, None
                del self._early[: bisect.bisect_right(self._early, self._oldest)]
                self._changed.notify_all()
                self._work_ahead()

    def _wait_for(self, batches: range) -> None:
        with self._changed:
            if self._is_fetched.any():  # Requests must keep ahead of the newest reader.
                del self._early[: bisect.bisect_left(self._early, batches.stop)]
            while not self._readers.stopped:
                # Only the oldest goes on without room: the others can expect it to free some.
                is_forced = batches.start <= self._oldest
                while self._planned < batches.stop and self._plan_next(is_forced, is_due=True):
                    pass
                self._work_ahead()
                if min([self._planned, *self._running]) >= batches.stop:
                    return
                self._changed.wait(WAIT_SECONDS)
        raise RuntimeError("The reading threads were stopped.")

    def _work_ahead(self) -> None:
        """It runs under the lock, whenever a batch or a task has ended."""
        if self._coming is None or self._readers.stopped:
            return
        for _ in range(_BATCHES_AT_ONCE):
            has_threads = len(self._running) < self._most_tasks
            if not (has_threads and self._planned < len(self._numbers) and self._plan_next()):
                break

    def _plan_next(self, is_forced: bool = False, is_due: bool = False) -> bool:
        """Starts what the next batch needs decoded, unless that had better wait."""
        batch = self._planned
        if self._pool and not is_forced and not self._pool.has_fetched(batch):
            return False
        span = self._span()
        if not is_due and batch > self._oldest + span:
            return False
        wanted = self._postponed = self._postponed or self._wanted(batch, span)
        if len(wanted.rows):
            if not (is_due or self._is_time_for(batch, wanted)):
                return False
            with _RESERVING.holding(self._budget):
                if is_forced:
                    taken = self._soonest_that_fit(wanted)
                else:
                    count = self._whole_chunks_that_fit(wanted, is_due)
                    taken, self._postponed = (
                        wanted.only(slice(count)),
                        wanted.only(slice(count, None)),
                    )
                is_new, sizes = self._are_new(taken.rows), self._columns.bytes_of(taken.rows)
                for kept in zip(taken.rows.tolist(), sizes.tolist(), taken.lasts.tolist()):
                    self._kept.keep(*kept)
            self._start(batch, taken.only(is_new))
            if not is_forced and len(taken.rows) < len(wanted.rows):
                return False
        self._planned, self._postponed = batch + 1, None
        self._changed.notify_all()
        return True

    def _whole_chunks_that_fit(self, wanted: _Wanted, is_due: bool) -> int:
        """How many rows the first chunks have. All of a pool's may be wanted by one batch."""
        room = self._room(int(self._columns.bytes_of(wanted.rows).sum()) if is_due else 0)
        sizes = self._columns.bytes_of(wanted.rows[: room // self._columns.row_bytes.min()])
        count = int(sizes.cumsum().searchsorted(room, side="right"))
        if count == len(wanted.rows):
            return count
        return int(wanted.chunks.searchsorted(wanted.chunks[count]))

    def _soonest_that_fit(self, wanted: _Wanted) -> _Wanted:
        sizes = self._columns.bytes_of(wanted.rows) * self._are_new(wanted.rows)
        soonest, room = np.argsort(wanted.firsts, kind="stable"), self._room(int(sizes.sum()))
        return wanted.only(np.sort(soonest[sizes[soonest].cumsum() <= room]))

    def _are_new(self, rows: np.ndarray) -> np.ndarray:
        return np.array([row not in self._kept.rows for row in rows.tolist()], bool)

    def _is_time_for(self, batch: int, wanted: _Wanted) -> bool:
        """Rows are made as long before their window as that lasts, or to keep the threads busy.

        Any earlier, a pass in stored order would fill the whole budget for nothing.
        """
        is_near = batch - self._oldest <= wanted.lasts.max() - batch
        return is_near or len(self._early) < self._most_tasks

    # What to keep.

    def _span(self) -> int:
        """How many batches' rows fit. Works out more of the order where a window would pass it."""
        limit, others = self._limit_and_others()
        share = max(limit / (len(others) + 1), limit - sum(other.nbytes for other in others))
        nbytes = share - (self.nbytes - self._kept.nbytes)
        stream, columns, coming = self._stream, self._columns, self._coming
        rows = len(stream.local_rows)
        reach = min(self._planned + _LONGEST_WINDOW * self._longest_span, len(self._numbers))
        if coming is None or self._planned not in coming.batches or reach > coming.batches.stop:
            most = min(
                _HORIZON * limit // (rows * int(columns.row_bytes.min())),
                _MAX_EPOCHS * len(stream.plan) // stream.batch_size,
                _MAX_USES // (rows * max(1, large_rows(stream.plan))),
            )
            count = max(most, _MIN_BATCHES)
            batches = range(self._planned, min(self._planned + count, len(self._numbers)))
            last_rows = stream.rows_of(self._numbers[batches[-1]])
            coming = Coming(stream, columns, self._numbers, batches, stream.local_rows, last_rows)
            self._coming, self._longest_span = coming, count // _HORIZON
        span = min(coming.batches_within(nbytes), self._longest_span)
        self.longest_block = 1 << (span // _BLOCKS_A_SPAN >> 1).bit_length()
        return span

    def _wanted(self, batch: int, span: int) -> _Wanted:
        """The rows to keep of the chunks that this batch needs decoded."""
        assert self._coming is not None
        kept = self._kept.rows
        missing = [
            row
            for row in (self._coming.rows_of(batch).tolist() if span else ())
            if row not in kept or kept[row].last_batch < batch
        ]
        self._turn += 1 / (self._period * max(1, span))
        if not missing:
            return _Wanted(*np.empty((4, 0), np.int64))
        starts, stops = self._columns.chunks_of(np.array(missing))
        uses = self._coming.uses(starts, stops)
        uses = uses[:, (uses[2] >= batch) & (uses[2] < batch + _LONGEST_WINDOW * span)]
        ends = batch + self._windows(starts, uses[0], uses[1], uses[2] - batch, span)
        uses = uses[:, uses[2] < ends[uses[0]]]
        is_shared = np.bincount(uses[0], uses[2] > batch, len(starts)) > 0
        is_fetched = self._is_fetched[self._columns.rows.search(starts)]
        chunks, rows, batches = uses[:, (is_shared | is_fetched)[uses[0]]]
        firsts = np.flatnonzero(np.diff(rows, prepend=-1))
        lasts = np.flatnonzero(np.diff(rows, append=-1))
        return _Wanted(rows[firsts], starts[chunks[firsts]], batches[firsts], batches[lasts])

    def _windows(
        self, starts: np.ndarray, chunks: np.ndarray, rows: np.ndarray, waits: np.ndarray, span: int
    ) -> np.ndarray:
        """For how many batches each chunk is decoded now, given how soon each of its uses comes."""
        is_first = np.diff(rows, prepend=-1) != 0
        chunks, waits = chunks[is_first], waits[is_first]
        within = np.bincount(chunks, waits < span, len(starts))
        is_next = (waits >= span) & (waits < span * (1 + _USES_MISSED / within[chunks]))
        goes_on = np.bincount(chunks, is_next, len(starts)) > 0
        # A chunk holds nothing until its first use in a period, so rare uses allow a longer one.
        between_uses = _LONGEST_WINDOW * len(starts) / len(waits)
        self._period = min(PERIOD + 2 * between_uses, _LONGEST_WINDOW / (1 + _SHORTEST_WINDOW))
        phases = starts.astype(np.uint64) * _GOLDEN_RATIO / 2.0**64
        periods = (phases - self._turn - _SHORTEST_WINDOW) % 1 + _SHORTEST_WINDOW
        return np.where(goes_on, np.ceil(periods * self._period * span), span)

    # The budget.

    def _limit_and_others(self) -> tuple[int, list["LookAhead"]]:
        """Worker processes take every n-th batch, and cannot see what the others hold."""
        others = [
            each
            for each in self._budget.living_holders()
            if not (each is self or each._readers.stopped or each._readers.is_inherited)
        ]
        return self._budget.limit() // max(1, self._numbers.step - len(others)), others

    def _room(self, needed: int) -> int:
        """What is free. For bytes `needed` now, others give up what they have over their share."""
        limit, others = self._limit_and_others()
        share = limit // (len(others) + 1)
        for other in others if needed else ():
            held = self.nbytes + sum(each.nbytes for each in others)
            lacking = min(needed, share - self.nbytes) + held - limit
            if lacking > 0 and other.nbytes > share:
                other._shrink_to(max(share, other.nbytes - lacking))
        return max(0, limit - self.nbytes - sum(other.nbytes for other in others))

    def _follow_limit(self) -> None:
        """Room is reserved long before it is filled, and other processes may take it meanwhile."""
        limit, others = self._limit_and_others()
        held = self.nbytes + sum(other.nbytes for other in others)
        if held > _OVERDRAFT * limit:
            for each in self, *others:
                each._shrink_to(each.nbytes * limit // held)

    def _shrink_to(self, nbytes: int) -> None:
        """May be called by another iterator's thread, for which this one's may be waiting."""
        if self._kept.nbytes and self._changed.acquire(timeout=WAIT_SECONDS):
            try:
                self._kept.shrink_to(nbytes - (self.nbytes - self._kept.nbytes))
                self._planned, self._postponed = max(1, self._oldest), None
            finally:
                self._changed.release()

    # Decoding.

    def _start(self, batch: int, wanted: _Wanted) -> None:
        for number, begin, end in equal_runs(self._columns.rows.search(wanted.rows)):
            own = wanted.only(slice(begin, end))
            if self._is_fetched[number]:  # Neighbours share a request.
                is_apart = (np.diff(own.chunks) != 0) & (np.diff(own.rows) > 1)
                requests = np.append(0, is_apart.cumsum())
                for _, first, stop in equal_runs(requests // MAX_IN_FLIGHT):
                    part = slice(first, stop)
                    numbers = requests[part] % MAX_IN_FLIGHT
                    fetch = functools.partial(self._fetch, batch, number, own.only(part), numbers)
                    self._submit(self._fetchers, fetch, batch, int(numbers[-1]) + 1)
            else:
                before = own.chunks.searchsorted(own.chunks) * self._columns.row_bytes[number]
                for _, first, stop in equal_runs(before // _TASK_BYTES):
                    rows = own.rows[first:stop]
                    decode = functools.partial(self._decode, batch, number, rows, self._cache)
                    self._submit(self._decoders, decode, batch, 1)

    def _submit(self, pool: ThreadPool, work: Callable[[], None], batch: int, tasks: int) -> None:
        for _ in range(tasks):
            self._running.append(batch)
            bisect.insort(self._early, batch)
        try:
            pool.submit(work)
        except RuntimeError:  # The system allows no more threads.
            for _ in range(tasks):
                self._running.remove(batch)

    def _fetch(self, batch: int, number: int, wanted: _Wanted, requests: np.ndarray) -> None:
        """Runs in a fetching thread. If it fails, the rows are left to their batches.

        `requests` has each row's, from 0. Each counts as a task, which lasts until it is decoded.
        """
        column, left = self._columns.columns[number], int(requests[-1]) + 1
        if not self._readers.stopped:
            with contextlib.suppress(Exception):
                rows = wanted.rows - self._columns.first_rows[column]
                fetched = column.fetched(rows, self._cache.timings)
                is_shared = np.bincount(requests, wanted.lasts > batch) > 0
                self._kept.put_fetched(wanted.rows[~is_shared[requests]].tolist(), fetched)
                for request in np.flatnonzero(is_shared).tolist():
                    rows = wanted.rows[requests == request]
                    self._decoders.submit(self._decode, batch, number, rows, fetched)
                    left -= 1
        self._end_tasks(batch, left)

    def _decode(self, batch: int, number: int, rows: np.ndarray, cache: ChunkCache) -> None:
        """Runs in a decoding thread, for rows of one column."""
        column, step = self._columns.columns[number], len(rows)
        if frame_bytes := self._columns.frame_bytes[number]:
            step = max(
                1, min(_PIECE_FRAME_BYTES // frame_bytes, _PIECE_ROW_BYTES // column.row_bytes)
            )
        try:
            with thread_budget(1), DECODERS.reserving(), contextlib.suppress(Exception):
                for piece in np.split(rows, range(step, len(rows), step)):
                    if self._readers.stopped:
                        break
                    self._follow_limit()
                    own = piece[~self._are_new(piece)]  # The others were given up.
                    values = column.take(own - self._columns.first_rows[column], cache)
                    for row, value in zip(own.tolist(), values):
                        # A copy, so that each is freed on its own.
                        self._kept.put(row, value.copy() if len(values) > 1 else value)
        finally:
            self._end_tasks(batch, 1)

    def _end_tasks(self, batch: int, count: int) -> None:
        with self._changed:
            for _ in range(count):
                self._running.remove(batch)
            if batch not in self._running:
                self._changed.notify_all()
            self._work_ahead()
