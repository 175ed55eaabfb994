"""Choosing the held-out episodes. A seed keeps its split, so this arithmetic never changes.

Episodes that are one recording, cut up, taken twice or stored twice, stay on one side.
The names that datasets give to their own sides are here too.
"""

import datetime
import hashlib
import numbers
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import TEXT
from jaxtraj._base.arguments import seed_number
from jaxtraj._base.errors import SelectionError, place, warn
from jaxtraj._base.paths import words
from jaxtraj._base.permutation import permutation, stream_key
from jaxtraj._base.segments import expand, in_blocks
from jaxtraj._episodes.corrections import correction
from jaxtraj._episodes.kinds import kind_of
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.meta import SEGMENT_OF, Meta, column_of, comparable, group, plain

_HELD_OUT_WORDS = ("val", "valid", "validation", "test", "eval")
_HELD_OUT = re.compile(rf"({'|'.join(_HELD_OUT_WORDS)}|testing|evaluation|dev|h[eo]ld(out)?)(set)?")
_STEPS = re.compile(r"\[[0-9]+:[0-9]+\]$")
_TRAINING = re.compile(r"train(ing)?(set)?")

# True for each episode that is held out, and the entries for `info["corrections"]`.
Sides = tuple[np.ndarray, list[dict[str, Any]]]

# The key of stored metadata whose value the repeats of an episode share.
REPEAT = "jaxtraj_repeat"


def held_out_sisters(split: str) -> list[str]:
    """What the other side of a split such as `better_train` may be called."""
    return [split.replace("train", word) for word in _HELD_OUT_WORDS if "train" in split]


def names_held_out(split: str) -> bool:
    """By any of its words. It needs no sister, and so takes more spellings."""
    return any(map(_HELD_OUT.fullmatch, words(str(split))))


def names_training(split: str) -> bool:
    return any(map(_TRAINING.fullmatch, words(str(split))))


def held_out(
    meta: Sequence[Meta],
    origins: Sequence[Meta],
    leaves: Mapping[str, Leaf],
    fraction: float,
    seed: int,
    by: str | None,
    stratify: str | None,
    stable: bool,
) -> Sides:
    if not isinstance(fraction, numbers.Real) or not 0 < float(fraction) < 1:
        raise ValueError(f"`fraction` must lie strictly between 0 and 1, not {fraction!r}.")
    seed = seed_number(seed)
    if stable:
        sides = _by_own_draw(meta, float(fraction), seed, by, stratify)
        if by != "name":
            _require_repeats_together(meta, sides[0], _links(meta, origins, leaves))
        return sides
    groups = np.arange(len(meta)) if by is None else group(column_of(meta, by))[1]
    what = "episodes" if by is None else f"distinct values of meta[{by!r}]"
    count = int(groups.max(initial=-1)) + 1
    if count < 2:
        raise SelectionError(f"A split needs at least 2 {what}, but there are {count}.")
    as_given = _by_count(meta, groups, fraction, seed, stratify)
    units = groups if by == "id" else joined(groups, _links(meta, origins, leaves))
    if np.array_equal(units, groups):
        return as_given, []

    # `by="id"` tells all episodes apart only if none was taken twice by indexing.
    ids = len({entry["id"] for entry in meta})
    if not units.any():
        offer = " To split them all the same, pass by='id'." if ids > 1 else ""
        raise SelectionError(
            f"These {count} {what} cannot be split: segments, repeats and copies, whose small "
            f"observations and actions are the same, tie them all together. Leave out the copies, "
            f"or split by something that an episode's segments share.{offer}"
        )
    chosen = _by_count(meta, units, fraction, seed, stratify)
    if np.array_equal(chosen, as_given):
        return chosen, []
    undo = 'by="id"' if by is None and ids == len(meta) else None
    return chosen, [correction("`split` kept repeats and copies on one side", undo)]


def _links(
    meta: Sequence[Meta], origins: Sequence[Meta], leaves: Mapping[str, Leaf]
) -> list[np.ndarray]:
    """For each episode, others that must share its side."""
    lengths = np.array([entry["length"] for entry in meta], np.int64)
    return [first_of_origin(origins), first_copy(leaves, lengths)]


def _by_count(
    meta: Sequence[Meta], units: np.ndarray, fraction: float, seed: int, stratify: str | None
) -> np.ndarray:
    count = int(units.max()) + 1
    wanted = min(max(round(fraction * count), 1), count - 1)
    order = permutation(count, stream_key(seed, "split"))
    if stratify is None:
        return np.isin(units, order[:wanted])

    # A group that spans several values forms a stratum with those that span the same ones.
    spans: list[set[int]] = [set() for _ in range(count)]
    for unit, value in zip(units.tolist(), group(column_of(meta, stratify))[1].tolist()):
        spans[unit].add(value)
    strata = group(frozenset(spans[unit]) for unit in order.tolist())[1]
    quotas, remainders = np.divmod(np.bincount(strata) * wanted, count)
    # Strata are numbered in shuffled order, so the seed also settles ties.
    quotas[np.argsort(-remainders, kind="stable")[: wanted - quotas.sum()]] += 1
    chosen = [order[strata == stratum][:quota] for stratum, quota in enumerate(quotas)]
    return np.isin(units, np.concatenate(chosen))


