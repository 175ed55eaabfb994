"""Diffusion Policy and UMI: zarr arrays under `data`, cut into episodes by `meta/episode_ends`."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError, listing, warn
from jaxtraj._base.loose_values import as_bool, as_dict, as_int
from jaxtraj._base.paths import Wants, natural_key, root
from jaxtraj._columns.stored import (
    MAX_DEPTH,
    MAX_NODES,
    MAX_UNBACKED_BYTES,
    Arrays,
    Unreadable,
    require_backing,
)
from jaxtraj._containers.zarr.arrays import Slab, ZarrRows, chunk_corners
from jaxtraj._containers.zarr.codecs import ChunkCodec
from jaxtraj._containers.zarr.store import FolderStore, Piece, ZipStore
from jaxtraj._formats.reader import Contents, Entry, Listing, Probe, Reader, ReadOptions
from jaxtraj._io.files import File
from jaxtraj._io.locations import Location
from jaxtraj._io.metadata import MAX_METADATA_BYTES, parse_json, wrong_content

_ENDS = "meta/episode_ends"
_MAX_EPISODES = 1_000_000
# For one episode and key. Each costs a look-up, whether or not it exists.
_MAX_CHUNKS = 1_000_000
# Chunk files this small, and the first of an array, are checked for accidents when listed.
_MAX_POINTER_BYTES = 200
# How many chunks from a missing one to look for one that is there.
_MAX_DISTANCE = 1000


class ReplayBufferReader(Reader):
    format = "zarr"
    terminal_roots = ()
    option_names = ("fill_missing",)

    def __init__(self, location: Location, options: ReadOptions) -> None:
        super().__init__(location, options)
        self._may_fill = options.options.get("fill_missing", False)
        if not isinstance(self._may_fill, bool | np.bool_):
            raise TypeError(
                f"The option 'fill_missing' must be True or False, not {self._may_fill!r}."
            )
        self._store = FolderStore(self.path) if location.is_folder() else _open_zip(self.path)
        self._arrays: dict[str, _Array | Unreadable] = {}
        self._ends_files: tuple[File, ...] = ()

    @classmethod
    def recognises(cls, probe: Probe) -> bool:
        if probe.is_folder:
            is_group = probe.has("data/.zgroup") or probe.has("data/zarr.json")
            return is_group or (probe.location / _ENDS).is_folder()
        if not probe.head.startswith(b"PK\x03\x04"):
            return False
        if probe.path.lower().endswith(".zarr.zip"):
            return True
        # Not one that wraps a folder: such a download often lies beside its unpacked copy.
        try:
            return "episode_ends" in ZipStore(probe.path).folders("meta")
        except FormatError:
            return probe.head[30:].startswith((b".zgroup", b"zarr.json"))

    def listing(self) -> Listing:
        ends = self._read_ends()
        for name, array in self._walk("data", [MAX_NODES]):
            path = name.removeprefix("data/")
            self._arrays[path if root(path) in ("action", "reward") else f"obs/{path}"] = array
        if ends and not self._arrays:
            raise FormatError("it has no array under `data`. Download it again.", file=self.path)
        self._check_rows(ends[-1] if ends else 0)
        columns = self._episode_columns(len(ends))
        entries = [
            Entry(f"episode_{number}", self.path, _meta(columns, number), where=span)
            for number, span in enumerate(zip([0, *ends], ends))
        ]
        return Listing(entries, self._attributes() | {"splits": []})

    def contents(self, entry: Entry, wants: Wants) -> Contents:
        start, stop = entry.where
        arrays: Arrays = {}
        for path, array in self._arrays.items():
            if isinstance(array, Unreadable):
                arrays[path] = array
            elif wants(path):
                try:
                    arrays[path] = array.rows(start, stop, self._ends_files)
                except FormatError as error:
                    arrays[path] = error
        return Contents(stop - start, arrays)

    def _read_ends(self) -> list[int]:
        try:
            if (array := self._array(_ENDS)) is None:
                raise FormatError(
                    "it is missing. A replay buffer marks its episodes with it; download the "
                    "dataset again, or pass other zarr data to `jaxtraj.from_steps`."
                )
            shape, dtype = array.codec.shape, array.codec.dtype
            if len(shape) != 1 or dtype.kind not in "iu" or shape[0] > _MAX_EPISODES:
                raise FormatError(
                    f"expected one integer for each of at most {_MAX_EPISODES:,} episodes, found "
                    f"{dtype} of shape {shape}. Write it again."
                )
            stored = array.rows(0, shape[0])
            ends, self._ends_files = stored.load().tolist(), stored.files
            for number, (start, stop) in enumerate(zip([0, *ends], ends)):
                if stop < start:
                    raise FormatError(
                        f"episode {number} would end at row {stop}, before its start at {start}. "
                        "It should hold the running total of the lengths; write it again."
                    )
        except FormatError as error:
            raise FormatError(str(error), file=self.path, key=_ENDS) from error
        return ends

    def _check_rows(self, total: int) -> None:
        counts = {p: a.codec.shape[0] for p, a in self._arrays.items() if isinstance(a, _Array)}
        if len(set(counts.values())) > 1:
            for path, count in counts.items():
                if count != total:
                    self._arrays[path] = FormatError(
                        f"it has {count} rows, but `{_ENDS}` ends at {total}. Its recorder may "
                        "have been killed. Leave the key out with `exclude`, or resize the array."
                    )
        elif total and (count := max(counts.values(), default=0)) > total:
            warn(
                f"{self.path}: the arrays have {count} rows, but `{_ENDS}` ends at {total}. The "
                "rest is taken for an unfinished episode, and left out."
            )

    def _walk(self, group: str, nodes_left: list[int]) -> Iterator[tuple[str, Any]]:
        """The arrays with rows under a group, and the folders that should be arrays."""
        for member in sorted(self._store.folders(group), key=natural_key):
            if member.startswith((".", "__MACOSX")):
                continue
            name = f"{group}/{member}"
            nodes_left[0] -= 1
            if nodes_left[0] < 0 or name.count("/") > MAX_DEPTH:
                raise FormatError(
                    f"it nests over {MAX_DEPTH} levels deep or holds over "
                    f"{MAX_NODES} arrays, so its links probably form a cycle. Remove that link.",
                    file=self.path,
                )
            try:
                array = self._array(name)
            except FormatError as error:
                yield name, error
            except ImportError as error:
                yield name, error
            else:
                if array is None and any(self._has(name, n) for n in (".zgroup", "zarr.json")):
                    yield from self._walk(name, nodes_left)
                elif array is None:
                    yield name, FormatError(_LACKS_METADATA)
                elif array.codec.shape:
                    yield name, array

    def _has(self, group: str, name: str) -> bool:
        return self._store.get(f"{group}/{name}") is not None

    def _array(self, name: str) -> "_Array | None":
        header = self._store.get(f"{name}/.zarray") or self._store.get(f"{name}/zarr.json")
        if header is None:
            if name == _ENDS and "episode_ends" in self._store.folders("meta"):
                raise FormatError(_LACKS_METADATA)
            return None
        if (metadata := _json(header)).get("node_type") == "group":
            return None
        return _Array(self._store, name, header, ChunkCodec(metadata), self._may_fill)

    def _attributes(self) -> dict[str, Any]:
        with contextlib.suppress(FormatError):  # No value depends on them.
            if piece := self._store.get(".zattrs"):
                return _json(piece)
            if piece := self._store.get("zarr.json"):
                return as_dict(_json(piece).get("attributes"))
        return {}

    def _episode_columns(self, count: int) -> dict[str, list[Any]]:
        """The other arrays of `meta` that have one value for each episode."""
        columns, unreadable = {}, []
        for name, array in self._walk("meta", [MAX_NODES]):
            if name != _ENDS and isinstance(array, _Array) and array.codec.shape == (count,):
                try:
                    columns[name.removeprefix("meta/")] = array.rows(0, count).load().tolist()
                except FormatError as error:
                    unreadable.append(f"{name}: {error}")
        if unreadable:
            warn(f"{self.path}: left out of each episode's meta: {listing(unreadable)}")
        return columns


_LACKS_METADATA = (
    "its folder has no `.zarray` file. Names that begin with a dot are easily lost in a copy or "
    "an upload; copy or download the dataset again."
)


class _Array:
    """A whole array, whose chunks are looked up as episodes need them."""

    def __init__(
        self,
        store: FolderStore | ZipStore,
        name: str,
        header: Piece,
        codec: ChunkCodec,
        may_fill: bool,
    ) -> None:
        self._store, self._name, self._header, self.codec = store, name, header, codec
        self._may_fill = may_fill
        self._latest: tuple[int, Slab] = (-1, ())

    def rows(self, start: int, stop: int, files: tuple[File, ...] = ()) -> ZarrRows:
        """`files` are those that gave the bounds, which the disk cache must know of."""
        shape, chunk = self.codec.shape, self.codec.chunk
        if stop > shape[0]:
            raise FormatError(
                f"`{_ENDS}` puts the episode at rows {start} to {stop}, but the array has only "
                f"{shape[0]}. Download the dataset again, or use on_error='skip'."
            )
        first, last = start // chunk[0], -(-stop // chunk[0]) if stop > start else 0
        per_slab = math.prod(-(-size // side) or 1 for size, side in zip(shape[1:], chunk[1:]))
        if (count := (last - first) * per_slab) > _MAX_CHUNKS:
            raise FormatError(
                f"one episode of it spans {count:,} chunks, over the limit of {_MAX_CHUNKS:,}. "
                "Its metadata is damaged, or it needs larger chunks."
            )
        slabs = [self._slab(number) for number in range(first, last)]
        if (nbytes := count * self.codec.nbytes) > MAX_UNBACKED_BYTES:
            held = sum(min(p.size, p.file.size) for slab in slabs for p in slab if p is not None)
            require_backing(nbytes, (stop - start, *shape[1:]), held)
        return ZarrRows(self.codec, (self._header.file, *files), slabs, start, stop)

    def _slab(self, number: int) -> Slab:
        if self._latest[0] != number:
            self._latest = number, tuple(self._chunk(number, c) for c in chunk_corners(self.codec))
        return self._latest[1]

    def _name_of(self, number: int, corner: tuple[int, ...]) -> str:
        return f"{self._name}/{self.codec.name_of((number, *corner))}"

    def _chunk(self, number: int, corner: tuple[int, ...]) -> Piece | None:
        if (piece := self._store.get(name := self._name_of(number, corner))) is None:
            self._require_fill(number, corner)
            return None
        if piece.size > self.codec.max_stored_bytes:
            raise FormatError(
                f"its chunk {name!r} has {piece.size} bytes, far more than the shape "
                f"{self.codec.chunk} holds. Download the dataset again."
            )
        if piece.offset is None and (piece.size <= _MAX_POINTER_BYTES or not self._latest[1]):
            head = bytes(piece.file.read(0, min(piece.size, 1024)))
            if cause := wrong_content(head):
                raise FormatError(f"its chunk {name!r}: {cause}")
        return piece

    def _require_fill(self, number: int, corner: tuple[int, ...]) -> None:
        if self._may_fill:
            return
        name = self._name_of(number, corner)
        remedy = (
            f"zarr 3 leaves out chunks that hold only the fill value ({self.codec.fill_value}); "
            "if that is the cause, pass options={'fill_missing': True}."
        )
        # An archive that opens was downloaded in full.
        is_whole = isinstance(self._store, ZipStore)
        if self._name == _ENDS or not (is_whole or self._is_sparse_around(number, corner)):
            raise FormatError(
                f"its chunk {name!r} is missing. If the download is incomplete, fetch it again. "
                + remedy
            )
        doubt = "" if is_whole else " Otherwise the download is incomplete; fetch it again."
        warn(
            f"{self._header.file.path}: lacks chunks such as {name!r}, filled in here. "
            f"{remedy}{doubt}"
        )
        self._may_fill = True

    def _is_sparse_around(self, number: int, corner: tuple[int, ...]) -> bool:
        """Whether a chunk was more likely left out than lost, as in a sparse reward.

        So it is if zarr 3 wrote the array, and the nearest chunk is at least half one value, or
        the array has none.
        """
        if not self.codec.omits_fill:
            return False
        count = -(-self.codec.shape[0] // self.codec.chunk[0])
        around = range(count)[max(0, number - _MAX_DISTANCE) : number + _MAX_DISTANCE]
        for other in sorted(around, key=lambda other: abs(other - number)):
            if piece := self._store.get(self._name_of(other, corner)):
                if piece.size > self.codec.max_stored_bytes:
                    return False
                chunk = self.codec.decode(piece.read())
                # Beyond the array's edges, a chunk is padded with the fill value.
                spans = zip(self.codec.shape, self.codec.chunk, (other, *corner))
                values = chunk[tuple(slice(size - at * side) for size, side, at in spans)]
                return 2 * np.unique(values, return_counts=True)[1].max() >= values.size
        return len(around) == count


def _open_zip(path: str) -> ZipStore:
    store = ZipStore(path)
    # `zip -r` puts the buffer's own folder on top.
    tops = [name for name in store.folders("") if name != "__MACOSX"]
    if len(tops) == 1 and tops[0] not in ("data", "meta"):
        store.root = tops[0] + "/"
    return store


def _json(piece: Piece) -> dict[str, Any]:
    if piece.size > MAX_METADATA_BYTES:
        raise FormatError(f"its metadata has {piece.size} bytes, which is over the limit.")
    return parse_json(bytes(piece.read()), "its metadata")


def _meta(columns: dict[str, list[Any]], number: int) -> dict[str, Any]:
    stored = {name: values[number] for name, values in columns.items()}
    task = stored.get("task")
    return stored | {
        "success": as_bool(stored.get("success")),
        "task": task if isinstance(task, str) else None,
        "seed": as_int(stored.get("seed")),
        "splits": (),
    }
