"""The groups and arrays of a zarr store, and which of an array's missing chunks may be filled in.

zarr reads a chunk that is absent as the fill value, which turns a partial download into zeros.
Yet absence is no proof of loss: version 3 of the library does not write a chunk that holds only
the fill value. Nothing records which it was. So a gap is filled in only on evidence: that the store
is whole, or that the array is of a sparse kind and rests at its fill value around the gap.
"""

import contextlib
import enum
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import Unreadable
from jaxtraj._arrays.chunked import MAX_DEPTH, MAX_NODES, MAX_UNBACKED_BYTES, require_backing
from jaxtraj._base.errors import FormatError, Unsupported
from jaxtraj._base.loose_values import as_dict
from jaxtraj._containers.zarr.arrays import ZarrRows
from jaxtraj._containers.zarr.codecs import ChunkCodec, Shape, region
from jaxtraj._containers.zarr.store import Blob, FolderStore, ZarrStore, ZipStore
from jaxtraj._io.files import File
from jaxtraj._io.locations import MACOS_FOLDER, Location, is_clutter_in_dataset
from jaxtraj._io.metadata import MAX_METADATA_BYTES, parse_json, wrong_content

# For one stretch of rows. Each costs a look-up, whether or not it exists.
_MAX_CHUNKS = 1_000_000
# Chunk files this small, and the first of an array, are checked for accidents when looked up.
_MAX_POINTER_BYTES = 200
# How many chunks from a missing one to look for one that is there.
_MAX_DISTANCE = 100_000
# A row of more booleans than this is a mask.
_MAX_FLAGS = 64
# Rows on each side of a gap that show whether an array is sparse, and the values that it may take.
_SPARSE_ROWS, _SPARSE_VALUES = 32, 3
_CHUNK_NAME = re.compile(r"c|(c\.)?\d+(\.\d+)*")


class Fill(enum.Flag):
    """The signs that a gap is no loss. A caller says which of them are enough for its array."""

    NEVER = 0
    # zarr 3 wrote the array, and the same chunk is absent from each slab, which no loss would do.
    UNUSED = enum.auto()
    # The array is in an archive, which opens only if it is complete, and zarr 3 wrote it.
    ARCHIVED = enum.auto()
    # It is in an archive, and the chunks beside the gap show that it rests at its fill value.
    ARCHIVED_AT_REST = enum.auto()
    # It rests at its fill value beside the gap, and zarr 3 wrote it or it is in an archive.
    AT_REST = enum.auto()
    # zarr 3 wrote it, and around the gap it is mostly fill value, or takes only a few values.
    SPARSE = enum.auto()
    # zarr 3 wrote it, and it has no chunk at all: in a folder, and in an archive.
    EMPTY = enum.auto()
    ARCHIVED_EMPTY = enum.auto()
    # Needs no sign.
    ALWAYS = enum.auto()


class MissingChunk(FormatError):
    """A gap with none of the signs that were asked for. The caller adds how to fill it in."""


class EmptyArray(MissingChunk):
    """The array has no chunk at all: it is all fill value, or only its metadata was fetched."""


class Hierarchy:
    """A zarr folder or zip archive. Paths in it are names joined by slashes."""

    def __init__(self, location: Location, roots: Sequence[str] = (), stream: bool = False) -> None:
        """`roots` are names expected at the top. With `stream`, no chunk is checked ahead."""
        self._stream = stream
        self.store: ZarrStore
        if location.is_folder():
            self.store = FolderStore(location)
            return
        self.store = ZipStore(location.file())
        # `zip -r` puts the hierarchy's own folder on top.
        tops = [name for name in self.store.folders("") if name != MACOS_FOLDER]
        if len(tops) == 1 and tops[0] not in roots:
            self.store.prefix = tops[0] + "/"

    def attributes(self) -> dict[str, Any]:
        """Those of the root; none if they are damaged."""
        with contextlib.suppress(FormatError):
            if blob := self.store.get(".zattrs"):
                return _json(blob)
            if blob := self.store.get("zarr.json"):
                return as_dict(_json(blob).get("attributes"))
        return {}

    def array(self, path: str) -> "ZarrArray | None":
        """`None` for a group, or where there is nothing."""
        header = self.store.get(f"{path}/.zarray") or self.store.get(f"{path}/zarr.json")
        if header is not None:
            if (metadata := _json(header)).get("node_type") == "group":
                return None
            return ZarrArray(self.store, path, header.file, metadata, self._stream)
        is_group = self.store.get(f"{path}/.zgroup") is not None
        if not is_group and any(map(_CHUNK_NAME.fullmatch, self.store.names(path))):
            raise FormatError(
                "its folder has no `.zarray` file. Names that begin with a dot are easily lost in "
                "a copy or an upload; copy or download the dataset again."
            )
        return None

    def arrays(self, group: str) -> dict[str, "ZarrArray | Unreadable"]:
        """All under a group, by their paths from it, in natural order."""
        found = self._walk(group, iter(range(MAX_NODES)))
        return {path.removeprefix(f"{group}/"): array for path, array in found}

    def _walk(self, group: str, budget: Iterator[int]) -> Iterator[tuple[str, Any]]:
        for name in self.store.folders(group):
            if is_clutter_in_dataset(name):
                continue
            path = f"{group}/{name}"
            if next(budget, None) is None or path.count("/") > MAX_DEPTH:
                raise FormatError(
                    f"it nests over {MAX_DEPTH} levels deep or holds over "
                    f"{MAX_NODES} arrays, so its links probably form a cycle. Remove that link."
                )
            try:
                array = self.array(path)
            except (FormatError, ImportError) as error:
                yield path, error
                continue
            if array is not None:
                yield path, array
            elif members := list(self._walk(path, budget)):
                yield from members
            elif not {".zgroup", "zarr.json"} & set(self.store.names(path)):
                yield path, Unsupported("its folder holds neither a zarr array nor a group.")