def _by_own_draw(
    meta: Sequence[Meta], fraction: float, seed: int, by: str | None, stratify: str | None
) -> Sides:
    """Each name draws a number from a hash, so no episode's side depends on another."""
    if stratify is not None:
        raise ValueError(
            "`stratify` counts the other episodes, which stable=True must not. Leave out one; each "
            "value is held out at about `fraction` anyway."
        )
    if by in ("file", "id"):
        raise ValueError(
            f"meta[{by!r}] changes when a dataset is moved or saved, so a split by it is not "
            "stable. Give the groups lasting names with `with_meta`."
        )
    given = column_of(meta, by or "name")
    values = given if by else [_lasting_name(entry) for entry in meta]
    names = [] if by else [name for name, entry in zip(values, meta) if SEGMENT_OF not in entry]
    if 2 * len(set(names)) < len(names):
        warn(
            f"These {len(names)} episodes have only {len(set(names))} names, and a stable split "
            "keeps those of one name together. Give each a lasting one with `with_meta`, and `by`."
        )
    chosen = _drawn(values, fraction, seed)
    if chosen.all() or not chosen.any():
        warn(
            f"This stable split holds out {chosen.sum()} of {len(chosen)} episodes, so one side is "
            "empty. With few episodes, try another `seed` or `fraction` before you train."
        )
    if by or values == given or np.array_equal(chosen, _drawn(given, fraction, seed)):
        return chosen, []
    return chosen, [correction("a stable `split` went by the episodes' first names", 'by="name"')]


def _lasting_name(meta: Meta) -> str:
    """An export renames its episodes, and a flat file its first when it gets a second.

    A segment goes by its episode's name.
    """
    name, source = meta["name"], meta.get("source_name")
    if isinstance(whole := meta.get(SEGMENT_OF), str):
        name, source = whole, _STEPS.sub("", source) if isinstance(source, str) else None
    name = source if isinstance(source, str) and source else name
    return str(name).removesuffix("/episode_0")


def _drawn(values: Sequence[Any], fraction: float, seed: int) -> np.ndarray:
    texts = (f"{seed}:{_spelled(value)}" for value in values)
    hashes = (hashlib.sha256(text.encode(errors="surrogatepass")).digest() for text in texts)
    return np.array([int.from_bytes(draw[:8]) < fraction * 2**64 for draw in hashes], bool)


def _require_repeats_together(
    meta: Sequence[Meta], chosen: np.ndarray, links: Sequence[np.ndarray]
) -> None:
    """To move one of them would make its side depend on another episode."""
    for link in links:
        apart = np.flatnonzero(chosen != chosen[link])
        if len(apart):
            pair = meta[apart[0]], meta[link[apart[0]]]
            copy, first = (place(entry["file"], entry["name"]) for entry in pair)
            raise SelectionError(
                f"{copy}: it repeats {first}, but a stable split puts the two on opposite sides. "
                "Leave out the copies, which `check` lists, or pass as `by` a meta key whose value "
                "they share. To split by name all the same, pass by='name'."
            )


def _spelled(value: Any) -> str:
    """One text for values that are equal, as 7 and 7.0 are, in every process and release."""
    if isinstance(value, str):
        return f"'{value}'"
    value = plain(value)
    if isinstance(value, np.ndarray | np.datetime64 | np.timedelta64):
        return _spelled(value.tolist())  # Nanoseconds are spelled as their count.
    if isinstance(value, tuple | list):
        return f"({','.join(map(_spelled, value))})"
    if isinstance(value, frozenset | Mapping):
        items = value.items() if isinstance(value, Mapping) else value
        return f"{{{','.join(sorted(map(_spelled, items)))}}}"
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    if isinstance(value, float) and value != value:
        return "(<class 'float'>,'nan')"
    if value is None or isinstance(value, float | bytes | datetime.date | datetime.timedelta):
        return str(value)
    text = comparable(value)
    if isinstance(text, str):
        return _spelled(text)
    raise TypeError(f"A stable split needs text or numbers in `by`, not {value!r}.")


def first_of_origin(origins: Sequence[Meta]) -> np.ndarray:
    """For each episode, the first that came from the same one, whatever was done to it since.

    An origin is the episode's meta as it was loaded or built. Without a file, names say nothing.
    """
    return _firsts(map(_origin_key, origins))


def _origin_key(meta: Meta) -> Hashable:
    mark = meta.get(REPEAT)
    if isinstance(mark, str):
        return mark
    return (meta["file"], meta["name"]) if isinstance(meta["file"], str) else id(meta)


def repeat_marks(meta: Sequence[Meta], origins: Sequence[Meta]) -> dict[int, str]:
    """By position, a text for each segment and each repeated episode. It gives away no path.

    A segment's siblings may be saved elsewhere, and must get the same text there.
    """
    firsts, marks = first_of_origin(origins), {}
    segments = [number for number, entry in enumerate(meta) if SEGMENT_OF in entry]
    were_cut = set(firsts[segments].tolist())
    for number in sorted({*_with_company(firsts).tolist(), *segments}):
        first, origin = int(firsts[number]), origins[number]
        position = None if first in were_cut else first
        identity = ascii((position, origin["file"], origin["name"], origin["length"]))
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
    for own in in_blocks(lengths, size):
        data = leaf.column.take(expand(leaf.starts[own], lengths[own], leaf.stride)).tobytes()
        stops = (np.cumsum(lengths[own]) * size).tolist()
        yield from (data[start:stop] for start, stop in zip([0, *stops], stops))


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
