"""What is joined must mean the same: one rule for `load` of several files and `concat` of a list.

Joints that have the same names are put in one order. Unlike control modes, quaternion orders and
rates are refused. The named parts of a mixture differ on purpose, so only those of one name are
compared.

Joints are matched by `info["names"]`, which is what a dataset calls the dimensions of each vector.
The functions at the end keep that table true through `select`, `map` and `derive`.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._base.errors import FormatError, listing
from jaxtraj._base.paths import reroot, root
from jaxtraj._episodes.corrections import correction, with_corrections
from jaxtraj._episodes.meta import FrozenDict, comparable
from jaxtraj._episodes.mixture import DATASETS, part_names
from jaxtraj._episodes.selection import OBS_VIEWS

# Where the joined parts' `fps` are not all known and equal: the lowest and the highest known one.
FPS_RANGE = "fps_range"
_RATE_TOLERANCE = 0.01
_MIX = "To mix them on purpose, give `jaxtraj.concat` a mapping: concat({'a': a, 'b': b})."
_REORDERED = "the joints of what was joined were put in one order, by their names"
_BY_POSITION = "the datasets, each loaded by itself, in a mapping: jaxtraj.concat({'a': a, 'b': b})"

# For each path, the stored position of each dimension.
Orders = dict[str, tuple[int, ...]]

NAMES = "names"
# The paths that have names, but whose values `map` or `derive` made, in whatever order.
RECOMPUTED = "recomputed"


class Rows(NamedTuple):
    """A leaf's rows, and in a padded mixture, its `Leaf.widths`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    is_action: bool
    widths: np.ndarray | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """A file or an `Episodes` that is to be joined, with only its chosen episodes and leaves."""

    label: str
    info: Mapping[str, Any]
    meta: Sequence[Mapping[str, Any]]
    leaves: Mapping[str, Rows]


class Agreement(NamedTuple):
    """How to join the parts.

    Attributes:
        orders: For each part, the leaves whose dimensions must be reordered.
        info: For the whole.
    """

    orders: list[Orders]
    info: dict[str, Any]


@dataclasses.dataclass(eq=False)
class _Robot:
    """The episodes of a part that one `info` describes: all, or those of one name in a mixture.

    Attributes:
        leaves: Those that it really has, each at its real shape.
        joints: For the vectors with a unique name for each dimension, those names as stored.
        joined: The same names, in the order that they are to have.
    """

    part: int
    name: Hashable
    label: str
    info: Mapping[str, Any]
    meta: Sequence[Mapping[str, Any]]
    leaves: Mapping[str, Rows]

    def __post_init__(self) -> None:
        self.joints: dict[str, tuple[str, ...]] = {}
        for path, rows in self.leaves.items() if names_table(self.info) else ():
            names = _joints(self.info, path)
            if rows.shape == (len(names),) == (len(set(names)),):
                self.joints[path] = names
        self.joined = dict(self.joints)


def agree(
    parts: Sequence[Part], info: Mapping[str, Any], listed: Sequence[Mapping[str, Any]] = ()
) -> Agreement:
    """Refuses parts that cannot mean the same, and says how the others come to.

    Args:
        parts: In their order.
        info: Theirs, merged.
        listed: From `load`, the `info` of every file, chosen or not. The first to name some joints
            decides their order, so that two selections from the same files have the same.
    """
    is_mixture = bool(part_names(info))
    robots = [robot for number, part in enumerate(parts) for robot in _robots(number, part)]
    groups: dict[Hashable, list[_Robot]] = {}
    for robot in robots:
        groups.setdefault(robot.name if is_mixture else None, []).append(robot)
    infos: dict[Any, FrozenDict] = {}
    for name, group in groups.items():
        _require_one_control_mode(group, is_load=bool(listed))
        _require_one_quaternion_order(group, is_load=bool(listed))
        _require_one_rate(group)
        _order_joints(group, () if is_mixture else listed)
        infos[name] = _described(info[DATASETS][name] if is_mixture else info, group)

    orders: list[Orders] = [{} for _ in parts]
    for robot in robots:
        for path in robot.joints:
            order = _order(robot, path)
            if order:
                orders[robot.part][path] = order
    for robot in robots:
        for path, order in orders[robot.part].items():
            if path in robot.leaves and _order(robot, path) != order:
                raise FormatError(
                    f"Cannot join {parts[robot.part].label}: only some parts of this mixture have "
                    f"the joints of {path!r} in another order. Join the datasets of each name "
                    "first, then mix the results."
                )

    if is_mixture:
        whole = {**info, DATASETS: FrozenDict({**info[DATASETS], **infos})}
    else:
        whole = dict(infos.get(None, info))
    reordered = dict.fromkeys(path for own in orders for path in own)
    corrections = [correction(_REORDERED, _BY_POSITION, path) for path in reordered]
    return Agreement(orders, with_corrections(whole, corrections))


