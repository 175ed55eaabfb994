"""Listing a dataset's episodes and keeping the chosen ones, without reading step data."""

import contextlib
import dataclasses
import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

from jaxtraj._arrays.fill import Damage
from jaxtraj._base.errors import FormatError, SelectionError, listing, warn
from jaxtraj._base.paths import Wants
from jaxtraj._base.progress import progress_bar
from jaxtraj._base.threads import for_each
from jaxtraj._episodes.concat import merge_info
from jaxtraj._episodes.corrections import with_corrections
from jaxtraj._episodes.meta import Meta, make_meta
from jaxtraj._formats.reader import Contents, Entry, Listing, Reader
from jaxtraj._io.journal import Journal
from jaxtraj._io.locations import MissingFile
from jaxtraj._load.discover import discover
from jaxtraj._load.fetching import fetch_datasets, fetch_episodes
from jaxtraj._load.renaming import Renamed
from jaxtraj._load.request import Problems, Request


@dataclasses.dataclass(slots=True)
class Described:
    """A chosen episode. `meta["length"]` is after alignment; `contents.length` is as stored.

    Attributes:
        align: Which action is dropped, if one is: as `load` was told, or else as its format says.
    """

    reader: Reader
    entry: Entry
    contents: Contents
    meta: Meta
    align: str | None

    @property
    def first_step(self) -> int:
        """The stored row of step 0, for the leaves that go with the action."""
        return int(self.align == "drop_first_action")


