"""Findings that take all episodes to tell: from their metadata, and from their merged scans."""

import collections
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._base.errors import listing
from jaxtraj._checks.findings import SEVERITIES, Finding, episode_tool, finding, short_file_names
from jaxtraj._checks.roles import Roles
from jaxtraj._episodes.meta import comparable
from jaxtraj._episodes.split import held_out_sisters
from jaxtraj._stats.accumulators import FAR, Extremes, Stats, quantile_reach

Metas = Sequence[Mapping[str, Any]]

_GROUP_FACTOR = 3
_SMALLEST_GROUP = 3
_OUTLIER_FACTOR = 4
_OUTLIER_DEVIATIONS = 3.5
_FEWEST_FOR_OUTLIERS = 5
# Text in any key makes groups. Numbers do only in these, since others may follow from the length.
_NUMBERED_GROUPS = re.compile("operator|user|collector|demonstrator|task|dataset|session|scene")
# With less data than this, a dimension can be constant by chance.
_FEWEST_EPISODES, _FEWEST_STEPS = 3, 30
_CALIBRATION = re.compile("intrinsic|extrinsic|calib|(sensor|camera)_param", re.I)


def about_metadata(meta: Metas) -> Iterator[Finding]:
    yield from _lengths(meta)
    yield from _split_overlap(meta)
    yield from _control_modes(meta)
    if len(meta) > 1 and all(entry["success"] for entry in meta):
        yield finding(
            "no_failures",
            f"All {len(meta):,} episodes are successes. That suits imitation, but the data never "
            "shows a failure or a recovery, and a value or reward model needs both outcomes.",
        )


def about_notices(notices: Iterable[Mapping[str, Any]], meta: Metas) -> Iterator[Finding]:
    """What the readers noticed of the dataset, and of the episodes that are still here."""
    present = {(entry["file"], entry["name"]) for entry in meta}
    for notice in notices:
        file, name = notice["file"], notice["episode"]
        if name is None or (file, name) in present:
            kind = notice["code"].replace("-", "_")
            kind = kind if kind in SEVERITIES else "notice"
            yield finding(kind, notice["message"], {"file": file, "name": name}, notice["key"])


def _lengths(meta: Metas) -> Iterator[Finding]:
    """Groups whose lengths differ, and then the single episodes that no group explains.

    Where one operator or task takes far longer than the others, each of its episodes would be an
    outlier. One finding about the group says more, so its typical members are passed over.
    """
    lengths = np.array([entry["length"] for entry in meta])
    explained = np.zeros(len(meta), bool)
    reported = []
    for key in _grouping_keys(meta):
        groups = _groups(meta, key, _SMALLEST_GROUP)
        medians = {value: float(np.median(lengths[members])) for value, members in groups.items()}
        if not medians or list(groups.values()) in reported:
            continue
        short, long = min(medians, key=medians.__getitem__), max(medians, key=medians.__getitem__)
        if medians[long] >= _GROUP_FACTOR * medians[short]:
            reported.append(list(groups.values()))
            yield finding(
                "length_groups",
                f"By {key!r}, episodes of {long!r} are {medians[long] / medians[short]:.1f} times "
                f"as long as those of {short!r} (medians {medians[long]:g} and "
                f"{medians[short]:g} steps). They may be cut or paced differently, and the long "
                f"ones fill most batches. `balance={key!r}` gives groups equal shares.",
            )
            for value, members in groups.items():
                explained[members] |= np.abs(np.log(lengths[members] / medians[value])) < np.log(2)

    medians_of, is_outlier = _outliers(lengths)
    for members in _groups(meta, "task", _FEWEST_FOR_OUTLIERS).values():
        medians_of[members], is_outlier[members] = _outliers(lengths[members])
    for number in np.flatnonzero(is_outlier & ~explained).tolist():
        length, median = lengths[number], medians_of[number]
        cause = "hold several attempts" if length > median else "have been cut short"
        yield finding(
            "length_outlier",
            f"it has {length:,} step(s) where {median:g} are typical, so it may {cause}. "
            f"Look at it, and leave it out with {episode_tool(meta[number])}.",
            meta[number],
        )


