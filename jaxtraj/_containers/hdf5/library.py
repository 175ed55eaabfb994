"""Calling h5py: opening files, and telling its faults of the storage from damage."""

import contextlib
import errno
import io
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import h5py
from h5py import h5f

from jaxtraj._base.errors import FormatError, JaxtrajError
from jaxtraj._base.memory import collection_paused
from jaxtraj._containers.hdf5.headers import (
    HEAP_SIGNATURE,
    SIGNATURE,
    UNUSUAL,
    Headers,
    heap_objects,
)
from jaxtraj._io.files import File
from jaxtraj._io.locations import Location

# h5py maps the library's errors onto all of these.
_H5PY_ERRORS = (OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError)
_NO_LOCKS = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EROFS, 524}  # 524: Lustre, GPFS.
_REMOTE_HEAD_BYTES = 64 << 10

_Result = TypeVar("_Result")


def call_h5py(file: File, work: Callable[[str], _Result], needs_path: bool = True) -> _Result:
    """The result of `work(path)`. Every use of h5py goes through here.

    A failure in which a system call had a part is a fault: `work` is run again, so it must open
    the file anew, and a `StorageError` comes in the end. Any other failure is a `FormatError`.
    """

    def attempt(path: str) -> _Result:
        try:
            return work(path)
        except JaxtrajError:
            raise
        except _H5PY_ERRORS as error:
            if code := _errno_of(error):
                raise OSError(code, str(error)) from error
            raise FormatError(
                f"HDF5 cannot read it ({error}). The file is damaged; record or download it again."
            ) from error

    if needs_path:
        return file.by_path(attempt)
    # h5py holds its lock while it waits for the network's thread, which so must collect nothing.
    with collection_paused():
        return attempt(file.path)


def _errno_of(error: Exception) -> int:
    """Or 0. A failed read of metadata comes as a `KeyError` or the like, with it in the text."""
    in_text = re.search(r"\berrno = ([0-9]{1,4})\b", str(error))
    return getattr(error, "errno", None) or (int(in_text[1]) if in_text else 0)


def is_hdf5(location: Location) -> bool:
    file = location.file()
    if file.is_remote:  # The signature is at the start, or after a block of 512 * 2**n bytes.
        head = file.head(_REMOTE_HEAD_BYTES)
        return any(head.startswith(SIGNATURE, at) for at in (0, *(512 << n for n in range(7))))
    file.growing = True  # The answer holds while a recorder writes to it.
    try:
        # Not `h5py.is_hdf5`, which says no if the file is away for a moment.
        return call_h5py(file, lambda path: h5f.is_hdf5(os.fsencode(path)))
    except FormatError:
        return False


class HDF5File:
    """One file while it is being listed: opened on first use, and again after `close` or a fault.

    Attributes:
        is_flushed: False if this process has it open for writing, so that the bytes on disk may
            lag behind what h5py gives.
        headers: `None` if the parser cannot take this file.
    """

    def __init__(self, location: Location) -> None:
        self.location = location
        self.file = location.file()
        self._opened = contextlib.ExitStack()
        self._handle: h5py.File | None = None
        self._checked: h5py.File | None = None
        # A file that changes is no error until HDF5 has said whether a writer is at work.
        self.file.growing = True
        intent = self.call(lambda handle: handle.id.get_intent())
        self.file.growing = bool(intent & (h5f.ACC_SWMR_READ | h5f.ACC_SWMR_WRITE))
        self.is_flushed = not intent & h5f.ACC_RDWR
        if not self.is_flushed:
            self.file.mark_unsaved()
        self._is_at_rest = self.is_flushed and not self.file.growing
        self.headers = Headers.of(self.file) if self._is_at_rest else None

    def call(self, work: Callable[[h5py.File], _Result], reads_heaps: bool = False) -> _Result:
        """The result of `work(handle)`. Set `reads_heaps` if it reads variable-length values.

        A file that is not downloaded is read by ranges, so that listing it fetches little.
        """
        is_remote = self.file.is_remote

        def attempt(path: str) -> _Result:
            try:
                if is_remote or (reads_heaps and self._is_at_rest):
                    if self._checked is None:
                        self._checked = self._opened.enter_context(_with_checked_heaps(self.file))
                    return work(self._checked)
                if self._handle is None:
                    self._handle = self._opened.enter_context(_open(path))
                return work(self._handle)
            except _H5PY_ERRORS:
                self._release()  # A descriptor does not outlive its mount.
                raise

        return call_h5py(self.file, attempt, needs_path=not is_remote)

    def close(self) -> None:
        if self.headers is not None:
            self.headers.forget()
        with contextlib.suppress(*_H5PY_ERRORS):  # Every call has vouched for its own result.
            self._release()

    def _release(self) -> None:
        self._handle = self._checked = None
        self._opened.close()


