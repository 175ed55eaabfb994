"""What each kind of remote storage implements, and the care that all requests get."""

import abc
import contextlib
import errno
import json
import math
import os
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import cachetools

from jaxtraj._base.digest import digest
from jaxtraj._base.errors import JaxtrajError
from jaxtraj._io import faults
from jaxtraj._io.atomic import written_atomically
from jaxtraj._io.disk import cache_folder, make_private_folder
from jaxtraj._io.faults import FileChanged, NetworkFault, StorageError, retrying
from jaxtraj._io.remote.copies import LocalCopy
from jaxtraj._io.urls import without_secrets

MAX_IN_FLIGHT = 32
# A request is given up, and made again, after this long without a byte.
STALL_SECONDS = 30.0
LOCK = ".lock"
_MOST_CLIENTS = 8

# One try at filling a buffer, to be run in fsspec's event loop.
Get = Callable[[], Awaitable[None]]

_Result = TypeVar("_Result")
_Error = TypeVar("_Error", bound=StorageError)


class Stored(NamedTuple):
    """One version of a remote file.

    Attributes:
        name: Its slash path in the store.
        version: What the store calls this version, such as an ETag.
        checksum: `"ALGORITHM:HEX"` of its content, if the store tells one.
    """

    name: str
    size: int
    version: str
    checksum: str | None = None


class Store(abc.ABC):
    """A bucket, a repository or a web server. Its files go by their slash path in it, their name.

    Each method that a kind of store implements makes one try. `ask` runs it, and turns whatever
    the client raises into one of our errors, with no secret in it.

    Attributes:
        url: Where names begin, without a password or a query.
        can_list: False if files can only be asked for by name.
        is_pinned: Whether an answer about its files holds for ever.
        max_shuffled_files: A full shuffle, which soon touches every file, may go over this many.
        activity: What a progress bar calls copying its files.
        cache: The folder that all that is kept of it lies under.
        is_streamed: Whether batches read from it, so that a worker needs its credentials.
        refused: The error for each name that was taken as absent, though it may only be closed.
    """

    can_list: ClassVar[bool] = True
    max_shuffled_files: ClassVar[float] = math.inf
    activity: ClassVar[str] = "Downloading"
    is_pinned = False
    is_streamed = False

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url = url
        self._options = dict(options)
        self._clients: dict[int, Any] = {}
        self._original, self._is_copy = uuid.uuid4().hex, False
        self.refused: dict[str, Exception] = {}
        self._has_answered = False
        self._has_credentials = True
        self.cache = str(cache_folder())
        self._downloads = str(downloads_folder())

    @abc.abstractmethod
    def find(self, name: str) -> Stored | None:
        """The file of this name; `None` for a folder or nothing."""

    @abc.abstractmethod
    def walk(self, folder: str) -> list[Stored]:
        """Every file under a folder, at any depth."""

    @abc.abstractmethod
    def get(self, file: Stored, start: int, into: memoryview) -> None:
        """Fills the buffer from this version. Raises `FileChanged` if the store has another."""

    @abc.abstractmethod
    def connect(self) -> Any:
        """A new client."""

    def get_in_loop(self, file: Stored, start: int, into: memoryview) -> Get | None:
        """`get`, for `try_together`; `None` where it needs a thread."""
        return None

    def explain(self, error: Exception, name: str) -> Exception:
        """What a client's error means: a `NetworkFault` to try again, or a `StorageError`."""
        return NetworkFault(self.describe(error))

    def recall(self, question: Any, name: str) -> dict[str, Any]:
        """`{"answer": ...}`, if what another program has downloaded tells it."""
        return {}

    def identity(self, name: str) -> Any:
        """What decides, beside the name itself, which file a name stands for. Holds no secret."""
        return self.url

    def folder(self, name: str) -> str:
        """Where on the disk we keep what belongs to this name."""
        return os.path.join(self._downloads, digest(self.identity(name)))

    def copy_of(self, file: Stored) -> LocalCopy:
        folder, parts = self.folder(file.name), file.name.split("/")
        blobs, link = (os.path.join(folder, kind, *parts) for kind in ("blobs", "files"))
        blob, lock = os.path.join(blobs, digest(file.version)), os.path.join(blobs, LOCK)
        partial = f"{blob}.partial"
        return LocalCopy(
            file.size, link, blob, partial, lock, self.cache, "JAXTRAJ_CACHE_DIR", True
        )

    def note_loaded(self, name: str) -> None:
        """Lets those who clear the cache see what its files belong to."""
        with contextlib.suppress(OSError):  # A download will say what is wrong with the folder.
            make_private_folder(self.cache)
            _note_dataset(self.folder(name), self.url, name)

    def url_of(self, name: str) -> str:
        return f"{self.url}/{name}" if name else self.url

    @property
    def is_connected(self) -> bool:
        return os.getpid() in self._clients

    @property
    def client(self) -> Any:
        """This process's own. One from before a fork hangs or mixes up answers."""
        with _process.connecting:
            if (pid := os.getpid()) not in self._clients:
                # Each task brings a copy, and making a client may take longer than its requests.
                known = _process.clients_of_copies if self._is_copy else {}
                if (client := known.get(self._original)) is None:
                    client = known[self._original] = self.connect()
                self._clients[pid] = client
                _process.connected.add(self)
            return self._clients[pid]

    def ask(self, name: str, request: Callable[[], _Result], is_patient: bool = True) -> _Result:
        """The result of a request about this name, which is made again after a passing fault.

        Unless `is_patient`, a server that is slow to give no answer is not asked again.
        """
        if not self._has_credentials:
            message = "was not downloaded before these episodes were pickled. Load them again."
            raise self.error(StorageError, name, message)
        began = time.monotonic()

        def attempt() -> _Result:
            try:
                with in_flight():
                    result = request()
            except (JaxtrajError, ImportError):
                raise
            except Exception as error:
                problem = error if isinstance(error, NetworkFault) else self.explain(error, name)
            else:
                self._has_answered = True
                return result
            is_silent = isinstance(problem, NetworkFault) and not problem.has_answered
            if is_silent and not is_patient and time.monotonic() - began > STALL_SECONDS / 2:
                problem = self.error(faults.Unreachable, name, "gives no answer.")
                problem.errno = errno.ETIMEDOUT
            raise problem  # Outside the handler, since the client's own error may show a secret.

        # An outage in the middle of a run is worth waiting for; a wrong address is not.
        longer = [faults.PAUSES[-1] * times for times in (4, 16) if self._has_answered]
        return retrying(self.url_of(name), attempt, longer)

    def read(self, file: Stored, start: int, into: memoryview) -> None:
        self.ask(file.name, lambda: self.get(file, start, into))

    def require_count(self, name: str, count: int, wanted: int) -> None:
        if count > wanted:
            raise self.ignores_ranges(name)
        if count < wanted:
            raise NetworkFault(f"the answer ended after {count} of {wanted} bytes", 0, True)

    def describe(self, error: BaseException) -> str:
        """A client's error in one line, without the options' values, passwords or queries."""
        text = " ".join(str(error).split())
        for secret in _texts(self._options):
            text = text.replace(secret, "***") if len(secret) > 4 else text
        text = without_secrets(text)
        return f"{type(error).__name__}: {text[:300]}" if text else type(error).__name__

    def error(self, kind: type[_Error], name: str, message: str) -> _Error:
        error = kind(f"{self.url_of(name)} {message}")
        error.filename = self.url_of(name)
        error.errno = {faults.AccessError: errno.EACCES, faults.NotFound: errno.ENOENT}.get(kind)
        return error

    def changed(self, name: str, how: str = "was changed") -> FileChanged:
        return self.error(FileChanged, name, f"{how} after it was loaded. Load the dataset again.")

    def ignores_ranges(self, name: str) -> StorageError:
        return self.error(
            StorageError,
            name,
            "is on a server that ignores requests for a range of bytes. Download it with "
            "another program and load that copy, or serve it from one that honours `Range`.",
        )

    def gzipped(self, name: str) -> StorageError:
        return self.error(
            StorageError,
            name,
            "is served with `Content-Encoding: gzip`, so its bytes cannot be read by ranges. "
            "Upload it without that (for `gcloud storage cp`, without -z or -Z), or download it "
            "with another program and load that copy.",
        )

    def __getstate__(self) -> dict[str, Any]:
        """What was downloaded is read from its copy, so its pickle needs no secret."""
        state: dict[str, Any] = vars(self) | {"_clients": {}, "_is_copy": True, "refused": {}}
        if self.is_streamed:
            return state
        return state | self._without_secrets() | {"_options": {}, "_has_credentials": False}

    def _without_secrets(self) -> dict[str, Any]:
        """Clean values for those attributes of a kind of store that may hold one."""
        return {}


