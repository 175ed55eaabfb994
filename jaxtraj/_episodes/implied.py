"""The leaves that cost no storage: `next_obs`, `goal_obs`, the counters and `present`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.views import MemoryArray
from jaxtraj._base.errors import SelectionError, place
from jaxtraj._base.paths import reroot, root
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.meta import Meta
from jaxtraj._episodes.parts import part_ids
from jaxtraj._episodes.tasks import UNKNOWN_TASK, Tasks


def implied_leaf(path: str, leaves: Mapping[str, Leaf], meta: Sequence[Meta], tasks: Tasks) -> Leaf:
    if path == "episode_id":
        ids = np.array([entry["id"] for entry in meta], np.int32)
        return Leaf.per_episode(ids).replace(role="episode_id")
    if path == "step_id":
        longest = max((entry["length"] for entry in meta), default=0)
        steps = MemoryArray(np.arange(longest, dtype=np.int32))
        return Leaf(steps, np.zeros(len(meta), np.int64), role="step_id")
    if path == "task_id":
        unknown = tasks.ids.column.take(tasks.ids.starts) == UNKNOWN_TASK
        if unknown.any():
            entry = meta[int(unknown.argmax())]
            raise SelectionError(
                f"{place(entry['file'], entry['name'], path)}: this episode has no task. Give "
                "each one a text: episodes.with_meta(task=[...]).select(['*', 'task_id']). "
                "In a padded mixture, you may instead select 'present' too."
            )
        return tasks.ids.replace(role="task_id")

    observation = leaves[reroot(path, "obs")]
    following = leaves.get(reroot(path, "next_obs"))
    if root(path) == "goal_obs" and following is not None and following.final is not None:
        observation = following
    if view := observation_view(root(path), observation):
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
            made[path] = padded_task_ids(tasks)
        elif leaf.role and leaf.role != "present":
            made[path] = implied_leaf(leaf.role, leaves, meta, tasks)
    mirrors = [path for path, leaf in leaves.items() if leaf.role == "present"]
    return made | {path: present_leaf(made[path.removeprefix("present/")]) for path in mirrors}


def present_leaf(leaf: Leaf) -> Leaf:
    return Leaf.per_episode(leaf.presence()).replace(role="present")


def padded_task_ids(tasks: Tasks) -> Leaf:
    """In a padded mixture, an episode with no task lacks the leaf."""
    ids = tasks.ids.column.take(np.arange(tasks.ids.column.rows))
    widths = (ids[tasks.ids.starts] != UNKNOWN_TASK).astype(np.int64)
    return tasks.ids.replace(column=MemoryArray(ids.clip(0)), role="task_id", widths=widths)
