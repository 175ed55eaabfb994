"""What the locations of one load have seen of the storage."""

import array
import os
import stat
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from jaxtraj._io.files import File

if TYPE_CHECKING:
    from jaxtraj._io.locations import Location
    from jaxtraj._io.remote.remotes import Remotes


class Journal:
    """Always notes folders, to tell an outage from a missing file. For an index, it notes all.

    Attributes:
        folders: Those that were seen to exist, each with a path that was seen in it, or "".
        records: Whether it also fills `answers` and `files`.
        answers: By the name of a method of `Location` and a path, what that said.
        files: By path. Each notes the ranges that are read of it.
    """

    def __init__(
        self, records: bool = False, hidden: str | None = None, remotes: "Remotes | None" = None
    ) -> None:
        """`hidden` is a file that no listing shows: the index itself."""
        self.folders: dict[str, str] = {}
        self.records = records
        self.answers: dict[tuple[str, str], Any] = {}
        self.files: dict[str, File] = {}
        self._hidden = hidden and os.path.split(os.path.realpath(hidden))
        self.remotes = remotes

    def locate(self, path: str) -> "Location":
        """The location of a local path, or of a URL that the load was given or has come to."""
        from jaxtraj._io.locations import Location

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
            (file := File(path, status)).reads = array.array("q")
            self.files.setdefault(path, file)
        return self.files[path]

    def visible(self, folder: str, names: Iterable[str]) -> list[str]:
        names = list(names)
        if (
            self._hidden
            and self._hidden[1] in names
            and os.path.realpath(folder) == self._hidden[0]
        ):
            names.remove(self._hidden[1])
        return names
