"""What a format that can be written implements. `Writer` does the checks that all of them share."""

import abc
import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from jaxtraj._arrays.column import Column
from jaxtraj._base.errors import FormatError, JaxtrajError, listing
from jaxtraj._base.progress import Advance
from jaxtraj._base.threads import default_threads, for_each
from jaxtraj._formats.saved.manifest import Spec
from jaxtraj._formats.saved.metadata import to_json
from jaxtraj._io.locations import Location
from jaxtraj._io.new_files import another_writer, is_draft

BLOCK_BYTES = 32 << 20
_LEAST_THREAD_BYTES = 1 << 20


Layout = Mapping[str, Spec]
# As in `info["skipped"]`.
Skipped = Sequence[Mapping[str, Any]]


class Unstorable(JaxtrajError, TypeError):
    """Metadata that would not come back as it is."""


@dataclasses.dataclass(frozen=True)
class Rows:
    """One leaf of one episode, not read yet.

    Attributes:
        first: The column's row for the first step.
        count: T, or T + 1 if it `has_terminal`, as only a leaf under `obs` can.
        is_constant: Whether one row holds for every step, as for `goal_obs`.
        is_implied: Whether `load` can make it from the rest: a counter, or a view of `obs`.
        advance: Is told the bytes that `blocks` has handed over, for the progress bar.
        width: In a padded mixture, this episode's entry of `Leaf.widths`.
        repeats_last: Whether the terminal row only repeats the last, as its part has none.
    """

    column: Column
    first: int
    count: int
    has_terminal: bool = False
    is_constant: bool = False
    is_implied: bool = False
    advance: Advance = lambda amount: None
    width: int | None = None
    repeats_last: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.column.shape

    @property
    def dtype(self) -> np.dtype:
        return self.column.dtype

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype, self.has_terminal)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop`, C-contiguous and perhaps read-only."""
        if self.is_constant:
            return self.column.take(np.full(stop - start, self.first))
        view = self.column.view(self.first + start, self.first + stop)
        if view is not None:
            return np.ascontiguousarray(view)
        rows = np.arange(self.first + start, self.first + stop)
        out = np.empty((len(rows), *self.shape), self.dtype)
        # A column decodes one episode in one thread.
        threads = min(default_threads(), len(rows), out.nbytes // _LEAST_THREAD_BYTES)
        count = max(1, threads * self.column.is_large)
        parts = list(zip(np.array_split(rows, count), np.array_split(out, count)))
        for_each(lambda part: self.column.read(*part), parts)
        return out

    def blocks(self, stop: int | None = None) -> Iterator[np.ndarray]:
        """The first `stop` rows, or all, in pieces of bounded size."""
        stop = self.count if stop is None else stop
        # The rows' numbers and a text's characters take memory too.
        step = max(1, BLOCK_BYTES // max(256, self.column.row_bytes))
        for start in range(0, stop, step):
            yield self.read(start, min(start + step, stop))
            self.advance(min(step, stop - start) * self.column.row_bytes)


@dataclasses.dataclass(frozen=True)
class Episode:
    """An episode on its way out.

    Attributes:
        length: T, which is at least 1.
        meta: `success`, `task`, `seed` and `splits`, then anything else. It has no `id`, `file` or
            `length`, and no `name` if nobody gave one.
        leaves: By path, in the order of `Episodes.paths`.
        tasks: Each step at which the task changes, from 0, with the task from then on.
        goals: `goal_obs` by path, where it is not the last of the observations, as after `trim`.
            It is here whether or not it is among the leaves.
        unknown_goals: The paths of `goal_obs` that the leaves cannot tell.
    """

    length: int
    meta: Mapping[str, Any]
    leaves: Mapping[str, Rows]
    tasks: Sequence[tuple[int, str | None]]
    goals: Mapping[str, Rows] = dataclasses.field(default_factory=dict)
    unknown_goals: Sequence[str] = ()

    @property
    def is_padded(self) -> bool:
        return any(rows.width is not None for rows in self.leaves.values())

    @property
    def layout(self) -> Layout:
        return {path: rows.spec for path, rows in self.leaves.items()}


@dataclasses.dataclass(frozen=True)
class WriteOptions:
    """The user's arguments, checked, and what `save` knows of the whole dataset.

    Attributes:
        jpeg: A quality from 1 to 100.
        fps: The argument alone; the dataset's own is in `info`.
        tasks: `Episodes.tasks`, whose numbering is to be kept.
        episodes: How many are to come, if that is known.
    """

    jpeg: int | None = None
    fps: float | None = None
    append: bool = False
    info: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    tasks: Sequence[str] = ()
    episodes: int | None = None


class Target(abc.ABC):
    """A dataset of one format that is being written.

    The constructor refuses options that the format cannot honour, and writes nothing. The folder is
    there by the first `add`. It is empty, or with `append` one that `holds_dataset`. It may be
    renamed after `close`, so nothing in it may name it.

    Attributes:
        format: The name for `format=`.
        vital: The file or folder without which the dataset does not load.
        layout: What an episode must match. With `append`, the constructor sets it from the folder.
            Otherwise `Writer` does, once the first episode is stored.
    """

    format: ClassVar[str]
    vital: ClassVar[str]

    def __init__(self, folder: Location, options: WriteOptions) -> None:
        self.folder = folder
        self.options = options
        self.layout: Layout | None = None

    @classmethod
    @abc.abstractmethod
    def holds_dataset(cls, folder: Location) -> bool:
        """Whether this is a folder that jaxtraj wrote in this format."""

    @classmethod
    @abc.abstractmethod
    def foreign_files(cls, folder: Location) -> list[str]:
        """What else lies in a folder that `holds_dataset`. Anything here stops an overwrite."""

    def expect(self, episodes: Iterable[Episode]) -> None:  # noqa: B027
        """`save` shows all episodes first, so that a refusal need not wait for its episode."""

    def require_free(self) -> None:
        """For the first `add`, which may come long after the folder was found empty."""
        if is_taken(self.folder) and not (self.options.append and self.holds_dataset(self.folder)):
            raise another_writer(self.folder.path)

    def require_match(self, episode: Episode) -> None:
        require_same(episode.layout, self.layout)

    @abc.abstractmethod
    def add(self, episode: Episode) -> None:
        """Stores an episode that matches. If it raises, the dataset is as it was before."""

    @abc.abstractmethod
    def record_skipped(self, skipped: Skipped, saved: int) -> None:
        """For `save`, after the last `add`: what was left out as unreadable, and how many stay."""

    def close(self) -> None:  # noqa: B027
        """Called once. A `Writer` does so also after an `add` that failed, and with none."""


def is_taken(folder: Location) -> bool:
    folder = Location(folder.path)  # One that has seen a draft takes its going for an outage.
    if folder.is_folder():
        return not all(map(is_draft, folder.names()))
    return folder.exists() or folder.link_target() is not None


def as_json(name: str, values: Mapping[str, Any]) -> str:
    try:
        return json.dumps(to_json(values))
    except TypeError:
        for key, value in values.items():  # To name the one at fault.
            try:
                to_json(value)
            except TypeError as error:
                raise Unstorable(f"{name}[{key!r}]: {error}") from None
        raise


def require_same(found: Layout, expected: Layout | None) -> None:
    if expected is None:
        return
    odd = [path for path in {**expected, **found} if found.get(path) != expected.get(path)]
    if odd:
        here, there = (layout.get(odd[0], "no such key") for layout in (found, expected))
        others = f" These differ too: {listing(odd[1:])}." if odd[1:] else ""
        raise FormatError(
            f"this episode has {here}, but the others have {there}, so it was not added.{others} "
            "Give all episodes the same keys, shapes and dtypes.",
            key=odd[0],
        )
