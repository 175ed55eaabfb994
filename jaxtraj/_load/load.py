"""`load`, and its steps, which are the same for every format.

1. `request` checks the arguments.
2. `discover` finds the datasets that the path names, and their reader.
3. `catalog` lists their episodes, and has the chosen ones described.
4. `plan` decides on the leaves, `consistency` keeps the episodes that fit together, and `assemble`
   makes `Episodes` of them. So far no step data has been read.
5. `storage` reads what the cache mode keeps.

With `index=`, the result of steps 2 to 4 is written to a file, and later loads begin from there.
"""

import contextlib
import copy
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxtraj._arrays.fill import prepare_streaming
from jaxtraj._arrays.kept_rows import DEFAULT_BUDGET, Budget
from jaxtraj._arrays.streamed import StreamedArray
from jaxtraj._arrays.views import MemoryArray
from jaxtraj._base.arguments import Align, Cache, LoadFormat, OnLoadError, SizeArgument
from jaxtraj._base.errors import (
    CacheError,
    FormatError,
    warn,
    warnings_muted,
    warnings_noted,
)
from jaxtraj._base.executors import Executor
from jaxtraj._base.memory import collection_paused
from jaxtraj._base.progress import progress_bar
from jaxtraj._base.threads import thread_budget
from jaxtraj._episodes.alignment import moving_outcomes, with_outcomes_kept
from jaxtraj._episodes.corrections import with_corrections
from jaxtraj._episodes.episodes import Episodes
from jaxtraj._episodes.storing import (
    with_absent_zeroed,
    with_info,
    with_repeats_known,
    with_segments_cut,
)
from jaxtraj._formats.saved.unseen import UnseenRows
from jaxtraj._io.cache_file import DamagedCacheFile
from jaxtraj._io.faults import Outdated
from jaxtraj._io.files import File
from jaxtraj._io.locations import AccessLog
from jaxtraj._io.remote.store import MAX_IN_FLIGHT
from jaxtraj._load.assemble import assemble
from jaxtraj._load.catalog import Catalog
from jaxtraj._load.index import IndexFile, Seen, find_index, read_index, write_index
from jaxtraj._load.index_tasks import by_tasks
from jaxtraj._load.request import PathArgument, Problems, Request, report_notices
from jaxtraj._load.storage import Storage, nbytes_of

# How every error words it, as the last of its remedies.
_SKIPPING = re.compile(r", or [^.,]*on_error='skip'")
_MOST_EPISODES_TRIED = 100
_FEW_BYTES = 64 << 20


def load(
    path: PathArgument,
    *,
    keys: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] = (),
    split: str | None = None,
    success_only: bool = False,
    where: Callable[[Mapping[str, Any]], object] | None = None,
    limit: int | None = None,
    align: Align | None = None,
    cache: Cache | None = "auto",
    max_memory: int | str | None = None,
    dtypes: Mapping[str, Any] | None = None,
    resize: Mapping[str, SizeArgument] | None = None,
    on_error: OnLoadError = "raise",
    format: LoadFormat | None = None,
    options: Mapping[str, Any] | None = None,
    progress: bool | None = None,
    rename: Mapping[str, str] | None = None,
    stream: bool = False,
    index: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    executor: Executor | None = None,
    edits: str | os.PathLike[str] | None = None,
) -> Episodes:
    """Reads a dataset as it is. Each leaf of an episode has shape `(T, ...)`, for T actions.

    Several files must mean the same, as the parts of a list in `concat` must.

    Args:
        path: A file, dataset folder, folder of files, glob, or list of these. The content tells
            the format. Also a URL, such as `hf://datasets/ORG/NAME` or `gs://BUCKET/PATH`.
        keys: Slash paths to load. A prefix takes its subtree, and `*` matches within a segment.
            `"*"` alone is the default selection, so `["*", "next_obs"]` adds to it. Simulator
            state, text, `next_obs`, `goal_obs`, `episode_id`, `step_id`, `task_id` and
            `step_valid` load only when named.
        exclude: Paths to leave out. What is not selected is never decoded.
        split: A subset that the dataset names: a robomimic filter key, an RLDS or LeRobot split.
        success_only: Keeps the successful episodes. An error where success is unknown.
        where: Keeps the episodes for whose meta it returns true.
        limit: Keeps at most this many of the episodes that remain.
        align: For data with T observations, gives T - 1 steps and a terminal observation.
            `"drop_last_action"` if the last row only holds the terminal observation,
            `"drop_first_action"` if observations were recorded after their action. That is the
            default for LIBERO's own files; for all others it is `"as_stored"`, which drops nothing.
            A dropped last row's end flags move to the last step, as does an episode's only reward.
        cache: Where leaves of 4 KiB a step or more are kept: `"all"` in RAM, `"disk"` decoded in
            the cache folder, `"low_dim"` in the dataset. `"none"` or `None` leaves the small ones
            there too. `"auto"` takes `"all"` if it fits, else `"disk"` if that is already built,
            else `"low_dim"`. The values are the same in every mode.
        max_memory: What must fit for `"all"`, and otherwise the bound on decoded rows that wait
            for coming batches: bytes, or text such as `"8GB"`. By default, half of what the
            process may still use.
        dtypes: `{path: dtype}`. A value that does not fit is an error.
        resize: `{path: (height, width)}`, or `(height, width, "pad")` to keep the aspect; see
            `jaxtraj.resize`. A prefix reaches the frames under it and leaves the rest alone.
            Labels, masks and depth take the nearest pixel.
        on_error: `"skip"` leaves out unreadable episodes and files with one warning, and lists
            them in `info["skipped"]`.
        format: Reads only datasets of this format, where a folder holds several.
        options: For the format that needs them, such as ALOHA's `{"bgr": True}`.
        progress: `None` shows a bar for work of over a second, on a terminal or in a notebook.
        rename: `{new path: path that load would give}`; a prefix moves its subtree. It comes first,
            so all other arguments see the new paths.
        stream: Touches a large leaf's bytes only when a batch needs them: no scan of shards, and no
            opening of each video. Damage there then shows in a batch. Implies `cache="low_dim"`.
            A saved, LeRobot or RLDS dataset at a URL is then read by ranges, not downloaded.
        index: A file that keeps what this call had to find out, and the small leaves. It is written
            if absent, used if it fits the dataset and the arguments, and otherwise rebuilt with a
            warning. Small leaves that exceed `max_memory` are read from it for each batch. It
            may lie in a bucket.
        storage_options: For a URL: passed to fsspec or the hub's client, as for credentials or an
            endpoint. They are never printed or stored, but in a pickle of a stream, whose workers
            need them. An `index` at another service than the dataset's gets none.
        executor: Its workers do the reading for a new `index`, and step through RLDS shards. See
            `Episodes.save`.
        edits: A JSON Lines file of decisions: episodes to drop, ranges to keep, meta, and the task
            or validity of some steps. `success_only`, `where` and `limit` see the result.

    Raises:
        FileNotFoundError: The path does not exist.
        FormatError: The data is unreadable or inconsistent.
        OSError: The storage failed, also when asked again. This is never skipped.

    Examples:
        >>> episodes = jaxtraj.load("demo.h5", keys=["obs", "action"], success_only=True, limit=10)
        >>> len(episodes), episodes[0]["obs"].shape, episodes[0]["action"].shape
        (10, (74, 42), (74, 4))
    """
    return _loaded(Request({**locals(), "may_defer": True}), Loading.keep_columns)


