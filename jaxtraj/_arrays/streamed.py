"""A column that reads its rows from the dataset's files."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.checksums import runs_to_verify
from jaxtraj._arrays.column import Column
from jaxtraj._arrays.dtypes import convert
from jaxtraj._arrays.frame_table import FrameTable
from jaxtraj._arrays.stored import StoredArray, WorkLeft
from jaxtraj._base.errors import FormatError, place
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.segments import Ranges, adjacent_runs, equal_runs, expand, starts_of
from jaxtraj._base.threads import for_each
from jaxtraj._io.faults import FileChanged
from jaxtraj._io.files import File, bytes_of

# Cutting an episode out of a shared array costs a third of decoding a small frame.
_MAX_KEPT_PARTS = 8192
# Finding a row takes some 60 bytes of index arithmetic, which is more than many rows hold.
_LEAST_ROW_BYTES = 64
_LONG_STRETCH_ROWS = 1 << 16


class StreamedColumn(Column):
    """Each episode's rows of a stored array, end to end, converted to one dtype.

    Episodes may share an array, so that a hundred thousand of them need only a few objects.

    Attributes:
        spans: Of shape `(3, episodes)`: for each episode, its array's number in `arrays`, its
            first row there, and its number of rows.
        key: The path under which the format gave the arrays.
        owners: The file and name of each episode, for messages and cache keys.
        variant: JSON-like decode options that change the values, for cache keys.
    """

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        spans: np.ndarray,
        dtype: np.dtype,
        key: str,
        owners: Sequence[tuple[str, str]],
        variant: Any = None,
    ) -> None:
        self.counts = spans[2]
        super().__init__(int(self.counts.sum()), arrays[0].shape[1:], dtype)
        self.starts = starts_of(self.counts)
        self.arrays = arrays
        self.spans = spans
        self.key = key
        self.owners = owners
        self.variant = variant
        self._parts: dict[int, StoredArray] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments(list(self.arrays), self.spans, self.owners)

    def _arguments(self, arrays: Any, spans: np.ndarray, owners: Any) -> tuple[Any, ...]:
        """For a column like this one, of these episodes."""
        return arrays, spans, self.dtype, self.key, owners, self.variant

    @property
    def is_streamed(self) -> bool:
        return True

    @property
    def needs_decoding(self) -> bool:
        return any(self.array_of(number).extents() is None for number in range(len(self.counts)))

    def files(self) -> list[File]:
        """Those that these episodes' rows depend on; not those of others that share an array."""
        arrays: list[StoredArray] = []
        for number, begin, end in equal_runs(self.spans[0]):
            is_whole = self.counts[begin:end].sum() == self.arrays[number].shape[0]
            arrays += [self.arrays[number]] if is_whole else map(self.array_of, range(begin, end))
        return list({file: None for array in arrays for file in array.files})

    def array_of(self, episode: int) -> StoredArray:
        """The episode's own rows."""
        if (array := self._parts.get(episode)) is None:
            number, first, count = self.spans[:, episode].tolist()
            array = self.arrays[number].part(first, first + count)
            if len(self._parts) < _MAX_KEPT_PARTS:
                self._parts[episode] = array
        return array

    def episodes_of(self, rows: Any) -> np.ndarray:
        return np.searchsorted(self.starts, rows, side="right") - 1

    def prepare(self, episode: int) -> None:
        try:
            self.array_of(episode).prepare()
        except (FormatError, FileChanged) as error:
            raise self._located(error, episode) from error

    def failed_checksums(
        self, rows: range, values: np.ndarray | None = None, is_loading: bool = False
    ) -> Iterator[tuple[int, FormatError]]:
        """Each episode of these rows whose array fails its checksum. `values` spare a read."""
        for run in runs_to_verify(self.arrays, self.spans[0], self.starts, rows, is_loading):
            own = slice(run.rows.start - rows.start, run.rows.stop - rows.start)
            try:
                run.checksum.verify(None if values is None else values[own])
            except FormatError as error:
                for episode in run.episodes:
                    yield episode, error.within(*self.owners[episode], self.key)

    def narrowed(self, needed: Ranges) -> tuple[Column, Ranges]:
        firsts, lasts = self.episodes_of(needed.starts), self.episodes_of(needed.stops - 1)
        episodes = np.unique(expand(firsts, lasts - firsts + 1))
        if len(episodes) == len(self.counts):
            return super().narrowed(needed)
        spans = self.spans[:, episodes]
        used, spans[0] = np.unique(spans[0], return_inverse=True)
        arrays = [self.arrays[number] for number in used.tolist()]
        owners = [self.owners[episode] for episode in episodes.tolist()]
        column = type(self)(*self._arguments(arrays, spans, owners))
        return column, Ranges.covering(self.starts[episodes], self.starts[episodes] + spans[2])

    def pieces(self, nbytes: int) -> Iterator[tuple[int, int]]:
        """Row ranges of about `nbytes` that cover the column and decode nothing twice."""
        rows = max(1, nbytes // max(_LEAST_ROW_BYTES, self.row_bytes))
        if self.has_long_stretches:
            yield from self._pieces_of_stretches(max(1, rows // 4))
            return
        begin = 0
        for episode, (start, count) in enumerate(zip(self.starts.tolist(), self.counts.tolist())):
            if count > rows:
                for cut in self._cuts(episode, rows)[1:]:
                    yield begin, start + cut
                    begin = start + cut
            if start + count - begin >= rows // 8:  # Short episodes share a piece.
                yield begin, start + count
                begin = start + count
        if begin < self.rows:
            yield begin, self.rows

    def _pieces_of_stretches(self, rows: int) -> Iterator[tuple[int, int]]:
        """Cut where the arrays' chunks end, which is not where their episodes do."""
        edges = [*self.starts[self._stretches].tolist(), self.rows]
        for episode, (begin, end) in zip(self._stretches.tolist(), itertools.pairwise(edges)):
            number, first, _ = self.spans[:, episode].tolist()
            try:
                cuts = self.arrays[number].part(first, first + end - begin).cuts(rows)
            except (FormatError, FileChanged):
                cuts = (0,)  # Reading it says why.
            yield from itertools.pairwise([*(begin + cut for cut in cuts), end])

    @cached_property
    def has_long_stretches(self) -> bool:
        """Whether consecutive rows are quicker asked of their array than found one by one."""
        return not self.is_large and len(self._stretches) * _LONG_STRETCH_ROWS <= self.rows

    def read(self, rows: np.ndarray, out: np.ndarray, targets: np.ndarray | None = None) -> None:
        if not (len(rows) and out.size):
            return
        if targets is None and np.all(rows[1:] > rows[:-1]):
            self._read_distinct(rows, out, None)
            if rows[-1] - rows[0] < len(rows):
                for _, error in self.failed_checksums(range(rows[0], rows[-1] + 1), out):
                    raise error
            return
        # Each row is read once, to the last of its targets, and copied from there to the others.
        # The last, because windows are padded by repeating their first row more often than not.
        targets = np.arange(len(rows)) if targets is None else targets
        distinct, last, which = np.unique(rows[::-1], return_index=True, return_inverse=True)
        homes = targets[::-1][last]
        self._read_distinct(distinct, out, homes)
        sources = homes[which[::-1]]
        repeats = np.flatnonzero(sources != targets)
        if self.is_large:
            for target, source in zip(targets[repeats].tolist(), sources[repeats].tolist()):
                out[target] = out[source]
        else:
            out[targets[repeats]] = out[sources[repeats]]

    def _read_distinct(self, rows: np.ndarray, out: np.ndarray, targets: np.ndarray | None) -> None:
        """`rows` rise strictly; their `targets` are in any order."""
        if self.has_long_stretches and targets is None and rows[-1] - rows[0] < len(rows):
            self._read_in_order(rows, out)
        elif self._plain is not None:
            self._read_plain(self._plain, rows, out, targets)
        elif targets is None:
            self._read_in_order(rows, out)
        elif self.is_large:
            self._read_shuffled(rows, out, targets.tolist())
        else:
            out[targets] = self.take(rows)

    def _read_in_order(self, rows: np.ndarray, out: np.ndarray) -> None:
        def decode(run: tuple[int, int, int]) -> None:
            episode, begin, end = run
            self._decode(episode, rows[begin:end], out[begin:end])

        if self.is_large:
            for_each(decode, list(equal_runs(self.episodes_of(rows))))
            return
        # Small reads are mostly Python, so neighbours in one array are read together, in no thread.
        edges = np.append(np.searchsorted(rows, self.starts[self._stretches]), len(rows))
        used = np.flatnonzero(np.diff(edges))
        runs = np.stack([self._stretches[used], edges[used], edges[used + 1]], axis=1)
        for run in runs.tolist():
            decode(run)

    def _read_shuffled(self, rows: np.ndarray, out: np.ndarray, targets: list[int]) -> None:
        """Fetches for every episode, and only then does the decoding that the arrays left over.

        A codec pushes the interpreter out of the processor's caches. So the Python between two
        small frames runs slowly, and is better done for all of them beforehand.
        """
        episodes = self.episodes_of(rows)
        if self._frame_table is not None:
            with contextlib.suppress(FormatError, FileChanged):  # The long way tells whose it is.
                return self._frame_table.read(episodes, rows, out, targets)
        local = rows - self.starts[episodes]
        left: dict[int, WorkLeft] = {}

        def fetch(run: tuple[int, int, int]) -> None:
            episode, begin, end = run
            array = self.array_of(episode)
            try:
                if array.dtype != self.dtype:
                    stored = array.take(local[begin:end])
                    for at, target in enumerate(targets[begin:end]):
                        convert(stored[at : at + 1], out[target : target + 1])
                elif decoding := array.read_to(local[begin:end], out, targets[begin:end]):
                    left[episode] = decoding
            except (FormatError, FileChanged) as error:
                raise self._located(error, episode) from error

        def decode(episode: int) -> None:
            try:
                left[episode]()
            except FormatError as error:
                raise self._located(error, episode) from error

        for_each(fetch, list(equal_runs(episodes)))
        for_each(decode, sorted(left))

    @cached_property
    def _frame_table(self) -> FrameTable | None:
        try:
            return FrameTable.of(map(self.array_of, range(len(self.counts))), self.dtype)
        except (FormatError, FileChanged):  # It is raised when that episode is read.
            return None

    @cached_property
    def _stretches(self) -> np.ndarray:
        """The episodes that do not go on in the array where the one before them ends."""
        numbers, firsts, counts = self.spans
        goes_on = (numbers[1:] == numbers[:-1]) & (firsts[1:] == (firsts + counts)[:-1])
        return np.flatnonzero(np.append(True, ~goes_on))

    def _decode(self, episode: int, rows: np.ndarray, out: np.ndarray) -> None:
        """Reads rows of this episode, and of those that go on from it in the same array."""
        number, first, count = self.spans[:, episode].tolist()
        array, local = self.arrays[number], rows - self.starts[episode]
        is_one_episode = local[-1] < count
        try:
            if is_one_episode:
                array = self.array_of(episode)
            else:
                local += first
            if array.dtype == self.dtype:
                array.read(local, out)
            else:
                convert(array.take(local), out)
        except (FormatError, FileChanged) as error:
            if is_one_episode:
                raise self._located(error, episode) from error
            for own, begin, end in equal_runs(self.episodes_of(rows)):  # To find whose it is.
                self._decode(own, rows[begin:end], out[begin:end])

    def _cuts(self, episode: int, rows: int) -> Sequence[int]:
        try:
            return self.array_of(episode).cuts(rows)
        except (FormatError, FileChanged):
            return (0,)  # Reading it says why.

    @cached_property
    def _plain(self) -> "_PlainRows | None":
        """Where every row lies, if all can be read without decoding or converting."""
        files: dict[File, int] = {}
        rows: list[int] = []
        offsets: list[int] = []
        numbers: list[int] = []
        for episode, start in enumerate(self.starts.tolist()):
            try:
                array = self.array_of(episode)
                extents = array.extents() if array.dtype == self.dtype else None
            except (FormatError, FileChanged):  # It is raised when that episode is read.
                return None
            if extents is None:
                return None
            rows += [start + row for row in extents.rows]
            offsets += extents.offsets
            numbers += [files.setdefault(extents.file, len(files))] * len(extents.rows)
        return list(files), np.array([rows, offsets, numbers], np.int64)

    def _read_plain(
        self, plain: "_PlainRows", rows: np.ndarray, out: np.ndarray, targets: np.ndarray | None
    ) -> None:
        """Reads rows straight from their files into the batch.

        There is no array to ask, only arithmetic: a row's extent gives its file and offset. Rows
        that are neighbours both in the file and in the batch, as those of a window are, make one
        byte range, and each file is asked once for all its ranges.
        """
        files, (first_rows, first_offsets, file_numbers) = plain
        extent = np.searchsorted(first_rows, rows, side="right") - 1
        offsets = first_offsets[extent] + (rows - first_rows[extent]) * self.row_bytes
        into = (np.arange(len(rows)) if targets is None else targets) * self.row_bytes
        owners = file_numbers[extent]
        begins, ends = adjacent_runs(self.row_bytes, offsets, into, apart=owners)

        starts, stops = into[begins].tolist(), (into[ends - 1] + self.row_bytes).tolist()
        buffers = list(map(bytes_of(out).__getitem__, map(slice, starts, stops)))
        sources = offsets[begins].tolist()
        for owner, first, last in equal_runs(owners[begins]):
            try:
                files[owner].read_ranges(buffers[first:last], sources[first:last])
            except (FormatError, FileChanged) as error:
                raise self._located(error, int(self.episodes_of(rows[begins[first]]))) from error

    def _located(self, error: FormatError | FileChanged, episode: int) -> FormatError | FileChanged:
        file, name = self.owners[episode]
        if isinstance(error, FileChanged):
            located = FileChanged(f"{place(file, name, self.key)}: {error}")
            located.filename = error.filename
            return located
        return type(error)(str(error), file=file, episode=name, key=self.key)


# The files, and for each extent its first row, its byte offset and its file's number.
_PlainRows = tuple[list[File], np.ndarray]
