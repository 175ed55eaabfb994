"""Walking an HDF5 file's groups, across its links, for their attributes and arrays."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5g, h5l, h5o, h5t

from jaxtraj._arrays.array import Array, Arrays
from jaxtraj._arrays.chunked import MAX_DEPTH, MAX_NODES
from jaxtraj._base.errors import FormatError, Unsupported
from jaxtraj._base.paths import Wants
from jaxtraj._containers.hdf5.arrays import VirtualArray
from jaxtraj._containers.hdf5.describe import from_h5py, from_header
from jaxtraj._containers.hdf5.headers import UNUSUAL
from jaxtraj._containers.hdf5.library import HDF5File
from jaxtraj._io.files import File
from jaxtraj._io.locations import Location

# HDF5's own limit on the soft and external links in one path.
_MAX_LINKS = 16
_MAX_VIRTUAL_DEPTH = 8
_MAX_PASSED = 32
_PLAIN_CLASSES = (h5t.INTEGER, h5t.FLOAT, h5t.STRING, h5t.ENUM)

# By name: the address of a hard link, the path of a soft one, or an external one's file and path.
_Members = dict[bytes, Any]


class _Node(NamedTuple):
    """A group or dataset. It holds nothing open.

    Attributes:
        name: Its path in `holder`, through hard links only.
        address: Of its header, where that is known.
        files: The holder's, then those whose links lead to it.
    """

    holder: HDF5File
    name: bytes
    address: int | None
    files: tuple[File, ...]


@dataclasses.dataclass(slots=True)
class _Walk:
    wants: Wants
    arrays: Arrays = dataclasses.field(default_factory=dict)
    visits: int = 0
    others: dict[str, _Node] = dataclasses.field(default_factory=dict)


class _NoSuchNode(FormatError):
    """A path or a link leads to nothing."""


class _Endless(FormatError):
    """Ends the walk of a whole top-level key."""


class HDF5Store:
    """The tree of one file, opened on first use and again after `close`. Not for several threads.

    Each node is read by the header parser if it can be, and else by h5py, so one unusual dataset
    costs only its own time. Links are followed here and not by HDF5, which reports a linked file
    that fails to open as if it did not exist.
    """

    def __init__(self, location: Location) -> None:
        self.location = location
        self.path = location.path
        self._holders: dict[str, HDF5File] = {}
        self._linked: HDF5File | None = None
        # The groups that paths have led through, such as the one that holds all episodes.
        self._passed: dict[_Node, _Members] = {}

    def close(self) -> None:
        self._passed.clear()
        for holder in self._holders.values():
            holder.close()

    def names(self, group: str) -> list[str] | None:
        """Those of a group's members, in stored order; `None` if there is no such group."""
        try:
            members = self._members(self._find(group))
        except _NoSuchNode:
            return None
        except FormatError as error:
            raise error.within(self.path) from error.__cause__
        return [name.decode(errors="replace") for name in members]

    def is_dataset(self, path: str) -> bool:
        """False for a group, and for what is too damaged to tell."""
        try:
            return not isinstance(self._read(self._find(path)), dict)
        except FormatError:
            return False

    def attributes(self, group: str, skip: Collection[str] = ()) -> dict[str, Any]:
        """A group's attributes of numbers or text, as plain Python values."""
        holder, name, address, _ = self._find(group)
        if holder.headers is not None and address is not None:
            try:
                return holder.headers.attributes(address, skip)
            except UNUSUAL:
                pass
        return holder.call(lambda handle: _attributes(handle, name, skip), reads_heaps=True)

    def arrays(self, group: str, renames: Mapping[str, str | None], wants: Wants) -> Arrays:
        """The wanted datasets under a group, by their path from it. Single values are left out.

        Args:
            group: Its path from the root.
            renames: New names for its direct members; `None` leaves one out.
            wants: Decides on paths after renaming.
        """
        top, walk = self._find(group), _Walk(wants)
        self._walk(top, self._members(top), "", renames, walk)
        return walk.arrays

    def arrays_and_values(self, group: str) -> tuple[Arrays, dict[str, Any]]:
        """All datasets under a group: the arrays, and the single values of numbers or text."""
        top, walk = self._find(group), _Walk(lambda path: True)
        self._walk(top, self._members(top), "", {}, walk)
        return walk.arrays, {
            path: node.holder.call(functools.partial(_single_value, node.name), reads_heaps=True)
            for path, node in walk.others.items()
        }

    def _walk(
        self,
        group: _Node,
        members: _Members,
        prefix: str,
        renames: Mapping[str, str | None],
        walk: _Walk,
    ) -> None:
        seen, is_too_deep = set(), prefix.count("/") >= MAX_DEPTH
        for link, target in members.items():
            stored_name = link.decode(errors="replace")
            name = renames.get(stored_name, stored_name)
            if name is None or not walk.wants(path := prefix + name):
                continue
            if name in seen:
                raise FormatError(f"two of its members would both be {path!r}. Rename one.")
            seen.add(name)
            walk.visits += 1
            try:
                if is_too_deep or walk.visits > MAX_NODES:
                    raise _Endless(
                        f"it nests over {MAX_DEPTH} levels deep or holds over {MAX_NODES} "
                        "members, so its links probably form a cycle. Remove that link, or "
                        "leave the key out with `exclude`."
                    )
                node = self._follow(group, link, target)
                found = self._read(node)
                if isinstance(found, dict):
                    self._walk(node, found, path + "/", {}, walk)
                elif found is not None:
                    walk.arrays[path] = found
                else:
                    walk.others[path] = node
            except FormatError as error:
                if prefix and isinstance(error, _Endless):
                    raise
                walk.arrays[path] = error

    def _read(self, node: _Node, depth: int = 0) -> _Members | Array | Unsupported | None:
        """A group's members or a dataset's array; `None` for anything else."""
        holder, name, address, files = node
        if (headers := holder.headers) is not None and address is not None:
            try:
                parsed = headers.node(address)
                if isinstance(parsed, dict):
                    return parsed
                return from_header(parsed, headers, name, files)
            except UNUSUAL:
                pass
        found = holder.call(functools.partial(_read_with_h5py, node))
        if type(found) is VirtualArray:
            found.files = tuple(dict.fromkeys([*files, *self._virtual_sources(node, depth)]))
            if remote := [file for file in found.files if file.is_remote]:
                # HDF5 opens the sources by itself, even to tell the shape.
                for file in remote:
                    file.by_path(lambda path: None)
                holder.close()
                return self._read(node, depth)
        return found

    def _members(self, node: _Node) -> _Members:
        found = self._passed[node] if node in self._passed else self._read(node)
        if not isinstance(found, dict):
            raise _NoSuchNode(f"{os.fsdecode(node.name)!r} is not a group. Remove or rename it.")
        return found

    def _find(self, path: str) -> _Node:
        return self._descend(self._root(self.location), path.encode(), itertools.count())

    def _descend(self, node: _Node, path: bytes, links: Iterator[int]) -> _Node:
        for link in path.split(b"/"):
            if link not in (b"", b"."):
                members = self._members(node)
                # The first to be passed are those above all episodes, which are the large ones.
                if len(self._passed) < _MAX_PASSED:
                    self._passed[node] = members
                if link not in members:
                    raise _NoSuchNode(f"it has no {os.fsdecode(path)!r}.")
                node = self._follow(node, link, members[link], links)
        return node

    def _follow(
        self, group: _Node, link: bytes, target: Any, links: Iterator[int] | None = None
    ) -> _Node:
        """Where a member of a group leads. `links` counts those on the way here."""
        if isinstance(target, int):
            return _Node(group.holder, group.name + b"/" + link, target, group.files)
        *other_file, path = target if isinstance(target, tuple) else (target,)
        links = links or itertools.count()
        try:
            if next(links) >= _MAX_LINKS:
                raise _NoSuchNode("its links form a cycle.")
            if other_file:
                location = _search(os.fsdecode(other_file[0]), group.holder, "HDF5_EXT_PREFIX")
                group = self._root(location, group.files)
            elif path.startswith(b"/"):
                group = self._root(group.holder.location, group.files[1:])
            return self._descend(group, path, links)
        except FormatError as error:
            raise _NoSuchNode(
                f"it is a link to {os.fsdecode(b':'.join([*other_file, path]))!r}, which is "
                "missing or unreadable. Put the linked file beside this one, or leave the key out "
                "with `exclude`."
            ) from error

    def _root(self, location: Location, linking: tuple[File, ...] = ()) -> _Node:
        holder = self._holders.get(location.path)
        if holder is None:
            holder = self._holders[location.path] = HDF5File(location)
        if location.path != self.path and holder is not self._linked:
            if self._linked is not None:
                self._linked.close()  # There may be a file for each episode.
            self._linked = holder
        address = None if holder.headers is None else holder.headers.root
        return _Node(holder, b"", address, (holder.file, *linking))

    def _virtual_sources(self, node: _Node, depth: int) -> Iterator[File]:
        """The files behind a virtual dataset. HDF5 would give fill values for a missing one."""
        if depth > _MAX_VIRTUAL_DEPTH:
            raise FormatError("its virtual sources form a cycle. Write the dataset again.")
        sources = node.holder.call(
            lambda handle: {(s.file_name, s.dset_name) for s in handle[node.name].virtual_sources()}
        )
        for file_name, name in sorted(sources):
            location = node.holder.location
            try:
                if file_name != ".":
                    location = _search(file_name, node.holder, "HDF5_VDS_PREFIX")
            except _NoSuchNode:
                raise FormatError(
                    f"it is a virtual dataset whose source file {file_name!r} is missing. "
                    f"Put that file in {location.parent.path}, or leave the key out with `exclude`."
                ) from None
            try:
                source = self._descend(self._root(location), name.encode(), itertools.count())
                if isinstance(found := self._read(source, depth + 1), dict):
                    raise _NoSuchNode("it is a group.")
            except _NoSuchNode:
                raise FormatError(
                    f"its virtual source {location.path} has no {name!r}. Restore that file."
                ) from None
            yield from found.files if isinstance(found, Array) else source.files


