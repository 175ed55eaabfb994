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

import functools
import hashlib
import io
import json
import math
import re
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import deflate
import h5py
import numpy as np

from jaxtraj._arrays.array import LARGE_ROW_BYTES, TEXT, Arrays
from jaxtraj._arrays.chunked import PlainArray
from jaxtraj._arrays.dtypes import is_numeric
from jaxtraj._arrays.views import MemoryArray
from jaxtraj._base.errors import FormatError
from jaxtraj._formats.saved.manifest import MALFORMED
from jaxtraj._io.files import File, FileObject
from jaxtraj._io.remote.files import AHEAD_BYTES
from jaxtraj._io.remote.store import Stored

# Of one dataset of one episode. A longer one is worth a request of its own.
_MAX_REPEATED_BYTES = 8 << 20
_MD5_ETAG = re.compile(r'"[0-9a-f]{32}"')


class InFile(NamedTuple):
    """A contiguous dataset that is only in the episode's file."""

    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int


class Summarised(NamedTuple):
    """One episode's file.

    Attributes:
        size: Of the file. One of another size is not the file that this describes.
        known_as: Its `md5` and `sha256`, and the `version` of the bucket that it was saved to.
        datasets: By their name in the file.
    """

    number: int
    size: int
    known_as: dict[str, str]
    attributes: dict[str, Any]
    datasets: Mapping[str, np.ndarray | InFile]

    def describes(self, file: Stored) -> bool:
        """Only if the server's listing shows that nobody has edited the file."""
        if file.size != self.size or file.version == self.known_as.get("version"):
            return file.size == self.size
        kind, _, checksum = (file.checksum or "").partition(":")
        if not kind and _MD5_ETAG.fullmatch(file.version):
            kind, checksum = "md5", file.version.strip('"')
        return self.known_as.get(kind) == checksum

    def checksum(self) -> int:
        """Of all that it says of the file's content."""
        said: list[Any] = sorted(self.attributes.items())
        for name, own in sorted(self.datasets.items()):
            if isinstance(own, InFile):
                values: Any = own.offset
            else:
                values = own.tolist() if own.dtype == TEXT else deflate.crc32(own.tobytes())
            said += name, own.shape, own.dtype.str, values
        return deflate.crc32(ascii(said).encode())

    def arrays(self, file: File) -> Arrays:
        """What `HDF5Store.arrays` would give for the episode's file, without reading it."""
        return {
            name: PlainArray(own.shape, own.dtype, (file,), own.offset)
            if isinstance(own, InFile)
            else MemoryArray(own, (file,))
            for name, own in self.datasets.items()
        }


def checksums_of(stream: Any) -> dict[str, str]:
    """Those that buckets and the hub list."""
    checksums = {}
    for kind in ("md5", "sha256"):
        stream.seek(0)
        make: Any = functools.partial(hashlib.new, kind, usedforsecurity=False)
        checksums[kind] = hashlib.file_digest(stream, make).hexdigest()
    return checksums


def summarise(number: int, stream: Any) -> Summarised:
    """Of an episode's file as `save` wrote it."""
    datasets: dict[str, np.ndarray | InFile] = {}

    def add(name: str, dataset: Any) -> None:
        if not isinstance(dataset, h5py.Dataset):
            return
        shape, dtype, offset = dataset.shape, dataset.dtype, dataset.id.get_offset()
        if not shape or (dataset.size and offset is None):  # Its values may lie in any file.
            raise ValueError(f"{name} is not stored as one block of rows")
        is_jpeg = name.endswith("/jpeg") and "offsets" in dataset.parent
        is_large = len(shape) > 3 or math.prod(shape[1:]) * dtype.itemsize >= LARGE_ROW_BYTES
        if dtype == TEXT:
            datasets[name] = dataset.asstr()[...]
        elif dataset.size and (is_jpeg or is_large or dataset.nbytes > _MAX_REPEATED_BYTES):
            datasets[name] = InFile(shape, dtype, offset)
        else:
            datasets[name] = dataset[...]

    with h5py.File(stream, "r") as file:
        file.visititems(add)
        attributes = {k: v if isinstance(v, str) else int(v) for k, v in file.attrs.items()}
    return Summarised(number, stream.seek(0, io.SEEK_END), {}, attributes, datasets)


def encode_summary(episodes: Sequence[Summarised]) -> bytes:
    examples = {name: own for episode in episodes for name, own in episode.datasets.items()}
    rows = np.full((len(episodes), len(examples)), -1, np.int64)
    offsets = rows.copy()
    members: dict[str, Any] = {}
    texts: dict[str, int] = {}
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


class _Fetched:
    """The ranges of a file that have come. A read of any other fails, and is noted."""

    def __init__(self) -> None:
        self.pieces: list[tuple[int, bytearray]] = []
        self.wanted: tuple[int, int] | None = (0, 0)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        for start, data in self.pieces:
            if start <= offset <= start + len(data) - len(buffer):
                buffer[:] = memoryview(data)[offset - start :][: len(buffer)]
                return
        if buffer:
            self.wanted = self.wanted or (offset, len(buffer))
            raise LookupError


def summary_of(number: int, file: File) -> Summarised:
    """For an episode that no summary describes. It takes some requests.

    They are made between tries. h5py holds a lock while it reads, and the client's thread would
    wait for that one as soon as it collected any object of h5py's.
    """
    fetched: Any = _Fetched()
    while True:
        (start, count), fetched.wanted = fetched.wanted, None
        count = min(max(count, AHEAD_BYTES), file.size - start)
        fetched.pieces.append((start, file.read(start, count)))
        try:
            summary = summarise(number, FileObject(fetched, file.size))
            if fetched.wanted is None:
                return summary
        except (*MALFORMED, LookupError, OSError, RuntimeError) as error:
            if fetched.wanted is None:
                raise FormatError(
                    f"it is not as it was saved ({error}). Restore it, or load without stream=True."
                ) from error


def read_summary(file: File) -> list[Summarised]:
    data = file.read(0, file.size)
    try:
        return decode_summary(data)
    except (*MALFORMED, zipfile.BadZipFile, EOFError, OSError, RuntimeError) as error:
        raise FormatError(
            f"it is not the summary that was saved ({error!r}). Restore it, or remove it: the "
            "dataset then opens more slowly.",
            file=file.path,
        ) from error
