"""A normaliser's JSON file. Every released version of it must stay readable.

Version 1 is a plain normaliser. Version 2 is one fitted by dataset, and only that, so that a
release which knows nothing of datasets reads the first and refuses the second.
"""

import errno
import json
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxtraj._base.arguments import whole_number
from jaxtraj._base.errors import FormatError
from jaxtraj._io.destination import destination_at, locate
from jaxtraj._io.locations import Location
from jaxtraj._io.metadata import read_json
from jaxtraj._normalize.scaling import Name, PartScalings, Scaling
from jaxtraj._stats.accumulators import Stats

_FORMAT = "jaxtraj.Normalizer"
_HEAD = re.compile(rb'\s*{\s*"format":\s*"jaxtraj\.Normalizer"')


def to_text(content: Mapping[str, Scaling] | PartScalings, clip: bool) -> str:
    """One line for each field. Floats are written so that they read back exactly."""
    version = 2 if isinstance(content, PartScalings) else 1
    fields = {"format": json.dumps(_FORMAT), "version": str(version), "clip": json.dumps(clip)}
    if not isinstance(content, PartScalings):
        return _object(fields | {"leaves": _leaves_text(content)}) + "\n"
    parts = [
        _object({"name": json.dumps(name), "leaves": "null" if own is None else _leaves_text(own)})
        for name, own in content.scalings.items()
    ]
    fields["by"] = '"dataset"'
    fields["shapes"] = _object({path: json.dumps(x) for path, x in sorted(content.shapes.items())})
    return _object(fields | {"datasets": _lines("[]", parts)}) + "\n"


def _leaves_text(scalings: Mapping[str, Scaling]) -> str:
    def leaf(scaling: Scaling) -> str:
        known = {k: np.asarray(v).tolist() for k, v in scaling.stats._asdict().items()}
        fields = {"mode": scaling.mode, "skip": scaling.skip} | known
        return _object({k: json.dumps(v) for k, v in fields.items() if v is not None})

    return _object({path: leaf(scaling) for path, scaling in sorted(scalings.items())})


def _object(texts: Mapping[str, str]) -> str:
    return _lines("{}", [f"{json.dumps(key)}: {text}" for key, text in texts.items()])


def _lines(brackets: str, items: list[str]) -> str:
    inside = ("\n" + ",\n".join(items)).replace("\n", "\n  ") + "\n" if items else ""
    return brackets[0] + inside + brackets[1]


def write(
    path: str | os.PathLike[str], text: str, storage_options: Mapping[str, Any] | None
) -> None:
    target = locate(path, storage_options, "`path`").resolved()
    destination = destination_at(target.parent)
    if not _may_replace(target):
        raise FileExistsError(
            f"{target.path} is not a file from `Normalizer.save`, so it is left as it is. Give "
            "another path, or remove what is there."
        )
    destination.make_folder("")
    with destination.writing(target.name, replace=True) as stream:
        stream.write(text.encode())


def _may_replace(location: Location) -> bool:
    if location.kind() != "file":
        return not location.exists()
    file = location.file()
    head = file.head(min(file.size, 1024))
    # One that was cut short is still ours. Any other is read whole only if it begins as JSON.
    if not head or _HEAD.match(head):
        return True
    try:
        return head.lstrip().startswith(b"{") and read_json(file).get("format") == _FORMAT
    except FormatError:
        return False


def read(
    path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None
) -> tuple[dict[str, Scaling] | PartScalings, bool]:
    """What `to_text` was given."""
    location = locate(path, storage_options, "`path`")
    file = location.path
    if not location.exists():  # A wrong argument, not a damaged dataset.
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), file)
    content = read_json(location.file())
    if content.get("format") != _FORMAT:
        raise FormatError(
            "not a file from `Normalizer.save`. For another tool's statistics, read "
            "them with `json` and pass them to Normalizer(stats, modes).",
            file=file,
        )
    version, by, clip = content.get("version"), content.get("by"), content.get("clip")
    if version != 1 and (version, by) != (2, "dataset"):
        raise FormatError(
            f"has version {version!r} and by={by!r}, and this jaxtraj reads version 1, and version "
            "2 with by='dataset'. Upgrade jaxtraj.",
            file=file,
        )
    try:
        if not isinstance(clip, bool):
            raise ValueError("It needs 'clip', true or false.")
        if version == 2:
            return _read_parts(content.get("datasets"), content.get("shapes"), clip), clip
        scalings = _read_leaves(content.get("leaves"), clip)
        if not scalings:
            raise ValueError("Its 'leaves' are empty.")
    except (TypeError, ValueError) as error:
        raise FormatError(f"{error} Repair the file, or save it again.", file=file) from error
    return scalings, clip


def _read_leaves(leaves: Any, clip: bool) -> dict[str, Scaling]:
    if not isinstance(leaves, dict):
        raise ValueError("It needs an object 'leaves'.")
    scalings = {}
    for key, fields in leaves.items():
        if not (isinstance(fields, dict) and {"mode", "skip"} <= fields.keys()):
            raise ValueError(f"The leaf {key!r} needs a 'mode' and a 'skip'.")
        stats = Stats(*map(fields.get, Stats._fields))
        scalings[key] = Scaling(key, stats, fields["mode"], fields["skip"], clip)
    return scalings


def _read_parts(datasets: Any, shapes: Any, clip: bool) -> PartScalings:
    if not (isinstance(datasets, list) and isinstance(shapes, dict) and shapes):
        raise ValueError("It needs a list 'datasets' and an object 'shapes'.")
    scalings: dict[Name, dict[str, Scaling] | None] = {}
    for entry in datasets:
        name = entry.get("name") if isinstance(entry, dict) else None
        if not isinstance(name, str | int) or name in scalings or "leaves" not in entry:
            raise ValueError("Each of its 'datasets' needs a 'name' of its own, and 'leaves'.")
        scalings[name] = None if entry["leaves"] is None else _read_leaves(entry["leaves"], clip)
    if not any(scalings.values()):
        raise ValueError("None of its 'datasets' has a leaf.")
    if not all(isinstance(shape, list) for shape in shapes.values()):
        raise ValueError("Each of its 'shapes' must be a list.")
    sizes = {p: tuple(whole_number("shapes", n, least=0) for n in x) for p, x in shapes.items()}
    return PartScalings(scalings, sizes)
