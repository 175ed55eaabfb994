"""The stored format of a saved dataset: its names, its manifest, and metadata as JSON.

docs/api.md describes it. The manifest is written once and an episode's file never changes, so
appending takes no lock and disturbs no reader.

Metadata is JSON that anyone can read, and that gives back the same Python values. What JSON lacks
is an object with one key that begins with `$`, such as `{"$tuple": [1, 2]}`. Users keep these
files, so a tag never changes its meaning. Nothing here can run code.
"""

import dataclasses
import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._arrays.array import TEXT, full_width
from jaxtraj._arrays.dtypes import is_numeric
from jaxtraj._base.errors import FormatError
from jaxtraj._base.paths import find_clash
from jaxtraj._episodes.meta import JSON_FORMS, numpy_time
from jaxtraj._io.files import File
from jaxtraj._io.metadata import MAX_METADATA_BYTES, read_json

# An episode's file is the same in both. Only a dataset with `gaps` needs the later one.
VERSION, VERSION_WITH_GAPS = 1, 2
MANIFEST = "jaxtraj.json"
# Each episode's file has the version under this attribute, so it is known away from its folder.
MARKER = "jaxtraj"
EPISODE_FILE = re.compile(r"episode_([0-9]{6,})\.h5")
SUMMARY_FILE = re.compile(r"episodes_[0-9]{6,}\.summary")
# What a malformed description of a dataset or an episode raises on its way in.
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)

_FORMATS = ("arrays", "padded arrays")
_OPTIONAL = ("gaps", "summaries", "job")
# What HDF5 cannot have in a name: "." is the group itself.
_UNSAFE = re.compile("[%\0\ud800-\udfff]|(?<![^/])\\.(?![^/])")

# By tag: the type, and the way to JSON and back.
_TAGGED: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "$float": (float, lambda number: repr(float(number)), float),
    **{f"${kind.__name__.lower()}": (kind, *ways) for kind, ways in JSON_FORMS.items()},
}


