"""Our own downloads and unpacked zips, as `jaxtraj cache` lists and clears them.

Each store has a folder `downloads/<digest>` in the cache folder. In it, `files/` mirrors the store
with links, `blobs/NAME/` has the bytes of the file NAME, `answers/` what the store said of its
files, and `datasets/` a note of each path that was loaded.
"""

import contextlib
import dataclasses
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from jaxtraj._io.disk import held_lock, read_own_json
from jaxtraj._io.disk_cache import ListedEntry
from jaxtraj._io.remote.store import LOCK, downloads_folder
from jaxtraj._io.urls import common_path, is_under


@dataclasses.dataclass(frozen=True)
class ListedDownload(ListedEntry):
    """The files of one dataset, by their names in the store."""

    names: Sequence[str]

    def remove(self) -> bool:
        """Deletes them, but for any that a process is downloading now."""
        is_done = True
        for name in self.names:
            blobs = self.folder / "blobs" / name
            try:
                with held_lock(blobs / LOCK, timeout=0):
                    for path in (self.folder / "files" / name, *_own_files(blobs)):
                        path.unlink(missing_ok=True)
            except filelock.Timeout:
                is_done = False
        if is_done and not any(_sizes(self.folder)):
            shutil.rmtree(self.folder, ignore_errors=True)
        return is_done


def list_downloads(under: Sequence[str] = ()) -> Iterator[ListedDownload]:
    """One for each dataset; or for its part that is at or under one of these paths."""
    for folder in sorted(downloads_folder().glob("*")):
        notes = [read_own_json(path) for path in folder.glob("datasets/*.json")]
        notes = [note for note in notes if {"store", "name"} <= note.keys()]
        if not (notes and re.fullmatch(r"[0-9a-f]{32}", folder.name)) or folder.is_symlink():
            continue
        store = notes[0]["store"]
        datasets = sorted({f"{store}/{note['name']}".rstrip("/") for note in notes}, key=len)
        groups: dict[str, dict[str, int]] = {}
        for name, nbytes in _sizes(folder):
            dataset = _owner(url := f"{store}/{name}", datasets)
            if not under or any(is_under(own, top) for top in under for own in (url, dataset)):
                groups.setdefault(dataset, {})[name] = nbytes
        for dataset, sizes in groups.items():
            label = (
                "(downloaded)" if "://" in store and not store.endswith(".zip") else "(unpacked)"
            )
            yield ListedDownload(folder, sum(sizes.values()), dataset, label, list(sizes))


def _owner(url: str, datasets: list[str]) -> str:
    """The outermost that holds the file, or else one beside it, such as its JSON file's."""
    holders = (dataset for dataset in datasets if f"{url}/".startswith(f"{dataset}/"))
    stem = url.rpartition(".")[0]
    return next(holders, None) or max(
        datasets, key=lambda dataset: (dataset.startswith(stem), len(common_path([url, dataset])))
    )


def _sizes(folder: Path) -> Iterator[tuple[str, int]]:
    """Each file of the store of which anything is here, and the room that this takes."""
    for at, _, _ in os.walk(top := folder / "blobs"):
        with contextlib.suppress(FileNotFoundError):  # A download has just ended.
            if statuses := [path.lstat() for path in _own_files(Path(at))]:
                sparse = (
                    min(s.st_size, 512 * getattr(s, "st_blocks", s.st_size)) for s in statuses
                )
                yield Path(at).relative_to(top).as_posix(), sum(sparse)


def _own_files(blobs: Path) -> list[Path]:
    return [path for path in blobs.iterdir() if path.name != LOCK and not path.is_dir()]
