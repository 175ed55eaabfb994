"""Findings about some of an episode's steps, from what its scan has marked: rests and stalls."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._checks.findings import Finding, episode_tool, finding
from jaxtraj._checks.motion import FLICKER, changes_of
from jaxtraj._checks.roles import Stretch, matrix_pieces, stretches_of
from jaxtraj._checks.scan import MOST_STRETCHES, EpisodeScan

# A stretch is long from a quarter of the episode, but within these numbers of steps.
_LONG_IDLE = 20, 150
_LONG_FREEZE = 10, 50
# At an attempt's start or end, where leaving it out costs nothing.
_SHORTEST_WAIT = 10
# As a share of `UsualMotion.extent`.
_SETTLING = 0.15
_SHORTEST_STALL = 10
_SHORTEST_FROZEN_EPISODE = 5


def about_stretches(scan: EpisodeScan, cuts: Sequence[Finding]) -> Iterator[Finding]:
    """`cuts` are the episode's bleed, and the boundaries between its attempts."""
    idle, ranges = _idle_steps(scan), sorted(cut.steps for cut in cuts if cut.steps)
    with contextlib.suppress(FormatError):  # The scan reports damage.
        yield from _rests(scan, idle, ranges)
    yield from _stalls(scan, idle, ranges)
    yield from _cameras(scan, idle)


def _idle_steps(scan: EpisodeScan) -> np.ndarray:
    """Where the action stays the same, and either it is zero or the state stays the same too."""
    actions, still_state = scan.roles.actions, _all_of(scan, scan.still, scan.roles.state)
    if not actions:
        return still_state
    return _all_of(scan, scan.still, actions) & (still_state | _all_of(scan, scan.zero, actions))


def _all_of(scan: EpisodeScan, marks: Mapping[str, np.ndarray], paths: list[str]) -> np.ndarray:
    if not paths or any(path not in marks for path in paths):
        return np.zeros(scan.meta["length"], bool)
    return np.logical_and.reduce([marks[path] for path in paths])


