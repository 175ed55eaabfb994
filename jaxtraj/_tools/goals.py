"""A goal must not stay in the data's own units beside the normalised leaf that it comes from."""

from collections.abc import Collection, Mapping
from typing import Any

from jaxtraj._base.errors import SelectionError, listing
from jaxtraj._base.paths import flatten_tree, root
from jaxtraj._sampling.source import Source


def require_scaled_goals(source: Source, scaled: Collection[str]) -> None:
    """`scaled` has the paths that the normaliser changes."""
    unscaled = [
        goal
        for goal, origin in source._goal_paths.items()
        if origin in scaled and goal not in scaled
        if source._record_leaves[goal].column.dtype != bool
    ]
    if unscaled:
        raise _refusal(unscaled)


def require_scaled_goals_in(batch: Mapping[str, Any], scaled: Collection[str]) -> None:
    """A batch does not say where a goal comes from, so every leaf that fits must be scaled."""
    distances = batch.get("steps_to")
    if not isinstance(distances, Mapping):
        return
    flat = {path: x for path, x in flatten_tree(batch).items() if hasattr(x, "dtype")}
    goals = [path for path in flat if root(path) in distances]
    others = [path for path in flat if root(path) not in (*distances, "steps_to", "mask")]

    def may_come_from(goal: str, path: str) -> bool:
        name, own, other = root(goal), flat[goal], flat[path]
        if own.dtype != other.dtype or not path.endswith(goal.removeprefix(name)):
            return False
        at, shape = getattr(distances[name], "ndim", 0), other.shape
        return bool(own.shape in (shape, shape[:at] + shape[at + 1 :]))  # It may be a window.

    unscaled = []
    for goal in goals:
        if goal not in scaled and flat[goal].dtype != bool:
            origins = [path for path in others if may_come_from(goal, path)]
            if origins and all(path in scaled for path in origins):
                unscaled.append(goal)
    if unscaled:
        raise _refusal(unscaled)


def _refusal(goals: list[str]) -> SelectionError:
    return SelectionError(
        f"The normaliser would leave the goal {listing(goals)} in the data's own units, though it "
        "scales the leaf that the goal comes from. Fit it on the source that has the goals: "
        "Normalizer.fit(source, modes). In given statistics, add the leaf's under the goal's name, "
        "with the same mode."
    )
