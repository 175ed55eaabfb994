"""What to tell someone whose file cannot be loaded unaided: its arrays, and the code to paste."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxtraj._base.paths import root
from jaxtraj._columns.column import TEXT
from jaxtraj._columns.encoded import ByteStrings
from jaxtraj._columns.stored import Arrays, StoredArray
from jaxtraj._containers.npz import Pickled
from jaxtraj._formats.arrays.names import name_arrays

_MOST_SHOWN = 30
_MOST_CALLS = 6
_LIKE_ACTION = re.compile(r"(?<![a-z])(act(s|ions?)?|cmds?|commands?|ctrl|controls?|master|u)\b")


def explain(problem: str, path: str, arrays: Arrays, calls: Sequence[Mapping[str, Any]]) -> str:
    """The problem, a line for each array, and a call of `load` for each set of arguments."""
    shown = list(arrays)[:_MOST_SHOWN]
    width = max(map(len, shown), default=0)
    lines = [f"{problem} It holds:"]
    lines += [f"  {name:<{width}}  {_described(arrays[name])}" for name in shown]
    if len(arrays) > len(shown):
        lines.append(f"  and {len(arrays) - len(shown)} more")
    lines.append("Make the call that is true of this data; a folder of such files takes the same:")
    for call in calls[:_MOST_CALLS]:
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
        if isinstance(array, StoredArray) and array.dtype.kind in "iuf" and len(array.shape) < 4
    ]
    others = [name for name in numbers if root(names[name].path) not in ("obs", "next_obs")]
    others.sort(key=lambda name: len(arrays[name].shape) == 1)  # type: ignore[union-attr]
    return [name for name in others if _is_like_action(name)] or others


def _has_action(members: set[str], is_usual: bool = False) -> bool:
    if is_usual:
        return any(root(name.path) == "action" for name in name_arrays(tuple(members), ()).values())
    return len(members) > 1 or any(map(_is_like_action, members))


def _is_like_action(name: str) -> bool:
    return bool(_LIKE_ACTION.search(name.lower().replace("_", " ")))


def _described(array: object) -> str:
    if not isinstance(array, StoredArray):
        return "pickled objects" if isinstance(array, Pickled) else "unreadable"
    kind = "bytes" if isinstance(array, ByteStrings) else array.dtype
    return f"{array.shape} {'text' if kind is array.dtype and kind == TEXT else kind}"
