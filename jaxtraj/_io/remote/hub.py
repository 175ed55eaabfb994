"""A dataset repository on the Hugging Face hub, at one commit.

huggingface_hub resolves revisions, lists, finds the token, and connects. Bytes come by ranges from
the address that the hub redirects to: `HfFileSystem` would ask the hub again for each, and fetch
5 MB.
"""

import contextlib
import os
import queue
import re
import ssl
import sys
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote

from jaxtraj._base.errors import require
from jaxtraj._base.threads import Handover, ThreadPool
from jaxtraj._io import faults
from jaxtraj._io.atomic import written_atomically
from jaxtraj._io.disk import make_private_folder, read_own_json
from jaxtraj._io.faults import AccessError, NetworkFault, NotFound, StorageError, Unreachable
from jaxtraj._io.remote import store
from jaxtraj._io.remote.copies import LocalCopy
from jaxtraj._io.remote.http import Response, Send, Session, is_same_host, refusal, require_range
from jaxtraj._io.remote.store import Get, Store, Stored, copy_piece
from jaxtraj._io.remote.together import run_in_loop
from jaxtraj._io.remote.web import WebSession
from jaxtraj._io.urls import is_plain_name, without_secrets

# In the place of a large file's hash, to one who may not read a gated repository.
MASKED_HASH = "*" * 64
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


class HubSession(Session):
    """huggingface_hub's own client, with its proxies and certificates.

    That takes twice aiohttp's CPU for a download, and more for a small range. So unless it has been
    told how to connect, signed addresses go to aiohttp.
    """

    signing_method = "HEAD"

    def __init__(self, token: str | bool | None) -> None:
        super().__init__()
        self._get_client = _hub().get_session
        self._credentials = _hub().utils.build_hf_headers(token=token)
        self._direct: WebSession | None = None
        self._may_go_direct = True

    def request(
        self, method: str, address: str, is_home: bool, headers: Mapping[str, str], into: memoryview
    ) -> Response:
        if send := self.request_in_loop(method, address, is_home, headers, into):
            return run_in_loop(send)
        client = self._get_client()
        arguments = {
            "headers": {**(self._credentials if is_home else {}), **headers},
            "timeout": store.STALL_SECONDS,
        }
        is_httpx = hasattr(client, "build_request")  # Before 1.0, it is of `requests`.
        with (
            client.stream(method, address, follow_redirects=False, **arguments)
            if is_httpx
            else client.request(method, address, allow_redirects=False, stream=True, **arguments)
        ) as response:
            answer, count = Response(address, response.status_code, response.headers), 0
            if answer.has_data or answer.has_short_body:
                for piece in response.iter_bytes() if is_httpx else response.iter_content(1 << 18):
                    count = copy_piece(piece, into, count) if answer.has_data else 0
                    if count > len(into):
                        break
            return answer._replace(nbytes=count)

    def request_in_loop(
        self, method: str, address: str, is_home: bool, headers: Mapping[str, str], into: memoryview
    ) -> Send | None:
        if is_home or not self._may_go_direct or not _has_default_client():
            return None
        with self._asking.holding(WebSession):
            if self._direct is None:
                if urllib.request.getproxies().keys() - {"no"}:
                    self._may_go_direct = False
                    return None
                self._direct = WebSession({"client_kwargs": {"trust_env": False}})
        request = self._direct.request_in_loop(method, address, is_home, headers, into)

        async def send() -> Response:
            try:
                return await request()
            except ssl.SSLError:  # The two need not trust the same certificates.
                self._may_go_direct = False
                raise

        return send


