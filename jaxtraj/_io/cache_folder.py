"""The cache folder: entries that are built once, published atomically and checked on use.

An entry is a folder `jaxtraj-<digest>` with the files `data.bin` and `entry.json`. The digest
says what was asked for. The manifest says from which version of the dataset it was made, so a
stale entry is replaced rather than left beside its successor.
"""

import contextlib
import dataclasses
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import deflate
import filelock
import platformdirs

from jaxtraj._base.digest import digest
from jaxtraj._base.errors import CacheError
from jaxtraj._base.memory import format_bytes
from jaxtraj._io.files import File

# Raise this whenever the same request could give other bytes than before.
CACHE_VERSION = 1

_NAME = re.compile(r"(jaxtraj-[0-9a-f]{32})(\.partial)?")
_DATA, _MANIFEST, _NEW_MANIFEST = "data.bin", "entry.json", "entry.json.new"
_ELSEWHERE = "Set JAXTRAJ_CACHE_DIR to another folder, or load with cache='low_dim'."


def cache_folder() -> Path:
    chosen = os.environ.get("JAXTRAJ_CACHE_DIR") or platformdirs.user_cache_dir("jaxtraj")
    return Path(chosen).expanduser().absolute()


@dataclasses.dataclass(frozen=True)
class CacheEntry:
    """A place in the cache for one result.

    Attributes:
        source: The digest of the files' sizes and times.
        dataset: The first of the files, or the folder that they share; for listings.
        label: What the entry holds; for listings.
    """

    folder: Path
    source: str
    dataset: str
    label: str

    @classmethod
    def of(cls, files: Iterable[File], label: str, request: Any) -> "CacheEntry":
        """The entry for the JSON-like `request` on these files."""
        stamps = {file.path: (*file.version, file.status_time) for file in files}
        paths = [os.path.realpath(path) for path in stamps]
        try:
            dataset = os.path.commonpath(list(stamps))
        except ValueError:  # On several drives.
            dataset = next(iter(stamps), "")
        folder = cache_folder() / f"jaxtraj-{digest(paths, label, request)}"
        return cls(folder, digest(list(stamps.values())), dataset, label)

    def find(self) -> Path | None:
        """The data file, if it is complete, current and undamaged."""
        data, manifest = self.folder / _DATA, _read_manifest(self.folder)
        if (manifest.get("jaxtraj_cache"), manifest.get("source")) != (CACHE_VERSION, self.source):
            return None
        try:
            stamp = _stamp(data)
            if stamp == manifest.get("stamp"):
                return data
            # Something has touched or copied the file, so all of it is checked, once.
            if _checksum(data) != manifest.get("crc32"):
                return None
        except OSError:
            return None
        with contextlib.suppress(OSError), _lock(self.folder).acquire(timeout=0):
            _write_manifest(self.folder, manifest | {"stamp": stamp})
        return data

    def find_or_build(self, write: Callable[[Path], object]) -> Path:
        """The data file; `write` makes it if no process has yet."""
        return self.find() or self._publish(write, replace=False)

    def replace(self, write: Callable[[Path], object]) -> Path:
        """Builds the entry anew, for a result that grows. Its readers must expect it to vanish."""
        return self._publish(write, replace=True)

    def _publish(self, write: Callable[[Path], object], replace: bool) -> Path:
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            with _lock(self.folder):
                if replace or not self.find():
                    self._build(write)
        except OSError as error:
            raise CacheError(
                f"Cannot write the cache of {self.dataset}, {self.label!r}, in "
                f"{self.folder.parent}: {error}. {_ELSEWHERE}"
            ) from error
        return self.folder / _DATA

    def _build(self, write: Callable[[Path], object]) -> None:
        partial = self.folder.with_suffix(".partial")
        _remove(partial)
        _remove(self.folder)
        try:
            partial.mkdir()
            write(partial / _DATA)
            _flush(partial / _DATA)
            manifest = {
                "jaxtraj_cache": CACHE_VERSION,
                "source": self.source,
                "stamp": _stamp(partial / _DATA),
                "crc32": _checksum(partial / _DATA),
                "about": {"dataset": self.dataset, "label": self.label},
            }
            _write_manifest(partial, manifest)
            partial.rename(self.folder)
        finally:
            _remove(partial)


def require_room(needs: Iterable[tuple[CacheEntry, int]]) -> None:
    """Refuses, before any work, entries of these sizes that the disk cannot hold."""
    # What an entry already takes is either being reused by its builder or about to be freed.
    needed = sum(
        max(0, nbytes - _size(entry.folder) - _size(entry.folder.with_suffix(".partial")))
        for entry, nbytes in needs
    )
    folder = cache_folder()
    free = shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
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

    def remove(self) -> bool:
        """Deletes the entry, unless a process is building it now."""
        try:
            with _lock(self.folder).acquire(timeout=0):
                _remove(self.folder)
        except filelock.Timeout:
            return False
        return True


def list_entries() -> Iterator[ListedEntry]:
    """The entries that this library made; anything else in the folder is passed over."""
    for folder in sorted(cache_folder().glob("jaxtraj-*")):
        is_ours = (
            _NAME.fullmatch(folder.name)
            and folder.is_dir()
            and not folder.is_symlink()
            and set(os.listdir(folder)) <= {_DATA, _MANIFEST, _NEW_MANIFEST}
        )
        if is_ours:
            about = _read_manifest(folder).get("about")
            about = about if isinstance(about, dict) else {}
            yield ListedEntry(folder, _size(folder), about.get("dataset"), about.get("label"))


def _lock(folder: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(folder.with_suffix(".lock"))


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
    except (OSError, ValueError):
        return {}
    return manifest if isinstance(manifest, dict) else {}


def _write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    (folder / _NEW_MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
    _flush(folder / _NEW_MANIFEST)
    os.replace(folder / _NEW_MANIFEST, folder / _MANIFEST)


def _stamp(path: Path) -> list[int]:
    """Size, times and the CRC of 64 pages; reading all of the file would make reopening slow."""
    file, checksum = File(path, path.stat()), 0
    with path.open("rb", buffering=0) as stream:
        for number in range(64):
            stream.seek(max(0, file.size - 4096) * number // 63)
            checksum = deflate.crc32(stream.read(4096), checksum)
    return [*file.version, file.status_time, checksum]


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb", buffering=0) as stream:
        while block := stream.read(1 << 20):
            checksum = deflate.crc32(block, checksum)
    return checksum


def _flush(path: Path) -> None:
    with path.open("r+b") as stream:
        os.fsync(stream.fileno())


def _size(folder: Path) -> int:
    try:
        return sum(path.stat().st_size for path in folder.iterdir())
    except OSError:
        return 0


def _remove(folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder)
