"""Joining datasets without a copy."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxtraj._arrays.views import ReorderedArray
from jaxtraj._base.errors import FormatError
from jaxtraj._episodes.agreement import FPS_RANGE, Orders, Part, Rows, agree, joined_rate
from jaxtraj._episodes.corrections import CORRECTIONS, with_corrections
from jaxtraj._episodes.episodes import Episodes
from jaxtraj._episodes.implied import dataset_id_leaf, recount, with_present
from jaxtraj._episodes.kinds import kind_of
from jaxtraj._episodes.leaf import join_leaves
from jaxtraj._episodes.meta import FrozenDict, Meta, comparable
from jaxtraj._episodes.padding import padded_leaves
from jaxtraj._episodes.parts import DATASETS, part_names
from jaxtraj._episodes.tasks import join_tasks

_SLOWEST_FIRST = ("none", "low_dim", "disk", "all")


def concat(
    parts: Iterable[Episodes] | Mapping[str, Episodes], *, pad: bool | Mapping[str, int] = False
) -> Episodes:
    """Puts datasets end to end. Nothing is read or copied, and each keeps its cache mode.

    `meta["id"]`, `episode_id` and `task_id` are renumbered for the whole.

    The parts of a list must mean the same. Joints that have the same names get the first part's
    order. Unlike control modes, quaternion orders, or rates over 1% apart are an error. The parts
    of a mapping may differ, and are joined by position.

    Args:
        parts: A list, or a mapping whose keys become `meta["dataset"]`. From a mapping, each
            part's `info` is in `info["datasets"]`, and `dataset_id` is its place.
        pad: Joins parts whose `spec` differs. A part that lacks a leaf gives zeros, and vectors
            are widened with zeros: to the widest, or as `{path: width}` says. The result also
            has `present`, which is True for real data, and from a mapping `dataset_id`.

    Examples:
        >>> both = jaxtraj.concat({"sim": episodes[:3], "real": episodes[10:12]})
        >>> len(both), both.meta[3]["dataset"], both.meta[3]["id"]
        (5, 'real', 3)
        >>> jaxtraj.concat({"sim": episodes}, pad={"action": 6})[0]["present"]["action"][0]
        array([ True,  True,  True,  True, False, False])
    """
    named = _named(parts)
    members, is_mapping = list(named.values()), isinstance(parts, Mapping)
    if not isinstance(pad, bool | Mapping):
        raise TypeError(f"`pad` is True, False or widths such as {{'action': 32}}, not {pad!r}.")
    if pad is False:
        _require_same_spec(named)
    info = merge_info([part.info for part in members])
    if is_mapping:
        info[DATASETS] = FrozenDict({name: part.info for name, part in named.items()})
    elif len(members) > 1:
        orders, info = agree([_as_part(name, part) for name, part in named.items()], info)
        members = _reordered(members, orders)
        named = dict(enumerate(members))
    if pad is False:
        alike = {path: [part._leaves[path] for part in members] for path in members[0].paths}
    else:
        alike = padded_leaves(named, {} if pad is True else pad)

    meta: list[Meta] = []
    for name, part in named.items():
        label = {"dataset": name} if is_mapping else {}
        meta += [Meta(m | label | {"id": n}) for n, m in enumerate(part._meta, len(meta))]
    lengths = [part.lengths for part in members]
    tasks = join_tasks([part._tasks for part in members], lengths)
    joined: dict[Any, Any] = {}
    leaves = {path: join_leaves(own, lengths, joined) for path, own in alike.items()}
    if pad is not False:
        if is_mapping or all("dataset_id" in part.paths for part in members):
            leaves["dataset_id"] = dataset_id_leaf(info, meta)
        leaves = with_present(leaves)
    cache = min((part.cache for part in members), key=_SLOWEST_FIRST.index)
    origins = [origin for part in members for origin in part._origins]
    return Episodes(recount(leaves, meta, tasks, info), meta, tasks, info, cache, origins)


def _named(parts: Iterable[Episodes] | Mapping[str, Episodes]) -> dict[Any, Episodes]:
    if isinstance(parts, Episodes):
        raise TypeError("`concat` takes a list of Episodes: concat([first, second]).")
    named: dict[Any, Episodes] = (
        dict(parts) if isinstance(parts, Mapping) else dict(enumerate(parts))
    )
    if not named:
        raise ValueError("`concat` needs at least one part.")
    for name, part in named.items():
        if not isinstance(part, Episodes):
            raise TypeError(f"Part {name!r} is a {type(part).__name__}, not an Episodes.")
    return named


def _as_part(number: int, part: Episodes) -> Part:
    leaves = {
        path: Rows(
            leaf.column.row_shape, leaf.column.dtype, kind_of(path, leaf) == "action", leaf.widths
        )
        for path, leaf in part._leaves.items()
        if not leaf.role
    }
    return Part(f"part {number}", part.info, part.meta, leaves)


def _reordered(parts: Sequence[Episodes], orders: Sequence[Orders]) -> list[Episodes]:
    # Made once each, so that `obs` and `next_obs` go on sharing a column.
    column = functools.cache(ReorderedArray)
    result = []
    for part, own in zip(parts, orders):
        leaves = dict(part._leaves)
        for path, order in own.items():
            leaves[path] = leaves[path].replace(column=column(leaves[path].column, order))
        result.append(part._with(leaves=leaves) if own else part)
    return result


def merge_info(infos: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What all agree on. A value on which they differ is `None`; the lists add up."""
    merged: dict[str, Any] = {}
    for key in dict.fromkeys(key for info in infos for key in info):
        first, *others = (info.get(key) for info in infos)
        agree = all(value is first or comparable(value) == comparable(first) for value in others)
        merged[key] = first if agree else None
    merged.pop(FPS_RANGE, None)
    if any(info.get("fps") or info.get(FPS_RANGE) for info in infos):
        merged |= joined_rate(infos)
    merged["splits"] = list(dict.fromkeys(n for info in infos for n in info.get("splits", ())))
    for key in ("skipped", "notices"):
        merged[key] = [entry for info in infos for entry in info.get(key, ())]
    if all(map(part_names, infos)):  # Parts of one name, as from both sides of a split, are one.
        by_name: dict[str, list[Any]] = {}
        for name, own in (item for info in infos for item in info[DATASETS].items()):
            by_name.setdefault(name, []).append(own)
        merged[DATASETS] = FrozenDict(
            {name: FrozenDict(merge_info(own)) for name, own in by_name.items()}
        )
    return with_corrections(merged, (c for info in infos for c in info.get(CORRECTIONS, ())))


def _require_same_spec(parts: Mapping[Any, Episodes]) -> None:
    def spec(part: Episodes) -> dict[str, str]:
        return {
            path: f"{leaf.column.dtype} of shape {leaf.column.row_shape}"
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
                + "\nMake them agree with `select`, or with load's `dtypes` and `resize`. To "
                "fill what a part lacks with zeros, pass pad=True."
            )
