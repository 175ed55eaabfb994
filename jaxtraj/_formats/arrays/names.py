"""Which path each stored array gets, and what it will be once `rename` is applied."""

import collections
import functools
import re
from typing import NamedTuple

from jaxtraj._base.paths import depth, find_clash, reroot, root, under
from jaxtraj._episodes.kinds import names_the_future

_USUAL = {
    **dict.fromkeys(("observations", "observation"), "obs"),
    **dict.fromkeys(("next_observations", "next_observation"), "next_obs"),
    **dict.fromkeys(("actions", "acts"), "action"),
    **dict.fromkeys(("rewards", "rews"), "reward"),
    **dict.fromkeys(("terminals", "terminations"), "terminated"),
    **dict.fromkeys(("timeouts", "truncations"), "truncated"),
    "dones": "done",
}
_PREFIXED = re.compile(r"(next_)?(?:obs|observations?)([_.])(.+)", re.DOTALL)


class Named(NamedTuple):
    """A stored array's `path` as the reader gives it, and its `final` one after `rename`."""

    path: str
    final: str


@functools.lru_cache(maxsize=64)  # Every file of a folder asks the same.
def name_arrays(stored: tuple[str, ...], rename: tuple[tuple[str, str], ...]) -> dict[str, Named]:
    """By stored name. That is kept where `rename` uses it, or where the usual one is contested."""
    moves = sorted(((old, new) for new, old in rename), key=lambda move: -depth(move[0]))

    def final(path: str) -> str:
        return next((new + path[len(old) :] for old, new in moves if under(path, old)), path)

    def is_moved(path: str) -> bool:
        return any(under(path, old) for old, _ in moves)

    usual = {name: _usual_path(name) for name in stored}
    paths = {name: name if is_moved(name) else usual[name] for name in stored}
    # `obs` goes before `observations`, and `observations` before `obs_rgb`.
    for is_turn in (lambda name: root(name) not in _USUAL, lambda name: True):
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
            moved = final(paths[twin])
            paths[name] = reroot(moved, "next_obs")
            if root(moved) != "obs" or is_moved(moved) or find_clash(map(final, paths.values())):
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
    return _USUAL.get(top, top) + slash + rest


def _branches(path: str) -> set[str]:
    return {path[:at] for at, letter in enumerate(path) if letter == "/"}
