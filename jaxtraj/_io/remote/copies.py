"""Where the copy of a remote file lies on the disk, and how it gets there block by block.

A copy is a *blob*, named after the file's version, and a link to it under the file's own name, so
that files that refer to one another find each other. That is the layout of the hub's cache too.

Until it is whole, the blob is a sparse file with a second one beside it that has the CRC-32 of
each block that has arrived. Reading a header and downloading everything both fill in blocks, so
nothing is fetched twice and a download goes on where a killed one stopped. A block is trusted only
if it has its CRC, and every writer writes the same bytes, so nothing rests on a lock.
"""

import contextlib
import dataclasses
import hashlib
import os
import uuid
from collections.abc import Iterator
from typing import Any, BinaryIO

import deflate
import numpy as np

from jaxtraj._base.errors import CacheError, JaxtrajError
from jaxtraj._base.segments import equal_runs
from jaxtraj._io.atomic import publish_file
from jaxtraj._io.cache_file import BLOCK_BYTES, block_checksums
from jaxtraj._io.disk import make_private_folder
from jaxtraj._io.files import File, ReadInto

# A CRC plus one, so that the zeros of a hole stand for no block.
_MARK = np.dtype("<u8")


@dataclasses.dataclass(frozen=True)
class LocalCopy:
    """The place of one version of a file.

    Attributes:
        partial: Where the blob is until it is whole.
        cache: The folder that all of these lie under.
        variable: The environment variable that moves it.
        owns_blob: Whether no other link leads to the blob, so that it goes when its link does.
    """

    size: int
    link: str
    blob: str
    partial: str
    lock: str
    cache: str
    variable: str
    owns_blob: bool

    def find(self) -> File | None:
        """The whole copy, if there is one. Not by the link, which may move to a later version."""
        if _size(path := self.blob) == self.size:
            with self.writing():
                self._make_link()
        elif self.owns_blob or _size(path := self.link) != self.size:
            return None  # The hub's client keeps no blob where it cannot make links.
        file = File(path)
        file.growing = True  # A host that shares no lock with this one may write a block again.
        return file

    def missing_bytes(self) -> int:
        try:
            marks = np.fromfile(self._marks, _MARK)
        except OSError:
            return self.size
        return max(0, self.size - BLOCK_BYTES * int(np.count_nonzero(marks)))

    def read(self, start: int, stop: int, fetch: ReadInto) -> memoryview:
        """Whole blocks, from the partial file. Those that it lacks are fetched, and added to it."""
        data = np.empty(stop - start, np.uint8).data
        marks = np.zeros(-(-len(data) // BLOCK_BYTES), _MARK)
        first = start // BLOCK_BYTES * _MARK.itemsize
        _read_at(self._marks, marks.data, first)
        is_there = marks != 0
        if is_there.any():
            _read_at(self.partial, data, start)
            is_there &= marks == _marks_of(data)
        for is_done, begin, end in equal_runs(is_there):
            if not is_done:
                part, at = data[begin * BLOCK_BYTES : end * BLOCK_BYTES], begin * BLOCK_BYTES
                fetch(part, start + at)
                with self.writing():
                    _write_at(self.partial, part, start + at)
                    _write_at(self._marks, _marks_of(part).data, first + begin * _MARK.itemsize)
        return data

    def publish(self, checksum: str | None) -> bool:
        """Makes the partial file the blob. False if it fails a check, which may drop it."""
        with self.writing(), _opened(self.partial) as stream:
            marks = np.zeros(-(-self.size // BLOCK_BYTES), _MARK)
            _read_at(self._marks, marks.data, 0)
            hashed = _hasher(checksum, self.size)
            data, step = np.empty(16 * BLOCK_BYTES, np.uint8).data, 16
            for number in range(0, len(marks), step):
                part = data[: stream.readinto(data)]  # type: ignore[attr-defined]
                if not np.array_equal(_marks_of(part), marks[number : number + step]):
                    return False
                if hashed:
                    hashed.update(part)
            if hashed and checksum and hashed.hexdigest() != checksum.partition(":")[2]:
                self._drop_partial()
                return False
            os.fsync(stream.fileno())
            status = os.fstat(stream.fileno())
        with self.writing(), contextlib.suppress(FileNotFoundError):  # Another host was quicker.
            if _size(self.blob) != self.size and os.path.samestat(status, os.stat(self.partial)):
                os.makedirs(os.path.dirname(self.blob), exist_ok=True)
                publish_file(self.partial, self.blob, replace=True)
        self._drop_partial()
        return True

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            make_private_folder(self.cache)
            yield
        except JaxtrajError:
            raise
        except OSError as error:
            raise CacheError(
                f"Cannot write {self.link}: {error.strerror}. Make room, set {self.variable} to "
                "another folder, or load with stream=True. A download goes on where it stopped."
            ) from error

    @property
    def _marks(self) -> str:
        return f"{self.partial}.blocks"

    def _drop_partial(self) -> None:
        for path in (self._marks, self.partial):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def _make_link(self) -> None:
        with contextlib.suppress(OSError):
            if os.path.samefile(self.link, self.blob):
                return
        old = os.path.realpath(self.link)
        os.makedirs(folder := os.path.dirname(self.link), exist_ok=True)
        new = f"{self.blob}.{uuid.uuid4().hex}"
        try:
            os.symlink(os.path.relpath(self.blob, folder), new)
        except OSError:  # On Windows, that takes a privilege.
            os.link(self.blob, new)
        os.replace(new, self.link)
        blobs, own = os.path.split(os.path.realpath(self.blob))
        if self.owns_blob and os.path.dirname(old) == blobs and os.path.basename(old) != own:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(old)


def _marks_of(data: memoryview) -> np.ndarray:
    return block_checksums(data).astype(_MARK) + _MARK.type(1)


def _hasher(checksum: str | None, size: int) -> Any:
    if checksum is None:
        return None
    if (name := checksum.partition(":")[0]) == "git":
        return hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
    return _Crc32() if name == "crc32" else hashlib.new(name, usedforsecurity=False)


class _Crc32:
    value = 0

    def update(self, data: memoryview) -> None:
        self.value = deflate.crc32(data, self.value)

    def hexdigest(self) -> str:
        return f"{self.value:08x}"


def _size(path: str) -> int | None:
    try:
        return os.stat(path).st_size
    except OSError:
        return None


def _opened(path: str) -> BinaryIO:
    """Made if it is absent, and never truncated."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return open(path, "r+b", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o666))


def _write_at(path: str, data: memoryview, offset: int) -> None:
    with _opened(path) as stream:
        stream.seek(offset)
        stream.write(data)


def _read_at(path: str, into: memoryview, offset: int) -> None:
    """As much as is there. What is not fails its CRC."""
    with contextlib.suppress(OSError), open(path, "rb") as stream:
        stream.seek(offset)
        stream.readinto(into)
