"""A dataset repository on the Hugging Face hub, at one commit.

huggingface_hub resolves revisions, lists, and finds the token. Bytes come by ranges from the
address that the hub redirects to: `HfFileSystem` would ask the hub again for each, and fetch 5 MB.
"""

import contextlib
import os
import queue
import re
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote

from jaxtraj._base.errors import require
from jaxtraj._base.threads import Handover, ThreadPool
from jaxtraj._io.atomic import written_atomically
from jaxtraj._io.disk import make_private_folder
from jaxtraj._io.faults import AccessError, NetworkFault, NotFound, StorageError, Unreachable
from jaxtraj._io.remote import store
from jaxtraj._io.remote.copies import LocalCopy
from jaxtraj._io.remote.store import Store, Stored
from jaxtraj._io.remote.web import Response, Session, refusal, require_range
from jaxtraj._io.urls import is_plain_name, without_secrets

_URL = re.compile(
    r"(hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?)(?:/(.*))?", re.ASCII
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_OPTIONS = ("token", "endpoint")
_LOG_IN = "log in with `hf auth login`, set HF_TOKEN, or pass storage_options={'token': ...}"


def split_hub_url(url: str) -> tuple[str, str]:
    """The URL of the repository with its revision, and the name in it."""
    if not (match := _URL.fullmatch(url)):
        raise ValueError(
            f"{without_secrets(url)} is not the address of a dataset on the hub. Write it as "
            "hf://datasets/ORG/NAME, optionally with @REVISION and then /PATH."
        )
    return match[1], match[4] or ""


class HubStore(Store):
    """Call `pin` before anything else.

    Attributes:
        revision: The branch, tag or commit that is read; `None` until a default is chosen.
    """

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        if unknown := sorted(set(options) - set(_OPTIONS)):
            raise ValueError(
                f"For the hub, `storage_options` takes 'token' and 'endpoint', not {unknown[0]!r}."
            )
        match = _URL.fullmatch(url)
        assert match is not None
        self.repository, self.revision = match[2], match[3] and unquote(match[3])
        self.commit = self.revision if _COMMIT.fullmatch(self.revision or "") else ""
        self._endpoint = (options.get("endpoint") or _hub().constants.ENDPOINT).rstrip("/")
        self.is_pinned = bool(self.commit)
        self._has_resolved = False
        own = f"datasets--{self.repository.replace('/', '--')}"
        self.cache = os.path.abspath(_hub().constants.HF_HUB_CACHE)
        self._own_cache = os.path.join(self.cache, own)

    def pin(self, revision: str, commit: str) -> None:
        if not _COMMIT.fullmatch(commit):
            raise self.error(StorageError, "", f"has the commit {commit!r}. Check HF_ENDPOINT.")
        self.revision, self.commit, self.is_pinned = revision, commit, True

    def resolve(self, default_tags: Mapping[str, str]) -> list[str]:
        """The revision and its commit. Without a given one, that is `main`, or the first of
        `default_tags` at which the repository has the file that goes with that tag."""
        found = self._resolve(default_tags)
        self._has_resolved = True
        return found

    def _resolve(self, default_tags: Mapping[str, str]) -> list[str]:
        revision = self.revision
        if revision is None:
            [refs] = self._call(lambda api: [api.list_repo_refs(**self._arguments())])
            commits = {ref.name: ref.target_commit for ref in (*refs.branches, *refs.tags)}
            for tag, name in default_tags.items():
                if tag in commits and self._find_at(commits[tag], name):
                    return [tag, commits[tag]]
            if (revision := "main") in commits:
                return [revision, commits[revision]]
        arguments = self._arguments(revision=revision, expand=["sha"])
        [info] = self._call(lambda api: [api.repo_info(**arguments)])
        return [revision, info.sha]

    def connect(self) -> Session:
        headers = _hub().utils.build_hf_headers(token=self._options.get("token"))
        return Session({"headers": headers}, "hub")

    def identity(self, name: str) -> Any:
        return self.commit or [self._endpoint, self.revision]

    def find(self, name: str) -> Stored | None:
        return self._find_at(self.commit, name) if name else None

    def walk(self, folder: str) -> list[Stored]:
        arguments = self._arguments(revision=self.commit, path_in_repo=folder, recursive=True)
        try:
            return _files(self._call(lambda api: api.list_repo_tree(**arguments)))
        except _hub().errors.EntryNotFoundError:
            return []

    def get(self, file: Stored, start: int, into: memoryview) -> None:
        self._require_online(file.name)
        # Before 1.0, `hf_hub_url` can keep the endpoint that was set when it was imported.
        folder = f"{self._endpoint}/datasets/{self.repository}/resolve/{self.commit}"
        address = f"{folder}/{quote(file.name)}"
        answer = self.client.get(address, start, into, {})
        if 400 <= answer.status < 429 and answer.status != 408:
            if not answer.address.startswith(f"{self._endpoint}/"):
                raise NetworkFault(f"its signed address gives {answer.status}", has_answered=True)
            raise self._refusal(file.name, answer)
        require_range(answer, self, file, start, len(into))

    def explain(self, error: Exception, name: str) -> Exception:
        if (response := getattr(error, "response", None)) is not None:
            return self._refusal(name, Response("", response.status_code, response.headers))
        return super().explain(error, name)

    def describe(self, error: BaseException) -> str:
        return re.sub(r"\bhf_\w{4,}", "***", super().describe(error))

    def folder(self, name: str) -> str:
        return os.path.join(self._own_cache, "jaxtraj")

    def copy_of(self, file: Stored) -> LocalCopy:
        """In the cache that all users of huggingface_hub share, as its documentation lays it out.

        Its own downloads neither go on after a kill nor check the hash.
        """
        if not re.fullmatch(r"[0-9a-f]{40,64}", blob := file.version):
            raise self.error(StorageError, file.name, f"has the hash {blob!r}. Check HF_ENDPOINT.")
        own = os.path.basename(self._own_cache)
        return LocalCopy(
            file.size,
            link=os.path.join(self._own_cache, "snapshots", self.commit, *file.name.split("/")),
            blob=os.path.join(self._own_cache, "blobs", blob),
            partial=os.path.join(self.folder(file.name), f"{blob}.partial"),
            lock=os.path.join(self.cache, ".locks", own, f"{blob}.lock"),
            cache=self.cache,
            variable="HF_HUB_CACHE",
            owns_blob=False,
        )

    def note_loaded(self, name: str) -> None:
        """`hf cache prune` removes a commit that no branch or tag is known to lead to."""
        with contextlib.suppress(OSError):  # A download will say what is wrong with the folder.
            make_private_folder(self.cache)
            os.makedirs(os.path.join(self._own_cache, "snapshots", self.commit), exist_ok=True)
            # Offline, our commit may be older than the one that is noted.
            if self._has_resolved and self.revision and is_plain_name(self.revision):
                path = os.path.join(self._own_cache, "refs", self.revision)
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with written_atomically(path) as stream:
                    stream.write(self.commit.encode())

    def _without_secrets(self) -> dict[str, Any]:
        return {"_endpoint": without_secrets(self._endpoint)}

    def _find_at(self, commit: str, name: str) -> Stored | None:
        arguments = self._arguments(revision=commit, paths=[name])
        return next(iter(_files(self._call(lambda api: api.get_paths_info(**arguments)))), None)

    def _arguments(self, **more: Any) -> dict[str, Any]:
        return {"repo_id": self.repository, "repo_type": "dataset", **more}

    def _call(self, call: Callable[[Any], Iterable[Any]]) -> list[Any]:
        self._require_online("")
        api = _hub().HfApi(endpoint=self._endpoint, token=self._options.get("token"))
        return _unless_stalled(lambda: call(api))

    def _require_online(self, name: str) -> None:
        if _hub().constants.HF_HUB_OFFLINE:
            message = (
                "has not been loaded with these arguments before, and HF_HUB_OFFLINE is set. Load "
                "it once without that, or give the path of a local copy."
            )
            raise self.error(Unreachable, name, message)

    def _refusal(self, name: str, answer: Response) -> Exception:
        code, page = answer.headers.get("X-Error-Code"), f"{self._endpoint}/datasets/"
        if code == "GatedRepo":
            message = f"is gated. Accept its terms at {page}{self.repository}, then {_LOG_IN}."
            return self.error(AccessError, "", message)
        if code == "RevisionNotFound":
            message = f"does not exist: the repository has no revision {self.revision!r}. "
            return self.error(NotFound, "", f"{message}Leave out the `@` part, or correct it.")
        if answer.status == 401:  # The hub does not tell strangers which of the two it is.
            message = (
                f"is private or does not exist, or your token is not valid. To read it, {_LOG_IN}."
            )
            return self.error(AccessError, "", message)
        if code == "RepoNotFound":
            message = "does not exist, or your account may not see it. Check its name."
            return self.error(NotFound, "", message)
        if answer.status == 403:
            message = "is closed to your token. Give it read access, or use another."
            return self.error(AccessError, name, message)
        return refusal(self, name, answer)


def _hub() -> ModuleType:
    for part in ("constants", "errors", "utils"):
        require(f"huggingface_hub.{part}", "hub", "Reading from the hub")
    return require("huggingface_hub", "hub", "Reading from the hub")


def _files(entries: Iterable[Any]) -> list[Stored]:
    """The version is the file's hash, which is also its name in the hub's cache."""
    return [
        Stored(entry.path, entry.size, entry.lfs.sha256, f"sha256:{entry.lfs.sha256}")
        if entry.lfs
        else Stored(entry.path, entry.size, entry.blob_id, f"git:{entry.blob_id}")
        for entry in entries
        if hasattr(entry, "blob_id")
    ]


def _unless_stalled(produce: Callable[[], Iterable[Any]]) -> list[Any]:
    """All that it gives. The hub's client has no time limit, so it runs where it can be left."""
    thread = ThreadPool(1)
    try:
        return list(Handover(thread, produce, store.STALL_SECONDS))
    except queue.Empty:
        raise NetworkFault(f"no answer for {store.STALL_SECONDS:g} s") from None
    finally:
        thread.stop()
