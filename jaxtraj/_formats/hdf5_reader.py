"""What the formats that keep their episodes in an HDF5 file share."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from jaxtraj._arrays.array import Array, Arrays
from jaxtraj._base.errors import FormatError, Unsupported, listing, warn
from jaxtraj._base.paths import Wants, natural_key, root
from jaxtraj._containers.hdf5.arrays import ByteRows
from jaxtraj._containers.hdf5.describe import NOT_NUMBERS
from jaxtraj._containers.hdf5.store import HDF5Store
from jaxtraj._episodes.corrections import correction
from jaxtraj._formats.reader import Entry, Reader, ReadOptions
from jaxtraj._io.locations import Location


class HDF5Reader(Reader):
    """A format that keeps its episodes in one HDF5 file: `file`, or else the dataset itself.

    Attributes:
        opt_in: For its `Listing`.
    """

    opt_in: tuple[str, ...] = ()

    def __init__(
        self, location: Location, options: ReadOptions, file: Location | None = None
    ) -> None:
        super().__init__(location, options)
        self.info: dict[str, Any] = {}
        self.store = HDF5Store(file or location)
        self._oddly_named: dict[str, Mapping[str, Any]] = {}

    def close(self) -> None:
        self.store.close()

    def shared_attributes(self, group: str, skip: Collection[str] = ()) -> dict[str, Any]:
        """For `listing`, whose errors have to name the file."""
        try:
            return self.store.attributes(group, skip)
        except FormatError as error:
            raise error.within(self.store.path) from error.__cause__

    def episode_names(self, group: str, prefix: str) -> list[str]:
        """In natural order: the members named like `prefix7`, and any other that holds actions."""
        names, pattern = self.store.names(group) or [], re.compile(f"{prefix}[0-9]+")
        episodes, left_out = [], []
        for name in names:
            if pattern.fullmatch(name):
                episodes.append(name)
            elif self._holds_actions(f"{group}/{name}", if_damaged=name.startswith(prefix)):
                episodes.append(name)
                self._oddly_named[name] = correction(
                    f"took groups that are not named like '{prefix}7' for episodes",
                    f'where=lambda meta: meta["name"].removeprefix("{prefix}").isdigit()',
                )
            elif name.startswith(prefix):
                left_out.append(name)
        if left_out:
            warn(f"{self.store.path}: left out {listing(left_out)}, with no actions.")
        return sorted(episodes, key=natural_key)

    def entry(self, name: str, meta: dict[str, Any], error: FormatError | None = None) -> Entry:
        """For one of `episode_names`."""
        correction = self._oddly_named.get(name)
        return Entry(name, self.store.path, meta, correction=correction, error=error)

    def episode_arrays(
        self, group: str, renames: Mapping[str, str | None], wants: Wants
    ) -> tuple[int, Arrays]:
        """The episode's length and its wanted arrays, the actions among them in any case.

        Some may be `ByteRows`. Decode those that are frames, and pass all through `as_leaves`.
        """
        arrays = self.store.arrays(group, renames, lambda p: wants(p) or root(p) == "action")
        if isinstance(action := arrays.get("action"), Array):
            return action.shape[0], arrays
        counted = [array for path, array in arrays.items() if root(path) == "action"]
        if all(isinstance(array, Unsupported) for array in counted):
            everything = self.store.arrays(group, renames, lambda path: True)
            ranked = sorted(everything.items(), key=lambda item: self._rank(item[0]))
            counted = [array for _, array in ranked]
        for array in counted:
            if isinstance(array, Array):
                return array.shape[0], arrays
        if counted:
            raise FormatError(f"its length is unknown, because of its actions: {counted[0]}")
        return 0, arrays

    def _holds_actions(self, group: str, if_damaged: bool) -> bool:
        try:
            members = self.store.names(group)
        except FormatError:
            return if_damaged
        if members is None:  # An array, or a link to nothing.
            return if_damaged and not self.store.is_dataset(group)
        return "actions" in members or "action" in members

    def _rank(self, path: str) -> int:
        """Without actions, which arrays best tell the number of steps."""
        if root(path) in ("reward", "done", "terminated", "truncated", "success"):
            return 0
        return 1 if root(path) == "obs" else 2 if root(path) in self.opt_in else 3


def as_leaves(arrays: Arrays) -> Arrays:
    """With `Unsupported` in the place of rows of bytes that the format has not decoded."""
    return {
        path: Unsupported(NOT_NUMBERS) if type(array) is ByteRows else array
        for path, array in arrays.items()
    }
