"""How many episodes this process has open at once, and whether they fit."""

import dataclasses
import math

import numpy as np

from jaxtraj._sampling.batching import Batching
from jaxtraj._sampling.footprint import Footprint
from jaxtraj._sampling.pool_order import PoolOrder


@dataclasses.dataclass(frozen=True)
class PoolPlan:
    """It has no column, so that it travels to a worker as three numbers.

    Attributes:
        budget: The most bytes to hold.
        open_episodes: About how many the rows of this process draw from at a time.
        episode_bytes: What to expect of one whose size is not known yet.
    """

    budget: int
    open_episodes: int
    episode_bytes: int


def plan_pool(batching: Batching, rows: np.ndarray) -> PoolPlan | None:
    """For the process that reads these rows of each batch; `None` if nothing is fetched ahead.

    Local files are, only with `pool`: that says that they are costly to reach.
    """
    order, pool, size = batching.order, batching.order.options.pool, batching.batch_size
    footprint = Footprint(batching.plan, order.grouping if isinstance(order, PoolOrder) else None)
    if not footprint.columns or not (pool or footprint.is_remote) or not footprint.sizes.largest:
        return None
    shared = order.substreams - pool if isinstance(order, PoolOrder) and pool else 0
    is_split = len(rows) < size

    def open_episodes(slots: int) -> int:
        # A slot comes to the rows that are as far into a stretch of this length as it is.
        stretch = math.gcd(slots, size)
        own = math.ceil((slots + shared) * len(np.unique(rows % stretch)) / stretch)
        episodes = len(batching.plan.episodes)
        # Rows beyond one for each slot may run into further episodes.
        further = math.ceil(max(0, len(rows) - own) * episodes / len(batching.plan))
        return min(own + further, episodes)

    most = footprint.sizes.most_within(footprint.budget)
    if pool and pool % size and is_split and footprint.is_remote:
        raise ValueError(
            f"With pool={pool} and batches of {size}, an episode's steps would go to several "
            f"hosts, which would each fetch it. Use a multiple of the batch size, such as "
            f"pool={max(1, pool // size) * size}."
        )
    if (count := open_episodes(pool or 1)) > most:
        multiples = range(size, pool or 0, size)
        smaller = () if is_split else (1 << n for n in range(min(size, pool or 0).bit_length()))
        fitting = [slots for slots in (*smaller, *multiples) if open_episodes(slots) <= most]
        raise footprint.too_large(pool, count, max(fitting, default=0))
    return PoolPlan(footprint.budget, count, math.ceil(footprint.sizes.mean))
