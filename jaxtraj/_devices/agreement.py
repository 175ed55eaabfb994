"""Telling whether another host, or an earlier run, has the same data and options."""

import hashlib
import json
import weakref
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxtraj._arrays.array import TEXT, Array
from jaxtraj._base.errors import FormatError, JaxtrajError, listing
from jaxtraj._devices.jax_versions import use_mesh
from jaxtraj._devices.placement import Placement
from jaxtraj._episodes.episodes import Episodes, leaves_of
from jaxtraj._sampling.plan import SourcePlan

# Saved states carry `values_digest`, so neither these numbers nor its recipe may ever change.
# `Array.is_low_dim` is part of the recipe.
_SAMPLED_STEPS = 256
_GOLDEN_RATIO = 40503  # Its fraction, in 16 bits.

_digests: "weakref.WeakKeyDictionary[Episodes, str]" = weakref.WeakKeyDictionary()


class HostMismatchError(JaxtrajError, ValueError):
    """The processes of one job do not have the same data or sampling options."""


def values_digest(episodes: Episodes) -> str:
    """32 hex digits for a sample of the small leaves' values, the same on every machine.

    A source's fingerprint has names, lengths and shapes, which two datasets can share: the
    episodes of two tasks may all be `episode_0`, `episode_1`, ... and of one length. Values tell
    them apart. The sample has a fixed size, so it costs one batch without its frames, whatever
    the dataset's size or cache mode. Frames are left out even where they are small, because two
    builds of a codec may decode them differently.
    """
    if episodes not in _digests:
        numbers, steps = _sampled_steps(episodes.lengths)
        values = hashlib.sha256()
        for _, leaf in sorted(leaves_of(episodes).items()):
            column = leaf.column
            if column.is_low_dim:
                values.update(_portable_bytes(column, leaf.starts[numbers] + steps * leaf.stride))
        _digests[episodes] = values.hexdigest()[:32]
    return _digests[episodes]


def _sampled_steps(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Episodes spread evenly from the first to the last, and a step of each.

    The steps are spread too, since recordings of different tasks often begin and end alike.
    """
    sample = np.arange(_SAMPLED_STEPS, dtype=np.int64)
    numbers = sample * (len(lengths) - 1) // (_SAMPLED_STEPS - 1)
    return numbers, (sample + 1) * _GOLDEN_RATIO % 2**16 * lengths[numbers] // 2**16


def _portable_bytes(column: Array, rows: np.ndarray) -> bytes:
    """The rows' values in one byte order, and with one bit pattern for NaN."""
    try:
        values = column.take(rows)
    except FormatError:  # Damage is for the batch that holds it to report, or to mask.
        return b"unreadable"
    if values.dtype == TEXT:
        return json.dumps(values.tolist(), default=str).encode()
    if values.dtype.kind in "biu":
        return values.astype("<i8").tobytes()
    with np.errstate(all="ignore"):
        values = values.astype(complex).view(float) if values.dtype.kind == "c" else values
        values = values.astype(float)
    return np.where(np.isnan(values), np.nan, values).astype("<f8").tobytes()


def data_facts(plan: SourcePlan) -> dict[str, Any]:
    """What hosts compare of their sources, by the words that the error has for it."""
    return {
        "episodes, keys or windows": repr(plan),
        "stored values": values_digest(plan.episodes),
    }


def require_agreement(placement: Placement, facts: Mapping[str, Any]) -> None:
    """Raises on every host unless all give the same facts.

    It is a collective. Every host must call it, and from the thread that launches its training
    steps: hosts that launch their programs in different orders wait for each other for ever.
    """
    hashes = [hashlib.sha256(repr(value).encode()).digest()[:8] for value in facts.values()]
    own = np.frombuffer(b"".join(hashes), np.uint32).reshape(1, len(facts), 2)
    devices: list[Any] = sorted(placement.sharding.device_set, key=lambda device: device.id)
    mesh = Mesh(np.array(devices), ("device",))
    shape, split = (len(devices), *own.shape[1:]), NamedSharding(mesh, PartitionSpec("device"))
    with use_mesh(mesh), jax.transfer_guard("allow"):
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
