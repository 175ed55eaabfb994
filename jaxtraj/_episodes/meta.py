"""What is known about each episode, and grouping episodes by it."""

import difflib
import json
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from jaxtraj._base.errors import SelectionError, listing
from jaxtraj._base.loose_values import as_bool

# These follow from the data, so neither a dataset nor a user may set them.
COMPUTED_KEYS = ("id", "length")


class UnknownMetaKey(SelectionError, KeyError):
    """No episode has this key in its metadata."""

    __str__ = SelectionError.__str__  # KeyError would quote the whole message.


class FrozenDict(dict[str, Any]):
    """A dict that subsets can share. It is a real dict so that pandas and `json` take it."""

    __slots__ = ()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("This mapping is read-only. Use `with_meta`, or copy it with `dict`.")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


class Meta(FrozenDict):
    """One episode's metadata."""

    __slots__ = ()

    def __missing__(self, key: str) -> NoReturn:
        raise _unknown(key, self, f"Episode {self.get('name')!r} has no meta key")


def make_meta(number: int, name: str, file: str | None, length: int, known: Mapping) -> Meta:
    """The keys that every episode has, then the others of `known`."""
    success, splits = known.get("success"), known.get("splits") or ()
    if not (success is None or isinstance(success, bool)):
        success = _outcome(success, name)
    meta = {
        "id": number,
        "name": name,
        "file": file,
        "length": length,
        "success": success,
        "task": known.get("task"),
        "seed": known.get("seed"),
        "splits": (splits,) if isinstance(splits, str) else tuple(splits),
    }
    return Meta(meta | {key: value for key, value in known.items() if key not in meta})


def _outcome(value: Any, name: str) -> bool | None:
    """`bool` would make a success of NaN and of the text "False"."""
    value = plain(np.asarray(value).item() if hasattr(value, "shape") else value)
    is_blank = str(value).strip().lower() in ("", "nan", "none", "<na>")
    if (outcome := as_bool(value)) is None and not is_blank:
        raise ValueError(f"Episode {name!r}: `success` must be true, false or None, not {value!r}.")
    return outcome


def plain(value: Any) -> Any:
    """NumPy scalars as Python's own."""
    return value.item() if isinstance(value, np.generic) else value


def column_of(meta: Sequence[Mapping[str, Any]], key: str) -> list[Any]:
    """Each episode's value, `None` where it has none. A key that no episode has is an error."""
    if meta and not any(key in entry for entry in meta):
        known = {name: None for entry in meta for name in entry}
        raise _unknown(key, known, "No episode has the meta key")
    return [entry.get(key) for entry in meta]


def comparable(value: Any) -> Hashable:
    """A hashable stand-in, equal for equal values; all NaNs are one value."""
    value = plain(value)
    if isinstance(value, float) and value != value:
        return (float, "nan")
    if isinstance(value, np.ndarray):
        return comparable(value.tolist())
    if isinstance(value, list | tuple):
        return tuple(map(comparable, value))
    if isinstance(value, Mapping):
        return frozenset((key, comparable(item)) for key, item in value.items())
    return value if isinstance(value, Hashable) else json.dumps(value, default=repr)


def group(values: Iterable[Any]) -> tuple[list[Hashable], np.ndarray]:
    """The distinct values and each one's number.

    They are numbered as they first appear, not sorted, so that grouping by `file` gives the
    same numbers wherever the dataset lies.
    """
    numbers: dict[Hashable, int] = {}
    codes = [numbers.setdefault(comparable(value), len(numbers)) for value in values]
    return list(numbers), np.array(codes, np.int64)


def _unknown(key: object, known: Iterable[str], opening: str) -> UnknownMetaKey:
    names = list(known)
    near = difflib.get_close_matches(str(key), [str(name) for name in names], n=3)
    hint = f" Did you mean {listing(near)}?" if near else ""
    return UnknownMetaKey(f"{opening} {key!r}.{hint} The keys are {listing(names, 30)}.")
