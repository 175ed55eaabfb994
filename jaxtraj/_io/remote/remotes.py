"""What one load knows of the stores that it reads from.

`Remotes` opens each store once. A `RemoteTree` looks each of its files up once, which pins the
version, through answers that are kept on the disk for loading offline. A `RemoteLocation` is a
path into such a tree, and answers as a local one does.
"""

import contextlib
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn
from urllib.parse import urlsplit

from jaxtraj._base.digest import digest
from jaxtraj._base.errors import FormatError, warn
from jaxtraj._base.paths import natural_key
from jaxtraj._io.atomic import written_atomically
from jaxtraj._io.disk import make_private_folder, read_own_json
from jaxtraj._io.faults import Unreachable
from jaxtraj._io.files import File, ReadLog
from jaxtraj._io.locations import AccessLog, Location
from jaxtraj._io.remote.archives import Archive, ArchivedFile
from jaxtraj._io.remote.buckets import S3, CloudStorage, FsspecStore
from jaxtraj._io.remote.download import CachedRemoteFile, download
from jaxtraj._io.remote.files import RemoteFile, concurrently
from jaxtraj._io.remote.hub import MASKED_HASH, HubStore, split_hub_url
from jaxtraj._io.remote.store import Store, Stored
from jaxtraj._io.remote.web import WebStore
from jaxtraj._io.urls import is_plain_name, is_url

_VERSION = 1
# Gives the result of a request, from the question and the name that it is about.
Ask = Callable[[str, str, Callable[[], Any]], Any]
_BUCKETS = {"gs": CloudStorage, "gcs": CloudStorage, "s3": S3, "s3a": S3}
_INSIDE_ZIP = re.compile(r"\.zip(?=[/\\].)", re.IGNORECASE)


class CachedAnswers:
    """For one load. An answer about a commit is asked for once; any other, whenever there is a way.

    A load goes offline only at its first question, so it never mixes old answers with new.
    """

    def __init__(self, store: Store, works_offline: bool) -> None:
        self._store, self._works_offline = store, works_offline
        self._is_online = False
        self._outage: Unreachable | None = None

    def get(self, question: Any, name: str, request: Callable[[], Any]) -> Any:
        """The JSON-like result of a request about a name. Raises `Unreachable`."""
        store, holds = self._store, self._store.is_pinned
        if not (holds or self._works_offline):
            return store.ask(name, request)
        path = self._path(question, name)
        own = _read_answer(path)
        kept = own or self._from_a_listing(question, name)
        if "answer" in kept and (holds or self._outage):
            return kept["answer"]
        if self._outage and (recalled := store.recall(question, name)):
            return recalled["answer"]
        if self._outage and not holds:
            raise self._outage
        kept = {} if self._is_online else kept or store.recall(question, name)
        try:
            answer = store.ask(name, request, is_patient="answer" not in kept)
        except Unreachable as outage:
            if "answer" not in kept:
                raise
            if outage.errno:  # Without one, the user has asked to stay offline.
                warn(f"{store.url_of(name)} cannot be reached. Going by what was downloaded.")
            self._outage = outage
            return kept["answer"]
        self._is_online = True
        if own and name in store.refused:  # An address that has expired must not undo a download.
            return answer
        if own != (content := json.loads(json.dumps({"answer": answer}))):
            with contextlib.suppress(OSError):  # A download will say what is wrong with the folder.
                make_private_folder(store.cache)
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with written_atomically(path) as stream:
                    stream.write(json.dumps(content).encode())
        return answer

    def _from_a_listing(self, question: Any, name: str) -> dict[str, Any]:
        """A folder that was listed answers for all that is under it."""
        folder = name
        while question in ("find", "walk") and self._store.can_list:
            if (files := _read_answer(self._path("walk", folder)).get("answer")) is not None:
                if question == "find":
                    return {"answer": next((file for file in files if file[0] == name), None)}
                return {"answer": [file for file in files if file[0].startswith(f"{name}/")]}
            if not folder:
                break
            folder = posixpath.dirname(folder)
        return {}

    def _path(self, question: Any, name: str) -> str:
        key = digest(_VERSION, self._store.identity(name), question, name)
        return os.path.join(self._store.folder(name), "answers", key[:2], f"{key}.json")


