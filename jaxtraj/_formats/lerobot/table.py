"""The Parquet files of steps: which rows are whose, and their small columns."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError, Unsupported
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.segments import equal_runs
from jaxtraj._containers.arrow.many_files import Columns, read_columns
from jaxtraj._containers.arrow.table import open_table
from jaxtraj._containers.arrow.values import to_numpy
from jaxtraj._formats.lerobot.info import FileLayout
from jaxtraj._formats.lerobot.listing import Listed
from jaxtraj._io.files import File
from jaxtraj._io.locations import MissingFile
from jaxtraj._io.metadata import wrong_content

_INDEX_COLUMNS = ("episode_index", "frame_index", "timestamp", "task_index")
_MAX_OPEN_TABLES = 128


class StepTables:
    """Finds an episode's rows, and keeps the latest few tables.

    Attributes:
        success: The column that tells an episode's outcome, if one is declared.
    """

    def __init__(self, layout: FileLayout, success: str | None) -> None:
        self._layout, self.success = layout, success
        self._tables: dict[str, StepTable | FormatError] = {}
        self._always = [*_INDEX_COLUMNS, *filter(None, [success])]

    def close(self) -> None:
        self._tables = {}

    def open(self, episodes: Sequence[Listed], columns: list[str]) -> None:
        """Reads these episodes' tables, in threads, and drops all others."""
        names: dict[str, None] = {}
        for episode in episodes:
            with contextlib.suppress(FormatError):  # `locate` says why.
                names[self._layout.name_of(episode.number, episode.record)] = None
        self._tables = {name: table for name, table in self._tables.items() if name in names}
        self._open([name for name in names if name not in self._tables], columns)

    def locate(self, episode: Listed, columns: list[str]) -> tuple["StepTable", range]:
        """The episode's table, with these columns loaded, and its rows there."""
        path = self._layout.name_of(episode.number, episode.record)
        if not self._layout.is_packed:
            table = self._table(path, columns)
            return table, range(table.rows)
        # LeRobot itself reads all tables as one, so wrong file numbers go unnoticed there.
        try:
            is_there = episode.number in self._table(path, columns).episodes
        except MissingFile:
            is_there = False
        table = self._table(path if is_there else self.holders.get(episode.number, path), columns)
        if (rows := table.episodes.get(episode.number, range(0))) is None:
            raise FormatError(
                f"its rows in {table.file.path} are mixed with those of other episodes. Sort the "
                "file by `episode_index` and `frame_index`."
            )
        return table, rows

    @cached_property
    def holders(self) -> dict[int, str]:
        """For each episode that lies in exactly one table, that table."""
        holders: dict[int, list[str]] = {}
        for name in self._layout.parquet_names("data"):
            with contextlib.suppress(FormatError):
                for number in self._table(name, []).episodes:
                    holders.setdefault(number, []).append(name)
        return {number: paths[0] for number, paths in holders.items() if len(paths) == 1}

    def _table(self, name: str, columns: list[str]) -> "StepTable":
        if name not in self._tables:
            if len(self._tables) >= _MAX_OPEN_TABLES:
                del self._tables[next(iter(self._tables))]
            self._open([name], columns)
        if isinstance(table := self._tables[name], FormatError):
            raise table.within()
        table.load(columns)
        return table

    def _open(self, names: list[str], columns: list[str]) -> None:
        files: dict[str, File] = {}
        self._layout.root.look_up(names)
        for name in names:
            try:
                files[name] = self._layout.file(name)
            except FormatError as error:
                self._tables[name] = error.with_traceback(None)
        wanted = list(dict.fromkeys([*self._always, *columns]))
        found = read_columns(list(files.values()), lambda _: wanted, "lerobot") if files else ()
        for (name, file), own in zip(files.items(), found):
            if not isinstance(own, FormatError):
                self._tables[name] = StepTable(file, own, columns)
            else:  # A clone without its large files is a partial download too.
                cause = wrong_content(file.head())
                self._tables[name] = MissingFile(cause, file=file.path) if cause else own


class StepTable:
    """One file. Opening it costs more than reading a small column, so these are read together.

    Attributes:
        kind: The same object for tables of one schema.
    """

    def __init__(self, file: File, columns: Columns, requested: list[str]) -> None:
        self.file, self.rows, self.kind = file, columns.rows, columns.schema
        self.names = columns.schema.names
        # As NumPy arrays, as Arrow's where some episode's rows do not convert, or an error.
        self._columns = columns.values
        self._requested = requested
        self._first_rows: dict[str, np.ndarray] = {}

    def load(self, names: list[str]) -> None:
        if names is self._requested:  # As for each of the many episodes of a file.
            return
        if unread := [name for name in names if name not in self._columns and name in self.names]:
            [found] = read_columns([self.file], lambda _: unread, "lerobot")
            is_error = isinstance(found, FormatError)
            self._columns |= dict.fromkeys(unread, found) if is_error else found.values  # type: ignore[union-attr]
        self._requested = names

    def values(self, name: str, rows: range) -> np.ndarray:
        """Of a column that was loaded. Raises `Unsupported` if the rows make no array."""
        column = self._columns[name]
        if isinstance(column, FormatError):
            raise FormatError(str(column))
        if isinstance(column, np.ndarray):
            return column[rows.start : rows.stop]
        return _as_array(column.slice(rows.start, len(rows)))

    def scalars(self, name: str, rows: range) -> np.ndarray | None:
        """A number for each row; `None` if the file has no such column."""
        if name not in self.names:
            return None
        if isinstance(self._columns[name], FormatError):
            raise FormatError(str(self._columns[name]))
        with contextlib.suppress(ValueError):
            values = self.values(name, rows)
            if values.size == len(rows):
                return values.ravel().astype(float) if values.dtype == object else values.ravel()
        raise FormatError(
            f"the column {name!r} of {self.file.path} does not hold one number for each step. "
            "Repair the file, or download it again."
        )

    def example(self, name: str) -> np.ndarray:
        """The first row of a column that need not be loaded."""
        if name not in self._first_rows:
            with open_table(self.file, "lerobot") as table:
                self._first_rows[name] = _as_array(table.first_row(name))
        return self._first_rows[name]

    @cached_property
    def episodes(self) -> dict[int, range | None]:
        """The rows of each `episode_index`; `None` if they are scattered."""
        numbers = self.scalars("episode_index", range(self.rows))
        if numbers is None:
            raise FormatError(
                f"{self.file.path} has no column 'episode_index', so its episodes cannot be told "
                "apart. Download it again."
            )
        found: dict[int, range | None] = {}
        for number, begin, end in equal_runs(numbers):
            found[number] = None if number in found else range(begin, end)
        return found


def _as_array(values: Any) -> np.ndarray:
    """Nulls and lists of varying size are what the writer meant, as in annotations: no damage."""
    try:
        return to_numpy(values)
    except FormatError as error:
        raise Unsupported(str(error)) from None
