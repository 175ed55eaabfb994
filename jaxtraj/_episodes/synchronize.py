"""The rules of time: which message of each stream belongs to each step.

Only times are looked at, in integer nanoseconds. So a bag's reader need decode no message but the
chosen ones, and `synchronize` applies the very same rules to arrays.
"""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxtraj._arrays.images import is_image_file
from jaxtraj._base.errors import FormatError
from jaxtraj._base.paths import flatten_tree, nest
from jaxtraj._episodes.kinds import is_action_path

SECOND = 10**9
Take = Literal["latest", "sum"]

_STALE_PERIODS = 3
# Threads of a recorder stamp and write in slightly different orders.
_DISORDER = SECOND // 1000
# A silence of all streams for this long is no dropout of one.
_JUMP = 10 * SECOND
_MAX_STEPS = 50_000_000
_SHORTEST_PERIOD, _MOST_REPEATS = SECOND // 5000, 50


def seconds(time: Any) -> str:
    return f"{int(time) / SECOND:.3f} s"


def checked_rate(fps: Any) -> Any:
    if isinstance(fps, bool) or not (isinstance(fps, numbers.Real) and 0 < float(fps) < math.inf):
        raise ValueError(f"`fps` must be a positive number of steps a second, not {fps!r}.")
    return fps


def usual_period(times: np.ndarray) -> int:
    """The median gap; or for messages that arrive in bursts, that between bursts. 0 if unknown."""
    gaps = np.diff(times)
    if not gaps.any():
        return 0
    median, long = np.quantile(gaps[gaps > 0], [0.5, 0.9], method="lower")
    return int(long if long > 10 * median else median)


def usual_rate(times: np.ndarray) -> float | None:
    """Messages a second, without the dropouts."""
    gaps = np.diff(np.sort(times))
    usual = gaps[gaps < 1.5 * usual_period(np.sort(times))]
    return SECOND / float(usual.mean()) if len(usual) else None


class Picks(NamedTuple):
    """For each tick.

    Attributes:
        rows: The message that it takes.
        ages: How far that is from it.
        valid: Whether that is near enough.
        edges: For a sum: tick n has the messages from `edges[n]` up to `edges[n + 1]`.
    """

    rows: np.ndarray
    ages: np.ndarray
    valid: np.ndarray
    edges: np.ndarray | None


@dataclasses.dataclass(eq=False)
class Timeline:
    """When the messages of one stream came.

    Attributes:
        label: For errors, such as "topic '/joint_states'".
        max_age: In seconds, if the user gave it.
        slack: How far rounding may have moved a time.
    """

    label: str
    times: np.ndarray
    is_action: bool = False
    take: Take | None = None
    max_age: float | None = None
    slack: int = 0

    def __post_init__(self) -> None:
        if not len(self.times):
            raise FormatError(f"{self.label} has no messages. Leave it out, or record it again.")
        latest = np.maximum.accumulate(self.times)
        if (is_early := self.times < latest - _DISORDER).any():
            row = is_early.argmax()
            raise FormatError(
                f"the clock of {self.label} runs backwards, from {seconds(latest[row])} to "
                f"{seconds(self.times[row])}. Use another clock, or cut the recording there."
            )
        self.times = latest
        self.period = usual_period(latest)
        if not (self.period or self.holds):
            raise FormatError(
                f"all messages of {self.label} have the time {seconds(latest[0])}. Use another "
                "clock; or in a bag, give 'take': 'latest' for a value that holds until it changes."
            )

    @property
    def holds(self) -> bool:
        """Whether it is published on change, so that silence is no fault."""
        return self.take == "latest"

    @property
    def limit(self) -> float:
        """The age beyond which a message is stale."""
        if self.max_age is not None:
            return self.max_age * SECOND
        return math.inf if self.holds else _STALE_PERIODS * self.period

    def pick(self, ticks: np.ndarray, step: int) -> Picks:
        """For ticks within its span, which are usually `step` apart."""
        if self.is_action and not self.holds:
            edges = self.times.searchsorted(np.append(ticks, ticks[-1] + step) - self.slack, "left")
            rows = edges[:-1]
        else:
            edges = self.times.searchsorted(np.append(ticks[0] - step, ticks) + self.slack, "right")
            rows = edges[1:] - 1
        ages = np.abs(self.times[rows] - ticks)
        is_valid = ages <= self.limit + 4 * self.slack
        return Picks(rows, ages, is_valid, edges if self.take == "sum" else None)


