"""Gathering rows from a file of our own, quickly, and without being killed if it is truncated."""

import contextlib
import ctypes
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxtraj._base.errors import CacheError
from jaxtraj._base.segments import adjacent_runs
from jaxtraj._io.faults import retrying
from jaxtraj._io.files import READ_ONLY, bytes_of, read_at

_MAX_VECTORS = 1024  # Linux's IOV_MAX.


class OpenFile:
    """A file of ours, held open so that it outlives its name. Safe to read from several threads.

    Someone may still overwrite it in place, as `cp` does. Touching a mapping of it would then
    kill the process, and a system call for each row is slow. So on Linux the kernel copies the
    rows out of the mapping, a thousand to a call, and reports a missing page as an error. Rows
    that are not in RAM are read instead, since a mapping would fetch them page by page, or with
    ten times as much around them.

    Attributes:
        stamp: The size and times that it had when it was opened.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self._descriptor = os.open(path, READ_ONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.stamp = self.current_stamp()
        self.size = self.stamp[0]
        self._mapping: np.ndarray | None = None
        self._is_cold = False
        # Without `preadv`, a read moves the position that all threads share.
        self._position: Any = (
            contextlib.nullcontext() if hasattr(os, "preadv") else threading.Lock()
        )

    def current_stamp(self) -> list[int]:
        status = retrying(self.path, lambda: os.fstat(self._descriptor))
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    def read_into(self, buffer: memoryview, offset: int) -> None:
        def read_some() -> int:
            with self._position:
                return read_at(self._descriptor, buffer, offset)

        while buffer:
            if not (count := retrying(self.path, read_some)):
                raise CacheError(f"{self.path} was truncated while in use. Load the dataset again.")
            buffer, offset = buffer[count:], offset + count

    def read(self, offset: int, count: int) -> bytearray:
        self.read_into(memoryview(data := bytearray(count)), offset)
        return data

    def gather(self, offsets: np.ndarray, out: np.ndarray, targets: np.ndarray | None) -> None:
        """Fills `out[targets]`, or all of `out`, with the rows at these byte offsets."""
        row_bytes = out[0].size * out.itemsize
        into = (np.arange(len(out)) if targets is None else targets) * row_bytes
        begins, ends = adjacent_runs(row_bytes, offsets, into)
        sources, into, sizes = offsets[begins], into[begins], (ends - begins) * row_bytes
        disk_reads = _disk_reads()
        if self._is_cold or not self._copy_from_mapping(sources, out.ctypes.data + into, sizes):
            buffer, runs = bytes_of(out), np.stack([sources, into, sizes], axis=1).tolist()
            if self._is_cold:
                for source, _, size in runs:  # So that the disk works on all of them at once.
                    os.posix_fadvise(self._descriptor, source, size, os.POSIX_FADV_WILLNEED)
            for source, at, size in runs:
                self.read_into(buffer[at : at + size], source)
        self._is_cold = _disk_reads() != disk_reads

    def mapped(self) -> np.ndarray:
        """All its bytes. Touching them kills the process if the file has been truncated."""
        if self._mapping is None:
            try:
                mapping = mmap.mmap(self._descriptor, self.size, access=mmap.ACCESS_READ)
            except ValueError as error:
                raise CacheError(
                    f"{self.path} was truncated while in use. Load the dataset again."
                ) from error
            if sys.platform == "linux":  # No reading ahead: the next row is somewhere else.
                mapping.madvise(mmap.MADV_RANDOM)
                os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            self._mapping = np.frombuffer(mapping, np.uint8)
        return self._mapping

    def _copy_from_mapping(self, offsets: np.ndarray, into: np.ndarray, sizes: np.ndarray) -> bool:
        """False where the system does not allow it, or if a page is missing."""
        if _kernel_copy is None:
            return False
        try:
            base = self.mapped().ctypes.data
        except OSError:  # No room in the address space, or a file system that cannot map.
            return False
        sources = np.stack([base + offsets, sizes], axis=1).astype(np.uintp)
        # The kernel pins each target range separately, so neighbours are given as one.
        for first in range(0, len(sizes), _MAX_VECTORS):
            part = slice(first, first + _MAX_VECTORS)
            nbytes, at = int(sizes[part].sum()), into[part]
            is_one = np.array_equal(at[1:], (at + sizes[part])[:-1])
            ranges = [[at[0], nbytes]] if is_one else np.stack([at, sizes[part]], axis=1)
            targets = np.asarray(ranges, np.uintp)
            vectors = sources[part].ctypes.data, len(at), targets.ctypes.data, len(targets)
            if _kernel_copy(os.getpid(), *vectors, 0) != nbytes:
                return False
        return True


def _find_kernel_copy() -> Callable[..., int] | None:
    """`process_vm_writev`, which copies between ranges of addresses, here within one process."""
    function = (
        getattr(ctypes.CDLL(None), "process_vm_writev", None) if sys.platform == "linux" else None
    )
    if function is not None:
        vectors = [ctypes.c_void_p, ctypes.c_ulong]
        function.argtypes = [ctypes.c_int, *vectors, *vectors, ctypes.c_ulong]
        function.restype = ctypes.c_ssize_t
    return function


_kernel_copy = _find_kernel_copy()


def _disk_reads() -> int:
    """A count that rises whenever this thread has to wait for the disk."""
    if sys.platform != "linux":
        return 0
    import resource

    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_inblock + usage.ru_majflt
