"""Which leaves `keys` and `exclude` choose, including those that must be asked for by name."""

import copy
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from jaxtraj._base.errors import SelectionError
from jaxtraj._base.paths import (
    as_patterns,
    covers,
    depth,
    most_specific,
    no_match,
    overlaps,
    reroot,
    root,
)

OBS_VIEWS = ("next_obs", "goal_obs")
STEP_VALID = "step_valid"
COUNTERS = ("episode_id", "step_id", "task_id", STEP_VALID)
MIXTURE_KEYS = ("present", "dataset_id")


def implied_paths(paths: Collection[str]) -> list[str]:
    """The keys that cost no storage, unless `paths` has its own of that name."""
    taken = {root(path) for path in paths}
    observations = [path for path in paths if root(path) == "obs"]
    views = [reroot(path, view) for view in OBS_VIEWS for path in observations]
    return [path for path in (*views, *COUNTERS) if root(path) not in taken]


def deciding_keys(argument: str, table: Mapping[str, Any], paths: Iterable[str]) -> dict[str, str]:
    """Which key of a `{pattern: value}` argument holds for each leaf. `obs` covers its views."""
    if not isinstance(table, Mapping):
        raise TypeError(f"`{argument}` must be a mapping from paths, not {table!r}.")
    paths = list(paths)
    views = {path: reroot(path, "obs") for path in paths if root(path) in OBS_VIEWS}
    keys = most_specific(argument, table, dict.fromkeys([*paths, *views.values()]))
    for view, observation in views.items():
        if observation in keys and root(keys.get(view, "*")) == "*":
            keys[view] = keys[observation]
    return keys


class Selection:
    """The `keys` and `exclude` of one call."""

    def __init__(self, keys: str | Iterable[str] | None, exclude: str | Iterable[str] = ()) -> None:
        self.keys = ("*",) if keys is None else as_patterns("keys", keys)
        self.exclude = () if exclude is None else as_patterns("exclude", exclude)
        if not self.keys:
            raise SelectionError("`keys` is empty. Name at least one key, or pass None.")
        self.defaults: Sequence[str] = ()

    def with_defaults(self, paths: Sequence[str]) -> "Selection":
        """With a `"*"` that reaches these leaves, of whatever kind, and keeps their order."""
        other = copy.copy(self)
        if "*" in self.keys:
            other.defaults = [p for p in paths if not any(covers(out, p) for out in self.exclude)]
        return other

    def names(self, top: str) -> bool:
        """Whether a key asks for this top-level branch other than through a bare `*`."""
        return any(root(key) != "*" and overlaps(key, top) for key in self.keys)

    def spells_out(self, path: str) -> bool:
        """Whether a key names this very leaf, rather than a branch above it."""
        return any(_spells_out(key, path) for key in self.keys)

    def touches(self, path: str, opt_in: Collection[str]) -> bool:
        """Whether the path, or anything under it, may be chosen."""
        if any(covers(pattern, path) for pattern in self.exclude):
            return False
        keys = (key for key in self.keys if root(key) != "*" or root(path) not in opt_in)
        return path in self.defaults or any(overlaps(key, path) for key in keys)

    def filter(self, opt_in: Collection[str]) -> Callable[[str], bool]:
        """A test of which stored paths to look at. It errs towards yes."""

        @functools.lru_cache(maxsize=4096)
        def wants(path: str) -> bool:
            if path == STEP_VALID:
                return True
            if root(path) in ("obs", "next_obs") and any(map(self.names, OBS_VIEWS)):
                return True
            if root(path) == "obs" and any(reroot(path, v) in self.defaults for v in OBS_VIEWS):
                return True
            return self.touches(path, opt_in)

        return wants

    def choose(
        self, paths: Collection[str], opt_in: Collection[str], text: Collection[str] = ()
    ) -> list[str]:
        """The chosen paths, in their given order.

        Args:
            paths: Every leaf there could be.
            opt_in: Top-level branches that a leading `*` does not reach.
            text: Leaves that only their full path reaches.
        """

        def reaches(key: str, path: str) -> bool:
            if path in text and not _spells_out(key, path):
                return False
            return covers(key, path) and not (root(key) == "*" and root(path) in opt_in)

        def chosen_by(keys: Iterable[str]) -> set[str]:
            found = {path for key in keys for path in paths if reaches(key, path)}
            return {p for p in found if not any(covers(out, p) for out in self.exclude)}

        chosen = chosen_by(self.keys) | set(self.defaults)
        # A bare `next_obs` or `goal_obs` has the leaves that were chosen for `obs`.
        observations = {path for path in chosen if root(path) == "obs"}
        if observations:
            otherwise = chosen_by(key for key in self.keys if depth(key) > 1 or key == "*")
            unchosen = {path for path in paths if root(path) == "obs"} - observations
            chosen -= {
                path
                for path in chosen - otherwise
                if root(path) in OBS_VIEWS and reroot(path, "obs") in unchosen
            }
        ordered = [*(path for path in self.defaults if path in paths), *paths]
        return [path for path in dict.fromkeys(ordered) if path in chosen]

    def require_matches(self, paths: Collection[str], where: str = "") -> None:
        for argument, patterns in (("keys", self.keys), ("exclude", self.exclude)):
            for pattern in patterns:
                # These are never loaded unasked, so excluding them is harmless anywhere.
                harmless = argument == "exclude" and pattern in OBS_VIEWS
                if not harmless and not any(covers(pattern, path) for path in paths):
                    raise no_match(argument, pattern, paths, where)


def _spells_out(key: str, path: str) -> bool:
    return key.rpartition("/")[2] != "*" and depth(key) == depth(path) and covers(key, path)
