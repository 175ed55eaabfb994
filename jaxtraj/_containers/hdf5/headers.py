"""A short cut to the plainest HDF5 objects: those that h5py writes by default, uncompressed.

Opening a dataset or an attribute through HDF5 costs a hundred times more than reading a short
one. This follows the file format specification for version 1 object headers, with 8-byte
offsets and no user block. Anything else, damage included, raises `Unusual`, and is left to HDF5.
"""

import functools
import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from h5py import h5t

from jaxtraj._io.files import File

_BLOCK_BYTES = 1 << 15
_MAX_BLOCKS = 8
_MAX_READ_BYTES = 1 << 20
_MAX_CONTINUATIONS = 64

_PADDING, _DATASPACE, _DATATYPE, _OLD_FILL, _FILL, _LAYOUT = 0, 1, 3, 4, 5, 8
_ATTRIBUTE, _CONTINUATION, _SYMBOL_TABLE, _TIME = 12, 16, 17, 18
_OF_GROUPS = {_PADDING, _ATTRIBUTE, _CONTINUATION, _SYMBOL_TABLE, _TIME}
_OF_DATASETS = (_OF_GROUPS - {_SYMBOL_TABLE}) | {_DATASPACE, _DATATYPE, _OLD_FILL, _FILL, _LAYOUT}
_IS_SHARED, _IS_SOFT_LINK = 2, 2
_CONTIGUOUS_V3, _CHUNKED_V3 = b"\x03\x01", b"\x03\x02"

_PREFIX = struct.Struct("<BxH4xI4x")
_MESSAGE = struct.Struct("<HHB3x")
_TWO_OFFSETS = struct.Struct("<QQ")
_NODE = struct.Struct("<4sBBH16x")
_HEAP = struct.Struct("<5s3xQ8xQ")
_SYMBOL_NODE = struct.Struct("<5sxH")
_SYMBOL = struct.Struct("<QQI20x")
_ATTRIBUTE_PREFIX = struct.Struct("<BxHHH")
_SCALAR_SPACE = b"\x01" + bytes(7)
# Type messages, which are what `encode` gives after two bytes of its own.
_NUMBERS = {
    h5t.py_create(np.dtype(f"<{code}")).encode()[2:]: struct.Struct(f"<{code}") for code in "qQidf"
}

Messages = list[tuple[int, bytes]]
# A chunk's corner, its mask of skipped filters, and its offset and size in the file.
Chunk = tuple[tuple[int, ...], int, int, int]


class Unusual(Exception):
    """HDF5 has to read this. `struct.error` means the same."""


