"""Our own parser for the HDF5 objects that h5py writes by default.

Opening a dataset or an attribute through HDF5 costs a hundred times more than reading a short
one, and a file may hold a million. This follows the HDF5 file format specification for version 1
object headers, with 8-byte offsets and no user block. It never decides that a file is damaged:
whatever it does not expect raises one of `UNUSUAL`, and that node is left to HDF5.
"""

import functools
import math
import struct
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from h5py import h5t

from jaxtraj._io.buffered import BufferedReader
from jaxtraj._io.files import File

SIGNATURE = b"\x89HDF\r\n\x1a\n"
HEAP_SIGNATURE = b"GCOL\x01"

_BLOCK_BYTES = 1 << 15
_MAX_BLOCKS = 8
_MAX_READ_BYTES = 1 << 24
_MAX_CONTINUATIONS = 64
_MAX_TREE_LEVEL = 8

# The kinds of message in an object header.
_PADDING, _DATASPACE, _DATATYPE, _OLD_FILL, _FILL, _LAYOUT, _FILTERS = 0, 1, 3, 4, 5, 8, 11
_ATTRIBUTE, _CONTINUATION, _SYMBOL_TABLE, _TIME = 12, 16, 17, 18
_OF_ANY = {_PADDING, _ATTRIBUTE, _CONTINUATION, _TIME}
_OF_GROUPS = _OF_ANY | {_SYMBOL_TABLE}
_OF_DATASETS = _OF_ANY | {_DATASPACE, _DATATYPE, _OLD_FILL, _FILL, _LAYOUT, _FILTERS}
_IS_SHARED, _IS_SOFT_LINK = 2, 2
_GROUP_TREE, _CHUNK_TREE = 0, 1
_CONTIGUOUS_V3, _CHUNKED_V3 = b"\x03\x01", b"\x03\x02"
_SCALAR_SPACE = b"\x01" + bytes(7)

_SUPERBLOCK = struct.Struct("<8sB4xBB9xQ32xQ")
_PREFIX = struct.Struct("<BxH4xI4x")
_MESSAGE = struct.Struct("<HHB3x")
_TWO_OFFSETS = struct.Struct("<QQ")
_TREE_NODE = struct.Struct("<4sBBH16x")
_LOCAL_HEAP = struct.Struct("<5s3xQ8xQ")
_GLOBAL_HEAP = struct.Struct("<5s3xQ")
_HEAP_OBJECT = struct.Struct("<H6xQ")
_HEAP_REFERENCE = struct.Struct("<IQI")
_SYMBOL_NODE = struct.Struct("<5sxH")
_SYMBOL = struct.Struct("<QQI20x")
_ATTRIBUTE_PREFIX = struct.Struct("<BxHHH")
_FILTER = struct.Struct("<HH2xH")

# Each message's kind and body.
Messages = list[tuple[int, bytes]]
# A chunk's corner, its mask of skipped filters, and its offset and size in the file.
StoredChunk = tuple[tuple[int, ...], int, int, int]
# Each filter's code and parameters, in the order in which they were applied.
Filters = tuple[tuple[int, tuple[int, ...]], ...]


class Unusual(Exception):
    """HDF5 has to read this."""


UNUSUAL = (Unusual, struct.error, UnicodeDecodeError)


