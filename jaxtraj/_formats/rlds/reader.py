"""Recognising an RLDS dataset, listing its episodes and handing over their arrays.

A shard has no index, so its records are found one after another. At a URL each takes a few
requests, and only working on many shards at once, ahead of `load`, makes up for the waits.
"""

import collections
import contextlib
import functools
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import TEXT, Array, Arrays, Unreadable
from jaxtraj._arrays.image_codec import image_layout, require_decoders
from jaxtraj._arrays.images import DeclaredFrames, UnsizedFrames
from jaxtraj._arrays.views import MemoryArray
from jaxtraj._base.errors import FormatError, SelectionError, Unsupported, listing, require, warn
from jaxtraj._base.executors import Executor, run_on
from jaxtraj._base.loose_values import as_bool, as_int
from jaxtraj._base.paths import Wants
from jaxtraj._base.progress import progress_bar
from jaxtraj._base.threads import Handover, ThreadPool
from jaxtraj._containers.tfrecord.arrays import StringList, list_array
from jaxtraj._containers.tfrecord.features import Feature
from jaxtraj._containers.tfrecord.records import Record
from jaxtraj._formats.reader import (
    Contents,
    Entry,
    Listing,
    Probe,
    ReadOptions,
    ScanningReader,
    StreamingReader,
    wants_nothing,
)
from jaxtraj._formats.rlds.scan import Outline, SplitScan
from jaxtraj._formats.rlds.schema import FEATURES_FILE, RLDSSchema
from jaxtraj._formats.rlds.splits import SHARD_NAME, chosen_episodes, list_splits
from jaxtraj._io.files import File, Handle
from jaxtraj._io.locations import Location
from jaxtraj._io.metadata import read_json
from jaxtraj._io.remote.store import MAX_IN_FLIGHT

_INFO_FILE = "dataset_info.json"
_VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+")
# An image's header, unless it has a thumbnail or a colour profile.
_IMAGE_HEAD_BYTES = 1000
# A list with more for each step is wide, as an embedding is.
_NARROW_ROW_BYTES = 256
_SHARDS_IN_FLIGHT = 512
_interned = np.frompyfunc(sys.intern, 1, 1)

# More than can ask at once, since those that are done wait for their turn.
_MAX_SHARDS = 2 * MAX_IN_FLIGHT

# Gives the arrays of each of one shard's entries in turn, or why that one is unreadable.
DescribeShard = Callable[[list[Entry]], Iterator[Arrays | FormatError]]
_Results = Handover[tuple[Entry, Arrays | FormatError]]


