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
from typing import Any

import numpy as np

from jaxtraj._base.errors import require

# Rises whenever the pixels change, so that the disk cache gives none from an earlier filter.
REVISION = 3

_HAS_RESIZER = importlib.util.find_spec("cykooz_resizer") is not None
_LEAST_FACTOR = 2
_MOST_BITS = 21
_thread = threading.local()


def require_pillow() -> Any:
    return require("PIL.Image", "images", "Resizing frames")


def filter_frames(frames: np.ndarray, targets: np.ndarray) -> None:
    """Fills `targets` from `frames`. Both are `(N, H, W, C)`, with any strides."""
    is_rgb = frames.dtype == np.uint8 and frames.shape[3] == 3
    (height, width), (rows, columns) = frames.shape[1:3], targets.shape[1:3]
    halves = height >= _LEAST_FACTOR * rows and width >= _LEAST_FACTOR * columns
    if is_rgb and halves:
        (_shrink if _HAS_RESIZER else _shrink_portably)(frames, targets)
        return
    pillow, size = require_pillow(), (columns, rows)
    dtype = np.uint8 if frames.dtype == np.uint8 else np.float32
    needs_rounding = frames.dtype.kind in "biu" and frames.dtype != np.uint8
    for frame, target in zip(frames, targets):
        # Anything but RGB goes a channel at a time: Pillow would weigh colours by a fourth channel.
        for part in [slice(None)] if is_rgb else range(frames.shape[3]):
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
        self._resizer, rgb = library.Resizer(), library.PixelType.U8x3
        bilinear = library.ResizeAlg.convolution(library.FilterType.bilinear)
        self._options = library.ResizeOptions(bilinear)
        self._small = library.ImageData(new[1], new[0], rgb)
        # It takes only `bytes`. `tobytes` would hold the GIL for its copy, and `memmove` does not.
        self._pixels = bytes(math.prod(old))
        self._image = functools.partial(library.ImageData, old[1], old[0], rgb, self._pixels)

    def shrink(self, frame: np.ndarray, target: np.ndarray) -> None:
        frame = np.ascontiguousarray(frame)
        ctypes.memmove(self._pixels, frame.ctypes.data, len(self._pixels))  # type: ignore[arg-type]
        self._resizer.resize(self._image(), self._small, self._options)
        target[...] = np.ndarray(target.shape, np.uint8, self._small.get_buffer())


def _shrink(frames: np.ndarray, targets: np.ndarray) -> None:
    sizes = frames.shape[1:], targets.shape[1:]
    shrinker = getattr(_thread, "shrinker", None)
    if shrinker is None or shrinker.sizes != sizes:
        shrinker = _thread.shrinker = _Shrinker(*sizes)
    for number in range(len(frames)):
        shrinker.shrink(frames[number], targets[number])


def _shrink_portably(frames: np.ndarray, targets: np.ndarray) -> None:
    for pixels, target in zip(frames, targets):
        for new in target.shape[:2]:  # Each pass shrinks the first axis, and swaps the two.
            weights, bits = _weights(len(pixels), new)
            sums = weights @ pixels.reshape(len(pixels), -1)
            sums += 1 << (bits - 1)
            sums >>= bits
            levels = np.minimum(sums, 255, out=sums).astype(np.uint8)
            pixels = levels.reshape(new, -1, 3).swapaxes(0, 1)
        target[...] = pixels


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
