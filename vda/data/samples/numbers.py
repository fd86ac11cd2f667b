"""Numbers as spreadsheets format them: decimal commas, grouped digits, percentages, currencies."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from vda.errors import UserError

_UNIT = r"[$€£¥₹₩₽₺₪₫฿]"
_FORMATTED = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+\u2212]?)\s*(?P<prefix>{_UNIT})?\s*(?P<inner_sign>-?)"
    r"(?P<digits>[.,]?\d(?:[\d.,'\u2019\s]*\d)?\.?)(?P<exponent>[eE][-+]?\d+)?"
    rf"\s*(?P<suffix>%|{_UNIT})?(?(open)\))"
)
# By decimal mark: digits in groups of three, or in Indian groups of two and a last of three.
_DIGITS = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}(?P<separator>[{other}'\u2019\s])"
        rf"(\d{{2,3}}(?P=separator))*\d{{3}})([{mark}]\d*)?"
    )
    for mark, other in (".,", ",.")
}
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # a thousand times another reading

LocateCell = Callable[[int, int], str]  # from a row and a column to the start of a message


def is_number(text: str) -> bool:
    """Return whether `text` is a number with either decimal mark."""
    match = _FORMATTED.fullmatch(text.strip())
    return bool(match and any(pattern.fullmatch(match["digits"]) for pattern in _DIGITS.values()))


def parse_numbers(
    cells: Sequence[Sequence[str]], delimiter: str, locate_cell: LocateCell
) -> NDArray[np.float64]:
    """Return the (rows, columns) values of `cells`, which must all have one decimal mark.

    Args:
        cells: The text of each row's features.
        delimiter: The table's, which is evidence of its locale.
        locate_cell: Names a cell in an error.

    Raises:
        UserError: If a cell is no number, or no cell settles what a value such as 1.016 means.
    """
    mark = _find_decimal_mark(cells, delimiter, locate_cell) if delimiter != "," else "."
    with suppress(ValueError):  # plain numbers, which need no regular expression
        if mark == ".":
            return np.array([[*map(float, row)] for row in cells])
        if not any("." in "".join(row) for row in cells):
            return np.array([[float(text.replace(",", ".")) for text in row] for row in cells])
    if delimiter == ",":
        mark = _find_decimal_mark(cells, delimiter, locate_cell)
    values = np.empty((len(cells), len(cells[0])))
    units: dict[int, str] = {}
    for row_index, row in enumerate(cells):
        for column, text in enumerate(row):
            try:
                values[row_index, column], unit = _parse_number(text, mark)
            except ValueError:
                other_mark = f" with the file's decimal mark, {mark!r}" * is_number(text)
                raise UserError(
                    f"{locate_cell(row_index, column)} is not a number{other_mark}. Every column "
                    "but the label and the name must have a number in every row."
                ) from None
            if values[row_index, column] and units.setdefault(column, unit) != unit:
                raise UserError(
                    f"{locate_cell(row_index, column)} has another unit than the rows above it"
                )
    return values


def _parse_number(text: str, mark: str) -> tuple[float, str]:
    """Return the value of `text`, and its currency symbol or percent sign."""
    if mark == "." or "." not in text:
        with suppress(ValueError):
            return float(text.replace(mark, ".")), ""
    match = _FORMATTED.fullmatch(text.strip())
    if not match or not _DIGITS[mark].fullmatch(match["digits"]):
        raise ValueError(text)
    digits = re.sub(rf"[^\d{mark}]", "", match["digits"]).replace(mark, ".")
    value = float(digits + (match["exponent"] or ""))
    if match["open"] or match["inner_sign"] or match["sign"] not in "+":
        value = -value
    unit = match["prefix"] or match["suffix"] or ""
    return value / 100 if unit == "%" else value, unit


def _find_decimal_mark(
    cells: Sequence[Sequence[str]], delimiter: str, locate_cell: LocateCell
) -> str:
    """Return the mark of the first cell that has only one reading, or else the delimiter's."""
    if delimiter == ";" and any("," in text for row in cells for text in row):
        return "." if _has_grouping_commas(cells) else ","  # which is why it has semicolons
    ambiguous_cells: dict[str, tuple[int, int]] = {}  # the first with each separator
    integer_columns, point_columns = set(), set()
    for row_index, row in enumerate(cells):
        for column, text in enumerate(row):
            if "." not in text and "," not in text:
                integer_columns.add(column)
            elif match := _FORMATTED.fullmatch(text.strip()):
                digits = match["digits"]
                if _AMBIGUOUS.fullmatch(digits) and not match["exponent"]:
                    ambiguous_cells.setdefault(digits[-4], (row_index, column))
                    point_columns.add(column)
                elif marks := [mark for mark in ".," if _DIGITS[mark].fullmatch(digits)]:
                    return marks[0]
    # With tabs, "%.3f" writes no integer, whereas grouping leaves those below 1000 as they are.
    has_plain_points = delimiter == "," or (
        delimiter == "\t" and not integer_columns & point_columns
    )
    if has_plain_points:
        ambiguous_cells.pop(".", None)
    if not ambiguous_cells:
        return "."
    separator, position = next(iter(ambiguous_cells.items()))
    raise UserError(
        f"{locate_cell(*position)} is ambiguous: no value in the file shows whether {separator!r} "
        "separates thousands or decimals. Save it without thousands separators, or with another "
        "number of decimals than three."
    )


def _has_grouping_commas(cells: Sequence[Sequence[str]]) -> bool:
    """Return whether a cell such as 1,234.5 or 1,234,567 shows that commas group digits."""
    pattern = re.compile(r",\d{3}[.,]\d")
    return any(pattern.search(";".join(row)) for row in cells)
