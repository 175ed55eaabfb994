"""A column that reads its rows from the dataset's files."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.segments import equal_runs, starts_of
from jaxtraj._base.threads import for_each
from jaxtraj._columns.column import Column
from jaxtraj._columns.dtypes import convert
from jaxtraj._columns.stored import StoredArray
from jaxtraj._io.faults import FileChanged
from jaxtraj._io.files import File, bytes_of


class DatasetChanged(FormatError, FileChanged):
    """`FileChanged` as users get it, who were promised a `FormatError`. It is not damage.

    Code that skips, masks or remembers a column's errors lets every `OSError` through first.
    """


class StreamedColumn(Column):
    """One stored array per episode, end to end, converted to one dtype.

    Attributes:
        key: The path under which the format gave the arrays.
        owners: The file and episode name of each array, for messages and cache keys.
        variant: JSON-like decode options that change the values, for cache keys.
    """

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        dtype: np.dtype,
        key: str,
        owners: Sequence[tuple[str, str]],
        variant: Any = None,
    ) -> None:
        self.counts = np.array([array.shape[0] for array in arrays], np.int64)
        super().__init__(int(self.counts.sum()), arrays[0].shape[1:], dtype)
        self.starts = starts_of(self.counts)
        self.arrays = arrays
        self.key = key
        self.owners = owners
        self.variant = variant

    def __reduce__(self) -> tuple[Any, ...]:
        return StreamedColumn, (self.arrays, self.dtype, self.key, self.owners, self.variant)

    @property
    def is_streamed(self) -> bool:
        return True

    @property
    def needs_decoding(self) -> bool:
        return any(array.extents() is None for array in self.arrays)

    def prepare(self, number: int) -> None:
        try:
            self.arrays[number].prepare()
        except (FormatError, FileChanged) as error:
            raise self._located(error, number) from error

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        if not out.size:
            return
        if self._plain is not None:
            self._read_plain(self._plain, rows, out)
        elif np.all(rows[1:] > rows[:-1]):
            self._decode(rows, out)
        else:
            distinct, places = np.unique(rows, return_inverse=True)
            self.take(distinct).take(places, axis=0, out=out, mode="clip")

    def pieces(self, nbytes: int) -> Iterator[tuple[int, int]]:
        """Row ranges of about `nbytes` that cover the column and decode nothing twice."""
        rows = max(1, nbytes // max(1, self.row_bytes))
        begin = 0
        for array, start in zip(self.arrays, self.starts.tolist()):
            stop = start + array.shape[0]
            cuts = array.cuts(rows)[1:] if array.shape[0] > rows else ()
            for end in (*(start + cut for cut in cuts), stop):
                if end < stop or end - begin >= rows // 8:  # Short episodes share a piece.
                    yield begin, end
                    begin = end
        if begin < self.rows:
            yield begin, self.rows

    def array_numbers(self, rows: Any) -> np.ndarray:
        return np.searchsorted(self.starts, rows, side="right") - 1

    def _decode(self, rows: np.ndarray, out: np.ndarray) -> None:
        numbers = self.array_numbers(rows)
        local = rows - self.starts[numbers]

        def decode(run: tuple[int, int, int]) -> None:
            number, begin, end = run
            array, target = self.arrays[number], out[begin:end]
            try:
                if array.dtype == self.dtype:
                    array.read(local[begin:end], target)
                else:
                    stored = np.empty(target.shape, array.dtype)
                    array.read(local[begin:end], stored)
                    convert(stored, target)
            except (FormatError, FileChanged) as error:
                raise self._located(error, number) from error

        runs = list(equal_runs(numbers))
        if self.is_large:
            for_each(decode, runs)
        else:
            for run in runs:
                decode(run)

    @cached_property
    def _plain(self) -> "_PlainRows | None":
        """Where every row lies, if all can be read without decoding or converting."""
        files: dict[File, int] = {}
        rows: list[int] = []
        offsets: list[int] = []
        numbers: list[int] = []
        for array, start in zip(self.arrays, self.starts.tolist()):
            extents = array.extents() if array.dtype == self.dtype else None
            if extents is None:
                return None
            rows += [start + row for row in extents.rows]
            offsets += extents.offsets
            numbers += [files.setdefault(extents.file, len(files))] * len(extents.rows)
        return list(files), np.array([rows, offsets, numbers], np.int64)

    def _read_plain(self, plain: "_PlainRows", rows: np.ndarray, out: np.ndarray) -> None:
        files, (first_rows, first_offsets, file_numbers) = plain
        extent = np.searchsorted(first_rows, rows, side="right") - 1
        offsets = first_offsets[extent] + (rows - first_rows[extent]) * self.row_bytes
        owners = file_numbers[extent]
        # One read for each run of rows that are neighbours both in the batch and in the file.
        breaks = (offsets[1:] != offsets[:-1] + self.row_bytes) | (owners[1:] != owners[:-1])
        edges = np.concatenate([[0], np.flatnonzero(breaks) + 1, [len(rows)]])
        # Padding repeats a row, and a copy is cheaper than a read.
        is_copy = np.zeros(len(rows), bool)
        is_copy[edges[1:-1]] = (np.diff(edges)[1:] == 1) & (np.diff(rows)[edges[1:-1] - 1] == 0)
        order = np.flatnonzero(~is_copy[edges[:-1]])
        order = order[np.argsort(owners[edges[order]], kind="stable")]
        begins, ends = edges[order], edges[order + 1]
        runs = zip(
            (begins * self.row_bytes).tolist(),
            (ends * self.row_bytes).tolist(),
            offsets[begins].tolist(),
        )
        buffer = bytes_of(out)
        for owner, first, last in equal_runs(owners[begins]):
            begin = int(begins[first]) * self.row_bytes
            try:
                with files[owner].open() as handle:
                    for begin, end, offset in itertools.islice(runs, last - first):
                        handle.read_into(buffer[begin:end], offset)
            except (FormatError, FileChanged) as error:
                number = int(self.array_numbers(rows[begin // self.row_bytes]))
                raise self._located(error, number) from error
        for copies, begin, end in equal_runs(is_copy):
            if copies:
                out[begin:end] = out[begin - 1]

    def _located(self, error: FormatError | FileChanged, number: int) -> FormatError:
        (file, episode), is_damage = self.owners[number], isinstance(error, FormatError)
        kind = FormatError if is_damage else DatasetChanged
        return kind(str(error), file=file, episode=episode, key=self.key)


# The files, and for each extent its first row, byte offset and place among the files.
_PlainRows = tuple[list[File], np.ndarray]
