"""A saved dataset: `jaxtraj.json`, and an HDF5 file for each episode."""

import contextlib
import dataclasses
import itertools
import json
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import Array, Arrays, Unreadable, blank
from jaxtraj._arrays.images import EncodedFrames
from jaxtraj._arrays.views import MemoryArray, RepeatedRow
from jaxtraj._base.errors import FormatError, listing
from jaxtraj._base.paths import Wants
from jaxtraj._base.threads import map_in_threads, thread_budget
from jaxtraj._containers.hdf5.packed import PackedStrings, Reinterpreted
from jaxtraj._containers.hdf5.store import HDF5Store
from jaxtraj._episodes.meta import make_meta
from jaxtraj._episodes.selection import STEP_VALID
from jaxtraj._formats.reader import (
    Contents,
    Entry,
    Listing,
    Probe,
    StreamingReader,
    missing_numbers,
    remedy_for_missing,
)
from jaxtraj._formats.saved.manifest import (
    EPISODE_FILE,
    MALFORMED,
    MANIFEST,
    SUMMARY_FILE,
    Manifest,
    Spec,
    episode_file,
    from_json,
    require_splits,
    stored_dtype,
    stored_name,
    summary_file,
)
from jaxtraj._formats.saved.summary import Summarised, read_summary, summary_of
from jaxtraj._formats.saved.unseen import LISTING_PAGE, UnseenFile, UnseenFolder
from jaxtraj._io.files import File
from jaxtraj._io.locations import Location, MissingFile
from jaxtraj._io.remote.files import RemoteFile
from jaxtraj._io.remote.remotes import RemoteLocation
from jaxtraj._io.remote.store import MAX_IN_FLIGHT
from jaxtraj._io.urls import is_url

_SUMMARIES_AT_ONCE = 4
# A step takes a byte of its file or more, unless all leaves are constants or counters.
_MOST_UNSTORED_STEPS = 1 << 24
_ALTERED = "The file was altered or is damaged; restore it, or save the dataset again."
_NO_GOAL = (
    "the dataset was saved without it, and its last observation is not the goal. Load the source "
    "with keys=['*', 'goal_obs'] and save that, or compute it with `derive`."
)


@dataclasses.dataclass(slots=True)
class _Header:
    """What an episode's attributes say.

    Attributes:
        store: The file, or at a URL its summary.
        tasks: Each task with its number of steps, if the task changes.
        constant: The paths that have one row for all steps.
        padding: As in `Contents`, for the paths that have any.
        invalid: The start and stop of each run of steps that are not valid. Step T is the
            terminal observation.
    """

    store: HDF5Store | tuple[Summarised, File]
    length: int
    tasks: list[tuple[str, int]]
    constant: list[str]
    padding: dict[str, tuple[int, bool]]
    invalid: list[tuple[int, int]]