def in_flight() -> threading.BoundedSemaphore:
    """Each request of the process holds it."""
    return _process.in_flight


def downloads_folder() -> Path:
    return cache_folder() / "downloads"


def _note_dataset(folder: str, url: str, name: str) -> None:
    """Records that the path `name`, in the store at `url`, was loaded."""
    path = Path(folder, "datasets", f"{digest(name)}.json")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with written_atomically(path) as stream:
            stream.write(json.dumps({"store": url, "name": name}).encode())


async def receive(read: Callable[[], Awaitable[bytes]], into: memoryview) -> int:
    """Copies a body piece by piece, so that it is never in RAM twice. Returns the bytes seen."""
    count = 0
    while count <= len(into) and (piece := await read()):
        count = copy_piece(piece, into, count)
    return count


def copy_piece(piece: bytes, into: memoryview, offset: int = 0) -> int:
    """Copies what fits, and returns where the whole piece would end."""
    into[offset : offset + len(piece)] = memoryview(piece)[: len(into) - offset]
    return offset + len(piece)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value, *value.split())
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


class _Process:
    """What all stores of a process share."""

    def __init__(self) -> None:
        self.connected: weakref.WeakSet[Store] = weakref.WeakSet()
        self._inherited: list[Any] = []
        self.clients_of_copies: Any = {}
        self.reset()

    def reset(self) -> None:
        self.in_flight = threading.BoundedSemaphore(MAX_IN_FLIGHT)
        self.connecting = threading.RLock()
        # A client that is collected closes its connections, which the parent is still using.
        self._inherited += [store._clients for store in self.connected]
        self._inherited.append(self.clients_of_copies)
        self.clients_of_copies = cachetools.LRUCache(_MOST_CLIENTS)
        self.connected.clear()


def _renew_event_loop() -> None:
    """Older fsspec gives a fork the parent's loop, whose thread it lacks, so requests hang."""
    asyn = sys.modules.get("fsspec.asyn")
    if asyn is not None and not hasattr(asyn, "reset_after_fork"):
        asyn.reset_lock()


_process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.reset)
    os.register_at_fork(after_in_child=_renew_event_loop)
