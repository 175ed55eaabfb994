"""Files on a web server, through the session of fsspec's HTTP file system.

Its own calls show neither the status nor the headers of an answer, so they cannot pin a version or
tell a missing file from a fault. Redirects are followed here, which keeps credentials from every
other host and lets the signed address that a redirect gives be used again.
"""

import contextlib
import email.utils
import re
import time
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

from jaxtraj._base.digest import digest
from jaxtraj._base.errors import require
from jaxtraj._base.lru import LRUCache
from jaxtraj._io.faults import AccessError, NetworkFault, StorageError
from jaxtraj._io.remote import store
from jaxtraj._io.remote.store import Store, Stored, receive

_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_REFUSALS = (401, 403)
_ABSENT = (404, 410)
_CREDENTIALS = ("headers", "auth", "cookies", "params")


class Response(NamedTuple):
    """`nbytes` is how many bytes of data came."""

    address: str
    status: int
    headers: Mapping[str, str]
    nbytes: int = 0

    @property
    def file_size(self) -> int | None:
        whole = self.headers.get("Content-Range", "").rpartition("/")[2]
        text = self.headers.get("Content-Length", "") if self.status == 200 else whole
        return int(text) if text.isdecimal() else None

    @property
    def version(self) -> str:
        return self.headers.get("ETag") or self.headers.get("Last-Modified") or ""


class Session:
    """One process's connections. Credentials go only to the host of the address first asked."""

    def __init__(self, options: Mapping[str, Any], extra: str) -> None:
        aiohttp = require("aiohttp", extra, "Reading over HTTP")
        fsspec = require("fsspec", extra, "Reading over HTTP")
        stall = store.STALL_SECONDS
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=stall, sock_read=stall)
        settings = {"trust_env": True, "timeout": timeout, **options.get("client_kwargs", {})}
        own = {name: settings.pop(name) for name in _CREDENTIALS if name in settings}
        options = {**options, "client_kwargs": {"read_bufsize": 1 << 18, **settings}}
        self._files = fsspec.filesystem("http", skip_instance_cache=True, **options)
        self._arguments = dict(self._files.kwargs)
        self._credentials = own | {
            name: self._arguments.pop(name) for name in _CREDENTIALS if name in self._arguments
        }
        self._run = lambda *call: fsspec.asyn.sync(self._files.loop, *call)
        self._session = self._run(self._files.set_session)
        self._redirects = LRUCache()  # Where each address last led.

    def get(self, home: str, start: int, into: memoryview, headers: Mapping[str, str]) -> Response:
        """A range of what is at the address `home`, or where that last redirected to."""

        def follow(address: str) -> Response:
            for _ in range(_MAX_REDIRECTS):
                is_home = _origin(address) == _origin(home)
                answer = self._run(self._request, address, is_home, start, into, headers)
                if answer.status not in _REDIRECTS or "Location" not in answer.headers:
                    break
                address = urljoin(address, answer.headers["Location"])
            return answer

        def learn() -> tuple[str, int]:
            learnt.append(answer := follow(home))
            return answer.address, 0

        learnt: list[Response] = []
        address = self._redirects.get(home, learn)  # One thread asks; the others wait.
        answer = learnt[0] if learnt else follow(address)
        if answer.address != home and 400 <= answer.status < 500 and answer.status != 429:
            self._redirects.discard(home)  # A signed address expires.
            if not learnt:
                answer = follow(home)
                self._redirects.put(home, answer.address, 0)
        return answer

    async def _request(
        self, address: str, is_home: bool, start: int, into: memoryview, headers: Mapping[str, str]
    ) -> Response:
        import yarl

        stop = start + len(into)
        arguments = self._arguments | (self._credentials if is_home else {})
        ours = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity", **headers}
        arguments["headers"] = {**arguments.get("headers", {}), **ours}
        arguments["allow_redirects"] = False
        async with self._session.get(yarl.URL(address, encoded=True), **arguments) as response:
            count = 0
            if response.status in (200, 206):
                count = await receive(response.content.readany, into)
            elif (response.content_length or 0) in range(1, 1 << 14):
                await response.read()  # Which keeps the connection.
            return Response(address, response.status, response.headers, count)


