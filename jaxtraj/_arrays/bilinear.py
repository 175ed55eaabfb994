"""The antialiased bilinear filter for colour frames. The filtering releases the GIL.

Pillow's filter costs as much as decoding a frame. `cykooz.resizer` is six times quicker, with
16-bit weights and the two passes in the other order. Where a side shrinks by less than half, so
few pixels are averaged that the two can round two levels apart, so there Pillow stays.

Which filter runs follows from shapes and the dtype alone, never from the machine: a robot must
see the pixels that the cluster trained on. The quick one is integer arithmetic, and
`_shrink_portably` does the same sums where the library has no wheel, as on Linux for ARM.
"""

import ctypes
import functools
import importlib.util
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxtraj._base.errors import require

# Rises whenever the pixels change, so that the disk cache gives none from an earlier filter.
REVISION = 3

_HAS_RESIZER = importlib.util.find_spec("cykooz_resizer") is not None
_LEAST_FACTOR = 2
_MOST_BITS = 21
_UINT8 = np.dtype(np.uint8)
_thread = threading.local()

# Fills the second frame from the first. They may have any strides.
Filter = Callable[[np.ndarray, np.ndarray], None]


def require_pillow() -> Any:
    return require("PIL.Image", "images", "Resizing frames")


def bilinear_filter(old: tuple[int, ...], new: tuple[int, ...], dtype: np.dtype) -> Filter:
    """For frames of the shapes `(H, W, C)`."""
    halves = old[0] >= _LEAST_FACTOR * new[0] and old[1] >= _LEAST_FACTOR * new[1]
    if dtype == np.uint8 and old[2] == 3 and halves:
        return _shrink if _HAS_RESIZER else _shrink_portably
    return _filter_with_pillow


def _filter_with_pillow(frame: np.ndarray, target: np.ndarray) -> None:
    pillow, size = require_pillow(), (target.shape[1], target.shape[0])
    is_rgb = frame.dtype == np.uint8 and frame.shape[2] == 3
    dtype = np.uint8 if frame.dtype == np.uint8 else np.float32
    needs_rounding = frame.dtype.kind in "biu" and frame.dtype != np.uint8
    # Anything but RGB goes a channel at a time: Pillow would weigh colours by a fourth channel.
    for part in [slice(None)] if is_rgb else range(frame.shape[2]):
        image = pillow.fromarray(np.ascontiguousarray(frame[..., part], dtype))
        pixels = np.asarray(image.resize(size, pillow.Resampling.BILINEAR))
        target[..., part] = pixels.round() if needs_rounding else pixels


@functools.cache
def _resizer_library() -> Any:
    # The library copies each frame. glibc returns such short-lived megabytes to the system, at
    # four times the filter's cost, until it has seen a larger block freed. This block is never
    # touched, so it takes no memory.
    np.empty(16 << 20, np.uint8)
    return require("cykooz_resizer", "images", "Resizing frames")


class _Shrinker:
    """The library's objects for one pair of sizes. Making them holds the GIL, so they are kept."""

    def __init__(self, old: tuple[int, ...], new: tuple[int, ...]) -> None:
        library = _resizer_library()
        self.sizes = old, new
        self.resize, rgb = library.Resizer().resize, library.PixelType.U8x3
        bilinear = library.ResizeAlg.convolution(library.FilterType.bilinear)
        self.options = library.ResizeOptions(bilinear)
        self.small = library.ImageData(new[1], new[0], rgb)
        # It takes only `bytes`. `tobytes` would hold the GIL for its copy, and NumPy does not.
        data = bytes(math.prod(old))
        address = ctypes.cast(data, ctypes.POINTER(ctypes.c_uint8))  # type: ignore[arg-type]
        self.pixels = np.ctypeslib.as_array(address, old)
        self.image = functools.partial(library.ImageData, old[1], old[0], rgb, data)


def _shrink(frame: np.ndarray, target: np.ndarray) -> None:
    sizes = frame.shape, target.shape
    own = getattr(_thread, "shrinker", None)
    if own is None or own.sizes != sizes:
        own = _thread.shrinker = _Shrinker(*sizes)
    own.pixels[...] = frame
    own.resize(own.image(), own.small, own.options)
    target[...] = np.ndarray(sizes[1], _UINT8, own.small.get_buffer())


def _shrink_portably(frame: np.ndarray, target: np.ndarray) -> None:
    for new in target.shape[:2]:  # Each pass shrinks the first axis, and swaps the two.
        weights, bits = _weights(len(frame), new)
        sums = weights @ frame.reshape(len(frame), -1)
        sums += 1 << (bits - 1)
        sums >>= bits
        levels = np.minimum(sums, 255, out=sums).astype(np.uint8)
        frame = levels.reshape(new, -1, 3).swapaxes(0, 1)
    target[...] = frame


@functools.lru_cache(maxsize=64)
def _weights(old: int, new: int) -> tuple[Any, int]:
    """A sparse `(new, old)` matrix of triangles in fixed point, and its bits after the point.

    It has as many bits as leave the largest weight within int16.
    """
    from scipy import sparse

    scale = old / new
    centres = (np.arange(new)[:, None] + 0.5) * scale
    first = np.maximum(np.floor(centres - scale), 0).astype(np.int64)
    taps = first + np.arange(2 * int(np.ceil(scale)) + 1)
    shares = np.maximum(0, 1 - np.abs((taps - (centres - 0.5)) * (1 / scale))) * (taps < old)
    shares /= shares.cumsum(axis=1)[:, -1:]  # Summed in order, as `sum` does not promise.
    fitting = (n for n in range(_MOST_BITS, 0, -1) if shares.max() * 2**n + 0.5 < 2**15)
    bits, (rows, columns) = next(fitting), np.nonzero(shares)
    values = np.floor(shares[rows, columns] * 2**bits + 0.5).astype(np.int32)
    return sparse.csr_array((values, (rows, taps[rows, columns])), (new, old)), bits
