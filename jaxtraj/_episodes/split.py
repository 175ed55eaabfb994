"""Choosing the held-out episodes. A seed keeps its split, so this arithmetic never changes."""

import datetime
import hashlib
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtraj._base.arguments import seed_number
from jaxtraj._base.errors import SelectionError, warn
from jaxtraj._base.permutation import permutation, stream_key
from jaxtraj._episodes.meta import Meta, column_of, comparable, group


def held_out(
    meta: Sequence[Meta],
    fraction: float,
    seed: int,
    by: str | None,
    stratify: str | None,
    stable: bool,
) -> np.ndarray:
    """True for each episode that is held out."""
    if not isinstance(fraction, numbers.Real) or not 0 < float(fraction) < 1:
        raise ValueError(f"`fraction` must lie strictly between 0 and 1, not {fraction!r}.")
    if stable:
        return _by_own_draw(meta, float(fraction), seed_number(seed), by, stratify)
    units = np.arange(len(meta)) if by is None else group(column_of(meta, by))[1]
    count = int(units.max(initial=-1)) + 1
    if count < 2:
        what = "episodes" if by is None else f"distinct values of meta[{by!r}]"
        raise SelectionError(f"A split needs at least 2 {what}, but there are {count}.")
    wanted = min(max(round(fraction * count), 1), count - 1)
    order = permutation(count, stream_key(seed_number(seed), "split"))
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
) -> np.ndarray:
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
    texts = [f"{seed}:{_spelled(comparable(value))}" for value in column_of(meta, by or "name")]
    if by is None and 2 * len(set(texts)) < len(texts):
        warn(
            f"These {len(texts)} episodes have only {len(set(texts))} names, and a stable split "
            "keeps those of one name together. Give each a lasting one with `with_meta`, and `by`."
        )
    hashes = (hashlib.sha256(text.encode(errors="surrogatepass")).digest() for text in texts)
    chosen = np.array([int.from_bytes(draw[:8]) < fraction * 2**64 for draw in hashes], bool)
    if chosen.all() or not chosen.any():
        warn(
            f"This stable split holds out {chosen.sum()} of {len(chosen)} episodes, so one side is "
            "empty. With few episodes, try another `seed` or `fraction` before you train."
        )
    return chosen


def _spelled(value: Any) -> str:
    """One text for values that are equal, as 7 and 7.0 are, in every process and release."""
    if isinstance(value, str):
        return f"'{value}'"
    if isinstance(value, tuple):
        return f"({','.join(map(_spelled, value))})"
    if isinstance(value, frozenset):
        return f"{{{','.join(sorted(map(_spelled, value)))}}}"
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    if value is None or value is float or isinstance(value, float | bytes | datetime.date):
        return str(value)
    raise TypeError(f"A stable split needs text or numbers in `by`, not {value!r}.")
