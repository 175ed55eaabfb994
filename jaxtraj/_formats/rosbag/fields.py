"""The numbers, joint names and stamp of a message, whether it is of ROS or of protobuf."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError, listing
from jaxtraj._containers.bags.definitions import fields_of
from jaxtraj._episodes.synchronize import SECOND

FieldPath = tuple[str, ...]

_STAMPS = (("header", "stamp"), ("timestamp",), ("stamp",), ("header", "timestamp"))
_NAME_FIELDS = ("name", "joint_names", "names")
_USUAL_FIELDS = (("position",), ("positions",), ("points", "0", "positions"), ("data",))
# Where a message is taken whole, these are no part of its value.
_NOT_VALUES = ("header", "timestamp", "stamp", "layout")


def value_at(message: Any, path: FieldPath) -> Any:
    """A number in the path is a place in a list. Past the list's end, the value is empty."""
    for step in path:
        fields = fields_of(message)
        if fields is not None and step in fields:
            message = getattr(message, fields[step])
        elif _is_list(message) and step.removeprefix("-").isdecimal():
            if not -len(message) <= int(step) < len(message):
                return ()
            message = message[int(step)]
        else:
            known = listing(fields, 30) if fields else "numbers" if _is_list(message) else "none"
            raise FormatError(
                f"it has no field {'.'.join(path)!r}. In the place of {step!r} may stand: {known}."
            )
    return message


def find(message: Any, path: FieldPath) -> Any:
    """`value_at`, or `None`."""
    try:
        return value_at(message, path)
    except FormatError:
        return None


def usual_field(message: Any) -> FieldPath:
    """That of joints and of plain arrays; else the whole message."""
    for path in _USUAL_FIELDS:
        if (value := find(message, path)) is not None and fields_of(value) is None:
            return path
    return ()


def numbers_in(value: Any) -> np.ndarray:
    """A number, a list of them, or all that are in a message, in the order of its definition."""
    if fields_of(value) is not None or (_is_list(value) and len(value) and fields_of(value[0])):
        value = [number for _, number in named_numbers(value)]
    numbers = np.array(value if isinstance(value, np.ndarray) or not _is_list(value) else [*value])
    if numbers.dtype.kind not in "biuf":
        raise FormatError("its field holds no numbers. Give another 'field'.")
    return numbers


def named_numbers(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if (fields := fields_of(value)) is not None:
        if name.count(".") > 64:  # An unset field of protobuf is a message again, without end.
            raise FormatError("its messages contain themselves. Give a 'field' of numbers.")
        for field, attribute in fields.items():
            if field not in _NOT_VALUES:
                yield from named_numbers(getattr(value, attribute), f"{name}.{field}")
    elif _is_list(value):
        for number, item in enumerate(value):
            yield from named_numbers(item, f"{name}.{number}")
    elif isinstance(value, int | float | np.generic):
        yield name[1:], value


def names_field(message: Any, path: FieldPath) -> tuple[FieldPath | None, bool]:
    """The nearest list of names beside or above a list of numbers, and whether it can be theirs.

    Some drivers give one name to a whole arm, or the same to each joint.
    """
    value, nearest = value_at(message, path), None
    if not _is_list(value) or (len(value) and fields_of(value[0])):
        return None, False
    for depth in reversed(range(len(path))):
        for field in _NAME_FIELDS:
            names = find(message, own := (*path[:depth], field))
            if _is_list(names) and all(isinstance(name, str) for name in names):
                if not (len(names) and len(value)) or len(set(names)) == len(names) == len(value):
                    return own, True
                nearest = nearest or own
    return nearest, False


def stamp_field(message: Any) -> FieldPath | None:
    return next((path for path in _STAMPS if nanoseconds(find(message, path)) is not None), None)


def nanoseconds(stamp: Any) -> int | None:
    fields = fields_of(stamp) or {}
    for whole, part in (("sec", "nanosec"), ("seconds", "nanos"), ("sec", "nsec")):
        if whole in fields and part in fields:
            values = getattr(stamp, fields[whole]), getattr(stamp, fields[part])
            if isinstance(values[0], int) and isinstance(values[1], int) and abs(values[0]) < 2**32:
                return values[0] * SECOND + values[1] % 2**32
    return None


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence | np.ndarray) and not isinstance(value, str | bytes)
