"""Listing a dataset's episodes and keeping the chosen ones, without reading step data."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxtraj._base.errors import FormatError, SelectionError, listing, warn
from jaxtraj._base.paths import Wants
from jaxtraj._base.progress import progress_bar
from jaxtraj._episodes.concat import merge_info
from jaxtraj._episodes.meta import Meta, make_meta
from jaxtraj._formats.reader import Contents, Entry, Listing, Reader, ReadOptions
from jaxtraj._io.locations import Location, MissingFile
from jaxtraj._load.discover import Found
from jaxtraj._load.problems import Problems


@dataclasses.dataclass(frozen=True)
class Choice:
    """Which episodes to keep, and which of their steps."""

    split: str | None
    success_only: bool
    where: Callable[[Mapping[str, Any]], object] | None
    limit: int | None
    align: str | None

    @property
    def first_step(self) -> int:
        return int(self.align == "drop_first_action")


@dataclasses.dataclass
class Described:
    """A chosen episode. `meta["length"]` is after alignment; `contents.length` is as stored."""

    reader: Reader
    entry: Entry
    contents: Contents
    meta: Meta


class Catalog:
    """Every episode of the datasets that were found, numbered before any filtering."""

    def __init__(self, found: Sequence[Found], options: ReadOptions, problems: Problems) -> None:
        self.reader_type = found[0][0]
        if unknown := set(options.options) - set(self.reader_type.option_names):
            raise ValueError(
                f"The {self.reader_type.format} format has no option {listing(unknown)}. "
                f"Its options are: {listing(self.reader_type.option_names)}."
            )
        self._problems = problems
        self._progress = options.progress
        self._listed: list[tuple[Reader, Listing]] = []
        for reader_type, path in found:
            with (
                problems.guard(path),
                contextlib.closing(reader_type(Location(path), options)) as reader,
            ):
                if not (listed := reader.listing()).entries:
                    raise FormatError(
                        f"this {reader.format} dataset has no episodes. "
                        "Record or download it again.",
                        file=path,
                    )
                self._listed.append((reader, listed))
        problems.require_survivors(len(self._listed))
        unlisted: dict[str, Any] = {"skipped": [], "notices": []}
        self._info = merge_info([listed.info | unlisted for _, listed in self._listed])
        self.name = found[0][1] + (f" and {len(found) - 1} more" if len(found) > 1 else "")

    def info(self) -> dict[str, Any]:
        standard = {"format": self.reader_type.format, "env_id": None, "fps": None}
        return (
            standard
            | self._info
            | {"format": standard["format"], "skipped": self._problems.skipped}
        )

    def former_paths(self) -> dict[str, str]:
        return {new: old for _, listed in self._listed for new, old in listed.former_paths.items()}

    def notices(self, chosen: Sequence[Described]) -> list[dict[str, str | None]]:
        """What the readers noticed of their datasets and of the chosen episodes."""
        files = {(e.reader, e.entry.name): e.entry.file for e in chosen if e.reader.notices}
        return [
            {"code": code, "file": file, "episode": episode, "key": key, "message": message}
            for reader, _ in self._listed
            for (code, episode, key), message in reader.notices.items()
            if (file := reader.path if episode is None else files.get((reader, episode)))
        ]

    def tasks(self, numbered: bool) -> Iterator[str]:
        """Of all episodes, so that two selections from one dataset number their tasks alike.

        Tasks that take reading to find are included only if they will be `numbered`.
        """
        for reader, listed in self._listed:
            yield from listed.tasks
            yield from reader.find_tasks() if numbered else ()
            yield from (e.meta["task"] for e in listed.entries if e.meta.get("task") is not None)

    def siblings(self, episode: Described) -> list[Entry]:
        """Every entry of the episode's own file or folder."""
        return next(listed.entries for reader, listed in self._listed if reader is episode.reader)

    def describe(self, choice: Choice, wants: Wants) -> list[Described]:
        """The chosen episodes that have steps, with their wanted arrays."""
        empty: list[str] = []
        with contextlib.closing(self._chosen(choice, wants, empty)) as chosen:
            described = list(itertools.islice(chosen, choice.limit))
        self._problems.require_survivors(len(described))
        if not described:
            raise self._nothing_left(choice, empty)
        if empty:
            warn(f"{self.name}: left out {len(empty)} episode(s) with no steps: {listing(empty)}.")
        return described

    def _chosen(self, choice: Choice, wants: Wants, empty: list[str]) -> Any:
        numbers = itertools.count()
        in_split = choice.split is not None and {
            entry
            for reader, listed in self._listed
            for entry in reader.in_split(choice.split, listed)
        }
        total = sum(len(listed.entries) for _, listed in self._listed)
        with progress_bar(self._progress, "Listing", total, " episodes") as advance:
            for reader, listed in self._listed:
                with contextlib.closing(reader):
                    for entry, number in zip(listed.entries, numbers):
                        advance(1)
                        if in_split is False or entry in in_split:
                            episode = self._choose(reader, entry, number, choice, wants)
                            if episode is not None and episode.meta["length"]:
                                yield episode
                            elif episode is not None:
                                empty.append(entry.name)

    def _choose(
        self, reader: Reader, entry: Entry, number: int, choice: Choice, wants: Wants
    ) -> Described | None:
        def describe(wants: Wants, is_outline: bool = False) -> Described | None:
            try:
                contents = reader.contents(entry, wants)
            except FormatError as error:
                if not (is_outline and isinstance(error, MissingFile) and entry.length):
                    self._problems.add(error.within(entry.file, entry.name), entry.file, entry.name)
                    return None
                contents = Contents(entry.length, {"": error})
            length = max(0, contents.length - (choice.align is not None))
            known = entry.meta if contents.meta is None else contents.meta
            if contents.step_tasks is not None and length:
                known = known | {"task": contents.step_tasks[choice.first_step]}
            meta = make_meta(number, entry.name, entry.file, length, known)
            return Described(reader, entry, contents, meta)

        if choice.success_only or choice.where is not None:
            outline = describe(lambda path: False, is_outline=True)
            if outline is None or not outline.meta["length"]:
                return outline
            is_missing = "" in outline.contents.arrays
            if choice.success_only and not is_missing and not _succeeded(outline.meta):
                return None
            if choice.where is not None and not choice.where(outline.meta):
                return None
        return describe(wants)

    def _nothing_left(self, choice: Choice, empty: list[str]) -> Exception:
        filters = [name for name in ("split", "success_only", "where") if getattr(choice, name)]
        if not filters:
            return FormatError(
                f"no episode has any steps ({listing(empty)}). Record it again.", file=self.name
            )
        total = sum(len(listed.entries) for _, listed in self._listed)
        return SelectionError(
            f"{self.name}: no episode of its {total} is left after {' and '.join(filters)}. "
            "Load without that, and look at `episodes.meta`."
        )


def _succeeded(meta: Meta) -> bool:
    if meta["success"] is None:
        raise SelectionError(
            f"{meta['file']}, episode {meta['name']!r}: the dataset does not say whether it is a "
            "success, so `success_only` cannot apply. Load without it, and choose with `where`, "
            "or with `episodes.with_meta(success=...)` and `filter`."
        )
    return bool(meta["success"])
