"""Whether a load would see the same as an earlier one did, so that its index can stand in.

A load is a function of its arguments and of the answers that it got from the storage: what is at a
path, what a folder holds, and the bytes that it read. The journal has them all, whatever the
format, and here they are asked again. A file whose size and times are as they were is taken as
unchanged. Any other, such as a copy, has the very bytes that were read checksummed again, which
costs far less than parsing them.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._base.digest import digest
from jaxtraj._base.segments import Ranges
from jaxtraj._base.threads import for_each
from jaxtraj._io.files import File
from jaxtraj._io.journal import Journal
from jaxtraj._io.locations import Location
from jaxtraj._io.remote.files import RemoteFile, concurrently
from jaxtraj._io.urls import is_url, real_path

# What a library read by itself is unknown, so such files are checksummed whole, up to this much in
# all. Reading more would cost more than a new index, so beyond that a copy needs one.
MAX_OPAQUE_BYTES = 2 << 30
_MAX_GAP_BYTES = 4096
_FILES_IN_A_TASK = 256
_COMPLAINTS = {
    "kind": "has appeared or gone",
    "names": "holds other files",
    "is_readable": "has other permissions",
    "resolved": "leads elsewhere",
}


class Outdated(Exception):
    """A load would not see what it saw. The message says why."""


def collect_evidence(
    journal: Journal, used: Iterable[File], root: str
) -> tuple[list[File], dict[str, Any]]:
    """Stops the recording. Returns every file, and the evidence with paths relative to `root`.

    `used` may have files that did not come through a location.
    """
    files = list(dict.fromkeys([*journal.files.values(), *used]))
    is_opaque = np.array([file.reads is None or file.is_opaque for file in files], bool)
    is_unknown = is_opaque & (np.cumsum(_stamps(files)[:, 0] * is_opaque) > MAX_OPAQUE_BYTES)
    spans = [
        np.array([] if unknown else [0, file.size] if opaque else file.reads, np.int64).reshape(
            -1, 2
        )
        for file, opaque, unknown in zip(files, is_opaque.tolist(), is_unknown.tolist())
    ]
    spans = [_joined(own) for own in spans]
    # Reading a streamed file again would double the requests, so it has summed up what it fetched.
    fetched = {n: f for n, f in enumerate(files) if isinstance(f, RemoteFile) and f.fetches}
    checksums = np.zeros(len(files), np.int64)
    for number, remote in fetched.items():
        spans[number] = np.array(remote.fetches, np.int64).reshape(-1, 2)
        checksums[number] = remote.fetches_checksum
    others = [number for number in range(len(files)) if number not in fetched]
    journal.records = False
    for file in files:
        file.reads = None
    checksums[others] = _checksums(files, others, spans.__getitem__)
    real_root = real_path(root)
    return files, {
        "paths": [relative(file.path, root) for file in files],
        "stamps": _stamps(files),
        "is_unknown": is_unknown,
        "is_settled": all(len(file.version) == 2 for file in files),
        "growing": [number for number, file in enumerate(files) if file.growing],
        "checksums": checksums,
        "span_counts": np.array([len(own) for own in spans], np.int64),
        "spans": np.concatenate([np.empty((0, 2), np.int64), *spans]),
        "answers": [
            [question, relative(path, root), _portable(question, answer, real_root)]
            for (question, path), answer in journal.answers.items()
            if question != "kind" or path not in journal.files
        ],
    }


def confirm_evidence(evidence: Mapping[str, Any], root: Location) -> list[File]:
    """The files of `collect_evidence`, as they now are under `root`. Raises `Outdated`."""
    if not evidence["is_settled"]:
        raise Outdated("a file was open for writing")
    real_root = root.resolved().path
    root.look_up(evidence["paths"])
    for question, name, answer in evidence["answers"]:
        location = root.locate(absolute(name, root.path))
        if question == "names" and not location.can_list:
            continue
        if _portable(question, getattr(location, question)(), real_root) != answer:
            raise Outdated(f"{location.path} {_COMPLAINTS[question]}")
    files = [_file(absolute(name, root.path), root) for name in evidence["paths"]]
    differs = _stamps(files) != evidence["stamps"]
    if differs[:, 0].any():
        raise Outdated(f"{files[differs[:, 0].argmax()].path} has another size")
    if (unknown := differs.any(axis=1) & evidence["is_unknown"]).any():
        path = files[unknown.argmax()].path
        raise Outdated(f"{path} was touched or copied, and the dataset is too large to compare")
    stops = np.cumsum(counts := evidence["span_counts"])
    doubtful = np.flatnonzero(differs.any(axis=1) & (counts > 0))
    found = _checksums(
        files, doubtful, lambda n: evidence["spans"][stops[n] - counts[n] : stops[n]]
    )
    if len(changed := doubtful[found != evidence["checksums"][doubtful]]):
        raise Outdated(f"{files[changed[0]].path} has other content")
    for number in evidence["growing"]:
        files[number].growing = True
    return files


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


def _stamps(files: Sequence[File]) -> np.ndarray:
    stamps = [(file.size, file.version[1], file.status_time) for file in files]
    return np.array(stamps, np.int64).reshape(-1, 3)


def _joined(spans: np.ndarray) -> np.ndarray:
    """Starts and stops, with close ones joined."""
    if len(spans) < 2:
        return spans
    joined = Ranges.covering(spans[:, 0], spans[:, 1] + _MAX_GAP_BYTES)
    return np.stack([joined.starts, joined.stops - _MAX_GAP_BYTES], axis=1)


def _checksums(files: Sequence[File], numbers: Any, spans: Callable[[int], Any]) -> np.ndarray:
    checksums = np.zeros(len(numbers), np.int64)
    is_remote = any(file.is_remote for file in files)
    size = 1 if is_remote else _FILES_IN_A_TASK

    def checksum(first: int) -> None:
        for at, number in enumerate(numbers[first : first + size], first):
            checksums[at] = files[number].checksum_of(spans(number).tolist())

    (concurrently if is_remote else for_each)(checksum, range(0, len(numbers), size))
    return checksums
