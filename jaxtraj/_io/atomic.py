"""Publishing a file or a folder whole or not at all, whatever stops the program that writes it.

Either is written under a hidden temporary name beside its place, and gets its own name by one
call of the system. So a kill, a power cut or a full disk leaves no half of anything.
"""

import contextlib
import errno
import glob
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from jaxtraj._base.digest import digest
from jaxtraj._io.disk import held_lock, locked, make_folder, sync_folder

_TEMPORARY = re.compile(r"\..*[0-9a-f]{32}\.partial")
# A temporary file of another process counts as abandoned after this long without a write.
_ABANDONED_SECONDS = 24 * 3600
_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL)
# What a stage holds. `_MOVED` lists the names that are on their way into a folder that exists.
_LOCK, _NEW, _OLD, _MOVED = "lock", "new", "old", "moved"
_INSIDE = ".saving."


def is_temporary(name: str) -> bool:
    """Whether this is the name of something unfinished, as a killed writer leaves behind."""
    return bool(_TEMPORARY.fullmatch(name))


def another_writer(folder: str) -> FileExistsError:
    return FileExistsError(
        f"Another writer has begun a dataset in {folder}. Choose another path, let only one "
        "process save, or give each `Writer` append=True."
    )


def is_long_abandoned(temporary: Path) -> bool:
    try:
        return time.time() - temporary.stat().st_mtime > _ABANDONED_SECONDS
    except OSError:
        return False


def publish_file(temporary: str, path: str | os.PathLike[str], replace: bool) -> bool:
    """Gives a file that is on the disk, and closed, its name.

    Without `replace`, returns False if the name is taken, even a moment ago by another host. The
    caller removes the temporary name, if that is still there.
    """
    if replace:
        os.replace(temporary, path)
        return True
    try:
        os.link(temporary, path)  # Unlike a rename, this never replaces a file.
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        if os.path.lexists(path):  # As on exFAT, which so is safe for one writer only.
            return False
        os.rename(temporary, path)
    sync_folder(os.path.dirname(path))
    return True


class AtomicFile:
    """A temporary file in a folder, for a `with` block. It is removed unless it was published.

    Args:
        label: Begins the temporary name, for whoever clears up after a kill.
        mode: Its permissions, from the start.
    """

    def __init__(self, folder: str | os.PathLike[str], label: str = "", mode: int = 0o666) -> None:
        self.folder = os.fspath(folder)
        self.path = os.path.join(self.folder, f".{label}{uuid.uuid4().hex}.partial")
        self.stream = open(  # noqa: SIM115
            self.path, "x+b", opener=lambda path, flags: os.open(path, flags, mode)
        )

    def __enter__(self) -> "AtomicFile":
        return self

    def __exit__(self, *details: Any) -> None:
        with contextlib.suppress(OSError):
            self.stream.close()
        with contextlib.suppress(OSError):
            os.unlink(self.path)

    def close(self) -> None:
        """Puts all that was written on the disk. Windows does not rename a file that is open."""
        if not self.stream.closed:
            try:
                self.stream.flush()
                os.fsync(self.stream.fileno())
            except OSError as error:
                raise OSError(error.errno, error.strerror, self.folder) from error
            self.stream.close()

    def reading(self) -> BinaryIO:
        """What was written so far, for a `with` block."""
        self.stream.flush()
        return open(self.path, "rb")

    def publish(self, name: str, replace: bool = False) -> bool:
        """Gives it a name in its folder. False if that is taken; another may then be tried."""
        self.close()
        return publish_file(self.path, os.path.join(self.folder, name), replace)


@contextlib.contextmanager
def replacing_file(path: str | os.PathLike[str], mode: int = 0o666) -> Iterator[AtomicFile]:
    """A file that takes the place of whatever is at `path`, if the block ends well."""
    folder, name = os.path.split(path)
    label = f"{name[:100]}."
    for left in Path(folder).glob(f".{glob.escape(label)}{'?' * 32}.partial"):
        if is_long_abandoned(left):
            with contextlib.suppress(OSError):
                left.unlink()
    with AtomicFile(folder, label, mode) as file:
        yield file
        file.publish(name, replace=True)


@contextlib.contextmanager
def written_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """The stream of a `replacing_file`."""
    with replacing_file(path) as file:
        yield file.stream