def joined_rate(infos: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """`fps`, which is the first if all are known and close, and what a later join must know."""
    rates = [rate for info in infos for rate in _rates(info)]
    if not rates or not _is_one_rate(rates):
        return {"fps": None}
    is_known = all(info.get("fps") for info in infos)
    fps = infos[0]["fps"] if is_known else None
    if is_known and min(rates) == max(rates):
        return {"fps": fps}
    return {"fps": fps, FPS_RANGE: [min(rates), max(rates)]}


def _robots(number: int, part: Part) -> Iterator[_Robot]:
    members: dict[Hashable, Any] = {None: range(len(part.meta))} if part.meta else {}
    if part_names(part.info):
        members = {}
        for episode, entry in enumerate(part.meta):
            members.setdefault(entry.get("dataset"), []).append(episode)
    for name, episodes in members.items():
        info, label, meta = part.info, part.label, part.meta
        if name in part_names(info):
            info, label = info[DATASETS][name], f"{name!r} of {label}"
            meta = [meta[episode] for episode in episodes]
        leaves = {}
        for path, rows in part.leaves.items():
            if rows.widths is None:
                leaves[path] = rows
                continue
            width = int(rows.widths[episodes].max())
            if width:
                shape = (width,) if len(rows.shape) == 1 else rows.shape
                leaves[path] = Rows(shape, rows.dtype, rows.is_action)
        yield _Robot(number, name, label, info, meta, leaves)


def _require_one_control_mode(robots: Sequence[_Robot], is_load: bool) -> None:
    acting = [robot for robot in robots if any(rows.is_action for rows in robot.leaves.values())]
    found = _unlike(acting, "control_mode")
    if found:
        raise FormatError(
            f"Cannot join actions of different control modes: {_examples(found)}. "
            f"{_keep_one('control_mode', found[0][0], is_load)} {_MIX}"
        )


def _require_one_quaternion_order(robots: Sequence[_Robot], is_load: bool) -> None:
    def may_hold_one(rows: Rows) -> bool:
        return rows.dtype.kind not in "biuO" and math.prod(rows.shape) >= 4

    rotating = [robot for robot in robots if any(map(may_hold_one, robot.leaves.values()))]
    found = _unlike(rotating, "quaternion_order")
    if found:
        raise FormatError(
            f"Cannot join data whose quaternions are in different orders: {_examples(found)}. "
            f"{_keep_one('quaternion_order', found[0][0], is_load)} Or convert one kind with "
            f"`map`, and before `concat` say so: episodes.with_meta(quaternion_order="
            f"[{found[0][0]!r}] * len(episodes)). {_MIX}"
        )


def _unlike(robots: Sequence[_Robot], key: str) -> list[tuple[Any, str]]:
    """Each value of a meta key with who has it, if joining is what would mix them."""
    found: dict[Hashable, tuple[Any, str]] = {}
    most = 0
    for robot in robots:
        own = {comparable(m[key]): m[key] for m in robot.meta if m.get(key) is not None}
        most = max(most, len(own))
        for code, value in own.items():
            found.setdefault(code, (value, robot.label))
    return list(found.values()) if len(found) > most else []


def _examples(found: Sequence[tuple[Any, str]]) -> str:
    return ", but ".join(f"{value!r} in {label}" for value, label in found[:6])


def _keep_one(key: str, value: Any, is_load: bool) -> str:
    if is_load:
        return f"Keep one kind with where=lambda meta: meta.get({key!r}) == {value!r}."
    return f"Keep one kind with episodes.filter(lambda meta: meta.get({key!r}) == {value!r})."


def _require_one_rate(robots: Sequence[_Robot]) -> None:
    labels = {rate: robot.label for robot in reversed(robots) for rate in _rates(robot.info)}
    if labels and not _is_one_rate(list(labels)):
        low, high = min(labels), max(labels)
        raise FormatError(
            f"Cannot join data of different rates: fps is {low:g} in {labels[low]}, but {high:g} "
            f"in {labels[high]}, so a step would stand for two durations. Load each by itself, and "
            f"bring them to one rate with `subsample`. {_MIX}"
        )


def _rates(info: Mapping[str, Any]) -> list[float]:
    fps, ends = info.get("fps"), list(info.get(FPS_RANGE) or ())
    if not (isinstance(fps, int | float) and 0 < fps < math.inf):
        return ends
    return ends if ends and ends[0] <= fps <= ends[1] else [fps]  # `save` may have set another.


def _is_one_rate(rates: Sequence[float]) -> bool:
    return max(rates) / min(rates) <= 1 + _RATE_TOLERANCE + 1e-12


def _joints(info: Mapping[str, Any], path: str) -> tuple[str, ...]:
    return flat_names(names_table(info).get(named_path(info, path)))


def _order_joints(robots: Sequence[_Robot], listed: Sequence[Mapping[str, Any]]) -> None:
    """Sets each robot's `joined`."""
    for path in dict.fromkeys(path for robot in robots for path in robot.joints):
        named = [robot for robot in robots if path in robot.joints]
        firsts: dict[frozenset[str], tuple[str, ...]] = {}
        for names in [*(_joints(info, path) for info in listed), *(r.joints[path] for r in named)]:
            if len(set(names)) == len(names):
                firsts.setdefault(frozenset(names), names)
        for robot in named:
            robot.joined[path] = firsts[frozenset(robot.joints[path])]
        if any(_order(robot, path) for robot in named):
            _require_as_named(named, path)
        _require_no_swap({robot.joined[path]: robot for robot in named}, path)


def _order(robot: _Robot, path: str) -> tuple[int, ...] | None:
    stored, joined = robot.joints.get(path, ()), robot.joined.get(path, ())
    return None if stored == joined else tuple(map(stored.index, joined))


def _require_as_named(robots: Sequence[_Robot], path: str) -> None:
    """A user's function may have put the joints in one order already."""
    for robot in robots:
        if named_path(robot.info, path) in (robot.info.get(RECOMPUTED) or ()):
            raise FormatError(
                f"Cannot join {robot.label}: the parts name the joints of {path!r} in different "
                "orders, and after `map` or `derive` its names may not hold. Join first and change "
                "the values afterwards. If the order is the same by now, give `jaxtraj.concat` a "
                "mapping, which goes by position: concat({'a': a, 'b': b})."
            )


def _require_no_swap(examples: Mapping[tuple[str, ...], _Robot], path: str) -> None:
    """Other names may be other words for the same joints, unless the shared ones are swapped."""
    by_width: dict[int, tuple[str, ...]] = {}
    for names, robot in examples.items():
        first = by_width.setdefault(len(names), names)
        if [name for name in names if name in first] != [name for name in first if name in names]:
            raise FormatError(
                f"Cannot join {path!r}, whose joints are {listing(first, 16)} in "
                f"{examples[first].label}, but {listing(names, 16)} in {robot.label}. Load each by "
                "itself, put them in one order with `map`, and give `jaxtraj.concat` a mapping, "
                "which goes by position: concat({'a': a, 'b': b})."
            )


def _described(info: Mapping[str, Any], robots: Sequence[_Robot]) -> FrozenDict:
    """The merged `info`, with the rate and the names of these robots once they are joined."""
    described = {key: value for key, value in info.items() if key not in (FPS_RANGE, RECOMPUTED)}
    described |= joined_rate([robot.info for robot in robots])
    tables = []
    for robot in robots:
        moved = [path for path in robot.joints if _order(robot, path)]
        changes = {named_path(robot.info, path): list(robot.joined[path]) for path in moved}
        tables.append({**names_table(robot.info), **changes})
    if any(tables):
        paths = dict.fromkeys(path for table in tables for path in table)
        described[NAMES] = {path: _shared([table.get(path) for table in tables]) for path in paths}
    recomputed = {path for robot in robots for path in robot.info.get(RECOMPUTED) or ()}
    if recomputed:
        described[RECOMPUTED] = sorted(recomputed)
    return FrozenDict(described)


def _shared(names: Sequence[Any]) -> Any:
    """The names that all give who give any."""
    first, *others = [own for own in names if own] or [None]
    return (
        first
        if all(own is first or flat_names(own) == flat_names(first) for own in others)
        else None
    )


def names_table(info: Mapping[str, Any]) -> Mapping[str, Any]:
    table = info.get(NAMES)
    return table if isinstance(table, Mapping) else {}


def named_path(info: Mapping[str, Any], path: str) -> str:
    """Where the leaf's names are listed. A view that has none goes by its observation's."""
    is_view = root(path) in OBS_VIEWS and not names_table(info).get(path)
    return reroot(path, "obs") if is_view else path


def flat_names(names: Any) -> tuple[str, ...]:
    """LeRobot also has `{"motors": [...]}`, `[[...]]` and `{name: position}`."""
    if isinstance(names, Mapping):
        if all(type(position) is int for position in names.values()):
            return tuple(sorted(names, key=names.__getitem__))
        names = list(names.values())
    if isinstance(names, list | tuple):
        return tuple(name for group in names for name in flat_names(group))
    return (names,) if isinstance(names, str) else ()


def with_recomputed(info: Mapping[str, Any], paths: Iterable[str]) -> Mapping[str, Any]:
    """The `info` after a user's function made these leaves."""
    paths = list(paths)
    changes: dict[str, Any] = {}
    listed = [named_path(info, path) for path in paths]
    named = [path for path in listed if names_table(info).get(path)]
    if named:
        changes[RECOMPUTED] = sorted({*(info.get(RECOMPUTED) or ()), *named})
    if part_names(info):
        parts = info[DATASETS].items()
        changes[DATASETS] = FrozenDict({name: with_recomputed(own, paths) for name, own in parts})
    return FrozenDict({**info, **changes})


def with_names_moved(info: Mapping[str, Any], moves: Mapping[str, str]) -> FrozenDict:
    """The `info` after `select`, where `moves` has the old path for each new one."""
    changes: dict[str, Any] = {}
    table = names_table(info)
    if table:
        sources = {new: named_path(info, old) for new, old in moves.items()}
        sources = {new: old for new, old in sources.items() if named_path(info, new) != old}
        kept = {path: path for path in table if path not in sources}
        sources = kept | {new: old for new, old in sources.items() if old in table}
        changes[NAMES] = {new: table[old] for new, old in sources.items()}
        recomputed = info.get(RECOMPUTED)
        if recomputed:
            changes[RECOMPUTED] = [new for new, old in sources.items() if old in recomputed]
    if part_names(info):
        changes[DATASETS] = FrozenDict(
            {n: with_names_moved(own, moves) for n, own in info[DATASETS].items()}
        )
    return FrozenDict({**info, **changes})
