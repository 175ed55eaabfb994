"""From the arrays of a file or group to its episodes: their rows, paths and metadata.

Which array is the action decides how many steps there are. So each array is first given its path,
and the one that it will have after `rename`. Then the rows are cut, and the arrays are sorted by
their lengths into leaves, metadata and the rest.
"""

import collections
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxtraj._arrays.array import Array, Arrays
from jaxtraj._arrays.chunked import unstacked
from jaxtraj._arrays.images import ByteStrings
from jaxtraj._base.errors import FormatError, Unsupported
from jaxtraj._base.paths import find_clash, moved, no_match, reroot, root, under
from jaxtraj._episodes.kinds import ALWAYS_PER_STEP, SPELLINGS, names_the_future
from jaxtraj._formats.arrays.marks import (
    KINDS,
    Doubt,
    Mark,
    choices,
    joined,
    possible_kind,
    possible_marks,
    read_mark,
    usual_marks,
    whole_numbers,
)

_USUAL_PATHS = {name: path for path, names in SPELLINGS.items() for name in names}
_PREFIXED = re.compile(r"(next_)?(?:obs|observations?)([_.])(.+)", re.DOTALL)

_OBSERVATIONS = ("obs", "next_obs")
# In an episode of one step, these are taken for single values and not for rows.
_OF_THE_EPISODE = ("success", "seed", "task")
_ABOUT_THE_FILE = ("meta", "metadata")


class Named(NamedTuple):
    """A stored array's `path` as the reader gives it, and its `final` one after `rename`."""

    path: str
    final: str


@functools.lru_cache(maxsize=64)  # Every file of a folder asks the same.
def name_arrays(stored: tuple[str, ...], rename: tuple[tuple[str, str], ...]) -> dict[str, Named]:
    """The path of each array, by its stored name.

    Usual names become ours, as `observations` does `obs`. But an array keeps its stored name where
    `rename` speaks of it by that, and where the usual path would collide with another's.
    """
    moves = {old: new for new, old in rename}

    def final(path: str) -> str:
        return moved(path, moves)

    def is_moved(path: str) -> bool:
        return any(under(path, old) for old in moves)

    usual = {name: _usual_path(name) for name in stored}
    paths = {name: name if is_moved(name) else usual[name] for name in stored}
    # `obs` goes before `observations`, and `observations` before `obs_rgb`.
    for is_turn in (lambda name: root(name) not in _USUAL_PATHS, lambda name: True):
        finals = collections.Counter(map(final, paths.values()))
        branches = {branch for path in finals for branch in _branches(path)}
        for name, path in paths.items():
            own = final(path)
            is_contested = finals[own] > 1 or own in branches or finals.keys() & _branches(own)
            if is_contested and is_turn(name):
                paths[name] = name
    # An observation that kept its stored name would leave its `next_obs` to be paired with another.
    for name, twin in _twins(usual).items():
        if paths[twin] != usual[twin] and paths[name] == usual[name] and not is_moved(paths[name]):
            observed = final(paths[twin])
            paths[name] = reroot(observed, "next_obs")
            is_paired = root(observed) == "obs" and not is_moved(observed)
            if not is_paired or find_clash(map(final, paths.values())):
                paths[name] = f"stored_{name}" if root(name) == "next_obs" else name
    return {name: Named(path, final(path)) for name, path in paths.items()}


@functools.lru_cache(maxsize=64)
def kept_out(stored: tuple[str, ...]) -> dict[str, str]:
    """The arrays that only their names keep from going under `obs`, by the path they would have."""
    if "obs" in map(_usual_path, stored):
        return {}
    return {_path_by_prefix(x): x for x in stored if _path_by_prefix(x) != _usual_path(x)}


def _twins(usual: dict[str, str]) -> dict[str, str]:
    """For each next observation, the stored name of its observation."""
    observations = {path: name for name, path in usual.items() if root(path) == "obs"}
    observations |= {name: name for name in usual if root(name) == "obs"}
    twins = {}
    for name, path in usual.items():
        own, alike = name.removeprefix("next_"), reroot(path, "obs")
        if root(path) == "next_obs" and alike in observations:
            twins[name] = own if own in usual else observations[alike]
    return twins


def _usual_path(name: str) -> str:
    match = _PREFIXED.fullmatch(root(name))
    is_future = match and not match[1] and names_the_future(match[3])  # Such as `obs_next`.
    return name if is_future else _path_by_prefix(name)


def _path_by_prefix(name: str) -> str:
    top, slash, rest = name.partition("/")
    if match := _PREFIXED.fullmatch(top):
        inner = match[3].replace(".", "/") if match[2] == "." else match[3]
        top = f"{match[1] or ''}obs/{inner}"
    return _USUAL_PATHS.get(top, top) + slash + rest


def _branches(path: str) -> set[str]:
    return {path[:at] for at, letter in enumerate(path) if letter == "/"}


