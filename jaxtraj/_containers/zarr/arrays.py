"""Reading a stretch of a zarr array's rows, whose chunks take no notice of where it ends.

A slab is the zarr chunks that hold the same rows: one, unless the other axes are chunked too. It
is the least that has to be decoded for a row, and so is one chunk to `gather`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._arrays.array import TEXT, Array, Chunk, Chunks, Numbers, StoredForm, as_array, shifted
from jaxtraj._arrays.chunk_cache import ChunkCache
from jaxtraj._arrays.chunked import ChunkedArray, chunks_holding, fetch
from jaxtraj._base.errors import FormatError
from jaxtraj._base.lru import LRU_CACHE
from jaxtraj._base.storable import storable
from jaxtraj._containers.zarr.codecs import ChunkCodec, Sharding, grid, region
from jaxtraj._containers.zarr.store import Blob
from jaxtraj._io.files import File

# What a load keeps counts double, so that it never takes over half of `LRU_CACHE`. That matters
# where only some of an array's rows are read, and slabs wait for readers that never come.
_CACHE_WEIGHT = 2
_FILLED = (-1, 0, 0, 0, 0, 0)
_NO_FILE: Any = None  # Of an empty range.

# Rows of a slab.
_SlabRows = slice | np.ndarray


class _Tile(NamedTuple):
    """One zarr chunk of a slab.

    Attributes:
        blob: The position of the blob that has it, for messages.
        regions: Where it lies in a row: the blob's region, and in a shard, its own within that.
        unpack: Turns the range's bytes into the chunk's. `None` if it is all fill value.
    """

    blob: tuple[int, ...]
    regions: tuple[tuple[slice, ...], ...]
    file: File = _NO_FILE
    offset: int = 0
    size: int = 0
    unpack: Callable[[Any], Any] | None = None


@dataclasses.dataclass(slots=True)
class _SharedSlab:
    values: np.ndarray
    rows_left: int


@storable("zarr")
class ZarrRows(ChunkedArray):
    """Rows `start` to `stop` of an array.

    `blobs` has a line for each blob that these rows touch, in C order: the fields of `Blob`, with
    the file as its number in `files`, or -1 if the blob is to be filled in.
    """

    codec: ChunkCodec
    files: tuple[File, ...]
    blobs: np.ndarray
    start: int
    stop: int

    def __post_init__(self) -> None:
        self.shape, self.dtype = (self.stop - self.start, *self.codec.shape[1:]), self.codec.dtype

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

    def chunks(self, rows: Numbers, cache: ChunkCache | None = None) -> Chunks:
        side = self.codec.chunk[0]
        slabs = chunks_holding(shifted(rows, self.start), side)
        first_rows = [slab * side - self.start for slab in slabs]
        if cache is None:  # Shards and archives would have to be read.
            return Chunks("opaque", first_rows)
        tiles = {slab: self._tiles(slab) for slab in slabs if self._is_fetched_ahead(slab)}
        # The other slabs get as many ranges, all empty.
        width = max(map(len, tiles.values()), default=0)
        files, offsets, sizes = [], [], []
        for slab in slabs:
            for tile in tiles.get(slab) or [_Tile((), ())] * width:
                files.append(tile.file)
                offsets.append(tile.offset)
                sizes.append(tile.size)
        decode = functools.partial(self.decode, tiles)
        return Chunks("encoded", first_rows, files, offsets, sizes, decode)

    def stored_form(self, rows: range) -> StoredForm:
        own = range(self.start + rows.start, self.start + rows.stop)
        slabs = chunks_holding(own, self.codec.chunk[0])
        blobs = list(dict.fromkeys(blob for slab in slabs for blob in self._blobs_of(slab)))
        if any(blob is None or blob.is_member for blob in blobs):
            return Array.stored_form(self, rows)
        settings = self.codec.metadata | {"shape": self.row_shape}, own
        return StoredForm(settings, [(blob.file, 0, blob.size) for blob in blobs if blob])

    def decode(self, tiles: dict[int, list[_Tile]], chunk: Chunk, out: np.ndarray) -> None:
        rows, slab = chunk.rows, (chunk.first_row + self.start) // self.codec.chunk[0]
        wanted: _SlabRows = slice(rows[0] - chunk.first_row, rows[-1] + 1 - chunk.first_row)
        if rows[-1] - rows[0] >= len(rows):
            wanted = as_array(rows) - chunk.first_row
        chunk.count_decoded(0 if self._is_shared(slab) else self.codec.chunk[0], self)
        if slab in tiles:
            self._decode_tiles(tiles[slab], chunk.data, wanted, out)
        elif self._is_shared(slab):
            _copy(self._shared(slab, len(rows), chunk.cache), wanted, out)
        else:
            self._read_slab(slab, wanted, out, chunk.cache)

    def _is_fetched_ahead(self, slab: int) -> bool:
        """Not if it may be decoded already, or if finding it would inflate a whole shard."""
        if self._is_shared(slab):
            return False
        if self.codec.sharding is None:
            return True
        return not any(blob and blob.is_deflated for blob in self._blobs_of(slab))

    def _is_shared(self, slab: int) -> bool:
        first, stop = self._rows_of(slab)
        return first < self.start or stop > self.stop

    def _rows_of(self, slab: int) -> tuple[int, int]:
        side = self.codec.chunk[0]
        return slab * side, min((slab + 1) * side, self.codec.shape[0])

    def _shared(self, slab: int, taken: int, cache: ChunkCache) -> np.ndarray:
        """A slab that reaches beyond these rows, and that their neighbours will want too.

        It is kept until it has given as many rows as it has. So reading an array through decodes
        each slab once, and leaves nothing behind.
        """
        blobs = self._blobs_of(slab)
        key, is_new = (self.codec, slab, *blobs[:1]), False

        def decode() -> tuple[_SharedSlab, int]:
            nonlocal is_new
            first, stop = self._rows_of(slab)
            is_new, values = True, np.empty((stop - first, *self.shape[1:]), self.dtype)
            self._read_slab(slab, slice(0, len(values)), values, cache)
            cache.timings.add("rows_decoded", len(values) * self.is_large)
            return _SharedSlab(values, len(values)), _CACHE_WEIGHT * values.nbytes

        shared = LRU_CACHE.get(key, decode)
        if not is_new:
            for blob in filter(None, blobs):
                blob.file.check()
        shared.rows_left -= taken
        if shared.rows_left <= 0:
            LRU_CACHE.discard(key)
        return shared.values

    def _read_slab(self, slab: int, wanted: _SlabRows, out: np.ndarray, cache: ChunkCache) -> None:
        tiles = self._tiles(slab)
        if tiles:
            _, _, files, offsets, sizes, _ = zip(*tiles)
            self._decode_tiles(tiles, fetch(files, offsets, sizes, cache), wanted, out)

    def _blobs_of(self, slab: int) -> list[Blob | None]:
        codec = self.codec
        side, count = codec.blob_shape[0], len(codec.blobs_across)
        line = (slab * codec.chunk[0] // side - self.start // side) * count
        lines = self.blobs[line : line + count].tolist()
        return [Blob(self.files[file], *rest) if file >= 0 else None for file, *rest in lines]

    def _tiles(self, slab: int) -> list[_Tile]:
        """As many for every slab of the array."""
        codec, sharding = self.codec, self.codec.sharding
        number, slab_in_blob = divmod(slab, codec.blob_shape[0] // codec.chunk[0])
        tiles = []
        for position, blob in zip(codec.blobs_across, self._blobs_of(slab)):
            tile = _Tile((number, *position), (region(position, codec.blob_shape[1:]),))
            try:
                if sharding is not None:
                    tiles += self._tiles_in_shard(sharding, blob, slab_in_blob, tile)
                elif blob is None:
                    tiles.append(tile)
                else:
                    tiles.append(_Tile(*tile[:2], blob.file, *blob.stored_range(), blob.unpack))
            except FormatError as error:
                raise self._naming(tile, error) from error
        return tiles

    def _tiles_in_shard(
        self, sharding: Sharding, blob: Blob | None, slab: int, whole: _Tile
    ) -> list[_Tile]:
        sides = [len(range(size)[own]) for size, own in zip(self.shape[1:], whole.regions[0])]
        shard = blob and _open_shard(sharding, blob, slab)
        tiles = []
        for position in grid(sides, sharding.chunk[1:]):
            place = whole.blob, (*whole.regions, region(position, sharding.chunk[1:]))
            offset, size = shard.ranges[slab, *position].tolist() if shard else (0, 0)
            if not (blob and shard and size):  # The index itself may say that it is all fill.
                tiles.append(_Tile(*place))
            elif shard.inflated is None:
                tiles.append(_Tile(*place, blob.file, shard.start + offset, size, memoryview))
            else:
                data = shard.inflated[offset : offset + size]
                tiles.append(_Tile(*place, unpack=functools.partial(_given, data)))
        return tiles

    def _decode_tiles(
        self, tiles: list[_Tile], data: Sequence[memoryview], wanted: _SlabRows, out: np.ndarray
    ) -> None:
        for tile, stored in zip(tiles, data):
            target = out
            for own in tile.regions:
                target = target[:, *own]
            try:
                if tile.unpack is None:
                    target[...] = self.codec.fill_value
                else:
                    self._decode_tile(tile.unpack(stored), wanted, target)
            except FormatError as error:
                raise self._naming(tile, error) from error

    def _decode_tile(self, data: Any, wanted: _SlabRows, out: np.ndarray) -> None:
        """A chunk that is wanted whole is decoded where it belongs, if its codecs can do that."""
        is_whole = out.shape == self.codec.chunk and out.flags.c_contiguous
        values = self.codec.decode(data, out if is_whole else None)
        if values.shape[1:] != out.shape[1:]:  # Chunks at the array's edges are padded.
            values = values[:, *map(slice, out.shape[1:])]
        if not (is_whole and np.may_share_memory(values, out)):
            _copy(values, wanted, out)

    def _naming(self, tile: _Tile, error: FormatError) -> FormatError:
        return FormatError(f"chunk {self.codec.key_of(tile.blob)!r}: {error}")


class _ShardIndex(NamedTuple):
    """The ranges of its chunks count from `start` in the file, or else lie in `inflated`."""

    ranges: np.ndarray
    start: int
    inflated: memoryview | None


def _open_shard(sharding: Sharding, blob: Blob, slab: int) -> _ShardIndex:
    def read() -> tuple[_ShardIndex, int]:
        # A member's checksum covers all of it, so it is read through once here.
        whole = memoryview(blob.read() if blob.is_member else b"")
        start = blob.stored_range()[0]

        def read_range(offset: int, count: int) -> Any:
            return whole[offset:][:count] if blob.is_member else blob.file.read(offset, count)

        index = sharding.read_index(read_range, blob.size)
        shard = _ShardIndex(index, start, whole if blob.is_deflated else None)
        return shard, _CACHE_WEIGHT * (blob.size * blob.is_deflated + index.nbytes)

    shard = LRU_CACHE.get((sharding, blob), read)
    if blob.is_deflated and slab == len(shard.ranges) - 1:
        # So that reading an archive through holds one at a time.
        LRU_CACHE.discard((sharding, blob))
    return shard


def _given(data: memoryview, fetched: memoryview) -> memoryview:
    return data


def _copy(values: np.ndarray, wanted: _SlabRows, out: np.ndarray) -> None:
    is_plain = values.flags.c_contiguous and out.flags.c_contiguous and values.dtype == out.dtype
    if is_plain and not isinstance(wanted, slice):
        values.take(wanted, axis=0, out=out, mode="clip")  # Indexing would copy twice.
    else:
        out[...] = values[wanted]


@storable("unreadable_text")
class UnreadableText(ChunkedArray):
    """Text that cannot be read. It is still known to be text, so only who names it finds out."""

    shape: tuple[int, ...]
    files: tuple[File, ...]
    reason: str

    def __post_init__(self) -> None:
        self.dtype = TEXT

    def prepare(self) -> None:
        raise FormatError(self.reason)

    def read_rising(self, rows: np.ndarray, out: np.ndarray, cache: ChunkCache) -> None:
        self.prepare()
