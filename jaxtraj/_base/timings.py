"""Where an iterator's time goes, added up over its threads."""

import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

_local = threading.local()
_NO_SPAN = contextlib.nullcontext()


class Timings:
    """Seconds and counts by name. Any thread may add to them.

    Args:
        annotate: Makes a span of the given name in a profiler. Without it, nothing is recorded.
    """

    def __init__(self, annotate: Callable[[str], AbstractContextManager] | None = None) -> None:
        self._annotate = annotate
        # By thread, so that they need no lock. A new thread takes over the number of an ended one.
        self._totals: dict[int, dict[str, Any]] = collections.defaultdict(
            functools.partial(collections.defaultdict, int)
        )

    def __getitem__(self, name: str) -> Any:
        return sum(own.get(name, 0) for own in self._totals.copy().values())

    def add(self, name: str, amount: float) -> None:
        if self._annotate is not None:
            self._totals[threading.get_ident()][name] += amount

    def span(self, name: str, is_whole: bool = False) -> AbstractContextManager[None]:
        """Adds the seconds of a block: unless `is_whole`, less those of the spans inside it."""
        if self._annotate is None:
            return _NO_SPAN
        return _Span(self, name, is_whole, self._annotate(f"jaxtraj.{name}"))


class _Span:
    def __init__(self, timings: Timings, name: str, is_whole: bool, annotation: Any) -> None:
        self._timings, self._name, self._is_whole = timings, name, is_whole
        self._annotation = annotation

    def __enter__(self) -> None:
        self._counted, self._began = getattr(_local, "seconds", 0.0), time.perf_counter()
        self._annotation.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._annotation.__exit__(*error)
        seconds = time.perf_counter() - self._began
        inside = getattr(_local, "seconds", 0.0) - self._counted
        _local.seconds = self._counted + seconds
        self._timings.add(self._name, seconds if self._is_whole else seconds - inside)


UNTIMED = Timings()
