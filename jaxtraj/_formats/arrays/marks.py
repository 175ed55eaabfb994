"""Where the episodes of flat arrays begin and end, by the arrays that mark them."""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._arrays.array import TEXT, Array, Arrays
from jaxtraj._arrays.chunked import piece_starts
from jaxtraj._base.errors import FormatError, Unsupported
from jaxtraj._containers.npz import Pickled
from jaxtraj._episodes.kinds import LIKE_EPISODE, LIKE_FLAG, LIKE_STOPPED

KINDS = ("ends", "starts", "lengths", "splits")
# d3rlpy's, which is set at time limits as well as where `terminals` is.
EPISODE_TERMINALS = "episode_terminals"
# These cut unasked, so they are only the exact names that well-known datasets use.
_USUAL_KINDS = {
    **dict.fromkeys(("terminals", "timeouts", "dones", "episode_ends", EPISODE_TERMINALS), "ends"),
    **{"episode_starts": "starts", "episode_lengths": "lengths", "indices": "splits"},
}
# Names that may well mark episodes, though too loosely to be taken unasked.
_POSSIBLE = {
    "ends": LIKE_FLAG["end"],
    "starts": LIKE_FLAG["start"],
    "lengths": rf"({LIKE_EPISODE}_)?len(gth)?s?",
    "splits": rf"({LIKE_EPISODE}_)?(boundaries|splits?(_i\w+)?)"
    rf"|{LIKE_EPISODE}_(bounds|offsets|ptr)",
    "numbers": r"(eps?|episodes?|traj|trajectory|demo|rollout)"
    r"(_?(ids?|idxs?|index|indices|num\w*))?",
    "counts": rf"t|((time|{LIKE_EPISODE}|elapsed)_?)?steps?|(time_?)?step_in_{LIKE_EPISODE}"
    r"|(time_?step|step|frame)_(ids?|idxs?|index|num\w*|types?|count\w*)",
    "clocks": r"time(s|_?stamps?)?",
    "going_on": LIKE_FLAG["not_end"],
    "masks": LIKE_FLAG["discount"],
}
# For the kinds that no option cuts by: from all values, whether an episode ends after each row.
_IS_CUT: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "numbers": lambda values: values[1:] != values[:-1],
    "counts": lambda values: values[1:] < values[:-1],
    "clocks": lambda values: (values[1:] < values[:-1]) & (values[1:] == values[0]),
    "going_on": lambda values: values[:-1] == 0,
    "masks": lambda values: (values[:-1] == 0) & (values[1:] != 0),
}
# These change within an episode too, so they count only in a file that nothing else cuts.
_WEAK = ("clocks", "masks", "some")
# A row of flags has one for each agent, say. A longer row is something else.
_MAX_COLUMNS = 1024
_PIECE_ROWS = 1 << 17


class Doubt(FormatError):
    """The layout cannot be told. `choices` are the options that would each settle it."""

    def __init__(self, message: str, choices: Sequence[Mapping[str, Any]] = (), **place: Any):
        super().__init__(message, **place)
        self.choices = choices


class Mark(NamedTuple):
    """`cuts` are the rows between 0 and the end at which an episode begins.

    Flags stay a leaf, if they lie along the first axis.
    """

    name: str
    kind: str
    cuts: list[int]
    is_flags: bool
    is_leaf: bool = False


class NoMark(FormatError):
    """The array is sound, but does not mark the episodes in the way that was asked."""


def read_mark(name: str, kind: str, array: Any, steps: int, is_named: bool = True) -> Mark:
    """Raises `NoMark` unless the array marks exactly `steps` rows in this way."""
    if not isinstance(array, Array):
        raise NoMark(f"{name!r} cannot mark the episodes: {array}")
    may_be_flags = kind in ("ends", "starts") and _has_rows(array, steps)
    flagged = _flagged(array, steps) if may_be_flags else None
    if flagged is not None:
        begins = [row + 1 for row in flagged] if kind == "ends" else flagged
        cuts = [row for row in begins if 0 < row < steps]
        return Mark(name, kind, cuts, is_flags=True, is_leaf=array.shape[0] == steps)
    if not _is_list(array):
        raise NoMark(
            f"{name!r} cannot mark the episodes: it is {array.dtype} of shape {array.shape}, and "
            "not a list of flags or whole numbers. Several columns of flags must be equal."
        )
    numbers = whole_numbers(name, array)
    if kind == "lengths":
        edges, need = [0, *itertools.accumulate(numbers)], f"lengths that add up to {steps}"
    elif kind == "splits":
        edges, need = [0, *numbers, steps], f"rising row numbers between 0 and {steps}"
    elif kind == "starts":
        edges, need = [*numbers, steps], f"{steps} flags, or row numbers that rise from 0"
    else:
        # Only the last tells whether these are each episode's last row, or the row after it.
        is_inclusive = is_named and numbers[-1:] == [steps - 1]
        edges = [0, *(number + is_inclusive for number in numbers)]
        need = f"{steps} flags, or row numbers that rise to {steps}"
    least = 0 if kind == "lengths" else 1
    is_rising = all(stop - start >= least for start, stop in itertools.pairwise(edges))
    if not (is_rising and len(edges) > 1 and (edges[0], edges[-1]) == (0, steps)):
        shown = numbers if len(numbers) < 7 else f"{len(numbers)} values up to {max(numbers)}"
        raise NoMark(f"as `{kind}` of the episodes, {name!r} must be {need}, not {shown}.")
    return Mark(name, kind, edges[1:-1], False)


