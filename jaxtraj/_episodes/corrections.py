"""`info["corrections"]`: where a default gives other data than the files or a plain reading would.

Users see there what was done for them. A saved iterator state from before a correction existed is
refused with its `undo`.
"""

from collections.abc import Iterable, Mapping
from typing import Any

CORRECTIONS = "corrections"
# The key of `info` for the decisions of `load(edits=...)`, which a saved state must share.
EDITS_DIGEST = "edits_digest"


def correction(change: str, undo: str | None, key: str | None = None) -> dict[str, str | None]:
    """One entry of the list.

    Args:
        change: What was done, as a clause that names no file or episode, so that equal ones merge.
        undo: The argument that gives the data without it, such as `align="as_stored"`, if any.
        key: The leaf, if only its values differ: no path, shape, length or choice of episodes.
            Corrected frames have no entry, since their records are still the same ones.
    """
    return {"change": change, "undo": undo, "key": key}


def with_corrections(info: Mapping[str, Any], more: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """A copy of `info` that also lists these, each once. Without any, it has no such key."""
    entries = [*(info.get(CORRECTIONS) or ()), *more]
    distinct = list({tuple(entry.values()): entry for entry in entries}.values())
    others = {key: value for key, value in info.items() if key != CORRECTIONS}
    return others | {CORRECTIONS: distinct} if distinct else others


def following_leaves(info: Mapping[str, Any], sources: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """`info` for other leaves: `sources` pairs each one's path with those that it was made from."""
    entries, sources = info.get(CORRECTIONS) or (), list(sources)
    moved = []
    for entry in entries:
        if entry["key"] is None:
            moved.append(entry)
        moved += [{**entry, "key": new} for new, old in sources if old == entry["key"]]
    return with_corrections({**info, CORRECTIONS: ()}, moved)
