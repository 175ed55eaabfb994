"""Which steps a source takes for valid, and which steps stand in for the others in a window."""

from typing import Any, NamedTuple

import numpy as np

from jaxtraj._base.paths import no_match, root
from jaxtraj._base.segments import expand, starts_of
from jaxtraj._episodes.cutting import valid_goals
from jaxtraj._episodes.episodes import Episodes, leaves_of, tasks_of, with_leaves
from jaxtraj._episodes.tasks import are_flags, with_terminals

# The argument `valid` of a source.
Valid = str | bool | None


def flags_of(episodes: Episodes, argument: str, path: str | None) -> np.ndarray | None:
    """The values of the bool leaf that an argument names, episodes end to end."""
    if path is None:
        return None
    if not isinstance(path, str):
        raise TypeError(
            f"`{argument}` is the path of a bool leaf. Make one with `episodes.derive`."
        )
    if path not in leaves_of(episodes):
        raise no_match(argument, path, episodes.paths)
    leaf = leaves_of(episodes)[path]
    if not are_flags(leaf.column):
        raise ValueError(
            f"`{argument}` needs one bool for each step, but {path!r} is {leaf.column.dtype} of "
            f"shape {leaf.column.row_shape}. Make such a leaf with `episodes.derive`."
        )
    return leaf.values(episodes.lengths).ravel()


def valid_for(episodes: Episodes, valid: Valid) -> np.ndarray | None:
    """A bool for each step, episodes end to end; `None` if all are valid."""
    flags = _with_terminals(episodes, valid)
    if flags is not None:
        flags = np.delete(flags, np.cumsum(episodes.lengths + 1) - 1)
    return None if flags is None or flags.all() else flags


def with_valid_goals(episodes: Episodes, valid: Valid) -> Episodes:
    """With `goal_obs` moved back to the last valid observation."""
    flags = _observed(episodes, valid)
    changed = {} if flags is None else valid_goals(leaves_of(episodes), episodes.lengths, flags)
    return with_leaves(episodes, changed) if changed else episodes


def _observed(episodes: Episodes, valid: Valid) -> np.ndarray | None:
    """A bool for each step, and one more for each episode's terminal observation."""
    leaves, lengths, tasks = leaves_of(episodes), episodes.lengths, tasks_of(episodes)
    named = None if isinstance(valid, bool) else flags_of(episodes, "valid", valid)
    if valid is False or (named is None and tasks.valid is None):
        return None
    flags = tasks.validity().values(lengths + 1)
    if named is not None:
        # A part of a mixture that lacks the leaf has no bad step, though it is padded with False.
        named |= np.repeat(leaves[str(valid)].real_widths() == 0, lengths)
        flags &= with_terminals(named, lengths)
    return flags


def _with_terminals(episodes: Episodes, valid: Valid) -> np.ndarray | None:
    """As `_observed`, where a step also needs its `next_obs`; `None` if all are valid."""
    leaves, lengths = leaves_of(episodes), episodes.lengths
    if (flags := _observed(episodes, valid)) is None:
        return None
    if any(leaf.is_next or root(path) == "next_obs" for path, leaf in leaves.items()):
        following = np.append(flags[1:], True)  # It is the step's `next_obs`.
        following[np.cumsum(lengths + 1) - 1] = True
        flags &= following
    return None if flags.all() else flags


class Gaps(NamedTuple):
    """How far each step is from the valid one that stands in for it; 0 if it is valid itself.

    That one lies towards t, as an episode's end does for a step beyond it.

    Attributes:
        starts: Each episode's first row in `shifts`. Those with no gap share rows of zeros.
        shifts: For each step, and for the terminal one: the way back, then the way ahead. Where
            there is no valid step that way, it is the other way.
    """

    starts: Any
    shifts: Any

    @classmethod
    def of(cls, episodes: Episodes, argument: Valid) -> "Gaps | None":
        if (valid := _with_terminals(episodes, argument)) is None:
            return None
        rows = episodes.lengths + 1
        firsts = starts_of(rows)
        counts = np.add.reduceat(valid, firsts, dtype=np.int64)
        has_gaps = (counts > 0) & (counts < rows)
        own = rows * has_gaps
        starts = np.where(has_gaps, starts_of(own), own.sum())
        shifts = np.zeros((own.sum() + rows.max(), 2), np.int32)

        steps = expand(firsts[has_gaps], rows[has_gaps])
        good, bad = steps[valid[steps]], steps[~valid[steps]]
        episode = np.searchsorted(firsts, bad, "right") - 1
        first, places = firsts[episode], np.searchsorted(good, bad)
        before, after = good.take(places - 1, mode="clip"), good.take(places, mode="clip")
        before = np.where(before < first, after, before)
        after = np.where(after >= first + rows[episode], before, after)
        shifts[starts[episode] + bad - first] = np.stack([before - bad, after - bad], axis=1)
        return cls(starts, shifts)

    def shift(self, episode: Any, t: Any, moves: Any) -> Any:
        """What to add to these moves from t, on NumPy or under `jit`."""
        here = self.starts[episode] + t
        rows = moves + (here if moves.ndim == 1 else here[:, None])
        return self.shifts.reshape(-1)[2 * rows + (moves < 0)]
