"""Reading ahead of the training loop: how large each block is, and how many are under way."""

import collections
import contextlib
from concurrent.futures import Future

import jax

from jaxtraj._base.threads import ThreadPool, thread_budget
from jaxtraj._batches.blocks import Block, BlockReader
from jaxtraj._batches.pool import Pool
from jaxtraj._batches.stream import Stream
from jaxtraj._devices.jax_versions import enable_x64

# At most this much is read ahead, or two batches if they are larger.
PREFETCH_BYTES = 256 << 20
# A block takes at most this share of it, so that several threads have work.
_MAX_BLOCK_SHARE = 8
_MAX_BLOCK_BATCHES = 128
# A block is handed over whole, so slow files or a slow transform get small ones.
_BLOCK_SECONDS = 0.02
# For a larger batch, cutting it out of a stack costs more than a transfer of its own.
_MAX_STACKED_BYTES = 1 << 20


class Prefetch:
    """The blocks of the batches `numbers`, in order, read ahead by threads.

    A batch may be a few kilobytes of states that take microseconds, or a hundred megabytes of
    video that take seconds, so no fixed number of batches ahead suits all. The bound is in bytes,
    and the size of a block follows what the last one measured: many batches where they are small
    and quick, one where they are large or slow. Until a stream that may be slow has been measured,
    a single batch is read.

    Only the consumer's thread calls these methods, and it plans the next blocks as it takes one.
    The reading threads refer to neither this object nor its owner, so dropping the iterator frees
    it, which stops them.

    Args:
        stream: What the batches hold.
        numbers: Which to read.
        threads: How many cores to use. With 0, `next_block` does the reading.
    """

    def __init__(self, stream: Stream, numbers: range, threads: int) -> None:
        self._stream = stream
        self._unplanned = numbers
        self._threads = threads
        self._pending: collections.deque[tuple[Future[Block], range]] = collections.deque()
        self._batch_bytes = max(1, stream.source._record_bytes * len(stream.local_rows))
        self._batch_seconds = None if stream.may_be_slow else 0.0
        self._x64 = _has_x64()  # May be set for the user's thread alone.
        self.workers = workers = ThreadPool(min(threads, self._most_blocks()), "jaxtraj-reader")
        plan = stream.pool_plan
        pool = None if plan is None else Pool(stream, plan, numbers, workers)
        self._reader = BlockReader(stream, lambda: workers.stopped, pool)

    def next_block(self) -> Block | None:
        """Waits for the next block. `None` if the workers were stopped meanwhile."""
        self.top_up(at_least=1)
        block = self.workers.wait_for(self._pending[0][0])
        self._pending.popleft()
        if block is not None and block.error is None:
            self._batch_bytes = max(self._batch_bytes, block.batch_bytes)
            self._batch_seconds = block.batch_seconds
            self.top_up()
        return block

    def top_up(self, at_least: int = 0) -> None:
        """Starts on further blocks, until enough are under way or their memory is spent."""
        ahead = self._blocks_ahead()
        while self._unplanned and len(self._pending) < max(ahead, at_least):
            numbers = self._next_numbers()
            if not self._has_room_for(numbers):
                return
            # A few large blocks would leave cores idle, so each decodes on its share of them.
            cores = max(1, self._threads // max(1, ahead))
            as_stack = self._travels_stacked(numbers)
            future = self.workers.submit(_read, self._reader, numbers, as_stack, cores, self._x64)
            self._pending.append((future, numbers))
            self._unplanned = self._unplanned[len(numbers) :]

    def _next_numbers(self) -> range:
        numbers = self._unplanned[: self._block_size()]
        if len(numbers) > 1 and numbers[-1] >= self._stream.whole_batches:
            return numbers[:-1]  # The short last batch has another shape, so it goes alone.
        return numbers

    def _has_room_for(self, numbers: range) -> bool:
        """Counts the blocks under way, which may be larger than those that are planned now."""
        batches = len(numbers) + sum(len(pending) for _, pending in self._pending)
        return len(self._pending) < 2 or batches * self._batch_bytes <= PREFETCH_BYTES

    def _travels_stacked(self, numbers: range) -> bool:
        return (
            self._stream.can_stack
            and self._batch_bytes <= _MAX_STACKED_BYTES
            # Each size of stack is a compilation, so only the usual size is stacked.
            and 1 < len(numbers) == self._largest_block()
            # The caller's own thread may be under another mesh, where the cut could not run.
            and self._threads > 0
        )

    def _largest_block(self) -> int:
        if self._stream.pool_plan:  # Several batches would need their episodes all at once.
            return 1
        fitting = PREFETCH_BYTES // _MAX_BLOCK_SHARE // self._batch_bytes
        return min(max(1, fitting), _MAX_BLOCK_BATCHES)

    def _block_size(self) -> int:
        """The number of batches in the next block."""
        if self._batch_seconds is None:
            return 1
        in_time = max(1, int(_BLOCK_SECONDS / max(self._batch_seconds, 1e-9)))
        # Powers of two, since spare buffers are kept for each size.
        return min(self._largest_block(), 1 << (in_time.bit_length() - 1))

    def _most_blocks(self) -> int:
        """One for each thread and two that are ready, as far as the memory goes."""
        fitting = PREFETCH_BYTES // (self._block_size() * self._batch_bytes)
        return max(2, min(fitting, self._threads + 2))

    def _blocks_ahead(self) -> int:
        if not self._threads:
            return 0
        return 1 if self._batch_seconds is None else self._most_blocks()


def _has_x64() -> bool:
    return jax.dtypes.canonicalize_dtype(float).itemsize == 8


def _read(reader: BlockReader, numbers: range, as_stack: bool, cores: int, x64: bool) -> Block:
    """Runs in a reading thread, with the consumer's 64-bit mode."""
    mode = contextlib.nullcontext() if x64 == _has_x64() else enable_x64(x64)
    with thread_budget(cores), mode:
        return reader.read(numbers, as_stack)
