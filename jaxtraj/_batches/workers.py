"""Reading threads that end when they are told to, when they idle, and when Python exits."""

import atexit
import collections
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

_IDLE_SECONDS = 2.0
_EXIT_SECONDS = 1.0
WAIT_SECONDS = 0.2

_Result = TypeVar("_Result")
_all_workers: "weakref.WeakSet[Workers]" = weakref.WeakSet()


class Job(Generic[_Result]):
    """Work that reports failure in its result rather than by raising."""

    def __init__(self, work: Callable[[], _Result]) -> None:
        self._work = work
        self.done = threading.Event()

    def run(self) -> None:
        self.result = self._work()
        self.done.set()


class Workers:
    """Up to `limit` daemon threads, started on demand; with 0, the caller does the work.

    `concurrent.futures` would hold up the interpreter's exit until its queue was empty, and for
    ever behind a read that is stuck. These threads also end after idling for a moment, so that an
    iterator which is kept but not used, such as one for validation, holds none.
    """

    def __init__(self, limit: int) -> None:
        self.stopped = False
        self.pid = os.getpid()
        self._limit = limit
        self._queue: collections.deque[Job] = collections.deque()
        self._threads: set[threading.Thread] = set()
        self._changed = threading.Condition()
        _all_workers.add(self)

    def submit(self, work: Callable[[], _Result]) -> Job[_Result]:
        job = Job(work)
        if not self._limit:
            job.run()
            return job
        with self._changed:
            self._queue.append(job)
            if len(self._threads) < self._limit:
                thread = threading.Thread(target=self._serve, name="jaxtraj-reader", daemon=True)
                thread.start()
                self._threads.add(thread)
            self._changed.notify()
        return job

    def wait_for(self, job: Job[_Result]) -> _Result | None:
        """The job's result; `None` after `stop`, when the job may be dropped or cut short."""
        # In steps, also because Ctrl-C cannot end an endless wait on Windows.
        while not (self.stopped or job.done.wait(WAIT_SECONDS)):
            pass
        return None if self.stopped else job.result

    def stop(self) -> None:
        """Drops the queued jobs. Each thread ends after the one that it is running."""
        if self.stopped:  # Always so while Python finalises, when locks and modules are unsafe.
            return
        self.stopped = True
        if self.pid == os.getpid():  # After a fork, the lock's holder may no longer exist.
            with self._changed:
                self._queue.clear()
                self._changed.notify_all()

    def _serve(self) -> None:
        while job := self._next_job():
            job.run()
            del job  # An idle thread must not keep its last batches alive.

    def _next_job(self) -> Job | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self.stopped, _IDLE_SECONDS)
            if self._queue and not self.stopped:
                return self._queue.popleft()
            self._threads.discard(threading.current_thread())
            return None


@atexit.register
def _stop_all() -> None:
    """A daemon thread that is inside JAX when Python finalises can abort the process."""
    everyone = [workers for workers in _all_workers if workers.pid == os.getpid()]
    for workers in everyone:
        workers.stop()
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in [thread for workers in everyone for thread in tuple(workers._threads)]:
        thread.join(max(0.0, deadline - time.monotonic()))
