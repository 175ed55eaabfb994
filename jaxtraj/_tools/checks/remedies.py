"""Advice that depends on the data, so that what a finding offers works on it."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._base.paths import root
from jaxtraj._tools.checks.findings import Finding
from jaxtraj._tools.checks.roles import Roles

# These spoil one leaf of an episode. Whether to give up the one or the other takes all findings.
_SPOILING = ("non_finite", "blank_camera", "frozen_camera")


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
    counts = collections.Counter((f.kind, f.path) for own in by_episode for f in own)
    for entry, own in zip(meta, by_episode):
        for found in own:
            ways = []
            if counts[found.kind, found.path] < len(meta):
                ways.append(f"leave out the episode with {episode_tool(entry)}")
            if found.path not in roles.actions and len(roles.leaves) > 1:
                ways.append(f"leave out the key with {key_tool(entry)}")
            if found.kind == "non_finite":
                ways.append("replace the values with `map`")
            if found.kind in _SPOILING and ways:
                message = f"{found.message} You can {', or '.join(ways)}."
                found = dataclasses.replace(found, message=message)
            yield found
