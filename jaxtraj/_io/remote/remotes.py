"""The stores that one load reads from."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from jaxtraj._io.journal import Journal
from jaxtraj._io.locations import Location
from jaxtraj._io.remote.buckets import S3, CloudStorage, FsspecStore
from jaxtraj._io.remote.hub import HubStore, split_hub_url
from jaxtraj._io.remote.locations import RemoteLocation
from jaxtraj._io.remote.store import Store
from jaxtraj._io.remote.tree import Tree
from jaxtraj._io.remote.web import WebStore
from jaxtraj._io.urls import is_plain_name, is_url

_BUCKETS = {"gs": CloudStorage, "gcs": CloudStorage, "s3": S3, "s3a": S3}


class Remotes:
    """Each store is opened once, so that all steps of the load see the same versions."""

    def __init__(self, options: Mapping[str, Any], default_tags: Mapping[str, str]) -> None:
        """`default_tags` are for `HubStore.resolve`."""
        self._options, self._default_tags = options, default_tags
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
        if (name := name.strip("/")) and not is_plain_name(name):
            raise ValueError(f"{store.url_of(name)} has an empty part, `.` or `..`. Spell it out.")
        return store.url_of(name)

    def locate(self, path: str, journal: Journal) -> Location:
        """For a local path, or one at or under a store that was added."""
        roots = [root for root in self._stores if f"{path}/".startswith(f"{root}/")]
        if not roots:
            assert not is_url(path), path
            return Location(path, journal)
        root = max(roots, key=len)
        if root not in self._trees:
            self._trees[root] = self._open(self._stores[root])
        return RemoteLocation(self._trees[root], path[len(root) + 1 :], journal)

    def _open(self, store: Store) -> Tree:
        if isinstance(store, HubStore) and not store.commit:
            store.pin(*store.ask("", lambda: store.resolve(self._default_tags)))
        return Tree(store)
