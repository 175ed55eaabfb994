"""What `check` returns, and how it prints."""

import dataclasses
import os
import textwrap
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Any

from jaxtraj._base.errors import place, printable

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
    "split_overlap": "warning",
    "bleed": "warning",
    "mixed_control_modes": "warning",
    "success_mismatch": "warning",
    "blank_camera": "warning",
    "frozen_camera": "warning",
    "idle": "warning",
    "length_outlier": "warning",
    "length_groups": "warning",
    "constant_dimension": "warning",
    "near_constant": "warning",
    "no_failures": "warning",
}
_RANKS = {kind: rank for rank, kind in enumerate(SEVERITIES)}
_MOST_NAMES_SHOWN = 8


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
    """

    kind: str
    severity: str
    episode: str | None
    path: str | None
    message: str
    file: str | None

    def __str__(self) -> str:
        parts = self.severity, self.kind, place(self.file, self.episode, self.path), self.message
        return printable(": ".join(filter(None, parts)))


def finding(
    kind: str, message: str, meta: Mapping[str, Any] | None = None, path: str | None = None
) -> Finding:
    name, file = (None, None) if meta is None else (meta["name"], meta["file"])
    file = None if file is None else str(file)
    return Finding(kind, SEVERITIES[kind], name, path, printable(message), file)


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
    if others := [name(found) for found in episodes[1:]]:
        title += f" ({len(episodes):,} episodes)"
        rest = len(others) - _MOST_NAMES_SHOWN
        names = ", ".join(others[:_MOST_NAMES_SHOWN])
        lines.append(f"Also {names}" + (f" and {rest:,} more." if rest > 0 else "."))
    wrapper = textwrap.TextWrapper(96, "  ", "  ", break_long_words=False, break_on_hyphens=False)
    return "\n".join([printable(title), *(wrapper.fill(printable(line)) for line in lines)])
