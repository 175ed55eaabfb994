"""`load(edits=...)`: which episode each decision is about, and what it changes there.

The catalog asks for each episode, so that filters see the edited meta, and a dropped episode is
never read. Cutting waits until the load is finished, since its steps need whole episodes.
"""

import collections
import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._base.digest import digest
from jaxtraj._base.errors import listing
from jaxtraj._episodes.cutting import segment_meta
from jaxtraj._episodes.meta import Meta
from jaxtraj._episodes.storing import SEGMENTS
from jaxtraj._episodes.values import near_names
from jaxtraj._formats.reader import Contents, Entry
from jaxtraj._io.fingerprint import relative
from jaxtraj._io.urls import local_path
from jaxtraj._load.edits_file import Decision, StepRange, comparable_name, read_decisions


class Edits:
    """The decisions of a file.

    Attributes:
        digest: Of what they decide; `None` if there are none.
    """

    def __init__(self, path: Any) -> None:
        if not isinstance(path, str | os.PathLike | None):
            raise TypeError(f"`edits` must be the path of a JSON Lines file, not {path!r:.80}.")
        self._decisions = [] if path is None else read_decisions(local_path(path, "`edits`"))
        essences = sorted({decision.essence() for decision in self._decisions})
        self.digest = digest(essences) if essences else None

    @property
    def guards(self) -> str:
        """A digest of the lengths that the lines expect, which decide nothing but an error."""
        return digest(sorted({(d.episode, d.length) for d in self._decisions if d.length}))

    def tasks(self) -> list[str]:
        """Sorted, so that their numbers depend neither on the lines' order nor on a filter."""
        texts = {text for d in self._decisions for text in (d.task, d.meta.get("task"))}
        return sorted(text for text in texts if text is not None)

    def by_entry(self, entries: Sequence[Entry], folders: Sequence[str]) -> dict[Entry, "Edit"]:
        """A line's `"file"` is relative to one of the `folders`."""
        named = collections.defaultdict(list)
        for entry in entries:
            named[comparable_name(entry.name)].append(entry)
        # Every file of a large folder may have an episode of the same name.
        by_file: dict[str, dict[str, list[Entry]]] = {}
        found = collections.defaultdict(list)
        for decision in self._decisions:
            name = decision.episode
            if name not in named:
                hint = near_names(name, list(named))
                raise decision.error(f"no episode is named {name!r}. {hint}")
            matches = named[name]
            if decision.file is not None:
                if name not in by_file:
                    by_file[name] = _by_file(matches, folders)
                matches = by_file[name].get(decision.file, [])
            if len(matches) != 1:
                files = listing(relative(entry.file, folders[0]) for entry in named[name])
                cause = "several episodes are" if matches else f"none in {decision.file!r} is"
                raise decision.error(f'{cause} named {name!r}. Set "file" to one of {files}.')
            found[matches[0]].append(decision)
        return {entry: Edit(decisions) for entry, decisions in found.items()}


def _by_file(entries: Sequence[Entry], folders: Sequence[str]) -> dict[str, list[Entry]]:
    """Under each path that leads to an episode's file, or to a folder that has it."""
    found = collections.defaultdict(list)
    for entry in entries:
        paths = {entry.file.replace(os.sep, "/")}
        for folder in folders:
            parts = relative(entry.file, folder).split("/")
            paths.update("/".join(parts[: n + 1]) for n in range(len(parts)) if parts[n] != "..")
        for path in paths:
            found[comparable_name(path)].append(entry)
    return found


