"""Subtasks: the leaf `subtask_id` holds places in the texts of `info["subtasks"]`.

It is a leaf like any other, so only what joins datasets has to know of it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._episodes.leaf import Leaf

SUBTASK_ID, SUBTASKS = "subtask_id", "subtasks"
# A text rather than the id -1, which would index the last subtask without a word.
NO_SUBTASK = ""


def subtasks_in(info: Mapping[str, Any]) -> list[str]:
    """A dataset may have something else under that key."""
    texts = info.get(SUBTASKS)
    are_texts = isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)
    return list(texts or ()) if are_texts else []


def numbered(texts: Iterable[str], numbers: dict[str, int]) -> np.ndarray:
    """The id of each text. New ones are added to `numbers`."""
    return np.array([numbers.setdefault(text, len(numbers)) for text in texts], np.int32)


def holding(leaf: Leaf, lengths: np.ndarray, change: Callable[[np.ndarray], np.ndarray]) -> Leaf:
    """A leaf of ids that `change` makes from this one's values, in the episodes that have it."""
    is_real = np.repeat(leaf.real_widths() > 0, lengths)
    ids = np.zeros(len(is_real), np.int32)
    ids[is_real] = change(leaf.values(lengths)[is_real])
    return Leaf.per_step(ids, lengths).replace(widths=leaf.widths, kind=leaf.kind)


def require_places(ids: np.ndarray, texts: Sequence[str]) -> None:
    if ids.dtype.kind not in "iu" or ids.ndim != 1 or ((ids < 0) | (ids >= len(texts))).any():
        raise FormatError(
            f"`{SUBTASK_ID}` must hold places in `episodes.subtasks`, which has {len(texts)} "
            "texts. Give other numbers another path, or `derive` it as a text for each step."
        )


def renumbered(ids: np.ndarray, texts: Sequence[str], numbers: dict[str, int]) -> np.ndarray:
    """Places in `texts` as places in `numbers`, which gets all those texts."""
    require_places(ids, texts)
    return numbered(texts, numbers)[ids]
