"""Writing an HDF5 file a block at a time. Datasets are contiguous, which is quickest to read."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import h5py
import numpy as np

from jaxtraj._arrays.column import TEXT
from jaxtraj._base.errors import FormatError
from jaxtraj._io.new_files import Draft


class HDF5Writer:
    def __init__(self, handle: h5py.File, draft: Draft) -> None:
        self._handle, self._draft = handle, draft

    def write(
        self, name: str, shape: tuple[int, ...], dtype: np.dtype, blocks: Iterable[np.ndarray]
    ) -> None:
        """A dataset, from blocks of rows that add up to `shape`."""
        stored = h5py.string_dtype() if dtype == TEXT else dtype
        dataset, start = self._handle.create_dataset(name, shape, stored), 0
        for block in blocks:
            if dtype == TEXT:
                _require_storable(block)
            if block.size:
                dataset[start : start + len(block)] = block
            self._draft.check()
            start += len(block)


@contextlib.contextmanager
def new_hdf5(draft: Draft, attributes: Mapping[str, int | str]) -> Iterator[HDF5Writer]:
    """The draft is a whole HDF5 file if the block ends well."""
    try:
        with h5py.File(draft, "w") as handle:
            handle.attrs.update(attributes)
            yield HDF5Writer(handle, draft)
    finally:
        draft.check()  # After a failed write, that is the cause of whatever else went wrong.


def _require_storable(texts: np.ndarray) -> None:
    for text in set(texts.flat):
        if "\0" in text or text.encode(errors="replace").decode() != text:
            raise FormatError(
                f"HDF5 cannot hold the text {text!r:.80}, which has a NUL or is not Unicode. "
                "Clean it, or leave the key out with `select`."
            )
