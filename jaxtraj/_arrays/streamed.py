"""The column that reads a key's rows from the dataset's files, for all its episodes."""

import array as packed
import collections
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._arrays.array import (
    OPAQUE,
    Array,
    Checksum,
    Chunks,
    Numbers,
    as_array,
    listed,
    shifted,
)
from jaxtraj._arrays.chunk_cache import NO_CACHE, UNPLANNED, ByteRange, ChunkCache
from jaxtraj._arrays.chunked import (
    PlainArray,
    WantedRows,
    compact,
    gather,
    is_rising,
    piece_starts,
    read_each_once,
)
from jaxtraj._arrays.kept_rows import DEFAULT_BUDGET, Budget
from jaxtraj._arrays.views import CastArray
from jaxtraj._base.errors import FormatError, place
from jaxtraj._base.executors import TASK_EPISODES
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.lru import LRU_CACHE, LRUCache
from jaxtraj._base.segments import LEAST_ROW_BYTES, Ranges, Segments, equal_runs, expand
from jaxtraj._base.threads import thread_budget
from jaxtraj._base.timings import Timings
from jaxtraj._io.faults import FileChanged
from jaxtraj._io.files import File, new_buffer
from jaxtraj._io.ranges import join_ranges
from jaxtraj._io.remote.files import AHEAD_BYTES, RemoteFile, concurrently
from jaxtraj._io.remote.store import Get
from jaxtraj._io.remote.together import try_together

# Cutting an episode out of a shared array costs a third of decoding a small frame.
_MAX_KEPT_PARTS = 8192
# A table of encoded rows takes 12 bytes for each.
_MAX_TABLE_ROWS = 1 << 25
_LONG_RUN_ROWS = 1 << 16
# A remote read that nothing has fetched ahead for takes this many episodes at a time, or as many
# more as fit these bytes.
_EPISODES_AT_ONCE, _FETCHED_BYTES = 8, 64 << 20
# While loading, an array is verified if it is this small, or if this share of it is used. A few
# episodes of a vast array are not worth a pass over all of it.
_ALWAYS_VERIFIED_BYTES, _VERIFIED_SHARE = 16 << 20, 0.5
_WHOLE = 1 - 1e-9
# Unplanned reads fetch a stretch of an episode whole, and keep it, from this visit on. That comes
# soon in stored order, in a pool or in a small dataset, and hardly ever in a large one's shuffle.
_VISITS, _STRETCH_ROWS, _MAX_STRETCH_BYTES = 4, 256, 32 << 20

_visits = LRUCache()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_visits.reset)  # Another thread may have held the lock.


class Streaming(NamedTuple):
    """Marks the frames of `stream=True`, which are fetched ahead of their batches."""

    is_remote: bool
    max_memory: int | None


