"""Columns that are decoded once into the cache folder, and gathered from there.

A column has one entry. That holds the episodes which no other entry had, and says where the rest
lie. So a dataset that grows, or a subset of one, decodes and stores only what is new.
"""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from jaxtraj._arrays.array import Array
from jaxtraj._arrays.cached_episodes import CachedEpisodes
from jaxtraj._arrays.chunk_cache import NO_CACHE, ChunkCache
from jaxtraj._arrays.fill import UnreadableEpisodes, in_pieces
from jaxtraj._arrays.streamed import StreamedArray
from jaxtraj._base.errors import FormatError
from jaxtraj._base.progress import Advance
from jaxtraj._base.segments import Ranges, Segments, starts_of
from jaxtraj._io.cache_file import Section, SectionRows, WriteAt
from jaxtraj._io.disk import cache_folder, free_bytes
from jaxtraj._io.disk_cache import CacheEntry, Content, EntryFile, reopen_entry, require_room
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


def require_room_for(columns: Sequence[StreamedArray]) -> None:
    if sum(column.nbytes for column in columns) <= free_bytes(cache_folder()):
        return  # To find out what other entries have may take a checksum of the dataset.
    needs = []
    for column in columns:
        if not (entry := entry_of(column)).open():
            rows = int(column.counts[CachedEpisodes(column, entry).missing].sum())
            needs.append((entry, rows * column.row_bytes))
    require_room(needs)


def onto_disk(column: StreamedArray, advance: Advance, find_all: bool) -> "CachedArray":
    entry = entry_of(column)
    try:
        data = entry.open() or entry.build(_content(column, entry, advance, find_all))
    except UnreadableEpisodes as damage:
        found = json.dumps([(n, str(error)) for n, error in damage.errors.items()]).encode()
        entry_of(column, _DAMAGE).write(found)
        raise
    file = cast(EntryFile, data.file)
    if file.others is None:  # One was removed just now.
        return onto_disk(column, advance, find_all)
    return CachedArray(_Whereabouts.of([data, *file.others], np.array(file.table("runs"))), column)


def _content(column: StreamedArray, entry: CacheEntry, advance: Advance, find_all: bool) -> Content:
    known = CachedEpisodes(column, entry)
    missing, counts = known.missing, column.counts[known.missing]
    nbytes = int(counts.sum()) * column.row_bytes
    advance(column.nbytes - nbytes)

    def fill(write_at: WriteAt) -> None:
        if not len(missing):
            return
        starts = column.starts[missing]
        new = cast(StreamedArray, column.narrowed(Ranges.covering(starts, starts + counts))[0])

        def write_piece(start: int, stop: int) -> None:
            write_at(start * new.row_bytes, bytes_of(new.take(np.arange(start, stop))))

        try:
            in_pieces(new, write_piece, advance, find_all)
        except UnreadableEpisodes as damage:
            errors = {int(missing[number]): error for number, error in damage.errors.items()}
            raise UnreadableEpisodes(errors) from None

    parts, firsts = known.parts + 1, known.firsts.copy()
    firsts[missing] = starts_of(counts)
    is_new_run = (parts[1:] != parts[:-1]) | (firsts[1:] != (firsts + column.counts)[:-1])
    heads = np.flatnonzero(np.append(True, is_new_run))
    runs = np.stack([parts[heads], firsts[heads], np.add.reduceat(column.counts, heads)])
    tables = {
        "episodes": known.table(firsts),
        "others": [(folder.name, section) for folder, section in known.entries],
        "runs": runs.tolist(),
    }
    return Content(nbytes, fill, tables, column.nbytes)


class _Whereabouts(NamedTuple):
    """Where a column's rows lie.

    Attributes:
        runs: Of shape `(3, runs)`: for each stretch of rows, its number in `sections`, its first
            row there, and its number of rows.
    """

    sections: list[SectionRows]
    runs: np.ndarray
    run_rows: Segments

    @classmethod
    def of(cls, sections: list[SectionRows], runs: np.ndarray) -> "_Whereabouts":
        return cls(sections, runs, Segments(runs[2]))

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The section of each row, and its row there."""
        run = self.run_rows.search(rows)
        return self.runs[0, run], rows - self.run_rows.starts[run] + self.runs[1, run]


class CachedArray(Array):
    """Rows in entries of the cache. Every process that reads them shares the same pages of RAM.

    Attributes:
        origin: The same rows in the dataset, for a worker that finds an entry gone.
        kept: Which of the cached column's rows these are, if not all.
    """

    def __init__(self, parts: _Whereabouts, origin: Array, kept: Ranges | None = None) -> None:
        super().__init__(origin.shape, origin.dtype)
        self._parts, self.origin, self.kept = parts, origin, kept

    def read(
        self,
        rows: np.ndarray,
        out: np.ndarray,
        targets: np.ndarray | None = None,
        cache: ChunkCache = NO_CACHE,
    ) -> None:
        if not (len(rows) and self.row_bytes):
            return
        rows = rows.astype(np.int64, copy=False)
        rows = rows if self.kept is None else self.kept.original(rows)
        sections, runs, _ = self._parts
        if runs.shape[1] == 1:
            sections[runs.item(0)].gather((rows + runs.item(1)) * self.row_bytes, out, targets)
            return
        numbers, rows = self._parts.locate(rows)
        for number in np.unique(numbers).tolist():
            own = np.flatnonzero(numbers == number)
            places = own if targets is None else targets[own]
            sections[number].gather(rows[own] * self.row_bytes, out, places)

    def mapped_view(self, start: int, stop: int) -> np.ndarray | None:
        if self.kept is not None or start == stop:
            return None
        first, last = self._parts.run_rows.search([start, stop - 1])
        if first != last:
            return None
        (number,), (row,) = self._parts.locate(np.array([start]))
        values = self._parts.sections[number].mapped().view(self.dtype)
        return values.reshape(-1, *self.row_shape)[row : row + stop - start]

    def narrowed(self, needed: Ranges) -> tuple[Array, Ranges]:
        if self.kept is not None:
            return super().narrowed(needed)
        origin, kept = self.origin.narrowed(needed)
        return (self if origin is self.origin else CachedArray(self._parts, origin, kept)), kept

    def __reduce__(self) -> tuple[Any, ...]:
        places = [(Path(data.file.path).parent, data.section) for data in self._parts.sections]
        return _reopen, (places, self._parts.runs, self.origin, self.kept)


def _reopen(
    places: list[tuple[Path, Section]], runs: np.ndarray, origin: Array, kept: Ranges | None
) -> Array:
    found = list(itertools.starmap(reopen_entry, places))
    if not all(found):
        return origin
    return CachedArray(_Whereabouts.of(cast(list[SectionRows], found), runs), origin, kept)