class SavedReader(StreamingReader):
    format = "arrays"

    @classmethod
    def recognises(cls, probe: Probe) -> bool:
        if probe.is_folder:
            # Anyone may have given a file that name.
            return probe.has(MANIFEST) and any(map(EPISODE_FILE.fullmatch, probe.location.names()))
        is_named_so = EPISODE_FILE.fullmatch(probe.location.name) is not None
        return is_named_so and (probe.location.parent / MANIFEST).exists()

    @classmethod
    def look_for(cls, folder: Location) -> None:
        """Enough to recognise it. `listing` asks for the other episodes."""
        if (file := (folder / MANIFEST).find()) is not None:
            manifest = Manifest.read(file)
            first = missing_numbers(set(manifest.gaps), manifest.numbered, MAX_IN_FLIGHT)
            folder.look_up(map(summary_file, range(manifest.summaries)))
            folder.look_up(map(episode_file, first))
            for number in itertools.count(manifest.numbered):  # What a `Writer` added.
                if (folder / episode_file(number)).find() is None:
                    return

    def listing(self) -> Listing:
        is_whole = self.location.is_folder()
        folder = self.location if is_whole else self.location.parent
        manifest = self._manifest = Manifest.read((folder / MANIFEST).file())
        self._names = {path: stored_name(path) for path in manifest.arrays}
        self._zero_rows: dict[str, Array] = {}
        names, summaries = self._survey(folder) if is_whole else ([self.location.name], {})
        files = [name for name in names if EPISODE_FILE.fullmatch(name)]
        # At a URL, an episode without a summary takes requests.
        each = map_in_threads if is_url(folder.path) and len(summaries) < len(files) else map
        entries = list(each(lambda name: self._entry(folder / name, summaries), files))
        if is_whole and (missing := _missing(folder, files, manifest)):
            entries = sorted(entries + missing, key=lambda entry: _number(entry.file))
        data = (n for n in names if n.endswith((".h5", ".hdf5", ".npz")) and not n.startswith("."))
        if others := [name for name in data if not EPISODE_FILE.fullmatch(name)]:
            self.notice(
                "other-files",
                f"passed over {listing(others)}, since only files that jaxtraj saved here are "
                "episodes. Add others with `Writer(path, append=True)`.",
            )
        # In the order of their first use, so that appending never changes a task's number.
        tasks = list(manifest.tasks)
        for entry in entries:
            if entry.error is None:
                tasks += [task for task, _ in entry.locator.tasks] or [entry.meta["task"]]
        splits = [*manifest.info.get("splits", ())]
        splits += [name for entry in entries for name in entry.meta.get("splits", ())]
        return Listing(
            entries,
            {**manifest.info, "splits": list(dict.fromkeys(splits))},
            tasks=[task for task in dict.fromkeys(tasks) if task is not None],
            opt_in=("goal_obs",),
            default_paths=manifest.paths,
        )

    def contents(self, entry: Entry, wants: Wants) -> Contents:
        header: _Header = entry.locator
        paths = [path for path in self._names if wants(path)]
        if isinstance(header.store, HDF5Store):
            with contextlib.closing(header.store) as store:
                stored = store.arrays("", {}, lambda name: True) if paths else {}
        else:
            stored = Summarised.arrays(*header.store)
        arrays = {path: self._array(path, stored, header) for path in paths}
        arrays |= {p: FormatError(_NO_GOAL) for p in self._manifest.unknown_goals if wants(p)}
        if header.invalid and wants(STEP_VALID):
            valid = np.ones(header.length + 1, bool)
            for start, stop in header.invalid:
                valid[start:stop] = False
            arrays[STEP_VALID] = MemoryArray(valid)
        tasks = [*itertools.chain.from_iterable(itertools.repeat(*run) for run in header.tasks)]
        padding = header.padding if self._manifest.is_padded else None
        return Contents(header.length, arrays, step_tasks=tasks or None, padding=padding)

    def _survey(self, folder: Location) -> tuple[list[str], dict[int, Summarised]]:
        """What the folder holds, and by number the summaries that are true of their files."""
        manifest, names = self._manifest, folder.names()
        # Without a count, files were removed, so others may now have their numbers.
        if not is_url(folder.path) or manifest.episodes is None:
            return names, {}
        listed = itertools.islice(filter(SUMMARY_FILE.fullmatch, names), manifest.summaries)
        found = _summaries(folder, listed)
        if not folder.can_list:
            declared = missing_numbers(set(manifest.gaps), manifest.numbered)
            folder.look_up(map(episode_file, {*found, *declared}))
            names = folder.names()
        files = {_number(name): folder / name for name in filter(EPISODE_FILE.fullmatch, names)}
        return names, {
            n: own for n, own in found.items() if n in files and _describes(own, files[n].find())
        }

    def _file(self, location: Location, summary: Summarised | None) -> File | None:
        return location.file() if is_url(location.path) else None

    def _entry(self, location: Location, summaries: Mapping[int, Summarised]) -> Entry:
        number = _number(location.name)
        try:
            file = self._file(location, summary := summaries.get(number))
            if summary is None and file and not self.options.downloads:
                summary = summary_of(number, file)
            if summary and file:
                meta, header = _parsed((summary, file), summary.attributes, summary.size)
            else:
                with contextlib.closing(HDF5Store(location)) as store:
                    meta, header = _parsed(store, store.attributes(""), location.file().size)
        except FormatError as error:
            return Entry(f"episode_{number}", location.path, error=error)
        name = str(meta.get("name", f"episode_{number}"))
        return Entry(name, location.path, meta, header, header.length)

    def _array(self, path: str, stored: Arrays, header: _Header) -> Array | Unreadable:
        name, spec = self._names[path], self._manifest.arrays[path]
        is_constant = path in header.constant
        rows = 1 if is_constant else header.length + spec.has_terminal
        width, _ = header.padding.get(path, (None, True))
        if width is not None and not (self._manifest.is_padded and 0 <= width <= spec.full_width):
            return FormatError(f"it cannot have {width} real dimensions. {_ALTERED}")
        if width == 0:
            return RepeatedRow(self._zeros(path), header.length + spec.has_terminal)
        try:
            if f"{name}/jpeg" in stored:
                array = _frames(stored, name, rows, spec)
            else:
                array = _expect(stored, name, (rows, *spec.shape), stored_dtype(spec.dtype))
        except FormatError as error:
            return error
        if stored_dtype(spec.dtype) != spec.dtype:
            array = Reinterpreted(array, spec.dtype)
        return RepeatedRow(array, header.length) if is_constant else array

    def _zeros(self, path: str) -> Array:
        """One row, for all the episodes that lack this leaf."""
        if path not in self._zero_rows:
            shape, dtype, _ = self._manifest.arrays[path]
            self._zero_rows[path] = MemoryArray(np.full((1, *shape), blank(dtype), dtype), ())
        return self._zero_rows[path]


