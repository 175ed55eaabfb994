"""One pass over an episode's values, a bounded piece at a time, and the findings from it.

An episode may exceed memory, so a scan keeps only a few flags for each step, such as "this frame
repeats the last". The findings are then about runs of those flags.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError, place, printable
from jaxtraj._checks.findings import Finding, cutting, finding, key_tool
from jaxtraj._checks.motion import FLICKER, UsualMotion
from jaxtraj._checks.roles import Roles, as_matrix, rows_held, stretches_of
from jaxtraj._stats.accumulators import Extremes

_PIECE_BYTES = 16 << 20
# Small leaves are widened to float64, so their pieces are also bounded in steps.
_PIECE_STEPS = 1024
# A step under this share of the usual largest step is no movement.
_STILL = 0.02
# A real encoder at rest flickers by more than that, but gets nowhere in so many steps.
_DRIFT_STEPS = 10
# In multiples of the usual largest step.
_LEAP = 3
# Levels of uint8 by which a lossy codec may vary a flat or repeated frame.
_CODEC_NOISE = 3
# Findings of one kind, for one leaf of one episode.
MOST_STRETCHES = 32


class EpisodeScan:
    """What one episode's values show.

    Attributes:
        findings: The errors.
        digest: Of the episode's content; `None` if some of it is unreadable.
        extremes: For each vector of `obs` and `action`.
        samples: For each vector in `shares`, that share of its rows, drawn at random.
        still: For each vector with a usual step and each camera, whether a row repeats the one
            before.
        repeats, leaps: For each leaf of the state that moves, whether a row equals the one before
            exactly, and whether it is far from it.
        blank: For each camera, whether a row has one colour.
        zero: For each action, whether a row commands no motion.
        last_success: The `success` leaf at the last step.
    """

    def __init__(
        self,
        roles: Roles,
        usual: Mapping[str, UsualMotion],
        shares: Mapping[str, float],
        number: int,
        meta: Mapping[str, Any],
        seed: int,
    ) -> None:
        self.roles, self.number, self.meta, self._seed = roles, number, meta, seed
        self.usual, self._shares = usual, shares
        self.samples: dict[str, list[np.ndarray]] = {}
        self.findings: list[Finding] = []
        self.extremes: dict[str, Extremes] = {}
        self.still: dict[str, np.ndarray] = {}
        self.repeats: dict[str, np.ndarray] = {}
        self.leaps: dict[str, np.ndarray] = {}
        self.blank: dict[str, np.ndarray] = {}
        self.zero: dict[str, np.ndarray] = {}
        self.last_success: bool | None = None
        self._hash = hashlib.sha256(str(meta["length"]).encode())
        is_whole = True
        for path in roles.leaves:
            try:
                self._scan(path)
            except FormatError as error:
                is_whole = False
                for marks in (self.still, self.repeats, self.blank, self.zero):
                    marks.pop(path, None)
                reason = str(error).removeprefix(f"{place(meta['file'], meta['name'], path)}: ")
                # A damaged record fails in the same way for every leaf that it holds.
                if all(found.message != printable(reason) for found in self.findings):
                    self.findings.append(finding("unreadable", reason, meta, path))
        self.digest = self._hash.digest() if is_whole and roles.content else None

    def pieces(self, path: str, rows: int, size: int) -> Iterator[tuple[int, np.ndarray]]:
        for start in range(0, rows, size):
            yield start, self.roles.leaves[path].read(self.number, start, min(rows, start + size))

    def _scan(self, path: str) -> None:
        leaf, length = self.roles.leaves[path], self.meta["length"]
        rows = rows_held(leaf, self.number, length)
        size = max(1, min(_PIECE_STEPS, _PIECE_BYTES // max(1, leaf.column.row_bytes)))
        non_finite = np.zeros(rows, bool)
        previous = None
        for start, values in self.pieces(path, rows, size):
            if values.dtype.kind in "fc":
                finite = np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
                non_finite[start : start + len(values)] = ~finite
            steps = values[: length - start]
            if not steps.size:
                continue
            if path in self.roles.content:
                self._hash.update(_content(steps))
            if path in self.roles.cameras:
                previous = self._look_at_frames(path, start, steps, previous)
            elif path in self.roles.actions or path in self.roles.observations:
                previous = self._look_at_vectors(path, start, steps, previous)
            elif path == "success" and steps.dtype.kind in "buif" and steps[-1].size == 1:
                self.last_success = bool(steps[-1].item())
        cut = cutting(non_finite, self.roles, path, self.meta) if non_finite.any() else None
        for start, stop in stretches_of(non_finite, most=MOST_STRETCHES):
            message = " ".join(filter(None, [_about(non_finite, start, stop, length), cut]))
            # The terminal observation is the last step's `next_obs`.
            stretch = min(start, length - 1), min(stop, length)
            self.findings.append(finding("non_finite", message, self.meta, path, stretch))

    def _look_at_vectors(
        self, path: str, start: int, steps: np.ndarray, previous: np.ndarray | None
    ) -> np.ndarray | None:
        """Marks where a vector rests, and returns the last rows for the next piece's `previous`.

        A simulated robot at rest repeats its values almost exactly. A real encoder flickers as much
        as slow motion does in a step, but gets nowhere, so it is also compared with an earlier row.
        """
        values = as_matrix(steps)
        if path not in self.extremes:
            self.extremes[path] = Extremes(values.shape[1])
        self.extremes[path].add(values)
        if path in self._shares:
            drawn = np.random.default_rng([self._seed, start]).random(len(values))
            self.samples.setdefault(path, []).append(values[drawn < self._shares[path]])
        if path not in self.usual:
            return None
        usual = self.usual[path].step
        before = values[:1].repeat(_DRIFT_STEPS, axis=0) if previous is None else previous
        history = np.concatenate([before, values])
        change = np.abs(values - history[_DRIFT_STEPS - 1 : -1])
        drift = np.abs(values - history[:-_DRIFT_STEPS])
        tolerance = _STILL * usual
        rests = (change <= tolerance) | (np.maximum(change, drift) <= FLICKER * usual)
        self._mark(self.still, path, start, rests.all(axis=1))
        if path in self.roles.state and self.usual[path].pace.any():
            self._mark(self.repeats, path, start, ~change.any(axis=1))
            self._mark(self.leaps, path, start, (change > _LEAP * usual).any(axis=1))
        if path in self.roles.actions and steps.dtype.kind == "f":
            zeros = (np.abs(values) <= tolerance).sum(axis=1)
            # Up to a third of the dimensions may be grippers, held at -1 or 1.
            held = np.minimum((np.abs(values) == 1).sum(axis=1), values.shape[1] // 3)
            self._mark(self.zero, path, start, zeros + held >= values.shape[1])
        return history[-_DRIFT_STEPS:]

    def _look_at_frames(
        self, path: str, start: int, frames: np.ndarray, previous: np.ndarray | None
    ) -> np.ndarray:
        """Returns the last two frames, for the next piece's `previous`."""
        noise = _CODEC_NOISE if frames.dtype == np.uint8 and path in self.roles.colour else 0
        # One axis at a time is many times quicker than both at once.
        spread = _distance(frames.max(axis=1).max(axis=1), frames.min(axis=1).min(axis=1))
        self._mark(self.blank, path, start, spread <= noise)
        film = np.concatenate([frames[[0, 0]] if previous is None else previous, frames])
        # A still video with a key frame at every second step alternates between two pictures.
        change = np.minimum(_distance(frames, film[1:-1]), _distance(frames, film[:-2]))
        self._mark(self.still, path, start, change <= noise)
        return film[-2:].copy()

    def _mark(self, marks: dict[str, np.ndarray], path: str, start: int, flags: np.ndarray) -> None:
        if path not in marks:
            marks[path] = np.zeros(self.meta["length"], bool)
        marks[path][start : start + len(flags)] = flags

    def leaks(self) -> Iterator[tuple[str, str, int]]:
        """`(observation, action, first dimension)` wherever the one holds the other.

        Equal dimensions have equal extremes, which the scan knows. Only those few candidates are
        read again and compared step by step.
        """
        length = self.meta["length"]
        for action in self.roles.actions:
            # Values that hardly ever change can be equal by chance.
            if action not in self.still or np.count_nonzero(~self.still[action]) < 3:
                continue
            for path in self.roles.observations:
                offsets = self._same_range(path, action) if path in self.extremes else []
                if offsets:
                    pairs = zip(*(self.pieces(p, length, _PIECE_STEPS) for p in (path, action)))
                    for (_, observed), (_, commanded) in pairs:
                        seen, label = _single(as_matrix(observed)), _single(as_matrix(commanded))
                        offsets = _matches(seen, label, offsets)
                    yield from ((path, action, offset) for offset in offsets[:1])

    def _same_range(self, path: str, action: str) -> list[int]:
        """Where the observation has dimensions with exactly the action's extremes."""
        observed, commanded = self.extremes[path], self.extremes[action]
        seen = _single(np.stack([observed.min, observed.max]))
        label = _single(np.stack([commanded.min, commanded.max]))
        if label.shape[1] == 1 < seen.shape[1]:
            return []
        return _matches(seen, label, np.flatnonzero(seen[0] == label[0, 0]).tolist())


