"""Listing the datasets' episodes, and describing the chosen ones, without reading step data.

Only this module and `renaming.py` ask a reader anything.

Remote files are read by ranges until it is known which are needed. Ranges are slow, so a file that
is sure to be among those is downloaded at once.
"""

import collections
import contextlib
import dataclasses
import itertools
import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

from jaxtraj._arrays.fill import Damage
from jaxtraj._base.errors import FormatError, SelectionError, listing, warn
from jaxtraj._base.paths import Wants
from jaxtraj._base.progress import progress_bar
from jaxtraj._base.threads import for_each
from jaxtraj._episodes.concat import merge_info
from jaxtraj._episodes.corrections import EDITS_DIGEST, with_corrections
from jaxtraj._episodes.meta import Meta, make_meta
from jaxtraj._episodes.storing import SEGMENTS
from jaxtraj._formats.reader import (
    Contents,
    Entry,
    ScanningReader,
    StreamingReader,
    wants_nothing,
)
from jaxtraj._io.fingerprint import relative
from jaxtraj._io.locations import AccessLog, Location, MissingFile
from jaxtraj._io.remote.download import download
from jaxtraj._io.remote.remotes import CannotStream
from jaxtraj._io.urls import is_url
from jaxtraj._load.discover import Found, discover, split_pattern
from jaxtraj._load.edits import Edit, segment_metas
from jaxtraj._load.edits_file import comparable_name
from jaxtraj._load.renaming import Moves, OpenDataset
from jaxtraj._load.request import Problems, Request


@dataclasses.dataclass(slots=True)
class Described:
    """A chosen episode. `meta["length"]` is after alignment; `contents.length` is as stored.

    Attributes:
        align: Which action is dropped, if one is: as `load` was told, or else as its format says.
        edit: What `edits` says of it. `contents` and `meta` have its labels already.
    """

    dataset: OpenDataset
    entry: Entry
    contents: Contents
    meta: Meta
    align: str | None
    edit: Edit | None = None

    @property
    def first_step(self) -> int:
        """The stored row of step 0, for the leaves that go with the action."""
        return int(self.align == "drop_first_action")


