"""`Array`, the one type for rows of data wherever they lie, and how it describes its chunks.

A reader gives an array for each key of an episode. `load` lays those end to end, and each leaf of
an `Episodes` is one array, its column. A batch is one `read` of each column.

- `views.py` has the arrays that need no file: in memory, joined, and mapped.
- `chunked.py` has those that lie in files, and `gather`, which reads them.
- `streamed.py` has the array that spans a dataset's episodes.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from jaxtraj._arrays.chunk_cache import NO_CACHE, ChunkCache
from jaxtraj._base.errors import FormatError
from jaxtraj._base.segments import Ranges
from jaxtraj._base.storable import NAMES, arguments, storable
from jaxtraj._io.files import File

LARGE_ROW_BYTES = 4096
TEXT = np.dtype(object)

# Whole numbers: a range where they are evenly spaced, which takes no memory and no arithmetic.
Numbers = range | np.ndarray
# An array without `inputs`, some of its rows, and a tag for each.
StoredRows = tuple["Array", np.ndarray, np.ndarray]


class Array(abc.ABC):
    """Rows of one shape and dtype.

    An array never changes, and holds no open file. So any number of threads may read it at once,
    and it survives a fork and a pickle. Only `read` has to be written; the other methods say what
    more an array can do, and by default go to its `inputs`.

    Attributes:
        shape: With the rows first.
        dtype: Text is `TEXT`, an object dtype of `str`. A reader's array may have either byte
            order.
        files: Of a reader's array, every file that its values depend on. The disk cache is keyed
            by them.
    """

    __slots__ = ("dtype", "files", "shape")

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype, files: tuple[File, ...] = ()
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.files = files

    @abc.abstractmethod
    def read(
        self,
        rows: np.ndarray,
        out: np.ndarray,
        targets: np.ndarray | None = None,
        cache: ChunkCache = NO_CACHE,
    ) -> None:
        """Copies rows into `out`.

        Args:
            rows: Valid row numbers, in any order, with repeats.
            out: C-contiguous, of this array's row shape and dtype.
            targets: If given, they rise, and `rows[i]` goes to `out[targets[i]]`. The rest of
                `out` is left alone, so several arrays can fill one batch with no further copy.
            cache: Bytes that were fetched ahead. An array passes it on to its inputs.

        Raises:
            FormatError: For bad data, with the cause and the remedy. A reader's array need not
                name the file, episode and key, which are added above it.
        """

    def take(self, rows: np.ndarray, cache: ChunkCache = NO_CACHE) -> np.ndarray:
        """`read`, into a new array."""
        out = np.empty((len(rows), *self.shape[1:]), self.dtype)
        self.read(rows, out, None, cache)
        return out

    def load(self) -> np.ndarray:
        """All rows."""
        return self.take(np.arange(self.shape[0]))

    # Its size.

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape[1:]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_large(self) -> bool:
        """Whether a row is large enough to be worth a read, and a thread, of its own."""
        return self.row_bytes >= LARGE_ROW_BYTES and self.dtype != TEXT

    # What it is made from.

    @property
    def inputs(self) -> Sequence["Array"]:
        """The arrays that this one's rows are made from."""
        return ()

    def stored_rows(self, rows: np.ndarray, tags: np.ndarray) -> Iterator[StoredRows]:
        """What reading a column's `rows` reads. Each stored row gets the tag of its reader."""
        yield self, rows, tags

    @property
    def is_streamed(self) -> bool:
        """Whether reading a column goes to the dataset's files."""
        return any(array.is_streamed for array in self.inputs)

    @property
    def is_in_memory(self) -> bool:
        """Whether a read needs nothing but RAM."""
        return bool(self.inputs) and all(array.is_in_memory for array in self.inputs)

    @property
    def runs_user_code(self) -> bool:
        """If so, it must be asked only for rows that an episode has."""
        return any(array.runs_user_code for array in self.inputs)

    @property
    def is_low_dim(self) -> bool:
        """Whether its rows are small, and neither frames nor made from any."""
        is_small = self.dtype == TEXT or (not self.is_large and len(self.row_shape) < 3)
        return is_small and all(array.is_low_dim for array in self.inputs)

    # Some of its rows, without reading them.

    def view(self, start: int, stop: int) -> np.ndarray | None:
        """A read-only view of consecutive rows, where there is one to be had."""
        return None

    def mapped_view(self, start: int, stop: int) -> np.ndarray | None:
        """`view`, or else one of a file, which is not guarded against a change to that file."""
        return self.view(start, stop)

    def part(self, start: int, stop: int) -> "Array":
        """Consecutive rows. For an array that episodes share, they are one episode's."""
        return self if stop - start == self.shape[0] else IndexedArray(self, range(start, stop))

    def narrowed(self, needed: Ranges) -> tuple["Array", Ranges]:
        """An array of these rows and as few others as is practical, and which rows it has."""
        return self, Ranges.whole(self.rows)

    # How it is stored.

    def chunks(self, rows: Numbers, cache: ChunkCache | None = None) -> "Chunks":
        """The chunks that hold `rows`, which rise strictly and are never empty.

        With a cache, the rows are about to be read, and the array may read an index through it.
        Without one, the caller is only planning where to cut the array and what to fetch ahead.
        An array that would have to read much for an exact answer then gives an opaque one.
        """
        return OPAQUE

    @property
    def knows_chunks(self) -> bool:
        """Whether its chunks are quick to find, and lie in one file if they are rowwise.

        If they are plain or rowwise, one table then serves all episodes, and one `decode` all
        arrays of a class and shape. A batch is found by arithmetic alone.
        """
        return False

    @property
    def assigns_rows(self) -> bool:
        """Whether all that its `decode` does with `out`, now or later, is `out[n] = row`."""
        return False

    def stored_form(self, rows: range) -> "StoredForm":
        """What decides the values of these rows, so that the disk cache can know them again.

        By default that is all of `files`. An array that tells its own bytes from the rest is still
        known after its file has grown.
        """
        return StoredForm((self.shape, rows), [(file, 0, file.size) for file in self.files])

    def prepare(self) -> None:
        """Does now, rather than in the first batches, any indexing that `read` would need."""
        for array in self.inputs:
            array.prepare()

    def checksum(self) -> "Covered | None":
        """Set where damage shows only in a checksum of the whole, until that has passed."""
        inputs = self.inputs
        return inputs[0].checksum() if len(inputs) == 1 else None

    def resized(self, size: Any) -> "Array | None":
        """The frames at a `Size`, from an array that must resize them itself as theirs differ."""
        return None

    def __deepcopy__(self, memo: Any) -> "Array":
        return self


