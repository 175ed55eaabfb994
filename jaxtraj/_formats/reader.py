"""What a format implements: `Reader`, and the records that it answers with.

A reader knows a format's names and episodes, and nothing else. Choosing episodes and keys,
`rename`, alignment, checks, caching, indexes and `on_error` are done by `load`, once for all
formats. Where bytes lie and how they decode is for the containers. docs/architecture.md has a
whole reader.
"""

import abc
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, ClassVar

from jaxtraj._arrays.array import Array, Arrays
from jaxtraj._base.errors import FormatError, SelectionError, listing
from jaxtraj._base.executors import Executor
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.loose_values import as_bool, as_int
from jaxtraj._base.paths import Wants, under
from jaxtraj._containers.hdf5.library import is_hdf5
from jaxtraj._containers.hdf5.store import HDF5Store
from jaxtraj._episodes.corrections import correction
from jaxtraj._io.locations import Location

# The code of a notice that is no reason to warn.
REMARK = "remark"
# With it, the codes that only `check` tells of.
QUIET_CODES = (REMARK, "dropout", "stale")
# A count beyond reason, as in damaged metadata, must not fill the memory with entries.
_MAX_MISSING = 100_000


class Probe:
    """A file or folder that might be a dataset. What it looks up, it looks up once."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.path = location.path
        self.is_folder = location.is_folder()

    def has(self, relative: str) -> bool:
        """Whether this is a folder with that file or folder in it."""
        return self.is_folder and (self.location / relative).exists()

    @cached_property
    def head(self) -> bytes:
        """The first bytes of a file."""
        return b"" if self.is_folder else self.location.file().head()

    @cached_property
    def is_hdf5(self) -> bool:
        return not self.is_folder and is_hdf5(self.location)

    @cached_property
    def hdf5_names(self) -> frozenset[str]:
        """The names at the root of an HDF5 file; none for anything else."""
        return frozenset(self.hdf5_group("") or ())

    def hdf5_group(self, path: str) -> list[str] | None:
        """The names in a group of an HDF5 file; `None` if there is no such group."""
        if not self.is_hdf5:
            return None
        with contextlib.closing(HDF5Store(self.location)) as store:
            return store.names(path)


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """What a reader may need of `load`'s arguments.

    Attributes:
        options: The user's `options`, already checked against `Reader.option_names`.
        rename: `load` applies it. It is here for a reader that must know which array will be the
            action, or an observation.
        chooses: Whether `keys` and `exclude` may reach a path. For a reader that records a
            correction only where it changes what is loaded.
        asks_for: Whether `keys` or `rename` names a path or a branch above it, other than by `*`.
            For leaves that it takes reading to describe.
        progress: For `progress_bar`.
        skips: Whether `on_error` is "skip". For a reader that can save part of a damaged episode.
        checks_ahead: False if a large leaf's bytes must wait until a batch needs them.
        downloads: False if remote files are read in place, so that each read is a request.
        eager_bytes: The small arrays will be in RAM anyway if they take no more than this in all.
            For a reader that would decode them while it has their file open.
        budget: What `max_memory` allows. It bounds the values that a reader holds on to.
        keeps_scans: Whether the result of a slow scan goes into the disk cache.
        trusts_lists: Set if only a summary is wanted, and no array will be read.
        executor: For a reader whose listing takes a slow pass over each file.
        companions: By a dataset's path, the files that `Reader.companions` gave to it.
        shared: For the readers' own use. It is the same for all datasets of one load.
    """

    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    rename: Mapping[str, str] = dataclasses.field(default_factory=dict)
    chooses: Wants = lambda path: True
    asks_for: Wants = lambda path: False
    progress: bool | None = None
    skips: bool = False
    checks_ahead: bool = True
    downloads: bool = True
    eager_bytes: float = math.inf
    budget: float = math.inf
    keeps_scans: bool = False
    trusts_lists: bool = False
    executor: Executor | None = None
    companions: Mapping[str, Sequence[Location]] = dataclasses.field(default_factory=dict)
    shared: dict[Any, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(slots=True, eq=False)
class Entry:
    """An episode as the dataset lists it.

    Attributes:
        name: Unique within the reader's dataset.
        file: The file or folder to name in `meta` and in messages.
        meta: `success`, `task`, `seed` and `splits` where known, then anything else.
        locator: For the reader's own use: whatever `contents` needs to find the episode.
        length: The number of steps, if the list tells it. `where=` can then pass over an episode
            whose files were not downloaded.
        correction: For `info["corrections"]`, if this episode is chosen; see `correction`.
        error: Why the episode is unreadable, if the listing shows it. `contents` is then not
            asked. With no `splits` in its `meta`, it may belong to any.
    """

    name: str
    file: str
    meta: dict[str, Any] = dataclasses.field(default_factory=dict)
    locator: Any = None
    length: int | None = None
    correction: Mapping[str, Any] | None = None
    error: FormatError | None = None


@dataclasses.dataclass
class Listing:
    """What a dataset says of itself and its episodes. Most formats give only the first two.

    Attributes:
        entries: Every episode, in natural order.
        info: `env_id`, `fps` and `splits` where known, then anything else.
        tasks: Texts that the dataset numbers itself. They come first in `episodes.tasks`.
        may_be_empty: Whether the dataset itself says that it has no episode. It is then no error
            beside datasets that have some.
        opt_in: Top-level keys that load only when `keys` names them.
        default_paths: Leaves that `"*"` reaches, in this order, even if they are text, opt-in or
            implied. For a dataset that records which leaves it was saved with.
        cameras: The paths that it declares as images, so that `exclude="<images>"` also reaches
            those whose frames are missing.
        only_per_step: False if an episode may also hold arrays, of names that the format does not
            fix, that have no row for each step. `load` then tells them by their lengths.
        terminal_roots: Top-level keys whose arrays may have T + 1 rows.
        align: The default for `align`, where the recorder is known to need one.
        with_obs: Other top-level keys that are recorded with the observation, for `align`.
        advice_without_obs: How to add observations, should this be a raw recording without any.
    """

    entries: list[Entry]
    info: dict[str, Any]
    _: dataclasses.KW_ONLY
    tasks: Sequence[str] = ()
    may_be_empty: bool = False
    opt_in: Sequence[str] = ()
    default_paths: Sequence[str] = ()
    cameras: Sequence[str] = ()
    only_per_step: bool = True
    terminal_roots: Sequence[str] = ("obs",)
    align: str | None = None
    with_obs: Sequence[str] = ()
    advice_without_obs: str | None = None


@dataclasses.dataclass(slots=True)
class Contents:
    """An episode's arrays, described but not read.

    Attributes:
        length: T, the number of actions, or of rows where there are no actions.
        arrays: By their path in the episode tree, in stored order. Each has T rows, or T + 1
            under `Listing.terminal_roots`. Unwanted ones may be missing.
        meta: Replaces the entry's, where the arrays tell more than the listing did.
        step_tasks: The task at each of the T steps, if it changes within the episode.
        start: Set if several episodes share these arrays: this one's first row in them, of which
            it has T. Giving them all the very same dict makes a load of many episodes quick.
        padding: In a saved mixture, for each path: its `Leaf.widths` entry, and whether a row
            after the last step is real.
    """

    length: int
    arrays: Arrays
    meta: dict[str, Any] | None = None
    step_tasks: Sequence[str] | None = None
    start: int | None = None
    padding: Mapping[str, tuple[int, bool]] | None = None

    def rows(self, array: Array) -> int:
        """How many rows of one of the arrays are this episode's."""
        return array.shape[0] if self.start is None else self.length