class UnseenReader(SavedReader):
    """Opens a large dataset at a URL from its summaries alone; see `unseen.py`."""

    @staticmethod
    def suits(folder: Location) -> bool:
        """Not where it is quick to look at every file. The hub's listing is kept on the disk."""
        if not isinstance(folder, RemoteLocation) or not is_url(folder.path):
            return False
        if folder.tree.store.is_pinned or folder.find() or not (file := (folder / MANIFEST).find()):
            return False
        try:
            manifest = Manifest.read(file)
        except FormatError:  # Anyone may have given a file that name.
            return False
        is_large = manifest.numbered > (LISTING_PAGE if folder.can_list else MAX_IN_FLIGHT)
        summaries = (folder / summary_file(number) for number in range(manifest.summaries))
        appended = folder / episode_file(manifest.numbered)
        is_summarised = is_large and manifest.summaries and all(own.find() for own in summaries)
        return bool(is_summarised) and appended.find() is None

    def _survey(self, folder: Location) -> tuple[list[str], dict[int, Summarised]]:
        assert isinstance(folder, RemoteLocation)
        manifest, gaps = self._manifest, set(self._manifest.gaps)
        self._folder = UnseenFolder(folder.tree.store, folder.key, manifest.numbered)
        found = _summaries(folder, map(summary_file, range(manifest.summaries)))
        numbers = (n for n in sorted(found) if n < manifest.numbered and n not in gaps)
        return list(map(episode_file, numbers)), found

    def _file(self, location: Location, summary: Summarised | None) -> File:
        assert summary is not None
        return UnseenFile(self._folder, summary, summary.checksum())


def _number(file: str) -> int:
    return int(file.rpartition("episode_")[2].partition(".")[0])


