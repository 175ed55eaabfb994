"""The reader of one HDF5 or `.npz` file in a layout of its owner's making."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxtraj._arrays.array import Array, Arrays, Unreadable
from jaxtraj._arrays.images import ByteStrings, EncodedFrames, SwappedChannels, as_byte_strings
from jaxtraj._base.errors import FormatError, Unsupported
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.loose_values import as_rate
from jaxtraj._base.paths import Wants, natural_key, overlaps
from jaxtraj._containers.hdf5.describe import NOT_NUMBERS
from jaxtraj._containers.hdf5.library import is_hdf5
from jaxtraj._containers.hdf5.store import HDF5Store
from jaxtraj._containers.npz import Pickled, read_archive
from jaxtraj._formats.aloha import BYTE_COUNTS, OpenCVFrames
from jaxtraj._formats.arrays.advice import conversion, explain, likely_actions, working_calls
from jaxtraj._formats.arrays.layout import EpisodeLayout, kept_out, lay_out
from jaxtraj._formats.arrays.marks import EPISODE_TERMINALS, KINDS, Doubt, joined, possible_kind
from jaxtraj._formats.reader import (
    Contents,
    Entry,
    Listing,
    Probe,
    Reader,
    ReadOptions,
    note_kept_out,
    with_standard_keys,
)
from jaxtraj._formats.saved.manifest import MANIFEST, MARKER
from jaxtraj._io.files import File
from jaxtraj._io.locations import Location
from jaxtraj._io.metadata import read_json, wrong_content

_SUFFIXES = (".npz", ".h5", ".hdf5", ".hdf")
_TASK_KEYS = ("task", "instruction", "language_instruction", "language", "language_raw")
_GENERIC_NAMES = ("", "data", "demo", "episode", "rollout", "traj", "trajectory")
_FOLDER_JSON = ("meta.json", "metadata.json")
# No image file is shorter.
_LEAST_IMAGE_BYTES = 64

# A group's arrays, and its attributes and single values.
_Group = tuple[Arrays, dict[str, Any]]


class ArraysReader(Reader):
    """One file. Its arrays are described and cut into episodes while it is listed.

    Nothing here knows the layout but from names and shapes. So whatever they leave open is an
    error, which shows the calls that would settle it.
    """

    format = "arrays"
    option_names = ("episodes", *KINDS, "bgr")

    def __init__(self, location: Location, options: ReadOptions) -> None:
        super().__init__(location, options)
        _check(options.options)
        self._store: HDF5Store | None = None
        self._archive: _Group = {}, {}
        self._leaves: tuple[EpisodeLayout, Wants, Arrays] | None = None
        self._frames = EncodedFrames

    @classmethod
    def recognises(cls, probe: Probe) -> bool:
        if not probe.head.startswith(b"PK\x03\x04"):
            return probe.is_hdf5
        # By the name of the first member, since a zip of `.npz` files has ".npy" further on.
        length = int.from_bytes(probe.head[26:28], "little")
        return probe.location.file().head(30 + length).endswith(b".npy")

    def listing(self) -> Listing:
        try:
            self._open()
            return self._list()
        except FormatError as error:
            raise (error if error.file else error.within(self.path)) from error.__cause__
        finally:
            self._archive = {}, {}

    def contents(self, entry: Entry, wants: Wants) -> Contents:
        layout, number = entry.locator
        if self._leaves is None or self._leaves[0] is not layout or self._leaves[1] is not wants:
            leaves = {p: self._leaf(array) for p, array in layout.arrays.items() if wants(p)}
            self._leaves = layout, wants, leaves
        arrays, start, length = self._leaves[2], layout.edges[number], layout.lengths[number]
        if length == layout.edges[-1] and len(layout.lengths) == 1:
            return Contents(length, arrays)
        if not layout.with_terminal:
            return Contents(length, arrays, start=start)
        own = dict(arrays)
        for path, array in arrays.items():
            if isinstance(array, Array):
                extra = path in layout.with_terminal
                first = start + number * extra
                own[path] = array.part(first, first + length + extra)
        return Contents(length, own)

    def close(self) -> None:
        self._leaves = None
        if self._store is not None:
            self._store.close()

    def _open(self) -> None:
        file = self.location.file()
        archive = read_archive(file)
        if archive is not None:
            self._archive = archive
        elif is_hdf5(self.location):
            self._store = HDF5Store(self.location)
        else:
            raise FormatError(
                wrong_content(file.head())
                or f"neither an HDF5 nor an .npz file; it begins with {file.head(16)!r}. Download "
                "or write it again."
            )

    def _list(self) -> Listing:
        stem = os.path.splitext(self.location.name)[0]
        pattern = self.options.options.get("episodes", "/").strip("/")
        shared = self._json_beside(stem)
        if pattern in ("", "axis"):
            arrays, values = self._group("")
            shared = shared | values
            entries = self._entries(self._name(stem), arrays, shared)
        else:
            entries, shared = [], shared | self._root_values()
            for group in self._matching(pattern.split("/")):
                try:
                    arrays, values = self._group(group)
                    entries += self._entries(group, arrays, shared | values, is_group=True)
                except FormatError as error:
                    entries.append(Entry(group, self.path, error=error))
            if not entries:
                arrays, values = self._group("")
                raise self._explained(f"no group matches {pattern!r}.", arrays, shared | values)
        if {MARKER, "length", "meta"} <= shared.keys():
            raise FormatError(
                f"this is one episode of a saved dataset, and needs the {MANIFEST} of that dataset "
                "beside it. Copy that too, and keep the episode's name."
            )
        fps = as_rate(shared.get("fps"))
        return Listing(entries, {"env_id": _text(shared.get("env_id")), "fps": fps, "splits": []})

    def _name(self, stem: str) -> str:
        """A stable split goes by name, so `episode_7/trajectory.npz` is called after its folder."""
        folder = self.location.parent
        names = (stem, folder.name, folder.parent.name)
        return next((name for name in names if name.lower() not in _GENERIC_NAMES), stem)

    def _entries(
        self, name: str, arrays: Arrays, values: dict, is_group: bool = False
    ) -> list[Entry]:
        try:
            layout = lay_out(arrays, self.options.options, self.options.rename)
        except Doubt as doubt:
            if is_group:
                raise
            pickled = [key for key, array in arrays.items() if isinstance(array, Pickled)]
            if pickled and not (doubt.choices or likely_actions(arrays)):
                raise FormatError(str(arrays[pickled[0]]), key=pickled[0]) from None
            raise self._explained(str(doubt), arrays, values) from None
        self._note_corrections(arrays, layout)
        if "bgr" not in self.options.options and any(x.endswith(BYTE_COUNTS) for x in arrays):
            self._frames = OpenCVFrames
        count, columns = len(layout.lengths), layout.columns
        metas = [_meta(values)] * count
        for number in range(count if columns else 0):
            metas[number] = _meta(values | {key: own[number] for key, own in columns.items()})
        is_cut = count > 1 or any(kind in self.options.options for kind in KINDS)
        if not (is_cut or "episodes" in self.options.options):
            _require_whole(metas[0], layout.lengths[0])
        return [
            Entry(
                f"{name}/episode_{number}" if is_cut else name,
                self.path,
                meta,
                locator=(layout, number),
            )
            for number, meta in enumerate(metas)
        ]

    def _group(self, group: str) -> _Group:
        if self._store is not None:
            arrays, values = self._store.arrays_and_values(group)
            values = {name: value for name, value in values.items() if value is not None}
            return arrays, self._store.attributes(group) | values
        arrays, values = (_under(members, group) for members in self._archive)
        pickled = [path for path, array in arrays.items() if isinstance(array, Pickled)]
        for path in pickled:
            members = [f"{group}/{name}".lstrip("/") for name in dict.fromkeys([path, *pickled])]
            arrays[path] = Pickled(f"{arrays[path]} {conversion(self.path, members)}")
        return arrays, values

    def _root_values(self) -> dict[str, Any]:
        if self._store is not None:
            return self._store.attributes("")
        return {name: value for name, value in self._archive[1].items() if "/" not in name}

    def _matching(self, parts: list[str]) -> list[str]:
        """The groups that a pattern matches, in natural order."""
        if self._store is None:
            split = (name.split("/") for name in self._archive[0])
            groups = {"/".join(name[: len(parts)]) for name in split if len(name) > len(parts)}
            return sorted((g for g in groups if overlaps("/".join(parts), g)), key=natural_key)
        store, found = self._store, [""]
        for part in parts:
            found = [
                f"{group}/{name}".lstrip("/")
                for group in found
                for name in sorted(store.names(group) or (), key=natural_key)
                if overlaps(part, name)
            ]
        return [group for group in found if not store.is_dataset(group)]

    def _json_beside(self, stem: str) -> dict[str, Any]:
        """The one of the file's own name, or else that of a folder that holds just this file."""
        folder = self.location.parent
        beside = self.options.shared.setdefault((_Folder, folder.path), _Folder(folder))
        beside.visits += 1
        for name in (f"{stem}.json", *_FOLDER_JSON):
            if (file := beside.find(name)) and (name not in _FOLDER_JSON or beside.has_one_file):
                try:
                    return read_json(file)
                except FormatError as error:
                    self.notice("unreadable_meta", f"left out of `meta`: {error}")
        return {}

    def _leaf(self, array: Array | Unreadable) -> Array | Unreadable:
        if not isinstance(array, Array):
            return array
        strings = as_byte_strings(array)
        try:
            if strings is not None and (strings is array or array.shape[1] >= _LEAST_IMAGE_BYTES):
                array = self._frames.like_first(strings) if strings.begins_with_image() else array
        except (FormatError, ImportError) as error:
            return error
        if isinstance(array, ByteStrings):
            return Unsupported(NOT_NUMBERS)
        has_colour = array.dtype == np.uint8 and len(array.shape) > 3 and array.shape[-1] in (3, 4)
        return SwappedChannels(array) if has_colour and self.options.options.get("bgr") else array

    def _explained(self, problem: str, arrays: Arrays, values: dict) -> FormatError:
        kept = {name: value for name, value in self.options.options.items() if name == "bgr"}
        calls = working_calls(arrays, self.options.rename, self._groups, self._leaf)
        # A stored length may stop a call that does not say that the file is one episode.
        whole = {"episodes": "/"} if "lengths" in map(possible_kind, values) else {}
        calls = [call | {"options": kept | (call["options"] or whole)} for call in calls]
        return FormatError(explain(problem, self.path, arrays, calls))

    def _groups(self, pattern: str) -> list[Arrays]:
        """The arrays of each group that matches; none for one that is unreadable."""
        groups: list[Arrays] = []
        for group in self._matching(pattern.split("/")):
            try:
                groups.append(self._group(group)[0])
            except FormatError:
                groups.append({})
        return groups

    def _note_corrections(self, arrays: Arrays, layout: EpisodeLayout) -> None:
        note_kept_out(self, kept_out(tuple(arrays)), "future states")
        others = [mark for mark in layout.marks if mark.name != EPISODE_TERMINALS]
        is_unasked = len(others) < len(layout.marks) and "ends" not in self.options.options
        if is_unasked and joined(others) != layout.edges[1:-1]:
            undo = {"ends": [mark.name for mark in others]} if joined(others) else {"episodes": "/"}
            self.corrected(f"cut episodes by {EPISODE_TERMINALS!r}", f"options={undo}")


