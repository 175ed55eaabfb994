"""Whether a dataset is as it was when an index or an entry of the disk cache was made from it.

A file whose size and times are as they were is taken as unchanged. Any other, such as a copy, has
the very bytes that were read of it checksummed again, which costs far less than decoding them.

An entry is made from known files. An index stands for a whole load, which also depends on what
the storage answered: what is at a path, and what a folder holds. The access log has those
answers, whatever the format, and here the questions are asked again.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._base.digest import digest
from jaxtraj._base.threads import for_each
from jaxtraj._io.faults import Outdated
from jaxtraj._io.files import File, ReadLog
from jaxtraj._io.locations import AccessLog, Location
from jaxtraj._io.ranges import join_spans
from jaxtraj._io.remote.files import RemoteFile, concurrently
from jaxtraj._io.urls import is_url, real_path

# What a library read by itself is unknown, so such files are checksummed whole, up to this much in
# all. Reading more would cost more than a new index, so beyond that a copy needs one.
MAX_OPAQUE_BYTES = 2 << 30
_MAX_GAP_BYTES = 4096
_FILES_IN_A_TASK, _LEAST_TASKS = 256, 64
_COMPLAINTS = {
    "kind": "has appeared or gone",
    "names": "holds other files",
    "is_readable": "has other permissions",
    "resolved": "leads elsewhere",
}
_STAMP = ["size", "modified", "status_time"]
_FIELDS = [*_STAMP, "checksum", "span_count", "is_growing", "is_unsaved"]
_ROW = np.dtype([(name, "<i8") for name in _FIELDS])
_NOT_COMPARABLE = -1


class Fingerprint(NamedTuple):
    """What is known of some files, in their order.

    Attributes:
        rows: A `_ROW` for each. Its checksum is of so many of the `spans`.
        spans: Starts and stops, of one file after another.
    """

    rows: np.ndarray
    spans: np.ndarray

    @classmethod
    def take(
        cls,
        files: Sequence[File],
        spans: Sequence[np.ndarray | None],
        known: Mapping[int, int] | None = None,
    ) -> "Fingerprint":
        """Reads these spans of each file. One with `None` can never be told from a changed one.

        `known` has the checksums that need no reading, by the number of their file.
        """
        known = known or {}
        rows = _rows_of(files)
        rows["span_count"] = [_NOT_COMPARABLE if own is None else len(own) for own in spans]
        unread = [n for n in np.flatnonzero(rows["span_count"] > 0).tolist() if n not in known]
        rows["checksum"][unread] = _checksums(files, unread, spans.__getitem__)
        rows["checksum"][list(known)] = list(known.values())
        listed = [own for own in spans if own is not None]
        return cls(rows, np.concatenate([np.empty((0, 2), np.int64), *listed]))

    @classmethod
    def of_whole(cls, files: Sequence[File], has_checksums: bool) -> "Fingerprint":
        spans = [_whole(file) if has_checksums and is_comparable(file) else None for file in files]
        return cls.take(files, spans)

    def to_bytes(self) -> bytes:
        count = np.array([len(self.rows)], "<i8")
        return b"".join(part.tobytes() for part in (count, self.rows, self.spans.astype("<i8")))

    @classmethod
    def from_bytes(cls, data: np.ndarray) -> "Fingerprint":
        end = 8 + int(data[:8].view("<i8")[0]) * _ROW.itemsize
        return cls(data[8:end].view(_ROW), data[end:].view("<i8").reshape(-1, 2))

    def confirm(self, files: Sequence[File]) -> None:
        """Raises `Outdated` if these files have changed."""
        then, now = self.rows, _rows_of(files)
        if len(then) != len(now):
            raise Outdated("it was made from other files")
        if then["is_unsaved"].any() or now["is_unsaved"].any():
            raise Outdated("a file was open for writing")
        is_resized = then["size"] != now["size"]
        if is_resized.any():
            raise Outdated(f"{files[is_resized.argmax()].path} has another size")
        is_touched = then[_STAMP] != now[_STAMP]
        is_unknown = is_touched & (then["span_count"] == _NOT_COMPARABLE)
        if is_unknown.any():
            path = files[is_unknown.argmax()].path
            raise Outdated(f"{path} was touched or copied, and the dataset is too large to compare")
        counts = then["span_count"].clip(0)
        stops = np.cumsum(counts)
        doubtful = np.flatnonzero(is_touched & (counts > 0))
        found = _checksums(files, doubtful, lambda n: self.spans[stops[n] - counts[n] : stops[n]])
        changed = doubtful[found != then["checksum"][doubtful]]
        if len(changed):
            raise Outdated(f"{files[changed[0]].path} has other content")


def is_comparable(file: File) -> bool:
    """Whether a checksum is cheap, and of what was read. A growing file changes unnoticed."""
    return not (file.growing or file.is_unsaved or isinstance(file, RemoteFile))


def stamps_digest(files: Sequence[File]) -> str:
    """Stays the same for as long as none of the files is touched."""
    return digest([(file.version, file.status_time) for file in files])


def describe_load(
    access_log: AccessLog, used: Iterable[File], root: str
) -> tuple[list[File], Fingerprint, dict[str, Any]]:
    """Stops the recording. Returns every file, their fingerprint, and what the storage answered.

    Paths in the answers are relative to `root`. `used` may have files that did not come through a
    location.
    """
    assert access_log.reads is not None
    files = list(dict.fromkeys([*access_log.files.values(), *used]))
    spans, checksums = _spans_read(files, access_log.reads, set(access_log.files.values()))
    access_log.reads.stop()
    real_root = real_path(root)
    answers = {
        "paths": [relative(file.path, root) for file in files],
        "answers": [
            [question, relative(path, root), _portable(question, answer, real_root)]
            for (question, path), answer in access_log.answers.items()
            if question != "kind" or path not in access_log.files
        ],
    }
    return files, Fingerprint.take(files, spans, checksums), answers


def confirm_load(
    fingerprint: Fingerprint, answers: Mapping[str, Any], root: Location
) -> list[File]:
    """The files of `describe_load`, as they now are under `root`. Raises `Outdated`."""
    real_root = root.resolved().path
    root.look_up(answers["paths"])
    for question, name, answer in answers["answers"]:
        location = root.locate(absolute(name, root.path))
        if question == "names" and not location.can_list:
            continue
        if _portable(question, getattr(location, question)(), real_root) != answer:
            raise Outdated(f"{location.path} {_COMPLAINTS[question]}")
    files = [_file(absolute(name, root.path), root) for name in answers["paths"]]
    fingerprint.confirm(files)
    for number in np.flatnonzero(fingerprint.rows["is_growing"]).tolist():
        files[number].growing = True
    return files


def _spans_read(
    files: list[File], log: ReadLog, logged: set[File]
) -> tuple[list[np.ndarray | None], dict[int, int]]:
    """What a load has read of each file, and the checksums that are known without reading again."""
    spans: list[np.ndarray | None] = []
    checksums: dict[int, int] = {}
    opaque_bytes = 0
    for number, file in enumerate(files):
        if file in log.elsewhere:
            spans.append(None)
        elif file in log.fetches:  # Reading a streamed file again would double the requests.
            edges, checksums[number] = log.fetches[file]
            spans.append(np.array(edges, np.int64).reshape(-1, 2))
        elif file in log.opaque or file not in logged:
            opaque_bytes += file.size
            spans.append(_whole(file) if opaque_bytes <= MAX_OPAQUE_BYTES else None)
        else:
            own = np.array(log.ranges.get(file, ()), np.int64).reshape(-1, 2)
            if len(own) > 1:
                joined = join_spans(file, own[:, 0], own[:, 1], _MAX_GAP_BYTES)
                own = np.array(joined, np.int64).reshape(-1, 2)
            spans.append(own)
    return spans, checksums


def relative(path: str, root: str) -> str:
    """With slashes, so that it means the same on every system."""
    if is_url(path) or is_url(root):
        return "." if path == root else path.removeprefix(f"{root}/")
    is_inside = path.startswith(root + os.sep)
    return (path[len(root) + 1 :] if is_inside else os.path.relpath(path, root)).replace(
        os.sep, "/"
    )


def absolute(name: str, root: str) -> str:
    if is_url(name) or os.path.isabs(name):
        return name
    if is_url(root):
        return root if name == "." else f"{root}/{name}"
    path = f"{root}{os.sep}{name}"
    return os.path.normpath(path) if name[0] == "." or root == os.sep or os.sep != "/" else path


def _portable(question: str, answer: Any, real_root: str) -> Any:
    if question == "names":  # File managers and download tools leave hidden files everywhere.
        return digest(sorted(name for name in answer if name[0] != "."))
    return relative(answer.path, real_root) if question == "resolved" else answer


def _file(path: str, root: Location) -> File:
    try:  # There may be 100,000, and only a failure needs a location's care.
        return File(path, os.stat(path))
    except OSError:
        if (file := root.locate(path).find()) is None:
            raise Outdated(f"{path} has gone") from None
        return file


def _rows_of(files: Sequence[File]) -> np.ndarray:
    rows = [(f.size, f.version[1], f.status_time, 0, 0, f.growing, f.is_unsaved) for f in files]
    return np.array(rows, _ROW)


def _whole(file: File) -> np.ndarray:
    return np.array([[0, file.size]], np.int64)


def _checksums(files: Sequence[File], numbers: Any, spans: Callable[[int], Any]) -> np.ndarray:
    checksums = np.zeros(len(numbers), np.int64)
    is_remote = any(files[number].is_remote for number in numbers)
    size = 1 if is_remote else min(_FILES_IN_A_TASK, len(numbers) // _LEAST_TASKS + 1)

    def checksum(first: int) -> None:
        for at, number in enumerate(numbers[first : first + size], first):
            checksums[at] = files[number].checksum_of(spans(number).tolist())

    (concurrently if is_remote else for_each)(checksum, range(0, len(numbers), size))
    return checksums