class Catalog:
    """Every episode of the datasets that were found, numbered before any filtering.

    Attributes:
        format: That of all its datasets.
        opt_in: The top-level keys that load only when `keys` names them.
        filter_results: For an index: each meta that `where` was asked about, and its answer.
        used: The stored paths behind the leaves, once these are planned.
    """

    def __init__(self, request: Request, problems: Problems, access_log: AccessLog) -> None:
        self._request = request
        self._problems = problems
        found = discover(request, problems, access_log)
        _fetch_datasets(request, found)
        reader_type, first = found[0]
        if unknown := set(request.options) - set(reader_type.option_names):
            raise ValueError(
                f"The {reader_type.format} format has no option {listing(unknown)}. "
                f"Its options are: {listing(reader_type.option_names)}."
            )
        self.format = reader_type.format
        self.datasets = self._list(found)
        self.opt_in = {*self.datasets[0].listing.opt_in, "next_obs"}
        self.used: Sequence[str] = ()
        self.filter_results: list[tuple[Meta, bool]] = []
        # By `meta["id"]`.
        self._entries = [(own, entry) for own in self.datasets for entry in own.listing.entries]
        self._name = first.path + (f" and {len(found) - 1} more" if len(found) > 1 else "")
        self._edits: Mapping[Entry, Edit] = {}
        if request.edits.digest:
            entries = [entry for _, entry in self._entries]
            self._edits = request.edits.by_entry(entries, _folders(request, access_log))

    @property
    def size(self) -> int:
        """How many episodes are listed, chosen or not."""
        return len(self._entries)

    def info(self) -> dict[str, Any]:
        standard = {"format": self.format, "env_id": None, "fps": None}
        ours: dict[str, Any] = {"format": self.format, "skipped": [], "notices": []}
        merged = merge_info([dataset.listing.info | ours for dataset in self.datasets])
        if self._request.edits.digest:
            merged[EDITS_DIGEST] = self._request.edits.digest
        return with_corrections(standard | merged, self.corrections())

    def corrections(self) -> list[Mapping[str, Any]]:
        return [entry for dataset in self.datasets for entry in dataset.corrections()]

    def default_paths(self) -> list[str]:
        paths = (path for dataset in self.datasets for path in dataset.listing.default_paths)
        return list(dict.fromkeys(paths))

    def telling_files(self) -> dict[tuple[str | None, str | None], str]:
        """The `"file"` that an edit needs, by the file and name of each episode that shares one."""
        counts = collections.Counter(comparable_name(entry.name) for _, entry in self._entries)
        folder = _folders(self._request, self._request.access_log())[0]
        shared = (e for _, e in self._entries if counts[comparable_name(e.name)] > 1)
        return {(entry.file, entry.name): relative(entry.file, folder) for entry in shared}

    def cameras(self) -> set[str]:
        return {path for dataset in self.datasets for path in dataset.listing.cameras}

    def tasks(self, numbered: bool) -> Iterator[str]:
        """Of all episodes, so that two selections from one dataset number their tasks alike.

        Tasks that take reading to find are included only if they will be `numbered`.
        """
        for dataset in self.datasets:
            yield from dataset.listing.tasks
            if numbered and isinstance(dataset.reader, ScanningReader):
                yield from dataset.reader.find_tasks()
            for entry in dataset.listing.entries:
                if entry.meta.get("task") is not None:
                    yield entry.meta["task"]
        yield from self._request.edits.tasks()

    def notices(self, chosen: Sequence[Mapping[str, Any]]) -> list[dict[str, str | None]]:
        """What the readers noticed of the chosen keys, in the episodes with this meta."""
        if not any(dataset.reader.notices for dataset in self.datasets):
            return []
        selection = self._request.selection
        files = {(self._entries[meta["id"]][0], meta["name"]): meta["file"] for meta in chosen}
        notices: list[dict[str, str | None]] = []
        for dataset in self.datasets:
            for (code, episode, key), message in dataset.notices().items():
                file = dataset.reader.path if episode is None else files.get((dataset, episode))
                is_chosen = key is None or key in self.used or selection.touches(key, self.opt_in)
                if file and is_chosen:
                    place = {"file": file, "episode": episode, "key": key}
                    notices.append({"code": code, **place, "message": message})
        return notices

    def describe(self, wants: Wants) -> list[Described]:
        """The chosen episodes that have steps, with their wanted arrays."""
        empty: list[str] = []
        with contextlib.closing(self._chosen(wants, empty)) as chosen:
            described = list(_limited(chosen, self._request.limit))
        self._problems.require_survivors(len(described))
        if not described:
            raise self._nothing_left(empty)
        if empty:
            warn(f"{self._name}: left out {len(empty)} episode(s) with no steps: {listing(empty)}.")
        self._note_corrections(described)
        return described

    def release(self) -> None:
        """After describing. What a locator holds, such as values, is then freed with its column."""
        if not isinstance(self.datasets[0].reader, ScanningReader):
            for _, entry in self._entries:
                entry.locator = None

    def verify(self, chosen: Sequence[Mapping[str, Any]]) -> dict[int, FormatError]:
        """Lets the readers make their slow passes. Returns the errors by position in `chosen`."""
        if not isinstance(self.datasets[0].reader, ScanningReader):
            return {}
        damage = Damage(self._request.skips)
        entries = [self._entries[meta["id"]] for meta in chosen]
        with progress_bar(self._request.progress, "Scanning", len(chosen), " episodes") as advance:

            def verify(numbers: list[int]) -> None:
                for number in numbers:
                    dataset, entry = entries[number]
                    try:
                        cast(ScanningReader, dataset.reader).verify(entry)
                    except FormatError as error:
                        damage.add(number, error.within(entry.file, entry.name))
                    advance(1)

            # A thread for each file, so that each is read from front to back.
            by_file = itertools.groupby(range(len(entries)), lambda number: entries[number][1].file)
            for_each(verify, [list(numbers) for _, numbers in by_file])
        for dataset in self.datasets:
            dataset.close()
        return damage.errors

    def _list(self, found: Sequence[Found]) -> list[OpenDataset]:
        """The datasets that have episodes."""
        options, moves = self._request.for_readers(), Moves(self._request.rename)
        companions = found[0][0].companions([location for _, location in found])
        options = dataclasses.replace(options, companions=companions)
        parts = {part.path for own in companions.values() for part in own}
        found = [own for own in found if own[1].path not in parts]
        datasets, empty = [], []
        for reader_type, location in found:
            with (
                self._problems.guard(location.path),
                contextlib.closing(reader_type(location, options)) as reader,
            ):
                dataset = OpenDataset(reader, moves)
                if dataset.listing.entries:
                    datasets.append(dataset)
                elif dataset.listing.may_be_empty:
                    empty.append(location.path)
                else:
                    raise self._no_episodes(location.path, is_alone=len(found) == 1)
        self._problems.require_survivors(len(datasets))
        if not datasets:
            raise self._no_episodes(empty[0], is_alone=True)
        if empty:
            warn(f"Left out {len(empty)} dataset(s) with no episodes: {listing(empty)}.")
        return datasets

    def _chosen(self, wants: Wants, empty: list[str]) -> Generator[Described, None, None]:
        """One at a time, so that a `limit` spares the rest. Adds those with no step to `empty`."""
        request = self._request
        left_out = self._outside_split()
        dropped = {entry for entry, edit in self._edits.items() if edit.drops} - left_out
        left_out |= {entry for entry in dropped if not self._edits[entry].has_guard}
        unwanted = left_out | dropped
        _fetch_episodes(request, (own for own in self._entries if own[1] not in unwanted))
        numbers = itertools.count()
        with progress_bar(request.progress, "Listing", len(self._entries), " episodes") as advance:
            for dataset in self.datasets:
                entries = dataset.listing.entries
                with contextlib.closing(dataset):
                    dataset.expect([e for e in entries if e not in left_out], wants, request.limit)
                    for entry, number in zip(entries, numbers):
                        advance(1)
                        if entry in left_out:
                            continue
                        if entry in dropped:
                            with contextlib.suppress(FormatError):  # That may be why it is dropped.
                                self._described(dataset, entry, number, wants_nothing)
                            continue
                        episode = self._describe(dataset, entry, number, wants)
                        if episode is not None and episode.meta["length"]:
                            yield episode
                        elif episode is not None:
                            empty.append(entry.name)

    def _outside_split(self) -> set[Entry]:
        name = self._request.split
        if name is None:
            return set()
        entries = {entry for _, entry in self._entries}
        for dataset in self.datasets:
            entries.difference_update(dataset.reader.in_split(name, dataset.listing))
        return entries

    def _describe(
        self, dataset: OpenDataset, entry: Entry, number: int, wants: Wants
    ) -> Described | None:
        """`None` for an episode that is filtered out or skipped."""
        request = self._request
        is_filtered = request.success_only or request.where is not None
        passed = self._filtered(dataset, entry, number) if is_filtered else None
        if is_filtered and passed is None:
            return None
        try:
            episode = self._described(dataset, entry, number, wants)
        except FormatError as error:
            self._problems.add(error.within(entry.file, entry.name), entry.file, entry.name)
            return None
        if passed is not None and SEGMENTS in passed:
            episode.meta = Meta(episode.meta | {SEGMENTS: passed[SEGMENTS]})
        return episode

    def _described(
        self, dataset: OpenDataset, entry: Entry, number: int, wants: Wants | None
    ) -> Described:
        """With its edits. Without `wants`, it is described from the list alone."""
        contents = dataset.contents(entry, wants) if wants else Contents(entry.length or 0, {})
        align, edit = self._align(dataset), self._edits.get(entry)
        length = contents.length if align is None else max(0, contents.length - 1)
        first_step, segments = int(align == "drop_first_action"), None
        if edit is not None:
            edit.require_fit(contents.length, length)
            contents, segments = edit.labelled(entry, contents, first_step), edit.segments(length)
        known = entry.meta if contents.meta is None else contents.meta
        if contents.step_tasks is not None and length:
            known = known | {"task": contents.step_tasks[first_step]}
        if segments is not None:
            known = known | {SEGMENTS: segments}
        meta = make_meta(number, entry.name, entry.file, length, known)
        return Described(dataset, entry, contents, meta, align, edit)

    def _filtered(self, dataset: OpenDataset, entry: Entry, number: int) -> Meta | None:
        """Its meta, with the segments that pass, unless nothing does. No array is described."""
        is_missing = False
        try:
            episode = self._described(dataset, entry, number, wants_nothing)
        except FormatError as error:
            # The list tells enough for `where` to pass over what was not downloaded.
            if not (isinstance(error, MissingFile) and entry.length):
                self._problems.add(error.within(entry.file, entry.name), entry.file, entry.name)
                return None
            episode, is_missing = self._described(dataset, entry, number, None), True
        meta, tasks = episode.meta, episode.contents.step_tasks
        if not meta["length"]:
            return meta  # So that it is reported.
        needs_success = self._request.success_only and not is_missing
        if episode.edit is None or SEGMENTS not in meta:
            return meta if self._passes(meta, needs_success) else None

        passed = []
        for segment, own in segment_metas(meta, tasks and tasks[episode.first_step :]):
            if needs_success and own["success"] is None:
                if _succeeded(meta):
                    raise episode.edit.unknown_outcome(own["name"])
            elif self._passes(own, needs_success):
                passed.append(segment)
        return Meta(meta | {SEGMENTS: passed}) if passed else None

    def _passes(self, meta: Meta, needs_success: bool) -> bool:
        """Asks `success_only` and `where`."""
        request = self._request
        if needs_success and not _succeeded(meta):
            return False
        if request.where is None:
            return True
        is_chosen = bool(request.where(meta))
        if request.index is not None:
            self.filter_results.append((meta, is_chosen))
        return is_chosen

    def _align(self, dataset: OpenDataset) -> str | None:
        align = self._request.align or dataset.listing.align
        return None if align == "as_stored" else align

    def _note_corrections(self, described: Sequence[Described]) -> None:
        for episode in described:
            reader = episode.dataset.reader
            if episode.entry.correction is not None:
                reader.corrected(**episode.entry.correction)
            if episode.align is not None and self._request.align is None:
                change = f'aligned by "{episode.align}", which its recorder needs'
                reader.corrected(change, 'align="as_stored"')

    def _no_episodes(self, path: str, is_alone: bool) -> FormatError:
        remedy = "." if is_alone else ", or leave it out with on_error='skip'."
        return FormatError(
            f"this {self.format} dataset has no episodes. Record or download it again{remedy}",
            file=path,
        )

    def _nothing_left(self, empty: list[str]) -> Exception:
        names = ("split", "success_only", "where")
        filters = ["edits"] if any(edit.drops for edit in self._edits.values()) else []
        filters += [name for name in names if getattr(self._request, name)]
        if not filters:
            return FormatError(
                f"no episode has any steps ({listing(empty)}). Record it again.", file=self._name
            )
        return SelectionError(
            f"{self._name}: no episode of its {len(self._entries)} is left after "
            f"{' and '.join(filters)}. Load without that, and look at `episodes.meta`."
        )


