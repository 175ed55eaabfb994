"""The leaves that `Episodes.select` gives, with a `present` tree that follows them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxtraj._base.paths import as_patterns, covers, no_match, reroot, root
from jaxtraj._episodes.implied import (
    dataset_id_leaf,
    implied_leaf,
    padded_task_ids,
    present_leaf,
    with_present,
)
from jaxtraj._episodes.kinds import renamed
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.meta import Meta
from jaxtraj._episodes.parts import part_names
from jaxtraj._episodes.selection import OBS_VIEWS, Selection, implied_paths
from jaxtraj._episodes.tasks import Tasks
from jaxtraj._episodes.values import require_tree

Keys = str | Iterable[str] | Mapping[str, str]


def chosen_leaves(
    keys: Keys,
    leaves: Mapping[str, Leaf],
    meta: Sequence[Meta],
    tasks: Tasks,
    info: Mapping[str, Any],
) -> tuple[dict[str, Leaf], dict[str, str]]:
    """The leaves, and for each the path of the leaf that has given it its values.

    `keys` may name stored leaves, implied ones, and in a padded mixture the mirrors under
    `present`. A mirror is never carried over, since it must follow whatever its leaf is renamed to.
    So the keys first become `pairs` of a new and an old path, and `trees`, the names under which
    the whole of `present` was asked for. The leaves of the pairs are made, and then their mirrors.
    """
    data = {path: leaf for path, leaf in leaves.items() if leaf.role != "present"}
    implied, taken = implied_paths(data), set(map(root, data))
    if part_names(info) and "dataset_id" not in taken:
        implied.append("dataset_id")
    mirrors = {}
    if "present" not in taken and any(leaf.widths is not None for leaf in data.values()):
        mirrors = {f"present/{path}": path for path in [*data, *implied] if path != "dataset_id"}

    def leaf_at(path: str) -> Leaf:
        if path in mirrors:
            return present_leaf(leaf_at(mirrors[path])).replace(role=None)
        if path in data:
            return data[path]
        if path == "dataset_id":
            return dataset_id_leaf(info, meta)
        if path == "task_id" and mirrors and shows_presence:
            return padded_task_ids(tasks)
        return implied_leaf(path, data, meta, tasks)

    # The whole of `present` mirrors whatever else is chosen. A part of it is taken as named.
    if isinstance(keys, Mapping):
        table = dict(zip(as_patterns("keys", keys), as_patterns("keys", keys.values())))
        trees = [new for new, old in table.items() if mirrors and old == "present"]
        table = {new: old for new, old in table.items() if new not in trees}
        pairs = list(_renamings(table, [*data, *implied, *mirrors]))
    else:
        selection = Selection(keys)
        selection.require_matches([*data, *implied, *mirrors])
        keeps_all = "*" in selection.keys and with_present(data).keys() == leaves.keys()
        trees = ["present"] if mirrors and ("present" in selection.keys or keeps_all) else []
        chosen = selection.choose([*leaves, *implied], set(map(root, implied)))
        chosen += selection.choose([p for p in mirrors if p not in leaves], ["present"])
        pairs = [(path, path) for path in chosen if not (trees and path in mirrors)]

    # Without `present`, the 0 of an episode that has no task would pass for the first task.
    shows_presence = bool(trees) or any(old == "present/task_id" for _, old in pairs)
    made = [(new, renamed(leaf_at(old), old, new)) for new, old in pairs]
    mirrored = [(new, leaf) for (new, leaf), (_, old) in zip(made, pairs) if old not in mirrors]
    for tree in trees:
        for path, leaf in mirrored or data.items():
            if leaf.role != "dataset_id":
                is_mirror = tree == "present" and bool(mirrored)
                leaf = present_leaf(leaf)
                made.append((f"{tree}/{path}", leaf if is_mirror else leaf.replace(role=None)))
    require_tree(path for path, _ in made)

    # A mirror that was named by itself goes on following its leaf, if it still lies beside it.
    result, origins = dict(made), dict(pairs)
    for new, old in pairs:
        is_mirror = old in mirrors and origins.get(new.removeprefix("present/")) == mirrors[old]
        if is_mirror:
            result[new] = result[new].replace(role="present")
    views = {path: reroot(path, "obs") for path in implied if root(path) in OBS_VIEWS}
    return result, {new: views.get(old, old) for new, old in pairs}


def _renamings(table: Mapping[str, str], paths: list[str]) -> Iterator[tuple[str, str]]:
    for new, old in table.items():
        if "*" in old:
            raise ValueError(f"Cannot rename the pattern {old!r}. Name a leaf or a branch.")
        found = [path for path in paths if covers(old, path)]
        if not found:
            raise no_match("keys", old, paths)
        yield from ((new + path[len(old) :], path) for path in found)