class Layout(NamedTuple):
    """How a dataset of numbers is stored.

    Attributes:
        chunk: `None` if it is contiguous.
        address: Of its data, or of the B-tree of its chunks.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    chunk: tuple[int, ...] | None
    filters: Filters
    address: int


class Headers:
    """The object headers of one file, read in blocks. Not for several threads.

    Attributes:
        root: The address of the root group's header.
    """

    def __init__(self, file: File) -> None:
        self._file = file
        self.root = 0
        self.forget()

    @classmethod
    def of(cls, file: File) -> "Headers | None":
        """`None` if the superblock shows that the file was written with other settings."""
        headers = cls(file)
        try:
            *start, headers.root = _SUPERBLOCK.unpack(headers._read(0, _SUPERBLOCK.size))
        except UNUSUAL:
            return None
        # Version 0, offsets and lengths of 8 bytes, and addresses that count from byte 0.
        return headers if start == [SIGNATURE, 0, 8, 8, 0] else None

    def forget(self) -> None:
        """Frees the blocks that were read, and the latest heap."""
        fetch, size = functools.partial(_fetch, self._file), self._file.size
        # A block runs on a little, for the headers that straddle its end.
        reader = BufferedReader(fetch, size, _BLOCK_BYTES + 1024, _MAX_BLOCKS, _block_start)
        self._read: Callable[[int, int], bytes] = reader.read
        self._heap: tuple[int | None, dict[int, tuple[int, int]]] = (None, {})

    def node(self, address: int) -> dict[bytes, int] | Layout:
        """A dataset's layout, or the address of each member of a group, ordered by name."""
        header = dict(self._messages(address))
        if _SYMBOL_TABLE not in header:
            return _layout(header)
        if not header.keys() <= _OF_GROUPS:
            raise Unusual
        return self._members(*_TWO_OFFSETS.unpack_from(header[_SYMBOL_TABLE]))

    def attributes(self, address: int, skip: Collection[str]) -> dict[str, Any]:
        """Those of a group, by name. Each must be a single number or text."""
        values = {}
        for kind, body in self._messages(address):
            if kind == _ATTRIBUTE:
                version, name_size, type_size, space_size = _ATTRIBUTE_PREFIX.unpack_from(body)
                start = (
                    _ATTRIBUTE_PREFIX.size + _padded(name_size) + _padded(type_size) + space_size
                )
                if version != 1:
                    raise Unusual
                name, value = _attribute(body[:start])
                if name not in skip:
                    fields = value.unpack_from(body, start)
                    values[name] = self._text(*fields) if value is _HEAP_REFERENCE else fields[0]
            elif kind not in _OF_GROUPS:
                raise Unusual
        return dict(sorted(values.items()))

    def chunks(self, tree: int, rank: int) -> list[StoredChunk]:
        entries = self._leaves(tree, _CHUNK_TREE, _chunk_entry(rank), set())
        return [(entry[2:-1], entry[1], entry[-1], entry[0]) for entry in entries]

    def _messages(self, address: int) -> Messages:
        version, count, size = _PREFIX.unpack(self._read(address, _PREFIX.size))
        if version != 1:
            raise Unusual
        found: Messages = []
        blocks = [(address + _PREFIX.size, size)]
        unpack = _MESSAGE.unpack_from
        for start, size in blocks:
            data, at = self._read(start, size), 0
            while at < size:
                kind, length, flags = unpack(data, at)
                begin = at + _MESSAGE.size
                at = begin + length
                if flags & _IS_SHARED:
                    raise Unusual
                found.append((kind, data[begin:at]))
                if kind == _CONTINUATION:
                    blocks.append(_TWO_OFFSETS.unpack_from(data, begin))
            if at > size or len(blocks) > _MAX_CONTINUATIONS:
                raise Unusual
        if len(found) != count:
            raise Unusual
        return found

    def _members(self, tree: int, heap: int) -> dict[bytes, int]:
        signature, size, start = _LOCAL_HEAP.unpack(self._read(heap, _LOCAL_HEAP.size))
        if signature != b"HEAP\0":
            raise Unusual
        names, members, previous = self._read(start, size), {}, b""
        for _, node in self._leaves(tree, _GROUP_TREE, _TWO_OFFSETS, set()):
            signature, count = _SYMBOL_NODE.unpack(self._read(node, _SYMBOL_NODE.size))
            if signature != b"SNOD\x01":
                raise Unusual
            symbols = self._read(node + _SYMBOL_NODE.size, count * _SYMBOL.size)
            for at, address, kind in _SYMBOL.iter_unpack(symbols):
                name = names[at : max(0, names.find(0, min(at, size)))]
                if kind >= _IS_SOFT_LINK or name <= previous:
                    raise Unusual
                members[name], previous = address, name
        return members

    def _leaves(
        self, address: int, kind: int, entry: struct.Struct, seen: set[int], depth: int = 0
    ) -> Iterator[Any]:
        """The entries at the bottom of a B-tree, in order. Each ends with an address."""
        signature, stored_kind, level, count = _TREE_NODE.unpack(
            self._read(address, _TREE_NODE.size)
        )
        if signature != b"TREE" or stored_kind != kind or address in seen:
            raise Unusual
        seen.add(address)
        entries = entry.iter_unpack(self._read(address + _TREE_NODE.size, count * entry.size))
        if not level:
            return entries
        if depth + level > _MAX_TREE_LEVEL:
            raise Unusual
        below = [self._leaves(child[-1], kind, entry, seen, depth + 1) for child in entries]
        return (leaf for leaves in below for leaf in leaves)

    def _text(self, length: int, heap: int, number: int) -> str:
        if heap != self._heap[0]:
            self._heap = heap, heap_objects(self._read, heap)
        start, size = self._heap[1].get(number, (0, -1))
        if size != length or 0 in (data := self._read(start, size)):
            raise Unusual
        return data.decode()


def _fetch(file: File, offset: int, count: int) -> bytes:
    if count > _MAX_READ_BYTES or offset + count > file.size:
        raise Unusual
    return bytes(file.read(offset, count))


