"""A `save` as tasks that may run anywhere, in any order, twice or late, and a merge.

The job claims its folder by creating its description there. A task writes its episodes' files,
and then a *part*, which says what the merge needs of them. The merge writes the manifest last, and
clears the parts away. Every file goes through `Claim.publish`, so a repeated task does no harm.
"""

import abc
import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from posixpath import basename
from typing import Any, BinaryIO, ClassVar

import numpy as np

from jaxtraj._arrays.array import Array
from jaxtraj._base.errors import FormatError, JaxtrajError, listing
from jaxtraj._base.segments import Ranges
from jaxtraj._base.threads import ThreadPool, map_in_order
from jaxtraj._formats.saved.unfinished import JOB, LAST_FILES, PART, STAGE, WORK, JobFile, part_file
from jaxtraj._io.atomic import AtomicFile, is_temporary
from jaxtraj._io.destination import Destination
from jaxtraj._io.faults import StorageError
from jaxtraj._write.episodes import EpisodeToWrite, LeafRows
from jaxtraj._write.format import Skipped, WriteOptions

_PARTS_AT_ONCE = 8

# Writes an episode's files, and returns what the merge needs to know.
WriteEpisode = Callable[["Claim", EpisodeToWrite], Any]


class SaveLayout(abc.ABC):
    """How a format's whole dataset is written by tasks. It pickles, and holds no episode.

    The constructor sees all episodes, so that a refusal need not wait for its episode.

    Attributes:
        last: The file without which the dataset does not load.
        mark: A JSON file whose `job` is the digest of the job that wrote it.
    """

    last: ClassVar[str]
    mark: ClassVar[str]

    @abc.abstractmethod
    def __init__(self, options: WriteOptions, episodes: Callable[[], Iterable[EpisodeToWrite]]):
        pass

    @staticmethod
    @abc.abstractmethod
    def is_own(name: str) -> bool:
        """Whether the format has files of this name."""

    @abc.abstractmethod
    def description(self) -> str:
        """All that decides the result, besides the episodes."""

    @abc.abstractmethod
    def writing(self, number: int, episode: EpisodeToWrite) -> tuple[WriteEpisode, EpisodeToWrite]:
        """A small function that pickles, and the episode to call it with."""

    @staticmethod
    @abc.abstractmethod
    def encode(written: Sequence[Any]) -> bytes:
        """What a task's `WriteEpisode` calls returned."""

    @abc.abstractmethod
    def merge(self, claim: "Claim", parts: "Parts") -> None:
        """Writes the remaining files, `last` at the end."""


class ClaimLost(JaxtrajError, FileExistsError):
    """The folder is no longer this job's."""


@dataclasses.dataclass(frozen=True)
class Claim:
    """A job's right to write into a folder. `last` and `mark` are as in its `SaveLayout`.

    Attributes:
        part: In a task, its part. Once a twin has written that, the task's files are settled.
    """

    destination: Destination
    digest: str
    last: str
    mark: str
    part: str | None = None

    def publish(self, file: AtomicFile, name: str, replace: bool = False) -> bool:
        """Returns whether the name now has these bytes.

        What has taken the name is usually the same, from an earlier try, and stays. But it may
        be of a job that this one has overwritten, whose upload was still on its way.
        """
        destination = self.destination
        self.require()
        if destination.publish(file, name, replace) or destination.has_copy(file, name):
            return True
        if self.part is not None and destination.has(self.part):
            return False
        return self.publish(file, name, replace=True)

    @contextlib.contextmanager
    def writing(self, name: str, replace: bool = False) -> Iterator[BinaryIO]:
        with self.destination.new_file(WORK) as file:
            yield file.stream
            self.publish(file, name, replace)

    def require_none(self, is_stray: Callable[[str], bool]) -> None:
        """For files that would pass for episodes of this job's."""
        path = self.destination.path
        if strays := list(filter(is_stray, self.destination.names())):
            raise FileExistsError(
                f"{path} also holds {listing(strays)}, which is not of this job, and may be of "
                "one that it has overwritten. Remove that, and go on with resume=True or --resume."
            )

    def require(self) -> None:
        """Or a late task might write into the dataset that has replaced its own."""
        path, data = self.destination.path, self.destination.read(JOB)
        if data is None or JobFile.decode(data, path).digest != self.digest:
            raise ClaimLost(
                f"{path} is not the folder in which this job began. Another writer has replaced "
                "it, or this worker does not see it: workers need a bucket or a shared file system."
            )

    def is_begun(self) -> bool:
        """Whether the folder is this job's, finished or not."""
        try:
            self.require()
        except ClaimLost:
            return self.is_finished()
        return True

    def is_finished(self) -> bool:
        try:
            mark = self.destination.has(self.last) and self.destination.read(self.mark)
            return json.loads(mark or "{}").get("job") == self.digest
        except (ValueError, AttributeError):  # Anyone may have given a file that name.
            return False

    def unless_finished(self, work: Callable[[], Any]) -> Any:
        """Whoever finishes first clears away what a slower twin is working on."""
        try:
            return work()
        except (OSError, FormatError):
            if not self.is_finished():
                raise
        self.release()
        return None

    def release(self) -> None:
        """Removes the parts and what killed workers left, and the description last."""
        remove_in_order(self.destination, filter(is_work, self.destination.names(WORK)))
        self.destination.remove([JOB])


