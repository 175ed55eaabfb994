"""The TFRecord files of a dataset: which there are, and where their records lie."""

import dataclasses
import os
import re
import struct
from typing import Any

from jaxtraj._base.errors import FormatError, listing, require, warn
from jaxtraj._base.loose_values import as_dict, as_int
from jaxtraj._io.files import File, Handle
from jaxtraj._io.metadata import wrong_content

# A record is its length, a checksum of that, its data and a checksum of that.
_HEADER = struct.Struct("<QI")
CHECKSUM_BYTES = 4
_FRAME_BYTES = _HEADER.size + CHECKSUM_BYTES
MAX_RECORD_BYTES = 2**31  # The limit of protocol buffers.
MAX_EPISODES = 5_000_000

_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
SHARD_NAME = re.compile(
    r"[^.].*-(?P<split>[^-]+)\.tfrecord-(?P<number>[0-9]{5,})-of-(?P<total>[0-9]{5,})"
)
REMEDY = "Download this shard again, or leave out what is lost with on_error='skip'."


def crc32c(data: Any, previous: int = 0) -> int:
    return int(require("google_crc32c", "rlds", "Reading RLDS").extend(previous, data))


def masked(crc: int) -> int:
    """A checksum as TFRecord stores it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class Shard:
    """One file, which may be missing. Its records are found as far as they are asked for.

    Attributes:
        count: The number of its records.
    """

    def __init__(self, path: str, count: int) -> None:
        self.path = path
        self.count = count
        self.file = File(path) if os.path.isfile(path) and os.access(path, os.R_OK) else None
        self._starts = [0]

    def require_file(self) -> File:
        if self.file is None:
            raise FormatError(
                "this shard is missing or not readable. Download it, or load the others with "
                "on_error='skip'."
            )
        return self.file

    def locate(self, handle: Handle, number: int) -> tuple[int, int]:
        """The offset and size of a record's data."""
        while len(self._starts) <= number + 1:
            self._step(handle)
        start, stop = self._starts[number : number + 2]
        return start + _HEADER.size, stop - start - _FRAME_BYTES

    def recount(self) -> None:
        """Sets `count` from the file. Records that damage hides still count, to be reported."""
        if self.file is None or not self.file.size:
            return
        try:
            with self.file.open() as handle:
                while self._starts[-1] < self.file.size and len(self._starts) <= MAX_EPISODES:
                    self._step(handle)
        except FormatError:
            self.count = max(self.count, len(self._starts))
        else:
            self.count = len(self._starts) - 1

    def _step(self, handle: Handle) -> None:
        size, number, start = self.require_file().size, len(self._starts) - 1, self._starts[-1]
        header = bytearray(min(_HEADER.size, size - start))
        handle.read_into(memoryview(header), start)
        needed = start + _FRAME_BYTES
        if len(header) == _HEADER.size:
            length, checksum = _HEADER.unpack(header)
            if checksum != masked(crc32c(bytes(header[:8]))):
                raise self._damaged(
                    f"the header of record {number}, at byte {start}, fails its checksum, so no "
                    "record from there on can be found"
                )
            if length > MAX_RECORD_BYTES:
                raise self._damaged(f"record {number} claims {length} bytes; the limit is 2 GiB")
            needed += length
        if needed > size:
            raise self._damaged(
                f"the shard is cut off: it has {size} bytes, but record {number} needs at least "
                f"{needed}"
            )
        self._starts.append(needed)

    def _damaged(self, what: str) -> FormatError:
        file = self.require_file()
        head = bytes(file.read(0, min(file.size, 1024)))
        if len(self._starts) == 1 and head.startswith(b"\x1f\x8b\x08"):
            return FormatError("this shard is compressed. Unpack it with gunzip, under this name.")
        return FormatError(wrong_content(head) or f"{what}. {REMEDY}")


@dataclasses.dataclass
class Split:
    name: str
    shards: list[Shard]


