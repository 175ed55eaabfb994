"""Paths into a store, which answer as local ones do."""

import posixpath
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from jaxtraj._base.errors import FormatError
from jaxtraj._base.paths import natural_key
from jaxtraj._io.files import File
from jaxtraj._io.locations import Journal, Location
from jaxtraj._io.remote.files import concurrently
from jaxtraj._io.remote.tree import Tree
from jaxtraj._io.urls import is_plain_name


class RemoteLocation(Location):
    """Its `path` is a URL, without a password or a query. There are no links, and no way up.

    Attributes:
        key: Its slash path in the store.
    """

    __slots__ = ("key", "tree")
    is_remote = True

    def __init__(self, tree: Tree, key: str, journal: Journal) -> None:
        self.tree, self.key, self._journal = tree, key, journal
        self.path = tree.store.url_of(key)

    @property
    def can_list(self) -> bool:
        return self.tree.store.can_list

    def at(self, path: str) -> Location:
        return self.locate(path)

    def __truediv__(self, relative: str) -> Location:
        rest = "/".join(part for part in relative.split("/") if part not in ("", "."))
        if relative.startswith("/") or (rest and not is_plain_name(rest)):
            raise FormatError(
                f"the path {relative!r} leads outside the dataset, which is not followed for a "
                "remote dataset or an archive. If you trust it, load a local copy.",
                file=self.path,
            )
        return RemoteLocation(self.tree, self._key_of(rest), self._journal)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        return RemoteLocation(self.tree, posixpath.dirname(self.key), self._journal)

    def normalised(self) -> Location:
        return self

    def resolved(self) -> Location:
        return self._journal.told("resolved", self.path, self)

    def link_target(self) -> None:
        return None

    def kind(self) -> str:
        return self._journal.told("kind", self.path, self.tree.kind(self.key))

    def exists(self) -> bool:
        return self.kind() != "absent"

    def is_readable(self) -> bool:
        return self._journal.told("is_readable", self.path, self.exists())

    def is_open_as(self, descriptor: int) -> bool:
        return False

    def find(self) -> File | None:
        file = self.tree.file(self.key)
        if self._journal.records and self.kind() == "file" and file is not None:
            self._journal.files[self.path] = file
        return file

    def look_up(self, names: Iterable[str]) -> None:
        if not self.can_list:
            concurrently(
                lambda name: self.tree.file(self._key_of(name)),
                [*filter(is_plain_name, names)],
            )

    def _key_of(self, name: str) -> str:
        return f"{self.key}/{name}".strip("/")

    def _list(self, ask: Callable[[Any], bool]) -> dict[str, bool]:
        members = self.tree.members(self.key)
        names = sorted(members, key=natural_key)
        if self.can_list:
            self._journal.told("names", self.path, names)
        return {name: members[name] for name in names}

    def _status(self) -> NoReturn:
        raise AssertionError("A remote location has no place on the disk.")
