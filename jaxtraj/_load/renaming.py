"""A reader's answers under their new names, which alone the rest of `load` knows."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from jaxtraj._arrays.array import Array, Arrays
from jaxtraj._base.errors import FormatError, SelectionError, printable
from jaxtraj._base.paths import Wants, find_clash, moved, no_match, reroot, root, under
from jaxtraj._episodes.agreement import FPS_RANGE, RECOMPUTED
from jaxtraj._episodes.corrections import CORRECTIONS, EDITS_DIGEST
from jaxtraj._episodes.mixture import DATASETS, part_names
from jaxtraj._episodes.selection import OBS_VIEWS
from jaxtraj._formats.reader import (
    Contents,
    Entry,
    Listing,
    Reader,
    ScanningReader,
)

_MOST_SELECTIONS = 8


class Moves:
    """`rename`, as a function of paths. All move at once, so that two can be swapped.

    Attributes:
        sources: The stored paths that the user named.
        new_path: A stored path's new one.
        stored_wants: Makes a `Wants` of new paths into one of stored paths. Readers remember their
            work by that function, so equal ones give the very same.
    """

    def __init__(self, rename: Mapping[str, str]) -> None:
        self.sources = list(rename.values())
        self.table = {old: new for new, old in rename.items()}
        # A stored view follows its observation, or the two would be paired by a stale name.
        for new, old in rename.items():
            if root(old) == "obs":
                for view in OBS_VIEWS:
                    twin = reroot(new, view) if root(new) == "obs" else f"{view}/{new}"
                    self.table.setdefault(reroot(old, view), twin)
        self.new_path = functools.lru_cache(4096)(functools.partial(moved, moves=self.table))
        self.stored_wants = functools.lru_cache(_MOST_SELECTIONS)(
            functools.partial(_stored_wants, self.table)
        )


def _stored_wants(moves: Mapping[str, str], wants: Wants) -> Wants:
    """What will be the action is always wanted, since it tells the number of steps."""

    @functools.lru_cache(maxsize=4096)
    def wants_stored(path: str) -> bool:
        below = [new for old, new in moves.items() if under(old, path)]
        return any(root(new) == "action" or wants(new) for new in (moved(path, moves), *below))

    return wants_stored


def _without_our_keys(info: Mapping[str, Any]) -> dict[str, Any]:
    """What a dataset has under a key that jaxtraj acts on moves aside, unless we saved it so."""

    def is_list_of(kind: Any, values: Any) -> bool:
        return isinstance(values, list | tuple) and all(isinstance(x, kind) for x in values)

    def is_part(own: Any) -> bool:
        return isinstance(own, Mapping) and is_list_of(Hashable, own.get("splits"))

    info, parts, rates = dict(info), info.get(DATASETS), info.get(FPS_RANGE, ())
    is_ours = {
        DATASETS: not isinstance(parts, Mapping) or all(map(is_part, parts.values())),
        FPS_RANGE: is_list_of(int | float, rates) and len(rates) == 2 and min(rates) > 0,
        RECOMPUTED: is_list_of(str, info.get(RECOMPUTED)),
        **dict.fromkeys((CORRECTIONS, EDITS_DIGEST, "skipped", "notices"), False),
    }
    for key in [key for key in info if not is_ours.get(key, True)]:
        if (value := info.pop(key)) is not None:
            info[f"stored_{key}"] = value
    if part_names(info):
        info[DATASETS] = {name: _without_our_keys(own) for name, own in info[DATASETS].items()}
    return info


def _renamed_listing(listed: Listing, moves: Moves) -> Listing:
    info = dict(listed.info)
    if isinstance(info.get("names"), Mapping):
        info["names"] = {moves.new_path(path): own for path, own in info["names"].items()}
    if info.get(RECOMPUTED):
        info[RECOMPUTED] = [moves.new_path(path) for path in info[RECOMPUTED]]
    # An observation keeps its terminal row wherever it goes.
    roots = {root(new) for old, new in moves.table.items() if root(old) in listed.terminal_roots}
    return dataclasses.replace(
        listed,
        info=info,
        default_paths=[moves.new_path(path) for path in listed.default_paths],
        cameras=[moves.new_path(path) for path in listed.cameras],
        terminal_roots=(*listed.terminal_roots, *sorted(roots - {"action"})),
    )


def _renamed_contents(contents: Contents, arrays: Arrays, moves: Moves) -> Contents:
    """With these arrays. The format counted the steps by what it took for the actions."""
    length = contents.length
    for path, array in arrays.items():
        if root(path) == "action" and isinstance(array, Array):
            if contents.step_tasks is None and contents.rows(array) == length - 1:
                length -= 1
            break
    padding = contents.padding and {moves.new_path(p): x for p, x in contents.padding.items()}
    return dataclasses.replace(contents, length=length, arrays=arrays, padding=padding)


def _require_sources(stored: Arrays, moves: Moves, file: str) -> None:
    for old in moves.sources:
        # What lies under an unreadable branch is unknown.
        if not any(
            under(path, old) or (under(old, path) and not isinstance(array, Array))
            for path, array in stored.items()
        ):
            raise no_match("rename", old, stored, file)


def _require_a_tree(stored: Arrays, moves: Moves, file: str) -> None:
    new_path = moves.new_path
    clash = find_clash(map(new_path, stored))
    if clash is None:
        return
    first, second = [path for path in stored if new_path(path) in clash][:2]
    # The whole branch must go where a leaf is to take its place.
    remedy = f"Rename one more, as in {{'stored_{clash[0]}': {clash[0]!r}}}."
    if new_path(first) != first and new_path(second) != second:
        remedy = "Give one of them another new path."
    raise SelectionError(
        f"{file}: after `rename`, {first!r} and {second!r} would be {new_path(first)!r} and "
        f"{new_path(second)!r}, which cannot both be leaves. {remedy}"
    )


class OpenDataset:
    """One dataset that has been listed. Unlike its reader, it speaks of paths after `rename`."""

    def __init__(self, reader: Reader, moves: Moves) -> None:
        self.reader = reader
        try:
            self.listing = reader.listing()
        except FormatError as error:
            if error.file is not None or printable(reader.path) in str(error):
                raise
            raise error.within(reader.path) from error.__cause__
        self.listing.info = _without_our_keys(self.listing.info)
        if moves.table:
            self.listing = _renamed_listing(self.listing, moves)
        self._moves = moves
        self._has_checked_moves = False
        self._stored_paths: dict[str, str] = {}
        # For each selection, the arrays that the reader gave last, and the same under new paths.
        self._latest: dict[Wants, tuple[Arrays, Arrays]] = {}

    def contents(self, entry: Entry, wants: Wants) -> Contents:
        """As `Reader.contents`."""
        if entry.error is not None:
            raise entry.error
        moves = self._moves
        if not moves.table:
            return self.reader.contents(entry, wants)
        contents = self.reader.contents(entry, moves.stored_wants(wants))
        if contents.length and not self._has_checked_moves:
            stored = self.reader.contents(entry, lambda path: True).arrays
            _require_sources(stored, moves, entry.file)
            _require_a_tree(stored, moves, entry.file)
            self._has_checked_moves = True
        return _renamed_contents(contents, self._renamed(contents.arrays, wants, entry), moves)

    def expect(self, entries: Sequence[Entry], wants: Wants, limit: int | None) -> None:
        """As `ScanningReader.expect`."""
        if isinstance(self.reader, ScanningReader):
            stored_wants = self._moves.stored_wants(wants) if self._moves.table else wants
            self.reader.expect(entries, stored_wants, limit)

    def close(self) -> None:
        self.reader.close()
        self._latest.clear()

    def is_observed(self, path: str) -> bool:
        """Whether `align` keeps the array with the observations, rather than with the actions.

        Where the format knows when each array was recorded, a new name does not change that.
        """
        if self.listing.align is not None and root(path) != "action":
            path = self._stored_paths.get(path, path)
        return root(path) == "obs" or root(path) in self.listing.with_obs

    def notice(self, code: str, message: str, key: str) -> None:
        """As `Reader.notice`."""
        self.reader.notice(code, message, key=self._stored_paths.get(key, key))

    def notices(self) -> dict[tuple[str, str | None, str | None], str]:
        """Each message by its code, episode and key."""
        return {
            (code, episode, key and self._moves.new_path(key)): message
            for (code, episode, key), message in self.reader.notices.items()
        }

    def corrections(self) -> list[Mapping[str, Any]]:
        return [
            {**entry, "key": entry["key"] and self._moves.new_path(entry["key"])}
            for entry in self.reader.corrections.values()
        ]

    def _renamed(self, stored: Arrays, wants: Wants, entry: Entry) -> Arrays:
        """Episodes that share their dict of arrays go on sharing one, which keeps a load quick."""
        if wants in self._latest and self._latest[wants][0] is stored:
            return self._latest[wants][1]
        new_path = self._moves.new_path
        arrays = {new_path(path): array for path, array in stored.items()}
        if len(arrays) < len(stored):
            _require_a_tree(stored, self._moves, entry.file)
        self._stored_paths |= {new_path(path): path for path in stored}
        if len(self._latest) > _MOST_SELECTIONS:
            self._latest.clear()
        self._latest[wants] = stored, arrays
        return arrays
