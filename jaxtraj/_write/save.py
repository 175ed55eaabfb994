"""`Episodes.save`: where it may write, and who runs its tasks."""

import contextlib
import functools
import gc
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple, get_args

from jaxtraj._arrays.streamed import StreamedArray
from jaxtraj._base.arguments import OnLoadError, one_of
from jaxtraj._base.errors import FormatError, SelectionError, listing, warn
from jaxtraj._base.executors import Executor, require_executor, run_on, task_edges
from jaxtraj._base.progress import Advance, progress_bar
from jaxtraj._base.threads import for_each, thread_budget
from jaxtraj._episodes.episodes import Episodes, leaves_of, live_episodes
from jaxtraj._formats.saved.unfinished import JOB, LAST_FILES, STAGE, WORK, JobFile
from jaxtraj._io.atomic import is_temporary, new_folder, remove_abandoned
from jaxtraj._io.destination import Bucket, Destination, destination_at, locate
from jaxtraj._io.locations import Location
from jaxtraj._io.urls import real_path, usual_spelling
from jaxtraj._write.arrays import ArraysLayout
from jaxtraj._write.episodes import EpisodesToWrite
from jaxtraj._write.format import WriteOptions, is_taken
from jaxtraj._write.identity import job_digest
from jaxtraj._write.job import Claim, SaveLayout, SaveTask, is_work, merge, remove_in_order
from jaxtraj._write.lerobot.layout import LeRobotLayout
from jaxtraj._write.writer import WRITERS, checked_fps, checked_quality

_LAYOUTS: dict[str, type[SaveLayout]] = {"arrays": ArraysLayout, "lerobot": LeRobotLayout}
_NO_JOB = JobFile("", [])


class SaveResult(NamedTuple):
    """The numbers of the episodes that were unreadable, and how many other shards have to write."""

    skipped: Sequence[int] = ()
    missing: int = 0


def save(
    episodes: Episodes,
    path: str | os.PathLike[str],
    *,
    format: str,
    jpeg: int | None,
    fps: float | None,
    overwrite: bool,
    on_error: str,
    executor: Executor | None,
    resume: bool,
    storage_options: Mapping[str, Any] | None,
    shard: tuple[int, int] | None = None,
) -> SaveResult:
    """`Episodes.save`. A `shard` (i, n) does every nth task from the ith on, beside the others."""
    kind = WRITERS[one_of("format", format, WRITERS)]
    skips = one_of("on_error", on_error, get_args(OnLoadError)) == "skip"
    require_executor(executor)
    resume = resume or shard is not None
    if resume and overwrite:
        raise ValueError("`overwrite` begins anew, so it cannot go with `resume` or a shard.")
    folder = locate(path, storage_options, "The folder to save to")
    place = folder.resolved()
    destination = destination_at(place)
    if not len(episodes):
        raise SelectionError("There is nothing to save: no episode is selected.")
    options = WriteOptions(
        checked_quality(jpeg), checked_fps(fps), False, episodes.info, episodes.tasks, len(episodes)
    )
    if destination.is_local:
        remove_abandoned(place.path, keep=WORK if resume else None)
    is_unfinished = _is_unfinished(destination)
    replaces = not resume and (is_taken(folder) if destination.is_local else destination.names())
    if replaces and not overwrite:
        raise _taken(folder.path, is_unfinished)
    if replaces:
        _require_replaceable(place, episodes, is_unfinished)
    try:
        saving = _Saving(episodes, _LAYOUTS[format], options, skips, executor)
    except FormatError as error:
        raise error.within(folder.path) from None

    if isinstance(destination, Bucket) and shard is None:
        # The old dataset stays until the new one is whole.
        stage = destination.under(STAGE)
        if replaces and is_unfinished:  # After a copy was cut short, only the stage is whole.
            is_unfinished = not _finish_moving(destination)
        if begins := replaces and not is_unfinished:
            _take_over(stage, saving.job)
        if begins or (resume and saving.claim_on(stage).is_begun()):
            outcome = saving.run(stage, True, (0, 1))
            now = locate(path, storage_options, "The folder to save to")  # Hours may have passed.
            _require_replaceable(now, episodes, _is_unfinished(destination))
            _move_in(destination, saving.claim_on(destination), saving.job)
            return outcome
    if replaces and is_unfinished:
        _take_over(destination, saving.job)
        replaces, resume = False, True
    if not destination.is_local or ((resume or executor is not None) and not replaces):
        return saving.run(destination, resume, shard or (0, 1))
    # Nothing shows until all is there, and an error leaves nothing behind.
    with new_folder(place.path, bool(replaces), last=kind.vital) as temporary:
        outcome = saving.run(Destination(temporary), False, (0, 1))
        if replaces:
            _require_replaceable(place, episodes, False)  # Hours may have passed.
    return outcome


