"""Delimited text files of numbers, read in batches so that memory is 8 bytes per field."""

import csv
import io
import re
from array import array
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vda.data.segments import DECOMPRESSION_ERRORS, open_parts
from vda.data.tables import LINES_PER_BATCH, MAX_VALUE, parse_numbers
from vda.errors import UserError, convert_to_user_error

MAX_PREAMBLE_LINES = 100  # titles, comments, blank lines and the header before the first row
MAX_QUOTED_LINE_LENGTH, MAX_QUOTED_FIELD_LENGTH = 120, 40  # characters in an error message
# A number, a separator (group 1) and the start of a second number, each optionally quoted.
ROW_START = re.compile(r"""^[" ]*\d[\d.eE+]*[" ]*([,;\t])[" ]*-?\d""", re.MULTILINE)
# As ROW_START, but also with signs and with spaces as separators.
_NUMERIC_LINE_PATTERN = re.compile(r"""[" \t]*[-+]?\d[\d.eE+]*[" ]*[,;\t ][" ]*[-+\d]""")
_GROUPED_NUMBER_PATTERN = re.compile(r"-?[1-9]\d{0,2},\d{3}")  # such as 1,200


class NumericTable:
    """The rows of `path`, separated by commas, semicolons, tabs or spaces.

    The rows of the segments that were rotated out of `path` come first.

    Attributes:
        values: (row_count, width) finite numbers.
        header: The column names, or an empty list.
        header_line: The line number of `header`.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.header_line = path, 0
        self.header: list[str] = []
        self._separator, self._width = ",", 0
        self._line_offsets: dict[Path, int] = {}  # the number of lines before each file
        values, self._line_numbers = array("d"), array("q")
        lines = self._read_lines()
        preamble = list(islice(lines, MAX_PREAMBLE_LINES))
        line_count = self._read_layout(preamble)
        lines = chain(preamble[line_count:], lines)
        while batch := list(islice(lines, LINES_PER_BATCH)):
            values.frombytes(self._parse_batch(batch, line_count + 1).tobytes())
            line_count += len(batch)
        self.values = np.frombuffer(values).reshape(len(self), self._width)

    def __len__(self) -> int:
        return len(self._line_numbers)

    @property
    def widths(self) -> NDArray[np.int64]:
        """The number of fields in each row."""
        return np.broadcast_to(self._width, len(self))

    def where(self, row: int | np.integer) -> str:
        """Return `path:line` of a row index."""
        return self._locate_line(self._line_numbers[row])

    def require(self, is_valid: NDArray[np.bool_] | np.bool_, problem: str) -> None:
        """Raise a UserError with `problem` and the first line for which `is_valid` is False."""
        if len(self) and not is_valid.all():
            row = int(is_valid.argmin())
            text = next(islice(self._read_lines(), self._line_numbers[row] - 1, None), "")
            raise UserError(
                f"{self.where(row)}: {problem}: {text.strip()[:MAX_QUOTED_LINE_LENGTH]!r}"
            )

    def to_integers(
        self, values: NDArray[np.float64], name: str, allowed: range
    ) -> NDArray[np.int64]:
        """Return a column's `values` as integers, or raise a UserError about `name`."""
        is_valid = (values % 1 == 0) & (values >= allowed.start) & (values < allowed.stop)
        self.require(is_valid, f"{name} must be an integer from {allowed.start} to {allowed[-1]:,}")
        return values.astype(np.int64)

    def _read_lines(self) -> Iterator[str]:
        """Yield the lines of all segments and of `path`. A repeated header becomes blank."""
        line_count, header = 0, None
        with convert_to_user_error(self.path, "cannot read as UTF-8 text"):
            for file, stream in open_parts(self.path):
                self._line_offsets[file] = line_count
                errors = UnicodeError, *DECOMPRESSION_ERRORS
                with convert_to_user_error(file, "cannot read as UTF-8 text", *errors):
                    text = io.TextIOWrapper(stream, encoding="utf-8-sig")
                    while lines := list(islice(text, LINES_PER_BATCH)):
                        if not line_count and lines[0].startswith("frame"):
                            header = lines[0]
                        elif lines[0] == header:
                            lines[0] = "\n"
                        if len(self._line_offsets) > 1 and not lines[-1].endswith("\n"):
                            lines.pop()  # a live run is writing this row, or was killed in it
                        line_count += len(lines)
                        yield from lines
                    text.detach()

    def _locate_line(self, line_number: int) -> str:
        """Return `file:line` for a `line_number` that counts through all segments."""
        offsets = reversed(self._line_offsets.items())
        file, offset = next(item for item in offsets if item[1] < line_number)
        return f"{file}:{line_number - offset}"

    def _read_layout(self, lines: list[str]) -> int:
        """Set the separator, width and header, and return the index of the first row's line."""
        if any("\0" in line for line in lines):
            raise UserError(f"{self.path}: cannot read as UTF-8 text: it has a zero byte")
        numeric_indices = (
            index for index, line in enumerate(lines) if _NUMERIC_LINE_PATTERN.match(line)
        )
        first_row_index = next(numeric_indices, None)
        sample_text = lines[first_row_index] if first_row_index is not None else "".join(lines)
        self._separator = next(
            (separator for separator in ";\t," if separator in sample_text.strip()), " "
        )
        self._width = 0 if first_row_index is None else len(self._split_fields(sample_text))
        for index, line in enumerate(lines[:first_row_index]):
            fields = self._split_fields(line.lstrip("# "))
            if len(fields) > max(2, self._width // 2):  # shorter lines are titles or comments
                is_mostly_numeric = np.isnan(parse_numbers(fields)).mean() <= 0.5
                if self.header or is_mostly_numeric:
                    return index  # a malformed row, which `_parse_batch` reports
                self.header, self.header_line = fields, index + 1
        if first_row_index is None:
            self._width = len(self.header)
            return self.header_line
        if self.header and len(self.header) < self._width:
            raise UserError(
                f"{self.path}:{self.header_line}: the header has {len(self.header)} names, "
                f"but line {first_row_index + 1} has {self._width} fields"
            )
        return first_row_index

    def _split_fields(self, line: str) -> list[str]:
        with convert_to_user_error(self.path, "cannot read as CSV", csv.Error):
            fields = next(csv.reader([line], delimiter=self._separator, skipinitialspace=True), [])
        fields = [field.strip() for field in fields]
        while fields and not fields[-1]:
            fields.pop()
        # A spreadsheet that expects another separator saves each row as one quoted cell.
        return fields[0].split(self._separator) if len(fields) == 1 else fields

    def _parse_batch(self, lines: list[str], first_line: int) -> NDArray[np.float64]:
        """Return the fields of `lines`, which start at line number `first_line`, in row order."""
        # The fast path, for a batch without quotes, comments or blank lines.
        if lines[0].strip():  # loadtxt warns if all lines are blank
            with suppress(ValueError):
                values = np.loadtxt(lines, delimiter=self._separator, comments=None, ndmin=2)
                if values.shape == (len(lines), self._width) and (abs(values) < MAX_VALUE).all():
                    self._line_numbers.extend(range(first_line, first_line + len(lines)))
                    return values
        first_row, fields = len(self), []
        for line_number, line in enumerate(lines, first_line):
            if (row := self._split_fields(line)) and not row[0].startswith("#"):
                self._width = self._width or len(row)
                if len(row) != self._width:
                    raise UserError(
                        f"{self._locate_line(line_number)}: expected as many fields as in the "
                        f"first row, {self._width}: {line.strip()[:MAX_QUOTED_LINE_LENGTH]!r}"
                    )
                self._line_numbers.append(line_number)
                fields += row

        def raise_field_error(index: int, problem: str) -> None:
            location = self.where(first_row + index // self._width)
            raise UserError(f"{location}: {fields[index][:MAX_QUOTED_FIELD_LENGTH]!r} {problem}")

        values = parse_numbers([field.replace(",", ".") for field in fields])
        if not (is_in_range := abs(values) < MAX_VALUE).all():
            raise_field_error(int(is_in_range.argmin()), "is not a number in range")
        if comma_indices := [index for index, field in enumerate(fields) if "," in field]:
            has_points = any("." in field for field in fields)
            may_be_grouped = all(
                _GROUPED_NUMBER_PATTERN.fullmatch(fields[index]) for index in comma_indices
            )
            if has_points or may_be_grouped:
                raise_field_error(
                    comma_indices[0],
                    "has a comma that may be a decimal mark or a thousands separator. "
                    "Save the file with decimal points and no thousands separators.",
                )
        return values
