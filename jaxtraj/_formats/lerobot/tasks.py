"""An episode's tasks, which its rows tell by `task_index` and the list of episodes by text."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError, listing
from jaxtraj._base.lazy import cached_property
from jaxtraj._formats.lerobot.listing import Listed
from jaxtraj._formats.reader import REMARK, Reader

_BY_ROWS = "options={'tasks_from': 'steps'}"


class Tasks:
    """Goes by the rows, as LeRobot does, unless the list shows that they may be another task's.

    Attributes:
        texts: By their `task_index`.
    """

    def __init__(self, reader: Reader, texts: Mapping[int, str], episodes: Sequence[Listed]):
        self.texts, self._reader, self._episodes = texts, reader, episodes
        self._source = reader.options.options.get("tasks_from")
        if self._source not in (None, "steps", "episodes"):
            raise ValueError(
                f"The option 'tasks_from' must be 'steps' or 'episodes', not {self._source!r}."
            )

    def is_plain(self, episode: Listed, text: str | None) -> bool:
        """Whether there is no doubt of an episode whose rows all have this task."""
        return text is not None and (not episode.tasks or text in episode.tasks)

    def of(
        self, episode: Listed, numbers: np.ndarray | None
    ) -> tuple[dict[str, Any], list[str] | None]:
        """Its meta, and the task at each step if that changes. `numbers` is its `task_index`."""
        only = episode.tasks[0] if len(episode.tasks) == 1 else None
        if numbers is None or (only is not None and self._source == "episodes"):
            return {"task": only}, None
        is_steady = (numbers == numbers[0]).all()
        try:
            texts = [self.texts[n] for n in (numbers[:1] if is_steady else numbers).tolist()]
        except KeyError as error:
            if is_steady and only is not None:
                return {"task": only}, None
            raise FormatError(
                f"has the task_index {error.args[0]}, which the list of tasks in `meta` lacks. "
                "Add it there, or download the list again."
            ) from None
        meta = task_meta(episode, texts)
        if episode.tasks and set(texts).isdisjoint(episode.tasks):
            meta |= self._settled(episode, tuple(dict.fromkeys(texts)))
        return meta, None if is_steady else texts

    def _settled(self, episode: Listed, texts: tuple[str, ...]) -> dict[str, Any]:
        """For an episode whose rows have none of the tasks that the list gives it."""
        if self._source == "steps":
            return {"tasks": texts}
        both = (
            f"its rows have the task {listing(texts, 3)}, but {episode.source.path} gives it "
            f"{listing(episode.tasks, 3)}"
        )
        if self._in_table.isdisjoint(episode.tasks) and self._in_list.isdisjoint(texts):
            message = (
                f"{both}. The task was reworded in one of the two lists; going by the rows, as "
                "LeRobot does."
            )
            self._reader.notice(REMARK, message, episode=episode.name)
            return {}
        self._reader.corrected("skipped episodes whose two task labels disagree", _BY_ROWS)
        by_list = ", or options={'tasks_from': 'episodes'}" if len(episode.tasks) == 1 else ""
        raise FormatError(
            f"{both}. A merge that does not renumber `task_index` does this. Say which is right, "
            f"with {_BY_ROWS}, which is how LeRobot reads it{by_list}."
        )

    @cached_property
    def _in_table(self) -> set[str]:
        return set(self.texts.values())

    @cached_property
    def _in_list(self) -> set[str]:
        return {text for episode in self._episodes for text in episode.tasks}


def task_meta(episode: Listed, texts: Sequence[str]) -> dict[str, Any]:
    if episode.tasks:
        return {"task": texts[0]}
    # LeRobot's image-to-video tool drops the list of each episode's tasks.
    return {"task": texts[0], "tasks": tuple(dict.fromkeys(texts))}
