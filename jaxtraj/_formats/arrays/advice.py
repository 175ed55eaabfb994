"""What to tell someone whose file cannot be loaded unaided: its arrays, and the code to paste.

A call that fails when it is pasted is worse than no advice. So each call of `load` that would
settle a layout in doubt is tried on the file's own arrays before it is offered.
"""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxtraj._arrays.array import TEXT, Array, Arrays, Unreadable
from jaxtraj._arrays.dtypes import common_dtype
from jaxtraj._arrays.images import ByteStrings
from jaxtraj._base.errors import FormatError, Unsupported
from jaxtraj._base.paths import find_clash, root, under
from jaxtraj._containers.npz import Pickled
from jaxtraj._episodes.kinds import may_name_an_action
from jaxtraj._formats.arrays.layout import lay_out, name_arrays, ways_to_cut
from jaxtraj._formats.arrays.marks import Doubt

_MOST_SHOWN = 30

_MOST_CALLS = 6
_MOST_RENAMES = 3

_Call = dict[str, Any]
_AsLeaf = Callable[[Array | Unreadable], Array | Unreadable]
# By final path: an array, and whether it has a terminal row.
_Leaves = dict[str, tuple[Array | Unreadable, bool]]


def explain(problem: str, path: str, arrays: Arrays, calls: Sequence[Mapping[str, Any]]) -> str:
    """The problem, a line for each array, and a call of `load` for each set of arguments."""
    shown = list(arrays)[:_MOST_SHOWN]
    width = max(map(len, shown), default=0)
    lines = [f"{problem} It holds:"]
    lines += [f"  {name:<{width}}  {_described(arrays[name])}" for name in shown]
    if len(arrays) > len(shown):
        lines.append(f"  and {len(arrays) - len(shown)} more")
    if calls:
        lines.append(
            "Make the call that is true of this data; a folder of such files takes the same:"
        )
    for call in calls:
        given = "".join(f", {name}={value!r}" for name, value in call.items() if value)
        lines.append(f"  jaxtraj.load({path!r}, format='arrays'{given})")
    lines.append(
        "Episodes are options={'episodes': 'GROUP/*'}, 'axis' for the first axis or '/' for the "
        "whole file, or are marked by {'ends' | 'starts' | 'lengths' | 'splits': KEY}. For any "
        "other layout, pass the arrays to `jaxtraj.from_episodes` or `jaxtraj.Writer`."
    )
    return "\n".join(lines)


def conversion(path: str, members: Sequence[str] = ()) -> str:
    """The few lines that make a dataset of a pickle, or of an archive's pickled `members`."""
    if path.lower().endswith((".pt", ".pth")):
        module, data = "torch", f"torch.load({path!r}, weights_only=False)"
    else:
        module, data = "numpy", f"numpy.load({path!r}, allow_pickle=True)"
    stored = {named.path: name for name, named in name_arrays(tuple(members), ()).items()}
    if {"obs", "action"} <= stored.keys():
        loop = f"obs, action in zip(data[{stored['obs']!r}], data[{stored['action']!r}])"
        episode = "{'obs': obs, 'action': action}"
    else:
        loop = f"episode in data[{members[0]!r}]" if members else "episode in data"
        episode = "{'obs': episode['obs'], 'action': episode['action']}"
    return (
        "Unpickling runs code from the file. If you trust it, convert it once:\n"
        f"  import jaxtraj, {module}\n"
        f"  data = {data}\n"
        "  with jaxtraj.Writer('converted') as writer:\n"
        f"      for {loop}:  # Or however it holds its episodes.\n"
        f"          writer.add({episode})"
    )


def _described(array: object) -> str:
    if not isinstance(array, Array):
        return "pickled objects" if isinstance(array, Pickled) else "unreadable"
    kind = "bytes" if isinstance(array, ByteStrings) else array.dtype
    return f"{array.shape} {'text' if kind is array.dtype and kind == TEXT else kind}"


def working_calls(
    arrays: Arrays, given: Mapping[str, str], groups: Callable[[str], list[Arrays]], leaf: _AsLeaf
) -> list[_Call]:
    """The arguments of each call, likeliest first, and last those for data with no action.

    Args:
        arrays: All of the file's.
        given: The user's `rename`.
        groups: The arrays of each group that a pattern matches.
        leaf: What the reader makes of an array.
    """
    groups = functools.cache(groups)

    def working(ways: Iterable[Mapping[str, Any]], rename: Mapping[str, str]) -> Iterator[_Call]:
        for options in ways:
            pattern = options.get("episodes", "/")
            parts = [arrays] if pattern in ("/", "axis") else groups(pattern)
            if (call := _completed(parts, options, rename, leaf)) is not None:
                yield call

    def calls() -> Iterator[_Call]:
        first, options, ways = arrays, {}, _settled(arrays, {}, given)
        if not ways and (pattern := group_pattern(arrays)):
            first, options = next(filter(None, groups(pattern)), {}), {"episodes": pattern}
            if _settled(first, {}, given):
                ways = [own | options for own in ways_to_cut(first, given)]
        if found := list(itertools.islice(working(ways, given), _MOST_CALLS)):
            yield from found
            return
        for name in likely_actions(first)[:_MOST_RENAMES]:
            rename = {**{new: old for new, old in given.items() if old != name}, "action": name}
            yield from working(_settled(first, options, rename), rename)
        yield from working([options or {"episodes": "/"}], given)

    return list(itertools.islice(calls(), _MOST_CALLS))


