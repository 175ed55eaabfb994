"""The `check` function: it cuts the episodes into tasks, and merges what each has seen.

A task scans its episodes one by one (`scan.py`, `motion.py`, `course.py`, `stretches.py`). What
takes all episodes to tell, such as a dimension that never changes, is found afterwards from the
merged results (`dataset.py`, `copies.py`).
"""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping

import numpy as np

from jaxtraj._base.errors import printable
from jaxtraj._base.executors import Executor, require_executor, run_on
from jaxtraj._base.progress import Advance, progress_bar
from jaxtraj._base.threads import map_in_threads, thread_budget
from jaxtraj._checks.copies import about_near_duplicates, landmarks
from jaxtraj._checks.course import UsualCourse, attempts, usual_course
from jaxtraj._checks.dataset import (
    Metas,
    about_dimensions,
    about_duplicates,
    about_metadata,
    about_notices,
    about_unchecked,
)
from jaxtraj._checks.findings import SPOILING, Finding, Findings, key_of, with_remedies
from jaxtraj._checks.motion import UsualMotion, bleed, usual_motion
from jaxtraj._checks.roles import Roles, robots_of
from jaxtraj._checks.scan import EpisodeScan, about_steps
from jaxtraj._checks.stretches import about_stretches
from jaxtraj._episodes.episodes import Episodes, valid_steps
from jaxtraj._episodes.leaf import narrow_leaves
from jaxtraj._stats.accumulators import Extremes

# Quantiles come from about this many values of a leaf, and no fewer steps than that.
_SAMPLED_VALUES, _FEWEST_SAMPLED_STEPS = 1 << 19, 2000
# Without large leaves. With them, each episode is a task.
_TASK_EPISODES = 256


def check(episodes: Episodes, *, executor: Executor | None = None) -> list[Finding]:
    """Looks for what silently ruins training. It reads every value once, in bounded memory.

    Errors are NaN or infinite values and data that does not decode. Warnings are duplicates and
    near-duplicates, bleed between episodes, several attempts in one, odd lengths, doubtful success
    labels, an observation that equals the action, constant dimensions, blank or frozen cameras, a
    frozen state, idle stretches and mixed control modes.
    So is what `load` noticed (`info["notices"]`), and so are checks that could not run because no
    leaf is recognised as the action or the state. Each part of a padded mixture is checked on its
    own, without what it lacks. Bad values in steps that are not valid are passed over.

    Args:
        episodes: The data. Only the leaves that are loaded are checked.
        executor: Reads the episodes on its workers, as for `Episodes.save`.

    Returns:
        The findings, gravest first. Each has the attributes `kind`, `severity` (`"error"` or
        `"warning"`), `episode` (a name, or `None` for the whole dataset), `path` (a leaf, or
        `None`), `message`, `file` and `steps` (a half-open range, or `None`). Printing the list
        groups the repeated ones.

    Raises:
        OSError: The storage failed, or a file changed. That is never a finding about the data.

    Examples:
        >>> [found.kind for found in jaxtraj.check(episodes)]
        ['no_failures']
        >>> duplicate, _ = jaxtraj.check(episodes[[0, 1, 2, 1]])
        >>> duplicate.kind, duplicate.severity, duplicate.episode
        ('duplicate', 'warning', 'traj_1')
    """
    if not isinstance(episodes, Episodes):
        raise TypeError(
            f"`check` takes Episodes, not {type(episodes).__name__}. Get them from `jaxtraj.load` "
            "or `jaxtraj.from_episodes`."
        )
    require_executor(executor)
    if not len(episodes):
        return Findings()
    findings: list[Finding] = []
    meta, digests = episodes.meta, np.full(len(episodes), None)
    with progress_bar(None, "Checking", len(meta), " episodes") as advance:
        for robot in robots_of(episodes):
            own = [meta[number] for number in robot.numbers.tolist()]
            roles = Roles(robot.leaves)
            found, digests[robot.numbers] = _check_alike(roles, own, executor, advance)
            for one in found:
                if one.episode is None:
                    one = dataclasses.replace(one, message=printable(robot.label) + one.message)
                findings.append(one)
    findings += about_duplicates(meta, digests.tolist())
    findings += about_notices(episodes.info.get("notices", ()), meta)
    return Findings(_in_valid_steps(findings, episodes), meta)


def _in_valid_steps(findings: list[Finding], episodes: Episodes) -> list[Finding]:
    """Without those about bad values that no batch will have."""
    if (valid := valid_steps(episodes)) is None:
        return findings
    flags = dict(zip(map(key_of, episodes.meta), np.split(valid, np.cumsum(episodes.lengths))))
    return [
        found
        for found in findings
        if found.kind not in (*SPOILING, "idle")
        or flags[found.file, found.episode][slice(*found.steps or [None])].any()
    ]


def ranges_in(episodes: Episodes, position: int, with_large: bool) -> list[Finding]:
    """What `check` finds in some steps of one episode. The others show what is usual."""
    robot = next(robot for robot in robots_of(episodes) if position in robot.numbers)
    roles = Roles({p: x for p, x in robot.leaves.items() if with_large or not x.column.is_large})
    meta = [episodes.meta[number] for number in robot.numbers.tolist()]
    first = int(robot.numbers.searchsorted(position))
    task = dataclasses.replace(next(check_tasks(roles, meta)), first=first, meta=[meta[first]])
    findings = [found for found in task.run().findings[0] if found.steps is not None]
    return _in_valid_steps(findings, episodes[[position]])


