"""What opening a saved dataset needs of many episodes' files, in one file.

At a URL, each file that is opened costs requests. So `save` repeats the attributes and the small
datasets of all episodes in a few summaries, with where each large dataset begins in its file. The
episodes' files are whole without them.

A summary is an uncompressed `.npz`, with a checksum for each member:

    header    JSON: each dataset's name and whether it is text, the episodes' fields, and `texts`
    rows      int64[episodes, datasets]: how many rows the episode has, or -1 if it lacks it
    offsets   int64[episodes, datasets]: where those begin in its file, or -1 if they are here
    values_N  the rows of dataset N that are here, end to end; text as places in `texts`
"""

import io
import json
import math
import zipfile
from collections.abc import Mapping, Sequence
from typing import IO, Any, NamedTuple

import h5py
import numpy as np

from jaxtraj._arrays.array import LARGE_ROW_BYTES, TEXT, Arrays
from jaxtraj._arrays.chunked import PlainArray
from jaxtraj._arrays.dtypes import is_numeric
from jaxtraj._arrays.views import MemoryArray
from jaxtraj._base.errors import FormatError
from jaxtraj._formats.saved.manifest import MALFORMED
from jaxtraj._io.files import File

# Of one dataset of one episode. A longer one is worth a request of its own.
_MAX_REPEATED_BYTES = 8 << 20


class InFile(NamedTuple):
    """A contiguous dataset that is only in the episode's file."""

    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int


class Summarised(NamedTuple):
    """One episode's file.

    Attributes:
        size: Of the file. One of another size is not the file that this describes.
        version: What the bucket called that version of the file; `None` if it was saved to a disk.
        datasets: By their name in the file.
    """

    number: int
    size: int
    version: str | None
    attributes: dict[str, Any]
    datasets: Mapping[str, np.ndarray | InFile]

    def arrays(self, file: File) -> Arrays:
        """What `HDF5Store.arrays` would give for the episode's file, without reading it."""
        return {
            name: PlainArray(own.shape, own.dtype, (file,), own.offset)
            if isinstance(own, InFile)
            else MemoryArray(own, (file,))
            for name, own in self.datasets.items()
        }


def summarise(number: int, stream: IO[bytes]) -> Summarised:
    """Of an episode's file as `save` wrote it."""
    datasets: dict[str, np.ndarray | InFile] = {}

    def add(name: str, dataset: Any) -> None:
        if not isinstance(dataset, h5py.Dataset):
            return
        shape, dtype = dataset.shape, dataset.dtype
        is_jpeg = name.endswith("/jpeg") and "offsets" in dataset.parent
        is_large = len(shape) > 3 or math.prod(shape[1:]) * dtype.itemsize >= LARGE_ROW_BYTES
        if dtype == TEXT:
            datasets[name] = dataset.asstr()[...]
        elif dataset.size and (is_jpeg or is_large or dataset.nbytes > _MAX_REPEATED_BYTES):
            datasets[name] = InFile(shape, dtype, dataset.id.get_offset())
        else:
            datasets[name] = dataset[...]

    with h5py.File(stream, "r") as file:
        file.visititems(add)
        attributes = {k: v if isinstance(v, str) else int(v) for k, v in file.attrs.items()}
    return Summarised(number, stream.seek(0, io.SEEK_END), None, attributes, datasets)


def encode_summary(episodes: Sequence[Summarised]) -> bytes:
    examples = {name: own for episode in episodes for name, own in episode.datasets.items()}
    rows = np.full((len(episodes), len(examples)), -1, np.int64)
    offsets = rows.copy()
    members, texts = {}, {}  # type: ignore[var-annotated]
    for column, (name, example) in enumerate(examples.items()):
        here = [np.empty((0, *example.shape[1:]), example.dtype)]
        for row, own in enumerate(episode.datasets.get(name) for episode in episodes):
            if isinstance(own, InFile):
                rows[row, column], offsets[row, column] = own.shape[0], own.offset
            elif own is not None:
                rows[row, column] = len(own)
                here.append(own)
        values = np.concatenate(here)
        if values.dtype == TEXT:
            places = [texts.setdefault(text, len(texts)) for text in values.flat]
            values = np.array(places, np.int32).reshape(values.shape)
        members[f"values_{column}"] = values
    header = {
        "datasets": [[name, own.dtype == TEXT] for name, own in examples.items()],
        "episodes": [episode[:-1] for episode in episodes],
        "texts": list(texts),
    }
    members |= {"rows": rows, "offsets": offsets}
    members["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    np.savez(stream := io.BytesIO(), **members)
    return stream.getvalue()


def decode_summary(data: bytes | bytearray) -> list[Summarised]:
    with np.load(io.BytesIO(data), allow_pickle=False) as members:
        header = json.loads(members["header"].tobytes())
        episodes = [Summarised(*fields, {}) for fields in header["episodes"]]  # type: ignore[call-arg]
        rows, offsets, texts = members["rows"], members["offsets"], np.array(header["texts"], TEXT)
        for column, (name, is_text) in enumerate(header["datasets"]):
            values, start = members[f"values_{column}"], 0
            if not is_numeric(values.dtype):
                raise ValueError(f"{name} is of {values.dtype}")
            values = texts[values] if is_text else values
            places = zip(rows[:, column].tolist(), offsets[:, column].tolist())
            for episode, (count, offset) in zip(episodes, places, strict=True):
                datasets: Any = episode.datasets
                if offset >= 0:
                    datasets[name] = InFile((count, *values.shape[1:]), values.dtype, offset)
                elif count >= 0:
                    datasets[name] = values[start : start + count]
                    start += count
    return episodes


def read_summary(file: File) -> list[Summarised]:
    try:
        return decode_summary(file.read(0, file.size))
    except (*MALFORMED, zipfile.BadZipFile, EOFError) as error:
        raise FormatError(
            f"it is not the summary that was saved ({error!r}). Restore it, or remove it: the "
            "dataset then opens more slowly.",
            file=file.path,
        ) from error