def _read_answer(path: str) -> dict[str, Any]:
    """Not one that the hub gave to a caller without access, which 0.2 kept."""
    kept = read_own_json(path)
    return {} if MASKED_HASH in str(kept) else kept


class RemoteTree:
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


class RemoteLocation(Location):
    """Its `path` is a URL, without a password or a query. There are no links, and no way up.

    Attributes:
        key: Its slash path in the store.
    """

    __slots__ = ("key", "tree")
    is_remote = True

    def __init__(self, tree: RemoteTree, key: str, access_log: AccessLog) -> None:
        self.tree, self.key, self._access_log = tree, key, access_log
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
        return RemoteLocation(self.tree, self._key_of(rest), self._access_log)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        return RemoteLocation(self.tree, posixpath.dirname(self.key), self._access_log)

    def normalised(self) -> Location:
        return self

    def resolved(self) -> Location:
        return self._access_log.told("resolved", self.path, self)

    def link_target(self) -> None:
        return None

    def kind(self) -> str:
        return self._access_log.told("kind", self.path, self.tree.kind(self.key))

    def exists(self) -> bool:
        return self.kind() != "absent"

    def is_readable(self) -> bool:
        return self._access_log.told("is_readable", self.path, self.exists())

    def is_open_as(self, descriptor: int) -> bool:
        return False

    def find(self) -> File | None:
        file = self.tree.file(self.key)
        if self._access_log.records and self.kind() == "file" and file is not None:
            self._access_log.files[self.path] = file
        return file

    def look_up(self, names: Iterable[str]) -> None:
        if not self.can_list:
            concurrently(
                lambda name: self.tree.file(self._key_of(name)),
                [*filter(is_plain_name, names)],
            )

    def require_open(self) -> None:
        store = self.tree.store
        if self.key in store.refused and not self.tree.members(self.key):
            raise store.refused[self.key]

    def _key_of(self, name: str) -> str:
        return f"{self.key}/{name}".strip("/")

    def _list(self, ask: Callable[[Any], bool]) -> dict[str, bool]:
        members = self.tree.members(self.key)
        names = sorted(self._access_log.visible(self.path, members), key=natural_key)
        if self.can_list:
            self._access_log.told("names", self.path, names)
        return {name: members[name] for name in names}

    def _status(self) -> NoReturn:
        raise AssertionError("A remote location has no place on the disk.")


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
        self._trees: dict[str, RemoteTree] = {}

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

    def locate(self, path: str, access_log: AccessLog) -> Location:
        """For a local path, or one at or under a store that was added. It may lead into a zip."""
        for inside in _INSIDE_ZIP.finditer(path):
            if (outer := self._locate(path[: inside.end()], AccessLog())).kind() == "file":
                self.open_archive(outer)
        return self._locate(path, access_log)

    def open_archive(self, location: Location) -> None:
        """From now on, the path of this zip stands for a folder."""
        file = location.file()
        if file.is_remote and self._streams:
            raise CannotStream(f"{location.path} is a zip")
        self.note_loaded(location)
        download([file], self._progress)
        self._stores[location.path] = archive = Archive(file)
        archive.note_loaded("")
        self._trees[location.path] = RemoteTree(
            archive, lambda _, __, request: request(), ArchivedFile, self.read_log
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

    def _locate(self, path: str, access_log: AccessLog) -> Location:
        if not self._stores:
            return Location(path, access_log)
        own = path if is_url(path) else os.path.abspath(path)
        slashed = f"{own.replace(os.sep, '/')}/"
        roots = [r for r in self._stores if slashed.startswith(f"{r.replace(os.sep, '/')}/")]
        if not roots:
            return Location(path, access_log)
        root = max(roots, key=len)
        if root not in self._trees:
            self._trees[root] = self._open(self._stores[root])
        return RemoteLocation(self._trees[root], slashed[len(root) :].strip("/"), access_log)

    def _open(self, store: Store) -> RemoteTree:
        answers = CachedAnswers(store, works_offline=not self._streams)
        if isinstance(store, HubStore) and not store.is_pinned:
            tags = self._default_tags
            store.pin(*answers.get(["revision", tags], "", lambda: store.resolve(tags)))
        return RemoteTree(
            store, answers.get, RemoteFile if self._streams else CachedRemoteFile, self.read_log
        )
