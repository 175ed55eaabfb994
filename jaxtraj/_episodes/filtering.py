"""Which episodes have the value that `filter` is given."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._episodes.corrections import correction
from jaxtraj._episodes.meta import Meta, column_of, comparable


def having(meta: Sequence[Meta], key: str, wanted: Any) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """True for each episode whose value is `wanted`, or one of its items; and corrections."""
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
    is_whole = np.array([value == whole for value in values], bool)
    # A tuple such as `meta["splits"]` itself asks for exactly those splits.
    if key != "splits" or (isinstance(wanted, tuple) and is_whole.any()):
        return is_whole | np.array([value in singles for value in values], bool), []
    chosen = is_whole | np.array([not singles.isdisjoint(own["splits"]) for own in meta], bool)
    if not is_whole.any() or np.array_equal(chosen, is_whole):
        return chosen, []
    return chosen, [correction("`filter` took a list for any of its splits", f"splits={whole}")]
