"""Threads: how many to use, the one executor that starts them, and the ways to work through it."""

import atexit
import collections
import contextlib
import functools
import math
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future
from typing import Any, TypeVar

from jaxtraj._base.memory import cgroup_folders

# A long wait is made of waits this short, since Ctrl-C cannot end an endless one on Windows.
WAIT_SECONDS = 0.2
_IDLE_SECONDS = 2.0
# So many that the other threads have work while one is at a long task.
_TASKS_AHEAD = 512
_EXIT_SECONDS = 1.0

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")
_Job = tuple[Future, Callable[[], Any]]

_END = object()
_local = threading.local()
# Not a `WeakSet`, which cannot be copied while another thread adds to it.
_pools: set["weakref.ref[ThreadPool]"] = set()
# The threads that were running when Python began to exit.
_unwanted: set[threading.Thread] = set()


def default_threads() -> int:
    """The cores that this process may run on, by affinity and cgroup quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, _quota_cores()))


@functools.cache
def _quota_cores() -> int:
    cores = sys.maxsize
    for group in cgroup_folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


class ThreadPool(Executor):
    """Up to `limit` threads, started on demand. With 0, `submit` does the work itself.

    Every thread of jaxtraj's is started here. The standard `ThreadPoolExecutor` would hold up the
    interpreter's exit until its queue was empty, and for ever behind a read that is stuck. These
    are daemon threads. They also end after idling for a moment, so that an iterator which is kept
    but not used, such as one for validation, holds none.

    A pool may be stopped at any moment, by another thread or by the exit. So a late `submit` does
    not raise, but gives a future that is cancelled.

    Attributes:
        stopped: Whether it was shut down. Long work looks at this, and gives up.
    """

    def __init__(self, limit: int, name: str = "jaxtraj") -> None:
        self.stopped = False
        self._limit = limit
        self._name = name
        self._pid = os.getpid()
        self._queue: collections.deque[_Job] = collections.deque()
        self._threads: set[threading.Thread] = set()
        self._idle = 0
        self._helpers: ThreadPool | None = None
        self._changed = threading.Condition()
        _pools.add(weakref.ref(self, _pools.discard))

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork, which has the pool but none of its threads."""
        return self._pid != os.getpid()

    def submit(self, fn: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
        future: Future[_Result] = Future()
        work = functools.partial(fn, *args, **kwargs)
        if not self._limit and not self.stopped:
            _run(future, work, Exception)  # Ctrl-C is for the caller.
            return future
        with self._changed:
            if self.stopped:
                _cancel(future)
                return future
            if len(self._queue) >= self._idle and len(self._threads) < self._limit:
                _stop_first_at_exit(len(sys.modules))
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                thread.start()
                self._threads.add(thread)
            self._queue.append((future, work))
            self._changed.notify()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self.stopped = True
        if self.is_inherited:  # The lock's holder may no longer exist.
            return
        with self._changed:
            while cancel_futures and self._queue:
                future, _ = self._queue.pop()
                _cancel(future)
            self._changed.notify_all()
        if wait:
            for thread in self._threads.copy():
                thread.join()
        if self._helpers is not None:
            self._helpers.shutdown(wait, cancel_futures=True)

    def helpers(self) -> "ThreadPool | None":
        """For the `for_each` of this pool's threads, whose budgets limit it. They stop together."""
        if self.is_inherited:
            return None
        with self._changed:
            if self._helpers is None and not self.stopped:
                self._helpers = ThreadPool(sys.maxsize, self._name)
            return self._helpers

    def stop(self) -> None:
        """Cancels what is queued, and waits for nothing. A destructor may call this."""
        if not self.stopped:  # Never while Python finalises, when locks and modules are unsafe.
            self.shutdown(wait=False, cancel_futures=True)

    def wait_for(self, future: Future[_Result]) -> _Result | None:
        """The result; `None` once the pool is stopped, since work may then have been cut short."""
        while not self.stopped and not future.done():
            with contextlib.suppress(TimeoutError, CancelledError):
                future.exception(WAIT_SECONDS)
        return None if self.stopped else future.result()

    def _serve(self) -> None:
        _local.pool = self
        while job := self._next_job():
            _run(*job, BaseException)
            del job  # An idle thread must not keep its last result alive.

    def _next_job(self) -> _Job | None:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._queue or self.stopped, _IDLE_SECONDS)
            self._idle -= 1
            if self._queue:
                return self._queue.popleft()
            self._threads.discard(threading.current_thread())
            return None


