"""The named pieces of a zarr hierarchy, in a folder or a zip archive, read by offset."""

import os
import struct
import zipfile
import zlib
from typing import NamedTuple

from jaxtraj._base.errors import FormatError
from jaxtraj._io.files import File
from jaxtraj._io.locations import Location

_LOCAL_HEADER = struct.Struct("<4s22xHH")


class Piece(NamedTuple):
    """A whole file, or the member of a zip archive whose header is at `offset`."""

    file: File
    size: int
    offset: int | None = None
    packed_size: int = 0
    method: int = zipfile.ZIP_STORED
    checksum: int = 0

    def read(self) -> bytes | bytearray:
        if self.offset is None:
            return self.file.read(0, self.size)
        signature, *lengths = _LOCAL_HEADER.unpack(self.file.read(self.offset, _LOCAL_HEADER.size))
        data: bytes | bytearray = b""
        if signature == b"PK\x03\x04":
            data = self.file.read(self.offset + _LOCAL_HEADER.size + sum(lengths), self.packed_size)
        if self.method == zipfile.ZIP_DEFLATED:
            try:
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, self.size + 1)
            except zlib.error:
                data = b""
        elif self.method != zipfile.ZIP_STORED:
            raise FormatError(
                f"the archive packs it with zip method {self.method}. Unpack the archive, and "
                "load the folder."
            )
        if len(data) != self.size or zlib.crc32(data) != self.checksum:
            raise FormatError(
                "its checksum in the zip archive does not match. The archive is damaged or "
                "encrypted; download it again."
            )
        return data


class FolderStore:
    """Names are slash paths from the folder."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._root = Location(path)

    def get(self, name: str) -> Piece | None:
        file = (self._root / name).find()
        return None if file is None else Piece(file, file.size)

    def folders(self, name: str) -> list[str]:
        """The names of the folders directly under this one."""
        try:
            with os.scandir(os.path.join(self._path, *name.split("/"))) as members:
                return [member.name for member in members if member.is_dir()]
        except (FileNotFoundError, NotADirectoryError):
            return []


class ZipStore:
    """Names are slash paths from `root`. Where one repeats, the last counts, as in zarr."""

    def __init__(self, path: str) -> None:
        self._file = File(path)
        self.root = ""
        try:
            with zipfile.ZipFile(path) as archive:
                self._members = {member.filename: member for member in archive.infolist()}
        except PermissionError:
            raise
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
            raise FormatError(
                f"this zip archive of {self._file.size} bytes has no valid table of "
                f"contents ({error}). The download was cut off, or its writer did not close it. "
                "Download or write it again.",
                file=path,
            ) from error
        self._folders: dict[str, set[str]] = {}
        for folder in {name.rpartition("/")[0] for name in self._members}:
            while folder:
                folder, _, name = folder.rpartition("/")
                self._folders.setdefault(folder, set()).add(name)

    def get(self, name: str) -> Piece | None:
        if (member := self._members.get(self.root + name)) is None:
            return None
        packing = member.compress_size, member.compress_type, member.CRC
        return Piece(self._file, member.file_size, member.header_offset, *packing)

    def folders(self, name: str) -> list[str]:
        return list(self._folders.get((self.root + name).rstrip("/"), ()))
