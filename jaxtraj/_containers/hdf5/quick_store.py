"""An `HDF5Store` for files of many short episodes, where opening objects is nearly all the work."""

import math
import struct
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from h5py import h5d, h5l

from jaxtraj._base.errors import FormatError
from jaxtraj._base.paths import Wants
from jaxtraj._columns.stored import MAX_DEPTH, MAX_NODES, Arrays, StoredArray
from jaxtraj._containers.hdf5.arrays import ChunkedArray, ContiguousArray
from jaxtraj._containers.hdf5.describe import describe_dataset, dtype_of
from jaxtraj._containers.hdf5.file import HDF5_ERRORS
from jaxtraj._containers.hdf5.headers import (
    Headers,
    Messages,
    Unusual,
    is_group,
    numeric_attributes,
    plain_layout,
)
from jaxtraj._containers.hdf5.store import Describe, HDF5Store, Node
from jaxtraj._io.files import File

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
                elif array := self._plain_array(child, child_name, files) or self._describe(
                    h5d.open(self.handle.id, child_name), child_name, files, True
                ):
                    arrays[path] = array

        try:
            headers, messages = self._top_group(group)
            files = (self._file(self.path),)
            walk(dict(messages), b"/" + group.encode(), "")
        except _GIVE_UP:
            return super().arrays(group, renames, wants)
        return arrays

    def _short_cut(self, group: Node, link: bytes, address: int) -> StoredArray | None:
        if len(group.files) > 1:
            return None
        try:
            header = dict(self._usual_headers().messages(address))
            return self._plain_array(header, group.name + b"/" + link, group.files)
        except _GIVE_UP:
            return None

    def _usual_headers(self) -> Headers:
        if self._headers is None:
            settings, file = self.handle.id.get_create_plist(), self._file(self.path)
            is_settled = self._by_offset and not file.growing
            if not is_settled or settings.get_sizes() != (8, 8) or settings.get_userblock():
                raise Unusual
            self._headers = Headers(file)
        return self._headers

    def _top_group(self, name: str) -> tuple[Headers, Messages]:
        headers = self._usual_headers()
        if self._latest[0] != name:
            links = self.handle.id.links
            if "/" in name or (link := links.get_info(name.encode())).type != h5l.TYPE_HARD:
                raise Unusual
            self._latest = name, headers.messages(link.u)
        return headers, self._latest[1]

    def _plain_array(
        self, header: dict[int, bytes], name: bytes, files: tuple[File, ...]
    ) -> StoredArray | None:
        if (layout := plain_layout(header)) is None:
            return None
        shape, stored_type, chunk, offset, nbytes = layout
        dtype = self._dtype(stored_type, name)
        if dtype is None or nbytes != math.prod(chunk or shape) * dtype.itemsize:
            return None
        if max(nbytes, math.prod(shape) * dtype.itemsize) > _MAX_ARRAY_BYTES:
            return None
        if chunk is not None:
            if not (found := self._usual_headers().chunks(offset, len(shape))):
                return None
            if len(found) > 1 or chunk != shape:
                array = ChunkedArray(shape, dtype, files, name, chunk, False, False)
                array.index_from(found)
                return array
            corner, skipped, offset, size = found[0]
            if size != nbytes or skipped or any(corner):
                return None
        # A dataset that was never written has the largest possible offset.
        is_inside = offset + nbytes <= files[0].size
        return ContiguousArray(shape, dtype, files, offset) if is_inside else None

    def _dtype(self, stored_type: bytes, name: bytes) -> np.dtype | None:
        if stored_type not in self._dtypes:
            dtype, is_plain = dtype_of(h5d.open(self.handle.id, name).get_type().encode())
            self._dtypes[stored_type] = dtype if is_plain else None
        return self._dtypes[stored_type]
