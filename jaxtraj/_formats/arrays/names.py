"""Which path each stored array gets, and what it will be once `rename` is applied."""

import collections
import functools
import re
from typing import NamedTuple

from jaxtraj._base.paths import depth, root, under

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

    paths = {
        name: name if any(under(name, old) for old, _ in moves) else _usual_path(name)
        for name in stored
    }
    if any(root(_usual_path(name)) == "obs" != root(path) for name, path in paths.items()):
        # `rename` moves an observation by its stored name, and `next_obs` would not follow.
        paths |= {name: name for name, path in paths.items() if root(path) == "next_obs"}
    # `obs` goes before `observations`, and `observations` before `obs_rgb`.
    for is_turn in (lambda name: root(name) not in _USUAL, lambda name: True):
        finals = collections.Counter(map(final, paths.values()))
        branches = {branch for path in finals for branch in _branches(path)}
        for name, path in paths.items():
            own = final(path)
            is_contested = finals[own] > 1 or own in branches or finals.keys() & _branches(own)
            if is_contested and is_turn(name):
                paths[name] = name
    return {name: Named(path, final(path)) for name, path in paths.items()}


def _usual_path(name: str) -> str:
    top, slash, rest = name.partition("/")
    if match := _PREFIXED.fullmatch(top):
        inner = match[3].replace(".", "/") if match[2] == "." else match[3]
        top = f"{match[1] or ''}obs/{inner}"
    return _USUAL.get(top, top) + slash + rest


def _branches(path: str) -> set[str]:
    return {path[:at] for at, letter in enumerate(path) if letter == "/"}
