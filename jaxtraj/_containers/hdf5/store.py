"""Walking an HDF5 file's groups, for the formats that keep their episodes in one."""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5f, h5g, h5l, h5o, h5t

from jaxtraj._base.errors import FormatError, Unsupported, listing, warn
from jaxtraj._base.paths import Wants, natural_key
from jaxtraj._columns.stored import MAX_DEPTH, MAX_NODES, Arrays, StoredArray
from jaxtraj._containers.hdf5.describe import describe_dataset
from jaxtraj._containers.hdf5.file import HDF5_ERRORS, damage_as_format_error, damaged, open_hdf5
from jaxtraj._containers.hdf5.heaps import open_with_checked_heaps
from jaxtraj._io.files import File

_PLAIN_KINDS = (h5t.INTEGER, h5t.FLOAT, h5t.STRING, h5t.ENUM)
_NOT_PLAIN = (
    "its rows are not numbers of one shape, nor text. Read it with h5py and add it with `derive`, "
    "or `exclude` it."
)

Describe = Callable[[h5d.DatasetID, bytes, tuple[File, ...], bool], StoredArray | None]


class _Endless(FormatError):
    """Ends the walk of a whole top-level key."""


class Node(NamedTuple):
    """An open group or dataset, with its path from the root and the files that lead to it."""

    id: Any
    name: bytes
    files: tuple[File, ...]


