"""The cache folder: entries that are built once, published atomically and checked on use.

An entry is a folder `jaxtraj-<digest>` with the files `data.bin` and `entry.json`. The digest
says what was asked for. The manifest says from which version of the dataset it was made, so a
stale entry is replaced rather than left beside its successor.

A lock spares several processes the same work, but nothing rests on it: on many shared file
systems it binds one node only. Each builder writes into a folder of its own and renames that into
place, which fails if another was quicker. Neither file is ever written again.
"""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import platformdirs
import psutil

from jaxtraj._base.digest import digest
from jaxtraj._base.errors import CacheError, JaxtrajError
from jaxtraj._base.memory import format_bytes
from jaxtraj._base.threads import for_each
from jaxtraj._io.atomic import written_atomically
from jaxtraj._io.disk import free_bytes, held_lock, make_private_folder, read_own_json
from jaxtraj._io.files import File, crc32_of
from jaxtraj._io.own_files import ABANDONED_SECONDS, OpenFile
from jaxtraj._io.urls import common_path, is_under, local_path, real_path

# Raise this whenever the same request could give other bytes than before.
CACHE_VERSION = 3

# An unfinished entry's name also has its builder's host and process, and a random part.
_NAME = re.compile(r"jaxtraj-[0-9a-f]{32}(?:(?:\.(\w+)-([0-9]{1,9})-\w+)?\.partial)?")
_DATA, _MANIFEST, _CHECKED = "data.bin", "entry.json", "checked.json"
_MEMBER = re.compile(r"data\.bin|\.?(entry|checked)\.json.*")
_ELSEWHERE = "Set JAXTRAJ_CACHE_DIR to another folder, or load with cache='low_dim'."
# The dataset's files are checksummed up to this size, or this many times the entry's. Beyond
# that, building the entry again is the cheaper way to be sure.
_ALWAYS_CHECKSUMMED_BYTES, _MAX_CHECKSUMMED_RATIO = 1 << 30, 64


def cache_folder() -> Path:
    chosen = os.environ.get("JAXTRAJ_CACHE_DIR") or platformdirs.user_cache_dir("jaxtraj")
    return Path(local_path(chosen, "JAXTRAJ_CACHE_DIR")).absolute()