class Edit:
    """The decisions about one episode. None may contradict another, so their order is no matter."""

    def __init__(self, decisions: Sequence[Decision]) -> None:
        self._decisions = decisions
        self.drops = any(decision.drop for decision in decisions)
        self.has_guard = any(decision.length is not None for decision in decisions)
        keeps = [decision for decision in decisions if decision.keep]
        self._keep = keeps[0] if keeps else None
        for other in keeps[1:]:
            if other.essence() != keeps[0].essence():
                raise other.error(
                    f'line {keeps[0].line} has "keep" for this episode too. Put all its ranges in '
                    "one line."
                )
        self._meta = self._agreed_meta()
        for key in ("task", "valid"):
            self._require_agreement(key)

    def require_fit(self, stored: int, length: int) -> None:
        """The episode has `stored` rows, and `length` steps after `align`."""
        for decision in self._decisions:
            if decision.length not in (None, stored, length):
                raise decision.error(
                    f'{decision.episode!r} has {stored} steps, but "length" is {decision.length}. '
                    "It is another recording than the one that this line is about. Review the line."
                )
            for start, stop in decision.keep or filter(None, [decision.steps]):
                if start >= stored or (stop or 0) > stored:
                    raise decision.error(
                        f"{decision.episode!r} has only {stored} steps, so no step "
                        f"{max(start, (stop or 0) - 1)}. Steps count from 0 in the stored episode."
                    )

    def labelled(self, entry: Entry, contents: Contents, first_step: int) -> Contents:
        """With the new meta and tasks. `first_step` is the row of step 0 in `step_tasks`."""
        meta = {**(entry.meta if contents.meta is None else contents.meta), **self._meta}
        tasks: Any = None if "task" in self._meta else contents.step_tasks
        if changes := list(self._over_steps("task")):
            tasks = np.array(tasks or [meta.get("task")] * contents.length, object)
            for (start, stop), task, _ in changes:
                tasks[first_step:][start:stop] = task
            tasks = tasks.tolist()
        return dataclasses.replace(contents, meta=meta, step_tasks=tasks)

    def mark(self, valid: np.ndarray) -> None:
        """Changes the episode's bools. The last is its terminal observation's."""
        for (start, stop), flag, _ in self._over_steps("valid"):
            valid[start : None if stop == len(valid) - 1 else stop] = flag

    def segments(self, length: int) -> list[tuple[int, int, Mapping[str, Any]]] | None:
        """The start, stop and own meta of each; `None` if the episode stays whole."""
        if self._keep is None:
            return None
        ranges = ((start, min(stop or length, length)) for start, stop in self._keep.keep or ())
        segments = [(start, stop, self._keep.meta) for start, stop in ranges if start < stop]
        if length and not segments:
            raise self._keep.error('it keeps only the row that `align` drops. Use "drop".')
        return segments

    def unknown_outcome(self, name: str) -> Exception:
        assert self._keep is not None
        return self._keep.error(
            f"{name!r} ends before its episode does, so `success_only` cannot tell whether it is a "
            'success. Add "meta": {"success": true} to this line, or choose with `where`.'
        )

    def _agreed_meta(self) -> dict[str, Any]:
        """The episode's. What stands beside `"keep"` is for each segment."""
        setters: dict[str, Decision] = {}
        for decision in self._decisions:
            for key, value in () if decision.keep else decision.meta.items():
                first = setters.setdefault(key, decision)
                if first is not decision and first.meta[key] != value:
                    raise decision.error(
                        f"line {first.line} gives this episode another {key!r}. Remove one."
                    )
        return {key: decision.meta[key] for key, decision in setters.items()}

    def _over_steps(self, key: str) -> Iterator[tuple[StepRange, Any, Decision]]:
        for decision in self._decisions:
            if (value := getattr(decision, key)) is not None:
                yield decision.steps or (0, None), value, decision

    def _require_agreement(self, key: str) -> None:
        changes = sorted(self._over_steps(key), key=lambda change: change[0][0])
        for number, ((_, stop), value, decision) in enumerate(changes):
            for (start, _), other_value, other in itertools.islice(changes, number + 1, None):
                if stop is not None and start >= stop:
                    break
                if other_value != value:
                    first, second = sorted((decision, other), key=lambda own: own.line)
                    raise second.error(
                        f'line {first.line} gives step {start} another "{key}". Let the ranges '
                        "meet rather than overlap: a range does not include its stop."
                    )


def segment_metas(meta: Meta, tasks: Sequence[str | None] | None) -> Iterator[tuple[Any, Meta]]:
    """For the filters: each segment that is to be cut, and the meta that it will have."""
    whole = Meta({key: value for key, value in meta.items() if key != SEGMENTS})
    for segment in meta[SEGMENTS]:
        start, stop, given = segment
        task = tasks[start] if tasks else meta["task"]
        yield segment, segment_meta(whole, meta["id"], start, stop, task, given)