class _OneRowMore(Unsupported):
    """An array outside `obs` with a row for each step, and one more for each episode."""


@dataclasses.dataclass(slots=True)
class EpisodeLayout:
    """The episodes in one set of arrays.

    Attributes:
        arrays: The leaves, by path.
        edges: Episode n begins at row `edges[n]`. The last edge is the number of rows.
        lengths: Up to the next edge, or less where episodes are padded to one length.
        with_terminal: The paths that have one more row for each episode.
        columns: For each episode, the values that are its own.
        marks: Those that cut them.
    """

    arrays: Arrays
    edges: list[int]
    lengths: list[int]
    with_terminal: set[str] = dataclasses.field(default_factory=set)
    columns: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    marks: Sequence[Mark] = ()


def lay_out(stored: Arrays, options: Mapping[str, Any], rename: Mapping[str, str]) -> EpisodeLayout:
    """Cuts as the options say. With none, it raises `Doubt` unless the names settle it."""
    names = name_arrays(tuple(stored), tuple(rename.items()))
    asked = [
        (_stored_name(kind, key, names), kind)
        for kind in KINDS
        if kind in options
        for key in ([options[kind]] if isinstance(options[kind], str) else options[kind])
    ]
    is_told = bool(asked) or "episodes" in options
    shape = _shape_of_steps(stored, names, needs_action=not is_told)
    if options.get("episodes") == "axis":
        layout = _stacked(stored, names, shape, asked[0][0] if asked else None)
        _offer_as_observations(layout, names, rename)
        return layout
    steps = shape[0]
    if is_told or not steps:
        marks = [read_mark(name, kind, stored[name], steps) for name, kind in asked if steps]
    elif not _looks_stacked(stored, names, shape):
        marks = usual_marks(stored, steps)
    else:
        padded = ({"lengths": name} for name in stored if possible_kind(name) == "lengths")
        raise Doubt(
            f"the actions have the shape {shape}, so the first axis may count episodes or steps.",
            [{"episodes": "axis", **own} for own in (*padded, {})]
            + choices(possible_marks(stored, steps)),
        )
    edges = [0, *joined(marks), steps]
    layout = EpisodeLayout({}, edges, [stop - start for start, stop in itertools.pairwise(edges)])
    layout.marks = marks
    tables = {mark.name for mark in marks if not mark.is_leaf}
    for name, array in stored.items():
        if steps == 1 and names[name].final in _OF_THE_EPISODE and isinstance(array, Array):
            _set_aside(layout, names[name], array, array.shape)
        elif name not in tables:
            _place(layout, names[name], array)
    _offer_as_observations(layout, names, rename)
    return layout


def ways_to_cut(stored: Arrays, rename: Mapping[str, str]) -> list[dict[str, Any]]:
    """The options for each mark that would cut these arrays, and for not cutting them."""
    names = name_arrays(tuple(stored), tuple(rename.items()))
    return choices(possible_marks(stored, _shape_of_steps(stored, names, needs_action=False)[0]))


def _looks_stacked(stored: Arrays, names: Mapping[str, Named], shape: tuple[int, ...]) -> bool:
    """Whether the first two axes could be episodes and steps, for actions of this shape."""
    actions = (x for name, x in stored.items() if root(names[name].final) == "action")
    if any(isinstance(x, Array) and x.shape[1:2] != shape[1:2] for x in actions):
        return False  # In a stack, they would all have the same steps.
    if len(shape) != 2 or shape[1] == 1:
        return len(shape) > 2
    # Actions of shape (episodes, steps) look just like those of shape (steps, width).
    arrays: dict[str, list[Array]] = collections.defaultdict(list)
    for name, array in stored.items():
        if isinstance(array, Array):
            top = "action" if root(names[name].path) == "action" else root(names[name].final)
            arrays[top if top in ("obs", *ALWAYS_PER_STEP) else "others"].append(array)

    def fits(array: Array) -> bool:
        return (
            len(array.shape) > 1
            and array.shape[0] == shape[0]
            and array.shape[1] - shape[1] in (0, 1)
        )

    if any(array.shape == shape for array in arrays["reward"]):
        return True
    if any(array.dtype.kind != "f" for array in arrays["action"]):  # Seldom several for a step.
        return any(map(fits, arrays["obs"] + arrays["others"]))
    seen = arrays["obs"] or [array for array in arrays["others"] if len(array.shape) > 1]
    return all(map(fits, seen)) and any(len(array.shape) > 2 for array in seen)


def _stored_name(option: str, key: str, names: Mapping[str, Named]) -> str:
    if key in names:
        return key
    for name, named in names.items():
        if key in named:
            return name
    raise FormatError(str(no_match(f"options[{option!r}]", key, names)))


