"""One version of a remote file, read by ranges."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from jaxtraj._base.digest import digest
from jaxtraj._base.threads import for_each, thread_budget
from jaxtraj._io.buffered import BufferedReader
from jaxtraj._io.files import File, Handle, ReadLog, ends_early
from jaxtraj._io.ranges import JoinedRange, join_ranges
from jaxtraj._io.remote.store import MAX_IN_FLIGHT, Get, Store, Stored

# So many bytes cost less than one more request.
AHEAD_BYTES = 64 << 10
_MAX_JOINED_BYTES = 8 << 20

_Task = TypeVar("_Task")


def concurrently(work: Callable[[_Task], object], tasks: Sequence[_Task]) -> None:
    """`for_each`, for tasks that mostly wait for the network."""
    with thread_budget(MAX_IN_FLIGHT):
        for_each(work, tasks)


class RemoteFile(File):
    """Every request names the version, so a read gives its bytes or raises, as for a local file.

    A read is one request for exactly its range, and nothing else costs one. Only `stream` reads
    ahead, since a library does not know what a read costs.
    """

    __slots__ = ("store", "stored")

    def __init__(self, store: Store, stored: Stored, log: ReadLog | None) -> None:
        self.store, self.stored = store, stored
        self.path, self.size = store.url_of(stored.name), stored.size
        # An ETag or a date tells the versions of one file apart, and not two files.
        whose = None if stored.checksum else [store.identity(stored.name), stored.name]
        self.version = self.size, int(digest(stored.version, whose)[:15], 16)
        self.status_time = self._inode = 0
        self.growing, self.log, self._checksum = False, log, None

    @property
    def is_remote(self) -> bool:
        return True

    def open(self) -> Handle:
        return _RemoteHandle(self, BufferedReader(self._fetch_block, self.size, 0))

    def open_sequential(self) -> Handle:
        if not self.is_remote:
            return self.open()
        return _RemoteHandle(self, BufferedReader(self._fetch_block, self.size, AHEAD_BYTES, None))

    def read_ranges(self, buffers: Iterable[memoryview], offsets: Iterable[int]) -> None:
        """Makes one request for each group of close ranges, all at once."""
        pairs = sorted(zip(offsets, buffers), key=lambda pair: pair[0])
        starts = [start for start, _ in pairs]
        sizes = [len(own) if self.needs_fetching(own, start) else 0 for start, own in pairs]

        def fetch(joined: JoinedRange) -> None:
            members = [pairs[number] for number in joined.members]
            if len(members) == 1:
                return self.fetch(members[0][1], joined.start)
            self.fetch(data := memoryview(bytearray(joined.stop - joined.start)), joined.start)
            for start, buffer in members:
                buffer[:] = data[start - joined.start :][: len(buffer)]

        files = [self] * len(pairs)
        concurrently(fetch, join_ranges(files, starts, sizes, AHEAD_BYTES, _MAX_JOINED_BYTES))

    def check(self) -> None:
        """Whatever was read is of this version, so there is nothing to ask."""

    def needs_fetching(self, buffer: memoryview, offset: int) -> bool:
        """Notes a read, and refuses one beyond the end. An empty one needs no request."""
        if buffer and offset + len(buffer) > self.size:
            raise ends_early(offset + len(buffer), "upload it again")
        if self.log:
            self.log.note_read(self, offset, offset + len(buffer))
        return bool(buffer)

    def fetch(self, buffer: memoryview, offset: int) -> None:
        """Every byte that a load gets from the store passes through here."""
        self.store.read(self.stored, offset, buffer)
        if self.log:
            self.log.note_fetch(self, offset, buffer)

    def fetch_in_loop(self, buffer: memoryview, offset: int) -> Get | None:
        """`fetch`, for `try_together`; `None` where it needs a thread, or must be noted."""
        is_noted = self.log is not None and self.log.is_recording
        if is_noted or not self.store.is_connected or offset + len(buffer) > self.size:
            return None
        return self.store.get_in_loop(self.stored, offset, buffer)

    def _fetch_block(self, offset: int, count: int) -> memoryview:
        data = np.empty(count, np.uint8).data
        self.fetch(data, offset)
        return data

    def _open_for_library(self) -> Handle:
        def block_start(offset: int) -> int:
            return max(0, min(offset, self.size - AHEAD_BYTES))  # Footers are read backwards.

        reader = BufferedReader(self._fetch_block, self.size, AHEAD_BYTES, block_start=block_start)
        return _RemoteHandle(self, reader)


class _RemoteHandle(Handle):
    __slots__ = ("_reader",)
    _file: RemoteFile

    def __init__(self, file: RemoteFile, reader: BufferedReader) -> None:
        super().__init__(file)
        self._reader = reader

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if not self._file.needs_fetching(buffer, offset):
            return
        reader, count = self._reader, len(buffer)
        if count < reader.block_bytes or reader.max_blocks is None or reader.has(offset, count):
            buffer[:] = reader.read(offset, count)
        else:
            self._file.fetch(buffer, offset)

    def drop_before(self, offset: int) -> None:
        self._reader.drop_before(offset)
