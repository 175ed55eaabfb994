"""Turning what users pass as leaves and metadata into what the columns hold."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import TEXT
from jaxtraj._arrays.dtypes import as_text, common_dtype, is_numeric, native
from jaxtraj._base.errors import FormatError
from jaxtraj._base.paths import find_clash
from jaxtraj._episodes.meta import COMPUTED_KEYS, plain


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
    rows: list[dict[str, Any]] = [{} for _ in range(count)]
    for key, values in columns.items():
        if key in COMPUTED_KEYS:
            raise ValueError(f"meta[{key!r}] follows from the data. Choose another key.")
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            raise TypeError(f"meta[{key!r}] needs one value for each episode, not {values!r}.")
        values = list(np.asarray(values) if hasattr(values, "__array__") else values)
        if len(values) != count:
            raise ValueError(f"meta[{key!r}] has {len(values)} values for {count} episodes.")
        for row, value in zip(rows, values):
            row[key] = plain(value)
    return rows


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
