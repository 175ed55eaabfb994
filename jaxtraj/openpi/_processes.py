"""A `map` over all cores for work that is Python, and so cannot gain from threads."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from jaxtraj._base.threads import default_threads, map_in_order, thread_budget

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

# Fewer tasks are done before the processes have started.
_LEAST_TASKS = 8
_inherited: list[Callable[[Any], Any]] = []


def map_in_processes(work: Callable[[_Task], _Result], tasks: Sequence[_Task]) -> Iterator[_Result]:
    """The results in order. Forks inherit `work`, which spares them openpi's long import."""
    count = default_threads()
    if count == 1 or len(tasks) < _LEAST_TASKS or not _can_fork():
        yield from map(work, tasks)
        return
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(count, context, _inherited.append, (work,)) as pool:
        yield from map_in_order(pool, _run, tasks, ahead=2 * count)


def _run(task: Any) -> Any:
    with thread_budget(1):
        return _inherited[-1](task)


def _can_fork() -> bool:
    """Once JAX has computed anything, as a transform may make it, a fork would hang in it."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    has_started = getattr(bridge, "backends_are_initialized", lambda: True)
    return sys.platform == "linux" and not has_started()