def with_dataset(file: File, name: bytes, work: Callable[[h5py.Dataset], _Result]) -> _Result:
    """The result of `work` on a dataset, from any thread or process.

    The file is opened anew each time: a handle that stayed open would lock its owner out of it.
    """

    def attempt(path: str) -> _Result:
        with contextlib.ExitStack() as opened:
            try:  # An `h5py.File` costs more than a small read.
                handle = h5f.open(os.fsencode(path), h5f.ACC_RDONLY)
                opened.callback(handle.close)
            except _H5PY_ERRORS:
                handle = opened.enter_context(_open(path)).id
            dataset = h5py.h5d.open(handle, name)
            opened.callback(dataset.close)
            reads_heaps = dataset.dtype.hasobject and not h5py.Dataset(dataset).is_virtual
            if reads_heaps and handle.get_intent() == h5f.ACC_RDONLY:
                dataset = h5py.h5d.open(opened.enter_context(_with_checked_heaps(file)).id, name)
            return work(h5py.Dataset(dataset, readonly=True))

    return call_h5py(file, attempt)


def _open(path: str) -> h5py.File:
    """Opens with h5py's defaults if it can, since other flags clash with the user's handles."""
    try:
        return h5py.File(path, "r")
    except _H5PY_ERRORS as error:
        _raise_if_fault(error)
        for flags in _other_flags(error):
            try:
                return h5py.File(path, "r", **flags)
            except _H5PY_ERRORS as another:
                _raise_if_fault(another)
        raise FormatError(_why_it_does_not_open(error)) from error


def _raise_if_fault(error: Exception) -> None:
    """A lock that is held, or that the file system does not offer, is no fault."""
    if _errno_of(error) not in (0, *_NO_LOCKS) and not _is_locked(error):
        raise error


def _is_locked(error: Exception) -> bool:
    return isinstance(error, BlockingIOError) and "read failed" not in str(error)


def _other_flags(error: Exception) -> Iterator[Mapping[str, object]]:
    if _is_locked(error):
        return
    text = str(error).lower()
    if _errno_of(error) in _NO_LOCKS or "lock" in text.replace("block", ""):
        yield from ({"locking": False}, {"locking": True}, {"locking": "best-effort"})
        yield {"swmr": True, "locking": False}
    if "swmr" in text or "already open for write" in text:
        yield {"swmr": True}


def _why_it_does_not_open(error: Exception) -> str:
    text = str(error)
    if _is_locked(error):
        return (
            "another process has this file open for writing, so a recorder may still be "
            "running. Wait until it closes the file."
        )
    if sizes := re.search(r"truncated file: eof = (\d+).*stored_eof = (\d+)", text):
        return (
            f"the file is cut off: it has {sizes[1]} bytes of {sizes[2]}. "
            "Download or copy it again."
        )
    if "already open for write" in text:
        return (
            "the file is marked as open for writing: its recorder is still running, or was "
            "killed. If it is gone, run `h5clear -s` on a copy of the file."
        )
    return (
        f"HDF5 cannot open this file ({text}). A recorder that is killed before it closes the "
        "file leaves it like this, as does a damaged copy. Record or download it again."
    )


@contextlib.contextmanager
def _with_checked_heaps(file: File) -> Iterator[h5py.File]:
    """A handle for reading variable-length values, such as text. It sees only what is on disk.

    Such values lie in global heaps. HDF5 loops for ever, holding the GIL, on a heap that has zeros
    where an entry should be, as a half-finished download can. So HDF5 gets a stream that walks
    each heap before handing it over.
    """
    with file.stream() as stream, _HeapChecker(stream) as checker, h5py.File(checker) as handle:
        checker.is_on = handle.id.get_create_plist().get_sizes()[1] == 8
        yield handle


class _HeapChecker(io.RawIOBase):
    def __init__(self, stream: io.RawIOBase) -> None:
        self._stream = stream
        self.is_on = False

    def close(self) -> None:
        # The stream keeps its fault, whose traceback holds h5py's reference to this. Python cannot
        # collect that cycle, and HDF5 would crash on it at exit.
        self._stream = io.RawIOBase()
        super().close()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start = self._stream.tell()
        count = self._stream.readinto(buffer) or 0
        if self.is_on and bytes(buffer[: len(HEAP_SIGNATURE)]) == HEAP_SIGNATURE:
            try:
                heap_objects(self._read_at, start)
            except UNUSUAL:
                raise OSError(
                    f"the heap of variable-length values at byte {start} is corrupt"
                ) from None
            self._stream.seek(start + count)
        return count

    def _read_at(self, offset: int, count: int) -> bytes:
        self._stream.seek(offset)
        return self._stream.read(count) or b""
