"""Reading a remote file in few requests, for a parser that reads here and there."""

import contextlib
from collections.abc import Iterator, Sequence

from jaxtraj._io.files import File, Handle
from jaxtraj._io.held import Held, Span, hold, read_held
from jaxtraj._io.remote.files import AHEAD_BYTES, concurrently


@contextlib.contextmanager
def holding(spans: Sequence[Span]) -> Iterator[None]:
    """Fetches these all at once. Within the block, reads inside them come from RAM."""
    held: list[Held] = []
    concurrently(lambda span: held.append(hold(span)), spans)
    try:
        yield
    finally:
        held.clear()


class ReadAhead(Handle):
    """Fetches more than is asked for, and holds it, so that every reader of the file finds it.

    A read that begins soon after the last run of bytes extends that run. So what the parser has
    stepped over in small steps is all there afterwards, and what it has leapt over is not.
    """

    __slots__ = ("_runs",)

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._runs: list[Held] = []

    def read_into(self, buffer: memoryview, offset: int) -> None:
        file, stop = self._file, offset + len(buffer)
        if not buffer or read_held(file, buffer, offset):
            return
        start, kept = offset, memoryview(b"")
        if self._runs and (last := self._runs[-1].span).start <= offset <= last.stop + AHEAD_BYTES:
            start, kept = last.start, self._runs.pop().data
        stop = max(stop, min(offset + AHEAD_BYTES, file.size))
        data = memoryview(bytearray(stop - start))
        data[: len(kept)] = kept
        file.read_ranges([data[len(kept) :]], [start + len(kept)])
        self._runs.append(Held(Span(file, start, stop), data))
        buffer[:] = data[offset - start :][: len(buffer)]

    def drop_before(self, offset: int) -> None:
        runs = [run for run in self._runs if run.span.stop > offset]
        self._runs = [
            Held(run.span._replace(start=offset), run.data[offset - run.span.start :])
            if run.span.start < offset
            else run
            for run in runs
        ]
