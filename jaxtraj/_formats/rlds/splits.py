"""A dataset's splits: the shards of each, and the episodes that `train[:95%]` stands for."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxtraj._base.errors import FormatError, SelectionError, listing, warn
from jaxtraj._base.loose_values import as_dict, as_int
from jaxtraj._base.threads import for_each, thread_budget
from jaxtraj._containers.tfrecord.records import RecordFile
from jaxtraj._formats.reader import remedy_for_missing
from jaxtraj._io.locations import Location, MissingFile
from jaxtraj._io.remote.store import MAX_IN_FLIGHT

MAX_EPISODES = 5_000_000
SHARD_NAME = re.compile(
    r"[^.].*-(?P<split>[^-]+)\.tfrecord-(?P<number>[0-9]{5,})-of-(?P<total>[0-9]{5,})"
)

_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_BOUND = r"(?:(-?[0-9_.]+)(%|shard)?)?"
_PART = re.compile(rf"([\w-]+)(?:\[{_BOUND}:{_BOUND}\]|\[(-?[0-9_]+)shard\])?")
_FORMS = "'train', 'train[:95%]', 'train[100:-10]', 'train[:4shard]', 'train+val' or 'all'"


class Shard:
    """One file of a split, with a record for each of `count` episodes. It may be missing.

    Attributes:
        is_short: Whether it ends after fewer whole records. Reading the others then says so.
    """

    def __init__(self, location: Location, count: int) -> None:
        self.path = location.path
        self.count = count
        self.is_short = False
        self.records = RecordFile(file) if (file := location.find()) else None

    @property
    def is_remote(self) -> bool:
        return self.records is not None and self.records.file.is_remote

    def require_records(self) -> RecordFile:
        if self.records is None:
            raise MissingFile(f"this shard is missing. {remedy_for_missing('it')}")
        return self.records

    def recount(self) -> None:
        if self.records is not None:
            self.count = self.records.count(self.count, MAX_EPISODES + 1)


@dataclasses.dataclass
class Split:
    name: str
    shards: list[Shard]


def list_splits(location: Location, about: dict[str, Any]) -> list[Split]:
    """The splits in `about`, the content of the `dataset_info.json` at `location`."""
    path = location.path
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
        return _unlisted_splits(location)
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
        names = [_shard_name(path, template, values, n, len(counts)) for n in range(len(counts))]
        location.parent.look_up(names)
        shards = [Shard(location.parent / shard, count) for shard, count in zip(names, counts)]
        if len({shard.path for shard in shards}) < len(shards):
            raise _invalid(path, f"the template {template!r} gives several shards one name")
        _confirm_counts(path, shards, as_int(entry.get("numBytes")))
        if (total := total + sum(shard.count for shard in shards)) > MAX_EPISODES:
            raise _invalid(path, f"it lists {total:,} episodes; the limit is {MAX_EPISODES:,}")
        splits[name] = Split(name, shards)
    return list(splits.values())


def _unlisted_splits(location: Location) -> list[Split]:
    """From the shards' own names, for a `dataset_info.json` that does not list them."""
    folder = location.parent
    sets: dict[str, dict[str, re.Match[str]]] = {}
    for match in filter(None, map(SHARD_NAME.fullmatch, sorted(folder.names()))):
        sets.setdefault(match["split"], {})[match[0]] = match
    splits = []
    for name, members in sets.items():
        first = next(iter(members.values()))
        total, digits = int(first["total"]), len(first["total"])
        stem = first[0][: first.start("number")]
        names = (f"{stem}{number:0{digits}}-of-{first['total']}" for number in range(total))
        if total != len(members) or not all(member in members for member in names):
            raise _invalid(
                location.path,
                f"it lists no shards, and the {len(members)} of {name!r} are not one set "
                f"of {total}",
            )
        # A damaged shard counts as one episode, so that it is reported.
        shards = [Shard(folder / member, 1) for member in members]
        _recount(shards)
        splits.append(Split(name, shards))
    return splits


def _recount(shards: list[Shard]) -> None:
    with thread_budget(MAX_IN_FLIGHT if any(shard.is_remote for shard in shards) else 1):
        for_each(Shard.recount, shards)


