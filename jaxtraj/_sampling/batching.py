"""Which records make batch n. `batches` and `source.batched` share it, and so agree."""

import dataclasses
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np

from jaxtraj._arrays.array import TEXT
from jaxtraj._base.arguments import one_of, whole_number
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.memory import require_memory
from jaxtraj._base.paths import Tree
from jaxtraj._sampling.orders import MixedOrder, Order, OrderOptions, PlainOrder
from jaxtraj._sampling.plan import SourcePlan, require_no_mask_leaf
from jaxtraj._sampling.pool_order import PoolOrder
from jaxtraj._sampling.working_set import WorkingSet

Remainder = Literal["keep", "drop", "pad"]


def make_order(plan: SourcePlan, options: OrderOptions) -> Order:
    """The order that these options ask for. It refuses too costly a shuffle of remote data."""
    if options.pool is not None:
        return PoolOrder(options.grouping(plan), options)
    order: Order
    if options.is_grouped:
        order = MixedOrder(options.grouping(plan), options)
    else:
        order = PlainOrder(len(plan), options)
    if options.shuffle:
        grouping = order.grouping if isinstance(order, MixedOrder) else None
        WorkingSet(plan, grouping).require_cheap_shuffle()
    return order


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
    """An order's positions, cut into batches."""

    plan: SourcePlan
    order: Order
    batch_size: int
    remainder: Remainder

    def __post_init__(self) -> None:
        vars(self).update(batch_size=whole_number("batch_size", self.batch_size, least=1))
        one_of("remainder", self.remainder, get_args(Remainder))

    @cached_property
    def whole_batches(self) -> int:
        return self.order.length // self.batch_size

    @property
    def is_endless(self) -> bool:
        return self.order.options.num_epochs is None

    @cached_property
    def leftover(self) -> int:
        """The number of records in a last, short batch, or 0 if there is none."""
        if self.is_endless or self.remainder == "drop":
            return 0
        return self.order.length % self.batch_size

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
                f"There is no batch: {self.order.length} records do not fill one of "
                f"{self.batch_size}. Use remainder='pad' or 'keep', or a smaller batch size."
            )
        option = self.record_mask_option
        if option:
            require_no_mask_leaf(self.plan.episodes)
            if "record" in self.plan.masks:
                raise ValueError(f"{option} needs mask['record']. Rename that key with `select`.")

    def require_memory_for(self, rows: int) -> None:
        nbytes = self.plan.record_bytes * min(rows, self.order.length)
        require_memory(nbytes, "One batch", "Use a smaller batch size, or fewer keys or offsets.")

    def size_of(self, number: int) -> int:
        is_short = number >= self.whole_batches and self.remainder == "keep"
        return self.leftover if is_short else self.batch_size

    def choose(self, numbers: range, rows: np.ndarray, repetition: int = 0) -> Chosen:
        """These rising `rows` of whole batches, or of the last one alone.

        Each `repetition` of a finite order goes on with the epochs after those of the last.
        """
        size, end = self.batch_size, self.order.length
        order = self._endless_order if repetition else self.order
        skipped = repetition * end

        def records(first: int, last: int) -> np.ndarray:
            return order.between(skipped + first * size, skipped + min((last + 1) * size, end))

        if numbers.step == 1:
            indices = records(numbers.start, numbers[-1])
        else:
            indices = np.stack([records(number, number) for number in numbers])
        indices = indices.reshape(len(numbers), -1)

        is_filling = None
        if rows[-1] >= indices.shape[1]:  # The filling rows repeat the last record.
            is_filling = rows >= indices.shape[1]
            rows = np.minimum(rows, indices.shape[1] - 1)
        if len(rows) != indices.shape[1] or is_filling is not None:
            indices = indices[:, rows]

        if not self.plan.goals:
            return Chosen(indices, [], is_filling)
        firsts = skipped + np.arange(numbers.start, numbers.stop, numbers.step) * size
        positions = firsts[:, None] + rows
        return Chosen(indices, self.plan.draw(order.options.seed, positions), is_filling)

    def choose_one(self, number: int, repetition: int) -> Chosen:
        """All rows of one batch, with no axis for the batches."""
        size = self.batch_size
        if repetition or number >= self.whole_batches:
            rows = np.arange(self.size_of(number))
            chosen = self.choose(range(number, number + 1), rows, repetition)
            return chosen._replace(indices=chosen.indices[0])
        first, stop, bits = number * size, (number + 1) * size, []
        if self.plan.goals:
            bits = self.plan.draw(self.order.options.seed, np.arange(first, stop))
        return Chosen(self.order.between(first, stop), bits, None)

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
        chosen = Chosen(np.empty(0, np.int64), self.plan.draw(0, np.empty(0, np.int64)), None)
        empty = self.plan.gather(chosen.indices, chosen.bits, np.empty)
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
    def _endless_order(self) -> Order:
        return self.order.endless()


def blank_like(like: Any, shape: tuple[int, ...]) -> Any:
    """A tree of zeros, with `shape` for each leaf's first axis. JAX would reorder its keys."""
    if isinstance(like, dict):
        return {key: blank_like(branch, shape) for key, branch in like.items()}
    shape = (*shape, *like.shape[1:])
    return np.full(shape, "", TEXT) if like.dtype == TEXT else np.zeros(shape, like.dtype)
