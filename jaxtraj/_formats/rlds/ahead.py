"""Describing the episodes of many remote shards at once, ahead of `load`, which takes them in turn.

A shard has no index, so its records are found one after another, each by a few requests. Only
working on many shards at once makes up for the waits.
"""

import collections
import itertools
import queue
from collections.abc import Callable, Iterator, Sequence

from jaxtraj._arrays.stored import Arrays
from jaxtraj._base.errors import FormatError
from jaxtraj._base.threads import ThreadPool
from jaxtraj._formats.reader import Entry
from jaxtraj._io.remote.store import MAX_IN_FLIGHT

# More than can ask at once, since those that are done wait for their turn.
_MAX_SHARDS = 2 * MAX_IN_FLIGHT

# Gives the arrays of each of one shard's entries in turn, or why that one is unreadable.
DescribeShard = Callable[[list[Entry]], Iterator[Arrays | FormatError]]
_Results = queue.SimpleQueue[tuple[Entry | None, Arrays | BaseException]]


class ShardsAhead:
    """A thread for each of the next shards.

    Args:
        entries: Those that will be asked for, in this order.
        limit: If set, the asking may end after so many. The threads then begin with the shards
            that have these, and their number doubles with each shard that was not enough.
    """

    def __init__(self, entries: Sequence[Entry], describe: DescribeShard, limit: int | None):
        self._describe = describe
        self._waiting = collections.deque(
            list(shard) for _, shard in itertools.groupby(entries, lambda entry: entry.file)
        )
        self._shards = len({entry.file for entry in entries[:limit]})
        self._unasked = set(entries)
        self._running: collections.deque[tuple[Entry, _Results]] = collections.deque()
        self._latest: tuple[Entry | None, Arrays | BaseException] = None, {}
        self._threads = ThreadPool(_MAX_SHARDS)

    def arrays(self, entry: Entry) -> Arrays:
        """Waits for an entry. Gives nothing for one that was not expected, or is long past."""
        while entry in self._unasked:
            self._start_more()
            last, results = self._running[0]
            self._latest = done, result = results.get()
            if done is None:
                assert isinstance(result, BaseException)
                raise result
            self._unasked.remove(done)
            if done is last:
                self._running.popleft()
                self._shards = min(2 * self._shards, _MAX_SHARDS)
        done, result = self._latest
        if done is entry and isinstance(result, BaseException):
            raise result
        return result if done is entry and isinstance(result, dict) else {}

    def stop(self) -> None:
        """Each thread ends after the record that it is reading."""
        self._threads.stop()

    def _start_more(self) -> None:
        while self._waiting and len(self._running) < min(self._shards, _MAX_SHARDS):
            entries, results = self._waiting.popleft(), _Results()
            self._running.append((entries[-1], results))
            self._threads.submit(self._work, entries, results)

    def _work(self, entries: list[Entry], results: _Results) -> None:
        try:
            for entry, result in zip(entries, self._describe(entries)):
                results.put((entry, result))
                if self._threads.stopped:
                    return
        except BaseException as error:
            results.put((None, error))
