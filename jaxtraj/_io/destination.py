"""A folder to write into, here or in a bucket, from any number of machines at once.

Buckets have no rename, link or lock. So all that is offered is what both have: a file appears
whole or not at all, and of those who create one name, only the first succeeds.
"""

import contextlib
import os
import posixpath
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO

from jaxtraj._io.atomic import AtomicFile, publish_file
from jaxtraj._io.disk import make_folder, remove_empty_folders, remove_file
from jaxtraj._io.faults import StorageError
from jaxtraj._io.files import File
from jaxtraj._io.locations import AccessLog, Location
from jaxtraj._io.remote.buckets import FsspecStore
from jaxtraj._io.remote.files import RemoteFile, concurrently
from jaxtraj._io.remote.remotes import RemoteLocation, Remotes
from jaxtraj._io.urls import is_url, local_path

_COMPARED_BYTES = 32 << 20


def locate(
    path: str | os.PathLike[str],
    storage_options: Mapping[str, Any] | None,
    argument: str,
    downloads: bool = False,
) -> Location:
    """A user's path or URL, as it is now. What is read is kept only if it `downloads`."""
    if not isinstance(storage_options, Mapping | None):
        raise TypeError("`storage_options` must be a mapping.")  # It may hold a secret.
    name = os.fspath(path).removeprefix("file://")
    if not is_url(name):
        return Location(local_path(name, argument))
    remotes = Remotes(storage_options or {}, {}, not downloads, None)
    location = remotes.locate(remotes.add(name), AccessLog(remotes=remotes))
    remotes.note_loaded(location)
    return location


def destination_at(folder: Location) -> "Destination":
    if not isinstance(folder, RemoteLocation):
        return Destination(folder.path)
    if not isinstance(store := folder.tree.store, FsspecStore):
        raise ValueError(
            f"Nothing can be written to {folder.path}. Give a local path or a bucket's, and upload "
            "the result with that server's own tools."
        )
    return Bucket(store, folder.key)


class Destination:
    """A local folder. Files go by their slash path in it. It pickles, and remembers nothing."""

    is_local = True

    def __init__(self, path: str) -> None:
        self.path = path

    def new_file(self, beside: str = "") -> AtomicFile:
        """To be filled, and then published. Whoever clears the folder `beside` finds its rest."""
        return AtomicFile(self._path(beside))

    def publish(self, file: AtomicFile, name: str, replace: bool = False) -> bool:
        """False if the name is taken, which leaves what is there."""
        file.close()
        self.make_folder(os.path.dirname(name))
        return publish_file(file.path, self._path(name), replace)

    @contextlib.contextmanager
    def writing(self, name: str, beside: str = "", replace: bool = False) -> Iterator[BinaryIO]:
        with self.new_file(beside) as file:
            yield file.stream
            self.publish(file, name, replace)

    def make_folder(self, name: str) -> None:
        if not os.path.isdir(self._path(name)):
            make_folder(self._path(name))

    def version_of(self, name: str) -> str | None:
        """What a bucket calls the file's present version."""
        return None

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def read(self, name: str) -> bytes | None:
        file = self._find(name)
        return None if file is None else bytes(file.read(0, file.size))

    def has_copy(self, file: AtomicFile, name: str) -> bool:
        """Whether what took the name, when `file` was to be published, has the same bytes."""
        own, other = Location(file.path).file(), self._find(name)
        if other is None or other.size != own.size:
            return False
        spans = (
            (start, min(_COMPARED_BYTES, own.size - start))
            for start in range(0, own.size, _COMPARED_BYTES)
        )
        return all(own.read(*span) == other.read(*span) for span in spans)

    def names(self, folder: str = "") -> list[str]:
        """Of all that is under a folder, at any depth, but for the folders themselves."""
        names = []
        for name in Location(self._path(folder)).names():
            own = f"{folder}/{name}".lstrip("/")
            # A location of its own, since a folder that another writer has cleared is no fault.
            child = Location(self._path(own))
            is_folder = child.link_target() is None and child.is_folder()
            names += self.names(own) if is_folder else [own]
        return names

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            remove_file(self._path(name))
        for top in {name.partition("/")[0] for name in names if "/" in name}:
            remove_empty_folders(self._path(top))

    def files(self, names: Sequence[str]) -> list[File]:
        """Those of them that there are, to be read where they lie."""
        return list(filter(None, map(self._find, names)))

    def _find(self, name: str) -> File | None:
        return Location(self._path(name)).find()

    def _path(self, name: str) -> str:
        return os.path.join(self.path, *filter(None, name.split("/")))


class Bucket(Destination):
    """Each file is made in the system's temporary folder, and uploaded. Its pickle has the keys."""

    is_local = False

    def __init__(self, store: FsspecStore, prefix: str) -> None:
        super().__init__(store.url_of(prefix))
        self._store, self._prefix = store, prefix

    def new_file(self, beside: str = "") -> AtomicFile:
        return AtomicFile(tempfile.gettempdir(), "jaxtraj.", 0o600)

    def publish(self, file: AtomicFile, name: str, replace: bool = False) -> bool:
        file.stream.close()
        store, key = self._store, self._path(name)
        try:
            return store.ask(key, lambda: store.put(key, file.path, replace))
        except StorageError as error:
            error.args = (str(error).replace("be read", "be written"),)
            raise

    def make_folder(self, name: str) -> None:
        pass

    def version_of(self, name: str) -> str | None:
        file = self._find(name)
        return None if file is None else file.stored.version

    def names(self, folder: str = "") -> list[str]:
        store, key = self._store, self._path(folder)
        found = store.ask(key, lambda: store.walk(key))
        names = (file.name[len(self._prefix) :].lstrip("/") for file in found)
        return [name for name in names if name and not name.endswith("/")]  # A folder's marker.

    def remove(self, names: Sequence[str]) -> None:
        store, keys = self._store, list(map(self._path, names))
        concurrently(lambda key: store.ask(key, lambda: store.remove(key)), keys)

    def under(self, folder: str) -> "Bucket":
        return Bucket(self._store, self._path(folder))

    def copy_from(self, source: "Bucket", names: Sequence[str]) -> None:
        """Within one store."""

        def copy(name: str) -> None:
            store, key = self._store, self._path(name)
            store.ask(key, lambda: store.copy(source._path(name), key))

        concurrently(copy, names)

    def files(self, names: Sequence[str]) -> list[File]:
        store = self._store
        key = self._path(posixpath.commonpath(list(map(posixpath.dirname, names))))
        found = {file.name: file for file in store.ask(key, lambda: store.walk(key))}
        return [RemoteFile(store, found[k], None) for k in map(self._path, names) if k in found]

    def _find(self, name: str) -> RemoteFile | None:
        store, key = self._store, self._path(name)
        stored = store.ask(key, lambda: store.find(key))
        return None if stored is None else RemoteFile(store, stored, None)

    def _path(self, name: str) -> str:
        return f"{self._prefix}/{name}".strip("/")
