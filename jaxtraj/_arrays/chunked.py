"""Arrays that lie in files, and `gather`, the one way from their bytes to a batch.

A container knows where a row's chunk lies, and how to decode it. All the rest is the same for
every format, and is here: sorting the rows, joining byte ranges, fetching them from the cache or
the file, spreading the decoding over threads, and putting each row in its place.
"""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._arrays.array import (
    LARGE_ROW_BYTES,
    Array,
    Chunk,
    Chunks,
    Decode,
    Numbers,
    StoredForm,
    as_array,
    listed,
)
from jaxtraj._arrays.chunk_cache import NO_CACHE, ChunkCache
from jaxtraj._base.errors import FormatError
from jaxtraj._base.memory import format_bytes
from jaxtraj._base.segments import adjacent_runs, equal_runs
from jaxtraj._base.storable import storable
from jaxtraj._base.threads import for_each, own_threads
from jaxtraj._io.faults import FileChanged
from jaxtraj._io.files import File, bytes_of, ends_early
from jaxtraj._io.ranges import join_ranges
from jaxtraj._io.remote.files import concurrently

# An array may declare this much, or `MAX_EXPANSION` times the bytes that the file holds for it.
MAX_UNBACKED_BYTES = 256 << 20
MAX_EXPANSION = 20_000
# Limits on a tree of arrays, which links could make endless.
MAX_DEPTH = 32
MAX_NODES = 10_000

# Chunks are fetched and decoded in tasks, within these sizes of their rows. Several tasks for each
# thread even out the work, but each holds the GIL for a while, so they are cut only down to ample.
_LEAST_TASK_BYTES, _AMPLE_TASK_BYTES, _MOST_TASK_BYTES = 512 << 10, 3 << 20, 32 << 20
_MOST_TASKS_A_THREAD = 4
# Any more of the stored bytes would have left the processor's cache before they were decoded.
_MOST_FETCHED_BYTES = 4 << 20
# Reading so many bytes between two ranges costs less than a second read.
_MAX_GAP_BYTES = 16 << 10
# Where a chunk is longer than this many pieces, memory matters more than time.
_MAX_PIECES_UNCUT = 16
_STACK_BYTES = 8 << 20

_Task = Callable[[], None]


class ChunkedArray(Array):
    """An array in a file. A subclass is `storable`, and is of one of two sorts.

    Most implement `chunks`, which says where rows lie and what decodes them; `gather` does the
    rest. Where only a library can find the rows, the array implements `read_rising` instead.
    """

    __slots__ = ()

    def read(
        self,
        rows: np.ndarray,
        out: np.ndarray,
        targets: np.ndarray | None = None,
        cache: ChunkCache = NO_CACHE,
    ) -> None:
        if not len(rows):
            return
        if targets is None and is_rising(rows):
            self.read_rising(rows, out, cache)
        else:
            read_each_once(self, rows, out, targets, cache, self._read_distinct)

    def _read_distinct(
        self, rows: np.ndarray, out: np.ndarray, targets: np.ndarray, cache: ChunkCache
    ) -> None:
        out[targets] = self.take(rows, cache)  # `read_rising` knows of no targets.

    def load(self) -> np.ndarray:
        out = np.empty(self.shape, self.dtype)
        if len(out):
            self.read_rising(np.arange(len(out)), out, NO_CACHE)
        return out

    def read_rising(self, rows: np.ndarray, out: np.ndarray, cache: ChunkCache) -> None:
        """Fills all of `out` with `rows`, which rise strictly and are never empty."""
        gather([WantedRows(self, compact(rows), range(len(rows)))], out, cache)


