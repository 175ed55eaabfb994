"""NumPy's `.npz`: a zip archive of `.npy` members, read by offset. Nothing is ever unpickled."""

import dataclasses
import functools
import io
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import deflate
import numpy as np

from jaxtraj._arrays.array import TEXT, Array, Arrays, Covered
from jaxtraj._arrays.chunk_cache import ChunkCache
from jaxtraj._arrays.chunked import ChunkedArray, PlainArray
from jaxtraj._arrays.dtypes import as_text
from jaxtraj._arrays.images import PaddedStrings
from jaxtraj._arrays.views import MappedArray
from jaxtraj._base.errors import FormatError, Unsupported
from jaxtraj._base.lru import LRU_CACHE
from jaxtraj._base.segments import equal_runs
from jaxtraj._base.storable import storable
from jaxtraj._io.files import File, Handle, bytes_of, crc32_of
from jaxtraj._io.zip import (
    DEFLATED,
    MAX_DEFLATE_RATIO,
    STORED,
    BadZip,
    Inflater,
    ZipMember,
    located,
    read_member,
    read_table,
)

_HEAD_BYTES = 512
_MAX_HEAD_BYTES = (1 << 16) + 1024

_WHOLE_BYTES = 16 << 20
_BLOCK_BYTES = 256 << 10
# A compressed member gets a place to resume from every so many bytes, or this many in all.
_CHECKPOINT_BYTES, _MAX_CHECKPOINTS = 2 << 20, 2048
_INFLATER_BYTES = 48 << 10

_DAMAGED = "The archive is damaged or cut off; download or write it again."


class Pickled(Unsupported):
    """An array of Python objects, which only running the file's own code could give."""


def read_archive(file: File) -> tuple[Arrays, dict[str, Any]] | None:
    """The arrays by name, in stored order, and apart from them the single values.

    `None` if the file is no zip. Asking that here spares a load of many small files an `open`.
    """
    arrays: Arrays = {}
    values: dict[str, Any] = {}
    with file.open() as handle:
        if handle.read(0, min(2, file.size)) != b"PK":
            return None
        try:
            members = read_table(handle, file.size)
        except BadZip as error:
            raise FormatError(
                f"this archive of {file.size} bytes has no valid table of contents. {_DAMAGED}"
            ) from error
        for name, member in members.items():
            if not name.endswith(".npy"):
                continue
            try:
                array, is_single = _array(handle, file, member)
                if is_single:
                    values[name[:-4]] = array.load().tolist()[0]
                else:
                    arrays[name[:-4]] = array
            except FormatError as error:
                arrays[name[:-4]] = error
    return arrays, values


def _array(handle: Handle, file: File, member: ZipMember) -> tuple[Array, bool]:
    """The member's array, and whether that is one row which stands for a single value."""
    if member.method not in (STORED, DEFLATED):
        raise FormatError(
            "it is encrypted, or packed by a method that NumPy does not write. Save it again "
            "with np.savez or np.savez_compressed."
        )
    member, (skip, shape, dtype, is_transposed, head_checksum) = _open(handle, file, member)
    if dtype.hasobject:
        raise Pickled("it is an object array, which is a pickle, and jaxtraj never unpickles.")
    if dtype.kind not in "biufcSU" or not dtype.itemsize:
        raise Unsupported(
            f"its dtype {dtype} is neither numbers nor text. Save it as plain arrays, or "
            "`exclude` it."
        )
    if min(shape, default=0) < 0 or skip + math.prod(shape) * dtype.itemsize != member.size:
        raise FormatError(f"its {member.size} bytes do not fit its shape {shape}. {_DAMAGED}")
    stored = (shape[::-1] if is_transposed else shape) or (1,)
    array: Array
    if member.method == STORED:
        offset = member.offset + skip
        checksum = StoredChecksum(file, offset, member.size - skip, head_checksum, member.checksum)
        array = UncompressedArray(stored, dtype, (file,), offset, checksum)
    else:
        array = DeflatedArray(stored, dtype, (file,), member)
    if is_transposed and len(shape) > 1:
        array = TransposedArray(array)
    if (
        dtype.kind == "S"
        and len(shape) == 1
        and shape[0]
        and PaddedStrings(array).begins_with_image()
    ):
        return PaddedStrings(array), False
    return TextArray(array) if dtype.kind in "SU" else array, not shape


