"""Holding the files of one load to the rule that `concat` has for a list."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, get_args

import numpy as np

from jaxtraj._arrays.column import full_width
from jaxtraj._arrays.stored import StoredArray
from jaxtraj._base.options import SaveFormat
from jaxtraj._episodes.agreement import Orders, Part, Rows, agree
from jaxtraj._episodes.meta import comparable
from jaxtraj._formats.reader import Reader
from jaxtraj._load.catalog import Catalog, Described


def joined(
    catalog: Catalog, described: Sequence[Described]
) -> tuple[dict[Reader, Orders], dict[str, Any]]:
    """For each reader the stored paths to reorder, and the `info` of the whole."""
    infos = catalog.infos()
    # What we saved was mixed on purpose. Another's file may have been merged from unlike ones.
    may_be_ours = catalog.reader_type.format in get_args(SaveFormat)
    groups: dict[tuple[Reader, Hashable], list[Described]] = {}
    for episode in described:
        mode = None if may_be_ours else episode.meta.get("control_mode")
        groups.setdefault((episode.reader, mode and comparable(mode)), []).append(episode)
    if len(groups) == len(infos) == 1:
        return {}, catalog.info()
    parts = [_part(own, infos[reader], catalog.used) for (reader, _), own in groups.items()]
    orders, info = agree(parts, catalog.info(), list(infos.values()))
    return {reader: own for (reader, _), own in zip(groups, orders) if own}, info


def _part(episodes: Sequence[Described], info: Mapping[str, Any], paths: Sequence[str]) -> Part:
    first, leaves = episodes[0].contents, {}
    for path in paths:
        if isinstance(array := first.arrays.get(path), StoredArray):
            shape, widths = array.shape[1:], None
            if first.padding is not None:
                whole = full_width(shape), True
                widths = np.array(
                    [(e.contents.padding or {}).get(path, whole)[0] for e in episodes]
                )
            leaves[path] = Rows(shape, array.dtype, widths)
    return Part(episodes[0].reader.path, info, [episode.meta for episode in episodes], leaves)
