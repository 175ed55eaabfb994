"""Cameras that are stored as one image file for each frame, in whatever container."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import OPAQUE, Array, Chunk, Chunks, Decode, Numbers, StoredForm
from jaxtraj._arrays.chunk_cache import ChunkCache
from jaxtraj._arrays.chunked import ChunkedArray
from jaxtraj._arrays.image_codec import decode_image, decode_rgb_jpegs, image_layout
from jaxtraj._arrays.resize import Size, resize_into
from jaxtraj._arrays.views import MappedArray, MemoryArray
from jaxtraj._base.errors import FormatError
from jaxtraj._base.storable import storable

SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")
BUFFERS = np.dtype(object)


class ByteStrings(Array):
    """Marks an array of `BUFFERS`: each element is a run of bytes, such as an image file.

    A container gives these, and `EncodedFrames` decodes them. They are never a leaf themselves.
    """

    __slots__ = ()

    def first_string(self) -> Any:
        return self.take(np.arange(1)).flat[0]

    def begins_with_image(self) -> bool:
        return bytes(self.first_string()[:8]).startswith(SIGNATURES)


def put_strings(strings: Sequence[Any], out: np.ndarray) -> None:
    """Fills an array of `BUFFERS`. Assigned as they are, NumPy would look inside each."""
    out.ravel()[:] = np.fromiter(strings, BUFFERS, len(strings))


class MemoryStrings(MemoryArray, ByteStrings):
    """Files that are in RAM."""

    __slots__ = ()


def is_image_file(value: Any) -> bool:
    """Whether it is a JPEG or PNG file, as bytes or as the vector of uint8 that encoders give."""
    is_vector = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 1
    is_bytes = is_vector or isinstance(value, bytes | bytearray | memoryview)
    return is_bytes and bytes(value[:8]).startswith(SIGNATURES)


def frames_in_memory(value: Any) -> "EncodedFrames | None":
    """The frames of a sequence of JPEG or PNG files; `None` for anything else."""
    is_sequence = isinstance(value, list | tuple) or getattr(value, "dtype", None) == BUFFERS
    if not (is_sequence and np.iterable(value) and is_image_file(next(iter(value), None))):
        return None
    # What is no file, such as `None` for a lost frame, then fails to decode at its row.
    files = [bytes(file) if is_image_file(file) else b"" for file in value]
    return EncodedFrames.like_first(MemoryStrings(np.fromiter(files, BUFFERS, len(files))))


@storable("padded_strings")
class PaddedStrings(MappedArray, ByteStrings):
    """Rows of uint8, or strings of one width, each a file with padding after it."""

    inner: Array

    def __post_init__(self) -> None:
        MappedArray.__init__(self, self.inner, (), BUFFERS)

    def convert(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        put_strings(list(values.view(np.uint8).reshape(len(values), -1)), out)
        return out


def as_byte_strings(array: object) -> ByteStrings | None:
    """The array's rows as byte strings, if it has rows of a kind that could be image files."""
    if not isinstance(array, Array) or not all(array.shape):
        return None
    if isinstance(array, ByteStrings):
        return array
    return PaddedStrings(array) if array.dtype == np.uint8 and len(array.shape) == 2 else None


