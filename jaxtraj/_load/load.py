"""The `load` function."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxtraj._base.arguments import one_of, whole_number
from jaxtraj._base.errors import FormatError
from jaxtraj._base.memory import parse_bytes
from jaxtraj._base.threads import for_each
from jaxtraj._columns.fill import UnreadableEpisodes
from jaxtraj._episodes.episodes import Episodes, with_info
from jaxtraj._episodes.selection import Selection
from jaxtraj._formats.reader import ReadOptions
from jaxtraj._load.assemble import Decoding, assemble
from jaxtraj._load.cache_policy import MODES, apply_cache
from jaxtraj._load.catalog import Catalog, Choice
from jaxtraj._load.consistency import consistent
from jaxtraj._load.discover import PathArgument, discover
from jaxtraj._load.leaf_plan import plan_leaves
from jaxtraj._load.problems import Problems, report_notices
from jaxtraj._load.resizing import leaf_sizes, parse_sizes, stored_sizes


def load(
    path: PathArgument,
    *,
    keys: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] = (),
    split: str | None = None,
    success_only: bool = False,
    where: Callable[[Mapping[str, Any]], object] | None = None,
    limit: int | None = None,
    align: str | None = None,
    cache: str | None = "auto",
    max_memory: int | str | None = None,
    dtypes: Mapping[str, Any] | None = None,
    resize: Mapping[str, tuple[int, int] | tuple[int, int, str]] | None = None,
    on_error: str = "raise",
    format: str | None = None,
    options: Mapping[str, Any] | None = None,
    progress: bool | None = None,
    stream: bool = False,
) -> Episodes:
    """Reads a dataset as it is. Each leaf of an episode has shape `(T, ...)`, for T actions.

    Args:
        path: A file, dataset folder, folder of files, glob, or list of these. The content tells
            the format.
        keys: Slash paths to load. A prefix takes its subtree, and `*` matches within a segment.
            `"*"` alone is the default selection, so `["*", "next_obs"]` adds to it. Simulator
            state, text, `next_obs`, `goal_obs`, `episode_id`, `step_id` and `task_id` load only
            when named.
        exclude: Paths to leave out. What is not selected is never read.
        split: A subset that the dataset names: a robomimic filter key, an RLDS or LeRobot split.
        success_only: Keeps the successful episodes. An error where success is unknown.
        where: Keeps the episodes for whose meta it returns true.
        limit: Keeps at most this many of the episodes that remain.
        align: For data with T observations, gives T - 1 steps and a terminal observation.
            `"drop_last_action"` if the last row only holds the terminal observation,
            `"drop_first_action"` if observations were recorded after their action.
        cache: Where leaves of 4 KiB a step or more are kept: `"all"` in RAM, `"disk"` decoded in
            the cache folder, `"low_dim"` in the dataset. `"none"` or `None` leaves the small ones
            there too. `"auto"` takes `"all"` if it fits, else `"disk"` if that is already built,
            else `"low_dim"`. The values are the same in every mode.
        max_memory: What must fit for `"all"`: bytes, or text such as `"8GB"`. By default,
            `"auto"` allows half of what the process may still use.
        dtypes: `{path: dtype}`. A value that does not fit is an error.
        resize: `{path: (height, width)}`, or `(height, width, "pad")` to keep the aspect; see
            `jaxtraj.resize`. A prefix reaches the frames under it and leaves the rest alone.
        on_error: `"skip"` leaves out unreadable episodes and files with one warning, and lists
            them in `info["skipped"]`.
        format: Reads only datasets of this format, where a folder holds several.
        options: For the format that needs them, such as ALOHA's `{"bgr": True}`.
        progress: `None` shows a bar for work of over a second, on a terminal or in a notebook.

    Raises:
        FileNotFoundError: The path does not exist.
        FormatError: The data is unreadable or inconsistent.

    Example:
        >>> episodes = jaxtraj.load("demo.h5", keys=["obs", "action"], success_only=True, limit=10)
        >>> len(episodes), episodes[0]["obs"].shape, episodes[0]["action"].shape
        (10, (74, 42), (74, 4))
    """
    mode = one_of("cache", cache, MODES) or "none"
    mode = "low_dim" if stream and mode == "auto" else mode
    budget = None if max_memory is None else parse_bytes("max_memory", max_memory)
    dataset = OpenDataset(
        path,
        keys=keys,
        exclude=exclude,
        split=split,
        success_only=success_only,
        where=where,
        limit=limit,
        align=align,
        cache=mode,
        dtypes=dtypes,
        resize=resize,
        on_error=on_error,
        format=format,
        options=options,
        progress=progress,
        stream=stream,
    )
    while True:
        try:
            episodes = apply_cache(
                dataset.episodes(),
                mode,
                budget,
                progress,
                dataset.problems.skips,
                None if stream else dataset.verify,
            )
        except UnreadableEpisodes as error:
            dataset.leave_out(error.reasons)
        else:
            dataset.problems.report()
            report_notices(notices := dataset.notices())
            return with_info(episodes, notices=notices)


class OpenDataset:
    """A dataset that is listed, selected and checked, with no step data read yet.

    The arguments are those of `load`.
    """

    def __init__(
        self,
        path: PathArgument,
        *,
        keys: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] = (),
        split: str | None = None,
        success_only: bool = False,
        where: Callable[[Mapping[str, Any]], object] | None = None,
        limit: int | None = None,
        align: str | None = None,
        cache: str = "auto",
        dtypes: Mapping[str, Any] | None = None,
        resize: Mapping[str, Any] | None = None,
        on_error: str = "raise",
        format: str | None = None,
        options: Mapping[str, Any] | None = None,
        progress: bool | None = None,
        stream: bool = False,
    ) -> None:
        if not (where is None or callable(where)):
            raise TypeError(f"`where` must be a function of an episode's meta, not {where!r}.")
        if not (split is None or isinstance(split, str)):
            raise TypeError(
                f"`split` is the name of one of the dataset's own subsets, not {split!r}. "
                "For a fraction, use `episodes.split`."
            )
        if not (options is None or isinstance(options, Mapping)):
            raise TypeError(f"`options` must be a mapping, not {options!r}.")
        one_of("align", align, (None, "drop_last_action", "drop_first_action"))
        limit = None if limit is None else whole_number("limit", limit, least=1)
        selection = Selection(keys, exclude)
        self.problems = Problems(on_error)
        self._choice = Choice(split, bool(success_only), where, limit, align)
        sizes = parse_sizes(resize)

        found = discover(path, format, self.problems)
        self._catalog = Catalog(
            found, ReadOptions(options or {}, cache, progress, stream), self.problems
        )
        former = self._catalog.former_paths()
        wants = selection.filter({*self._catalog.reader_type.opt_in, "next_obs"}, former)
        described = self._catalog.describe(self._choice, wants)
        siblings = self._catalog.siblings(described[0])
        self._plan = plan_leaves(described, siblings, selection, align is not None, former)
        sizes = leaf_sizes(sizes, self._plan, described)
        self._decoding = Decoding(dtypes or {}, sizes, options or {})
        resized = stored_sizes(sizes, self._plan)
        self._described = consistent(
            described, self._plan.stored, self.problems, resized, selection.keys
        )

    def episodes(self) -> Episodes:
        """The episodes, reading from the files on every access."""
        tasks = self._catalog.tasks(numbered="task_id" in self._plan.is_implied)
        info = self._catalog.info() | {"notices": self.notices()}
        return assemble(self._described, self._plan, self._choice, self._decoding, tasks, info)

    def notices(self) -> list[dict[str, str | None]]:
        return self._catalog.notices(self._described)

    def verify(self) -> None:
        """Lets each reader make its slow pass, such as one for checksums."""
        reasons: dict[int, str] = {}

        def verify(numbers: list[int]) -> None:
            for number in numbers:
                episode = self._described[number]
                if reasons and not self.problems.skips:
                    return
                try:
                    episode.reader.verify(episode.entry)
                except FormatError as error:
                    reasons[number] = str(error.within(episode.entry.file, episode.entry.name))

        by_file = itertools.groupby(
            range(len(self._described)), lambda number: self._described[number].entry.file
        )
        for_each(verify, [list(numbers) for _, numbers in by_file])
        for reader in {episode.reader for episode in self._described}:
            reader.close()
        if reasons:
            raise UnreadableEpisodes(reasons)

    def leave_out(self, reasons: Mapping[int, str]) -> None:
        """Drops episodes, by position, whose data turned out to be unreadable."""
        for number, reason in sorted(reasons.items()):
            entry = self._described[number].entry
            self.problems.add(FormatError(reason), entry.file, entry.name)
        self._described = [e for n, e in enumerate(self._described) if n not in reasons]
        self.problems.require_survivors(len(self._described))
