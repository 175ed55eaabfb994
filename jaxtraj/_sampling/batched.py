"""What `source.batched` returns. Importing this imports Grain, which takes seconds."""

import operator
import sys
from collections.abc import Iterator
from typing import Any, overload

import grain
import numpy as np

from jaxtraj._arrays.chunk_cache import UNPLANNED
from jaxtraj._base.paths import Tree
from jaxtraj._sampling.batching import Batching


class Batched(grain.MapDataset):
    """A Grain dataset whose element n is batch n, gathered in the thread that asks for it."""

    def __init__(self, batching: Batching) -> None:
        super().__init__()
        batching.require_batches()
        batching.require_memory_for(batching.batch_size)
        self._batching = batching

    def __len__(self) -> int:
        """`sys.maxsize` if it is endless, as in Grain."""
        return sys.maxsize if self._batching.is_endless else self._batching.length

    @overload
    def __getitem__(self, index: int) -> Tree: ...

    @overload
    def __getitem__(self, index: slice) -> grain.MapDataset: ...

    def __getitem__(self, index: Any) -> Any:
        """Grain's `repeat` asks for elements past the end. They come from the next epochs."""
        if isinstance(index, slice):
            return self.slice(index)
        batching = self._batching
        repetition, number = divmod(operator.index(index), batching.length)
        if repetition < -1 or (repetition and batching.is_endless):
            raise IndexError(f"There is no batch {index}: there are {batching.length}.")
        chosen = batching.choose_one(number, max(repetition, 0))
        batch = batching.plan.gather(chosen.indices, chosen.bits, np.empty, UNPLANNED)
        batching.add_record_mask(batch, chosen)
        return batch

    def __iter__(self) -> Iterator[Tree]:
        return iter(self.to_iter_dataset())

    def to_iter_dataset(self, read_options: Any = None, **options: Any) -> grain.IterDataset:
        """Reads nothing ahead unless it is told to. Grain's default is 500 whole batches."""
        return super().to_iter_dataset(read_options or grain.ReadOptions(0, 0), **options)

    def __repr__(self) -> str:
        batching = self._batching
        return f"{batching.plan!r}.batched({batching.batch_size}, {batching.order!r})"

    @property
    def _element_spec(self) -> Tree:
        """What `grain.experimental.get_element_spec` gives."""
        return self._batching.spec_of(self._batching.blank(self._batching.size_of(0)))
