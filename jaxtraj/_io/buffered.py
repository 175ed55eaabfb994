"""The read buffer of every parser that takes a few bytes here and a few there.

Such a parser would spend its time in system calls or, on a remote file, in requests. So a read
that misses fetches a whole block, and the reads that follow are slices of it. A buffer belongs to
one parser on one thread, and its bytes go when it does.
"""

from collections.abc import Callable
from typing import Any

# Gives so many bytes from an offset, as `bytes` or a `memoryview`, or raises.
Fetch = Callable[[int, int], Any]
# Where it starts, and its bytes.
_FileBlock = tuple[int, Any]


class BufferedReader:
    """Reads through `fetch`, a block at a time. What it gives are slices of what `fetch` gave.

    Args:
        size: No block runs on past this offset. A read that does is passed to `fetch` as it is.
        block_bytes: The least that is fetched at once.
        max_blocks: How many of the latest blocks are kept. With `None` all are, until
            `drop_before`, and a read that begins soon after the latest block extends it. So what
            a parser stepped over in small steps is all there afterwards, and what it leapt over
            is not.
        block_start: Where the block for an offset begins, for a parser that also goes backwards.

    Attributes:
        start, block: The block of the latest read, for a parser's innermost loop.
    """

    def __init__(
        self,
        fetch: Fetch,
        size: int,
        block_bytes: int,
        max_blocks: int | None = 1,
        block_start: Callable[[int], int] | None = None,
    ) -> None:
        self.size, self.block_bytes, self.max_blocks = size, block_bytes, max_blocks
        self._fetch, self._block_start = fetch, block_start
        self.start = 0
        self.block: Any = b""
        self._fetched: list[_FileBlock] = []  # Oldest first.

    def read(self, offset: int, count: int) -> Any:
        at = offset - self.start
        if not 0 <= at <= len(self.block) - count:
            self.move_to(offset, count)
            at = offset - self.start
        return self.block[at : at + count]

    def move_to(self, offset: int, count: int) -> None:
        """Makes `block` one that has these bytes."""
        self.start, self.block = 0, b""  # So that a block is freed before the next is fetched.
        found = self._find(offset, offset + count)
        self.start, self.block = found or self._fetch_block(offset, offset + count)

    def has(self, offset: int, count: int) -> bool:
        return self._find(offset, offset + count) is not None

    def drop_before(self, offset: int) -> None:
        """Frees what was fetched up to an offset."""
        self._fetched = [
            (max(start, offset), data[max(0, offset - start) :])
            for start, data in self._fetched
            if start + len(data) > offset
        ]
        self.start, self.block = 0, b""

    def _find(self, offset: int, stop: int) -> _FileBlock | None:
        for start, data in reversed(self._fetched):
            if start <= offset and stop <= start + len(data):
                return start, data
        return None

    def _fetch_block(self, offset: int, stop: int) -> _FileBlock:
        start = self._block_start(offset) if self._block_start else offset
        stop = max(stop, min(start + self.block_bytes, self.size))
        if self.max_blocks is None and self._fetched:
            first, kept = self._fetched[-1]
            end = first + len(kept)
            if first <= offset <= end + self.block_bytes:
                joined = b"".join([kept, self._fetch(end, stop - end)])
                self._fetched[-1] = first, memoryview(joined)
                return self._fetched[-1]
        if len(self._fetched) == self.max_blocks:
            del self._fetched[0]
        self._fetched.append((start, self._fetch(start, stop - start)))
        return self._fetched[-1]
