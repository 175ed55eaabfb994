"""How far ahead each goal lies. A seed keeps its draws, so none of this changes.

It is all 32-bit integer arithmetic, so NumPy and `jit` give the same on every machine. `xp` is
`numpy` or `jax.numpy`.
"""

import functools
import hashlib
from typing import Any

import numpy as np

_QUANTILE_BITS = 16
MAX_OFFSET = 2**30  # Keeps t + offset within int32.
_FIRST, _SECOND, _WORD = 0x21F0AAAD, 0x735A2D97, 0xFFFFFFFF


def goal_key(name: str, seed: Any) -> Any:
    """Of shape `(1,)`, from the two uint32 of a seed. A goal's draws depend on no other goal."""
    named = np.frombuffer(hashlib.sha256(name.encode()).digest()[:4], "<u4")
    return _scramble(_scramble(named ^ seed[0]) ^ seed[1])


@functools.lru_cache(maxsize=256)
def host_key(name: str, seed: int) -> np.ndarray:
    return goal_key(name, seed_words(seed))


def seed_words(seed: int) -> np.ndarray:
    return np.array([seed % 2**32, seed >> 32], np.uint32)


def random_bits(key: Any, numbers: Any) -> Any:
    """A uint32 for each number, which is a record's or a position in the stream."""
    bits = _scramble(numbers.astype(np.uint32) ^ key)
    bits += key
    if numbers.dtype.itemsize > 4:
        bits += (numbers >> 32).astype(np.uint32)
    return _scramble(bits)


def quantiles_of(discount: float | None) -> np.ndarray | None:
    """Equally likely distances. A logarithm for each draw would round differently on a device."""
    if discount is None:
        return None
    chances = (np.arange(2**_QUANTILE_BITS) + 0.5) / 2**_QUANTILE_BITS
    return np.minimum(1 + np.log(chances) // np.log(discount), MAX_OFFSET).astype(np.int32)


def distances(xp: Any, bits: Any, room: Any, max_steps: int | None, quantiles: Any) -> Any:
    """Steps ahead as int32, where `room` steps follow t. Uniform without `quantiles`."""
    room = xp.minimum(room, min(max_steps or MAX_OFFSET, MAX_OFFSET)).astype(np.int32)
    if quantiles is not None:
        return xp.minimum(quantiles[bits >> 32 - _QUANTILE_BITS], room)
    return xp.minimum((bits % xp.maximum(room, 1).view(np.uint32)).view(np.int32) + 1, room)


def one_distance(key: int, number: int, room: int, max_steps: int | None, quantiles: Any) -> int:
    """`distances` of `random_bits` for one number, in Python's integers."""
    bits = _scramble_one(_scramble_one(number & _WORD ^ key) + key + (number >> 32) & _WORD)
    room = min(room, max_steps or MAX_OFFSET, MAX_OFFSET)
    if quantiles is not None:
        return min(quantiles.item(bits >> 32 - _QUANTILE_BITS), room)
    return bits % room + 1 if room else 0


def _scramble(bits: Any) -> Any:
    bits = bits ^ bits >> 16
    bits *= _FIRST
    bits ^= bits >> 15
    bits *= _SECOND
    bits ^= bits >> 15
    return bits


def _scramble_one(bits: int) -> int:
    bits = (bits ^ bits >> 16) * _FIRST & _WORD
    bits = (bits ^ bits >> 15) * _SECOND & _WORD
    return bits ^ bits >> 15