def whole_numbers(name: str, array: Any) -> list[int]:
    if isinstance(array, Array) and _is_list(array) and array.dtype.kind != "b":
        values = array.load().ravel().tolist()
        if array.dtype.kind != "f" or all(value.is_integer() for value in values):
            return list(map(int, values))
    raise NoMark(f"{name!r} cannot mark the episodes: it is not a list of whole numbers.")


def joined(marks: Sequence[Mark]) -> list[int]:
    """The cuts of all."""
    if len(marks) == 1:
        return marks[0].cuts
    return sorted({cut for mark in marks for cut in mark.cuts})


def usual_marks(arrays: Arrays, steps: int) -> list[Mark]:
    """The marks under usual names, if they and all other arrays leave one way to cut the rows.

    A wrong cut gives windows that run across episodes, and nothing would ever show it. So any
    array that by its name and values could cut the rows otherwise raises `Doubt`, and the user
    is asked.
    """
    marks, problem = [], None
    for name in filter(_USUAL_KINDS.__contains__, arrays):
        try:
            marks.append(read_mark(name, _USUAL_KINDS[name], arrays[name], steps, is_named=False))
        except NoMark as error:
            problem = problem or str(error)
        except FormatError as error:
            raise FormatError(str(error), key=name) from error
    # An episode ends where any of the flags is set. Every other mark must tell all by itself.
    flags = [mark for mark in marks if mark.is_flags and mark.kind == "ends"]
    cuts = joined(marks)
    for mark in marks:
        if mark not in flags and mark.cuts != cuts:
            other = next(other for other in marks if not set(other.cuts) <= set(mark.cuts))
            problem = problem or f"{mark.name!r} and {other.name!r} mark different episodes."
    has_single_steps = bool(cuts) and 1 in np.diff([*cuts, steps]).tolist()
    if flags and len(flags) == len(marks) and has_single_steps:
        problem = problem or (
            f"{' or '.join(repr(mark.name) for mark in flags)} would make episodes of one step, "
            "as a flag at neighbouring steps does, so it may not be where episodes end."
        )
    others = possible_marks({n: a for n, a in arrays.items() if n not in _USUAL_KINDS}, steps)
    for mark in others:
        if not (set(mark.cuts) <= set(cuts) or (cuts and mark.kind in _WEAK)):
            problem = problem or f"{mark.name!r} may mark episodes, but has no usual name."
            if mark.kind not in KINDS:
                problem += (
                    " No option cuts by it; `jaxtraj.from_steps` takes ends that you compute."
                )
    for name, array in arrays.items():  # These fit in no way, or were found above.
        if not cuts and _is_misfit(name, array, steps):
            problem = problem or f"{name!r} may mark episodes, but has no usual name."
    if problem is not None:
        raise Doubt(problem, choices(possible_marks(arrays, steps)))
    return marks


def possible_marks(arrays: Arrays, steps: int) -> list[Mark]:
    """Every array that, by its name and its values, could mark the episodes."""
    marks = []
    for name, array in arrays.items():
        if not isinstance(array, Array) or (kind := possible_kind(name)) is None:
            continue
        try:
            if (mark := _possible_mark(name, kind, array, steps)) is not None:
                marks.append(mark)
        except FormatError as error:  # Without it, episodes would run together.
            raise FormatError(f"it may mark the episodes, but {error}", key=name) from error
    return marks


