"""Seeded permutations of any size, evaluated at any positions in O(1) memory.

Every constant and step here is part of the promise that a seed keeps its order.

A number under `size` is split into a high digit and a power-of-two low digit. Each round adds
a hash of one digit to the other, which is reversible whatever the hash. The digits span a
little more than `size`; a result past the end goes round again until it lands inside.
"""

from typing import Any, NamedTuple

import numpy as np

MAX_SIZE = 2**44
_MAX_HIGH_BITS = 12  # Leaves 20 hash bits to pick the high digit evenly, within uint32.
_ROUNDS = np.array(
    [
        [0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F],
        [0x7FEB352D, 0x846CA68B, 0x21F0AAAD, 0x735A2D97],
        [0xED5AD4BB, 0xAC4C1B51, 0x31848BAB, 0x2C1B3C6D],
    ],
    np.uint32,
)


def mix(key: Any, value: Any) -> np.ndarray:
    """A well-spread uint64 for each pair; chain it to derive keys from a seed."""
    golden = np.uint64(0x9E3779B97F4A7C15)
    bits = np.atleast_1d(value).astype(np.uint64) * golden + np.asarray(key, np.uint64)
    bits += golden
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


def stream_key(seed: int, purpose: str) -> np.ndarray:
    """Keeps the uses of one seed independent of each other."""
    return mix(mix(0, np.uint64(seed)), np.uint64(int.from_bytes(purpose.encode()[:8], "little")))


class Domain(NamedTuple):
    """The digits of each size. Arrays hold one entry for all positions, or one for each."""

    size: np.ndarray
    low_bits: np.ndarray
    high_count: np.ndarray

    @classmethod
    def of(cls, sizes: Any) -> "Domain":
        size = np.atleast_1d(np.asarray(sizes, np.int64))
        if size.max() > MAX_SIZE:
            raise ValueError(f"Cannot shuffle {size.max()} records; the limit is 2**44.")
        bits = np.frexp(size - 1)[1].astype(np.int64)
        low_bits = np.maximum(bits // 2, bits - _MAX_HIGH_BITS)
        high_count = ((size - 1) >> low_bits) + 1
        return cls(size, low_bits.astype(np.uint32), high_count.astype(np.uint32))

    def at(self, where: np.ndarray | slice) -> "Domain":
        return Domain(*(_at(field, where) for field in self))


def permute(positions: np.ndarray, domain: Domain, keys: np.ndarray) -> np.ndarray:
    """The value at each position of the permutation that its key picks."""
    values = _scramble(positions, domain, keys)
    outside = np.flatnonzero(values >= domain.size)
    while len(outside):
        part = domain.at(outside)
        values[outside] = again = _scramble(values[outside], part, _at(keys, outside))
        outside = outside[again >= part.size]
    return values


def permutation(size: int, key: np.ndarray) -> np.ndarray:
    return permute(np.arange(size), Domain.of(size), key)


def _at(array: np.ndarray, where: np.ndarray | slice) -> np.ndarray:
    return array if len(array) == 1 else array[where]


def _scramble(values: np.ndarray, domain: Domain, keys: np.ndarray) -> np.ndarray:
    low_bits = domain.low_bits.astype(np.int64)
    low_mask = ((1 << low_bits) - 1).astype(np.uint32)
    high = (values >> low_bits).astype(np.uint32)
    low = values.astype(np.uint32) & low_mask
    low_key, high_key = keys.astype(np.uint32), (keys >> np.uint64(32)).astype(np.uint32)
    top_bits = np.uint32(32) - domain.low_bits
    for a, b, c, d in _ROUNDS:
        step = _hash(low, high_key, a, b)
        step >>= np.uint32(_MAX_HIGH_BITS)
        step *= domain.high_count
        step >>= np.uint32(32 - _MAX_HIGH_BITS)
        high += step
        # The subtraction wraps to a huge number unless the sum has passed the count.
        np.minimum(high, high - domain.high_count, out=high)
        step = _hash(high, low_key, c, d)
        step >>= top_bits
        low += step
        low &= low_mask
    return (high.astype(np.int64) << low_bits) | low


def _hash(digit: np.ndarray, key: np.ndarray, first: np.uint32, second: np.uint32) -> np.ndarray:
    bits = digit + key
    bits *= first
    bits ^= bits >> np.uint32(15)
    bits *= second
    return bits
