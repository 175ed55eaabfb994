"""Chunked HDF5 datasets, read by offset and inflated without h5py and its lock.

A slab is the chunks that cover the same rows. It is the least that a read can decode: h5py's
automatic chunks spread one frame over dozens of them.
"""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import deflate
import h5py
import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._base.segments import equal_runs
from jaxtraj._columns.stored import Extents
from jaxtraj._containers.hdf5.arrays import LibraryArray, read_rows
from jaxtraj._containers.hdf5.headers import SIGNATURE, UNUSUAL, Chunk, Headers
from jaxtraj._io.files import File, Handle

# An index of up to this many chunks is made while listing, and is among the arguments.
FEW_CHUNKS = 32
# Chunks this close together are fetched by one read, along with what lies between them.
_MAX_GAP_BYTES = 1 << 16
# Deflate shrinks data by this factor at most.
_MAX_DEFLATION = 1032
# Slabs that decode to about this much are fetched together.
_FETCH_BYTES = 1 << 20
_MAX_CHANNELS = 4
_WORD_BYTES = (2, 4, 8)
_SHORT_CHUNK = (
    "a chunk is shorter than its declared shape. The file is damaged; record or download it again."
)


class ChunkedArray(LibraryArray):
    """Chunks that are plain, deflated, or shuffled and deflated.

    Its index is `[offsets, sizes]`, each by slab and chunk. It is found on first use, in the B-tree
    at the address `tree` if that is known, else by h5py. An empty index leaves the reading to
    h5py, as when a chunk was never written.
    """

    __slots__ = ("_chunk", "_deflated", "_index", "_shuffled", "_tree")

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype,
        files: tuple[File, ...],
        name: bytes,
        chunk: tuple[int, ...],
        deflated: bool,
        shuffled: bool,
        tree: int | None = None,
        index: np.ndarray | None = None,
    ) -> None:
        super().__init__(shape, dtype, files, name, chunk[0])
        self._chunk, self._deflated, self._shuffled = chunk, deflated, shuffled
        self._tree, self._index = tree, index

    def arguments(self) -> tuple[Any, ...]:
        index = self._index if self._index is not None and self.has_few_chunks else None
        layout = self._chunk, self._deflated, self._shuffled, self._tree, index
        return self.shape, self.dtype, self.files, self._name, *layout

    @property
    def has_few_chunks(self) -> bool:
        return math.prod(self.shape) <= FEW_CHUNKS * math.prod(self._chunk)

    def prepare(self) -> None:
        self._indexed()

    def _indexed(self) -> np.ndarray:
        if self._index is None and self._tree is not None:
            with contextlib.suppress(*UNUSUAL):
                self.index_from(Headers(self.files[0]).chunks(self._tree, len(self.shape)))
        if self._index is None:
            return self.with_dataset(lambda dataset: self.index_with_h5py(dataset.id))
        return self._index

    def index_with_h5py(self, dataset: h5py.h5d.DatasetID) -> np.ndarray:
        chunks: list[Chunk] = []
        dataset.chunk_iter(chunks.append)
        # Some HDF5 builds count a chunk's offset from the end of the user block.
        if chunks and self.files[0].head(len(SIGNATURE)) != SIGNATURE:
            corner, _, offset, size = chunks[0]
            if self.files[0].read(offset, size) != dataset.read_direct_chunk(corner)[1]:
                chunks = []
        return self.index_from(chunks)

    def index_from(self, chunks: list[Chunk]) -> np.ndarray:
        if self.files[0].growing:
            chunks = [chunk for chunk in chunks if chunk[0][0] < self.shape[0]]
        chunk_bytes = math.prod(self._chunk) * self.dtype.itemsize
        if not self._deflated and any(chunk[3] < chunk_bytes for chunk in chunks):
            raise FormatError(_SHORT_CHUNK)  # HDF5 would fill it up with whatever is in memory.
        grid = [range(0, size, side) for size, side in zip(self.shape, self._chunk)]
        index = np.empty((2, 0, 0), np.int64)
        if len(chunks) == math.prod(map(len, grid)):
            corners, skipped_filters, offsets, sizes = zip(*sorted(chunks))
            if (
                chunk_bytes <= _MAX_DEFLATION * min(sizes)
                and (self._deflated or max(sizes) == chunk_bytes)
                and corners == tuple(itertools.product(*grid))
                and not any(skipped_filters)
                and max(map(operator.add, offsets, sizes)) <= self.files[0].size
            ):
                index = np.array([offsets, sizes], np.int64).reshape(2, len(grid[0]), -1)
        self._index = index
        return index

    def extents(self) -> Extents | None:
        if not self._holds_plain_rows or not self._indexed().size:
            return None
        rows = range(0, self.shape[0], self._chunk[0])
        return Extents(self.files[0], rows, self._indexed()[0, :, 0].tolist())

    @property
    def _holds_plain_rows(self) -> bool:
        return not self._deflated and self._chunk[1:] == self.shape[1:]

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        index = self._indexed()
        if not index.size:
            super().read(rows, out)
        elif self._holds_plain_rows:
            slabs, within = np.divmod(rows, self._chunk_rows)
            read_rows(self.files[0], index[0, slabs, 0] + within * (out.nbytes // len(out)), out)
        else:
            try:
                self._decode(index, rows, out)
            except deflate.DeflateError:
                super().read(rows, out)  # h5py knows every legal variation, and names real damage.

    def _decode(self, index: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
        """Fetches several slabs with one read, then inflates each and copies it into its rows.

        A window of small frames is dozens of chunks, which inflate in microseconds each. Other
        threads gain only while this one runs no Python, so a slab is inflated by one `map`.
        """
        layout = _slab_layout(self.shape[1:], self._chunk, self.dtype.itemsize)
        pieces, per_slab = _split_by_slab(rows, self._chunk_rows), index.shape[2]
        at_once = max(1, _FETCH_BYTES // (per_slab * layout.chunk_bytes))
        with self.files[0].open() as handle:
            for start in range(0, len(pieces), at_once):
                group = pieces[start : start + at_once]
                ranges = index.take([piece[0] for piece in group], axis=1).reshape(2, -1)
                stored = _fetch(handle, *ranges.tolist())
                for _, wanted, target in group:
                    slab = self._inflated(itertools.islice(stored, per_slab), layout.chunk_bytes)
                    if len(slab) != per_slab * layout.chunk_bytes:
                        raise FormatError(_SHORT_CHUNK)
                    layout.copy(self._unshuffled(slab, per_slab), wanted, out[target])

    def _inflated(self, chunks: Iterator[Any], chunk_bytes: int) -> Any:
        if self._deflated:
            chunks = map(deflate.zlib_decompress, chunks, itertools.repeat(chunk_bytes))
        parts = list(chunks)
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def _unshuffled(self, slab: Any, chunks: int) -> np.ndarray:
        if not self._shuffled or self.dtype.itemsize == 1:
            return np.frombuffer(slab, self.dtype)
        planes = np.frombuffer(slab, np.uint8).reshape(chunks, self.dtype.itemsize, -1)
        return np.stack(list(planes.swapaxes(0, 1)), axis=-1).reshape(-1).view(self.dtype)


def _split_by_slab(rows: np.ndarray, slab_rows: int) -> list[tuple[int, Any, slice]]:
    """For each slab that holds some of `rows`: its number, those rows in it, and them in `rows`."""
    first, stop = int(rows[0]), int(rows[-1]) + 1
    pieces: list[tuple[int, Any, slice]] = []
    if stop - first == len(rows):  # A window, for which NumPy's calls cost more than this loop.
        for start in range(first - first % slab_rows, stop, slab_rows):
            begin, end = max(first, start), min(stop, start + slab_rows)
            within, among = slice(begin - start, end - start), slice(begin - first, end - first)
            pieces.append((start // slab_rows, within, among))
        return pieces
    for slab, begin, end in equal_runs(rows // slab_rows):
        wanted: Any = rows[begin:end] - slab * slab_rows
        if wanted[-1] - wanted[0] + 1 == len(wanted):
            wanted = slice(wanted[0], wanted[-1] + 1)
        pieces.append((slab, wanted, slice(begin, end)))
    return pieces


def _fetch(handle: Handle, offsets: list[int], sizes: list[int]) -> Iterator[memoryview]:
    """The bytes of each range, from one read if they lie close together."""
    first = min(offsets)
    span = max(map(operator.add, offsets, sizes)) - first
    if span > 2 * sum(sizes) + _MAX_GAP_BYTES:
        half = len(offsets) // 2
        return itertools.chain(
            _fetch(handle, offsets[:half], sizes[:half]),
            _fetch(handle, offsets[half:], sizes[half:]),
        )
    buffer = np.empty(span, np.uint8).data
    handle.read_into(buffer, first)
    return iter([buffer[at - first : at - first + size] for at, size in zip(offsets, sizes)])


class _Part(NamedTuple):
    """Along one axis: `chunks` from `first` on, and `width` entries of each from `inner` on."""

    first: int
    chunks: int
    inner: int
    width: int


class _Copy(NamedTuple):
    """One strided copy. If `word` is set, the last axis moves as one number of that type."""

    target: tuple[slice, ...]
    split_shape: tuple[int, ...]
    source: tuple[slice, ...]
    word: np.dtype | None


class _SlabLayout:
    """How the chunks of a slab tile its rows, as a few strided copies.

    Each axis is split in two, chunks and entries in a chunk, so one copy moves all whole chunks.
    A chunk that overhangs the end of an axis needs another.

    NumPy is slow when its innermost loop is short, as over the channels of a pixel. Where chunks
    cut through pixels, each chunk's channels move as one word if they fill one, and else singly.
    """

    def __init__(self, row_shape: tuple[int, ...], chunk: tuple[int, ...], item_bytes: int) -> None:
        self.chunk_bytes = math.prod(chunk) * item_bytes
        rank, sides = len(row_shape), chunk[1:]
        self._shape = (*(-(-size // side) for size, side in zip(row_shape, sides)), *chunk)
        # From (grid..., rows, chunk...) to (rows, grid, chunk, grid, chunk, ...).
        self._axes = (rank, *(axis for i in range(rank) for axis in (i, rank + 1 + i)))
        parts = [_parts(size, side) for size, side in zip(row_shape, sides)]
        cuts_pixels = rank > 1 and sides[-1] < row_shape[-1] <= _MAX_CHANNELS
        if cuts_pixels:
            parts[-1] = list(_channel_parts(row_shape[-1], sides[-1], item_bytes))
        self._copies = [
            _copy(choice, sides, item_bytes * choice[-1].width if cuts_pixels else None)
            for choice in itertools.product(*parts)
        ]

    def copy(self, slab: np.ndarray, rows: Any, out: np.ndarray) -> None:
        """Copies `rows` of a flat slab, its chunks in C order, into `out`."""
        tiles = slab.reshape(self._shape).transpose(self._axes)[rows]
        for target, split_shape, source, word in self._copies:
            # Splitting an axis in two always gives a view.
            into, values = out[target].reshape(split_shape), tiles[source]
            if word is None or values.strides[-1] != values.itemsize:
                into[...] = values
            else:
                into.view(word)[...] = values.view(word)


_slab_layout = functools.lru_cache(maxsize=256)(_SlabLayout)


def _parts(size: int, side: int) -> list[_Part]:
    whole, rest = divmod(size, side)
    parts = _Part(0, whole, 0, side), _Part(whole, 1, 0, rest)
    return [part for part in parts if part.chunks and part.width]


def _channel_parts(channels: int, side: int, item_bytes: int) -> Iterator[_Part]:
    for chunk, start in enumerate(range(0, channels, side)):
        width = min(side, channels - start)
        if width * item_bytes in _WORD_BYTES:
            yield _Part(chunk, 1, 0, width)
        else:
            yield from (_Part(chunk, 1, inner, 1) for inner in range(width))


def _copy(parts: tuple[_Part, ...], sides: tuple[int, ...], word_bytes: int | None) -> _Copy:
    target, source, split_shape = [slice(None)], [slice(None)], [-1]
    for (first, count, inner, width), side in zip(parts, sides):
        start = first * side + inner
        target.append(slice(start, start + count * width))
        split_shape += [count, width]
        source += [slice(first, first + count), slice(inner, inner + width)]
    word = np.dtype(f"u{word_bytes}") if word_bytes and parts[-1].width > 1 else None
    return _Copy(tuple(target), tuple(split_shape), tuple(source), word)