class Catalog:
    """Every episode of the datasets that were found, numbered before any filtering.

    Attributes:
        verdicts: For an index: each meta that `where` was asked about, and its answer.
        used: The stored paths behind the leaves, once these are planned.
    """

    def __init__(self, request: Request, problems: Problems, journal: Journal) -> None:
        found = discover(request.paths, request.format, problems, journal)
        fetch_datasets(request, found)
        self.reader_type = found[0][0]
        if unknown := set(request.options) - set(self.reader_type.option_names):
            raise ValueError(
                f"The {self.reader_type.format} format has no option {listing(unknown)}. "
                f"Its options are: {listing(self.reader_type.option_names)}."
            )
        self._request, self._problems = request, problems
        self._listed: dict[Reader, Listing] = {}
        options, empty = request.for_readers(), []
        for reader_type, location in found:
            with (
                problems.guard(location.path),
                contextlib.closing(_renamed(reader_type(location, options), request)) as reader,
            ):
                if (listed := reader.listing()).entries:
                    self._listed[reader] = listed
                elif listed.may_be_empty:
                    empty.append(location.path)
                else:
                    raise self._no_episodes(location.path, is_alone=len(found) == 1)
        problems.require_survivors(len(self._listed))
        if not self._listed:
            raise self._no_episodes(empty[0], is_alone=True)
        if empty:
            warn(f"Left out {len(empty)} dataset(s) with no episodes: {listing(empty)}.")
        # By `meta["id"]`.
        self._entries = [
            (r, entry) for r, listed in self._listed.items() for entry in listed.entries
        ]
        self._name = found[0][1].path + (f" and {len(found) - 1} more" if len(found) > 1 else "")
        self.used: Sequence[str] = ()
        self.verdicts: list[tuple[Meta, bool]] = []

    def info(self) -> dict[str, Any]:
        standard = {"format": self.reader_type.format, "env_id": None, "fps": None}
        ours: dict[str, Any] = {"format": standard["format"], "skipped": [], "notices": []}
        merged = merge_info([listed.info | ours for listed in self._listed.values()])
        return with_corrections(standard | merged, self.corrections())

    def infos(self) -> dict[Reader, dict[str, Any]]:
        """Each dataset's own."""
        return {reader: listed.info for reader, listed in self._listed.items()}

    def corrections(self) -> list[Mapping[str, Any]]:
        return [entry for reader in self._listed for entry in reader.corrections.values()]

    def default_paths(self) -> list[str]:
        return [*dict.fromkeys(path for x in self._listed.values() for path in x.default_paths)]

    def cameras(self) -> set[str]:
        return {path for listed in self._listed.values() for path in listed.cameras}

    def tasks(self, numbered: bool) -> Iterator[str]:
        """Of all episodes, so that two selections from one dataset number their tasks alike.

        Tasks that take reading to find are included only if they will be `numbered`.
        """
        for reader, listed in self._listed.items():
            yield from listed.tasks
            yield from reader.find_tasks() if numbered else ()
            yield from (e.meta["task"] for e in listed.entries if e.meta.get("task") is not None)

    def siblings(self, episode: Described) -> list[Entry]:
        """Every entry of the episode's own file or folder."""
        return self._listed[episode.reader].entries

    def notices(self, chosen: Sequence[Mapping[str, Any]]) -> list[dict[str, str | None]]:
        """What the readers noticed of the chosen keys, in the episodes with this meta."""
        if not any(reader.notices for reader in self._listed):
            return []
        selection, opt_in = self._request.selection, {*self.reader_type.opt_in, "next_obs"}
        files = {(self._entries[meta["id"]][0], meta["name"]): meta["file"] for meta in chosen}
        return [
            {"code": code, "file": file, "episode": episode, "key": key, "message": message}
            for reader in self._listed
            for (code, episode, key), message in reader.notices.items()
            if key is None or key in self.used or selection.touches(key, opt_in)
            if (file := reader.path if episode is None else files.get((reader, episode)))
        ]

    def describe(self, wants: Wants) -> list[Described]:
        """The chosen episodes that have steps, with their wanted arrays."""
        empty: list[str] = []
        with contextlib.closing(self._chosen(wants, empty)) as chosen:
            described = list(itertools.islice(chosen, self._request.limit))
        self._problems.require_survivors(len(described))
        if not described:
            raise self._nothing_left(empty)
        if empty:
            warn(f"{self._name}: left out {len(empty)} episode(s) with no steps: {listing(empty)}.")
        self._note_corrections(described)
        return described

    def verify(self, chosen: Sequence[Mapping[str, Any]]) -> dict[int, FormatError]:
        """Lets the readers make their slow passes. Returns the errors by position in `chosen`."""
        if self.reader_type.verify is Reader.verify:
            return {}
        damage = Damage(self._request.skips)
        entries = [self._entries[meta["id"]] for meta in chosen]
        with progress_bar(self._request.progress, "Scanning", len(chosen), " episodes") as advance:

            def verify(numbers: list[int]) -> None:
                for number in numbers:
                    reader, entry = entries[number]
                    try:
                        reader.verify(entry, self.used)
                    except FormatError as error:
                        damage.add(number, error.within(entry.file, entry.name))
                    advance(1)

            # A thread for each file, so that each is read from front to back.
            by_file = itertools.groupby(range(len(entries)), lambda number: entries[number][1].file)
            for_each(verify, [list(numbers) for _, numbers in by_file])
        for reader in self._listed:
            reader.close()
        return damage.errors

    def _chosen(self, wants: Wants, empty: list[str]) -> Generator[Described, None, None]:
        request, numbers = self._request, itertools.count()
        in_split = None
        if request.split is not None:
            splits = (r.in_split(request.split, listed) for r, listed in self._listed.items())
            in_split = set(itertools.chain.from_iterable(splits))
        fetch_episodes(request, (e for e in self._entries if in_split is None or e[1] in in_split))
        is_filtered = request.success_only or request.where is not None
        with progress_bar(request.progress, "Listing", len(self._entries), " episodes") as advance:
            for reader, listed in self._listed.items():
                with contextlib.closing(reader):
                    asked = [e for e in listed.entries if in_split is None or e in in_split]
                    reader.expect(asked, wants, request.limit)
                    for entry, number in zip(listed.entries, numbers):
                        advance(1)
                        if in_split is not None and entry not in in_split:
                            continue
                        try:
                            if is_filtered and not self._passes(reader, entry, number):
                                continue
                            contents = _contents(reader, entry, wants)
                        except _Unreadable as unreadable:
                            self._problems.add(unreadable.args[0], entry.file, entry.name)
                            continue
                        meta = self._meta(reader, entry, number, contents)
                        if meta["length"]:
                            yield Described(reader, entry, contents, meta, self._align(reader))
                        else:
                            empty.append(entry.name)

    def _passes(self, reader: Reader, entry: Entry, number: int) -> bool:
        """Asks `success_only` and `where`, with no array described."""
        request = self._request
        try:
            contents, is_missing = _contents(reader, entry, _nothing), False
        except _Unreadable as unreadable:
            # The list tells enough for `where` to pass over what was not downloaded.
            if not (isinstance(unreadable.args[0], MissingFile) and entry.length):
                raise
            contents, is_missing = Contents(entry.length, {}), True
        meta = self._meta(reader, entry, number, contents)
        if not meta["length"]:
            return True  # So that it is reported.
        if request.success_only and not is_missing and not _succeeded(meta):
            return False
        if request.where is None:
            return True
        verdict = bool(request.where(meta))
        if request.index is not None:
            self.verdicts.append((meta, verdict))
        return verdict

    def _align(self, reader: Reader) -> str | None:
        align = self._request.align or self._listed[reader].align
        return None if align == "as_stored" else align

    def _note_corrections(self, described: Sequence[Described]) -> None:
        for episode in described:
            if episode.entry.correction is not None:
                episode.reader.corrected(**episode.entry.correction)
            if episode.align is not None and self._request.align is None:
                change = f'aligned by "{episode.align}", which its recorder needs'
                episode.reader.corrected(change, 'align="as_stored"')

    def _meta(self, reader: Reader, entry: Entry, number: int, contents: Contents) -> Meta:
        align = self._align(reader)
        length = max(0, contents.length - (align is not None))
        known = entry.meta if contents.meta is None else contents.meta
        if contents.step_tasks is not None and length:
            known = known | {"task": contents.step_tasks[align == "drop_first_action"]}
        return make_meta(number, entry.name, entry.file, length, known)

    def _no_episodes(self, path: str, is_alone: bool) -> FormatError:
        remedy = "." if is_alone else ", or leave it out with on_error='skip'."
        return FormatError(
            f"this {self.reader_type.format} dataset has no episodes. Record or download it "
            f"again{remedy}",
            file=path,
        )

    def _nothing_left(self, empty: list[str]) -> Exception:
        names = ("split", "success_only", "where")
        if not (filters := [name for name in names if getattr(self._request, name)]):
            return FormatError(
                f"no episode has any steps ({listing(empty)}). Record it again.", file=self._name
            )
        return SelectionError(
            f"{self._name}: no episode of its {len(self._entries)} is left after "
            f"{' and '.join(filters)}. Load without that, and look at `episodes.meta`."
        )


def _renamed(reader: Reader, request: Request) -> Reader:
    return Renamed(reader, request.rename) if request.rename else reader


class _Unreadable(Exception):
    """Holds a reader's error, to tell it from a `FormatError` in the user's own `where`."""


def _contents(reader: Reader, entry: Entry, wants: Wants) -> Contents:
    try:
        return reader.contents(entry, wants)
    except FormatError as error:
        raise _Unreadable(error.within(entry.file, entry.name)) from None


def _nothing(path: str) -> bool:
    return False


def _succeeded(meta: Meta) -> bool:
    if meta["success"] is None:
        raise SelectionError(
            f"{meta['file']}, episode {meta['name']!r}: the dataset does not say whether it is a "
            "success, so `success_only` cannot apply. Load without it, and choose with `where`, "
            "or with `episodes.with_meta(success=...)` and `filter`."
        )
    return bool(meta["success"])