# In the place of a reader's array, the error to raise if it is chosen, so that the others load.
Unreadable = FormatError | ImportError
Arrays = dict[str, Array | Unreadable]


@dataclasses.dataclass(slots=True)
class Chunk:
    """One chunk, fetched and about to be decoded.

    Attributes:
        first_row: As `Chunks` gave it.
        rows: The rows that are wanted of it, rising. They are any of those that `chunks` was
            asked for, and a decoder must not take them for those of one batch.
        data: The bytes of each of its ranges.
        offsets: Where each of those begins in its file.
        cache: For a decoder that finds it needs further bytes.
        put_off: Set where the rows are not needed before the other chunks of a task have been
            handed over. Whoever looks at the rows that `decode` gives makes a chunk without it.
    """

    first_row: int
    rows: Sequence[int]
    data: Sequence[memoryview]
    offsets: Sequence[int]
    cache: ChunkCache
    put_off: dict[Callable[[list[Any]], None], list[Any]] | None = dataclasses.field(
        default=None, kw_only=True
    )

    def decode_together(self, decode: Callable[[list[Any]], None], job: Any) -> None:
        """Has `decode` called with a list of this job and, if it can wait, other chunks' jobs."""
        if self.put_off is None:
            decode([job])
        else:
            self.put_off.setdefault(decode, []).append(job)

    def count_decoded(self, rows: int, array: Array) -> None:
        """For a decoder that had to decode so many for the wanted ones, which its column counts."""
        if array.is_large:
            self.cache.timings.add("rows_decoded", rows - len(self.rows))


# Fills a C-contiguous array with the wanted rows of a chunk, or raises `FormatError`.
Decode = Callable[[Chunk, np.ndarray], None]
ChunkKind = Literal["plain", "encoded", "rowwise", "opaque"]


class Chunks(NamedTuple):
    """Where some of an array's rows lie.

    A chunk is the least that can be decoded on its own: an image file, a compressed block, or a
    group of pictures. There are four kinds.

    - `"plain"` chunks are rows end to end, which are read straight into the batch.
    - `"encoded"` ones are fetched whole, and handed to `decode`.
    - `"rowwise"` ones are encoded, and a row each. `decode` may be handed several as one chunk.
      Its `out` may then be a list of the rows' places in the batch, unless a row is a scalar.
    - `"opaque"` ones are read by the array itself. It may still say where they begin, and which
      bytes it will want.

    Attributes:
        first_rows: Where each chunk begins, rising. An encoded one may give any row up to the
            first that was asked of it. An opaque array gives none if a read can begin anywhere.
        files, offsets, sizes: Their byte ranges, in order. A plain chunk has one, and no size.
            Encoded chunks all have as many, such as the tiles of a frame; one may be empty.
        check: For a single range that has a checksum; see `ByteRange`.
    """

    kind: ChunkKind
    first_rows: Sequence[int] = ()
    files: Sequence[File] = ()
    offsets: Sequence[int] = ()
    sizes: Sequence[int] = ()
    decode: Decode | None = None
    check: Callable[[memoryview], FormatError | None] | None = None


