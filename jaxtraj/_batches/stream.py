"""What batch n holds, and reading several consecutive ones at once."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxtraj._base.lazy import cached_property
from jaxtraj._base.paths import Tree
from jaxtraj._batches.buffers import Buffers
from jaxtraj._devices.narrow import flatten_with_names
from jaxtraj._devices.placement import Placement
from jaxtraj._devices.simulated import is_simulated
from jaxtraj._devices.transfer import put_batch, put_stacked
from jaxtraj._sampling.sampler import Sampler
from jaxtraj._sampling.source import Source

Transform = Callable[[Tree, np.random.Generator], Any]


@dataclasses.dataclass
class Block:
    """Consecutive batches, up to the first that failed.

    Attributes:
        batch_bytes: Of the largest batch after the transform.
        batch_seconds: What each took to read and transform, if that may be slow.
    """

    batches: list[Any] = dataclasses.field(default_factory=list)
    error: BaseException | None = None
    batch_bytes: int = 0
    batch_seconds: float = 0.0


@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """Every batch as a pure function of its number."""

    source: Source
    sampler: Sampler
    batch_size: int
    remainder: str
    transform: Transform | None
    placement: Placement | None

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

    @cached_property
    def may_be_slow(self) -> bool:
        return self.transform is not None or self.source._is_streamed

    @cached_property
    def local_rows(self) -> np.ndarray:
        return self._rows_held(self.batch_size)

    @cached_property
    def can_stack(self) -> bool:
        """Cutting a stack launches programs from a reading thread, in no fixed order.

        Hosts must launch alike, and on simulated devices that would crowd the training step out.
        """
        placement = self.placement
        return placement is not None and not placement.spans_hosts and not is_simulated(placement)

    def read(
        self, numbers: range, buffers: Buffers, as_stack: bool, cancelled: Callable[[], bool]
    ) -> Block:
        """Reads whole batches, or the short one alone. `as_stack` transfers them together."""
        block, began = Block(), time.perf_counter()
        try:
            stack, rows = self._gather(numbers, buffers)
        except BaseException as error:
            if len(numbers) > 1 and isinstance(error, Exception):
                return self._read_singly(numbers, buffers, cancelled)
            return Block(error=error)
        try:
            placement = self.placement
            as_stack = as_stack and self.can_stack
            batches = _unstack(stack)
            if self.transform is not None:
                batches = self._transform(batches, numbers, rows, block, cancelled)
            if self.may_be_slow:
                block.batch_seconds = (time.perf_counter() - began) / len(numbers)
            if placement is not None and as_stack and not block.error and not cancelled():
                with contextlib.suppress(ValueError):  # It comes again below, at its own batch.
                    if self.transform is None:
                        block.batches = put_stacked(stack, len(numbers), placement)
                    else:
                        block.batches = _put_if_alike(batches, placement)
            for batch in batches[len(block.batches) :]:
                if placement is not None:
                    if cancelled():
                        break
                    batch = put_batch(batch, placement, is_local=True)
                block.batches.append(batch)
        except BaseException as error:
            block.error = error
        return block

    def _read_singly(
        self, numbers: range, buffers: Buffers, cancelled: Callable[[], bool]
    ) -> Block:
        """Finds the batch that an error belongs to, so that those before it are delivered."""
        batches: list[Any] = []
        for place in range(len(numbers)):
            block = self.read(numbers[place : place + 1], buffers, False, cancelled)
            batches += block.batches
            if block.error or cancelled():
                break
        return dataclasses.replace(block, batches=batches)

    def _rows_held(self, size: int) -> np.ndarray:
        if self.placement is None or not self.placement.spans_hosts:
            return np.arange(size)
        return self.placement.local_rows(size)

    def _gather(self, numbers: range, buffers: Buffers) -> tuple[Tree, np.ndarray]:
        """This process's rows of the batches, with leaves of shape `(batches, rows, ...)`."""
        size = self.batch_size
        if numbers.step == 1:
            indices = self.sampler.indices(numbers.start * size, (numbers[-1] + 1) * size)
        else:
            indices = np.stack([self.sampler.indices(n * size, (n + 1) * size) for n in numbers])
        indices = indices.reshape(len(numbers), -1)
        real = indices.shape[1]
        if real < size and self.remainder == "pad":
            indices = np.pad(indices, [(0, 0), (0, size - real)], mode="edge")
        rows = self.local_rows if indices.shape[1] == size else self._rows_held(real)
        if len(rows) < indices.shape[1]:
            indices = indices[:, rows]

        stack = self.source._gather(indices, buffers.empty)
        if self.remainder == "pad":
            masks = stack.setdefault("mask", {})
            masks["record"] = np.ones(indices.shape, bool)
            if real < size:
                for mask in masks.values():
                    mask[:, rows >= real] = False
        return stack, rows

    def _transform(
        self,
        batches: list[Tree],
        numbers: range,
        rows: np.ndarray,
        block: Block,
        cancelled: Callable[[], bool],
    ) -> list[Any]:
        assert self.transform is not None
        results: list[Any] = []
        try:
            for number, batch in zip(numbers, batches):
                if cancelled():
                    break
                key = self.sampler._seed << 64 | number
                rng = np.random.Generator(np.random.Philox(key=key, counter=int(rows[0]) << 192))
                result = self.transform(batch, rng)
                if result is None:
                    raise TypeError("`transform` returned None. Return the batch.")
                if self.placement is not None and self.placement.spans_hosts:
                    _require_rows(result, len(rows))
                results.append(result)
        except BaseException as error:
            block.error = error
        if results:
            block.batch_bytes = sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(results[-1]))
        return results


def _unstack(stack: Any) -> list[Any]:
    """Views of each entry along the first axis, as trees. Python runs per leaf, not per batch."""
    if not isinstance(stack, dict):
        return list(stack)
    values = zip(*map(_unstack, stack.values()))
    return list(map(dict, map(zip, itertools.repeat(tuple(stack)), values)))


def _put_if_alike(batches: list[Any], placement: Placement) -> list[Any]:
    """All batches on the devices; none if a transform made them unfit to stack."""
    flat: list[tuple[list[Any], Any]] = [jax.tree.flatten(batch) for batch in batches]
    if not all(isinstance(leaf, np.ndarray) for leaves, _ in flat for leaf in leaves):
        return []
    if len({(tree, *((x.shape, x.dtype) for x in leaves)) for leaves, tree in flat}) > 1:
        return []
    stack = flat[0][1].unflatten(map(np.array, zip(*(leaves for leaves, _ in flat))))
    return put_stacked(stack, len(batches), placement)


def _require_rows(batch: Any, rows: int) -> None:
    names, leaves, _ = flatten_with_names(batch)
    for name, leaf in zip(names, leaves):
        if np.shape(leaf)[:1] != (rows,):
            raise ValueError(
                f"`transform` gave {name!r} the shape {np.shape(leaf)}. Across hosts, every leaf "
                f"must keep this process's {rows} rows on its first axis."
            )
