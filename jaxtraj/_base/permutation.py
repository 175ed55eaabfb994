"""Seeded permutations of any size, evaluated at any positions in O(1) memory.

Every constant and step here is part of the promise that a seed keeps its order.

The numbers under `size` fill a grid, line by line; the width is a power of two, and the last
line may be short. A round rotates each column by a hash of its number, then each full line by
a hash of its own. Rotations are reversible whatever the hash, and stay inside the grid.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

MAX_SIZE = 2**43
_LINE_BITS = 12  # Leaves 20 bits of a uint32 hash to rotate a column evenly.
_MULTIPLIERS = np.array(
    [
        [0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F],
        [0x7FEB352D, 0x846CA68B, 0x21F0AAAD, 0x735A2D97],
        [0xED5AD4BB, 0xAC4C1B51, 0x31848BAB, 0x2C1B3C6D],
        [0x297A2D39, 0xCC9E2D51, 0x1B873593, 0x165667B1],
    ],
    np.uint32,
)
# A small grid has few rotations to choose from, so it needs more rounds to mix evenly.
_SMALL_SIZE, _SMALL_PASSES = 256, 4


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


class Grid(NamedTuple):
    """The layout of each size, as uint32: one entry for all positions, or one for each."""

    width_bits: np.ndarray
    full_lines: np.ndarray
    last_width: np.ndarray

    @classmethod
    def of(cls, sizes: Any) -> "Grid":
        size = np.atleast_1d(np.asarray(sizes, np.int64))
        if size.max() > MAX_SIZE:
            raise ValueError(f"Cannot shuffle {size.max()} records; the limit is 2**43.")
        bits = np.frexp(size - 1)[1].astype(np.int64)
        width_bits = np.maximum(bits // 2, bits - _LINE_BITS)
        return cls(*np.array([width_bits, *np.divmod(size, 1 << width_bits)], np.uint32))


def shuffled(positions: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """The value at each position of the permutation of `size` numbers that its key picks."""
    grid = Grid.of(size)
    for number in range(_SMALL_PASSES if size < _SMALL_SIZE else 1):
        positions = permute(positions, grid, halves(mix(keys, number) if number else keys))
    return positions


def permutation(size: int, key: np.ndarray) -> np.ndarray:
    return shuffled(np.arange(size), size, key)


def halves(keys: np.ndarray) -> np.ndarray:
    """The low and the high 32 bits of each key, along a new first axis."""
    return np.array([keys, keys >> np.uint64(32)]).astype(np.uint32)


def permute(positions: np.ndarray, grid: Grid, keys: Iterable[np.ndarray]) -> np.ndarray:
    """One pass of all rounds, for int64 or uint32 positions and the `halves` of their keys."""
    width_bits = grid.width_bits.astype(positions.dtype, copy=False)
    column_mask = (np.uint32(1) << grid.width_bits) - np.uint32(1)
    line = (positions >> width_bits).astype(np.uint32, copy=False)
    column = positions.astype(np.uint32, copy=False) & column_mask
    line_key, column_key = keys
    spare_bits = np.uint32(32) - grid.width_bits
    for a, b, c, d in _MULTIPLIERS:
        height = _is_below(column, grid.last_width)
        height += grid.full_lines
        step = _hash(column, column_key, a, b)
        step >>= np.uint32(_LINE_BITS)
        step *= height
        step >>= np.uint32(32 - _LINE_BITS)
        line += step
        # The subtraction wraps to a huge number unless the sum has passed the height.
        np.minimum(line, np.subtract(line, height, out=height), out=line)

        step = _hash(line, line_key, c, d)
        step >>= spare_bits
        step *= _is_below(line, grid.full_lines)
        column += step
        column &= column_mask
    values = line.astype(positions.dtype, copy=False)
    values <<= width_bits
    values |= column
    return values


def _is_below(values: np.ndarray, limit: np.ndarray) -> np.ndarray:
    """1 or 0 as uint32, for numbers under 2**31. A bool would need a slow cast."""
    difference = values - limit
    difference >>= np.uint32(31)
    return difference


def _hash(digit: np.ndarray, key: np.ndarray, first: np.uint32, second: np.uint32) -> np.ndarray:
    bits = digit + key
    bits *= first
    bits ^= bits >> np.uint32(15)
    bits *= second
    return bits
