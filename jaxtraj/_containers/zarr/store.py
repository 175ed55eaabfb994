"""Where a zarr hierarchy keeps its bytes: the files of a folder, or the members of an archive."""

from typing import Any, NamedTuple

from jaxtraj._base.errors import FormatError
from jaxtraj._base.paths import natural_key
from jaxtraj._io.files import File
from jaxtraj._io.locations import Location
from jaxtraj._io.zip import (
    DEFLATED,
    ENCRYPTED,
    STORED,
    BadZip,
    ZipMember,
    located,
    read_table,
    unpack_member,
)

_WHOLE_FILE = -1


class Blob(NamedTuple):
    """The bytes under one key: a whole file, or the zip member whose header is at `offset`."""

    file: File
    size: int
    offset: int = _WHOLE_FILE
    packed_size: int = 0
    method: int = STORED
    checksum: int = 0

    @property
    def is_member(self) -> bool:
        return self.offset != _WHOLE_FILE

    @property
    def is_deflated(self) -> bool:
        return self.method == DEFLATED

    def read(self) -> bytes | bytearray:
        return self.unpack(self.file.read(*self.stored_range()))

    def stored_range(self) -> tuple[int, int]:
        """The offset and size of its bytes in the file. Only a member's own header tells them."""
        if not self.is_member:
            return 0, self.size
        if self.method == ENCRYPTED:
            raise FormatError(_DAMAGED_MEMBER)
        if self.method not in (STORED, DEFLATED):
            raise FormatError(
                f"the archive packs it with zip method {self.method}. Unpack the archive, and "
                "load the folder."
            )
        try:
            with self.file.open() as handle:
                return located(handle, self.file.size, self._member).offset, self.packed_size
        except BadZip as error:
            raise FormatError(_DAMAGED_MEMBER) from error

    def unpack(self, stored: Any) -> Any:
        """Its contents, from the bytes of `stored_range`."""
        try:
            return unpack_member(self._member, stored) if self.is_member else stored
        except BadZip as error:
            raise FormatError(_DAMAGED_MEMBER) from error

    @property
    def _member(self) -> ZipMember:
        return ZipMember(self.offset, self.packed_size, self.size, self.checksum, self.method)


_DAMAGED_MEMBER = (
    "its checksum in the zip archive does not match. The archive is damaged or encrypted; "
    "download it again."
)


class FolderStore:
    """Keys are slash paths from the folder."""

    is_archive = False

    def __init__(self, root: Location) -> None:
        self._root = root

    def get(self, key: str) -> Blob | None:
        """`None` only if nothing was stored under the key, since that may get filled in."""
        location = self._root / key
        if (file := location.find()) is not None:
            return Blob(file, file.size)
        if (target := location.link_target()) is not None:
            raise FormatError(
                f"{key!r} is a link to {target}, which does not exist. Fetch the dataset's files, "
                "or copy it with its links followed."
            )
        folder = location.parent
        while len(folder.path) > len(self._root.path) and not folder.exists():
            folder = folder.parent
        if not folder.is_readable():
            folder.names()  # Raises the storage's refusal: a closed folder hides its files.
        return None

    def names(self, key: str) -> list[str]:
        """What lies directly under the key."""
        return (self._root / key).names()

    def folders(self, key: str) -> list[str]:
        """Those of `names` that have keys under them, in natural order."""
        return (self._root / key).folder_names()


class ZipStore:
    """The same for an archive. Where a name repeats, the last counts, as in zarr.

    Attributes:
        prefix: The folder in the archive from which keys count, with its slash.
    """

    is_archive = True

    def __init__(self, file: File) -> None:
        self._file = file
        self.prefix = ""
        try:
            with file.open() as handle:
                self._members = read_table(handle, file.size)
        except BadZip as error:
            raise FormatError(
                f"this zip archive of {file.size} bytes has no valid table of "
                f"contents ({error}). The download was cut off, or its writer did not close it. "
                "Download or write it again.",
                file=file.path,
            ) from error
        self._folders: dict[str, set[str]] = {}
        for folder in {name.rpartition("/")[0] for name in self._members}:
            while folder:
                folder, _, name = folder.rpartition("/")
                self._folders.setdefault(folder, set()).add(name)

    def get(self, key: str) -> Blob | None:
        if (member := self._members.get(self.prefix + key)) is None:
            return None
        offset, sizes = member.offset, (member.size, member.packed_size)
        if not (0 <= offset < self._file.size and max(sizes) < 1 << 62):
            raise FormatError(f"{key!r}: {_DAMAGED_MEMBER}")
        return Blob(self._file, sizes[0], offset, sizes[1], member.method, member.checksum)

    def names(self, key: str) -> list[str]:
        start = f"{self.prefix}{key}/"
        inside = (name.removeprefix(start) for name in self._members if name.startswith(start))
        return list({name.partition("/")[0] for name in inside if name})

    def folders(self, key: str) -> list[str]:
        return sorted(self._folders.get((self.prefix + key).rstrip("/"), ()), key=natural_key)


ZarrStore = FolderStore | ZipStore
