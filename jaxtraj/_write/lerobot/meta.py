"""An episode's metadata as columns of LeRobot's list of episodes, each of which has one type."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxtraj._base.errors import listing
from jaxtraj._episodes.meta import plain
from jaxtraj._formats.lerobot.listing import PLUMBING

# Arrow's types. A "small" integer is one that a float holds too.
TYPES = {"bool": "bool", "small": "int64", "long": "int64", "float": "float64", "text": "string"}
_WIDER = {frozenset(("small", kind)): kind for kind in ("long", "float")}
# LeRobot numbers episodes itself, and `load` names them by that number.
_RENAMED = {"name": "source_name", "splits": "source_splits"}
_RENAMED |= {"episode_index": "source_episode_index"}
_MAX_COLUMNS = 256
_LEFT_OUT = "The metadata {} is left out where {}."


def meta_columns(
    meta: Mapping[str, Any], kinds: Mapping[str, str], notice: Callable[[str], None]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The values to store, and the kinds of all columns with them. Tasks are stored apart."""
    values, kinds = {}, dict(kinds)
    given = {key: value for key, value in meta.items() if key not in ("task", "tasks")}
    if set(given.get("splits") or ()) <= {"train"}:
        given.pop("splits", None)
    else:
        notice(
            "LeRobot trains on all episodes, so all are in the split 'train'. Their own splits are "
            "in the metadata 'source_splits'. To hold some out, save them to another folder."
        )
    as_json = []
    for key, value in given.items():
        # After a second conversion, the first source's name is the one worth keeping.
        if value is None or given.get(_RENAMED.get(key, "")) is not None:
            continue
        name = _RENAMED.get(key, key)
        stored, kind = _as_column(value)
        known = kinds.get(name, kind)
        joined = kind if known == kind else _WIDER.get(frozenset((known, kind)))
        if not (isinstance(name, str) and name.isprintable()) or name.startswith(PLUMBING):
            notice(f"The metadata {key!r} is left out, since LeRobot cannot hold that name.")
        elif name not in kinds and len(kinds) >= _MAX_COLUMNS:
            notice(f"Only the first {_MAX_COLUMNS} keys of metadata are stored.")
        elif not kind:
            notice(_LEFT_OUT.format(repr(key), "it is neither a number, a text nor JSON"))
        elif not joined:
            notice(_LEFT_OUT.format(repr(key), f"it is not {TYPES[known]}, as it was at first"))
        else:
            values[name], kinds[name] = stored, joined
            if kind == "text" and not isinstance(value, str) and key != "splits":
                as_json.append(key)
    if as_json:
        notice(f"The metadata {listing(as_json)} is stored as JSON text, and loads as that.")
    return values, kinds


def _as_column(value: Any) -> tuple[Any, str]:
    """The value to store and its kind, which is empty if it has none."""
    value = plain(value)
    if isinstance(value, bool | float):
        return value, "bool" if isinstance(value, bool) else "float"
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return value, "small" if abs(value) <= 2**53 else "long"
    try:
        if not isinstance(value, str):
            value = json.dumps(value, ensure_ascii=False, default=_as_list)
        value.encode()
    except (TypeError, ValueError, RecursionError):
        return None, ""
    return value, "text"


def _as_list(value: Any) -> Any:
    if not hasattr(value, "__array__"):
        raise TypeError
    return np.asarray(value).tolist()
