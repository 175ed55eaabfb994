"""The `check` function, and the findings that compare the values of all episodes."""

import contextlib
import dataclasses
import math
import re
import threading
from collections.abc import Iterator

import numpy as np

from jaxtraj._arrays.column import Column
from jaxtraj._base.errors import listing, printable
from jaxtraj._base.progress import Advance, progress_bar
from jaxtraj._base.threads import for_each, thread_budget
from jaxtraj._checks.dataset import Metas, about_metadata, about_notices
from jaxtraj._checks.findings import (
    Finding,
    Findings,
    episode_tool,
    finding,
    short_file_names,
    with_remedies,
)
from jaxtraj._checks.motion import bleed, usual_motion
from jaxtraj._checks.roles import Roles, robots_of
from jaxtraj._checks.scan import Scan, about_steps
from jaxtraj._episodes.episodes import Episodes
from jaxtraj._stats.accumulators import FAR, Stats, quantile_reach

# With less data than this, a dimension can be constant by chance.
_FEWEST_EPISODES, _FEWEST_STEPS = 3, 30
# Quantiles come from about this many values of a leaf, and no fewer steps than that.
_SAMPLED_VALUES, _FEWEST_SAMPLED_STEPS = 1 << 19, 2000
_CALIBRATION = re.compile("intrinsic|extrinsic|calib|(sensor|camera)_param", re.I)


def check(episodes: Episodes) -> list[Finding]:
    """Looks for what silently ruins training. It reads every value once, in bounded memory.

    Errors are NaN or infinite values and data that does not decode. Warnings are duplicates,
    bleed between episodes, odd lengths, doubtful success labels, an observation that equals the
    action, constant dimensions, blank or frozen cameras, idle stretches and mixed control modes.
    So is what `load` noticed (`info["notices"]`), and so are checks that could not run because no
    leaf is recognised as the action or the state. Each part of a padded mixture is checked on its
    own, without what it lacks.

    Args:
        episodes: The data. Only the leaves that are loaded are checked.

    Returns:
        The findings, gravest first. Each has the attributes `kind`, `severity` (`"error"` or
        `"warning"`), `episode` (a name, or `None` for the whole dataset), `path` (a leaf, or
        `None`), `message` and `file`. Printing the list groups the repeated ones.

    Raises:
        OSError: The storage failed, or a file changed. That is never a finding about the data.

    Examples:
        >>> [found.kind for found in jaxtraj.check(episodes)]
        ['no_failures']
        >>> duplicate, _ = jaxtraj.check(episodes[[0, 1, 2, 1]])
        >>> duplicate.kind, duplicate.severity, duplicate.episode
        ('duplicate', 'warning', 'traj_1')
    """
    if not isinstance(episodes, Episodes):
        raise TypeError(
            f"`check` takes Episodes, not {type(episodes).__name__}. Get them from `jaxtraj.load` "
            "or `jaxtraj.from_episodes`."
        )
    if not len(episodes):
        return Findings()
    findings: list[Finding] = []
    meta, digests = episodes.meta, np.full(len(episodes), None)
    with progress_bar(None, "Checking", len(meta), " episodes") as advance:
        for robot in robots_of(episodes):
            own = [meta[number] for number in robot.numbers.tolist()]
            found, digests[robot.numbers] = _check_alike(Roles(robot.leaves), own, advance)
            findings += (
                dataclasses.replace(f, message=printable(robot.label) + f.message)
                if f.episode is None
                else f
                for f in found
            )
    findings += _duplicates(meta, digests.tolist())
    findings += about_notices(episodes.info.get("notices", ()), meta)
    return Findings(findings, meta)


def _check_alike(
    roles: Roles, meta: Metas, advance: Advance
) -> tuple[list[Finding], list[bytes | None]]:
    """The findings among one robot's episodes, and each episode's digest."""
    lengths = np.array([entry["length"] for entry in meta], np.int64)
    steps = int(lengths.sum())
    usual = {}
    for path in (*roles.state, *roles.actions):
        with np.errstate(all="ignore"):
            if (motion := usual_motion(roles.leaves[path], lengths)) is not None:
                usual[path] = motion

    shares = {
        path: _sampled_steps(column) / steps
        for path in (*roles.actions, *roles.state)
        if (column := roles.leaves[path].column).dtype.kind == "f"
    }

    by_episode: list[list[Finding]] = [[] for _ in meta]
    digests: list[bytes | None] = [None] * len(meta)
    ranges = _Ranges()

    def inspect(number: int) -> None:
        with np.errstate(all="ignore"):  # Bad values are findings, not warnings.
            scan = Scan(roles, usual, shares, number, meta[number])
            by_episode[number] = [*about_steps(scan), *bleed(roles, usual, number, meta[number])]
            digests[number] = scan.digest
            ranges.add(scan)
        advance(1)

    # Without large leaves the work is mostly Python, and threads would queue for the GIL.
    has_large = any(leaf.column.is_large for leaf in roles.leaves.values())
    with contextlib.nullcontext() if has_large else thread_budget(1):
        for_each(inspect, range(len(meta)))

    findings = list(with_remedies(by_episode, roles, meta))
    findings += [*about_metadata(meta), *_unchecked(roles)]
    findings += _near_constant_dimensions(roles, ranges)
    if len(meta) >= _FEWEST_EPISODES and steps >= _FEWEST_STEPS:
        findings += _constant_dimensions(roles, ranges)
    return findings, digests


