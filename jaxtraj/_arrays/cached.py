"""Columns that are decoded once into the cache folder, and gathered from there."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from jaxtraj._arrays.array import Array
from jaxtraj._arrays.chunk_cache import NO_CACHE, ChunkCache
from jaxtraj._arrays.fill import UnreadableEpisodes, in_pieces
from jaxtraj._arrays.streamed import StreamedArray
from jaxtraj._base.errors import FormatError
from jaxtraj._base.progress import Advance
from jaxtraj._base.segments import Ranges
from jaxtraj._io.cache_file import Section, SectionRows, WriteAt
from jaxtraj._io.disk_cache import CacheEntry, reopen_entry
from jaxtraj._io.files import bytes_of
from jaxtraj._io.urls import real_path

_DAMAGE = " (unreadable episodes)"


def entry_of(column: StreamedArray, note: str = "") -> CacheEntry:
    numbers: dict[str, int] = {}
    episodes = [(numbers.setdefault(file, len(numbers)), name) for file, name in column.owners]
    owners = [real_path(file) for file in numbers]
    request = [owners, episodes, column.counts, column.row_shape, column.dtype.name, column.variant]
    # Sorted, since their order depends on which episodes happened to be described together.
    return CacheEntry.of(
        sorted(column.used_files(), key=lambda file: file.path), column.key + note, request
    )


def raise_known_damage(column: StreamedArray) -> None:
    """Repeats what an earlier build found, so that skipping it again needs no decoding."""
    data = entry_of(column, _DAMAGE).read()
    if data:
        found = json.loads(data)
        raise UnreadableEpisodes({number: FormatError(message) for number, message in found})


def onto_disk(column: StreamedArray, advance: Advance, find_all: bool) -> "CachedArray":
    def fill(write_at: WriteAt) -> None:
        def write_piece(start: int, stop: int) -> None:
            write_at(start * column.row_bytes, bytes_of(column.take(np.arange(start, stop))))

        in_pieces(column, write_piece, advance, find_all)

    try:
        return CachedArray(entry_of(column).open_or_build(column.nbytes, fill), column)
    except UnreadableEpisodes as damage:
        found = json.dumps([(n, str(error)) for n, error in damage.errors.items()]).encode()
        entry_of(column, _DAMAGE).write(found)
        raise


class SectionArray(Array):
    """Rows that lie end to end in a section of a cache entry or an index, and stay on disk.

    A subclass says how it is pickled, and so what a worker does that finds the file gone.
    """

    def __init__(self, data: SectionRows, shape: tuple[int, ...], dtype: np.dtype) -> None:
        super().__init__(shape, dtype)
        self._data = data

    def read(
        self,
        rows: np.ndarray,
        out: np.ndarray,
        targets: np.ndarray | None = None,
        cache: ChunkCache = NO_CACHE,
    ) -> None:
        if len(rows) and self.row_bytes:
            self._data.gather(self._section_rows(rows) * self.row_bytes, out, targets)

    def _section_rows(self, rows: np.ndarray) -> np.ndarray:
        return rows.astype(np.int64, copy=False)


class CachedArray(SectionArray):
    """A cache entry. Every process that reads it shares the same pages of RAM.

    Attributes:
        origin: The same rows in the dataset, for a worker that finds the entry gone.
        kept: Which of the entry's rows these are, if not all.
    """

    def __init__(self, data: SectionRows, origin: Array, kept: Ranges | None = None) -> None:
        super().__init__(data, origin.shape, origin.dtype)
        self.origin, self.kept = origin, kept

    def _section_rows(self, rows: np.ndarray) -> np.ndarray:
        return super()._section_rows(rows) if self.kept is None else self.kept.original(rows)

    def mapped_view(self, start: int, stop: int) -> np.ndarray | None:
        if self.kept is not None:
            return None
        return self._data.mapped().view(self.dtype).reshape(-1, *self.row_shape)[start:stop]

    def narrowed(self, needed: Ranges) -> tuple[Array, Ranges]:
        if self.kept is not None:
            return super().narrowed(needed)
        origin, kept = self.origin.narrowed(needed)
        return (self if origin is self.origin else CachedArray(self._data, origin, kept)), kept

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (
            Path(self._data.file.path).parent,
            self._data.section,
            self.origin,
            self.kept,
        )


def _reopen(folder: Path, section: Section, origin: Array, kept: Ranges | None) -> Array:
    data = reopen_entry(folder, section)
    return origin if data is None else CachedArray(data, origin, kept)
