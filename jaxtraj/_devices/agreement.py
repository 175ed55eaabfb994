"""Checking that all hosts are about to serve the same stream."""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxtraj._base.errors import JaxtrajError, listing
from jaxtraj._columns.column import TEXT
from jaxtraj._devices.placement import Placement
from jaxtraj._episodes.episodes import leaves_of
from jaxtraj._sampling.source import Source

_SAMPLED_EPISODES = 256


class HostMismatchError(JaxtrajError, ValueError):
    """The processes of one job do not have the same data or sampling options."""


def data_facts(source: Source) -> dict[str, Any]:
    """The source's fingerprint, and a few of its values, which the fingerprint leaves out."""
    episodes = source.episodes
    sample = episodes[:: -(-len(episodes) // _SAMPLED_EPISODES)]
    values = hashlib.sha256()
    for _, leaf in sorted(leaves_of(sample).items()):
        if not leaf.column.is_large and leaf.column.dtype != TEXT:
            middles = leaf.starts + sample.lengths // 2 * leaf.stride
            values.update(leaf.column.take(middles).tobytes())
    return {"episodes, keys or windows": repr(source), "stored values": values.hexdigest()}


def require_agreement(placement: Placement, facts: Mapping[str, Any]) -> None:
    """Raises on every host unless all give the same facts. Each of them must call this."""
    hashes = [hashlib.sha256(repr(value).encode()).digest()[:8] for value in facts.values()]
    own = np.frombuffer(b"".join(hashes), np.uint32).reshape(1, len(facts), 2)
    devices: list[Any] = sorted(placement.sharding.device_set, key=lambda device: device.id)
    mesh = Mesh(np.array(devices), ("device",))
    shape, split = (len(devices), *own.shape[1:]), NamedSharding(mesh, PartitionSpec("device"))
    with jax.set_mesh(mesh), jax.transfer_guard("allow"):
        spread = jax.make_array_from_callback(shape, split, lambda _: own)
        gather = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))
        differs = (np.asarray(gather(spread).addressable_data(0)) != own).any(axis=2)
    if differs.any():
        others = sorted({d.process_index for d, row in zip(devices, differs) if row.any()})
        lines = [f"\n  {k}: here {v}" for (k, v), odd in zip(facts.items(), differs.T) if odd.any()]
        raise HostMismatchError(
            f"Process {jax.process_index()} and process(es) {listing(others)} differ in:"
            f"{''.join(lines)}\nGive every host the whole dataset and the same arguments. Each "
            "reads its own rows of every batch by itself."
        )
