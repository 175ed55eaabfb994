"""Calling the user's `transform` and `record_transform`, and checking what they return."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxtraj._arrays.array import TEXT
from jaxtraj._base.arguments import Transform
from jaxtraj._base.paths import Tree
from jaxtraj._base.threads import for_each
from jaxtraj._devices.transfer import flatten_with_names


def transform_batch(fn: Transform, batch: Any, seed: int, number: int, first_row: int) -> Any:
    """Hosts with different rows draw different numbers; hosts that share rows, the same."""
    bits = np.random.Philox(key=seed << 64 | number, counter=first_row << 192)
    result = fn(batch, np.random.Generator(bits))
    if result is None:
        raise TypeError("`transform` returned None. Return the batch.")
    return result


def transform_records(fn: Transform, batch: Tree, seed: int, positions: Sequence[int]) -> Any:
    """The stacked results of `fn` for each row, whose places in the stream are `positions`."""
    results: list[Any] = [None] * len(positions)

    def transform_row(row: int) -> None:
        # No batch's generator starts at this counter.
        bits = np.random.Philox(key=seed << 64 | positions[row], counter=1 << 128)
        results[row] = fn(_row_of(batch, row), np.random.Generator(bits))
        if results[row] is None:
            raise TypeError("`record_transform` returned None. Return the record.")

    for_each(transform_row, range(len(positions)))
    return _stacked(results, "")


def require_rows(batch: Any, rows: int) -> None:
    names, leaves, _ = flatten_with_names(batch)
    for name, leaf in zip(names, leaves):
        if np.shape(leaf)[:1] != (rows,):
            raise ValueError(
                f"`transform` gave {name!r} the shape {np.shape(leaf)}. Across hosts, every leaf "
                f"must keep this process's {rows} rows on its first axis."
            )


def _row_of(batch: Any, row: int) -> Any:
    if isinstance(batch, dict):
        return {key: _row_of(branch, row) for key, branch in batch.items()}
    return batch[row, ...]


def _stacked(records: Sequence[Any], path: str) -> Any:
    """Dicts are walked here, since JAX would sort their keys. Other pytrees are left to it."""
    first = records[0]
    if not isinstance(first, Mapping):
        return jax.tree.map(lambda *leaves: _stacked_leaves(leaves, path), *records)
    for record in records:
        if not isinstance(record, Mapping) or record.keys() != first.keys():
            found = list(record) if isinstance(record, Mapping) else type(record).__name__
            raise ValueError(
                f"`record_transform` gave {path or 'the result'!r} the keys {list(first)} in one "
                f"record, and {found} in another. Give every record the same keys."
            )
    prefix = f"{path}/" if path else ""
    return {key: _stacked([record[key] for record in records], f"{prefix}{key}") for key in first}


def _stacked_leaves(leaves: Sequence[Any], path: str) -> np.ndarray:
    arrays = [np.asarray(x, TEXT if isinstance(x, str | bytes) else None) for x in leaves]
    shapes = sorted({array.shape for array in arrays})
    if len(shapes) > 1:
        raise ValueError(
            f"`record_transform` gave {path or 'the result'!r} the shape {shapes[0]} in one "
            f"record, and {shapes[1]} in another. Pad them to one shape."
        )
    return np.stack(arrays)