def _settled(
    arrays: Arrays, options: Mapping[str, Any], rename: Mapping[str, str]
) -> list[Mapping[str, Any]]:
    """These options if they leave no doubt, or else those that would each remove it."""
    try:
        lay_out(arrays, options, rename)
    except Doubt as doubt:
        return [own for choice in doubt.choices for own in _settled(arrays, choice, rename)]
    except FormatError:
        return []
    return [options]


def _completed(
    groups: Sequence[Arrays], options: Mapping[str, Any], rename: Mapping[str, str], leaf: _AsLeaf
) -> _Call | None:
    """The call, leaving out the keys and groups that would stop it; `None` if nothing is left."""
    found = [_leaves(arrays, options, rename, leaf) for arrays in groups]
    sound = [leaves for leaves in found if leaves is not None]
    # A group without the actions of the others, such as one of statistics, is no episode.
    kept = [leaves for leaves in sound if "action" in map(root, leaves)] or sound
    paths = list(dict.fromkeys(path for leaves in kept for path in leaves))
    excluded = [path for path in paths if not _agree([leaves.get(path) for leaves in kept])]
    loaded = [
        path
        for path in paths
        if path not in excluded and root(path) != "next_obs"
        if all(isinstance(x := leaves[path][0], Array) and x.dtype != TEXT for leaves in kept)
    ]
    if not loaded or "action" in map(root, excluded) or find_clash(paths):
        return None
    on_error = "skip" if len(kept) < len(groups) else None
    return {"options": options, "rename": rename, "exclude": excluded, "on_error": on_error}


def _leaves(
    arrays: Arrays, options: Mapping[str, Any], rename: Mapping[str, str], leaf: _AsLeaf
) -> _Leaves | None:
    """`None` if these arrays give no episode."""
    try:
        layout = lay_out(arrays, options, rename)
    except FormatError:
        return None
    finals = dict(name_arrays(tuple(arrays), tuple(rename.items())).values())
    leaves = {finals[p]: (leaf(x), p in layout.with_terminal) for p, x in layout.arrays.items()}
    is_renamed = all(any(under(path, new) for path in leaves) for new in rename)
    return leaves if is_renamed and any(layout.lengths) else None


def _agree(alike: Sequence[tuple[Array | Unreadable, bool] | None]) -> bool:
    """Whether one key, as each group has it, lets a load pass."""
    if all(own and isinstance(own[0], Unsupported | ImportError) for own in alike):
        return True
    arrays = [own[0] for own in alike if own and isinstance(own[0], Array)]
    if len(arrays) < len(alike) or len({own[1] for own in alike if own}) > 1:
        return False
    dtypes = list({array.dtype for array in arrays})
    has_one_shape = len({array.shape[1:] for array in arrays}) == 1
    return has_one_shape and (len(dtypes) == 1 or common_dtype(dtypes) is not None)


def group_pattern(names: Iterable[str]) -> str | None:
    """The pattern for groups that look like episodes: siblings that are numbered, or are alike."""
    parts = [name.split("/") for name in names]
    for level in range(max(map(len, parts), default=0) - 1):
        members: dict[tuple[str, ...], set[str]] = collections.defaultdict(set)
        for part in parts:
            if len(part) > level + 1:
                members[tuple(part[: level + 1])].add("/".join(part[level + 1 :]))
        numbered = collections.Counter(
            "/".join([*group[:-1], match[1] + "*"])
            for group in members
            if (match := re.match(r"(\D*)\d", group[-1])) and _has_action(members[group])
        )
        alike = collections.Counter(
            "/".join([*group[:-1], "*"]) for group in members if _has_action(members[group], True)
        )
        if found := numbered or alike:
            return found.most_common(1)[0][0]
    return None


def likely_actions(arrays: Arrays) -> list[str]:
    """The arrays that a call may offer as the action: those named like one, or else any."""
    names = name_arrays(tuple(arrays), ())
    numbers = [
        name
        for name, array in arrays.items()
        if isinstance(array, Array) and array.dtype.kind in "iuf" and len(array.shape) < 4
    ]
    others = [name for name in numbers if root(names[name].path) not in ("obs", "next_obs")]
    others.sort(key=lambda name: len(arrays[name].shape) == 1)  # type: ignore[union-attr]
    return [name for name in others if may_name_an_action(name)] or others


def _has_action(members: set[str], is_usual: bool = False) -> bool:
    if is_usual:
        return any(root(name.path) == "action" for name in name_arrays(tuple(members), ()).values())
    return len(members) > 1 or any(map(may_name_an_action, members))
