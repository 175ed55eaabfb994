"""Finding, before the first batch, a value that could not go on a device."""

import jax
import numpy as np

from jaxtraj._batches.stream import Stream
from jaxtraj._devices.narrowing import narrow_all, records_at_risk
from jaxtraj._devices.transfer import flatten_with_names
from jaxtraj._sampling.batching import Chosen


def require_fit_for_devices(stream: Stream) -> None:
    """Raises on every host what one might raise alone at some batch, while the others wait for it.

    A transform may drop or rescale a leaf. So each record that is at risk goes through it, in a
    batch of its own. Ordinary data has no such record.
    """
    rows = np.arange(len(stream.local_rows))
    for record in records_at_risk(stream.source):
        bits = stream.source._draw(stream.sampler._seed, rows)
        chosen = Chosen(np.full((1, len(rows)), record), bits, None)
        stack, _ = stream._take(chosen, np.empty)
        stream.add_record_mask(stack, chosen)
        if stream.block_transform is not None:
            stack = stream.block_transform(stack)
        batch = stream.transformed(jax.tree.map(lambda leaf: leaf[0], stack), 0, rows)
        names, leaves, _ = flatten_with_names(batch)
        narrow_all(names, leaves)