class Spec(NamedTuple):
    """What a leaf must have in common in all episodes."""

    shape: tuple[int, ...]
    dtype: np.dtype
    has_terminal: bool

    @property
    def full_width(self) -> int:
        return full_width(self.shape)

    def __str__(self) -> str:
        rows = "T + 1" if self.has_terminal else "T"
        return f"{rows} rows of {'text' if self.dtype == TEXT else self.dtype}{list(self.shape)}"


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The content of `jaxtraj.json`.

    Attributes:
        arrays: What each episode's file holds, by path.
        paths: What `load` gives unasked, in order. It makes those that are not among `arrays`.
        goals: Those of `arrays` that hold `goal_obs`, since it is not the last observation.
        unknown_goals: The paths of `goal_obs` that are neither stored nor the last observation.
        tasks: The texts whose numbers are fixed. Others follow as the episodes bring them.
        episodes: How many were saved, if that was known, to tell an incomplete copy.
        is_padded: Whether it is a padded mixture, whose episodes may lack arrays. Its `format` is
            another, so that a release which would take the padding for data refuses it.
        gaps: The numbers that no file has, since `save` skipped those episodes.
        summaries: How many summaries `save` wrote.
        job: A digest of the data and the options that `save` was given, for `resume`.
    """

    arrays: Mapping[str, Spec]
    paths: Sequence[str]
    goals: Sequence[str]
    unknown_goals: Sequence[str]
    tasks: Sequence[str]
    info: Mapping[str, Any]
    episodes: int | None
    is_padded: bool = False
    gaps: Sequence[int] = ()
    summaries: int = 0
    job: str | None = None

    @property
    def numbered(self) -> int:
        """`save` wrote a file for each number below this, but for the `gaps`."""
        return 0 if self.episodes is None else self.episodes + len(self.gaps)

    def encode(self, skipped: Sequence[Mapping[str, Any]] = ()) -> bytes:
        """`skipped` is for people: what the source had that could not be read."""
        arrays = {
            path: {
                "dtype": "text" if spec.dtype == TEXT else spec.dtype.name,
                "shape": spec.shape,
                "terminal": spec.has_terminal,
            }
            for path, spec in self.arrays.items()
        }
        version = VERSION_WITH_GAPS if self.gaps else VERSION
        fields = {"format": _FORMATS[self.is_padded], "version": version, **vars(self)}
        del fields["is_padded"]
        fields = {key: value for key, value in fields.items() if value or key not in _OPTIONAL}
        if skipped:
            fields["skipped"] = list(skipped)
        return json.dumps(
            fields | {"arrays": arrays, "info": to_json(self.info)}, indent=1
        ).encode()

    @classmethod
    def read(cls, file: File) -> "Manifest":
        stored = read_json(file)
        if isinstance(version := stored.get("version"), int) and version > VERSION_WITH_GAPS:
            raise FormatError(
                f"it has version {version} of the format, and this release reads up to "
                f"{VERSION_WITH_GAPS}. Upgrade jaxtraj.",
                file=file.path,
            )
        try:
            if stored["format"] not in _FORMATS or version not in (VERSION, VERSION_WITH_GAPS):
                raise ValueError("not a known format and version")
            arrays = {path: _spec(**entry) for path, entry in stored["arrays"].items()}
            lists = {name: stored[name] for name in ("paths", "goals", "unknown_goals", "tasks")}
            texts = (text for own in lists.values() for text in own)
            if find_clash(arrays) or not all(isinstance(text, str) for text in texts):
                raise ValueError("bad paths or tasks")
            count = None if stored["episodes"] is None else int(stored["episodes"])
            info, is_padded = {**from_json(stored["info"])}, stored["format"] == _FORMATS[True]
            require_splits(info.get("splits", ()))
            return cls(
                arrays,
                **lists,
                info=info,
                episodes=count,
                is_padded=is_padded,
                gaps=[int(number) for number in stored.get("gaps", ())],
                summaries=int(stored.get("summaries", 0)),
                job=stored.get("job"),
            )
        except MALFORMED as error:
            raise FormatError(
                f"it does not describe a saved dataset ({error!r}). Restore the file, or save the "
                "dataset again.",
                file=file.path,
            ) from error


def require_splits(splits: Any) -> None:
    if not isinstance(splits, list | tuple):
        raise TypeError("bad splits")
    hash(tuple(splits))  # They are the keys of a dict.


def episode_file(number: int) -> str:
    return f"episode_{number:06}.h5"


def summary_file(number: int) -> str:
    return f"episodes_{number:06}.summary"


def stored_name(path: str) -> str:
    """A leaf's name in an episode's file: its path, but for `%25` in the place of `%` and such."""
    return _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", path)


def stored_dtype(dtype: np.dtype) -> np.dtype:
    """HDF5 has no bfloat16 and its kin, so their bits are kept as unsigned integers."""
    return np.dtype(f"u{dtype.itemsize}") if dtype.type.__module__ == "ml_dtypes" else dtype


def _spec(dtype: str, shape: list[int], terminal: bool) -> Spec:
    if dtype != "text" and not is_numeric(np.dtype(dtype)):
        raise ValueError(f"no such dtype: {dtype}")
    return Spec(
        tuple(map(int, shape)), TEXT if dtype == "text" else np.dtype(dtype), bool(terminal)
    )


def to_json(value: Any) -> Any:
    """Raises `TypeError` for a value that would not come back."""
    if (time := numpy_time(value)) is not None:
        return {"$time64": [time.dtype.name, int(time.astype(np.int64))]}
    if isinstance(value, np.generic) and not isinstance(value.item(), np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, list | tuple):
        items = [to_json(item) for item in value]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: to_json(item) for key, item in value.items()}
        return {"$dict": [[to_json(key), to_json(item)] for key, item in value.items()]}
    for tag, (kind, encode, _) in _TAGGED.items():
        if isinstance(value, kind):
            return {tag: encode(value)}
    if hasattr(value, "__array__") and not isinstance(value, np.generic):
        array = np.asarray(value)
        if array.dtype.kind in "mM":
            return {"$time64": [array.dtype.name, to_json(array.astype(np.int64))]}
        if is_numeric(array.dtype) or array.dtype.kind in "OUS":
            name = array.dtype.name if is_numeric(array.dtype) else array.dtype.str
            return {"$array": [name, list(array.shape), to_json(array.ravel().tolist())]}
    raise TypeError(
        f"{value!r:.80}, of type {type(value).__name__}, cannot be saved. Give numbers, text, "
        "arrays, or lists and dicts of these."
    )


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    match list(value.items()):
        case [("$tuple", items)]:
            return tuple(from_json(items))
        case [("$dict", pairs)]:
            return dict(from_json(pairs))
        case [("$array", [name, shape, items])]:
            values = from_json(items)
            if np.dtype(name).itemsize * len(values) > MAX_METADATA_BYTES:
                raise ValueError(f"an array of {name} is too large")
            is_object = np.dtype(name) == TEXT  # Its items may be lists.
            return (np.fromiter if is_object else np.array)(values, name).reshape(shape)
        case [("$time64", [name, ticks])]:
            times = np.asarray(from_json(ticks), np.int64).astype(name)
            return times if isinstance(ticks, dict) else times[()]
        case [(tag, encoded)] if tag in _TAGGED:
            return _TAGGED[tag][2](encoded)
    return {key: from_json(item) for key, item in value.items()}
