"""Files on a web server, through the session of fsspec's HTTP file system.

Its own calls show neither the status nor the headers of an answer, so they cannot pin a version or
tell a missing file from a fault.
"""

import functools
import os
import re
import urllib.request
import uuid
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from jaxtraj._base.digest import digest
from jaxtraj._base.errors import require
from jaxtraj._io.remote import store
from jaxtraj._io.remote.http import (
    ABSENT,
    REFUSALS,
    Response,
    Send,
    Session,
    refusal,
    require_range,
)
from jaxtraj._io.remote.store import Get, Store, Stored, receive

_CREDENTIALS = ("headers", "auth", "cookies", "params")


class WebSession(Session):
    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__()
        aiohttp = require("aiohttp", "http", "Reading over HTTP")
        fsspec = require("fsspec", "http", "Reading over HTTP")
        stall = store.STALL_SECONDS
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=stall, sock_read=stall)
        settings = {"timeout": timeout, **options.get("client_kwargs", {})}
        is_set = "proxy" in {**options, **settings} or settings.get("trust_env") is False
        self._proxies = {} if is_set else urllib.request.getproxies()
        # For `.netrc` alone, whose login aiohttp would refuse beside a given one.
        headers = {**options.get("headers", {}), **settings.get("headers", {})}
        has_login = "authorization" in map(str.lower, headers)
        settings.setdefault("trust_env", _has_netrc() and not has_login)
        own = {name: settings.pop(name) for name in _CREDENTIALS if name in settings}
        options = {**options, "client_kwargs": {"read_bufsize": 1 << 18, **settings}}
        self._files = fsspec.filesystem("http", skip_instance_cache=True, **options)
        self._arguments = dict(self._files.kwargs)
        self._credentials = own | {
            name: self._arguments.pop(name) for name in _CREDENTIALS if name in self._arguments
        }
        self._run = lambda *call: fsspec.asyn.sync(self._files.loop, *call)
        self._session = self._run(self._files.set_session)

    def request(
        self, method: str, address: str, is_home: bool, headers: Mapping[str, str], into: memoryview
    ) -> Response:
        return self._run(self.request_in_loop(method, address, is_home, headers, into))

    def request_in_loop(
        self, method: str, address: str, is_home: bool, headers: Mapping[str, str], into: memoryview
    ) -> Send:
        import yarl

        arguments = self._arguments | (self._credentials if is_home else {})
        arguments["headers"] = {**arguments.get("headers", {}), **headers}
        arguments["allow_redirects"] = False
        url = yarl.URL(address, encoded=True)
        proxy = self._proxies.get(url.scheme) or self._proxies.get("all", "")
        if proxy.startswith("http") and not urllib.request.proxy_bypass(url.host or ""):
            arguments["proxy"] = proxy

        async def send() -> Response:
            async with self._session.request(method, url, **arguments) as response:
                answer = Response(address, response.status, response.headers)
                if answer.has_data:
                    return answer._replace(nbytes=await receive(response.content.readany, into))
                if answer.has_short_body:
                    await response.read()
                return answer

        return send


def _condition(file: Stored) -> dict[str, str]:
    return {"If-Match": file.version} if file.version.startswith('"') else {}


def _has_netrc() -> bool:
    places = os.environ.get("NETRC", ""), "~/.netrc", "~/_netrc"
    return any(os.path.isfile(os.path.expanduser(place)) for place in places)


class WebStore(Store):
    """One host. It cannot list a folder."""

    can_list = False

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._given: dict[str, str] = {}
        self._query_digests: dict[str, str] = {}
        self._refuses_absent: bool | None = None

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
        return WebSession(self._options)

    def identity(self, name: str) -> Any:
        """A query may say which file is meant. What lies beside such a file goes with it."""
        root = max(self._roots(name), key=len, default=next(iter(self._given)))
        return [self.url, self._query_digests[root]]

    def walk(self, folder: str) -> list[Stored]:
        return []

    def find(self, name: str) -> Stored | None:
        answer = self._probe(name)
        is_folder = urlsplit(answer.address).path.endswith("/") or not name
        is_beside_signed = not self._roots(name) and any("?" in a for a in self._given.values())
        if answer.status in ABSENT or (answer.status in REFUSALS and is_beside_signed):
            return None
        if is_folder and answer.status in (200, 206, 403):
            return None  # A page that shows it, or the refusal of one.
        if answer.status == 403 and self._hides_what_is_absent(name):
            self.refused[name] = refusal(self, name, answer)
            return None
        if not answer.has_data and answer.status != 416:  # That is for an empty file.
            raise refusal(self, name, answer)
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
        answer = self.client.get(self._address(file.name), start, into, _condition(file))
        self._require_range(file, start, len(into), answer)

    def get_in_loop(self, file: Stored, start: int, into: memoryview) -> Get | None:
        address = self._address(file.name)
        check = functools.partial(self._require_range, file, start, len(into))
        return self.client.get_in_loop(address, start, into, _condition(file), check)

    def _require_range(self, file: Stored, start: int, count: int, answer: Response) -> None:
        is_known = not file.version.startswith("unknown ")
        if answer.has_data and is_known and answer.version != file.version:
            raise self.changed(file.name)
        require_range(answer, self, file, start, count)

    def _without_secrets(self) -> dict[str, Any]:
        return {"_given": {name: self.url_of(name) for name in self._given}}

    def _probe(self, name: str) -> Response:
        """Not by HEAD, which an address that is signed for GET refuses."""
        return self.client.get(self._address(name), 0, memoryview(bytearray(1)), {})

    def _hides_what_is_absent(self, name: str) -> bool:
        """S3 answers 403 for an absent key, to one who may not list. Elsewhere it is a refusal."""
        if self._refuses_absent is None:
            answer = self._probe(f"{name}.{uuid.uuid4().hex}")
            if answer.may_pass:
                raise refusal(self, name, answer)
            self._refuses_absent = answer.status == 403
        return self._refuses_absent

    def _roots(self, name: str) -> list[str]:
        return [root for root in self._given if not root or f"{name}/".startswith(f"{root}/")]

    def _address(self, name: str) -> str:
        if not (roots := self._roots(name)):
            host = urlsplit(next(iter(self._given.values()), self.url))
            return f"{host.scheme}://{host.netloc}/{quote(name)}"
        parts = urlsplit(self._given[root := max(roots, key=len)])
        rest = name[len(root) :].lstrip("/")
        return parts._replace(path=parts.path + (rest and f"/{quote(rest)}")).geturl()
