"""Minari: a `data` folder with `main_data.hdf5`, or with an Arrow or Parquet file per episode."""

import contextlib
import functools
import math
import re
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._arrays.array import LARGE_ROW_BYTES, Array, Arrays, Unreadable
from jaxtraj._arrays.chunked import MAX_DEPTH
from jaxtraj._arrays.image_codec import MAX_PIXELS
from jaxtraj._arrays.images import ByteStrings, EncodedFrames, as_byte_strings
from jaxtraj._arrays.views import MemoryArray
from jaxtraj._base.errors import FormatError, Unsupported, listing, require, warn
from jaxtraj._base.loose_values import as_bool, as_dict, as_int
from jaxtraj._base.paths import Wants, natural_key, root
from jaxtraj._containers.arrow.arrays import ArrowArray, ArrowBytes
from jaxtraj._containers.arrow.many_files import Columns, read_columns
from jaxtraj._containers.arrow.table import Schema
from jaxtraj._containers.arrow.values import Field, to_numpy
from jaxtraj._formats.hdf5_reader import HDF5Reader
from jaxtraj._formats.reader import (
    Contents,
    Entry,
    Listing,
    Probe,
    ReadOptions,
    missing_numbers,
    remedy_for_missing,
)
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
_ARROW_PART = re.compile(r"part-[0-9]+\.(arrow|parquet)")
_ARROW_BLOCK_ROWS = 32768
# Arrow and Parquet episodes are read together, up to this many, and this many bytes of files.
_AHEAD_EPISODES = 128
_AHEAD_BYTES = 16 << 20
_UINT8 = np.dtype(np.uint8)


class _ArrowLeaf(NamedTuple):
    """What a schema and the spaces say of a leaf. Episodes repeat it, so it is worked out once.

    Attributes:
        shape: Of a step, for a leaf that is stored flat.
        is_small: Whether it will be in RAM anyway, and so is read while its file is open.
        has_terminal: Whether its last row is data. In the other leaves it is padding.
        is_promised: Whether every step must have numbers of one shape. In other leaves, nulls and
            uneven lists are no damage.
    """

    path: str
    field: Field
    shape: tuple[int, ...] | None
    is_small: bool
    has_terminal: bool
    is_promised: bool


# An episode's own metadata, its file, and its small leaves.
_ArrowEpisode = tuple[dict[str, Any], File, Columns]


