"""Turning what users pass as leaves and metadata into what the columns hold."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import TEXT
from jaxtraj._arrays.dtypes import as_text, common_dtype, is_numeric, native
from jaxtraj._base.arguments import whole_number
from jaxtraj._base.errors import FormatError, SelectionError, listing
from jaxtraj._base.paths import find_clash
from jaxtraj._episodes.meta import COMPUTED_KEYS, plain

_MOST_NAMES_COMPARED = 10_000


def as_rows(value: Any, where: str) -> np.ndarray:
    """An array of numbers or text with a leading axis of steps, copied only if it must be."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise FormatError(f"{where}: its rows differ in shape. Pad them to one shape.") from error
    if not array.ndim:
        raise FormatError(
            f"{where}: is the single value {value!r}, but a leaf has one row for each step. "
            "Pass what holds for a whole episode as `meta`."
        )
    if is_numeric(array.dtype):
        return array.astype(native(array.dtype), copy=False)
    if array.dtype.kind in "UST" or (
        array.dtype == TEXT and all(isinstance(item, str | bytes) for item in array.flat)
    ):
        return as_text(array)
    raise FormatError(f"{where}: has dtype {array.dtype}. Convert it to numbers or text.")


def stack_episodes(arrays: Sequence[np.ndarray], places: Sequence[str]) -> np.ndarray:
    """One leaf's arrays end to end. `places` names each for messages."""
    first, dtype = arrays[0], arrays[0].dtype
    for array, where in zip(arrays, places):
        if array.shape[1:] != first.shape[1:]:
            raise FormatError(
                f"{where}: a step has shape {array.shape[1:]}, but {first.shape[1:]} in the "
                "first episode. Pad them to one shape."
            )
        common = common_dtype([dtype, array.dtype])
        if common is None:
            raise FormatError(
                f"{where}: has dtype {array.dtype}, but earlier episodes have {dtype}, and no "
                "type holds both exactly. Convert them to one."
            )
        dtype = common
    return np.concatenate(arrays, dtype=dtype)


def require_tree(paths: Iterable[str]) -> None:
    paths = list(paths)
    if not paths:
        raise ValueError("There is no leaf. Give at least one array, or keep at least one key.")
    bad = [path for path in paths if not all(path.split("/"))]
    if bad:
        raise ValueError(f"The path {bad[0]!r} has an empty segment. Rename it.")
    clash = find_clash(paths)
    if clash:
        raise ValueError(
            f"The paths {clash[0]!r} and {clash[1]!r} cannot both be leaves of one tree. "
            "Choose another name, or rename or drop one with `select`."
        )


def meta_rows(columns: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """One mapping for each episode, from one sequence for each key."""
    require_settable(columns)
    rows: list[dict[str, Any]] = [{} for _ in range(count)]
    for key, values in columns.items():
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            raise TypeError(f"meta[{key!r}] needs one value for each episode, not {values!r}.")
        values = list(np.asarray(values) if hasattr(values, "__array__") else values)
        if len(values) != count:
            raise ValueError(f"meta[{key!r}] has {len(values)} values for {count} episodes.")
        for row, value in zip(rows, values):
            row[key] = plain(value)
    return rows


def require_settable(keys: Iterable[str]) -> None:
    for key in keys:
        if key in COMPUTED_KEYS:
            raise ValueError(f"meta[{key!r}] follows from the data. Choose another key.")


class Positions:
    """Finds an episode by its name, or by its position."""

    def __init__(self, meta: Sequence[Mapping[str, Any]]) -> None:
        self._meta = meta
        self._named: dict[str, int | None] = {}
        for number, entry in enumerate(meta):
            self._named[entry["name"]] = None if entry["name"] in self._named else number

    def of(self, episode: Any) -> int:
        if not isinstance(episode, str):
            number = episode if type(episode) is int else whole_number("episode", episode)
            if not -len(self._meta) <= number < len(self._meta):
                raise SelectionError(f"There is no episode {number}: there are {len(self._meta)}.")
            return number % len(self._meta)
        if episode not in self._named:
            hint = near_names(episode, list(self._named))
            raise SelectionError(f"No episode is named {episode!r}. {hint}")
        if (found := self._named[episode]) is None:
            twins = [n for n, entry in enumerate(self._meta) if entry["name"] == episode]
            raise SelectionError(
                f"Several episodes are named {episode!r}. Give a position: {listing(twins)}."
            )
        return found


def near_names(name: str, names: Sequence[str]) -> str:
    """A sentence for an error about a name that no episode has."""
    near = difflib.get_close_matches(name, names[:_MOST_NAMES_COMPARED], n=3)
    return f"Did you mean {listing(near)}?" if near else f"The names are {listing(names)}."


def counts_for(name: str, counts: Any, meta: Sequence[Mapping[str, Any]]) -> np.ndarray:
    """One count for each episode, from one for all, a list, or a mapping by name."""
    if isinstance(counts, Mapping):
        positions, by_name, counts = Positions(meta), counts, [0] * len(meta)
        for episode, count in by_name.items():
            counts[positions.of(episode)] = count
    elif not np.ndim(counts):
        return np.full(len(meta), whole_number(name, counts, least=0))
    counts = np.asarray(counts, object).tolist()
    if len(counts) != len(meta):
        raise ValueError(f"`{name}` has {len(counts)} counts for {len(meta)} episodes.")
    return np.array([whole_number(name, count, least=0) for count in counts], np.int64)


def as_indices(indices: Any, count: int, noun: str) -> np.ndarray:
    """Checked int64 indices; negative ones count from the end."""
    array = np.asarray(indices)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{noun.capitalize()} numbers must be integers, not {array.dtype}.")
    least, most = (int(array.min()), int(array.max())) if array.size else (0, -1)
    if least < -count or most >= count:
        bad = least if least < -count else most
        raise IndexError(f"There is no {noun} {bad}: there are {count}.")
    array = array.astype(np.int64, copy=False)
    return np.where(array < 0, array + count, array) if least < 0 else array
