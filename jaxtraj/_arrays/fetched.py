"""The frames of `stream=True`, which are fetched an episode at a time, still encoded."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._arrays.streamed import StreamedColumn
from jaxtraj._base.errors import FormatError
from jaxtraj._base.lru import LRU_CACHE
from jaxtraj._io.faults import FileChanged
from jaxtraj._io.held import Held, Span, hold
from jaxtraj._io.remote.files import concurrently

# A read that nothing has fetched for holds this many episodes at a time.
_EPISODES_AT_ONCE = 8


class Streaming(NamedTuple):
    """How a dataset was loaded."""

    is_remote: bool
    max_memory: int | None


class Fetched(list[Held]):
    """An episode's bytes. A column's reads come from RAM while something refers to this."""


class FetchedColumn(StreamedColumn):
    """`batches` calls `fetch` ahead of its reads. Any other remote read fetches for itself."""

    def __init__(self, streaming: Streaming, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.streaming = streaming
        self._fetched: weakref.WeakValueDictionary[int, Fetched] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, column: StreamedColumn, streaming: Streaming) -> StreamedColumn:
        """The column as it is, unless it is large or has frames."""
        if not (column.is_large or len(column.row_shape) >= 3):
            return column
        return cls(streaming, *column._arguments(column.arrays, column.spans, column.owners))

    def _arguments(self, *episodes: Any) -> tuple[Any, ...]:
        return self.streaming, *super()._arguments(*episodes)

    def _located(self, error: FormatError | FileChanged, episode: int) -> FormatError | FileChanged:
        if isinstance(error, FormatError) and "on_error='skip'" in str(error):
            error = type(error)(f"{error} Skipping takes a load without stream=True.")
        return super()._located(error, episode)

    def byte_spans(self, episode: int) -> Sequence[Span]:
        """Where the episode lies. To find that, a video's header may have to be read."""
        array = self.array_of(episode)
        try:
            return array.byte_spans(0, array.shape[0])
        except FileChanged as error:
            raise self._located(error, episode) from error
        except FormatError:
            return ()  # Reading it says why.

    def fetch(self, episode: int) -> Fetched:
        spans = self.byte_spans(episode)
        try:
            self._fetched[episode] = fetched = Fetched(map(hold, spans))
        except (FormatError, FileChanged) as error:
            raise self._located(error, episode) from error
        return fetched

    def read(self, rows: np.ndarray, out: np.ndarray, targets: np.ndarray | None = None) -> None:
        owners = self.episodes_of(rows) if self.streaming.is_remote else rows[:0]
        episodes = np.unique(owners).tolist()
        if all(episode in self._fetched for episode in episodes):
            super().read(rows, out, targets)
            return
        for first in range(0, len(episodes), _EPISODES_AT_ONCE):
            some = episodes[first : first + _EPISODES_AT_ONCE]
            fetched = self._fetch_now(some)
            own = np.flatnonzero((some[0] <= owners) & (owners <= some[-1]))
            super().read(rows[own], out, own if targets is None else targets[own])
            del fetched

    def _fetch_now(self, episodes: list[int]) -> list[Fetched]:
        """The latest are kept, since the next read often wants another camera, or later steps."""
        found: list[Fetched] = []

        def fetch(episode: int) -> None:
            def make() -> tuple[Fetched, int]:
                fetched = self.fetch(episode)
                return fetched, sum(held.span.nbytes for held in fetched)

            found.append(self._fetched.get(episode) or LRU_CACHE.get((self, episode), make))

        concurrently(fetch, episodes)
        return found
