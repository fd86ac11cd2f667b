"""Finding the header and the data rows of a CSV file, among titles, units and footers."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

from vda.data.samples.numbers import is_number
from vda.errors import UserError, convert_to_user_error

DELIMITERS = ",", ";", "\t"
SNIFFED_LINE_COUNT = 100  # from which the delimiter and the width of a data row are inferred


class Layout(NamedTuple):
    delimiter: str
    header: list[str]
    header_line: int
    rows: dict[int, list[str]]  # by line number, each as long as `header` unless malformed
    skipped_lines: list[int]  # titles, units, repeated headers and footers
    quotes_text: bool  # as R does, which leaves only a missing value bare


def read_layout(path: Path, keys: Sequence[str]) -> Layout:
    """Split the UTF-8 table at `path`. Of several header rows, one with any of `keys` is taken."""
    with convert_to_user_error(path, "cannot read as a UTF-8 table", UnicodeError):
        text = path.read_text("utf-8-sig")
    if hint := re.match(r'\s*"?sep=(.)"?[,;\t]*$', text, re.IGNORECASE | re.MULTILINE):  # Excel's
        delimiter, text = hint[1], "\n" * hint[0].count("\n") + text[hint.end() :]
    else:
        delimiter = _find_delimiter(text)
    rows = _split_rows(path, text, delimiter)
    if len(rows) < 2:
        raise UserError(f"{path}: expected a header and then a row for each sample")
    lines = list(rows)
    header_index = _find_header([rows[line] for line in lines[:SNIFFED_LINE_COUNT]], keys)
    header_cells = rows[lines[header_index]]
    skipped_lines = lines[:header_index]
    data_lines = lines[header_index + 1 :]
    header = [cell.strip() for cell in header_cells]
    header[0] = re.sub(r"^# +", "", header[0])  # numpy.savetxt's comment marker
    if len(data_lines) > 1 and _is_units_row(rows[data_lines[0]], header, keys):
        skipped_lines.append(data_lines.pop(0))
    footer_start = _find_footer(data_lines, rows) if _count_filled(header) > 1 else len(data_lines)
    skipped_lines += data_lines[footer_start:]
    del data_lines[footer_start:]
    skipped_lines += [line for line in data_lines if rows[line] == header_cells]
    rows = {line: rows[line] for line in data_lines if rows[line] != header_cells}
    if not rows:
        raise UserError(f"{path}: expected a header and then a row for each sample")
    _remove_trailing_delimiters(header, rows)
    header_text = text.split("\n", lines[header_index])[lines[header_index] - 1]
    quotes_text = header_text.count('"') >= 2 * len(header) and '"NA"' not in text
    return Layout(delimiter, header, lines[header_index], rows, sorted(skipped_lines), quotes_text)


def _find_delimiter(text: str) -> str:
    """Return the delimiter that splits the most lines alike. Decimal commas spare the header."""
    lines = [line for line in text.split("\n", SNIFFED_LINE_COUNT)[:-1] or [text] if line.strip()]

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        counts = [re.sub(r'"[^"]*"', "", line).count(delimiter) for line in lines]
        typical = median_high(counts or [0])
        return counts.count(typical) * bool(typical), DELIMITERS.index(delimiter) * bool(typical)

    return max(DELIMITERS, key=score_delimiter)


def _split_rows(path: Path, text: str, delimiter: str) -> dict[int, list[str]]:
    """Return the rows that are not blank, by the number of their first line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = {}, 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                rows[line] = cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}:{line}: cannot read this row; check its quotes: {error}") from None
    return rows


def _count_filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _find_header(rows: Sequence[list[str]], keys: Sequence[str]) -> int:
    """Return the index of the header: a row above the numbers that is about as full as theirs."""
    typical_count = median_high(map(_count_filled, rows))
    min_count = max(typical_count - 1, min(2, typical_count))  # pandas leaves its index unnamed
    candidates: list[int] = []
    for index, cells in enumerate(rows):
        if _count_filled(cells) >= min_count:
            if candidates and any(map(is_number, cells)):
                break
            candidates.append(index)
    if all(map(is_number, rows[candidates[0]])):
        return candidates[0]  # there is no header
    if candidates[0] and _count_filled(rows[0]) > 1 and _is_data_row(rows[candidates[0]]):
        return 0  # several columns are unnamed

    def score_header(index: int) -> tuple[bool, int]:
        return any(cell.strip().lower() in keys for cell in rows[index]), _count_filled(rows[index])

    return max(candidates, key=score_header)


def _is_data_row(cells: Sequence[str]) -> bool:
    return 2 * sum(map(is_number, cells)) >= _count_filled(cells)


def _is_units_row(cells: Sequence[str], header: Sequence[str], keys: Sequence[str]) -> bool:
    """A row of units has no number, and neither a label nor a name."""
    keyed = [cell for cell, name in zip(cells, header, strict=False) if name.lower() in keys]
    has_value = any(is_number(cell) or re.fullmatch(r"(?i)#?n/?an?", cell) for cell in cells)
    return not has_value and all(re.fullmatch(r"\s*(-*|[(\[].*[)\]])\s*", cell) for cell in keyed)


def _find_footer(lines: Sequence[int], rows: dict[int, list[str]]) -> int:
    """Return the index in `lines` of the final rows that are one text, or text after a gap."""
    start = len(lines)
    for index in range(len(lines) - 1, 0, -1):
        cells = rows[lines[index]]
        if any(map(is_number, cells)):
            break
        is_single = not _count_filled(cells[1:]) and start == index + 1
        if is_single or lines[index] > lines[index - 1] + 1:
            start = index
    return start


def _remove_trailing_delimiters(header: list[str], rows: dict[int, list[str]]) -> None:
    """Remove the last column in place, as long as it has neither a name nor a value."""
    while not header[-1] and not any(_count_filled(r[len(header) - 1 :]) for r in rows.values()):
        if len(header) == 1:
            return
        header.pop()
        for cells in rows.values():
            del cells[len(header) :]
    # Only if every row has one, since a stray decimal comma also lengthens a row.
    if all(len(cells) == len(header) + 1 and not cells[-1].strip() for cells in rows.values()):
        for cells in rows.values():
            cells.pop()
