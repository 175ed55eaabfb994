"""Small services of the local disk: folders and their modes, locks, room, and removing things."""

import contextlib
import json
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import filelock
import platformdirs

from jaxtraj._base.digest import digest
from jaxtraj._io.faults import ABSENT
from jaxtraj._io.urls import is_url, local_path


def cache_folder() -> Path:
    chosen = os.environ.get("JAXTRAJ_CACHE_DIR") or platformdirs.user_cache_dir("jaxtraj")
    return Path(local_path(chosen, "JAXTRAJ_CACHE_DIR")).absolute()


def make_folder(path: str) -> None:
    os.makedirs(path, exist_ok=True)
    sync_folder(os.path.dirname(path))


def sync_folder(path: str) -> None:
    """So that a new name outlasts a power cut. Windows and some mounts have no such call."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_private_folder(path: str | os.PathLike[str]) -> None:
    """For copies of data that others may not read. A folder that exists keeps its mode, which is
    how a team shares one."""
    os.makedirs(path, mode=0o700, exist_ok=True)


def mode_like(sources: Iterable[str], path: str) -> int:
    """The widest mode for a file at `path` that shows nobody what the files `sources` hide.

    A source is hidden by its own mode or by that of a folder above it, unless `path` lies in that
    folder too. Who may read a URL is unknown.
    """
    above = Path(os.path.realpath(path)).parents
    status = os.stat(above[0])
    group = status.st_gid
    if hasattr(os, "getegid") and not status.st_mode & stat.S_ISGID:
        group = os.getegid()
    guards: set[str] = set()
    for source in sources:
        if is_url(source):
            return 0o600
        guards.add(source)
    for folder in {os.path.dirname(source) for source in guards}:
        real = Path(os.path.realpath(folder))
        guards.update(str(own) for own in (real, *real.parents) if own not in above)
    mode = 0o666
    for guard in guards:
        try:
            status = os.stat(guard)
        except OSError as error:
            if error.errno in ABSENT:  # Inside a zip, which is among the guards itself.
                continue
            return 0o600
        needed = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
        if not status.st_mode & needed:
            is_groups = status.st_gid == group and status.st_mode & needed << 3
            mode &= 0o660 if is_groups else 0o600
    return mode


@contextlib.contextmanager
def held_lock(path: str | os.PathLike[str], timeout: int = -1) -> Iterator[None]:
    """Holds the lock at this path, if the file system has locks. Raises `filelock.Timeout`."""
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(path, fallback_to_soft=False).acquire(timeout))
        except filelock.Timeout:
            raise
        except (OSError, NotImplementedError):
            pass
        yield


@contextlib.contextmanager
def locked(folder: str) -> Iterator[None]:
    """Waits for other writers of the folder. Some mounts have no such lock."""
    with contextlib.ExitStack() as stack:
        if sys.platform == "win32":  # It locks no folders, so this holds for one user and machine.
            name = f"jaxtraj-{digest(os.path.normcase(os.path.realpath(folder)))}.lock"
            stack.enter_context(held_lock(os.path.join(tempfile.gettempdir(), name)))
        else:
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A fork may share it.
        yield


def free_bytes(path: str | os.PathLike[str]) -> int:
    """On the disk where this path is, or would be.

    The cache and downloads each refuse for themselves, since what they need and advise differs.
    """
    return shutil.disk_usage(next(p for p in (Path(path), *Path(path).parents) if p.exists())).free


def read_own_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The object in a file that can be made again; nothing if it is absent or damaged."""
    try:
        content = json.loads(Path(path).read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def scratch_file(folder: str) -> IO[bytes]:
    """Without a name, and beside the data, since the system's temporary folder may be in RAM."""
    return tempfile.SpooledTemporaryFile(16 << 20, dir=folder)


def remove_file(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def remove_empty_folders(path: str) -> None:
    """This one and those below it, as far as they hold no file."""
    for folder, _, _ in os.walk(path, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