def _missing(folder: Location, files: Sequence[str], manifest: Manifest) -> list[Entry]:
    """By number, so that episodes appended since do not make up for lost ones."""
    declared = manifest.numbered
    found = {number for number in map(_number, files) if number < declared}
    cause = (
        f"the file is missing, and the folder has {len(found)} of the {manifest.episodes} episodes "
        f"that were saved. {remedy_for_missing()} If saving was cut short, save again. If you "
        f"removed some yourself, set `episodes` to null in {MANIFEST}."
    )
    return [
        Entry(f"episode_{number}", (folder / episode_file(number)).path, error=MissingFile(cause))
        for number in missing_numbers(found | set(manifest.gaps), declared)
    ]


def _summaries(folder: Location, names: Iterable[str]) -> dict[int, Summarised]:
    """By number. Few are fetched at once, since each is in RAM twice until it is decoded."""
    with thread_budget(_SUMMARIES_AT_ONCE):
        parts = map_in_threads(read_summary, [(folder / name).file() for name in names])
        return {own.number: own for part in parts for own in part}


def _describes(summary: Summarised, file: File | None) -> bool:
    return isinstance(file, RemoteFile) and summary.describes(file.stored)


def _parsed(store: Any, attributes: dict[str, Any], size: int) -> tuple[dict[str, Any], _Header]:
    try:
        meta, length = from_json(json.loads(attributes["meta"])), int(attributes["length"])
        changes = _optional(attributes, "tasks", [])
        edges = [*(operator.index(step) for step, _ in changes), length]
        counts = [stop - start for start, stop in itertools.pairwise(edges)]
        tasks = [(task, count) for (_, task), count in zip(changes, counts)]
        if not 0 < length <= max(size, _MOST_UNSTORED_STEPS):
            raise ValueError(f"a file of {size} bytes cannot have {length} steps")
        if tasks and (min(counts) < 1 or edges[0]):
            raise ValueError("bad step numbers")
        if not all(isinstance(x, str | None) for x in (meta["task"], *dict(tasks))):
            raise ValueError("bad task")
        require_splits(meta["splits"])
        meta["success"] = make_meta(0, "", None, length, meta)["success"]
        constant, padding = list(_optional(attributes, "constant", [])), {}
        for path, own in _optional(attributes, "padding", {}).items():
            padding[path] = int(own["width"]), bool(own.get("terminal", True))
        invalid = [(int(a), int(b)) for a, b in _optional(attributes, "invalid", [])]
        if not all(0 <= start < stop <= length + 1 for start, stop in invalid):
            raise ValueError("bad step numbers")
        return meta, _Header(store, length, tasks, constant, padding, invalid)
    except MALFORMED as error:
        raise FormatError(
            f"its attributes do not describe a saved episode ({error!r}). {_ALTERED}"
        ) from error


def _optional(attributes: dict[str, Any], name: str, default: Any) -> Any:
    return json.loads(attributes[name]) if name in attributes else default


def _frames(stored: Arrays, name: str, rows: int, spec: Spec) -> Array:
    shape = (rows, *spec.shape[:-3])
    offsets = _expect(stored, f"{name}/offsets", (math.prod(shape) + 1,), np.dtype(np.int64))
    data = _expect(stored, f"{name}/jpeg", None, np.dtype(np.uint8))
    return EncodedFrames(PackedStrings(shape, data, offsets), spec.shape[-3:], spec.dtype)


def _expect(stored: Arrays, name: str, shape: tuple[int, ...] | None, dtype: np.dtype) -> Array:
    """With no `shape`, a vector of any length."""
    array = stored.get(name)
    if not isinstance(array, Array):
        raise array or FormatError(f"the file has no dataset {name!r}. {_ALTERED}")
    shape = shape or array.shape[:1]
    if array.shape != shape or (array.dtype != dtype and array.dtype.name != dtype.name):
        raise FormatError(
            f"{name!r} is {array.dtype} of shape {array.shape}, but {dtype} of shape {shape} was "
            f"saved. {_ALTERED}"
        )
    return array
