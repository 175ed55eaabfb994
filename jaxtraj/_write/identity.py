"""Telling whether two calls of `save`, on any machines, would write the same dataset."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import deflate
import numpy as np

from jaxtraj._arrays.array import TEXT, Array, IndexedArray
from jaxtraj._arrays.streamed import StreamedArray
from jaxtraj._arrays.views import ZeroArray
from jaxtraj._base.digest import digest
from jaxtraj._base.errors import FormatError
from jaxtraj._io.files import bytes_of
from jaxtraj._write.episodes import EpisodeToWrite, LeafRows
from jaxtraj._write.format import as_json

_COLUMNS_KEPT = 4096


def job_digest(description: str, episodes: Iterable[EpisodeToWrite]) -> str:
    """Files count by their size and version, and values in memory by a checksum. No path counts."""
    whole = hashlib.sha256(description.encode())
    of_column = functools.lru_cache(_COLUMNS_KEPT)(lambda array: _of_array(array, of_column))

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return list(value.items())
        if not isinstance(value, LeafRows):
            return value.tolist()
        numbers = [x for name, x in vars(value).items() if name not in ("column", "advance")]
        return [of_column(value.column), numbers]

    for number, episode in enumerate(episodes):
        fields = vars(dataclasses.replace(episode, meta={"": as_json("meta", episode.meta)}))
        whole.update(json.dumps(fields, default=plain).encode())
        if not number & (number - 1):  # Episodes 0, 1, 2, 4, 8 and so on.
            for rows in episode.leaves.values():
                if rows.column.runs_user_code and rows.width != 0:
                    whole.update(str(_probed(rows)).encode())
    return whole.hexdigest()[:32]


def _of_array(array: Array, of_input: Any) -> str:
    if (origin := getattr(array, "origin", None)) is not None:  # A cache changes nothing.
        return of_input(origin)
    own: Any = None
    if isinstance(array, StreamedArray):
        versions = sorted(file.version for file in array.used_files())
        own = [array.key, array.variant, array.counts, [x for _, x in array.owners], versions]
    elif isinstance(array, IndexedArray):
        own = np.asarray(array.index)
    elif array.inputs:
        own = [type(array).__name__, getattr(array, "order", None)]
    elif not isinstance(array, ZeroArray):
        own = list(map(_checksum, LeafRows(array, 0, array.rows).blocks()))
    return digest(array.shape, array.dtype.name, own, list(map(of_input, array.inputs)))


def _probed(rows: LeafRows) -> Any:
    """A user's function is known only by what it gives. At the first step, that is often 0."""
    middle = rows.count // 2
    try:
        return _checksum(rows.read(middle, middle + 1))
    except FormatError:  # Its task will meet it again.
        return None


def _checksum(values: np.ndarray) -> Any:
    if values.dtype == TEXT:
        return digest(values.tolist())
    return deflate.crc32(bytes_of(values)) if values.size else 0