class RLDSReader(StreamingReader, ScanningReader):
    format = "rlds"

    def __init__(self, location: Location, options: ReadOptions) -> None:
        super().__init__(location, options)
        self._scans: list[SplitScan] = []
        self._entries: list[Entry] = []
        self._files: dict[File, tuple[File, ...]] = {}
        self._has_verified = self._has_decoders = False
        self._ahead: ShardsAhead | None = None
        self._learnt: dict[Entry, Arrays] = {}
        self._metadata: tuple[File, ...] = ()
        # For values, by whether they are wide. Wide ones must not crowd out the many narrow ones,
        # since what is not held costs a request for each list.
        self._room = options.shared.setdefault(
            "rlds room", {False: options.budget / 2, True: options.budget / 4}
        )

    @classmethod
    def recognises(cls, probe: Probe) -> bool:
        return probe.is_folder and (_is_version(probe.location) or bool(_versions(probe.location)))

    @classmethod
    def look_for(cls, folder: Location) -> None:
        folder.look_up([_INFO_FILE, FEATURES_FILE])

    def listing(self) -> Listing:
        require("google_crc32c", "rlds", "Reading RLDS")
        folder = self._version_folder()
        about = read_json(info_file := (folder / _INFO_FILE).file())
        self._schema = schema = RLDSSchema((folder / FEATURES_FILE).file())
        self._metadata = schema.file, info_file  # Its counts decide which record a name means.
        if schema.unread_fields:
            example, reason = next(iter(schema.unread_fields.items()))
            warn(
                f"{schema.file.path}: left the episode field(s) {listing(schema.unread_fields)} "
                f"out of `meta`. For {example!r}: {reason}."
            )
        splits = list_splits(folder / _INFO_FILE, about)
        if any(shard.is_short for split in splits for shard in split.shards):
            self.corrected(
                "counted the episodes that a short shard lacks, in names and slices", None
            )
        self._scans = [SplitScan(split, schema, not self.options.checks_ahead) for split in splits]
        for scan in self._scans:
            name, numbers = scan.split.name, itertools.count()
            meta = {"splits": (name,)}
            self._entries += [
                Entry(f"{name}_{next(numbers)}", shard.path, meta, (scan, at, record))
                for at, shard in enumerate(scan.split.shards)
                for record in range(shard.count)
            ]
        info = about | {"splits": [split.name for split in splits]}
        features = {p: f for p, f in schema.steps.items() if isinstance(f, Feature)}
        cameras = [path for path, feature in features.items() if feature.encoding == "image"]
        return Listing(self._entries, info, cameras=cameras, terminal_roots=())

    def expect(self, entries: Sequence[Entry], wants: Wants, limit: int | None) -> None:
        # Workers have no keys for what is being downloaded.
        if self.options.executor and not (self.location.is_remote and self.options.downloads):
            self._describe_elsewhere(self.options.executor, entries[:limit], wants)
        elif self.location.is_remote:
            for scan in self._scans:
                scan.open()
            remote = [e for e in entries if e.locator[0].split.shards[e.locator[1]].is_remote]
            self._ahead = ShardsAhead(remote, functools.partial(self._describe, wants), limit)

    def contents(self, entry: Entry, wants: Wants) -> Contents:
        ready = self._ahead.arrays(entry) if self._ahead else self._learnt.get(entry, {})
        outline = _outline(entry)
        arrays = self._arrays(outline.record, wants, ready)
        meta = _meta(outline) | entry.meta
        return Contents(outline.record.rows, arrays, meta, _step_tasks(outline))

    def in_split(self, name: str, listed: Listing) -> Sequence[Entry]:
        lengths = {s.split.name: [shard.count for shard in s.split.shards] for s in self._scans}
        try:
            chosen = chosen_episodes(name, lengths)
        except SelectionError as error:
            raise SelectionError(f"{self.path}: {error}") from None
        names = {f"{split}_{number}" for split, numbers in chosen.items() for number in numbers}
        return [entry for entry in listed.entries if entry.name in names]

    def verify(self, entry: Entry) -> None:
        _outline(entry).record.scan()
        self._has_verified = True

    def close(self) -> None:
        self._learnt = {}
        if self._ahead:
            self._ahead.stop()
            self._ahead = None
        if self._has_verified and self.options.keeps_scans:
            for scan in self._scans:
                scan.keep()

    def find_tasks(self) -> Sequence[str]:
        total = len(self._entries) if self._schema.instructions else 0
        texts: dict[str, None] = {}
        entries = self._entries[:total]
        self.expect(
            [e for e in entries if not e.locator[0].knows(*e.locator[1:])], wants_nothing, None
        )
        with (
            contextlib.closing(self),
            progress_bar(self.options.progress, "Listing tasks", total, " episodes") as advance,
        ):
            for entry in entries:
                with contextlib.suppress(FormatError):  # It is reported if it is chosen.
                    if self._ahead:
                        self._ahead.arrays(entry)
                    texts |= {text: None for _, text in _outline(entry).tasks}
                advance(1)
        return list(texts)

    def _describe_elsewhere(
        self, executor: Executor, entries: Sequence[Entry], wants: Wants
    ) -> None:
        """A task for each shard. What one cannot read is left for `contents` to meet."""
        for scan in self._scans:
            scan.open()
        unknown = (e for e in entries if not e.locator[0].knows(*e.locator[1:]))
        by_shard = (list(own) for _, own in itertools.groupby(unknown, lambda e: e.locator[:2]))
        shards = [
            own for own in by_shard if own[0].locator[0].split.shards[own[0].locator[1]].records
        ]
        options = ReadOptions(
            checks_ahead=self.options.checks_ahead, downloads=self.options.downloads
        )
        reader = RLDSReader(Location(""), options)
        reader._schema, paths = self._schema, set(filter(wants, self._schema.steps))
        tasks = (
            functools.partial(
                reader._describe_shard,
                own[0].locator[0].of_shard(own[0].locator[1]),
                [entry.locator[2] for entry in own],
                paths,
            )
            for own in shards
        )
        with progress_bar(self.options.progress, "Scanning", len(shards), " shards") as advance:
            for results, own in zip(run_on(executor, tasks, _SHARDS_IN_FLIGHT), shards):
                for entry, (outline, values) in zip(own, results):
                    if outline is not None:
                        file = entry.locator[0].learn(entry.locator[1], outline).file
                        files = self._files.setdefault(file, (file, *self._metadata))
                        arrays = {path: MemoryArray(x, files) for path, x in values.items()}
                        self._learnt[entry] = {
                            p: x for p, x in arrays.items() if self._takes_room(x)
                        }
                advance(1)

    def _describe_shard(
        self, scan: SplitScan, numbers: list[int], paths: set[str]
    ) -> list[tuple[Outline | None, dict[str, np.ndarray]]]:
        """In a worker: each record's outline, and the values that came along the way."""
        entries = [Entry("", "", locator=(scan, 0, number)) for number in numbers]
        results: list[tuple[Outline | None, dict[str, np.ndarray]]] = []
        for entry, arrays in zip(entries, self._describe(paths.__contains__, entries)):
            if isinstance(arrays, FormatError):
                results.append((None, {}))
                continue
            if self.options.checks_ahead:
                with contextlib.suppress(FormatError):
                    self.verify(entry)
            values = {p: x.values for p, x in arrays.items() if isinstance(x, MemoryArray)}
            results.append((_outline(entry), values))
        return results

    def _takes_room(self, array: Array) -> bool:
        """Whether its values may be held. If so, they count from now on."""
        is_wide = array.row_bytes > _NARROW_ROW_BYTES
        fits = array.nbytes <= self._room[is_wide]
        self._room[is_wide] -= array.nbytes * fits
        return fits

    def _describe(self, wants: Wants, entries: list[Entry]) -> Iterator[Arrays | FormatError]:
        """Of one remote shard. Stepping through a record fetches its small lists along the way,
        so a stream takes their values now, rather than by a request for each later.
        """
        scan, shard, _ = entries[0].locator
        handle = scan.split.shards[shard].require_records().file.open_sequential()
        keeps_values = not (self.options.downloads or self.options.trusts_lists)
        steps = (feature for feature in self._schema.steps.values() if isinstance(feature, Feature))
        has_large_lists = any(feature.is_large for feature in steps)
        for entry in entries:
            try:
                record = scan.outline(shard, entry.locator[2], handle).record
                if keeps_values and not has_large_lists:  # Its bytes are fetched anyway.
                    record.verify_through(handle)
            except FormatError as error:
                yield error
                continue
            arrays = self._arrays(record, wants, {}, handle)
            if keeps_values:
                arrays = {p: self._loaded(x, p, record, handle) for p, x in arrays.items()}
            handle.drop_before(record.byte_range().stop)
            yield arrays

    def _loaded(
        self, array: Array | Unreadable, path: str, record: Record, through: Handle
    ) -> Array | Unreadable:
        """A small list's values, while there is room. Any other list stays as it is."""
        feature = self._schema.steps[path]
        if not isinstance(array, Array) or isinstance(feature, str):
            return array
        if feature.is_large or feature.encoding == "image" or not self._takes_room(array):
            return array
        try:
            with record.open(through) as opened:
                values = opened.values(feature, record.rows).copy()
        except FormatError:
            return array  # `load` will refuse it.
        # An instruction is repeated for every step.
        return MemoryArray(_interned(values) if values.dtype == TEXT else values, array.files)

    def _arrays(
        self, record: Record, wants: Wants, ready: Arrays, through: Handle | None = None
    ) -> Arrays:
        arrays: Arrays = {}
        for path, feature in self._schema.steps.items():
            if not wants(path):
                continue
            if path in ready:
                arrays[path] = ready[path]
            elif isinstance(feature, str):
                arrays[path] = Unsupported(feature)
            elif record.has(feature):
                mismatch = record.mismatch(feature, record.rows)
                arrays[path] = mismatch or self._array(record, feature, through)
        return arrays

    def _array(
        self, record: Record, feature: Feature, through: Handle | None
    ) -> Array | Unreadable:
        files = self._files.setdefault(record.file, (record.file, *self._metadata))
        # One checksum covers the frames too, so a stream reads its small leaves without it.
        is_checked = feature.is_large or self.options.checks_ahead
        if feature.encoding != "image":
            return list_array(record, feature, files, is_checked)
        strings = StringList(record, feature, files, is_checked)
        try:
            if not self._has_decoders:
                require_decoders("rlds")
                self._has_decoders = True
            if -1 not in feature.inner or not record.rows:
                return DeclaredFrames(strings, tuple(map(abs, feature.inner)), feature.dtype)
            found = _first_frame_shape(record, feature, through)
        except (ImportError, FormatError) as error:
            return error
        shape = tuple(own if side < 0 else side for side, own in zip(feature.inner, found))
        return UnsizedFrames(strings, shape, feature.dtype)

    def _version_folder(self) -> Location:
        if _is_version(self.location):
            return self.location
        *older, newest = _versions(self.location)
        if older:
            warn(
                f"{self.path}: reading version {newest!r}, not {listing(older)}. "
                "To choose, pass a version's folder."
            )
        return self.location / newest


