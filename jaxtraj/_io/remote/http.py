"""Asking an HTTP server for a range of a file, with any client, and what its answer means.

Redirects are followed here, which keeps credentials from every other host and lets the signed
address that a redirect gives be used again.
"""

import abc
import contextlib
import email.utils
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import ClassVar, NamedTuple
from urllib.parse import urljoin, urlsplit

from jaxtraj._base.lru import KeyedLock, LRUCache
from jaxtraj._io.faults import AccessError, NetworkFault, StorageError
from jaxtraj._io.remote.store import Get, Store, Stored

REFUSALS = (401, 403)
ABSENT = (404, 410)
_MAX_ERROR_BYTES = 1 << 14
_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_NO_BODY = memoryview(bytearray())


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

    @property
    def is_gzipped(self) -> bool:
        return "gzip" in self.headers.get("Content-Encoding", "")

    @property
    def has_data(self) -> bool:
        return self.status in (200, 206) and not self.is_gzipped

    @property
    def has_short_body(self) -> bool:
        """If so, an error's or a redirect's is worth reading, which keeps the connection."""
        length = self.headers.get("Content-Length", "")
        return length.isdecimal() and int(length) < _MAX_ERROR_BYTES and not self.is_gzipped

    @property
    def may_pass(self) -> bool:
        """Whether the same request may get a better answer later."""
        return self.status in (408, 429) or self.status >= 500


Send = Callable[[], Awaitable[Response]]


class Session(abc.ABC):
    """One process's connections. Credentials go only to the host of the address first asked.

    Attributes:
        signing_method: Asks a host for a signed address.
    """

    signing_method: ClassVar[str] = "GET"

    def __init__(self) -> None:
        self._addresses = LRUCache()  # Where each address last led.
        self._asking = KeyedLock()

    @abc.abstractmethod
    def request(
        self, method: str, address: str, is_home: bool, headers: Mapping[str, str], into: memoryview
    ) -> Response:
        """One request, which follows no redirect. It has the credentials if `is_home`."""

    @abc.abstractmethod
    def request_in_loop(
        self, method: str, address: str, is_home: bool, headers: Mapping[str, str], into: memoryview
    ) -> Send | None:
        """The same for fsspec's event loop; `None` if it needs a thread."""

    def get_in_loop(
        self,
        home: str,
        start: int,
        into: memoryview,
        headers: Mapping[str, str],
        check: Callable[[Response], None],
    ) -> Get | None:
        """`get`, if it is known where `home` leads. `check` is shown the answer."""
        if (known := self._addresses.find(home)) is None:
            return None
        headers = _with_range(headers, start, len(into))
        send = self.request_in_loop("GET", known, is_same_host(known, home), headers, into)
        if send is None:
            return None

        async def get() -> None:
            check(await send())

        return get

    def get(
        self,
        home: str,
        start: int,
        into: memoryview,
        headers: Mapping[str, str],
        is_signed: bool = False,
    ) -> Response:
        """A range of what is at the address `home`, or where that last redirected to.

        An address that is signed in answer to a range may hold for that range alone. So it is
        asked for without one if `is_signed` says that there will be one, and once one is refused.
        """
        headers = _with_range(headers, start, len(into))
        if (known := self._addresses.find(home)) is not None:
            answer = self._follow(home, known, "GET", headers, into)
            if known == home or answer.status < 400 or answer.may_pass:
                return answer
        with self._asking.holding(home):  # One thread asks; the others wait.
            address = self._addresses.find(home)
            if address is None or address is known:
                self._addresses.discard(home)
                wants_signature = is_signed or known is not None
                if wants_signature:
                    answer = self._follow(home, home, self.signing_method, {}, _NO_BODY)
                else:
                    answer = self._follow(home, home, "GET", headers, into)
                if answer.status >= 400:
                    return answer
                self._addresses.put(home, address := answer.address, 0)
                if not wants_signature:
                    return answer
        return self._follow(home, address, "GET", headers, into)

    def _follow(
        self, home: str, address: str, method: str, headers: Mapping[str, str], into: memoryview
    ) -> Response:
        """With no body to fetch, it stops where the way leaves the host of `home`."""
        for _ in range(_MAX_REDIRECTS):
            answer = self.request(method, address, is_same_host(address, home), headers, into)
            if answer.status not in _REDIRECTS or "Location" not in answer.headers:
                break
            address = urljoin(address, answer.headers["Location"])
            if not into and not is_same_host(address, home):
                return answer._replace(address=address)
        return answer


def require_range(answer: Response, source: Store, file: Stored, start: int, count: int) -> None:
    """Raises unless the answer had this range of a file of this size."""
    if answer.status in (412, 416, *ABSENT):
        raise source.changed(file.name, "was removed" if answer.status in ABSENT else "was changed")
    if not answer.has_data:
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
    if answer.may_pass:
        return NetworkFault(said, _seconds_to_wait(answer.headers), has_answered=True)
    if answer.status in REFUSALS:
        remedy = (
            "Check the address, which may have expired, or pass credentials, as in "
            "storage_options={'headers': {'Authorization': ...}}."
        )
        return source.error(AccessError, name, f"is not open to you: {said}. {remedy}")
    if answer.status < 300 and answer.is_gzipped:
        return source.gzipped(name)
    return source.error(StorageError, name, f"cannot be read: {said}. Check the address.")


def is_same_host(first: str, second: str) -> bool:
    if first == second:
        return True
    one, other = urlsplit(first), urlsplit(second)
    return (one.scheme, one.hostname, one.port) == (other.scheme, other.hostname, other.port)


def _with_range(headers: Mapping[str, str], start: int, count: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity", **headers}


def _seconds_to_wait(headers: Mapping[str, str]) -> float:
    if (after := headers.get("Retry-After", "").strip()).isdecimal():
        return float(after)
    with contextlib.suppress(ValueError):
        return email.utils.parsedate_to_datetime(after).timestamp() - time.time()
    # The requests that remain, and the seconds until there are more.
    limit = re.search(r"\br=0\s*;\s*t=([0-9]+)", headers.get("RateLimit", ""))
    return float(limit[1]) if limit else 0