def _shape_of_steps(
    stored: Arrays, names: Mapping[str, Named], needs_action: bool
) -> tuple[int, ...]:
    """The shape of the actions, or else of an array that is as long as most."""
    actions = {name: x for name, x in stored.items() if root(names[name].final) == "action"}
    actions = actions or {n: x for n, x in stored.items() if root(names[n].path) == "action"}
    for array in actions.values():
        if isinstance(array, Array):
            return array.shape
    for name, error in actions.items():
        raise FormatError(str(error), key=name)
    shapes = {name: x.shape for name, x in stored.items() if isinstance(x, Array)}
    if needs_action or not shapes:
        raise Doubt(
            "no array at its top level has a usual name for the action: 'action', 'actions' or "
            "'acts'."
        )
    [(rows, _)] = collections.Counter(shape[0] for shape in shapes.values()).most_common(1)
    others = [shape for name, shape in shapes.items() if root(names[name].final) != "obs"]
    shorter = [shape for shape in others if shape[0] == rows - 1 > 1]
    # The observations have a terminal row only if nothing else is as long as they are.
    as_long = [shape for shape in others if shape[0] == rows]
    return [*as_long, *shorter, *(shape for shape in shapes.values() if shape[0] == rows)][0]


def _stacked(
    stored: Arrays, names: Mapping[str, Named], shape: tuple[int, ...], lengths: str | None
) -> EpisodeLayout:
    if len(shape) < 2:
        raise FormatError(
            f"with episodes='axis', the shape {shape} must begin with (episodes, steps)."
        )
    count, steps = shape[:2]
    layout = EpisodeLayout({}, [number * steps for number in range(count + 1)], [steps] * count)
    if lengths is not None:
        layout.lengths = whole_numbers(lengths, stored[lengths])
        if len(layout.lengths) != count or not all(0 <= n <= steps for n in layout.lengths):
            raise FormatError(f"{lengths!r} must hold {count} lengths of 0 to {steps} steps.")
    for name, array in stored.items():
        if name == lengths:
            continue
        if not isinstance(array, Array):
            _place(layout, names[name], array)
        elif array.shape[:2] in ((count, steps), (count, steps + 1)):
            _place(layout, names[name], unstacked(array), array.shape)
        else:
            _set_aside(layout, names[name], array, array.shape)
    return layout


def _place(
    layout: EpisodeLayout, name: Named, array: Any, shape: tuple[int, ...] | None = None
) -> None:
    """Makes it a leaf if it has a row for each step. `shape` is as stored."""
    if not isinstance(array, Array):
        is_needed = name.final == "obs" or root(name.final) == "action"
        layout.arrays[name.path] = FormatError(str(array)) if is_needed else array
    elif array.shape[0] == layout.edges[-1]:
        layout.arrays[name.path] = array
    elif array.shape[0] == layout.edges[-1] + len(layout.lengths) and _is_observation(name):
        layout.arrays[name.path] = array
        layout.with_terminal.add(name.path)
    else:
        _set_aside(layout, name, array, shape or array.shape)


def _is_observation(name: Named) -> bool:
    return "obs" in map(root, name) and root(name.final) != "action"


def _set_aside(layout: EpisodeLayout, name: Named, array: Array, shape: tuple[int, ...]) -> None:
    """An array without a row for each step is metadata, damage, or something else."""
    top, count, steps = root(name.final), len(layout.lengths), layout.edges[-1]
    size = math.prod(array.shape)
    may_be_meta = top not in (*_OBSERVATIONS, "action") and not isinstance(array, ByteStrings)
    if may_be_meta and (size == 1 or size == array.shape[0] == count):
        values = array.load().ravel().tolist()
        layout.columns[name.final] = values * count if size == 1 else values
        return
    if top in _ABOUT_THE_FILE:
        return
    problem = f"its shape {shape} has no row for each of the {steps} steps"
    problem += f" of {count} episodes." if count > 1 else "."
    is_cut_short = top in _OBSERVATIONS and steps / 2 <= array.shape[0] <= 2 * (steps + count)
    if top in ALWAYS_PER_STEP or name.final == "obs" or is_cut_short:
        layout.arrays[name.path] = FormatError(f"{problem} Leave the key out with `exclude`.")
    elif array.shape[0] == steps + count and top != "next_obs":
        layout.arrays[name.path] = _OneRowMore(problem)
    else:
        layout.arrays[name.path] = Unsupported(f"{problem} `exclude` silences this.")


def _offer_as_observations(
    layout: EpisodeLayout, names: Mapping[str, Named], rename: Mapping[str, str]
) -> None:
    for path, array in layout.arrays.items():
        if not isinstance(array, _OneRowMore):
            continue
        offer = {new: old for new, old in rename.items() if old != path and new != "obs"}
        if any(named.final == "obs" for named in names.values()):  # It must become a branch.
            offer["obs/obs"] = rename.get("obs", "obs")
        offer[f"obs/{path}"] = path
        layout.arrays[path] = Unsupported(
            f"{array} If it is an observation with a terminal row, say so with rename={offer}."
        )
