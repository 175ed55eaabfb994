"""Subtasks as LeRobot's language column, in which every step has all rows of its episode."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtraj._containers.arrow.values import arrow

COLUMN = "language_persistent"
DECLARATION = {COLUMN: {"dtype": "language", "shape": [1], "names": None}}
# What a row takes in memory, besides its words.
ROW_BYTES = 40


def language_column(changes: Sequence[tuple[int, str | None]], fps: float, steps: int) -> Any:
    """An Arrow array for so many steps of the episode that has these changes of subtask.

    A row holds until the next, so one with no words ends a subtask that no other follows.
    """
    pa = arrow("lerobot")
    text = pa.string()
    fields = {"role": text, "content": text, "style": text, "timestamp": pa.float32()}
    fields |= {"camera": text, "tool_calls": pa.list_(text)}
    rows = [
        {"role": "assistant", "content": content or "", "style": "subtask", "timestamp": step / fps}
        for step, content in changes
        if step or content
    ]
    return pa.array([rows], pa.list_(pa.struct(fields))).take(np.zeros(steps, np.int64))