class CachedData(OpenFile):
    """The data file of an entry, open and known to be whole."""

    def __init__(self, folder: Path, checksum: Any) -> None:
        super().__init__(folder / _DATA)
        self.folder = folder
        self.checksum = checksum

    @classmethod
    def open(cls, folder: Path, checksum: Any) -> "CachedData | None":
        """The data in this entry, if it is there and has this CRC-32."""
        manifest = read_own_json(folder / _MANIFEST)
        try:
            data = cls(folder, checksum)
            seen = [checksum, *data.sampled_stamp()]
            if seen not in (manifest.get("stamp"), read_own_json(folder / _CHECKED).get("stamp")):
                # Something has touched or copied the file, so all of it is checked, once.
                if data.full_checksum() != checksum:
                    return None
                _note_checked(folder, stamp=seen)
        except OSError:
            return None
        return data

    def is_still(self, known: list[int]) -> bool:
        """Whether what was read since `stamp` was `known` can be trusted.

        If not, the file was touched but is whole, and can be read again. Otherwise this raises.
        """
        if (stamp := self.current_stamp()) in (known, self.stamp):
            return stamp == known
        if stamp[0] != self.size or self.full_checksum() != self.checksum:
            how = "truncated" if stamp[0] < self.size else "overwritten"
            raise CacheError(
                f"The cache entry {self.folder} was {how} while in use. Load the dataset again to "
                "rebuild it."
            )
        self.stamp = stamp
        return False

    def sampled_stamp(self) -> list[int]:
        """Size, times and the CRC of 64 pages; reading all of it would make reopening slow."""
        count = min(self.size, 4096)
        starts = ((self.size - count) * number // 63 for number in range(64))
        return [*self.stamp, crc32_of(self.read_into, ((at, at + count) for at in starts))]

    def full_checksum(self) -> int:
        return crc32_of(self.read_into, [(0, self.size)])


@dataclasses.dataclass(frozen=True)
class CacheEntry:
    """A place in the cache for one result.

    Attributes:
        files: Those that the result is made from.
        versions: The digest of their sizes and modification times.
        status_times: The digest of their `ctime`s. If only these have moved, as after `chmod`,
            the files' checksums decide.
        dataset: The first of the files, or the folder that they share; for listings.
        label: What the entry holds; for listings.
    """

    folder: Path
    files: list[File]
    versions: str
    status_times: str
    dataset: str
    label: str

    @classmethod
    def of(cls, files: Iterable[File], label: str, request: Any) -> "CacheEntry":
        """The entry for the JSON-like `request` on these files."""
        by_path = {file.path: file for file in files}
        dataset = common_path(list(by_path))
        name = digest([real_path(path) for path in by_path], label, request)
        files = list(by_path.values())
        stamps = digest([f.version for f in files]), digest([f.status_time for f in files])
        return cls(cache_folder() / f"jaxtraj-{name}", files, *stamps, dataset, label)

    def open(self) -> CachedData | None:
        """The data, if it is complete, current and undamaged."""
        return self._open_at(self.folder)

    def open_or_build(self, write: Callable[[Path], object]) -> CachedData:
        """The data. If no process has made it yet, `write` fills the empty file at its path."""
        return self.open() or self._publish(write, replace=False)

    def replace(self, write: Callable[[Path], object]) -> None:
        """Builds the entry anew, for a result that grows."""
        self._publish(write, replace=True)

    def _open_at(self, folder: Path) -> CachedData | None:
        manifest = read_own_json(folder / _MANIFEST)
        if (manifest.get("jaxtraj_cache"), manifest.get("source")) != (
            CACHE_VERSION,
            self.versions,
        ):
            return None
        checked = [content := manifest.get("content"), self.status_times]
        if self.status_times != manifest.get("status_times") and (
            read_own_json(folder / _CHECKED).get("source") != checked
        ):
            if content is None or content != self._content():
                return None
            _note_checked(folder, source=checked)
        return CachedData.open(folder, manifest.get("crc32"))

    def _content(self) -> str:
        for_each(File.checksum, self.files)
        return digest([file.checksum() for file in self.files])

    def _publish(self, write: Callable[[Path], object], replace: bool) -> CachedData:
        try:
            make_private_folder(self.folder.parent)
            with _locked(self.folder, timeout=-1):
                if not replace and (data := self.open()):
                    return data
                for partial in _partials(self.folder):
                    if _is_abandoned(partial):
                        _remove(partial)
                self._retire(even_if_valid=replace)
                partial = _new_partial(self.folder)
                try:
                    partial.mkdir()
                    return self._move_in(partial, self._build(partial, write))
                finally:
                    _remove(partial)
        except JaxtrajError:  # About the dataset, not the cache.
            raise
        except OSError as error:
            raise CacheError(
                f"Cannot write the cache of {self.dataset}, {self.label!r}, in "
                f"{self.folder.parent}: {error}. {_ELSEWHERE}"
            ) from error

    def _build(self, partial: Path, write: Callable[[Path], object]) -> int:
        """Fills the folder, and returns the data's checksum."""
        (path := partial / _DATA).touch()
        write(path)
        with path.open("r+b") as stream:
            os.fsync(stream.fileno())
        # Set back, so that any write moves it, even within one tick of a coarse clock.
        with contextlib.suppress(OSError):
            os.utime(path, (time.time() - 2,) * 2)
        data = CachedData(partial, None)
        limit = max(_ALWAYS_CHECKSUMMED_BYTES, _MAX_CHECKSUMMED_RATIO * data.size)
        manifest = {
            "jaxtraj_cache": CACHE_VERSION,
            "source": self.versions,
            "status_times": self.status_times,
            "content": self._content() if sum(f.size for f in self.files) <= limit else None,
            "crc32": (checksum := data.full_checksum()),
            "stamp": [checksum, *data.sampled_stamp()],
            "about": {"dataset": self.dataset, "label": self.label},
        }
        _write_json(partial / _MANIFEST, manifest)
        return checksum

    def _move_in(self, partial: Path, checksum: int) -> CachedData:
        for _ in range(3):
            try:
                partial.rename(self.folder)
            except OSError:
                if not self.folder.exists():
                    raise
                if data := self.open():  # Another host was quicker.
                    return data
                self._retire(even_if_valid=False)
            else:
                if data := CachedData.open(self.folder, checksum) or self.open():
                    return data
                break
        raise OSError("other processes keep replacing the entry")

    def _retire(self, even_if_valid: bool) -> None:
        """Removes a stale entry. It is judged after it is moved aside, where no one can swap it."""
        if not even_if_valid and self.open():
            return
        aside = _new_partial(self.folder)
        try:
            self.folder.rename(aside)
        except FileNotFoundError:
            return
        if not even_if_valid and self._open_at(aside):
            with contextlib.suppress(OSError):  # Yet another valid one has taken its place.
                aside.rename(self.folder)
        _remove(aside)


def require_room(needs: Iterable[tuple[CacheEntry, int]]) -> None:
    """Refuses, before any work, entries of these sizes that the disk cannot hold."""
    # What an entry already takes is either being reused by its builder or about to be freed.
    needed = sum(
        max(0, nbytes - sum(map(_size, [entry.folder, *_partials(entry.folder)])))
        for entry, nbytes in needs
    )
    folder = cache_folder()
    free = free_bytes(folder)
    if needed > free:
        raise CacheError(
            f"The cache needs {format_bytes(needed)}, but {folder} has only "
            f"{format_bytes(free)} free. Make room, or shrink the frames with `resize`. "
            f"{_ELSEWHERE}"
        )


@dataclasses.dataclass(frozen=True)
class ListedEntry:
    """What lies in the cache folder. An unfinished or damaged entry has no dataset or label."""

    folder: Path
    nbytes: int
    dataset: str | None
    label: str | None

    def is_of(self, path: str) -> bool:
        """Whether it was made from files at or under this path."""
        return isinstance(self.dataset, str) and is_under(self.dataset, path)

    def remove(self) -> bool:
        """Deletes the entry, unless a process is building it now."""
        try:
            with _locked(self.folder, timeout=0):
                _remove(self.folder)
        except filelock.Timeout:
            return False
        return True


def has_entries() -> bool:
    return any(cache_folder().glob("jaxtraj-*"))


def list_entries() -> Iterator[ListedEntry]:
    """The entries that this library made; anything else in the folder is passed over."""
    for folder in sorted(cache_folder().glob("jaxtraj-*")):
        is_ours = (
            _NAME.fullmatch(folder.name)
            and folder.is_dir()
            and not folder.is_symlink()
            and all(map(_MEMBER.fullmatch, os.listdir(folder)))
        )
        if is_ours:
            about = read_own_json(folder / _MANIFEST).get("about")
            about = about if isinstance(about, dict) else {}
            yield ListedEntry(folder, _size(folder), about.get("dataset"), about.get("label"))


def _locked(folder: Path, timeout: int) -> contextlib.AbstractContextManager[None]:
    return held_lock(folder.with_name(folder.name.partition(".")[0] + ".lock"), timeout)


def _host() -> str:
    return digest(socket.gethostname())[:8]


def _new_partial(folder: Path) -> Path:
    return folder.with_suffix(f".{_host()}-{os.getpid()}-{uuid.uuid4().hex[:12]}.partial")


def _partials(folder: Path) -> list[Path]:
    return list(folder.parent.glob(f"{folder.name}*.partial"))


def _is_abandoned(partial: Path) -> bool:
    name = _NAME.fullmatch(partial.name)
    if name and name[1] == _host() and not psutil.pid_exists(int(name[2])):
        return True
    try:
        written = max(path.stat().st_ctime for path in (partial, *partial.iterdir()))
    except OSError:
        return False
    return time.time() - written > ABANDONED_SECONDS


def _note_checked(folder: Path, **facts: Any) -> None:
    """Spares later loads a check that has passed. Each fact names the content that it is about."""
    with contextlib.suppress(OSError):  # The folder may be read-only.
        _write_json(folder / _CHECKED, read_own_json(folder / _CHECKED) | facts)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    with written_atomically(path) as stream:
        stream.write(json.dumps(content, indent=1).encode())


def _size(folder: Path) -> int:
    try:
        return sum(path.stat().st_size for path in folder.iterdir())
    except OSError:
        return 0


def _remove(folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder)