def _outline(entry: Entry) -> Outline:
    scan, shard, number = entry.locator
    return scan.outline(shard, number)


def _first_frame_shape(record: Record, feature: Feature, through: Handle | None) -> tuple[int, ...]:
    with record.open(through) as opened:
        with contextlib.suppress(FormatError):
            return image_layout(opened.first_string(feature, _IMAGE_HEAD_BYTES))[0]
        return image_layout(opened.first_string(feature, record.size))[0]


def _meta(outline: Outline) -> dict[str, Any]:
    fields = outline.fields
    known = {
        "success": _success(outline),
        "task": outline.tasks[0][1] if outline.tasks else None,
        "seed": as_int(fields.get("seed")),
    }
    # A field of such a name that says something else, such as the number of a task, is kept too.
    others = {
        f"episode_metadata/{key}": fields[key]
        for key, value in known.items()
        if fields.get(key) not in (None, value)
    }
    return fields | known | others


def _success(outline: Outline) -> bool | None:
    fields = outline.fields
    # RT-1's `aspects` are ratings. An episode that nobody rated has them all false.
    is_rated = as_bool(fields.get("aspects/has_aspects")) is not False
    rating = fields.get("aspects/success") if is_rated else None
    stated = map(as_bool, [fields.get("success"), rating, outline.step_success])
    return next((value for value in stated if value is not None), None)


