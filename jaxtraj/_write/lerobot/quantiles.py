"""The quantiles of a whole dataset, from the tables that were written."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxtraj._base.progress import progress_bar
from jaxtraj._containers.arrow.table import open_table
from jaxtraj._containers.arrow.values import to_numpy
from jaxtraj._io.locations import Location
from jaxtraj._write.lerobot import statistics
from jaxtraj._write.lerobot.features import Feature
from jaxtraj._write.lerobot.ledger import TABLE, Ledger, numbered


def stored_quantiles(folder: Location, ledger: Ledger) -> dict[str, statistics.Statistics]:
    """Small columns are read together, since opening a table costs more than reading one."""

    def blocks(features: Sequence[Feature]) -> Iterator[tuple[Feature, np.ndarray]]:
        for number in range(ledger.episodes):
            with open_table((folder / numbered(TABLE, number)).file(), "lerobot") as table:
                for group, rows in enumerate(table.group_rows()):
                    for feature in features:
                        for block in table.blocks(feature.name, group, rows):
                            yield feature, to_numpy(block).reshape(-1, feature.dims)

    def streamed(feature: Feature) -> Iterator[np.ndarray]:
        return (block for _, block in blocks([feature]))

    found = {}
    columns = [feature for feature in ledger.features if feature.name in ledger.moments]
    with progress_bar(None, "Quantiles", len(columns), "leaf") as advance:
        for features in _fitting_together(columns, ledger.steps):
            held: dict[Feature, list[np.ndarray]] = {}
            for feature, block in blocks(features) if len(features) > 1 else ():
                held.setdefault(feature, []).append(block)
            for feature in features:
                values = held[feature].copy if held else functools.partial(streamed, feature)
                rows = ledger.steps * math.prod(feature.shape[:-1])
                found[feature.name] = statistics.quantiles(
                    values, rows, feature.dims, feature.dtype
                )
                advance(1)
    return found


def _fitting_together(features: Sequence[Feature], steps: int) -> list[list[Feature]]:
    """Groups that fit in the memory for sorting. A larger feature is alone."""
    groups: list[list[Feature]] = []
    room = 0
    for feature in features:
        nbytes = steps * math.prod(feature.shape) * feature.dtype.itemsize
        if nbytes > room:
            groups.append([])
            room = statistics.MAX_SORTED_BYTES
        groups[-1].append(feature)
        room -= nbytes
    return groups
