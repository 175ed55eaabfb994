"""Findings that need only the episodes' metadata."""

import collections
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._base.errors import listing
from jaxtraj._checks.findings import SEVERITIES, Finding, episode_tool, finding
from jaxtraj._episodes.meta import comparable

Metas = Sequence[Mapping[str, Any]]

_GROUP_FACTOR = 3
_SMALLEST_GROUP = 3
_OUTLIER_FACTOR = 4
_OUTLIER_DEVIATIONS = 3.5
_FEWEST_FOR_OUTLIERS = 5
# Text in any key makes groups. Numbers do only in these, since others may follow from the length.
_NUMBERED_GROUPS = re.compile("operator|user|collector|demonstrator|task|dataset|session|scene")
_HELD_OUT = ("val", "valid", "validation", "test", "eval")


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
        pairs = (
            (name, name.replace("train", word))
            for name in entry["splits"]
            for word in _HELD_OUT
            if "train" in name
        )
        if pair := next((pair for pair in pairs if pair[1] in entry["splits"]), None):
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
