"""From findings to the lines of an edits file, for a person to review."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._checks.findings import SPOILING, Finding, key_of
from jaxtraj._checks.roles import Stretch, stretches_of
from jaxtraj._episodes.episodes import Episodes, leaves_of

_DROPPING = ("unreadable", "duplicate_across_splits", "duplicate", "near_duplicate")
_CUTTING = ("bleed", "several_attempts")
# A leaf that is spoiled throughout in this share of the episodes is at fault, rather than they.
_WIDESPREAD, _FEWEST_WIDESPREAD = 0.2, 3
# What cuts leave between them may be too short to be an attempt.
_SHORTEST_SEGMENT = 3

Proposal = dict[str, Any]


def spoiled_leaves(episodes: Episodes, findings: Iterable[Finding]) -> dict[str, int]:
    """Those to leave out, each with the number of episodes in which none of it is of use."""
    lengths = {key_of(entry): entry["length"] for entry in episodes.meta}
    counts = collections.Counter(
        str(found.path)
        for found in findings
        if found.kind in SPOILING and found.steps == (0, lengths[found.file, found.episode])
    )
    least = min(len(episodes), max(_FEWEST_WIDESPREAD, _WIDESPREAD * len(episodes)))
    return {path: count for path, count in counts.items() if count >= least}


def proposals(
    episodes: Episodes, findings: Sequence[Finding]
) -> Iterator[tuple[Mapping[str, Any], Proposal]]:
    """Each edit with its episode's meta, in the order of the episodes, and then the skipped."""
    spoiled, by_episode = spoiled_leaves(episodes, findings), collections.defaultdict(list)
    for found in findings:
        if not (found.kind in SPOILING and found.path in spoiled):
            by_episode[found.file, found.episode].append(found)
    with_next = {path for path, leaf in leaves_of(episodes).items() if leaf.terminals().any()}
    for meta in episodes.meta:
        if own := by_episode.get(key_of(meta)):
            edits = _edits(meta, own, with_next)
            yield from ((meta, {"length": meta["length"], **edit}) for edit in edits)
    loaded = set(map(key_of, episodes.meta))
    for (file, name), own in by_episode.items():
        if name is not None and (file, name) not in loaded and own[0].kind == "unreadable":
            yield {"file": file, "name": name}, {"drop": True, "why": _why(own[:1])}


def _edits(meta: Mapping[str, Any], findings: list[Finding], with_next: set[str]) -> list[Proposal]:
    if dropping := [found for found in findings if found.kind in _DROPPING]:
        return [{"drop": True, "why": _why(dropping[:1])}]
    length = meta["length"]
    ranges = {found: found.steps for found in findings if found.steps is not None}
    for found, (start, stop) in ranges.items():
        if found.kind == "non_finite" and found.path in with_next and stop == length:
            ranges[found] = max(0, start - 1), stop  # The segment needs a terminal observation.

    # A rest is cut only where it touches an end or a boundary: a pause inside a task is none.
    cuts = {found: steps for found, steps in ranges.items() if found.kind in _CUTTING}
    edges = {0, length, *(step for steps in cuts.values() for step in steps)}
    for found, steps in ranges.items():
        if found.kind in ("idle", "non_finite") and not edges.isdisjoint(steps):
            cuts[found] = steps
    invalid = {f: steps for f, steps in ranges.items() if f.kind in SPOILING and f not in cuts}

    kept, is_valid = _between(cuts.values(), length), _outside(invalid.values(), length)
    if not any(is_valid[start:stop].any() for start, stop in kept):
        return [{"drop": True, "why": _why([*cuts, *invalid])}]
    edits: list[Proposal] = []
    if cuts:
        # A segment that ends before its episode does would lose the label.
        is_trimmed = len(kept) == 1 and kept[0][1] < length and meta["success"] is not None
        label = {"meta": {"success": meta["success"]}} if is_trimmed else {}
        edits.append({"keep": kept, **label, "why": _why(sorted(cuts, key=cuts.__getitem__))})
    for start, stop in stretches_of(~is_valid):
        causes = [found for found, steps in invalid.items() if start <= steps[0] < stop]
        edits.append({"steps": (start, stop), "valid": False, "why": _why(causes)})
    return edits


def _outside(ranges: Iterable[Stretch], length: int) -> np.ndarray:
    flags = np.ones(length, bool)
    for start, stop in ranges:
        flags[start:stop] = False
    return flags


def _between(cuts: Iterable[Stretch], length: int) -> list[Stretch]:
    """What these leave of an episode. An empty one divides it, too."""
    kept, position = [], 0
    for start, stop in [*sorted(cuts), (length, length)]:
        if start - position >= min(_SHORTEST_SEGMENT, length):
            kept.append((position, start))
        position = max(position, stop)
    return kept


def _why(findings: Iterable[Finding]) -> str:
    """The first clause of a message says what was found, and the rest what to do in code."""
    return "; ".join(
        f"{found.kind}{f' in {found.path}' if found.path else ''}: "
        + found.message.split(". ")[0].split(", and so ")[0].removesuffix(".")
        for found in findings
    )
