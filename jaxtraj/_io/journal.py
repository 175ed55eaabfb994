"""What a load saw of the storage, so that an index can tell whether it would see the same again.

A load is a function of its arguments and of the answers that it got here: what is at a path, what
a folder holds, and the bytes that it read. The journal notes them all, whatever the format. A
file whose size and times are as they were is taken as unchanged. Any other, such as a copy, has
the very bytes that were read checksummed again, which costs far less than parsing them.
"""

import array
import os
import stat
from collections.abc import Iterable, Mapping
from typing import Any

import deflate
import numpy as np

from jaxtraj._base.digest import digest
from jaxtraj._base.segments import Ranges
from jaxtraj._base.threads import for_each
from jaxtraj._io.faults import ABSENT, retrying
from jaxtraj._io.files import File

# What a library read by itself is unknown, so all of such a file is checksummed, up to this size.
# A larger one must keep its modification time: reading it all would cost more than a new index.
MAX_WHOLE_FILE_BYTES = 64 << 20
_MAX_GAP_BYTES = 4096
_BLOCK_BYTES = 4 << 20
_FILES_IN_A_TASK = 256


class Outdated(Exception):
    """A load would not see what it saw. The message says why."""


class Journal:
    """Shared by the locations of one load.

    Attributes:
        folders: Those that were seen to exist. Only these are noted unless it `records`.
        hidden: A path that no listing shows: the index itself.
    """

    def __init__(self, records: bool = False, hidden: str | None = None) -> None:
        self.records = records
        self.hidden = hidden
        self.folders: set[str] = set()
        self._files: dict[str, File] = {}
        self._kinds: dict[str, str] = {}
        self._listings: dict[str, str] = {}

    def saw(self, path: str, status: os.stat_result | None) -> None:
        kind = _kind(status)
        if status is not None:
            self.folders.add(path if kind == "folder" else path.rpartition(os.sep)[0] or os.sep)
        if self.records:
            self._kinds[path] = kind

    def file(self, path: str, status: os.stat_result) -> File:
        if not self.records:
            return File(path, status)
        if path not in self._files:
            (file := File(path, status)).reads = array.array("q")
            self._files.setdefault(path, file)
        return self._files[path]

    def listed(self, path: str, names: list[str]) -> None:
        if self.records:
            self._listings[path] = self._digest(path, names)

    def visible(self, folder: str, names: Iterable[str]) -> list[str]:
        own_folder, name = os.path.split(self.hidden or "")
        return [other for other in names if other != name] if folder == own_folder else list(names)

    def close(self, used: Iterable[File], root: str) -> tuple[list[File], dict[str, Any]]:
        """Stops recording. Returns every file, and the evidence with paths relative to `root`.

        `used` may have files that did not come through a location, such as the targets of links.
        """
        files = list(dict.fromkeys([*self._files.values(), *used]))
        spans = [_ranges_read(file) for file in files]
        sizes = np.array([file.size for file in files], np.int64)
        is_opaque = np.array([file.reads is None or file.is_opaque for file in files], bool)
        self.records = False
        for file in files:
            file.reads = None
        checksums = np.zeros(len(files), np.int64)

        def checksum(first: int) -> None:
            for number in range(first, min(first + _FILES_IN_A_TASK, len(files))):
                checksums[number] = _checksum(files[number], spans[number])

        for_each(checksum, range(0, len(files), _FILES_IN_A_TASK))
        return files, {
            "paths": [relative(file.path, root) for file in files],
            "stamps": np.array([_stamp(file) for file in files], np.int64).reshape(-1, 3),
            "needs_time": is_opaque & (sizes > MAX_WHOLE_FILE_BYTES),
            "is_settled": all(len(file.version) == 2 for file in files),
            "growing": [number for number, file in enumerate(files) if file.growing],
            "checksums": checksums,
            "span_counts": np.array([len(own) for own in spans], np.int64),
            "spans": np.concatenate([np.empty((0, 2), np.int64), *spans]),
            "kinds": {relative(p, root): k for p, k in self._kinds.items() if p not in self._files},
            "listings": {relative(path, root): names for path, names in self._listings.items()},
        }

    def confirm(self, evidence: Mapping[str, Any], root: str) -> list[File]:
        """The files of `close`, as they now are under `root`. Raises `Outdated`."""
        if not evidence["is_settled"]:
            raise Outdated("a file was open for writing")
        for name, kind in evidence["kinds"].items():
            if _kind(_status(path := absolute(name, root))) != kind:
                raise Outdated(f"{path} has {'appeared' if kind == 'absent' else 'gone'}")
        for name, names in evidence["listings"].items():
            folder = absolute(name, root)
            is_there = _kind(_status(folder)) == "folder"
            found = retrying(folder, lambda f=folder: os.listdir(f)) if is_there else []  # type: ignore[misc]
            if self._digest(folder, found) != names:
                raise Outdated(f"{folder} holds other files")
        files = []
        for name in evidence["paths"]:
            if (status := _status(path := absolute(name, root))) is None:
                raise Outdated(f"{path} has gone")
            files.append(File(path, status))
        stamps = np.array([_stamp(file) for file in files], np.int64).reshape(-1, 3)
        differs = stamps != evidence["stamps"]
        if (changed := differs[:, 0] | (differs[:, 1] & evidence["needs_time"])).any():
            raise Outdated(f"{files[changed.argmax()].path} has another size or modification time")
        stops = np.cumsum(counts := evidence["span_counts"])
        doubtful = np.flatnonzero(differs.any(axis=1) & (counts > 0))

        def compare(first: int) -> None:
            for number in doubtful[first : first + _FILES_IN_A_TASK].tolist():
                spans = evidence["spans"][stops[number] - counts[number] : stops[number]]
                if _checksum(files[number], spans) != evidence["checksums"][number]:
                    raise Outdated(f"{files[number].path} has other content")

        for_each(compare, range(0, len(doubtful), _FILES_IN_A_TASK))
        for number in evidence["growing"]:
            files[number].growing = True
        return files

    def _digest(self, folder: str, names: Iterable[str]) -> str:
        """Without hidden files, which file managers and download tools leave everywhere."""
        return digest(sorted(name for name in self.visible(folder, names) if name[0] != "."))


