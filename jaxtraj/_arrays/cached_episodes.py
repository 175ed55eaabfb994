"""Which of a column's episodes the disk cache already holds, in the entries of other columns.

An episode is known by two digests of its `StoredForm`. The first has its files' sizes and times,
and needs no reading. The second has a checksum of its bytes, and holds where a file was touched,
or has grown.
"""

import collections
import contextlib
import hashlib
import io
import itertools
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._arrays.streamed import StreamedArray
from jaxtraj._base.errors import FormatError
from jaxtraj._base.threads import for_each
from jaxtraj._io.cache_file import Section
from jaxtraj._io.disk_cache import CACHE_VERSION, CacheEntry, EntryFile, list_entries, reopen_entry
from jaxtraj._io.faults import FileChanged, Outdated
from jaxtraj._io.fingerprint import is_comparable
from jaxtraj._io.ranges import join_spans
from jaxtraj._io.urls import real_path

# Each is an open file. Episodes in the least useful of more are decoded again.
MAX_ENTRIES = 64


class _Held(NamedTuple):
    folder: Path
    section: Section
    first_row: int


class CachedEpisodes:
    """Looks for each episode in all entries but the column's own.

    Attributes:
        entries: The folder and data of those that have some.
        parts: For each episode, its number in `entries`, or -1.
        firsts: Its first row there.
        missing: The episodes that none has.
    """

    def __init__(self, column: StreamedArray, own: CacheEntry) -> None:
        self._column = column
        self._has_checksums = own.is_worth_checksums(column.nbytes)
        self._uses = collections.Counter(map(tuple, column.owners))
        self._digests: dict[tuple[int, bool], str] = {}
        self.parts = np.full(len(column.counts), -1)
        self.firsts = np.zeros(len(column.counts), np.int64)
        self.entries: list[tuple[Path, Section]] = []
        found = self._find(_places(own))
        rows: collections.Counter[tuple[Path, Section]] = collections.Counter()
        for episode, places in found.items():
            rows.update({place[:2]: int(column.counts[episode]) for place in places})
        ranks = {entry: rank for rank, (entry, _) in enumerate(rows.most_common(MAX_ENTRIES))}
        ranks = {entry: rank for entry, rank in ranks.items() if reopen_entry(*entry)}
        for episode, places in found.items():
            if usable := [place for place in places if place[:2] in ranks]:
                best = min(usable, key=lambda place: ranks[place[:2]])
                if best[:2] not in self.entries:
                    self.entries.append(best[:2])
                self.parts[episode] = self.entries.index(best[:2])
                self.firsts[episode] = best.first_row
        self.missing = np.flatnonzero(self.parts < 0)

    def table(self, firsts: np.ndarray) -> list[tuple[str, int]]:
        """For the column's own entry: each digest of a missing episode, and its first row."""
        wanted = list(itertools.product(self.missing.tolist(), (False, True)))
        for_each(lambda own: self._digest(*own), wanted)
        return [(self._digests[own], int(firsts[own[0]])) for own in wanted if self._digests[own]]

    def _find(self, places: dict[str, list[_Held]]) -> dict[int, list[_Held]]:
        found: dict[int, list[_Held]] = {}

        def look_up(episode: int) -> None:
            by_times = places.get(self._digest(episode, reads=False))
            found[episode] = by_times or places.get(self._digest(episode, reads=True), [])

        for_each(look_up, range(len(self.parts) if places else 0))
        return dict(sorted(found.items()))

    def _digest(self, episode: int, reads: bool) -> str:
        if (episode, reads) not in self._digests:
            self._digests[episode, reads] = self._new_digest(episode, reads)
        return self._digests[episode, reads]

    def _new_digest(self, episode: int, reads: bool) -> str:
        """Empty where there is none. If the episode is damaged, decoding it says so."""
        column = self._column
        path, name = column.owners[episode]
        if self._uses[path, name] > 1:  # Whole files would not tell which is which.
            return ""
        try:
            array = column.array_of(episode)
            settings, spans = array.stored_form(range(array.rows))
            by_file = collections.defaultdict(list)
            for file, *span in spans:
                by_file[file].append(span)
            can_read = self._has_checksums and all(map(is_comparable, by_file))
            if not spans or (reads and not can_read):
                return ""
            evidence: list[Any] = []
            for file, own in by_file.items():
                if reads:
                    starts, stops = np.array(own).T
                    joined = [list(span) for span in join_spans(file, starts, stops, 0)]
                    # Chunks that have changed places give the same checksum, but not these.
                    lowest = min(own)[0]
                    places = [(start - lowest, stop - lowest) for start, stop in own]
                    evidence.append((real_path(file.path), places, file.checksum_of(joined)))
                else:
                    evidence.append((real_path(file.path), own, file.version, file.status_time))
        except (FormatError, FileChanged):
            return ""
        request = real_path(path), name, column.key, column.variant, column.dtype.name
        return _digest_of(request, array.shape, array.dtype.name, settings, evidence)


def _digest_of(*values: Any) -> str:
    """Pickle writes any plain data exactly. Nothing reads it back."""
    pickler = pickle.Pickler(stream := io.BytesIO(), protocol=4)
    pickler.fast = True  # Else equal values differ by which of them are one object.
    pickler.dump(values)
    return hashlib.sha256(stream.getvalue()).hexdigest()[:32]


def _places(own: CacheEntry) -> dict[str, list[_Held]]:
    """Where episodes of this key lie, by their digests."""
    places = collections.defaultdict(list)
    for entry in list_entries():
        if entry.label == own.label and entry.folder != own.folder:
            with contextlib.suppress(OSError, Outdated):
                file = EntryFile(entry.folder)
                section = Section(*file.header(CACHE_VERSION)["data"])
                for digest, first_row in file.table("episodes"):
                    places[digest].append(_Held(entry.folder, section, first_row))
    return dict(places)
