"""Where an iterator's time goes, added up over its threads."""

import collections
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

_local = threading.local()


class Timings:
    """Seconds and counts by name. Any thread may add to them.

    Args:
        annotate: Makes a span of the given name in a profiler. Without it, nothing is recorded.
    """

    def __init__(self, annotate: Callable[[str], AbstractContextManager] | None = None) -> None:
        self._annotate = annotate
        self._totals: dict[str, Any] = collections.defaultdict(int)
        # By process, since a fork lacks the thread that may have held it.
        self._locks: dict[int, Any] = collections.defaultdict(threading.Lock)

    def __getitem__(self, name: str) -> Any:
        return self._totals.get(name, 0)

    def add(self, name: str, amount: float) -> None:
        if self._annotate is not None:
            with self._locks[os.getpid()]:
                self._totals[name] += amount

    def span(self, name: str, is_whole: bool = False) -> AbstractContextManager[None]:
        """Adds the seconds of a block: unless `is_whole`, less those of the spans inside it."""
        if self._annotate is None:
            return contextlib.nullcontext()
        return self._timed(name, is_whole, self._annotate(f"jaxtraj.{name}"))

    @contextlib.contextmanager
    def _timed(self, name: str, is_whole: bool, annotation: Any) -> Iterator[None]:
        counted, began = getattr(_local, "seconds", 0.0), time.perf_counter()
        try:
            with annotation:
                yield
        finally:
            inside, seconds = getattr(_local, "seconds", 0.0) - counted, time.perf_counter() - began
            _local.seconds = counted + seconds
            self.add(name, seconds if is_whole else seconds - inside)


UNTIMED = Timings()