@dataclasses.dataclass
class Inspection:
    """What some consecutive episodes show. It pickles.

    Attributes:
        findings: Of each episode.
        digests: Of each episode's content; `None` where some of it is unreadable.
        landmarks: Of each episode, by which near-duplicates are found.
        extremes: Of each vector of the observation and the action.
        samples: Some steps of the state and the action, in pieces, for their quantiles.
    """

    findings: list[list[Finding]] = dataclasses.field(default_factory=list)
    digests: list[bytes | None] = dataclasses.field(default_factory=list)
    landmarks: list[np.ndarray] = dataclasses.field(default_factory=list)
    extremes: dict[str, Extremes] = dataclasses.field(default_factory=dict)
    samples: dict[str, list[np.ndarray]] = dataclasses.field(default_factory=dict)

    def merge(self, later: "Inspection") -> None:
        self.findings += later.findings
        self.digests += later.digests
        self.landmarks += later.landmarks
        for path, extremes in later.extremes.items():
            if path in self.extremes:
                self.extremes[path].merge(extremes)
            else:
                self.extremes[path] = extremes
        for path, pieces in later.samples.items():
            self.samples.setdefault(path, []).extend(filter(len, pieces))


@dataclasses.dataclass(frozen=True)
class CheckTask:
    """Some consecutive episodes of one robot. It pickles, and changes nothing when it runs.

    Attributes:
        roles: The robot's leaves.
        usual: How far each leaf of the state and the action moves in a step.
        shares: For each of those, the share of its steps to sample.
        course: Where the state starts, and how far it travels.
        first: The number of the first episode, among the robot's.
        meta: Of each of these episodes.
        left_out: How many of the robot's first episodes `roles` lacks.
    """

    roles: Roles
    usual: Mapping[str, UsualMotion]
    shares: Mapping[str, float]
    course: UsualCourse | None
    first: int
    meta: Metas
    left_out: int = 0

    def to_send(self) -> "CheckTask":
        """With leaves that have only its own episodes."""
        numbers = np.arange(self.first, self.first + len(self.meta))
        lengths = np.array([entry["length"] for entry in self.meta], np.int64)
        leaves = [leaf.subset(numbers) for leaf in self.roles.leaves.values()]
        leaves = narrow_leaves(leaves, lengths, lambda column, rows: column.narrowed(rows))
        roles = copy.copy(self.roles)
        roles.leaves = dict(zip(roles.leaves, leaves))
        return dataclasses.replace(self, roles=roles, left_out=self.first)

    def run(self, advance: Advance | None = None) -> Inspection:
        inspection = Inspection()
        for number, entry in enumerate(self.meta, self.first - self.left_out):
            seed = number + self.left_out
            with np.errstate(all="ignore"):  # Bad values are findings, not warnings.
                scan = EpisodeScan(self.roles, self.usual, self.shares, number, entry, seed)
                cuts = list(bleed(self.roles, self.usual, number, entry))
                if self.course is not None:
                    cuts += list(attempts(self.roles, self.course, number, entry, cuts))
                findings = [*about_steps(scan), *about_stretches(scan, cuts), *cuts]
                marks = landmarks(self.roles, self.usual, number, entry["length"])
            inspection.merge(
                Inspection([findings], [scan.digest], [marks], scan.extremes, scan.samples)
            )
            if advance is not None:
                advance(1)
        return inspection


def check_tasks(roles: Roles, meta: Metas) -> Iterator[CheckTask]:
    """An episode is judged by what is usual in the others, so a sample of them is read first."""
    lengths = np.array([entry["length"] for entry in meta], np.int64)
    usual, shares = {}, {}
    for path in (*roles.state, *roles.actions):
        leaf = roles.leaves[path]
        with np.errstate(all="ignore"):
            motion = usual_motion(leaf, lengths)
        if motion is not None:
            usual[path] = motion
        if leaf.column.dtype.kind == "f":
            steps = max(_FEWEST_SAMPLED_STEPS, _SAMPLED_VALUES // math.prod(leaf.column.row_shape))
            shares[path] = steps / int(lengths.sum())
    with np.errstate(all="ignore"):
        course = usual_course(roles, usual, lengths)
    size = 1 if roles.has_large else _TASK_EPISODES
    for first in range(0, len(meta), size):
        yield CheckTask(roles, usual, shares, course, first, meta[first : first + size])


def _check_alike(
    roles: Roles, meta: Metas, executor: Executor | None, advance: Advance
) -> tuple[list[Finding], list[bytes | None]]:
    """The findings among one robot's episodes, and each episode's digest."""
    tasks = list(check_tasks(roles, meta))
    whole = Inspection()
    if executor is not None:
        for inspection in run_on(executor, (task.to_send().run for task in tasks)):
            whole.merge(inspection)
            advance(len(inspection.digests))
    else:
        # Without large leaves the work is mostly Python, and threads would queue for the GIL.
        with contextlib.nullcontext() if roles.has_large else thread_budget(1):
            for inspection in map_in_threads(lambda task: task.run(advance), tasks):
                whole.merge(inspection)

    findings = list(with_remedies(whole.findings, roles, meta))
    findings += about_near_duplicates(roles, tasks[0].usual, meta, whole.landmarks, whole.digests)
    findings += about_metadata(meta)
    findings += about_unchecked(roles)
    findings += about_dimensions(roles, meta, whole.extremes, whole.samples)
    return findings, whole.digests
