"""The disk cache: entries that are built once, published atomically and checked on use.

An entry is a folder `jaxtraj-<digest>` with the cache file `data.bin`. The digest says what was
asked for. The fingerprint in the file says from which version of the dataset it was made, so a
stale entry is replaced rather than left beside its successor. Beside it, `checked.json` notes the
checks that have passed, so that later loads can skip them.

A lock spares several processes the same work, but nothing rests on it: on many shared file
systems it binds one node only. Each builder writes a file of its own and publishes that, which
fails if another was quicker. The file is never written again.
"""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import filelock
import psutil

from jaxtraj._base.digest import digest
from jaxtraj._base.errors import CacheError, JaxtrajError
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.memory import format_bytes
from jaxtraj._io.atomic import AtomicFile, is_long_abandoned, written_atomically
from jaxtraj._io.cache_file import (
    CacheFile,
    CacheFileWriter,
    DamagedCacheFile,
    Section,
    SectionRows,
    WriteAt,
)
from jaxtraj._io.disk import (
    cache_folder,
    free_bytes,
    held_lock,
    make_private_folder,
    read_own_json,
    remove_file,
)
from jaxtraj._io.faults import Outdated
from jaxtraj._io.files import File, crc32_of
from jaxtraj._io.fingerprint import Fingerprint, stamps_digest
from jaxtraj._io.urls import common_path, is_under, real_path

# Raise this whenever the same request could give other bytes than before.
CACHE_VERSION = 3

# Earlier versions built an entry in a folder beside it, and described it in a file of its own.
# They are still listed and cleared.
_FOLDER = re.compile(r"jaxtraj-[0-9a-f]{32}(?:(?:\.\w+-[0-9]{1,9}-\w+)?\.partial)?")
_DATA, _CHECKED, _OLD_MANIFEST = "data.bin", "checked.json", "entry.json"
# The name of an unfinished file has its builder's host and process.
_UNFINISHED = re.compile(r"\.(\w+)-([0-9]{1,9})\.\w+\.partial")
# A dataset's file that is compressed as a whole is unpacked under this name.
UNPACKED = "unpacked"
_MEMBER = re.compile(rf"\.?{UNPACKED}.*|data\.bin|\.?(entry|checked)\.json.*|{_UNFINISHED.pattern}")
_CONTENDED = "other processes keep replacing the entry"
_ELSEWHERE = "Set JAXTRAJ_CACHE_DIR to another folder, or load with cache='low_dim'."
# The dataset's files are checksummed up to this size, or this many times the entry's.
_ALWAYS_CHECKSUMMED_BYTES, _MAX_CHECKSUMMED_RATIO = 1 << 30, 64


