"""What a leaf is: by its path, or else by the path that it had before it was renamed."""

import re

from jaxtraj._base.paths import root
from jaxtraj._episodes.leaf import Kind, Leaf
from jaxtraj._episodes.outcomes import outcome_of
from jaxtraj._episodes.selection import OBS_VIEWS

# Also `base_action`, `action_dict` and `actions_abs`. An earlier action is an observation.
_ACTION = re.compile(r"acts?|(?!(last|prev|previous)[_.])(.*[_.])?actions?([_.].*)?", re.I)


def kind_of(path: str, leaf: Leaf) -> Kind | None:
    if leaf.role or root(path) in ("present", *OBS_VIEWS):
        return None
    if root(path) == "obs":
        return "observation"
    if _ACTION.fullmatch(root(path)):
        return "action"
    return outcome_of(path, leaf.column) or leaf.kind


def renamed(leaf: Leaf, old: str, new: str) -> Leaf:
    """The leaf for its new path. It stays what it was, unless that path says otherwise."""
    if old == new:
        return leaf
    is_next = root(new) != "obs" and (leaf.is_next or root(old) == "next_obs")
    return leaf.replace(is_next=is_next, kind=kind_of(old, leaf))
