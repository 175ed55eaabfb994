"""Rows of a Parquet column as stored arrays, read in blocks through one bounded cache.

Parquet cannot give one row without unpacking those before it in its row group.
"""

import collections
import contextlib
import itertools
import math
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._base.segments import equal_runs, starts_of
from jaxtraj._columns.image_codec import decode_image
from jaxtraj._columns.stored import StoredArray
from jaxtraj._containers.arrow.parquet_file import arrow, open_parquet, to_numpy
from jaxtraj._io.files import File

CACHE_BYTES = 128 << 20
# In decoded bytes, which encoded images seldom exceed.
BLOCK_BYTES = 64 << 20
_MAX_READERS = 4
_ENTRY_BYTES = 4096
_RELEASE_BYTES = 8 << 20


class _Cache:
    """The most recently used values, within `CACHE_BYTES`."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.nbytes = 0
        self._entries: collections.OrderedDict[Hashable, tuple[Any, int]]
        self._entries = collections.OrderedDict()
        self._lock = threading.Lock()
        # Threads that miss the same key wait for one read, and few pages are unpacked at once.
        self._readers = [threading.Lock() for _ in range(_MAX_READERS)]

    def get(self, key: Hashable, read: Callable[[], tuple[Any, int]]) -> Any:
        """`read` gives the value and its size."""
        if (entry := self._find(key)) is None:
            with self._readers[hash(key) % _MAX_READERS]:
                if (entry := self._find(key)) is None:
                    self._add(key, entry := read())
        return entry[0]

    def _find(self, key: Hashable) -> tuple[Any, int] | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def _add(self, key: Hashable, entry: tuple[Any, int]) -> None:
        with self._lock:
            self._entries[key] = entry
            self.nbytes += entry[1] + _ENTRY_BYTES
            while self.nbytes > CACHE_BYTES:
                self.nbytes -= self._entries.popitem(last=False)[1][1] + _ENTRY_BYTES


CACHE = _Cache()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=CACHE.reset)


class ParquetArray(StoredArray):
    """Numbers or text, from row `start` of a column in the first of `files`."""

    __slots__ = ("_column", "_start")

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype,
        files: tuple[File, ...],
        column: str,
        start: int,
    ) -> None:
        super().__init__(shape, dtype, files)
        self._column = column
        self._start = start

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        for block, local, begin, end in self._blocks(rows):
            first, last = int(local[0]), int(local[-1])
            values = to_numpy(block.slice(first, last - first + 1))
            shape = values.shape[1:]
            if values.dtype != self.dtype or shape not in (self.shape[1:], (*self.shape[1:], 1)):
                raise FormatError(
                    f"{self.files[0].path} holds {values.dtype} of shape {shape}, where "
                    f"{self.dtype} of shape {self.shape[1:]} was expected. Leave the key out "
                    "with `exclude`, or the episode with on_error='skip'."
                )
            out[begin:end] = values[local - first].reshape(out[begin:end].shape)

    def _blocks(self, rows: np.ndarray) -> Iterator[tuple[Any, np.ndarray, int, int]]:
        """Each block that is needed, its rows, and their range in `rows`."""
        file, column = self.files[0], self._column
        file.check()
        footer, group_starts = CACHE.get(file, lambda: _read_footer(file))
        size = max(1, BLOCK_BYTES // max(1, math.prod(self.shape[1:]) * self.dtype.itemsize))
        rows = rows + self._start
        groups = np.searchsorted(group_starts, rows, side="right") - 1
        within = (rows - group_starts[groups]) % size
        for first, begin, end in equal_runs(rows - within):
            group = int(groups[begin])
            number = (first - int(group_starts[group])) // size

            def read(group: int = group, number: int = number) -> tuple[Any, int]:
                block = _read_block(file, footer, column, group, size, number)
                return block, block.get_total_buffer_size()

            block = CACHE.get((file, column, size, first), read)
            if len(block) <= within[end - 1]:
                raise _too_short(file)
            yield block, within[begin:end], begin, end


class ParquetImages(ParquetArray):
    """A JPEG or PNG file in each row."""

    __slots__ = ()

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        for block, local, begin, end in self._blocks(rows):
            for row, frame in zip(local.tolist(), out[begin:end]):
                decode_image(image_bytes(block, row), frame)


def image_bytes(values: Any, row: int) -> bytes:
    """The encoded image in a column of bytes, or of structs with a field `bytes`."""
    value = values[row].as_py()
    data = value.get("bytes") if isinstance(value, dict) else value
    if not isinstance(data, bytes):
        raise FormatError(
            "a row holds no image, or only its path. Save the dataset with its images embedded, "
            "or leave the key out with `exclude`."
        )
    return data


def first_row(file: File, column: str) -> Any:
    """An Arrow array of one value."""
    return _read_block(file, None, column, 0, 1, 0)


def _read_footer(file: File) -> tuple[tuple[Any, np.ndarray], int]:
    with open_parquet(file) as table:
        footer = table.metadata
        counts = [footer.row_group(n).num_rows for n in range(footer.num_row_groups)]
        if min(counts, default=-1) < 0 or sum(counts) != footer.num_rows:
            raise _too_short(file)
    return (footer, starts_of(counts)), 4 * footer.serialized_size


def _read_block(file: File, footer: Any, column: str, group: int, size: int, number: int) -> Any:
    block = _unpack_block(file, footer, column, group, size, number)
    if file.size > _RELEASE_BYTES:  # Arrow would keep several times a row group for each thread.
        arrow().default_memory_pool().release_unused()
    return block


def _unpack_block(file: File, footer: Any, column: str, group: int, size: int, number: int) -> Any:
    with open_parquet(file, footer) as table:
        batches = table.iter_batches(size, [group], [column], use_threads=False)
        with contextlib.closing(batches):
            for batch in itertools.islice(batches, number + 1):
                if column not in batch.schema.names:
                    break
                if not number:
                    values = batch.column(batch.schema.names.index(column))
                    values.validate(full=True)
                    return values.storage if isinstance(values, arrow().ExtensionArray) else values
                if len(batch) != size:
                    break
                number -= 1
    raise _too_short(file)


def _too_short(file: File) -> FormatError:
    return FormatError(
        f"{file.path} lacks rows that it declares. The file is damaged; download it again."
    )
