"""The course of an episode's state: how far it gets from the usual start, and where it begins anew.

A recording that holds several attempts comes back to where episodes start. In a simulator, or
where the recorder paused, it gets there in one step. A real arm is moved back and rests, as it may
also do within a task, so that counts only in an episode that travels as far as two usual ones.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._checks.findings import Finding, finding
from jaxtraj._checks.motion import FLICKER, UsualMotion, changes_of, jumps_in, sampled_episodes
from jaxtraj._checks.roles import Roles, matrix_pieces, stretches_of

# A dimension tells the start if episodes travel this many times further than their starts differ.
_TELLING = 3
# As shares of how far from the start a usual episode gets.
_NEAR, _FAR = 0.3, 0.6
# A reset leaves less than this share of the distance from the start.
_FALL = 0.65
_RESET = "jumps back to where episodes start"
# As shares of a usual episode's travel: an attempt, and two of them.
_ONE, _TWO = 0.6, 1.5
# Before the first reset or after the last, less than this share of an attempt is bleed.
_SCRAP = 0.35
_SHORTEST_REST = 5
_ENOUGH_EPISODES = 5
_SAMPLED_STEPS = 4096


class UsualCourse(NamedTuple):
    """Of the state's leaves side by side.

    Attributes:
        pace: As in `UsualMotion`.
        largest: The largest step of most episodes.
        telling: The dimensions in which episodes start alike, and which they then leave.
        start, reach: Of those dimensions: where episodes start, and how far from there they get.
        rank: Which of them, from the nearest on, tells the distance. Some are objects that
            each reset puts elsewhere, and few episodes cannot show which.
        travel: Of a usual episode, in steps at the usual pace.
    """

    paths: list[str]
    pace: np.ndarray
    largest: np.ndarray
    telling: np.ndarray
    start: np.ndarray
    reach: np.ndarray
    rank: int
    travel: float

    def distances(self, values: np.ndarray) -> np.ndarray:
        """From the start."""
        if not len(self.telling):
            return np.full(len(values), np.nan)
        shares = np.abs(values[:, self.telling] - self.start) / self.reach
        return np.sort(shares, axis=1)[:, self.rank]

    def moves(self, values: np.ndarray) -> np.ndarray:
        """How far each step gets. A rest adds nothing, and a jump no more than a quick step."""
        ratios = changes_of(values) / self.pace
        return np.where(ratios > FLICKER, np.minimum(ratios, 2), 0).mean(axis=1)


def usual_course(
    roles: Roles, usual: Mapping[str, UsualMotion], lengths: np.ndarray
) -> UsualCourse | None:
    """From a sample of the episodes; `None` without a state that moves."""
    paths = [path for path in roles.state if path in usual and usual[path].pace.any()]
    if not paths:
        return None
    firsts, lows, highs, shapes, travels, largest = [], [], [], [], [], []
    pace = np.hstack([usual[path].pace for path in paths])
    nothing = np.zeros(0, np.int64)
    course = UsualCourse(paths, pace, pace, nothing, nothing, nothing, 0, 0)
    for number in sampled_episodes(lengths):
        steps = min(int(lengths[number]), _SAMPLED_STEPS)
        with contextlib.suppress(FormatError):  # The scan reports damage.
            values = np.concatenate([*matrix_pieces(roles, paths, number, 0, steps)])
            travels.append(course.moves(values).sum() * lengths[number] / steps)
            largest.append(changes_of(values).max(axis=0))
            if len(values := values[np.isfinite(values).all(axis=1)]):
                firsts.append(values[0])
                lows.append(values.min(axis=0))
                highs.append(values.max(axis=0))
                shapes.append(values[:: -(-len(values) // 32)])
    if not firsts:
        return None
    start = np.median(firsts, axis=0)
    reach = np.median(np.maximum(highs - start, start - lows), axis=0)
    spread = np.median(np.abs(firsts - start), axis=0)
    telling = np.flatnonzero(reach > _TELLING * np.maximum(spread, pace))
    rank = int(len(telling) * (0.8 if len(firsts) >= _ENOUGH_EPISODES else 0.5))
    course = course._replace(telling=telling, start=start[telling], reach=reach[telling], rank=rank)
    furthest = np.median([course.distances(values).max() for values in shapes])
    return course._replace(
        largest=np.maximum(pace, np.median(largest, axis=0)),
        reach=course.reach * furthest,
        travel=float(np.median(travels)),
    )


def attempts(
    roles: Roles, usual: UsualCourse, number: int, meta: Mapping[str, Any], bled: Sequence[Finding]
) -> Iterator[Finding]:
    """A finding for each boundary. What `bled` has found at the ends is passed over."""
    ranges = [found.steps for found in bled if found.steps]
    first = max((stop for start, stop in ranges if start == 0), default=0)
    stop = min((start for start, _ in ranges if start), default=meta["length"])
    if stop - first < 2:
        return
    try:
        course = _Course(roles, usual, number, first, stop)
        boundaries = course.boundaries()
    except FormatError:  # The scan reports damage.
        return
    travels = np.diff(course.travelled[[0, *boundaries, -1]])
    lengths = np.diff([0, *boundaries, stop - first])
    is_scrap = (travels < _SCRAP * travels.max()) & (lengths < _SCRAP * lengths.max())
    # The step before a boundary has the next attempt for its `next_obs`.
    lost = (
        int(any(roles.leaves[path].terminals()[number] for path in usual.paths))
        if boundaries
        else 0
    )
    for place, (step, how) in enumerate(boundaries.items()):
        step += first
        kind, steps, remedy = "several_attempts", (step - lost, step), "Divide it with `cut`."
        what = "Another attempt may begin there."
        if place == 0 and is_scrap[0]:
            kind, steps, remedy = "bleed", (0, step), f"Cut it off with `trim(start={step})`."
            what = "What comes before may belong to another episode."
        elif place == len(boundaries) - 1 and is_scrap[-1]:
            kind, steps = "bleed", (step - lost, meta["length"])
            remedy = f"Cut it off with `trim(end={steps[1] - steps[0]})`."
            what = "What comes from there on may belong to another episode."
        message = f"the state {how} at step {step} of {meta['length']}. {what} {remedy}"
        yield finding(kind, message, meta, steps=steps)


class _Course:
    """Steps `first` to `stop` of one episode, which it counts from 0."""

    def __init__(self, roles: Roles, usual: UsualCourse, number: int, first: int, stop: int):
        self._usual, self._place = usual, (roles, usual.paths, number, first, stop)
        distances: list[np.ndarray] = []
        moves = [np.zeros(1)]
        for values in matrix_pieces(*self._place, overlap=1):
            distances.append(usual.distances(values[bool(distances) :]))
            moves.append(usual.moves(values))
        self._distances, self._moves = np.concatenate(distances), np.concatenate(moves)
        self.travelled = self._moves.cumsum()

    def boundaries(self) -> dict[int, str]:
        """The first step of each further attempt, in order, and what the state does there."""
        far = np.flatnonzero(self._distances > _FAR)
        near = stretches_of(self._distances < _NEAR)
        # One for each time that it comes back, however often it crosses the line meanwhile.
        visits: dict[int, tuple[int, int]] = {}
        for (start, stop), before in zip(near, np.searchsorted(far, [start for start, _ in near])):
            if before:
                visits[before] = visits.get(before, (start, stop))[0], stop
        is_long = self.travelled[-1] >= _TWO * self._usual.travel > 0
        falls = self._falls()
        jumps = self._jumps(self._usual.pace) if visits or falls else np.zeros(0)
        resets, doubtful = {step: _RESET for step in falls if jumps[step]}, {}
        for before, (start, stop) in visits.items():
            if before == len(far) or any(start <= step < stop for step in resets):
                continue
            if jumps[start:stop].any():
                resets[start + int((jumps[start:stop] > 0).argmax())] = _RESET
            elif rests := stretches_of(self._moves[start:stop] == 0):
                begin, end = max(rests, key=np.ptp)
                if end - begin >= _SHORTEST_REST:
                    doubtful[start + (begin + end) // 2] = "is back at rest where episodes start"
        if is_long:
            doubtful |= dict.fromkeys(
                self._jumps(self._usual.largest).nonzero()[0].tolist(), "jumps"
            )
        for step in sorted(doubtful.keys() - resets.keys()) if is_long else ():
            earlier = max((other for other in resets if other < step), default=0)
            later = min((other for other in resets if other > step), default=-1)
            parts = np.diff(self.travelled[[earlier, step, later]]) / self._usual.travel
            if parts.min() >= _ONE and parts.sum() >= _TWO:
                resets[step] = doubtful[step]
        return dict(sorted(resets.items()))

    def _falls(self) -> list[int]:
        """The steps that are near the start, and much nearer than the three before them."""
        distances = self._distances
        earlier = np.minimum.reduce([distances[:-3], distances[1:-2], distances[2:-1]])
        falls = (distances[3:] < np.minimum(_NEAR, _FALL * earlier)) & (earlier > _NEAR / 2)
        return list(map(int, np.flatnonzero(falls) + 3))

    def _jumps(self, scale: np.ndarray) -> np.ndarray:
        """For each step, the size of the jump that leads into it, or 0."""
        pieces = matrix_pieces(*self._place, overlap=1)
        sizes = [jumps_in(changes_of(values) / scale).max(axis=1) for values in pieces]
        return np.concatenate([[0], *sizes])
