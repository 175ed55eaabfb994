"""Reading ahead of the training loop, in blocks of consecutive batches.

For small batches, the index arithmetic, the hand-over between threads and each transfer cost more
than the bytes do. A block pays each of them once for many batches. In the consumer's thread,
`Prefetch` decides how large each block is and how many are under way. In a reading thread,
`BlockReader` takes one from the gather to the devices.
"""

import collections
import contextlib
import dataclasses
import itertools
import math
import time
import weakref
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from jaxtraj._arrays.chunk_cache import NO_CACHE, ChunkCache
from jaxtraj._base.paths import Tree
from jaxtraj._base.threads import ThreadPool, thread_budget
from jaxtraj._base.timings import Timings
from jaxtraj._batches.damage import MaskedRecord
from jaxtraj._batches.look_ahead import LookAhead
from jaxtraj._batches.pool import Pool
from jaxtraj._batches.stream import Stream
from jaxtraj._devices.jax_versions import enable_x64
from jaxtraj._devices.placement import Placement
from jaxtraj._devices.transfer import put_batch, put_stacked

# At most this much is read ahead, or two batches if they are larger.
PREFETCH_BYTES = 256 << 20
# A block takes at most this share of it, so that several threads have work.
_MAX_BLOCK_SHARE = 8
_MAX_BLOCK_BATCHES = 128
# A block is handed over whole, so slow files or a slow transform get small ones.
_BLOCK_SECONDS = 0.1
# For a larger batch, cutting it out of a stack costs more than a transfer of its own.
_MAX_STACKED_BYTES = 1 << 20

_MIN_BUFFER_BYTES = 1 << 16  # The allocator reuses smaller ones by itself.
_ALIGNMENT = 64  # Lets JAX's CPU backend use a buffer without a copy.
_MAX_SIZES = 256
_MAX_FREE_OF_A_SIZE = 4


@dataclasses.dataclass
class Block:
    """Consecutive batches, up to the first that failed.

    Attributes:
        error: What the batch after these raised.
        damage: What was masked, by the number of the batch.
        batch_bytes: The size of a batch after the transform, or 0 without one.
        batch_seconds: What each took to gather and transform, if that may be slow.
    """

    batches: list[Any] = dataclasses.field(default_factory=list)
    error: BaseException | None = None
    damage: dict[int, list[MaskedRecord]] = dataclasses.field(default_factory=dict)
    batch_bytes: int = 0
    batch_seconds: float = 0.0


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
        timings: The iterator's.
    """

    def __init__(self, stream: Stream, numbers: range, threads: int, timings: Timings) -> None:
        self._stream = stream
        self._unplanned = numbers
        self._threads = threads
        self._pending: collections.deque[tuple[Future[Block], range]] = collections.deque()
        self._batch_bytes = max(1, stream.plan.record_bytes * len(stream.local_rows))
        self._batch_seconds = None if stream.may_be_slow else 0.0
        self._look_ahead: LookAhead | None = None
        self.workers = ThreadPool(min(threads, self._most_blocks()), "jaxtraj-reader")
        pool = None
        cache = ChunkCache(stream.pool_plan.budget if stream.pool_plan else 0, timings)
        self._cache = cache
        if stream.pool_plan is not None:
            pool = Pool(stream, stream.rows_of, stream.pool_plan, numbers, self.workers, cache)
        if stream.shared_columns.columns:
            self._look_ahead = LookAhead(stream, numbers, threads, self.workers, pool, cache)
        self._reader = BlockReader(stream, self.workers, pool, self._look_ahead, cache)

    def close(self) -> None:
        """Frees the kept rows now. An error's traceback may hold their owner for a long time."""
        self.workers.stop()
        self._cache.kept.clear()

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
            future = self.workers.submit(self._reader.read, numbers, as_stack, cores)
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
        if self._look_ahead is not None:
            fitting = min(fitting, self._look_ahead.longest_block)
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