def _search(name: str, holder: HDF5File, variable: str) -> Location:
    """The file that a link or a virtual dataset names, looked for in HDF5's own order."""
    folder = holder.location.parent
    if folder.is_remote:  # HDF5 looks there first too, in the copy that has the same layout.
        if (folder / name).find() is None:
            raise _NoSuchNode(f"there is no file {name!r}.")
        return folder / name
    prefixes = os.environ.get(variable, "").replace("${ORIGIN}", folder.path + os.sep)
    folders = [os.path.abspath(prefix) for prefix in prefixes.split(os.pathsep) if prefix]
    folders += [folder.path, os.getcwd(), holder.location.resolved().parent.path]
    relative = os.path.basename(name) if os.path.isabs(name) else name
    for path in [name] * os.path.isabs(name) + [os.path.join(base, relative) for base in folders]:
        if (folder / path).find() is not None:
            return folder / path
    raise _NoSuchNode(f"there is no file {name!r}.")


def _read_with_h5py(node: _Node, handle: h5py.File) -> _Members | Array | Unsupported | None:
    opened = h5o.open(handle.id, node.name or b"/")
    if isinstance(opened, h5d.DatasetID):
        return from_h5py(opened, node.name, node.files, node.holder.is_flushed)
    if not isinstance(opened, h5g.GroupID):
        return None
    found: list[tuple[int, bytes, int, int]] = []

    def note(name: bytes, link: Any) -> None:
        found.append((link.corder if link.corder_valid else 0, name, link.type, link.u))

    opened.links.iterate(note, info=True)
    return {
        name: address if kind == h5l.TYPE_HARD else opened.links.get_val(name)
        for _, name, kind, address in sorted(found)  # In creation order if the file keeps it.
    }


def _attributes(handle: h5py.File, name: bytes, skip: Collection[str]) -> dict[str, Any]:
    stored = h5py.Group(h5g.open(handle.id, name or b"/")).attrs
    return {
        key: _plain(stored[key])
        for key in stored
        if isinstance(key, str)
        and key not in skip
        # Reading other classes crashes HDF5 if their type is damaged.
        and stored.get_id(key).get_type().get_class() in _PLAIN_CLASSES
    }


def _single_value(name: bytes, handle: h5py.File) -> Any:
    opened = h5o.open(handle.id, name)
    is_plain = isinstance(opened, h5d.DatasetID) and opened.get_type().get_class() in _PLAIN_CLASSES
    return _plain(h5py.Dataset(opened)[()]) if is_plain else None


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str | int | float) else None
