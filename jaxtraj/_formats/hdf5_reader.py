"""What the formats that keep their episodes in an HDF5 file share."""

from collections.abc import Mapping
from typing import Any

from jaxtraj._base.errors import FormatError
from jaxtraj._base.paths import Wants, root
from jaxtraj._columns.stored import Arrays, StoredArray, Unreadable
from jaxtraj._containers.hdf5.quick_store import QuickHDF5Store
from jaxtraj._formats.reader import Reader, ReadOptions
from jaxtraj._io.locations import Location


class HDF5Reader(Reader):
    """A format that keeps its episodes in one HDF5 file."""

    def __init__(
        self, location: Location, options: ReadOptions, store: QuickHDF5Store | None = None
    ) -> None:
        super().__init__(location, options)
        self.info: dict[str, Any] = {}
        self.store = store or QuickHDF5Store(self.path)

    def close(self) -> None:
        self.store.close()

    def episode_arrays(
        self, group: str, renames: Mapping[str, str | None], wants: Wants
    ) -> tuple[int, Arrays]:
        """The episode's length and its wanted arrays, the actions among them in any case."""
        arrays = self.store.arrays(group, renames, lambda p: wants(p) or root(p) == "action")
        counted = [array for path, array in arrays.items() if root(path) == "action"]
        if not counted:
            everything = self.store.arrays(group, renames, lambda path: True)
            ranked = sorted(everything.items(), key=lambda item: self._rank(item[0]))
            counted = [array for _, array in ranked]
        for array in counted:
            if isinstance(array, StoredArray):
                return array.shape[0], arrays
        for array in counted:
            if isinstance(array, Unreadable):
                raise FormatError(f"its length is unknown, because of its actions: {array}")
        return 0, arrays

    def _rank(self, path: str) -> int:
        """Without actions, which arrays best tell the number of steps."""
        if root(path) in ("reward", "done", "terminated", "truncated", "success"):
            return 0
        return 1 if root(path) == "obs" else 2 if root(path) in self.opt_in else 3
