"""Zip archives, which hold `.npz` files, zarr stores and whole datasets.

The table of contents is parsed here, since `zipfile` takes longer over it than the arrays of a
small `.npz` take to read. Members are then read by offset, so threads share nothing.
"""

import dataclasses
import stat
import struct
import zlib
from typing import Any, NamedTuple

import deflate

from jaxtraj._io.files import Handle

# How a member is packed. The last is no method of the format's, but reads like an unknown one.
STORED, DEFLATED, ENCRYPTED = 0, 8, -1
# Deflate shrinks data by this factor at most, in a zip or anywhere else.
MAX_DEFLATE_RATIO = 1032

_END = struct.Struct("<4s6xHII2x")
_END_64 = struct.Struct("<4s28xQQQ")
_LOCATOR_BYTES = 20
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH4xII")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_IN_EXTRA = 0xFFFFFFFF
_IS_ENCRYPTED, _HAS_UTF8_NAME = 1, 1 << 11
# How far from the file's end the end record is looked for: mostly, and behind the longest comment.
_TAIL_BYTES = (1024, (1 << 16) + 1024)
_MAX_PACKED_READ_BYTES = 32 << 10


class BadZip(ValueError):
    """The archive is damaged. Whoever reads it knows what it is, and so what to advise."""


class ZipMember(NamedTuple):
    """`offset` is that of its header in the archive; after `located`, that of its data."""

    offset: int
    packed_size: int
    size: int
    checksum: int
    method: int
    is_link: bool = False


def read_table(handle: Handle, size: int) -> dict[str, ZipMember]:
    """The members of an archive of this size, by name. Where a name repeats, the last counts."""
    try:
        table, count, shift = _find_table(handle, size)
        members = _parse_table(table, shift)
    except (struct.error, UnicodeDecodeError) as error:
        raise BadZip("an entry of its table is cut off or has no valid name") from error
    # Some writers let a count of 16 bits overflow.
    if count != 0xFFFF and count % 0x10000 != len(members) % 0x10000:
        raise BadZip(f"its table lists {len(members)} members, not {count}")
    return dict(members)


def _find_table(handle: Handle, size: int) -> tuple[bytes, int, int]:
    """The table's bytes, the number of entries that it claims, and what to add to its offsets.

    A zip is read from its end, where a record says where the table is. The table ends where that
    record begins. If it says otherwise, something was put before the archive, such as a program
    that unpacks it, and every offset is short by that much.
    """
    for most in _TAIL_BYTES:
        tail_start = max(0, size - most)
        tail = bytes(handle.read(tail_start, size - tail_start))
        end = tail.rfind(b"PK\x05\x06")
        if end >= _END_64.size + _LOCATOR_BYTES or not tail_start:
            break
    if end < 0:
        raise BadZip("it has no end record")
    _, count, table_size, table_offset = _END.unpack_from(tail, end)
    wide_end = end - _LOCATOR_BYTES - _END_64.size
    if wide_end >= 0 and tail.startswith(b"PK\x06\x07", end - _LOCATOR_BYTES):
        end = wide_end
        _, count, table_size, table_offset = _END_64.unpack_from(tail, end)
    start = tail_start + end - table_size
    if start < table_offset:
        raise BadZip("its table lies outside the file")
    if start >= tail_start:
        return tail[start - tail_start : end], count, start - table_offset
    return bytes(handle.read(start, table_size)), count, start - table_offset


def _parse_table(table: bytes, shift: int) -> list[tuple[str, ZipMember]]:
    members, at = [], 0
    while at < len(table):
        fields = _ENTRY.unpack_from(table, at)
        signature, flags, method, checksum, packed_size, size, *lengths, attributes, offset = fields
        if signature != b"PK\x01\x02":
            raise BadZip("its table holds something other than entries")
        extra = at + _ENTRY.size + lengths[0]
        stored_name = table[at + _ENTRY.size : extra]
        is_utf8 = flags & _HAS_UTF8_NAME or stored_name.isascii()
        name = stored_name.decode("utf-8" if is_utf8 else "cp437")
        if _IN_EXTRA in (size, packed_size, offset):
            size, packed_size, offset = _widened(table, extra, [size, packed_size, offset])
        if flags & _IS_ENCRYPTED:
            method = ENCRYPTED
        is_link = stat.S_ISLNK(attributes >> 16)
        member = ZipMember(offset + shift, packed_size, size, checksum, method, is_link)
        members.append((name, member))
        at += _ENTRY.size + sum(lengths)
    return members


