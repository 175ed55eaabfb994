"""What a format implements. Selection, checks, alignment and caching are shared by all."""

import abc
import contextlib
import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from jaxtraj._arrays.stored import Arrays, StoredArray
from jaxtraj._base.errors import SelectionError, listing
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.paths import Wants, root
from jaxtraj._containers.hdf5.library import is_hdf5
from jaxtraj._containers.hdf5.store import HDF5Store
from jaxtraj._episodes.corrections import correction
from jaxtraj._io.locations import Location

# The code of a notice that is no reason to warn.
REMARK = "remark"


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
        progress: For `progress_bar`.
        checks_ahead: False if a large leaf's bytes must wait until a batch needs them.
        downloads: False if remote files are read in place, so that each read is a request.
        eager_bytes: The small arrays will be in RAM anyway if they take no more than this in all.
            For a reader that would decode them while it has their file open.
        keeps_scans: Whether the result of a slow scan goes into the disk cache.
        trusts_lists: Set if only a summary is wanted, and no array will be read.
    """

    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    rename: Mapping[str, str] = dataclasses.field(default_factory=dict)
    chooses: Wants = lambda path: True
    progress: bool | None = None
    checks_ahead: bool = True
    downloads: bool = True
    eager_bytes: float = math.inf
    keeps_scans: bool = False
    trusts_lists: bool = False


@dataclasses.dataclass(slots=True, eq=False)
class Entry:
    """An episode as the dataset lists it.

    Attributes:
        name: Unique within the reader's dataset.
        file: The file or folder to name in `meta` and in messages.
        meta: `success`, `task`, `seed` and `splits` where known, then anything else.
        where: For the reader's own use.
        length: The number of steps, if the list tells it. `where=` can then pass over an episode
            whose files were not downloaded.
        correction: For `info["corrections"]`, if this episode is chosen; see `correction`.
    """

    name: str
    file: str
    meta: dict[str, Any] = dataclasses.field(default_factory=dict)
    where: Any = None
    length: int | None = None
    correction: Mapping[str, Any] | None = None


@dataclasses.dataclass
class Listing:
    """What a dataset says of itself and its episodes.

    Attributes:
        entries: Every episode, in natural order.
        info: `env_id`, `fps` and `splits` where known, then anything else.
        tasks: Texts that the dataset numbers itself. They come first in `episodes.tasks`.
        default_paths: Leaves that `"*"` reaches, in this order, even if they are text, opt-in or
            implied. For a dataset that records which leaves it was saved with.
        align: The default for `align`, where the recorder is known to need one.
        may_be_empty: Whether the dataset itself says that it has no episode. It is then no error
            beside datasets that have some.
        cameras: The paths that it declares as images, so that `exclude="<images>"` also reaches
            those whose frames are missing.
    """

    entries: list[Entry]
    info: dict[str, Any]
    tasks: Sequence[str] = ()
    default_paths: Sequence[str] = ()
    align: str | None = None
    may_be_empty: bool = False
    cameras: Sequence[str] = ()


@dataclasses.dataclass(slots=True)
class Contents:
    """An episode's arrays, described but not read.

    Attributes:
        length: T, the number of actions, or of rows where there are no actions.
        arrays: By their path in the episode tree, in stored order. Each has T rows, or T + 1
            under `Reader.terminal_roots`. Unwanted ones may be missing.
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

    def rows(self, array: StoredArray) -> int:
        """How many rows of one of the arrays are this episode's."""
        return array.shape[0] if self.start is None else self.length