@contextlib.contextmanager
def written_in_order(paths: Sequence[str]) -> Iterator[list[BinaryIO]]:
    """A stream for each path. The files appear in this order, once all are on the disk."""
    for folder in {os.path.dirname(path) for path in paths}:
        if not os.path.isdir(folder):
            make_folder(folder)
    with contextlib.ExitStack() as stack:  # It ends the blocks in reverse.
        files = [stack.enter_context(replacing_file(path)) for path in paths[::-1]]
        yield [file.stream for file in files[::-1]]
        for file in files:
            file.close()


@contextlib.contextmanager
def new_folder(path: str, replaces: bool, last: str) -> Iterator[str]:
    """Yields an empty folder, whose content is at `path` once the block has ended well.

    It lies in a hidden *stage*, which its writer keeps locked. So the next writer can tell a stage
    that is in use from one that a killed process left, and removes that.

    Args:
        path: Without links. Unless it `replaces` a folder, nothing is there or an empty folder.
            That one stays, since it may be a mount point or someone's working directory.
        last: A name without which the content does not load. It moves into such a folder last.
    """
    target = Path(path)
    is_inside = target.is_dir() and not replaces
    place, prefix = (target, _INSIDE) if is_inside else (target.parent, _prefix(target))
    make_folder(str(place))
    stage = place / f"{prefix}{uuid.uuid4().hex}.partial"
    try:
        stage.mkdir(mode=0o700)
        with held_lock(stage / _LOCK):
            (stage / _MOVED).touch()
            (stage / _NEW).mkdir()
            yield str(stage / _NEW)
            if not (stage / _MOVED).exists():  # Without locks, a rival takes it for abandoned.
                raise another_writer(path)
            if replaces:
                _exchange(stage, target)
            elif is_inside:
                _move_up(stage, target, last)
            else:
                _rename(stage / _NEW, target)
            sync_folder(str(place))
    finally:
        _remove(stage)


def remove_abandoned(path: str, keep: str | None = None) -> None:
    """Removes what killed writers of this folder left. Raises `FileExistsError` if one lives.

    What one left moves into the folder instead, if it has the name `keep` and the folder is free.
    """
    target = Path(path)
    for stage in [*_stages(target, _INSIDE), *_stages(target.parent, _prefix(target))]:
        try:
            with held_lock(stage / _LOCK, timeout=0):
                pass
        except filelock.Timeout:
            raise another_writer(path) from None
        if keep is not None and (stage / _NEW / keep).exists():
            make_folder(path)
            with contextlib.suppress(FileExistsError):
                _move_up(stage, target, keep)
        _remove(stage)


def _prefix(target: Path) -> str:
    return f".{target.name[:40]}.{digest(target.name)[:8]}."


def _stages(folder: Path, prefix: str) -> list[Path]:
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return [folder / name for name in names if name.startswith(prefix) and is_temporary(name)]


def _rename(new: Path, target: Path) -> None:
    try:
        os.rename(new, target)  # This fails unless nothing is there, or an empty folder.
    except OSError:
        if os.path.lexists(target):
            raise another_writer(str(target)) from None
        raise


def _move_up(stage: Path, folder: Path, last: str) -> None:
    names = sorted(os.listdir(stage / _NEW), key=lambda name: name == last)
    with locked(str(folder)):
        if not all(map(is_temporary, os.listdir(folder))):
            raise another_writer(str(folder))
        (stage / _MOVED).write_text(json.dumps(names))
        for name in names:
            os.rename(stage / _NEW / name, folder / name)


def _exchange(stage: Path, target: Path) -> None:
    # Not hidden: after a kill between the two renames, this is where the old one is found.
    old = target.with_name(f"{target.name[:50]}.replaced-{uuid.uuid4().hex[:8]}")
    shutil.copymode(target, stage / _NEW)
    try:
        os.rename(target, old)
        os.rename(stage / _NEW, target)
    finally:
        if not os.path.lexists(target):
            os.rename(old, target)
    sync_folder(str(target.parent))
    os.rename(old, stage / _OLD)  # Half removed, it might pass for a smaller dataset.


def _remove(stage: Path) -> None:
    """With whatever has left it, unless that was all."""
    with contextlib.suppress(OSError, ValueError):
        if stage.name.startswith(_INSIDE) and (left := set(os.listdir(stage / _NEW))):
            moved = set(json.loads((stage / _MOVED).read_text())) - left
            for name in moved.intersection(os.listdir(stage.parent)):
                os.rename(stage.parent / name, stage / _NEW / name)
    with contextlib.suppress(OSError):
        (stage / _MOVED).unlink()  # First, so that a writer who still lives never publishes a rest.
    shutil.rmtree(stage, ignore_errors=True)