@storable("plain")
class PlainArray(ChunkedArray):
    """Rows end to end, as NumPy holds them, from `offset` in the first of `files`."""

    knows_chunks = True

    shape: tuple[int, ...]
    dtype: np.dtype
    files: tuple[File, ...]
    offset: int

    def chunks(self, rows: Numbers, cache: ChunkCache | None = None) -> Chunks:
        return Chunks("plain", (0,), self.files[:1], (self.offset,))

    def stored_form(self, rows: range) -> StoredForm:
        start, stop = (self.offset + row * self.row_bytes for row in (rows.start, rows.stop))
        return StoredForm((self.row_shape, self.dtype), [(self.files[0], start, stop)])

    def part(self, start: int, stop: int) -> Array:
        if stop - start == self.shape[0]:
            return self
        shape, offset = (stop - start, *self.shape[1:]), self.offset + start * self.row_bytes
        return dataclasses.replace(self, shape=shape, offset=offset)


@storable("unstacked")
class UnstackedArray(ChunkedArray):
    """An array of shape `(A, B, ...)` as `A * B` rows. Each read takes whole rows of it."""

    stack: Array

    def __post_init__(self) -> None:
        Array.__init__(self, _unstacked_shape(self.stack), self.stack.dtype, self.stack.files)

    @property
    def inputs(self) -> Sequence[Array]:
        return [self.stack]

    def chunks(self, rows: Numbers, cache: ChunkCache | None = None) -> Chunks:
        height = self.stack.shape[1]
        outer = range(rows[0] // height, rows[-1] // height + 1)
        first_rows = self.stack.chunks(outer).first_rows or outer
        return Chunks("opaque", [row * height for row in first_rows])

    def read_rising(self, rows: np.ndarray, out: np.ndarray, cache: ChunkCache) -> None:
        outer, inner = np.divmod(rows, self.stack.shape[1])
        at_once = max(1, _STACK_BYTES // max(1, self.stack.row_bytes))
        for _, begin, end in equal_runs(outer // at_once):
            needed, which = np.unique(outer[begin:end], return_inverse=True)
            out[begin:end] = self.stack.take(needed, cache)[which, inner[begin:end]]


def unstacked(stack: Array) -> Array:
    """The first two axes as one. Plain bytes stay plain."""
    if isinstance(stack, PlainArray):
        return dataclasses.replace(stack, shape=_unstacked_shape(stack))
    return UnstackedArray(stack)


def _unstacked_shape(stack: Array) -> tuple[int, ...]:
    return stack.shape[0] * stack.shape[1], *stack.shape[2:]


def read_each_once(
    array: Array,
    rows: np.ndarray,
    out: np.ndarray,
    targets: np.ndarray | None,
    cache: ChunkCache,
    read_distinct: Callable[[np.ndarray, np.ndarray, np.ndarray, ChunkCache], None],
) -> None:
    """`Array.read`, by a function that takes the same arguments but wants strictly rising rows.

    Each row is read to the last of its targets, and copied from there to the others. The last,
    because windows are padded by repeating their first row more often than not.
    """
    targets = np.arange(len(rows)) if targets is None else targets
    order = rows.argsort(kind="stable")
    rows, targets = rows[order], targets[order]
    is_last = np.ones(len(rows), bool)
    np.not_equal(rows[:-1], rows[1:], out=is_last[:-1])
    distinct, homes = rows[is_last], targets[is_last]
    read_distinct(distinct, out, homes, cache)
    if len(distinct) == len(rows):
        return
    targets, sources = targets[~is_last], homes[distinct.searchsorted(rows[~is_last])]
    if array.is_large:
        for target, source in zip(targets.tolist(), sources.tolist()):
            out[target] = out[source]
    else:
        out[targets] = out[sources]


class WantedRows(NamedTuple):
    """`rows` of an array, which rise strictly, and where each goes in the batch, in any order."""

    array: Array
    rows: Numbers
    targets: Numbers


def gather(wanted: Sequence[WantedRows], out: np.ndarray, cache: ChunkCache) -> None:
    """Reads rows of one or more arrays, of one row shape and dtype, into `out`.

    It goes in two rounds. The first asks each array for its chunks, which may read an index. The
    second runs tasks, each of which fetches a few chunks and decodes them. A codec pushes the
    interpreter out of the processor's caches, so Python between two small frames runs slowly, and
    is better done for all of them beforehand.

    Small rows are mostly Python, for which threads would only queue, so they use none,
    unless they wait for a server.
    """
    tasks: list[_Task] = []
    encoded: list[list[_EncodedChunk]] = [[]] * len(wanted)
    row_bytes = out.nbytes // len(out)
    most_bytes = task_bytes(row_bytes * sum([len(own.rows) for own in wanted]))

    def plan(number: int) -> None:
        own = wanted[number]
        chunks = own.array.chunks(own.rows, cache)
        if chunks.kind == "plain":
            tasks.append(functools.partial(_read_plain, chunks, own, out, cache))
        elif chunks.kind == "opaque":
            tasks.append(functools.partial(_read_opaque, own, out, cache))
        else:
            encoded[number] = _encoded_chunks(chunks, own, row_bytes, most_bytes, cache)

    run: Callable[[Any, Sequence[Any]], None] = for_each
    if row_bytes < LARGE_ROW_BYTES:
        waits = any(file.is_remote for file in wanted[-1].array.files[:1])
        run = concurrently if waits and not cache.nbytes else _one_by_one
    run(plan, range(len(wanted)))
    group: list[_EncodedChunk] = []
    room = 0.0
    for chunk in itertools.chain.from_iterable(encoded):
        if room <= 0:
            group, room = [], 1.0
            tasks.append(functools.partial(_decode, group, out, cache))
        group.append(chunk)
        room -= chunk.share

    def timed(task: _Task) -> None:
        with cache.timings.span("decode"):
            task()

    run(timed, tasks)


def task_bytes(nbytes: int) -> int:
    """How much of some work goes into one task, so that this thread's share of cores is busy."""
    threads = own_threads()
    each = nbytes // (threads * _AMPLE_TASK_BYTES) if threads > 1 else 1
    share = nbytes // (threads * min(max(1, each), _MOST_TASKS_A_THREAD))
    return min(max(_LEAST_TASK_BYTES, share), _MOST_TASK_BYTES)


def _one_by_one(work: Callable[[Any], object], tasks: Iterable[Any]) -> None:
    for task in tasks:
        work(task)


def _read_plain(chunks: Chunks, wanted: WantedRows, out: np.ndarray, cache: ChunkCache) -> None:
    """Reads rows straight from their files into the batch, with no Python for each row.

    A row's chunk gives its file and offset. Rows that are neighbours both in a chunk and in the
    batch, as those of a window are, make one byte range.
    """
    _, rows, targets = wanted
    buffer, size = bytes_of(out), out.nbytes // len(out)
    if len(chunks.first_rows) == 1 and isinstance(rows, range) and isinstance(targets, range):
        offset = chunks.offsets[0] + (rows.start - chunks.first_rows[0]) * size
        own = buffer[targets.start * size : targets.stop * size]
        _read_ranges(chunks.files[:1], [own], [int(offset)], cache)
        return
    rows, first_rows = as_array(rows), as_array(chunks.first_rows)
    numbers = first_rows.searchsorted(rows, side="right") - 1
    offsets = as_array(chunks.offsets)[numbers] + (rows - first_rows[numbers]) * size
    into = as_array(targets) * size
    begins, ends = adjacent_runs(size, offsets, into, apart=numbers)

    starts, stops = into[begins].tolist(), (into[ends - 1] + size).tolist()
    buffers = list(map(buffer.__getitem__, map(slice, starts, stops)))
    files = map(chunks.files.__getitem__, numbers[begins].tolist())
    _read_ranges(files, buffers, offsets[begins].tolist(), cache)


def _read_opaque(wanted: WantedRows, out: np.ndarray, cache: ChunkCache) -> None:
    array, rows, targets = wanted
    place = _adjacent(out, listed(targets))
    if place is None:  # One call all the same, since these rows may share a chunk.
        out[targets] = array.take(as_array(rows), cache)
    else:
        array.read(as_array(rows), place, None, cache)


@dataclasses.dataclass(slots=True)
class _EncodedChunk(Chunk):
    """With what it takes to fetch it, where its rows go, and its share of a task."""

    files: Sequence[File]
    sizes: Sequence[int]
    decode: Decode
    targets: Sequence[int]
    share: float
    is_rowwise: bool


def _encoded_chunks(
    chunks: Chunks, wanted: WantedRows, row_bytes: int, most_bytes: int, cache: ChunkCache
) -> list[_EncodedChunk]:
    """Deals the wanted rows out to their chunks.

    Both rise, so a chunk's rows end where the next chunk begins. If there are as many chunks as
    rows, each has one. Rowwise chunks are taken `step` at a time, since a call to `decode` for
    each would add a third to the time of a small JPEG.
    """
    kind, first_rows, files, offsets, sizes, decode, _ = chunks
    assert decode is not None
    rows, targets, count = listed(wanted.rows), listed(wanted.targets), len(first_rows)
    width, is_rowwise = len(offsets) // count, kind == "rowwise"
    # Small strings may lie in one block, which is then each one's range, and is fetched once.
    stored = sum(dict(zip(offsets, sizes)).values() if is_rowwise else sizes)
    fetched = stored / min(most_bytes, _MOST_FETCHED_BYTES)
    share = max(fetched, (len(rows) * row_bytes + 1) / most_bytes) / count
    step = min(count, math.ceil(1 / share)) if is_rowwise else 1
    found, begin = [], 0
    for number in range(0, count, step):
        end = stop = number + step
        if count < len(rows):
            end = bisect.bisect_left(rows, first_rows[stop], begin) if stop < count else len(rows)
        own = slice(number * width, stop * width)
        found.append(
            _EncodedChunk(
                first_rows[number],
                rows[begin:end],
                (),
                offsets[own],
                cache,
                files[own],
                sizes[own],
                decode,
                targets[begin:end],
                share * step,
                is_rowwise,
            )
        )
        begin = end
    return found


def _decode(chunks: list[_EncodedChunk], out: np.ndarray, cache: ChunkCache) -> None:
    """Fetches the chunks together, and decodes each into its rows."""
    files: list[File] = []
    offsets: list[int] = []
    sizes: list[int] = []
    for chunk in chunks:
        files += chunk.files
        offsets += chunk.offsets
        sizes += chunk.sizes
    places: list[Any] = [
        list(map(out.__getitem__, chunk.targets))
        if chunk.is_rowwise and out.ndim > 1
        else _adjacent(out, chunk.targets)
        for chunk in chunks
    ]
    data, done = fetch(files, offsets, sizes, cache), 0
    put_off: dict[Callable[[list[Any]], None], list[Any]] = {}
    scattered = []
    for chunk, place in zip(chunks, places):
        chunk.data, chunk.put_off = data[done : done + len(chunk.sizes)], put_off
        done += len(chunk.sizes)
        if place is None:
            place = np.empty((len(chunk.rows), *out.shape[1:]), out.dtype)
            scattered.append((chunk.targets, place))
        chunk.decode(chunk, place)
        chunk.data, chunk.put_off = (), None  # The chunks last as long as the whole read.
        if scattered and not put_off:
            targets, values = scattered.pop()
            out[targets] = values
    for decode, jobs in put_off.items():
        decode(jobs)
    for targets, values in scattered:
        out[targets] = values


def _adjacent(out: np.ndarray, targets: Sequence[int]) -> np.ndarray | None:
    """`out[targets]` as a view, if they are consecutive."""
    first, count = targets[0], len(targets)
    if count == 1 or isinstance(targets, range) or targets == list(range(first, first + count)):
        return out[first : first + count]
    return None


def fetch(
    files: Sequence[File], offsets: Sequence[int], sizes: Sequence[int], cache: ChunkCache
) -> list[memoryview]:
    """The bytes of each range. Those that follow one another closely take one read."""
    if cache.nbytes:
        pinned = [cache.pinned(f, at, at + size) for f, at, size in zip(files, offsets, sizes)]
        sizes = [0 if data else size for data, size in zip(pinned, sizes)]
        fetched = _fetch_unpinned(files, offsets, sizes, cache)
        return [data or rest for data, rest in zip(pinned, fetched)]
    return _fetch_unpinned(files, offsets, sizes, cache)


def _fetch_unpinned(
    files: Sequence[File], offsets: Sequence[int], sizes: Sequence[int], cache: ChunkCache
) -> list[memoryview]:
    reads = join_ranges(files, offsets, sizes, _MAX_GAP_BYTES)
    nbytes = 0
    for read in reads:
        if read.start < 0 or read.stop > read.file.size:  # Before memory is spent on it.
            raise ends_early(read.stop)
        nbytes += read.stop - read.start

    # All reads lie end to end in one buffer.
    buffer, base = np.empty(nbytes, np.uint8).data, 0
    buffers, data = [], [buffer[:0]] * len(sizes)
    for read in reads:
        shift = base - read.start
        buffers.append(buffer[base : read.stop + shift])
        for number in read.members:
            place = offsets[number] + shift
            data[number] = buffer[place : place + sizes[number]]
        base = read.stop + shift
    _read_ranges([read.file for read in reads], buffers, [read.start for read in reads], cache)
    return data


def _read_ranges(
    files: Iterable[File], buffers: list[memoryview], offsets: list[int], cache: ChunkCache
) -> None:
    """Fills each buffer from its file. Neighbours that have the same file open it once."""
    begin = nbytes = 0
    with cache.timings.span("fetch"):
        for file, same in itertools.groupby(files):
            end, view = begin + len(list(same)), cache.view(file)
            view.read_ranges(buffers[begin:end], offsets[begin:end])
            if view is file:  # Otherwise the pins and the view count them.
                nbytes += sum(map(len, buffers[begin:end]))
            begin = end
    cache.timings.add("bytes_fetched", nbytes)


def piece_starts(array: Array, rows: int) -> Sequence[int]:
    """Where to cut an array into pieces of about so many rows, so that nothing is decoded twice."""
    try:
        chunks = array.chunks(range(array.rows))
    except (FormatError, FileChanged):
        return [0]  # Reading it says why.
    if chunks.kind == "plain" or not chunks.first_rows:
        return range(0, array.rows, rows)
    starts, longest = [0], rows * _MAX_PIECES_UNCUT
    for begin, end in itertools.pairwise([0, *chunks.first_rows[1:], array.rows]):
        if end - starts[-1] > rows:
            starts += range(begin if begin > starts[-1] else begin + longest, end, longest)
    return starts


def chunks_holding(rows: Numbers, chunk_rows: int) -> Sequence[int]:
    """The numbers of the chunks that hold these rising rows, where all chunks have as many."""
    if isinstance(rows, range):
        return range(rows.start // chunk_rows, (rows.stop - 1) // chunk_rows + 1)
    return list(dict.fromkeys((rows // chunk_rows).tolist()))


def is_rising(rows: np.ndarray) -> bool:
    return len(rows) < 2 or not np.count_nonzero(rows[1:] <= rows[:-1])


def compact(rows: np.ndarray) -> Numbers:
    """Rising rows, as a range if they are consecutive."""
    first = int(rows[0])
    return range(first, first + len(rows)) if rows[-1] - first < len(rows) else rows


def require_backing(nbytes: int, shape: tuple[int, ...], stored_bytes: int) -> None:
    """Refuses an array that declares far more than its file holds, before memory is spent on it."""
    if nbytes > MAX_EXPANSION * stored_bytes:
        raise FormatError(
            f"it declares shape {shape}, which is {format_bytes(nbytes)}, but the file holds only "
            f"{format_bytes(stored_bytes)} for it. It was never written, or the file is damaged. "
            "Leave it out with `exclude`, or record it again."
        )
