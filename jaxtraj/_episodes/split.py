"""Choosing the held-out episodes. A seed keeps its split, so this arithmetic never changes."""

import numbers
from collections.abc import Sequence

import numpy as np

from jaxtraj._base.arguments import seed_number
from jaxtraj._base.errors import SelectionError
from jaxtraj._base.permutation import permutation, stream_key
from jaxtraj._episodes.meta import Meta, column_of, group


def held_out(
    meta: Sequence[Meta], fraction: float, seed: int, by: str | None, stratify: str | None
) -> np.ndarray:
    """True for each episode that is held out."""
    if not isinstance(fraction, numbers.Real) or not 0 < float(fraction) < 1:
        raise ValueError(f"`fraction` must lie strictly between 0 and 1, not {fraction!r}.")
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
