"""The antialiased bilinear filter for colour frames. The filtering releases the GIL.

Pillow's filter costs as much as decoding a frame. `cykooz.resizer` is six times quicker, with
16-bit weights and the two passes in the other order. Where a side shrinks by less than half, so
few pixels are averaged that the two can round two levels apart, so there Pillow stays.

Which filter runs follows from shapes and the dtype alone, never from the machine: a robot must
see the pixels that the cluster trained on. The quick one is integer arithmetic, and
`_shrink_portably` does the same sums where the library cannot run, as on Linux for ARM.
"""

import functools
import importlib.util
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxtraj._base.errors import require

# Rises whenever the pixels change, so that the disk cache gives none from an earlier filter.
REVISION = 3

# The library finds an image's pixels by the layout of Pillow's C struct, which is known up to here.
_NEWEST_PILLOW = 13
_SIZES_KEPT = 4
_LEAST_FACTOR = 2
_MOST_BITS = 21
_thread = threading.local()

# Fills the second frame from the first. They may have any strides.
Filter = Callable[[np.ndarray, np.ndarray], None]


def require_pillow() -> Any:
    return require("PIL.Image", "images", "Resizing frames")


def bilinear_filter(old: tuple[int, ...], new: tuple[int, ...], dtype: np.dtype) -> Filter:
    """For frames of the shapes `(H, W, C)`, and for this thread alone."""
    halves = old[0] >= _LEAST_FACTOR * new[0] and old[1] >= _LEAST_FACTOR * new[1]
    if dtype == np.uint8 and old[2] == 3 and halves:
        return _shrinker(old, new).shrink if _has_resizer() else _shrink_portably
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
def _has_resizer() -> bool:
    is_known = int(require_pillow().__version__.partition(".")[0]) <= _NEWEST_PILLOW
    return is_known and importlib.util.find_spec("cykooz_resizer") is not None


class _Shrinker:
    """Buffers and the library's objects for one pair of sizes.

    The library copies its own kind of image while it holds the GIL, and not Pillow's, which can
    lie on an array. But those have one or four bytes a pixel. So the vertical pass takes the frame
    as a grey one of thrice the width, and the horizontal pass gets pixels with a spare byte.
    """

    def __init__(self, old: tuple[int, ...], new: tuple[int, ...]) -> None:
        library = require("cykooz_resizer", "images", "Resizing frames")
        bilinear = library.ResizeAlg.convolution(library.FilterType.bilinear)
        self._options = library.ResizeOptions(bilinear, use_alpha=False).rust_options
        self._resize = library.rust_lib.RustResizer().resize_pil
        self._large = np.empty(old, np.uint8)
        low, self._low_words = _frame_and_words(new[0], old[1])
        self._small, self._small_words = _frame_and_words(new[0], new[1])
        self._wide_low = np.empty_like(self._low_words)
        self._wide_small = np.empty_like(self._small_words)

        def image(pixels: np.ndarray, mode: str, width: int, height: int) -> Any:
            own = require_pillow().frombuffer(mode, (width, height), pixels, "raw", mode, 0, 1)
            return library.rust_lib.PilImageWrapper(own)

        self._vertical = (
            image(self._large, "L", 3 * old[1], old[0]),
            image(low, "L", 3 * old[1], new[0]),
        )
        self._horizontal = (
            image(self._wide_low, "CMYK", old[1], new[0]),
            image(self._wide_small, "CMYK", new[1], new[0]),
        )

    def shrink(self, frame: np.ndarray, target: np.ndarray) -> None:
        self._large[...] = frame
        self._resize(*self._vertical, self._options)
        self._wide_low[...] = self._low_words
        self._resize(*self._horizontal, self._options)
        # NumPy copies forwards, so each pixel overwrites the spare byte of the one before.
        self._small_words[...] = self._wide_small
        target[...] = self._small


def _frame_and_words(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """An RGB frame, and a view of each of its pixels together with the byte that follows it."""
    memory = np.zeros(height * width * 3 + 1, np.uint8)
    words = np.ndarray(height * width, np.uint32, memory, 0, (3,))
    return memory[:-1].reshape(height, width, 3), words


def _shrinker(old: tuple[int, ...], new: tuple[int, ...]) -> _Shrinker:
    if not hasattr(_thread, "shrinker"):
        _thread.shrinker = functools.lru_cache(_SIZES_KEPT)(_Shrinker)
    return _thread.shrinker(old, new)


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
