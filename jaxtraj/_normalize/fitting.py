"""From modes, `skip` and statistics or data to the scaling of each leaf."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from jaxtraj._base.errors import SelectionError, listing
from jaxtraj._base.paths import by_leaf, most_specific, reroot, root
from jaxtraj._episodes.mixture import part_ids, part_names
from jaxtraj._episodes.selection import OBS_VIEWS
from jaxtraj._normalize.scaling import (
    Mode,
    Name,
    PartScalings,
    Scaling,
    checked_mode,
    skipped_indices,
    storable_names,
)
from jaxtraj._stats.accumulators import FAR, LEAST_SPREAD, Stats, quantile_reach
from jaxtraj._stats.leaves import LeafAccumulator
from jaxtraj._stats.stats import StatsJob

Indices = int | Iterable[int]
# For a path, indices; or, when fitting by dataset, indices for each part by its name.
Skip = Mapping[str, Indices | Mapping[Any, Indices]]
_Value = TypeVar("_Value")


def require_options(modes: Any, clip: Any) -> None:
    if not isinstance(modes, Mapping):
        raise TypeError(f"`modes` maps paths to modes, as in {{'obs': 'standard'}}, not {modes!r}.")
    if not modes:
        raise ValueError("`modes` is empty. Name a path, as in {'obs': 'standard'}.")
    for key, mode in modes.items():
        checked_mode(key, mode)
    if not isinstance(clip, bool | np.bool_):
        raise TypeError(f"`clip` must be True or False, not {clip!r}.")


def with_views(table: Mapping[str, _Value]) -> dict[str, _Value]:
    """With the entries of `obs` repeated for `next_obs` and `goal_obs`."""
    observations = [path for path in table if root(path) == "obs"]
    views = [view for view in OBS_VIEWS if view not in table]
    return {**table, **{reroot(p, view): table[p] for view in views for p in observations}}


def from_stats(
    stats: Any, modes: Mapping[str, Mode], skip: Skip | None, clip: bool
) -> dict[str, Scaling]:
    table = with_views(_flat_stats(stats))
    chosen = _leaf_modes(modes, table, {})
    skipped = by_leaf("skip", skip or {}, chosen)
    return {p: Scaling(p, table[p], mode, skipped.get(p, ()), clip) for p, mode in chosen.items()}


class Fitting:
    """The options of one `Normalizer.fit`, spread over the leaves that it measures."""

    def __init__(
        self, job: StatsJob, modes: Mapping[str, Mode], skip: Skip | None, clip: bool
    ) -> None:
        self._job, self._clip = job, clip
        self._goals = job.plan.goal_paths
        self._modes = _leaf_modes(modes, with_views(dict.fromkeys(job.paths)), self._goals)
        self._skip = by_leaf("skip", skip or {}, self._modes)

    def pooled(self) -> dict[str, Scaling]:
        measured = with_views(self._job.run())
        scalings = {
            path: self._scaling(path, measured[path], self._skip.get(path, ()), None)
            for path in self._modes
        }
        return self._with_goals(scalings)

    def by_dataset(self) -> PartScalings:
        episodes = self._job.plan.episodes
        names = storable_names(part_names(episodes.info))
        if "dataset_id" in self._modes:
            raise ValueError("'dataset_id' picks the statistics, so it cannot have a mode.")
        for path, skip in self._skip.items():
            unknown = [n for n in skip if n not in names] if isinstance(skip, Mapping) else []
            if unknown:
                raise SelectionError(
                    f"`skip[{path!r}]` has {listing(unknown)}, but the parts are {listing(names)}."
                )
            # Each part reads it again, and it may be an iterator.
            is_listed = isinstance(skip, Iterable) and not isinstance(skip, Mapping)
            self._skip[path] = list(skip) if is_listed else skip  # type: ignore[arg-type]

        ids = part_ids(episodes.info, episodes.meta)
        parts: dict[Name, dict[str, Scaling] | None] = dict.fromkeys(names)
        shapes = {}
        for number, measured in self._job.run_each(ids):
            measured, name = with_views(measured), names[number]
            shapes = {path: measured[path].leaf.shape for path in self._modes}
            own = {
                path: self._scaling(path, measured[path], self._own_skip(path, name), name)
                for path in self._modes
                if measured[path].count
            }
            parts[name] = self._with_goals(own)
        if not any(parts.values()):
            raise SelectionError(f"None of these episodes has {listing(self._modes)}.")
        return PartScalings(parts, self._with_goals(shapes))

    def _own_skip(self, path: str, name: Name) -> Any:
        skip = self._skip.get(path, ())
        return skip.get(name, ()) if isinstance(skip, Mapping) else skip

    def _scaling(
        self, path: str, measured: LeafAccumulator, skip: Any, part: Name | None
    ) -> Scaling:
        """At the part's own width, if there is a part.

        A mixture pads each vector to the widest part's. So index -1 in `skip`, usually a gripper,
        is another dimension for each robot. It has a meaning only where all measured steps are
        known to end at one width, and is refused elsewhere.
        """
        leaf, stats, mode = measured.leaf, measured.result(), self._modes[path]
        size = width = leaf.shape[-1] if leaf.shape else 1
        if part is not None and leaf.is_ragged:
            width = max(measured.widths)
            stats = Stats(stats.count, *(field[:width] for field in stats[1:]))
        is_own = isinstance(self._skip.get(path), Mapping)
        indices = skipped_indices(path, skip, width if is_own else size)
        if min(indices, default=0) < 0 and not measured.ends_at(width):
            raise ValueError(
                f"`skip[{path!r}]` counts from the end, but the parts may end at different "
                "dimensions of that leaf. Count from the start, or fit with by='dataset' and keep "
                f"batch['present'][{path!r}] right in a transform."
            )
        # An index that only a wider part has is nothing to this one.
        indices = [index for index in indices if -width <= index < width]
        # A flag must stay as it is even when a robot later reports it as 0.0 or 1.0.
        indices = list(range(width)) if leaf.dtype == bool else indices
        if mode == "quantile" and not self._clip:
            stats = _with_usable_quantiles(stats, indices)
        return Scaling(path, stats, mode, indices, self._clip)

    def _with_goals(self, table: dict[str, _Value]) -> dict[str, _Value]:
        known = with_views(table)
        return table | {goal: known[leaf] for goal, leaf in self._goals.items() if leaf in known}


def _with_usable_quantiles(stats: Stats, skip: list[int]) -> Stats:
    """With `min` and `max` as q01 and q99, where those miss all that a dimension does.

    They go into the statistics, so that a saved file means the same to every release.
    """
    is_flat = (stats.q99 - stats.q01 < LEAST_SPREAD) & (stats.max - stats.min >= LEAST_SPREAD)
    is_missed = np.array(is_flat | (np.abs(quantile_reach(stats)) > FAR))
    np.atleast_1d(is_missed)[..., skip] = False
    return stats._replace(
        q01=np.where(is_missed, stats.min, stats.q01), q99=np.where(is_missed, stats.max, stats.q99)
    )


def _flat_stats(tree: Any, path: str = "") -> dict[str, Stats]:
    """By path. A dict that holds no dict is one leaf's fields, as other tools save them."""
    if path and isinstance(tree, Stats):
        return {path: tree}
    if not isinstance(tree, Mapping):
        raise TypeError(
            f"`stats` must be a tree of `Stats`, as in {{'action': Stats(...)}}, but has "
            f"{type(tree).__name__} at {path or 'its top'!r}. For data, use `Normalizer.fit`."
        )
    if path and not any(isinstance(value, Mapping | Stats) for value in tree.values()):
        return {path: Stats(*map(tree.get, Stats._fields))}
    flat: dict[str, Stats] = {}
    for key, branch in tree.items():
        flat |= _flat_stats(branch, f"{path}/{key}" if path else key)
    return flat


def _leaf_modes(
    modes: Mapping[str, Mode], paths: Iterable[str], goals: Mapping[str, str]
) -> dict[str, Mode]:
    """The mode of each leaf, without the views and goals that follow a leaf with a mode.

    A policy compares `next_obs` and goals with the observation, so they must share its numbers.
    They get no scaling of their own, and a key that asks for another mode for them is a mistake.
    """
    keys = most_specific("modes", modes, paths)
    chosen = {}
    for path, key in keys.items():
        origin = goals.get(path, path)
        origins = [reroot(origin, "obs") if root(origin) in OBS_VIEWS else origin, origin]
        followed = next((keys[p] for p in origins if p != path and p in keys), None)
        if followed is None:
            chosen[path] = modes[key]
        elif root(key) == root(path) and modes[key] != modes[followed]:
            raise ValueError(f"{key!r} is always normalised as {followed!r} is. Leave it out.")
    return chosen
