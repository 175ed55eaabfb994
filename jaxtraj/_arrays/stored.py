"""Arrays as a format stores them: what a format hands over for each episode and key."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._base.memory import format_bytes
from jaxtraj._base.segments import equal_runs, starts_of
from jaxtraj._base.storable import Storable
from jaxtraj._io.files import File
from jaxtraj._io.held import Span

# An array may declare this much, or `MAX_EXPANSION` times the bytes that the file holds for it.
MAX_UNBACKED_BYTES = 256 << 20
MAX_EXPANSION = 20_000
# Limits on a tree of arrays, which links could make endless.
MAX_DEPTH = 32
MAX_NODES = 10_000

WorkLeft = Callable[[], None]


class Extents(NamedTuple):
    """Where rows lie in a file as plain bytes: runs that begin at `rows`, at `offsets`."""

    file: File
    rows: Sequence[int]
    offsets: Sequence[int]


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


class StoredArray(Storable):
    """One key's rows, of one episode or several. It holds no handle, and many threads read it.

    Attributes:
        shape: With the rows first.
        dtype: As stored, in either byte order. Text is `TEXT`, an object dtype of `str`.
        files: Every file that the values depend on. The disk cache is keyed by them.
    """

    __slots__ = ("dtype", "files", "shape")

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, files: tuple[File, ...]) -> None:
        self.shape = shape
        self.dtype = dtype
        self.files = files

    @abc.abstractmethod
    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Fills the C-contiguous `out` with `rows`, which rise strictly and are never empty.

        Bad data raises `FormatError` with the cause and remedy; the column adds the file,
        episode and key.
        """

    def read_to(self, rows: np.ndarray, out: np.ndarray, targets: list[int]) -> WorkLeft | None:
        """`read`, into `out[targets]`. It may just fetch, and return the work that is left."""
        first, count = targets[0], len(targets)
        if targets == list(range(first, first + count)):
            self.read(rows, out[first : first + count])
        else:  # One call all the same, since these rows may share a chunk or a key frame.
            out[targets] = self.take(rows)
        return None

    def extents(self) -> Extents | None:
        """Set where the rows need no decoding, so that batches are read straight from the file."""
        return None

    def checksum(self) -> Covered | None:
        """Set where damage shows only in a checksum of the whole, until that has passed."""
        return None

    def byte_spans(self, start: int, stop: int) -> Sequence[Span]:
        """What reading one episode's rows would read, for an array that can be fetched ahead."""
        return ()

    def prepare(self) -> None:
        """Does now, rather than in the first batches, any indexing that `read` would need."""

    def cuts(self, rows: int) -> Sequence[int]:
        """Rows, about `rows` apart and from 0, at which reading can begin at no extra cost."""
        return range(0, self.shape[0], rows)

    def resized(self, size: Any) -> "StoredArray | None":
        """The frames at a `Size`, from an array that must resize them itself as theirs differ."""
        return None

    def part(self, start: int, stop: int) -> "StoredArray":
        """Consecutive rows. For an array that episodes share, they are one episode's."""
        return self if stop - start == self.shape[0] else SlicedArray(self, start, stop)

    def take(self, rows: np.ndarray) -> np.ndarray:
        out = np.empty((len(rows), *self.shape[1:]), self.dtype)
        if len(out):
            self.read(rows, out)
        return out

    def load(self) -> np.ndarray:
        return self.take(np.arange(self.shape[0]))


# In the place of an array, the error to raise if it is chosen, so that the others still load.
Unreadable = FormatError | ImportError
Arrays = dict[str, StoredArray | Unreadable]


