"""`info["names"]`: what a dataset calls the dimensions of each vector, usually its joints."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxtraj._base.paths import reroot, root
from jaxtraj._episodes.meta import FrozenDict
from jaxtraj._episodes.parts import DATASETS, part_names
from jaxtraj._episodes.selection import OBS_VIEWS

NAMES = "names"
# The paths that have names, but whose values `map` or `derive` made, in whatever order.
RECOMPUTED = "recomputed"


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
    if named := [path for path in listed if names_table(info).get(path)]:
        changes[RECOMPUTED] = sorted({*(info.get(RECOMPUTED) or ()), *named})
    if part_names(info):
        parts = info[DATASETS].items()
        changes[DATASETS] = FrozenDict({name: with_recomputed(own, paths) for name, own in parts})
    return FrozenDict({**info, **changes})


def with_names_moved(info: Mapping[str, Any], moves: Mapping[str, str]) -> FrozenDict:
    """The `info` after `select`, where `moves` has the old path for each new one."""
    changes: dict[str, Any] = {}
    if table := names_table(info):
        sources = {new: named_path(info, old) for new, old in moves.items()}
        sources = {new: old for new, old in sources.items() if named_path(info, new) != old}
        kept = {path: path for path in table if path not in sources}
        sources = kept | {new: old for new, old in sources.items() if old in table}
        changes[NAMES] = {new: table[old] for new, old in sources.items()}
        if recomputed := info.get(RECOMPUTED):
            changes[RECOMPUTED] = [new for new, old in sources.items() if old in recomputed]
    if part_names(info):
        changes[DATASETS] = FrozenDict(
            {n: with_names_moved(own, moves) for n, own in info[DATASETS].items()}
        )
    return FrozenDict({**info, **changes})
