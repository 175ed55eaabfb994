"""A cache that drops the least recently used, and the one that the whole process shares."""

import contextlib
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import cachetools

MAX_BYTES = 256 << 20
# Small values count as more than they are, which bounds their number.
_LEAST_BYTES = 4096

_Value = TypeVar("_Value")


class KeyedLock:
    """A lock for each key, so that one thread does a piece of work while the others wait for it.

    It takes no memory for a key that is free. All are free in a forked process, which lacks the
    threads that held them.
    """

    def __init__(self) -> None:
        self._of_process: dict[int, tuple[threading.Condition, set[Hashable]]] = {}

    @contextlib.contextmanager
    def holding(self, key: Hashable) -> Iterator[None]:
        process = os.getpid()
        if process not in self._of_process:
            self._of_process.setdefault(process, (threading.Condition(), set()))
        released, taken = self._of_process[process]
        with released:
            while key in taken:
                released.wait()
            taken.add(key)
        try:
            yield
        finally:
            with released:
                taken.discard(key)
                released.notify_all()


class LRUCache:
    """Values by key, within a number of bytes. Safe in threads, which share what it gives."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._making = KeyedLock()
        self.reset(max_bytes)

    def reset(self, max_bytes: int = MAX_BYTES) -> None:
        self._values: cachetools.LRUCache[Hashable, tuple[Any, int]]
        self._values = cachetools.LRUCache(max_bytes, getsizeof=lambda entry: entry[1])
        self._lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        return int(self._values.currsize)

    def get(self, key: Hashable, make: Callable[[], tuple[_Value, int]]) -> _Value:
        """The kept value, or else a new one. `make` gives it with its size in bytes.

        Threads that miss the same key wait for one of them to make it.
        """
        entry = self._entry(key)
        if entry is None:
            with self._making.holding(key):
                entry = self._entry(key)
                if entry is None:
                    entry = make()
                    self.put(key, *entry)
        return entry[0]

    def find(self, key: Hashable) -> Any:
        """The kept value; `None` if there is none."""
        entry = self._entry(key)
        return None if entry is None else entry[0]

    def put(self, key: Hashable, value: Any, nbytes: int) -> None:
        """Keeps the value. One that is larger than the cache is kept alone."""
        with self._lock:
            self._values[key] = value, min(max(nbytes, _LEAST_BYTES), int(self._values.maxsize))

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._values.pop(key, None)

    def _entry(self, key: Hashable) -> tuple[Any, int] | None:
        with self._lock:
            return self._values.get(key)


# For what is slow to work out and can be worked out again: footers, indexes, decoded blocks.
LRU_CACHE = LRUCache()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=LRU_CACHE.reset)  # Another thread may have held the lock.