class MinariReader(HDF5Reader):
    format = "minari"
    opt_in = ("infos",)

    def __init__(self, location: Location, options: ReadOptions) -> None:
        self._main = location / _MAIN_FILE if location.is_folder() else location
        super().__init__(location, options, self._main)
        self._folder = self._main.parent
        self._is_hdf5 = self._main.exists() or self._main.link_target() is not None
        # The shape of a step, for each leaf of the spaces that has one.
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._arrow_leaves = functools.lru_cache(maxsize=8)(self._wanted_leaves)
        self._ahead: dict[Wants, dict[int, _ArrowEpisode | FormatError]] = {}

    @classmethod
    def recognises(cls, probe: Probe) -> bool:
        """Takes the `data` folder, which discovery reaches from the dataset's own."""
        if not probe.is_folder:
            names = (name for name in probe.hdf5_names if re.fullmatch(r"episode_[0-9]+", name))
            if (first := min(names, default=None)) is None:
                return False
            return "terminations" in (probe.hdf5_group(first) or ())
        if any(probe.has(f"0/part-0.{suffix}") for suffix in ("arrow", "parquet")):
            return probe.has(_METADATA) or probe.has(f"0/{_METADATA}")
        if probe.has(_MAIN_FILE):
            return True
        with contextlib.suppress(FormatError):
            metadata = read_json((probe.location / _METADATA).file())
            return {"data_format", "total_episodes"} <= metadata.keys()
        return False

    def listing(self) -> Listing:
        if self._is_hdf5:
            _require_data(self._main)
            names = self.episode_names("", "episode_")
        else:
            names = [name for name in self._folder.names() if re.fullmatch("[0-9]+", name)]
        if (self._folder / _METADATA).exists() or not self._is_hdf5:
            metadata = read_json((self._folder / _METADATA).file())
        else:  # Before version 0.5, the file's attributes held it.
            metadata = self.shared_attributes("")
        if not names and metadata.get("data_format") == "hdf5":
            _require_data(self._main)
        declared = as_int(metadata.get("total_episodes"))
        # A copy can lose the folders of episodes, but not the groups of one file.
        is_short = bool(names) and not self._is_hdf5 and len(names) < (declared or 0)
        if names and declared not in (None, len(names)) and not is_short:
            warn(
                f"{self.path}: its metadata lists {declared} episodes, but it holds {len(names)}. "
                "The count is taken to be stale."
            )
        for name, path in (("observation_space", "obs"), ("action_space", "action")):
            _add_shapes(embedded_json(metadata.get(name)) or metadata.get(name), path, self._shapes)
        env_spec = embedded_json(metadata.get("env_spec")) or as_dict(metadata.get("env_spec"))
        self.info = metadata | {"env_spec": env_spec, "env_id": env_spec.get("id"), "splits": []}
        if self._is_hdf5:
            entries = [self.entry(name, {}) for name in names]
        else:
            self._folders = [self._folder / name for name in names]
            entries = [
                Entry(names[number], folder.path, locator=number)
                for number, folder in enumerate(self._folders)
            ]
        if declared and is_short:
            entries += self._lost(names, declared)
            entries.sort(key=lambda entry: int(entry.name))
        return Listing(entries, self.info, may_be_empty=declared == 0, opt_in=self.opt_in)

    def contents(self, entry: Entry, wants: Wants) -> Contents:
        read = self._from_hdf5 if self._is_hdf5 else self._from_arrow
        length, arrays, stored = read(entry, wants)
        known = {"success": _success(arrays, length), "seed": as_int(stored.get("seed"))}
        for path, array in arrays.items():
            # Row 0 is from the reset, and success may show in the last row alone.
            is_info = path.startswith("infos") and root(path) == "infos"
            if is_info and isinstance(array, Array) and array.shape[0] == length + 1:
                arrays[path] = array.part(1, length + 1)
        meta = {"env_id": self.info["env_id"]} | stored | known | {"task": None, "splits": ()}
        return Contents(length, arrays, meta)

    def close(self) -> None:
        super().close()
        self._ahead = {}

    def _lost(self, names: list[str], declared: int) -> list[Entry]:
        """An entry for each episode that has no folder."""
        reason = (
            f"its folder is missing: {_METADATA} lists {declared} episodes, and {len(names)} are "
            f"here. {remedy_for_missing()}"
        )
        lost = missing_numbers(set(map(int, names)), declared)[: declared - len(names)]
        return [
            Entry(name, (self._folder / name).path, error=FormatError(reason))
            for name in map(str, lost)
        ]

    def _from_hdf5(self, entry: Entry, wants: Wants) -> tuple[int, Arrays, dict[str, Any]]:
        length, stored = self.episode_arrays(
            entry.name, _RENAMES, lambda path: _needs(wants, _numbered(path))
        )
        paths = list(stored)
        if any("/_index_" in path for path in paths):  # HDF5 lists item 10 before item 2.
            paths.sort(key=natural_key)
        arrays: Arrays = {}
        for name in paths:
            path, array = _numbered(name), stored[name]
            if (strings := as_byte_strings(array)) and self._is_encoded(path, strings):
                arrays[path] = self._frames(path, strings)
            else:
                arrays[path] = _opaque_bytes() if isinstance(array, ByteStrings) else array
        return length, arrays, _nested(self.store.attributes(entry.name))

    def _is_encoded(self, path: str, strings: ByteStrings) -> bool:
        """Told by the shapes: `jpeg_encoding` is set without images, and absent in old files."""
        if root(path) not in ("obs", "action"):
            return False
        return len(self._shapes[path]) > 1 if path in self._shapes else strings.begins_with_image()

    def _frames(self, path: str, source: ByteStrings) -> Array | Unreadable:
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
        except (FormatError, ImportError) as error:
            return error
        return EncodedFrames(source, shape[:2] if shape[2] == 1 else shape, _UINT8)

    def _from_arrow(self, entry: Entry, wants: Wants) -> tuple[int, Arrays, dict[str, Any]]:
        if entry.locator not in (ahead := self._ahead.get(wants, {})):
            # Few at first, since `load` may want only the first episode.
            count = min(2 * len(ahead) or 1, _AHEAD_EPISODES)
            self._ahead[wants] = ahead = self._read_ahead(entry.locator, count, wants)
        if isinstance(episode := ahead[entry.locator], FormatError):
            raise episode
        stored, file, columns = episode
        length = _arrow_length(columns.rows, columns.groups, as_int(stored.get("total_steps")))
        arrays: Arrays = {}
        for leaf in self._arrow_leaves(columns.schema, wants):
            rows = columns.rows if leaf.has_terminal else length
            try:
                column = columns.values.get(leaf.field.names)
                arrays[leaf.path] = self._arrow_array(leaf, rows, file, column)
            except FormatError as error:
                arrays[leaf.path] = error
        return length, arrays, stored

    def _read_ahead(
        self, first: int, count: int, wants: Wants
    ) -> dict[int, _ArrowEpisode | FormatError]:
        """Up to `count` episodes from number `first` on. Together they cost half as much."""

        @functools.cache
        def small(schema: Schema) -> list[tuple[str, ...]]:
            leaves = self._arrow_leaves(schema, wants)
            return [leaf.field.names for leaf in leaves if leaf.is_small]

        episodes: dict[int, _ArrowEpisode | FormatError] = {}
        found: dict[int, tuple[dict[str, Any], File]] = {}
        nbytes = 0
        for number, folder in enumerate(self._folders[first : first + count], first):
            try:
                stored, file = _metadata_and_table(folder)
            except FormatError as error:
                episodes[number] = error
                continue
            nbytes += file.size
            if found and nbytes > _AHEAD_BYTES:
                break
            found[number] = stored, file
        tables = read_columns([file for _, file in found.values()], small, "minari")
        for number, table in zip(found, tables):
            episodes[number] = table if isinstance(table, FormatError) else (*found[number], table)
        return episodes

    def _wanted_leaves(self, schema: Schema, wants: Wants) -> list[_ArrowLeaf]:
        leaves = []
        for (first, *rest), field in schema.fields.items():
            path = "/".join([_RENAMES.get(first, first), *rest])
            if not _needs(wants, path):
                continue
            shape = None if field.width is None else self._shapes.get(path, (field.width,))
            if shape is not None and (sizes := field.metadata.get(b"shape")) is not None:
                shape = tuple(int(n) if n.isdigit() else 0 for n in sizes.split(b",") if n)
            dtype, top = field.dtype, root(path)
            is_small = dtype is not None and (field.width or 0) * dtype.itemsize < LARGE_ROW_BYTES
            is_scalar = dtype is not None and dtype.kind != "O" and "list" not in field.type
            is_promised = top != "infos" and (is_scalar or path in self._shapes)
            has_terminal = top in ("obs", "infos")
            leaves.append(_ArrowLeaf(path, field, shape, is_small, has_terminal, is_promised))
        return leaves

    def _arrow_array(
        self, leaf: _ArrowLeaf, rows: int, file: File, column: Any
    ) -> Array | Unreadable:
        """The first `rows` of a leaf. `column` is as in `Columns.values`, or `None` if large."""
        field, shape = leaf.field, leaf.shape
        if field.is_bytes:
            strings = ArrowBytes(rows, file, field.names)
            is_encoded = self._is_encoded(leaf.path, strings)
            return self._frames(leaf.path, strings) if is_encoded else _opaque_bytes()
        if field.dtype is None:
            return field.unsupported()
        if isinstance(column, FormatError):
            return column
        try:
            if shape is not None and math.prod(shape) != field.width:
                raise FormatError(
                    f"it has {field.width} values a step, but its declared shape is {shape}. "
                    "The metadata may be another dataset's; download the dataset again."
                )
            if column is None:
                return ArrowArray((rows, *(shape or ())), field.dtype, (file,), field.names)
            values = column[:rows]
            if not isinstance(values, np.ndarray):
                values = to_numpy(values).copy()
        except FormatError as error:
            return error if leaf.is_promised else Unsupported(str(error))
        if shape is not None and shape != values.shape[1:]:
            values = values.reshape(rows, *shape)
        return MemoryArray(values, (file,))


def _needs(wants: Wants, path: str) -> bool:
    return path == "infos" or path in _SUCCESS_PATHS or wants(path)


def _require_data(location: Location) -> None:
    if cause := wrong_content(location.file().head()):
        raise FormatError(cause, file=location.path)


def _opaque_bytes() -> Unsupported:
    return Unsupported(
        "its rows are byte strings of their own lengths, and not the images of a space. Leave "
        "the key out with `exclude`."
    )


def _metadata_and_table(folder: Location) -> tuple[dict[str, Any], File]:
    members = folder.names()
    parts = list(filter(_ARROW_PART.fullmatch, members))
    if len(parts) != 1:
        raise FormatError(
            f"expected one file part-0.arrow or part-0.parquet, found {listing(parts)}. "
            "Download the dataset again, or leave the episode out with on_error='skip'."
        )
    stored = read_json((folder / _METADATA).file()) if _METADATA in members else {}
    return stored, (folder / parts[0]).file()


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
        if isinstance(flags, Array) and math.prod(flags.shape[1:]) == 1:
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