class HubStore(Store):
    """Call `pin` before anything else.

    Attributes:
        revision: The branch, tag or commit that is read; `None` until a default is chosen.
    """

    # Each is resolved, again whenever its address expires, and an account gets 5,000 in 5 minutes.
    max_shuffled_files = 10_000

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
        return HubSession(self._options.get("token"))

    def identity(self, name: str) -> Any:
        return self.commit or [self._endpoint, self.revision]

    def find(self, name: str) -> Stored | None:
        return self._find_at(self.commit, name) if name else None

    def walk(self, folder: str) -> list[Stored]:
        """The client waits out a rate limit between two pages, and may try a page again."""
        arguments = self._arguments(revision=self.commit, path_in_repo=folder, recursive=True)
        entries, heard = [], time.monotonic()
        try:
            for entry in self._call(lambda api: api.list_repo_tree(**arguments), may_wait=True):
                entries.append(entry)
                heard = time.monotonic()
        except _hub().errors.EntryNotFoundError:
            return []
        except (StorageError, NetworkFault):
            raise
        except Exception as error:
            problem = self.explain(error, folder)
            if isinstance(problem, NetworkFault) and not problem.wait:
                problem.is_final = time.monotonic() - heard > store.STALL_SECONDS / 2
        else:
            return self._files(entries)
        raise problem  # Outside the handler, since the client's own error may show a secret.

    def get(self, file: Stored, start: int, into: memoryview) -> None:
        self._require_online(file.name)
        address = self._address(file.name)
        is_in_git = len(file.version) == 40  # The hub serves those itself.
        answer = self.client.get(address, start, into, {}, is_signed=not is_in_git)
        if answer.status >= 400 and not answer.may_pass:
            if answer.status != 402 and not is_same_host(answer.address, address):
                raise NetworkFault(f"its signed address gives {answer.status}", has_answered=True)
            raise self._refusal(file.name, answer)
        require_range(answer, self, file, start, len(into))

    def get_in_loop(self, file: Stored, start: int, into: memoryview) -> Get | None:
        def check(answer: Response) -> None:
            require_range(answer, self, file, start, len(into))

        self._require_online(file.name)
        return self.client.get_in_loop(self._address(file.name), start, into, {}, check)

    def recall(self, question: Any, name: str) -> dict[str, Any]:
        """From what `hf download` has left in the shared cache."""
        if question in ("find", "walk"):
            if not (files := self._cached_files(self.commit)):
                return {}
            if question == "find":
                return {"answer": files.get(name)}
            under = f"{name}/".lstrip("/")
            return {"answer": [file for path, file in files.items() if path.startswith(under)]}
        choices = {self.revision: ""} if self.revision else {**question[1], "main": ""}
        for revision, needed in choices.items():
            with contextlib.suppress(OSError):
                commit = Path(self._own_cache, "refs", revision).read_text().strip()
                files = self._cached_files(commit) if _COMMIT.fullmatch(commit) else {}
                if needed in files or (files and not needed):
                    return {"answer": [revision, commit]}
        return {}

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

    def _address(self, name: str) -> str:
        # Before 1.0, `hf_hub_url` can keep the endpoint that was set when it was imported.
        return f"{self._endpoint}/datasets/{self.repository}/resolve/{self.commit}/{quote(name)}"

    def _cached_files(self, commit: str) -> dict[str, Stored]:
        """By the client's listing, so that a file which was not downloaded is missed.

        Older clients keep none, and the snapshot is then taken as whole. Not if jaxtraj has been
        there, which fetches only what a load needs.
        """
        tree = read_own_json(os.path.join(self._own_cache, "trees", f"{commit}.json"))
        if tree.get("format_version") == 1:
            return {
                name: _stored(name, entry["size"], entry.get("lfs_sha256") or entry["blob_id"])
                for name, entry in tree["files"].items()
            }
        if os.path.exists(self.folder("")):
            return {}
        snapshot = Path(self._own_cache, "snapshots", commit)
        links = {path.relative_to(snapshot).as_posix(): path for path in snapshot.rglob("*")}
        return {
            name: _stored(name, link.stat().st_size, link.readlink().name)
            for name, link in links.items()
            if link.is_symlink() and link.is_file()
        }

    def _find_at(self, commit: str, name: str) -> Stored | None:
        arguments = self._arguments(revision=commit, paths=[name])
        files = self._files(self._call(lambda api: api.get_paths_info(**arguments)))
        return files[0] if files else None

    def _files(self, entries: Iterable[Any]) -> list[Stored]:
        files = [
            _stored(entry.path, entry.size, entry.lfs.sha256 if entry.lfs else entry.blob_id)
            for entry in entries
            if hasattr(entry, "blob_id")
        ]
        if any(file.version == MASKED_HASH for file in files):
            raise self._gated()
        return files

    def _arguments(self, **more: Any) -> dict[str, Any]:
        return {"repo_id": self.repository, "repo_type": "dataset", **more}

    def _call(self, call: Callable[[Any], Iterable[Any]], may_wait: bool = False) -> Iterator[Any]:
        """What it gives. The hub's client has no time limit, so it runs where it can be left."""
        self._require_online("")
        api = _hub().HfApi(endpoint=self._endpoint, token=self._options.get("token"))
        seconds = store.STALL_SECONDS + (faults.MAX_WAIT_SECONDS if may_wait else 0)
        thread = ThreadPool(1)
        try:
            yield from Handover(thread, lambda: call(api), seconds)
        except queue.Empty:
            raise NetworkFault(f"no answer for {seconds:g} s") from None
        finally:
            thread.stop()

    def _require_online(self, name: str) -> None:
        if _hub().constants.HF_HUB_OFFLINE:
            message = (
                "is not in the hub's cache, and HF_HUB_OFFLINE is set. Load it once without that, "
                "fetch it with `hf download --repo-type dataset`, or give the path of a local copy."
            )
            raise self.error(Unreachable, name, message)

    def _gated(self) -> Exception:
        page = f"{without_secrets(self._endpoint)}/datasets/{self.repository}"
        return self.error(AccessError, "", f"is gated. Accept its terms at {page}, then {_LOG_IN}.")

    def _refusal(self, name: str, answer: Response) -> Exception:
        code = answer.headers.get("X-Error-Code")
        if code == "GatedRepo":
            return self._gated()
        if code == "EgressLimitReached":
            message = (
                "cannot be read: your account has used up its egress (download) allowance on the "
                "hub. Wait until it renews, or have it raised. What was downloaded is kept."
            )
            return self.error(StorageError, "", message)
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


def _has_default_client() -> bool:
    """No public name tells. In a version without these private ones, it counts as the user's."""
    http: Any = sys.modules.get("huggingface_hub.utils._http")
    for name in ("_GLOBAL_CLIENT_FACTORY", "_GLOBAL_BACKEND_FACTORY"):
        if hasattr(http, name):
            return bool(getattr(getattr(http, name), "__module__", None) == http.__name__)
    return False


def _stored(name: str, size: int, hashed: str) -> Stored:
    """The version is the file's hash, which is also its name in the hub's cache."""
    return Stored(name, size, hashed, f"{'git' if len(hashed) == 40 else 'sha256'}:{hashed}")
