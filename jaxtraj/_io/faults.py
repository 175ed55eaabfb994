"""Telling a fault of the storage from damage to the data, and trying again after a fault.

Damage is in the bytes, so it is the same on every read: it is a `FormatError`, and may be
skipped, masked or remembered. A fault is the storage failing to give the bytes, as when a mount
is away for a moment. It is retried, and then raised as a `StorageError`, which nothing catches.
"""

import errno
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jaxtraj._base.errors import JaxtrajError, warn

# The pause before each further try, in seconds.
PAUSES = (0.02, 0.1, 0.4, 1.5)
# The longest wait that a server may ask for. The hub counts requests over five minutes.
MAX_WAIT_SECONDS = 330
_QUIET_SECONDS = 10

# The errors that say that a path leads nowhere.
ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)

_Result = TypeVar("_Result")


class StorageError(JaxtrajError, OSError):
    """The storage did not give a file's bytes. That says nothing about the data in it."""

    def __str__(self) -> str:
        return str(self.args[0])  # OSError would print `errno` and `filename` instead.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, vars(self) | {"errno": self.errno, "filename": self.filename}


class AccessError(StorageError, PermissionError):
    """The process may not read the file."""


class FileChanged(StorageError):
    """The file is no longer the version that was loaded. Trying again cannot help."""


class NotFound(StorageError, FileNotFoundError):
    """A server says that there is no such dataset."""


class Unreachable(StorageError, ConnectionError):
    """No answer came from the server. What was downloaded before can stand in."""


class Outdated(Exception):
    """A cache file was not made from the dataset as it is now. The message says why."""


class NetworkFault(OSError):
    """A request failed in a way that may pass. It never gets past `retrying`.

    Attributes:
        wait: How many seconds the server asks to be left alone.
        is_final: Whether the client has tried again by itself, so that ours would multiply.
    """

    is_final = False

    def __init__(self, reason: str, wait: float = 0, has_answered: bool = False) -> None:
        super().__init__(errno.EIO, reason)
        self.wait, self.has_answered = wait, has_answered


def retrying(path: str, work: Callable[[], _Result], more_pauses: Sequence[float] = ()) -> _Result:
    """The result of `work`, which is run again while it raises an `OSError` with an errno."""
    tries = 0
    while True:
        try:
            return work()
        except OSError as error:
            if isinstance(error, JaxtrajError) or not error.errno:
                raise
            pauses, wait = (*PAUSES, *more_pauses), getattr(error, "wait", 0)
            is_final = getattr(error, "is_final", False) or wait > MAX_WAIT_SECONDS
            if (tries := tries + 1) > len(pauses) or is_final:
                raise _gave_up(path, error, tries) from error
        wait_out(wait, pauses[tries - 1])


def wait_out(limit: float, least: float = 0) -> None:
    """Sleeps for the seconds that a server has asked for."""
    if limit > _QUIET_SECONDS:
        warn("The server limits requests, so jaxtraj waits. Logging in may raise the limit.")
    time.sleep(max(limit, least))


def _gave_up(path: str, fault: OSError, tries: int) -> StorageError:
    kind, remedy = StorageError, "Check the disk or the mount, and try again."
    reason = fault.strerror if isinstance(fault, NetworkFault) else os.strerror(fault.errno or 0)
    if fault.errno in (errno.EACCES, errno.EPERM):
        kind, remedy = AccessError, "Check its permissions."
    elif isinstance(fault, NetworkFault) and fault.has_answered:
        remedy = f"Try again in {fault.wait:.0f} s." if fault.wait else "Try again later."
    elif isinstance(fault, NetworkFault):
        kind = Unreachable
        remedy = "Check the address and the connection. Offline, only what was downloaded loads."
    how_often = f" in {tries} tries" if tries > 1 else ""
    error = kind(
        f"{path} could not be read{how_often} ({reason}). This is a fault of the storage, "
        f"not of the data. {remedy}"
    )
    error.errno, error.filename = fault.errno, path
    return error
