"""Deciding how an HDF5 dataset can be read, and refusing those that would give wrong values.

h5py's low-level calls are used throughout: its objects cost more than reading a small array.
"""

import contextlib
import functools
import importlib
import math
import os

import h5py
import numpy as np
from h5py import h5d, h5t, h5z

from jaxtraj._base.errors import FormatError
from jaxtraj._columns.column import TEXT
from jaxtraj._columns.encoded import SIGNATURES
from jaxtraj._columns.stored import MAX_UNBACKED_BYTES, StoredArray, require_backing
from jaxtraj._containers.hdf5.arrays import ByteRows, ChunkedArray, ContiguousArray, LibraryArray
from jaxtraj._containers.hdf5.file import open_hdf5
from jaxtraj._io.files import File

_MAX_VIRTUAL_DEPTH = 8
# Up to this many chunks are indexed while the dataset is open anyway. More wait until needed.
_FEW_CHUNKS = 32
_BUILT_IN_FILTERS = frozenset(range(7)) | {h5z.FILTER_LZF}


def describe_dataset(
    dataset: h5d.DatasetID, name: bytes, files: tuple[File, ...], by_offset: bool = True
) -> StoredArray | None:
    """The stored array, or `None` if the dataset has no rows of numbers or text.

    Args:
        dataset: The open dataset.
        name: Its path from the root of `files[0]`.
        files: The file that was opened and, after an external link, the one that holds it.
        by_offset: False if the bytes on disk may lag behind what h5py would give.
    """
    shape = dataset.shape
    dtype, is_plain = dtype_of(dataset.get_type().encode())
    if not shape or dtype is None:
        return None
    nbytes = math.prod(shape) * dtype.itemsize
    by_offset = by_offset and is_plain and nbytes > 0
    offset = dataset.get_offset() if by_offset else None
    # After a user block, a dataset that was never written also reports an offset.
    if offset is not None and dataset.get_storage_size() == nbytes:
        if offset + nbytes > files[-1].size:
            raise FormatError(
                f"its data should end at byte {offset + nbytes}, but the file has only "
                f"{files[-1].size}. The file is damaged or cut off; fetch it again."
            )
        return ContiguousArray(shape, dtype, files, offset)

    settings = dataset.get_create_plist()
    layout = settings.get_layout()
    if layout == h5d.VIRTUAL:
        sources = _virtual_sources(h5py.Dataset(dataset), files[-1].path, 0)
        return LibraryArray(shape, dtype, (*files, *sources), name, needs_plugin=True)
    if nbytes > MAX_UNBACKED_BYTES or max(shape) > MAX_UNBACKED_BYTES:
        require_backing(max(nbytes, *shape), shape, dataset.get_storage_size())
    if layout != h5d.CHUNKED:
        if settings.get_external_count():
            raise FormatError(
                "its values lie in a raw external file, where missing bytes would read as "
                "zeros. Copy them into the file: h5repack -l CONTI in.h5 out.h5"
            )
        return LibraryArray(shape, dtype, files, name)

    chunk = settings.get_chunk()
    if len(chunk) != len(shape) or not all(chunk):
        raise FormatError(f"its chunks {chunk} do not fit its shape {shape}. The file is damaged.")
    if (chunk_bytes := math.prod(chunk) * dtype.itemsize) > MAX_UNBACKED_BYTES:
        require_backing(chunk_bytes, chunk, dataset.get_storage_size())
    filters = [settings.get_filter(number) for number in range(settings.get_nfilters())]
    codes = [code for code, *_ in filters]
    shuffled = codes == [h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE] and (
        tuple(filters[0][2]) == (dtype.itemsize,)
    )
    understood = shuffled or codes in ([], [h5z.FILTER_DEFLATE])
    if by_offset and understood and hasattr(dataset, "chunk_iter"):
        array = ChunkedArray(shape, dtype, files, name, chunk, bool(codes), shuffled)
        if nbytes <= _FEW_CHUNKS * chunk_bytes:
            array.index(dataset)
        return array
    _require_filters(filters)
    return LibraryArray(shape, dtype, files, name, chunk[0], not set(codes) <= _BUILT_IN_FILTERS)