def _possible_mark(name: str, kind: str, array: Array, steps: int) -> Mark | None:
    """How the array would cut the rows if it were a mark of this kind; `None` if it cannot be."""
    is_names = kind == "numbers" and array.dtype == TEXT and array.shape == (steps,)
    if kind in _IS_CUT and (is_names or _has_rows(array, steps)):
        columns = array.load().reshape(steps, -1)
        # Agents may stop one by one. Any other mark is the same in all its columns.
        if kind != "going_on" and (columns != columns[:, :1]).any():
            return None
        is_cut = _IS_CUT[kind](columns).any(axis=1)
        return Mark(name, kind, (np.flatnonzero(is_cut) + 1).tolist(), False)
    # A list of row numbers is often called after another kind than it is.
    is_table = 1 < math.prod(array.shape) < steps
    is_table = is_table and kind in ("ends", "starts", "splits", "numbers")
    for own in filter(KINDS.__contains__, (kind, *(KINDS if is_table else ()))):
        with contextlib.suppress(NoMark):
            return read_mark(name, own, array, steps)
    if kind not in ("ends", "starts") or not _has_rows(array, steps):
        return None
    # Flags that differ from agent to agent, or codes such as 2 for a time limit.
    columns = array.load().reshape(steps, -1)
    if len(np.unique(columns)) > 3 or columns.all():
        return None
    inner = columns[:-1] if kind == "ends" else columns[1:]
    if (of_all := inner.all(axis=1)).any():
        return Mark(name, "all", (np.flatnonzero(of_all) + 1).tolist(), False)
    return Mark(name, "some", (np.flatnonzero(inner.any(axis=1)) + 1).tolist(), False)


def _is_misfit(name: str, array: Any, steps: int) -> bool:
    """Whether it is named as a mark and may be one, though it cannot be read as one."""
    if (kind := possible_kind(name)) not in (*KINDS, "numbers"):
        return False
    if not isinstance(array, Array):
        return isinstance(array, Pickled) or not isinstance(array, Unsupported)
    if not _is_list(array) or (count := math.prod(array.shape)) == steps:
        return False
    if array.dtype.kind in "iu" and 1 < count < steps:
        return True
    # Flags with a row more or less than the actions, as for each terminal observation.
    is_near = kind in ("ends", "starts") and steps / 2 < count < 2 * steps
    return is_near and any(0 < row < count - 2 for row in _flagged(array, count) or ())


@functools.lru_cache(maxsize=1024)
def possible_kind(name: str) -> str | None:
    parted = re.sub("(?<=[a-z])(?=[A-Z])|[- ]", "_", name).lower()
    parts = re.split("[/.]", parted)
    kinds = (kind for kind, pattern in _POSSIBLE.items() if re.fullmatch(pattern, parts[-1]))
    # Such a group holds the flags of each agent.
    of_group = "ends" if re.fullmatch(LIKE_STOPPED, parts[0]) else None
    return _USUAL_KINDS.get(parts[-1]) or next(kinds, of_group)


def choices(marks: Sequence[Mark]) -> list[dict[str, Any]]:
    """The options for each way to cut, and for not cutting."""
    cutting = [mark for mark in marks if mark.cuts and mark.kind in KINDS]
    flags = [mark.name for mark in cutting if mark.is_flags and mark.kind == "ends"]
    ways: list[dict[str, Any]] = [{mark.kind: mark.name} for mark in cutting]
    return [*ways, *([{"ends": flags}] if len(flags) > 1 else []), {"episodes": "/"}]


def _is_list(array: Array) -> bool:
    """Whether it is numbers along one axis, be that a column or, as from MATLAB, a row."""
    return max(array.shape) >= math.prod(array.shape) and array.dtype.kind in "biuf"


def _has_rows(array: Array, steps: int) -> bool:
    """Whether it has a number, or a short row of them, for each step."""
    has_columns = array.shape[0] == steps and 0 < math.prod(array.shape[1:]) <= _MAX_COLUMNS
    return (has_columns or array.shape == (1, steps)) and array.dtype.kind in "biuf"


def _flagged(array: Array, steps: int) -> list[int] | None:
    """The steps that are set; `None` if a value is neither 0 nor 1, or the columns differ."""
    rows: list[int] = []
    width = math.prod(array.shape) // steps
    most = _PIECE_ROWS // width
    starts = [0] if array.shape[0] <= most else piece_starts(array, most)
    for start, stop in itertools.pairwise([*starts, array.shape[0]]):
        columns = array.take(np.arange(start, stop)).reshape(-1, width)
        values = columns[:, 0]
        found = values.nonzero()[0]
        is_mixed = width > 1 and (columns != columns[:, :1]).any()
        if is_mixed or (values.dtype.kind != "b" and (values[found] != 1).any()):
            return None
        rows += [start + row for row in found.tolist()]
    if (covered := array.checksum()) is not None:  # A flipped flag would cut every leaf wrongly.
        covered.checksum.verify()
    return rows