class HDF5Store:
    """One file, opened on first use and again after `close`."""

    def __init__(self, path: str, describe: Describe = describe_dataset) -> None:
        self.path = path
        self._describe = describe
        self._handle: h5py.File | None = None
        self._checked: h5py.File | None = None
        self._cleanup = contextlib.ExitStack()
        self._files: dict[str, File] = {}
        self._by_offset = True
        # Episodes repeat their layout, and opening a dataset as such is much quicker.
        self._known_datasets: set[str] = set()

    @property
    def handle(self) -> h5py.File:
        if self._handle is None:
            self._handle = self._cleanup.enter_context(open_hdf5(self.path))
            intent = self._handle.id.get_intent()
            # The user's own writable handle may hold changes that are not on disk yet.
            self._by_offset = not intent & h5f.ACC_RDWR
            growing = bool(intent & (h5f.ACC_SWMR_READ | h5f.ACC_SWMR_WRITE))
            file = self._file(self.path)
            file.growing |= growing
            file.check()
            if not self._by_offset:
                file.mark_unsaved()
        return self._handle

    def close(self) -> None:
        self._handle = self._checked = None
        with contextlib.suppress(*HDF5_ERRORS):  # Nothing was written, so nothing is lost.
            self._cleanup.close()

    def group(self, name: str = "") -> Node:
        """The group at this path from the root."""
        node = Node(self.handle.id, b"", (self._file(self.path),))
        for part in filter(None, name.split("/")):
            link = part.encode()
            node = self._child(node, link, node.id.links.get_info(link).type, h5g.open)
        return node

    def numbered(self, group: str, prefix: str, warn_of_others: bool = False) -> list[str]:
        """The group's members named like `prefix7`, in natural order."""
        with damage_as_format_error(self.path):
            names = [name.decode(errors="replace") for name, *_ in _links(self.group(group).id)]
        pattern = re.compile(re.escape(prefix) + "[0-9]+")
        others = [name for name in names if name.startswith(prefix) and not pattern.fullmatch(name)]
        if others and warn_of_others:
            warn(f"{self.path}: left out {listing(others)}; episodes are named like '{prefix}7'.")
        return sorted(filter(pattern.fullmatch, names), key=natural_key)

    def attributes(self, group: str, skip: Collection[str] = ()) -> dict[str, Any]:
        """A group's attributes of numbers or text, as plain Python values."""
        node = self.group(group)
        if self._by_offset and len(node.files) == 1 and not node.files[0].growing:
            if self._checked is None:
                self._checked = self._cleanup.enter_context(open_with_checked_heaps(self.path))
            node = node._replace(id=h5g.open(self._checked.id, node.name or b"/"))
        stored = h5py.Group(node.id).attrs
        return {
            name: _plain(stored[name])
            for name in stored
            if isinstance(name, str)
            and name not in skip
            # Reading other kinds crashes HDF5 if their type is damaged.
            and stored.get_id(name).get_type().get_class() in _PLAIN_KINDS
        }

    def arrays(self, group: str, renames: Mapping[str, str | None], wants: Wants) -> Arrays:
        """The wanted arrays under a group, by their path in the episode tree.

        Args:
            group: The episode's group.
            renames: New names for its direct members; `None` leaves one out.
            wants: Decides on paths after renaming.
        """
        arrays: Arrays = {}
        self._walk(self.group(group), "", renames, wants, arrays, [MAX_NODES])
        return arrays

    def _walk(
        self,
        group: Node,
        prefix: str,
        renames: Mapping[str, str | None],
        wants: Wants,
        arrays: Arrays,
        nodes_left: list[int],
    ) -> None:
        seen = set()
        for link, kind, address in _links(group.id):
            stored_name = link.decode(errors="replace")
            name = renames.get(stored_name, stored_name)
            if name is None or not wants(path := prefix + name):
                continue
            if name in seen:
                raise FormatError(f"two of its members would both be {path!r}. Rename one.")
            seen.add(name)
            nodes_left[0] -= 1
            try:
                if nodes_left[0] < 0 or path.count("/") >= MAX_DEPTH:
                    raise _Endless(
                        f"it nests over {MAX_DEPTH} levels deep or holds over {MAX_NODES} "
                        "members, so its links probably form a cycle. Remove that link, or "
                        "leave the key out with `exclude`."
                    )
                if kind == h5l.TYPE_HARD and (array := self._short_cut(group, link, address)):
                    arrays[path] = array
                    continue
                child = self._open(group, link, kind, path)
                if isinstance(child.id, h5g.GroupID):
                    self._walk(child, path + "/", {}, wants, arrays, nodes_left)
                elif isinstance(child.id, h5d.DatasetID):
                    self._known_datasets.add(path)
                    array = self._describe(child.id, child.name, child.files, self._by_offset)
                    if array is not None:
                        arrays[path] = array
                    elif child.id.shape:
                        arrays[path] = Unsupported(_NOT_PLAIN)
            except FormatError as error:
                if prefix and isinstance(error, _Endless):
                    raise
                arrays[path] = error
            except HDF5_ERRORS as error:
                arrays[path] = FormatError(damaged(error))

    def _short_cut(self, group: Node, link: bytes, address: int) -> StoredArray | None:
        """The dataset whose header lies at `address`, if it can be described without opening it."""
        return None

    def _open(self, group: Node, link: bytes, kind: int, path: str) -> Node:
        if path in self._known_datasets:
            try:
                return self._child(group, link, kind, h5d.open)
            except (*HDF5_ERRORS, FormatError):
                pass
        return self._child(group, link, kind, h5o.open)

    def _child(self, group: Node, link: bytes, kind: int, opener: Any) -> Node:
        name = group.name + b"/" + link
        if kind == h5l.TYPE_HARD:
            return Node(opener(group.id, link), name, group.files)
        try:
            child = opener(group.id, link)
        except HDF5_ERRORS as error:
            target = group.id.links.get_val(link)
            parts = target if isinstance(target, tuple) else (target,)
            raise FormatError(
                f"it is a link to {':'.join(map(os.fsdecode, parts))!r}, which is missing or "
                "unreadable. Put the linked file beside this one, or leave the key out with "
                "`exclude`."
            ) from error
        # Offsets refer to the file that holds the data.
        holder = self._file(os.fsdecode(h5f.get_name(child)))
        return Node(child, name, (*group.files, holder))

    def _file(self, path: str) -> File:
        if path not in self._files:
            self._files[path] = File(path)
        return self._files[path]


def _links(group: h5g.GroupID) -> list[tuple[bytes, int, int]]:
    """Each member's name, kind of link and address; in creation order if the file keeps it."""
    found: list[tuple[int, bytes, int, int]] = []

    def note(name: bytes, link: Any) -> None:
        found.append((link.corder if link.corder_valid else 0, name, link.type, link.u))

    group.links.iterate(note, info=True)
    return [member[1:] for member in sorted(found)]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str | int | float) else None