@functools.lru_cache(maxsize=64)
def dtype_of(encoded: bytes) -> tuple[np.dtype | None, bool]:
    """The dtype of an HDF5 type, and whether the stored bytes are exactly that dtype's."""
    stored = h5t.decode(encoded)
    try:
        dtype = stored.dtype
    except (TypeError, ValueError):
        return None, False
    if h5py.check_string_dtype(dtype):
        return TEXT, False
    if dtype.kind not in "biufc":
        return None, False
    return np.dtype(dtype.str), stored.equal(h5t.py_create(dtype, logical=True))


def _require_filters(filters: list[tuple[int, int, tuple[int, ...], bytes]]) -> None:
    for code, _, _, label in filters:
        if not h5z.filter_avail(code):
            with contextlib.suppress(ImportError):
                importlib.import_module("hdf5plugin")
        if not h5z.filter_avail(code):
            raise FormatError(
                f"it is compressed with HDF5 filter {code} ({label.decode(errors='replace')!r}), "
                "which is not installed. The common ones come with: pip install hdf5plugin"
            )


def _virtual_sources(dataset: h5py.Dataset, holder: str, depth: int) -> list[File]:
    """The files behind a virtual dataset. HDF5 would give fill values for a missing one."""
    if depth > _MAX_VIRTUAL_DEPTH:
        raise FormatError("its virtual sources form a cycle. Write the dataset again.")
    files = []
    sources = {(source.file_name, source.dset_name) for source in dataset.virtual_sources()}
    for file_name, name in sorted(sources):
        path = holder if file_name == "." else _find_source(file_name, holder)
        with open_hdf5(path) as file:
            source = file.get(name)
            if not isinstance(source, h5py.Dataset):
                raise FormatError(f"its virtual source {path} has no {name!r}. Restore that file.")
            files += [File(path), File(source.file.filename)]
            if source.is_virtual:
                files += _virtual_sources(source, source.file.filename, depth + 1)
    return list({file.path: file for file in files}.values())


def _find_source(name: str, holder: str) -> str:
    """Searches in HDF5's own order."""
    folder = os.path.dirname(holder)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder + os.sep)
    relative = os.path.basename(name) if os.path.isabs(name) else name
    folders = [*filter(None, prefixes.split(os.pathsep)), folder, os.getcwd()]
    folders.append(os.path.dirname(os.path.realpath(holder)))
    places = [name] * os.path.isabs(name) + [os.path.join(base, relative) for base in folders]
    found = next(filter(os.path.isfile, places), None)
    if found is None:
        raise FormatError(
            f"it is a virtual dataset whose source file {name!r} is missing. "
            f"Put that file in {folder}, or leave the key out with `exclude`."
        )
    return found


def describe_with_bytes(
    dataset: h5d.DatasetID, name: bytes, files: tuple[File, ...], by_offset: bool
) -> StoredArray | None:
    """`describe_dataset`, but ragged uint8 rows and strings that hold images are `ByteRows`."""
    array = describe_dataset(dataset, name, files, by_offset)
    if (array is not None and array.dtype != TEXT) or dataset.rank != 1:
        return array
    if array is not None:
        is_fixed = dataset.dtype.kind == "S" and array.shape[0]
        if not (is_fixed and h5py.Dataset(dataset)[0].startswith(SIGNATURES)):
            return array
    elif not isinstance(item := h5py.check_vlen_dtype(dataset.dtype), np.dtype) or item != np.uint8:
        return None
    require_backing(dataset.shape[0], dataset.shape, dataset.get_storage_size())
    return ByteRows(LibraryArray(dataset.shape, TEXT, files, name))
