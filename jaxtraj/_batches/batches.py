"""The `batches` function."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, get_args

import jax
import numpy as np

from jaxtraj._base.arguments import one_of, require_transform, whole_number
from jaxtraj._base.paths import Tree
from jaxtraj._batches.advice import warn_of_decoding
from jaxtraj._batches.stream import OnError, Stream
from jaxtraj._devices.agreement import data_facts, require_agreement, values_digest
from jaxtraj._devices.narrowing import device_dtype, narrow_all, records_at_risk
from jaxtraj._devices.placement import DeviceArgument, Placement
from jaxtraj._devices.transfer import flatten_with_names
from jaxtraj._episodes.episodes import leaves_of
from jaxtraj._normalize.normalizer import Normalizer, normalised_blocks
from jaxtraj._sampling.batching import Chosen, Remainder, make_order
from jaxtraj._sampling.orders import OrderOptions
from jaxtraj._sampling.shares import Weights
from jaxtraj._sampling.sources import Source, plan_of

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    from jaxtraj._batches.dataset import BatchDataset

    _Batch = TypeVar("_Batch", default=Tree)


def batches(
    source: Source,
    batch_size: int,
    *,
    seed: int = 0,
    shuffle: bool = True,
    num_epochs: int | None = None,
    balance: str | None = None,
    weights: Weights | None = None,
    step_weights: str | None = None,
    remainder: Remainder = "keep",
    start: int = 0,
    transform: "Callable[[Tree, np.random.Generator], _Batch] | None" = None,
    record_transform: Callable[[Tree, np.random.Generator], Any] | None = None,
    device: DeviceArgument | None = None,
    num_threads: int | None = None,
    on_error: OnError = "raise",
    pool: int | None = None,
    run: int | None = None,
) -> "BatchDataset[_Batch]":
    """A Grain dataset of batches with leaves of shape `(batch_size, ...)`, read ahead in threads.

    Batch n is `source.take(sampler.indices(n * batch_size, (n + 1) * batch_size))`, whatever the
    number of threads, devices or hosts; only its goals are drawn anew, from the seed and each
    position. It has a `len` if it is finite, and its iterator has `get_state`, `set_state` and
    `timings`.

    Args:
        source: A `StepSource`, `WindowSource` or `EpisodeSource`.
        batch_size: The number of records in a batch, over all hosts together.
        seed: Picks the order, the goals and the `rng` of the transforms.
        shuffle: False gives the records in order.
        num_epochs: `None` goes on for ever. Batches run across epochs.
        balance: A meta key, or else a bool or integer leaf, whose values get equal shares.
        weights: The relative share for each value of `balance`, or a schedule of them,
            `[(first position, shares), ...]`, where a position counts records.
        step_weights: A leaf of numbers, in proportion to which a group's records are drawn.
        remainder: For a short last batch: `"keep"`, `"drop"` or `"pad"`. With `"pad"`, every
            batch has `mask["record"]`, and the filling rows are False in every mask.
        start: The number of the first batch.
        transform: `transform(batch, rng)` runs on each NumPy batch in the reading threads. `rng`
            is fixed by the seed, the batch's number and the first row that this process holds.
        record_transform: `record_transform(record, rng)` runs on each record before that, for
            code that takes one sample at a time, and the results are stacked. `rng` is fixed by
            the seed and the record's position.
        device: As for `device_put`. Each process then reads only its own devices' rows, and
            all processes must make this call. Without it, batches are NumPy arrays.
        num_threads: By default, the cores that the process may use. 0 reads in the caller's
            thread, with nothing ahead.
        on_error: For a record that does not decode: `"raise"`, or `"mask"` to go on in the same
            order. Every batch then has `mask["record"]`, such a record is zeros and False in every
            mask, and its episode gets one warning. An `OSError` is raised in either case.
        pool: Keeps only about this many episodes open at a time, for data that is costly to reach.
        run: With `pool`, opens stretches of at most this many steps rather than whole episodes.

    Examples:
        >>> source = jaxtraj.WindowSource(episodes, {"obs": range(-1, 1), "action": range(16)})
        >>> batch = next(iter(jaxtraj.batches(source, 256, seed=0, device="all")))
        >>> batch["obs"].shape, batch["mask"]["action"].shape
        ((256, 2, 42), (256, 16))
    """
    # Importing Grain takes seconds and brings in Orbax, so it waits until it is needed.
    from jaxtraj._batches.dataset import BatchDataset

    plan = plan_of(source, "`batches`")
    require_transform(transform)
    require_transform(record_transform, "record_transform", "record")
    start = whole_number("start", start, least=0)
    if num_threads is not None:
        num_threads = whole_number("num_threads", num_threads, least=0)
    options = OrderOptions.checked(
        seed, shuffle, num_epochs, balance, weights, pool, run, step_weights
    )
    order = make_order(plan, options)
    block_transform = None
    if isinstance(transform, Normalizer) and record_transform is None:
        block_transform = normalised_blocks(transform, plan)
    stream = Stream(
        plan,
        order,
        batch_size,
        remainder,
        one_of("on_error", on_error, get_args(OnError)),
        record_transform,
        None if block_transform else transform,
        block_transform,
        None if device is None else Placement.of(device),
        values_digest(source.episodes),
    )
    # First, so that a host whose data fails a check does not leave the others waiting.
    if stream.placement is not None and stream.placement.spans_hosts:
        facts = {
            "batch_size": stream.batch_size,
            "remainder": remainder,
            "start": start,
            "on_error": on_error,
            "sampler": order,
        }
        require_agreement(stream.placement, data_facts(plan) | facts)
    _check(stream, start)
    warn_of_decoding(stream)
    return BatchDataset(stream, start, num_threads)


def _check(stream: Stream, start: int) -> None:
    """Refuses now what would otherwise fail at some batch, perhaps the last."""
    placement = stream.placement
    stream.require_batches()
    if start > stream.length:
        raise ValueError(f"`start` is {start}, but there are only {stream.length} batches.")
    if placement is not None:
        placement.require_divisible(stream.batch_size, "Each batch")
        if stream.remainder == "keep":
            remedy = "Use remainder='pad' or 'drop'."
            placement.require_divisible(stream.leftover, "The last batch", remedy)
        if not stream.is_transformed:
            for path, leaf in leaves_of(stream.plan.episodes).items():
                device_dtype(path, leaf.column.dtype)
    stream.require_memory_for(len(stream.local_rows))
    _ = stream.pool_plan
    if stream.spans_hosts:
        _require_fit_for_devices(stream)


def _require_fit_for_devices(stream: Stream) -> None:
    """Raises on every host what one might raise alone at some batch, while the others wait for it.

    A transform may drop or rescale a leaf. So each record that is at risk goes through it, in a
    batch of its own. Ordinary data has no such record.
    """
    rows = np.arange(len(stream.local_rows))
    for record in records_at_risk(stream.plan):
        bits = stream.plan.draw(stream.order.options.seed, rows)
        chosen = Chosen(np.full((1, len(rows)), record), bits, None)
        stack, _ = stream.gather(chosen, np.empty)
        batch = stream.transformed(jax.tree.map(lambda leaf: leaf[0], stack), 0, rows)
        names, leaves, _ = flatten_with_names(batch)
        narrow_all(names, leaves)