def _confirm_counts(path: str, shards: list[Shard], data_bytes: int | None) -> None:
    """Believes the listed counts if the files' sizes bear them out; otherwise takes the larger.

    So every listed episode keeps its entry, and there is no need for `missing_numbers`.
    """
    listed = [shard.count for shard in shards]
    sizes = [shard.records.data_bytes(shard.count) for shard in shards if shard.records]
    if len(sizes) == len(shards) and sum(sizes) == data_bytes:
        return
    _recount(shards)
    longer = []
    for shard, count in zip(shards, listed):
        if shard.count > count:
            longer.append(f"{os.path.basename(shard.path)}: {shard.count}, not {count}")
        elif shard.count < count:
            shard.count, shard.is_short = count, True
    if longer:
        warn(
            f"{path}: some shards hold more episodes than it lists: {listing(longer, 4)}. "
            "Going by the shards."
        )


def _shard_name(path: str, template: str, values: dict[str, str], number: int, total: int) -> str:
    digits = max(5, len(str(total)))
    index, count = f"{number:0{digits}}", f"{total:0{digits}}"
    values = values | {"SHARD_INDEX": index, "NUM_SHARDS": count}
    values["SHARD_X_OF_Y"] = f"{index}-of-{count}"
    # Not `str.format`, with which a template could reach into objects.
    name = re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), template)
    parts = re.split(r"[/\\]", name)
    if not name.isprintable() or "" in parts or ".." in parts or os.path.splitdrive(name)[0]:
        raise _invalid(path, f"the shard {name!r} would lie outside the dataset's folder")
    return "/".join(parts)


def _invalid(path: str, what: str) -> FormatError:
    return FormatError(f"{what}. Repair the file, or download it again.", file=path)


def chosen_episodes(text: str, shard_lengths: Mapping[str, Sequence[int]]) -> dict[str, set[int]]:
    """For each split, the numbers of the episodes that TFDS reads for `split=text`.

    Published validation sets are defined by this notation, so every rule is TFDS's own, down to
    its rounding of halves to the even number. `shard_lengths` are by split.
    """
    chosen: dict[str, set[int]] = {name: set() for name in shard_lengths}
    for part in [text] if text in chosen else re.split(r"\s*\+\s*", text):
        for name, numbers in _ranges(part, shard_lengths).items():
            if not chosen[name].isdisjoint(numbers):
                raise SelectionError(
                    f"the parts of the split {text!r} overlap, and an episode is loaded only "
                    "once. To repeat some, load each part and join them with `jaxtraj.concat`."
                )
            chosen[name].update(numbers)
    return chosen


def _ranges(part: str, shard_lengths: Mapping[str, Sequence[int]]) -> dict[str, range]:
    if part in shard_lengths or part == "all":
        names = [part] if part in shard_lengths else shard_lengths
        return {name: range(sum(shard_lengths[name])) for name in names}
    match = _PART.fullmatch(part)
    if match is None or match[1] == "all" or part.endswith("[:]"):
        raise _not_understood(part)
    name, start, start_unit, stop, stop_unit, shard = match.groups()
    if name not in shard_lengths:
        raise SelectionError(
            f"has no split {name!r}. Its splits are: {listing(shard_lengths, 30)}. "
            "To make your own, use `episodes.split`."
        )
    lengths, unit = shard_lengths[name], "shard" if shard else start_unit or stop_unit
    try:
        if shard:
            start, stop = shard, str(int(shard) + 1)
        number = float if unit == "%" else int
        first, last = (None if bound is None else number(bound) for bound in (start, stop))
    except ValueError:
        raise _not_understood(part) from None
    total = sum(lengths)
    if unit != "shard" and max(abs(first or 0), abs(last or 0)) > (100 if unit else total):
        raise SelectionError(f"the slice {part!r} reaches beyond the {total} episodes of {name!r}.")
    begin = 0 if first is None else _position(first, unit, lengths, is_stop=False)
    end = total if last is None else _position(last, unit, lengths, is_stop=True)
    numbers = range(total)[begin:end]
    if numbers.stop < numbers.start:  # TFDS gives nothing, or by accident the rest of a shard.
        raise SelectionError(f"the slice {part!r} ends before it begins.")
    return {name: numbers}


def _position(bound: float, unit: str | None, lengths: Sequence[int], is_stop: bool) -> int:
    """A bound in episodes; negative from the end."""
    if unit == "%":
        return round(bound * sum(lengths) / 100)
    if unit == "shard":  # A stop of 0 is the end, so that `[-1shard]` is the last shard.
        return sum(lengths[: int(bound) + len(lengths) * (is_stop and bound <= 0)])
    return int(bound)


def _not_understood(part: str) -> SelectionError:
    return SelectionError(f"the split {part!r} is not understood. Write it as in {_FORMS}.")
