"""Which records make batch n. `batches` and `source.batched` share it, and so agree."""

import dataclasses
from typing import Literal, NamedTuple, get_args

import numpy as np

from jaxtraj._base.arguments import one_of, whole_number
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.paths import Tree
from jaxtraj._sampling.sampler import Sampler
from jaxtraj._sampling.source import Source, require_no_mask_leaf

Remainder = Literal["keep", "drop", "pad"]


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

    @property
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

    def size_of(self, number: int) -> int:
        is_short = number >= self.whole_batches and self.remainder == "keep"
        return self.leftover if is_short else self.batch_size

    def choose(self, numbers: range, rows: np.ndarray) -> Chosen:
        """These rising `rows` of whole batches, or of the last one alone."""
        size = self.batch_size
        if numbers.step == 1:
            indices = self.sampler.indices(numbers.start * size, (numbers[-1] + 1) * size)
        else:
            indices = np.stack([self.sampler.indices(n * size, (n + 1) * size) for n in numbers])
        indices, is_filling = indices.reshape(len(numbers), -1), None
        if rows[-1] >= indices.shape[1]:
            is_filling = rows >= indices.shape[1]
            rows = np.minimum(rows, indices.shape[1] - 1)
        if len(rows) != indices.shape[1] or is_filling is not None:
            indices = indices[:, rows]
        if not self.source._goals:
            return Chosen(indices, [], is_filling)
        positions = np.arange(numbers.start, numbers.stop, numbers.step)[:, None] * size + rows
        return Chosen(indices, self.source._draw(self.sampler._seed, positions), is_filling)

    def add_record_mask(self, stack: Tree, chosen: Chosen) -> None:
        """Adds `mask["record"]` if it is due, and makes the filling rows False in every mask."""
        if self.record_mask_option:
            masks = stack.setdefault("mask", {})
            masks["record"] = np.ones(chosen.indices.shape, bool)
            if chosen.is_filling is not None:
                for mask in masks.values():
                    mask[:, chosen.is_filling] = False
