"""Leaves from a user's function.

`Episodes.derive` calls it once for each episode. `Episodes.map` applies it whenever a row is read.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import TEXT, Array
from jaxtraj._arrays.views import MappedArray, MemoryArray
from jaxtraj._base.errors import FormatError, SelectionError, listing, place
from jaxtraj._base.paths import Tree, nest, reroot, root
from jaxtraj._base.segments import starts_of
from jaxtraj._episodes.corrections import correction
from jaxtraj._episodes.implied import observation_view, present_leaf
from jaxtraj._episodes.leaf import Leaf, computed_now
from jaxtraj._episodes.meta import Meta
from jaxtraj._episodes.mixture import Repadded, changed_by_width
from jaxtraj._episodes.selection import OBS_VIEWS, deciding_keys
from jaxtraj._episodes.values import as_rows, stack_episodes

EpisodeFunction = Callable[[Tree, Mapping[str, Any]], Any]

RowFunction = Callable[[np.ndarray], Any]
_PROBED_ROWS = 8
# Arithmetic may round differently for another number of rows.
_TOLERANCE = 0.01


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
    is_inside = (steps >= 0) & (steps < lengths + leaf.has_terminal)
    return leaf.starts + steps if is_inside.all() else None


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


class CheckedFunction:
    """A user's function, held to the shape and dtype that it gave for a sample.

    Its faults are never a `FormatError`, which would pass for damage to the data.
    """

    def __init__(self, fn: RowFunction, name: str, contract: str, sample: np.ndarray) -> None:
        if not callable(fn):
            raise TypeError(f"{name} must be a function, not {fn!r}.")
        self._fn, self._name, self._contract = fn, name, contract
        together = self._rows(sample.copy()).copy()
        self.shape, self.dtype = together.shape[1:], together.dtype
        apart = [self(sample[n : n + 1].copy()).copy() for n in range(len(sample))]
        if not _is_close(np.concatenate(apart), together):
            raise ValueError(
                f"{name} gives a row other values alone than among others, so a batch would depend "
                f"on what is drawn with it. {contract} For a function of a whole episode use "
                "`derive`, and for a random one the `transform` of `batches`."
            )

    def __call__(self, values: np.ndarray) -> np.ndarray:
        rows = self._rows(values)
        if (rows.shape[1:], rows.dtype) != (self.shape, self.dtype):
            raise ValueError(
                f"{self._name} returned rows of {rows.dtype}{list(rows.shape[1:])}, and earlier of "
                f"{self.dtype}{list(self.shape)}. {self._contract}"
            )
        return rows

    def _rows(self, values: np.ndarray) -> np.ndarray:
        try:
            result = self._fn(values)
        except Exception as error:
            error.add_note(f"{self._name} was given {values.dtype} of shape {values.shape}.")
            raise
        shape = np.shape(result)
        if shape[:1] != values.shape[:1]:
            raise ValueError(
                f"{self._name} returned shape {shape} for shape {values.shape}. {self._contract}"
            )
        return as_rows(result, self._name)


class UserMappedArray(MappedArray):
    runs_user_code = True

    def __init__(self, column: Array, fn: CheckedFunction) -> None:
        super().__init__(column, fn.shape, fn.dtype)
        self._fn = fn

    def convert(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        return self._fn(values)


def mapped_leaves(
    leaves: Mapping[str, Leaf], lengths: np.ndarray, functions: Mapping[str, RowFunction]
) -> dict[str, Leaf]:
    """The leaves that `functions` reach, with their new values."""
    wholes: dict[tuple[Array, str], Repadded] = {}
    mapped = {}
    for path, key in keys_for("map", functions, leaves).items():
        leaf, name = leaves[path], f"`map`'s function for {path!r}"
        if (leaf.column, key) not in wholes:  # `obs` and its views go on sharing a column.
            change = functools.partial(_mapped_column, functions[key], name)
            wholes[leaf.column, key] = changed_by_width(name, leaf, lengths, change)
        mapped[path] = wholes[leaf.column, key].moved(leaf).replace(role=None)
    return computed_now(mapped, lengths)


def _mapped_column(fn: RowFunction, name: str, leaf: Leaf, lengths: np.ndarray) -> Array:
    contract = "It must take N rows and return N, each made from its own row alone."
    return UserMappedArray(
        leaf.column, CheckedFunction(fn, name, contract, sample_of(leaf, lengths))
    )


def keys_for(argument: str, table: Mapping[str, Any], leaves: Mapping[str, Leaf]) -> dict[str, str]:
    """The key that holds for each leaf. A leading `*` passes over counters and `present`."""
    keys = deciding_keys(argument, table, leaves)
    paths = (path for path in leaves if path in keys)
    return {p: keys[p] for p in paths if not (leaves[p].role and root(keys[p]) == "*")}


def sample_of(leaf: Leaf, lengths: np.ndarray) -> np.ndarray:
    """A few rows, spread over the episodes. Of frames, only two of one episode are read."""
    column = leaf.column
    if not len(lengths):
        return np.full((1, *column.row_shape), "" if column.dtype == TEXT else 1, column.dtype)
    places = np.linspace(0, 1, _PROBED_ROWS if column.is_low_dim else 2)
    chosen = (places * (len(lengths) - 1) * column.is_low_dim).astype(int)
    steps = (places * (lengths[chosen] - 1)).astype(int)
    return column.take(leaf.starts[chosen] + steps * leaf.stride)


def _is_close(first: np.ndarray, second: np.ndarray) -> bool:
    if first.dtype == TEXT or first.dtype.kind == "b":
        return np.array_equal(first, second)
    first, second = first.astype(complex), second.astype(complex)
    scale = np.abs(second[np.isfinite(second)]).max(initial=0)
    return np.allclose(first, second, rtol=0, atol=_TOLERANCE * scale, equal_nan=True)
