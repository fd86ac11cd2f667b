"""Text files with one box per line, parsed in bulk, with errors that name the file and line."""

from collections.abc import Container, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vda.data.documents import read_lines
from vda.errors import UserError

# Fields are Python strings, so only about this many lines of many files are in memory at a time.
LINES_PER_BATCH = 4096
MAX_VALUE = 1e18  # keeps box areas finite


class Table:
    """The non-blank lines of one or more files, split into fields. Rows may differ in length.

    Args:
        files: The file paths, for messages.
        lines: The lines of each file.
        separator: The field separator, or None for whitespace.

    Attributes:
        widths: (R,) number of fields in each row.
        starts: (R,) index of each row's first field in the flat array of all fields.
        file_indices: (R,) index into `files` of each row.
    """

    def __init__(
        self, files: Sequence[Path | str], lines: list[list[str]], separator: str | None = None
    ) -> None:
        self.files = files
        all_lines: Iterator[str] = chain.from_iterable(lines)
        if separator:
            all_lines = (line.replace('"', "").rstrip(f" \t{separator}") for line in all_lines)
        rows = [line.split(separator) if line else [] for line in all_lines]
        widths = np.fromiter(map(len, rows), np.int64, len(rows))
        self._fields = np.fromiter(chain.from_iterable(rows), object, widths.sum())
        # Line indices count through all files, and include blank lines.
        self._line_indices = np.flatnonzero(widths)
        self._file_offsets = np.cumsum([0, *map(len, lines)])
        self.widths = widths[self._line_indices]
        self.starts = np.cumsum(self.widths) - self.widths
        self.file_indices = np.searchsorted(self._file_offsets, self._line_indices, "right") - 1

    def __len__(self) -> int:
        return len(self.widths)

    def get_location(self, row: int | np.integer) -> str:
        """Return "FILE:LINE" for the row with the index `row`."""
        file_index = self.file_indices[row]
        line_number = self._line_indices[row] - self._file_offsets[file_index] + 1
        return f"{self.files[file_index]}:{line_number}"

    def require_rows(self, is_valid: NDArray[np.bool_] | np.bool_, problem: str) -> None:
        """Raise a UserError with `problem` and the first row for which (R,) `is_valid` is false."""
        if not is_valid.all():
            row = int(is_valid.argmin())
            text = " ".join(self._fields[self.starts[row] :][: self.widths[row]])
            raise UserError(f"{self.get_location(row)}: {problem}: {text[:120]!r}")

    def require_widths(self, allowed: Container[int], expected: str) -> None:
        """Raise a UserError that states `expected` if a row's field count is not in `allowed`."""
        valid_widths = [width for width in np.unique(self.widths).tolist() if width in allowed]
        self.require_rows(np.isin(self.widths, valid_widths), f"expected {expected}")

    def pop_header(self, *names: str) -> list[int]:
        """Remove the first row, and return the column index of each of `names` in it."""
        header = [name.lower() for name in self._fields[: self.widths[:1].sum()]]
        if missing := [name for name in names if name.lower() not in header]:
            raise UserError(f"{self.files[0]}: its first line lacks the column name {missing[0]!r}")
        self.require_widths([len(header)], f"{len(header)} fields, as in the first line")
        self.widths, self.starts = self.widths[1:], self.starts[1:]
        self.file_indices, self._line_indices = self.file_indices[1:], self._line_indices[1:]
        return [header.index(name.lower()) for name in names]

    def get_strings(self, column: int) -> list[str]:
        """Return the unparsed field in `column` of each row."""
        return self._fields[self.starts + column].tolist()

    def parse_floats(self, *columns: int) -> NDArray[np.float64]:
        """Return the (R, len(columns)) values in `columns`, with NaN where a row is too short."""
        is_present = self.widths[:, None] > columns
        values = np.full(is_present.shape, np.nan)
        values[is_present] = self._parse_fields((self.starts[:, None] + columns)[is_present])
        return values

    def parse_all_fields(self) -> NDArray[np.float64]:
        """Return the values of all fields as the flat array that `starts` indexes."""
        return self._parse_fields(np.arange(len(self._fields)))

    def parse_integers(self, column: int, name: str, allowed: range) -> NDArray[np.int64]:
        """Return the (R,) values in `column`, which must be in `allowed`. Errors call it `name`."""
        values = self.parse_floats(column)[:, 0]
        is_valid = (values % 1 == 0) & (values >= allowed.start) & (values < allowed.stop)
        self.require_rows(
            is_valid, f"{name} must be an integer from {allowed.start} to {allowed[-1]}"
        )
        return values.astype(np.int64)

    def _parse_fields(self, field_indices: NDArray[np.int64]) -> NDArray[np.float64]:
        values = parse_numbers(self._fields[field_indices])
        is_in_range = np.abs(values) < MAX_VALUE  # false for NaN
        if not is_in_range.all():
            field_index = field_indices[is_in_range.argmin()]
            row = int(np.searchsorted(self.starts, field_index, side="right")) - 1
            text = self._fields[field_index][:40]
            raise UserError(f"{self.get_location(row)}: {text!r} is not a number in range")
        return values


def read_table(file: Path, separator: str | None = None) -> Table:
    """Read `file` as a table whose fields are split at `separator`, or at whitespace."""
    return Table([file], [read_lines(file)], separator)


def read_tables(
    files: Sequence[str], image_indices: Sequence[int]
) -> Iterator[tuple[Table, NDArray[Any]]]:
    """Read many per-image label files in batches.

    Args:
        files: The label files, with whitespace-separated fields.
        image_indices: The index of the image that each file describes.

    Yields:
        A table of consecutive files, and the (R,) image index of each of its rows.
    """
    start, line_count, lines = 0, 0, []
    for stop, file in enumerate(files, 1):
        lines.append(read_lines(file))
        line_count += len(lines[-1])
        if line_count >= LINES_PER_BATCH or stop == len(files):
            table = Table(files[start:stop], lines)
            yield table, np.array(image_indices[start:stop])[table.file_indices]
            start, line_count, lines = stop, 0, []


def parse_numbers(texts: Sequence[str] | NDArray[Any]) -> NDArray[np.float64]:
    """Return the value of each of `texts`, or NaN for one that is not a number."""
    try:
        return np.asarray(texts, object).astype(float)
    except ValueError:
        return np.array([_parse_float_or_nan(text) for text in texts])


def _parse_float_or_nan(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return np.nan
