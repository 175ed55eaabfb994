"""What is known about each episode, and grouping and filtering episodes by it."""

import datetime
import decimal
import difflib
import json
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from jaxtraj._base.errors import SelectionError, listing
from jaxtraj._base.loose_values import as_bool
from jaxtraj._episodes.corrections import correction

# These follow from the data, so neither a dataset nor a user may set them.
COMPUTED_KEYS = ("id", "length")
# A segment has the name of the episode that it was cut from, and its first step there.
SEGMENT_OF, SEGMENT_START = "segment_of", "segment_start"
# Values that JSON lacks, with the way there and back. Saved datasets and indexes hold these forms.
# A datetime is a date too, so it comes first.
JSON_FORMS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    complex: (lambda number: repr(complex(number)), complex),
    bytes: (bytes.hex, bytes.fromhex),
    decimal.Decimal: (str, decimal.Decimal),
    datetime.datetime: (datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: (datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.time: (datetime.time.isoformat, datetime.time.fromisoformat),
    datetime.timedelta: (
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
}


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


def with_steps(meta: Meta, start: int, length: int, k: int = 1, **changes: Any) -> Meta:
    """For `length` of the episode's steps: every `k`-th, from `start` on."""
    if isinstance(first := meta.get(SEGMENT_START), int):
        changes[SEGMENT_START] = (first + start) // k
    return Meta(meta, length=length, **changes)


def _outcome(value: Any, name: str) -> bool | None:
    """`bool` would make a success of NaN and of the text "False"."""
    value = plain(np.asarray(value).item() if hasattr(value, "shape") else value)
    is_blank = str(value).strip().lower() in ("", "nan", "none", "<na>")
    outcome = as_bool(value)
    if outcome is None and not is_blank:
        raise ValueError(f"Episode {name!r}: `success` must be true, false or None, not {value!r}.")
    return outcome


def plain(value: Any) -> Any:
    """NumPy scalars as Python's own, but for the times that Python's types cannot hold."""
    if not isinstance(value, np.generic):
        return value
    own = value.item()
    return value if value.dtype.kind in "mM" and isinstance(own, int) else own


def numpy_time(value: Any) -> np.datetime64 | np.timedelta64 | None:
    """The value, if it is a time that only NumPy can store exactly: as pandas' may be, too."""
    value = plain(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return value
    if not isinstance(value, datetime.datetime | datetime.timedelta):
        return None
    is_finer = getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0)
    return getattr(value, "asm8", None) if is_finer or value != value else None


def column_of(meta: Sequence[Mapping[str, Any]], key: str) -> list[Any]:
    """Each episode's value, `None` where it has none. A key that no episode has is an error."""
    if meta and not any(key in entry for entry in meta):
        known = {name: None for entry in meta for name in entry}
        raise _unknown(key, known, "No episode has the meta key")
    return [entry.get(key) for entry in meta]


def comparable(value: Any) -> Hashable:
    """A hashable stand-in, equal for equal values; all NaNs are one value, and so is a moment."""
    value = plain(value)
    if isinstance(value, datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64):
        return _comparable_time(value)
    if isinstance(value, float) and value != value:
        return (float, "nan")
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "mM":  # `tolist` would make integers of them.
            return tuple(map(comparable, value)) if value.ndim else comparable(value[()])
        return comparable(value.tolist())
    if isinstance(value, list | tuple):
        return tuple(map(comparable, value))
    if isinstance(value, Mapping):
        return frozenset((key, comparable(item)) for key, item in value.items())
    return value if isinstance(value, Hashable) else json.dumps(value, default=repr)


def _comparable_time(value: Any) -> Hashable:
    """The coarsest type that holds it, so that a day equals its midnight in nanoseconds."""
    fine = numpy_time(value)
    if fine is not None:
        if np.isnat(fine):
            return None
        is_calendar = np.datetime_data(fine.dtype)[0] in ("Y", "M")
        coarse = fine if is_calendar else fine.astype(f"{fine.dtype.kind}8[us]")
        if coarse != fine or isinstance(coarse.item(), int):
            return fine.dtype.kind, str(fine)  # Its own `==` would take it for a number.
        value = coarse.item()
    is_naive = isinstance(value, datetime.datetime) and value.tzinfo is None
    return value.date() if is_naive and value.time() == datetime.time() else value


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


def having(meta: Sequence[Meta], key: str, wanted: Any) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """True for each episode whose value is `wanted`, or one of its items; and corrections."""
    if callable(wanted):
        raise TypeError(
            f"`filter` compares {key!r} with a value, not with a function. Pass a function first, "
            f"as in filter(lambda meta: meta[{key!r}] > 0)."
        )
    if hasattr(wanted, "__array__"):
        wanted = np.asarray(wanted)[()]
    if isinstance(wanted, Iterable) and not isinstance(wanted, str | bytes | Mapping):
        items = list(wanted)
    else:
        items = [wanted]
    whole, singles = comparable(wanted), set(map(comparable, items))
    values = [comparable(value) for value in column_of(meta, key)]
    is_whole = np.array([value == whole for value in values], bool)
    # A tuple such as `meta["splits"]` itself asks for exactly those splits.
    if key != "splits" or (isinstance(wanted, tuple) and is_whole.any()):
        return is_whole | np.array([value in singles for value in values], bool), []
    chosen = is_whole | np.array([not singles.isdisjoint(own["splits"]) for own in meta], bool)
    if not is_whole.any() or np.array_equal(chosen, is_whole):
        return chosen, []
    return chosen, [correction("`filter` took a list for any of its splits", f"splits={whole}")]