def _widened(table: bytes, at: int, fields: list[int]) -> list[int]:
    """Sizes and offsets of over 32 bits are in the extra field that has the tag 1."""
    tag, length = struct.unpack_from("<HH", table, at)
    while tag != 1:
        at += 4 + length
        tag, length = struct.unpack_from("<HH", table, at)
    wide = iter(struct.unpack_from(f"<{fields.count(_IN_EXTRA)}Q", table, at + 4))
    return [next(wide) if field == _IN_EXTRA else field for field in fields]


def located(handle: Handle, size: int, member: ZipMember, head: Any = None) -> ZipMember:
    """The member with the offset of its data, which only its own header tells.

    `head` is the bytes from that header on, if the caller has read them.
    """
    if member.offset + _LOCAL_HEADER.size > size:
        raise BadZip("a member lies outside the file")
    if head is None:
        head = handle.read(member.offset, _LOCAL_HEADER.size)
    signature, name_bytes, extra_bytes = _LOCAL_HEADER.unpack_from(head)
    start = member.offset + _LOCAL_HEADER.size + name_bytes + extra_bytes
    if signature != b"PK\x03\x04" or start + member.packed_size > size:
        raise BadZip("a member is not where the table says")
    return ZipMember(start, *member[1:])


def read_member(handle: Handle, member: ZipMember) -> Any:
    """All the bytes of a located member that is stored or deflated, checked."""
    data: Any = bytearray(member.packed_size)
    handle.read_into(memoryview(data), member.offset)
    return unpack_member(member, data)


def unpack_member(member: ZipMember, data: Any) -> Any:
    """`read_member`, for a caller that has the packed bytes."""
    if member.method == DEFLATED:
        # libdeflate is quicker than zlib, but takes its memory beforehand.
        if member.size > MAX_DEFLATE_RATIO * member.packed_size:
            raise BadZip("a member claims more bytes than it can inflate to")
        try:
            data = deflate.deflate_decompress(data, member.size) if member.size else b""
        except deflate.DeflateError as error:
            raise BadZip("a member does not inflate") from error
    if len(data) != member.size or deflate.crc32(data) != member.checksum:
        raise BadZip("a member fails its checksum")
    return data


@dataclasses.dataclass(slots=True)
class Inflater:
    """A place in a located, deflated member, which can only be inflated from the front.

    Attributes:
        taken, given: How many packed bytes it has read, and how many came of them.
        checksum: Of the bytes given.
    """

    member: ZipMember
    state: Any = dataclasses.field(default_factory=lambda: zlib.decompressobj(-zlib.MAX_WBITS))
    taken: int = 0
    given: int = 0
    checksum: int = 0

    def copy(self) -> "Inflater":
        return dataclasses.replace(self, state=self.state.copy())

    def inflate(self, handle: Handle, most: int) -> bytes:
        """Some of the next bytes; at times none. With the last, the checksum is verified."""
        member = self.member
        # About as much as that takes, since a copy of the state holds on to what is left over.
        count = min(most * member.packed_size // member.size + 1024, _MAX_PACKED_READ_BYTES)
        count = min(count, member.packed_size - self.taken)
        packed = handle.read(member.offset + self.taken, count)
        try:
            data = self.state.decompress(packed, most)
        except zlib.error as error:
            raise BadZip("a member does not inflate") from error
        taken = count - len(self.state.unconsumed_tail)
        self.taken += taken
        self.given += len(data)
        self.checksum = deflate.crc32(data, self.checksum)
        if self.given == member.size:
            if self.checksum != member.checksum:
                raise BadZip("a member fails its checksum")
        elif self.state.eof or not (data or taken):
            raise BadZip("a member ends early")
        return data