@storable("frames")
class EncodedFrames(ChunkedArray):
    """The decoded frames of byte strings, whose chunks it shares. All have one shape and dtype."""

    strings: ByteStrings
    frame_shape: tuple[int, ...]
    dtype: np.dtype

    def __post_init__(self) -> None:
        self.shape, self.files = (*self.strings.shape, *self.frame_shape), self.strings.files

    @classmethod
    def like_first(cls, strings: ByteStrings) -> "EncodedFrames":
        """With the shape and dtype that the first frame's header gives."""
        return cls(strings, *image_layout(strings.first_string()))

    @property
    def inputs(self) -> Sequence[Array]:
        return [self.strings]

    @property
    def knows_chunks(self) -> bool:
        return self.strings.knows_chunks

    def chunks(self, rows: Numbers, cache: ChunkCache | None = None) -> Chunks:
        kind, first_rows, files, offsets, sizes, decode, check = self.strings.chunks(rows, cache)
        if kind == "plain":
            return OPAQUE
        decode = decode and functools.partial(self._decode, decode)
        return Chunks(kind, first_rows, files, offsets, sizes, decode, check)

    def stored_form(self, rows: range) -> StoredForm:
        return self.strings.stored_form(rows).through(self)

    def read_rising(self, rows: np.ndarray, out: np.ndarray, cache: ChunkCache) -> None:
        self._decode_rows(rows.tolist(), self.strings.take(rows, cache), out)

    def decode_usual(self, files: Sequence[Any], frames: Sequence[np.ndarray]) -> int:
        """A quick loop over ordinary JPEG files. Returns how many it did before another kind."""
        return decode_rgb_jpegs(files, frames)

    def decode_frame(self, data: Any, frame: np.ndarray) -> None:
        decode_image(data, frame)

    def _decode(self, decode_strings: Decode, chunk: Chunk, out: Any) -> None:
        strings = np.empty((len(out), *self.strings.shape[1:]), BUFFERS)
        decode_strings(chunk, strings)
        self._decode_rows(chunk.rows, strings, out)

    def _decode_rows(self, rows: Sequence[int], strings: np.ndarray, out: Any) -> None:
        if strings.ndim > 1:  # Each row has several frames.
            out = out.reshape(-1, *self.frame_shape)
        files = strings.ravel().tolist()
        for number in range(self.decode_usual(files, out), len(out)):
            try:
                self.decode_frame(files[number], out[number])
            except FormatError as error:
                row = rows[number * len(rows) // len(out)]
                raise FormatError(f"at row {row}, {error}") from error


@storable("declared_frames")
class DeclaredFrames(EncodedFrames):
    """Frames of the channels and dtype that a dataset declares, as TensorFlow's datasets do.

    Under three channels, a grey file is spread and an alpha channel is dropped. A float32 frame is
    an RGBA file in which each pixel is the four bytes of a float.
    """

    def decode_frame(self, data: Any, frame: np.ndarray) -> None:
        pixels = frame.view(np.uint8) if self.dtype.kind == "f" else frame
        try:
            decode_image(data, pixels)
        except FormatError:
            shape, dtype = image_layout(data)
            if shape[2] == 3 or (*shape[:2], 3) != pixels.shape or dtype != pixels.dtype:
                raise
            stored = np.empty(shape, dtype)
            decode_image(data, stored)
            pixels[...] = stored[..., : 3 if shape[2] == 4 else 1]


@storable("unsized_frames")
class UnsizedFrames(DeclaredFrames):
    """Frames of no declared size. They must all have the first one's, unless they are resized."""

    def prepare(self) -> None:
        self.strings.prepare()
        for row in range(self.shape[0]):
            for data in self.strings.take(np.array([row])).flat:
                self._require_size(data)

    def resized(self, size: Size) -> Array:
        return _ResizedFrames(self.strings, size.applied_to(self.frame_shape), self.dtype, size)

    def decode_frame(self, data: Any, frame: np.ndarray) -> None:
        self._require_size(data)
        DeclaredFrames.decode_frame(self, data, frame)

    def _require_size(self, data: Any) -> None:
        size = image_layout(data)[0][:2]
        if size != self.frame_shape[:2]:
            raise FormatError(
                f"a frame has the size {size}, but the first has {self.frame_shape[:2]}. Frames of "
                "differing sizes load once `resize` gives them one. Or leave the key out with "
                "`exclude`."
            )


@storable("resized_frames")
class _ResizedFrames(DeclaredFrames):
    """Each frame is decoded at its own size, and resized."""

    size: Size

    def decode_usual(self, files: Sequence[Any], frames: Sequence[np.ndarray]) -> int:
        return 0

    def decode_frame(self, data: Any, frame: np.ndarray) -> None:
        whole = np.empty((*image_layout(data)[0][:2], frame.shape[2]), self.dtype)
        DeclaredFrames.decode_frame(self, data, whole)
        resize_into(whole, frame, self.size, whole.shape)


@storable("swapped_channels")
class SwappedChannels(MappedArray):
    """Colour frames, with the first and the third channel exchanged."""

    inner: Array

    def __post_init__(self) -> None:
        MappedArray.__init__(self, self.inner, self.inner.row_shape, self.inner.dtype)

    def convert(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        order = [2, 1, 0, *range(3, values.shape[-1])]
        for frame, swapped in zip(values, out):  # One at a time stays in the processor's cache.
            for channel, source in enumerate(order):
                swapped[..., channel] = frame[..., source]
        return out
