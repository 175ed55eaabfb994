"""What batch n holds. Nothing here knows of threads or of the iterator's position."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.paths import Tree
from jaxtraj._batches.damage import Damage, gather_around_damage, is_damage, with_advice
from jaxtraj._devices.placement import Placement, is_simulated
from jaxtraj._devices.transfer import flatten_with_names
from jaxtraj._sampling.sampler import Sampler
from jaxtraj._sampling.source import Allocate, Source

Transform = Callable[[Tree, np.random.Generator], Any]


class Gathered(NamedTuple):
    """This process's part of several batches.

    Attributes:
        stack: One tree, with leaves of shape `(batches, rows, ...)`.
        rows: Which rows of each global batch these are.
        damage: What was masked, by the number of the batch.
    """

    stack: Tree
    rows: np.ndarray
    damage: dict[int, list[Damage]]


@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """Every batch as a pure function of its number.

    Any thread, worker process or host can therefore make any batch, and a checkpoint is a number.
    The fields are the arguments of `batches`, and the `values_digest` of the source's episodes.
    """

    source: Source
    sampler: Sampler
    batch_size: int
    remainder: str
    on_error: str
    transform: Transform | None
    placement: Placement | None
    values_digest: str

    @cached_property
    def whole_batches(self) -> int:
        return len(self.sampler) // self.batch_size

    @cached_property
    def leftover(self) -> int:
        """The number of records in a last, short batch, or 0 if there is none."""
        if self.sampler._num_epochs is None or self.remainder == "drop":
            return 0
        return len(self.sampler) % self.batch_size

    @property
    def length(self) -> int:
        return self.whole_batches + bool(self.leftover)

    @property
    def has_record_mask(self) -> bool:
        """Whether batches have `mask["record"]`. All do or none, so that `jit` compiles once."""
        return self.remainder == "pad" or self.on_error == "mask"

    @property
    def spans_hosts(self) -> bool:
        return self.placement is not None and self.placement.spans_hosts

    @cached_property
    def may_be_slow(self) -> bool:
        """Whether making a batch is more than a gather from memory."""
        return self.transform is not None or self.source._is_streamed

    @cached_property
    def local_rows(self) -> np.ndarray:
        """The rows of a whole batch that this process reads."""
        return self._rows_held(self.batch_size)

    @cached_property
    def can_stack(self) -> bool:
        """Whether several batches may go to the devices as one stack, to be cut up there.

        The cut is a program, which a reading thread launches at no fixed moment. The processes of
        a job must launch their programs in one order, and on simulated devices the cuts would
        crowd out the training step.
        """
        placement = self.placement
        return placement is not None and jax.process_count() == 1 and not is_simulated(placement)

    def gather(self, numbers: range, allocate: Allocate) -> Gathered:
        """These batches before the transform, in one gather for each leaf.

        They must be of one size: whole batches, or the short last one alone.
        """
        indices, rows, real_rows = self._indices(numbers)
        stack, damage = self._take(indices, allocate)
        if self.has_record_mask:
            masks = stack.setdefault("mask", {})
            masks["record"] = np.ones(indices.shape, bool)
            if damage:
                masks["record"][np.isin(indices, list(damage))] = False
            if real_rows < self.batch_size:
                for mask in masks.values():
                    mask[:, rows >= real_rows] = False
        return Gathered(stack, rows, _by_batch(damage, numbers, indices) if damage else {})

    def transformed(self, batch: Tree, number: int, rows: np.ndarray) -> Any:
        """The user's transform of batch `number`, of which this process holds `rows`."""
        assert self.transform is not None
        # Hosts with different rows draw different numbers; hosts that share rows, the same.
        bits = np.random.Philox(key=self.sampler._seed << 64 | number, counter=int(rows[0]) << 192)
        result = self.transform(batch, np.random.Generator(bits))
        if result is None:
            raise TypeError("`transform` returned None. Return the batch.")
        if self.spans_hosts:
            _require_rows(result, len(rows))
        return result

    def _indices(self, numbers: range) -> tuple[np.ndarray, np.ndarray, int]:
        """The records to read, of shape `(batches, rows)`; those rows; the size before padding."""
        size = self.batch_size
        if numbers.step == 1:
            indices = self.sampler.indices(numbers.start * size, (numbers[-1] + 1) * size)
        else:
            indices = np.stack([self.sampler.indices(n * size, (n + 1) * size) for n in numbers])
        indices = indices.reshape(len(numbers), -1)
        real_rows = indices.shape[1]
        if real_rows < size and self.remainder == "pad":
            indices = np.pad(indices, [(0, 0), (0, size - real_rows)], mode="edge")
        rows = self.local_rows if indices.shape[1] == size else self._rows_held(real_rows)
        if len(rows) < indices.shape[1]:
            indices = indices[:, rows]
        return indices, rows, real_rows

    def _take(self, indices: np.ndarray, allocate: Allocate) -> tuple[Tree, dict[int, Damage]]:
        """The records, and the damage of those that were masked. Sound data pays nothing for it."""
        try:
            return self.source._gather(indices, allocate), {}
        except FormatError as error:
            if not is_damage(error):
                raise
            if self.on_error == "raise":
                raise with_advice(error) from error.__cause__
        return gather_around_damage(self.source, indices)

    def _rows_held(self, size: int) -> np.ndarray:
        if self.placement is None or not self.placement.spans_hosts:
            return np.arange(size)
        return self.placement.local_rows(size)


def _by_batch(
    damage: dict[int, Damage], numbers: range, indices: np.ndarray
) -> dict[int, list[Damage]]:
    found: dict[int, list[Damage]] = {}
    for batch, row in np.argwhere(np.isin(indices, list(damage))).tolist():
        found.setdefault(numbers[batch], []).append(damage[int(indices[batch, row])])
    return found


def _require_rows(batch: Any, rows: int) -> None:
    names, leaves, _ = flatten_with_names(batch)
    for name, leaf in zip(names, leaves):
        if np.shape(leaf)[:1] != (rows,):
            raise ValueError(
                f"`transform` gave {name!r} the shape {np.shape(leaf)}. Across hosts, every leaf "
                f"must keep this process's {rows} rows on its first axis."
            )
