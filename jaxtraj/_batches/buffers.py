"""Memory for batches, reused only once nothing refers to it."""

import collections
import math
import weakref

import numpy as np

_MIN_BYTES = 1 << 16  # The allocator reuses smaller blocks by itself.
_ALIGNMENT = 64  # Lets JAX's CPU backend use a buffer without a copy.
_MAX_SIZES = 256
_MAX_FREE_OF_A_SIZE = 4


class Buffers:
    """Spares the page faults of fresh memory, which can cost more than the gather into it.

    A block comes back when the array over it is collected. Every view keeps that array alive,
    and so does JAX while it aliases or copies from one.
    """

    def __init__(self) -> None:
        self._free: dict[int, collections.deque[memoryview]] = {}

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _MIN_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        if len(self._free) > _MAX_SIZES:
            self._free.clear()
        free = self._free.setdefault(nbytes, collections.deque(maxlen=_MAX_FREE_OF_A_SIZE))
        try:
            block = free.pop()
        except IndexError:
            raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
            block = raw[-raw.ctypes.data % _ALIGNMENT :][:nbytes].data
        # Over a memoryview, this array is the base of all its views; over an array it would not be.
        lease = np.frombuffer(block, dtype)
        weakref.finalize(lease, free.append, block).atexit = False
        return lease.reshape(shape)
