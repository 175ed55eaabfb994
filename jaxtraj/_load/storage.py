"""Where each column ends up: in RAM, in the disk cache, or left in the dataset.

A load begins with columns that all read from the dataset's files, or from the index. They are then
exchanged, one by one, for columns in RAM or in the disk cache. Every cache mode thus reads through
the same code, which is why all give the same values, in every format.

Reading is also where damage shows. An episode that turns out unreadable is raised or left out, and
the step is run again without it.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxtraj._arrays.array import Array
from jaxtraj._arrays.cached import entry_of, onto_disk, raise_known_damage, require_room_for
from jaxtraj._arrays.fill import UnreadableEpisodes, into_memory, prepare_streaming, read_through
from jaxtraj._arrays.streamed import StreamedArray, Streaming
from jaxtraj._base.errors import (
    FormatError,
    MemoryLimitError,
    listing,
    warn,
)
from jaxtraj._base.memory import format_bytes, require_memory
from jaxtraj._base.progress import Advance, progress_bar
from jaxtraj._episodes.corrections import correction, with_corrections
from jaxtraj._episodes.episodes import Episodes, leaves_of, tasks_of
from jaxtraj._episodes.storing import with_info, with_own_streams, with_storage
from jaxtraj._formats.saved.unseen import UnseenRows
from jaxtraj._io.disk import cache_folder
from jaxtraj._io.disk_cache import has_entries
from jaxtraj._io.remote.download import download
from jaxtraj._load.index import IndexArray
from jaxtraj._load.request import Problems, Request

# With cache="auto" and on_error="skip", up to this many bytes of frames are decoded to find damage.
# It is fixed, so that machines with different memory keep the same episodes.
CHECKED_BYTES = 8 << 30
_BYTES_AT_ONCE = 1 << 20

_Result = TypeVar("_Result")
_Keeper = Callable[[StreamedArray, Advance, bool], Array]


class Storage:
    """Moves the columns of some episodes to where `cache` says.

    Args:
        is_checked: Whether the large columns need no check before they are left in the dataset,
            since an index vouches for them or none is wanted.

    Attributes:
        episodes: As they are now. Each step replaces them.
    """

    def __init__(
        self, episodes: Episodes, request: Request, problems: Problems, is_checked: bool
    ) -> None:
        self.episodes = episodes
        self._request = request
        self._problems = problems
        self._is_checked = is_checked

    def automatic_mode(self) -> str:
        """The mode that `"auto"` would take, before `keep`."""
        if self._fits_in_memory():
            return "all"
        return "disk" if self._is_on_disk() else "low_dim"

    def choose_mode(self) -> str:
        """Refuses a mode that there is no room for. `"auto"` stays if RAM is too small for all."""
        mode = self._request.cache
        if mode == "auto" and self._fits_in_memory():
            mode = "all"
        self._require_memory(mode)
        if mode == "disk":
            if self._request.skips:
                self._skip_known_damage()
            require_room_for(self.large())
        return mode

    def keep(self, mode: str, anyway: Collection[str] = ()) -> None:
        """Reads what the result of `choose_mode` keeps, and the small columns of `anyway`."""
        request = self._request
        total = nbytes_of(self.columns(StreamedArray))
        label = "Caching" if mode == "disk" else "Loading"
        with progress_bar(request.progress, label, total, "B") as advance:
            self._keep_small(advance, anyway if mode == "none" else None)
            if mode == "disk" and request.skips:
                self._skip_known_damage()
            if request.cache != "auto" or not request.skips:
                taken = self._keep_large(mode, advance)
            elif nbytes_of(self.large()) <= CHECKED_BYTES:
                taken = self._keep_large_and_check_all(mode, advance)
            else:
                taken = self._keep_large_unchecked(mode, advance)
        self.episodes = with_storage(self.episodes, {}, taken)
        if mode != "all":
            self._warn_of_streaming(taken)

    def keep_indexed(self) -> None:
        """An index's small columns go into RAM, smallest first, as far as the budget allows."""
        room = 0 if self._request.cache == "none" else self._request.budget()
        loaded: dict[Array, Array] = {}
        for column in sorted(self.columns(IndexArray), key=lambda column: column.nbytes):
            room -= column.nbytes
            if room >= 0:
                loaded[column] = column.in_memory()
        self.episodes = with_storage(self.episodes, loaded, "none")

    def download(self) -> None:
        """Fetches the remote or zipped files behind the chosen leaves of the chosen episodes."""
        if self._request.fetches_files:
            files = (file for column in self.columns(StreamedArray) for file in column.used_files())
            download(files, self._request.progress)

    def fetch_by_episode(self) -> None:
        """For a stream, whose iterators fetch whole episodes ahead of their batches."""
        request = self._request
        if request.fetches_episodes:
            streaming = Streaming(request.has_urls, request.max_fetched_bytes)
            fetched = {c: c.with_streaming(streaming) for c in self.columns(StreamedArray)}
            self.episodes = with_storage(self.episodes, fetched, "none")

    def despite_damage(self, step: Callable[[], _Result]) -> _Result:
        """Runs the step again, without the episodes that it found unreadable, until it passes."""
        while True:
            try:
                return step()
            except UnreadableEpisodes as damage:
                self.leave_out(damage.errors)

    def leave_out(self, errors: Mapping[int, FormatError]) -> None:
        keep = np.ones(len(self.episodes), bool)
        for number, error in sorted(errors.items()):
            entry, keep[number] = self.episodes.meta[number], False
            self._problems.add(error, entry["file"], entry["name"])
        self._problems.require_survivors(int(keep.sum()))
        # A streamed column has exactly the episodes that are left, so their positions agree.
        self.episodes = with_own_streams(self.episodes[keep])

    def columns(self, kind: Any) -> list[Any]:
        """Those of this class, each once."""
        leaves = [*leaves_of(self.episodes).values(), *tasks_of(self.episodes).leaves]
        return [c for c in dict.fromkeys(leaf.column for leaf in leaves) if isinstance(c, kind)]

    def large(self) -> list[StreamedArray]:
        return [column for column in self.columns(StreamedArray) if column.is_large]

    def _keep_small(self, advance: Advance, only: Collection[str] | None = None) -> None:
        """A few at a time, so that what a reader had to decode for each is freed as it goes."""

        def keep_some() -> bool:
            small = (c for c in self.columns(StreamedArray) if not c.is_large)
            kept: dict[Array, Array] = {}
            room = _BYTES_AT_ONCE
            for column in (c for c in small if only is None or c.key in only):
                kept[column] = into_memory(column, advance, self._request.skips)
                if self._request.defers_looking:
                    kept[column] = UnseenRows.where_needed(kept[column], column)
                room -= column.nbytes
                if room <= 0:
                    break
            self.episodes = with_storage(self.episodes, kept, "none")
            return bool(kept)

        while self.despite_damage(keep_some):
            pass

    def _keep_large(self, mode: str, advance: Advance) -> str:
        """Returns the mode that was taken. `"auto"` stands for data that does not fit in RAM."""
        if mode == "auto":
            mode = "disk" if self._is_on_disk() else "low_dim"
        keeper: _Keeper = {"all": into_memory, "disk": onto_disk}.get(mode, prepare_streaming)  # type: ignore[assignment]
        if keeper is not prepare_streaming or not self._is_checked:
            self.despite_damage(lambda: self._keep(keeper, advance))
        return mode

    def _keep_large_and_check_all(self, mode: str, advance: Advance) -> str:
        """Skips the episodes whose frames do not decode, whether the frames are kept or not."""
        if mode == "all":
            return self._keep_large(mode, advance)
        self._skip_known_damage()
        if self._is_on_disk():
            return self._keep_large("disk", advance)
        errors: dict[int, FormatError] = {}
        for column in self.large():
            try:
                read_through(column, advance)
            except UnreadableEpisodes as damage:
                errors = damage.errors | errors
        if errors:
            self.leave_out(errors)
            self._correct("skipped episodes with damaged frames", 'cache="low_dim"')
        return "low_dim"

    def _keep_large_unchecked(self, mode: str, advance: Advance) -> str:
        """Skips only what streaming would. Frames that do not decode stay in the dataset."""
        self._keep_large("low_dim", lambda _: None)
        if mode != "all":
            return self._keep_large("disk", advance) if self._is_on_disk() else "low_dim"
        for column in self.large():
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
        self.despite_damage(lambda: [*map(raise_known_damage, self.large())])

    def _correct(self, change: str, undo: str) -> None:
        info = with_corrections(self.episodes.info, [correction(change, undo)])
        self.episodes = with_info(self.episodes, **info)

    def _keep(self, keeper: _Keeper, advance: Advance) -> None:
        columns = self.columns(StreamedArray)
        kept: dict[Array, Array] = {c: keeper(c, advance, self._request.skips) for c in columns}
        self.episodes = with_storage(self.episodes, kept, "none")

    def _fits_in_memory(self) -> bool:
        has_index = self._request.index is not None
        needed = nbytes_of(self.columns(Array if has_index else StreamedArray))
        return needed <= self._request.budget() and not self.columns(IndexArray)

    def _is_on_disk(self) -> bool:
        large = self.large()
        # Without the folder there is no entry, and naming one takes time for each file.
        return bool(large) and has_entries() and all(entry_of(column).open() for column in large)

    def _require_memory(self, mode: str) -> None:
        """Refuses, before anything is read, a mode whose columns cannot fit."""
        columns = self.columns(StreamedArray | IndexArray if mode == "all" else StreamedArray)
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
        given = self._request.max_loaded_bytes
        needed = nbytes_of(columns if self._request.index is None else self.columns(Array))
        if mode == "all" and given is not None and needed > given:
            raise MemoryLimitError(
                f"{what} needs {format_bytes(needed)}, but `max_memory` is "
                f"{format_bytes(given)}. {remedy}"
            )
        require_memory(nbytes_of(columns), what, remedy)

    def _warn_of_streaming(self, mode: str) -> None:
        request = self._request
        if mode == "none" and request.index is None:
            warn(
                "cache='none' reads every leaf from the files for each batch, which is slow. "
                "cache='low_dim' keeps the small leaves in RAM."
            )
        if (request.cache, mode) != ("auto", "low_dim"):
            return
        large = self.large()
        if decoded := [column.key for column in large if column.needs_decoding]:
            warn(
                f"The dataset does not fit the memory budget, so {listing(decoded)} will be "
                f"decoded for every batch. cache='disk' decodes once, into "
                f"{format_bytes(nbytes_of(large))} in {cache_folder()}. cache='low_dim' streams "
                "without this warning."
            )


def nbytes_of(columns: Sequence[Array]) -> int:
    return sum(column.nbytes for column in columns)
