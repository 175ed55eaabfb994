"""How many threads to use, and a parallel loop that never nests."""

import collections
import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from jaxtraj._base.memory import cgroup_folders

# Between codec calls each thread needs the GIL, so more than this only queue for it.
MAX_THREADS = 16

_Task = TypeVar("_Task")
_local = threading.local()


def default_threads() -> int:
    """The cores that this process may run on, by affinity and cgroup quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, _quota_cores(), MAX_THREADS))


@functools.cache
def _quota_cores() -> int:
    cores = MAX_THREADS
    for group in cgroup_folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


@contextlib.contextmanager
def thread_budget(threads: int) -> Iterator[None]:
    """Limits `for_each` in this thread, when other threads are using the remaining cores."""
    previous = getattr(_local, "budget", None)
    _local.budget = threads
    try:
        yield
    finally:
        _local.budget = previous


def for_each(work: Callable[[_Task], object], tasks: Sequence[_Task]) -> None:
    """Runs the tasks in threads, starting them in order; raises the earliest one's error.

    The threads last for this call only, so there is no pool to break in a forked process.
    """
    budget = getattr(_local, "budget", None) or default_threads()
    count = min(budget, len(tasks))
    if count <= 1 or not threading.main_thread().is_alive():  # No pool starts after it has ended.
        for task in tasks:
            work(task)
        return
    waiting = collections.deque(enumerate(tasks))
    errors: dict[int, Exception] = {}

    def drain() -> None:
        """Each thread takes task after task. A future for each would cost as much as a frame."""
        with thread_budget(budget // count), contextlib.suppress(IndexError):
            while True:
                number, task = waiting.popleft()
                try:
                    work(task)
                except Exception as error:
                    errors[number] = error
                    waiting.clear()

    with ThreadPoolExecutor(count - 1) as pool:
        helpers = [pool.submit(drain) for _ in range(count - 1)]
        try:
            drain()
        finally:
            waiting.clear()  # After Ctrl-C too.
    for helper in helpers:
        helper.result()
    if errors:
        raise errors[min(errors)]
