"""Metadata as JSON that anyone can read, and that gives back the same Python values.

What JSON lacks is an object with one key that begins with `$`, such as `{"$tuple": [1, 2]}`. Users
keep these files, so a tag never changes its meaning. Nothing here can run code.
"""

import datetime
import decimal
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxtraj._arrays.column import TEXT
from jaxtraj._arrays.dtypes import is_numeric
from jaxtraj._episodes.meta import numpy_time

# By tag: the type, and the way to JSON and back. A datetime is a date too, so it comes first.
_TAGGED: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "$float": (float, lambda number: repr(float(number)), float),
    "$complex": (complex, lambda number: repr(complex(number)), complex),
    "$bytes": (bytes, bytes.hex, bytes.fromhex),
    "$decimal": (decimal.Decimal, str, decimal.Decimal),
    "$datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "$date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "$time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "$timedelta": (
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
}


def to_json(value: Any) -> Any:
    """Raises `TypeError` for a value that would not come back."""
    if (time := numpy_time(value)) is not None:
        return {"$time64": [time.dtype.name, int(time.astype(np.int64))]}
    if isinstance(value, np.generic) and not isinstance(value.item(), np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, list | tuple):
        items = [to_json(item) for item in value]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: to_json(item) for key, item in value.items()}
        return {"$dict": [[to_json(key), to_json(item)] for key, item in value.items()]}
    for tag, (kind, encode, _) in _TAGGED.items():
        if isinstance(value, kind):
            return {tag: encode(value)}
    if hasattr(value, "__array__") and not isinstance(value, np.generic):
        array = np.asarray(value)
        if array.dtype.kind in "mM":
            return {"$time64": [array.dtype.name, to_json(array.astype(np.int64))]}
        if is_numeric(array.dtype) or array.dtype.kind in "OUS":
            name = array.dtype.name if is_numeric(array.dtype) else array.dtype.str
            return {"$array": [name, list(array.shape), to_json(array.ravel().tolist())]}
    raise TypeError(
        f"{value!r:.80}, of type {type(value).__name__}, cannot be saved. Give numbers, text, "
        "arrays, or lists and dicts of these."
    )


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    match list(value.items()):
        case [("$tuple", items)]:
            return tuple(from_json(items))
        case [("$dict", pairs)]:
            return dict(from_json(pairs))
        case [("$array", [name, shape, items])]:
            values = from_json(items)
            is_object = np.dtype(name) == TEXT  # Its items may be lists.
            return (np.fromiter if is_object else np.array)(values, name).reshape(shape)
        case [("$time64", [name, ticks])]:
            times = np.asarray(from_json(ticks), np.int64).astype(name)
            return times if isinstance(ticks, dict) else times[()]
        case [(tag, encoded)] if tag in _TAGGED:
            return _TAGGED[tag][2](encoded)
    return {key: from_json(item) for key, item in value.items()}
