"""What a format that can be written implements. `Writer` does the checks that all of them share."""

import abc
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from jaxtraj._base.errors import FormatError, JaxtrajError, listing
from jaxtraj._base.loose_values import as_dict
from jaxtraj._episodes.agreement import NAMES
from jaxtraj._formats.saved.manifest import to_json
from jaxtraj._io.atomic import another_writer, is_temporary
from jaxtraj._io.locations import Location
from jaxtraj._write.episodes import EpisodeToWrite, Specs

# As in `info["skipped"]`.
Skipped = Sequence[Mapping[str, Any]]


class Unstorable(JaxtrajError, TypeError):
    """Metadata that would not come back as it is."""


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


class FormatWriter(abc.ABC):
    """A dataset of one format that a `Writer` adds to. For `save`, a format has a `SaveLayout`.

    The constructor refuses options that the format cannot honour, and writes nothing. The folder is
    there by the first `add`. It is empty, or with `append` one that `holds_dataset`.

    Attributes:
        format: The name for `format=`.
        vital: The file or folder without which the dataset does not load.
        specs: What an episode must match. With `append`, the constructor sets it from the folder.
            Otherwise `Writer` does, once the first episode is stored.
    """

    format: ClassVar[str]
    vital: ClassVar[str]

    def __init__(self, folder: Location, options: WriteOptions) -> None:
        self.folder = folder
        self.options = options
        self.specs: Specs | None = None

    @classmethod
    @abc.abstractmethod
    def holds_dataset(cls, folder: Location) -> bool:
        """Whether this is a folder that jaxtraj wrote in this format."""

    @classmethod
    @abc.abstractmethod
    def foreign_files(cls, folder: Location) -> list[str]:
        """What else lies in a folder that `holds_dataset`. Anything here stops an overwrite."""

    def require_free(self) -> None:
        """For the first `add`, which may come long after the folder was found empty."""
        if is_taken(self.folder) and not (self.options.append and self.holds_dataset(self.folder)):
            raise another_writer(self.folder.path)

    def require_same_names(self, stored: Any) -> None:
        """For appending: `stored` is the dataset's `info["names"]`."""
        given = self.options.info.get(NAMES, {}) if self.options.append else {}
        for path, names in given.items():
            if (own := as_dict(stored).get(path)) != names:
                raise ValueError(
                    f"{self.folder.path} has names={own} for {path!r}, which appending cannot "
                    f"change to {names}. Give the same, or choose another path."
                )

    def require_match(self, episode: EpisodeToWrite) -> None:
        require_same(episode.specs, self.specs)

    @abc.abstractmethod
    def add(self, episode: EpisodeToWrite) -> None:
        """Stores an episode that matches. If it raises, the dataset is as it was before."""

    def close(self) -> None:  # noqa: B027
        """Called once. A `Writer` does so also after an `add` that failed, and with none."""


def is_taken(folder: Location) -> bool:
    folder = Location(folder.path)  # One that has seen a stage takes its going for an outage.
    if folder.is_folder():
        return not all(map(is_temporary, folder.names()))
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


def require_same(found: Specs, expected: Specs | None) -> None:
    if expected is None:
        return
    odd = [path for path in {**expected, **found} if found.get(path) != expected.get(path)]
    if odd:
        here, there = (specs.get(odd[0], "no such key") for specs in (found, expected))
        others = f" These differ too: {listing(odd[1:])}." if odd[1:] else ""
        raise FormatError(
            f"this episode has {here}, but the others have {there}, so it was not added.{others} "
            "Give all episodes the same keys, shapes and dtypes.",
            key=odd[0],
        )
