"""Reading a stretch of a zarr array's rows, whose chunks take no notice of where it ends.

A slab is the chunks that hold the same rows: one, unless the other axes are chunked too. It is
the least that has to be decoded for a row.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.column import TEXT
from jaxtraj._arrays.stored import StoredArray
from jaxtraj._base.errors import FormatError
from jaxtraj._base.lru import LRU_CACHE
from jaxtraj._base.segments import equal_runs
from jaxtraj._containers.zarr.codecs import ChunkCodec, Sharding, grid, region
from jaxtraj._containers.zarr.store import Blob, ReadRange
from jaxtraj._io.files import File

# What a load keeps counts double, so that it never takes over half of `LRU_CACHE`. That matters
# where only some of an array's rows are read, and slabs wait for readers that never come.
_CACHE_WEIGHT = 2
_FILLED = (-1, 0, 0, 0, 0, 0)

# Rows of a slab.
_Rows = slice | np.ndarray


@dataclasses.dataclass(slots=True)
class _SharedSlab:
    values: np.ndarray
    rows_left: int


class ZarrRows(StoredArray):
    """Rows `start` to `stop` of an array.

    `blobs` has a line for each blob that these rows touch, in C order: the fields of `Blob`, with
    the file as its number in `files`, or -1 if the blob is to be filled in.
    """

    __slots__ = ("_blobs", "_codec", "_start")

    def __init__(
        self, codec: ChunkCodec, files: tuple[File, ...], blobs: np.ndarray, start: int, stop: int
    ) -> None:
        super().__init__((stop - start, *codec.shape[1:]), codec.dtype, files)
        self._codec, self._blobs, self._start = codec, blobs, start

    @classmethod
    def of(
        cls,
        codec: ChunkCodec,
        metadata_files: Sequence[File],
        blobs: Sequence[Blob | None],
        start: int,
        stop: int,
    ) -> "ZarrRows":
        numbers = {file: number for number, file in enumerate(dict.fromkeys(metadata_files))}
        lines = [
            _FILLED if blob is None else (numbers.setdefault(blob.file, len(numbers)), *blob[1:])
            for blob in blobs
        ]
        return cls(codec, tuple(numbers), np.array(lines, np.int64), start, stop)

    def arguments(self) -> tuple[Any, ...]:
        return self._codec, self.files, self._blobs, self._start, self._start + self.shape[0]

    def cuts(self, rows: int) -> Sequence[int]:
        side = self._codec.chunk[0]
        step = max(1, rows // side) * side
        return [0, *range(step - self._start % side, self.shape[0], step)]

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        side, rows = self._codec.chunk[0], rows + self._start
        for slab, begin, end in equal_runs(rows // side):
            first, last = slab * side, min((slab + 1) * side, self._codec.shape[0])
            low, high = int(rows[begin]) - first, int(rows[end - 1]) + 1 - first
            wanted = slice(low, high) if high - low == end - begin else rows[begin:end] - first
            if self._start <= first and last <= self._start + self.shape[0]:
                self._decode(slab, wanted, out[begin:end])
            else:
                _copy(self._shared(slab, end - begin, last - first), wanted, out[begin:end])

    def _shared(self, slab: int, taken: int, rows: int) -> np.ndarray:
        """A slab that reaches beyond these rows, and that their neighbours will want too.

        It is kept until it has given as many rows as it has. So reading an array through decodes
        each slab once, and leaves nothing behind.
        """
        key = self._codec, slab, *self._blobs_of(slab)[:1]
        is_new = False

        def decode() -> tuple[_SharedSlab, int]:
            nonlocal is_new
            is_new, values = True, np.empty((rows, *self.shape[1:]), self.dtype)
            self._decode(slab, slice(0, rows), values)
            return _SharedSlab(values, rows), _CACHE_WEIGHT * values.nbytes

        shared = LRU_CACHE.get(key, decode)
        if not is_new:
            for blob in filter(None, self._blobs_of(slab)):
                blob.file.check()
        shared.rows_left -= taken
        if shared.rows_left <= 0:
            LRU_CACHE.pop(key)
        return shared.values

    def _blobs_of(self, slab: int) -> list[Blob | None]:
        codec = self._codec
        side, count = codec.blob_shape[0], len(codec.blobs_across)
        line = (slab * codec.chunk[0] // side - self._start // side) * count
        lines = self._blobs[line : line + count].tolist()
        return [Blob(self.files[file], *rest) if file >= 0 else None for file, *rest in lines]

    def _decode(self, slab: int, wanted: _Rows, out: np.ndarray) -> None:
        codec = self._codec
        number, slab_in_blob = divmod(slab, codec.blob_shape[0] // codec.chunk[0])
        for position, blob in zip(codec.blobs_across, self._blobs_of(slab)):
            target = out[:, *region(position, codec.blob_shape[1:])]
            try:
                if blob is None:
                    target[...] = codec.fill_value
                elif codec.sharding is None:
                    self._decode_chunk(blob.read(), wanted, target)
                else:
                    self._decode_in_shard(codec.sharding, blob, slab_in_blob, wanted, target)
            except FormatError as error:
                key = codec.key_of((number, *position))
                raise FormatError(f"chunk {key!r}: {error}") from error

    def _decode_in_shard(
        self, sharding: Sharding, blob: Blob, slab: int, wanted: _Rows, out: np.ndarray
    ) -> None:
        def open_shard() -> tuple[tuple[ReadRange, np.ndarray, int], int]:
            read, held = blob.open_ranges()
            index = sharding.read_index(read, blob.size)
            return (read, index, held), _CACHE_WEIGHT * (held + index.nbytes)

        read, index, held = LRU_CACHE.get((sharding, blob), open_shard)
        if held and slab == len(index) - 1:  # So reading an archive through holds one at a time.
            LRU_CACHE.pop((sharding, blob))
        for position in grid(out.shape[1:], sharding.chunk[1:]):
            target = out[:, *region(position, sharding.chunk[1:])]
            offset, count = index[slab, *position].tolist()
            if count:
                self._decode_chunk(read(offset, count), wanted, target)
            else:  # The index itself says that it holds only the fill value.
                target[...] = self._codec.fill_value

    def _decode_chunk(self, data: Any, wanted: _Rows, out: np.ndarray) -> None:
        """A chunk that is wanted whole is decoded where it belongs, if its codecs can do that."""
        is_whole = out.shape == self._codec.chunk and out.flags.c_contiguous
        values = self._codec.decode(data, out if is_whole else None)
        if values.shape[1:] != out.shape[1:]:  # Chunks at the array's edges are padded.
            values = values[:, *map(slice, out.shape[1:])]
        if not (is_whole and np.may_share_memory(values, out)):
            _copy(values, wanted, out)


def _copy(values: np.ndarray, wanted: _Rows, out: np.ndarray) -> None:
    is_plain = values.flags.c_contiguous and out.flags.c_contiguous and values.dtype == out.dtype
    if is_plain and not isinstance(wanted, slice):
        values.take(wanted, axis=0, out=out, mode="clip")  # Indexing would copy twice.
    else:
        out[...] = values[wanted]


class UnreadableText(StoredArray):
    """Text that cannot be read. It is still known to be text, so only who names it finds out."""

    __slots__ = ("_reason",)

    def __init__(self, shape: tuple[int, ...], files: tuple[File, ...], reason: str) -> None:
        super().__init__(shape, TEXT, files)
        self._reason = reason

    def arguments(self) -> tuple[Any, ...]:
        return self.shape, self.files, self._reason

    def prepare(self) -> None:
        raise FormatError(self._reason)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self.prepare()
