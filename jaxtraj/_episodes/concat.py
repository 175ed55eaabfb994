"""Joining datasets without a copy; with `pad`, after giving unlike parts the same leaves."""

import contextlib
import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import Array
from jaxtraj._arrays.dtypes import common_dtype
from jaxtraj._arrays.views import ReorderedArray, ZeroArray, fitted
from jaxtraj._base.arguments import whole_number
from jaxtraj._base.digest import digest
from jaxtraj._base.errors import FormatError, SelectionError
from jaxtraj._base.paths import find_clash, reroot, root
from jaxtraj._episodes.agreement import FPS_RANGE, Orders, Part, Rows, agree, joined_rate
from jaxtraj._episodes.corrections import CORRECTIONS, EDITS_DIGEST, with_corrections
from jaxtraj._episodes.episodes import Episodes, leaves_of, tasks_of
from jaxtraj._episodes.implied import dataset_id_leaf, implied_leaf, recount, with_present
from jaxtraj._episodes.kinds import kind_of
from jaxtraj._episodes.leaf import Leaf, join_leaves
from jaxtraj._episodes.meta import FrozenDict, Meta, comparable
from jaxtraj._episodes.mixture import DATASETS, part_names
from jaxtraj._episodes.selection import MIXTURE_KEYS, OBS_VIEWS, deciding_keys
from jaxtraj._episodes.subtasks import (
    NO_SUBTASK,
    SUBTASK_ID,
    SUBTASKS,
    holding,
    numbered,
    renumbered,
)
from jaxtraj._episodes.tasks import join_tasks

_SLOWEST_FIRST = ("none", "low_dim", "disk", "all")

# A leaf in each part that has it, by the part's name.
Holders = Mapping[Hashable, Leaf]
# Columns that are to get one shape and dtype, each with its part's name.
Kin = Sequence[tuple[Hashable, Array]]


