"""ALOHA and ACT: one HDF5 file for each episode, with `action` and a group `observations`."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import Array, Unreadable
from jaxtraj._arrays.image_codec import decode_rgb_jpegs
from jaxtraj._arrays.images import EncodedFrames, SwappedChannels, as_byte_strings
from jaxtraj._base.errors import FormatError
from jaxtraj._base.paths import Wants, root, under
from jaxtraj._base.storable import storable
from jaxtraj._formats.hdf5_reader import HDF5Reader, as_leaves
from jaxtraj._formats.reader import Contents, Entry, Listing, Probe, ReadOptions, with_standard_keys
from jaxtraj._io.locations import Location

# It has a row for each camera, in an order that the file does not record. The recorders that write
# it give their frames to OpenCV's encoder as they come from the camera.
BYTE_COUNTS = "compress_len"
_RENAMES = {"observations": "obs", BYTE_COUNTS: None}


@storable("opencv_frames")
class OpenCVFrames(EncodedFrames):
    """The arrays that went into OpenCV's encoder, which takes their first channel for blue."""

    def decode_usual(self, files: Sequence[Any], frames: Sequence[np.ndarray]) -> int:
        return decode_rgb_jpegs(files, frames, "BGR")

    def decode_frame(self, data: Any, frame: np.ndarray) -> None:
        if not decode_rgb_jpegs([memoryview(data).cast("B")], [frame], "BGR"):
            EncodedFrames.decode_frame(self, data, frame)
            if frame.shape[2] >= 3:
                frame[..., :3] = frame[..., 2::-1].copy()


class AlohaReader(HDF5Reader):
    format = "aloha"
    option_names = ("bgr",)

    def __init__(self, location: Location, options: ReadOptions) -> None:
        super().__init__(location, options)
        self._swaps = options.options.get("bgr")
        self._is_from_opencv = False
        if not isinstance(self._swaps, bool | None):
            raise TypeError(f"The option 'bgr' must be True or False, not {self._swaps!r}.")

    @classmethod
    def recognises(cls, probe: Probe) -> bool:
        if "observations" not in probe.hdf5_names:
            return False
        group = probe.hdf5_group("observations")
        return group is not None and ("action" in probe.hdf5_names or "qpos" in group)

    def listing(self) -> Listing:
        meta = with_standard_keys(self.shared_attributes(""))
        if self._swaps is None:
            self._is_from_opencv = self._has_byte_counts()
        name = os.path.splitext(self.location.name)[0]
        return Listing([Entry(name, self.path, meta)], {"splits": []}, only_per_step=False)

    def contents(self, entry: Entry, wants: Wants) -> Contents:
        length, arrays = self.episode_arrays("", _RENAMES, wants)
        leaves = {}
        for path, array in arrays.items():
            if isinstance(array, Array) and root(path) == "obs":
                array = self._observation(path, array)
            if not path.endswith(f"/{BYTE_COUNTS}"):
                leaves[path] = array
        return Contents(length, as_leaves(leaves))

    def _has_byte_counts(self) -> bool:
        for group in ("", "observations", "observations/images"):
            with contextlib.suppress(FormatError):  # It matters only if that group is chosen.
                if BYTE_COUNTS in (self.store.names(group) or ()):
                    return True
        return False

    def _observation(self, path: str, array: Array) -> Array | Unreadable:
        is_camera = under(path, "obs/images")
        try:
            # Under `images`, a first row that is no image is damage, and not a row of numbers.
            if (strings := as_byte_strings(array)) and (is_camera or strings.begins_with_image()):
                kind = OpenCVFrames if self._is_from_opencv else EncodedFrames
                array, is_camera = kind.like_first(strings), True
        except (FormatError, ImportError) as error:
            return error
        has_colour = is_camera and len(array.shape) == 4 and array.shape[-1] == 3
        return SwappedChannels(array) if self._swaps and has_colour else array
