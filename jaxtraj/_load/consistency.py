"""Keeping only episodes that fit together.

An episode's arrays must agree with its own length, and in shape with those of the others. The files
of one load must also mean the same, by the rule that `concat` has for a list.
"""

import collections
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, get_args

import numpy as np

from jaxtraj._arrays.array import Array, Unreadable, full_width
from jaxtraj._arrays.resize import Size
from jaxtraj._base.arguments import SaveFormat
from jaxtraj._base.errors import FormatError, listing, place
from jaxtraj._base.paths import covers, find_clash, root, under
from jaxtraj._episodes.agreement import Orders, Part, Rows, agree
from jaxtraj._episodes.meta import comparable
from jaxtraj._load.catalog import Catalog, Described
from jaxtraj._load.plan import is_action
from jaxtraj._load.renaming import OpenDataset
from jaxtraj._load.request import Problems

# For each path: `None` if absent, else the shape of a step and the rows beyond the last step.
_StoredShape = tuple[tuple[int, ...], int] | None
_StoredShapes = tuple[_StoredShape, ...]
_MOST_ASKED = 100
_REMEDY = "Leave the key out with `exclude`, or the episode with `where` or on_error='skip'."


def consistent(
    described: Sequence[Described],
    paths: Sequence[str],
    problems: Problems,
    sizes: Mapping[str, Size],
    keys: Sequence[str],
) -> list[Described]:
    """The episodes with the usual shapes once resized; each of the others is a problem.

    Going by the first episode would make one odd recording condemn all the others. So the usual
    shapes are the most common ones, among those that have observations and all that `keys` names.
    """
    shaped = _with_shapes(described, paths, problems, sizes)
    counts = collections.Counter(shapes for _, shapes in shaped)

    def merit(shapes: _StoredShapes) -> tuple[int, ...]:
        present = _present(paths, shapes)
        served = sum(any(covers(key, path) for path in present) for key in {"obs", *keys})
        return served, counts[shapes], len(present)

    usual = max(counts, key=merit)
    kept = [episode for episode, shapes in shaped if shapes == usual]
    odd = [(episode, shapes) for episode, shapes in shaped if shapes != usual]
    foreign = {episode.entry.file for episode, _ in odd} - {e.entry.file for e in kept}
    for episode, shapes in odd:
        at = next(n for n in range(len(paths)) if shapes[n] != usual[n])
        entry, example = episode.entry, kept[0].entry
        message = (
            f"{_words(shapes[at], episode)}, but in "
            f"{place(example.file, example.name)} it {_words(usual[at], kept[0])}. {_REMEDY}"
        )
        if _differ_in_size_only(shapes[at], usual[at]):
            message += " Frames of differing sizes load once `resize` gives them one."
        if entry.file in foreign:
            message += (
                f"\nThese files differ from {example.file}: {listing(sorted(foreign))}. Choose "
                "files with a glob or a list, or the keys that all share with `keys`."
            )
        odd_one = FormatError(message, file=entry.file, episode=entry.name, key=paths[at])
        problems.add(odd_one, entry.file, entry.name)
    if clash := find_clash(_present(paths, usual)):
        raise FormatError(
            f"the keys {clash[0]!r} and {clash[1]!r} cannot both be leaves "
            f"of one tree. Leave the second out with `exclude`, as in "
            f"exclude={[clash[0] + '/*']}.",
            file=kept[0].entry.file,
        )
    return kept


def _with_shapes(
    described: Sequence[Described],
    paths: Sequence[str],
    problems: Problems,
    sizes: Mapping[str, Size],
) -> list[tuple[Described, _StoredShapes]]:
    """The episodes whose arrays are readable and as long as they should be."""
    shaped = []
    shared: dict[int, _StoredShapes] = {}  # Episodes that share their arrays are looked at once.
    for episode in described:
        shapes = shared.get(id(episode.contents.arrays))
        if shapes is None:
            try:
                shapes = tuple(_shape(episode, path, sizes.get(path), described) for path in paths)
            except FormatError as error:
                problems.add(error, episode.entry.file, episode.entry.name)
                continue
            if episode.contents.start is not None:
                shared[id(episode.contents.arrays)] = shapes
        shaped.append((episode, shapes))
    problems.require_survivors(len(shaped))
    return shaped