class EntryFile(CacheFile):
    signature = b"\x89jaxtraj cache\r\n"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / _DATA)
        self.folder = folder

    def damaged(self) -> DamagedCacheFile:
        how = "truncated" if self.current_stamp()[0] < self.size else "overwritten"
        return DamagedCacheFile(
            f"The cache entry {self.folder} was {how} while in use. Load the dataset again to "
            "rebuild it."
        )

    def data(self, section: Section) -> SectionRows:
        """Raises if it is damaged. A file that something has touched or copied is read, once."""
        stamp = self.sampled_stamp()
        if not self.was_checked("data", stamp):
            self.verify(section)
            self.note_checked("data", stamp)
        return SectionRows(self, section, is_verified=True)

    def table(self, name: str) -> Any:
        """One of the JSON tables that it was built with. Raises `OSError` or `Outdated`."""
        section = self.header(CACHE_VERSION)["tables"].get(name)
        if section is None:
            raise Outdated(f"it has no table {name!r}")
        return json.loads(self.load(Section(*section)).tobytes())

    @cached_property
    def others(self) -> list[SectionRows] | None:
        """The data of the entries that it rests on; `None` if one is gone or has changed."""
        try:
            listed = self.table("others")
        except (OSError, Outdated):
            return None
        found = [reopen_entry(self.folder.parent / name, Section(*own)) for name, own in listed]
        return cast(list[SectionRows], found) if all(found) else None

    def sampled_stamp(self) -> list[int]:
        """Size, times and the CRC of 64 pages; reading all of it would make reopening slow."""
        count = min(self.size, 4096)
        starts = ((self.size - count) * number // 63 for number in range(64))
        return [*self.stamp, crc32_of(self.read_into, ((at, at + count) for at in starts))]

    def was_checked(self, what: str, state: Any) -> bool:
        return read_own_json(self.folder / _CHECKED).get(what) == [self.start().hex(), state]

    def note_checked(self, what: str, state: Any) -> None:
        """A note names the file that it is about, so one that is late or lost does no harm."""
        path = self.folder / _CHECKED
        notes = read_own_json(path) | {what: [self.start().hex(), state]}
        with (
            contextlib.suppress(OSError),
            written_atomically(path) as stream,
        ):  # It may be read-only.
            stream.write(json.dumps(notes).encode())


def reopen_entry(folder: Path, section: Section) -> SectionRows | None:
    """The data that another process had of this entry, if they are still there."""
    try:
        return EntryFile(folder).data(section)
    except OSError:
        return None


class Content(NamedTuple):
    """What goes into an entry.

    Attributes:
        fill: Writes the `nbytes` of data.
        tables: JSON-like values, by name. `others` has the folder's name and the section of each
            entry that this one rests on.
        worth: The bytes of the whole result, some of which may lie in other entries.
    """

    nbytes: int
    fill: Callable[[WriteAt], object]
    tables: dict[str, Any]
    worth: int


@dataclasses.dataclass(frozen=True)
class CacheEntry:
    """A place in the cache for one result.

    Attributes:
        files: Those that the result is made from.
        dataset: The first of the files, or the folder that they share; for listings.
        label: What the entry holds; for listings.
    """

    folder: Path
    files: list[File]
    dataset: str
    label: str

    @classmethod
    def of(cls, files: Iterable[File], label: str, request: Any) -> "CacheEntry":
        """The entry for the JSON-like `request` on these files."""
        by_path = {file.path: file for file in files}
        name = digest([real_path(path) for path in by_path], label, request)
        folder = cache_folder() / f"jaxtraj-{name}"
        return cls(folder, list(by_path.values()), common_path(list(by_path)), label)

    def open(self) -> SectionRows | None:
        """The data, if they are complete, current and undamaged."""
        try:
            file = EntryFile(self.folder)
            header = file.header(CACHE_VERSION)
        except (OSError, Outdated):
            return None
        if not self._is_current(file, header) or file.others is None:
            return None
        try:
            return file.data(Section(*header["data"]))
        except OSError:
            return None

    def is_worth_checksums(self, nbytes: int) -> bool:
        """Whether reading all of `files` is a cheaper way to be sure than making these again."""
        most = max(_ALWAYS_CHECKSUMMED_BYTES, _MAX_CHECKSUMMED_RATIO * nbytes)
        return sum(file.size for file in self.files) <= most

    def read(self) -> bytes | None:
        """All the data of a small entry, if `open` gives them."""
        data = self.open()
        try:
            return data.file.load(data.section).tobytes() if data else None
        except CacheError:  # It is being overwritten.
            return None

    def write(self, data: bytes) -> None:
        """Replaces a small entry."""
        content = Content(len(data), lambda write_at: write_at(0, data), {"others": []}, len(data))
        self.build(content, replace=True)

    def _is_current(self, file: EntryFile, header: dict[str, Any]) -> bool:
        """A fault of the dataset's storage is raised, since it says nothing about the entry."""
        stamps = stamps_digest(self.files)
        try:
            if stamps == header["stamps"] or file.was_checked("dataset", stamps):
                return True
            fingerprint = Fingerprint.from_bytes(file.load(Section(*header["fingerprint"])))
        except OSError:
            return False
        try:
            fingerprint.confirm(self.files)
        except Outdated:
            return False
        with contextlib.suppress(OSError):
            file.note_checked("dataset", stamps)
        return True

    def build(self, content: Content, replace: bool = False) -> SectionRows:
        """The data. Without `replace`, they are made only if no process has done that."""
        try:
            make_private_folder(self.folder.parent)
            with _locked(self.folder, timeout=-1):
                data = None if replace else self._open_or_remove()
                if data:
                    return data
                self.folder.mkdir(exist_ok=True)
                _remove_leftovers(self.folder)
                with AtomicFile(self.folder, f"{_host()}-{os.getpid()}.") as new:
                    section = self._write(CacheFileWriter(new), content)
                    new.close()
                    # Set back, so that any write moves it, even within one tick of a coarse clock.
                    with contextlib.suppress(OSError):
                        os.utime(new.path, (time.time() - 2,) * 2)
                    written = os.stat(new.path)
                    data = self._publish(new, replace)
                return data or self._open_own(section, written)
        except JaxtrajError:  # About the dataset, not the cache.
            raise
        except OSError as error:
            raise CacheError(
                f"Cannot write the cache of {self.dataset}, {self.label!r}, in "
                f"{self.folder.parent}: {error}. {_ELSEWHERE}"
            ) from error

    def _write(self, writer: CacheFileWriter, content: Content) -> Section:
        section = writer.fill_section(content.nbytes, content.fill)
        fingerprint = Fingerprint.of_whole(self.files, self.is_worth_checksums(content.worth))
        header = {
            "data": section,
            "tables": {
                name: writer.end_section(json.dumps(table).encode())
                for name, table in content.tables.items()
            },
            "stamps": stamps_digest(self.files),
            "fingerprint": writer.end_section(fingerprint.to_bytes()),
            "about": {"dataset": self.dataset, "label": self.label},
        }
        writer.finish(EntryFile.signature, CACHE_VERSION, header)
        return section

    def _publish(self, new: AtomicFile, replace: bool) -> SectionRows | None:
        """Returns the data of another host, if that was quicker."""
        for _ in range(3):
            if new.publish(_DATA, replace):
                return None
            data = self._open_or_remove()
            if data:
                return data
        raise OSError(_CONTENDED)

    def _open_own(self, section: Section, written: os.stat_result) -> SectionRows:
        """What was just written needs no reading, unless something else has taken its place."""
        file = EntryFile(self.folder)
        if file.stamp[:2] == [written.st_size, written.st_mtime_ns]:
            data = SectionRows(file, section, is_verified=True)
            file.note_checked("data", file.sampled_stamp())
            return data
        other = reopen_entry(self.folder, section) or self.open()
        if other is None:
            raise OSError(_CONTENDED)
        return other

    def _open_or_remove(self) -> SectionRows | None:
        """Judging may take long. A file that another host has put there meanwhile is left."""
        path = self.folder / _DATA
        try:
            judged = path.stat()
        except FileNotFoundError:
            return None
        data = self.open()
        with contextlib.suppress(FileNotFoundError):
            now = path.stat()
            if not data and (now.st_size, now.st_mtime_ns) == (judged.st_size, judged.st_mtime_ns):
                path.unlink()
        return data


def require_room(needs: Iterable[tuple[CacheEntry, int]]) -> None:
    """Refuses, before any work, entries of these sizes that the disk cannot hold."""
    # What an entry already takes is either being reused by its builder or about to be freed.
    needed = sum(max(0, nbytes - _size(entry.folder)) for entry, nbytes in needs)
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
            with _locked(self.folder, timeout=0), contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self.folder)
        except filelock.Timeout:
            return False
        return True