OPAQUE = Chunks("opaque")


class StoredForm(NamedTuple):
    """Rows of one key of one episode are the same if these settings and bytes are.

    Attributes:
        settings: Plain data.
        spans: The file, start and stop of the bytes. With none, nothing is known.
    """

    settings: Any
    spans: list[tuple[File, int, int]]

    def through(self, wrapper: Array) -> "StoredForm":
        """Of a `storable` array that makes each of its rows from one of these."""
        own = [value for value in arguments(wrapper) if not isinstance(value, Array | File)]
        return self._replace(settings=(NAMES[type(wrapper)], own, self.settings))


class Checksum(Protocol):
    """One checksum over all the bytes of an array, which a read of some rows cannot compare."""

    @property
    def size(self) -> int:
        """How many bytes it covers."""

    def verify(self, values: np.ndarray | None = None) -> None:
        """Raises `FormatError` if they differ. It reads them once, unless `values` are they."""


class Covered(NamedTuple):
    """An array's rows are this `share` of what the `checksum` covers."""

    checksum: Checksum
    share: float


@storable("indexed")
class IndexedArray(Array):
    """Chosen rows of another array, without a copy. A range must have a step of 1."""

    array: Array
    index: Numbers

    def __post_init__(self) -> None:
        array = self.array
        Array.__init__(self, (len(self.index), *array.shape[1:]), array.dtype, array.files)

    @property
    def inputs(self) -> Sequence[Array]:
        return [self.array]

    def stored_rows(self, rows: np.ndarray, tags: np.ndarray) -> Iterator[StoredRows]:
        return self.array.stored_rows(self._original(rows), tags)

    def read(
        self,
        rows: np.ndarray,
        out: np.ndarray,
        targets: np.ndarray | None = None,
        cache: ChunkCache = NO_CACHE,
    ) -> None:
        self.array.read(self._original(rows), out, targets, cache)

    def narrowed(self, needed: Ranges) -> tuple[Array, Ranges]:
        index = self._original(needed.original(np.arange(needed.rows)))
        array, kept = self.array.narrowed(Ranges.covering(index, index + 1))
        return IndexedArray(array, kept.packed(index)), needed

    def chunks(self, rows: Numbers, cache: ChunkCache | None = None) -> Chunks:
        if not isinstance(self.index, range):
            return OPAQUE
        start = self.index.start
        kind, first_rows, files, offsets, sizes, decode, check = self.array.chunks(
            shifted(rows, start), cache
        )

        def decode_shifted(chunk: Chunk, out: np.ndarray) -> None:
            assert decode is not None
            chunk.first_row += start
            chunk.rows = listed(shifted(chunk.rows, start))
            decode(chunk, out)

        first_rows = [row - start for row in first_rows]
        return Chunks(kind, first_rows, files, offsets, sizes, decode and decode_shifted, check)

    def stored_form(self, rows: range) -> StoredForm:
        if not isinstance(self.index, range):
            return Array.stored_form(self, rows)
        return self.array.stored_form(self.index[rows.start : rows.stop])

    def checksum(self) -> Covered | None:
        whole = self.array.checksum()
        if whole is None or not isinstance(self.index, range):
            return None
        return Covered(whole.checksum, whole.share * self.rows / max(1, self.array.rows))

    def _original(self, rows: np.ndarray) -> np.ndarray:
        return rows + self.index.start if isinstance(self.index, range) else self.index[rows]


def blank(dtype: np.dtype) -> str | int:
    """What stands where there is no data."""
    return "" if dtype == TEXT else 0


def full_width(shape: tuple[int, ...]) -> int:
    """How many things in a row can be padding: each dimension of a vector, or else the whole."""
    return shape[0] if len(shape) == 1 else 1


def as_array(numbers: Numbers | Sequence[int]) -> np.ndarray:
    if isinstance(numbers, range):
        return np.arange(numbers.start, numbers.stop, numbers.step)
    return np.asarray(numbers)


def listed(numbers: Numbers) -> Sequence[int]:
    """As Python's own integers, which are quicker than NumPy's one at a time."""
    return numbers if isinstance(numbers, range) else numbers.tolist()


def shifted(numbers: Numbers | Sequence[int], by: int) -> Numbers:
    if isinstance(numbers, range):
        return range(numbers.start + by, numbers.stop + by)
    return np.add(numbers, by)
