"""Findings about one episode, from its scan."""

from collections.abc import Iterator

import numpy as np

from jaxtraj._tools.checks.findings import Finding, finding
from jaxtraj._tools.checks.leaves import passing_over_damage
from jaxtraj._tools.checks.scan import Scan

# A stretch is long from a quarter of the episode, but within these numbers of steps.
_LONG_IDLE = 20, 150
_LONG_FREEZE = 10, 50
_SHORTEST_FROZEN_EPISODE = 5


def about_steps(scan: Scan) -> Iterator[Finding]:
    yield from scan.findings
    with passing_over_damage():
        yield from _leaked_labels(scan)
    yield from _success_mismatch(scan)
    idle = _idle_steps(scan)
    yield from _idle_stretch(scan, idle)
    for path in scan.blank:
        yield from _blank_camera(scan, path)
        yield from _frozen_camera(scan, path, idle)


def _leaked_labels(scan: Scan) -> Iterator[Finding]:
    for path, action, offset in scan.leaks():
        width = len(scan.lowest[action])
        if width == len(scan.lowest[path]):
            what, remedy = "it equals", "Leave it out with `exclude`."
        else:
            what = f"its dimensions {offset} to {offset + width - 1} equal"
            remedy = "Remove those dimensions with `derive` and `select`."
        message = (
            f"{what} {action!r} at every step, so a policy learns to copy what it will not have "
            f"when it runs. {remedy}"
        )
        yield finding("leaked_label", message, scan.meta, path)


def _success_mismatch(scan: Scan) -> Iterator[Finding]:
    label, last = scan.meta["success"], scan.last_success
    if label is not None and last is not None and label != last:
        message = (
            f"it is labelled a {'success' if label else 'failure'}, but `success` is {last} at its "
            "last step. `success_only` goes by the label; correct it with `with_meta`."
        )
        yield finding("success_mismatch", message, scan.meta, "success")


def _idle_steps(scan: Scan) -> np.ndarray:
    """Where the action stays the same, and either it is zero or the state stays the same too."""

    def all_of(marks: dict[str, np.ndarray], paths: list[str]) -> np.ndarray:
        if not paths or any(path not in marks for path in paths):
            return np.zeros(scan.meta["length"], bool)
        return np.logical_and.reduce([marks[path] for path in paths])

    actions, state = scan.roles.actions, scan.roles.state
    if not actions:
        return all_of(scan.still, state)
    return all_of(scan.still, actions) & (all_of(scan.still, state) | all_of(scan.zero, actions))


def _idle_stretch(scan: Scan, idle: np.ndarray) -> Iterator[Finding]:
    start, stop = _longest_run(idle)
    if stop - start >= np.clip(len(idle) // 4, *_LONG_IDLE):
        message = (
            f"the robot is idle from step {start} to {stop - 1} of {len(idle)}. A policy that "
            "imitates this can get stuck. Cut it off with `trim`, or pass over it with `anchors`."
        )
        yield finding("idle", message, scan.meta)


def _blank_camera(scan: Scan, path: str) -> Iterator[Finding]:
    blank = scan.blank[path]
    # A mask or depth map is rightly blank while nothing is in view.
    if blank.all() or (path in scan.roles.colour and blank.any()):
        message = (
            f"{np.count_nonzero(blank):,} of {len(blank):,} frames are of one colour, first at "
            f"step {blank.argmax()}. Leave out the camera with `exclude`, or the episode with "
            "`where`."
        )
        yield finding("blank_camera", message, scan.meta, path)


def _frozen_camera(scan: Scan, path: str, idle: np.ndarray) -> Iterator[Finding]:
    repeats = scan.still[path] & ~scan.blank[path]
    start, stop = _longest_run(repeats)
    if not (repeats.all() and len(repeats) >= _SHORTEST_FROZEN_EPISODE):
        # In a simulator nothing changes on screen while the robot rests.
        start, stop = _longest_run(repeats & ~idle)
        if stop - start < np.clip(len(repeats) // 4, *_LONG_FREEZE):
            return
    message = (
        f"the frame does not change from step {max(0, start - 1)} to {stop - 1} of {len(repeats)}. "
        "If the camera stalled, leave it out with `exclude`, or the episode with `where`."
    )
    yield finding("frozen_camera", message, scan.meta, path)


def _longest_run(flags: np.ndarray) -> tuple[int, int]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    if not len(edges):
        return 0, 0
    start, stop = edges[np.argmax(edges[:, 1] - edges[:, 0])].tolist()
    return start, stop
