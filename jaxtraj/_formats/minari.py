"""Minari: a `data` folder with `main_data.hdf5`, or with an Arrow or Parquet file per episode."""

import contextlib
import functools
import math
import os
import re
from typing import Any, cast

import numpy as np

from jaxtraj._base.errors import FormatError, Unsupported, listing, require, warn
from jaxtraj._base.loose_values import as_bool, as_dict, as_int
from jaxtraj._base.paths import Wants, natural_key, root
from jaxtraj._columns.encoded import ByteStrings, EncodedFrames, as_byte_strings
from jaxtraj._columns.image_codec import MAX_PIXELS
from jaxtraj._columns.stored import (
    MAX_DEPTH,
    Arrays,
    LoadedArray,
    SlicedArray,
    StoredArray,
    Unreadable,
)
from jaxtraj._containers.arrow.episode_file import (
    ArrowBytes,
    ArrowLeaf,
    Field,
    leaf_values,
    open_episode,
)
from jaxtraj._containers.hdf5.describe import describe_with_bytes
from jaxtraj._containers.hdf5.file import damage_as_format_error, open_hdf5
from jaxtraj._containers.hdf5.quick_store import QuickHDF5Store
from jaxtraj._formats.hdf5_reader import HDF5Reader
from jaxtraj._formats.reader import Contents, Entry, Listing, Probe, ReadOptions
from jaxtraj._io.files import File
from jaxtraj._io.locations import Location
from jaxtraj._io.metadata import embedded_json, read_json, wrong_content

_MAIN_FILE = "main_data.hdf5"
_METADATA = "metadata.json"
_RENAMES = {
    "observations": "obs",
    "actions": "action",
    "rewards": "reward",
    "terminations": "terminated",
    "truncations": "truncated",
}
_SUCCESS_PATHS = ("infos/success", "infos/is_success")
_ARROW_BLOCK_ROWS = 32768
_UINT8 = np.dtype(np.uint8)


