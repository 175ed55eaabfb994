"""A camera's frames as pictures, be they colour, grey, depth or labels."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxtraj._arrays.frames import is_segmentation
from jaxtraj._base.errors import require
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._view.traces import drawable, read_steps, spread

MOST_CAMERAS = 6
_PURPOSE = "Showing a camera"
_BLOCK_BYTES = 32 << 20
_FRAMES_FOR_A_SCALE = 8
# Multiples of this stay far apart modulo 1, so labels that are near in number differ in colour.
_GOLDEN_RATIO = 0.618034

Colouring = Callable[[np.ndarray], np.ndarray]


class Camera:
    """A leaf of just one episode. All its pictures are on one scale, so that none flickers."""

    def __init__(self, path: str, leaf: Leaf, length: int) -> None:
        self.path = path
        self.height, self.width = leaf.column.row_shape[:2]
        self._leaf = leaf
        self._image = require("PIL.Image", "plot", _PURPOSE)
        sample = (thinned(frame) for frame in self._frames(spread(length, _FRAMES_FOR_A_SCALE)))
        self._colouring = colouring(path, leaf, sample)

    def pictures(self, steps: np.ndarray, size: tuple[int, int]) -> Iterator[Any]:
        """A Pillow image of `(width, height)` for each step, read a few at a time."""
        for frame in self._frames(steps):
            picture = self._image.fromarray(self._colouring(thinned(frame, 2 * max(size))))
            yield picture.resize(size, self._image.Resampling.BICUBIC)

    def _frames(self, steps: np.ndarray) -> Iterator[np.ndarray]:
        count = max(1, _BLOCK_BYTES // self._leaf.column.row_bytes)
        for at in range(0, len(steps), count):
            yield from read_steps(self._leaf, 0, steps[at : at + count])


def thinned(frame: np.ndarray, side: int = 320) -> np.ndarray:
    """A copy with as many pixels left out as keeps the longer side at `side` or more."""
    stride = max(1, max(frame.shape[:2]) // side)
    return frame[::stride, ::stride].copy()


def colouring(path: str, leaf: Leaf, sample: Iterator[np.ndarray]) -> Colouring:
    """A function from a frame to uint8 RGB. `sample` is read only if it has to give the scale."""
    shape, is_bytes = leaf.column.row_shape, leaf.column.dtype == np.uint8
    if shape[2:] >= (3,):
        return (lambda frame: frame[..., :3]) if is_bytes else _stretched(sample)
    if is_segmentation(path):
        return _mapped("turbo", lambda labels: labels * _GOLDEN_RATIO % 1)
    if is_bytes:
        return _mapped("gray", lambda levels: levels / 255)
    # By rank, so that a far background leaves colours for the table. Zero means no reading.
    known = _known(sample)
    edges = np.quantile(known[known != 0], np.arange(1, 256) / 256) if known.any() else known[:0]
    return _mapped(
        "cividis_r",
        lambda depths: np.where(np.abs(depths) > 0, np.searchsorted(edges, depths) / 255, np.nan),
    )


def _stretched(sample: Iterator[np.ndarray]) -> Colouring:
    known = _known(frame[..., :3] for frame in sample)
    low, high = known.min(initial=0), known.max(initial=1)
    high = max(high, 255) if low == 0 and high > 2 else high

    def colours(frame: np.ndarray) -> np.ndarray:
        shares = np.nan_to_num((drawable(frame[..., :3]) - low) / (high - low))
        return (255 * shares.clip(0, 1)).round().astype(np.uint8)

    return colours


def _mapped(name: str, shares: Colouring) -> Colouring:
    """Through one of Matplotlib's colour maps, which gives black for NaN."""
    table = require("matplotlib", "plot", _PURPOSE).colormaps[name]
    return lambda frame: table(shares(drawable(frame.reshape(frame.shape[:2]))), bytes=True)[
        ..., :3
    ]


def _known(frames: Iterator[np.ndarray]) -> np.ndarray:
    values = drawable(np.stack(list(frames)))
    return values[np.isfinite(values)]
