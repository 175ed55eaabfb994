"""The warning for video of which a stream will decode many frames for each that it delivers."""

import math

import numpy as np

from jaxtraj._base.errors import warn
from jaxtraj._base.memory import format_bytes
from jaxtraj._batches.look_ahead import PERIOD, budget_of
from jaxtraj._batches.stream import Stream
from jaxtraj._containers.codings import codings_of
from jaxtraj._sampling.coming import large_rows

# So many decoded frames for each delivered one get the warning, and so few are what it proposes.
_MANY, _FEW = 8, 3
# Of the memory, for a pool that it proposes.
_POOL_SHARE = 0.9


def warn_of_decoding(stream: Stream) -> None:
    """The figures are estimates, from the key frames of a few episodes of the largest video."""
    columns, options, plan = stream.shared_columns, stream.order.options, stream.plan
    videos = [column for column, size in zip(columns.columns, columns.frame_bytes) if size]
    if not (videos and options.shuffle):
        return
    video = max(videos, key=lambda column: column.nbytes)
    budget, hosts = budget_of(columns).limit(), stream.batch_size / len(stream.local_rows)
    read = {plan.columns[read.column] for read in plan.addressing.reads}
    cameras = [column for column in read if column.is_large and column.is_streamed] or videos
    step_bytes = sum(column.row_bytes for column in cameras)
    lengths = plan.episodes.lengths
    length = float(np.average(lengths, weights=lengths))  # Long episodes are open for longer.
    interval = length  # At worst. Headers are read only if that would be too much.
    steps = int(lengths.sum())
    # The share of the steps that are records, and the frames of a camera that each one has.
    density, window = len(plan) / steps, max(1, large_rows(plan) / len(cameras))

    def decodes(memory: float, pool: int | None, run: int | None) -> float:
        stretch = min(run or length, length)
        open_steps = min(steps, pool * stretch) if pool else steps
        # Each host has its own slots, if they divide evenly. Otherwise all decode each episode.
        readers = 1 if pool and not pool % stream.batch_size else hosts
        fitting = memory * hosts / (open_steps * step_bytes * min(1, window * density))
        used = min(stretch, interval)
        share = 1 if fitting >= 1 else min(1, PERIOD * fitting / max(1, window * density))
        records = used * density * share / readers
        records = max(1, records + (min(1.5, records / 2) if share < 1 else 0))
        # Decoding goes from the key frame to the last frame that is kept.
        return max(1, ((interval - used) / 2 + used * records / (records + 1)) / records / window)

    if decodes(budget, options.pool, options.run) < _MANY:
        return
    try:
        interval = min(length, max((c.key_frame_interval for c in codings_of(video)), default=1))
    except OSError:  # A batch says why.
        return
    now = decodes(budget, options.pool, options.run)
    if now < _MANY:
        return
    remedies = []
    enough = (2**power * 10**unit for unit in (6, 9, 12) for power in range(10))
    if memory := next((n for n in enough if decodes(n, options.pool, options.run) <= _FEW), None):
        call = f"load(..., max_memory={format_bytes(memory).replace('.0 ', '')!r})"
        remedies.append((call, decodes(memory, options.pool, options.run)))
    fitting_steps = _POOL_SHARE * budget * hosts / step_bytes
    size = stream.batch_size
    if pool := int(fitting_steps / length) // size * size:
        remedies.append((f"batches(..., pool={pool})", decodes(budget, pool, None)))
    run = 2 ** int(math.log2(max(1, min(fitting_steps / size, interval / 3))))
    if run > 1:
        pool = int(fitting_steps / run) // size * size
        remedies.append((f"batches(..., pool={pool}, run={run})", decodes(budget, pool, run)))
    remedies.append(("a copy from `jaxtraj convert DATASET NEW --jpeg 95`", 1))
    warn(
        f"{video.key!r} has a key frame every {interval:.0f} frames, so with "
        f"{format_bytes(budget)} of `max_memory` these batches decode about {now:.0f} frames for "
        "each that they deliver. It would be "
        + ", ".join(f"{figure:.2g} with {remedy}" for remedy, figure in remedies if figure < now)
        + ". Smaller frames, by `resize`, count as more memory. A pool is a weaker shuffle."
    )
