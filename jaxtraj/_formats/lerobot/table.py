"""One Parquet file of steps: which rows are whose, and its small columns."""

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError, Unsupported
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.segments import equal_runs
from jaxtraj._containers.arrow.table import open_table
from jaxtraj._containers.arrow.values import to_numpy
from jaxtraj._io.files import File
from jaxtraj._io.locations import MissingFile
from jaxtraj._io.metadata import wrong_content


class Table:
    """Opening a file costs more than reading a small column, so these are read together."""

    def __init__(self, file: File, names: list[str]) -> None:
        self.file = file
        self.rows = 0
        self.names: frozenset[str] = frozenset()
        # As NumPy arrays, as Arrow's where some episode's rows do not convert, or an error.
        self._columns: dict[str, Any] = {}
        self._first_rows: dict[str, np.ndarray] = {}
        try:
            self._read(names)
        except FormatError as error:
            if cause := wrong_content(file.head()):
                # A clone without its large files is a partial download too.
                raise MissingFile(cause, file=file.path) from error
            self._read([])
            self.load(names)

    def load(self, names: Iterable[str]) -> None:
        unread = [name for name in names if name not in self._columns and name in self.names]
        try:
            if unread:
                self._read(unread)
        except FormatError as error:
            if len(unread) == 1:
                self._columns[unread[0]] = error.with_traceback(None)
            for name in unread:  # A damaged column should not cost the others.
                self.load([name])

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

    def _read(self, names: list[str]) -> None:
        with open_table(self.file, "lerobot") as table:
            self.rows = table.rows
            self.names = frozenset(table.schema.names)
            for name, values in table.read(names).items():
                try:
                    self._columns[name] = to_numpy(values)
                except FormatError:
                    self._columns[name] = values


def _as_array(values: Any) -> np.ndarray:
    """Nulls and lists of varying size are what the writer meant, as in annotations: no damage."""
    try:
        return to_numpy(values)
    except FormatError as error:
        raise Unsupported(str(error)) from None
