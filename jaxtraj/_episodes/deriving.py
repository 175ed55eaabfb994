"""`Episodes.derive`: a leaf from a user's function of each episode."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.views import MemoryArray
from jaxtraj._base.errors import FormatError, SelectionError, listing, place
from jaxtraj._base.paths import Tree, nest, reroot, root
from jaxtraj._base.segments import starts_of
from jaxtraj._episodes.absence import Repadded
from jaxtraj._episodes.corrections import correction
from jaxtraj._episodes.implied import observation_view, present_leaf
from jaxtraj._episodes.leaf import Leaf, computed_now
from jaxtraj._episodes.meta import Meta
from jaxtraj._episodes.selection import OBS_VIEWS
from jaxtraj._episodes.values import as_rows, stack_episodes

EpisodeFunction = Callable[[Tree, Mapping[str, Any]], Any]


def derived_leaves(
    path: str,
    fn: EpisodeFunction,
    inputs: Mapping[str, Leaf],
    leaves: Mapping[str, Leaf],
    meta: Sequence[Meta],
) -> dict[str, Leaf]:
    """The leaf that `fn` makes of `inputs`, and the other leaves that have to change with it."""
    lengths = np.array([entry["length"] for entry in meta], np.int64)
    old = leaves.get(path)
    data = [leaf for leaf in inputs.values() if leaf.role != "present"]
    results = {}
    numbers = _episodes_with(path, inputs, len(meta))
    for number in numbers:
        where = place(meta[number]["file"], meta[number]["name"], path)
        result = fn(_unpadded(inputs, leaves, number, int(lengths[number])), meta[number])
        # A copy, in case `fn` reuses its buffer or returns a view of a large input.
        results[number] = np.array(as_rows(result, where)), where
        if len(results) == 1:
            has_terminal = root(path) == "obs" and len(result) == lengths[number] + 1
        if len(result) != lengths[number] + has_terminal:
            terminal = ", and the terminal one, as for the first episode" if has_terminal else ""
            raise FormatError(
                f"{where}: the function returned {len(result)} rows for {lengths[number]} steps. "
                f"Return one row for each step{terminal}."
            )

    # In a padded mixture, each part's vectors may have their own width.
    like = [old, *data] if old else data
    is_padded = any(leaf.widths is not None for leaf in like)
    by_shape: dict[tuple[int, ...], list[int]] = {}
    for number, (array, _) in results.items():
        by_shape.setdefault(array.shape[1:] if is_padded else (), []).append(number)
    starts, groups = np.zeros_like(lengths), []
    for own in by_shape.values():
        starts[own] = starts_of(lengths[own] + has_terminal)
        arrays, places = zip(*[results.pop(number) for number in own])
        groups.append((np.array(own), MemoryArray(stack_episodes(arrays, places))))
    del arrays  # They are as large as the leaf.
    whole = Repadded(f"The function for {path!r}", groups, lengths, like)

    leaf = Leaf(whole.column, starts, has_terminal=has_terminal)
    if old:
        leaf = leaf.replace(is_next=old.is_next, kind=old.kind)
    # An episode that lacked the observation does not say where its goal lies.
    if old and root(path) == "obs" and (old.widths is None or old.widths[numbers].all()):
        leaf = leaf.replace(final=_final(leaf, old, leaves.get(reroot(path, "next_obs")), lengths))
    made = computed_now({path: whole.moved(leaf)}, lengths)

    if old:
        return made | (_views(path, made[path], leaves) if root(path) == "obs" else {})
    if root(path) != "present" and any(other.role == "present" for other in leaves.values()):
        made[f"present/{path}"] = present_leaf(made[path])
    return made


def filled(path: str, old: Leaf | None, new: Leaf) -> list[dict[str, Any]]:
    """A correction, if a part of a padded mixture that lacked the leaf has got it."""
    if old is None or old.widths is None or not new.real_widths()[old.widths == 0].any():
        return []
    undo = f"{path!r} among the `keys` of `derive`"
    return [correction(f"`derive` filled {path!r} where a part lacked it", undo, path)]


def _episodes_with(path: str, inputs: Mapping[str, Leaf], count: int) -> list[int]:
    """Those that have any of the inputs; or, of a leaf that is made from itself, that leaf."""
    data = {key: leaf for key, leaf in inputs.items() if leaf.role != "present"}
    own = [path, *(reroot(path, view) for view in OBS_VIEWS if root(path) == "obs")]
    needed = [data[key] for key in own if key in data] or list(data.values())
    has_it = np.ones(count, bool)
    if needed:
        has_it &= np.any([x.real_widths() >= min(1, x.full_width) for x in needed], axis=0)
    if not has_it.any():
        lack = " that has its `keys`" if count else ""
        raise SelectionError(f"Cannot derive {path!r}: there is no episode{lack}.")
    return np.flatnonzero(has_it).tolist()


def _unpadded(
    inputs: Mapping[str, Leaf], leaves: Mapping[str, Leaf], number: int, length: int
) -> Tree:
    """One episode with each vector, and its `present`, at the width that its part gave it."""
    arrays = {}
    for path, leaf in inputs.items():
        arrays[path] = leaf.read(number, 0, length)
        widths = leaf.widths
        if root(path) == "present":
            widths = leaves.get(path.removeprefix("present/"), leaf).widths
        if widths is not None and widths[number] and arrays[path].ndim == 2:
            arrays[path] = arrays[path][:, : widths[number]]
    return nest(arrays)


def _final(leaf: Leaf, old: Leaf, following: Leaf | None, lengths: np.ndarray) -> np.ndarray | None:
    """Where the goal lies, if the new rows reach as far as it."""
    if old.final is not None:
        steps = old.final - old.starts
    elif following is not None and following.final is not None:
        steps = following.final - following.starts + 1
    else:
        return None
    steps = steps * (old.real_widths() > 0)  # An absent leaf's rows are anywhere.
    return leaf.starts + steps if (steps < lengths + leaf.has_terminal).all() else None


def _views(path: str, leaf: Leaf, leaves: Mapping[str, Leaf]) -> dict[str, Leaf]:
    """`next_obs` and `goal_obs` made anew, since they must not keep the old values."""
    paths = [reroot(path, view) for view in OBS_VIEWS if reroot(path, view) in leaves]
    views = {view: observation_view(root(view), leaf) for view in paths}
    stale = [view for view, made in views.items() if made is None]
    if stale:
        raise SelectionError(
            f"Cannot replace {path!r}: {listing(stale)} would keep the old values. Use `map`, "
            "which changes them too; or return T + 1 rows, the last for the terminal observation; "
            "or first drop them with `select`."
        )
    return {view: made for view, made in views.items() if made is not None}