class ZarrArray:
    """A whole array, whose chunks are looked up as its rows are asked for.

    Attributes:
        file: The one that holds its metadata.
        filled: The key of the first chunk that was filled in on trust, if one was.
    """

    def __init__(
        self, store: ZarrStore, path: str, file: File, metadata: dict[str, Any], stream: bool
    ) -> None:
        self._store, self._path, self.file = store, path, file
        self._codec = ChunkCodec(metadata)
        self.shape, self.dtype = self._codec.shape, self._codec.dtype
        self.filled: str | None = None
        # Version 2 of the library writes every chunk, and sorts the metadata's keys.
        is_v3 = metadata.get("zarr_format") == 3
        self._omits_fill = is_v3 or list(metadata)[:2] == ["shape", "chunks"]
        self._checks_heads = not (stream or store.is_archive)
        self._latest: tuple[int, list[Blob | None]] = (-1, [])
        # For each position across the array: the latest gap along the rows, and its verdict.
        self._gaps: dict[Shape, tuple[range, Fill]] = {}

    def rows(self, start: int, stop: int, fill: Fill, files: Sequence[File] = ()) -> ZarrRows:
        """`files` are those that gave the bounds, which the disk cache must know of."""
        codec, side = self._codec, self._codec.blob_shape[0]
        numbers = range(start // side, -(-stop // side) if stop > start else 0)
        sides = zip(self.shape[1:], codec.blob_shape[1:])
        count = len(numbers) * math.prod(-(-size // side) or 1 for size, side in sides)
        if count > _MAX_CHUNKS:
            raise FormatError(
                f"rows {start} to {stop} of it span {count:,} chunks, over the limit of "
                f"{_MAX_CHUNKS:,}. Its metadata is damaged, or it needs larger chunks."
            )
        blobs = [blob for number in numbers for blob in self._blobs_across(number, fill)]
        self._require_backing(blobs, start, stop)
        return ZarrRows.of(codec, (self.file, *files), blobs, start, stop)

    def has_gap(self, stop: int, fill: Fill) -> bool:
        """Whether `rows` would refuse any up to `stop` for a gap between stored chunks."""
        side = self._codec.blob_shape[0]
        try:
            for number in range(-(-min(stop, self.shape[0]) // side))[:_MAX_CHUNKS]:
                self._blobs_across(number, fill)
        except FormatError as error:
            return type(error) is MissingChunk
        return False

    def _require_backing(self, blobs: list[Blob | None], start: int, stop: int) -> None:
        if (nbytes := len(blobs) * self._codec.blob_bytes) > MAX_UNBACKED_BYTES:
            held = sum(min(blob.size, blob.file.size) for blob in filter(None, blobs))
            require_backing(nbytes, (stop - start, *self.shape[1:]), held)

    def _blobs_across(self, number: int, fill: Fill) -> list[Blob | None]:
        """The latest are remembered, since neighbouring stretches of rows share them."""
        if self._latest[0] != number:
            positions = self._codec.blobs_across
            blobs = [self._blob(number, position) for position in positions]
            for position, blob in zip(positions, blobs):
                if blob is None and Fill.ALWAYS not in fill:
                    self._require_fill(number, position, fill)
            self._latest = number, blobs
        return self._latest[1]

    def _key(self, number: int, position: Shape) -> str:
        return f"{self._path}/{self._codec.key_of((number, *position))}"

    def _blob(self, number: int, position: Shape) -> Blob | None:
        if (blob := self._store.get(key := self._key(number, position))) is None:
            return None
        if blob.size > self._codec.max_stored_bytes:
            raise FormatError(
                f"its chunk {key!r} has {blob.size} bytes, far more than the shape "
                f"{self._codec.blob_shape} holds. Download the dataset again."
            )
        is_suspect = blob.size <= _MAX_POINTER_BYTES or self._latest[0] < 0
        if self._checks_heads and is_suspect and (cause := wrong_content(blob.file.head())):
            raise FormatError(f"its chunk {key!r}: {cause}")
        return blob

    def _require_fill(self, number: int, position: Shape, enough: Fill) -> None:
        key, signs = self._key(number, position), Fill.NEVER
        if enough:
            if position not in self._gaps or number not in self._gaps[position][0]:
                self._gaps[position] = self._judge_gap(number, position, enough)
            signs = self._gaps[position][1]
        if signs & enough:
            self.filled = self.filled or key
            return
        remedy = f"If the download is incomplete, fetch it again. {self.why_absent}"
        if Fill.EMPTY in signs:
            raise EmptyArray(f"its chunk {key!r} is missing, as are all its others. {remedy}")
        raise MissingChunk(f"its chunk {key!r} is missing. {remedy}")

    @property
    def holds_flags(self) -> bool:
        return self.dtype == bool and math.prod(self.shape[1:]) <= _MAX_FLAGS

    @property
    def why_absent(self) -> str:
        return f"zarr 3 leaves out chunks that hold only the fill value ({self._codec.fill_value})."

    def _judge_gap(self, number: int, position: Shape, asked: Fill) -> tuple[range, Fill]:
        """The run of missing chunks around this one, and the signs that it has."""
        count = -(-self.shape[0] // self._codec.blob_shape[0])
        near = range(count)[max(0, number - _MAX_DISTANCE) : number + _MAX_DISTANCE]

        def first_stored(numbers: range) -> int | None:
            return next((n for n in numbers if self._store.get(self._key(n, position))), None)

        before = first_stored(range(number - 1, near.start - 1, -1))
        after = first_stored(range(number + 1, near.stop))
        gap = range(near.start if before is None else before + 1, after or near.stop)
        in_archive, signs = self._store.is_archive, Fill.NEVER
        if not (self._omits_fill or in_archive):
            return gap, signs
        if len(gap) == count and self._omits_fill:
            if not any(self._store.get(self._key(number, p)) for p in self._codec.blobs_across):
                return gap, Fill.EMPTY | Fill.ARCHIVED_EMPTY if in_archive else Fill.EMPTY
            if count > 1:
                return gap, Fill.UNUSED
        if in_archive and self._omits_fill:
            signs |= Fill.ARCHIVED
        # Each neighbour's rows, from the gap outwards.
        neighbours = [
            self._rows_at_fill(other, position)[::step]
            for other, step in ((before, -1), (after, 1))
            if other is not None
        ]
        # One row would not do: it may be the padding at the end of a recording.
        if any(rows[:2].all() or 2 * rows.sum() >= len(rows) for rows in neighbours):
            signs |= Fill.AT_REST | Fill.ARCHIVED_AT_REST if in_archive else Fill.AT_REST
        is_plausible = any(rows.sum() > 1 or len(rows) == 1 for rows in neighbours)
        may_be_sparse = self._omits_fill and (is_plausible or Fill.AT_REST in signs)
        if Fill.SPARSE in asked and may_be_sparse and self._is_sparse(gap, position):
            signs |= Fill.SPARSE
        return gap, signs

    def _is_sparse(self, gap: range, position: Shape) -> bool:
        """A dense array may rest for some steps too, but has ever new values around them."""
        side = self._codec.blob_shape[0]
        reach = max(2, -(-_SPARSE_ROWS // side))
        numbers = range(-(-self.shape[0] // side))
        before, after = numbers[max(0, gap.start - reach) : gap.start], numbers[gap.stop :][:reach]
        sides = [
            [self._chunk(number, position).ravel() for number in stretch]
            for stretch in (before, gap[:reach], after)
        ]
        for chunks in filter(None, (sides[0], sides[2], [*itertools.chain(*sides)])):
            values = np.concatenate(chunks)
            others = values[~self._is_fill(values)]
            if 2 * len(others) < len(values):
                return True
        return len(np.unique(others)) <= _SPARSE_VALUES

    def _chunk(self, number: int, position: Shape) -> np.ndarray:
        codec = self._codec
        start, stop = (min(n * codec.blob_shape[0], self.shape[0]) for n in (number, number + 1))
        blobs = [self._blob(number, p) if p == position else None for p in codec.blobs_across]
        self._require_backing(blobs, start, stop)
        slab = ZarrRows.of(codec, (), blobs, start, stop).load()
        return slab[:, *region(position, codec.blob_shape[1:])]

    def _is_fill(self, values: np.ndarray) -> np.ndarray:
        fill = self._codec.fill_value
        return (values == fill) | ((values != values) & (fill != fill))

    def _rows_at_fill(self, number: int, position: Shape) -> np.ndarray:
        """For each row of a stored chunk, whether it is all fill value.

        Single values would not do: the black background of an image, or the unused dimensions of
        a vector, say nothing of the rows in another chunk. Only flags count one by one.
        """
        values = self._chunk(number, position)
        count = values.size if self.holds_flags else len(values)
        return np.asarray(self._is_fill(values).reshape(count, -1).all(axis=1))


def _json(blob: Blob) -> dict[str, Any]:
    if blob.size > MAX_METADATA_BYTES:
        raise FormatError(f"its metadata has {blob.size} bytes, which is over the limit.")
    return parse_json(bytes(blob.read()), "its metadata")
