"""`meta/info.json`: the version, the rate, the splits, where the files are, and the features."""

import collections
import dataclasses
import math
import re
import string
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxtraj._arrays.array import LARGE_ROW_BYTES, Unreadable
from jaxtraj._base.errors import FormatError, Unsupported, listing
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.loose_values import as_bool, as_dict, as_int, as_number, as_rate
from jaxtraj._containers.video.arrays import DEPTH_FORMAT, is_deep_grey
from jaxtraj._io.files import File
from jaxtraj._io.locations import Location, MissingFile
from jaxtraj._io.metadata import read_json

# The fields of path templates, by major version.
_FIELDS = {2: ("episode_chunk", "episode_index"), 3: ("chunk_index", "file_index")}
_REQUIRED = ("codebase_version", "features", "data_path")
_DEFAULT_CHUNK_SIZE = 1000
VERSION_1_INFO = "meta_data/info.json"

MAX_FEATURES = 10_000
MAX_DEPTH = 32
CAMERA_DTYPES = ("video", "image")
RENAMES = {"next.reward": "reward", "next.done": "done", "next.success": "success"}
# What LeRobot assumes where a depth video does not say; in metres.
_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
_DEPTH_CODES = 4096
_UNREAD_DTYPES = ("language", "audio")


class FileLayout:
    """The folder of a dataset. Its files go by their slash path within it, called their name.

    Attributes:
        info: `meta/info.json` as it is.
        is_packed: Whether a file holds several episodes, as from v3.0.
        splits: The episode indices of each; `None` where its text is not understood.
    """

    def __init__(self, root: Location) -> None:
        self.root = root
        if not (root / "meta").exists() and (root / VERSION_1_INFO).exists():
            raise FormatError(
                "this is a LeRobot v1 dataset (it has `meta_data`), which is not supported; v2.0, "
                "v2.1 and v3.0 are. Convert it with `convert_dataset_v1_to_v2.py` of an old "
                "LeRobot release, or download a later revision of the dataset.",
                file=root.path,
            )
        self.info_file = (root / "meta/info.json").file()
        self.info_path = self.info_file.path
        self.info = read_json(self.info_file)
        self._major = self._version()
        self.is_packed = self._major >= 3
        rate = as_rate(self.info.get("fps"))
        self.fps = rate and float(rate)
        self._chunk_size = max(0, as_int(self.info.get("chunks_size")) or 0) or _DEFAULT_CHUNK_SIZE
        self.splits = {name: _range(v) for name, v in as_dict(self.info.get("splits")).items()}
        self._names: dict[tuple[Any, ...], str] = {}
        self.require_template()

    def file(self, name: str) -> File:
        """Raises `MissingFile`. The file is not opened."""
        location = self.root / name
        if (file := location.find()) is not None:
            return file
        if location.exists():
            raise FormatError(f"{location.path} is not a file. Download the dataset again.")
        raise MissingFile(
            f"the file {location.path} is missing. Download it, or leave its episodes out with "
            "`where` or on_error='skip'."
        )

    def parquet_names(self, folder: str) -> list[str]:
        """Those in the chunks of a folder, without hidden files, in natural order."""
        found = (self.root / folder).glob("*/*.parquet")
        return [f"{folder}/{location.parent.name}/{location.name}" for location in found]

    def name_of(self, number: int, record: Mapping[str, Any], video_key: str | None = None) -> str:
        """The name of an episode's table, or of its video."""
        if not self.is_packed:
            return self._format(video_key, number // self._chunk_size, number)
        prefix = "data/" if video_key is None else f"videos/{video_key}/"
        chunk, file = _index(record, prefix + "chunk_index"), _index(record, prefix + "file_index")
        return self.numbered_name(video_key, chunk, file)

    def numbered_name(self, video_key: str | None, chunk: int, file: int) -> str:
        """The name of a file that holds several episodes."""
        numbers = video_key, chunk, file
        if numbers not in self._names:
            self._names[numbers] = self._format(*numbers)
        return self._names[numbers]

    def _version(self) -> int:
        lacks = [repr(key) for key in _REQUIRED if not self.info.get(key)]
        if lacks:
            no_data = "" if (self.root / "data").is_folder() else ", and there is no folder `data`"
            raise FormatError(
                f"lacks {', '.join(lacks)}{no_data}. This is an incomplete "
                "LeRobot dataset, or one that LeRobot did not write. Download all of it, or "
                "write it again with `LeRobotDataset.create`.",
                file=self.info_path,
            )
        if (storage := self.info.get("storage_format")) not in (None, "lerobot"):
            raise FormatError(
                f"the storage format {storage!r} is not supported. "
                "Export the dataset as Parquet and MP4 files.",
                file=self.info_path,
            )
        version = self.info["codebase_version"]
        if not (match := re.fullmatch(r"v?([23])(\.[0-9]+)*", str(version).strip())):
            raise FormatError(
                f"LeRobot's version {version!r} is not supported; v2.0, v2.1 "
                "and v3.0 are. Convert the dataset with LeRobot's scripts, or upgrade jaxtraj.",
                file=self.info_path,
            )
        return int(match[1])

    def require_template(self, video_key: str | None = None) -> None:
        """Tries a template, which may only put its own fields into a path inside the folder."""
        name = "data_path" if video_key is None else "video_path"
        template, fields = self.info.get(name), _FIELDS[self._major]
        allowed = dict.fromkeys(fields, r"0?[0-9]{0,2}d?")
        allowed |= {} if video_key is None else {"video_key": "s?"}
        try:
            is_valid = isinstance(template, str) and all(
                field is None
                or (
                    field in allowed and not conversion and re.fullmatch(allowed[field], spec or "")
                )
                for _, field, spec, conversion in string.Formatter().parse(template)
            )
        except ValueError:
            is_valid = False
        if not is_valid:
            raise FormatError(
                f"{name} is {template!r}, but must be a path with only the "
                f"fields {listing(allowed)}, such as `{{{fields[1]}:03d}}`. Repair the file.",
                file=self.info_path,
            )
        self._format(video_key, 0, 0)

    def _format(self, video_key: str | None, chunk: int, number: int) -> str:
        name = "data_path" if video_key is None else "video_path"
        values = dict(zip(_FIELDS[self._major], (chunk, number)), video_key=video_key)
        relative = self.info[name].format_map(values)
        parts = relative.replace("\\", "/").split("/")
        # Judged by its text: files that are links, as in a Hugging Face cache, may lead anywhere.
        if ".." in parts or not parts[0] or ":" in parts[0] or not relative.isprintable():
            raise FormatError(
                f"{name} gives {relative!r}, which leads outside the dataset's "
                "folder. Repair the file; to keep data elsewhere, use a symbolic link.",
                file=self.info_path,
            )
        return "/".join(parts)


def _index(record: Mapping[str, Any], name: str) -> int:
    if (value := as_int(record.get(name))) is None or value < 0:
        raise bad_record(record, name)
    return value


def bad_record(record: Mapping[str, Any], name: str) -> FormatError:
    return FormatError(
        f"the list of episodes in `meta` gives {record.get(name)!r} for its {name!r}. "
        "Repair the list, or download it again."
    )


def _range(text: Any) -> range | None:
    match = re.fullmatch(r"\s*([0-9]{0,18})\s*:\s*([0-9]{0,18})\s*", str(text))
    return match and range(int(match[1] or 0), int(match[2] or 2**62))


@dataclasses.dataclass(eq=False)
class DeclaredFeature:
    """One key of the dataset.

    Attributes:
        name: As `meta/info.json` and the tables have it.
        path: In the episode tree.
        dtype: As declared: `"video"`, `"image"`, or the type of a column's values.
        shape: As declared, which the data overrules.
        details: The encoder's settings, without their prefix `video.`.
        refusal: Why it cannot be given.
        dims: The part of the column's vectors that it is, if not all.
        compute: If it is no plain column: its values, from an episode's number, table and rows.
        files: What those depend on besides the table.
    """

    name: str
    path: str
    dtype: str
    shape: tuple[int, ...]
    details: dict[str, Any]
    refusal: Unreadable | None = None
    dims: range | None = None
    compute: Callable[[int, Any, range], np.ndarray] | None = None
    files: tuple[File, ...] = ()

    @property
    def is_camera(self) -> bool:
        return self.dtype in CAMERA_DTYPES

    @cached_property
    def is_small(self) -> bool:
        """Whether it is a column of the tables whose declared rows are cheap to keep in RAM."""
        bits = re.fullmatch(r"(?:u?int|float)(8|16|32|64)", self.dtype)
        nbytes = math.prod(self.shape) * (int(bits[1]) // 8 if bits else 1)
        return nbytes < LARGE_ROW_BYTES and not (self.is_camera or self.refusal or self.compute)

    @property
    def frame_shape(self) -> tuple[int, ...] | None:
        if len(self.shape) != 3 or min(self.shape) < 1:
            return None
        return channels_last(self.shape)

    @cached_property
    def is_depth_in_metres(self) -> bool:
        is_depth = bool(as_bool(self.details.get("is_depth_map")))
        return is_depth and self.details.get("depth_unit") == "m"

    @cached_property
    def depths(self) -> np.ndarray | None:
        """For a depth video, the millimetres that each code stands for, as LeRobot gives them."""
        pixel_format = str(self.details.get("pix_fmt", DEPTH_FORMAT))
        if not as_bool(self.details.get("is_depth_map")):
            if "pix_fmt" in self.details and is_deep_grey(pixel_format):
                raise _unknown_depth(f"its pixel format is {pixel_format!r}, but it is not marked")
            return None
        if pixel_format != DEPTH_FORMAT:
            raise _unknown_depth(f"its pixel format is {pixel_format!r}, not {DEPTH_FORMAT!r}")
        given = {key: self.details.get(key, usual) for key, usual in _DEPTH_DEFAULTS.items()}
        near, far, shift = (as_number(given[key]) for key in ("depth_min", "depth_max", "shift"))
        is_log = as_bool(given["use_log"])
        if near is None or far is None or shift is None or is_log is None:
            raise _unknown_depth(f"its settings are {given}")
        if not -1e9 < near < far < 1e9 or (is_log and not 0 < near + shift < 1e9):
            raise _unknown_depth(f"its settings, {given}, give no range of depths")
        return _millimetres(near, far, shift if is_log else None)


def list_features(layout: FileLayout) -> list[DeclaredFeature]:
    """The features in declared order.

    Every dot nests, `observation` becomes `obs`, and `next.reward` becomes `reward`. Real datasets
    have names for which that gives no tree, and these stay closer to what is stored: `next.reward`
    beside `reward` is `next/reward`, and `action.gripper` beside `action` keeps its dot.
    """
    declared = as_dict(layout.info["features"])
    if not 0 < len(declared) <= MAX_FEATURES:
        raise FormatError(
            f"`features` must be an object of 1 to {MAX_FEATURES} members. "
            "Repair the file, or download it again.",
            file=layout.info_path,
        )
    features = [_feature(name, as_dict(declaration)) for name, declaration in declared.items()]
    if not any(_is_valid(feature.name) for feature in features):
        raise FormatError(str(features[0].refusal), file=layout.info_path)
    _settle_paths(features)
    by_path: dict[str, DeclaredFeature] = {}
    for feature in features:
        if feature.dtype == "video" and feature.refusal is None:
            layout.require_template(feature.name)
        if (first := by_path.setdefault(feature.path, feature)) is not feature:
            first.refusal = Unsupported(
                f"the features {first.name!r} and {feature.name!r} would both have this path. "
                "Remove one of them from `meta/info.json`."
            )
    return list(by_path.values())


def channels_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A camera's three declared sizes. Early writers declare the channels first."""
    return (*shape[1:], shape[0]) if shape[0] <= 4 < shape[2] else shape


def tree_paths(declared: dict[str, Any]) -> dict[str, str]:
    """The path that each of these features loads under."""
    features = [_feature(name, declaration) for name, declaration in declared.items()]
    _settle_paths(features)
    return {feature.name: feature.path for feature in features}


def _settle_paths(features: list[DeclaredFeature]) -> None:
    claims = collections.Counter(feature.path for feature in features)
    for feature in features:
        if claims[feature.path] > 1 and _is_valid(feature.name):
            feature.path = feature.name.replace(".", "/")
    # Text loads only when it is named, so it takes no branch's place.
    leaves = {f.path for f in features if f.dtype not in ("string", "binary") and not f.refusal}
    for feature in features:
        feature.path = _beside_leaves(feature.path, leaves)


def _feature(name: str, declared: dict[str, Any]) -> DeclaredFeature:
    dtype, sizes = str(declared.get("dtype")), declared.get("shape")
    shape = (
        tuple(as_int(size) or 0 for size in sizes[:MAX_DEPTH]) if isinstance(sizes, list) else ()
    )
    settings = as_dict(declared.get("video_info")) | as_dict(declared.get("info"))
    details = {k.removeprefix("video."): v for k, v in settings.items() if v is not None}
    # The mark has two spellings, and either one counts.
    if any(as_bool(settings.get(key)) for key in ("is_depth_map", "video.is_depth_map")):
        details["is_depth_map"] = True
    if not _is_valid(name):
        refusal = Unsupported(
            f"the feature {name[:200]!r} has an empty part between its dots, or over {MAX_DEPTH} "
            "parts. Rename it, or remove it from `meta/info.json`."
        )
        return DeclaredFeature(name, name.replace("/", ".") or ".", dtype, shape, details, refusal)
    parts = re.split(r"[./]", RENAMES.get(name, name))
    if parts[0] == "observation":
        parts[0] = "obs"
    feature = DeclaredFeature(name, "/".join(parts), dtype, shape, details)
    if dtype in _UNREAD_DTYPES:
        feature.refusal = Unsupported(f"features of type {dtype!r} are not read.")
    return feature


def _is_valid(name: str) -> bool:
    parts = re.split(r"[./]", name)
    return all(parts) and len(parts) <= MAX_DEPTH


def _beside_leaves(path: str, leaves: set[str]) -> str:
    """With a dot in place of each slash that follows a leaf."""
    parts = path.split("/")
    joins = ["." if "/".join(parts[:n]) in leaves else "/" for n in range(1, len(parts))]
    return "".join(part + join for part, join in zip(parts, [*joins, ""]))


def _millimetres(near: float, far: float, shift: float | None) -> np.ndarray:
    """Codes are evenly spaced, in the logarithm of depth + `shift` if there is one.

    Each step is rounded to float32, and depths beyond 65.535 m saturate, as in LeRobot's reader.
    """
    low, high = (near, far) if shift is None else (math.log(near + shift), math.log(far + shift))
    step = np.float32((high - low) / (_DEPTH_CODES - 1))
    metres = np.arange(_DEPTH_CODES, dtype=np.float32) * step + np.float32(low)
    if shift is not None:  # A float32 `exp` differs in its last bit between processors.
        metres = np.exp(metres, dtype=np.float64).astype(np.float32) - np.float32(shift)
    return np.rint(metres.clip(near, far) * 1000).clip(0, 65535).astype(np.uint16)


def _unknown_depth(cause: str) -> FormatError:
    return FormatError(
        f"this is a depth video of an unknown scale: {cause}. Reading it as RGB would give wrong "
        "values. Leave the key out with `exclude`."
    )
