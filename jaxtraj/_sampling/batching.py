"""Which records make batch n. `batches` and `source.batched` share it, and so agree."""

import copy
import dataclasses
import sys
from typing import Any, NamedTuple, get_args

import jax
import numpy as np

from jaxtraj._arrays.column import TEXT
from jaxtraj._base.arguments import one_of, whole_number
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.memory import require_memory
from jaxtraj._base.paths import Tree
from jaxtraj._sampling.sampler import Sampler
from jaxtraj._sampling.source import Remainder, Source, require_no_mask_leaf


class Chosen(NamedTuple):
    """Some rows of several batches.

    Attributes:
        indices: The records, of shape `(batches, rows)`.
        bits: What draws their goals.
        is_filling: For a padded batch, whether each row only fills it up.
    """

    indices: np.ndarray
    bits: list[np.ndarray]
    is_filling: np.ndarray | None


@dataclasses.dataclass(frozen=True, eq=False)
class Batching:
    """The sampler's positions, cut into batches."""

    source: Source
    sampler: Sampler
    batch_size: int
    remainder: Remainder

    def __post_init__(self) -> None:
        vars(self).update(batch_size=whole_number("batch_size", self.batch_size, least=1))
        one_of("remainder", self.remainder, get_args(Remainder))

    @cached_property
    def whole_batches(self) -> int:
        return len(self.sampler) // self.batch_size

    @property
    def is_endless(self) -> bool:
        return self.sampler._num_epochs is None

    @cached_property
    def leftover(self) -> int:
        """The number of records in a last, short batch, or 0 if there is none."""
        if self.is_endless or self.remainder == "drop":
            return 0
        return len(self.sampler) % self.batch_size

    @cached_property
    def length(self) -> int:
        return self.whole_batches + bool(self.leftover)

    @property
    def record_mask_option(self) -> str | None:
        """The option that gives every batch `mask["record"]`, so that `jit` compiles once."""
        return "remainder='pad'" if self.remainder == "pad" else None

    def require_batches(self) -> None:
        if not self.length:
            raise ValueError(
                f"There is no batch: {len(self.sampler)} records do not fill one of "
                f"{self.batch_size}. Use remainder='pad' or 'keep', or a smaller batch size."
            )
        if option := self.record_mask_option:
            require_no_mask_leaf(self.source.episodes)
            if "record" in self.source._masks:
                raise ValueError(f"{option} needs mask['record']. Rename that key with `select`.")

    def require_memory_for(self, rows: int) -> None:
        nbytes = self.source._record_bytes * min(rows, len(self.sampler))
        require_memory(nbytes, "One batch", "Use a smaller batch size, or fewer keys or offsets.")

    def size_of(self, number: int) -> int:
        is_short = number >= self.whole_batches and self.remainder == "keep"
        return self.leftover if is_short else self.batch_size

    def choose(self, numbers: range, rows: np.ndarray, repetition: int = 0) -> Chosen:
        """These rising `rows` of whole batches, or of the last one alone.

        Each `repetition` of a finite sampler goes on with the epochs after those of the last.
        """
        size, end = self.batch_size, len(self.sampler)
        sampler, skipped = self._endless_sampler if repetition else self.sampler, repetition * end

        def records(first: int, last: int) -> np.ndarray:
            return sampler.indices(skipped + first * size, skipped + min((last + 1) * size, end))

        if numbers.step == 1:
            indices = records(numbers.start, numbers[-1])
        else:
            indices = np.stack([records(number, number) for number in numbers])
        indices, is_filling = indices.reshape(len(numbers), -1), None
        if rows[-1] >= indices.shape[1]:
            is_filling = rows >= indices.shape[1]
            rows = np.minimum(rows, indices.shape[1] - 1)
        if len(rows) != indices.shape[1] or is_filling is not None:
            indices = indices[:, rows]
        if not self.source._goals:
            return Chosen(indices, [], is_filling)
        firsts = skipped + np.arange(numbers.start, numbers.stop, numbers.step) * size
        positions = firsts[:, None] + rows
        return Chosen(indices, self.source._draw(self.sampler._seed, positions), is_filling)

    def choose_one(self, number: int, repetition: int) -> Chosen:
        """All rows of one batch, with no axis for the batches."""
        size = self.batch_size
        if repetition or number >= self.whole_batches:
            rows = np.arange(self.size_of(number))
            chosen = self.choose(range(number, number + 1), rows, repetition)
            return chosen._replace(indices=chosen.indices[0])
        first, stop, bits = number * size, (number + 1) * size, []
        if self.source._goals:
            bits = self.source._draw(self.sampler._seed, np.arange(first, stop))
        return Chosen(self.sampler._span(first, stop), bits, None)

    def add_record_mask(self, stack: Tree, chosen: Chosen) -> None:
        """Adds `mask["record"]` if it is due, and makes the filling rows False in every mask."""
        if self.record_mask_option:
            masks = stack.setdefault("mask", {})
            masks["record"] = np.ones(chosen.indices.shape, bool)
            if chosen.is_filling is not None:
                for mask in masks.values():
                    mask[np.broadcast_to(chosen.is_filling, chosen.indices.shape)] = False

    def blank(self, rows: int) -> Tree:
        """Zeros with the shapes and dtypes of a batch. Nothing is read."""
        chosen = Chosen(np.empty(0, np.int64), self.source._draw(0, np.empty(0, np.int64)), None)
        empty = self.source._gather(chosen.indices, chosen.bits, np.empty)
        self.add_record_mask(empty, chosen)
        return blank_like(empty, (rows,))

    def spec_of(self, batch: Any) -> Any:
        """Its shapes, dtypes and shardings. As in Grain, a size that changes is `None`."""
        varies = self.size_of(0) != self.size_of(self.length - 1)

        def spec(leaf: Any) -> jax.ShapeDtypeStruct:
            array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
            shape: list[Any] = list(array.shape)
            if varies and len(shape) > self.batch_axis:
                shape[self.batch_axis] = None
            sharding = getattr(array, "sharding", None)
            return jax.ShapeDtypeStruct(shape, array.dtype, sharding=sharding)

        return jax.tree.map(spec, batch)

    @property
    def batch_axis(self) -> int:
        return 0

    @cached_property
    def _endless_sampler(self) -> Sampler:
        sampler = copy.copy(self.sampler)
        sampler._length = sys.maxsize
        return sampler


def blank_like(like: Any, shape: tuple[int, ...]) -> Any:
    """A tree of zeros, with `shape` for each leaf's first axis. JAX would reorder its keys."""
    if isinstance(like, dict):
        return {key: blank_like(branch, shape) for key, branch in like.items()}
    shape = (*shape, *like.shape[1:])
    return np.full(shape, "", TEXT) if like.dtype == TEXT else np.zeros(shape, like.dtype)
