"""The leaves that cost no storage: `next_obs`, `goal_obs` and the three counters."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxtraj._base.errors import SelectionError, place
from jaxtraj._base.paths import reroot, root
from jaxtraj._columns.column import MemoryColumn
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.meta import Meta
from jaxtraj._episodes.tasks import UNKNOWN_TASK, Tasks


def implied_leaf(path: str, leaves: Mapping[str, Leaf], meta: Sequence[Meta], tasks: Tasks) -> Leaf:
    if path == "episode_id":
        ids = np.array([entry["id"] for entry in meta], np.int32)
        return Leaf.per_episode(ids).replace(role="episode_id")
    if path == "step_id":
        longest = max((entry["length"] for entry in meta), default=0)
        steps = MemoryColumn(np.arange(longest, dtype=np.int32))
        return Leaf(steps, np.zeros(len(meta), np.int64), role="step_id")
    if path == "task_id":
        unknown = tasks.ids.column.take(tasks.ids.starts) == UNKNOWN_TASK
        if unknown.any():
            entry = meta[int(unknown.argmax())]
            raise SelectionError(
                f"{place(entry['file'], entry['name'], path)}: this episode has no task. Give "
                "each one a text: episodes.with_meta(task=[...]).select(['*', 'task_id'])"
            )
        return tasks.ids.replace(role="task_id")

    observation = leaves[reroot(path, "obs")]
    following = leaves.get(reroot(path, "next_obs"))
    if root(path) == "goal_obs" and following is not None and following.final is not None:
        observation = following
    if root(path) == "next_obs" and observation.has_terminal:
        return Leaf(observation.column, observation.starts + 1)
    if root(path) == "goal_obs" and observation.final is not None:
        return Leaf(observation.column, observation.final, stride=0)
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


def recount(leaves: Mapping[str, Leaf], meta: Sequence[Meta], tasks: Tasks) -> dict[str, Leaf]:
    """The leaves, with the counters made anew after ids, lengths or tasks have changed."""
    return {
        path: implied_leaf(leaf.role, leaves, meta, tasks) if leaf.role else leaf
        for path, leaf in leaves.items()
    }