class WebStore(Store):
    """One host. It cannot list a folder."""

    can_list = False

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._given: dict[str, str] = {}
        self._query_digests: dict[str, str] = {}

    def add(self, address: str) -> str:
        """The name in an address that a user gave. Its password and query serve what is there."""
        parts = urlsplit(address)
        name = unquote(parts.path).strip("/")
        path = quote(parts.path.rstrip("/"), safe="/%:@!$&'()*+,;=")
        address = parts._replace(path=path, fragment="").geturl()
        if inside := re.match(r"(.*?\.zip)/.", path, re.IGNORECASE):  # Only the zip is asked for.
            self.add(parts._replace(path=inside[1]).geturl())
        if urlsplit(self._given.setdefault(name, address)).query != parts.query:
            raise ValueError(
                f"{self.url_of(name)} is given twice, with different queries. Load each by "
                "itself, and join them with `jaxtraj.concat`."
            )
        self._query_digests[name] = digest(parts.query)
        return name

    def connect(self) -> Session:
        return Session(self._options, "http")

    def identity(self, name: str) -> Any:
        """A query may say which file is meant. What lies beside such a file goes with it."""
        root = max(self._roots(name), key=len, default=next(iter(self._given)))
        return [self.url, self._query_digests[root]]

    def walk(self, folder: str) -> list[Stored]:
        return []

    def find(self, name: str) -> Stored | None:
        # Not HEAD, which an address that is signed for GET refuses.
        answer = self.client.get(self._address(name), 0, memoryview(bytearray(1)), {})
        is_beside_signed = not self._roots(name) and any("?" in a for a in self._given.values())
        if answer.status in _ABSENT or (answer.status in _REFUSALS and is_beside_signed):
            return None
        if answer.status not in (200, 206, 416):  # The last is for an empty file.
            raise refusal(self, name, answer)
        if urlsplit(answer.address).path.endswith("/") or not name:
            return None  # A page that shows a folder.
        size = 0 if answer.status == 416 else answer.file_size
        if answer.status == 200 and (size is None or size > 1):
            if answer.headers.get("Content-Type", "").startswith("text/html"):
                return None
            raise self.ignores_ranges(name)
        if size is None:
            raise self.ignores_ranges(name)
        # With nothing to tell versions apart, no copy from an earlier load can be trusted.
        return Stored(name, size, answer.version or f"unknown {uuid.uuid4().hex}")

    def get(self, file: Stored, start: int, into: memoryview) -> None:
        headers = {"If-Match": file.version} if file.version.startswith('"') else {}
        answer = self.client.get(self._address(file.name), start, into, headers)
        is_known = not file.version.startswith("unknown ")
        if answer.status in (200, 206) and is_known and answer.version != file.version:
            raise self.changed(file.name)
        require_range(answer, self, file, start, len(into))

    def _without_secrets(self) -> dict[str, Any]:
        return {"_given": {name: self.url_of(name) for name in self._given}}

    def _roots(self, name: str) -> list[str]:
        return [root for root in self._given if not root or f"{name}/".startswith(f"{root}/")]

    def _address(self, name: str) -> str:
        if not (roots := self._roots(name)):
            host = urlsplit(next(iter(self._given.values()), self.url))
            return f"{host.scheme}://{host.netloc}/{quote(name)}"
        parts = urlsplit(self._given[root := max(roots, key=len)])
        rest = name[len(root) :].lstrip("/")
        return parts._replace(path=parts.path + (rest and f"/{quote(rest)}")).geturl()


def require_range(answer: Response, source: Store, file: Stored, start: int, count: int) -> None:
    """Raises unless the answer had this range of a file of this size."""
    if answer.status in (412, 416, *_ABSENT):
        raise source.changed(
            file.name, "was removed" if answer.status in _ABSENT else "was changed"
        )
    if answer.status not in (200, 206):
        raise refusal(source, file.name, answer)
    if answer.file_size not in (None, file.size):
        raise source.changed(file.name)
    is_whole = answer.status == 200 and not start
    if not (is_whole or answer.headers.get("Content-Range", "").startswith(f"bytes {start}-")):
        raise source.ignores_ranges(file.name)
    source.require_count(file.name, answer.nbytes, count)


def refusal(source: Store, name: str, answer: Response) -> Exception:
    """The error for an answer without data."""
    said = f"the server answers {answer.status}"
    if answer.status in (408, 429) or answer.status >= 500:
        return NetworkFault(said, _seconds_to_wait(answer.headers), has_answered=True)
    if answer.status in _REFUSALS:
        remedy = (
            "Check the address, which may have expired, or pass credentials, as in "
            "storage_options={'headers': {'Authorization': ...}}."
        )
        return source.error(AccessError, name, f"is not open to you: {said}. {remedy}")
    return source.error(StorageError, name, f"cannot be read: {said}. Check the address.")


def _seconds_to_wait(headers: Mapping[str, str]) -> float:
    if (after := headers.get("Retry-After", "").strip()).isdecimal():
        return float(after)
    with contextlib.suppress(ValueError):
        return email.utils.parsedate_to_datetime(after).timestamp() - time.time()
    # The requests that remain, and the seconds until there are more.
    limit = re.search(r"\br=0\s*;\s*t=([0-9]+)", headers.get("RateLimit", ""))
    return float(limit[1]) if limit else 0


def _origin(address: str) -> tuple[Any, ...]:
    parts = urlsplit(address)
    return parts.scheme, parts.hostname, parts.port
