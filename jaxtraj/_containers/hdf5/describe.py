"""Deciding how an HDF5 dataset can be read, and refusing those that would give wrong values."""

import functools
import math

import h5py
import numpy as np
from h5py import h5d, h5p, h5t, h5z

from jaxtraj._arrays.array import TEXT, Array
from jaxtraj._arrays.chunked import MAX_UNBACKED_BYTES, PlainArray, require_backing
from jaxtraj._arrays.images import SIGNATURES
from jaxtraj._base.errors import FormatError, Unsupported
from jaxtraj._containers.hdf5.arrays import (
    ByteRows,
    LibraryArray,
    VirtualArray,
    register_plugins,
)
from jaxtraj._containers.hdf5.chunks import FEW_CHUNKS, SlabArray
from jaxtraj._containers.hdf5.headers import Filters, Headers, Layout, Unusual
from jaxtraj._io.files import File

NOT_NUMBERS = (
    "its rows are not numbers of one shape, nor text. Read it with h5py and add it with `derive`, "
    "or `exclude` it."
)
_BUILT_IN_FILTERS = frozenset(range(7)) | {h5z.FILTER_LZF}


def from_header(layout: Layout, headers: Headers, name: bytes, files: tuple[File, ...]) -> Array:
    """The array for a parsed header. Raises `Unusual` where `from_h5py` might refuse it."""
    shape, dtype, chunk, filters, address = layout
    nbytes = math.prod(shape) * dtype.itemsize
    if chunk is not None:
        chunk_bytes, is_shuffled = math.prod(chunk) * dtype.itemsize, _is_shuffled(filters, dtype)
        if is_shuffled is None or max(nbytes, chunk_bytes) > MAX_UNBACKED_BYTES:
            raise Unusual
        chunks = headers.chunks(address, len(shape)) if nbytes <= FEW_CHUNKS * chunk_bytes else None
        # One plain chunk of whole rows is as good as no chunks.
        is_plain = not filters and chunk[1:] == shape[1:] and chunk[0] >= shape[0]
        if not (is_plain and chunks and len(chunks) == 1):
            array = SlabArray(shape, dtype, files, name, chunk, bool(filters), is_shuffled, address)
            if chunks is not None:
                array.index_from(chunks)
            return array
        corner, skipped_filters, address, size = chunks[0]
        if any(corner) or skipped_filters or size != chunk_bytes:
            raise Unusual
    if address + nbytes > files[0].size:  # Also if it was never written.
        raise Unusual
    return PlainArray(shape, dtype, files, address)


def from_h5py(
    dataset: h5d.DatasetID, name: bytes, files: tuple[File, ...], is_flushed: bool
) -> Array | Unsupported | None:
    """The array for an open dataset; `None` if it is a single value, and so has no rows.

    h5py's low-level calls are used throughout: its objects cost more than reading a small array.

    Args:
        dataset: The open dataset.
        name: Its path from the root of `files[0]`, which holds it.
        files: For the array. A `VirtualArray` still lacks its sources.
        is_flushed: False if the bytes on disk may lag behind what h5py would give.
    """
    if not (shape := dataset.shape):
        return None
    dtype, is_plain = _dtype_of(dataset.get_type().encode())
    is_ragged = dtype is None and len(shape) == 1 and _is_ragged_uint8(dataset.get_type())
    if dtype is None and not is_ragged:
        return Unsupported(NOT_NUMBERS)
    dtype = TEXT if dtype is None else dtype
    nbytes = math.prod(shape) * dtype.itemsize
    by_offset = is_flushed and is_plain and nbytes > 0
    offset = dataset.get_offset() if by_offset else None
    # After a user block, a dataset that was never written also reports an offset.
    if offset is not None and dataset.get_storage_size() == nbytes:
        if offset + nbytes > files[0].size:
            raise FormatError(
                f"its data should end at byte {offset + nbytes}, but the file has only "
                f"{files[0].size}. The file is damaged or cut off; fetch it again."
            )
        return PlainArray(shape, dtype, files, offset)

    settings = dataset.get_create_plist()
    if settings.get_layout() == h5d.VIRTUAL:
        return VirtualArray(shape, dtype, files, name, needs_plugin=True)
    if nbytes > MAX_UNBACKED_BYTES or max(shape) > MAX_UNBACKED_BYTES:
        require_backing(max(nbytes, *shape), shape, dataset.get_storage_size())
    if settings.get_layout() == h5d.CHUNKED:
        array = _chunked(dataset, settings, dtype, name, files, by_offset)
        if isinstance(array, SlabArray):
            return array
    elif settings.get_external_count():
        raise FormatError(
            "its values lie in a raw external file, where missing bytes would read as "
            "zeros. Copy them into the file: h5repack -l CONTI in.h5 out.h5"
        )
    else:
        array = LibraryArray(shape, dtype, files, name)
    return ByteRows(array) if is_ragged or _holds_images(dataset, dtype) else array


def _chunked(
    dataset: h5d.DatasetID,
    settings: h5p.PropDCID,
    dtype: np.dtype,
    name: bytes,
    files: tuple[File, ...],
    by_offset: bool,
) -> LibraryArray | SlabArray:
    shape, chunk = dataset.shape, settings.get_chunk()
    if len(chunk) != len(shape) or not all(chunk):
        raise FormatError(f"its chunks {chunk} do not fit its shape {shape}. The file is damaged.")
    if (chunk_bytes := math.prod(chunk) * dtype.itemsize) > MAX_UNBACKED_BYTES:
        require_backing(chunk_bytes, chunk, dataset.get_storage_size())
    filters = [settings.get_filter(number) for number in range(settings.get_nfilters())]
    is_shuffled = _is_shuffled(tuple((code, values) for code, _, values, _ in filters), dtype)
    if by_offset and is_shuffled is not None and hasattr(dataset, "chunk_iter"):
        array = SlabArray(shape, dtype, files, name, chunk, bool(filters), is_shuffled)
        if array.has_few_chunks:
            array.index_with_h5py(dataset)
        return array
    for code, _, _, label in filters:
        if not h5z.filter_avail(code):
            register_plugins()
        if not h5z.filter_avail(code):
            raise FormatError(
                f"it is compressed with HDF5 filter {code} ({label.decode(errors='replace')!r}), "
                "which is not installed. The common ones come with: pip install hdf5plugin"
            )
    needs_plugin = any(code not in _BUILT_IN_FILTERS for code, *_ in filters)
    return LibraryArray(shape, dtype, files, name, chunk[0], needs_plugin)


def _is_shuffled(filters: Filters, dtype: np.dtype) -> bool | None:
    """For no filter, deflate, or shuffle and then deflate. `None` for any that h5py must undo."""
    if not filters:
        return False
    if filters[-1][0] != h5z.FILTER_DEFLATE:
        return None
    if len(filters) == 1:
        return False
    return True if filters[:-1] == ((h5z.FILTER_SHUFFLE, (dtype.itemsize,)),) else None


@functools.lru_cache(maxsize=64)
def _dtype_of(encoded: bytes) -> tuple[np.dtype | None, bool]:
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


def _is_ragged_uint8(stored: h5t.TypeID) -> bool:
    return stored.get_class() == h5t.VLEN and _dtype_of(stored.get_super().encode())[0] == "u1"


def _holds_images(dataset: h5d.DatasetID, dtype: np.dtype) -> bool:
    """Whether it is a list of strings of one length, of which the first is an image file."""
    if dtype != TEXT or dataset.rank != 1 or dataset.dtype.kind != "S" or not dataset.shape[0]:
        return False
    return h5py.Dataset(dataset)[0].startswith(SIGNATURES)
