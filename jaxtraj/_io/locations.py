"""Paths into a dataset: what is there, and what a folder holds."""

import contextlib
import errno
import fnmatch
import glob
import os
import stat
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

from jaxtraj._base.errors import FormatError
from jaxtraj._base.paths import natural_key
from jaxtraj._io.faults import ABSENT, AccessError, retrying
from jaxtraj._io.files import File, ReadLog
from jaxtraj._io.urls import real_path

_Result = TypeVar("_Result")

# What macOS adds to a zip, with a copy of the archive's own folders.
MACOS_FOLDER = "__MACOSX"
_CLUTTER = (MACOS_FOLDER, "__pycache__", "lost+found", "System Volume Information", "$RECYCLE.BIN")


def is_clutter(name: str) -> bool:
    """Whether a file or folder is hidden or the system's, and so holds no dataset."""
    return name.startswith(".") or name in _CLUTTER


def is_clutter_in_dataset(name: str) -> bool:
    """Only what copying leaves behind, since any other name may be that of a user's array."""
    return name.startswith((".", MACOS_FOLDER))


class MissingFile(FormatError):
    """A file of the dataset is not there, as after a partial download."""


class Stores(Protocol):
    """What a load's paths may lead into, other than the local disk. `Remotes` implements it."""

    read_log: ReadLog

    def locate(self, path: str, access_log: "AccessLog") -> "Location": ...

    def open_archive(self, location: "Location") -> None: ...

    def note_loaded(self, location: "Location") -> None: ...


class AccessLog:
    """What the locations of one load have seen of the storage.

    It always notes folders, to tell an outage from a missing file. For an index, it notes all.

    Attributes:
        folders: Those that were seen to exist, each with a path that was seen in it, or "".
        reads: If it records, what is read of `files`.
        answers: By the name of a method of `Location` and a path, what that said.
        files: By path.
    """

    def __init__(
        self, records: bool = False, hidden: str | None = None, remotes: Stores | None = None
    ) -> None:
        """`hidden` is a file that no listing shows: the index itself."""
        self.folders: dict[str, str] = {}
        self.reads = (remotes.read_log if remotes else ReadLog()) if records else None
        if self.reads:
            self.reads.start()
        self.answers: dict[tuple[str, str], Any] = {}
        self.files: dict[str, File] = {}
        self._hidden = hidden and os.path.split(real_path(hidden))
        self.remotes = remotes

    @property
    def records(self) -> bool:
        """Whether it also fills `answers` and `files`."""
        return self.reads is not None and self.reads.is_recording

    def locate(self, path: str) -> "Location":
        """The location of a local path, or of a URL that the load was given or has come to."""
        return self.remotes.locate(path, self) if self.remotes else Location(path, self)

    def saw(self, path: str, status: os.stat_result | None) -> None:
        if status is not None:
            folder, _, name = path.rpartition(os.sep)
            if name not in ("", ".", ".."):  # An empty folder has these too.
                self.folders[folder or os.sep] = path
            if stat.S_ISDIR(status.st_mode):
                self.folders.setdefault(path, "")

    def told(self, question: str, path: str, answer: Any) -> Any:
        """Returns the answer."""
        if self.records:
            self.answers[question, path] = answer
        return answer

    def file(self, path: str, status: os.stat_result) -> File:
        if not self.records:
            return File(path, status)
        if path not in self.files:
            self.files.setdefault(path, File(path, status, self.reads))
        return self.files[path]

    def visible(self, folder: str, names: Iterable[str]) -> list[str]:
        names = list(names)
        if self._hidden and self._hidden[1] in names and real_path(folder) == self._hidden[0]:
            names.remove(self._hidden[1])
        return names


