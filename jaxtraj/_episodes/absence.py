"""Keeping a mixture's padding zero, and unread, when its leaves get new values."""

import functools
from collections.abc import Mapping

import numpy as np

from jaxtraj._base.segments import starts_of
from jaxtraj._columns.column import Column, JoinedColumn, full_width
from jaxtraj._columns.computed import ClearedColumn, ZeroColumn
from jaxtraj._episodes.leaf import Leaf


def widths_after(path: str, old: Leaf, shape: tuple[int, ...]) -> np.ndarray | None:
    """The `widths` of a leaf with rows of this shape, which takes the place of `old`."""
    if old.widths is None or shape == old.column.shape:
        return old.widths
    if old.is_widened:
        raise ValueError(
            f"{path!r} is padded with zeros, and its shape would change from {old.column.shape} "
            f"to {shape}, so which dimensions are real would be unknown. Change each part before "
            "`concat`."
        )
    return (old.widths > 0) * full_width(shape)


def zeroed(leaves: Mapping[str, Leaf], lengths: np.ndarray, tails: bool = True) -> dict[str, Leaf]:
    """The leaves with zeros where their `widths` say so, whatever their columns hold there.

    Each distinct width gets its own view of the column, and its episodes are moved there. Without
    `tails`, the columns are trusted to have zeros after a vector's real dimensions.
    """

    @functools.cache  # Leaves that shared a column go on sharing.
    def views(column: Column, widths: tuple[int, ...]) -> tuple[Column, np.ndarray]:
        parts: list[Column] = []
        for width in widths:
            if not width:
                parts.append(ZeroColumn(int(lengths.max()) + 1, column.shape, column.dtype))
            else:
                is_whole = width == full_width(column.shape)
                parts.append(column if is_whole else ClearedColumn(column, width))
        return JoinedColumn(parts), starts_of([part.rows for part in parts])

    def moved(leaf: Leaf) -> Leaf:
        if leaf.widths is None:
            return leaf
        is_real = leaf.widths > 0
        widths = leaf.widths if tails else is_real * leaf.full_width
        if (widths == leaf.full_width).all():
            return leaf
        distinct, which = np.unique(widths, return_inverse=True)
        column, firsts = views(leaf.column, tuple(distinct.tolist()))
        final = None if leaf.final is None else firsts[which] + leaf.final * is_real
        return leaf.replace(
            column=column, starts=firsts[which] + leaf.starts * is_real, final=final
        )

    return {path: moved(leaf) for path, leaf in leaves.items()}