def load_for_one_pass(path: PathArgument, **arguments: Any) -> Episodes:
    """No large leaf is kept, and the small ones only if they are few."""
    given = {**(load.__kwdefaults__ or {}), "path": path, **arguments, "cache": "low_dim"}
    return _loaded(Request(given | {"eager_bytes": _FEW_BYTES}), Loading.keep_few_columns)


def _loaded(request: Request, keep: Callable[["Loading"], None]) -> Episodes:
    try:
        keep(loading := Loading(request))
        return loading.finish()
    except FormatError as error:
        if _SKIPPING.search(str(error)) and not _skipping_may_help(request, error):
            error.args = (_SKIPPING.sub("", str(error)),)
        raise


def _skipping_may_help(request: Request, error: FormatError) -> bool:
    """Whether `on_error="skip"` would leave an episode.

    The code that finds a fault sees one episode, and cannot know that all others share it. So it is
    tried, without decoding frames, where that is quick: on a small dataset that is at hand.
    """
    if request.skips:
        return False
    if request.has_urls:
        return True
    trial = copy.copy(request)
    trial.executor = None
    trial.skips, trial.index, trial.progress, trial.cache = True, None, False, "low_dim"
    try:
        with warnings_muted():
            if Catalog(trial, Problems(True), trial.access_log()).size > _MOST_EPISODES_TRIED:
                return True
            loading = Loading(trial)
            loading.keep_columns()
    except FormatError:
        return False
    except Exception:  # It must not take the place of the error that the user has met.
        return True
    faulty = error.file, error.episode
    return any((meta["file"], meta["name"]) != faulty for meta in loading.episodes.meta)


def open_dataset(path: PathArgument, **arguments: Any) -> "Loading":
    """A dataset that is listed, selected and checked as `load` would, with no step data read."""
    return Loading(Request({**(load.__kwdefaults__ or {}), "path": path, **arguments}))