def _present(paths: Sequence[str], shapes: _StoredShapes) -> list[str]:
    return [path for path, shape in zip(paths, shapes) if shape is not None]


def _shape(
    episode: Described, path: str, size: Size | None, described: Sequence[Described]
) -> _StoredShape:
    arrays, length = episode.contents.arrays, episode.contents.length
    array = arrays.get(path)
    if array is None:
        above = (a for p, a in arrays.items() if isinstance(a, Unreadable) and under(path, p))
        array = next(above, None)
        if array is None:
            return None
    if isinstance(array, Unreadable):
        where = episode.entry.file, episode.entry.name, path
        if isinstance(array, ImportError):
            raise ImportError(f"{place(*where)}: {array}") from array
        raise array.within(*where)
    surplus = episode.contents.rows(array) - length
    if surplus and not _has_right_rows(episode, path):
        is_curable = any(_has_right_rows(other, path) for other in described[:_MOST_ASKED])
        remedy = _REMEDY if is_curable else "Leave the key out with `exclude`."
        allowed = (
            f" or {length + 1}" if root(path) in episode.dataset.listing.terminal_roots else ""
        )
        raise FormatError(
            f"has {array.shape[0]} rows, "
            f"but the episode has {length} steps, so {length}{allowed} were expected. {remedy}",
            file=episode.entry.file,
            episode=episode.entry.name,
            key=path,
        )
    return array.shape[1:] if size is None else size.applied_to(array.shape[1:]), surplus


def _has_right_rows(episode: Described, path: str) -> bool:
    array = episode.contents.arrays.get(path)
    if not isinstance(array, Array):
        return False
    surplus = episode.contents.rows(array) - episode.contents.length
    return not surplus or (surplus == 1 and root(path) in episode.dataset.listing.terminal_roots)


def _differ_in_size_only(first: _StoredShape, second: _StoredShape) -> bool:
    """Whether these are frames, and would be alike at one height and width."""
    if first is None or second is None or min(len(first[0]), len(second[0])) < 3:
        return False
    rests = [(shape[:-3], shape[-1], surplus) for shape, surplus in (first, second)]
    return rests[0] == rests[1]


def _words(shape: _StoredShape, episode: Described) -> str:
    if shape is None:
        return "is missing"
    (step, surplus), length = shape, episode.contents.length
    return f"has {length + surplus} rows of shape {step} for {length} steps"


def joined(
    catalog: Catalog, described: Sequence[Described], renames: Mapping[str, str]
) -> tuple[dict[OpenDataset, Orders], dict[str, Any]]:
    """For each dataset the stored paths to reorder, and the `info` of the whole."""
    # What we saved was mixed on purpose. Another's file may have been merged from unlike ones.
    may_be_ours = catalog.format in get_args(SaveFormat)
    groups: dict[tuple[OpenDataset, Hashable], list[Described]] = {}
    for episode in described:
        mode = None if may_be_ours else episode.meta.get("control_mode")
        groups.setdefault((episode.dataset, mode and comparable(mode)), []).append(episode)
    if len(groups) == len(catalog.datasets) == 1:
        return {}, catalog.info()
    paths = {path: is_action(path, renames) for path in catalog.used}
    parts = [_part(own, dataset.listing.info, paths) for (dataset, _), own in groups.items()]
    infos = [dataset.listing.info for dataset in catalog.datasets]
    orders, info = agree(parts, catalog.info(), infos)
    return {dataset: own for (dataset, _), own in zip(groups, orders) if own}, info


def _part(
    episodes: Sequence[Described], info: Mapping[str, Any], paths: Mapping[str, bool]
) -> Part:
    """`paths` says of each whether it is an action."""
    first, leaves = episodes[0].contents, {}
    for path in paths:
        if isinstance(array := first.arrays.get(path), Array):
            shape, widths = array.shape[1:], None
            if first.padding is not None:
                whole = full_width(shape), True
                widths = np.array(
                    [(e.contents.padding or {}).get(path, whole)[0] for e in episodes]
                )
            leaves[path] = Rows(shape, array.dtype, paths[path], widths)
    return Part(
        episodes[0].dataset.reader.path, info, [episode.meta for episode in episodes], leaves
    )
