"""Slash paths into trees of nested dicts, and the patterns that choose them."""

import difflib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from jaxtraj._base.errors import SelectionError, listing

Tree = dict[str, Any]
# Takes a path; true if it, or anything under it, may be needed.
Wants = Callable[[str], bool]
_Value = TypeVar("_Value")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def flatten_tree(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a/b": 1}`, in the tree's own order."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if not isinstance(key, str):
            raise TypeError(f"Keys must be text, but {prefix or 'the tree'!r} has key {key!r}.")
        path = prefix + key
        branch = flatten_tree(value, path + "/") if isinstance(value, Mapping) else {path: value}
        repeated = flat.keys() & branch.keys()
        if repeated:
            raise ValueError(f"The tree has the path {min(repeated)!r} twice. Rename one.")
        flat.update(branch)
    return flat


def nest(flat: Mapping[str, Any]) -> Tree:
    """The inverse of `flatten_tree`, for paths that pass `find_clash`."""
    tree: Tree = {}
    for path, value in flat.items():
        *branches, name = path.split("/")
        node = tree
        for branch in branches:
            node = node.setdefault(branch, {})
        node[name] = value
    return tree


def find_clash(paths: Iterable[str]) -> tuple[str, str] | None:
    """Two paths that cannot share a tree: one repeats the other or lies under it."""
    ordered = sorted(paths, key=lambda path: path.split("/"))
    return next(((a, b) for a, b in itertools.pairwise(ordered) if under(b, a)), None)


def root(path: str) -> str:
    return path.partition("/")[0]


def under(path: str, prefix: str) -> bool:
    return path == prefix or path.startswith(prefix + "/")


def reroot(path: str, new_root: str) -> str:
    """`reroot("obs/rgb", "next_obs")` is `"next_obs/rgb"`."""
    return new_root + path[len(root(path)) :]


def depth(path: str) -> int:
    return path.count("/") + 1


@functools.lru_cache(maxsize=1024)
def words(name: str) -> tuple[str, ...]:
    """In lower case, whether capitals, digits or punctuation part them."""
    return tuple(word.lower() for word in _WORD.findall(name))


def moved(path: str, moves: Mapping[str, str]) -> str:
    """The path after the most specific of the moves `{from: to}` that reaches it."""
    start = max((start for start in moves if under(path, start)), key=len, default=None)
    return path if start is None else moves[start] + path[len(start) :]


@functools.lru_cache(maxsize=1024)
def _segments(pattern: str) -> tuple[re.Pattern[str], ...]:
    return tuple(
        re.compile(".*".join(map(re.escape, segment.split("*"))), re.DOTALL)
        for segment in pattern.split("/")
    )


def overlaps(pattern: str, path: str) -> bool:
    """Whether the pattern covers the path, or could cover something under it."""
    return all(regex.fullmatch(name) for regex, name in zip(_segments(pattern), path.split("/")))


def covers(pattern: str, path: str) -> bool:
    """Whether the pattern names the path or a branch above it; `*` stays within a segment."""
    return depth(pattern) <= depth(path) and overlaps(pattern, path)


def as_patterns(name: str, value: str | Iterable[str]) -> tuple[str, ...]:
    """One path or several, without stray slashes at the ends."""
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    for item in items:
        if not isinstance(item, str):
            raise TypeError(f"`{name}` takes slash paths such as 'obs/rgb', not {item!r}.")
    return tuple(item.strip("/") for item in items)


def no_match(argument: str, pattern: str, paths: Iterable[str], where: str = "") -> SelectionError:
    """The error for a pattern that covers none of `paths`."""
    paths = list(paths)
    branches = {"/".join(p.split("/")[:n]): None for p in paths for n in range(1, depth(p) + 1)}
    last = pattern.rpartition("/")[2]
    near = difflib.get_close_matches(pattern, branches, n=4)
    near += [path for path in branches if path.endswith("/" + last) and path not in near]
    hint = f"Did you mean {listing(near, 6)}? " if near else ""
    return SelectionError(
        f"{where}{': ' if where else ''}`{argument}` has {pattern!r}, which matches no key. "
        f"{hint}The keys are {listing(paths, 24)}."
    )


def matching(argument: str, pattern: str, paths: Iterable[str]) -> list[str]:
    """The paths that the pattern covers; none is an error that lists the near ones."""
    paths = list(paths)
    found = [path for path in paths if covers(pattern, path)]
    if not found:
        raise no_match(argument, pattern, paths)
    return found


def most_specific(argument: str, patterns: Iterable[str], paths: Iterable[str]) -> dict[str, str]:
    """For each path that any pattern covers, the longest such pattern with the fewest `*`."""
    paths = list(paths)
    rivals: dict[str, list[tuple[tuple[int, int], str]]] = {}
    for pattern in patterns:
        [clean] = as_patterns(argument, [pattern])
        for path in matching(argument, clean, paths):
            rivals.setdefault(path, []).append(((depth(clean), -clean.count("*")), pattern))
    winners = {}
    for path, ranked in rivals.items():
        ranked.sort(reverse=True)
        if len(ranked) > 1 and ranked[0][0] == ranked[1][0]:
            raise ValueError(
                f"In `{argument}`, {ranked[0][1]!r} and {ranked[1][1]!r} both claim {path!r}. "
                "Add that path itself, or remove one of them."
            )
        winners[path] = ranked[0][1]
    return winners


def by_leaf(argument: str, table: Mapping[str, _Value], paths: Iterable[str]) -> dict[str, _Value]:
    """Spreads a `{pattern: value}` argument over the leaves."""
    if not isinstance(table, Mapping):
        raise TypeError(f"`{argument}` must be a mapping from paths, not {table!r}.")
    return {path: table[key] for path, key in most_specific(argument, table, paths).items()}


def natural_key(text: str) -> tuple[list[Any], str]:
    """Sorts `traj_2` before `traj_10`."""
    parts: list[Any] = re.split(r"([0-9]{1,30})", text)
    parts[1::2] = map(int, parts[1::2])
    return parts, text