class Reader(abc.ABC):
    """One dataset of one format, in a file or a folder.

    `load` asks three things in turn, and a reader needs no other method:

    1. `recognises`: is this file or folder yours?
    2. `listing`: which episodes are there?
    3. `contents`, for each chosen episode: which arrays does it have?

    **Files.** Reach every file through `location`. That is what makes URLs, zips, retries and
    `index=` work, and what tells later whether the dataset has changed.

    **Errors.** There is one way to say that something is unreadable: a `FormatError` with the cause
    and the remedy, at the narrowest level that it affects. Raised by `listing`, it is about the
    dataset. Raised by `contents`, or set as `Entry.error`, it is about that episode. Put in the
    place of an array, it is about that key, and matters only if the key is chosen. `load` adds the
    file, episode and key, and raises or skips. A `StorageError` is not about the data; never
    catch it.

    **Lifetime.** One thread calls a reader, and only during `load`. It is never pickled, so it may
    keep files open until `close`. The arrays that it gives outlive it, and may hold none.

    Attributes:
        format: The name for `format=` and `info["format"]`.
        option_names: What the argument `options` may hold.
    """

    format: ClassVar[str]
    option_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, location: Location, options: ReadOptions) -> None:
        self.location = location
        self.path = location.path
        self.options = options
        self.notices: dict[tuple[str, str | None, str | None], str] = {}
        self.corrections: dict[tuple[str, str | None], Mapping[str, Any]] = {}

    @classmethod
    @abc.abstractmethod
    def recognises(cls, probe: Probe) -> bool:
        """Whether this file or folder is a dataset of this format.

        It is asked of everything under the user's path. So it judges by content, reads little, and
        imports no extra.
        """

    @classmethod
    def companions(cls, found: Sequence[Location]) -> Mapping[str, Sequence[Location]]:
        """Those of a load's files that are only a part of another's dataset, by its path."""
        return {}

    @abc.abstractmethod
    def listing(self) -> Listing:
        """Lists the dataset. It is called once, before the methods below."""

    @abc.abstractmethod
    def contents(self, entry: Entry, wants: Wants) -> Contents:
        """Describes one episode, and reads none of its large arrays.

        It may be asked about an episode several times, and must answer alike.

        Args:
            entry: One of those that `listing` gave.
            wants: Whether a path, or anything under it, is needed. Other arrays may be left out.
                With nothing wanted, the answer still has the length and the meta.
        """

    def in_split(self, name: str, listed: Listing) -> Sequence[Entry]:
        """The entries that `split=name` chooses: by default, those with it in `meta["splits"]`.

        Raises:
            SelectionError: The dataset has no such split.
        """
        names = listed.info.get("splits", ())
        if name not in names:
            raise SelectionError(
                f"{self.path}: has no split {name!r}. Its splits are: {listing(names, 30)}. "
                "To make your own, use `episodes.split`."
            )

        def belongs(entry: Entry) -> bool:
            if "splits" in entry.meta:
                return name in entry.meta["splits"]
            return entry.error is not None

        return list(filter(belongs, listed.entries))

    def close(self) -> None:  # noqa: B027
        """Releases files. It is called after each run of questions, and more may follow."""

    def notice(
        self, code: str, message: str, *, episode: str | None = None, key: str | None = None
    ) -> None:
        """For the reader to call: records something odd that does not stop the load.

        `load` warns once for each key and each code but the `QUIET_CODES`, and lists all in
        `info["notices"]`, for `check`. Saying it again does no harm.
        """
        self.notices[code, episode, key] = message

    def corrected(self, change: str, undo: str | None, *, key: str | None = None) -> None:
        """For the reader to call: records a default that changes the data; see `correction`."""
        self.corrections[change, key] = correction(change, undo, key)


