"""A reading thread's job: several consecutive batches, from the gather to the devices.

For small batches, the index arithmetic, the hand-over between threads and each transfer cost more
than the bytes do. A block pays each of them once for many batches.
"""

import collections
import contextlib
import dataclasses
import itertools
import math
import time
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxtraj._base.paths import Tree
from jaxtraj._batches.damage import Damage
from jaxtraj._batches.pool import Pool
from jaxtraj._batches.stream import Stream
from jaxtraj._devices.placement import Placement
from jaxtraj._devices.transfer import put_batch, put_stacked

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
    damage: dict[int, list[Damage]] = dataclasses.field(default_factory=dict)
    batch_bytes: int = 0
    batch_seconds: float = 0.0


class BlockReader:
    """Makes blocks of a stream, in any number of threads at once.

    Args:
        stream: What the batches hold.
        is_cancelled: Asked between batches. Once it says yes, blocks may come out short.
        pool: Fetches the episodes of a stream that needs it. Blocks are then single batches.
    """

    def __init__(
        self, stream: Stream, is_cancelled: Callable[[], bool], pool: Pool | None = None
    ) -> None:
        self._pool = pool
        self._stream = stream
        self._is_cancelled = is_cancelled
        self._buffers = Buffers()

    def read(self, numbers: range, as_stack: bool = False) -> Block:
        """Gathers these batches together, transforms each, and puts them on the devices.

        It never raises. Blocks must not show to the training loop, which is owed every batch
        before a faulty one, and then that batch's error. So each step keeps what it has finished,
        and a step that fails on the block as a whole is done again batch by batch.

        Args:
            numbers: Whole batches, or the short last one alone.
            as_stack: Whether to move them to the devices in one transfer.
        """
        stream, began = self._stream, time.perf_counter()
        try:
            with self._pool.holding(numbers[0]) if self._pool else contextlib.nullcontext():
                stack, rows, damage = stream.gather(numbers, self._buffers.empty)
            block = Block(_unstack(stack), damage=damage)
        except Exception as error:
            return self._read_singly(numbers) if len(numbers) > 1 else Block(error=error)
        except BaseException as error:
            return Block(error=error)

        if stream.transforms_each_batch:
            self._transform(block, numbers, rows)
        if block.batches and stream.is_transformed:
            leaves = jax.tree.leaves(block.batches[-1])
            block.batch_bytes = sum(getattr(leaf, "nbytes", 0) for leaf in leaves)
        if stream.may_be_slow:
            block.batch_seconds = (time.perf_counter() - began) / len(numbers)
        if stream.placement is not None:
            as_stack = as_stack and block.error is None and not self._is_cancelled()
            self._transfer(block, stream.placement, stack if as_stack else None)
        return block

    def _read_singly(self, numbers: range) -> Block:
        """Finds the batch that an error belongs to, so that those before it are delivered."""
        batches: list[Any] = []
        damage: dict[int, list[Damage]] = {}
        for number in numbers:
            block = self.read(range(number, number + 1))
            batches += block.batches
            damage |= block.damage
            if block.error is not None or self._is_cancelled():
                break
        return dataclasses.replace(block, batches=batches, damage=damage)

    def _transform(self, block: Block, numbers: range, rows: np.ndarray) -> None:
        """Replaces the block's batches with the transform's results, up to its first error."""
        gathered, block.batches = block.batches, []
        try:
            for number, batch in zip(numbers, gathered):
                if self._is_cancelled():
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
                if self._is_cancelled():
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