class Headers:
    """The object headers of one file. Not for several threads."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._blocks: dict[int, bytes] = {}

    def messages(self, address: int) -> Messages:
        version, count, size = _PREFIX.unpack(self._read(address, _PREFIX.size))
        if version != 1:
            raise Unusual
        found: Messages = []
        blocks = [(address + _PREFIX.size, size)]
        for start, size in blocks:
            data, at = self._read(start, size), 0
            while at < size:
                kind, length, flags = _MESSAGE.unpack_from(data, at)
                at += _MESSAGE.size + length
                if flags & _IS_SHARED or at > size or len(blocks) > _MAX_CONTINUATIONS:
                    raise Unusual
                found.append((kind, data[at - length : at]))
                if kind == _CONTINUATION:
                    blocks.append(_TWO_OFFSETS.unpack_from(found[-1][1]))
        if len(found) != count:
            raise Unusual
        return found

    def members(self, group: dict[int, bytes]) -> Iterator[tuple[bytes, int]]:
        """The name and address of each member of a group, ordered by name."""
        if not (is_group(group) and group.keys() <= _OF_GROUPS):
            raise Unusual
        tree, heap = _TWO_OFFSETS.unpack_from(group[_SYMBOL_TABLE])
        signature, size, start = _HEAP.unpack(self._read(heap, _HEAP.size))
        if signature != b"HEAP\0" or (entries := self._leaf(tree, 0, _TWO_OFFSETS)) is None:
            raise Unusual
        names, previous = self._read(start, size), b""
        for _, node in entries:
            signature, count = _SYMBOL_NODE.unpack(self._read(node, _SYMBOL_NODE.size))
            if signature != b"SNOD\x01":
                raise Unusual
            symbols = self._read(node + _SYMBOL_NODE.size, count * _SYMBOL.size)
            for at, address, kind in _SYMBOL.iter_unpack(symbols):
                name = names[at : max(0, names.find(0, min(at, size)))]
                if kind >= _IS_SOFT_LINK or name <= previous:
                    raise Unusual
                yield (previous := name), address

    def chunks(self, tree: int, rank: int) -> list[Chunk] | None:
        """Those of a dataset, unless they are too many for one node of its tree."""
        if (entries := self._leaf(tree, 1, _chunk_entry(rank))) is None:
            return None
        return [(entry[2:-1], entry[1], entry[-1], entry[0]) for entry in entries]

    def _leaf(self, address: int, kind: int, entry: struct.Struct) -> Iterator[Any] | None:
        signature, stored_kind, level, count = _NODE.unpack(self._read(address, _NODE.size))
        if (signature, stored_kind) != (b"TREE", kind):
            raise Unusual
        if level:
            return None
        return entry.iter_unpack(self._read(address + _NODE.size, count * entry.size))

    def _read(self, offset: int, count: int) -> bytes:
        number, at = divmod(offset, _BLOCK_BYTES)
        data = self._blocks.get(number, b"")[at : at + count]
        if len(data) == count:
            return data
        if count > _MAX_READ_BYTES or offset + count > self._file.size:
            raise Unusual
        if len(self._blocks) >= _MAX_BLOCKS:
            self._blocks.clear()
        # A block runs on a little, for the headers that straddle its end.
        start = offset - at
        size = min(max(_BLOCK_BYTES + 1024, at + count), self._file.size - start)
        self._blocks[number] = bytes(self._file.read(start, size))
        return self._blocks[number][at : at + count]


def is_group(header: dict[int, bytes]) -> bool:
    return _SYMBOL_TABLE in header


class Layout(NamedTuple):
    """Of an unfiltered dataset.

    Attributes:
        chunk: `None` if it is contiguous.
        address: Of its data, or of the tree of its chunks.
        nbytes: Of its data, or of one chunk.
    """

    shape: tuple[int, ...]
    stored_type: bytes
    chunk: tuple[int, ...] | None
    address: int
    nbytes: int


def plain_layout(header: dict[int, bytes]) -> Layout | None:
    space, layout = header.get(_DATASPACE, b""), header.get(_LAYOUT, b"")
    if not (header.keys() <= _OF_DATASETS and _DATATYPE in header and space[:1] == b"\x01"):
        return None
    rank = space[1]
    shape = struct.unpack_from(f"<8x{rank}Q", space)
    if not rank or not all(shape):
        return None
    if layout[:2] == _CONTIGUOUS_V3:
        return Layout(shape, header[_DATATYPE], None, *_TWO_OFFSETS.unpack_from(layout, 2))
    if layout[:2] == _CHUNKED_V3:
        axes, tree, *chunk, item_size = struct.unpack_from(f"<2xBQ{rank + 1}I", layout)
        if axes == rank + 1 and (nbytes := math.prod(chunk) * item_size):
            return Layout(shape, header[_DATATYPE], tuple(chunk), tree, nbytes)
    return None


def numeric_attributes(messages: Messages) -> dict[str, int | float]:
    """By name. Each must be a single number."""
    values = {}
    for kind, body in messages:
        if kind == _ATTRIBUTE:
            version, *sizes = _ATTRIBUTE_PREFIX.unpack_from(body)
            start = _ATTRIBUTE_PREFIX.size + _padded(sizes[0]) + _padded(sizes[1]) + sizes[2]
            if version != 1:
                raise Unusual
            name, number = _attribute(body[:start])
            values[name] = number.unpack_from(body, start)[0]
        elif kind not in _OF_GROUPS:
            raise Unusual
    return dict(sorted(values.items()))


@functools.lru_cache(maxsize=256)
def _attribute(description: bytes) -> tuple[str, struct.Struct]:
    _, name_size, type_size, _ = _ATTRIBUTE_PREFIX.unpack_from(description)
    rest = description[_ATTRIBUTE_PREFIX.size :]
    name, rest = rest[: name_size - 1], rest[_padded(name_size) :]
    number = _NUMBERS.get(rest[:type_size])
    if number is None or rest[_padded(type_size) :] != _SCALAR_SPACE or not name.isascii():
        raise Unusual
    return name.decode(), number


@functools.cache
def _chunk_entry(rank: int) -> struct.Struct:
    return struct.Struct(f"<II{rank}Q8xQ")


def _padded(size: int) -> int:
    return -(-size // 8) * 8
