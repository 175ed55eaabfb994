"""Which episodes have the value that `filter` is given."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._episodes.meta import Meta, column_of, comparable


def having(meta: Sequence[Meta], key: str, wanted: Any) -> np.ndarray:
    """True for each episode whose value is `wanted`, or one of its items."""
    if callable(wanted):
        raise TypeError(
            f"`filter` compares {key!r} with a value, not with a function. Pass a function first, "
            f"as in filter(lambda meta: meta[{key!r}] > 0)."
        )
    if hasattr(wanted, "__array__"):
        wanted = np.asarray(wanted)[()]
    if isinstance(wanted, Iterable) and not isinstance(wanted, str | bytes | Mapping):
        items = list(wanted)
    else:
        items = [wanted]
    whole, singles = comparable(wanted), set(map(comparable, items))
    values = [comparable(value) for value in column_of(meta, key)]
    # A tuple such as `meta["splits"]` itself asks for exactly those splits.
    if key == "splits" and not (isinstance(wanted, tuple) and wanted in values):
        names = [entry["splits"] for entry in meta]
        return np.array([own == whole or not singles.isdisjoint(own) for own in names], bool)
    return np.array([value == whole or value in singles for value in values], bool)