class _Ranges:
    """The extremes of each dimension over all episodes, and a sample of the steps."""

    def __init__(self) -> None:
        self.lowest: dict[str, np.ndarray] = {}
        self.highest: dict[str, np.ndarray] = {}
        self.sample: dict[str, list[np.ndarray]] = {}
        self._lock = threading.Lock()

    def add(self, scan: Scan) -> None:
        with self._lock:
            for path, lowest in scan.lowest.items():
                highest = scan.highest[path]
                self.lowest[path] = np.minimum(self.lowest.get(path, lowest), lowest)
                self.highest[path] = np.maximum(self.highest.get(path, highest), highest)
            for path, pieces in scan.sample.items():
                self.sample.setdefault(path, []).extend(filter(len, pieces))


def _sampled_steps(column: Column) -> int:
    return max(_FEWEST_SAMPLED_STEPS, _SAMPLED_VALUES // math.prod(column.row_shape))


def _unchecked(roles: Roles) -> Iterator[Finding]:
    """Silence must mean that the data passed, so checks that found nothing to look at say so."""
    others = f" Passed over: {listing(roles.unknown)}." if roles.unknown else ""
    if not roles.actions:
        yield finding(
            "unchecked",
            "No leaf of a few numbers is called 'action' or 'actions', so leaked labels, zero "
            f"actions and constant controls were not looked for.{others} If the action has another "
            "name, rename it, as in `episodes.select({'action': NAME, ...})`.",
            path="action",
        )
    # Cameras alone are a whole observation, and other forms of the action are none.
    if not roles.observations and any(not path.startswith("action") for path in roles.unknown):
        yield finding(
            "unchecked",
            "No leaf of a few numbers is called 'obs' or 'state', so leaked labels, bleed and "
            f"constant sensors were not looked for.{others} If one is the robot's state, rename "
            "it, as in `episodes.select({'obs/state': NAME, ...})`.",
            path="obs",
        )


def _near_constant_dimensions(roles: Roles, ranges: _Ranges) -> Iterator[Finding]:
    for path in (*roles.actions, *roles.state):  # Forces and rates have spikes by their nature.
        if not ranges.sample.get(path):
            continue
        with np.errstate(all="ignore"):
            q01, q99 = np.quantile(np.concatenate(ranges.sample[path]), [0.01, 0.99], axis=0)
        stats = Stats(min=ranges.lowest[path], max=ranges.highest[path], q01=q01, q99=q99)
        reach = quantile_reach(stats)
        if far := np.flatnonzero(np.abs(reach) > FAR).tolist():
            message = (
                f"Dimension(s) {listing(far, 12)} hardly vary apart from a few outliers, which "
                f"scaling by q01 and q99 maps as far as {max(reach, key=abs):,.0f} instead of "
                "about 1. `Normalizer.fit` scales them by their whole range. With statistics from "
                "elsewhere, pass `clip=True`."
            )
            yield finding("near_constant", message, path=path)


def _constant_dimensions(roles: Roles, ranges: _Ranges) -> Iterator[Finding]:
    for path in (*roles.actions, *roles.observations):
        column = roles.leaves[path].column
        # Transforms, calibration, flags and one-hot codes have constant entries by their nature.
        is_matrix = sum(size > 1 for size in column.row_shape) > 1
        is_exempt = is_matrix or column.dtype.kind != "f" or _CALIBRATION.search(path)
        if path not in ranges.lowest:
            continue
        is_constant = ranges.lowest[path] == ranges.highest[path]
        if is_constant.all() and (path in roles.actions or not is_exempt):
            which = "It never changes"
        elif is_constant.any() and not is_exempt:
            numbers = listing(np.flatnonzero(is_constant).tolist(), 12)
            which = f"Dimension(s) {numbers} of {len(is_constant)} never change"
        else:
            continue
        message = (
            f"{which} in any episode. That is harmless if meant, and a dead sensor or control if "
            "not. A policy will never have seen another value there."
        )
        yield finding("constant_dimension", message, path=path)


def _duplicates(meta: Metas, digests: list[bytes | None]) -> Iterator[Finding]:
    originals: dict[bytes, int] = {}
    files = short_file_names(meta)
    for number, digest in enumerate(digests):
        if digest is None or originals.setdefault(digest, number) == number:
            continue
        copy, original = meta[number], meta[originals[digest]]
        same = f"it has the same observations and actions as {original['name']!r}"
        if original["file"] != copy["file"] and (file := files.get(str(original["file"]))):
            same += f" of {file}"
        here = [name for name in copy["splits"] if name not in original["splits"]]
        there = [name for name in original["splits"] if name not in copy["splits"]]
        remedy = f"Leave one out with {episode_tool(copy)}."
        if (copy["file"], copy["name"]) == (original["file"], original["name"]):
            remedy = f"They are episodes[{originals[digest]}] and episodes[{number}]; keep one."
        if here and there:
            message = (
                f"{same}, but is in {listing(here)} while that is in {listing(there)}. Validation "
                f"on a copy of training data looks better than it is. {remedy}"
            )
            yield finding("duplicate_across_splits", message, copy)
        else:
            yield finding("duplicate", f"{same}, and so counts twice. {remedy}", copy)