# Its size, what it declares, and its own checksum.
_NpyHeader = tuple[int, tuple[int, ...], np.dtype, bool, int]


def _open(handle: Handle, file: File, member: ZipMember) -> tuple[ZipMember, _NpyHeader]:
    for count in (_HEAD_BYTES, _MAX_HEAD_BYTES):
        data = handle.read(member.offset, max(0, min(count, file.size - member.offset)))
        try:
            found = located(handle, file.size, member, data)
            head = bytes(data[found.offset - member.offset :][: member.packed_size])
            most = member.packed_size
            if member.method == DEFLATED:
                head = zlib.decompressobj(-zlib.MAX_WBITS).decompress(head, count // 4)
                most *= MAX_DEFLATE_RATIO
            width = 2 if head[6:7] == b"\x01" else 4
            size = 8 + width + int.from_bytes(head[8 : 8 + width], "little")
            if size <= len(head) and member.size <= most:
                return found, _parse_header(head[:size])
        except (zlib.error, ValueError):
            continue
    raise FormatError(f"it has no valid header. {_DAMAGED}")


@functools.lru_cache(maxsize=4096)  # Parsing takes longer than reading a small array.
def _parse_header(header: bytes) -> _NpyHeader:
    stream, npy = io.BytesIO(header), np.lib.format
    is_first_version = npy.read_magic(stream) == (1, 0)
    parse = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    try:
        shape, is_transposed, dtype = parse(stream)
    except Exception as error:  # NumPy lets those of Python's own parser through.
        raise ValueError(str(error)) from error
    return len(header), shape, dtype, is_transposed, deflate.crc32(header)


@storable("npz_checksum")
class StoredChecksum:
    """That of an uncompressed member: `expected`, once the array's bytes follow on from `head`."""

    file: File
    offset: int
    size: int
    head: int
    expected: int
    is_sound: bool | None = dataclasses.field(default=None, init=False)

    def verify(self, values: np.ndarray | None = None) -> None:
        if self.is_sound is None:
            # Values that fail may only have been converted, so then the file decides.
            self.is_sound = self._matches(values) or self._of_the_file() == self.expected
        if not self.is_sound:
            raise FormatError(f"its bytes are not what its checksum says. {_DAMAGED}")

    def _matches(self, values: np.ndarray | None) -> bool:
        if values is None or values.nbytes != self.size or values.dtype.hasobject:
            return False
        data = bytes_of(np.ascontiguousarray(values))
        return deflate.crc32(data, self.head) == self.expected

    def _of_the_file(self) -> int:
        with self.file.open() as handle:
            return crc32_of(handle.read_into, [(self.offset, self.offset + self.size)], self.head)


@storable("npz_plain")
class UncompressedArray(PlainArray):
    """An uncompressed member, or some of its rows."""

    whole: StoredChecksum

    def checksum(self) -> Covered | None:
        if self.whole.is_sound:
            return None
        return Covered(self.whole, self.nbytes / max(1, self.whole.size))

    def read_rising(self, rows: np.ndarray, out: np.ndarray, cache: ChunkCache) -> None:
        if out.nbytes != self.whole.size:
            PlainArray.read_rising(self, rows, out, cache)
            return
        cache.view(self.files[0]).read_ranges([bytes_of(out)], [self.offset])
        self.whole.verify(out)


@storable("npz_deflated")
class DeflatedArray(ChunkedArray):
    """A compressed member. It is one stream, which can only be inflated from the front.

    It may be larger than RAM, so it is never held. Copies of the inflater are kept instead: one at
    regular checkpoints, for reads anywhere, and one where a read stopped, for the next to go on.

    The only checksum is of the whole member. Once that has failed, no row of it is given.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    files: tuple[File, ...]
    member: ZipMember
    _is_damaged: bool = dataclasses.field(default=False, init=False)
    _is_verified: bool = dataclasses.field(default=False, init=False)

    def __post_init__(self) -> None:
        self.member = ZipMember(*self.member)

    @property
    def size(self) -> int:
        return self.member.size

    def checksum(self) -> Covered | None:
        return None if self._is_verified else Covered(self, 1)

    def verify(self, values: np.ndarray | None = None) -> None:
        if self.shape[0] and not self._is_verified:
            self.take(np.array([self.shape[0] - 1]))

    def read_rising(self, rows: np.ndarray, out: np.ndarray, cache: ChunkCache) -> None:
        if out.size and not self._is_damaged:
            try:
                self._read(rows, bytes_of(out))
                if rows[-1] == self.shape[0] - 1:
                    self._is_verified = True
            except BadZip:
                self._is_damaged = True
        if self._is_damaged:
            raise FormatError(f"it does not inflate to what its checksum says. {_DAMAGED}")

    def _read(self, rows: np.ndarray, out: memoryview) -> None:
        member, size = self.member, self.row_bytes
        skip = member.size - size * self.shape[0]
        with self.files[0].open() as handle:
            if len(rows) == self.shape[0] and member.size <= _WHOLE_BYTES:
                out[:] = memoryview(read_member(handle, member))[skip:]
                return
            inflater = Inflater(member)
            for shift, begin, end in equal_runs(rows - np.arange(len(rows))):
                start = skip + (shift + begin) * size
                inflater = self._before(start, inflater)
                for _ in self._inflate(handle, inflater, start):
                    pass
                at = begin * size
                for data in self._inflate(handle, inflater, start + (end - begin) * size):
                    out[at : at + len(data)] = data
                    at += len(data)
        if inflater.given < member.size:
            LRU_CACHE.put((self, inflater.given), inflater, _INFLATER_BYTES)

    @property
    def _spacing(self) -> int:
        return max(_CHECKPOINT_BYTES, self.member.size // _MAX_CHECKPOINTS)

    def _before(self, position: int, own: Inflater) -> Inflater:
        """The nearest inflater that has not passed the position. A kept one is only copied."""
        stopped_here = LRU_CACHE.find((self, position))
        if stopped_here is not None:
            LRU_CACHE.discard((self, position))  # A pass would leave one behind for each read.
            return stopped_here.copy()
        for number in range(position // self._spacing, own.given // self._spacing, -1):
            checkpoint = LRU_CACHE.find((self, "checkpoint", number))
            if checkpoint is not None:
                return checkpoint.copy()
        return own

    def _inflate(self, handle: Handle, inflater: Inflater, stop: int) -> Iterator[bytes]:
        member, spacing = self.member, self._spacing
        while inflater.given < stop:
            wanted = min(stop - inflater.given, spacing - inflater.given % spacing, _BLOCK_BYTES)
            data = inflater.inflate(handle, wanted)
            if data and inflater.given % spacing == 0 and inflater.given < member.size:
                key = self, "checkpoint", inflater.given // spacing
                LRU_CACHE.put(key, inflater.copy(), _INFLATER_BYTES)
            yield data


@storable("npz_transposed")
class TransposedArray(ChunkedArray):
    """A member in Fortran order. Each row is spread over all of it, so it is read whole."""

    stored: Array

    def __post_init__(self) -> None:
        Array.__init__(self, self.stored.shape[::-1], self.stored.dtype, self.stored.files)

    @property
    def inputs(self) -> Sequence[Array]:
        return [self.stored]

    def read_rising(self, rows: np.ndarray, out: np.ndarray, cache: ChunkCache) -> None:
        if len(rows) == self.shape[0]:
            out[...] = self.stored.load().T
            return
        self.files[0].check()
        out[...] = LRU_CACHE.get(self, lambda: (self.stored.load().T, self.nbytes))[rows]


@storable("npz_text")
class TextArray(MappedArray):
    """Strings of one width, as text."""

    inner: Array

    def __post_init__(self) -> None:
        MappedArray.__init__(self, self.inner, self.inner.row_shape, TEXT)

    def convert(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        return as_text(values)
