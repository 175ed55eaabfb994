"""A zip that holds a dataset, as a store whose files are unpacked when they are first read."""

import contextlib
from collections.abc import Iterator
from typing import Any

from jaxtraj._base.errors import FormatError
from jaxtraj._base.memory import format_bytes
from jaxtraj._base.progress import Advance
from jaxtraj._io.files import File, Handle
from jaxtraj._io.metadata import wrong_content
from jaxtraj._io.remote.download import PART_BYTES, CachedRemoteFile
from jaxtraj._io.remote.store import Store, Stored
from jaxtraj._io.urls import is_plain_name, real_path
from jaxtraj._io.zip import (
    DEFLATED,
    ENCRYPTED,
    STORED,
    BadZip,
    Inflater,
    ZipMember,
    located,
    read_table,
)

# An archive may unpack to this many bytes, and this many times its own size more.
FREE_BYTES, MAX_RATIO = 1 << 30, 200
# Only these are inflated piece by piece; others may fill the memory from a few bytes.
_METHODS = (STORED, DEFLATED)
_UNPACK = "If you trust it, unpack it yourself and load the folder."


class Archive(Store):
    """Its `url` is the zip's path or URL, which so stands for a folder."""

    activity = "Unpacking"

    def __init__(self, file: File) -> None:
        super().__init__(file.path, {})
        self._file, self._real_path = file, real_path(file.path)
        with self._opened() as handle:
            table = read_table(handle, file.size)
        # Windows' own tools write backslashes.
        members = {name.replace("\\", "/"): member for name, member in table.items()}
        self._members = {
            name.removeprefix("./"): member
            for name, member in members.items()
            if not name.endswith("/")
        }
        for name, member in self._members.items():
            if refusal := _refusal(name, member):
                raise FormatError(f"its member {name!r} {refusal}. {_UNPACK}", file=self.url)
        total = sum(member.size for member in self._members.values())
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
            name,
            member.size,
            f"{member.checksum} {self._file.version}",
            f"crc32:{member.checksum:08x}",
        )

    def walk(self, folder: str) -> list[Stored]:
        names = (name for name in self._members if not folder or name.startswith(f"{folder}/"))
        return [*filter(None, map(self.find, names))]

    def get(self, file: Stored, start: int, into: memoryview) -> None:
        raise AssertionError("A member's checksum covers all of it, so it is unpacked whole.")

    def connect(self) -> None:
        return None

    def unpack(self, member: "ArchivedFile", advance: Advance) -> None:
        with self._opened() as handle:
            packed = located(handle, self._file.size, self._members[member.stored.name])
            inflater = Inflater(packed)

            def fetch(buffer: memoryview, offset: int) -> None:
                if packed.method == DEFLATED:
                    _inflate_into(buffer, offset, inflater, handle)
                elif packed.packed_size == packed.size:
                    handle.read_into(buffer, packed.offset + offset)
                else:
                    raise BadZip("a member has two sizes")
                advance(len(buffer))

            for start in range(0, member.size, PART_BYTES):
                member.copy.read(start, min(start + PART_BYTES, member.size), fetch)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Handle]:
        try:
            with self._file.open() as handle:
                yield handle
        except BadZip as error:
            cause = f"this zip is damaged or cut off ({error}). Download it again."
            raise FormatError(wrong_content(self._file.head()) or cause, file=self.url) from error


class ArchivedFile(CachedRemoteFile):
    __slots__ = ()
    store: Archive

    def fetch(self, buffer: memoryview, offset: int) -> None:
        self._downloaded().read_ranges([buffer], [offset])

    def _spoilt(self) -> Exception:
        return FormatError("it fails its checksum. Download the zip again.", file=self.path)

    def _fill(self, advance: Advance, threads: int) -> None:
        self.store.unpack(self, advance)


def _inflate_into(buffer: memoryview, offset: int, inflater: Inflater, handle: Handle) -> None:
    while inflater.given < offset:  # What was unpacked before a kill is stepped over.
        inflater.inflate(handle, min(offset - inflater.given, PART_BYTES))
    while buffer:
        data = inflater.inflate(handle, len(buffer))
        buffer[: len(data)] = data
        buffer = buffer[len(data) :]


def _refusal(name: str, member: ZipMember) -> str | None:
    if not is_plain_name(name) or name[1:3] == ":/":
        return "would land outside the folder that it is unpacked to"
    if member.is_link:
        return "is a symbolic link"
    if member.method == ENCRYPTED:
        return "is encrypted"
    if member.method not in _METHODS:
        return f"is packed with zip method {member.method}, which is not read"
    return None
