"""The stream as a Grain dataset, and its iterator."""

import threading
from typing import Any, Generic, TypeVar

import grain
import jax

from jaxtraj._base.threads import ThreadPool, default_threads
from jaxtraj._base.timings import Timings
from jaxtraj._batches.damage import DamageWarnings, MaskedRecord
from jaxtraj._batches.prefetch import BlockReader, Prefetch
from jaxtraj._batches.state import Position, StateError, make_state, read_state
from jaxtraj._batches.stream import Stream
from jaxtraj._devices.agreement import require_agreement
from jaxtraj._devices.placement import is_simulated, queue_drain
from jaxtraj._devices.transfer import put_batch
from jaxtraj._sampling.coming import large_rows

_Batch = TypeVar("_Batch")

_BATCHES_BETWEEN_DRAINS = 4
_EXITING = "The reading threads were stopped, because Python is exiting."
_NO_WORKERS = (
    "Batches with `device` cannot go through worker processes, which have no devices. Leave out "
    "`device`, and end the pipeline with .mp_prefetch(...).map(jaxtraj.device_put)."
)


# To mypy Grain is untyped, and an heir of Any is a sequence too, which makes `iter` of it Any.
MYPY = False
if MYPY:

    class _IterDataset:
        __getitem__: None
        mp_prefetch: Any

        def __getattr__(self, name: str) -> Any: ...
else:
    _IterDataset = grain.IterDataset