class MinariReader(HDF5Reader):
    format = "minari"
    opt_in = ("infos",)

    def __init__(self, location: Location, options: ReadOptions) -> None:
        path, is_folder = location.path, location.is_folder()
        main_file = os.path.join(path, _MAIN_FILE) if is_folder else path
        super().__init__(location, options, QuickHDF5Store(main_file, describe_with_bytes))
        self._folder = path if is_folder else os.path.dirname(path)
        self._is_hdf5 = os.path.lexists(main_file)
        # The shape of a step, for each leaf of the spaces that has one.
        self._shapes: dict[str, tuple[int, ...]] = {}

    @classmethod
    def recognises(cls, probe: Probe) -> bool:
        """Takes the `data` folder, which discovery reaches from the dataset's own."""
        if not probe.is_folder:
            names = (name for name in probe.hdf5_names if re.fullmatch(r"episode_[0-9]+", name))
            if (first := min(names, default=None)) is None:
                return False
            with damage_as_format_error(probe.path), open_hdf5(probe.path) as file:
                return f"{first}/terminations" in file
        if any(probe.has(f"0/part-0.{suffix}") for suffix in ("arrow", "parquet")):
            return probe.has(_METADATA) or probe.has(f"0/{_METADATA}")
        if probe.has(_MAIN_FILE):
            return True
        with contextlib.suppress(FormatError, OSError):
            metadata = read_json((probe.location / _METADATA).file())
            return {"data_format", "total_episodes"} <= metadata.keys()
        return False

    def listing(self) -> Listing:
        metadata_path = os.path.join(self._folder, _METADATA)
        if self._is_hdf5:
            _require_data(self.store.path)
            names = self.store.numbered("", "episode_")
        else:
            names = [name for name in os.listdir(self._folder) if re.fullmatch("[0-9]+", name)]
            names = sorted(names, key=natural_key)
        if os.path.exists(metadata_path) or not self._is_hdf5:
            metadata = read_json(Location(metadata_path).file())
        else:  # Before version 0.5, the file's attributes held it.
            with damage_as_format_error(self.store.path):
                metadata = self.store.attributes("")
        if not names and metadata.get("data_format") == "hdf5":
            _require_data(self.store.path)
        if names and (listed := as_int(metadata.get("total_episodes"))) not in (None, len(names)):
            warn(
                f"{self.path}: its metadata lists {listed} episodes, but it holds {len(names)}. "
                "The download or the recording may be incomplete. Going on with those."
            )
        for name, path in (("observation_space", "obs"), ("action_space", "action")):
            _add_shapes(embedded_json(metadata.get(name)) or metadata.get(name), path, self._shapes)
        env_spec = embedded_json(metadata.get("env_spec")) or as_dict(metadata.get("env_spec"))
        self.info = metadata | {"env_spec": env_spec, "env_id": env_spec.get("id"), "splits": []}
        if self._is_hdf5:
            return Listing([Entry(name, self.store.path) for name in names], self.info)
        return Listing([Entry(name, os.path.join(self._folder, name)) for name in names], self.info)

    def contents(self, entry: Entry, wants: Wants) -> Contents:
        def needs(path: str) -> bool:
            return path == "infos" or path in _SUCCESS_PATHS or wants(path)

        with damage_as_format_error():
            read = self._from_hdf5 if self._is_hdf5 else self._from_arrow
            length, arrays, stored = read(entry, needs)
            known = {"success": _success(arrays, length), "seed": as_int(stored.get("seed"))}
        for path, array in arrays.items():
            # Row 0 is from the reset, and success may show in the last row alone.
            rows = array.shape[0] if isinstance(array, StoredArray) else None
            if root(path) == "infos" and rows == length + 1:
                arrays[path] = SlicedArray(cast(StoredArray, array), 1, length + 1)
        meta = {"env_id": self.info["env_id"]} | stored | known | {"task": None, "splits": ()}
        return Contents(length, arrays, meta)

    def _from_hdf5(self, entry: Entry, wants: Wants) -> tuple[int, Arrays, dict[str, Any]]:
        length, stored = self.episode_arrays(entry.name, _RENAMES, lambda p: wants(_numbered(p)))
        paths = list(stored)
        if any("/_index_" in path for path in paths):  # HDF5 lists item 10 before item 2.
            paths.sort(key=natural_key)
        arrays: Arrays = {}
        for name in paths:
            path, array = _numbered(name), stored[name]
            if (strings := as_byte_strings(array)) and self._is_encoded(path, strings):
                arrays[path] = self._frames(path, strings)
            elif not isinstance(array, ByteStrings):
                arrays[path] = array
        return length, arrays, _nested(self.store.attributes(entry.name))

    def _is_encoded(self, path: str, strings: ByteStrings) -> bool:
        """Told by the shapes: `jpeg_encoding` is set without images, and absent in old files."""
        if root(path) not in ("obs", "action"):
            return False
        return len(self._shapes[path]) > 1 if path in self._shapes else strings.begins_with_image()

    def _frames(self, path: str, source: ByteStrings) -> StoredArray | Unreadable:
        try:
            require("simplejpeg", "minari", "Decoding Minari's JPEG frames")
        except ImportError as error:
            return error
        if len(shape := self._shapes.get(path, ())) in (2, 3):
            if math.prod(shape[:2]) > MAX_PIXELS or math.prod(shape[2:]) > 4:
                return FormatError(
                    f"its space has the shape {shape}, over the limit for a JPEG frame. Repair "
                    f"{_METADATA}, or download it again."
                )
            return EncodedFrames(source, shape, _UINT8)
        try:
            shape = EncodedFrames.like_first(source).shape[1:]
        except FormatError as error:
            return error
        except ImportError as error:
            return error
        return EncodedFrames(source, shape[:2] if shape[2] == 1 else shape, _UINT8)

    def _from_arrow(self, entry: Entry, wants: Wants) -> tuple[int, Arrays, dict[str, Any]]:
        members = os.listdir(entry.file) if os.path.isdir(entry.file) else []
        parts = list(filter(re.compile(r"part-[0-9]+\.(arrow|parquet)").fullmatch, members))
        if len(parts) != 1:
            raise FormatError(
                f"expected one file part-0.arrow or part-0.parquet, found {listing(parts)}. "
                "Download the dataset again, or leave the episode out with on_error='skip'."
            )
        stored = (
            read_json(File(os.path.join(entry.file, _METADATA))) if _METADATA in members else {}
        )
        _require_data(path := os.path.join(entry.file, parts[0]))
        file = File(path)
        with open_episode(file) as episode:
            fields = {p: field for field in episode.fields if wants(p := _path_of(field.names))}
            small = [field.names for field in fields.values() if not field.is_large]
            table = episode.read([("rewards",), *small])
            length = _arrow_length(
                table.num_rows, episode.blocks, as_int(stored.get("total_steps"))
            )
            arrays: Arrays = {}
            for path, field in fields.items():
                rows = table.num_rows if root(path) in ("obs", "infos") else length
                try:
                    if field.dtype is not None:
                        arrays[path] = self._arrow_leaf(file, table, path, field, rows)
                    elif root(path) != "infos":
                        arrays[path] = self._frames(path, ArrowBytes(rows, file, field))
                except FormatError as error:
                    arrays[path] = Unsupported(str(error)) if root(path) == "infos" else error
        return length, arrays, stored

    def _arrow_leaf(
        self, file: File, table: Any, path: str, field: Field, rows: int
    ) -> StoredArray:
        shape = None
        if field.width is not None:  # Stored flat; the spaces or the field tell the shape.
            shape = self._shapes.get(path, (field.width,)) if field.shape is None else field.shape
            if math.prod(shape) != field.width:
                raise FormatError(
                    f"it has {field.width} values a step, but its declared shape is {shape}. "
                    "The metadata may be another dataset's; download the dataset again."
                )
            if field.is_large:
                return ArrowLeaf((rows, *shape), file, field)
        values = leaf_values(table, field, rows)
        if shape is not None:
            values = values.reshape(rows, *shape)
        # A view would keep the whole table in memory, images included.
        return LoadedArray(values.copy(), (file,))


