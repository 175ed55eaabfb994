"""The stream as a Grain dataset and iterator."""

import os
import threading
from typing import Any

import grain

from jaxtraj._base.threads import default_threads
from jaxtraj._batches.prefetch import Prefetch
from jaxtraj._batches.state import StateError, make_state, read_state
from jaxtraj._batches.stream import Stream
from jaxtraj._devices.agreement import require_agreement
from jaxtraj._devices.simulated import is_simulated, queue_drain

_BATCHES_BETWEEN_DRAINS = 4
_NO_WORKERS = (
    "Batches with `device` cannot go through worker processes, which have no devices. Leave out "
    "`device`, and end the pipeline with .mp_prefetch(...).map(jaxtraj.device_put)."
)


class BatchDataset(grain.IterDataset):
    """What `batches` returns."""

    def __init__(self, stream: Stream, start: int, num_threads: int | None) -> None:
        super().__init__()
        self._stream = stream
        self._start = start
        self._num_threads = num_threads
        self._worker, self._workers = 0, 1

    def __iter__(self) -> grain.DatasetIterator:
        threads = self._num_threads
        if threads is None:
            threads = max(1, default_threads() // self._workers)
        placement = self._stream.placement
        kind = PacedIterator if placement is not None and is_simulated(placement) else BatchIterator
        return kind(self._stream, self._start, self._worker, self._workers, threads)

    def set_slice(self, sl: slice, sequential_slice: bool = False) -> None:
        """How Grain gives each `mp_prefetch` worker its turns."""
        if sequential_slice or sl.stop is not None:
            raise ValueError("Workers can only take batches in turn; `sequential_slice` is unfit.")
        self._worker, self._workers = sl.start or 0, sl.step or 1

    def mp_prefetch(self, *args: Any, **kwargs: Any) -> grain.IterDataset:
        if self._stream.placement is not None:
            raise ValueError(_NO_WORKERS)
        return super().mp_prefetch(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        if self._stream.placement is not None:
            raise ValueError(_NO_WORKERS)
        return self.__dict__

    def __repr__(self) -> str:
        stream = self._stream
        return f"batches({stream.source!r}, {stream.batch_size}, {stream.sampler!r})"


class BatchIterator(grain.DatasetIterator):
    """Its state is the position of the consumer, whatever has been read ahead."""

    def __init__(self, stream: Stream, start: int, worker: int, workers: int, threads: int) -> None:
        super().__init__()
        self._prefetch: Prefetch | None = None
        self._taking = threading.Lock()
        self._stream = stream
        self._threads = threads
        self._worker, self._every = worker, workers
        self._next = start + worker
        self._ready: list[Any] = []  # Last first.
        self._error: BaseException | None = None
        self._position_is_unchecked = False

    def __next__(self) -> Any:
        with self._taking:
            if not self._ready:
                self._refill()
            self._next += self._every
            return self._ready.pop()

    def get_state(self) -> dict[str, Any]:
        return make_state(self._stream, self._next, self._every)

    def set_state(self, state: dict[str, Any]) -> None:
        position, every = read_state(self._stream, state)
        if every not in (1, self._every):
            raise StateError(
                f"This state is from one of {every} `mp_prefetch` workers, but there are "
                f"{self._every} now. Use as many as before, or resume with batches(start=...)."
            )
        self._stop()
        # Before its workers have run, Grain gives each of them the state of the whole stream.
        self._next = position if every == self._every else position + self._worker
        self._position_is_unchecked = True

    def start_prefetch(self) -> None:
        self._running().top_up()

    def close(self) -> None:
        self._stop()
        super().close()

    def _refill(self) -> None:
        self._assert_not_closed()
        placement = self._stream.placement
        if self._position_is_unchecked and placement is not None and placement.spans_hosts:
            # Not in `set_state`, which Orbax may call from a thread of its own.
            require_agreement(placement, {"restored position": self._next})
        self._position_is_unchecked = False
        if self._next >= self._stream.length:
            self._stop()
            raise StopIteration
        try:
            if self._error is None:
                block = self._running().next_block()
                self._ready, self._error = block.batches[::-1], block.error
            if not self._ready and self._error is not None:
                self._error.add_note(f"While jaxtraj was reading batch {self._next}.")
                if isinstance(self._error, StopIteration):  # It would end the loop quietly.
                    raise RuntimeError("`transform` raised StopIteration.") from self._error
                raise self._error
        except BaseException:
            self._stop()  # The next call tries the same batch again.
            raise

    def _running(self) -> Prefetch:
        if self._prefetch is None or self._prefetch.workers.pid != os.getpid():
            first = self._next + len(self._ready) * self._every
            numbers = range(first, self._stream.length, self._every)
            self._prefetch = Prefetch(self._stream, numbers, self._threads)
        return self._prefetch

    def _stop(self) -> None:
        if self._prefetch is not None:
            self._prefetch.workers.stop()
        self._prefetch, self._ready, self._error = None, [], None


class PacedIterator(BatchIterator):
    """For several CPU devices, on which a loop that runs far ahead of its steps deadlocks."""

    def __next__(self) -> Any:
        if self._next % _BATCHES_BETWEEN_DRAINS == 0:
            queue_drain(self._stream.placement)()
        return super().__next__()