def concat(
    parts: Iterable[Episodes] | Mapping[str, Episodes], *, pad: bool | Mapping[str, int] = False
) -> Episodes:
    """Puts datasets end to end. Nothing is read or copied, and each keeps its cache mode.

    `meta["id"]`, `episode_id`, `task_id` and `subtask_id` are renumbered for the whole.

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
    named = _with_one_list_of_subtasks(_named(parts), fills=pad is False)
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
    places = np.concatenate([part._places for part in members])
    return Episodes(recount(leaves, meta, tasks, info), meta, tasks, info, cache, origins, places)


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


def _with_one_list_of_subtasks(parts: dict[Any, Episodes], fills: bool) -> dict[Any, Episodes]:
    """With `fills`, a part that knows of no subtasks gets the leaf that the others have."""
    if len({tuple(part.subtasks) for part in parts.values()}) == 1:
        return parts
    numbers: dict[str, int] = {}
    numbered((text for part in parts.values() for text in part.subtasks), numbers)
    fills = fills and any(SUBTASK_ID in part.paths for part in parts.values())
    made = {}
    for name, part in parts.items():
        leaves = made[name] = dict(part._leaves)
        change = functools.partial(renumbered, texts=part.subtasks, numbers=numbers)
        for path, leaf in part._leaves.items():
            if kind_of(path, leaf) == "subtask":
                leaves[path] = holding(leaf, part.lengths, change)
        if fills and not part.subtasks and SUBTASK_ID not in leaves:
            leaves[SUBTASK_ID] = Leaf.per_episode(numbered([NO_SUBTASK] * len(part), numbers))
    whole = {SUBTASKS: list(numbers)}
    return {name: x._with(leaves=made[name], info=x._info | whole) for name, x in parts.items()}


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
    if EDITS_DIGEST in merged and merged[EDITS_DIGEST] is None:
        merged[EDITS_DIGEST] = digest([info.get(EDITS_DIGEST) for info in infos])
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


def without_other_parts(episodes: Episodes) -> Episodes:
    """A subset of a mixture, less the edits and corrections of the parts that it has nothing of."""
    info, names = dict(episodes.info), {entry.get("dataset") for entry in episodes.meta}
    kept = [info[DATASETS][name] for name in part_names(info) if name in names]
    if not kept:
        return episodes
    whole, own = merge_info(list(info[DATASETS].values())), merge_info(kept)
    if info.get(EDITS_DIGEST) == whole.get(EDITS_DIGEST):  # Or else the mixture has its own.
        info[EDITS_DIGEST] = own.get(EDITS_DIGEST)
    others = [one for one in whole.get(CORRECTIONS, ()) if one not in own.get(CORRECTIONS, ())]
    info[CORRECTIONS] = [one for one in info.get(CORRECTIONS) or () if one not in others]
    return episodes._with(info=info)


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


def padded_leaves(
    parts: Mapping[Hashable, Episodes], widths: Mapping[str, int]
) -> dict[str, list[Leaf]]:
    """For each path that any part has, a leaf for every part, all of one shape and dtype."""
    found = _holders(parts)
    _add_views(found, parts)
    wanted = _wanted_widths(widths, found)
    longest = max(int(part.lengths.max(initial=0)) for part in parts.values())
    # Made once each, so that `obs` and `next_obs` go on sharing a column and decode it once.
    widened, zeros = functools.cache(fitted), functools.cache(ZeroArray)

    def padded(
        path: str, part: Episodes, leaf: Leaf | None, shape: tuple[int, ...], dtype: np.dtype
    ) -> Leaf:
        if leaf is None:
            return _absent(path, part, zeros((longest + 1, *shape), dtype), found[path])
        return leaf.replace(column=widened(leaf.column, shape, dtype), widths=leaf.real_widths())

    leaves = {}
    for path, holders in found.items():
        kin = _with_views(path, found)
        spec = _shape(path, kin, wanted.get(path)), _dtype(path, kin)
        leaves[path] = [padded(path, x, holders.get(name), *spec) for name, x in parts.items()]
    return leaves


def _holders(parts: Mapping[Hashable, Episodes]) -> dict[str, dict[Hashable, Leaf]]:
    found: dict[str, dict[Hashable, Leaf]] = {}
    for name, part in parts.items():
        for path, leaf in leaves_of(part).items():
            if leaf.role == "present" or path == leaf.role == "dataset_id":
                continue  # The whole gets its own.
            if root(path) in MIXTURE_KEYS:
                raise FormatError(
                    f"Part {name!r} has a key named {root(path)!r}, which `pad` needs for the "
                    "whole. Rename or drop it with `select`."
                )
            found.setdefault(path, {})[name] = leaf
    clash = find_clash(found)
    if clash:
        first, second = (next(iter(found[path])) for path in clash)
        raise FormatError(
            f"Part {first!r} has {clash[0]!r} and part {second!r} has {clash[1]!r}, which cannot "
            f"both be leaves of one tree. Rename one: select({{{clash[1]!r}: {clash[0]!r}, ...}})"
        )
    for path, holders in found.items():
        if len({leaf.role for leaf in holders.values()}) > 1:
            roles = [(n, f"counted as {x.role}" if x.role else "data") for n, x in holders.items()]
            raise _unlike(path, roles, "Rename or drop one with `select`.")
    return found


def _add_views(found: dict[str, dict[Hashable, Leaf]], parts: Mapping[Hashable, Episodes]) -> None:
    """Where one part has `next_obs` or `goal_obs`, the others that can make it do."""
    for view in OBS_VIEWS:
        pairs = {path: reroot(path, view) for path in found if root(path) == "obs"}
        if not any(_has_whole(view, part) for part in parts.values()):
            pairs = {source: path for source, path in pairs.items() if path in found}
        for source, path in pairs.items():
            for name, observation in found[source].items():
                part, own = parts[name], found.get(path, {}).get(name)
                with contextlib.suppress(SelectionError):
                    own = own or implied_leaf(path, leaves_of(part), part._meta, tasks_of(part))
                    # A part that stores `next_obs` has its goal there, so the whole looks there.
                    is_view = view == "next_obs" and own.column is observation.column
                    own = own.replace(final=observation.final) if is_view else own
                    found.setdefault(path, {})[name] = own


def _has_whole(view: str, part: Episodes) -> bool:
    paths = {reroot(path, view) for path in part.paths if root(path) == "obs"}
    return bool(paths) and paths <= set(part.paths)


def _with_views(path: str, found: Mapping[str, Holders]) -> Kin:
    """The columns that must become alike: an observation's and its views', if a part's are."""
    own = [(name, leaf.column) for name, leaf in found[path].items()]
    if root(path) not in ("obs", *OBS_VIEWS):
        return own
    observations = found.get(reroot(path, "obs"), {})
    kin = {"obs": [(name, leaf.column) for name, leaf in observations.items()]}
    for view in OBS_VIEWS:
        columns = [(name, x.column) for name, x in found.get(reroot(path, view), {}).items()]
        pairs = [(x, observations[name].column) for name, x in columns if name in observations]
        if pairs and all((a.row_shape, a.dtype) == (b.row_shape, b.dtype) for a, b in pairs):
            kin[view] = columns
    return [entry for columns in kin.values() for entry in columns] if root(path) in kin else own