def _folders(request: Request, access_log: AccessLog) -> list[str]:
    """What the `"file"` of an edit may be relative to: the paths' common folder, or any one's."""
    folders = list(dict.fromkeys(split_pattern(path, access_log)[0].path for path in request.paths))
    if len(folders) > 1 and not request.has_urls:
        with contextlib.suppress(ValueError):  # They are on several drives.
            folders.insert(0, os.path.commonpath(folders))
    return folders


def _limited(chosen: Iterator[Described], limit: int | None) -> Iterator[Described]:
    """Each segment counts as an episode."""
    for episode in chosen:
        if limit is not None and SEGMENTS in episode.meta:
            episode.meta = Meta(episode.meta | {SEGMENTS: episode.meta[SEGMENTS][:limit]})
        yield episode
        if limit is not None:
            limit -= len(episode.meta.get(SEGMENTS, [episode]))
            if not limit:
                return


def _succeeded(meta: Meta) -> bool:
    if meta["success"] is None:
        raise SelectionError(
            f"{meta['file']}, episode {meta['name']!r}: the dataset does not say whether it is a "
            "success, so `success_only` cannot apply. Load without it, and choose with `where`, "
            "or with `episodes.with_meta(success=...)` and `filter`."
        )
    return bool(meta["success"])


def _fetch_datasets(request: Request, found: Sequence[Found]) -> None:
    """Before listing: datasets that are one file each, if each will give an episode."""
    if request.has_urls and not request.downloads:
        for reader, location in found:
            if is_url(location.path) and not issubclass(reader, StreamingReader):
                raise CannotStream(f"{location.path} has the format {reader.format!r}")
    is_choosy = request.split or request.limit or request.where or request.success_only
    if request.fetches_files and (len(found) == 1 or not is_choosy):
        _download(request, (location for _, location in found))


def _fetch_episodes(request: Request, candidates: Iterable[tuple[OpenDataset, Entry]]) -> None:
    """Before describing: the files of the episodes in the split, if no more is asked of those."""
    if request.fetches_files and not (request.where or request.success_only):
        chosen = itertools.islice(candidates, request.limit)
        places = {entry.file: dataset.reader.location for dataset, entry in chosen}
        _download(request, (place.locate(file) for file, place in places.items()))


def _download(request: Request, locations: Iterable[Location]) -> None:
    files = (location.find() for location in locations if location.is_remote)
    download(filter(None, files), request.progress)