def ticks_of(
    lines: Sequence[Timeline], rate: float | Timeline, window: tuple[int, int] | None = None
) -> tuple[np.ndarray, int]:
    """The times of the steps where all streams overlap, and their usual distance.

    Args:
        lines: The streams.
        rate: Steps a second, or the stream to tick with.
        window: The start and stop of an episode, if it is not the whole recording.
    """
    last_to_begin = max(lines, key=lambda line: line.times[0])
    periodic = [line for line in lines if not line.holds]
    first_to_end = min(periodic, key=lambda line: line.times[-1], default=None)
    first_to_end = first_to_end or max(lines, key=lambda line: line.times[-1])
    begin, end = int(last_to_begin.times[0]), int(first_to_end.times[-1])
    _require_no_jump(lines, window)
    if end < begin:
        raise FormatError(
            f"its streams never overlap: {first_to_end.label} ends at {seconds(end)}, and "
            f"{last_to_begin.label} begins at {seconds(begin)}. Put them on one clock, or leave "
            "one out."
        )
    if window is not None:
        begin, end = max(begin, window[0]), min(end, window[1] - 1)
    if isinstance(rate, Timeline):
        return _own_ticks(rate, begin, end), rate.period
    count = (end - begin) * rate / SECOND + 2
    _require_few_steps(count, last_to_begin, begin, end)
    ticks = begin + np.round(np.arange(max(0, int(count))) * SECOND / rate).astype(np.int64)
    return ticks[ticks <= end + min(line.slack for line in lines)], round(SECOND / rate)


