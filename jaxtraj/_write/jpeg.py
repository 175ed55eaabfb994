"""Frames on their way out as JPEG. Those that are JPEG already lose nothing, and never grow."""

from collections.abc import Iterator

import numpy as np

from jaxtraj._arrays.array import Array, IndexedArray
from jaxtraj._arrays.cached import CachedArray
from jaxtraj._arrays.image_codec import encode_jpeg
from jaxtraj._arrays.images import EncodedFrames
from jaxtraj._arrays.streamed import StreamedArray
from jaxtraj._arrays.views import JoinedArray, MemoryArray
from jaxtraj._base.threads import for_each
from jaxtraj._io.faults import StorageError
from jaxtraj._write.episodes import LeafRows

_JPEG_START = b"\xff\xd8"


def is_stored_as_jpeg(rows: LeafRows) -> bool:
    """Whether these frames are JPEG files, with nothing done to their pixels."""
    try:
        files = _stored_files(rows.column, np.array([rows.first])) if len(rows.shape) > 2 else None
    except StorageError:
        if rows.column.is_streamed:
            raise
        return False  # The pixels are cached, and have outlived their dataset.
    return files is not None and files[0].startswith(_JPEG_START)


def jpeg_files(rows: LeafRows, quality: int | None) -> Iterator[bytes]:
    """For each frame the smaller of its stored file and one of this quality.

    Stored files are decoded all the same, so that a damaged one is found and not copied.
    """
    is_stored, first = is_stored_as_jpeg(rows), rows.first
    for block in rows.blocks():
        choices = []
        if is_stored:
            choices.append(_stored_files(rows.column, first + np.arange(len(block))) or [])
        if quality is not None:
            choices.append(_encoded(block.reshape(-1, *rows.shape[-3:]), quality))
        yield from (min(files, key=len) for files in zip(*choices, strict=True))
        first += len(block)


def _stored_files(array: Array, rows: np.ndarray) -> list[bytes] | None:
    """The image files behind rows of one episode, unless something has changed their pixels."""
    if isinstance(array, MemoryArray | CachedArray):
        return None if array.origin is None else _stored_files(array.origin, rows)
    if isinstance(array, IndexedArray):
        index = array.index
        own = rows + index.start if isinstance(index, range) else index[rows]
        return _stored_files(array.array, own)
    if isinstance(array, JoinedArray):
        start = int(rows.min())
        # The part would be the join again, if it spans two.
        part = array.part(start, int(rows.max()) + 1)
        return None if array in (part, *part.inputs) else _stored_files(part, rows - start)
    if isinstance(array, StreamedArray):
        episode = int(array.episodes_of(rows[0]))
        own_array = array.array_of(episode)
        is_cast = own_array.dtype != array.dtype
        return None if is_cast else _stored_files(own_array, rows - array.starts[episode])
    if isinstance(array, EncodedFrames) and type(array) is EncodedFrames:
        return [_unpadded(bytes(data)) for data in array.strings.take(rows).flat]
    return None


def _unpadded(file: bytes) -> bytes:
    return file.rstrip(b"\0") if file.startswith(_JPEG_START) else file


def _encoded(frames: np.ndarray, quality: int) -> list[bytes]:
    files = [b""] * len(frames)

    def encode(number: int) -> None:
        files[number] = encode_jpeg(frames[number], quality)

    for_each(encode, range(len(frames)))
    return files
