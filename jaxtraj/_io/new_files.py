"""Writing a dataset so that a kill, a power cut or a full disk leaves no half of anything."""

import contextlib
import errno
import io
import os
import re
import tempfile
import uuid
from typing import IO, Any

_DRAFT = re.compile(r"\..*[0-9a-f]{32}\.partial")
_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL)


def is_draft(name: str) -> bool:
    """Whether this is the name of something unfinished, as a killed writer leaves behind."""
    return bool(_DRAFT.fullmatch(name))


def another_writer(folder: str) -> FileExistsError:
    return FileExistsError(
        f"Another writer has begun a dataset in {folder}. Choose another path, let only one "
        "process save, or give each `Writer` append=True."
    )


def make_folder(path: str) -> None:
    os.makedirs(path, exist_ok=True)
    sync_folder(os.path.dirname(path))


def scratch_file(folder: str) -> IO[bytes]:
    """Without a name, and beside the data, since the system's temporary folder may be in RAM."""
    return tempfile.SpooledTemporaryFile(16 << 20, dir=folder)


class Draft(io.RawIOBase):
    """A new file under a hidden name, which `close` removes unless it was published.

    It is a stream for a library, and HDF5 cannot close a file after a failed write. So a failure
    is kept from the library, later writes are dropped, and `check` raises it.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._path = os.path.join(folder, f".{uuid.uuid4().hex}.partial")
        self._fault: BaseException | None = None
        self._file = io.FileIO(self._path, "x+")

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(buffer) or 0

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and self._fault is None:
                rest = rest[self._file.write(rest) :]
        except (OSError, KeyboardInterrupt) as error:
            self._fault = error.with_traceback(None)
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            self._file.truncate(size)
        except OSError as error:
            self._fault = self._fault or error.with_traceback(None)
        return size or 0

    def check(self) -> None:
        if isinstance(self._fault, OSError):
            raise OSError(self._fault.errno, self._fault.strerror, self._folder)
        if self._fault is not None:
            raise KeyboardInterrupt

    def publish(self, name: str) -> bool:
        """Gives it its name for good. False if that is taken, even a moment ago by another."""
        self.check()
        if not self._file.closed:
            os.fsync(self._file.fileno())
            self._file.close()
        path = os.path.join(self._folder, name)
        try:
            os.link(self._path, path)  # Unlike a rename, this never replaces a file.
        except FileExistsError:
            return False
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            if os.path.lexists(path):  # As on exFAT, which so is safe for one writer only.
                return False
            os.rename(self._path, path)
        sync_folder(self._folder)
        return True

    def close(self) -> None:
        if not self.closed and hasattr(self, "_file"):
            with contextlib.suppress(OSError):
                self._file.close()
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        super().close()


def sync_folder(path: str) -> None:
    """So that a new name outlasts a power cut. Windows and some mounts have no such call."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