def _rests(scan: EpisodeScan, idle: np.ndarray, cuts: Sequence[Stretch]) -> Iterator[Finding]:
    """Waits at the start and end of each attempt that `cuts` leave, and long pauses between."""
    if np.count_nonzero(idle) < _SHORTEST_WAIT:
        return
    edges = [0, *(step for cut in cuts for step in cut)]
    rests: list[Stretch] = []
    for first, end in zip(edges[::2], [*edges[1::2], len(idle)]):
        start = first + _wait(scan, idle, range(first, end))
        stop = end - _wait(scan, idle, range(start, end)[::-1])
        pauses = [(start + a, start + b) for a, b in stretches_of(idle[start:stop])]
        long = [(a, b) for a, b in pauses if b - a >= np.clip(len(idle) // 4, *_LONG_IDLE)]
        rests += [(a, b) for a, b in ((first, start), *long, (stop, end)) if a < b]
    for start, stop in rests:
        remedy = "Pass over it with `anchors`"
        if stop - start == len(idle):
            remedy = f"Leave out the episode with {episode_tool(scan.meta)}"
        elif start == 0 or stop == len(idle):
            side = "start" if start == 0 else "end"
            remedy += f", or cut it off with `trim({side}={stop - start})`"
        message = (
            f"the robot is idle from step {start} to {stop - 1} of {len(idle)}. A policy that "
            f"imitates this can get stuck. {remedy}."
        )
        yield finding("idle", message, scan.meta, steps=(start, stop))


def _wait(scan: EpisodeScan, idle: np.ndarray, steps: range) -> int:
    """How many of these steps, which run from an attempt's edge inwards, are spent waiting.

    An arm may settle or twitch meanwhile. So the wait lasts until the last idle step before the
    action leaves what it was at the edge, or the state gets somewhere.
    """
    own, roles, usual = idle[np.asarray(steps, np.int64)], scan.roles, scan.usual
    if np.count_nonzero(own) < _SHORTEST_WAIT:
        return 0
    limits = {path: FLICKER * _largest_step(scan, path) for path in roles.actions}
    limits |= {path: _SETTLING * usual[path].extent for path in roles.state if path in usual}
    paths, limit = list(limits), np.hstack([*limits.values()])
    [[edge]] = matrix_pieces(roles, paths, scan.number, steps[0], steps[0] + 1)
    pieces = matrix_pieces(roles, paths, scan.number, min(steps), max(steps) + 1)
    is_same = np.concatenate([(np.abs(x - edge) <= limit).all(axis=1) for x in pieces])
    waiting = np.flatnonzero(own & np.logical_and.accumulate(is_same[:: steps.step]))
    return int(waiting[-1]) + 1 if len(waiting) >= _SHORTEST_WAIT else 0


def _largest_step(scan: EpisodeScan, path: str) -> np.ndarray:
    """The usual one, or the episode's own: beside wild episodes, a calm one's motion is flicker."""
    pieces = matrix_pieces(scan.roles, [path], scan.number, 0, scan.meta["length"], overlap=1)
    own = np.max([changes_of(values).max(axis=0) for values in pieces], axis=0)
    return np.minimum(scan.usual[path].step, np.maximum(own, np.median(own)))


def _stalls(scan: EpisodeScan, idle: np.ndarray, cuts: Sequence[Stretch]) -> Iterator[Finding]:
    """A sensor that repeats itself while the robot is told to move.

    An object at rest does that too. So all of the state must repeat, or this leaf must then catch
    up in one leap that is no reset.
    """
    whole = _all_of(scan, scan.repeats, list(scan.repeats))
    is_commanded = ~(idle | _all_of(scan, scan.zero, scan.roles.actions))
    for path, repeats in scan.repeats.items() if scan.roles.actions else ():
        for start, stop in stretches_of(repeats, _SHORTEST_STALL, MOST_STRETCHES):
            is_reset = any(begin <= stop <= end for begin, end in cuts)
            catches_up = stop < len(idle) and scan.leaps[path][stop] and not is_reset
            stalled = is_commanded[start:stop] & (whole[start:stop] | catches_up)
            if np.count_nonzero(stalled) >= _SHORTEST_STALL:
                start += int(stalled.argmax())
                message = (
                    f"it repeats itself exactly from step {start} to {stop - 1} of {len(idle)}, "
                    "though the action changes. The sensor may have stalled."
                )
                yield finding("frozen_state", message, scan.meta, path, (start, stop))


def _cameras(scan: EpisodeScan, idle: np.ndarray) -> Iterator[Finding]:
    for path, blank in scan.blank.items():
        # A mask or depth map is rightly blank while nothing is in view.
        if blank.all() or path in scan.roles.colour:
            for start, stop in stretches_of(blank, most=MOST_STRETCHES):
                message = (
                    f"{np.count_nonzero(blank[start:stop]):,} of {len(blank):,} frames are of one "
                    f"colour, first at step {start}."
                )
                yield finding("blank_camera", message, scan.meta, path, (start, stop))
        for start, stop in _frozen(scan.still[path] & ~blank, idle):
            message = (
                f"the frame does not change from step {max(0, start - 1)} to {stop - 1} of "
                f"{len(blank)}. The camera may have stalled."
            )
            yield finding("frozen_camera", message, scan.meta, path, (start, stop))


def _frozen(repeats: np.ndarray, idle: np.ndarray) -> list[Stretch]:
    if repeats.all() and len(repeats) >= _SHORTEST_FROZEN_EPISODE:
        return [(0, len(repeats))]
    # In a simulator nothing changes on screen while the robot rests.
    long = stretches_of(repeats & ~idle, int(np.clip(len(repeats) // 4, *_LONG_FREEZE)))
    frozen = np.zeros_like(repeats)
    for start, stop in stretches_of(repeats) if long else ():
        if begins := [begin for begin, _ in long if start <= begin < stop]:
            frozen[begins[0] : stop] = True
    return stretches_of(frozen, most=MOST_STRETCHES)