class _Saving:
    """The job as its driver sees it. Tasks follow from the data alone, and are made when needed."""

    def __init__(
        self,
        episodes: Episodes,
        layout: type[SaveLayout],
        options: WriteOptions,
        skips: bool,
        executor: Executor | None,
    ) -> None:
        self._episodes, self._skips, self._executor = episodes, skips, executor
        self._to_write = to_write = EpisodesToWrite(episodes)
        self._layout = layout(options, to_write.each)
        edges = task_edges(to_write.weights)
        digest = job_digest(f"{edges} {self._layout.description()}", to_write.each())
        self.job = JobFile(digest, edges)

    def claim_on(self, destination: Destination) -> Claim:
        return Claim(destination, self.job.digest, self._layout.last, self._layout.mark)

    def run(self, destination: Destination, resume: bool, shard: tuple[int, int]) -> SaveResult:
        job, layout, claim = self.job, self._layout, self.claim_on(destination)
        claim.unless_finished(lambda: self._claim(claim, resume))
        if claim.is_finished():
            claim.release()
            return SaveResult()
        tasks = [n for n in job.missing(destination.names(WORK)) if n % shard[1] == shard[0]]
        try:
            self._run_tasks(claim, tasks)
        except Exception:
            with contextlib.suppress(OSError):  # With nothing to resume, the path is free again.
                if shard[1] == 1 and destination.names() == [JOB]:
                    claim.require()
                    claim.release()
            raise
        if shard[1] > 1 and (missing := job.missing(destination.names(WORK))):
            count = sum(job.edges[task + 1] - job.edges[task] for task in missing)
            return SaveResult(missing=0 if claim.is_finished() else count)
        skipped_by_load = self._episodes.info.get("skipped", ())
        last = functools.partial(merge, claim, job, layout, skipped_by_load)
        [(unreadable, notices)] = run_on(self._executor, [last]) if self._executor else [last()]
        for message in dict.fromkeys(notices):
            warn(message)
        if unreadable:
            reasons = "".join(f"\n  {entry['reason']}" for entry in unreadable.values())
            warn(f"Skipped {len(unreadable)} unreadable episode(s):{reasons}")
        return SaveResult(list(unreadable))

    def _claim(self, claim: Claim, resume: bool) -> None:
        destination = claim.destination
        if not destination.has(JOB):
            is_empty = all(is_temporary(n.rpartition("/")[2]) for n in destination.names())
            if is_empty:
                destination.make_folder(WORK)
                with destination.new_file(WORK) as file:
                    file.stream.write(self.job.encode())
                    if destination.publish(file, JOB):
                        return
        # Another shard may have begun just now.
        if (data := destination.read(JOB)) is None or not resume:
            raise _taken(destination.path, data is not None, resume)
        if JobFile.decode(data, destination.path).digest != claim.digest:
            raise FileExistsError(
                f"{destination.path} was begun with other data or options, or its source files "
                "have changed, so it cannot be resumed. Give the same, choose another path, or "
                "begin anew with overwrite=True."
            )

    def _run_tasks(self, claim: Claim, tasks: Sequence[int]) -> None:
        edges, sizes = self.job.edges, self._to_write.sizes
        nbytes = [int(sizes[edges[task] : edges[task + 1]].sum()) for task in tasks]
        with progress_bar(None, "Saving", sum(nbytes), "B") as advance:
            if self._executor is None:
                return self._run_in_threads(claim, tasks, advance)
            sent = (self._task(claim, task).to_send().run for task in tasks)
            for _, amount in zip(run_on(self._executor, sent), nbytes):
                advance(amount)

    def _run_in_threads(self, claim: Claim, tasks: Sequence[int], advance: Advance) -> None:
        interrupted = threading.Event()

        def after_block(amount: int) -> None:
            if interrupted.is_set():
                raise CancelledError
            advance(amount)

        def run(task: int) -> None:
            try:
                with contextlib.suppress(CancelledError):
                    self._task(claim, task, after_block).run()
            except KeyboardInterrupt:
                interrupted.set()
                raise

        # Without large leaves the work is mostly Python, and threads would queue for the GIL.
        has_large = any(leaf.column.is_large for leaf in leaves_of(self._episodes).values())
        with contextlib.nullcontext() if has_large else thread_budget(1):
            for_each(run, tasks)

    def _task(self, claim: Claim, task: int, advance: Advance = lambda amount: None) -> SaveTask:
        numbers, meta = range(*self.job.edges[task : task + 2]), self._episodes.meta
        own = self._to_write.each(advance, numbers)
        writes, episodes = zip(*map(self._layout.writing, numbers, own))
        owners = [(n, meta[n]["file"], meta[n]["name"]) for n in numbers]
        return SaveTask(claim, task, owners, writes, episodes, self._layout.encode, self._skips)