def _step_tasks(outline: Outline) -> list[str] | None:
    if len(outline.tasks) < 2:
        return None
    stops = [*(start for start, _ in outline.tasks[1:]), outline.record.rows]
    return [text for (start, text), stop in zip(outline.tasks, stops) for _ in range(start, stop)]


def _is_version(folder: Location) -> bool:
    """Shards alone count too, so that the error can name what is missing."""
    names = set(folder.names()) if folder.is_readable() else set()
    return {_INFO_FILE, FEATURES_FILE} <= names or any(map(SHARD_NAME.fullmatch, names))


def _versions(folder: Location) -> list[str]:
    """Oldest first."""
    names = folder.names() if folder.is_readable() else []
    return [name for name in names if _VERSION.fullmatch(name) and _is_version(folder / name)]


class ShardsAhead:
    """A thread for each of the next shards.

    Args:
        entries: Those that will be asked for, in this order.
        limit: If set, the asking may end after so many. The threads then begin with the shards
            that have these, and their number doubles with each shard that was not enough.
    """

    def __init__(self, entries: Sequence[Entry], describe: DescribeShard, limit: int | None):
        self._describe = describe
        self._waiting = collections.deque(
            list(shard) for _, shard in itertools.groupby(entries, lambda entry: entry.file)
        )
        self._shards = len({entry.file for entry in entries[:limit]})
        self._unasked = set(entries)
        # For each shard, its last entry, and what its thread hands over.
        self._running: collections.deque[tuple[Entry, _Results]] = collections.deque()
        self._latest: tuple[Entry | None, Arrays | FormatError] = None, {}
        self._threads = ThreadPool(_MAX_SHARDS)

    def arrays(self, entry: Entry) -> Arrays:
        """Waits for an entry. Gives nothing for one that was not expected, or is long past."""
        while entry in self._unasked:
            self._start_more()
            last, results = self._running[0]
            done, result = next(results)
            self._latest = done, result
            self._unasked.remove(done)
            if done is last:
                self._running.popleft()
                self._shards = min(2 * self._shards, _MAX_SHARDS)
        latest, result = self._latest
        if latest is not entry:
            return {}
        if isinstance(result, FormatError):
            raise result
        return result

    def stop(self) -> None:
        """Each thread ends after the record that it is reading."""
        self._threads.stop()

    def _start_more(self) -> None:
        while self._waiting and len(self._running) < min(self._shards, _MAX_SHARDS):
            entries = self._waiting.popleft()
            results = Handover(self._threads, functools.partial(self._results, entries))
            self._running.append((entries[-1], results))

    def _results(self, entries: list[Entry]) -> Iterator[tuple[Entry, Arrays | FormatError]]:
        return zip(entries, self._describe(entries))
