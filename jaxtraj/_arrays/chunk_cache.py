"""Bytes of files that were fetched ahead of the reads that need them, and rows decoded ahead.

An iterator owns one cache. It pins the chunks of the coming episodes, passes the cache to every
read as an argument, and releases them after their last batch. A parser reads through `view`, so
the code that finds and decodes rows is the same with pinned bytes as without.

A single pass that would cost a remote file many requests has a cache of its own, from `cache_of`.
"""

import bisect
import dataclasses
import math
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxtraj._arrays.kept_rows import KeptRows
from jaxtraj._base.errors import FormatError
from jaxtraj._base.threads import for_each, thread_budget
from jaxtraj._base.timings import UNTIMED, Timings
from jaxtraj._io.files import File, Handle, new_buffer
from jaxtraj._io.remote.store import MAX_IN_FLIGHT


class ByteRange(NamedTuple):
    """Bytes of a file. If they have a checksum, `check` is shown them and gives any error."""

    file: File
    start: int
    stop: int
    check: Callable[[memoryview], FormatError | None] | None = None

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    def fetch(self) -> memoryview | FormatError:
        """In one read, or two if the checksum fails. If it fails again, the error.

        That is kept in the place of the bytes, and raised by each read of them. To keep the bytes
        would let them pass once another copy was found right, and to keep nothing would fetch a
        damaged record anew for every read.
        """
        data = new_buffer(self.nbytes)
        for _ in range(2):
            self.file.read_ranges([data], [self.start])
            error = None if self.check is None else self.check(data)
            if error is None:
                break
        return error or data


@dataclasses.dataclass(slots=True, eq=False)
class _CachedRange:
    """A fetched range, and how many pins rest on it."""

    range: ByteRange
    data: memoryview | FormatError
    pins: int = 0


