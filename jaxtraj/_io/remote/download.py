"""Remote files that are kept on the disk: what is read of them, and in the end all of them.

Each store has a folder `downloads/<digest>` in the cache folder, which `jaxtraj cache` lists and
clears. In it, `files/` mirrors the store with links, `blobs/NAME/` has the bytes of the file NAME,
`answers/` what the store said of its files, and `datasets/` a note of each path that was loaded.
"""

import contextlib
import dataclasses
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import filelock

from jaxtraj._base.errors import CacheError
from jaxtraj._base.lru import LRU_CACHE
from jaxtraj._base.memory import format_bytes
from jaxtraj._base.progress import Advance, progress_bar
from jaxtraj._base.threads import for_each, thread_budget
from jaxtraj._io.cache_file import BLOCK_BYTES
from jaxtraj._io.disk import free_bytes, held_lock, read_own_json
from jaxtraj._io.disk_cache import ListedEntry
from jaxtraj._io.faults import StorageError
from jaxtraj._io.files import File, Handle, ReadLog
from jaxtraj._io.remote.files import RemoteFile, concurrently
from jaxtraj._io.remote.store import LOCK, MAX_IN_FLIGHT, Store, Stored, downloads_folder
from jaxtraj._io.urls import common_path, is_under

PART_BYTES = 8 << 20
_LEAST_PARTS_AT_ONCE = 4

_Result = TypeVar("_Result")


class CachedRemoteFile(RemoteFile):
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

    def fetch_in_loop(self, buffer: memoryview, offset: int) -> None:
        return None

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
    _file: CachedRemoteFile

    def __init__(self, file: CachedRemoteFile, inner: Handle) -> None:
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
    needed = [f for f in dict.fromkeys(files) if isinstance(f, CachedRemoteFile) and f.is_remote]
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

        def fetch(file: CachedRemoteFile) -> None:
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


def _require_room(files: list[CachedRemoteFile], missing: list[int]) -> None:
    for variable in {file.copy.variable for file in files}:
        own = [(f, count) for f, count in zip(files, missing) if f.copy.variable == variable]
        first, needed = own[0][0], sum(count for _, count in own)
        if needed > (free := free_bytes(first.copy.partial)):
            others = f" and {len(own) - 1:,} more" if len(own) > 1 else ""
            raise CacheError(
                f"{first.store.activity} {first.path}{others} needs {format_bytes(needed)}, but "
                f"the disk of {first.store.folder(first.stored.name)} has only "
                f"{format_bytes(free)} free. Use stream=True if the format can be streamed, load "
                f"less with `keys`, `split`, `where` or `limit`, or set {variable} to a folder on "
                "a larger disk."
            )


@dataclasses.dataclass(frozen=True)
class ListedDownload(ListedEntry):
    """The files of one dataset, by their names in the store."""

    names: Sequence[str]

    def remove(self) -> bool:
        """Deletes them, but for any that a process is downloading now."""
        is_done = True
        for name in self.names:
            blobs = self.folder / "blobs" / name
            try:
                with held_lock(blobs / LOCK, timeout=0):
                    for path in (self.folder / "files" / name, *_own_files(blobs)):
                        path.unlink(missing_ok=True)
            except filelock.Timeout:
                is_done = False
        if is_done and not any(_sizes(self.folder)):
            shutil.rmtree(self.folder, ignore_errors=True)
        return is_done


def list_downloads(under: Sequence[str] = ()) -> Iterator[ListedDownload]:
    """One for each dataset; or for its part that is at or under one of these paths."""
    for folder in sorted(downloads_folder().glob("*")):
        notes = [read_own_json(path) for path in folder.glob("datasets/*.json")]
        notes = [note for note in notes if {"store", "name"} <= note.keys()]
        if not (notes and re.fullmatch(r"[0-9a-f]{32}", folder.name)) or folder.is_symlink():
            continue
        store = notes[0]["store"]
        datasets = sorted({f"{store}/{note['name']}".rstrip("/") for note in notes}, key=len)
        groups: dict[str, dict[str, int]] = {}
        for name, nbytes in _sizes(folder):
            dataset = _owner(url := f"{store}/{name}", datasets)
            if not under or any(is_under(own, top) for top in under for own in (url, dataset)):
                groups.setdefault(dataset, {})[name] = nbytes
        for dataset, sizes in groups.items():
            label = (
                "(downloaded)" if "://" in store and not store.endswith(".zip") else "(unpacked)"
            )
            yield ListedDownload(folder, sum(sizes.values()), dataset, label, list(sizes))


def _owner(url: str, datasets: list[str]) -> str:
    """The outermost that holds the file, or else one beside it, such as its JSON file's."""
    holders = (dataset for dataset in datasets if f"{url}/".startswith(f"{dataset}/"))
    stem = url.rpartition(".")[0]
    return next(holders, None) or max(
        datasets, key=lambda dataset: (dataset.startswith(stem), len(common_path([url, dataset])))
    )


def _sizes(folder: Path) -> Iterator[tuple[str, int]]:
    """Each file of the store of which anything is here, and the room that this takes."""
    for at, _, _ in os.walk(top := folder / "blobs"):
        with contextlib.suppress(FileNotFoundError):  # A download has just ended.
            if statuses := [path.lstat() for path in _own_files(Path(at))]:
                sparse = (
                    min(s.st_size, 512 * getattr(s, "st_blocks", s.st_size)) for s in statuses
                )
                yield Path(at).relative_to(top).as_posix(), sum(sparse)


def _own_files(blobs: Path) -> list[Path]:
    return [path for path in blobs.iterdir() if path.name != LOCK and not path.is_dir()]
