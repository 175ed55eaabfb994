"""Changing a dataset whose files refer to one another, one writer at a time."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from jaxtraj._base.digest import digest
from jaxtraj._io.new_files import make_folder
from jaxtraj._io.own_files import held_lock, written_atomically


@contextlib.contextmanager
def written_in_order(paths: Sequence[str]) -> Iterator[list[BinaryIO]]:
    """A stream for each path. The files appear in this order, once all are on the disk."""
    for folder in {os.path.dirname(path) for path in paths}:
        if not os.path.isdir(folder):
            make_folder(folder)
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(written_atomically(path)) for path in paths[::-1]]
        yield streams[::-1]
        for stream in streams:
            stream.flush()
            os.fsync(stream.fileno())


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


def remove_file(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def remove_empty_folders(path: str) -> None:
    """This one and those below it, as far as they hold no file."""
    for folder, _, _ in os.walk(path, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