def _own_ticks(clock: Timeline, begin: int, end: int) -> np.ndarray:
    """They go on through a dropout, or a window would join what lies seconds apart."""
    ticks = np.unique(clock.times[(begin <= clock.times) & (clock.times <= end)])
    gaps = np.diff(ticks)
    rows = np.flatnonzero(gaps > clock.limit)
    counts = np.round(gaps[rows] / max(1, clock.period)).astype(np.int64).clip(1)
    _require_few_steps(counts.sum(), clock, begin, end)
    missed = (ticks[row] + gaps[row] // n * np.arange(1, n) for row, n in zip(rows, counts))
    return np.sort(np.concatenate([ticks, *missed]))


def _require_few_steps(count: float, line: Timeline, begin: int, end: int) -> None:
    if count > _MAX_STEPS:
        raise FormatError(
            f"from {seconds(begin)} to {seconds(end)} are over {_MAX_STEPS:,} steps. Check `fps` "
            f"and the clock of {line.label}."
        )


def _require_no_jump(lines: Sequence[Timeline], window: tuple[int, int] | None) -> None:
    for line in lines:
        if line.holds or line.max_age is not None:
            continue
        for row in np.flatnonzero(np.diff(line.times) > max(_JUMP, line.limit)):
            before, after = line.times[row : row + 2]
            if window is not None and not (window[0] <= before and after < window[1]):
                continue
            parts = [o.times[slice(*o.times.searchsorted([before, after]))] for o in lines]
            if np.diff(np.sort(np.concatenate(parts)), append=after).max() > _JUMP:
                raise FormatError(
                    f"the clock of {line.label} jumps from {seconds(before)} to {seconds(after)}. "
                    "Use another clock, or cut the recording there. If a bag was only paused, "
                    "give each topic a 'max_age', and the steps of the pause will not be valid."
                )


def synchronize(streams: Mapping[str, Any], *, fps: float) -> dict[str, Any]:
    """Puts streams that each have their own timestamps on one clock, as `load` does for a bag.

    The steps cover the time in which all streams overlap. Each takes the latest observation at or
    before its tick, and the first action at or after it. Nothing is interpolated.

    Args:
        streams: `{path: (times, values)}`, with a value for each time. Times are float seconds or
            integer nanoseconds, on one clock. Values are an array, or a list of JPEG files.
        fps: Steps per second.

    Returns:
        An episode for `from_episodes` or `Writer.add`. Its `step_valid` is false where a value is
        further from the tick than three of its stream's usual periods.

    Raises:
        FormatError: A clock jumps or runs backwards, or the streams are empty or never overlap.

    Examples:
        >>> state = [0.0, 0.08, 0.17, 0.24], [10, 11, 12, 13]
        >>> action = [0.0, 0.12, 0.23], [20, 21, 22]
        >>> episode = jaxtraj.synchronize({"obs/state": state, "action": action}, fps=10)
        >>> episode["obs"]["state"].tolist(), episode["action"].tolist()
        ([10, 11, 12], [20, 21, 22])
    """
    checked_rate(fps)
    flat = flatten_tree(streams) if isinstance(streams, Mapping) else {}
    if not flat or not all(isinstance(x, tuple | list) and len(x) == 2 for x in flat.values()):
        raise TypeError("`streams` must be like {'action': (times, values)}.")
    lines = {path: _timeline(path, *pair) for path, pair in flat.items()}
    _require_known_unit(list(lines.values()), fps)
    ticks, step = ticks_of(list(lines.values()), fps)
    episode: dict[str, Any] = {}
    is_valid = np.ones(len(ticks), bool)
    for path, (_, values) in flat.items():
        picks = lines[path].pick(ticks, step)
        is_valid &= picks.valid
        if isinstance(values, list | tuple):
            chosen = [values[row] for row in picks.rows.tolist()]
            episode[path] = chosen if is_image_file(chosen[0]) else np.asarray(chosen)
        else:
            episode[path] = np.asarray(values)[picks.rows]
    episode["step_valid"] = is_valid & episode.get("step_valid", True)
    return nest(episode)


def _require_known_unit(lines: Sequence[Timeline], fps: float) -> None:
    """Milliseconds or microseconds would give a thousand times too many steps, or too few."""
    periods, are_integers = [line.period for line in lines], not any(line.slack for line in lines)
    is_too_fast = are_integers and max(periods) < _SHORTEST_PERIOD
    if is_too_fast or min(periods) > max(SECOND, _MOST_REPEATS * SECOND / fps):
        raise FormatError(
            f"the fastest stream has a value every {min(periods) / SECOND:.3g} s. Integer times "
            "are nanoseconds, and floats are seconds; convert any other unit to float seconds."
        )


def _timeline(path: str, times: Any, values: Any) -> Timeline:
    times, slack = np.asarray(times), 0
    if times.dtype.kind == "M" and not np.isnat(times).any():
        times = times.astype("datetime64[ns]").astype(np.int64)
    if times.shape != (len(values),) or times.dtype.kind not in "iuf":
        raise FormatError(
            f"it has {len(values)} values, but times of {times.dtype} and shape {times.shape}. "
            "Give one number for each value.",
            key=path,
        )
    if times.dtype.kind == "f" and len(times):
        rounding = np.spacing(np.abs(times).max())
        if not (rounding < 1e-3 and float(np.abs(times).max()) < 2**62 / SECOND):
            raise FormatError(
                f"its times are NaN, or too large to be seconds in {times.dtype}. Give float64 "
                "seconds or integer nanoseconds.",
                key=path,
            )
        # A message that was meant to lie on its tick must not miss it by a rounding error.
        slack = 1 + round(2 * float(rounding) * SECOND)
        times = np.round(times.astype(np.float64) * SECOND)
    return Timeline(f"stream {path!r}", times.astype(np.int64), is_action_path(path), slack=slack)
