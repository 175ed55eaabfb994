"""Episodes that a stream knows only from the summaries, until they are first read.

Looking at 100,000 files takes 100 pages of a bucket's listing, or on a web server some requests for
each. So a large dataset opens without that. No value of an episode is given out before its file is
known to hold what the summary says, not even of the small leaves, which are in RAM.
"""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import Array
from jaxtraj._arrays.chunk_cache import NO_CACHE, ChunkCache
from jaxtraj._arrays.streamed import StreamedArray
from jaxtraj._base.errors import FormatError
from jaxtraj._base.lru import LRU_CACHE, KeyedLock
from jaxtraj._base.segments import Ranges, Segments
from jaxtraj._formats.saved.manifest import episode_file
from jaxtraj._formats.saved.summary import Summarised, summary_of
from jaxtraj._io.faults import FileChanged
from jaxtraj._io.remote.files import RemoteFile, concurrently
from jaxtraj._io.remote.store import Get, Store, Stored

# The names in one answer of a bucket's listing.
LISTING_PAGE = 1000
_LISTED_BYTES = 400  # Of each, in RAM.
_CONFIRMING = KeyedLock()


class UnseenFolder:
    """The dataset's place in its store, and how many episodes it has."""

    def __init__(self, store: Store, key: str, episodes: int) -> None:
        self.store, self.key, self._episodes = store, key, episodes

    def expect(self, count: int) -> None:
        """Lists the folder if that takes fewer requests than finding so many files."""

        def listed() -> tuple[dict[str, Stored], int]:
            files = self.store.ask(self.key, lambda: self.store.walk(self.key))
            return {file.name: file for file in files}, len(files) * _LISTED_BYTES

        if self.store.can_list and count > 1 + self._episodes // LISTING_PAGE:
            LRU_CACHE.get(self, listed)

    def find(self, name: str) -> Stored | None:
        listed = (LRU_CACHE.find(self) or {}).get(name)
        return listed or self.store.ask(name, lambda: self.store.find(name))

    def name_of(self, number: int) -> str:
        return f"{self.key}/{episode_file(number)}".lstrip("/")


class UnseenFile(RemoteFile):
    """Its version is pinned at the first read, and not at the load."""

    __slots__ = ("_content", "_summary", "confirmed", "folder")

    def __init__(self, folder: UnseenFolder, summary: Summarised, content: int) -> None:
        """`content` is the summary's checksum. Its values are not kept."""
        self.folder, self._content = folder, content
        self._summary = Summarised(summary.number, summary.size, summary.known_as, {}, {})
        name, sha256 = folder.name_of(summary.number), summary.known_as.get("sha256", "")
        super().__init__(folder.store, Stored(name, summary.size, sha256, sha256), None)
        self.confirmed: Stored | None = None

    @property
    def stored(self) -> Stored:
        """Every request asks for it first."""
        if self.confirmed is None:
            with _CONFIRMING.holding(self):
                self.confirmed = self.confirmed or self._confirm()
        return self.confirmed

    @stored.setter
    def stored(self, stored: Stored) -> None:
        self.confirmed = stored

    def fetch_in_loop(self, buffer: memoryview, offset: int) -> Get | None:
        """Confirming takes a thread, or the files of a batch would wait for one another."""
        return super().fetch_in_loop(buffer, offset) if self.confirmed else None

    def _confirm(self) -> Stored:
        name = self.folder.name_of(self._summary.number)
        if (found := self.folder.find(name)) and self._is_as_saved(found):
            return found
        raise self.store.error(
            FileChanged,
            name,
            f"{'is not the file that was saved' if found else 'is missing'}. Restore it, or load "
            "with on_error='skip', which looks at every file first.",
        )

    def _is_as_saved(self, found: Stored) -> bool:
        """Where the server's word does not settle it, the file is summarised again."""
        if found.size != self.size or self._summary.describes(found):
            return found.size == self.size
        try:
            now = summary_of(self._summary.number, RemoteFile(self.store, found, None))
        except FormatError:
            return False
        return now.checksum() == self._content

    def __reduce__(self) -> tuple[Any, ...]:
        state = None, {"confirmed": self.confirmed}
        return UnseenFile, (self.folder, self._summary, self._content), state


class UnseenRows(Array):
    """A small column in RAM, whose episodes' files are confirmed as their rows are first read."""

    def __init__(self, values: Array, counts: np.ndarray, files: list[UnseenFile | None]) -> None:
        super().__init__(values.shape, values.dtype)
        self._values, self._episodes, self._files = values, Segments(counts), files
        self._is_unseen = np.array([file is not None for file in files])
        self._has_unseen = True

    @classmethod
    def where_needed(cls, values: Array, column: StreamedArray) -> Array:
        """`values` are the column's."""
        firsts = (next(iter(array.files), None) for array in column.arrays)
        files = [file if isinstance(file, UnseenFile) else None for file in firsts]
        if not any(files):
            return values
        return cls(values, column.counts, [files[number] for number in column.spans[0].tolist()])

    @property
    def inputs(self) -> Sequence[Array]:
        return [self._values]

    def read(
        self,
        rows: np.ndarray,
        out: np.ndarray,
        targets: np.ndarray | None = None,
        cache: ChunkCache = NO_CACHE,
    ) -> None:
        if self._has_unseen:
            self._confirm(rows)
        self._values.read(rows, out, targets, cache)

    def view(self, start: int, stop: int) -> np.ndarray | None:
        if self._has_unseen:
            self._confirm(np.arange(start, stop))
        return self._values.view(start, stop)

    def narrowed(self, needed: Ranges) -> tuple[Array, Ranges]:
        if self._has_unseen:
            self._confirm(needed.original(np.arange(needed.rows)))
        return self._values.narrowed(needed)

    def _confirm(self, rows: np.ndarray) -> None:
        episodes = self._episodes.search(rows)
        if not len(episodes := np.unique(episodes[self._is_unseen[episodes]])):
            return
        own = filter(None, map(self._files.__getitem__, episodes.tolist()))
        files = [file for file in own if file.confirmed is None]
        for folder, count in collections.Counter(file.folder for file in files).items():
            folder.expect(count)
        concurrently(lambda file: file.stored, files)
        self._is_unseen[episodes] = False
        self._has_unseen = bool(self._is_unseen.any())
