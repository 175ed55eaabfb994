"""A guard for reading variable-length values, such as text attributes.

They lie in "global heaps". HDF5 loops for ever, holding the GIL, on a heap that has zeros where
an entry should be, as a half-finished download can.
"""

import contextlib
import io
import struct
from collections.abc import Iterator
from typing import Any

import h5py

_SIGNATURE = b"GCOL\x01"
_HEADER = struct.Struct("<8xQ")
_ENTRY = struct.Struct("<H6xQ")


class _HeapCheckingFile(io.FileIO):
    checks = False

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        count = super().readinto(buffer) or 0
        if self.checks and count >= _HEADER.size and bytes(buffer[:5]) == _SIGNATURE:
            self._check_heap(start)
            self.seek(start + count)
        return count

    def _check_heap(self, start: int) -> None:
        self.seek(start)
        end = start + _HEADER.unpack(self.read(_HEADER.size))[0]
        at, file_size = start + _HEADER.size, self.seek(0, io.SEEK_END)
        while at + _ENTRY.size <= end <= file_size:
            self.seek(at)
            number, size = _ENTRY.unpack(self.read(_ENTRY.size))
            # Entry 0 is the free space, whose size includes its header.
            step = _ENTRY.size + -(-size // 8) * 8 if number else size
            if not step:
                break
            at += step
        if not end - _ENTRY.size < at <= end:
            raise OSError(f"the heap of variable-length values at byte {start} is corrupt")


@contextlib.contextmanager
def open_with_checked_heaps(path: str) -> Iterator[h5py.File]:
    """Sees only what is on disk, and follows no link to another file."""
    with _HeapCheckingFile(path) as stream, h5py.File(stream, "r") as file:
        stream.checks = file.id.get_create_plist().get_sizes()[1] == 8
        yield file
