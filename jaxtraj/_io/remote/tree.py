"""What one load has learnt of a store's files. Each is looked up once, which pins its version."""

import posixpath
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxtraj._io.files import ReadLog
from jaxtraj._io.remote.files import RemoteFile
from jaxtraj._io.remote.store import Store, Stored
from jaxtraj._io.urls import is_plain_name

# Gives the result of a request, from the question and the name that it is about.
Ask = Callable[[str, str, Callable[[], Any]], Any]


class Tree:
    """A folder is listed when it is first asked about, with all that is under it.

    Where the store cannot list, a folder holds the files that have been found in it by name.
    """

    def __init__(self, store: Store, ask: Ask, make_file: type[RemoteFile], log: ReadLog) -> None:
        self._log = log
        self.store, self._ask, self._make_file = store, ask, make_file
        self._stored: dict[str, Stored | None] = {}
        self._files: dict[str, RemoteFile] = {}
        self._members: dict[str, dict[str, bool]] = {}
        self._walked: set[str] = set()

    def kind(self, name: str) -> str:
        if name not in self._members and self._find(name) is None:
            self._walk(name)
        return "folder" if name in self._members else "file" if self._find(name) else "absent"

    def file(self, name: str) -> RemoteFile | None:
        if name not in self._files and name not in self._members and (stored := self._find(name)):
            self._files.setdefault(name, self._make_file(self.store, stored, self._log))
        return self._files.get(name)

    def members(self, folder: str) -> dict[str, bool]:
        """Each name in a folder, and whether it is a folder."""
        self._walk(folder)
        return dict(self._members.get(folder, {}))

    def _find(self, name: str) -> Stored | None:
        if name not in self._stored and is_plain_name(name) and not self._is_walked(name):
            found = self._ask("find", name, lambda: self.store.find(name))
            self._add([found] if found else [])
            self._stored.setdefault(name, None)
        return self._stored.get(name)

    def _walk(self, folder: str) -> None:
        if self.store.can_list and is_plain_name(folder or "top") and not self._is_walked(folder):
            self._add(self._ask("walk", folder, lambda: self.store.walk(folder)))
            self._walked.add(folder)

    def _is_walked(self, name: str) -> bool:
        while name and name not in self._walked:
            name = posixpath.dirname(name)
        return name in self._walked

    def _add(self, files: Iterable[Sequence[Any]]) -> None:
        # A name that would lead elsewhere on a disk, or that only marks a folder, is no file.
        for file in (Stored(*fields) for fields in files if is_plain_name(fields[0])):
            self._stored[file.name] = self._stored.get(file.name) or file
            folder, _, name = file.name.rpartition("/")
            self._members.setdefault(folder, {}).setdefault(name, False)
            while folder:
                folder, _, name = folder.rpartition("/")
                if (members := self._members.setdefault(folder, {})).get(name):
                    break
                members[name] = True
