"""Decoded rows that wait for the batches that need them, and the memory that they may take."""

import collections
import dataclasses
import threading
import time
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._base.memory import available_memory

# Free memory is looked up again after so long.
_FRESH_SECONDS = 0.5
# Of what the process may use: by default, and whatever `max_memory` allows.
_DEFAULT_SHARE, _LARGEST_SHARE = 0.5, 0.75


@dataclasses.dataclass(slots=True)
class KeptRow:
    """`values` is `None` until the row is decoded, and stays so if that fails.

    A remote row that its batch is to decode has instead a `ChunkCache` that it was `fetched` into.
    """

    nbytes: int
    last_batch: int
    values: np.ndarray | None = None
    fetched: Any = None


class KeptRows:
    """Rows of several columns, each until its last batch.

    Any thread may `fill` or `put`. The other changes are for one thread at a time.

    Args:
        first_rows: The rows of all columns are numbered end to end, and each column's begin here.

    Attributes:
        nbytes: With the rows that are still to be decoded.
        decoded_bytes: Without them.
    """

    def __init__(self, first_rows: Mapping[Any, int]) -> None:
        self.nbytes = self.decoded_bytes = 0
        self._counting = threading.Lock()
        self.rows: dict[int, KeptRow] = {}
        self._first_rows = first_rows
        self._by_last_batch: dict[int, list[int]] = collections.defaultdict(list)

    def fill(
        self, column: Hashable, rows: Sequence[int], out: np.ndarray, targets: Sequence[int]
    ) -> list[int]:
        """Copies the rows that are here into `out`. Returns the places in `rows` of the others."""
        first, missing = self._first_rows[column], []
        for place, (row, target) in enumerate(zip(rows, targets)):
            kept = self.rows.get(first + row)
            if kept is None or kept.values is None:
                missing.append(place)
            else:
                out[target] = kept.values
        return missing

    def by_fetch(self, column: Hashable, rows: Sequence[int]) -> dict[Any, list[int]]:
        """The places in `rows`, by what they were `fetched` into, or else under `None`."""
        first, places = self._first_rows[column], collections.defaultdict(list)
        for place, row in enumerate(rows):
            kept = self.rows.get(first + row)
            places[kept and kept.fetched].append(place)
        return places

    def may_have(self, column: Hashable) -> bool:
        return bool(self.rows) and column in self._first_rows

    def keep(self, row: int, nbytes: int, last_batch: int) -> None:
        """Makes a place for a row, or keeps it for longer."""
        if row not in self.rows:
            self.rows[row] = KeptRow(nbytes, -1)
            self.nbytes += nbytes
        if last_batch > self.rows[row].last_batch:
            self.rows[row].last_batch = last_batch
            self._by_last_batch[last_batch].append(row)

    def put(self, row: int, values: np.ndarray) -> None:
        """Fills a row's place, if it still has one."""
        with self._counting:
            kept = self.rows.get(row)
            if kept is not None and kept.values is None:
                kept.values = values
                self.decoded_bytes += kept.nbytes

    def put_fetched(self, rows: Sequence[int], fetched: Any) -> None:
        for kept in filter(None, map(self.rows.get, rows)):
            kept.fetched = fetched

    def release(self, batch: int) -> None:
        """Frees the rows whose last batch this is."""
        with self._counting:
            for row in self._by_last_batch.pop(batch, ()):
                if (kept := self.rows.get(row)) and kept.last_batch == batch:
                    self.rows.pop(row, None)
                    self.nbytes -= kept.nbytes
                    self.decoded_bytes -= kept.nbytes * (kept.values is not None)

    def clear(self) -> None:
        """For good. It takes no lock, so that a destructor may call it."""
        self.rows.clear()
        self.decoded_bytes = 0

    def shrink_to(self, nbytes: float) -> None:
        """Frees the rows that would stay longest."""
        for batch in sorted(self._by_last_batch, reverse=True):
            if self.nbytes <= nbytes:
                break
            self.release(batch)


class Budget:
    """What all iterators over a loaded dataset may keep between them.

    Args:
        max_bytes: `None` for half of what the process may use.

    Attributes:
        holders: Each has `resident_bytes`, which the free memory lacks on its account.
    """

    def __init__(self, max_bytes: int | None) -> None:
        self.max_bytes = max_bytes
        self.holders: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self._limit, self._looked_up = 0, -_FRESH_SECONDS

    def __reduce__(self) -> Any:
        return "DEFAULT_BUDGET" if self is DEFAULT_BUDGET else (Budget, (self.max_bytes,))

    def living_holders(self) -> list[Any]:
        """Safe while another thread adds one."""
        holders = (reference() for reference in self.holders.keyrefs())
        return [holder for holder in holders if holder is not None]

    def limit(self) -> int:
        """It follows the free memory, so that the processes of a machine leave each other room."""
        if time.monotonic() - self._looked_up >= _FRESH_SECONDS:
            room = available_memory() + sum(each.resident_bytes for each in self.living_holders())
            wanted = _DEFAULT_SHARE * room if self.max_bytes is None else self.max_bytes
            self._limit = int(min(wanted, _LARGEST_SHARE * room))
            self._looked_up = time.monotonic()
        return self._limit


# Of all datasets that were loaded without `max_memory`.
DEFAULT_BUDGET = Budget(None)
