"""Columns decoded once into the cache folder and memory-mapped from there."""

import json
import mmap
from pathlib import Path
from typing import Any

import numpy as np

from jaxtraj._base.errors import CacheError
from jaxtraj._base.progress import Advance
from jaxtraj._columns.column import Column, MemoryColumn
from jaxtraj._columns.fill import UnreadableEpisodes, in_pieces
from jaxtraj._columns.streamed import StreamedColumn
from jaxtraj._io.cache_folder import CacheEntry
from jaxtraj._io.files import bytes_of

_DAMAGE = " (unreadable episodes)"


def entry_of(column: StreamedColumn, note: str = "") -> CacheEntry:
    files = {file: None for array in column.arrays for file in array.files}
    numbers: dict[str, int] = {}
    episodes = [(numbers.setdefault(file, len(numbers)), name) for file, name in column.owners]
    request = [episodes, column.counts, column.shape, column.dtype.name, column.variant]
    return CacheEntry.of(files, column.key + note, request)


def raise_known_damage(column: StreamedColumn) -> None:
    """Repeats what an earlier build found, so that skipping it again needs no decoding."""
    if path := entry_of(column, _DAMAGE).find():
        raise UnreadableEpisodes(dict(json.loads(path.read_bytes())))


def onto_disk(column: StreamedColumn, advance: Advance, find_all: bool) -> "MappedColumn":
    def write(path: Path) -> None:
        path.touch()

        def write_piece(start: int, stop: int) -> None:
            piece = column.take(np.arange(start, stop))
            # Unlike a store to a mapping, a write reports a full disk as an error.
            with path.open("r+b") as stream:
                stream.seek(start * column.row_bytes)
                stream.write(bytes_of(piece))

        in_pieces(column, write_piece, advance, find_all)

    entry = entry_of(column)
    try:
        return MappedColumn(entry.find_or_build(write), entry, column)
    except UnreadableEpisodes as error:
        reasons = json.dumps(list(error.reasons.items())).encode()
        entry_of(column, _DAMAGE).find_or_build(lambda path: path.write_bytes(reasons))
        raise


class MappedColumn(MemoryColumn):
    """A cache entry. Every process that maps it shares the same pages."""

    def __init__(self, path: Path, entry: CacheEntry, origin: StreamedColumn) -> None:
        with path.open("rb") as stream:
            self._map = mmap.mmap(stream.fileno(), origin.nbytes, access=mmap.ACCESS_READ)
        array = np.frombuffer(self._map, origin.dtype).reshape(origin.rows, *origin.shape)
        super().__init__(array, origin)
        self._entry = entry

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self._check_size()
        super().read(rows, out)

    def view(self, start: int, stop: int) -> np.ndarray:
        self._check_size()
        return super().view(start, stop)

    def _check_size(self) -> None:
        # Touching pages past the end of the file would kill the process.
        if self._map.size() < self.nbytes:
            raise CacheError(
                f"The cache entry {self._entry.folder} was truncated while in use. "
                "Load the dataset again to rebuild it."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._entry, self._origin)


def _reopen(entry: CacheEntry, origin: StreamedColumn) -> Column:
    path = entry.find()
    return origin if path is None else MappedColumn(path, entry, origin)
