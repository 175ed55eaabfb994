"""`Episodes` as a pytree. Importing this registers it, and imports JAX."""

from typing import Any

import jax

from jaxtraj._base.memory import require_memory
from jaxtraj._base.paths import Tree
from jaxtraj._episodes.episodes import READ_LESS, Episodes


def _children(episodes: Episodes) -> tuple[list[Tree], None]:
    copied = [x for x in episodes._leaves.values() if x.stride and x.column.is_streamed]
    require_memory(episodes._nbytes(copied), "Using these episodes as a pytree", READ_LESS)
    mapped = episodes._is_too_large_to_copy()
    return [episodes._episode(number, mapped) for number in range(len(episodes))], None


def _keyed_children(episodes: Episodes) -> tuple[list[tuple[Any, Tree]], None]:
    trees = _children(episodes)[0]
    return [(jax.tree_util.SequenceKey(n), tree) for n, tree in enumerate(trees)], None


jax.tree_util.register_pytree_with_keys(
    Episodes,
    _keyed_children,
    lambda _, trees: list(trees),  # type: ignore[arg-type, return-value]
    _children,
)
