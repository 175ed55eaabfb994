"""A folder that appears whole or not at all, whatever stops the program that fills it.

It is filled inside a hidden *stage*, which its writer keeps locked. So the next writer can tell
one that is in use from one that a killed process left, and removes that.
"""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from jaxtraj._base.digest import digest
from jaxtraj._io.changing_files import locked
from jaxtraj._io.new_files import another_writer, is_draft, make_folder, sync_folder
from jaxtraj._io.own_files import held_lock

# What a stage holds. `_MOVED` lists the names that are on their way into a folder that exists.
_LOCK, _NEW, _OLD, _MOVED = "lock", "new", "old", "moved"
_INSIDE = ".saving."


@contextlib.contextmanager
def new_folder(path: str, replaces: bool, last: str) -> Iterator[str]:
    """Yields an empty folder, whose content is at `path` once the block has ended well.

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
                _move_up(stage, last)
            else:
                _rename(stage / _NEW, target)
            sync_folder(str(place))
    finally:
        _remove(stage)


def remove_abandoned(path: str) -> None:
    """Removes what killed writers of this folder left. Raises `FileExistsError` if one lives."""
    target = Path(path)
    for stage in [*_stages(target, _INSIDE), *_stages(target.parent, _prefix(target))]:
        try:
            with held_lock(stage / _LOCK, timeout=0):
                pass
        except filelock.Timeout:
            raise another_writer(path) from None
        _remove(stage)


def _prefix(target: Path) -> str:
    return f".{target.name[:40]}.{digest(target.name)[:8]}."


def _stages(folder: Path, prefix: str) -> list[Path]:
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return [folder / name for name in names if name.startswith(prefix) and is_draft(name)]


def _rename(new: Path, target: Path) -> None:
    try:
        os.rename(new, target)  # This fails unless nothing is there, or an empty folder.
    except OSError:
        if os.path.lexists(target):
            raise another_writer(str(target)) from None
        raise


def _move_up(stage: Path, last: str) -> None:
    folder = stage.parent
    names = sorted(os.listdir(stage / _NEW), key=lambda name: name == last)
    with locked(str(folder)):
        if not all(map(is_draft, os.listdir(folder))):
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
        if left := set(os.listdir(stage / _NEW)):
            moved = set(json.loads((stage / _MOVED).read_text())) - left
            for name in moved.intersection(os.listdir(stage.parent)):
                os.rename(stage.parent / name, stage / _NEW / name)
    with contextlib.suppress(OSError):
        (stage / _MOVED).unlink()  # First, so that a writer who still lives never publishes a rest.
    shutil.rmtree(stage, ignore_errors=True)
