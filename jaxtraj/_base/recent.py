"""The one process-wide cache: decoded blocks, indexes and idle decoders, least recent out first."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import cachetools

MAX_BYTES = 256 << 20
# Small values count as more than they are, which bounds their number.
_LEAST_BYTES = 4096

_Value = TypeVar("_Value")


class Recent:
    """Values by key, within a number of bytes. Safe in threads, and empty again after a fork."""

    def __init__(self, max_bytes: int) -> None:
        self.reset(max_bytes)

    def reset(self, max_bytes: int = MAX_BYTES) -> None:
        self._values: cachetools.LRUCache[Hashable, tuple[Any, int]]
        self._values = cachetools.LRUCache(max_bytes, getsizeof=lambda entry: entry[1])
        self._changed = threading.Condition()
        self._being_made: set[Hashable] = set()

    @property
    def nbytes(self) -> int:
        return int(self._values.currsize)

    def get(self, key: Hashable, make: Callable[[], tuple[_Value, int]]) -> _Value:
        """The kept value, or else a new one. `make` gives it with its size in bytes.

        Threads that miss the same key wait for one of them to make it.
        """
        with self._changed:
            self._changed.wait_for(lambda: key not in self._being_made)
            if (entry := self._values.get(key)) is not None:
                return entry[0]
            self._being_made.add(key)
        try:
            value, nbytes = make()
            self.put(key, value, nbytes)
            return value
        finally:
            with self._changed:
                self._being_made.discard(key)
                self._changed.notify_all()

    def put(self, key: Hashable, value: Any, nbytes: int) -> None:
        """Keeps the value. One that is larger than the cache is kept alone."""
        with self._changed:
            self._values[key] = value, min(max(nbytes, _LEAST_BYTES), int(self._values.maxsize))

    def pop(self, key: Hashable) -> Any:
        """Takes a value out, to use it alone or because it is used up; `None` if there is none."""
        with self._changed:
            return self._values.pop(key, (None, 0))[0]


RECENT = Recent(MAX_BYTES)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=RECENT.reset)  # Another thread may have held the lock.