def _outliers(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each length the median, and whether it is far off both in ratio and for the spread."""
    median = np.median(lengths)
    distances = np.abs(np.log(lengths / median))
    deviation = 1.4826 * np.median(distances)  # The standard deviation, robustly.
    limit = max(np.log(_OUTLIER_FACTOR), _OUTLIER_DEVIATIONS * deviation)
    is_outlier = (distances >= limit) & (len(lengths) >= _FEWEST_FOR_OUTLIERS)
    return np.full(len(lengths), median), is_outlier


def _grouping_keys(meta: Metas) -> list[str]:
    keys = {"task": None} | {
        key: None
        for entry in meta
        for key, value in entry.items()
        if isinstance(value, str) or (isinstance(value, int) and _NUMBERED_GROUPS.search(key))
    }
    return [*(key for key in keys if key not in ("name", "file")), "file", "splits"]


def _groups(meta: Metas, key: str, smallest: int) -> dict[Hashable, list[int]]:
    groups = collections.defaultdict(list)
    for number, entry in enumerate(meta):
        for value in entry["splits"] if key == "splits" else [entry.get(key)]:
            if value is not None:
                groups[comparable(value)].append(number)
    return {value: members for value, members in groups.items() if len(members) >= smallest}


def _split_overlap(meta: Metas) -> Iterator[Finding]:
    """Other subsets may overlap: `better_train` is a part of `train`."""
    for entry in meta:
        pairs = ((name, sister) for name in entry["splits"] for sister in held_out_sisters(name))
        pair = next((pair for pair in pairs if pair[1] in entry["splits"]), None)
        if pair:
            yield finding(
                "split_overlap",
                f"it is in both {pair[0]!r} and {pair[1]!r}, so validation looks better than it "
                "is. Make your own split with `episodes.split`.",
                entry,
            )


def _control_modes(meta: Metas) -> Iterator[Finding]:
    groups = _groups(meta, "control_mode", 1)
    if len(groups) > 1:
        uses = [f"{meta[m[0]]['control_mode']}: {len(m):,} episode(s)" for m in groups.values()]
        yield finding(
            "mixed_control_modes",
            f"The same action means different things in different episodes: {listing(uses)}. "
            "Keep one mode with `filter(control_mode=...)`.",
            path="action",
        )


def about_unchecked(roles: Roles) -> Iterator[Finding]:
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


def about_dimensions(
    roles: Roles,
    meta: Metas,
    extremes: Mapping[str, Extremes],
    samples: Mapping[str, list[np.ndarray]],
) -> Iterator[Finding]:
    yield from _near_constant_dimensions(roles, extremes, samples)
    steps = sum(entry["length"] for entry in meta)
    if len(meta) >= _FEWEST_EPISODES and steps >= _FEWEST_STEPS:
        yield from _constant_dimensions(roles, extremes)


def _near_constant_dimensions(
    roles: Roles, extremes: Mapping[str, Extremes], samples: Mapping[str, list[np.ndarray]]
) -> Iterator[Finding]:
    for path in (*roles.actions, *roles.state):  # Forces and rates have spikes by their nature.
        if not samples.get(path):
            continue
        # Not `Tails`, which would need a buffer for each episode, and draws a larger sample.
        with np.errstate(all="ignore"):
            q01, q99 = np.quantile(np.concatenate(samples[path]), [0.01, 0.99], axis=0)
        stats = Stats(min=extremes[path].min, max=extremes[path].max, q01=q01, q99=q99)
        reach = quantile_reach(stats)
        far = np.flatnonzero(np.abs(reach) > FAR).tolist()
        if far:
            message = (
                f"Dimension(s) {listing(far, 12)} hardly vary apart from a few outliers, which "
                f"scaling by q01 and q99 maps as far as {max(reach, key=abs):,.0f} instead of "
                "about 1. `Normalizer.fit` scales them by their whole range. With statistics from "
                "elsewhere, pass `clip=True`."
            )
            yield finding("near_constant", message, path=path)


def _constant_dimensions(roles: Roles, extremes: Mapping[str, Extremes]) -> Iterator[Finding]:
    for path in (*roles.actions, *roles.observations):
        column = roles.leaves[path].column
        # Transforms, calibration, flags and one-hot codes have constant entries by their nature.
        is_matrix = sum(size > 1 for size in column.row_shape) > 1
        is_exempt = is_matrix or column.dtype.kind != "f" or _CALIBRATION.search(path)
        if path not in extremes:
            continue
        is_constant = extremes[path].min == extremes[path].max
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


def name_beside(other: Mapping[str, Any], own: Mapping[str, Any], files: Mapping[str, str]) -> str:
    """Another episode's name, with its entry of `short_file_names` if that is needed."""
    file = files.get(str(other["file"])) if other["file"] != own["file"] else None
    return f"{other['name']!r} of {file}" if file else repr(other["name"])


def about_duplicates(meta: Metas, digests: list[bytes | None]) -> Iterator[Finding]:
    originals: dict[bytes, int] = {}
    files = short_file_names(meta)
    for number, digest in enumerate(digests):
        if digest is None or originals.setdefault(digest, number) == number:
            continue
        copy, original = meta[number], meta[originals[digest]]
        same = f"it has the same observations and actions as {name_beside(original, copy, files)}"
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