def _block_start(offset: int) -> int:
    return offset - offset % _BLOCK_BYTES


def heap_objects(read: Callable[[int, int], bytes], address: int) -> dict[int, tuple[int, int]]:
    """The offset and size of each object in a global heap, by its number."""
    signature, size = _GLOBAL_HEAP.unpack(read(address, _GLOBAL_HEAP.size))
    objects, at, end = {}, address + _GLOBAL_HEAP.size, address + size
    while at + _HEAP_OBJECT.size <= end:
        number, size = _HEAP_OBJECT.unpack(read(at, _HEAP_OBJECT.size))
        if number:
            objects[number] = at + _HEAP_OBJECT.size, size
            at += _HEAP_OBJECT.size + _padded(size)
        elif size:  # The free space, whose size includes its header.
            at += size
        else:
            raise Unusual
    if signature != HEAP_SIGNATURE or at > end:
        raise Unusual
    return objects


def _layout(header: dict[int, bytes]) -> Layout:
    dtype, layout = _DTYPES.get(header.get(_DATATYPE, b"")), header.get(_LAYOUT, b"")
    if dtype is None or not header.keys() <= _OF_DATASETS:
        raise Unusual
    shape = _shape(header.get(_DATASPACE, b""))
    if layout[:2] == _CONTIGUOUS_V3 and _FILTERS not in header:
        offset, nbytes = _TWO_OFFSETS.unpack_from(layout, 2)
        if nbytes == math.prod(shape) * dtype.itemsize:
            return Layout(shape, dtype, None, (), offset)
    elif layout[:2] == _CHUNKED_V3:
        axes, tree, *chunk, item_size = struct.unpack_from(f"<2xBQ{len(shape) + 1}I", layout)
        if axes == len(shape) + 1 and item_size == dtype.itemsize and all(chunk):
            filters = _filters(header[_FILTERS]) if _FILTERS in header else ()
            return Layout(shape, dtype, tuple(chunk), filters, tree)
    raise Unusual


@functools.lru_cache(maxsize=4096)
def _shape(message: bytes) -> tuple[int, ...]:
    version, rank, has_limits = struct.unpack_from("<BBB", message)
    sizes = struct.unpack_from(f"<8x{2 * rank}Q", message)
    shape, limits = sizes[:rank], sizes[rank:]
    fits = all(0 < size <= limit for size, limit in zip(shape, limits))
    if version != 1 or has_limits != 1 or not rank or not fits:
        raise Unusual
    return shape


@functools.lru_cache(maxsize=64)
def _filters(message: bytes) -> Filters:
    version, count = struct.unpack_from("<BB", message)
    filters, at = [], 8
    for _ in range(count):
        code, name_size, values = _FILTER.unpack_from(message, at)
        at += _FILTER.size + name_size
        filters.append((code, struct.unpack_from(f"<{values}I", message, at)))
        at += _padded(4 * values)
    if version != 1 or at != len(message):
        raise Unusual
    return tuple(filters)


@functools.lru_cache(maxsize=256)
def _attribute(description: bytes) -> tuple[str, struct.Struct]:
    """An attribute's name and how to unpack its value, from all that comes before the value."""
    _, name_size, type_size, _ = _ATTRIBUTE_PREFIX.unpack_from(description)
    rest = description[_ATTRIBUTE_PREFIX.size :]
    name, rest = rest[: name_size - 1], rest[_padded(name_size) :]
    value = _VALUES.get(rest[: _padded(type_size)])
    if value is None or rest[_padded(type_size) :] != _SCALAR_SPACE or 0 in name:
        raise Unusual
    return name.decode(), value


@functools.cache
def _chunk_entry(rank: int) -> struct.Struct:
    return struct.Struct(f"<II{rank}Q8xQ")


def _padded(size: int) -> int:
    return -(-size // 8) * 8


def _type_message(dtype: Any) -> bytes:
    """As h5py writes it, which is what `encode` gives after two bytes of its own."""
    message = h5t.py_create(np.dtype(dtype), logical=True).encode()[2:]
    return message.ljust(_padded(len(message)), b"\0")


# Types are known by their whole message, so there is nothing in one to misread.
_DTYPES = {
    _type_message(order + code): np.dtype(order + code) for order in "><" for code in "?bBhHiIqQefd"
}
_VALUES = {_type_message(f"<{code}"): struct.Struct(f"<{code}") for code in "?bBhHiIqQfd"}
# Variable-length text in ASCII or UTF-8. In a file it takes 16 bytes, and its base type is a byte.
_VALUES |= {
    bytes([0x19, 1, is_utf8, 0, 16, 0, 0, 0]) + _type_message("u1"): _HEAP_REFERENCE
    for is_utf8 in (0, 1)
}