def relative(path: str, root: str) -> str:
    """With slashes, so that it means the same on every system."""
    is_inside = path.startswith(root + os.sep)
    return (path[len(root) + 1 :] if is_inside else os.path.relpath(path, root)).replace(
        os.sep, "/"
    )


def absolute(name: str, root: str) -> str:
    path = f"{root}{os.sep}{name}"
    return os.path.normpath(path) if name[0] == "." or root == os.sep or os.sep != "/" else path


def _kind(status: os.stat_result | None) -> str:
    return "absent" if status is None else "folder" if stat.S_ISDIR(status.st_mode) else "file"


def _status(path: str) -> os.stat_result | None:
    def status() -> os.stat_result | None:
        try:
            return os.stat(path)
        except OSError as error:
            if error.errno in ABSENT or isinstance(error, PermissionError):
                return None
            raise

    return retrying(path, status)


def _stamp(file: File) -> tuple[int, int, int]:
    return file.size, file.version[1], file.status_time


def _ranges_read(file: File) -> np.ndarray:
    """Of shape `(ranges, 2)`: their starts and stops, with close ones joined."""
    if (file.reads is None or file.is_opaque) and file.size <= MAX_WHOLE_FILE_BYTES:
        return np.array([[0, file.size]], np.int64)
    reads = np.array(file.reads or (), np.int64).reshape(-1, 2)
    if len(reads) > 1:
        joined = Ranges.covering(reads[:, 0], reads[:, 1] + _MAX_GAP_BYTES)
        reads = np.stack([joined.starts, joined.stops - _MAX_GAP_BYTES], axis=1)
    return np.minimum(reads, file.size) if len(reads) else reads


def _checksum(file: File, spans: np.ndarray) -> int:
    checksum = 0
    with file.open() as handle:
        for start, stop in spans.tolist():
            for offset in range(start, stop, _BLOCK_BYTES):
                block = np.empty(min(_BLOCK_BYTES, stop - offset), np.uint8).data
                handle.read_into(block, offset)
                checksum = deflate.crc32(block, checksum)
    return checksum
