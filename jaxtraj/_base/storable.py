"""Objects that can be written down as plain data, and made again from it.

That is how a stored array travels to a worker, and how an index file keeps it. The index gives
only a class's short name, so it can ask for no other code, and modules are free to move.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform

_Class = TypeVar("_Class", bound=type)

CLASSES: dict[str, type] = {}
NAMES: dict[type, str] = {}
_FIELDS: dict[type, list[str]] = {}


@dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field,))
def storable(name: str, *, slots: bool = True) -> Callable[[_Class], _Class]:
    """Makes a class a dataclass that is stored and pickled as its constructor's fields.

    A field holds `None`, numbers, text, bytes, a range, a dtype, an array of numbers, a `File`,
    another storable object, or tuples, lists and dicts of these. A named tuple comes back as a
    plain one. No field holds a path, since the dataset may move.

    The constructor must be quick and read no file. What the object learns later, such as the
    offsets of its chunks, goes into a field with `init=False`, and is learnt again by each copy.

    With slots, Python makes the class anew, so its methods cannot call a bare `super()`.
    """

    def register(cls: Any) -> Any:
        cls = dataclasses.dataclass(slots=slots, eq=False, repr=False)(cls)
        CLASSES[name], NAMES[cls] = cls, name
        _FIELDS[cls] = [field.name for field in dataclasses.fields(cls) if field.init]
        if "__reduce__" not in vars(cls):
            cls.__reduce__ = _reduce
        return cls

    return register


def arguments(value: Any) -> tuple[Any, ...]:
    """What `type(value)` takes to make the same object again."""
    return tuple([getattr(value, name) for name in _FIELDS[type(value)]])


def _reduce(value: Any) -> tuple[Any, ...]:
    return type(value), arguments(value)
