"""What an index holds, and when it fits.

It holds the `Episodes` that a load gave before any large leaf was cached: metadata, leaves, the
values of the small columns, and for the large ones, the stored arrays. Beside them are the
arguments and the dataset's fingerprint, which tell whether a load would give the same again.
"""

import contextlib
import functools
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._arrays.array import TEXT, Array
from jaxtraj._arrays.chunk_cache import NO_CACHE, ChunkCache
from jaxtraj._arrays.fill import in_pieces, into_memory
from jaxtraj._arrays.streamed import StreamedArray
from jaxtraj._arrays.views import MemoryArray, copied
from jaxtraj._base.errors import CacheError, JaxtrajError
from jaxtraj._base.progress import Advance
from jaxtraj._base.segments import Ranges
from jaxtraj._episodes.episodes import Episodes, leaves_of, tasks_of
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.meta import Meta
from jaxtraj._episodes.tasks import Tasks
from jaxtraj._io.atomic import replacing_file
from jaxtraj._io.cache_file import (
    CacheFile,
    CacheFileWriter,
    DamagedCacheFile,
    Section,
    SectionRows,
)
from jaxtraj._io.destination import destination_at
from jaxtraj._io.disk import make_folder, mode_like
from jaxtraj._io.faults import Outdated, retrying
from jaxtraj._io.files import File, bytes_of
from jaxtraj._io.fingerprint import Fingerprint, absolute, confirm_load, describe_load, relative
from jaxtraj._io.locations import AccessLog, Location
from jaxtraj._io.urls import is_url, real_path
from jaxtraj._load.discover import split_pattern
from jaxtraj._load.index_encoding import IndexDecoder, IndexEncoder, LazyObjects, dtype_name
from jaxtraj._load.index_tasks import by_tasks, is_worth_sending
from jaxtraj._load.request import Request

# Raise this whenever the layout, a `Storable`'s arguments or the values of a load change.
INDEX_VERSION = 2

_MOST_COPIED_BYTES = 32 << 20
_ROOT = "\0"  # Stands for the dataset's folder in a message.


class IndexFile(CacheFile):
    signature = b"\x89jaxtraj index\r\n"

    def damaged(self) -> DamagedCacheFile:
        return DamagedCacheFile(
            f"The index {self.path} is damaged, or was overwritten while in use. Remove it, and "
            "load the dataset again to rebuild it."
        )


def open_index(path: str) -> IndexFile | None:
    """The index at this path, if there is one. Anything else there is an error."""
    kind = Location(path).kind()
    if kind == "absent":
        with contextlib.suppress(OSError):  # Now, since it may lie in the dataset's own folder.
            make_folder(os.path.dirname(path))
        return None
    file = retrying(path, lambda: IndexFile(path)) if kind == "file" else None
    if file is None or not file.start().startswith(file.signature):
        raise _no_index(path)
    return file


def find_index(request: Request) -> IndexFile | None:
    """`open_index`, for the argument. One at a URL is downloaded, as a dataset's file would be."""
    assert request.index is not None
    if not is_url(request.index):
        return open_index(request.index)
    if _remote_index(request.locate_index()) is None:
        return None
    location = request.locate_index(downloads=True)
    return open_index(location.file().by_path(os.path.realpath))


def _remote_index(location: Location) -> File | None:
    file = location.find()
    if location.exists() and not (file and file.head().startswith(IndexFile.signature)):
        raise _no_index(location.path)
    return file


def _no_index(path: str) -> CacheError:
    return CacheError(
        f"{path} is not an index of jaxtraj's, so it is left as it is. Give `index` another "
        "path, or remove what is there."
    )


@contextlib.contextmanager
def _new_remote_index(request: Request) -> Iterator[CacheFileWriter]:
    destination = destination_at(request.locate_index().parent)
    with destination.new_file() as file:
        yield CacheFileWriter(file)
        location = request.locate_index()  # Building took time.
        destination.publish(file, location.name, replace=_remote_index(location) is not None)


@contextlib.contextmanager
def _new_index(path: str, sources: Iterable[str]) -> Iterator[CacheFileWriter]:
    """The file appears, or replaces the old index, when the block ends well.

    It holds values of the files `sources`, so it is no more readable than they are.
    """
    try:
        with replacing_file(real_path(path), mode_like(sources, path)) as file:
            yield CacheFileWriter(file)
            open_index(path)  # Building took time, and something else may be there now.
    except JaxtrajError:  # About the dataset, not the index.
        raise
    except OSError as error:
        raise CacheError(
            f"Cannot write the index {path}: {error.strerror}. Give `index` another path."
        ) from error


class Seen(NamedTuple):
    """What a load saw and said on its way to the episodes.

    Attributes:
        filter_results: Each meta that `where` was asked about, and its answer.
    """

    access_log: AccessLog
    filter_results: Sequence[tuple[Mapping[str, Any], bool]]
    warnings: Sequence[str]