class Location:
    """An absolute path, at which there may be a file, a folder or nothing.

    "Nothing" is an answer about the dataset, and may get an episode skipped. A mount that is away
    gives the same answer. So locations that derive from one another remember the folders that
    they have seen, and a miss under one that has vanished is a fault of the storage.

    Examples:
        folder = Location("data")
        file = (folder / "meta/info.json").file()
    """

    __slots__ = ("_access_log", "path")
    is_remote = False

    def __init__(self, path: str | os.PathLike[str], access_log: AccessLog | None = None) -> None:
        self.path = os.path.abspath(path)
        self._access_log = access_log or AccessLog()

    def at(self, path: str) -> "Location":
        """Another location of the same load, for a path that is absolute already."""
        other = object.__new__(Location)
        other.path, other._access_log = path, self._access_log
        return other

    def locate(self, path: str) -> "Location":
        """The same, for a path that may be a URL."""
        return self._access_log.locate(path)

    def __truediv__(self, relative: str) -> "Location":
        """`relative` is a name, or names joined by slashes."""
        return self.at(os.path.join(self.path, relative.replace("/", os.sep)))

    def __repr__(self) -> str:
        return f"Location({self.path!r})"

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def parent(self) -> "Location":
        return self.at(os.path.dirname(self.path))

    @property
    def can_list(self) -> bool:
        """False on a web server, where `names` has only what has been found by name."""
        return True

    def look_up(self, names: Iterable[str]) -> None:
        """Says which files under this folder will be asked for, where each may cost a request."""

    def require_open(self) -> None:
        """Raises if nothing was found here or under it, and that may be for lack of access."""

    def normalised(self) -> "Location":
        return self.at(os.path.normpath(self.path))

    def resolved(self) -> "Location":
        """With every symbolic link followed."""
        with contextlib.suppress(AccessError):  # A link into a closed folder still leads there.
            self._status()  # `realpath` would take a fault for the end of the links.
        return self._access_log.told("resolved", self.path, self.at(os.path.realpath(self.path)))

    def link_target(self) -> str | None:
        """Where a symbolic link points, even at nothing; `None` for anything else."""
        return os.readlink(self.path) if os.path.islink(self.path) else None

    def kind(self) -> str:
        """`"file"`, `"folder"`, `"absent"`, or `"other"` for a pipe or a device."""
        return _kind(self._status())

    def exists(self) -> bool:
        return self._status() is not None

    def is_folder(self) -> bool:
        return self.kind() == "folder"

    def is_readable(self) -> bool:
        """Whether there is a file or a folder here, and its permissions let the process read it."""
        try:
            needed = {"file": os.R_OK, "folder": os.R_OK | os.X_OK}.get(self.kind())
        except AccessError:  # A link into a closed folder.
            needed = None
        # `access` gives no reason, so a fault must not pass for a refusal.
        is_readable = needed is not None and (
            os.access(self.path, needed) or (self.exists() and os.access(self.path, needed))
        )
        return self._access_log.told("is_readable", self.path, is_readable)

    def pass_over(self) -> None:
        """Says that this file is no part of the dataset, so that an index lets it change."""
        self._access_log.files.pop(self.path, None)

    def is_open_as(self, descriptor: int) -> bool:
        """Whether a library's open file is the one that is here."""
        status = self._status()
        return status is not None and os.path.samestat(status, os.fstat(descriptor))

    def find(self) -> File | None:
        """The file as it is now; `None` if there is none, or something else."""
        status = self._status()
        is_file = status is not None and stat.S_ISREG(status.st_mode)
        return self._access_log.file(self.path, status) if status and is_file else None

    def file(self) -> File:
        """The file as it is now. Raises `MissingFile`."""
        if (file := self.find()) is None:
            raise MissingFile("this file of the dataset is missing. Download it.", file=self.path)
        return file

    def names(self) -> list[str]:
        """What a folder holds, in natural order; nothing if there is no folder."""
        return list(self._list(lambda entry: False))

    def folder_names(self) -> list[str]:
        """Those of `names` that are folders."""
        return [name for name, is_folder in self._list(os.DirEntry.is_dir).items() if is_folder]

    def _list(self, ask: Callable[[Any], bool]) -> dict[str, bool]:
        def members() -> dict[str, bool]:
            with os.scandir(self.path) as entries:
                found = {entry.name: ask(entry) for entry in entries}
            if not found:
                self._require_seen_folder()
            return found

        if found := self._look(members) or {}:
            self._access_log.folders[self.path] = os.path.join(self.path, next(iter(found)))
        names = sorted(self._access_log.visible(self.path, found), key=natural_key)
        return {name: found[name] for name in self._access_log.told("names", self.path, names)}

    def glob(self, pattern: str) -> list["Location"]:
        """What matches under this folder, in natural order. `**` is any number of folders.

        Wildcards do not match names that begin with a dot. Unlike the standard library's glob, this
        does not take a folder that fails to list for an empty one.
        """
        found: dict[str, Location] = {}
        self._match([part for part in pattern.split("/") if part], found, ())
        order = sorted(found, key=lambda path: [natural_key(part) for part in path.split(os.sep)])
        return [found[path] for path in order]

    def _match(
        self, parts: list[str], found: dict[str, "Location"], above: tuple[str, ...]
    ) -> None:
        if not parts:
            own = self.normalised()
            found[own.path] = own
            return
        part, rest = parts[0], parts[1:]
        if not glob.has_magic(part):
            with contextlib.suppress(AccessError):  # A closed folder has no matches.
                if (child := self / part).exists() or child.link_target():
                    child._match(rest, found, above)
            return
        if not self.is_readable() or (real := self.resolved().path) in above:  # Links may loop.
            return
        names = [name for name in self.names() if part[0] == "." or name[0] != "."]
        if part == "**":
            self._match(rest, found, above)
            for name in names:
                child = self / name
                if child.is_readable() and child.is_folder():
                    child._match(parts, found, (*above, real))
                elif not rest:
                    child._match(rest, found, above)
        else:
            for name in fnmatch.filter(names, part):
                (self / name)._match(rest, found, above)

    def _status(self) -> os.stat_result | None:
        status = None if "\0" in self.path else self._look(lambda: os.stat(self.path))
        self._access_log.saw(self.path, status)
        if self._access_log.records:
            self._access_log.told("kind", self.path, _kind(status))
        return status

    def _look(self, look: Callable[[], _Result]) -> _Result | None:
        """The result of `look`, or `None` if the path really is absent."""

        def attempt() -> _Result | None:
            # Twice, since the folder may have come back between the miss and the question.
            for _ in range(2):
                try:
                    return look()
                except OSError as error:
                    if error.errno not in ABSENT:
                        raise
                self._require_seen_folder()
            return None

        return retrying(self.path, attempt)

    def _require_seen_folder(self) -> None:
        """Raises if the nearest folder that was there is gone, or is now a bare mount point."""
        path = self.path
        while path not in self._access_log.folders:
            if path == (path := os.path.dirname(path)):
                return
        os.stat(path)
        # Listing a large folder costs as much as a hundred looks at one member.
        if (member := self._access_log.folders[path]) and not os.path.lexists(member):
            with contextlib.suppress(PermissionError), os.scandir(path) as entries:
                if next(entries, None) is None:
                    raise FileNotFoundError(errno.ENOENT, "the folder is empty", path)


def _kind(status: os.stat_result | None) -> str:
    if status is None:
        return "absent"
    return {stat.S_IFREG: "file", stat.S_IFDIR: "folder"}.get(stat.S_IFMT(status.st_mode), "other")
