"""How far a leaf usually moves in a step, and jumps far beyond that at an episode's ends."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxtraj._base.errors import FormatError
from jaxtraj._checks.findings import Finding, finding
from jaxtraj._checks.roles import Roles, as_matrix, rows_held
from jaxtraj._episodes.leaf import Leaf

_SAMPLED_EPISODES = 128
_SAMPLED_STEPS = 1024
# In multiples of the usual step: a jump, a dimension that takes part in it, and a jump in few.
_JUMP, _TAKES_PART, _LONE_JUMP = 5, 3, 50
_WIDE_SHARE = 0.15
# The quantile of an episode's steps that is a quick one, and of episodes that is a lively one.
_QUICK = 0.9
# A change under this share of a leaf's largest value is solver noise.
_NOISE = 1e-4
# A reset moves a leaf about as far as episodes lie apart, so smaller steps than this share of that
# distance are never unusual.
_LEAST_STEP = 0.02
# A real encoder at rest flickers by up to this share of the usual largest step.
FLICKER = 0.2


class UsualMotion(NamedTuple):
    """How far each dimension of a leaf moves.

    Attributes:
        step: The largest step in the middle of a typical episode.
        unit: What jumps are measured in. For an object that mostly rests, `step` is mere noise,
            and every nudge would be a jump; so this is at least a share of what a reset moves it.
        pace: As `unit`, of a quick step rather than the largest, which in episodes that all hold
            several attempts is a reset.
        extent: The range that it covers in a lively episode; at least `unit`.
    """

    step: np.ndarray
    unit: np.ndarray
    pace: np.ndarray
    extent: np.ndarray


def sampled_episodes(lengths: np.ndarray) -> list[int]:
    long_enough = np.flatnonzero(lengths >= 4)
    return list(map(int, long_enough[:: max(1, -(-len(long_enough) // _SAMPLED_EPISODES))]))


def usual_motion(leaf: Leaf, lengths: np.ndarray) -> UsualMotion | None:
    """From a sample of the episodes; `None` if none is long enough to tell.

    Leaves come in any unit, so a jump or a rest is judged by the data's own motion. The ends of an
    episode are where a reset would lie, so only its middle counts. Quantiles over the episodes keep
    a few faulty ones from setting the scale.
    """
    largest, magnitudes, centres, ranges = [], [], [], []
    for number in sampled_episodes(lengths):
        length = int(lengths[number])
        margin = max(_edge(length), (length - _SAMPLED_STEPS) // 2)
        with contextlib.suppress(FormatError):  # The scan reports damage.
            values = as_matrix(leaf.read(number, margin, length - margin))
            changes = np.sort(changes_of(values), axis=0)
            largest.append(changes[[-1, int(_QUICK * (len(changes) - 1))]])
            magnitudes.append(np.abs(values[np.isfinite(values)]).max(initial=0))
            ranges.append(np.nan_to_num(np.ptp(values, axis=0), posinf=0))
            centres.append(np.nan_to_num(np.median(values, axis=0), posinf=0, neginf=0))
    if not largest:
        return None
    noise = _NOISE * np.median(magnitudes)

    def shared(usual: np.ndarray) -> np.ndarray:
        """A dimension that mostly rests, such as an object's height, may move as the others do."""
        moving = usual[usual > noise]
        return np.maximum(usual, np.median(moving)) if len(moving) else np.zeros_like(usual)

    step, quick = map(shared, np.quantile(largest, 0.75, axis=0))
    apart = np.ptp(np.quantile(centres, [0.1, 0.9], axis=0), axis=0)
    apart = apart[apart > noise]
    least = _LEAST_STEP * np.median(apart) if len(apart) else 0
    unit, pace = np.maximum(step, least), np.maximum(quick, least) * quick.any()
    return UsualMotion(step, unit, pace, np.maximum(unit, np.quantile(ranges, _QUICK, axis=0)))


