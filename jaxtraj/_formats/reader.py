"""What a format implements. Selection, checks, alignment and caching are shared by all."""

import abc
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from jaxtraj._base.lazy import cached_property
from jaxtraj._columns.hdf5_file import damage_as_format_error, is_hdf5, open_hdf5
from jaxtraj._columns.stored import StoredArray

# Takes a path of the episode tree; true if it, or anything under it, may be needed.
Wants = Callable[[str], bool]


class Probe:
    """A file or folder that might be a dataset. What it looks up, it looks up once."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.is_folder = os.path.isdir(path)

    def has(self, *parts: str) -> bool:
        """Whether this is a folder with that file or folder in it."""
        return self.is_folder and os.path.exists(os.path.join(self.path, *parts))

    @cached_property
    def head(self) -> bytes:
        """The first bytes of a file."""
        if self.is_folder:
            return b""
        with open(self.path, "rb") as stream:
            return stream.read(1024)

    @cached_property
    def is_hdf5(self) -> bool:
        return not self.is_folder and is_hdf5(self.path)

    @cached_property
    def hdf5_names(self) -> frozenset[str]:
        """The names at the root of an HDF5 file; none for anything else."""
        if not self.is_hdf5:
            return frozenset()
        names: list[bytes] = []
        with damage_as_format_error(self.path), open_hdf5(self.path) as file:
            file.id.links.iterate(names.append)
        return frozenset(name.decode(errors="replace") for name in names)


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """What a reader may need of `load`'s arguments.

    Attributes:
        options: The user's `options`, already checked against `Reader.option_names`.
        cache: The requested mode, for a reader that keeps a slow scan in the disk cache.
        progress: For `progress_bar`.
    """

    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    cache: str = "auto"
    progress: bool | None = None


@dataclasses.dataclass
class Entry:
    """An episode as the dataset lists it.

    Attributes:
        name: Unique within the reader's dataset.
        file: The file or folder to name in `meta` and in messages.
        meta: `success`, `task`, `seed` and `splits` where known, then anything else.
        where: For the reader's own use.
    """

    name: str
    file: str
    meta: dict[str, Any] = dataclasses.field(default_factory=dict)
    where: Any = None


@dataclasses.dataclass(frozen=True)
class Unavailable:
    """Stands in for a leaf or branch that cannot be given, so that the others still load.

    Attributes:
        reason: The cause and remedy, in lower case, to follow the file, episode and key.
        optional: If so, it is left out with a warning unless `keys` names it exactly.
        error: What to raise instead of `FormatError`, such as `ImportError`.
    """

    reason: str
    optional: bool = False
    error: type[Exception] | None = None


@dataclasses.dataclass
class Contents:
    """An episode's arrays, described but not read.

    Attributes:
        length: T, the number of actions, or of rows where there are no actions.
        arrays: By their path in the episode tree, in stored order. Each has T rows, or T + 1
            under `Reader.terminal_roots`. Unwanted ones may be missing.
        meta: Replaces the entry's, where the arrays tell more than the listing did.
        step_tasks: The task at each of the T steps, if it changes within the episode.
        missing: The error's message, if the episode's data was not downloaded. The rest is then
            what the listing tells, so that `where` can pass the episode over.
    """

    length: int
    arrays: dict[str, StoredArray | Unavailable]
    meta: dict[str, Any] | None = None
    step_tasks: Sequence[str] | None = None
    missing: str | None = None


class Reader(abc.ABC):
    """One dataset, a file or a folder, of one format. Bad data raises `FormatError`.

    Attributes:
        format: The name for `format=` and `info["format"]`.
        opt_in: Top-level keys that load only when `keys` names them.
        terminal_roots: Top-level keys whose arrays may have T + 1 rows.
        with_obs: Other top-level keys that are recorded with the observation, for `align`.
        option_names: What `options` may hold.
        has_stray_arrays: Whether episodes may hold arrays of unknown names that are not per step.
        info: After `entries`: `env_id`, `fps` and `splits` where known, then anything else.
        tasks: After `entries`: texts that the dataset numbers itself, or that no episode
            begins with. They come first in `episodes.tasks`.
        stored_names: After `entries`: what the dataset calls a path, for messages.
    """

    format: ClassVar[str]
    opt_in: ClassVar[tuple[str, ...]] = ()
    terminal_roots: ClassVar[tuple[str, ...]] = ("obs",)
    with_obs: ClassVar[tuple[str, ...]] = ()
    option_names: ClassVar[tuple[str, ...]] = ()
    has_stray_arrays: ClassVar[bool] = False

    def __init__(self, path: str, options: ReadOptions) -> None:
        self.path = path
        self.options = options
        self.info: dict[str, Any] = {}
        self.tasks: Sequence[str] = ()
        self.stored_names: Mapping[str, str] = {}

    @classmethod
    @abc.abstractmethod
    def recognises(cls, probe: Probe) -> bool:
        """Judges by content, quickly, and without importing an extra."""

    @abc.abstractmethod
    def entries(self) -> list[Entry]:
        """Every episode, in natural order. Called once."""

    @abc.abstractmethod
    def contents(self, entry: Entry, wants: Wants) -> Contents:
        """Describes one episode. With nothing wanted, it still gives the length and meta."""

    def verify(self, entries: Sequence[Entry], find_all: bool) -> dict[int, str]:
        """Makes any slow pass that the chosen episodes need before their steps are read.

        Returns the messages of the bad ones by position; without `find_all`, one is enough.
        """
        return {}

    def find_tasks(self) -> None:  # noqa: B027
        """Sets `tasks` to those of all episodes, for formats whose listing does not tell them."""

    def check_split(self, name: str) -> None:  # noqa: B027
        """Warns or raises if the dataset's list for this split, one of its own, is faulty."""

    def advice_without_obs(self) -> str | None:
        """How to add observations to a raw recording, for formats that have such a step."""
        return None

    def close(self) -> None:  # noqa: B027
        """Releases files. A later call of `contents` opens them again."""
