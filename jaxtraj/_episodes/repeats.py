"""Which episodes are one recording: taken twice from a dataset, or stored twice."""

import hashlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from jaxtraj._arrays.array import TEXT
from jaxtraj._base.segments import expand
from jaxtraj._episodes.kinds import kind_of
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.meta import Meta

# The key of stored metadata whose value the repeats of an episode share.
REPEAT = "jaxtraj_repeat"

_BLOCK_BYTES = 1 << 25
# Reading a row takes this much for its index, however small it is.
_LEAST_ROW_BYTES = 64


def first_of_origin(origins: Sequence[Meta]) -> np.ndarray:
    """For each episode, the first that came from the same one, whatever was done to it since.

    An origin is the episode's meta as it was loaded or built. Without a file, names say nothing.
    """
    return _firsts(map(_origin_key, origins))


def _origin_key(meta: Meta) -> Hashable:
    if isinstance(mark := meta.get(REPEAT), str):
        return mark
    return (meta["file"], meta["name"]) if isinstance(meta["file"], str) else id(meta)


def repeat_marks(origins: Sequence[Meta]) -> dict[int, str]:
    """By position, a text for each episode that has a repeat. It gives away no path."""
    firsts, marks = first_of_origin(origins), {}
    for number in _with_company(firsts).tolist():
        first, origin = int(firsts[number]), origins[number]
        identity = ascii((first, origin["file"], origin["name"], origin["length"]))
        marks[number] = origin.get(REPEAT) or _digest(identity.encode()).hex()
    return marks


def first_copy(leaves: Mapping[str, Leaf], lengths: np.ndarray) -> np.ndarray:
    """For each episode, the first that has the same small observations and actions, bit for bit.

    No frame is read. One row usually tells an episode from all others, and no more of it is read.
    """
    observations, actions = _content(leaves)
    firsts = _firsts(lengths.tolist())
    moves = np.zeros(len(lengths), bool)
    for leaf in (*actions, *observations):
        numbers = _with_company(firsts)
        rows = _middle_rows(leaf, numbers, lengths)
        firsts[numbers] = numbers[_firsts(zip(firsts[numbers].tolist(), map(_digest, rows)))]
    for leaf in (*actions, *observations):
        numbers, digests = _with_company(firsts), []
        size = leaf.column.row_bytes
        for number, data in zip(numbers, _read(leaf.subset(numbers), lengths[numbers])):
            digests.append(_digest(data))
            moves[number] |= data[size:] != data[:-size]
        firsts[numbers] = numbers[_firsts(zip(firsts[numbers].tolist(), digests))]

    # Where nothing moves, only an observation that is not the same everywhere shows a copy.
    still = np.zeros(len(lengths), bool)
    still[_with_company(firsts)] = True
    still &= ~moves
    for leaf in observations:
        has_it = leaf.real_widths() > 0
        if still.any() and len(set(_middle_rows(leaf, np.flatnonzero(has_it), lengths))) > 1:
            still &= ~has_it
    return np.where(still, np.arange(len(lengths)), firsts)


def joined(groups: np.ndarray, links: Iterable[np.ndarray]) -> np.ndarray:
    """The episodes' group numbers, with each episode's group joined to that of its links.

    They are numbered as they first appear, so groups that nothing joins keep their numbers.
    """
    parents = list(range(len(groups)))

    def top(group: int) -> int:
        while parents[group] != group:
            parents[group] = parents[parents[group]]
            group = parents[group]
        return group

    for link in links:
        apart = groups != groups[link]
        for one, other in zip(groups[apart].tolist(), groups[link][apart].tolist()):
            lower, higher = sorted((top(one), top(other)))
            parents[higher] = lower
    return np.unique([top(group) for group in groups.tolist()], return_inverse=True)[1]


def _content(leaves: Mapping[str, Leaf]) -> tuple[list[Leaf], list[Leaf]]:
    """The observations and actions to compare. Times and indices differ even between copies."""
    kinds = {path: kind_of(path, leaf) for path, leaf in leaves.items()}
    small = {
        path: leaf
        for path, leaf in leaves.items()
        if leaf.column.is_low_dim and leaf.column.dtype != TEXT and leaf.column.row_bytes
    }
    if not {"observation", "action"} & set(kinds.values()):  # All are under the user's own names.
        return [], [leaf for path, leaf in small.items() if not (leaf.role or kinds[path])]
    return (
        [leaf for path, leaf in small.items() if kinds[path] == "observation"],
        [leaf for path, leaf in small.items() if kinds[path] == "action"],
    )


def _firsts(keys: Iterable[Hashable]) -> np.ndarray:
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(key, place) for place, key in enumerate(keys)], np.int64)


def _with_company(firsts: np.ndarray) -> np.ndarray:
    """The episodes that are still like another."""
    return np.flatnonzero(np.bincount(firsts)[firsts] > 1)


def _middle_rows(leaf: Leaf, numbers: np.ndarray, lengths: np.ndarray) -> Iterator[bytes]:
    """The middle, since episodes often begin and end at rest."""
    middles = leaf.starts[numbers] + lengths[numbers] // 2 * leaf.stride
    return _read(Leaf(leaf.column, middles), np.ones_like(numbers))


def _read(leaf: Leaf, lengths: np.ndarray) -> Iterator[bytes]:
    """Each episode's rows, read for many episodes at once."""
    size = leaf.column.row_bytes
    blocks = np.cumsum(lengths) * max(size, _LEAST_ROW_BYTES) // _BLOCK_BYTES
    for own in np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(blocks)) + 1):
        if len(own):
            data = leaf.column.take(expand(leaf.starts[own], lengths[own], leaf.stride)).tobytes()
            stops = (np.cumsum(lengths[own]) * size).tolist()
            yield from (data[start:stop] for start, stop in zip([0, *stops], stops))


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