class _Folder:
    """What the readers of one load share of a folder, so that a thousand of them list it once.

    A lone file is spared the listing, which would tie its index to whatever lies beside it.
    """

    def __init__(self, location: Location) -> None:
        self._location = location
        self.visits = 0

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(self._location.names())

    @cached_property
    def has_one_file(self) -> bool:
        return sum(name.lower().endswith(_SUFFIXES) for name in self._names) <= 1

    def find(self, name: str) -> File | None:
        return (self._location / name).find() if self.visits == 1 or name in self._names else None


def _check(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name == "bgr":
            is_valid, expected = isinstance(value, bool), "True or False"
        elif name == "ends" and isinstance(value, list | tuple):
            is_valid = bool(value) and all(isinstance(key, str) for key in value)
            expected = "a key or a list of keys"
        else:
            is_valid = isinstance(value, str)
            expected = "'axis', or a pattern such as 'runs/*'" if name == "episodes" else "a key"
        if not is_valid:
            raise TypeError(f"The option {name!r} must be {expected}, not {value!r}.")
    kinds = [kind for kind in KINDS if kind in options]
    if len(kinds) > 1:
        raise ValueError(f"The options {kinds[0]!r} and {kinds[1]!r} both mark episodes. Give one.")
    if options.get("episodes") == "axis" and kinds not in ([], ["lengths"]):
        raise ValueError(
            f"The option {kinds[0]!r} is for flat arrays. With episodes='axis', only 'lengths' "
            "can say where padding begins."
        )


def _require_whole(meta: Mapping[str, Any], steps: int) -> None:
    for key, value in meta.items():
        if type(value) is int and 1 < value < steps - 1 and possible_kind(key) == "lengths":
            raise FormatError(
                f"{key!r} is {value}, but the actions have {steps} rows, so they may be padded or "
                "hold several episodes. If they are one episode, pass options={'episodes': '/'}. "
                "Otherwise cut them yourself, for `jaxtraj.from_episodes` or `jaxtraj.Writer`."
            )


def _under(members: Mapping[str, Any], group: str) -> dict[str, Any]:
    start = f"{group}/" if group else ""
    return {name[len(start) :]: x for name, x in members.items() if name.startswith(start)}


def _meta(stored: dict[str, Any]) -> dict[str, Any]:
    tasks = filter(None, (_text(stored[key]) for key in _TASK_KEYS if key in stored))
    return with_standard_keys(stored) | {"task": next(tasks, None)}


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) else None