class StreamedArray(Array):
    """Each episode's rows of a reader's arrays, end to end, converted to one dtype.

    Episodes may share an array, so that a hundred thousand of them need only a few objects. A run
    is episodes that follow one another in the same array. Unlike a `JoinedArray`, which has each
    part read its own rows, it hands those of all episodes to one `gather`.

    Attributes:
        spans: Of shape `(3, episodes)`: for each episode, its array's number in `arrays`, its
            first row there, and its number of rows.
        key: The path under which the format gave the arrays.
        owners: The file and name of each episode, for messages and cache keys.
        variant: JSON-like decode options that change the values, for cache keys.
        budget: For its decoded rows, together with those of the dataset's other columns.
    """

    is_streamed = True

    def __init__(
        self,
        arrays: Sequence[Array],
        spans: np.ndarray,
        dtype: np.dtype,
        key: str,
        owners: Sequence[tuple[str, str]],
        variant: Any = None,
        streaming: Streaming | None = None,
        budget: Budget = DEFAULT_BUDGET,
    ) -> None:
        self.counts = spans[2]
        self._episode_rows = Segments(self.counts)
        super().__init__((self._episode_rows.total, *arrays[0].shape[1:]), dtype)
        self.starts = self._episode_rows.starts
        self.arrays = arrays
        self.spans = spans
        self.key = key
        self.owners = owners
        self.variant = variant
        self.streaming = streaming
        self.budget = budget
        self._parts: dict[int, Array] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        layout = self.spans, self.dtype, self.key, self.owners
        return StreamedArray, (
            list(self.arrays),
            *layout,
            self.variant,
            self.streaming,
            self.budget,
        )

    @property
    def is_remote(self) -> bool:
        return self.streaming is not None and self.streaming.is_remote

    def with_streaming(self, streaming: Streaming) -> "StreamedArray":
        """Itself, unless it is large or has frames."""
        if not (self.is_large or len(self.row_shape) >= 3):
            return self
        layout = self.spans, self.dtype, self.key, self.owners
        return StreamedArray(self.arrays, *layout, self.variant, streaming, self.budget)

    def narrowed(self, needed: Ranges) -> tuple[Array, Ranges]:
        firsts, lasts = self.episodes_of(needed.starts), self.episodes_of(needed.stops - 1)
        episodes = np.unique(expand(firsts, lasts - firsts + 1))
        if len(episodes) == len(self.counts):
            return super().narrowed(needed)
        spans = self.spans[:, episodes]
        used, spans[0] = np.unique(spans[0], return_inverse=True)
        arrays = [self.arrays[number] for number in used.tolist()]
        is_sliver = 4 * spans[2].sum() < sum(array.rows for array in arrays)
        if self.is_large and is_sliver and len(episodes) <= TASK_EPISODES:
            # An array that thousands of episodes share describes each, and a task needs few.
            arrays = list(map(self.array_of, episodes.tolist()))
            spans[0], spans[1] = np.arange(len(episodes)), 0
        owners = [self.owners[episode] for episode in episodes.tolist()]
        other = StreamedArray(
            arrays, spans, self.dtype, self.key, owners, self.variant, self.streaming, self.budget
        )
        return other, Ranges.covering(self.starts[episodes], self.starts[episodes] + spans[2])

    # Its episodes.

    def episodes_of(self, rows: Any) -> np.ndarray:
        return self._episode_rows.search(rows)

    def array_of(self, episode: int) -> Array:
        """The episode's own rows, as they are stored."""
        array = self._parts.get(episode)
        if array is None:
            number, first, count = self.spans[:, episode].tolist()
            array = self.arrays[number].part(first, first + count)
            if len(self._parts) < _MAX_KEPT_PARTS:
                self._parts[episode] = array
        return array

    def used_files(self) -> list[File]:
        """Those that these episodes' rows depend on; not those of others that share an array."""
        arrays: list[Array] = []
        for number, begin, end in equal_runs(self.spans[0]):
            is_whole = self.counts[begin:end].sum() == self.arrays[number].shape[0]
            arrays += [self.arrays[number]] if is_whole else map(self.array_of, range(begin, end))
        return list({file: None for array in arrays for file in array.files})

    @property
    def needs_decoding(self) -> bool:
        return not all(
            array.knows_chunks and array.chunks(range(array.rows), NO_CACHE).kind == "plain"
            for array in map(self.array_of, range(len(self.counts)))
        )

    def prepare_episode(self, episode: int) -> None:
        try:
            self.array_of(episode).prepare()
        except (FormatError, FileChanged) as error:
            raise self._located(error, episode) from error

    def _located(self, error: FormatError | FileChanged, episode: int) -> FormatError | FileChanged:
        file, name = self.owners[episode]
        if isinstance(error, FileChanged):
            located = FileChanged(f"{place(file, name, self.key)}: {error}")
            located.filename = error.filename
            return located
        message = str(error)
        if self.streaming and "on_error='skip'" in message:
            message += " Skipping takes a load without stream=True."
        return type(error)(message, file=file, episode=name, key=self.key)

    # Reading.

    def read(
        self,
        rows: np.ndarray,
        out: np.ndarray,
        targets: np.ndarray | None = None,
        cache: ChunkCache = NO_CACHE,
    ) -> None:
        if not (len(rows) and out.size):
            return
        if targets is None and is_rising(rows):
            own = compact(rows)
            self._read_unless_kept(own, out, range(len(rows)), cache)
            for _, error in self.failed_checksums(own, out) if isinstance(own, range) else ():
                raise error
        else:
            read_each_once(self, rows, out, targets, cache, self._read_unless_kept)

    def _read_unless_kept(
        self, rows: Numbers, out: np.ndarray, targets: Numbers, cache: ChunkCache
    ) -> None:
        if cache.kept.may_have(self):
            missing = cache.kept.fill(self, listed(rows), out, listed(targets))
            if len(missing) < len(rows):
                rows, targets = as_array(rows)[missing], as_array(targets)[missing]
        if len(rows):
            self._read_distinct(rows, out, targets, cache)
            cache.timings.add("rows_decoded", len(rows) * self.is_large)

    def _read_distinct(
        self, rows: Numbers, out: np.ndarray, targets: Numbers, cache: ChunkCache
    ) -> None:
        if not self.is_remote:
            self._gather(rows, out, targets, cache)
            return
        rows, targets = as_array(rows), as_array(targets)
        if cache.kept.may_have(self):
            for fetched, places in cache.kept.by_fetch(self, rows.tolist()).items():
                self._read_remote(rows[places], out, targets[places], fetched or cache)
        else:
            self._read_remote(rows, out, targets, cache)

    def _read_remote(
        self, rows: np.ndarray, out: np.ndarray, targets: np.ndarray, cache: ChunkCache
    ) -> None:
        """What the cache lacks is fetched first, many requests at once."""
        owners = self.episodes_of(rows)
        missing = [each for each in np.unique(owners).tolist() if (self, each) not in cache]
        is_pinned = ~np.isin(owners, missing) if missing else slice(None)
        if len(rows[is_pinned]):
            self._gather(rows[is_pinned], out, targets[is_pinned], cache)
        count = _EPISODES_AT_ONCE
        while missing:
            own, missing = np.isin(owners, missing[:count]), missing[count:]
            fetched = self.fetched(rows[own], cache.timings, cache is UNPLANNED)
            self._gather(rows[own], out, targets[own], fetched)
            count = max(_EPISODES_AT_ONCE, count * _FETCHED_BYTES // max(1, fetched.nbytes))

    def _gather(self, rows: Numbers, out: np.ndarray, targets: Numbers, cache: ChunkCache) -> None:
        """Reads all episodes together. If that fails, one at a time, to tell whose fault it is."""
        try:
            # Consecutive rows of few arrays are not worth a table of all.
            is_few = isinstance(rows, range) and (self.is_large or self.has_long_runs)
            if not is_few and self._table is not None:
                gather([WantedRows(self, rows, targets)], out, cache)
            else:
                gather(list(self._split(rows, targets, self._units).values()), out, cache)
            return
        except (FormatError, FileChanged):
            pass
        for episode, own in self._split(rows, targets, np.arange(len(self.counts))).items():
            try:
                gather([own], out, cache)
            except (FormatError, FileChanged) as error:
                raise self._located(error, episode) from error

    def _split(self, rows: Numbers, targets: Numbers, units: np.ndarray) -> dict[int, WantedRows]:
        """The rows of each unit, by its first episode. A unit reaches from there to the next."""
        segments = self._unit_rows if units is self._units else self._episode_rows
        wanted, numbers = {}, listed(rows)
        for unit, begin, end in segments.split(rows):
            start, episode = segments.starts.item(unit), units.item(unit)
            own: Numbers = range(numbers[begin] - start, numbers[end - 1] + 1 - start)
            if len(own) > end - begin:
                own = shifted(rows[begin:end], -start)
            stop = units.item(unit + 1) if unit + 1 < len(units) else len(self.counts)
            wanted[episode] = WantedRows(self._array_from(episode, stop), own, targets[begin:end])
        return wanted

    def _array_from(self, episode: int, stop: int) -> Array:
        """The rows of these episodes of one run, in this column's dtype."""
        if stop - episode == 1:
            array = self.array_of(episode)
        else:
            number, first, _ = self.spans[:, episode].tolist()
            array = self.arrays[number].part(first, int(self.spans[1:, stop - 1].sum()))
        return array if array.dtype == self.dtype else CastArray(array, self.dtype)

    @cached_property
    def _runs(self) -> np.ndarray:
        """The first episode of each."""
        numbers, firsts, counts = self.spans
        goes_on = (numbers[1:] == numbers[:-1]) & (firsts[1:] == (firsts + counts)[:-1])
        return np.flatnonzero(np.append(True, ~goes_on))

    @cached_property
    def _units(self) -> np.ndarray:
        """What is asked for rows: episodes, or runs, since small reads are mostly Python."""
        return np.arange(len(self.counts)) if self.is_large else self._runs

    @cached_property
    def _unit_rows(self) -> Segments:
        return Segments(np.diff(self.starts[self._units], append=self.rows))

    @cached_property
    def has_long_runs(self) -> bool:
        """Whether consecutive rows are quicker asked of their array than found one by one."""
        return not self.is_large and len(self._runs) * _LONG_RUN_ROWS <= self.rows

    def chunks(self, rows: Numbers, cache: ChunkCache | None = None) -> Chunks:
        table = self._table
        if table is None or table.kind == "plain":
            return table or OPAQUE
        index, own = as_array(rows), listed(rows)
        offsets, sizes = (as_array(each)[index].tolist() for each in (table.offsets, table.sizes))
        units = self._unit_rows.search(index)
        files = list(map(table.files.__getitem__, units.tolist()))
        return Chunks("rowwise", own, files, offsets, sizes, table.decode)

    @cached_property
    def _table(self) -> Chunks | None:
        """The chunks of all episodes, if each `knows_chunks` and they are alike.

        Asking a sample's episode for its chunk takes longer than reading a plain row, and a fifth
        of the time of a small JPEG. The table is made when a read first wants it. Of rowwise
        chunks it has no first rows, and one file for each unit.
        """
        first_rows, offsets, sizes = packed.array("q"), packed.array("q"), packed.array("I")
        files: list[File] = []
        kinds: set[Any] = set()
        is_short = self.rows <= _MAX_TABLE_ROWS
        units = itertools.pairwise([*self._units.tolist(), len(self.counts)])
        for (episode, stop), start in zip(units, self._unit_rows.starts.tolist()):
            try:
                array = self._array_from(episode, stop)
                if not array.knows_chunks:
                    return None
                chunks = array.chunks(range(array.shape[0]), NO_CACHE)
            except (FormatError, FileChanged):  # It is raised when that episode is read.
                return None
            if chunks.kind == "plain":
                kinds.add(None)
                first_rows.extend([start + row for row in chunks.first_rows])
                files += chunks.files
            elif chunks.kind == "rowwise" and is_short and max(chunks.sizes) < 1 << 32:
                kinds.add(_sort_of(array))
                sizes.extend(chunks.sizes)
                files.append(chunks.files[0])
            else:
                return None
            offsets.extend(chunks.offsets)
        columns: list[Any] = [np.asarray(own) for own in (first_rows, offsets, sizes)]
        table = Chunks(chunks.kind, columns[0], files, columns[1], columns[2], chunks.decode)
        return table if len(kinds) == 1 else None

    # Fetching ahead.

    def by_episode(self, rows: np.ndarray) -> dict[int, np.ndarray]:
        """Rising rows, as each episode's own."""
        runs = equal_runs(self.episodes_of(rows))
        return {own: rows[begin:end] - self.starts[own] for own, begin, end in runs}

    def byte_ranges(self, episode: int, rows: np.ndarray | None = None) -> list[ByteRange]:
        """What to pin for an episode, or for some of its rows, which rise."""
        return _joined(self._planned_chunks(episode, rows))

    @property
    def has_exact_ranges(self) -> bool:
        """Whether rows can be fetched without a whole record or row group, by its first episode."""
        return self._planned_chunks(0, np.arange(1)).kind != "opaque"

    def fetched(self, rows: np.ndarray, timings: Timings, is_unplanned: bool = False) -> ChunkCache:
        """A cache for one read of these rising rows. It serves no other rows of their episodes."""
        cache, wanted = ChunkCache(math.inf, timings), self.by_episode(rows)
        ranges: dict[int, list[ByteRange]] = {}
        lasting: set[int] = set()
        gets: dict[ByteRange, tuple[memoryview, Get]] = {}

        def plan(episode: int) -> None:
            chunks = self._planned_chunks(episode, wanted[episode])
            ranges[episode] = _joined(chunks)
            if chunks.kind == "opaque":
                lasting.add(episode)
            elif is_unplanned and (wider := self._revisited(episode, wanted[episode])):
                lasting.add(episode)
                ranges[episode] = wider
            else:
                gets.update(_gets_in_loop(ranges[episode]))

        def pin(episode: int) -> None:
            fetch = _fetch_unless_recent if episode in lasting else ByteRange.fetch
            try:
                cache.pin(
                    {(self, episode): ranges[episode]}, lambda own: came.get(own) or fetch(own)
                )
            except (FormatError, FileChanged) as error:
                raise self._located(error, episode) from error

        concurrently(plan, list(wanted))
        with timings.span("fetch"):
            succeeded = try_together([get for _, get in gets.values()])
        came = {own: gets[own][0] for own in itertools.compress(gets, succeeded)}
        whole = {(self, e): own for e, own in ranges.items() if all(map(came.__contains__, own))}
        with thread_budget(1):
            cache.pin(whole, came.__getitem__)
        concurrently(pin, [episode for episode in wanted if (self, episode) not in whole])
        return cache

    def _revisited(self, episode: int, rows: np.ndarray) -> list[ByteRange]:
        """The whole stretches that hold these rows, if reads keep coming back to each of them."""
        ranges, is_worth = [], True
        for start in (np.unique(rows // _STRETCH_ROWS) * _STRETCH_ROWS).tolist():
            stretch = np.arange(start, min(start + _STRETCH_ROWS, self.counts[episode]))
            own = self.byte_ranges(episode, stretch)
            is_worth &= _is_revisited(own)
            ranges += own
        return ranges if is_worth else []

    def _planned_chunks(self, episode: int, rows: np.ndarray | None) -> Chunks:
        """Only their byte ranges count. To find those, a video's header may have to be read."""
        array = self.array_of(episode)
        try:
            chunks = array.chunks(range(array.rows) if rows is None else compact(rows))
        except FileChanged as error:
            raise self._located(error, episode) from error
        except FormatError:
            return OPAQUE  # Reading it says why.
        if len(chunks.sizes) or not self.is_remote:
            return chunks
        return _plain_rows(array, np.arange(array.rows) if rows is None else rows)

    # Going through all of it.

    def pieces(self, nbytes: int) -> Iterator[tuple[int, int]]:
        """Row ranges of about `nbytes` that cover the column and decode nothing twice."""
        rows = max(1, nbytes // max(LEAST_ROW_BYTES, self.row_bytes))
        if self.has_long_runs:  # Cut where the chunks end, which is not where the episodes do.
            for episode, stop in itertools.pairwise([*self._runs.tolist(), len(self.counts)]):
                array, start = self._array_from(episode, stop), int(self.starts[episode])
                cuts = [*piece_starts(array, max(1, rows // 4)), array.rows]
                yield from itertools.pairwise(start + cut for cut in cuts)
            return
        begin = 0
        for episode, (start, count) in enumerate(zip(self.starts.tolist(), self.counts.tolist())):
            if count > rows:
                for cut in piece_starts(self.array_of(episode), rows)[1:]:
                    yield begin, start + cut
                    begin = start + cut
            if start + count - begin >= rows // 8:  # Short episodes share a piece.
                yield begin, start + count
                begin = start + count
        if begin < self.rows:
            yield begin, self.rows

    def failed_checksums(
        self, rows: range, values: np.ndarray | None = None, is_loading: bool = False
    ) -> Iterator[tuple[int, FormatError]]:
        """Each episode of these rows whose array fails a checksum that covers all of it.

        A checksum is compared if the rows are all that it covers, or when loading, enough of that.
        `values` are the rows, which spare a second read.
        """
        numbers, starts = self.spans[0], self.starts
        first, last = self.episodes_of([rows[0], rows[-1]]).tolist()
        if first == last and self.arrays[numbers.item(first)].checksum() is None:
            return
        changes = np.flatnonzero(numbers[first + 1 : last + 1] != numbers[first:last])
        edges = [first, *(changes + first + 1).tolist(), last + 1]
        shares: dict[Checksum, float] = collections.defaultdict(float)
        found = []
        for number, begin, end in zip(numbers[edges[:-1]].tolist(), edges, edges[1:]):
            covered = self.arrays[number].checksum()
            if covered is not None:
                start, stop = max(rows[0], starts[begin]), rows.stop if end > last else starts[end]
                share = covered.share * (stop - start) / self.arrays[number].shape[0]
                shares[covered.checksum] += share
                own = slice(start - rows.start, stop - rows.start)
                found.append((covered.checksum, range(begin, end), own))
        for checksum, episodes, own in found:
            share = shares[checksum]
            is_cheap = share >= _VERIFIED_SHARE or checksum.size <= _ALWAYS_VERIFIED_BYTES
            try:
                if share > _WHOLE or (is_loading and is_cheap):
                    checksum.verify(None if values is None else values[own])
            except FormatError as error:
                for episode in episodes:
                    yield episode, error.within(*self.owners[episode], self.key)


def _sort_of(array: Array) -> tuple[Any, ...]:
    """Equal for arrays that one `decode` serves. Resized frames may be stored in any size."""
    return type(array), array.row_shape, array.dtype, *map(_sort_of, array.inputs)


def _plain_rows(array: Array, rows: np.ndarray) -> Chunks:
    """A byte range for each row, if they are stored as they are, behind whatever converts them."""
    for stored, own, _ in array.stored_rows(rows, rows):
        if isinstance(stored, PlainArray):
            offsets = (stored.offset + np.unique(own) * stored.row_bytes).tolist()
            count = len(offsets)
            return Chunks(
                "plain", (), stored.files[:1] * count, offsets, [stored.row_bytes] * count
            )
    return OPAQUE


def _joined(chunks: Chunks) -> list[ByteRange]:
    """Close chunks are joined here, though `fetch` and a remote file join reads too, since a read
    is served from the cache only if it lies within one range.
    """
    return [
        ByteRange(each.file, each.start, each.stop, chunks.check)
        for each in join_ranges(chunks.files, chunks.offsets, chunks.sizes, AHEAD_BYTES)
    ]


def _gets_in_loop(ranges: list[ByteRange]) -> Iterator[tuple[ByteRange, tuple[memoryview, Get]]]:
    """Those that `try_together` can fetch, each with a buffer and the request that fills it."""
    for each in ranges:
        if isinstance(each.file, RemoteFile) and each.check is None:
            data = new_buffer(each.nbytes)
            if get := each.file.fetch_in_loop(data, each.start):
                yield each, (data, get)


def _is_revisited(stretch: list[ByteRange]) -> bool:
    """Counts a visit. They are forgotten as the bytes would be, had each visit fetched them."""
    nbytes = sum(each.nbytes for each in stretch)
    if nbytes > _MAX_STRETCH_BYTES:
        return False
    return next(_visits.get(tuple(stretch), lambda: (itertools.count(1), nbytes))) >= _VISITS


def _fetch_unless_recent(byte_range: ByteRange) -> memoryview | FormatError:
    """For a record, row group or stretch, of which the next read often wants another part.

    Reads get them from a `ChunkCache` all the same. But that frees a range when it is told to,
    and outside a pool nobody knows when. So they wait in `LRU_CACHE`, within the process's bound.
    """
    return LRU_CACHE.get(byte_range, lambda: (byte_range.fetch(), byte_range.nbytes))
