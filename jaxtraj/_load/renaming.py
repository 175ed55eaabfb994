"""`rename=`: a reader seen under new paths, so that all the rest of `load` knows only those."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxtraj._arrays.stored import Arrays, StoredArray
from jaxtraj._base.errors import SelectionError
from jaxtraj._base.paths import Wants, depth, find_clash, no_match, reroot, root, under
from jaxtraj._episodes.names import RECOMPUTED
from jaxtraj._episodes.selection import OBS_VIEWS
from jaxtraj._formats.reader import Contents, Entry, Listing, Reader


class Renamed(Reader):
    """Another reader's dataset with some paths moved, all at once, so that two can be swapped."""

    def __init__(self, inner: Reader, renames: Mapping[str, str]) -> None:
        super().__init__(inner.location, inner.options)
        self._inner, self._renames = inner, renames
        moves = {old: new for new, old in renames.items()}
        # A stored view follows its observation, or the two would be paired by a stale name.
        for old, new in list(moves.items()):
            if root(old) == "obs":
                for view in OBS_VIEWS:
                    twin = reroot(new, view) if root(new) == "obs" else f"{view}/{new}"
                    moves.setdefault(reroot(old, view), twin)
        self._moves = sorted(moves.items(), key=lambda move: -depth(move[0]))
        self.new_path = functools.lru_cache(maxsize=4096)(self._new_path)
        self._asking = functools.lru_cache(maxsize=8)(self._stored_wants)
        self._latest: dict[Wants, tuple[Arrays, Arrays]] = {}
        self._stored_paths: dict[str, str] = {}
        self._is_checked = self._knows_timing = False
        # These are the format's, but for an observation that keeps its last row wherever it goes.
        moved = [root(new) for old, new in moves.items() if root(old) in inner.terminal_roots]
        names = ("format", "opt_in", "only_per_step")
        vars(self).update({name: getattr(inner, name) for name in names})
        vars(self)["terminal_roots"] = (*inner.terminal_roots, *sorted({*moved} - {"action"}))

    @classmethod
    def recognises(cls, probe: Any) -> bool:
        return False

    def listing(self) -> Listing:
        listed = self._inner.listing()
        info, self._knows_timing = dict(listed.info), listed.align is not None
        if isinstance(names := info.get("names"), Mapping):
            info["names"] = {self.new_path(path): own for path, own in names.items()}
        if recomputed := info.get(RECOMPUTED):
            info[RECOMPUTED] = [self.new_path(path) for path in recomputed]
        defaults = [self.new_path(path) for path in listed.default_paths]
        cameras = [self.new_path(path) for path in listed.cameras]
        return dataclasses.replace(listed, info=info, default_paths=defaults, cameras=cameras)

    def contents(self, entry: Entry, wants: Wants) -> Contents:
        contents = self._inner.contents(entry, self._asking(wants))
        if contents.length and not self._is_checked:
            self._require_sources(entry)
        if len(self._latest) > 8:
            self._latest.clear()
        stored, arrays = self._latest.get(wants, ({}, {}))
        if stored is not contents.arrays:  # Episodes that share their arrays go on sharing them.
            arrays = self._moved(contents.arrays, entry)
            self._latest[wants] = contents.arrays, arrays
        self._pass_on_findings()
        # The format counted the steps by what it took for the actions.
        actions = (
            x for p, x in arrays.items() if root(p) == "action" and isinstance(x, StoredArray)
        )
        action, length = next(actions, None), contents.length
        if (
            action is not None
            and contents.step_tasks is None
            and contents.rows(action) == length - 1
        ):
            length -= 1
        padding = contents.padding and {self.new_path(p): x for p, x in contents.padding.items()}
        return dataclasses.replace(contents, length=length, arrays=arrays, padding=padding)

    def expect(self, entries: Sequence[Entry], wants: Wants, limit: int | None) -> None:
        self._inner.expect(entries, self._asking(wants), limit)

    def in_split(self, name: str, listed: Listing) -> Sequence[Entry]:
        return self._inner.in_split(name, listed)

    def verify(self, entry: Entry, paths: Collection[str]) -> None:
        self._inner.verify(entry, [self._stored_paths.get(path, path) for path in paths])

    def is_observed(self, path: str) -> bool:
        """Where the format knows when each array was recorded, a new name does not change that."""
        if self._knows_timing and root(path) != "action":
            path = self._stored_paths.get(path, path)
        return self._inner.is_observed(path)

    def find_tasks(self) -> Sequence[str]:
        return self._inner.find_tasks()

    def advice_without_obs(self) -> str | None:
        return self._inner.advice_without_obs()

    def close(self) -> None:
        self._inner.close()
        self._latest.clear()
        self._pass_on_findings()

    def _new_path(self, path: str) -> str:
        """By the most specific move."""
        return next((new + path[len(old) :] for old, new in self._moves if under(path, old)), path)

    def _stored_wants(self, wants: Wants) -> Wants:
        @functools.lru_cache(maxsize=4096)
        def wants_stored(path: str) -> bool:
            below = (new for old, new in self._moves if under(old, path))
            return any(root(p) == "action" or wants(p) for p in (self.new_path(path), *below))

        return wants_stored

    def _moved(self, stored: Arrays, entry: Entry) -> Arrays:
        arrays = {self.new_path(path): array for path, array in stored.items()}
        self._stored_paths |= {self.new_path(path): path for path in stored}
        if len(arrays) < len(stored):
            self._require_a_tree(stored, entry)
        return arrays

    def _require_sources(self, entry: Entry) -> None:
        stored = self._inner.contents(entry, lambda path: True).arrays
        for old in self._renames.values():
            # What lies under an unreadable branch is unknown.
            if not any(
                under(path, old) or (under(old, path) and not isinstance(array, StoredArray))
                for path, array in stored.items()
            ):
                raise no_match("rename", old, stored, entry.file)
        self._require_a_tree(stored, entry)
        self._is_checked = True

    def _require_a_tree(self, stored: Arrays, entry: Entry) -> None:
        if clash := find_clash(map(self.new_path, stored)):
            first, second = [path for path in stored if self.new_path(path) in clash][:2]
            # The whole branch must go where a leaf is to take its place.
            remedy = f"Rename one more, as in {{'stored_{clash[0]}': {clash[0]!r}}}."
            if self.new_path(first) != first and self.new_path(second) != second:
                remedy = "Give one of them another new path."
            raise SelectionError(
                f"{entry.file}: after `rename`, {first!r} and {second!r} would be "
                f"{self.new_path(first)!r} and {self.new_path(second)!r}, which cannot both be "
                f"leaves. {remedy}"
            )

    def _pass_on_findings(self) -> None:
        for (code, episode, key), message in self._inner.notices.items():
            self.notice(code, message, episode=episode, key=key and self.new_path(key))
        self._inner.notices.clear()
        for entry in self._inner.corrections.values():
            key = entry["key"]
            self.corrected(entry["change"], entry["undo"], key=key and self.new_path(key))
        self._inner.corrections.clear()