class BlockReader:
    """Makes blocks of a stream, in any number of threads at once.

    Args:
        stream: What the batches hold.
        workers: Those that call it. Once they are stopped, blocks may come out short.
        pool: Fetches the episodes of a stream that needs it. Blocks are then single batches.
        look_ahead: Decodes the rows that several batches share a chunk of.
        cache: Where these two put their work.
    """

    def __init__(
        self,
        stream: Stream,
        workers: ThreadPool,
        pool: Pool | None = None,
        look_ahead: LookAhead | None = None,
        cache: ChunkCache = NO_CACHE,
    ) -> None:
        self._stream = stream
        self._workers = workers
        self._pool = pool
        self._look_ahead = look_ahead
        self._cache = cache
        self._buffers = Buffers()
        self._x64 = _has_x64()  # May be set for the consumer's thread alone.

    def read(self, numbers: range, as_stack: bool = False, cores: int | None = None) -> Block:
        """Gathers these batches together, transforms each, and puts them on the devices.

        It never raises. Blocks must not show to the training loop, which is owed every batch
        before a faulty one, and then that batch's error. So each step keeps what it has finished,
        and a step that fails on the block as a whole is done again batch by batch.

        Args:
            numbers: Whole batches, or the short last one alone.
            as_stack: Whether to move them to the devices in one transfer.
            cores: How many it may decode on; by default, all.
        """
        stream, began = self._stream, time.perf_counter()
        mode = contextlib.nullcontext() if self._x64 == _has_x64() else enable_x64(self._x64)
        with thread_budget(cores), mode:
            try:
                rows = stream.rows_of(numbers[0])
                with contextlib.ExitStack() as waiting:
                    if self._pool:
                        waiting.enter_context(self._pool.waiting_for(numbers[0]))
                    if self._look_ahead:
                        waiting.enter_context(self._look_ahead.waiting_for(numbers))
                    stack, damage = stream.gather(
                        stream.choose(numbers, rows), self._buffers.empty, self._cache
                    )
                block = Block(_unstack(stack))
            except BaseException as error:
                if self._workers.stopped:  # Nobody wants it, and its traceback would close a cycle.
                    return Block()
                if len(numbers) > 1 and isinstance(error, Exception):
                    return self._read_singly(numbers, cores)
                return Block(error=error)
            block.damage = {numbers[place]: found for place, found in damage.items()}

            if stream.transforms_each_batch:
                with self._cache.timings.span("transform"):
                    self._transform(block, numbers, rows)
            if block.batches and stream.is_transformed:
                leaves = jax.tree.leaves(block.batches[-1])
                block.batch_bytes = sum(getattr(leaf, "nbytes", 0) for leaf in leaves)
            if stream.may_be_slow:
                block.batch_seconds = (time.perf_counter() - began) / len(numbers)
            if stream.placement is not None:
                as_stack = as_stack and block.error is None and not self._workers.stopped
                with self._cache.timings.span("transfer"):
                    self._transfer(block, stream.placement, stack if as_stack else None)
            return block

    def _read_singly(self, numbers: range, cores: int | None) -> Block:
        """Finds the batch that an error belongs to, so that those before it are delivered."""
        batches: list[Any] = []
        damage: dict[int, list[MaskedRecord]] = {}
        for number in numbers:
            block = self.read(range(number, number + 1), cores=cores)
            batches += block.batches
            damage |= block.damage
            if block.error is not None or self._workers.stopped:
                break
        return dataclasses.replace(block, batches=batches, damage=damage)

    def _transform(self, block: Block, numbers: range, rows: np.ndarray) -> None:
        """Replaces the block's batches with the transform's results, up to its first error."""
        gathered, block.batches = block.batches, []
        try:
            for number, batch in zip(numbers, gathered):
                if self._workers.stopped:
                    return
                block.batches.append(self._stream.transformed(batch, number, rows))
        except BaseException as error:
            block.error = error

    def _transfer(self, block: Block, placement: Placement, stack: Tree | None) -> None:
        """Moves the block's batches to the devices; all at once, given the gathered `stack`.

        An error here replaces the transform's, which belongs to a later batch.
        """
        on_host, block.batches = block.batches, []
        try:
            if stack is not None and self._stream.transforms_each_batch:
                stack = _restack(on_host)
            if stack is not None:
                # An integer that does not fit, say. It is raised again below, at its own batch.
                with contextlib.suppress(ValueError):
                    block.batches = put_stacked(stack, len(on_host), placement)
            for batch in on_host[len(block.batches) :]:
                if self._workers.stopped:
                    return
                block.batches.append(put_batch(batch, placement, is_local=True))
        except BaseException as error:
            block.error = error


def _unstack(stack: Any) -> list[Any]:
    """Views of each entry along the first axis, as trees. Python runs per leaf, not per batch."""
    if not isinstance(stack, dict):
        return list(stack)
    values = zip(*map(_unstack, stack.values()))
    return list(map(dict, map(zip, itertools.repeat(tuple(stack)), values)))


def _restack(batches: list[Any]) -> Any:
    """A transform's results as one tree; `None` unless they are NumPy arrays, and all alike."""
    flat: list[tuple[list[Any], Any]] = [jax.tree.flatten(batch) for batch in batches]
    if not all(isinstance(leaf, np.ndarray) for leaves, _ in flat for leaf in leaves):
        return None
    if len({(tree, *((x.shape, x.dtype) for x in leaves)) for leaves, tree in flat}) > 1:
        return None
    return flat[0][1].unflatten(map(np.array, zip(*(leaves for leaves, _ in flat))))


class Buffers:
    """Memory for blocks, reused only once nothing refers to it.

    It spares the page faults of fresh memory, which can cost more than the gather into it. A
    buffer comes back when the array over it is collected. Every view keeps that array alive, and
    so does JAX while it aliases or copies from one, so a batch that is kept is never overwritten.
    """

    def __init__(self) -> None:
        self._free: dict[int, collections.deque[memoryview]] = {}

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """As `np.empty`."""
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _MIN_BUFFER_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        if len(self._free) > _MAX_SIZES:
            self._free.clear()
        free = self._free.setdefault(nbytes, collections.deque(maxlen=_MAX_FREE_OF_A_SIZE))
        try:
            buffer = free.pop()
        except IndexError:
            raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
            buffer = raw[-raw.ctypes.data % _ALIGNMENT :][:nbytes].data
        # Over a memoryview, this array is the base of all its views; over an array it would not be.
        array = np.frombuffer(buffer, dtype)
        weakref.finalize(array, free.append, buffer).atexit = False
        return array.reshape(shape)


def _has_x64() -> bool:
    return jax.dtypes.canonicalize_dtype(float).itemsize == 8
