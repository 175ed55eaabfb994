"""An episode's metadata as columns of LeRobot's list of episodes, each of which has one type."""

import json
from collections.abc import Mapping
from typing import Any

from jaxtraj._episodes.meta import plain
from jaxtraj._formats.lerobot.exported import EXACT_META
from jaxtraj._formats.lerobot.listing import PLUMBING
from jaxtraj._write.lerobot.splits import SOURCE_SPLITS
from jaxtraj._write.target import Episode, as_json

# Arrow's types. A "small" integer is one that a float holds too.
TYPES = {"bool": "bool", "small": "int64", "long": "int64", "float": "float64", "text": "string"}
_WIDER = {frozenset(("small", kind)): kind for kind in ("long", "float")}
# LeRobot has its own of these, and `load` names episodes by their number.
_RENAMED = {key: f"source_{key}" for key in ("name", "episode_index", "tasks")}
_MAX_COLUMNS = 256


def meta_columns(
    episode: Episode, kinds: Mapping[str, str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The values to store, and the kinds of all columns with them. Tasks are stored apart."""
    values: dict[str, Any] = {}
    exact: dict[str, Any] = {}
    kinds = dict(kinds)
    for key, value in _to_keep(episode).items():
        kind = _kind(value)
        known = kinds.get(key, kind)
        joined = kind if known == kind else _WIDER.get(frozenset((known, kind)))
        has_room = key in kinds or len(kinds) < _MAX_COLUMNS
        is_column = bool(joined and has_room and _is_column_name(key))
        if joined and is_column:
            values[key], kinds[key] = plain(value), joined
        # From a column, `load` takes a seed only if it is a whole number.
        if not is_column or (key == "seed" and kind not in ("small", "long")):
            exact[key] = value
    if not set(splits := episode.meta["splits"]) <= {"train"}:
        exact["splits"] = list(splits)
        values[SOURCE_SPLITS], kinds[SOURCE_SPLITS] = json.dumps(list(splits)), "text"
    if exact:
        values[EXACT_META], kinds[EXACT_META] = as_json("meta", exact), "text"
    return values, kinds


def _to_keep(episode: Episode) -> dict[str, Any]:
    """By the key that it will load under."""
    meta = {key: value for key, value in episode.meta.items() if value is not None}
    listed = meta.get("tasks")
    are_texts = isinstance(listed, tuple) and all(isinstance(text, str) for text in listed)
    if are_texts and set(meta["tasks"]) == {text for _, text in episode.tasks}:
        del meta["tasks"]
    return {
        _RENAMED.get(key, key): value
        for key, value in meta.items()
        if key not in ("task", "splits")
        # After a second conversion, the first source's name is the one worth keeping.
        if not (key in _RENAMED and _RENAMED[key] in meta)
    }


def _is_column_name(key: Any) -> bool:
    is_plain = isinstance(key, str) and key.isprintable() and key != ""
    return is_plain and key != SOURCE_SPLITS and not key.startswith(PLUMBING)


def _kind(value: Any) -> str:
    """Of the column that gives this value back; empty if there is none."""
    value = plain(value)
    if isinstance(value, bool | float):
        return "bool" if isinstance(value, bool) else "float"
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return "small" if abs(value) <= 2**53 else "long"
    if isinstance(value, str) and value.encode(errors="replace").decode() == value:
        return "text"
    return ""
