"""GR00T's `meta/modality.json`, which names slices of the state and the action, and annotations."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxtraj._arrays.array import TEXT
from jaxtraj._base.errors import FormatError
from jaxtraj._base.loose_values import as_dict, as_int
from jaxtraj._base.paths import under
from jaxtraj._formats.lerobot.info import DeclaredFeature, FileLayout
from jaxtraj._formats.lerobot.table import StepTable
from jaxtraj._io.metadata import read_json

MODALITY = "meta/modality.json"
# Where each section's entries go, and the feature behind an entry that names no `original_key`.
_SECTIONS = {
    "state": ("obs/state", "observation.state"),
    "action": ("action", "action"),
    "video": ("obs/images", "observation.images.{}"),
    "annotation": ("annotation", "annotation.{}"),
}


def with_modality(
    layout: FileLayout, features: list[DeclaredFeature], tasks: Mapping[int, str]
) -> list[DeclaredFeature]:
    """The file's entries, then the features that they have not replaced."""
    if (file := (layout.root / MODALITY).find()) is None:
        raise FormatError(f"it has no {MODALITY}. Load it without the option 'modality'.")
    sections, by_name = read_json(file), {feature.name: feature for feature in features}
    made, replaced = [], set()
    for section, (branch, usual) in _SECTIONS.items():
        for name, entry in as_dict(sections.get(section)).items():
            source = str(as_dict(entry).get("original_key") or usual.format(name))
            path, where = f"{branch}/{name.replace('.', '/')}", f"{file.path}: {section}.{name}"
            if section == "annotation":
                texts = functools.partial(_texts, source, tasks)
                made.append(DeclaredFeature(source, path, "string", (1,), {}, compute=texts))
            elif source not in by_name:
                refusal = FormatError(f"{where} is of {source!r}, which meta/info.json lacks.")
                made.append(DeclaredFeature(source, path, "", (), {}, refusal))
            else:
                dims = None if section == "video" else _dims(as_dict(entry), where)
                made.append(
                    dataclasses.replace(by_name[source], path=path, dims=dims, files=(file,))
                )
                replaced.add(source)

    def stays(feature: DeclaredFeature) -> bool:
        clashes = (under(new.path, feature.path) or under(feature.path, new.path) for new in made)
        return feature.name not in replaced and not any(clashes)

    return [*made, *filter(stays, features)]


def _dims(entry: Mapping[str, Any], where: str) -> range:
    start, end = as_int(entry.get("start")), as_int(entry.get("end"))
    if start is None or end is None or not 0 <= start <= end:
        raise FormatError(
            f"{where} needs a `start` and an `end`, in rising order. Repair the file."
        )
    return range(start, end)


def _texts(
    column: str, tasks: Mapping[int, str], episode: int, table: StepTable, rows: range
) -> np.ndarray:
    """An annotation holds a `task_index` for each step."""
    table.load([column])
    if (numbers := table.scalars(column, rows)) is None:
        raise FormatError(f"{table.file.path} has no column {column!r}, which {MODALITY} names.")
    distinct, places = np.unique(numbers, return_inverse=True)
    if unknown := [number for number in distinct.tolist() if number not in tasks]:
        raise FormatError(f"it holds {unknown[0]}, which the list of tasks in `meta` lacks.")
    return np.array([tasks[number] for number in distinct.tolist()], TEXT)[places]
