"""The named parts of a mixture: `info["datasets"]` lists them, and `meta["dataset"]` picks one."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._base.errors import SelectionError, listing, place
from jaxtraj._episodes.meta import FrozenDict

DATASETS = "datasets"


def part_names(info: Mapping[str, Any]) -> list[Hashable]:
    """In the order of `dataset_id`; none without a `concat` of a mapping. Subsets keep them all."""
    parts = info.get(DATASETS)
    return list(parts) if isinstance(parts, Mapping) else []


def part_ids(info: Mapping[str, Any], meta: Sequence[Mapping[str, Any]]) -> np.ndarray:
    """Each episode's `dataset_id`, as int32."""
    places = {name: number for number, name in enumerate(part_names(info))}
    for entry in meta:
        if entry.get("dataset") not in places:
            raise SelectionError(
                f"{place(entry['file'], entry['name'], 'dataset_id')}: its meta['dataset'] is "
                f"{entry.get('dataset')!r}, but the parts are {listing(places)}. Give each "
                "episode its part: episodes.with_meta(dataset=[...])"
            )
    return np.array([places[entry.get("dataset")] for entry in meta], np.int32)


def regrouped(info: Mapping[str, Any], meta: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """The `info` after `meta["dataset"]` was set. New names make the parts be numbered anew."""
    known, names = part_names(info), dict.fromkeys(entry["dataset"] for entry in meta)
    if not known or names.keys() <= set(known):
        return info
    shared = FrozenDict({key: value for key, value in info.items() if key != DATASETS})
    return {**info, DATASETS: FrozenDict({n: info[DATASETS].get(n, shared) for n in names})}
