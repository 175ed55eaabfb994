"""An `HDF5Store` for files of many short episodes, where opening objects is nearly all the work."""

import math
import struct
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from h5py import h5d, h5l

from jaxtraj._base.errors import FormatError
from jaxtraj._columns.files import File
from jaxtraj._columns.hdf5_arrays import ChunkedArray, ContiguousArray
from jaxtraj._columns.hdf5_describe import describe_dataset, dtype_of
from jaxtraj._columns.hdf5_file import HDF5_ERRORS
from jaxtraj._columns.hdf5_headers import (
    Headers,
    Messages,
    Unusual,
    chunked_layout,
    is_group,
    numeric_attributes,
)
from jaxtraj._columns.stored import StoredArray
from jaxtraj._formats.hdf5_store import MAX_DEPTH, MAX_NODES, Arrays, Describe, HDF5Store
from jaxtraj._formats.reader import Wants

_GIVE_UP = (Unusual, struct.error, FormatError, *HDF5_ERRORS)
# Larger arrays are worth HDF5's time, and get its checks.
_MAX_ARRAY_BYTES = 16 << 20


class QuickHDF5Store(HDF5Store):
    """Gives the same as `HDF5Store`, and hands it whatever is unusual, so that it words errors."""

    def __init__(self, path: str, describe: Describe = describe_dataset) -> None:
        super().__init__(path, describe)
        self._headers: Headers | None = None
        self._latest: tuple[str | None, Messages] = (None, [])
        # What HDF5 made of each type message, if the stored bytes are exactly that dtype's.
        self._dtypes: dict[bytes, np.dtype | None] = {}

    def close(self) -> None:
        super().close()
        self._headers, self._latest = None, (None, [])

    def attributes(self, group: str, skip: Collection[str] = ()) -> dict[str, Any]:
        try:
            values = numeric_attributes(self._top_group(group)[1])
        except _GIVE_UP:
            return super().attributes(group, skip)
        return {name: value for name, value in values.items() if name not in skip}

    def arrays(self, group: str, renames: Mapping[str, str | None], wants: Wants) -> Arrays:
        arrays: Arrays = {}
        seen: set[str] = set()

        def walk(header: dict[int, bytes], name: bytes, prefix: str) -> None:
            for link, address in headers.members(header):
                stored_name = link.decode()
                member = stored_name if prefix else renames.get(stored_name, stored_name)
                if member is None or not wants(path := prefix + member):
                    continue
                if path in seen or len(seen) >= MAX_NODES or path.count("/") >= MAX_DEPTH:
                    raise Unusual
                seen.add(path)
                child, child_name = dict(headers.messages(address)), name + b"/" + link
                if is_group(child):
                    walk(child, child_name, path + "/")
                elif array := self._dataset(headers, child, child_name, files):
                    arrays[path] = array

        try:
            headers, messages = self._top_group(group)
            files = (self._file(self.path),)
            walk(dict(messages), b"/" + group.encode(), "")
        except _GIVE_UP:
            return super().arrays(group, renames, wants)
        return arrays

    def _top_group(self, name: str) -> tuple[Headers, Messages]:
        root = self.handle.id
        if self._headers is None:
            settings, file = root.get_create_plist(), self._file(self.path)
            is_settled = self._by_offset and not file.growing
            if not is_settled or settings.get_sizes() != (8, 8) or settings.get_userblock():
                raise Unusual
            self._headers = Headers(file)
        if self._latest[0] != name:
            if "/" in name or (link := root.links.get_info(name.encode())).type != h5l.TYPE_HARD:
                raise Unusual
            self._latest = name, self._headers.messages(link.u)
        return self._headers, self._latest[1]

    def _dataset(
        self, headers: Headers, header: dict[int, bytes], name: bytes, files: tuple[File, ...]
    ) -> StoredArray | None:
        if layout := chunked_layout(header):
            shape, chunk, item_size, stored_type, tree = layout
            dtype = self._dtype(stored_type, name)
            nbytes = max(math.prod(shape), math.prod(chunk)) * item_size
            if dtype is not None and dtype.itemsize == item_size and nbytes <= _MAX_ARRAY_BYTES:
                found = headers.chunks(tree, len(shape))
                if found and len(found) == 1 and chunk == shape:
                    corner, skipped, offset, size = found[0]
                    is_whole = size == nbytes and offset + size <= files[0].size
                    if is_whole and not skipped and not any(corner):
                        return ContiguousArray(shape, dtype, files, offset)
                elif found:
                    array = ChunkedArray(shape, dtype, files, name, chunk, False, False)
                    array.index_from(found)
                    return array
        return self._describe(h5d.open(self.handle.id, name), name, files, True)

    def _dtype(self, stored_type: bytes, name: bytes) -> np.dtype | None:
        if stored_type not in self._dtypes:
            dtype, is_plain = dtype_of(h5d.open(self.handle.id, name).get_type().encode())
            self._dtypes[stored_type] = dtype if is_plain else None
        return self._dtypes[stored_type]
