"""What no loader with one thread can beat, and what stock Grain does with the same data."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import grain
import jax
import numpy as np
from harness import samples_per_second

import jaxtraj


def bare_gather(
    episodes: jaxtraj.Episodes, batch_size: int, window: int | None = None
) -> Iterator[Any]:
    """Endless batches by one `take` of each flat array, at indices that are ready made."""
    arrays = [np.array(leaf) for leaf in jax.tree.leaves(episodes.steps())]
    span = window or 1
    starts = np.random.default_rng(0).integers(0, episodes.num_steps - span, (2000, batch_size))
    indices = list(starts if window is None else starts[..., None] + np.arange(span))
    return ([array.take(at, axis=0) for array in arrays] for at in itertools.cycle(indices))


class RowSource:
    """The source that one would write for Grain by hand."""

    def __init__(self, steps: Mapping[str, Any], length: int) -> None:
        self._steps, self._length = steps, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return _row(self._steps, index)


def _row(tree: Mapping[str, Any], index: int) -> dict[str, Any]:
    return {k: _row(v, index) if isinstance(v, dict) else v[index] for k, v in tree.items()}


def stock_grain(episodes: jaxtraj.Episodes, batch_size: int) -> float:
    """Samples a second of `source.shuffle.batch`, with the better of 0 and 2 threads."""
    rows = grain.MapDataset.source(RowSource(episodes.steps(), episodes.num_steps))
    batches = rows.shuffle(0).repeat().batch(batch_size)

    def reading_with(threads: int) -> Iterator[Any]:
        return iter(batches.to_iter_dataset(grain.ReadOptions(threads, 2 * threads)))

    return max(samples_per_second(reading_with(n), batch_size, 0.4) for n in (0, 2))
