"""Segments: stretches of episodes that are episodes themselves. Only row numbers change."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import TEXT
from jaxtraj._arrays.views import JoinedArray
from jaxtraj._base.arguments import whole_number
from jaxtraj._base.errors import SelectionError, place
from jaxtraj._base.paths import reroot, root
from jaxtraj._base.segments import in_blocks, starts_of
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.meta import SEGMENT_OF, SEGMENT_START, Meta, make_meta, plain
from jaxtraj._episodes.tasks import are_flags
from jaxtraj._episodes.values import Positions, require_settable

_PLACE = frozenset(("episode", "start", "stop"))
_COMPARED_GOALS = 64
_OF_SEGMENTS = (
    "a segment's goal is its own last one. Load 'obs' and 'next_obs' too, and cut before you "
    "`select` or `map`"
)
_OF_INVALID_ENDS = (
    "an episode's end is not valid, so its goal is an earlier one. Load and keep 'obs' and "
    "'next_obs' too"
)


@dataclasses.dataclass(frozen=True)
class Cuts:
    """Segment n is steps `starts[n]` to `stops[n]` of episode `episodes[n]`.

    Attributes:
        given: By a segment's number, the meta that the user gave it.
    """

    episodes: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    given: Mapping[int, Mapping[str, Any]] = dataclasses.field(default_factory=dict)


def listed_cuts(segments: Iterable[Mapping[str, Any]], meta: Sequence[Meta]) -> Cuts:
    """The argument `segments` of `cut`, checked."""
    if isinstance(segments, Mapping | str) or not isinstance(segments, Iterable):
        raise TypeError("`segments` is a list such as [{'episode': 0, 'start': 12, 'stop': 80}].")
    positions, given = Positions(meta), {}
    numbers: list[int] = []
    for number, segment in enumerate(segments):
        try:
            numbers += _place_of(segment, positions, meta)
            if len(segment) > len(_PLACE):
                given[number] = {k: plain(v) for k, v in segment.items() if k not in _PLACE}
                require_settable(given[number])
        except (TypeError, ValueError) as error:
            raise type(error)(f"segments[{number}]: {error}") from None
    episodes, starts, stops = np.array(numbers, np.int64).reshape(-1, 3).T.copy()
    return Cuts(episodes, starts, stops, given)


def _place_of(segment: Any, positions: Positions, meta: Sequence[Meta]) -> tuple[int, int, int]:
    try:
        episode, start, stop = segment["episode"], segment["start"], segment["stop"]
    except (KeyError, IndexError, TypeError):
        raise TypeError(f"it needs 'episode', 'start' and 'stop', but is {segment!r}.") from None
    number = positions.of(episode)
    if type(start) is not int or type(stop) is not int:
        start, stop = whole_number("start", start), whole_number("stop", stop)
    if not 0 <= start < stop <= meta[number]["length"]:
        entry = meta[number]
        raise SelectionError(
            f"{place(entry['file'], entry['name'])}: it has no steps {start} to {stop}. Give "
            f"0 <= start < stop <= {entry['length']}."
        )
    return number, start, stop


def stretches(path: str, leaf: Leaf, lengths: np.ndarray) -> Cuts:
    """Where the leaf keeps one value; for one bool a step, where it is True."""
    column = leaf.column
    if not column.is_low_dim:
        raise ValueError(f"`by` needs a small leaf, not {path!r}. Make one with `derive`.")
    is_flag = are_flags(column)
    found = [np.empty((3, 0), np.int64)]
    for own in in_blocks(lengths, column.row_bytes):
        values = leaf.subset(own).values(lengths[own])
        values, firsts = values.reshape(len(values), -1), starts_of(lengths[own])
        is_edge = np.append(True, _differs(values[1:], values[:-1]).any(axis=1))
        is_edge[firsts] = True
        begins = np.flatnonzero(is_edge)
        episode = np.searchsorted(firsts, begins, "right") - 1
        ends = np.append(begins[1:], len(values))
        table = np.stack([own[episode], begins - firsts[episode], ends - firsts[episode]])
        found.append(table[:, values[begins, 0]] if is_flag else table)
    episodes, starts, stops = np.concatenate(found, axis=1)
    return Cuts(episodes, starts, stops)


def _differs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """All NaNs are one value."""
    differs: np.ndarray = first != second
    return differs if first.dtype == TEXT else differs & ((first == first) | (second == second))


def segment_meta(
    episode: Meta,
    number: int,
    start: int,
    stop: int,
    task: str | None,
    given: Mapping | None,
    trimmed: int = 0,
) -> Meta:
    """`number` is its `id`. It counts its steps in the stored episode, also after cuts or trims."""
    whole, first = episode.get(SEGMENT_OF), episode.get(SEGMENT_START)
    if not (isinstance(whole, str) and isinstance(first, int)):
        whole, first = episode["name"], trimmed
    meta = Meta(
        episode,
        id=number,
        name=f"{whole}[{first + start}:{first + stop}]",
        length=stop - start,
        success=episode["success"] if stop == episode["length"] else None,
        task=task,
        **{SEGMENT_OF: whole, SEGMENT_START: first + start},
    )
    if not given:
        return meta
    known = {**meta, **given}
    return make_meta(number, str(known["name"]), known["file"], stop - start, known)


def cut_leaves(leaves: Mapping[str, Leaf], lengths: np.ndarray, cuts: Cuts) -> dict[str, Leaf]:
    """A segment's goal is its own last observation, unless it ends where its episode does."""
    is_inner = cuts.stops < lengths[cuts.episodes]
    made = {}
    for path, leaf in leaves.items():
        own = leaf.subset(cuts.episodes)
        if own.final is not None:
            last = own.starts + (cuts.stops - 1 + own.terminals()) * own.stride
            own = own.replace(final=np.where(is_inner, last, own.final))
        made[path] = own.shifted(cuts.starts)
    stored = _stored_goals(leaves)
    for path in _goals_among(leaves) if is_inner.any() else ():
        if path in stored:
            source = made[stored[path]]
            last = cuts.stops - cuts.starts - 1 + source.terminals()
            made[path] = _partly_from(made[path], source, is_inner, last)
        else:
            source = made[_source_of_goal(path, leaves, _OF_SEGMENTS)]
            made[path] = made[path].replace(column=source.column, starts=source.final, final=None)
    return made