class BatchDataset(_IterDataset, Generic[_Batch]):
    """What `batches` returns.

    Attributes:
        slices: The whole stream and then each slice that was taken of it, as `(offset, step)` in
            batches from `start`. The last is what this dataset gives.
        training_thread: The thread that called `batches`, and the only one that may talk to the
            other hosts.
    """

    def __init__(self, stream: Stream, start: int, num_threads: int | None) -> None:
        super().__init__()
        self.stream = stream
        self.start = start
        self.slices: tuple[tuple[int, int], ...] = ((0, 1),)
        self.training_thread = threading.get_ident()
        self.damage_warnings = DamageWarnings()
        self._num_threads = num_threads
        self._workers = 1

    def __iter__(self) -> "BatchIterator[_Batch]":
        threads = self._num_threads
        if threads is None:
            threads = max(1, default_threads() // self._workers)
        placement = self.stream.placement
        kind = PacedIterator if placement is not None and is_simulated(placement) else BatchIterator
        return kind(self, threads)

    def __len__(self) -> int:
        """The number of batches. `list` and progress bars take the `TypeError` as "unknown"."""
        if self.stream.is_endless:
            raise TypeError("These batches are endless, and have no len(). Give `num_epochs`.")
        offset, step = self.slices[-1]
        return len(range(self.start + offset, self.stream.length, step))

    def __bool__(self) -> bool:
        return True

    @property
    def _element_spec(self) -> Any:
        """What `grain.experimental.get_element_spec` gives. A transform is tried on batch 0."""
        stream = self.stream
        if stream.is_transformed:
            block = BlockReader(stream, ThreadPool(0)).read(range(1))
            if block.error is not None:
                raise block.error
            return stream.spec_of(block.batches[0])
        batch = stream.blank(len(stream.rows_of(0)))
        if stream.placement is not None:
            batch = put_batch(batch, stream.placement, is_local=True)
        return stream.spec_of(batch)

    def set_slice(self, sl: slice, sequential_slice: bool = False) -> None:
        """Keeps every n-th of the batches so far: how Grain gives workers or hosts their turns."""
        first, every = sl.start or 0, 1 if sl.step is None else sl.step
        if sequential_slice or sl.stop is not None or first < 0 or every < 1:
            raise ValueError(
                "Workers can only take batches in turn, as slice(worker, None, workers) says; "
                "`sequential_slice` is unfit."
            )
        offset, step = self.slices[-1]
        self.slices += ((offset + first * step, step * every),)
        self._workers = every

    def mp_prefetch(self, options: Any = None, *args: Any, **kwargs: Any) -> grain.IterDataset:
        if self.stream.placement is not None and (options is None or options.num_workers):
            raise ValueError(_NO_WORKERS)
        return super().mp_prefetch(options, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        if self.stream.placement is not None:
            raise ValueError(_NO_WORKERS)
        return self.__dict__

    def __deepcopy__(self, memo: Any) -> "BatchDataset":
        """Grain slices a copy for each of its threads. They can share the data and the devices."""
        copy: BatchDataset[_Batch] = BatchDataset(self.stream, self.start, self._num_threads)
        copy.__dict__ = dict(vars(self))
        return copy

    def __repr__(self) -> str:
        stream = self.stream
        return f"batches({stream.plan!r}, {stream.batch_size}, {stream.order!r})"


class BatchIterator(grain.DatasetIterator, Generic[_Batch]):
    """Hands out the batches of one block after another.

    Its state is the number of the batch that the consumer gets next, whatever has been read
    ahead. Whenever that changes other than by one step, as after an error or `set_state`, all that
    was read ahead is dropped and reading begins again there.

    Checkpointers and Grain's own prefetching call in from other threads. `next` and `set_state`
    take turns under a lock. `get_state` and `close` never wait for it, so they also work in a
    signal handler, and beside a `next` whose reader is stuck.
    """

    def __init__(self, dataset: BatchDataset, threads: int) -> None:
        super().__init__()
        self._stream = dataset.stream
        self._threads = threads
        self._training_thread = dataset.training_thread
        self._warnings = dataset.damage_warnings
        self._offset, self._step = dataset.slices[-1]
        self._offsets_by_step = {step: offset for offset, step in dataset.slices}
        self._start = dataset.start
        self._next = dataset.start + self._offset
        self._position_is_unchecked = False
        self._lock = threading.Lock()
        self._prefetch: Prefetch | None = None
        # What is left of the current block, last batch first, and the error that comes after it.
        self._ready: list[Any] = []
        self._error: BaseException | None = None
        self._damage: dict[int, list[MaskedRecord]] = {}
        self._timings = Timings(jax.profiler.TraceAnnotation)
        self._batches = self._records = self._records_a_batch = 0

    def __iter__(self) -> "BatchIterator[_Batch]":
        return self

    def __next__(self) -> _Batch:
        with self._lock:
            if not self._ready or self._closed:
                with self._timings.span("waited", is_whole=True):
                    self._refill()
            if self._damage:
                self._warnings.report(self._damage.get(self._next, ()))
            self._next += self._step
            self._batches += 1
            self._records += self._records_a_batch
            return self._ready.pop()

    def timings(self) -> dict[str, float]:
        """Where the time has gone since this iterator began.

        Returns:
            `batches` handed over; the seconds that the caller `waited` for them; the seconds of
            all threads on `fetch`, `decode`, `transform` and `transfer`, with the work done ahead;
            and of large leaves, `bytes_fetched`, `rows_decoded` and `rows_delivered`.
        """
        seconds = "waited", "fetch", "decode", "transform", "transfer"
        return {
            "batches": self._batches,
            **{name: float(self._timings[name]) for name in seconds},
            **{name: int(self._timings[name]) for name in ("bytes_fetched", "rows_decoded")},
            "rows_delivered": self._records * large_rows(self._stream.plan),
        }

    def get_state(self) -> dict[str, Any]:
        return make_state(self._stream, Position(self._next, self._step, self._offset))

    def set_state(self, state: dict[str, Any]) -> None:
        """Takes the state of this slice, of a sibling, or of the stream that they are cut from.

        Hosts may all restore what one saved, and before its workers have run, Grain gives each the
        state of the stream that they share. Each goes on with its own batch of the saved round.
        """
        saved = read_state(self._stream, state)
        if saved.every not in self._offsets_by_step:
            raise StateError(
                f"This state is from one of {saved.every} `mp_prefetch` workers, but there are "
                f"{self._step} now. Use as many as before, or resume with batches(start=...)."
            )
        offset = self._own_offset(saved) if saved.offset is None else saved.offset
        with self._lock:
            self._drop_read_ahead()
            self._next = saved.next_batch - offset + self._offset
            self._position_is_unchecked = self._stream.spans_hosts

    def start_prefetch(self) -> None:
        with self._lock:
            if not self._closed:
                self._running().top_up()

    def close(self) -> None:
        super().close()
        prefetch = self._prefetch
        if prefetch is not None:
            prefetch.workers.stop()  # A `next` that is waiting for them raises, and tidies up.
        if self._lock.acquire(blocking=False):
            try:
                self._drop_read_ahead()
            finally:
                self._lock.release()

    def _own_offset(self, saved: Position) -> int:
        """For a state that does not name its slice, which must then be one of this iterator's."""
        offset = self._offsets_by_step[saved.every]
        if (saved.next_batch - self._start - offset) % saved.every:
            raise StateError(
                f"This state is from another of {saved.every} slices, or from batches with another "
                "`start`. Give each slice its own state and the `start` that it had, or resume "
                "with batches(start=...)."
            )
        return offset

    def _refill(self) -> None:
        """Makes at least one batch ready, or raises what the consumer is owed in its place."""
        try:
            self._assert_not_closed()
            self._compare_positions()
            if self._next >= self._stream.length:
                raise StopIteration
            if self._error is None:
                block = self._running().next_block()
                self._assert_not_closed()
                if block is None:
                    raise RuntimeError(_EXITING)
                self._ready = block.batches[::-1]
                self._error, self._damage = block.error, block.damage
                self._records_a_batch = len(self._stream.rows_of(self._next))
            if not self._ready and self._error is not None:
                self._error.add_note(f"While jaxtraj was reading batch {self._next}.")
                if isinstance(self._error, StopIteration):  # It would end the loop quietly.
                    raise RuntimeError("A transform raised StopIteration.") from self._error
                raise self._error
        except BaseException:
            self._drop_read_ahead()  # The next call tries the same batch again.
            raise

    def _compare_positions(self) -> None:
        """After `set_state`, raises unless all hosts go on from the same batch.

        It is a collective, so only the training thread may start it. That rules out `set_state`
        itself, which Orbax calls from a thread of its own, and a `next` from Grain's prefetching.
        """
        placement = self._stream.placement
        in_training_thread = threading.get_ident() == self._training_thread
        if self._position_is_unchecked and in_training_thread and placement is not None:
            require_agreement(placement, {"restored position": self._next})
        self._position_is_unchecked = False

    def _running(self) -> Prefetch:
        """The prefetch, started if need be. A fork inherits it without its threads."""
        if self._prefetch is None or self._prefetch.workers.is_inherited:
            first = self._next + len(self._ready) * self._step
            numbers = range(first, self._stream.length, self._step)
            self._prefetch = Prefetch(self._stream, numbers, self._threads, self._timings)
        return self._prefetch

    def _drop_read_ahead(self) -> None:
        if self._prefetch is not None:
            self._prefetch.close()
        self._prefetch, self._ready, self._error, self._damage = None, [], None, {}


class PacedIterator(BatchIterator):
    """For several CPU devices, on which a loop that runs far ahead of its steps deadlocks."""

    def __next__(self) -> Any:
        if self._next // self._step % _BATCHES_BETWEEN_DRAINS == 0:
            queue_drain(self._stream.placement)()
        return super().__next__()
