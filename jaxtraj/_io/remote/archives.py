"""A zip that holds a dataset, as a store whose files are unpacked when they are first read."""

import contextlib
import io
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from jaxtraj._base.errors import FormatError
from jaxtraj._base.memory import format_bytes
from jaxtraj._base.progress import Advance
from jaxtraj._io.files import File
from jaxtraj._io.metadata import wrong_content
from jaxtraj._io.remote.download import PART_BYTES, KeptFile
from jaxtraj._io.remote.store import Store, Stored
from jaxtraj._io.urls import is_plain_name, real_path

# An archive may unpack to this many bytes, and this many times its own size more.
FREE_BYTES, MAX_RATIO = 1 << 30, 200
# Only these are inflated piece by piece; others may fill the memory from a few bytes.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    NotImplementedError,
    UnicodeDecodeError,
)
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_UNPACK = "If you trust it, unpack it yourself and load the folder."


class Archive(Store):
    """Its `url` is the zip's path or URL, which so stands for a folder."""

    activity = "Unpacking"

    def __init__(self, file: File) -> None:
        super().__init__(file.path, {})
        self._file, self._real_path = file, real_path(file.path)
        with self._opened() as stream, zipfile.ZipFile(stream) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
        # Windows' own tools write backslashes. Where a name repeats, the last counts.
        self._members = {m.filename.replace("\\", "/").removeprefix("./"): m for m in members}
        for name, member in self._members.items():
            if refusal := _refusal(name, member):
                raise FormatError(f"its member {name!r} {refusal}. {_UNPACK}", file=self.url)
        total = sum(member.file_size for member in members)
        if total > (limit := FREE_BYTES + MAX_RATIO * file.size):
            raise FormatError(
                f"it would unpack to {format_bytes(total)}, over the limit of "
                f"{format_bytes(limit)} for a zip of its size. {_UNPACK}",
                file=self.url,
            )

    def identity(self, name: str) -> Any:
        return self._real_path

    def find(self, name: str) -> Stored | None:
        if (member := self._members.get(name)) is None:
            return None
        return Stored(
            name, member.file_size, f"{member.CRC} {self._file.version}", f"crc32:{member.CRC:08x}"
        )

    def walk(self, folder: str) -> list[Stored]:
        names = (name for name in self._members if not folder or name.startswith(f"{folder}/"))
        return [*filter(None, map(self.find, names))]

    def get(self, file: Stored, start: int, into: memoryview) -> None:
        raise AssertionError("A member's checksum covers all of it, so it is unpacked whole.")

    def connect(self) -> None:
        return None

    def unpack(self, member: "Member", advance: Advance) -> None:
        with (
            self._opened() as stream,
            _inflating(stream, self._members[member.stored.name]) as source,
        ):

            def fetch(buffer: memoryview, offset: int) -> None:
                source.seek(offset)
                if source.readinto(buffer) < len(buffer):
                    raise EOFError("a member ends early")
                advance(len(buffer))

            for start in range(0, member.size, PART_BYTES):
                member.copy.read(start, min(start + PART_BYTES, member.size), fetch)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[io.RawIOBase]:
        try:
            with self._file.stream() as stream:
                yield stream
        except _DAMAGE as error:
            cause = f"this zip is damaged or cut off ({error}). Download it again."
            raise FormatError(wrong_content(self._file.head()) or cause, file=self.url) from error


class Member(KeptFile):
    __slots__ = ()
    store: Archive

    def fetch(self, buffer: memoryview, offset: int) -> None:
        self._downloaded().read_ranges([buffer], [offset])

    def _spoilt(self) -> Exception:
        return FormatError("it fails its checksum. Download the zip again.", file=self.path)

    def _fill(self, advance: Advance, threads: int) -> None:
        self.store.unpack(self, advance)


def _inflating(stream: Any, member: zipfile.ZipInfo) -> zipfile.ZipExtFile:
    """Not through a `ZipFile`, which would parse the list of all members for each one."""
    stream.seek(member.header_offset)
    signature, *lengths = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
    if signature != b"PK\x03\x04":
        raise zipfile.BadZipFile(f"{member.filename!r} is not where its list says")
    stream.seek(sum(lengths), io.SEEK_CUR)
    return zipfile.ZipExtFile(stream, "r", member)


def _refusal(name: str, member: zipfile.ZipInfo) -> str | None:
    if not is_plain_name(name) or name[1:3] == ":/":
        return "would land outside the folder that it is unpacked to"
    if stat.S_ISLNK(member.external_attr >> 16):
        return "is a symbolic link"
    if member.flag_bits & 1:
        return "is encrypted"
    if member.compress_type not in _METHODS:
        return f"is packed with zip method {member.compress_type}, which is not read"
    return None
