"""Deciding which leaves a load gives, and which stored arrays they need."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

from jaxtraj._base.errors import FormatError, SelectionError, Unsupported, listing, place, warn
from jaxtraj._base.paths import covers, depth, reroot, root, under
from jaxtraj._columns.column import TEXT
from jaxtraj._columns.stored import Arrays, StoredArray, Unreadable
from jaxtraj._episodes.selection import COUNTERS, OBS_VIEWS, Selection, implied_paths
from jaxtraj._formats.reader import Contents, Entry
from jaxtraj._load.catalog import Described

# Always per step, so a wrong number of rows is damage and not a stray array.
_STEP_ROOTS = (
    *("obs", "next_obs", "action", "reward", "env_states", "states"),
    *("done", "terminated", "truncated", "success", "fail"),
)
_WITNESSES = 8


@dataclasses.dataclass(frozen=True)
class LeafPlan:
    """What to make of the stored arrays.

    Attributes:
        sources: For each leaf, in order, the stored path behind it; `None` for a counter.
        is_implied: The leaves that are views of an observation, or counters.
        has_stored_next: The observations for which the file holds `next_obs`.
    """

    sources: dict[str, str | None]
    is_implied: frozenset[str]
    has_stored_next: frozenset[str]

    @property
    def stored(self) -> list[str]:
        return list(dict.fromkeys(filter(None, self.sources.values())))


def plan_leaves(
    described: Sequence[Described],
    siblings: Sequence[Entry],
    selection: Selection,
    aligned: bool,
    former: Mapping[str, str],
) -> LeafPlan:
    """`siblings` are all entries beside the first episode, chosen or not."""
    reader, where = described[0].reader, described[0].entry.file
    with contextlib.closing(reader):
        first = reader.contents(described[0].entry, lambda path: True)
    if aligned:
        _require_no_terminal(first, where)
    found = _survey(first, described)
    if not reader.only_per_step:
        unknown = {path for path in found if root(path) not in _STEP_ROOTS}
        strays = _strays(unknown, described, siblings)
        found = {p: x for p, x in found.items() if p not in strays or selection.spells_out(p)}
    stored_next = {path for path in found if root(path) == "next_obs"}
    if aligned and stored_next:  # They belong to the pairing of actions that `align` replaces.
        found = {path: array for path, array in found.items() if path not in stored_next}
        stored_next = set()
    implied = implied_paths(found)
    possible = [*found, *implied]
    opt_in = {*reader.opt_in, "next_obs", *map(root, implied)}
    broken = [path for path, array in found.items() if _is_broken(array)]
    _explain_missing_obs(described[0], found, selection)
    # Nothing is known of what lies under a broken branch, so any key there may exist.
    patterns = (*selection.keys, *selection.exclude)
    selection.require_matches(
        [
            *possible,
            *former.values(),
            *(key for key in patterns if any(under(key, path) for path in broken)),
        ],
        where,
    )

    text = {
        p for p, array in found.items() if isinstance(array, StoredArray) and array.dtype == TEXT
    }
    text |= {reroot(path, view) for path in text if root(path) == "obs" for view in OBS_VIEWS}
    chosen = selection.choose(possible, opt_in, text)
    chosen += [p for p in broken if p not in chosen and selection.touches(p, opt_in)]

    chosen, renamed = _with_former_paths(chosen, found, former, selection)
    sources: dict[str, str | None] = {}
    left_out: dict[str, str] = {}
    for path in chosen:
        source = path if path in found else renamed.get(path) or _source_of_view(path, stored_next)
        array = found.get(source or "")
        if isinstance(array, Unsupported) and not selection.spells_out(path):
            left_out[path] = str(array)
        else:
            sources[path] = source
    if own := [name for name in COUNTERS if name in found and name in selection.keys]:
        warn(
            f"{where}: {listing(own)} is the dataset's own, not jaxtraj's counter. For the "
            "counter, load with `exclude`, then add it with episodes.select(['*', name])."
        )
    if left_out:
        example, reason = next(iter(left_out.items()))
        warn(f"{where}: left out {listing(left_out)}. For {example!r}: {reason}")
    # A recording of simulator states alone loads with no leaf, as its warning has said.
    if not sources and not (selection.keys == ("*",) and all(root(p) in opt_in for p in found)):
        raise SelectionError(
            f"{where}: `keys` and `exclude` leave no key of {listing(found, 24)}. Text and "
            "simulator state load only when `keys` names them."
        )
    followed = frozenset(reroot(path, "obs") for path in stored_next)
    return LeafPlan(sources, frozenset(implied) & frozenset(sources), followed)


def _with_former_paths(
    chosen: list[str], found: Arrays, former: Mapping[str, str], selection: Selection
) -> tuple[list[str], dict[str, str]]:
    """Lets `keys` and `exclude` mean what they meant when some arrays had other paths.

    Returns the chosen paths, and for each former one among them, the array's present path.
    """

    def is_excluded(path: str) -> bool:
        return any(covers(pattern, former.get(path, path)) for pattern in selection.exclude)

    renamed = {}
    for path, old in former.items():
        # A key that also reaches the leaf above `old` was an error then, and so meant nothing.
        above = [depth(other) for other in found if under(old, other)]
        keys = [key for key in selection.keys if depth(key) > max(above, default=0)]
        is_named = any(covers(key, old) and not covers(key, path) for key in keys)
        if is_named and path in found and not is_excluded(path):
            renamed[old] = path
    return [*(path for path in chosen if not is_excluded(path)), *renamed], renamed


def _survey(first: Contents, described: Sequence[Described]) -> Arrays:
    """An example of each leaf: all of the first episode's, and the wanted ones of the others."""
    found = dict(first.arrays)
    for episode in described:
        for path, array in episode.contents.arrays.items():
            if path not in found or isinstance(found[path], Unreadable):
                found[path] = array
    for path in [path for path, array in found.items() if _is_broken(array)]:
        if any(other != path and under(other, path) for other in found):
            del found[path]  # Other episodes show what this branch holds.
    return found


