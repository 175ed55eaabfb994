"""What to tell someone whose file cannot be loaded unaided: its arrays, and the code to paste."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxtraj._arrays.column import TEXT
from jaxtraj._arrays.encoded import ByteStrings
from jaxtraj._arrays.stored import Arrays, StoredArray
from jaxtraj._containers.npz import Pickled
from jaxtraj._formats.arrays.names import name_arrays

_MOST_SHOWN = 30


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
    if not isinstance(array, StoredArray):
        return "pickled objects" if isinstance(array, Pickled) else "unreadable"
    kind = "bytes" if isinstance(array, ByteStrings) else array.dtype
    return f"{array.shape} {'text' if kind is array.dtype and kind == TEXT else kind}"