def list_splits(path: str, about: dict[str, Any]) -> list[Split]:
    """The splits in `about`, the content of the `dataset_info.json` at `path`."""
    if (format := about.get("fileFormat") or "tfrecord") != "tfrecord":
        raise FormatError(
            f"the shards are {format!r} files, and only 'tfrecord' is read. Build the "
            "dataset again with `tfds build --file_format=tfrecord`.",
            file=path,
        )
    listed = about.get("splits", [])
    if not isinstance(listed, list):
        raise _invalid(path, "`splits` is not a list")
    if not any(as_dict(entry).get("shardLengths") for entry in listed):
        return _unlisted_splits(path)
    splits: dict[str, Split] = {}
    total = 0
    for entry in map(as_dict, listed):
        name, lengths = entry.get("name"), entry.get("shardLengths", [])
        if not isinstance(name, str) or name in splits or not isinstance(lengths, list):
            raise _invalid(path, f"the split {name!r} needs a name of its own and `shardLengths`")
        counts = [count for count in map(as_int, lengths) if count is not None and count >= 0]
        if len(counts) < len(lengths):
            raise _invalid(path, f"the `shardLengths` of {name!r} are not all counts")
        template = str(entry.get("filepathTemplate") or _TEMPLATE)
        values = {"DATASET": str(about.get("name")), "SPLIT": name, "FILEFORMAT": format}
        shards = [
            Shard(_shard_path(path, template, values, number, len(counts)), count)
            for number, count in enumerate(counts)
        ]
        if len({shard.path for shard in shards}) < len(shards):
            raise _invalid(path, f"the template {template!r} gives several shards one name")
        _confirm_counts(path, shards, as_int(entry.get("numBytes")))
        if (total := total + sum(shard.count for shard in shards)) > MAX_EPISODES:
            raise _invalid(path, f"it lists {total:,} episodes; the limit is {MAX_EPISODES:,}")
        splits[name] = Split(name, shards)
    return list(splits.values())


def _unlisted_splits(path: str) -> list[Split]:
    """From the shards' own names, for a `dataset_info.json` that does not list them."""
    folder = os.path.dirname(path)
    sets: dict[str, dict[str, re.Match[str]]] = {}
    for match in filter(None, map(SHARD_NAME.fullmatch, sorted(os.listdir(folder)))):
        sets.setdefault(match["split"], {})[match[0]] = match
    splits = []
    for name, members in sets.items():
        first = next(iter(members.values()))
        total, digits = int(first["total"]), len(first["total"])
        stem = first[0][: first.start("number")]
        names = (f"{stem}{number:0{digits}}-of-{first['total']}" for number in range(total))
        if total != len(members) or not all(member in members for member in names):
            raise _invalid(
                path,
                f"it lists no shards, and the {len(members)} of {name!r} are not one set "
                f"of {total}",
            )
        # An unreadable shard counts as one episode, so that it is reported.
        shards = [Shard(os.path.join(folder, member), 1) for member in members]
        for shard in shards:
            shard.recount()
        splits.append(Split(name, shards))
    return splits


def _confirm_counts(path: str, shards: list[Shard], data_bytes: int | None) -> None:
    """Believes the listed counts if the files' sizes bear them out; otherwise counts."""
    listed = [shard.count for shard in shards]
    size = sum(shard.file.size for shard in shards if shard.file)
    if size - _FRAME_BYTES * sum(listed) == data_bytes:
        return
    for shard in shards:
        shard.recount()
    differing = [
        f"{os.path.basename(shard.path)}: {shard.count}, not {count}"
        for shard, count in zip(shards, listed)
        if shard.count != count
    ]
    if differing:
        warn(
            f"{path}: some shards hold another number of episodes than it lists: "
            f"{listing(differing, 4)}. Going by the shards; if one is cut off, download it again."
        )


def _shard_path(path: str, template: str, values: dict[str, str], number: int, total: int) -> str:
    digits = max(5, len(str(total)))
    index, count = f"{number:0{digits}}", f"{total:0{digits}}"
    values = values | {"SHARD_INDEX": index, "NUM_SHARDS": count}
    values["SHARD_X_OF_Y"] = f"{index}-of-{count}"
    # Not `str.format`, with which a template could reach into objects.
    name = re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), template)
    parts = re.split(r"[/\\]", name)
    if not name.isprintable() or "" in parts or ".." in parts or os.path.splitdrive(name)[0]:
        raise _invalid(path, f"the shard {name!r} would lie outside the dataset's folder")
    return os.path.join(os.path.dirname(path), *parts)


def _invalid(path: str, what: str) -> FormatError:
    return FormatError(f"{what}. Repair the file, or download it again.", file=path)