class IndexArray(Array):
    """A small column that is read from the index, whose pages all processes of a host share."""

    def __init__(self, data: SectionRows, shape: tuple[int, ...], dtype: np.dtype) -> None:
        super().__init__(shape, dtype)
        self._data = data

    def read(
        self,
        rows: np.ndarray,
        out: np.ndarray,
        targets: np.ndarray | None = None,
        cache: ChunkCache = NO_CACHE,
    ) -> None:
        if len(rows) and self.row_bytes:
            self._data.gather(rows.astype(np.int64, copy=False) * self.row_bytes, out, targets)

    def in_memory(self) -> MemoryArray:
        values = self._data.file.load(self._data.section).view(self.dtype)
        return MemoryArray(values.reshape(self.rows, *self.row_shape))

    def narrowed(self, needed: Ranges) -> tuple[Array, Ranges]:
        """A task's few rows go by value, since its worker may not see the index."""
        if needed.rows < self.rows and needed.rows * self.row_bytes <= _MOST_COPIED_BYTES:
            return copied(self, needed), needed
        return super().narrowed(needed)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._data.file.path, self._data.section, self.shape, self.dtype)


def _reopen(path: str, section: Section, shape: tuple[int, ...], dtype: np.dtype) -> IndexArray:
    with contextlib.suppress(DamagedCacheFile):
        if file := open_index(path):
            return IndexArray(SectionRows(file, section), shape, dtype)
    raise CacheError(
        f"The index {path}, which holds this dataset's small leaves, was removed or replaced "
        "after it was loaded. Load the dataset again, with an index of its own."
    )


def write_index(
    request: Request, episodes: Episodes, seen: "Seen", advance: Advance
) -> tuple[IndexFile, list[File] | None]:
    """Reads the small columns piece by piece into the file. Raises `UnreadableEpisodes`.

    Returns the index and the dataset's files; no files if another host has just replaced it.
    """
    assert request.index is not None
    root = _root(request)
    kept = functools.cache(functools.partial(relative, root=root))
    leaves = [*leaves_of(episodes).values(), *tasks_of(episodes).leaves]
    columns = {column: n for n, column in enumerate(dict.fromkeys(x.column for x in leaves))}
    used = [file for c in columns if isinstance(c, StreamedArray) for file in c.used_files()]
    sources = {*seen.access_log.files, *(file.path for file in used)}
    new = (
        _new_remote_index(request) if is_url(request.index) else _new_index(request.index, sources)
    )
    with new as writer:
        values = {
            column: _write_values(writer, column, advance, request)
            for column in columns
            if not column.is_large
        }
        files, fingerprint, answers = describe_load(seen.access_log, used, root)
        encoder = IndexEncoder(files)
        described = {
            "answers": answers,
            "asked": encoder.encode_table(
                _with_files([meta for meta, _ in seen.filter_results], kept)
            ),
            "filter_results": [result for _, result in seen.filter_results],
            "warnings": [message.replace(root, _ROOT) for message in seen.warnings],
            "meta": encoder.encode_table(_with_files(episodes.meta, kept)),
            "info": encoder.encode(_info_with_files(episodes.info, kept)),
            "tasks": episodes.tasks,
            "paths": episodes.paths,
            "columns": [_column_record(encoder, column, values.get(column)) for column in columns],
            "leaves": [encoder.encode(vars(x) | {"column": columns[x.column]}) for x in leaves],
        }
        if len(encoder.files) > len(files):
            raise AssertionError("A stored array holds a file that is not among its `files`.")
        header = {
            "arguments": _arguments(request, root),
            "is_checked": request.checks_ahead,
            "fingerprint": writer.end_section(fingerprint.to_bytes()),
            "described": writer.end_section(json.dumps(described).encode()),
            "objects": writer.end_section(b"\n".join(encoder.objects)),
            "blob": writer.end_section(encoder.blob),
        }
        start = writer.finish(IndexFile.signature, INDEX_VERSION, header)
    # Opened only now, since Windows does not rename a file that is open.
    if (file := find_index(request)) is None:
        raise CacheError(f"The index {request.index} was removed as soon as it was written.")
    return file, files if file.start() == start else None


