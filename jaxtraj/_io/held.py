"""Parts of files that were fetched ahead. While one is held, reads inside it come from RAM.

So the code that parses and decodes is the same with them as without, and gives the same values.
"""

import bisect
import contextlib
import mmap
import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from jaxtraj._io.files import File

_OWN_PAGES_BYTES = 1 << 16


class Span(NamedTuple):
    """Bytes of a file. If they have a checksum, `receive` is shown them and says if it is right."""

    file: "File"
    start: int
    stop: int
    receive: Callable[[memoryview], bool] | None = None

    @property
    def nbytes(self) -> int:
        return self.stop - self.start


class _Shelf:
    """What is held of one file: each part's start and a weak reference to it, sorted."""

    def __init__(self) -> None:
        self.parts: list[tuple[int, weakref.ref[Held]]] = []


class Held:
    """The bytes of a span. They are held for as long as something refers to this object."""

    def __init__(self, span: Span, data: memoryview) -> None:
        self.span, self.data = span, data
        with _lock:
            self._shelf = shelf = _shelves.setdefault(span.file, _Shelf())
            # A new list, since other threads are searching the old one.
            parts = [part for part in shelf.parts if part[1]() is not None]
            bisect.insort(parts, (span.start, weakref.ref(self)), key=_start)
            shelf.parts = parts


def hold(span: Span) -> Held:
    """Fetches the span in one read, unless it lies in one that is held already."""
    if (held := _holder(span.file, span.start, span.stop)) is not None:
        return held
    data = _allocate(span.nbytes)
    for _ in range(2):  # What is wrong twice is damage, which reading it will report.
        span.file.read_ranges([data], [span.start])
        if span.receive is None or span.receive(data):
            break
    return Held(span, data)


def read_held(file: "File", buffer: memoryview, offset: int) -> bool:
    """Fills the byte buffer, if all of it is in one held span."""
    if not _shelves or (held := _holder(file, offset, offset + len(buffer))) is None:
        return False
    start = offset - held.span.start
    buffer[:] = held.data[start : start + len(buffer)]
    return True


def _holder(file: "File", start: int, stop: int) -> Held | None:
    if (shelf := _shelves.get(file)) is None:
        return None
    parts = shelf.parts
    for number in range(bisect.bisect_right(parts, start, key=_start) - 1, -1, -1):
        if (held := parts[number][1]()) is not None and stop <= held.span.stop:
            return held
    return None


def _start(part: tuple[int, Any]) -> int:
    return part[0]


def _allocate(nbytes: int) -> memoryview:
    """Pages of its own go back to the system. An allocator would keep them, for each thread."""
    if nbytes < _OWN_PAGES_BYTES or not hasattr(mmap, "MAP_PRIVATE"):
        return memoryview(bytearray(nbytes))
    pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    # Faulting in small pages costs more than the transfer, and would do so under the GIL.
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    np.frombuffer(pages, np.uint8)[:: mmap.PAGESIZE] = 0
    return memoryview(pages)


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


_shelves: "weakref.WeakValueDictionary[File, _Shelf]" = weakref.WeakValueDictionary()
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)  # Another thread may have held it.