def _taken(path: str, is_unfinished: bool, resume: bool = False) -> FileExistsError:
    if is_unfinished:
        return FileExistsError(
            f"{path} already exists, and is not finished. Go on with resume=True or --resume, or "
            "begin anew with overwrite=True."
        )
    cause = ", and was not saved from the same data with the same options" if resume else ""
    return FileExistsError(
        f"{path} already exists{cause}. Choose another path, or pass overwrite=True."
    )


def _is_unfinished(destination: Destination) -> bool:
    return destination.has(JOB) and not any(map(destination.has, LAST_FILES))


def _move_in(bucket: Bucket, claim: Claim, job: JobFile) -> None:
    """The stage stays whole until its copy is, so `resume` can do this again."""
    stage = bucket.under(STAGE)
    _take_over(bucket, job, spares_stage=True)
    bucket.copy_from(stage, [n for n in stage.names() if n != claim.last and not is_work(n)])
    claim.require()
    bucket.copy_from(stage, [claim.last])
    claim.release()


def _finish_moving(bucket: Bucket) -> bool:
    """Whether the stage had a whole dataset, of whichever job, which is now in its place."""
    for layout in _LAYOUTS.values():
        if bucket.under(STAGE).has(layout.last):
            _move_in(bucket, Claim(bucket, _NO_JOB.digest, layout.last, layout.mark), _NO_JOB)
            return True
    return False


def _take_over(destination: Destination, job: JobFile, spares_stage: bool = False) -> None:
    """At every moment, what is left is a whole dataset or an unfinished one that nobody resumes."""
    with destination.writing(JOB, WORK, replace=True) as stream:
        stream.write(_NO_JOB.encode())
    names = (n for n in destination.names() if not (spares_stage and n.startswith(f"{STAGE}/")))
    remove_in_order(destination, filter(_is_ours, names))
    # The folder is never unclaimed, or what the old job's workers still upload would block it.
    with destination.writing(JOB, WORK, replace=True) as stream:
        stream.write(job.encode())


def _is_ours(name: str) -> bool:
    return is_work(name) or any(layout.is_own(name) for layout in _LAYOUTS.values())


def _require_replaceable(folder: Location, episodes: Episodes, is_unfinished: bool) -> None:
    if _come_from(episodes, folder):
        raise FileExistsError(
            f"These episodes were loaded from {folder.path}, so they cannot replace it. Save them "
            "to another path."
        )
    if is_unfinished:
        foreign = [name for name in destination_at(folder).names() if not _is_ours(name)]
    elif kind := next((kind for kind in WRITERS.values() if kind.holds_dataset(folder)), None):
        foreign = [name for name in kind.foreign_files(folder) if name.split("/")[0] != WORK]
        foreign += [name for name in destination_at(folder).names(WORK) if not is_work(name)]
    else:
        raise FileExistsError(
            f"{folder.path} is not a dataset that jaxtraj saved, so overwrite=True does not remove "
            "it. Choose another path, or remove it yourself."
        )
    if foreign:
        raise FileExistsError(
            f"{folder.path} also holds {listing(foreign)}, which overwrite=True would remove. Move "
            "that out, or choose another path."
        )
    if _is_streamed_from(folder):
        gc.collect()  # Those that only a cycle of references keeps do not count.
        if _is_streamed_from(folder):
            raise FileExistsError(
                f"Other episodes of this process still read from {folder.path}. Delete them and "
                "their sources and iterators, or choose another path."
            )


def _is_streamed_from(folder: Location) -> bool:
    """Whether any episodes of this process would fail in a later batch if the folder went."""
    for episodes in live_episodes():
        streams = any(leaf.column.is_streamed for leaf in leaves_of(episodes).values())
        if streams and _come_from(episodes, folder):
            return True
    return False


def _come_from(episodes: Episodes, folder: Location) -> bool:
    columns = (leaf.column for leaf in leaves_of(episodes).values())
    paths = {file.path for c in columns if isinstance(c, StreamedArray) for file in c.used_files()}
    paths |= {meta["file"] for meta in episodes.meta if isinstance(meta["file"], str)}
    # Through its own folder too, since a file in there may be a link to elsewhere.
    places = {place for path in paths for place in (path, os.path.dirname(path))}
    inside = usual_spelling(f"{folder.path}/").replace(os.sep, "/")
    spelt = (usual_spelling(real_path(place)).replace(os.sep, "/") for place in places)
    return any(f"{place}/".startswith(inside) for place in spelt)