def read_index(
    file: IndexFile, request: Request, files: list[File] | None
) -> tuple[Episodes, list[str]]:
    """The episodes, their small columns still in the file, and what the first load warned of.

    Raises `Outdated` or `DamagedCacheFile`. With the `files` of `write_index`, it is known to fit.
    """
    root, header = _root(request), file.header(INDEX_VERSION)
    now = json.loads(json.dumps(_arguments(request, root)))
    if differing := [name for name in now if now[name] != header["arguments"].get(name)]:
        raise Outdated(f"it was made with another `{differing[0]}`")
    if not header["is_checked"] and request.checks_ahead:
        raise Outdated("it was made with stream=True, which checks less")
    described, objects, blob = (
        file.load(Section(*header[name])) for name in ("described", "objects", "blob")
    )
    described = json.loads(described.tobytes())
    decoder = IndexDecoder(blob, objects.tobytes().split(b"\n"))
    if files is None:
        fingerprint = Fingerprint.from_bytes(file.load(Section(*header["fingerprint"])))
        place = request.access_log().locate(root)
        decoder.files = confirm_load(fingerprint, described["answers"], place)
    else:
        decoder.files = files

    moved = functools.partial(absolute, root=root)
    if request.where is not None and files is None:
        asked = _meta(decoder.decode_table(described["asked"]), moved)
        if any(
            bool(request.where(m)) != said for m, said in zip(asked, described["filter_results"])
        ):
            raise Outdated("`where` now chooses other episodes")
    meta = _meta(decoder.decode_table(described["meta"]), moved)
    owners = [(entry["file"], entry["name"]) for entry in meta]
    columns = [_column(file, decoder, record, owners) for record in described["columns"]]
    leaves = [
        Leaf(**fields | {"column": columns[fields["column"]]})
        for fields in map(decoder.decode, described["leaves"])
    ]
    info = _info_with_files(decoder.decode(described["info"]), moved)
    tasks = Tasks(tuple(described["tasks"]), *leaves[len(described["paths"]) :])
    episodes = Episodes(dict(zip(described["paths"], leaves)), meta, tasks, info, "none")
    return episodes, [message.replace(_ROOT, root) for message in described["warnings"]]


def _root(request: Request) -> str:
    """The folder that paths are kept relative to: the first `path`, or the one that it lies in."""
    return split_pattern(request.paths[0], request.access_log())[0].path


def _arguments(request: Request, root: str) -> dict[str, Any]:
    """Those that decide what the index holds."""
    paths = (split_pattern(path, request.access_log()) for path in request.paths)
    return {
        "path": [[relative(folder.path, root), rest] for folder, rest in paths],
        "keys": request.selection.keys,
        "exclude": request.selection.exclude,
        "where": request.where is not None,
        "dtypes": {key: dtype_name(np.dtype(dtype)) for key, dtype in request.dtypes.items()},
        "options": repr(sorted(request.options.items())),
        "on_error": request.skips,
        "edits": request.edits.digest and [request.edits.digest, request.edits.guards],
        # What is skipped depends on how much is checked.
        "stream": request.skips and not request.checks_ahead,
        **{
            name: getattr(request, name)
            for name in ("split", "success_only", "limit", "align", "resize", "format", "rename")
        },
    }


def _write_values(
    writer: CacheFileWriter, column: Array, advance: Advance, request: Request
) -> Any:
    """The section that holds the column; or for text, the texts."""
    find_all = request.skips
    if request.executor and isinstance(column, StreamedArray) and is_worth_sending(column):
        pieces = by_tasks(request.executor, into_memory, column, advance, find_all)
        if column.dtype == TEXT:
            return np.concatenate(list(pieces))
        for piece in pieces:
            writer.write(bytes_of(piece))
        return writer.end_section()
    if column.dtype == TEXT and isinstance(column, StreamedArray):
        return into_memory(column, advance, find_all).view(0, column.rows)

    def write(start: int, stop: int) -> None:
        writer.write(bytes_of(column.take(np.arange(start, stop))))

    if isinstance(column, StreamedArray):
        in_pieces(column, write, advance, find_all)
    else:
        write(0, column.rows)
    return writer.end_section()


def _column_record(encoder: IndexEncoder, column: Array, values: Any) -> dict[str, Any]:
    if isinstance(values, np.ndarray):
        return {"texts": encoder.encode(values)}
    if values is not None:
        return {
            "section": values,
            "layout": encoder.encode((column.rows, column.row_shape, column.dtype)),
        }
    assert isinstance(column, StreamedArray)
    return {
        "arrays": [encoder.number_of(array) for array in column.arrays],
        "layout": encoder.encode((column.spans, column.dtype, column.key, column.variant)),
    }


def _column(
    file: IndexFile, decoder: IndexDecoder, record: dict[str, Any], owners: list[tuple[str, str]]
) -> Array:
    if "texts" in record:
        return MemoryArray(decoder.decode(record["texts"]))
    layout = decoder.decode(record["layout"])
    if "section" in record:
        rows, row_shape, dtype = layout
        return IndexArray(SectionRows(file, Section(*record["section"])), (rows, *row_shape), dtype)
    spans, dtype, key, variant = layout
    arrays = LazyObjects(decoder, record["arrays"])
    return StreamedArray(arrays, spans, dtype, key, owners, variant)


def _with_files(entries: Sequence[Mapping[str, Any]], change: Callable[[str], str]) -> list[Any]:
    return [{**entry, "file": change(entry["file"])} for entry in entries]


def _info_with_files(info: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    return {**info, **{key: _with_files(info[key], change) for key in ("skipped", "notices")}}


def _meta(runs: list[dict[str, list[Any]]], moved: Callable[[str], str]) -> list[Meta]:
    meta: list[Meta] = []
    for columns in runs:
        files = {file: moved(file) for file in set(columns["file"])}
        columns["file"] = [files[file] for file in columns["file"]]
        meta += map(Meta, map(zip, itertools.repeat(tuple(columns)), zip(*columns.values())))
    return meta
