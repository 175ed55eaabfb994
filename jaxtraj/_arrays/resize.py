"""Resizing frames. Live frames and stored arrays go through the same code."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from jaxtraj._arrays.array import Array, Chunk, Chunks, Decode, Numbers
from jaxtraj._arrays.bilinear import REVISION, Filter, bilinear_filter, require_pillow
from jaxtraj._arrays.chunk_cache import NO_CACHE, ChunkCache
from jaxtraj._arrays.chunked import is_rising, piece_starts, task_bytes
from jaxtraj._arrays.dtypes import is_numeric, native
from jaxtraj._arrays.frames import height_axis, is_colour
from jaxtraj._arrays.views import MAX_INPUT_BYTES, MappedArray
from jaxtraj._base.arguments import SizeArgument, whole_number
from jaxtraj._base.storable import storable
from jaxtraj._base.threads import for_each

# Full-size frames are held this much at a time, and more only to decode nothing twice.
_PIECE_BYTES = 16 << 20
_ROWWISE_BYTES = 8 << 20


class Size(NamedTuple):
    """A checked `size` argument. With the filter's revision, it is part of the disk cache's key."""

    height: int
    width: int
    pad: bool
    filter: str | None  # `None` leaves it to the frames' shape and dtype.
    revision: int = REVISION

    @classmethod
    def parse(cls, name: str, value: Any) -> "Size":
        forms = (
            f"`{name}` must be (height, width), which 'pad' and then 'nearest' or 'bilinear' may "
            f"follow, not {value!r}."
        )
        if isinstance(value, str | bytes) or not isinstance(value, Sequence | np.ndarray):
            raise TypeError(forms)
        words = list(value[2:])
        pad = words[:1] == ["pad"]
        filters = words[1:] if pad else words
        if len(value) < 2 or filters not in ([], ["nearest"], ["bilinear"]):
            raise ValueError(forms)
        height, width = (whole_number(name, side, least=1) for side in value[:2])
        return cls(height, width, pad, filters[0] if filters else None)

    def applied_to(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape after resizing. One of under two axes has no frames, and stays."""
        at = height_axis(shape)
        return shape if at < 0 else (*shape[:at], self.height, self.width, *shape[at + 2 :])


def resize(images: Any, size: SizeArgument) -> np.ndarray:
    """Resizes live frames to the very pixels that `load(..., resize=...)` gives for stored ones.

    Colour frames (uint8 with three or more channels, or float with three) are filtered
    bilinearly, with antialiasing. All others, such as depth and segmentation, take the nearest
    pixel. It runs on the host, so not under `jit`.

    `load` also tells by a leaf's name that it holds labels, masks or depth in a colour frame's
    shape. Live frames have no name, so give those `"nearest"`.

    Args:
        images: `(..., H, W, C)` with at most 12 channels, or `(..., H, W)` for wider frames.
            Narrower ones without channels go one at a time.
        size: `(height, width)`, or `(height, width, "pad")` to keep the aspect and fill the
            margins on both sides with zeros, where openpi's `resize_with_pad` has them. A last
            `"nearest"` or `"bilinear"` names the filter.

    Returns:
        A new NumPy array of the same dtype, `(..., height, width, C)` or `(..., height, width)`.

    Examples:
        >>> frames = np.full((2, 480, 640, 3), 200, np.uint8)
        >>> jaxtraj.resize(frames, (96, 96)).shape
        (2, 96, 96, 3)
        >>> jaxtraj.resize(frames[0], (5, 4, "pad"))[:, 0, 0]
        array([  0, 200, 200, 200,   0], dtype=uint8)
    """
    target = Size.parse("size", size)
    if hasattr(images, "_through"):  # A stand-in for frames that statistics have not read.
        return images._through(resize, size)  # type: ignore[no-any-return]
    images = np.asarray(images)
    if not is_numeric(images.dtype):
        raise TypeError(f"`images` must be one array of numbers, not of {images.dtype}.")
    at = height_axis(images.shape)
    if at < 0 or 0 in images.shape[at:]:
        raise ValueError(
            f"`images` must have the shape (..., H, W, C) or (..., H, W), not {images.shape}."
        )
    out = np.empty(target.applied_to(images.shape), native(images.dtype))
    resize_into(images, out, target, images.shape[at:])
    return out


