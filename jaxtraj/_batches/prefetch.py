"""Reading ahead of the training loop, within a bound in bytes."""

import collections
import contextlib
import functools

import jax

from jaxtraj._base.threads import thread_budget
from jaxtraj._batches.buffers import Buffers
from jaxtraj._batches.stream import Block, Stream
from jaxtraj._batches.workers import Job, Workers

# At most this much is read ahead, or two batches if they are larger.
PREFETCH_BYTES = 256 << 20
# Batches are read many at a time: the index arithmetic and the hand-over between threads cost as
# much as gathering several megabytes.
_BLOCKS_IN_PREFETCH = 8
_MAX_BLOCK_BATCHES = 128
# For a larger batch, cutting it out of a stack costs more than a transfer of its own.
_MAX_STACKED_BYTES = 1 << 20
# A block is handed over whole, so slow files or a slow transform get small ones.
_BLOCK_SECONDS = 0.02


class Prefetch:
    """The blocks of batches `numbers`, in order. No thread refers to whoever owns this."""

    def __init__(self, stream: Stream, numbers: range, threads: int) -> None:
        self._stream = stream
        self._unread = numbers
        self._threads = threads
        self._buffers = Buffers()
        self._pending: collections.deque[tuple[Job[Block], int]] = collections.deque()
        self._batch_bytes = max(1, stream.source._record_bytes * len(stream.local_rows))
        # Until the first batch, nothing is known of its time or of a transform's result's size.
        self._batch_seconds = None if stream.may_be_slow else 0.0
        self._x64 = _has_x64()  # May be set for the user's thread alone.
        self.workers = Workers(min(threads, self._depth()))

    def next_block(self) -> Block:
        self.top_up(at_least=1)
        block = self._pending[0][0].result()
        self._pending.popleft()
        if block.error is None:
            self._batch_bytes = max(self._batch_bytes, block.batch_bytes)
            self._batch_seconds = block.batch_seconds
            self.top_up()
        return block

    def top_up(self, at_least: int = 0) -> None:
        ahead = 0 if not self._threads else 1 if self._batch_seconds is None else self._depth()
        while self._unread and len(self._pending) < max(ahead, at_least):
            numbers = self._unread[: self._block_batches()]
            batches_ahead = len(numbers) + sum(count for _, count in self._pending)
            if len(self._pending) >= 2 and batches_ahead * self._batch_bytes > PREFETCH_BYTES:
                return  # Earlier blocks were larger than those that `ahead` counts.
            if len(numbers) > 1 and numbers[-1] >= self._stream.whole_batches:
                numbers = numbers[:-1]  # The short batch has another shape, so it goes alone.
            # Each size of stack is a compilation, so only the usual size is stacked.
            # The caller's own thread may be under another mesh, where the cut could not run.
            as_stack = self._threads > 0 and 1 < len(numbers) == self._full_block()
            as_stack &= self._batch_bytes <= _MAX_STACKED_BYTES
            inner_threads = max(1, self._threads // max(1, ahead))
            read = functools.partial(
                _read, self._stream, numbers, self._buffers, as_stack, self.workers
            )
            job = self.workers.submit(functools.partial(read, inner_threads, self._x64))
            self._pending.append((job, len(numbers)))
            self._unread = self._unread[len(numbers) :]

    def _full_block(self) -> int:
        fitting = PREFETCH_BYTES // _BLOCKS_IN_PREFETCH // self._batch_bytes
        return min(max(1, fitting), _MAX_BLOCK_BATCHES)

    def _block_batches(self) -> int:
        if self._batch_seconds is None:
            return 1
        in_time = max(1, int(_BLOCK_SECONDS / max(self._batch_seconds, 1e-9)))
        # Powers of two, since spare buffers are kept for each size.
        return min(self._full_block(), 1 << in_time.bit_length() - 1)

    def _depth(self) -> int:
        fitting = PREFETCH_BYTES // (self._block_batches() * self._batch_bytes)
        return max(2, min(fitting, self._threads + 2))


def _has_x64() -> bool:
    return jax.dtypes.canonicalize_dtype(float).itemsize == 8


def _read(
    stream: Stream,
    numbers: range,
    buffers: Buffers,
    as_stack: bool,
    workers: Workers,
    threads: int,
    x64: bool,
) -> Block:
    same_mode = x64 == _has_x64()
    with thread_budget(threads), contextlib.nullcontext() if same_mode else jax.enable_x64(x64):
        return stream.read(numbers, buffers, as_stack, lambda: workers.stopped)
