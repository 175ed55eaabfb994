"""ALOHA and ACT: one HDF5 file for each episode, with `action` and a group `observations`."""

import os

import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._base.loose_values import as_bool, as_int
from jaxtraj._base.paths import root, under
from jaxtraj._columns.encoded_rows import (
    ByteRows,
    EncodedRows,
    SwappedChannels,
    begins_with_image,
    describe_with_bytes,
    may_be_encoded,
)
from jaxtraj._columns.hdf5_file import damage_as_format_error, open_hdf5
from jaxtraj._columns.stored import StoredArray
from jaxtraj._formats.hdf5_quick_store import QuickHDF5Store
from jaxtraj._formats.hdf5_reader import HDF5Reader
from jaxtraj._formats.reader import Contents, Entry, Probe, ReadOptions, Unavailable, Wants

# `compress_len` has a row for each camera, in an order that the file does not record.
_RENAMES = {"observations": "obs", "compress_len": None}


class AlohaReader(HDF5Reader):
    format = "aloha"
    option_names = ("bgr",)
    has_stray_arrays = True

    def __init__(self, path: str, options: ReadOptions) -> None:
        super().__init__(path, options, QuickHDF5Store(path, describe_with_bytes))
        self._swaps = options.options.get("bgr", False)
        if not isinstance(self._swaps, bool | np.bool_):
            raise TypeError(f"The option 'bgr' must be True or False, not {self._swaps!r}.")

    @classmethod
    def recognises(cls, probe: Probe) -> bool:
        if "observations" not in probe.hdf5_names:
            return False
        with damage_as_format_error(probe.path), open_hdf5(probe.path) as file:
            group = file.get("observations")
            return hasattr(group, "keys") and ("action" in probe.hdf5_names or "qpos" in group)

    def entries(self) -> list[Entry]:
        with damage_as_format_error(self.path):
            stored = self.store.attributes("")
        self.info = {"splits": []}
        task = stored.get("task")
        known = {
            "success": as_bool(stored.get("success")),
            "task": task if isinstance(task, str) else None,
            "seed": as_int(stored.get("seed")),
            "splits": (),
        }
        name = os.path.splitext(os.path.basename(self.path))[0]
        return [Entry(name, self.path, stored | known)]

    def contents(self, entry: Entry, wants: Wants) -> Contents:
        with self.about(entry):
            length, arrays = self.episode_arrays("", _RENAMES, wants)
        leaves = {}
        for path, array in arrays.items():
            if isinstance(array, StoredArray) and root(path) == "obs":
                array = self._observation(path, array)
            if not (isinstance(array, ByteRows) or path.endswith("/compress_len")):
                leaves[path] = array
        return Contents(length, leaves)

    def _observation(self, path: str, array: StoredArray) -> StoredArray | Unavailable:
        is_camera = under(path, "obs/images")
        try:
            # Under `images`, a first row that is no image is damage, and not a row of numbers.
            if may_be_encoded(array) and (is_camera or begins_with_image(array)):
                array, is_camera = EncodedRows.like_first(array), True
        except FormatError as error:
            return Unavailable(str(error))
        except ImportError as error:
            return Unavailable(str(error), error=ImportError)
        has_colour = is_camera and len(array.shape) == 4 and array.shape[-1] == 3
        return SwappedChannels(array) if self._swaps and has_colour else array
