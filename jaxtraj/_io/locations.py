"""Paths into a dataset: what is there, and what a folder holds."""

import fnmatch
import glob
import os
import stat
from collections.abc import Callable
from typing import TypeVar

from jaxtraj._base.errors import FormatError
from jaxtraj._base.paths import natural_key
from jaxtraj._io.faults import ABSENT, retrying
from jaxtraj._io.files import File
from jaxtraj._io.journal import Journal

_Result = TypeVar("_Result")


class MissingFile(FormatError):
    """A file of the dataset is not there, as after a partial download."""


class Location:
    """An absolute path, at which there may be a file, a folder or nothing.

    "Nothing" is an answer about the dataset, and may get an episode skipped. A mount that is away
    gives the same answer. So locations that derive from one another remember the folders that
    they have seen, and a miss under one that has vanished is a fault of the storage.

    Example:
        folder = Location("data")
        file = (folder / "meta/info.json").file()
    """

    __slots__ = ("_journal", "path")

    def __init__(self, path: str | os.PathLike[str], journal: Journal | None = None) -> None:
        self.path = os.path.abspath(path)
        self._journal = journal or Journal()

    def _at(self, path: str) -> "Location":
        """For a path that is absolute already."""
        other = object.__new__(Location)
        other.path, other._journal = path, self._journal
        return other

    def __truediv__(self, relative: str) -> "Location":
        """`relative` is a name, or names joined by slashes."""
        return self._at(os.path.join(self.path, relative.replace("/", os.sep)))

    def __repr__(self) -> str:
        return f"Location({self.path!r})"

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def parent(self) -> "Location":
        return self._at(os.path.dirname(self.path))

    def resolved(self) -> "Location":
        """With every symbolic link followed."""
        return self._at(os.path.realpath(self.path))

    def link_target(self) -> str | None:
        """Where a symbolic link points, even at nothing; `None` for anything else."""
        return os.readlink(self.path) if os.path.islink(self.path) else None

    def exists(self) -> bool:
        return self._status() is not None

    def is_folder(self) -> bool:
        return (status := self._status()) is not None and stat.S_ISDIR(status.st_mode)

    def is_readable(self) -> bool:
        """Whether there is a file or a folder here, and its permissions let the process read it."""
        if (status := self._status()) is None:
            return False
        is_folder = stat.S_ISDIR(status.st_mode)
        if not (is_folder or stat.S_ISREG(status.st_mode)):
            return False
        needed = os.R_OK | os.X_OK if is_folder else os.R_OK
        # `access` gives no reason, so a fault must not pass for a refusal.
        return os.access(self.path, needed) or (self.exists() and os.access(self.path, needed))

    def is_open_as(self, descriptor: int) -> bool:
        """Whether a library's open file is the one that is here."""
        status = self._status()
        return status is not None and os.path.samestat(status, os.fstat(descriptor))

    def find(self) -> File | None:
        """The file as it is now; `None` if there is none, or something else."""
        status = self._status()
        is_file = status is not None and stat.S_ISREG(status.st_mode)
        return self._journal.file(self.path, status) if status and is_file else None

    def file(self) -> File:
        """The file as it is now. Raises `MissingFile`."""
        if (file := self.find()) is None:
            raise MissingFile("this file of the dataset is missing. Download it.", file=self.path)
        return file

    def names(self) -> list[str]:
        """What a folder holds, in natural order; nothing if there is no folder."""
        self._journal.listed(self.path, names := self._look(lambda: os.listdir(self.path)) or [])
        return sorted(self._journal.visible(self.path, names), key=natural_key)

    def folder_names(self) -> list[str]:
        """Those of `names` that are folders."""

        def folders() -> list[str]:
            with os.scandir(self.path) as members:
                is_folder = {member.name: member.is_dir() for member in members}
            self._journal.listed(self.path, list(is_folder))
            return [name for name in is_folder if is_folder[name]]

        return sorted(self._look(folders) or (), key=natural_key)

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
            found[os.path.normpath(self.path)] = self._at(os.path.normpath(self.path))
            return
        part, rest = parts[0], parts[1:]
        if not glob.has_magic(part):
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
                if child.is_folder():
                    child._match(parts, found, (*above, real))
                elif not rest:
                    child._match(rest, found, above)
        else:
            for name in fnmatch.filter(names, part):
                (self / name)._match(rest, found, above)

    def _status(self) -> os.stat_result | None:
        self._journal.saw(self.path, found := self._look(self._stat))
        return found

    def _stat(self) -> os.stat_result | None:
        try:
            return os.stat(self.path)
        except (PermissionError, ValueError):  # Under a closed folder, or not a valid path.
            return None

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
        """Raises if the nearest folder that was there is gone."""
        path = self.path
        while path not in self._journal.folders:
            if path == (path := os.path.dirname(path)):
                return
        os.stat(path)
