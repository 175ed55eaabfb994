"""Reading a batch of encoded frames by arithmetic, where each lies in a file as it is.

Asking each frame's episode for it takes a fifth of the time of a small JPEG. This is to encoded
frames what `Extents` are to plain rows.
"""

from collections.abc import Iterable

import numpy as np

from jaxtraj._arrays.encoded import EncodedFrames, StringPlaces
from jaxtraj._arrays.image_codec import decode_rgb_jpegs
from jaxtraj._arrays.stored import StoredArray
from jaxtraj._base.segments import equal_runs, starts_of
from jaxtraj._base.threads import for_each
from jaxtraj._io.files import File

_FRAMES_A_TASK = 8


class FrameTable:
    """Where each frame of a column lies, in four bytes a frame. Get one from `of`."""

    def __init__(self, frames: EncodedFrames, places: list[StringPlaces]) -> None:
        numbers: dict[File, int] = {}
        self._file_of = np.array([numbers.setdefault(own.file, len(numbers)) for own in places])
        self._files = list(numbers)
        self._offsets = np.array([own.offset for own in places], np.int64)
        self._edges = np.concatenate([own.edges for own in places])
        self._decode, self._unwrap = frames.decode, places[0].unwrap

    @classmethod
    def of(cls, arrays: Iterable[StoredArray], dtype: np.dtype) -> "FrameTable | None":
        """From each episode's array, if all are frames of one kind that know their places."""
        first, places = None, []
        for array in arrays:
            if not (isinstance(array, EncodedFrames) and len(array.inner.shape) == 1):
                return None
            first = first or array
            is_alike = (type(array), type(array.inner)) == (type(first), type(first.inner))
            if not (is_alike and array.dtype == dtype) or (own := array.inner.places()) is None:
                return None
            places.append(own)
        return None if first is None else cls(first, places)

    def read(
        self, episodes: np.ndarray, rows: np.ndarray, out: np.ndarray, targets: list[int]
    ) -> None:
        """Decodes the column's `rows`, which belong to `episodes`, into `out[targets]`."""
        at = rows + episodes  # Each episode has one edge more than it has rows.
        begins = self._edges[at].astype(np.int64)
        sizes = self._edges[at + 1] - begins
        starts, offsets = starts_of(sizes), (self._offsets[episodes] + begins).tolist()
        data = np.empty(sizes.sum(), np.uint8).data
        parts = list(map(data.__getitem__, map(slice, starts.tolist(), (starts + sizes).tolist())))

        def fetch(run: tuple[int, int, int]) -> None:
            number, begin, end = run
            self._files[number].read_ranges(parts[begin:end], offsets[begin:end])

        def decode(begin: int) -> None:
            stop = min(begin + _FRAMES_A_TASK, len(files))
            for left in range(
                begin + decode_rgb_jpegs(files[begin:stop], frames[begin:stop]), stop
            ):
                self._decode(files[left], frames[left])

        for_each(fetch, list(equal_runs(self._file_of[episodes])))
        # A codec pushes the interpreter out of the processor's caches, so its work comes first.
        files, frames = list(map(self._unwrap, parts)), list(map(out.__getitem__, targets))
        for_each(decode, range(0, len(files), _FRAMES_A_TASK))