class Reader(abc.ABC):
    """One dataset of one format, in a file or a folder. It knows names and episodes, no offsets.

    `load` asks three things in turn. `recognises`: is this yours? `listing`: which episodes are
    there? Then, for each chosen episode, `contents`: which arrays does it have? The reader answers
    with `StoredArray`s from a container, and reads no frames. The other methods have defaults.

    There is one way to say that something is unreadable: a `FormatError` with the cause and the
    remedy, at the narrowest level that it affects. Raised by `listing`, it is about the dataset.
    Raised by `contents` or `verify`, it is about that episode. Put in the place of an array, it
    is about that key, and matters only if the key is chosen. `load` adds the file, episode and
    key, and raises or skips. A `StorageError` is not about the data; never catch it.

    Attributes:
        format: The name for `format=` and `info["format"]`.
        opt_in: Top-level keys that load only when `keys` names them.
        terminal_roots: Top-level keys whose arrays may have T + 1 rows.
        with_obs: Other top-level keys that are recorded with the observation, for `align`.
        option_names: What `options` may hold.
        only_per_step: False if an episode may also hold arrays, of names that the format does not
            fix, that have no row for each step. `load` then tells them by their lengths.
        version_tags: The tags to prefer to `main` on the hub, best first, each with a file that
            shows a repository to be of this format.
    """

    format: ClassVar[str]
    opt_in: ClassVar[tuple[str, ...]] = ()
    terminal_roots: ClassVar[tuple[str, ...]] = ("obs",)
    with_obs: ClassVar[tuple[str, ...]] = ()
    option_names: ClassVar[tuple[str, ...]] = ()
    only_per_step: ClassVar[bool] = True
    version_tags: ClassVar[Mapping[str, str]] = {}

    def __init__(self, location: Location, options: ReadOptions) -> None:
        self.location = location
        self.path = location.path
        self.options = options
        self.notices: dict[tuple[str, str | None, str | None], str] = {}
        self.corrections: dict[tuple[str, str | None], Mapping[str, Any]] = {}

    def corrected(self, change: str, undo: str | None, *, key: str | None = None) -> None:
        """Records a default that changes the data, for `info["corrections"]`; see `correction`."""
        self.corrections[change, key] = correction(change, undo, key)

    def notice(
        self, code: str, message: str, *, episode: str | None = None, key: str | None = None
    ) -> None:
        """Records something odd that does not stop the load. Saying it again does no harm.

        `load` warns once for each code but `REMARK` and each key, and lists all in
        `info["notices"]`, for `check`.
        """
        self.notices[code, episode, key] = message

    @classmethod
    @abc.abstractmethod
    def recognises(cls, probe: Probe) -> bool:
        """Judges by content, quickly, and without importing an extra."""

    @classmethod  # noqa: B027
    def look_for(cls, folder: Location) -> None:
        """Where folders cannot be listed: asks by name for the files that a listing would show."""

    @abc.abstractmethod
    def listing(self) -> Listing:
        """Lists the dataset. Called once, before the methods below."""

    @abc.abstractmethod
    def contents(self, entry: Entry, wants: Wants) -> Contents:
        """Describes one episode. With nothing wanted, it still gives the length and meta."""

    def expect(self, entries: Sequence[Entry], wants: Wants, limit: int | None) -> None:  # noqa: B027
        """Says what `contents` will be asked until `close`, for a reader that gains by working
        ahead. With a `limit`, the asking may end after so many of the entries.
        """

    def in_split(self, name: str, listed: Listing) -> Sequence[Entry]:
        """The entries that `split=name` chooses. Raises `SelectionError` if there is none such."""
        if name not in (names := listed.info.get("splits", ())):
            raise SelectionError(
                f"{self.path}: has no split {name!r}. Its splits are: {listing(names, 30)}. "
                "To make your own, use `episodes.split`."
            )
        return [entry for entry in listed.entries if name in entry.meta.get("splits", ())]

    def verify(self, entry: Entry, paths: Collection[str]) -> None:  # noqa: B027
        """Makes the slow pass, such as one for checksums, that an episode's chosen arrays need.

        It is called for the episodes of one `Entry.file` in order, and for several files at once.
        """

    def is_observed(self, path: str) -> bool:
        """Whether `align` keeps the array with the observations, rather than with the actions."""
        return root(path) == "obs" or root(path) in self.with_obs

    def find_tasks(self) -> Sequence[str]:
        """The tasks of all episodes, for formats whose listing does not tell them."""
        return ()

    def advice_without_obs(self) -> str | None:
        """How to add observations to a raw recording, for formats that have such a step."""
        return None

    def close(self) -> None:  # noqa: B027
        """Releases files, and keeps what is worth keeping. A later call opens them again."""
