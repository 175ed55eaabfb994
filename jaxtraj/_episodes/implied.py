"""The leaves that cost no storage, and how `Episodes.select` chooses among them and the others.

They are `next_obs`, `goal_obs`, the counters, `step_valid`, and a mixture's `dataset_id` and
`present`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.views import MemoryArray
from jaxtraj._base.errors import SelectionError, place
from jaxtraj._base.paths import as_patterns, covers, no_match, reroot, root
from jaxtraj._episodes.kinds import renamed
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.meta import Meta
from jaxtraj._episodes.mixture import part_ids, part_names
from jaxtraj._episodes.selection import OBS_VIEWS, STEP_VALID, Selection, implied_paths
from jaxtraj._episodes.tasks import UNKNOWN_TASK, Tasks
from jaxtraj._episodes.values import require_tree

Keys = str | Iterable[str] | Mapping[str, str]


def implied_leaf(path: str, leaves: Mapping[str, Leaf], meta: Sequence[Meta], tasks: Tasks) -> Leaf:
    if path == "episode_id":
        ids = np.array([entry["id"] for entry in meta], np.int32)
        return Leaf.per_episode(ids).replace(role="episode_id")
    if path == "step_id":
        longest = max((entry["length"] for entry in meta), default=0)
        steps = MemoryArray(np.arange(longest, dtype=np.int32))
        return Leaf(steps, np.zeros(len(meta), np.int64), role="step_id")
    if path == STEP_VALID:
        return tasks.validity().replace(role="step_valid", has_terminal=False)
    if path == "task_id":
        unknown = _lack_a_task(tasks, meta)
        if unknown.any():
            entry = meta[int(unknown.argmax())]
            raise SelectionError(
                f"{place(entry['file'], entry['name'], path)}: this episode has no task, at some "
                "or all of its steps. Give each a text, in `edits` or with "
                "episodes.with_meta(task=[...]).select(['*', 'task_id']). "
                "In a padded mixture, you may instead select 'present' too."
            )
        return tasks.ids.replace(role="task_id")

    observation = leaves[reroot(path, "obs")]
    following = leaves.get(reroot(path, "next_obs"))
    if root(path) == "goal_obs" and following is not None and following.final is not None:
        observation = following
    view = observation_view(root(path), observation)
    if view:
        return view
    where = place(meta[0]["file"] if meta else None, key=path)
    if observation.final is None:
        raise SelectionError(
            f"{where}: it cannot be made from the leaves that are loaded. Name it when loading, "
            f"as in load(path, keys=['*', {root(path)!r}]), or compute it with `derive`. "
            "A saved dataset has it only if it was named before saving."
        )
    raise SelectionError(
        f"{where}: the data has one observation for each action, and none after the last. "
        "Load it with align='drop_last_action' to use the last row as the terminal observation, "
        "or align='drop_first_action' if observations were recorded after their action."
    )


def _lack_a_task(tasks: Tasks, meta: Sequence[Meta]) -> np.ndarray:
    """For each episode, whether any of its steps does."""
    ids = tasks.ids
    if not ids.stride:
        return ids.column.take(ids.starts) == UNKNOWN_TASK
    unknown = np.flatnonzero(ids.column.load() == UNKNOWN_TASK)
    stops = ids.starts + np.array([entry["length"] for entry in meta], np.int64)
    return np.searchsorted(unknown, ids.starts) < np.searchsorted(unknown, stops)


def observation_view(view: str, observation: Leaf) -> Leaf | None:
    """`"next_obs"` or `"goal_obs"` of an observation, if its column has the rows for that."""
    if view == "next_obs" and observation.has_terminal:
        return Leaf(observation.column, observation.starts + 1, widths=observation.widths)
    if view == "goal_obs" and observation.final is not None:
        return Leaf(observation.column, observation.final, stride=0, widths=observation.widths)
    return None


def dataset_id_leaf(info: Mapping[str, Any], meta: Sequence[Meta]) -> Leaf:
    return Leaf.per_episode(part_ids(info, meta)).replace(role="dataset_id")


def with_present(leaves: Mapping[str, Leaf]) -> dict[str, Leaf]:
    """With a whole `present` tree in place of whatever there was of one."""
    own = {path: leaf for path, leaf in leaves.items() if leaf.role != "present"}
    mirrored = {path: leaf for path, leaf in own.items() if leaf.role != "dataset_id"}
    return own | {f"present/{path}": present_leaf(leaf) for path, leaf in mirrored.items()}


def recount(
    leaves: Mapping[str, Leaf], meta: Sequence[Meta], tasks: Tasks, info: Mapping[str, Any]
) -> dict[str, Leaf]:
    """The leaves, with those that have a `role` made anew after something has changed."""
    made = dict(leaves)
    for path, leaf in leaves.items():
        if leaf.role == "dataset_id":
            made[path] = dataset_id_leaf(info, meta)
        elif leaf.role == "task_id" and leaf.widths is not None:
            made[path] = padded_task_ids(tasks, meta)
        elif leaf.role and leaf.role != "present":
            made[path] = implied_leaf(leaf.role, leaves, meta, tasks)
    mirrors = [path for path, leaf in leaves.items() if leaf.role == "present"]
    return made | {path: present_leaf(made[path.removeprefix("present/")]) for path in mirrors}


def present_leaf(leaf: Leaf) -> Leaf:
    return Leaf.per_episode(leaf.presence()).replace(role="present")


def padded_task_ids(tasks: Tasks, meta: Sequence[Meta]) -> Leaf:
    """In a padded mixture, an episode that has a step with no task lacks the leaf."""
    ids = tasks.ids.column.take(np.arange(tasks.ids.column.rows))
    widths = (~_lack_a_task(tasks, meta)).astype(np.int64)
    return tasks.ids.replace(column=MemoryArray(ids.clip(0)), role="task_id", widths=widths)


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
            return padded_task_ids(tasks, meta)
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
