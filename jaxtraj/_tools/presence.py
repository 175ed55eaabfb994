"""A batch's `present` tree, which tells the real values of a padded mixture from its zeros."""

from collections.abc import Mapping
from typing import Any

from jaxtraj._base.paths import flatten_tree

Shape = tuple[int, ...]


def presence_of(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The bool arrays under `present`, by the path of the leaf that each is about."""
    tree = batch.get("present")
    flat = flatten_tree(tree) if isinstance(tree, Mapping) else {}
    return {path: x for path, x in flat.items() if hasattr(x, "dtype") and x.dtype == bool}


def beside(present: Any, shape: Shape, step: Shape) -> Any:
    """`present` with as many axes as a leaf of this shape; `None` if it does not fit that leaf.

    It has the first of the leaf's leading axes, and for a vector also the last axis.

    Args:
        present: A bool array, or `None`.
        shape: The leaf's.
        step: The leaf's last axes: a step, or only the channels of its pixels or points.
    """
    if present is None or (missing := len(shape) - present.ndim) < 0:
        return None
    own, ones = present.shape, (1,) * missing
    # Channels follow at least one more axis of the step, which a vector does not have.
    is_whole = own == shape[: len(own)] and missing >= len(step) + (len(step) == 1 and own != ())
    is_vector = len(step) == 1 and own[:-1] == shape[: len(own) - 1] and own[-1:] == shape[-1:]
    if is_whole:
        return present.reshape(own + ones)
    return present.reshape(own[:-1] + ones + own[-1:]) if is_vector else None
