"""`meta/info.json`: the version, the rate, the splits, and where each episode's files are."""

import math
import re
import string
from collections.abc import Mapping
from typing import Any

from jaxtraj._base.errors import FormatError, listing
from jaxtraj._base.loose_values import as_dict, as_int
from jaxtraj._io.files import File
from jaxtraj._io.locations import Location, MissingFile
from jaxtraj._io.metadata import read_json

# The fields of path templates, by major version.
_FIELDS = {2: ("episode_chunk", "episode_index"), 3: ("chunk_index", "file_index")}
_REQUIRED = ("codebase_version", "features", "data_path")
_DEFAULT_CHUNK_SIZE = 1000
VERSION_1_INFO = "meta_data/info.json"


class Layout:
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
        fps = as_number(self.info.get("fps"))
        self.fps = fps if fps is not None and 0 < fps < 1e6 else None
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


def as_number(value: Any) -> float | None:
    """A finite number however it is written; `None` for anything else."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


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
