"""Running tasks on the user's executor: a process pool, Dask's, submitit's.

All that is asked of one is `submit(fn, *args).result()`. It may run a task twice, or late.
"""

import collections
import ctypes
import dataclasses
import functools
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

import numpy as np

from jaxtraj._base.errors import warnings_muted
from jaxtraj._base.memory import available_memory

# Of a task: seconds of decoding, so that sending it costs little and losing it no more.
TASK_BYTES, TASK_EPISODES = 1 << 30, 256
# A byte of a small leaf counts as so many, since a task's small leaves are in memory together.
SMALL_LEAF_WEIGHT = 32
# So many that a small dataset has work for every worker or shard.
_LEAST_TASKS = 64
# Enough to keep some hundred workers busy while the earliest task is waited for.
TASKS_IN_FLIGHT = 2048
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_Result = TypeVar("_Result")


class Executor(Protocol):
    def submit(self, fn: Callable[..., Any], /, *args: Any) -> Any: ...


def require_executor(executor: Any) -> None:
    if executor is None:
        return
    if hasattr(executor, "get_executor"):  # Its own `submit` would take a repeated task for done.
        raise TypeError("For a Dask client, pass executor=client.get_executor(pure=False).")
    if isinstance(executor, type) or not callable(getattr(executor, "submit", None)):
        raise TypeError(
            "`executor` must have a method `submit`, as a ProcessPoolExecutor() has, not be "
            f"{executor!r}."
        )


def task_edges(nbytes: np.ndarray) -> list[int]:
    """Where the tasks begin and end, for episodes of these sizes."""
    most = min(TASK_EPISODES, -(-len(nbytes) // _LEAST_TASKS))
    edges, held = [0], 0
    for number, size in enumerate(nbytes.tolist()):
        if number - edges[-1] >= most or (held and held + size > TASK_BYTES):
            edges.append(number)
            held = 0
        held += size
    return [*edges, len(nbytes)]


def run_on(
    executor: Executor, tasks: Iterable[Callable[[], _Result]], ahead: int = TASKS_IN_FLIGHT
) -> Iterator[_Result]:
    """The results in order. Only `ahead` tasks are made and sent beyond the one that is awaited.

    A task travels as bytes of cloudpickle's, so that a user's lambda reaches any kind of worker.
    """
    import cloudpickle

    futures: collections.deque[tuple[Any, int]] = collections.deque()
    room = available_memory() // 4  # For tasks that carry leaves which are in memory.
    try:
        for task in tasks:
            sent = cloudpickle.dumps(task)
            futures.append((executor.submit(run_task, _Sent(sent)), len(sent)))
            room -= len(sent)
            while len(futures) > (ahead if room > 0 else 1):
                room += futures[0][1]
                yield futures.popleft()[0].result()
        while futures:
            yield futures.popleft()[0].result()
    finally:
        for future, _ in reversed(futures):
            if hasattr(future, "cancel"):
                future.cancel()


@dataclasses.dataclass(repr=False)
class _Sent:
    """Engines log the arguments of a task that fails, and these may hold `storage_options`."""

    pickled: bytes


@functools.cache
def _keep_freed_memory() -> None:
    """Dask has glibc give back all that is freed, so each frame's buffers would be faulted in anew.

    That adds half to the time of a conversion. These are the limits that glibc comes to by itself.
    """
    is_dasks = sys.platform == "linux" and os.environ.get("MALLOC_TRIM_THRESHOLD_") == "65536"
    if is_dasks and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def run_task(sent: _Sent) -> Any:
    _keep_freed_memory()
    with warnings_muted():  # That frames are read from the dataset is the very purpose.
        task = pickle.loads(sent.pickled)
    return task()
