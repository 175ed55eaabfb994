"""Where the episodes of flat arrays begin and end, by the arrays that mark them."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._columns.column import TEXT
from jaxtraj._columns.stored import Arrays, StoredArray

KINDS = ("ends", "starts", "lengths", "splits")
_USUAL = {
    **dict.fromkeys(("terminals", "timeouts", "dones", "episode_ends"), "ends"),
    **{"episode_starts": "starts", "episode_lengths": "lengths", "indices": "splits"},
}
# Names that may well mark episodes, though too loosely to be taken unasked.
_POSSIBLE = {
    "ends": r"(is_)?(dones?(_\w+)?|termina\w+|truncat\w+|time_?outs?|last)"
    r"|((ep|traj)\w*_)?ends?(_i\w+)?",
    "starts": r"(is_)?(first|resets?)|((ep|traj)\w*_)?starts?(_i\w+)?",
    "lengths": r"((ep|traj|seq|demo|path)\w*_)?len(gth)?s?",
    "splits": r"((ep|traj)\w*_)?(boundaries|splits?(_i\w+)?)|(ep|traj)\w*_(bounds|offsets)",
    "numbers": r"(ep|episodes?|traj|trajectory|demo)(_(ids?|idxs?|index|indices|num\w*))?",
    "counts": r"t|(time_?)?steps?|(time_?step|step|frame)_(ids?|idxs?|index|num\w*|types?)",
    "going_on": r"not_?(dones?|termina\w+)",
}
# For the kinds that no option cuts by: whether an episode ends between two rows.
_IS_CUT: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "numbers": lambda row, following: row != following,
    "counts": lambda row, following: following < row,
    "going_on": lambda row, following: row == 0,
}
_PIECE_ROWS = 1 << 17


class Doubt(FormatError):
    """The layout cannot be told. `choices` are the options that would each settle it."""

    def __init__(self, message: str, choices: Sequence[Mapping[str, Any]] = (), **place: Any):
        super().__init__(message, **place)
        self.choices = choices


class Mark(NamedTuple):
    """`cuts` are the rows between 0 and the end at which an episode begins."""

    name: str
    kind: str
    cuts: list[int]
    is_flags: bool


def read_mark(name: str, kind: str, array: Any, steps: int, is_named: bool = True) -> Mark:
    """Raises `FormatError` unless the array marks exactly `steps` rows in this way."""
    if not isinstance(array, StoredArray):
        raise FormatError(f"{name!r} cannot mark the episodes: {array}")
    if not _is_list(array):
        raise FormatError(
            f"{name!r} cannot mark the episodes: it is {array.dtype} of shape {array.shape}, and "
            "not a list of flags or whole numbers."
        )
    may_be_flags = kind in ("ends", "starts") and array.shape[0] == steps
    if may_be_flags and (flagged := _flagged(array)) is not None:
        cuts = [row + (kind == "ends") for row in flagged]
        return Mark(name, kind, [cut for cut in cuts if 0 < cut < steps], True)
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
        raise FormatError(f"as `{kind}` of the episodes, {name!r} must be {need}, not {shown}.")
    return Mark(name, kind, edges[1:-1], False)


def whole_numbers(name: str, array: Any) -> list[int]:
    if isinstance(array, StoredArray) and _is_list(array) and array.dtype.kind != "b":
        values = array.load().ravel().tolist()
        if array.dtype.kind != "f" or all(value.is_integer() for value in values):
            return list(map(int, values))
    raise FormatError(f"{name!r} cannot mark the episodes: it is not a list of whole numbers.")


def joined(marks: Sequence[Mark]) -> list[int]:
    """The cuts of all."""
    if len(marks) == 1:
        return marks[0].cuts
    return sorted({cut for mark in marks for cut in mark.cuts})


def usual_marks(arrays: Arrays, steps: int) -> list[Mark]:
    """The marks under usual names, if they and all other arrays leave one way to cut the rows."""
    marks, problem = [], None
    for name in filter(_USUAL.__contains__, arrays):
        try:
            marks.append(read_mark(name, _USUAL[name], arrays[name], steps, is_named=False))
        except FormatError as error:
            problem = problem or str(error)
    # An episode ends where any of the flags is set. Every other mark must tell all by itself.
    flags = [mark for mark in marks if mark.is_flags and mark.kind == "ends"]
    cuts = joined(marks)
    for mark in marks:
        if mark not in flags and mark.cuts != cuts:
            other = next(other for other in marks if not set(other.cuts) <= set(mark.cuts))
            problem = problem or f"{mark.name!r} and {other.name!r} mark different episodes."
    if flags and len(flags) == len(marks) and 1 in np.diff([*cuts, steps]).tolist()[: len(cuts)]:
        problem = problem or (
            f"{' or '.join(repr(mark.name) for mark in flags)} would make episodes of one step, "
            "as a flag at neighbouring steps does, so it may not be where episodes end."
        )
    others = possible_marks({n: a for n, a in arrays.items() if n not in _USUAL}, steps)
    for mark in others:
        if not set(mark.cuts) <= set(cuts):
            problem = problem or f"{mark.name!r} may mark episodes, but has no usual name."
            if mark.kind not in KINDS:
                problem += (
                    " No option cuts by it; `jaxtraj.from_steps` takes ends that you compute."
                )
    for name, array in () if cuts else arrays.items():  # These fit in no way, or were found above.
        if not (isinstance(array, StoredArray) and _is_list(array) and 1 < array.shape[0] < steps):
            continue
        if array.dtype.kind in "iu" and possible_kind(name) in (*KINDS, "numbers"):
            problem = problem or f"{name!r} may mark episodes, but has no usual name."
    if problem is not None:
        raise Doubt(problem, choices(possible_marks(arrays, steps)))
    return marks


def possible_marks(arrays: Arrays, steps: int) -> list[Mark]:
    """Every array that, by its name and its values, could mark the episodes."""
    marks = []
    for name, array in arrays.items():
        if not isinstance(array, StoredArray) or (kind := possible_kind(name)) is None:
            continue
        is_names = kind == "numbers" and array.dtype == TEXT and len(array.shape) == 1
        if kind in _IS_CUT and array.shape[0] == steps and (is_names or _is_list(array)):
            with contextlib.suppress(FormatError):
                values = array.load().ravel()
                cuts = np.flatnonzero(_IS_CUT[kind](values[:-1], values[1:])) + 1
                marks.append(Mark(name, kind, cuts.tolist(), False))
            continue
        # A list of row numbers is often called after another kind than it is.
        is_table = 1 < array.shape[0] < steps and kind in ("ends", "starts", "splits", "numbers")
        for own in filter(KINDS.__contains__, (kind, *(KINDS if is_table else ()))):
            with contextlib.suppress(FormatError):
                marks.append(read_mark(name, own, array, steps))
                break
    return marks


@functools.lru_cache(maxsize=1024)
def possible_kind(name: str) -> str | None:
    last = re.split("[/.]", name)[-1].lower()
    kinds = (kind for kind, pattern in _POSSIBLE.items() if re.fullmatch(pattern, last))
    return _USUAL.get(last) or next(kinds, None)


def choices(marks: Sequence[Mark]) -> list[dict[str, Any]]:
    """The options for each way to cut, and for not cutting."""
    cutting = [mark for mark in marks if mark.cuts and mark.kind in KINDS]
    flags = [mark.name for mark in cutting if mark.is_flags and mark.kind == "ends"]
    ways: list[dict[str, Any]] = [{mark.kind: mark.name} for mark in cutting]
    return [*ways, *([{"ends": flags}] if len(flags) > 1 else []), {"episodes": "/"}]


def _is_list(array: StoredArray) -> bool:
    return array.shape[1:] in ((), (1,)) and array.dtype.kind in "biuf"


def _flagged(array: StoredArray) -> list[int] | None:
    """The rows that are set; `None` if any is neither 0 nor 1."""
    rows: list[int] = []
    for start, stop in itertools.pairwise([*array.cuts(_PIECE_ROWS), array.shape[0]]):
        values = array.take(np.arange(start, stop)).ravel()
        found = values.nonzero()[0]
        if values.dtype.kind != "b" and (values[found] != 1).any():
            return None
        rows += [start + row for row in found.tolist()]
    return rows