def valid_goals(
    leaves: Mapping[str, Leaf], lengths: np.ndarray, valid: np.ndarray
) -> dict[str, Leaf]:
    """The leaves that change if each goal is the last valid observation, from T + 1 bools each."""
    firsts, changed = starts_of(lengths + 1), {}

    def moved_back(path: str, goals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of the goals at these steps of a leaf move, and to which steps."""
        leaf = leaves[path]
        is_next = leaf.is_next or root(path) == "next_obs"
        good = np.flatnonzero(valid & np.append(valid[1:], False) if is_next else valid)
        steps = np.append(-1, good)[good.searchsorted(firsts + goals, "right")] - firsts
        # After `trim` or `subsample`, the goal may lie beyond the steps that `valid` is about.
        is_among = (goals < lengths + leaf.terminals()) & (leaf.real_widths() > 0)
        return is_among & (steps >= 0) & (steps < goals), steps

    is_spoiled = ~(valid[firsts + lengths - 1] & valid[firsts + lengths])
    for path, leaf in leaves.items():
        if leaf.final is None or not leaf.stride:
            continue
        moves, steps = moved_back(path, leaf.final - leaf.starts)
        if moves.any():
            changed[path] = leaf.replace(final=np.where(moves, leaf.starts + steps, leaf.final))
            is_spoiled |= moves
    stored = _stored_goals(leaves)
    for path in _goals_among(leaves):
        if path not in stored and (is_spoiled & (leaves[path].real_widths() > 0)).any():
            source = changed.get(_source_of_goal(path, leaves, _OF_INVALID_ENDS))
            if source is not None:
                goal = leaves[path]
                changed[path] = goal.replace(column=source.column, starts=source.final, final=None)

    # Only its values tell whether a stored goal is the last observation. Frames are asked last.
    is_last = is_spoiled
    for path in sorted(stored, key=lambda path: leaves[path].column.row_bytes):
        is_last = _is_last(leaves[path], leaves[stored[path]], lengths, is_last)
    for path, other in stored.items():
        moves, steps = moved_back(other, lengths - 1 + leaves[other].terminals())
        if (moves := moves & is_last).any():
            changed[path] = _partly_from(leaves[path], leaves[other], moves, steps)
    return changed


def _stored_goals(leaves: Mapping[str, Leaf]) -> dict[str, str]:
    """For each goal that its file stores, the leaf whose last row it would otherwise be."""
    return {
        path: other
        for path in _goals_among(leaves)
        for other in (reroot(path, "obs"), reroot(path, "next_obs"))
        if (leaf := leaves.get(other)) and leaf.has_goal_apart and _are_alike(leaf, leaves[path])
    }


def _is_last(goal: Leaf, source: Leaf, lengths: np.ndarray, among: np.ndarray) -> np.ndarray:
    """`among`, less the episodes whose goal differs from their last observation."""
    is_last, rows = among.copy(), source.starts + lengths - 1 + source.terminals()
    asked = np.flatnonzero(among & (goal.real_widths() > 0))
    for block in in_blocks(np.ones_like(asked), goal.column.row_bytes):
        own = asked[block]
        differs = _differs(source.column.take(rows[own]), goal.column.take(goal.starts[own]))
        is_last[own] = ~differs.reshape(len(own), -1).any(axis=1)
    return is_last


def _partly_from(goal: Leaf, source: Leaf, moves: np.ndarray, steps: np.ndarray) -> Leaf:
    """A stored goal that shows these steps of the source in the episodes where it `moves`."""
    rows = np.where(moves, goal.column.rows + source.starts + steps, goal.starts)
    return goal.replace(column=JoinedArray([goal.column, source.column]), starts=rows, final=None)


def _are_alike(one: Leaf, other: Leaf) -> bool:
    first, second = one.column, other.column
    return (first.row_shape, first.dtype) == (second.row_shape, second.dtype)


def _goals_among(leaves: Mapping[str, Leaf]) -> list[str]:
    return [p for p, x in leaves.items() if not x.stride and (x.is_goal or root(p) == "goal_obs")]


def _source_of_goal(path: str, leaves: Mapping[str, Leaf], advice: str) -> str:
    """The leaf whose `final` rows the goal shows: the very same, or by their values."""
    goal = leaves[path]
    count = _COMPARED_GOALS if goal.column.is_low_dim else 2
    sample = np.unique(np.linspace(0, len(goal.starts) - 1, count).astype(int))
    for other, leaf in leaves.items():
        if leaf.final is None or not leaf.stride:
            continue
        if leaf.column is goal.column and goal.lies_at(leaf.final):
            return other
        if _are_alike(leaf, goal) and other in (reroot(path, "obs"), reroot(path, "next_obs")):
            rows = leaf.column.take(leaf.final[sample]), goal.column.take(goal.starts[sample])
            if not _differs(*rows).any():
                return other
    raise SelectionError(
        f"No loaded leaf has the observations that {path!r} comes from, but {advice}; or leave "
        "the goal out."
    )
