"""The small columns of many files as NumPy arrays, for datasets with a file for each episode.

Taking a short column out of Arrow costs as much as a long one, and more than parsing it. So the
tables of files with one schema are joined, each column is checked and converted once, and every
file gets a view of its own rows.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxtraj._base.errors import FormatError
from jaxtraj._base.threads import for_each
from jaxtraj._containers.arrow.table import (
    SMALL_FILE_BYTES,
    ArrowTable,
    ColumnName,
    Schema,
    is_ipc,
    open_table,
    take_columns,
)
from jaxtraj._containers.arrow.values import arrow, to_numpy
from jaxtraj._io.files import File
from jaxtraj._io.remote.files import concurrently

_Choose = Callable[[Schema], Sequence[ColumnName]]
# A quarter of the time for a small Parquet file holds the GIL, and most of it for an IPC file.
_PARQUET_THREADS = 4


class Columns(NamedTuple):
    """What was read of one file.

    Attributes:
        values: For each chosen column that the file has: a NumPy array; an Arrow array, if
            `to_numpy` refuses it here or in another file; or the error, if it is damaged.
    """

    schema: Schema
    rows: int
    groups: int
    values: dict[Any, Any]


def read_columns(files: Sequence[File], choose: _Choose, extra: str) -> list[Columns | FormatError]:
    """The columns that `choose` names, for each file, or why it cannot be opened.

    Damage costs only its own column of its own file. All that is read is in memory at once.
    """
    results: list[Any] = [None] * len(files)
    tables: list[Any] = [None] * len(files)

    def read(numbers: range) -> None:
        for number in numbers:
            try:
                results[number], tables[number] = _read_one(files[number], choose, extra)
            except FormatError as error:
                results[number] = error.with_traceback(None)

    if any(file.is_remote for file in files):
        concurrently(read, [range(number, number + 1) for number in range(len(files))])
    else:
        threads = min(len(files), 1 if all(map(is_ipc, files)) else _PARQUET_THREADS)
        for_each(read, [range(first, len(files), threads) for first in range(threads)])
    waiting = (number for number, table in enumerate(tables) if table is not None)

    def kind(number: int) -> tuple[Schema, int]:
        """Joining would only copy a large file's columns, so it is a kind of its own."""
        return results[number].schema, number if files[number].size > SMALL_FILE_BYTES else -1

    for (schema, _), run in itertools.groupby(waiting, kind):
        numbers, names = list(run), schema.choose(tuple(choose(schema)))[0]
        try:
            _share([tables[n] for n in numbers], names, [results[n] for n in numbers])
        except (arrow().ArrowException, ValueError, KeyError):
            for number in numbers:
                with open_table(files[number], extra) as table:
                    results[number].values.update(_read_each(table, names))
    return results


def _read_one(file: File, choose: _Choose, extra: str) -> tuple[Columns, Any]:
    """Either the columns have their values, or there is an Arrow table to take them from."""
    with open_table(file, extra) as table:
        names = choose(table.schema)
        try:
            values, unchecked = {}, table.read_unchecked(names)
        except FormatError:
            values, unchecked = _read_each(table, names), None
        return Columns(table.schema, table.rows, table.groups, values), unchecked


def _share(tables: list[Any], names: list[ColumnName], results: list[Columns]) -> None:
    edges = [0, *itertools.accumulate(result.rows for result in results)]
    for name, values in take_columns(arrow().concat_tables(tables), names).items():
        joined = _as_numpy(values)
        for result, start, stop in zip(results, edges, edges[1:]):
            result.values[name] = joined[start:stop]


def _read_each(table: ArrowTable, names: Sequence[ColumnName]) -> dict[Any, Any]:
    values: dict[Any, Any] = {}
    for name in names:
        try:
            values |= {key: _as_numpy(column) for key, column in table.read([name]).items()}
        except FormatError as error:
            values[name] = error.with_traceback(None)
    return values


def _as_numpy(values: Any) -> Any:
    try:
        array = to_numpy(values)
    except FormatError:
        return values
    # A short view could keep a whole small file in memory.
    return array.copy() if array.nbytes < SMALL_FILE_BYTES // 4 else array
