"""Subtasks as LeRobot's language column, in which every step has all rows of its episode."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtraj._base.segments import equal_runs
from jaxtraj._containers.arrow.values import arrow
from jaxtraj._episodes.subtasks import NO_SUBTASK, SUBTASK_ID, require_places
from jaxtraj._formats.lerobot.language import PERSISTENT
from jaxtraj._write.episodes import EpisodeToWrite

DECLARATION = {PERSISTENT: {"dtype": "language", "shape": [1], "names": None}}
# What a row takes in memory, besides its words.
ROW_BYTES = 40


def with_subtasks(episode: EpisodeToWrite, texts: Sequence[str]) -> EpisodeToWrite:
    """With `subtasks` in place of the leaf. One that has no texts is a leaf like any other."""
    leaves = dict(episode.leaves)
    if not texts or (rows := leaves.pop(SUBTASK_ID, None)) is None:
        return episode
    changes = [(0, NO_SUBTASK)]
    if rows.width != 0:
        ids = rows.read(0, episode.length)
        require_places(ids, texts)
        changes = [(start, texts[number]) for number, start, _ in equal_runs(ids)]
    return dataclasses.replace(episode, leaves=leaves, subtasks=changes)


def language_column(changes: Sequence[tuple[int, str]], fps: float, steps: int) -> Any:
    """An Arrow array for so many steps of the episode that has these changes of subtask.

    A row holds until the next, so one with no words ends a subtask that no other follows.
    """
    pa = arrow("lerobot")
    text = pa.string()
    fields = {"role": text, "content": text, "style": text, "timestamp": pa.float32()}
    fields |= {"camera": text, "tool_calls": pa.list_(text)}
    rows = [
        {"role": "assistant", "content": content, "style": "subtask", "timestamp": step / fps}
        for step, content in changes
        if step or content
    ]
    return pa.array([rows], pa.list_(pa.struct(fields))).take(np.zeros(steps, np.int64))
