"""Which leaves tell what came of a step, by the names that formats and users give them."""

import functools
import math
import re
from typing import Literal

from jaxtraj._arrays.array import TEXT, Array

# "end" is set where an episode stops, and "start" where it begins. "success" also covers `fail`.
# "not_end" is 1 - "end". A "discount" multiplies what follows the step.
Outcome = Literal["reward", "end", "not_end", "start", "success", "discount"]

_NAMES: dict[Outcome, str] = {
    "reward": r"((sparse|dense|shaped|env|task|raw|original|intrinsic|extrinsic)_)?(rewards?|rews?)"
    r"(_(sparse|dense|shaped))?",
    "end": r"(is_)?(dones?(_float)?|terminals?|terminated?|terminations?|last"
    r"|(timelimit\.)?truncated|truncations?|time_?outs?|(ep|episode|traj)_(ends?|terminals?|dones?))",
    "start": r"(is_)?(first|(ep|episode|traj)_starts?)",
    "success": r"(is_)?((episode|task)_)?(success(es|ful)?|fail(ures?|ed)?)",
    "not_end": r"not_?(dones?|terminals?|terminated)|masks",
    "discount": r"discounts?",
}
# LeRobot's `next.reward` beside a `reward`, and what Gymnasium puts into `infos`.
_PREFIX = r"(next[/._]|infos?/)?"
_PATTERNS = {kind: re.compile(rf"{_PREFIX}({name})(/.+)?", re.I) for kind, name in _NAMES.items()}


@functools.lru_cache(maxsize=4096)
def outcome_named(path: str) -> Outcome | None:
    """By the path alone. Nothing under `obs` or `action` is one; all of a branch `reward` is."""
    return next((kind for kind, name in _PATTERNS.items() if name.fullmatch(path)), None)


def outcome_of(path: str, column: Array) -> Outcome | None:
    """As `outcome_named`, if the rows can be that: a few numbers, such as one for each agent."""
    if column.dtype == TEXT or column.is_large or len(column.row_shape) > 1:
        return None
    # A single number under this name is 1 - terminal. More are masks of something else.
    if "masks" in path.split("/") and math.prod(column.row_shape) != 1:
        return None
    return outcome_named(path)
