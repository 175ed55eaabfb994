"""Giving unlike parts the same leaves, for `concat(pad=...)`."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from jaxtraj._base.arguments import whole_number
from jaxtraj._base.errors import FormatError
from jaxtraj._base.paths import find_clash, reroot, root
from jaxtraj._columns.column import Column
from jaxtraj._columns.computed import WidenedColumn, ZeroColumn
from jaxtraj._columns.dtypes import common_dtype
from jaxtraj._episodes.episodes import Episodes, leaves_of
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.selection import MIXTURE_KEYS, deciding_keys

# A leaf in each part that has it, by the part's name.
Holders = Mapping[Hashable, Leaf]


def padded_leaves(
    parts: Mapping[Hashable, Episodes], widths: Mapping[str, int]
) -> dict[str, list[Leaf]]:
    """For each path that any part has, a leaf for every part, all of one shape and dtype."""
    found = _holders(parts)
    wanted = _wanted_widths(widths, found)
    longest = max(int(part.lengths.max(initial=0)) for part in parts.values())
    # Made once each, so that `obs` and `next_obs` go on sharing a column and decode it once.
    widened, zeros = functools.cache(WidenedColumn), functools.cache(ZeroColumn)

    def padded(path: str, part: Episodes, leaf: Leaf | None, *spec: Any) -> Leaf:
        if leaf is None:
            return _absent(path, part, zeros(longest + 1, *spec), found[path])
        is_same = (leaf.column.shape, leaf.column.dtype) == spec
        column = leaf.column if is_same else widened(leaf.column, *spec)
        return leaf.replace(column=column, widths=leaf.real_widths())

    leaves = {}
    for path, holders in found.items():
        spec = _shape(path, holders, wanted.get(path)), _dtype(path, holders)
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
    if clash := find_clash(found):
        first, second = (next(iter(found[path])) for path in clash)
        raise FormatError(
            f"Part {first!r} has {clash[0]!r} and part {second!r} has {clash[1]!r}, which cannot "
            f"both be leaves of one tree. Rename one: select({{{clash[1]!r}: {clash[0]!r}, ...}})"
        )
    for path, holders in found.items():
        if len({leaf.role for leaf in holders.values()}) > 1:
            roles = {
                name: f"counted as {x.role}" if x.role else "data" for name, x in holders.items()
            }
            raise _unlike(path, roles, "Rename or drop one with `select`.")
    return found


def _wanted_widths(widths: Mapping[str, int], found: Mapping[str, Holders]) -> dict[str, int]:
    vectors = [p for p, own in found.items() if any(len(x.column.shape) == 1 for x in own.values())]
    if others := [path for path in widths if path in found and path not in vectors]:
        raise ValueError(
            f"`pad` gives {others[0]!r} a width, but it is not a vector. Frames get their size "
            "from load's `resize`, and other leaves their shape from `map`."
        )
    keys = deciding_keys("pad", widths, vectors)
    return {p: whole_number(f"pad[{key!r}]", widths[key], least=1) for p, key in keys.items()}


def _shape(path: str, holders: Holders, width: int | None) -> tuple[int, ...]:
    shapes = {name: leaf.column.shape for name, leaf in holders.items()}
    widest = max(shapes, key=shapes.__getitem__)
    if any(len(shape) != 1 for shape in shapes.values()):
        if len(set(shapes.values())) > 1:
            raise _unlike(
                path,
                {name: f"of shape {shape}" for name, shape in shapes.items()},
                "Only vectors are widened. Give frames one size with load's `resize`, other "
                "leaves one shape with `map`, or each its own name with `select`.",
            )
        return shapes[widest]
    if width is not None and width < shapes[widest][0]:
        raise ValueError(
            f"`pad` gives {path!r} the width {width}, but it has {shapes[widest][0]} in part "
            f"{widest!r}. Raise the width, or cut that part with `map`."
        )
    return shapes[widest] if width is None else (width,)


def _dtype(path: str, holders: Holders) -> np.dtype:
    columns = [leaf.column for leaf in holders.values()]
    dtypes = {name: leaf.column.dtype for name, leaf in holders.items()}
    remedy = "Give them one type with load's `dtypes`, or with `map`."
    if (common := common_dtype(dtypes.values())) is None:
        raise _unlike(path, dtypes, f"No type holds all of these exactly. {remedy}")
    if len(columns[0].shape) >= 3 and len({column.dtype.kind in "biu" for column in columns}) > 1:
        raise _unlike(path, dtypes, f"Such frames are usually on different scales. {remedy}")
    return common


def _unlike(path: str, kinds: Mapping[Hashable, object], remedy: str) -> FormatError:
    examples: dict[object, Hashable] = {}
    for name, kind in kinds.items():
        examples.setdefault(kind, name)
    found = ", but ".join(f"{kind} in {name!r}" for kind, name in examples.items())
    return FormatError(f"Cannot concatenate the parts: {path!r} is {found}. {remedy}")


def _absent(path: str, part: Episodes, zeros: Column, holders: Holders) -> Leaf:
    """Every episode begins at the first row, and has whatever the others have after its last."""
    nothing, like = np.zeros(len(part), np.int64), list(holders.values())
    # These zeros must not become the goal of an observation that the part does have.
    hides_goal = root(path) == "next_obs" and reroot(path, "obs") in leaves_of(part)
    return Leaf(
        zeros,
        nothing,
        max(leaf.stride for leaf in like),
        None if hides_goal else part.lengths - 1 + all(leaf.has_terminal for leaf in like),
        has_terminal=True,
        role=like[0].role,
        widths=nothing,
    )
