"""Objects that can be written down as plain data, and made again from it."""

import abc
from typing import Any

# The only classes that an index file can ask for.
STORABLE: dict[str, type["Storable"]] = {}


class Storable(abc.ABC):
    """Is made again, in a worker or from an index file, by `type(self)(*self.arguments())`.

    The constructor must be quick and read no file. What the object learns lazily, such as the
    offsets of its chunks, is learnt again unless it is among the arguments.
    """

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        STORABLE[cls.storable_name()] = cls

    @classmethod
    def storable_name(cls) -> str:
        return f"{cls.__module__.removeprefix('jaxtraj.')}.{cls.__name__}"

    @abc.abstractmethod
    def arguments(self) -> tuple[Any, ...]:
        """`None`, numbers, text, bytes, ranges, dtypes, arrays of numbers, `File`s and other
        `Storable`s, or tuples, lists and dicts of these. Never a path: the dataset may move.
        """

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.arguments()
