"""What batch n holds. Nothing here knows of threads or of the iterator's position."""

import dataclasses
from typing import Any, Literal

import jax
import numpy as np

from jaxtraj._arrays.chunk_cache import NO_CACHE, ChunkCache
from jaxtraj._base.arguments import Transform
from jaxtraj._base.errors import FormatError
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.paths import Tree
from jaxtraj._batches.damage import MaskedRecord, Place, gather_around_damage, with_advice
from jaxtraj._batches.pool import PoolPlan, plan_pool
from jaxtraj._batches.transforms import require_rows, transform_batch, transform_records
from jaxtraj._devices.placement import Placement, is_simulated
from jaxtraj._normalize.precomputed import NormalisedBlocks
from jaxtraj._sampling.batching import Batching, Chosen
from jaxtraj._sampling.coming import SharedColumns
from jaxtraj._sampling.plan import Allocate

OnError = Literal["raise", "mask"]


@dataclasses.dataclass(frozen=True, eq=False)
class Stream(Batching):
    """Every batch as a pure function of its number.

    Any thread, worker process or host can therefore make any batch, and a checkpoint is a number.
    The fields are the arguments of `batches`, and the `values_digest` of the source's episodes.

    Attributes:
        block_transform: Takes the place of a `transform` that is a `Normalizer`.
    """

    on_error: OnError
    record_transform: Transform | None
    transform: Transform | None
    block_transform: NormalisedBlocks | None
    placement: Placement | None
    values_digest: str

    @property
    def record_mask_option(self) -> str | None:
        masking = "on_error='mask'" if self.on_error == "mask" else None
        return super().record_mask_option or masking

    @property
    def batch_axis(self) -> int:
        return int(self.placement is not None and self.placement.for_pmap)

    @property
    def spans_hosts(self) -> bool:
        return self.placement is not None and self.placement.spans_hosts

    @property
    def transforms_each_batch(self) -> bool:
        return self.transform is not None or self.record_transform is not None

    @property
    def is_transformed(self) -> bool:
        return self.transforms_each_batch or self.block_transform is not None

    @cached_property
    def may_be_slow(self) -> bool:
        """Whether making a batch is more than a gather from memory."""
        return self.is_transformed or self.plan.is_streamed

    @cached_property
    def local_rows(self) -> np.ndarray:
        """The rows of a whole batch that this process reads."""
        return self._rows_held(self.batch_size)

    @cached_property
    def pool_plan(self) -> PoolPlan | None:
        """Set if whole episodes are fetched ahead of the batches. Raises if they cannot fit."""
        return plan_pool(self, self.local_rows)

    @cached_property
    def shared_columns(self) -> SharedColumns:
        """Those whose decoded rows are worth keeping for coming batches."""
        options = self.order.options
        is_dense = options.pool is not None or not options.shuffle
        return SharedColumns(self.plan, self.pool_plan is not None, is_dense)

    def __getstate__(self) -> dict[str, Any]:
        """A worker's plan has other columns."""
        return {name: value for name, value in vars(self).items() if name != "shared_columns"}

    @cached_property
    def can_stack(self) -> bool:
        """Whether several batches may go to the devices as one stack, to be cut up there.

        The cut is a program, which a reading thread launches at no fixed moment. The processes of
        a job must launch their programs in one order, and on simulated devices the cuts would
        crowd out the training step.
        """
        placement = self.placement
        return placement is not None and jax.process_count() == 1 and not is_simulated(placement)

    def rows_of(self, number: int) -> np.ndarray:
        """The rows of this batch that this process reads."""
        size = self.size_of(number)
        return self.local_rows if size == self.batch_size else self._rows_held(size)

    def gather(
        self, chosen: Chosen, allocate: Allocate, cache: ChunkCache = NO_CACHE
    ) -> tuple[Tree, dict[int, list[MaskedRecord]]]:
        """Several batches before `transform`, in one gather for each leaf.

        Sound data pays nothing for `on_error="mask"`: damage is looked for only after an error.

        Returns:
            One tree, with leaves of shape `(batches, rows, ...)`; and what was masked, by the
            place of the batch among them.
        """
        plan = self.plan if self.block_transform is None else self.block_transform.plan
        stack: Tree | None = None
        damage: dict[Place, MaskedRecord] = {}
        try:
            stack = plan.gather(chosen.indices, chosen.bits, allocate, cache)
        except FormatError as error:
            if self.on_error == "raise":
                raise with_advice(error) from error.__cause__
        if stack is None:  # Outside the handler, whose error keeps the failed batch alive.
            stack, damage = gather_around_damage(self.plan, chosen, cache)

        self.add_record_mask(stack, chosen)
        by_batch: dict[int, list[MaskedRecord]] = {}
        for (batch, row), found in damage.items():
            stack["mask"]["record"][batch, row] = False
            by_batch.setdefault(batch, []).append(found)
        if self.block_transform is not None:
            with cache.timings.span("transform"):
                stack = self.block_transform(stack)
        return stack, by_batch

    def transformed(self, batch: Any, number: int, rows: np.ndarray) -> Any:
        """The user's transforms of batch `number`, of which this process holds `rows`."""
        seed = self.order.options.seed
        if self.record_transform is not None:
            positions = [number * self.batch_size + row for row in rows.tolist()]
            batch = transform_records(self.record_transform, batch, seed, positions)
        if self.transform is not None:
            batch = transform_batch(self.transform, batch, seed, number, int(rows[0]))
            if self.spans_hosts:
                require_rows(batch, len(rows))
        return batch

    def _rows_held(self, size: int) -> np.ndarray:
        if self.placement is None or not self.placement.spans_hosts:
            return np.arange(size)
        return self.placement.local_rows(size)