class WrappedArray(StoredArray):
    """Row n is made from row n of `inner`."""

    __slots__ = ("inner",)

    def __init__(self, inner: StoredArray, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.dtype, self.files, self.inner = shape, dtype, inner.files, inner

    def byte_spans(self, start: int, stop: int) -> Sequence[Span]:
        return self.inner.byte_spans(start, stop)

    def checksum(self) -> Covered | None:
        return self.inner.checksum()

    def prepare(self) -> None:
        self.inner.prepare()

    def cuts(self, rows: int) -> Sequence[int]:
        return self.inner.cuts(rows)


class LoadedArray(StoredArray):
    """Values that the format had to decode anyway, such as a small column of a table."""

    __slots__ = ("values",)

    def __init__(self, values: np.ndarray, files: tuple[File, ...]) -> None:
        super().__init__(values.shape, values.dtype, files)
        self.values = values

    def arguments(self) -> tuple[Any, ...]:
        return self.values, self.files

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        is_run = rows[-1] - rows[0] + 1 == len(rows)
        out[...] = self.values[rows[0] : rows[-1] + 1] if is_run else self.values[rows]


class SlicedArray(StoredArray):
    """Rows `start` to `stop` of another array."""

    __slots__ = ("_array", "_start")

    def __init__(self, array: StoredArray, start: int, stop: int) -> None:
        super().__init__((stop - start, *array.shape[1:]), array.dtype, array.files)
        self._array = array
        self._start = start

    def arguments(self) -> tuple[Any, ...]:
        return self._array, self._start, self._start + self.shape[0]

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self._array.read(rows + self._start, out)

    def read_to(self, rows: np.ndarray, out: np.ndarray, targets: list[int]) -> WorkLeft | None:
        return self._array.read_to(rows + self._start, out, targets)

    def byte_spans(self, start: int, stop: int) -> Sequence[Span]:
        return self._array.byte_spans(start + self._start, stop + self._start)

    def checksum(self) -> Covered | None:
        if (whole := self._array.checksum()) is None:
            return None
        return Covered(whole.checksum, whole.share * self.shape[0] / max(1, self._array.shape[0]))

    def prepare(self) -> None:
        self._array.prepare()

    def cuts(self, rows: int) -> Sequence[int]:
        shifted = (cut - self._start for cut in self._array.cuts(rows))
        return [0, *(cut for cut in shifted if 0 < cut < self.shape[0])]


class RepeatedRow(StoredArray):
    """The one row of another array, for every step. `load` keeps it once for each episode."""

    __slots__ = ("_row",)

    def __init__(self, row: StoredArray, count: int) -> None:
        super().__init__((count, *row.shape[1:]), row.dtype, row.files)
        self._row = row

    def arguments(self) -> tuple[Any, ...]:
        return self._row, self.shape[0]

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        out[...] = self._row.load()


def require_backing(nbytes: int, shape: tuple[int, ...], stored_bytes: int) -> None:
    """Refuses an array that declares far more than its file holds, before memory is spent on it."""
    if nbytes > MAX_EXPANSION * stored_bytes:
        raise FormatError(
            f"it declares shape {shape}, which is {format_bytes(nbytes)}, but the file holds only "
            f"{format_bytes(stored_bytes)} for it. It was never written, or the file is damaged. "
            "Leave it out with `exclude`, or record it again."
        )


class JoinedArray(StoredArray):
    """Arrays of one row shape and dtype end to end, usually one for each of several episodes."""

    __slots__ = ("_starts", "counts")

    def __init__(
        self, counts: np.ndarray, row: tuple[int, ...], dtype: np.dtype, files: tuple[File, ...]
    ) -> None:
        super().__init__((int(counts.sum()), *row), dtype, files)
        self.counts, self._starts = counts, starts_of(counts)

    @abc.abstractmethod
    def member(self, number: int) -> StoredArray: ...

    def part(self, start: int, stop: int) -> StoredArray:
        number = int(self._starts.searchsorted(start, side="right")) - 1
        first = int(self._starts[number])
        if stop - first > self.counts[number]:
            return super().part(start, stop)
        return self.member(number).part(start - first, stop - first)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        for number, begin, end in equal_runs(self._starts.searchsorted(rows, side="right") - 1):
            self.member(number).read(rows[begin:end] - self._starts[number], out[begin:end])

    def prepare(self) -> None:
        for number in range(len(self.counts)):
            self.member(number).prepare()


class ListedArrays(JoinedArray):
    """Those of a list."""

    __slots__ = ("_members",)

    def __init__(self, members: Sequence[StoredArray]) -> None:
        counts = np.array([member.shape[0] for member in members], np.int64)
        files = tuple({file: None for member in members for file in member.files})
        super().__init__(counts, members[0].shape[1:], members[0].dtype, files)
        self._members = members

    def arguments(self) -> tuple[Any, ...]:
        return (self._members,)

    def member(self, number: int) -> StoredArray:
        return self._members[number]