class StreamingReader(Reader):
    """A format that can be read at a URL as it lies, since a batch takes few requests.

    Any other is downloaded first, and refuses `stream=True` there.

    Attributes:
        version_tags: The tags to prefer to `main` on the hub, best first, each with a file that
            shows a repository to be of this format.
    """

    version_tags: ClassVar[Mapping[str, str]] = {}

    @classmethod
    @abc.abstractmethod
    def look_for(cls, folder: Location) -> None:
        """Where folders cannot be listed: asks by name for the files that a listing would show."""


class ScanningReader(Reader):
    """A format whose files have no index, so that all it knows of an episode takes a slow pass."""

    @abc.abstractmethod
    def expect(self, entries: Sequence[Entry], wants: Wants, limit: int | None) -> None:
        """Says what `contents` will be asked until `close`, so that the reader can work ahead.

        With a `limit`, the asking may end after so many of the entries.
        """

    @abc.abstractmethod
    def verify(self, entry: Entry) -> None:
        """Checks a chosen episode against its checksums. Raises `FormatError` if it is damaged.

        It is called for the episodes of one `Entry.file` in order, and for several files at once.
        """

    @abc.abstractmethod
    def find_tasks(self) -> Sequence[str]:
        """The tasks of all episodes, which the listing cannot tell."""


def with_standard_keys(stored: Mapping[str, Any]) -> dict[str, Any]:
    """An episode's meta, from values of any type under the usual names."""
    task = stored.get("task")
    return {
        **stored,
        "success": as_bool(stored.get("success")),
        "task": task if isinstance(task, str) else None,
        "seed": as_int(stored.get("seed")),
        "splits": (),
    }


def missing_numbers(present: Container[int], declared: int, most: int = _MAX_MISSING) -> list[int]:
    """The episodes below a declared count that a dataset lacks, or the first `most` of them.

    A partial copy would pass for a smaller dataset, so each gets an entry with an `error`. Whether
    a count may be merely stale is for each format to tell.
    """
    absent = (number for number in range(declared) if number not in present)
    return list(itertools.islice(absent, most))


def remedy_for_missing(part: str = "the dataset") -> str:
    """For fewer episodes than were declared. `part` is the least that must be fetched again."""
    return f"Download or copy {part} again, or load the other episodes with on_error='skip'."


def note_kept_out(reader: Reader, paths: Mapping[str, str], reason: str) -> None:
    """Records which of the chosen arrays their names have kept out of `obs`.

    Args:
        reader: Their dataset's.
        paths: Each one's path, by the one that it would have under `obs`.
        reason: What their names make of them.
    """
    given, chooses = reader.options.rename, reader.options.chooses
    moves = {
        under_obs: path
        for under_obs, path in paths.items()
        if not any(under(path, old) for old in given.values())
        if chooses(path) or chooses(under_obs)
    }
    if moves:
        change = f"kept {listing(moves.values())} out of `obs`, as {reason}"
        reader.corrected(change, f"rename={dict(given) | moves}")


def wants_nothing(path: str) -> bool:
    return False
