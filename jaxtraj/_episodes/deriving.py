"""`Episodes.derive`: a leaf from a user's function of each episode."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError, SelectionError, listing, place
from jaxtraj._base.paths import reroot, root
from jaxtraj._base.segments import starts_of
from jaxtraj._columns.column import MemoryColumn
from jaxtraj._episodes.absence import widths_after, zeroed
from jaxtraj._episodes.implied import observation_view, present_leaf
from jaxtraj._episodes.leaf import Leaf, computed_now
from jaxtraj._episodes.meta import Meta
from jaxtraj._episodes.selection import OBS_VIEWS
from jaxtraj._episodes.values import as_rows, stack_episodes


def derived_leaves(
    path: str, results: Iterable[Any], leaves: Mapping[str, Leaf], meta: Sequence[Meta]
) -> dict[str, Leaf]:
    """The leaf from each episode's result, and the others that have to change with it."""
    lengths = np.array([entry["length"] for entry in meta], np.int64)
    leaf = _stacked(path, results, meta, lengths)
    if (old := leaves.get(path)) is None:
        is_mirrored = any(other.role == "present" for other in leaves.values())
        if is_mirrored and root(path) != "present":
            leaf = leaf.replace(widths=leaf.real_widths())
            return {path: leaf, f"present/{path}": present_leaf(leaf)}
        return {path: leaf}
    leaf = leaf.replace(widths=widths_after(path, old, leaf.column.shape), is_next=old.is_next)
    if root(path) == "obs":
        following = leaves.get(reroot(path, "next_obs"))
        leaf = leaf.replace(final=_final(leaf, old, following, lengths))
    leaf = computed_now(zeroed({path: leaf}, lengths), lengths)[path]
    return {path: leaf} | (_views(path, leaf, leaves) if root(path) == "obs" else {})


def _stacked(path: str, results: Iterable[Any], meta: Sequence[Meta], lengths: np.ndarray) -> Leaf:
    arrays: list[np.ndarray] = []
    places, has_terminal = [], False
    for result, entry in zip(results, meta):
        places.append(place(entry["file"], entry["name"], path))
        # A copy, in case `fn` reuses its buffer or returns a view of a large input.
        arrays.append(np.array(as_rows(result, places[-1])))
        if len(arrays) == 1:
            has_terminal = root(path) == "obs" and len(arrays[0]) == entry["length"] + 1
        if len(arrays[-1]) != entry["length"] + has_terminal:
            terminal = ", and the terminal one, as for the first episode" if has_terminal else ""
            raise FormatError(
                f"{places[-1]}: the function returned {len(arrays[-1])} rows for "
                f"{entry['length']} steps. Return one row for each step{terminal}."
            )
    column = MemoryColumn(stack_episodes(arrays, places))
    return Leaf(column, starts_of(lengths + has_terminal), has_terminal=has_terminal)


def _final(leaf: Leaf, old: Leaf, following: Leaf | None, lengths: np.ndarray) -> np.ndarray | None:
    """Where the goal lies, if the new rows reach as far as it."""
    if old.final is not None:
        steps = old.final - old.starts
    elif following is not None and following.final is not None:
        steps = following.final - following.starts + 1
    else:
        return None
    steps = steps * (old.real_widths() > 0)
    return leaf.starts + steps if (steps < lengths + leaf.has_terminal).all() else None


def _views(path: str, leaf: Leaf, leaves: Mapping[str, Leaf]) -> dict[str, Leaf]:
    """`next_obs` and `goal_obs` made anew, since they must not keep the old values."""
    paths = [reroot(path, view) for view in OBS_VIEWS if reroot(path, view) in leaves]
    views = {view: observation_view(root(view), leaf) for view in paths}
    if stale := [view for view, made in views.items() if made is None]:
        raise SelectionError(
            f"Cannot replace {path!r}: {listing(stale)} would keep the old values. Use `map`, "
            "which changes them too; or return T + 1 rows, the last for the terminal observation; "
            "or first drop them with `select`."
        )
    return {view: made for view, made in views.items() if made is not None}