def _require_no_terminal(contents: Contents, file: str) -> None:
    for path, array in contents.arrays.items():
        if root(path) == "obs" and _rows(array) == contents.length + 1:
            raise SelectionError(
                f"{place(file, key=path)}: `align` is for data with one observation for each "
                "action, but this has its terminal observation already. Load without `align`."
            )


def _rows(array: StoredArray | Unreadable) -> int | None:
    return array.shape[0] if isinstance(array, StoredArray) else None


def _is_broken(array: StoredArray | Unreadable) -> bool:
    return not isinstance(array, StoredArray | Unsupported)


def _strays(paths: set[str], described: Sequence[Described], siblings: Sequence[Entry]) -> set[str]:
    """Which arrays of unknown names are something other than one row per step.

    A few episodes are asked whether chosen or not: a length may match by chance in the others.
    """
    if not paths:
        return set()
    witnesses = {id(episode.entry): episode.contents for episode in described}
    roots = {"obs", "reward", *map(root, paths)}
    with contextlib.closing(described[0].reader) as reader:
        for entry in siblings[:_WITNESSES]:
            with contextlib.suppress(FormatError):
                witnesses[id(entry)] = reader.contents(entry, lambda path: root(path) in roots)
    # Where the actions are what is short, every other array would look stray.
    sound = [
        contents
        for contents in witnesses.values()
        if all(
            _rows(array) in (None, contents.length, contents.length + 1)
            for path, array in contents.arrays.items()
            if root(path) in _STEP_ROOTS
        )
    ]
    strays = set()
    for path in paths:
        counts = [
            (array.shape[0], contents.length)
            for contents in sound
            if contents.length and isinstance(array := contents.arrays.get(path), StoredArray)
        ]
        odd = sum(rows != length for rows, length in counts)
        if 2 * odd > len(counts) or (odd and len({rows for rows, _ in counts}) == 1):
            strays.add(path)
    return strays


def _source_of_view(path: str, stored_next: set[str]) -> str | None:
    if root(path) not in OBS_VIEWS:
        return None
    following = reroot(path, "next_obs")
    return following if following in stored_next else reroot(path, "obs")


def _explain_missing_obs(episode: Described, found: Arrays, selection: Selection) -> None:
    advice = episode.reader.advice_without_obs()
    if advice is None or any(root(path) == "obs" for path in found):
        return
    problem = "this is a raw recording with no observations"
    for name in ("obs", *OBS_VIEWS):
        if selection.names(name) and not any(root(path) == name for path in found):
            raise FormatError(f"{problem}. {advice}", file=episode.entry.file, key=name)
    if "*" in selection.keys:
        warn(f"{episode.entry.file}: {problem}. {advice}")