def _matches(wide: np.ndarray, narrow: np.ndarray, offsets: list[int]) -> list[int]:
    return [at for at in offsets if np.array_equal(wide[:, at : at + narrow.shape[1]], narrow)]


def _single(values: np.ndarray) -> np.ndarray:
    """One of two equal leaves may have been stored at lower precision."""
    return values.astype(np.float32)


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The largest difference in each row; for other types than uint8, whether there is one."""
    axes = tuple(range(1, a.ndim))
    if a.dtype != np.uint8:
        return (a != b).any(axis=axes)
    difference = np.maximum(a, b)
    difference -= np.minimum(a, b)
    return difference.max(axis=axes, initial=0)


def _content(steps: np.ndarray) -> Any:
    if steps.dtype.kind == "O":
        return "".join(map(ascii, steps.ravel())).encode()
    return np.ascontiguousarray(steps).reshape(-1).view(np.uint8)


def _about(non_finite: np.ndarray, first: int, stop: int, length: int) -> str:
    count = np.count_nonzero(non_finite[first : min(stop, length)])
    where = f"{count:,} of {length:,} steps, first at step {first}"
    if first == length:
        where = "the terminal observation, which `next_obs` and `goal_obs` show"
    return f"NaN or infinite values in {where}. One is enough to make the loss NaN."


def about_steps(scan: EpisodeScan) -> Iterator[Finding]:
    yield from scan.findings
    with contextlib.suppress(FormatError):  # The scan reports damage.
        yield from _leaked_labels(scan)
    yield from _success_mismatch(scan)


def _leaked_labels(scan: EpisodeScan) -> Iterator[Finding]:
    for path, action, offset in scan.leaks():
        width = len(scan.extremes[action].min)
        if width == len(scan.extremes[path].min):
            what, remedy = "it equals", f"Leave it out with {key_tool(scan.meta)}."
        else:
            what = f"its dimensions {offset} to {offset + width - 1} equal"
            remedy = "Remove those dimensions with `map`."
        message = (
            f"{what} {action!r} at every step, so a policy learns to copy what it will not have "
            f"when it runs. {remedy}"
        )
        yield finding("leaked_label", message, scan.meta, path)


def _success_mismatch(scan: EpisodeScan) -> Iterator[Finding]:
    label, last = scan.meta["success"], scan.last_success
    if label is not None and last is not None and label != last:
        message = (
            f"it is labelled a {'success' if label else 'failure'}, but `success` is {last} at its "
            "last step. `success_only` goes by the label; correct it with `with_meta`."
        )
        yield finding("success_mismatch", message, scan.meta, "success")