def is_work(name: str) -> bool:
    is_staged = name.startswith(f"{STAGE}/")
    return name == JOB or is_staged or bool(PART.fullmatch(name)) or is_temporary(basename(name))


def remove_in_order(destination: Destination, names: Iterable[str]) -> None:
    """All but `JOB`. What vouches for other files goes first, in case this is cut short."""
    rest = set(names) - {JOB}
    first = rest & {*LAST_FILES, *(f"{STAGE}/{name}" for name in (JOB, *LAST_FILES))}
    destination.remove(list(first))
    destination.remove(list(rest - first))


@dataclasses.dataclass(frozen=True)
class SaveTask:
    """Some consecutive episodes.

    Attributes:
        owners: Each episode's number, file and name, in case it is skipped.
        skips: Whether to go on past an unreadable episode.
    """

    claim: Claim
    number: int
    owners: Sequence[tuple[int, str | None, str]]
    writes: Sequence[WriteEpisode]
    episodes: Sequence[EpisodeToWrite]
    encode: Callable[[Sequence[Any]], bytes]
    skips: bool

    def to_send(self) -> "SaveTask":
        """With columns that have only its own episodes."""
        needed: dict[Array, list[tuple[int, int]]] = {}
        for episode in self.episodes:
            for rows in (*episode.leaves.values(), *episode.goals.values()):
                stop = rows.first + (1 if rows.is_constant else rows.count)
                needed.setdefault(rows.column, []).append((rows.first, stop))
        narrow = {c: c.narrowed(Ranges.covering(*np.array(own).T)) for c, own in needed.items()}

        def moved(leaves: Mapping[str, LeafRows]) -> dict[str, LeafRows]:
            found = {}
            for path, rows in leaves.items():
                column, kept = narrow[rows.column]
                first = kept.packed(np.array(rows.first)).item()
                found[path] = dataclasses.replace(rows, column=column, first=first)
            return found

        episodes = [
            dataclasses.replace(own, leaves=moved(own.leaves), goals=moved(own.goals))
            for own in self.episodes
        ]
        return dataclasses.replace(self, episodes=episodes)

    def run(self) -> None:
        self.claim.unless_finished(self._run)

    def _run(self) -> None:
        part, written, skipped = part_file(self.claim.digest, self.number), [], {}
        claim = dataclasses.replace(self.claim, part=part)
        claim.require()
        if claim.destination.has(part):
            return
        for (number, file, name), write, episode in zip(self.owners, self.writes, self.episodes):
            try:
                written.append(write(claim, episode))
            except FormatError as error:
                if not self.skips:
                    raise
                skipped[number] = {"file": file, "episode": name, "reason": str(error)}
        with claim.writing(part) as stream:
            stream.write(json.dumps(skipped).encode() + b"\n" + self.encode(written))


class Parts(Iterable[bytes]):
    """What `SaveLayout.encode` gave in each task, in order.

    Attributes:
        digest: The job's.
        unreadable: By their number, the episodes that the parts so far have skipped.
        notices: For the merge to add warnings to.
    """

    def __init__(self, claim: Claim, job: JobFile, skipped_by_load: Skipped) -> None:
        self._claim, self._edges, self._skipped_by_load = claim, job.edges, skipped_by_load
        self.digest = job.digest
        self.unreadable: dict[int, Any] = {}
        self.notices: list[str] = []

    @property
    def skipped(self) -> Skipped:
        return [*self._skipped_by_load, *self.unreadable.values()]

    def __iter__(self) -> Iterator[bytes]:
        names = (part_file(self.digest, task) for task in range(len(self._edges) - 1))
        with ThreadPool(_PARTS_AT_ONCE) as pool:
            for data in map_in_order(pool, self._read, names, _PARTS_AT_ONCE):
                skipped, _, own = data.partition(b"\n")
                self.unreadable |= {int(n): entry for n, entry in json.loads(skipped).items()}
                yield own
        if len(self.unreadable) == self._edges[-1]:
            raise FormatError(
                f"No episode could be saved. The first: {self.unreadable[0]['reason']}"
            )

    def _read(self, name: str) -> bytes:
        if (data := self._claim.destination.read(name)) is None:
            path = self._claim.destination.path
            raise StorageError(f"{path}/{name} has gone. Save again, with resume=True.")
        return data


def merge(
    claim: Claim, job: JobFile, layout: SaveLayout, skipped_by_load: Skipped
) -> tuple[dict[int, Any], list[str]]:
    """The last task. Returns the episodes that were unreadable, and warnings."""
    parts = Parts(claim, job, skipped_by_load)

    def work() -> None:
        claim.require()
        layout.merge(claim, parts)
        claim.release()

    claim.unless_finished(work)
    return parts.unreadable, parts.notices
