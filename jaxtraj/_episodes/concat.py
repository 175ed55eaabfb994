"""Joining datasets without a copy."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxtraj._base.errors import FormatError, listing, warn
from jaxtraj._episodes.episodes import Episodes
from jaxtraj._episodes.implied import recount
from jaxtraj._episodes.leaf import join_leaves
from jaxtraj._episodes.meta import Meta, comparable
from jaxtraj._episodes.tasks import join_tasks

_ORDER = "quaternion_order"
_SLOWEST_FIRST = ("none", "low_dim", "disk", "all")


def concat(parts: Iterable[Episodes] | Mapping[str, Episodes]) -> Episodes:
    """Puts datasets with the same `spec` end to end. Nothing is read or copied.

    `meta["id"]`, `episode_id` and `task_id` are renumbered for the whole.

    Args:
        parts: A list, or a mapping whose keys become `meta["dataset"]`.

    Example:
        >>> both = jaxtraj.concat({"sim": episodes[:3], "real": episodes[10:12]})
        >>> len(both), both.meta[3]["dataset"], both.meta[3]["id"]
        (5, 'real', 3)
    """
    if isinstance(parts, Episodes):
        raise TypeError("`concat` takes a list of Episodes: concat([first, second]).")
    named = dict(parts) if isinstance(parts, Mapping) else dict(enumerate(parts))
    if not named:
        raise ValueError("`concat` needs at least one part.")
    for name, part in named.items():
        if not isinstance(part, Episodes):
            raise TypeError(f"Part {name!r} is a {type(part).__name__}, not an Episodes.")
    _require_same_spec(named)

    meta: list[Meta] = []
    for name, part in named.items():
        label = {"dataset": name} if isinstance(parts, Mapping) else {}
        meta += [Meta(m | label | {"id": n}) for n, m in enumerate(part._meta, len(meta))]
    members = list(named.values())
    lengths = [part.lengths for part in members]
    tasks = join_tasks([part._tasks for part in members], lengths)
    joined: dict[Any, Any] = {}
    leaves = {
        path: join_leaves([part._leaves[path] for part in members], lengths, joined)
        for path in members[0].paths
    }
    cache = min((part.cache for part in members), key=_SLOWEST_FIRST.index)
    info = merge_info([part.info for part in members])
    return Episodes(recount(leaves, meta, tasks), meta, tasks, info, cache)


def merge_info(infos: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What all agree on. A value on which they differ is `None`; the lists add up."""
    merged: dict[str, Any] = {}
    for key in dict.fromkeys(key for info in infos for key in info):
        first, *others = (info.get(key) for info in infos)
        agree = all(value is first or comparable(value) == comparable(first) for value in others)
        merged[key] = first if agree else None
    merged["splits"] = list(dict.fromkeys(n for info in infos for n in info.get("splits", ())))
    for key in ("skipped", "notices"):
        merged[key] = [entry for info in infos for entry in info.get(key, ())]
    if len(orders := {info[_ORDER] for info in infos if isinstance(info.get(_ORDER), str)}) > 1:
        warn(
            f"Joining data whose quaternions are in different orders, {listing(sorted(orders))}, "
            "so one rotation has different values in them. Load each kind apart (see "
            "info['quaternion_order']), and convert one of them."
        )
    return merged


def _require_same_spec(parts: Mapping[Any, Episodes]) -> None:
    def spec(part: Episodes) -> dict[str, str]:
        return {
            path: f"{leaf.column.dtype} of shape {leaf.column.shape}"
            + (f" counted by jaxtraj as {leaf.role}" if leaf.role else "")
            for path, leaf in part._leaves.items()
        }

    (first, expected), *others = ((name, spec(part)) for name, part in parts.items())
    for name, found in others:
        differences = [
            f"  {path!r} is {expected.get(path, 'absent')} in {first!r}, "
            f"but {found.get(path, 'absent')} in {name!r}"
            for path in expected | found
            if expected.get(path) != found.get(path)
        ]
        if differences:
            raise FormatError(
                f"Cannot concatenate parts {first!r} and {name!r}:\n"
                + "\n".join(differences[:12])
                + "\nMake them agree with `select`, or with load's `dtypes` and `resize`."
            )