def has_entries() -> bool:
    return any(cache_folder().glob("jaxtraj-*"))


def list_entries() -> Iterator[ListedEntry]:
    """The entries that this library made; anything else in the folder is passed over."""
    for folder in sorted(cache_folder().glob("jaxtraj-*")):
        if not _FOLDER.fullmatch(folder.name) or not folder.is_dir() or folder.is_symlink():
            continue
        names = os.listdir(folder)
        if names and all(map(_MEMBER.fullmatch, names)):
            about = _about(folder)
            yield ListedEntry(folder, _size(folder), about.get("dataset"), about.get("label"))


def _about(folder: Path) -> dict[str, Any]:
    try:
        return EntryFile(folder).header(CACHE_VERSION)["about"]
    except (OSError, Outdated):
        about = read_own_json(folder / _OLD_MANIFEST).get("about")
        return about if isinstance(about, dict) else {}


def _locked(folder: Path, timeout: int) -> contextlib.AbstractContextManager[None]:
    return held_lock(folder.with_name(folder.name.partition(".")[0] + ".lock"), timeout)


def _host() -> str:
    return digest(socket.gethostname())[:8]


def _remove_leftovers(folder: Path) -> None:
    """Those of killed builders, which may take the room that the next one needs."""
    remove_file(str(folder / _OLD_MANIFEST))
    for path in folder.glob(".*.partial"):
        builder = _UNFINISHED.fullmatch(path.name)
        has_died = builder and builder[1] == _host() and not psutil.pid_exists(int(builder[2]))
        if has_died or is_long_abandoned(path):
            remove_file(str(path))


def _size(folder: Path) -> int:
    try:
        return sum(path.stat().st_size for path in folder.iterdir())
    except OSError:
        return 0