@storable("resized")
class ResizedArray(MappedArray):
    """Another array's frames at a new size."""

    inner: Array
    size: Size

    def __post_init__(self) -> None:
        inner = self.inner
        MappedArray.__init__(
            self, inner, self.size.applied_to(inner.row_shape), native(inner.dtype)
        )

    def convert(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        shape = self.inner.row_shape
        resize_into(values, out, self.size, shape[height_axis(shape) :])
        return out

    def read(
        self,
        rows: np.ndarray,
        out: np.ndarray,
        targets: np.ndarray | None = None,
        cache: ChunkCache = NO_CACHE,
    ) -> None:
        usual = max(1, _PIECE_BYTES // max(1, self.inner.row_bytes))
        if len(rows) <= usual or targets is not None or not is_rising(rows):
            MappedArray.read(self, rows, out, targets, cache)
            return
        edges = sorted({0, *rows.searchsorted(piece_starts(self.inner, usual)).tolist(), len(rows)})
        most = usual * (MAX_INPUT_BYTES // _PIECE_BYTES)
        for start, stop in itertools.pairwise(edges):
            for begin in range(start, stop, most):
                own = slice(begin, min(begin + most, stop))
                MappedArray.read(self, rows[own], out[own], None, cache)

    @property
    def knows_chunks(self) -> bool:
        return self.inner.knows_chunks

    def chunks(self, rows: Numbers, cache: ChunkCache | None = None) -> Chunks:
        chunks = self.inner.chunks(rows, cache)
        if chunks.kind != "rowwise":
            return self.mapped(chunks)
        return chunks._replace(decode=functools.partial(self._decode_rowwise, chunks.decode))

    def _decode_rowwise(self, decode: Any, chunk: Chunk, places: Any) -> None:
        """A few frames at a time, so that they are still in the processor's cache."""
        inner, width = self.inner, len(chunk.data) // len(chunk.rows)
        count = min(len(places), max(1, _ROWWISE_BYTES // inner.row_bytes))
        large = np.empty((count, *inner.row_shape), inner.dtype)
        small = np.empty((count, *self.row_shape), self.dtype)
        for start in range(0, len(places), count):
            rows = chunk.rows[start : start + count]
            own = slice(start * width, (start + count) * width)
            piece = Chunk(rows[0], rows, chunk.data[own], chunk.offsets[own], chunk.cache)
            decode(piece, large[: len(rows)])
            resized = self.convert(large[: len(rows)], small[: len(rows)])
            for place, frame in zip(places[start : start + count], resized):
                place[...] = frame

    def _decode(self, decode: Decode, chunk: Chunk, out: np.ndarray) -> None:
        if self.inner.assigns_rows:
            decode(chunk, cast(np.ndarray, _ResizedAsAssigned(self, out)))
        else:
            MappedArray._decode(self, decode, chunk, out)

    def part(self, start: int, stop: int) -> Array:
        inner = self.inner.part(start, stop)
        return self if inner is self.inner else ResizedArray(inner, self.size)

    def prepare(self) -> None:
        require_pillow()  # So that a missing extra shows at load, not in the first batch.
        self.inner.prepare()


class _ResizedAsAssigned:
    """Stands in for full-size frames. Each is resized while it is in the processor's cache."""

    def __init__(self, array: ResizedArray, out: np.ndarray) -> None:
        old, size = array.inner.shape[1:], array.size
        self._targets = _between_margins(out, old) if size.pad else out
        self._filter = _filter_for(old, self._targets.shape[1:], out.dtype, size)

    def __setitem__(self, row: int, frame: np.ndarray) -> None:
        self._filter(frame, self._targets[row])


def resize_into(images: np.ndarray, out: np.ndarray, size: Size, frame: tuple[int, ...]) -> None:
    """`out` is C-contiguous, and `frame` is the shape of one of `images`."""
    old = (*frame, 1)[:3]
    frames, targets = images.reshape(-1, *old), out.reshape(-1, size.height, size.width, old[2])
    if size.pad:
        targets = _between_margins(targets, old)
    own_filter = functools.partial(_filter_for, old, targets.shape[1:], frames.dtype, size)
    if (fill := own_filter()) in (_copy, _take_nearest):  # These take any number of frames.
        fill(frames, targets)
        return
    count = max(1, task_bytes(frames.nbytes) // (math.prod(old) * frames.itemsize))

    def fill_some(first: int) -> None:
        fill = own_filter()
        for frame, target in zip(frames[first : first + count], targets[first : first + count]):
            fill(frame, target)

    for_each(fill_some, range(0, len(frames), count))


def _between_margins(targets: np.ndarray, old: tuple[int, ...]) -> np.ndarray:
    """Zeroes the frames, and returns the part of them that has the old ones' aspect."""
    targets[...] = 0
    height, width = targets.shape[1:3]
    # A policy that openpi serves must see the same rows. So this divides in floats and rounds
    # down as it does, even where that leaves the longer side one pixel short.
    shrinkage = max(old[0] / height, old[1] / width)
    rows, columns = (max(1, int(side / shrinkage)) for side in old[:2])
    top, left = (height - rows) // 2, (width - columns) // 2
    return targets[:, top : top + rows, left : left + columns]


def _filter_for(old: tuple[int, ...], new: tuple[int, ...], dtype: np.dtype, size: Size) -> Filter:
    if old == new:
        return _copy
    blends = size.filter == "bilinear" if size.filter else is_colour(old[2], dtype)
    return bilinear_filter(old, new, dtype) if blends else _take_nearest


def _copy(frames: np.ndarray, targets: np.ndarray) -> None:
    targets[...] = frames


def _take_nearest(frames: np.ndarray, targets: np.ndarray) -> None:
    lines = frames[..., _nearest(frames.shape[-3], targets.shape[-3]), :, :]
    targets[...] = lines[..., _nearest(frames.shape[-2], targets.shape[-2]), :]


def _nearest(old: int, new: int) -> np.ndarray:
    """The old pixel under the centre of each new one."""
    return (2 * np.arange(new) + 1) * old // (2 * new)
