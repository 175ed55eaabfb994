"""What `check` returns and how it prints, with advice that works on the data at hand."""

import collections
import dataclasses
import os
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from jaxtraj._base.errors import place, printable
from jaxtraj._base.paths import root
from jaxtraj._checks.roles import Roles

# Every kind and its severity, in the order of a report.
SEVERITIES = {
    "unreadable": "error",
    "non_finite": "error",
    "unchecked": "warning",
    "no_action": "warning",
    "absent_key": "warning",
    "notice": "warning",
    "leaked_label": "warning",
    "duplicate_across_splits": "warning",
    "duplicate": "warning",
    "near_duplicate": "warning",
    "split_overlap": "warning",
    "bleed": "warning",
    "several_attempts": "warning",
    "mixed_control_modes": "warning",
    "success_mismatch": "warning",
    "dropout": "warning",
    "stale": "warning",
    "blank_camera": "warning",
    "frozen_camera": "warning",
    "frozen_state": "warning",
    "idle": "warning",
    "length_outlier": "warning",
    "length_groups": "warning",
    "constant_dimension": "warning",
    "near_constant": "warning",
    "no_failures": "warning",
}
_RANKS = {kind: rank for rank, kind in enumerate(SEVERITIES)}
_MOST_NAMES_SHOWN = 8

# These spoil one leaf of an episode. Whether to give up the one or the other takes all findings.
SPOILING = ("non_finite", "blank_camera", "frozen_camera", "frozen_state")


@dataclasses.dataclass(frozen=True)
class Finding:
    """One fault.

    Attributes:
        kind: A key of `SEVERITIES`.
        severity: `"error"` or `"warning"`.
        episode: The episode's name; `None` for the dataset as a whole.
        path: The leaf, if it is about one.
        message: What was found, and what to do.
        file: The episode's file, since names can repeat between files.
        steps: The half-open range `(start, stop)`, if it is about some of the episode's steps.
    """

    kind: str
    severity: str
    episode: str | None
    path: str | None
    message: str
    file: str | None
    steps: tuple[int, int] | None = None

    def __str__(self) -> str:
        parts = self.severity, self.kind, place(self.file, self.episode, self.path), self.message
        return printable(": ".join(filter(None, parts)))


def key_of(meta: Mapping[str, Any]) -> tuple[str | None, str | None]:
    """The `file` and `episode` of the findings about an episode."""
    return None if meta["file"] is None else str(meta["file"]), meta["name"]


def finding(
    kind: str,
    message: str,
    meta: Mapping[str, Any] | None = None,
    path: str | None = None,
    steps: tuple[int, int] | None = None,
) -> Finding:
    file, name = (None, None) if meta is None else key_of(meta)
    return Finding(kind, SEVERITIES[kind], name, path, printable(message), file, steps)


def short_file_names(meta: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Where names repeat between files, the part of each file's path that tells them apart."""
    episodes = {(str(entry["file"]), entry["name"]) for entry in meta if entry["file"]}
    if len({name for _, name in episodes}) == len(episodes):
        return {}
    parts = {file: file.split(os.sep) for file, _ in episodes}
    shared = next(n for n, names in enumerate(zip_longest(*parts.values())) if len(set(names)) > 1)
    return {file: os.sep.join(names[shared:]) for file, names in parts.items()}


class Findings(list[Finding]):
    """A list, gravest first, that prints with one paragraph for each kind and leaf."""

    def __init__(
        self, findings: Iterable[Finding] = (), meta: Iterable[Mapping[str, Any]] = ()
    ) -> None:
        super().__init__(sorted(findings, key=lambda found: _RANKS[found.kind]))
        self._files = short_file_names(meta)

    def __str__(self) -> str:
        groups: dict[tuple[Any, ...], list[Finding]] = {}
        for found in self:
            alone = None if found.episode is not None else (found.file, found.message)
            groups.setdefault((found.kind, found.path, alone), []).append(found)
        paragraphs = [_paragraph(group, self._files) for group in groups.values()]
        return "\n\n".join(paragraphs) or "No findings."


def _paragraph(group: list[Finding], files: Mapping[str, str]) -> str:
    def name(found: Finding) -> str:
        return ":".join(filter(None, (files.get(str(found.file)), found.episode)))

    first, episodes = group[0], list({(f.file, f.episode): f for f in group}.values())
    title = f"{first.severity}: {first.kind}" + (f" in {first.path}" if first.path else "")
    lines = [f"{name(first)}: {first.message}" if first.episode is not None else first.message]
    others = [name(found) for found in episodes[1:]]
    if others:
        title += f" ({len(episodes):,} episodes)"
        rest = len(others) - _MOST_NAMES_SHOWN
        names = ", ".join(others[:_MOST_NAMES_SHOWN])
        lines.append(f"Also {names}" + (f" and {rest:,} more." if rest > 0 else "."))
    wrapper = textwrap.TextWrapper(96, "  ", "  ", break_long_words=False, break_on_hyphens=False)
    return "\n".join([printable(title), *(wrapper.fill(printable(line)) for line in lines)])


def episode_tool(meta: Mapping[str, Any]) -> str:
    """What leaves out an episode. Data that was made in memory has no `load` to take arguments."""
    return "`where`" if meta["file"] else "`filter`"


def key_tool(meta: Mapping[str, Any]) -> str:
    return "`exclude`" if meta["file"] else "`select`"


def cutting(bad: np.ndarray, roles: Roles, path: str, meta: Mapping[str, Any]) -> str | None:
    """How to cut off the `bad` rows of a leaf, if they lie only at the episode's ends."""
    good = np.flatnonzero(~bad)
    if not len(good) or good[-1] - good[0] >= len(good):
        return None
    start, end = int(good[0]), len(bad) - 1 - int(good[-1])
    if start + end >= meta["length"]:
        return None
    # A recorder that logs every observation has no action for the first or the last of them.
    may_align = meta["file"] and not any(leaf.has_terminal for leaf in roles.leaves.values())
    if may_align and start + end == 1 and root(path) != "obs" and path not in roles.observations:
        align = "drop_first_action" if start else "drop_last_action"
        return f'If that row only holds an observation, load with `align="{align}"`.'
    counts = ", ".join(f"{name}={n}" for name, n in (("start", start), ("end", end)) if n)
    return f"Cut it off with `trim({counts})`."


def with_remedies(
    by_episode: Sequence[Sequence[Finding]], roles: Roles, meta: Sequence[Mapping[str, Any]]
) -> Iterator[Finding]:
    """No advice leaves out every episode, the action, or the only leaf."""
    counts = collections.Counter(
        key for own in by_episode for key in {(f.kind, f.path) for f in own}
    )
    for entry, own in zip(meta, by_episode):
        for found in own:
            ways = []
            if counts[found.kind, found.path] < len(meta):
                ways.append(f"leave out the episode with {episode_tool(entry)}")
            if found.path not in roles.actions and len(roles.leaves) > 1:
                ways.append(f"leave out the key with {key_tool(entry)}")
            if found.kind == "non_finite":
                ways.append("replace the values with `map`")
            if found.kind in SPOILING and ways:
                message = f"{found.message} You can {', or '.join(ways)}."
                found = dataclasses.replace(found, message=message)
            yield found