class Loading:
    """A load in progress, which the command line may stop before any step data is read."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._problems = Problems(request.skips)
        self._catalog: Catalog | None = None  # There is none when the episodes come from an index.
        if request.index is None:
            self._describe(request.access_log())
        elif not self._open_index(request.index):
            self._build_index(request.index)
        given = request.max_loaded_bytes
        self._budget = DEFAULT_BUDGET if given is None else Budget(given)
        for column in self._storage.columns(StreamedArray):
            column.budget = self._budget
        if info := request.remotes.info():
            self._storage.episodes = with_info(self.episodes, **info)

    @property
    def episodes(self) -> Episodes:
        return self._storage.episodes

    def telling_files(self) -> dict[tuple[str | None, str | None], str]:
        """As `Catalog.telling_files`, for a load without an index."""
        assert self._catalog is not None
        return self._catalog.telling_files()

    def automatic_mode(self) -> str:
        """The mode that `"auto"` would take, before `keep_columns`."""
        return self._storage.automatic_mode()

    def keep_columns(self) -> None:
        mode = self._storage.choose_mode()
        self._verify()
        # `finish` reads the outcomes, which is too late to skip an episode.
        reads_outcomes_now = mode == "none" and self._request.skips
        self._storage.keep(mode, self._outcomes() if reads_outcomes_now else ())

    def keep_few_columns(self) -> None:
        small = [column for column in self._storage.columns(StreamedArray) if not column.is_large]
        if nbytes_of(small) <= _FEW_BYTES:
            self.keep_columns()
        else:
            self._verify()

    def finish(self) -> Episodes:
        """The episodes, after the warnings about what was skipped and noticed."""
        self._note_findings()
        if self._budget.max_bytes is not None:
            loaded = nbytes_of(self._storage.columns(MemoryArray | UnseenRows))
            self._budget.max_bytes = max(0, self._budget.max_bytes - loaded)
        self._problems.report()
        report_notices(self.episodes.info["notices"])
        episodes = with_repeats_known(self.episodes)
        episodes = with_absent_zeroed(with_outcomes_kept(episodes, self._outcomes()))
        return with_segments_cut(episodes)

    def _outcomes(self) -> dict[str, str]:
        request = self._request
        align = request.align if request.gives_values else None
        return moving_outcomes(self.episodes, align)

    def _describe(self, access_log: AccessLog) -> None:
        request = self._request
        # At a URL, finding out what is needed is mostly waiting.
        threads = thread_budget(MAX_IN_FLIGHT) if request.has_urls else contextlib.nullcontext()
        with collection_paused(), threads:
            self._catalog = Catalog(request, self._problems, access_log)
            episodes = assemble(self._catalog, request, self._problems)
            self._catalog.release()
        self._storage = Storage(episodes, request, self._problems, not request.checks_ahead)
        self._storage.download()
        self._note_findings()
        self._storage.fetch_by_episode()

    def _open_index(self, path: str) -> bool:
        if (file := find_index(self._request)) is None:
            return False
        try:
            self._use_index(file)
        except (Outdated, DamagedCacheFile) as error:
            # As text: the error would keep the file open, and Windows could not replace it.
            cause = "it is damaged" if isinstance(error, DamagedCacheFile) else str(error)
            warn(f"The index {path} does not fit: {cause}. Building it again.")
            return False
        self._storage.download()
        return True

    def _build_index(self, path: str) -> None:
        """Goes on from the file that it has written, so that the first load is like all others."""
        request = self._request
        with warnings_noted() as said:
            self._describe(access_log := request.access_log(records=True))
        assert self._catalog is not None
        seen = Seen(access_log, self._catalog.filter_results, said)
        self._verify()
        total = nbytes_of(self._storage.columns(StreamedArray))
        with progress_bar(request.progress, "Indexing", total, "B") as advance:

            def write() -> tuple[IndexFile, list[File] | None]:
                for column in self._storage.large() if request.checks_ahead else ():
                    if request.executor is None:
                        prepare_streaming(column, advance, request.skips)
                    else:
                        list(
                            by_tasks(
                                request.executor, prepare_streaming, column, advance, request.skips
                            )
                        )
                self._note_findings()
                return write_index(request, self.episodes, seen, advance)

            file, files = self._storage.despite_damage(write)
        self._catalog = None
        del self._storage  # What the readers had to hold is in the file now.
        try:
            self._use_index(file, files)
        except Outdated as error:
            raise CacheError(
                f"Another load has just replaced the index {path} with one that does not fit: "
                f"{error}. Give each its own `index`."
            ) from None

    def _use_index(self, file: IndexFile, files: list[File] | None = None) -> None:
        with collection_paused():
            episodes, said = read_index(file, self._request, files)
        self._storage = Storage(episodes, self._request, self._problems, is_checked=True)
        self._storage.keep_indexed()
        self._storage.fetch_by_episode()
        self._problems.skipped = list(episodes.info["skipped"])
        if files is None:  # Otherwise this is the load that gave those warnings.
            for message in said:
                warn(message)

    def _verify(self) -> None:
        """Lets the readers make their slow passes, unless that is put off.

        A stream leaves it to the reading of its large leaves, if it has any. From a URL, a pass
        would fetch all that was not chosen.
        """
        request = self._request
        is_put_off = not request.checks_ahead and (self._storage.large() or request.has_urls)
        if self._catalog is None or is_put_off:
            return
        if errors := self._catalog.verify(self.episodes.meta):
            self._storage.leave_out(errors)

    def _note_findings(self) -> None:
        """Puts what was skipped, noticed and corrected so far into `info`."""
        info = dict(self.episodes.info)
        if self._catalog is not None:
            info["notices"] = self._catalog.notices(self.episodes.meta)
            corrections = [*self._catalog.corrections(), *self._problems.corrections]
            info = with_corrections(info, corrections)
        info["skipped"] = self._problems.skipped
        self._storage.episodes = with_info(self.episodes, **info)