def bleed(
    roles: Roles, usual: Mapping[str, UsualMotion], number: int, meta: Mapping[str, Any]
) -> Iterator[Finding]:
    """At most one finding for each end of the episode: its largest jump.

    A recorder that cuts episodes at the wrong step leaves the reset inside one of them, where the
    state leaps in a single step. Steps near the ends are compared with those in the middle of
    other episodes, in all state leaves side by side, since a reset moves many dimensions at once.
    """
    length, edge = meta["length"], _edge(meta["length"])
    leaves = {p: roles.leaves[p] for p in roles.state if p in usual and usual[p].step.any()}
    if not leaves:
        return
    rows = min(rows_held(leaf, number, length) for leaf in leaves.values())
    usual_steps, units, *_ = np.hstack([usual[path] for path in leaves])
    # The rows that a jump may lead into.
    for at_start, steps in ((True, range(1, edge + 1)), (False, range(length - edge, rows))):
        if not steps:
            continue
        first, stop = max(0, steps.start - 3), min(rows, steps.stop + 2)
        values = None
        with contextlib.suppress(FormatError):  # The scan reports damage.
            values = np.hstack([as_matrix(x.read(number, first, stop)) for x in leaves.values()])
        if values is None:
            continue
        changes = changes_of(values)
        if first == 0 and values[0].any():
            changes[0, values[0] == 0] = 0  # Velocities start from rest.
        ratios = jumps_in(changes / units)[steps.start - first - 1 : steps.stop - first - 1]
        if not ratios.any():
            continue
        row, column = np.unravel_index(ratios.argmax(), ratios.shape)
        step = steps[row]
        path, dimension = [(p, n) for p in leaves for n in range(len(usual[p].step))][column]
        # The terminal observation has to stay on the right side of the jump too.
        cut = f"start={step}" if at_start else f"end={rows - step}"
        target = "the terminal observation" if step == length else f"step {step} of {length}"
        size = changes[step - first - 1, column]
        message = (
            f"dimension {dimension} jumps by {size:.3g} into {target}, "
            f"{size / usual_steps[column]:,.0f} times its usual largest step. What comes "
            f"{'before' if at_start else 'from there on'} may belong to another episode or to a "
            f"reset. Cut it off with `trim({cut})`."
        )
        stretch = (0, step) if at_start else (length - (rows - step), length)
        yield finding("bleed", message, meta, path, stretch)


def jumps_in(ratios: np.ndarray) -> np.ndarray:
    """Of steps as multiples of the usual, those that are jumps; the others become 0."""
    if ratios.max() < _JUMP:
        return np.zeros_like(ratios)
    # Fast motion goes on for several steps; a jump, even out and back, does not.
    nearby = sliding_window_view(np.pad(ratios, ((2, 2), (0, 0))), 5, axis=0)
    sudden = ratios * (ratios >= _TAKES_PART * np.maximum(1, np.sort(nearby)[..., -3]))
    # A contact or a gripper jolts a few dimensions; a reset moves many.
    width = ratios.shape[1]
    is_wide = np.count_nonzero(sudden, axis=1) >= max(min(2, width), _WIDE_SHARE * width)
    return sudden * (sudden.max(axis=1) >= np.where(is_wide, _JUMP, _LONE_JUMP))[:, None]


def _edge(length: int) -> int:
    """How many steps count as near an end."""
    return min(max(5, length // 10), 50, (length - 1) // 3)


def changes_of(values: np.ndarray) -> np.ndarray:
    """The size of each step, without what only looks like a jump."""
    before, after = values[:-1], values[1:]
    changes = np.abs(after - before)
    changes = np.minimum(changes, np.abs(changes - 2 * np.pi))  # An angle wraps.
    changes = np.minimum(changes, np.abs(after + before))  # A quaternion changes sign.
    is_flag = (values == 0) | (values == 1)
    changes[(is_flag[:-1] & is_flag[1:]) | ~np.isfinite(changes)] = 0
    return changes
