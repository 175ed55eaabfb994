"""What one slot of a pool has open: an episode, or with `run` a stretch of one."""

import numpy as np

from jaxtraj._base.segments import Segments, expand
from jaxtraj._sampling.plan import Records


def stretches_of(records: Records, run: int | None) -> Segments:
    """How many records each stretch has, in the records' own order. Some may have none.

    An episode is cut at steps 0, `run`, 2 * `run`, ..., whatever chunks it is stored in.
    """
    episodes = records.episodes
    if run is None:
        return episodes
    if records.steps is not None:
        begins = np.diff(records.steps // run, prepend=-1) != 0
        begins[episodes.starts[episodes.counts > 0]] = True
        return Segments(np.diff(np.flatnonzero(begins), append=episodes.total))

    # Evenly spaced records need no array with an entry for each.
    used, stride = np.flatnonzero(episodes.counts), records.stride
    origins, starts = records.origins[used], episodes.starts[used]
    run = max(run, stride)  # A shorter one also holds one record.
    first = (starts - origins) * stride // run
    counts = (episodes.ends[used] - 1 - origins) * stride // run + 1 - first
    cuts = np.repeat(origins, counts) + -(-expand(first, counts) * run // stride)
    return Segments(np.diff(np.maximum(cuts, np.repeat(starts, counts)), append=episodes.total))
