"""Which stored rows the coming batches read, and which of them are decoded together."""

import bisect
import collections
import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from jaxtraj._arrays.array import Array, as_array
from jaxtraj._arrays.chunk_cache import NO_CACHE
from jaxtraj._arrays.images import EncodedFrames
from jaxtraj._arrays.streamed import StreamedArray
from jaxtraj._base.errors import FormatError
from jaxtraj._base.segments import Segments, expand
from jaxtraj._containers.bags.cameras import BagVideo
from jaxtraj._containers.video.arrays import VideoArray
from jaxtraj._io.remote.files import concurrently
from jaxtraj._sampling.batching import Batching
from jaxtraj._sampling.plan import SourcePlan
from jaxtraj._sampling.windows import AT_T

_VIDEOS = (VideoArray, BagVideo)

_JOINED_FRAMES = 16


class SharedColumns:
    """The stored columns of which several records need one chunk, with their rows end to end.

    These have chunks of many rows, or rows that must be decoded and that several records read.

    Args:
        has_pool: If not, all large remote columns are among them, to be fetched chunk by chunk.
        is_dense: Whether neighbouring rows are needed at about the same time. Short groups of
            pictures then count as one chunk, since a decoder is quicker going on than starting.

    Attributes:
        is_fetched: For each, whether it is such a remote one.
        frame_bytes: For each that is video, the size of a frame before any resizing; else 0.
    """

    def __init__(self, plan: SourcePlan, has_pool: bool, is_dense: bool) -> None:
        self._is_dense = is_dense
        uses: dict[StreamedArray, int] = {}
        for column, steps in _rows_a_record(plan).items():
            for stored in dict.fromkeys(_streamed_in(column)):
                uses[stored] = uses.get(stored, 0) + steps
        fetched = {column for column in uses if column.is_remote and not has_pool}
        self.columns = [c for c in uses if c.is_large and (c in fetched or _is_shared(c, uses[c]))]
        self.is_fetched = np.array([column in fetched for column in self.columns], bool)
        videos = [_inside(column.array_of(0), _VIDEOS) for column in self.columns]
        self.frame_bytes = [video.row_bytes if video else 0 for video in videos]
        self.row_bytes = np.array([column.row_bytes for column in self.columns], np.int64)
        self.rows = Segments(np.array([column.rows for column in self.columns], np.int64))
        self.first_rows = dict(zip(self.columns, self.rows.starts.tolist()))
        self._episodes = Segments(
            np.concatenate([np.empty(0, np.int64), *(column.counts for column in self.columns)])
        )
        self._columns_episodes = Segments(np.array([len(c.counts) for c in self.columns], np.int64))
        self._is_rowwise = np.array(
            [bool(_inside(c.array_of(0), EncodedFrames)) for c in self.columns]
        )
        self._edges: dict[int, Sequence[int]] = {}

    def bytes_of(self, rows: np.ndarray) -> np.ndarray:
        return self.row_bytes[self.rows.search(rows)]

    def chunks_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The starts and stops of the chunks that hold these rows, each once and rising."""
        starts, stops = rows.copy(), rows + 1
        places = np.flatnonzero(~self._is_rowwise[self.rows.search(rows)])
        episodes = self._episodes.search(rows[places]).tolist()
        self._find_edges({*episodes}.difference(self._edges))
        for place, row, episode in zip(places.tolist(), rows[places].tolist(), episodes):
            edges = self._edges[episode]
            after = bisect.bisect_right(edges, row)
            starts[place], stops[place] = edges[after - 1], edges[after]
        starts, distinct = np.unique(starts, return_index=True)
        return starts, np.minimum(
            stops[distinct], self._episodes.ends[self._episodes.search(starts)]
        )

    def _find_edges(self, episodes: set[int]) -> None:
        """Only for episodes that a batch reads, since a video's header may have to be fetched."""
        slow = []
        for episode in episodes:
            number = int(self._columns_episodes.search(episode))
            column = self.columns[number]
            array = column.array_of(episode - self._columns_episodes.starts.item(number))
            video = _inside(array, VideoArray)
            # A mounted bucket or a network file system takes as long to open a file as a server.
            if column.is_remote or (isinstance(video, VideoArray) and not video.video.is_indexed):
                slow.append((episode, number, array))
            else:
                self._edges[episode] = self._edges_of(episode, number, array)
        concurrently(lambda own: self._edges.update({own[0]: self._edges_of(*own)}), slow)

    def _edges_of(self, episode: int, number: int, array: Array) -> Sequence[int]:
        if self.is_fetched[number] and isinstance(video := _inside(array, VideoArray), VideoArray):
            with contextlib.suppress(FormatError, OSError):
                video.frame_numbers()  # Until its header is read, a file is one chunk.
        first, starts = self._episodes.starts.item(episode), _chunk_starts(array)
        if self._is_dense and self.frame_bytes[number]:
            starts = starts[np.diff(starts // _JOINED_FRAMES, prepend=-1) > 0]
        step = int(starts[1]) if len(starts) > 1 else array.rows
        if np.array_equal(starts, np.arange(0, array.rows, step)):  # These take no memory.
            return range(first, first + array.rows + step, step)
        return memoryview(np.append(starts, array.rows) + first)


class Coming:
    """Each use of a row of some columns, by a stretch of this process's batches.

    Args:
        numbers: All its batches. Here they go by their place among these.
        batches: The stretch.
        rows: Which it reads of a whole batch.
        last_rows: Which it reads of the last of `numbers`.
    """

    def __init__(
        self,
        batching: Batching,
        columns: SharedColumns,
        numbers: range,
        batches: range,
        rows: np.ndarray,
        last_rows: np.ndarray,
    ) -> None:
        self.batches = batches
        numbers = numbers[batches.start : batches.stop]
        whole = numbers[: len(numbers) - (numbers[-1] >= batching.whole_batches)]
        found = [np.empty((2, 0), np.int64)]
        for first, own, held in (0, whole, rows), (len(whole), numbers[len(whole) :], last_rows):
            if not own:
                continue
            chosen = batching.choose(own, held)
            for column, stored, records in batching.plan.stored_rows(chosen.indices, chosen.bits):
                if column in columns.first_rows:
                    batch = batches.start + first + records // len(held)
                    found.append(np.stack([stored + columns.first_rows[column], batch]))
        used, by = np.concatenate(found, axis=1)
        # Sorted by row, and then by batch. One number sorts several times quicker than two.
        keys = np.sort(used * len(batches) + (by - batches.start))
        self._rows, self._batches = np.divmod(keys, len(batches))
        self._batches += batches.start
        by_batch = np.argsort(by, kind="stable")  # It is a few rising runs.
        self._rows_by_batch = used[by_batch]
        self._batch_starts = by[by_batch].searchsorted(np.arange(batches.start, batches.stop + 1))
        is_first = np.diff(self._rows, prepend=-1) != 0
        new_bytes = columns.bytes_of(self._rows[is_first])
        self._bytes = np.bincount(self._batches[is_first] - batches.start, new_bytes).cumsum()

    def rows_of(self, batch: int) -> np.ndarray:
        place = batch - self.batches.start
        return self._rows_by_batch[self._batch_starts[place] : self._batch_starts[place + 1]]

    def uses(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Three lines: for each use of a row of these chunks, its chunk, its row and its batch."""
        first = self._rows.searchsorted(starts)
        counts = self._rows.searchsorted(stops) - first
        places = expand(first, counts)
        chunks = np.repeat(np.arange(len(starts)), counts)
        return np.stack([chunks, self._rows[places], self._batches[places]])

    def batches_within(self, nbytes: float) -> int:
        """How many batches in a row have distinct rows of at most this size."""
        count = int(self._bytes.searchsorted(nbytes, side="right"))
        return len(self.batches) if count == len(self._bytes) else count


def large_rows(plan: SourcePlan) -> int:
    """How many rows of large leaves a record has."""
    return sum(count for column, count in _rows_a_record(plan).items() if column.is_large)


def _rows_a_record(plan: SourcePlan) -> dict[Array, int]:
    counts: dict[Array, int] = collections.Counter()
    for read in plan.addressing.reads:
        counts[plan.columns[read.column]] += len(plan.windows.get(read.path, AT_T).steps)
    return counts


def _streamed_in(array: Array) -> Iterator[StreamedArray]:
    if isinstance(array, StreamedArray):
        yield array
    elif array.is_streamed:
        for inner in array.inputs:
            yield from _streamed_in(inner)


def _inside(array: Array, kind: type[Array] | tuple[type[Array], ...]) -> Array | None:
    """The first array of this class that one is made from."""
    found = (_inside(inner, kind) for inner in array.inputs)
    return array if isinstance(array, kind) else next(filter(None, found), None)


def _is_shared(column: StreamedArray, uses: int) -> bool:
    """Judged by the first episode, since a wrong answer costs only time."""
    if not column.rows:
        return False
    array = column.array_of(0)
    if _inside(array, _VIDEOS):
        return True
    if _inside(array, EncodedFrames):
        return uses > 1
    with contextlib.suppress(FormatError, OSError):
        if array.knows_chunks and array.chunks(range(array.rows), NO_CACHE).kind == "plain":
            return False
    return uses > 1 or len(_chunk_starts(array)) < array.rows


def _chunk_starts(array: Array) -> np.ndarray:
    """Rising from 0."""
    # If it fails, each batch reads its own rows, and says why.
    with contextlib.suppress(FormatError, OSError):
        chunks = array.chunks(range(array.rows))
        if chunks.kind != "plain" and (len(chunks.first_rows) or chunks.files):
            starts = as_array(chunks.first_rows).astype(np.int64)
            return np.append(0, starts[(starts > 0) & (starts < array.rows)])
    return np.arange(array.rows)
