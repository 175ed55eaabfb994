"""LeRobot's score files, `scores/NAME.parquet`: further columns for some of the dataset's steps."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import TEXT
from jaxtraj._base.errors import FormatError, Unsupported, listing
from jaxtraj._base.loose_values import as_int
from jaxtraj._base.paths import Wants
from jaxtraj._base.segments import equal_runs
from jaxtraj._containers.arrow.table import open_table
from jaxtraj._containers.arrow.values import to_numpy
from jaxtraj._formats.lerobot.info import DeclaredFeature, FileLayout
from jaxtraj._formats.lerobot.listing import Listed
from jaxtraj._io.files import File
from jaxtraj._io.metadata import embedded_json

_JOINED_ON = ("episode_index", "frame_index", "index")
_AGAIN = "Score it again."
_FORMAT = {b"lerobot.scores.format": b"lerobot.scores", b"lerobot.scores.schema_version": b"1"}


def score_features(
    layout: FileLayout, episodes: Sequence[Listed], asks_for: Wants
) -> Iterator[DeclaredFeature]:
    """`scores/NAME/COLUMN`, for each file that is asked for."""
    for location in (layout.root / "scores").glob("*.parquet") if asks_for("scores") else ():
        path = f"scores/{location.name.removesuffix('.parquet')}"
        if asks_for(path):
            try:
                yield from _features_of(location.file(), path, layout, episodes)
            except FormatError as error:
                yield DeclaredFeature(path, path, "float32", (1,), {}, refusal=error)


def _features_of(
    file: File, path: str, layout: FileLayout, episodes: Sequence[Listed]
) -> list[DeclaredFeature]:
    with open_table(file, "lerobot") as table:
        metadata = table.footer.metadata or {}  # type: ignore[attr-defined]
        columns = table.read(table.schema.names)
    if not (_FORMAT.items() <= metadata.items() and columns.keys() >= set(_JOINED_ON)):
        raise FormatError(
            f"{file.path} is no score file of version 1. Leave it out with `exclude`."
        )
    numbers, steps, indices = (to_numpy(columns.pop(name)) for name in _JOINED_ON)
    if not all(own.ndim == 1 and own.dtype.kind in "iu" for own in (numbers, steps, indices)):
        raise FormatError(
            f"{file.path} needs an integer in each of {listing(_JOINED_ON)}. {_AGAIN}"
        )
    order = np.lexsort((steps, numbers))
    if ((np.diff(numbers[order]) == 0) & (np.diff(steps[order]) == 0)).any():
        raise FormatError(f"{file.path} has several rows for one step. {_AGAIN}")
    rows = {number: order[begin:end] for number, begin, end in equal_runs(numbers[order])}

    # LeRobot's tools number the episodes anew when they delete one, and leave scores as they are.
    scored = embedded_json(metadata.get(b"lerobot.scores.dataset")) or {}
    fits = all(
        (as_int(scored.get(n)) or 0) <= (as_int(layout.info.get(n)) or 0)
        for n in ("total_episodes", "total_frames")
    )
    for episode in episodes:
        if (own := rows.get(episode.number)) is not None:
            first = as_int(episode.record.get("dataset_from_index"))
            fits &= 0 <= steps[own[0]] <= steps[own[-1]] < (episode.length or 0)
            fits &= first is None or np.array_equal(indices[own], first + steps[own])
    if not fits:
        raise FormatError(
            f"{file.path} no longer fits the dataset, whose episodes were deleted or reordered "
            f"since. {_AGAIN}"
        )

    def of(values: np.ndarray, episode: int, table: Any, held: range) -> np.ndarray:
        unscored = "" if values.dtype == TEXT else np.nan
        result = np.full((len(held), *values.shape[1:]), unscored, values.dtype)
        if (own := rows.get(episode)) is not None:
            result[steps[own]] = values[own]
        return result

    features = []
    for name, column in columns.items():
        feature = DeclaredFeature(
            f"{path}/{name}", f"{path}/{name}", "score", (), {}, files=(file,)
        )
        try:
            feature.compute = functools.partial(of, _with_gaps(column))
        except FormatError as error:
            feature.refusal = Unsupported(str(error))
        features.append(feature)
    return features


def _with_gaps(column: Any) -> np.ndarray:
    """Text, or numbers of a type that has NaN."""
    if column.null_count and not column.type.num_fields:
        is_text = "string" in str(column.type)
        if not (is_text or str(column.type) == "float"):
            column = column.cast("float64", safe=False)
        column = column.fill_null("" if is_text else np.nan)
    values = to_numpy(column)
    return values if values.dtype == TEXT else values.astype(np.result_type(values, np.float32))
