"""Cameras that are stored as one image file for each frame, in whatever container."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._arrays.image_codec import decode_image, image_layout
from jaxtraj._arrays.resize import Size, resize_into
from jaxtraj._arrays.stored import StoredArray, WorkLeft, WrappedArray
from jaxtraj._base.errors import FormatError
from jaxtraj._io.files import File

SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")


class StringPlaces(NamedTuple):
    """String n is `unwrap` of the file's bytes from `offset + edges[n]` to the next edge."""

    file: File
    offset: int
    edges: np.ndarray
    unwrap: Callable[[memoryview], memoryview]


class ByteStrings(StoredArray):
    """A run of bytes for each element. A container gives these; `EncodedFrames` decodes them.

    They are never a leaf themselves.
    """

    __slots__ = ()

    def __init__(self, shape: tuple[int, ...], files: tuple[File, ...]) -> None:
        super().__init__(shape, np.dtype(object), files)

    @abc.abstractmethod
    def fetch(self, rows: np.ndarray) -> Sequence[Any]:
        """A buffer for each element of `rows`, which rise strictly; in C order."""

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        out.reshape(-1)[:] = [bytes(data) for data in self.fetch(rows)]

    def places(self) -> StringPlaces | None:
        """Set where the strings lie in a file as they are, already found and checked."""
        return None

    def begins_with_image(self) -> bool:
        return bytes(self.fetch(np.arange(1))[0][:8]).startswith(SIGNATURES)


class PaddedRows(WrappedArray, ByteStrings):
    """The rows of a uint8 matrix, each a file with padding after it."""

    __slots__ = ()

    def __init__(self, matrix: StoredArray) -> None:
        self.shape, self.dtype, self.files = matrix.shape[:1], np.dtype(object), matrix.files
        self.inner = matrix

    def arguments(self) -> tuple[Any, ...]:
        return (self.inner,)

    def fetch(self, rows: np.ndarray) -> Sequence[Any]:
        return list(self.inner.take(rows))


def as_byte_strings(array: object) -> ByteStrings | None:
    """The array's rows as byte strings, if it has rows of a kind that could be image files."""
    if not isinstance(array, StoredArray) or not all(array.shape):
        return None
    if isinstance(array, ByteStrings):
        return array
    return PaddedRows(array) if array.dtype == np.uint8 and len(array.shape) == 2 else None


class EncodedFrames(WrappedArray):
    """The decoded frames of byte strings. Each must have this shape and dtype."""

    __slots__ = ()
    inner: ByteStrings

    def __init__(self, strings: ByteStrings, frame: tuple[int, ...], dtype: np.dtype) -> None:
        super().__init__(strings, (*strings.shape, *frame), dtype)

    def arguments(self) -> tuple[Any, ...]:
        return self.inner, self.frame_shape, self.dtype

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return self.shape[len(self.inner.shape) :]

    @classmethod
    def like_first(cls, strings: ByteStrings) -> "EncodedFrames":
        """With the shape and dtype that the first frame's header gives."""
        return cls(strings, *image_layout(strings.fetch(np.arange(1))[0]))

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self.read_to(rows, out, list(range(len(rows))))()

    def read_to(self, rows: np.ndarray, out: np.ndarray, targets: list[int]) -> WorkLeft:
        strings = self.inner.fetch(rows)
        per_row = math.prod(self.inner.shape[1:])
        if len(self.inner.shape) > 1:
            out = out.reshape(-1, *self.frame_shape)
            targets = [target * per_row + n for target in targets for n in range(per_row)]

        def decode_all() -> None:
            for number, (data, target) in enumerate(zip(strings, targets, strict=True)):
                try:
                    self.decode(data, out[target])
                except FormatError as error:
                    raise FormatError(f"at row {rows[number // per_row]}, {error}") from error

        return decode_all

    def decode(self, data: Any, frame: np.ndarray) -> None:
        decode_image(data, frame)


class DeclaredFrames(EncodedFrames):
    """Frames of the channels and dtype that a dataset declares, as TensorFlow's datasets do.

    Under three channels, a grey file is spread and an alpha channel is dropped. A float32 frame is
    an RGBA file in which each pixel is the four bytes of a float.
    """

    __slots__ = ()

    def decode(self, data: Any, frame: np.ndarray) -> None:
        pixels = frame.view(np.uint8) if self.dtype.kind == "f" else frame
        try:
            decode_image(data, pixels)
        except FormatError:
            shape, dtype = image_layout(data)
            if shape[2] == 3 or (*shape[:2], 3) != pixels.shape or dtype != pixels.dtype:
                raise
            decode_image(data, stored := np.empty(shape, dtype))
            pixels[...] = stored[..., : 3 if shape[2] == 4 else 1]


class UnsizedFrames(DeclaredFrames):
    """Frames of no declared size. They must all have the first one's, unless they are resized."""

    __slots__ = ()

    def prepare(self) -> None:
        super().prepare()
        for row in range(self.shape[0]):
            for data in self.inner.fetch(np.array([row])):
                self._require_size(data)

    def resized(self, size: Size) -> StoredArray:
        return _ResizedFrames(self.inner, size.applied_to(self.frame_shape), self.dtype, size)

    def decode(self, data: Any, frame: np.ndarray) -> None:
        self._require_size(data)
        super().decode(data, frame)

    def _require_size(self, data: Any) -> None:
        if (size := image_layout(data)[0][:2]) != self.frame_shape[:2]:
            raise FormatError(
                f"a frame has the size {size}, but the first has {self.frame_shape[:2]}. Frames of "
                "differing sizes load once `resize` gives them one. Or leave the key out with "
                "`exclude`."
            )


class _ResizedFrames(DeclaredFrames):
    """Each frame is decoded at its own size, and resized."""

    __slots__ = ("_size",)

    def __init__(
        self, strings: ByteStrings, frame: tuple[int, ...], dtype: np.dtype, size: Sequence[Any]
    ) -> None:
        super().__init__(strings, frame, dtype)
        self._size = Size(*size)

    def arguments(self) -> tuple[Any, ...]:
        return *super().arguments(), self._size.arguments()

    def decode(self, data: Any, frame: np.ndarray) -> None:
        whole = np.empty((*image_layout(data)[0][:2], frame.shape[2]), self.dtype)
        super().decode(data, whole)
        resize_into(whole, frame, self._size, whole.shape)


class SwappedChannels(WrappedArray):
    """Colour frames, with the first and the third channel exchanged."""

    __slots__ = ()

    def __init__(self, frames: StoredArray) -> None:
        super().__init__(frames, frames.shape, frames.dtype)

    def arguments(self) -> tuple[Any, ...]:
        return (self.inner,)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self.inner.read(rows, out)
        for frame in out:  # One at a time, so that it stays in the processor's cache.
            frame[..., 0], frame[..., 2] = frame[..., 2], frame[..., 0].copy()
