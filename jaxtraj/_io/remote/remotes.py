"""The stores that one load reads from."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from jaxtraj._io.files import ReadLog
from jaxtraj._io.locations import Journal, Location
from jaxtraj._io.remote.answers import Answers
from jaxtraj._io.remote.archives import Archive, Member
from jaxtraj._io.remote.buckets import S3, CloudStorage, FsspecStore
from jaxtraj._io.remote.download import KeptFile, download
from jaxtraj._io.remote.files import RemoteFile
from jaxtraj._io.remote.hub import HubStore, split_hub_url
from jaxtraj._io.remote.locations import RemoteLocation
from jaxtraj._io.remote.store import Store
from jaxtraj._io.remote.tree import Tree
from jaxtraj._io.remote.web import WebStore
from jaxtraj._io.urls import is_plain_name, is_url

_BUCKETS = {"gs": CloudStorage, "gcs": CloudStorage, "s3": S3, "s3a": S3}
_INSIDE_ZIP = re.compile(r"\.zip(?=[/\\].)", re.IGNORECASE)


class CannotStream(ValueError):
    """`stream=True` was given for remote data that has to be downloaded."""

    def __str__(self) -> str:
        return f"{self.args[0]}, which cannot be streamed. Leave out stream=True to download it."


class Remotes:
    """Each store is opened once, so that all steps of the load see the same versions."""

    def __init__(
        self,
        options: Mapping[str, Any],
        default_tags: Mapping[str, str],
        streams: bool,
        progress: bool | None,
    ) -> None:
        """`default_tags` are for `HubStore.resolve`. Unless it `streams`, what is read is kept."""
        self._streams, self._progress = streams, progress
        self._options, self._default_tags = options, default_tags
        self.read_log = ReadLog()
        self._stores: dict[str, Store] = {}
        self._trees: dict[str, Tree] = {}

    def add(self, url: str) -> str:
        """Takes note of a URL that a user gave. Returns it as it may be shown and stored."""
        scheme, _, rest = url.partition("://")
        if (scheme := scheme.lower()) == "hf":
            root, name = split_hub_url(f"hf://{rest}")
            store = self._stores.get(root) or HubStore(root, self._options)
        elif scheme in ("http", "https"):
            root = f"{scheme}://{urlsplit(url).netloc.rpartition('@')[2]}"
            store = self._stores.get(root) or WebStore(root, self._options)
            name = store.add(url)  # type: ignore[attr-defined]
        else:
            netloc, _, name = rest.partition("/")
            root = f"{scheme}://{netloc.rpartition('@')[2]}"
            kind = _BUCKETS.get(scheme, FsspecStore)
            store = self._stores.get(root) or kind(root, self._options, netloc)
        self._stores[root] = store
        store.is_streamed = self._streams
        if (name := name.strip("/")) and not is_plain_name(name):
            raise ValueError(f"{store.url_of(name)} has an empty part, `.` or `..`. Spell it out.")
        return store.url_of(name)

    def locate(self, path: str, journal: Journal) -> Location:
        """For a local path, or one at or under a store that was added. It may lead into a zip."""
        for inside in _INSIDE_ZIP.finditer(path):
            if (outer := self._locate(path[: inside.end()], Journal())).kind() == "file":
                self.open_archive(outer)
        return self._locate(path, journal)

    def open_archive(self, location: Location) -> None:
        """From now on, the path of this zip stands for a folder."""
        file = location.file()
        if file.is_remote and self._streams:
            raise CannotStream(f"{location.path} is a zip")
        self.note_loaded(location)
        download([file], self._progress)
        self._stores[location.path] = archive = Archive(file)
        archive.note_loaded("")
        self._trees[location.path] = Tree(
            archive, lambda _, __, request: request(), Member, self.read_log
        )

    def copies_files(self) -> bool:
        """Whether any path is one whose files are copied to the disk."""
        return any(not self._streams or isinstance(s, Archive) for s in self._stores.values())

    def info(self) -> dict[str, Any]:
        """The hub's revision and commit; for several repositories, each by its URL."""
        hubs = [store for store in self._stores.values() if isinstance(store, HubStore)]
        return {
            key: getattr(hubs[0], key) if len(hubs) == 1 else {h.url: getattr(h, key) for h in hubs}
            for key in ("revision", "commit")
            if hubs
        }

    def note_loaded(self, location: Location) -> None:
        """Lets `jaxtraj cache` say which dataset the files that are copied belong to."""
        if isinstance(location, RemoteLocation) and not self._streams:
            location.tree.store.note_loaded(location.key)

    def _locate(self, path: str, journal: Journal) -> Location:
        if not self._stores:
            return Location(path, journal)
        own = path if is_url(path) else os.path.abspath(path)
        slashed = f"{own.replace(os.sep, '/')}/"
        roots = [r for r in self._stores if slashed.startswith(f"{r.replace(os.sep, '/')}/")]
        if not roots:
            return Location(path, journal)
        root = max(roots, key=len)
        if root not in self._trees:
            self._trees[root] = self._open(self._stores[root])
        return RemoteLocation(self._trees[root], slashed[len(root) :].strip("/"), journal)

    def _open(self, store: Store) -> Tree:
        answers = Answers(store, works_offline=not self._streams)
        if isinstance(store, HubStore) and not store.is_pinned:
            tags = self._default_tags
            store.pin(*answers.get(["revision", tags], "", lambda: store.resolve(tags)))
        return Tree(store, answers.get, RemoteFile if self._streams else KeptFile, self.read_log)