class ChunkCache:
    """Byte ranges that stay in RAM from `pin` to `release`. Any number of threads may use it.

    It decides no value. A read that finds nothing here goes to the file, and gets the same bytes.
    But a read within a pinned range that failed its checksum raises.

    Attributes:
        nbytes: What is pinned or being fetched. It never exceeds `max_bytes`.
        kept: Decoded rows, which have a budget of their own.
        timings: Of the iterator that owns it. Reads add to them.
    """

    def __init__(self, max_bytes: float, timings: Timings = UNTIMED) -> None:
        self.max_bytes = max_bytes
        self.kept = KeptRows({})
        self.timings = timings
        self.nbytes = 0
        self._lock = threading.Lock()
        # Sorted by start. Reads search a list without the lock, so it is replaced, never changed.
        self._entries: dict[File, list[_CachedRange]] = {}
        self._pins: dict[Hashable, list[list[_CachedRange]]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._pins

    def pin(
        self,
        ranges: Mapping[Any, Sequence[ByteRange]],
        fetch: Callable[[ByteRange], memoryview | FormatError] = ByteRange.fetch,
    ) -> bool:
        """Fetches the ranges of each key, and keeps them until that key is released.

        A range that lies within a pinned one is shared, as when two cameras are in one record.
        Returns False, and fetches nothing, if the others do not fit. They are fetched by as many
        threads as the caller's budget allows.
        """
        wanted = dict.fromkeys(each for own in ranges.values() for each in own)
        with self._lock:
            found = {each: self._find(*each[:3]) for each in wanted}
            missing = [each for each, entry in found.items() if entry is None]
            reserved = sum(each.nbytes for each in missing)
            if self.nbytes + reserved > self.max_bytes:
                return False
            self.nbytes += reserved
            # The shared ones must outlast the fetch, whoever releases them meanwhile.
            kept = {each: self._keep(entry) for each, entry in found.items() if entry is not None}
        fetched: dict[ByteRange, memoryview | FormatError] = {}
        try:
            with self.timings.span("fetch"):
                for_each(lambda each: fetched.update({each: fetch(each)}), missing)
            self.timings.add("bytes_fetched", reserved)
        finally:
            with self._lock:
                self.nbytes -= reserved
                if len(fetched) == len(missing):
                    # Last first, since `_find` looks through all that begin before a range.
                    for each in reversed(missing):
                        entry = self._find(*each[:3]) or _CachedRange(each, fetched[each])
                        kept[each] = self._keep(entry)
                    for key, own in ranges.items():
                        entries = [self._keep(kept[each]) for each in own]
                        self._pins.setdefault(key, []).append(entries)
                self._drop(kept.values())
        return True

    def release(self, keys: Iterable[Hashable]) -> None:
        """Undoes one `pin` of each key, and frees the bytes that no other pin rests on."""
        with self._lock:
            for key in keys:
                self._drop(self._pins[key].pop())
                if not self._pins[key]:
                    del self._pins[key]

    def view(self, file: File) -> File:
        """The same file, whose reads inside pinned ranges come from RAM. Keep it for one read."""
        return _PinnedFile(file, self) if file in self._entries else file

    def view_handle(self, file: File, handle: Handle) -> Handle:
        """`view`, for a file that is open already."""
        return _PinnedHandle(_PinnedFile(file, self), handle)

    def pinned(self, file: File, start: int, stop: int) -> memoryview | None:
        """These bytes, if they all lie in one pinned range. Raises if that failed its check."""
        entry = self._find(file, start, stop)
        if entry is None:
            return None
        if isinstance(entry.data, FormatError):
            raise entry.data.within()  # A copy, since a raised one keeps its batch alive.
        return entry.data[start - entry.range.start : stop - entry.range.start]

    def _find(self, file: File, start: int, stop: int) -> _CachedRange | None:
        entries = self._entries.get(file, ())
        for number in reversed(range(bisect.bisect_right(entries, start, key=_start))):
            if stop <= entries[number].range.stop:
                return entries[number]
        return None

    def _keep(self, entry: _CachedRange) -> _CachedRange:
        if not entry.pins:
            file = entry.range.file
            entries = list(self._entries.get(file, ()))
            bisect.insort(entries, entry, key=_start)
            self._entries[file] = entries
            self.nbytes += entry.range.nbytes
        entry.pins += 1
        return entry

    def _drop(self, entries: Iterable[_CachedRange]) -> None:
        for entry in entries:
            entry.pins -= 1
            if entry.pins:
                continue
            file = entry.range.file
            self._entries[file] = [other for other in self._entries[file] if other is not entry]
            self.nbytes -= entry.range.nbytes
            if not self._entries[file]:
                del self._entries[file]


# For a read that nothing was fetched ahead for.
NO_CACHE = ChunkCache(0)
# The same, for records that a user's loader asks for, in an order that only it knows.
UNPLANNED = ChunkCache(0)


def cache_of(ranges: Sequence[ByteRange]) -> ChunkCache:
    """A cache of these ranges, fetched all at once. They are freed when it is."""
    cache = ChunkCache(math.inf)
    with thread_budget(MAX_IN_FLIGHT):
        cache.pin({"all": ranges})
    return cache


class _PinnedFile(File):
    """It passes on to the real file every read that is not pinned, and all else."""

    __slots__ = ("_cache", "_real")

    def __init__(self, file: File, cache: ChunkCache) -> None:
        self._real, self._cache = file, cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    @property
    def is_remote(self) -> bool:
        return self._real.is_remote

    def pinned(self, start: int, stop: int) -> memoryview | None:
        return self._cache.pinned(self._real, start, stop)

    def read_ranges(self, buffers: Iterable[memoryview], offsets: Iterable[int]) -> None:
        missing = []
        for buffer, offset in zip(buffers, offsets):
            data = self.pinned(offset, offset + len(buffer))
            if data is None:
                missing.append((buffer, offset))
            else:
                buffer[:] = data
        if missing:
            self._real.read_ranges(*zip(*missing))
            self._cache.timings.add("bytes_fetched", sum(len(buffer) for buffer, _ in missing))

    def open(self) -> Handle:
        return _PinnedHandle(self, self._real.open())

    def _open_for_library(self) -> Handle:
        return _PinnedHandle(self, self._real._open_for_library())

    def check(self) -> None:
        self._real.check()


class _PinnedHandle(Handle):
    __slots__ = ("_real",)
    _file: _PinnedFile

    def __init__(self, file: _PinnedFile, real: Handle) -> None:
        super().__init__(file)
        self._real = real

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._real.__exit__(kind, error, traceback)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        data = self._file.pinned(offset, offset + len(buffer))
        if data is None:
            self._real.read_into(buffer, offset)
        else:
            buffer[:] = data


def _start(entry: _CachedRange) -> int:
    return entry.range.start
