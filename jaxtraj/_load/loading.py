"""The steps of one load, and where each column ends up: one mechanism for every format."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxtraj._arrays.cached import entry_of, onto_disk, raise_known_damage
from jaxtraj._arrays.column import Column
from jaxtraj._arrays.fetched import FetchedColumn, Streaming
from jaxtraj._arrays.fill import UnreadableEpisodes, into_memory, prepare_streaming, read_through
from jaxtraj._arrays.streamed import StreamedColumn
from jaxtraj._base.errors import (
    CacheError,
    FormatError,
    MemoryLimitError,
    listing,
    warn,
    warnings_noted,
)
from jaxtraj._base.memory import collection_paused, format_bytes, require_memory
from jaxtraj._base.progress import Advance, progress_bar
from jaxtraj._episodes.alignment import moving_outcomes, with_outcomes_kept
from jaxtraj._episodes.corrections import correction, with_corrections
from jaxtraj._episodes.episodes import (
    Episodes,
    leaves_of,
    tasks_of,
    with_absent_zeroed,
    with_info,
    with_own_streams,
    with_storage,
)
from jaxtraj._io.cache_folder import cache_folder, has_entries, require_room
from jaxtraj._io.evidence import Outdated
from jaxtraj._io.files import File
from jaxtraj._io.index_file import DamagedIndex, IndexFile, open_index
from jaxtraj._io.journal import Journal
from jaxtraj._io.urls import is_url
from jaxtraj._load.assemble import assemble
from jaxtraj._load.catalog import Catalog
from jaxtraj._load.fetching import fetch_columns, reading_metadata
from jaxtraj._load.index.index import IndexColumn, Seen, read_index, write_index
from jaxtraj._load.request import Problems, Request, report_notices

# With cache="auto" and on_error="skip", up to this many bytes of frames are decoded to find damage.
# It is fixed, so that machines with different memory keep the same episodes.
CHECKED_BYTES = 8 << 30
_BYTES_AT_ONCE = 1 << 20

_Result = TypeVar("_Result")
_Keeper = Callable[[StreamedColumn, Advance, bool], Column]


class Loading:
    """A load in progress.

    It begins with `episodes` whose columns all read from the dataset's files, or from the index.
    `keep_columns` then exchanges them, one by one, for columns in RAM or in the disk cache. Every
    cache mode thus reads through the same code, which is why all give the same values.
    """

    episodes: Episodes

    def __init__(self, request: Request) -> None:
        self._request = request
        self._catalog: Catalog | None = None
        self._problems = Problems(request.skips)
        self._is_checked = request.stream  # Then no check is wanted.
        if request.index is None:
            self._describe(request.journal())
        elif not self._open_index(request.index):
            self._build_index(request.index)
        if info := request.remotes.info():
            self.episodes = with_info(self.episodes, **info)

    def automatic_mode(self) -> str:
        """The mode that `"auto"` would take, before `keep_columns`."""
        return "all" if self._fits_in_memory() else "disk" if self._is_on_disk() else "low_dim"

    def keep_columns(self) -> None:
        request = self._request
        fits = request.cache == "auto" and self._fits_in_memory()
        mode = "all" if fits else request.cache
        self._require_memory(mode)
        if mode == "disk":
            self._require_disk()
        self._verify()
        total = _nbytes(self._columns(StreamedColumn))
        label = "Caching" if mode == "disk" else "Loading"
        with progress_bar(request.progress, label, total, "B") as advance:
            if mode != "none":
                self._keep_small(advance)
            elif request.skips:  # `finish` reads these, too late to skip an episode.
                self._keep_small(advance, self._outcomes())
            if mode == "disk" and request.skips:
                self._skip_known_damage()
            if request.cache != "auto" or not request.skips:
                mode = self._keep_large(mode, advance)
            elif _nbytes(self._large()) <= CHECKED_BYTES:
                mode = self._keep_large_and_check_all(mode, advance)
            else:
                mode = self._keep_large_unchecked(mode, advance)
        self.episodes = with_storage(self.episodes, {}, mode)
        if not fits:
            self._warn_of_streaming(mode)

    def finish(self) -> Episodes:
        """The episodes, after the warnings about what was skipped and noticed."""
        self._note_findings()
        self._problems.report()
        report_notices(self.episodes.info["notices"])
        return with_absent_zeroed(with_outcomes_kept(self.episodes, self._outcomes()))

    def _outcomes(self) -> dict[str, str]:
        request = self._request
        align = request.align if request.gives_values else None
        return moving_outcomes(self.episodes, align)

    def _describe(self, journal: Journal) -> None:
        with collection_paused(), reading_metadata(self._request):
            self._catalog = Catalog(self._request, self._problems, journal)
            self.episodes = assemble(self._catalog, self._request, self._problems)
        fetch_columns(self._request, self._columns(StreamedColumn))
        self._note_findings()
        self._fetch_by_episode()

    def _open_index(self, path: str) -> bool:
        if (file := open_index(path)) is None:
            return False
        try:
            self._use_index(file)
        except (Outdated, DamagedIndex) as error:
            # As text: the error would keep the file open, and Windows could not replace it.
            cause = "it is damaged" if isinstance(error, DamagedIndex) else str(error)
            warn(f"The index {path} does not fit: {cause}. Building it again.")
            return False
        fetch_columns(self._request, self._columns(StreamedColumn))
        return True

    def _build_index(self, path: str) -> None:
        request = self._request
        with warnings_noted() as said:
            self._describe(journal := request.journal(records=True))
        assert self._catalog is not None
        seen = Seen(journal, self._catalog.verdicts, said)
        self._verify()
        total = _nbytes(self._columns(StreamedColumn))
        with progress_bar(request.progress, "Indexing", total, "B") as advance:

            def write() -> tuple[IndexFile, list[File] | None]:
                for column in () if request.stream else self._large():
                    prepare_streaming(column, advance, request.skips)
                self._note_findings()
                return write_index(request, self.episodes, seen, advance)

            file, files = self._despite_damage(write)
        self._catalog = None
        del self.episodes  # What the readers had to hold is in the file now.
        try:
            self._use_index(file, files)
        except Outdated as error:
            raise CacheError(
                f"Another load has just replaced the index {path} with one that does not fit: "
                f"{error}. Give each its own `index`."
            ) from None

    def _use_index(self, file: IndexFile, files: list[File] | None = None) -> None:
        """Small columns go into RAM, smallest first, as far as the budget allows."""
        request = self._request
        with collection_paused():
            episodes, said = read_index(file, request, files)
        room = 0 if request.cache == "none" else request.budget()
        loaded: dict[Column, Column] = {}
        for column in sorted(_columns(episodes, IndexColumn), key=lambda column: column.nbytes):
            if (room := room - column.nbytes) >= 0:
                loaded[column] = column.in_memory()
        self.episodes = with_storage(episodes, loaded, "none")
        self._fetch_by_episode()
        self._problems.skipped = list(episodes.info["skipped"])
        self._is_checked = True
        for message in said if files is None else ():
            warn(message)

    def _fetch_by_episode(self) -> None:
        request = self._request
        if request.stream:
            streaming = Streaming(any(map(is_url, request.paths)), request.max_memory)
            fetched = {c: FetchedColumn.of(c, streaming) for c in self._columns(StreamedColumn)}
            self.episodes = with_storage(self.episodes, fetched, "none")

    def _verify(self) -> None:
        """A stream leaves it to the reading of its large leaves, if it has any. From a URL, it
        would fetch all that was not chosen.
        """
        request = self._request
        is_put_off = request.stream and (self._large() or any(map(is_url, request.paths)))
        if self._catalog is not None and not is_put_off:
            errors = self._catalog.verify(self.episodes.meta)
            if errors:
                self._leave_out(errors)

    def _keep_small(self, advance: Advance, only: Collection[str] | None = None) -> None:
        """A few at a time, so that what a reader had to decode for each is freed as it goes."""

        def keep_some() -> bool:
            small = (c for c in self._columns(StreamedColumn) if not c.is_large)
            kept: dict[Column, Column] = {}
            room = _BYTES_AT_ONCE
            for column in (c for c in small if only is None or c.key in only):
                kept[column] = into_memory(column, advance, self._request.skips)
                room -= column.nbytes
                if room <= 0:
                    break
            self.episodes = with_storage(self.episodes, kept, "none")
            return bool(kept)

        while self._despite_damage(keep_some):
            pass

    def _keep_large(self, mode: str, advance: Advance) -> str:
        """Returns the mode that was taken. `"auto"` stands for data that does not fit in RAM."""
        if mode == "auto":
            mode = "disk" if self._is_on_disk() else "low_dim"
        keeper: _Keeper = {"all": into_memory, "disk": onto_disk}.get(mode, prepare_streaming)  # type: ignore[assignment]
        if keeper is not prepare_streaming or not self._is_checked:
            self._despite_damage(lambda: self._keep(keeper, advance))
        return mode

    def _keep_large_and_check_all(self, mode: str, advance: Advance) -> str:
        """Skips the episodes whose frames do not decode, whether the frames are kept or not."""
        if mode == "all":
            return self._keep_large(mode, advance)
        self._skip_known_damage()
        if self._is_on_disk():
            return self._keep_large("disk", advance)
        errors: dict[int, FormatError] = {}
        for column in self._large():
            try:
                read_through(column, advance)
            except UnreadableEpisodes as damage:
                errors = damage.errors | errors
        if errors:
            self._leave_out(errors)
            self._correct("skipped episodes with damaged frames", 'cache="low_dim"')
        return "low_dim"

    def _keep_large_unchecked(self, mode: str, advance: Advance) -> str:
        """Skips only what streaming would. Frames that do not decode stay in the dataset."""
        self._keep_large("low_dim", lambda _: None)
        if mode != "all":
            return self._keep_large("disk", advance) if self._is_on_disk() else "low_dim"
        for column in self._large():
            try:
                kept = into_memory(column, advance, False)
                self.episodes = with_storage(self.episodes, {column: kept}, "none")
            except FormatError as error:
                mode = "low_dim"
                self._correct("kept episodes with damaged frames", 'cache="all"')
                warn(
                    f"{error}\nIn a dataset this large, cache='auto' skips no episode for its "
                    "frames, so the damage will show in a batch. cache='all' or 'disk' skips them."
                )
        return mode

    def _skip_known_damage(self) -> None:
        self._despite_damage(lambda: [*map(raise_known_damage, self._large())])

    def _correct(self, change: str, undo: str) -> None:
        info = with_corrections(self.episodes.info, [correction(change, undo)])
        self.episodes = with_info(self.episodes, **info)

    def _keep(self, keeper: _Keeper, advance: Advance) -> None:
        columns = self._columns(StreamedColumn)
        kept: dict[Column, Column] = {c: keeper(c, advance, self._request.skips) for c in columns}
        self.episodes = with_storage(self.episodes, kept, "none")

    def _despite_damage(self, step: Callable[[], _Result]) -> _Result:
        """Runs the step again, without the episodes that it found unreadable, until it passes."""
        while True:
            try:
                return step()
            except UnreadableEpisodes as damage:
                self._leave_out(damage.errors)

    def _leave_out(self, errors: Mapping[int, FormatError]) -> None:
        keep = np.ones(len(self.episodes), bool)
        for number, error in sorted(errors.items()):
            entry, keep[number] = self.episodes.meta[number], False
            self._problems.add(error, entry["file"], entry["name"])
        self._problems.require_survivors(int(keep.sum()))
        # A streamed column has exactly the episodes that are left, so their positions agree.
        self.episodes = with_own_streams(self.episodes[keep])

    def _note_findings(self) -> None:
        notices = self.episodes.info["notices"]
        if self._catalog is not None:
            notices = self._catalog.notices(self.episodes.meta)
            corrections = [*self._catalog.corrections(), *self._problems.corrections]
            info = with_corrections(self.episodes.info, corrections)
            self.episodes = with_info(self.episodes, **info)
        self.episodes = with_info(self.episodes, skipped=self._problems.skipped, notices=notices)

    def _columns(self, kind: Any) -> list[Any]:
        return _columns(self.episodes, kind)

    def _large(self) -> list[StreamedColumn]:
        return [column for column in self._columns(StreamedColumn) if column.is_large]

    def _fits_in_memory(self) -> bool:
        has_index = self._request.index is not None
        needed = _nbytes(self._columns(Column if has_index else StreamedColumn))
        return needed <= self._request.budget() and not self._columns(IndexColumn)

    def _is_on_disk(self) -> bool:
        large = self._large()
        # Without the folder there is no entry, and naming one takes time for each file.
        return bool(large) and has_entries() and all(entry_of(column).open() for column in large)

    def _require_memory(self, mode: str) -> None:
        """Refuses, before anything is read, a mode whose columns cannot fit."""
        columns = self._columns(StreamedColumn | IndexColumn if mode == "all" else StreamedColumn)
        columns = [c for c in columns if mode == "all" or (mode != "none" and not c.is_large)]
        if not columns:
            return
        names = {leaf.column: path for path, leaf in reversed([*leaves_of(self.episodes).items()])}
        largest = sorted(columns, key=lambda column: -column.nbytes)[:4]
        sizes = ", ".join(
            f"{names.get(column, 'task_id')!r} {format_bytes(column.nbytes)}" for column in largest
        )
        what = f"{self.episodes.meta[0]['file']}: cache={mode.replace('auto', 'low_dim')!r}"
        others = "cache='none', or `index` with cache='auto'"
        if largest[0].is_large:
            others = "cache='disk' or 'low_dim'"
        remedy = f"The largest keys: {sizes}. Use {others}, or load less with `keys` or `limit`."
        given = self._request.max_memory
        needed = _nbytes(columns if self._request.index is None else self._columns(Column))
        if mode == "all" and given is not None and needed > given:
            raise MemoryLimitError(
                f"{what} needs {format_bytes(needed)}, but `max_memory` is "
                f"{format_bytes(given)}. {remedy}"
            )
        require_memory(_nbytes(columns), what, remedy)

    def _require_disk(self) -> None:
        if self._request.skips:
            self._skip_known_damage()
        entries = ((entry_of(column), column.nbytes) for column in self._large())
        if missing := [(entry, nbytes) for entry, nbytes in entries if not entry.open()]:
            require_room(missing)

    def _warn_of_streaming(self, mode: str) -> None:
        request = self._request
        if mode == "none" and request.index is None:
            warn(
                "cache='none' reads every leaf from the files for each batch, which is slow. "
                "cache='low_dim' keeps the small leaves in RAM."
            )
        if (request.cache, mode) != ("auto", "low_dim"):
            return
        large = self._large()
        if decoded := [column.key for column in large if column.needs_decoding]:
            warn(
                f"The dataset does not fit the memory budget, so {listing(decoded)} will be "
                f"decoded for every batch. cache='disk' decodes once, into "
                f"{format_bytes(_nbytes(large))} in {cache_folder()}. cache='low_dim' streams "
                "without this warning."
            )


def _columns(episodes: Episodes, kind: Any) -> list[Any]:
    leaves = [*leaves_of(episodes).values(), tasks_of(episodes).ids]
    return [c for c in dict.fromkeys(leaf.column for leaf in leaves) if isinstance(c, kind)]


def _nbytes(columns: Sequence[Column]) -> int:
    return sum(column.nbytes for column in columns)