def _run(future: Future, work: Callable[[], Any], caught: type[BaseException]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        result = work()
    except caught as error:
        future.set_exception(error)
        del future  # The error's traceback has this frame, which would close a cycle.
    else:
        future.set_result(result)


def _cancel(future: Future) -> None:
    future.cancel()
    future.set_running_or_notify_cancel()  # Wakes `concurrent.futures.wait`.


@functools.lru_cache(maxsize=1)
def _stop_first_at_exit(imported_modules: int) -> None:
    """Exit handlers run last one first, and h5py's and JAX's take apart what our threads use.

    Libraries add theirs on import, so ours is added again whenever more has been imported.
    """
    atexit.unregister(_stop_all)
    atexit.register(_stop_all)


def _stop_all() -> None:
    """A daemon thread that is inside a library when Python finalises can abort the process."""
    alive = [reference() for reference in _pools.copy()]
    pools = [pool for pool in alive if pool is not None and not pool.is_inherited]
    for pool in pools:
        pool.stop()
        _unwanted.update(pool._threads.copy())
    deadline = time.monotonic() + _EXIT_SECONDS
    for pool in pools:
        for thread in pool._threads.copy():
            thread.join(max(0.0, deadline - time.monotonic()))


def give_up_at_exit() -> None:
    """Raises in a thread that the exit is waiting for, so that long work ends in time."""
    if _unwanted and threading.current_thread() in _unwanted:
        raise CancelledError("Python is exiting.")


@contextlib.contextmanager
def thread_budget(threads: int | None) -> Iterator[None]:
    """Limits `for_each` in this thread, when other threads are using the remaining cores.

    `None` is all cores.
    """
    previous = getattr(_local, "budget", None)
    _local.budget = threads
    try:
        yield
    finally:
        _local.budget = previous


def own_threads() -> int:
    """How many threads a `for_each` in this thread may use."""
    return getattr(_local, "budget", None) or default_threads()


def _share_budget(tasks: int) -> tuple[int, int]:
    """How many threads these tasks get, and the budget of each. With one, the caller does all."""
    budget = own_threads()
    if budget == 1 or tasks <= 1:
        return 1, budget
    can_start = threading.main_thread().is_alive()  # No thread starts after it has ended.
    count = min(budget, tasks) if can_start else 1
    return count, budget // count


def for_each(work: Callable[[_Task], object], tasks: Sequence[_Task]) -> None:
    """Runs the tasks in threads, starting them in order; raises the earliest one's error.

    The caller is one of the threads, and each gets its share of the caller's budget, so loops
    within loops never use more than the outermost was given. Starting a thread holds the GIL for as
    long as several frames do, so a pool's thread keeps its helpers. Any other's last for this call
    only, and leave nothing to break in a forked process.
    """
    count, share = _share_budget(len(tasks))
    if count == 1:
        for task in tasks:
            work(task)
        return
    waiting = collections.deque(enumerate(tasks))
    errors: dict[int, Exception] = {}

    def drain() -> None:
        """Each thread takes task after task. A future for each would cost as much as a frame."""
        with thread_budget(share), contextlib.suppress(IndexError):
            while True:
                number, task = waiting.popleft()
                try:
                    work(task)
                except Exception as error:
                    errors[number] = error
                    waiting.clear()

    kept = _local.pool.helpers() if hasattr(_local, "pool") else None
    with contextlib.nullcontext(kept) if kept else ThreadPool(count - 1) as pool:
        helpers: list[Future[None]] = []
        try:
            # Quick tasks may be gone before all threads have started.
            helpers.extend(pool.submit(drain) for _ in range(count - 1) if waiting)
            drain()
        finally:
            waiting.clear()  # After Ctrl-C too.
            for helper in helpers:
                # Where the pool was stopped, the other threads took this one's tasks.
                with contextlib.suppress(CancelledError):
                    helper.result()
    if errors:
        raise errors[min(errors)]


def map_in_order(
    executor: Executor, work: Callable[[_Task], _Result], tasks: Iterable[_Task], ahead: int
) -> Iterator[_Result]:
    """As `Executor.map`, which would submit all tasks at once, and might hold all their results.

    Only `ahead` tasks are submitted beyond the one that is waited for.
    """
    futures: collections.deque[Future[_Result]] = collections.deque()
    try:
        for task in tasks:
            futures.append(executor.submit(work, task))
            if len(futures) > ahead:
                yield _result_of(futures.popleft())
        while futures:
            yield _result_of(futures.popleft())
    finally:
        for future in futures:
            future.cancel()


def _result_of(future: Future[_Result]) -> _Result:
    while not future.done():
        with contextlib.suppress(TimeoutError):
            future.exception(WAIT_SECONDS)
    return future.result()


def map_in_threads(work: Callable[[_Task], _Result], tasks: Sequence[_Task]) -> Iterator[_Result]:
    """The results in order, from threads that share the caller's budget as in `for_each`."""
    count, share = _share_budget(len(tasks))
    if count == 1:
        yield from map(work, tasks)
        return

    def run(task: _Task) -> _Result:
        with thread_budget(share):
            return work(task)

    with ThreadPool(count) as pool:
        yield from map_in_order(pool, run, tasks, _TASKS_AHEAD)


class Handover(Iterator[_Result]):
    """The items of `produce()`, which a thread of the pool makes without waiting to be asked.

    Its error is raised after the items that came before it. If the pool is stopped, the thread ends
    after the item that it is making, and the error is `CancelledError`.

    Args:
        timeout: After so many seconds without an item, `next` raises `queue.Empty`.
    """

    def __init__(
        self,
        pool: ThreadPool,
        produce: Callable[[], Iterable[_Result]],
        timeout: float | None = None,
    ) -> None:
        items: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def run() -> None:
            for item in produce():
                items.put(item)
                if pool.stopped:
                    raise CancelledError

        self._items = items
        self._timeout = timeout
        self._future = pool.submit(run)
        self._future.add_done_callback(lambda _: items.put(_END))

    def __next__(self) -> _Result:
        item = self._items.get(timeout=self._timeout)
        if item is not _END:
            return item
        self._items.put(_END)  # Asking again must not wait for ever.
        self._future.result()
        raise StopIteration
