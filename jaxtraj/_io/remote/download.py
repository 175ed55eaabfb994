"""Remote files that are kept on the disk: what is read of them, and in the end all of them."""

import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from jaxtraj._base.errors import CacheError
from jaxtraj._base.lru import LRU_CACHE
from jaxtraj._base.memory import format_bytes
from jaxtraj._base.progress import Advance, progress_bar
from jaxtraj._base.threads import for_each, thread_budget
from jaxtraj._io.cache_file import BLOCK_BYTES
from jaxtraj._io.disk import free_bytes, held_lock
from jaxtraj._io.faults import StorageError
from jaxtraj._io.files import File, Handle, ReadLog
from jaxtraj._io.remote.files import RemoteFile, concurrently
from jaxtraj._io.remote.store import MAX_IN_FLIGHT, Store, Stored

PART_BYTES = 8 << 20
_LEAST_PARTS_AT_ONCE = 4

_Result = TypeVar("_Result")


class KeptFile(RemoteFile):
    """Read by ranges until it is downloaded, and from its copy after. Its path stays its URL.

    The ranges are kept too, so a load that was made once can be made again offline.
    """

    __slots__ = ("_has_given_blocks", "_local", "copy")

    def __init__(self, store: Store, stored: Stored, log: ReadLog | None) -> None:
        super().__init__(store, stored, log)
        self.copy = store.copy_of(stored)
        self._local = self.copy.find()
        self._has_given_blocks = False

    @property
    def is_remote(self) -> bool:
        return self._local is None

    def open(self) -> Handle:
        return super().open() if self._local is None else _CopyHandle(self, self._local.open())

    def read_ranges(self, buffers: Iterable[memoryview], offsets: Iterable[int]) -> None:
        (RemoteFile if self._local is None else File).read_ranges(self, buffers, offsets)

    def by_path(self, work: Callable[[str], _Result]) -> _Result:
        if self.log:
            self.log.note_opaque(self)
        # By its own name, beside the files that it refers to. If that link moves, the blob goes.
        return self._downloaded().by_path(lambda _: work(self.copy.link))

    def check(self) -> None:
        if self._local is not None:
            self._local.check()

    def fetch(self, buffer: memoryview, offset: int) -> None:
        start = offset // BLOCK_BYTES * BLOCK_BYTES
        stop = min(self.size, -(-(offset + len(buffer)) // BLOCK_BYTES) * BLOCK_BYTES)
        if self._local or stop - start == self.size:  # All of it can be checked.
            return self._downloaded().read_ranges([buffer], [offset])
        if stop - start > BLOCK_BYTES:
            data = self._blocks(start, stop)
        else:
            data = LRU_CACHE.get((self, start), lambda: (self._blocks(start, stop), BLOCK_BYTES))
        buffer[:] = data[offset - start :][: len(buffer)]

    def download(self, advance: Advance, threads: int) -> File:
        """The local copy. A process that finds another at work on it waits for that one."""
        with self.copy.writing():
            os.makedirs(os.path.dirname(self.copy.lock), exist_ok=True)
        with held_lock(self.copy.lock):
            # Bytes that were spoilt on the way get another chance, unless they were used.
            for _ in range(1 if self._has_given_blocks else 2):
                if self._local is None and self.copy.find() is None:
                    self._fill(advance, threads)
                    self.copy.publish(self.stored.checksum)
                if local := self._local or self.copy.find():
                    self._local = local
                    return local
        raise self._spoilt()

    def _spoilt(self) -> Exception:
        message = "arrived without the checksum that the server gives for it. Load it again."
        return self.store.error(StorageError, self.stored.name, message)

    def _fill(self, advance: Advance, threads: int) -> None:
        def fetch(buffer: memoryview, offset: int) -> None:
            self.store.read(self.stored, offset, buffer)
            advance(len(buffer))

        def fill(start: int) -> None:
            self.copy.read(start, min(start + PART_BYTES, self.size), fetch)

        with thread_budget(threads):
            for_each(fill, range(0, self.size, PART_BYTES))

    def _blocks(self, start: int, stop: int) -> memoryview:
        if local := self.copy.find():  # Another process has downloaded it.
            self._local = local
            return memoryview(local.read(start, stop - start))
        self._has_given_blocks = True
        return self.copy.read(start, stop, lambda part, at: self.store.read(self.stored, at, part))

    def _downloaded(self) -> File:
        if self._local is None:
            download([self], progress=False if self.size <= PART_BYTES else None)
        assert self._local is not None
        return self._local

    def _open_for_library(self) -> Handle:
        return self.open()


class _CopyHandle(Handle):
    __slots__ = ("_inner",)
    _file: KeptFile

    def __init__(self, file: KeptFile, inner: Handle) -> None:
        self._file, self._inner = file, inner

    def __exit__(self, *details: Any) -> None:
        self._inner.__exit__(*details)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if self._file.needs_fetching(buffer, offset):
            self._inner.read_into(buffer, offset)


class _Stopped(Exception):
    """Ends the other downloads once one has failed, or after Ctrl-C."""


def download(files: Iterable[File], progress: bool | None) -> None:
    """Fetches whole, and all at once, those of the files that are to be kept and are not yet."""
    needed = [f for f in dict.fromkeys(files) if isinstance(f, KeptFile) and f.is_remote]
    if not needed:
        return
    needed.sort(key=lambda file: -file.size)  # So that no large one is left to run alone.
    missing = [file.copy.missing_bytes() for file in needed]
    _require_room(needed, missing)
    stopped = threading.Event()
    threads = max(_LEAST_PARTS_AT_ONCE, MAX_IN_FLIGHT // len(needed))
    with progress_bar(progress, needed[0].store.activity, sum(missing), "B") as advance:

        def go_on(amount: int) -> None:
            advance(amount)
            if stopped.is_set():
                raise _Stopped

        def fetch(file: KeptFile) -> None:
            try:
                file.download(go_on, threads)
            except _Stopped:
                pass
            except BaseException:
                stopped.set()
                raise

        try:
            concurrently(fetch, needed)
        finally:
            stopped.set()


def _require_room(files: list[KeptFile], missing: list[int]) -> None:
    for variable in {file.copy.variable for file in files}:
        own = [(f, count) for f, count in zip(files, missing) if f.copy.variable == variable]
        first, needed = own[0][0], sum(count for _, count in own)
        if needed > (free := free_bytes(first.copy.draft)):
            others = f" and {len(own) - 1:,} more" if len(own) > 1 else ""
            raise CacheError(
                f"{first.store.activity} {first.path}{others} needs {format_bytes(needed)}, but "
                f"the disk of {first.store.folder(first.stored.name)} has only "
                f"{format_bytes(free)} free. Use stream=True if the format can be streamed, load "
                f"less with `keys`, `split`, `where` or `limit`, or set {variable} to a folder on "
                "a larger disk."
            )
