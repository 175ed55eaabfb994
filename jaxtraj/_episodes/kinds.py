"""What a leaf is: an observation, an action, or an outcome such as a reward or an end flag.

Formats say none of this. So it goes by the names that they and users give a leaf, or else by the
path that it had before it was renamed.

How sure a name must be depends on what a mistake would cost. So some rules come in a strict and a
loose form, which stand side by side here.
"""

import functools
import math
import re

from jaxtraj._arrays.array import TEXT, Array
from jaxtraj._base.paths import root, words
from jaxtraj._episodes.leaf import Kind, Leaf, Outcome
from jaxtraj._episodes.selection import OBS_VIEWS
from jaxtraj._episodes.subtasks import SUBTASK_ID

# Other spellings of our paths, which are sure enough for a user's own arrays to be renamed by.
SPELLINGS = {
    "obs": ("observations", "observation"),
    "next_obs": ("next_observations", "next_observation"),
    "action": ("actions", "acts"),
    "reward": ("rewards", "rews"),
    "terminated": ("terminals", "terminations"),
    "truncated": ("timeouts", "truncations"),
    "done": ("dones",),
}
# Looser, since these rename nothing: for datasets that keep their own names, such as openpi's.
ACTION_ALIASES = (*SPELLINGS["action"], "act")
OBSERVATION_ALIASES = (*SPELLINGS["obs"], "state", "states", "proprio")
_LIKE_ACTION = re.compile(
    rf"(?<![a-z])(action|{'|'.join(ACTION_ALIASES)}|cmds?|commands?|ctrl|controls?|master|u)\b"
)

# In any file these roots have a row for each step, so another number of rows is damage.
ALWAYS_PER_STEP = ("action", "reward")
# So have these, once a reader has made leaves of them. Until then a `success` may be one value.
PER_STEP = (
    *("obs", "next_obs", *ALWAYS_PER_STEP),
    *("done", "terminated", "truncated", "success", "fail"),
)

_RATES = re.compile(
    r"vel(ocit(y|ies))?(?![a-z])|speed|twist|accel|qacc|force|torque|effort|wrench|tactile", re.I
)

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

# Looser than `_NAMES`, by stems. A flag of such a name only makes a reader ask where episodes end.
LIKE_EPISODE = r"(ep|traj|demo|rollout|path|seq)\w*"
_WHOSE = rf"(is_)?(({LIKE_EPISODE}|env|game|real|true|next|all|time_?limit|agent\w*)_)?"
_OF_EPISODE = r"(is_)?((ep|traj|demo|rollout)\w*_)?"
_ENDED = r"(dones?|termina\w+)"
LIKE_STOPPED = rf"({_ENDED}|truncat\w+)"
LIKE_FLAG: dict[Outcome, str] = {
    "end": rf"{_WHOSE}({LIKE_STOPPED}|dones?_\w+|time_?outs?|last(_step)?|over|finished)"
    rf"|{_OF_EPISODE}end(s|ed)?(_i\w+|_flags?)?|(is_)?end_of_{LIKE_EPISODE}",
    "start": rf"{_WHOSE}(firsts?(_step)?|resets?(_flags?)?)|is_init"
    rf"|(is_)?(new|start_of)_{LIKE_EPISODE}|{_OF_EPISODE}(starts?|begins?)(_i\w+|_flags?)?",
    "not_end": rf"no[nt]_?{_ENDED}|cont(inues?)?",
    "discount": rf"masks|{_NAMES['discount']}",
}


def names_an_action(name: str) -> bool:
    """By whole words: `base_action` and `leftActions`, but not `interaction_force`."""
    return not {"action", "actions"}.isdisjoint(words(name))


def names_a_label(name: str) -> bool:
    """An action, but not an earlier one, which a policy may observe."""
    return names_an_action(name) and {"last", "prev", "previous"}.isdisjoint(words(name))


def is_action_path(path: str) -> bool:
    return names_a_label(root(path)) or root(path) in ACTION_ALIASES


def may_name_an_action(name: str) -> bool:
    """Loosely, as `cmd` or `u`, since the array is only offered to the user as the action."""
    return bool(_LIKE_ACTION.search(name.lower().replace("_", " ")))


def names_the_next_step(name: str) -> bool:
    return "next" in words(name)


def names_the_future(name: str) -> bool:
    """A next state, or the pose at which a demonstration ends."""
    return names_the_next_step(name) or words(name)[-3:] == ("demo", "end", "pose")


def is_under_the_future(path: str) -> bool:
    """A next step or a goal. Only the root tells, since all under `obs` was seen at its step."""
    return root(path) in ("next", *OBS_VIEWS) or path.startswith(("next_", "next."))


def names_a_rate(path: str) -> bool:
    """A velocity, an acceleration or a force."""
    return bool(_RATES.search(path))


def kind_of(path: str, leaf: Leaf) -> Kind | None:
    if leaf.role or root(path) in ("present", *OBS_VIEWS):
        return None
    if root(path) == "obs":
        return "observation"
    if is_action_path(path):
        return "action"
    if path == SUBTASK_ID:
        return "subtask"
    return outcome_of(path, leaf.column) or leaf.kind


def renamed(leaf: Leaf, old: str, new: str) -> Leaf:
    """The leaf for its new path. It stays what it was, unless that path says otherwise."""
    if old == new:
        return leaf
    is_next = root(new) != "obs" and (leaf.is_next or root(old) == "next_obs")
    is_goal = leaf.is_goal or root(old) == "goal_obs"
    return leaf.replace(is_next=is_next, is_goal=is_goal, kind=kind_of(old, leaf))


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