def _require_data(path: str) -> None:
    if not os.path.isfile(path):
        raise FormatError("this file of the dataset is missing. Download it.", file=path)
    with open(path, "rb", buffering=0) as stream:
        if cause := wrong_content(stream.read(1024)):
            raise FormatError(cause, file=path)


def _arrow_length(rows: int, blocks: int, listed: int | None) -> int:
    """Every column is padded to as many rows as there are observations."""
    if blocks > 1 and rows > _ARROW_BLOCK_ROWS:
        raise FormatError(
            f"it has {rows} rows in {blocks} blocks. Minari writes the blocks of an episode of "
            f"over {_ARROW_BLOCK_ROWS} rows in no fixed order, and does not record it. Record it "
            "with data_format='hdf5', or leave it out with on_error='skip'."
        )
    if listed not in (None, rows - 1, rows):
        raise FormatError(
            f"its file holds {rows - 1} steps, but the {_METADATA} beside it says {listed}. "
            "Download both again, or use on_error='skip'."
        )
    return max(0, rows - 1) if listed is None else max(0, listed)


def _path_of(names: tuple[str, ...]) -> str:
    return "/".join([_RENAMES.get(names[0], names[0]), *names[1:]])


@functools.lru_cache(maxsize=4096)
def _numbered(path: str) -> str:
    """`obs/_index_0` as `obs/0`."""
    return re.sub(r"/_index_([0-9]+)(?=/|$)", r"/\1", path)


def _add_shapes(space: Any, path: str, shapes: dict[str, tuple[int, ...]]) -> None:
    space = as_dict(space)
    members = space.get("subspaces")
    if isinstance(members, dict | list):
        named = members.items() if isinstance(members, dict) else enumerate(members)
        for name, member in named if path.count("/") < MAX_DEPTH else ():
            _add_shapes(member, f"{path}/{name}", shapes)
        return
    sizes = space.get("n") if space.get("type") == "MultiBinary" else space.get("shape")
    if space.get("type") == "MultiDiscrete":
        sizes, level = [], space.get("nvec")
        while isinstance(level, list) and level:
            sizes, level = [*sizes, len(level)], level[0]
    sizes = [sizes] if isinstance(sizes, int) else sizes
    if isinstance(sizes, list) and all(type(size) is int and 0 < size < 1 << 16 for size in sizes):
        shapes[path] = tuple(sizes)


def _success(arrays: Arrays, length: int) -> bool | None:
    for path in _SUCCESS_PATHS:
        flags = arrays.get(path)
        if isinstance(flags, StoredArray) and math.prod(flags.shape[1:]) == 1:
            is_per_step = length and flags.shape[0] in (length, length + 1)
            return as_bool(flags.load().item(-1)) if is_per_step else None
    return None


def _nested(attributes: dict[str, Any]) -> dict[str, Any]:
    """`{"options/goal": 1}` as `{"options": {"goal": 1}}`, which is how Arrow datasets hold it."""
    tree: dict[str, Any] = {}
    for key, value in attributes.items():
        *branches, name = str(key).split("/", MAX_DEPTH)
        node = tree
        for branch in branches:
            node[branch] = as_dict(node.get(branch))
            node = node[branch]
        node[name] = value
    return tree