def _wanted_widths(widths: Mapping[str, int], found: Mapping[str, Holders]) -> dict[str, int]:
    vectors = [
        p for p, own in found.items() if any(len(x.column.row_shape) == 1 for x in own.values())
    ]
    others = [path for path in widths if path in found and path not in vectors]
    if others:
        raise ValueError(
            f"`pad` gives {others[0]!r} a width, but it is not a vector. Frames get their size "
            "from load's `resize`, and other leaves their shape from `map`."
        )
    keys = deciding_keys("pad", widths, vectors)
    return {p: whole_number(f"pad[{key!r}]", widths[key], least=1) for p, key in keys.items()}


def _shape(path: str, kin: Kin, width: int | None) -> tuple[int, ...]:
    name, widest = max(
        ((name, column.row_shape) for name, column in kin), key=lambda entry: entry[1]
    )
    if any(len(column.row_shape) != 1 for _, column in kin):
        if any(column.row_shape != widest for _, column in kin):
            raise _unlike(
                path,
                [(name, f"of shape {column.row_shape}") for name, column in kin],
                "Only vectors are widened. Give frames one size with load's `resize`, other "
                "leaves one shape with `map`, or each its own name with `select`.",
            )
        return widest
    if width is not None and width < widest[0]:
        raise ValueError(
            f"`pad` gives {path!r} the width {width}, but it has {widest[0]} in part {name!r}. "
            "Raise the width, or cut that part with `map`."
        )
    return widest if width is None else (width,)


def _dtype(path: str, kin: Kin) -> np.dtype:
    dtypes = [(name, column.dtype) for name, column in kin]
    remedy = "Give them one type with load's `dtypes`, or with `map`."
    common = common_dtype(dtype for _, dtype in dtypes)
    if common is None:
        raise _unlike(path, dtypes, f"No type holds all of these exactly. {remedy}")
    if len(kin[0][1].row_shape) >= 3 and len({dtype.kind in "biu" for _, dtype in dtypes}) > 1:
        raise _unlike(path, dtypes, f"Such frames are usually on different scales. {remedy}")
    return common


def _unlike(path: str, kinds: Sequence[tuple[Hashable, object]], remedy: str) -> FormatError:
    examples: dict[object, Hashable] = {}
    for name, kind in kinds:
        examples.setdefault(kind, name)
    found = ", but ".join(f"{kind} in {name!r}" for kind, name in examples.items())
    return FormatError(f"Cannot concatenate the parts: {path!r} is {found}. {remedy}")


def _absent(path: str, part: Episodes, zeros: Array, holders: Holders) -> Leaf:
    """Every episode begins at the first row, and has whatever the others have after its last."""
    nothing, like = np.zeros(len(part), np.int64), list(holders.values())
    # These zeros must not become the goal of an observation that the part does have.
    hides_goal = root(path) == "next_obs" and reroot(path, "obs") in leaves_of(part)
    has_terminal = all(leaf.has_terminal for leaf in like)
    return Leaf(
        zeros,
        nothing,
        max(leaf.stride for leaf in like),
        None if hides_goal else part.lengths - 1 + has_terminal,
        has_terminal,
        role=like[0].role,
        widths=nothing,
    )
