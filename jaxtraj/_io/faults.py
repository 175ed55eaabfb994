"""Telling a fault of the storage from damage to the data, and trying again after a fault.

Damage is in the bytes, so it is the same on every read: it is a `FormatError`, and may be
skipped, masked or remembered. A fault is the storage failing to give the bytes, as when a mount
is away for a moment. It is retried, and then raised as a `StorageError`, which nothing catches.
"""

import errno
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

from jaxtraj._base.errors import JaxtrajError

# The pause before each further try, in seconds.
PAUSES = (0.02, 0.1, 0.4, 1.5)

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


def retrying(path: str, work: Callable[[], _Result]) -> _Result:
    """The result of `work`, which is run again while it raises an `OSError` with an errno."""
    pauses = iter(PAUSES)
    while True:
        try:
            return work()
        except OSError as error:
            if isinstance(error, JaxtrajError) or not error.errno:
                raise
            if (pause := next(pauses, None)) is None:
                raise _gave_up(path, error.errno) from error
        time.sleep(pause)


def _gave_up(path: str, code: int) -> StorageError:
    is_access = code in (errno.EACCES, errno.EPERM)
    remedy = (
        "Check its permissions." if is_access else "Check the disk or the mount, and try again."
    )
    error = (AccessError if is_access else StorageError)(
        f"{path} could not be read in {len(PAUSES) + 1} tries ({os.strerror(code)}). This is a "
        f"fault of the storage, not of the data. {remedy}"
    )
    error.errno, error.filename = code, path
    return error
