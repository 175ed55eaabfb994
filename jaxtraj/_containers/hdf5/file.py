"""Opening HDF5 files read-only, with the cause in plain words when that fails."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator, Mapping

import h5py

from jaxtraj._base.errors import FormatError, JaxtrajError

SIGNATURE = b"\x89HDF\r\n\x1a\n"
# h5py maps the library's errors onto all of these.
HDF5_ERRORS = (OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError)

_NO_LOCKS = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EROFS, 524}  # 524: Lustre, GPFS.


def is_hdf5(path: str) -> bool:
    """Looks for the signature at the start, and after each possible size of user block."""
    with open(path, "rb", buffering=0) as stream:
        offset = 0
        while head := stream.read(len(SIGNATURE)):
            if head == SIGNATURE:
                return True
            offset = stream.seek(max(512, 2 * offset))
    return False


def open_hdf5(path: str) -> h5py.File:
    """Opens with h5py's defaults if it can, since other flags clash with the user's handles."""
    try:
        return h5py.File(path, "r")
    except (PermissionError, FileNotFoundError):
        raise
    except HDF5_ERRORS as error:
        if not isinstance(error, BlockingIOError):
            for flags in _other_flags(error):
                with contextlib.suppress(*HDF5_ERRORS):
                    return h5py.File(path, "r", **flags)
        raise FormatError(_cause(error), file=path) from error


@contextlib.contextmanager
def open_briefly(path: str) -> Iterator[h5py.h5f.FileID]:
    """As `open_hdf5`, without an `h5py.File`, which costs more than a small read."""
    with contextlib.ExitStack() as opened:
        try:
            file = h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY)
            opened.callback(file.close)
        except HDF5_ERRORS:
            file = opened.enter_context(open_hdf5(path)).id
        yield file


def _other_flags(error: Exception) -> Iterator[Mapping[str, object]]:
    text = str(error).lower()
    if getattr(error, "errno", None) in _NO_LOCKS or "lock" in text.replace("block", ""):
        yield from ({"locking": False}, {"locking": True}, {"locking": "best-effort"})
        yield {"swmr": True, "locking": False}
    if "swmr" in text or "already open for write" in text:
        yield {"swmr": True}


def _cause(error: Exception) -> str:
    text = str(error)
    if isinstance(error, BlockingIOError):
        return (
            "another process has this file open for writing, so a recorder may still be "
            "running. Wait until it closes the file."
        )
    if sizes := re.search(r"truncated file: eof = (\d+).*stored_eof = (\d+)", text):
        return (
            f"the file is cut off: it has {sizes[1]} bytes of {sizes[2]}. "
            "Download or copy it again."
        )
    if "already open for write" in text:
        return (
            "the file is marked as open for writing: its recorder is still running, or was "
            "killed. If it is gone, run `h5clear -s` on a copy of the file."
        )
    return (
        f"HDF5 cannot open this file ({text}). A recorder that is killed before it closes the "
        "file leaves it like this, as does a damaged copy. Record or download it again."
    )


@contextlib.contextmanager
def damage_as_format_error(where: str = "") -> Iterator[None]:
    """Turns h5py's errors into ours. Errors of the machine, not of the data, pass through."""
    try:
        yield
    except JaxtrajError:
        raise
    except HDF5_ERRORS as error:
        if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE, errno.EACCES):
            raise
        raise FormatError(f"{where}{': ' if where else ''}{damaged(error)}") from error


def damaged(error: Exception) -> str:
    return f"HDF5 cannot read it ({error}). The file is damaged; record or download it again."
